"""Merges equal training rows into weighted unique samples, in an order that depends only on their content.

A unique sample (`training.cases`) represents all rows with equal features, label and group. A distinct row
represents all rows with equal features, and is one row of K. A group (`units`) is a set of samples that are
held out together.
"""

import attrs
import numpy as np

from lusi_engine.data.dataset import Dataset
from lusi_engine.data.groups import (
    assign_distinct_ids,
    assign_row_ids,
    compute_group_minima,
    rank_within_groups,
    to_dense_ids,
)
from lusi_engine.data.rows import Array
from lusi_engine.linalg import make_slices
from lusi_engine.solving.observations import compute_effective_size, estimate_observation_counts

_SHARD_ROWS = 25_000
_MIN_IN_MEMORY_PER_CLASS = 20  # This many samples of every class are never streamed.
_MIN_SUBSAMPLE_GROUPS = 30  # If the data has that many.

_REGRESSION_STRATA = 10
# The first rows of a rare class are moved to the front, about this many rows apart.
_MAX_EARLY_RARE_ROWS = 20
_RARE_ROW_SPACING = 200


@attrs.frozen(eq=False)
class UniqueSamples:
    """One weighted row per unique sample, ordered so that every prefix is a stratified subsample."""

    data: Dataset
    row_indices: Array  # The index of each sample's distinct row, non-decreasing.
    # The weight removed when a sample is held out: all of it for duplicates, else one row's.
    held_out_weights: Array
    # Group indices from 0. A group's samples are held out together, with their full weight.
    units: Array | None = None
    observations: Array = attrs.field()  # Independent observations per sample. Duplicates add none.

    @observations.default
    def _compute_default_observations(self) -> Array:
        return self.data.weights / self.held_out_weights

    def __len__(self) -> int:
        return len(self.row_indices)

    @property
    def distinct_row_count(self) -> int:
        return int(self.row_indices[-1]) + 1

    @property
    def first_indices(self) -> Array | slice:
        """The index of the first sample of each distinct row."""
        return (
            slice(None)
            if self.distinct_row_count == len(self)
            else np.flatnonzero(np.diff(self.row_indices, prepend=-1))
        )

    @property
    def row_weight(self) -> float:
        """The mean weight of one independent row."""
        return float(self.data.weights.sum() / self.observations.sum())

    @property
    def effective_size(self) -> float:
        """The number of independent, unweighted rows that would estimate a mean equally well."""
        return float(compute_effective_size(self.data.weights, self.observations, self.units))

    def remove_class_weights(self) -> UniqueSamples:
        """Return the samples with the weights that describe the population, as scores need."""
        if (importance := self.data.importance) is None:
            return self
        data = attrs.evolve(self.data, weights=self.data.weights / importance, importance=None)
        return attrs.evolve(self, data=data, held_out_weights=self.held_out_weights / importance)

    def compute_class_weights(self) -> Array:
        """Return the total weight of each class in each distinct row."""
        counts = np.zeros((self.distinct_row_count, len(self.data.classes)))
        np.add.at(counts, (self.row_indices, self.data.labels), self.data.weights)
        return counts

    def aggregate_rows(self) -> tuple[Array, Array]:
        """Return the total weight and the mean Y of each distinct row."""
        starts = np.flatnonzero(np.diff(self.row_indices, prepend=-1))
        weights = np.add.reduceat(self.data.weights, starts)
        sums = np.add.reduceat(self.data.weights[:, None] * self.data.targets(), starts)
        return weights, sums / weights[:, None]

    def get_sample_slice(self, row_slice: slice) -> slice:
        """Return the slice of the samples that belong to the distinct rows in `row_slice`."""
        return slice(*np.searchsorted(self.row_indices, [row_slice.start, row_slice.stop]).tolist())

    def find_group_boundary(self, row_index: int) -> int:
        """Return the distinct-row index nearest to `row_index` that separates two groups.

        It has rows on both sides if any boundary does. Only equal rows that are shared by several groups can
        span it.
        """
        if self.units is None or not 0 < row_index < self.distinct_row_count:
            return row_index
        boundaries = 1 + np.flatnonzero(np.diff(compute_group_minima(self.units, self.row_indices)))
        return int(boundaries[np.abs(boundaries - row_index).argmin()]) if len(boundaries) else row_index

    def take_subsample(self, max_rows: int) -> UniqueSamples:
        """Return the samples of `select_subsample`, without shards."""
        return self.take(self.select_subsample(max_rows))

    def select_subsample(self, max_rows: int) -> Array | slice:
        """Select the samples of at most `max_rows` distinct rows: the first rows, or the first groups.

        If too few complete groups would fit, select an equal fraction of each of a larger number of groups.
        """
        if self.units is None or max_rows >= self.distinct_row_count:
            return self.get_sample_slice(slice(0, max_rows))
        row_groups = compute_group_minima(self.units, self.row_indices)
        sizes = np.bincount(row_groups)
        group_count = max(
            _MIN_SUBSAMPLE_GROUPS, int(np.searchsorted(np.cumsum(sizes), max_rows, side="right"))
        )
        priorities = np.where(
            row_groups < group_count, rank_within_groups(row_groups) / sizes[row_groups], np.inf
        )
        selected_rows = np.argsort(priorities, kind="stable")[:max_rows]
        return np.isin(self.row_indices, selected_rows) & (self.units < group_count)

    def move_to_shards(self, max_rows: int) -> UniqueSamples:
        """Move all but about `max_rows` distinct rows to shards, which bounds the memory for features."""
        in_memory = self.row_indices < self.find_group_boundary(max_rows)
        if self.data.has_classes:
            in_memory |= rank_within_groups(self.data.labels) < _MIN_IN_MEMORY_PER_CLASS
        if self.units is None:
            in_memory = np.isin(self.row_indices, self.row_indices[in_memory])
        else:  # A group that only shares a row with the retained groups is streamed entirely.
            in_memory = np.isin(
                self.units, compute_group_minima(self.units, self.row_indices)[self.row_indices[in_memory]]
            )
        retained, streamed = self.take(in_memory), self.data.take(~in_memory)
        shards = (
            _InMemoryShard(streamed.take(row_slice)) for row_slice in make_slices(len(streamed), _SHARD_ROWS)
        )
        return attrs.evolve(retained, data=attrs.evolve(retained.data, shards=(*shards, *self.data.shards)))

    def split_folds(self, fold_count: int) -> list[Array]:
        """Return disjoint index sets of complete groups, stratified by class or by target value."""
        groups = np.arange(len(self)) if self.units is None else self.units
        by_label = np.argsort(np.bincount(groups, self.data.labels) / np.bincount(groups), kind="stable")
        fold_indices = (np.argsort(by_label) % fold_count)[groups]
        return [np.flatnonzero(fold_indices == fold) for fold in range(min(fold_count, len(by_label)))]

    def exclude_samples(self, held_out: Array) -> UniqueSamples:
        """Return the samples that remain when `held_out` and the rest of their groups are removed."""
        if self.units is None:
            weights = self.data.weights.copy()
            weights[held_out] -= self.held_out_weights[held_out]
            reweighted = UniqueSamples(
                attrs.evolve(self.data, weights=weights), self.row_indices, self.held_out_weights
            )
            remaining = reweighted.take(weights > 1e-9 * self.held_out_weights)
        else:
            remaining = self.take(~np.isin(self.units, self.units[held_out]))
        if self.data.dependence and self.data.dependence.in_shards:
            return remaining
        return attrs.evolve(remaining, data=attrs.evolve(remaining.data, shards=self.data.shards))

    def take(self, selection: Array | slice) -> UniqueSamples:
        """Return the selected samples in their order, with rows and groups renumbered from 0."""
        groups = None if self.units is None else to_dense_ids(self.units[selection])
        data, row_indices = self.data.take(selection), to_dense_ids(self.row_indices[selection])
        return UniqueSamples(
            data, row_indices, self.held_out_weights[selection], groups, self.observations[selection]
        )


