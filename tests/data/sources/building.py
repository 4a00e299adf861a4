"""Helpers that write and index small datasets. The content of each fake image is its own path."""

import re

from zoo.data.samples import SourceOptions
from zoo.data.sources import index_source


def expand_braces(pattern):
    """Return the paths that match a pattern such as a/{cat,dog}/{0..2}.jpg."""
    braces = re.search(r"\{([^{}]*)\}", pattern)
    if not braces:
        return [pattern]
    span = re.fullmatch(r"(\d+)\.\.(\d+)", braces[1])
    choices = range(int(span[1]), int(span[2]) + 1) if span else braces[1].split(",")
    start, end = pattern[: braces.start()], pattern[braces.end() :]
    return [path for choice in choices for path in expand_braces(f"{start}{choice}{end}")]


def write_files(root, *specs):
    """Write files under `root`. Each spec is a brace pattern, or a dict of contents by path."""
    for spec in specs:
        files = spec if isinstance(spec, dict) else {path: path for path in expand_braces(spec)}
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def format_table(header, format_row, indices=range(6)):
    return "".join(f"{line}\n" for line in [header] * bool(header) + [format_row(n) for n in indices])


def get_label(index):
    return ("cat", "dog")[index % 2]


def read_index(source, **options):
    return index_source(source, SourceOptions(**options))


def summarize_index(index):
    return index.labels, {split: len(samples) for split, samples in index.splits.items()}


def get_labels_by_file(index):
    """Return each sample's (split, label), keyed by the path of the file that it reads."""
    return {
        sample.read_bytes().decode(): (split, sample.label)
        for split, samples in index.splits.items()
        for sample in samples
    }
