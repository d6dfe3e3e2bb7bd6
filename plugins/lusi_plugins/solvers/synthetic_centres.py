"""Synthetic centres, which keep training rows out of a kernel expansion, and projection of f onto them.

A synthetic centre is a weighted mean of a row and its two nearest neighbours in feature space. A fitted
function is projected onto as few of them as reproduce it (the reduced-set method), so it also predicts
faster.
"""

import math

import attrs
import numpy as np

from lusi_engine import Array, Rows
from lusi_engine.kinds import Kernel
from lusi_engine.linalg import Cholesky, Pairs, Triangle, gram, make_slices, map_parallel, product
from lusi_engine.solving import DecisionFunction, Expansion
from lusi_engine.solving.function import compute_kernel_block, compute_origin

# The weight of each neighbour. More would cost accuracy with the Laplacian kernel, which has a kink at each
# row. In a binary column the seed has no majority, so that rounding does not restore its value.
_NEIGHBOUR_WEIGHT, _BINARY_NEIGHBOUR_WEIGHT = 1 / 6, 1 / 4
_MAX_NEIGHBOUR_POOL = 16_000  # Neighbours are searched among this many first rows.
_TIE_BREAK = 1e-3  # Relative to a distance. It keeps rounding from choosing between equidistant rows.
_BLOCK_ROWS = 128

_MIN_CENTRES, _CENTRE_GROWTH = 48, 1.5
_MAX_GROWTH_STEPS = 4  # Between two attempts.
# Up to that many rows, each may be a seed. Above, the fraction keeps projecting cheaper than the exact fit.
_MAX_ROWS_FOR_FULL_RANK, _MAX_RANK_FRACTION = 1000, 0.4
_UNIFORM_IMPORTANCE = 0.2  # Relative to the mean, so that rows with tiny coefficients can still be seeds.
_RELATIVE_PENALTY = 0.5  # λ over the fit's gamma.
_ZERO_SUM_WEIGHT = 1e3  # Of the penalty on the sum of the coefficients, relative to the system's diagonal.
_INTERCEPT_ROWS = 16
_JITTER = 1e-5  # Relative to K(x, x). It bounds the coefficients of nearly equal centres.


def make_synthetic_centres(features: Rows, seeds: Array) -> Rows:
    """Return a centre per index in `seeds`: a weighted mean of that row and its two nearest neighbours.

    A centre depends only on its seed and on `features`. With fixed weights, indicator columns keep few
    distinct values, for which L1 distances are fast.
    """
    origin = compute_origin(features.values)
    pool = features.values[:_MAX_NEIGHBOUR_POOL] - origin
    scale = float(np.abs(pool).max(initial=0)) or 1.0
    scaled_pool = (pool / scale).astype(np.float32)
    is_binary = ((pool == pool.min(axis=0)) | (pool == pool.max(axis=0))).all(axis=0)
    neighbour_weights = np.where(is_binary, _BINARY_NEIGHBOUR_WEIGHT, _NEIGHBOUR_WEIGHT)
    tie_breaks = 1 + _TIE_BREAK * np.random.default_rng(0).random(len(pool), np.float32)

    def mix_rows(block: slice) -> Array:
        rows = features.values[seeds[block]] - origin
        distances = (
            Pairs((rows / scale).clip(-1e9, 1e9).astype(np.float32), scaled_pool, ()).squared * tie_breaks
        )
        distances[distances == 0] = np.inf  # The seed itself, and rows with equal features.
        nearest = distances.argmin(axis=1)
        distances[np.arange(len(rows)), nearest] = np.finfo(np.float32).max
        first, second = pool[nearest] - rows, pool[distances.argmin(axis=1)] - rows
        steps = (first + second) * neighbour_weights
        # On a grid, that mean can be one of the rows. The midpoint to the nearest row never is.
        margins = np.minimum(np.linalg.norm(steps, axis=1), np.linalg.norm(steps - first, axis=1))
        is_row = margins < 0.1 * np.linalg.norm(first, axis=1)
        return origin + rows + np.where(is_row[:, None], first / 2, steps)

    return Rows(np.vstack(map_parallel(mix_rows, make_slices(len(seeds), _BLOCK_ROWS))), features.columns)


