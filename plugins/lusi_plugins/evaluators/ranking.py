"""Comparison of classifiers over several data sets, following Demšar (2006): ranks and their tests."""

import math
from functools import cached_property
from itertools import combinations

import attrs
import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import stats

from lusi_engine import Array
from lusi_plugins.evaluators.scoring import SIGNIFICANCE_LEVEL

_MAX_RATIO = 2.0  # Limits the influence of one data set on a geometric mean.
_TIE_DIGITS = 12  # Scores that agree to this many significant digits differ only by rounding.


def _to_rounded_array(values: ArrayLike) -> Array:
    return _round_significant(np.asarray(values, float))


@attrs.frozen
class PairTest:
    """The comparison of the classifiers at the indices `first` and `second`, where both have a score."""

    first: int
    second: int
    wins: int
    ties: int
    losses: int
    p_value: float  # Of the two-sided Wilcoxon signed-rank test.
    adjusted_p_value: float  # With Holm's correction over all pairs.


@attrs.frozen(eq=False)
class Ranking:
    """One metric's losses, of shape (data sets, classifiers). Lower is better, and NaN is a missing score."""

    losses: Array = attrs.field(converter=_to_rounded_array)

    @cached_property
    def ranks(self) -> Array:
        """The rank of each classifier on each data set. Ties are averaged, and a missing score is last."""
        return stats.rankdata(np.where(np.isnan(self.losses), np.inf, self.losses), axis=1)

    @property
    def mean_ranks(self) -> Array:
        return self.ranks.mean(axis=0)

    def count_best(self) -> list[int]:
        """Return on how many data sets each classifier has the best score, including ties."""
        return (self.ranks == self.ranks.min(axis=1, keepdims=True)).sum(axis=0).tolist()

    def compute_ratio(self, index: int) -> float | None:
        """Return the geometric mean of the ratio of one classifier's score to the first's, within 1/2 to
        2.
        """
        pairs = self.losses[:, [index, 0]]
        pairs = pairs[~np.isnan(pairs).any(axis=1)]
        if not len(pairs) or ((pairs < 0).any() and (pairs > 0).any()):
            return None
        logs = np.log(np.abs(pairs).clip(1e-300))
        return float(
            np.exp((logs[:, 0] - logs[:, 1]).clip(-math.log(_MAX_RATIO), math.log(_MAX_RATIO)).mean())
        )

    def run_friedman_test(self) -> tuple[float, float] | None:
        """Return Friedman's χ² and its p-value, or None without two data sets and three classifiers."""
        if self.ranks.shape[0] < 2 or self.ranks.shape[1] < 3:
            return None
        if not np.ptp(self.ranks):
            return 0.0, 1.0
        result = stats.friedmanchisquare(*self.ranks.T)
        return float(result.statistic), float(result.pvalue)

    def compute_critical_difference(self) -> float:
        """Return the smallest difference of mean ranks that Nemenyi's test finds significant."""
        dataset_count, count = self.ranks.shape
        quantile = stats.studentized_range.ppf(1 - SIGNIFICANCE_LEVEL, count, np.inf) / math.sqrt(2)
        return float(quantile * math.sqrt(count * (count + 1) / (6 * dataset_count)))

    @cached_property
    def pair_tests(self) -> list[PairTest]:
        pairs = list(combinations(range(self.losses.shape[1]), 2))
        # Rounding keeps equal differences equal, for the test's own ranks.
        all_differences = (_round_significant(self.losses[:, i] - self.losses[:, j], 9) for i, j in pairs)
        differences = [values[~np.isnan(values)] for values in all_differences]
        p_values = [
            float(stats.wilcoxon(values).pvalue) if values.any() and len(values) > 1 else 1.0
            for values in differences
        ]
        return [
            PairTest(
                *pair,
                int((values < 0).sum()),
                int((values == 0).sum()),
                int((values > 0).sum()),
                p_value,
                adjusted,
            )
            for pair, values, p_value, adjusted in zip(
                pairs, differences, p_values, adjust_holm(p_values), strict=True
            )
        ]

    def find_groups(self) -> list[tuple[int, int]]:
        """Return the maximal runs, in order of mean rank, within which no pair differs significantly."""
        order = self.get_order()
        is_different = np.zeros((len(order), len(order)), bool)
        for test in self.pair_tests:
            is_different[test.first, test.second] = test.adjusted_p_value < SIGNIFICANCE_LEVEL
        groups: list[tuple[int, int]] = []
        for start in range(len(order)):
            end = start
            while end + 1 < len(order) and not is_different[np.ix_(*[order[start : end + 2]] * 2)].any():
                end += 1
            if end > start and (not groups or end > groups[-1][1]):
                groups.append((start, end))
        return groups

    def get_order(self) -> list[int]:
        """Return the indices of the classifiers, best mean rank first."""
        return np.argsort(self.mean_ranks, kind="stable").tolist()


def adjust_holm(p_values: list[float]) -> list[float]:
    """Return Holm's step-down adjustment of `p_values`, which controls the family-wise error rate."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1)).clip(
        max=1
    )
    return adjusted.tolist()


def _round_significant(values: Array, digits: int = _TIE_DIGITS) -> Array:
    return np.array([float(f"{value:.{digits}g}") for value in values.flat]).reshape(values.shape)
