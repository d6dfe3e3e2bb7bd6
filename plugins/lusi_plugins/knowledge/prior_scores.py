"""Detect a `knowledge.score` column that comes from a model fitted on the same labelled rows (leakage).

Such a score is far more accurate on those rows than its own probabilities claim, and new rows would not bear
that out. The labels then add nothing that the score does not contain, and are not used.
"""

from collections.abc import Sequence

import attrs
import numpy as np

from lusi_engine import Array
from lusi_plugins.knowledge.assessment import ConstraintAssessment
from lusi_plugins.knowledge.constraints import PriorFeature
from lusi_plugins.knowledge.correction import PriorFeatureCurves, ScoreCorrection
from lusi_plugins.knowledge.moments import LabelledSample

_MIN_Z = 3.0
# Of the actual error to the error that the score expects. A merely underconfident score stays above it.
_MAX_ERROR_RATIO = 0.6


@attrs.frozen
class InSampleScore:
    """A score column, with its error rate on the labelled rows and the rate that its probabilities imply."""

    feature: PriorFeature
    column_name: str
    error: float
    expected_error: float

    def describe(self) -> str:
        return (
            f"The column {self.column_name!r} misclassifies {self.error:.0%} of the labelled rows, while its "
            f"own probabilities imply {self.expected_error:.0%}. It probably comes from a model that was "
            "trained on these rows (leakage), so the cross-validation score does not apply to new rows. "
            "Provide out-of-fold scores for the labelled rows."
        )


def find_in_sample_scores(features: Sequence[PriorFeature], labelled: LabelledSample) -> list[InSampleScore]:
    """Return the probability columns that are significantly and much more accurate than they claim."""
    scores = []
    for feature in features if labelled.targets.shape[1] > 1 else ():
        values = labelled.rows.values[:, feature.column_index]
        weights = labelled.weights * ~np.isnan(values)
        probabilities = np.nan_to_num(values, nan=0.5)
        if not weights.any() or probabilities.min() < 0 or probabilities.max() > 1:
            continue
        weights = weights / weights.sum()
        risks = np.minimum(probabilities, 1 - probabilities)
        errors = np.where(risks == 0.5, 0.5, (probabilities > 0.5) != labelled.targets[:, feature.output])
        error, expected_error = float(weights @ errors), float(weights @ risks)
        variance = weights @ (risks * (1 - risks)) / labelled.compute_effective_sizes(weights)
        if error < _MAX_ERROR_RATIO * expected_error and expected_error - error > _MIN_Z * np.sqrt(variance):
            scores.append(
                InSampleScore(feature, labelled.rows.names[feature.column_index], error, expected_error)
            )
    return scores


def can_replace_labels(scores: Sequence[InSampleScore], class_count: int) -> bool:
    """Return whether `scores` determine the probability of every class."""
    return len({score.feature.output for score in scores}) >= max(1, class_count - 1)


def fit_without_labels(
    assessment: ConstraintAssessment, prior_curves: PriorFeatureCurves
) -> tuple[ScoreCorrection, Array]:
    """Return a correction that ignores the base model and the labels, and its predictions for the labelled
    rows.
    """
    population, labelled = assessment.population, assessment.labelled
    uniform = np.full_like(population.predictions, 1 / population.predictions.shape[1])
    blind = ConstraintAssessment.from_equations(
        assessment.equations,
        attrs.evolve(population, predictions=uniform, labelled_count=0),
        labelled.take(slice(0)),
    )
    correction = blind.fit_correction(prior_curves, True, ())[0]
    correction = attrs.evolve(correction, base_slope=np.zeros_like(correction.base_slope))
    link = assessment.equations.link
    scores = correction.compute_scores(labelled.rows, link.to_scores(labelled.held_out_predictions))
    return correction, link.to_predictions(scores)
