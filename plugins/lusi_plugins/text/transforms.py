"""transform.text, transform.sparse, transform.keywords and transform.join.

The first two produce dense features with the inner products of long sparse vectors. With C a subset of the
training vectors (the centres) and CCᵀ = LLᵀ, the features of x are z = L⁻¹Cx. Then z·z′ = x·x′ whenever x′ is
a centre. So a model of z equals the model of x if every training row is a centre, and is otherwise its
Nyström approximation. The same holds for any power of the inner product.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Protocol

import attrs
import numpy as np
lazy from scipy.linalg import lapack
lazy from scipy.sparse import csr_array, hstack

from lusi_engine import Array, Column, Dataset, LusiError, Rows, key, limits
from lusi_engine.data import find_single_column, unpack_sparse_rows
from lusi_engine.fitting import TransformChain, fit_features
from lusi_engine.kinds import FittedTransform, Transform
from lusi_engine.linalg import make_slices, map_parallel
from lusi_plugins.text.ngrams import Vocabulary, count_ngrams, split_by_size

_CENTRE_COUNT_RANGE, _MAX_FEATURE_CELLS = (2000, 4000), 2e8
# A centre is dropped if a smaller fraction of its squared norm is outside the others' span.
_RANK_TOLERANCE = 1e-7
# A column that is nonzero in this fraction of the centres is faster as a dense one.
_DENSE_COLUMN_FRACTION = 1 / 25
_MIN_DENSE_COLUMN_ENTRIES, _MIN_ROWS_FOR_DENSE, _BLOCK_ROWS = 20, 64, 512
_BLOCK_CHARACTERS = 2**19  # Limits a block of long texts.
_BYTES_PER_ENTRY = 48  # Of a centre's sparse vector, with the copies that a fit makes.
_MIN_DEFAULT_CENTRES = 200
_PANEL_COLUMNS = 256


class Vectoriser(Protocol):
    def compute_vectors(self, cells: Array) -> tuple[Any, Array]:
        """Return a sparse row per cell, and its squared norm including the out-of-vocabulary columns."""


@attrs.frozen(eq=False)
class SparseProjection(FittedTransform):
    """The features (x·centresᵀ)^power · basis. The centres are a sparse matrix in compressed column form."""

    holds_training_rows: ClassVar[bool] = True

    column: str
    vectoriser: Vectoriser
    values: Array
    centre_indices: Array  # The centre of each value.
    column_starts: Array  # The index in `values` at which each column starts.
    power: int
    basis: Array
    has_residual_feature: bool = False  # Whether the last feature is the norm of the part outside the span.

    def apply(self, rows: Rows) -> Rows:
        cells, multiply = (
            rows[self.column],
            _SparseInnerProducts(self._centres, len(rows) >= _MIN_ROWS_FOR_DENSE),
        )
        features = np.empty((len(rows), len(self._output_columns)))

        def fill_block(part: slice) -> None:
            vectors, squared_norms = self.vectoriser.compute_vectors(cells[part])
            products, projected = multiply(vectors) ** self.power, features[part, : self.basis.shape[1]]
            for columns, height in self._panels:
                projected[:, columns] = products[:, :height] @ self.basis[:height, columns]
            if self.has_residual_feature:
                squared_residuals = squared_norms**self.power - np.einsum("ij,ij->i", projected, projected)
                features[part, -1] = np.sqrt(
                    squared_residuals * (squared_residuals > 10 * _RANK_TOLERANCE * squared_norms**self.power)
                )

        sizes = np.fromiter(map(len, cells), np.intp).clip(_BLOCK_CHARACTERS // _BLOCK_ROWS)
        map_parallel(fill_block, split_by_size(sizes, _BLOCK_CHARACTERS))
        return Rows(features, self._output_columns)

    def multiply_basis(self, matrix: Array) -> SparseProjection:
        """Return the projection with these features times `matrix`. With few columns, it is much smaller."""
        # The residual feature is 0 for every training row.
        basis = self.basis @ matrix[: self.basis.shape[1]]
        if self.power > 1 or self._centres.shape[0] * basis.shape[1] > len(self.values):
            return attrs.evolve(self, basis=basis, has_residual_feature=False)
        weights = csr_array(self._centres @ basis)
        return _build_projection(self.column, self.vectoriser, weights, 1, np.eye(basis.shape[1]))

    @cached_property
    def _centres(self) -> Any:
        """The sparse centres, with shape (columns, centres)."""
        centres = csr_array(
            (self.values, self.centre_indices, self.column_starts),
            (len(self.column_starts) - 1, len(self.basis)),
        )
        centres.check_format()  # scipy does not bounds-check indices, which may come from a corrupt file.
        return centres

    @cached_property
    def _panels(self) -> list[tuple[slice, int]]:
        """Column slices of the basis, each with the row from which it is zero.

        A fitted basis is triangular.
        """
        return [
            (columns, 1 + int(np.flatnonzero(self.basis[:, columns].any(axis=1)).max(initial=0)))
            for columns in make_slices(self.basis.shape[1], _PANEL_COLUMNS)
        ]

    @cached_property
    def _output_columns(self) -> tuple[Column, ...]:
        count = self.basis.shape[1] + self.has_residual_feature
        return tuple(Column(f"{self.column} {index}", source=self.column) for index in range(count))


@attrs.frozen
class ProjectionTransform(Transform):
    """The base class of transforms that vectorise one column and project the sparse vectors onto centres."""

    column_kind: ClassVar[str]

    column: str | None = key(None, doc="The input column. Default: the only column of the required type.")
    power: int = key(1, at_least=1, at_most=4, doc="Inner products are raised to this power.")
    centres: int | None = key(
        None,
        at_least=1,
        doc=(
            "The maximum number of features. With more distinct training rows than this, the features are "
            "a Nyström approximation. Default: 4,000, falling to 2,000 at 100,000 rows."
        ),
    )

    def fit(self, data: Dataset) -> SparseProjection:

        name = find_single_column(data.rows.columns, self.column, self.column_kind, self.describe())
        cells, cell_indices = np.unique(data.rows[name], return_inverse=True)
        # The first training rows are a representative sample, and are not among the scored rows.
        order = np.argsort(np.unique(cell_indices, return_index=True)[1])
        centre_count = self._choose_centre_count(name, cells[order], len(data))
        first_indices = np.sort(order[:centre_count])
        vectoriser, centres = self.fit_vectoriser(
            cells[first_indices], np.bincount(cell_indices, data.weights)[first_indices]
        )
        multiply = _SparseInnerProducts(centres.T.tocsr(), use_dense=True)
        gram = np.vstack(
            map_parallel(lambda part: multiply(centres[part]), make_slices(centre_count, _BLOCK_ROWS))
        )
        gram **= self.power
        norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
        gram /= np.outer(norms, norms)
        factor, order, rank, _ = lapack.dpstrf(gram.T, _RANK_TOLERANCE, overwrite_a=True)
        if not rank:  # Every cell is empty.
            return _build_projection(name, vectoriser, centres[:1].T.tocsr(), self.power, np.zeros((1, 1)))
        pivots = order[:rank] - 1
        basis = lapack.dtrtri(np.triu(factor[:rank, :rank]))[0] / norms[pivots, None]
        return _build_projection(
            name, vectoriser, centres[pivots].T.tocsr(), self.power, basis, centre_count == len(cells)
        )

    def _choose_centre_count(self, name: str, cells: Array, row_count: int) -> int:
        """Return how many of the leading `cells` are centres. The default falls to fit the memory budget."""
        cells = cells[: self.centres or int(np.clip(_MAX_FEATURE_CELLS / row_count, *_CENTRE_COUNT_RANGE))]
        counts = np.arange(1, len(cells) + 1)
        entry_counts = self.estimate_entry_density() * np.cumsum(list(map(len, cells)))
        dense_bytes = 8 * counts * (3 * counts + 2 * row_count)
        required_bytes, count = dense_bytes + _BYTES_PER_ENTRY * entry_counts, len(cells)
        if self.centres is None and required_bytes[-1] > (budget := limits.get_memory_budget()):
            # Leave memory for the solver, which copies the features several times.
            fitting_count = int((required_bytes + 2 * dense_bytes <= budget / 2).sum())
            count = min(count, max(_MIN_DEFAULT_CENTRES, fitting_count))
        limits.check_memory(
            f"Making {count:,} features of column {name!r}",
            int(required_bytes[count - 1]),
            f"Lower `centres` of {self.describe()}, or shorten the cells.",
        )
        return count

    def estimate_entry_density(self) -> float:
        """Return an upper estimate of a vector's non-zero entries per character of its cell."""
        return 1 / 12  # An entry of a sparse row is packed into 12 characters.

    def fit_vectoriser(self, cells: Array, weights: Array) -> tuple[Vectoriser, Any]:
        """Return a vectoriser fitted to `cells`, and their vectors."""
        raise NotImplementedError


