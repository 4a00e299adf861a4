"""timm networks outside the attention families, as plain classifiers."""

import json
from dataclasses import replace

import pytest
import timm
import torch
from huggingface_hub import ModelCard
from support import SHAPE_LABELS, compute_relative_error, make_random_tensor, randomize_zero_weights, write_label_table

import zoo
from zoo.classifier.factory import load_spec_and_weights
from zoo.classifier.optimizer import build_optimizer
from zoo.weights.head_rescaling import rescale_head

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
SHAPES = {
    "test_vit": (50, 70),  # Not a multiple of the patch size.
    "test_convnext": (64, 96),
    "test_mambaout": (64, 64),  # Channels last, with a hidden layer in the head.
    "test_vit_relpos": (64, 96),  # A fixed input size.
    "deit_tiny_distilled_patch16_224": (32, 32),  # Two heads.
    "levit_128s": (64, 64),  # Two heads, each after a norm.
    "dla46_c": (64, 64),  # The head is a convolution.
}
QUICK = {"epochs": 1, "batch_size": 8, "device": "cpu", "flip": False, "upside_down": False, "turn": False}


def load_random(name, **options):
    torch.manual_seed(0)
    options = {"labels": SHAPE_LABELS, "image_size": SHAPES.get(name, 64)} | options
    return randomize_zero_weights(zoo.load(name, pretrained=False, **options))


def make_images(model):
    return make_random_tensor(2, len(model.transform.mean), *model.transform.shape)


@pytest.mark.parametrize("name", SHAPES)
@torch.no_grad()
def test_saved_model_loads_in_zoo_and_timm_and_adapts(name, tmp_path):
    model = load_random(name)
    model.save_pretrained(tmp_path)
    logits = model(images := make_images(model))
    for loaded in (zoo.load(tmp_path), timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()):
        torch.testing.assert_close(loaded(images), logits)
    relabeled = zoo.load(tmp_path, labels=[SHAPE_LABELS[2], "new", SHAPE_LABELS[0]])
    torch.testing.assert_close(relabeled(images)[:, [2, 0]], logits[:, [0, 2]])
    gray = images[:, :1]
    assert compute_relative_error(zoo.load(tmp_path, in_chans=1)(gray), model(gray.expand_as(images))) < 1e-3
    rescaled = model.spec.build_network(rescale_head(model.spec, model.net.state_dict(), [2] * 3, [1, 2, 3])).eval()
    torch.testing.assert_close(rescaled(images), 2 * logits + torch.tensor([1, 2, 3]))


@torch.no_grad()
def test_pretrained_weights_match_timm_at_another_size(shapes_directory):
    model = zoo.load(DINOV2, image_size=56)
    assert (model.labels, model.spec.base_model, model.spec.license) == ([], f"timm/{DINOV2}", "apache-2.0")
    path = next(shapes_directory.glob("*/*.png"))
    expected = timm.create_model(DINOV2, pretrained=True, img_size=56).eval()(model.transform(path)[None])
    assert compute_relative_error(model.embed(path), expected) < 1e-4


@pytest.mark.parametrize("name", ["test_vit", "levit_128s", "dla46_c"])
def test_warm_start_fits_every_head_of_a_headless_model(name, shapes_directory, tmp_path):
    model = load_random(name, labels=[], in_chans=1)
    zoo.finetune(shapes_directory, model, tmp_path, mode="head", lr=1e-9, resize="squash", calibrate=False, **QUICK)
    paths = sorted(shapes_directory.glob("*/*.png"))
    images = torch.stack([model.transform(path) for path in paths])
    targets = torch.tensor([model.labels.index(path.parent.name) for path in paths])
    # An unfitted head has a loss of log(3) = 1.1 or more.
    assert torch.nn.functional.cross_entropy(zoo.load(tmp_path)(images), targets) < 1.05


@pytest.mark.parametrize("mode", ["full", "attention", "head"])
def test_mode_trains_its_layers(mode, shapes_directory, tmp_path):
    model = load_random("test_vit")
    model.spec = replace(model.spec, provenance="pretrained")
    before = {key: value.clone() for key, value in model.net.state_dict().items()}
    zoo.finetune(shapes_directory, model, tmp_path, mode=mode, min_crop=1, resize="squash", **QUICK)
    changed = {key for key, value in model.net.state_dict().items() if not torch.equal(value, before[key])}
    trained = {"full": ("",), "attention": ("head", "norm"), "head": ("head",)}[mode]
    assert changed == {key for key in before if any(part in key for part in trained)}


def test_fixed_size_network_is_resized_and_trains_at_one_size(shapes_directory, tmp_path):
    load_random("test_vit_relpos").save_pretrained(source := tmp_path / "source")
    table = write_label_table(shapes_directory, tmp_path, "regression")
    options = {"image_size": (128, 192), "epochs": 2, "fast": True, "batch_size": 8, "device": "cpu"}
    options["label_column"] = "weight"
    model = zoo.finetune(table, source, tmp_path / "run", **options)
    assert (model.task, model.transform.shape) == ("regression", (128, 192))
    resumed = zoo.finetune(table, source, tmp_path / "run", resume=True, **options)
    torch.testing.assert_close(resumed(make_images(model)), model(make_images(model)))


def test_auto_size_reduces_a_large_native_size(tmp_path):
    data = zoo.draw_shapes(tmp_path / "data", per_class=4, size=300)
    load_random("test_vit", image_size=518).save_pretrained(tmp_path / "source")
    model = zoo.finetune(data, tmp_path / "source", tmp_path / "run", mode="head", **QUICK)
    assert model.transform.size == 224


