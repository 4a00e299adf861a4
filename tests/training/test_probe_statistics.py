"""Automatic augmentation is decided by the worst label or pair of labels."""

import random
import runpy

import pytest
import torch
import yaml
from PIL import Image, ImageDraw
from support import PHOTO_DIRECTORY, ROOT, make_random_tensor, requires_photos, run_finetune

from zoo.tasks import TASKS
from zoo.training.probe_statistics import PairwiseProbeTest

SCRIPT = runpy.run_path(str(ROOT / "scripts" / "check_augmentation.py"))
draw_sign, make_samples, SIGN_LABELS = (SCRIPT[name] for name in ("draw_sign", "make_samples", "SIGN_LABELS"))
FEATURE_COUNT = 32


def select_augmentation(samples, out, field, **options):
    """Return the value that a fine-tuning run selects for the augmentation `field`, with the other fields fixed."""
    fixed = {"flip": False, "upside_down": False, "turn": False, "min_crop": 1.0, field: None}
    one_step = {"warm_start__": False, "trainer__limit_train_batches": 1, "data__val_fraction": 0.0}
    run_finetune(samples, out, model="resnet18", image_size=64, resize="squash", **fixed | one_step | options)
    return yaml.safe_load((out / "config.yaml").read_text())["data"]["augmentation"][field]


@pytest.mark.parametrize("has_mirrored_pair", [True, False])
def test_mirrored_pair_among_easy_classes_disables_the_flip(has_mirrored_pair, tmp_path, capsys):
    labels = SIGN_LABELS if has_mirrored_pair else SIGN_LABELS[2:]
    assert select_augmentation(make_samples(draw_sign, labels, 30), tmp_path, "flip") != has_mirrored_pair
    assert ("may confuse 'left' and 'right'" in capsys.readouterr().err) == has_mirrored_pair


def test_copies_of_a_photo_are_no_evidence_that_the_flip_is_safe(tmp_path):
    samples = make_samples(draw_sign, ("left", "right"), 14)
    copies = [(image.point(lambda x, step=step: x + step), label) for image, label in samples for step in range(4)]
    assert select_augmentation(copies + make_samples(draw_sign, SIGN_LABELS[2:], 20), tmp_path, "flip") is False


def test_rotation_labels_disable_the_flip(tmp_path):
    samples = make_samples(SCRIPT["draw_rotated_scene"], SCRIPT["ROTATION_LABELS"], 40)
    assert select_augmentation(samples, tmp_path, "flip") is False


@requires_photos
def test_border_defect_among_photos_disables_crops(tmp_path, capsys):
    paths = sorted((PHOTO_DIRECTORY / "grocery" / "train").glob("*/*"))
    class_names, rng = sorted({path.parent.name for path in paths})[::4], random.Random(0)
    samples = [(Image.open(path).convert("RGB"), path.parent.name) for path in paths if path.parent.name in class_names]
    for label in ("defective", "intact") * 20:
        image = Image.frombytes("L", (8, 8), bytes(rng.randint(120, 140) for _ in range(64))).resize((64, 64))
        if label == "defective":
            ImageDraw.Draw(image).circle((rng.uniform(4, 60), rng.choice((4, 60))), 3, 20)
        samples.append((image.convert("RGB"), label))
    assert select_augmentation(samples, tmp_path, "min_crop") == 1
    assert "may confuse 'defective' and 'intact'" in capsys.readouterr().err


def find_unsafe_pair(task_name, targets, baseline, view, requested_indices=None):
    """Run the pairwise test on feature matrices, and add the indices that it loads to `requested_indices`."""
    requested_indices = set() if requested_indices is None else requested_indices

    def make_loader(features):
        return lambda indices: requested_indices.update(indices) or {index: features[index] for index in indices}

    label_count = int(targets.max()) + 1 if targets.ndim == 1 else targets.shape[1]
    task = TASKS[task_name](tuple(map(str, range(label_count))))
    test = PairwiseProbeTest(task, targets, make_loader(baseline), torch.Tensor.double, initial_size=6)
    assert not test.is_underpowered
    return test.find_unsafe_pair(make_loader(view))


def make_class_features(class_count, per_class, seed=0):
    """Return the classes, class centers and noise of images in well-separated classes."""
    classes = torch.arange(class_count).repeat(per_class)
    centers = 3 * make_random_tensor(class_count, FEATURE_COUNT, seed=2 * seed)
    return classes, centers, make_random_tensor(len(classes), FEATURE_COUNT, seed=2 * seed + 1)


def test_many_separable_classes_pass_on_few_images():
    classes, centers, noise = make_class_features(100, 40)
    baseline, requested_indices = centers[classes] + noise, set()
    view = baseline + 0.5 * make_random_tensor(*noise.shape, seed=9)
    assert find_unsafe_pair("single", classes, baseline, view, requested_indices) is None
    assert len(requested_indices) < 8 * 100


@pytest.mark.parametrize("orientation_strength", [0.0, 0.3, 3.0])
def test_mirrored_pair_is_found_among_many_classes_however_weak_its_orientation(orientation_strength):
    results = []
    for seed in range(10):
        classes, centers, noise = make_class_features(100, 12, seed)
        centers[1], centers[0, :4], centers[1, :4] = centers[0], orientation_strength, -orientation_strength
        centers[2:, :4] = 0
        baseline = centers[classes] + noise
        view = torch.cat((-baseline[:, :4], baseline[:, 4:]), 1)  # The flip negates the first four features.
        results.append(find_unsafe_pair("single", classes, baseline, view))
    assert results == ["'0' and '1'"] * 10


def test_class_that_loses_its_feature_in_half_of_the_views_is_found():
    classes, centers, noise = make_class_features(40, 24)
    centers[1] = centers[0] + 2
    view_classes = classes.clone()
    view_classes[1::80] = 0
    assert find_unsafe_pair("single", classes, centers[classes] + noise, centers[view_classes] + noise) == "'0' and '1'"


@pytest.mark.parametrize("task_name", ["multi", "regression"])
def test_one_harmed_target_among_many_is_found(task_name):
    values = make_random_tensor(400, 8)
    targets = (values > 0.5).float() if task_name == "multi" else values
    baseline = 10 * targets + make_random_tensor(*targets.shape, seed=1)
    assert find_unsafe_pair(task_name, targets, baseline, baseline) is None
    view = baseline.clone()
    view[:, 5] = 2 * baseline[:, 5].mean() - baseline[:, 5]
    assert "'5'" in find_unsafe_pair(task_name, targets, baseline, view)


@pytest.mark.parametrize(("class_sizes", "expected"), [([50, 4], True), ([4] * 50, True), ([50, 50, 1], False)])
def test_classes_with_under_five_images_are_insufficient_evidence(class_sizes, expected):
    classes = torch.repeat_interleave(torch.tensor(class_sizes))
    task = TASKS["single"](tuple(map(str, range(len(class_sizes)))))
    assert PairwiseProbeTest(task, classes, dict, torch.Tensor.double, initial_size=6).is_underpowered == expected
