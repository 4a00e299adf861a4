"""Keywords that identify splits, generic directories, annotation files and table columns by name."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile
from typing import Literal

from zoo.data.images import IMAGE_SUFFIXES
from zoo.data.samples import SPLIT_NAMES


def _make_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".lst", ".list", ".jsonl", ".ndjson", ".json")
IGNORED_NAMES = _make_set("__macosx thumbs.db desktop.ini @eadir $recycle.bin lost+found")

# Words in directory and file names.
CONTAINER_WORDS = _make_set(
    "image images img imgs photo photos pictures pics jpg jpeg png data dataset datasets set "
    "files raw input all original resized processed"
)
SHARD_WORDS = _make_set("batch part fold shard chunk split")
MASK_WORDS = _make_set("masks trimaps segmentations segmentation")
UNLABELED_WORDS = _make_set("unknown unlabeled unlabelled unsorted pred predict prediction predictions extra")
UNLABELED_CLASSES = _make_set("unlabeled unlabelled")
AUXILIARY_WORDS = _make_set("doc docs assets figures annotations thumbnails samples examples meta labels")
LABEL_FILE_WORDS = _make_set("label labels annotation annotations annos metadata truth gt solution split")
NON_LABEL_FILE_WORDS = _make_set("submission submissions license licence licenses readme")

# Complete column names, as `normalize_name` returns them.
PATH_COLUMNS = _make_set("path filepath imagepath file filename image img")
LABEL_COLUMNS = _make_set("label labels class classname category target")
TAG_COLUMNS = _make_set("tags genres attributes findinglabels")
MULTILABEL_COLUMNS = TAG_COLUMNS | _make_set("labels classes categories")
LIKELY_LABEL_COLUMNS = (LABEL_COLUMNS | MULTILABEL_COLUMNS) | _make_set(
    "classid classindex categoryid categoryname labelid labelname breed species diagnosis dx"
)
SPLIT_COLUMNS = _make_set("split set subset partition")
PRESENCE_COLUMNS = _make_set("confidence present presence ispresent exists value")

# Words in column names.
ID_WORDS = _make_set("id ids uid uuid index idx code no number name unnamed")
CLASS_WORDS = _make_set(
    "class classes classid classname cls category categories id code type kind group digit emotion breed species "
    "diagnosis dx disease expression cultivar variety race ethnicity gender klasse kategorie classe clase"
)
REGRESSION_WORDS = _make_set(
    "age boneage weight mass count score price length width height depth diameter area volume angle size value days "
    "calories bmi"
)
METADATA_WORDS = _make_set(
    "width height w h x y xmin xmax ymin ymax bbox box roi size bytes channels format md hash sha url license licence "
    "author photographer source camera date time timestamp caption text description note notes remark remarks "
    "comment comments fold kfold"
)

ColumnKind = Literal["class", "quantity", "label", "ordinal"]
"""What a column's name declares. A "label" or an "ordinal" may be either a class or a quantity."""

_RESERVED_NAMES = UNLABELED_WORDS - {"unknown", "extra"} | _make_set("docs assets thumbnails samples examples")
_SPLIT_WORDS = SPLIT_NAMES | {"holdout": "test", "trainval": "trainval", "eval": "eval", "evaluation": "eval"}
_COMPOUND_SPLIT = re.compile(rf"({'|'.join(_SPLIT_WORDS)})(set|data|dataset|images|list|labels)")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_A-Za-z]+")
_GENERIC_WORDS = CONTAINER_WORDS | SHARD_WORDS | MASK_WORDS | UNLABELED_WORDS | AUXILIARY_WORDS | _SPLIT_WORDS.keys()


def has_image_suffix(name: str) -> bool:
    """Return whether `name` ends in a supported image suffix, in any case."""
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_ignored(name: str) -> bool:
    """Return whether the file or directory `name` is hidden or was created by an operating system."""
    return name.startswith(".") or name.lower() in IGNORED_NAMES


def get_stem(path: str) -> str:
    """Return the last component of `path` without its suffix."""
    return path.rpartition("/")[2].rpartition(".")[0]


def get_prefix(path: str) -> str:
    """Return the stem before its first number: "cat" for cat.12.jpg, "great_pyrenees" for great_pyrenees_7.jpg."""
    return re.split(r"[\W_]*[0-9]", get_stem(path), maxsplit=1)[0]


