"""Statistical tests, on frozen features, of whether an image transform preserves the labels.

`LinearProbeTest` tests the average over a fixed sample. `PairwiseProbeTest` tests the worst pair of labels.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from zoo.tasks import Task
from zoo.training.linear_probe import predict_leave_one_out

_RIDGE, _Z_THRESHOLD, _MIN_TEST_SAMPLE = 0.25, 2.5, 24
_MAX_ACCURACY_DROP, _MAX_UNEXPLAINED_VARIANCE = 0.08, 0.7

MIN_GROUP_SIZE, _MAX_UNTESTED_FRACTION = 5, 0.25
"""No permutation test of smaller groups is significant. They are skipped if they hold few of the images."""
_SUFFICIENT_GROUP_SIZE, _NEIGHBOR_COUNT, _DISTANCE_BATCH_SIZE = 64, 3, 256
_PERMUTATION_COUNT, _PAIR_RIDGE = 999, 0.1
_ALPHA_BUDGET, _MIN_ALPHA = 0.72, 0.002
"""A test of separation on n images per group has the level `_ALPHA_BUDGET / n**2`, or at least `_MIN_ALPHA`."""
_CLOSEST_PAIR_COUNT, _CLOSEST_PAIR_SIZE = 3, 24
"""The most similar pairs are the likeliest to be harmed, so their first test has at least this many images each."""
_FAMILY_ALPHA = 0.02
"""The significance level of a drop in recall, over all labels."""
_TOLERATED_RECALL_DROP, _MAX_RECALL_DROP = 0.15, 1 / 3
"""A drop in recall between these limits is harmful only if it is significant."""

FeatureLoader = Callable[[Sequence[int]], Mapping[int, Tensor]]
"""Returns the features of the readable images among the given indices, by index."""


class LinearProbeTest:
    """Statistical tests of an image transform, by leave-one-out ridge classification on frozen features.

    Each test takes a `view`: the features of the first `len(view)` images after the transform.

    Args:
        baseline: The features of the untransformed images, one row each.
        classes: Each image's class index.
    """

    def __init__(self, baseline: Tensor, classes: Tensor) -> None:
        std = baseline.double().std(0, correction=0)
        self._mean, self._scale = baseline.double().mean(0), std + 0.1 * std.mean() + 1e-12
        self._baseline, self._classes = self.standardize_features(baseline), classes
        self._is_correct = self._check_predictions(self._baseline, self._baseline)

    @cached_property
    def is_underpowered(self) -> bool:
        """Whether the sample is too small, or the probe too close to chance, to detect a harmful transform."""
        counts = self._classes.bincount().double()
        recall = (self._classes[self._is_correct].bincount(minlength=len(counts)) / counts).mean()
        chance = 1 / len(counts)
        standard_error = (chance * (1 - chance) / counts).sum().sqrt() / len(counts)
        return len(self._classes) < _MIN_TEST_SAMPLE or not recall > chance + _Z_THRESHOLD * standard_error

    def is_harmful(self, view: Tensor) -> bool:
        """Return whether a probe fitted on the baseline is significantly less accurate on `view`."""
        is_correct = self._check_predictions(self._baseline, self.standardize_features(view))
        return _count_net_wins(self._is_correct[: len(view)], is_correct) > _MAX_ACCURACY_DROP * len(view)

    def is_better(self, view: Tensor) -> bool:
        """Return whether a probe fitted on `view` is significantly more accurate than one fitted on the baseline."""
        view, baseline = self.standardize_features(view), self._baseline[: len(view)]
        return _count_net_wins(self._check_predictions(view, view), self._check_predictions(baseline, baseline)) > 0

    def compute_mean_shift(self, view: Tensor) -> float:
        """Return the squared shift of the mean features in `view`, as a fraction of the variance between images."""
        return float((self.standardize_features(view) - self._baseline[: len(view)]).mean(0).square().mean())

    def compute_detection_rate(self, view: Tensor) -> float:
        """Return how often a probe distinguishes an image from its flipped or rotated `view`: 0.5 is chance, 1 always.

        It is also measured within each class, because classes such as left and right arrows cancel out when pooled.
        """
        deltas = functional.normalize(self.standardize_features(view) - self._baseline[: len(view)])
        classes, kernel = self._classes[: len(view)], deltas @ deltas.T
        class_kernel, ones = kernel * (classes[:, None] == classes), kernel.new_ones(len(view), 1)
        pooled, per_class = (predict_leave_one_out(k, ones, 1, k)[:, 0] for k in (kernel, class_kernel))
        counts = classes.bincount()
        # One class with a consistent orientation is enough, such as "b" among other letters.
        if ((classes.bincount(per_class) > 0.6 * counts) & (counts >= 5)).any():
            return 1.0
        rates = ((y > 1e-9).sum() / (y.abs() > 1e-9).sum().clamp(min=_MIN_TEST_SAMPLE) for y in (pooled, per_class))
        return float(max(rates))

    def standardize_features(self, features: Tensor) -> Tensor:
        return (features - self._mean) / self._scale

    def _check_predictions(self, train: Tensor, query: Tensor) -> Tensor:
        """Return whether a probe fitted on the `train` features is correct for each row of `query`."""
        targets = functional.one_hot(self._classes[: len(train)]).double()
        return _predict_centered(train, targets, query).argmax(1) == self._classes[: len(query)]


class RegressionProbeTest(LinearProbeTest):
    """The same tests for multi-label and regression targets.

    A prediction counts as correct if its squared error is at most the median error on the baseline.

    Args:
        baseline: The features of the untransformed images, one row each.
        classes: Each image's stratum index.
        targets: Each image's target vector.
        per_column: Whether to test each target column separately, so that harm to any one column counts.
    """

    def __init__(self, baseline: Tensor, classes: Tensor, targets: Tensor, per_column: bool) -> None:
        self._targets, self._per_column = targets.double(), per_column
        super().__init__(baseline, classes)

    @cached_property
    def is_underpowered(self) -> bool:
        variance = self._reduce_columns((self._targets - self._targets.mean(0)).square()).mean(0)
        is_unexplained = self._baseline_errors.mean(0) > _MAX_UNEXPLAINED_VARIANCE * variance
        return len(self._classes) < _MIN_TEST_SAMPLE or bool(is_unexplained.any())

    @cached_property
    def _baseline_errors(self) -> Tensor:
        return self._compute_errors(self._baseline, self._baseline)

    def _check_predictions(self, train: Tensor, query: Tensor) -> Tensor:
        return self._compute_errors(train, query) <= self._baseline_errors.median(0).values

    def _compute_errors(self, train: Tensor, query: Tensor) -> Tensor:
        targets = self._targets[: len(train)]
        predictions = _predict_centered(train, targets, query) + targets.mean(0)
        return self._reduce_columns((predictions - targets[: len(query)]).square())

    def _reduce_columns(self, errors: Tensor) -> Tensor:
        return errors if self._per_column else errors.sum(1, keepdim=True)


def _predict_centered(train: Tensor, targets: Tensor, query: Tensor) -> Tensor:
    """Return leave-one-out predictions of the mean-centered `targets` for `query`, with a linear kernel."""
    kernel, query_kernel = (x @ train.T / train.shape[1] + 1 for x in (train, query))
    return predict_leave_one_out(kernel, targets - targets.mean(0), _RIDGE, query_kernel)


def _count_net_wins(first: Tensor, second: Tensor) -> int:
    """Return how many more predictions are correct in `first` than `second`, or 0 if McNemar's test is inconclusive."""
    wins, losses = (first & ~second).sum(0), (second & ~first).sum(0)
    return int(((wins - losses) * ((wins - losses).abs() > _Z_THRESHOLD * (wins + losses).sqrt())).max())


