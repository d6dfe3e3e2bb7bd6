"""Splits that follow the structure of the data: single rows, groups, time, or a predefined column."""

from itertools import pairwise

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, Rows, key
from lusi_engine.data import SECONDS_PER_DAY, format_number_level
from lusi_engine.errors import suggest_choice
from lusi_engine.kinds import Fold, Split
from lusi_plugins.splits.shuffled import (
    assign_group_folds,
    build_folds,
    compute_training_size,
    find_split_groups,
)


@attrs.frozen
class LeaveOneOut(Split):
    """Leave-one-out cross-validation: a fold for each row, or each group of related rows.

    It refits for each fold.
    """

    def folds_of(self, data: Dataset) -> list[Fold]:
        groups = find_split_groups(data)
        return build_folds(np.arange(len(data)) if groups is None else groups, groups=groups)


@attrs.frozen
class GroupKFold(Split):
    """Group k-fold cross-validation: all rows of a group, such as one patient's, are in the same fold."""

    column: str = key(
        doc="The column that identifies each row's group. It may be excluded from the features."
    )
    folds: int = key(
        5, at_least=2, doc="The number of folds. With as many folds as groups, this is leave-one-group-out."
    )
    seed: int = key(0, at_least=0, doc="The random seed for ordering groups of similar size.")

    def folds_of(self, data: Dataset) -> list[Fold]:
        codes = _require_complete_values(self, _get_split_column(data, self.column))
        _, groups, sizes = np.unique(codes, return_inverse=True, return_counts=True)
        if len(sizes) < self.folds:
            raise LusiError(
                f"{self.describe()} requests {self.folds} folds, but column {self.column!r} has "
                f"{len(sizes)} groups. Lower `folds`."
            )
        return build_folds(
            assign_group_folds(data, groups, self.folds, np.random.default_rng(self.seed)), groups=groups
        )

    def make_validation_split(self) -> Split:
        """Return the split whose first fold selects validation rows from the training rows."""
        return attrs.evolve(self, folds=min(max(self.folds - 1, 2), 4))


@attrs.frozen
class TimeSeriesSplit(Split):
    """A time series split: tests on the latest rows, and trains on earlier ones.

    Rows with equal times stay together.

    With several folds, the test period is divided into that many parts, and each fold trains on all earlier
    rows.
    """

    column: str | None = key(None, doc="A date or numeric column. Default: the order of the rows.")
    test_share: float = key(0.25, above=0, below=1, doc="The fraction of rows in the test period.")
    folds: int = key(1, at_least=1, at_most=10_000, doc="The number of parts of the test period.")
    gap: float = key(
        0.0,
        at_least=0,
        doc="The time skipped before each test period: in days for dates, or else in the column's unit.",
    )

    def folds_of(self, data: Dataset) -> list[Fold]:
        times, embargo = np.arange(len(data), dtype=np.float64), self.gap
        if self.column is not None:
            column = _get_split_column(data, self.column)
            if (kind := column.columns[0].kind) == "category":
                raise LusiError(
                    f"{self.describe()} requires dates or numbers in `column`, but {self.column!r} contains "
                    "text."
                )
            times = _require_complete_values(self, column)
            embargo = embargo * (SECONDS_PER_DAY if kind == "date" else 1)
        positions = np.linspace(compute_training_size(len(data), self.test_share), len(data), self.folds + 1)
        edges = np.concatenate((np.sort(times), [np.inf]))[positions.astype(np.intp)]
        folds = [
            Fold(np.flatnonzero(times < start - embargo), np.flatnonzero((times >= start) & (times < stop)))
            for start, stop in pairwise(edges)
        ]
        if not all(len(fold.train) and len(fold.test) for fold in folds):
            raise LusiError(
                f"{self.describe()} leaves a fold with no training rows or no test rows, because there are "
                "too few distinct times. Lower `folds`, `test_share` or `gap`."
            )
        return folds

    def make_validation_split(self) -> Split:
        return attrs.evolve(self, test_share=0.25, folds=1)


@attrs.frozen
class PredefinedSplit(Split):
    """A predefined split: from a column or, with no parameters, the data source's official test set."""

    column: str | None = key(
        None, doc="The column that assigns each row. Without `test`, each of its values is a fold."
    )
    test: str | int | None = key(
        None, doc="The column's value on test rows. All other rows are training rows."
    )

    def __attrs_post_init__(self) -> None:
        if self.test is not None and self.column is None:
            raise LusiError(f"`test` = {self.test!r} is a value of a column, so `column` must be set too.")

    def folds_of(self, data: Dataset) -> list[Fold]:
        if self.column is None:
            if data.official_test is None:
                raise LusiError(f"The data has no official test rows. Set `column` in {self.describe()}.")
            is_test = data.official_test
        else:
            column = _get_split_column(data, self.column)
            codes = _require_complete_values(self, column)
            if self.test is None:
                return build_folds(codes)
            categories = column.columns[0].levels
            codes_by_value = {
                categories[int(code)] if categories else format_number_level(code): code
                for code in np.unique(codes)
            }
            if (requested := str(self.test)) not in codes_by_value:
                raise LusiError(
                    f"Column {self.column!r} has no value {requested!r}. "
                    f"{suggest_choice(requested, codes_by_value)}"
                )
            is_test = codes == codes_by_value[requested]
        return [Fold(np.flatnonzero(~is_test), np.flatnonzero(is_test))]


def _get_split_column(data: Dataset, name: str) -> Rows:
    """Return the column `name`, from the excluded columns or from the features."""
    tables = [rows for rows in (data.aside, data.rows) if rows is not None]
    for rows in tables:
        if name in rows.names:
            index = rows.get_column_index(name)
            return Rows(rows.values[:, [index]].astype(np.float64), (rows.columns[index],))
    available_names = [available_names for rows in tables for available_names in rows.names]
    raise LusiError(f"There is no column {name!r} to split by. {suggest_choice(name, available_names)}")


def _require_complete_values(split: Split, column: Rows) -> Array:
    """Return the values of `column`. Raise if any is missing."""
    if (missing_indices := np.flatnonzero(np.isnan(column.values))).size:
        raise LusiError(
            f"{split.describe()} cannot assign {len(missing_indices):,} rows that have a missing value in "
            f"column {column.names[0]!r}; the first is row {missing_indices[0]} (counting from 0). Fill in "
            "or remove them."
        )
    return column.values[:, 0]
