"""Table sources: column detection, task inference, path resolution and decoding."""

import csv
import io
import json
import shutil

import pytest
from data.sources.building import format_table, get_label, get_labels_by_file, read_index, summarize_index, write_files

import zoo

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")


def read_label_column(root, column_name, cells, **options):
    text = format_table(f"image\t{column_name}", lambda n: f"{n}.jpg\t{cells[n]}", range(len(cells)))
    write_files(root, f"{{0..{len(cells) - 1}}}.jpg", {"a.tsv": text})
    index = read_index(root / "a.tsv", **options)
    labels = get_labels_by_file(index)
    return index.task, [labels[f"{n}.jpg"][1] for n in range(len(cells))]


AGES = [str(20 + 3 * n * n % 61) for n in range(30)]
SPACE_SEPARATED = ["cat", "dog", "cat dog"]


@pytest.mark.parametrize(
    ("column_name", "cells"),
    [
        ("label", ["hot dog", "dog", "sea lion"]),
        ("class", ["fresh apple", "old apple", "fresh pear", "old pear", "fresh fig", "old fig"]),
        ("label", ["tench, Tinca tinca", "crane", "goldfish, Carassius"]),
        ("label", ["007", "8", "A", "a"]),
        ("defect", ["None", "dent", "scratch"]),
        ("symbol", ["-", "+", "1"]),
        ("class", AGES),
    ],
)
def test_class_names_are_preserved(tmp_path, column_name, cells):
    assert read_label_column(tmp_path, column_name, cells) == ("single", cells)


@pytest.mark.parametrize(
    ("column_name", "cells", "task", "last_label"),
    [
        ("labels", SPACE_SEPARATED, "multi", ("cat", "dog")),
        ("finding", ["No Finding", "Mass", "Mass|Lung Nodule"], "multi", ("Lung Nodule", "Mass")),
        ("Target", ["16 0", "7 1 0", "10 2"], "multi", ("2", "10")),
        ("label", ["['a']", "[]", "['a', 'b c']"], "multi", ("a", "b c")),
        ("tags", ["1,2", "3", "2,3"], "multi", ("2", "3")),
        ("tags", ["a b", "a", "b", ""], "multi", ()),
        ("age", AGES, "regression", (float(AGES[-1]),)),
        ("y", [f"{n},25" for n in range(12)], "regression", (11.25,)),
        ("weight", [f"1\xa0{n:03},5" for n in range(12)], "regression", (1011.5,)),
        ("label", [f"-{n}.5e-1" for n in range(12)], "regression", (-1.15,)),
    ],
)
def test_multilabel_and_regression_tasks_are_inferred(tmp_path, column_name, cells, task, last_label):
    inferred_task, labels = read_label_column(tmp_path, column_name, cells)
    assert (inferred_task, labels[-1]) == (task, last_label)


@pytest.mark.parametrize(
    ("column_name", "cells", "message"),
    [
        ("label", SPACE_SEPARATED, "--task single.*--tag-separator"),
        ("target", AGES, "--task regression"),
        ("label", ["cat", "dog", "NaN"], "line 4.*'NaN'"),
        ("label", ["1", "2", "None"], "line 4.*'None'"),
        ("label", ["cat", "#REF!"], "#REF!"),
        ("label", ["hot dog", "hot-dog"], "Use one spelling"),
        ("price", [f"{n + 1},250" for n in range(12)], "--decimal-mark"),
        ("y", [f"{n}.5" for n in range(12)] + ["3 kg"], "line 14.*'3 kg'"),
    ],
)
def test_ambiguous_or_invalid_labels_are_rejected(tmp_path, column_name, cells, message):
    with pytest.raises(zoo.ZooError, match=message):
        read_label_column(tmp_path, column_name, cells)


@pytest.mark.parametrize("separators", [",.", ".,"])
def test_regression_targets_with_thousands_separators(tmp_path, separators):
    values = [990.25 + 7 * n**4 for n in range(25)]
    cells = [f"{value:,}".translate(str.maketrans(",.", separators)) for value in values]
    assert read_label_column(tmp_path, "diameter", cells) == ("regression", [(value,) for value in values])


def test_explicit_task_overrides_inference(tmp_path):
    assert read_label_column(tmp_path, "label", SPACE_SEPARATED, task="single") == ("single", SPACE_SEPARATED)
    assert read_label_column(tmp_path, "label", ["cat", "NA"], missing_values="none") == ("single", ["cat", "NA"])
    assert read_label_column(tmp_path, "label", ["1", "2"], task="regression")[1] == [(1.0,), (2.0,)]
    with pytest.raises(zoo.ZooError, match="task must be single, multi, regression"):
        read_index(tmp_path, task="many")


