"""`zoo benchmark`."""

import json

import pytest
import torch
from support import make_random_tensor, make_tiny_model, run_python
from timm.optim import Muon
from torch.optim.optimizer import register_optimizer_step_post_hook

import zoo
from zoo.attention import ops
from zoo.experiments.backend_check import compare_with_reference
from zoo.experiments.benchmark import BenchmarkCase, measure_latency, measure_training_latency


def test_benchmark_prints_one_json_line_per_case():
    options = ("--models", "se_resnet18", "--image-size=32", "--batch-sizes", 2, "--seconds=0.01", "--device=cpu")
    rows = [json.loads(line) for line in run_python("-m", "zoo", "benchmark", *options).stdout.splitlines()]
    assert [row["task"] for row in rows] == ["inference", "training"]
    for row in rows:  # The output rounds images_per_second to one decimal, and milliseconds to two.
        expected = 2000 / row["milliseconds"]
        assert row["images_per_second"] == pytest.approx(expected, abs=0.05 + expected * 0.01 / row["milliseconds"])
        assert row["peak_megabytes"] > 45
    assert rows[1]["attention_backend"] == "cpu" and rows[1]["matches_reference"] and 0 < rows[1]["error"] < 0.02


@pytest.mark.parametrize(
    ("options", "message"), [({"backends": ["cpu", "triton"]}, "does not run on cpu"), ({"cuda_graphs": True}, "CUDA")]
)
def test_unsupported_settings_are_rejected_before_any_case(options, message):
    with pytest.raises(zoo.ZooError, match=message):
        next(zoo.benchmark(device="cpu", **options))


@pytest.mark.parametrize("factor", [1, 4])
def test_check_detects_a_backend_with_wrong_gradients(factor):
    class ScaledGradients(ops.OpsBackend):
        def reduce_mean(self, x, axes):
            mean = super().reduce_mean(x, axes)
            mean.register_hook(lambda gradient: factor * gradient)
            return mean

    net, images = make_tiny_model("dca_se").net, make_random_tensor(4, 3, 48, 48)
    assert compare_with_reference(net, images, ScaledGradients(), torch.float32)["matches_reference"] == (factor == 1)


def test_timed_training_step_updates_weights_with_the_finetune_recipe():
    case = BenchmarkCase("se_test_resnet", "training", "fp32", batch_size=2, image_size=32, device="cpu")
    model, images = case.load_model()
    before, optimizers = {name: tensor.clone() for name, tensor in model.net.state_dict().items()}, []
    with register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.append(optimizer)):
        assert measure_training_latency(model, images, case, seconds=0) > 0
    after = model.net.state_dict()
    assert optimizers and all(isinstance(optimizer, Muon) for optimizer in optimizers)
    assert not any(torch.equal(before[name], after[name]) for name in ("layer1.0.conv1.weight", "fc.weight"))
    assert torch.equal(before["bn1.running_mean"], after["bn1.running_mean"])  # The recipe freezes BatchNorm.


def test_latency_is_measured_with_the_current_thread_count():
    original_count, thread_counts = torch.get_num_threads(), set()
    torch.set_num_threads(2)
    try:
        measure_latency(lambda: thread_counts.add(torch.get_num_threads()), seconds=0.01)
    finally:
        torch.set_num_threads(original_count)
    assert thread_counts == {2}
