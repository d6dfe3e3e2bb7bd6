"""Probability calibration: clipping, temperature scaling, and a softmax fitted on out-of-fold estimates.

Internal arrays have one row per class.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import attrs
import numpy as np
lazy from scipy.optimize import Bounds, minimize
lazy from scipy.special import softmax

from lusi_engine import Array, key
from lusi_engine.kinds import Calibration, FittedCalibration, HeldOut

_MAX_NEWTON_STEPS = 60

_SMOOTH_LOG_SCALE = 0.02  # The smoothed logarithm departs from log f where f is about this small.
_LABEL_SMOOTHING_ROWS = 0.1  # Label smoothing: the weight, in rows, that is divided among all classes.
# With the label smoothing, this keeps the error of every group count below half a row.
_MAX_GROUP_PENALTY_SLOPE = 0.38
_GROUP_PENALTY_SMOOTHING = 0.05
# For each Gaussian prior: its mean, its precision in rows, and a typical step, which only scales the
# optimiser.
_PRIORS: dict[str, tuple[Any, Any, Any]] = {
    "members": (0.0, 0.3, 1.0),
    "slopes": (np.array([3.5, 0.55]), np.array([0.25, 6]), np.array([1, 0.3])),
    "offsets": (0.0, 4.0, 0.5),
    "matrix": (0.0, 16.0, 0.17),
    "group_offsets": (0.0, 0.0, 1.0),
}

_MIN_LOG_LIKELIHOOD_GAIN = 3.0  # With a smaller gain over the class prior, the slopes are shrunk.
_MIN_SLOPE_FRACTION = 0.01  # Of the prior mean: the probabilities keep the ranking of the estimates.
_ROWS_PER_MATRIX_ENTRY = 3  # With fewer rows, the matrix overfits.
_MAX_CLASSES_FOR_MATRIX = 30
_PRIOR_MATCHING_STEPS = 5


@attrs.frozen
class Clip(Calibration):
    """Clip the estimates to [floor, 1], and normalise each row to sum to 1.

    It needs no leave-one-out estimates.
    """

    floor: float = key(1e-6, above=0, below=0.5, doc="The minimum estimate, which keeps the log loss finite.")

    def probabilities(self, estimates: Array, groups: Array) -> Array:
        clipped = estimates.clip(self.floor, 1)
        return clipped / clipped.sum(axis=1, keepdims=True)


def fit_slope(
    scores: Array, normalised_weights: Array, observed: float, start: float, prior: float = 0.0
) -> float:
    """Return the slope s (the inverse temperature) that minimises the log loss of softmax(s·scores).

    `scores` is (classes, rows), and `observed` is the mean score of the true class. The loss plus prior·s²/2
    is convex, with its minimum where the expected score equals `observed`. Newton steps are kept within a
    bracket.
    """
    low, slope, high = start / 1500, start, np.inf
    for _ in range(_MAX_NEWTON_STEPS):
        powers = np.exp(np.minimum(slope * scores, 50))
        sums, weighted = powers.sum(axis=0), powers * scores
        means = weighted.sum(axis=0) / sums
        gradient = float(normalised_weights @ means) - observed + prior * slope
        curvature = (
            float(normalised_weights @ ((weighted * scores).sum(axis=0) / sums - means * means)) + prior
        )
        low, high = (low, slope) if gradient > 0 else (slope, high)
        newton = slope - gradient / max(curvature, 1e-200)
        previous, slope = slope, newton if low <= newton <= high else min((low + high) / 2, 4 * slope)
        if abs(slope - previous) < 0.03 * slope:  # Newton's method squares this error.
            break
    return slope


@attrs.frozen(eq=False)
class SoftmaxParameters:
    """The parameters of the softmax. The field names are the keys of `_PRIORS`."""

    members: Array  # The logarithms of the ensemble members' weights.
    slopes: Array
    offsets: Array
    matrix: Array = np.zeros((0, 0))
    group_offsets: Array = np.zeros((0, 0))

    @property
    def weights(self) -> Array:
        return softmax(self.members)


def _compute_logits(
    f: Array, groups: Array, slopes: Array, offsets: Array, matrix: Array, group_offsets: Array
) -> tuple[Array, Array, Array]:
    """Return the logits, the smoothed logarithm g of `f`, and the reciprocal of the derivative of g."""
    f = f.clip(-1e3, 1e3)
    root = np.sqrt(f * f + 4 * _SMOOTH_LOG_SCALE**2)
    g = np.log((f + root) / 2) + 2
    logits = slopes[0] * f + slopes[1] * g + offsets[:, None]
    if matrix.size:
        logits += matrix @ g
    if group_offsets.size:
        logits += group_offsets @ groups
    return logits, g, root


class SoftmaxLikelihood:
    """The penalised likelihood of a softmax of the weighted mean of ensemble members' estimates."""

    def __init__(self, estimates: Array, held_out: HeldOut) -> None:
        """`estimates` has the shape (members, rows, classes)."""
        member_count, _, class_count = estimates.shape
        self._estimates = estimates.transpose(0, 2, 1).reshape(member_count, -1)
        self._groups = held_out.groups.T
        self._weights = held_out.weights / held_out.row_weight
        self._group_penalty_slope = _MAX_GROUP_PENALTY_SLOPE / max(1, held_out.row_weight)
        smoothing = _LABEL_SMOOTHING_ROWS / max(1, held_out.row_weight) / self._weights.sum()
        self._counts = (
            (held_out.labels == np.arange(class_count)[:, None]) * (1 - smoothing) + smoothing / class_count
        ) * self._weights
        self.row_count = float(self._weights.sum())
        self.class_prior: Array = self._counts.sum(axis=1) / self._weights.sum()
        self.initial_parameters = SoftmaxParameters(
            np.zeros(member_count), _PRIORS["slopes"][0], np.zeros(class_count)
        )

    def compute_loss(self, parameters: SoftmaxParameters) -> float:
        """Return the negative log likelihood."""
        return self._compute_loss_and_gradient(parameters, ())[0]

    def match_class_prior(self, parameters: SoftmaxParameters) -> SoftmaxParameters:
        """Return `parameters` with the offsets that make the mean probabilities equal the class prior."""
        f = np.dot(parameters.weights, self._estimates).reshape(self._counts.shape)
        logits = _compute_logits(
            f, self._groups, parameters.slopes, np.zeros(len(f)), parameters.matrix, parameters.group_offsets
        )[0]
        offsets = np.log(self.class_prior)
        for _ in range(_PRIOR_MATCHING_STEPS):
            means = softmax(logits + offsets[:, None], axis=0) @ self._weights / self.row_count
            offsets += np.log(self.class_prior / (means + 1e-300))
        return attrs.evolve(parameters, offsets=offsets)

    def maximise_posterior(
        self, start: SoftmaxParameters, free_names: Sequence[str], high_accuracy: bool = False
    ) -> SoftmaxParameters:
        """Return the maximum a posteriori parameters, by L-BFGS-B over the fields in `free_names`."""
        fields = attrs.asdict(start, recurse=False)
        edges = pairwise(accumulate((fields[name].size for name in free_names), initial=0))
        field_slices = {name: slice(*edge) for name, edge in zip(free_names, edges, strict=True)}
        initial_values = np.concatenate([fields[name].ravel() for name in free_names])
        mean, precision, step = np.empty((3, len(initial_values)))
        for name, field_slice in field_slices.items():
            mean[field_slice], precision[field_slice], step[field_slice] = _PRIORS[name]

        def unpack_parameters(values: Array) -> SoftmaxParameters:
            updated = {
                name: values[field_slice].reshape(fields[name].shape)
                for name, field_slice in field_slices.items()
            }
            return SoftmaxParameters(**fields | updated)

        def compute_objective(point: Array) -> tuple[float, Array]:
            values = point * step
            value, gradient = self._compute_loss_and_gradient(unpack_parameters(values), free_names)
            deviation = values - mean
            return value + float(precision @ deviation**2) / 2, (gradient + precision * deviation) * step

        # The tolerance is relative, so it must shrink with the row count, or a rare class is underfitted.
        default_options = {"ftol": np.clip(10 / self._weights.sum() ** 2, 1e-7, 1e-5)}
        options = (
            {"ftol": 1e-15, "gtol": self._group_penalty_slope / 50, "maxiter": 5000}
            if high_accuracy
            else default_options
        )
        bounds = Bounds(np.where(mean > 0, 0, -np.inf), np.inf)
        optimum = minimize(
            compute_objective,
            initial_values / step,
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
            options=options,
        )
        return unpack_parameters(optimum.x * step)

    def _compute_loss_and_gradient(
        self, parameters: SoftmaxParameters, free_names: Sequence[str]
    ) -> tuple[float, Array]:
        weights = parameters.weights if len(self._estimates) > 1 else np.ones(1)
        f = np.dot(weights, self._estimates).reshape(self._counts.shape)
        logits, g, root = _compute_logits(
            f,
            self._groups,
            parameters.slopes,
            parameters.offsets,
            parameters.matrix,
            parameters.group_offsets,
        )
        logits -= logits.max(axis=0)
        errors = np.exp(logits)
        totals = errors.sum(axis=0)
        value = self._weights @ np.log(totals) - np.vdot(self._counts, logits)
        errors *= self._weights / totals
        errors -= self._counts

        gradients = {
            "slopes": np.array([np.vdot(errors, f), np.vdot(errors, g)]),
            "offsets": errors.sum(axis=1),
        }
        if "members" in free_names:
            member_gradients = (
                self._estimates @ (errors * (parameters.slopes[0] + parameters.slopes[1] / root)).ravel()
            )
            gradients["members"] = weights * (member_gradients - weights @ member_gradients)
        if "matrix" in free_names:
            gradients["matrix"] = errors @ g.T
        if parameters.group_offsets.size:
            smooth_magnitudes = np.hypot(parameters.group_offsets, _GROUP_PENALTY_SMOOTHING)
            value += self._group_penalty_slope * smooth_magnitudes.sum()
            gradients["group_offsets"] = (
                errors @ self._groups.T
                + self._group_penalty_slope * parameters.group_offsets / smooth_magnitudes
            )
        return float(value), np.concatenate([[], *(gradients[name].ravel() for name in free_names)])


