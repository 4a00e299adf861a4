"""The contract that every registered architecture must satisfy."""

import copy

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICES, compute_relative_error, make_random_tensor, randomize_zero_weights

import zoo
import zoo.models
from zoo.attention import BLOCKS, CBAM, SE, IdentityInit, Triplet

FLOAT32_EPS = torch.finfo(torch.float32).eps
BLOCK_NAMES = [*BLOCKS, "rowgate"]  # conftest.py registers the last.
# Every block on both families, then a connected block on each remaining type of parent.
NAMES = [f"{block}_{parent}" for block in BLOCK_NAMES for parent in ("resnet10t", "test_efficientnet")]
NAMES += ["dca_cbam_resnet14t", "dca_triplet_resnetblur18", "dca_se_mobilenetv3_small_050", "dca_se_resnet20"]
# Tracing is slow: every block once, and each position in an inverted residual.
TRACED_NAMES = [f"{block}_resnet10t" for block in BLOCK_NAMES]
TRACED_NAMES += [f"{block}_test_efficientnet" for block in ("dca_cbam", "dca_sk", "coord", "simam")]
RESNET18_NAMES = [f"{block}_resnet18" for block in BLOCK_NAMES]


def compute_gradients(net, images):
    net.zero_grad()
    output = net(images)
    sum(tensor.square().mean() for tensor in (output if isinstance(output, list) else [output])).backward()
    return {name: parameter.grad for name, parameter in net.named_parameters()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_forward_backward_and_save(name, device, tmp_path):
    model = randomize_zero_weights(zoo.load(name, pretrained=False, num_classes=7)).to(device)
    images = make_random_tensor(2, 3, 65, 39).to(device)
    for shape in ((1, 3, 32, 32), (2, 3, 33, 100)):
        assert model(make_random_tensor(*shape).to(device)).shape == (shape[0], 7)

    gradients = compute_gradients(copy.deepcopy(model).train(), images)
    assert [key for key, grad in gradients.items() if grad is None or not grad.isfinite().all()] == []

    with torch.no_grad():
        logits = model(images)
        final_features, feature_maps = model.net.forward_intermediates(images)
        assert torch.equal(final_features, model.net.forward_features(images))
        sizes = [tuple(feature.shape[2:]) for feature in feature_maps]
        cifar_sizes, imagenet_sizes = (
            [(65, 39), (65, 39), (33, 20), (17, 10)],
            [(33, 20), (17, 10), (9, 5), (5, 3), (3, 2)],
        )
        assert sizes == (cifar_sizes if name.endswith("resnet20") else imagenet_sizes)

        model.save_pretrained(tmp_path)
        assert torch.equal(zoo.load(tmp_path).to(device)(images), logits)
        features = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, features_only=True)
        assert features.feature_info.channels() == [feature.shape[1] for feature in feature_maps]
        # For SE and ECA, timm builds its own blocks, which round differently.
        assert max(map(compute_relative_error, features.eval().to(device)(images), feature_maps)) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TRACED_NAMES)
def test_compile_and_export_preserve_logits(name, device):
    model = randomize_zero_weights(zoo.load(name, pretrained=False, num_classes=7)).to(device)
    images = make_random_tensor(2, 3, 65, 39).to(device)
    with torch.no_grad():
        logits = model(images)
        torch.compiler.reset()
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        assert compute_relative_error(compiled(images), logits) < 100 * FLOAT32_EPS
        exported = torch.export.export(model.net, (images,))
        assert compute_relative_error(exported.module()(images), logits) < 100 * FLOAT32_EPS


@pytest.fixture(scope="module", params=["test_resnet", "test_efficientnet", "resnet20"])
def parent(request):
    """A classifier with non-zero weights, and BatchNorm statistics from a random batch."""
    torch.manual_seed(0)
    model = randomize_zero_weights(zoo.load(request.param, pretrained=False, num_classes=4))
    torch.optim.swa_utils.update_bn([make_random_tensor(8, 3, 48, 48, seed=1)], model.net)
    return model


