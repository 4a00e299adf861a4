"""Label columns: each is parsed to the labels that its author meant, or rejected with a line and an option."""

import csv
import json
import random
import re
import shlex
from collections import Counter

import pytest
from data.sources.building import get_labels_by_file, read_index, write_files

import zoo

ROW_COUNT = 120


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("labels"), f"{{0..{ROW_COUNT - 1}}}.jpg")


def write_table(directory, header, rows, delimiter=",", image_count=ROW_COUNT):
    """Write a table whose row n labels the image n % image_count. An empty `header` is omitted."""
    with (path := directory / "table.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerows([["path", *header]] if header else [])
        writer.writerows([f"{n % image_count}.jpg", *row] for n, row in enumerate(rows))
    return path


def read_labels(path, row_count, **options):
    """Return the task and the first `row_count` images' labels, with None for an excluded image."""
    labels = get_labels_by_file(index := read_index(path, **options))
    return index.task, [labels.get(f"{n}.jpg", (None, None))[1] for n in range(row_count)]


def parse_suggested_options(error):
    """Return the keyword arguments for each "(pass --option value)" in an error message."""
    suggestions = re.findall(r"\(pass --([a-z-]+)[ =](.*?)\)(?:, or|\.$)", str(error), re.S)
    return [{name.replace("-", "_"): shlex.split(value)[0]} for name, value in suggestions]


def repeat_values(values):
    values = list(values)
    return [values[n % len(values)] for n in range(ROW_COUNT)]


def make_targets(values):
    return "regression", [None if value is None else (value,) for value in values]


CODES = [f"{250 + n}.1" for n in range(30)]
SIGNS = ["traffic light", "stop sign", "fire hydrant", "car"]
AGES = range(20, 60)
INTERVALS = ["(0, 2)", "(4, 6)", "(8, 12)"]
GRAMS = range(900, 1140, 2)
BREEDS = ["golden retriever", "labrador retriever", "english setter", "irish setter", "irish terrier", "pug"]
GARMENTS = ["red shirt", "blue shirt", "red dress", "blue dress"]
TAG_PAIRS = ["bird cat", "bird dog", "cat dog"]
SIZES = [f"{n}mm" for n in range(3, 15)]
CHOICES = json.dumps({"choices": ["Crack", "Rust"]})


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        *((name, CODES, ("single", CODES)) for name in ("diagnosis", "code", "class")),
        *((name, AGES, make_targets(AGES)) for name in ("boneage", "days", "calories", "bmi")),
        *((name, AGES, make_targets(AGES)) for name in ("age_at_diagnosis", "count_of_species")),
        *((name, AGES, ("single", list(map(str, AGES)))) for name in ("class_num", "disease", "Klasse")),
        ("age", INTERVALS, ("single", INTERVALS)),
        ("Gewicht", [f"{n},{n:02}" for n in range(90)], make_targets(n * 101 / 100 for n in range(90))),
        (
            "Gewicht",
            [f"{n / 2:g}".replace(".", ",") for n in range(90)],
            make_targets(n / 2 for n in range(90)),
        ),
        ("weight", [f"{n} kg" for n in AGES], make_targets(AGES)),
        ("coverage", [f"{n}%" for n in range(31)], make_targets(range(31))),
        ("price", [f"${n},000.50" for n in AGES], make_targets(1000 * n + 0.5 for n in AGES)),
        ("length", [f"{n}.125" for n in AGES], make_targets(n + 0.125 for n in AGES)),
        ("angle", range(-20, 20), make_targets(range(-20, 20))),
        ("label", range(100), ("single", list(map(str, range(100))))),
        ("label", ["30 km/h", "50 km/h", "70 km/h"], ("single", ["30 km/h", "50 km/h", "70 km/h"])),
        ("age_group", [1, 2, 3], ("single", ["1", "2", "3"])),
        ("label", ["a", "b", "unlabeled"], ("single", ["a", "b", None])),
        ("label", ["a", "b", "unknown"], ("single", ["a", "b", "unknown"])),
        ("tags", ["cat|dog", "cat;bird"], ("multi", [("cat", "dog"), ("bird", "cat")])),
        ("choice", ["Crack", "Rust", CHOICES], ("multi", [("Crack",), ("Rust",), ("Crack", "Rust")])),
        ("label", ["1,0,1", "0,1,0", "0,0,0"], ("multi", [("0", "2"), ("1",), ()])),
        ("label", ["[0, 1]", "[1, 0]"], ("single", ["1", "0"])),
        ("label", ["[True, True]", "[false, true]"], ("multi", [("0", "1"), ("1",)])),
        *((name, BREEDS, ("single", BREEDS)) for name in ("label", "labels", "breed")),
        ("category", GARMENTS, ("single", GARMENTS)),
        ("label", ["0.0", "1.0"], ("single", ["0.0", "1.0"])),
    ],
)
def test_column_with_one_reading_needs_no_option(image_directory, name, cells, expected):
    path = write_table(image_directory, [name], zip(repeat_values(cells)))
    assert read_labels(path, len(cells)) == expected


