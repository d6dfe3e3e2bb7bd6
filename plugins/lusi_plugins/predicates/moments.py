"""Arithmetic predicates: the columns themselves, their products, and random projections."""

from collections.abc import Iterator, Sequence
from typing import Literal, Protocol, runtime_checkable

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, Rows, key, limits
from lusi_engine.data import SECONDS_PER_DAY
from lusi_engine.kinds import Block, FittedPredicate, Predicate
from lusi_engine.linalg import make_slices, product

MAX_BLOCK_COLUMNS = 512

_NUMERIC_CODE, _MISSING_CODE = -2, -1  # Used instead of a category's code.


@runtime_checkable
class SupportsColumnSelection(Protocol):
    """A fitted predicate that can compute a subset of its columns without computing the rest."""

    def select_columns(self, indices: Array) -> FittedPredicate:
        """Return a predicate of the columns at `indices`, in that order."""


@attrs.frozen
class ColumnSubsetPredicate(Predicate):
    """Base class of predicates on a subset of columns.

    The parameter `columns` hides the method of that name, so subclasses must implement `fit`.
    """

    columns: tuple[str, ...] | None = key(  # type: ignore[assignment]
        None, kw_only=True, doc="The columns to use. Default: all."
    )

    def __attrs_post_init__(self) -> None:
        if self.columns is not None and not self.columns:
            raise LusiError("`columns` is empty. Name at least one column, or unset it to use all.")


@attrs.frozen(eq=False)
class NumericVariables(FittedPredicate):
    """The columns as finite numbers, with an indicator for each category and each column with missing values.

    A missing number is imputed with the training mean. A date is converted to days since the training mean.
    """

    names: tuple[str, ...]
    column_indices: Array  # The column that each variable is read from.
    codes: Array
    means: Array
    origins: Array
    scales: Array

    @classmethod
    def from_dataset(cls, data: Dataset, columns: Sequence[str] | None) -> NumericVariables:
        """Build the variables of the named `columns`, or of all columns if it is None."""
        entries: list[tuple[str, int, int, float, float, float]] = []
        for index in get_column_indices(data.rows, columns):
            column, values = data.rows.columns[index], data.rows.values[:, index].astype(np.float64)
            is_observed = ~np.isnan(values)
            if column.kind == "category":
                for code in np.unique(values[is_observed]).astype(int):
                    entries.append((f"{column.name} = {column.levels[code]}", index, code, 0, 0, 1))
            elif is_observed.any():
                mean = _compute_weighted_mean(values[is_observed], data.weights[is_observed])
                origin, scale = (mean, SECONDS_PER_DAY) if column.kind == "date" else (0, 1)
                entries.append((column.name, index, _NUMERIC_CODE, mean, origin, scale))
            if is_observed.any() and not is_observed.all():
                entries.append((f"{column.name} is missing", index, _MISSING_CODE, 0, 0, 1))
        table = np.array([entry[1:] for entry in entries], np.float64).reshape(-1, 5).T.copy()
        return cls(tuple(entry[0] for entry in entries), *table[:2].astype(np.int64), *table[2:])

    @property
    def is_indicator(self) -> Array:
        return self.codes != _NUMERIC_CODE

    def to_centred(self) -> NumericVariables:
        """Return the same variables with each number centred at its training mean."""
        return attrs.evolve(self, origins=self.means)

    def select_columns(self, indices: Array) -> NumericVariables:
        arrays = (self.column_indices, self.codes, self.means, self.origins, self.scales)
        return NumericVariables(
            tuple(self.names[index] for index in indices), *(array[indices] for array in arrays)
        )

    def compute_values(self, rows: Rows, batch: slice = slice(None)) -> Array:
        """Return a float64 column for each variable in `batch`."""
        values = rows.values[:, self.column_indices[batch]].astype(np.float64, copy=False)
        is_missing, codes, is_indicator = np.isnan(values), self.codes[batch], self.is_indicator[batch]
        values[:, is_indicator] = np.where(
            codes[is_indicator] == _MISSING_CODE,
            is_missing[:, is_indicator],
            values[:, is_indicator] == codes[is_indicator],
        )
        np.copyto(values, self.means[batch], where=is_missing & ~is_indicator)
        values -= self.origins[batch]
        values /= self.scales[batch]
        return values

    def blocks(self, rows: Rows) -> Iterator[Block]:
        for batch in make_slices(len(self.names), MAX_BLOCK_COLUMNS):
            yield Block(self.names[batch], self.compute_values(rows, batch))