def _build_projection(
    column: str,
    vectoriser: Vectoriser,
    centres: Any,
    power: int,
    basis: Array,
    has_residual_feature: bool = False,
) -> SparseProjection:
    centre_indices = centres.indices.astype(np.min_scalar_type(centres.shape[1]))
    column_starts = centres.indptr.astype(np.min_scalar_type(centres.nnz))
    return SparseProjection(
        column, vectoriser, centres.data, centre_indices, column_starts, power, basis, has_residual_feature
    )


class _SparseInnerProducts:
    """Computes inner products of sparse rows with `centres`, which has shape (columns, centres)."""

    def __init__(self, centres: Any, use_dense: bool) -> None:
        min_entries = (
            max(_DENSE_COLUMN_FRACTION * centres.shape[1], _MIN_DENSE_COLUMN_ENTRIES) if use_dense else np.inf
        )
        entry_counts = np.diff(centres.indptr)
        max_dense_count = limits.get_memory_budget() // (128 * max(centres.shape[1], _BLOCK_ROWS))
        if np.count_nonzero(entry_counts > min_entries) > max_dense_count:
            min_entries = np.sort(entry_counts)[-max_dense_count - 1]
        self._is_dense = entry_counts > min_entries
        self._dense = centres[self._is_dense].toarray().astype(np.float64)
        self._sparse = (centres[~self._is_dense] if use_dense else centres).astype(np.float64)

    def __call__(self, vectors: Any) -> Array:
        if not len(self._dense):
            return (vectors @ self._sparse).toarray()
        sparse_products = (vectors[:, ~self._is_dense] @ self._sparse).toarray()
        return sparse_products + vectors[:, self._is_dense].toarray() @ self._dense


