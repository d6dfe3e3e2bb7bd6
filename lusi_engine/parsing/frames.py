"""Conversion between `Rows` and pandas frames or numpy arrays.

A frame is parsed like a file with the same cells. An all-numeric table is used without a copy.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

import attrs
import numpy as np
import pyarrow as pa
lazy import pandas as pd

from lusi_engine import limits
from lusi_engine.data.levels import format_label, format_number_level
from lusi_engine.data.rows import Array, Column, Rows, make_numbered_columns
from lusi_engine.errors import LusiError
from lusi_engine.parsing.arrow import match_regex
from lusi_engine.parsing.cells import MIXED_TYPE, Cells, ColumnLookup, decode_extension_array, is_nested_type
from lusi_engine.parsing.conversion import ColumnFormats, parse_rows
from lusi_engine.parsing.dates import are_numeric_dates
from lusi_engine.parsing.identifiers import detect_name_category, find_row_number_candidates
from lusi_engine.parsing.inference import ROW_NAME_PATTERN, InferredType
from lusi_engine.parsing.options import ExclusionReason, ParseOptions
from lusi_engine.parsing.profiles import compute_profile
from lusi_engine.parsing.tables import ColumnOverrides, ParsedTable, parse_training_table, resolve_column_type
from lusi_engine.parsing.targets import get_target_unit, parse_target_values

_NUMERIC_DTYPES = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
_FRAME_HINT = "Correct or convert the column first, or give it another kind in `kinds`."


@attrs.frozen
class FrameSource:
    """The `CellSource` of a frame or array that was passed in Python."""

    path: str
    has_header: bool
    decimal: str | None = None
    declared_types: Mapping[str, str] = attrs.Factory(dict)
    declared_levels: Mapping[str, tuple[str, ...]] = attrs.Factory(dict)
    excluded_columns: Mapping[str, ExclusionReason] = attrs.Factory(dict)
    delimiter: None = None
    is_sparse: bool = False

    def locate_row(self, row: int) -> str:
        return f"row {row} (counting from 0)"

    def can_omit_column(self, name: str) -> bool:
        return False


def make_cells(
    table: Any, names: Sequence[str], source: FrameSource, missing_markers: tuple[str, ...]
) -> Cells:
    """Return `table` as `Cells`, preserving each column's type. `names` are its column names, in order."""
    frame = table if isinstance(table, pd.DataFrame) else pd.DataFrame(table, copy=False)
    columns = [series for _, series in frame.items()]
    arrays = []
    for name, series in zip(names, columns, strict=True):
        try:
            arrays.append(_to_arrow(name, series))
        except UnicodeEncodeError as error:
            raise LusiError(
                f"Column {name!r} contains the lone surrogate {error.object[error.start]!r}, which is not "
                "valid Unicode. Decode the source data with its correct encoding."
            ) from None
    declared = {
        name: "category"
        for name, array in zip(names, arrays, strict=True)
        if pa.types.is_dictionary(array.type)
    }
    cells = pa.Table.from_arrays(arrays, list(names))
    return Cells(
        attrs.evolve(source, declared_types=declared),
        cells,
        np.arange(len(table)),
        missing_markers,
        _FRAME_HINT,
    )


