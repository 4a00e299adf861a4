"""Follows each tutorial as a reader would: in an empty directory, with a real shell or Jupyter kernel."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from manual_pages import DOCS_DIRECTORY, find_code_blocks, save_file_block, start_hub_server

TUTORIAL_DIRECTORY = DOCS_DIRECTORY / "tutorials"


def run_shell_tutorial(name, directory):
    """Save the files and run the `bash` blocks of the tutorial `name`, and return each block's `CompletedProcess`."""
    environment = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    processes = []
    for language, code in find_code_blocks(TUTORIAL_DIRECTORY / name, "python", "yaml", "bash"):
        if language != "bash":
            save_file_block(code, directory)
            continue
        options = {"cwd": directory, "env": environment, "capture_output": True, "text": True, "timeout": 600}
        process = subprocess.run(["bash", "-e", "-c", code], **options)
        assert process.returncode == 0, f"{code}\n{process.stderr[-4000:]}"
        processes.append(process)
    return processes


def test_notebook_matches_the_photos_tutorial():
    jupytext = pytest.importorskip("jupytext")
    notebook, page = (jupytext.read(TUTORIAL_DIRECTORY / name) for name in ("photos.ipynb", "photos.md"))
    cells = [[(cell.cell_type, cell.source) for cell in document.cells] for document in (notebook, page)]
    assert cells[0] == cells[1], "Run `jupytext --to ipynb --update docs/tutorials/photos.md`."


@pytest.mark.slow
def test_photos_notebook_ships_an_int8_file(tmp_path):
    nbclient, nbformat, _ = map(pytest.importorskip, ("nbclient", "nbformat", "onnxruntime"))
    notebook = nbformat.read(TUTORIAL_DIRECTORY / "photos.ipynb", as_version=4)
    notebook = nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)

    assert (tmp_path / "model.onnx").stat().st_size < (tmp_path / "runs/photos/model.safetensors").stat().st_size / 3
    outputs = "".join(o.text for cell in notebook.cells for o in cell.get("outputs", []) if o.get("name") == "stdout")
    model_top1, file_top1 = map(float, re.findall(r"Top-1: (.*)% of 30 images", outputs))
    assert model_top1 > 80 and abs(file_top1 - model_top1) < 7  # Two of the 30 images.
    assert re.search(r"000.png \['circle'\] is_ood=False\nnoise .* is_ood=True\ncircle ", outputs), outputs


@pytest.mark.slow
def test_block_tutorial_prints_a_table(tmp_path):
    check, _, compare = run_shell_tutorial("block.md", tmp_path)

    assert check.stdout == "The logits match, and the attention is neutral.\n"
    rows = json.loads((tmp_path / "runs/compare/comparison.json").read_text())
    assert [row["model"] for row in rows] == ["resnet18", "stdgate_resnet18"]
    assert (rows[1]["verdict"], rows[1]["samples"]) == ("no clear difference", 21)
    assert all(row["model"] in compare.stdout for row in rows)
    assert (tmp_path / "runs/compare/comparison.html").exists()


@pytest.mark.slow
def test_distributed_tutorial_publishes_a_model(tmp_path, request, monkeypatch):
    hub_server = start_hub_server(request, ["resnet18.a1_in1k"])
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    _, train, *_, predict = run_shell_tutorial("distributed.md", tmp_path)

    assert re.search(r"Training .* \(2 \w+ ranks, ", train.stderr)
    assert hub_server.repos["me/shapes"]["private"]
    uploaded = hub_server.get_files("me/shapes")
    assert uploaded["model.safetensors"] == (tmp_path / "runs/job/model.safetensors").read_bytes()
    assert predict.stdout.splitlines()[1].endswith("circle")
