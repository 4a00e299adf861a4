"""Interoperability with module hooks, timm, torchvision, Captum and pytorch-grad-cam."""

import pytest
import timm
import torch
from support import make_random_tensor, randomize_zero_weights
from torchvision.models.detection.backbone_utils import BackboneWithFPN

import zoo
import zoo.models
from zoo.attention import BLOCKS, CBAM, SE, Triplet, state_of, with_state

CONNECTED_NAMES = [f"{name}_resnet18" for name, block in BLOCKS.items() if block.connected]


@pytest.mark.parametrize("name", [f"{name}_resnet18" for name, block in BLOCKS.items() if block.position == "branch"])
def test_attention_hooks_receive_and_can_replace_gated_map(name):
    net, images, captured = (
        randomize_zero_weights(timm.create_model(name)).eval(),
        make_random_tensor(2, 3, 40, 40),
        {},
    )
    expected, block = net(images), net.layer2[1]
    block.register_forward_hook(lambda _, x, y: captured.update(shortcut=x[0], output=y))
    with block.attention.register_forward_hook(lambda _, x, y: captured.update(gated=y)):
        torch.testing.assert_close(net(images), expected)
    torch.testing.assert_close((captured["gated"] + captured["shortcut"]).relu(), captured["output"])
    block.attention.register_forward_hook(lambda _, x, y: torch.zeros_like(y))
    net(images)
    assert torch.equal(captured["output"], captured["shortcut"])


@pytest.mark.parametrize("name", CONNECTED_NAMES)
def test_state_is_preserved_when_hooks_replace_every_tensor(name):
    net, images = (randomize_zero_weights(timm.create_model(name)).eval(), make_random_tensor(2, 3, 40, 40))
    expected = net(images)
    for module in net.modules():
        module.register_forward_pre_hook(lambda _, inputs: tuple(x.clone() for x in inputs))
        module.register_forward_hook(lambda _, __, y: y.clone())
    torch.testing.assert_close(net(images), expected)


@pytest.mark.parametrize("name", CONNECTED_NAMES)
def test_connected_block_raises_without_state(name):
    net = randomize_zero_weights(timm.create_model(name)).eval()
    x = net.layer1(make_random_tensor(2, 64, 9, 9))
    assert type(x) is torch.Tensor
    with pytest.raises(zoo.ZooError, match="without the state"):
        net.layer2(x * 1)
    assert torch.equal(net.layer2(with_state(x * 1, state_of(x))), net.layer2(x))


def test_fpn_and_attribution_libraries_accept_connected_stages():
    captum_attr, pytorch_grad_cam = pytest.importorskip("captum.attr"), pytest.importorskip("pytorch_grad_cam")
    torch.manual_seed(0)
    model = randomize_zero_weights(zoo.load("dca_cbam_resnet18", pretrained=False, num_classes=3))
    net, images = model.net, make_random_tensor(2, 3, 65, 65)
    pyramid = BackboneWithFPN(net, {"layer2": "0", "layer4": "1"}, [128, 512], 8)
    feature_maps = net.forward_intermediates(images, [2, 4], intermediates_only=True)
    torch.testing.assert_close(list(pyramid.body(images).values()), feature_maps)
    assert pyramid(images)["0"].shape == (2, 8, 9, 9)

    def normalize_cam(cam):
        return cam / cam.amax((1, 2), keepdim=True).clamp(min=1e-30)

    cams = [zoo.grad_cam(model, images, label)["layer2"][:, ::8, ::8] for label in range(3)]
    assert torch.stack(cams).any()
    for label, actual in enumerate(cams):
        expected = captum_attr.LayerGradCam(model, net.layer2).attribute(images, label, relu_attributions=True)
        torch.testing.assert_close(
            normalize_cam(expected[:, 0].detach()), actual, atol=1000 * torch.finfo(torch.float32).eps, rtol=0
        )
    with pytorch_grad_cam.GradCAM(model, [net.layer2]) as cam:
        assert cam(images, None).shape == (2, 65, 65)
        torch.testing.assert_close(cam.activations_and_grads.activations[0], feature_maps[0])


@pytest.mark.parametrize("layer", [SE, CBAM, Triplet])
def test_drop_in_layers_work_as_timm_attention_layers(layer):
    for net in (
        timm.create_model("resnet18", block_args={"attn_layer": layer}, dtype=torch.float64),
        timm.create_model("efficientnet_b0", se_layer=layer, dtype=torch.float64),
    ):
        layers = [module for module in randomize_zero_weights(net).modules() if isinstance(module, layer)]
        net(make_random_tensor(2, 3, 33, 33).double()).square().sum().backward()
        assert len(layers) >= 8 and all(
            parameter.grad is not None for module in layers for parameter in module.parameters()
        )
    if layer is not Triplet:
        timm_se = timm.create_model("efficientnet_b0").blocks[3][0].se
        mlp = net.blocks[3][0].se.mlp
        assert mlp.fc1.out_features == timm_se.conv_reduce.out_channels
        assert type(mlp.act) is type(timm_se.act1)


def test_timm_attn_layer_option_applies_to_attention_network():
    net = randomize_zero_weights(timm.create_model("dca_se_resnet18", block_args={"attn_layer": "se"}))
    net(make_random_tensor(2, 3, 33, 33)).square().sum().backward()
    assert net.layer3[0].se.fc2.weight.grad.any()
