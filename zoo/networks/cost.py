"""The size and arithmetic cost of a network."""

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from zoo.attention.ops import REFERENCE_BACKEND, use_backend


def count_parameters(net: nn.Module) -> int:
    """Return the number of parameter values in `net`."""
    return sum(parameter.numel() for parameter in net.parameters())


@torch.no_grad()
def count_multiply_adds(net: nn.Module, images: Tensor) -> int:
    """Return the multiply-adds of the convolutions and matrix products in `net(images)`, which is in eval mode."""
    with use_backend(REFERENCE_BACKEND), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        net(images)
    return counter.get_total_flops() // 2
