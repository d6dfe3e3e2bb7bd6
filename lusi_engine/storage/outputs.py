"""The check that precedes every output: it must overwrite no input, and no file of another format."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import tomli

from lusi_engine import limits
from lusi_engine.errors import LusiError
from lusi_engine.files import find_dominant_suffix
from lusi_engine.storage.archive import is_lusi_archive

OutputFormat = Literal["model", "table", "pipeline", "report", "json", "onnx", "text"]

_SUFFIXES: dict[OutputFormat, tuple[str, ...]] = {
    "model": (),  # A model is recognised by its content only.
    "table": (".csv", ".tsv", ".gz", ".parquet", ".pq"),
    "pipeline": (".toml",),
    "report": (".html", ".htm"),
    "json": (".json",),
    "onnx": (".onnx",),
    "text": (".md", ".tex", ".svg", ".txt"),
}
_DESCRIPTIONS: dict[OutputFormat, str] = {
    "model": "a lusi-engine model",
    "table": "a table of results",
    "pipeline": "a pipeline",
    "report": "a web page",
    "json": "a JSON file",
    "onnx": "an ONNX model",
    "text": "a text file",
}
# A table with one of these suffixes would not have the format that its name promises.
_NON_TABLE_SUFFIXES = (
    *(".xlsx", ".xls", ".ods", ".json", ".jsonl", ".npz", ".zip", ".bz2", ".xz", ".zst"),
    *(".lusi", ".toml", ".html", ".htm", ".onnx"),
)
_HEAD_BYTES = 2**16


def check_outputs(
    outputs: Iterable[tuple[Path, OutputFormat]],
    inputs: Iterable[Path] = (),
    *,
    feature_names: Collection[str] = (),
    creates_directories: bool = False,
) -> None:
    """Raise `LusiError` if an output cannot be written, or would destroy a file. Call it before long work.

    Parameters
    ----------
    outputs : iterable of (Path, str)
        Each file that will be written, with its format. An existing file may be replaced only if it is empty
        or has that format.
    inputs : iterable of Path, default=()
        The files and directories that the command reads. Files that a TOML input names are inputs too.
    feature_names : collection of str, default=()
        The columns of a model. An existing table that has them all and no prediction is a data set, and is
        never replaced.
    creates_directories : bool, default=False
        Whether the caller creates missing parent directories.
    """
    outputs, inputs = list(outputs), expand_input_paths(inputs)
    if len({path.resolve() for path, _ in outputs}) < len(outputs):
        raise LusiError("The model and the other outputs need a file each.")
    for path, output_format in outputs:
        _check_not_an_input(path, inputs)
        if path.is_dir():
            raise LusiError(f"Cannot write {path}: it is a directory.")
        if not (creates_directories or path.exists() or os.access(path.parent, os.W_OK)):
            raise LusiError(f"Cannot write {path}: its directory is missing or read-only.")
        _check_suffix(path, output_format)
        if path.is_file() and path.stat().st_size:
            _check_replaceable(path, output_format, feature_names)


def infer_output_format(path: Path) -> OutputFormat:
    """Return the format that the suffix of `path` denotes."""
    suffix = path.suffix.lower()
    matches = (output_format for output_format, suffixes in _SUFFIXES.items() if suffix in suffixes)
    return "model" if suffix == ".lusi" else next(matches, "text")


def expand_input_paths(paths: Iterable[Path]) -> list[Path]:
    """Return `paths`, and recursively every existing file that a string in a TOML file among them names."""
    expanded, pending = dict[Path, Path](), list(paths)
    while pending:
        path = pending.pop(0)
        if path.resolve() not in expanded:
            expanded[path.resolve()] = path
            pending += _list_referenced_files(path)
    return list(expanded.values())


def _list_referenced_files(path: Path) -> list[Path]:
    if path.suffix.lower() == ".toml" and path.is_file() and path.stat().st_size <= limits.PIPELINE_BYTES:
        with suppress(OSError, ValueError, RecursionError):  # The file's reader reports invalid content.
            texts = set(_iterate_strings(tomli.loads(path.read_text("utf-8-sig"))))
            candidates = (path.parent / _expand_home(text) for text in sorted(texts))
            return [candidate for candidate in candidates if candidate.is_file()]
    return []


def _expand_home(text: str) -> Path:
    return Path(text).expanduser() if text.startswith("~/") else Path(text)


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def _check_not_an_input(path: Path, inputs: list[Path]) -> None:
    for source in inputs:
        if path.exists() and source.exists() and path.samefile(source):
            raise LusiError(f"{path} is an input of this command. Write to another file.")
        is_inside = source.is_dir() and path.resolve().is_relative_to(source.resolve())
        if is_inside and path.suffix.lower() == find_dominant_suffix(source):
            raise LusiError(f"{path} would be one of the files of {source}. Write to another directory.")


def _check_suffix(path: Path, output_format: OutputFormat) -> None:
    suffix = path.suffix.lower()
    if output_format == "report" and suffix not in _SUFFIXES["report"]:
        raise LusiError(f"A report is a web page: name it {path.stem or 'report'}.html, not {path.name}.")
    if output_format == "table" and suffix in _NON_TABLE_SUFFIXES:
        raise LusiError(f"Cannot write {path}: the output is .csv, .tsv, either with .gz, or .parquet.")


def _check_replaceable(path: Path, output_format: OutputFormat, feature_names: Collection[str]) -> None:
    hint = "Choose another name, or remove it."
    if is_lusi_archive(path):
        if output_format != "model":
            raise LusiError(f"{path} is a lusi-engine model, and writing would replace it. {hint}")
        return
    head = b""
    with suppress(OSError), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    first_line = head.decode("utf-8-sig", "replace").partition("\n")[0]
    header = {name.strip('" \r').casefold() for name in re.split("[,;\t]", first_line)}
    if output_format == "table" and "prediction" in header:
        return
    if feature_names and {name.casefold() for name in feature_names} <= header:
        raise LusiError(
            f"{path} is a data set with the model's columns, and writing would replace it. {hint}"
        )
    is_pipeline = output_format == "pipeline" and b"[nodes." in head
    if not (is_pipeline or path.suffix.lower() in _SUFFIXES[output_format]):
        raise LusiError(f"{path} is not {_DESCRIPTIONS[output_format]}, and saving would replace it. {hint}")
