"""Ensemble weights, fitted to the members' leave-one-out estimates, and their cross-validation.

A member's leave-one-out estimate of a row does not depend on that row's label. The ensemble weights and the
head do, because they are fitted to those estimates. Both are therefore refitted per fold to predict that
fold.
"""

from collections.abc import Callable, Sequence

import attrs
import numpy as np
lazy from scipy.optimize import minimize
lazy from scipy.special import softmax

from lusi_engine import Array
from lusi_engine.kinds import HeldOut
from lusi_engine.solving import UniqueSamples, compute_fold_fractions
from lusi_plugins.calibrations.calibrators import fit_ensemble_weights
from lusi_plugins.lusi import thresholds
from lusi_plugins.lusi.heads import ClassificationHead, RegressionHead

_MIN_MEMBER_WEIGHT = 0.03  # A member with a lower weight is dropped, which speeds up prediction.
# A member below this weight, scaled down on fewer cases, must reduce the loss.
_MINOR_WEIGHT, _MINOR_WEIGHT_CASES = (0.15, 1000)
_MIN_MINOR_GAIN = 1.0  # The gain in log likelihood that keeps such a member.
_MIN_CANDIDATE_GAIN = 5.0  # The gain in log likelihood that admits an optional member.
_LOG_WEIGHT_PRECISION = 0.3  # Of the Gaussian prior on the log weights, in regression.

HeadFitter = Callable[[Array, UniqueSamples], ClassificationHead | RegressionHead]


def select_scored_cases(
    estimates: Sequence[Array], cases: UniqueSamples
) -> tuple[Array, UniqueSamples, Array]:
    """Return the estimates, cases and indices for which every member has a leave-one-out estimate."""
    indices = np.flatnonzero(~np.isnan(np.sum(estimates, axis=0)[:, 0]))
    return (
        np.array([member_estimates[indices] for member_estimates in estimates]),
        cases.take(indices),
        indices,
    )


def fit_member_weights(estimates: Sequence[Array], cases: UniqueSamples) -> Array:
    """Return non-negative member weights that sum to 1, with negligible members pruned."""
    if len(estimates) == 1:
        return np.ones(1)
    weights, compute_loss = _maximise_likelihood(estimates, cases)
    minor_weight, max_loss = (
        _MINOR_WEIGHT * min(1, len(cases) / _MINOR_WEIGHT_CASES),
        compute_loss(weights) + _MIN_MINOR_GAIN,
    )
    for index in np.argsort(weights, kind="stable")[:-1]:
        pruned_weights = np.where(np.arange(len(weights)) == index, 0, weights)
        pruned_weights /= pruned_weights.sum()
        if weights[index] < _MIN_MEMBER_WEIGHT or (
            weights[index] < minor_weight and compute_loss(pruned_weights) < max_loss
        ):
            weights = pruned_weights
    return np.round(weights, 3)


def compute_min_error(estimates: Sequence[Array], cases: UniqueSamples) -> float:
    """Return the leave-one-out error rate of the best member."""
    is_misclassified = np.argmax(estimates, axis=2) != cases.data.labels
    return float(np.average(is_misclassified, axis=1, weights=cases.data.weights).min())


def should_add_member(estimates: Sequence[Array], cases: UniqueSamples) -> bool:
    """Return whether the last member has the lowest error rate and clearly improves the log likelihood."""
    if compute_min_error(estimates[-1:], cases) > compute_min_error(estimates[:-1], cases):
        return False
    loss_with, loss_without = (
        compute_loss(weights)
        for weights, compute_loss in (
            _maximise_likelihood(subset, cases) for subset in (estimates, estimates[:-1])
        )
    )
    return loss_with < loss_without - _MIN_CANDIDATE_GAIN


def compute_relative_gain(estimates: Sequence[Array], subset: Sequence[Array], cases: UniqueSamples) -> float:
    """Return the fraction by which all members lower the log loss, or the RMSE, of the members in
    `subset`.
    """
    loss, subset_loss = (
        compute_loss(weights)
        for weights, compute_loss in (_maximise_likelihood(members, cases) for members in (estimates, subset))
    )
    # In regression, the loss is the number of observations times the logarithm of the RMSE.
    scale = subset_loss if cases.data.has_classes else cases.data.weights.sum() / cases.row_weight
    return float((subset_loss - loss) / max(scale, 1e-12))


def _maximise_likelihood(
    estimates: Sequence[Array], cases: UniqueSamples
) -> tuple[Array, Callable[[Array], float]]:
    """Return the maximum-likelihood weights, and the negative log likelihood as a function of the weights."""
    stacked, held_out, _ = select_scored_cases(estimates, cases)
    data = held_out.data
    if not data.has_classes:
        return _maximise_regression_likelihood(stacked - data.targets(), data.weights / cases.row_weight)
    no_groups = np.zeros((len(held_out), 0))
    return fit_ensemble_weights(
        stacked, HeldOut(stacked[0], data.labels, data.weights, no_groups, cases.row_weight)
    )


