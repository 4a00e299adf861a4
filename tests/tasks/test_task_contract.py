"""The contract of every task, from training through export and prediction."""

import csv
import json
import re

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support import make_tiny_model, make_trainer, read_metrics, run_finetune, run_tiny_finetune, write_label_table

import zoo
import zoo.models
from zoo.tasks import TASKS

EPS = torch.finfo(torch.float32).eps
BF16_TOLERANCE = 2.5 * torch.finfo(torch.bfloat16).eps
RESAMPLING_TOLERANCE = 0.05  # A standalone ONNX model resizes with a different filter implementation.
METRIC_NAMES = {
    "single": {"top1", "balanced_top1", "macro_f1", "auroc", "average_precision", "ece"},
    "multi": {"map", "macro_f1", "auroc"},
    "regression": {"mae", "rmse", "r2"},
}


def predict_values(model, images):
    rows = model.predict(images, top_k=len(model.labels))
    return torch.tensor([[dict(row)[label] for label in model.labels] for row in rows])


def assert_predictions_close(model, actual, expected, tolerance=8192 * EPS):
    """For regression, `tolerance` is in standard deviations, and is added to the float32 resolution of the values."""
    scale = expected.std(0) if model.task == "regression" else 1
    assert ((torch.as_tensor(actual) - expected).abs() < tolerance * scale + 2 * EPS * expected.abs()).all()


@pytest.mark.parametrize("task", TASKS)
def test_task_trains_saves_exports_and_predicts(task, shapes_directory, tmp_path, run_cli, hub_server):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    table, out = write_label_table(shapes_directory, tmp_path, task), tmp_path / "run"
    columns = {"label_column": "weight,height"} if task == "regression" else {}
    initial_model = make_tiny_model("dca_se")
    for epochs in (1, 2):
        model = run_finetune(table, out, model=initial_model.copy(), epochs=epochs, resume=True, mixup=0.2, **columns)
    metrics, evaluated = read_metrics(out), zoo.evaluate(table, out)
    assert model.task == task and len(metrics["history"]) == 2
    for key in METRIC_NAMES[task]:  # Metrics are rounded to 3 decimals, and calibration shifts to 4.
        assert evaluated[key] == pytest.approx(metrics[key], rel=1e-3, abs=2e-3), key
    report = re.sub(r"base64,[\w+/=]+", "", (out / "report.html").read_text())
    assert "Worst mistakes" in report and str(shapes_directory.parent) not in report

    paths = zoo.find_images(shapes_directory)[::4]
    expected, batch = predict_values(model, paths), torch.stack(list(map(model.transform, paths)))
    activate = model.spec.task.apply_activation
    model.push_to_hub("me/mine")
    reloaded = zoo.load("me/mine")
    assert torch.equal(predict_values(reloaded, paths), expected) and reloaded.thresholds == model.thresholds
    reloaded.save_pretrained(tmp_path / "copy")
    assert zoo.load(tmp_path / "copy").spec.metrics == model.spec.metrics != {}
    assert model.spec.task.noun.capitalize() in (tmp_path / "copy" / "README.md").read_text()
    with torch.no_grad():
        timm_model = timm.create_model(f"local-dir:{out}", pretrained=True).eval()
        for network in (model, timm_model, zoo.optimize(model, backend="eager")):
            assert_predictions_close(model, activate(network(batch)), expected, BF16_TOLERANCE)

    zoo.export(model, tmp_path / "model.pt2")
    assert_predictions_close(model, activate(torch.export.load(tmp_path / "model.pt2").module()(batch)), expected)
    assert run_cli("export", out, "--out", tmp_path / "model.onnx", "--standalone")[0] == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    onnx_outputs = [session.run(None, {"image": np.asarray(Image.open(path))})[0] for path in paths]
    assert_predictions_close(model, np.stack(onnx_outputs), expected, RESAMPLING_TOLERANCE)

    output = json.loads(run_cli("predict", paths[0], "--model", out, "--json")[1])
    assert dict(tuple(pair.values()) for pair in output["predictions"]) == pytest.approx(
        dict(model.predict(paths[0])[0]), rel=8 * EPS
    )
    assert run_cli("predict", shapes_directory, "--model", out, "--csv", tmp_path / "out.csv")[0] == 0
    assert len(list(csv.reader((tmp_path / "out.csv").open()))) == 31
    assert "a model's output" in run_cli("inspect", tmp_path / "out.csv")[2]
    label = model.labels[-1]
    assert zoo.grad_cam(model, batch, label)["layer4"].shape == (len(paths), 32, 32)
    assert label in zoo.explain(paths[0], reloaded, tmp_path / "explanation", label, 1).read_text()


