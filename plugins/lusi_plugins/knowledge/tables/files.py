"""Read the cells of a published table from delimited text, printed text or a workbook."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
lazy from python_calamine import CalamineError, CalamineWorkbook

from lusi_engine import Array, LusiError, limits
from lusi_engine.data import format_number_level
lazy from lusi_plugins.data.formats.source import check_archive, wrap_read_errors

type CellGrid = tuple[tuple[str, ...], ...]

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_BUILT_IN_PERCENT_FORMATS = {"9", "10"}
_RULE = re.compile(r"[\s|:+]*[-=─-╿][-=─-╿\s|:+]{2,}")
_COLUMN_SEPARATOR = re.compile(r"\S {2,}\S")
# Matches the spaces that are inside a cell: in or before brackets, and around an operator.
_INNER_SPACES = re.compile(r"(?<=\S) ?(?:\([^()]*\)|\[[^\[\]]*\])|(?<=\S) [±=/] (?=\S)")
_MAX_PRINTED_SIZE = 2_000  # In lines, and in characters per line.


def read_tables(path: Path) -> Iterator[tuple[str, CellGrid]]:
    """Yield the name (for messages) and the cells of each table in the file."""
    try:
        limits.check_count(
            f"bytes in {path}", path.stat().st_size, limits.PIPELINE_BYTES, "Is it a table of counts?"
        )
        if path.suffix.lower() in _WORKBOOK_SUFFIXES:
            yield from _read_sheets(path)
        else:
            yield path.name, tuple(map(tuple, _split_text(_decode_text(path.read_bytes()))))
    except OSError as error:
        raise LusiError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError, csv.Error:
        raise LusiError(f"{path} is not a UTF-8 CSV file. Save it as UTF-8 CSV, or as a workbook.") from None


def _decode_text(content: bytes) -> str:
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        return content.decode("utf-16")
    with suppress(UnicodeDecodeError):
        return content.decode("utf-8-sig")
    return content.decode("cp1252" if b"\0" not in content else "utf-8")


def _split_text(text: str) -> Sequence[Sequence[str]]:
    """Split `text` with the method that gives the most lines the same number of cells."""
    lines = [re.sub(r"^(?:##|#>)", "", line) for line in text.splitlines()]  # knitr's output prefix.
    content_lines = [line for line in lines if line.strip() and not _RULE.fullmatch(line)]
    if 2 * sum(bool(re.search("[|│]", line)) for line in content_lines) > len(content_lines):
        return [_split_bordered_line(line) for line in lines]
    rows = max(
        (list(csv.reader(io.StringIO(text, newline=None), delimiter=delimiter)) for delimiter in "\t;,"),
        key=_count_regular_rows,
    )
    aligned_count = sum(bool(_COLUMN_SEPARATOR.search(line)) for line in content_lines)
    if aligned_count > _count_regular_rows(rows) and max(len(lines), *map(len, lines)) <= _MAX_PRINTED_SIZE:
        return _split_printed_blocks(["" if _RULE.fullmatch(line) else line for line in lines])
    if len(rows) > 1 and len(rows[0]) > 1 and {len(row) for row in rows[1:]} == {len(rows[0]) + 1}:
        rows[0].insert(0, "")  # R's write.table omits the header of the row names.
    return rows


def _count_regular_rows(rows: Sequence[Sequence[str]]) -> int:
    """Count the rows of the commonest length above 1, allowing for a header that lacks its first cell."""
    counts = Counter(len(row) for row in rows if len(row) > 1)
    length, count = counts.most_common(1)[0] if counts else (0, 0)
    return count + (count > 0 and len(rows[0]) == length - 1 > 1)


def _split_bordered_line(line: str) -> list[str]:
    if _RULE.fullmatch(line):
        return []
    return [cell.strip() for cell in re.split("[|│]", re.sub(r"^\s*[|│]|[|│]\s*$", "", line))]


def _split_printed_blocks(lines: list[str]) -> list[list[str]]:
    """Split aligned text. R prints a wide table as several blocks of columns, each with the row labels."""
    starts = [index for index, line in enumerate(lines) if re.match(r' +"?Stratified by', line)]
    if len(starts) < 2:
        return _split_aligned_lines(lines)
    height = starts[1] - starts[0]
    first, *others = (_split_aligned_lines(lines[start : start + height]) for start in starts)
    if any([row[:1] for row in block] != [row[:1] for row in first] for block in others):
        raise LusiError("The file contains several printed tables. Save each in its own file.")
    joined = [[*row, *chain(*(block[index][1:] for block in others))] for index, row in enumerate(first)]
    return [
        *([line] for line in lines[: starts[0]]),
        *joined,
        *([line] for line in lines[starts[-1] + height :]),
    ]


def _split_aligned_lines(lines: list[str]) -> list[list[str]]:
    """Split at the character positions that are blank in every line of the table."""
    lines = [line.replace('"', " ").expandtabs() for line in lines]
    table_indices = [index for index, line in enumerate(lines) if _COLUMN_SEPARATOR.search(line)]
    header_index = next((index + 1 for index, line in enumerate(lines) if "Stratified by" in line), None)
    start = min([*table_indices[:1], header_index or len(lines)])
    stop = max(table_indices, default=start) + 1
    while stop < len(lines) and len(lines[stop]) == len(lines[stop - 1]):  # A row of the widest cells.
        stop += 1
    body = lines[start:stop]
    is_character = np.zeros((len(body), max(map(len, body), default=0) + 2), dtype=bool)
    for index, line in enumerate(body):
        filled = _INNER_SPACES.sub(lambda match: "x" * len(match[0]), line)
        is_character[index, 1 : len(line) + 1] = [not character.isspace() for character in filled]
    spans: list[tuple[int, int]] = []
    for left, right in np.flatnonzero(np.diff(is_character.any(axis=0))).reshape(-1, 2).tolist():
        if spans and _continues_column(is_character[:, 1:], spans[-1], (left, right)):
            left = spans.pop()[0]
        spans.append((left, right))
    cells = [[line[left:right].rstrip() for left, right in spans] for line in body]
    return [*([line.strip()] for line in lines[:start]), *cells, *([line.strip()] for line in lines[stop:])]


def _continues_column(is_character: Array, previous: tuple[int, int], span: tuple[int, int]) -> bool:
    """Return whether the character positions `span` belong to the same column as `previous`."""
    has_previous, has_span = (is_character[:, left:right].any(axis=1) for left, right in (previous, span))
    if has_previous[0] and not (has_previous & has_span).any():
        return not has_span[0]  # A left-aligned header above right-aligned cells.
    is_word_break = is_character[:, previous[1] - 1] & is_character[:, span[0]] & (span[0] == previous[1] + 1)
    return bool(is_word_break[has_span].all())


def _read_sheets(path: Path) -> Iterator[tuple[str, CellGrid]]:
    with wrap_read_errors(path, CalamineError, RuntimeError, ElementTree.ParseError):
        if zipfile.is_zipfile(path):
            check_archive(path, bytes_per_byte=4)
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = [
                workbook.get_sheet_by_name(title, load_merged_cells=False) for title in workbook.sheet_names
            ]
        percent_cells = _find_percent_cells(path) if path.suffix.lower() in (".xlsx", ".xlsm") else set()
    if not (nonempty_sheets := [sheet for sheet in sheets if min(sheet.height, sheet.width) > 1]):
        raise LusiError(f"{path} has no sheet with a table.")
    for sheet in nonempty_sheets:
        cell_count = (sheet.total_height + 1) * (sheet.total_width + 1)
        limits.check_count(f"cells in the sheet {sheet.name!r}", cell_count, limits.PIPELINE_BYTES)
        cells = tuple(
            tuple(
                _format_cell(cell, (sheet.name, row_index, column_index) in percent_cells)
                for column_index, cell in enumerate(row)
            )
            for row_index, row in enumerate(sheet.to_python(skip_empty_area=False))
        )
        yield f"{path.name}, sheet {sheet.name}", cells


def _format_cell(cell: object, is_percent: bool) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return f"{100 * cell:.12g}%" if is_percent else format_number_level(cell)


def _find_percent_cells(path: Path) -> set[tuple[str, int, int]]:
    """Return the sheet, row and column of each XLSX cell that displays 0.2 as 20%. Calamine omits formats."""
    cells = set()
    with zipfile.ZipFile(path) as archive, suppress(KeyError):
        styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
        formats = _BUILT_IN_PERCENT_FORMATS | {
            element.get("numFmtId")
            for element in styles.iterfind("{*}numFmts/{*}numFmt")
            if "%" in re.sub(r'"[^"]*"|\\.', "", element.get("formatCode", ""))
        }
        style_indices = {
            str(index)
            for index, element in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
            if element.get("numFmtId") in formats
        }
        relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        members = {item.get("Id"): item.get("Target", "").removeprefix("/xl/") for item in relationships}
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        for sheet in workbook.iterfind("{*}sheets/{*}sheet") if style_indices else ():
            member = members[next((value for name, value in sheet.items() if name.endswith("}id")), None)]
            for cell in ElementTree.fromstring(archive.read(f"xl/{member}")).iterfind(".//{*}c"):
                if cell.get("s") in style_indices and (
                    match := re.match(r"([A-Z]+)(\d+)", cell.get("r", ""))
                ):
                    column = sum(
                        26**power * (ord(letter) - 64) for power, letter in enumerate(match[1][::-1])
                    )
                    cells.add((sheet.get("name", ""), int(match[2]) - 1, column - 1))
    return cells
