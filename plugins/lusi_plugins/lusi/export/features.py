"""Converters for transforms, conditions and predicates."""

from collections.abc import Iterable
from functools import reduce, singledispatch
from operator import and_
from typing import Any

import attrs
import numpy as np

from lusi_engine.fitting import FittedInvariant
from lusi_plugins.lusi.export.inputs import TracedRows, name_part
from lusi_plugins.lusi.export.tensor import gather_rows, interpolate_columns, repeat_per_row, search_sorted
from lusi_plugins.lusi.selection import PredicateSelection
from lusi_plugins.predicates.conditions import (
    CategoryCondition,
    FittedBox,
    IntervalCondition,
    ResolvedCondition,
)
from lusi_plugins.predicates.groups import FittedGroupPredicate
from lusi_plugins.predicates.moments import (
    FittedMoments,
    FittedProjections,
    NumericVariables,
    VariableProducts,
)
from lusi_plugins.transforms.encoding import Encoding, Monomials
from lusi_plugins.transforms.scaling import FittedRank
from lusi_plugins.transforms.supervised import Rotation

_MISSING_CODE = -1  # In the encodings of transform.encode and of the predicates.


def apply_transform(fitted: Any, rows: TracedRows, component: object = None) -> TracedRows:
    """Return the features of `rows`. An error names `component` or, without one, `fitted`."""
    with name_part(component or fitted):
        values = _trace_transform(fitted, rows)
        return attrs.evolve(rows, values=values, columns=fitted.apply(rows.make_example()).columns)


@singledispatch
def _trace_transform(fitted: Any, rows: TracedRows) -> Any:
    return fitted.apply(rows).values


@_trace_transform.register
def _trace_encoding(fitted: Encoding, rows: TracedRows) -> Any:
    values: Any = rows.values
    is_boolean = np.isin(np.arange(len(rows.columns)), fitted.boolean_indices)
    is_missing = np.isnan(values) | (values > np.where(is_boolean, 1, np.inf))
    numeric = np.where(
        is_missing[:, fitted.numeric_indices], fitted.fill_values, values[:, fitted.numeric_indices]
    )
    codes = np.where(is_missing, _MISSING_CODE, values)
    parts = [
        np.delete(numeric, fitted.cyclic_only_indices, axis=1) if fitted.cyclic_only_indices else numeric
    ]
    if len(fitted.periods):
        angles = numeric[:, fitted.cyclic_indices] % fitted.periods * (2 * np.pi / fitted.periods)
        parts += [np.cos(angles) / 2, np.sin(angles) / 2]
    parts += [
        is_missing[:, fitted.missing_indicator_indices],
        codes[:, fitted.category_indices] == fitted.codes,
    ]
    for index, signs in fitted.patterns.items():
        pattern_indices: Any = np.where(values[:, index] < len(signs), values[:, index], len(signs) - 1)
        parts.append(gather_rows(signs, pattern_indices) / np.sqrt(signs.shape[1]))
    return np.hstack(parts)


@_trace_transform.register
def _trace_rank(fitted: FittedRank, rows: TracedRows) -> Any:
    values = ((rows.values - fitted.centre) / fitted.deviation).clip(
        -fitted.limit, fitted.limit
    ) * fitted.slope
    if indices := fitted.ranked_indices:
        values[:, indices] += interpolate_columns(rows.values[:, indices], fitted.knots, fitted.knot_values)
    return values


@_trace_transform.register
def _trace_rotation(fitted: Rotation, rows: TracedRows) -> Any:
    return rows.values @ fitted.matrix


@_trace_transform.register
def _trace_monomials(fitted: Monomials, rows: TracedRows) -> Any:
    values = np.column_stack([rows.values, np.ones(len(rows))])
    return reduce(np.multiply, (values[:, indices] for indices in fitted.factors.T))


