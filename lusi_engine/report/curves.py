"""The charts of a classifier: confusion matrix, and ROC, precision-recall, cost and calibration curves."""

from typing import Self

import attrs
import numpy as np

from lusi_engine.data.rows import Array
from lusi_engine.exhibits import Axis, Chart, ReportElement, Series, make_confusion_matrix
from lusi_engine.report.decision_rule import find_threshold
from lusi_engine.report.evaluation import EvaluationSet, get_class_colour
from lusi_engine.solving import compute_effective_size

_MAX_CURVES, _CURVE_POINTS = 5, 300
_CALIBRATION_BINS, _MIN_BIN_ROWS = 10, 15


@attrs.frozen(eq=False)
class ThresholdCurve:
    """True and false positives for one class at every probability threshold. The first point flags no row."""

    thresholds: Array  # Descending. A row is flagged if its probability is at least the threshold.
    true_positives: Array  # As a fraction of all rows, like `false_positives`.
    false_positives: Array

    @classmethod
    def from_evaluation(cls, evaluation: EvaluationSet, label: int) -> Self:
        negated, indices = np.unique(-evaluation.predictions[:, label], return_inverse=True)
        is_positive = evaluation.data.labels == label
        true_positives, false_positives = (
            np.append(0, np.cumsum(np.bincount(indices, evaluation.normalised_weights * mask)))
            for mask in (is_positive, ~is_positive)
        )
        return cls(np.concatenate(([np.inf], -negated)), true_positives, false_positives)

    @property
    def recalls(self) -> Array:
        return self.true_positives / self.true_positives[-1]

    def interpolate_recall(self, flagged_fraction: float) -> float:
        return float(np.interp(flagged_fraction, self.true_positives + self.false_positives, self.recalls))

    def subsample_points(self) -> Array:
        """Return the indices of a few points, evenly spaced along the ROC curve."""
        length = self.recalls + self.false_positives / self.false_positives[-1]
        return np.unique(np.searchsorted(length, np.linspace(0, length[-1], _CURVE_POINTS)))

    def compute_costs(self, ratios: Array) -> Array:
        """Return the minimum cost per row if a false negative costs `ratios` false positives."""
        indices = np.searchsorted(-self.thresholds, -1 / (1 + ratios)) - 1
        return (
            ratios * (self.true_positives[-1] - self.true_positives[indices]) + self.false_positives[indices]
        )


def build_classification_charts(evaluation: EvaluationSet) -> list[ReportElement]:
    data = evaluation.data
    matrix = make_confusion_matrix(
        "Right and wrong answers",
        evaluation.metrics.confusion[:-1],
        data.classes,
        data.target,
        "Each cell counts rows. Those on the diagonal are right.",
    )
    present = np.flatnonzero(evaluation.baseline)
    if len(present) < 2:
        return [matrix]
    labels, multiclass_note = [evaluation.plotted_label], ""
    if len(data.classes) > 2:
        precisions = [
            evaluation.metrics.compute_class_scores(label)["average_precision"] or 0
            for label in present.tolist()
        ]
        labels = present[np.argsort(precisions, kind="stable")[:_MAX_CURVES]].tolist()
        hardest = f", for the {_MAX_CURVES} hardest classes" * (len(present) > _MAX_CURVES)
        multiclass_note = f" Each curve sets one class against all the others{hardest}."
    curves = {label: ThresholdCurve.from_evaluation(evaluation, label) for label in labels}
    return [
        matrix,
        _build_calibration_chart(evaluation),
        _build_roc_chart(evaluation, curves, multiclass_note),
        _build_precision_recall_chart(evaluation, curves, multiclass_note),
        _build_cost_chart(evaluation),
    ]


def _build_roc_chart(
    evaluation: EvaluationSet, curves: dict[int, ThresholdCurve], multiclass_note: str
) -> Chart:
    series = []
    for label, curve in curves.items():
        points, name = curve.subsample_points(), str(evaluation.data.classes[label])
        false_positive_rates = curve.false_positives[points] / curve.false_positives[-1]
        series.append(
            Series(
                name,
                100 * false_positive_rates,
                100 * curve.recalls[points],
                style="line",
                colour=get_class_colour(label, evaluation.model),
            )
        )
    if not multiclass_note:
        label, counts = evaluation.plotted_label, evaluation.metrics.confusion[:-1]
        flagged = 100 * counts[:, label] / counts.sum(axis=1)
        series.append(Series("the model's answers", flagged[[1 - label]], flagged[[label]], style="points"))
    return Chart(
        "Finds against false alarms (ROC curve)",
        Axis("% of other rows that are flagged"),
        Axis("% of the class that is found"),
        tuple(series),
        diagonal=True,
        caption=f"Flagging more rows moves along the curve. Top left is best, "
        f"and the diagonal is guessing.{multiclass_note}",
    )


