"""Cost matrices, recall and precision thresholds, and conformal prediction sets."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import precision_score, recall_score

from lusi_engine import LUSIClassifier, LusiError, LUSIRegressor, load_model
from lusi_engine.cli import main

FAST_PARAMETERS = {"kernel": {"use": "kernel.rbf", "delta": 0.2}, "gamma": 1.0}


def make_imbalanced_data(rows, seed=0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(random.normal(size=(rows, 2)), columns=["a", "b"])
    return X, np.where(2.5 * X.a + random.logistic(size=rows) > 3.5, "yes", "no")


def make_ordinal_data(rows, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, 2))
    return X, np.digitize(X[:, 0] + random.normal(size=rows) / 2, [0, 1.6])


def test_costs_change_the_decisions_but_not_the_probabilities():
    X, y = make_imbalanced_data(400)
    default_model, cost_model = (
        LUSIClassifier(**FAST_PARAMETERS, costs=costs).fit(X, y) for costs in (None, {"yes": 20, "no": 1})
    )
    probabilities = cost_model.predict_proba(X)
    assert (probabilities == default_model.predict_proba(X)).all()
    assert ((cost_model.predict(X) == "yes") == (probabilities[:, 1] > 1 / 21)).all()
    assert cost_model.details_["loo_recall"] > 0.8 > default_model.details_["loo_recall"]
    assert cost_model.details_["loo_error"] == pytest.approx(
        1 - cost_model.score(*make_imbalanced_data(3000, 1)), abs=0.05
    )


@pytest.mark.parametrize(
    "costs",
    [
        [[0, 1, 4], [1, 0, 1], [9, 1, 0]],
        np.array([[0, 1, 4], [1, 0, 1], [9, 1, 0]]),
        {0: {2: 4}, "2": {"0": 9}},
    ],
)
def test_a_cost_matrix_minimises_the_expected_cost(costs):
    X, y = make_ordinal_data(200)
    model = LUSIClassifier(**FAST_PARAMETERS, costs=costs).fit(X, y)
    expected = model.predict_proba(X) @ np.array([[0, 1, 4], [1, 0, 1], [9, 1, 0]])
    assert (model.predict(X) == expected.argmin(axis=1)).all()


@pytest.mark.parametrize(("key", "score"), [("min_recall", recall_score), ("min_precision", precision_score)])
def test_min_recall_and_min_precision_hold_on_new_rows(key, score):
    X_test, y_test = make_imbalanced_data(4000, 99)
    models = (
        LUSIClassifier(**FAST_PARAMETERS, **{key: 0.6}).fit(*make_imbalanced_data(700, seed))
        for seed in range(8)
    )
    assert 0.58 < np.mean([score(y_test, model.predict(X_test), pos_label="yes") for model in models]) < 0.69


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"costs": {"maybe": 3}}, "no class 'maybe'"),
        ({"costs": [[0, 1]]}, "2 rows of 2"),
        ({"costs": {"yes": -1}}, "no incorrect prediction may cost less"),
        ({"costs": {"yes": 2}, "min_recall": 0.9}, "Keep one"),
        ({"min_precision": 0.999}, "No threshold gives"),
    ],
)
def test_an_invalid_decision_rule_raises(parameters, message):
    with pytest.raises(LusiError, match=message):
        LUSIClassifier(**FAST_PARAMETERS, **parameters).fit(*make_imbalanced_data(100))


@pytest.mark.parametrize("coverage", [0.8, 0.95])
@pytest.mark.filterwarnings("ignore:Cross-validated coverage by class")
def test_sets_cover_new_rows_overall_and_per_class(coverage):
    X_test, y_test = make_ordinal_data(4000, 99)
    models = [LUSIClassifier(**FAST_PARAMETERS).fit(*make_ordinal_data(500, seed)) for seed in range(6)]
    overall, per_class = (
        np.mean(
            [model.predict_set(X_test, coverage, is_per_class)[np.arange(4000), y_test] for model in models],
            axis=0,
        )
        for is_per_class in (False, True)
    )
    assert overall.mean() == pytest.approx(coverage, abs=0.02)
    np.testing.assert_allclose(
        [per_class[y_test == label].mean() for label in range(3)], coverage, atol=0.035
    )
    assert overall[y_test == 2].mean() < per_class[y_test == 2].mean()


def test_a_coverage_too_high_for_the_row_count_includes_every_class():
    X, y = make_ordinal_data(40)
    assert LUSIClassifier(**FAST_PARAMETERS).fit(X, y).predict_set(X, 0.99).all()


def test_the_commands_write_decisions_sets_and_intervals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = make_imbalanced_data(200)
    X.assign(y=y).to_csv("t.csv", index=False)
    assert main(["fit", "t.csv", "-o", "m.lusi", "--costs", "yes=20,no=1"]) == 0
    assert main(["predict", "m.lusi", "t.csv", "-o", "out.csv", "--coverage", "0.97"]) == 0
    written, model = pd.read_csv("out.csv", keep_default_na=False), load_model("m.lusi")
    assert ((written.prediction == "yes") == (written.p_yes > 1 / 21)).all()
    assert written.set.tolist() == [" | ".join(model.classes_[row]) for row in model.predict_set(X, 0.97)]

    LUSIRegressor(**FAST_PARAMETERS).fit(X[["a"]], X.b).save("v.lusi")
    assert main(["predict", "v.lusi", "t.csv", "-o", "out.parquet", "--coverage", "0.8"]) == 0
    bounds = pd.read_parquet("out.parquet")[["low", "high"]]
    np.testing.assert_allclose(bounds, load_model("v.lusi").predict_interval(X, 0.8))
