"""Fits whose labelled rows have one class, or that have no labelled row."""

import numpy as np
import pytest

from lusi_engine import LUSIClassifier, LusiError, LUSIRegressor, load_model

X = np.linspace(-1, 1, 40)[:, None]


@pytest.mark.parametrize(
    ("low", "high", "labelled_count"),
    [
        (2, 10, 0),
        (2, 10, 3),
        (False, True, 0),
        (False, True, 3),
        (0.0, 1.0, 3),
        ("0", "1", 3),
        ("01", "02", 0),
    ],
)
def test_classes_keep_the_type_of_the_labels(low, high, labelled_count, tmp_path):
    knowledge = [
        {"use": "knowledge.rate", "where": {"x0": {operator: 0}}, "rates": {low: 1 - rate, high: rate}}
        for operator, rate in (("at_most", 0.1), ("above", 0.9))
    ]
    rows, labels = (X[-labelled_count:], [high] * labelled_count) if labelled_count else (None, None)
    model = LUSIClassifier(knowledge=knowledge).fit(rows, labels, unlabelled=X)
    model.save(tmp_path / "model.lusi")
    for estimator in (model, load_model(tmp_path / "model.lusi")):
        predicted = estimator.predict(X[[0, -1]]).tolist()
        assert predicted == estimator.classes_.tolist() == [low, high]
        assert type(predicted[0]) is type(low)


def test_regression_requires_labelled_rows():
    with pytest.raises(LusiError, match="no value"):
        LUSIRegressor(knowledge=[{"use": "knowledge.mean", "mean": 3}]).fit(None, None, unlabelled=X)
