"""Meta tensors hold no values, so a training step that runs on them never synchronizes the host with a GPU."""

import lightning
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import SingleDeviceStrategy
from support import make_random_tensor, write_label_table

import zoo
from zoo.attention import ops
from zoo.training.callbacks import best_model, checkpoint, ema, seeding
from zoo.training.callbacks.gradient_projection import GradientProjection, compute_mean_inputs
from zoo.training.linear_probe import FeatureExtractor
from zoo.training.run_directory import RunDirectory


class MetaAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


class StopTraining(Exception):
    pass


@pytest.mark.parametrize(
    ("task", "block"), [("single", "dca_triplet"), ("multi", "dca_cbam"), ("regression", "dca_se")]
)
def test_steps_run_on_the_meta_device(task, block, shapes_directory, tmp_path):
    table, augmentation = write_label_table(shapes_directory, tmp_path, task), zoo.Augmentation(turn=True, shift=0.1)
    options = {"label_column": "weight,height"} if task == "regression" else {"balance": task == "multi"}
    data = zoo.ImageData(table, batch_size=4, workers=0, augmentation=augmentation, **options)
    model = zoo.load(f"{block}_resnet18", labels=data.labels, image_size=32)
    model.recipe = zoo.Recipe(optimizer="muon", freeze_norm="backbone", relative_conv_lr=None, mixup=1)
    extractor, devices = FeatureExtractor(model, torch.device("cpu"), "32-true"), []

    def record_device(trainer, model, outputs, batch, batch_index):
        devices.append(batch[0].device.type)
        if batch_index == 2:
            raise StopTraining

    trainer = lightning.Trainer(
        strategy=SingleDeviceStrategy("meta", MetaAccelerator()),
        callbacks=[
            GradientProjection(model, compute_mean_inputs(extractor, make_random_tensor(2, 3, 32, 32))),
            seeding.StepSeeding(0),
            best_model.BestModelCallback(tmp_path, "loss", "loss", show_progress=True),
            ema.WarmupEMA(0.9),
            LambdaCallback(on_train_batch_end=record_device),
            checkpoint.PreemptionCheckpoint(RunDirectory(tmp_path, tmp_path), 15, {}),
        ],
        max_epochs=1,
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        default_root_dir=tmp_path,
    )
    trainer.strategy.reduce = lambda *_, **__: torch.tensor(1)  # Lightning reduces the loader's length.
    trainer._teardown = lambda: None  # Teardown would copy the model and the logs to the CPU.
    with pytest.raises(StopTraining), ops.use_backend(ops.EAGER_BACKENDS["cuda"]):
        trainer.fit(model, data)
    assert devices == ["meta"] * 3
