"""Label names: normalization, sorting, the ImageNet labels, and matching a dataset's labels to a model's."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cache

from zoo.utils.errors import ZooError, format_truncated_list

IMAGENET_CLASSES = 1000
_HUB_CRANE_LABELS = {"crane": "crane (n02012849)", "crane2": "crane (n03126707)"}
"""The Hub's names for the bird and the machine. Without "crane2", "crane" is ambiguous."""
_NUMERAL_PATTERN = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?")


@cache
def _load_imagenet_index(subset: str = "imagenet-1k") -> dict[str, str]:
    """Map each label to its WordNet ID, in class order. A repeated name, such as "crane", gets the ID as a suffix."""
    from timm.data import ImageNetInfo  # Deferred: it takes seconds, and indexing a dataset rarely needs it.

    info = ImageNetInfo(subset)
    names = {wnid: info.label_name_to_description(wnid) for wnid in info.label_names()}
    counts = Counter(names.values())
    return {name if counts[name] == 1 else f"{name} ({wnid})": wnid for wnid, name in names.items()}


def get_imagenet_labels() -> tuple[str, ...]:
    """Return the ImageNet-1k labels in class order."""
    return tuple(_load_imagenet_index())


def get_wordnet_ids() -> tuple[str, ...]:
    """Return the ImageNet-1k WordNet IDs in class order."""
    return tuple(_load_imagenet_index().values())


def get_pretrained_labels(class_count: int) -> tuple[str, ...]:
    """Return the labels of the ImageNet subset with `class_count` classes, or numbered labels if there is none."""
    from timm.data import infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": class_count})
    return tuple(_load_imagenet_index(subset)) if subset else make_numbered_labels(class_count)


def make_numbered_labels(class_count: int) -> tuple[str, ...]:
    """Return `class_count` placeholder labels: class_0, class_1 and so on."""
    return tuple(f"class_{index}" for index in range(class_count))


def normalize_label(name: str) -> str:
    """Normalize the case, whitespace, underscores and Unicode form of `name`, and remove invisible characters."""
    visible = "".join(char for char in name if unicodedata.category(char) != "Cf")
    return " ".join(unicodedata.normalize("NFC", visible).casefold().replace("_", " ").split())


def is_numeral(name: str) -> bool:
    """Return whether `name` is a decimal number without an exponent."""
    return _NUMERAL_PATTERN.fullmatch(name) is not None


def sort_labels(names: Iterable[str]) -> list[str]:
    """Return the unique `names` in natural order: 2 before 10, and class_2 before class_10."""
    names = sorted(set(names))
    if all(map(is_numeral, names)):
        return sorted(names, key=Decimal)
    return sorted(names, key=lambda name: re.sub("[0-9]+", lambda match: match[0].zfill(40), name))


def find_spelling_variants(names: Iterable[str]) -> dict[str, str]:
    """Map each variant spelling of an integer in `names` to the shortest one, such as "01" to "1".

    Non-integers are not merged, because 1.1 and 1.10 can be different sections of a catalog.
    """
    shortest: dict[Decimal, str] = {}
    variants = {}
    for name in sorted(filter(is_numeral, set(names)), key=lambda name: (len(name), name)):
        value = Decimal(name)
        if value == value.to_integral_value() and shortest.setdefault(value, name) != name:
            variants[name] = shortest[value]
    return variants


def find_similar_labels(names: Iterable[str]) -> tuple[str, str] | None:
    """Return the first (earlier, later) pair of `names` that differ only in formatting or a "copy" suffix, or None."""
    first_names: dict[str, str] = {}
    for name in names:
        key = normalize_label(unicodedata.normalize("NFKC", name))
        key = re.sub(r"(?<=[^\W\d])(-(?=[^\W\d])|\.$|[ -]+copy$)", " ", key).strip()
        # Single characters are case-sensitive: "A" and "a" are different classes of handwriting.
        if (first_name := first_names.setdefault(key if len(key) > 1 else name.strip(), name)) != name:
            return first_name, name
    return None


def canonicalize_label(name: str) -> str | Decimal:
    """Return a key that is equal for all spellings of the label `name`."""
    return Decimal(name) if is_numeral(name) else normalize_label(name)


def find_label_indices(names: Iterable[str], labels: Sequence[str]) -> dict[str, int]:
    """Map each of `names` that matches exactly one of `labels` to that label's index.

    An exact match has priority over a canonical spelling, a WordNet ID or an ImageNet synonym.
    """
    names, exact = list(names), {label: index for index, label in enumerate(labels)}
    if set(names) >= _HUB_CRANE_LABELS.keys():
        exact = {name: exact[label] for name, label in _HUB_CRANE_LABELS.items() if label in exact} | exact
    by_alias: dict[str | Decimal, set[int]] = defaultdict(set)
    for index, label in enumerate(labels):
        wnid = _load_imagenet_index().get(label)
        for alias in (label, wnid, *label.split(", ")) if wnid else (label,):
            by_alias[canonicalize_label(alias)].add(index)
    matches = {name: {exact[name]} if name in exact else by_alias[canonicalize_label(name)] for name in names}
    return {name: min(indices) for name, indices in matches.items() if len(indices) == 1}


def match_labels(names: Sequence[str], labels: Sequence[str]) -> dict[str, int]:
    """Map each of a dataset's class `names` to an index into a model's `labels`.

    Raises:
        ZooError: If a name matches no label, or several.
    """
    indices = find_label_indices(names, labels)
    if unmatched := [repr(name) for name in names if name not in indices]:
        raise ZooError(
            f"The dataset has classes that match none of the model's, or several: {format_truncated_list(unmatched)}. "
            f"The model's labels are {format_truncated_list(map(repr, labels))}. Rename the classes, or train a model "
            "on them with `zoo finetune` or zoo.load(..., labels=data.labels)."
        )
    return indices
