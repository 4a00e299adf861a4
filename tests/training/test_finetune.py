"""Single-process training, and the files that a run writes."""

import inspect
import json
import re
import shutil

import lightning
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback
from PIL import Image
from support import DEVICES, ROOT, has_same_weights, read_metrics, run_finetune, run_tiny_finetune

import zoo
from zoo.data.synthetic import draw_shapes
from zoo.data.transforms import Augmenter


def find_changed_keys(model, name="dca_se_resnet18"):
    torch.manual_seed(0)  # The run's seed, from which the graft draws its attention weights.
    before = zoo.load(name).net.state_dict()
    after = model.net.state_dict()
    return {key for key in before if not torch.equal(before[key], after[key])}


def test_run_learns_and_its_metrics_match_evaluate(tmp_path, run_cli):
    data, out = draw_shapes(tmp_path / "data", per_class=50, size=64), tmp_path / "run"
    (data / "circle" / "broken.png").write_bytes(b"oops")
    code, stdout, messages = run_cli(
        "finetune", data, "--out", out, "--epochs", 4, "--image-size", 64, "--batch_size", 16, "--ema", 0.9
    )
    assert code == 0 and "val top-1" in stdout and "circle/broken.png" in messages
    metrics = read_metrics(out)
    assert metrics["top1"] > 60 and metrics["samples"] == 30
    assert list(metrics["unreadable"]) == ["circle/broken.png"]
    assert (
        metrics["best_epoch"] == max(metrics["history"], key=lambda row: (row["val_top1"], -row["val_loss"]))["epoch"]
    )
    measured = json.loads(run_cli("evaluate", data, "--model", out, "--json")[1])
    for key in ("top1", "samples", "per_class"):
        assert measured[key] == metrics[key]
    assert zoo.evaluate(data, out, split="all")["samples"] == 150
    same_names_data = draw_shapes(tmp_path / "other", per_class=20, size=64, seed=1)
    assert zoo.evaluate(same_names_data, out)["samples"] == 60
    report = (out / "report.html").read_text()
    assert "which had the best validation" in report and "1 unreadable" in report
    markup = re.sub(r"data:image/[\w+]+;base64,[\w+/=]+", "", report)
    assert "Classes, weakest first" in markup
    assert not re.search(r"//|url\(|\b(src|href)=\"[^\"]", markup)
    assert list(out.glob("logs/*/metrics.csv"))


@pytest.mark.parametrize("device", DEVICES)
def test_run_averages_resumes_and_evaluates_on_each_device(device, shapes_directory, tmp_path):
    steps, weights = [], []

    def record_step(trainer, model, *_):
        steps.append((trainer.current_epoch, trainer.global_step))
        weights.append(model.net.conv1.weight.detach().cpu().clone())

    options = {"device": device, "ema": 0.3, "resume": True}
    for epochs in (1, 2):
        recorder = LambdaCallback(on_train_batch_end=record_step)
        model = run_finetune(shapes_directory, tmp_path, epochs=epochs, trainer__callbacks=[recorder], **options)
    metrics = read_metrics(tmp_path)
    assert steps == [(0, 1), (0, 2), (0, 3), (1, 4), (1, 5), (1, 6)]  # The second call runs only the second epoch.
    assert [row["epoch"] for row in metrics["history"]] == [1, 2]
    assert zoo.evaluate(shapes_directory, model, device=device)["top1"] == metrics["top1"]

    averages = weights[:1]
    for step, weight in enumerate(weights[1:], 1):
        averages.append(weight.lerp(averages[-1], min(0.3, (1 + step) / (10 + step))))
    best_step = 3 * metrics["best_epoch"] - 1
    assert not torch.allclose(averages[best_step], weights[best_step])
    torch.testing.assert_close(model.net.conv1.weight.cpu(), averages[best_step])
    torch.testing.assert_close(
        torch.load(tmp_path / "last.ckpt", "cpu")["state_dict"]["net.conv1.weight"], averages[-1]
    )


