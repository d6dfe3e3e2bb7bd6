"""Parsing of a training table into its features, its excluded columns and the options that a model saves."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import attrs
import numpy as np
import pyarrow as pa

from lusi_engine import limits
from lusi_engine.data.rows import Column, ImageShape, Rows, describe_image_shape
from lusi_engine.errors import LusiError
from lusi_engine.parsing.arrow import match_regex
from lusi_engine.parsing.cells import (
    FLAGGED_NUMBER_PATTERN,
    ROW_NAME_COLUMN,
    Cells,
    ColumnLookup,
)
from lusi_engine.parsing.conversion import ColumnFormats, parse_rows
from lusi_engine.parsing.dates import (
    ISO_FORMAT,
)
from lusi_engine.parsing.durations import DURATION_UNITS
from lusi_engine.parsing.identifiers import (
    detect_name_category,
    find_unnamed_identifiers,
)
from lusi_engine.parsing.inference import InferredType, find_non_numeric_tokens, infer_column_type
from lusi_engine.parsing.options import (
    ExclusionReason,
    ParseOptions,
    describe_columns,
    format_names,
)
from lusi_engine.parsing.profiles import compute_profile


@attrs.frozen
class ColumnOverrides:
    """The user's settings for the columns, by column name."""

    kinds: Mapping[str, str] = attrs.Factory(dict)
    excluded_columns: Mapping[str, ExclusionReason] = attrs.Factory(dict)
    target: str | None = None
    image_shape: ImageShape | None = None
    keep_identifiers: bool = False  # For rows that will be matched to another table's columns.

    def check_pixel_count(self, column_count: int) -> None:
        if (shape := self.image_shape) and math.prod(shape) != column_count:
            raise LusiError(
                f"Rows that are {describe_image_shape(shape)} need {math.prod(shape)} columns, not "
                f"{column_count}."
            )


@attrs.frozen(eq=False)
class ParsedTable:
    """The features of a training table, its excluded columns, and the parse options that the model saves."""

    rows: Rows
    excluded_columns: Rows | None = None
    unlabelled: Rows | None = None
    exclusion_reasons: Mapping[str, ExclusionReason] = attrs.Factory(dict)
    parse_options: ParseOptions = attrs.Factory(ParseOptions)
    notes: tuple[str, ...] = ()


