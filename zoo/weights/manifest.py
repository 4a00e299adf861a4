"""The manifest of pretrained weights, weights_manifest.json. It does not import torch, so listing models is fast."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, Literal

from zoo.utils.errors import ZooError
from zoo.utils.files import get_bundled_path

SCHEMA_VERSION = 3
GRAFT_TAG_PREFIX = "graft_"
MANIFEST_PATH = get_bundled_path("weights_manifest.json")
BUNDLED_DIRECTORY = Path(__file__).with_name("bundled")


@dataclass(frozen=True)
class ManifestEntry:
    """One pretrained weights file, named `architecture.tag`. docs/weights.md describes the fields."""

    name: str
    attention: Literal["none", "neutral", "trained"]
    license: str | None
    parameters: int | None
    preprocessing: dict[str, Any]
    accuracy: dict[str, Any]
    multiply_adds: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    classes: int = 1000
    label_set: str | None = None
    source: Literal["hub", "package", "publisher"] = "hub"
    repository: str = ""
    revision: str | None = None
    sha256: str | None = None
    file: str | None = None
    url: str | None = None
    sha1: str | None = None
    training: dict[str, Any] = field(default_factory=dict)

    @property
    def architecture(self) -> str:
        return self.name.partition(".")[0]

    @property
    def is_pinned(self) -> bool:
        return bool(self.sha256 or self.sha1)

    def derive_graft(self, block: str, sizes: Sequence[int | None] = (None, None)) -> "ManifestEntry":
        """Return this entry with a neutral `block` grafted on. `sizes` are its parameter and multiply-add counts."""
        name = f"{block}_{self.name}".replace(".", f".{GRAFT_TAG_PREFIX}", 1)
        parameters, multiply_adds = sizes
        return replace(self, name=name, attention="neutral", parameters=parameters, multiply_adds=multiply_adds)

    def matches_pattern(self, pattern: str) -> bool:
        """Return whether the name, with or without its tag, matches the shell-style `pattern`."""
        return any(fnmatchcase(name, pattern.lower()) for name in (self.name, self.architecture))


def parse_manifest(manifest: dict[str, Any]) -> dict[str, ManifestEntry]:
    """Return the entries of `manifest` by `name.tag`, each parent followed by its grafts.

    Schema 1 has no `grafts` field and lists each graft as an entry.

    Raises:
        ZooError: The schema version is newer than `SCHEMA_VERSION`.
    """
    if manifest["schema_version"] > SCHEMA_VERSION:
        raise ZooError(f"{MANIFEST_PATH} has schema {manifest['schema_version']}. Upgrade attention-zoo.")
    entries = []
    for name, fields in manifest["weights"].items():
        entry = ManifestEntry(name, **{key: value for key, value in fields.items() if key != "grafts"})
        entries += [entry, *(entry.derive_graft(*graft) for graft in fields.get("grafts", {}).items())]
    return {entry.name: entry for entry in entries}


@cache
def load_entries() -> dict[str, ManifestEntry]:
    """Return the entries of the bundled manifest, by `name.tag`."""
    return parse_manifest(json.loads(MANIFEST_PATH.read_bytes()))


@cache
def load_label_sets() -> dict[str, list[str]]:
    """Return the class names of the datasets other than ImageNet, by the `label_set` that entries refer to."""
    return json.loads(MANIFEST_PATH.read_bytes()).get("label_sets", {})


def get_entry(name: str) -> ManifestEntry | None:
    """Return the entry for `name.tag`, the default entry for an untagged `name`, or None.

    An architecture's default is its first entry that is not a publisher's checkpoint.
    """
    defaults = (entry for entry in load_entries().values() if entry.source != "publisher")
    return load_entries().get(name) or next((entry for entry in defaults if entry.architecture == name), None)


def filter_entries(pattern: str = "*", trained: bool = False) -> list[ManifestEntry]:
    """Return the entries that match `pattern`; with `trained`, only those with trained attention."""
    entries = (entry for entry in load_entries().values() if entry.matches_pattern(pattern))
    return [entry for entry in entries if entry.attention == "trained" or not trained]


def list_models(pattern: str = "*", tags: bool = False, trained: bool = False) -> list[str]:
    """List the names of the pretrained models.

    Args:
        pattern: A shell-style pattern, matched against each name with and without its tag.
        tags: List every `name.tag` instead of each architecture once.
        trained: List only the weights with trained attention. Implies `tags`.

    Returns:
        Names that `zoo.load` accepts, in manifest order.
    """
    names = (entry.name if tags or trained else entry.architecture for entry in filter_entries(pattern, trained))
    return list(dict.fromkeys(names))
