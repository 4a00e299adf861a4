"""Infers the positive class of a binary task from the class names, where they have only one reading."""

import re
from collections.abc import Sequence

_TOKEN = re.compile(r"(?<![^\W_])-?\d+(?:\.\d+)?|\d+|[^\W\d_]+")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_FLAG_PAIRS = (("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("without", "with"))
_NEGATING_PREFIXES, _NEGATING_SUFFIXES = ("without", "non", "not", "no", "un", "ab", "in"), ("free", "less")
# Names of the class in which nothing is detected. Negating one, as in "unhealthy", gives the positive class.
_NORMAL = re.compile(
    r"ok(ay)?|good|sound|normal|neg(ative)?|healthy|benign|clean|pass(ed)?|intact|absent|none|safe|valid|correct"
    r"|accept(ed|able)|conform(ing|ant)?|compliant|stable|complete"
)
# Negating one of these gives the negative class, whatever the other class is named.
_FINDING = re.compile(r"(infect|affect|damag|defect|diseas|crack|fault|finding|anomal|tumou?r|cancer|injur|broken).*")


def find_positive_class(labels: Sequence[str]) -> str | None:
    """Return the positive one of two `labels`, or None if their names do not determine it.

    They determine it if they are flags (0 and 1), if one negates the other (fire and nofire), or if exactly
    one denotes the normal state (ok_front and def_front).
    """
    first, second = map(_split_words, labels)
    is_negative = _is_negative(first, second), _is_negative(second, first)
    return labels[is_negative.index(False)] if sum(is_negative) == 1 else None


def _split_words(label: str) -> list[str]:
    """Return the lowercase words and the numbers of `label`. 1.0 becomes 1."""
    tokens = _TOKEN.findall(_CAMEL_CASE_BOUNDARY.sub(" ", label).casefold())
    return [token.removesuffix(".0") for token in tokens]


def _remove_numbers(words: list[str]) -> list[str]:
    """Remove the ordinals of a name such as 0_normal, unless `words` has only numbers."""
    return [word for word in words if word.isalpha()] or words


def _is_negative(words: list[str], other_words: list[str]) -> bool:
    """Return whether the name with `words` denotes the negative class, next to the name with `other_words`."""
    distinct_text = "".join(_remove_numbers([word for word in words if word not in other_words]))
    other = "".join(_remove_numbers([word for word in other_words if word not in words]))
    name, other_name = "".join(_remove_numbers(words)), "".join(_remove_numbers(other_words))
    if (distinct_text, other) in _FLAG_PAIRS:
        return not any(_NORMAL.fullmatch(word) for word in words if word in other_words)
    return any(
        _NORMAL.fullmatch(text) or _is_negation(text, other_text)
        for text, other_text in ((distinct_text, other), (name, other_name))
    )


def _is_negation(text: str, other_text: str) -> bool:
    """Return whether `text` negates a finding, or negates `other_text` and that is not a normal state."""
    stems = {*map(text.removeprefix, _NEGATING_PREFIXES), *map(text.removesuffix, _NEGATING_SUFFIXES)} - {text, ""}
    return any(
        _FINDING.fullmatch(stem) or other_text in (stem, f"{stem}s", f"{stem}d", f"{stem}ed")
        for stem in stems
        if not _NORMAL.fullmatch(stem)
    )