def parse_training_table(
    cells: Cells,
    overrides: ColumnOverrides,
    formats: ColumnFormats,
    unlabelled: Cells | None = None,
    value_counts: Mapping[str, int] | None = None,
) -> ParsedTable:
    """Infer the column types of `cells` and parse them.

    `unlabelled` has more rows of the same table. `value_counts` has each column's `value_count` for
    `infer_column_type`.
    """
    names = [name for name in cells.table.column_names if name != overrides.target]
    cells.map_parallel(
        cells.encode_column, [name for name in names if pa.types.is_string(cells.get_column(name).type)]
    )
    inferred_types = {
        name: resolve_column_type(cells, name, overrides, formats, (value_counts or {}).get(name))
        for name in names
    }
    if unlabelled is not None:
        inconclusive = (
            InferredType(None, ExclusionReason.EMPTY),
            InferredType("category", ExclusionReason.IDENTIFIER),
        )
        for name in (name for name in names if inferred_types[name] in inconclusive):
            inferred_types[name] = resolve_column_type(
                _stack_as_text(name, cells, unlabelled), name, overrides, formats
            )
    inferred_types = _ensure_feature_column(inferred_types, cells)
    feature_columns = tuple(
        _make_column(cells, name, kind, overrides)
        for name, (kind, reason) in inferred_types.items()
        if not reason
    )
    overrides.check_pixel_count(len(feature_columns))
    rows = attrs.evolve(parse_rows(cells, feature_columns, formats), image_shape=overrides.image_shape)
    if not overrides.keep_identifiers and (
        identifiers := {*find_unnamed_identifiers(rows)} - {*overrides.kinds}
    ):
        inferred_types |= dict.fromkeys(identifiers, InferredType("category", ExclusionReason.IDENTIFIER))
        rows = parse_rows(
            cells, tuple(column for column in feature_columns if column.name not in identifiers), formats
        )
    parse_options, unlabelled_rows = _build_parse_options(cells, rows, formats), None
    if unlabelled is not None:  # Parsed as at prediction time; they may add levels.
        source_names = ColumnLookup(unlabelled.table.column_names, unlabelled.source).match_columns(
            rows.names
        )
        prediction_formats = ColumnFormats(formats.decimal, formats.date_format, parse_options)
        unlabelled_rows = parse_rows(
            unlabelled.select_columns(source_names), rows.columns, prediction_formats
        )
        rows, unlabelled_rows = (
            rows.conform_to(unlabelled_rows.columns),
            attrs.evolve(unlabelled_rows, image_shape=overrides.image_shape),
        )
    exclusion_reasons = {
        name: inferred.reason for name, inferred in inferred_types.items() if inferred.reason
    }
    parts = [
        _parse_excluded_column(cells, name, inferred_types[name], formats)
        for name in exclusion_reasons
        if inferred_types[name].kind
    ]
    excluded_columns = (
        Rows(np.hstack([part.values for part in parts]), tuple(part.columns[0] for part in parts))
        if parts
        else None
    )
    notes = describe_columns(rows, _collect_remarks(cells, rows, parse_options, overrides), exclusion_reasons)
    return ParsedTable(
        rows, excluded_columns, unlabelled_rows, exclusion_reasons, parse_options, tuple(notes)
    )


def resolve_column_type(
    cells: Cells,
    name: str,
    overrides: ColumnOverrides,
    formats: ColumnFormats,
    value_count: int | None = None,
) -> InferredType:
    """Return the type of column `name`: from `overrides`, else as the source declares, else inferred."""
    declared_type = overrides.kinds.get(name)
    reason = (
        ExclusionReason.IDENTIFIER if declared_type == "identifier" else overrides.excluded_columns.get(name)
    )
    if declared_type and declared_type != "identifier":
        return InferredType(declared_type, reason)
    if reason := reason or cells.source.excluded_columns.get(name):
        with suppress(LusiError):
            return InferredType(infer_column_type(cells, name, formats).kind, reason)
        return InferredType("category", reason)
    if overrides.image_shape:
        return InferredType("number")
    kind, reason = infer_column_type(cells, name, formats, value_count)
    if overrides.keep_identifiers and (kind or reason == ExclusionReason.EMPTY):
        return InferredType(kind or "number")
    return InferredType(kind, reason)


def _stack_as_text(name: str, cells: Cells, other_cells: Cells) -> Cells:
    """Concatenate a column of two tables as text, since few rows cannot tell categories from identifiers."""
    chunks = [
        chunk for part in (cells, other_cells) for chunk in part.get_column(name).cast(pa.string()).chunks
    ]
    table = pa.table({name: pa.chunked_array(chunks, pa.string())})
    return attrs.evolve(cells, table=table, row_indices=np.zeros(len(table), np.intp))


def _ensure_feature_column(inferred_types: dict[str, InferredType], cells: Cells) -> dict[str, InferredType]:
    """If every column is excluded, restore unnamed dates or those that resemble row numbers, or raise."""
    if not all(inferred.reason for inferred in inferred_types.values()):
        return inferred_types
    if row_number_columns := [
        name
        for name in inferred_types
        if inferred_types[name].reason == ExclusionReason.ROW_NUMBERS and not detect_name_category(name)
    ]:
        return inferred_types | dict.fromkeys(row_number_columns, InferredType("number"))
    if inferred_types.get(ROW_NAME_COLUMN) == InferredType("date", ExclusionReason.ROW_NAMES):
        return inferred_types | {ROW_NAME_COLUMN: InferredType("date")}
    reasons = "".join(
        f" {name!r} is excluded: {reason}." for name, (_, reason) in list(inferred_types.items())[:5]
    )
    hint = "Give a column a kind in `kinds` to use it." if inferred_types else "Check `delimiter`."
    raise LusiError(f"{cells.source.path} has no column to learn from.{reasons} {hint}")


