"""CUDA and Windows requirements that can be tested on any machine: TF32 settings and open file handles."""

from functools import partial
from pathlib import Path

import pytest
import torch
from support import DEVICES, compute_relative_error

import zoo
from zoo.deploy import optimize
from zoo.deploy.verification import make_probe_batch

FLOAT32_EPS = torch.finfo(torch.float32).eps
CUDNN, MATMUL = torch.backends.cudnn, torch.backends.cuda.matmul


def get_fp32_precisions():
    return [setting.fp32_precision for setting in (CUDNN.conv, CUDNN.rnn, MATMUL)]


@pytest.mark.parametrize("conv_precision", ["tf32", "ieee"])
@pytest.mark.parametrize(("precision", "disables_tf32"), [("fp32", True), ("bf16", False)])
def test_tf32_is_disabled_only_during_fp32_call_on_cuda(precision, disables_tf32, conv_precision, request):
    observed = []

    class StubNetwork(torch.nn.Module):
        def forward(self, images):
            observed.append(get_fp32_precisions())
            if disables_tf32 and conv_precision == "tf32":
                assert not CUDNN.allow_tf32  # The legacy flag that Inductor reads.
            raise ArithmeticError

    class StubImages:
        def to(self, *args, **kwargs):
            return self

    for setting, user_precision in ((MATMUL, "tf32"), (CUDNN.conv, conv_precision)):
        request.addfinalizer(partial(setattr, setting, "fp32_precision", setting.fp32_precision))
        setting.fp32_precision = user_precision
    before = get_fp32_precisions()
    network = optimize._build_torch_network(StubNetwork(), torch.device("cuda"), precision, False)
    with pytest.raises(ArithmeticError):
        network(StubImages())
    assert observed == [["ieee"] * 3 if disables_tf32 else before] and get_fp32_precisions() == before
    assert conv_precision == "ieee" or CUDNN.allow_tf32


@pytest.mark.parametrize("device", DEVICES)
def test_fp32_has_float32_accuracy_on_each_device(device, model):
    images, before = make_probe_batch(3, 32, 32), get_fp32_precisions()
    expected = model(images).detach()
    optimized = zoo.optimize(model.to(device), backend="eager" if device == "cpu" else None)
    assert (
        compute_relative_error(optimized(images.to(device)), expected) < 1000 * FLOAT32_EPS
        and get_fp32_precisions() == before
    )


def test_no_file_is_mapped_or_open_when_it_is_renamed(model, tmp_path, monkeypatch):
    pytest.importorskip("openvino")
    psutil = pytest.importorskip("psutil")
    if not hasattr(psutil.Process, "memory_maps"):
        pytest.skip("psutil cannot list memory maps on this platform")

    def list_open_paths():
        process = psutil.Process()
        paths = (entry.path for entry in (*process.memory_maps(), *process.open_files()))
        return [path for path in paths if str(tmp_path) in path]

    original_replace, open_paths_at_rename = Path.replace, {}

    def record_replace(path, target):
        open_paths_at_rename[path.name] = list_open_paths()
        return original_replace(path, target)

    monkeypatch.setattr(Path, "replace", record_replace)
    zoo.export(model, tmp_path / "model.xml")
    assert open_paths_at_rename == {"model.bin": [], "model.xml": []}
    optimized = zoo.optimize(model)  # The cache must remain able to evict the entry.
    assert optimized.backend == "openvino" and not list_open_paths()