@attrs.frozen(eq=False)
class _InMemoryShard:
    data: Dataset

    @property
    def count(self) -> int:
        return len(self.data)

    def read(self) -> Dataset:
        return self.data


def merge_samples(data: Dataset, reorder_classes: bool = False) -> tuple[UniqueSamples, Array]:
    """Return the unique samples of `data`, and the sample index of each input row.

    With `reorder_classes`, the order of the classes depends on the rows and not on the class names.
    """
    row_ids, strata = assign_row_ids(data.rows), compute_strata(data)
    distinct_row_count = int(row_ids.max()) + 1
    row_ids = _shuffle_stratified(row_ids, strata, distinct_row_count)
    if reorder_classes and data.has_classes and not data.shards:
        order = np.argsort(np.bincount(data.labels, data.weights * np.sqrt(row_ids + 1), len(data.classes)))
        data = attrs.evolve(data, labels=np.argsort(order)[data.labels], classes=data.classes[order])
    if data.groups is not None:
        groups = _rank_groups_by_content(to_dense_ids(data.groups), row_ids, strata)
        data = attrs.evolve(data, groups=groups)
        # A group's rows are consecutive. A row shared by several groups is ordered with the first of them.
        row_ids = to_dense_ids(compute_group_minima(groups, row_ids)[row_ids] * distinct_row_count + row_ids)
    merged, sample_indices = merge_equal_rows(data, row_ids)
    row_indices = compute_group_minima(row_ids, sample_indices)
    observations = estimate_observation_counts(merged, row_indices, data, sample_indices)
    if merged.groups is None:
        return UniqueSamples(merged, row_indices, merged.weights / observations), sample_indices
    if data.dependence and data.dependence.kind == "copies":
        observations /= np.bincount(merged.groups)[merged.groups]
    return UniqueSamples(merged, row_indices, merged.weights, merged.groups, observations), sample_indices


