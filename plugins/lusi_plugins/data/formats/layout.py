"""Location of the table within a text file or a sheet.

One rule separates data from titles, headers and footers: a record is data if its cells resemble their
columns. `_compare_record` measures that. The records above the data are the header if they span the table,
and otherwise titles; those below it are the footer. Only the first header row is accepted on weak evidence,
so that no data row is dropped.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from enum import Enum, auto
from functools import lru_cache

import attrs

from lusi_engine import LusiError, limits
from lusi_engine.parsing import MISSING_NUMBER_PATTERN, ROW_NAME_COLUMN, STATUS_FLAG_PATTERN
from lusi_plugins.data.formats.source import OpenRequest, make_unique_names

Record = Sequence[str]

_MAX_TITLE_RECORDS = 200
_MAX_DOUBTFUL_RECORDS = 3  # Sparse records in a footer that have one cell like its column, such as a year.
_MAX_HEADER_ROWS = 4
_REFERENCE_RECORDS = 200  # A record is compared with this many neighbours,
_EDGE_COLUMNS = 50  # in this many columns at each side of the table.

# The evidence of one cell that its record is not data.
_MATCH, _SLIGHT, _WEAK, _STRONG = -1.0, 0.1, 0.6, 1.5
_MIN_SUBHEADER_EVIDENCE = 2.0

_VALUE = re.compile(rf"[<>≤≥~]?\s*[-+−($€£.]*\d[\d.,:/'%€)\sTZ+-]*([eE][-+]?\d+)?(?:{STATUS_FLAG_PATTERN})?")
_MISSING_NUMBER = re.compile(MISSING_NUMBER_PATTERN)
# A horizontal rule, a footnote marker, a label with a colon, or a row count.
_NOTE = re.compile(r"[\W_]{3,}$|[*†‡©#¹²³]+\s*\w|\(?\w{1,2}\) |\w[\w .]{1,30}:( |$)|\(\d+ \w+\)$")
_COMMENT = re.compile(r"#([\s#-]|$)")
_HORIZONTAL_RULE = re.compile(r"[+:| ]*[-=]{3}[-+=:| ]*")
_SURVEY_HEADER = re.compile(r'(Open-Ended )?Response$|\{"ImportId"')  # SurveyMonkey and Qualtrics.


class _CellType(Enum):
    NUMBER = auto()
    YEAR = auto()
    DATE = auto()
    WORD = auto()
    SENTENCE = auto()
    NOTE = auto()


_VALUE_TYPES = (_CellType.NUMBER, _CellType.YEAR, _CellType.DATE)
_PHRASE_TYPES = (_CellType.SENTENCE, _CellType.NOTE)


@lru_cache(maxsize=2**14)
def _classify_cell(cell: str) -> _CellType:
    if _VALUE.fullmatch(cell):
        if re.fullmatch(r"(19|20)\d\d", cell):
            return _CellType.YEAR
        return _CellType.DATE if re.search(r"\d[-/]\d|\.\d\d\.\d{4}", cell) else _CellType.NUMBER
    if _NOTE.match(cell):
        return _CellType.NOTE
    return _CellType.SENTENCE if len(cell.split()) > 2 else _CellType.WORD


class _ColumnProfile:
    """The strings and cell types of one column, in the records that a candidate is compared with."""

    def __init__(self, cells: Sequence[str], missing_markers: Collection[str]) -> None:
        self.counts = Counter(cell[:200] for cell in cells if cell not in missing_markers)
        self.is_complete = 0 < self.counts.total() == len(cells)
        self.types = Counter(
            _classify_cell(cell) for cell in self.counts.elements() if not _MISSING_NUMBER.match(cell)
        )
        self.is_numeric = 2 * sum(self.types[name] for name in _VALUE_TYPES) > self.types.total()

    def compare_cell(self, cell: str) -> float:
        """Return the evidence that `cell` does not belong to this column. It is negative for a match."""
        cell_type = _classify_cell(cell := cell[:200])
        is_new_type = not self.types[cell_type]
        if cell_type in _VALUE_TYPES and (self.is_numeric or not self.counts):
            if cell_type is _CellType.YEAR and is_new_type and self.types.total() >= 10:
                return _WEAK
            return _STRONG if cell_type is _CellType.DATE and is_new_type and self.counts else _MATCH
        if cell in self.counts:  # A survey's checkbox column repeats its name, and is otherwise empty.
            return _MATCH if self.is_complete or len(self.counts) > 1 else 0
        if self.is_numeric or _SURVEY_HEADER.match(cell):
            return _STRONG
        is_prose = 2 * self.types[_CellType.SENTENCE] > self.types.total()
        if is_new_type and cell_type in _PHRASE_TYPES and self.counts and not is_prose:
            return _STRONG
        return _WEAK if 2 * len(self.counts) <= self.counts.total() else _SLIGHT


@attrs.frozen
class _Grid:
    """Records of stripped cells, of which those of the table have `column_count`."""

    records: Sequence[Record]
    column_count: int
    missing_markers: Collection[str]
    _profiles: dict[tuple[int, ...], list[tuple[int, _ColumnProfile]]] = attrs.field(factory=dict, init=False)

    def count_cells(self, index: int) -> int:
        return sum(map(bool, self.records[index]))

    def find_spanning_records(self) -> list[int]:
        """Return the indices of the records that have a cell in most of the table's non-empty columns."""
        rows = [record for record in self.records if len(record) == self.column_count]
        used_count = sum(map(any, zip(*rows, strict=True)))
        candidates = [
            index
            for index, record in enumerate(self.records)
            if any(record) and len(record) >= self.column_count - 1
        ]
        return [index for index in candidates if 2 * self.count_cells(index) > used_count]

    def compare_record(self, index: int, neighbours: range, ignore_markers: bool = True) -> list[float]:
        """Return the evidence of each cell of record `index` against the rows among `neighbours`.

        With `ignore_markers`, a cell such as "x" in a numeric column is a missing value, and not a name.
        """
        record = self.records[index]
        if not ignore_markers:  # R's header lacks the first name.
            record = [""] * (self.column_count - len(record)) + list(record)
        reference = tuple(
            other
            for other in neighbours
            if len(self.records[other]) == self.column_count
            and self.count_cells(other) >= min(2, self.column_count)
            and self.records[other] != record
        )[:_REFERENCE_RECORDS]
        if reference not in self._profiles:
            self._profiles[reference] = [
                (
                    column,
                    _ColumnProfile([self.records[row][column] for row in reference], self.missing_markers),
                )
                for column in range(self.column_count)
                if not _EDGE_COLUMNS <= column < self.column_count - _EDGE_COLUMNS
            ]
        evidence = []
        for column, profile in self._profiles[reference]:
            cell = record[column] if column < len(record) else ""
            if not cell and not column and profile.is_complete:  # A header's corner is often blank.
                evidence.append(_WEAK)
            elif cell not in self.missing_markers and not (
                ignore_markers and profile.is_numeric and _MISSING_NUMBER.match(cell)
            ):
                evidence.append(profile.compare_cell(cell))
        return evidence

    def is_subheader(self, index: int) -> bool:
        """Return whether no cell of the record resembles the rows below, and several differ from them."""
        evidence = self.compare_record(index, range(index + 1, len(self.records)))
        return min(evidence, default=0) >= 0 and sum(evidence) >= _MIN_SUBHEADER_EVIDENCE


