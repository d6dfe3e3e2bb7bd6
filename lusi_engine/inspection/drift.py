"""Data drift: two-sample tests of each column of new rows against histograms of the training rows.

Numbers, dates and the lengths of free texts get a Kolmogorov-Smirnov test. Categories and the fraction of
missing values get a G-test. The p-values are exponential upper bounds, so they are conservative. A column has
drifted if the difference is both significant, after a Bonferroni correction, and large enough to matter.
"""

import math
import zlib

import attrs
import numpy as np

from lusi_engine.data.dataset import ColumnHistograms, Dataset
from lusi_engine.data.groups import assign_distinct_ids
from lusi_engine.data.rows import Array, Column, Rows
from lusi_engine.inspection.background import compute_row_frequencies
from lusi_engine.parsing.profiles import RARE_LEVEL, compute_rounded_quantiles

_SIGNIFICANCE_LEVEL = 0.01  # For all columns together.
_MIN_DISTANCE = 0.1

_EDGE_COUNT = 32
_OTHER_BIN, _MISSING_BIN, _BIN_COUNT = _EDGE_COUNT, _EDGE_COUNT + 1, _EDGE_COUNT + 2
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS = 1000, 20_000, 2**21


@attrs.frozen
class ColumnDrift:
    """The result of the tests of one column."""

    name: str
    distance: float  # From 0 to 1: the largest change in the fraction of rows in a range or set of values.
    p_value: float
    is_drifted: bool
    change: str  # A description of the difference, or "" if the column has not drifted.


