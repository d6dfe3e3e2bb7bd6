"""Content hashes (fingerprints) of values, and memoisation of work that is common to the fits of a run.

A fingerprint covers trees of attrs objects, containers, arrays and scalars. `time_call` reports the time of
each fit as if nothing had been memoised.
"""

import datetime
import hashlib
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any

import attrs
import numpy as np

from lusi_engine import limits
from lusi_engine.component import iterate_fields
from lusi_engine.data.rows import Column

_SCALAR_TYPES = (
    str,
    int,
    float,
    NoneType,
    bytes,
    complex,
    np.generic,
    np.dtype,
    slice,
    range,
    PurePath,
    datetime.date,
)
_MAX_COLUMN_HASHES = 64

_MAX_STORE_BYTES = 2**30
_MAX_BUDGET_FRACTION = 1 / 8
# Added to the array sizes of each result, so that the number of small results is bounded too.
_ENTRY_OVERHEAD_BYTES = 2**14

_lock = threading.Lock()  # The threads of one fit use the same store and `_CallTimings`.


class FingerprintError(TypeError):
    """A value's content cannot be hashed, so results that depend on it must not be reused."""


class Fingerprinter:
    """Computes content hashes. Arrays inside attrs objects are assumed immutable and are hashed only once."""

    def __init__(self) -> None:
        self._hashes_by_id: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._column_hashes: dict[int, tuple[tuple[Column, ...], str]] = {}

    def hash_value(self, value: Any) -> str:
        return _hash_text(self.encode_value(value))

    def assign_fingerprint(self, value: Any, fingerprint: str) -> None:
        """Use `fingerprint` for `value`, a weakly referenceable object, during its lifetime."""
        hashes_by_id, address = self._hashes_by_id, id(value)
        hashes_by_id.setdefault(
            address, (weakref.ref(value, lambda _: hashes_by_id.pop(address, None)), fingerprint)
        )

    def encode_value(self, value: Any, immutable: bool = False) -> str:
        """Return a short string that is equal for equal values.

        `immutable` allows an array's hash to be cached.
        """
        if isinstance(value, _SCALAR_TYPES):
            return repr(value)
        if cached := self._hashes_by_id.get(id(value)):
            return cached[1]
        if isinstance(value, np.ndarray):
            text = self._hash_array(value)
            if immutable:
                self.assign_fingerprint(value, text)
            return text
        if attrs.has(cls := type(value)):
            parts = [self.encode_value(getattr(value, name), True) for name in _get_hashed_fields(cls)]
            return _hash_text(f"{_format_class_name(cls)}({','.join(parts)})")
        if isinstance(value, tuple) and value and isinstance(value[0], Column):
            return self._hash_columns(value)
        if isinstance(value, tuple | list):
            return f"[{','.join([self.encode_value(item, immutable) for item in value])}]"
        if isinstance(value, Mapping):
            return f"table{self.encode_value(list(value.items()), immutable)}"
        if isinstance(value, set | frozenset):
            return f"set{sorted(map(self.encode_value, value))}"
        return self._encode_callable(value)

    def _hash_array(self, array: Any) -> str:
        if array.dtype.hasobject:
            return _hash_text(f"{array.shape}{self.encode_value(array.ravel().tolist())}")
        is_column_major = array.flags.f_contiguous and not array.flags.c_contiguous
        digest = hashlib.sha256(f"{array.dtype}{array.shape}{is_column_major}".encode())
        digest.update(
            np.ascontiguousarray(array.T if is_column_major else array).reshape(-1).view(np.uint8).data
        )
        return digest.hexdigest()

    def _hash_columns(self, columns: tuple[Column, ...]) -> str:
        if (cached := self._column_hashes.get(id(columns))) is None:
            if len(self._column_hashes) >= _MAX_COLUMN_HASHES:
                self._column_hashes.clear()
            texts = [column.texts for column in columns if column.texts]  # A column's repr omits them.
            cached = self._column_hashes[id(columns)] = columns, _hash_text(repr((columns, texts)))
        return cached[1]

    def _encode_callable(self, value: Any) -> str:
        if isinstance(value, type):
            return _format_class_name(value)
        if isinstance(value, MethodType):
            return f"method{self.encode_value((value.__func__, value.__self__))}"
        if isinstance(value, partial):
            return f"partial{self.encode_value((value.func, value.args, value.keywords))}"
        if isinstance(value, FunctionType) and "<" not in value.__qualname__:
            return f"{value.__module__}:{value.__qualname__}"
        if isinstance(value, np.ufunc | BuiltinFunctionType) and " at 0x" not in repr(value):
            return f"{getattr(value, '__module__', '')}:{value!r}"
        raise FingerprintError(f"A {type(value).__name__} has no fingerprint.")


def compute_fingerprint(value: Any) -> str:
    """Return a hash of the content of `value`.

    Raise `FingerprintError` if it contains, for example, a lambda.
    """
    return Fingerprinter().hash_value(value)


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


@cache
def _get_hashed_fields(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in attrs.fields(cls) if field.name != "origin")


