"""A resumed run keeps the precision that it started with, on any machine."""

import shutil

import pytest
import torch
import yaml
from support import run_tiny_finetune

from zoo.utils import hardware

FIXED_SETTINGS = {"resize": "crop", "min_crop": 1, "flip": False, "upside_down": False, "turn": False, "batch_size": 24}


def read_precisions(directory):
    """Return the precision of the run in `directory`, and whether its Muon uses bf16."""
    group = torch.load(directory / "last.ckpt")["optimizer_states"][0]["param_groups"][0]
    return yaml.safe_load((directory / "config.yaml").read_text())["trainer"]["precision"], group["use_bf16"]


@pytest.mark.parametrize("had_bf16", [False, True])
def test_resume_on_another_processor_keeps_the_precision(had_bf16, shapes_directory, tmp_path, monkeypatch, capsys):
    expected = ("bf16-mixed" if had_bf16 else "32-true", had_bf16)
    monkeypatch.setattr(hardware, "has_bf16", lambda device: had_bf16)
    run_tiny_finetune(shapes_directory, current := tmp_path / "current", **FIXED_SETTINGS)
    assert read_precisions(current) == expected
    checkpoint = torch.load(shutil.copytree(current, released := tmp_path / "released") / "last.ckpt")
    del checkpoint["optimizer_states"][0]["param_groups"][0]["use_bf16"]  # Formats 1 to 3 lack it.
    torch.save(checkpoint, released / "last.ckpt")
    monkeypatch.setattr(hardware, "has_bf16", lambda device: not had_bf16)
    for directory in (current, released):
        run_tiny_finetune(shapes_directory, directory, resume=True, epochs=2, **FIXED_SETTINGS)
        assert read_precisions(directory) == expected
    assert ("Resuming in bf16-mixed, which is slow here" in capsys.readouterr().err) == had_bf16
    run_tiny_finetune(shapes_directory, current, resume=True, epochs=3, trainer__precision="32-true", **FIXED_SETTINGS)
    assert read_precisions(current) == ("32-true", had_bf16)