@attrs.frozen(eq=False)
class FittedSoftmax(FittedCalibration):
    slopes: Array  # Of f and of its smoothed logarithm.
    offsets: Array
    matrix: Array
    group_offsets: Array

    def probabilities(self, estimates: Array, groups: Array) -> Array:
        logits = _compute_logits(
            estimates.T, groups.T, self.slopes, self.offsets, self.matrix, self.group_offsets
        )[0]
        # Not scipy's softmax: no probability may be 0, and prediction must not import scipy.special.
        powers = np.exp(logits - logits.max(axis=0)) + 1e-300
        return (powers / powers.sum(axis=0)).T


@attrs.frozen
class Softmax(Calibration):
    """Calibrate by p = softmax(s·f + t·g + M·g + b), fitted on leave-one-out estimates.

    Here s, t ≥ 0, and g is a smoothed log f. M is used with 3 to 30 classes, given 3 rows per entry. If the
    estimates are hardly better than the class frequencies, the probabilities are shrunk towards those, and
    keep their ranking. Each group whose invariant is enforced exactly gets its own offsets: the smallest that
    make the probabilities sum to the group's observed counts, to within half a row.
    """

    def fit(self, held_out: HeldOut) -> FittedSoftmax:
        likelihood = SoftmaxLikelihood(held_out.estimates[None], held_out)
        initial, class_count = likelihood.initial_parameters, held_out.estimates.shape[1]
        parameters = likelihood.maximise_posterior(initial, ["slopes", "offsets"])
        baseline = likelihood.compute_loss(
            attrs.evolve(initial, slopes=np.zeros(2), offsets=np.log(likelihood.class_prior))
        )
        shortfall = (
            min(_MIN_LOG_LIKELIHOOD_GAIN, baseline / 4) - baseline + likelihood.compute_loss(parameters)
        )
        if shortfall > 0:
            slopes = np.maximum(np.exp(-shortfall) * parameters.slopes, _MIN_SLOPE_FRACTION * initial.slopes)
            parameters = likelihood.match_class_prior(attrs.evolve(parameters, slopes=slopes))
        elif (
            2 < class_count <= _MAX_CLASSES_FOR_MATRIX
            and likelihood.row_count >= _ROWS_PER_MATRIX_ENTRY * class_count**2
        ):
            parameters = likelihood.maximise_posterior(
                attrs.evolve(parameters, matrix=np.zeros((class_count, class_count))),
                ["slopes", "offsets", "matrix"],
            )
        if group_count := held_out.groups.shape[1]:
            parameters = attrs.evolve(
                parameters, group_offsets=np.zeros((len(parameters.offsets), group_count))
            )
            parameters = likelihood.maximise_posterior(parameters, ["group_offsets"], high_accuracy=True)
        return FittedSoftmax(
            parameters.slopes, parameters.offsets, parameters.matrix, parameters.group_offsets
        )


def fit_ensemble_weights(estimates: Array, held_out: HeldOut) -> tuple[Array, Callable[[Array], float]]:
    """Return the ensemble weights that minimise the calibrated log loss of out-of-fold `estimates`.

    Also return a function that gives the negative log likelihood of any weights under the same softmax.
    """
    likelihood = SoftmaxLikelihood(estimates, held_out)
    parameters: SoftmaxParameters = likelihood.maximise_posterior(
        likelihood.initial_parameters, ["members", "slopes", "offsets"]
    )
    return parameters.weights, lambda weights: likelihood.compute_loss(
        attrs.evolve(parameters, members=np.log(weights + 1e-300))
    )
