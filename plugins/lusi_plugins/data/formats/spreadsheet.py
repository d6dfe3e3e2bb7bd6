"""Excel and OpenDocument workbooks: selection of the sheet, location of the table, and typed columns.

The workbook library returns an empty cell as an empty string.
"""

import re
import zipfile
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat
from xml.parsers.expat import ExpatError

import pyarrow as pa
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from lusi_engine import LusiError, limits
from lusi_engine.data import format_number_level
from lusi_engine.errors import suggest_choice
from lusi_engine.parsing import MIXED_TYPE
from lusi_plugins.data.formats.layout import TableHeader, detect_footer, detect_header
from lusi_plugins.data.formats.source import InMemorySource, OpenRequest, check_archive, wrap_read_errors

CellRange = tuple[tuple[int, int], tuple[int, int]]  # The row and column of the first cell, and of the last.

SheetRow = list[Any]

_BYTES_PER_CELL = 150
_CALAMINE_BYTES_PER_CELL = 32
_CALAMINE_MAX_CELL_COUNT = 10**8  # It rejects a larger sheet.
_HEAD_ROWS = 300
_TAIL_ROWS = 500
# Matches the reference of a non-empty cell.
_CELL_REFERENCE = re.compile(rb'<(?:\w+:)?c\s[^>]*?\br="([A-Z]{1,3})(\d+)"[^>]*(?<!/)>(?!</)')


def _read_ods_merged_ranges(path: Path, title: str) -> list[CellRange]:
    """Return the merged cells of the OpenDocument sheet `title`, which calamine does not report."""
    ranges: list[CellRange] = []
    in_sheet, row, next_row, column = False, 0, 0, 0

    def handle_start_tag(tag: str, attributes: dict[str, str]) -> None:
        nonlocal in_sheet, row, next_row, column
        if tag == "table:table":
            in_sheet, next_row = attributes.get("table:name") == title, 0
        elif tag == "table:table-row":
            row, next_row, column = next_row, next_row + _get_count_attribute(attributes, "rows-repeated"), 0
        elif in_sheet and tag in ("table:table-cell", "table:covered-table-cell"):
            height, width = (
                _get_count_attribute(attributes, "rows-spanned"),
                _get_count_attribute(attributes, "columns-spanned"),
            )
            if height > 1 or width > 1:
                ranges.append(((row, column), (row + height - 1, column + width - 1)))
            column += _get_count_attribute(attributes, "columns-repeated")

    parser = expat.ParserCreate()
    parser.StartElementHandler = handle_start_tag
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as content:
        parser.ParseFile(content)
    return ranges


def _get_count_attribute(attributes: dict[str, str], suffix: str) -> int:
    text = attributes.get(f"table:number-{suffix}", "")
    return int(text) if text.isdecimal() else 1


def _format_cell(cell: Any) -> str:
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        return format_number_level(cell)
    return str(cell).upper() if isinstance(cell, bool) else str(cell).strip()


def _make_typed_column(cells: Sequence[Any]) -> pa.Array:
    """Convert workbook cells to an Arrow array that preserves their type."""
    values = [(cell.strip() or None) if isinstance(cell, str) else cell for cell in cells]
    types = set(map(type, values)) - {type(None)}
    if types <= {str}:
        return pa.array(values, pa.string())
    if types <= {int, float}:
        numbers = pa.array(values, pa.float64())
        try:
            return numbers.cast(pa.int64())
        except pa.ArrowInvalid:
            return numbers
    if types in ({date}, {datetime}, {time}):
        return pa.array(values)
    if types == {date, datetime}:  # Midnight is read as a date.
        return pa.array(
            [datetime.combine(value, time()) if type(value) is date else value for value in values]
        )
    if types <= {time, timedelta, date, datetime}:
        durations = list(map(_convert_to_duration, values))
        if not any(isinstance(duration, date) for duration in durations):
            return pa.array(durations)
    texts = pa.array([None if value is None else _format_cell(value) for value in values], pa.string())
    if not types & {int, float}:
        return texts
    numbers = pa.array([value if type(value) in (int, float) else None for value in values], pa.float64())
    return pa.StructArray.from_arrays([texts, numbers], fields=list(MIXED_TYPE), mask=texts.is_null())