def test_columns_are_selected_by_name_or_position(tmp_path):
    text = format_table("left,right,kind,a,b,use", lambda n: f"l{n}.jpg,r{n}.jpg,{get_label(n)},{n}.5,1,{n % 3}")
    table = write_files(tmp_path, "{l,r}{0..5}.jpg", {"a.csv": text}) / "a.csv"
    with pytest.raises(zoo.ZooError, match="--path-column"):
        read_index(table)
    for path, label, split in (("Right", "kind", "use"), (2, "3", 6)):
        labels = get_labels_by_file(read_index(table, path_column=path, label_column=label, split_column=split))
        assert labels["r1.jpg"] == ("val", "dog")
    index = read_index(table, path_column=1, label_column="a,b")
    assert (index.labels, index.splits["all"][1].label) == (["a", "b"], (1.5, 1.0))
    with pytest.raises(zoo.ZooError, match="counted from 1"):
        read_index(table, path_column=0)


def test_class_index_column_orders_class_names(tmp_path):
    text = format_table("path,label,class_name", lambda n: f"{n}.jpg,{1 - n % 2},{get_label(n)}")
    assert read_index(write_files(tmp_path, "{0..5}.jpg", {"a.csv": text})).labels == ["dog", "cat"]


def test_one_hot_column_named_train_is_not_a_split(tmp_path):
    text = format_table("path,bus,train", lambda n: f"{n}.jpg,{n % 2},{1 - n % 2}")
    assert summarize_index(read_index(write_files(tmp_path, "{0..5}.jpg", {"a.csv": text}))) == (
        ["bus", "train"],
        {"all": 6},
    )


def test_label_columns_with_the_same_name_are_rejected(tmp_path):
    text = format_table("path,cat,cat", lambda n: f"{n}.jpg,{n % 2},{1 - n % 2}")
    with pytest.raises(zoo.ZooError, match="two label columns with the same name"):
        read_index(write_files(tmp_path, "{0..5}.jpg", {"a.csv": text}))


def test_table_longer_than_its_preview_is_read_in_full(tmp_path):
    text = format_table("path,label,note", lambda n: f"{n}.jpg,{get_label(n)},{'é' * 20_000}")
    write_files(tmp_path, "{0..5}.jpg", {"a.csv": text})
    for source in (tmp_path, tmp_path / "a.csv"):
        assert summarize_index(read_index(source)) == (["cat", "dog"], {"all": 6})


def test_mostly_true_is_valid_column_is_ambiguous(tmp_path):
    text = format_table("path,label,is_valid", lambda n: f"{n}.jpg,{get_label(n)},{n > 0}")
    write_files(tmp_path, "{0..5}.jpg", {"a.csv": text})
    with pytest.raises(zoo.ZooError, match="--split-column"):
        read_index(tmp_path)
    assert summarize_index(read_index(tmp_path, split_column="none"))[1] == {"all": 6}


@pytest.mark.parametrize(
    ("column_name", "true_split", "false_split"),
    [("is_train", "train", "test"), ("is_valid", "val", "train"), ("is_test", "test", "train")],
)
def test_boolean_split_column_assigns_both_splits(tmp_path, column_name, true_split, false_split):
    text = format_table(f"path,label,{column_name}", lambda n: f"{n}.jpg,{get_label(n)},{n < 2}")
    labels = get_labels_by_file(read_index(write_files(tmp_path, "{0..5}.jpg", {"a.csv": text})))
    assert [labels[f"{n}.jpg"][0] for n in range(6)] == [true_split] * 2 + [false_split] * 4


def test_sample_order_is_independent_of_row_order(tmp_path):
    text = format_table("path,label", lambda n: f"{n}.jpg,{get_label(n)}", [3, 0, 5, 1, 4, 2])
    write_files(tmp_path, "{0..5}.jpg", {"a.csv": text})
    for source in (tmp_path, tmp_path / "a.csv"):
        assert [sample.name for sample in read_index(source).splits["all"]] == [f"{n}.jpg" for n in range(6)]


def test_image_root_selects_a_directory_or_archive(tmp_path):
    write_files(
        tmp_path, "{small,large}/a{0..5}.jpg", {"a.csv": format_table("id,label", lambda n: f"a{n},{get_label(n)}")}
    )
    with pytest.raises(zoo.ZooError, match="--image-root"):
        read_index(tmp_path / "a.csv")
    shutil.make_archive(tmp_path / "large", "zip", tmp_path, "large")
    for source in (tmp_path, tmp_path / "a.csv"):
        for root in ("large", str(tmp_path / "large"), "large.zip"):
            assert get_labels_by_file(read_index(source, image_root=root))["large/a1.jpg"] == ("all", "dog")


@pytest.mark.parametrize(
    "row",
    [
        lambda n: f"{n // 2}.jpg,{get_label(n)}",
        lambda n: f"/kaggle/input/pets/{get_label(n)}/{n // 2}.jpg,{get_label(n)}",
        lambda n: f"C:\\pets\\{get_label(n)}\\{n // 2}.JPG,{get_label(n)}",
    ],
)
def test_file_names_and_paths_from_other_machines_resolve(tmp_path, row):
    write_files(tmp_path, "images/{cat,dog}/{0..2}.jpg", {"a.csv": format_table("file,label", row)})
    expected = {f"images/{get_label(n)}/{n // 2}.jpg": ("all", get_label(n)) for n in range(6)}
    assert get_labels_by_file(read_index(tmp_path / "a.csv")) == expected


