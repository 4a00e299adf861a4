"""The ops backend for tracing a static-shape graph for OpenVINO."""

from torch import Tensor
from torch.nn import functional

from zoo.attention.ops.banded_conv import convolve_banded
from zoo.attention.ops.cpu import get_pool_window
from zoo.attention.ops.reference import Axes, OpsBackend, squeeze_axes


class StaticShapeBackend(OpsBackend):
    """Uses pooling windows and banded kernels that fix the image size in the traced graph."""

    def reduce_mean(self, x: Tensor, axes: Axes) -> Tensor:
        if axes in ((2,), (3,)):
            return squeeze_axes(functional.avg_pool2d(x, get_pool_window(x, axes)), axes)
        return super().reduce_mean(x, axes)

    def reduce_max(self, x: Tensor, axes: Axes) -> Tensor:
        if axes == (1,):
            return super().reduce_max(x, axes)
        return squeeze_axes(functional.max_pool2d(x, get_pool_window(x, axes)), axes)

    def convolve_planes(self, planes: Tensor, kernel: Tensor) -> Tensor:
        return convolve_banded(planes, kernel)
