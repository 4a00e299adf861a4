"""Device selection, and the precision, memory format, batch size and loader workers for each device."""

import ctypes
import math
import os
import platform
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from zoo.utils import concurrency, private_api
from zoo.utils.console import log
from zoo.utils.errors import ZooError

Device = str | torch.device
SHARED_MEMORY = Path("/dev/shm")
_MIN_REFERENCE_PIXELS, _MAX_REFERENCE_PIXELS = 224 * 224, 320 * 320
"""The image sizes between which the inference batch size is constant."""
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MAX_WORKERS, _BATCHES_PER_WORKER = 12, 3
_ISAS_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE", "AVX512_CORE_VNNI")
"""The values of ONEDNN_MAX_CPU_ISA that disable AVX512-BF16. oneDNN ignores a value that it does not know."""
_ISAS_WITHOUT_AMX = (*_ISAS_WITHOUT_BF16, "AVX512_CORE_BF16", "AVX512_CORE_FP16", "AVX10_1_512", "AVX10_2_512")


def select_device(requested: Device | None = None) -> torch.device:
    """Return the `requested` device, or the best usable one for None and "auto".

    Raises:
        ZooError: The requested device is unknown or absent, or this torch build cannot run on it.
    """
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = best if requested in (None, "auto") else torch.device(requested)  # type: ignore[arg-type]
    except RuntimeError as error:
        raise ZooError(f"There is no device {requested!r}. Use cpu, cuda, cuda:1 or mps.") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != best.type or (device.index or 0) >= torch.accelerator.device_count():
        raise ZooError(f"This machine, or this build of torch, has no {device}. Use {best}.")
    if device.type == "cuda" and (reason := _find_cuda_problem(device)):
        if requested not in (None, "auto"):
            raise ZooError(f"{reason}, or use --device cpu.")
        log.warning("%s. Falling back to the CPU.", reason)
        return torch.device("cpu")
    return device


def _find_cuda_problem(device: torch.device) -> str | None:
    """Return why torch cannot run on the GPU `device`, or None if it can."""
    try:
        if _has_kernels(device):
            return None
    except RuntimeError as error:  # Lightning makes torch count GPUs through NVML, which accepts any driver version.
        return f"CUDA failed to start ({error}). Update the NVIDIA driver; see pytorch.org for builds for older ones"
    return "This build of torch has no kernels for this GPU; see pytorch.org for one that has"


def _has_kernels(device: torch.device) -> bool:
    """Return whether torch has code for the GPU: machine code of its major version, or PTX of any earlier version."""
    if torch.version.hip:
        return True
    capability = torch.cuda.get_device_capability(device)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    targets = [(code == "compute", (int(major), int(minor))) for code, major, minor in builds]
    return any(target <= capability and (is_ptx or target[0] == capability[0]) for is_ptx, target in targets)


def has_bf16(device: torch.device) -> bool:
    """Return whether bfloat16 is faster than float32 on `device`.

    The result depends on the instruction set and not on a timing, so that it is the same in every run. On Intel's
    cores only AMX is faster: their AVX512-BF16 dot product has less throughput than their float32 multiply-add.
    """
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    # get_cpu_capability respects ATEN_CPU_CAPABILITY; the CPU flags do not.
    if device.type != "cpu" or not has_onednn or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    flags = torch.cpu.get_capabilities()
    max_isa = (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
    if not flags.get("avx512_bf16") or max_isa in _ISAS_WITHOUT_BF16:
        return False
    is_amd = bool(flags.get("sse4a"))  # No Intel processor has SSE4a.
    return is_amd or bool(flags.get("amx_bf16") and max_isa not in _ISAS_WITHOUT_AMX and private_api.enable_amx())


def get_training_precision(device: torch.device) -> Any:
    """Return the fastest Lightning `precision` setting for `device`."""
    if has_bf16(device):
        return "bf16-mixed"
    return "16-mixed" if device.type == "cuda" else "32-true"


def get_memory_format(device: torch.device) -> torch.memory_format:
    """Return channels-last, except on MPS, where some torch releases compute wrong BatchNorm gradients for it."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def move_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move `tensor` to `device`, without blocking on CUDA. A non-blocking copy is unsafe on MPS."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def get_inference_batch_size(device: torch.device, shape: Sequence[int], is_partitioned: bool = False) -> int:
    """Return the inference batch size for images of (height, width) `shape`. It falls as the images grow.

    On a CPU, large batches only evict the feature maps from the cache, unless the backend partitions each batch
    among the cores (`is_partitioned`). The upper limit bounds the prefetched inputs, which may be far larger than
    `shape`.
    """
    base_size, max_size = (128, 128) if device.type != "cpu" else (32 if is_partitioned else 8, 32)
    pixel_count = math.prod(shape)
    reference_pixels = min(max(pixel_count, _MIN_REFERENCE_PIXELS), _MAX_REFERENCE_PIXELS)
    return min(max(base_size * reference_pixels // pixel_count, 1), max_size)


def get_free_shared_memory() -> float:
    """Return the bytes of shared memory available for the batches of data loader workers."""
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else float("inf")


def count_workers(requested: int | None, device: torch.device, batch_bytes: int) -> int:
    """Compute the number of workers for one loader of this rank.

    Args:
        requested: The user's worker count, or None to derive it from the rank's share of the cores.
        device: The training device.
        batch_bytes: The size of one batch.

    Returns:
        A count that fits in the free shared memory. With 0, threads decode the images.
    """
    if requested is None:
        cores = concurrency.count_cores()
        # On a CPU the network needs the cores, and takes far longer than loading does.
        requested = min(cores // 8 if device.type == "cpu" else cores - 1, _MAX_WORKERS)
    # The training and validation loaders may both hold batches at once.
    available_bytes = get_free_shared_memory() / (2 * concurrency.count_local_ranks())
    return int(min(requested, available_bytes / (_BATCHES_PER_WORKER * batch_bytes)))


def reuse_freed_memory() -> None:
    """Stop glibc from returning each large freed tensor to the kernel, which causes page faults on reallocation.

    This cannot be undone, so call it only in processes that the zoo started.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)


def check_device_count(count: int, device: torch.device) -> None:
    """Raise `ZooError` unless `count` devices of the type of `device` are available."""
    available = count if device.type == "cpu" else torch.accelerator.device_count()
    if not 1 <= count <= available:
        limit = "1 or more" if device.type == "cpu" else f"1 to {available} on this machine"
        raise ZooError(f"devices must be {limit}, not {count}.")