def _format_class_name(cls: type) -> str:
    """Return the qualified name of `cls`.

    Local classes can have the same name, so theirs includes `id(cls)`.
    """
    return f"{cls.__module__}:{cls.__qualname__}{id(cls) if '<' in cls.__qualname__ else ''}"


@attrs.define
class _CallTimings:
    """The duration of each memoised call made within a call, and the total seconds saved by reuse."""

    seconds_by_key: dict[str, float] = attrs.Factory(dict)
    saved_seconds: float = 0.0

    def add_timings(self, seconds_by_key: Mapping[str, float], elapsed: float) -> None:
        with _lock:
            cost = sum(seconds for key, seconds in seconds_by_key.items() if key not in self.seconds_by_key)
            self.saved_seconds += max(cost - elapsed, 0)
            self.seconds_by_key.update(seconds_by_key)


@attrs.frozen
class _MemoEntry:
    result: Any
    size: int
    # The exclusive duration of this call, and of each memoised call nested in it.
    seconds_by_key: dict[str, float]


class MemoStore:
    """A least-recently-used store of the results of `call_memoised`, bounded in bytes."""

    def __init__(self) -> None:
        self.fingerprinter = Fingerprinter()
        self._entries: OrderedDict[str, _MemoEntry] = OrderedDict()
        self._capacity = self._free_bytes = min(
            _MAX_STORE_BYTES, _MAX_BUDGET_FRACTION * limits.get_memory_budget()
        )

    def get_entry(self, key: str) -> _MemoEntry | None:
        with _lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def store_result(self, key: str, result: Any, seconds_by_key: dict[str, float]) -> None:
        size = _ENTRY_OVERHEAD_BYTES
        for index, leaf in enumerate(_iterate_leaves(result)):
            size += getattr(leaf, "nbytes", 0)
            # Deriving an array's fingerprint from its call avoids hashing its content.
            with suppress(TypeError):
                self.fingerprinter.assign_fingerprint(leaf, f"{key}.{index}")
        with _lock:
            if size <= self._capacity and key not in self._entries:
                self._entries[key] = _MemoEntry(result, size, seconds_by_key)
                self._free_bytes -= size
            while self._free_bytes < 0:
                self._free_bytes += self._entries.popitem(last=False)[1].size


_store: ContextVar[MemoStore | None] = ContextVar("store", default=None)
_timings: ContextVar[_CallTimings | None] = ContextVar("timings", default=None)


@contextmanager
def enable_memoisation(store: MemoStore | None = None) -> Iterator[None]:
    """Memoise `call_memoised` results in `store` or, by default, until the outermost such block ends."""
    token = _store.set(store or _store.get() or MemoStore())
    try:
        yield
    finally:
        _store.reset(token)


def call_memoised[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, reusing an earlier result for equal arguments.

    Callers must not mutate it.

    `function` must be defined at module level. Arguments are trees of attrs objects, arrays, containers,
    scalars and earlier results; any other argument disables memoisation for the call. Threads never block
    each other, so concurrent equal calls may both compute the result.
    """
    key = None
    if (store := _store.get()) is not None:
        with suppress(FingerprintError):
            key = store.fingerprinter.hash_value((function, arguments))
    if store is None or key is None:
        return function(*arguments)
    if entry := store.get_entry(key):
        result, seconds_by_key, elapsed = entry.result, entry.seconds_by_key, 0.0
    else:
        result, elapsed, inner_timings = _measure_call(function, arguments)
        seconds_by_key = inner_timings.seconds_by_key | {
            key: elapsed + inner_timings.saved_seconds - sum(inner_timings.seconds_by_key.values())
        }
        store.store_result(key, result, seconds_by_key)
    if timings := _timings.get():
        timings.add_timings(seconds_by_key, elapsed)
    return result


def time_call[T](function: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    """Return `function(*arguments)` and its duration, including the original cost of reused results."""
    result, elapsed, inner_timings = _measure_call(function, arguments)
    if outer_timings := _timings.get():
        outer_timings.add_timings(
            inner_timings.seconds_by_key,
            sum(inner_timings.seconds_by_key.values()) - inner_timings.saved_seconds,
        )
    return result, elapsed + inner_timings.saved_seconds


def _measure_call[T](function: Callable[..., T], arguments: tuple[Any, ...]) -> tuple[T, float, _CallTimings]:
    token, start = _timings.set(timings := _CallTimings()), time.perf_counter()
    try:
        return function(*arguments), time.perf_counter() - start, timings
    finally:
        _timings.reset(token)


def _iterate_leaves(value: Any) -> Iterator[Any]:
    """Yield the arrays and the non-attrs objects in the tree `value`."""
    if isinstance(value, tuple | list) and value and isinstance(value[0], Column | str):
        return  # These can be long, and contain no arrays.
    if attrs.has(type(value)) or isinstance(value, Mapping | tuple | list):
        for _, child in iterate_fields(value):
            yield from _iterate_leaves(child)
    elif isinstance(value, np.ndarray) or (hasattr(value, "__dict__") and not callable(value)):
        yield value
