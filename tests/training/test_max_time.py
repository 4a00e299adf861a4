"""`max_time` fits the schedule to a duration. The tests replace the clock, so that none depends on the machine."""

import time
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback
from support import has_same_weights, read_metrics, run_tiny_finetune

import zoo
from zoo.training import time_budget
from zoo.training.callbacks import timed_schedule
from zoo.training.linear_probe import FeatureExtractor
from zoo.utils import durations


class SimulatedClock(Callback):
    """Advances by `step_seconds` in each step, and three times as much from `slowdown_step` on."""

    def __init__(self, step_seconds=1.0, slowdown_step=10**9, failing_step=None):
        self.step_seconds, self.slowdown_step, self.failing_step = step_seconds, slowdown_step, failing_step
        self.start_time = self.now = time.monotonic()
        self.rates, self.sizes = [], []

    def __deepcopy__(self, memo):
        return self

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == self.failing_step:
            raise InterruptedError
        group = trainer.optimizers[0].param_groups[0]
        self.rates.append(group["lr"] / group["initial_lr"])
        self.sizes.append(batch[0].shape[-1])
        self.now += self.step_seconds * (3 if trainer.global_step >= self.slowdown_step else 1)


@pytest.fixture
def run_timed(monkeypatch, shapes_directory):
    """A function that fine-tunes on a `SimulatedClock`, whose forward passes predict steps of about one second."""
    extract_features = FeatureExtractor.extract_features

    def run(out, clock, max_time="00:01:00", **options):
        def extract_slowly(self, batches):
            clock.now += 0.3
            return extract_features(self, batches)

        monkeypatch.setattr(FeatureExtractor, "extract_features", extract_slowly)
        for module in (time_budget, timed_schedule, durations):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
        augmentation = {"flip": True, "upside_down": False, "turn": False, "min_crop": 0.35, "resize": "squash"}
        options = {"epochs": None, "trainer__callbacks": [clock]} | augmentation | options
        return run_tiny_finetune(shapes_directory, out, max_time=max_time, **options)

    return run


def read_config(directory):
    return yaml.safe_load((directory / "config.yaml").read_text())


@pytest.mark.parametrize(("step_seconds", "slowdown_step"), [(1, 10**9), (0.4, 60), (2.5, 10**9)])
def test_schedule_ends_on_time_and_decays_fully(run_timed, tmp_path, step_seconds, slowdown_step):
    clock = SimulatedClock(step_seconds, slowdown_step)
    run_timed(tmp_path, clock, "2m")
    assert 108 < clock.now - clock.start_time < 120
    decay = clock.rates[clock.rates.index(max(clock.rates)) :]
    assert decay == sorted(decay, reverse=True) and decay[0] > 0.9 and decay[-1] < 0.05
    assert read_config(tmp_path)["trainer"]["max_steps"] == len(clock.rates)
    assert "val_top1" in read_metrics(tmp_path)["history"][-1]


def test_resumed_run_is_repeated_exactly_by_its_config(run_timed, tmp_path):
    options = {"data__augmentation__sizes": (1.0, 1.5), "checkpoint_minutes__": 0.0}
    first, second = SimulatedClock(0.7, failing_step=13), SimulatedClock(1.5)
    with pytest.raises(InterruptedError):
        run_timed(tmp_path / "run", first, **options)
    with pytest.raises(zoo.ZooError, match="started with max_time"):
        run_timed(tmp_path / "run", second, None, resume=True, **options)
    model = run_timed(tmp_path / "run", second, resume=True, **options)
    assert 52 < 0.7 * 13 + 1.5 * len(second.rates) < 60
    sizes = first.sizes + second.sizes
    assert sizes == sorted(sizes) and (sizes[0], sizes[-1]) == (32, 48)

    third = SimulatedClock()
    repeated = zoo.train(tmp_path / "run" / "config.yaml", {"out": tmp_path / "new", "trainer.callbacks": [third]})
    assert third.rates == first.rates + second.rates and third.sizes == sizes
    assert has_same_weights(model, repeated)

    finished = SimulatedClock()
    assert has_same_weights(model, run_timed(tmp_path / "run", finished, resume=True, **options))
    assert not finished.rates
    with pytest.raises(zoo.ZooError, match="finished its schedule for max_time=1m0s"):
        run_timed(tmp_path / "run", finished, "5m", resume=True, **options)
    with pytest.raises(zoo.ZooError, match="set max_time, or set step_plan to"):
        zoo.train(tmp_path / "run" / "config.yaml", {"out": tmp_path / "other", "trainer.max_steps": 500})


