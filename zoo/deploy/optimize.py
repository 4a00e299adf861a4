"""`zoo.optimize`: faster inference through OpenVINO, Inductor or eager PyTorch, in fp32, bf16 or int8."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, get_args, overload

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from zoo.classifier.inference import Network
from zoo.deploy import verification
from zoo.deploy.calibration import check_calibration_argument, load_calibration_images
from zoo.deploy.openvino import OpenVINONetwork
from zoo.deploy.telemetry import disable_telemetry
from zoo.networks.architectures import get_architecture
from zoo.networks.base import iter_conv_norm_pairs
from zoo.networks.ood import OODDetector, ScoredNetwork, compute_logits_and_features
from zoo.tasks.target_scaler import TargetScaler
from zoo.utils import hardware, private_api
from zoo.utils.console import log
from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike

if TYPE_CHECKING:
    from zoo.classifier.model import Classifier

Precision = Literal["fp32", "bf16", "int8"]
Backend = Literal["openvino", "inductor", "eager"]

_TF32_LOCK = threading.RLock()
"""The TF32 settings are process-wide, so one thread must not restore them while another is running inference."""


@dataclass(frozen=True)
class OptimizedModel:
    """The callable that `zoo.optimize` returns.

    Attributes:
        backend: "openvino", "inductor" or "eager".
        precision: "fp32", "bf16" or "int8". A request for bf16 gives "fp32" on hardware without bf16.
        error: The relative L2 error of its logits against the original model's.
        agreement: For an int8 classifier, the fraction of holdout images whose prediction is unchanged; otherwise None.
        checked_on: The number of images on which `error` and `agreement` were measured.
    """

    backend: str
    precision: str
    error: float
    agreement: float | None
    checked_on: int
    _network: Network
    _channels: int
    _target_scaler: TargetScaler
    _detector: OODDetector | None

    @overload
    def __call__(self, images: Tensor) -> Tensor: ...

    @overload
    def __call__(self, images: Tensor, with_ood_score: Literal[True]) -> tuple[Tensor, Tensor]: ...

    def __call__(self, images: Tensor, with_ood_score: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """Run inference on a batch.

        Args:
            images: A normalized floating-point batch, shaped (B, C, H, W).
            with_ood_score: Also return each image's out-of-distribution score.

        Returns:
            The float32 logits or regression outputs, on the device of `images`; or a tuple of those and the scores.

        Raises:
            ZooError: If `images` has the wrong rank, channel count or dtype, or `with_ood_score` is true and the
                model has no detector.
        """
        if images.ndim != 4 or images.shape[1] != self._channels or not images.is_floating_point():
            raise ZooError(
                f"images must be a normalized float batch of shape (B, {self._channels}, H, W), "
                f"not {images.dtype} {tuple(images.shape)}."
            )
        if with_ood_score and self._detector is None:
            raise ZooError("with_ood_score=True needs an out-of-distribution detector. Fine-tune the model to fit one.")
        logits, features = _split_rows(self._network(images), self._detector)
        logits = self._target_scaler.unscale_outputs(logits).to(images.device)
        return (logits, self._detector(features).to(images.device)) if with_ood_score and self._detector else logits


class _FeatureNetwork(nn.Module):
    """Returns the logits followed by the features, so that the detector runs in float32 outside the backend."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(compute_logits_and_features(self.net, images), 1)


def _split_rows(rows: Tensor, detector: OODDetector | None) -> tuple[Tensor, Tensor]:
    """Split `rows` into the logits and the features for `detector`. Without one, the features have no columns."""
    logit_count = rows.shape[1] - (len(detector.center) if detector else 0)
    return rows[:, :logit_count].contiguous(), rows[:, logit_count:]


@dataclass(frozen=True)
class _RowNetwork:
    """Returns the outputs of `model` followed by its `ood_score`, as `build_predictions` takes them."""

    model: OptimizedModel
    backend: str

    def __call__(self, images: Tensor) -> Tensor:
        return torch.column_stack(self.model(images, with_ood_score=True))


def optimize(
    model: "Classifier",
    precision: Precision = "fp32",
    calibration: PathLike | None = None,
    backend: Backend | None = None,
) -> OptimizedModel:
    """Build a faster copy of a model for inference on its device, and verify it against the model.

    Args:
        model: The classifier. It is not modified.
        precision: fp32, bf16 or int8.
        calibration: For int8, a directory of four or more varied images that are representative of the model's inputs.
        backend: openvino, inductor or eager. The default is the fastest available: OpenVINO on a CPU, then Inductor.

    Returns:
        A callable that maps a normalized batch to logits, with the verification results as attributes.

    Raises:
        ZooError: If the arguments are invalid or incompatible, the backend is not installed, there are too few
            calibration images, or the copy's outputs differ too much from the model's.
    """
    return _build_optimized_model(verification.make_frozen_copy(model), model.device, precision, calibration, backend)


