"""How many independent observations weighted, repeated or grouped rows amount to.

A weight of 3 is equivalent to three equal rows, and either may be one observation or three. Duplicates must
be held out together, or each would predict the other. Independent observations must be held out one at a
time, or a table of a few categories would lose an entire category. The estimated number of observations is a
continuous function of the weights.
"""

import numpy as np

from lusi_engine.data.dataset import Dataset
from lusi_engine.data.rows import Array

# Equal rows can be independent observations if this many are expected at random.
_MIN_EXPECTED_COLLISIONS = 0.05
_MAX_DISCRETE_VALUES = 16
# A value this frequent, such as the 0 of a one-hot column, does not distinguish rows.
_DOMINANT_FREQUENCY = 0.6
_MAX_SPARSE_OCCUPANCY, _MIN_SPARSE_SAMPLES = 0.25, 5
_MIN_SAMPLES_FOR_TIES = 25  # With fewer samples in a class, the smallest weights may be equal at random.
_CONFLICT_FRACTIONS = (0.01, 0.05)  # Between these, repeated rows change from duplicates to observations.
# Between these limits, weights change from counts of equal rows to survey weights.
_SURVEY_MEDIAN_WEIGHTS = (10, 30)
_SURVEY_FRACTIONAL_PARTS = (0.1, 0.18)  # The mean distance to a count. It is 0.25 for arbitrary numbers.


def compute_effective_size(
    weights: Array, observations: Array | float = 1.0, groups: Array | None = None
) -> Array:
    """Return Kish's effective sample size, (Σw)²/Σw², where each w is the weight of one independent unit.

    A weighted mean is as precise as an unweighted mean of that many independent rows.

    Parameters
    ----------
    weights : ndarray of shape (n_samples,) or (n_samples, n_subsets)
        Population weights. For a subset of the samples, set the other weights to 0.
    observations : ndarray of shape (n_samples,) or float
        The independent observations that each sample merges. Ignored if `groups` is set.
    groups : ndarray of shape (n_samples,), optional
        Group indices from 0. Each group counts as one unit, as if its rows were perfectly correlated.

    Returns
    -------
    ndarray of shape () or (n_subsets,)
        The effective size, which is 0 for an empty subset.
    """
    totals = weights.sum(axis=0)
    fractions = weights / np.where(totals > 0, totals, 1)
    if groups is None:
        squares = (np.square(fractions).T / observations).sum(axis=-1)
    else:
        group_fractions = np.zeros((groups.max(initial=0) + 1, *weights.shape[1:]))
        np.add.at(group_fractions, groups, fractions)
        squares = np.square(group_fractions).sum(axis=0)
    return np.asarray(1 / np.where(squares > 0, squares, np.inf))


def estimate_observation_counts(
    samples: Dataset, row_indices: Array, unmerged: Dataset, sample_indices: Array
) -> Array:
    """Estimate the number of independent observations (at least 1) in each sample.

    `unmerged` has the input rows.
    """
    weights = unmerged.weights / (1.0 if unmerged.importance is None else unmerged.importance)
    totals = np.bincount(sample_indices, weights)
    max_observations = _compute_max_observations(weights, sample_indices)
    if max_observations.max() < 1.5:
        return np.ones(len(samples))
    # Several samples in one distinct row show that independent rows do collide.
    has_collision = np.bincount(row_indices)[row_indices] > 1
    probabilities = _estimate_collision_probabilities(samples, row_indices)
    # Dependent columns make collisions more likely than that. Conflicting labels reveal it.
    probabilities = np.maximum(
        probabilities,
        _measure_label_conflicts(samples, row_indices, totals, probabilities) / (row_indices[-1] + 1),
    )
    # Expected rows per possible row value.
    occupancy = np.maximum(probabilities * (row_indices[-1] + 1), 2 * has_collision.mean())
    observation_weights = totals / max_observations  # The weight of one observation.
    max_observation_weights = observation_weights.copy()  # The largest plausible weight of one observation.
    for label in range(max(1, len(samples.classes))):
        in_class = samples.labels == label if samples.has_classes else np.ones(len(samples), bool)
        typical, upper = _estimate_observation_weight(
            totals[in_class], occupancy[in_class] < _MAX_SPARSE_OCCUPANCY
        )
        observation_weights[in_class], max_observation_weights[in_class] = (
            np.maximum(observation_weights[in_class], typical),
            np.maximum(observation_weights[in_class], upper),
        )
    repeats = np.maximum(totals / observation_weights, 1)
    expected = np.where(
        has_collision, np.maximum(probabilities * repeats.sum(), 1), probabilities * repeats.sum()
    )
    if not samples.has_classes:  # The target value must be equal too.
        expected *= _compute_value_frequencies(samples.labels, "number")
    independence = _interpolate_ramp(expected, _MIN_EXPECTED_COLLISIONS / 2, _MIN_EXPECTED_COLLISIONS)
    return 1 + (repeats - 1) * independence * _interpolate_ramp(totals / max_observation_weights, 1.5, 2)