def _make_column(cells: Cells, name: str, kind: Any, overrides: ColumnOverrides) -> Column:
    """Return the `Column`. Retained identifiers above the category limit get their levels during parsing."""
    exceeds_limit = (
        kind == "category"
        and overrides.keep_identifiers
        and len(cells.encode_column(name).distinct) > limits.CATEGORIES
    )
    return Column(name, kind, cells.get_levels(name) if kind == "category" and not exceeds_limit else ())


def _parse_excluded_column(cells: Cells, name: str, inferred: InferredType, formats: ColumnFormats) -> Rows:
    """Parse an excluded column as its inferred type or, if that fails, as categories."""
    column = Column(
        name, inferred.kind, identifier=inferred.is_identifier or inferred.reason == ExclusionReason.GROUPS
    )
    if inferred.kind in ("number", "date"):
        with suppress(LusiError):
            return parse_rows(cells, (column,), formats)
    texts = cells.encode_column(name)
    column = attrs.evolve(column, kind="category", levels=tuple(texts.distinct.to_pylist()))
    return Rows(np.where(texts.codes < 0, np.nan, texts.codes)[:, None], (column,))


def _build_parse_options(cells: Cells, rows: Rows, formats: ColumnFormats) -> ParseOptions:
    source, feature_names = cells.source, set(rows.names)
    dates = [column.name for column in rows.columns if column.kind == "date"]
    separators = {
        name: formats.decimal_separators[name] for name in rows.names if name in formats.decimal_separators
    }
    observed_separators = {*separators.values()} or set(filter(None, [source.decimal]))
    return ParseOptions(
        names=cells.table.column_names,
        headed=source.has_header,
        delimiter=source.delimiter,
        decimal=formats.decimal
        or (next(iter(observed_separators)) if len(observed_separators) == 1 else None),
        marks=separators if len(observed_separators) > 1 else {},
        percents=sorted(formats.percent_columns & feature_names),
        units={name: unit for name, unit in formats.units.items() if unit and name in feature_names},
        dates={name: formats.date_format or formats.date_formats.get(name, ISO_FORMAT) for name in dates},
        first_years={
            name: formats.first_years.get(name)
            or formats.infer_first_year(name, rows[name], has_two_digit_years=False)
            for name in dates
        },
        profile=compute_profile(rows),
    )


def _collect_remarks(
    cells: Cells, rows: Rows, parse_options: ParseOptions, overrides: ColumnOverrides
) -> dict[str, str]:
    """Return the parsing details that a user may want to verify, by column name."""
    remarks = {
        name: f"{date_format}, years from {parse_options.first_years[name]}"
        if "%y" in date_format
        else date_format
        for name, date_format in parse_options.dates.items()
        if date_format != ISO_FORMAT
    }
    for column in rows.columns:
        if column.kind == "number" and cells.is_text(column.name):
            is_flagged = match_regex(cells.encode_column(column.name).distinct, FLAGGED_NUMBER_PATTERN)
            remarks |= {column.name: "status flags ignored"} if is_flagged.any() else {}
    remarks |= {
        name: f"{unit} as seconds" if unit in DURATION_UNITS else f"in {unit}"
        for name, unit in parse_options.units.items()
    }
    inferred_categories = {column.name for column in rows.columns if column.levels} - {
        *overrides.kinds,
        *cells.source.declared_types,
    }
    for name in inferred_categories:
        if tokens := find_non_numeric_tokens(cells, name):
            remarks[name] = f"numbers mixed with {format_names(map(repr, tokens), 3)}"
    return remarks
