"""Color profiles, white-is-zero TIFFs, and a fourth channel that is tagged as alpha."""

import io
import json
import struct
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import tifffile
from image_files import encode_image, make_dataset, make_random_array, make_tiff, read_pixels
from PIL import Image, ImageCms

import zoo
from zoo.data.statistics import fit_preprocessing

UNCROPPED = zoo.Preprocessing(size=32, crop_pct=1)
LINEAR_RGB = imagecodecs.cms_profile("linearrgb")
LINEAR_COLOR = np.array([128, 64, 32])
SRGB_COLOR = 255 * (1.055 * (LINEAR_COLOR / 255) ** (1 / 2.4) - 0.055)


def encode_solid_color(format_name, mode="RGB", profile=LINEAR_RGB):
    image = Image.new("RGB", (32, 32), tuple(LINEAR_COLOR)).convert(mode, palette=Image.Palette.ADAPTIVE)
    return encode_image(image, format_name, icc_profile=profile, **{"WEBP": {"lossless": True}}.get(format_name, {}))


@pytest.mark.parametrize(
    ("format_name", "mode"),
    [("JPEG", "RGB"), ("WEBP", "RGB"), *((name, mode) for name in ("PNG", "TIFF") for mode in ("RGB", "RGBA", "P"))],
)
def test_color_profile_is_applied_once(format_name, mode):
    content = encode_solid_color(format_name, mode)
    for source in (content, Image.open(io.BytesIO(content)), zoo.read_image(content)):
        assert np.abs(read_pixels(source) - SRGB_COLOR).max() <= (3 if format_name == "JPEG" else 1)


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
@pytest.mark.parametrize("channels", [1, 3])
def test_preprocessing_gives_the_pixels_of_the_srgb_copy(resize, channels):
    content = encode_image(Image.new("RGB", (96, 48), tuple(LINEAR_COLOR)), "PNG", icc_profile=LINEAR_RGB)
    preprocessing = UNCROPPED.override_format(resize=resize, channels=channels)
    assert preprocessing.pixels(content).equal(preprocessing.pixels(zoo.read_image(content)))


def test_profile_is_applied_to_16_bit_and_grayscale_images():
    content = make_tiff(np.full((8, 8, 3), 257 * LINEAR_COLOR, "u2"), iccprofile=LINEAR_RGB)
    assert np.abs(read_pixels(content) - SRGB_COLOR).max() <= 1
    content = encode_image(Image.new("L", (8, 8), 128), "PNG", icc_profile=imagecodecs.cms_profile("gray", gamma=1.0))
    assert np.abs(read_pixels(content) - SRGB_COLOR[0]).max() <= 1


def make_constant_cmyk_profile():
    """Build a synthetic printer profile that maps every ink mixture without black to L* = 50, a* = b* = 0."""
    ramp = bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + (65_536 * np.eye(3)).astype(">i4").tobytes()
    table += 4 * ramp + bytes([128, 128, 128, 0, 128, 128] * 2**3) + 3 * ramp
    header = (144 + len(table)).to_bytes(4) + bytes(4) + b"\2\x10\0\0prtrCMYKLab " + LINEAR_RGB[24:128]
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("format_name", ["JPEG", "TIFF"])
def test_cmyk_profile_is_applied(format_name):
    srgb_gray = 255 * (1.055 * ((50 + 16) / 116) ** (3 / 2.4) - 0.055)
    pixels = read_pixels(encode_solid_color(format_name, "CMYK", make_constant_cmyk_profile()))
    assert np.abs(pixels - srgb_gray).max() <= 2


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        imagecodecs.cms_profile("gray", gamma=1.0),
        LINEAR_RGB[:200],
        b"corrupt",
    ],
    ids=["sRGB", "other mode", "truncated", "corrupt"],
)
def test_srgb_and_unusable_profiles_change_no_pixel(profile):
    pixels = make_random_array((32, 32, 3))
    assert (read_pixels(encode_image(Image.fromarray(pixels), "PNG", icc_profile=profile)) == pixels).all()


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 4095), ("u2", 65_535), ("f4", 1)])
def test_white_is_zero_is_inverted_at_every_bit_depth(dtype, white):
    content = make_tiff((np.array([[0, 0.2, 1]]) * white).astype(dtype), photometric="miniswhite")
    assert read_pixels(content)[0, :, 0].tolist() == [255, 204, 0]
    scaled = replace(UNCROPPED, integer_scale=[(0, white)], float_scale=[(0, white)])
    assert np.asarray(scaled.load_channel_groups(content)[0])[0, :, 0].tolist() == [255, 204, 0]


def test_tiff_without_photometric_tag_is_not_inverted():
    content = bytearray(make_tiff(np.array([[0, 65_535]], "u2")))
    struct.pack_into("<H", content, tifffile.TiffFile(io.BytesIO(content)).pages.first.tags[262].offset, 263)
    assert read_pixels(bytes(content))[0, :, 0].tolist() == [0, 255]


def test_model_saved_without_color_management_keeps_its_pixels(tmp_path):
    zoo.load("resnet18", pretrained=False, image_size=32).save_pretrained(tmp_path)
    files = encode_solid_color("PNG"), make_tiff(np.zeros((32, 32), "u2"), photometric="miniswhite")

    def read_red_levels():
        transform = zoo.load(tmp_path).transform
        return [int(transform.pixels(content)[0, 0, 0]) for content in files]

    assert read_red_levels() == [round(SRGB_COLOR[0]), 255]
    config = json.loads((tmp_path / "config.json").read_text())
    config["zoo"] |= {"format_version": 3, "preprocessing": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_red_levels() == [LINEAR_COLOR[0], 0]


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_fourth_channel_saved_with_tifffile_defaults_is_a_channel(dtype):
    arrays = [make_random_array((32, 32, 4), dtype=dtype, seed=seed) for seed in range(4)]
    arrays[0][:24] = 0  # A no-data border.
    files = list(map(make_tiff, arrays))
    preprocessing = fit_preprocessing(UNCROPPED, *make_dataset(files))
    for array, content in zip(arrays, files, strict=True):
        assert (preprocessing.pixels(content).permute(1, 2, 0).numpy() == array).all()
    assert fit_preprocessing(replace(UNCROPPED, color_managed=False), *make_dataset(files)).num_channels == 3


def test_transparency_mask_is_not_a_channel():
    array = make_random_array((32, 32, 4))
    array[..., 3] = np.linspace(-500, 500, 32).clip(0, 255)
    assert fit_preprocessing(UNCROPPED, *make_dataset([make_tiff(array)])).num_channels == 3
