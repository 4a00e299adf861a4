"""The other fine-tuning peer: fastai's `fine_tune`, with the augmentation of its book.

Needs `pip install fastai`. It reports its best epoch.
"""

import argparse
import json
from pathlib import Path

import torch
from fastai.vision import all as vision


class ChannelsLastAutocast(vision.Callback):
    """Run the forward pass in the zoo's memory format and precision. fastai's mixed precision is CUDA-only."""

    def __init__(self, use_bf16: bool) -> None:
        self.use_bf16 = use_bf16

    def before_fit(self) -> None:
        self.learn.model.to(memory_format=torch.channels_last)

    def before_batch(self) -> None:
        images = self.xb[0].as_subclass(torch.Tensor)
        self.learn.xb = (images.contiguous(memory_format=torch.channels_last),)
        self._mixed = torch.autocast(images.device.type, torch.bfloat16, self.use_bf16)
        self._mixed.__enter__()

    def after_pred(self) -> None:
        self._mixed.__exit__(None, None, None)
        self.learn.pred = self.pred.float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with train/ and val/")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--parent", default="resnet18.a1_in1k")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--bf16", action="store_true", help="use autocast")
    arguments = parser.parse_args()
    vision.set_seed(arguments.seed)
    loaders = vision.ImageDataLoaders.from_folder(
        arguments.data,
        valid="val",
        bs=32,
        num_workers=1,
        item_tfms=vision.RandomResizedCrop(224, min_scale=0.5),
        batch_tfms=vision.aug_transforms(),
    )
    learner = vision.vision_learner(loaders, arguments.parent, metrics=vision.accuracy)
    learner.add_cb(ChannelsLastAutocast(arguments.bf16))
    with learner.no_bar():
        learner.fine_tune(arguments.epochs - 1)  # It first trains the head alone for one epoch.
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.save(learner.model.state_dict(), arguments.out / "model.pt")
    best = max(accuracy for *_, accuracy in learner.recorder.values)
    (arguments.out / "metrics.json").write_text(json.dumps({"top1": 100 * best}))


if __name__ == "__main__":
    main()
