"""Classification and regression metrics, computed at once or accumulated over batches."""

import numpy as np

from lusi_engine.data.rows import Array

MIN_PROBABILITY = 1e-15  # Keeps the log loss finite when the true class has probability 0.
LOSSES = ("error", "log_loss", "brier")
SCORES = (*LOSSES, "balanced_accuracy", "auc", "calibration_error")
RARE_CLASS_SCORES = ("average_precision", "lift", "precision", "recall")
REGRESSION_SCORES = ("rmse", "mae", "r2")
CONFIDENCE_BINS = 10
LIFT_FRACTION = 0.1  # Lift is measured on this fraction of the rows, those with the highest probability.

_RARE_CLASS_FRACTION = 0.2
_RANK_BINS = 8192

Scores = dict[str, float | None]


def scores(
    probabilities: Array, labels: Array, weights: Array | None = None, predicted: Array | None = None
) -> Scores:
    """Compute the classification metrics of predicted probabilities.

    Parameters
    ----------
    probabilities : ndarray of shape (row_count, class_count)
        The predicted probabilities.
    labels : ndarray of shape (row_count,)
        The column index of each row's true class, or −1 for a class without a column.
    weights : ndarray of shape (row_count,), optional
        Sample weights.
    predicted : ndarray of shape (row_count,), optional
        The predicted class indices. By default, the most probable classes.

    Returns
    -------
    dict
        error, log_loss, brier, balanced_accuracy, auc and calibration_error. An undefined metric is None.
    """
    return Tally(probabilities.shape[1]).add(probabilities, labels, weights, predicted).scores()


def compute_regression_scores(predictions: Array, values: Array, weights: Array | None = None) -> Scores:
    """Return each of `REGRESSION_SCORES` for `predictions` of shape (row_count, 1)."""
    return RegressionAccumulator().add(predictions, values, weights).scores()


def find_rare_class(class_weights: Array) -> int | None:
    """Return the minority class of two if it has under 20% of the weight, and otherwise None."""
    is_imbalanced = (
        len(class_weights) == 2 and 0 < class_weights.min() < _RARE_CLASS_FRACTION * class_weights.sum()
    )
    return int(class_weights.argmin()) if is_imbalanced else None


def compute_losses(probabilities: Array, labels: Array, predicted: Array | None = None) -> dict[str, Array]:
    """Return each of `LOSSES` per row. The label −1 denotes a class that has no column.

    `predicted` defaults to the most probable class.
    """
    predicted = probabilities.argmax(axis=1) if predicted is None else predicted
    true_class_probability = np.where(labels < 0, 0.0, probabilities[np.arange(len(labels)), labels])
    return {
        "error": (predicted != labels).astype(np.float64),
        "log_loss": -np.log(true_class_probability.clip(MIN_PROBABILITY, 1)),
        "brier": (
            np.square(probabilities, dtype=np.float64).sum(axis=1) - 2 * true_class_probability + 1
        ).clip(0),
    }


