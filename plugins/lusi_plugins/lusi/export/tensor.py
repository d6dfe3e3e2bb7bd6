"""A stand-in for a numpy array that records the operations on it as ONNX nodes."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import NodeProto, TensorProto, helper, numpy_helper

from lusi_engine import Array

# The batch size of the example values, from which numpy computes each tensor's shape and dtype.
EXAMPLE_ROW_COUNT = 3

_OPERATORS = {
    **{name: name.capitalize() for name in ("add", "exp", "log", "sqrt", "tanh", "sin", "cos", "floor")},
    **{name: name.capitalize() for name in ("sign", "equal", "less", "greater")},
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "matmul": "MatMul",
    "negative": "Neg",
    "absolute": "Abs",
    "maximum": "Max",
    "minimum": "Min",
    "isnan": "IsNaN",
    "less_equal": "LessOrEqual",
    "greater_equal": "GreaterOrEqual",
}
_BOOLEAN_OPERATORS = {
    **{f"{prefix}_{name}": name.capitalize() for prefix in ("logical", "bitwise") for name in ("and", "or")},
    "logical_not": "Not",
    "invert": "Not",
}
# Functions that ONNX lacks, or that onnxruntime lacks in float64.
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "square": lambda x: x * x,
    "not_equal": lambda x, y: ~(x == y),
    "remainder": lambda x, y: x - np.floor(x / y) * y,
    "sinh": lambda x: (np.exp(x) - np.exp(-x)) / 2,
    "cosh": lambda x: (np.exp(x) + np.exp(-x)) / 2,
    "expm1": lambda x: np.exp(x) - 1,
    "log1p": lambda x: np.log(1 + x),
    "hypot": lambda x, y: np.sqrt(x * x + y * y),
    "logaddexp": lambda x, y: np.maximum(x, y) + np.log1p(np.exp(-abs(x - y))),
}


class UntraceableError(TypeError):
    """An operation that has no ONNX equivalent, such as a branch on the data."""


class GraphBuilder:
    """The nodes and constants of an ONNX graph. Identical nodes and constants are stored once."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._names: dict[bytes, str] = {}

    def add_node(
        self, operator: str, *inputs: str, domain: str = "", output_count: int = 1, **attributes: Any
    ) -> str:
        """Append a node, and return the name of its first output."""
        node = helper.make_node(operator, inputs, [], domain=domain, **attributes)
        name, is_new = self._register_name(node.SerializeToString())
        if is_new:
            node.output.extend([name, *(f"{name}.{index}" for index in range(1, output_count))])
            self.nodes.append(node)
        return name

    def add_constant(self, values: Any) -> str:
        values = np.asarray(values)
        if values.dtype == np.float64 and values.size > 64:
            with np.errstate(over="ignore"):
                is_exact_in_float32 = np.array_equal(values.astype(np.float32), values)
            if is_exact_in_float32:
                return self.add_node(
                    "Cast", self.add_constant(values.astype(np.float32)), to=TensorProto.DOUBLE
                )
        constant = numpy_helper.from_array(values)
        constant.name, is_new = self._register_name(constant.SerializeToString())
        if is_new:
            self.constants.append(constant)
        return constant.name

    def select_ancestors(self, outputs: Iterable[str]) -> tuple[list[NodeProto], list[TensorProto]]:
        """Return the nodes and the constants that `outputs` depend on."""
        required, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if node.output[0] in required:
                required.update(node.input)
                nodes.append(node)
        return nodes[::-1], [constant for constant in self.constants if constant.name in required]

    def _register_name(self, content: bytes) -> tuple[str, bool]:
        digest = hashlib.sha256(content).digest()
        is_new = digest not in self._names
        return self._names.setdefault(digest, f"lusi::{len(self._names)}"), is_new


