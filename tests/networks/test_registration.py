"""`zoo.register_block`: users' own blocks."""

import json
import re
import sys

import pytest
import timm
import torch
from support import (
    ROOT,
    SHAPE_LABELS,
    compute_relative_error,
    make_random_tensor,
    randomize_zero_weights,
    run_python,
)
from torch import nn

import zoo
from zoo.attention import BLOCKS, ECA, Attended, Attention

FLOAT32_EPS = torch.finfo(torch.float32).eps
IMAGES = make_random_tensor(2, 3, 40, 40)


def define_block(function):
    """Return a block class whose `forward` is `function(x, weight)`, with one zero-initialized weight per channel."""

    class Block(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(channels, 1, 1))

        def forward(self, x):
            return function(x, self.weight)

    return Block


class WithConstants(nn.Module):
    """Computes with tensors in its constructor, and holds tensors that are not in its state dict."""

    def __init__(self, channels, reduction=4):
        super().__init__()
        self.register_buffer("ramp", torch.linspace(0, 1, channels)[:, None, None], persistent=False)
        self.offset, self.group_count = torch.ones(()), int(torch.tensor(8 // reduction))
        assert reduction == 4

    def forward(self, x):
        return x.view(len(x) * self.group_count, -1).tanh().view(x.shape) * self.ramp + self.offset


class WithoutGates(Attention):
    def __init__(self, channels):
        super().__init__()

    def attend(self, x, state=()):
        return Attended(x, gate := x.mean(1, keepdim=True).sigmoid(), {"spatial": gate})


class WrongScale(ECA):
    neutral_scale = 0.25


@pytest.fixture(scope="module")
def parent():
    torch.manual_seed(0)
    return randomize_zero_weights(zoo.load("test_resnet", False, labels=SHAPE_LABELS, image_size=32))


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(define_block(lambda x, weight: x + weight * x.tanh()), id="identity"),
        pytest.param(define_block(lambda x, weight: x.add_(weight + 1)), id="in-place"),
        WithConstants,
        WithoutGates,
        WrongScale,
        timm.layers.SEModule,
    ],
)
def test_blended_graft_starts_neutral_learns_and_reloads(block, parent, shapes_directory, tmp_path):
    assert zoo.register_block("custom", block) is block
    assert zoo.load("custom_test_efficientnet", False).attention == "untrained"
    model = zoo.graft(parent, "custom").to(memory_format=torch.channels_last)
    assert model.attention == "neutral"
    assert compute_relative_error(model(IMAGES), parent(IMAGES).detach()) < 8 * FLOAT32_EPS
    parameters = [value for name, value in model.named_parameters() if ".attention." in name]
    model(IMAGES).square().sum().backward()
    torch.optim.Adam(parameters, 0.1).step()
    assert model.attention != "neutral"
    assert compute_relative_error(model(IMAGES), parent(IMAGES).detach()) > 1e-4
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(zoo.load(tmp_path)(IMAGES), model(IMAGES))


