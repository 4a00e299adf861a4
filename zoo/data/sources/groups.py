"""Assign each sample to a group, such as a patient or a video, from table columns or from its path."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import PurePosixPath

from zoo.data.labels import canonicalize_label
from zoo.data.samples import DatasetIndex, Sample
from zoo.data.sources import columns
from zoo.data.sources.keywords import infer_split, normalize_name
from zoo.data.sources.label_cells import is_missing_label
from zoo.data.sources.table_samples import ResolvedTable
from zoo.utils.connected_components import find_components
from zoo.utils.errors import ZooError, format_truncated_list

NO_GROUPS = "none"
# Without an ID suffix, a column such as lesion or animal more often holds a category.
_GROUP_COLUMN_NAME = re.compile(
    r"(patient|subject|participant|donor|video|clip|slide|specimen)(name|file)?"
    r"|(patient|subject|participant|donor|video|clip|slide|specimen|person|individual|animal|lesion|case|study|exam"
    r"|scan|series|sequence|seq|group)(instance)?(id|uid|uuid|no|nr|num|number)"
)
_PATH_OPTION = re.compile(r"prefix|folder([1-9][0-9]*)?", re.IGNORECASE)

_Groups = dict[str, str]
"""The group ID by sample name, for the samples that have one."""


def has_group_name(column_name: str) -> bool:
    """Return whether `column_name`, such as patient_id or video, indicates group IDs."""
    return _GROUP_COLUMN_NAME.fullmatch(normalize_name(column_name)) is not None


def assign_groups(
    index: DatasetIndex, parts: list[ResolvedTable], option: str | int | None, is_required: bool
) -> DatasetIndex:
    """Return `index` with its samples' groups and its `group_column`.

    Args:
        index: The labeled samples.
        parts: The tables of the source.
        option: The value of --group-column. None selects the columns whose names indicate groups.
        is_required: Whether an `option` that yields no group is an error. Otherwise it is treated as None.

    Raises:
        ZooError: A required `option` yields no group, or the groups are ambiguous.
    """
    if option in (NO_GROUPS, "None"):
        return replace(index, group_column=NO_GROUPS)
    samples = [sample for split in index.splits.values() for sample in split]
    candidates = {} if option is None else _read_requested_groups(samples, parts, option)
    if not candidates and option is not None and is_required:
        if parts and not _PATH_OPTION.fullmatch(str(option)):
            columns.require_columns(parts[0].table, option, "--group-column")
        raise ZooError(
            f"No image has a group under '{option}'. Set --group-column to a column of the label table, "
            "to folder (each image's directory) or to prefix (the start of its file name)."
        )
    if not (candidates := candidates or _infer_groups(index, samples, parts)):
        return index
    groups = _merge_groups(candidates, must_nest=option is None)
    if ungrouped := [sample.name for sample in samples if sample.name not in groups]:
        examples = format_truncated_list(ungrouped)
        index.notes.append(f"{len(ungrouped)} images have no group, so each forms a separate group: {examples}.")
    splits = {name: [s._replace(group=groups.get(s.name)) for s in split] for name, split in index.splits.items()}
    layout = index.layout | {"groups": f"{len(set(groups.values())):,}, by {', '.join(candidates)}"}
    index = replace(index, splits=splits, layout=layout, group_column=",".join(candidates))
    return replace(index, unlabeled=_assign_unlabeled_groups(index, parts)) if index.unlabeled else index


def _assign_unlabeled_groups(index: DatasetIndex, parts: list[ResolvedTable]) -> list[Sample]:
    """Return `index.unlabeled`, each with the group of the labeled samples that share one with it, if any do."""
    labeled = [sample for split in index.splits.values() for sample in split]
    groups = read_groups([*labeled, *index.unlabeled], parts, str(index.group_column))
    labeled_groups = {groups.get(sample.name): sample.group for sample in labeled if sample.name in groups}
    return [sample._replace(group=labeled_groups.get(groups.get(sample.name))) for sample in index.unlabeled]


def read_groups(samples: list[Sample], parts: list[ResolvedTable], option: str) -> _Groups:
    """Return the group by sample name, from the columns of `parts` or the part of the path that `option` names."""
    candidates = _read_requested_groups(samples, parts, option)
    return _merge_groups(candidates, must_nest=False) if candidates else {}


def _parse_groups(samples: list[Sample], get_cell: Callable[[str], str | None]) -> _Groups:
    """Read each sample's group from `get_cell(name)`. Spelling variants form one group, to prevent leakage."""

    @cache
    def parse_group(cell: str) -> str | None:
        if is_missing_label(cell := cell.strip()):
            return None
        value = canonicalize_label(cell)
        return value.replace(" ", "") if isinstance(value, str) else str(value.normalize())

    return {sample.name: group for sample in samples if (group := parse_group(get_cell(sample.name) or ""))}


