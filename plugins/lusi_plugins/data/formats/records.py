"""Splitting of delimited text into records, and detection of the delimiter."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from lusi_engine import LusiError, limits
from lusi_plugins.data.formats.layout import find_column_count
from lusi_plugins.data.formats.source import OpenRequest

DELIMITER_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}

_HEAD_RECORDS = 400
_QUOTED_CELL = re.compile(r'\s*"(?:[^"]|"")*+"\s*')
_SPACED_NUMBERS = re.compile(r"(^| )[-\d.]*\d\.?  +-?[\d.]+( |$)|\d\.\d+ -?[\d.]+ -?[\d.]+( |$)")


def detect_delimiter(request: OpenRequest, head: bytes, lines: Sequence[str]) -> str:
    """Return the delimiter that gives the most rows of equal length among `lines`."""
    candidates = request.delimiter or [
        candidate for candidate in DELIMITER_NAMES if candidate in ", " or candidate.encode() in head
    ]
    layouts = {candidate: list(split_head(lines, candidate).values()) for candidate in candidates}
    scores = {
        candidate: _score_delimiter(candidate, records)
        for candidate, records in layouts.items()
        if any(map(any, records))
    }
    if not scores:
        raise LusiError(f"{request.path} has no rows, or a quote in its first row is not closed.")
    return max(scores, key=scores.__getitem__)


def _score_delimiter(delimiter: str, records: Sequence[Sequence[str]]) -> float:
    """Return the fraction of rows of equal length, discounted for delimiters that also occur in cells."""
    column_count, fraction = find_column_count(records)
    if column_count == 1:
        return 0.3 * fraction + 0.01 * (delimiter == ",")
    if delimiter == " ":  # Below a one-word name, a few words are one column.
        return fraction * (0.25 if len(next(filter(any, records))) == 1 and column_count < 4 else 0.6)
    unsplit = [bool(_SPACED_NUMBERS.search(record[0][:200])) for record in records if any(record)]
    return fraction * (0.5 if 2 * sum(unsplit) > len(unsplit) else 0.99 if delimiter == "," else 1)


def split_head(
    lines: Sequence[str], delimiter: str, count: int | None = _HEAD_RECORDS
) -> dict[int, list[str]]:
    """Return the first `count` records with stripped cells, by line index, tolerating malformed quotes."""
    records = {}
    with suppress(csv.Error):
        for line, cells in itertools.islice(split_records(lines, delimiter, strict=False), count):
            records[line - 1] = [cell.strip() for cell in cells]
    last = next(reversed(records), len(lines))
    if len(records) != count and last < len(lines) - 1 and "".join(lines[last:]).count('"') % 2:
        # An unclosed quote absorbed the remaining lines. Parsing reports it once the layout is known.
        rest = split_head([line.replace('"', "") for line in lines[last:]], delimiter, count)
        records |= {last + line: cells for line, cells in rest.items()}
    return records


def split_records(
    lines: Iterable[str], delimiter: str, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yield (starting line number, cells) for each record. An empty line has no cells."""
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    elif delimiter == "\t":
        lines = _escape_literal_quotes(lines)
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_BYTES))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    for cells in reader:
        yield line, cells
        line = reader.line_num + 1


def _escape_literal_quotes(lines: Iterable[str]) -> Iterator[str]:
    """Quote the cells with an unpaired quote where tabs alone determine the rows: many TSV files never
    quote.
    """
    lines, lookahead = itertools.tee(lines)
    counts = [line.count("\t") for line in itertools.islice(lookahead, _HEAD_RECORDS) if '"' not in line]
    tab_count = max(counts, default=0)
    del lookahead  # Otherwise tee would buffer every line for it.
    is_inside_quotes = False
    for line, following in itertools.pairwise(itertools.chain(lines, [""])):
        if '"' in line:
            is_row = line.count("\t") == tab_count and (not following or following.count("\t") == tab_count)
            if is_row and tab_count and not is_inside_quotes:
                line = "\t".join(map(_escape_cell, line.rstrip("\r\n").split("\t"))) + "\n"
            else:
                is_inside_quotes ^= line.count('"') % 2 == 1
        yield line


def _escape_cell(cell: str) -> str:
    is_literal = cell.lstrip().startswith('"') and not _QUOTED_CELL.fullmatch(cell)
    return '"' + cell.replace('"', '""') + '"' if is_literal else cell


def is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()
