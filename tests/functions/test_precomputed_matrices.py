"""Precomputed K, Φ and V, on rows that the fit merges and reorders."""

import pickle

import dense_reference
import numpy as np
import pytest
from precomputed_problem import K_NEW, NEW, PHI, RBF, K, V, X, Y, y

from lusi_engine import LUSIClassifier, LusiError, LUSIRegressor, notebook


@pytest.mark.parametrize("precomputed", [False, True])
@pytest.mark.parametrize(
    ("parameters", "W", "constraints"),
    [
        ({}, np.eye(40), None),
        ({"predicates": PHI, "v": 3 * V}, V, PHI),
        (
            {
                "predicates": [PHI[:, 0], PHI[:, 1:]],
                "v": {"use": "v.given", "values": V, "mix": 0.5},
                "solver": {"use": "solver.unconstrained", "tau": 10.0},
            },
            (np.eye(40) + V) / 2 + 10 * dense_reference.compute_soft_m(PHI),
            None,
        ),
    ],
)
def test_precomputed_matrices_give_the_reference_solution(precomputed, parameters, W, constraints):
    model = LUSIClassifier(**({"kernel": "precomputed"} if precomputed else RBF), gamma=0.1, **parameters)
    model = pickle.loads(pickle.dumps(model.fit(K if precomputed else X, y)))
    A, c = dense_reference.solve_dense(K, W, Y, 0.1, constraints)
    assert np.allclose(model.estimate(K_NEW if precomputed else NEW), K_NEW @ A + c, atol=1e-7)
    assert np.allclose(
        model.loo_estimates_[11],
        dense_reference.refit_without_rows([11], K, W, Y, 0.1, constraints),
        atol=1e-6,
    )
    assert np.allclose(model.predict_proba(K_NEW if precomputed else NEW).sum(axis=1), 1)


def test_a_precomputed_kernel_is_tuned_and_weighted_like_any_other():
    values, weights = X @ [1, 2] + np.random.default_rng(1).normal(0, 0.2, 40), np.arange(40) % 3
    precomputed_model = LUSIRegressor(kernel="precomputed").fit(K, values, weights)
    assert np.allclose(
        precomputed_model.predict(K_NEW), LUSIRegressor(**RBF).fit(X, values, weights).predict(NEW)
    )
    low, high = precomputed_model.predict_interval(K_NEW).T
    assert (low < precomputed_model.predict(K_NEW)).all() and (high - low < 2).all()


def test_precomputed_matrices_follow_their_rows_into_folds():
    def compute_log_loss(X, **parameters):
        models = [LUSIClassifier(gamma=0.1, calibration={"use": "calibration.clip"}, **parameters)]
        return notebook.compare(X, y, models, split={"use": "split.kfold", "folds": 3}).table["log_loss"][0]

    column = {"use": "predicate.column", "name": "x0", "role": "exact"}
    expected = compute_log_loss(X, predicates=[column], v=V, **RBF)
    assert np.isclose(compute_log_loss(K, kernel="precomputed", predicates=PHI[:, 0], v=V), expected)


@pytest.mark.parametrize(
    ("parameters", "table", "cause"),
    [
        ({"predicates": PHI, "solver": {"use": "solver.semiparametric"}}, X, "cannot be a term"),
        ({"predicates": PHI[:30]}, X, "30 rows, but X has 40"),
        ({"predicates": np.arange(40)}, X, "Rows 3 and 7 of X are equal"),
        ({"predicates": PHI * np.nan}, X, "no missing values"),
        ({"v": -V}, X, "semidefinite"),
        ({"v": V[:, :9]}, X, "square"),
        ({"kernel": "precomputed"}, X, "square"),
        ({"kernel": "precomputed"}, 1 - K, "not distances"),
        ({"kernel": "precomputed", "transforms": [{"use": "transform.scale"}]}, K, "Unset `transforms`"),
        ({"kernel": {"use": "kernel.sum", "kernels": ["precomputed"]}}, K, "nested in another `kernel`"),
    ],
)
def test_invalid_matrices_are_rejected_with_the_cause(parameters, table, cause):
    with pytest.raises(LusiError, match=cause):
        LUSIClassifier(**parameters).fit(table, y)


def test_saving_suggests_pickle(tmp_path):
    with pytest.raises(LusiError, match="Pickle"):
        LUSIClassifier(kernel="precomputed", gamma=0.1).fit(K, y).save(tmp_path / "model.lusi")
