"""Trains torchvision's Faster R-CNN on a zoo backbone to detect synthetic shapes, and evaluates it."""

import argparse
import random

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import box_iou
from torchvision.transforms.functional import to_tensor

import zoo

SIDE, VERTEX_COUNTS = 128, (60, 4, 3)
Scene = tuple[Tensor, dict[str, Tensor]]


def draw_scene(rng: random.Random) -> Scene:
    """Draw one to three circles, squares and triangles, each in its own quadrant."""
    image = Image.new("RGB", (SIDE, SIDE), tuple(rng.choices(range(150, 256), k=3)))
    boxes, labels = [], []
    for quadrant in rng.sample(range(4), rng.randint(1, 3)):
        class_index, radius = rng.randrange(3), rng.uniform(12, 24)
        x, y = (SIDE / 4 * (1 + 2 * half) + rng.uniform(-8, 8) for half in divmod(quadrant, 2))
        mask = Image.new("1", image.size)
        ImageDraw.Draw(mask).regular_polygon((x, y, radius), VERTEX_COUNTS[class_index], rng.random() * 360, 1)
        image.paste(tuple(rng.choices(range(130), k=3)), mask=mask)
        boxes.append(mask.getbbox())
        labels.append(class_index + 1)
    return to_tensor(image), {"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(labels)}


def build_detector(model: str) -> FasterRCNN:
    backbone = zoo.fpn_backbone(model, returned_layers=(2, 3), out_channels=64)
    return FasterRCNN(
        backbone,
        num_classes=1 + len(VERTEX_COUNTS),
        min_size=SIDE,
        image_mean=backbone.image_mean,
        image_std=backbone.image_std,
        rpn_anchor_generator=AnchorGenerator(((24,), (40,), (64,)), ((1.0,),) * 3),
        rpn_post_nms_top_n_train=64,
        rpn_post_nms_top_n_test=32,
        box_batch_size_per_image=32,
    )


def train_detector(detector: FasterRCNN, steps: int, rng: random.Random) -> None:
    optimizer = torch.optim.AdamW(
        [
            {"params": [p for p in detector.backbone.body.parameters() if p.requires_grad]},
            {"params": [p for name, p in detector.named_parameters() if ".body." not in name]},
        ]
    )
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [2e-4, 1e-3], steps + 10)
    detector.train()
    for _ in range(steps):
        images, targets = zip(*(draw_scene(rng) for _ in range(4)), strict=True)
        losses = detector(list(images), list(targets))
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


@torch.no_grad()
def evaluate_detector(detector: FasterRCNN, scenes: list[Scene]) -> tuple[float, float]:
    """Return recall and precision. A match has the correct class, a score over 0.5 and an IoU over 0.5."""
    matched_count = predicted_count = target_count = 0
    for image, target in scenes:
        (prediction,) = detector.eval()([image])
        is_confident = prediction["scores"] > 0.5
        matches = box_iou(target["boxes"], prediction["boxes"][is_confident]) > 0.5
        matches &= target["labels"][:, None] == prediction["labels"][is_confident]
        matched_count, predicted_count = (
            matched_count + int(matches.any(1).sum()),
            predicted_count + int(is_confident.sum()),
        )
        target_count += len(target["labels"])
    return matched_count / target_count, matched_count / max(predicted_count, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="dca_se_resnet18")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    rng, detector = random.Random(0), build_detector(arguments.model)
    test_scenes = [draw_scene(rng) for _ in range(100)]
    train_detector(detector, arguments.steps, rng)
    print("On 100 new drawings: recall {:.1%}, precision {:.1%}".format(*evaluate_detector(detector, test_scenes)))


if __name__ == "__main__":
    main()
