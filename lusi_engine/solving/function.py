"""Blockwise kernel evaluation: K on the training rows, and the fitted f(x) = Aᵀk(x) + c on new rows."""

from functools import cached_property
from typing import Any, ClassVar

import attrs
import numpy as np

from lusi_engine.cache.memoisation import call_memoised
from lusi_engine.data.rows import Array, Rows
from lusi_engine.errors import LusiError
from lusi_engine.fitting.features import StepOutputs, TransformChain
from lusi_engine.fitting.invariants import FittedInvariant, concatenate_invariants
from lusi_engine.fitting.validation import check_shape
from lusi_engine.kinds import Kernel
from lusi_engine.linalg import Backend, Pairs, Triangle, make_slices, map_parallel
from lusi_engine.linalg.backend import NUMPY_BACKEND

ORIGIN_ROWS = 101  # The origin is the median of this many first rows.
_MAX_ROWS_FOR_DISTANCE_CACHE = 2000  # Up to this size, distances are cached for the next kernel.
_PROBE_ROWS = 32

_PRODUCT_ROWS = 8  # From 12 on, OpenBLAS with AVX2 treats the rows of a tile differently.
_MAX_BLOCK_CENTRES, _BLOCK_ENTRIES = 2048, 2**17  # Per block, so that it fits in one core's cache.
_TASK_ROWS = 512
# Columns with at most this many values among the centres use one matrix product for the L1 distance.
_MAX_DISCRETE_VALUES = 10
_MAX_COORDINATE = 1e15  # Keeps squares finite.


class Unsolvable(LusiError):
    """The hyperparameters give a problem with no usable solution. A search continues with other values."""


def compute_kernel_block(kernel: Kernel, pairs: Pairs) -> Array:
    """Return `kernel.block(pairs)`, after checking that it is finite and has the right shape."""
    with np.errstate(all="ignore"):
        block = kernel.block(pairs)
        check_shape(kernel, tuple(np.shape(block)), pairs.shape)
        finite = bool(pairs.xp.isfinite(pairs.xp.einsum("ij->", block)))
    if not finite:
        raise Unsolvable(
            f"{kernel.describe()} returned NaN or infinity. Scale the columns, or use less extreme kernel "
            "parameters."
        )
    return block


