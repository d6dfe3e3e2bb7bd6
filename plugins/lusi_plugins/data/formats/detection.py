"""File format detection. The module of a format is imported only for a file of that format."""

import re

from lusi_engine import LusiError
from lusi_plugins.data import PARQUET_SUFFIXES
from lusi_plugins.data.formats.lines import read_head
from lusi_plugins.data.formats.source import OpenRequest, TableSource, check_file
lazy from lusi_plugins.data.formats.arff import open_arff
lazy from lusi_plugins.data.formats.delimited import open_delimited
lazy from lusi_plugins.data.formats.feather import open_feather
lazy from lusi_plugins.data.formats.json_lines import open_json_array, open_json_lines
lazy from lusi_plugins.data.formats.libsvm import open_libsvm
lazy from lusi_plugins.data.formats.parquet import open_parquet, open_parquet_directory
lazy from lusi_plugins.data.formats.spreadsheet import open_spreadsheet
lazy from lusi_plugins.data.formats.statistical import open_statistical_file

_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_STATISTICAL_SUFFIXES = (".sav", ".zsav", ".por", ".dta", ".sas7bdat", ".xpt")
_FEATHER_SUFFIXES = (".feather", ".ftr", ".arrow", ".arrows", ".ipc")
_UNSUPPORTED_SUFFIX = re.compile(r"\.(avro|db|h5|hdf5|mat|numbers|orc|pickle|pkl|rda|rdata|rds|sqlite)")
_ARFF = re.compile(rb"^\s*@relation\s", re.IGNORECASE | re.MULTILINE)
_LIBSVM = re.compile(rb"([-+.\w]+\s+)?(qid:\d+\s+)?\d+:[-+.\deE]+(\s+\d+:|\s*$)")


def open_source(request: OpenRequest) -> TableSource:
    """Open `request.path`. Binary formats are detected by suffix, and text formats by their first lines."""
    path, suffix = request.path, request.path.suffix.lower()
    if path.is_dir():
        return open_parquet_directory(request)
    check_file(path)
    if _UNSUPPORTED_SUFFIX.fullmatch(suffix):
        raise LusiError(f"Cannot read {path}: {suffix} files are not supported. Save it as CSV or Parquet.")
    if suffix == ".toml":
        raise LusiError(f"{path} is not a table. To fit a pipeline, use `lusi fit --pipeline {path.name}`.")
    if suffix == ".npz":
        raise LusiError(f"{path} is not a table. Read it with data.npz.")
    if suffix in _SPREADSHEET_SUFFIXES:
        return open_spreadsheet(request)
    if suffix in PARQUET_SUFFIXES:
        return open_parquet(request)
    if suffix in _STATISTICAL_SUFFIXES:
        return open_statistical_file(request)
    if suffix in _FEATHER_SUFFIXES:
        return open_feather(request)
    head = read_head(request)
    start = head[:1000].removeprefix(b"\xef\xbb\xbf").lstrip()
    is_array = re.match(rb"\[\s*\{", start)
    if is_array or re.match(rb'\{\s*["}]', start) or suffix in (".json", ".jsonl", ".ndjson"):
        return open_json_array(request) if is_array else open_json_lines(request, head)
    if suffix == ".arff" or (start[:1] in b"%@" and _ARFF.search(head.removeprefix(b"\xef\xbb\xbf"))):
        return open_arff(request)
    if request.delimiter is None and _is_libsvm(head):
        return open_libsvm(request, head)
    return open_delimited(request, head)


def _is_libsvm(head: bytes) -> bool:
    """Return whether the first line with more than a label has index:value pairs, ignoring comments."""
    for line in head.removeprefix(b"\xef\xbb\xbf").splitlines():
        data = line.partition(b"#")[0].strip()[:1000]
        if re.search(rb"[:,]|\S\s+\S", data):
            return b"," not in data and bool(_LIBSVM.match(data))
    return False