def test_attention_subclass_with_exact_gates_needs_no_blend(parent):
    zoo.register_block("custom", ECA)
    actual, expected = (zoo.graft(parent, name).state_dict() for name in ("custom", "eca"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_block_from_scratch_is_not_blended_and_reports_its_gain():
    model, captured = randomize_zero_weights(zoo.load("rowgate_test_resnet", False)), {}
    attention = model.net.layer1[0].attention
    attention.register_forward_hook(lambda _, inputs, output: captured.update(x=inputs[0], output=output))
    gain = zoo.gates(model, IMAGES)["layer1.0"]["gain"]
    assert torch.equal(captured["output"], attention.block(captured["x"]))
    assert gain.shape == (2, 1, 10, 1)
    torch.testing.assert_close(gain * captured["x"], captured["output"])


def test_registering_again_replaces_the_block(recwarn):
    for factor in (2, 3):
        zoo.register_block("custom")(define_block(lambda x, weight, factor=factor: factor * x))
        assert timm.create_model("custom_test_resnet").layer1[0].attention(torch.ones(1, 32, 1, 1)).mean() == factor
    assert not recwarn


@pytest.mark.parametrize(
    ("name", "block", "message"),
    [
        ("se", WithConstants, "built-in"),
        ("tf", WithConstants, "would define tf_.*already exists"),
        ("My.Block", WithConstants, "lowercase"),
        (WithConstants, None, "For example"),
        ("custom", WithConstants(8), "not an instance of WithConstants"),
        ("custom", nn.Conv2d, r"Conv2d\(64\) raised TypeError"),
        ("custom", nn.LazyLinear, "lazy layers"),
        ("custom", define_block(lambda x, _: x.mean((2, 3), keepdim=True)), r"returned shape \(2, 64, 1, 1\)"),
        ("custom", define_block(lambda x, _: (x, x)), "returned a tuple"),
        ("custom", define_block(lambda x, weight: x @ weight), "raised RuntimeError"),
    ],
)
def test_invalid_block_is_not_registered(name, block, message):
    blocks = dict(BLOCKS)
    with pytest.raises(zoo.ZooError, match=message):
        zoo.register_block(name, block)
    assert blocks == BLOCKS


def test_graft_that_changes_logits_is_rejected():
    class NeutralAtOneWidth(ECA):
        def attend(self, x, state=()):
            return super().attend(x if x.shape[1] == 64 else 2 * x)

    zoo.register_block("unequal", NeutralAtOneWidth)
    zoo.register_block("infinite", define_block(lambda x, weight: x / weight))
    for name in ("unequal_resnet18", "infinite_resnet18"):
        with pytest.raises(zoo.ZooError, match="logits differ from those of resnet18"):
            zoo.load(name)


def test_unregistered_block_names_its_module_and_is_imported_only_by_flag(tmp_path, monkeypatch, run_cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    (tmp_path / "lab_blocks.py").write_text("import timm, zoo\nzoo.register_block('lab', timm.layers.SEModule)\n")
    __import__("lab_blocks")
    zoo.load("lab_test_resnet", False).save_pretrained("model")
    command = ("export", "model", "--out", "model.pt2")
    del BLOCKS["lab"], sys.modules["lab_blocks"]
    with pytest.raises(zoo.ZooError, match="`import lab_blocks`"):
        zoo.load("model")
    assert "--import lab_blocks" in run_cli(*command)[2] and "lab_blocks" not in sys.modules
    sys.path.pop()
    for flag in (["--import", "missing"], ["--import", "missing.py"], ["--import"]):
        exit_code, _, stderr = run_cli(*command, *flag)
        assert exit_code == 1 and stderr.startswith("zoo: --import")
    for flag in (["--import", "lab_blocks"], [f"--import={tmp_path / 'lab_blocks.py'}"]):
        exit_code, _, stderr = run_cli(*command, "--overwrite", *flag)
        assert exit_code == 0, stderr
        del BLOCKS["lab"], sys.modules["lab_blocks"]


def test_explain_plots_gates_of_every_shape(shapes_directory, tmp_path):
    zoo.register_block("additive", define_block(lambda x, weight: x + weight))
    names = ("rowgate", "additive", "dca_gc", "sk", "coord", "simam")
    options = {"labels": SHAPE_LABELS, "image_size": 32, "attention_stages": [3, 4]}
    models = [randomize_zero_weights(zoo.load(f"{name}_test_resnet", False, **options)) for name in names]
    zoo.explain(shapes_directory / "circle", models, tmp_path, pictures=1)
    assert len(list(tmp_path.glob("gates-*.png"))) == len(names) and (tmp_path / "histograms.png").exists()


def test_onnx_export_matches_blended_graft(parent, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = randomize_zero_weights(zoo.graft(parent, "rowgate"))
    zoo.export(model, path := tmp_path / "model.onnx")
    (logits,) = onnxruntime.InferenceSession(path).run(["logits"], {"images": IMAGES.numpy()})
    assert compute_relative_error(model(IMAGES), logits) < 1000 * FLOAT32_EPS


def read_manual_examples():
    """Return the manual's block definition, and its script that grafts, compares and reloads the block."""
    return re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / "blocks.md").read_text(), re.DOTALL | re.MULTILINE)[:2]


@pytest.mark.slow
def test_manual_example_runs_outside_the_checkout(shapes_directory, tmp_path):
    definition, script = read_manual_examples()
    (tmp_path / "rowgate.py").write_text(definition)
    (tmp_path / "experiment.py").write_text(script.replace("seeds=3", "seeds=2, epochs=1, image_size=32"))
    (tmp_path / "photos").symlink_to(shapes_directory)
    assert run_python("experiment.py", cwd=tmp_path).stdout.split()[-1] == "trained"
    assert (tmp_path / "runs" / "rowgate" / "comparison.json").exists()


@pytest.mark.slow
def test_block_registered_in_main_trains_in_spawned_ranks(shapes_directory, tmp_path):
    definition = read_manual_examples()[0].replace('@zoo.register_block("rowgate")\n', "")
    (tmp_path / "my_script.py").write_text(f"""{definition}
if __name__ == "__main__":
    from support import run_finetune
    zoo.register_block("rowgate", RowGate)
    model = zoo.graft(zoo.load("test_resnet", False), "rowgate")
    run_finetune("{shapes_directory}", "run", model=model, devices=2, trainer__strategy="ddp_spawn")
""")
    run_python("my_script.py", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert json.loads((tmp_path / "run" / "config.json").read_text())["zoo"]["block_module"] == "my_script"
    assert zoo.load(tmp_path / "run").attention == "trained"
