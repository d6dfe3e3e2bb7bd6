"""Assemble the ONNX model of a fitted classifier.lusi, and verify it against the fitted model."""

import json
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper
from onnx.reference import ReferenceEvaluator

import lusi_engine
from lusi_engine import Array, Column, LusiError, Rows, limits
from lusi_engine.fitting import Model
from lusi_engine.parsing import ParseOptions
from lusi_engine.solving import DecisionFunction
from lusi_plugins.lusi.adaptation import FittedAdapted
from lusi_plugins.lusi.export.fitted import disable_float32, trace_decisions, trace_model
from lusi_plugins.lusi.export.inputs import BATCH_DIMENSION, ML_DOMAIN, GraphInputs
from lusi_plugins.lusi.export.tensor import GraphBuilder, Tensor
from lusi_plugins.lusi.model import FittedLUSI

_OPSETS = {"": 20, ML_DOMAIN: 3}
_OUTPUT_NAMES = ("prediction", "probabilities")
_MAX_BYTES = 2**31 - 2**26  # Protocol Buffers allows 2 GiB, which must hold the nodes too.
_PROBE_ROW_COUNT, _PROBE_MISSING_FRACTION = 32, 0.1
_TOLERANCE = 1e-4  # Of a probability, or relative to the largest regression prediction.


def build_onnx_model(model: Model) -> ModelProto | None:
    """Return the ONNX model, or None for another classifier. A `LusiError` names an unsupported part."""
    if not isinstance(model.fitted, FittedLUSI | FittedAdapted):
        return None
    _check_columns(model)
    graph = GraphBuilder()
    inputs = GraphInputs(graph, model.columns, ParseOptions.from_dict(model.reading))
    predictions = trace_model(model, inputs.encode_rows(model.columns))
    outputs = [_add_output(graph, "prediction", *_select_predictions(model, predictions))]
    if len(model.classes):
        outputs.append(
            _add_output(graph, "probabilities", predictions.name, TensorProto.DOUBLE, len(model.classes))
        )

    nodes, constants = graph.select_ancestors(output.name for output in outputs)
    limits.check_count(
        "bytes in the ONNX model",
        sum(constant.ByteSize() for constant in constants),
        _MAX_BYTES,
        "Fit with `compact`.",
    )
    exported = helper.make_model_gen_version(
        helper.make_graph(nodes, model.target or "model", inputs.build_value_infos(), outputs, constants),
        opset_imports=[helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()],
        producer_name="lusi-engine",
        producer_version=lusi_engine.__version__,
    )
    helper.set_model_props(
        exported,
        {
            "target": model.target,
            "classes": json.dumps([str(label) for label in model.classes], ensure_ascii=False),
            "holds_training_rows": json.dumps(_holds_training_rows(model.fitted)),
        },
    )
    onnx.checker.check_model(exported)
    _verify_predictions(disable_float32(model), exported)
    return exported


def _check_columns(model: Model) -> None:
    if model.image_shape is not None:
        raise LusiError("its rows are images, and only a model of a table can be exported.")
    for column in model.columns:
        if column.has_texts:
            content = "free text" if column.kind == "text" else "a sparse matrix"
            raise LusiError(
                f"the column {column.name!r} is {content}, whose features have no ONNX equivalent."
            )
        if not column.name or column.name in _OUTPUT_NAMES or column.name.startswith("lusi::"):
            raise LusiError(
                f"the column name {column.name!r} is reserved in the ONNX model. Rename the column."
            )


def _holds_training_rows(value: Any) -> bool:
    """Return whether `value`, or a fitted object inside it, declares that it holds training rows."""
    if isinstance(value, DecisionFunction) and not value.coefficients.any():  # Its centres are not exported.
        return False
    if isinstance(value, FittedLUSI):  # In memory, its other fields can hold the training data.
        return _holds_training_rows((value.predictor, value.knowledge))
    if getattr(value, "holds_training_rows", False):
        return True
    children = attrs.astuple(value, recurse=False) if attrs.has(type(value)) else value
    return isinstance(children, tuple) and any(map(_holds_training_rows, children))


def _select_predictions(model: Model, predictions: Tensor) -> tuple[str, int]:
    """Return the name and the ONNX type of each row's class label or predicted value."""
    if not len(model.classes):
        return predictions[:, 0].name, TensorProto.DOUBLE
    labels = np.array(model.classes.tolist())
    labels = labels if labels.dtype.kind in "bif" else model.classes.astype(str).astype(object)
    graph = predictions.graph
    name = graph.add_node("Gather", graph.add_constant(labels), trace_decisions(model, predictions).name)
    return name, helper.np_dtype_to_tensor_dtype(labels.dtype)


def _add_output(graph: GraphBuilder, name: str, source: str, dtype: int, *shape: int) -> onnx.ValueInfoProto:
    graph.nodes.append(helper.make_node("Identity", [source], [name]))
    return helper.make_tensor_value_info(name, dtype, [BATCH_DIMENSION, *shape])


def _verify_predictions(model: Model, exported: ModelProto) -> None:
    """Raise if the graph differs from `model`, as it would if a subclass overrode a converted method."""
    rows = _generate_probe_rows(model)
    expected = model.predictions(rows)
    with np.errstate(all="ignore"):
        outputs: Any = ReferenceEvaluator(exported).run(None, dict(_build_feeds(rows)))
    actual = outputs[-1].reshape(expected.shape)
    scale = 1.0 if len(model.classes) else float(np.abs(expected).max())
    if not (difference := float(np.abs(actual - expected).max())) <= _TOLERANCE * scale:
        raise LusiError(
            f"the ONNX graph of {model.classifier.describe()} differs from it by {difference:.2g} on test "
            "rows."
        )


def _generate_probe_rows(model: Model) -> Rows:
    """Return random rows on the scale of the training data, with some missing values."""
    random = np.random.default_rng(0)
    values = np.column_stack([_sample_column(model, index, random) for index in range(len(model.columns))])
    with_missing = np.where(random.random(values.shape) < _PROBE_MISSING_FRACTION, np.nan, values)
    try:
        model.predictions(rows := Rows(with_missing, model.columns))
    except LusiError:  # Its transforms do not accept missing values.
        return Rows(values, model.columns)
    return rows


def _sample_column(model: Model, index: int, random: np.random.Generator) -> Array:
    column: Column = model.columns[index]
    if column.kind == "category":
        return random.integers(len(column.levels), size=_PROBE_ROW_COUNT).astype(np.float64)
    profile: Any = ParseOptions.from_dict(model.reading).profile
    low, high = (profile[0][index], profile[1][index]) if profile else (-2, 2)
    low, high = np.nan_to_num([low, high]).tolist()
    return random.uniform(low, high, _PROBE_ROW_COUNT)


def _build_feeds(rows: Rows) -> Mapping[str, Array]:
    return {
        column.name: np.asarray(rows[column.name], object if column.is_coded else np.float64)[:, None]
        for column in rows.columns
    }
