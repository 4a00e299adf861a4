"""Tests of parameters that are unfrozen during a fit, on one device."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BaseFinetuning, LambdaCallback, ModelCheckpoint
from support import SHAPE_LABELS, has_same_weights, make_tiny_model, make_trainer, run_tiny_finetune

import zoo

STEPS_PER_EPOCH = 3


class StageFinetuning(BaseFinetuning):
    """Unfreezes the last stage in `epoch`, passing `options` to `unfreeze_and_add_param_group`."""

    def __init__(self, epoch=1, **options):
        super().__init__()
        self.epoch, self.options = epoch, options

    def freeze_before_training(self, model):
        self.freeze(model.net.layer4, train_bn=False)

    def finetune_function(self, model, epoch, optimizer):
        if epoch == self.epoch:
            self.unfreeze_and_add_param_group(model.net.layer4, optimizer, **self.options)


class ManualUnfreezing(Callback):
    """Sets `requires_grad` of the last stage when epoch 1 starts."""

    def setup(self, trainer, model, stage):
        model.net.layer4.requires_grad_(False)

    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == 1:
            model.net.layer4.requires_grad_(True)


class EpochEndUnfreezing(ManualUnfreezing):
    """Sets `requires_grad` just before the checkpoint of epoch 1 is written."""

    def on_train_epoch_start(self, trainer, model):
        pass

    def on_train_epoch_end(self, trainer, model):
        ManualUnfreezing.on_train_epoch_start(self, trainer, model)


class SgdClassifier(zoo.Classifier):
    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.01, momentum=0.9)


def make_model(model_class=zoo.Classifier, **recipe):
    return make_tiny_model("se", model_class, labels=SHAPE_LABELS, recipe=zoo.Recipe(**recipe))


def fit_model(model, data_directory, output_directory, callbacks, ckpt_path=None):
    """Fit for three epochs, and return each step's learning rate of `layer4`'s first weight and of the first group."""
    weight, lrs = model.net.layer4[0].conv1.weight, []

    def record_lrs(trainer, model, optimizer):
        groups = optimizer.param_groups
        lrs.append((next((g["lr"] for g in groups if weight in set(g["params"])), None), groups[0]["lr"]))

    checkpoint = ModelCheckpoint(output_directory, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    callbacks = [*callbacks, LambdaCallback(on_before_optimizer_step=record_lrs), checkpoint]
    trainer = make_trainer(output_directory, max_epochs=3, callbacks=callbacks, enable_checkpointing=True)
    trainer.fit(model, zoo.ImageData(data_directory, batch_size=8), ckpt_path=ckpt_path)
    assert trainer.callbacks == callbacks
    return lrs


def get_unchanged_names(model, initial_model):
    initial = dict(initial_model.net.layer4.named_parameters())
    return {name for name, value in model.net.layer4.named_parameters() if torch.equal(value, initial[name])}


@pytest.mark.parametrize(
    ("callback_class", "model_class", "recipe"),
    [
        (StageFinetuning, zoo.Classifier, {}),
        (StageFinetuning, SgdClassifier, {}),
        (ManualUnfreezing, zoo.Classifier, {"optimizer": "muon"}),
        (ManualUnfreezing, zoo.Classifier, {"mode": "head"}),
        (ManualUnfreezing, SgdClassifier, {}),
        (EpochEndUnfreezing, zoo.Classifier, {}),
    ],
)
def test_unfrozen_stage_trains_on_schedule_and_resumes(callback_class, model_class, recipe, shapes_directory, tmp_path):
    model, resumed, initial = (make_model(model_class, **recipe) for _ in range(3))
    lrs = fit_model(model, shapes_directory, tmp_path, [callback_class()])
    first_step = STEPS_PER_EPOCH * (2 if callback_class is EpochEndUnfreezing else 1)
    assert {lr for lr, _ in lrs[:first_step]} == {None}
    ratios = [lr / first_group_lr for lr, first_group_lr in lrs[first_step:]]
    assert ratios == pytest.approx([0.1 if callback_class is StageFinetuning else ratios[0]] * len(ratios))
    assert not get_unchanged_names(model, initial)
    assert not torch.equal(model.net.layer4[0].bn1.running_mean, initial.net.layer4[0].bn1.running_mean)
    assert torch.equal(model.net.bn1.running_mean, initial.net.bn1.running_mean) == ("mode" in recipe)
    fit_model(resumed, shapes_directory, tmp_path, [callback_class()], tmp_path / "epoch=1.ckpt")
    assert has_same_weights(resumed, model)


def test_manually_unfrozen_parameters_get_the_recipe_settings(shapes_directory, tmp_path):
    model = make_model(optimizer="nmuon", lr=0.01, relative_conv_lr=None, weight_decay=0.3)
    fit_model(model, shapes_directory, tmp_path, [ManualUnfreezing()])
    groups = {p: group for group in model.trainer.optimizers[0].param_groups for p in group["params"]}
    for parameter in model.net.layer4.parameters():
        settings = [groups[parameter][key] for key in ("initial_lr", "weight_decay", "nesterov")]
        assert settings == [0.01, 0.3 * (parameter.ndim > 1), True]


def test_explicit_lr_is_not_multiplied_by_the_warmup(shapes_directory, tmp_path):
    lrs = fit_model(make_model(warmup=0.7), shapes_directory, tmp_path, [StageFinetuning(epoch=0, lr=0.005)])
    assert max(lr for lr, _ in lrs) == pytest.approx(0.005)


def test_train_bn_false_excludes_only_batchnorm_parameters(shapes_directory, tmp_path):
    model = make_model()
    fit_model(model, shapes_directory, tmp_path, [StageFinetuning(train_bn=False)])
    norms = [name for name, module in model.net.layer4.named_modules() if isinstance(module, torch.nn.BatchNorm2d)]
    assert get_unchanged_names(model, make_model()) == {f"{n}.{key}" for n in norms for key in ("weight", "bias")}


def test_ambiguous_parameter_group_raises(shapes_directory, tmp_path):
    class TwoGroups(zoo.Classifier):
        def configure_optimizers(self):
            return torch.optim.SGD([{"params": layer.parameters()} for layer in (self.net.fc, self.net.layer1)])

    with pytest.raises(zoo.ZooError, match=r"net\.layer4.*add_param_group"):
        fit_model(make_model(TwoGroups), shapes_directory, tmp_path, [ManualUnfreezing()])


def test_unfreezing_with_cached_features_raises(shapes_directory, tmp_path):
    options = {"mode": "head", "epochs": 2, "flip": False, "min_crop": 1.0, "model": "se_resnet18"}
    with pytest.raises(zoo.ZooError, match="cache_mb"):
        run_tiny_finetune(shapes_directory, tmp_path, trainer__callbacks=[ManualUnfreezing()], **options)
