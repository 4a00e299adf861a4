"""Best-epoch selection, calibration, thresholds, grouped splits and cross-validation, in end-to-end runs."""

import csv
import random
import shutil
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_metrics, run_finetune, run_tiny_finetune

import zoo
from zoo.data.synthetic import draw_shapes
from zoo.training.cross_validation import compute_fold_hash


def test_rare_class_is_calibrated_and_reaches_requested_recall(shapes_directory, tmp_path, run_cli):
    """The data has one circle and one square, repeated. A third of the squares are `flawed`, so none can be memorized.

    Balanced sampling weights each flawed image 100 / 24 times. The uncalibrated optimum for a square is then
    100 / (100 + 48), which gives a mean probability of 0.39, against a true frequency of 24 / 124 = 0.19.
    """
    pairs = []
    for shape, label, count in (("circle", "sound", 52), ("square", "sound", 48), ("square", "flawed", 24)):
        content = (shapes_directory / shape / "000.png").read_bytes()
        for index in range(len(pairs), len(pairs) + count):
            (path := tmp_path / f"{index}.png").write_bytes(content + bytes([index]))  # Avoids deduplication.
            pairs.append((path, label))
    options = {"mode": "head", "balance": True, "val_fraction": 0.4, "recall": 0.9, "epochs": 8}
    options |= {"trainer__check_val_every_n_epoch": 8}  # Selects the last, converged epoch.
    model = run_finetune(pairs, tmp_path / "run", **options)
    uncalibrated = run_finetune(pairs, tmp_path / "raw", calibrate=False, **options)
    rows, raw_rows = (classifier.predict([path for path, _ in pairs]) for classifier in (model, uncalibrated))
    mean, raw_mean = (sum(dict(row)["flawed"] for row in predictions) / 124 for predictions in (rows, raw_rows))
    assert abs(mean - 24 / 124) < 0.05 and raw_mean > 24 / 124 + 0.1

    metrics, threshold = read_metrics(tmp_path / "run"), model.thresholds["flawed"]
    assert metrics["monitor"] == "auroc" and metrics["at_threshold"]["flawed"]["recall"] >= 90
    assert [row.decision for row in rows] == [
        ["flawed" if dict(row)["flawed"] >= threshold else "sound"] for row in rows
    ]
    assert zoo.evaluate(pairs, model)["ece"] == pytest.approx(metrics["ece"], abs=0.02)
    model.thresholds = {"flawed": 0}
    model.save_pretrained(tmp_path / "copy")
    assert ": flawed" in run_cli("predict", pairs[0][0], "--model", tmp_path / "copy")[1]
    with pytest.raises(zoo.ZooError, match="from 0 to 1"):
        model.thresholds = {"flawed": 50}


@pytest.mark.parametrize(("monitor", "expected_epoch"), [("top1", 1), ("ece", 2), ("loss", 3)])
def test_monitor_selects_the_best_epoch(monitor, expected_epoch, shapes_directory, tmp_path, monkeypatch):
    curves = {"top1": [90, 80, 70, 60], "ece": [9, 1, 5, 7], "loss": [0.9, 0.8, 0.1, 0.7]}
    compute_metrics = zoo.Classifier.compute_metrics

    def compute_scripted_metrics(model, *arguments):
        return compute_metrics(model, *arguments) | {name: curve[model.current_epoch] for name, curve in curves.items()}

    monkeypatch.setattr(zoo.Classifier, "compute_metrics", compute_scripted_metrics)
    run_tiny_finetune(shapes_directory, tmp_path, monitor=monitor, epochs=4, mode="head")
    metrics = read_metrics(tmp_path)
    assert [row[f"val_{monitor}"] for row in metrics["history"]] == curves[monitor]
    assert metrics["best_epoch"] == expected_epoch


