"""Beam search for the box whose sum of residuals has the largest z statistic, and its formatting."""

import copy
import datetime
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, islice
from typing import Any

import attrs
import numpy as np
lazy from scipy import sparse

from lusi_engine import Array, Column, Rows
from lusi_engine.data import SECONDS_PER_DAY
from lusi_engine.linalg import make_slices
from lusi_engine.pipeline import format_toml_value

_BIN_COUNT, _FINE_BIN_COUNT, _MAX_CATEGORIES = 10, 50, 50
_BEAM_WIDTH = 6
_BATCH_CELLS = 8192
_MAX_CANDIDATES = 10
_MAX_SEARCH_COLUMNS = 32  # With more columns, only those whose best single condition scores highest are used.
# What a condition must add to z². It is higher where there are more choices.
_CONDITION_PENALTY = 5.0
_TWO_SIDED_PENALTY = 9.0


@attrs.frozen(order=True)
class BoxCondition:
    """The condition low ≤ value < high. A category is the interval that contains only its code."""

    column: int
    low: float
    high: float
    penalty: float = _CONDITION_PENALTY

    def match_rows(self, rows: Rows) -> Array:
        values = rows.values[:, self.column]
        # Round the edges as the values were rounded, so that a value written as 0.7 is at least 0.7.
        low, high = np.array([self.low, self.high], values.dtype if values.dtype.kind == "f" else np.float64)
        return (low <= values) & (values < high)


@attrs.frozen
class BoxCandidate:
    score: float = attrs.field(eq=False)
    output: int  # An index into the second axis of the moments.
    conditions: frozenset[BoxCondition]


def match_box(conditions: Iterable[BoxCondition], rows: Rows) -> Array:
    return np.all(
        [np.ones(len(rows), bool), *(condition.match_rows(rows) for condition in conditions)], axis=0
    )


def compute_residual_moments(residuals: Array, variances: Array, weights: Array) -> Array:
    """Return each weighted residual, its square and its expected variance, with shape (rows, classes, 3)."""
    weighted = weights[:, None] * residuals
    return np.stack([weighted, weighted**2, weights[:, None] ** 2 * variances], axis=-1)


def compute_squared_z(sums: Array) -> Array:
    """Return z² from sums of moments.

    It uses the larger of the observed and expected variances: for a rare class, each is too small in one
    tail.
    """
    return sums[..., 0] ** 2 / np.maximum(sums[..., 1], sums[..., 2]).clip(1e-6)