@disable_telemetry()
def _build_optimized_model(
    model: verification.FrozenModel,
    device: torch.device,
    precision: Precision,
    calibration: PathLike | None,
    backend: Backend | None,
) -> OptimizedModel:
    if precision not in get_args(Precision):
        raise ZooError(f"precision must be fp32, bf16 or int8, not {precision!r}.")
    check_calibration_argument(precision, calibration)
    if precision == "bf16" and not hardware.has_bf16(device):
        log.warning("Using fp32, which is faster than bf16 on this device.")
        precision = "fp32"
    backend = backend or ("openvino" if precision == "int8" else _select_backend(device))
    if backend not in ("openvino", "inductor", "eager"):
        raise ZooError(f"backend must be openvino, inductor or eager, not {backend!r}.")
    if precision == "int8" and (backend != "openvino" or device.type != "cpu"):
        raise ZooError(f"int8 requires OpenVINO on a CPU, not {backend} on {device}. On a GPU, use bf16.")
    net, scaler, spec, detector = model
    net = _FeatureNetwork(net).eval() if detector else net
    channels, task = len(spec.preprocessing.mean), spec.task
    if calibration is None:
        calibration_batch, images = None, verification.make_probe_batch(channels, *spec.preprocessing.shape)
    else:
        calibration_batch, images = load_calibration_images(calibration, spec.preprocessing)
    expected = torch.cat([net(batch) for batch in images.split(8)])
    network: Network
    if backend == "openvino":
        network = OpenVINONetwork(net, expected.shape[1], precision, calibration_batch)
    else:
        if not get_architecture(spec.architecture).is_generic:  # There, module order need not follow the data flow.
            _fold_norms(getattr(net, "net", net))
        network = _build_torch_network(net, device, precision, use_inductor=backend == "inductor")
    logits, features = zip(*(_split_rows(rows, detector) for rows in (network(images).cpu(), expected)), strict=True)
    outputs = map(scaler.unscale_outputs, logits)
    error, agreement = verification.check_outputs(task, precision, f"The {backend} network", *outputs)
    if detector:
        detector = verification.rescale_detector(detector, *features) if precision == "int8" else deepcopy(detector)
        detector.to("cpu" if backend == "openvino" else device)
    return OptimizedModel(backend, precision, error, agreement, len(images), network, channels, scaler, detector)


def build_inference_network(
    model: verification.FrozenModel, device: torch.device, precision: Precision | None, calibration: PathLike | None
) -> Network:
    """Build the network for a command's single pass over its images.

    CUDA uses the eager backend: image decoding is the bottleneck there, so compilation would only add time.

    Args:
        model: The frozen model, which is modified.
        device: The inference device.
        precision: As for `optimize`. If this and `calibration` are None, the network is not optimized.
        calibration: As for `optimize`.

    Returns:
        A callable that maps a normalized batch to logits or regression outputs, followed by a column of `ood_score`
        if `model` has a detector.
    """
    if precision is None and calibration is None:
        net, unscale_outputs = model.net.to(device), model.target_scaler.unscale_outputs
        if model.detector is None:
            return lambda images: unscale_outputs(net(images))
        scored_net = ScoredNetwork(net, model.detector)

        def compute_rows(images: Tensor) -> Tensor:
            logits, scores = scored_net(images)
            return torch.column_stack((unscale_outputs(logits), scores))

        return compute_rows
    backend: Backend | None = "eager" if device.type == "cuda" else None
    optimized = _build_optimized_model(model, device, precision or "fp32", calibration, backend)
    verification.log_agreement(optimized.agreement, optimized.checked_on)
    return _RowNetwork(optimized, optimized.backend) if model.detector else optimized


def _select_backend(device: torch.device) -> Backend:
    if device.type == "cpu" and find_spec("openvino"):
        return "openvino"
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    can_compile = device.type == "cpu" or (device.type == "cuda" and find_spec("triton"))
    return "inductor" if compiler and can_compile else "eager"


def _fold_norms(net: nn.Module) -> None:
    """Fold each backbone BatchNorm into the convolution before it."""
    names = {module: name for name, module in net.named_modules()}
    for conv, norm in list(iter_conv_norm_pairs(net)):
        net.set_submodule(names[conv], fuse_conv_bn_eval(conv, norm))
        net.set_submodule(names[norm], nn.Sequential(*norm.children()))  # Keep BatchNormAct2d's activation.


def compile_frozen(net: nn.Module, device: torch.device) -> Network:
    """Compile `net` for `device` with Inductor, with its weights as constants. Inductor has its own disk cache."""
    compiled = torch.compile(net, options={"triton.cudagraphs": device.type == "cuda"})
    return private_api.enable_inductor_freezing(compiled)


def _build_torch_network(net: nn.Module, device: torch.device, precision: str, use_inductor: bool) -> Network:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    net.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    forward = compile_frozen(net, device) if use_inductor else net
    precision_context = _disable_tf32 if (device.type, precision) == ("cuda", "fp32") else nullcontext

    @torch.no_grad()
    def run_network(images: Tensor) -> Tensor:
        with precision_context():
            logits = forward(images.to(device, dtype, memory_format=torch.channels_last))
        return logits.to(torch.float32, copy=True)  # A CUDA graph reuses its output's memory.

    return run_network


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Disable TF32 inside the context. By default, NVIDIA convolutions round float32 to a 10-bit mantissa."""
    cudnn: Any = torch.backends.cudnn
    settings = (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul)
    with _TF32_LOCK, ExitStack() as cleanup:
        for setting in settings:
            cleanup.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
        # Inductor reads the legacy `allow_tf32` flag, which raises when it is inconsistent with `fp32_precision`.
        with suppress(RuntimeError):
            cleanup.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for setting in settings:
            setting.fp32_precision = "ieee"
        yield
