"""The built-in metrics."""

import math
from typing import ClassVar

import attrs
import numpy as np

from lusi_engine import Array, LusiError, key
from lusi_engine.data.metrics import Tally, compute_losses, compute_regression_scores
from lusi_engine.errors import suggest_choice
from lusi_engine.kinds import Label, Metric, ScoredRows, Task, find_class_indices


@attrs.frozen
class RowLoss(Metric):
    """The mean of a loss per row, or its root. Its intervals come from those losses, not the jackknife."""

    loss_name: ClassVar[str]
    bounds: ClassVar[tuple[float, float]] = (0, math.inf)

    def compute(self, rows: ScoredRows) -> float | None:
        if not len(rows.classes):
            return compute_regression_scores(rows.predictions, rows.labels, rows.weights)[self.loss_name]
        losses = compute_losses(rows.predictions, rows.labels, rows.decisions)[self.loss_name]
        return float(np.average(losses, weights=rows.weights))


@attrs.frozen
class ErrorRate(RowLoss):
    """The classification error: the fraction of rows whose predicted class is wrong, or 1 − accuracy."""

    loss_name: ClassVar[str] = "error"


@attrs.frozen
class LogLoss(RowLoss):
    """The log loss (cross-entropy): the mean of −ln p(true class), with p at least 1e-15."""

    loss_name: ClassVar[str] = "log_loss"


@attrs.frozen
class BrierScore(RowLoss):
    """The Brier score: the squared error of the probabilities, summed over all classes (0 to 2)."""

    loss_name: ClassVar[str] = "brier"


@attrs.frozen
class RootMeanSquaredError(RowLoss):
    """The root mean squared error (RMSE) of a regression."""

    loss_name: ClassVar[str] = "rmse"
    tasks: ClassVar[tuple[Task, ...]] = ("regression",)


@attrs.frozen
class MeanAbsoluteError(RowLoss):
    """The mean absolute error (MAE) of a regression."""

    loss_name: ClassVar[str] = "mae"
    tasks: ClassVar[tuple[Task, ...]] = ("regression",)


@attrs.frozen
class RSquared(Metric):
    """The coefficient of determination (R²) of a regression: 1 − squared error / variance."""

    tasks: ClassVar[tuple[Task, ...]] = ("regression",)
    greater_is_better: ClassVar[bool] = True
    bounds: ClassVar[tuple[float, float]] = (-math.inf, 1)

    def compute(self, rows: ScoredRows) -> float | None:
        return compute_regression_scores(rows.predictions, rows.labels, rows.weights)["r2"]


@attrs.frozen
class _UnitScore(Metric):
    greater_is_better: ClassVar[bool] = True
    bounds: ClassVar[tuple[float, float]] = (0, 1)


@attrs.frozen
class AreaUnderCurve(_UnitScore):
    """The area under the ROC curve (AUC). With several classes, the macro average of one against the rest."""

    def compute(self, rows: ScoredRows) -> float | None:
        return _accumulate_rows(rows).scores()["auc"]


@attrs.frozen
class BalancedAccuracy(_UnitScore):
    """The balanced accuracy: the mean recall of the classes that have a test row."""

    def compute(self, rows: ScoredRows) -> float | None:
        correct, actual, _ = _sum_confusion_margins(rows)
        return float(np.mean(correct[actual > 0] / actual[actual > 0]))


@attrs.frozen
class _ClassScore(_UnitScore):
    positive: Label | None = key(
        None,
        doc="The class to score. Default: the rarer of two classes (the second if they are equally "
        "frequent), or the macro average over more.",
    )

    def select_classes(self, rows: ScoredRows) -> list[int]:
        """Return the indices of the classes whose scores are averaged."""
        if self.positive is not None:
            if (index := int(find_class_indices(np.array([self.positive]), rows.classes)[0])) < 0:
                hint = suggest_choice(str(self.positive), map(str, rows.classes))
                raise LusiError(f"{self.describe()}: `positive` = {self.positive!r} is not a class. {hint}")
            return [index]
        if len(rows.classes) == 2:
            return [int(rows.class_weights[1] <= rows.class_weights[0])]
        return list(range(len(rows.classes)))


@attrs.frozen
class AveragePrecision(_ClassScore):
    """The average precision: the area under the precision-recall curve, without interpolation."""

    def compute(self, rows: ScoredRows) -> float | None:
        accumulator = _accumulate_rows(rows)
        scores = (
            accumulator.compute_class_scores(index)["average_precision"]
            for index in self.select_classes(rows)
        )
        defined_scores = [score for score in scores if score is not None]
        return float(np.mean(defined_scores)) if defined_scores else None


@attrs.frozen
class F1Score(_ClassScore):
    """The F1 score: the harmonic mean of the precision and recall of the predicted classes."""

    def compute(self, rows: ScoredRows) -> float | None:
        correct, actual, predicted = _sum_confusion_margins(rows)[:, self.select_classes(rows)]
        is_defined = (totals := actual + predicted) > 0
        return float(np.mean(2 * correct[is_defined] / totals[is_defined])) if is_defined.any() else None


def _accumulate_rows(rows: ScoredRows) -> Tally:
    return Tally(len(rows.classes)).add(rows.predictions, rows.labels, rows.weights, rows.decisions)


def _sum_confusion_margins(rows: ScoredRows) -> Array:
    """Return three rows with the weight per class of correct predictions, true labels and predictions."""
    assert rows.decisions is not None
    correct_weights = rows.weights * (rows.decisions == rows.labels)
    parts = (rows.labels, correct_weights), (rows.labels, rows.weights), (rows.decisions, rows.weights)
    return np.array([np.bincount(indices, weights, len(rows.classes)) for indices, weights in parts])
