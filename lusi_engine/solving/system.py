"""The paper's solution (13.3) as one symmetric linear system. Shapes are given for ℓ rows.

Minimise rᵀWr + γAᵀKA over A and c, where r = Y − KA − c, subject to Qᵀr = 0. With Lagrange multipliers μ, the
gradient is zero where γA = Wr + Qμ and 1ᵀA = 0. Eliminating μ gives r = NA (see `Weighting.noise`), and so

    (K + N)A + c1 = Y,   1ᵀA = 0.

Since 1ᵀA = 0, adding a multiple of 11ᵀ to K does not change the solution. Callers add one, because it makes
the matrix of every feasible problem positive definite.
"""

from collections.abc import Callable, Iterator

import attrs
import numpy as np

from lusi_engine.cache.memoisation import call_memoised
from lusi_engine.data.rows import Array
from lusi_engine.fitting.validation import validate_output
from lusi_engine.kinds import Sample, V, VMatrix
from lusi_engine.linalg import Cholesky, Triangle, gram, map_parallel, product
from lusi_engine.solving.function import Unsolvable
from lusi_engine.solving.loo import Diagonals, LeaveOneOutFormula, extract_blocks

_SUBMATRIX_ROWS = 256


@attrs.frozen(eq=False)
class Noise:
    """N = diag(diagonal) − factor·factorᵀ, which maps coefficients to residuals: r = NA.

    It corresponds to the noise covariance of a Gaussian process. For least squares, N = γI.
    """

    diagonal: Array
    factor: Array = attrs.Factory(lambda noise: np.zeros((len(noise.diagonal), 0)), takes_self=True)

    def times(self, right: Array) -> Array:
        """Return N·right."""
        return self.diagonal[:, None] * right - self.factor @ (self.factor.T @ right)

    def add_to_matrix(self, matrix: Triangle) -> Triangle:
        """Add N to `matrix` in place, and return `matrix`."""
        matrix.add_diagonal(self.diagonal)
        matrix.add_outer(self.factor, -1)
        return matrix

    def scaled(self, gamma: float) -> Noise:
        """Return γN."""
        return Noise(gamma * self.diagonal, np.sqrt(gamma) * self.factor)


@attrs.frozen(eq=False)
class Weighting:
    """W = diag(diagonal) + factor·factorᵀ, the weight matrix of the loss rᵀWr."""

    diagonal: Array
    factor: Array

    def dense(self) -> Array:
        """Return W as a dense array."""
        return gram(self.factor, np.diag(self.diagonal))

    def compute_factor(self) -> Array:
        """Return G with GGᵀ = W."""
        return np.hstack([np.diag(np.sqrt(self.diagonal))[:, self.diagonal > 0], self.factor])

    def noise(self, constraints: Array) -> Noise:
        """Return N for γ = 1 and the orthonormal `constraints` Q (ℓ, m). Raise `Unsolvable` if W is singular.

        At the optimum A = Wr + Qμ, and Qᵀr = 0 determines μ. So r = NA, with N = W⁻¹ − W⁻¹Q(QᵀW⁻¹Q)⁻¹QᵀW⁻¹,
        which is the inverse of W + ∞·QQᵀ. For W = D + GGᵀ and H = [G, Q], Woodbury's identity gives

            N = D⁻¹ − D⁻¹H(HᵀD⁻¹H + diag(I, 0))⁻¹HᵀD⁻¹.
        """
        if not self.diagonal.all():
            raise Unsolvable("This solver requires an invertible W. Set the V-matrix's mix below 1.")
        columns = np.hstack([self.factor, constraints])
        if not columns.shape[1]:
            return Noise(1 / self.diagonal)
        sqrt_diagonal = np.sqrt(self.diagonal)
        scaled = np.ascontiguousarray(columns.T) / sqrt_diagonal
        inner = gram(scaled, np.diag((np.arange(len(scaled)) < self.factor.shape[1]).astype(float)))
        factor = Cholesky(Triangle.of(inner)).solve_lower(scaled) / sqrt_diagonal
        return Noise(1 / self.diagonal, np.ascontiguousarray(factor.T))

    def times(self, right: Array) -> Array:
        """Return W·right."""
        return self.diagonal[:, None] * right + product(self.factor, self.factor.T @ right)


