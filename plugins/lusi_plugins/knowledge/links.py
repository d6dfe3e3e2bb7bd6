"""Link functions, which convert between predictions and the scores to which corrections are added.

Each link is the canonical link of an exponential family: `compute_means` is the gradient of
`compute_log_partition`. Scores and means have one column for each output. Binary classification has one
output, for the second class.
"""

import attrs
import numpy as np

from lusi_engine import Array

_MIN_PROBABILITY = 1e-7  # Probabilities are clipped to this before they are converted to scores.


class Link:
    """The base class of link functions."""

    __slots__ = ()

    def to_scores(self, predictions: Array) -> Array:
        raise NotImplementedError

    def compute_means(self, scores: Array) -> Array:
        raise NotImplementedError

    def compute_log_partition(self, scores: Array) -> Array:
        raise NotImplementedError

    def compute_variances(self, means: Array) -> Array:
        """Return the variance of each output, which is also the derivative of its mean in its score."""
        return means * (1 - means)

    def to_outputs(self, predictions: Array) -> Array:
        """Convert predictions, or rows of Y, to the scale of the means."""
        return predictions

    def to_predictions(self, scores: Array) -> Array:
        return self.compute_means(scores)

    def to_score_gradient(self, means: Array, gradient: Array) -> Array:
        """Convert a gradient with respect to the means to a gradient with respect to the scores."""
        return self.compute_variances(means) * gradient

    def compute_losses(self, scores: Array, outputs: Array) -> Array:
        """Return each row's negative log likelihood, up to a constant."""
        return self.compute_log_partition(scores) - np.einsum("ij,ij->i", scores, outputs)


@attrs.frozen
class LogitLink(Link):
    """Binary classification: the score is the log odds of the second class."""

    def to_scores(self, predictions: Array) -> Array:
        return np.diff(np.log(predictions.clip(_MIN_PROBABILITY)))

    def compute_means(self, scores: Array) -> Array:
        return 1 / (1 + np.exp(-scores.clip(-500, 500)))

    def compute_log_partition(self, scores: Array) -> Array:
        return np.logaddexp(0, scores[:, 0])

    def to_outputs(self, predictions: Array) -> Array:
        return predictions[:, 1:]

    def to_predictions(self, scores: Array) -> Array:
        return self.compute_means(np.hstack([-scores, scores]))


@attrs.frozen
class SoftmaxLink(Link):
    """Multiclass classification: one score for each class."""

    def to_scores(self, predictions: Array) -> Array:
        logarithms = np.log(predictions.clip(_MIN_PROBABILITY))
        return logarithms - logarithms.mean(axis=1, keepdims=True)

    def compute_means(self, scores: Array) -> Array:
        # Not scipy.special.softmax: a distilled model predicts through this, without importing SciPy.
        exponentials = np.exp((scores - scores.max(axis=1, keepdims=True)).clip(-500))
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    def compute_log_partition(self, scores: Array) -> Array:
        max_scores = scores.max(axis=1)
        return max_scores + np.log(np.exp((scores - max_scores[:, None]).clip(-500)).sum(axis=1))

    def to_score_gradient(self, means: Array, gradient: Array) -> Array:
        return means * (gradient - np.einsum("ij,ij->i", means, gradient)[:, None])


@attrs.frozen
class IdentityLink(Link):
    """Regression: the score is the distance from `centre` in units of `noise_std`."""

    centre: float
    noise_std: float

    def to_scores(self, predictions: Array) -> Array:
        return (predictions - self.centre) / self.noise_std

    def compute_means(self, scores: Array) -> Array:
        return scores

    def compute_log_partition(self, scores: Array) -> Array:
        return np.square(scores[:, 0]) / 2

    def compute_variances(self, means: Array) -> Array:
        return np.ones_like(means)

    def to_outputs(self, predictions: Array) -> Array:
        return self.to_scores(predictions)

    def to_predictions(self, scores: Array) -> Array:
        return self.centre + self.noise_std * scores


@attrs.frozen
class LogLink(Link):
    """Regression of a non-negative target whose variance is `dispersion` times its mean."""

    dispersion: float
    min_prediction: float  # Predictions are clipped to this before they are converted to scores.

    def to_scores(self, predictions: Array) -> Array:
        return np.log(predictions.clip(self.min_prediction) / self.dispersion)

    def compute_means(self, scores: Array) -> Array:
        return np.exp(scores.clip(-100, 100))

    def compute_log_partition(self, scores: Array) -> Array:
        return self.compute_means(scores)[:, 0]

    def compute_variances(self, means: Array) -> Array:
        return means

    def to_outputs(self, predictions: Array) -> Array:
        return predictions / self.dispersion

    def to_predictions(self, scores: Array) -> Array:
        return self.dispersion * self.compute_means(scores)


def choose_classification_link(class_count: int) -> Link:
    return LogitLink() if class_count == 2 else SoftmaxLink()


def choose_regression_link(values: Array, predicted: Array, weights: Array) -> Link:
    """Return a log link for non-negative, widely varying `values` such as prices, else an identity link."""
    mean = float(np.average(values, weights=weights))
    std = float(np.sqrt(np.average(np.square(values - mean), weights=weights))) or abs(mean) or 1.0
    noise_std = max(float(np.sqrt(np.average(np.square(values - predicted), weights=weights))), 1e-3 * std)
    if values.min() >= 0 and 0 < mean < 3 * std:
        return LogLink(noise_std**2 / mean, mean / 50)
    return IdentityLink(mean, noise_std)
