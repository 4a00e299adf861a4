"""Checkpoints with third-party gates: those that the zoo computes are converted, and the others are rejected."""

import argparse
import zipfile

import pytest
import torch
import torchvision
from support import compute_relative_error, make_random_tensor
from torch import nn

import zoo


class ConvolutionalGate(nn.Module):
    """ECA, with the authors' attribute names."""

    def __init__(self, kernel_size):
        super().__init__()
        self.conv, self.sigmoid = nn.Conv1d(1, 1, kernel_size, padding="same", bias=False), nn.Sigmoid()

    def forward(self, x):
        return x * self.sigmoid(self.conv(x.mean((2, 3))[:, None]))[:, 0, :, None, None]


class BiasFreeGate(nn.Module):
    """SE without biases, with senet.pytorch's attribute names."""

    def __init__(self, channels):
        super().__init__()
        layers = nn.Linear(channels, channels // 16, bias=False), nn.Linear(channels // 16, channels, bias=False)
        self.fc = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.Sigmoid())

    def forward(self, x):
        return x * self.fc(x.mean((2, 3)))[..., None, None]


def build_gated_resnet(attribute, build_gate, depth=18):
    """Build a torchvision ResNet with `build_gate(stage_index, channels)` after each residual branch."""
    network = torchvision.models.get_model(f"resnet{depth}", num_classes=10)
    for stage_index in range(4):
        for block in network.get_submodule(f"layer{stage_index + 1}"):
            norm = getattr(block, "bn3", block.bn2)
            block.add_module(attribute, gate := build_gate(stage_index, norm.num_features))
            norm.register_forward_hook(lambda module, inputs, output, gate=gate: gate(output))
    return network


def convert(content, directory, name="checkpoint.pth", **options):
    torch.save(content, directory / name)
    return zoo.convert(directory / name, **options)


def assert_same_logits(model, reference):
    images = make_random_tensor(2, 3, 64, 64)
    with torch.no_grad():
        assert compute_relative_error(model(images), reference.eval()(images)) < 800 * torch.finfo(torch.float32).eps


@pytest.fixture(scope="module")
def plain_resnet():
    return torchvision.models.resnet18(num_classes=10)


@pytest.mark.parametrize(("depth", "kernel_sizes"), [(50, (3, 5, 5, 7)), (18, (3, 5, 7, 7))])
def test_eca_authors_resnet_is_converted(depth, kernel_sizes, tmp_path):
    network = build_gated_resnet("eca", lambda stage_index, _: ConvolutionalGate(kernel_sizes[stage_index]), depth)
    content = {"arch": f"eca_resnet{depth}", "state_dict": network.state_dict(prefix="module.")}
    convert(content, tmp_path, f"eca_resnet{depth}_k3557.pth.tar").save_pretrained(tmp_path / "model")
    assert_same_logits(zoo.load(tmp_path / "model"), network)


def test_eca_authors_mobilenet_is_converted(tmp_path):
    network = torchvision.models.mobilenet_v2(num_classes=10)
    for block in network.features[1:-1]:
        block.conv.append(ConvolutionalGate(1 if block.out_channels <= 96 else 3))
    for module in network.modules():  # With the initial BatchNorm statistics, the features vanish.
        module.momentum = 1.0
    network(make_random_tensor(4, 3, 64, 64))
    assert_same_logits(convert({"arch": "eca_mobilenet_v2", "state_dict": network.state_dict()}, tmp_path), network)


def test_bias_free_se_is_converted_but_a_missing_bias_is_rejected(tmp_path):
    network = build_gated_resnet("se", lambda _, channels: BiasFreeGate(channels))
    assert_same_logits(convert(network.state_dict(), tmp_path, "seresnet18.pkl"), network)
    with pytest.raises(zoo.ZooError, match=r"missing: layer1\.0\.attention\.mlp\.fc2\.bias"):
        convert(network.state_dict() | {"layer1.0.se.fc.0.bias": torch.ones(4)}, tmp_path)


@pytest.mark.parametrize("attribute", ["ge", "se", "simam", "silu"])
def test_weightless_gate_is_rejected(attribute, tmp_path):
    network = nn.DataParallel(build_gated_resnet(attribute, lambda *_: nn.Sigmoid()))
    for options in ({}, {"architecture": "resnet18"}):
        with pytest.raises(zoo.ZooError, match=rf"weightless layer, layer1\.0\.{attribute}"):
            convert({"state_dict": network.state_dict()}, tmp_path, **options)


def test_weightless_gate_in_a_sequential_is_rejected(tmp_path):
    network = torchvision.models.mobilenet_v2()
    network.features[2].conv.append(nn.Sigmoid())
    with pytest.raises(zoo.ZooError, match=r"weightless layer, features\.2\.conv\.4"):
        convert(network.state_dict(), tmp_path)


