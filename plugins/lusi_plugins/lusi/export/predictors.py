"""Converters for the predictors: ensembles of kernel expansions and trees, and the distilled network."""

import math
from functools import singledispatch
from typing import Any

import attrs
import numpy as np
from onnx import TensorProto, helper

from lusi_engine import Array, Column
from lusi_engine.data import find_column_indices
from lusi_engine.fitting import TransformChain
from lusi_engine.solving import DecisionFunction
from lusi_engine.solving.function import compute_origin
from lusi_plugins.distillation.student import StudentNetwork
from lusi_plugins.kernels.composite import OnColumns, Product, Sum
from lusi_plugins.kernels.standard import LinearSpline, Polynomial
from lusi_plugins.knowledge.links import SoftmaxLink
from lusi_plugins.knowledge.weak.features import KernelFeatures
from lusi_plugins.knowledge.weak.stacking import StackingInputs
from lusi_plugins.lusi.export.features import apply_transform, compute_invariant_columns, match_conditions
from lusi_plugins.lusi.export.inputs import TracedRows, name_part
from lusi_plugins.lusi.export.tensor import Tensor, gather_rows, repeat_per_row
from lusi_plugins.lusi.heads import ClassificationHead
from lusi_plugins.lusi.model import EnsemblePredictor, UniformPredictor, WeakPredictor
from lusi_plugins.solvers.trees import TreeEnsemble


@singledispatch
def trace_predictor(predictor: Any, rows: TracedRows) -> Any:
    """Return the class probabilities, or one column of regression predictions."""
    with name_part(predictor):
        return predictor.compute_predictions(rows)


@trace_predictor.register
def _trace_uniform(predictor: UniformPredictor, rows: TracedRows) -> Any:
    return repeat_per_row(predictor.compute_predictions(rows.make_example())[0], rows.values)


@trace_predictor.register
def _trace_student(student: StudentNetwork, rows: TracedRows) -> Any:
    for step in student.encoder.steps:
        rows = apply_transform(step, rows)
    ramps, indicators, values = student.encoder.ramps, student.encoder.indicators, rows.values
    parts = [
        values[:, indicators.categories[indicators.sources]] == indicators.codes.ravel(),
        np.isnan(values[:, indicators.missing_columns]),
    ]
    if len(ramps):
        scaled = _round_to_float32(
            np.nan_to_num((values[:, ramps.columns] - ramps.centres.T) / ramps.scales.T)
        )
        parts.insert(0, ((scaled[:, ramps.sources] - ramps.starts.T) * ramps.slopes.T).clip(0, 1))
    predictions = student.link.to_predictions(
        student.layers.compute_scores(np.hstack(parts).astype(np.float64))
    )
    return predictions if student.value_range is None else predictions.clip(*student.value_range)


def _round_to_float32(values: Any) -> Tensor:
    """Round as the student's encoder does, which matters on a steep ramp."""
    rounded = values.apply_operator("Cast", values.example, to=TensorProto.FLOAT)
    return rounded.apply_operator("Cast", values.example, to=TensorProto.DOUBLE)


@trace_predictor.register
def _trace_ensemble(predictor: EnsemblePredictor, rows: TracedRows) -> Any:
    estimates: Any = sum(
        weight * _trace_function(function, rows)
        for weight, function in zip(predictor.weights, predictor.functions, strict=True)
    )
    if not isinstance(head := predictor.head, ClassificationHead):
        with name_part(head):
            return head.compute_predictions(estimates, rows.as_rows())
    groups: Any = rows.values[:, :0]
    if head.indicators.invariants:
        columns = compute_invariant_columns(head.indicators.invariants, rows)
        groups = (columns[:, head.indicators.column_indices] == 1).astype(np.float64)
    with name_part(head.calibration):
        return head.fitted_calibration.probabilities(estimates, groups)


@trace_predictor.register
def _trace_weak_predictor(predictor: WeakPredictor, rows: TracedRows) -> Any:
    end_model, head = predictor.weak_model.end_model, predictor.weak_model.head
    base: Any = repeat_per_row(np.zeros(len(end_model.intercept)), rows.values)
    scores, vote_scores = base + end_model.intercept, base.copy()
    base[:, predictor.base_class_indices] = trace_predictor(predictor.base, rows)
    with name_part(predictor):
        for block, coefficients in zip(end_model.blocks, end_model.coefficients, strict=True):
            assert isinstance(block, KernelFeatures)  # The others are of texts, which are rejected earlier.
            features: Any = _apply_chain(block.chain, rows).values
            scores += block.transform_values(features) @ coefficients
        for region, weights in zip(end_model.regions, end_model.vote_weights, strict=True):
            vote_scores += match_conditions(region.conditions, rows)[:, None] * weights
    softmax = SoftmaxLink().to_predictions
    terms = head.compute_terms(StackingInputs(scores, vote_scores, base))
    stacked = (terms * head.coefficients).sum(axis=2) + softmax(scores) @ head.confusion + head.intercept
    return head.weak_weight * softmax(stacked) + (1 - head.weak_weight) * base


def _apply_chain(chain: TransformChain, rows: TracedRows) -> TracedRows:
    for step in chain.steps:
        rows = apply_transform(step.fitted, rows, step.transform)
    return rows


def _trace_function(function: DecisionFunction, rows: TracedRows) -> Any:
    features = _apply_chain(function.chain, rows)
    result = repeat_per_row(function.intercept, rows.values)
    if function.coefficients.any():
        centres = function.centres.values.astype(np.float64)
        pairs = _TracedPairs(features.values, centres, features.columns, compute_origin(centres))
        result = result + _trace_kernel(function.kernel, pairs) @ function.coefficients
    if function.addend is not None:
        result = result + _trace_addend(function.addend, features.values)
    if function.terms:
        result = result + compute_invariant_columns(function.terms, rows) @ function.term_coefficients
    return result