def _maximise_regression_likelihood(errors: Array, counts: Array) -> tuple[Array, Callable[[Array], float]]:
    """Fit the weights for regression, with Gaussian errors that have a separate variance per target scale."""
    error_products = np.einsum("mic,nic->cmn", errors * (counts / counts.sum())[:, None], errors)
    rows_per_scale = counts.sum() / len(error_products)

    def compute_loss(weights: Array) -> float:
        return float(rows_per_scale * np.log(error_products @ weights @ weights + 1e-300).sum() / 2)

    def compute_objective(log_weights: Array) -> tuple[float, Array]:
        weights = softmax(log_weights)
        weighted_products = error_products @ weights
        gradient = rows_per_scale * (weighted_products / (weighted_products @ weights + 1e-300)[:, None]).sum(
            axis=0
        )
        value = compute_loss(weights) + _LOG_WEIGHT_PRECISION * log_weights @ log_weights / 2
        return float(value), weights * (gradient - weights @ gradient) + _LOG_WEIGHT_PRECISION * log_weights

    return softmax(
        minimize(compute_objective, np.zeros(len(errors)), jac=True, method="L-BFGS-B").x
    ), compute_loss


def predict_out_of_fold(
    estimates: Array, held_out: UniqueSamples, fixed_weights: Array | None, fit_head: HeadFitter
) -> Array:
    """Return a prediction per case, with the ensemble weights and the head refitted without its fold.

    `estimates` has shape (members, cases, outputs). With `fixed_weights`, only the head is refitted.
    """
    predictions, data = np.zeros((len(held_out), max(1, len(held_out.data.classes)))), held_out.data
    for fold_fractions in _assign_scoring_folds(held_out):
        test_indices, train_indices = np.flatnonzero(fold_fractions), np.flatnonzero(fold_fractions < 1)
        if not len(train_indices):  # With a single group there are no other rows to train on.
            train_indices, fold_fractions = test_indices, np.ones(len(held_out))
        weights = data.weights * np.where(fold_fractions < 1, 1 - fold_fractions, 1)
        train_cases = attrs.evolve(held_out, data=attrs.evolve(data, weights=weights)).take(train_indices)
        member_weights = (
            fit_member_weights(list(estimates[:, train_indices]), train_cases)
            if fixed_weights is None
            else fixed_weights
        )
        ensemble_estimates = np.tensordot(member_weights / member_weights.sum(), estimates, 1)
        head = fit_head(ensemble_estimates[train_indices], train_cases)
        predictions[test_indices] += fold_fractions[test_indices, None] * head.compute_predictions(
            _restore_class_balance(ensemble_estimates, held_out)[test_indices], data.rows.take(test_indices)
        )
    return predictions


def _restore_class_balance(estimates: Array, held_out: UniqueSamples) -> Array:
    """Return leave-one-out `estimates` without the bias that equal class counts cause.

    If the classes were sampled to equal counts, a held-out row's own class is the rarest in the fit that
    predicts it, whereas a new row's is not. With n rows per class, that lowers the odds of its class by a
    factor (n − 1)/n. If the counts are random, there is no such bias.
    """
    data = held_out.data
    if len(data.classes) < 3 or held_out.units is not None:
        return estimates
    counts = np.bincount(data.labels, held_out.observations, len(data.classes))
    if np.ptp(counts) > 1 or counts.min() < 2:
        return estimates
    true_class = estimates[np.arange(len(data)), data.labels].clip(0, 1)
    increments = true_class * (1 - true_class) / (counts[data.labels] - 1)
    return estimates + increments[:, None] * (data.targets() * len(counts) - 1) / (len(counts) - 1)


def _assign_scoring_folds(held_out: UniqueSamples) -> list[Array]:
    """Return, per fold, the fraction of each case in it. A case of several independent rows spans folds."""
    fold_count = (
        thresholds.SCORING_FOLDS_ON_TINY_TABLE
        if len(held_out) <= thresholds.TINY_TABLE_ROWS
        else thresholds.SCORING_FOLDS
    )
    if held_out.units is not None:
        return [
            np.isin(np.arange(len(held_out)), fold).astype(np.float64)
            for fold in held_out.split_folds(fold_count)
        ]
    row_counts = np.rint(held_out.observations).clip(1)
    fractions = compute_fold_fractions(held_out.data.labels, row_counts, fold_count)
    return [fold_fractions for fold_fractions in fractions[::-1] if fold_fractions.any()]