def _to_arrow(name: str, series: Any) -> Any:
    """Convert `series` to an Arrow array. Booleans become 0 and 1."""
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if series.dtype in (np.dtype(np.float64), np.dtype(np.int64)):
        return pa.array(series.values, from_pandas=True)
    if isinstance(series.dtype, pd.ArrowDtype):
        array = _decode_arrow_series(series)
        if is_nested_type(array.type):
            return array
        is_categorical = pa.types.is_dictionary(series.dtype.pyarrow_dtype)
        series = pd.Series(pd.arrays.ArrowExtensionArray(array))
        if is_categorical:
            series = series.astype("category")
    inferred_dtype = pd.api.types.infer_dtype(series)
    if inferred_dtype == "categorical":
        levels = series.cat.categories
        if levels.inferred_type == "boolean":
            return _to_arrow(name, series.astype("boolean"))
        codes = series.cat.codes.to_numpy(np.int32)
        texts = pa.array(map(format_label, levels.tolist()), pa.string())
        return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), texts)
    if inferred_dtype == "string":
        return pa.array(series.values, from_pandas=True).cast(pa.string())
    if inferred_dtype == "integer" and series.dtype != object:
        return pa.array(series)
    if inferred_dtype in _NUMERIC_DTYPES:
        values = series.to_numpy(np.float64, na_value=np.nan)
        if inferred_dtype != "integer" or not (np.abs(values) >= 2**53).any():
            return pa.array(values, from_pandas=True)
    if inferred_dtype in ("datetime64", "datetime", "date", "period"):
        timestamps = pd.PeriodIndex(series).to_timestamp() if inferred_dtype == "period" else series
        return pa.array(pd.to_datetime(timestamps, utc=True))
    if inferred_dtype in ("timedelta64", "timedelta", "time"):
        return pa.array(series if inferred_dtype == "time" else pd.to_timedelta(series), from_pandas=True)
    if inferred_dtype == "complex":
        raise LusiError(f"Complex data not supported: column {name!r}.")
    return _convert_object_series(name, series)


def _decode_arrow_series(series: Any) -> Any:
    """Return an Arrow-backed series without dictionary encoding, extension types or string views."""
    array = pa.chunked_array(series).combine_chunks()
    values = array.dictionary if isinstance(array, pa.DictionaryArray) else array
    values = decode_extension_array(values, pa.field("", values.type))
    if pa.types.is_string_view(values.type):
        values = values.cast(pa.large_string())
    elif is_nested_type(values.type):  # Such a column is excluded, so its values are not needed.
        return pa.nulls(len(array), pa.list_(pa.null()))
    return values.take(array.indices) if isinstance(array, pa.DictionaryArray) else values


def _convert_object_series(name: str, series: Any) -> Any:
    """Convert a series of mixed types to `MIXED_TYPE`, preserving the values of numbers."""
    try:
        codes, distinct = series.factorize()
    except TypeError as error:
        if all(isinstance(cell, Collection) and not isinstance(cell, str) for cell in series.dropna()):
            return pa.nulls(len(series), pa.list_(pa.null()))
        raise TypeError(f"Column {name!r}: every argument must be a string or a number ({error}).") from None
    cells, rows = distinct.tolist(), pa.array(codes, mask=codes < 0)
    texts = pa.array(map(format_label, cells), pa.string()).take(rows)
    numbers = pa.array(
        [float(cell) if isinstance(cell, Real | Decimal) else None for cell in cells], pa.float64()
    )
    return pa.StructArray.from_arrays([texts, numbers.take(rows)], fields=list(MIXED_TYPE))


def parse_frame(table: Any) -> Rows:
    """Return all columns of the frame `table` as `Rows`, including identifiers."""
    return parse_training_frame(table, ColumnOverrides(keep_identifiers=True)).rows


def parse_array(values: Array) -> Rows:
    """Return all columns of the 2-d array `values` as `Rows`, named x0, x1, ..."""
    matrix = _get_numeric_matrix(values)
    return parse_frame(values) if matrix is None else require_finite(Rows(matrix))


def get_column_names(table: Any) -> list[str]:
    limits.check_count("columns", table.shape[1], limits.COLUMNS)
    if isinstance(table, np.ndarray):
        return [column.name for column in make_numbered_columns("x", table.shape[1])]
    names = [str(name) for name in table.columns]
    _reject_duplicate_names(names)
    return names


def has_column_names(table: Any) -> bool:
    """Return whether `table` has column names other than the positions 0, 1, 2, ..."""
    return not isinstance(table, np.ndarray) and list(table.columns) != list(range(table.shape[1]))


