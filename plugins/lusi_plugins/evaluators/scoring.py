"""Score out-of-fold predictions, with confidence intervals that account for the overlap between folds."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import attrs
import numpy as np
lazy from scipy.special import stdtrit

from lusi_engine import Array, Dataset
from lusi_engine.data import metrics
from lusi_engine.kinds import Fold
from lusi_engine.results import FoldScores
from lusi_plugins.evaluators.trials import FoldResult, assign_random_parts, compute_row_losses

SIGNIFICANCE_LEVEL = 0.05
_POWER = 0.8

RELATIVE_TOLERANCE = 1e-6  # A smaller relative difference in loss is not evidence, however consistent it is.

LossName = Literal["log_loss", "brier", "error", "rmse", "mae"]

_SWEEP_PARTS = 5
_ROW_LOSS_NAMES = {"rmse": "squared_error", "mae": "absolute_error"}


@attrs.frozen
class MeanEstimate:
    """An estimated mean, with the variance and the degrees of freedom of its t distribution."""

    mean: float
    variance: float
    degrees_of_freedom: float
    independent_row_count: int  # The number of test rows, or of groups where rows are related.

    def compute_interval(self, level: float = SIGNIFICANCE_LEVEL) -> tuple[float, float]:
        margin = self._compute_t_quantile(1 - level / 2) * self.variance**0.5
        return self.mean - margin, self.mean + margin

    def compute_detectable_effect(self) -> float:
        """Return the smallest true mean whose interval would lie above zero with 80% power."""
        return (self._compute_t_quantile() + self._compute_t_quantile(_POWER)) * self.variance**0.5

    def compute_wilson_interval(self) -> tuple[float, float]:
        """Return Wilson's interval for a proportion, at the sample size that has this variance.

        Its width is positive even if the mean is 0 or 1.
        """
        bernoulli_variance = max(self.mean * (1 - self.mean), 0)
        t_squared_per_row = self._compute_t_quantile() ** 2 / (
            bernoulli_variance / self.variance
            if bernoulli_variance and self.variance
            else self.independent_row_count
        )
        centre = self.mean + t_squared_per_row / 2
        margin = (t_squared_per_row * bernoulli_variance + t_squared_per_row**2 / 4) ** 0.5
        return max((centre - margin) / (1 + t_squared_per_row), 0.0), min(
            (centre + margin) / (1 + t_squared_per_row), 1.0
        )

    def _compute_t_quantile(self, probability: float = 1 - SIGNIFICANCE_LEVEL / 2) -> float:
        return float(stdtrit(self.degrees_of_freedom, probability))


def estimate_mean(values: Sequence[Array], folds: Sequence[Fold], weights: Array) -> MeanEstimate:
    """Estimate the mean of `values`, which has one array for each fold with a value for each test row.

    Rows that the split keeps together are treated as one sampling unit.
    """
    fold_weights = np.array([weights[fold.test].sum() for fold in folds])
    means = (
        np.array([weights[fold.test] @ fold_values for fold, fold_values in zip(folds, values, strict=True)])
        / fold_weights
    )
    mean = float(fold_weights @ means / fold_weights.sum())

    test_indices = np.concatenate([fold.test for fold in folds])
    groups = test_indices if folds[0].groups is None else folds[0].groups[test_indices]
    influences = (
        np.bincount(groups, weights[test_indices] * (np.concatenate(values) - mean)) / fold_weights.sum()
    )
    group_count = int(np.count_nonzero(np.bincount(groups, weights[test_indices])))
    row_variance = float(influences @ influences) * group_count / max(group_count - 1, 1)
    return combine_variances(means, folds, weights, row_variance, group_count)


def combine_variances(
    means: Array, folds: Sequence[Fold], weights: Array, row_variance: float, group_count: int
) -> MeanEstimate:
    """Estimate the mean of the folds' `means`. `row_variance` is its variance due to the test rows alone.

    With variance s² between J folds, Nadeau and Bengio's variance is s²·(1/J + test/train). That ratio
    overstates the overlap of small training sets, which is train/test. Such folds also test on nearly the
    same rows, whose sampling variance s² cannot show, so it is added; it is also a lower bound on the result.
    """
    fold_weights = np.array([weights[fold.test].sum() for fold in folds])
    mean = float(fold_weights @ means / fold_weights.sum())
    if len(folds) == 1:
        return MeanEstimate(mean, row_variance, max(group_count - 1, 1), group_count)

    train_test_ratio = sum(len(fold.train) for fold in folds) / sum(len(fold.test) for fold in folds)
    between_fold_variance = (
        float(np.average((means - mean) ** 2, weights=fold_weights)) * len(folds) / (len(folds) - 1)
    )
    fold_variance = between_fold_variance * (1 / len(folds) + min(train_test_ratio, 1 / train_test_ratio))
    common_row_variance = row_variance * max(1 - train_test_ratio, 0)
    # A row that is hard to predict also harms the fits that train on it. The correlation is assumed to be
    # 1/2.
    added_variance = max(
        common_row_variance + (common_row_variance * between_fold_variance * train_test_ratio) ** 0.5,
        row_variance - fold_variance,
    )
    # Satterthwaite's degrees of freedom for the sum.
    denominator = fold_variance**2 / (len(folds) - 1) + added_variance**2 / max(group_count - 1, 1)
    return MeanEstimate(
        mean,
        fold_variance + added_variance,
        (fold_variance + added_variance) ** 2 / denominator if denominator else group_count,
        group_count,
    )


def get_loss_names(data: Dataset) -> tuple[str, ...]:
    """Return the names of the scores that have confidence intervals. Lower is better."""
    return metrics.LOSSES if data.has_classes else tuple(_ROW_LOSS_NAMES)


def get_main_losses(data: Dataset) -> tuple[str, str]:
    """Return the two losses that are plotted and compared. The first has the greater statistical power."""
    return ("log_loss", "error") if data.has_classes else ("rmse", "mae")


def find_rare_class(data: Dataset) -> int | None:
    return metrics.find_rare_class(data.weights @ data.targets())


@attrs.frozen(eq=False)
class FoldPredictions:
    """One classifier's predictions for the test rows of several folds."""

    data: Dataset
    folds: Sequence[Fold]
    pooled: Array  # For the test rows of each fold in turn, in the columns of `data.targets()`.
    decisions: Array | None = None  # The predicted classes, if they can differ from the most probable.

    @classmethod
    def from_trials(
        cls, data: Dataset, folds: Sequence[Fold], trials: Sequence[FoldResult]
    ) -> FoldPredictions:
        decisions = [trial.decisions for trial in trials if trial.decisions is not None]
        pooled = np.concatenate([trial.predictions for trial in trials])
        return cls(data, folds, pooled, np.concatenate(decisions) if decisions else None)

    @classmethod
    def from_baseline(cls, data: Dataset, folds: Sequence[Fold]) -> FoldPredictions:
        """Build the constant baseline: the class priors, or the mean, of each fold's training rows."""
        targets = data.targets()
        means = [np.average(targets[fold.train], 0, data.weights[fold.train]) for fold in folds]
        return cls(data, folds, np.repeat(means, [len(fold.test) for fold in folds], axis=0))

    @cached_property
    def test_indices(self) -> Array:
        """The index in `data` of each row of `pooled`."""
        return np.concatenate([fold.test for fold in self.folds])

    @cached_property
    def losses(self) -> dict[str, Array]:
        """Each loss, for each row of `pooled`."""
        return compute_row_losses(self.data, self.test_indices, self.pooled, self.decisions)

    @cached_property
    def scoring_subsets(self) -> list[Array]:
        """The positions in `pooled` that are scored together: all of them, or each fold's if rows repeat."""
        positions = np.arange(len(self.test_indices))
        # A single fold can be too small to define a score.
        is_tested_once = len(np.unique(self.test_indices)) == len(positions)
        return [positions] if is_tested_once else self._split_by_fold(positions)

    def compute_row_means(self) -> tuple[Array, Array]:
        """Return the indices of the test rows with positive weight, and the mean prediction for each."""
        sums = np.zeros((len(self.data), self.pooled.shape[1]))
        np.add.at(sums, self.test_indices, self.pooled)
        counts = np.bincount(self.test_indices, minlength=len(self.data))
        rows = np.flatnonzero(counts * self.data.weights)
        return rows, sums[rows] / counts[rows, None]

    def compute_score(self, name: str) -> float:
        return self.compute_score_interval(name)[0]

    def compute_score_interval(self, name: str) -> tuple[float, float, float]:
        """Return the score `name`, one of `get_loss_names`, and the ends of its 95% confidence interval."""
        mean_loss = self._estimate_mean(self.losses[_ROW_LOSS_NAMES.get(name, name)])
        low, high = mean_loss.compute_wilson_interval() if name == "error" else mean_loss.compute_interval()
        power = 0.5 if name == "rmse" else 1
        return mean_loss.mean**power, max(low, 0.0) ** power, high**power

    def estimate_difference(self, other: FoldPredictions, name: str) -> MeanEstimate:
        """Estimate this score minus that of `other`, paired by row."""
        # √a − √b = (a − b)/(√a + √b).
        scale = (self.compute_score(name) + other.compute_score(name) or 1) if name == "rmse" else 1
        loss = _ROW_LOSS_NAMES.get(name, name)
        return self._estimate_mean((self.losses[loss] - other.losses[loss]) / scale)

    def compute_other_scores(self) -> metrics.Scores:
        """Return the scores without an interval: pooled, or averaged over folds if test rows repeat."""
        rare_class = find_rare_class(self.data)
        scores = [self._score_subset(subset, rare_class) for subset in self.scoring_subsets]
        defined_scores = {
            name: [value for fold_scores in scores if (value := fold_scores[name]) is not None]
            for name in scores[0]
        }
        return {
            name: float(np.mean(values)) if values else None
            for name, values in defined_scores.items()
            if name not in get_loss_names(self.data)
        }

    def compute_sweep_scores(self, labels: dict[str, Any]) -> list[FoldScores]:
        """Score each part of the test rows, with the other parts as a sweep's validation rows."""
        data, test_indices = self.data, self.test_indices
        parts = assign_random_parts(data, self.folds[0], _SWEEP_PARTS)[test_indices]
        weights = data.weights[test_indices]

        def compute_mean_losses(mask: Array) -> metrics.Scores:
            return {
                name: float(np.average(losses[mask], weights=weights[mask]))
                for name, losses in self.losses.items()
            }

        nonempty_parts = np.unique(parts[weights > 0])
        return [
            FoldScores(
                labels,
                compute_mean_losses(parts != part),
                compute_mean_losses(parts == part),
                float(weights[parts == part].sum()),
            )
            for part in (nonempty_parts if len(nonempty_parts) > 1 else ())
        ]

    def accumulate_metrics(self, positions: Array | slice = slice(None)) -> metrics.Tally:
        """Return the classification metrics of the rows of `pooled` at `positions`."""
        data, rows = self.data, self.test_indices[positions]
        decisions = None if self.decisions is None else self.decisions[positions]
        return metrics.Tally(len(data.classes)).add(
            self.pooled[positions], data.labels[rows], data.weights[rows], decisions
        )

    def _score_subset(self, positions: Array, rare_class: int | None) -> metrics.Scores:
        if not self.data.has_classes:
            rows = self.test_indices[positions]
            return metrics.compute_regression_scores(
                self.pooled[positions], self.data.labels[rows], self.data.weights[rows]
            )
        accumulator = self.accumulate_metrics(positions)
        return accumulator.scores() | (
            {} if rare_class is None else accumulator.compute_class_scores(rare_class)
        )

    def _split_by_fold(self, values: Array) -> list[Array]:
        return np.split(values, np.cumsum([len(fold.test) for fold in self.folds])[:-1])

    def _estimate_mean(self, values: Array) -> MeanEstimate:
        return estimate_mean(self._split_by_fold(values), self.folds, self.data.weights)


def format_score_name(score: str) -> str:
    names = {"log_loss": "log loss", "brier": "Brier score", "rmse": "RMSE", "mae": "MAE", "auc": "AUC"}
    return (names | {"f1": "F1 score", "r2": "R²"}).get(score, score.replace("_", " "))


def format_significant(value: float, digits: int = 3) -> str:
    """Format `value` with `digits` significant digits and no exponent."""
    return np.format_float_positional(value, digits, fractional=False, trim="-")


def join_names(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
