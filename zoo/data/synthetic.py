"""A small synthetic dataset of shapes, for the demo and the examples in the manual."""

import random
from pathlib import Path

from PIL import Image, ImageDraw

from zoo.utils.files import PathLike

_VERTEX_COUNTS = {"circle": 60, "square": 4, "triangle": 3}


def draw_shapes(directory: PathLike, per_class: int = 40, size: int = 128, seed: int = 0) -> Path:
    """Write class directories of circles, squares and triangles with random positions and colors.

    Args:
        directory: The root of the dataset.
        per_class: The number of images of each class.
        size: The side of each image, in pixels.
        seed: The random seed.

    Returns:
        `directory` as a `Path`.
    """
    rng = random.Random(seed)

    def sample_color(low: int, high: int) -> tuple[int, ...]:
        return tuple(rng.randint(low, high) for _ in range(3))

    for name, vertex_count in _VERTEX_COUNTS.items():
        Path(directory, name).mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            image = Image.new("RGB", (size, size), sample_color(150, 255))
            x, y, r = (size * rng.uniform(*bounds) for bounds in ((0.4, 0.6), (0.4, 0.6), (0.2, 0.35)))
            ImageDraw.Draw(image).regular_polygon((x, y, r), vertex_count, rng.randrange(360), sample_color(0, 130))
            image.save(Path(directory, name, f"{index:03}.png"))
    return Path(directory)
