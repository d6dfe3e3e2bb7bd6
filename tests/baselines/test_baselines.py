import subprocess
import sys
from types import SimpleNamespace

import attrs
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

from lusi_engine import ComponentClassifier, Dataset, LusiError, Rows
from lusi_engine.parsing.frames import parse_frame
from lusi_engine.plugins.registry import get_installed_registry
from lusi_engine.solving import merge_samples
from lusi_engine.storage import read_model, save_model
from lusi_engine.training import train
from lusi_plugins.baselines import svm
from lusi_plugins.baselines.base import fit_platt_scaling, fit_temperature_scaling, make_inner_folds
from lusi_plugins.baselines.linear import Logistic, Ridge
from lusi_plugins.baselines.svm import SVM
from lusi_plugins.baselines.trees import Boosting, Forest

FAST_BASELINES = [
    SVM(c=(1.0, 10.0), widths=(0.25, 1.0)),
    Logistic(c=(0.1, 10.0)),
    Forest(20),
    Boosting(15),
    Ridge(),
]
every_baseline = pytest.mark.parametrize("classifier", FAST_BASELINES, ids=lambda c: type(c).__name__)


def load_wine_split(classes=3):
    values, labels = load_wine(return_X_y=True)
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    data = Dataset.of(Rows(values), labels % classes)
    return data.take(slice(0, None, 2)), data.take(slice(1, None, 2))


def compute_error_rate(model, data):
    return np.mean(model.probabilities(data.rows).argmax(axis=1) != data.labels)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("precomputed_rows", [0, 5000])
def test_svm_scores_are_libsvms(classes, precomputed_rows, monkeypatch):
    monkeypatch.setattr(svm, "_MAX_PRECOMPUTED_ROWS", precomputed_rows)
    data, test_data = load_wine_split(classes)
    fitted = train(SVM(transforms=(), calibration="temperature"), data).fitted
    chosen = fitted.details()
    reference = SVC(C=chosen["c"], gamma=chosen["delta"]).fit(data.rows.values, data.labels)
    logits = np.log(fitted.probabilities(test_data.rows)) / fitted.calibration.slope
    expected = reference.decision_function(test_data.rows.values)
    expected = expected if classes == 2 else expected[:, 1] - expected[:, 0]
    np.testing.assert_allclose(logits[:, 1] - logits[:, 0], expected, atol=5e-3)


def test_svm_chooses_as_a_full_grid_search_on_the_same_folds():
    from sklearn.model_selection import cross_val_predict

    data, _ = load_wine_split()
    classifier = SVM(transforms=())
    prepared = classifier.prepare_data(data)
    folds = [(fold.train, fold.test) for fold in make_inner_folds(prepared, 5)]
    data = prepared.data
    values, variance = data.rows.values, data.rows.values.var(axis=0).sum()
    errors = {
        (c, width): np.mean(
            cross_val_predict(
                SVC(C=c, gamma=width / variance, break_ties=True), values, data.labels, cv=folds
            )
            != data.labels
        )
        for c in classifier.c
        for width in classifier.widths
    }
    chosen = train(classifier, data).fitted.details()
    assert (chosen["c"], chosen["width"]) == min(errors, key=errors.get)
    assert chosen["fold_error"] == pytest.approx(min(errors.values()))


@pytest.mark.parametrize("classes", [2, 3])
def test_arrays_predict_as_scikit_learn_does(classes):
    data, test_data = load_wine_split(classes)
    ordered = merge_samples(data)[0].data
    values, labels = ordered.rows.values, ordered.labels
    forest = (
        RandomForestClassifier(20, random_state=0).fit(values, labels).predict_proba(test_data.rows.values)
    )
    boosting = HistGradientBoostingClassifier(max_iter=15, min_samples_leaf=5, l2_regularization=1.0)
    for classifier, expected, tolerance in [
        (Forest(20), (20 * forest + np.bincount(labels) / len(labels)) / 21, 1e-12),
        (Boosting(15, leaf_rows=5), boosting.fit(values, labels).predict_proba(test_data.rows.values), 1e-12),
        (
            Logistic(c=(1.0,)),
            LogisticRegression().fit(values, labels).predict_proba(test_data.rows.values),
            5e-3,
        ),
    ]:
        model = train(attrs.evolve(classifier, transforms=()), data)
        np.testing.assert_allclose(model.probabilities(test_data.rows), expected, atol=tolerance)


@every_baseline
def test_fifty_digits_with_a_class_of_one_row(classifier):
    digits = load_digits()
    data = Dataset.of(Rows.from_images(digits.images), digits.target)
    chosen = np.append(np.flatnonzero(data.labels != 9)[:49], 9)
    model = train(classifier, data.take(chosen))
    probabilities = model.probabilities(data.rows)
    assert probabilities.min() > 0
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert compute_error_rate(model, data) < 0.6


