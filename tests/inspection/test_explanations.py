"""Shapley values, feature importances, partial dependence and left-out predictions of the estimators."""

import inspect
import math
import pickle
import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss

from lusi_engine import LinearMachine, LUSIClassifier, LusiError, LUSIRegressor, load_model
from lusi_engine.cli import main
from lusi_engine.estimators import ComponentClassifier

FAST_PARAMETERS = {"kernel": {"use": "kernel.rbf", "delta": 0.3}, "gamma": 0.1}


def compute_exact_shapley_values(predict, row, background):
    names, count = list(background), background.shape[1]
    coalitions = [coalition for size in range(count + 1) for coalition in combinations(names, size)]
    coalition_values = {
        frozenset(coalition): predict(background.assign(**row[list(coalition)])).mean()
        for coalition in coalitions
    }
    return [
        sum(
            (coalition_values[coalition | {name}] - coalition_values[coalition])
            / (count * math.comb(count - 1, len(coalition)))
            for coalition in coalition_values
            if name not in coalition
        )
        for name in names
    ]


def test_contributions_are_the_shapley_values_over_the_training_rows(fitted_classifier, make_customers):
    model, X, _ = fitted_classifier
    new = make_customers(3, seed=1)[0].set_axis(["a", "b", "c"])
    actual = model.explain(new, of_class="leaves")
    assert list(actual) == list(X) and list(actual.index) == ["a", "b", "c"]
    expected = compute_exact_shapley_values(lambda rows: model.predict_proba(rows)[:, 0], new.iloc[0], X)
    np.testing.assert_allclose(actual.iloc[0], expected, atol=1e-6)
    assert actual.attrs == {
        "constant": pytest.approx(model.predict_proba(X)[:, 0].mean()),
        "exact": True,
        "class": "leaves",
    }
    pd.testing.assert_frame_equal(model.background(), X.drop(columns="customer_id"), check_dtype=False)
    np.testing.assert_allclose(model.explain(new), -actual, atol=1e-6)  # The second class.


def test_contributions_sum_to_the_prediction_with_an_unseen_category_and_a_custom_background(
    fitted_regressor,
):
    model, X, _ = fitted_regressor
    new = X[:4].assign(plan=["basic", "plus", "pro", "gold"])
    actual = model.explain(new, background=X[4:9])
    np.testing.assert_allclose(
        actual.sum(axis=1), model.predict(new) - model.predict(X[4:9]).mean(), atol=1e-3
    )


def test_a_sample_weight_equals_duplicate_rows(make_customers):
    X, _, y = make_customers(30)
    weights = np.arange(30) % 3
    model = LUSIRegressor(**FAST_PARAMETERS).fit(X, y, sample_weight=weights)
    assert model.explain(X[:1]).attrs["constant"] == pytest.approx(
        np.average(model.predict(X), weights=weights)
    )
    assert list(model.left_out().index) == list(np.flatnonzero(weights))


def test_a_large_data_set_has_a_representative_synthetic_background(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(700, 8)) + rng.normal(size=(700, 1))
    model = LUSIRegressor(**FAST_PARAMETERS).fit(X, X[:, 0] * X[:, 1] + 2 * X[:, 2])
    actual, expected = model.explain(X[:3]), model.explain(X[:3], background=X)
    assert np.linalg.norm(actual - expected) < 0.06 * np.linalg.norm(expected)
    assert not np.isin(model.background(), X).any()
    np.testing.assert_allclose(model.explain(X[2:3]), actual[2:], atol=1e-6)
    model.save(tmp_path / "model.lusi")
    np.testing.assert_allclose(load_model(tmp_path / "model.lusi").explain(X[:3]), actual, atol=1e-6)


@pytest.mark.parametrize("fitted", ["fitted_classifier", "fitted_regressor"])
def test_noise_has_about_no_importance(request, fitted, make_customers):
    model, X, _ = request.getfixturevalue(fitted)
    new, leaves, value = make_customers(300, seed=2)
    for actual in (
        model.importances(),
        model.importances(new, leaves if fitted == "fitted_classifier" else value),
    ):
        assert list(actual.index) == list(X) and actual["customer_id"] == 0
        assert actual["spend"] > actual["plan"] > 0.1 * actual["spend"]
        assert actual[["noise", "joined"]].abs().max() < 0.05 * actual["spend"]


