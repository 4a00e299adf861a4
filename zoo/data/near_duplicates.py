"""Grouping of near-duplicates by signature, pixels and file name, and matching of signatures against stored ones.

Distinct parts on a conveyor can be closer to each other than two copies of a photo are. So each image has its own
thresholds, which shrink where many images are similar.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from zoo.data.image_alignment import find_aligned_pairs
from zoo.data.image_signature import PHOTO_RADIUS, THUMBNAIL_SIDE, Signatures
from zoo.data.neighbor_search import ProjectionForest
from zoo.data.samples import Sample
from zoo.utils.connected_components import create_disjoint_set

MAX_GROUP_SIZE = 32
"""More distinct files than this that resemble each other are taken to be different images of similar objects."""

_MIN_SIZE_LIMIT, _GAP_RATIO, _SPARSE_RATIO, _PLATEAU_RATIO = 4, 3, 1.5, 0.92
_MAX_RESIDUAL, _MAX_RESIDUAL_WITHIN_RADIUS, _MAX_REENCODING_RESIDUAL = 0.08, 0.2, 0.0005
_DENSE_RATIO, _DENSE_CLUSTER_RESIDUAL, _DENSE_GAP_RATIO = 1.2, 0.25, 50
_LEAF_SIZE, _TREE_COUNT = 1024, 8
_ROBOFLOW_NAME = re.compile(r"([^/]+)\.rf\.[0-9A-Za-z]+\.\w+$")


def group_near_duplicates(
    samples: Sequence[Sample], digests: Sequence[int], signatures: Signatures, thumbnails: Sequence[bytes]
) -> tuple[list[int], Signatures]:
    """Group identical files, near-duplicates and Roboflow's augmented siblings, independently of their order.

    This is a collective operation if any image has a signature.

    Args:
        samples: The images.
        digests: The digest of each file.
        signatures: The signature of each image.
        thumbnails: The grayscale thumbnail of each image that has a signature.

    Returns:
        Each image's group ID, which is the smallest digest in its group; and `signatures` with each match radius
        reduced so that it contains no image of another group.
    """
    groups = create_disjoint_set(digests)
    for siblings in _iter_sibling_pairs(samples, digests):
        groups.merge(*siblings)
    row_by_digest = {digests[row]: row for row in np.flatnonzero(signatures[:, -1]).tolist()}
    unique_digests = sorted(row_by_digest)
    rows = [row_by_digest[digest] for digest in unique_digests]
    vectors, limits = signatures[rows, :-1], _compute_size_limits([samples[row] for row in rows])

    def merge_pairs(pairs: np.ndarray) -> np.ndarray:
        """Merge the groups of `pairs` within `limits`, and return a group number for each of `rows`."""
        for first, second in pairs.tolist():
            pair = unique_digests[first], unique_digests[second]
            if sum(map(groups.subset_size, pair)) <= min(limits[first], limits[second]):
                groups.merge(*pair)
        numbers: dict[int, int] = {}
        return np.array([numbers.setdefault(groups[digest], len(numbers)) for digest in unique_digests], int)

    neighbors, distances = _find_neighbors(vectors)
    radii = _compute_gap_radii(distances, signatures[rows, -1], limits)
    sources, ranks = np.nonzero(distances < np.minimum(radii[:, None], radii[neighbors]))
    order = distances[sources, ranks].argsort(kind="stable")
    components = merge_pairs(np.column_stack([sources, neighbors[sources, ranks]])[order])

    # A photo whose neighbors around rank `limits` are far and about equally far, as unrelated ones are, needs no gap.
    is_photo = signatures[rows, -1] == PHOTO_RADIUS
    inner, outer = distances[np.arange(len(rows)), [limits * 3 // 4 - 1, limits - 1]]
    radii[is_photo & (outer > _SPARSE_RATIO * PHOTO_RADIUS) & (inner > _PLATEAU_RATIO * outer)] = PHOTO_RADIUS

    photos = np.flatnonzero(is_photo)  # Plain images are not aligned, because any two drawn circles would match.
    pixels = np.frombuffer(b"".join(thumbnails[rows[index]] for index in photos), np.uint8)
    pairs, residuals = find_aligned_pairs(pixels.reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE), components[photos])
    pairs = photos[pairs]
    is_within_radius = np.linalg.norm(np.subtract(*vectors[pairs.T], dtype=np.float32), axis=1) < radii[pairs].min(1)
    is_match = residuals < np.where(is_within_radius, _MAX_RESIDUAL_WITHIN_RADIUS, _MAX_RESIDUAL)
    is_match &= residuals < _compute_residual_limits(pairs, residuals, limits, outer)[pairs].min(1)
    components = merge_pairs(pairs[is_match])

    group_ids = {digest: min_digest for group in groups.subsets() for min_digest in [min(group)] for digest in group}
    outside_distances = np.where(components[neighbors] == components[:, None], np.inf, distances).min(1)
    radius_by_digest = dict(zip(unique_digests, np.minimum(radii, outside_distances), strict=True))
    reduced = signatures.copy()
    reduced[:, -1] = [radius_by_digest.get(digest, 0) for digest in digests]
    return [group_ids[digest] for digest in digests], reduced


def match_signatures(queries: Signatures, stored: Signatures) -> np.ndarray:
    """Return a boolean mask of the `queries` that are within the match radius of any of `stored`."""
    is_match = np.zeros(len(queries), bool)
    if len(stored):
        squared_radii = stored[:, -1].astype(np.float32) ** 2
        forest = ProjectionForest(stored[:, :-1], _LEAF_SIZE, _TREE_COUNT)
        for rows, columns, squared in forest.iter_blocks(queries[:, :-1]):
            is_match[rows] |= (squared < squared_radii[columns]).any(1)
    return is_match & queries.any(1)


def _iter_sibling_pairs(samples: Sequence[Sample], digests: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Pair the digests of files NAME.rf.HASH.jpg with one NAME and label. Classes often number their files alike."""
    siblings = defaultdict(set)
    for sample, digest in zip(samples, digests, strict=True):
        if ".rf." in sample.name and (match := _ROBOFLOW_NAME.search(sample.name)):
            siblings[match[1], sample.label].add(digest)
    for first, *others in siblings.values():
        for digest in others if len(others) < MAX_GROUP_SIZE else ():
            yield first, digest


