"""Conversion of cells to `Rows` with known column types.

The number or date format of each column is resolved once and applies to all blocks of the table.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

import attrs
import numpy as np
import pyarrow as pa

from lusi_engine.data.levels import match_levels, parse_boolean
from lusi_engine.data.rows import Array, Column, Rows
from lusi_engine.errors import LusiError
from lusi_engine.parsing import dates
from lusi_engine.parsing.arrow import EncodedColumn, copy_to_numpy, match_regex
from lusi_engine.parsing.cells import Cells, is_date_type, is_numeric_type
from lusi_engine.parsing.durations import HOURS_MINUTES_SECONDS, detect_duration_unit
from lusi_engine.parsing.numbers import has_thousands_points
from lusi_engine.parsing.options import MISSING_NUMBER_PATTERN, ParseOptions, check_date_format

_BIRTH_DATE_NAME = re.compile(r"birth|born|(?<![a-z])dob(?![a-z])", re.IGNORECASE)

_INVALID_TOKEN_HINT = (
    "Correct it, list it in `gaps` if it means missing, "
    "or give the column another kind in `kinds` when you fit."
)
_CONVERSION_PROBE_ROWS = 1000


@attrs.frozen
class ColumnFormats:
    """The number and date format of each column of one table.

    `decimal` and `date_format` are the user's settings and take precedence. The dicts are filled in as
    columns are resolved.
    """

    decimal: str | None = None
    date_format: str | None = None
    # The model's options, when parsing rows to predict.
    fit_options: ParseOptions = attrs.Factory(ParseOptions)
    invalid_tokens: dict[str, str] | None = (
        None  # If set, words in `fit_options.codes` columns become missing and are recorded here.
    )
    decimal_separators: dict[str, str] = attrs.Factory(dict)
    date_formats: dict[str, str] = attrs.Factory(dict)
    first_years: dict[str, int] = attrs.Factory(dict)
    units: dict[str, str] = attrs.Factory(dict)
    percent_columns: set[str] = attrs.Factory(set)

    def __attrs_post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise LusiError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        check_date_format(self.date_format)

    def resolve_unambiguous_columns(self, cells: Cells, columns: Sequence[Column]) -> None:
        """Resolve the columns whose cells determine their format. They disambiguate the others."""
        text_columns = [
            column for column in columns if column.kind in ("number", "date") and cells.is_text(column.name)
        ]
        for column in text_columns:
            if column.kind == "number":
                self.resolve_unit(cells, column.name)
        cells.map_parallel(
            lambda column: (
                column.kind == "number" and cells.parse_distinct_numbers(column.name, self.decimal or ".")
            ),
            text_columns,
        )
        for column in text_columns:
            with suppress(LusiError):
                if column.kind == "date":
                    self.resolve_date_format(cells, column.name)
                elif not self.decimal and column.name not in self.decimal_separators:
                    self._detect_separator(cells, column.name)

    def resolve_unit(self, cells: Cells, name: str) -> str:
        """Return the unit of the column `name`, or "", and set it on `cells`.

        A duration's unit is detected.
        """
        unit = self.units.get(name) or self.fit_options.units.get(name, "")
        data_type = cells.get_column(name).type
        is_training = not self.fit_options.names and self.fit_options.profile is None
        if pa.types.is_duration(data_type) and is_training:
            unit = self.units[name] = HOURS_MINUTES_SECONDS
        elif (
            cells.is_text(name)
            and (unit == HOURS_MINUTES_SECONDS or (is_training and not unit))
            and (detected := detect_duration_unit(cells.encode_column(name).distinct))
        ):
            unit = self.units[name] = detected
        if unit:
            cells.set_unit(name, unit)
        return unit

    def resolve_decimal_separator(self, cells: Cells, name: str) -> str:
        """Return the decimal separator of the text column `name`, or raise if it is ambiguous."""
        if (
            resolved := self.decimal
            or self.decimal_separators.get(name)
            or self._detect_separator(cells, name)
        ):
            return resolved
        texts = cells.encode_column(name)
        if not match_regex(texts.distinct, "[.,]").any():
            return "."
        with_point, with_comma = (cells.parse_distinct_numbers(name, separator) for separator in ".,")
        if not (is_ambiguous := (with_point < with_comma) | (with_point > with_comma)).any():
            return "."
        has_commas = bool(match_regex(texts.distinct, ",").any())
        if not (separator := self._infer_separator_from_context(cells, name, has_commas)):
            problem = f"where the {'comma' if has_commas else 'point'} could separate decimals or thousands."
            raise cells.make_cell_error(
                name, texts.expand_to_rows(is_ambiguous, False), problem, "Set `decimal` to ',' or '.'."
            )
        return self.decimal_separators.setdefault(name, separator)

    def resolve_date_format(self, cells: Cells, name: str) -> str:
        """Return the date format of column `name`.

        The day and month order of the fit applies, if it had one.
        """
        if resolved := self.date_format or self.date_formats.get(name):
            return resolved
        texts, fit_format = cells.encode_column(name), self.fit_options.dates.get(name, dates.ISO_FORMAT)
        if (candidates := dates.infer_date_formats(texts.distinct)) in ([], [dates.ISO_FORMAT]):
            return fit_format
        if (
            fit_format != dates.ISO_FORMAT
            and not np.isnan(dates.parse_dates(texts.distinct, fit_format)).any()
        ):
            candidates = [fit_format]
        elif dates.get_day_order(fit_format) and dates.get_day_order(candidates[0]):
            candidates = [
                candidates[0]
                if dates.get_day_order(candidates[0]) == dates.get_day_order(fit_format)
                else dates.swap_day_and_month(candidates[0])
            ]
        elif len(candidates) > 1:
            orders = set(
                map(dates.get_day_order, (*self.date_formats.values(), *self.fit_options.dates.values()))
            )
            if (
                len(
                    consistent := [
                        candidate for candidate in candidates if dates.get_day_order(candidate) in orders
                    ]
                )
                != 1
            ):
                hint = f"Set `date_format` to {' or '.join(map(repr, candidates))}."
                raise cells.make_cell_error(
                    name, texts.codes >= 0, "and the day or the month could be first.", hint
                )
            candidates = consistent
        return self.date_formats.setdefault(name, candidates[0])

    def resolve_first_year(self, cells: Cells, name: str, date_format: str) -> int:
        """Return the start of the 100-year window for two-digit years in column `name`."""
        if resolved := self.fit_options.first_years.get(name) or self.first_years.get(name):
            return resolved
        seconds = dates.parse_dates(cells.encode_column(name).distinct, date_format)
        return self.first_years.setdefault(
            name, self.infer_first_year(name, seconds, has_two_digit_years="%y" in date_format)
        )

    @staticmethod
    def infer_first_year(name: str, seconds: Array, has_two_digit_years: bool) -> int:
        return dates.infer_first_year(
            seconds, has_two_digit_years, is_past=bool(_BIRTH_DATE_NAME.search(name))
        )

    def _detect_separator(self, cells: Cells, name: str) -> str | None:
        """Return the decimal separator under which more of the column's strings parse, or None for a tie."""
        distinct = cells.encode_column(name).distinct
        is_unparsed = np.isnan(cells.parse_distinct_numbers(name, "."))
        # The common case needs only one parse.
        if not is_unparsed.any() and cells.get_typed_numbers(name) is None:
            is_unambiguous = match_regex(
                distinct, r"^\D*0?\.\d|\.(\d{1,2}|\d{4,})(\D|$)|\d{4}\.\d|,.*[.,]"
            ).any()
            return self.decimal_separators.setdefault(name, ".") if is_unambiguous else None
        point_advantage = int(np.isnan(cells.parse_distinct_numbers(name, ",")).sum()) - int(
            is_unparsed.sum()
        )
        return (
            self.decimal_separators.setdefault(name, "." if point_advantage > 0 else ",")
            if point_advantage
            else None
        )

    def _infer_separator_from_context(self, cells: Cells, name: str, has_commas: bool) -> str | None:
        """Return the separator of the other columns or of the fit, for a column such as 1,234."""
        source, fit_options = cells.source, self.fit_options
        observed = {source.decimal, *self.decimal_separators.values()} - {None}
        fit_separator = fit_options.marks.get(name, fit_options.decimal)
        if fit_separator == "." and has_commas and source.delimiter == ";" != fit_options.delimiter:
            # A semicolon-delimited file may come from a decimal-comma locale, unlike the training file.
            fit_separator = None
        if fit_separator and (len(observed) != 1 or len(set(fit_options.marks.values())) > 1):
            return fit_separator
        if not has_commas and observed != {","} and has_thousands_points(cells.encode_column(name).distinct):
            return fit_separator
        if len(observed) == 1:
            return observed.pop()
        return None if has_commas or source.delimiter == ";" else "."


