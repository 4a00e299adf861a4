"""Tests of `Classifier` with a plain Lightning Trainer, its Tuner and its callbacks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LearningRateFinder, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from support import (
    DEVICES,
    SHAPE_LABELS,
    has_same_weights,
    load_pretrained_model,
    make_random_tensor,
    make_trainer,
    run_finetune,
)
from torch.utils.data import DataLoader

import zoo

TOLERANCE = 64 * torch.finfo(torch.float32).eps  # Rounding in a ResNet-18 depends on the batch size.


@pytest.fixture
def data(shapes_directory):
    """A data module with three steps per epoch."""
    return zoo.ImageData(shapes_directory, batch_size=8)


def record_learning_rates(model):
    """Record each step's learning rates with a hook on the model, because the Tuner removes callbacks."""
    lrs = []
    model.on_before_optimizer_step = lambda optimizer: lrs.append([group["lr"] for group in optimizer.param_groups])
    return lrs


@pytest.mark.parametrize("has_scheduler", [False, True])
def test_overridden_optimizer_keeps_its_lr_and_scheduler(has_scheduler, data, tmp_path):
    class CustomOptimizer(zoo.Classifier):
        def configure_optimizers(self):
            sgd = torch.optim.SGD(self.parameters(), 0.01)
            return [sgd], [torch.optim.lr_scheduler.StepLR(sgd, 1, 0.5)] * has_scheduler

    lrs = record_learning_rates(model := load_pretrained_model(CustomOptimizer))
    make_trainer(tmp_path, max_epochs=2).fit(model, data)
    assert lrs == [[0.01]] * 3 + [[0.005 if has_scheduler else 0.01]] * 3


def test_lr_find_applies_its_sweep_and_sets_lr(data, tmp_path):
    lrs = record_learning_rates(model := load_pretrained_model())
    before, trainer = model.copy(), make_trainer(tmp_path, max_epochs=9)
    sweep = Tuner(trainer).lr_find(
        model, datamodule=data, min_lr=1e-6, max_lr=1e-2, num_training=14, early_stop_threshold=None
    )
    assert [set(step) for step in lrs] == [{lr} for lr in sweep.results["lr"]]
    assert model.recipe.lr == sweep.suggestion() and has_same_weights(model, before)


def test_lr_finder_callback_sets_lr_for_remaining_steps(data, tmp_path):
    lrs = record_learning_rates(model := load_pretrained_model(recipe=zoo.Recipe(mode="head", warmup=0)))
    finder = LearningRateFinder(1e-8, 1e-6, num_training_steps=14, early_stop_threshold=None)
    make_trainer(tmp_path, max_epochs=5, callbacks=[finder]).fit(model, data)
    assert model.lr <= 1e-6 and len(lrs) > 20 and max(map(max, lrs[14:])) <= model.lr


@pytest.mark.parametrize("recipe", [{}, {"mode": "head"}, {"freeze_norm": "backbone"}])
def test_swa_uses_its_lr_and_preserves_frozen_statistics(recipe, data, tmp_path):
    lrs = record_learning_rates(model := load_pretrained_model(recipe=zoo.Recipe(lr=1e-4, **recipe)))
    before = model.net.bn1.running_var.clone()
    swa = StochasticWeightAveraging(3e-5, swa_epoch_start=2, annealing_epochs=1)
    trainer = make_trainer(tmp_path, max_epochs=3, callbacks=[swa])
    trainer.fit(model, data)
    assert set(lrs[-1]) == {3e-5}
    assert torch.equal(model.net.bn1.running_var, before) == bool(recipe)
    assert trainer.validate(model, data, verbose=False)[0]["val_loss"] < 3


@pytest.mark.parametrize("device", DEVICES)
def test_lr_scales_the_updates_of_every_layer(device, data, shapes_directory, tmp_path):
    def compute_max_update(model, excluded_prefix=()):
        initial = dict(load_pretrained_model().named_parameters())
        parameters = ((n, p) for n, p in model.named_parameters() if not n.startswith(excluded_prefix))
        return max((p.cpu() - initial[name]).abs().max() for name, p in parameters)

    make_trainer(tmp_path, device).fit(model := load_pretrained_model(recipe=zoo.Recipe(lr=1e-7)), data)
    assert 0 < compute_max_update(model) < 1e-5
    tuned = run_finetune(shapes_directory, tmp_path / "run", lr=1e-7, device=device)
    assert 0 < compute_max_update(tuned, excluded_prefix="net.fc") < 1e-5  # The warm start fits the head.


BATCH_FORMATS = {
    "pair": lambda x, y: (x, y),
    "with ids": lambda x, y: (x, y, "an id"),
    "dictionary": lambda x, y: {"image": x, "label": y},
    "transformers": lambda x, y: {"pixel_values": x, "labels": y.int()[None]},
    "one-hot": lambda x, y: (x, torch.eye(3)[y]),
}


@pytest.mark.parametrize("batch_format", BATCH_FORMATS)
def test_common_batch_formats_are_accepted(batch_format, model, tmp_path):
    images, targets = make_random_tensor(6, 3, 32, 32), torch.arange(6) % 3
    loader = DataLoader(list(map(BATCH_FORMATS[batch_format], images, targets)), batch_size=4)
    trainer, logits = make_trainer(tmp_path), model(images).detach()
    torch.testing.assert_close(torch.cat(trainer.predict(model, loader)), logits)
    (metrics,) = trainer.test(model, loader, verbose=False)
    assert {name: metrics[name] for name in ("test_top1", "test_loss")} == pytest.approx(
        {
            "test_top1": 100 * float((logits.argmax(1) == targets).float().mean()),
            "test_loss": float(torch.nn.functional.cross_entropy(logits, targets)),
        },
        rel=TOLERANCE,
    )
    trainer.fit(model, loader)
    assert trainer.global_step == 2


