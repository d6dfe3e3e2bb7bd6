"""The conclusions and tables of a classifier's report."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lusi_engine.data.metrics import Tally
from lusi_engine.exhibits import Finding, Listing, ReportElement
from lusi_engine.report.curves import ThresholdCurve, compute_wilson_interval
from lusi_engine.report.decision_rule import find_threshold, get_cost_matrix
from lusi_engine.report.evaluation import EvaluationSet
from lusi_engine.report.tables import format_rounded
from lusi_engine.solving import compute_effective_size

_MAX_LISTED_CLASSES = 40
_MAX_COST_TABLE_CLASSES = 10
_MIN_CONFUSED_ROWS = 3  # Fewer errors do not show that a class is often taken for another.
_TOP_FRACTIONS = (0.01, 0.05, 0.1, 0.2, 0.3, 0.5)
# Above this fraction of the baseline's log loss, the report warns that the model is useless.
_MAX_LOSS_RATIO = 0.98


def summarise_classification(evaluation: EvaluationSet) -> list[Finding]:
    """Return the report's conclusions. The class of interest comes first, before the accuracy."""
    model_scores, baseline_scores = evaluation.metrics.scores(), _score_baseline(evaluation).scores()
    error = model_scores["error"] or 0.0
    low, high = evaluation.get_fit_interval("error") or compute_wilson_interval(
        np.array(error).clip(0, 1), compute_effective_size(evaluation.data.weights)
    )
    accuracy_text = (
        f"It is right for {_format_percentage(1 - error)} of rows that it has not seen (95% interval "
        f"{_format_percentage(1 - float(high))} to {_format_percentage(1 - float(low))})."
    )
    caption = (
        f"Always answering {evaluation.format_class(evaluation.majority_label)} is right for "
        f"{evaluation.baseline.max():.1%}."
    )
    conclusions = [Finding(accuracy_text, caption=caption)]
    if evaluation.has_decision_rule:
        conclusions.insert(0, _describe_decision_rule(evaluation))
    if evaluation.positive_label is not None:
        conclusions.insert(0, _summarise_positive_class(evaluation, evaluation.positive_label))
    if (model_scores["log_loss"] or 0) > _MAX_LOSS_RATIO * (baseline_scores["log_loss"] or 0):
        caption = "Its probabilities are about as good as those that need no column. Do not rely on it."
        conclusions.insert(0, Finding("The model has learned little or nothing.", caption=caption))
    return conclusions


def build_classification_tables(evaluation: EvaluationSet) -> list[ReportElement]:
    model_scores, baseline_scores = evaluation.metrics.scores(), _score_baseline(evaluation).scores()
    metrics: list[tuple[str, str, Callable[[Any], str], str]] = [
        (
            "Wrong answers",
            "error",
            _format_percentage,
            "The fraction of rows that are assigned the wrong class.",
        ),
        (
            "Balanced accuracy",
            "balanced_accuracy",
            _format_percentage,
            "Accuracy with every class weighted equally.",
        ),
        (
            "AUC",
            "auc",
            "{:.3f}".format,
            "How often a row of a class outranks a row of another. The best is 1.",
        ),
        ("Log loss", "log_loss", "{:.3f}".format, "How poor the probabilities are. The best is 0."),
    ]
    if (positive_label := evaluation.positive_label) is not None:
        name = evaluation.format_class(positive_label)
        model_scores, baseline_scores = (
            model_scores | evaluation.metrics.compute_class_scores(positive_label),
            baseline_scores | _score_baseline(evaluation).compute_class_scores(positive_label),
        )
        metrics[:0] = [
            (
                "Recall",
                "recall",
                _format_percentage,
                f"The fraction of the {name} rows that are predicted as such.",
            ),
            (
                "Precision",
                "precision",
                _format_percentage,
                f"The fraction of its predictions of {name} that are right.",
            ),
            (
                "Average precision",
                "average_precision",
                "{:.3f}".format,
                "Precision, over every recall. The best is 1.",
            ),
        ]
    rows: list[dict[str, object]] = [
        {
            "measure": title,
            "model": "–" if model_scores[key] is None else formatter(model_scores[key]),
            "baseline": "–" if baseline_scores[key] is None else formatter(baseline_scores[key]),
            "meaning": meaning,
        }
        for title, key, formatter, meaning in metrics
    ]
    caption = (
        "The baseline reads no column. It always answers "
        f"{evaluation.format_class(evaluation.majority_label)}."
    )
    detail_table = (
        _build_per_class_table(evaluation) if len(evaluation.baseline) > 2 else _build_lift_table(evaluation)
    )
    return [
        Listing("The model compared with the baseline", rows, caption=caption),
        *_build_cost_tables(evaluation),
        detail_table,
    ]


def _score_baseline(evaluation: EvaluationSet) -> Tally:
    # One row per class, weighted by its prior, represents all rows.
    class_prior = np.diag(evaluation.baseline)
    return Tally(len(class_prior)).add(
        np.tile(evaluation.baseline, (len(class_prior), 1)), np.arange(len(class_prior)), evaluation.baseline
    )


