"""Conversion of the inputs of `predict` and `embed` (paths, bytes, files, PIL images, arrays) to single images."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from zoo.data.images import ImageSource
from zoo.data.preprocessing import Preprocessing
from zoo.data.samples import Sample
from zoo.data.sources.directories import expand_image_paths
from zoo.data.sources.in_memory import encode_tiff
from zoo.utils.errors import ZooError
from zoo.utils.files import PathLike


def find_images(paths: Iterable[PathLike] | PathLike) -> list[str]:
    """List image files in the order in which `predict` processes them.

    Args:
        paths: One or more files, directories or glob patterns.

    Returns:
        The path of each image. An entry of `paths` that matches no image is included unchanged.
    """
    return list(expand_image_paths([paths] if isinstance(paths, str | os.PathLike) else paths))


def iter_images(inputs: Any, preprocessing: Preprocessing) -> Iterator[ImageSource]:
    """Yield each image in `inputs`, which may be nested. `preprocessing` determines which arrays are valid.

    A buffer that the caller may reuse, such as a video frame, is copied before the next item is read.

    Raises:
        ZooError: If an item has an unsupported type, dtype or shape.
    """
    if isinstance(inputs, str | os.PathLike):
        yield from expand_image_paths([inputs])
    elif isinstance(inputs, Image.Image):
        yield inputs.copy() if getattr(inputs, "is_animated", False) else inputs
    elif isinstance(inputs, Sample):
        yield inputs
    elif isinstance(inputs, bytes | bytearray | memoryview):
        yield bytes(inputs)
    elif hasattr(inputs, "read"):
        yield _read_file(inputs)
    elif getattr(inputs, "ndim", 0) in (2, 3) and not hasattr(inputs, "columns"):
        yield _convert_array(inputs, preprocessing)
    elif isinstance(inputs, Iterable) and not isinstance(inputs, Mapping) and _is_image_collection(inputs):
        for item in inputs:
            yield from iter_images(item, preprocessing)
    else:
        supported = "a path, bytes, a binary file, a PIL image, or a uint8 array or tensor"
        raise ZooError(f"An image must be {supported}, not {type(inputs).__name__}.")


def _is_image_collection(items: Any) -> bool:
    """Return whether an iterable is a 4-D batch, a 1-D array of paths, or not an array."""
    is_text = getattr(getattr(items, "dtype", None), "kind", "") in ("U", "O", "T")
    return getattr(items, "ndim", 4) == 4 or (items.ndim == 1 and is_text)


def _read_file(file: Any) -> bytes:
    if getattr(file, "seekable", bool)():  # Rewind as Pillow does, to accept a buffer that was just written.
        file.seek(0)
    if not isinstance(file.read(0), bytes):
        raise ZooError('An image file must be open in binary mode, "rb".')
    return file.read()


def _convert_array(image: Any, preprocessing: Preprocessing) -> ImageSource:
    is_tensor = hasattr(image, "detach")
    dtype = str(image.dtype).removeprefix("torch.")
    scale = preprocessing.float_scale if "float" in dtype else preprocessing.integer_scale
    if dtype != "uint8" and not scale:
        raise ZooError(
            f"An image array must be uint8, from 0 to 255, not {dtype}. "
            "For a batch that is already normalized, call the model directly."
        )
    array = np.asarray(image.detach().cpu() if is_tensor else image)
    if array.ndim == 3:
        channel_counts = (1, 2, 3, 4) if preprocessing.num_channels == 3 else (preprocessing.num_channels,)
        axes = [axis for axis in ((0, 2) if is_tensor else (2, 0)) if array.shape[axis] in channel_counts]
        if not axes:
            raise ZooError(
                f"An array of shape {array.shape} has no channel axis that matches this model. "
                "For a batch of grayscale images, pass a list or add a channel axis."
            )
        array = np.moveaxis(array, axes[0], 2)
        array = array[..., 0] if array.shape[2] == 1 else array
    if not array.size:
        raise ZooError(f"An array of shape {tuple(image.shape)} has no pixels.")
    return Image.fromarray(array.copy()) if dtype == "uint8" and preprocessing.num_channels == 3 else encode_tiff(array)
