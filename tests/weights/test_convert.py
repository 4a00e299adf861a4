"""Conversion of checkpoints from timm, torchvision, pytorchcv and the papers' reference implementations."""

import argparse
import re

import pytest
import timm
import torch
import torchvision
from support import ROOT, compute_relative_error, make_random_tensor, randomize_zero_weights, vectors

import zoo

get_model = pytest.importorskip("pytorchcv.model_provider").get_model

FLOAT32_EPS = torch.finfo(torch.float32).eps


def read_reference_case(name):
    return vectors.read_case(ROOT / "tests" / "reference" / f"{name}.json")


@pytest.fixture
def save_checkpoint(tmp_path):
    def save(content):
        torch.save(content, tmp_path / "checkpoint.pth")
        return tmp_path / "checkpoint.pth"

    return save


def has_same_logits(model, reference, size=64):
    images = make_random_tensor(1, 3, size, size)
    return compute_relative_error(model(images), reference.eval()(images).detach()) < 800 * FLOAT32_EPS


def test_converts_dcanet_half_precision_checkpoint(save_checkpoint):
    dca = read_reference_case("dcanet-dca_se_resnet18")
    weights = {
        f"module.1.{key}": value.half() if value.ndim > 1 else value
        for key, value in vectors.make_state_dict(dca).items()
    }
    model = zoo.convert(save_checkpoint({"state_dict": weights, "optimizer": {"state": {}, "param_groups": []}}))
    assert (
        compute_relative_error(model(vectors.make_images(dca))[:, :32], dca["eval"])
        < 5 * torch.finfo(torch.float16).eps
    )


def test_converts_newer_triplet_keys_and_infers_kernel_size(save_checkpoint):
    triplet = read_reference_case("triplet-triplet_resnet18")
    names = {"ChannelGateH": "cw", "ChannelGateW": "hc", "SpatialGate": "hw"}
    weights = {
        re.sub(r"(\w+)\.spatial", lambda match: f"{names[match[1]]}.conv", key): value
        for key, value in vectors.make_state_dict(triplet).items()
    }
    images = vectors.make_images(triplet)
    assert (
        compute_relative_error(zoo.convert(save_checkpoint(weights))(images)[:, :32], triplet["eval"])
        < 80 * FLOAT32_EPS
    )

    small = {k: v[..., 2:5, 2:5] if k.endswith("conv.conv.weight") else v for k, v in weights.items()}
    padded = {
        k: torch.nn.functional.pad(v, (2,) * 4) if k.endswith("conv.conv.weight") else v for k, v in small.items()
    }
    model = zoo.convert(save_checkpoint(small))
    assert model.spec.options == {"attention_args": {"kernel_size": 3}}
    assert has_same_logits(model, zoo.convert(save_checkpoint(padded)))


@pytest.mark.parametrize("depth", [18, 34, 50])
def test_converts_timm_se_resnet(depth, save_checkpoint, tmp_path):
    reference = randomize_zero_weights(timm.create_model(f"seresnet{depth}", num_classes=10))
    model = zoo.convert(save_checkpoint({"state_dict": reference.state_dict(), "args": argparse.Namespace(lr=1)}))
    model.save_pretrained(tmp_path / "model")
    assert model.spec.architecture == f"se_resnet{depth}"
    assert model.transform.interpolation == reference.pretrained_cfg["interpolation"]
    assert has_same_logits(zoo.load(tmp_path / "model"), reference)


@pytest.mark.parametrize("depth", [18, 50])
def test_converts_pytorchcv_cbam_resnet(depth, save_checkpoint):
    reference = randomize_zero_weights(get_model(f"cbam_resnet{depth}"))
    for module in reference.modules():  # The initial BatchNorm statistics would saturate every gate.
        module.momentum = 1.0
    with torch.no_grad():
        reference.features[:-1](make_random_tensor(2, 3, 96, 96))
    assert has_same_logits(zoo.convert(save_checkpoint(reference.state_dict())), reference, size=224)


def test_convert_command_grafts_attention_onto_torchvision_resnet(save_checkpoint, tmp_path, run_cli):
    reference = torchvision.models.resnet34(num_classes=2)
    legacy_weights = {k: v for k, v in reference.state_dict().items() if "num_batches" not in k}
    (tmp_path / "names.txt").write_text("\ufeffcat\r\n\r\ndog \r\n")
    command = ("convert", save_checkpoint(legacy_weights), "--out", tmp_path / "model", "--attention", "dca_cbam")
    assert run_cli(*command, "--labels", tmp_path / "names.txt")[0] == 0
    model = zoo.load(tmp_path / "model")
    assert (model.spec.architecture, model.attention) == ("dca_cbam_resnet34", "neutral")
    assert model.labels == ["cat", "dog"] and has_same_logits(model, reference)
    assert "--overwrite" in run_cli(*command)[2]


def test_timm_config_provides_labels_and_preprocessing(tmp_path):
    reference = randomize_zero_weights(timm.create_model("resnet18.a3_in1k", num_classes=2))
    timm.models._hub.save_for_hf(reference, tmp_path, {"label_names": ["a", "b"]}, safe_serialization=True)
    model = zoo.convert(tmp_path / "model.safetensors", attention="se")
    assert (model.labels, model.transform.size, model.transform.crop_pct) == (["a", "b"], 160, 0.95)
    assert has_same_logits(model, reference)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet18", {"block_args": {"attn_layer": "cbam"}}, r"unexpected: layer1\.0\.se\.channel"),
        ("wide_resnet50_2", {}, r"mismatched shape: layer1\.0\.conv2\.weight"),
        ("resnet26", {}, r"does not match resnet18.*unexpected: layer1\.0\.bn3"),
        ("ecaresnetlight", {}, r"stages of \(1, 1, 11, 3\) blocks"),
        ("resnet50_gn", {}, "missing: bn1.running_mean"),
        ("resnet18d", {}, r"\(2, 2, 2, 2\) blocks.*resnet50d"),
    ],
)
def test_unsupported_network_is_rejected_with_mismatched_keys(name, options, message, save_checkpoint):
    with torch.device("meta"):
        reference = timm.create_model(name, **options).state_dict()
    with pytest.raises(zoo.ZooError, match=message):
        zoo.convert(save_checkpoint({key: torch.zeros(()).expand(v.shape) for key, v in reference.items()}))


@pytest.mark.parametrize("content", [b"", b"<html>Google Drive</html>", b"PK\x03\x04 truncated"])
def test_corrupt_file_is_reported(content, tmp_path):
    (tmp_path / "model.pth").write_bytes(content)
    with pytest.raises(zoo.ZooError, match="corrupt, or is not a PyTorch"):
        zoo.convert(tmp_path / "model.pth")
