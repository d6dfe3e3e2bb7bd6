"""The linear machine of Senko's lecture 2, trained by the relaxation algorithm.

Row i of class y gives the block of inequalities (W_y − W_j)·z_i ≥ 1 for j ≠ y, where z_i is the row with a
constant, scaled so that each inequality has unit norm. The algorithm seeks the weights that satisfy the most
complete blocks. Its step is W ← W + μΔ, where Δ sums the coefficients of the violated inequalities and μ is
their total violation divided by ‖Δ‖². The matrix of inequalities is never formed.
"""

from itertools import takewhile
from typing import Any, Literal

import attrs
import numpy as np
lazy from scipy.linalg.lapack import dpotrf, dtrtri

from lusi_engine import Array, Dataset, LusiError, key
from lusi_engine.fitting import TransformChain
from lusi_engine.kinds import Transform
from lusi_engine.linalg import make_slices
from lusi_engine.solving import merge_equal_rows
from lusi_plugins.baselines.base import (
    FeatureEstimator,
    FittedFeatureEstimator,
    PreparedData,
    TemperatureScaling,
    fit_temperature_scaling,
)
from lusi_plugins.text.transforms import add_text_transforms
from lusi_plugins.transforms.encoding import Encode
from lusi_plugins.transforms.scaling import FittedScaling

StopReason = Literal["all blocks hold", "iteration limit", "stalled"]

# Later rounds refine the best weights: they start from a narrower margin and take shorter steps.
_REFINEMENT_WEIGHT_SCALE, _REFINEMENT_STEP_SIZE = 1.5, 0.3
_FINAL_ACTIVE_FRACTION = 0.05
_MIN_RELATIVE_GAIN = (
    1e-6  # A smaller gain comes from rows of negligible weight, which must not change the model.
)
_DIVERGENCE_THRESHOLD = 1e12
_MAX_DILATION_ENTRIES = 2**24

_MAX_WHITENED_FEATURES = 2000
_WHITENING_ROWS_PER_FEATURE = 200
_TEMPERATURE_ROWS = 500
_LATER_N_ITER_NO_CHANGE = 20


@attrs.frozen(eq=False)
class InequalitySystem:
    """The system (3) of the lecture."""

    points: Array  # (features + 1, rows): z_i in each column.
    labels: Array
    counts: Array
    true_class_indices: Array  # The index of each row's true class in a flattened (classes, rows) matrix.

    @classmethod
    def from_points(cls, points: Array, labels: Array, counts: Array) -> InequalitySystem:
        """Build the system from each row's features and constant. `points` is normalised in place."""
        points /= np.sqrt(2 * np.einsum("ij,ij->j", points, points))
        return cls(points, labels, counts, labels * len(labels) + np.arange(len(labels)))

    def compute_score_differences(self, weights: Array) -> Array:
        """Return (classes, rows): each other class's score minus the true class's score."""
        excess = weights @ self.points
        excess -= excess.take(self.true_class_indices)
        excess.ravel()[self.true_class_indices] = -np.inf
        return excess

    def sum_violations(self, weights: Array, score_differences: Array, counts: Array) -> tuple[Array, float]:
        """Return Δ, the sum of the violated inequalities' coefficients, and their total violation."""
        signs = (score_differences > -1) * -counts
        row_totals = -signs.sum(axis=0)
        signs.ravel()[self.true_class_indices] = row_totals
        delta = signs @ self.points.T
        return delta, float(row_totals.sum() - np.vdot(delta, weights))


