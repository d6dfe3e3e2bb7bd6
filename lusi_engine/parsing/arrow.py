"""Conversion of Arrow columns to numpy arrays, and dictionary encoding of text columns.

The conversions read the buffers directly, because Arrow's methods import pandas, which is much slower.
"""

import re
from collections.abc import Sequence

import attrs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lusi_engine.data.levels import match_levels, normalise_text
from lusi_engine.data.rows import Array

_MAX_PYTHON_SCAN_SIZE = 100  # Up to this size, Python checks the strings faster than Arrow.


def copy_to_numpy(column: pa.Array | pa.ChunkedArray, out: Array, fill_value: float) -> Array:
    """Copy the numeric `column` into `out`, with `fill_value` for nulls, and return `out`."""
    target_type, start = pa.from_numpy_dtype(out.dtype), 0
    for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
        out_slice, start = out[start : start + len(chunk)], start + len(chunk)
        if chunk.null_count < len(chunk):
            # numpy converts int64 in less time than Arrow's cast takes to start.
            is_int64 = chunk.type == pa.int64()
            values = chunk if is_int64 or chunk.type == target_type else chunk.cast(target_type, safe=False)
            buffer_dtype = np.dtype(np.int64) if is_int64 else out.dtype
            out_slice[:] = np.frombuffer(
                values.buffers()[1], buffer_dtype, len(out_slice), values.offset * buffer_dtype.itemsize
            )
        if chunk.null_count:
            out_slice[to_mask(chunk.is_null())] = fill_value
    return out


def to_floats(column: pa.Array | pa.ChunkedArray) -> Array:
    return copy_to_numpy(column, np.empty(len(column)), np.nan)


def to_mask(flags: pa.Array | pa.ChunkedArray) -> Array:
    return copy_to_numpy(flags, np.empty(len(flags), np.uint8), 0).view(bool)


def match_regex(texts: pa.Array | pa.ChunkedArray, pattern: str) -> Array:
    """Return a mask of the `texts` that contain a match of `pattern`."""
    return to_mask(pc.match_substring_regex(texts, pattern))


def take_rows(rows: pa.Table | pa.Array, selection: Array) -> pa.Table | pa.Array:
    """Return the rows at `selection`, which is an index array or a boolean mask."""
    indices = np.flatnonzero(selection) if selection.dtype == bool else selection
    buffer = pa.py_buffer(np.ascontiguousarray(indices, np.int64))
    return rows.take(pa.Array.from_buffers(pa.int64(), len(indices), [None, buffer]))


@attrs.frozen(eq=False)
class EncodedColumn:
    """A column's distinct normalised strings, and each row's index into them, or −1 for a missing value."""

    distinct: pa.Array
    codes: Array

    def expand_to_rows(
        self, values: Array | Sequence[float], fill_value: float = np.nan, out: Array | None = None
    ) -> Array:
        """Return one value per row from `values`, which has one per distinct string."""
        return np.concatenate((values, [fill_value])).take(self.codes, mode="wrap", out=out)

    def get_level_indices(self, levels: Sequence[str], fill_value: int) -> Array:
        """Return each row's index in `levels`: −1 if unknown, and `fill_value` if missing."""
        return self.expand_to_rows(
            np.array(match_levels(self.distinct.to_pylist(), levels), np.intp), fill_value
        )

    def find_used_values(self) -> Array:
        """Return a mask of the distinct strings that occur. The first rows usually show that all do."""
        early = EncodedColumn(self.distinct, self.codes[:10_000]).count_values() > 0
        return early if early.all() else self.count_values() > 0

    def count_values(self) -> Array:
        return np.bincount(self.codes + 1, minlength=len(self.distinct) + 1)[1:]


def encode_strings(column: pa.ChunkedArray, missing_markers: Sequence[str]) -> EncodedColumn:
    """Dictionary-encode `column`.

    Only distinct values are cast, normalised and compared with `missing_markers`.
    """
    if column.null_count == len(column):
        return EncodedColumn(pa.nulls(0, pa.string()), np.full(len(column), -1, np.int32))
    is_dictionary = pa.types.is_dictionary(column.type)
    chunks = (column.unify_dictionaries() if is_dictionary else column.dictionary_encode()).chunks
    indices = chunks[0].indices if len(chunks) == 1 else pa.chunked_array([chunk.indices for chunk in chunks])
    texts = EncodedColumn(_cast_to_string(chunks[-1].dictionary), _to_codes(indices))
    if not is_dictionary and len(texts.distinct) <= _MAX_PYTHON_SCAN_SIZE:
        strings = texts.distinct.to_pylist()
        if strings == list(map(normalise_text, strings)) and {*missing_markers}.isdisjoint(strings):
            return texts
    if not (normalised := _normalise_strings(texts.distinct)).equals(texts.distinct):
        merged = normalised.dictionary_encode()
        texts = EncodedColumn(merged.dictionary, texts.expand_to_rows(_to_codes(merged.indices), -1))
    is_retained = ~match_regex(texts.distinct, f"^(?:{'|'.join(map(re.escape, missing_markers))})$")
    if is_dictionary:  # A dictionary from the file may list strings that these rows lack.
        is_retained &= texts.find_used_values()
    if is_retained.all():
        return texts
    return EncodedColumn(
        take_rows(texts.distinct, is_retained),
        texts.expand_to_rows(np.where(is_retained, is_retained.cumsum() - 1, -1), -1),
    )


def _to_codes(indices: pa.Array | pa.ChunkedArray) -> Array:
    return copy_to_numpy(indices, np.empty(len(indices), np.int32), -1)


def _cast_to_string(values: pa.Array) -> pa.Array:
    """Cast to strings. Integer floats are cast to int64 first, since Arrow would format them as 1e+15."""
    if pa.types.is_floating(values.type):
        numbers = to_floats(values)
        if ((numbers == np.round(numbers)) & (np.abs(numbers) < 2**53)).all():
            values = values.cast(pa.int64())
    return values if values.type == pa.string() else values.cast(pa.string())


def _normalise_strings(texts: pa.Array) -> pa.Array:
    texts = pc.utf8_trim_whitespace(texts)
    is_suspect = ~to_mask(pc.string_is_ascii(texts)) | match_regex(texts, "^['=]")
    if all(text == normalise_text(text) for text in take_rows(texts, is_suspect).to_pylist()):
        return texts
    return pa.array(map(normalise_text, texts.to_pylist()), pa.string())
