"""Fine-tunes on three quarters of a dataset's classes, and compares `ood_score` with the maximum softmax probability.

Half of the known classes' validation images are the run's validation split. The other half is compared with the
validation images of the remaining classes, and with images of another domain.
"""

import argparse
import json
import random
import shutil
from pathlib import Path
from typing import Any

import torch
from torchmetrics.functional.classification import binary_auroc

import zoo
from zoo.networks.ood import OOD_THRESHOLD


def copy_images(paths: list[Path], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        shutil.copy(path, directory)


def compute_scores(model: zoo.Classifier, images: Any) -> torch.Tensor:
    """Return each image's `ood_score`, and one minus its largest probability."""
    return torch.tensor([(result.ood_score, 1 - result[0][1]) for result in model.predict(images)], dtype=torch.float64)


def compute_auroc(known: torch.Tensor, unknown: torch.Tensor) -> float:
    scores = torch.cat([known, unknown])
    return round(float(binary_auroc(scores, torch.arange(len(scores)) >= len(known))), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="class directories under train/ and val/")
    parser.add_argument("other", type=Path, help="a directory of images from another domain")
    parser.add_argument("out", type=Path, help="a directory for the split and the run, which is resumed if it exists")
    parser.add_argument("--per-class", type=int, help="the maximum number of training images of a class")
    parser.add_argument("--options", type=json.loads, default={}, help="keyword arguments of zoo.finetune, as JSON")
    arguments = parser.parse_args()

    classes = sorted(path.name for path in (arguments.data / "train").iterdir())
    unknown_classes = random.Random(0).sample(classes, round(len(classes) / 4))
    known_images, unknown_images, split = [], [], arguments.out / "data"
    for name in classes:
        train, val = (sorted((arguments.data / part / name).iterdir()) for part in ("train", "val"))
        if name in unknown_classes:
            unknown_images += val
            continue
        copy_images(train[: arguments.per_class], split / "train" / name)
        copy_images(val[::2], split / "val" / name)
        known_images += val[1::2]

    model = zoo.finetune(split, out=arguments.out / "run", resume=True, **arguments.options)
    groups = {"known classes": known_images, "held-out classes": unknown_images, "another domain": arguments.other}
    scores = {name: compute_scores(model, images) for name, images in groups.items()}
    for name, values in scores.items():
        row = {
            "images": name,
            "count": len(values),
            "flagged": round((values[:, 0] > OOD_THRESHOLD).sum().item() / len(values), 3),
        }
        if name != "known classes":
            row["auroc"], row["softmax_auroc"] = map(compute_auroc, scores["known classes"].T, values.T)
        print(json.dumps(row))


if __name__ == "__main__":
    main()
