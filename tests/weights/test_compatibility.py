"""Architecture detection and compatibility checks: a checkpoint is imported exactly, or rejected with the reason."""

import argparse
import json

import pytest
import timm
import torch
import torchvision
from support import compute_relative_error, has_same_weights, make_random_tensor, randomize_zero_weights
from torch import nn

import zoo
from zoo.attention import BLOCKS, ECA
from zoo.weights.spec import ModelSpec

get_model = pytest.importorskip("pytorchcv.model_provider").get_model


def make_zero_state_dict(build, *arguments, **options):
    """Return a state dict of expanded scalar zeros, which is fast to build and small on disk."""
    with torch.device("meta"):
        state_dict = build(*arguments, **options).state_dict()
    for key, value in state_dict.items():
        state_dict[key] = torch.zeros((), dtype=value.dtype).expand(value.shape)
    return state_dict


def save_with_config(directory, state_dict, name, arguments, **extra_fields):
    cfg = {"input_size": [3, 64, 64], "crop_pct": 1.0, "interpolation": "bicubic"}
    cfg |= {"mean": [0.5] * 3, "std": [0.5] * 3}
    config = {"architecture": name, "model_args": arguments, "pretrained_cfg": cfg} | extra_fields
    (directory / "config.json").write_text(json.dumps(config))
    return save_checkpoint(directory / "pytorch_model.bin", dict(state_dict))


def save_as_timm_trainer(directory, state_dict, name, arguments, **extra_fields):
    arguments = dict(arguments)
    pooling = arguments.pop("global_pool", None)
    args = argparse.Namespace(model=name, gp=pooling, model_kwargs=arguments, **extra_fields)
    return save_checkpoint(directory / "last.pth.tar", {"arch": name, "args": args, "state_dict": dict(state_dict)})


def save_checkpoint(path, content):
    torch.save(content, path)
    return path


def has_same_logits(model, reference, size=64):
    images = make_random_tensor(1, 3, size, size)
    with torch.no_grad():
        return compute_relative_error(model(images), reference.eval()(images)) < 800 * torch.finfo(torch.float32).eps


@pytest.mark.parametrize("save", [save_with_config, save_as_timm_trainer])
@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("resnet18", {"act_layer": "silu"}, "act1 is SiLU"),
        ("resnet18", {"global_pool": "max"}, "AdaptiveMaxPool2d"),
        ("resnet18", {"global_pool": "avgmax"}, "AdaptiveAvgMaxPool2d"),
        ("resnet18", {"norm_layer": "groupnorm"}, "missing: bn1.running_mean"),
        ("resnet18", {"avg_down": True}, r"unexpected: layer2\.0\.downsample"),
    ],
)
def test_incompatible_timm_arguments_are_rejected(name, arguments, message, save, tmp_path):
    state_dict = make_zero_state_dict(timm.create_model, name, **arguments)
    with pytest.raises(zoo.ZooError, match=message):
        zoo.convert(save(tmp_path, state_dict, name, arguments))


@pytest.mark.parametrize(
    ("name", "expected_architecture"),
    [
        ("resnetaa34d", "resnetaa34d"),
        ("resnetblur18", "resnetblur18"),
        ("ecaresnet26t", "eca_resnet26t"),
        ("tf_efficientnet_b0", "tf_efficientnet_b0"),
    ],
)
def test_unlisted_parent_named_by_timm_config_is_imported(name, expected_architecture, tmp_path):
    reference = randomize_zero_weights(timm.create_model(name))
    model = zoo.convert(save_with_config(tmp_path, reference.state_dict(), name, {}))
    assert model.spec.architecture == expected_architecture and has_same_logits(model, reference)


