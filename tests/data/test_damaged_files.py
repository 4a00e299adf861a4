"""Short TIFF segments, oversized tar headers, special files and huge files."""

import gzip
import io
import logging
import os
import tarfile
import threading
import tracemalloc

import numpy as np
import pytest
import tifffile
from image_files import encode_image, make_random_array, make_tiff, read_pixels
from PIL import Image

import zoo

PIXELS = make_random_array((64, 64, 3), low=1)
COLORMAP = np.tile(np.arange(256, dtype="u2") * 257, (3, 1))
TIFF_WRITERS = {
    "rgb": lambda **options: make_tiff(PIXELS, **options),
    "planar": lambda **options: make_tiff(np.moveaxis(PIXELS, 2, 0), photometric="rgb", planarconfig=2, **options),
    "16-bit": lambda **options: make_tiff(PIXELS.astype("u2"), predictor=bool(options["compression"]), **options),
    "float": lambda **options: make_tiff(PIXELS[..., 0].astype("f4"), **options),
    "stack": lambda **options: make_tiff(make_random_array((5, 64, 64), low=1), **options),
    "palette": lambda **options: make_tiff(PIXELS[..., 0], colormap=COLORMAP, **options),
    "bilevel": lambda **options: make_tiff(PIXELS[..., 0] > 127, **options),
}
needs_fifo = pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="The platform has no FIFOs.")


def edit_segments(content, edit_sizes, edit_offsets=list):
    """Return the TIFF `content` with the byte counts and offsets of its last page edited."""
    with tifffile.TiffFile(file := io.BytesIO(content)) as tiff:
        page = tiff.pages[-1]
        prefix = "Tile" if page.is_tiled else "Strip"
        page.tags[f"{prefix}ByteCounts"].overwrite(edit_sizes(list(page.databytecounts)))
        page.tags[f"{prefix}Offsets"].overwrite(edit_offsets(list(page.dataoffsets)))
    return file.getvalue()


