"""The score on the unlabelled rows, when their columns are distributed differently from the labelled rows'.

The held-out rows are raked (iterative proportional fitting) to match the unlabelled rows in each shifted
column. For classification the estimate is doubly robust: it is the error that the model expects on the
unlabelled rows, plus the weighted difference between actual and expected errors on the held-out rows. It
assumes that the target depends on the columns in the same way in both populations.
"""

import math

import attrs
import numpy as np

from lusi_engine import Array, Dataset, Rows
from lusi_engine.report import format_rounded
from lusi_engine.solving import compute_effective_size
from lusi_plugins.lusi.model import FitState, FittedLUSI
from lusi_plugins.lusi.record import FitNote
lazy from lusi_engine.inspection import MAX_EXPLAINED_COLUMNS, DriftTest, build_histograms, describe_drift

_MAX_UNLABELLED_ROWS = 2000
_MAX_RAKED_COLUMNS, _BIN_COUNT, _RAKING_PASSES = 5, 6, 20
_MIN_EFFECTIVE_ROWS, _PRIOR_ROWS = 15, 30
_MAX_UNCOVERED_FRACTION = 0.15  # Of the unlabelled rows: those that no labelled row resembles.


def add_shifted_score(model: FittedLUSI, state: FitState, data: Dataset) -> FittedLUSI:
    """Return `model` with a note on its score for the unlabelled rows of `data`, if those have drifted."""
    columns = data.rows.columns
    is_table = not data.rows.image_shape and all(column.kind != "sparse" for column in columns)
    if not (data.unlabelled and is_table and len(columns) <= MAX_EXPLAINED_COLUMNS):
        return model
    indices = np.random.default_rng(1).permutation(np.flatnonzero(data.get_unlabelled_weights()))
    indices = indices[:_MAX_UNLABELLED_ROWS]
    rows, weights = data.unlabelled.take(indices).conform_to(columns), data.get_unlabelled_weights()[indices]
    test = DriftTest(build_histograms(data, columns), columns)
    test.add_rows(rows, weights)
    drifted = [result for result in test.test_columns() if result.is_drifted]
    if not drifted:
        return model

    drifted.sort(key=lambda result: -result.distance)
    names, held_out = [result.name for result in drifted[:_MAX_RAKED_COLUMNS]], state.held_out_cases
    weights = weights / weights.sum()
    raked_weights, uncovered_fraction = _rake_weights(held_out.data, rows, weights, names)
    effective_rows = float(compute_effective_size(raked_weights, held_out.observations, held_out.units))
    text = f"The unlabelled rows differ from the labelled rows in {describe_drift(drifted, 3)}"
    losses = model.record.losses
    if uncovered_fraction > _MAX_UNCOVERED_FRACTION:
        text += (
            f". The cross-validated score does not apply to them: {uncovered_fraction:.0%} of them have "
            "values that no labelled row has. Label some of those to measure it."
        )
    elif effective_rows < _MIN_EFFECTIVE_ROWS:
        text += (
            f". The cross-validated score does not apply to them: only about {effective_rows:.0f} labelled "
            "rows resemble them. Label some of them to measure it."
        )
    else:
        if data.has_classes:
            # With few effective rows, the mean excess error is shrunk towards that of all held-out rows.
            shrinkage = _PRIOR_ROWS / (_PRIOR_ROWS + effective_rows)
            base_weights = held_out.data.weights / held_out.data.weights.sum()
            excess_weights = raked_weights + shrinkage * (base_weights - raked_weights)
            name, value = "error", _estimate_error(model, state, excess_weights, rows, weights)
            score = f"error is about {value:.0%}"
        else:
            residuals = state.predictions[:, 0] - held_out.data.labels
            name, value = "rmse", math.sqrt(raked_weights @ np.square(residuals))
            score = f"RMSE is about {format_rounded(value, 2)}"
        losses = losses | {f"unlabelled_{name}": value}
        text += (
            f". On rows like them the {score}, estimated from the equivalent of {effective_rows:.0f} "
            "labelled rows. The cross-validated score is for rows like the labelled ones."
        )
    record = attrs.evolve(model.record, losses=losses, notes=(*model.record.notes, FitNote(text)))
    return attrs.evolve(model, record=record)


def _rake_weights(labelled: Dataset, rows: Rows, row_weights: Array, names: list[str]) -> tuple[Array, float]:
    """Return weights for `labelled` that match `rows` in the columns `names`, and the fraction unmatched."""
    is_uncovered, margins = np.zeros(len(rows), bool), []
    for name in names:
        if name not in labelled.rows.names:  # An uninformative text that the model dropped.
            continue
        column = rows.columns[rows.get_column_index(name)]
        source, target = (part.conform_to((column,)).values[:, 0] for part in (labelled.rows, rows))
        if column.has_texts:
            source, target = (
                np.array([len(text or "") for text in part[name]]) for part in (labelled.rows, rows)
            )
        is_missing = np.isnan(values := np.append(source, target).astype(np.float64))
        if column.kind != "category" and not np.isnan(target).all():
            is_uncovered |= (target < np.fmin.reduce(source)) | (target > np.fmax.reduce(source))
            edges = np.nanquantile(target, np.arange(1, _BIN_COUNT) / _BIN_COUNT)
            # The outer edges give no weight to labelled rows beyond the unlabelled rows' range.
            values = np.searchsorted([*edges, np.nanmax(target)], values) + (values >= np.nanmin(target))
        bins = np.unique(np.where(is_missing, -1, values), return_inverse=True)[1]
        source_bins, target_bins = np.split(bins, [len(source)])
        is_uncovered |= ~np.isin(target_bins, source_bins)
        margins.append((source_bins, np.bincount(target_bins, row_weights, int(bins.max()) + 1)))
    weights = labelled.weights / labelled.weights.sum()
    for source_bins, fractions in margins * _RAKING_PASSES:
        totals = np.bincount(source_bins, weights)[source_bins]
        weights = weights * fractions[source_bins] / np.maximum(totals, 1e-300)
    if not weights.any():
        return weights, 1.0
    return weights / weights.sum(), float(row_weights @ is_uncovered)


def _estimate_error(
    model: FittedLUSI, state: FitState, excess_weights: Array, rows: Rows, row_weights: Array
) -> float:
    def compute_expected_errors(probabilities: Array) -> Array:
        return 1 - probabilities[np.arange(len(probabilities)), model.decisions(probabilities)]

    errors = model.decisions(state.predictions) != state.held_out_cases.data.labels
    excess = excess_weights @ (errors - compute_expected_errors(state.predictions))
    return float(np.clip(row_weights @ compute_expected_errors(model.probabilities(rows)) + excess, 0, 1))
