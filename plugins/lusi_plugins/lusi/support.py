"""The support of a regression target, and the link that keeps the predictions of a non-negative one positive.

The ensemble estimates the target on two scales. Least squares on the raw scale is best for large values, but
can be negative. The compressed scale has the smaller relative error for small values. `PositiveLink` mixes
the two by their level and rectifies the result smoothly. It is fitted by Poisson quasi-likelihood, so the
out-of-fold predictions have the same total as the target.
"""

import math

import attrs
import numpy as np
lazy from scipy.optimize import minimize
lazy from scipy.special import xlogy

from lusi_engine import Array

Support = tuple[float, float]
UNBOUNDED: Support = (-math.inf, math.inf)

_MIN_PROPORTION_MAXIMUM = 0.9  # A target in [0, 1] is a proportion if it reaches this value.
_MIN_VARIATION = 0.2  # With a lower standard deviation over the mean, the bound at zero has no effect.
_LEVEL_SOFTNESS = 0.1  # In units of the mean.
# The Gaussian prior on the log odds of the compressed estimate, their slope in the log of the level, the log
# of the softness, and the slope about the mean.
_PRIOR_MEANS = np.array([0.0, -1.0, math.log(0.2), 1.0])
_PRIOR_STDS = np.array([1.5, 1.0, 1.0, 0.3])
_PARAMETER_BOUNDS = ((-20, 20), (-10, 10), (-12, 3), (0, 2))


def infer_support(values: Array) -> Support:
    """Return the natural bounds of `values`: 0 if all have one sign, 1 for proportions, 100 for
    percentages.
    """
    low, high = float(values.min()), float(values.max())
    if low < 0:
        return (-math.inf, 0.0) if high <= 0 else UNBOUNDED
    if _MIN_PROPORTION_MAXIMUM <= high <= 1:
        return 0.0, 1.0
    return 0.0, 100.0 if high == 100 and np.count_nonzero(values == 100) > 1 else math.inf


def estimate_tail_index(sizes: Array, tail_size: int) -> float:
    """Return Hill's estimate of the Pareto index of the `tail_size` largest `sizes`, or 0 if too few are
    positive.
    """
    tail = np.sort(sizes[sizes > 0])[-tail_size - 1 :]
    return float(np.log(tail[1:] / tail[0]).mean()) if len(tail) > tail_size else 0.0


def needs_positive_link(support: Support, mean: float, std: float) -> bool:
    """Return whether the target is bounded only below, at zero, and varies enough to approach that bound."""
    return support == (0, math.inf) and 0 < _MIN_VARIATION * mean < std


@attrs.frozen
class PositiveLink:
    """μ = scale·r(1 + slope·(m − 1)), where m mixes the two estimates in units of `mean`.

    The rectifier r(v) = (v + √(v² + softness²))/2 is positive, and tends to the identity for large v. The log
    odds of the compressed estimate in m are linear in the log of the level r((raw + compressed)/2).
    """

    mean: float
    log_odds: float
    log_odds_slope: float
    softness: float
    slope: float
    scale: float

    def compute_means(self, raw: Array, compressed: Array) -> Array:
        """Return the expected values, from the estimates of both scales in the target's unit."""
        raw, compressed = raw / self.mean, compressed / self.mean
        weights = _compute_mixing_weights(
            self.log_odds, self.log_odds_slope, _compute_levels(raw, compressed)
        )
        return self.scale * _rectify(1 + self.slope * (raw + weights * (compressed - raw) - 1), self.softness)


def fit_positive_link(
    raw: Array, compressed: Array, values: Array, counts: Array, mean: float
) -> PositiveLink:
    """Fit the link to the leave-one-out estimates of `values`, which have `counts` observations each."""
    raw, compressed, values = raw / mean, compressed / mean, values / mean
    levels, total = _compute_levels(raw, compressed), float(counts @ values)
    initial = _rectify((raw + compressed) / 2, math.exp(_PRIOR_MEANS[2]))
    deviances = 2 * (xlogy(values, values / initial) - values + initial)
    dispersion = max(float(np.average(deviances, weights=counts)), 1e-12)

    def compute_objective(parameters: Array) -> tuple[float, Array]:
        """Return the negative log posterior and its gradient, with the scale at its optimum."""
        log_odds, log_odds_slope, log_softness, slope = parameters
        weights, softness = _compute_mixing_weights(log_odds, log_odds_slope, levels), math.exp(log_softness)
        deviations = raw + weights * (compressed - raw) - 1
        means = _rectify(1 + slope * deviations, softness)
        predicted_total, root = counts @ means, np.hypot(1 + slope * deviations, softness)
        loss = total * math.log(predicted_total / counts.sum()) - counts @ (values * np.log(means))
        mean_gradient = counts * (total / predicted_total - values / means) / root
        input_gradient = mean_gradient * means
        odds_gradient = input_gradient * slope * (compressed - raw) * weights * (1 - weights)
        gradient = np.array(
            [
                odds_gradient.sum(),
                odds_gradient @ levels,
                mean_gradient.sum() * softness**2 / 2,
                input_gradient @ deviations,
            ]
        )
        z_scores = (parameters - _PRIOR_MEANS) / _PRIOR_STDS
        return float(
            loss / dispersion + z_scores @ z_scores / 2
        ), gradient / dispersion + z_scores / _PRIOR_STDS

    options = {"ftol": 1e-13, "gtol": 1e-4}
    optimum = minimize(
        compute_objective,
        _PRIOR_MEANS,
        jac=True,
        method="L-BFGS-B",
        bounds=_PARAMETER_BOUNDS,
        options=options,
    ).x.tolist()
    link = PositiveLink(1.0, optimum[0], optimum[1], math.exp(optimum[2]), optimum[3], 1.0)
    # A fold may have no positive value. It then keeps the level of the estimates.
    scale = total / float(counts @ link.compute_means(raw, compressed)) or 1.0
    return attrs.evolve(link, mean=mean, scale=scale * mean)


def _rectify(values: Array, softness: float) -> Array:
    larger = (np.hypot(values, softness) + np.abs(values)) / 2
    return np.where(values > 0, larger, softness**2 / 4 / larger)  # The second form avoids cancellation.


def _compute_levels(raw: Array, compressed: Array) -> Array:
    return np.log(_rectify((raw + compressed) / 2, _LEVEL_SOFTNESS))


def _compute_mixing_weights(log_odds: float, slope: float, levels: Array) -> Array:
    return (1 + np.tanh((log_odds + slope * levels) / 2)) / 2
