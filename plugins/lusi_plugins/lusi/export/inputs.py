"""The inputs of the graph, and their conversion to the numeric rows that a model receives."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import attrs
import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from lusi_engine import Column, LusiError, Rows
from lusi_engine.data import match_levels
from lusi_engine.parsing import ParseOptions
from lusi_plugins.lusi.export.tensor import EXAMPLE_ROW_COUNT, GraphBuilder, Tensor

ML_DOMAIN = "ai.onnx.ml"
BATCH_DIMENSION = "rows"

_FILLER = "\x01"
_MAX_WORDS = 16  # A longer category is matched only with its exact spacing.
_BOOLEAN_TEXTS = ("true", "false", "yes", "no", "0", "1")


@contextmanager
def name_part(part: object) -> Iterator[None]:
    """Convert a failure to trace `part`, a component or a fitted object, to a `LusiError` that names it."""
    try:
        yield
    except (TypeError, AttributeError, ValueError, IndexError, NotImplementedError) as error:
        name = part.describe() if hasattr(part, "describe") else type(part).__name__
        raise LusiError(f"{name} has no ONNX equivalent: {error}.") from error


class GraphInputs:
    """An input of shape (rows, 1) for each column: strings for a category, and float64 otherwise."""

    def __init__(self, graph: GraphBuilder, columns: Sequence[Column], options: ParseOptions) -> None:
        self.graph, self.columns = graph, columns
        self.missing_markers = options.get_missing_markers()

    def build_value_infos(self) -> list[ValueInfoProto]:
        return [
            helper.make_tensor_value_info(
                column.name,
                TensorProto.STRING if column.kind == "category" else TensorProto.DOUBLE,
                [BATCH_DIMENSION, 1],
            )
            for column in self.columns
        ]

    def encode_rows(self, columns: tuple[Column, ...]) -> TracedRows:
        """Return the inputs as rows with the levels of `columns`."""
        values = [
            self.encode_levels(column.name, column.levels)
            if column.kind == "category"
            else Tensor(self.graph, column.name, np.zeros((EXAMPLE_ROW_COUNT, 1)))
            for column in columns
        ]
        matrix: Any = np.hstack(values)
        return TracedRows(matrix, columns, self)

    def encode_levels(self, name: str, levels: Sequence[str]) -> Any:
        """Return each string's index in `levels`, their count if it is unseen, or NaN if it is missing."""
        code_by_text = _map_variants(levels) | dict.fromkeys(self.missing_markers, -1)
        code_by_text |= {level: code for code, level in enumerate(levels)}
        exact_codes: Any = self._look_up_codes(name, code_by_text, len(levels))
        word_count = min(_MAX_WORDS, max(len(text.split()) for text in code_by_text)) + 1
        code_by_words = {
            " ".join([*text.split(), *[_FILLER] * word_count][:word_count]): code
            for text, code in code_by_text.items()
            if len(text.split()) < word_count
        }
        word_codes = self._look_up_codes(self._join_words(name, word_count), code_by_words, len(levels))
        codes: Any = np.where(exact_codes < len(levels), exact_codes, word_codes)
        return np.where(codes < 0, np.nan, codes)

    def _look_up_codes(self, name: str, code_by_text: Mapping[str, int], default: int) -> Tensor:
        output = self.graph.add_node(
            "LabelEncoder",
            name,
            domain=ML_DOMAIN,
            keys_strings=list(code_by_text),
            values_int64s=list(code_by_text.values()),
            default_int64=default,
        )
        return Tensor(self.graph, output, np.zeros((EXAMPLE_ROW_COUNT, 1), np.int64))

    def _join_words(self, name: str, word_count: int) -> str:
        """Return each string's first `word_count` words, padded with `_FILLER`. ONNX has no `strip`."""
        graph = self.graph

        def append_text(strings: str, text: str) -> str:
            return graph.add_node("StringConcat", strings, graph.add_constant(np.array([text], object)))

        # One more row of fillers gives an empty batch words too. The slice removes it.
        padded = append_text(name, f" {_FILLER}" * word_count)
        extra_row = graph.add_constant(np.array([[f" {_FILLER}" * word_count]], object))
        words = graph.add_node(
            "StringSplit", graph.add_node("Concat", padded, extra_row, axis=0), output_count=2
        )
        first, *others = (
            graph.add_node("Gather", words, graph.add_constant(index), axis=2) for index in range(word_count)
        )
        joined = reduce(
            lambda left, right: graph.add_node("StringConcat", append_text(left, " "), right), others, first
        )
        return graph.add_node("Slice", joined, graph.add_constant([0]), graph.add_constant([-1]))


def _map_variants(levels: Sequence[str]) -> dict[str, int]:
    """Return the code of common equivalent forms of `levels`. ONNX cannot normalise arbitrary strings."""
    forms = {*levels, *_BOOLEAN_TEXTS}
    for level in levels:
        forms |= {unicodedata.normalize("NFD", level), level.replace(" ", "\xa0")}
        if re.fullmatch(r"-?[\d.]+", level):
            forms |= {f"{level}.0", level.removesuffix(".0"), level.lstrip("0"), f"'{level}'", f'="{level}"'}
    cases = (str, str.lower, str.upper, str.title, str.capitalize)
    texts = sorted({convert_case(form) for form in forms for convert_case in cases})
    return {text: code for text, code in zip(texts, match_levels(texts, levels), strict=True) if code >= 0}


@attrs.frozen(eq=False)
class TracedRows:
    """The counterpart of `Rows` whose values are a `Tensor`."""

    values: Tensor
    columns: tuple[Column, ...]
    inputs: GraphInputs
    image_shape: None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, name: str) -> Tensor:
        index = [column.name for column in self.columns].index(name)
        if self.columns[index].is_coded:
            raise TypeError(f"it reads the strings of the column {name!r}")
        return self.values[:, index]

    def as_rows(self) -> Any:
        """Return this object, to pass to prediction code that is annotated with `Rows`."""
        return self

    def conform_to(self, columns: tuple[Column, ...]) -> TracedRows:
        """Return these rows with `columns`. Categories are encoded again, from the graph's inputs."""
        if columns == self.columns:
            return self
        indices = {column.name: index for index, column in enumerate(self.columns)}
        parts = []
        for column in columns:
            if self.columns[indices[column.name]].kind != column.kind:
                raise LusiError(f"the parts of the model give the column {column.name!r} different types.")
            is_category = column.kind == "category"
            parts.append(
                self.inputs.encode_levels(column.name, column.levels)
                if is_category
                else self.values[:, [indices[column.name]]]
            )
        values: Any = np.hstack(parts)
        return attrs.evolve(self, values=values, columns=columns)

    def make_example(self) -> Rows:
        """Return real rows with these columns, from which a fitted object reveals its output columns."""
        return Rows(np.zeros(self.values.shape), self.columns)