class Tally:
    """Accumulates classification metrics over batches, in memory that does not grow with the row count.

    Parameters
    ----------
    class_count : int
        The number of columns of the probabilities.

    Attributes
    ----------
    row_count : int
        The number of rows added.
    confusion : ndarray of shape (class_count + 1, class_count)
        The weighted confusion matrix, true by predicted class. The last row is the label −1.
    """

    def __init__(self, class_count: int) -> None:
        self.row_count = 0
        self.confusion = np.zeros((class_count + 1, class_count))
        self._losses = dict.fromkeys(LOSSES, 0.0)
        self._bins = np.zeros((3, CONFIDENCE_BINS))  # Sums of weight, confidence and correct predictions.
        # Per class: the distinct probabilities, ascending, and the positive and negative weight at each.
        self._ranked = [np.empty((3, 0)) for _ in range(class_count)]

    def add(
        self,
        probabilities: Array,
        labels: Array,
        weights: Array | None = None,
        predicted: Array | None = None,
    ) -> Tally:
        """Add a batch and return `self`. The parameters are those of the function `scores`."""
        weights = np.ones(len(labels)) if weights is None else weights
        self.row_count += len(labels)
        for name, values in compute_losses(probabilities, labels, predicted).items():
            self._losses[name] += float(weights @ values)
        top_class, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
        np.add.at(self.confusion, (labels, top_class if predicted is None else predicted), weights)
        bins = np.minimum(confidence * CONFIDENCE_BINS, CONFIDENCE_BINS - 1).astype(np.intp)
        self._bins += [
            np.bincount(bins, weights * part, CONFIDENCE_BINS)
            for part in (1, confidence, top_class == labels)
        ]
        for index, previous in enumerate(self._ranked):
            positive_weights = weights * (labels == index)
            merged = np.hstack(
                [
                    _compress_ranks(previous),
                    [probabilities[:, index], positive_weights, weights - positive_weights],
                ]
            )
            distinct, inverse = np.unique(merged[0], return_inverse=True)
            self._ranked[index] = np.stack([distinct, *(np.bincount(inverse, part) for part in merged[1:])])
        return self

    def scores(self) -> Scores:
        """Return each of `SCORES` for the rows added so far, or None where it is undefined."""
        per_class = self.confusion.sum(axis=1)
        if not (total := float(per_class.sum())):
            return dict.fromkeys(SCORES)
        correct = np.append(self.confusion.diagonal(), 0)
        areas = [_compute_auc(*ranked[1:]) for ranked in self._ranked if ranked[1].any() and ranked[2].any()]
        return {name: loss / total for name, loss in self._losses.items()} | {
            "balanced_accuracy": float(np.mean(correct[per_class > 0] / per_class[per_class > 0])),
            "auc": float(np.mean(areas)) if areas else None,
            "calibration_error": float(np.abs(self._bins[1] - self._bins[2]).sum()) / total,
        }

    def compute_class_scores(self, label: int) -> Scores:
        """Return each of `RARE_CLASS_SCORES` for the class `label`.

        Precision and recall use the predicted class.
        """
        if not (total := self.confusion[label].sum()):
            return dict.fromkeys(RARE_CLASS_SCORES)
        _, positive_weights, negative_weights = self._ranked[label][:, ::-1]
        true_positives, predicted_positives = (
            np.cumsum(positive_weights),
            np.cumsum(positive_weights + negative_weights),
        )
        top_true_positives = np.interp(
            LIFT_FRACTION * predicted_positives[-1],
            np.append(0, predicted_positives),
            np.append(0, true_positives),
        )
        correct, predicted = self.confusion[label, label], self.confusion[:, label].sum()
        return {
            "average_precision": float(
                positive_weights @ (true_positives / predicted_positives.clip(1e-300)) / total
            ),
            "lift": float(top_true_positives / total / LIFT_FRACTION),
            "precision": float(correct / predicted) if predicted else None,
            "recall": float(correct / total),
        }

    def compute_reliability_curve(self) -> tuple[Array, Array, Array]:
        """Return the mean confidence, accuracy and total weight of each non-empty confidence bin."""
        weight, confidence, correct = self._bins[:, self._bins[0] > 0]
        return confidence / weight, correct / weight, weight


class RegressionAccumulator:
    """Accumulates regression metrics over batches."""

    def __init__(self) -> None:
        self.row_count = 0
        self._origin = 0.0  # The first value. Subtracting it avoids cancellation when the offset is large.
        self._totals = np.zeros(5)

    def add(self, predictions: Array, values: Array, weights: Array | None = None) -> RegressionAccumulator:
        weights = np.ones(len(values)) if weights is None else weights
        if len(values) and not self.row_count:
            self._origin = values[0]
        self.row_count += len(values)
        residuals, shifted = values - predictions[:, 0], values - self._origin
        self._totals += (
            np.stack([np.ones(len(values)), residuals**2, abs(residuals), shifted, shifted**2]) @ weights
        )
        return self

    def scores(self) -> Scores:
        if not self._totals[0]:
            return dict.fromkeys(REGRESSION_SCORES)
        _, squared, absolute, mean, mean_square = (self._totals / self._totals[0]).tolist()
        variance = mean_square - mean**2
        return {"rmse": squared**0.5, "mae": absolute, "r2": 1 - squared / variance if variance > 0 else None}


def _compute_auc(positive_weights: Array, negative_weights: Array) -> float:
    """Return the probability that a positive row outranks a negative row, with ties counted as half."""
    return float(
        positive_weights
        @ (np.cumsum(negative_weights) - negative_weights / 2)
        / (positive_weights.sum() * negative_weights.sum())
    )


def _compress_ranks(ranked: Array) -> Array:
    """Merge adjacent ranks into bins of about equal weight, which changes the AUC by at most about 1e-4."""
    if ranked.shape[1] <= 4 * _RANK_BINS:
        return ranked
    cumulative_fractions = sum(np.cumsum(part) / (part.sum() or 1) for part in ranked[1:])
    starts = np.unique(np.floor(cumulative_fractions * _RANK_BINS), return_index=True)[1]
    middles = (starts + np.append(starts[1:], ranked.shape[1])) // 2
    return np.vstack([ranked[0, middles], np.add.reduceat(ranked[1:], starts, axis=1)])
