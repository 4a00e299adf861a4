"""Evaluation excludes every image that the model was trained on."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from PIL import Image
from support import (
    SHAPE_LABELS,
    load_pretrained_model,
    make_tiny_model,
    make_trainer,
    read_metrics,
    run_finetune,
    run_tiny_finetune,
)

import zoo
from zoo.data.synthetic import draw_shapes
from zoo.data.training_record import TrainingRecord

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


@pytest.fixture(scope="module")
def trained_model(shapes_directory, tmp_path_factory):
    return run_tiny_finetune(shapes_directory, tmp_path_factory.mktemp("run"), mode="head")


def read_holdout(out):
    return set(json.loads((out / "split.json").read_text())["val"].values())


def test_exclusion_is_independent_of_model_and_data_paths(trained_model, shapes_directory, tmp_path, monkeypatch):
    out, run_metrics = trained_model.run_folder, read_metrics(trained_model.run_folder)
    trained_model.save_pretrained(tmp_path / "copy")
    monkeypatch.setenv("HOME", str(out.parent))
    moved = shutil.copytree(shapes_directory, tmp_path / "moved")
    (moved / "circle").rename(moved / "Circle")
    for index, path in enumerate(sorted(moved.glob("*/*"))):
        path.rename(path.with_stem(f"photo{99 - index}"))
    rows = "".join(f"{path},{path.parent.name}\n" for path in shapes_directory.glob("*/*"))
    (tmp_path / "list.csv").write_text("path,label\n" + rows)
    models = (trained_model, zoo.load(out), f"~/{out.name}", tmp_path / "copy", zoo.convert(out / "last.ckpt"))
    cases = [(shapes_directory, model) for model in models] + [(moved, out), (tmp_path / "list.csv", out)]
    for data, model in cases:
        metrics = zoo.evaluate(data, model, device="cpu")
        assert (metrics["top1"], metrics["samples"], metrics["set_aside"]) == (run_metrics["top1"], 6, 24)
    counts = {
        split: zoo.evaluate(shapes_directory, trained_model, split)["samples"] for split in ("val", "train", "all")
    }
    assert counts == {"val": 6, "train": 24, "all": 30}


def test_data_with_only_training_images_is_rejected(shapes_directory, tmp_path):
    make_trainer(tmp_path).fit(model := load_pretrained_model(), zoo.ImageData(shapes_directory, val_fraction=0))
    with pytest.raises(zoo.ZooError, match=r"trained on all 30.*--split all"):
        zoo.evaluate(shapes_directory, model)
    model.save_pretrained(tmp_path / "model")
    assert zoo.evaluate(shapes_directory, zoo.load(tmp_path / "model", pretrained=False))["samples"] == 30


def test_second_finetune_holds_out_only_images_unseen_by_earlier_runs(trained_model, shapes_directory, tmp_path):
    extended = shutil.copytree(shapes_directory, tmp_path / "data")
    shutil.copy(draw_shapes(tmp_path / "new", 1, seed=5) / "circle/000.png", extended / "circle/new.png")
    run_tiny_finetune(extended, tmp_path / "second", model=trained_model.run_folder, seed=7, mode="head")
    assert read_holdout(tmp_path / "second") == read_holdout(trained_model.run_folder)
    assert zoo.evaluate(extended, tmp_path / "second")["set_aside"] == 25


def test_duplicates_across_splits_are_excluded_and_across_classes_reported(shapes_directory, tmp_path, capsys):
    data = tmp_path / "data"
    shutil.copytree(shapes_directory, data / "train")
    draw_shapes(data / "val", per_class=2, size=48, seed=1)
    shutil.copy(shapes_directory / "square/003.png", data / "val/square/copy.png")
    shutil.copy(shapes_directory / "circle/001.png", data / "train/square/duplicate.png")
    model = run_tiny_finetune(data, tmp_path / "run", mode="head")
    for metrics in (read_metrics(tmp_path / "run"), zoo.evaluate(data, model)):
        assert (metrics["samples"], metrics["set_aside"]) == (6, 1)
    duplicates = ["train/circle/001.png", "train/square/duplicate.png"]
    assert read_metrics(tmp_path / "run")["duplicates_across_classes"] == [duplicates]
    assert " = ".join(duplicates) in capsys.readouterr().err


def test_training_record_is_pushed_but_not_exported(trained_model, shapes_directory, hub_server, tmp_path):
    zoo.export(trained_model, tmp_path / "model.pt2")
    pushed_files = trained_model.push_to_hub("me/mine").files
    key = trained_model.spec.trained_on.trained[0].tobytes()
    assert key in pushed_files["trained_on.digests"] and key not in (tmp_path / "model.pt2").read_bytes()
    metrics = zoo.evaluate(shapes_directory, "me/mine")
    assert (metrics["samples"], metrics["set_aside"]) == (6, 24)
    run_tiny_finetune(shapes_directory, tmp_path / "second", model="me/mine", seed=3, mode="head")
    assert read_holdout(tmp_path / "second") == read_holdout(trained_model.run_folder)


def test_missing_training_record_is_reported(trained_model, shapes_directory, tmp_path, capsys):
    trained_model.save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "trained_on.digests").unlink()
    data = shutil.copytree(shapes_directory, tmp_path / "data" / "train").parent
    assert zoo.evaluate(data, tmp_path / "model")["samples"] == 30
    assert "no full record" in capsys.readouterr().err
    run_tiny_finetune(data, tmp_path / "second", model=tmp_path / "model", mode="head")
    assert "no full record" in capsys.readouterr().err


def test_evaluate_uses_the_group_column_of_the_run(shapes_directory, tmp_path):
    paths = sorted(shapes_directory.glob("*/*"))
    rows = [f"{path},{path.parent.name},m{int(path.stem) // 2}\n" for path in paths]
    for name, subset in (("first.csv", rows[::2]), ("second.csv", rows)):
        (tmp_path / name).write_text("path,label,module\n" + "".join(subset))
    run_tiny_finetune(tmp_path / "first.csv", tmp_path / "run", mode="head", group_column="module")
    assert zoo.evaluate(tmp_path / "second.csv", tmp_path / "run")["set_aside"] == 24
    assert zoo.evaluate(tmp_path / "second.csv", tmp_path / "run", group_column="none")["set_aside"] == 12


def test_training_record_of_1_3_million_keys_is_under_11_megabytes(trained_model, shapes_directory, tmp_path):
    model = trained_model.copy()
    large_record = TrainingRecord(np.random.default_rng(0).integers(-(2**63), 2**63, 1_300_000))
    object.__setattr__(model.spec, "trained_on", model.spec.trained_on | large_record)
    model.save_pretrained(tmp_path)
    assert 10e6 < (tmp_path / "trained_on.digests").stat().st_size < 11e6
    assert zoo.evaluate(shapes_directory, tmp_path)["samples"] == 6


OPERATIONS = ("finetune", "fit", "continue", "save", "rename", "add", "resplit")


@hypothesis.settings(max_examples=6)
@hypothesis.given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 9)), min_size=4, max_size=6))
def test_no_sequence_of_operations_evaluates_a_training_image(operations):
    """Each image has a unique solid color, so that hooks can identify the images that the network receives."""
    trained, evaluated = set(), set()

    def get_colors(batch):
        return set(batch[:, 0, 16, 16].tolist())

    record_batch = LambdaCallback(on_train_batch_start=lambda _, __, batch, ___: trained.update(get_colors(batch[0])))

    class RecordingClassifier(zoo.Classifier):
        def normalize_images(self, images):
            if images.dtype == torch.uint8:
                evaluated.update(get_colors(images))
            return super().normalize_images(images)

    with tempfile.TemporaryDirectory() as temporary_directory:
        root, shades = Path(temporary_directory), iter(range(256))
        data, model, resumable_run = (
            root / "data",
            make_tiny_model("se", RecordingClassifier, labels=SHAPE_LABELS),
            None,
        )

        def add_images(count):
            for shade in (next(shades) for _ in range(count)):
                (directory := data / "train" / SHAPE_LABELS[shade % 3]).mkdir(parents=True, exist_ok=True)
                Image.new("RGB", (32, 32), (shade, 0, 0)).save(directory / f"{shade}.png")

        add_images(15)
        for index, (operation, seed) in enumerate([("finetune", 0), *operations]):
            options = {"mode": "head", "trainer__callbacks": [record_batch]}
            if operation == "finetune" or (operation == "continue" and not resumable_run):
                resumable_run = {"out": root / f"run{index}", "seed": seed, "epochs": 1}
                model = run_finetune(data, model=model, **resumable_run, **options)
            elif operation == "continue":
                resumable_run["epochs"] += 1
                model = run_finetune(data, model=model, resume=True, **resumable_run, **options)
            elif operation == "fit":
                images = zoo.ImageData(data, seed=seed, batch_size=4)
                make_trainer(root, callbacks=[record_batch], limit_train_batches=3).fit(model, images)
            elif operation == "save":
                model.save_pretrained(root / f"saved{index}")
                model = RecordingClassifier.from_pretrained(root / f"saved{index}")
            elif operation == "rename":
                data = data.rename(root / f"data{index}")
                for path in list(data.glob("*/*/*")):
                    path.rename(path.with_stem(f"{seed}-{path.stem[::-1]}-{index}"))
            elif operation == "add":
                add_images(seed + 1)
            else:
                for path in sorted(data.glob("train/*/*"))[seed % 3 :: 4]:
                    (data / "val" / path.parent.name).mkdir(parents=True, exist_ok=True)
                    shutil.copy(path, data / "val" / path.parent.name)
            resumable_run = None if operation in ("fit", "add", "resplit") else resumable_run
            evaluated.clear()
            try:
                metrics = zoo.evaluate(data, model, device="cpu")
            except zoo.ZooError as error:
                assert "trained on all" in str(error)
            else:
                assert trained and not evaluated & trained and len(evaluated) <= metrics["samples"]
                assert evaluated


def test_evaluate_takes_the_task_of_a_multiclass_model(shapes_directory, tmp_path):
    """Small integers under this name could also be a count, so without a model they need --task."""
    rows = [f"{path},{index % 4}" for index, path in enumerate(sorted(shapes_directory.glob("*/*.png")))]
    (table := tmp_path / "labels.csv").write_text("\n".join(["path,spots", *rows]))
    with pytest.raises(zoo.ZooError, match="--task"):
        zoo.inspect(table)
    model = zoo.load("test_resnet", pretrained=False, labels=["0", "1", "2", "3"], image_size=32)
    assert zoo.evaluate(table, model)["samples"] == 30