@pytest.mark.parametrize(
    ("name", "cells", "line", "options", "expected"),
    [
        ("weight", [f"{n:_}".replace("_", ".") for n in GRAMS], 52, {"decimal_mark": ","}, make_targets(GRAMS)),
        ("weight", [f"1.0{n}" for n in AGES], 2, {"decimal_mark": "."}, make_targets((1000 + n) / 1000 for n in AGES)),
        ("label", TAG_PAIRS, 2, {"tag_separator": " "}, ("multi", [tuple(cell.split()) for cell in TAG_PAIRS])),
        ("labels", GARMENTS, 2, {"tag_separator": " "}, ("multi", [tuple(sorted(c.split())) for c in GARMENTS])),
        ("label", GARMENTS, 2, {"task": "single"}, ("single", GARMENTS)),
        *((name, SIZES, 9, {"task": "single"}, ("single", SIZES)) for name in ("size", "diameter", "bolt")),
        ("size", ["1.5mm", "2mm", "2.5mm"], 2, {"task": "single"}, ("single", ["1.5mm", "2mm", "2.5mm"])),
        ("label", ["1.0", "2.0", "4.0"], 2, {"task": "regression"}, make_targets([1, 2, 4])),
        ("label", ["1.5", "2.5", "4.0"], 2, {"task": "regression"}, make_targets([1.5, 2.5, 4])),
        ("label", ["3", "3,7", "7"], 3, {"tag_separator": ","}, ("multi", [("3",), ("3", "7"), ("7",)])),
        ("count", range(9), 2, {"task": "regression"}, make_targets(range(9))),
        ("Popularity", range(1, 101), 101, {"task": "regression"}, make_targets(range(1, 101))),
        *((name, range(11), 12, {"task": "regression"}, make_targets(range(11))) for name in ("target", "type_ratio")),
        ("label", [f"{n}.0" for n in range(11)], 12, {"task": "regression"}, make_targets(range(11))),
        ("label", INTERVALS, 2, {"task": "single"}, ("single", INTERVALS)),
        ("label", ["a;b;b", "a;c;d"], 2, {"task": "single"}, ("single", ["a;b;b", "a;c;d"])),
        ("label", ["a", "b", "unlabeled", "NA"], 5, {"missing_values": "NA"}, ("single", ["a", "b", None, None])),
        ("grade", ["0", "0.5", "1"], 3, {"task": "single"}, ("single", ["0", "0.5", "1"])),
        ("age", [*AGES, -999], 42, {"missing_values": "-999"}, make_targets([*AGES, None])),
        ("age", [*AGES, "9999.0"], 42, {"missing_values": "9999.0"}, make_targets([*AGES, None])),
        ("label", [0, 1, 2, -1], 5, {"missing_values": "-1"}, ("single", ["0", "1", "2", None])),
        ("label", [0, 1, -1], 4, {"missing_values": "none"}, ("single", ["0", "1", "-1"])),
        ("label", ["a", "b", -1], 4, {"missing_values": "-1"}, ("single", ["a", "b", None])),
        ("label", ["OK", "NG", "NA"], 4, {"missing_values": "NA"}, ("single", ["OK", "NG", None])),
        ("tags", SIGNS, 2, {"tag_separator": "none"}, ("multi", list(zip(SIGNS)))),
        ("tags", ["a b", "a", ""], 2, {"tag_separator": " "}, ("multi", [("a", "b"), ("a",), ()])),
        ("label", ["a", "b", "a+b"], 4, {"tag_separator": "+"}, ("multi", [("a",), ("b",), ("a", "b")])),
    ],
)
def test_ambiguous_column_is_rejected_with_its_options(image_directory, name, cells, line, options, expected):
    path = write_table(image_directory, [name], zip(repeat_values(cells)), ";")
    with pytest.raises(zoo.ZooError, match=re.escape(f"line {line}: {name} is '{cells[line - 2]}'")) as error:
        read_index(path)
    assert options in parse_suggested_options(error.value)
    assert read_labels(path, len(cells), **options) == expected


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        ("weight", [*(f"{n} kg" for n in AGES), "900 g"], "line 42: weight is '900 g'; expected a number"),
        ("weight", ["1,5", "2,5", "3.5"], "line 4: weight is '3.5'; expected a number"),
        ("tags", ["a|b", "a,c", "c"], "line 3: tags is 'a,c', which may use a second tag separator"),
        ("label", ["1 0 0 1", "0 1 0 0", "0 2 0 0"], "line 4: 1 is '2'; expected 0 or 1"),
        ("label", ["1 0 0 1", "0 1 0 0", "0 1 0"], "line 4: 3 is .*; expected 0 or 1"),
        ("label", [f"tag{n} tag{n + 20} sky" for n in range(20)], "line 2: .* several tags"),
        ("size", [f"{n}mm" for n in AGES] * 3, "line 2: size is '20mm', which could be one class"),
        ("label", ["unlabeled"], "no other row has a label"),
        ("tags", ["", ""], "line 2 has no label"),
        ("label", ["cat", "dog"] * 10 + ["cat; blurry"], "line 22: label is 'cat; blurry', which could be one class"),
    ],
)
def test_inconsistent_cell_is_rejected_with_its_line(image_directory, name, cells, message):
    with pytest.raises(zoo.ZooError, match=message):
        read_index(write_table(image_directory, [name], zip(cells)))


