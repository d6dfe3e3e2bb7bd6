"""The paper's matrices, as `matrices` returns them from a fitted estimator."""

import dense_reference
import numpy as np
import pytest
from precomputed_problem import K_NEW, NEW, PHI, RBF, K, V, X, Y, y
from sklearn.model_selection import cross_val_predict

from lusi_engine import LUSIClassifier, LusiError, LUSIRegressor, load_model, solve_arrays

WEIGHTS = np.arange(40) % 4
MOMENTS = [{"use": "predicate.moments", "order": 1}]


def test_matrices_match_the_paper_in_input_order():
    parameters = {"v": {"use": "v.universum", "mix": 1}, "solver": {"use": "solver.constrained"}}
    model = LUSIClassifier(
        predicates=[lambda X: [X[:, 0], X[:, 1] > 0.5]], gamma=0.1, **parameters, **RBF
    ).fit(X, y)
    fit = model.matrices(X, y)
    A, c = dense_reference.solve_dense(K, V, Y, 0.1, PHI)
    for actual, expected in [(fit.K, K), (fit.V, V), (fit.Phi, PHI), (fit.Y, Y), (fit.A, A), (fit.c, c)]:
        assert np.allclose(actual, expected, atol=1e-6)
    assert np.allclose(solve_arrays(fit.K, fit.Y, fit.gamma, fit.V, fit.Phi).coefficients, A, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (LUSIClassifier(kernel={"use": "kernel.linear"}), y),
        (LUSIClassifier(**RBF, predicates=MOMENTS, solver={"use": "solver.semiparametric"}), y),
        (LUSIClassifier(**RBF, solver={"use": "solver.nystrom", "centres": 10}), y),
        (LUSIRegressor(**RBF, v=V), 100 + X[:, 0] ** 2),
        (LUSIRegressor(**RBF, compress=True), 100 + X[:, 0] ** 2),
    ],
)
def test_one_kernel_needs_only_k_a_and_c(model, target):
    model.fit(X, target, WEIGHTS)
    for at in (None, NEW):
        fit = model.matrices(X, target, at, sample_weight=WEIGHTS)
        assert np.allclose(fit.K @ fit.A + fit.c, model.estimate(X if at is None else at), atol=1e-8)
        assert not fit.rest.any()


def test_an_ensemble_concatenates_the_matrices_of_its_members(tmp_path):
    parameters = {"transforms": [{"use": "transform.scale"}], "gamma": 0.1}
    LUSIClassifier(**parameters).fit(X, y).save(tmp_path / "model.lusi")
    model = load_model(tmp_path / "model.lusi")
    fit = model.matrices(X, y)
    assert fit.K.shape == (40, 40 * len(model.resolved_.members)) and fit.V is None
    assert np.allclose(fit.K @ fit.A + fit.c, model.estimate(X))


def test_trees_of_the_default_model_contribute_to_rest():
    model = LUSIClassifier().fit(X, y)
    fit = model.matrices(X, y)
    has_trees = any(member.solver.label.lower() == "trees" for member in model.resolved_.members)
    assert fit.rest.any() == has_trees and np.allclose(fit.K @ fit.A + fit.c + fit.rest, model.estimate(X))


def test_other_rows_are_rejected():
    with pytest.raises(LusiError, match="Pass the X of the fit"):
        LUSIClassifier(**RBF, gamma=0.1).fit(X, y).matrices(X[:20], y[:20])


def test_a_precomputed_kernel_is_returned_and_sliced_by_cross_validation():
    model = LUSIClassifier(kernel="precomputed", gamma=0.1)
    assert np.allclose(model.fit(K, y).matrices(K, y, at=K_NEW).K, K_NEW)
    actual = cross_val_predict(model, K, y, cv=2, method="predict_proba")
    assert np.allclose(
        actual, cross_val_predict(LUSIClassifier(**RBF, gamma=0.1), X, y, cv=2, method="predict_proba")
    )
