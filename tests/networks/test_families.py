"""Backbone families: grafting, timm's trained attention, the small stem and detection backbones."""

import random
import runpy

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from support import (
    ROOT,
    SHAPE_LABELS,
    compute_relative_error,
    has_same_weights,
    make_random_tensor,
    make_trainer,
    randomize_zero_weights,
    run_finetune,
)

import zoo
import zoo.models
from zoo.networks import architectures
from zoo.weights import manifest, pretrained
from zoo.weights.state_dict import check_state_dict

FLOAT32_EPS = torch.finfo(torch.float32).eps
IMAGES = make_random_tensor(2, 3, 64, 64)


def build_seeded_network(build, *args, **options):
    """Build a network in eval mode with non-zero weights and BatchNorm statistics estimated from a random batch."""
    torch.manual_seed(0)
    net = randomize_zero_weights(build(*args, **options))
    for module in net.modules():
        module.momentum = 1.0
    with torch.no_grad():
        net.train()(make_random_tensor(8, options.get("in_chans", 3), 64, 64, seed=1))
    return net.eval()


@pytest.mark.parametrize(
    ("name", "block", "options"),
    [
        ("resnetblur18", "dca_cbam", {"num_classes": 0}),
        ("seresnet18", "dca_se", {"output_stride": 16, "drop_path_rate": 0.1}),
        ("tf_efficientnet_lite0", "dca_triplet", {"in_chans": 1}),
        ("mixnet_s", "cbam", {"num_classes": 3}),
        ("tf_mixnet_s", "dca_sk", {"output_stride": 16}),
        ("resnetblur18", "sk", {"output_stride": 8}),
        ("mobilenetv3_small_050", "coord", {}),
    ],
)
def test_graft_onto_timm_module_preserves_logits(name, block, options, tmp_path):
    parent, images = (build_seeded_network(timm.create_model, name, **options), IMAGES[:, : options.get("in_chans")])
    model = zoo.graft(parent, block)
    assert type(parent).__module__.startswith("timm") and model.attention == "neutral"
    model.save_pretrained(tmp_path)
    timm_model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    with torch.no_grad():
        for network in (zoo.load(tmp_path), timm_model, zoo.optimize(model, backend="eager")):
            assert compute_relative_error(network(images), parent(images)) < 1000 * FLOAT32_EPS
    cfg = parent.pretrained_cfg
    assert (model.spec.license, model.transform.crop_pct) == (cfg["license"], cfg["crop_pct"])


def test_graft_onto_torchvision_resnet_or_classifier_preserves_logits():
    parent = build_seeded_network(torchvision.models.resnet18, num_classes=3)
    assert compute_relative_error(zoo.graft(parent, "se")(IMAGES), parent(IMAGES).detach()) < 100 * FLOAT32_EPS
    classifier = zoo.load("resnet18", labels=SHAPE_LABELS, task="multi")
    model = zoo.graft(classifier, "triplet", kernel_size=3)
    assert (model.labels, model.task) == (SHAPE_LABELS, "multi")
    assert compute_relative_error(model(IMAGES), classifier(IMAGES).detach()) < 100 * FLOAT32_EPS


def test_parent_outside_manifest_loads_by_name(hub_server):
    parent = build_seeded_network(timm.create_model, "mobilenetv3_small_050")
    content = safetensors.torch.save(parent.state_dict())
    hub_server.add_commit("timm/mobilenetv3_small_050.lamb_in1k", {"model.safetensors": content})
    torch.manual_seed(0)
    model = zoo.graft("mobilenetv3_small_050.lamb_in1k", "dca_se")
    assert compute_relative_error(model(IMAGES), parent(IMAGES).detach()) < 1000 * FLOAT32_EPS
    assert model.labels[1].startswith("goldfish") and model.spec.license == "apache-2.0"
    for name in ("dca_se_mobilenetv3_small_050", "dca_se_mobilenetv3_small_050.lamb_in1k"):
        torch.manual_seed(0)
        assert has_same_weights(zoo.load(name), model)
        # timm draws from the generator first, so its attention has other initial weights.
        actual, expected = timm.create_model(name, pretrained=True).state_dict(), model.net.state_dict()
        assert actual.keys() == expected.keys()
        assert all(torch.equal(actual[key], expected[key]) for key in expected if ".attention." not in key)