def scaled_v(v: V, sample: Sample) -> VMatrix:
    """Return V scaled to a mean diagonal of 1, so that γ is comparable across V-matrices.

    A zero V stays zero.
    """
    return call_memoised(_build_scaled_v, v if v.mix == 0 else attrs.evolve(v, mix=0.0), sample)


def _build_scaled_v(v: V, sample: Sample) -> VMatrix:
    matrix, row_count = v.matrix(sample), len(sample.weights)
    matrix = VMatrix(
        validate_output(v, matrix.diagonal, (row_count,)),
        validate_output(v, matrix.factor, (row_count, None)),
    )
    mean = float(np.average(matrix.compute_full_diagonal(), weights=sample.weights)) or 1.0
    return VMatrix(matrix.diagonal / mean, matrix.factor / np.sqrt(mean))


def with_intercept(inverse: Callable[[Array], Array], targets: Array) -> tuple[Array, Array, Array]:
    """Solve (13.3) for A (ℓ, k) and c (k,), and also return S1 (ℓ,).

    `inverse` multiplies by S = (K + N)⁻¹, and `targets` is Y (ℓ, k). A = S(Y − c1), and 1ᵀA = 0 gives c =
    1ᵀSY / 1ᵀS1. So A = PY, with P = S − S11ᵀS / 1ᵀS1.
    """
    solved = inverse(np.column_stack([np.ones(len(targets)), targets]))
    inverse_ones, intercept = solved[:, 0], solved[:, 1:].sum(axis=0) / solved[:, 0].sum()
    return solved[:, 1:] - np.outer(inverse_ones, intercept), intercept, inverse_ones


def without_intercept(inverse: Callable[[Array], Array], targets: Array) -> tuple[Array, Array, Array]:
    """Solve for f = Aᵀk(x), the first form of 13.1: A = SY and c = 0. Zeros replace S1, so that P = S."""
    return inverse(targets), np.zeros(targets.shape[1]), np.zeros(len(targets))


def _sum_inverse_ones(inverse_ones: Array) -> float:
    """Return 1ᵀS1, the precision of c. It is infinite if c is fixed at 0."""
    return float(inverse_ones.sum()) or np.inf


@attrs.frozen(eq=False)
class System:
    """A factorised problem, which can be solved for any Y.

    Attributes
    ----------
    inverse : callable
        Multiplies by S = (K + N + 11ᵀ)⁻¹. Any positive multiple of 11ᵀ gives the same solution.
    noise : Noise
        N.
    """

    inverse: Callable[[Array], Array]
    noise: Noise

    def solve(self, targets: Array) -> tuple[Array, Array]:
        """Return A (ℓ, k) and c (k,) for `targets`, which is Y (ℓ, k)."""
        return with_intercept(self.inverse, targets)[:2]


