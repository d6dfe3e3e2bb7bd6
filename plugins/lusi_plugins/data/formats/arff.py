"""Weka's ARFF, dense or sparse, with dates in Java's SimpleDateFormat patterns, such as dd/MM/yyyy.

scipy's reader supports neither sparse rows nor strings.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime

import attrs
import pyarrow as pa
import pyarrow.compute as pc

from lusi_engine import LusiError, limits
from lusi_engine.parsing import ExclusionReason
from lusi_plugins.data.formats.lines import decode_block, iterate_numbered_lines
from lusi_plugins.data.formats.source import InMemorySource, OpenRequest, make_string_table, make_unique_names

_JAVA_DATE_TOKEN = re.compile(r"'([^']*)'|([A-Za-z])\2*|%")
_DIRECTIVE_BY_LETTER = dict(zip("yYMdDHhmsSaEzZX", "YYmdjHIMSfpAZzz", strict=True))
_DIRECTIVE_BY_RUN = {"yy": "y", "MMM": "b", "MMMM": "B", "E": "a", "EE": "a", "EEE": "a", "%": "%"}
_MAX_YEARS_AHEAD = 20  # Java places a two-digit year at most this far in the future.

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\w*)\s*(.*)", re.IGNORECASE)
_CELL = re.compile(rf"(?:^|,)\s*((?:\d+\s+)?(?:{_QUOTED})|[^,]*)")
_SPACED_CELL = re.compile(rf"{_QUOTED}|[^\s,]+")
_BEFORE_COMMENT = re.compile(rf"(?:(?<![^\s,{{])(?:{_QUOTED})|[^%])*+")
_WEIGHT = re.compile(r"[,\s]\s*\{\s*(\d*\.?\d+(?:[eE][-+]?\d+)?)\s*\}$")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|[0-7]{3}|.)")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}
_COLUMN_TYPES = {"": "category", "numeric": "number", "real": "number", "integer": "number", "date": "date"}
_BYTES_PER_CELL = 80


def make_date_parser(pattern: str) -> Callable[[str], datetime]:
    """Return a parser for dates in the Java `pattern`. It raises ValueError on a mismatch."""

    def convert_token(token: re.Match[str]) -> str:
        if token[1] is not None:
            return token[1].replace("%", "%%") or "'"
        if letter := _DIRECTIVE_BY_RUN.get(token[0]) or _DIRECTIVE_BY_LETTER.get(token[2]):
            return f"%{letter}"
        raise LusiError(f"The date format {pattern!r} has {token[0]!r}, which cannot be read. Use ISO dates.")

    date_format, last_year = (
        _JAVA_DATE_TOKEN.sub(convert_token, pattern),
        date.today().year + _MAX_YEARS_AHEAD,
    )

    def parse_date(text: str) -> datetime:
        try:
            timestamp = datetime.strptime(text, date_format)
        except ValueError, re.error:
            raise ValueError(f"which is not a date as {pattern!r}. Correct it, or the format") from None
        return (
            timestamp.replace(year=timestamp.year - 100)
            if "%y" in date_format and timestamp.year > last_year
            else timestamp
        )

    return parse_date


@attrs.frozen
class ArffAttribute:
    name: str
    kind: str | None  # None for a string attribute, whose type is inferred.
    levels: tuple[str, ...]
    date_format: str

    @property
    def sparse_default(self) -> str:
        """The value of this attribute in a sparse row that omits it."""
        return repr(self.levels[0]) if self.levels else "0" if self.kind == "number" else "?"


def open_arff(request: OpenRequest) -> InMemorySource:
    lines = _iterate_content_lines(request)
    attributes = _parse_attributes(lines, request)
    defaults = [attribute.sparse_default for attribute in attributes]
    max_rows = limits.get_memory_budget() // (_BYTES_PER_CELL * len(attributes))
    line_numbers, records, weights = [], [], []
    for line_number, text in lines:
        weight = _WEIGHT.search(text) if text[-1] == "}" else None
        record = _parse_record(text[: weight.start()].rstrip(", ") if weight else text, defaults)
        if len(record) != len(attributes):
            raise LusiError(
                f"{request.path}, line {line_number}: it does not fit the {len(attributes)} attributes."
            )
        line_numbers.append(line_number)
        records.append(record)
        weights.append(float(weight[1]) if weight else 1.0)
        limits.check_count("rows of ARFF for the memory budget", len(records), max_rows)
    *attribute_names, weight_name = make_unique_names(
        [*(attribute.name for attribute in attributes), "weight"]
    )
    columns, levels = {}, {}
    for name, attribute, cells in zip(
        attribute_names, attributes, make_string_table(records, attribute_names).columns, strict=True
    ):
        try:
            columns[name], levels[name] = _parse_column(
                cells.combine_chunks(), attribute, request.missing_markers
            )
        except _InvalidCellError as error:
            row, problem = error.args
            raise LusiError(
                f"{request.path}, line {line_numbers[row]}: column {name!r} holds {problem}."
            ) from None
    if weighted := set(weights) - {1.0}:
        columns[weight_name] = pa.array(weights)
    return InMemorySource(
        path=request.path,
        names=tuple(columns),
        decimal=".",
        declared_types={
            name: attribute.kind
            for name, attribute in zip(attribute_names, attributes, strict=True)
            if attribute.kind
        },
        declared_levels={name: texts for name, texts in levels.items() if texts},
        excluded_columns={weight_name: ExclusionReason.WEIGHTS} if weighted else {},
        weight_column=weight_name if weighted else None,
        table=pa.table(columns),
        row_numbers=line_numbers,
        unit="line",
    )


class _InvalidCellError(Exception):
    """A cell that its attribute does not allow. The arguments are the row index and the problem."""


def _iterate_content_lines(request: OpenRequest) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line that is not empty once its comment is removed."""
    for line_number, line in iterate_numbered_lines(request):
        text = decode_block(request, line)
        if "%" in text and (before := _BEFORE_COMMENT.match(text)):
            text = before[0]
        if text := text.strip():
            yield line_number, text