def get_column_indices(rows: Rows, names: Sequence[str] | None) -> Sequence[int]:
    """Return the indices of the columns in `names`, or of all columns if it is None."""
    return (
        range(len(rows.columns))
        if names is None
        else [rows.get_column_index(name) for name in dict.fromkeys(names)]
    )


def _compute_weighted_mean(values: Array, weights: Array) -> float:
    """Return the weighted mean, without rounding error for a constant column."""
    lowest = values.min()
    return float(lowest + np.average(values - lowest, weights=weights))


@attrs.frozen
class Moments(ColumnSubsetPredicate):
    """The moments of each class up to an order: φ = 1, then each xₖ, then each product xⱼxₖ.

    Order 0 preserves each class's count, order 1 also its mean, and order 2 also its covariance. Numbers are
    used unscaled, and a date as days since the mean date. A categorical column is one-hot encoded. A missing
    value is imputed with the column's mean, and adds a missing-value indicator. Order 2 makes about n²/2
    predicates from n columns: solver.unconstrained accepts any number of them.
    """

    order: int = key(1, at_least=0, at_most=2, doc="The highest order. The lower ones are included.")
    central: bool = key(
        False,
        doc="Centre numeric columns at their training means. Use it for columns that lie far from zero.",
    )

    def fit(self, data: Dataset) -> FittedPredicate:
        variables = NumericVariables.from_dataset(data, self.columns if self.order else ())
        variable_count = len(variables.names)
        if self.order == 2:
            description = f"columns from {self.describe()} (name fewer `columns`, or lower `order`)"
            limits.check_count(
                description, (variable_count + 1) * (variable_count + 2) // 2, limits.PREDICATES
            )
        return FittedMoments(variables.to_centred() if self.central else variables, self.order)


@attrs.frozen
class ColumnPredicate(Predicate):
    """One column as a predicate, φ(x) = xₖ: f preserves each class's total of it.

    Use it for a score or a flag that was computed elsewhere. Categories, dates and missing values are encoded
    as in predicate.moments.
    """

    name: str = key(doc="The column.")

    def fit(self, data: Dataset) -> FittedPredicate:
        return NumericVariables.from_dataset(data, [self.name])


@attrs.frozen(eq=False)
class FittedMoments(FittedPredicate):
    variables: NumericVariables
    order: int

    def blocks(self, rows: Rows) -> Iterator[Block]:
        yield Block(["1"], np.ones((len(rows), 1)))
        yield from self.variables.blocks(rows)
        if self.order == 2:
            yield from VariableProducts(
                self.variables, self._list_factor_pairs()[1 + len(self.variables.names) :]
            ).blocks(rows)

    def select_columns(self, indices: Array) -> FittedPredicate:
        pairs = self._list_factor_pairs()[indices]
        used = np.union1d(pairs, [0])
        return VariableProducts(self.variables.select_columns(used[1:] - 1), np.searchsorted(used, pairs))

    def _list_factor_pairs(self) -> Array:
        """Return each column's two factors, omitting same-column products that are 0 or an indicator."""
        sources, indicators = self.variables.column_indices, self.variables.is_indicator
        low_order_pairs = np.column_stack([np.zeros(len(sources) + 1, np.int64), np.arange(len(sources) + 1)])
        left, right = np.triu_indices(len(sources) if self.order == 2 else 0)
        is_retained = (sources[left] != sources[right]) | ~(indicators[left] | indicators[right])
        return np.vstack([low_order_pairs, np.column_stack([left, right])[is_retained] + 1])