class Tensor(NDArrayOperatorsMixin):
    """A value of the graph. Its dtype is float64, int64 or bool.

    An in-place operation rebinds `name`, so it does not change other tensors that are views in numpy.
    """

    def __init__(self, graph: GraphBuilder, name: str, example: Array) -> None:
        self.graph, self.name = graph, name
        self.example: Array = np.broadcast_to(np.ones((), _widen_dtype(example.dtype)), example.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.example.shape

    @property
    def ndim(self) -> int:
        return self.example.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.example.dtype

    @property
    def T(self) -> Tensor:
        return self.apply_operator("Transpose", self.example.T)

    def __len__(self) -> int:
        return len(self.example)

    def __bool__(self) -> bool:
        raise UntraceableError("it branches on the data")

    def __array__(self, *_arguments: Any, **_options: Any) -> Array:
        raise UntraceableError("it requires the values of the data")

    def apply_operator(self, operator: str, example: Array, *inputs: Any, **attributes: Any) -> Tensor:
        """Return the output of a node on this tensor and `inputs`, with the shape and dtype of `example`."""
        names = (item.name if isinstance(item, Tensor) else self.graph.add_constant(item) for item in inputs)
        return Tensor(self.graph, self.graph.add_node(operator, self.name, *names, **attributes), example)

    def astype(self, dtype: Any, copy: bool = True) -> Tensor:
        if (dtype := _widen_dtype(np.dtype(dtype))) == self.dtype:
            return self.copy()
        return self.apply_operator(
            "Cast", self.example.astype(dtype), to=helper.np_dtype_to_tensor_dtype(dtype)
        )

    def copy(self) -> Tensor:
        return Tensor(self.graph, self.name, self.example)

    def reshape(self, *shape: int) -> Tensor:
        """Reshape every axis but the first, which is the batch."""
        example = self.example.reshape(*shape)
        if len(example) != len(self):
            raise UntraceableError("it reshapes the batch")
        return self.apply_operator("Reshape", example, np.array([0, *example.shape[1:]]))

    def clip(self, min: Any = None, max: Any = None, out: Tensor | None = None) -> Tensor:
        result: Any = self if min is None else np.maximum(self, min)
        return _assign_output(out, result if max is None else np.minimum(result, max))

    def sum(self, axis: int, keepdims: bool = False) -> Tensor:
        return self.astype(np.float64)._reduce("ReduceSum", axis, keepdims)

    def mean(self, axis: int, keepdims: bool = False) -> Tensor:
        return self.sum(axis, keepdims) / self.shape[axis]

    def max(self, axis: int, keepdims: bool = False) -> Tensor:
        return self._reduce("ReduceMax", axis, keepdims)

    def any(self, axis: int, keepdims: bool = False) -> Tensor:
        return self.sum(axis, keepdims) > 0

    def all(self, axis: int, keepdims: bool = False) -> Tensor:
        return ~(~self).any(axis, keepdims)

    def argmax(self, axis: int) -> Tensor:
        return self.apply_operator("ArgMax", self.example.argmax(axis), axis=axis, keepdims=0)

    def argmin(self, axis: int) -> Tensor:
        return (-self).argmax(axis)

    def take(self, indices: Any, axis: int) -> Tensor:
        indices = np.asarray(indices, np.int64)
        return self.apply_operator("Gather", self.example.take(indices, axis), indices, axis=axis)

    def __getitem__(self, key: Any) -> Tensor:
        """Index with slices, None, and at most one integer or constant array."""
        result, axis = self.copy(), 0
        for item in key if isinstance(key, tuple) else (key,):
            if item is None:
                result = result.apply_operator(
                    "Unsqueeze", np.expand_dims(result.example, axis), np.array([axis])
                )
            elif not (isinstance(item, slice) and item == slice(None)):
                indices = np.arange(result.shape[axis])[list(item) if isinstance(item, tuple) else item]
                result, axis = result.take(indices, axis), axis + indices.ndim - 1
            axis += 1
        return result

    def __setitem__(self, key: tuple[slice, Any], values: Any) -> None:
        """Replace columns of a matrix."""
        if (
            self.ndim != 2
            or not isinstance(key, tuple)
            or not isinstance(key[0], slice)
            or key[0] != slice(None)
        ):
            raise UntraceableError("it assigns to a subset of the rows")
        order = np.arange(self.shape[1])
        indices = order[list(key[1]) if isinstance(key[1], tuple) else key[1]].copy()
        columns = (repeat_per_row(np.zeros(indices.shape), self) + values).astype(self.dtype)
        order[indices.ravel()] = self.shape[1] + np.arange(indices.size)
        stacked: Any = np.column_stack([self, columns])
        self.name = stacked.take(order, 1).name

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = (None,)) -> Tensor:
        name = ufunc.__name__
        if method != "__call__" or not any(
            name in table for table in (_OPERATORS, _BOOLEAN_OPERATORS, _COMPOSITES)
        ):
            raise UntraceableError(f"it calls numpy.{name}")
        if name in _COMPOSITES:
            return _assign_output(out[0], _COMPOSITES[name](*inputs))
        with np.errstate(all="ignore"):
            example = ufunc(*map(_get_example, inputs))
        dtype = np.dtype(bool) if name in _BOOLEAN_OPERATORS else _promote_dtypes(inputs, example.dtype)
        names = _convert_operands(self.graph, inputs, dtype, is_elementwise=name != "matmul")
        operator = _BOOLEAN_OPERATORS.get(name) or _OPERATORS[name]
        return _assign_output(out[0], Tensor(self.graph, self.graph.add_node(operator, *names), example))

    def __array_function__(self, function: Any, _types: Any, arguments: Any, options: Any) -> Any:
        if function not in _FUNCTIONS:
            raise UntraceableError(f"it calls numpy.{function.__name__}")
        return _FUNCTIONS[function](*arguments, **options)

    def _reduce(self, operator: str, axis: int, keepdims: bool) -> Tensor:
        example = self.example.sum(axis, keepdims=True, dtype=self.dtype)
        example = example if keepdims else example.squeeze(axis)
        return self.apply_operator(operator, example, np.array([axis]), keepdims=int(keepdims))


