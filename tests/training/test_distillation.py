"""Runs with `teacher` and `unlabeled`. A pretrained teacher separates the shapes, unlike the tiny student alone."""

import json
import shutil

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from PIL import Image
from support import has_same_weights, make_tiny_model, read_metrics, run_python, run_tiny_finetune

import zoo
from zoo.data.synthetic import draw_shapes
from zoo.tasks import TASKS
from zoo.training.distillation.probe import fit_probe
from zoo.training.distillation.selection import Comparison

FIXED_AUGMENTATION = {"flip": True, "upside_down": False, "turn": False, "min_crop": 0.7, "resize": "squash"}


class BatchRecorder(Callback):
    """Records the distilled student's batches and the names of its images, and raises at `failing_step`."""

    def __init__(self, failing_step=None):
        self.failing_step, self.batches, self.names = failing_step, [], set()

    def __deepcopy__(self, memo):
        return self

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if pl_module.feature_loss:
            if trainer.global_step == self.failing_step:
                raise InterruptedError
            self.batches.append(batch)
            self.names |= {sample.name for sample in trainer.train_dataloader.dataset.cache.samples}


@pytest.fixture(scope="module")
def teacher():
    return zoo.load("resnet18", image_size=96)


@pytest.fixture(scope="module")
def pool_directory(tmp_path_factory):
    return draw_shapes(tmp_path_factory.mktemp("pool"), per_class=6, size=48, seed=1)


def run_distillation(data, out, recorder=None, **options):
    callbacks = {"trainer__callbacks": [recorder]} if recorder else {}
    return run_tiny_finetune(data, out, **{"finetune_teacher__": False} | FIXED_AUGMENTATION | callbacks | options)


def test_no_held_out_image_or_copy_reaches_the_student(teacher, tmp_path):
    rng, data, pool = np.random.default_rng(0), tmp_path / "data", tmp_path / "pool"
    for split, count, seed in (("train", 8, 0), ("val", 3, 1), ("test", 1, 2), ("more", 3, 3)):
        for path in draw_shapes(data / split, count, 96, seed).glob("*/*.png"):
            texture = Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8)).resize((96, 96))
            Image.blend(Image.open(path), texture, 0.25).save(path)
    shutil.move(data / "more", pool)
    expected_names = {path.relative_to(pool).as_posix() for path in pool.glob("*/*")}
    for index, path in enumerate([*data.glob("val/*/*"), *data.glob("test/*/*")]):
        shutil.copy(path, pool / f"copy-{index}.png")
        Image.open(path).resize((80, 80)).save(pool / f"resized-{index}.jpg", quality=80)
    recorder = BatchRecorder()
    run_distillation(data, tmp_path / "run", recorder, teacher=teacher, unlabeled=pool)
    pool_names = {name for name in recorder.names if not name.startswith("train/")}
    assert pool_names <= expected_names and len(pool_names) >= 6


def test_holdout_in_the_pool_is_excluded_and_the_pool_is_recorded(teacher, shapes_directory, pool_directory, tmp_path):
    recorder, unlabeled = BatchRecorder(), [shapes_directory, pool_directory]
    options = {"teacher": teacher, "unlabeled": unlabeled, "epochs": 2, "val_fraction": 0.5}
    run_distillation(shapes_directory, tmp_path, recorder, **options)
    summary, metrics = read_metrics(tmp_path)["distillation"], read_metrics(tmp_path)
    assert (metrics["samples"], summary["teacher_fit"]) == (15, "probe")
    assert 12 <= summary["unlabeled_samples"] <= 18 and summary["teacher_score"] > summary["baseline_score"]
    assert metrics["top1"] == summary["distilled_score" if summary["is_distilled"] else "baseline_score"]
    trained_keys = torch.load(tmp_path / "last.ckpt")["trained_on"]["trained"]
    assert len(trained_keys) == 15 + summary["unlabeled_samples"]
    holdout_keys = [
        int(digest[:16], 16) for digest in json.loads((tmp_path / "split.json").read_text())["val"].values()
    ]
    assert not np.isin(np.array(holdout_keys, np.uint64).view(np.int64), trained_keys).any()
    # Neither the teacher nor the projection is stored.
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 4 * sum(p.numel() for p in teacher.parameters())
    assert not (tmp_path / "added.safetensors").exists()


