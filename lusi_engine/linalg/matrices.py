"""Tiled, parallel matrix algebra: products, symmetric storage, Cholesky factors and iterative refinement."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy.linalg import qr
lazy from scipy.linalg.lapack import dpstrf

from lusi_engine.data.rows import Array
from lusi_engine.linalg.backend import NUMPY_BACKEND, Backend
from lusi_engine.progress import track_progress
from lusi_engine.threads import limit_blas_threads, make_slices, map_lazily, map_parallel

_TILE_ROWS = 512

_MAX_REFINEMENTS = 12
_MIN_ROWS_FOR_PROGRESS = 8000


def product(left: Array, right: Array) -> Array:
    """Return left·right, computed by parallel tiles."""
    result = np.empty((len(left), right.shape[1]), np.result_type(left, right))
    map_parallel(
        lambda rows: np.matmul(left[rows], right, out=result[rows]), make_slices(len(left), _TILE_ROWS)
    )
    return result


def gram(rows: Array, onto: Array | None = None) -> Array:
    """Return rows·rowsᵀ, added in place to the symmetric matrix `onto` if it is provided."""
    result = np.zeros((len(rows), len(rows)), rows.dtype) if onto is None else onto

    def fill_tile(row_slice: slice) -> None:
        result[row_slice, : row_slice.stop] += rows[row_slice] @ rows[: row_slice.stop].T
        result[: row_slice.start, row_slice] = result[row_slice, : row_slice.start].T

    map_parallel(fill_tile, make_slices(len(rows), _TILE_ROWS))
    return result


def root(matrix: Array) -> Array:
    """Return G with GGᵀ = `matrix` and as many columns as its rank. `matrix` may be overwritten."""
    if not matrix.size:
        return np.zeros((len(matrix), 0))
    with limit_blas_threads():
        upper, pivots, rank, _ = dpstrf(np.asarray(matrix, np.float64).T, lower=False, overwrite_a=True)
    lower = upper.T[:, :rank]
    for row in range(rank):
        lower[row, row + 1 :] = 0
    return lower[np.argsort(pivots)]


def normalise_columns(columns: Array) -> Array:
    """Return the non-zero columns scaled to unit norm, without overflow or underflow."""
    with np.errstate(over="ignore"):
        norms = np.sqrt(np.einsum("ij,ij->j", columns, columns))
    if (extreme := (norms < 1e-150) | (norms > 1e150)).any():  # Their squares would overflow or underflow.
        largest = np.abs(columns[:, extreme]).max(axis=0)
        norms[extreme] = largest * np.linalg.norm(columns[:, extreme] / np.where(largest, largest, 1), axis=0)
    return columns[:, norms > 0] / norms[norms > 0]


def basis(columns: Array) -> Array:
    """Return an orthonormal basis of the span of `columns`, independent of each column's scale."""
    if not (scaled := normalise_columns(columns)).size:
        return scaled
    with limit_blas_threads():
        orthonormal, triangle, _ = qr(scaled, mode="economic", pivoting=True)
    return orthonormal[:, np.abs(triangle.diagonal()) > max(columns.shape) * 8 * np.finfo(float).eps]


def solve_ridge(gram: Array, right_hand_side: Array, penalty: float) -> Array:
    """Return (gram + penalty·I)⁻¹·right_hand_side: ridge coefficients, for XᵀX and Xᵀy of a small problem."""
    return np.linalg.solve(gram + penalty * np.eye(len(gram)), right_hand_side)


