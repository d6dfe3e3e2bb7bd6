"""`classifier.sklearn` and `transform.sklearn` against the estimators that they wrap."""

import os

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC
from text_samples import generate_comments

from lusi_engine import (
    ComponentClassifier,
    ComponentRegressor,
    LUSIClassifier,
    LusiError,
    load_model,
    notebook,
)
from lusi_engine.cli import main
from lusi_engine.kinds import Classifier
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.plugins.registry import get_installed_registry
from lusi_plugins.baselines import estimator_storage

X = np.random.default_rng(0).normal(size=(90, 4))
Y = np.array(["c", "a", "b"])[np.digitize(X[:, 0] + X[:, 1], [-0.6, 0.6])]
VALUES = 3 * X[:, 0] + 0.1 * np.random.default_rng(1).normal(size=90)
RBF = {"kernel": {"use": "kernel.rbf", "delta": 0.3}, "gamma": 0.1}


def make_table(estimator, /, **params):
    return {"use": "classifier.sklearn", "estimator": estimator, "params": params}


def assert_round_trip(model, inputs, path):
    model.save(path)
    method = "predict_proba" if hasattr(model, "classes_") else "predict"
    np.testing.assert_array_equal(getattr(load_model(path), method)(inputs), getattr(model, method)(inputs))


@pytest.mark.parametrize(
    "estimator",
    [
        ExtraTreesClassifier(5, random_state=3),
        HistGradientBoostingClassifier(max_iter=3),
        KNeighborsClassifier(3),
        LogisticRegression(class_weight={"a": 3.0, "b": 1.0, "c": 1.0}),
        make_pipeline(StandardScaler(), PCA(2), LogisticRegression()),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_predictions_equal_the_estimators_and_survive_saving(estimator, tmp_path):
    model = ComponentClassifier(estimator).fit(X, Y)
    np.testing.assert_allclose(model.predict_proba(X), clone(estimator).fit(X, Y).predict_proba(X), atol=1e-9)
    assert_round_trip(model, X, tmp_path / "model.lusi")


@pytest.mark.parametrize(
    "table",
    [
        make_table("lightgbm.LGBMClassifier", n_estimators=10, verbose=-1, n_jobs=1),
        make_table("xgboost.XGBClassifier", n_estimators=10, n_jobs=1),
        make_table("sklearn.svm.SVC"),
    ],
    ids=lambda table: table["estimator"],
)
def test_other_libraries_and_classifiers_without_probabilities(table, tmp_path):
    pytest.importorskip(table["estimator"].partition(".")[0])
    model = ComponentClassifier(table).fit(X, Y)
    assert model.score(X, Y) > 0.75
    assert_round_trip(model, X, tmp_path / "model.lusi")


def test_regressor_is_seeded_and_rejects_classes(tmp_path):
    model = ComponentRegressor(RandomForestRegressor(3)).fit(X, VALUES)
    expected = RandomForestRegressor(3, random_state=0).fit(X, VALUES).predict(X)
    np.testing.assert_allclose(model.predict(X), expected)
    assert_round_trip(model, X, tmp_path / "model.lusi")
    with pytest.raises(LusiError, match="is a regressor, but the target"):
        ComponentClassifier(LinearRegression()).fit(X, Y)


def test_weights_repeat_rows_for_an_estimator_without_them():
    weights, estimator = np.arange(90) % 3, KNeighborsClassifier(4)
    expected = clone(estimator).fit(X.repeat(weights, axis=0), Y.repeat(weights)).predict_proba(X)
    np.testing.assert_allclose(ComponentClassifier(estimator).fit(X, Y, weights).predict_proba(X), expected)
    with pytest.raises(LusiError, match="takes no `sample_weight`"):
        ComponentClassifier(estimator).fit(X, Y, weights + 0.7)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (make_table("subprocess.Popen", args="true"), "not an estimator class"),
        (make_table("pip.__main__.x"), "not an estimator class"),
        (make_table("sklearn.datasets.load_iris"), "not an estimator class"),
        (make_table("numpy.ndarray"), "not an estimator class"),
        (make_table("sklearn.svm.Absent"), "Cannot import"),
        (make_table("sklearn.decomposition.PCA"), "neither a classifier nor a regressor"),
        (make_table("sklearn.svm.SVC", gama=1), "no parameter 'gama'.*'gamma'"),
        (
            make_table("sklearn.ensemble.BaggingClassifier", estimator={"estimator": "os.system"}),
            "not an estimator",
        ),
    ],
)
def test_only_estimator_classes_are_accepted(table, message):
    with pytest.raises(LusiError, match=message):
        ComponentBuilder(get_installed_registry()).build(table, Classifier)


