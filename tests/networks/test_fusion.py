"""Fused normalization in each backend, against a float64 network whose layers are all called."""

import copy
import os

import pytest
import timm
import torch
from support import ROOT, compute_relative_error, make_random_tensor, randomize_zero_weights, run_python
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.fsdp import fully_shard

import zoo
import zoo.models
from zoo.attention import BLOCKS, SE, ops
from zoo.attention.ops import cpu_kernels

FUSED_BLOCKS = [name for name, block in BLOCKS.items() if block.pooled_axes is not None]
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device is available")
each_mode = pytest.mark.parametrize("frozen", [False, True], ids=["batch_statistics", "frozen"])


@pytest.fixture(autouse=True)
def defer_small_maps(monkeypatch):
    """Make the CPU backend fuse small maps too, in several chunks."""
    monkeypatch.setattr(ops.EAGER_BACKENDS["cpu"], "min_deferred_size", 0)
    monkeypatch.setattr(cpu_kernels, "_CHUNK_SIZE", 1000)


@pytest.fixture(params=["interpreter"] if IS_INTERPRETED else ["cpu", "reference"])
def backend(request):
    """Each backend that runs on a CPU. Triton's runs in the subprocess that a test below starts."""
    return make_triton_backend() if IS_INTERPRETED else request.param


def make_triton_backend():
    pytest.importorskip("triton")
    from zoo.attention.ops.triton_backend import TritonBackend

    return TritonBackend()


def make_network(name, frozen=False, is_complete=False, **options):
    """Return a network's first two stages in training mode, with positive, negative and zero BatchNorm weights."""
    torch.manual_seed(0)
    net = randomize_zero_weights(timm.create_model(name, num_classes=5, **options)).train()
    if not is_complete:
        net.prune_intermediate_layers([2])
    for key, norm in net.named_modules():
        if isinstance(norm, nn.BatchNorm2d) and ".attention" not in key:
            norm.train(not frozen).requires_grad_(False)
            norm.weight.uniform_(0.5, 1)[::3] *= -1
            norm.weight[1] = 0
            for values in (norm.bias, norm.running_mean):
                values.normal_(0, 0.3)
            norm.requires_grad_().running_var.uniform_(0.5, 2)
    return net.to(memory_format=torch.channels_last)


def make_images(*shape):
    return make_random_tensor(*shape or (2, 3, 11, 19)).contiguous(memory_format=torch.channels_last)


def compute_first_order(net, images):
    output = net(images)
    output.double().sin().sum().backward()
    return output


def run_step(net, images, backend, run=compute_first_order, dtype=None):
    """Return the output, gradients and running statistics of a copy of `net`, in `dtype` or under its autocast."""
    is_mixed = dtype == torch.bfloat16
    net, images = (copy.deepcopy(value).to(None if is_mixed else dtype) for value in (net, images))
    torch.manual_seed(1)
    with ops.use_backend(backend), torch.autocast(images.device.type, torch.bfloat16, enabled=is_mixed):
        output = run(net, images.requires_grad_())
    gradients = [value.grad.flatten() for value in (images, *net.parameters()) if value.grad is not None]
    return output, torch.cat(gradients or [torch.ones(1)]), torch.cat([value.flatten() for value in net.buffers()])


def compute_errors(net, images, backend, run=compute_first_order, dtype=None):
    expected = run_step(net, images, ops.REFERENCE_BACKEND, run, torch.float64)
    actual = run_step(net, images, backend, run, dtype)
    return [compute_relative_error(value, target.detach()) for value, target in zip(actual, expected, strict=True)]


def assert_matches_float64(net, images, backend, run=compute_first_order):
    """Compare in float64, or in float32 for Triton's kernels."""
    dtype, tolerance = (torch.float64, 1e-9) if isinstance(backend, str) else (torch.float32, 2e-4)
    assert all(error < tolerance for error in compute_errors(net, images, backend, run, dtype))


def assert_as_accurate_as_unfused(net, images, backend, dtype):
    baselines = compute_errors(net, images, ops.REFERENCE_BACKEND, dtype=dtype)
    for error, baseline in zip(compute_errors(net, images, backend, dtype=dtype), baselines, strict=True):
        assert error < 3 * baseline + (1e-5 if dtype == torch.float32 else 1e-3)