def gather_rows(table: Array, indices: Tensor) -> Tensor:
    """Return `table[indices]`."""
    table = table.astype(_widen_dtype(table.dtype))
    name = indices.graph.add_node("Gather", indices.graph.add_constant(table), indices.astype(np.int64).name)
    return Tensor(indices.graph, name, table[np.zeros(indices.shape, np.intp)])


def repeat_per_row(values: Any, reference: Tensor) -> Tensor:
    """Return the constant `values` once for each row of `reference`."""
    graph, values = reference.graph, np.asarray(values)[None]
    row_count = graph.add_node("Shape", reference.name, end=1)
    shape = graph.add_node(
        "Concat", row_count, graph.add_constant(np.array(values.shape[1:], np.int64)), axis=0
    )
    name = graph.add_node("Expand", graph.add_constant(values.astype(_widen_dtype(values.dtype))), shape)
    return Tensor(graph, name, values.repeat(len(reference), axis=0))


def search_sorted(tables: Sequence[Array], values: Tensor) -> Tensor:
    """Return the number of entries of `tables[j]` that are at most each value in column j, by bisection."""
    width = 2 ** max(map(len, tables)).bit_length()
    padded = np.concatenate(
        [np.pad(1.0 * table, (0, width - len(table)), constant_values=np.nan) for table in tables]
    )
    starts = width * np.arange(len(tables))
    indices: Any = repeat_per_row(starts, values)
    for power in reversed(range(width.bit_length() - 1)):
        indices = indices + 2**power * (gather_rows(padded, indices + (2**power - 1)) <= values)
    return indices - starts


def interpolate_columns(values: Tensor, knots: Sequence[Array], heights: Sequence[Array]) -> Tensor:
    """Apply `np.interp` to each column of `values`, with that column's `knots` and `heights`."""
    clipped = values.clip(
        np.array([column[0] for column in knots]), np.array([column[-1] for column in knots])
    )
    indices = (search_sorted(knots, clipped) - 1).clip(0) + np.cumsum([0, *map(len, knots[:-1])])
    with np.errstate(all="ignore"):
        slopes = [np.append(np.diff(y) / np.diff(x), 0) for x, y in zip(knots, heights, strict=True)]
    start, height, slope = (gather_rows(np.concatenate(part), indices) for part in (knots, heights, slopes))
    return slope * (clipped - start) + height


def _widen_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype({"b": bool, "i": np.int64, "u": np.int64, "f": np.float64}.get(dtype.kind, dtype))


def _get_example(operand: Any) -> Array:
    return operand.example if isinstance(operand, Tensor) else np.asarray(operand)


def _promote_dtypes(operands: Sequence[Any], *dtypes: np.dtype) -> np.dtype:
    """Return the dtype of an arithmetic node, which cannot be bool in ONNX."""
    return _widen_dtype(np.result_type(np.int64, *dtypes, *(_get_example(item).dtype for item in operands)))


def _assign_output(out: Any, result: Tensor) -> Tensor:
    if not isinstance(out, Tensor):
        return result
    out.name = result.astype(out.dtype).name
    return out


