"""Background rows: the reference distribution of Shapley values and partial dependence.

A sample of the training rows is embedded so that rows that the model treats similarly are close, and kernel
herding selects the background in that space.

A model file must not contain training rows, so it stores synthetic ones. The sample is partitioned into
clusters of similar rows, and each column is drawn independently within a cluster. A synthetic row thus mixes
several real rows, and the columns keep their marginal distributions and much of their dependence.
"""

from collections.abc import Iterator
from typing import Self

import attrs
import numpy as np

from lusi_engine.data.dataset import Dataset
from lusi_engine.data.groups import assign_distinct_ids, assign_row_ids
from lusi_engine.data.rows import Array, Column, Rows
from lusi_engine.fitting.model import Model
from lusi_engine.inspection.shapley import MAX_EXACT_COLUMNS, compute_background_size
from lusi_engine.linalg import solve_ridge
from lusi_engine.parsing.profiles import merge_rare_levels, round_to_quantiles

_SAMPLE_ROWS, _MAX_SCANNED_ROWS, _MAX_SCANNED_CELLS = 600, 10_000, 2**20
_QUANTILE_COUNT = 100
_MAX_EMBEDDED_CATEGORIES, _MAX_EMBEDDED_FEATURES = 8, 100
# Relative to the maximum relevance: a feature may have a nonlinear effect that ridge regression misses.
_RELEVANCE_FLOOR = 0.1

_MIN_CLUSTER_ROWS = 8  # Distinct rows.
_SYNTHETIC_ROWS = 600

_MAX_EXACT_BACKGROUND_ROWS = 500
# With many columns, all rows are used up to this multiple of the default background size.
_FULL_BACKGROUND_FACTOR = 1.6
_HERDING_PASSES = 3


def compute_row_frequencies(data: Dataset) -> Array:
    """Return the weight of each row without its class weight."""
    if data.importance is None:
        return data.weights
    return data.weights / np.where(data.importance > 0, data.importance, 1)


