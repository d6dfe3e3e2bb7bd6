"""OpenML. scikit-learn's reader rejects dates, sparse rows and some targets, so only its cache is reused."""

import gzip
import hashlib
import json
import shutil
import urllib.request
import zlib
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit

import attrs
from sklearn.datasets import get_data_home

from lusi_engine import LusiError
from lusi_engine.files import make_directory, write_atomically
from lusi_engine.parsing import ExclusionReason
from lusi_plugins.data.formats.arff import open_arff
from lusi_plugins.data.formats.source import InMemorySource, OpenRequest

API = "https://www.openml.org/api/v1/json/data"

_NO_RESULT_STATUS = 412
_TIMEOUT_SECONDS = 60
_REASON_BY_FLAG = {
    "is_target": ExclusionReason.OTHER_TARGET,
    "is_row_identifier": ExclusionReason.IDENTIFIER,
    "is_ignore": ExclusionReason.IGNORED_ON_OPENML,
}


def open_openml(name: str, version: int | None, cache: Path | None) -> InMemorySource:
    cache_directory = Path(get_data_home(cache), "openml", "openml.org")
    try:
        dataset_id = name if name.isdecimal() else _fetch_dataset_id(name, version, cache_directory)
        details = _fetch_json(dataset_id, cache_directory)["data_set_description"]
        features = _fetch_json(f"features/{dataset_id}", cache_directory)["data_features"]["feature"]
        path = _download_file(details["url"], cache_directory, details["md5_checksum"])
        note = f"OpenML data set {details['id']}, version {details['version']}."
    except (OSError, HTTPException, EOFError, zlib.error, ValueError, LookupError) as error:
        if isinstance(error, HTTPError):
            error.close()  # It owns the open response.
        if isinstance(error, HTTPError) and error.code == _NO_RESULT_STATUS:
            reason = "there is no such data set. Check its name and `version`"
        else:
            reason = f"{str(error).rstrip('.')}. Try again, or download it and name the file"
        raise LusiError(f"Cannot get {name!r} from OpenML: {reason}.") from None
    table = open_arff(OpenRequest(path))
    flagged = [
        (table.names[int(feature["index"])], flag)
        for feature in features
        for flag in _REASON_BY_FLAG
        if feature[flag] == "true"
    ]
    targets = [column for column, flag in flagged if flag == "is_target"]
    excluded_columns = {column: _REASON_BY_FLAG[flag] for column, flag in flagged if [column] != targets}
    return attrs.evolve(
        table,
        path=Path(f"openml:{name}"),
        target=next(iter(targets), None),
        excluded_columns=table.excluded_columns | excluded_columns,
        notes=(note,),
        row_numbers=range(1, len(table.table) + 1),
        unit="row",
    )


def _fetch_dataset_id(name: str, version: int | None, cache_directory: Path) -> str:
    version_filter = "status/active/" if version is None else f"data_version/{version}"
    response = _fetch_json(
        f"list/data_name/{quote(name.lower(), safe='')}/limit/2/{version_filter}", cache_directory
    )
    return str(response["data"]["dataset"][0]["did"])


def _fetch_json(endpoint: str, cache_directory: Path) -> Any:
    path = _download_file(f"{API}/{endpoint}", cache_directory)
    return json.loads(gzip.decompress(path.read_bytes()))


def _download_file(url: str, cache_directory: Path, checksum: str | None = None) -> Path:
    """Return the cached gzip copy of `url`. It must match `checksum` or, if that is None, be valid JSON."""
    parts = urlsplit(url)
    path = cache_directory / f"{parts.path.lstrip('/')}.gz"
    if parts.scheme not in ("http", "https") or not path.resolve().is_relative_to(cache_directory.resolve()):
        raise ValueError(f"it gives the faulty address {url}")
    if path.exists() and _is_valid_download(path, checksum):
        return path
    request = urllib.request.Request(url, headers={"Accept-Encoding": "gzip"})
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
        make_directory(path.parent)
        opener: Any = open if response.headers.get("Content-Encoding") == "gzip" else gzip.open
        with write_atomically(path) as temporary_path:
            with opener(temporary_path, "wb") as file:
                shutil.copyfileobj(response, file)
            if not _is_valid_download(temporary_path, checksum):
                raise ValueError("the download was cut short or damaged")
    return path


def _is_valid_download(path: Path, checksum: str | None) -> bool:
    try:
        with gzip.open(path) as file:
            if checksum is None:
                return bool(json.load(file))
            return (
                hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest() == checksum
            )
    except gzip.BadGzipFile, EOFError, zlib.error, ValueError:
        return False
