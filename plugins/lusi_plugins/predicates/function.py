"""Predicates that are supplied from Python: a function of X, or a precomputed matrix Φ."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, Rows, key
from lusi_engine.component import Unsaveable
from lusi_engine.errors import suggest_choice
from lusi_engine.fitting import PrecomputedMatrix, RowAligned
from lusi_engine.kinds import FittedPredicate, Predicate
from lusi_engine.plugins import UserFunction, format_plugin_instructions
lazy from lusi_engine.parsing import to_frame  # pandas is slow to import.

_SINGLE_ROW_CHECK_COUNT = 4


@attrs.frozen
class OnTable(Predicate):
    """Base class of predicates that are computed from X as the estimator received it.

    Subclass it and implement `compute`. X is a data frame if the estimator was fitted on one, and otherwise
    an array.

    Examples
    --------
    >>> @attrs.frozen
    ... class HighGlucose(OnTable):
    ...     def compute(self, X):
    ...         return X["glucose"] > 5 * X["bmi"]
    """

    def compute(self, X: Any) -> Any:
        """Compute the predicate for every row of `X`.

        Parameters
        ----------
        X : pandas.DataFrame or numpy.ndarray of shape (n_rows, n_columns)
            A batch of rows. The result for a row must not depend on the other rows.

        Returns
        -------
        array-like of shape (n_rows,) or (n_rows, n_predicates), dict or pandas.DataFrame
            Numbers or booleans. The keys of a dict or a data frame name the columns of Φ. NaN is allowed
            only in a row with a missing value, and is replaced by the training mean.
        """
        raise NotImplementedError

    def fit(self, data: Dataset) -> FittedOnTable:
        rows, weights = data.rows, data.weights
        if not len(rows) and data.unlabelled:
            rows, weights = data.unlabelled, np.ones(len(data.unlabelled))
        input_names = data.reading.get("names") or rows.names
        input_columns = tuple(name for name in input_names if name != data.target or name in rows.names)
        takes_frame = data.reading.get("headed", True)
        caller = PredicateCaller(
            self, self.label, input_columns if {*input_columns} > {*rows.names} else (), takes_frame
        )
        columns = caller.compute_columns(rows)
        names, values = tuple(columns), np.column_stack(list(columns.values()))
        finite_weights = weights[:, None] * np.isfinite(values)
        means = (finite_weights * np.nan_to_num(values)).sum(axis=0) / finite_weights.sum(axis=0).clip(1e-300)
        fitted = FittedOnTable(caller, names, means)
        _check_batch_independence(fitted, rows, fitted.impute_missing(values, rows))
        if not np.nan_to_num(values).any():
            warnings.warn(
                f"The predicate {self.label!r} is 0 on all {len(rows):,} rows of a fit.", stacklevel=2
            )
        return fitted


@attrs.frozen
class FunctionPredicate(OnTable, Unsaveable):
    """A Python function of X, which is a data frame or an array as in `fit`. Available from Python only."""

    function: Any = key(
        doc="Returns a value for each row or, for several columns of Φ, a matrix, a dict or a data frame."
    )
    name: str | None = key(
        None, doc="The label in tables and messages. Default: the function's name, or its source code."
    )

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "function", UserFunction.from_callable(self.function))

    @property
    def label(self) -> str:
        return str(self.name or self.function.name)

    def compute(self, X: Any) -> Any:
        return self.function(X)

    def explain_save_error(self) -> str:
        return format_plugin_instructions(self, OnTable, self.function.function)


@attrs.frozen(eq=False)
class PredicateCaller:
    """Calls a predicate's `compute`, and converts the result to named columns."""

    predicate: OnTable
    # The name of unnamed columns. It is stored so that it is the same in fitting and in prediction.
    label: str
    # All columns of X if the fit excluded any, so that column positions are preserved.
    input_columns: tuple[str, ...]
    takes_frame: bool

    def compute_columns(self, rows: Rows, excluded_fill_value: float = np.nan) -> dict[str, Array]:
        """Return the predicate's columns by name. Excluded columns of X are set to `excluded_fill_value`."""
        X: Any = to_frame(rows)
        X = X.reindex(columns=self.input_columns, fill_value=excluded_fill_value) if self.input_columns else X
        X = X if self.takes_frame else X.to_numpy(copy=True)
        try:
            with np.errstate(all="ignore"):
                result = self.predicate.compute(X)
        except Exception as error:
            hint = self._format_hint(error, rows) + self.describe_excluded_columns(rows)
            raise self.make_error(f"raised {type(error).__name__}: {error}. {hint}") from error
        if isinstance(result, Mapping) or hasattr(result, "columns"):
            columns = {str(name): self._to_numeric(result[name], X, 1) for name in result}
        elif (values := self._to_numeric(result, X, 2)).shape[1:] in ((), (1,)):
            columns = {self.label: values.ravel()}
        else:
            columns = {f"{self.label} [{index}]": column for index, column in enumerate(values.T)}
        return columns or {self.label: np.zeros(len(rows))}

    def make_error(self, text: str) -> LusiError:
        return LusiError(f"The predicate {self.label!r} ({self.predicate.describe()}) {text}")

    def _to_numeric(self, result: Any, X: Any, max_dimensions: int) -> Array:
        if (
            isinstance(result, list | tuple)
            and result
            and all(np.shape(item) == (len(X),) for item in result)
        ):
            result = np.column_stack([self._to_numeric(item, X, 1) for item in result])
        if hasattr(result, "isna"):  # A pandas result can be reordered, and has other missing-value markers.
            is_indexed = self.takes_frame and hasattr(result, "index")
            if is_indexed and X.index.equals(result.index.sort_values()):
                result = result.sort_index()
            result = result.astype(object).to_numpy(na_value=np.nan)
        try:
            values = np.asarray(result.toarray() if hasattr(result, "toarray") else result, np.float64)
        except (TypeError, ValueError) as error:
            raise self.make_error(f"must return numbers or booleans: {error}.") from None
        if not values.ndim and result is not None:  # A constant, as in φ(x) = 1.
            return np.full(len(X), values)
        if values.shape[:1] != (len(X),) or values.ndim > max_dimensions:
            description = "None" if result is None else f"the shape {values.shape}"
            raise self.make_error(
                f"returned {description} for X of shape {X.shape}. It receives all rows at once, and must "
                "return a value for each."
            )
        return values

    def describe_excluded_columns(self, rows: Rows) -> str:
        """Return a sentence that names the columns that `compute` cannot read, or "" if there are none."""
        names = ", ".join(repr(name) for name in self.input_columns if name not in rows.names)
        return names and (
            " These columns are set aside (excluded) and contain only missing values, unless `kinds` makes "
            f"them features: {names}."
        )

    def _format_hint(self, error: Exception, rows: Rows) -> str:
        if not self.takes_frame:
            return "X is an array of all the rows, as in `fit`, so a column is X[:, 0]."
        if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str):
            return suggest_choice(error.args[0], rows.names)
        if isinstance(error, AttributeError) and error.name and hasattr(error.obj, "columns"):
            return suggest_choice(error.name, rows.names)
        return (
            f"X is a data frame of all the rows, so a column is X[{rows.names[0]!r}]. Combine conditions "
            "with & and |. Booleans in X are converted to numbers: compare them with 1."
        )


