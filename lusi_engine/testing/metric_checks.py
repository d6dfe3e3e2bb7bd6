"""Conformance checks of metrics. They score noisy predictions for each task that the metric applies to."""

from collections.abc import Iterator
from functools import partial

import attrs
import numpy as np

from lusi_engine.data.dataset import Dataset
from lusi_engine.data.rows import Array
from lusi_engine.kinds import ScoredRows
from lusi_engine.testing.case import Case, Check, assert_close, assert_inputs_unchanged, expect
from lusi_engine.testing.pipeline_checks import check_component_saving


def check_metric_shapes(case: Case) -> None:
    """Return a number within `bounds`, or None where it is undefined, as on one row or one class."""
    low, high = case.component.bounds
    for rows in _iterate_scored_rows(case):
        for indices in (slice(None), slice(1), np.flatnonzero(rows.labels == rows.labels[0])):
            score = case.component.score_rows(_take_rows(rows, indices))
            expect(score is None or low - 1e-9 <= score <= high + 1e-9, f"{score} is outside its `bounds`.")


def check_metric_determinism(case: Case) -> None:
    """Draw random numbers from np.random.default_rng(seed), with `seed` as a parameter, and keep no state."""
    for rows in _iterate_scored_rows(case):
        assert_close(_score_rows(case, rows), _score_rows(case, rows), "Two calls on the same rows differ", 0)


def check_metric_inputs(case: Case) -> None:
    """Treat input arrays as read-only: write `x = x - mean`, not `x -= mean`."""
    for rows in _iterate_scored_rows(case):
        arrays = rows.predictions, rows.labels, rows.weights
        assert_inputs_unchanged(partial(_score_rows, case, rows), *arrays)


def check_metric_weights(case: Case) -> None:
    """Weight each row by `rows.weights`, independently of the order of the rows."""
    for rows in _iterate_scored_rows(case):
        counts = np.where(np.arange(len(rows.labels)) % 4 == 0, 3, 1)
        weighted = attrs.evolve(rows, weights=rows.weights * counts)
        repeated = _take_rows(rows, np.repeat(np.arange(len(counts)), counts)[::-1])
        message = "A row of weight 3 and three copies of it give different results"
        assert_close(_score_rows(case, weighted), _score_rows(case, repeated), message)


def _iterate_scored_rows(case: Case) -> Iterator[ScoredRows]:
    data, rng = case.data, np.random.default_rng(0)
    indices = np.arange(len(data))
    if "classification" in case.component.tasks and data.has_classes:
        scores = np.exp(
            np.eye(len(data.classes))[data.labels] + rng.normal(size=(len(data), len(data.classes)))
        )
        yield ScoredRows.from_dataset(data, indices, scores / scores.sum(axis=1, keepdims=True))
    if "regression" in case.component.tasks:
        if data.has_classes:
            data = Dataset.of_values(data.rows, rng.lognormal(size=len(data)))
        predictions = data.labels * rng.lognormal(0, 0.3, len(data))
        yield ScoredRows.from_dataset(data, indices, predictions[:, None])


def _take_rows(rows: ScoredRows, indices: slice | Array) -> ScoredRows:
    return attrs.evolve(
        rows,
        predictions=rows.predictions[indices],
        labels=rows.labels[indices],
        weights=rows.weights[indices],
        decisions=None if rows.decisions is None else rows.decisions[indices],
    )


def _score_rows(case: Case, rows: ScoredRows) -> Array:
    return np.array([case.component.score_rows(rows)], np.float64)  # None becomes NaN.


METRIC_CHECKS: dict[str, Check] = {
    "shapes": check_metric_shapes,
    "determinism": check_metric_determinism,
    "inputs": check_metric_inputs,
    "weights": check_metric_weights,
    "saving": check_component_saving,
}