def _convert_operands(
    graph: GraphBuilder, operands: Sequence[Any], dtype: np.dtype, is_elementwise: bool = True
) -> list[str]:
    """Return the name of each operand in `dtype`."""
    shape = np.broadcast_shapes(
        *(item.shape for item in operands if isinstance(item, Tensor) and is_elementwise)
    )
    names = []
    for operand in operands:
        if isinstance(operand, Tensor):
            names.append(operand.astype(dtype).name)
            continue
        values = np.asarray(operand, dtype)
        # A constant such as np.zeros((len(rows), 2)) must broadcast to any batch size.
        for axis in range(-min(values.ndim, len(shape)), 0):
            is_batch_axis = values.shape[axis] == shape[axis] == EXAMPLE_ROW_COUNT
            if is_batch_axis and (values == (first := values.take([0], axis))).all():
                values = first
        names.append(graph.add_constant(values))
    return names


def _select_values(condition: Any, if_true: Any, if_false: Any) -> Tensor:
    operands = (condition, if_true, if_false)
    graph = next(item.graph for item in operands if isinstance(item, Tensor))
    example = np.where(*map(_get_example, operands))
    dtype = _promote_dtypes(operands[1:])
    choices = _convert_operands(graph, [if_true, if_false], dtype)
    name = graph.add_node("Where", *_convert_operands(graph, [condition], np.dtype(bool)), *choices)
    return Tensor(graph, name, example.astype(dtype)).astype(example.dtype)


def _concatenate_columns(parts: Sequence[Any], axis: int = 1) -> Tensor:
    """Join matrices or vectors side by side. A constant must be the same in every row."""
    reference = next(part for part in parts if isinstance(part, Tensor))
    if axis != 1 or any(not isinstance(part, Tensor) and (part != part[0]).any() for part in parts):
        raise UntraceableError("it concatenates rows")
    dtype = _promote_dtypes(parts)
    matrices = [
        (part if isinstance(part, Tensor) else repeat_per_row(part[0], reference)).astype(dtype)
        for part in (part[:, None] if part.ndim == 1 else part for part in parts)
    ]
    first, *others = [matrix for matrix in matrices if matrix.shape[1]] or matrices[:1]
    example = np.hstack([matrix.example for matrix in matrices])
    return first.apply_operator("Concat", example, *others, axis=1) if others else first


def _broadcast_tensors(*operands: Any) -> list[Tensor]:
    reference = next(item for item in operands if isinstance(item, Tensor))
    shape = np.broadcast_shapes(*(_get_example(item).shape for item in operands))
    return [repeat_per_row(np.zeros(shape[1:]), reference) + item for item in operands]


def _stack_tensors(parts: Sequence[Tensor], axis: int) -> Tensor:
    example = np.stack([part.example for part in parts], axis)
    first, *others = (part[(slice(None),) * (axis % example.ndim) + (None,)] for part in parts)
    return first.apply_operator("Concat", example, *others, axis=axis)


def _compute_einsum(equation: str, *operands: Any) -> Tensor:
    graph = next(item.graph for item in operands if isinstance(item, Tensor))
    names = _convert_operands(graph, operands, np.dtype(np.float64), is_elementwise=False)
    example = np.einsum(equation, *map(_get_example, operands))
    return Tensor(graph, graph.add_node("Einsum", *names, equation=equation), example)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _select_values,
    np.hstack: _concatenate_columns,
    np.column_stack: _concatenate_columns,
    np.concatenate: lambda parts, axis=0: _concatenate_columns(parts, axis),
    np.broadcast_arrays: _broadcast_tensors,
    np.stack: _stack_tensors,
    np.einsum: _compute_einsum,
    np.clip: Tensor.clip,
    np.sum: Tensor.sum,
    np.any: Tensor.any,
    np.all: Tensor.all,
    np.diff: lambda values: values[:, 1:] - values[:, :-1],
    np.delete: lambda values, indices, axis: values.take(
        np.delete(np.arange(values.shape[axis]), indices), axis
    ),
    np.interp: lambda values, knots, heights: interpolate_columns(values[:, None], [knots], [heights])[:, 0],
    np.isin: lambda values, items: (values[:, None] == np.asarray(items, np.float64)).any(axis=1),
    np.nan_to_num: lambda values, nan=0.0: np.where(np.isnan(values), nan, values),
}