class Triangle:
    """A symmetric matrix stored as its lower triangle, in half the memory.

    The panel for `row_slice` holds those rows up to column `row_slice.stop`. Use `Triangle.of` to convert a
    dense matrix.
    """

    def __init__(
        self, size: int, build_panel: Callable[[slice], Array], dtype: Any, backend: Backend = NUMPY_BACKEND
    ) -> None:
        self.size, self.dtype, self.backend = size, np.dtype(dtype), backend
        if backend is not NUMPY_BACKEND:  # Solvers check the host's memory themselves.
            required_bytes = self.dtype.itemsize * size * (size + min(size, backend.tile_rows)) / 2
            backend.check_memory(f"A matrix of {size:,} rows", required_bytes, "Use fewer rows or centres.")
        self.row_slices = make_slices(size, backend.tile_rows)
        self.panels = map_parallel(build_panel, self.row_slices)

    @classmethod
    def of(cls, matrix: Array, backend: Backend = NUMPY_BACKEND) -> Triangle:
        """Return a float64 copy of the symmetric `matrix`."""
        return cls(
            len(matrix),
            lambda row_slice: backend.to_device(matrix[row_slice, : row_slice.stop].copy(), np.float64),
            np.float64,
            backend,
        )

    def to_float32(self) -> Triangle:
        panels = {
            row_slice.start: panel for row_slice, panel in zip(self.row_slices, self.panels, strict=True)
        }
        return Triangle(
            self.size,
            lambda row_slice: self.backend.to_device(panels[row_slice.start], "f"),
            "f",
            self.backend,
        )

    def add_diagonal(self, values: Array) -> None:
        """Add `values` to the diagonal, in place."""
        for row_slice, panel in zip(self.row_slices, self.panels, strict=True):
            self.backend.add_diagonal(
                panel[:, row_slice], self.backend.to_device(values[row_slice], self.dtype)
            )

    def get_diagonal(self) -> Array:
        return np.concatenate(
            self._map_panels(lambda row_slice, panel: self.backend.to_numpy(panel[:, row_slice].diagonal()))
        )

    def add_top_left(self, other: Triangle, scale: float) -> None:
        """Add `scale` times the smaller matrix `other` at the top left.

        Only the lower triangle stays valid.
        """

        def add_to_panel(row_slice: slice, panel: Array) -> None:
            for source_slice, source in zip(other.row_slices, other.panels, strict=True):
                if (start := max(row_slice.start, source_slice.start)) < (
                    stop := min(row_slice.stop, source_slice.stop)
                ):
                    rows = source[start - source_slice.start : stop - source_slice.start, :stop]
                    panel[start - row_slice.start : stop - row_slice.start, :stop] += scale * rows

        self._map_panels(add_to_panel)

    def add_outer(self, factor: Array, scale: float) -> None:
        """Add scale·factor·factorᵀ, in place."""
        if factor.shape[1]:
            factor = self.backend.to_device(factor, self.dtype)
            self._map_panels(
                lambda row_slice, panel: self.backend.add_product(
                    panel, factor[row_slice], factor[: row_slice.stop], scale, transposed=True
                )
            )

    def times(self, right: Array) -> Array:
        """Return matrix·right."""
        columns = self.backend.to_device(right, self.dtype)
        result = np.zeros(right.shape)
        products = self._map_panels(
            lambda row_slice, panel: (
                panel @ columns[: row_slice.stop],
                columns[row_slice].T @ panel[:, : row_slice.start],
            )
        )
        for row_slice, (direct, mirrored) in zip(self.row_slices, products, strict=True):
            result[row_slice] += self.backend.to_numpy(direct)
            result[: row_slice.start] += self.backend.to_numpy(mirrored).T
        return result

    def compute_quadratic_form(self, columns: Array) -> Array:
        """Return columnsᵀ·matrix·columns."""
        columns = self.backend.to_device(columns, self.dtype)

        def compute_half(row_slice: slice, panel: Array) -> Array:
            lower = (
                panel[:, : row_slice.start] @ columns[: row_slice.start]
                + panel[:, row_slice] @ columns[row_slice] / 2
            )
            return self.backend.to_numpy(columns[row_slice].T @ lower)

        total: Any = np.sum(self._map_panels(compute_half), axis=0, dtype=np.float64)
        return total + total.T

    def dense(self) -> Array:
        """Return the full matrix in float64."""
        matrix = np.empty((self.size, self.size))
        for row_slice, panel in zip(self.row_slices, self.panels, strict=True):
            matrix[row_slice, : row_slice.stop] = self.backend.to_numpy(panel)
            matrix[: row_slice.start, row_slice] = matrix[row_slice, : row_slice.start].T
        return matrix

    def _map_panels(self, function: Callable[[slice, Array], Any]) -> list[Any]:
        return map_parallel(lambda pair: function(*pair), zip(self.row_slices, self.panels, strict=True))


