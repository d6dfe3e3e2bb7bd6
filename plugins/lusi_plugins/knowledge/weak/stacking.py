"""Combine the end model with the model of the labels alone, by their out-of-fold predictions.

The weak side is a softmax regression with an informative prior. It is then mixed with the model of the labels
alone, so that misleading rules cost little.
"""

import attrs
import numpy as np
lazy from scipy.optimize import minimize
lazy from scipy.special import softmax

from lusi_engine import Array

# The coefficients of the terms: the end model's log-likelihood, its log class prior, the votes of the rules
# that apply to new rows, and the log-likelihood under the model of the labels alone.
_PRIOR_MEANS, _PRIOR_DEVIATIONS = np.array([1.15, 0.7, 0.25, 0.1]), np.array([0.4, 0.4, 0.2, 0.25])
_COEFFICIENTS_WITHOUT_LABELS = np.array([1.0, 0.7, 0.25, 0.0])
_INTERCEPT_DEVIATION, _CONFUSION_DEVIATION = 0.55, 0.7
_PROBABILITY_FLOOR = 0.02  # Shared among the classes.
_MIXTURE_PRIOR = (3.5, 0.25)  # Pseudo-counts for the weak side and for the labels alone.
_MIXTURE_GRID = np.linspace(0.01, 0.99, 50)
# Few labels underrepresent a rare class. This fraction of the log class prior is removed, and half as much
# with this many labels.
_MAX_BALANCE, _BALANCE_LABELS = 0.4, 30
_MAX_ITERATIONS = 50


@attrs.frozen(eq=False)
class StackingInputs:
    """Arrays of shape (rows, classes)."""

    end_model_scores: Array
    vote_scores: Array
    base_probabilities: Array  # From the model of the labels alone.

    def take(self, indices: Array) -> StackingInputs:
        return StackingInputs(*(values[indices] for values in attrs.astuple(self, recurse=False)))


@attrs.frozen(eq=False)
class StackingHead:
    class_prior: Array  # Of the end model.
    base_prior: Array  # Of the labelled rows.
    coefficients: Array
    intercept: Array
    confusion: Array  # What the end model's probability of one class adds to the score of another.
    weak_weight: float = 1.0  # In the mixture with the model of the labels alone.

    @classmethod
    def from_prior(cls, class_prior: Array) -> StackingHead:
        """Return the head of a model without labels."""
        count = len(class_prior)
        return cls(
            class_prior, class_prior, _COEFFICIENTS_WITHOUT_LABELS, np.zeros(count), np.zeros((count, count))
        )

    def compute_probabilities(self, inputs: StackingInputs) -> Array:
        scores = (
            self.compute_terms(inputs) @ self.coefficients
            + softmax(inputs.end_model_scores, axis=1) @ self.confusion
            + self.intercept
        )
        return self.weak_weight * softmax(scores, axis=1) + (1 - self.weak_weight) * inputs.base_probabilities

    def compute_terms(self, inputs: StackingInputs) -> Array:
        """Return an array of shape (rows, classes, terms)."""
        log_prior, floor = np.log(self.class_prior), _PROBABILITY_FLOOR / len(self.class_prior)
        base_scores = np.log((inputs.base_probabilities + floor) / (self.base_prior + floor))
        terms = (inputs.end_model_scores - log_prior, log_prior, inputs.vote_scores, base_scores)
        return np.stack(np.broadcast_arrays(*terms), axis=2)


def fit_stacking_head(
    inputs: StackingInputs, label_weights: Array, class_prior: Array, folds: list[Array]
) -> tuple[StackingHead, Array]:
    """Return the head, and a prediction for each row from a head that was fitted without its fold.

    `inputs` are out-of-fold. `label_weights` has the weight of each row at its class.
    """
    weak_probabilities = np.zeros(label_weights.shape)
    train_weights = [label_weights * ~np.isin(np.arange(len(label_weights)), fold)[:, None] for fold in folds]
    for fold, weights in zip(folds, train_weights, strict=True):
        head = _fit_weak_side(inputs, weights, class_prior)
        weak_probabilities[fold] = head.compute_probabilities(inputs.take(fold))
    is_true_class = label_weights > 0
    weak, base = (
        (side * is_true_class).sum(axis=1) for side in (weak_probabilities, inputs.base_probabilities)
    )
    log_likelihoods = np.log(np.outer(weak, _MIXTURE_GRID) + np.outer(base, 1 - _MIXTURE_GRID) + 1e-4)

    def estimate_weak_weight(weights: Array) -> float:
        log_prior = _MIXTURE_PRIOR[0] * np.log(_MIXTURE_GRID) + _MIXTURE_PRIOR[1] * np.log1p(-_MIXTURE_GRID)
        return float(softmax(weights.sum(axis=1) @ log_likelihoods + log_prior) @ _MIXTURE_GRID)

    predictions = inputs.base_probabilities.copy()
    for fold, weights in zip(folds, train_weights, strict=True):
        predictions[fold] += estimate_weak_weight(weights) * (weak_probabilities[fold] - predictions[fold])
    head = _fit_weak_side(inputs, label_weights, class_prior)
    return attrs.evolve(head, weak_weight=estimate_weak_weight(label_weights)), predictions


def _fit_weak_side(inputs: StackingInputs, label_weights: Array, class_prior: Array) -> StackingHead:
    """Return the posterior mode. The optimiser's variables have a standard normal prior."""
    class_count, class_counts = len(class_prior), label_weights.sum(axis=0) + 1
    head = attrs.evolve(StackingHead.from_prior(class_prior), base_prior=class_counts / class_counts.sum())
    terms, term_count = head.compute_terms(inputs), len(_PRIOR_MEANS)
    design = np.column_stack(
        [
            np.full(len(terms), _INTERCEPT_DEVIATION),
            _CONFUSION_DEVIATION * softmax(inputs.end_model_scores, axis=1),
        ]
    )

    def split_variables(variables: Array) -> tuple[Array, Array]:
        coefficients = _PRIOR_MEANS + _PRIOR_DEVIATIONS * variables[:term_count]
        return coefficients, variables[term_count:].reshape(-1, class_count)

    def compute_loss(variables: Array) -> tuple[float, Array]:
        coefficients, matrix = split_variables(variables)
        probabilities = softmax(terms @ coefficients + design @ matrix, axis=1)
        residuals = probabilities * label_weights.sum(axis=1, keepdims=True) - label_weights
        gradient = np.append(_PRIOR_DEVIATIONS * np.tensordot(residuals, terms, 2), design.T @ residuals)
        loss = variables @ variables / 2 - np.vdot(label_weights, np.log(probabilities + 1e-30))
        return float(loss), gradient + variables

    start = np.zeros(term_count + (class_count + 1) * class_count)
    result = minimize(compute_loss, start, jac=True, method="L-BFGS-B", options={"maxiter": _MAX_ITERATIONS})
    coefficients, matrix = split_variables(result.x)
    balance = _MAX_BALANCE / (1 + class_counts.sum() / _BALANCE_LABELS)
    return attrs.evolve(
        head,
        coefficients=coefficients,
        intercept=_INTERCEPT_DEVIATION * matrix[0] - balance * np.log(head.base_prior),
        confusion=_CONFUSION_DEVIATION * matrix[1:],
    )