def test_a_model_that_memorises_noise_finds_no_important_column():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(150, 3)), rng.normal(size=150)
    model = LUSIRegressor(kernel={"use": "kernel.rbf", "delta": 30.0}, gamma=1e-3).fit(X, y)
    assert model.importances().max() < 0.05


def test_effects_are_in_the_users_units(fitted_regressor):
    model, X, _ = fitted_regressor
    plan = model.effects("plan").set_index("value").prediction
    assert plan["pro"] - plan["basic"] == pytest.approx(400, rel=0.1)
    assert plan["pro"] == pytest.approx(model.predict(X.assign(plan="pro")).mean())
    spend = model.effects("spend")
    assert np.polyfit(spend.value, spend.prediction, 1)[0] == pytest.approx(3, rel=0.1)
    assert model.effects("joined").value.between(X.joined.min(), X.joined.max()).all()
    assert model.effects("noise").value.isna().sum() == 1
    assert [axes.get_xlabel() for axes in model.plot_effects(["spend", "joined"]).axes] == ["spend", "joined"]


@pytest.mark.parametrize("method", ["file", "pickle"])
def test_a_loaded_model_explains_without_storing_training_rows(make_customers, tmp_path, method):
    X, y, _ = make_customers(200)
    model, path = LUSIClassifier(**FAST_PARAMETERS).fit(X, y), tmp_path / "model"

    def save_and_load():
        model.save(path) if method == "file" else path.write_bytes(pickle.dumps(model))
        return load_model(path) if method == "file" else pickle.loads(path.read_bytes())

    loaded = save_and_load()
    assert X.customer_id[0].encode() not in path.read_bytes()
    assert not loaded.background().spend.isin(X.spend).any()
    actual = loaded.explain(X[:5])
    np.testing.assert_allclose(actual, model.explain(X[:5]), atol=0.02)
    np.testing.assert_allclose(
        actual.sum(axis=1) + actual.attrs["constant"], loaded.predict_proba(X[:5])[:, 1]
    )
    expected = loaded.importances()
    assert expected.name == "expected rise in log loss" and list(expected.nlargest(2).index) == [
        "spend",
        "plan",
    ]
    pd.testing.assert_series_equal(model.importances(), save_and_load().importances())
    with pytest.raises(LusiError, match="model file does not keep"):
        loaded.left_out()


@pytest.mark.parametrize("cls", [LUSIClassifier, LUSIRegressor, LinearMachine, ComponentClassifier])
def test_the_class_docstring_lists_every_parameter(cls):
    entries = re.findall(r"(?m)^([\w, ]+) : ", inspect.getdoc(cls))
    assert set(cls().get_params()) <= {name for entry in entries for name in entry.split(", ")}


def test_free_text_is_one_column(tmp_path):
    rng = np.random.default_rng(0)
    y, words = (
        rng.integers(2, size=120),
        re.findall(r"\w+", "the a parcel box came was today very and it my"),
    )
    texts = [" ".join([*rng.choice(words, 9), ("awful", "lovely")[label]]) for label in y]
    X = pd.DataFrame({"review": texts, "noise": rng.normal(size=120)})
    model = LUSIClassifier(kinds={"review": "text"}).fit(X, y)
    model.save(tmp_path / "model.lusi")
    new = pd.DataFrame({"review": ["it was lovely", "quite awful today"], "noise": 0.0})
    for estimator in (model, load_model(tmp_path / "model.lusi")):
        actual = estimator.explain(new, of_class=1)
        assert actual.review[0] > actual.review[1] + 0.5
        np.testing.assert_allclose(
            actual.sum(axis=1) + actual.attrs["constant"], model.predict_proba(new)[:, 1]
        )
    assert model.importances().idxmax() == "review"
    with pytest.raises(LusiError, match="Free text has none"):
        model.effects("review")


