"""SPSS, Stata and SAS files, read by pyreadstat. Declared missing values are nulls."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyreadstat

from lusi_engine import limits
from lusi_engine.data import format_label
from lusi_engine.parsing import MIXED_TYPE
from lusi_plugins.data.formats.source import InMemorySource, OpenRequest, make_unique_names, wrap_read_errors

_READERS: dict[str, Callable[..., Any]] = {
    ".sav": pyreadstat.read_sav,
    ".zsav": pyreadstat.read_sav,
    ".por": pyreadstat.read_por,
    ".dta": pyreadstat.read_dta,
    ".sas7bdat": pyreadstat.read_sas7bdat,
    ".xpt": pyreadstat.read_xport,
}
_BYTES_PER_CELL = 64


def open_statistical_file(request: OpenRequest) -> InMemorySource:
    path, read_file = request.path, _READERS[request.path.suffix.lower()]
    options: dict[str, Any] = {"output_format": "dict"}
    if request.encoding != "utf-8" and read_file is not pyreadstat.read_por:
        options["encoding"] = request.encoding
    errors = (
        pyreadstat.ReadstatError,
        pyreadstat.PyreadstatError,
        ValueError,
        OverflowError,
        pa.ArrowException,
    )
    with wrap_read_errors(path, *errors):
        _, metadata = read_file(path, metadataonly=True, **options)
        limits.check_count("columns", len(metadata.column_names), limits.COLUMNS)
        cell_count = (metadata.number_rows or 0) * len(metadata.column_names) or path.stat().st_size // 8
        limits.check_memory(
            f"Reading {path}", _BYTES_PER_CELL * cell_count, "Parquet and CSV can be streamed."
        )
        data, metadata = read_file(path, **options)
        labels = _read_value_labels(request, metadata)
        names, columns, declared_types = make_unique_names(list(data)), [], {}
        for name, (stored_name, values) in zip(names, data.items(), strict=True):
            column = pa.array(values, from_pandas=True)
            if column_labels := labels.get(stored_name):
                column, declared_types[name] = _apply_value_labels(column, column_labels)
            columns.append(column)
    table = pa.table(columns, list(names))
    return InMemorySource(
        path=path,
        names=names,
        decimal=request.decimal,
        declared_types=declared_types,
        declared_levels={
            name: tuple(labels[stored_name].values())
            for name, stored_name in zip(names, data, strict=True)
            if stored_name in labels
        },
        table=table,
        row_numbers=range(1, len(table) + 1),
    )


def _read_value_labels(request: OpenRequest, metadata: Any) -> Mapping[str, Mapping[Any, str]]:
    """Return the label of each code, by column. SAS stores them in a catalog in the same directory."""
    if request.path.suffix.lower() == ".sas7bdat":
        for catalog in request.path.with_suffix(".sas7bcat"), request.path.with_name("formats.sas7bcat"):
            if catalog.is_file():
                formats = pyreadstat.read_sas7bcat(catalog, output_format="dict")[1].value_labels
                return {
                    name: formats[key] for name, key in metadata.variable_to_label.items() if key in formats
                }
    return metadata.variable_value_labels


def _apply_value_labels(column: pa.Array, labels: Mapping[Any, str]) -> tuple[pa.Array, str]:
    """Return `column` with its labels, and its type: a category if most of its distinct codes have a label.

    Numbers keep their code too, so that a model reads them as the type that they had in training.
    """
    encoded = column.dictionary_encode()
    codes: Sequence[Any] = encoded.dictionary.to_pylist()
    label_counts = Counter(labels.values())
    texts = [
        format_label(code)
        if not labels.get(code)
        else labels[code] + f" ({format_label(code)})" * (label_counts[labels[code]] > 1)
        for code in codes
    ]
    text_column = pa.array(texts, pa.string()).take(encoded.indices)
    if not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
        return (column, "date") if pa.types.is_temporal(column.type) else (text_column, "category")
    is_categorical = 2 * sum(code in labels for code in codes) > len(codes)
    fields = [text_column, column.cast(pa.float64())]
    mixed = pa.StructArray.from_arrays(fields, fields=list(MIXED_TYPE), mask=column.is_null())
    return mixed, "category" if is_categorical else "number"
