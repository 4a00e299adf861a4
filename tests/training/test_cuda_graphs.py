"""Training with CUDA graphs must give the weights of training without. On a CPU the graphs are emulated."""

import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from support import (
    SHAPE_LABELS,
    compute_relative_error,
    has_same_weights,
    make_random_tensor,
    make_tiny_model,
    make_trainer,
    run_python,
    run_tiny_finetune,
)
from training.graph_emulation import EmulatedRecorder

import zoo
from zoo.attention import ops
from zoo.training.callbacks.ema import WarmupEMA
from zoo.training.callbacks.seeding import StepSeeding
from zoo.training.cuda_graphs import network, optimizer, recorder
from zoo.training.cuda_graphs.callback import CudaGraphs
from zoo.utils import distributed, hardware

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])


@pytest.fixture
def replay_counts(device, monkeypatch):
    """The number of replays of each graph, in the order of capture."""
    counts = []

    class CountingRecorder(recorder.GraphRecorder):
        def capture(self, function):
            (replay, result), index = super().capture(function), len(counts)
            counts.append(0)

            def count_replay():
                counts[index] += 1
                replay()

            return count_replay, result

    monkeypatch.setattr(EmulatedRecorder, "replay_counts", counts, raising=False)
    for module in (network, optimizer):
        monkeypatch.setattr(module, "GraphRecorder", EmulatedRecorder if device == "cpu" else CountingRecorder)
    # The emulation records torch's operators, which is all that the CUDA backend calls.
    monkeypatch.setitem(ops.EAGER_BACKENDS, "cpu", ops.EAGER_BACKENDS["cuda"])
    with torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=False):
        yield counts


def build_model(model_class=zoo.Classifier, block="dca_se", **recipe):
    model = make_tiny_model(block, model_class, labels=SHAPE_LABELS, drop_rate=0.2, drop_path_rate=0.3)
    model.recipe = zoo.Recipe(**{"optimizer": "momentum", "lr": 0.01, "warmup": 0.4} | recipe)
    return model


def fit_model(model, directory, device, callbacks, sides=(32,) * 6, ckpt_path=None, **options):
    batches = [(make_random_tensor(4, 3, side, side, seed=i), torch.arange(4) % 3) for i, side in enumerate(sides)]
    trainer = make_trainer(directory, device, callbacks=[StepSeeding(0), *callbacks], limit_val_batches=0, **options)
    trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None), ckpt_path=ckpt_path)
    return model


def assert_same_updates(actual, expected, initial, tolerance=1e-3):
    """Compare the changes from `initial` of the parameters, and those of the buffers."""
    for list_tensors in (torch.nn.Module.parameters, torch.nn.Module.buffers):
        models = (actual, expected, initial)
        first, second, start = (torch.cat([x.detach().flatten() for x in list_tensors(m)]) for m in models)
        assert torch.equal(first, second) or compute_relative_error(first - start, second - start) < tolerance


def compare_fits(build, directory, device, build_callbacks=list, tolerance=1e-3, **options):
    expected = fit_model(build(), directory, device, build_callbacks(), **options)
    actual = fit_model(build(), directory, device, [*build_callbacks(), CudaGraphs()], **options)
    assert_same_updates(actual, expected, build(), tolerance)
    assert "forward_features" not in vars(actual.net)


@on_each_device
@pytest.mark.parametrize(
    "recipe",
    [
        {"optimizer": "sgd", "block": "dca_triplet", "mixup": 1.0},
        {"optimizer": "adamw", "optimizer_args": {"eps": 1e-3}},
        {"optimizer": "nmuon", "optimizer_args": {"eps": 1e-3, "ns_steps": 1}, "freeze_norm": "all"},
    ],
)
def test_graphs_follow_the_schedule_and_the_input_shape(recipe, device, replay_counts, tmp_path):
    tolerance = 0.05 if recipe["optimizer"] == "nmuon" and hardware.has_bf16(torch.device(device)) else 1e-3
    sides = (32, 32, 48, 32, 48, 32)
    compare_fits(partial(build_model, **recipe), tmp_path, device, lambda: [WarmupEMA(0.9)], tolerance, sides=sides)
    assert replay_counts == [4, 4, 2, 2, 4]  # Forward and backward for each shape, and the optimizer.


@on_each_device
@pytest.mark.parametrize("options", [{"accumulate_grad_batches": 2}, {"gradient_clip_val": 0.1}])
def test_graphs_with_accumulation_or_clipping(options, device, replay_counts, tmp_path):
    compare_fits(build_model, tmp_path, device, **options)
    assert replay_counts[:2] == [6, 6] and replay_counts[2] > 0


