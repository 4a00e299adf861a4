"""A run directory is locked and replaced atomically, resumes are validated, and users' files are never overwritten."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from support import has_same_weights, read_metrics, run_tiny_finetune

import zoo


def run_head_finetune(data, out, **options):
    return run_tiny_finetune(data, out, **{"mode": "head"} | options)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


class StopTraining(Exception):
    pass


def make_stop_callbacks(hook, epoch):
    def raise_stop(trainer, *_):
        if trainer.current_epoch == epoch:
            raise StopTraining

    return [LambdaCallback(**{hook: raise_stop})]


@pytest.fixture(scope="module")
def finished_run(shapes_directory, tmp_path_factory):
    return run_head_finetune(shapes_directory, tmp_path_factory.mktemp("finished")).run_folder


@pytest.fixture
def run_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_concurrent_runs_get_separate_default_directories(shapes_directory, tmp_path, monkeypatch, run_cli):
    monkeypatch.chdir(tmp_path)
    outputs = []

    def start_concurrent_runs(trainer, model):
        with pytest.raises(zoo.ZooError, match="A run is writing"):
            run_head_finetune(shapes_directory, "runs/finetune", overwrite=True)
        with pytest.raises(zoo.ZooError, match="A run is writing"):
            model.save_pretrained("runs/finetune")
        options = ("--model=resnet18", "--mode=head", "--epochs=1", "--image-size=32", "--seed=1")
        outputs.append(run_cli("finetune", shapes_directory, "--lr=0.01", *options)[1])

    first = run_head_finetune(
        shapes_directory, None, trainer__callbacks=[LambdaCallback(on_train_start=start_concurrent_runs)]
    )
    assert "Model: runs/finetune-2\n" in outputs[0]
    assert has_same_weights(zoo.load("runs/finetune"), first)
    assert not has_same_weights(zoo.load("runs/finetune-2"), first)


@pytest.mark.parametrize("overrides", [{"overwrite": True, "seed": 3}, {"resume": True}])
def test_interrupted_replacement_preserves_the_old_run_and_resumes(overrides, run_directory, shapes_directory):
    before = read_files(run_directory)
    with pytest.raises(StopTraining):
        callbacks = make_stop_callbacks("on_train_batch_start", 2)
        run_head_finetune(shapes_directory, run_directory, epochs=3, trainer__callbacks=callbacks, **overrides)
    assert read_files(run_directory) == before
    assert zoo.evaluate(shapes_directory, run_directory, device="cpu")["top1"] == read_metrics(run_directory)["top1"]
    model = run_head_finetune(shapes_directory, run_directory, epochs=3, resume=True, seed=overrides.get("seed", 0))
    assert len(read_metrics(run_directory)["history"]) == 3 and read_files(run_directory).keys() == before.keys()
    assert has_same_weights(zoo.load(run_directory), model) and not list(run_directory.glob(".*"))


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("move_count", [0, 3, 7])
def test_commit_recovers_after_sigkill(move_count, run_directory, shapes_directory):
    if (child := os.fork()) == 0:
        allowed, rename = iter(range(move_count)), os.replace

        def rename_or_kill(source, target):
            if Path(source).parent == run_directory / ".zoo-committed" and next(allowed, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            rename(source, target)

        try:
            os.replace = rename_or_kill
            run_head_finetune(shapes_directory, run_directory, overwrite=True, seed=3)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    recovered, metrics = zoo.load(run_directory), zoo.evaluate(shapes_directory, run_directory, device="cpu")
    assert has_same_weights(run_head_finetune(shapes_directory, run_directory, resume=True, seed=3), recovered)
    assert metrics["mistakes"] == read_metrics(run_directory)["mistakes"] and metrics["samples"] == 6


@pytest.mark.parametrize("flag", ["resume", "overwrite"])
@pytest.mark.parametrize(
    "name", ["config.yaml", "report.html", "metrics.json", "split.json", "last.ckpt", "config.json"]
)
def test_user_file_is_never_overwritten(name, flag, shapes_directory, tmp_path):
    (tmp_path / name).write_text("mine")
    if name == "last.ckpt":
        torch.save({"state_dict": {}, "callbacks": {}}, tmp_path / name)
    before = read_files(tmp_path)
    with pytest.raises(zoo.ZooError, match=f"{name} exists and is not"):
        run_head_finetune(shapes_directory, tmp_path, **{flag: True})
    assert read_files(tmp_path) == before


def test_commands_overwrite_only_their_own_file_type(finished_run, shapes_directory, tmp_path, run_cli):
    model, image = ("--model", finished_run), shapes_directory / "circle" / "000.png"
    commands = {
        "labels.csv": ("evaluate", shapes_directory, *model, "--report", tmp_path / "labels.csv"),
        "b.csv": ("predict", image, *model, "--overwrite", "--csv", tmp_path / "b.csv"),
        "notes.xml": ("export", finished_run, "--overwrite", "--out", tmp_path / "notes.xml"),
        "model.bin": ("export", finished_run, "--overwrite", "--out", tmp_path / "model.xml"),
        "index.html": ("explain", image, *model, "--overwrite", "--out", tmp_path),
        "cam-1.png": ("explain", image, *model, "--overwrite", "--out", tmp_path),
        "settings.json": ("compare", shapes_directory, "--models", "se_resnet18", "--out", tmp_path),
        "comparison.png": ("compare", shapes_directory, "--models", "se_resnet18", "--out", tmp_path),
    }
    for name, command in commands.items():
        (tmp_path / name).write_text("path,label\n")
        code, _, messages = run_cli(*command)
        assert code == 1 and f"{name} exists and is not" in messages
        assert read_files(tmp_path) == {name: b"path,label\n"}
        (tmp_path / name).unlink()


def test_generated_images_are_not_read_as_data(finished_run, shapes_directory, tmp_path):
    data = shutil.copytree(shapes_directory, tmp_path / "data")
    for out in ("explained", "circle"):
        zoo.explain(data, finished_run, data / out, pictures=1)
    assert zoo.ImageData(data).source_splits.keys() == {"all"}
    assert zoo.evaluate(data, finished_run, "all")["samples"] == 30


def test_resume_does_not_overwrite_a_model_without_checkpoint(run_directory, shapes_directory):
    for name in ("last.ckpt", "metrics.json"):
        (run_directory / name).unlink()
    with pytest.raises(zoo.ZooError, match="already holds"):
        run_head_finetune(shapes_directory, run_directory, resume=True)


def test_run_interrupted_between_first_model_and_first_checkpoint_restarts(shapes_directory, tmp_path):
    with pytest.raises(StopTraining):
        run_head_finetune(shapes_directory, tmp_path, trainer__callbacks=make_stop_callbacks("on_validation_end", 0))
    assert (tmp_path / "model.safetensors").exists() and not (tmp_path / "last.ckpt").exists()
    run_head_finetune(shapes_directory, tmp_path, resume=True)
    assert read_metrics(tmp_path)["samples"] == 6


@pytest.mark.parametrize(
    "overrides",
    [
        {"recipe__head_lr": 0.5},
        {"mixup": 0.2},
        {"balance": True},
        {"batch_size": 4},
        {"data__augmentation__flip": True},
    ],
    ids=str,
)
def test_resume_rejects_changed_settings(overrides, run_directory, shapes_directory):
    before = read_files(run_directory)
    with pytest.raises(zoo.ZooError, match=f"checkpoint's {next(iter(overrides)).split('__')[-1]} is"):
        run_head_finetune(shapes_directory, run_directory, resume=True, epochs=2, **overrides)
    assert read_files(run_directory) == before


def test_resume_identifies_images_by_content(run_directory, shapes_directory, tmp_path):
    moved = shutil.copytree(shapes_directory, tmp_path / "moved")
    train_image = zoo.ImageData(moved).validated.splits["train"][0].origin
    os.replace(train_image, renamed := moved / "circle" / "renamed.png")  # noqa: PTH105
    run_head_finetune(moved, run_directory, resume=True, epochs=2)
    renamed.write_bytes(renamed.read_bytes() + b"edited")
    with pytest.raises(zoo.ZooError, match="images or their split differ"):
        run_head_finetune(moved, run_directory, resume=True, epochs=3)


def test_stale_slurm_checkpoint_is_ignored(run_directory, shapes_directory, monkeypatch):
    shutil.copy(run_directory / "last.ckpt", run_directory / "hpc_ckpt_1.ckpt")
    for name, value in {"NTASKS": "1", "JOB_NAME": "train", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    steps = []
    recorder = LambdaCallback(on_train_batch_start=lambda trainer, *_: steps.append(trainer.global_step))
    run_head_finetune(shapes_directory, run_directory, overwrite=True, trainer__callbacks=[recorder])
    assert steps == [0, 1, 2]


def test_images_deleted_during_a_run_are_excluded(shapes_directory, tmp_path):
    data, out = shutil.copytree(shapes_directory, tmp_path / "data"), tmp_path / "run"
    deleted = [samples[0] for samples in zoo.ImageData(data).validated.splits.values()]
    deleter = LambdaCallback(on_train_start=lambda *_: [(data / sample.name).unlink() for sample in deleted])
    run_head_finetune(data, out, trainer__callbacks=[deleter])
    assert read_metrics(out)["samples"] == 5 and list(read_metrics(out)["unreadable"]) == [deleted[1].name]
    shutil.copy(shapes_directory / deleted[0].name, data / deleted[0].name)
    run_head_finetune(data, out, resume=True, epochs=2)
    assert read_metrics(out)["samples"] == 5 and len(read_metrics(out)["history"]) == 2


def test_resume_without_data_check_does_not_rescan_images(shapes_directory, tmp_path, monkeypatch):
    data = tmp_path / "data"
    shutil.copytree(shapes_directory, data / "train")
    (data / "val" / "circle").mkdir(parents=True)
    (data / "train/circle/000.png").rename(data / "val/circle/000.png")
    run_head_finetune(data, tmp_path / "run", data__check=False)
    monkeypatch.setattr("zoo.data.scan.scan_images", None)
    model = run_head_finetune(data, tmp_path / "run", data__check=False, resume=True, epochs=2)
    assert len(model.spec.trained_on.trained) == 29


def test_config_accepts_python_objects(shapes_directory, tmp_path, model):
    config = zoo.Config(
        model,
        tmp_path,
        data=zoo.DataSettings(shapes_directory, batch_size=8, augmentation=zoo.Augmentation(flip=False)),
        recipe=zoo.Recipe(mode="head"),
        trainer={"max_epochs": 1, "accelerator": "cpu"},
    )
    assert zoo.train(config, {"recipe.lr": 0.25}) is model
    assert all(text in (tmp_path / "config.yaml").read_text() for text in ("lr: 0.25", "flip: false"))
    for name, message in {"recipe.rl": "recipe.rl", "seed": "seed must be int"}.items():
        with pytest.raises(zoo.ZooError, match=message):
            zoo.train(config, {name: "1"})
