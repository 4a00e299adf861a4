"""The out-of-distribution detector: its fit after training, its validity, and its outputs."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    add_detector,
    make_random_tensor,
    make_tiny_model,
    make_trainer,
    run_finetune,
    run_python,
    run_tiny_finetune,
    write_label_table,
)

import zoo
from zoo.data.synthetic import draw_shapes
from zoo.deploy.verification import get_sample_photo
from zoo.training.ood_fitting import compute_threshold, fit_detector

NOISE = list(np.random.default_rng(0).integers(0, 256, (8, 48, 48, 3), np.uint8))


def compute_scores(model, images):
    return [prediction.ood_score for prediction in model.predict(images)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A head-only run on 90 training and 60 validation images, and their directory."""
    root = tmp_path_factory.mktemp("ood")
    draw_shapes(root / "data" / "train", per_class=30, size=48)
    draw_shapes(root / "data" / "val", per_class=20, size=48, seed=1)
    run_finetune(root / "data", root / "run", model="resnet18", mode="head", image_size=48)
    return root / "run", root / "data"


@pytest.fixture
def model():
    return add_detector(make_tiny_model("se", labels=["a", "b"]))


def test_five_percent_of_held_out_images_and_all_noise_are_flagged(trained):
    model = zoo.load(trained[0])
    assert sum(prediction.is_ood for prediction in model.predict(trained[1] / "val")) == 3
    assert all(prediction.is_ood and prediction.ood_score > 1 for prediction in model.predict(NOISE))


def test_prediction_with_a_detector_runs_hooks_on_the_network(model):
    expected_scores = compute_scores(model, NOISE)
    model.net.register_forward_hook(lambda net, inputs, logits: logits * 0)
    assert {probability for prediction in model.predict(NOISE) for _, probability in prediction} == {0.5}
    assert compute_scores(model, NOISE) == expected_scores


def test_deleting_the_file_removes_the_detector_and_changes_no_prediction(trained, tmp_path):
    shutil.copytree(trained[0], tmp_path / "run", ignore=shutil.ignore_patterns("ood.safetensors", "*.ckpt"))
    expected, actual = (zoo.load(run).predict(trained[1] / "val") for run in (trained[0], tmp_path / "run"))
    assert actual == expected and [p.decision for p in actual] == [p.decision for p in expected]
    assert {(prediction.ood_score, prediction.is_ood) for prediction in actual} == {(None, None)}


@pytest.mark.parametrize("options", [[], ["--precision", "fp32"]])
def test_command_prints_and_writes_the_scores(options, trained, run_cli, tmp_path):
    Image.fromarray(NOISE[0]).save(noise := tmp_path / "noise.png")
    paths = [noise, min(trained[1].glob("train/*/*.png"))]
    expected, command = (
        compute_scores(zoo.load(trained[0]), paths),
        ("predict", *paths, "--model", trained[0], *options),
    )
    records = [json.loads(line) for line in run_cli(*command, "--json")[1].splitlines()]
    assert [record["ood_score"] for record in records] == pytest.approx(expected, rel=1e-3)
    assert [record["is_ood"] for record in records] == [True, False]
    if not options:
        run_cli(*command, "--csv", tmp_path / "out.csv")
        rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
        assert [float(row["ood_score"]) for row in rows] == pytest.approx(expected, rel=1e-3)
        assert [row["is_ood"] for row in rows] == ["True", "False"]
        assert run_cli(*command)[1].count("out of distribution") == 1


@pytest.mark.parametrize(
    ("task", "options"),
    [("multi", {"ema": 0.5}), ("regression", {"label_column": "weight,height"}), ("single", {"val_fraction": 0})],
)
def test_each_task_gets_a_detector_that_changes_no_output(task, options, shapes_directory, tmp_path):
    model = run_tiny_finetune(write_label_table(shapes_directory, tmp_path, task), tmp_path / "run", **options)
    model.save_pretrained(tmp_path / "copy")
    predictions = zoo.load(tmp_path / "copy").predict(shapes_directory)
    assert [prediction.ood_score for prediction in predictions] == compute_scores(model, shapes_directory)
    assert sum(prediction.is_ood for prediction in predictions) <= 3
    model.spec = replace(model.spec, detector=None)
    assert model.predict(shapes_directory) == zoo.load(tmp_path / "run").predict(shapes_directory)