@attrs.frozen
class TableHeader:
    names: tuple[str, ...]
    first_data_index: int  # The index of the first data record.
    is_present: bool
    notes: tuple[str, ...]


def _count_comments(records: Sequence[Record]) -> int:
    """Return the number of leading records that are blank or start with #, if any others follow."""
    return next(
        (index for index, record in enumerate(records) if any(record) and not _COMMENT.match(record[0])), 0
    )


def find_column_count(records: Sequence[Record]) -> tuple[int, float]:
    """Return the most common length of the non-blank records, and the fraction that have it.

    Later records win a tie. Final one-cell records count little, since a footer may be longer than its table.
    """
    lengths = [len(record) for record in records[_count_comments(records) :] if any(record)]
    end = max((index + 1 for index, length in enumerate(lengths) if length > 1), default=0)
    if end < 3 or lengths[end - 3 : end] != [lengths[end - 1]] * 3:
        end = len(lengths)
    column_count, count = Counter(reversed(lengths[:end])).most_common(1)[0]
    return column_count, count / (end + (len(lengths) - end) / 10)


def detect_header(records: Sequence[Record], request: OpenRequest, quoted: bool = False) -> TableHeader:
    """Detect the titles and the header in the first `records` of a file, of which some must be non-blank.

    `quoted` is whether the lines start with a quote, as R writes them.
    """
    column_count = find_column_count(records)[0]
    limits.check_count("columns", column_count, limits.COLUMNS)
    grid = _Grid(records, column_count, request.missing_markers)
    non_blank = [index for index, record in enumerate(records) if any(record)]
    first = _count_comments(records)
    first -= first > 0 and len(records[first - 1]) == column_count  # The last comment may be the header.
    spanning = [
        index for index in grid.find_spanning_records() if first <= index < first + _MAX_TITLE_RECORDS
    ]
    if request.skip_rows is not None or not spanning:
        fitting = [index for index in non_blank if abs(len(records[index]) - column_count) <= 1]
        spanning = (non_blank if request.skip_rows is not None else fitting)[:1]
    if header_rows := _find_header_rows(grid, spanning, request):
        start, first_data_index = header_rows.start, header_rows.stop
        cells = _join_header_rows(records[start:first_data_index], request)
        if first_data_index < len(records) and any(
            map(_HORIZONTAL_RULE.fullmatch, records[first_data_index][:1])
        ):
            first_data_index += 1
        body = [
            record for record in records[first_data_index:] if any(record) and len(record) == column_count
        ]
        names = _make_column_names(cells, body, column_count, request, quoted)
        notes = [f"The header has {len(header_rows)} rows."] * (len(header_rows) > 1)
    else:
        titles = [
            index for index in non_blank if index < spanning[0] and (index < first or _is_title(grid, index))
        ]
        start = first_data_index = next(index for index in non_blank if index > titles[-1]) if titles else 0
        names = make_unique_names([""] * column_count)
        notes = [f"No header, so the columns are named column1 to column{column_count}."]
    if title_count := sum(index < start for index in non_blank):
        title = " ".join(filter(None, records[non_blank[0]]))[:40]
        notes.append(f"Skipped {title_count} row{'s' * (title_count > 1)} above the table, from {title!r}.")
    return TableHeader(names, first_data_index, bool(header_rows), tuple(notes))


