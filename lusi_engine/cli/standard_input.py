"""Standard input as the DATA of a command."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lusi_engine.errors import LusiError

_SUFFIXES_BY_SIGNATURE = {
    b"PAR1": ".parquet",
    b"\x1f\x8b": ".csv.gz",
    b"\x28\xb5\x2f\xfd": ".csv.zst",
    b"PK\x03\x04": ".xlsx",
    b'{"': ".jsonl",
    b"[{": ".json",
}


@contextmanager
def resolve_data_argument(data: str) -> Iterator[str]:
    """Yield `data` or, if it is "-", a temporary copy of standard input with the suffix of its format.

    Readers sniff a file before they parse it, so they cannot read a stream directly.
    """
    if data != "-":
        yield data
        return
    if sys.stdin is None or sys.stdin.isatty():
        raise LusiError("DATA is -, but standard input is not redirected. Pipe a table in, or name a file.")
    if not (head := sys.stdin.buffer.read(4096)):
        raise LusiError("Standard input is empty.")
    start = b"".join(head.removeprefix(b"\xef\xbb\xbf").split())  # JSON may be indented.
    suffixes = (suffix for signature, suffix in _SUFFIXES_BY_SIGNATURE.items() if start.startswith(signature))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"stdin{next(suffixes, '.csv')}")
        with path.open("wb") as file:
            file.write(head)
            shutil.copyfileobj(sys.stdin.buffer, file)
        try:
            yield str(path)
        except LusiError as error:
            raise LusiError(str(error).replace(str(path), "standard input")) from None
