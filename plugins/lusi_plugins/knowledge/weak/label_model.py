"""The label model: each voter's accuracy, and the evidence that the votes give for each class of a row.

A voter states the invariant E[φ(x)·y] = accuracy · E[φ(x)], where φ indicates its region and y its class. The
accuracy is uncertain. Its prior is high, but bounded by the coverage: a voter that fires on more rows than
its class has cannot be accurate. Conflicts with other voters and labelled rows update it.

The estimates use a voter's *lift*: how often it fires on rows of other classes, relative to all rows. A
perfect voter has lift 0, and a random one 1. The error rate is lift · (1 − class prior).
"""

from functools import cached_property
from typing import Any

import attrs
import numpy as np
lazy from scipy.special import softmax

from lusi_engine import Array

_PRIOR_LIFT, _MIN_LIFT = 0.08, 0.01
_PRIOR_CONFLICTS = 2.0  # The weight of the prior, as a number of expected conflicts.
_CONFLICT_WEIGHT = 0.7  # Voters are not independent, so their conflicts never replace the prior entirely.
_PRIOR_LABELS = 7.0  # The weight of the estimate without labels, as a number of labelled rows.
_ESTIMATION_STEPS = 3
_END_MODEL_WEIGHT = 0.3  # The end model has learned from the same votes, so it is only partly new evidence.
# The rows of one voter share its errors, so the evidence per row falls with its coverage. The
# exponent is per bit of the class label: with more classes, a large coverage is less plausible.
_COVERAGE_EXPONENT = 1.2
_INITIAL_WEIGHT = 3.0
_PRIOR_RECALL = 0.65  # Of all voters for a class. It matters only if another class has none.


@attrs.frozen(eq=False)
class VoterEstimates:
    accuracies: Array  # Per voter.
    weights: Array  # (voters, classes): what a vote adds to the log-likelihood of each class.


@attrs.frozen(eq=False, slots=False)
class LabelModel:
    votes: Any  # A sparse indicator matrix of shape (rows, voters).
    voter_classes: Array  # One-hot, with shape (voters, classes).
    row_weights: Array

    @cached_property
    def coverage(self) -> Array:
        return (self.row_weights @ self.votes / self.row_weights.sum()).clip(1e-9, 0.999)

    @cached_property
    def has_voter(self) -> Array:
        """Whether each class has a voter that fires."""
        return (self.row_weights @ self.votes) @ self.voter_classes > 0

    @cached_property
    def _redundancy(self) -> Array:
        """Per voter, how many voters repeat its information: k for each of k copies."""
        coverage, deviation = self.coverage, np.sqrt(self.coverage * (1 - self.coverage))
        joint = (self.votes.T @ self.votes.multiply(self.row_weights[:, None])).toarray()
        correlations = (joint / self.row_weights.sum() - np.outer(coverage, coverage)) / np.outer(
            deviation, deviation
        )
        has_same_class = self.voter_classes @ self.voter_classes.T
        return (np.square(correlations.clip(0, 1)) * has_same_class).sum(axis=1).clip(1)

    def estimate_class_prior(self) -> Array:
        """Return the class fractions among the votes. Classes without a voter share the uncovered rows."""
        weights = _INITIAL_WEIGHT * (1 - self.coverage) / self._redundancy
        scores = self.votes @ (self.voter_classes * weights[:, None])
        covered_weights = self.row_weights * _compute_confidence(scores.max(axis=1))
        fractions = covered_weights @ softmax(2 * scores, axis=1) / self.row_weights.sum()
        remainder = (1 - fractions.sum()) / max(1, np.count_nonzero(~self.has_voter))
        return normalise_prior(np.where(self.has_voter, fractions, remainder))

    def estimate_voters(
        self, class_prior: Array, end_model_scores: Array | float, label_weights: Array
    ) -> VoterEstimates:
        """Estimate the accuracies.

        `end_model_scores` are log-likelihoods from the features. `label_weights` has shape (rows, classes),
        with the weight of each labelled row at its class.
        """
        coverage, other_prior = self.coverage, 1 - self.voter_classes @ class_prior
        min_lift = ((coverage - 1 + other_prior) / (other_prior * coverage)).clip(0)
        prior_lift = min_lift + (1 - min_lift) * (_PRIOR_LIFT + (1 - _PRIOR_LIFT) * coverage**2)
        labelled_counts = self.votes.T @ label_weights.sum(axis=1)
        error_counts = labelled_counts - self._sum_for_voter_class(label_weights)
        lift = prior_lift
        for _ in range(_ESTIMATION_STEPS):
            scores = self.votes @ self._compute_weights(lift, other_prior)
            posterior = softmax(scores + np.log(class_prior) + _END_MODEL_WEIGHT * end_model_scores, axis=1)
            # Per class, the rows that voters for other classes show not to be of that class.
            negatives = self.row_weights[:, None] * _compute_confidence(_compute_max_of_others(scores))
            negatives *= 1 - posterior
            expected_conflicts = coverage * (self.voter_classes @ negatives.sum(axis=0))
            observed_lift = (self._sum_for_voter_class(negatives) + _PRIOR_CONFLICTS * prior_lift) / (
                expected_conflicts + _PRIOR_CONFLICTS
            )
            lift = prior_lift + _CONFLICT_WEIGHT * (observed_lift - prior_lift)
            error_rates = (_PRIOR_LABELS * (lift * other_prior).clip(0, 1) + error_counts) / (
                _PRIOR_LABELS + labelled_counts
            )
            lift = np.maximum(error_rates / other_prior, np.maximum(min_lift, _MIN_LIFT))
        return VoterEstimates((1 - lift * other_prior).clip(0, 1), self._compute_weights(lift, other_prior))

    def compute_scores(self, estimates: VoterEstimates) -> Array:
        """Return the log-likelihood of each row's votes under each class, up to a constant per row.

        If every class has a voter, a row without votes is uninformative. Otherwise the absence of votes is
        the only evidence for the remaining classes.
        """
        abstention = 0.0 if self.has_voter.all() else np.log(1 - _PRIOR_RECALL) * self.has_voter
        return self.votes @ estimates.weights + abstention

    def _compute_weights(self, lift: Array, other_prior: Array) -> Array:
        """Return the discounted log-likelihood ratios. A voter that is no better than random gets 0."""
        lift = lift.clip(max=1)
        log_ratios = np.log((1 - lift * other_prior) / ((1 - other_prior) * lift)).clip(0)
        exponent = _COVERAGE_EXPONENT * np.log2(self.voter_classes.shape[1])
        discounts = (1 - self.coverage) ** exponent / self._redundancy
        return self.voter_classes * (log_ratios * discounts)[:, None]

    def _sum_for_voter_class(self, values: Array) -> Array:
        """Return, per voter, the sum over its rows of the column of `values` for its class."""
        return ((self.votes.T @ values) * self.voter_classes).sum(axis=1)


def normalise_prior(fractions: Array) -> Array:
    """Return `fractions` with a sum of 1 and no zero."""
    smoothed = fractions / fractions.sum() + 0.01 / len(fractions)
    return smoothed / smoothed.sum()


def _compute_confidence(scores: Array) -> Array:
    """Map the score of a class from 0, for no vote, towards 1, for an accurate one."""
    return -np.expm1(-np.square(scores) / 4)


def _compute_max_of_others(scores: Array) -> Array:
    """Return, for each entry, the maximum of the other entries in its row."""
    second, first = np.hsplit(np.sort(scores, axis=1)[:, -2:], 2)
    return np.where(scores == first, second, first)