def test_learning_rates_rise_with_depth_and_are_lower_without_batchnorm():
    model, recipe = load_random("test_vit"), zoo.Recipe(optimizer="muon", early_lr_ratio=0.2)

    def get_rates():
        rates = {p: group["lr"] for group in build_optimizer(model, recipe).param_groups for p in group["params"]}
        return {name: rates[parameter] for name, parameter in model.net.named_parameters()}

    scratch_rates = get_rates()
    model.spec = replace(model.spec, provenance="pretrained")
    rates = get_rates()
    by_depth = [rate for name, rate in rates.items() if name.endswith("attn.qkv.weight")]
    assert by_depth == sorted(by_depth) and by_depth[0] == pytest.approx(0.2 * by_depth[-1])
    assert rates["pos_embed"] == rates["blocks.0.norm1.weight"] < scratch_rates["pos_embed"]
    assert rates["patch_embed.proj.weight"] < scratch_rates["patch_embed.proj.weight"]
    assert rates["head.weight"] == scratch_rates["head.weight"]


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_mambaout", "deit_tiny_distilled_patch16_224"])
def test_grad_cam_has_input_size(name):
    model = load_random(name)
    cams = zoo.grad_cam(model, make_images(model))
    assert len(cams) == 4 and any(cam.std() > 0 for cam in cams.values())
    assert {cam.shape for cam in cams.values()} == {(2, *model.transform.shape)}


@pytest.mark.parametrize(("name", "suffix"), [("test_vit", ".onnx"), ("test_vit", ".xml"), ("test_vit_relpos", ".pt2")])
def test_export_matches_model(name, suffix, tmp_path):
    for module in {".onnx": ["onnxscript", "onnxruntime"], ".xml": ["onnxscript", "openvino"], ".pt2": []}[suffix]:
        pytest.importorskip(module)
    path = tmp_path / f"model{suffix}"
    assert zoo.export(load_random(name), path) < 1e-4
    with pytest.raises(zoo.ZooError, match="is a file" if suffix == ".pt2" else "load_exported"):
        zoo.load(path)


def test_optimize_keeps_a_norm_that_precedes_its_convolution():
    assert zoo.optimize(load_random("test_byobnet"), backend="eager").error < 1e-4


def test_deprecated_name_resolves_and_encoder_is_refused():
    assert load_spec_and_weights("xception", pretrained=False)[0].architecture == "legacy_xception"
    with pytest.raises(zoo.ZooError, match="qwen3_vit_88m_enc declares no first layer or no classifier"):
        zoo.load("qwen3_vit_88m_enc")


def test_unsupported_requests_are_refused_by_name(tmp_path):
    model = load_random("test_vit_relpos")
    with pytest.raises(zoo.ZooError, match="test_vit_relpos was built for 64×96 px"):
        model.transform = replace(model.transform, size=128)
    with pytest.raises(zoo.ZooError, match="test_vit_relpos is not in a backbone family"):
        zoo.graft(model, "se")
    with pytest.raises(zoo.ZooError, match="test_vit is not in a backbone family"):
        zoo.graft(timm.create_model("test_vit"), "se")
    with pytest.raises(zoo.ZooError, match=r"fpn_backbone .* test_vit_relpos"):
        zoo.fpn_backbone(model)
    for option in ({"attention_stages": [1]}, {"attention_args": {"reduction": 2}}, {"small_stem": True}):
        with pytest.raises(zoo.ZooError, match=rf"{next(iter(option))}.*test_vit|test_vit.*{next(iter(option))}"):
            load_random("test_vit", **option)
    with pytest.raises(zoo.ZooError, match="inception_v3 does not run at 64 px"):
        load_random("inception_v3")
    load_random("mixer_s32_224").save_pretrained(tmp_path)
    with pytest.raises(zoo.ZooError, match="mixer_s32_224 are for 3 channels at 64 px"):
        zoo.load(tmp_path, image_size=96)


@pytest.mark.parametrize("field", ["checkpoint_path", "pretrained_cfg_overlay", "act_layer", "architecture"])
def test_config_cannot_pass_other_arguments_to_timm(field, tmp_path):
    for name in ("model", "other"):
        load_random("test_vit").save_pretrained(tmp_path / name)
    config = json.loads((path := tmp_path / "model" / "config.json").read_text())
    if field == "architecture":
        config[field] = f"local-dir:{tmp_path / 'other'}"
    else:
        config["model_args"][field] = str(tmp_path / "other" / "model.safetensors")
    path.write_text(json.dumps(config))
    with pytest.raises(zoo.ZooError, match=field):
        zoo.load(path.parent)


def test_custom_license_reaches_the_hub_as_other(hub_server, monkeypatch):
    zoo.load("test_vit", pretrained=False).push_to_hub("org/vit")
    get_cfg, fields = timm.get_pretrained_cfg, {"hf_hub_id": "org/vit", "license": "dinov3-license"}
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda name: (cfg := get_cfg(name)) and replace(cfg, **fields))
    model = zoo.load("test_vit", labels=SHAPE_LABELS)
    model.push_to_hub("me/mine")
    card = ModelCard(hub_server.get_files("me/mine")["README.md"].decode())
    assert (card.data.license, card.data.license_name) == ("other", "dinov3-license")
    torch.testing.assert_close((loaded := zoo.load("me/mine"))(make_images(model)), model(make_images(model)))
    with pytest.raises(zoo.ZooError, match="would replace dinov3-license"):
        loaded.push_to_hub("me/mine", license="mit")
