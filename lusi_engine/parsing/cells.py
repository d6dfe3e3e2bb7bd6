"""Blocks of unparsed table cells, typed as in their file or frame, and column lookup by name."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Protocol

import attrs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd

from lusi_engine import limits
from lusi_engine.data.levels import deduplicate_levels
from lusi_engine.data.rows import Array
from lusi_engine.errors import LusiError, suggest_choice
from lusi_engine.parsing.arrow import (
    EncodedColumn,
    encode_strings,
    match_regex,
    take_rows,
    to_floats,
    to_mask,
)
from lusi_engine.parsing.durations import DURATION_UNITS, parse_durations
from lusi_engine.parsing.numbers import can_contain_digits, parse_numbers, strip_unit
from lusi_engine.parsing.options import STATUS_FLAG_PATTERN, ExclusionReason, format_names

# The type of a column that mixes numbers and text, as in a workbook. `text` has every cell and `number` the
# numeric cells, which must not be reparsed from text: 1.003 is not 1003 just because another cell is "1,5".
MIXED_TYPE = pa.struct([("text", pa.string()), ("number", pa.float64())])
ROW_NAME_COLUMN = "row_name"  # The name assigned to a first column that the header leaves unnamed.

FLAGGED_NUMBER_PATTERN = rf"^([-+−]?[\d.,' ]*\d%?)(?:{STATUS_FLAG_PATTERN})$"

_MIN_THREADED_ROWS = 50_000

DEFAULT_TARGET_NAMES = ("class", "target", "label", "outcome")


class CellSource(Protocol):
    """The file or frame that cells come from, and the metadata that it declares."""

    @property
    def path(self) -> object:
        """The name of the source in error messages."""

    @property
    def has_header(self) -> bool: ...

    @property
    def delimiter(self) -> str | None: ...

    @property
    def decimal(self) -> str | None:
        """The decimal separator that the first rows suggest."""

    @property
    def declared_types(self) -> Mapping[str, str]:
        """The declared column types, by column name."""

    @property
    def declared_levels(self) -> Mapping[str, tuple[str, ...]]:
        """Per column, strings that are valid levels even if they are missing-value markers."""

    @property
    def excluded_columns(self) -> Mapping[str, ExclusionReason]:
        """The columns that are not features, with the reason for each."""

    @property
    def is_sparse(self) -> bool:
        """Whether an absent number is 0."""

    def locate_row(self, row: int) -> str:
        """Return the location of the row with index `row`, for an error message."""
        ...

    def can_omit_column(self, name: str) -> bool:
        """Return whether the column `name` can exist although the first rows do not list it."""
        ...


def is_numeric_type(data_type: pa.DataType) -> bool:
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)


def is_date_type(data_type: pa.DataType) -> bool:
    return pa.types.is_timestamp(data_type) or pa.types.is_date(data_type)


def is_nested_type(data_type: pa.DataType) -> bool:
    return (
        pa.types.is_nested(data_type)
        or isinstance(data_type, pa.BaseExtensionType)
        or "binary" in str(data_type)
    )


def get_decoded_type(field: pa.Field) -> pa.DataType:
    """Return the type of the array that `decode_extension_array` returns for `field`."""
    return decode_extension_array(pa.nulls(0, field.type), field).type


def decode_extension_array(array: pa.Array, field: pa.Field) -> pa.Array:
    """Convert an array of an Arrow extension type to a built-in type. A period becomes its start time."""
    storage = array.storage if isinstance(array, pa.ExtensionArray) else array
    if frequency := _get_period_frequency(field):
        ordinals = storage.fill_null(pd.NaT.value).to_numpy()
        start_times = pd.PeriodIndex.from_ordinals(ordinals, freq=frequency).to_timestamp()
        return pa.array(start_times.as_unit("us"))
    if isinstance(array.type, pa.UuidType):
        return pa.array([None if value is None else str(value) for value in array.to_pylist()], pa.string())
    return storage.cast(pa.bool_()) if isinstance(array.type, pa.Bool8Type) else storage


def _get_period_frequency(field: pa.Field) -> str | None:
    """Return the frequency of a pandas period field, or None for any other field."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return field.type.freq
    # Until pandas registers its period type, Arrow returns integers and describes them in the metadata.
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
    return None