def test_every_finetune_argument_reaches_the_config(monkeypatch):
    """An argument that is missing from `finetune`'s forwarding table would be silently ignored."""
    values = {"model": "resnet18", "out": "run", "epochs": 7, "fast": True, "mode": "attention", "lr": 0.5, "seed": 1}
    values |= {"device": "cpu", "devices": 2, "image_size": 64, "resize": "pad", "min_crop": 0.5, "transform": str}
    values |= {"batch_size": 4, "val_fraction": 0.3, "task": "multi", "folds": 3, "calibrate": False, "patience": 2}
    values |= dict.fromkeys(("resume", "overwrite", "flip", "upside_down", "turn", "balance"), True)
    values |= dict.fromkeys(("label_column", "image_root", "path_column", "split_column", "group_column"), "name")
    values |= {"tag_separator": "|", "decimal_mark": ",", "missing_values": "-1"}
    values |= {"monitor": "loss", "recall": 0.9, "positive": "a", "mixup": 0.2, "randaugment": "rand-m5", "ema": 0.9}
    values |= {"push_to_hub": "user/name", "overrides": {"seed": 1}, "data": "other", "attention_stages": [4]}
    values |= {"teacher": "resnet50", "unlabeled": "more", "max_time": "10m"}
    assert values.keys() == inspect.signature(zoo.finetune).parameters.keys()
    monkeypatch.setattr("zoo.training.finetune.train", lambda *arguments: arguments)
    baseline = {"data": "data", "out": "absent", "transform": repr}
    default = zoo.finetune(**baseline)
    assert [name for name, value in values.items() if zoo.finetune(**baseline | {name: value}) == default] == []


def test_resolved_config_reproduces_the_run(shapes_directory, tmp_path, run_cli):
    first = run_finetune(shapes_directory, tmp_path / "a", mixup=0.2, randaugment="rand-m5", resize="pad", seed=3)
    assert yaml.safe_load((tmp_path / "a" / "config.yaml").read_text())["trainer"]["precision"]
    assert run_cli("train", "--config", tmp_path / "a" / "config.yaml", "--out", tmp_path / "b")[0] == 0
    repeated = zoo.load(tmp_path / "b")
    assert has_same_weights(first, repeated) and repeated.transform.resize == "pad"


def test_existing_run_is_replaced_only_with_overwrite(shapes_directory, tmp_path):
    first = run_tiny_finetune(shapes_directory, tmp_path)
    with pytest.raises(zoo.ZooError, match="already holds a run"):
        run_tiny_finetune(shapes_directory, tmp_path, seed=1)
    (tmp_path / "last.ckpt").unlink()
    with pytest.raises(zoo.ZooError, match="already holds a run"):
        run_tiny_finetune(shapes_directory, tmp_path, seed=1, resume=True)
    assert has_same_weights(zoo.load(tmp_path), first)
    assert not has_same_weights(run_tiny_finetune(shapes_directory, tmp_path, seed=1, overwrite=True), first)


def test_head_and_attention_modes_update_only_their_layers(shapes_directory, tmp_path):
    assert find_changed_keys(run_finetune(shapes_directory, tmp_path / "head", mode="head")) == {"fc.weight", "fc.bias"}
    changed = find_changed_keys(run_finetune(shapes_directory, tmp_path / "attention", mode="attention"))
    assert {"bn1.weight", "layer2.0.downsample.1.bias", "layer3.1.attention.mlp.fc2.weight"} <= changed
    assert not [key for key in changed if "conv" in key or "downsample.0" in key]


@pytest.mark.parametrize(("counts", "holdout_count"), [((1, 3), 1), ((1, 1), 0)])
def test_tiny_datasets_train(tmp_path, counts, holdout_count):
    for name, count in zip(("<b>圆", "$x$"), counts, strict=True):
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(count):
            Image.effect_noise((40, 40), 50).save(tmp_path / "data" / name / f"{index}.png")
    model = run_tiny_finetune(tmp_path / "data", tmp_path / "run", batch_size=None)
    assert model.labels == ["$x$", "<b>圆"] and read_metrics(tmp_path / "run")["samples"] == holdout_count


