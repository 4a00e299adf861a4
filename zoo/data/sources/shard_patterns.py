"""Expansion of directories, brace and glob patterns, and URLs into the locations of WebDataset shards."""

import glob
import math
import os
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.request import url2pathname

from zoo.data.remote.transport import clear_listings, get_public_url, glob_urls, is_url
from zoo.data.samples import UNSPLIT, SourceOptions
from zoo.data.sources.file_tree import walk_files
from zoo.data.sources.keywords import has_image_suffix, infer_split, infer_splits
from zoo.utils.errors import ZooError, format_truncated_list
from zoo.utils.redaction import is_redacted

MAX_SHARDS = 1_000_000
TAR_SUFFIX = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|tbz2|txz)(\?.*)?$", re.IGNORECASE)
_MAX_UNPACKED_IMAGES = 100
_FSSPEC_CACHE_PREFIX = re.compile(r"(^|(?<=::))(simplecache|filecache|blockcache|cached)::")


def is_url_or_pattern(source: Any) -> bool:
    """Return whether `source` is a URL, or a brace or glob pattern of shards."""
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    is_pattern = re.search(r"[{*]", text) and TAR_SUFFIX.search(text) and not Path(text).exists()
    return is_url(text) or bool(is_pattern)


def find_tar_files(root: Path) -> list[str]:
    """Return the tar files at or under `root`. Stop early and return none if it has many unpacked images."""
    paths, image_count = [], 0
    for path in walk_files(root) if root.is_dir() else [str(root)]:
        if (image_count := image_count + has_image_suffix(path)) > _MAX_UNPACKED_IMAGES:
            return []
        if TAR_SUFFIX.search(path):
            paths.append(path)
    return paths


def _expand_source(source: Any) -> list[str]:
    """Return the location (path or URL) of each shard in `source`."""
    from webdataset.shardlists import expand_urls  # Deferred because it imports torch.

    if isinstance(source, list | tuple):
        return list(dict.fromkeys(location for item in source for location in _expand_source(item)))
    text = os.path.expanduser(source)  # noqa: PTH111 (Path would collapse a URL's slashes)
    if not is_url_or_pattern(text):
        return _glob_shards(text)
    if is_redacted(text):
        raise ZooError(f"A run does not store the credentials or query of {text}. Pass the URL with --data.source.")
    counts = [abs(int(last) - int(first)) + 1 for first, last in re.findall(r"\{([0-9]+)\.\.([0-9]+)", text)]
    counts += [choices.count(",") + 1 for choices in text.split("{")[1:]]
    if math.prod(counts) > MAX_SHARDS:
        raise ZooError(f"{text} expands to over {MAX_SHARDS:,} shards. Check its range.")
    try:
        patterns = expand_urls(_FSSPEC_CACHE_PREFIX.sub("", text))  # Every remote shard is cached anyway.
    except (ValueError, AssertionError) as error:
        raise ZooError(f"{text} is not a valid shard pattern: {error}") from None
    return [location for pattern in patterns for location in _glob_shards(pattern)]


def _glob_shards(pattern: str) -> list[str]:
    pattern = url2pathname(pattern.removeprefix("file:")) if pattern.startswith("file:///") else pattern
    if is_url(pattern):
        clear_listings(pattern)
        base, separator, query = pattern.partition("?")
        if "*" not in base and TAR_SUFFIX.search(pattern):
            return [pattern]
        matches = glob_urls(pattern if "*" in base else f"{base.rstrip('/')}/**{separator}{query}")
    elif Path(pattern).exists():
        matches = find_tar_files(Path(pattern))
    else:
        matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    if not (matches := list(filter(TAR_SUFFIX.search, matches))):
        raise ZooError(f"There are no WebDataset shards (.tar files) at {pattern}.")
    return matches


def list_sibling_paths(source: Any, locations: list[str], name: str) -> list[str]:
    """Return the paths or URLs at which a file `name` may accompany the shards of `source`, given their `locations`."""
    paths = [path.partition("?")[0] if is_url(path) else Path(path).absolute().as_posix() for path in locations]
    directories = [posixpath.dirname(os.path.commonprefix(paths))]  # noqa: RUF071
    parent, _, directory_name = directories[0].rpartition("/")
    if infer_split(directory_name) and not parent.endswith("/"):  # The parent of a bucket or host is its scheme.
        directories.append(parent)
    if isinstance(source, Path) and source.is_dir():
        directories.insert(0, str(source))
    query = "".join(locations[0].partition("?")[1:]) if is_url(locations[0]) else ""
    return [f"{directory}/{name}{query}" for directory in directories if directory]


def group_shards_by_split(source: Any, options: SourceOptions) -> dict[str, dict[str, str]]:
    """Return {split: {shard name: location}}. A name is relative to the shards' common directory."""
    sources = source if isinstance(source, Mapping) else {"": source}
    locations = {str(split): _expand_source(shards) for split, shards in sources.items()}
    paths = {url: get_public_url(url).replace(os.sep, "/") for urls in locations.values() for url in urls}
    if len(set(paths.values())) < len(paths):
        raise ZooError("Some shard URLs differ only in their query or credentials. Give each shard its own path.")
    prefix_length = os.path.commonprefix(list(paths.values())).rfind("/") + 1  # noqa: RUF071
    names = {url: path[prefix_length:] for url, path in paths.items()}
    if isinstance(source, Mapping):
        return {split: {names[url]: url for url in urls} for split, urls in locations.items()}
    split_by_name = {} if options.split_column is not None else infer_splits(names.values())
    if split_by_name and (unassigned := [name for name in names.values() if name not in split_by_name]):
        raise ZooError(
            f"Some shard names contain a split, but these do not: {format_truncated_list(unassigned)}. "
            "Pass a pattern that excludes them, or pool all shards with --split-column none."
        )
    splits: dict[str, dict[str, str]] = {}
    for url, name in names.items():
        splits.setdefault(split_by_name.get(name, UNSPLIT), {})[name] = url
    return splits