def assert_damage_is_detected(content):
    zoo.read_image(content)
    for edit_sizes in (
        lambda sizes: [*sizes[:-1], sizes[-1] // 2],
        lambda sizes: [sizes[0] // 2, *sizes[1:]],
        lambda sizes: [*sizes[:-1], 0],
        lambda sizes: sizes[:-1],
    ):
        with pytest.raises(zoo.ZooError, match="Cannot read"):
            zoo.read_image(edit_segments(content, edit_sizes))


@pytest.mark.parametrize("layout", [{"rowsperstrip": 16}, {"tile": (32, 32)}], ids=["strips", "tiles"])
@pytest.mark.parametrize("compression", [None, "zlib", "lzw", "packbits"])
@pytest.mark.parametrize("name", TIFF_WRITERS)
def test_short_tiff_segment_is_unreadable(name, compression, layout, caplog):
    assert_damage_is_detected(TIFF_WRITERS[name](compression=compression, **layout))
    assert not caplog.records


@pytest.mark.parametrize(
    ("mode", "compression"), [("RGB", "jpeg"), ("CMYK", "tiff_lzw"), ("1", "group3"), ("1", "group4")]
)
def test_short_segment_of_pillow_encoding_is_unreadable(mode, compression):
    image = Image.fromarray(PIXELS).convert(mode)
    assert_damage_is_detected(encode_image(image, "TIFF", compression=compression, tiffinfo={278: 16}))


@pytest.mark.parametrize("log_level", [logging.WARNING, logging.CRITICAL])
def test_valid_deflate_stream_with_missing_rows_is_unreadable(log_level, caplog):
    caplog.set_level(log_level, "tifffile")
    with tifffile.TiffFile(file := io.BytesIO(make_tiff(PIXELS[:56], compression="zlib", rowsperstrip=16))) as tiff:
        assert (read_pixels(file.getvalue()) == PIXELS[:56]).all()
        tiff.pages.first.tags["ImageLength"].overwrite(64)
    with pytest.raises(zoo.ZooError, match="truncated"):
        zoo.read_image(file.getvalue())


@pytest.mark.parametrize("log_level", [logging.WARNING, logging.CRITICAL])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_sparse_tile_is_valid(compression, log_level, caplog):
    caplog.set_level(log_level, "tifffile")
    content = make_tiff(PIXELS, tile=(48, 48), compression=compression)
    expected = PIXELS.copy()
    expected[48:, 48:] = 0
    assert (read_pixels(edit_segments(content, *[lambda values: [*values[:-1], 0]] * 2)) == expected).all()


def test_fax_strip_without_end_marker_is_valid():
    content = encode_image(Image.fromarray(PIXELS).convert("1"), "TIFF", compression="group4", tiffinfo={278: 16})
    edited = edit_segments(content, lambda sizes: [size - 3 for size in sizes])
    assert (read_pixels(edited) == read_pixels(content)).all()


def test_tifffile_still_logs_for_other_callers(caplog):
    zoo.read_image(content := make_tiff(PIXELS, rowsperstrip=16))
    tifffile.imread(io.BytesIO(edit_segments(content, lambda sizes: [*sizes[:-1], sizes[-1] // 2])))
    assert "truncated" in caplog.text


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("header_type", [b"x", b"g", b"X", b"L", b"K"])
def test_oversized_tar_header_is_rejected_before_it_is_read(header_type, is_compressed, tmp_path):
    header = tarfile.TarInfo("header")
    header.type, header.size = header_type, 2**24
    content = header.tobuf(tarfile.GNU_FORMAT) + bytes(header.size + 1024)
    (path := tmp_path / "data.tar").write_bytes(gzip.compress(content, 1) if is_compressed else content)
    inspect = zoo.inspect  # Import outside the trace.
    tracemalloc.start()
    try:
        with pytest.raises(zoo.ZooError, match="headers of a member exceed"):
            inspect(path)
        assert tracemalloc.get_traced_memory()[1] < header.size
    finally:
        tracemalloc.stop()


def test_chain_of_tar_headers_is_rejected(tmp_path):
    header = tarfile.TarInfo("header")
    header.type = tarfile.XHDTYPE
    (tmp_path / "data.tar").write_bytes(header.tobuf(tarfile.GNU_FORMAT) * 5000)
    with pytest.raises(zoo.ZooError, match="Cannot read the archive"):
        zoo.inspect(tmp_path / "data.tar")


def test_header_limit_applies_to_each_tar_member(tmp_path):
    content = encode_image(Image.fromarray(PIXELS), "PNG")
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        for index in range(6):
            member = tarfile.TarInfo(f"{'ab'[index % 2]}/{index}.png")
            member.size, member.pax_headers = len(content), {"comment": "x" * 2**19}
            archive.addfile(member, io.BytesIO(content))
    assert zoo.inspect(tmp_path / "data.tar")["splits"] == {"all": 6}


@pytest.fixture
def dataset(tmp_path):
    for seed in range(6):
        (directory := tmp_path / ("daisy", "rose")[seed % 2]).mkdir(exist_ok=True)
        Image.fromarray(make_random_array((32, 32, 3), seed=seed)).save(directory / f"{seed}.png")
    return tmp_path


@needs_fifo
def test_fifos_are_excluded_and_named(dataset):
    for name in ("daisy/x.jpg", "labels.csv", "more.tar"):
        os.mkfifo(dataset / name)
    result = zoo.inspect(dataset)
    assert len(result["unreadable"]) == 1
    assert "daisy/x.jpg" in str(result["unreadable"]) and "not a regular file" in str(result["unreadable"])
    assert "labels.csv, more.tar" in str(result["notes"])
    with pytest.raises(zoo.ZooError, match=r"x\.jpg.*not a regular file"):
        zoo.read_image(dataset / "daisy/x.jpg")


@needs_fifo
def test_pipe_without_image_suffix_is_read(tmp_path):
    os.mkfifo(path := tmp_path / "stdin")
    threading.Thread(target=path.write_bytes, args=[make_tiff(PIXELS)], daemon=True).start()
    assert (read_pixels(path) == PIXELS).all()


@pytest.mark.parametrize(("size", "reason"), [(8 * 2**30, "exceeds the limit"), (2**30, "not an image")])
def test_huge_file_is_named_without_being_read(size, reason, dataset):
    (path := dataset / "daisy/x.jpg").touch()
    os.truncate(path, size)
    inspect = zoo.inspect  # Import outside the trace.
    tracemalloc.start()
    try:
        unreadable = str(inspect(dataset)["unreadable"])
        assert tracemalloc.get_traced_memory()[1] < size / 10
    finally:
        tracemalloc.stop()
    assert "daisy/x.jpg" in unreadable and reason in unreadable
    with pytest.raises(zoo.ZooError, match=reason):
        zoo.read_image(path)
