"""Text features stay within the memory budget, and blocks do not change them."""

import tracemalloc

import numpy as np
import pytest

from lusi_engine import Column, Dataset, LusiError, Rows
from lusi_plugins.text import ngrams
from lusi_plugins.text.transforms import Text


def generate_texts(row_count, word_count):
    generator = np.random.default_rng(0)
    words = ["".join(generator.choice(list("abcdefghijklmnop"), 6)) for _ in range(3000)]
    texts = tuple(
        " ".join(row) for row in np.array(words)[generator.integers(3000, size=(row_count, word_count))]
    )
    rows = Rows(np.arange(row_count, dtype=float)[:, None], (Column("text", "text", texts=texts),))
    return Dataset.of(rows, np.arange(row_count) % 2)


def test_long_texts_use_fewer_centres_or_are_rejected(monkeypatch):
    data = generate_texts(800, 140)
    monkeypatch.setenv("LUSI_MEMORY_GB", "0.07")
    tracemalloc.start()
    projection = Text().fit(data)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 200 <= len(projection.basis) < 800 and peak_bytes < 0.07 * 2**30
    with pytest.raises(LusiError, match=r"800 features of column 'text'.*memory budget"):
        Text(centres=800).fit(data)


def test_weighted_tfidf_in_blocks_equals_the_dense_formula(monkeypatch):
    monkeypatch.setattr(ngrams, "_BLOCK_ENTRIES", 40)
    counts = ngrams.count_ngrams(generate_texts(30, 20).rows["text"], [], [2])[1]
    weights = np.arange(30) % 3 + 1.0
    vocabulary = ngrams.Vocabulary.from_counts(counts, weights)
    dense = np.zeros((30, len(vocabulary.column_indices)))
    dense[counts.tocoo().row, np.searchsorted(vocabulary.column_indices, counts.indices)] = counts.data
    idf = 1 + np.log((1 + weights.sum()) / (1 + weights @ (dense > 0)))
    expected = np.where(dense > 0, 1 + np.log(dense.clip(1)), 0) * idf
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(vocabulary.transform_counts(counts).toarray(), expected, atol=1e-6)