class PairwiseProbeTest:
    """A sequential test that a transform keeps each label distinguishable from the labels most similar to it.

    The null hypothesis is that the transform is harmful, and each pair must reject it. So other labels cannot mask a
    harmed pair, and weak evidence disables the transform. Only inconclusive pairs load more images.

    Args:
        task: The task of `targets`.
        targets: The encoded targets of all images, in sampling order.
        load_baseline: Loads the features of untransformed images.
        standardize: Standardizes features.
        initial_size: The number of images of each group in a pair's first test.

    Attributes:
        is_underpowered: Whether too many labels have too few images to test.
    """

    def __init__(
        self,
        task: Task,
        targets: Tensor,
        load_baseline: FeatureLoader,
        standardize: Callable[[Tensor], Tensor],
        initial_size: int,
    ) -> None:
        self._task, self._targets, self._initial_size = task, targets, initial_size
        self._load_baseline, self._standardize = load_baseline, standardize
        if targets.ndim == 1:
            groups = targets.argsort(stable=True).split(targets.bincount().tolist())
        else:  # The images with each tag, or with each regression target above its mean.
            groups = tuple((column > column.mean()).nonzero()[:, 0] for column in targets.T)
        self._groups = {label: group.tolist() for label, group in enumerate(groups) if len(group) >= MIN_GROUP_SIZE}
        untested_count = sum(len(group) for group in groups if len(group) < MIN_GROUP_SIZE)
        has_contrast = len(self._groups) >= (2 if targets.ndim == 1 else 1)
        self.is_underpowered = not has_contrast or untested_count > _MAX_UNTESTED_FRACTION * sum(map(len, groups))
        self._z_threshold = NormalDist().inv_cdf(1 - _FAMILY_ALPHA / len(groups))  # Bonferroni correction.

    def find_unsafe_pair(self, load_view: FeatureLoader) -> str | None:
        """Return a description of a pair that the transform of `load_view` is not shown to preserve, or None."""
        for rank, (description, first, second) in enumerate(self._iter_contrasts(load_view)):
            size = max(self._initial_size, _CLOSEST_PAIR_SIZE) if rank < _CLOSEST_PAIR_COUNT else self._initial_size
            is_testable = min(len(first), len(second)) >= MIN_GROUP_SIZE
            if is_testable and not self._is_preserved(first, second, size, load_view):
                return description
        return None

    def _iter_contrasts(self, load_view: FeatureLoader) -> Iterator[tuple[str, list[int], list[int]]]:
        """Yield a description and the indices of two disjoint groups of images that the model must distinguish."""
        names, groups = self._task.labels, self._groups
        if self._task.name != "regression":
            for first, second in self._find_similar_pairs(load_view):
                exclusive = self._subtract_group(groups[first], second), self._subtract_group(groups[second], first)
                yield f"{names[first]!r} and {names[second]!r}", *exclusive
        if self._targets.ndim == 2:
            for label, group in groups.items():
                yield f"the values of {names[label]!r}", group, self._subtract_group(range(len(self._targets)), label)

    def _subtract_group(self, indices: Sequence[int], label: int) -> list[int]:
        """Return the first `indices` outside the group of `label`: as many as a test can use."""
        members = set(self._groups[label])
        limit = max(2 * _SUFFICIENT_GROUP_SIZE, self._initial_size)
        return list(islice((index for index in indices if index not in members), limit))

    def _find_similar_pairs(self, load_view: FeatureLoader) -> list[tuple[int, int]]:
        """Pair each label with those whose mean features are nearest to its transformed images', nearest first."""
        samples = {label: group[: self._initial_size] for label, group in self._groups.items()}
        indices = list(chain.from_iterable(samples.values()))
        baseline, view = self._load_baseline(indices), load_view(indices)
        samples = {label: [i for i in sample if i in baseline and i in view] for label, sample in samples.items()}
        labels = [label for label, sample in samples.items() if sample]
        baseline_means, view_means = (
            torch.stack([self._stack_features(features, samples[label]).mean(0) for label in labels])
            for features in (baseline, view)
        )
        count, batches = min(_NEIGHBOR_COUNT + 1, len(labels)), view_means.split(_DISTANCE_BATCH_SIZE)
        nearest = [torch.cdist(batch, baseline_means).topk(count, largest=False) for batch in batches]
        distances, neighbors = (torch.cat(parts).flatten() for parts in zip(*nearest, strict=True))
        order = distances.argsort()
        pairs = torch.stack((order // count, neighbors[order]), 1).sort(1).values.tolist()
        return list(dict.fromkeys((labels[first], labels[second]) for first, second in pairs if first != second))

    def _is_preserved(self, first: list[int], second: list[int], size: int, load_view: FeatureLoader) -> bool:
        """Test `size` images of each group, doubling it until the transform is shown safe or the sample is complete."""
        while True:
            indices = first[:size] + second[:size]
            baseline, view = self._load_baseline(indices), load_view(indices)
            if not (indices := [index for index in baseline if index in view]):
                return False
            is_first = torch.isin(torch.tensor(indices), torch.tensor(first[:size]))
            result = _compare_groups(
                self._stack_features(baseline, indices), self._stack_features(view, indices), is_first
            )
            is_separated = result.p_value <= max(_ALPHA_BUDGET / min(size, len(first), len(second)) ** 2, _MIN_ALPHA)
            if is_separated and (result.recall_drop <= _TOLERATED_RECALL_DROP).all():
                return True
            if size >= min(_SUFFICIENT_GROUP_SIZE, max(len(first), len(second))):
                max_drop = (self._z_threshold * result.standard_error).clamp(_TOLERATED_RECALL_DROP, _MAX_RECALL_DROP)
                return is_separated and bool((result.recall_drop <= max_drop).all())
            size *= 2

    def _stack_features(self, features: Mapping[int, Tensor], indices: list[int]) -> Tensor:
        return self._standardize(torch.stack([features[index] for index in indices]))


class _Comparison(NamedTuple):
    """The permutation `p_value` of two groups' separation, and each one's `recall_drop` with its `standard_error`."""

    p_value: float
    recall_drop: Tensor
    standard_error: Tensor


def _compare_groups(baseline: Tensor, view: Tensor, is_first: Tensor) -> _Comparison:
    """Compare two leave-one-out probes for `is_first`: one trained without the transform, and one trained with it."""
    permutations = torch.rand(len(view), _PERMUTATION_COUNT, generator=torch.Generator().manual_seed(0)).argsort(0)
    targets = torch.column_stack((is_first, is_first[permutations])).double()
    targets -= targets.mean(0)
    # Averaging with a flip removes the orientation, so the labels of two mirror-image groups are exchangeable.
    averaged = (baseline + view) / 2
    correlations = (_predict_standardized(averaged, targets, averaged) * targets).sum(0)
    p_value = float((correlations >= correlations[0] - 1e-9).double().mean())

    weights = functional.normalize(torch.stack((is_first, ~is_first)).double(), p=1)
    before = _predict_standardized(baseline, targets[:, :1], baseline)[:, 0]
    after = _predict_standardized(averaged, targets[:, :1], view)[:, 0]
    margins = (targets[:, 0].sign() * (y - (weights @ y).mean()) for y in (before, after))
    # A prediction near the threshold counts as partly correct, which lowers the variance of the difference.
    drops = torch.sub(*(margin.clamp(-0.5, 0.5) for margin in margins))
    return _Comparison(p_value, weights @ drops, (weights.square() @ drops.square()).sqrt())


def _predict_standardized(train: Tensor, targets: Tensor, query: Tensor) -> Tensor:
    """Return leave-one-out predictions of each column of `targets` for `query`, with zero mean and unit variance."""
    train, query = train - train.mean(0), query - train.mean(0)
    kernel, query_kernel = (x @ train.T / (train.square().sum(1).mean() + 1e-12) + 1 for x in (train, query))
    predictions = predict_leave_one_out(kernel, targets, _PAIR_RIDGE, query_kernel)
    return (predictions - predictions.mean(0)) / (predictions.std(0) + 1e-12)
