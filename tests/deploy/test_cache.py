"""Eviction from the disk cache of converted networks."""

import os

from zoo.deploy import cache
from zoo.utils.files import get_cache_directory


def write_entry(directory):
    (directory / "model.bin").write_bytes(bytes(100))


def test_least_recently_used_entry_is_evicted(monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 250)
    for mtime, name in enumerate(("first", "second", "third"), 1):
        os.utime(cache.ensure_entry(name, write_entry), (mtime, mtime))
    cache.ensure_entry("first", write_entry)  # A cache hit updates the modification time.
    root = cache.ensure_entry("fourth", write_entry).parent
    assert {path.name for path in root.iterdir()} == {"first", "third", "fourth"}


def test_eviction_keeps_downloaded_shards_and_checkpoints(monkeypatch):
    monkeypatch.setattr(cache, "_MAX_BYTES", 50)
    directories = [get_cache_directory() / name for name in ("shards", "checkpoints")]
    for directory in directories:
        directory.mkdir(parents=True)
        write_entry(directory)
    cache.ensure_entry("first", write_entry)
    assert all((directory / "model.bin").exists() for directory in directories)
