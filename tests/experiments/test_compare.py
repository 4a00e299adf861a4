"""`zoo compare`."""

import json
import shutil

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from scipy import stats

import zoo
from zoo.data import scan
from zoo.data.synthetic import draw_shapes
from zoo.evaluation.intervals import estimate_mean


def substitute_runs(monkeypatch, get_mistakes):
    """Replace each training run with the metrics of 100 images, of which `get_mistakes(label, seed)` are wrong."""

    def get_metrics(run_training, common, variant, mode, seed, out):
        return {"mistakes": [f"{i}.png" for i in get_mistakes(variant.label, seed)], "samples": 100, "split": "val"}

    costs = {"parameters": 1, "multiply_adds": 1, "milliseconds": 1}
    monkeypatch.setattr("zoo.experiments.compare._run_variant", get_metrics)
    monkeypatch.setattr("zoo.experiments.compare._measure_costs", lambda *_: costs)


def test_compare_uses_one_split_and_resumes(shapes_directory, tmp_path, run_cli):
    command = ("compare", shapes_directory, "--models", "se_resnet18", "--out", tmp_path, "--seeds=2")
    command += ("--modes", "head", "--image-size=32")
    exit_code, out, _ = run_cli(*command, "--epochs=1")
    assert exit_code == 0 and "no clear difference" in out
    assert len({path.read_text() for path in tmp_path.glob("*/split.json")}) == 1
    baseline, variant = json.loads((tmp_path / "comparison.json").read_text())
    runs = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("se_*/metrics.json"))]
    assert variant["by_seed"] == pytest.approx([run["top1"] for run in runs], abs=1e-3)  # 3 decimals.
    torch.testing.assert_close(variant["difference"]["mean"], variant["top1"]["mean"] - baseline["top1"]["mean"])

    shutil.rmtree(tmp_path / "se_resnet18-head-seed1")
    exit_code, _, messages = run_cli(*command, "--epochs=1")
    assert exit_code == 0 and messages.count("Training") == 1
    assert "other settings" in run_cli(*command, "--epochs=2")[2]


def test_difference_intervals_are_bonferroni_corrected(monkeypatch, shapes_directory, tmp_path):
    substitute_runs(monkeypatch, lambda label, seed: range(30 if label == "resnet18" else 20))
    rows = zoo.compare(shapes_directory, ["se_resnet18", "cbam_resnet18"], tmp_path, seeds=2)
    differences = np.tile([100.0] * 10 + [0.0] * 90, (2, 1))
    torch.testing.assert_close(rows[1]["difference"], estimate_mean(differences, confidence=0.975)._asdict())


def test_faultless_models_get_the_exact_binomial_interval(monkeypatch, shapes_directory, tmp_path):
    substitute_runs(monkeypatch, lambda label, seed: ())
    _, row = zoo.compare(shapes_directory, ["se_resnet18"], tmp_path, seeds=2)
    low = 100 * stats.binomtest(100, 100).proportion_ci().low
    assert row["top1"] == pytest.approx({"mean": 100, "low": low, "high": 100})
    assert row["difference"] == pytest.approx({"mean": 0, "low": low - 100, "high": 100 - low})


def test_single_seed_gets_the_variance_pooled_over_other_models(monkeypatch, shapes_directory, tmp_path):
    """The baseline's errors vary by seed, and the other model makes its mean number of them."""
    error_counts = {"resnet18": [20, 50, 80], "se_resnet18": [50]}
    substitute_runs(monkeypatch, lambda label, seed: range(error_counts[label][seed]))
    _, row = zoo.compare(shapes_directory, ["se_resnet18(seeds=1)"], tmp_path)
    assert (row["model"], row["by_seed"], row["verdict"]) == ("se_resnet18", [50], "no clear difference")
    seed_variance, image_variance = 30**2 * (1 + 1 / 3), 60 * (100 / 3) ** 2 / 99 / 100
    degrees_of_freedom = (seed_variance + image_variance) ** 2 / (seed_variance**2 / 2 + image_variance**2 / 99)
    expected = stats.t.ppf(0.975, degrees_of_freedom) * (seed_variance + image_variance) ** 0.5
    assert row["difference"] == pytest.approx({"mean": 0, "low": -expected, "high": expected})