def test_two_ranks_fit_the_detector_of_one(trained, tmp_path):
    # Flips disable the feature cache, so that the ranks compute the features after training.
    options = ("--model=resnet18", "--mode=head", "--flip", "--image-size=48", "--epochs=1", "--device=cpu")
    run_python("-m", "zoo", "finetune", trained[1], "--out", tmp_path, "--devices=2", *options)
    model = zoo.load(tmp_path)
    assert sum(prediction.is_ood for prediction in model.predict(trained[1] / "val")) == 3
    assert compute_scores(model, NOISE) == pytest.approx(compute_scores(zoo.load(trained[0]), NOISE), rel=1e-3)


def test_detector_is_pushed_and_removed_with_the_model(model, hub_server):
    model.push_to_hub("me/mine")
    assert compute_scores(zoo.load("me/mine"), NOISE) == compute_scores(model, NOISE) != [None] * len(NOISE)
    make_tiny_model("se", labels=["a", "b"]).push_to_hub("me/mine")
    assert "ood.safetensors" not in hub_server.get_files("me/mine")


def train_one_step(model, tmp_path):
    optimizer = torch.optim.SGD(model.net.layer4.parameters(), 0.1)
    model(make_random_tensor(2, 3, 32, 32)).sum().backward()
    optimizer.step()


def fit_head(model, tmp_path):
    model.recipe = replace(model.recipe, mode="head")
    make_trainer(tmp_path).fit(model, torch.utils.data.DataLoader([(torch.zeros(3, 32, 32), 0)] * 2, 2))


@pytest.mark.parametrize(
    ("change", "is_kept"),
    [
        (train_one_step, False),
        (fit_head, False),
        (lambda model, _: setattr(model, "transform", replace(model.transform, size=48)), False),
        (lambda model, _: model.net.bn1.running_mean.add_(1), False),
        (lambda model, _: setattr(model, "labels", ["c", "d"]), True),
        (lambda model, _: model.to(memory_format=torch.channels_last).bfloat16().float(), True),
        (lambda model, _: setattr(model, "net", torch.compile(model.net)), True),
    ],
)
def test_detector_is_discarded_if_the_features_or_the_training_images_change(change, is_kept, model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    change(model, tmp_path)
    model.save_pretrained(tmp_path / "model")
    assert (compute_scores(model, NOISE[0]) != [None]) == (tmp_path / "model" / "ood.safetensors").exists() == is_kept


def test_loading_with_another_input_discards_the_detector(model, tmp_path):
    model.save_pretrained(tmp_path)
    for options in ({"image_size": 48}, {"resize": "pad"}, {"in_chans": 1}, {"output_stride": 16}):
        assert compute_scores(zoo.load(tmp_path, **options), get_sample_photo()) == [None]
    assert compute_scores(zoo.load(tmp_path, drop_rate=0.1), NOISE) == compute_scores(model, NOISE)
    (tmp_path / "ood.safetensors").write_bytes(b"truncated")
    with pytest.raises(zoo.ZooError, match=r"ood\.safetensors.*SHA-256"):
        zoo.load(tmp_path)


def test_score_is_the_relative_mahalanobis_distance_with_a_ridge():
    features, queries = make_random_tensor(60, 6) * torch.arange(1, 7) + 3, make_random_tensor(5, 6, seed=1)
    unit, unit_queries = (torch.nn.functional.normalize(rows.double()) for rows in (features, queries))
    means = torch.stack([unit[start::3].mean(0) for start in range(3)])
    scatter = (residuals := unit - means.repeat(20, 1)).T @ residuals
    precision = torch.linalg.inv(torch.eye(6) + scatter / scatter.diagonal().mean())
    differences = unit_queries[:, None] - torch.cat([unit.mean(0, keepdim=True), means])
    distances = (differences @ precision * differences).sum(2).sqrt()
    expected = distances[:, 1:].amin(1) / distances[:, 0].sqrt()
    torch.testing.assert_close(fit_detector(features, "abc" * 20)(queries), expected.float(), rtol=1e-4, atol=1e-5)


def test_size_is_bounded_and_the_basis_does_not_span_the_images():
    assert fit_detector(make_random_tensor(2000, 300), "ab" * 1000).basis.shape == (300, 128)
    assert fit_detector(make_random_tensor(40, 300), "ab" * 20).basis.shape == (300, 10)


@pytest.mark.parametrize("count", [19, 30, 200])
def test_threshold_flags_five_percent_of_new_scores_on_average(count):
    uniform = torch.rand(500, count, generator=torch.Generator().manual_seed(0))
    assert np.mean([1 - compute_threshold(row) for row in uniform]) == pytest.approx(0.05, abs=0.005)
