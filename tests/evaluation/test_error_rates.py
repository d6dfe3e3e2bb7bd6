"""Tests of conformal quantiles and of the comparison of many classifiers against their definitions."""

from types import SimpleNamespace

import numpy as np
import pytest

from lusi_plugins.evaluators.compare import _describe_ranking
from lusi_plugins.evaluators.metric_scores import to_metric
from lusi_plugins.evaluators.scoring import MeanEstimate
from lusi_plugins.lusi.conformal import EmpiricalDistribution


@pytest.mark.parametrize("row_count", [999, 99_999])
def test_tail_quantiles_are_order_statistics_despite_outliers(row_count):
    values = np.sort(np.random.default_rng(0).normal(size=row_count))
    values[[0, -1]] = -1e4, 1e4
    ranks = EmpiricalDistribution.from_values(
        values, SimpleNamespace(data=SimpleNamespace(weights=np.ones(row_count)), row_weight=1)
    )
    for tail_rank in (1, 2, 3, 5, 10, 40, 300):
        for rank in (tail_rank, row_count + 1 - tail_rank):
            tolerance = 1e-6 if tail_rank <= 10 else 0.02
            assert ranks.compute_quantile(rank / (row_count + 1)) == pytest.approx(
                values[rank - 1], abs=tolerance
            )


def make_predictions(loss):
    """Return mock predictions whose mean loss has a standard error of 1."""

    def estimate_difference(other, score):
        return MeanEstimate(loss - other.compute_score(score), 2.0, 10_000, 10_000)

    return SimpleNamespace(compute_score=lambda _: loss, estimate_difference=estimate_difference)


@pytest.mark.parametrize("classifier_count", [2, 5, 20])
def test_equal_classifiers_are_called_different_in_about_5_percent_of_comparisons(classifier_count):
    trials = np.random.default_rng(0).normal(10, size=(1000, classifier_count))
    summaries = [
        _describe_ranking(
            {f"model {index}": make_predictions(loss) for index, loss in enumerate(losses)},
            to_metric("error"),
        )
        for losses in trials
    ]
    assert 0.015 < np.mean(["significantly better" in summary for summary in summaries]) < 0.065


def test_the_conclusion_agrees_with_the_uncorrected_intervals_of_the_table():
    losses = {
        "best": 10.0,
        "same": 10 - 1e-7,
        "tied": 11.0,
        "borderline": 13.0,
        "worse": 15.0,
    }  # A difference has the variance 2.
    summary = _describe_ranking(
        {name: make_predictions(loss) for name, loss in losses.items()}, to_metric("brier")
    )
    assert summary == (
        "By Brier score, best (10) is significantly better than worse (15), and better than borderline (13) "
        "by a paired 95% interval, though not after correcting for 10 comparisons, and not significantly "
        "different from same (10) and tied (11); a difference of 4 from tied could go undetected."
    )