def project_function(function: DecisionFunction, gamma: float, tolerance: float) -> DecisionFunction:
    """Return an approximation g of `function` on synthetic centres.

    g minimises Σ(g − f)² + λ‖g − f‖², with the sum over the centres of f and the norm of the kernel. Without
    that norm, g would match f at the training rows and nowhere else.

    Parameters
    ----------
    function : DecisionFunction
        A fitted function f. Only its kernel expansion and its intercept change.
    gamma : float
        The regularisation constant of its fit, for rows of weight 1.
    tolerance : float
        Centres are added until the mean of (g − f)², summed over the outputs, is at most this, or until their
        number reaches a limit.
    """
    rows, coefficients = function.centres, function.coefficients
    if not coefficients.any():
        origin = Rows(np.zeros((1, len(rows.columns))), rows.columns)
        return attrs.evolve(
            function, centres=origin, coefficients=coefficients[:1], has_synthetic_centres=True
        )
    penalty = _RELATIVE_PENALTY * gamma
    ridge = SyntheticRidge(function.kernel, rows, np.ones(len(rows)), penalty)
    values = ridge.expansion.times(rows.values, coefficients).astype(np.float64)
    seeds = sample_seeds(np.square(coefficients / np.abs(coefficients).max()).sum(axis=1))
    count, max_count = float(_MIN_CENTRES), compute_max_centres(len(rows))
    while True:
        ridge.add_centres(seeds[len(ridge.centres) : min(int(count), max_count)])
        # The inner product of k(c) and f is f(c), so the norm of g − f only shifts the targets.
        new_coefficients, offset, fitted = ridge.solve(values + penalty * coefficients)
        error = float(np.square(fitted - values).sum(axis=1).mean())
        if error <= tolerance or count >= max_count:
            return attrs.evolve(
                function,
                centres=ridge.centres,
                coefficients=new_coefficients,
                intercept=function.intercept + offset,
                has_synthetic_centres=True,
            )
        # The error falls no faster than about the inverse square of the count.
        steps = math.log(error / max(tolerance, 1e-300), _CENTRE_GROWTH) / 2
        count *= _CENTRE_GROWTH ** math.ceil(min(steps, _MAX_GROWTH_STEPS))


def compute_max_centres(row_count: int) -> int:
    return min(row_count, max(_MAX_ROWS_FOR_FULL_RANK, int(_MAX_RANK_FRACTION * row_count)))


def sample_seeds(importances: Array) -> Array:
    """Return the row indices in a random order that favours large `importances`, as near a class boundary."""
    probabilities = importances + _UNIFORM_IMPORTANCE * (importances.mean() or 1.0)
    return np.argsort(np.random.default_rng(0).exponential(size=len(importances)) / probabilities)


class SyntheticRidge:
    """Minimises Σ weights·(targets − g)² + penalty·‖g‖², for g on a growing set of synthetic centres.

    With the centred design Z = K(centres, rows), the coefficients solve (ZWZᵀ + penalty·K(centres, centres))β
    = ZWY.
    """

    def __init__(self, kernel: Kernel, rows: Rows, weights: Array, penalty: float) -> None:
        self.expansion = Expansion(kernel, rows, np.float32)
        self.centres = Rows(np.zeros((0, len(rows.columns))), rows.columns)
        self._rows, self._weights, self._penalty = rows, weights, penalty
        self._design = np.zeros((0, len(rows)))  # Z·√W.
        self._matrix = np.zeros((0, 0))

    def add_centres(self, seeds: Array) -> None:
        """Add a centre for each row index in `seeds`, and factorise the system."""
        added, count = make_synthetic_centres(self._rows, seeds).values, len(self.centres)
        blocks = map_parallel(
            lambda block: self.expansion.block(added[block]), make_slices(len(added), _BLOCK_ROWS)
        )
        self._design = np.vstack([self._design, *blocks])
        new_design = self._design[count:]
        new_design -= (new_design @ self._weights)[:, None] / self._weights.sum()
        new_design *= np.sqrt(self._weights)
        self.centres = Rows(np.vstack([self.centres.values, added]), self.centres.columns)

        # K(centres, centres) must have the same origin as the design.
        origin = compute_origin(self._rows.values)
        pairs = Pairs(added - origin, self.centres.values - origin, self.centres.columns, origin)
        new_rows = self._penalty * compute_kernel_block(self.expansion.kernel, pairs)
        jitter = _JITTER * (new_rows[:, count:].diagonal().mean() or self._penalty)
        new_rows[:, :count] += product(new_design, self._design[:count].T)
        corner = gram(new_design, new_rows[:, count:])
        corner[np.diag_indices(len(added))] += jitter + 1e-12 * corner.diagonal()
        self._matrix = np.block([[self._matrix, new_rows[:, :count].T], [new_rows]])

        # As in the exact solution, the coefficients sum to 0. So a kernel's origin changes only the
        # intercept.
        matrix = Triangle.of(self._matrix)
        matrix.add_outer(np.ones((len(self.centres), 1)), _ZERO_SUM_WEIGHT * self._matrix.diagonal().mean())
        matrix.add_diagonal(
            _ZERO_SUM_WEIGHT * 1e-13 * np.full(len(self.centres), self._matrix.diagonal().mean())
        )
        self._factor = Cholesky(matrix)

    def solve(self, targets: Array) -> tuple[Array, Array, Array]:
        """Return the coefficients of the centres, the intercept, and g at the rows."""
        means, sqrt_weights = np.average(targets, 0, self._weights), np.sqrt(self._weights)[:, None]
        coefficients = self._factor.solve(product(self._design, sqrt_weights * (targets - means)))
        coefficients -= coefficients.mean(axis=0)
        fitted = self._design.T @ coefficients / sqrt_weights + means
        expansion = Expansion(self.expansion.kernel, self.centres)
        values = expansion.times(self._rows.values[:_INTERCEPT_ROWS], coefficients)
        return coefficients, (fitted[:_INTERCEPT_ROWS] - values).mean(axis=0), fitted

    def compute_hat_factor(self, rows: Array) -> Array:
        """Return U at the indices `rows`, where UUᵀW is the hat matrix, which maps the targets to g."""
        factor = self._factor.solve_lower(self._design[:, rows] / np.sqrt(self._weights[rows]))
        return np.column_stack([factor.T, np.full(len(rows), self._weights.sum() ** -0.5)])
