"""Three-way merging of model cards, which updates generated text and keeps the user's.

A card consists of entries: metadata values, Markdown lines and fenced code blocks. Each has a key, which is a hash of
its content. A merge needs only the keys of the common ancestor, and a generated card lists its own in a comment.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import yaml

from zoo.utils.console import escape_unprintable
from zoo.utils.errors import ZooError

STATE_COMMENT = "<!-- zoo card: keep this comment, with which zoo updates its own lines and keeps yours. Keys:{} -->"
_STATE_PATTERN = re.compile(r"^<!-- zoo card(?:: .* Keys:([\w ]*)| \w+) -->[ \t]*$", re.MULTILINE)
"""Also matches the comment of formats 1 to 3, which has no keys."""
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---[ \t]*(?:\n|\Z)", re.DOTALL)
_BLOCK = re.compile(r"((?:[ \t]*+\n)++)(```[^`\n]*\n(?:(?!```).*\n)*+```.*|.+)")
"""The preceding line breaks, and a fenced code block or one line."""
_YAML_FIELD = re.compile(r"^(?=[\w-]+:(?:\s|\Z))", re.MULTILINE)
RESULTS_FIELD, MODEL_NAME_FIELD = "model-index.results", "model-index.name"


def compute_key(*parts: Any) -> str:
    """Return a short hash of the YAML values `parts`."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]


