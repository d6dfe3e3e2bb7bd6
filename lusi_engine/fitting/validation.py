"""Validation of the arrays that components return, and of precomputed matrices that users provide.

Outputs are validated immediately, so that an error names the component that caused it.

A precomputed matrix has one row per row of X, but a fit merges, reorders and subsamples rows. The matrix is
therefore aligned with X before the fit, and its rows are then looked up by the content of the rows of X.
"""

import hashlib
from typing import Any

import attrs
import numpy as np

from lusi_engine.component import Component, KeyPath, iterate_children, replace_settings
from lusi_engine.data.rows import Array, Rows
from lusi_engine.errors import ComponentError, LusiError

_SEMIDEFINITE_TOLERANCE = 1e-5

_EQUAL_ROW_TOLERANCE = 1e-9


def validate_output(component: Component, values: Any, shape: tuple[int | None, ...]) -> Array:
    """Return `values` as an array if it is finite, numeric and of `shape` (None matches any length)."""
    array = np.asarray(values)
    check_shape(component, array.shape, shape)
    if array.dtype.kind not in "biuf":
        raise ComponentError(f"{component.describe()} returned {array.dtype} values; it must return numbers.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ComponentError(
            f"{component.describe()} returned NaN or infinity; it must return finite numbers."
        )
    return array


def is_semidefinite(matrix: Array) -> bool:
    """Return whether `matrix` is square, symmetric and positive semidefinite, up to float32 rounding."""
    matrix = np.asarray(matrix, np.float64)
    if (
        matrix.shape != matrix.T.shape
        or np.abs(matrix - matrix.T).max() > _SEMIDEFINITE_TOLERANCE * np.abs(matrix).max()
    ):
        return False
    # No eigenvalue is larger.
    eigenvalue_bound = min(np.linalg.norm(matrix), np.linalg.norm(matrix, 1)) or 1.0
    try:
        np.linalg.cholesky(matrix + _SEMIDEFINITE_TOLERANCE * eigenvalue_bound * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        return False
    return True


def check_shape(
    component: Component, actual_shape: tuple[int, ...], expected_shape: tuple[int | None, ...]
) -> None:
    """Raise `ComponentError` unless the shapes match. None in `expected_shape` matches any length."""
    if len(actual_shape) != len(expected_shape) or any(
        size not in (None, length) for size, length in zip(expected_shape, actual_shape, strict=True)
    ):
        expected_text = str(expected_shape).replace("None", "any")
        raise ComponentError(
            f"{component.describe()} returned the shape {tuple(actual_shape)}, expected {expected_text}."
        )


class RowAligned:
    """Mixin for a component that must see all of X, in input order, before any fit."""

    __slots__ = ()

    def align_to_rows(self, rows: Rows) -> Any:
        """Return the component aligned with `rows`. An already aligned component is unchanged."""
        raise NotImplementedError


def align_components[C](root: C, rows: Rows) -> C:
    """Return the component tree `root` with each `RowAligned` component aligned with `rows`."""
    value: Any = root.align_to_rows(rows) if isinstance(root, RowAligned) else root
    changes: dict[KeyPath, Any] = {
        (child_key,): aligned
        for child_key, child in iterate_children(value)
        if (aligned := align_components(child, rows)) is not child
    }
    return replace_settings(value, changes)


@attrs.frozen(eq=False, repr=False)
class RowIndex:
    """Looks up rows of X by content. Equal rows map to the index of the first."""

    index_by_digest: dict[bytes, int]

    @classmethod
    def from_rows(cls, rows: Rows) -> RowIndex:
        return cls({digest: index for index, digest in reversed(list(enumerate(_hash_rows(rows))))})

    def find_rows(self, rows: Rows) -> Array:
        """Return the index in X of each of `rows`, or −1 if it is absent."""
        return np.array([self.index_by_digest.get(digest, -1) for digest in _hash_rows(rows)], np.intp)


@attrs.frozen(eq=False, repr=False)
class PrecomputedMatrix:
    """A copy of a user's matrix, with the index of the rows of X that it is aligned with."""

    values: Array
    names: tuple[str, ...] = ()  # The column names of a data frame, or the name of a series.
    index: RowIndex | None = None

    @classmethod
    def from_array(cls, array_like: Any) -> PrecomputedMatrix:
        """Copy and validate `array_like`. A vector becomes one column."""
        if isinstance(array_like, cls):
            return array_like
        try:
            values = np.array(
                array_like.toarray() if hasattr(array_like, "toarray") else array_like, np.float64
            )
        except TypeError, ValueError:
            values = np.empty(0)
        if values.ndim not in (1, 2) or not values.size or not np.isfinite(values).all():
            raise LusiError(
                "A precomputed matrix must be a 1-D or 2-D array of finite numbers, with no missing values "
                "and one row per row of X."
            )
        names = getattr(array_like, "columns", [array_like.name] if getattr(array_like, "name", None) else ())
        return cls(values.reshape(len(values), -1), tuple(map(str, names)))

    def align_to_rows(self, rows: Rows, owner: Component) -> PrecomputedMatrix:
        """Return the matrix with an index of `rows`. Equal rows of X must have equal matrix rows."""
        if self.index is not None:
            return self
        if len(self.values) != len(rows):
            raise LusiError(
                f"{owner.describe()} has {len(self.values):,} rows, but X has {len(rows):,} labelled rows. "
                "scikit-learn's cross-validation slices only X: use lusi_engine.notebook.compare instead."
            )
        index = RowIndex.from_rows(rows)
        first_indices, magnitudes = index.find_rows(rows), np.abs(self.values).max(axis=0)
        for row in np.flatnonzero(
            (np.abs(self.values - self.values[first_indices]) > _EQUAL_ROW_TOLERANCE * magnitudes).any(axis=1)
        ):
            raise LusiError(
                f"Rows {first_indices[row]} and {row} of X are equal, but differ in {owner.describe()}. A "
                "fit merges equal rows, so the matrix must depend only on X. Add a column that "
                "distinguishes them."
            )
        return attrs.evolve(self, index=index)

    def find_row_indices(self, rows: Rows, owner: Component) -> Array:
        """Return the matrix row index of each of `rows`. `owner` is named in the error."""
        if self.index is None or ((indices := self.index.find_rows(rows)) < 0).any():
            raise LusiError(
                f"{owner.describe()} is defined only on the rows of X that it was passed with, but is "
                "needed on other rows. Pass a function or a component instead of the matrix."
            )
        return indices


def _hash_rows(rows: Rows) -> list[bytes]:
    """Return a digest of each row. Adding zero converts −0 to 0, and every NaN gets the same bits."""
    canonical_rows = (np.nan_to_num(row + np.float64(0), nan=np.inf) for row in rows.values)
    return [hashlib.blake2b(row.tobytes(), digest_size=16).digest() for row in canonical_rows]