@attrs.frozen(eq=False)
class VariableProducts(FittedPredicate):
    variables: NumericVariables
    pairs: Array  # (columns, 2): 0 is the constant, and the variables are numbered from 1.

    def blocks(self, rows: Rows) -> Iterator[Block]:
        names = ("1", *self.variables.names)
        values = np.ones((len(names), len(rows)))
        values[1:] = self.variables.compute_values(rows).T
        for batch in make_slices(len(self.pairs), MAX_BLOCK_COLUMNS):
            products = values[self.pairs[batch, 0]]
            products *= values[self.pairs[batch, 1]]
            labels = [f"{names[j]} × {names[k]}" if j else names[k] for j, k in self.pairs[batch].tolist()]
            yield Block(labels, products.T)


@attrs.frozen
class Projections(ColumnSubsetPredicate):
    """Random projections z = ⟨a, x⟩ of the standardised columns, each with a variance of about 1.

    "linear" gives z, which approximates the first moments of many columns. "step" gives the indicator of a
    random half-space, z ≥ b, and "cosine" gives cos(z + b): these two capture higher moments too. Categories,
    dates and missing values are encoded as in predicate.moments. All pixels of an image have the same scale.
    """

    count: int = key(16, at_least=1, at_most=limits.PREDICATES, doc="The number of directions.")
    shape: Literal["linear", "step", "cosine"] = key("linear", doc="The function applied to each projection.")
    seed: int = key(0, at_least=0, doc="The random seed for the directions.")

    def fit(self, data: Dataset) -> FittedPredicate:
        variables = NumericVariables.from_dataset(data, self.columns).to_centred()
        variable_count = len(variables.names)
        limits.check_memory(
            self.describe(), 8 * variable_count * self.count, "Lower `count`, or name fewer `columns`."
        )
        means, stds = np.zeros(variable_count), np.zeros(variable_count)
        for batch in make_slices(variable_count, MAX_BLOCK_COLUMNS):
            values = variables.compute_values(data.rows, batch)
            means[batch] = np.average(values, axis=0, weights=data.weights)
            values -= means[batch]
            varies = np.ptp(values, axis=0) > 0
            stds[batch] = np.sqrt(np.average(values**2, axis=0, weights=data.weights)) * varies
        if data.rows.image_shape and stds.any():
            stds[stds > 0] = np.sqrt(np.mean(stds[stds > 0] ** 2))
        scales = np.where(stds > 0, stds * np.sqrt(np.count_nonzero(stds)), np.inf)
        rng = np.random.default_rng(self.seed)
        offsets = {
            "linear": np.zeros(self.count),
            "step": rng.uniform(-1, 1, self.count),
            "cosine": rng.uniform(0, 2 * np.pi, self.count),
        }[self.shape]
        directions = rng.normal(size=(variable_count, self.count))
        directions /= scales[:, None]
        return FittedProjections(variables, directions, offsets - means @ directions, self.shape)


@attrs.frozen(eq=False)
class FittedProjections(FittedPredicate):
    variables: NumericVariables
    directions: Array
    offsets: Array
    shape: str

    def blocks(self, rows: Rows) -> Iterator[Block]:
        for batch in make_slices(len(self.offsets), MAX_BLOCK_COLUMNS):
            values = np.tile(self.offsets[batch], (len(rows), 1))
            for variable_batch in make_slices(len(self.directions), MAX_BLOCK_COLUMNS):
                values += product(
                    self.variables.compute_values(rows, variable_batch),
                    self.directions[variable_batch, batch],
                )
            if self.shape != "linear":
                values = values >= 0 if self.shape == "step" else np.cos(values)
            yield Block([f"projection {index + 1}" for index in range(batch.start, batch.stop)], values)
