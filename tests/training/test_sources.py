"""Training and evaluation from each type of data source."""

import shutil

import pytest
from support import SHAPE_LABELS, has_same_weights, read_metrics, run_finetune, run_python, run_tiny_finetune

import zoo


def write_shards(shapes_directory, directory):
    """Write WebDataset shards of unequal size, sorted by class."""
    webdataset = pytest.importorskip("webdataset")
    directory.mkdir()
    with webdataset.ShardWriter(f"{directory}/%02d.tar", maxcount=7, verbose=0) as writer:
        for index, path in enumerate(sorted(shapes_directory.glob("*/*"))):
            writer.write({"__key__": f"{index:02}", "png": path.read_bytes(), "txt": path.parent.name})
    return directory


def test_directories_archives_and_shards_train_identical_models(shapes_directory, tmp_path):
    sources = [shutil.make_archive(tmp_path / "a", "zip", shapes_directory)]
    sources += [f"{write_shards(shapes_directory, tmp_path / 'shards').as_uri()}/{{00..04}}.tar"]
    expected = run_tiny_finetune(shapes_directory, tmp_path / "run")
    for index, source in enumerate(sources):
        assert has_same_weights(run_tiny_finetune(source, tmp_path / str(index), data__workers=1), expected)
        assert zoo.evaluate(source, expected)["samples"] == 6


def test_two_ranks_share_shards_and_resume(shapes_directory, tmp_path):
    shards, out = write_shards(shapes_directory, tmp_path / "shards"), tmp_path / "run"
    run_finetune(shards, out, mode="head")
    command = ("finetune", shards, "--out", out, "--image-size=32", "--batch-size=8", "--resume")
    run_python("-m", "zoo", *command, "--mode=head", "--epochs=2", "--devices=2", "--device=cpu")
    metrics = read_metrics(out)
    assert (metrics["samples"], metrics["train_samples"], len(metrics["history"])) == (6, 24, 2)


def test_source_options_reach_every_command(shapes_directory, tmp_path, run_cli):
    paths = sorted(path.relative_to(shapes_directory) for path in shapes_directory.glob("*/*"))
    rows = [
        f"{path},{path.parent},{index % 7 + index / 99},{'val' if index % 5 else 'train'}"
        for index, path in enumerate(paths)
    ]
    (table := tmp_path / "a.csv").write_text("\n".join(["a,b,c,d", *rows]))
    options = (table, "--image-root", shapes_directory, "--path-column=a", "--split-column=d")
    run = ("finetune", *options, "--out", tmp_path / "run", "--image-size=32", "--epochs=1")
    code, _, messages = run_cli(*run, "--label-column=2")
    assert code == 0 and f"Classes (3): {', '.join(SHAPE_LABELS)}" in messages
    assert " 24 " in run_cli("evaluate", *options, "--label-column=b", "--model", tmp_path / "run")[1]
    with pytest.raises(zoo.ZooError, match="parsed as task regression"):
        zoo.evaluate(table, tmp_path / "run", label_column="c", image_root=str(shapes_directory))
