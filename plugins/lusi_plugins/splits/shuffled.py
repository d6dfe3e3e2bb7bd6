"""Random, stratified train/test splits that keep each group of related rows on one side."""

import heapq

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, key, limits
from lusi_engine.data import compute_group_minima, to_dense_ids
from lusi_engine.grouping import assign_groups
from lusi_engine.kinds import Fold, Split
from lusi_engine.solving import compute_strata, merge_samples

# A small training set is drawn from at least this many groups, if the data has twice as many.
_MIN_TRAINING_GROUPS = 30


def find_split_groups(data: Dataset) -> Array | None:
    """Return each row's group as a fit would detect it, or None if all rows are independent."""
    if data.groups is not None and (provided_groups := to_dense_ids(data.groups)).any():
        return provided_groups
    if (groups := assign_groups(data).groups) is not None or len(data) < 2:
        return groups
    samples, sample_indices = merge_samples(attrs.evolve(data, weights=np.ones(len(data)), importance=None))
    is_duplicate = (samples.observations < 1.5)[sample_indices]
    duplicate_groups = to_dense_ids(
        np.where(is_duplicate, sample_indices, len(samples) + np.arange(len(data)))
    )
    return duplicate_groups if 1 < duplicate_groups.max() + 1 < len(data) else None


def _can_train_on_shards(data: Dataset) -> bool:
    """Return whether streamed rows may be used for training: not if one could be in a test row's group."""
    return not data.shards or (data.groups is None and assign_groups(data).groups is None)


def _compute_group_strata(data: Dataset, groups: Array) -> Array:
    """Return each group's stratum: the rarest class, or decile of the target, among its rows."""
    strata = compute_strata(data)
    return compute_group_minima(np.argsort(np.argsort(np.bincount(strata), kind="stable"))[strata], groups)


def assign_group_folds(data: Dataset, groups: Array, fold_count: int, rng: np.random.Generator) -> Array:
    """Return each row's fold.

    Groups are assigned to the smallest fold, the largest first and then by stratum.
    """
    sizes = np.bincount(groups)
    order = np.lexsort((rng.random(len(sizes)), _compute_group_strata(data, groups), -np.log2(sizes).round()))
    loads, group_folds = [(0, fold) for fold in range(fold_count)], np.empty(len(sizes), np.intp)
    for group in order:
        load, group_folds[group] = loads[0]
        heapq.heapreplace(loads, (load + int(sizes[group]), loads[0][1]))
    return group_folds[groups]


@attrs.frozen
class Holdout(Split):
    """One stratified train/test split.

    Related rows, such as duplicates or one patient's visits, stay on one side to prevent leakage.
    """

    test_share: float = key(0.25, above=0, below=1, doc="The fraction of rows to test on.")
    seed: int = key(0, at_least=0, doc="The random seed.")

    def folds_of(self, data: Dataset) -> list[Fold]:
        permutation = _Permutation.from_dataset(
            data, find_split_groups(data), np.random.default_rng(self.seed)
        )
        return [permutation.split_by_fraction(self.test_share, _can_train_on_shards(data))]


@attrs.frozen
class RepeatedHoldout(Split):
    """Random training sets of specified sizes, each tested on the remaining rows: a learning curve.

    Within a repeat, each training set contains the smaller ones. The splits are stratified, and related rows
    stay on one side.
    """

    train_rows: tuple[int, ...] = key((), at_least=2, doc="The training set sizes. Default: 75% of the rows.")
    repeats: int = key(5, at_least=1, at_most=10_000, doc="The number of splits for each size.")
    test_rows: int | None = key(None, at_least=1, doc="Test on at most this many of the remaining rows.")
    seed: int = key(0, at_least=0, doc="The random seed.")

    def folds_of(self, data: Dataset) -> list[Fold]:
        if max(self.train_rows, default=0) >= len(data):
            qualifier = " in memory" if data.shards else ""
            raise LusiError(
                f"{self.describe()} requests {max(self.train_rows):,} training rows, but the data has "
                f"{len(data):,}{qualifier}. Lower `train_rows`, so that some rows remain for testing."
            )
        _check_fold_memory(self.repeats * (len(self.train_rows) + 1), len(data))
        rng, groups = np.random.default_rng(self.seed), find_split_groups(data)
        permutations = [_Permutation.from_dataset(data, groups, rng) for _ in range(self.repeats)]
        if not self.train_rows:
            with_shards = _can_train_on_shards(data)
            return [
                permutation.split_by_fraction(0.25, with_shards, self.test_rows)
                for permutation in permutations
            ]
        sizes = dict.fromkeys(self.train_rows)
        return [
            permutation.split_by_size(size, self.test_rows) for size in sizes for permutation in permutations
        ]


