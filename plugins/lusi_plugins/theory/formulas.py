"""Formulas for growth functions, error bounds, tail bounds, sample sizes and confidence bands.

ℓ is the number of rows, h the VC dimension, and η the probability that a bound fails. Growth functions count
the dichotomies that a class of rules can realise, and are returned as natural logarithms. Numbers in
parentheses are equations of Vapnik (2019), or of Senko's lecture 2.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
lazy from scipy.special import betainc, betainccinv, betaln, kolmogi

from lusi_engine import Array
from lusi_plugins.linear.srm import Capacity

IntegerVector = tuple[int, ...]

_MAX_EXACT_ROWS = 2000
_LEADING_TERMS = 10**6
_MAX_COUNTING_STEPS = 10**6


def compute_log_sauer_bound(row_count: int, dimension: int) -> float:
    """Return ln Σ C(ℓ, k) over k ≤ h: Sauer's tight bound on the growth function for VC dimension h."""
    if dimension >= row_count:
        return row_count * math.log(2)
    if row_count <= _MAX_EXACT_ROWS:
        return math.log(sum(math.comb(row_count, k) for k in range(dimension + 1)))

    if (binomial_cdf := betainc(row_count - dimension, dimension + 1, 0.5)) > 1e-250:
        return row_count * math.log(2) + math.log(binomial_cdf)
    k = np.arange(dimension, max(0, dimension - _LEADING_TERMS), -1, dtype=np.float64)
    last_term = -math.log(row_count + 1) - betaln(row_count - dimension + 1, dimension + 1)
    return float(last_term + np.log1p(np.cumprod(k / (row_count - k + 1)).sum()))


def compute_log_factorial_bound(row_count: int, dimension: int) -> float:
    """Return ln(1.5·ℓʰ/h!): the lecture's (14), which holds for ℓ ≥ h + 2."""
    return math.log(1.5) + dimension * math.log(row_count) - math.lgamma(dimension + 1)


def compute_log_cover_count(row_count: int, feature_count: int) -> float:
    """Return the log of Cover's count of linear dichotomies in general position, the maximum."""
    return math.log(2) + compute_log_sauer_bound(row_count - 1, feature_count)


def count_linear_dichotomies(values: Array) -> int | None:
    """Return the lecture's Δ for the rules θ(w·x + b) exactly, or None if counting would be too slow.

    Each row is a hyperplane in the space of (w, b), and each region of their arrangement is one dichotomy.
    """
    values = np.unique(values[:, np.ptp(values, axis=0) > 0], axis=0)
    row_count, size = len(values), values.shape[1] + 1
    if compute_log_sauer_bound(row_count, size - 1) + math.log(size) > math.log(_MAX_COUNTING_STEPS):
        return None
    # Use the decimal representation, so that 0.1, 0.2 and 0.3 are evenly spaced.
    return _count_regions(
        [_to_integer_vector([*map(Fraction, map(str, row)), Fraction(1)]) for row in values]
    )


def compute_radius_margin_dimension(radius: float, norm: float, feature_count: int | None) -> int:
    """Return the bound (3.1): h ≤ min([R²Δ²], n) + 1."""
    product = math.floor(min(radius * norm, 1e9) ** 2 * (1 + 1e-12))
    return (product if feature_count is None else min(product, feature_count)) + 1


def _count_regions(normals: list[IntegerVector]) -> int:
    """Count the regions of an arrangement.

    Each hyperplane adds one for each part that the earlier ones cut it into.
    """
    if not normals or len(normals[0]) <= 2:
        return max(1, 2 * len(normals))
    total = 1
    for index, normal in enumerate(normals):
        pivot = next(axis for axis, value in enumerate(normal) if value)
        other_axes = [axis for axis in range(len(normal)) if axis != pivot]
        traces = (
            [other[axis] * normal[pivot] - other[pivot] * normal[axis] for axis in other_axes]
            for other in normals[:index]
        )
        total += _count_regions(list(set(map(_reduce_vector, traces))))
    return total


def _to_integer_vector(vector: list[Fraction]) -> IntegerVector:
    multiple = math.lcm(*(value.denominator for value in vector))
    return _reduce_vector([int(value * multiple) for value in vector])


