"""Tests of the effect of each `Recipe` setting on a training step."""

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from support import (
    DEVICES,
    ROOT,
    load_pretrained_model,
    make_trainer,
    run_finetune,
)
from timm.scheduler import CosineLRScheduler
from torch.nn import functional
from torch.utils.data import DataLoader

import zoo
from zoo.classifier.optimizer import build_optimizer

EPS = torch.finfo(torch.float32).eps


def test_papers_recipe_has_step_schedule_and_sgd_settings():
    recipe = zoo.Recipe(**yaml.safe_load((ROOT / "configs/imagenet_papers.yaml").read_text())["recipe"])
    lr_factors = {0: 1, 29: 1, 30: 0.1, 59: 0.1, 60: 0.01, 90: 0.001}
    assert {step: recipe.compute_lr_factor(step, 100) for step in lr_factors} == pytest.approx(lr_factors)
    for group in build_optimizer(zoo.load("se_resnet18", pretrained=False), recipe).param_groups:
        settings = [group[name] for name in ("lr", "weight_decay", "momentum", "nesterov")]
        assert settings == [0.1, 1e-4, 0.9, False]


@given(steps=st.integers(3, 200), warmup=st.floats(0, 0.3))
def test_cosine_schedule_matches_timm_without_its_zero_lr_step(steps, warmup):
    sgd, warmup_steps = torch.optim.SGD([torch.zeros(1)], 1.0), int(warmup * steps)
    reference = CosineLRScheduler(sgd, steps - warmup_steps, warmup_t=warmup_steps, warmup_prefix=True)
    for step in range(steps):
        reference.step(step + (step < warmup_steps))
        factor = zoo.Recipe(schedule="cosine", warmup=warmup).compute_lr_factor(step, steps)
        assert factor == pytest.approx(sgd.param_groups[0]["lr"])


def test_resume_with_more_epochs_follows_the_longer_schedule(shapes_directory, tmp_path):
    lrs = []
    callback = LambdaCallback(on_before_optimizer_step=lambda _, __, sgd: lrs.append(sgd.param_groups[-1]["lr"]))
    for epochs in (1, 2):
        options = {"mode": "head", "lr": 0.6, "resume": True, "trainer__callbacks": [callback]}
        run_finetune(shapes_directory, tmp_path, epochs=epochs, **options)
    assert lrs == pytest.approx([0.6, 0.4, 0.2, 0.3, 0.2, 0.1])


def run_training_step(recipe, tmp_path):
    """Train on eight uniform images, dark for class 0 and bright for class 1. Return the step's tensors and loss."""
    recorded, model = {}, load_pretrained_model(recipe=recipe)
    model.net.register_forward_hook(lambda _, x, y: recorded.update(images=x[0], logits=y.detach()))
    original_loss, targets = model.loss, torch.arange(8) // 4
    model.loss = lambda logits, batch_targets: original_loss(logits, recorded.setdefault("targets", batch_targets))
    images = targets.float().view(8, 1, 1, 1).expand(8, 3, 32, 32)
    (trainer := make_trainer(tmp_path)).fit(model, DataLoader(list(zip(images, targets, strict=True)), 8))
    return recorded, float(trainer.callback_metrics["train_loss"])


@pytest.mark.parametrize("method", ["mixup", "cutmix"])
def test_targets_are_mixed_in_the_same_ratio_as_images(method, tmp_path):
    recorded, loss = run_training_step(zoo.Recipe(mode="head", **{method: 50}), tmp_path)
    brightness = recorded["images"].mean((1, 2, 3))
    assert 0.05 < brightness[0] < 0.95
    assert len(recorded["images"][0].unique()) == (1 if method == "mixup" else 2)
    torch.testing.assert_close(recorded["targets"][:, 1], brightness)
    smoothed = 0.9 * recorded["targets"] + 0.1 / 3
    assert loss == pytest.approx(float(-(smoothed * recorded["logits"].log_softmax(1)).sum(1).mean()), rel=16 * EPS)


def test_bce_loss_treats_classes_independently(tmp_path):
    recorded, loss = run_training_step(zoo.Recipe(mode="head", loss="bce"), tmp_path)
    signs = 2 * functional.one_hot(recorded["targets"], 3) - 1
    assert loss == pytest.approx(float(-functional.logsigmoid(signs * recorded["logits"]).mean()), rel=16 * EPS)


@pytest.mark.parametrize("device", DEVICES)
def test_saved_weights_are_the_ema(device, shapes_directory, tmp_path):
    biases = []
    callback = LambdaCallback(on_train_batch_end=lambda _, model, *__: biases.append(model.net.fc.bias.cpu().clone()))
    model = run_finetune(
        shapes_directory, tmp_path, ema=0.2, trainer__callbacks=[callback], device=device, calibrate=False
    )
    expected = biases[0].lerp(biases[1], 1 - 2 / 11).lerp(biases[2], 1 - 0.2)
    torch.testing.assert_close(model.net.fc.bias, expected, rtol=0, atol=4 * EPS * float(expected.detach().abs().max()))
    assert (expected - biases[2]).abs().max() > 1e-5


def test_progressive_resizing_increases_image_size_each_epoch(shapes_directory, tmp_path):
    sizes = []
    callback = LambdaCallback(on_train_batch_start=lambda _, __, b, ___: sizes.append(b[0].shape[-1]))
    options = {"min_crop": 0.5, "trainer__limit_train_batches": 1, "trainer__callbacks": [callback]}
    run_finetune(shapes_directory, tmp_path, epochs=3, image_size=224, batch_size=2, **options)
    assert sizes == [128, 160, 192]


def test_min_side_lets_progressive_resizing_shrink_small_images(shapes_directory, tmp_path):
    sizes = []
    callback = LambdaCallback(on_train_batch_start=lambda _, __, b, ___: sizes.append(b[0].shape[-1]))
    overrides = {"model": "se_resnet20", "data.source": shapes_directory, "out": tmp_path, "data.batch_size": 4}
    overrides |= {"trainer.max_epochs": 4, "trainer.limit_train_batches": 1, "trainer.callbacks": [callback]}
    zoo.train("cifar_resnet", overrides)
    assert sizes == [16, 24, 24, 32]
    with pytest.raises(zoo.ZooError, match="the checkpoint's min_side is 16, not 128"):
        zoo.train("cifar_resnet", overrides | {"resume": True, "data.augmentation.min_side": 128})
    with pytest.raises(zoo.ZooError, match="min_side must be 8 or more, not 0"):
        zoo.Augmentation(min_side=0)
