"""Tests of platform-dependent decisions, with mocks for the hardware that is not available."""

import os
import re
import shutil
import socket
import sys
from types import SimpleNamespace

import pytest
import torch
from support import run_python, run_tiny_finetune

import zoo
from zoo.training import config_file, strategies
from zoo.training.callbacks.ema import WarmupEMA
from zoo.utils import concurrency, distributed, hardware, private_api
from zoo.utils.hardware import count_workers

GPU = torch.device("cuda")


def test_script_without_main_guard_runs_once_with_spawned_workers(shapes_directory, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import multiprocessing, pathlib, torch, zoo
multiprocessing.set_start_method("spawn", force=True)
print("started")

class Shapes(torch.utils.data.Dataset):
    paths = sorted(pathlib.Path("{shapes_directory}").glob("*/*.png"))
    def __len__(self):
        return len(self.paths)
    def __getitem__(self, index):
        return self.paths[index].read_bytes(), self.paths[index].parent.name

LEVEL = 7
data = zoo.ImageData(Shapes(), batch_size=8, workers=1, transform=lambda image: image.point(lambda _: LEVEL))
data.configure_for_model(data.labels, zoo.Preprocessing(32))
assert torch.cat([images for images, _ in data.train_dataloader()]).unique().tolist() == [LEVEL]
zoo.finetune(Shapes(), "se_test_resnet", "{tmp_path}/run", epochs=1, image_size=32, fast=True, device="cpu",
             overrides={{"data.workers": 1, "pretrained": False}})
""")
    assert run_python(script).stdout == "started\n"
    assert zoo.load(tmp_path / "run").attention == "trained"


@pytest.mark.skipif(sys.platform != "linux", reason="workers are spawned")
def test_forked_workers_accept_an_unpicklable_transform(shapes_directory):
    data = zoo.ImageData(shapes_directory, workers=1, transform=lambda image: image.point(lambda _: 7))
    assert next(iter(data.train_dataloader()))[0].unique().tolist() == [7]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({"job/cpu.max": "400000 100000\n", "job/step/cpu.max": "600000 100000\n"}, 4),
        ({"other/cpu.max": "400000 100000\n"}, 64),
        ({"cpu/pod/cpu.cfs_quota_us": "500000\n", "cpu/pod/cpu.cfs_period_us": "100000\n"}, 5),
    ],
)
def test_cgroup_cpu_quota_limits_worker_count(files, expected, tmp_path, monkeypatch):
    for name, text in (files | {"membership": "2:cpu,cpuacct:/pod\n1:memory:/other\n0::/job/step\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(concurrency, "CGROUP", tmp_path)
    monkeypatch.setattr(concurrency, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert count_workers(None, GPU, batch_bytes=1) == min(expected - 1, 12)


def mock_ranks(monkeypatch, affinities):
    """Make this process the first of the ranks with `affinities` on one machine, with as many on another machine."""
    ranks = [(host, set(affinity)) for host in (socket.gethostname(), "another-node") for affinity in affinities]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: affinities[0], raising=False)
    monkeypatch.setattr(distributed, "get_world_size", lambda: len(ranks))
    monkeypatch.setattr(distributed, "all_gather_object", lambda _: ranks)
    monkeypatch.setattr(concurrency, "_local_affinities", [])
    concurrency.gather_affinities()


@pytest.mark.parametrize(
    ("affinities", "variables", "quota", "expected"),
    [
        ([range(12 * rank, 12 * rank + 12) for rank in range(8)], {}, "max", 12),
        ([range(96)] * 8, {}, "max", 12),
        ([range(24)] * 3 + [range(24, 48)] * 3, {}, "max", 8),
        ([range(96)] * 4, {}, "2000000", 5),
        ([range(96)] * 4, {"SLURM_CPUS_ON_NODE": "24", "SLURM_CPUS_PER_TASK": "3"}, "max", 6),
        ([range(96)] * 4, {"SLURM_CPUS_ON_NODE": "24", "SLURM_CPUS_PER_TASK": "3", "SLURM_STEP_ID": "0"}, "max", 3),
        ([range(2)] * 4, {}, "max", 1),
    ],
)
def test_each_rank_gets_its_share_of_the_cores(affinities, variables, quota, expected, monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text(f"{quota} 100000")
    monkeypatch.setattr(concurrency, "CGROUP", tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    mock_ranks(monkeypatch, affinities)
    assert count_workers(None, GPU, batch_bytes=1) == expected - 1
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert concurrency.get_thread_limit() == expected


def test_free_shared_memory_limits_worker_count(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 * 2**20))
    image_bytes = 3 * 224 * 224
    assert count_workers(12, GPU, 128 * image_bytes) == 0
    assert count_workers(12, GPU, 32 * image_bytes) == 2
    mock_ranks(monkeypatch, [range(8)] * 2)
    assert count_workers(12, GPU, 32 * image_bytes) == 1


@pytest.fixture
def mock_gpus(monkeypatch):
    """Two mock GPUs, whose compute capability a test can set."""
    state = SimpleNamespace(capability=(8, 6))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: GPU)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: state.capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "compute_100"])
    return state


@pytest.mark.parametrize(
    ("capability", "is_usable"), [((6, 0), False), ((8, 6), True), ((9, 0), False), ((12, 0), True)]
)
def test_gpu_without_kernels_is_not_selected(capability, is_usable, mock_gpus):
    mock_gpus.capability = capability
    assert hardware.select_device().type == ("cuda" if is_usable else "cpu")
    if not is_usable:
        with pytest.raises(zoo.ZooError, match="no kernels"):
            hardware.select_device("cuda:1")


@pytest.mark.skipif(not torch.backends.cuda.is_built() or torch.cuda.is_available(), reason="needs CUDA to fail")
def test_unusable_nvidia_driver_falls_back_to_the_cpu(shapes_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # NVML finds a GPU, and CUDA really fails to start.
    assert torch.cuda.is_available()
    run_tiny_finetune(shapes_directory, tmp_path, device=None, trainer__num_sanity_val_steps=1)
    assert re.search(r"Update the NVIDIA driver.*Falling back to the CPU", capsys.readouterr().err)
    assert zoo.load(tmp_path).attention == "trained"
    for options in ({"device": "cuda"}, {"device": None, "trainer__accelerator": "gpu"}):
        with pytest.raises(zoo.ZooError, match="Update the NVIDIA driver"):
            run_tiny_finetune(shapes_directory, tmp_path / "explicit", **options)


def test_intel_gpu_falls_back_to_the_cpu_for_training(shapes_directory, tmp_path, monkeypatch, capsys):
    def get_accelerator(check_available=False):
        is_zoo_call = sys._getframe(1).f_globals is vars(hardware)  # torch's own calls need the real device.
        return torch.device("xpu") if is_zoo_call else None

    monkeypatch.setattr(torch.accelerator, "current_accelerator", get_accelerator)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    run_tiny_finetune(shapes_directory, tmp_path, device=None)
    assert "no accelerator for xpu. Training on the CPU" in capsys.readouterr().err
    with pytest.raises(zoo.ZooError, match=r"no accelerator for xpu.*--device cpu"):
        run_tiny_finetune(shapes_directory, tmp_path / "explicit", device="xpu")


@pytest.mark.parametrize("strategy", ["auto", "ddp_find_unused_parameters_true", "fsdp"])
@pytest.mark.parametrize(("has_nccl", "expected"), [(True, "nccl"), (False, "gloo")])
def test_gpus_use_gloo_where_torch_has_no_nccl(strategy, has_nccl, expected, mock_gpus, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    config = config_file.fill_trainer_defaults(zoo.Config(trainer={"strategy": strategy}))
    assert strategies.build_strategy(config, GPU, strategy).process_group_backend == expected


def test_memory_format_is_contiguous_on_mps():
    assert hardware.get_memory_format(torch.device("mps")) == torch.contiguous_format
    assert hardware.get_memory_format(GPU) == torch.channels_last


def test_ema_weights_are_on_the_training_device(model):
    trainer = SimpleNamespace(strategy=SimpleNamespace(root_device=torch.device("meta")))
    (ema := WarmupEMA(0.9)).setup(trainer, model, "fit")
    ema.on_save_checkpoint(trainer, model, checkpoint := {"state_dict": {}})
    assert {value.device.type for value in checkpoint["state_dict"].values()} == {"meta"}


@pytest.mark.parametrize(
    ("side", "expected"), [(32, [32, 128]), (160, [15, 128]), (224, [8, 128]), (320, [8, 128]), (1024, [1, 12])]
)
def test_inference_batch_size_decreases_with_image_size(side, expected):
    devices = (torch.device("cpu"), GPU)
    assert [hardware.get_inference_batch_size(device, (side, side)) for device in devices] == expected


ZEN_4, COOPER_LAKE, SAPPHIRE_RAPIDS = "avx512_bf16 sse4a", "avx512_bf16", "avx512_bf16 amx_bf16"


@pytest.mark.parametrize(
    ("capability", "flags", "variables", "grants_amx", "expected"),
    [
        ("AVX512", SAPPHIRE_RAPIDS, {}, True, "bf16-mixed"),
        ("AVX512", SAPPHIRE_RAPIDS, {}, False, "32-true"),
        ("AVX512", SAPPHIRE_RAPIDS, {"ONEDNN_MAX_CPU_ISA": "avx512_core_bf16"}, True, "32-true"),
        ("AVX512", SAPPHIRE_RAPIDS, {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_AMX"}, True, "bf16-mixed"),
        ("AVX512", COOPER_LAKE, {}, False, "32-true"),
        ("AVX512", "", {}, False, "32-true"),
        ("AVX512", ZEN_4, {}, False, "bf16-mixed"),
        ("AVX512", ZEN_4, {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"}, False, "bf16-mixed"),
        ("AVX512", ZEN_4, {"DNNL_MAX_CPU_ISA": "AVX2"}, False, "32-true"),
        ("AVX2", ZEN_4, {}, False, "32-true"),
        ("AVX2", "sse4a", {}, False, "32-true"),
        ("SVE256", "bf16 sve_bf16", {}, False, "32-true"),
    ],
)
def test_cpu_uses_bf16_only_where_it_is_faster(capability, flags, variables, grants_amx, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags.split(), True))
    monkeypatch.setattr(private_api, "enable_amx", lambda: grants_amx)
    for name in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert hardware.get_training_precision(torch.device("cpu")) == expected
