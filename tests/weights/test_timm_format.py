"""Saved models in timm, in a process that cannot import the zoo."""

import json
import re
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from PIL import Image
from support import has_same_weights, make_random_tensor, randomize_zero_weights, run_python

import zoo
from zoo.tasks.target_scaler import TargetScaler
from zoo.weights.serialization import compute_sha256, save_model
from zoo.weights.state_dict import gather_weights

SUPPORTED = {
    "plain": ("test_resnet", {"small_stem": False, "stride_on_conv1": False, "resize": "pad"}),
    "se": ("se_test_resnet", {"resize": "squash", "image_size": (32, 48), "drop_path_rate": 0.1}),
    "eca": ("eca_test_resnet", {"output_stride": 16, "task": "multi"}),
    "small kernel": ("eca_resnet18", {"attention_args": {"kernel_size": 3}}),
    "gray": ("se_test_resnet", {"in_chans": 1}),
    "regression": ("se_test_resnet", {"task": "regression"}),
    "removed attention": ("resnext26d_32x4d", {}),
    "mobile": ("test_efficientnet", {"zero_init_last": False}),
    "transformer": ("test_vit", {"image_size": 48}),
}
UNSUPPORTED = {
    "connected": ("dca_se_test_resnet", {}),
    "stages": ("se_test_resnet", {"attention_stages": [3, 4]}),
    "wide": ("se_test_resnet", {"attention_args": {"reduction": 2}}),
    "large kernel": ("eca_test_resnet", {"attention_args": {"kernel_size": 9}}),
    "activation": ("se_test_resnet", {"attention_args": {"act_layer": "silu"}}),
    "small stem": ("test_resnet", {"small_stem": True}),
    "stride": ("resnet26", {"stride_on_conv1": True}),
    "mobile se": ("se_mobilenetv2_050", {}),
    "cifar": ("se_resnet20", {}),
    "subclass": ("test_resnet", {}),
}
TIMM_SCRIPT = """
import json, os, sys, torch
from PIL import Image
sys.modules["zoo"] = None
results = {}
for name, (directory, code) in json.loads(sys.argv[1]).items():
    os.chdir(directory)
    try:
        exec(code, scope := {})
    except (RuntimeError, TypeError) as error:
        results[name] = str(error)
        continue
    image = Image.open(sys.argv[2]).convert("L" if name == "gray" else "RGB")
    with torch.no_grad():
        results[name] = scope["labels"], scope["net"](scope["transform"](image)[None])
torch.save(results, sys.argv[3])
"""


class Negated(zoo.Classifier):
    def forward(self, images):
        return -super().forward(images)


def build_model(name):
    architecture, options = (SUPPORTED | UNSUPPORTED)[name]
    model_class = Negated if name == "subclass" else zoo.Classifier
    model = model_class.from_pretrained(architecture, False, labels=["cat", "猫"], **{"image_size": 32} | options)
    if name == "regression":
        model.spec = replace(model.spec, units=TargetScaler((20.0, 0.5), (5000.0, -3.0)))
    return randomize_zero_weights(model)


def find_timm_example(card):
    return (match := re.search("```py\n(.*?)```", card, re.DOTALL)) and match[1]


def test_timm_alone_computes_the_same_outputs_or_rejects_the_model(hub_server, tmp_path):
    pixels = (make_random_tensor(12, 20, 3) * 60 + 128).clamp(0, 255).byte().numpy()
    Image.fromarray(pixels).resize((90, 50)).save(photo := tmp_path / "photo.png")
    jobs, expected = {}, {}
    for name in SUPPORTED | UNSUPPORTED:
        (model := build_model(name)).save_pretrained(directory := tmp_path / name)
        with torch.no_grad():
            expected[name] = model(model.transform(str(photo))[None])
        card = (directory / "README.md").read_text()
        assert bool(find_timm_example(card)) == (name in SUPPORTED) != ("standalone" in card), name
        jobs[name] = (str(directory), find_timm_example(card) or jobs["plain"][1])
        if name == "se":
            card = model.push_to_hub("me/mine").files["README.md"].decode()
            jobs["hub"], expected["hub"] = (str(tmp_path), find_timm_example(card)), expected[name]
    run_python("-c", TIMM_SCRIPT, json.dumps(jobs), photo, tmp_path / "results.pt")
    results = torch.load(tmp_path / "results.pt")
    for name in (*SUPPORTED, "hub"):
        assert results[name][0] == ["cat", "猫"], (name, results[name])
        torch.testing.assert_close(results[name][1], expected[name], rtol=1e-4, atol=1e-4, msg=name)
    for name in UNSUPPORTED:
        assert re.match("Unknown model|.*unexpected keyword", str(results[name])), name


@pytest.mark.parametrize("name", ["se", "small kernel", "removed attention", "subclass"])
def test_zoo_restores_its_own_network(name, tmp_path):
    (model := build_model(name)).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert has_same_weights(loaded, model)
    assert (loaded.spec.architecture, loaded.spec.options) == (model.spec.architecture, model.spec.options)


def test_saving_a_model_with_the_zoos_keys_again_converts_it_and_keeps_its_results(tmp_path):
    model, metrics = build_model("se"), {"val": {"top1": 80.0, "samples": 40}}
    save_model(tmp_path, model.spec, gather_weights(model), metrics)
    (tmp_path / "model.safetensors").write_bytes(
        content := safetensors.torch.save(gather_weights(model), {"format": "pt"})
    )
    spec = replace(model.spec, metrics=metrics, weights_sha256=compute_sha256(content))
    (tmp_path / "config.json").write_text(json.dumps(spec.to_config()))
    (tmp_path / "metrics.json").write_text('{\n  "train_samples": 3\n}')
    zoo.load(tmp_path).save_pretrained(tmp_path)
    assert "layer1.0.se.fc1.weight" in safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert zoo.load(tmp_path).spec.metrics == metrics and (tmp_path / "metrics.json").exists()


def test_export_command_of_a_published_card_runs(hub_server, run_cli, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    card = build_model("connected").push_to_hub("me/mine").files["README.md"].decode()
    exit_code, _, stderr = run_cli(*re.search(r"^zoo (export .* --standalone)$", card, re.MULTILINE)[1].split())
    assert exit_code == 0 and (tmp_path / "model.onnx").exists(), stderr