@pytest.mark.parametrize(
    ("parent", "message"),
    [
        ("vit_tiny_patch16_224.augreg_in21k", "vit_tiny_patch16_224 is not in a backbone family"),
        ("res2net50d", "res2net50d is not in a backbone family"),
        ("mobilenetv4_conv_small", "mobilenetv4_conv_small does not support attention"),
        ("mobilenetv1_100", "DepthwiseSeparableConv blocks"),
        ("test_efficientnet_evos", "test_efficientnet_evos does not support attention"),
        ("se_resnet18", "already has se"),
        (lambda: timm.create_model("resnet10t", act_layer="silu"), "resnet10t cannot.*SiLU"),
        (lambda: timm.create_model("resnet10t", features_only=True), "not a complete network"),
        (lambda: torch.nn.Linear(2, 2), "This Linear cannot be grafted"),
    ],
)
def test_graft_error_names_unsupported_parent(parent, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.graft(parent() if callable(parent) else parent, "se")


def test_graft_whose_name_belongs_to_timm_is_rejected():
    with pytest.raises(zoo.ZooError, match="gc_efficientnetv2_rw_t is the name of a timm network"):
        zoo.graft("efficientnetv2_rw_t", "gc")


def test_stride_on_conv1_moves_the_stride_of_bottlenecks():
    block = zoo.load("se_resnet14t", False, stride_on_conv1=True).net.layer2[0]
    assert (block.conv1.stride, block.conv2.stride) == ((2, 2), (1, 1))
    with pytest.raises(zoo.ZooError, match="requires bottleneck"):
        zoo.load("resnet10t", False, stride_on_conv1=True)


def test_trained_attention_matches_timm_keys_and_parameter_count():
    by_architecture = {e.architecture: e for e in manifest.filter_entries(trained=True) if e.source == "hub"}
    for entry in (entry for entry in by_architecture.values() if entry.parameters < 5e7):
        with torch.device("meta"):
            timm_model = timm.create_model(entry.accuracy["measured_model"])
        net = architectures.get_architecture(entry.architecture).build_on_meta(**entry.options)
        check_state_dict(pretrained.adapt_weights(entry, timm_model.state_dict(), net, {}), net)
        assert entry.parameters == sum(parameter.numel() for parameter in timm_model.parameters())


@pytest.mark.parametrize("name", ["seresnext26d_32x4d", "ecaresnet26t", "resnetrs50"])
def test_trained_attention_loaded_by_timm_name_matches_timm_logits(name, hub_server):
    timm_model = build_seeded_network(timm.create_model, name)
    content = safetensors.torch.save(timm_model.state_dict())
    hub_server.add_commit(timm_model.pretrained_cfg["hf_hub_id"], {"model.safetensors": content})
    model = zoo.load(name)
    assert model.attention == "trained" and model.spec.architecture in zoo.list_models()
    assert compute_relative_error(model(IMAGES), timm_model(IMAGES).detach()) < 1000 * FLOAT32_EPS


def test_mobilenet_graft_supports_finetune_and_explain(shapes_directory, tmp_path):
    model = run_finetune(shapes_directory, tmp_path / "run", model="dca_se_mobilenetv2_100", image_size=64)
    assert model.attention == "trained"
    assert len(zoo.gate_histograms(model, shapes_directory / "circle")["channel"]) == 4
    assert zoo.explain(shapes_directory / "circle", model, tmp_path / "report", pictures=1).exists()
    with pytest.raises(zoo.ZooError, match="would drop the activations"):
        make_trainer(tmp_path, sync_batchnorm=True).fit(model, zoo.ImageData(shapes_directory))


@pytest.mark.parametrize(("name", "feature_size"), [("resnet18", 4), ("resnet10t", 4), ("mnasnet_050", 2)])
def test_small_stem_preserves_resolution(name, feature_size, tmp_path):
    zoo.load(f"dca_se_{name}", False, small_stem=True, image_size=32).save_pretrained(tmp_path)
    model, images = zoo.load(tmp_path), make_random_tensor(1, 3, 32, 32)
    assert model.net.forward_features(images).shape[2:] == (feature_size, feature_size)
    assert {cam.shape for cam in zoo.grad_cam(model, images).values()} == {(1, 32, 32)}


@pytest.mark.parametrize("name", ["dca_cbam_resnet18", "dca_se_mobilenetv2_100"])
def test_faster_rcnn_step_leaves_frozen_layers_unchanged(name):
    script = runpy.run_path(str(ROOT / "scripts" / "detect_shapes.py"))
    detector = script["build_detector"](name)
    state_before = {key: value.clone() for key, value in detector.backbone.body.state_dict().items()}
    script["train_detector"](detector, 1, random.Random(0))
    state_after = detector.backbone.body.state_dict()
    changed_keys = {key for key in state_before if not torch.equal(state_before[key], state_after[key])}
    changed_backbone_keys = {key for key in changed_keys if ".attention." not in key}
    assert changed_backbone_keys and all(state_before[key].ndim == 4 for key in changed_backbone_keys)
    assert any(key.endswith("attention.mlp.fc2.weight") for key in changed_keys)
    frozen_prefixes = ("conv1", "conv_stem", "layer1", "blocks_0", "blocks_1")
    assert not [key for key in changed_keys if "running" in key or key.startswith(frozen_prefixes)]


def test_fpn_backbone_uses_the_three_stages_of_a_cifar_resnet():
    assert list(zoo.fpn_backbone("coord_resnet20", pretrained=False)(IMAGES)) == ["0", "1", "2", "pool"]


@pytest.mark.parametrize("trainable_layers", range(6))
def test_fpn_backbone_trains_only_the_last_trainable_layers(trainable_layers):
    body = zoo.fpn_backbone("se_resnet18", trainable_layers=trainable_layers).body
    trainable = {name.partition(".")[0] for name, parameter in body.named_parameters() if parameter.requires_grad}
    assert trainable == set(["layer4", "layer3", "layer2", "layer1", "conv1"][:trainable_layers])