@pytest.mark.parametrize("block", BLOCK_NAMES)
def test_graft_starts_with_parent_logits_and_every_block_learns(block, parent):
    model, images = zoo.graft(parent, block), make_random_tensor(4, 3, 48, 48)
    assert model.attention == "neutral"
    with torch.no_grad():
        for is_training in (False, True):
            actual, expected = (copy.deepcopy(net).train(is_training)(images) for net in (model, parent))
            assert compute_relative_error(actual, expected) < 200 * FLOAT32_EPS
    parameters = {name: value for name, value in model.named_parameters() if ".attention." in name}
    # LayerNorm subtracts the mean, so the scalar `mix.bias` before it has a gradient of 0, up to rounding.
    zero_names = [name for name, value in parameters.items() if not value.any() and not name.endswith("mix.bias")]
    optimizer = torch.optim.Adam(parameters.values(), 1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), torch.arange(4)).backward(inputs=list(parameters.values()))
        optimizer.step()
    assert model.attention == "trained"
    assert zero_names and [name for name in zero_names if not parameters[name].any()] == []


@pytest.mark.parametrize("block", ["simam", "dca_sk", "coord"])
def test_norm_folding_preserves_attention_inside_the_branch(block, parent):
    model, images = randomize_zero_weights(zoo.graft(parent, block)), make_random_tensor(2, 3, 48, 48)
    optimized = zoo.optimize(model, backend="eager")
    assert compute_relative_error(optimized(images), model(images).detach()) < 1000 * FLOAT32_EPS


@pytest.mark.parametrize("features_only", [False, True])
@pytest.mark.parametrize("name", RESNET18_NAMES)
def test_gradient_checkpointing_preserves_gradients(name, features_only):
    net = randomize_zero_weights(timm.create_model(name, features_only=features_only))
    images = make_random_tensor(2, 3, 40, 40)
    expected = compute_gradients(net, images)
    calls = []
    net.layer2[0].conv1.register_forward_hook(lambda *_: calls.append(1))
    net.set_grad_checkpointing()
    timm.layers.set_reentrant_ckpt(True)
    try:
        actual = compute_gradients(net, images)
    finally:
        timm.layers.set_reentrant_ckpt(False)
    assert len(calls) == 2
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", RESNET18_NAMES)
def test_timm_backbone_options_are_supported(name):
    net = randomize_zero_weights(timm.create_model(name, in_chans=5, output_stride=8, drop_path_rate=0.9))
    images = make_random_tensor(8, 5, 40, 56)
    assert net.forward_features(images).shape == (8, 512, 5, 7)
    assert not torch.equal(net(images), net(images))
    (layer2_features,) = net.eval().forward_intermediates(images, [2], intermediates_only=True)
    net.prune_intermediate_layers([2])
    assert torch.equal(net.forward_features(images), layer2_features)


@pytest.mark.parametrize("name", zoo.list_models("dca_cbam_*"))
def test_listed_parents_run_on_meta_device(name):
    with torch.device("meta"):
        class_count = timm.get_pretrained_cfg(name).num_classes
        assert timm.create_model(name).eval()(torch.empty(1, 3, 33, 47)).shape == (1, class_count)


@pytest.mark.parametrize("layer", [SE, CBAM, Triplet])
@given(channels=st.integers(1, 40), height=st.integers(1, 9), width=st.integers(1, 9))
def test_drop_in_layers_attenuate_inputs_of_any_shape(layer, channels, height, width):
    x = make_random_tensor(2, channels, height, width)
    attention = layer(channels).eval()
    y = attention(x)
    assert y.shape == x.shape
    assert ((y / x > 0) & (y / x < 1)).all()
    torch.testing.assert_close(attention(x.contiguous(memory_format=torch.channels_last)), y)


@pytest.mark.parametrize("layer", [SE, CBAM, Triplet])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_drop_in_layers_preserve_memory_format(layer, memory_format):
    y = layer(8)(make_random_tensor(2, 8, 5, 6).contiguous(memory_format=memory_format))
    assert y.is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("layer", [SE, CBAM, Triplet])
def test_identity_init_returns_its_input_until_trained(layer):
    attention, x = IdentityInit(layer(8)), make_random_tensor(2, 8, 5, 6)
    for is_training in (False, True):
        torch.testing.assert_close(attention.train(is_training)(x), x)
    attention(x).square().sum().backward()
    torch.optim.Adam(attention.parameters(), 0.1).step()
    assert compute_relative_error(attention(x), x) > 0.01


def test_triplet_without_spatial_branch_averages_two_gates():
    attention, x = Triplet(kernel_size=3, spatial=False).eval(), make_random_tensor(2, 8, 5, 6)
    gates = attention.attend(x).gates
    torch.testing.assert_close(attention(x), x * (gates["cw"] + gates["hc"]) / 2)
