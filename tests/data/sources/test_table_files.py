"""Tables that the user names: split lists beside them, mappings of splits, and rows that are not images."""

import pytest
from data.sources.building import format_table, get_label, get_labels_by_file, read_index, summarize_index, write_files

import zoo

PETS = ["cat", "dog"]


def format_labels(indices):
    return format_table("Image Index,label", lambda n: f"{n}.png,{get_label(n)}", indices)


def format_list(indices):
    return format_table("", "{}.png".format, indices)


@pytest.mark.parametrize(
    "lists",
    [
        {"train_val_list.txt": format_list(range(6)), "test_list.txt": format_list(range(6, 8))},
        {"test.txt": format_list(range(6, 8)), "train_notes.txt": "Use a small learning rate."},
        {"splits/train.txt": format_list(range(6)), "splits/test.txt": format_list(range(6, 8))},
        {"train.csv": format_labels(range(6)), "test.csv": format_labels(range(6, 8))},
        {"partition.csv": format_table("file,split", lambda n: f"{n}.png,{'train' if n < 6 else 'test'}", range(8))},
    ],
    ids=min,
)
def test_split_lists_beside_the_table_are_applied(tmp_path, lists):
    path = write_files(tmp_path, "images/{0..7}.png", {"entries.csv": format_labels(range(8))}, lists) / "entries.csv"
    expected = {f"images/{n}.png": ("train" if n < 6 else "test", get_label(n)) for n in range(8)}
    assert get_labels_by_file(read_index(path)) == expected
    assert summarize_index(read_index(path, split_column="none")) == (PETS, {"all": 8})


def test_table_of_one_split_ignores_the_lists_beside_it(tmp_path):
    write_files(tmp_path, "{0..7}.png", {"val.csv": format_labels(range(4)), "test.txt": format_list(range(2, 8))})
    assert summarize_index(read_index(tmp_path / "val.csv")) == (PETS, {"all": 4})


def test_mapping_selects_one_of_several_folds(tmp_path):
    folds = {"train_0": range(6), "val_0": range(6, 8), "train_1": range(2, 8), "val_1": range(2), "labels": range(8)}
    write_files(tmp_path, "{0..7}.png", {f"{name}.csv": format_labels(rows) for name, rows in folds.items()})
    with pytest.raises(zoo.ZooError, match="different ways"):
        read_index(tmp_path / "labels.csv")
    labels = get_labels_by_file(read_index({"train": tmp_path / "train_1.csv", "val": str(tmp_path / "val_1.csv")}))
    assert labels == {f"{n}.png": ("val" if n < 2 else "train", get_label(n)) for n in range(8)}


def test_mapping_keeps_equal_file_names_in_different_directories_apart(tmp_path):
    tables = {"a/labels.csv": format_labels(range(2)), "b/labels.csv": "file,label\n0.png,dog\n"}
    write_files(tmp_path, "{a,b}/{0,1}.png", tables)
    index = read_index({"train": tmp_path / "a/labels.csv", "test": tmp_path / "b/labels.csv"})
    expected = {"a/0.png": ("train", "cat"), "a/1.png": ("train", "dog"), "b/0.png": ("test", "dog")}
    assert get_labels_by_file(index) == expected
    with pytest.raises(zoo.ZooError, match=r"no file .*missing\.csv"):
        read_index({"train": tmp_path / "a/labels.csv", "val": tmp_path / "missing.csv"})
    with pytest.raises(zoo.ZooError, match="must all be tables or shards"):
        read_index({"train": str(tmp_path / "a"), "val": str(tmp_path / "b")})


def test_rows_of_other_file_types_are_excluded_and_reported(tmp_path):
    write_files(tmp_path, "images/{0..7}.png", {"metadata.csv": format_labels(range(8)) + "volume.nii.gz,cat\n"})
    for source in (tmp_path, tmp_path / "metadata.csv"):
        index = read_index(source)
        assert summarize_index(index) == (PETS, {"all": 8}) and "volume.nii.gz" in index.notes[0]
    write_files(tmp_path, {"metadata.csv": format_labels(range(8)) + "Total,8\n"})
    with pytest.raises(zoo.ZooError, match="line 10: 'Total' is not the path of an image"):
        read_index(tmp_path)