@attrs.frozen(eq=False)
class TrainingSample:
    """A weighted sample of the distinct training rows."""

    rows: Rows
    coarsened_rows: (
        Rows  # The same rows without free text, and with numbers rounded so that they identify no row.
    )
    normalised_weights: Array

    @classmethod
    def from_dataset(cls, data: Dataset, columns: tuple[Column, ...]) -> Self:
        """Sample rows in proportion to their weights. The row order matters only for very large data sets."""
        weights, max_rows = (
            compute_row_frequencies(data),
            int(np.clip(_MAX_SCANNED_CELLS // len(columns), _SAMPLE_ROWS, _MAX_SCANNED_ROWS)),
        )
        selected = np.flatnonzero(weights)
        if len(selected) > max_rows:
            selected = np.random.default_rng(0).choice(selected, max_rows, replace=False)
        rows = merge_rare_levels(data.rows.take(selected), columns)
        _, first_indices, distinct_indices = np.unique(
            assign_row_ids(rows), return_index=True, return_inverse=True
        )
        normalised_weights = np.bincount(distinct_indices, weights[selected]) / weights[selected].sum()
        if len(first_indices) > _SAMPLE_ROWS:
            sampled, counts = np.unique(
                sample_by_inverse_cdf(normalised_weights, (np.arange(_SAMPLE_ROWS) + 0.5) / _SAMPLE_ROWS),
                return_counts=True,
            )
            first_indices, normalised_weights = first_indices[sampled], counts / _SAMPLE_ROWS
        coarsened_values = round_to_quantiles(rows, _QUANTILE_COUNT).values[first_indices]
        return cls(rows.take(first_indices), _remove_free_text(coarsened_values, columns), normalised_weights)

    @property
    def rows_without_text(self) -> Rows:
        return _remove_free_text(self.rows.values, self.coarsened_rows.columns)


def _remove_free_text(values: Array, columns: tuple[Column, ...]) -> Rows:
    return Rows(np.where([column.has_texts for column in columns], np.nan, values), columns)


def sample_by_inverse_cdf(weights: Array, quantiles: Array) -> Array:
    """Return the index at which the cumulative normalised `weights` reach each of `quantiles`, in [0, 1]."""
    return np.searchsorted(np.cumsum(weights) / weights.sum(), quantiles).clip(max=len(weights) - 1)


def embed_rows(rows: Rows, predictions: Array) -> Array:
    """Return coordinates for `rows`: the predictions, and features scaled by their relevance."""
    features = np.hstack(
        [*map(_encode_column, rows.columns, rows.values.T, strict=True), np.ones((len(rows), 1))]
    )
    features = (features - features.mean(axis=0)) / np.where(
        np.ptp(features, axis=0), features.std(axis=0), 1
    )
    outputs = _scale_to_unit_norm(predictions - predictions.mean(axis=0))
    features = features[:, np.argsort(-np.square(features.T @ outputs).sum(axis=1))[:_MAX_EMBEDDED_FEATURES]]
    coefficients = solve_ridge(features.T @ features, features.T @ outputs, 0.1 * len(rows))
    relevance = np.linalg.norm(coefficients, axis=1)
    return np.hstack(
        [outputs, 2 * _scale_to_unit_norm(features * (relevance + _RELEVANCE_FLOOR * relevance.max()))]
    )


def _encode_column(column: Column, values: Array) -> Array:
    """Return one-hot or polynomial rank features, with a missing-value indicator if needed."""
    if column.has_texts:
        return np.empty((len(values), 0))
    is_missing = np.isnan(values)
    distinct, counts = np.unique(values[~is_missing], return_counts=True)
    if column.kind == "category":
        features = list(
            values == distinct[np.argsort(-counts, kind="stable")[:_MAX_EMBEDDED_CATEGORIES], None]
        )
    else:
        ranks = np.append((np.cumsum(counts) - counts / 2) / counts.sum(), 0.5)
        centred = ranks[np.searchsorted(distinct, values)] - 0.5
        features = [centred, centred**2, centred**3]
    return np.array([*features, *[is_missing] * bool(is_missing.any())], np.float64).T


def _scale_to_unit_norm(centred: Array) -> Array:
    centred = centred / (np.abs(centred).max() or 1)
    return centred / (np.sqrt(np.square(centred).sum(axis=1).mean()) or 1)


def generate_synthetic_rows(real: Rows, normalised_weights: Array, embedding: Array) -> Rows:
    """Return rows that resemble the weighted `real` rows, whose coordinates are `embedding`."""
    rng, clusters = np.random.default_rng(0), _partition_rows(embedding, np.arange(len(real)))
    values = np.vstack(
        [
            _sample_columns_independently(real.values[cluster], normalised_weights[cluster], rng)
            for cluster in clusters
        ]
    )
    # A synthetic row may equal a real one. It is retained only if that row is common, or if the columns allow
    # few other rows.
    distinct_indices = assign_distinct_ids(np.vstack([real.values, values]))
    matched_weights = np.bincount(distinct_indices[: len(real)], normalised_weights, len(distinct_indices))[
        distinct_indices[len(real) :]
    ]
    matches_unique_row = (matched_weights > 0) & (matched_weights < 1.5 * normalised_weights.min())
    return Rows(values[~matches_unique_row] if matches_unique_row.mean() < 0.5 else values, real.columns)


def _partition_rows(embedding: Array, indices: Array) -> Iterator[Array]:
    """Yield clusters of `indices`, by recursive bisection along the first principal component."""
    if len(indices) < 2 * _MIN_CLUSTER_ROWS:
        yield indices
        return
    centred = embedding[indices] - embedding[indices].mean(axis=0)
    projection = centred[:, centred.var(axis=0).argmax()]
    for _ in range(5):  # Power iteration.
        projection = centred @ (centred.T @ projection) / len(indices)
    for half in np.array_split(indices[np.argsort(projection, kind="stable")], 2):
        yield from _partition_rows(embedding, half)


def _sample_columns_independently(
    values: Array, normalised_weights: Array, rng: np.random.Generator
) -> Array:
    """Return rows in which each column has its distribution in `values`, shuffled independently."""
    count = max(1, round(_SYNTHETIC_ROWS * normalised_weights.sum()))
    return rng.permuted(
        values[sample_by_inverse_cdf(normalised_weights, (np.arange(count) + rng.random()) / count)], axis=0
    )


def build_full_background(data: Dataset) -> Rows | None:
    """Return all rows, repeated by weight, or None if there are too many or a weight is no count."""
    column_count, weights = len(data.rows.columns), compute_row_frequencies(data)
    counts = weights / min(1, weights[weights > 0].min())
    max_rows = (
        _MAX_EXACT_BACKGROUND_ROWS
        if column_count <= MAX_EXACT_COLUMNS
        else _FULL_BACKGROUND_FACTOR * compute_background_size(column_count)
    )
    if data.shards or counts.sum() > max_rows + 0.5 or not np.allclose(counts, np.rint(counts)):
        return None
    return data.rows.take(np.repeat(np.arange(len(data)), np.rint(counts).astype(np.intp)))


def select_background(model: Model, sample: TrainingSample) -> Rows:
    """Return a background of real training rows."""
    embedding = embed_rows(sample.rows, model.predictions(sample.rows))
    return sample.rows.take(
        _select_by_herding(
            embedding, embedding, sample.normalised_weights, compute_background_size(len(model.columns))
        )
    )


def generate_synthetic_background(model: Model, sample: TrainingSample) -> Rows:
    """Return a background of synthetic rows, which a model file may store.

    Their free-text columns are missing.
    """
    real = sample.rows_without_text
    real_predictions = model.predictions(real)
    synthetic = generate_synthetic_rows(
        sample.coarsened_rows, sample.normalised_weights, embed_rows(real, real_predictions)
    )
    combined = Rows(np.vstack([real.values, synthetic.values]), model.columns)
    embedding = embed_rows(combined, np.vstack([real_predictions, model.predictions(synthetic)]))
    count = compute_background_size(len(model.columns))
    return synthetic.take(
        _select_by_herding(embedding[len(real) :], embedding[: len(real)], sample.normalised_weights, count)
    )


def _select_by_herding(candidates: Array, targets: Array, target_weights: Array, count: int) -> Array:
    """Return the indices of `count` candidates whose kernel mean approximates that of `targets`.

    This is kernel herding: each index in turn is replaced by the one that minimises the discrepancy.
    """
    similarity, target_means = (
        _compute_herding_kernel(candidates, candidates),
        _compute_herding_kernel(candidates, targets) @ target_weights,
    )
    selected, totals, half_diagonal = (
        np.zeros(count, np.intp),
        np.zeros(len(candidates)),
        similarity.diagonal() / 2,
    )
    for step in range(_HERDING_PASSES * count):
        index = step % count
        if step >= count:
            totals -= similarity[selected[index]]
        selected[index] = (totals + half_diagonal - min(step + 1, count) * target_means).argmin()
        totals += similarity[selected[index]]
    return selected


def _compute_herding_kernel(left: Array, right: Array) -> Array:
    products = left @ right.T
    squared_distances = np.square(left).sum(axis=1)[:, None] + np.square(right).sum(axis=1) - 2 * products
    return products + 5 * np.exp(-squared_distances / 10)
