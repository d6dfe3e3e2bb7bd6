"""Permutation feature importance on held-out rows, and the cross-validation refits that provide those rows.

Each importance array has shape (columns, 3): the increase in log loss or RMSE when the column is shuffled,
and the lower and upper ends of its 95% confidence interval.
"""

from collections.abc import Iterator

import attrs
import numpy as np

from lusi_engine.data.dataset import Dataset, make_target
from lusi_engine.data.metrics import MIN_PROBABILITY
from lusi_engine.data.rows import Array, Rows
from lusi_engine.errors import LusiError
from lusi_engine.fitting.model import Model
from lusi_engine.grouping.detection import assign_groups
from lusi_engine.inspection.background import sample_by_inverse_cdf
from lusi_engine.kinds import Classifier
from lusi_engine.progress import track_progress
from lusi_engine.solving import UniqueSamples, merge_samples
from lusi_engine.training import train

_FOLD_COUNT = 5

_MAX_TRAINING_ROWS, _MAX_TEST_ROWS = 10_000, 2000
_MAX_SHUFFLED_ROWS, _MAX_SHUFFLED_CELLS = 2000, 100_000  # Per column, and over all columns.
_MAX_SHUFFLES = 20


def merge_grouped_rows(data: Dataset) -> tuple[UniqueSamples, Array]:
    """Return the grouped unique samples of the in-memory rows, and each row's sample index."""
    return merge_samples(attrs.evolve(assign_groups(data.take(slice(None))), aside=None))


def fit_fold_models(
    classifier: Classifier, cases: UniqueSamples, min_test_count: int
) -> Iterator[tuple[Model, Array]]:
    """Yield each fold's model and held-out indices, until `min_test_count` samples are held out."""
    test_count, last_error, folds = 0, None, cases.split_folds(_FOLD_COUNT)
    for fold in track_progress(folds, "Leaving rows out", len(folds)):
        try:
            model = train(classifier, cases.exclude_samples(fold).data)
        except LusiError as error:  # For example, the fold contains all rows of a class.
            last_error = error
            continue
        yield model, fold
        if (test_count := test_count + len(fold)) >= min_test_count:
            return
    if not test_count:
        raise LusiError(f"Too few rows remain when some are left out. {last_error}")


def predict_targets(model: Model, data: Dataset, values: Array | None = None) -> Array:
    """Predict the rows of `data`, or `values` in the same layout, with the columns of its target matrix."""
    rows = data.rows if values is None else attrs.evolve(data.rows, values=values)
    return model.predict_for_classes(rows, data.classes) if data.has_classes else model.predictions(rows)


def predict_out_of_fold(classifier: Classifier, data: Dataset) -> Array:
    """Return the out-of-fold prediction of each row, or NaN where the fit for its fold failed."""
    cases, case_indices = merge_grouped_rows(data)
    predictions = np.full((len(cases), max(1, len(data.classes))), np.nan)
    for model, fold in fit_fold_models(classifier, cases, len(cases)):
        predictions[fold] = predict_targets(model, cases.data.take(fold))
    return predictions[case_indices]


def compute_out_of_fold_importances(model: Model, data: Dataset) -> Array:
    """Return the permutation importances on training rows that cross-validation refits hold out."""
    cases = merge_grouped_rows(data)[0].take_subsample(_MAX_TRAINING_ROWS)
    rng, shuffled_row_count = np.random.default_rng(0), _count_shuffled_rows(data.rows)
    test_count = min(_MAX_TEST_ROWS, shuffled_row_count, len(cases))
    folds, losses = [], []
    for refit, fold in fit_fold_models(model.fitted.resolved() or model.classifier, cases, test_count):
        folds.append(rng.permutation(fold)[:test_count])
        losses.append(
            _compute_permutation_losses(
                refit, cases.data.take(folds[-1]), cases.data, shuffled_row_count // test_count, rng
            )
        )
    test_indices = np.concatenate(folds)
    groups = None if cases.units is None else cases.units[test_indices]
    return _summarise_losses(
        np.vstack(losses), cases.data.take(test_indices), groups, cases.observations[test_indices]
    )