class NotPositiveDefinite(ArithmeticError):
    """Raised by `Cholesky` when the matrix is not positive definite to working precision."""


class Cholesky:
    """The Cholesky factorisation LLᵀ of a `Triangle`, computed in place.

    In float32, each diagonal tile of L is stored inverted. That is faster, but multiplies the rounding error
    by the tile's condition number, so float64, which is the fallback for nearly singular matrices, does not
    invert.

    Parameters
    ----------
    matrix : Triangle
        A symmetric matrix, which is overwritten.

    Raises
    ------
    NotPositiveDefinite
        If `matrix` is not positive definite.
    """

    def __init__(self, matrix: Triangle) -> None:
        self._lower, self._backend = matrix, matrix.backend
        inverted = matrix.dtype == np.float32
        self._divide = self._backend.multiply_triangular if inverted else self._backend.divide_triangular
        finished = [threading.Event() for _ in matrix.row_slices]
        failed = threading.Event()

        # A panel needs an earlier panel only when it reaches that panel's columns, so the threads overlap.
        def factorise_panel(index: int) -> None:
            row_slice, panel = matrix.row_slices[index], matrix.panels[index]
            try:
                for earlier in range(index):
                    finished[earlier].wait()
                    if failed.is_set():
                        return
                    self._apply_substitution_step(panel, earlier, 0)
                self._backend.add_gram(panel[:, row_slice], panel[:, : row_slice.start], -1)
                if not self._backend.factorise_tile(panel[:, row_slice], inverted=inverted):
                    raise NotPositiveDefinite
            except BaseException:
                failed.set()
                raise
            finally:
                finished[index].set()

        self._map_panels(factorise_panel, "Factorising")

    def solve(self, right: Array) -> Array:
        """Return (LLᵀ)⁻¹·right."""
        return self._solve_triangular(right, back_substitute=True)

    def solve_lower(self, right: Array) -> Array:
        """Return L⁻¹·right."""
        return self._solve_triangular(right, back_substitute=False)

    def inverse_diagonal(self, first: int = 0) -> Array:
        """Return the diagonal of (LLᵀ)⁻¹ from row `first` on. Later rows cost far less than earlier ones."""

        def compute_panel_diagonal(index: int) -> Array:
            row_slice = self._lower.row_slices[index]
            if row_slice.stop <= first:
                return np.zeros(row_slice.stop - row_slice.start)
            rows = self._compute_inverse_columns(index)
            return self._backend.to_numpy(self._backend.xp.einsum("ij,ij->i", rows, rows))

        return np.concatenate(
            self._map_panels(compute_panel_diagonal, "Leaving each row out"), dtype=np.float64
        )[first:]

    def compute_inverse(self) -> Array:
        """Return (LLᵀ)⁻¹, in the precision of the factor."""
        row_slices = self._lower.row_slices
        columns = self._map_panels(self._compute_inverse_columns, "Inverting")
        result = np.empty((self._lower.size,) * 2, self._lower.dtype)

        def fill_panel(index: int) -> None:
            for other_slice, other_columns in zip(row_slices[: index + 1], columns, strict=False):
                tile = self._backend.to_numpy(
                    columns[index] @ other_columns[:, row_slices[index].start - other_slice.start :].T
                )
                result[row_slices[index], other_slice], result[other_slice, row_slices[index]] = tile, tile.T

        self._map_panels(fill_panel, "Inverting")
        return result

    def compute_inverse_submatrix(self, rows: Array) -> Array:
        """Return the submatrix of (LLᵀ)⁻¹ at the ascending indices `rows`. Later rows cost far less."""
        lower, first_panel = self._lower, rows[0] // self._backend.tile_rows
        start = lower.row_slices[first_panel].start
        selector = self._backend.to_device(rows[:, None] == np.arange(start, lower.size), lower.dtype)
        for later in range(first_panel, len(lower.row_slices)):
            self._apply_substitution_step(selector, later, start)
        return gram(self._backend.to_numpy(selector))

    def _compute_inverse_columns(self, index: int) -> Array:
        """Return the rows of L⁻ᵀ for panel `index`, from the panel's first column on."""
        lower, row_slice = self._lower, self._lower.row_slices[index]
        rows = self._backend.allocate_zeros(
            (row_slice.stop - row_slice.start, lower.size - row_slice.start), lower.dtype
        )
        self._backend.add_diagonal(rows[:, : len(rows)], 1)
        for later in range(index, len(lower.row_slices)):
            self._apply_substitution_step(rows, later, row_slice.start)
        return rows

    def _map_panels(self, function: Callable[[int], Any], title: str) -> list[Any]:
        indices = range(len(self._lower.row_slices))
        if self._lower.size < _MIN_ROWS_FOR_PROGRESS:
            return map_parallel(function, indices)
        return list(track_progress(map_lazily(function, indices), title, len(indices)))

    def _apply_substitution_step(self, rows: Array, index: int, offset: int) -> None:
        """Apply one block step of rows·L⁻ᵀ in place.

        The columns of `rows` before `offset` are zero and not stored.
        """
        row_slice, panel = self._lower.row_slices[index], self._lower.panels[index]
        solved_columns = row_slice.start - offset
        tile = rows[:, solved_columns : row_slice.stop - offset]
        self._backend.add_product(
            tile, rows[:, :solved_columns], panel[:, offset : row_slice.start], -1, transposed=True
        )
        self._divide(tile, panel[:, row_slice], transposed=True)

    def _solve_triangular(self, right: Array, back_substitute: bool) -> Array:
        lower, backend = self._lower, self._backend
        result = np.empty(right.shape)

        def solve_columns(column_slice: slice) -> None:
            rows = backend.to_device(np.array(right[:, column_slice].T, lower.dtype, order="C"), lower.dtype)
            for index in range(len(lower.row_slices)):
                self._apply_substitution_step(rows, index, 0)
            for row_slice, panel in (
                zip(lower.row_slices[::-1], lower.panels[::-1], strict=True) if back_substitute else ()
            ):
                self._divide(rows[:, row_slice], panel[:, row_slice], transposed=False)
                backend.add_product(
                    rows[:, : row_slice.start],
                    rows[:, row_slice],
                    panel[:, : row_slice.start],
                    -1,
                    transposed=False,
                )
            result[:, column_slice] = backend.to_numpy(rows).T

        map_parallel(solve_columns, make_slices(right.shape[1], backend.tile_rows))
        return result


def solve_refined(matrix: Triangle, right: Array) -> Array:
    """Solve matrix·x = right to float64 accuracy, by iterative refinement of a float32 factor.

    If refinement does not converge, `matrix` is factorised in place in float64.
    """
    try:
        with np.errstate(all="ignore"):
            if (solution := _refine_solution(matrix, Cholesky(matrix.to_float32()), right)) is not None:
                return solution
    except NotPositiveDefinite:
        pass
    return Cholesky(matrix).solve(right)


def _refine_solution(matrix: Triangle, factor: Cholesky, right: Array) -> Array | None:
    """Return the iteratively refined solution, or None if the steps do not shrink fast enough."""
    solution, previous_change = factor.solve(right), 1.0
    for _ in range(_MAX_REFINEMENTS):
        step = factor.solve(right - matrix.times(solution))
        solution += step
        change = float((np.abs(step).max(axis=0) / np.abs(solution).max(axis=0).clip(1e-300)).max())
        if not change < previous_change / 4:
            return None
        # The size of the next step at this rate of convergence.
        if change * change / previous_change < 1e-11:
            return solution
        previous_change = change
    return None
