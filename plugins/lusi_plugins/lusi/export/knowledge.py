"""Converters for the knowledge head: corrections, exact moments, monotonic constraints and bounds."""

from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import Any

import attrs
import numpy as np

from lusi_engine import Array
from lusi_plugins.knowledge.bags import BagCorrection
from lusi_plugins.knowledge.bounds import PredictionBounds, RegionBound
from lusi_plugins.knowledge.constraints import MomentFunction, compute_predicate_columns
from lusi_plugins.knowledge.correction import CorrectionBasis, ScoreCorrection
from lusi_plugins.knowledge.head import KnowledgeHead, combine_predictions
from lusi_plugins.knowledge.links import SoftmaxLink
from lusi_plugins.knowledge.monotone import ClassGrouping, MonotonicModel
from lusi_plugins.lusi.export.features import apply_transform, match_conditions, trace_predicate
from lusi_plugins.lusi.export.inputs import TracedRows, name_part
from lusi_plugins.lusi.export.tensor import gather_rows, repeat_per_row

type TracedPredictor = Callable[[TracedRows], Any]

_MIN_PROBABILITY = 1e-7  # As in `BagCorrection`.
_MIN_PROPORTION = 1e-300  # As in the knowledge head: it keeps a sum of proportions positive.


def trace_knowledge(head: KnowledgeHead, rows: TracedRows, predict_base: TracedPredictor) -> Any:
    """Return the predictions of `KnowledgeHead.predict_rows`."""

    def predict_corrected(batch: TracedRows) -> Any:
        predictions = predict_base(batch)
        for correction in head.base_corrections:
            with name_part(correction):
                predictions = _trace_base_correction(correction, batch, predictions)
        if head.correction is None:
            return predictions
        base_scores = head.link.to_scores(predictions)
        scores = _trace_correction(head.correction, batch, base_scores)
        return combine_predictions(head.link, scores, base_scores + head.shift, head.correction_weight)

    rows = rows.conform_to(head.columns)
    with name_part(head):
        predictions = predict_corrected(rows)
        if head.tilt is not None:
            tilt = np.hstack(_trace_functions(head.exact_functions, rows)) @ head.tilt
            predictions = head.link.to_predictions(head.link.to_scores(predictions) + tilt)
        if head.monotonic_model is not None:
            predictions = _trace_monotonic_model(head.monotonic_model, rows, predict_corrected, predictions)
        return _trace_bounds(head.bounds, rows, predictions) if head.bounds else predictions


@attrs.frozen(eq=False)
class _TracedStandardiser:
    """Replaces the `FeatureStandardiser` of a basis, whose other steps are array arithmetic."""

    steps: Sequence[Any]

    def compute_features(self, rows: TracedRows) -> Any:
        for step in self.steps:
            rows = apply_transform(step, rows)
        return rows.values


def _make_traceable_basis(basis: CorrectionBasis) -> Any:
    standardiser: Any = _TracedStandardiser(basis.standardiser.steps)
    return attrs.evolve(basis, standardiser=standardiser)


@singledispatch
def _trace_base_correction(correction: Any, rows: TracedRows, predictions: Any) -> Any:
    return correction.correct_predictions(rows, predictions)


@_trace_base_correction.register
def _trace_bag_correction(correction: BagCorrection, rows: TracedRows, predictions: Any) -> Any:
    column, values = rows.columns[correction.column_index], rows.values.copy()
    bag_count = len(correction.categories)
    bag_indices = np.nan_to_num(rows.inputs.encode_levels(column.name, correction.categories), nan=bag_count)
    values[:, correction.column_index] = 0.0
    scores = np.log(predictions.clip(_MIN_PROBABILITY))
    blocks = _make_traceable_basis(correction.basis).compute_blocks(attrs.evolve(rows, values=values))
    scores += np.column_stack([np.ones(len(rows)), *blocks, scores]) @ correction.coefficients
    scores += gather_rows(np.pad(correction.offsets, ((0, 1), (0, 0))), bag_indices[:, 0])
    return correction.weight * SoftmaxLink().to_predictions(scores) + (1 - correction.weight) * predictions


def _trace_correction(correction: ScoreCorrection, rows: TracedRows, base_scores: Any) -> Any:
    features = [
        *_make_traceable_basis(correction.basis).compute_blocks(rows),
        *_trace_functions(correction.functions, rows),
        *(curve.evaluate_rows(rows.as_rows()) for curve in correction.curves),
    ]
    linear_part = np.column_stack(features) @ correction.weights
    return correction.intercept + correction.base_slope * base_scores + linear_part


