"""Tests of regression targets with the user's own loader, and with a subclass's own `forward`."""

import json

import pytest
import torch
from support import make_random_tensor, make_tiny_model, make_trainer, run_finetune, write_label_table
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import zoo

TOLERANCE = 64 * torch.finfo(torch.float32).eps


class DirectForward(zoo.Classifier):
    def forward(self, images):
        return self.net(self.normalize_images(images))


class DelegatingForward(zoo.Classifier):
    def forward(self, images):
        return super().forward(images)


class AddedHead(zoo.Classifier):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.head = nn.Linear(self.net.num_features, 1)

    def forward(self, images):
        return self.head(self.net.forward_head(self.net.forward_features(images), pre_logits=True))


class UnscaledAddedHead(AddedHead):
    def forward(self, images):
        return self.unscale_outputs(super().forward(images))


def make_dataset(scale, shift):
    """Return 64 noise images whose target is their brightness, times `scale` plus `shift`."""
    brightness = make_random_tensor(64, 1)
    images = brightness[..., None, None] + 0.1 * make_random_tensor(64, 3, 32, 32, seed=1)
    return TensorDataset(images, brightness * scale + shift)


def make_regressor(model_class=zoo.Classifier):
    recipe = zoo.Recipe(lr=5e-3)
    return make_tiny_model("se", model_class, labels=["weight"], task="regression", recipe=recipe)


def fit_and_compute_r2(model, dataset, directory, epochs=10):
    trainer, loader = make_trainer(directory, max_epochs=epochs), DataLoader(dataset, batch_size=16)
    trainer.fit(model, loader)
    return trainer.validate(model, loader, verbose=False)[0]["val_r2"]


@pytest.mark.parametrize(
    ("model_class", "scale", "shift"),
    [(zoo.Classifier, 10, 1000), (zoo.Classifier, 1e-4, 0), (DirectForward, 10, 1000), (UnscaledAddedHead, 1e4, -1e6)],
)
def test_custom_loader_targets_train_in_any_units(model_class, scale, shift, tmp_path):
    model, dataset = make_regressor(model_class), make_dataset(scale, shift)
    assert fit_and_compute_r2(model, dataset, tmp_path) > 0.5
    model.save_pretrained(tmp_path / "model")
    images, targets = dataset.tensors
    for duplicate in (model_class.from_pretrained(tmp_path / "model"), model.copy().eval()):
        tolerance = TOLERANCE * float(targets.abs().max())
        torch.testing.assert_close(duplicate(images), model.eval()(images), rtol=0, atol=tolerance)


def test_standardized_targets_and_heads_in_data_units_get_no_scaler(tmp_path):
    for shift in (0, 1000):
        model = make_regressor()
        nn.init.constant_(model.net.fc.bias, shift)
        fit_and_compute_r2(model, make_dataset(1, shift), tmp_path, epochs=1)
        assert not model.spec.units


def test_added_head_without_unscaling_raises(tmp_path):
    with pytest.raises(zoo.ZooError, match=r"AddedHead\.forward.*unscale_outputs"):
        fit_and_compute_r2(make_regressor(AddedHead), make_dataset(10, 1000), tmp_path)


def test_custom_forward_finetunes_and_exports_like_the_base_class(shapes_directory, tmp_path):
    table, images = write_label_table(shapes_directory, tmp_path, "regression"), make_random_tensor(2, 3, 32, 32)
    outputs = []
    for model_class in (zoo.Classifier, DelegatingForward, DirectForward):
        model, out = make_tiny_model("se", model_class), tmp_path / model_class.__name__
        run_finetune(table, out, model=model, label_column="weight,height")
        outputs += [model.eval()(images), model_class.from_pretrained(out)(images)]
    zoo.export(model, tmp_path / "model.pt2")
    for actual in (*outputs, torch.export.load(tmp_path / "model.pt2").module()(images)):
        torch.testing.assert_close(actual, outputs[0])


@pytest.mark.parametrize("model_class", [DirectForward, DelegatingForward])
def test_format_3_subclass_keeps_its_outputs(model_class, tmp_path):
    """In format 3, only `Classifier.forward` applied the scaler."""
    model, dataset = make_regressor(), make_dataset(10, 1000)
    fit_and_compute_r2(model, dataset, tmp_path, epochs=1)
    model.eval().save_pretrained(directory := tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    config["zoo"] |= {"format_version": 3, "forward_of": model_class.__name__}
    del config["zoo"]["unscales_in_forward"]
    (directory / "config.json").write_text(json.dumps(config))
    images = dataset.tensors[0]
    expected = model.net(images) if model_class is DirectForward else model(images)
    tolerance = TOLERANCE * 1000
    torch.testing.assert_close(model_class.from_pretrained(directory)(images), expected, rtol=0, atol=tolerance)
