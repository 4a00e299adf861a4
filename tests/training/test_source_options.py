"""Source options of a resumed run: the checkpoint supplies the task, and finished folds are kept if they are valid."""

import pytest
from support import run_tiny_finetune

import zoo


def write_table(shapes_directory, path, header, format_cells):
    rows = (f"{image},{format_cells(n, image)}" for n, image in enumerate(sorted(shapes_directory.glob("*/*"))))
    path.write_text("\n".join([f"path,{header}", *rows]))
    return path


def test_checkpoint_supplies_the_task_of_an_ambiguous_column(shapes_directory, tmp_path):
    table = write_table(shapes_directory, tmp_path / "a.csv", "grade", lambda n, image: n // 10 / 2)
    with pytest.raises(zoo.ZooError, match="--task"):
        zoo.inspect(table)
    model = run_tiny_finetune(table, tmp_path / "run", task="single", mode="head")
    assert run_tiny_finetune(table, tmp_path / "run", resume=True, mode="head").labels == model.labels


def test_folds_are_kept_unless_inferred_groups_change_them(shapes_directory, tmp_path, capsys):
    def format_cells(number, image):
        is_val = number % 10 > 7
        return f"{image.parent.name},{'val' if is_val else 'train'},{number % 10 // 2}"

    table = write_table(shapes_directory, tmp_path / "a.csv", "label,use,patient", format_cells)

    def trains_folds(**options):
        run_tiny_finetune(table, tmp_path / "run", folds=2, mode="head", resume=True, split_column="use", **options)
        return "Fold 1" in capsys.readouterr().err

    assert trains_folds(group_column="none")
    assert not trains_folds(group_column="none", missing_values="none")
    assert trains_folds()


def test_evaluate_uses_the_group_column_of_the_run(shapes_directory, tmp_path):
    def format_cells(number, image):
        return f"{image.parent.name},{'val' if number % 10 > 6 else 'train'},m{number // 2}"

    table = write_table(shapes_directory, tmp_path / "a.csv", "shape,split,module", format_cells)
    rows = table.read_text().splitlines()
    del rows[8::10]  # The run never sees the three val images whose modules are also in train.
    (tmp_path / "b.csv").write_text("\n".join(rows))
    run_tiny_finetune(tmp_path / "b.csv", tmp_path / "run", group_column="module", mode="head")
    assert zoo.evaluate(table, tmp_path / "run")["samples"] == 6
    assert zoo.evaluate(table, tmp_path / "run", label_column="shape", group_column="none")["samples"] == 9
