"""Infer classes and splits from directory names (the ImageFolder layout), and reject ambiguous layouts."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from zoo.data.labels import canonicalize_label, find_similar_labels
from zoo.data.samples import SPLIT_NAMES, UNSPLIT, Sample, Splits
from zoo.data.sources import keywords
from zoo.data.sources.file_tree import FileTree
from zoo.data.sources.keywords import get_prefix, is_auxiliary, is_generic
from zoo.utils.errors import ZooError, format_truncated_list

LABEL_FROM_DIRECTORY, LABEL_FROM_SUBDIRECTORY, LABEL_FROM_PREFIX = LABEL_MODES = ("folder", "subfolder", "prefix")
"""The values of --label-column that take labels from paths instead of a table."""
CLASS_DIRECTORY_HINT = "If the directories are classes, pass --label-column folder."
_DATE = re.compile(r"(19|20)[0-9]{2}([-_.]?[0-9]{2}){0,2}")
_NUMERIC_PREFIX = re.compile(r"[0-9]+(\.[0-9]+)?(?=[-_ ])|")


def select_prefix_parser(paths: list[str]) -> Callable[[str], str]:
    """Return the function that extracts a label from most of `paths`: "cat" from cat.1.jpg, or "25" from 25_a.jpg."""

    def get_numeric_prefix(path: str) -> str:
        return _NUMERIC_PREFIX.match(keywords.get_stem(path))[0]  # type: ignore[index]

    return max(get_prefix, get_numeric_prefix, key=lambda parse: sum(map(bool, map(parse, paths))))


@dataclass(slots=True, eq=False)
class _Node:
    """A directory with at least one image below it. `path` and `images` are relative to the tree's root."""

    name: str
    path: str
    children: dict[str, "_Node"] = field(default_factory=dict)
    images: list[str] = field(default_factory=list)

    def iter_images(self) -> Iterator[str]:
        """Yield the images in this directory and in its descendants."""
        yield from self.images
        for child in self.children.values():
            yield from child.iter_images()

    @property
    def is_branching(self) -> bool:
        """Whether there are several subdirectories, and more of them than images."""
        return len(self.children) > max(len(self.images), 1)