def test_weightless_modules_of_a_wrapper_are_ignored(plain_resnet, tmp_path):
    half_precision_wrapper = nn.DataParallel(nn.Sequential(nn.Identity(), plain_resnet))
    for wrapper in (half_precision_wrapper, nn.ModuleDict({"model": plain_resnet, "accuracy": nn.Identity()})):
        assert_same_logits(convert(wrapper.state_dict(), tmp_path), plain_resnet)


@pytest.mark.parametrize(
    ("metadata", "file_name", "word"),
    [
        ({"arch": "getheta2_resnet18"}, "best.pth", "getheta"),
        ({"args": argparse.Namespace(model="fancy_resnet18")}, "best.pth", "fancy"),
        ({"args": argparse.Namespace(arch="resnet18", attention_type="simam")}, "best.pth", "simam"),
        ({"hyper_parameters": {"replace_stride_with_dilation": [False, True, True]}}, "best.ckpt", "dilation"),
        ({}, "ge_resnet18.pth", "ge"),
        ({}, "resnet18_lpf3.pth", "lpf3"),
    ],
)
def test_metadata_that_names_a_variant_is_rejected(metadata, file_name, word, plain_resnet, tmp_path):
    content = metadata | {"state_dict": dict(plain_resnet.state_dict())}
    with pytest.raises(zoo.ZooError, match=f"mentions '{word}'.*--architecture"):
        convert(content, tmp_path, file_name)
    assert zoo.convert(tmp_path / file_name, architecture="resnet18").attention == "none"


class GatherExciteGate(nn.Module):
    """GE with global extent, with DCANet's attribute names."""

    def __init__(self, *_):
        super().__init__()
        self.gap, self.sigmoid = nn.AdaptiveAvgPool2d(1), nn.Sigmoid()

    def forward(self, x):
        return x * self.sigmoid(self.gap(x))


@pytest.mark.parametrize("evidence", ["module names", "arch", "ge_resnet18", "getheta_resnet18"])
def test_gather_excite_is_converted_from_any_evidence(evidence, tmp_path):
    network = build_gated_resnet("ge", GatherExciteGate)
    content = {"state_dict": network.state_dict() if evidence == "module names" else dict(network.state_dict())}
    content |= {"arch": "getheta_resnet18"} if evidence == "arch" else {}
    model = convert(content, tmp_path, architecture=evidence if "resnet" in evidence else None)
    assert (model.spec.architecture, model.attention) == ("ge_resnet18", "trained")
    assert_same_logits(model, network)


@pytest.mark.parametrize("name", ["ge_resnet18", "dca_ge_resnet18", "simam_resnet18", "se_resnet18"])
def test_name_with_a_block_that_the_file_lacks_is_rejected(name, plain_resnet, tmp_path):
    with pytest.raises(zoo.ZooError, match=f"--architecture names {name}, but"):
        convert(plain_resnet.state_dict(), tmp_path, architecture=name)
    with pytest.raises(zoo.ZooError, match=f"the checkpoint names {name}, but"):
        convert({"arch": name, "state_dict": plain_resnet.state_dict()}, tmp_path)


@pytest.mark.parametrize("name", ["resnet", "ResNet-18", "old_resnet18"])
def test_plain_name_and_unrelated_settings_are_accepted(name, plain_resnet, tmp_path):
    args = argparse.Namespace(data="/data/ge/images", dilated=False, pretrained=True)
    content = {"arch": name, "args": args, "state_dict": plain_resnet.state_dict()}
    assert convert(content, tmp_path, "large_image_model.pth").spec.architecture == "resnet18"


@pytest.mark.parametrize("is_legacy", [False, True])
def test_zipped_checkpoint_is_converted(is_legacy, plain_resnet, tmp_path):
    torch.save(plain_resnet.state_dict(), tmp_path / "w.pth", _use_new_zipfile_serialization=not is_legacy)
    with zipfile.ZipFile(tmp_path / "w.pth.zip", "w") as archive:
        archive.write(tmp_path / "w.pth", "w.pth")
    assert_same_logits(zoo.convert(tmp_path / "w.pth.zip"), plain_resnet)


def test_pytorch_file_with_zip_suffix_is_converted(plain_resnet, tmp_path):
    assert_same_logits(convert(plain_resnet.state_dict(), tmp_path, "w.zip"), plain_resnet)


def test_preprocessing_is_read_from_torchvision_training_arguments(plain_resnet, tmp_path):
    args = argparse.Namespace(model="resnet18", val_crop_size=224, val_resize_size=232, interpolation="bicubic")
    transform = convert({"args": args, "model": plain_resnet.state_dict()}, tmp_path).transform
    assert (transform.size, transform.crop_pct, transform.interpolation) == (224, 224 / 232, "bicubic")
    content = {"hyper_parameters": {"image_size": 96}, "state_dict": plain_resnet.state_dict()}
    assert convert(content, tmp_path).transform.size == 96
    assert convert(content, tmp_path, size=128).transform.size == 128
