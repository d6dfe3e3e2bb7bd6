"""Separate a table's titles, header rows, body and footnotes."""

import re
from collections.abc import Iterable, Sequence

import attrs

from lusi_engine import LusiError, limits
from lusi_plugins.knowledge.tables.cells import (
    Label,
    clean_text,
    is_value,
    parse_label,
)
from lusi_plugins.knowledge.tables.context import TableContext

_MAX_ROWS, _MAX_CELLS, _MAX_CELL_LENGTH = 20_000, 500_000, 4_000
STRATIFIER = re.compile(r"(?:grouped|stratified) by (.+)", re.IGNORECASE)
_FOOTNOTE_LABEL = re.compile(r"\W*\w?\W*|(?:foot)?notes?:?|sources?:?", re.IGNORECASE)


@attrs.frozen
class Row:
    location: str  # For messages, such as "row 3".
    cells: tuple[str, ...]
    is_indented: bool = False


def clean_rows(table: Sequence[Sequence[str]], context: TableContext) -> list[Row]:
    """Return the non-empty rows and columns of `table`, without titles and footnotes."""
    width, rows = max(map(len, table), default=0), []
    hint = "Is it a table of counts?"
    limits.check_count("rows in the table", len(table), _MAX_ROWS, hint)
    limits.check_count("cells in the table", len(table) * width, _MAX_CELLS, hint)
    max_length = max((len(cell) for row in table for cell in row), default=0)
    limits.check_count("characters in a cell", max_length, _MAX_CELL_LENGTH, hint)
    for number, raw_cells in enumerate(table, 1):
        cells = [*map(clean_text, raw_cells), *[""] * (width - len(raw_cells))]
        if len(set(cells)) == 1 and not is_value(cells[0]):  # A merged cell that an export has repeated.
            cells[1:] = [""] * (width - 1)
        if any(cells):
            is_indented = bool(re.match(r"\s|&nbsp;|- +\S", raw_cells[0]))
            cells[0] = re.sub(r"^- +(?=\S)|^\.\.$", "", cells[0])  # A list item, or reStructuredText's blank.
            rows.append(Row(f"row {number}", tuple(cells), is_indented))

    def is_footnote(row: Row) -> bool:
        first, *others = filter(None, row.cells)
        return not others or bool(
            len(others) == 1
            and _FOOTNOTE_LABEL.fullmatch(first)
            and " " in others[0]
            and not is_value(others[0])
        )

    is_narrow = all(sum(map(bool, row.cells)) <= 2 for row in rows)
    start = next((index for index, row in enumerate(rows) if not _is_title(row, is_narrow)), len(rows))
    stop = next((index + 1 for index in reversed(range(len(rows))) if not is_footnote(rows[index])), 0)
    if stop - start < 2:
        raise LusiError(
            "The input contains no table. Provide a header such as region,ill,well and a row for each group."
        )
    for row in rows[:start] + rows[stop:]:
        context.captions.append(" ".join(dict.fromkeys(filter(None, row.cells))))
    rows = rows[start:stop]
    indices = [index for index in range(width) if any(row.cells[index] for row in rows)]
    if len(indices) > 2 and _is_row_index(rows, *indices[:2]):
        del indices[0]
    return [attrs.evolve(row, cells=tuple(row.cells[index] for index in indices)) for row in rows]


def _is_title(row: Row, is_narrow: bool) -> bool:
    """Return whether `row` has a single text, other than the header of a table's only numeric column."""
    if len(texts := set(filter(None, row.cells))) > 1:
        return False
    return not is_narrow or bool(row.cells[0]) or bool(STRATIFIER.fullmatch(texts.pop()))


def _is_row_index(rows: Sequence[Row], index: int, next_index: int) -> bool:
    """Return whether a column has the row numbers that R and pandas write by default."""
    header, *numbers = (row.cells[index] for row in rows)
    is_sequence = any(numbers == list(map(str, range(first, first + len(numbers)))) for first in (0, 1))
    return not header and is_sequence and not all(is_value(row.cells[next_index]) for row in rows[1:])


def split_header(rows: list[Row], context: TableContext) -> tuple[list[Label], list[Row]]:
    """Return the headers, each combined from the header rows, and the remaining rows."""
    headers, body = list(rows[0].cells), rows[1:]
    while len(body) > 1 and _continues_header(headers, body[0].cells):
        spanning = ""
        for index, (upper, lower) in enumerate(zip(headers, body.pop(0).cells, strict=True)):
            spanning = upper or spanning
            if lower and not parse_label(lower).name and index and spanning != lower:
                headers[index] = f"{spanning}, {lower}".removeprefix(", ")  # "n" and "%" under "ill".
            elif lower:
                context.captions += [upper] * (upper not in ("", lower, *context.captions))
                headers[index] = lower
    return list(map(parse_label, headers)), body


def _continues_header(upper: Sequence[str], lower: Sequence[str]) -> bool:
    if any(map(is_value, lower)):  # Unless they are classes, such as 0 and 1 under "Outcome".
        has_one_spanning_header = len(set(filter(None, upper[1:]))) == 1 < sum(map(bool, lower[1:]))
        return has_one_spanning_header and not lower[0]
    return any(lower[1:]) and (lower[0] in ("", upper[0]) or not upper[-1] or not upper[0] or not lower[-1])


def select_value_indices(
    headers: Sequence[Label], indices: Iterable[int], body: Sequence[Row], context: TableContext
) -> list[int]:
    """Return those of `indices` whose columns are used."""
    selected = []
    for index in indices:
        if not context.is_unused(headers[index]):
            selected.append(index)
        elif not headers[index].text:
            example = next(row.cells[index] for row in body if row.cells[index])
            context.log_skipped("columns without a header", example)
        else:
            context.log_skipped("columns", headers[index].text)
    return selected