class TwoViews(zoo.Classifier):
    """Calls the backbone twice in a step, once on an input that needs a gradient, and reads a value on the host."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, images):
        features = self.net.forward_features(self.gain * images.flip(3))
        return self.net(images) + self.net.forward_head(features) / float(images.abs().max())


@on_each_device
def test_subclass_that_calls_the_network_twice(device, replay_counts, tmp_path):
    compare_fits(partial(build_model, TwoViews), tmp_path, device, sides=(32,) * 3)
    assert replay_counts == [3, 3, 3, 3, 1]


@on_each_device
def test_callbacks_that_change_the_network_or_the_optimizer(device, replay_counts, tmp_path):
    def change_settings(trainer, model, batch, batch_index):
        if batch_index == 1:
            model.net.requires_grad_(True)
        elif batch_index == 2:
            model.net.layer4[0].drop_path.drop_prob = 0.6
        elif batch_index == 3:
            model.net.layer1[0].conv1.weight.register_hook(lambda gradient: 3 * gradient)
        elif batch_index == 4:
            trainer.optimizers[0].param_groups[0]["momentum"] = 0.5
        elif batch_index == 5:
            model.net.layer1.register_forward_hook(lambda module, inputs, output: output * (1 + model.global_step / 9))

    def build_callbacks():
        return [LambdaCallback(on_train_batch_start=change_settings)]

    compare_fits(partial(build_model, mode="head"), tmp_path, device, build_callbacks, sides=(32,) * 7)
    assert replay_counts == [1, 1, 1, 3, 3, 1, 2]


@on_each_device
def test_capture_count_is_limited(device, replay_counts, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "MAX_CAPTURES", 1)
    compare_fits(partial(build_model, optimizer="lion", lr=1e-4), tmp_path, device, sides=(32, 40, 32))
    assert replay_counts == [2, 2]


@on_each_device
@pytest.mark.parametrize("name", ["adamw", "nmuon"])
def test_resume_is_exact_and_needs_no_graphs(name, device, replay_counts, tmp_path):
    options = {"directory": tmp_path, "device": device, "sides": (32,) * 3, "max_epochs": 2}
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    build = partial(build_model, optimizer=name, lr=1e-3, optimizer_args={"eps": 1e-3})
    expected = fit_model(build(), callbacks=[saver, CudaGraphs()], enable_checkpointing=True, **options)
    resume = partial(fit_model, ckpt_path=tmp_path / "epoch=0.ckpt", **options)
    assert has_same_weights(resume(build(), callbacks=[CudaGraphs()]), expected)
    assert_same_updates(resume(build(), callbacks=[]), expected, build(), tolerance=0.05)


@on_each_device
def test_second_backward_pass_is_rejected(device, replay_counts):
    net = build_model().net.to(device)
    features = network.GraphedFeatures(net, torch.device(device), use_compile=False)
    loss = features.run_features(make_random_tensor(2, 3, 32, 32).to(device)).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(zoo.ZooError, match="one backward pass"):
        loss.backward()


def test_graphs_are_rejected_on_a_cpu(shapes_directory, tmp_path):
    with pytest.raises(zoo.ZooError, match="cuda_graphs needs a CUDA device, not cpu"):
        run_tiny_finetune(shapes_directory, tmp_path / "run", cuda_graphs__=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("device", ["cpu"])
def test_compiled_network_is_captured(device, replay_counts, tmp_path):
    def build_compiled_model():
        model = build_model(block="se")
        model.net = torch.compile(model.net)
        return model

    with torch.compiler.set_stance(force_backend="eager"):
        actual = fit_model(build_compiled_model(), tmp_path, device, [CudaGraphs()], sides=(32,) * 3)
    expected = fit_model(build_model(block="se"), tmp_path, device, [], sides=(32,) * 3)
    assert_same_updates(actual, expected, build_model(block="se"))
    assert replay_counts == [3, 3, 1]


def check_two_ranks(data, directory):
    """Run the default fine-tuning recipe on two ranks, of which only the first has fast bf16."""
    hardware.has_bf16 = lambda device: os.environ.get("LOCAL_RANK", "0") == "0"
    network.GraphRecorder = optimizer.GraphRecorder = EmulatedRecorder
    EmulatedRecorder.replay_counts, ops.EAGER_BACKENDS["cpu"] = [], ops.EAGER_BACKENDS["cuda"]

    def check_ranks(trainer, model):
        assert trainer.precision == "32-true" and "Steadying" in [c.state_key for c in trainer.callbacks]
        assert torch.equal(*distributed.all_gather_object(torch.cat([p.flatten() for p in model.parameters()])))
        models.append(model.copy())

    models = []
    for name, callbacks in {"eager": [], "graphs": [CudaGraphs()]}.items():
        model = make_tiny_model("dca_se", labels=SHAPE_LABELS)
        model.spec = replace(model.spec, provenance="pretrained")
        options = {"trainer__callbacks": [LambdaCallback(on_train_epoch_end=check_ranks), *callbacks], "devices": 2}
        options |= {"trainer__accumulate_grad_batches": 2, "min_crop": 1, "resize": "crop"}
        run_tiny_finetune(data, directory / name, model=model, flip=False, upside_down=False, turn=False, **options)
    assert_same_updates(*models, make_tiny_model("dca_se", labels=SHAPE_LABELS))
    assert EmulatedRecorder.replay_counts == [6, 6, 1]


def test_ranks_agree_on_the_precision_and_average_graphed_gradients(shapes_directory, tmp_path):
    run_python(__file__, shapes_directory, tmp_path)


@requires_cuda
@pytest.mark.parametrize(
    "settings",
    [
        *({"trainer__precision": precision} for precision in ("32-true", "bf16-mixed", "16-mixed")),
        {"backend__": "triton"},
        {"compile__": True, "data__augmentation__sizes": [1.0]},
    ],
)
def test_default_finetune_with_cuda_graphs(settings, shapes_directory, tmp_path):
    options = {"device": "cuda", "epochs": 3, "ema": 0.9, "trainer__deterministic": "warn"} | settings
    expected = run_tiny_finetune(shapes_directory, tmp_path / "eager", **options)
    actual = run_tiny_finetune(shapes_directory, tmp_path / "graphs", cuda_graphs__=True, **options)
    first, second = (torch.nn.utils.parameters_to_vector(model.parameters()) for model in (actual, expected))
    assert compute_relative_error(first, second.detach()) < 0.02


if __name__ == "__main__":
    check_two_ranks(*map(Path, sys.argv[1:]))