@every_baseline
def test_one_row_per_class(classifier):
    data = Dataset.of(Rows(np.eye(3)), np.arange(3))
    assert compute_error_rate(train(classifier, data), data) == 0


@every_baseline
def test_weights_equal_duplicates_in_any_order(classifier):
    data, test_data = load_wine_split()
    generator = np.random.default_rng(0)
    weights = generator.integers(0, 4, len(data))
    duplicated = data.take(generator.permutation(np.repeat(np.arange(len(data)), weights)))
    weighted = train(classifier, attrs.evolve(data, weights=weights.astype(float)))
    np.testing.assert_array_equal(
        weighted.probabilities(test_data.rows), train(classifier, duplicated).probabilities(test_data.rows)
    )


@every_baseline
def test_a_table_of_few_categories_with_missing_values(classifier):
    generator = np.random.default_rng(1)
    category = generator.integers(0, 6, 1200)
    frame = pd.DataFrame({"level": np.array([*"abcde", None])[category]})
    data = Dataset.of(parse_frame(frame), (category % 2) ^ (generator.random(1200) < 0.05))
    assert compute_error_rate(train(classifier, data), data) < 0.07


@every_baseline
def test_constant_columns_give_the_class_priors(classifier):
    data = Dataset.of(Rows(np.ones((40, 2))), np.arange(40) < 9)
    assert train(classifier, data).probabilities(data.rows)[0, 1] == pytest.approx(9 / 40, abs=0.06)


def test_saved_baselines_predict_the_same_without_scikit_learn(tmp_path):
    data, test_data = load_wine_split()
    for index, classifier in enumerate(FAST_BASELINES):
        model = train(classifier, data)
        save_model(model, tmp_path / f"{index}.lusi", get_installed_registry())
        loaded = read_model(tmp_path / f"{index}.lusi")
        np.testing.assert_array_equal(
            loaded.probabilities(test_data.rows), model.probabilities(test_data.rows)
        )
    script = """
import pathlib, sys, numpy, lusi_engine.storage
for path in pathlib.Path().glob("*.lusi"):
    lusi_engine.storage.read_model(path).probabilities(lusi_engine.Rows(numpy.ones((1, 13))))
assert "sklearn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_duplicates_stay_in_one_fold_and_independent_observations_are_split():
    data, _ = load_wine_split()
    doubled = SVM().prepare_data(data.take(np.tile(np.arange(len(data)), 2)))
    assert not any(np.intersect1d(fold.train, fold.test).size for fold in make_inner_folds(doubled, 5))
    flags = np.random.default_rng(0).integers(0, 2, (400, 2))
    cases = SVM().prepare_data(Dataset.of(Rows(flags), flags.sum(axis=1) % 2))
    for fold in make_inner_folds(cases, 5):
        np.testing.assert_allclose(fold.train_weights, 4 * fold.test_weights)


def test_fitting_a_sample_of_a_streamed_file_adds_a_note():
    data = attrs.evolve(load_wine_split()[0], shards=(SimpleNamespace(count=911),))
    assert "89 rows in memory of 1,000" in train(Logistic(c=(1.0,)), data).fitted.details()["notes"][0]


def test_calibration_recovers_the_true_slope_and_is_never_reversed():
    generator = np.random.default_rng(2)
    scores = generator.normal(size=(4000, 3))
    labels, weights = (2 * scores + generator.gumbel(size=scores.shape)).argmax(axis=1), np.ones(4000)
    assert fit_temperature_scaling(scores, labels, weights).slope == pytest.approx(2, rel=0.1)
    assert 0 < fit_temperature_scaling(-scores, labels, weights).slope < 0.01
    assert 2 < fit_temperature_scaling(scores, scores.argmax(axis=1), weights).slope < 1000
    assert (fit_platt_scaling(-scores, labels, weights).slopes == 0).all()


@pytest.mark.parametrize("cls", [SVM, Logistic])
def test_an_empty_grid_is_rejected(cls):
    with pytest.raises(LusiError, match="at least one value"):
        cls(c=())


def test_logistic_regression_converges_on_columns_of_unequal_scales():
    X, y = load_breast_cancer(return_X_y=True)
    model = ComponentClassifier({"use": "classifier.logistic", "transforms": [], "c": [100.0]}).fit(X, y)
    optimum = LogisticRegression(alpha=0.01, solver="newton-cholesky", tol=1e-10).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X), optimum.predict_proba(X), atol=0.01)