def _summarise_positive_class(evaluation: EvaluationSet, label: int) -> Finding:
    class_scores, name = evaluation.metrics.compute_class_scores(label), evaluation.format_class(label)
    count, prior = np.count_nonzero(evaluation.data.labels == label), evaluation.baseline[label]
    caption = f"The {name} rows are {prior:.1%} of all rows, and {count:,} of them were tested."
    if prior < 0.5 and count:
        recall = ThresholdCurve.from_evaluation(evaluation, label).interpolate_recall(0.1)
        caption += f" The 10% of rows with the highest probability contain {recall:.0%} of the {name} rows."
    if not class_scores["recall"]:
        hint = "To flag such rows, tell it what a miss costs, or use its ranking."
        return Finding(f"Its answers find none of the {name} rows.", caption=f"{caption} {hint}")
    return Finding(
        f"It finds {class_scores['recall']:.0%} of the {name} rows (recall), and "
        f"{class_scores['precision']:.0%} of the rows that it flags are {name} (precision).",
        caption=caption,
    )


def _describe_decision_rule(evaluation: EvaluationSet) -> Finding:
    model, label = evaluation.model, evaluation.plotted_label
    name, costs = evaluation.format_class(label), get_cost_matrix(model)
    caption = "It was told that some mistakes are worse, and makes more of the others to avoid them."
    if len(model.classes) > 2:
        if costs is not None and evaluation.positive_label is not None:
            cost = costs[label].max() - costs[label, label]
            caption = f"Missing a row of {name} costs up to {format_rounded(cost)}. {caption}"
        return Finding("It answers the class with the lowest expected cost.", caption=caption)
    if costs is not None:
        miss, false_alarm = (format_rounded(costs[row, 1 - row]) for row in (label, 1 - label))
        caption = f"Missing a row of {name} costs {miss}, and a false alarm costs {false_alarm}. {caption}"
    for parameter, metric in (("min_recall", "recall"), ("min_precision", "precision")):
        if minimum := getattr(model.classifier, parameter, None):
            caption = f"That threshold was chosen for a {metric} of at least {100 * minimum:g}%."
    threshold = format_rounded(100 * find_threshold(model, label))
    return Finding(f"It answers {name} from a probability of {threshold}%.", caption=caption)


def _build_cost_tables(evaluation: EvaluationSet) -> list[ReportElement]:
    """Return the table of costs, if the user set costs for more classes than the summary can state."""
    costs, names = get_cost_matrix(evaluation.model), evaluation.data.classes
    if costs is None or not 2 < len(names) <= _MAX_COST_TABLE_CLASSES:
        return []
    rows: list[dict[str, object]] = [
        {"true class": str(name)}
        | {f"predicted {other}": format_rounded(cost) for other, cost in zip(names, row, strict=True)}
        for name, row in zip(names, costs, strict=True)
    ]
    return [Listing("The cost of each answer", rows)]


def _build_lift_table(evaluation: EvaluationSet) -> Listing:
    label = evaluation.plotted_label
    curve, name = ThresholdCurve.from_evaluation(evaluation, label), evaluation.format_class(label)
    rows: list[dict[str, object]] = [
        {
            "top": f"{fraction:.0%}",
            "found": f"{curve.interpolate_recall(fraction):.0%}",
            "hit rate": f"{curve.interpolate_recall(fraction) * evaluation.baseline[label] / fraction:.0%}",
            "times chance": f"{curve.interpolate_recall(fraction) / fraction:.1f}",
        }
        for fraction in _TOP_FRACTIONS
        if fraction * len(evaluation.data) >= 5 or fraction == _TOP_FRACTIONS[-1]
    ]
    caption = (
        f"Rows are ranked by their probability of {name}. Found is the fraction of all {name} rows that "
        f"are in the top part, and the hit rate is the fraction of that part that is {name}."
    )
    return Listing("If you can act on only some rows", rows, caption=caption)


def _build_per_class_table(evaluation: EvaluationSet) -> Listing:
    counts = evaluation.metrics.confusion[:-1]
    totals, predicted_totals = counts.sum(axis=1), counts.sum(axis=0)

    def describe_confusion(label: int) -> str:
        predicted = evaluation.predicted_labels[evaluation.data.labels == label]
        errors = np.bincount(predicted[predicted != label], minlength=1)
        if errors.max() < _MIN_CONFUSED_ROWS:
            return ""
        return f"{evaluation.data.classes[errors.argmax()]} ({errors.max():,} rows)"

    present = np.flatnonzero(totals)
    hardest = present[np.argsort(counts.diagonal()[present] / totals[present], kind="stable")]
    rows: list[dict[str, object]] = [
        {
            "class": str(evaluation.data.classes[label]),
            "rows": format_rounded(totals[label]),
            "recall": _format_percentage(counts[label, label] / totals[label]),
            "precision": _format_percentage(counts[label, label] / predicted_totals[label])
            if predicted_totals[label]
            else "–",
            "often taken for": describe_confusion(label),
        }
        for label in hardest[:_MAX_LISTED_CLASSES]
    ]
    limit = f", up to {_MAX_LISTED_CLASSES}" * (len(rows) < len(present))
    caption = (
        "Recall is the fraction of a class's rows that are found. Precision is the fraction of the "
        f"model's predictions of that class that are right. The hardest classes come first{limit}."
    )
    return Listing("Class by class", rows, caption=caption)


def _format_percentage(fraction: float) -> str:
    """Format `fraction` with enough decimals that a few errors do not round to 0% or 100%."""
    distance = min(fraction, 1 - fraction)
    return f"{fraction:.{-int(np.floor(np.log10(distance))) - 2 if 1e-9 < distance < 1e-3 else 1}%}"