def match_conditions(conditions: Iterable[ResolvedCondition], rows: TracedRows) -> Any:
    """Return a mask of the rows that satisfy all `conditions`."""
    masks = (_match_condition(condition, rows) for condition in conditions)
    return reduce(and_, masks, repeat_per_row(True, rows.values))


def _match_condition(condition: ResolvedCondition, rows: TracedRows) -> Any:
    if isinstance(condition, IntervalCondition):
        return condition.match_rows(rows.as_rows())
    if not isinstance(condition, CategoryCondition):
        raise TypeError(f"the condition {condition.text!r} searches a text")
    column = rows.columns[condition.index]
    # A category that the training rows lack has no code of its own in `rows`.
    levels = tuple(dict.fromkeys((*column.levels, *condition.categories)))
    codes = rows.inputs.encode_levels(column.name, levels)[:, 0]
    return np.isin(codes, [levels.index(category) for category in condition.categories])


def compute_invariant_columns(invariants: Iterable[FittedInvariant], rows: TracedRows) -> Any:
    """Return the columns of all `invariants`, of which there is at least one."""
    parts = []
    for invariant in invariants:
        with name_part(invariant.predicate):
            values = trace_predicate(invariant.fitted, rows).astype(np.float64)
        parts.append(values if invariant.means is None else values - invariant.means)
    return np.hstack(parts)


@singledispatch
def trace_predicate(fitted: Any, rows: TracedRows) -> Any:
    """Return the columns of a fitted predicate."""
    columns = [repeat_per_row(0.0, rows.values) + column for column in fitted.columns(rows).values()]
    return np.column_stack(columns)


@trace_predicate.register
def _trace_box(fitted: FittedBox, rows: TracedRows) -> Any:
    return match_conditions(fitted.conditions, rows)[:, None]


@trace_predicate.register
def _trace_variables(fitted: NumericVariables, rows: TracedRows) -> Any:
    values: Any = rows.values[:, fitted.column_indices]
    is_missing = np.isnan(values)
    indicators = np.where(is_missing, _MISSING_CODE, values) == fitted.codes
    numbers = np.where(is_missing, fitted.means, values)
    return (np.where(fitted.is_indicator, indicators, numbers) - fitted.origins) / fitted.scales


@trace_predicate.register
def _trace_products(fitted: VariableProducts, rows: TracedRows) -> Any:
    values = np.column_stack([np.ones(len(rows)), _trace_variables(fitted.variables, rows)])
    return values[:, fitted.pairs[:, 0]] * values[:, fitted.pairs[:, 1]]


@trace_predicate.register
def _trace_moments(fitted: FittedMoments, rows: TracedRows) -> Any:
    column_count = sum(len(block.names) for block in fitted.blocks(rows.make_example()))
    return trace_predicate(fitted.select_columns(np.arange(column_count)), rows)


@trace_predicate.register
def _trace_projections(fitted: FittedProjections, rows: TracedRows) -> Any:
    values = _trace_variables(fitted.variables, rows) @ fitted.directions + fitted.offsets
    return values if fitted.shape == "linear" else values >= 0 if fitted.shape == "step" else np.cos(values)


@trace_predicate.register
def _trace_groups(fitted: FittedGroupPredicate, rows: TracedRows) -> Any:
    columns = []
    for bins in fitted.column_bins:
        values = rows.values[:, [bins.index]]
        is_category = bins.column.kind == "category"
        codes = values if is_category else search_sorted([np.nextafter(1.0 * bins.edges, np.inf)], values)
        columns.append(np.where(np.isnan(values), _MISSING_CODE, codes))
    return (np.hstack(columns)[:, fitted.bin_indices] == fitted.cells).all(axis=2)


@trace_predicate.register
def _trace_selection(fitted: PredicateSelection, rows: TracedRows) -> Any:
    columns = [compute_invariant_columns([item.invariant], rows)[:, item.column] for item in fitted.selected]
    return np.column_stack(columns) if columns else rows.values[:, :0]