def test_test_split_is_evaluated_and_class_names_are_escaped(shapes_directory, tmp_path):
    test_data = draw_shapes(tmp_path / "others", per_class=10, size=48, seed=1)
    for split, source in {"train": shapes_directory, "test": test_data}.items():
        shutil.copytree(source / "circle", tmp_path / "data" / split / "<script>a")
        shutil.copytree(source / "square", tmp_path / "data" / split / 'b" onclick="x')
    run_tiny_finetune(tmp_path / "data", out := tmp_path / "run", fast=True)
    metrics, report = read_metrics(out), (out / "report.html").read_text()
    assert metrics["test"]["top1"] == zoo.evaluate(tmp_path / "data", out, split="test")["top1"]
    assert (metrics["samples"], metrics["test"]["samples"], len(metrics["duplicates_across_splits"])) == (4, 20, 0)
    assert "Test split" in report and "no split selected it" in report
    assert "&lt;script&gt;a" in report and "<script>" not in report and '" onclick' not in report


def test_metrics_are_dropped_when_the_weights_change(shapes_directory, tmp_path):
    model = run_tiny_finetune(shapes_directory, tmp_path / "run")
    model.save_pretrained(tmp_path / "copy")
    assert zoo.load(tmp_path / "copy").spec.metrics["val"]["samples"] == 6
    model.net.fc.bias.data += 1
    model.save_pretrained(tmp_path / "copy")
    assert zoo.load(tmp_path / "copy").spec.metrics == {}


def test_early_stopped_run_takes_no_step_on_resume(shapes_directory, tmp_path):
    options = {"epochs": 9, "patience": 1, "mode": "head", "lr": 1e-12, "resume": True}
    steps = []
    recorder = LambdaCallback(on_train_batch_start=lambda trainer, *_: steps.append(trainer.global_step))
    for _ in range(2):
        run_tiny_finetune(shapes_directory, tmp_path, trainer__callbacks=[recorder], **options)
        assert len(read_metrics(tmp_path)["history"]) == 2
        assert steps == [*range(6)]


def test_plain_trainer_trains_norms_and_matches_classes_by_name(shapes_directory, tmp_path):
    model = zoo.load("cbam_resnet18", labels=["triangle", "square", "circle"], image_size=32)
    data = zoo.ImageData(shapes_directory, batch_size=8)
    trainer = lightning.Trainer(max_epochs=1, default_root_dir=tmp_path, accelerator="cpu")
    trainer.fit(model, data)
    assert {"bn1.running_mean", "conv1.weight"} <= find_changed_keys(model, "cbam_resnet18")
    assert next(iter(data.val_dataloader()))[1].tolist() == [2, 2, 1, 1, 0, 0]
    path = trainer.checkpoint_callback.best_model_path
    for restored in (zoo.convert(path), zoo.Classifier.load_from_checkpoint(path, weights_only=True)):
        assert has_same_weights(restored, model) and restored.labels == model.labels
    with pytest.raises(zoo.ZooError, match="match none"):
        lightning.Trainer(barebones=True, accelerator="cpu").fit(zoo.load("resnet18", pretrained=False), data)


def test_diverged_run_raises_and_saves_nothing(shapes_directory, tmp_path):
    with pytest.raises(zoo.ZooError, match="diverged"):
        run_finetune(shapes_directory, tmp_path, recipe__lr=1e30, epochs=3)
    assert not (tmp_path / "last.ckpt").exists() and not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.stem)
def test_every_recipe_updates_the_parameters(path, shapes_directory, tmp_path, run_cli, monkeypatch):
    head_weights = []

    def record_head_weight(model):
        head_weights.append(model.net.fc.weight.detach().cpu().clone())

    monkeypatch.setattr(zoo.Classifier, "on_train_end", record_head_weight)
    monkeypatch.setattr(zoo.Classifier, "on_fit_start", record_head_weight)
    assert yaml.safe_load(path.read_text())["data"]["batch_size"] >= 16
    code, _, messages = run_cli(
        *("train", "--config", path.stem, "--model", "dca_triplet_resnet18", "--out", tmp_path),
        *("--data.source", shapes_directory, "--image_size", 32, "--trainer.max_epochs", 2),
    )
    assert code == 0, messages
    initial_weight, final_weight = head_weights
    assert not torch.equal(initial_weight, final_weight)
    assert zoo.load(tmp_path).attention == "trained"
    assert all(0 < row["train_loss"] < 50 for row in read_metrics(tmp_path)["history"])