def merge_equal_rows(data: Dataset, row_ids: Array | None = None) -> tuple[Dataset, Array]:
    """Merge equal rows of one label and group into weighted rows, and return each input row's new index.

    The result is sorted by `row_ids`, which equal rows share, then by label and by group.
    """
    row_ids = assign_distinct_ids(data.rows.values) if row_ids is None else row_ids
    labels = data.labels if data.has_classes else to_dense_ids(data.labels)
    sample_indices = to_dense_ids(row_ids * (int(labels.max()) + 1) + labels)
    if data.groups is not None:
        sample_indices = to_dense_ids(sample_indices * len(data) + to_dense_ids(data.groups))
    first_indices = compute_group_minima(np.arange(len(data)), sample_indices)
    return attrs.evolve(
        data.take(first_indices), weights=np.bincount(sample_indices, data.weights), shards=data.shards
    ), sample_indices


def compute_strata(data: Dataset) -> Array:
    """Return each row's stratum for stratified sampling: its class, or the decile of its target value."""
    if data.has_classes:
        return data.labels
    unique_values, ranks = np.unique(data.labels, return_inverse=True)
    return ranks * min(_REGRESSION_STRATA, len(unique_values)) // len(unique_values)


def _rank_groups_by_content(groups: Array, row_ids: Array, strata: Array) -> Array:
    """Return new group indices that depend on the groups' rows and not on their names."""
    distinct_row_count = int(row_ids.max()) + 1
    pairs = np.unique(groups * distinct_row_count + row_ids)
    signatures = np.bincount(pairs // distinct_row_count, np.sqrt(pairs % distinct_row_count + 1))
    return _shuffle_stratified(
        np.argsort(np.argsort(signatures, kind="stable"))[groups], strata, distinct_row_count
    )


def _shuffle_stratified(items: Array, strata: Array, row_count: int) -> Array:
    """Return new indices for `items` (rows or groups), in a stratified random order.

    `items` and `strata` have one entry per data row. An item in several strata is assigned to the rarest.
    """
    rng, item_count, stratum_count = np.random.default_rng(0), int(items.max()) + 1, int(strata.max()) + 1
    items = rng.permutation(item_count)[items]
    pairs = items * stratum_count + strata
    item, stratum = np.divmod(np.unique(pairs) if item_count < len(items) else pairs, stratum_count)
    # The content breaks ties.
    rarity = np.bincount(stratum) + np.bincount(stratum, np.sqrt(item)) / item_count**2
    item_strata = compute_group_minima(np.argsort(np.argsort(rarity))[stratum], item)
    ranks, sizes = rank_within_groups(item_strata), np.bincount(item_strata)[item_strata]
    sort_keys = (ranks + rng.random(item_count)) / sizes
    is_early = (
        (ranks < np.minimum(_MAX_EARLY_RARE_ROWS, sizes / 2))
        & (sizes * _RARE_ROW_SPACING < row_count)
        & (sizes < item_count / 20)
    )
    sort_keys[is_early] = ranks[is_early] * _RARE_ROW_SPACING / row_count
    new_ids = np.empty(item_count, dtype=np.intp)
    new_ids[np.argsort(sort_keys, kind="stable")] = np.arange(item_count)
    return new_ids[items]