class ClassDirectoryReader:
    """Labels the images of a file tree by their paths.

    Attributes:
        tree: The files to read.
        label_mode: One of `LABEL_MODES`, or None to infer the layout.
        notes: Warnings about excluded files, filled by `read_splits`.
        unlabeled_splits: The split of each directory path that has no classes, filled by `read_splits`.
    """

    def __init__(self, tree: FileTree, label_mode: str | None = None) -> None:
        self.tree, self.label_mode = tree, label_mode
        self._get_prefix = select_prefix_parser(tree.image_names) if label_mode == LABEL_FROM_PREFIX else get_prefix
        self.notes: list[str] = []
        self.unlabeled_splits: dict[str, str] = {}
        self._assignments: dict[str, tuple[str, str]] = {}
        """The (split, label) of each image."""

    def read_splits(self) -> Splits:
        """Return the labeled samples by split. Raise `ZooError` if the layout has no classes or is ambiguous."""
        node = self._find_dataset_root(_build_directory_tree(self.tree.image_names))
        if split_by_name := _find_split_directories(node):
            self._read_split_directories(node, split_by_name)
        elif not self._read_splits_in_classes(node):
            self._read_classes(node, UNSPLIT)
        splits: Splits = {}
        for image in filter(self._assignments.__contains__, self.tree.image_names):
            split, label = self._assignments[image]
            splits.setdefault(split, []).append(Sample(image, label, self.tree.get_origin(image)))
        return splits

    def _record_excluded(self, paths: list[str], description: str) -> None:
        if paths:
            self.notes.append(f"Excluded {description}: {format_truncated_list(paths)}.")

    def _assign_images(self, node: _Node, split: str, label: str) -> None:
        masks = [child for child in node.children.values() if keywords.is_mask_directory(child.name)]
        masks = masks if node.images or len(masks) < len(node.children) else []
        self._record_excluded([mask.path for mask in masks], "mask directories")
        nested = [image for child in node.children.values() if child not in masks for image in child.iter_images()]
        self._assignments |= dict.fromkeys(node.images + nested, (split, unicodedata.normalize("NFC", label)))

    def _find_dataset_root(self, node: _Node) -> _Node:
        """Descend through wrapper directories, skipping auxiliary siblings such as docs and masks."""
        while True:
            splits = _find_split_directories(node)
            if any(s != "test" or _skip_single_children(node.children[name]).children for name, s in splits.items()):
                return node
            names = [n for n in node.children if n not in splits and (not is_auxiliary(n) or n.lower() == "unknown")]
            if not names and not splits:
                names = list(node.children)
            if len(names) != 1:
                return node
            child = node.children[names[0]]
            descendant = _skip_single_children(child)
            is_wrapper = is_generic(child.name) or child.name == node.name
            if not (descendant.is_branching or _find_split_directories(descendant) or (is_wrapper and child.children)):
                return node
            siblings = [sibling.path for sibling in node.children.values() if sibling is not child] + node.images
            self._record_excluded(siblings, f"paths outside the dataset root {child.path} (see --image-root)")
            node = child

    def _read_split_directories(self, node: _Node, splits: dict[str, str]) -> None:
        """Read a layout such as train/cat and test/cat. `splits` maps directory names to splits."""
        path = self.tree.root / node.path
        excluded = [name for name in node.children if name not in splits]
        class_names = [name for name in excluded if not is_auxiliary(name) and not is_generic(name)]
        if len(splits) == 1 and class_names:
            raise ZooError(
                f"In {path}, '{next(iter(splits))}' looks like a split, and {format_truncated_list(class_names)} "
                "like classes. Name the splits train, val and test, or pass one split's directory."
            )
        name_by_split, train_classes = dict[str, str](), set[str]()
        for name in sorted(splits, key=lambda name: (splits[name] != "train", name.lower() not in SPLIT_NAMES)):
            split, parent = splits[name], node.children[name]
            while len(parent.children) == 1 and parent.children.keys().isdisjoint(train_classes):
                (child,) = parent.children.values()
                if child.name != parent.name and not child.is_branching and not is_generic(child.name):
                    break
                parent = child
            if not self._has_classes(parent, train_classes):
                self.unlabeled_splits[node.children[name].path] = split
            elif split not in name_by_split:
                name_by_split[split] = name
                self._read_classes(parent, split)
                train_classes = train_classes or (set(parent.children) if split == "train" else set())
            elif (name.lower() in SPLIT_NAMES) == (name_by_split[split].lower() in SPLIT_NAMES):
                duplicates = f"{name_by_split[split]} and {name}"
                raise ZooError(f"{path} has two directories for the {split} split, {duplicates}. Merge or move one.")
            else:
                excluded.append(name)
        if not name_by_split:
            raise _build_no_classes_error(path, node, "has no class directories inside its split directories")
        self._record_excluded(excluded + node.images, "paths outside train, val and test")

    def _has_classes(self, node: _Node, train_classes: set[str]) -> bool:
        if self.label_mode == LABEL_FROM_PREFIX:
            return len({self._get_prefix(image) for image in node.iter_images()} - {""}) > 1
        if not set(map(canonicalize_label, train_classes)).isdisjoint(map(canonicalize_label, node.children)):
            return True
        if len(node.children) == 1 and (len(train_classes) > 1 or is_auxiliary(next(iter(node.children)))):
            return False
        return bool(node.children) and (bool(self.label_mode) or not all(map(is_generic, node.children)))

    def _read_splits_in_classes(self, node: _Node) -> bool:
        """Read a layout such as cat/train and cat/test, and return whether `node` has it."""
        splits = {name: _find_split_directories(child) for name, child in node.children.items()}
        if self.label_mode or not any(splits.values()):
            return False
        path = self.tree.root / node.path
        leaves = [(label, node.children[label].children[name]) for label in splits for name in splits[label]]
        is_regular = all(len(splits[c.name]) == len(c.children) > 0 == len(c.images) for c in node.children.values())
        if not is_regular or any(leaf.children for _, leaf in leaves) or any(map(is_generic, splits)):
            raise ZooError(
                f"{path} contains more than one dataset; these directories have their own splits: "
                f"{format_truncated_list(name for name in splits if splits[name])}. Pass one of them. "
                + CLASS_DIRECTORY_HINT
            )
        _reject_similar_names(path, list(node.children.values()))
        for label, leaf in leaves:
            self._assign_images(leaf, splits[label][leaf.name], label)
        return True

    def _read_classes(self, node: _Node, split: str) -> None:
        if self.label_mode == LABEL_FROM_PREFIX:
            labels = {image: self._get_prefix(image) for image in node.iter_images()}
            self._record_excluded([image for image in labels if not labels[image]], "images with no class prefix")
            self._assignments |= {image: (split, label) for image, label in labels.items() if label}
            return
        path = self.tree.root / node.path
        if not node.children or (len(node.children) == 1 and len(node.images) > 1 and split == UNSPLIT):
            raise _build_no_classes_error(path, node, "has no class directories with images")
        copies = [child for child in node.children.values() if len(child.children.keys() & node.children.keys()) > 1]
        self._record_excluded([copy.path for copy in copies], "nested copies of the class directories")
        classes = [child for child in node.children.values() if child not in copies]
        self._record_excluded(node.images, "images outside any class directory")
        if self.label_mode == LABEL_FROM_SUBDIRECTORY:
            self._record_excluded([image for c in classes for image in c.images], "images outside any subdirectory")
            classes = [grandchild for child in classes for grandchild in child.children.values()]
        elif self.label_mode is None:
            reserved = [child for child in classes if keywords.is_reserved_name(child.name)]
            if len(classes) - len(reserved) > 1:
                self._record_excluded([child.path for child in reserved], "non-class directories (see --label-column)")
                classes = [child for child in classes if child not in reserved]
            self._check_classes(node, classes)
        _reject_similar_names(path, classes)
        for child in classes:
            self._assign_images(child, split, child.name)

    def _check_classes(self, node: _Node, classes: list[_Node]) -> None:
        """Raise `ZooError` if the directories `classes` may not be the classes, and warn about nested candidates."""
        path, names = self.tree.root / node.path, [child.name for child in classes]
        nested = {child.name: candidates for child in classes if (candidates := _find_nested_classes(child))}
        counts = Counter(name for candidates in nested.values() for name in candidates)
        shared = [name for name, count in counts.items() if count > 1]
        is_grouped_by_initial = len(nested) > 1 and all(name[0] == key for key in nested for name in nested[key])
        if len(shared) > max(len(counts) / 2, 1) or is_grouped_by_initial:
            raise ZooError(
                f"In {path}, the classes could be {format_truncated_list(names, 3)}, or their subdirectories "
                f"{format_truncated_list(shared or counts, 3)}. Pass --label-column folder or "
                "--label-column subfolder, or pass one of the directories."
            )
        if all(is_generic(n) or is_auxiliary(n) for n in names) or (len(names) == 1 and _find_class_prefixes(node)):
            cause = f"has no class directories, only {format_truncated_list(names)}"
            raise _build_no_classes_error(path, node, cause, CLASS_DIRECTORY_HINT)
        if not nested:
            return
        sizes = {child.name: sum(1 for _ in child.iter_images()) for child in classes}
        for name in nested if len(nested) < len(classes) else ():
            if keywords.has_keyword(name, keywords.CONTAINER_WORDS) or sizes[name] > 2 / 3 * sum(sizes.values()):
                raise ZooError(f"In {path}, '{name}' looks like a dataset. Pass that directory. {CLASS_DIRECTORY_HINT}")
        parents = format_truncated_list(nested, 3)
        self.notes.append(f"To treat the subdirectories of {parents} as classes, pass --label-column subfolder.")


