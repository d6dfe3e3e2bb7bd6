"""Tokenisation, hashed word and character n-gram counts, and TF-IDF weights.

Saved models contain the hashes, so neither the tokenisation nor the hash function may change.
"""

import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import attrs
import numpy as np
lazy from scipy.sparse import csr_array, vstack

from lusi_engine import Array

HASH_COUNT = 2**31 - 1

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_TABLE_ENTRIES_PER_LOOKUP = 50  # Up to this ratio, filling a lookup table is faster than binary searches.
_BATCH_CHARACTERS = 2**18
_BLOCK_ENTRIES = 2**19
_LOGOGRAM_NAME_PREFIXES = ("CJK", "HIRAGANA")  # Unicode name prefixes of letters that are each one token.


class _TokenSpacingTable(dict[int, str]):
    """A `str.translate` table that puts spaces around punctuation, symbols and Chinese characters."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if category in ("Cc", "Cs") or character == "\N{ZERO WIDTH SPACE}":
            self[code] = " "
        elif category[0] in "PS" or unicodedata.name(character, "").startswith(_LOGOGRAM_NAME_PREFIXES):
            self[code] = f" {character} "
        else:
            self[code] = "" if category == "Cf" else character  # Such as a soft hyphen.
        return self[code]


_SPACING = _TokenSpacingTable()


def split_words(text: str) -> list[str]:
    """Return the case-folded tokens. In a script without spaces, such as Thai, a phrase is one token."""
    return unicodedata.normalize("NFKC", text).casefold().translate(_SPACING).split()


def count_ngrams(texts: Iterable[str], words: Sequence[int], characters: Sequence[int]) -> tuple[Any, Any]:
    """Return sparse counts of word and of character n-grams, each of shape (texts, `HASH_COUNT`)."""
    word_counts, character_counts = [], []
    for batch in _iterate_batches(texts):
        hashes = np.fromiter((zlib.crc32(word.encode()) for text in batch for word in text), np.uint64)
        word_counts.append(_count_hashed_ngrams(hashes, list(map(len, batch)), words))
        spaced = [f" {' '.join(text)} " if text else "" for text in batch]
        codes = np.frombuffer("".join(spaced).encode("utf-32-le"), "<u4")
        character_counts.append(_count_hashed_ngrams(codes, list(map(len, spaced)), characters))
    return vstack(word_counts, "csr"), vstack(character_counts, "csr")


def split_by_size(sizes: Array, max_total: float) -> list[slice]:
    """Return consecutive slices whose `sizes` sum to about `max_total`, or to one larger item."""
    starts = np.unique((np.cumsum(sizes) - sizes) // max_total, return_index=True)[1].tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(sizes)])]


def _iterate_batches(texts: Iterable[str]) -> Iterator[list[list[str]]]:
    """Yield batches of tokenised texts. There is always at least one batch."""
    batch: list[list[str]] = []
    size = 0
    for text in texts:
        if size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
        batch.append(split_words(text))
        size += len(text)
    yield batch


def _count_hashed_ngrams(tokens: Array, token_counts: list[int], lengths: Sequence[int]) -> Any:
    """Count hashed n-grams per text. `tokens` concatenates the words or characters of all texts."""
    text_indices = np.repeat(np.arange(len(token_counts)), token_counts)
    hashes, cells = np.ones(len(tokens) + 1, np.uint64), [np.empty(0, np.int64)]
    for length in range(1, max(lengths, default=0) + 1):
        hashes = (hashes[:-1] ^ tokens[length - 1 :]) * _HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
        if length in lengths:
            first, last = text_indices[: len(hashes)], text_indices[length - 1 :]
            cells.append(
                (first * HASH_COUNT + (hashes % np.uint64(HASH_COUNT)).astype(np.int64))[first == last]
            )
    unique_cells, counts = np.unique(np.concatenate(cells), return_counts=True)
    starts = np.searchsorted(unique_cells, np.arange(len(token_counts) + 1) * HASH_COUNT).astype(np.int32)
    return csr_array(
        (counts.astype(np.float32), (unique_cells % HASH_COUNT).astype(np.int32), starts),
        shape=(len(token_counts), HASH_COUNT),
    )


@attrs.frozen(eq=False)
class Vocabulary:
    """The columns of a sparse matrix that are nonzero in training, and optionally their IDF weights."""

    column_indices: Array  # Ascending.
    idf: Array | None = None  # For TF-IDF: one weight per column, then one for all unseen columns.

    @classmethod
    def from_counts(cls, counts: Any, weights: Array, tfidf: bool = True) -> Vocabulary:
        """Build the vocabulary of the sparse matrix `counts`, whose rows have `weights`."""
        column_indices, row_counts = np.unique(counts.indices, return_counts=True)
        if not tfidf:
            return cls(column_indices)
        # An unseen column has the IDF of a column that occurs in one row, so that a held-out row is scaled
        # like a new row.
        weights = weights / weights.min()
        document_frequencies = np.append(row_counts, 1).astype(np.float64)
        weighted_rows = np.flatnonzero(weights > 1)
        for block in split_by_size(np.diff(counts.indptr)[weighted_rows], _BLOCK_ENTRIES):
            part = counts[weighted_rows[block]]
            excess_weights = np.repeat(weights[weighted_rows[block]] - 1, np.diff(part.indptr))
            np.add.at(document_frequencies, np.searchsorted(column_indices, part.indices), excess_weights)
        return cls(
            column_indices, (1 + np.log((1 + weights.sum()) / (1 + document_frequencies))).astype(np.float32)
        )

    def transform_counts(self, counts: Any) -> Any:
        """Return the vocabulary's columns.

        With TF-IDF, rows are normalised before other columns are dropped.
        """
        blocks = split_by_size(np.diff(counts.indptr), _BLOCK_ENTRIES)
        if len(blocks) < 2:
            return self._transform_block(counts)
        return vstack([self._transform_block(counts[block]) for block in blocks], "csr")

    def _transform_block(self, counts: Any) -> Any:
        indices, values = self._find_columns(counts.indices), counts.data
        in_vocabulary = indices >= 0
        if self.idf is not None:
            magnitudes = np.abs(values)
            damped = np.sign(values) * (np.minimum(magnitudes, 1) + np.log(np.maximum(magnitudes, 1)))
            values = damped * self.idf[indices]
            row_indices = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
            values = values / np.sqrt(np.bincount(row_indices, np.square(values)))[row_indices]
        starts = np.append(0, np.cumsum(in_vocabulary))[counts.indptr]
        return csr_array(
            (values[in_vocabulary], indices[in_vocabulary].astype(np.int32), starts.astype(np.int32)),
            shape=(counts.shape[0], len(self.column_indices)),
        )

    def _find_columns(self, columns: Array) -> Array:
        """Return the index of each of `columns` in the vocabulary, or −1."""
        table_size = int(self.column_indices.max(initial=0)) + 2
        if table_size > _TABLE_ENTRIES_PER_LOOKUP * len(columns):  # As for hashes.
            indices = np.searchsorted(self.column_indices, columns)
            return np.where(np.concatenate((self.column_indices, [-1]))[indices] == columns, indices, -1)
        table = np.full(table_size, -1, np.int32)
        table[self.column_indices] = np.arange(len(self.column_indices))
        return table.take(columns, mode="clip")