def _parse_with_unit(texts: pa.Array, unit: str, decimal_separator: str) -> Array:
    """Return each string as a number in `unit`, or NaN. Without a unit, a status flag may follow it."""
    if unit in DURATION_UNITS:
        seconds = parse_durations(texts, unit)
        return np.where(np.isnan(seconds), parse_numbers(texts, decimal_separator), seconds)
    values = parse_numbers(strip_unit(texts, unit) if unit else texts, decimal_separator)
    if not unit and (is_unparsed := np.isnan(values)).any() and can_contain_digits(texts):
        is_flagged = is_unparsed & match_regex(texts, FLAGGED_NUMBER_PATTERN)
        numbers = pc.replace_substring_regex(take_rows(texts, is_flagged), FLAGGED_NUMBER_PATTERN, r"\1")
        values[is_flagged] = parse_numbers(numbers, decimal_separator)
    return values


@attrs.define(eq=False)
class Cells:
    """A block of unparsed rows from `source`, with caches of its encoded and parsed columns."""

    source: CellSource
    table: pa.Table
    row_indices: Array  # The index of each row in the source.
    missing_markers: tuple[str, ...]  # The strings that denote a missing value.
    hint: str = ""  # Replaces any hint that mentions `gaps`, for sources without that parameter.
    _encoded_cache: dict[str, EncodedColumn] = attrs.field(factory=dict, init=False)
    _number_cache: dict[tuple[str, str], Array] = attrs.field(factory=dict, init=False)
    _units: dict[str, str] = attrs.field(factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.row_indices)

    def take_rows(self, mask: Array) -> Cells:
        if mask.all():
            return self
        return attrs.evolve(self, table=take_rows(self.table, mask), row_indices=self.row_indices[mask])

    def select_columns(self, source_names: Mapping[str, str]) -> Cells:
        """Select and rename columns. `source_names` maps each new name to the current name."""
        columns = {
            name: self.table[source_name]
            for name, source_name in source_names.items()
            if self._has_column(source_name)
        }
        return attrs.evolve(self, table=pa.Table.from_arrays(list(columns.values()), list(columns)))

    def get_column(self, name: str) -> pa.ChunkedArray:
        """Return the column `name`: all null if it is absent, and as text if its type is `MIXED_TYPE`."""
        if not self._has_column(name):
            return pa.chunked_array([pa.nulls(len(self), pa.float64())])
        column = self.table[name]
        return pc.struct_field(column, "text") if column.type == MIXED_TYPE else column

    def get_typed_numbers(self, name: str) -> Array | None:
        """Return the numbers of a `MIXED_TYPE` column (NaN for text), or None for other columns."""
        if self._has_column(name) and self.table[name].type == MIXED_TYPE:
            return to_floats(pc.struct_field(self.table[name], "number"))
        return None

    def is_text(self, name: str) -> bool:
        data_type = self.get_column(name).type
        return not (is_numeric_type(data_type) or pa.types.is_temporal(data_type))

    def make_cell_error(self, name: str, mask: Array, problem: str, hint: str = "") -> LusiError:
        """Return an error that locates the first cell of column `name` selected by `mask`."""
        row, count = int(mask.argmax()), int(mask.sum())
        others = (
            f"{count - 1:,} more cell{'s have' if count > 2 else ' has'} the same problem."
            if count > 1
            else ""
        )
        cell = str(self.get_column(name)[row].as_py()).strip()[:60]
        location = f"{self.source.path}, {self.source.locate_row(int(self.row_indices[row]))}"
        sentences = filter(None, [problem, self.hint if self.hint and "`gaps`" in hint else hint, others])
        return LusiError(f"{location}: column {name!r} holds {cell!r}, {' '.join(sentences)}")

    def encode_column(self, name: str, valid_levels: Collection[str] = ()) -> EncodedColumn:
        """Return the column `name`, dictionary-encoded.

        `valid_levels`, such as "?", are not treated as missing.
        """
        if name not in self._encoded_cache:
            if is_nested_type((column := self.get_column(name)).type):
                raise LusiError(
                    f"{self.source.path}: column {name!r} holds {column.type}, not single values."
                )
            not_missing = {*valid_levels, *self.source.declared_levels.get(name, ())}
            self._encoded_cache[name] = encode_strings(
                column, [marker for marker in self.missing_markers if not marker or marker not in not_missing]
            )
        return self._encoded_cache[name]

    def parse_distinct_numbers(self, name: str, decimal_separator: str) -> Array:
        """Return each distinct string of the column as a number under `decimal_separator`, or NaN."""
        if (name, decimal_separator) not in self._number_cache:
            texts = self.encode_column(name)
            unit = self._units.get(name, "")
            values = _parse_with_unit(texts.distinct, unit, decimal_separator)
            if (typed := self.get_typed_numbers(name)) is not None:
                is_typed = ~np.isnan(typed) & (texts.codes >= 0)
                values[texts.codes[is_typed]] = typed[is_typed]
            self._number_cache[name, decimal_separator] = values
        return self._number_cache[name, decimal_separator]

    def set_unit(self, name: str, unit: str) -> None:
        """Set the suffix or duration format with which the column `name` is parsed as numbers."""
        if self._units.get(name) != unit:
            self._units[name] = unit
            for decimal_separator in ".,":
                self._number_cache.pop((name, decimal_separator), None)

    def get_levels(self, name: str) -> tuple[str, ...]:
        distinct = self.encode_column(name).distinct
        limits.check_count(f"categories in column {name!r}", len(distinct), limits.CATEGORIES)
        return deduplicate_levels(distinct.to_pylist())

    def map_parallel[T](self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Apply `function` to `items`, with Arrow's thread count if the block has many rows."""
        if len(self) < _MIN_THREADED_ROWS:
            return list(map(function, items))
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            return list(pool.map(function, items))

    def find_blank_rows(self) -> Array:
        """Return a mask of the rows in which every cell is null or whitespace."""
        rows = np.arange(len(self))
        for column in map(self.get_column, self.table.column_names):
            cells = column if len(rows) == len(self) else take_rows(column, rows)
            empty = to_mask(cells.is_null())
            if pa.types.is_string(cells.type):
                empty |= match_regex(cells, r"^\s*$")
            if not len(rows := rows[empty]):
                break
        return np.isin(np.arange(len(self)), rows)

    def _has_column(self, name: str) -> bool:
        return self.table.schema.get_field_index(name) >= 0


class ColumnLookup:
    """Finds a column by its exact name or, failing that, by the only name that differs in case or spacing."""

    def __init__(self, names: Sequence[str], source: CellSource) -> None:
        self.names, self.source = dict.fromkeys(names), source

    @cached_property
    def _names_by_key(self) -> dict[tuple[int, str], list[str]]:
        names_by_key: dict[tuple[int, str], list[str]] = {}
        for name in self.names:
            for lookup_key in _make_lookup_keys(name):
                names_by_key.setdefault(lookup_key, []).append(name)
        return names_by_key

    def find_column(self, name: str) -> str | None:
        if name in self.names:
            return name
        matches = next(
            (
                self._names_by_key[lookup_key]
                for lookup_key in _make_lookup_keys(name)
                if lookup_key in self._names_by_key
            ),
            [],
        )
        return matches[0] if len(matches) == 1 else None

    def require_column(self, name: str | int, purpose: str) -> str:
        """Return the column with this name or 1-based position, or raise an error that mentions `purpose`."""
        if column_name := self.find_column(str(name)):
            return column_name
        if str(name).isdecimal() and 1 <= int(name) <= len(self.names):
            return list(self.names)[int(name) - 1]
        if self.source.can_omit_column(str(name)):
            return str(name)
        suggestion = suggest_choice(str(name), self.names)
        raise LusiError(
            f"{self.source.path} has no column {name!r} {purpose}. {suggestion}{self.header_hint}"
        )

    def match_columns(self, expected_names: Sequence[str]) -> dict[str, str]:
        """Map each of a model's `expected_names` to the column name in the table."""
        source_names, expected_set = {}, set(expected_names)
        for name in expected_names:
            source_name = self.find_column(name)
            if source_name == name or (source_name and source_name not in expected_set):
                source_names[name] = source_name
            elif self.source.can_omit_column(name):
                source_names[name] = name
        if missing := [repr(name) for name in expected_names if name not in source_names]:
            raise LusiError(
                f"{self.source.path} lacks {len(missing)} of the model's {len(expected_names)} columns: "
                f"{format_names(missing, 20)}.{self.header_hint}"
            )
        for name in (
            name
            for name in source_names.values()
            if f"{name} (2)" in self.names and f"{name} (2)" not in expected_set
        ):
            raise LusiError(f"{self.source.path} has two columns named {name!r}. Rename or delete one.")
        return source_names

    @property
    def header_hint(self) -> str:
        return (
            ""
            if self.source.has_header
            else " The file seems to have no header: if it has one, set `header`."
        )


def _make_lookup_keys(name: str) -> list[tuple[int, str]]:
    folded = name.casefold().strip()
    return [(0, folded), (1, re.sub(r"[\s_.-]+", "", folded))]