def test_torchvision_mobilenet_is_imported(tmp_path):
    reference = torchvision.models.mobilenet_v2(num_classes=4)
    reference(make_random_tensor(2, 3, 64, 64))
    assert has_same_logits(zoo.convert(save_checkpoint(tmp_path / "w.pth", reference.state_dict())), reference)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("resnet18", {"checkpoint_path": "other.pth", "pretrained": True}, "checkpoint_path, pre"),
        ("resnet18", {"act_layer": nn.SiLU}, "sets act_layer"),
        ("resnet18", {"block_args": {"act_layer": "gelu"}}, "sets block_args"),
        ("resnet18", {"output_stride": 7}, "timm cannot build"),
        ("resnet34", {}, "specifies resnet34"),
        ("local-dir:elsewhere", {}, "unknown to timm and the zoo"),
    ],
)
def test_unsupported_metadata_is_rejected(name, arguments, message, tmp_path):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.convert(save_as_timm_trainer(tmp_path, make_zero_state_dict(torchvision.models.resnet18), name, arguments))


@pytest.mark.parametrize("save", [save_with_config, save_as_timm_trainer])
def test_supported_timm_arguments_are_preserved(save, tmp_path):
    arguments = {"output_stride": 16, "global_pool": "fast", "act_layer": "relu", "drop_rate": 0.1}
    arguments |= {"block_args": {"attn_layer": "se"}, "num_classes": 4}
    reference = randomize_zero_weights(timm.create_model("resnet18", **arguments))
    model = zoo.convert(save(tmp_path, reference.state_dict(), "resnet18", arguments))
    assert model.spec.options["output_stride"] == 16 and has_same_logits(model, reference)


def test_preprocessing_sparse_labels_and_pooling_are_read_from_metadata(tmp_path):
    state_dict = make_zero_state_dict(timm.create_model, "resnet18", num_classes=3)
    path = save_as_timm_trainer(tmp_path, state_dict, "resnet18.a1_in1k", {}, img_size=96, mean=[0.5])
    preprocessing = zoo.convert(path).transform
    assert (preprocessing.size, preprocessing.mean, preprocessing.interpolation) == (96, (0.5,) * 3, "bicubic")
    names = {"num_classes": 3, "label_names": {"2": "dog", "0": "cat"}}
    assert zoo.convert(save_with_config(tmp_path, state_dict, "resnet18", {}, **names)).labels == ["cat", "1", "dog"]
    with pytest.raises(zoo.ZooError, match="AdaptiveMaxPool2d"):  # Older timm releases store it at the top level.
        zoo.convert(save_with_config(tmp_path, state_dict, "resnet18", {}, global_pool="max"))


def test_conflicting_hint_is_rejected_unless_architecture_is_passed(tmp_path):
    state_dict = dict(make_zero_state_dict(timm.create_model, "resnetaa50"))
    (directory := tmp_path / "download").mkdir()
    for path in (
        save_checkpoint(tmp_path / "resnetaa50_a1h-4cf422b3.pth", state_dict),
        save_checkpoint(tmp_path / "best.pth", {"arch": "resnetaa50", "state_dict": state_dict}),
        save_with_config(directory, state_dict, "resnetaa50", {}).rename(directory / "renamed.bin"),
    ):
        with pytest.raises(zoo.ZooError, match=r"specifies resnetaa50.*--architecture"):
            zoo.convert(path)
    assert zoo.convert(path, architecture="resnet50").spec.architecture == "resnet50"
    model = zoo.convert(save_checkpoint(tmp_path / "bare.pth", state_dict), architecture="resnetaa50")
    assert model.spec.architecture == "resnetaa50"


def test_unrelated_file_name_is_ignored_and_unknown_name_is_overridden(tmp_path):
    state_dict = make_zero_state_dict(torchvision.models.resnet18)
    assert zoo.convert(save_checkpoint(tmp_path / "resnet50d_student.pth", state_dict)).attention == "none"
    path = save_with_config(tmp_path, state_dict, "my_net", {})
    assert zoo.convert(path, architecture="resnet18").transform.size == 64
    with pytest.raises(zoo.ZooError, match="SiLU"):
        path = save_with_config(tmp_path, state_dict, "my_net", {"act_layer": "silu"})
        zoo.convert(path, architecture="resnet18")


def test_blur_pooling_is_detected_from_state_dict_metadata(tmp_path):
    with pytest.raises(zoo.ZooError, match="anti-aliased"):
        zoo.convert(save_checkpoint(tmp_path / "w.pth", make_zero_state_dict(timm.create_model, "resnetblur18")))


