import numpy as np
import pytest
from scipy import stats

from lusi_engine import Dataset, Rows
from lusi_plugins.evaluators.scoring import estimate_mean
from lusi_plugins.splits.shuffled import Holdout, KFold, RepeatedHoldout


def draw_dataset(count, rng):
    labels, x = np.arange(count) % 2, rng.normal(size=(count, 4))
    x[:, :2] += 1.2 * labels[:, None]
    return Dataset.of(Rows(np.c_[x, np.ones(count)]), labels)


def compute_test_losses(training, test, columns):
    weights = np.linalg.lstsq(training.rows.values[:, columns], training.labels)[0]
    return (test.rows.values[:, columns] @ weights - test.labels) ** 2


@pytest.mark.parametrize(
    "split", [KFold(), KFold(repeats=3), RepeatedHoldout((20,), 15), RepeatedHoldout((), 10)], ids=repr
)
def test_intervals_cover_the_expected_loss_and_find_no_gain_between_equals(split):
    rng, columns, equivalent_columns = np.random.default_rng(0), [0, 2, 4], [1, 3, 4]
    size = len(split.folds_of(draw_dataset(120, rng))[0].train)
    expected_loss = np.mean(
        [
            compute_test_losses(draw_dataset(size, rng), draw_dataset(300, rng), columns).mean()
            for _ in range(300)
        ]
    )
    covered = false_positives = 0
    for _ in range(100):
        folds = split.folds_of(data := draw_dataset(120, rng))
        parts = [(data.take(fold.train), data.take(fold.test)) for fold in folds]
        fold_losses = [compute_test_losses(*part, columns) for part in parts]
        low, high = estimate_mean(fold_losses, folds, data.weights).compute_interval()
        covered += low < expected_loss < high
        gains = [
            losses - compute_test_losses(*part, equivalent_columns)
            for losses, part in zip(fold_losses, parts, strict=True)
        ]
        low, high = estimate_mean(gains, folds, data.weights).compute_interval()
        false_positives += not low < 0 < high
    assert covered >= 92
    assert false_positives <= 7


def test_repeating_a_split_cannot_make_the_interval_vanish():
    data = draw_dataset(100, rng := np.random.default_rng(0))
    row_values, folds = rng.normal(size=100), KFold(repeats=200).folds_of(data)
    mean_estimate = estimate_mean([row_values[fold.test] for fold in folds], folds, data.weights)
    assert mean_estimate.variance >= stats.sem(row_values) ** 2 * (1 - 1e-9)


def test_one_fold_gives_students_interval_and_no_errors_still_give_a_width():
    data = draw_dataset(200, rng := np.random.default_rng(0))
    folds, values = Holdout().folds_of(data), rng.normal(size=50)
    assert estimate_mean([values], folds, data.weights).compute_interval() == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval())
    )
    low, high = estimate_mean([np.zeros(50)], folds, data.weights).compute_wilson_interval()
    assert (low, high) == pytest.approx((0, stats.binomtest(0, 50).proportion_ci().high), abs=0.005)