def test_marker_among_regression_targets_has_one_option(image_directory):
    with pytest.raises(zoo.ZooError) as error:
        read_index(write_table(image_directory, ["age"], zip([*AGES, "NaN"])))
    assert parse_suggested_options(error.value) == [{"missing_values": "NaN"}]


def test_float_lists_are_regression_targets(image_directory):
    path = write_table(image_directory, ["label"], [["[0.5, 2]"], ["[1.5, 3]"]])
    assert read_labels(path, 2) == ("regression", [(0.5, 2), (1.5, 3)])


@pytest.mark.parametrize("label_column", [None, "crack,rust"])
def test_typo_in_indicator_columns_is_rejected(image_directory, label_column):
    rows = repeat_values([(0, 1), (1, 1), (1, 0)])
    rows[7] = (0, 2)
    with pytest.raises(zoo.ZooError, match="line 9: rust is '2'; expected 0 or 1"):
        read_index(write_table(image_directory, ["crack", "rust"], rows), label_column=label_column)


@pytest.mark.parametrize(
    ("last_row", "options", "last_label"),
    [
        (("1.0", "-1.0"), {"missing_values": "-1.0"}, None),
        (("1.0", "-1.0"), {"missing_values": "none"}, ("Edema",)),
        (("1.0", ""), {"missing_values": ""}, None),
        (("1.0", ""), {"task": "multi"}, ("Edema",)),
    ],
)
def test_uncertain_and_blank_indicators_need_an_option(image_directory, last_row, options, last_label):
    path = write_table(image_directory, ["Edema", "Fracture"], [("1.0", "1.0"), ("0.0", "0.0"), last_row])
    with pytest.raises(zoo.ZooError, match=f"line 4: Fracture is '{last_row[1]}'") as error:
        read_index(path, label_column="Edema,Fracture")
    assert options in parse_suggested_options(error.value)
    expected = ("multi", [("Edema", "Fracture"), (), last_label])
    assert read_labels(path, 3, label_column="Edema,Fracture", **options) == expected