def test_regression_targets_far_from_zero_are_scaled_in_a_plain_trainer(shapes_directory, tmp_path):
    table = write_label_table(shapes_directory, tmp_path, "regression")
    data = zoo.ImageData(table, label_column="weight", batch_size=8)
    model = zoo.load("resnet18", labels=data.labels, image_size=32)
    trainer = make_trainer(tmp_path, precision="bf16-mixed", max_epochs=2)
    trainer.fit(model, data)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    values = predict_values(model, shapes_directory)
    assert model.task == "regression" and (values - 5019).abs().max() < 30
    assert len(values.unique()) > 25
    assert torch.equal(predict_values(zoo.convert(tmp_path / "last.ckpt"), shapes_directory), values)
    restored = zoo.load("resnet18", labels=data.labels, task="regression", image_size=32)
    restored.load_state_dict(model.state_dict())
    assert torch.equal(predict_values(restored, shapes_directory), values)
    assert len(predict_values(model.bfloat16(), shapes_directory).unique()) > 20


def test_second_finetune_keeps_the_target_scaler_only_if_compatible(shapes_directory, tmp_path):
    pairs = [(path, 100.5 + n) for n, path in enumerate(zoo.find_images(shapes_directory))]
    first_model = run_tiny_finetune(pairs[::2], tmp_path / "a", mode="head", task="regression")
    for name, offset in {"near": 1, "far": 1e5}.items():
        shifted = [(path, value + offset) for path, value in pairs[1::2]]
        model = run_tiny_finetune(shifted, tmp_path / name, model=first_model.copy(), mode="head", task="regression")
        assert (model.spec.units == first_model.spec.units) == (name == "near")
        assert abs(predict_values(model, shapes_directory).mean() - 115 - offset) < 20


@pytest.mark.parametrize("task", ["multi", "regression"])
def test_compare_uses_the_primary_metric(task, shapes_directory, tmp_path):
    options = {"modes": ["head"], "epochs": 1, "image_size": 32, "seeds": 2}
    options |= {"label_column": "weight"} if task == "regression" else {}
    table, metric = write_label_table(shapes_directory, tmp_path, task), TASKS[task].metric_names[0]
    baseline, variant = zoo.compare(table, ["se_resnet18"], tmp_path / "out", **options)
    runs = [read_metrics(tmp_path / "out" / f"resnet18-head-seed{seed}") for seed in (0, 1)]
    assert baseline["by_seed"] == pytest.approx([run[metric] for run in runs], abs=1e-2)  # Both are rounded.
    assert variant["verdict"] == "no clear difference"


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("single", {"monitor": "r2"}, "monitor is one of top1"),
        ("single", {"recall": 0.9}, "one of two classes"),
        ("multi", {"recall": 90}, "above 0 and at most 1"),
        ("multi", {"positive": "circle"}, "one of two classes"),
        ("single", {"folds": 1}, "2 or more"),
        ("single", {"folds": 31}, "folds=31 exceeds the 30"),
        ("single", {"group_column": "patient"}, "no column 'patient'"),
        ("single", {"group_column": "folder"}, "each contains an entire class"),
        ("regression", {"balance": True, "label_column": "weight"}, "balance is for classification"),
    ],
)
def test_inapplicable_options_are_rejected(task, options, message, model, shapes_directory, tmp_path):
    with pytest.raises(zoo.ZooError, match=message):
        run_finetune(write_label_table(shapes_directory, tmp_path, task), tmp_path / "run", model=model, **options)


def test_evaluate_rejects_labels_of_another_task(model, shapes_directory, tmp_path):
    with pytest.raises(zoo.ZooError, match="task is single, but the dataset was parsed as task multi"):
        zoo.evaluate(write_label_table(shapes_directory, tmp_path, "multi"), model)