def parse_rows(cells: Cells, columns: tuple[Column, ...], formats: ColumnFormats) -> Rows:
    """Parse `cells` as `columns`. Unseen categories are appended to the existing levels."""
    values = np.empty((len(cells), len(columns)), order="F")
    formats.resolve_unambiguous_columns(cells, columns)

    def fill_column(index: int) -> Column:
        column, out = columns[index], values[:, index]
        if column.kind == "category":
            return _parse_category_column(
                cells, column, out, formats.fit_options.has_missing_values(index, len(columns))
            )
        if column.kind == "text":
            texts = cells.encode_column(column.name)
            # Sorted, so that no fit depends on the row order.
            ordered, codes = np.unique(np.array(texts.distinct.to_pylist(), object), return_inverse=True)
            texts.expand_to_rows(codes, out=out)
            return attrs.evolve(column, texts=tuple(ordered))
        if column.kind == "date":
            out[:] = _parse_date_column(cells, column.name, formats)
        else:
            parse_number_column(cells, column.name, formats, out)
        return column

    return Rows(values, tuple(cells.map_parallel(fill_column, range(len(columns)))))


def parse_number_column(cells: Cells, name: str, formats: ColumnFormats, out: Array | None = None) -> Array:
    """Parse the column `name` as floats. A time of day or a duration is converted to seconds."""
    column, out = cells.get_column(name), np.empty(len(cells)) if out is None else out
    if is_numeric_type(column.type):
        copy_to_numpy(column, out, 0 if cells.source.is_sparse else np.nan)
        head = out[:_CONVERSION_PROBE_ROWS]
        if (
            cells.source.delimiter
            and name not in formats.decimal_separators
            and (np.floor(head) < head).any()
        ):
            # The separator with which the reader parsed this block.
            formats.decimal_separators[name] = cells.source.decimal or "."
    elif pa.types.is_duration(column.type) or pa.types.is_time(column.type):
        formats.resolve_unit(cells, name)
        out[:] = dates.to_seconds(column)
    else:
        formats.resolve_unit(cells, name)
        out[:] = _parse_text_numbers(cells, name, formats)
    for marker in cells.missing_markers:
        if marker[-1:].isdigit() and re.fullmatch(r"-?\d+(\.\d*)?", marker):
            out[out == float(marker)] = np.nan
    if (is_infinite := np.isinf(out)).any():
        raise cells.make_cell_error(
            name, is_infinite, "which is infinite. Replace it with a finite number or a missing value."
        )
    return out