def test_trainer_predicts_on_unlabeled_batches_and_image_data(model, data, tmp_path):
    trainer, images = make_trainer(tmp_path), make_random_tensor(3, 3, 32, 32)
    for rows in (list(images), [(image,) for image in images]):
        (logits,) = trainer.predict(model, DataLoader(rows, batch_size=3))
        torch.testing.assert_close(logits, model(images).detach())
    probabilities = torch.cat(trainer.predict(model, data)).softmax(1).amax(1)
    expected = model.predict(data.validated.splits["val"])
    assert probabilities.tolist() == pytest.approx([pairs[0].probability for pairs in expected], abs=TOLERANCE)
    with pytest.raises(zoo.ZooError, match="Got the keys photo"):
        trainer.predict(model, DataLoader([{"photo": images[0]}]))


def test_prebuilt_loaders_adapt_to_model_and_log_separate_metrics(shapes_directory, tmp_path):
    model = zoo.load("se_resnet18", labels=SHAPE_LABELS[::-1], image_size=32)
    trainer = make_trainer(tmp_path)
    single_loader_metrics = [
        trainer.validate(model, zoo.ImageData(shapes_directory, seed=seed), verbose=False)[0] for seed in (0, 1)
    ]
    loaders = [zoo.ImageData(shapes_directory, seed=seed).val_dataloader() for seed in (0, 1)]
    assert trainer.validate(model, loaders[0], verbose=False) == single_loader_metrics[:1]
    trainer.validate(model, loaders, verbose=False)
    logged = trainer.callback_metrics
    assert logged["val_loss"] == single_loader_metrics[0]["val_loss"] != single_loader_metrics[1]["val_loss"]
    for index, metrics in enumerate(single_loader_metrics):
        assert {name: logged[f"{name}/dataloader_idx_{index}"] for name in metrics} == metrics


@pytest.mark.parametrize("source_type", ["module", "loader"])
def test_overfit_batches_repeats_one_batch(source_type, data, tmp_path):
    batches = []

    class BatchRecorder(Callback):
        def on_train_batch_start(self, trainer, model, batch, index):
            batches.append(batch[0])

    trainer = make_trainer(tmp_path, overfit_batches=1, max_epochs=3, callbacks=[BatchRecorder()])
    trainer.fit(model := load_pretrained_model(), data if source_type == "module" else data.train_dataloader())
    assert len(batches) == 3 and batches[0].shape == (8, 3, 32, 32)
    assert all(torch.equal(batch, batches[0]) for batch in batches)
    assert len(model.spec.trained_on.trained) == 24


def test_scale_batch_size_updates_the_data_module(shapes_directory, tmp_path):
    data, model = zoo.ImageData(shapes_directory, batch_size=4), load_pretrained_model(recipe=zoo.Recipe(mode="head"))
    trainer = make_trainer(tmp_path)
    batch_size = Tuner(trainer).scale_batch_size(model, datamodule=data, steps_per_trial=1, max_trials=3)
    trainer.fit(model, data)
    assert batch_size == data.batch_size == 8 and trainer.global_step == 3


def test_compiled_network_trains_and_its_checkpoint_loads(data, tmp_path):
    def load_compiled_model():
        model = load_pretrained_model(recipe=zoo.Recipe(mode="head"))
        model.net = torch.compile(model.net, backend="eager")
        return model

    (trainer := make_trainer(tmp_path, limit_val_batches=0)).fit(model := load_compiled_model(), data)
    trainer.save_checkpoint(path := tmp_path / "compiled.ckpt")
    initial, final = load_pretrained_model().state_dict(), model.state_dict()
    assert {key for key in initial if not torch.equal(initial[key], final[key])} == {"net.fc.weight", "net.fc.bias"}
    restored = zoo.Classifier.load_from_checkpoint(path, weights_only=True)
    assert has_same_weights(restored, model) and restored.recipe == model.recipe
    (reloaded := load_compiled_model()).load_state_dict(torch.load(path)["state_dict"])
    assert has_same_weights(reloaded, model) and has_same_weights(zoo.convert(path), model)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "bec"},
        {"schedule": "cosin"},
        {"lr": "1e-3"},
        {"decay_norms": "no"},
        {"label_smoothing": 2},
        {"weight_decay": -1},
        {"lr": float("nan")},
    ],
)
def test_invalid_recipe_value_raises(settings):
    with pytest.raises(zoo.ZooError, match=next(iter(settings))):
        zoo.Recipe(**settings)


def test_concurrent_predict_preserves_train_mode(model, shapes_directory):
    paths = sorted(shapes_directory.glob("*/*.png"))
    expected, before = [model.predict(path) for path in paths], model.copy()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(model.train().predict, paths)) == expected
    assert has_same_weights(model, before) and all(module.training for module in model.modules())


def test_renaming_labels_clears_saved_metrics(shapes_directory, tmp_path):
    model = run_finetune(shapes_directory, tmp_path / "run", mode="head")
    for labels, has_metrics in ((SHAPE_LABELS, True), (SHAPE_LABELS[::-1], False)):
        model.labels = labels
        model.save_pretrained(tmp_path / "saved")
        assert bool(zoo.load(tmp_path / "saved").spec.metrics) == has_metrics