@dataclass(frozen=True)
class Card:
    """A parsed model card.

    Attributes:
        header: The original text of the YAML metadata.
        metadata: The metadata, with `model-index` split into `MODEL_NAME_FIELD` and `RESULTS_FIELD`.
        body: The Markdown.
        newline: The line ending of the original text.
        error: The reason that `header` is invalid, if it is. Such a header is never rewritten.
    """

    header: str
    metadata: dict[str, Any]
    body: str
    newline: str = "\n"
    error: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse the content of a README.md."""
        newline, text = "\r\n" if "\r\n" in text else "\n", text.removeprefix("\ufeff").replace("\r\n", "\n")
        header, body = (match[1], text[match.end() :]) if (match := _FRONT_MATTER.match(text)) else ("", text)
        try:
            return cls(header, _parse_metadata(header), body, newline)
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            return cls(header, {}, body, newline, escape_unprintable(error))

    def check_metadata(self, description: str) -> None:
        """Raise a `ZooError` that starts with `description` if the metadata is invalid."""
        if self.error:
            raise ZooError(f"{description} has invalid YAML metadata: {self.error}. Correct it.")

    def format(self) -> str:
        """Return the text of the card. Metadata fields that have not changed keep their comments and layout."""
        header = self.header if self.error else _update_header(self.header, self.metadata)
        return (f"---\n{header}\n---\n{self.body}" if header else self.body).replace("\n", self.newline)

    @property
    def blocks(self) -> dict[str, tuple[str, str]]:
        """By key, the preceding line breaks and the text of each line or fenced code block."""
        blocks, counts = {}, Counter[str]()
        for spacing, text in _BLOCK.findall(f"\n\n{self.body.rstrip()}" if self.body.strip() else ""):
            counts[identity := "state comment" if _STATE_PATTERN.fullmatch(text) else text.rstrip()] += 1
            blocks[compute_key(counts[identity], identity)] = spacing, text
        return blocks

    def get_items(self, field: str) -> dict[str, Any]:
        """Return the value of the metadata `field` by key, or each item if it is a list."""
        value = self.metadata.get(field)
        items = value if isinstance(value, list) else [] if value is None else [value]
        return {compute_key(field, _identify_result(item) or item): item for item in items}

    @property
    def keys(self) -> set[str]:
        """The keys of all entries."""
        return set(self.blocks).union(*map(self.get_items, self.metadata))

    @property
    def state_keys(self) -> set[str] | None:
        """The keys in the state comment, or None if there is no such comment."""
        return set((match[1] or "").split()) if (match := _STATE_PATTERN.search(self.body)) else None

    def set_state_keys(self, keys: Set[str]) -> Self:
        """Return a copy whose state comment, if there is one, lists `keys`."""
        comment = STATE_COMMENT.format("".join(f" {key}" for key in sorted(keys)))
        return replace(self, body=_STATE_PATTERN.sub(comment, self.body, count=1))


def _parse_metadata(header: str) -> dict[str, Any]:
    if not isinstance(metadata := yaml.safe_load(header) or {}, dict):
        raise ValueError(f"expected a mapping, got {type(metadata).__name__}")
    match metadata.get("model-index"):
        case [{"name": name, "results": list(results), **other_fields}] if not other_fields:
            del metadata["model-index"]
            metadata |= {MODEL_NAME_FIELD: name, RESULTS_FIELD: results}
    return metadata


def _update_header(header: str, metadata: dict[str, Any]) -> str:
    """Return `header` with the fields replaced that differ from `metadata`."""
    if _parse_metadata(header) == metadata:
        return header
    fields, original = dict(metadata), yaml.safe_load(header) or {}
    name, results = fields.pop(MODEL_NAME_FIELD, "model"), fields.pop(RESULTS_FIELD, None)
    if results:
        fields.setdefault("model-index", [{"name": name, "results": results}])

    def dump_fields(values: dict[str, Any]) -> str:
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True) if values else ""

    leading_text, *chunks = _YAML_FIELD.split(header and f"{header}\n")
    texts = {chunk.partition(":")[0]: chunk for chunk in chunks}
    for field in dict.fromkeys([*texts, *fields]):
        if field not in texts or original.get(field) != fields.get(field):
            comments = re.findall(r"^[ \t]*#.*\n", texts.get(field, ""), re.MULTILINE)
            texts[field] = dump_fields({field: fields[field]} if field in fields else {}) + "".join(comments)
    # The split into fields is wrong for some YAML, such as a flow mapping or an alias of a replaced value.
    with suppress(yaml.YAMLError):
        if yaml.safe_load(updated := leading_text + "".join(texts.values())) == fields:
            return updated.removesuffix("\n")
    return dump_fields(fields).removesuffix("\n")


def _identify_result(item: Any) -> tuple[Any, Any, float] | None:
    """Return the split, type and value of the first metric of a `model-index` result. None for any other `item`."""
    match item:
        case {"dataset": {"split": split}, "metrics": [{"type": name, "value": int(value) | float(value)}, *_]}:
            return split, name, float(value)
    return None


def merge_cards(current: Card, incoming: Card, base: Set[str]) -> Card:
    """Apply to `current` the additions and deletions that `incoming` has relative to their common ancestor.

    Args:
        current: The card to update. If both cards changed a single-valued metadata field, its value is kept.
        incoming: The card that has the changes.
        base: The keys of the common ancestor.

    Returns:
        The merged card.
    """
    metadata: dict[str, Any] = {}
    for field in dict.fromkeys([*current.metadata, *incoming.metadata]):
        old, new = current.get_items(field), incoming.get_items(field)
        removed = [item for key, item in old.items() if key in base and key not in new]
        added = [item for key, item in new.items() if key not in base and key not in old]
        if field == RESULTS_FIELD:
            added = [_update_result(removed, result) for result in added]
        items = [item for key, item in old.items() if key not in base or key in new] + added
        is_list = any(isinstance(card.metadata.get(field), list) for card in (current, incoming))
        if not removed and not added:
            metadata |= {field: current.metadata[field]} if field in current.metadata else {}
        elif items:
            metadata[field] = items if is_list else items[0]
    return replace(current, metadata=metadata, body=_merge_bodies(current, incoming, base))


def _update_result(removed: list[Any], result: Any) -> Any:
    """Put the figure of `result` in the `removed` result of the same split, whose dataset the user may have named."""
    for old in removed:
        old_identity, identity = _identify_result(old), _identify_result(result)
        if old_identity and identity and old_identity[0] == identity[0]:
            return old | {"metrics": result["metrics"]}
    return result


def _merge_bodies(current: Card, incoming: Card, base: Set[str]) -> str:
    old, new = current.blocks, incoming.blocks
    # Each added block is anchored to the nearest preceding block that both cards have.
    additions, anchor = defaultdict[str, list[tuple[str, str]]](list), ""
    for key, block in new.items():
        if key in old:
            anchor = key
        elif key not in base:
            additions[anchor].append(block)
    merged, pending = [], additions[""]
    for key, block in old.items():
        if key in base or key in new:  # Additions take the position of a removed block, or precede a shared one.
            merged += pending
            pending = additions[key]
        if key not in base or key in new:
            merged.append(block)
    body = re.sub(r"\A\n\n?", "", "".join(spacing + text for spacing, text in merged + pending))
    return body + (current.body[len(current.body.rstrip()) :] if old else "\n")