class KernelMatrix:
    """Builds K tile by tile, for any kernel on one set of features."""

    def __init__(self, features: Rows, backend: Backend) -> None:
        self.features, self.backend = features, backend
        self.origin = compute_origin(features.values)
        self._cache: dict[Any, Any] = {}

    def get_sample_pairs(self, row_count: int) -> Pairs:
        """Return the pairs of the first `row_count` rows with themselves, in float64."""
        if row_count not in self._cache:
            rows = self.features.values[:row_count] - self.origin
            self._cache[row_count] = Pairs(rows, rows, self.features.columns, self.origin)
        return self._cache[row_count]

    def estimate_scale(self, kernel: Kernel) -> float:
        """Return the median K(x, x) of the first rows, or 1 if that is 0."""
        return (
            float(np.median(compute_kernel_block(kernel, self.get_sample_pairs(_PROBE_ROWS)).diagonal()))
            or 1.0
        )

    def triangle(self, kernel: Kernel, dtype: Any, shift: float = 0.0) -> Triangle:
        """Return K + shift·11ᵀ as a `Triangle` of `dtype`."""
        backend, columns, size = self.backend, self.features.columns, len(self.features)
        rows = backend.to_device(self.features.values - self.origin, dtype)
        origin = backend.to_device(self.origin, dtype)
        distances = (
            self._get_cached_distances(kernel, dtype)
            if size <= _MAX_ROWS_FOR_DISTANCE_CACHE and backend.xp is np
            else None
        )

        def build_panel(row_slice: slice) -> Array:
            result = backend.allocate_empty((row_slice.stop - row_slice.start, row_slice.stop), dtype)
            for column_slice in (
                [slice(row_slice.stop)]
                if distances
                else make_slices(row_slice.stop, backend.block_entries // backend.tile_rows)
            ):
                pairs = Pairs(
                    rows[row_slice],
                    rows[column_slice],
                    columns,
                    origin,
                    distances and dict(distances[row_slice.start]),
                )
                backend.xp.add(compute_kernel_block(kernel, pairs), shift, out=result[:, column_slice])
            return result

        return Triangle(size, build_panel, dtype, backend)

    def _get_cached_distances(self, kernel: Kernel, dtype: Any) -> dict[int, dict[Any, Array]]:
        """Return the distance matrices that `kernel` reads, for each panel."""
        self.estimate_scale(kernel)
        cache_key = (
            self.get_sample_pairs(_PROBE_ROWS).cached_names,
            np.dtype(dtype).char,
            self.backend.tile_rows,
        )
        if cache_key not in self._cache:
            self._cache[cache_key] = call_memoised(_compute_panel_distances, self.features, *cache_key)
        return self._cache[cache_key]


def compute_origin(values: Array) -> Array:
    """Return a point among the rows that is robust to outliers. Distances are computed relative to it."""
    return np.median(values[:ORIGIN_ROWS], axis=0).astype(np.float64)


def _compute_panel_distances(
    features: Rows, names: tuple[str, ...], dtype: str, tile_rows: int
) -> dict[int, dict[Any, Array]]:
    origin = compute_origin(features.values)
    rows = np.ascontiguousarray(features.values - origin, dtype)

    def compute_panel(row_slice: slice) -> tuple[int, dict[Any, Array]]:
        pairs = Pairs(rows[row_slice], rows[: row_slice.stop], features.columns, origin.astype(dtype))
        with np.errstate(all="ignore"):
            return row_slice.start, {name: getattr(pairs, name) for name in names}

    return dict(map_parallel(compute_panel, make_slices(len(rows), tile_rows)))


class Float32Expansion:
    """A kernel expansion in float32, in which a row's result does not depend on the other rows of its batch.

    It supports kernels that read only `squared`, `euclidean`, `manhattan` and `centred_dot` of their pairs.
    """

    def __init__(self, kernel: Kernel, centres: Rows, coefficients: Array) -> None:
        self._kernel, self._origin = kernel, compute_origin(centres.values)
        self._centre_blocks = [
            (
                _CentreFactors(centres.values[centre_slice] - self._origin),
                np.ascontiguousarray(coefficients[centre_slice].T, "f"),
            )
            for centre_slice in make_slices(len(centres), _MAX_BLOCK_CENTRES)
        ]
        self._block_rows = (
            _BLOCK_ENTRIES // len(self._centre_blocks[0][0].values) // _PRODUCT_ROWS * _PRODUCT_ROWS
        )

    def times(self, features: Array) -> Array:
        """Return K(features, centres)·coefficients."""
        row_count, padding = len(features), -len(features) % _PRODUCT_ROWS
        rows = np.zeros((row_count + padding, features.shape[1]), "f")
        rows[:row_count] = (features - self._origin).clip(-_MAX_COORDINATE, _MAX_COORDINATE)
        result = np.zeros((len(rows), len(self._centre_blocks[0][1])))

        def fill_rows(start: int) -> None:
            task_slice = slice(start, start + _TASK_ROWS)
            for centres, coefficients in self._centre_blocks:
                row_factors = _RowFactors(rows[task_slice], centres)
                for first in range(0, len(row_factors.rows), self._block_rows):
                    row_slice = slice(first, first + self._block_rows)
                    block = self._kernel.block(_Float32Pairs(row_factors, row_slice))
                    # One row at a time.
                    result[task_slice][row_slice] += np.vecdot(block[:, None], coefficients)

        map_parallel(fill_rows, range(0, len(rows), _TASK_ROWS))
        return result[:row_count]


class _TiledMultiplier:
    """Multiplies rows by a fixed matrix, with rounding that does not depend on the batch.

    BLAS rounds differently for each shape, so rows are multiplied in tiles of one size. If BLAS also treats
    the rows of one tile differently, the product uses float64, whose rounding error vanishes in float32.
    """

    def __init__(self, matrix: Array) -> None:
        self._matrix = np.ascontiguousarray(matrix, "f")
        probe = self.multiply_rows(np.tile(np.sin(np.arange(len(matrix), dtype="f") + 1), (_PRODUCT_ROWS, 1)))
        if (probe != probe[0]).any():
            self._matrix = self._matrix.astype(np.float64)

    def multiply_rows(self, rows: Array) -> Array:
        tiles = np.ascontiguousarray(rows).reshape(len(rows) // _PRODUCT_ROWS, _PRODUCT_ROWS, rows.shape[1])
        return (tiles @ self._matrix).astype("f", copy=False).reshape(len(rows), -1)


class _CentreFactors:
    """The right-hand factors of the matrix products that give distances."""

    def __init__(self, values: Array) -> None:
        self.values = values.astype("f")

    @cached_property
    def dot_factor(self) -> _TiledMultiplier:
        return _TiledMultiplier(self.values.T)

    @cached_property
    def squared_factor(self) -> _TiledMultiplier:
        norms = np.square(self.values).sum(axis=1)
        return _TiledMultiplier(np.vstack([-2 * self.values.T, np.ones_like(norms), norms]))

    @cached_property
    def manhattan_factor(self) -> _DiscreteColumns:
        return _DiscreteColumns(self.values.T)


class _DiscreteColumns:
    """L1 distances in columns with few values: the distance to each value times that value's indicator."""

    def __init__(self, by_column: Array) -> None:
        unique_values = [np.unique(column) for column in by_column]
        counts = np.array([len(values) for values in unique_values])
        is_discrete = np.repeat(counts <= _MAX_DISCRETE_VALUES, counts)
        self.columns = np.repeat(np.arange(len(unique_values)), counts)[is_discrete]
        self.values = np.concatenate(unique_values)[is_discrete]
        self.indicators = _TiledMultiplier(by_column[self.columns] == self.values[:, None])
        self.continuous_columns = {
            index: by_column[index].copy() for index in np.flatnonzero(counts > _MAX_DISCRETE_VALUES)
        }


class _RowFactors:
    """The left-hand factors of the matrix products that give the distances from `rows` to `centres`."""

    def __init__(self, rows: Array, centres: _CentreFactors) -> None:
        self.rows, self.centres = rows, centres

    @cached_property
    def squared_factor(self) -> Array:
        factor = np.ones((len(self.rows), self.rows.shape[1] + 2), "f")
        factor[:, :-2], factor[:, -2] = self.rows, np.square(self.rows, dtype=np.float64).sum(axis=1)
        return factor

    @cached_property
    def manhattan_factor(self) -> Array:
        discrete = self.centres.manhattan_factor
        return np.abs(self.rows.take(discrete.columns, axis=1) - discrete.values)


class _Float32Pairs(Pairs):
    def __init__(self, row_factors: _RowFactors, row_slice: slice) -> None:
        super().__init__(row_factors.rows[row_slice], row_factors.centres.values, ())
        self._row_factors, self._row_slice, self._centres = row_factors, row_slice, row_factors.centres

    @property
    def centred_dot(self) -> Array:
        return self._centres.dot_factor.multiply_rows(self._left)

    def _compute_squared(self) -> Array:
        squared = self._centres.squared_factor.multiply_rows(
            self._row_factors.squared_factor[self._row_slice]
        )
        return np.abs(squared, out=squared)  # Rounding can make it negative.

    def _compute_manhattan(self) -> Array:
        discrete = self._centres.manhattan_factor
        distances = discrete.indicators.multiply_rows(self._row_factors.manhattan_factor[self._row_slice])
        differences = np.empty_like(distances)
        # The context restores the buffer size. A buffer longer than a row makes numpy copy the operands.
        with np.errstate():
            np.setbufsize(16)
            for index, values in discrete.continuous_columns.items():
                distances += np.abs(
                    np.subtract(self._left[:, index, None], values, out=differences), out=differences
                )
        return distances


class Expansion:
    """The kernel between arbitrary features and fixed centres.

    Parameters
    ----------
    kernel : Kernel
        The kernel, with every hyperparameter set.
    centres : Rows
        The features of the centres.
    dtype : dtype, default=float64
        The precision of the computation.
    backend : Backend, optional
        The device. Default: numpy on the CPU.
    """

    def __init__(
        self, kernel: Kernel, centres: Rows, dtype: Any = np.float64, backend: Backend = NUMPY_BACKEND
    ) -> None:
        self.kernel, self.dtype, self.backend, self._columns = kernel, dtype, backend, centres.columns
        self._origin = compute_origin(centres.values)
        self._centres = backend.to_device(centres.values - self._origin, dtype)
        self._norms = backend.xp.einsum("ij,ij->i", self._centres, self._centres)

    def __len__(self) -> int:
        return len(self._centres)

    def block(self, features: Array, centre_slice: slice = slice(None)) -> Array:
        """Return K(features, centres[centre_slice]) as an array of the back end."""
        to_device = self.backend.to_device
        rows, origin = to_device(features - self._origin, self.dtype), to_device(self._origin, self.dtype)
        cache = {"right_norms": self._norms[centre_slice]}
        return compute_kernel_block(
            self.kernel, Pairs(rows, self._centres[centre_slice], self._columns, origin, cache)
        )

    def times(self, features: Array, coefficients: Array) -> Array:
        """Return K(features, centres)·coefficients, with only a few blocks in memory at a time."""
        backend, coefficients = self.backend, self.backend.to_device(coefficients, self.dtype)

        def multiply_rows(row_slice: slice) -> Array:
            block_columns = backend.block_entries // 2 // (row_slice.stop - row_slice.start)
            centre_slices = make_slices(len(self), block_columns)
            total: Any = sum(
                self.block(features[row_slice], centre_slice) @ coefficients[centre_slice]
                for centre_slice in centre_slices
            )
            return backend.to_numpy(total)

        return np.concatenate(
            [
                np.empty((0, coefficients.shape[1])),
                *map_parallel(multiply_rows, make_slices(len(features), backend.tile_rows)),
            ]
        )


class Addend:
    """An additive part of f that is not a kernel expansion, such as a tree ensemble."""

    __slots__ = ()

    def estimates(self, features: Array) -> Array:
        """Return its contribution to f, with one column per column of Y.

        In classification each row sums to 0.
        """
        raise NotImplementedError

    def of_classes(self, order: Array) -> Addend:
        """Return a copy whose output columns are permuted by `order`."""
        raise NotImplementedError


@attrs.frozen(eq=False)
class DecisionFunction:
    """f(x) = coefficientsᵀk(x) + term_coefficientsᵀφ(x) + intercept, plus any addend."""

    holds_training_rows: ClassVar[bool] = True  # The centres are training rows, or lie near them.

    chain: TransformChain
    kernel: Kernel
    centres: Rows
    coefficients: Array
    intercept: Array
    terms: tuple[FittedInvariant, ...]
    term_coefficients: Array
    addend: Addend | None = None
    use_float32: bool = False  # Whether the CPU may compute k(x) in float32.
    has_synthetic_centres: bool = False  # If not, the centres are the features of training rows.

    def compute_estimates(
        self, rows: Rows, backend: Backend = NUMPY_BACKEND, step_outputs: StepOutputs | None = None
    ) -> Array:
        """Return f on the untransformed `rows`, in float64, with one column per column of Y."""
        features = self.chain.apply(rows, step_outputs)
        result = self._evaluate_kernel_part(features.values, backend) + self.intercept
        if self.addend is not None:
            result += self.addend.estimates(features.values)
        return (
            result + concatenate_invariants(self.terms, rows).values @ self.term_coefficients
            if self.terms
            else result
        )

    def permute_classes(self, order: Array) -> DecisionFunction:
        """Return a copy whose output columns are permuted by `order`."""
        return attrs.evolve(
            self,
            coefficients=self.coefficients.take(order, axis=1),
            intercept=self.intercept[order],
            term_coefficients=self.term_coefficients.take(order, axis=1),
            addend=self.addend and self.addend.of_classes(order),
        )

    def _evaluate_kernel_part(self, features: Array, backend: Backend) -> Array:
        if self._has_no_kernel:
            return np.zeros((len(features), self.coefficients.shape[1]))
        if backend is not NUMPY_BACKEND:
            return Expansion(self.kernel, self.centres, backend=backend).times(features, self.coefficients)
        if self.use_float32:
            return self._float32_expansion.times(features)
        return self._expansion.times(features, self.coefficients)

    @cached_property
    def _has_no_kernel(self) -> bool:
        return not self.coefficients.any()

    @cached_property
    def _expansion(self) -> Expansion:
        return Expansion(self.kernel, self.centres)

    @cached_property
    def _float32_expansion(self) -> Float32Expansion:
        return Float32Expansion(self.kernel, self.centres, self.coefficients)
