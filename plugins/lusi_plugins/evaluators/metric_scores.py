"""Any metric of cross-validated predictions, with confidence intervals for scores and paired differences."""

from collections.abc import Callable, Iterable

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError
from lusi_engine.component import Origin
from lusi_engine.kinds import Fold, Metric, ScoredRows
from lusi_engine.results import make_names_unique
from lusi_plugins.evaluators import metrics as built_in
from lusi_plugins.evaluators.scoring import FoldPredictions, MeanEstimate, combine_variances
from lusi_plugins.evaluators.trials import FoldResult, assign_random_parts

_JACKKNIFE_PARTS = 20
_LOSS_METRICS = {
    cls.loss_name: cls
    for cls in (
        built_in.ErrorRate,
        built_in.LogLoss,
        built_in.BrierScore,
        built_in.RootMeanSquaredError,
        built_in.MeanAbsoluteError,
    )
}
# Columns of the result tables, which a metric's name must not replace.
_RESERVED_NAMES = {
    *("dataset", "classifier", "train_rows", "test_rows", "fit_seconds", "fits", "failure"),
    *("size", "fold", "folds", "less", "test_weight", "squared_error", "absolute_error"),
}


def to_metric(score: str | Metric) -> Metric:
    """Return `score` if it is a metric, or else the built-in loss with that name."""
    return score if isinstance(score, Metric) else _LOSS_METRICS[score](origin=Origin(f"metric.{score}"))


def name_metrics(metrics: Iterable[Metric]) -> dict[str, Metric]:
    """Return the distinct `metrics` by column name: the node's name, or else the component's."""
    distinct: list[tuple[str, Metric]] = []
    for metric in metrics:
        name = metric.label
        if name in _RESERVED_NAMES or not isinstance(metric, _LOSS_METRICS.get(name, Metric)):
            raise LusiError(f"{metric.describe()} has the name of another column, {name!r}. Rename its node.")
        if (name, metric) not in distinct:
            distinct.append((name, metric))
    return make_names_unique(distinct)


def require_applicable(metric: Metric, data: Dataset, parameter: str) -> Metric:
    """Return `metric`, or raise `LusiError` naming `parameter` if it does not apply to `data`."""
    if not metric.is_applicable(data):
        raise LusiError(
            f"`{parameter}` = {metric.label} does not apply to the target {data.target!r}: it is a metric "
            f"for {' and '.join(metric.tasks)}. `lusi plugins metric` lists the others."
        )
    return metric


def score_fold(metric: Metric, data: Dataset, fold: Fold, outcome: object) -> float | None:
    """Return `metric` on the test rows of `fold`, or None if `outcome` is a failure."""
    if not isinstance(outcome, FoldResult):
        return None
    return metric.score_rows(ScoredRows.from_dataset(data, fold.test, outcome.predictions, outcome.decisions))


def compute_metric(metric: Metric, predictions: FoldPredictions) -> float | None:
    """Return `metric` of `predictions`, or None if it is undefined."""
    if isinstance(metric, built_in.RowLoss):
        return predictions.compute_score(metric.loss_name)
    return _score_positions(metric, predictions, np.ones(len(predictions.test_indices), bool))


def compute_metric_columns(
    name: str, metric: Metric, predictions: FoldPredictions
) -> dict[str, float | None]:
    """Return the table columns `name`, `name`_low and `name`_high: the score and its 95% interval."""
    values: Iterable[float | None]
    if isinstance(metric, built_in.RowLoss):
        values = predictions.compute_score_interval(metric.loss_name)
    elif estimate := _estimate_statistic(
        lambda mask: _score_positions(metric, predictions, mask), predictions
    ):
        # Wilson's interval keeps a positive width at a perfect score.
        is_proportion = metric.bounds == (0, 1)
        interval = estimate.compute_wilson_interval() if is_proportion else estimate.compute_interval()
        values = estimate.mean, *np.clip(interval, *metric.bounds).tolist()
    else:
        values = compute_metric(metric, predictions), None, None
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def estimate_metric_difference(
    metric: Metric, first: FoldPredictions, second: FoldPredictions
) -> MeanEstimate | None:
    """Estimate `metric` of `first` minus that of `second`, on the same rows. Return None if undefined."""
    if isinstance(metric, built_in.RowLoss):
        return first.estimate_difference(second, metric.loss_name)

    def compute_difference(mask: Array) -> float | None:
        first_score, second_score = (_score_positions(metric, side, mask) for side in (first, second))
        return None if first_score is None or second_score is None else first_score - second_score

    return _estimate_statistic(compute_difference, first)


def estimate_excess_loss(
    metric: Metric, first: FoldPredictions, second: FoldPredictions
) -> MeanEstimate | None:
    """Estimate how much worse `first` is than `second`, whichever direction of `metric` is better."""
    return estimate_metric_difference(metric, *(first, second)[:: metric.loss_sign])


def _score_positions(metric: Metric, predictions: FoldPredictions, mask: Array) -> float | None:
    """Score the pooled rows in `mask`: together or, if rows are tested repeatedly, as a mean over folds."""
    scores = []
    for subset in predictions.scoring_subsets:
        if len(positions := subset[mask[subset]]):
            decisions = None if predictions.decisions is None else predictions.decisions[positions]
            rows = ScoredRows.from_dataset(
                predictions.data,
                predictions.test_indices[positions],
                predictions.pooled[positions],
                decisions,
            )
            scores.append(metric.score_rows(rows))
    defined_scores = [score for score in scores if score is not None]
    return float(np.mean(defined_scores)) if defined_scores else None


def _estimate_statistic(
    statistic: Callable[[Array], float | None], predictions: FoldPredictions
) -> MeanEstimate | None:
    """Estimate `statistic`, a function of a mask of the pooled rows, with the variance of a mean loss.

    The sampling variance of the test rows comes from a delete-a-group jackknife, which keeps related rows
    together. Return None if the statistic is undefined without one of those groups.
    """
    data, folds, indices = predictions.data, predictions.folds, predictions.test_indices
    if (value := statistic(np.ones(len(indices), bool))) is None:
        return None
    parts = assign_random_parts(data, folds[0], _JACKKNIFE_PARTS)[indices]
    replicates = np.array([statistic(parts != part) for part in np.unique(parts)], dtype=float)
    if len(replicates) < 2 or np.isnan(replicates).any():
        return None
    row_variance = float(replicates.var()) * (len(replicates) - 1)
    group_count = len(np.unique(indices if folds[0].groups is None else folds[0].groups[indices]))
    fold_numbers = np.repeat(np.arange(len(folds)), [len(fold.test) for fold in folds])
    fold_values = np.array([statistic(fold_numbers == number) for number in range(len(folds))], dtype=float)
    if np.isnan(fold_values).any():  # Small folds, as in leave-one-out, show no variance between fits.
        return MeanEstimate(value, row_variance, len(replicates) - 1, group_count)
    estimate = combine_variances(fold_values, folds, data.weights, row_variance, len(replicates))
    return attrs.evolve(estimate, mean=value, independent_row_count=group_count)