def parse_training_frame(
    table: Any, overrides: ColumnOverrides, unlabelled: Any = None, formats: ColumnFormats | None = None
) -> ParsedTable:
    """Infer the column types of `table` and parse it. `unlabelled` has more rows with the same columns."""
    names, source, missing_markers = (
        get_column_names(table),
        FrameSource("X", has_column_names(table)),
        ParseOptions().get_missing_markers(),
    )
    matrix, unlabelled_rows = _get_numeric_matrix(table), None
    by_name = unlabelled is not None and source.has_header and has_column_names(unlabelled)
    if unlabelled is not None and not by_name and unlabelled.shape[1] != len(names):
        raise LusiError(f"`unlabelled` has {unlabelled.shape[1]} columns, and X has {len(names)}.")
    unlabelled_names = get_column_names(unlabelled) if by_name else names
    if matrix is not None and _are_all_numeric_features(matrix, names, source, overrides):
        columns = (
            make_numbered_columns("x", len(names))
            if isinstance(table, np.ndarray)
            else tuple(map(Column, names))
        )
        overrides.check_pixel_count(len(columns))
        rows = require_finite(Rows(matrix, columns, overrides.image_shape))
        parse_options = ParseOptions(headed=source.has_header, profile=compute_profile(rows))
        if unlabelled is not None:
            unlabelled_rows = parse_frame_as(
                unlabelled,
                unlabelled_names,
                columns,
                ColumnFormats(fit_options=parse_options),
                "`unlabelled`",
            )
            unlabelled_rows = attrs.evolve(unlabelled_rows, image_shape=overrides.image_shape)
        return ParsedTable(rows, unlabelled=unlabelled_rows, parse_options=parse_options)
    if not isinstance(table, np.ndarray) and _has_fractions(table[:200]):
        source = attrs.evolve(source, decimal=".")  # As the same numbers would appear in a file.
    unlabelled_cells = (
        None
        if unlabelled is None
        else make_cells(unlabelled, unlabelled_names, FrameSource("`unlabelled`", True), missing_markers)
    )
    cells = make_cells(table, names, source, missing_markers)
    parsed = parse_training_table(cells, overrides, formats or ColumnFormats(), unlabelled_cells)
    codes = [
        column.name
        for column in parsed.rows.columns
        if column.kind == "number" and _can_be_category_codes(cells, column.name)
    ]
    return attrs.evolve(parsed, parse_options=attrs.evolve(parsed.parse_options, codes=codes))


def parse_frame_as(
    table: Any,
    names: Sequence[str],
    columns: tuple[Column, ...],
    formats: ColumnFormats,
    argument_name: str = "X",
) -> Rows:
    """Parse `table`, whose columns are `names`, as the `columns` of a fit.

    Errors refer to `argument_name`.
    """
    expected_names, source = [column.name for column in columns], FrameSource(argument_name, has_header=True)
    if names != expected_names:
        index_by_name = {name: index for index, name in enumerate(names)}
        source_names = ColumnLookup(names, source).match_columns(expected_names).values()
        _reject_duplicate_names(
            [name for name in names if name in {*source_names}] if len(index_by_name) < len(names) else []
        )
        indices = [index_by_name[name] for name in source_names]
        table = table[:, indices] if isinstance(table, np.ndarray) else table.iloc[:, indices]
    is_numeric = not formats.fit_options.gaps and all(column.kind == "number" for column in columns)
    if is_numeric and (matrix := _get_numeric_matrix(table)) is not None:
        return require_finite(Rows(matrix, columns))
    return parse_rows(
        make_cells(table, expected_names, source, formats.fit_options.get_missing_markers()), columns, formats
    )


def parse_target_array(values: Array, formats: ColumnFormats) -> tuple[Array, str | None]:
    """Return regression targets given as strings, durations or dates as floats, and their `target_unit`."""
    source = FrameSource("y", has_header=True)
    cells = make_cells(values[:, None], ["y"], source, ParseOptions().get_missing_markers())
    unit = get_target_unit(cells, "y", None, formats)
    return parse_target_values(cells, "y", unit, formats), unit


