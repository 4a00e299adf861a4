"""Checks an attention backend, with or without CUDA graphs, against the unfused network in float64."""

from copy import deepcopy
from typing import Any

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from zoo.attention.ops import REFERENCE_BACKEND, BackendName, use_backend
from zoo.training.cuda_graphs.network import GraphedFeatures
from zoo.utils.private_api import BatchNorm

_MIN_TOLERANCE, _TOLERANCE_RATIO = 0.02, 4
"""An error may be this ratio times the unfused network's own. In float32, both depend on which ReLUs round to 0."""


def compare_with_reference(
    net: nn.Module, images: Tensor, backend: BackendName, dtype: torch.dtype, cuda_graphs: bool = False
) -> dict[str, Any]:
    """Compare the logits, gradients and running statistics of `net`, with training and with frozen BatchNorm.

    Args:
        net: A float32 network, which is not modified.
        images: A batch on the network's device.
        backend: The backend to check.
        dtype: The autocast dtype to check in addition to float32.
        cuda_graphs: Whether to replay the backend from CUDA graphs.

    Returns:
        `error`, the largest relative error in float32, and `matches_reference`, whether every error is within its
        tolerance.
    """
    float32_errors, matches = [], True
    for trains_norms in (True, False):
        expected = _compute_values(net, images, REFERENCE_BACKEND, torch.float64, trains_norms)
        for checked_dtype in {torch.float32, dtype}:
            reference = _compute_values(net, images, REFERENCE_BACKEND, checked_dtype, trains_norms)
            actual = _compute_values(net, images, backend, checked_dtype, trains_norms, cuda_graphs)
            errors, reference_errors = (_compute_errors(values, expected) for values in (actual, reference))
            tolerances = (_TOLERANCE_RATIO * reference_errors).clamp(min=_MIN_TOLERANCE)
            matches &= bool((errors <= tolerances).all())
            float32_errors += [errors] * (checked_dtype == torch.float32)
    return {"error": float(f"{torch.cat(float32_errors).max():.2g}"), "matches_reference": matches}


def _compute_errors(actual: list[Tensor], expected: list[Tensor]) -> Tensor:
    return torch.stack([(a - e).norm() / e.norm().clamp(min=1e-30) for a, e in zip(actual, expected, strict=True)])


def _compute_values(
    net: Any, images: Tensor, backend: Any, dtype: torch.dtype, trains_norms: bool, cuda_graphs: bool = False
) -> list[Tensor]:
    """Return the logits, the gradients of the attention and of the other layers, and the changes of the buffers."""
    weight_dtype, device = torch.promote_types(dtype, torch.float32), images.device
    net = deepcopy(net).to(weight_dtype).train()
    net.drop_rate = 0.0  # Dropout may draw other masks for each dtype.
    for module in net.modules():
        if isinstance(module, nn.Dropout | DropPath) or (isinstance(module, BatchNorm) and not trains_norms):
            module.eval()
    initial_buffers = [buffer.clone() for buffer in net.buffers()]
    if cuda_graphs:
        net.forward_features = GraphedFeatures(net, device, use_compile=False).run_features
    with use_backend(backend), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with torch.autocast(device.type, dtype, enabled=dtype != weight_dtype):
            logits = net(images.to(weight_dtype)).to(weight_dtype)
        logits[:, 0].sum().backward()
    gradients = {name: p.grad for name, p in net.named_parameters() if p.requires_grad}
    gradients = {name: torch.zeros_like(net.get_parameter(name)) if x is None else x for name, x in gradients.items()}
    groups = [
        [logits.detach()],
        [gradient for name, gradient in gradients.items() if ".attention" in name],
        [gradient for name, gradient in gradients.items() if ".attention" not in name],
        [new - old for new, old in zip(net.buffers(), initial_buffers, strict=True) if new.is_floating_point()],
    ]
    return [torch.cat([tensor.double().flatten() for tensor in group]) for group in groups if group]