class SpaceDilation:
    """Shor's space dilation: steps are taken in coordinates W = Bu, with B the whitening times I + Σ aₖbₖᵀ.

    When Δ opposes earlier steps, the weights would oscillate. B is then dilated until the two directions are
    orthogonal, so that the next step undoes neither.
    """

    def __init__(self, size: int, whitening: Array | None) -> None:
        self._whitening = whitening
        capacity = max(1, min(1000, _MAX_DILATION_ENTRIES // size))
        self._left, self._right = np.empty((2, capacity, size))
        self._count = 0
        self._last = self._earlier = np.zeros(size)

    def compute_step(self, delta: Array, violation: float) -> Array | None:
        """Return μΔ in these coordinates, or None if two sums of inequalities contradict each other."""
        if self._count == len(self._left):
            self._count, self._last, self._earlier = 0, 0 * self._last, 0 * self._last
        direction = (delta if self._whitening is None else delta @ self._whitening.T).flatten()
        if self._count:
            direction += (self._left[: self._count] @ direction) @ self._right[: self._count]
        if not (norm := np.sqrt(direction @ direction)):
            return None
        direction /= norm
        length = violation / norm
        opposed = max(-float(self._earlier @ direction), 0) * self._earlier
        opposed += max(-float(self._last @ direction), 0) * self._last
        if size := np.sqrt(opposed @ opposed):
            opposed /= size
            cosine = opposed @ direction
            if cosine < 1e-12 - 1:
                return None
            sine = np.sqrt(1 - cosine**2)
            self._left[self._count] = self._apply_dilation(
                (1 / sine - 1) * direction - cosine / sine * opposed
            )
            self._right[self._count] = direction
            self._count += 1
            length, opposed = length / sine, (opposed - cosine * direction) / sine
        self._last, self._earlier = direction, opposed
        step = (length * self._apply_dilation(direction)).reshape(delta.shape)
        return step if self._whitening is None else step @ self._whitening

    def _apply_dilation(self, vector: Array) -> Array:
        return vector + (self._right[: self._count] @ vector) @ self._left[: self._count]


@attrs.define
class RelaxationSearch:
    """Runs rounds of relaxation and records the best weights."""

    system: InequalitySystem
    best_weights: Array
    max_iterations: int
    use_dilation: bool
    whitening: Array | None
    satisfied: float = 0.0
    history: list[tuple[int, float]] = attrs.Factory(list)  # Each iteration's round and satisfied blocks.

    def run_rounds(
        self, round_count: int, first_n_iter_no_change: int, later_n_iter_no_change: int
    ) -> StopReason:
        """Run the search: first on all blocks, then excluding more of the most violated each round."""
        is_satisfied = self.system.compute_score_differences(self.best_weights).max(axis=0) < 0
        self.satisfied = float(self.system.counts @ is_satisfied)
        if is_satisfied.all():
            return "all blocks hold"
        stop_reason = self._run_round(0, self.best_weights, self.system.counts, 1.0, first_n_iter_no_change)
        for round_index in range(1, round_count):
            if stop_reason != "stalled":
                break
            active_counts = self._exclude_worst_blocks(
                1 - _FINAL_ACTIVE_FRACTION ** (round_index / (round_count - 1))
            )
            stop_reason = self._run_round(
                round_index,
                _REFINEMENT_WEIGHT_SCALE * self.best_weights,
                active_counts,
                _REFINEMENT_STEP_SIZE,
                later_n_iter_no_change,
            )
        return stop_reason

    def _run_round(
        self, round_index: int, weights: Array, counts: Array, step_size: float, n_iter_no_change: int
    ) -> StopReason:
        dilation = SpaceDilation(weights.size, self.whitening) if self.use_dilation else None
        score_differences, stalled_count = self.system.compute_score_differences(weights), 0
        while stalled_count < n_iter_no_change:
            if len(self.history) == self.max_iterations:
                return "iteration limit"
            delta, violation = self.system.sum_violations(weights, score_differences, counts)
            if violation <= 0 or np.abs(delta).max() < 1e-14 * counts.sum() / len(counts):
                break
            step = (
                dilation.compute_step(delta, violation)
                if dilation
                else violation / np.vdot(delta, delta) * delta
            )
            if step is None:
                break
            weights = weights + step_size * step
            if np.abs(weights).max() > _DIVERGENCE_THRESHOLD:
                break
            score_differences = self.system.compute_score_differences(weights)
            is_satisfied = score_differences.max(axis=0) < 0
            satisfied = float(self.system.counts @ is_satisfied)
            self.history.append((round_index, satisfied))
            stalled_count += 1
            if (done := is_satisfied.all()) or satisfied > self.satisfied * (1 + _MIN_RELATIVE_GAIN):
                self.best_weights, self.satisfied, stalled_count = weights, satisfied, 0
            if done:
                return "all blocks hold"
        return "stalled"

    def _exclude_worst_blocks(self, fraction: float) -> Array:
        """Return the counts, with zero for the most violated `fraction` of the violated blocks."""
        worst, counts = (
            self.system.compute_score_differences(self.best_weights).max(axis=0),
            self.system.counts.copy(),
        )
        failing = np.flatnonzero(worst >= 0)
        failing = failing[np.argsort(-worst[failing], kind="stable")]
        within = np.cumsum(counts[failing]) <= fraction * counts[failing].sum()
        counts[failing[: max(1, int(within.sum()))]] = 0
        return counts


@attrs.frozen(eq=False)
class FittedLinearMachine(FittedFeatureEstimator):
    """f(x) = (x − centre)·coefficients + offsets."""

    features: tuple[str, ...]
    centre: Array
    coefficients: Array  # (features, classes)
    offsets: Array
    temperature: TemperatureScaling
    history: Array  # One row per iteration: its round, and the weight of the satisfied blocks.
    total_weight: float
    stop_reason: str

    def compute_scores(self, features: Array) -> Array:
        return (features - self.centre) @ self.coefficients + self.offsets

    def predict_from_features(self, features: Array) -> Array:
        return self.temperature(self.compute_scores(features))

    def get_fit_details(self) -> dict[str, Any]:
        """Return the details.

        Each class's function is weights·x + intercept, with x before any final scaling.
        """
        weights, intercepts = self.coefficients.T, self.offsets - self.centre @ self.coefficients
        for scaling in _list_final_scalings(self.chain):
            weights = weights / scaling.scale
            intercepts = intercepts - weights @ scaling.centre
        best = np.maximum.accumulate(self.history[:, 1])
        return {
            "features": list(self.features),
            "weights": weights.tolist(),
            "intercepts": intercepts.tolist(),
            "history": [
                {
                    "iteration": index + 1,
                    "round": int(round_index) + 1,
                    "satisfied": satisfied,
                    "best": best_satisfied,
                }
                for index, ((round_index, satisfied), best_satisfied) in enumerate(
                    zip(self.history.tolist(), best.tolist(), strict=True)
                )
            ],
            "blocks": self.total_weight,
            "stopped": self.stop_reason,
        }


@attrs.frozen
class LinearMachine(FeatureEstimator):
    """A linear classifier that minimises the number of training errors.

    It predicts the argmax of one linear function per class.

    Each row gives a block of inequalities, one against each other class. An iteration is W ← W + μΔ, where Δ
    sums the violated inequalities and μ is their total violation divided by ‖Δ‖². The W that satisfied the
    most complete blocks is returned. The search stops when all blocks hold, at the iteration limit, or when
    the count stops improving. `rounds = 1` with `stretch = false` is the lecture's unmodified algorithm.

    Probabilities are a softmax of the functions, with one temperature fitted on the training rows.
    """

    transforms: tuple[Transform, ...] | None = key(
        None, kw_only=True, doc="The feature transforms. Default: encode. Scaling is not needed."
    )
    iterations: int = key(3000, at_least=0, doc="The maximum number of iterations, over all rounds.")
    patience: int | None = key(
        None,
        at_least=1,
        doc=(
            "Early stopping: a round ends after this many iterations without improvement. Default: the "
            "feature count plus 100 in the first round, then 20."
        ),
    )
    rounds: int = key(
        8,
        at_least=1,
        at_most=1000,
        doc="The number of rounds. Each after the first ignores more of the most violated blocks.",
    )
    stretch: bool = key(
        True, doc="Precondition the steps by whitening and space dilation, which reduces oscillation."
    )

    start: tuple[tuple[float, ...], ...] | None = key(
        None,
        kw_only=True,
        doc=(
            "The starting weights: for each class in sorted order, its intercept and then a weight for each "
            "feature. Default: zeros."
        ),
    )

    def get_default_transforms(self, data: Dataset) -> tuple[Transform, ...]:
        return add_text_transforms((Encode(),), data.rows)

    def merge_duplicates(self, data: Dataset) -> tuple[Dataset, Array]:
        merged, _ = merge_equal_rows(data)
        return merged, np.ones(len(merged), np.int64)

    def fit_estimator(self, data: Dataset) -> FittedLinearMachine:
        prepared, class_count = self.prepare_data(data), len(data.classes)
        centre, scale, points = _standardise_features(prepared)
        whitening = _compute_whitening(points, prepared.weights) if self.stretch else None
        subsample = _make_subsample_slice(len(prepared.labels), _TEMPERATURE_ROWS)
        sample = points[:, subsample].copy()
        blocks = InequalitySystem.from_points(points, prepared.labels, prepared.weights)
        weights = np.zeros((class_count, len(points)))
        if self.start is not None:
            weights = _standardise_weights(self.start, class_count, prepared.chain, centre, scale)
        search = RelaxationSearch(blocks, weights, self.iterations, self.stretch, whitening)
        stop_reason = search.run_rounds(
            self.rounds, self.patience or 100 + len(centre), self.patience or _LATER_N_ITER_NO_CHANGE
        )
        return FittedLinearMachine(
            prepared.chain,
            class_count,
            tuple(prepared.features.names),
            centre,
            (search.best_weights[:, :-1] / scale).T,
            search.best_weights[:, -1],
            fit_temperature_scaling(
                (search.best_weights @ sample).T, prepared.labels[subsample], prepared.weights[subsample]
            ),
            np.reshape(search.history, (-1, 2)),
            float(prepared.weights.sum()),
            stop_reason,
        )


def _standardise_weights(
    start: tuple[tuple[float, ...], ...], class_count: int, chain: TransformChain, centre: Array, scale: Array
) -> Array:
    """Convert `start`, which is in the units of `details`, to the standardised features with a constant."""
    if len(start) != class_count or {len(row) for row in start} != {len(centre) + 1}:
        raise LusiError(
            f"`start` must have {class_count} rows, one for each class, with an intercept and {len(centre)} "
            f"weights each. Got rows of lengths {[len(row) for row in start]}."
        )
    for scaling in _list_final_scalings(chain):
        centre, scale = scaling.centre + scaling.scale * centre, scaling.scale * scale
    intercepts, weights = np.array(start)[:, 0], np.array(start)[:, 1:]
    return np.column_stack([weights * scale, intercepts + weights @ centre])


def _list_final_scalings(chain: TransformChain) -> list[FittedScaling]:
    """Return the scaling steps that end `chain`, last first."""
    steps: list[Any] = [step.fitted for step in reversed(chain.steps)]
    return list(takewhile(lambda fitted: isinstance(fitted, FittedScaling), steps))


def _standardise_features(prepared: PreparedData) -> tuple[Array, Array, Array]:
    """Return the centre, the scale, and the standardised features with a constant as (features + 1, rows)."""
    values, normalised_weights = prepared.features.values, prepared.weights / prepared.weights.sum()
    points = np.ones((values.shape[1] + 1, len(values)))
    features = points[:-1]
    for part in make_slices(len(values), 512):  # Transposed in blocks that fit in the CPU cache.
        features[:, part] = values[part].T
    features -= values[0][:, None]  # So that a constant column is exactly zero.
    shift = features @ normalised_weights
    features -= shift[:, None]
    std = np.sqrt(np.einsum("ij,ij,j->i", features, features, normalised_weights))
    if (extreme := (std < 1e-150) | (std > 1e150)).any():  # Their squares underflow or overflow.
        std[extreme] = np.abs(features[extreme]).max(axis=1)
    if prepared.features.image_shape is not None:  # All pixels use one scale.
        std[:] = np.sqrt(np.mean(std**2))
    scale = np.where(std > 0, std, 1.0)
    features *= 1 / scale[:, None]
    return values[0] + shift, scale, points


def _compute_whitening(points: Array, weights: Array) -> Array | None:
    """Return a matrix that decorrelates the features, with more shrinkage for fewer rows, or None."""
    dimension = len(points)
    if dimension > min(len(weights), _MAX_WHITENED_FEATURES):
        return None
    subsample = _make_subsample_slice(len(weights), _WHITENING_ROWS_PER_FEATURE * dimension)
    weighted = points[:, subsample] * np.sqrt(weights[subsample] / weights[subsample].sum())
    covariance = weighted @ weighted.T
    covariance.flat[:: dimension + 1] += dimension / weighted.shape[1]
    return dtrtri(dpotrf(covariance, lower=True)[0], lower=True)[0]


def _make_subsample_slice(count: int, max_count: int) -> slice:
    """Return a strided slice that selects at most `max_count` of `count` items."""
    return slice(None, None, -(-count // max_count))
