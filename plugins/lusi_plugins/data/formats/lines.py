"""Text files as UTF-8 blocks of complete lines.

A quoted cell that spans lines is distinguished from an unmatched quote, which would absorb the following
rows.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lusi_engine import Array, LusiError, limits
from lusi_engine.errors import format_bytes
from lusi_plugins.data.formats.source import (
    BLOCK_BYTES,
    OpenRequest,
    check_decompressed_size,
    is_compressed,
    open_decompressed,
)

Bytes = bytes | bytearray

_OPEN_CELL = re.compile(rb'(?:^|[^\w"\'])"(?:[^"]|"")*+\Z')
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_COUNT_CHUNK_BYTES = 2**18

_HEAD_BYTES = 2**16
_HEAD_LINES = 60
_TAIL_BYTES, _TAIL_LINES = 2**18, 500


def count_byte(block: Bytes, byte: bytes, end: int | None = None) -> int:
    """Count `byte` in `block[:end]`, several times faster than `bytes.count`."""
    codes = np.frombuffer(block, np.uint8)[:end]
    return sum(
        int(np.count_nonzero(codes[start : start + _COUNT_CHUNK_BYTES] == ord(byte)))
        for start in range(0, len(codes), _COUNT_CHUNK_BYTES)
    )


def _detect_newline(block: Bytes) -> bytes:
    return b"\n" if b"\n" in block else b"\r"


def find_last_row_end(block: Bytes, quoted: bool) -> int:
    """Return the end of the last complete line or, if `quoted`, of the last one outside a quoted cell."""
    newline = _detect_newline(block)
    last = block.rfind(newline, 0, len(block) - (newline == b"\r")) + 1
    if not (quoted and b'"' in block and count_byte(block, b'"', last) % 2):
        return last
    ends = _find_byte(block, newline) + 1
    end = int(ends[(np.searchsorted(_find_byte(block, b'"'), ends) % 2 == 0) & (ends < last)].max(initial=0))
    # The unmatched quote may also be inside an unquoted cell, as in 5'10".
    return end if _OPEN_CELL.search(block[end : block.index(newline, end)]) else last


def can_have_merged_rows(block: Bytes, table: pa.Table, delimiter: str) -> bool:
    """Return whether unmatched quotes may have merged rows into one cell of `table`, parsed from `block`."""
    newline = _detect_newline(block)
    if len(table) >= count_byte(block, newline) + (not block.endswith(newline)):
        return False
    if not _are_quotes_well_formed(block, delimiter):
        return True
    for name in (field.name for field in table.schema if field.type == pa.string()):
        # Merged rows contain delimiters, whereas prose has a space after each one.
        has_many_delimiters = pc.greater_equal(
            pc.count_substring(table[name], delimiter), table.num_columns - 1
        )
        if not pc.any(has_many_delimiters).as_py():
            continue
        suspects = table.filter(
            pc.and_not(has_many_delimiters, pc.match_substring(table[name], f"{delimiter} "))
        )
        suspects = suspects.filter(pc.match_substring(suspects[name], newline.decode()))
        records = zip(*(column.to_pylist() for column in suspects.columns), strict=True)
        if any(
            contains_merged_rows(["" if cell is None else str(cell) for cell in cells], delimiter)
            for cells in records
        ):
            return True
    return False


def has_padded_quotes(block: Bytes, delimiter: str) -> bool:
    """Return whether a space precedes an opening quote. The same bytes inside a quoted text do not count."""
    return any(part.endswith(f"{delimiter} ".encode()) for part in block.split(b'"')[:-1:2])


def _are_quotes_well_formed(block: Bytes, delimiter: str) -> bool:
    """Return whether each closing quote ends its cell.

    Arrow would continue the cell after one that does not.
    """
    after = _find_byte(block, b'"')[1::2] + 1
    following = np.frombuffer(block, np.uint8)[after[after < len(block)]]
    return bool(np.isin(following, list(f'"\r\n{delimiter}'.encode())).all())


def contains_merged_rows(cells: Sequence[str], delimiter: str) -> bool:
    """Return whether a multi-line cell is actually several rows between two unmatched quotes.

    Without the quotes, each line would then be a row with numbers in the same columns as the others.
    """
    for index, cell in enumerate(cells):
        if "\n" not in cell and "\r" not in cell:
            continue
        if len(cells) == 1 or delimiter == " " or f"{delimiter} " in cell:  # Prose has spaces after commas.
            return False
        rows = [line.split(delimiter) for line in re.split(r"[\r\n]+", cell)]
        rows[0][:0] = cells[:index]
        rows[-1].extend(cells[index + 1 :])
        if all(len(row) == len(cells) for row in rows):
            numeric = (
                {bool(_NUMBER.fullmatch(text)) for text in column if text}
                for column in zip(*rows, strict=True)
            )
            return len(rows) > 4 or all(len(kinds) < 2 for kinds in numeric)
    return False


def _find_byte(block: Bytes, byte: bytes) -> Array:
    return np.flatnonzero(np.frombuffer(block, np.uint8) == ord(byte))


def iterate_line_blocks(
    request: OpenRequest, size: int, start: int = 0, quoted: bool = False
) -> Iterator[tuple[int, bytearray]]:
    """Yield (offset, block) for blocks of about `size` bytes.

    Passing the offset as `start` reaches the block.

    With `quoted`, no block ends inside a quoted cell.
    """
    path, seekable = request.path, _is_seekable(request)
    with open_decompressed(path) as stream:
        stream = _prepare_stream(request, stream, start)
        if seekable:
            size = min(size, path.stat().st_size + 1)
        size = min(size, limits.LINE_BYTES + 1)  # So that a line above the limit cannot fit in a block.
        position, remainder, ended = start, bytearray(), False
        while not ended:
            block = bytearray(max(size, min(2 * len(remainder), limits.LINE_BYTES + 1)))
            block[: len(remainder)] = remainder
            ended = _fill_block(request, block, len(remainder), stream)
            block = _double_escaped_quotes(request, block)
            end = len(block) if ended else find_last_row_end(block, quoted)
            if len(block) - end > limits.LINE_BYTES:
                raise _make_length_error(request, block[end:])
            if is_compressed(path):
                check_decompressed_size(path, position + end)
            remainder = block[end:]
            del block[end:]
            if end:
                yield position if seekable else 0, block
            position += end


def _fill_block(request: OpenRequest, block: bytearray, offset: int, stream: Any) -> bool:
    """Fill `block` from `offset`. If the stream ends first, truncate the block and return True."""
    while offset < len(block):
        try:
            count = stream.readinto(memoryview(block)[offset:])
        except UnicodeError:
            raise _make_encoding_error(request) from None
        if not count:
            del block[offset:]
            return True
        offset += count
    return False


def _make_length_error(request: OpenRequest, remainder: Bytes) -> LusiError:
    limit = f"longer than the limit of {format_bytes(limits.LINE_BYTES)}"
    if b"\n" in remainder:
        return LusiError(f"{request.path} has a quote that is not closed, or a quoted cell {limit}.")
    return LusiError(f"{request.path} has a line {limit}. Shorten it, or save the table as Parquet.")


def read_head(request: OpenRequest) -> bytes:
    """Return enough leading lines to detect the file's layout."""
    head, line_count = bytearray(), 0
    with closing(iterate_line_blocks(request, _HEAD_BYTES, quoted=True)) as blocks:  # type: ignore[type-var]
        for _, block in blocks:
            head += block
            line_count += len(block.splitlines())
            if line_count > _HEAD_LINES + (request.skip_rows or 0) or len(head) > BLOCK_BYTES:
                break
    if head.count(b"\0", 0, 100) > 3:
        raise _make_encoding_error(request)
    return bytes(head)


