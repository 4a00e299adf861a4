"""Runs the default fine-tune on two synthetic tasks that a horizontal flip makes unsolvable, and prints top-1."""

import argparse
import colorsys
import json
import random
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import yaml
from PIL import Image, ImageDraw

import zoo

SIDE = 64
SIGN_LABELS = ("left", "right", *map(str, range(10)))
ROTATION_LABELS = ("0", "90", "180", "270")
Samples = list[tuple[Image.Image, str]]
DrawFunction = Callable[[random.Random, str], Image.Image]


def sample_color(rng: random.Random, low: int, high: int) -> tuple[int, ...]:
    return tuple(rng.randint(low, high) for _ in range(3))


def draw_background(rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), sample_color(rng, 60, 220))
    for _ in range(12):
        circle = rng.uniform(0, SIDE), rng.uniform(0, SIDE), rng.uniform(3, 13)
        ImageDraw.Draw(image).regular_polygon(circle, rng.randint(3, 6), rng.randrange(360), sample_color(rng, 60, 220))
    return image


def draw_sign(rng: random.Random, label: str) -> Image.Image:
    """Draw a turn sign for "left", its mirror image for "right", or a symmetric sign for a number."""
    sign = Image.new("RGBA", (96, 96))
    canvas = ImageDraw.Draw(sign)
    if label.isdigit():
        color = tuple(round(255 * x) for x in colorsys.hsv_to_rgb(int(label) * 0.382 % 1, 1, 1))
        canvas.regular_polygon((48, 48, 47), (3, 4, 40)[int(label) % 3], 0, color)
        canvas.rectangle((28, 42, 67, 54), ("white", "black")[int(label) % 2])
    else:
        canvas.circle((48, 48), 46, (20, 60, 190))
        canvas.line([(60, 76), (60, 42), (36, 42)], "white", 10)
        canvas.polygon([(38, 26), (38, 58), (16, 42)], "white")
    if label == "right":
        sign = sign.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    size, image = rng.randint(32, 48), draw_background(rng)
    sign = sign.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR).resize((size, size))
    image.paste(sign, (rng.randint(0, SIDE - size), rng.randint(0, SIDE - size)), sign)
    return image


def draw_rotated_scene(rng: random.Random, label: str) -> Image.Image:
    """Draw an upright tree, and rotate the image by `label` degrees. A horizontal flip exchanges 90 and 270."""
    image = draw_background(rng)
    canvas = ImageDraw.Draw(image)
    x, y, size = rng.uniform(8, SIDE - 8), rng.uniform(10, SIDE - 10), rng.uniform(5, 9)
    canvas.rectangle((x - size / 5, y, x + size / 5, y + size), sample_color(rng, 0, 60))
    canvas.polygon([(x - 0.7 * size, y), (x + 0.7 * size, y), (x, y - 1.3 * size)], sample_color(rng, 0, 90))
    return image.rotate(int(label))


def make_samples(draw: DrawFunction, labels: Sequence[str], per_class: int, seed: int = 0) -> Samples:
    rng = random.Random(seed)
    return [(draw(rng, label), label) for _ in range(per_class) for label in labels]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flip", action="store_const", const=True, help="force the horizontal flip, for comparison")
    arguments = parser.parse_args()
    tasks = {"mirrored signs": (draw_sign, SIGN_LABELS, 50), "rotation": (draw_rotated_scene, ROTATION_LABELS, 150)}
    for name, (draw, labels, per_class) in tasks.items():
        data = {"train": make_samples(draw, labels, per_class), "val": make_samples(draw, labels, per_class // 2, 1)}
        with tempfile.TemporaryDirectory() as out:
            zoo.finetune(data, out=out, flip=arguments.flip)
            top1 = json.loads(Path(out, "metrics.json").read_bytes())["top1"]
            augmentation = yaml.safe_load(Path(out, "config.yaml").read_bytes())["data"]["augmentation"]
        print(
            f"{name}: top-1 {top1:.1f}%, flip={augmentation['flip']}, min_crop={augmentation['min_crop']}", flush=True
        )


if __name__ == "__main__":
    main()