def _parse_attributes(lines: Iterator[tuple[int, str]], request: OpenRequest) -> list[ArffAttribute]:
    attributes: list[ArffAttribute] = []
    for line_number, text in lines:
        if text.lower().startswith("@data") and attributes:
            limits.check_count("columns", len(attributes), limits.COLUMNS)
            return attributes
        if match := _ATTRIBUTE.match(text):
            name, type_name, rest = _strip_quotes(match[1]), match[2].lower(), match[3]
            if type_name == "relational":
                raise LusiError(
                    f"{request.path}, line {line_number}: {name!r} is relational. Flatten it in Weka."
                )
            levels = () if type_name else tuple(map(_strip_quotes, _split_levels(rest.strip("{} \t"))))
            attributes.append(
                ArffAttribute(
                    name,
                    _COLUMN_TYPES.get(type_name),
                    levels,
                    _strip_quotes(rest) if type_name == "date" else "",
                )
            )
    raise LusiError(f"{request.path} is not ARFF: it has no @data line after @attribute lines.")


def _split_levels(text: str) -> list[str]:
    cells = _split_cells(text)
    return cells if len(cells) > 1 else _SPACED_CELL.findall(text)


def _split_cells(text: str) -> list[str]:
    return _CELL.findall(text) if "'" in text or '"' in text else text.split(",")


def _parse_record(text: str, defaults: list[str]) -> list[str]:
    """Return the cells of a row, still quoted. A sparse row is {index value, ...}."""
    if not text.startswith("{"):
        return cells if len(cells := _split_cells(text)) == len(defaults) else _SPACED_CELL.findall(text)
    record = list(defaults)
    for cell in filter(str.strip, _split_cells(text.strip("{}"))):
        match = re.fullmatch(r"(\d{1,9})\s+(.+)", cell.strip())
        if not match or int(match[1]) >= len(record):
            return []
        record[int(match[1])] = match[2]
    return record


def _parse_column(
    cells: pa.Array, attribute: ArffAttribute, missing_markers: Sequence[str]
) -> tuple[pa.Array, tuple[str, ...]]:
    """Return the values (only an unquoted ? is null) and the strings that are declared not missing."""
    if attribute.kind == "number":
        return pc.utf8_trim(cells, " \t'\""), ()
    encoded = cells.dictionary_encode()
    raw_cells = [cell.strip() for cell in encoded.dictionary.to_pylist()]
    texts = [None if cell == "?" else _strip_quotes(cell) for cell in raw_cells]
    allowed = {*attribute.levels, *missing_markers, None}
    parse_date = make_date_parser(attribute.date_format) if attribute.date_format else None
    values: list[object] = []
    for code, text in enumerate(texts):
        try:
            if attribute.levels and text not in allowed:
                raise ValueError("which its @attribute line does not list. Correct it, or list it")
            values.append(text if parse_date is None else None if text in allowed else parse_date(text or ""))
        except ValueError as error:
            raise _InvalidCellError(encoded.indices.index(code).as_py(), f"{text!r}, {error}") from None
    quoted = (
        text
        for cell, text in zip(raw_cells, texts, strict=True)
        if text and text != cell and text in missing_markers
    )
    levels = attribute.levels or (() if attribute.kind else tuple(quoted))
    return pa.array(values, pa.timestamp("us") if parse_date else pa.string()).take(encoded.indices), levels


def _strip_quotes(cell: str) -> str:
    cell = cell.strip()
    return _ESCAPE.sub(_decode_escape, cell[1:-1]) if re.fullmatch(_QUOTED, cell) else cell


def _decode_escape(match: re.Match[str]) -> str:
    code = match[1]
    if len(code) == 1:
        return _ESCAPED.get(code, code)
    character = chr(int(code[1:], 16) if code[0] == "u" else int(code, 8))
    return match[0] if "\ud800" <= character <= "\udfff" else character  # A lone surrogate is not valid text.