def test_missing_images_do_not_resolve_to_another_split(tmp_path):
    write_files(
        tmp_path, "train/{0..5}.jpg", {"a.csv": format_table("file,label", lambda n: f"val/{n}.jpg,{get_label(n)}")}
    )
    with pytest.raises(zoo.ZooError, match="None of the images"):
        read_index(tmp_path / "a.csv")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
@pytest.mark.parametrize("reference", ["cat/a{}.jpg", "a{}", "C:/José/cat/a{}.jpg"])
def test_non_utf8_table_of_images_is_rejected(tmp_path, encoding, reference):
    text = format_table("id,label", lambda n: f"{reference.format(n)},café")
    write_files(tmp_path, "cat/a{0..5}.jpg", "dog/b{0..5}.jpg", {"a.csv": text.encode(encoding)})
    for source in (tmp_path, tmp_path / "a.csv"):
        with pytest.raises(zoo.ZooError, match="not UTF-8"):
            read_index(source)


def test_unrelated_non_utf8_files_are_skipped(tmp_path):
    content = "city,visits\nOrléans,1\n".encode("latin-1")
    write_files(tmp_path, "{cat,dog}/{0..2}.jpg", {"notes.txt": content, "cities.csv": content})
    assert summarize_index(read_index(tmp_path)) == (["cat", "dog"], {"all": 6})


@pytest.mark.parametrize("padding", ["", "x"])
def test_unmatched_label_table_is_reported_when_its_prefix_ends_inside_a_character(tmp_path, padding):
    # One of the paddings puts the end of the 128 KiB prefix between the two bytes of an é.
    text = f"\ufefflabel,path\nfox,other.jpg\n{padding}{'é' * 70_000},another.jpg\n"
    write_files(tmp_path, "{cat,dog}/{0..2}.jpg", {"a.csv": text})
    with pytest.raises(zoo.ZooError, match="--image-root or --path-column"):
        read_index(tmp_path)


WORDS = st.text("bcfghkqzéß猫", min_size=2, max_size=4)
NAMES = st.lists(WORDS, min_size=1, max_size=2).map(" ".join)
CLASSES = st.lists(NAMES, min_size=2, max_size=4, unique_by=lambda name: name.split()[0])
PARENTS = st.lists(WORDS | st.sampled_from(["data", "archive (1)", "v1.0"]), max_size=3)
SPLITS = [("train", "val"), ("Training", "Validation"), ("train_set", "valid_set"), ("x_train", "x_dev")]


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    classes=CLASSES,
    parents=PARENTS,
    splits=st.sampled_from(SPLITS),
    is_repeated=st.booleans(),
    subdirectory=st.sampled_from(["", "images/"]),
    file_format=st.sampled_from([None, "zip", "gztar"]),
)
def test_class_directories_with_arbitrary_names(
    tmp_path_factory, classes, parents, splits, is_repeated, subdirectory, file_format
):
    expected = {
        "/".join([*parents, *[directory] * (1 + is_repeated), name, f"{subdirectory}{n}.jpg"]): (split, name)
        for split, directory in zip(("train", "val"), splits, strict=True)
        for name in classes
        for n in range(2)
    }
    root = write_files(tmp_path_factory.mktemp("case") / "top", *expected)
    assert (
        get_labels_by_file(read_index(shutil.make_archive(root, file_format, root) if file_format else root))
        == expected
    )


def serialize_table(file_format, column_names, rows):
    if file_format == "jsonl":
        return "\n".join(json.dumps(dict(zip(column_names, row, strict=True))) for row in rows)
    if file_format == "json":
        return json.dumps([dict(zip(column_names, row, strict=True)) for row in rows])
    if file_format == " ":
        return "\n".join(" ".join(row) for row in rows)
    csv.writer(text := io.StringIO(), delimiter=file_format).writerows([column_names, *rows])
    return text.getvalue()


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    classes=CLASSES,
    parents=PARENTS,
    directory=NAMES,
    file_format=st.sampled_from([*",;\t| ", "jsonl", "json"]),
    cell=st.sampled_from(["{}/p{}.jpg", "./{}\\p{}.jpg", "p{1}.jpg", "p{1}"]),
    is_reversed=st.booleans(),
    is_table_source=st.booleans(),
)
def test_tables_in_every_format(
    tmp_path_factory, classes, parents, directory, file_format, cell, is_reversed, is_table_source
):
    if file_format == " ":
        classes, is_reversed = [name.replace(" ", "_") for name in classes], False
    labels, step = classes * 2, -1 if is_reversed else 1
    rows = [[cell.format(directory, n), label][::step] for n, label in enumerate(labels)]
    prefix = "".join(f"{parent}/" for parent in parents)
    table = f"{prefix}labels.{file_format if 'json' in file_format else 'txt'}"
    expected = {f"{prefix}{directory}/p{n}.jpg": ("all", label) for n, label in enumerate(labels)}
    root = write_files(
        tmp_path_factory.mktemp("case"),
        *expected,
        {table: serialize_table(file_format, ["file", "class"][::step], rows)},
    )
    assert get_labels_by_file(read_index(root / table if is_table_source else root)) == expected