def test_one_hot_columns_with_an_all_zero_row_are_ambiguous(image_directory):
    path = write_table(image_directory, "abc", [(1, 0, 0), (0, 1, 0), (0, 0, 0), (0, 0, 1)])
    with pytest.raises(zoo.ZooError, match="line 4 has no class"):
        read_index(path)
    assert read_labels(path, 4, task="single") == ("single", ["a", "b", None, "c"])
    assert "line 4" in read_index(path, task="single").notes[0]
    assert read_labels(path, 4, task="multi") == ("multi", [("a",), ("b",), (), ("c",)])


def test_single_indicator_column_is_a_tag(image_directory):
    path = write_table(image_directory, ["Edema", "Fracture"], [(1.0, 0.0), (0.0, 1.0)])
    assert read_labels(path, 2, label_column="Edema", task="multi") == ("multi", [("Edema",), ()])


@pytest.mark.parametrize("name", ["species", "grapheme"])
def test_columns_of_class_indices_are_not_regression_targets(image_directory, name):
    path = write_table(image_directory, [name, "color"], [(n % 30, n % 4) for n in range(ROW_COUNT)])
    with pytest.raises(zoo.ZooError, match=f"line 4: {name} is '2'"):
        read_index(path, label_column=f"{name},color")


def test_row_per_tag_keeps_spaces_in_names(image_directory):
    rows = zip(["Surface crack", "Surface rust", "Dent"])
    path = write_table(image_directory, ["class_name"], rows, image_count=2)
    assert read_labels(path, 2, task="multi") == ("multi", [("Dent", "Surface crack"), ("Surface rust",)])


def test_rows_with_zero_confidence_state_absence(image_directory):
    rows = [("/m/01", 1), ("/m/01", 0), ("/m/01", 0), ("/m/02", 1), ("/m/02", 1), ("/m/02", 0)]
    path = write_table(image_directory, ["LabelName", "Confidence"], rows, image_count=3)
    assert read_labels(path, 3, task="multi") == ("multi", [("/m/01", "/m/02"), ("/m/02",), ()])


def test_boolean_column_does_not_negate_tags_without_a_task(image_directory):
    path = write_table(image_directory, ["tags", "value"], [("a|b", 0), ("a", 1)])
    assert read_labels(path, 2) == ("multi", [("a", "b"), ("a",)])


def test_class_names_replace_class_indices(image_directory):
    names = ["Thistle", "Bramble", "Negative"]
    path = write_table(image_directory, ["Label", "Species"], repeat_values(enumerate(names)))
    assert read_index(path).labels == names
    assert read_index(path, label_column="Label").labels == ["0", "1", "2"]
    path = write_table(image_directory, ["Label", "Species"], [(n % 2, names[n % 3]) for n in range(12)])
    assert read_index(path).labels == ["0", "1"]
    path = write_table(image_directory, ["label", "site_name"], repeat_values(enumerate(names)))
    assert read_index(path).labels == ["0", "1", "2"]


def test_height_is_a_label_candidate_unless_there_is_a_width(image_directory):
    rows = [(150 + n % 40, "fm"[n % 2]) for n in range(ROW_COUNT)]
    with pytest.raises(zoo.ZooError, match="could be the labels: height, sex"):
        read_index(write_table(image_directory, ["height", "sex"], rows))
    path = write_table(image_directory, ["width", "height", "sex"], [(row[0], *row) for row in rows])
    assert read_index(path).labels == ["f", "m"]


VOCABULARIES = [
    ["cat", "dog", "bird", "fish", "horse"],
    ["hot dog", "dog", "sea lion", "lion", "stop sign"],
    ["Surface crack", "Surface rust", "Dent", "Deep crack", "No finding"],
    ["玫瑰", "雏菊", "café", "Ærø", "x-ray"],
    ["0", "1", "2", "3", "4", "5", "6", "7"],
]