def compute_test_importances(model: Model, data: Dataset) -> Array:
    """Return the permutation importances on `data`, labelled rows that the model was not fitted on."""
    rng, shuffled_row_count = np.random.default_rng(0), _count_shuffled_rows(data.rows)
    test = data.take(rng.permutation(len(data))[: 5 * shuffled_row_count])
    return _summarise_losses(
        _compute_permutation_losses(model, test, data, shuffled_row_count // len(test), rng), test, None, 1.0
    )


def compute_expected_importances(model: Model, background: Rows) -> Array:
    """Return the importances on unlabelled rows, assuming that the predictions are correct.

    The ends of the confidence intervals are NaN.
    """
    values, before = background.values, model.predictions(background)
    shuffle_count = np.clip(_count_shuffled_rows(background) // len(values), 1, _MAX_SHUFFLES)
    rng, increases = np.random.default_rng(0), np.full((values.shape[1], 3), np.nan)
    donors = np.concatenate([rng.permutation(len(values)) for _ in range(shuffle_count)])
    before = np.tile(before, (shuffle_count, 1))
    for index in (index for index, column in enumerate(model.columns) if not column.has_texts):
        shuffled = np.tile(values, (shuffle_count, 1))
        shuffled[:, index] = values[donors, index]
        after = model.predictions(Rows(shuffled, background.columns))
        if len(model.classes):
            ratios = before.clip(MIN_PROBABILITY) / after.clip(MIN_PROBABILITY)
            increases[index, 0] = (before * np.log(ratios)).sum(axis=1).mean()
        else:
            rmse = model.fitted.details().get("loo_rmse", 0.0)
            increases[index, 0] = np.sqrt(rmse**2 + np.square(after - before).mean()) - rmse
    return increases


def _count_shuffled_rows(rows: Rows) -> int:
    return int(np.clip(_MAX_SHUFFLED_CELLS // len(rows.columns), 100, _MAX_SHUFFLED_ROWS))


def _compute_permutation_losses(
    model: Model, test: Dataset, donors: Dataset, shuffle_count: int, rng: np.random.Generator
) -> Array:
    """Return, for each test row, its loss and then its mean loss with each column replaced from `donors`."""
    shuffle_count, target = int(np.clip(shuffle_count, 1, _MAX_SHUFFLES)), make_target(test.classes)

    def compute_loss(values: Array) -> Array:
        losses = target.compute_losses(
            predict_targets(model, test, values), np.resize(test.labels, len(values))
        )
        return losses["log_loss" if test.has_classes else "squared_error"].reshape(-1, len(test)).mean(axis=0)

    count = shuffle_count * len(test)
    donor_indices = sample_by_inverse_cdf(
        donors.weights, (rng.permutation(count) + rng.random(count)) / count
    )
    column_losses = [compute_loss(test.rows.values)]
    for index, column in enumerate(donors.rows.values.T):
        shuffled = np.tile(test.rows.values, (shuffle_count, 1))
        shuffled[:, index] = column[donor_indices]
        column_losses.append(compute_loss(shuffled))
    return np.array(column_losses).T


def _summarise_losses(
    losses: Array, test: Dataset, groups: Array | None, observations: Array | float
) -> Array:
    """Return each column's mean increase in loss, with a 95% interval clustered by `groups`."""
    normalised_weights, increases = test.weights / test.weights.sum(), losses[:, 1:] - losses[:, :1]
    mean = normalised_weights @ increases
    deviations = (normalised_weights / np.sqrt(observations if groups is None else 1))[:, None] * (
        increases - mean
    )
    if groups is not None:
        deviations = np.array([np.bincount(groups, column) for column in deviations.T]).T
    result = mean[:, None] + 1.96 * np.linalg.norm(deviations, axis=0)[:, None] * [0, -1, 1]
    result[:, 0] = mean.clip(0)  # A negative importance is noise: the column is useless.
    if test.has_classes:
        return result
    mean_squared_error = normalised_weights @ losses[:, 0]
    return np.sqrt((mean_squared_error + result).clip(0)) - np.sqrt(mean_squared_error)
