"""High-bit-depth and multichannel images, corrupt metadata, and size and memory limits."""

import io
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from image_files import (
    encode_image,
    make_constant_array,
    make_multichannel_tiff,
    make_png,
    make_png_chunk,
    make_random_array,
    make_tiff,
    read_image_info,
    read_pixels,
)
from PIL import Image, ImageOps

import zoo

UNCROPPED = zoo.Preprocessing(size=32, crop_pct=1)
COLOR, COLOR_UINT8 = (4000, 2000, 1000), (249, 125, 62)


def preprocess_pixels(file, channels=3):
    return UNCROPPED.override_format(channels=channels).pixels(file).permute(1, 2, 0).numpy()


def make_exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("compression", [None, "lzw", "zstd"])
@pytest.mark.parametrize(
    ("extra_values", "extra_samples"),
    [((), None), ((60_000,), ["unspecified"]), ((65_535,), ["unassalpha"]), ((4095,), [1])],
)
def test_16_bit_color_keeps_channel_ratios(planar, compression, extra_values, extra_samples):
    file = make_multichannel_tiff(
        make_constant_array(COLOR + extra_values), planar, "rgb", compression=compression, extrasamples=extra_samples
    )
    assert (read_pixels(file) == COLOR_UINT8).all()
    assert read_image_info(file)[:5] == (32, 32, 3 + len(extra_values), 16, 3 + (extra_samples == ["unspecified"]))


def test_float_color_is_scaled_to_uint8():
    file = make_multichannel_tiff(make_constant_array((1, 0.6, 0.2), np.float32), photometric="rgb")
    assert (read_pixels(file) == (255, 153, 51)).all()
    assert read_image_info(file).pixel_type == "floats"


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65_535), ("f4", 1)])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("extra_samples", ["unassalpha", "assocalpha"])
def test_grayscale_with_alpha_is_composited_over_white(dtype, white, planar, extra_samples):
    pixels = np.array([[[0.4, 1], [0, 0], [0, 0.6]]]) * white
    file = make_multichannel_tiff(pixels.astype(dtype), planar, extrasamples=[extra_samples])
    assert read_pixels(file)[0, :, 0].tolist() == [102, 255, 102]


@pytest.mark.parametrize(("extra_sample", "expected"), [("unassalpha", 163), ("assocalpha", 204)])
def test_premultiplied_alpha_is_not_applied_twice(extra_sample, expected):
    """With gray 0.4 and alpha 0.6 over white, straight alpha gives 0.4 * 0.6 + 0.4, and premultiplied 0.4 + 0.4."""
    file = make_multichannel_tiff(make_constant_array((102, 153), np.uint8), extrasamples=[extra_sample])
    assert (read_pixels(file) == expected).all()


def test_16_bit_alpha_implies_16_bit_color_without_intensity_range():
    for color in (COLOR, (60_000, 511, 255)):
        for file in (imagecodecs.png_encode(rgba := make_constant_array((*color, 65_535))), make_tiff(rgba)):
            assert (preprocess_pixels(file) == [value >> 8 for value in color]).all()


@pytest.mark.parametrize(
    "write",
    [
        make_multichannel_tiff,
        lambda array: make_multichannel_tiff(array, planar=True, tile=(16, 16), compression="zlib"),
        make_tiff,
        lambda array: make_tiff(np.moveaxis(array, 2, 0)),
        lambda array: make_tiff(np.moveaxis(array, 2, 0), imagej=True, metadata={"axes": "CYX"}),
        lambda array: make_tiff(np.moveaxis(array, 2, 0), ome=True, metadata={"axes": "CYX"}),
    ],
)
def test_13_channels_are_read_from_every_tiff_layout(write):
    array = make_random_array((32, 32, 13))
    file = write(array)
    assert read_image_info(file)[:5] == (32, 32, 13, 8, 13)
    assert (preprocess_pixels(file, channels=13) == array).all()
    assert (read_pixels(file)[..., 0] == array[..., 0]).all()


def test_non_channel_pages_are_counted_and_ignored():
    pages = make_random_array((5, 32, 32))
    first, *rest = map(Image.fromarray, pages)
    for file in (
        encode_image(first, "TIFF", save_all=True, append_images=rest),
        make_tiff(pages, imagej=True, metadata={"axes": "ZYX"}),
        make_tiff(pages, ome=True, metadata={"axes": "TYX"}),
        make_tiff(pages, metadata={"axes": "ZYX"}),
    ):
        assert (read_image_info(file).num_channels, read_image_info(file).unused_pages) == (1, 4)
        assert (preprocess_pixels(file) == pages[0, ..., None]).all()