def count_norm_kernels(net, backend):
    """Return the number of BatchNorm kernels in a forward pass of the first stage of `net`."""
    with ops.use_backend(backend), torch.profiler.profile() as profile:
        net.layer1(make_images(8, net.layer1[0].conv1.in_channels, 9, 9))
    return sum(event.name == "aten::batch_norm" for event in profile.events())


@each_mode
@pytest.mark.parametrize("block", ["dca_se", "dca_cbam", "dca_triplet"] if IS_INTERPRETED else FUSED_BLOCKS)
def test_backend_matches_float64(block, frozen, backend):
    # With 67 columns, a row of 32 channels spans two of Triton's tiles.
    images = make_images() if frozen else make_images(2, 3, 11, 267)
    assert_matches_float64(make_network(f"{block}_test_resnet", frozen), images, backend)


@pytest.mark.parametrize("block", ["dca_se", "dca_cbam", "dca_triplet"])
def test_backend_matches_float64_in_validation(block, backend):
    net = make_network(f"{block}_test_resnet", frozen=True).eval()
    unfused_count = count_norm_kernels(net, backend)
    with ops.fuse_in_eval_mode(), torch.no_grad():
        assert count_norm_kernels(net, backend) < unfused_count
        assert_matches_float64(net, make_images(), backend, lambda net, images: net(images))
    assert count_norm_kernels(net, backend) == unfused_count


@each_mode
@pytest.mark.parametrize("block", [*sorted(BLOCKS.keys() - FUSED_BLOCKS), "dca_se", "dca_cbam", "rowgate"])
@pytest.mark.parametrize("parent", ["test_resnet", "test_efficientnet"])
def test_every_site_and_family_matches_float64(parent, block, frozen):
    assert_matches_float64(make_network(f"{block}_{parent}", frozen), make_images(3, 3, 45, 35), "cpu")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dca_cbam_test_resnet", {"drop_path_rate": 0.6}),
        ("triplet_test_resnet", {"attention_args": {"spatial": False}, "act_layer": "silu"}),
        ("dca_se_test_resnet", {"block_args": {"attn_layer": "se"}, "attention_stages": [2]}),
        ("cbam_test_efficientnet", {"drop_path_rate": 0.6}),
    ],
)
def test_backend_supports_network_options(name, options, backend):
    net = make_network(name, **options)
    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = None
            norm.num_batches_tracked.fill_(2)
    assert_matches_float64(net, make_images(), backend)


@pytest.mark.parametrize("block", ["cbam", "triplet"])
def test_backend_shares_gradient_between_maxima_tied_by_zero_init(block, backend):
    stage = make_network(f"{block}_test_resnet").layer1
    for parameter in stage[0].bn2.parameters():
        nn.init.zeros_(parameter)
    assert_matches_float64(stage, make_images(2, 32, 3, 7), backend)


def test_backend_variance_is_accurate_for_a_mean_far_above_the_deviation(backend):
    stage = make_network("se_test_resnet").layer1
    stage[0].conv2.bias, stage[0].bn2.momentum = nn.Parameter(torch.full((32,), 1000.0)), 1.0

    def get_variance(stage, images):
        stage(images)
        return stage[0].bn2.running_var

    assert compute_errors(stage, make_images(2, 32, 3, 7), backend, get_variance)[0] < 1e-3


@pytest.mark.parametrize("block", ["dca_cbam", "dca_triplet"])
def test_backend_supports_double_partial_and_batched_backward(block, backend):
    def compute_penalty(net, images):
        (grad,) = torch.autograd.grad(net(images).sin().sum(), images, create_graph=True)
        grad.square().sum().backward()
        return grad

    def differentiate_gate_after_output(net, images):
        logits, gate_layer = [], next(net.layer2[0].attention.iter_gate_layers())
        gate_layer.register_forward_hook(lambda module, inputs, output: logits.append(output))
        torch.autograd.grad(net(images).sum(), gate_layer.last_parameters(), retain_graph=True)
        logits[0].sum().backward()
        return logits[0]

    def compute_batched_gradient(net, images):
        output = net(images)
        return torch.autograd.grad(
            output, images, make_random_tensor(2, *output.shape).to(output), is_grads_batched=True
        )[0]

    for run in (compute_penalty, differentiate_gate_after_output, compute_batched_gradient):
        assert_matches_float64(make_network(f"{block}_test_resnet"), make_images(), backend, run)


def test_backend_is_kept_for_the_recomputation_of_a_checkpoint(backend):
    def run_checkpointed(net, images):
        net.set_grad_checkpointing()
        output = net(images)
        with ops.use_backend(ops.REFERENCE_BACKEND):
            output.sin().sum().backward()
        return output

    assert_matches_float64(make_network("dca_cbam_test_resnet"), make_images(), backend, run_checkpointed)


