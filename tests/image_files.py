"""Builders of in-memory image files for tests."""

import io
import struct
import zlib

import numpy as np
import tifffile
from PIL import Image

import zoo
from zoo.data.images import decode_image
from zoo.data.samples import Sample


def encode_image(image, format_name, **options):
    image.save(buffer := io.BytesIO(), format_name, **options)
    return buffer.getvalue()


def read_pixels(source):
    image = zoo.read_image(source)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def read_image_info(source):
    return decode_image(source, lambda decoded: decoded.info, min_side=32)


def make_png_chunk(chunk_type, data):
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


def make_png(width, height, bit_depth, color_type, rows):
    header = struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0)
    parts = (
        make_png_chunk(b"IHDR", header),
        make_png_chunk(b"IDAT", zlib.compress(rows)),
        make_png_chunk(b"IEND", b""),
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def make_tiff(array, **options):
    tifffile.imwrite(buffer := io.BytesIO(), array, **options)
    return buffer.getvalue()


def make_multichannel_tiff(array, planar=False, photometric="minisblack", **options):
    """Encode a (height, width, channels) array as a one-page TIFF."""
    layout = "separate" if planar else "contig"
    stored = np.moveaxis(array, 2, 0) if planar else array
    return make_tiff(stored, photometric=photometric, planarconfig=layout, **options)


def make_constant_array(color, dtype=np.uint16, side=32):
    return np.full((side, side, len(color)), color, dtype)


def make_random_array(shape, low=0, high=255, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(dtype)


def make_dataset(files):
    """Return a sample and an `ImageInfo` for each encoded file."""
    samples = [Sample(f"{index}.tif", "a", file.__bytes__) for index, file in enumerate(files)]
    return samples, [read_image_info(file) for file in files]


def write_images(root, *names):
    """Write a distinct image to each of `names` under `root`."""
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (index % 256, index // 256, 0)).save(root / name, "PNG")
    return root