def test_student_learns_from_the_pool_and_ignores_another_domain(teacher, shapes_directory, tmp_path):
    pool, rng = draw_shapes(tmp_path / "pool", 30, 48, seed=1), np.random.default_rng(0)
    noise = [rng.integers(256, size=(48, 48, 3), dtype=np.uint8) for _ in range(20)]
    recorder, unlabeled = BatchRecorder(), {"shapes": pool, "noise": noise}
    options = {"teacher": teacher, "unlabeled": unlabeled, "teacher_passes__": 400}
    run_distillation(shapes_directory, tmp_path / "run", recorder, **options)
    assert not any("item" in name for name in recorder.names)
    state = torch.load(tmp_path / "run" / "last.ckpt")["callbacks"]["Distillation"]
    assert state["targets"].shape[1:] == (3, 3) and len(state["targets"]) > 24 + 80
    # The pool's classes are in order, and each cached view has its image's class.
    predictions = state["targets"][24:].argmax(2)
    assert (predictions[:25] == 0).float().mean() > 0.7 and (predictions[-25:] == 2).float().mean() > 0.7


@pytest.mark.parametrize("task", ["single", "multi", "regression"])
def test_blank_rows_join_the_pool_in_each_task(teacher, shapes_directory, tmp_path, task):
    cells = {
        "single": {"circle": "circle", "square": "square", "triangle": "triangle"},
        "multi": {"circle": "round", "square": "pointed|even", "triangle": "pointed"},
        "regression": {"circle": "1000.5", "square": "1004.5", "triangle": "1003.5"},
    }[task]
    blank = "unlabeled" if task == "multi" else ""  # A blank cell of tags means that there are none.
    paths = sorted(shapes_directory.glob("*/*.png"))
    rows = [f"{path},{cells[path.parent.name] if i % 10 else blank}" for i, path in enumerate(paths)]
    (table := tmp_path / "labels.csv").write_text("\n".join(["path,target", *rows]))
    recorder, options = BatchRecorder(), {"teacher": teacher, "task": task, "mixup": 0.2, "val_fraction": 0.3}
    model = run_distillation(table, tmp_path / "run", recorder, **options)
    assert model.task == task and read_metrics(tmp_path / "run")["distillation"]["unlabeled_samples"] >= 2
    targets = torch.cat([targets[:, : len(model.labels)] for _, targets in recorder.batches])
    low, high = (998, 1007) if task == "regression" else (0, 1)
    assert low <= targets.min() < targets.max() <= high


def test_useless_teacher_returns_the_model_trained_alone(shapes_directory, pool_directory, tmp_path, capsys):
    teacher = make_tiny_model("se")
    for parameter in teacher.parameters():
        parameter.detach().zero_()
    options = {"model": "dca_se_resnet18", "image_size": 64, "mode": "head", "val_fraction": 0.5}
    expected = run_distillation(shapes_directory, tmp_path / "alone", **options)
    options |= {"teacher": teacher, "unlabeled": pool_directory, "finetune_teacher__": None}
    assert has_same_weights(run_distillation(shapes_directory, tmp_path / "run", **options), expected)
    messages = capsys.readouterr().err
    assert "Fine-tuning the teacher" in messages and "does not beat the student alone" in messages
    assert not read_metrics(tmp_path / "run")["distillation"]["is_distilled"]
    assert not (tmp_path / "run" / ".zoo-distillation").exists()
    assert has_same_weights(run_distillation(shapes_directory, tmp_path / "run", resume=True, **options), expected)


def test_failed_distillation_returns_the_model_trained_alone(teacher, shapes_directory, tmp_path):
    class HeadEraser(Callback):
        def on_train_batch_end(self, trainer, pl_module, *_):
            for parameter in pl_module.net.fc.parameters() if pl_module.feature_loss else ():
                parameter.detach().zero_()

    options = {"model": "dca_se_resnet18", "image_size": 64, "mode": "attention", "val_fraction": 0.5}
    expected = run_distillation(shapes_directory, tmp_path / "alone", **options)
    for resume in (False, True):
        model = run_distillation(
            shapes_directory, tmp_path / "run", HeadEraser(), teacher=teacher, resume=resume, **options
        )
        summary = read_metrics(tmp_path / "run")["distillation"]
        assert has_same_weights(model, expected) and "distilled_score" in summary and not summary["is_distilled"]


def test_teacher_run_keeps_its_head_and_never_trained_on_the_holdout(shapes_directory, tmp_path):
    options = {"model": "resnet18", "image_size": 96, "mode": "head", "seed": 5}
    run_distillation(shapes_directory, tmp_path / "teacher", **options)
    run_distillation(shapes_directory, tmp_path / "student", teacher=tmp_path / "teacher")
    assert read_metrics(tmp_path / "student")["distillation"]["teacher_fit"] == "none"
    assert (tmp_path / "student" / "split.json").read_text() == (tmp_path / "teacher" / "split.json").read_text()


