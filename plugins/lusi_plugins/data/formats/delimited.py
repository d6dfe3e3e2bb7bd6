"""CSV, TSV and whitespace-delimited files."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import attrs
import pyarrow as pa
import pyarrow.csv

from lusi_engine import LusiError
from lusi_engine.parsing import detect_decimal_separators, make_strict_number_pattern
from lusi_plugins.data.formats.layout import detect_footer, detect_header
from lusi_plugins.data.formats.lines import (
    Bytes,
    can_have_merged_rows,
    contains_merged_rows,
    count_byte,
    decode_block,
    estimate_block_bytes,
    has_padded_quotes,
    iterate_line_blocks,
    iterate_numbered_lines,
    read_head,
    read_tail,
)
from lusi_plugins.data.formats.records import (
    DELIMITER_NAMES,
    detect_delimiter,
    is_blank,
    split_head,
    split_records,
)
from lusi_plugins.data.formats.source import OpenRequest, TableBlock, TableSource, make_string_table

_TYPED_RECORDS = 200  # These determine the decimal separator and Arrow's column types.
# Either two survey answers or a decimal number.
_AMBIGUOUS_PAIRS = {f"{a},{b}" for a in range(10) for b in range(10)}
# Within a quoted cell, and followed by text, so that the quote cannot be the closing one.
_BACKSLASH_QUOTE = re.compile(rb'(?m)(^|[,;\t|])"[^"\n]*\\"[^",;\t|\r\n]')
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?")


@attrs.frozen(kw_only=True)
class DelimitedSource(TableSource):
    request: OpenRequest
    delimiter: str
    skipped_lines: int
    skipped_bytes: int
    end_offset: int  # The byte at which the footer starts, or the size of the text.
    block_bytes: int
    arrow_types: dict[str, str]  # The columns that Arrow may convert while reading.
    has_padded_quotes: bool  # Whether spaces precede quotes, which Arrow would treat as text.

    def skip_type_conversion(self, names: Collection[str] | None = None) -> DelimitedSource:
        arrow_types = {
            name: arrow_type
            for name, arrow_type in self.arrow_types.items()
            if names is not None and name not in names
        }
        return attrs.evolve(self, arrow_types=arrow_types)

    def rename_columns(self, names: tuple[str, ...]) -> DelimitedSource:
        new_names = dict(zip(self.names, names, strict=True))
        return attrs.evolve(
            self,
            names=names,
            arrow_types={new_names[name]: arrow_type for name, arrow_type in self.arrow_types.items()},
        )

    def iterate_blocks(self, start: int = 0) -> Iterator[TableBlock]:
        position = start
        for offset, block in iterate_line_blocks(self.request, self.block_bytes, start, quoted=True):
            if position >= self.end_offset:
                break
            size = len(block)
            del block[self.end_offset - position :]
            del block[: max(0, self.skipped_bytes - position)]
            position += size
            yield TableBlock(self._parse_block(block), offset)

    def locate_row(self, row: int) -> str:
        rows = (
            line
            for line, cells in self._iterate_records()
            if not is_blank(cells) or len(cells) == len(self.names)
        )
        return f"line {next(itertools.islice(rows, row, None), '?')}"

    def _parse_block(self, block: Bytes) -> pa.Table:
        """Parse well-formed blocks with Arrow, which is fastest, and all others with the csv module."""
        quoted = b'"' in block
        if not (self.has_padded_quotes or (quoted and count_byte(block, b'"') % 2)):
            for arrow_types in (self.arrow_types, {}) if self.arrow_types else ({},):
                with suppress(pa.ArrowInvalid):
                    table = self._parse_with_arrow(block, arrow_types, quoted)
                    if not (quoted and can_have_merged_rows(block, table, self.delimiter)):
                        return table
                    break
        try:
            records = split_records(
                io.StringIO(decode_block(self.request, block), newline=None), self.delimiter
            )
            return make_string_table(
                [row for _, cells in records if (row := self._validate_record(cells))], self.names
            )
        except csv.Error:
            raise self._find_first_error() from None

    def _parse_with_arrow(self, block: Bytes, arrow_types: dict[str, str], quoted: bool) -> pa.Table:
        return pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(column_names=self.names, block_size=max(2**20, 400 * len(self.names))),
            pyarrow.csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=quoted),
            pyarrow.csv.ConvertOptions(
                column_types={name: arrow_types.get(name, "string") for name in self.names},
                null_values=list(self.request.missing_markers),
                decimal_point=self.decimal or ".",
            ),
        )

    def _validate_record(self, cells: list[str]) -> list[str]:
        column_count = len(self.names)
        if len(cells) != column_count and is_blank(cells):
            return []
        if len(cells) < column_count or not is_blank(cells[column_count:]):
            raise csv.Error(
                f"it has {len(cells)} cell{'s' * (len(cells) > 1)}, and the table has {column_count} columns"
            )
        if "\n" in "".join(cells) and contains_merged_rows(cells[:column_count], self.delimiter):
            raise csv.Error("a quote is not closed on it, so that the next rows would be part of its cell")
        return cells[:column_count]

    def _iterate_records(self) -> Iterator[tuple[int, list[str]]]:
        lines = itertools.islice(iterate_numbered_lines(self.request), self.skipped_lines, None)
        for line, cells in split_records(
            (decode_block(self.request, text).rstrip("\r\n") + "\n" for _, text in lines), self.delimiter
        ):
            if cells:
                yield self.skipped_lines + line, cells

    def _find_first_error(self) -> LusiError:
        line = self.skipped_lines
        try:
            for line, cells in self._iterate_records():
                try:
                    self._validate_record(cells)
                except csv.Error as error:
                    hint = "Correct or delete the line, and quote any cell that contains the delimiter."
                    return LusiError(f"{self.path}, line {line}: {error}. {hint}")
        except csv.Error as error:
            return LusiError(f"{self.path}, after line {line}: {error}. Look for a quote that is not closed.")
        return LusiError(f"{self.path} has a quote inside an unquoted cell. Quote that cell.")


def open_delimited(request: OpenRequest, head: bytes) -> DelimitedSource:
    if b'\\"' in head and _BACKSLASH_QUOTE.search(head):
        head = read_head(request := attrs.evolve(request, has_backslash_quotes=True))
    raw_lines = head.splitlines(keepends=True)
    skipped = request.skip_rows or 0
    lines = [decode_block(request, line) for line in raw_lines[skipped:]]
    delimiter = detect_delimiter(request, head, lines)
    records_by_line = split_head(lines, delimiter)
    records = list(records_by_line.values())
    header = detect_header(records, request, all(line.startswith('"') for line in lines[:2]))
    skipped += [*records_by_line, len(lines)][header.first_data_index]
    skipped_bytes = sum(map(len, raw_lines[:skipped])) or 3 * head.startswith(codecs.BOM_UTF8)
    end_offset, footer_notes = _locate_footer(request, delimiter, len(header.names), skipped_bytes)
    line_offsets = list(itertools.accumulate(map(len, raw_lines), initial=0))[request.skip_rows or 0 :]
    body = [
        record
        for line, record in list(records_by_line.items())[header.first_data_index :][:_TYPED_RECORDS]
        if line_offsets[line] < end_offset and len(record) == len(header.names) and any(record)
    ]
    ambiguous = _AMBIGUOUS_PAIRS if delimiter == "," else ()
    separators = detect_decimal_separators(
        cell for record in body for cell in record if cell not in ambiguous
    )
    decimal = request.decimal or (separators.pop() if len(separators) == 1 else None)
    description = f"Cells are separated by {DELIMITER_NAMES.get(delimiter, repr(delimiter))}"
    return DelimitedSource(
        path=request.path,
        names=header.names,
        has_header=header.is_present,
        decimal=decimal,
        notes=(f"{description}{', with decimal commas' * (decimal == ',')}.", *header.notes, *footer_notes),
        request=request,
        delimiter=delimiter,
        skipped_lines=skipped,
        skipped_bytes=skipped_bytes,
        end_offset=end_offset,
        block_bytes=estimate_block_bytes(request, head),
        arrow_types=_infer_arrow_types(header.names, body, request.missing_markers, decimal or "."),
        has_padded_quotes=delimiter != " " and has_padded_quotes(head, delimiter),
    )


def _locate_footer(
    request: OpenRequest, delimiter: str, column_count: int, start: int
) -> tuple[int, tuple[str, ...]]:
    """Return the byte offset at which the data that begins at `start` ends, and a note on any footer."""
    offset, raw_lines = read_tail(request, start)
    records = split_head([decode_block(request, line) for line in raw_lines], delimiter, count=None)
    end, notes = detect_footer(list(records.values()), column_count, request.missing_markers)
    return offset + sum(map(len, raw_lines[: [*records, len(raw_lines)][end]])), notes


def _infer_arrow_types(
    names: Sequence[str],
    body: Sequence[Sequence[str]],
    missing_markers: Sequence[str],
    decimal_separator: str,
) -> dict[str, str]:
    patterns = {
        "float64": re.compile(make_strict_number_pattern(decimal_separator)),
        "timestamp[us]": _ISO_DATE,
    }
    columns = [set(column).difference(missing_markers) for column in zip(*body, strict=True)]
    return {
        name: arrow_type
        for name, cells in zip(names, columns, strict=False)
        for arrow_type, pattern in patterns.items()
        if cells and all(map(pattern.fullmatch, cells))
    }