def test_trainer_options_callbacks_and_loggers_pass_through(shapes_directory, tmp_path, run_cli):
    pytest.importorskip("tensorboard")
    code, _, messages = run_cli(
        *("train", "--model", "resnet18", "--out", tmp_path, "--data.source", shapes_directory),
        *("--image_size=32", "--data.batch_size=8", "--trainer.max_steps=2", "--tensorboard=true"),
        *("--trainer.gradient_clip_val=1", "--trainer.accumulate_grad_batches=2", "--resume"),
        *("--trainer.callbacks+=LearningRateMonitor", "--trainer.log_every_n_steps=1"),
    )
    assert code == 0, messages
    assert "lr-AdamW" in next(tmp_path.glob("logs/*/metrics.csv")).read_text()
    assert list(tmp_path.glob("tensorboard/*/events*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--trainer.max_epoch=3"], "max_epoch"),
        (["--recipe.optimizer=adamm"], "Did you mean adam"),
        (["--trainer.precision=16-mixed"], "needs a GPU"),
        (["--trainer.sync_batchnorm=true"], "needs GPUs"),
        (["--trainer.strategy=fsdp", "--ema=0.9"], "moving average"),
        (["--trainer.devices=4", "--data.batch_size=6"], "too small for 4 devices"),
        (["--trainer.strategy=ddpp"], "ddpp"),
        (["--config=typo.yaml"], "weight_decy"),
        (["--trainer.devices=0"], "devices must be"),
        (["--data.augmentation.randaugment=strong"], "randaugment must be a policy"),
        (["--push_to_hub=nobody"], "user/name"),
    ],
)
def test_invalid_settings_are_rejected_before_training(
    arguments, message, shapes_directory, tmp_path, run_cli, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.yaml").write_text("recipe:\n  weight_decy: 0.1\n")
    common = ("--model=resnet18", "--out=run", f"--data.source={shapes_directory}", "--trainer.accelerator=cpu")
    code, _, messages = run_cli("train", *common, *arguments)
    assert code == 1 and message in messages
    assert not (tmp_path / "run").exists()


def test_print_config_shows_the_recipe(run_cli):
    code, stdout, _ = run_cli("train", "--config", "imagenet_papers", "--print_config")
    assert code == 0 and yaml.safe_load(stdout)["recipe"]["lr"] == 0.1


def test_papers_recipe_uses_the_published_initialization_and_preprocessing(shapes_directory, tmp_path):
    last_norms = []

    class RecordLastNorm(lightning.Callback):
        def on_train_start(self, trainer, model):
            last_norms.append(model.net.layer3[0].bn2.weight.detach().clone())

    settings = {"model": "se_resnet18", "data.source": shapes_directory, "out": tmp_path, "image_size": 32}
    settings |= {"trainer.max_epochs": 1, "trainer.callbacks": [RecordLastNorm()]}
    zoo.train("imagenet_papers", settings)
    transform = zoo.load(tmp_path).transform
    assert (224 / transform.crop_pct, transform.interpolation) == (256, "bilinear")
    assert last_norms[0].eq(1).all()


def test_warm_start_and_training_decode_each_image_once(shapes_directory, tmp_path, monkeypatch):
    decoded_names, decode_sample = [], Augmenter.decode_sample
    monkeypatch.setattr(
        Augmenter,
        "decode_sample",
        lambda self, sample: decoded_names.append(sample.name) or decode_sample(self, sample),
    )
    run_finetune(shapes_directory, tmp_path / "run", epochs=2)
    assert len(decoded_names) == len(set(decoded_names)) == read_metrics(tmp_path / "run")["train_samples"]