def test_channel_count_mismatch_is_rejected():
    multichannel_file = make_multichannel_tiff(make_random_array((8, 8, 13)))
    for file, channels, reason in (
        (multichannel_file, 3, "has 13 channels, and this model takes grayscale or RGB"),
        (multichannel_file, 4, "has 13 channels, and this model takes 4 channels"),
        (make_tiff(make_random_array((8, 8, 3))), 13, "is RGB, and this model takes 13"),
    ):
        with pytest.raises(zoo.ZooError, match=reason):
            preprocess_pixels(file, channels)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "CMYK", "LAB"])
def test_standard_tiffs_match_pillow(mode, capfd):
    image = Image.fromarray(make_random_array((20, 30, 3))).convert(mode)
    for compression in (None, "tiff_lzw", "group4" if mode == "1" else "jpeg")[: 3 - (mode == "P")]:
        file = encode_image(image, "TIFF", compression=compression, exif=make_exif(6))
        assert (read_pixels(file) == read_pixels(Image.open(io.BytesIO(file)))).all()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_at_every_bit_depth(orientation):
    array = make_random_array((4, 6, 3))
    file = encode_image(Image.fromarray(array), "PNG", exif=make_exif(orientation))
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    png_16_bit = imagecodecs.png_encode(array.astype("u2"))
    for source in (
        file,
        zoo.read_image(file),
        png_16_bit[:33] + make_png_chunk(b"eXIf", make_exif(orientation).tobytes()[6:]) + png_16_bit[33:],
        make_tiff(array.astype("u2"), extratags=[(274, "H", 1, orientation)]),
    ):
        assert (read_pixels(source) == expected).all()
        assert read_image_info(source)[:2] == expected.shape[1::-1]


@pytest.mark.parametrize("mode", ["L", "RGBA", "I;16"])
def test_strip_wise_downscaling_matches_full_reduce(mode):
    array = make_random_array((1201, 703, 4))
    image = Image.fromarray(array if mode == "RGBA" else array[..., 0]).convert(mode)
    white = Image.new("RGBA", image.size, "white")
    expected = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB").reduce(7)
    assert zoo.read_image(image, min_side=100).tobytes() == expected.tobytes()


@pytest.mark.parametrize("text", [b"7\0\0\0", b"72\0\0", b"\0\0\0\0"])
def test_jpeg_orientation_is_read_despite_text_resolution_tag(text):
    entries = (
        struct.pack("<HHII", 274, 3, 1, 6),
        struct.pack("<HHI4s", 282, 2, text.index(0) + 1, text),
        struct.pack("<HHII", 296, 3, 1, 2),
    )
    tags = b"Exif\0\0II*\0\x08\0\0\0\3\0" + b"".join(entries) + bytes(4)
    image = Image.fromarray(make_random_array((16, 32, 3)))
    expected = read_pixels(encode_image(image, "JPEG", exif=make_exif(6)))
    assert (read_pixels(encode_image(image, "JPEG", exif=tags)) == expected).all()


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize("segment", [b"\xe0JFIF", b"\xeeAdobe", b"\xe2ICC_PROFILE\0"])
def test_truncated_jpeg_metadata_segments_are_ignored(mode, segment):
    valid_file = encode_image(Image.fromarray(make_random_array((16, 16, 3))).convert(mode), "JPEG")
    truncated_segment = b"\xff" + segment[:1] + (len(segment) + 1).to_bytes(2) + segment[1:]
    assert (read_pixels(valid_file[:2] + truncated_segment + valid_file[2:]) == read_pixels(valid_file)).all()


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
def test_corrupt_exif_is_ignored(format_name):
    image, tags = Image.fromarray(make_random_array((16, 16, 3))), Image.Exif()
    tags[271], tags[282], tags[296] = "A maker", 72, 2
    if format_name == "HEIF":
        pytest.importorskip("pillow_heif").from_pillow(image).save(buffer := io.BytesIO(), exif=tags.tobytes())
    valid_file = buffer.getvalue() if format_name == "HEIF" else encode_image(image, format_name, exif=tags)
    start, expected = valid_file.index(b"MM\0*"), read_pixels(valid_file)
    for offset in range(start, start + 46):
        for byte in (b"\2", b"\xff"):
            assert (read_pixels(valid_file[:offset] + byte + valid_file[offset + 1 :]) == expected).all()


