"""The disk cache of remote shards: sharing, its size limit, and changed or corrupt content."""

import errno
import gzip
import multiprocessing
import os

import pytest
from data.sources.building import read_index
from data.sources.shards import build_members, build_pairs, read_samples, write_shard

import zoo

EXPECTED = {"train": build_pairs(range(8)), "val": build_pairs(range(8, 12))}


def list_files(cache_directory):
    return list((cache_directory / "files").iterdir())


def delete_files(cache_directory):
    for path in list_files(cache_directory):
        path.unlink()


def check_samples(index):
    assert read_samples(index) == EXPECTED


def test_concurrent_processes_download_each_shard_once(store, cache_directory):
    index = read_index(store.pattern)
    delete_files(cache_directory)
    processes = [multiprocessing.get_context("fork").Process(target=check_samples, args=[index]) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 4
    assert store.body_sizes == [10240] * 6


def test_least_recently_used_shard_is_evicted(store, cache_directory, monkeypatch):
    monkeypatch.setenv("ZOO_SHARD_CACHE_GB", "25e-6")
    samples = [read_index(f"{store.url}/{name}.tar").splits for name in ("train-00", "train-01")]
    first, second = (splits["train"][0] for splits in samples)
    first.read_bytes()
    read_index(f"{store.url}/val-00.tar")
    assert len(list_files(cache_directory)) == 2
    assert (first.read_bytes(), len(store.body_sizes)) == (b"0", 3)
    assert (second.read_bytes(), len(store.body_sizes)) == (b"4", 4)


def test_shards_larger_than_the_limit_are_readable(store, cache_directory, monkeypatch):
    monkeypatch.setenv("ZOO_SHARD_CACHE_GB", "1e-9")
    check_samples(read_index(store.pattern))
    assert len(list_files(cache_directory)) <= 2 and len(store.body_sizes) <= 6


def test_abandoned_downloads_are_deleted_and_other_files_are_kept(store, cache_directory, monkeypatch):
    monkeypatch.setenv("ZOO_SHARD_CACHE_GB", "1e-9")
    (cache_directory / "files").mkdir(parents=True)
    (abandoned := cache_directory / "files" / f"{'a' * 64}-5.partial").write_text("part")
    (unrelated := cache_directory / "files" / "notes").write_text("mine")
    read_index(store.pattern)
    assert unrelated.exists() and not abandoned.exists()


def test_shard_that_changes_during_a_run_is_an_error(store, cache_directory):
    sample = read_index(store.pattern).splits["val"][0]
    write_shard(store.directory / "val-00.tar", build_members(range(20, 24)))
    assert sample.read_bytes() == b"10"
    delete_files(cache_directory)
    with pytest.raises(zoo.ZooError, match=r"val-00\.tar has changed"):
        sample.read_bytes()


def test_change_is_noticed_on_a_server_without_validators(store):
    store.sends_etag = False
    index = read_index(store.pattern)
    write_shard(store.directory / "val-00.tar", build_members(range(20, 24)))
    assert read_samples(read_index(store.pattern))["val"] == build_pairs(range(20, 24))
    check_samples(index)


def test_truncated_copy_is_downloaded_again(store, cache_directory):
    index = read_index(store.pattern)
    for path in list_files(cache_directory):
        path.write_bytes(path.read_bytes()[:600])
    check_samples(index)


def test_compressed_shards_are_cached_decompressed(store, cache_directory):
    for path in list(store.directory.iterdir()):
        path.with_suffix(".tar.gz").write_bytes(gzip.compress(path.read_bytes()))
    for _ in range(2):
        check_samples(read_index(f"{store.pattern}.gz"))
    assert len(store.body_sizes) == 3
    assert [path.stat().st_size for path in list_files(cache_directory)] == [10240] * 3


@pytest.mark.parametrize(
    "damage", [lambda x: x[:2048], lambda x: gzip.compress(x)[:-20], lambda x: gzip.compress(x)[:-8] + bytes(8)]
)
def test_shard_that_is_corrupt_in_the_store_is_rejected(store, damage):
    (path := store.directory / "val-00.tar").write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        with pytest.raises(zoo.ZooError, match=r"val-00\.tar.*truncated or corrupt"):
            read_index(store.pattern)


@pytest.mark.parametrize("value", ["0", "-1", "lots", "nan", "inf"])
def test_invalid_limit_is_rejected(store, monkeypatch, value):
    monkeypatch.setenv("ZOO_SHARD_CACHE_GB", value)
    with pytest.raises(zoo.ZooError, match=f"ZOO_SHARD_CACHE_GB.*{value}"):
        read_index(store.pattern)


def test_unwritable_cache_is_an_error_and_not_an_unreadable_image(store, cache_directory):
    index = read_index(store.pattern)
    cache_directory.rename(cache_directory.with_name("moved"))
    cache_directory.touch()
    with pytest.raises(zoo.ZooError, match=r"^Cannot write to the shard cache.*ZOO_SHARD_CACHE"):
        check_samples(index)


def test_killed_nodes_download_lock_expires_without_flock(store, cache_directory, monkeypatch):
    def fail_flock(*arguments):
        raise OSError(errno.ENOSYS, "flock is not supported")

    def exit_during_download():
        monkeypatch.setattr("socket.gethostname", lambda: "another-node")
        monkeypatch.setattr("zoo.data.remote.transport.download_file", lambda *_: os._exit(9))
        check_samples(index)

    index = read_index(store.pattern)
    delete_files(cache_directory)
    monkeypatch.setattr("fcntl.flock", fail_flock)
    monkeypatch.setattr("zoo.utils.atomic_directory.LEASE_SECONDS", 2.0)
    for function, expected_code in ((exit_during_download, 9), (lambda: check_samples(index), 0)):
        process = multiprocessing.get_context("fork").Process(target=function, daemon=True)
        process.start()
        process.join(20)
        assert process.exitcode == expected_code
