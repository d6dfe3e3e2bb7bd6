"""The interface that every table format implements, and size-limited access to possibly compressed files.

A source provides named columns in blocks of rows, and the metadata that the file declares. A cell has the
type that the file assigns: number, timestamp, date, time, duration, boolean or string. A null is a missing
value. Strings are interpreted later, by `lusi_engine.parsing`.
"""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from compression.zstd import ZstdError
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar

import attrs
import pyarrow as pa

from lusi_engine import LusiError, limits
from lusi_engine.errors import format_bytes
from lusi_engine.parsing import ExclusionReason

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip", ".zst")

BLOCK_CELLS = 5_000_000
BLOCK_BYTES = 24 * 2**20  # Above 32 MiB, the allocator would request fresh pages from the OS for every block.


@contextmanager
def wrap_read_errors(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """Convert the errors of a damaged or missing file, and `errors`, to `LusiError`."""
    caught: tuple[type[Exception], ...] = (
        OSError,
        EOFError,
        zlib.error,
        lzma.LZMAError,
        ZstdError,
        zipfile.BadZipFile,
        *errors,
    )
    try:
        yield
    except LusiError:
        raise
    except caught as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise LusiError(f"Cannot read {path}: {reason}.") from None


def check_file(path: Path) -> None:
    with wrap_read_errors(path):
        size = path.stat().st_size
    if not path.is_file():
        raise LusiError(f"{path} is a directory or a pipe, and a regular file is required.")
    if not size:
        raise LusiError(f"{path} is empty.")


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSED_SUFFIXES


def check_decompressed_size(path: Path, size: int) -> None:
    if size > limits.UNPACKED_BYTES:
        raise LusiError(
            f"{path} unpacks to more than the limit of {format_bytes(limits.UNPACKED_BYTES)}. "
            "Unpack it first, or convert it to Parquet."
        )


def check_archive(path: Path, bytes_per_byte: int) -> None:
    """Reject a zip archive whose contents exceed the size limit or the memory budget."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    check_decompressed_size(path, size)
    limits.check_memory(f"Unpacking {path}", size * bytes_per_byte, "Parquet and CSV can be streamed.")


@contextmanager
def open_decompressed(path: Path) -> Iterator[Any]:
    """Open a binary stream of the file, decompressed according to its suffix."""
    with wrap_read_errors(path), ExitStack() as stack:
        suffix = path.suffix.lower()
        if suffix == ".zip":
            # Raised for a password or an unknown compression method.
            stack.enter_context(wrap_read_errors(path, RuntimeError))
            archive = stack.enter_context(zipfile.ZipFile(path))
            members = [m for m in archive.infolist() if not (m.is_dir() or m.filename.startswith("__MACOSX"))]
            if len(members) != 1:
                raise LusiError(f"{path} holds {len(members)} files. Unpack it, and name the one to read.")
            check_decompressed_size(path, members[0].file_size)
            stream: Any = archive.open(members[0])
        elif suffix == ".zst":
            stream = pa.input_stream(str(path), compression="zstd")
        else:
            openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
            stream = openers.get(suffix, open)(path, "rb")
        yield stack.enter_context(stream)


@attrs.frozen
class OpenRequest:
    """The path and options for opening a table."""

    path: Path
    block_rows: int = 250_000
    missing_markers: tuple[str, ...] = ("",)
    header_names: tuple[str, ...] = ()  # Names that identify a row as the header.
    required_columns: tuple[str, ...] = ()  # Columns that the table must have. They select the sheet.
    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    has_backslash_quotes: bool = False  # Whether a quote inside a quoted cell is written \" and not "".
    skip_rows: int | None = None
    sheet: str | None = None
    preferred_sheet: str | None = None  # The sheet of the fit, which is tried first.


@attrs.frozen(eq=False)
class TableBlock:
    table: pa.Table
    start: int = 0  # The `start` at which `iterate_blocks` reaches this block: a byte offset or a row group.


@attrs.frozen(kw_only=True)
class TableSource:
    """An open table. Except for `InMemorySource`, it is cheap to pickle for another process."""

    path: Path
    names: tuple[str, ...]
    row_count: int | None = None  # If the format declares it.
    has_header: bool = True
    target: str | None = None  # If the format declares it.
    delimiter: str | None = None
    decimal: str | None = None  # The decimal separator, if the format or the first rows determine it.
    declared_types: dict[str, str] = attrs.field(factory=dict)  # By column name.
    # Valid levels that are never missing values, even "NA".
    declared_levels: dict[str, tuple[str, ...]] = attrs.field(factory=dict)
    # The columns declared not to be features, with the reasons.
    excluded_columns: dict[str, ExclusionReason] = attrs.field(factory=dict)
    weight_column: str | None = None  # Sample weights. It is also in `excluded_columns`.
    sheet: str | None = None  # The sheet that was read.
    notes: tuple[str, ...] = ()
    is_sparse: ClassVar[bool] = False  # Whether an absent value is 0.

    def iterate_blocks(self, start: int = 0) -> Iterator[TableBlock]:
        raise NotImplementedError

    def locate_row(self, row: int) -> str:
        """Return the location of the row with index `row`, for an error message."""
        return f"row {row + 1}"

    def skip_type_conversion(self, names: Collection[str] | None = None) -> TableSource:
        """Return this source with the text of the columns `names` (default: all) left unconverted."""
        return self

    def rename_columns(self, names: tuple[str, ...]) -> TableSource:
        return attrs.evolve(self, names=names)

    def can_omit_column(self, name: str) -> bool:
        """Return whether the column `name` can be in the file without being in `names`."""
        return False


@attrs.frozen(kw_only=True)
class InMemorySource(TableSource):
    """A table in a format that cannot be streamed."""

    table: pa.Table
    row_numbers: Sequence[int]
    unit: str = "row"

    def iterate_blocks(self, start: int = 0) -> Iterator[TableBlock]:
        yield TableBlock(self.table.rename_columns(list(self.names)))

    def locate_row(self, row: int) -> str:
        return f"{self.unit} {self.row_numbers[row]}"


def make_string_table(records: Sequence[Sequence[Any]], names: Sequence[str]) -> pa.Table:
    columns = zip(*records, strict=True) if records else [()] * len(names)
    return pa.table([pa.array(column, pa.string()) for column in columns], list(names))


def make_unique_names(cells: Sequence[str]) -> tuple[str, ...]:
    """Return names with normalised whitespace. A blank name becomes columnN, and a duplicate is numbered."""
    names: dict[str, None] = {}
    for position, cell in enumerate(cells, 1):
        name = stem = " ".join(cell.split()) or f"column{position}"
        occurrence = 1
        while name in names:
            occurrence += 1
            name = f"{stem} ({occurrence})"
        names[name] = None
    return tuple(names)