def _convert_to_duration(value: Any) -> Any:
    """Return the duration in an `h:mm` cell, or `value` itself if it is not one.

    calamine returns a time for less than 24 hours, and otherwise a date in the workbook's epoch year.
    """
    if isinstance(value, time):
        return _to_duration(value)
    if not isinstance(value, date) or value.year not in (1900, 1904):
        return value
    timestamp = value if isinstance(value, datetime) else datetime.combine(value, time())
    if value.year == 1904:
        return timestamp - datetime(1904, 1, 1)
    return timestamp - datetime(1899, 12, 31 if value.month < 3 else 30)  # Excel counts 29 February 1900.


def _to_duration(clock: time) -> timedelta:
    return datetime.combine(date.min, clock) - datetime.min


def open_spreadsheet(request: OpenRequest) -> InMemorySource:
    path = request.path
    with wrap_read_errors(
        path, CalamineError, RuntimeError, UnicodeError, ExpatError, ElementTree.ParseError
    ):
        if zipfile.is_zipfile(path):
            check_archive(path, bytes_per_byte=4)
        with CalamineWorkbook.from_path(path) as book:
            sheet, sheet_count = _select_sheet(book, request), len(book.sheet_names)
            rows = _read_rows(sheet)
            merged = _read_ods_merged_ranges(path, sheet.name) if _is_ods(book) else sheet.merged_cell_ranges
    header, first = _detect_sheet_header(sheet, rows, request)
    tail_start = max(first, len(rows) - _TAIL_ROWS)
    tail = [list(map(_format_cell, row)) for row in rows[tail_start:]]
    tail_end, footer_notes = detect_footer(tail, len(header.names), request.missing_markers)
    end = tail_start + tail_end
    _fill_merged_cells(sheet, merged, rows, first, end)
    notes = [f"Read the sheet {sheet.name!r} of {sheet_count}. Set `sheet` for another."] * (sheet_count > 1)
    notes += [*header.notes, *footer_notes]
    columns = zip(*rows[first:end], strict=True) if first < end else [()] * len(header.names)
    top = _get_origin(sheet)[0] + 1
    return InMemorySource(
        path=path,
        names=header.names,
        has_header=header.is_present,
        decimal=request.decimal,
        sheet=sheet.name,
        notes=tuple(notes),
        table=pa.table(list(map(_make_typed_column, columns)), list(header.names)),
        row_numbers=range(top + first, top + end),
    )


def _select_sheet(book: CalamineWorkbook, request: OpenRequest) -> CalamineSheet:
    """Return the requested sheet, or else the first with the most required columns."""
    if request.sheet is not None:
        if request.sheet not in book.sheet_names:
            suggestion = suggest_choice(request.sheet, book.sheet_names)
            raise LusiError(f"{request.path} has no sheet {request.sheet!r}. {suggestion}")
        return _load_sheet(book, request.sheet)
    sheets = _iterate_visible_sheets(book, request)
    best = next(sheets)
    if request.required_columns:
        best_count = _count_matching_names(best, request.required_columns, request)
        while best_count < len(set(request.required_columns)) and (sheet := next(sheets, None)):
            if (match_count := _count_matching_names(sheet, request.required_columns, request)) > best_count:
                best, best_count = sheet, match_count
        return best
    if min(best.height, best.width) < 2:  # A cover or a page of notes has a single row or column.
        best = next((sheet for sheet in sheets if min(sheet.height, sheet.width) > 1), best)
    if best.height > _HEAD_ROWS or _count_matching_names(best, request.header_names, request):
        return best
    # A short table without a likely target may be the data dictionary of a longer one.
    return next(
        (
            sheet
            for sheet in sheets
            if sheet.height > best.height and _count_matching_names(sheet, request.header_names, request)
        ),
        best,
    )


def _iterate_visible_sheets(book: CalamineWorkbook, request: OpenRequest) -> Iterator[CalamineSheet]:
    """Load the visible sheets lazily, starting with `request.preferred_sheet`."""
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if not sheets:
        raise LusiError(f"{request.path} has no sheets.")
    titles = [
        sheet.name
        for sheet in sheets
        if sheet.visible == SheetVisibleEnum.Visible or sheet.name == request.preferred_sheet
    ]
    titles.sort(key=lambda title: title != request.preferred_sheet)
    return (_load_sheet(book, title) for title in titles or [sheets[0].name])


