"""Reading zip and tar archives without extracting them."""

import gc
import gzip
import io
import multiprocessing
import os
import pickle
import shutil
import struct
import tarfile
import tempfile
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from data.sources.building import read_index, write_files

import zoo
from zoo.data import decompression
from zoo.data.samples import Sample, UnreadableImage

FILES = {"cat/1.jpg": b"one", "dog/2.jpg": b"two"}


def write_archive(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def assert_contents_match_names(samples):
    assert [sample.read_bytes().decode() for sample in samples] == [s.name for s in samples]


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_members_are_readable_from_threads_forks_and_pickles(tmp_path, archive_format):
    root = write_files(tmp_path / "data", "{café,dog}/{0..40}.jpg", "__MACOSX/dog/._1.jpg")
    samples = read_index(shutil.make_archive(root, archive_format, root)).splits["all"]
    assert [s[:2] for s in samples] == [s[:2] for s in read_index(root).splits["all"]]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_contents_match_names, [samples, samples[::-1]] * 2))
    if hasattr(os, "fork"):
        child = multiprocessing.get_context("fork").Process(target=assert_contents_match_names, args=[samples * 5])
        child.start()
        assert_contents_match_names(samples[::-1] * 5)
        child.join()
        assert child.exitcode == 0
    pickled = pickle.dumps(samples)
    del samples
    gc.collect()
    assert_contents_match_names(pickle.loads(pickled))


def test_compressed_tar_is_decompressed_once_and_the_copy_is_deleted(tmp_path, monkeypatch):
    (temp_directory := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temp_directory))
    samples = read_index(write_archive(tmp_path / "a.tgz", FILES)).splits["all"]
    (tmp_path / "a.tgz").unlink()
    assert [sample.read_bytes() for sample in samples[::-1]] == [b"two", b"one"]
    del samples
    gc.collect()
    assert not list(temp_directory.iterdir())


@pytest.mark.parametrize("suffix", [".zip", ".tar", ".tgz"])
@pytest.mark.parametrize(
    ("files", "message"),
    [
        (FILES | {"../up.jpg": b""}, "outside the archive root"),
        (FILES | {"/top.jpg": b""}, "outside the archive root"),
        (FILES | {"a/" * 65 + "deep.jpg": b""}, "over 64 levels deep"),
        ({"train.zip": b"PK"}, "only archives"),
    ],
)
def test_unsafe_or_imageless_archives_are_rejected(tmp_path, suffix, files, message):
    with pytest.raises(zoo.ZooError, match=message):
        read_index(write_archive(tmp_path / f"a{suffix}", files))


def test_zipped_shard_is_rejected(tmp_path):
    files = {"a/1.jpg": b"", "a/1.cls": b"0", "b/2.jpg": b"", "b/2.cls": b"1"}
    with pytest.raises(zoo.ZooError, match="WebDataset"):
        read_index(write_archive(tmp_path / "a.zip", files))


@pytest.mark.parametrize("suffix", [".zip", ".tgz"])
def test_decompression_bomb_is_rejected(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(decompression, "EXPANSION_EXEMPT_BYTES", 2**20)
    with pytest.raises(zoo.ZooError, match="over 100 times"):
        read_index(write_archive(tmp_path / f"a{suffix}", FILES | {"cat/big.jpg": bytes(2**22)}))


def test_links_resolve_only_inside_the_archive(tmp_path):
    (tmp_path / "outside.jpg").write_text("outside")
    links = {"dog/3.jpg": "../cat/1.jpg", "dog/4.jpg": str(tmp_path / "outside.jpg")}
    index = read_index(write_archive(tmp_path / "a.tar", FILES | links))
    assert [sample.read_bytes() for sample in index.splits["all"]] == [b"one", b"two", b"one"]
    assert "dog/4.jpg" in index.notes[0]


def test_table_paths_resolve_only_inside_the_archive(tmp_path):
    (tmp_path / "outside.jpg").write_text("outside")
    table = f"path,label\ncat/1.jpg,a\ndog/2.jpg,b\n{tmp_path}/outside.jpg,b\n".encode()
    outside, *_ = read_index(write_archive(tmp_path / "a.zip", FILES | {"labels.csv": table})).splits["all"]
    with pytest.raises(UnreadableImage, match=r"not in a\.zip"):
        Sample.read_bytes(outside)


def test_truncated_archives_are_rejected(tmp_path):
    tar = write_archive(tmp_path / "a.tar", FILES | {"dog/3.jpg": b"three"}).read_bytes()
    truncated = {
        "b.tar": tar[:2048],
        "b.tgz": gzip.compress(tar)[:-9],
        "b.zip": write_archive(tmp_path / "a.zip", FILES).read_bytes()[:-30],
    }
    for name in truncated:
        with pytest.raises(zoo.ZooError, match="Download it again"):
            read_index(write_files(tmp_path, truncated) / name)


def test_zip_names_without_the_utf8_flag_must_still_be_utf8(tmp_path):
    content = write_archive(tmp_path / "a.zip", {"cafXX/1.jpg": b"", "dog/2.jpg": b""}).read_bytes()
    encoded = {"utf8.zip": content.replace(b"cafXX", "café".encode())}
    encoded["cp437.zip"] = content.replace(b"cafXX", "cafés".encode("cp437"))
    write_files(tmp_path, encoded)
    assert read_index(tmp_path / "utf8.zip").labels == ["café", "dog"]
    with pytest.raises(zoo.ZooError, match="not UTF-8"):
        read_index(tmp_path / "cp437.zip")


def test_zip_unicode_path_field_overrides_a_legacy_name(tmp_path):
    raw_name, name = "cafés/1.jpg".encode("cp437"), "cafés/1.jpg".encode()
    member = zipfile.ZipInfo("cafXX/1.jpg")
    member.extra = struct.pack("<HHBL", 0x7075, 5 + len(name), 1, zlib.crc32(raw_name)) + name
    content = write_archive(tmp_path / "a.zip", {member: b"one", "dog/2.jpg": b"two"}).read_bytes()
    write_files(tmp_path, {"a.zip": content.replace(b"cafXX/1.jpg", raw_name)})
    samples = read_index(tmp_path / "a.zip").splits["all"]
    assert [(sample.label, sample.read_bytes()) for sample in samples] == [("cafés", b"one"), ("dog", b"two")]
