"""Fine-tuning a fine-tuned model again, on other classes."""

import shutil

import pytest
import torch
from support import SHAPE_LABELS, run_finetune

import zoo


@pytest.fixture
def two_classes(shapes_directory, tmp_path):
    return shutil.copytree(shapes_directory, tmp_path / "two", ignore=shutil.ignore_patterns("triangle"))


def test_removed_classes_are_reported(shapes_directory, two_classes, tmp_path, capsys):
    run_finetune(shapes_directory, tmp_path / "first", mode="head")
    assert "Removed" not in capsys.readouterr().err  # ImageNet's classes are expected to go.
    model = run_finetune(two_classes, tmp_path / "second", model=tmp_path / "first", mode="head")
    assert model.labels == ["circle", "square"]
    assert "Removed 1 of the model's 3 classes, which the data lacks: triangle." in capsys.readouterr().err


def test_added_class_starts_like_the_others(shapes_directory, two_classes, tmp_path):
    """With a frozen backbone and a negligible learning rate, the result is the head's initialization."""
    options = {"mode": "head", "lr": 1e-9, "calibrate": False, "val_fraction": 0, "resize": "squash"}
    run_finetune(two_classes, tmp_path / "first", **options)
    continued = run_finetune(shapes_directory, tmp_path / "second", model=tmp_path / "first", **options)
    restarted = run_finetune(shapes_directory, tmp_path / "restarted", **options)
    assert continued.labels == SHAPE_LABELS
    torch.testing.assert_close(continued.net.fc.weight, restarted.net.fc.weight)


def test_graft_initialization_follows_the_seed():
    def load_attention(seed):
        torch.manual_seed(seed)
        return zoo.load("dca_se_resnet18").net.layer1[0].attention.mlp.fc1.weight

    assert torch.equal(load_attention(0), load_attention(0))
    assert not torch.equal(load_attention(0), load_attention(1))
