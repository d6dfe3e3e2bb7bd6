"""Merging of equal rows and `train`, for classification and regression."""

import attrs
import numpy as np
import pytest

from lusi_engine import Dataset, LusiError, Rows
from lusi_engine.kinds import Classifier, FittedClassifier
from lusi_engine.solving import merge_samples
from lusi_engine.training import train


@attrs.frozen
class FittedRecorder(FittedClassifier):
    data: Dataset

    def predictions(self, rows):
        return np.full((len(rows), 1), self.data.labels.mean())


class DataRecorder(Classifier):
    predicts_values = True

    def fit(self, data):
        return FittedRecorder(data)


class ClassDeclaringRecorder(DataRecorder):
    def list_declared_classes(self, rows):
        return ["a", "b"]


def test_regression_rows_are_merged_and_stratified():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(400, 3)), rng.exponential(size=400)
    data = Dataset.of_values(Rows(np.vstack([X, X[:50], X[:10]])), np.r_[y, y[:50], y[:10] + 1])
    samples, sample_indices = merge_samples(data, reorder_classes=True)
    assert (len(samples), samples.distinct_row_count, samples.data.weights.sum()) == (410, 400, 460)
    np.testing.assert_array_equal(samples.data.labels[sample_indices], data.labels)
    np.testing.assert_array_equal(
        merge_samples(data.take(rng.permutation(460)))[0].data.labels, samples.data.labels
    )
    for subset in (samples.take_subsample(100).data.labels, samples.data.labels[samples.split_folds(5)[0]]):
        assert np.mean(subset < np.median(y)) == pytest.approx(0.5, abs=0.04)


def test_a_regression_model_predicts_one_column():
    rows = Rows(np.arange(3.0)[:, None])
    assert train(DataRecorder(), Dataset.of_values(rows, [1, 2, 6])).predictions(rows).tolist() == [[3]] * 3
    with pytest.raises(LusiError, match="finite"):
        train(DataRecorder(), Dataset.of_values(rows, [1, 2, np.nan]))


@pytest.mark.parametrize("labelled", [0, 1])
def test_only_a_classifier_that_needs_no_labels_gets_fewer_than_two_classes(labelled):
    rows = Rows(np.arange(2.0)[:, None])
    data = attrs.evolve(Dataset.of(rows, np.array(["a", "b"])).take(slice(labelled)), unlabelled=rows)
    assert train(ClassDeclaringRecorder(), data).classes.tolist() == ["a", "b"]
    with pytest.raises(LusiError, match="two classes"):
        train(DataRecorder(), data)
