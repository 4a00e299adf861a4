"""Class directories and CSV tables, read through `zoo.ImageData`."""

import unicodedata

import pytest
from image_files import write_images

import zoo


def list_samples(data):
    return {split: [(s.name, s.label) for s in samples] for split, samples in data.source_splits.items()}


def test_split_directories_ignore_case_and_system_files(tmp_path):
    ignored = ("Train/.ipynb_checkpoints/a.png", "__MACOSX/Train/ant/a.png", "Train/ant/._a.png", "Train/ant/Thumbs.db")
    decomposed = unicodedata.normalize("NFD", "Test/café/d.png")
    write_images(
        tmp_path, "Train/ant/a.PNG", "Train/bee/deep/b.png", "Train/café/c.png", "VALID/Bee/c.png", decomposed, *ignored
    )
    data = zoo.ImageData(tmp_path)
    assert data.labels == ["ant", "bee", "café"]
    assert list_samples(data) == {
        "train": [("Train/ant/a.PNG", "ant"), ("Train/bee/deep/b.png", "bee"), ("Train/café/c.png", "café")],
        "val": [("VALID/Bee/c.png", "bee")],
        "test": [(decomposed, "café")],
    }
    assert next(iter(data.val_dataloader()))[1].tolist() == [1]


def test_train_can_be_a_class(tmp_path):
    assert zoo.ImageData(write_images(tmp_path, "train/a.png", "bus/b.png")).labels == ["bus", "train"]


def test_symlink_cycle_adds_no_samples(tmp_path):
    write_images(tmp_path, "a/1.png", "b/1.png")
    (tmp_path / "a" / "loop").symlink_to(tmp_path / "a")
    assert len(zoo.ImageData(tmp_path).source_splits["all"]) == 2


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.png"], "no class directories"),
        (["train/a.png", "val/b.png"], "no class directories inside"),
        (["train/x/a.png", "val/x/b.png", "valid/x/c.png"], "two directories for the val split"),
        (["train/fast/a.png", "bus/b.png"], "looks like a split"),
    ],
)
def test_ambiguous_directories_are_rejected(tmp_path, names, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.ImageData(write_images(tmp_path, *names))


TABLE_TEXT = "path,label,split\na/1.png,cat,train\nb 2.png,猫,val\n"


@pytest.mark.parametrize(
    "text",
    [
        TABLE_TEXT,
        "\ufeff" + TABLE_TEXT.replace("\n", "\r\n"),
        TABLE_TEXT.replace(",", "\t"),
        "sep=;\n" + TABLE_TEXT.replace(",", " ; "),
        "My pets, 2026,,\n\n" + TABLE_TEXT.replace("\n", "\n,,\n"),
        'Split,Notes,"Class",File Name\nTRAIN,"a, b",cat,a\\1.png\nValidation,,猫,./b 2.png',
        TABLE_TEXT + TABLE_TEXT,
    ],
)
def test_csv_dialects_give_the_same_samples(tmp_path, text):
    (write_images(tmp_path, "a/1.png", "b 2.png") / "labels.csv").write_bytes(text.encode())
    expected = {"train": [("a/1.png", "cat")], "val": [("b 2.png", "猫")]}
    assert list_samples(zoo.ImageData(tmp_path / "labels.csv")) == expected


@pytest.mark.parametrize("header", ["", "photo,species\n"])
def test_two_column_table_needs_no_standard_header(tmp_path, header):
    (write_images(tmp_path, "1.png", "2.png") / "labels.csv").write_text(f"{header}1.png,EU\n2.png,NA\n")
    data = zoo.ImageData(tmp_path / "labels.csv", missing_values="none")
    assert list_samples(data) == {"all": [("1.png", "EU"), ("2.png", "NA")]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,label\n1.png,\n2.png,cat\n", "line 2 has no label"),
        (b"path,label\n1.png,cat\n2.png,Cat\n", "line 3.*differ only in case"),
        (b"path,label\n1.png,cat\n1.png,dog\n", "both 'cat' and 'dog'"),
        (b"path,label\n1.png,cat, tabby\n", "line 2 has too many cells"),
        (b"path,label\n1.png,cat\nTotal,1\n", "line 3.*not the path of an image"),
        (b'path,label\n1.png,"cat\n2.png,dog\n', "never closed"),
        (b"path,label,split\n1.png,cat,tarin\n", "line 2.*'tarin'"),
        (b"path,label,class\n1.png,cat,3\n", "several columns"),
        (b"path,kind,age\n1.png,cat,3\n", "--label-column"),
        (b"path,label\nelsewhere/1.png,cat\n", "None of the images"),
        (b"path,label\n1.png,caf\xe9\n", "UTF-8"),
        (b"path,label\n1.png,cat\x1b[0m\n", "control character"),
        (b"path,label\n1.png,cat\n2.png,cat\xe2\x80\x8b\n", "differ only in case or spacing"),
        (b"", "no row"),
    ],
)
def test_invalid_tables_raise_with_the_cause(tmp_path, content, message):
    (write_images(tmp_path, "1.png", "2.png") / "labels.csv").write_bytes(content)
    with pytest.raises(zoo.ZooError, match=message):
        zoo.ImageData(tmp_path / "labels.csv")