def _parse_text_numbers(cells: Cells, name: str, formats: ColumnFormats) -> Array:
    texts, decimal_separator = cells.encode_column(name), formats.resolve_decimal_separator(cells, name)
    values = cells.parse_distinct_numbers(name, decimal_separator)
    if len(values) <= 6 and np.isnan(values).all():
        tokens = texts.distinct.to_pylist()  # A column of only "F" is not boolean: it may mean female.
        booleans = np.array([parse_boolean(token) for token in tokens], np.float64)
        if not np.isnan(booleans).any() and (len(tokens) > 1 or min(map(len, tokens), default=0) > 1):
            values = booleans
    if (
        (is_invalid := _find_invalid_tokens(texts, values)).any()
        and formats.invalid_tokens is not None
        and name in formats.fit_options.codes
    ):
        formats.invalid_tokens[name] = texts.distinct[int(is_invalid.argmax())].as_py()
    elif is_invalid.any():
        problem, hint = "which is not a number.", _INVALID_TOKEN_HINT
        if not np.isnan(
            cells.parse_distinct_numbers(name, "," if decimal_separator == "." else ".")[is_invalid]
        ).any():
            problem = f"and the column's decimal separator is {decimal_separator!r}."
            hint = "Use one decimal separator for every number, and set `decimal` to it."
        elif dates.match_dates(texts.distinct)[is_invalid].all():
            problem = "which is a date, and the column is read as numbers."
            hint = "If those count days or seconds, give it the kind date in `kinds` when you fit."
        raise cells.make_cell_error(name, texts.expand_to_rows(is_invalid, False), problem, hint)
    if match_regex(texts.distinct[:_CONVERSION_PROBE_ROWS], "[%％]$").any():
        formats.percent_columns.add(name)
    return texts.expand_to_rows(values)


