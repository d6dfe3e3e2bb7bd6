"""A traced expression gives numpy's result for any batch size."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from lusi_plugins.lusi.export.tensor import EXAMPLE_ROW_COUNT, GraphBuilder, Tensor, UntraceableError

KNOTS, HEIGHTS = np.array([-2.0, -1, 0, 0.5, 2]), np.array([1.0, 4, 2, 3, -1])


def replace_columns(values):
    values = values.copy()
    values[:, (2, 0)] += values[:, :2]
    values[:, 1] = 7.0
    return values


def trace_expression(expression):
    graph = GraphBuilder()
    output = expression(Tensor(graph, "x", np.zeros((EXAMPLE_ROW_COUNT, 3)))).astype(np.float64)
    nodes, constants = graph.select_ancestors([output.name])
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.DOUBLE, None)] for name in ("x", output.name)
    )
    return ReferenceEvaluator(helper.make_model(helper.make_graph(nodes, "test", inputs, outputs, constants)))


@pytest.mark.parametrize(
    "expression",
    [
        pytest.param(lambda x: np.interp(x[:, 0], KNOTS, HEIGHTS), id="interp"),
        pytest.param(lambda x: np.interp(x[:, 0], KNOTS[:4], HEIGHTS[:4]), id="interp_of_four_knots"),
        pytest.param(lambda x: np.interp(x[:, 0], KNOTS[:1], HEIGHTS[:1]), id="interp_of_one_knot"),
        pytest.param(lambda x: np.zeros((len(x), 3)) + x % 1.5, id="constant_per_row"),
        pytest.param(lambda x: np.column_stack([np.ones(len(x)), x > 0, x[:, -1]]), id="column_stack"),
        pytest.param(lambda x: np.logaddexp(np.sinh(x), np.hypot(x, 2)), id="composite_functions"),
        pytest.param(lambda x: (x.T * np.arange(3)[:, None]).max(axis=0), id="transpose"),
        pytest.param(lambda x: np.where((x > 0).all(axis=1), x.argmin(axis=1), -1), id="reductions"),
        pytest.param(lambda x: (x[:, :, None] - KNOTS).reshape(len(x), 15), id="reshape"),
        pytest.param(replace_columns, id="assignment"),
    ],
)
@pytest.mark.parametrize("row_count", [1, 3, 40])
def test_an_expression_agrees_with_numpy(expression, row_count):
    values = np.random.default_rng(0).integers(-12, 13, (row_count, 3)) / 4
    (actual,) = trace_expression(expression).run(None, {"x": values})
    np.testing.assert_allclose(actual, expression(values), atol=1e-12)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (lambda x: np.sort(x), "numpy.sort"),
        (lambda x: np.arctan(x), "numpy.arctan"),
        (lambda x: x if x.any(axis=1) else -x, "branches on the data"),
        (lambda x: np.asarray(x), "requires the values"),
    ],
)
def test_an_unsupported_operation_is_named(expression, message):
    with pytest.raises(UntraceableError, match=message):
        trace_expression(expression)