def generate_indicators(generator, names, labels):
    true, false = generator.choice([(1, 0), (1.0, 0.0), ("TRUE", "FALSE"), ("yes", "no"), (1, -1), (1, "")])
    return names, [[true if name in tags else false for name in names] for tags in labels]


def generate_classes(generator):
    """Return a header, its rows, and the labels that they spell. The other generators return the same."""
    names = generator.choice([*VOCABULARIES, CODES[:12], ["crane, bird", "tench, Tinca tinca", "a/b"]])
    labels = generator.choices(names, k=ROW_COUNT)
    if generator.random() < 0.3 and names[0].isalpha():
        return *generate_indicators(generator, names, zip(labels)), labels
    return [generator.choice(["label", "class", "diagnosis", "Category", "target", "finding"])], zip(labels), labels


def generate_tags(generator):
    names, max_count = generator.choice(VOCABULARIES), generator.randint(2, 4)
    min_count = generator.randint(0, 2)
    labels = [generator.sample(names, generator.randint(min_count, max_count)) for _ in range(ROW_COUNT)]
    labels = list(map(sorted, labels)) if generator.random() < 0.5 else labels
    expected = [tuple(sorted(tags)) for tags in labels]
    if generator.random() < 0.25 and names[0].isalpha():
        return *generate_indicators(generator, sorted(names), labels), expected
    separators = ["|", ";", ",", ", ", " | ", "\n", "+"] + [" "] * all(" " not in name for name in names)
    format_tags = generator.choice([json.dumps, str, lambda tags: str(tuple(tags)), *(s.join for s in separators)])
    header = [generator.choice(["tags", "labels", "label", "finding", "Target"])]
    return header, zip(map(format_tags, labels)), expected


def generate_targets(generator):
    low, high = generator.choice([(2, 9), (20, 90), (900, 1200), (-50, 50), (2000, 3_000_000)])
    digit_count, grouping = generator.randint(0, 3), generator.choice(["", ","])
    values = [round(generator.uniform(low, high), digit_count) for _ in range(ROW_COUNT)]
    marks = str.maketrans(",.", generator.choice([",.", ".,", " ,", "\xa0,", "'."]))
    template = generator.choice(["{}", "{}", "{} kg", "{}%", "€{}"])
    cells = [template.format(f"{value:{grouping}.{digit_count}f}".translate(marks)) for value in values]
    return [generator.choice(["weight", "age", "turbidity", "Yield"])], zip(cells), list(zip(values))


def find_reachable_labels(path, options):
    """Return the labels under each sequence of suggested options that the parser accepts."""
    try:
        return [read_labels(path, ROW_COUNT, **options)[1]]
    except zoo.ZooError as error:
        assert re.search(r"line \d+", str(error))
        suggestions = [extra for extra in parse_suggested_options(error) if extra.keys().isdisjoint(options)]
        return [labels for extra in suggestions for labels in find_reachable_labels(path, options | extra)]


@pytest.mark.parametrize("generate_table", [generate_classes, generate_tags, generate_targets])
def test_random_tables_give_their_labels_or_an_error_whose_options_do(image_directory, generate_table):
    outcomes = Counter()
    for seed in range(100):
        generator = random.Random(seed)
        header, rows, expected = generate_table(generator)
        rows, expected = list(rows), list(expected)
        if len(header) == 1 and generator.random() < 0.25:
            marker = generator.choice(["NA", "#N/A", "nan", "-999", "unlabeled", "?"])
            for row in generator.sample(range(ROW_COUNT), 4):
                rows[row], expected[row] = [marker], None
        path = write_table(image_directory, header, rows, generator.choice(",;\t"))
        try:
            assert read_labels(path, ROW_COUNT)[1] == expected, f"seed {seed}"
            outcomes["parsed"] += 1
        except zoo.ZooError as error:
            assert expected in find_reachable_labels(path, {}), f"seed {seed}: {error}"
            outcomes["rejected"] += 1
    assert outcomes["parsed"] > outcomes["rejected"] > 0
