"""int8 quantization: the selection of calibration and holdout images, and the agreement check."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import make_random_tensor

import zoo
from zoo.deploy import optimize, verification
from zoo.deploy.verification import get_sample_photo
from zoo.tasks import TASKS


def generate_frames(scenario, count):
    rng = np.random.default_rng(0)
    photo = np.asarray(Image.open(get_sample_photo()).resize((256, 300)), float)
    for index in range(count):
        noise = rng.normal(0, 4, photo.shape)
        pixels = {
            "gray": np.full_like(photo, 128),
            "solid_colors": rng.integers(30, 220, 3) + noise,
            "copies": photo,
            "video": np.roll(photo, index % 2, 1) * rng.uniform(0.8, 1) + noise,
            "varied": np.rot90(photo, index),
        }[scenario]
        yield Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize(
    ("scenario", "count", "message"),
    [
        ("gray", 1, "0 usable, 1 uniform"),
        ("solid_colors", 8, "0 usable, 8 uniform"),
        ("copies", 8, "1 usable, 7 near-duplicate"),
        ("video", 8, "1 usable, 7 near-duplicate"),
        ("varied", 3, r"3 usable\. Provide 4 or more"),
    ],
)
def test_too_few_distinct_calibration_images_are_rejected(scenario, count, message, model, tmp_path):
    model.transform = zoo.Preprocessing()
    for index, frame in enumerate(generate_frames(scenario, count)):
        frame.save(tmp_path / f"{index}.jpg")
    with pytest.raises(zoo.ZooError, match=message):
        zoo.optimize(model, "int8", tmp_path)


@pytest.fixture
def stub_quantization(monkeypatch):
    """Replaces quantization with a known function of the logits, and records the calibration and holdout batches."""

    def install_stub(transform_logits):
        captured = {}

        def build_network(net, output_count, precision, calibration):
            captured["calibration"] = calibration
            return lambda images: transform_logits(net(captured.setdefault("holdout", images)))

        monkeypatch.setattr(optimize, "OpenVINONetwork", build_network)
        return captured

    return install_stub


def test_holdout_is_disjoint_from_calibration_despite_duplicate_files(model, stub_quantization, tmp_path):
    for index, frame in enumerate(generate_frames("varied", 12)):
        frame.save(tmp_path / f"{index}.bmp")
    captured = stub_quantization(lambda logits: logits)
    optimized = zoo.optimize(model, "int8", tmp_path)
    assert (optimized.agreement, optimized.checked_on, len(captured["calibration"])) == (1, 2, 2)
    assert not any(
        torch.equal(calibration_image, holdout_image)
        for calibration_image in captured["calibration"]
        for holdout_image in captured["holdout"]
    )


def test_changed_predictions_are_rejected_unless_near_ties(model, shapes_directory, stub_quantization):
    model.net.fc.weight.data.zero_()
    stub_quantization(lambda logits: logits.roll(1, 1))
    model.net.fc.bias.data = torch.tensor([-10.0, *[-10.1] * 4])
    assert zoo.optimize(model, "int8", shapes_directory).agreement == 0
    model.net.fc.bias.data = torch.tensor([-7.0, *[-10.0] * 4])  # The relative error is 0.2.
    with pytest.raises(zoo.ZooError, match="confident prediction for 10 of the 10 holdout images"):
        zoo.optimize(model, "int8", shapes_directory)


@pytest.mark.parametrize(("count", "max_changed"), [(2, 1), (10, 2), (64, 7)])
def test_agreement_allows_one_change_plus_a_tenth_of_the_holdout(count, max_changed):
    task = TASKS["multi"](("a", "b", "c"))
    expected = make_random_tensor(count, 3) + torch.tensor([20, 0, 0])

    def negate_rows(row_count):
        return torch.cat((-expected[:row_count], expected[row_count:]))

    agreement = verification.check_agreement(task, negate_rows(max_changed), expected)
    assert agreement == pytest.approx(1 - max_changed / count, rel=torch.finfo(torch.float32).eps)
    with pytest.raises(zoo.ZooError, match="confident prediction"):
        verification.check_agreement(task, negate_rows(max_changed + 1), expected)


def test_many_near_ties_that_cost_accuracy_are_rejected():
    task, expected = TASKS["single"](("a", "b")), torch.tensor([[0.575, 0.425]] * 256).log()

    def swap_rows(row_count):
        return torch.cat((expected[:row_count].flip(1), expected[row_count:]))

    assert verification.check_agreement(task, swap_rows(32), expected) == 0.875
    with pytest.raises(zoo.ZooError, match=r"lose 7\.5 points"):
        verification.check_agreement(task, swap_rows(128), expected)
