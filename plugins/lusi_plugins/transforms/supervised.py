"""Metric learning: feature weights, rotations and widths from the gradients of small float32 kernel fits."""

from typing import Any, ClassVar

import attrs
import numpy as np

from lusi_engine import Array, Dataset, Rows, key, limits
from lusi_engine.data import assign_distinct_ids, make_numbered_columns
from lusi_engine.fitting import require_numeric
from lusi_engine.kinds import FittedTransform, Transform
from lusi_engine.linalg import Pairs, Triangle, gram, product
from lusi_engine.solving import (
    Noise,
    RegularInverse,
    UniqueSamples,
    merge_equal_rows,
    merge_samples,
    with_intercept,
)

_PROBE_GAMMA = 0.1
# The kernel is negligible beyond this distance, and products of its values would be slow subnormal numbers.
_MAX_DISTANCE = 20.0
_MAX_TARGET_COMPONENTS = 12

_SHRINKAGE = 0.1

_LEARNING_RATE = 0.6
_COLUMN_PRIOR_PRECISION = 3.0


def _make_rows_parameter() -> Any:
    return key(2000, at_least=2, at_most=10_000, doc="Learn from at most this many distinct rows.")


@attrs.frozen(eq=False)
class GradientProbe:
    """A subsample of distinct rows, centred, with their Y."""

    rows: Array
    targets: Array

    @classmethod
    def from_dataset(cls, data: Dataset, max_rows: int) -> GradientProbe:
        require_numeric(data.rows)
        if len(data) <= max_rows:  # All rows are used, so no shuffling is needed.
            merged = merge_equal_rows(data)[0]
            samples = UniqueSamples(merged, assign_distinct_ids(merged.rows.values), merged.weights)
        else:
            samples = merge_samples(data)[0].take_subsample(max_rows)
        rows = samples.data.rows.values[samples.first_indices]
        return cls(rows - rows.mean(axis=0, dtype=np.float64), samples.aggregate_rows()[1])

    def reduce_targets(self) -> Array:
        """Return the leading principal components of the targets."""
        left, values, _ = np.linalg.svd(self.targets - self.targets.mean(axis=0), full_matrices=False)
        return (left * values)[:, : max(1, min(_MAX_TARGET_COMPONENTS, int((values > 1e-9).sum())))].astype(
            "f"
        )

    def compute_distances(self, rows: Array) -> Array:
        rows = rows.astype(np.float32)
        return Pairs(rows, rows, ()).euclidean

    def compute_gradients(self, rows: Array) -> Array:
        """Return an exponential-kernel fit's gradients at `rows`: (rows · target components, columns)."""
        rows = (rows / (np.sqrt(rows.var(axis=0).sum()) or 1)).astype(np.float32)
        distances = self.compute_distances(rows)
        distances /= distances.mean() or 1
        kernel = np.exp(-np.minimum(distances, _MAX_DISTANCE))
        coefficients = with_intercept(_RidgeInverse(kernel, _PROBE_GAMMA), self.reduce_targets())[0].astype(
            "f"
        )
        kernel /= np.maximum(distances, 0.01, out=distances)
        np.fill_diagonal(kernel, 0)
        weighted_rows = product(kernel, (coefficients[:, :, None] * rows[:, None]).reshape(len(rows), -1))
        slopes = (
            weighted_rows.reshape(*coefficients.shape, -1)
            - (kernel @ coefficients)[:, :, None] * rows[:, None]
        )
        return slopes.reshape(-1, rows.shape[1]).astype(np.float64)


class _RidgeInverse(RegularInverse):
    """S = (K + 11ᵀ + γI)⁻¹ for kernel ridge regression, in float32."""

    def __init__(self, kernel: Array, gamma: float) -> None:
        shifted = Triangle(len(kernel), lambda row_slice: kernel[row_slice, : row_slice.stop] + 1, "f")
        super().__init__(shifted, Noise(np.full(len(kernel), gamma)))


@attrs.frozen(eq=False)
class FeatureWeights(FittedTransform):
    weights: Array

    def apply(self, rows: Rows) -> Rows:
        return attrs.evolve(rows, values=rows.values * self.weights)


@attrs.frozen
class Relevance(Transform):
    """Weight each column by its feature importance: the root mean square slope of a kernel fit along it.

    Then repeat.

    Irrelevant columns get small weights, even if the labels depend only on interactions. Scale the columns
    first.
    """

    supervised: ClassVar[bool] = True

    rounds: int = key(
        2, at_least=1, at_most=100, doc="The number of refits. More rounds make the weights more unequal."
    )
    rows: int = _make_rows_parameter()

    def fit(self, data: Dataset) -> FeatureWeights:
        probe, weights = GradientProbe.from_dataset(data, self.rows), np.ones(len(data.rows.columns))
        for _ in range(self.rounds):
            squares = np.square(probe.compute_gradients(probe.rows * weights)).mean(axis=0)
            if (squares * weights).any():
                weights *= np.sqrt(squares / np.mean(squares * weights**2))
        return FeatureWeights(weights)


@attrs.frozen(eq=False)
class Rotation(FittedTransform):
    matrix: Array

    def apply(self, rows: Rows) -> Rows:
        return Rows(rows.values @ self.matrix, make_numbered_columns("direction", self.matrix.shape[1]))


