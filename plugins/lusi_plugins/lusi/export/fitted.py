"""Converters for a complete fitted model: its predictions, its decision rule and its adaptation."""

from functools import partial
from typing import Any

import attrs
import numpy as np

from lusi_engine import LusiError
from lusi_engine.fitting import Model
from lusi_plugins.lusi.adaptation import FittedAdapted, SourceModel
from lusi_plugins.lusi.export.inputs import TracedRows
from lusi_plugins.lusi.export.knowledge import trace_knowledge
from lusi_plugins.lusi.export.predictors import trace_predictor
from lusi_plugins.lusi.export.tensor import gather_rows
from lusi_plugins.lusi.model import EnsemblePredictor, FittedLUSI

_MIN_SOURCE_PROBABILITY = 1e-12  # As in `SourceModel`.


def trace_model(model: Model, rows: TracedRows) -> Any:
    """Return the result of `model.predictions`."""
    fitted, rows = model.fitted, rows.conform_to(model.columns)
    if isinstance(fitted, FittedAdapted):
        return trace_knowledge(fitted.head, rows, partial(_trace_source, fitted.source))
    if not isinstance(fitted, FittedLUSI):
        raise LusiError(f"{model.classifier.describe()}, which it adapts, has no ONNX converter.")
    predict_base = partial(_trace_base_model, fitted)
    if fitted.knowledge is None:
        return predict_base(rows)
    return trace_knowledge(fitted.knowledge, rows, predict_base)


def _trace_base_model(fitted: FittedLUSI, rows: TracedRows) -> Any:
    """Return the predictions before the knowledge head."""
    if (index := fitted.exposure_index) is None:
        return trace_predictor(fitted.predictor, rows)
    values = rows.values.copy()
    values[:, index] = 1.0
    return rows.values[:, [index]] * trace_predictor(fitted.predictor, attrs.evolve(rows, values=values))


def _trace_source(source: SourceModel, rows: TracedRows) -> Any:
    predictions = trace_model(source.model, rows)[:, source.output_indices]
    if len(source.output_indices) >= len(source.model.classes):
        return predictions
    predictions = predictions.clip(_MIN_SOURCE_PROBABILITY)
    return predictions / predictions.sum(axis=1, keepdims=True)


def trace_decisions(model: Model, probabilities: Any) -> Any:
    """Return the result of `model.decisions`."""
    fitted = model.fitted
    if not isinstance(fitted, FittedAdapted) or len(model.classes) < len(fitted.source.model.classes):
        return model.decisions(probabilities)
    order = np.argsort(fitted.source.output_indices)
    return gather_rows(order, trace_decisions(fitted.source.model, probabilities[:, order]))


def disable_float32(model: Model) -> Model:
    """Return `model` without the rounding errors of float32 kernels, which the graph does not have."""
    fitted = model.fitted
    if isinstance(fitted, FittedAdapted):
        source = attrs.evolve(fitted.source, model=disable_float32(fitted.source.model))
        fitted = attrs.evolve(fitted, source=source)
    elif isinstance(fitted, FittedLUSI) and isinstance(predictor := fitted.predictor, EnsemblePredictor):
        functions = tuple(attrs.evolve(function, use_float32=False) for function in predictor.functions)
        fitted = attrs.evolve(fitted, predictor=attrs.evolve(predictor, functions=functions))
    return attrs.evolve(model, fitted=fitted)
