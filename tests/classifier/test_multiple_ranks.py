"""Tests of `Classifier` with a plain Trainer on two ranks. This file is also the script that the ranks run."""

import os
import sys
from itertools import chain
from pathlib import Path

import lightning
import pytest
import torch
from classifier.test_unfreezing import ManualUnfreezing, SgdClassifier, StageFinetuning, get_unchanged_names, make_model
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from support import ROOT, make_random_tensor, make_tiny_model, make_trainer, run_python
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import zoo
from zoo.utils.distributed import all_gather_object

TOLERANCE = 64 * torch.finfo(torch.float32).eps  # Rounding depends on the batch size.


class PredictionRecorder(BasePredictionWriter):
    """Stores the (sample index, outputs) pairs that Lightning passes to a prediction writer."""

    def __init__(self):
        super().__init__("batch_and_epoch")
        self.batch_rows, self.epoch_rows = [], []

    def write_on_batch_end(self, trainer, model, prediction, batch_indices, *unused):
        self.batch_rows += zip(batch_indices, prediction, strict=True)

    def write_on_epoch_end(self, trainer, model, predictions, batch_indices):
        self.epoch_rows += zip(chain(*batch_indices[0]), chain(*predictions), strict=True)

    def assert_outputs_match(self, expected):
        for local_rows in (self.batch_rows, self.epoch_rows):
            rows = sorted(chain(*all_gather_object(local_rows)), key=lambda row: row[0])
            assert [index for index, _ in rows] == list(range(len(expected)))
            torch.testing.assert_close(torch.stack([outputs for _, outputs in rows]), expected)


class MidStepUnfreezing(zoo.Classifier):
    """Unfreezes the last stage after DDP has started a step, and freezes the first stage between two epochs."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)

    def on_train_epoch_start(self):
        self.net.layer1.requires_grad_(self.current_epoch < 2)

    def training_step(self, batch, batch_idx):
        self.net.layer4.requires_grad_(self.global_step > 0)
        return super().training_step(batch, batch_idx)


def make_ddp_trainer(**options):
    no_output = dict.fromkeys(("enable_progress_bar", "enable_model_summary", "logger", "enable_checkpointing"), False)
    return lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, **no_output | options)


def compute_test_logits(model, data):
    return model(torch.stack([model.transform(sample) for sample in data.validated.splits["test"]])).detach()


def make_test_data(data_directory, image_count):
    paths = sorted(data_directory.glob("*/*.png"), key=lambda path: (path.name, path.parent.name))
    pairs = [(path, path.parent.name) for path in paths]
    return zoo.ImageData({"train": pairs[7:], "val": pairs[5:7], "test": pairs[:image_count]}, workers=0)


def check_unfreezing(data_directory, output_directory):
    def fit_model(model_class, callback_class, accumulation, ckpt_path=None):
        model = make_model(model_class)
        model.net.layer4.requires_grad_(False)
        checkpoint = ModelCheckpoint(output_directory, "{epoch}", save_top_k=-1, enable_version_counter=False)
        callbacks = [callback_class(), checkpoint]
        trainer = make_ddp_trainer(callbacks=callbacks, enable_checkpointing=True, accumulate_grad_batches=accumulation)
        trainer.fit(model, zoo.ImageData(data_directory, batch_size=8, workers=0), ckpt_path=ckpt_path)
        assert not get_unchanged_names(model, make_model())
        torch.testing.assert_close(*all_gather_object(model.state_dict()), rtol=0, atol=0)
        return model.state_dict()

    for case in ((SgdClassifier, StageFinetuning, 1), (zoo.Classifier, ManualUnfreezing, 2)):
        uninterrupted = fit_model(*case)
        torch.testing.assert_close(fit_model(*case, output_directory / "epoch=1.ckpt"), uninterrupted)
    fit_model(MidStepUnfreezing, lightning.Callback, 1)


def check_custom_loaders():
    model = make_model()
    for image_count in (5, 1):
        images, targets = make_random_tensor(image_count, 3, 32, 32), torch.arange(image_count) % 3
        dataset, logits = TensorDataset(images, targets), model(images).detach()
        loaders = [
            DataLoader(dataset, batch_size=2),
            DataLoader(dataset, batch_size=3, sampler=DistributedSampler(dataset, shuffle=True)),
            DataLoader(dataset, batch_size=2, sampler=list(range(image_count))),
            DataLoader(list(zip(images.split(2), targets.split(2), strict=True)), batch_size=None),
        ]
        expected = pytest.approx(float(torch.nn.functional.cross_entropy(logits, targets)), rel=TOLERANCE)
        for method, split in (("validate", "val"), ("test", "test")):
            getattr(trainer := make_ddp_trainer(), method)(model, loaders, verbose=False)
            for index in range(len(loaders)):
                assert float(trainer.callback_metrics[f"{split}_loss/dataloader_idx_{index}"]) == expected
        for loader in loaders[image_count == 1 : 2]:  # Lightning's own sampler needs an image for each rank.
            make_ddp_trainer(callbacks=[recorder := PredictionRecorder()]).predict(model, loader)
            recorder.assert_outputs_match(logits)


def check_prediction(data_directory):
    for image_count in (1, 4, 5):
        model, data = make_model(), make_test_data(data_directory, image_count)
        make_ddp_trainer(callbacks=[recorder := PredictionRecorder()]).predict(model, data)
        recorder.assert_outputs_match(compute_test_logits(model, data))


def check_target_scaler():
    model = make_tiny_model("se", labels=["weight"], task="regression")
    dataset = TensorDataset(make_random_tensor(8, 3, 32, 32), 1000 + 10 * torch.arange(8.0))
    make_ddp_trainer().fit(model, DataLoader(dataset, batch_size=4))
    assert [units.shift for units in all_gather_object(model.spec.units)] == [(1035,)] * 2


@pytest.mark.slow
def test_ranks_stay_equal_and_count_each_image_once(shapes_directory, tmp_path):
    env = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests"))), "CUDA_VISIBLE_DEVICES": ""}
    run_python(__file__, shapes_directory, tmp_path, env=env)


@pytest.mark.parametrize("source_type", ["module", "loader"])
def test_prediction_writer_receives_sample_indices(source_type, shapes_directory, tmp_path):
    model, data, recorder = make_model(), make_test_data(shapes_directory, 5), PredictionRecorder()
    source = data if source_type == "module" else data.predict_dataloader()
    make_trainer(tmp_path, callbacks=[recorder]).predict(model, source)
    recorder.assert_outputs_match(compute_test_logits(model, data))


if __name__ == "__main__":
    data_directory, output_directory = map(Path, sys.argv[1:])
    check_unfreezing(data_directory, output_directory)
    check_custom_loaders()
    check_prediction(data_directory)
    check_target_scaler()