def require_finite(rows: Rows) -> Rows:
    if rows.values.dtype.kind == "f" and (infinite := np.isinf(rows.values)).any():
        row, column = np.argwhere(infinite)[0]
        raise LusiError(
            f"Row {row} (counting from 0) of column {rows.columns[column].name!r} holds infinity. Replace "
            "it with a finite number or a missing value."
        )
    return rows


def _reject_duplicate_names(names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise LusiError(f"Two columns are named {next(name for name in names if names.count(name) > 1)!r}.")


def _can_be_category_codes(cells: Cells, name: str) -> bool:
    """Return whether the column could be categorical in a larger table of which `cells` is one fold."""
    if not cells.is_text(name):
        return False
    distinct = cells.encode_column(name).distinct
    return len(distinct) < len(cells) / 3 and bool(match_regex(distinct, r"^\d+$").all())


def _has_fractions(frame: Any) -> bool:
    values = frame.select_dtypes("floating").to_numpy(np.float64, na_value=np.nan)
    return bool((np.floor(values) < values).any())


def _get_numeric_matrix(table: Any) -> Array | None:
    """Return the values of `table` if all columns have a numeric numpy dtype, and otherwise None."""
    if isinstance(table, np.ndarray):
        numbers = table.view(np.uint8) if table.dtype.kind == "b" else table
        return numbers if numbers.dtype.kind in "iuf" else None
    is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in table.dtypes)
    return table.to_numpy() if is_numeric else None


def _are_all_numeric_features(
    matrix: Array, names: list[str], source: FrameSource, overrides: ColumnOverrides
) -> bool:
    """Return whether every column is a numeric feature.

    Type inference runs only on the few suspect columns.
    """
    if overrides.kinds or overrides.image_shape or overrides.keep_identifiers or not len(matrix):
        return not overrides.kinds
    is_counter = find_row_number_candidates(matrix) & ((len(matrix) >= 100) | (np.arange(len(names)) == 0))
    if (np.abs(matrix[:64]) >= np.float64(2**53)).any():  # Possibly codes, which the matrix has rounded.
        return False
    is_suspect = is_counter | np.isnan(matrix[:64]).all(axis=0)
    for index in np.flatnonzero(np.fmin.reduce(matrix[:64]) >= 10_000):
        is_suspect[index] |= are_numeric_dates(names[index], matrix[:1000, index].astype(np.float64))
    if source.has_header:
        is_suspect |= [bool(detect_name_category(name) or ROW_NAME_PATTERN.fullmatch(name)) for name in names]
    if not is_suspect.any():
        return True
    is_suspect[0] = True  # Type inference depends on whether a column is the first.
    suspect_names = [names[index] for index in np.flatnonzero(is_suspect)]
    cells = make_cells(matrix[:, is_suspect], suspect_names, source, ("",))
    return all(
        resolve_column_type(cells, name, overrides, ColumnFormats()) == InferredType("number")
        for name in suspect_names
    )


def to_frame(rows: Rows) -> pd.DataFrame:
    """Return `rows` as a data frame of floats, timestamps and strings.

    Missing values are NaN, NaT or None.
    """
    if any(column.kind == "sparse" for column in rows.columns):
        raise LusiError("A function cannot be given a sparse matrix. Make X dense, with `X.toarray()`.")
    if all(column.kind == "number" for column in rows.columns):
        return pd.DataFrame(rows.values.astype(np.float64), columns=rows.names)
    return pd.DataFrame({column.name: _decode_column(rows[column.name], column) for column in rows.columns})


def _decode_column(values: Array, column: Column) -> Any:
    if column.kind == "date":
        return pd.to_datetime(values, unit="s")
    if not column.is_coded:
        return values
    cells = pd.Series([text or None for text in values], dtype=object)
    return cells.astype(np.float64) if _are_numeric_levels(column.levels) else cells


def _are_numeric_levels(levels: tuple[str, ...]) -> bool:
    """Return whether `levels` are all numbers, such as 1, 2 and 3. A code such as 007 is text."""
    with suppress(ValueError):
        return bool(levels) and all(format_number_level(float(level)) == level for level in levels)
    return False