@attrs.frozen
class Rotate(Transform):
    """Whiten the features within classes, then stretch the directions in which a kernel fit varies.

    It suits correlated columns. Scale the columns first.
    """

    supervised: ClassVar[bool] = True

    rows: int = _make_rows_parameter()

    def fit(self, data: Dataset) -> Rotation:
        columns = len(data.rows.columns)
        limits.check_count(f"columns for {self.describe()}", columns, limits.ROTATED_COLUMNS)
        probe, span = GradientProbe.from_dataset(data, self.rows), None
        if columns > len(probe.rows):  # A fit varies only within the span of its rows.
            span = np.linalg.qr(probe.rows.T)[0]
            probe = attrs.evolve(probe, rows=probe.rows @ span)
        within = probe.rows - _compute_conditional_means(probe, data.has_classes)
        floor = 1e-6 * (probe.rows.var(axis=0).mean() or 1)
        values, vectors = np.linalg.eigh(within.T @ within / len(within))
        whitening = (
            vectors / np.sqrt(values.clip(0) + _SHRINKAGE * values.sum() / columns + floor) @ vectors.T
        )
        slopes = probe.compute_gradients(probe.rows @ whitening)
        values, vectors = np.linalg.eigh(slopes.T @ slopes)
        stretch = (values.clip(0) / values.mean()) ** 0.25 if values.any() else 1.0
        matrix = whitening @ (vectors * stretch) @ vectors.T
        return Rotation(matrix if span is None else span @ matrix)


def _compute_conditional_means(probe: GradientProbe, has_classes: bool) -> Array:
    """Return each row's expected features given its label: the class mean or, in regression, a linear fit."""
    if has_classes:
        return probe.targets @ (probe.targets.T @ probe.rows / probe.targets.sum(axis=0).clip(1e-9)[:, None])
    centred = probe.targets - probe.targets.mean(axis=0)
    return centred @ np.linalg.lstsq(centred, probe.rows)[0]


@attrs.frozen(eq=False)
class FittedWidths(FeatureWeights):
    gamma: float  # The γ that suits these widths, for rows of weight 1.


@attrs.frozen
class Widths(Transform):
    """Learn one length scale per column by gradient descent on the leave-one-out error.

    The error is that of kernel.matern with delta = 1. This is automatic relevance determination. It starts
    from the columns' current scales, so it works well after transform.relevance.
    """

    supervised: ClassVar[bool] = True

    steps: int = key(
        2, at_least=1, at_most=1000, doc="The number of gradient steps. Each costs a few factorisations."
    )
    rows: int = _make_rows_parameter()

    def fit(self, data: Dataset) -> FittedWidths:
        probe = GradientProbe.from_dataset(data, self.rows)
        initial_scale, targets = np.sqrt(1.5 / (probe.rows.var(axis=0).sum() or 1)), probe.reduce_targets()
        # The logarithms of each column's weight, of a common factor, and of √gamma.
        logs, first_moment, second_moment = np.zeros((3, probe.rows.shape[1] + 2))
        priors = np.r_[np.full(probe.rows.shape[1], _COLUMN_PRIOR_PRECISION), 1, 1]
        for step in range(1, self.steps + 1 if targets.any() else 0):
            rows = probe.rows * (initial_scale * np.exp(logs[:-2] + logs[-2]))
            negative_gradient = (
                _compute_negative_gradient(
                    probe, rows.astype("f"), targets, _PROBE_GAMMA * np.exp(2 * logs[-1])
                )
                - priors * logs
            )
            first_moment = 0.3 * first_moment + 0.7 * negative_gradient
            second_moment = 0.7 * second_moment + 0.3 * negative_gradient**2
            logs = (
                logs + _LEARNING_RATE * first_moment / (np.sqrt(second_moment / (1 - 0.7**step)) + 1)
            ).clip(-2.5, 2.5)
        return FittedWidths(
            initial_scale / np.sqrt(3) * np.exp(logs[:-2] + logs[-2]),
            float(_PROBE_GAMMA * np.exp(2 * logs[-1])),
        )


def _compute_negative_gradient(probe: GradientProbe, rows: Array, targets: Array, gamma: float) -> Array:
    """Return the negative gradient of the log leave-one-out error Σ(A/p)², scaled by the number of rows."""
    distances = np.minimum(probe.compute_distances(rows), _MAX_DISTANCE)
    decay = np.exp(-distances)
    inverse = _RidgeInverse(decay * (1 + distances), gamma).compute_p_matrix()
    p, coefficients = inverse.diagonal()[:, None], product(inverse, targets)
    errors = coefficients / p
    adjoint = product(inverse, errors / p)
    kernel_gradient = np.hstack([adjoint, coefficients]) @ np.hstack([coefficients, adjoint]).T / 2
    kernel_gradient -= gram(inverse * np.sqrt((errors**2 / p).sum(axis=1)))
    gamma_gradient = 2 * gamma * kernel_gradient.trace()
    kernel_gradient *= decay
    np.fill_diagonal(kernel_gradient, 0)
    column_gradient = 2 * (
        (product(kernel_gradient, rows) * rows).sum(axis=0) - kernel_gradient.sum(axis=1) @ rows**2
    )
    likelihood_scale = len(rows) * np.sqrt(targets.shape[1]) / (np.square(errors).sum() + 1e-9)
    return np.r_[column_gradient, column_gradient.sum(), gamma_gradient] * likelihood_scale
