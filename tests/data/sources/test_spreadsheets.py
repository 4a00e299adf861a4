"""Workbooks as label tables, passed by path or discovered in a directory or archive."""

import shutil
import zipfile

import pytest
from data.sources.building import get_label, get_labels_by_file, read_index, summarize_index, write_files

import zoo
from zoo.data.sources import spreadsheets

openpyxl = pytest.importorskip("openpyxl")

HEADER = ["file", "label"]
ROWS = [[f"{n}.jpg", get_label(n)] for n in range(6)]
EXPECTED = {f"images/{n}.jpg": ("all", get_label(n)) for n in range(6)}


def write_workbook(path, edit=lambda workbook: None, **rows_by_sheet):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    edit(workbook)
    workbook.save(path)
    return path


@pytest.fixture
def root(tmp_path):
    return write_files(tmp_path / "data", "images/{0..5}.jpg")


@pytest.fixture(params=["file", "directory", "zip"])
def get_source(request):
    return {
        "file": lambda path: path,
        "directory": lambda path: path.parent,
        "zip": lambda path: shutil.make_archive(path.parent, "zip", path.parent),
    }[request.param]


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *ROWS],
        ROWS,
        [["Inspection of 2026"], ["Plant", "North"], [], HEADER, *ROWS[:2], [], [], *ROWS[2:]],
        [[], *([None, None, *row] for row in ROWS)],
        [["id", "label"], *([n, get_label(n)] for n in range(6))],
    ],
    ids=["header", "no_header", "title_and_empty_rows", "offset", "numeric_ids"],
)
def test_sheet_layouts(root, get_source, rows):
    path = write_workbook(root / "labels.xlsx", Legend=[["cat", "A feline"]], Empty=[], Data=rows)
    write_files(root, "~$labels.xlsx")
    index = read_index(get_source(path))
    assert get_labels_by_file(index) == EXPECTED and index.notes == []


def test_numeric_ids_match_zero_padded_file_names(tmp_path, get_source):
    root = write_files(tmp_path / "data", *(f"images/{n:03}.jpg" for n in range(95, 105)))
    path = write_workbook(root / "labels.xlsx", Data=[["id", "label"], *([n, n % 2] for n in range(95, 105))])
    expected = {f"images/{n:03}.jpg": ("all", str(n % 2)) for n in range(95, 105)}
    assert get_labels_by_file(read_index(get_source(path))) == expected


def test_numeric_cells_keep_their_values(root):
    weights = [900, 1.016, 1138, 2.5, 1e-7, 12.125]
    path = write_workbook(root / "a.xlsx", Data=[["file", "weight"], *([f"{n}.jpg", weights[n]] for n in range(6))])
    assert [sample.label for sample in read_index(path).splits["all"]] == [(weight,) for weight in weights]


@pytest.mark.parametrize(
    ("names", "sizes"), [(("Train", "Test"), {"train": 4, "test": 2}), (("May", "June"), {"all": 6})]
)
def test_several_sheets_are_splits_or_are_concatenated(root, get_source, names, sizes):
    path = write_workbook(root / "labels.xlsx", **{names[0]: [HEADER, *ROWS[:4]], names[1]: [HEADER, *ROWS[4:]]})
    assert summarize_index(read_index(get_source(path))) == (["cat", "dog"], sizes)


def test_conflicting_sheets_are_rejected_unless_one_is_hidden(root, get_source):
    sheets = {"Final": [HEADER, *ROWS], "Draft": [HEADER, ["0.jpg", "dog"]]}
    with pytest.raises(zoo.ZooError, match=r"labels.xlsx \[Draft\], row 2.*\[Final\], row 2"):
        read_index(get_source(write_workbook(root / "labels.xlsx", **sheets)))
    path = write_workbook(root / "labels.xlsx", lambda book: setattr(book["Draft"], "sheet_state", "hidden"), **sheets)
    assert get_labels_by_file(read_index(get_source(path))) == EXPECTED


def test_merged_cell_applies_to_each_of_its_rows(root):
    def merge_patients(workbook):
        workbook["Data"].merge_cells("C2:C4")
        workbook["Data"].merge_cells("C5:C7")

    rows = [[*HEADER, "patient_id"], *([*ROWS[n], n // 3 + 7] for n in range(6))]
    index = read_index(write_workbook(root / "labels.xlsx", merge_patients, Data=rows))
    assert [sample.group for sample in index.splits["all"]] == list("777888")


def test_error_cell_is_reported_with_its_row(root):
    path = write_workbook(root / "labels.xlsx", Data=[[], HEADER, *ROWS[:5], ["5.jpg", "#REF!"]])
    with pytest.raises(zoo.ZooError, match=r"\[Data\], row 8.*#REF!"):
        read_index(path)


def test_opendocument_workbook(root):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>" for row in [HEADER, *ROWS])
    with zipfile.ZipFile(root / "labels.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Data">{rows}</table:table>')
    assert get_labels_by_file(read_index(root)) == EXPECTED


def test_unrelated_workbooks_are_skipped_but_unmatched_labels_are_rejected(tmp_path):
    write_files(tmp_path, "{north,south}/{0..2}.jpg", "corrupt.xlsx")
    write_workbook(tmp_path / "budget.xlsx", Data=[["item", "cost"], ["camera", 1]])
    assert summarize_index(read_index(tmp_path)) == (["north", "south"], {"all": 6})
    write_workbook(tmp_path / "review.xlsx", Data=[["Review"], HEADER, ["a.jpg", "cat"]])
    with pytest.raises(zoo.ZooError, match=r"review\.xlsx .* matches none of the images"):
        read_index(tmp_path)


@pytest.mark.parametrize(("cell", "message"), [("XFD1048576", "Cell limit"), ("Z1000000", "20,000,000 cells")])
def test_sheet_size_is_limited(root, cell, message):
    path = write_workbook(root / "labels.xlsx", lambda book: book["Data"].__setitem__(cell, 1), Data=[HEADER, *ROWS])
    with pytest.raises(zoo.ZooError, match=message):
        read_index(path)


def test_uncompressed_size_is_limited(root, get_source, monkeypatch):
    path = write_workbook(root / "labels.xlsx", Data=[HEADER, *ROWS])
    monkeypatch.setattr(spreadsheets, "MAX_WORKBOOK_BYTES", path.stat().st_size)
    with pytest.raises(zoo.ZooError, match="uncompressed size exceeds"):
        read_index(get_source(path))


def test_truncated_workbook_is_rejected(root, get_source):
    path = write_workbook(root / "labels.xlsx", Data=[HEADER, *ROWS])
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(zoo.ZooError, match=r"Cannot read the workbook .*labels\.xlsx"):
        read_index(get_source(path))
