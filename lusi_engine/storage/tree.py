"""Writes and reads a tree of objects, arrays, containers and scalars.

A tree is encoded as a flat list of parts. A part refers only to earlier parts, and a shared value is stored
once. The decoder treats every part as untrusted input.
"""

import datetime
import math
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path, PurePath
from types import MappingProxyType
from typing import Any

import numpy as np

from lusi_engine import limits
from lusi_engine.component import Component
from lusi_engine.data.rows import Array
from lusi_engine.errors import LusiError, replace_unprintable
from lusi_engine.plugins.registry import Provider, Registry
from lusi_engine.storage.archive import ARRAY_KINDS, read_archive_document, read_array, write_archive
from lusi_engine.storage.migration import ModelDocument
from lusi_engine.storage.objects import ClassReader, ClassWriter, get_field_values, is_record, rebuild_object

_COLLECTION_TYPES = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset}
_TIME_TYPES: dict[str, Any] = {"datetime": datetime.datetime, "date": datetime.date, "time": datetime.time}

_SUPPORTED_TYPES_TEXT = "attrs classes, arrays, tuples, lists, dicts and scalars"

_TEXT_PARSERS: dict[str, Callable[[str], Any]] = {
    "float": float,
    "bytes": bytes.fromhex,
    "path": Path,
    **{name: time.fromisoformat for name, time in _TIME_TYPES.items()},
}

_ZIP_SIGNATURE = b"PK\x03\x04"


class TreeEncoder:
    """Encodes a tree as a flat list of JSON parts and a list of arrays."""

    def __init__(self, registry: Registry) -> None:
        self.registry, self.classes = registry, ClassWriter(registry)
        self.is_private = True  # Whether only the owner may read the file.
        self.parts: list[dict[str, Any]] = []
        self.arrays: list[Array] = []
        # Keeps each value alive, so that its id is not reused.
        self._encoded: dict[Any, tuple[list[int], Any]] = {}
        self._stack: list[Any] = []

    def encode_value(self, value: Any) -> Any:
        """Return a JSON scalar unchanged, and any other `value` as `[index]` of its part."""
        cls = type(value)
        if value is None or cls in (str, int, bool) or (cls is float and math.isfinite(value)):
            return value
        if cls is np.str_:
            return str(value)
        identity = (
            (value.ctypes.data, value.shape, value.strides, value.dtype) if cls is np.ndarray else id(value)
        )
        if identity not in self._encoded:
            if len(self._stack) >= limits.MODEL_NESTING:
                raise LusiError(
                    f"It contains a reference cycle, or is nested deeper than {limits.MODEL_NESTING} levels."
                )
            self._stack.append(value)
            self.parts.append(self._encode_part(value))
            self._stack.pop()
            self._encoded[identity] = [len(self.parts) - 1], value
        return self._encoded[identity][0]

    def _encode_part(self, value: Any) -> dict[str, Any]:
        cls = type(value)
        if cls in _COLLECTION_TYPES.values():
            ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            return {"type": cls.__name__, "items": self._encode_values(ordered)}
        if is_record(cls):
            if hasattr(value, "prepare_for_saving"):  # It converts content that a file cannot hold.
                value = value.prepare_for_saving()
            class_index = self.classes.register_class(cls)
            fields = {name: self.encode_value(item) for name, item in self._get_saved_fields(value).items()}
            return {"type": "object", "class": class_index, "fields": fields}
        if cls in (np.ndarray, np.memmap) and value.dtype.kind in ARRAY_KINDS:
            self.arrays.append(value)
            return {"type": "array", "number": len(self.arrays) - 1}
        if cls is np.ndarray and value.dtype.kind in "OT":
            return {"type": "objects", "shape": value.shape, "items": self._encode_values(value.flat)}
        if isinstance(value, np.generic) and value.dtype.kind in ARRAY_KINDS:
            array = np.asarray(value)
            return {"type": "scalar", "dtype": array.dtype.str, "hex": array.tobytes().hex()}
        if cls in (
            dict,
            OrderedDict,
            MappingProxyType,
        ):
            # Other mappings, such as defaultdict, have behaviour that a dict would lose.
            return {
                "type": "dict",
                "keys": self._encode_values(value),
                "items": self._encode_values(value.values()),
            }
        if cls in (slice, range):
            return {"type": cls.__name__, "items": self._encode_values((value.start, value.stop, value.step))}
        if cls is float:
            return {"type": "float", "text": repr(value)}
        if cls is bytes:
            return {"type": "bytes", "text": value.hex()}
        if isinstance(value, PurePath):
            return {"type": "path", "text": value.as_posix()}
        for name, time_type in _TIME_TYPES.items():
            if isinstance(value, time_type):
                return {"type": name, "text": value.isoformat()}
        raise self._make_unsupported_error(value)

    def _get_saved_fields(self, value: Any) -> dict[str, Any]:
        return get_field_values(value)

    def _encode_values(self, values: Iterable[Any]) -> list[Any]:
        return [self.encode_value(value) for value in values]

    def _make_unsupported_error(self, value: Any) -> LusiError:
        cls = type(value)
        description = "a function" if hasattr(value, "__code__") else f"a {cls.__module__}.{cls.__qualname__}"
        parents = [parent for parent in self._stack[:-1] if is_record(type(parent))]
        if not parents:
            return LusiError(f"It holds {description}, and a file holds only {_SUPPORTED_TYPES_TEXT}.")
        # The parent of a fitted object also holds the component that produced it.
        components = (
            part
            for parent in reversed(parents)
            for part in (parent, *get_field_values(parent).values())
            if isinstance(part, Component)
        )
        parent = type(parents[-1]).__name__
        owner = next((component.describe() for component in components), parent)
        return LusiError(
            f"{owner} cannot be saved: its {parent} holds {description}, "
            f"and a model file holds no pickle, only {_SUPPORTED_TYPES_TEXT}. Use another component."
        )


