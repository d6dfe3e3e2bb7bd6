"""The end model: a softmax regression that maximises the marginal likelihood of the votes.

For a row with vote likelihoods L, the loss is −log Σ p(class | x)·L(class). A row without informative votes
has a constant loss, so the model generalises to it. A label is a vote that is always correct.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
lazy from scipy.optimize import minimize
lazy from scipy.special import softmax

from lusi_engine import Array
from lusi_plugins.knowledge.weak.label_model import LabelModel, VoterEstimates, normalise_prior

_PENALTY = 0.1
_ROUNDS, _ITERATIONS_PER_ROUND = 2, 12
_INTERCEPT_SCALE = 0.15  # The constant feature. A larger one would make the problem ill-conditioned.
_VOTE_SCALE = 1.3
_MAX_LABEL_WEIGHT = 2.0  # Relative to a row with votes. It falls to 1 as the labels outweigh the other rows.
_PRIOR_LABELS = 20.0  # The weight of the class prior that the votes imply, as a number of labelled rows.


@attrs.frozen(eq=False)
class EndModelFit:
    coefficients: list[Array]  # Per block, with shape (features, classes).
    intercept: Array
    class_prior: Array
    voters: VoterEstimates


@attrs.frozen(eq=False)
class _Design:
    """Centred blocks of features, dense or sparse, followed by a constant."""

    matrices: Sequence[Any]
    means: Array

    def multiply(self, parameters: Array) -> Array:
        parts = self.split_coefficients(parameters.astype(np.float32))
        products = (matrix @ part for matrix, part in zip(self.matrices, parts, strict=True))
        return sum(products, self.compute_intercept(parameters))

    def multiply_transposed(self, residuals: Array) -> Array:
        totals, residuals = residuals.sum(axis=0), residuals.astype(np.float32)
        products = np.vstack([matrix.T @ residuals for matrix in self.matrices])
        return np.vstack([products - np.outer(self.means, totals), _INTERCEPT_SCALE * totals])

    def split_coefficients(self, parameters: Array) -> list[Array]:
        return np.split(parameters, np.cumsum([matrix.shape[1] for matrix in self.matrices]))[:-1]

    def compute_intercept(self, parameters: Array) -> Array:
        return _INTERCEPT_SCALE * parameters[-1] - self.means @ parameters[:-1]


def fit_end_model(
    matrices: Sequence[Any], label_model: LabelModel, label_weights: Array, is_random_sample: bool
) -> EndModelFit:
    """Alternate between estimating the accuracies of the voters and fitting the regression.

    `label_weights` has shape (rows, classes), with the weight of each labelled row at its class.
    `is_random_sample` says whether the labelled rows are evidence of the class prior.
    """
    row_weights, is_labelled = label_model.row_weights, label_weights.any(axis=1)
    total_weight, class_counts = row_weights.sum(), label_weights.sum(axis=0)
    design = _Design(matrices, np.concatenate([row_weights @ matrix for matrix in matrices]) / total_weight)
    label_factor = np.clip(total_weight / max(class_counts.sum(), 1) / 2, 1, _MAX_LABEL_WEIGHT)
    loss_weights = row_weights * np.where(is_labelled, label_factor, 1)
    parameters = np.zeros((len(design.means) + 1, label_weights.shape[1]))
    class_prior, feature_scores = label_model.estimate_class_prior(), np.zeros(label_weights.shape)
    for _ in range(_ROUNDS):
        class_prior = normalise_prior(_PRIOR_LABELS * class_prior + is_random_sample * class_counts)
        voters = label_model.estimate_voters(class_prior, feature_scores, label_weights)
        vote_scores = _VOTE_SCALE * label_model.compute_scores(voters)
        likelihoods = softmax(vote_scores, axis=1)
        likelihoods[is_labelled] = label_weights[is_labelled] > 0
        parameters = _maximise_likelihood(design, likelihoods, loss_weights, parameters)
        scores = design.multiply(parameters)
        class_prior = normalise_prior(row_weights @ softmax(scores + vote_scores, axis=1))
        feature_scores = np.log((softmax(scores, axis=1) + 1e-4) / class_prior)
    return EndModelFit(
        design.split_coefficients(parameters), design.compute_intercept(parameters), class_prior, voters
    )


def _maximise_likelihood(design: _Design, likelihoods: Array, weights: Array, start: Array) -> Array:
    def compute_loss(flat_parameters: Array) -> tuple[float, Array]:
        parameters = flat_parameters.reshape(start.shape)
        probabilities = softmax(design.multiply(parameters), axis=1)
        joint = probabilities * likelihoods
        marginals = joint.sum(axis=1) + 1e-30
        residuals = weights[:, None] * (probabilities - joint / marginals[:, None])
        loss = _PENALTY / 2 * flat_parameters @ flat_parameters - weights @ np.log(marginals)
        return float(loss), (design.multiply_transposed(residuals) + _PENALTY * parameters).ravel()

    options = {"maxiter": _ITERATIONS_PER_ROUND, "maxcor": 4, "ftol": 1e-5}
    result = minimize(compute_loss, start.ravel(), jac=True, method="L-BFGS-B", options=options)
    return result.x.reshape(start.shape)