@given(seed=st.integers(0, 999), groups=st.integers(4, 20), folds=st.integers(2, 4))
def test_groups_do_not_span_splits_and_folds_cover_each_image_once(shapes_directory, seed, groups, folds):
    pandas = pytest.importorskip("pandas")
    paths, rng = zoo.find_images(shapes_directory), random.Random(seed)
    group_ids = rng.sample([n % groups for n in range(30)], 30)
    group_names = [rng.choice(("p{}", "P{}", " P {} ")).format(number) for number in group_ids]
    frame = pandas.DataFrame({"path": paths, "patient": group_names, "label": ["a", "b", "c"] * 10})

    def get_val_indices(**options):
        splits = zoo.ImageData(frame, group_column="patient", seed=seed, **options).validated.splits
        train, val = ([paths.index(s.origin) for s in splits[name]] for name in ("train", "val"))
        assert val and {group_ids[n] for n in train}.isdisjoint(group_ids[n] for n in val)
        return val

    assert len(get_val_indices()) <= 15
    assert sorted(n for index in range(folds) for n in get_val_indices(fold=(index + 1, folds))) == [*range(30)]


def test_groups_that_span_predefined_splits_are_excluded_from_validation(shapes_directory, tmp_path, capsys):
    data, rows = tmp_path / "data", ["file,patient,label"]
    for number, path in enumerate(sorted(shapes_directory.glob("*/*"))):
        name = f"{'val' if number % 10 > 6 else 'train'}/{path.parent.name}/{path.name}"
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, data / name)
        rows.append(f"{name},{number // 2},{path.parent.name}")
    (data / "labels.csv").write_text("\n".join(rows))
    model = run_tiny_finetune(data, tmp_path / "run", group_column="patient", mode="head")
    assert "Excluded 3 val images" in capsys.readouterr().err
    assert read_metrics(tmp_path / "run")["samples"] == 6
    assert zoo.evaluate(data, model, label_column="label")["samples"] == 6
    ungrouped = run_tiny_finetune(data, tmp_path / "other", label_column="label", mode="head")
    assert zoo.evaluate(data, ungrouped, group_column="patient")["set_aside"] == 3


def test_cross_validation_finds_label_errors_and_reuses_finished_folds(tmp_path, run_cli):
    shapes = draw_shapes(tmp_path / "shapes", per_class=100, size=48)
    data, out = tmp_path / "data", tmp_path / "run"
    for name in ("circle", "triangle"):
        shutil.copytree(shapes / name, data / name)
    (data / "circle" / "007.png").rename(data / "triangle" / "stray.png")
    command = ("finetune", data, "--out", out, "--folds=3", "--mode=head", "--image-size=64")
    code, stdout, _ = run_cli(*command, "--epochs=2", "--resume")
    folds, rows = read_metrics(out)["folds"], list(csv.DictReader((out / "out_of_fold.csv").open()))
    assert code == 0 and "3 folds' mean top-1" in stdout
    assert folds["interval"][0] <= folds["mean"] <= folds["interval"][1]
    assert len({row["path"] for row in rows}) == len(rows) == 200
    is_correct = [float(row[row["given"]]) > 0.5 for row in rows]
    assert folds["mean"] == pytest.approx(sum(is_correct) / 2, abs=0.2)  # The folds differ in size.
    assert "triangle/stray.png" in folds["likely_mislabelled"][:2]
    assert "stray.png" in (out / "report.html").read_text().partition("Likely mislabelled")[2]
    assert "Fold 1" not in run_cli(*command, "--epochs=2", "--resume")[2]
    assert read_metrics(out)["folds"] == folds


def test_fold_hash_matches_released_versions():
    """`--resume` deletes the finished folds of any run whose hash changes. A new field counts only when it is set."""

    @dataclass(frozen=True)
    class ExtendedPreprocessing(zoo.Preprocessing):
        new_field: int = 0

    data = zoo.DataSettings("data", label_column="label", group_column=2)
    config = zoo.Config(folds=3, image_size=(32, 64), data=data, trainer={"max_epochs": 2, "max_steps": -1})

    def compute_hash(preprocessing_class, **fields):
        transform = preprocessing_class(integer_scale=((0, 4095),), **fields)
        model = SimpleNamespace(transform=transform, spec=SimpleNamespace(architecture="se_resnet18"))
        return compute_fold_hash(config, model, "0" * 64)

    assert compute_hash(zoo.Preprocessing) == compute_hash(ExtendedPreprocessing) == "361d532ebb1428a1"
    assert compute_hash(ExtendedPreprocessing, new_field=1) != "361d532ebb1428a1"