def test_ablation_from_scratch_with_variants_and_a_baseline(shapes_directory, tmp_path, run_cli):
    config = tmp_path / "scratch.yaml"
    config.write_text("pretrained: false\nimage_size: 32\ndata: {batch_size: 8}\ntrainer: {max_steps: 2}\n")
    variants = ["se_resnet20(reduction=2, seeds=1)", "se_resnet20( attention_stages=[3],seeds=1 )"]
    command = ("compare", shapes_directory, "--config", config, "--out", tmp_path / "out", "--seeds=2")
    command += ("--baseline", "se_resnet20", "--models", *variants)
    exit_code, out, messages = run_cli(*command)
    assert exit_code == 0 and "Mult-adds" in out, messages
    rows = json.loads((tmp_path / "out" / "comparison.json").read_text())
    labels = ["se_resnet20", "se_resnet20(reduction=2)", "se_resnet20(attention_stages=[3])"]
    assert [(row["model"], row["baseline"]) for row in rows] == [(label, labels[0]) for label in labels]
    assert [len(row["by_seed"]) for row in rows] == [2, 1, 1]

    # Three blocks in each stage have SE, whose two linear layers each have channels × hidden weights.
    hidden_widths = [{16: 4, 32: 4, 64: 4}, {16: 8, 32: 16, 64: 32}, {64: 4}]
    weight_counts = [sum(6 * channels * hidden for channels, hidden in widths.items()) for widths in hidden_widths]
    assert len({row["multiply_adds"] - count for row, count in zip(rows, weight_counts, strict=True)}) == 1
    assert rows[2]["parameters"] < rows[0]["parameters"] < rows[1]["parameters"]
    assert {zoo.load(path).spec.provenance for path in (tmp_path / "out").glob("*-seed*")} == {"scratch"}

    assert "Training" not in run_cli(*command)[2]
    assert "other settings" in run_cli(*command, "--overrides", '{"recipe.lr": 0.5}')[2]
    config.write_text(config.read_text().replace("batch_size: 8", "batch_size: 4"))
    assert "other settings" in run_cli(*command)[2]


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("se_resnet18(reductoin=4)", {}, "reductoin"),
        ("se_resnet18(reduction=open('x', 'w'))", {}, "Python literals"),
        ("se_resnet18(reduction=4, 5)", {}, "Python literals"),
        ("resnet18(reduction=4)", {}, "attention"),
        ("se_resnet18(seeds=0)", {}, "seeds must be 1 or more"),
        ("se_resnet18", {"seeds": 1}, "seeds must be 2 or more"),
        ("se_resnet18", {"baseline": "resnet19"}, "resnet19"),
        ("se_resnet18", {"config": "cifar", "fast": True}, "Choose one"),
        ("se_resnet18", {"overrides": {"trainer.devices": 2}}, "one device"),
        ("se_resnet18", {"overrides": {"model_options.attention_stages": [4]}}, "baseline too"),
    ],
)
def test_invalid_comparison_fails_before_training(model, arguments, message, shapes_directory, tmp_path):
    with pytest.raises(zoo.ZooError, match=message):
        zoo.compare(shapes_directory, ["cbam_resnet18", model], tmp_path, **arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_verdicts_follow_run_metrics_and_changed_images_restart_runs(tmp_path):
    data = draw_shapes(tmp_path / "data", per_class=50, size=32)
    out = data / "results"
    options = {"seeds": 2, "modes": ["head"], "epochs": 1, "image_size": 32}

    def get_verdict():
        return zoo.compare(data, ["se_resnet18"], out, **options)[1]["verdict"]

    assert get_verdict() == "no clear difference"
    images = list(json.loads((out / "resnet18-head-seed0" / "split.json").read_text())["val"])
    for expected, weaker_model in {"better": "resnet18", "worse": "se_resnet18"}.items():
        for path in out.glob("*/metrics.json"):
            mistakes = images[:20] if path.parent.name.startswith(weaker_model) else images[:1]
            metrics = json.loads(path.read_text()) | {"mistakes": mistakes}
            path.write_text(json.dumps(metrics, indent=2))
        assert get_verdict() == expected
    assert zoo.ImageData(data).labels == ["circle", "square", "triangle"]

    draw_shapes(data, per_class=50, size=32, seed=1)
    assert get_verdict() == "no clear difference"
    assert len(list(out.glob("earlier-*/*/model.safetensors"))) == 4
    shutil.rmtree(out)


def test_runs_share_one_scan_until_an_image_changes(shapes_directory, tmp_path, monkeypatch):
    data, searched_digests = shutil.copytree(shapes_directory, tmp_path / "data"), []
    group_near_duplicates, paths = scan.group_near_duplicates, sorted(data.glob("*/*.png"))

    def record_search(samples, digests, *arguments):
        searched_digests.append(digests)
        return group_near_duplicates(samples, digests, *arguments)

    def damage_image(trainer, model):
        if len(list(tmp_path.glob("out/*-seed*"))) == 3:
            paths[0].write_bytes(b"not an image")

    monkeypatch.setattr(scan, "group_near_duplicates", record_search)
    overrides = {"pretrained": False, "trainer.callbacks": [LambdaCallback(on_train_end=damage_image)]}
    monkeypatch.setattr("zoo.experiments.compare.compare_results", lambda results, labels, *_: [{}] * len(labels))
    monkeypatch.setattr("zoo.experiments.compare.write_comparison_report", lambda *_: None)
    zoo.compare(data, ["se_test_resnet"], tmp_path / "out", 2, epochs=1, image_size=32, overrides=overrides)
    assert list(map(len, searched_digests)) == [len(paths), len(paths) - 1]
    assert len({path.read_text() for path in tmp_path.glob("out/test_resnet*/split.json")}) == 1

    zoo.ImageData(data).setup()  # The scan does not outlast the call.
    assert len(searched_digests) == 3
