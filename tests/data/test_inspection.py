"""`zoo inspect`."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
from PIL import Image
from support import ROOT

import zoo
from zoo.data import scan
from zoo.data.inspection import format_summary
from zoo.data.samples import SourceOptions
from zoo.data.sources import index_source

UNSAFE_LABEL = "<b>dog\x1b[0m"


@pytest.fixture
def dataset_directory(tmp_path):
    root = tmp_path / "data"
    for index, name in enumerate(["train/cat/1", "train/cat/2", f"train/{UNSAFE_LABEL}/3", "val/cat/4"]):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB" if index else "L", (10 + index, 8), index).save(root / f"{name}.png")
    shutil.copy(root / "train/cat/1.png", root / "val/cat/leak.png")
    shutil.copy(root / "train/cat/2.png", root / "train/cat/duplicate.png")
    shutil.copy(root / f"train/{UNSAFE_LABEL}/3.png", root / "train/cat/mislabeled.png")
    (root / "train/cat/broken.jpg").write_text("not an image")
    return root


def test_inspect_reports_counts_unreadable_files_and_duplicates(dataset_directory, run_cli):
    result = zoo.inspect(dataset_directory)
    assert result["splits"] == {"train": 6, "val": 2}
    assert result["classes"] == {UNSAFE_LABEL: {"train": 1, "val": 0}, "cat": {"train": 5, "val": 2}}
    assert result["images"]["width"] == {"min": 10, "median": 11, "max": 13}
    assert (result["images"]["channels"], result["images"]["bits"]) == ({"3": 5, "1": 2}, {"8": 7})
    assert list(result["unreadable"]) == ["train/cat/broken.jpg"]
    assert result["duplicates"] == {
        "across_splits": [["train/cat/1.png", "val/cat/leak.png"]],
        "across_classes": [[f"train/{UNSAFE_LABEL}/3.png", "train/cat/mislabeled.png"]],
        "within_classes": [["train/cat/2.png", "train/cat/duplicate.png"]],
    }
    assert json.loads(run_cli("inspect", dataset_directory, "--json")[1]) == result


def test_labels_are_escaped_in_the_terminal_and_in_html(dataset_directory, run_cli, tmp_path):
    exit_code, stdout, _ = run_cli("inspect", dataset_directory, "--report", tmp_path / "data.html")
    html = (tmp_path / "data.html").read_text()
    assert exit_code == 0 and "broken.jpg" in stdout and "leak.png" in stdout
    assert "\x1b" not in stdout + format_summary(index_source(dataset_directory, SourceOptions()))
    assert "<b>dog" not in html and "&lt;b&gt;dog" in html
    assert html.count("data:image/jpeg") == 7


@pytest.mark.parametrize(
    ("task", "classes"),
    [("regression", {"size": {"min": 1, "mean": 2, "max": 3}}), ("multi", {"1": {"all": 1}, "3": {"all": 1}})],
)
def test_inspect_supports_regression_and_multilabel(dataset_directory, run_cli, tmp_path, task, classes):
    (table := dataset_directory / "a.csv").write_text("path,size\ntrain/cat/1.png,1\ntrain/cat/2.png,3\n")
    assert zoo.inspect(table, task=task)["classes"] == classes
    exit_code, stdout, _ = run_cli("inspect", table, "--task", task, "--report", tmp_path / "data.html")
    assert exit_code == 0 and "label column: size" in stdout


def test_report_does_not_overwrite_other_files(run_cli, tmp_path):
    (table := tmp_path / "labels.csv").write_text("user data")
    exit_code, _, message = run_cli("inspect", tmp_path / "missing", "--report", table)
    assert (exit_code, table.read_text()) == (1, "user data") and "not replaced" in message


def test_summary_lists_classes_without_slow_imports(shapes_directory):
    script = (
        "import sys; from zoo.data import inspection\n"
        "index = inspection.index_source(sys.argv[1], inspection.SourceOptions())\n"
        "print(inspection.format_summary(index))\n"
        "assert not {'matplotlib', 'timm', 'lightning'} & sys.modules.keys()"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script, shapes_directory], cwd=ROOT, text=True)
    assert "Images: 30, not split" in stdout and "Classes (3): circle, square, triangle" in stdout


def read_and_record_pid(sample, pid_directory):
    (pid_directory / str(os.getpid())).touch()
    return sample.read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="the scan forks only on Linux")
def test_scan_in_worker_processes_matches_scan_in_threads(shapes_directory, tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "shapes", "zip", shapes_directory)
    samples = index_source(archive, SourceOptions()).splits["all"] * 4
    (pid_directory := tmp_path / "pids").mkdir()
    samples[-2] = samples[-2]._replace(origin=partial(read_and_record_pid, samples[-2], pid_directory))
    samples[-1] = samples[-1]._replace(origin=str(tmp_path / "missing.png"))
    monkeypatch.setattr(scan.concurrency, "count_cores", lambda: 2)
    expected = scan.scan_images(samples)
    assert expected[-1].unreadable and len({metadata.digest for metadata in expected}) == 31
    assert [path.name for path in pid_directory.iterdir()] == [str(os.getpid())]

    monkeypatch.setattr(scan, "MIN_IMAGES_TO_FORK", 100)
    assert scan.scan_images(samples) == expected
    assert len(list(pid_directory.iterdir())) == 2, "no worker process read the sample"