class TreeDecoder:
    """Decodes each part at its first reference, so a migration may add parts and leave others unused."""

    def __init__(self, archive: zipfile.ZipFile, parts: list[Any], classes: ClassReader) -> None:
        self.archive, self.parts, self.classes = archive, parts, classes
        # Each value with its fully expanded depth and size, which are limited to bound the cost of any
        # traversal.
        self._built: dict[int, tuple[Any, int, int]] = {}
        self._arrays_read: set[int] = set()
        self._depth = self._size = self._recursion_depth = 0

    def decode_values(self, encoded: Iterable[Any]) -> list[Any]:
        """Decode each item of `encoded`: a JSON scalar is itself, and `[index]` refers to a part."""
        values = []
        for item in encoded:
            if isinstance(item, list | dict):
                if len(item) != 1 or type(index := item[0]) is not int or not 0 <= index < len(self.parts):
                    raise ValueError("a part refers to one that does not exist")
                item, depth, size = self._built.get(index) or self._decode_part(index)
                self._depth, self._size = max(self._depth, depth + 1), self._size + size
            values.append(item)
        self._size += len(values)
        limits.check_count("levels in the model", self._depth, limits.MODEL_NESTING + 1)
        limits.check_count("values in the model", self._size, limits.MODEL_VALUES)
        return values

    def _decode_part(self, index: int) -> tuple[Any, int, int]:
        outer_state = self._depth, self._size, self._recursion_depth
        self._depth, self._size, self._recursion_depth = 1, 1, self._recursion_depth + 1
        limits.check_count("levels in the model", self._recursion_depth, limits.MODEL_NESTING + 1)
        if isinstance(value := self._build_value(self.parts[index]), Component):
            if not (isinstance(value.origin.use, str) and isinstance(value.origin.key_path, tuple)):
                raise ValueError("a component has no valid origin")
            self._size += limits.MODEL_VALUES // limits.EXPANDED_COMPONENTS
        self._built[index] = value, self._depth, self._size
        self._depth, self._size, self._recursion_depth = outer_state
        return self._built[index]

    def _build_value(self, part: Mapping[str, Any]) -> Any:
        kind = part["type"]
        if kind == "object":
            fields = dict(zip(part["fields"], self.decode_values(part["fields"].values()), strict=True))
            return rebuild_object(self.classes.get_class(part["class"], fields), fields)
        if kind in _COLLECTION_TYPES:
            return _COLLECTION_TYPES[kind](self.decode_values(part["items"]))
        if kind == "array":
            # Each member is read only once, so the checked sizes bound the memory.
            if type(part["number"]) is not int or part["number"] in self._arrays_read:
                raise ValueError("an array is listed twice, or has no number")
            self._arrays_read.add(part["number"])
            return read_array(self.archive, part["number"])
        if kind == "objects":
            return np.fromiter(self.decode_values(part["items"]), dtype=object).reshape(part["shape"])
        if kind == "scalar" and np.dtype(part["dtype"]).kind in ARRAY_KINDS:
            return np.frombuffer(bytes.fromhex(part["hex"]), part["dtype"])[0]
        if kind == "dict":
            return dict(zip(self.decode_values(part["keys"]), self.decode_values(part["items"]), strict=True))
        if kind in ("slice", "range"):
            return (slice if kind == "slice" else range)(*self.decode_values(part["items"]))
        if kind in _TEXT_PARSERS:
            return _TEXT_PARSERS[kind](part["text"])
        raise ValueError(f"a part has the unknown type {kind!r}")