@attrs.frozen(eq=False)
class FittedOnTable(FittedPredicate):
    caller: PredicateCaller
    names: tuple[str, ...]
    means: Array  # Training means, which replace NaN caused by a missing value in X.

    def columns(self, rows: Rows) -> dict[str, Array]:
        return dict(zip(self.names, self.compute_values(rows).T, strict=True))

    def compute_values(self, rows: Rows, excluded_fill_value: float = np.nan) -> Array:
        """Return Φ for `rows`.

        A column that this batch does not produce, such as a category's indicator, is zero.
        """
        columns = self.caller.compute_columns(rows, excluded_fill_value) if len(rows) else {}
        return self.impute_missing(
            np.column_stack([columns.get(name, np.zeros(len(rows))) for name in self.names]), rows
        )

    def impute_missing(self, values: Array, rows: Rows) -> Array:
        """Replace NaN in rows that have a missing value by the training mean.

        Raise if any other value is not finite.
        """
        if np.isfinite(values).all():
            return values
        has_missing = np.isnan(rows.values).any(axis=1, keepdims=True)
        values = np.where(np.isnan(values) & has_missing, self.means, values)
        for row, column in np.argwhere(~np.isfinite(values))[:1]:
            cells = ", ".join(
                f"{name} = {rows.take(slice(row, row + 1))[name][0]}" for name in rows.names[:8]
            )
            raise self.caller.make_error(
                f"returned {values[row, column]} for the row with {cells}. It must be finite for every row: "
                f"check for a division by zero, or a logarithm.{self.caller.describe_excluded_columns(rows)}"
            )
        return values


def _check_batch_independence(fitted: FittedOnTable, rows: Rows, values: Array) -> None:
    """Raise if the predicate reads an excluded column, or if a row's value depends on the other rows.

    Folds and new rows are computed in different batches, where such a value would be wrong.
    """
    tolerance = 1e-5 * np.abs(values).max(axis=0)
    if fitted.caller.input_columns and any(
        (np.abs(fitted.compute_values(rows, excluded_fill_value) - values) > tolerance).any()
        for excluded_fill_value in (0.0, 1e18)
    ):
        raise fitted.caller.make_error(
            f"reads an excluded column.{fitted.caller.describe_excluded_columns(rows)}"
        )
    order = np.argsort(values.sum(axis=1), kind="stable")
    single_rows = order[np.linspace(0, len(rows) - 1, _SINGLE_ROW_CHECK_COUNT).astype(int)]
    for subset in (order[len(rows) // 2 :], *single_rows[:, None]):
        if (np.abs(fitted.compute_values(rows.take(subset)) - values[subset]) > tolerance).any():
            raise fitted.caller.make_error(
                "returns a different value for the same row among other rows, as a mean, a rank or a "
                "random number does. Compute such a statistic beforehand, and use it in the function as a "
                "constant."
            )


@attrs.frozen
class PrecomputedPredicate(Predicate, RowAligned, Unsaveable):
    """A precomputed matrix Φ.

    It is undefined for new rows, so it cannot be a term of f. Available from Python only.
    """

    supports_new_rows: ClassVar[bool] = False

    matrix: Any = key(doc="One row for each row of X, in the same order, and one column for each predicate.")

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "matrix", PrecomputedMatrix.from_array(self.matrix))

    @property
    def label(self) -> str:
        return str(self.matrix.names[0]) if len(self.matrix.names) == 1 else "given"

    def align_to_rows(self, rows: Rows) -> PrecomputedPredicate:
        return attrs.evolve(self, matrix=self.matrix.align_to_rows(rows, self))

    def columns(self, rows: Rows) -> dict[str, Array]:
        values, names = self.matrix.values[self.matrix.find_row_indices(rows, self)], self.matrix.names
        if len(set(names)) < values.shape[1]:
            names = [f"{self.label} [{index}]" for index in range(values.shape[1])]
        return dict(zip(names, values.T, strict=True))