@attrs.frozen(eq=False)
class SparseVectoriser:
    vocabulary: Vocabulary
    scale: float = 1.0

    def compute_vectors(self, cells: Array) -> tuple[Any, Array]:
        matrix = unpack_sparse_rows(cells)
        matrix.data /= self.scale
        is_filled = np.diff(matrix.indptr) > 0
        if self.vocabulary.idf is not None:
            return self.vocabulary.transform_counts(matrix), is_filled
        squared_norms = np.zeros(len(cells))
        squared_norms[is_filled] = np.add.reduceat(np.square(matrix.data), matrix.indptr[:-1][is_filled])
        return self.vocabulary.transform_counts(matrix), squared_norms


@attrs.frozen
class Sparse(ProjectionTransform):
    """Dense features with the inner products of a sparse matrix's rows. The matrix is never densified."""

    column_kind: ClassVar[str] = "sparse"

    tfidf: bool = key(
        False,
        doc=(
            "Apply sublinear TF-IDF weighting, and normalise each row to unit length. If false, all rows "
            "are divided by one constant, so that their mean squared length is 1."
        ),
    )

    def fit_vectoriser(self, cells: Array, weights: Array) -> tuple[SparseVectoriser, Any]:
        matrix = unpack_sparse_rows(cells)
        rms_norm = np.sqrt(np.average(matrix.power(2).sum(axis=1), weights=weights))
        scale = 1.0 if self.tfidf else float(rms_norm) or 1.0
        vectoriser = SparseVectoriser(Vocabulary.from_counts(matrix, weights, self.tfidf), scale)
        return vectoriser, vectoriser.compute_vectors(cells)[0]


@attrs.frozen(eq=False)
class NgramVectoriser:
    words: tuple[int, ...]
    characters: tuple[int, ...]
    vocabularies: tuple[Vocabulary, ...]  # For word n-grams, and for character n-grams.

    def compute_vectors(self, cells: Array) -> tuple[Any, Array]:
        counts = count_ngrams(cells, self.words, self.characters)
        nonempty_counts = np.count_nonzero([np.diff(part.indptr) for part in counts], axis=0)
        return self.transform_counts(counts), nonempty_counts / self._ngram_type_count

    def transform_counts(self, counts: tuple[Any, Any]) -> Any:

        parts = [
            vocabulary.transform_counts(part)
            for vocabulary, part in zip(self.vocabularies, counts, strict=True)
        ]
        return (hstack(parts, "csr") / math.sqrt(self._ngram_type_count)).astype(np.float32)

    @property
    def _ngram_type_count(self) -> int:
        return bool(self.words) + bool(self.characters)