def read_tail(request: OpenRequest, start: int) -> tuple[int, list[bytes]]:
    """Return the byte offset and the lines of the end of the text, beginning no earlier than `start`."""
    offset = max(start, request.path.stat().st_size - _TAIL_BYTES) if _is_seekable(request) else 0
    end, tail = offset, bytearray()
    with open_decompressed(request.path) as stream:
        stream = _prepare_stream(request, stream, offset)
        is_exhausted = False
        while not is_exhausted:
            is_exhausted = _fill_block(request, chunk := bytearray(_TAIL_BYTES), 0, stream)
            end, tail = end + len(chunk), (tail + chunk)[-_TAIL_BYTES:]
            if is_compressed(request.path):
                check_decompressed_size(request.path, end)
    tail = _double_escaped_quotes(request, tail)
    del tail[: max(0, start - end + len(tail))]
    lines = bytes(tail).splitlines(keepends=True)[end - len(tail) > start :][
        -_TAIL_LINES:
    ]  # Skips a cut line.
    return end - sum(map(len, lines)), lines


def _double_escaped_quotes(request: OpenRequest, block: bytearray) -> bytearray:
    """Rewrite backslash-escaped quotes as doubled quotes, which have the same length."""
    if not request.has_backslash_quotes:
        return block
    return bytearray(re.sub(rb'\\[\\"]', lambda match: b'""' if match[0] == b'\\"' else match[0], block))


def _is_seekable(request: OpenRequest) -> bool:
    return codecs.lookup(request.encoding).name == "utf-8" and not is_compressed(request.path)


def _prepare_stream(request: OpenRequest, stream: Any, start: int) -> Any:
    """Return `stream` as UTF-8, positioned at `start` if it is seekable."""
    if _is_seekable(request):
        stream.seek(start)
    elif codecs.lookup(request.encoding).name != "utf-8":
        return pa.transcoding_input_stream(pa.input_stream(stream), request.encoding, "utf-8")
    return stream


def estimate_block_bytes(request: OpenRequest, head: bytes) -> int:
    return min(BLOCK_BYTES, request.block_rows * len(head) // max(1, len(head.splitlines())) + 1)


def decode_block(request: OpenRequest, block: Bytes) -> str:
    try:
        return block.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise _make_encoding_error(request) from None


def iterate_numbered_lines(request: OpenRequest) -> Iterator[tuple[int, bytearray]]:
    lines = (
        line for _, block in iterate_line_blocks(request, 2**20) for line in block.splitlines(keepends=True)
    )
    return enumerate(lines, 1)


def _make_encoding_error(request: OpenRequest) -> LusiError:
    return LusiError(
        f"{request.path} is not {request.encoding.upper()} text. Set `encoding`: cp1252 for Excel's default "
        "CSV, utf-16 for its Unicode text. Or save the file as UTF-8."
    )