def _is_title(grid: _Grid, index: int) -> bool:
    """Return whether a sparse record above a table without a header is a title, and not data."""
    first_cell, *_ = record = grid.records[index]
    is_new = all(other[:1] != [first_cell] for other in grid.records[index + 1 :])
    is_label = bool(first_cell) and is_new and not _VALUE.fullmatch(first_cell)
    return len(record) != grid.column_count or (is_label and grid.count_cells(index) <= 2)


def _find_header_rows(grid: _Grid, spanning: list[int], request: OpenRequest) -> range:
    """Return the last run of adjacent records that differ from the rows below, or an empty range."""
    if request.header is False:
        return range(0)
    records, last = grid.records, None
    for index in spanning[: 2 * _MAX_HEADER_ROWS]:
        if _has_expected_name(grid, index, request) or (
            _is_first_header(grid, index)
            if last is None
            else len(records[index]) == grid.column_count and grid.is_subheader(index)
        ):
            last = index
        elif last is not None or (len(records[index]) == grid.column_count and all(records[index])):
            break
    above = spanning[0] - 1  # A header has no names above the row labels, which may be half of the columns.
    if last is None and above >= 0 and records[above][:1] == [""] and grid.is_subheader(above):
        last = above
    if last is None and not request.header:
        return range(0)
    start = last = spanning[0] if last is None else last

    def can_extend(index: int) -> bool:
        return (
            0 <= index < len(records)
            and last - start + 1 < _MAX_HEADER_ROWS
            and len(records[index]) == len(records[last]) == grid.column_count
            and any(records[index])
        )

    while can_extend(last + 1) and grid.is_subheader(last + 1):
        last += 1
    while can_extend(start - 1) and (start - 1 in spanning or _has_group_names(records[start - 1])):
        start -= 1
    return range(start, last + 1)


def _has_expected_name(grid: _Grid, index: int, request: OpenRequest) -> bool:
    """Return whether a cell is a column name that the caller expects, and is not a value of its column."""
    expected_names = {name.casefold() for name in request.header_names if not name.isdigit()}
    record = grid.records[index]
    rows = [other for other in grid.records[index + 1 :] if len(other) == len(record) and other != record]
    return any(
        cell.casefold() in expected_names and all(row[column] != cell for row in rows)
        for column, cell in enumerate(record)
    )


def _is_first_header(grid: _Grid, index: int) -> bool:
    """Return whether the record differs from the rows below on balance, or is 0, 1, 2, ... or years."""
    record, below = grid.records[index], range(index + 1, len(grid.records))
    evidence = grid.compare_record(index, below, ignore_markers=False)
    if sum(evidence) > (0 if record[0] else _WEAK):
        return True
    numbers = [int(cell) for cell in record if cell.isdecimal() and len(cell) < 6]
    if len(numbers) < 2 or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        return False
    has_integer_body = all(
        other.isdecimal()
        for row in below
        if len(grid.records[row]) == len(record)
        for cell, other in zip(record, grid.records[row], strict=True)
        if cell.isdecimal()
    )
    is_unambiguous = len(numbers) > 4 or (not has_integer_body and (numbers[0] == 0 or len(numbers) > 2))
    return is_unambiguous and all(cell.isdecimal() or not _VALUE.fullmatch(cell) for cell in record)