def test_compiled_training_step_matches_eager():
    def run_compiled(net, images):
        net.set_grad_checkpointing()
        return compute_first_order(torch.compile(net.layer1, fullgraph=True, backend="eager"), images)

    def run_eager(net, images):
        return compute_first_order(net.layer1, images)

    torch.compiler.reset()
    net, images = make_network("se_test_resnet", frozen=True), make_images(2, 32, 3, 7)
    torch.testing.assert_close(
        *(run_step(net, images, "auto", run, torch.float64) for run in (run_compiled, run_eager))
    )


@each_mode
def test_sharded_blocks_match_float64(frozen):
    def run_sharded(net, images):
        for block in (*net.layer1, *net.layer2, net):
            fully_shard(block, mesh=mesh)
        output = compute_first_order(net, images)
        return torch.cat([output.flatten(), *(value.grad.full_tensor().flatten() for value in net.parameters())])

    net, images = make_network("dca_cbam_test_resnet", frozen).double(), make_images().double()
    expected, expected_gradients, _ = run_step(net, images, ops.REFERENCE_BACKEND)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        actual = run_sharded(net.to(memory_format=torch.contiguous_format), images)
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(actual, torch.cat((expected.flatten(), expected_gradients[images.numel() :])))


def test_torch_func_and_forward_mode_match_autograd():
    net, images = make_network("se_test_resnet", frozen=True).double(), make_images().double()
    (expected,) = torch.autograd.grad(net(images.requires_grad_()).sum(), images)
    torch.testing.assert_close(torch.func.grad(lambda x: net(x).sum())(images), expected)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(net(forward_ad.make_dual(images, expected)).sum()).tangent
    torch.testing.assert_close(tangent, expected.square().sum())


@each_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("block", ["dca_se", "dca_cbam", "dca_triplet"])
def test_cpu_is_as_accurate_as_unfused_layers(block, dtype, frozen):
    net = make_network(f"{block}_test_resnet", frozen)
    assert_as_accurate_as_unfused(nn.Sequential(net.layer1, net.layer2), make_images(5, 32, 13, 11), "cpu", dtype)


@each_mode
def test_wide_layers_match_float64_in_float32(frozen, monkeypatch):
    monkeypatch.setattr(ops.EAGER_BACKENDS["cpu"], "uses_matmul_conv", True)
    net = make_network("dca_se_resnet26", frozen, act_layer="silu")  # Rounding could switch a ReLU.
    errors = compute_errors(nn.Sequential(net.layer1, net.layer2), make_images(4, 64, 19, 20), "cpu")
    assert all(error < 2e-5 for error in errors)


@each_mode
@pytest.mark.parametrize("block", ["dca_se", "dca_cbam", "dca_triplet"])
def test_default_of_cuda_matches_float64_on_the_cpu(block, frozen):
    net = make_network(f"{block}_test_resnet", frozen)
    assert all(error < 1e-9 for error in compute_errors(net, make_images(), ops.CudaBackend(), dtype=torch.float64))


def test_norms_are_fused_unless_observed_or_customized():
    net = make_network("se_test_resnet", frozen=True)
    block, calls = net.layer1[0], []
    assert (count_norm_kernels(net, "cpu"), count_norm_kernels(net, ops.REFERENCE_BACKEND)) == (0, 2)
    for layer in (block.conv1, block.bn1, block.conv2, block.bn2, block.attention, block.act2):
        with layer.register_forward_hook(lambda module, inputs, output: calls.append((module, type(output)))):
            count_norm_kernels(net, "cpu")
        assert calls.pop() == (layer, torch.Tensor)
    assert count_norm_kernels(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(net)), "cpu") == 2
    assert count_norm_kernels(copy.deepcopy(net).eval(), "cpu") == 2

    class SquashedSE(SE):
        def attend(self, x, state=()):
            return super().attend(x.tanh(), state)

    block.attention = SquashedSE(32)
    assert_matches_float64(net, make_images(), "cpu")


def test_backend_names():
    assert ops.list_backends(torch.device("cpu")) == ["cpu", "reference"]
    assert ops.list_backends(torch.device("cuda"))[0] == "cuda"
    with pytest.raises(zoo.ZooError, match=r"one of auto, .*; not 'trition'"), ops.use_backend("trition"):
        pass
    with pytest.raises(zoo.ZooError, match=r"'triton' does not run on cpu\. Use one of auto, cpu, reference"):
        ops.check_backend("triton", torch.device("cpu"))


