"""JSON Lines, and JSON arrays of objects. The members of a nested object become columns named outer.inner."""

import codecs
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import attrs
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from lusi_engine import LusiError, limits
from lusi_plugins.data.formats.lines import (
    Bytes,
    decode_block,
    estimate_block_bytes,
    iterate_line_blocks,
    iterate_numbered_lines,
)
from lusi_plugins.data.formats.source import (
    InMemorySource,
    OpenRequest,
    TableBlock,
    TableSource,
    make_string_table,
)

_PARSE_ERRORS = (json.JSONDecodeError, RecursionError, TypeError, UnicodeError)
_LONG_INTEGER = re.compile(rb":\s*-?\d{16,}\s*[,}]")


@attrs.frozen(kw_only=True)
class JsonLinesSource(TableSource):
    request: OpenRequest
    block_bytes: int
    infer_types: bool = True

    def skip_type_conversion(self, names: Collection[str] | None = None) -> JsonLinesSource:
        return attrs.evolve(self, infer_types=self.infer_types and names is not None)

    def iterate_blocks(self, start: int = 0) -> Iterator[TableBlock]:
        for offset, block in iterate_line_blocks(self.request, self.block_bytes, start):
            yield TableBlock(self.parse_block(block), offset)

    def locate_row(self, row: int) -> str:
        return f"line {next(itertools.islice(self._iterate_lines(), row, None))[0]}"

    def can_omit_column(self, name: str) -> bool:
        return name in self._all_names

    @cached_property
    def _all_names(self) -> frozenset[str]:
        """The keys of the entire file. `names` has only those of the first lines."""
        return frozenset(name for block in self.iterate_blocks() for name in block.table.column_names)

    def parse_block(self, block: Bytes) -> pa.Table:
        """Parse with Arrow if each key has one type, and otherwise with the json module, as strings."""
        if self.infer_types:
            with suppress(pa.ArrowException, UnicodeError):
                table = _parse_typed(block.removeprefix(codecs.BOM_UTF8))
                if not (any(map(_has_inexact_integers, table.columns)) and _LONG_INTEGER.search(block)):
                    return table
        try:
            lines = decode_block(self.request, block).replace("\r", "\n").split("\n")
            return _make_table([_load_as_strings(line) for line in lines if line.strip()])
        except _PARSE_ERRORS:
            for number, line in self._iterate_lines():
                try:
                    _make_table([_load_as_strings(decode_block(self.request, line))])
                except _PARSE_ERRORS as error:
                    reason = getattr(error, "msg", error)
                    raise LusiError(f"{self.path}, line {number}: not a JSON object: {reason}.") from None
            raise

    def _iterate_lines(self) -> Iterator[tuple[int, bytearray]]:
        return ((number, line) for number, line in iterate_numbered_lines(self.request) if line.strip())


def open_json_lines(request: OpenRequest, head: bytes) -> JsonLinesSource:
    source = JsonLinesSource(
        path=request.path,
        names=(),
        decimal=request.decimal,
        request=request,
        block_bytes=estimate_block_bytes(request, head),
    )
    table = source.parse_block(head)
    members = [name.rpartition(".") for name in table.column_names]
    by_column = len({outer for outer, _, _ in members}) > 1 and all(row.isdecimal() for _, _, row in members)
    if by_column and len(table) == 1:
        raise LusiError(
            f"{request.path} has an object for each column, and needs one for each row. "
            'In pandas, write it with orient="records".'
        )
    return attrs.evolve(source, names=tuple(table.column_names))


def open_json_array(request: OpenRequest) -> InMemorySource:
    content = bytearray()
    for _, block in iterate_line_blocks(request, limits.LINE_BYTES):
        content += block
        limits.check_memory(f"Reading {request.path}", 10 * len(content), "JSON Lines can be streamed.")
    try:
        table = _make_table(_load_as_strings(decode_block(request, bytes(content))))
    except _PARSE_ERRORS as error:
        raise LusiError(f"{request.path} is not a JSON array of objects: {error}.") from None
    names, row_numbers = tuple(table.column_names), range(1, len(table) + 1)
    return InMemorySource(
        path=request.path,
        names=names,
        decimal=request.decimal,
        table=table,
        row_numbers=row_numbers,
        unit="object",
    )


def _parse_typed(block: Bytes) -> pa.Table:
    table = pyarrow.json.read_json(pa.BufferReader(block))
    if dates := [(field.name, pa.string()) for field in table.schema if pa.types.is_timestamp(field.type)]:
        options = pyarrow.json.ParseOptions(explicit_schema=pa.schema(dates))
        dates_as_text = pyarrow.json.read_json(pa.BufferReader(block), parse_options=options)
        table = dates_as_text.select(table.column_names)
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    table.validate(full=True)
    return table


def _has_inexact_integers(column: pa.ChunkedArray) -> bool:
    """Return whether `column` reaches 2**53.

    Arrow reads integers beyond int64 as floats, merging distinct ones.
    """
    return pa.types.is_floating(column.type) and (pc.max(pc.abs(column)).as_py() or 0) >= 2**53


def _load_as_strings(text: str) -> Any:
    return json.loads(text, parse_float=str, parse_int=str, parse_constant=str)


def _make_table(objects: Sequence[Any]) -> pa.Table:
    records = [dict(_flatten_object(item)) for item in objects]
    names = list(dict.fromkeys(name for record in records for name in record))
    limits.check_count("columns", len(names), limits.COLUMNS)
    return make_string_table([list(map(record.get, names)) for record in records], names)


def _flatten_object(item: Any, prefix: str = "") -> Iterator[tuple[str, str | None]]:
    if not isinstance(item, dict):
        raise TypeError("each row must be in { }")
    for name, value in item.items():
        if isinstance(value, dict):
            yield from _flatten_object(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value if value is None or isinstance(value, str) else json.dumps(value)
