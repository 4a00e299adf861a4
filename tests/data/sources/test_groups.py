"""Group columns: inference from their names, and the values of --group-column."""

import pytest
from data.sources.building import format_table, get_label, read_index, write_files

import zoo
from zoo.data.samples import SourceOptions
from zoo.data.sources import index_source


def write_table(root, **formatters):
    """Write 12 images and a table with a label column and one column for each function of the row index."""
    formatters = {"path": "{}.jpg".format, "label": get_label} | formatters
    text = format_table(",".join(formatters), lambda n: ",".join(str(f(n)) for f in formatters.values()), range(12))
    return write_files(root, "{0..11}.jpg", {"a.csv": text}) / "a.csv"


def list_groups(index):
    """Return the sorted image numbers of each group."""
    groups = {}
    for sample in (sample for samples in index.splits.values() for sample in samples if sample.group):
        groups.setdefault(sample.group, []).append(int(sample.name.rpartition("/")[2].removesuffix(".jpg")))
    return sorted(map(sorted, groups.values()))


def get_triple(index):
    return index // 3


TRIPLES = [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11]]


@pytest.mark.parametrize("name", ["patient_id", "Patient ID", "subject", "lesion_id", "video", "StudyInstanceUID"])
def test_group_column_is_inferred_from_its_name(tmp_path, name):
    path = write_table(tmp_path, **{name: get_triple})
    for source in (path, tmp_path):
        index = read_index(source)
        assert (list_groups(index), index.layout["groups"], index.group_column) == (TRIPLES, f"4, by {name}", name)
        assert list_groups(read_index(source, group_column="none")) == []


@pytest.mark.parametrize(
    ("name", "format_value"),
    [
        ("patient_age", get_triple),
        ("lesion", get_triple),
        ("patient_id", str),
        ("patient_id", lambda n: 7),
        ("video", lambda n: n < 6),
        ("subject_id", lambda n: n % 2),
    ],
    ids=["attribute", "category", "unique", "constant", "boolean", "same_as_label"],
)
def test_other_columns_are_not_groups(tmp_path, name, format_value):
    assert list_groups(read_index(write_table(tmp_path, **{name: format_value}))) == []


def test_label_column_is_not_a_group_column(tmp_path):
    assert (
        list_groups(read_index(write_table(tmp_path, subject=get_triple), label_column="subject", task="single")) == []
    )


def test_nested_columns_use_the_coarsest_known_group(tmp_path):
    path = write_table(tmp_path, lesion_id=lambda n: n // 2, patient_id=lambda n: n // 4 if n < 8 else "")
    assert list_groups(read_index(path)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], [10, 11]]


def test_crossed_columns_are_rejected(tmp_path):
    path = write_table(tmp_path, patient=get_triple, study_id=lambda n: n % 3)
    with pytest.raises(zoo.ZooError, match=r"patient, study_id .* --group-column"):
        read_index(path)
    assert list_groups(read_index(path, group_column="patient")) == TRIPLES


def test_metadata_table_supplies_the_groups_of_class_directories(tmp_path):
    names = [f"{get_label(n)}/{n}.jpg" for n in range(12)]
    rows = format_table("", lambda n: f"{names[n]},p{n // 3}", range(12))
    index = read_index(write_files(tmp_path, *names, {"metadata.csv": f"file,patient_id\n{rows}"}))
    assert (index.labels, list_groups(index)) == (["cat", "dog"], TRIPLES)
    write_files(tmp_path, {"metadata.csv": f"file,subject\n{rows}"})
    with pytest.raises(zoo.ZooError, match=r"--label-column subject.*--group-column subject"):
        read_index(tmp_path)


def test_default_group_column_is_optional(tmp_path):
    path = write_table(tmp_path, module=lambda n: n // 6, patient=get_triple)
    assert len(list_groups(index_source(path, SourceOptions(), "module"))) == 2
    assert list_groups(index_source(path, SourceOptions(), "batch")) == TRIPLES
    with pytest.raises(zoo.ZooError, match="no column 'batch'"):
        read_index(path, group_column="batch")


def test_numbered_directories_under_many_parents_are_ambiguous(tmp_path):
    names = [f"patient{n // 3}/study{n % 3}/{n}.jpg" for n in range(12)]
    text = format_table("path,label", lambda n: f"{names[n]},{get_label(n)}", range(12))
    write_files(tmp_path, *names, {"a.csv": text})
    with pytest.raises(zoo.ZooError, match="folder1 for patient1, or folder2 for study0"):
        read_index(tmp_path, group_column="folder")
    assert list_groups(read_index(tmp_path, group_column="folder1")) == TRIPLES


def test_same_directory_in_several_classes_and_splits_is_one_group(tmp_path):
    write_files(tmp_path, *(f"{('train', 'val')[n % 3 == 0]}/{get_label(n)}/p{n // 3}/{n}.jpg" for n in range(12)))
    assert list_groups(read_index(tmp_path, label_column="folder", group_column="folder")) == TRIPLES


def test_default_holdout_does_not_divide_a_patient(shapes_directory):
    pandas = pytest.importorskip("pandas")
    paths = sorted(shapes_directory.glob("*/*"))
    patients = {path.read_bytes(): number % 10 for number, path in enumerate(paths)}
    frame = pandas.DataFrame({"path": paths, "label": [p.parent.name for p in paths], "patient": patients.values()})

    def find_shared_patients(**options):
        splits = zoo.ImageData(frame, **options).validated.splits
        train, val = ({patients[sample.read_bytes()] for sample in splits[name]} for name in ("train", "val"))
        assert val
        return train & val

    assert find_shared_patients(group_column="none") and not find_shared_patients()
