"""The baselines for regression."""

import attrs
import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, linear_model, svm

from lusi_engine import Dataset, Rows, cli
from lusi_engine.solving import merge_samples
from lusi_engine.storage import read_model, save_model
from lusi_engine.training import train
from lusi_plugins.baselines.linear import Ridge
from lusi_plugins.baselines.svm import SVM
from lusi_plugins.baselines.trees import Boosting, Forest

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 4))
Y = 1000 + 50 * (X[:, 0] + np.sin(X[:, 1]) + RANDOM.normal(0, 0.2, 300))
DATA, NEW = Dataset.of_values(Rows(X[:150]), Y[:150]), Rows(X[150:])
FAST_BASELINES = [SVM(c=(0.01, 1.0), widths=(0.25,)), Ridge(), Forest(20), Boosting(30)]
every_baseline = pytest.mark.parametrize("classifier", FAST_BASELINES, ids=lambda c: type(c).__name__)


def test_arrays_predict_as_scikit_learn_does():
    ordered = merge_samples(DATA)[0].data
    x, y = ordered.rows.values, ordered.labels
    forest = ensemble.RandomForestRegressor(20, max_features=1 / 3, random_state=0).fit(x, y)
    boosting = ensemble.HistGradientBoostingRegressor(max_iter=15, min_samples_leaf=5, l2_regularization=1.0)
    machine = svm.SVR(gamma=1 / x.var(axis=0).sum()).fit(x, (y - y.mean()) / y.std())
    for classifier, expected in [
        (Forest(20), (20 * forest.predict(NEW.values) + y.mean()) / 21),
        (Boosting(15, leaf_rows=5), boosting.fit(x, y).predict(NEW.values)),
        (Ridge(c=(0.1,)), linear_model.Ridge(10).fit(x, y).predict(NEW.values)),
        (SVM(c=(1.0,), widths=(1.0,)), y.mean() + y.std() * machine.predict(NEW.values)),
    ]:
        model = train(attrs.evolve(classifier, transforms=()), DATA)
        np.testing.assert_allclose(model.predictions(NEW)[:, 0], expected, atol=0.2)


@every_baseline
def test_a_saved_model_predicts_new_values(classifier, tmp_path):
    save_model(train(classifier, DATA), tmp_path / "m.lusi")
    model = read_model(tmp_path / "m.lusi")
    assert np.std(model.predictions(NEW)[:, 0] - Y[150:]) < 0.55 * Y.std()


@every_baseline
def test_a_constant_target_is_predicted(classifier):
    model = train(classifier, attrs.evolve(DATA, labels=np.full(150, 7.0)))
    np.testing.assert_allclose(model.predictions(NEW), 7)


def test_the_starter_pipeline_runs_a_regression(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LUSI_CACHE_DIR", str(tmp_path / "cache"))
    pd.DataFrame(X[:80]).add_prefix("x").assign(price=Y[:80]).to_csv("t.csv", index=False)
    assert not cli.main(["init", "t.csv", "-o", "p.toml"])
    assert not cli.main(["run", "p.toml"])
    assert "ridge" in capsys.readouterr().out