def write_tree(
    path: str | PathLike[str], tree: Any, registry: Registry, texts: Callable[[], Mapping[str, str]] = dict
) -> None:
    """Write a tree atomically, with all of its fields and paths, to a file that only its owner can read.

    Parameters
    ----------
    path : str or path-like
        The output file.
    tree : object
        Any nesting of attrs classes, dataclasses, arrays, containers and scalars.
    registry : Registry
        The plugins that define the classes in `tree`.
    texts : callable, optional
        Returns extra human-readable archive members, as a mapping from name to text.

    Raises
    ------
    LusiError
        If `tree` contains an unsupported value, or `path` cannot be written.
    """
    write_with_encoder(path, tree, TreeEncoder(registry), texts)


def write_with_encoder(
    path: str | PathLike[str], tree: Any, encoder: TreeEncoder, texts: Callable[[], Mapping[str, str]]
) -> None:
    classes = encoder.classes
    try:
        root, members = encoder.encode_value(tree), texts()
    except LusiError as error:
        raise LusiError(f"Cannot write {path}. {error}") from None
    document = {"plugins": classes.plugins, "classes": classes.classes, "root": root, "parts": encoder.parts}
    write_archive(Path(path), document, encoder.arrays, members, encoder.is_private)


def read_tree(path: str | PathLike[str], registry: Registry) -> Any:
    """Read a tree that `write_tree` wrote, applying the migrations of the plugins that it uses.

    Parameters
    ----------
    path : str or path-like
        The file to read.
    registry : Registry
        The plugins whose classes the file may use.

    Returns
    -------
    object
        The root of the tree.

    Raises
    ------
    LusiError
        If the file is missing or invalid, or needs a plugin that is not in `registry`.
    """
    with wrap_load_errors(path):
        if Path(path).exists() and not Path(path).is_file():
            raise LusiError("It is not a regular file.")
        try:
            file = Path(path).open("rb")  # noqa: SIM115  Only the opening has errors of its own to report.
        except OSError as error:
            raise LusiError(f"{error.strerror}.") from None
        with file:
            if file.read(len(_ZIP_SIGNATURE)) != _ZIP_SIGNATURE:
                raise LusiError("It is not a lusi-engine model file.")
            with zipfile.ZipFile(file) as archive:
                document = read_archive_document(archive)
                classes = ClassReader(document, registry)
                _run_migrations(document, classes.providers, registry)
                return TreeDecoder(archive, document["parts"], classes).decode_values([document["root"]])[0]


def _run_migrations(document: dict[str, Any], providers: list[Provider], registry: Registry) -> None:
    """Run `lusi_migrate` only for plugins that the file uses, so that others cannot block loading."""
    for implementation in registry.manager.hook.lusi_migrate.get_hookimpls():
        if (provider := registry.providers[implementation.plugin]) in providers:
            implementation.function(ModelDocument(document, providers.index(provider)))


@contextmanager
def wrap_load_errors(path: str | PathLike[str]) -> Iterator[None]:
    """Convert any exception in the block to a `LusiError` that says `path` cannot be loaded."""
    try:
        yield
    except LusiError as error:
        raise LusiError(f"Cannot load {path}. {_format_load_error(error)}") from None
    except Exception as error:
        raise LusiError(
            f"Cannot load {path}. It is truncated or corrupt ({type(error).__name__}: "
            f"{_format_load_error(error)}). Copy it again, or fit the model again."
        ) from error


def _format_load_error(error: Exception) -> str:
    """Truncate and sanitise the message of `error`, which may quote untrusted file content."""
    return replace_unprintable(str(error)[:2000])
