"""Automatic preprocessing and augmentation, on synthetic tasks that fixed crops and flips make unsolvable."""

import random

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback
from PIL import Image, ImageDraw, ImageOps
from support import (
    PHOTO_DIRECTORY,
    has_same_weights,
    load_pretrained_model,
    make_trainer,
    read_metrics,
    requires_photos,
    run_finetune,
    run_tiny_finetune,
)
from torchvision.transforms import v2

import zoo

FLOAT32_EPS = torch.finfo(torch.float32).eps


def sample_color(rng, low, high):
    return tuple(rng.randint(low, high) for _ in range(3))


def draw_arrow(rng, label):
    image, color = Image.new("RGB", (64, 64), sample_color(rng, 150, 255)), sample_color(rng, 0, 120)
    x, y, half_length = rng.uniform(25, 39), rng.uniform(20, 44), rng.uniform(12, 22)
    tip_offset = half_length if label == "b" else -half_length
    ImageDraw.Draw(image).line((x - tip_offset, y, x, y), color, 4)
    ImageDraw.Draw(image).polygon([(x, y - half_length / 2), (x, y + half_length / 2), (x + tip_offset, y)], color)
    return image


def draw_wide_image(rng, label):
    image = Image.new("RGB", (128, 32), sample_color(rng, 150, 255))
    bounding_circle = (rng.choice((14, 114)), 16, rng.uniform(9, 13))
    side_count, color = {"a": 40, "b": 3}[label], sample_color(rng, 0, 120)
    ImageDraw.Draw(image).regular_polygon(bounding_circle, side_count, rng.randrange(360), color)
    return image


def draw_defect(rng, label):
    texture = np.random.default_rng(rng.getrandbits(32)).normal(130, 8, (16, 16))
    image = Image.fromarray(texture.astype(np.uint8)).resize((64, 64))
    if label == "b":
        ImageDraw.Draw(image).circle((rng.uniform(3, 61), rng.uniform(3, 61)), 2.5, 20)
    return image


def make_dataset(draw, train_count=32, val_count=16):
    rng = random.Random(0)
    counts = {"train": train_count, "val": val_count}
    return {split: [(draw(rng, label), label) for label in "ab" * count] for split, count in counts.items()}


def read_resolved_settings(out):
    config = yaml.safe_load((out / "config.yaml").read_text())
    return config | config["data"]["augmentation"]


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (draw_arrow, {"flip": False, "turn": False, "image_size": 128}),
        (draw_wide_image, {"flip": True, "resize": "squash", "image_size": [64, 256]}),
        (draw_defect, {"flip": True, "upside_down": True, "min_crop": 1}),
    ],
)
@pytest.mark.slow
def test_auto_settings_solve_synthetic_task(draw, expected, tmp_path, capsys):
    data = make_dataset(draw, 64 if draw is draw_defect else 32)
    model = zoo.finetune(data, out=tmp_path, epochs=3, device="cpu")
    assert {name: read_resolved_settings(tmp_path)[name] for name in expected} == expected
    assert read_metrics(tmp_path)["top1"] > 96
    assert capsys.readouterr().err.count("Chosen from the images") == 1
    assert zoo.load(tmp_path).transform == model.transform


@requires_photos
def test_photos_get_horizontal_flips_and_crops_only(tmp_path):
    options = {"mode": "attention", "trainer__limit_train_batches": 1, "trainer__limit_val_batches": 0}
    run_finetune(PHOTO_DIRECTORY / "flowers" / "val", tmp_path, image_size=96, **options)
    settings = read_resolved_settings(tmp_path)
    assert settings["flip"] and settings["min_crop"] < 1 and not (settings["upside_down"] or settings["turn"])


def test_center_crop_is_selected_when_the_border_is_noise(tmp_path):
    def draw_shape_in_noise(rng, label):
        image = Image.frombytes("RGB", (48, 2), rng.randbytes(288)).resize((768, 32))
        center = Image.new("RGB", (32, 32), "white")
        ImageDraw.Draw(center).regular_polygon((16, 16, 12), {"a": 40, "b": 3}[label], 0, "black")
        image.paste(center, (368, 0))
        return image

    run_finetune(make_dataset(draw_shape_in_noise, 60), tmp_path, image_size=64, mode="head")
    assert read_resolved_settings(tmp_path)["resize"] == "crop"