def _compute_max_observations(weights: Array, sample_indices: Array) -> Array:
    """Return an upper bound on each sample's observations: each row counts as its weight, and at least as 1.

    If many rows are still repeated, and the weights are large or fractional, they are not counts of equal
    rows. Each row is then one observation, as in a survey, and a sample has the effective size of its rows.
    """
    counts = np.bincount(sample_indices, np.maximum(weights, 1))
    if len(counts) > 0.9 * len(weights):
        return counts
    fractions = weights / np.bincount(sample_indices, weights)[sample_indices]
    effective_sizes = 1 / np.bincount(sample_indices, np.square(fractions))
    survey_degree = np.maximum(
        _interpolate_ramp(np.median(weights), *_SURVEY_MEDIAN_WEIGHTS),
        _interpolate_ramp(
            np.abs(weights - np.rint(weights).clip(1)).clip(max=0.5).mean(), *_SURVEY_FRACTIONAL_PARTS
        ),
    )
    return counts * (effective_sizes / counts) ** survey_degree


def _estimate_observation_weight(totals: Array, is_sparse: Array) -> tuple[float, float]:
    """Return the typical and the largest weight of one observation in a class, or zeros if they are unknown.

    A sample with `is_sparse` is unlikely to repeat at random, so its weight is that of one observation.
    Without such samples, a minimum weight that many samples have in common is used: it is 2 in a file that
    was entered twice.
    """
    if is_sparse.sum() >= _MIN_SPARSE_SAMPLES:
        median, high = np.quantile(totals[is_sparse], [0.5, 0.8])
        return median, median * (high / median) ** 3
    if len(totals) < _MIN_SAMPLES_FOR_TIES:
        return 0.0, 0.0
    min_weight, low_quantile = np.quantile(totals, [0, 0.15])
    common_weight = float(min_weight * _interpolate_ramp(min_weight / low_quantile, 0.99, 1))
    return common_weight, common_weight


def _estimate_collision_probabilities(samples: Dataset, row_indices: Array) -> Array:
    """Return the probability that an unrelated row equals each sample's row, assuming independent columns."""
    first_indices = np.flatnonzero(np.diff(row_indices, prepend=-1))
    probabilities, max_rows = np.ones(len(first_indices)), max(len(first_indices), samples.weights.sum())
    for column, values in zip(samples.rows.columns, samples.rows.values.T, strict=True):
        if column.kind == "category" and len(np.unique(values[first_indices])) > 0.95 * len(first_indices):
            # This column determines the others, as a city determines its country.
            return np.full(len(samples), 1 / len(first_indices))
        if probabilities.max() * max_rows > _MIN_EXPECTED_COLLISIONS / 2:
            probabilities *= _compute_value_frequencies(values[first_indices], column.kind)
    return probabilities[row_indices]


def _measure_label_conflicts(
    samples: Dataset, row_indices: Array, totals: Array, probabilities: Array
) -> float:
    """Return from 0 to 1 how clearly the repeated rows of a discrete table are independent observations.

    Duplicates agree on their label. So the evidence is the fraction of repeated rows that have several
    labels, beyond the collisions that `probabilities` already predicts.
    """
    conflict_count = np.count_nonzero(np.bincount(row_indices) > 1)
    excess = conflict_count - 1 - probabilities.sum() * (row_indices[-1] + 1) / 2
    if excess <= 0 or not all(
        not column.has_texts and _is_discrete(np.unique(values[~np.isnan(values)]), column.kind)
        for column, values in zip(samples.rows.columns, samples.rows.values.T, strict=True)
    ):
        return 0.0
    repeated_count = np.count_nonzero(np.bincount(row_indices, totals) > 1.5 * totals.min())
    return float(_interpolate_ramp(excess / repeated_count, *_CONFLICT_FRACTIONS))


def _is_discrete(unique_values: Array, kind: str) -> bool:
    is_integer = kind != "date" and not (unique_values % 1 > 0).any()
    return is_integer or len(unique_values) <= _MAX_DISCRETE_VALUES


def _compute_value_frequencies(values: Array, kind: str) -> Array:
    """Return the relative frequency of each value. For a continuous column, a row does not count itself."""
    unique_values, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    frequencies = (counts[codes] - (not _is_discrete(unique_values, kind))) / len(values)
    return np.where(frequencies > _DOMINANT_FREQUENCY, 1.0, frequencies)


def _interpolate_ramp(value: Array | np.floating, start: float, end: float) -> Array:
    """Return 0 up to `start` and 1 from `end` on, with linear interpolation between them."""
    return np.clip((value - start) / (end - start), 0, 1)
