"""Calibration and thresholds in whole runs: the positive class, and what each output reports."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support import read_metrics, run_finetune, run_tiny_finetune

import zoo


def write_images(directory, count, disc_radius, seed):
    """Write `count` noise images with a white disc of `disc_radius`, and return their paths."""
    directory.mkdir(parents=True, exist_ok=True)
    paths, generator = [directory / f"{seed}-{index}.png" for index in range(count)], np.random.default_rng(seed)
    for path in paths:
        image = Image.fromarray(generator.integers(200, size=(8, 8, 3), dtype=np.uint8)).resize((32, 32))
        ImageDraw.Draw(image).circle((16, 16), disc_radius, fill="white")
        image.save(path)
    return paths


def make_pairs(directory, counts):
    """Return (path, label) pairs with `counts[label]` images of each label."""
    return [
        (path, label)
        for index, (label, count) in enumerate(counts.items())
        for path in write_images(directory, count, 3 * index, seed=index)
    ]


@pytest.mark.parametrize(
    ("counts", "options", "expected"),
    [
        ({"-1": 8, "1": 24}, {"recall": 0.95}, ["1"]),
        ({"ok_front": 12, "def_front": 16}, {"recall": 0.95}, ["def_front"]),
        ({"Parasitized": 10, "Uninfected": 10}, {}, ["Parasitized"]),
        ({"cat": 10, "dog": 14}, {"recall": 0.95, "positive": "dog"}, ["dog"]),
        ({"cat": 10, "dog": 14}, {}, []),
        ({"cat": 5, "dog": 30}, {}, ["cat"]),
    ],
)
def test_threshold_belongs_to_the_positive_class(counts, options, expected, tmp_path):
    model = run_tiny_finetune(make_pairs(tmp_path / "data", counts), tmp_path / "run", mode="head", **options)
    assert list(model.thresholds) == expected


def test_recall_without_a_positive_class_is_rejected_before_training(tmp_path):
    with pytest.raises(zoo.ZooError, match="--positive='cat' or --positive='dog'"):
        run_tiny_finetune(make_pairs(tmp_path / "data", {"cat": 5, "dog": 9}), tmp_path / "run", recall=0.95)
    assert not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.parametrize("calibrate", [True, False])
def test_threshold_metrics_are_cross_fitted_in_the_run_and_in_evaluate(calibrate, tmp_path):
    """With `recall=0.9`, the threshold is fitted to miss at most one of the 20 validation positives."""
    pairs = make_pairs(tmp_path / "data", {"ok": 40, "defect": 40})
    model = run_tiny_finetune(pairs, tmp_path / "run", mode="head", val_fraction=0.5, recall=0.9, calibrate=calibrate)
    reported = read_metrics(tmp_path / "run")["at_threshold"]
    assert zoo.evaluate(pairs, tmp_path / "run")["at_threshold"] == reported
    assert ("are calibrated" in (tmp_path / "run" / "README.md").read_text()) == calibrate
    model.thresholds = {"defect": model.thresholds["defect"] + 1e-12}  # An assigned threshold is scored as it is.
    in_sample = zoo.evaluate(pairs, model)["at_threshold"]["defect"]
    assert in_sample["recall"] >= 95 and in_sample["f1"] != reported["defect"]["f1"]


def test_outputs_of_a_run_with_a_skewed_validation_split(tmp_path, run_cli):
    labels, data, out = ["玫瑰", "郁金香", "<b>$x$&"], tmp_path / "data", tmp_path / "run"
    for index, (split, counts) in enumerate({"train": (20, 10, 5), "val": (2, 2, 30), "test": (15, 15, 15)}.items()):
        for label_index, count in enumerate(counts):
            write_images(data / split / labels[label_index], count, 2 * label_index, seed=3 * index + label_index)
    run_finetune(data, tmp_path / "raw", model="resnet18", mode="head", calibrate=False)
    code, stdout, _ = run_cli(
        "finetune", data, "--out", out, "--model=resnet18", "--mode=head", "--epochs=1", "--image-size=32",
        "--batch-size=8", "--device=cpu",
    )  # fmt: skip
    metrics, report = read_metrics(out), (out / "report.html").read_text()
    assert code == 0 and metrics["test"]["top1"] == read_metrics(tmp_path / "raw")["test"]["top1"]
    assert metrics["top1"] == pytest.approx(metrics["history"][0]["val_top1"], abs=1e-3)  # Rounded to 3 decimals.

    assert metrics["top5"] is None and "val_top5" not in metrics["history"][0]
    texts = report, stdout, (out / "README.md").read_text(), run_cli("evaluate", data, "--model", out)[1]
    assert not any("top-5" in text.lower() for text in texts)

    plots = (ElementTree.fromstring(base64.b64decode(svg)) for svg in re.findall(r"svg\+xml;base64,([^\"]+)", report))
    assert {text.text.strip() for plot in plots for text in plot.findall(".//{*}text")} >= {*labels, "saved model"}


def test_larger_test_split_overrides_a_failure_on_few_validation_images(tmp_path):
    for index, label in enumerate(("plain", "disc")):
        write_images(tmp_path / "data" / "train" / label, 20, 12 * index, seed=index)
        write_images(tmp_path / "data" / "test" / label, 20, 12 * index, seed=2 + index)
        write_images(tmp_path / "data" / "val" / label, 1, 12 * (1 - index), seed=4 + index)  # Mislabeled.
    model = run_finetune(tmp_path / "data", tmp_path / "run", model="resnet18", mode="head")
    metrics = read_metrics(tmp_path / "run")
    assert metrics["top1"] <= 50 and metrics["inconclusive"] and model.spec.failure is None
