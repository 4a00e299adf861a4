"""Hugging Face datasets and Parquet files."""

import pickle
import shutil

import pytest
import torch
from data.sources.building import read_index, summarize_index

import zoo

datasets = pytest.importorskip("datasets")

CLASS_NAMES = ["triangle", "circle", "square"]


@pytest.fixture
def paths(shapes_directory):
    return sorted(shapes_directory.glob("*/*.png"))


def build_dataset(images, labels, label_feature, image_column="image", label_column="label"):
    features = datasets.Features({image_column: datasets.Image(), label_column: label_feature})
    return datasets.Dataset.from_dict({image_column: images, label_column: labels}, features)


def build_shapes_dataset(images, paths, image_column):
    labels = [CLASS_NAMES.index(path.parent.name) for path in paths]
    return build_dataset(images, labels, datasets.ClassLabel(names=CLASS_NAMES), image_column)


def read_pickled_samples(source):
    samples = pickle.loads(pickle.dumps(read_index(source).splits["all"]))
    return [(sample.read_bytes(), sample.label) for sample in samples]


def read_holdout(data):
    return {sample.read_bytes() for sample in data.validated.splits["val"]}


def test_datasets_and_parquet_match_class_directories(shapes_directory, paths, tmp_path):
    expected = zoo.ImageData(shapes_directory)
    dataset = build_shapes_dataset([{"bytes": path.read_bytes(), "path": None} for path in paths], paths, "picture")
    dataset.to_parquet(tmp_path / "shapes.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for source in (dataset, tmp_path / "shapes.parquet", tmp_path / "saved"):
        data = zoo.ImageData(source)
        assert data.labels == CLASS_NAMES
        data.configure_for_model(expected.labels, expected.preprocessing)
        assert read_holdout(data) == read_holdout(expected)
        torch.testing.assert_close(list(data.val_dataloader()), list(expected.val_dataloader()))
    splits = datasets.DatasetDict(train=dataset.select(range(25)), validation=dataset.select(range(25, 30)))
    assert {name: len(rows) for name, rows in zoo.ImageData(splits).source_splits.items()} == {"train": 25, "val": 5}


def test_zip_urls_are_read_and_unlabeled_or_extra_splits_are_excluded(shapes_directory, paths, tmp_path):
    archive = shutil.make_archive(tmp_path / "train", "zip", shapes_directory)
    urls = [f"zip://{path.relative_to(shapes_directory).as_posix()}::{archive}" for path in paths]
    dataset = build_shapes_dataset(urls, paths, "image")
    assert read_pickled_samples(dataset) == read_pickled_samples(shapes_directory)
    unlabeled = dataset.remove_columns("label").add_column("label", [-1] * 30).cast(dataset.features)
    index = read_index(datasets.DatasetDict(train=dataset, test=unlabeled, extra=dataset))
    assert summarize_index(index) == (CLASS_NAMES, {"train": 30})
    assert index.splits["train"][0].name == "train row 0"
    assert "extra" in index.notes[-1]


def test_class_label_lists_are_multilabel(paths):
    feature = datasets.List(datasets.ClassLabel(names=["b", "a"]))
    index = read_index(build_dataset(list(map(str, paths[:3])), [[0, 1], [1], []], feature, label_column="labels"))
    assert (index.task, index.labels) == ("multi", ["b", "a"])
    assert [sample.label for sample in index.splits["all"]] == [("a", "b"), ("a",), ()]


def test_rows_with_a_negative_label_are_excluded(paths):
    index = read_index(build_dataset(list(map(str, paths[:3])), [1, -1, 0], datasets.ClassLabel(names=["a", "b"])))
    assert [(sample.name, sample.label) for sample in index.splits["all"]] == [("row 0", "b"), ("row 2", "a")]
    assert "Excluded 1 rows" in index.notes[0]
