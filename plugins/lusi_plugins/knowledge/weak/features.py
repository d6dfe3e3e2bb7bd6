"""The features of the end model: sparse n-grams for text, and linear and Gaussian kernel features otherwise.

They contain no training row: an n-gram is a hash that occurs in several rows, and a centre is synthetic.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
lazy from scipy.sparse import csr_array, hstack

from lusi_engine import Array, Dataset, Rows
from lusi_engine.fitting import TransformChain, fit_features
from lusi_engine.kinds import Transform
from lusi_plugins.text.ngrams import Vocabulary, count_ngrams
from lusi_plugins.transforms.scaling import Normalise

_WORD_LENGTHS, _CHARACTER_LENGTHS = (1, 2, 3), (4,)
_START_TOKEN = "\N{SYMBOL FOR START OF TEXT} "  # So that an n-gram can say how a text begins.
_MIN_ROWS_PER_TERM = 2
_MAX_TERMS, _MAX_COEFFICIENTS = 100_000, 600_000  # Per vocabulary. The most frequent terms are kept.

_CENTRE_COUNT = 100
_KERNEL_DELTA = 1.0  # The mean squared distance between rows is 1.
_MIN_EIGENVALUE = 1e-4
_DENSE_SCALE = 0.34  # Relative to a text, whose features have unit length.


@attrs.frozen(eq=False)
class TermFeatures:
    """Binary TF-IDF features of one column of free text."""

    column: str
    vocabularies: tuple[Vocabulary, ...]

    def compute_matrix(self, rows: Rows) -> Any:
        return self.transform_counts(_count_terms(rows[self.column]))

    def transform_counts(self, counts: Sequence[Any]) -> Any:
        parts = [
            vocabulary.transform_counts(part)
            for vocabulary, part in zip(self.vocabularies, counts, strict=True)
        ]
        return hstack(parts, "csr") / math.sqrt(len(parts))


def _count_terms(cells: Array) -> list[Any]:
    counts = count_ngrams((_START_TOKEN + text for text in cells), _WORD_LENGTHS, _CHARACTER_LENGTHS)
    return [part.sign() for part in counts]


def _build_vocabulary(counts: Any, max_terms: int) -> Vocabulary:
    """Return the columns of `counts` that recur. The others have no weight, even in a row's length."""
    column_indices, row_counts = np.unique(counts.indices, return_counts=True)
    selected = np.sort(np.argsort(-row_counts, kind="stable")[:max_terms])
    selected = selected[row_counts[selected] >= _MIN_ROWS_PER_TERM]
    idf = np.append(np.log1p(counts.shape[0] / row_counts[selected]), 1e-6)
    return Vocabulary(column_indices[selected], idf.astype(np.float32))


@attrs.frozen(eq=False)
class KernelFeatures:
    """The output of `chain`, followed by its Nyström features for a Gaussian kernel."""

    chain: TransformChain
    centres: Array
    basis: Array

    def compute_matrix(self, rows: Rows) -> Array:
        return self.transform_values(self.chain.apply(rows).values)

    def transform_values(self, values: Array) -> Array:
        kernel_features = _compute_gaussian_kernel(values, self.centres) @ self.basis
        return _DENSE_SCALE * np.hstack([values, kernel_features])


def _compute_gaussian_kernel(values: Array, centres: Array) -> Array:
    squared_norms = np.square(values).sum(axis=1)[:, None] + np.square(centres).sum(axis=1)
    return np.exp(-_KERNEL_DELTA * (squared_norms - 2 * values @ centres.T).clip(0))


FeatureBlock = TermFeatures | KernelFeatures


def fit_feature_blocks(
    data: Dataset, chains: Sequence[tuple[Transform, ...]]
) -> Iterator[tuple[FeatureBlock, Any]]:
    """Yield a block for each text column and each chain, with its float32 matrix for `data`."""
    max_terms = min(_MAX_TERMS, _MAX_COEFFICIENTS // len(data.classes))
    for column in (column for column in data.rows.columns if column.kind == "text"):
        counts = _count_terms(data.rows[column.name])
        vocabularies = tuple(_build_vocabulary(part, max_terms) for part in counts)
        terms = TermFeatures(column.name, vocabularies)
        yield terms, csr_array(terms.transform_counts(counts), dtype=np.float32)
    for transforms in chains:
        features = fit_features((*transforms, Normalise()), data)
        values = features.rows.values
        # Random combinations of all rows: they have the covariance of the rows, and reveal none of them.
        centres = (
            np.random.default_rng(0).normal(0, len(values) ** -0.5, (_CENTRE_COUNT, len(values))) @ values
        )
        eigenvalues, eigenvectors = np.linalg.eigh(_compute_gaussian_kernel(centres, centres))
        is_retained = eigenvalues > _MIN_EIGENVALUE
        block = KernelFeatures(
            features.chain, centres, eigenvectors[:, is_retained] / np.sqrt(eigenvalues[is_retained])
        )
        yield block, block.transform_values(values).astype(np.float32)