class RegularInverse:
    """S = (K + N)⁻¹ for an invertible W, from a Cholesky factor that overwrites K."""

    def __init__(self, kernel: Triangle, noise: Noise) -> None:
        self._factor, self._noise = Cholesky(noise.add_to_matrix(kernel)), noise

    def __call__(self, right: Array) -> Array:
        return self._factor.solve(right)

    def compute_residuals(self, targets: Array, coefficients: Array, intercept: Array) -> Array:
        return self._noise.times(coefficients)

    def compute_p_matrix(self) -> Array:
        """Return P (ℓ, ℓ), in the precision of K."""
        inverse = self._factor.compute_inverse()
        inverse_ones = inverse.sum(axis=1)
        inverse -= np.outer(inverse_ones, inverse_ones / inverse_ones.sum())
        return inverse

    def compute_p_diagonal(self, inverse_ones: Array) -> Array:
        """Return the diagonal of P. `inverse_ones` is S1."""
        return self._factor.inverse_diagonal() - inverse_ones**2 / inverse_ones.sum()

    def iterate_blocks(self, inverse_ones: Array, loo_formula: LeaveOneOutFormula) -> Iterator[Diagonals]:
        """Yield the blocks of P, PN and NPN − N.

        With N = diag(d) − zzᵀ, they need only the blocks of P, and Pz.
        """
        z, total = self._noise.factor, _sum_inverse_ones(inverse_ones)
        if z.size:
            pz = self(z) - np.outer(inverse_ones, inverse_ones @ z) / total
            zzpz = product(z, product(z.T, pz))
        for rows, s in zip(loo_formula.rows, self._compute_s_blocks(loo_formula), strict=True):
            d, group_ones = self._noise.diagonal[rows, None], inverse_ones[rows, None]
            p = s - group_ones * group_ones.mT / total
            q = p * d.mT
            t = d * (q - np.eye(rows.shape[1]))
            if z.size:
                pzz = pz[rows] @ z[rows].mT
                q, t = q - pzz, t - d * pzz - (d * pzz).mT + (zzpz[rows] + z[rows]) @ z[rows].mT
            yield Diagonals(p, q, t)

    def _compute_s_blocks(self, loo_formula: LeaveOneOutFormula) -> list[Array]:
        """Return the diagonal blocks of S.

        Later rows cost less, so adjacent groups use one submatrix of S.
        """
        batches = loo_formula.rows
        if loo_formula.has_single_row_groups:
            first_row = min(rows.min() for rows in batches)
            diagonal = self._factor.inverse_diagonal(first_row)
            return [extract_blocks(diagonal, rows - first_row) for rows in batches]
        # If groups share many rows, as in a table of a few categories, one submatrix covers them all.
        row_count = len(self._noise.diagonal)
        submatrix_rows = _SUBMATRIX_ROWS if sum(rows.size for rows in batches) < 2 * row_count else row_count
        submatrix_ids = [rows.min(axis=1) // submatrix_rows for rows in batches]
        blocks = [np.empty((*rows.shape, rows.shape[1])) for rows in batches]

        def fill_blocks(submatrix_id: int) -> None:
            selected_rows = [
                rows[batch_ids == submatrix_id]
                for rows, batch_ids in zip(batches, submatrix_ids, strict=True)
            ]
            required_rows = np.unique(np.concatenate(selected_rows, axis=None))
            matrix = self._factor.compute_inverse_submatrix(required_rows)
            for block, rows, batch_ids in zip(blocks, selected_rows, submatrix_ids, strict=True):
                block[batch_ids == submatrix_id] = extract_blocks(
                    matrix, np.searchsorted(required_rows, rows)
                )

        map_parallel(fill_blocks, np.unique(np.concatenate(submatrix_ids)))
        return blocks


class SingularInverse:
    """S for a singular W = GGᵀ, for which N does not exist.

    γA = GGᵀr + Qμ puts A in the span of H = [G, Q]. Solving in that span gives S = H(HᵀKH + diag(γI, 0))⁻¹Hᵀ.
    """

    def __init__(self, kernel: Triangle, gamma: float, weighting: Weighting, constraints: Array) -> None:
        self._kernel, g = kernel.dense(), weighting.compute_factor()
        h = np.hstack([g, constraints])
        ridge = np.diag(np.where(np.arange(h.shape[1]) < g.shape[1], gamma, 0.0))
        self._s_factor = Cholesky(Triangle.of(product(h.T, product(self._kernel, h)) + ridge)).solve_lower(
            h.T
        )

    def __call__(self, right: Array) -> Array:
        return self._s_factor.T @ (self._s_factor @ right)

    def compute_residuals(self, targets: Array, coefficients: Array, intercept: Array) -> Array:
        return targets - self._kernel @ coefficients - intercept

    def iterate_blocks(self, inverse_ones: Array, loo_formula: LeaveOneOutFormula) -> Iterator[Diagonals]:
        """Yield the blocks of P, PN and NPN − N without forming N.

        With s = 1ᵀS1 and w = S1/s: PN = I − PK − w1ᵀ, and NPN − N = KPK − K + Kw1ᵀ + 1wᵀK − 11ᵀ/s.
        """
        kernel, s = self._kernel, _sum_inverse_ones(inverse_ones)
        w = inverse_ones / s
        p = gram(np.ascontiguousarray(self._s_factor.T)) - np.outer(inverse_ones, w)
        kp, kw = product(kernel, p), kernel @ w
        for rows in loo_formula.rows:
            q = np.eye(rows.shape[1]) - extract_blocks(kp.T, rows) - w[rows, None]
            t = (
                kp[rows] @ kernel[rows].mT
                - extract_blocks(kernel, rows)
                + kw[rows, None]
                + kw[rows, None].mT
                - 1 / s
            )
            yield Diagonals(extract_blocks(p, rows), q, t)
