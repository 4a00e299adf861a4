"""Constants and helper functions that the tests share."""

import json
import os
import subprocess
import sys
from functools import partialmethod
from pathlib import Path

import lightning
import pytest
import torch
from PIL import Image, ImageStat
from reference import vectors

import zoo
from zoo.networks.resnet import ResNetFamily
from zoo.training.ood_fitting import compute_threshold, fit_detector

ROOT = Path(__file__).parents[1]
PHOTO_DIRECTORY = ROOT.parent / "shared" / "data"
REFERENCE_CASES = sorted((ROOT / "tests" / "reference").glob("*.json"))
SHAPE_LABELS = ["circle", "square", "triangle"]
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
requires_photos = pytest.mark.skipif(not PHOTO_DIRECTORY.is_dir(), reason="the labeled photos are not available")

__all__ = ["vectors"]


def randomize_zero_weights(model):
    """Randomize all-zero parameters, so that every branch of a new or grafted network affects its output."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():
                parameter.copy_(0.3 * torch.randn(parameter.shape, generator=generator))
    return model


def shrink_resnets(monkeypatch, **options):
    """Build ResNets with the timm `options` for the rest of the test, in this process only."""
    monkeypatch.setattr(ResNetFamily, "build_parent", partialmethod(ResNetFamily.build_parent, **options))


def make_random_tensor(*shape, seed=0):
    """Return standard normal values, without consuming the global random generator."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def compute_relative_error(actual, expected):
    """Return the L2 norm of `actual - expected` relative to that of `expected`, computed in float64."""
    expected = torch.as_tensor(expected, dtype=torch.float64).cpu()
    return float((actual.detach().double().cpu() - expected).norm() / expected.norm())


def has_same_weights(first, second):
    """Return whether two modules have identical state dictionaries."""
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def run_finetune(data, out, **overrides):
    """Run a short fine-tuning job in this process. A keyword `a__b` sets the override `a.b`, and `a__` sets `a`."""
    settings = {"model": "dca_se_resnet18", "epochs": 1, "image_size": 32, "batch_size": 8, "device": "cpu"}
    dotted_overrides = {k.replace("__", ".").rstrip("."): overrides.pop(k) for k in list(overrides) if "__" in k}
    return zoo.finetune(data, out=out, overrides=dotted_overrides, **settings | overrides)


def run_tiny_finetune(data, out, **overrides):
    """Call `run_finetune` with a tiny random network, for tests that do not depend on the network."""
    defaults = {} if "model" in overrides else {"model": "dca_se_test_resnet", "pretrained__": False}
    return run_finetune(data, out, **defaults | overrides)


def write_label_table(shapes_directory, directory, task):
    """Write a CSV file that labels the synthetic images for `task`, and return its path."""
    rows = []
    for path in sorted(shapes_directory.glob("*/*.png")):
        red, green, _ = ImageStat.Stat(Image.open(path)).mean
        rows.append(
            {
                "single": f"{path},{path.parent.name}",
                "multi": f"{path},{path.parent.name}{'|reddish' * (red > green)}",
                "regression": f"{path},{5000 + red / 10:.3f},{green / -1000:.5f}",
            }[task]
        )
    header = {"single": "label", "multi": "tags", "regression": "weight,height"}[task]
    (table := directory / f"{task}.csv").write_text("\n".join([f"path,{header}", *rows]))
    return table


def make_trainer(directory, device="cpu", **options):
    """Return a plain Lightning Trainer without logging, progress output or checkpoints."""
    no_output = dict.fromkeys(("enable_progress_bar", "enable_model_summary", "logger"), False)
    defaults = {"max_epochs": 1, "enable_checkpointing": False, "num_sanity_val_steps": 0}
    return lightning.Trainer(
        accelerator=device, devices=1, default_root_dir=directory, **no_output | defaults | options
    )


def make_tiny_model(block, model_class=zoo.Classifier, **options):
    """Return a tiny classifier with the attention `block` and random weights."""
    torch.manual_seed(0)
    return randomize_zero_weights(model_class.from_pretrained(f"{block}_test_resnet", False, image_size=32, **options))


@torch.no_grad()
def add_detector(model):
    """Give `model` an out-of-distribution detector for images of normal noise, without training, and return it."""
    features = model.compute_features(make_random_tensor(48, len(model.transform.mean), *model.transform.shape))
    detector = fit_detector(features[:24], [0, 1] * 12)
    detector.threshold = compute_threshold(detector(features[24:]))
    model.spec = model.spec.bind_detector(detector, model.net.state_dict())
    return model


def load_pretrained_model(model_class=zoo.Classifier, name="dca_se_resnet18", **options):
    """Load a pretrained backbone with a new head for `SHAPE_LABELS`."""
    torch.manual_seed(0)
    return model_class.from_pretrained(name, labels=SHAPE_LABELS, image_size=32, **options)


def read_metrics(run_directory):
    """Return the contents of a run's metrics.json."""
    return json.loads((run_directory / "metrics.json").read_text())


def run_python(*arguments, env=None, check=True, cwd=None):
    """Run Python in a subprocess, and return the `CompletedProcess`. With `check`, assert that it succeeded."""
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=400,
        cwd=cwd,
    )
    assert not check or process.returncode == 0, process.stderr[-4000:]
    return process
