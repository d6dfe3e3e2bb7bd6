"""Conformal prediction from out-of-fold predictions: quantiles of scores, and prediction sets."""

import attrs
import numpy as np

from lusi_engine import Array
from lusi_engine.solving import UniqueSamples

_MAX_KNOTS = 500
_TAIL_KNOT_COUNT = 100
_TAIL_FRACTION = 0.05

_THRESHOLD_TOLERANCE = 1e-9


@attrs.frozen(eq=False)
class EmpiricalDistribution:
    """Distribution-free quantiles: a new value is below the k-th of n with probability k/(n + 1)."""

    probabilities: Array
    values: Array  # Ascending.

    @classmethod
    def from_values(cls, values: Array, cases: UniqueSamples) -> EmpiricalDistribution:
        """Build it from one value per case.

        A case of several rows is a flat segment of the quantile function.
        """
        if not len(values):
            return cls(np.ones(1), np.zeros(1))
        order = np.argsort(values, kind="stable")
        counts = cases.data.weights[order] / cases.row_weight
        mid_ranks, half_widths = np.cumsum(counts) - counts / 2 + 0.5, (counts - 1).clip(0) / 2
        probabilities = np.column_stack([mid_ranks - half_widths, mid_ranks + half_widths]).ravel() / (
            counts.sum() + 1
        )
        values = values[order].repeat(2)
        if len(values) > _MAX_KNOTS:
            knots = np.union1d(
                np.linspace(probabilities[0], probabilities[-1], _MAX_KNOTS),
                _select_tail_knots(probabilities),
            )
            return cls(knots, np.interp(knots, probabilities, values))
        return cls(probabilities, values)

    def compute_quantile(self, probability: float, lower_bound: float | None = None) -> float:
        """Return the quantile at `probability`, or `lower_bound` if there are too few rows to resolve it."""
        return float(np.interp(probability, self.probabilities, self.values, left=lower_bound))


def _select_tail_knots(probabilities: Array) -> Array:
    """Return the probabilities of order statistics in both tails, with geometrically spaced ranks.

    The most extreme ones are all included, so that an outlier affects no quantile but its own.
    """
    knots = np.unique(probabilities)
    max_rank = max(_TAIL_FRACTION * len(knots), 1)
    indices = np.geomspace(1, max_rank, _TAIL_KNOT_COUNT).astype(np.intp) - 1
    return np.concatenate((knots[indices], knots[-1 - indices]))


@attrs.frozen(eq=False)
class ConformalSets:
    """The distribution of the true class's out-of-fold probability, overall and per class."""

    overall: EmpiricalDistribution
    by_class: tuple[EmpiricalDistribution, ...]

    @classmethod
    def from_probabilities(cls, probabilities: Array, held_out: UniqueSamples) -> ConformalSets:
        labels = held_out.data.labels
        true_class_probabilities = probabilities[np.arange(len(labels)), labels]
        indices_by_class = (np.flatnonzero(labels == label) for label in range(probabilities.shape[1]))
        return cls(
            EmpiricalDistribution.from_values(true_class_probabilities, held_out),
            tuple(
                EmpiricalDistribution.from_values(true_class_probabilities[indices], held_out.take(indices))
                for indices in indices_by_class
            ),
        )

    def compute_sets(self, probabilities: Array, coverage: float, each_class: bool) -> Array:
        """Return the classes above a threshold, which minimises the mean set size. A set may be empty."""
        return probabilities >= self._compute_thresholds(coverage, each_class)

    def compute_class_coverages(self, coverage: float, each_class: bool) -> Array:
        """Return for each class the fraction of its out-of-fold rows that their sets would cover."""
        thresholds = np.broadcast_to(self._compute_thresholds(coverage, each_class), len(self.by_class))
        coverages = []
        for distribution, threshold in zip(self.by_class, thresholds, strict=True):
            # The probabilities are ranks over n + 1, so the first is the mass of one row.
            row_mass, missed = (
                distribution.probabilities[0],
                distribution.probabilities[distribution.values < threshold],
            )
            coverages.append(1 - missed.max(initial=0) / (1 - row_mass) if row_mass < 1 else np.nan)
        return np.array(coverages).clip(0, 1)

    def _compute_thresholds(self, coverage: float, each_class: bool) -> Array:
        distributions = self.by_class if each_class else (self.overall,)
        quantiles = [distribution.compute_quantile(1 - coverage, 0.0) for distribution in distributions]
        return np.array(quantiles) - _THRESHOLD_TOLERANCE
