"""`attention_stages`: which stages get attention."""

import json

import pytest
import timm
import torch
from support import compute_relative_error, make_random_tensor, randomize_zero_weights, read_metrics

import zoo
import zoo.models

FLOAT32_EPS = torch.finfo(torch.float32).eps
IMAGES = make_random_tensor(2, 3, 40, 40)


def list_attention_stages(net):
    return sorted({name.rsplit(".", 2)[0] for name, _ in net.named_modules() if name.endswith(".attention")})


@pytest.mark.parametrize(
    ("name", "stages", "expected"),
    [
        ("dca_se_test_resnet", (4, 3), ["layer3", "layer4"]),
        ("dca_cbam_resnet20", [1, 3], ["layer1", "layer3"]),
        ("dca_sk_test_efficientnet", range(2, 5), ["blocks.1", "blocks.2", "blocks.3"]),
        ("rowgate_test_resnet", [2], ["layer2"]),
    ],
)
def test_selected_stages_are_trainable_and_saved(name, stages, expected, tmp_path):
    model = randomize_zero_weights(zoo.load(name, False, attention_stages=stages))
    assert list_attention_stages(model.net) == expected
    assert sorted({block.rpartition(".")[0] for block in zoo.gates(model, IMAGES)}) == expected
    model.net.set_grad_checkpointing()
    (logits := model(IMAGES)).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_args"]["attention_stages"] == sorted(stages)
    for loaded in (zoo.load(tmp_path), timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()):
        torch.testing.assert_close(loaded(IMAGES), logits)


def test_grafts_onto_selected_stages_preserve_logits():
    parent = zoo.load("resnet18")
    grafts = [
        zoo.load("dca_cbam_resnet18", attention_stages=[2, 4]).net,
        zoo.graft("resnet18", "dca_sk", attention_stages=[2, 4]).net,
        zoo.graft(parent, "rowgate", attention_stages=[2, 4], kernel_size=5).net,
        timm.create_model("dca_ge_resnet18", pretrained=True, attention_stages=[2, 4]).eval(),
    ]
    for net in grafts:
        assert list_attention_stages(net) == ["layer2", "layer4"]
        assert compute_relative_error(net(IMAGES), parent(IMAGES).detach()) < 8 * FLOAT32_EPS


def test_finetune_command_selects_stages(shapes_directory, tmp_path, run_cli):
    options = ("--model", "se_resnet18", "--epochs", 1, "--image-size", 32, "--mode", "attention", "--device", "cpu")
    exit_code, _, stderr = run_cli("finetune", shapes_directory, *options, "--attention-stages", 4, "--out", tmp_path)
    assert exit_code == 0 and read_metrics(tmp_path), stderr
    assert list_attention_stages((model := zoo.load(tmp_path)).net) == ["layer4"] and model.attention == "trained"


@pytest.mark.parametrize(
    ("name", "stages", "message"),
    [
        ("se_resnet18", [0, 1], "are 1 to 4"),
        ("se_resnet20", [4], "are 1 to 3"),
        *(("se_resnet18", stages, "non-empty list") for stages in ([], 3, "34", [1.5], [True])),
        ("resnet18", [1], "has no attention block"),
        ("coord_mobilenetv2_100", [1, 2], r"Stages \[1\] of coord_mobilenetv2_100 take no coord"),
    ],
)
def test_invalid_stages_are_reported(name, stages, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load(name, False, attention_stages=stages)
