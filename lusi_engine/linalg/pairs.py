"""Pairwise distances and dot products between two sets of rows, each computed at most once."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lusi_engine.data.rows import Array, Column, find_column_indices
from lusi_engine.linalg.devices import get_array_backend

# Below this multiple of eps·‖a‖², the expansion ‖a‖² − 2ab + ‖b‖² is dominated by rounding error.
_ROUNDING_MULTIPLE = 4096
_MIN_ROWS_FOR_BINARY_PRODUCT = 32


class Pairs:
    """All pairs of a left row and a right row: the argument of `Kernel.block`.

    Attributes
    ----------
    left, right : array of shape (n_left, n_features) and (n_right, n_features)
        The features of the rows.
    squared, euclidean, manhattan, dot, centred_dot : array of shape (n_left, n_right)
        Distances and dot products in the dtype of the rows, computed on first use. Do not modify them.
    columns : tuple of Column
        The feature columns.
    xp : module
        The array library of the rows, numpy or torch. A kernel that uses it also runs on a GPU.
    """

    def __init__(
        self,
        left: Array,
        right: Array,
        columns: tuple[Column, ...],
        origin: Array | None = None,
        cache: dict[Any, Any] | None = None,
    ) -> None:
        """If `origin` is set, it is already subtracted from the rows, which keeps distances accurate."""
        self._left, self._right, self._origin, self.columns = left, right, origin, columns
        self._backend = get_array_backend(left)
        self.xp = self._backend.xp
        self.shape = len(left), len(right)
        self._cache = {} if cache is None else cache

    @property
    def cached_names(self) -> tuple[str, ...]:
        """The names of the matrices computed so far. Passing them in `cache` avoids recomputing them."""
        return tuple(
            name
            for name in ("dot", "centred_dot", "squared", "euclidean", "manhattan")
            if name in self._cache
        )

    @property
    def left(self) -> Array:
        return (
            self._left
            if self._origin is None
            else self._get_or_compute("left", lambda: self._left + self._origin)
        )

    @property
    def right(self) -> Array:
        return (
            self._right
            if self._origin is None
            else self._get_or_compute("right", lambda: self._right + self._origin)
        )

    @property
    def dot(self) -> Array:
        """⟨x, x′⟩."""
        return self._get_or_compute("dot", lambda: self.left @ self.right.T)

    @property
    def centred_dot(self) -> Array:
        """⟨x − o, x′ − o⟩ for an origin o among the training rows: accurate under large column offsets."""
        return self._get_or_compute("centred_dot", lambda: self._left @ self._right.T)

    @property
    def squared(self) -> Array:
        """‖x − x′‖²."""
        return self._get_or_compute("squared", self._compute_squared)

    @property
    def euclidean(self) -> Array:
        """‖x − x′‖."""
        return self._get_or_compute("euclidean", lambda: self.xp.sqrt(self.squared))

    @property
    def manhattan(self) -> Array:
        """‖x − x′‖₁."""
        return self._get_or_compute("manhattan", self._compute_manhattan)

    def to_uncentred(self) -> Pairs:
        """Return the pairs with `centred_dot` equal to `dot`, for a kernel that depends on the origin."""
        return _UncentredPairs(self._left, self._right, self.columns, self._origin, self._cache)

    def select_columns(self, names: Iterable[str]) -> Pairs:
        """Return the same pairs, restricted to the features derived from the columns in `names`."""
        names = tuple(names)

        def build_subset() -> Pairs:
            indices = find_column_indices(self.columns, names)
            origin = None if self._origin is None else self._origin[indices]
            columns = tuple(self.columns[index] for index in indices)
            return type(self)(self._left[:, indices], self._right[:, indices], columns, origin)

        return self._get_or_compute((type(self), names), build_subset)

    def _get_or_compute(self, name: Any, compute: Callable[[], Any]) -> Any:
        if name not in self._cache:
            self._cache[name] = compute()
        return self._cache[name]

    def _compute_manhattan(self) -> Array:
        """Compute L1 distances.

        Columns with two distinct values in `right`, such as indicators, use one matrix product.
        """
        xp, left, right = self.xp, self._left, self._right
        if len(left) >= _MIN_ROWS_FOR_BINARY_PRODUCT:
            low, high = xp.amin(right, 0), xp.amax(right, 0)
            is_binary = ((is_high := right == high) | (right == low)).all(0)
            if is_binary.any():
                to_low = abs(left[:, is_binary] - low[is_binary])
                to_high = abs(left[:, is_binary] - high[is_binary])
                distances = (to_high - to_low) @ xp.asarray(is_high[:, is_binary], dtype=left.dtype).T
                distances += to_low.sum(1)[:, None]
                distances += self._backend.compute_manhattan_distances(
                    left[:, ~is_binary], right[:, ~is_binary]
                )
                return distances
        return self._backend.compute_manhattan_distances(left, right)

    def _compute_squared(self) -> Array:
        """Compute squared distances by a matrix product, and recompute the inaccurate ones directly."""
        xp, left, right = self.xp, self._left, self._right
        left_norms = xp.einsum("ij,ij->i", left, left)
        squared = (-2 * left) @ right.T
        squared += left_norms[:, None]
        squared += self._get_or_compute("right_norms", lambda: xp.einsum("ij,ij->i", right, right))
        is_inaccurate = squared <= (_ROUNDING_MULTIPLE * xp.finfo(left.dtype).eps * left_norms)[:, None]
        flat_indices = xp.where(is_inaccurate.reshape(-1))[0]
        for start in range(0, len(flat_indices), step := max(1, 2**20 // max(1, left.shape[1]))):
            left_indices = flat_indices[start : start + step] // len(right)
            right_indices = flat_indices[start : start + step] % len(right)
            differences = left[left_indices] - right[right_indices]
            squared[left_indices, right_indices] = xp.einsum("ij,ij->i", differences, differences)
        return squared


class _UncentredPairs(Pairs):
    @property
    def centred_dot(self) -> Array:
        return self.dot


def typical(distances: Array) -> float:
    """Return the mean of the positive `distances`, or 1 if there are none: a scale for a kernel's width."""
    count = int(np.count_nonzero(distances))
    return float(distances.sum(dtype=np.float64)) / count if count else 1.0
