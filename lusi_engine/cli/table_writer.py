"""Streaming output of prediction tables as CSV, TSV or Parquet, one batch of rows at a time."""

import gzip
import io
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

import attrs
import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from lusi_engine.files import escape_formula, write_atomically

_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
_BATCH_CELLS = 200_000


@contextmanager
def open_table_writer(path: Path | None) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a function that writes one batch: a dict of numpy or Arrow columns by name.

    The file is created, or the rows are printed if `path` is None, only if the block exits without an error.
    """
    suffixes = [suffix.lower() for suffix in path.suffixes] if path else []
    with ExitStack() as stack:
        if path is None:
            spool = stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8", newline=""))
            yield _DelimitedWriter(spool, ",").write_batch
            spool.seek(0)
            shutil.copyfileobj(spool, sys.stdout)
        elif suffixes[-1:] in ([".parquet"], [".pq"]):
            yield _ParquetWriter(stack.enter_context(write_atomically(path)), stack).write_batch
        else:
            file: Any = stack.enter_context(stack.enter_context(write_atomically(path)).open("wb"))
            if suffixes[-1:] == [".gz"]:  # The gzip header has the final file name, and no timestamp.
                file = gzip.GzipFile(path.name, "wb", fileobj=file, mtime=0)
            text = stack.enter_context(io.TextIOWrapper(file, encoding="utf-8", newline=""))
            yield _DelimitedWriter(text, "\t" if ".tsv" in suffixes else ",").write_batch


def _format_cell(value: Any) -> str:
    text = "" if value is None else escape_formula(str(value))
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _format_column(column: Any) -> Iterator[str]:
    values = column.tolist()
    if not isinstance(column, np.ndarray):
        return map(_format_cell, values)
    return map(repr if column.dtype.kind == "f" else cache(_format_cell), values)


@attrs.define
class _DelimitedWriter:
    file: IO[str]
    delimiter: str
    has_written_header: bool = False

    def write_batch(self, columns: Mapping[str, Any]) -> None:
        if not self.has_written_header:
            self.file.write(self.delimiter.join(map(_format_cell, columns)) + "\n")
            self.has_written_header = True
        batch_size = _BATCH_CELLS // len(columns) + 1
        for start in range(0, len(next(iter(columns.values()))), batch_size):
            cells = [_format_column(column[start : start + batch_size]) for column in columns.values()]
            self.file.write("\n".join(map(self.delimiter.join, zip(*cells, strict=True))) + "\n")


@attrs.define
class _ParquetWriter:
    path: Path
    stack: ExitStack
    writer: Any = None

    def write_batch(self, columns: Mapping[str, Any]) -> None:

        table = pa.table(dict(columns))
        if self.writer is None:
            self.writer = self.stack.enter_context(pq.ParquetWriter(self.path, table.schema))
        self.writer.write_table(table.cast(self.writer.schema))