def normalize_name(name: str) -> str:
    """Return the case-folded letters and digits of `name`."""
    return "".join(filter(str.isalnum, name.casefold()))


@lru_cache(4096)
def split_words(name: str) -> tuple[str, ...]:
    """Split a name such as seg_train, trainLabels or testset2 into lowercase words, dropping digits."""
    matches = ((word.lower(), _COMPOUND_SPLIT.fullmatch(word.lower())) for word in _WORD.findall(name))
    return tuple(part for word, compound in matches for part in (compound.groups() if compound else [word]))


def has_keyword(name: str, keywords: frozenset[str]) -> bool:
    """Return whether any word of `name` is in `keywords`."""
    return not keywords.isdisjoint(split_words(name))


def infer_column_kind(name: str) -> ColumnKind | None:
    """Return what the column title `name` declares, or None.

    The last keyword before any preposition decides: age_group is a class, and age_at_diagnosis a quantity.
    """
    words = list(takewhile(lambda word: word not in ("at", "of", "per", "in"), split_words(name)))
    for index, word in reversed(list(enumerate(words))):
        if word in REGRESSION_WORDS:
            return "quantity"
        if word in CLASS_WORDS:  # class_index names a class, but species_richness may not.
            return "class" if set(words[index + 1 :]) <= ID_WORDS | {"num", "label", "labels"} else "ordinal"
    if has_keyword(name, _make_set("label labels tags truth gt txt column")):
        return "label"
    return "ordinal" if has_keyword(name, _make_set("target y level grade stage severity")) else None


def is_generic(directory: str) -> bool:
    """Return whether a directory name, such as images or batch_1, carries no class information."""
    words = split_words(directory)
    is_numbered_shard = directory[-1:].isdigit() and not SHARD_WORDS.isdisjoint(words[-1:])
    return bool(words) and (is_numbered_shard or _GENERIC_WORDS.issuperset(words))


@lru_cache(4096)
def is_mask_directory(directory: str) -> bool:
    """Return whether a directory name indicates segmentation masks."""
    return normalize_name(directory) == "groundtruth" or (is_generic(directory) and has_keyword(directory, MASK_WORDS))


def is_auxiliary(directory: str) -> bool:
    """Return whether a directory name indicates masks, documentation or unlabeled images."""
    return is_mask_directory(directory) or has_keyword(directory, AUXILIARY_WORDS | UNLABELED_WORDS | MASK_WORDS)


def is_reserved_name(directory: str) -> bool:
    """Return whether `directory` cannot be a class. "train" and "unknown" can; "test" and "unsorted" cannot."""
    is_holdout = infer_split(directory) in ("val", "test") and not get_specific_words(directory)
    return is_holdout or normalize_name(directory) in _RESERVED_NAMES


def get_specific_words(name: str) -> tuple[str, ...]:
    """Return the non-generic words of `name`. seg_train and seg_test share them; bullet_train and test_tube do not."""
    return tuple(word for word in split_words(name) if word not in _GENERIC_WORDS)


def infer_splits(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` that contains a split keyword to "train", "val" or "test".

    "eval" is the test split if another name is the validation split, and otherwise the validation split.
    "trainval" is omitted if another name is the training split, and is otherwise the training split.
    """
    splits = {}
    for name in names:
        matches = {_SPLIT_WORDS[word] for word in split_words(name) if word in _SPLIT_WORDS}
        matches = matches - {"eval"} or matches
        if matches == {"train", "val"}:
            splits[name] = "trainval"
        elif len(matches) == 1:
            splits[name] = matches.pop()
    present = set(splits.values())
    aliases = {"eval": "test" if "val" in present else "val", "trainval": "" if "train" in present else "train"}
    return {name: resolved for name, split in splits.items() if (resolved := aliases.get(split, split))}


@lru_cache(4096)
def infer_split(name: str) -> str | None:
    """Return the split that `name` indicates, or None."""
    return infer_splits([name]).get(name)


def infer_path_split(path: str) -> str | None:
    """Return the split of the innermost component of `path` that indicates one, or None."""
    return next(filter(None, map(infer_split, reversed(path.split("/")))), None)
