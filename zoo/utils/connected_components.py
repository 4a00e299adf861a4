"""Connected components of a graph."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scipy.cluster.hierarchy import DisjointSet


def create_disjoint_set(elements: Iterable[Hashable] = ()) -> "DisjointSet":
    """Return a union-find structure in which each of `elements` is a separate subset."""
    from scipy.cluster.hierarchy import DisjointSet  # Deferred, because it would slow the start of `zoo predict`.

    return DisjointSet(elements)


def find_components[T: Hashable](memberships: Iterable[tuple[T, Hashable]]) -> dict[T, T]:
    """Connect the elements that share a key, given (element, key) `memberships`. A key of None connects nothing.

    Returns:
        For each element, the one that represents its connected component.
    """
    components, first_elements = create_disjoint_set(), dict[Hashable, T]()
    for element, key in memberships:
        components.add(element)
        if key is not None:
            components.merge(first_elements.setdefault(key, element), element)
    return {element: components[element] for element in components}
