import subprocess
import sys

import numpy as np
import pytest
from sklearn import metrics as reference

from lusi_engine.data import metrics


def draw_predictions(count, class_count, seed=0):
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.ones(class_count), count)
    return probabilities, (rng.random((count, 1)) > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)


@pytest.mark.parametrize("class_count", [2, 4])
def test_scores_equal_scikit_learns_with_weights_and_ties(class_count):
    probabilities, labels = draw_predictions(300, class_count)
    probabilities[:100] = probabilities[:5].repeat(20, axis=0)
    weights = np.random.default_rng(1).uniform(0.1, 3, 300)
    actual, predicted, one_hot = (
        metrics.scores(probabilities, labels, weights),
        probabilities.argmax(axis=1),
        np.eye(class_count)[labels],
    )
    del actual["calibration_error"]
    assert actual == pytest.approx(
        {
            "error": reference.zero_one_loss(labels, predicted, sample_weight=weights),
            "log_loss": reference.log_loss(labels, probabilities, sample_weight=weights),
            "brier": class_count
            * reference.mean_squared_error(one_hot, probabilities, sample_weight=weights),
            "balanced_accuracy": reference.balanced_accuracy_score(labels, predicted, sample_weight=weights),
            "auc": reference.roc_auc_score(one_hot, probabilities, sample_weight=weights),
        }
    )


def test_calibration_error_is_the_weighted_difference_between_confidence_and_accuracy():
    probabilities = np.array([[0.95, 0.05]] * 4 + [[0.35, 0.65]] * 2)
    actual = metrics.scores(probabilities, np.array([0, 0, 0, 1, 1, 1]))
    assert actual["calibration_error"] == pytest.approx((4 * 0.2 + 2 * 0.35) / 6)


def test_a_stream_gives_the_same_scores_in_bounded_memory():
    probabilities, labels = draw_predictions(200_000, 2)
    accumulator = metrics.Tally(2)
    for batch in np.array_split(np.arange(200_000), 20):
        accumulator.add(probabilities[batch], labels[batch])
    assert accumulator.scores() == pytest.approx(metrics.scores(probabilities, labels), abs=1e-4)
    assert accumulator._ranked[0].shape[1] < 50_000


def test_an_unknown_class_is_an_error_with_a_finite_loss():
    actual = metrics.scores(np.array([[0.0, 1.0], [0.0, 1.0]]), np.array([-1, 1]))
    assert (actual["error"], actual["brier"], actual["balanced_accuracy"]) == (0.5, 1.0, 0.5)
    assert 17 < actual["log_loss"] < 18


def test_scores_that_the_rows_do_not_define_are_none():
    assert metrics.scores(np.array([[0.4, 0.6]]), np.array([1]))["auc"] is None
    assert set(metrics.scores(np.empty((0, 2)), np.empty(0, int)).values()) == {None}


def test_scoring_and_printing_import_no_heavy_library():
    code = (
        "import sys, lusi_engine.data.metrics, lusi_engine.cli.tables, lusi_plugins.evaluators.compare;"
        "print(*{'sklearn', 'pandas', 'matplotlib', 'jinja2', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_the_scores_of_one_class_equal_scikit_learns():
    probabilities, labels = draw_predictions(300, 2)
    accumulator, predicted = metrics.Tally(2).add(probabilities, labels), probabilities.argmax(axis=1)
    assert accumulator.compute_class_scores(1) == pytest.approx(
        {
            "average_precision": reference.average_precision_score(labels, probabilities[:, 1]),
            "lift": labels[np.argsort(-probabilities[:, 1])[:30]].mean() / labels.mean(),
            "precision": reference.precision_score(labels, predicted),
            "recall": reference.recall_score(labels, predicted),
        }
    )


def test_a_model_that_ties_every_row_has_no_lift_and_no_precision():
    accumulator = metrics.Tally(2).add(np.tile([0.9, 0.1], (50, 1)), (np.arange(50) < 5) * 1)
    expected = {"average_precision": 0.1, "lift": 1, "precision": None, "recall": 0}
    assert accumulator.compute_class_scores(1) == pytest.approx(expected)
    assert [metrics.find_rare_class(np.array(totals)) for totals in ([45, 5], [30, 20], [9, 9, 1])] == [
        1,
        None,
        None,
    ]


def test_regression_scores_equal_scikit_learns_in_batches_and_far_from_zero():
    rng = np.random.default_rng(0)
    values, weights = 1e9 + rng.normal(size=100), rng.random(100)
    predicted, accumulator = values + rng.normal(size=100) / 2, metrics.RegressionAccumulator()
    for batch in (slice(30), slice(30, None)):
        accumulator.add(predicted[batch, None], values[batch], weights[batch])
    references = reference.root_mean_squared_error, reference.mean_absolute_error, reference.r2_score
    assert list(accumulator.scores().values()) == pytest.approx(
        [score(values, predicted, sample_weight=weights) for score in references]
    )