def _build_directory_tree(images: list[str]) -> _Node:
    nodes = {"": _Node("", "")}

    def get_node(path: str) -> _Node:
        if path not in nodes:
            parent, _, name = path.rpartition("/")
            nodes[path] = get_node(parent).children[name] = _Node(name, path)
        return nodes[path]

    for image in images:
        get_node(image.rpartition("/")[0]).images.append(image)
    return nodes[""]


def _skip_single_children(node: _Node) -> _Node:
    """Descend to the first directory that contains images, splits or several subdirectories."""
    while len(node.children) == 1 and not node.images and not _find_split_directories(node):
        (node,) = node.children.values()
    return node


def _find_split_directories(node: _Node) -> dict[str, str]:
    """Map the names of the children that are splits to their split. A lone "train" of images is a class."""
    splits = keywords.infer_splits(name for name in node.children if not keywords.is_mask_directory(name))
    stem_counts = Counter(keywords.get_specific_words(name) for name in splits)
    class_counts = Counter(label for name in splits for label in node.children[name].children)
    splits = {
        name: split
        for name, split in splits.items()
        if not keywords.get_specific_words(name)
        or stem_counts[keywords.get_specific_words(name)] > 1
        or any(class_counts[label] > 1 for label in node.children[name].children)
        or (len(node.children) == 1 and node.children[name].is_branching)
    }
    if any(node.children[name].children for name in splits):
        return splits
    other_names = [name for name in node.children if name not in splits and not is_auxiliary(name)]
    return splits if len(set(splits.values())) > max(len(other_names), 1) else {}


def _find_nested_classes(node: _Node) -> list[str]:
    """Return the names of the subdirectories of `node` that could themselves be the classes."""
    node = _skip_single_children(node)
    names = [name for name in node.children if not is_generic(name) and not _DATE.fullmatch(name)]
    return names if node.is_branching and len(names) > 1 else []


def _find_class_prefixes(node: _Node) -> list[str]:
    """Return the file name prefixes under `node`, if they repeat often enough to be classes."""
    prefixes = Counter(filter(None, map(get_prefix, node.iter_images())))
    return list(prefixes) if 1 < len(prefixes) <= prefixes.total() / 2 else []


def _build_no_classes_error(path: Path, node: _Node, cause: str, hint: str = "") -> ZooError:
    if prefixes := _find_class_prefixes(node):
        hint += f" If file prefixes are classes ({format_truncated_list(prefixes, 3)}), pass --label-column prefix."
    return ZooError(
        f"{path} {cause}, and no label table. Pass a table's path and --image-root, or put the images in "
        f"directories named after their class. {hint.strip()}".strip()
    )


def _reject_similar_names(path: Path, classes: list[_Node]) -> None:
    if pair := find_similar_labels(unicodedata.normalize("NFC", node.name) for node in classes):
        raise ZooError(f"In {path}, {pair[0]!r} and {pair[1]!r} look like one class. Merge or rename the directories.")
