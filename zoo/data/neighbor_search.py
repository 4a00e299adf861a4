"""Approximate nearest neighbor search with a random projection forest, in near-linear time."""

import math
from collections.abc import Iterator

import numpy as np

_MAX_BLOCK_PAIRS = 2**21


class ProjectionForest:
    """An index of `vectors`, in which a query very probably shares a leaf with each vector that is close to it.

    Args:
        vectors: At least one row. For int8 rows the results are exact in float32, so equal on every processor.
        leaf_size: The maximum number of rows in a leaf.
        tree_count: The number of trees, if the rows do not fit in one leaf.
    """

    def __init__(self, vectors: np.ndarray, leaf_size: int, tree_count: int) -> None:
        self._vectors, self._trees = vectors, []
        depth, generator = max(math.ceil(math.log2(len(vectors) / leaf_size)), 0), np.random.RandomState(0)
        for _ in range(tree_count if depth else 1):
            first, second = vectors[generator.randint(len(vectors), size=(2, depth))].astype(np.float32)
            directions, thresholds = first - second, []
            leaves = np.arange(math.ceil(len(vectors) / 2**depth) * 2**depth)[None] % len(vectors)
            for projections in directions @ vectors.T:
                leaves = np.take_along_axis(leaves, projections[leaves].argsort(kind="stable"), 1)
                leaves = leaves.reshape(2 * len(leaves), -1)
                thresholds.append(projections[leaves[1::2, 0]])
            self._trees.append((directions, thresholds, leaves))

    def iter_blocks(self, queries: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield, for each leaf, the indices of its `queries` and of its vectors, and their squared distances."""
        queries = queries.astype(np.float32, copy=False)
        query_norms = np.einsum("ij,ij->i", queries, queries)[:, None]
        for directions, thresholds, leaves in self._trees:
            nodes = np.zeros(len(queries), int)
            for projections, level in zip(directions @ queries.T, thresholds, strict=True):
                nodes = 2 * nodes + (projections >= level[nodes])
            batch_size = _MAX_BLOCK_PAIRS // leaves.shape[1]
            leaf_rows = np.split(nodes.argsort(), np.bincount(nodes, minlength=len(leaves)).cumsum()[:-1])
            for all_rows, columns in zip(leaf_rows, leaves, strict=True):
                for start in range(0, len(all_rows), batch_size):
                    rows, vectors = all_rows[start : start + batch_size], self._vectors[columns].astype(np.float32)
                    squared = queries[rows] @ (-2 * vectors.T)
                    squared += (vectors**2).sum(1)
                    squared += query_norms[rows]
                    yield rows, columns, squared

    def find_nearest(self, queries: np.ndarray, owners: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
        """Return the index of each query's nearest vector outside its owner's group, or else that of its owner.

        Args:
            queries: The query rows.
            owners: For each query, the index of a vector.
            group_ids: The group ID of each vector.
        """
        nearest, min_squared = owners.copy(), np.full(len(queries), np.inf, np.float32)
        for rows, columns, squared in self.iter_blocks(queries):
            squared[group_ids[owners[rows], None] == group_ids[columns]] = np.inf
            best = squared.argmin(1)
            values = squared[np.arange(len(rows)), best]
            is_closer = values < min_squared[rows]
            nearest[rows[is_closer]], min_squared[rows[is_closer]] = columns[best[is_closer]], values[is_closer]
        return nearest