def _load_sheet(book: CalamineWorkbook, title: str) -> CalamineSheet:
    may_exceed_budget = limits.get_memory_budget() < _CALAMINE_BYTES_PER_CELL * _CALAMINE_MAX_CELL_COUNT
    if may_exceed_budget and str(book.path).lower().endswith((".xlsx", ".xlsm")):
        required_bytes = _CALAMINE_BYTES_PER_CELL * _count_xlsx_cells(str(book.path), title)
        limits.check_memory(f"The sheet {title!r}", required_bytes, "Save it as CSV.")
    return book.get_sheet_by_name(title, load_merged_cells=not _is_ods(book))


def _count_xlsx_cells(path: str, title: str) -> int:
    """Return the size of the smallest range with every value of a sheet. calamine allocates all of it."""
    with zipfile.ZipFile(path) as archive:
        member = _find_sheet_member(archive, title)
        content = archive.read(member) if member else b""
    rows, columns = set(), set()
    for match in _CELL_REFERENCE.finditer(content):
        columns.add(match[1])
        rows.add(int(match[2]))
    if not rows:
        return 0
    column_indices = [
        sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))
        for letters in columns
    ]
    return (max(rows) - min(rows) + 1) * (max(column_indices) - min(column_indices) + 1)


def _find_sheet_member(archive: zipfile.ZipFile, title: str) -> str | None:
    """Return the name of a sheet's XML file in an XLSX archive, or None if the layout is non-standard."""
    members = archive.namelist()
    if not {"xl/workbook.xml", "xl/_rels/workbook.xml.rels"} <= {*members}:
        return None
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {element.get("Id"): element.get("Target", "") for element in relationships}
    for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        if sheet.get("name") == title:
            identifier = next((value for name, value in sheet.items() if name.endswith("}id")), None)
            member = "xl/" + targets.get(identifier, "").lstrip("/").removeprefix("xl/")
            return member if member in members else None
    return None


def _is_ods(book: CalamineWorkbook) -> bool:
    return str(book.path).lower().endswith(".ods")


def _count_matching_names(sheet: CalamineSheet, names: Sequence[str], request: OpenRequest) -> int:
    try:
        header, _ = _detect_sheet_header(
            sheet, _read_rows(sheet, _HEAD_ROWS + (request.skip_rows or 0)), request
        )
    except LusiError:
        return 0
    return len({name.casefold() for name in names} & {name.casefold() for name in header.names})


def _read_rows(sheet: CalamineSheet, count: int | None = None) -> list[SheetRow]:
    required_bytes = _BYTES_PER_CELL * (count or sheet.height) * sheet.width
    limits.check_memory(f"The sheet {sheet.name!r}", required_bytes, "Save it as CSV.")
    return sheet.to_python(nrows=count)


def _get_origin(sheet: CalamineSheet) -> tuple[int, int]:
    return sheet.start or (0, 0)


def _detect_sheet_header(
    sheet: CalamineSheet, rows: Sequence[SheetRow], request: OpenRequest
) -> tuple[TableHeader, int]:
    """Return the header, and the index of the first data row."""
    skip = max(0, (request.skip_rows or 0) - _get_origin(sheet)[0])
    skip = next((index for index in range(skip, len(rows)) if any(map(_format_cell, rows[index]))), len(rows))
    if skip == len(rows):
        raise LusiError(f"The sheet {sheet.name!r} of {request.path} is empty.")
    header = detect_header([list(map(_format_cell, row)) for row in rows[skip : skip + _HEAD_ROWS]], request)
    return header, skip + header.first_data_index


def _fill_merged_cells(
    sheet: CalamineSheet, merged: list[CellRange], rows: list[SheetRow], first: int, end: int
) -> None:
    """Copy the first cell of each merged range to the others.

    A range across the entire table is a subtitle.
    """
    row_offset, column_offset = _get_origin(sheet)
    for (top, left), (bottom, right) in merged:
        top, left, right = top - row_offset, left - column_offset, min(right - column_offset + 1, sheet.width)
        if first <= top < end and 0 <= left < right and right - left < max(2, sheet.width):
            for row in rows[top : min(bottom - row_offset + 1, end)]:
                row[left:right] = [rows[top][left]] * (right - left)
