"""Feature selection for a student, by steps that store no training row.

Texts and images become columns. The inputs are then the frequent categories, and piecewise-linear ramps with
knots where the teacher is nonlinear.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import attrs
import numpy as np

from lusi_engine import Array, Column, Dataset, Rows
from lusi_engine.fitting import fit_features
from lusi_engine.kinds import FittedTransform, Transform
from lusi_engine.linalg import solve_ridge
from lusi_engine.parsing import MIN_ANONYMOUS_ROWS, RARE_LEVEL, compute_rounded_quantiles
from lusi_plugins.distillation.student import IndicatorEncoder, RampEncoder, StudentEncoder, apply_transforms
from lusi_plugins.images.features import Combine, Gradients, Intensities
from lusi_plugins.images.preprocessing import Deskew, Enlarge, Shrink
from lusi_plugins.knowledge.moments import subsample_indices
from lusi_plugins.text.ngrams import Vocabulary, count_ngrams

_MAX_TERMS = 2000  # Over all text columns.
_MAX_SCALING_IMAGES = 1000  # The feature scales are fitted on this many images.

_BASE_RAMPS_PER_COLUMN, _MAX_BASE_RAMPS = 3, 600  # Every column gets at least one ramp.
_OUTER_KNOT_MARGIN = 0.5  # Beyond the outer quantiles, as a fraction of the distance to the adjacent ones.
_SELECTED_KNOT_COUNT = 24
_CANDIDATES_PER_COLUMN, _MAX_CANDIDATES = 32, 600  # For each of the two sets of quantiles.
_MAX_CATEGORIES = 1000
_MAX_SUMMARY_ROWS = 20_000
_MAX_SELECTION_ROWS = 6000


@attrs.frozen(eq=False)
class TermIndicators(FittedTransform):
    """Appends a binary column for each frequent term of a text: a word or a character 4-gram."""

    column: int
    words: Vocabulary
    character_ngrams: Vocabulary

    @classmethod
    def from_rows(cls, rows: Rows, column: int, max_terms: int) -> TermIndicators:
        words, character_ngrams = _count_terms(rows, column)
        frequent_words = _select_frequent_terms(words, max_terms // 2)
        return cls(
            column,
            frequent_words,
            _select_frequent_terms(character_ngrams, max_terms - len(frequent_words.column_indices)),
        )

    def apply(self, rows: Rows) -> Rows:
        words, character_ngrams = _count_terms(rows, self.column)
        present = [
            vectors.toarray() > 0
            for vectors in (
                self.words.transform_counts(words),
                self.character_ngrams.transform_counts(character_ngrams),
            )
        ]
        values = np.hstack([rows.values, *present])
        return Rows(
            values, rows.columns + (Column("term", "indicator"),) * (values.shape[1] - len(rows.columns))
        )


def fit_student_transforms(
    data: Dataset, teacher_transforms: Sequence[Transform]
) -> tuple[FittedTransform, ...]:
    """Return the steps that convert texts or images to columns, with the teacher's image preprocessing."""
    rows = data.rows
    if rows.image_shape is None:
        text_indices = [
            index
            for index, column in enumerate(rows.columns)
            if column.kind == "text" and not np.isnan(rows.values[:, index]).all()
        ]
        return tuple(
            TermIndicators.from_rows(rows, index, _MAX_TERMS // len(text_indices)) for index in text_indices
        )
    preprocessing = list(
        takewhile(lambda step: isinstance(step, Enlarge | Shrink | Deskew), teacher_transforms)
    )
    parts: list[Transform] = [Gradients(), Intensities()]
    if len(rows.image_shape) == 3 and Deskew not in map(type, preprocessing):
        parts += [Gradients(cells=4, colour=True), Intensities(cells=5, colour=True)]
    chain = fit_features([*preprocessing, Combine(tuple(parts))], data.take(slice(_MAX_SCALING_IMAGES))).chain
    return tuple(step.fitted for step in chain.steps)


def _count_terms(rows: Rows, column: int) -> tuple[Any, Any]:
    return count_ngrams(rows[rows.columns[column].name], words=(1,), characters=(4,))


def _select_frequent_terms(counts: Any, max_terms: int) -> Vocabulary:
    """Return the most frequent terms. A term in too few texts is excluded, because it could identify them."""
    hashes, document_counts = np.unique(counts.indices, return_counts=True)
    ranked = np.argsort(-document_counts, kind="stable")[:max_terms]
    return Vocabulary(np.sort(hashes[ranked[document_counts[ranked] >= MIN_ANONYMOUS_ROWS]]))


@attrs.frozen(eq=False)
class TrainingDataSummary:
    """The only information about the training rows that a student may contain."""

    steps: tuple[FittedTransform, ...]
    knots: dict[int, Array]
    centres: dict[int, float]
    candidates: tuple[tuple[int, float], ...]  # Optional knots, as (column index, value).
    indicators: IndicatorEncoder

    @classmethod
    def from_rows(cls, rows: Rows, steps: tuple[FittedTransform, ...]) -> TrainingDataSummary:
        rows = apply_transforms(steps, rows.take(subsample_indices(len(rows), _MAX_SUMMARY_ROWS)))
        numeric_columns = {
            index: rows.values[:, index] for index, column in enumerate(rows.columns) if not column.is_coded
        }
        numeric_count = max(1, sum(column.kind in ("number", "date") for column in rows.columns))
        ramp_count = int(np.clip(_MAX_BASE_RAMPS // numeric_count, 1, _BASE_RAMPS_PER_COLUMN))
        knots = {
            index: _compute_quantile_knots(values, ramp_count) for index, values in numeric_columns.items()
        }
        candidates = tuple(
            (index, float(knot))
            for index, values in numeric_columns.items()
            for knot in _compute_candidate_knots(
                values, min(_CANDIDATES_PER_COLUMN, _MAX_CANDIDATES // numeric_count)
            )
            if knots[index][0] < knot < knots[index][-1]
        )
        centres = {
            index: float(np.median(compute_rounded_quantiles(values, 3)))
            for index, values in numeric_columns.items()
        }
        return cls(steps, knots, centres, candidates, _build_indicator_encoder(rows))

    @property
    def base_encoder(self) -> StudentEncoder:
        """The encoder without any candidate knot."""
        return StudentEncoder(self.steps, RampEncoder.from_knots(self.knots, self.centres), self.indicators)

    def select_encoder(self, rows: Rows, scores: Array, weights: Array) -> StudentEncoder:
        """Return the encoder with the candidate knots that most improve a linear fit to `scores`."""
        knots, base_encoder = dict(self.knots), self.base_encoder
        if not self.candidates:
            return base_encoder
        rows, sqrt_weights = rows.take(slice(_MAX_SELECTION_ROWS)), np.sqrt(weights[:_MAX_SELECTION_ROWS])
        cells, candidate_features = (
            apply_transforms(self.steps, rows).values,
            np.empty((len(self.candidates), len(rows))),
        )
        for ramp, (index, knot) in zip(candidate_features, self.candidates, strict=True):
            values = np.nan_to_num(cells[:, index], nan=self.centres[index])
            ramp[:] = np.interp(values, [knot, knots[index][knots[index] > knot][0]], [0, 1])
        base_features = np.vstack([base_encoder.encode_block(rows), np.ones(len(rows))])
        for candidate_index in _run_forward_selection(
            base_features * sqrt_weights,
            candidate_features * sqrt_weights,
            scores[:_MAX_SELECTION_ROWS].T * sqrt_weights,
        ):
            index, knot = self.candidates[candidate_index]
            knots[index] = np.union1d(knots[index], [knot])
        return attrs.evolve(base_encoder, ramps=RampEncoder.from_knots(knots, self.centres))


def _compute_quantile_knots(values: Array, ramp_count: int) -> Array:
    """Return rounded quantiles.

    They omit the extremes, so an end knot moves outward if a value lies beyond it.
    """
    knots = compute_rounded_quantiles(values, ramp_count + 1)
    if len(knots) > 1:
        is_exceeded = np.array([(values < knots[0]).any(), (values > knots[-1]).any()])
        knots[[0, -1]] += _OUTER_KNOT_MARGIN * is_exceeded * (knots[[0, -1]] - knots[[1, -2]])
    return knots


def _compute_candidate_knots(values: Array, count: int) -> Array:
    """Return quantiles of `values`, then of the remaining values, since one value such as 0 may dominate."""
    if count < 2:
        return np.empty(0)
    first = compute_rounded_quantiles(values, count + 1)
    return np.union1d(first, compute_rounded_quantiles(values[~np.isin(values, first)], count + 1))


def _build_indicator_encoder(rows: Rows) -> IndicatorEncoder:
    is_missing, entries = np.isnan(rows.values), []
    for index, column in enumerate(rows.columns):
        if column.kind == "category":
            counts = np.bincount(rows.values[~is_missing[:, index], index].astype(np.intp))
            frequent_codes = np.flatnonzero(counts >= MIN_ANONYMOUS_ROWS)
            entries += [
                (-counts[code], index, code) for code in frequent_codes if column.levels[code] != RARE_LEVEL
            ]
    levels = np.array(sorted(entries)[:_MAX_CATEGORIES], np.intp).reshape(-1, 3)
    categories, sources = np.unique(levels[:, 1], return_inverse=True)
    return IndicatorEncoder(
        categories, sources, levels[:, 2:].astype(np.float32), np.flatnonzero(is_missing.any(axis=0))
    )


def _run_forward_selection(base_features: Array, candidate_features: Array, targets: Array) -> list[int]:
    """Return the indices of the candidates that greedily reduce the squared error. Each feature is a row."""
    functions, base_count, candidate_count = (
        np.vstack([base_features, candidate_features, targets]),
        len(base_features),
        len(candidate_features),
    )
    gram = functions @ functions.T
    penalty = 1e-6 * gram[base_count - 1, base_count - 1]
    coefficients = solve_ridge(gram[:base_count, :base_count], gram[:base_count, base_count:], penalty)
    residual_gram, selected = (
        gram[base_count:, base_count:] - gram[base_count:, :base_count] @ coefficients,
        [],
    )
    for _ in range(min(_SELECTED_KNOT_COUNT, candidate_count)):
        squared_norms = residual_gram.diagonal()[:candidate_count] + penalty
        gains = np.square(residual_gram[:candidate_count, candidate_count:]).sum(axis=1) / squared_norms
        selected.append(best := int(gains.argmax()))
        residual_gram -= np.outer(residual_gram[best], residual_gram[best] / squared_norms[best])
    return selected
