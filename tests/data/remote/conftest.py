"""Fixtures for the tests of remote shards."""

import pytest
from data.remote.stores import HttpStore, serve_in_thread
from data.sources.shards import build_members, write_shard

from zoo.data.remote import transport


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """An empty shard cache with the default limit. Retries do not wait unless the server asks them to."""
    monkeypatch.setenv("ZOO_SHARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("ZOO_SHARD_CACHE_GB", raising=False)
    monkeypatch.setattr(transport, "RETRY_DELAYS", [0] * len(transport.RETRY_DELAYS))
    return tmp_path / "cache"


@pytest.fixture
def empty_store(tmp_path):
    (tmp_path / "data").mkdir()
    with serve_in_thread(HttpStore(tmp_path / "data")) as server:
        yield server


@pytest.fixture
def store(empty_store):
    """An HTTP server with two training shards and a validation shard, of 10,240 bytes and four fake images each."""
    for index, name in enumerate(("train-00", "train-01", "val-00")):
        write_shard(empty_store.directory / f"{name}.tar", build_members(range(4 * index, 4 * index + 4)))
    empty_store.pattern = empty_store.url + "/{train-{00..01},val-00}.tar"
    return empty_store
