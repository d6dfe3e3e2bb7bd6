"""The container format: a ZIP archive of one JSON document and numbered .npy arrays."""

import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lusi_engine import limits
from lusi_engine.data.rows import Array
from lusi_engine.errors import LusiError, format_bytes
from lusi_engine.files import write_atomically

FORMAT, VERSION = "lusi-engine", 3
ARRAY_KINDS = "biufcmMSU"

_DOCUMENT_MEMBER = "model.json"
_DOCUMENT_PREFIX = f'{{"format":"{FORMAT}",'.encode()
_PARSED_JSON_MULTIPLE = 30  # Upper bound on the memory of parsed JSON, per byte of text.


def write_archive(
    path: Path, document: Mapping[str, Any], arrays: Sequence[Array], texts: Mapping[str, str], private: bool
) -> None:
    """Write the archive atomically and deterministically.

    `texts` are extra human-readable members, by name.
    """
    content = json.dumps({"format": FORMAT, "version": VERSION, **document}, separators=(",", ":"))
    _check_sizes(len(content), sum(array.nbytes for array in arrays))
    with (
        write_atomically(path, private) as temporary_path,
        temporary_path.open("wb") as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for name, text in {_DOCUMENT_MEMBER: content, **texts}.items():
            archive.writestr(_make_member_info(name), text.encode(errors="replace"), zipfile.ZIP_DEFLATED, 1)
        for number, array in enumerate(arrays):
            # Order "K" preserves a view's memory layout, and therefore the rounding of matrix products.
            contiguous = array if array.flags.forc else array.copy(order="K")
            with archive.open(_make_member_info(f"arrays/{number}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, contiguous, allow_pickle=False)


def read_archive_document(archive: zipfile.ZipFile) -> dict[str, Any]:
    """Return the JSON document of `archive`, after checking its format, version and size."""
    members = archive.infolist()
    if _DOCUMENT_MEMBER not in archive.namelist():
        raise LusiError("It is not a lusi-engine model file.")
    # zipfile cannot bound the decompressed size for other compression methods.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise ValueError("a member has an unknown compression")
    document_bytes, total_bytes = (
        archive.getinfo(_DOCUMENT_MEMBER).file_size,
        sum(member.file_size for member in members),
    )
    _check_sizes(document_bytes, total_bytes - document_bytes)
    limits.check_memory(
        "Loading it", total_bytes + _PARSED_JSON_MULTIPLE * document_bytes, "Use a machine with more memory."
    )
    with archive.open(_DOCUMENT_MEMBER) as member:
        document = json.loads(member.read(document_bytes + 1))
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise LusiError("It is not a lusi-engine model file.")
    if type(version := document["version"]) is not int or version < 1:
        raise ValueError("it has no format version")
    if version > VERSION:
        raise LusiError(
            f"It has format version {version}, and this release reads up to version {VERSION}. "
            "Upgrade lusi-engine."
        )
    return document


def is_lusi_archive(path: Path) -> bool:
    """Return whether the file at `path` has this format, reading only the start of its JSON."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(_DOCUMENT_MEMBER) as member:
            return member.read(len(_DOCUMENT_PREFIX)) == _DOCUMENT_PREFIX
    except Exception:  # zipfile raises many exception types for unreadable files.
        return False


def read_array(archive: zipfile.ZipFile, number: int) -> Array:
    """Read array `number` from `archive`, after checking its header against the member's size."""
    info = archive.getinfo(f"arrays/{number}.npy")
    with archive.open(info) as member:
        if np.lib.format.read_magic(member) != (1, 0):
            raise ValueError(f"{info.filename} has an unknown header")
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if dtype.kind not in ARRAY_KINDS or not dtype.itemsize:
            raise ValueError(f"{info.filename} holds {dtype} values")
        if np.prod(shape, dtype=object) * dtype.itemsize != info.file_size - member.tell():
            raise ValueError(f"{info.filename} is not of the size that its header states")
    with archive.open(info) as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def _make_member_info(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o644 << 16
    return member


def _check_sizes(document_bytes: int, array_bytes: int) -> None:
    for description, size, limit in (
        ("JSON takes", document_bytes, limits.MODEL_JSON_BYTES),
        ("arrays take", array_bytes, limits.UNPACKED_BYTES),
    ):
        if size > limit:
            raise LusiError(
                f"Its {description} {format_bytes(size)}, and the limit is {format_bytes(limit)}."
            )