@attrs.frozen
class KFold(Split):
    """Stratified k-fold cross-validation: each row is tested once.

    Related rows are in the same fold, so the number of folds is at most the number of such groups.
    """

    folds: int = key(5, at_least=2, doc="The number of folds.")
    repeats: int = key(
        1, at_least=1, at_most=10_000, doc="The number of repetitions, each with a new shuffle."
    )
    seed: int = key(0, at_least=0, doc="The random seed.")

    def folds_of(self, data: Dataset) -> list[Fold]:
        if self.folds > len(data):
            raise LusiError(
                f"{self.describe()} requests {self.folds:,} folds of {len(data):,} rows. Lower `folds`."
            )
        _check_fold_memory(self.repeats * self.folds, len(data))
        rng, groups, folds = np.random.default_rng(self.seed), find_split_groups(data), []
        for _ in range(self.repeats):
            if groups is None:
                fold_ids = np.argsort(_shuffle_within_classes(compute_strata(data), rng)) % self.folds
            else:
                fold_ids = assign_group_folds(data, groups, self.folds, rng)
            folds += build_folds(fold_ids, _can_train_on_shards(data), groups)
        return folds


@attrs.frozen(eq=False)
class _Permutation:
    """A random order of the rows and one of their groups. The training set takes the first groups."""

    order: Array
    group_ranks: Array  # For each row in `order`: the position of its group.
    groups: Array | None

    @classmethod
    def from_dataset(cls, data: Dataset, groups: Array | None, rng: np.random.Generator) -> _Permutation:
        order = shuffle_stratified(compute_strata(data), rng)
        if groups is None:
            return cls(order, np.arange(len(order)), None)
        return cls(
            order,
            np.argsort(shuffle_stratified(_compute_group_strata(data, groups), rng))[groups[order]],
            groups,
        )

    def split_by_fraction(
        self, test_fraction: float, with_shards: bool, test_rows: int | None = None
    ) -> Fold:
        """Split between complete groups, as close to `test_fraction` as they allow."""
        size = compute_training_size(len(self.order), test_fraction)
        train, test = self._split_groups(
            1 + int(np.abs(self._accumulate_group_sizes() - size).argmin()), test_rows
        )
        return Fold(np.sort(train), test, size, with_shards, self.groups)

    def split_by_size(self, size: int, test_rows: int | None) -> Fold:
        """Train on exactly `size` rows. The other rows of their groups are in neither set."""
        cumulative_sizes = self._accumulate_group_sizes()
        min_groups = 1 if self.groups is None else min(_MIN_TRAINING_GROUPS, len(cumulative_sizes) // 2)
        train, test = self._split_groups(
            max(min_groups, 1 + int(np.searchsorted(cumulative_sizes, size))), test_rows
        )
        return Fold(np.sort(train[:size]), test, size, groups=self.groups)

    def _accumulate_group_sizes(self) -> Array:
        return np.cumsum(np.bincount(self.group_ranks))

    def _split_groups(self, training_group_count: int, test_rows: int | None) -> tuple[Array, Array]:
        """Return the rows of the first groups, and the last `test_rows` rows of the rest (never empty)."""
        is_training = self.group_ranks < min(training_group_count, self.group_ranks.max())
        reverse_order = self.order[np.argsort(-self.group_ranks, kind="stable")]
        return self.order[is_training], np.sort(reverse_order[: np.count_nonzero(~is_training)][:test_rows])


def shuffle_stratified(labels: Array, rng: np.random.Generator) -> Array:
    """Return a random order whose every prefix has the class proportions and, if possible, every class."""
    counts = np.bincount(labels)
    by_class = _shuffle_within_classes(labels, rng)
    classes = labels[by_class]
    ranks = np.arange(len(labels)) - (np.cumsum(counts) - counts)[classes]
    positions = (ranks + rng.random(len(counts))[classes]) / counts[classes]
    return by_class[np.argsort(positions - (ranks == 0), kind="stable")]


def compute_training_size(count: int, test_fraction: float) -> int:
    """Return how many of `count` rows to train on, leaving at least one on each side."""
    return min(max(round(count * (1 - test_fraction)), 1), count - 1)


def build_folds(fold_ids: Array, with_shards: bool = False, groups: Array | None = None) -> list[Fold]:
    """Return a fold for each distinct value of `fold_ids`, which tests on the rows with that value."""
    _check_fold_memory(len(distinct := np.unique(fold_ids)), len(fold_ids))
    return [
        Fold(
            np.flatnonzero(fold_ids != fold_id),
            np.flatnonzero(fold_ids == fold_id),
            None,
            with_shards,
            groups,
        )
        for fold_id in distinct
    ]


def _shuffle_within_classes(labels: Array, rng: np.random.Generator) -> Array:
    order = np.argsort(rng.random(len(labels)))
    # Short integers sort in linear time.
    narrow_labels = labels.astype(np.min_scalar_type(labels.max(initial=0)))
    return order[np.argsort(narrow_labels[order], kind="stable")]


def _check_fold_memory(fold_count: int, row_count: int) -> None:
    limits.check_memory(
        f"Making {fold_count:,} folds of {row_count:,} rows", 8 * fold_count * row_count, "Use fewer folds."
    )