@singledispatch
def _trace_addend(addend: Any, features: Tensor) -> Any:
    with name_part(addend):
        return addend.estimates(features)


@_trace_addend.register
def _trace_trees(trees: TreeEnsemble, features: Tensor) -> Any:
    scores = features @ trees.slopes
    score_count, tree_count, leaf_count = trees.leaves.shape
    if tree_count:
        goes_right = (features[:, trees.columns] > trees.thresholds).astype(np.int64)
        leaf_indices = repeat_per_row(leaf_count * np.arange(tree_count), features)
        for level, split_indices in enumerate(trees.split_indices):
            leaf_indices = leaf_indices + 2**level * goes_right[:, split_indices]
        scores = scores + gather_rows(trees.leaves.reshape(score_count, -1).T, leaf_indices).sum(axis=1)
    return scores @ trees.outputs


@attrs.frozen(eq=False)
class _TracedPairs:
    """The counterpart of `Pairs` whose left rows are a `Tensor`."""

    left: Any
    right: Array
    columns: tuple[Column, ...]
    origin: Array
    xp: Any = np

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), len(self.right)

    @property
    def dot(self) -> Any:
        return self.left @ self.right.T

    @property
    def centred_dot(self) -> Any:
        return (self.left - self.origin) @ (self.right - self.origin).T

    @property
    def squared(self) -> Any:
        left_norms = np.square(self.left - self.origin).sum(axis=1, keepdims=True)
        return (left_norms + np.square(self.right - self.origin).sum(axis=1) - 2 * self.centred_dot).clip(0)

    @property
    def euclidean(self) -> Any:
        return np.sqrt(self.squared)

    @property
    def manhattan(self) -> Any:
        """L1 distances. Columns with at most two values among the centres need only a matrix product."""
        low, high = self.right.min(axis=0), self.right.max(axis=0)
        is_binary = ((self.right == low) | (self.right == high)).all(axis=0)
        distances: Any = repeat_per_row(np.zeros(len(self.right)), self.left)
        if is_binary.any():
            to_low, to_high = (abs(self.left[:, is_binary] - end[is_binary]) for end in (low, high))
            is_high = (self.right == high)[:, is_binary]
            distances = (to_high - to_low) @ is_high.T + to_low.sum(axis=1, keepdims=True)
        if is_binary.all():
            return distances
        return _add_absolute_differences(distances, self.left[:, ~is_binary], self.right[:, ~is_binary])

    def to_uncentred(self) -> _TracedPairs:
        return attrs.evolve(self, origin=np.zeros_like(self.origin))

    def select_columns(self, names: tuple[str, ...]) -> _TracedPairs:
        indices = find_column_indices(self.columns, names)
        columns = tuple(self.columns[index] for index in indices)
        return _TracedPairs(self.left[:, indices], self.right[:, indices], columns, self.origin[indices])


def _add_absolute_differences(total: Tensor, left: Tensor, right: Array) -> Tensor:
    """Add Σⱼ |left[i, j] − right[k, j]| in a loop over j, which needs memory for only one matrix."""
    names = [f"lusi::scan_{name}" for name in ("total", "left", "right", "difference", "distance", "result")]
    total_name, left_name, right_name, difference, distance, result = names
    infos = {name: helper.make_tensor_value_info(name, TensorProto.DOUBLE, None) for name in names}
    body = helper.make_graph(
        [
            helper.make_node("Sub", [left_name, right_name], [difference]),
            helper.make_node("Abs", [difference], [distance]),
            helper.make_node("Add", [total_name, distance], [result]),
        ],
        "manhattan",
        [infos[total_name], infos[left_name], infos[right_name]],
        [infos[result]],
    )
    return total.apply_operator(
        "Scan", total.example, left.T[:, :, None], right.T, body=body, num_scan_inputs=2
    )


@singledispatch
def _trace_kernel(kernel: Any, pairs: _TracedPairs) -> Any:
    with name_part(kernel):
        return kernel.block(pairs)


@_trace_kernel.register
def _trace_polynomial(kernel: Polynomial, pairs: _TracedPairs) -> Any:
    return (kernel.delta * pairs.dot + kernel.offset) ** float(kernel.degree)


@_trace_kernel.register
def _trace_spline(kernel: LinearSpline, pairs: _TracedPairs) -> Any:
    values: Any = 1.0
    for index, v in enumerate(kernel.delta * pairs.right.T):
        u = kernel.delta * pairs.left[:, [index]]
        m = np.minimum(abs(u), abs(v)) * (u * v > 0)
        values = values * (1 + u * v + m * m * (abs(u - v) / 2 + m / 3))
        if kernel.normalised:
            values = values / np.sqrt((1 + u * u * (1 + abs(u) / 3)) * (1 + v * v * (1 + abs(v) / 3)))
    return values


@_trace_kernel.register
def _trace_sum(kernel: Sum, pairs: _TracedPairs) -> Any:
    weights = kernel.weights or (1.0,) * len(kernel.kernels)
    return sum(
        weight * _trace_kernel(part, pairs) for weight, part in zip(weights, kernel.kernels, strict=True)
    )


@_trace_kernel.register
def _trace_product(kernel: Product, pairs: _TracedPairs) -> Any:
    return math.prod(_trace_kernel(part, pairs.to_uncentred()) for part in kernel.kernels)


@_trace_kernel.register
def _trace_on_columns(kernel: OnColumns, pairs: _TracedPairs) -> Any:
    return _trace_kernel(kernel.kernel, pairs.select_columns(kernel.columns))