def _compute_size_limits(samples: Sequence[Sample]) -> np.ndarray:
    """Return each sample's maximum group size: half of its class, because a class may consist of similar images."""
    class_sizes = Counter(sample.label for sample in samples)
    sizes = [class_sizes[sample.label] if isinstance(sample.label, str) else len(samples) for sample in samples]
    return np.clip(np.array(sizes, int) // 2, _MIN_SIZE_LIMIT, MAX_GROUP_SIZE)


def _compute_gap_radii(distances: np.ndarray, max_radii: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return each image's match radius, given the ascending `distances` to its nearest neighbors.

    It contains only neighbors that are `_GAP_RATIO` times closer than all the others, which rules out chains of similar
    images.
    """
    gap_radii = np.minimum(distances / _GAP_RATIO, max_radii[:, None])
    is_gap = gap_radii > np.pad(distances[:, :-1], ((0, 0), (1, 0)))
    is_gap &= np.arange(MAX_GROUP_SIZE) < limits[:, None]
    return (gap_radii * is_gap).max(1)


def _compute_residual_limits(
    pairs: np.ndarray, residuals: np.ndarray, limits: np.ndarray, outer_distances: np.ndarray
) -> np.ndarray:
    """Return each image's maximum residual, given the aligned `pairs` and their ascending `residuals`.

    An image's level is the residual at which single linkage puts it in a cluster of over `limits` images, so it
    measures how much distinct images differ there. If that is low, or if `outer_distances` shows that as many
    signatures are near, only a re-encoded copy can be told from a distinct image.
    """
    clusters, levels = create_disjoint_set(range(len(limits))), np.full(len(limits), np.inf)
    count = residuals.searchsorted(_GAP_RATIO * _MAX_RESIDUAL_WITHIN_RADIUS)
    for pair, residual in zip(pairs[:count].tolist(), residuals, strict=False):
        if not clusters.connected(*pair) and sum(map(clusters.subset_size, pair)) > limits[pair].min():
            for index in pair:
                if levels[index] == np.inf:
                    levels[list(clusters.subset(index))] = residual
        clusters.merge(*pair)
    is_dense = (levels < _DENSE_CLUSTER_RESIDUAL) | (outer_distances < _DENSE_RATIO * PHOTO_RADIUS)
    return np.where(is_dense, np.minimum(levels / _DENSE_GAP_RATIO, _MAX_REENCODING_RESIDUAL), levels / _GAP_RATIO)


def _find_neighbors(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each row's `MAX_GROUP_SIZE` approximate nearest neighbors, and the ascending distances.

    If there are fewer rows, the remaining entries have index 0 and a distance beyond any match radius.
    """
    padding = 2**30 << 32  # An entry has the squared distance in its high 32 bits, and the index in its low ones.
    entries = np.full((len(vectors), MAX_GROUP_SIZE), padding)
    blocks = ProjectionForest(vectors, _LEAF_SIZE, _TREE_COUNT).iter_blocks(vectors) if len(vectors) else ()
    for rows, columns, squared in blocks:
        values, ranks = torch.from_numpy(squared).topk(min(MAX_GROUP_SIZE + 1, len(columns)), largest=False)
        indices = columns[ranks.numpy()]
        new_entries = np.where(indices == rows[:, None], padding, values.numpy().astype(np.int64) << 32 | indices)
        merged = np.sort(np.hstack([entries[rows], new_entries]))
        merged[:, 1:][merged[:, 1:] == merged[:, :-1]] = padding
        entries[rows] = np.sort(merged)[:, :MAX_GROUP_SIZE]
    return entries.astype(np.int32), np.sqrt(entries >> 32, dtype=np.float32)