@pytest.mark.parametrize(
    ("options", "is_lr_lower", "mixup", "cutmix"),
    [({}, True, 0.2, 1), ({"min_crop": 1}, True, 0.2, 0), ({"lr": 1e-3, "mixup": 0}, False, 0, 0)],
)
def test_long_run_is_regularized_except_for_explicit_settings(run_timed, tmp_path, options, is_lr_lower, mixup, cutmix):
    run_timed(tmp_path, SimulatedClock(), "40s", auto_epochs__=1, auto_steps__=5, **options)
    recipe = read_config(tmp_path)["recipe"]
    assert (recipe["lr"] < 1e-3, recipe["mixup"], recipe["cutmix"]) == (is_lr_lower, mixup, cutmix)


def test_epochs_are_an_upper_limit(run_timed, tmp_path):
    run_timed(tmp_path, clock := SimulatedClock(), "1h", epochs=2)
    assert len(clock.rates) == 2 * (read_metrics(tmp_path)["train_samples"] // 8)
    assert read_config(tmp_path)["recipe"]["mixup"] == 0


def test_folds_share_the_time(run_timed, tmp_path, monkeypatch):
    clock = SimulatedClock()
    monkeypatch.setattr("zoo.training.train.time", SimpleNamespace(monotonic=lambda: clock.now))
    run_timed(tmp_path, clock, "90s", folds=2)
    assert 81 < clock.now - clock.start_time < 90
    assert 20 < read_config(tmp_path)["trainer"]["max_steps"] < 40
    assert len(read_metrics(tmp_path)["folds"]["by_fold"]) == 2


def test_too_little_time_still_gives_a_model(shapes_directory, tmp_path, run_cli):
    arguments = ("--model", "dca_se_test_resnet", "--pretrained", "false", "--data.source", shapes_directory)
    code, _, errors = run_cli("train", *arguments, "--image_size", 32, "--out", tmp_path, "--max_time", "0:00:01")
    assert code == 0 and "leaves no time" in errors
    assert read_config(tmp_path)["trainer"]["max_steps"] == 1 and zoo.load(tmp_path).labels


@pytest.mark.parametrize(
    "value",
    ["00:10:00", "0:10:00", "00:00:10:00", "0-00:10:00", "10m", " 10 Minutes", "600", 600, timedelta(minutes=10)],
)
def test_duration_notations_agree(value):
    assert zoo.Config(max_time=value).max_time == "10m0s"


@pytest.mark.parametrize("value", ["10:00", "", "soon", 0, -5, "0m", float("inf"), float("nan"), "1m1h"])
def test_ambiguous_or_invalid_duration_is_refused(value):
    with pytest.raises(zoo.ZooError, match="max_time must be a positive duration"):
        zoo.Config(max_time=value)


@pytest.mark.parametrize("value", ["10:00", "1:00:00:00"])
def test_duration_is_not_read_as_a_sexagesimal_number(tmp_path, run_cli, value):
    (tmp_path / "config.yaml").write_text(f"max_time: {value}\n")
    for arguments in (("--config", tmp_path / "config.yaml"), ("--max_time", value)):
        assert value in run_cli("train", *arguments, "--print_config")[1]


@given(st.integers(1, 40), st.integers(2, 12))
def test_epoch_steps_draw_every_image_equally_often(shapes_directory, epoch_steps, batch_size):
    data = zoo.ImageData(shapes_directory, batch_size, workers=0, val_fraction=0, check=False, epoch_steps=epoch_steps)
    sampler, counts = data.train_dataloader().sampler, Counter(dict.fromkeys(range(30), 0))
    for epoch in range(3):
        sampler.set_epoch(epoch)
        batches = list(sampler)
        assert len(batches) == epoch_steps
        counts.update(index for batch in batches for index in batch.indices)
        assert max(counts.values()) - min(counts.values()) <= 1
