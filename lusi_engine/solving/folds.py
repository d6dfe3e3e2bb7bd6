"""Fold assignment: which samples are held out to obtain out-of-fold estimates."""

import numpy as np

from lusi_engine.data.rows import Array
from lusi_engine.solving.samples import UniqueSamples

HOLDOUT_FOLD_COUNT = 5
_MIN_ROWS_FOR_HOLDOUT = 5000  # With fewer distinct rows, refitting on every fold is cheap.
_MAX_HELD_OUT_SAMPLES = 10_000
_MIN_HELD_OUT_GROUPS = 50
_MIN_HELD_OUT_PER_CLASS = 10
_MAX_ESTIMATES = 2_000_000  # Samples × classes, over which a calibration iterates many times.


def select_holdout_masks(samples: UniqueSamples) -> list[Array]:
    """Return masks of groups to hold out: the last fifth or, if that has too few groups, all five folds.

    The list is empty for small data, where refitting on folds is cheap.
    """
    if (
        samples.distinct_row_count < _MIN_ROWS_FOR_HOLDOUT
        or not (ranks := _rank_groups_from_end(samples)).any()
    ):
        return []
    group_count = (
        np.searchsorted(
            np.cumsum(np.bincount(ranks)), min(len(samples) // HOLDOUT_FOLD_COUNT, _MAX_HELD_OUT_SAMPLES)
        )
        + 1
    )
    return (
        [ranks < group_count]
        if _MIN_HELD_OUT_GROUPS <= group_count <= ranks.max()
        else build_fold_masks(samples)
    )


def build_fold_masks(samples: UniqueSamples) -> list[Array]:
    """Return one mask of samples per fold, with groups assigned to the folds in rotation."""
    fold_indices = _rank_groups_from_end(samples) % HOLDOUT_FOLD_COUNT
    return [fold_indices == fold for fold in np.unique(fold_indices)]


def needs_every_row(samples: UniqueSamples, fold: Array) -> bool:
    """Return whether `fold` has too few samples of a class for calibration, and using all is affordable."""
    class_count = len(samples.data.classes)
    if not 0 < class_count * len(samples) <= _MAX_ESTIMATES:
        return False
    return bool(np.bincount(samples.data.labels[fold], minlength=class_count).min() < _MIN_HELD_OUT_PER_CLASS)


def _rank_groups_from_end(samples: UniqueSamples) -> Array:
    """Return for each sample how many groups end after its own.

    Without groups, each distinct row is a group.
    """
    groups = samples.row_indices if samples.units is None else samples.units
    _, ends, group_indices = np.unique(groups[::-1], return_index=True, return_inverse=True)
    return np.argsort(np.argsort(ends))[group_indices][::-1]


def compute_fold_fractions(labels: Array, observation_counts: Array, fold_count: int) -> Array:
    """Return the fraction of each sample that is in each stratified fold, with shape (folds, samples).

    The observations are sorted by label and assigned to the folds in rotation, so a sample that represents
    several observations can span several folds.
    """
    order, ends = np.argsort(labels, kind="stable"), np.empty_like(observation_counts)
    ends[order] = np.cumsum(observation_counts[order])
    last_indices = ends - 1 - np.arange(fold_count)[:, None]
    counts = last_indices // fold_count - (last_indices - observation_counts) // fold_count
    return counts / observation_counts