def _has_group_names(record: Record) -> bool:
    """Return whether a sparse record above the header names groups of columns, and is not a title."""
    cells = list(filter(None, record))
    is_title = bool(record[0]) and (len(cells) == 1 or record[0].endswith(":"))
    return not is_title and not any(map(_VALUE.fullmatch, cells))


def _join_header_rows(rows: Sequence[Record], request: OpenRequest) -> Sequence[str]:
    """Return the first row that names every column, or else join as many rows as make the names unique."""
    named_columns = [column for column, cells in enumerate(zip(*rows, strict=True)) if any(cells)]
    complete = [
        row for row in rows if len({row[column] for column in named_columns} - {""}) == len(named_columns)
    ]
    if complete or len(rows) == 1:
        expected_names = {name.casefold() for name in request.header_names}
        return max(complete or rows, key=lambda row: not expected_names.isdisjoint(map(str.casefold, row)))
    names = [""] * len(rows[0])
    for depth, row in enumerate(rows):
        counts, upper_names, item = Counter(names), list(names), ""
        for column, cell in enumerate(row):
            # A name spans the blank cells after it, within its own group.
            is_spanned = (
                column > 0
                and upper_names[column] == upper_names[column - 1]
                and any(lower[column] for lower in rows[depth + 1 :])
            )
            item = cell or (item if is_spanned else "")
            if item and (not names[column] or counts[names[column]] > 1):
                names[column] = " - ".join(filter(None, (names[column], item)))
    return names


def _make_column_names(
    header: Record, body: Sequence[Record], column_count: int, request: OpenRequest, quoted: bool
) -> tuple[str, ...]:
    """Return the column names. R omits the row name column from the header."""
    cells = list(header)
    if len(cells) == column_count - 1:
        ends_blank = not any(record[-1] for record in body)
        first_cells = [record[0] for record in body]
        has_row_names = len(set(first_cells)) == len(first_cells) and (
            quoted or (column_count > 2 and len(first_cells) > 2)
        )
        if not (ends_blank or has_row_names):
            raise LusiError(
                f"{request.path}: the header has {len(cells)} names, and the rows have {column_count} cells. "
                "Add the missing name, or quote the cells that hold the delimiter."
            )
        cells.insert(len(cells) if ends_blank else 0, "")
    if len(cells) < column_count or any(cells[column_count:]):
        raise LusiError(
            f"{request.path}: the header has {len(header)} names, and most rows have {column_count} cells. "
            "Check the header, or set `delimiter`, `skip_rows` or `header`."
        )
    return make_unique_names([cells[0] or ROW_NAME_COLUMN, *cells[1:column_count]])


def detect_footer(
    records: Sequence[Record], column_count: int, missing_markers: Collection[str]
) -> tuple[int, tuple[str, ...]]:
    """Return the index at which the footer starts in the last `records` of a table, and a note about it.

    A footer starts with a record that is clearly a note, and contains no record that is clearly data.
    """
    grid, end = _Grid(records, column_count, missing_markers), len(records)
    spanning, doubtful_count = set(grid.find_spanning_records()), 0
    for index in reversed(range(len(records))):
        if not any(record := records[index]):
            end = index if end == index + 1 < len(records) else end
            continue
        evidence = grid.compare_record(index, range(index - 1, -1, -1))
        match_count, mismatch_count = evidence.count(_MATCH), evidence.count(_STRONG)
        is_row = len(record) >= column_count and not any(record[column_count:])
        if is_row and (match_count > mismatch_count or (index in spanning and not mismatch_count)):
            doubtful_count += 1
            if match_count > 1 or index in spanning or doubtful_count > _MAX_DOUBTFUL_RECORDS:
                break
            continue
        is_sparse = not is_row or grid.count_cells(index) <= column_count - 2
        is_separated = index > 0 and not any(records[index - 1])
        has_phrase = any(_classify_cell(cell[:200]) in _PHRASE_TYPES for cell in record)
        is_note = has_phrase and match_count <= is_sparse and (is_sparse or _NOTE.match(record[0]))
        if (is_note and (mismatch_count or (is_sparse and _NOTE.match(record[0])))) or (
            not match_count and (is_separated or end == index + 1 < len(records))
        ):
            end = index
    else:
        return len(records), ()
    words = [cell for record in records[end:] for cell in record if any(map(str.isalnum, cell))]
    return end, tuple(f"Skipped the notes under the table, from {cell[:40]!r}." for cell in words[:1])
