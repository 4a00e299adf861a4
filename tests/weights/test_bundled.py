"""The weights that are bundled in the package, and `scripts/weights.py bundle`, which writes them."""

import json
import runpy
import shutil

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from support import ROOT, compute_relative_error, make_random_tensor

import zoo
import zoo.models
from zoo.weights import manifest


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """A function that runs scripts/weights.py on a temporary manifest and package directory, and selects them."""
    manifest_path = tmp_path / "weights_manifest.json"
    shutil.copy(manifest.MANIFEST_PATH, manifest_path)
    monkeypatch.setattr(manifest, "BUNDLED_DIRECTORY", tmp_path / "bundled")

    def run_command(*arguments):
        path = str(ROOT / "scripts" / "weights.py")
        monkeypatch.setattr("sys.argv", [path, "--manifest", *map(str, (manifest_path, *arguments))])
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_path(path, run_name="__main__")
        entries = manifest.parse_manifest(json.loads(manifest_path.read_text()))
        monkeypatch.setattr(manifest, "load_entries", lambda: entries)
        return exit_info.value.code

    return run_command


def write_noise_dataset(directory, labels):
    generator = np.random.default_rng(0)
    for path in (directory / split / label for split in ("train", "test") for label in labels):
        path.mkdir(parents=True)
        for index in range(2):
            Image.fromarray(generator.integers(0, 256, (32, 32, 3), np.uint8)).save(path / f"{index}.png")
    return directory


def test_bundled_run_loads_offline_as_float32_with_its_listed_score(run_script, run_cli, tmp_path):
    labels = manifest.load_label_sets()["cifar10"]
    data = write_noise_dataset(tmp_path / "images", labels)
    for name in ("dca_se_resnet20", "resnet20"):
        options = ("--data.source", data, "--out", tmp_path / name, "--seed", 3, "--trainer.max_epochs", 1)
        assert run_cli("train", "--config", "cifar", "--model", name, *options, "--data.batch_size", 10)[0] == 0
        assert (
            run_script("bundle", tmp_path / name, "--tag", "noise", "--config", "cifar", "--dataset", "Noise test") == 0
        )

    entry = manifest.get_entry("dca_se_resnet20.noise")
    assert (entry.attention, entry.training) == ("trained", {"config": "cifar", "seed": 3})
    path = manifest.BUNDLED_DIRECTORY / entry.file
    assert {value.dtype for value in safetensors.torch.load_file(path).values()} == {torch.float16, torch.int64}
    model, images = zoo.load(entry.name, local_files_only=True), make_random_tensor(2, 3, 32, 32)
    assert (model.labels, model.attention, model.net.fc.weight.dtype) == (labels, "trained", torch.float32)
    assert compute_relative_error(model(images), zoo.load(tmp_path / "dca_se_resnet20")(images).detach()) < 1e-2
    assert zoo.evaluate(data, entry.name)["top1"] == pytest.approx(entry.accuracy["top1"], abs=0.005)

    assert manifest.get_entry("dca_se_resnet20").attention == "trained"
    graft = zoo.load("dca_se_resnet20.graft_noise")
    assert graft.attention == "neutral"
    assert compute_relative_error(graft(images), zoo.load("resnet20.noise")(images).detach()) < 1e-5

    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(zoo.ZooError, match="does not match the manifest's SHA-256"):
        zoo.load(entry.name)


def test_every_bundled_file_is_listed_and_loads_in_both_libraries():
    entries = [e for e in manifest.filter_entries() if e.source == "package" and e.attention != "neutral"]
    assert {entry.file for entry in entries} == {path.name for path in manifest.BUNDLED_DIRECTORY.glob("*")}
    images = make_random_tensor(2, 3, 32, 32)
    for entry in entries:
        model, net = zoo.load(entry.name), timm.create_model(entry.name, pretrained=True).eval()
        assert (model.attention, len(model.labels)) == (entry.attention, entry.classes)
        assert manifest.get_entry(entry.architecture) == entry
        assert f"{entry.architecture}.{timm.get_pretrained_cfg(entry.architecture).tag}" == entry.name
        assert entry.parameters == sum(parameter.numel() for parameter in net.parameters())
        assert compute_relative_error(net(images), model(images).detach()) < 1e-5


@pytest.mark.parametrize("name", [e.name for e in manifest.filter_entries(trained=True) if e.source == "package"])
def test_bundled_gates_depend_on_the_image_in_every_stage(name):
    model = zoo.load(name)
    # Channel gates read spatial means, so the images differ in color and contrast.
    colors, contrasts = make_random_tensor(16, 3, 1, 1), torch.linspace(0, 1, 16).view(16, 1, 1, 1)
    images = colors + contrasts * make_random_tensor(16, 3, 32, 32, seed=1)
    deviations = {}
    for block_name, gates in zoo.gates(model, images).items():
        deviations.setdefault(block_name.partition(".")[0], []).extend(gate.std(0).mean() for gate in gates.values())
    assert list(deviations) == ["layer1", "layer2", "layer3"]
    assert all(max(values) > 0.01 for values in deviations.values())
