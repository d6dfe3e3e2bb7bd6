"""The `metric` kind: a score of predictions, which evaluators report and sweeps select by."""

import math
import numbers
from typing import ClassVar, Literal

import attrs
import numpy as np

from lusi_engine.component import Component
from lusi_engine.data.dataset import Dataset
from lusi_engine.data.rows import Array
from lusi_engine.errors import ComponentError

Task = Literal["classification", "regression"]


@attrs.frozen(eq=False)
class ScoredRows:
    """Test rows with their predictions: the input of a `Metric`.

    Attributes
    ----------
    predictions : ndarray of shape (row_count, class_count) or (row_count, 1)
        The probability of each class or, in regression, one column with the predicted value.
    labels : ndarray of shape (row_count,)
        The index in `classes` of each row's true class or, in regression, the true value.
    weights : ndarray of shape (row_count,)
        Sample weights, all positive.
    decisions : ndarray of shape (row_count,) or None
        The index of the predicted class, which follows the model's costs or threshold. None in regression.
    classes : ndarray
        The class labels. Empty in regression.
    class_weights : ndarray of shape (class_count,)
        The total weight of each class in the entire data set, which is the same for every fold.
    """

    predictions: Array
    labels: Array
    weights: Array
    decisions: Array | None
    classes: Array
    class_weights: Array

    @classmethod
    def from_dataset(
        cls, data: Dataset, indices: Array, predictions: Array, decisions: Array | None = None
    ) -> ScoredRows:
        """Pair the rows of `data` at `indices` with their `predictions`, dropping rows of weight 0."""
        is_scored, class_weights = data.weights[indices] > 0, np.empty(0)
        if data.has_classes:
            decisions = (predictions.argmax(axis=1) if decisions is None else decisions)[is_scored]
            class_weights = np.bincount(data.labels, data.weights, len(data.classes))
        indices = indices[is_scored]
        labels, weights = data.labels[indices], data.weights[indices]
        return cls(predictions[is_scored], labels, weights, decisions, data.classes, class_weights)


@attrs.frozen
class Metric(Component):
    """A score of predictions, such as the AUC. Evaluators report it, and sweeps select by it.

    Implement `compute`. A parameter that takes a metric also accepts its bare name, such as "auc".
    """

    kind: ClassVar[str] = "metric"
    accepts_bare_name: ClassVar[bool] = True
    tasks: ClassVar[tuple[Task, ...]] = ("classification",)  # The tasks that it applies to.
    greater_is_better: ClassVar[bool] = False
    bounds: ClassVar[tuple[float, float]] = (-math.inf, math.inf)  # Its range, which clips intervals.

    def compute(self, rows: ScoredRows) -> float | None:
        """Score predictions.

        Parameters
        ----------
        rows : ScoredRows
            At least one test row. Some classes may have no row.

        Returns
        -------
        float or None
            The score, or None if it is undefined for these rows.
        """
        raise NotImplementedError

    @property
    def loss_sign(self) -> int:
        """The factor, 1 or −1, that converts the score to a loss, for which lower is better."""
        return -1 if self.greater_is_better else 1

    def is_applicable(self, data: Dataset) -> bool:
        """Return whether the metric applies to the task of `data`."""
        return ("classification" if data.has_classes else "regression") in self.tasks

    def score_rows(self, rows: ScoredRows) -> float | None:
        """Call `compute` and validate its result. No rows, NaN and infinity give None."""
        if not len(rows.labels) or (score := self.compute(rows)) is None:
            return None
        if not isinstance(score, numbers.Real):
            raise ComponentError(
                f"{self.describe()} must return a number or None from `compute`, got {score!r:.60}."
            )
        return float(score) if math.isfinite(score) else None