def _build_precision_recall_chart(
    evaluation: EvaluationSet, curves: dict[int, ThresholdCurve], multiclass_note: str
) -> Chart:
    series = []
    for label, curve in curves.items():
        points, name = curve.subsample_points()[1:], str(evaluation.data.classes[label])
        precisions = curve.true_positives[points] / (curve.true_positives + curve.false_positives)[points]
        series.append(
            Series(
                name,
                100 * curve.recalls[points],
                100 * precisions,
                style="line",
                colour=get_class_colour(label, evaluation.model),
            )
        )
    if not multiclass_note:
        label = evaluation.plotted_label
        class_scores = evaluation.metrics.compute_class_scores(label)
        if class_scores["precision"] is not None:
            point = 100 * np.array([[class_scores["recall"]], [class_scores["precision"]]])
            series.append(Series("the model's answers", point[0], point[1], style="points"))
        baseline_precision = np.full(2, 100 * evaluation.baseline[label])
        series.append(Series("guessing", np.array([0, 100]), baseline_precision, style="dashed"))
    return Chart(
        "Precision against recall",
        Axis("% of the class that is found (recall)"),
        Axis("% of flags that are right (precision)"),
        tuple(series),
        caption=(
            f"To find more of a class, one must accept more wrong flags. Top right is best.{multiclass_note}"
        ),
    )


def _build_cost_chart(evaluation: EvaluationSet) -> Chart:
    label = evaluation.plotted_label
    curve, prior, name = (
        ThresholdCurve.from_evaluation(evaluation, label),
        evaluation.baseline[label],
        evaluation.format_class(label),
    )
    ratios = np.geomspace(0.2, max(10 * (1 - prior) / prior, 10), 60)
    series: tuple[Series, ...] = (
        Series("with the model", ratios, 100 * curve.compute_costs(ratios), style="line"),
        Series(
            "flag none or all", ratios, 100 * np.minimum(ratios * prior, 1 - prior), style="dashed", colour=2
        ),
    )
    if len(evaluation.baseline) == 2:  # The model's decision threshold implies a cost ratio.
        model_ratio = 1 / np.clip([find_threshold(evaluation.model, label)], 1e-4, 1 - 1e-4) - 1
        series += (
            Series(
                "the model's answers",
                model_ratio,
                100 * curve.compute_costs(model_ratio),
                style="points",
                colour=1,
            ),
        )
    return Chart(
        f"What mistakes about {name} would cost",
        Axis("cost of a miss, if a false alarm costs 1", log=True),
        Axis("cost for 100 rows"),
        series,
        caption="Find your own cost of a miss along the bottom. The gap between the lines is what the model "
        "saves, if it is given those costs, over the better of flagging no row and flagging every row.",
    )


def _build_calibration_chart(evaluation: EvaluationSet) -> Chart:
    """Return the reliability diagram.

    Bins are narrower near 0 and 1, and a small bin is merged with its neighbour.
    """
    label, weights = evaluation.plotted_label, evaluation.data.weights
    probabilities, is_positive = evaluation.predictions[:, label], evaluation.data.labels == label
    order = np.argsort(probabilities, kind="stable")
    ends = [0]
    for end in np.searchsorted(
        probabilities[order], np.sin(np.linspace(0, np.pi / 2, _CALIBRATION_BINS + 1)[1:-1]) ** 2
    ):
        if min(end - ends[-1], len(order) - end) >= _MIN_BIN_ROWS:
            ends.append(int(end))
    bins = np.split(order, ends[1:])
    x, y = (
        np.array([np.average(values[rows], weights=weights[rows]) for rows in bins])
        for values in (probabilities, is_positive)
    )
    sizes = np.array([compute_effective_size(weights[rows]) for rows in bins])
    low, high = compute_wilson_interval(y, sizes)
    name = evaluation.format_class(label)
    return Chart(
        f"Can the probability of {name} be trusted?",
        Axis("probability that the model gave, in %"),
        Axis("% of those rows that were of the class"),
        (Series("", 100 * x, 100 * y, 100 * low, 100 * high),),
        diagonal=True,
        caption=f"On the diagonal, 30% means that 30 of 100 such rows are {name}. Bars show how far chance "
        "alone could move a point (95% intervals).",
    )


def compute_wilson_interval(fractions: Array, sizes: Array) -> tuple[Array, Array]:
    """Return the 95% Wilson score intervals of `fractions` of `sizes` independent rows."""
    z2_over_n = 1.96**2 / sizes
    half_width = np.sqrt(z2_over_n * fractions * (1 - fractions) + z2_over_n**2 / 4)
    centre = fractions + z2_over_n / 2
    return (centre - half_width) / (1 + z2_over_n), (centre + half_width) / (1 + z2_over_n)