@pytest.mark.parametrize(
    "extra",
    [
        make_png_chunk(b"iCCP", b"profile\0\0" + zlib.compress(bytes(1_200_000))),
        make_png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(5_000_000))),
        make_png_chunk(b"iTXt", b"Comment\0\1\0\0\0" + zlib.compress(bytes(5_000_000))),
        make_png_chunk(b"pHYs", b"\0"),
        make_png_chunk(b"tEXt", b"Comment\0bad checksum")[:-4] + bytes(4),
    ],
    ids=lambda extra: extra[4:8].decode(),
)
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_oversized_or_corrupt_png_chunks_are_ignored(extra, dtype):
    array = make_random_array((4, 6, 3), dtype=dtype)
    file, exif_chunk = imagecodecs.png_encode(array), make_png_chunk(b"eXIf", make_exif(8).tobytes()[6:])
    for offset in (33, -12):
        assert (read_pixels(file[:offset] + extra + exif_chunk + file[offset:]) == np.rot90(array)).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["P", "RGB", "I;16"])
def test_corrupt_tiff_metadata_tags_are_ignored(mode):
    tags = {270: "ImageJ=1\nchannels=x", 282: 72, 283: 72, 296: 3, 305: "A", 700: b"<x/>", 34675: b"p"}
    valid_file = encode_image(Image.fromarray(make_random_array((8, 8))).convert(mode), "TIFF", tiffinfo=tags)
    stored, expected = tifffile.TiffFile(io.BytesIO(valid_file)).pages.first.tags, read_pixels(valid_file)
    for code in tags:
        for field, value in ((2, 2), (2, 3), (2, 5), (2, 99), (4, 0), (4, 60_000), (8, 60_000)):
            file = bytearray(valid_file)
            struct.pack_into("<H", file, stored[code].offset + field, value)
            assert (read_pixels(bytes(file)) == expected).all()


@given(kept_fraction=st.floats(0, 0.9), compression=st.sampled_from([None, "lzw", "zlib", "packbits"]))
def test_truncated_16_bit_files_are_unreadable(kept_fraction, compression):
    array = make_random_array((40, 40, 3), high=4000, dtype="u2")
    tiffs = (make_tiff(array, compression=compression, tile=tile) for tile in (None, (16, 16)))
    for file in (imagecodecs.png_encode(array), *tiffs):
        with pytest.raises(zoo.ZooError, match="Cannot read"):
            read_image_info(file[: int(kept_fraction * len(file))])


def test_overstated_strip_byte_count_is_accepted():
    file = io.BytesIO(valid_file := make_tiff(make_random_array((40, 40, 3), high=4000, dtype="u2"), compression="lzw"))
    with tifffile.TiffFile(file) as tiff:
        tiff.pages.first.tags["StripByteCounts"].overwrite(2 * len(valid_file))
    assert (read_pixels(file.getvalue()) == read_pixels(valid_file)).all()


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({256: 13_000, 257: 13_000}, "more pixels than the limit of 150,000,000"),
        ({256: 10_000, 257: 10_000}, "limit of 600,000,000 values"),
        ({277: 600}, "600 channels, and the limit is 512"),
        ({322: 2**15, 323: 2**15}, "limit of 150,000,000"),
    ],
)
def test_limits_are_checked_before_decoding(tags, reason):
    file = io.BytesIO(make_multichannel_tiff(make_random_array((16, 16, 13)), tile=(16, 16)))
    with tifffile.TiffFile(file) as tiff:
        for code, value in tags.items():
            tiff.pages.first.tags[code].overwrite(value)
    with pytest.raises(zoo.ZooError, match=reason):
        read_image_info(file.getvalue())


@pytest.mark.filterwarnings("error")
def test_no_warning_about_size_within_the_limit(monkeypatch):
    image = Image.new("P", (40, 40))
    files = [encode_image(image, format_name) for format_name in ("PNG", "GIF", "BMP")]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert [read_image_info(file).width for file in files] == [40] * 3


CONCURRENT_DECODE_SCRIPT = """
import os, sys, time, warnings
from concurrent.futures import ThreadPoolExecutor
import numpy, PIL.Image

filters = list(warnings.filters)
from zoo.data.images import decode_image, read_image
assert warnings.filters == filters

with ThreadPoolExecutor(16) as pool:
    sizes = pool.map(lambda _: decode_image(sys.argv[1], lambda decoded: decoded.info[:2]), range(16))
    time.sleep(0.1)
    if not os.fork():  # Fork while other decodes are queued.
        os._exit(read_image(sys.argv[1], 100).size != (100, 100))
    assert os.wait()[1] == 0 and set(sizes) == {(10_000, 10_000)}
assert not {"tifffile", "imagecodecs"} & sys.modules.keys()
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Peak memory is read from /proc.")
def test_concurrent_100_megapixel_decodes_have_bounded_memory(tmp_path):
    (path := tmp_path / "large.png").write_bytes(make_png(10_000, 10_000, 1, 0, bytes(1251 * 10_000)))
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", CONCURRENT_DECODE_SCRIPT, path]
    kilobytes = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout
    assert int(kilobytes) < 400_000