class BoxSearch:
    """Searches boxes on binned columns.

    A condition is a run of bins, so its sums are differences of cumulative sums.
    """

    def __init__(self, rows: Rows, columns: Iterable[int], bin_count: int = _BIN_COUNT) -> None:
        self.rows = rows = attrs.evolve(rows, values=np.asfortranarray(rows.values))
        self.conditions: list[BoxCondition] = []
        self._halves: dict[int, list[BoxCondition]] = {}
        bin_rows: list[Array] = []
        runs: list[tuple[int, int]] = []
        for column in columns:
            first_bin, values = len(bin_rows), rows.values[:, column].astype(np.float64)
            if (kind := rows.columns[column].kind) == "category":
                codes, counts = np.unique(values[~np.isnan(values)], return_counts=True)
                cells = [
                    BoxCondition(column, code, code + 1)
                    for code in codes[np.argsort(-counts)[:_MAX_CATEGORIES]]
                ]
                spans = [(index, index + 1) for index in range(len(cells))]
                self._halves[column] = cells[:2]
            else:
                edges = [-np.inf, *_compute_bin_edges(values, bin_count, kind == "date"), np.inf]
                cells = [BoxCondition(column, *edges[index : index + 2]) for index in range(len(edges) - 1)]
                spans, middle = list(combinations(range(len(edges)), 2)), edges[len(edges) // 2]
                self._halves[column] = [
                    BoxCondition(column, -np.inf, middle),
                    BoxCondition(column, middle, np.inf),
                ]
            bin_rows += [np.flatnonzero(cell.match_rows(rows)) for cell in cells]
            sizes = np.cumsum([0, *map(len, bin_rows[first_bin:])])
            for start, stop in spans:
                if 0 < sizes[stop] - sizes[start] < len(rows):
                    runs.append((first_bin + start, first_bin + stop))
                    penalty = (
                        _TWO_SIDED_PENALTY
                        if kind != "category" and start and stop < len(cells)
                        else _CONDITION_PENALTY
                    )
                    self.conditions.append(
                        BoxCondition(column, cells[start].low, cells[stop - 1].high, penalty)
                    )
        # The first row is empty, so that cumulative sums begin at zero.
        row_pointers = np.cumsum([0, 0, *map(len, bin_rows)])
        indices = np.concatenate([np.empty(0, int), *bin_rows])
        self._bin_membership = sparse.csr_array(
            (np.ones(len(indices)), indices, row_pointers), (len(bin_rows) + 1, len(rows))
        )
        self._starts, self._stops = np.array(runs, np.intp).reshape(-1, 2).T
        self._penalties = np.array([condition.penalty for condition in self.conditions])[:, None]
        self._column_offsets = np.append(
            np.unique([condition.column for condition in self.conditions], return_index=True)[1], len(runs)
        )

    def _select_top_columns(self, moments: Array) -> BoxSearch:
        """Return a search of the highest-scoring columns.

        This reads the labels, so each simulation repeats it.
        """
        best_scores = np.maximum.reduceat(
            self.score_conditions(moments).max(axis=1), self._column_offsets[:-1]
        )
        top_columns = np.sort(np.argsort(-best_scores, kind="stable")[:_MAX_SEARCH_COLUMNS])
        spans = [np.arange(*self._column_offsets[column : column + 2]) for column in top_columns]
        selected = np.concatenate(spans)
        bins = np.unique(
            np.concatenate(
                [np.arange(self._starts[span].min(), self._stops[span].max() + 1) for span in spans]
            )
        )
        search = copy.copy(self)
        search.conditions, search._penalties = (
            [self.conditions[index] for index in selected],
            self._penalties[selected],
        )
        search._bin_membership, search._column_offsets = (
            self._bin_membership[bins],
            np.cumsum([0, *map(len, spans)]),
        )
        search._starts, search._stops = np.searchsorted(bins, [self._starts[selected], self._stops[selected]])
        return search

    def score_conditions(self, moments: Array) -> Array:
        """Return z² minus the penalty, with shape (conditions, outputs).

        `moments` has shape (rows, outputs, 3).
        """
        return self._score_planes(np.moveaxis(moments, 2, 0))

    def _score_planes(self, planes: Array) -> Array:
        """Score moments of shape (3, rows, outputs), in batches of conditions that fit in the CPU cache."""
        sums = np.stack([self._bin_membership @ plane for plane in planes]).cumsum(axis=1)
        result = np.empty((len(self.conditions), planes.shape[2]))
        for batch in make_slices(len(result), _BATCH_CELLS // planes.shape[2] + 1):
            run_sums = sums.take(self._stops[batch], axis=1)
            run_sums -= sums.take(self._starts[batch], axis=1)
            np.subtract(
                compute_squared_z(np.moveaxis(run_sums, 0, 2)), self._penalties[batch], out=result[batch]
            )
        return result

    def find_best_box(self, moments: Array, max_conditions: int) -> BoxCandidate:
        """Run a beam search.

        Each iteration adds a condition to the best boxes, or replaces one of their conditions.
        """
        if len(self._column_offsets) - 1 > _MAX_SEARCH_COLUMNS:
            return self._select_top_columns(moments).find_best_box(moments, max_conditions)
        best, visited = BoxCandidate(-np.inf, 0, frozenset()), set()
        planes = np.ascontiguousarray(np.moveaxis(moments, 2, 0))
        beam = [
            BoxCandidate(0, output, frozenset()) for output in range(moments.shape[1] * bool(self.conditions))
        ]
        for iteration in range(max_conditions + 2):
            beam = [
                candidate
                for candidate in dict.fromkeys(beam)
                if candidate not in visited and len(candidate.conditions) < max_conditions
            ]
            if not beam:
                break
            visited.update(beam)
            masked = planes.take([candidate.output for candidate in beam], axis=2)
            masked *= np.stack([match_box(candidate.conditions, self.rows) for candidate in beam], axis=1)
            ranked = list(islice(self._extend_beam(beam, self._score_planes(masked)), _MAX_CANDIDATES))
            best = max([best, *ranked], key=lambda candidate: candidate.score)
            beam = [
                *ranked[:_BEAM_WIDTH],
                *(
                    BoxCandidate(0, candidate.output, candidate.conditions - {condition})
                    for candidate in ranked[:_BEAM_WIDTH]
                    for condition in sorted(candidate.conditions)
                ),
            ]
            # A model has usually learned single-column effects, so the columns' halves are extended too.
            for candidate in ranked if iteration == 0 else ():
                beam += [
                    BoxCandidate(0, candidate.output, frozenset([half]))
                    for half in self._halves[min(candidate.conditions).column]
                ]
        return best

    def _extend_beam(self, beam: list[BoxCandidate], scores: Array) -> Iterator[BoxCandidate]:
        """Yield boxes with one more condition, best first.

        For diversity, at most one for each box and column.
        """
        best_scores = np.maximum.reduceat(scores, self._column_offsets[:-1])
        best_scores -= [sum(condition.penalty for condition in candidate.conditions) for candidate in beam]
        for flat_index in np.argsort(-best_scores, axis=None, kind="stable"):
            column, beam_index = divmod(int(flat_index), len(beam))
            start, stop = self._column_offsets[column : column + 2]
            added, parent = self.conditions[start + scores[start:stop, beam_index].argmax()], beam[beam_index]
            if all(condition.column != added.column for condition in parent.conditions):
                yield BoxCandidate(
                    float(best_scores[column, beam_index]), parent.output, parent.conditions | {added}
                )


def refine_box(candidate: BoxCandidate, rows: Rows, moments: Array) -> list[BoxCondition]:
    """Return the conditions of `candidate`, each optimised in turn on a finer grid."""
    box = sorted(candidate.conditions)
    searches = [BoxSearch(rows, [condition.column], _FINE_BIN_COUNT) for condition in box]
    for index, fine_search in 2 * list(enumerate(searches)):
        inside_others = match_box(box[:index] + box[index + 1 :], rows)
        box[index] = fine_search.conditions[
            fine_search.score_conditions(
                moments[:, [candidate.output]] * inside_others[:, None, None]
            ).argmax()
        ]
    return box


def _compute_bin_edges(values: Array, bin_count: int, is_date: bool) -> list[float]:
    """Return the edges of bins with about equal counts, rounded down to few significant digits."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) > bin_count:
        cumulative_counts = np.cumsum(counts)[:-1]
        cuts = [
            np.abs(cumulative_counts - counts.sum() * bin_index / bin_count).argmin() + 1
            for bin_index in range(1, bin_count)
        ]
        distinct = distinct[np.unique([0, *cuts])]
    edges = []
    for previous, edge in zip(distinct[:-1].tolist(), distinct[1:].tolist(), strict=True):
        if is_date:
            step = SECONDS_PER_DAY if edge - previous >= SECONDS_PER_DAY else 1
            edges.append(float(edge // step * step))
        else:
            digits = max(-300, min(300, -math.floor(math.log10(edge / 4 - previous / 4 or 1))))
            edges.append(round(math.floor(edge * 10.0**digits + 1e-4) / 10.0**digits, digits))
    return sorted(set(edges))


def describe_box(box: Sequence[BoxCondition], columns: Sequence[Column]) -> str:
    return " and ".join(_describe_condition(columns[condition.column], condition) for condition in box)


def format_where(box: Sequence[BoxCondition], columns: Sequence[Column]) -> str:
    """Return the `where` parameter of predicate.box for `box`, as one line of TOML."""
    return format_toml_value(
        {
            columns[condition.column].name: _to_where_value(columns[condition.column], condition)
            for condition in box
        }
    )


def _to_where_value(column: Column, condition: BoxCondition) -> Any:
    """Return `condition` in the form that predicate.box accepts."""
    if column.kind == "category":
        return column.levels[int(condition.low)]
    bounds = {"at_least": condition.low, "below": condition.high}
    if np.isinf(list(bounds.values())).all():
        return {"at_least": -math.inf}
    return {
        operator: _to_toml_value(column, bound) for operator, bound in bounds.items() if math.isfinite(bound)
    }


def _to_toml_value(column: Column, value: float) -> float | datetime.date:
    if column.kind == "date":
        timestamp = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=value)
        return timestamp if value % SECONDS_PER_DAY else timestamp.date()
    return int(value) if value.is_integer() and abs(value) < 1e15 else value


def _describe_condition(column: Column, condition: BoxCondition) -> str:
    bounds = _to_where_value(column, condition)
    if isinstance(bounds, str):
        return f"{column.name} = {bounds}"
    if len(bounds) == 2:
        return f"{bounds['at_least']} ≤ {column.name} < {bounds['below']}"
    if "below" in bounds:
        return f"{column.name} < {bounds['below']}"
    return (
        f"{column.name} ≥ {bounds['at_least']}"
        if math.isfinite(condition.low)
        else f"{column.name} is present"
    )
