import pickle

import numpy as np
import pandas as pd
import pytest
import tomli
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from lusi_engine import (
    ComponentClassifier,
    LinearMachine,
    LUSIClassifier,
    LusiError,
    LUSIRegressor,
    load_model,
)
from lusi_plugins.kernels.standard import RBF

GROUPS = {"use": "predicate.groups", "columns": ["town"]}


def make_patient_frame(rows, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(50, 10, rows)),
            "town": rng.choice(["Ayr", "Bath", "Cork", None], rows),
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 10**8, rows), unit="s"),
            "smokes": rng.random(rows) < 0.4,
        }
    )
    risk = (
        (table.age.fillna(50) - 50) / 5
        + 2 * table.smokes
        - 2 * (table.town == "Bath")
        + rng.normal(size=rows)
    )
    return table, np.where(risk > 0, "ill", "well")


@parametrize_with_checks([LUSIClassifier(), LUSIRegressor(), LinearMachine()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_frame_with_text_dates_and_missing_values_is_matched_by_name():
    (X, y), (X_new, y_new) = make_patient_frame(300), make_patient_frame(500, 1)
    model = LUSIClassifier().fit(X, y)
    assert model.score(X_new, y_new) > 0.8
    rearranged = X_new[X_new.columns[::-1]].assign(extra=[[1]] * 500)
    assert (model.predict_proba(rearranged) == model.predict_proba(X_new)).all()
    with pytest.warns(UserWarning, match="Column '(age|town)'"):
        assert np.isfinite(model.predict_proba(X_new.assign(town="Deal", age=np.nan))).all()
    with pytest.raises(LusiError, match="'town'"):
        model.predict(X_new.drop(columns="town"))


@pytest.mark.parametrize(
    "settings", [{}, {"predicates": [GROUPS], "v": {"use": "v.additive"}, "kernel": RBF()}]
)
def test_the_resolved_pipeline_gives_the_same_model(settings):
    X, y = make_patient_frame(150)
    model = LUSIClassifier(**settings).fit(X, y)
    restored = ComponentClassifier(tomli.loads(model.to_toml())["nodes"]["model"]).fit(X, y)
    assert restored.details_["tuning"] == []
    np.testing.assert_allclose(restored.predict_proba(X), model.predict_proba(X), atol=1e-9)


@pytest.mark.parametrize("estimator", [LUSIClassifier(predicates=[GROUPS]), LinearMachine()])
def test_pickled_and_saved_models_predict_the_same(estimator, tmp_path):
    X, y = make_patient_frame(120)
    model = clone(estimator).fit(X, y)
    expected = model.predict_proba(X)
    model.save(tmp_path / "model.lusi")
    for restored in (pickle.loads(pickle.dumps(model)), load_model(tmp_path / "model.lusi")):
        assert type(restored) is type(model)
        assert restored.get_params() == model.get_params()
        assert (restored.predict_proba(X) == expected).all()


def test_it_works_in_a_grid_search_over_a_pipeline():
    X = np.random.default_rng(0).normal(size=(90, 2))
    grid = {"lusiclassifier__kernel": [{"use": "kernel.linear"}, RBF()]}
    search = GridSearchCV(make_pipeline(StandardScaler(), LUSIClassifier()), grid, cv=3).fit(
        X, X[:, 0] * X[:, 1] > 0
    )
    assert search.best_params_ == {"lusiclassifier__kernel": RBF()}


def test_class_weights_move_the_probabilities():
    X, y = make_patient_frame(300)
    baseline, weighted = (
        LUSIClassifier(class_weight=weight).fit(X, y) for weight in (None, {"ill": 1, "well": 5})
    )
    assert weighted.predict_proba(X)[:, 1].mean() > baseline.predict_proba(X)[:, 1].mean() + 0.08


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("rows", [80, 1500])
def test_calibrated_probabilities_sum_to_group_counts(rows, classes):
    X, y = make_patient_frame(rows)
    if classes == 4:
        y = np.char.add(y, np.where(X.age > 55, "er", ""))
    y[X.town == "Cork"] = "well"
    model = LUSIClassifier(kernel=RBF(), predicates=[GROUPS], solver={"use": "solver.constrained"}).fit(X, y)
    residuals = model.loo_probabilities_ - (y[:, None] == model.classes_)
    for town in ("Ayr", "Bath", "Cork"):
        assert np.abs(residuals[X.town == town].sum(axis=0)).max() <= 0.5


def test_a_sharp_rule_becomes_a_term_and_reduces_error():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2150, 10))
    y = ((X[:, 0] > 0) & (X[:, 1] > -0.5) & (X[:, 2] < 1)) ^ (rng.random(2150) < 0.05)
    rule = {"use": "predicate.box", "where": {"x0": [0, np.inf], "x1": [-0.5, np.inf], "x2": [-np.inf, 1]}}
    baseline, with_rule = (LUSIClassifier(predicates=rules).fit(X[:150], y[:150]) for rules in ([], [rule]))
    assert with_rule.details_["solver"] == "solver.semiparametric"
    assert 1 - with_rule.score(X[150:], y[150:]) < 0.7 * (1 - baseline.score(X[150:], y[150:]))


def test_augmented_images_are_held_out_with_their_original():
    rng = np.random.default_rng(0)
    images, y = rng.random((60, 6, 6)).cumsum(axis=1), np.arange(60) % 2
    transforms = [{"use": "transform.copies"}]
    model = LUSIClassifier(images=(6, 6), transforms=transforms, kernel=RBF(), gamma=1e-3).fit(images, y)
    assert len(model.model_.fitted.predictor.functions[0].centres) > 60
    assert (model.loo_estimates_.argmax(axis=1) == y).mean() < 0.7


def test_images_without_their_shape_are_rejected_with_a_hint():
    with pytest.raises(LusiError, match=r"images=\(8, 8\)"):
        LUSIClassifier().fit(np.zeros((4, 8, 8)), [0, 1, 0, 1])
