"""Backends for the tensor operations of attention blocks: a reference and device-specific implementations."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Literal, get_args

import torch
from torch import Tensor

from zoo.attention.ops.cpu import CpuBackend
from zoo.attention.ops.cuda import CudaBackend
from zoo.attention.ops.reference import OpsBackend, ReferenceBackend
from zoo.utils import private_api
from zoo.utils.errors import ZooError

BackendName = Literal["auto", "reference", "cpu", "cuda", "triton"]

REFERENCE_BACKEND = OpsBackend()
"""The reference without fused normalization: every layer of the network is called."""
EAGER_BACKENDS: dict[str, OpsBackend] = {"cpu": CpuBackend(), "cuda": CudaBackend()}
"""The default eager-mode backend by device type. Other devices, compilation and tracing use `REFERENCE_BACKEND`."""

_backend_override: ContextVar[tuple[OpsBackend | None, str | None]] = ContextVar("ops_backend", default=(None, None))
"""The backend of `use_backend`, and the only device type that it accepts, if any."""
_fuses_in_eval_mode = ContextVar("fuses_in_eval_mode", default=False)


def list_backends(device: torch.device) -> list[str]:
    """Return the names of the backends that run on `device`, with its default first."""
    names = [device.type] if device.type in EAGER_BACKENDS else []
    return [*names, *["triton"] * (device.type == "cuda" and find_spec("triton") is not None), "reference"]


def check_backend(name: str, device: torch.device) -> None:
    """Raise `ZooError` unless `name` is "auto" or a backend that runs on `device`."""
    if name not in (names := ["auto", *list_backends(device)]):
        raise ZooError(f"backend={name!r} does not run on {device.type}. Use one of {', '.join(names)}.")


def _resolve_backend(name: str) -> tuple[OpsBackend | None, str | None]:
    if name not in get_args(BackendName):
        raise ZooError(f"backend must be one of {', '.join(get_args(BackendName))}; not {name!r}.")
    if name == "reference":
        return ReferenceBackend(), None
    if name != "triton":
        return EAGER_BACKENDS.get(name), name
    if not find_spec("triton"):
        raise ZooError("backend='triton' needs the triton package. Install it, or use backend='auto'.")
    from zoo.attention.ops.triton_backend import TritonBackend

    return TritonBackend(), "cuda"


@contextmanager
def use_backend(backend: BackendName | OpsBackend) -> Iterator[None]:
    """Select the backend for the forward passes inside the context, in the current thread only.

    Args:
        backend: A name from `list_backends`, "auto" for each device's default, or an `OpsBackend`. The backend of
            one device type leaves tensors on other devices to their default.

    Raises:
        ZooError: If `backend` is an unknown name, or is "triton" and Triton is not installed.
    """
    token = _backend_override.set((backend, None) if isinstance(backend, OpsBackend) else _resolve_backend(backend))
    try:
        yield
    finally:
        _backend_override.reset(token)


@contextmanager
def fuse_in_eval_mode() -> Iterator[None]:
    """Fuse normalization in eval mode too, in the current thread. The outputs then differ by rounding errors."""
    token = _fuses_in_eval_mode.set(True)
    try:
        yield
    finally:
        _fuses_in_eval_mode.reset(token)


def _is_tracing() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def get_backend(x: Tensor) -> OpsBackend:
    """Return the backend set by `use_backend`, or else the default for the device of `x`."""
    if torch.compiler.is_dynamo_compiling():  # Dynamo cannot trace a ContextVar.
        return REFERENCE_BACKEND
    backend, device_type = _backend_override.get()
    if backend is not None and (device_type is None or (device_type == x.device.type and not _is_tracing())):
        return backend
    return REFERENCE_BACKEND if _is_tracing() else EAGER_BACKENDS.get(x.device.type, REFERENCE_BACKEND)


def get_fusing_backend(x: Tensor, training: bool) -> OpsBackend | None:
    """Return the backend for `x` if it fuses normalization in a module whose mode is `training`, and otherwise None.

    Nothing is fused under tracing, `torch.func` or forward-mode AD, or in eval mode outside `fuse_in_eval_mode`.
    """
    if _is_tracing() or private_api.is_functorch_active() or private_api.is_forward_ad_active():
        return None
    if not (training or _fuses_in_eval_mode.get()):
        return None
    return backend if type(x) is Tensor and (backend := get_backend(x)).fuses_norms else None