@attrs.frozen
class Text(ProjectionTransform):
    """TF-IDF features of a column of free text, in any script, from its word and character n-grams.

    The two types of n-gram have equal weight. The inner product of two rows' features is the cosine
    similarity of their texts. Other columns are dropped: use transform.join to keep them.
    """

    column_kind: ClassVar[str] = "text"

    words: tuple[int, ...] = key((1, 2), at_least=1, at_most=10, doc="The lengths of the word n-grams.")
    characters: tuple[int, ...] = key(
        (3, 4, 5), at_least=1, at_most=10, doc="The lengths of the character n-grams."
    )

    def __attrs_post_init__(self) -> None:
        if not (self.words or self.characters):
            raise LusiError(
                "`words` and `characters` are both empty. Give an n-gram length in at least one of them."
            )

    def estimate_entry_density(self) -> float:
        return len(self.characters) + len(self.words) / 4

    def fit_vectoriser(self, cells: Array, weights: Array) -> tuple[NgramVectoriser, Any]:
        counts = count_ngrams(cells, self.words, self.characters)
        vocabularies = tuple(Vocabulary.from_counts(part, weights) for part in counts)
        vectoriser = NgramVectoriser(self.words, self.characters, vocabularies)
        return vectoriser, vectoriser.transform_counts(counts)


@attrs.frozen(eq=False)
class FittedKeywords(FittedTransform):
    column: str
    vocabulary: Vocabulary

    def apply(self, rows: Rows) -> Rows:
        present = (
            self.vocabulary.transform_counts(_compute_word_presence(rows[self.column]))
            .toarray()
            .astype(np.float64)
        )
        names = (f"{self.column} keyword {index}" for index in range(present.shape[1]))
        return Rows(present, tuple(Column(name, "indicator", source=self.column) for name in names))


@attrs.frozen
class Keywords(Transform):
    """Supervised keyword selection: an indicator for each word that individually best predicts the target.

    Other columns are dropped: use transform.join to keep them.
    """

    supervised: ClassVar[bool] = True

    column: str | None = key(None, doc="The text column. Default: the only column of free text.")
    count: int = key(20, at_least=1, at_most=10_000, doc="The maximum number of words.")

    def fit(self, data: Dataset) -> FittedKeywords:
        name = find_single_column(data.rows.columns, self.column, "text", self.describe())
        words, normalised_weights = _compute_word_presence(data.rows[name]), data.weights / data.weights.sum()
        vocabulary = Vocabulary.from_counts(words, data.weights, tfidf=False)
        present, targets = vocabulary.transform_counts(words).T, data.targets()
        covariances = present @ (normalised_weights[:, None] * (targets - normalised_weights @ targets))
        # The variance that each word explains, shrunk if it is rare.
        frequencies = present @ normalised_weights
        explained = np.square(covariances).sum(axis=1) / (frequencies * (1 - frequencies) + 0.01)
        best_indices = np.argsort(-explained.astype(np.float32), kind="stable")[: self.count]
        return FittedKeywords(name, Vocabulary(np.sort(vocabulary.column_indices[best_indices])))


def _compute_word_presence(texts: Array) -> Any:
    return count_ngrams(texts, (1,), ())[0].sign()


@attrs.frozen(eq=False)
class FittedJoin(FittedTransform):
    chains: tuple[TransformChain, ...]
    feature_counts: tuple[int, ...]  # Per chain.

    def apply(self, rows: Rows) -> Rows:
        parts = [chain.apply(rows) for chain in self.chains]
        columns = tuple(column for part in parts for column in part.columns)
        return Rows(np.hstack([part.values for part in parts]), columns)


@attrs.frozen
class Join(Transform):
    """Concatenates the features of several lists of transforms, such as those of a text and of a table."""

    chains: tuple[tuple[Transform, ...], ...] = key(doc="Each list is applied to the same rows.")

    def __attrs_post_init__(self) -> None:
        if not self.chains:
            raise LusiError("`chains` is empty: give at least one list of transforms.")

    @property
    def supervised(self) -> bool:  # type: ignore[override]
        return any(step.supervised for chain in self.chains for step in chain)

    def fit(self, data: Dataset) -> FittedJoin:
        parts = [fit_features(chain, data) for chain in self.chains]
        return FittedJoin(
            tuple(part.chain for part in parts), tuple(len(part.rows.columns) for part in parts)
        )


def join_chains(chains: Sequence[tuple[Transform, ...]]) -> tuple[Transform, ...]:
    return chains[0] if len(chains) == 1 else (Join(tuple(chains)),)


def add_text_transforms(table_transforms: tuple[Transform, ...], rows: Rows) -> tuple[Transform, ...]:
    """Join `table_transforms`, which ignore free text and sparse columns, with features of those columns."""
    chains: list[tuple[Transform, ...]] = [
        (Text(column.name) if column.kind == "text" else Sparse(),)
        for column in rows.columns
        if column.has_texts
    ]
    return (
        join_chains(chains + [table_transforms] * (len(chains) < len(rows.columns)))
        if chains
        else table_transforms
    )