def _read_columns(
    samples: list[Sample], parts: list[ResolvedTable], select_columns: Callable[[ResolvedTable], list[int]]
) -> dict[str, _Groups]:
    """Return the groups by column name. Columns of several tables are concatenated if their names match."""
    cells_by_title, titles = defaultdict[str, dict[str | None, str]](dict), dict[str, str]()
    for part in parts:
        for column in select_columns(part):
            title = part.table.column_names[column] or str(column + 1)
            cells = zip(part.names, part.table.columns[column], strict=False)  # An unlabeled split has no names.
            cells_by_title[titles.setdefault(normalize_name(title), title)].update(row for row in cells if row[1])
    return {title: groups for title, cells in cells_by_title.items() if (groups := _parse_groups(samples, cells.get))}


def _read_requested_groups(samples: list[Sample], parts: list[ResolvedTable], option: str | int) -> dict[str, _Groups]:
    candidates = _read_columns(samples, parts, lambda part: columns.find_columns(part.table, option))
    if candidates or not _PATH_OPTION.fullmatch(mode := str(option).lower()):
        return candidates
    if mode == "folder":
        _reject_repeated_directories(samples)
    groups = _parse_groups(samples, lambda name: _get_path_group(PurePosixPath(name), mode))
    return {mode: groups} if groups else {}


def _get_path_group(path: PurePosixPath, mode: str) -> str:
    """Return the group that `mode` selects in `path`: prefix, folder, or folderN for its Nth directory."""
    if mode == "prefix":
        return re.split(r"(?<=\d)\D", path.stem)[0]
    depth = int(mode.removeprefix("folder") or 0)
    return "".join(path.parent.parts[depth - 1 : depth]) if depth else path.parent.name


def _reject_repeated_directories(samples: list[Sample]) -> None:
    """Reject a layout such as patient7/study1, in which a few directory names recur under many parents."""
    paths_by_name = defaultdict[str, dict[str, PurePosixPath]](dict)
    for path, label in dict.fromkeys((PurePosixPath(sample.name).parent, sample.label) for sample in samples):
        if label not in (path.name, path.parent.name) and not infer_split(path.parent.name):
            paths_by_name[path.name][path.parent.name] = path
    for paths in paths_by_name.values():
        if len(paths) > len(paths_by_name):
            first, second, *_ = paths.values()
            choices = ", or ".join(f"folder{depth} for {part}" for depth, part in enumerate(second.parts, 1))
            raise ZooError(
                f"{first} and {second} could be one group or two. Set --group-column to the directory that names the "
                f"group: {choices}."
            )


def _infer_groups(index: DatasetIndex, samples: list[Sample], parts: list[ResolvedTable]) -> dict[str, _Groups]:
    """Return the columns that have a group name, repeated values, and no other role."""

    def select_columns(part: ResolvedTable) -> list[int]:
        unused = (c for c in range(len(part.table.columns)) if c not in (part.path_column, part.split_column))
        return [c for c in unused if c not in part.label_columns and has_group_name(part.table.column_names[c])]

    candidates = {}
    for title, groups in _read_columns(samples, parts, select_columns).items():
        values = set(groups.values())
        if not 1 < len(values) < len(groups) or values in ({"true", "false"}, {"yes", "no"}):
            continue
        pairs = {(sample.label, groups.get(sample.name)) for sample in samples}
        if index.task == "single" and len(pairs) == len(dict(pairs)):  # The classes are identities, or subsets of them.
            index.notes.append(f"The images are not grouped by {title}, because each class has a single value of it.")
        else:
            candidates[title] = groups
    return candidates


def _merge_groups(candidates: dict[str, _Groups], must_nest: bool) -> _Groups:
    """Return the connected components of the samples that share a value in any of the columns `candidates`."""
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    memberships = [(f"{title}={group}", name) for title, groups in candidates.items() for name, group in groups.items()]
    components = find_components(memberships)
    # Lesions nest in patients. Study numbers that restart for each patient would merge all the patients.
    if must_nest and len(set(components.values())) < min(len(set(groups.values())) for groups in candidates.values()):
        raise ZooError(
            f"The columns {format_truncated_list(candidates)} group the images in different ways. Set --group-column "
            "to the one that must not span splits, to several separated by commas, or to none."
        )
    return {name: components[group_id] for group_id, name in memberships}
