"""`zoo.optimize`, its backends, and compiled training."""

import json
import os
import shutil
from importlib.util import find_spec

import pytest
import torch
from support import DEVICES, ROOT, compute_relative_error, make_random_tensor, run_finetune, vectors

import zoo
from zoo.deploy.verification import make_probe_batch
from zoo.utils import hardware

pytest.importorskip("openvino")

FLOAT32_EPS = torch.finfo(torch.float32).eps
CAN_COMPILE_FOR_CUDA = find_spec("triton") and shutil.which(os.environ.get("CXX", "g++"))


@pytest.mark.parametrize(
    "name", ["dcanet-dca_se_resnet18", "cbam-cbam_resnet18", "triplet-triplet_resnet18", "dcanet-dca_cbam_resnet50"]
)
def test_optimized_networks_match_reference_logits(name, tmp_path):
    case = vectors.read_case(ROOT / "tests" / "reference" / f"{name}.json")
    vectors.write_checkpoint(case, tmp_path / "authors.pth")
    model, images = zoo.convert(tmp_path / "authors.pth", size=64), vectors.make_images(case)
    for backend in ("openvino", "eager"):
        optimized = zoo.optimize(model, backend=backend)
        assert compute_relative_error(optimized(images)[:, :32], case["eval"]) < 1000 * FLOAT32_EPS
        assert compute_relative_error(optimized(images[:1])[:, :32], case["eval"][:1]) < 1000 * FLOAT32_EPS


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_is_within_tolerance_and_leaves_model_unchanged(device, make_model):
    model, images = (make_model("dca_triplet").to(device).train(), make_probe_batch(3, 64, 64, 3).to(device))
    optimized = zoo.optimize(model, "bf16")
    cuda_backend = "inductor" if CAN_COMPILE_FOR_CUDA else "eager"
    assert optimized.backend == ("openvino" if device == "cpu" else cuda_backend)
    assert optimized.precision == ("bf16" if hardware.has_bf16(model.device) else "fp32")
    assert model.training and model.net.fc.weight.dtype == torch.float32
    assert (
        compute_relative_error(optimized(images), model.eval()(images).detach()) < 6 * torch.finfo(torch.bfloat16).eps
    )
    with pytest.raises(zoo.ZooError, match="normalized float batch"):
        optimized(images.to(torch.uint8))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("block", ["dca_cbam", "dca_triplet"])
def test_compiled_gradients_match_eager(block, device, make_model):
    """Uses Inductor on CUDA. On a CPU that takes minutes, so the traced graph runs without code generation."""
    net, images = (
        make_model(block).net.double().to(device).train(),
        make_random_tensor(4, 3, 40, 40).double().to(device),
    )
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" and CAN_COMPILE_FOR_CUDA else "aot_eager"
    compiled = torch.compile(net, fullgraph=True, backend=backend)
    channels_last_images = images.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(
        *(
            torch.autograd.grad(network(channels_last_images).square().sum(), net.parameters())
            for network in (compiled, net)
        )
    )


def test_inductor_backend_compiles_graph_with_same_logits(make_model):
    model, images = make_model("se", 32), make_probe_batch(3, 32, 32)
    optimized = zoo.optimize(model, backend="inductor")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        logits = optimized(images)
    assert any("CompiledFxGraph" in event.name for event in profiler.events())  # Inductor's generated code ran.
    assert compute_relative_error(logits, model(images).detach()) < 1000 * FLOAT32_EPS


def test_cache_entry_is_reused_and_invalidated_by_corruption_or_new_weights(model, tmp_path, monkeypatch):
    images = make_probe_batch(3, 32, 32)
    expected = zoo.optimize(model)(images)
    with monkeypatch.context() as patch:
        patch.setattr(torch.export, "export", None)
        assert torch.equal(zoo.optimize(model)(images), expected)
    (entry,) = (tmp_path / "cache" / "attention-zoo" / "conversions").iterdir()
    (entry / "model.bin").write_bytes(bytes((entry / "model.bin").stat().st_size))
    assert torch.equal(zoo.optimize(model)(images), expected)
    model.net.fc.bias.data += 1
    torch.testing.assert_close(zoo.optimize(model)(images), expected + 1)


def test_incorrect_conversion_is_rejected(model, tmp_path):
    model.net.fc.register_forward_hook(lambda _, __, y: -y if torch.compiler.is_compiling() else y)
    for convert in (zoo.optimize, lambda model: zoo.export(model, tmp_path / "out" / "model.pt2")):
        with pytest.raises(zoo.ZooError, match="differs from the original"):
            convert(model)
    assert not list((tmp_path / "out").iterdir())


def test_int8_predict_command_approximates_fp32(shapes_directory, tmp_path, run_cli):
    pytest.importorskip("nncf")
    run_finetune(shapes_directory, tmp_path / "model", model="se_resnet18", image_size=64, epochs=3)
    probabilities = {}
    for name, options in {"fp32": (), "int8": ("--precision=int8", "--calibration", shapes_directory)}.items():
        exit_code, stdout, stderr = run_cli(
            "predict", shapes_directory, "--model", tmp_path / "model", "--json", *options
        )
        assert exit_code == 0, stderr
        predictions = (json.loads(line)["predictions"] for line in stdout.splitlines())
        by_label = (sorted(row, key=lambda prediction: prediction["label"]) for row in predictions)
        probabilities[name] = torch.tensor([[prediction["probability"] for prediction in row] for row in by_label])
    assert "of 10 holdout images" in stderr
    # int8 has a step of 1/256 of each tensor's range.
    assert 0 < (probabilities["fp32"] - probabilities["int8"]).abs().mean() < 8 / 256
    assert (probabilities["fp32"] - probabilities["int8"].roll(1, 1)).abs().mean() > 0.1
    assert "calibration" in run_cli("evaluate", shapes_directory, "--model", tmp_path / "model", "--precision=int8")[2]
