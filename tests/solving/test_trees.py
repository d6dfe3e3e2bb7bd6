"""solver.trees, alone and as a member of the default ensemble."""

import numpy as np
import pytest

from lusi_engine import ComponentClassifier, LUSIClassifier, LusiError, LUSIRegressor, load_model
from lusi_plugins.solvers.trees import TreeEnsemble

LINEAR = {"use": "kernel.linear"}


def make_tree_model(estimator_class=LUSIClassifier, **parameters):
    return estimator_class(
        transforms=[], kernel=LINEAR, gamma=30.0, solver={"use": "solver.trees", **parameters}
    )


def make_threshold_data(rows, classes=2, seed=0):
    """Return data whose label depends on interacting thresholds, with additional irrelevant columns."""
    X = np.random.default_rng(seed).normal(size=(rows, 8))
    return X, (((X[:, 0] > 0.3) & (X[:, 1] < 0.5)) + (X[:, 2] > 0.8) * 1).clip(max=classes - 1)


def test_tree_ensemble_sums_the_leaves_that_a_row_reaches():
    rng = np.random.default_rng(0)
    columns = rng.integers(4, size=9)
    thresholds = rng.normal(size=9)
    split_indices = rng.integers(9, size=(3, 5))
    leaves, slopes, outputs, X = (rng.normal(size=s) for s in ((2, 5, 8), (4, 2), (2, 3), (70, 4)))

    def compute_reference(x):
        leaf_indices = 2 ** np.arange(3) @ (x[columns] > thresholds)[split_indices]
        return (leaves[:, np.arange(5), leaf_indices].sum(axis=1) + x @ slopes) @ outputs

    actual = TreeEnsemble(columns, thresholds, split_indices, leaves, slopes, outputs).estimates(X)
    np.testing.assert_allclose(actual, [compute_reference(x) for x in X], atol=1e-12)


@pytest.mark.parametrize("classes", [2, 3])
def test_trees_learn_thresholds_and_estimate_their_error(classes):
    (X, y), (X_new, y_new) = make_threshold_data(600, classes), make_threshold_data(2000, classes, seed=1)
    model = make_tree_model().fit(X, y)
    assert model.score(X_new, y_new) > 0.97
    assert model.details_["loo_error"] == pytest.approx(1 - model.score(X_new, y_new), abs=0.02)
    np.testing.assert_allclose(model.estimate(X_new).sum(axis=1), 1)


def test_linear_steps_extrapolate_a_trend():
    X, steps = make_threshold_data(400)
    far = np.array([[0, 0, 0, 6.0, 0, 0, 0, 0]])
    with_linear, without_linear = (
        make_tree_model(LUSIRegressor, linear=enabled).fit(X, steps + X[:, 3]) for enabled in (True, False)
    )
    assert with_linear.predict(far) == pytest.approx(6, abs=1)
    assert without_linear.predict(far) < 4


def test_group_labels_do_not_leak_into_the_score():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(80), 6)
    X, y = rng.normal(size=(80, 4))[groups] + rng.normal(size=(480, 4)) / 100, groups % 2
    assert make_tree_model().fit(X, y, groups=groups).details_["loo_error"] > 0.35
    assert make_tree_model().fit(X, y, groups=np.arange(480)).details_["loo_error"] < 0.1


def test_a_weight_of_three_equals_three_duplicates():
    X, y = make_threshold_data(90)
    weights = 1 + np.arange(90) % 3
    copied = make_tree_model().fit(X.repeat(weights, axis=0), y.repeat(weights))
    np.testing.assert_allclose(
        make_tree_model().fit(X, y, sample_weight=weights).estimate(X), copied.estimate(X)
    )


def test_large_data_holds_out_a_fifth():
    model = make_tree_model(rounds=15).fit(*make_threshold_data(6000))
    assert model.details_["loo_rows"] == 1200
    assert model.details_["loo_error"] < 0.03


def test_a_rare_class_gets_dedicated_trees():
    X = np.random.default_rng(0).normal(size=(12_000, 4))
    y = (X[:, 0] * X[:, 1] + X[:, 3] / 3 > 0) * 1
    X[:12, 2], y[:12] = 8 + X[:12, 2] / 10, 2
    assert (make_tree_model(rounds=25, bins=256).fit(X, y).predict(X[:12]) == 2).all()


def test_the_default_weights_trees_on_thresholds_and_is_saved_and_resolved(tmp_path):
    X, y = make_threshold_data(400, 3)
    model = LUSIClassifier().fit(X, y)
    assert (
        sum(member["weight"] for member in model.details_["members"] if member["solver"] == "solver.trees")
        > 0.4
    )
    model.save(tmp_path / "model.lusi")
    for other in (load_model(tmp_path / "model.lusi"), ComponentClassifier(model.resolved_).fit(X, y)):
        np.testing.assert_allclose(other.predict_proba(X), model.predict_proba(X), atol=1e-9)


@pytest.mark.parametrize(
    ("parameters", "hint"),
    [
        ({"kernel": {"use": "kernel.rbf"}}, "kernel.linear"),
        ({"v": {"use": "v.additive", "mix": 0.5}}, "another member"),
    ],
)
def test_unsupported_settings_are_rejected(parameters, hint):
    with pytest.raises(LusiError, match=hint):
        make_tree_model().set_params(**parameters).fit(*make_threshold_data(40))
