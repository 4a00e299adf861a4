"""The image reader and the evaluation transform."""

import io

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from image_files import encode_image, make_png, make_tiff, read_pixels
from PIL import Image

import zoo

ORANGE = (200, 100, 50)


@pytest.mark.parametrize(
    ("format_name", "mode"),
    [
        *((format_name, "RGB") for format_name in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")),
        ("JPEG", "CMYK"),
        ("TIFF", "CMYK"),
    ],
)
def test_reads_common_formats(format_name, mode):
    image = Image.new("RGB", (20, 10), ORANGE).convert(mode)
    assert np.abs(read_pixels(encode_image(image, format_name)) - ORANGE).max() <= 3


def test_reads_heic():
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(Image.new("RGB", (64, 32), ORANGE)).save(buffer := io.BytesIO())
    assert np.abs(read_pixels(buffer.getvalue()) - ORANGE).max() <= 4


def test_grayscale_is_converted_to_rgb():
    assert (read_pixels(encode_image(Image.new("L", (4, 4), 77), "PNG")) == 77).all()


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied(format_name):
    image, exif = Image.new("RGB", (64, 32)), Image.Exif()
    image.paste("white", (0, 0, 32, 32))
    exif[274] = 6  # A 90° clockwise rotation moves the left half to the top.
    transposed = read_pixels(encode_image(image, format_name, exif=exif))
    assert transposed.shape == (64, 32, 3)
    assert transposed[:24].min() > 240 and transposed[40:].max() < 15


def test_transparency_is_composited_over_white():
    assert (read_pixels(encode_image(Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG")) == 255).all()
    assert (read_pixels(encode_image(Image.new("LA", (4, 4), (0, 128)), "PNG")) == 127).all()
    for format_name in ("PNG", "GIF"):
        assert (read_pixels(encode_image(Image.new("P", (4, 4)), format_name, transparency=0)) == 255).all()


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_high_bit_depth_images_are_scaled_by_inferred_depth(bits):
    gray = (np.array([[0, 0.2, 0.6, 1]]) * (2**bits - 1)).round().astype(np.uint16)
    color = np.repeat(gray[..., None], 3, axis=2)
    files = (
        encode_image(Image.fromarray(gray), "PNG"),
        make_tiff(gray),
        make_tiff(gray, byteorder=">"),
        make_png(4, 1, 16, 2, b"\0" + color.astype(">u2").tobytes()),
        make_tiff(color, photometric="rgb"),
        make_tiff(color, photometric="rgb", compression="zlib", byteorder=">"),
    )
    for file in files:
        assert read_pixels(file)[0].T.tolist() == [[0, 51, 153, 255]] * 3


@pytest.mark.parametrize(
    ("floats", "expected"),
    [
        ([0, 0.2, 0.6], [0, 51, 153]),
        ([0, 51, 255], [0, 51, 255]),
        ([0, 0.204, 1.02], [0, 51, 255]),
        ([-1000, -600, 1000], [0, 51, 255]),
        ([np.nan, 0.2, 1], [0, 51, 255]),
    ],
)
def test_floats_are_scaled_and_never_clipped(floats, expected):
    assert read_pixels(make_tiff(np.array([floats], np.float32)))[0, :, 0].tolist() == expected


def test_unreadable_file_error_has_path_and_reason(tmp_path):
    photo = encode_image(Image.effect_noise((200, 200), 50), "JPEG")
    reasons = {
        photo[: len(photo) // 2]: "truncated",
        b"": "not an image",
        b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n": "not an image",
        make_png(13_000, 13_000, 1, 0, b""): "limit of 150,000,000",
        make_png(99_000, 99_000, 1, 0, b""): "limit of 150,000,000",
    }
    for content, reason in reasons.items():
        (tmp_path / "bad.jpg").write_bytes(content)
        with pytest.raises(zoo.ZooError, match=rf"bad\.jpg.*{reason}"):
            zoo.read_image(tmp_path / "bad.jpg")


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
@given(width=st.integers(1, 3000), height=st.integers(1, 120))
def test_any_aspect_ratio_is_resized_to_square(resize, width, height):
    transform = zoo.Preprocessing(size=32).override_format(resize=resize)
    assert transform(Image.new("RGB", (width, height))).shape == (3, 32, 32)


def test_crop_pad_and_squash():
    image = Image.new("RGB", (120, 40), "white")
    image.paste("black", (0, 0, 20, 40))
    crop, pad, squash = (
        zoo.Preprocessing(size=36).override_format(resize=resize).pixels(image)[0]
        for resize in ("crop", "pad", "squash")
    )
    assert (crop == 255).all()
    assert (pad[18, 2], pad[18, 30], pad[2, 18]) == (0, 255, 124)
    assert (squash[2, 2], squash[2, 30]) == (0, 255)


def test_transform_matches_timm():
    image = Image.effect_noise((400, 300), 50).convert("RGB")
    config = timm.data.resolve_data_config(timm.get_pretrained_cfg("resnet18.a1_in1k").to_dict())
    transform = zoo.load("se_resnet18", pretrained=False).transform
    assert torch.equal(transform(image), timm.data.create_transform(**config)(image))