@pytest.mark.parametrize(
    ("name", "file"), [("resnet50", "w.pth"), ("resnet50b", "w.pth"), ("seresnet50", "seresnet50-0640-8820f2af.pth")]
)
def test_pytorchcv_bottleneck_with_ambiguous_stride_is_rejected(name, file, tmp_path):
    with pytest.raises(zoo.ZooError, match=r"stride on conv1.*--architecture"):
        zoo.convert(save_checkpoint(tmp_path / file, make_zero_state_dict(get_model, name)))


@pytest.mark.parametrize(
    ("name", "file", "options"),
    [
        ("seresnet18", "w.pth", ()),
        ("resnet50b", "resnet50b-0611-0e2db8c1.pth", ()),
        ("seresnet50b", "w.pth", ("--architecture", "seresnet50b")),
        ("seresnet50", "w.pth", ("--architecture", "seresnet50")),
        ("seresnet20_cifar10", "w.pth", ()),
    ],
)
def test_pytorchcv_network_with_matching_stride_is_imported(name, file, options, tmp_path, run_cli):
    reference = get_model(name)
    for module in reference.modules():  # The initial BatchNorm statistics would saturate every gate.
        module.momentum = 1.0
    with torch.no_grad():
        reference.features[:-1](make_random_tensor(2, 3, 64, 64))
    path = save_checkpoint(tmp_path / file, reference.state_dict())
    assert run_cli("convert", path, "--out", tmp_path / "model", *options)[0] == 0
    reference.features.final_pool = nn.AdaptiveAvgPool2d(1)  # Equivalent to its fixed pool at 224 px.
    assert has_same_logits(zoo.load(tmp_path / "model"), reference)


@pytest.mark.parametrize(
    ("block", "arguments"),
    [
        *((block, {}) for block in BLOCKS),
        ("se", {"reduction": 32, "min_hidden": 6}),
        ("dca_cbam", {"reduction": 32, "kernel_size": 3}),
        ("dca_triplet", {"kernel_size": 5, "spatial": False}),
    ],
)
def test_block_and_arguments_are_detected_from_state_dict(block, arguments, tmp_path):
    spec = ModelSpec(f"{block}_resnet18", ("a",), options={"attention_args": arguments})
    path = save_checkpoint(tmp_path / "w.pth", make_zero_state_dict(spec.build_meta_network))
    if has_ambiguous_keys := block in ("ge", "simam"):
        with pytest.raises(zoo.ZooError, match="all of ge_resnet18, simam_resnet18"):
            zoo.convert(path)
    detected = zoo.convert(path, architecture=spec.architecture if has_ambiguous_keys else None).spec
    assert detected.architecture == spec.architecture
    assert detected.options.get("attention_args", {}) == arguments


def test_newly_registered_block_is_detected(tmp_path, monkeypatch):
    class ECAWithNorm(ECA):
        def __init__(self, channels):
            super().__init__(channels)
            self.norm = nn.LayerNorm(channels)

    monkeypatch.setitem(BLOCKS, "normed", ECAWithNorm)
    model = zoo.load("resnet18", pretrained=False)
    model = zoo.convert(save_checkpoint(tmp_path / "w.pth", model.state_dict()), attention="normed")
    path = save_checkpoint(tmp_path / "w.pth", model.state_dict())
    assert has_same_weights(zoo.convert(path), model)
    monkeypatch.setitem(BLOCKS, "twin", ECAWithNorm)
    with pytest.raises(zoo.ZooError, match="all of normed_resnet18, twin_resnet18"):
        zoo.convert(path)
    assert zoo.convert(path, architecture="twin_resnet18").spec.architecture == "twin_resnet18"


def test_weights_file_of_saved_model_restores_full_spec(tmp_path):
    zoo.load("eca_resnet18", False, labels=["a", "b"], output_stride=8).save_pretrained(tmp_path)
    assert zoo.convert(tmp_path / "model.safetensors").spec == zoo.load(tmp_path).spec