def build_histograms(data: Dataset, columns: tuple[Column, ...]) -> ColumnHistograms:
    """Return the histograms of `columns` in `data`. Rows of one group do not count as independent."""
    max_rows = int(np.clip(_MAX_SAMPLE_CELLS // len(columns), _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS))
    if len(data) > max_rows:
        data = data.take(np.sort(np.random.default_rng(1).choice(len(data), max_rows, replace=False)))
    rows, weights = data.rows.conform_to(columns), compute_row_frequencies(data)
    groups = _find_copies(rows) if data.groups is None else np.unique(data.groups, return_inverse=True)[1]
    histograms = _count_rows(rows, columns, weights / weights.sum(), groups)
    if np.allclose(weights / weights.max(), 1):
        return histograms
    unweighted = _count_rows(rows, columns, np.full(len(rows), 1 / len(rows)), groups)
    return attrs.evolve(histograms, unweighted=unweighted)


def _count_rows(
    rows: Rows, columns: tuple[Column, ...], weights: Array, groups: Array | None
) -> ColumnHistograms:
    edges = np.full((len(columns), _EDGE_COUNT), np.inf)
    fractions, design_effects = np.zeros((len(columns), _BIN_COUNT)), np.ones(len(columns))
    for index, column in enumerate(columns):
        if column.kind != "category":
            quantiles = compute_rounded_quantiles(_get_quantities(rows, index), _EDGE_COUNT)
            edges[index, : len(quantiles)] = quantiles
        bins = _assign_bins(rows, index, column, edges[index])
        fractions[index] = np.bincount(bins, weights, _BIN_COUNT)
        if groups is not None:
            design_effects[index] = _compute_design_effect(bins, weights, groups, column.kind != "category")
    return ColumnHistograms(edges, fractions, design_effects, float(1 / (weights @ weights)))


class DriftTest:
    """Accumulates batches of new rows, and compares them with the `histograms` of the model's `columns`."""

    def __init__(self, histograms: ColumnHistograms, columns: tuple[Column, ...]) -> None:
        self.histograms, self.columns = histograms, columns
        self._counts, self._squared_weights = np.zeros((len(columns), _BIN_COUNT)), 0.0

    def add_rows(self, rows: Rows, weights: Array | None = None) -> None:
        rows = rows.conform_to(self.columns)
        for index, column in enumerate(self.columns):
            bins = _assign_bins(rows, index, column, self.histograms.edges[index])
            self._counts[index] += np.bincount(bins, weights, _BIN_COUNT)
        self._squared_weights += len(rows) if weights is None else float(weights @ weights)

    def test_columns(self) -> list[ColumnDrift]:
        """Return the result for each column, or nothing if no row was added.

        New rows may come from the weighted population or be sampled like the training rows, so a column has
        drifted only if it differs from both.
        """
        references = list(filter(None, [self.histograms, self.histograms.unweighted]))
        return [
            min(
                (self._test_column(histograms, index) for histograms in references),
                key=lambda result: (result.is_drifted, result.distance),
            )
            for index in range(len(self.columns) if self._squared_weights else 0)
        ]

    def _test_column(self, histograms: ColumnHistograms, index: int) -> ColumnDrift:
        column, total = self.columns[index], self._counts[index].sum()
        # Effective counts. New rows are assumed to be as dependent as the training rows.
        training = histograms.fractions[index] * histograms.effective_size
        new = self._counts[index] * total / self._squared_weights
        counts = np.array([training, new]) / histograms.design_effects[index]
        observed = counts[:, :_MISSING_BIN]
        tests = [_test_missing_values(np.column_stack([observed.sum(axis=1), counts[:, _MISSING_BIN]]))]
        if observed.any(axis=1).all():
            tests.append((_test_categories if column.kind == "category" else _test_order)(observed, column))
        threshold = _SIGNIFICANCE_LEVEL / len(self.columns) / len(tests)
        drifted = [test for test in tests if test.p_value < threshold and test.distance >= _MIN_DISTANCE]
        return ColumnDrift(
            column.name,
            max(test.distance for test in tests),
            min(1.0, len(tests) * min(test.p_value for test in tests)),
            bool(drifted),
            "; ".join(test.change for test in drifted),
        )


def describe_drift(results: list[ColumnDrift], max_count: int = 8) -> str:
    """Return the drifted columns with their changes, the largest first, or "" if there are none."""
    drifted = sorted((result for result in results if result.is_drifted), key=lambda result: -result.distance)
    names = [f"{result.name} ({result.change})" for result in drifted[:max_count]]
    return ", ".join(names) + f" and {len(drifted) - max_count:,} more" * (len(drifted) > max_count)


@attrs.frozen
class _TestResult:
    distance: float
    p_value: float
    change: str


def _test_missing_values(counts: Array) -> _TestResult:
    before, after = counts[:, 1] / counts.sum(axis=1)
    change = f"{after:.0%} missing, against {before:.0%}"
    return _TestResult(float(abs(after - before)), _compute_g_test_bound(counts), change)


def _test_categories(counts: Array, column: Column) -> _TestResult:
    before, after = counts / counts.sum(axis=1, keepdims=True)
    change = "other frequencies of its categories"
    if not _is_hashed(column):
        code = int((after - before).argmax())
        name = repr(column.levels[code]) if code < len(column.levels) else "unseen categories"
        change = f"{name} in {after[code]:.0%} of the rows, against {before[code]:.0%}"
    return _TestResult(float(np.abs(after - before).sum() / 2), _compute_g_test_bound(counts), change)


def _test_order(counts: Array, column: Column) -> _TestResult:
    sizes = counts.sum(axis=1)
    before, after = np.cumsum(counts, axis=1) / sizes[:, None]
    upward, downward = float((before - after).max()), float((after - before).max())
    distance = max(upward, downward, 0.0)
    higher, lower = {"date": ("later", "earlier"), "text": ("longer", "shorter")}.get(
        column.kind, ("higher", "lower")
    )
    change = higher if upward > downward else lower
    if min(upward, downward) > distance / 2:
        change = (
            "more concentrated" if (before - after).argmax() < (after - before).argmax() else "more dispersed"
        )
    return _TestResult(distance, min(1.0, 2 * math.exp(-2 * distance**2 / (1 / sizes).sum())), change)


def _compute_g_test_bound(counts: Array) -> float:
    """Return the Chernoff bound on the χ² tail of the likelihood ratio for two rows of `counts`."""
    counts = counts[:, counts.any(axis=0)]
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    statistic = 2 * float(counts[counts > 0] @ np.log((counts / expected)[counts > 0]))
    degrees = counts.shape[1] - 1
    if not 0 < degrees < statistic:
        return 1.0
    return math.exp((degrees * (1 + math.log(statistic / degrees)) - statistic) / 2)


def _is_hashed(column: Column) -> bool:
    """Return whether categories share bins by a hash of their names.

    Bins for only the frequent categories would overstate those frequencies, and cause false alarms.
    """
    return len(column.levels) > _EDGE_COUNT or RARE_LEVEL in column.levels


def _get_quantities(rows: Rows, index: int) -> Array:
    """Return the values of an ordered column, or the lengths of free texts."""
    column, values = rows.columns[index], rows.values[:, index].astype(np.float64)
    if not column.has_texts:
        return values
    return np.array([*map(len, column.texts), np.nan])[np.nan_to_num(values, nan=-1).astype(np.intp)]


def _assign_bins(rows: Rows, index: int, column: Column, edges: Array) -> Array:
    """Return the bin of each value. `column` is that of training; `rows` may have additional levels."""
    values = _get_quantities(rows, index)
    is_missing = np.isnan(values)
    if column.kind != "category":
        with np.errstate(over="ignore"):  # In float32, a value equals an edge however it was stored.
            bins = np.searchsorted(edges.astype(np.float32), values.astype(np.float32))
        return np.where(is_missing, _MISSING_BIN, bins)
    codes = np.where(is_missing, -1, values).astype(np.intp)
    if _is_hashed(column):
        hashes = [zlib.crc32(level.encode(errors="replace")) for level in rows.columns[index].levels]
        return np.array([*(value % _EDGE_COUNT for value in hashes), _MISSING_BIN])[codes]
    return np.where(is_missing, _MISSING_BIN, np.where(codes < len(column.levels), codes, _OTHER_BIN))


def _find_copies(rows: Rows) -> Array | None:
    """Return a group for each distinct row if equal rows must be copies, because a column is continuous."""
    ids = assign_distinct_ids(rows.values)
    distinct_count = int(ids.max()) + 1
    if distinct_count == len(rows):
        return None
    is_continuous = (
        len(np.unique(values)) > max(_EDGE_COUNT, distinct_count / 2)
        for column, values in zip(rows.columns, rows.values.T, strict=True)
        if column.kind != "category"
    )
    return ids if any(is_continuous) else None


def _compute_design_effect(bins: Array, weights: Array, groups: Array, is_ordered: bool) -> float:
    """Return the variance of the histogram with dependent groups, relative to that with independent rows."""
    group_count = int(groups.max()) + 1
    totals: Array = np.bincount(groups * _BIN_COUNT + bins, weights, group_count * _BIN_COUNT)
    totals = totals.reshape(group_count, _BIN_COUNT)
    group_weights = totals.sum(axis=1, keepdims=True)
    if is_ordered:
        totals = np.cumsum(totals, axis=1)
    fractions: Array = totals.sum(axis=0)
    independent = float(fractions @ (1 - fractions) * (weights @ weights))
    clustered = float(np.square(totals - group_weights * fractions).sum())
    clustered *= group_count / max(group_count - 1, 1)
    return max(1.0, clustered / independent) if independent > 1e-12 else 1.0