def test_estimator_with_a_function_is_not_saved(tmp_path):
    estimator = make_pipeline(FunctionTransformer(np.nan_to_num), LogisticRegression())
    with pytest.raises(LusiError, match=r"classifier\.sklearn cannot be saved: .* holds a numpy"):
        ComponentClassifier(estimator).fit(X, Y).save(tmp_path / "model.lusi")
    assert not list(tmp_path.iterdir())
    with pytest.raises(LusiError, match=r"FunctionTransformer cannot be saved: it contains \w+\.getpid"):
        estimator_storage.StoredEstimator(FunctionTransformer(os.getpid)).prepare_for_saving()


def test_untrusted_or_corrupt_archive_is_not_loaded():
    import skops.io

    def load_archive(estimator):
        return estimator_storage.StoredEstimator(
            None, np.frombuffer(skops.io.dumps(estimator), np.uint8)
        ).estimator

    with pytest.raises(LusiError, match="getpid, which is not trusted"):
        load_archive(FunctionTransformer(os.getpid))
    forest = ExtraTreesClassifier(2).fit(X, Y)
    forest.estimators_[1].tree_.feature[0] = 4
    with pytest.raises(LusiError, match="out of range"):
        load_archive(forest)


def test_transform_replaces_only_its_columns(tmp_path):
    step = {
        "use": "transform.sklearn",
        "estimator": "sklearn.decomposition.PCA",
        "params": {"n_components": 1},
    }
    table = make_table("sklearn.linear_model.LogisticRegression") | {
        "transforms": [step | {"columns": ["x0", "x1"]}]
    }
    model = ComponentClassifier(table).fit(X, Y)
    features = np.hstack([X[:, 2:], PCA(1).fit_transform(X[:, :2])])
    np.testing.assert_allclose(
        model.predict_proba(X), LogisticRegression().fit(features, Y).predict_proba(features), atol=1e-9
    )
    assert_round_trip(model, X, tmp_path / "model.lusi")


def test_supervised_transform_is_cross_fitted(tmp_path):
    rng = np.random.default_rng(0)
    noise, labels = rng.normal(size=(60, 500)), np.arange(60) % 2
    model = LUSIClassifier(transforms=[SelectKBest(k=10)], **RBF).fit(noise, labels)
    assert model.details_["loo_error"] > 0.3  # Selection on all rows would give about 0.1.
    assert_round_trip(model, noise, tmp_path / "model.lusi")


def test_text_vectoriser_receives_strings():
    texts, labels = generate_comments(60)
    model = LUSIClassifier(transforms=[TfidfVectorizer()], **RBF).fit(texts, labels)
    new_texts, new_labels = generate_comments(40, seed=1)
    assert model.score(new_texts, new_labels) > 0.9


def test_blend_weights_favour_the_better_member(tmp_path):
    members = [
        make_table("sklearn.dummy.DummyRegressor"),
        LinearRegression(),
        {"use": "classifier.lusi", **RBF},
    ]
    model = ComponentRegressor({"use": "classifier.blend", "members": members}).fit(X, VALUES)
    assert model.resolved_.weights[1] > 0.9
    assert_round_trip(model, X, tmp_path / "model.lusi")


def test_blend_averages_probabilities_and_rejects_lusi_parameters():
    members = [LogisticRegression(), KNeighborsClassifier()]
    table = {"use": "classifier.blend", "members": members}
    expected = np.average([clone(member).fit(X, Y).predict_proba(X) for member in members], 0, [3, 1])
    model = ComponentClassifier(table | {"weights": [3, 1]}).fit(X, Y)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-9)
    dummy_blend = table | {"members": [make_table("sklearn.dummy.DummyClassifier"), members[0]]}
    assert ComponentClassifier(dummy_blend).fit(X, Y).resolved_.weights[1] > 0.9
    with pytest.raises(LusiError, match="`compact` needs a blend whose members are all"):
        ComponentClassifier(table | {"compact": True}).fit(X, Y)


def test_command_takes_the_estimator_as_an_option(tmp_path):
    np.savez(data := tmp_path / "rows.npz", X=X, y=Y)
    options = [
        "--classifier",
        "classifier.sklearn",
        "--with",
        "estimator=sklearn.svm.SVC",
        "--with",
        "params={C=3}",
    ]
    assert main(["fit", str(data), "-o", str(tmp_path / "model.lusi"), *options]) == 0
    np.testing.assert_array_equal(
        load_model(tmp_path / "model.lusi").predict(X), SVC(C=3).fit(X, Y).predict(X)
    )


def test_notebook_compares_estimator_objects():
    study = notebook.compare(X, Y, [SVC(), LogisticRegression()], metrics=["f1"])
    assert "LogisticRegression" in study.summary and "SVC" in study.summary
