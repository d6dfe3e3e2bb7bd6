"""Indicator predicates of categories, of quantile bins and of their combinations (7.7)."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property

import attrs
import numpy as np

from lusi_engine import Array, Column, Dataset, LusiError, Rows, key, limits
from lusi_engine.data import format_number_level
from lusi_engine.kinds import Block, FittedPredicate
from lusi_engine.linalg import make_slices
from lusi_plugins.predicates.moments import MAX_BLOCK_COLUMNS, ColumnSubsetPredicate, get_column_indices
from lusi_plugins.transforms.scaling import compute_weighted_quantiles

_MISSING_CODE = -1


@attrs.frozen
class GroupPredicate(ColumnSubsetPredicate):
    """An indicator for each group of rows (7.7): in every group, f preserves the count of each class.

    Each category is a group. Numbers and dates are binned at their training quantiles, or by value if they
    have at most `bins` distinct values. The rows with a missing value in a column form a separate group. A
    category or a combination that no training row has gives no predicate.
    """

    bins: int = key(
        4,
        at_least=2,
        at_most=limits.CATEGORIES,
        doc="The number of quantile bins for a numeric or date column.",
    )
    cross: bool | int = key(
        False,
        doc="true: a group for each combination of all the columns. 2: of every pair of columns, and so on.",
    )
    min_rows: float = key(0.0, at_least=0, doc="Omit groups with fewer training rows than this.")

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.cross < 0:
            raise LusiError(f"`cross` must be true, false or a number of columns, got {self.cross}.")

    def fit(self, data: Dataset) -> FittedPredicate:
        column_bins = [
            ColumnBins.from_column(data, index, self.bins)
            for index in get_column_indices(data.rows, self.columns)
        ]
        combination_size = (
            len(column_bins) if self.cross is True else min(max(self.cross, 1), len(column_bins))
        )
        description = f"groups from {self.describe()} (name fewer `columns`, or lower `cross`)"
        limits.check_count(description, math.comb(len(column_bins), combination_size), limits.PREDICATES)
        codes = np.stack([bins.compute_codes(data.rows) for bins in column_bins])
        bin_indices: list[tuple[int, ...]] = []
        cells = []
        for combination in itertools.combinations(range(len(column_bins)), combination_size):
            distinct_cells, totals = _find_distinct_cells(codes[list(combination)], data.weights)
            cells.append(distinct_cells[totals >= self.min_rows])
            bin_indices += [combination] * len(cells[-1])
            limits.check_count(description, len(bin_indices), limits.PREDICATES)
        return FittedGroupPredicate(
            tuple(column_bins),
            np.array(bin_indices, np.int64).reshape(-1, combination_size),
            np.concatenate(cells),
        )


def _find_distinct_cells(codes: Array, weights: Array) -> tuple[Array, Array]:
    """Return the distinct columns of `codes`, as rows in ascending order, and the total weight of each."""
    ranks = np.zeros(len(weights), np.int64)
    for column_codes in codes:
        ranks = ranks * (int(column_codes.max()) + 1 - _MISSING_CODE) + (column_codes - _MISSING_CODE)
        if ranks.max() > len(ranks):
            ranks = np.unique(ranks, return_inverse=True)[1]
    example_rows = np.full(ranks.max() + 1, -1)
    example_rows[ranks] = np.arange(len(ranks))
    return codes[:, example_rows[example_rows >= 0]].T, np.bincount(ranks, weights)[example_rows >= 0]


@attrs.frozen(eq=False)
class ColumnBins:
    """The bins of one column. A bin contains the values above one edge, up to and including the next."""

    index: int
    column: Column
    edges: Array

    @classmethod
    def from_column(cls, data: Dataset, index: int, bins: int) -> ColumnBins:
        column, values = data.rows.columns[index], data.rows.values[:, index].astype(np.float64)
        if column.kind == "category":
            return cls(index, column, np.empty(0))
        is_observed = ~np.isnan(values)
        distinct, inverse = np.unique(values[is_observed], return_inverse=True)
        if len(distinct) <= bins:
            return cls(index, column, distinct[:-1])
        edges = compute_weighted_quantiles(
            distinct, np.bincount(inverse, data.weights[is_observed]), np.arange(1, bins) / bins
        )
        return cls(index, column, np.unique(np.minimum(edges, distinct[-2])))

    def compute_codes(self, rows: Rows) -> Array:
        values = rows.values[:, self.index].astype(np.float64)
        codes = values if self.column.kind == "category" else np.searchsorted(self.edges, values)
        return np.where(np.isnan(values), _MISSING_CODE, codes).astype(np.int32)

    def format_bin(self, code: int) -> str:
        name = self.column.name
        if code == _MISSING_CODE:
            return f"{name} is missing"
        if self.column.kind == "category":
            return f"{name} = {self.column.levels[code]}"
        edges = self._edge_labels[max(code - 1, 0) : code + 1]
        if len(edges) == 2:
            return f"{edges[0]} < {name} ≤ {edges[1]}"
        return f"{name} {'>' if code else '≤'} {edges[0]}" if edges else f"{name} is present"

    @cached_property
    def _edge_labels(self) -> list[str]:
        """Each edge as text, with enough digits to distinguish it from its neighbours."""
        edges = self.edges.tolist()
        if self.column.kind == "date":
            timestamps = (np.datetime64(round(edge * 1000), "ms") for edge in edges)
            return [str(np.datetime_as_string(timestamp, unit="auto")) for timestamp in timestamps]
        neighbourhoods = zip([-math.inf, *edges], edges, [*edges[1:], math.inf], strict=False)
        return [
            f"{edge:.6g}"
            if abs(edge) < min(1e6, 1e4 * min(edge - low, high - edge))
            else format_number_level(edge)
            for low, edge, high in neighbourhoods
        ]


@attrs.frozen(eq=False)
class FittedGroupPredicate(FittedPredicate):
    column_bins: tuple[ColumnBins, ...]
    bin_indices: Array  # (groups, combined columns): indices into `column_bins`.
    cells: Array  # The same shape: the group's code in each of those columns.

    def blocks(self, rows: Rows) -> Iterator[Block]:
        codes = np.stack([bin_index.compute_codes(rows) for bin_index in self.column_bins])
        for batch in make_slices(len(self.cells), MAX_BLOCK_COLUMNS):
            bin_indices, cells = self.bin_indices[batch], self.cells[batch]
            inside = np.ones((len(cells), len(rows)), bool)
            for bin_index, code in zip(bin_indices.T, cells.T, strict=True):
                inside &= codes[bin_index] == code[:, None]
            yield Block(
                list(map(self._format_group, bin_indices.tolist(), cells.tolist(), strict=True)), inside.T
            )

    def select_columns(self, indices: Array) -> FittedPredicate:
        used, bin_indices = np.unique(self.bin_indices[indices], return_inverse=True)
        cells = self.cells[indices]
        return FittedGroupPredicate(
            tuple(self.column_bins[index] for index in used), bin_indices.reshape(cells.shape), cells
        )

    def _format_group(self, bin_indices: list[int], cell: list[int]) -> str:
        return " and ".join(
            self.column_bins[bin_index].format_bin(code)
            for bin_index, code in zip(bin_indices, cell, strict=True)
        )
