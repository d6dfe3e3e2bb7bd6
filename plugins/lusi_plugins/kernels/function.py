"""Kernels that the user provides: a Python function of two arrays, or a precomputed matrix.

With a precomputed kernel, a row of X contains K against every training row. A transform appends the row's own
index among those, so K(x, x′) is the entry of x at the index of x′, however the fit merges and reorders the
rows.
"""

from typing import Any, ClassVar

import attrs
import numpy as np

from lusi_engine import Array, Column, Dataset, LusiError, Rows, key
from lusi_engine.component import Unsaveable
from lusi_engine.fitting import RowIndex, is_semidefinite
from lusi_engine.kinds import Kernel, Pairs, Transform
from lusi_engine.linalg import get_array_backend
from lusi_engine.plugins import UserFunction, format_plugin_instructions

_MAX_VALIDATED_BLOCK_ROWS = 64  # Every fit starts with a small block of rows against themselves.

_SIGNATURE_HINT = (
    "It must take two arrays of rows, and return the matrix of the first by the second. For a function of "
    "one pair, pass functools.partial(sklearn.metrics.pairwise_kernels, metric=function). The arrays "
    "contain features, which are encoded and scaled unless transforms=[]."
)
_ROW_INDEX_COLUMN = Column("training row index")
_ROW_INDEX_SCALE = 2.0**-60  # Exact in floating point, and too small to affect a distance between rows.
_MAX_VALIDATED_MATRIX_ROWS = 500


@attrs.frozen
class OnArrays(Kernel):
    """Base class of a kernel that takes the features as two float64 numpy arrays. Implement `compute`."""

    def compute(self, A: Array, B: Array) -> Any:
        """Return K for each row of `A` against each row of `B`."""
        raise NotImplementedError

    def block(self, pairs: Pairs) -> Array:
        backend = get_array_backend(pairs.left)
        left, right = backend.to_numpy(pairs.left), backend.to_numpy(pairs.right)
        values = self._compute_matrix(left, right)
        if (
            1 < len(left) <= _MAX_VALIDATED_BLOCK_ROWS
            and np.array_equal(left, right)
            and np.isfinite(values).all()
        ):
            self._validate_kernel(left, values)
        return backend.to_device(values, left.dtype)

    def _compute_matrix(self, left: Array, right: Array) -> Array:
        try:
            result = self.compute(left.astype(np.float64), right.astype(np.float64))
            values = np.array(result.toarray() if hasattr(result, "toarray") else result, np.float64)
        except Exception as error:
            raise self._make_error(f"raised {type(error).__name__}: {error}. {_SIGNATURE_HINT}") from error
        if values.shape != (len(left), len(right)):
            sizes = f"{len(left)} and {len(right)} rows"
            raise self._make_error(f"returned the shape {values.shape} for {sizes}. {_SIGNATURE_HINT}")
        return values

    def _validate_kernel(self, rows: Array, values: Array) -> None:
        """Raise `LusiError` if `values` depends on the batch or is not positive semidefinite."""
        left_slice, right_slice = slice(len(rows) // 4 + 1), slice(len(rows) // 2, None)
        differences = (
            self._compute_matrix(rows[left_slice], rows[right_slice]) - values[left_slice, right_slice]
        )
        if np.abs(differences).max() > 1e-4 * np.abs(values).max():
            raise self._make_error(
                "returns a different value for a pair among other rows, as happens with a width from their "
                "median distance. K is built in blocks: compute such a statistic beforehand, and use it as "
                "a constant."
            )
        if not is_semidefinite(values):
            raise self._make_error("is not a kernel: its matrix is not symmetric and positive semidefinite.")

    def _make_error(self, message: str) -> LusiError:
        return LusiError(f"The function {self.label!r} ({self.describe()}) {message}")


@attrs.frozen
class Function(OnArrays, Unsaveable):
    """A Python function of two arrays of features, such as a scikit-learn kernel.

    For use from Python only.
    """

    function: Any = key(doc="Returns K for each row of its first argument against each row of its second.")

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "function", UserFunction.from_callable(self.function))

    @property
    def label(self) -> str:
        return str(self.function.name)

    def compute(self, A: Array, B: Array) -> Any:
        return self.function(A, B)

    def explain_save_error(self) -> str:
        return format_plugin_instructions(self, OnArrays, self.function.function)


@attrs.frozen
class Precomputed(Kernel, Unsaveable):
    """A precomputed kernel: X is K, square in `fit` and new rows by training rows afterwards.

    For use from Python only.
    """

    pairwise: ClassVar[bool] = True

    def build_transforms(self, requested: tuple[Transform, ...] | None, rows: Rows) -> tuple[Transform, ...]:
        """Validate the full X in `rows`, and return the transforms to use instead of `requested`."""
        if requested and isinstance(requested[0], AppendRowIndex):
            return requested
        if requested:
            raise LusiError("A precomputed kernel cannot be transformed. Unset `transforms`.")
        if len(rows) != len(rows.columns) or any(column.kind != "number" for column in rows.columns):
            raise LusiError(
                "With a precomputed kernel, X must be a dense square matrix of numbers, with one column "
                f"per labelled row. It has {len(rows):,} labelled rows and {len(rows.columns):,} columns."
            )
        subsample = slice(None, None, len(rows) // _MAX_VALIDATED_MATRIX_ROWS + 1)
        if not (np.isfinite(rows.values).all() and is_semidefinite(rows.values[subsample, subsample])):
            raise LusiError(
                "A precomputed kernel must be symmetric and positive semidefinite, with no missing values. "
                "Pass similarities and not distances, with the rows and the columns in the same order."
            )
        return (AppendRowIndex(RowIndex.from_rows(rows)),)

    def block(self, pairs: Pairs) -> Array:
        if pairs.columns[-1:] != (_ROW_INDEX_COLUMN,):
            raise LusiError(
                "A precomputed kernel cannot be nested in another `kernel`. Combine the matrices yourself."
            )
        indices = get_array_backend(pairs.right).to_numpy(pairs.right[:, -1]) / _ROW_INDEX_SCALE
        if (indices % 1).any():
            raise LusiError(
                "A precomputed kernel is defined only against training rows. Set `solver` to an exact solver."
            )
        return pairs.left[:, indices.astype(np.intp)]


@attrs.frozen
class AppendRowIndex(Transform):
    """Appends a column with each row's index in X. That of a new row is never read."""

    index: RowIndex

    def fit(self, data: Dataset) -> AppendRowIndex:
        if (self.index.find_rows(data.rows) < 0).any():
            raise LusiError("These settings were resolved for another K. Unset their `transforms`.")
        return self

    def apply(self, rows: Rows) -> Rows:
        scaled_indices = self.index.find_rows(rows) * _ROW_INDEX_SCALE
        return Rows(np.column_stack([rows.values, scaled_indices]), (*rows.columns, _ROW_INDEX_COLUMN))
