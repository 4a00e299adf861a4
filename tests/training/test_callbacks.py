"""Unit tests of the callbacks that seed and constrain each training step."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from support import load_pretrained_model, make_random_tensor, make_tiny_model, run_finetune

from zoo.training.callbacks.gradient_projection import GradientProjection, compute_mean_inputs
from zoo.training.callbacks.seeding import StepSeeding
from zoo.training.linear_probe import FeatureExtractor


def test_step_seed_depends_on_seed_rank_epoch_and_batch_only():
    def draw_numbers(seed=0, rank=0, epoch=0, batch_index=0):
        trainer = SimpleNamespace(global_rank=rank, current_epoch=epoch)
        StepSeeding(seed).on_train_batch_start(trainer, SimpleNamespace(device=torch.device("cpu")), None, batch_index)
        return np.random.rand(), float(torch.rand(()))

    baseline = draw_numbers()
    assert draw_numbers() == baseline
    for name in ("seed", "rank", "epoch", "batch_index"):
        assert set(draw_numbers(**{name: 1})).isdisjoint(baseline), name


def test_gradient_projection_removes_the_mean_input_and_scales_low_variance_channels():
    model = make_tiny_model("se")
    conv, norm = model.net.layer1[0].conv1, model.net.layer1[0].bn1
    norm.running_var.fill_(1 - norm.eps)
    norm.running_var[0] = 0.1**2 - norm.eps
    extractor = FeatureExtractor(model, torch.device("cpu"), "32-true")
    mean_inputs = compute_mean_inputs(extractor, make_random_tensor(2, 3, 32, 32))
    callback = GradientProjection(model, mean_inputs)
    callback.on_train_start(None, model)

    grad, direction = make_random_tensor(*conv.weight.shape), mean_inputs["layer1.0.conv1"]
    conv.weight.grad = grad.clone()
    callback.on_before_optimizer_step(None, model, None)
    torch.testing.assert_close(conv.weight.grad, grad - (grad * direction).sum((1, 2, 3), keepdim=True) * direction)

    expected = conv.weight.detach() + 1
    expected[0] -= 0.9  # Its std is a tenth of the median, so it keeps a tenth of the update.
    conv.weight.data += 1
    callback.on_train_batch_end()
    torch.testing.assert_close(conv.weight, expected)


@pytest.mark.parametrize("mode", ["full", "head"])
def test_gradient_projection_covers_a_layer_that_is_unfrozen_later(mode, shapes_directory, tmp_path):
    model, cosines = load_pretrained_model(name="resnet18"), []
    conv = model.net.layer4[1].conv2.requires_grad_(False)

    def record_cosine(trainer, *_):
        projection = next(callback for callback in trainer.callbacks if isinstance(callback, GradientProjection))
        if conv.weight.grad is not None:
            direction = projection.mean_inputs["layer4.1.conv2"].flatten()
            cosines.append(float((conv.weight.grad.flatten(1) @ direction).norm() / conv.weight.grad.norm()))

    callback = LambdaCallback(
        on_train_batch_end=lambda *_: conv.requires_grad_(True), on_before_optimizer_step=record_cosine
    )
    options = {"recipe__optimizer": "adamw", "recipe__optimizer_args": {}, "trainer__precision": "32-true"}
    run_finetune(
        shapes_directory, tmp_path, model=model, mode=mode, flip=True, trainer__callbacks=[callback], **options
    )
    assert len(cosines) == 2 and max(cosines) < 1e-4
