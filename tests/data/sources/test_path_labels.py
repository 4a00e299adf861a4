"""Tags and regression targets from directory names and file name prefixes."""

import pytest
from data.sources.building import get_labels_by_file, read_index, summarize_index, write_files

import zoo

TAGS = [("crack",), ("rust",), ("crack", "rust")]


def test_copies_in_several_directories_are_one_image_with_several_tags(tmp_path):
    write_files(tmp_path, {f"{tag}/frame{n}.png": str(n) for n in range(24) for tag in TAGS[n % 3]})
    index = read_index(tmp_path, task="multi")
    assert summarize_index(index) == (["crack", "rust"], {"all": 24})
    assert get_labels_by_file(index) == {str(n): ("all", TAGS[n % 3]) for n in range(24)}
    with pytest.raises(zoo.ZooError, match=r"crack/frame11.png and rust/frame11.png.*--task multi"):
        read_index(tmp_path)
    assert summarize_index(read_index(tmp_path, task="single"))[1] == {"all": 32}


def test_equal_names_with_different_content_are_different_images(tmp_path):
    write_files(tmp_path, "{crack,rust}/{0..9}.png", {"crack/copy.png": "same", "rust/copy.png": "same"})
    assert summarize_index(read_index(tmp_path))[1] == {"all": 22}
    assert summarize_index(read_index(tmp_path, task="multi"))[1] == {"all": 21}


def test_numeric_prefixes_need_a_task(tmp_path):
    targets = {"1_0_2020.jpg.chip.jpg": 1, "40_1_2020.jpg": 40, "2.5_0.jpg": 2.5, "7-a.jpg": 7}
    write_files(tmp_path, *targets, "-1_a.jpg", "999_a.jpg")
    with pytest.raises(zoo.ZooError, match="--task single or --task regression"):
        read_index(tmp_path, label_column="prefix")
    index = read_index(tmp_path, label_column="prefix", task="regression", missing_values="999,-1")
    assert get_labels_by_file(index) == {name: ("all", (target,)) for name, target in targets.items()}


def test_a_few_numeric_prefixes_among_names_are_not_classes(tmp_path):
    write_files(tmp_path, "{cat,dog}.{0..2}.jpg", "2020_01.jpg")
    assert summarize_index(read_index(tmp_path, label_column="prefix")) == (["cat", "dog"], {"all": 6})