@pytest.mark.skipif(IS_INTERPRETED, reason="this is the subprocess")
def test_triton_interpreter_passes_the_tests_of_each_backend():
    pytest.importorskip("triton")
    arguments = ("-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "test_backend_ and interpreter")
    process = run_python(*arguments, env={"TRITON_INTERPRET": "1"}, check=False, cwd=ROOT)
    assert process.returncode == 0, process.stdout[-6000:]


@pytest.mark.skipif(IS_INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize("capability", [80, 90])
def test_triton_kernels_compile(capability, monkeypatch):
    backend, compiled_names = make_triton_backend(), set()
    import triton
    from triton.backends.compiler import GPUTarget

    from zoo.attention.ops import triton_backend

    pointer_types = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32"}

    def compile_kernel(kernel, grid, x, *tensors, **constants):
        constants |= dict(zip(("BLOCK_W", "BLOCK_C"), triton_backend._get_tile_shape(x), strict=True))
        values = dict(zip(kernel.arg_names, (x, *tensors, *x.shape[2:], x.shape[1]), strict=False))
        # A launch specializes None and the integer 1.
        constants |= {
            name: value for name, value in values.items() if value is None or (type(value), value) == (int, 1)
        }
        signature = dict.fromkeys(kernel.arg_names, "i32") | dict.fromkeys(constants, "constexpr")
        signature |= {name: pointer_types[value.dtype] for name, value in values.items() if torch.is_tensor(value)}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]
        compiled_names.add(kernel.__name__)

    monkeypatch.setattr(backend.kernels, "launch_kernel", compile_kernel)
    for block, frozen, size in (("se", True, 1), ("cbam", False, 7), ("triplet", False, 56)):
        stage = make_network(f"{block}_test_resnet", frozen).layer1
        run_step(stage, make_images(2, 32, size, size), backend, dtype=torch.bfloat16)
    assert len(compiled_names) == 6


@requires_cuda
@each_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["cuda", "triton"])
@pytest.mark.parametrize("block", ["dca_se", "dca_cbam", "dca_triplet"])
def test_cuda_is_as_accurate_as_unfused_layers_at_224_px(block, name, dtype, frozen):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        net = make_network(f"{block}_resnet26", frozen, is_complete=True).cuda()
        baselines = compute_errors(
            net, images := make_images(4, 3, 224, 224).cuda(), ops.REFERENCE_BACKEND, dtype=dtype
        )
        errors = compute_errors(net, images, name, dtype=dtype)
    # One ReLU or max that rounding switches changes the gradient by more than all other rounding errors do.
    for error, baseline, margin in zip(errors, baselines, (1e-4, 1e-2, 1e-4), strict=True):
        assert error < 3 * baseline + margin


@requires_cuda
@pytest.mark.parametrize("block", ["dca_se", "dca_cbam", "dca_triplet"])
def test_cuda_graph_replays_triton_kernels(block):
    net, images, stream = (
        make_network(f"{block}_test_resnet").cuda(),
        make_images(8, 3, 64, 64).cuda(),
        torch.cuda.Stream(),
    )

    def compute_gradients():
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(net(images).sin().sum(), [*net.parameters()])])

    stream.wait_stream(torch.cuda.current_stream())
    with ops.use_backend("triton"), torch.cuda.stream(stream):
        compute_gradients()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            actual = compute_gradients()
        images.normal_()
        graph.replay()
        assert compute_relative_error(actual, compute_gradients()) < 1e-3


@requires_cuda
def test_cuda_triton_kernels_address_more_than_2_to_the_31_values():
    from zoo.attention.ops.reference import PlaneGates

    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("the GPU has less than 12 GB of free memory")
    kernels, x = make_triton_backend().kernels, torch.randn(2100, 64, 64, 256, dtype=torch.bfloat16, device="cuda")
    means = kernels.compute_statistics(x.permute(0, 3, 1, 2), None, (), False)[0]
    output = kernels.compute_output(x.permute(0, 3, 1, 2), torch.ones_like(means), 0 * means, PlaneGates(), None, True)
    torch.testing.assert_close(means[-1], x[-1].float().mean((0, 1)))
    assert torch.equal(output[-1], x[-1].permute(2, 0, 1).relu())
