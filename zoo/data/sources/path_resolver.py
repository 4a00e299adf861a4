"""Resolve the image references in a table (paths, file names or IDs) to files in a directory or archive."""

import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

from zoo.data.sources.file_tree import FileTree
from zoo.data.sources.keywords import has_image_suffix, infer_path_split, infer_split, is_mask_directory
from zoo.data.sources.table_parser import Table
from zoo.utils.errors import ZooError

_MAX_SAMPLED_CELLS, _MAX_COMPARISONS = 200, 10
_UNPADDED = "\0"
"""The prefix of the index keys of numeric IDs without their leading zeros. No file name contains it."""


def sample_cells(cells: Sequence[str]) -> Sequence[str]:
    """Return at most 200 evenly spaced items of `cells`."""
    return cells[:: len(cells) // _MAX_SAMPLED_CELLS + 1]


def _normalize_path(cell: str) -> str:
    return posixpath.normpath(cell.replace("\\", "/"))


def _make_key(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


def _get_base(image: str, tail: str) -> str:
    """Return the directory relative to which `tail` is the path of `image`."""
    return "/".join(image.split("/")[: -1 - tail.count("/")])


class PathResolver:
    """Resolve image references within one file tree.

    A reference is first tried as a path relative to the table's directory. Only if that fails is the tree indexed
    by tail, which is the last few components of a path.

    Args:
        tree: The directory or archive that holds the images.
    """

    def __init__(self, tree: FileTree) -> None:
        self.tree = tree
        self._tail_indexes: dict[tuple[int, bool], dict[str, list[str]]] = {}
        self._comparison_counts: Counter[tuple[str, ...]] = Counter()

    def has_relative_path(self, directory: str, cell: str) -> bool:
        """Return whether `cell` is the path of an existing file, relative to `directory`."""
        return self.tree.has_file(_normalize_path(posixpath.join(directory, _normalize_path(cell))))

    def can_resolve(self, directory: str, cell: str) -> bool:
        """Return whether `cell` matches an image, either relative to `directory` or by its tail."""
        if has_image_suffix(cell) and self.has_relative_path(directory, cell):
            return True
        path = _normalize_path(cell)
        return any(self._find_by_tail(path.split("/", count)[-1]) for count in self._get_strip_counts(path))

    def _find_by_tail(self, tail: str) -> list[str]:
        depth, has_suffix = tail.count("/") + 1, has_image_suffix(tail)
        if depth > 1 and not self._find_by_tail(posixpath.basename(tail)):
            return []  # Avoids building an index for every depth that occurs in URLs or free text.
        if (depth, has_suffix) not in self._tail_indexes:
            index = self._tail_indexes[depth, has_suffix] = defaultdict(list)
            for image in self.tree.image_names:
                parts = (image if has_suffix else image.rpartition(".")[0]).split("/")
                if not any(map(is_mask_directory, parts[:-depth])):
                    index[key := _make_key("/".join(parts[-depth:]))].append(image)
                    if key.isdecimal():  # Spreadsheets remove the leading zeros of an ID.
                        index[_UNPADDED + key.lstrip("0")].append(image)
        images, key = self._tail_indexes[depth, has_suffix], _make_key(tail)
        return images.get(key) or (images.get(_UNPADDED + key.lstrip("0"), []) if key.isdecimal() else [])

    def _get_strip_counts(self, path: str) -> range:
        """Return how many leading directories of `path` may belong to the machine that wrote the table.

        The last directory and any split directory must match, so that a missing val/1.jpg is not train/1.jpg.
        """
        directories = path.split("/")[:-1]
        if not directories or len(directories) > 64:
            return range(not directories)
        split_index = next((i for i in reversed(range(len(directories))) if infer_split(directories[i])), None)
        if split_index is not None and directories[split_index] not in self.tree.root.parts[-3:]:
            return range(split_index + 1)
        is_in_root = directories[-1] in (self.tree.root.name, "..")
        return range(len(directories) + is_in_root)

    def _compute_tails(self, table: Table, paths: list[str]) -> list[str]:
        """Strip another machine's prefix from `paths`, and prepend any directory column that disambiguates them."""
        example = next((path for path in sample_cells(paths) if self.can_resolve("", path)), paths[0])
        strip_counts = (n for n in self._get_strip_counts(example) if self._find_by_tail(example.split("/", n)[-1]))
        prefix = "".join(f"{part}/" for part in example.split("/")[: next(strip_counts, 0)])
        tails = [path.removeprefix(prefix) for path in paths]
        match_counts = [len(self._find_by_tail(tail)) for tail in sample_cells(tails)]
        if max(match_counts) > 1:
            for column in table.columns:
                nested = [f"{directory}/{tail}" for directory, tail in zip(column, tails, strict=True)]
                nested_counts = [len(self._find_by_tail(tail)) for tail in sample_cells(nested)]
                if 0.9 * sum(map(bool, match_counts)) <= sum(map(bool, nested_counts)):
                    tails, match_counts = nested, nested_counts
        return tails

    def resolve_column(self, table: Table, column: int, directory: str, splits: list[str]) -> list[str | None]:
        """Resolve each row's image reference.

        Args:
            table: The parsed table.
            column: The index of the path column.
            directory: The table's directory within the tree.
            splits: Each row's split, which selects among images with the same name.

        Returns:
            Each row's path in the tree. A missing file keeps its path, and an ID without a match is None.

        Raises:
            ZooError: A reference matches several different images.
        """
        paths = list(map(_normalize_path, table.columns[column]))
        relative = [_normalize_path(posixpath.join(directory, path)) for path in paths] if directory else paths
        if sum(map(self.tree.has_file, sample_cells(relative))) > len(sample_cells(relative)) / 2:
            return list(relative)
        queries = list(zip(splits, self._compute_tails(table, paths), strict=True))
        best_matches, outranked_bases = {}, set()
        for split, tail in dict.fromkeys(queries):
            if len(images := self._find_by_tail(tail)) > 1:
                ranks = {image: _rank_match(image, tail, directory, split) for image in images}
                top = max(ranks.values())
                outranked_bases |= {(split, _get_base(image, tail)) for image in images if ranks[image][:-1] < top[:-1]}
                images = [image for image in images if ranks[image] == top]
            best_matches[split, tail] = images
        resolved: list[str | None] = []
        for row, (split, tail) in enumerate(queries):
            if has_image_suffix(tail) and self.tree.has_file(relative[row]):
                resolved.append(relative[row])
                continue
            images = best_matches[split, tail]
            if outranked_bases:  # A file missing from the preferred directory must not come from a lower-ranked one.
                images = [image for image in images if (split, _get_base(image, tail)) not in outranked_bases]
            if len(images) > 1 and not self._has_identical_content(images):
                raise ZooError(
                    f"{table.format_location(row)}: {paths[row]} could be {images[0]} or {images[1]}. "
                    "Select the image directory with --image-root."
                )
            resolved.append(images[0] if images else relative[row] if has_image_suffix(tail) else None)
        return resolved

    def _has_identical_content(self, images: list[str]) -> bool:
        """Compare the bytes of `images`. After `_MAX_COMPARISONS` for the same directories, assume that they match."""
        directories = tuple(map(posixpath.dirname, images))
        self._comparison_counts[directories] += 1
        if self._comparison_counts[directories] > _MAX_COMPARISONS:
            return True
        content = self.tree.read_file(images[0])
        return all(self.tree.read_file(image) == content for image in images[1:])


def _rank_match(image: str, tail: str, directory: str, split: str) -> tuple[bool, ...]:
    """Return a sort key that prefers the table's directory, then the row's split, then the exact spelling."""
    base = _get_base(image, tail)
    base_split = infer_path_split(base)
    is_compatible = base_split in (None, split) or (base_split == "train" and split not in ("val", "test"))
    is_under_directory = f"{base}/".startswith(f"{directory}/" if directory else "")
    return is_under_directory, is_compatible, base_split == split, base == directory, tail in image
