"""Files stored by a released version must open in every later one. Never regenerate these archives.

`format-N` holds a head-only run on six images, and `format-3-ema` a full-mode run with EMA and gradient projection.
`format-4-se` holds an SE model with timm's keys and an out-of-distribution detector.
Their large tensors repeat a short pattern, so that they compress well.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image
from support import ROOT, compute_relative_error, read_metrics, vectors

import zoo

INPUT_SIZES = {1: 32, 2: (32, 64), 3: (32, 64), 4: (32, 64)}
# The expected outputs were computed on another processor, whose float32 sums have another order.
TOLERANCE = 1000 * torch.finfo(torch.float32).eps
RESUME_COMMAND = ("train", "-c", "run/config.yaml", "--model=./run", "--resume", "--trainer.max_epochs=2")
only_format_1 = pytest.mark.parametrize("expected", [1], indirect=True)
# Lightning only warns when it discards the state of a callback whose `state_key` has changed.
pytestmark = pytest.mark.filterwarnings("error:Be aware that when using `ckpt_path`")


def extract_archive(version, directory, monkeypatch):
    with tarfile.open(ROOT / "tests" / "formats" / f"format-{version}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    monkeypatch.chdir(directory)


@pytest.fixture(params=INPUT_SIZES)
def expected(request, tmp_path, monkeypatch):
    """Extract an archive into the working directory, and return the outputs that its version computed."""
    extract_archive(request.param, tmp_path, monkeypatch)
    return json.loads((tmp_path / "expected.json").read_text()) | {"size": INPUT_SIZES[request.param]}


def test_saved_model_and_checkpoint_give_the_stored_logits(expected):
    saved = zoo.load("run")
    scale = saved.spec.calibration.scale if saved.spec.calibration else 1
    for model, factor in ((saved, 1), (zoo.convert("run/last.ckpt"), scale)):
        assert model.labels == ["circle", "square", "triangle"]
        assert (model.transform.size, model.transform.resize) == (expected["size"], "pad")
        with torch.no_grad():
            logits = factor * model(vectors.make_images(expected))
        assert compute_relative_error(logits, expected["logits"]) < TOLERANCE
    assert zoo.load("run").spec.metrics["val"]["samples"] == 3
    assert zoo.evaluate("data", "run")["samples"] == 3


@pytest.mark.parametrize("expected", [3], indirect=True)
def test_multilabel_and_regression_models_give_the_stored_predictions(expected):
    for name, (pairs, decision) in expected["answers"].items():
        (prediction,) = zoo.load(name).predict("data/circle/000.png")
        assert dict(prediction) == pytest.approx(pairs, rel=TOLERANCE) and prediction.decision == decision


@pytest.mark.parametrize("expected", [4], indirect=True)
def test_stored_signatures_match_resized_copies(expected, tmp_path):
    for path in tmp_path.glob("data/*/*.png"):
        Image.open(path).resize((128, 128)).save(path)
    metrics = zoo.evaluate("data", "run")
    assert (metrics["samples"], metrics["set_aside"]) == (3, 3)


def test_stored_detector_and_timm_keys_give_the_stored_prediction(tmp_path, monkeypatch):
    extract_archive("4-se", tmp_path, monkeypatch)
    expected, (prediction,) = json.loads(Path("expected.json").read_text()), zoo.load("./model").predict("image.png")
    assert dict(prediction) == pytest.approx(expected["probabilities"], rel=TOLERANCE)
    assert prediction.ood_score == pytest.approx(expected["ood_score"], rel=10 * TOLERANCE)


def test_config_resumes_the_run_with_its_history(expected, run_cli, tmp_path):
    (first_epoch,) = read_metrics(tmp_path / "run")["history"]
    exit_code, _, stderr = run_cli(*RESUME_COMMAND)
    assert exit_code == 0, stderr
    assert "Epoch 2/2" in stderr and "Epoch 1/2" not in stderr
    history = read_metrics(tmp_path / "run")["history"]
    assert [row["epoch"] for row in history] == [1, 2] and history[0]["train_loss"] == first_epoch["train_loss"]


def test_resume_restores_the_ema_and_the_gradient_projection(run_cli, tmp_path, monkeypatch):
    extract_archive("3-ema", tmp_path, monkeypatch)
    before = torch.load("run/last.ckpt")
    exit_code, _, stderr = run_cli(*RESUME_COMMAND)
    assert exit_code == 0, stderr
    after = torch.load("run/last.ckpt")
    assert after["callbacks"].keys() == before["callbacks"].keys() == {"Steadying", "Tracker", "MovingAverage"}
    # Recomputed from the resumed weights, the mean inputs would differ.
    torch.testing.assert_close(after["callbacks"]["Steadying"], before["callbacks"]["Steadying"], rtol=0, atol=0)
    assert after["averaging_state"]["n_averaged"] == after["global_step"] == 2 * before["global_step"]
    assert [row["epoch"] for row in after["callbacks"]["Tracker"]["history"]] == [1, 2]


@only_format_1
def test_finetune_resumes_with_the_stored_recipe(expected, run_cli):
    command = ("finetune", "data", "--model=./run", "--out=run", "--resume", "--epochs=2")
    assert "Cannot resume" in run_cli(*command, "--lr=0.1")[2]
    exit_code, _, stderr = run_cli(*command)
    assert exit_code == 0 and "Epoch 2/2" in stderr and "Epoch 1/2" not in stderr, stderr


@pytest.mark.parametrize(("name", "freezes_norms"), [("se_resnet18", True), ("se_resnet34", False)])
@only_format_1
def test_config_repeats_the_stored_recipe(name, freezes_norms, expected, tmp_path):
    config = (tmp_path / "run" / "config.yaml").read_text()
    config = config.replace("mode: head", "mode: full").replace("norm: backbone", "norm: auto")
    (tmp_path / "old.yaml").write_text(config)
    model = zoo.train("old.yaml", {"model": name, "out": "repeat", "image_size": 32})
    parent = zoo.load(name)
    assert torch.equal(model.net.bn1.running_var, parent.net.bn1.running_var) == freezes_norms
    before, after = (yaml.safe_load(Path(path).read_text()) for path in ("old.yaml", "repeat/config.yaml"))
    assert before["recipe"].items() <= after["recipe"].items() and model.transform.resize == "crop"
    assert before["data"]["augmentation"].items() <= after["data"]["augmentation"].items()
    assert not (after["warm_start"] or after["data"]["augmentation"]["upside_down"])