def _parse_date_column(cells: Cells, name: str, formats: ColumnFormats) -> Array:
    if is_date_type((column := cells.get_column(name)).type):
        return dates.to_seconds(column)
    texts, date_format = cells.encode_column(name), formats.resolve_date_format(cells, name)
    seconds = dates.parse_dates(
        texts.distinct, date_format, formats.resolve_first_year(cells, name, date_format)
    )
    if (is_invalid := _find_invalid_tokens(texts, seconds)).any():
        problem, hint = "which is not a date.", _INVALID_TOKEN_HINT
        swapped_format = dates.swap_day_and_month(date_format)
        if (
            swapped_format != date_format
            and not np.isnan(dates.parse_dates(texts.distinct, swapped_format)[is_invalid]).any()
        ):
            owner = (
                "the model's"
                if dates.get_day_order(formats.fit_options.dates.get(name, ""))
                else "the column's"
            )
            actual_order = dates.get_day_order(swapped_format)
            problem = f"which is {actual_order}, and {owner} dates are {dates.get_day_order(date_format)}."
            hint = f"If all of them are {actual_order}, set `date_format` to {swapped_format!r}."
        raise cells.make_cell_error(name, texts.expand_to_rows(is_invalid, False), problem, hint)
    return texts.expand_to_rows(seconds)


def _find_invalid_tokens(texts: EncodedColumn, values: Array) -> Array:
    """Return a mask of the distinct strings that failed to parse and are not missing-value markers."""
    is_invalid = np.isnan(values)
    return (
        is_invalid & ~match_regex(texts.distinct, MISSING_NUMBER_PATTERN) if is_invalid.any() else is_invalid
    )


def _parse_category_column(
    cells: Cells, column: Column, out: Array, had_missing_values: bool | None
) -> Column:
    """Write each row's level index to `out`, and return `column` with unseen levels appended.

    pandas reads the string "None" as missing, so the two are equivalent if the fit saw only one of them.
    """
    texts = cells.encode_column(column.name, column.levels)
    tokens = texts.distinct.to_pylist()
    indices = np.array(match_levels(tokens, column.levels), dtype=np.float64)
    if had_missing_values and "None" in tokens and "None" not in column.levels:
        indices[tokens.index("None")] = np.nan
    missing_code = (
        column.levels.index("None") if had_missing_values is False and "None" in column.levels else np.nan
    )
    unseen = np.flatnonzero(indices < 0)
    indices[unseen] = len(column.levels) + np.arange(len(unseen))
    texts.expand_to_rows(indices, missing_code, out)
    return attrs.evolve(column, levels=(*column.levels, *(tokens[index] for index in unseen)))