def test_a_model_of_knowledge_alone_is_explained_against_its_unlabelled_rows(make_customers):
    X = make_customers(60)[0][["spend", "plan"]]
    knowledge = [
        {"use": "knowledge.rate", "where": {"plan": plan}, "rates": {"leaves": rate, "stays": 1 - rate}}
        for plan, rate in (("basic", 0.7), ("plus", 0.1), ("pro", 0.1))
    ]
    model = LUSIClassifier(knowledge=knowledge).fit(None, None, unlabelled=X)
    assert model.explain(X[X.plan == "basic"][:1], of_class="leaves").plan.item() > 0.2
    assert model.importances().idxmax() == "plan"


def test_left_out_predictions_are_those_of_the_score(fitted_classifier):
    model, X, y = fitted_classifier
    table = model.left_out()
    assert list(table) == ["customer_id", "true", "prediction", "p_leaves", "p_stays"]
    assert list(table.customer_id) == list(X.customer_id) and list(table.true) == list(y)
    assert log_loss(y, table[["p_leaves", "p_stays"]]) == pytest.approx(model.details_["loo_log_loss"])


def test_any_classifier_is_left_out_by_folds_and_rows_keep_their_index(make_customers):
    X, y, _ = make_customers(80)
    X, y = X.set_index("customer_id"), y.mask(np.arange(80) < 5)
    table = ComponentClassifier({"use": "classifier.logistic"}).fit(X, y).left_out()
    assert list(table.index) == list(X.index[5:]) and list(table.true) == list(y[5:])
    assert (table.true == table.prediction).mean() > 0.8


def test_unsupported_requests_are_rejected_with_the_cause(fitted_classifier, fitted_regressor):
    (model, X, _), rng = fitted_classifier, np.random.default_rng(0)
    pixels, labels = rng.random((30, 16)), np.arange(30) % 3
    old = load_model(next((Path(__file__).parents[1] / "storage/version_1").glob("*default*.lusi")))
    sparse = csr_array(rng.random((30, 400)) > 0.9).astype(float)
    for call, message in [
        (lambda: model.explain(X[:1], of_class="left"), "no class 'left'"),
        (lambda: model.explain(X[:1], effort=0), "`effort` must be an integer"),
        (lambda: model.effects("spent"), "no column 'spent'.*spend"),
        (lambda: model.importances(X), "both X and y"),
        (lambda: model.importances(X[:1], ["gone"]), "'gone', which is not a class"),
        (lambda: fitted_regressor[0].explain(X[:1], of_class="a"), "'worth' is a regression target"),
        (lambda: LUSIClassifier(**FAST_PARAMETERS).fit(pixels, labels).explain(pixels), "which class"),
        (
            LUSIClassifier(**FAST_PARAMETERS, transforms=[], images=(4, 4)).fit(pixels, labels).importances,
            "reads pixels",
        ),
        (LUSIClassifier().fit(sparse, labels).importances, "sparse matrix"),
        (old.importances, "Release 1.0"),
    ]:
        with pytest.raises(LusiError, match=message):
            call()
    with pytest.raises(NotFittedError):
        LUSIClassifier().importances()


def test_predict_writes_the_top_features_of_every_row(fitted_classifier, tmp_path):
    model, X, _ = fitted_classifier
    model.save(tmp_path / "model.lusi")
    X[:6].assign(plan=["=1+1", *X.plan[1:6]]).to_csv(tmp_path / "new.csv", index=False)
    command = [
        "predict",
        *(str(tmp_path / name) for name in ("model.lusi", "new.csv")),
        "-o",
        str(tmp_path / "out.csv"),
    ]
    assert not main([*command, "--reasons", "9"])
    out, loaded = pd.read_csv(tmp_path / "out.csv"), load_model(tmp_path / "model.lusi")
    assert "reason_4" in out and "reason_5" not in out and "'=1+1" in out.iloc[0].tolist()
    for index, row in out[1:].iterrows():
        expected = loaded.explain(X.loc[[index]], of_class=row.prediction).iloc[0]
        assert row.reason_1 == expected.abs().idxmax()
        assert row.reason_1_contribution == pytest.approx(expected[row.reason_1], abs=1e-6)
        assert str(row.reason_1_value)[:6] == str(X.loc[index, row.reason_1])[:6]
    assert main([*command, "--reasons", "0"])