def _reduce_vector(vector: Sequence[int]) -> IntegerVector:
    """Return the canonical representative of the non-zero multiples of `vector`."""
    divisor = math.gcd(*vector) * (1 if next(value for value in vector if value) > 0 else -1)
    return tuple(value // divisor for value in vector)


def compute_binomial_upper_bound(error_count: int, row_count: int, eta: float) -> float:
    """Return the Clopper-Pearson upper bound on the true error, at confidence 1 − η."""

    return (
        1.0
        if error_count == row_count or eta < 1e-300
        else float(betainccinv(error_count + 1, row_count - error_count, eta))
    )


def compute_binomial_interval(error_count: int, row_count: int, eta: float) -> tuple[float, float]:
    return 1 - compute_binomial_upper_bound(
        row_count - error_count, row_count, eta / 2
    ), compute_binomial_upper_bound(error_count, row_count, eta / 2)


def compute_binomial_tail(row_count: int, rate: float, epsilon: float) -> float:
    """Return the lecture's (5): P(|empirical error − `rate`| > ε) for one rule."""

    # Exact, for a count on the boundary.
    centre, deviation = (Fraction(str(rate)) * row_count, Fraction(str(epsilon)) * row_count)
    below, above = math.ceil(centre - deviation) - 1, math.floor(centre + deviation) + 1
    low = betainc(row_count - below, below + 1, 1 - rate) if below >= 0 else 0.0
    high = betainc(above, row_count - above + 1, rate) if above <= row_count else 0.0
    return float(low + high)


def compute_log_normal_tail(row_count: int, epsilon: float, rate: float = 0.5) -> float:
    """Return ln(2σ/(ε√(2πℓ))·exp(−ε²ℓ/2σ²)) with σ² = p(1 − p). At p = ½ it is the lecture's (6)."""
    variance = rate * (1 - rate)
    factor = math.log(2 * variance / (math.pi * row_count)) / 2 - math.log(epsilon)
    return factor - epsilon**2 * row_count / (2 * variance)


def compute_log_hoeffding_tail(row_count: int, epsilon: float) -> float:
    """Return ln(2·exp(−2ε²ℓ)): Hoeffding's bound for one rule, and also the DKW bound."""
    return math.log(2) - 2 * epsilon**2 * row_count


def compute_log_uniform_tail(row_count: int, epsilon: float, capacity: Capacity) -> float:
    """Return ln(4μ(2ℓ)·exp(−ℓε²/8)): the lecture's (12), made rigorous by symmetrisation."""
    return math.log(4) + capacity.compute_log_growth(2 * row_count) - row_count * epsilon**2 / 8


def compute_uniform_deviation(row_count: int, capacity: Capacity, eta: float) -> float:
    """Return the ε at which `compute_log_uniform_tail` equals ln η."""
    return math.sqrt(8 * (math.log(4 / eta) + capacity.compute_log_growth(2 * row_count)) / row_count)


def compute_realisable_sample_size(rule_count: float, epsilon: float, eta: float) -> int:
    """Return (4.2): the ℓ at which every rule with no training error has a true error ≤ ε."""
    return math.ceil((math.log(rule_count) - math.log(eta)) / epsilon)


def compute_agnostic_sample_size(rule_count: float, epsilon: float, eta: float) -> int:
    """Return (4.3) with constants: the ℓ at which empirical risk minimisation is within ε of the best."""
    return math.ceil(2 * (math.log(rule_count) + math.log(2 / eta)) / epsilon**2)


def find_min_sample_size(is_sufficient: Callable[[int], bool]) -> int:
    """Return the smallest ℓ that satisfies `is_sufficient`, which must be monotonic."""
    low, high = 0, 1
    while not is_sufficient(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_sufficient(middle) else (middle, high)
    return high


def compute_kolmogorov_band(row_count: int, eta: float) -> float:
    """Return the asymptotic half-width of a confidence band around an empirical distribution function."""

    return float(kolmogi(eta)) / math.sqrt(row_count)


def compute_dkw_band(row_count: int, eta: float) -> float:
    """Return the half-width of the Dvoretzky-Kiefer-Wolfowitz band, which holds for any sample size."""
    return math.sqrt(math.log(2 / eta) / (2 * row_count))


def compute_multivariate_band(row_count: int, feature_count: int, eta: float) -> float:
    """Return the half-width from section 9's tail for n dimensions, 2·exp(−(ε² − n·ln ℓ/ℓ)ℓ)."""
    return math.sqrt((feature_count * math.log(row_count) + math.log(2 / eta)) / row_count)