def test_resume_matches_an_uninterrupted_run(teacher, shapes_directory, pool_directory, tmp_path):
    options = {"teacher": teacher, "unlabeled": pool_directory, "epochs": 2, "teacher_passes__": 90}
    options |= {"checkpoint_minutes__": 0.0, "val_fraction": 0.0, "balance": True}
    expected = run_distillation(shapes_directory, tmp_path / "whole", BatchRecorder(), **options)
    with pytest.raises(InterruptedError):
        run_distillation(shapes_directory, tmp_path / "run", BatchRecorder(failing_step=3), **options)
    options["resume"] = True
    changes = {"unlabeled images differ": {"unlabeled": None}, "with teacher": {"teacher": None, "unlabeled": None}}
    for message, change in changes.items():
        with pytest.raises(zoo.ZooError, match=message):
            run_distillation(shapes_directory, tmp_path / "run", **options | change)
    assert has_same_weights(run_distillation(shapes_directory, tmp_path / "run", BatchRecorder(), **options), expected)


def test_max_time_is_recorded_so_that_the_config_repeats_the_run(shapes_directory, pool_directory, tmp_path):
    zoo.load("resnet18", image_size=64).save_pretrained(tmp_path / "teacher")
    options = {"teacher": tmp_path / "teacher", "unlabeled": pool_directory, "max_time": "1h", "val_fraction": 0.0}
    expected = run_distillation(shapes_directory, tmp_path / "run", **options)
    assert read_metrics(tmp_path / "run")["distillation"]["views"] > 1
    assert has_same_weights(zoo.train(tmp_path / "run" / "config.yaml", {"out": tmp_path / "repeat"}), expected)


def test_max_time_without_room_for_the_teacher_trains_alone(teacher, shapes_directory, tmp_path, capsys):
    run_distillation(shapes_directory, tmp_path, teacher=teacher, max_time=0.01)
    assert "no time to run the teacher" in capsys.readouterr().err


def test_unlabeled_selects_the_default_teacher_and_folds_are_refused(run_cli, shapes_directory):
    assert zoo.Config(unlabeled="photos").teacher == "vit_small_patch14_dinov2.lvd142m"
    exit_code, _, message = run_cli("finetune", shapes_directory, "--unlabeled", "photos", "--folds", 2)
    assert exit_code and "folds cannot be combined with teacher" in message


@pytest.mark.slow
def test_two_ranks_train_the_same_student(shapes_directory, pool_directory, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import zoo
from support import run_tiny_finetune
run_tiny_finetune({str(shapes_directory)!r}, {str(tmp_path / "run")!r}, devices=2, val_fraction=0.5,
    **{FIXED_AUGMENTATION},
    teacher=zoo.load("resnet18", image_size=96), unlabeled={str(pool_directory)!r}, teacher_passes__=70,
    finetune_teacher__=True, trainer__callbacks=[{{"class_path": "fault_injection.RankStateRecorder"}}])
""")
    run_python(script)
    first, second = (torch.load(tmp_path / "run" / f"rank{rank}.pt")["weights"] for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert read_metrics(tmp_path / "run")["distillation"]["views"] == 2


def test_small_validation_split_defers_to_the_probes_for_one_image_only():
    assert Comparison(10, is_probe_better=True).is_better("top1", 80, 90)
    assert not Comparison(10, is_probe_better=True).is_better("top1", 70, 90)
    assert not Comparison(10, is_probe_better=False).is_better("top1", 90, 80)
    assert not Comparison(100, is_probe_better=True).is_better("top1", 89, 90)
    assert Comparison(10, is_probe_better=False).is_better("mae", 0.5, 0.6)


def test_probe_outputs_for_a_training_image_do_not_depend_on_its_label():
    generator = torch.Generator().manual_seed(0)
    features, labels = torch.randn(40, 200, generator=generator), torch.arange(40) % 2
    task = TASKS["single"](("a", "b"))
    assert (fit_probe(task, features, labels).held_out_outputs.argmax(1) == labels).float().mean() < 0.7
    features[:, :20] += 2 * labels[:, None]
    assert (fit_probe(task, features, labels).held_out_outputs.argmax(1) == labels).float().mean() > 0.9