def test_small_sample_disables_augmentation_and_flags_override_auto(shapes_directory, tmp_path, run_cli):
    samples = [(path, path.parent.name) for path in sorted(shapes_directory.glob("*/00[0-3].png"))]
    run_finetune(samples, tmp_path / "few")
    settings = read_resolved_settings(tmp_path / "few")
    assert settings["min_crop"] == 1 and not (settings["flip"] or settings["upside_down"] or settings["turn"])
    flags = ("--no-flip", "--upside-down", "--turn", "--min-crop=0.5", "--image-size=32x64")
    code, _, messages = run_cli("finetune", shapes_directory, "--out", tmp_path / "run", "--epochs=1", *flags)
    settings = read_resolved_settings(tmp_path / "run")
    assert code == 0, messages
    assert [settings[name] for name in ("flip", "upside_down", "turn", "min_crop")] == [0, 1, 1, 0.5]
    assert zoo.load(tmp_path / "run").transform(samples[0][0]).shape == (3, 32, 64)


def test_finetuned_model_keeps_its_preprocessing_for_the_same_classes(shapes_directory, tmp_path):
    run_tiny_finetune(shapes_directory, tmp_path / "first", resize="pad", image_size=(32, 64), mode="head")
    continued = run_tiny_finetune(shapes_directory, tmp_path / "next", model=tmp_path / "first", image_size=None)
    assert (continued.transform.size, continued.transform.resize) == ((32, 64), "pad")
    assert zoo.export(continued, tmp_path / "model.pt2") < 800 * FLOAT32_EPS


def test_custom_transform_replaces_augmentation_and_is_seeded(shapes_directory, tmp_path):
    batches = []
    recorder = LambdaCallback(on_train_batch_start=lambda _, __, batch, ___: batches.append(batch[0]))
    run_tiny_finetune(shapes_directory, tmp_path / "dark", transform=ImageOps.invert, trainer__callbacks=[recorder])
    assert torch.cat(batches).float().mean() < 100
    rotation = v2.Compose([v2.ToImage(), v2.RandomRotation(40)])
    assert has_same_weights(
        *(run_tiny_finetune(shapes_directory, tmp_path / name, transform=rotation) for name in "ab")
    )
    with pytest.raises(zoo.ZooError, match="Remove ToTensor"):
        run_tiny_finetune(shapes_directory, tmp_path / "float", transform=lambda image: torch.zeros(3, 8, 8))


def test_plain_trainer_rejects_auto_augmentation(shapes_directory, model, tmp_path):
    data = zoo.ImageData(shapes_directory, augmentation=zoo.Augmentation(flip="auto"))
    with pytest.raises(zoo.ZooError, match="resolve flip=auto"):
        make_trainer(tmp_path).fit(model, data)


def test_head_mode_computes_each_feature_once(shapes_directory, tmp_path):
    counts = []
    for epochs in (1, 4):
        model, batch_sizes = zoo.load("se_resnet18"), []
        model.net.layer1.register_forward_hook(lambda _, x, y, batch_sizes=batch_sizes: batch_sizes.append(len(y)))
        run_finetune(shapes_directory, tmp_path / str(epochs), model=model, mode="head", epochs=epochs)
        counts.append(len(batch_sizes))
    assert counts[0] == counts[1] > 0


def test_deep_network_is_stable_with_frozen_norms(tmp_path):
    options = {"model": "dca_se_resnet50", "image_size": 64, "batch_size": 16, "epochs": 2}
    model, pretrained = run_finetune(make_dataset(draw_arrow), tmp_path, **options), zoo.load("dca_se_resnet50")
    assert torch.equal(model.net.layer3[0].bn3.running_var, pretrained.net.layer3[0].bn3.running_var)
    assert not torch.equal(model.net.conv1.weight, pretrained.net.conv1.weight)
    losses = [row["train_loss"] for row in read_metrics(tmp_path)["history"]]
    assert max(losses) < 0.69 and read_metrics(tmp_path)["top1"] > 90  # A diverged run scores 50.


def test_warm_start_keeps_a_head_with_matching_classes(shapes_directory, tmp_path):
    model = load_pretrained_model(name="resnet18")
    initial_weight = model.net.fc.weight.detach().clone()
    run_finetune(shapes_directory, tmp_path, model=model, mode="head", lr=1e-7, calibrate=False)
    torch.testing.assert_close(model.net.fc.weight, initial_weight)
