"""Each ops backend against the reference implementation."""

import copy

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support import make_random_tensor, randomize_zero_weights

from zoo.attention import BLOCKS, SK, Link, ops, pooling
from zoo.attention.ops.cpu import CpuBackend
from zoo.attention.ops.cuda import CudaBackend
from zoo.attention.ops.matmul_conv import MatmulConv


def assert_outputs_and_gradients_close(function, compute_reference, *inputs):
    actual, expected = function(*inputs), compute_reference(*inputs)
    torch.testing.assert_close(actual, expected)
    grad_output = make_random_tensor(*expected.shape, seed=1).double()
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad_output) for y in (actual, expected)))


@given(
    channels=st.sampled_from([1, 5, 32, 96]),
    height=st.integers(1, 9),
    width=st.integers(1, 9),
    axes=st.sampled_from([(1,), (2,), (3,), (2, 3)]),
)
def test_zpool_matches_reference(channels, height, width, axes):
    def compute_reference(x):
        planes = torch.stack((x.amax(axes), x.mean(axes)), 1)
        return planes if axes in ((1,), (2, 3)) else planes.mT

    x = make_random_tensor(2, channels, height, width).double().contiguous(memory_format=torch.channels_last)
    assert_outputs_and_gradients_close(lambda x: pooling.zpool(x, axes), compute_reference, x.requires_grad_())
    bfloat16_output = pooling.zpool(x.bfloat16(), axes)
    tolerance = 2 * torch.finfo(torch.bfloat16).eps
    torch.testing.assert_close(bfloat16_output.double(), compute_reference(x), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("axes_list", [[(2,), (3,), (1,)], [(2, 3)]])
def test_16_bit_zpool_gradient_matches_reference_in_autograd_and_torch_func(dtype, axes_list):
    def compute_loss(x):
        planes = [pooling.zpool(x, *axes_list)] if len(axes_list) == 1 else pooling.compute_zpools(x, axes_list)
        return sum((plane * make_random_tensor(*plane.shape, seed=1).to(x)).sum() for plane in planes)

    # Integers that differ along every axis, so that no max is tied.
    x = (make_random_tensor(2, 192).argsort(1) - 96).view(2, 2, 3, 32).permute(0, 3, 1, 2).to(dtype)
    with ops.use_backend(ops.REFERENCE_BACKEND):
        expected = torch.func.grad(compute_loss)(x.double())
    tolerance = 2 * torch.finfo(dtype).eps
    for actual in (torch.func.grad(compute_loss)(x), *torch.autograd.grad(compute_loss(x.requires_grad_()), x)):
        torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


@given(rows=st.integers(1, 140), columns=st.integers(1, 12), kernel_size=st.sampled_from([1, 3, 7]))
def test_banded_convolution_matches_conv2d(rows, columns, kernel_size):
    planes, kernel = (
        make_random_tensor(*shape).double().requires_grad_()
        for shape in ((2, 2, rows, columns), (1, 2, kernel_size, kernel_size))
    )
    assert_outputs_and_gradients_close(
        CpuBackend().convolve_planes, lambda *pair: torch.nn.functional.conv2d(*pair, padding="same"), planes, kernel
    )


@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 13), st.integers(3, 13)),
    geometry=st.sampled_from([(3, 1, 1), (3, 1, 1), (3, 2, 1), (1, 1, 0), (1, 2, 0), ((1, 3), (2, 1), (0, 1))]),
)
@example(shape=(30, 12, 11), geometry=(3, 1, 1))
@example(shape=(30, 9, 9), geometry=(3, 1, 1))
def test_matmul_convolution_matches_conv2d(shape, geometry):
    conv = torch.nn.Conv2d(5, 7, *geometry, dtype=torch.float64)
    x = make_random_tensor(*shape, 5).double().permute(0, 3, 1, 2).requires_grad_()
    functions = (MatmulConv.apply, torch.nn.functional.conv2d)
    actual, expected = (lambda *inputs, f=f: f(*inputs, conv.stride, conv.padding) for f in functions)
    assert_outputs_and_gradients_close(actual, expected, x, conv.weight, conv.bias)
    assert torch.autograd.gradgradcheck(actual, (x[:1], conv.weight, conv.bias), fast_mode=True)


@pytest.mark.parametrize("shape", [(40, 12, 12), (33, 7, 7), (3, 17, 22), (300, 2, 2), (1100, 1, 1)], ids=str)
def test_winograd_forward_pass_matches_conv2d(shape):
    conv = torch.nn.Conv2d(128, 130, 3, padding=1, dtype=torch.float64)
    x = make_random_tensor(*shape, 128).double().permute(0, 3, 1, 2).requires_grad_()

    def convolve(*inputs):
        with torch.profiler.profile() as profile:
            output = MatmulConv.apply(*inputs, conv.stride, conv.padding)
        assert not any(event.name == "aten::conv2d" for event in profile.events())
        return output.relu_()  # A view of another tensor could not be modified in place.

    def convolve_directly(*inputs):
        return torch.nn.functional.conv2d(*inputs, padding=1).relu()

    assert_outputs_and_gradients_close(convolve, convolve_directly, x, conv.weight, conv.bias)


@pytest.mark.parametrize("backend", [CpuBackend(), CudaBackend()], ids=["cpu", "cuda"])
@pytest.mark.parametrize("name", BLOCKS)
def test_block_outputs_gradients_and_buffers_match_reference_backend(name, backend):
    torch.manual_seed(0)
    block_class = BLOCKS[name]
    links = (None, Link(32, False)) if block_class.connected else ()
    if issubclass(block_class, SK):  # Its input is two branches, so each block halves the channel count.
        layers = {"conv": torch.nn.Identity(), "activation": torch.nn.ReLU()}
        modules = [
            block_class(16, *links[:1], **layers),
            *[block_class(8, Link(16, False), **layers) for _ in links[1:]],
        ]
        for module in modules:
            del module.bn  # Only `append_branch` uses it.
    else:
        modules = [block_class(32, link) for link in links] or [block_class(32)]
    blocks = torch.nn.Sequential(*modules)
    blocks[-1].has_predecessor = bool(links)
    blocks, results = randomize_zero_weights(blocks).double(), []
    for active_backend in (backend, ops.REFERENCE_BACKEND):
        net = copy.deepcopy(blocks)
        x = make_random_tensor(3, 32, 5, 7).double().contiguous(memory_format=torch.channels_last)
        with ops.use_backend(active_backend):
            y = net(x.requires_grad_())
        gradients = torch.autograd.grad(y, [x, *net.parameters()], make_random_tensor(*y.shape, seed=1).double())
        results.append((y, gradients, dict(net.named_buffers())))
    torch.testing.assert_close(*results)
