"""File utilities: atomic writes, directory listing and escaping of CSV formulas."""

import os
import re
import shutil
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from lusi_engine.errors import LusiError

__all__ = ["escape_formula", "iterate_visible_files", "make_directory", "write_atomically", "write_text"]

_FORMULA_PATTERN = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_SIGNED_NUMBER_PATTERN = re.compile(r"[+-](\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?|[+-]", re.ASCII)


@contextmanager
def write_atomically(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block exits without an exception.

    If `private` is true, only the owner can read the file, from its creation onwards.
    """
    if path.exists() and not path.is_file():
        if path.is_dir():
            raise LusiError(f"Cannot write {path}: it is a directory.")
        yield path  # A pipe or a device is written to, never replaced.
        return
    target = path.resolve()
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        try:
            temporary_path.touch(0o600 if private else 0o666)
            if target.exists() and not private:
                shutil.copymode(target, temporary_path)
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise LusiError(f"Cannot write {path}: {error.strerror or error}.") from None


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def make_directory(directory: Path) -> None:
    """Create `directory` if it is missing, and raise `LusiError` if it is not writable."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        verb = "write to" if directory.exists() else "make"
        raise LusiError(f"Cannot {verb} the directory {directory}: {reason}.") from None


def iterate_visible_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` in sorted order, skipping names that start with "." or "_"."""
    for path in sorted(directory.iterdir()):
        if not path.name.startswith((".", "_")) or (path.is_dir() and "=" in path.name):
            if not path.is_dir():
                yield path
            elif not directory.resolve().is_relative_to(path.resolve()):
                # A symbolic link may point to an ancestor.
                yield from iterate_visible_files(path)


def find_dominant_suffix(directory: Path) -> str | None:
    """Return the most frequent suffix among the first 100 files of `directory`."""
    counts = Counter(path.suffix.lower() for path in islice(iterate_visible_files(directory), 100))
    return max(counts, key=counts.__getitem__, default=None)


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text`. Numbers and a bare sign are unchanged."""
    return f"'{text}" if _FORMULA_PATTERN.match(text) and not _SIGNED_NUMBER_PATTERN.fullmatch(text) else text
