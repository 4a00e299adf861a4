"""The manifest and its pretrained weights. These tests download timm's ResNets."""

import dataclasses
import json
import re

import pytest
import timm
import torch
from support import (
    PHOTO_DIRECTORY,
    compute_relative_error,
    has_same_weights,
    make_random_tensor,
    requires_photos,
    run_python,
)

import zoo
import zoo.models
from zoo.attention import BLOCKS
from zoo.networks import architectures
from zoo.weights import manifest

# A neutral graft scales by powers of two, which is exact, so only the order of summation can differ.
GRAFT_TOLERANCE = 8 * torch.finfo(torch.float32).eps


def test_manifest_matches_block_registry_and_timm():
    manifest_fields = json.loads(manifest.MANIFEST_PATH.read_text())["weights"].values()
    locations = {fields.get("repository") or fields.get("file") or fields["url"] for fields in manifest_fields}
    assert len(locations) == len(manifest_fields)
    for fields in manifest_fields:
        assert list(fields.get("grafts", ())) == list(BLOCKS) * (
            fields["attention"] == "none" and "repository" in fields
        )
    for entry in (entry for entry in manifest.load_entries().values() if entry.source == "hub"):
        assert (entry.revision is None) == (entry.sha256 is None)
        assert not entry.is_pinned or re.fullmatch("[0-9a-f]{40} [0-9a-f]{64}", f"{entry.revision} {entry.sha256}")
        assert {"top1", "dataset", "measured_by", "measured_model"} <= entry.accuracy.keys()
        timm_cfg = timm.get_pretrained_cfg(entry.accuracy["measured_model"])
        assert (timm_cfg.hf_hub_id, timm_cfg.license) == (entry.repository, entry.license)
        assert timm.get_pretrained_cfg(entry.name).crop_pct == timm_cfg.crop_pct
    for entry in manifest.filter_entries("*[_2]100") + manifest.filter_entries("*resnet18"):
        net = architectures.get_architecture(entry.architecture).build_on_meta(**entry.options)
        assert entry.parameters == sum(parameter.numel() for parameter in net.parameters())


def test_schema_1_manifest_is_parsed():
    expected = dataclasses.asdict(manifest.get_entry("se_resnet18"))
    fields = {k: v for k, v in expected.items() if k not in ("name", "multiply_adds", "options", "classes")}
    (entry,) = manifest.parse_manifest({"schema_version": 1, "weights": {expected["name"]: fields}}).values()
    assert dataclasses.asdict(entry) == expected | {"multiply_adds": None}


@pytest.mark.parametrize(
    "parent",
    [entry for entry in manifest.filter_entries() if entry.attention == "none" and entry.revision],
    ids=lambda entry: entry.name,
)
def test_graft_matches_parent_logits_and_is_trainable(parent):
    images = make_random_tensor(4, 3, 48, 48)
    with torch.no_grad():
        expected = timm.create_model(parent.name, pretrained=True).eval()(images)
    for block in BLOCKS if parent.parameters < 12e6 else ["dca_cbam"]:
        model = zoo.load(f"{block}_{parent.architecture}")
        assert model.attention == "neutral" and not model.training
        assert compute_relative_error(model(images), expected) < GRAFT_TOLERANCE

        attention = [p for name, p in model.named_parameters() if ".attention." in name]
        optimizer = torch.optim.Adam(attention, 3e-4)
        for _ in range(3):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images), torch.arange(4))
            loss.backward(inputs=attention)
            optimizer.step()
        assert model.attention == "trained"
        for name, gates in zoo.gates(model, images).items():
            for gate_name, gate in gates.items():
                assert (gate != gate[0]).any(), (block, name, gate_name)


def test_grafting_is_seeded_and_preserves_rng_state():
    torch.manual_seed(1)
    before, first = torch.get_rng_state(), zoo.load("dca_cbam_resnet18")
    assert torch.equal(torch.get_rng_state(), before)
    assert has_same_weights(first, zoo.load("dca_cbam_resnet18"))
    # timm draws random weights before it loads the pretrained ones, so only the attention's initialization differs.
    states = first.net.state_dict(), timm.create_model("dca_cbam_resnet18", pretrained=True).state_dict()
    backbones = ({key: value for key, value in state.items() if ".attention." not in key} for state in states)
    torch.testing.assert_close(*backbones, rtol=0, atol=0)


def test_timm_options_apply_equally_to_graft_and_parent():
    options = {"pretrained": True, "in_chans": 1, "features_only": True, "out_indices": (2, 3)}
    nets = [timm.create_model(name, **options).eval() for name in ("dca_se_resnet18", "resnet18")]
    torch.testing.assert_close(*(net(make_random_tensor(1, 1, 64, 64)) for net in nets))


def test_head_and_stem_are_adapted(shapes_directory):
    original = zoo.load("cbam_resnet18")
    model = zoo.load("cbam_resnet18", num_classes=5, in_chans=1)
    assert model(make_random_tensor(2, 1, 32, 32)).shape == (2, 5)
    assert len(model.predict(shapes_directory / "circle" / "000.png", top_k=9)[0]) == 5
    assert has_same_weights(model.net.layer4, original.net.layer4)
    subset = zoo.load("cbam_resnet18", labels=["goldfish", "n01440764"])
    assert torch.equal(subset.net.fc.weight, original.net.fc.weight[[1, 0]])


def test_offline_load_requires_cached_weights(tmp_path):
    zoo.load("se_resnet18")
    run_python("-c", "import zoo; zoo.load('triplet_resnet18')", env={"HF_HUB_OFFLINE": "1"})
    with pytest.raises(zoo.ZooError, match="not in the cache"):
        zoo.load("se_resnet18", cache_dir=tmp_path, local_files_only=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ref": "dca_se_resnet51"}, "Did you mean dca_se_resnet"),
        ({"ref": "SE_ResNet50"}, "Did you mean se_resnet50"),
        ({"ref": "se_resnet50.a2"}, "se_resnet50.a1_in1k"),
        ({"ref": "se_resnet26d.nonesuch"}, "se_resnet26d.bt_in1k"),
        ({"ref": "se_resnet50t"}, "No weights are published"),
        ({"ref": "se_resnet18", "small_stem": True}, "pretrained=False"),
        ({"ref": "se_resnet18", "labels": ["a", "a"]}, "repeat"),
        ({"ref": "se_resnet18", "labels": ["a", "b"], "num_classes": 3}, "num_classes is 3"),
        ({"ref": "se_resnet18", "drop_pat_rate": 0.1}, "drop_pat_rate"),
        ({"ref": "se_resnet18", "attention_args": {"kernel": 3}}, "kernel"),
        ({"ref": "se_resnet18", "image_size": 8}, "image size"),
    ],
)
def test_invalid_load_arguments_are_reported(arguments, message):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load(**arguments)


@requires_photos
def test_graft_has_parent_imagenet_accuracy(run_cli):
    _, out, _ = run_cli("evaluate", PHOTO_DIRECTORY / "imagenet-val", "--model", "dca_se_resnet18", "--json")
    metrics = json.loads(out)
    assert metrics["samples"] == 650
    assert abs(metrics["correct"] - 529) <= 2
