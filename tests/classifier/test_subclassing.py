"""Tests of `Classifier` subclasses that override the loss or `forward`, or add layers."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from support import (
    SHAPE_LABELS,
    compute_relative_error,
    has_same_weights,
    load_pretrained_model,
    make_random_tensor,
    make_trainer,
    run_finetune,
)
from torch import nn

import zoo

# Rounding differs between memory formats and kernels. It accumulates over 18 layers, and a temperature of 0.1
# multiplies it by 10.
TOLERANCE = 512 * torch.finfo(torch.float32).eps


class Tempered(zoo.Classifier):
    def __init__(self, *arguments, start=1.0, **options):
        super().__init__(*arguments, **options)
        self.temperature = nn.Parameter(torch.tensor(start))
        self.mixer = nn.Linear(3, 3)
        self.loss_call_count = 0

    def forward(self, images):
        return self.mixer(super().forward(images)) / self.temperature

    def loss(self, logits, targets):
        self.loss_call_count += 1
        return nn.functional.multi_margin_loss(logits, targets)


@pytest.mark.parametrize("mode", ["full", "head"])
def test_added_layers_train_with_overridden_loss(mode, shapes_directory, tmp_path):
    model = load_pretrained_model(Tempered, start=2.0, recipe=zoo.Recipe(mode=mode))
    initial_weight = model.mixer.weight.clone()
    make_trainer(tmp_path).fit(model, zoo.ImageData(shapes_directory, batch_size=8))
    assert model.loss_call_count == 3 and 0 < abs(model.temperature - 2) < 0.1
    assert not torch.equal(model.mixer.weight, initial_weight)


def test_finetune_trains_instance_in_place_and_saves_added_layers(shapes_directory, tmp_path, hub_server):
    trained_models, out = [], tmp_path / "run"
    callback = LambdaCallback(on_train_start=lambda trainer, model: trained_models.append(model))
    instance = Tempered.from_pretrained("se_resnet18", pretrained=False, drop_rate=0.1)
    model = run_finetune(shapes_directory, out, model=instance, trainer__callbacks=[callback])
    assert (
        trained_models == [instance]
        and model is instance
        and model.labels == SHAPE_LABELS
        and model.loss_call_count == 3
    )
    assert "trainer.callbacks had a Python object" in (out / "config.yaml").read_text()

    model.push_to_hub("me/mine")
    for reloaded in (
        Tempered.from_pretrained(out),
        Tempered.from_pretrained("me/mine"),
        Tempered.load_from_checkpoint(out / "last.ckpt", weights_only=True),
    ):
        assert has_same_weights(reloaded, model)
        assert zoo.evaluate(shapes_directory, reloaded, "all") == zoo.evaluate(shapes_directory, model, "all")
    with pytest.raises(zoo.ZooError, match="saved by 'Tempered'"):
        zoo.load(out)


def test_overridden_forward_is_used_by_predict_and_export(shapes_directory, tmp_path):
    model, images = load_pretrained_model(Tempered, start=0.1), make_random_tensor(2, 3, 32, 32)
    logits = model(model.transform(path := shapes_directory / "circle" / "000.png")[None]).detach()
    assert model.predict(path)[0][0].probability == pytest.approx(float(logits.softmax(1).max()), rel=TOLERANCE)
    zoo.export(model, tmp_path / "model.pt2")
    for network in (torch.export.load(tmp_path / "model.pt2").module(), zoo.optimize(model, backend="eager")):
        assert compute_relative_error(network(images), model(images).detach()) < TOLERANCE


def test_auxiliary_layers_do_not_prevent_loading_as_base_class(tmp_path):
    class WithAuxiliaryHead(zoo.Classifier):
        def __init__(self, spec, net):
            super().__init__(spec, net)
            self.auxiliary = nn.Linear(3, 1)

    (model := load_pretrained_model(WithAuxiliaryHead)).save_pretrained(tmp_path)
    assert has_same_weights(zoo.load(tmp_path).net, model.net)
    assert has_same_weights(WithAuxiliaryHead.from_pretrained(tmp_path), model)


def test_network_with_replaced_layers_is_rejected_before_training(model, shapes_directory, tmp_path):
    model.net.fc = nn.Sequential(nn.Dropout(), model.net.fc)
    with pytest.raises(zoo.ZooError, match=r"fc\.1\.weight"):
        run_finetune(shapes_directory, tmp_path / "run", model=model)
    assert not (tmp_path / "run").exists()


def test_existing_classes_keep_their_head_weights(model, tmp_path):
    model.save_pretrained(tmp_path)
    extended = zoo.load(tmp_path, labels=["star", "Triangle", "circle"])
    for name in ("weight", "bias"):
        assert torch.equal(getattr(extended.net.fc, name)[1:], getattr(model.net.fc, name)[[2, 0]])