def _trace_functions(functions: Sequence[MomentFunction], rows: TracedRows) -> list[Any]:
    """Return a matrix with one column for each function."""
    columns = []
    for function in functions:
        inside = match_conditions(function.region.conditions, rows)
        if function.column is None:
            columns.append(inside[:, None])
            continue
        if function.predicate is None:
            phi = rows[function.column]
        else:
            names = list(compute_predicate_columns(function.predicate, rows.make_example()))
            with name_part(function.predicate):
                phi = trace_predicate(function.predicate, rows)[:, names.index(function.column)].astype(
                    np.float64
                )
        values = (phi.clip(function.low, function.high) - function.shift) / function.scale
        columns.append(np.where(inside & ~np.isnan(phi), values, 0.0)[:, None])
    return columns


def _trace_monotonic_model(
    model: MonotonicModel, rows: TracedRows, predict_corrected: TracedPredictor, unconstrained: Any
) -> Any:
    inputs, grouping = model.inputs, model.grouping
    fixed_rows: Any = inputs.set_to_medians(rows.as_rows())
    leading_columns = [
        *(curve.evaluate_rows(rows.as_rows()) for curve in inputs.curves),
        *(match_conditions(region.conditions, rows) for region in inputs.regions),
        np.isnan(rows.values[:, inputs.monotonic_columns]),
        *_trace_functions(inputs.functions, fixed_rows),
    ]
    leading, fixed_scores = (
        np.column_stack(leading_columns),
        grouping.to_scores(predict_corrected(fixed_rows)),
    )
    coordinate_count = len(model.network.linear_weights) - leading.shape[1] - fixed_scores.shape[1]
    coordinates = _make_traceable_basis(inputs.basis).compute_coordinates(fixed_rows)[:, :coordinate_count]
    scores = model.network.compute_scores(np.hstack([leading, coordinates, fixed_scores]))
    scores = sum((tail.evaluate_rows(rows.as_rows())[:, None] for tail in model.tails), scores)
    return _ungroup_classes(grouping, grouping.link.to_predictions(scores), unconstrained)


def _ungroup_classes(grouping: ClassGrouping, grouped: Any, unconstrained: Any) -> Any:
    parts = [grouped[:, : len(grouping.monotonic_outputs)]]
    if len(grouping.other_outputs) > 1:
        proportions = unconstrained[:, grouping.other_outputs] + _MIN_PROPORTION
        parts.append(grouped[:, -1:] * proportions / proportions.sum(axis=1, keepdims=True))
    elif grouping.other_outputs:
        parts.append(grouped[:, -1:])
    return np.hstack(parts)[:, np.argsort([*grouping.monotonic_outputs, *grouping.other_outputs])]


def _trace_bounds(bounds: PredictionBounds, rows: TracedRows, predictions: Any) -> Any:
    output_count = predictions.shape[1]
    low, high = (-np.inf, np.inf) if output_count == 1 else (0.0, 1.0)
    lower = _combine_bounds(bounds.lower_bounds, rows, np.full(output_count, low), np.maximum)
    upper = _combine_bounds(bounds.upper_bounds, rows, np.full(output_count, high), np.minimum)
    is_clipped = output_count == 1 or len(bounds.monotonic_outputs) == 1
    result = np.maximum(np.minimum(predictions, upper) if is_clipped else predictions * upper, lower)
    free_outputs = np.setdiff1d(np.arange(output_count), bounds.monotonic_outputs)
    if output_count == 1 or not len(free_outputs):
        return result
    is_changed = (result != predictions).any(axis=1, keepdims=True)
    is_monotonic = np.isin(np.arange(output_count), bounds.monotonic_outputs)
    total = (1 - (result * is_monotonic).sum(axis=1, keepdims=True)).clip(0)
    # Each round fixes at least one more bounded class at its bound.
    round_count = 1 + len({bound.output for bound in bounds.lower_bounds})
    result[:, free_outputs] = _allocate_probability(
        total, predictions[:, free_outputs], lower[:, free_outputs], round_count
    )
    return np.where(is_changed, result, predictions)


def _combine_bounds(
    bounds: Sequence[RegionBound], rows: TracedRows, defaults: Array, combine: np.ufunc
) -> Any:
    """Return the tightest bound on each output. `combine` is `np.maximum` or `np.minimum`."""
    result: Any = repeat_per_row(defaults, rows.values)
    for bound in bounds:
        values = np.where(np.arange(len(defaults)) == bound.output, bound.value, defaults)
        inside = match_conditions(bound.region.conditions, rows)[:, None]
        result = combine(result, np.where(inside, values, defaults))
    return result


def _allocate_probability(total: Any, predictions: Any, lower: Any, round_count: int) -> Any:
    """Divide each row's `total` in proportion to `predictions`, subject to the bounds `lower`."""
    is_at_bound = lower < 0
    for _ in range(round_count):
        remaining = total - (lower * is_at_bound).sum(axis=1, keepdims=True)
        proportions = np.where(is_at_bound, 0.0, predictions + _MIN_PROPORTION)
        result = remaining * (proportions / proportions.sum(axis=1, keepdims=True).clip(_MIN_PROPORTION))
        is_at_bound = is_at_bound | (result < lower)
    return np.maximum(result, lower)
