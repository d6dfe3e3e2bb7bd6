import dense_reference
import numpy as np
import pytest

from lusi_engine import LUSIClassifier, LusiError
from lusi_engine.linalg import Cholesky, Triangle
from lusi_engine.solving import samples
from lusi_plugins.lusi import thresholds
from lusi_plugins.solvers import nystrom_system

MOMENTS = {"use": "predicate.moments", "order": 1}
WEIGHTS = {"tau": 5.0, "strength": 2.0}
CLIP = {"use": "calibration.clip"}


def make_data(rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 4))
    return X, np.digitize(X[:, 0] * X[:, 1] + X[:, 2] + rng.normal(size=rows) / 2, [-0.5, 0.5])


def make_classifier(solver, **settings):
    fixed = {"transforms": [], "kernel": {"use": "kernel.exponential", "delta": 0.5}, "gamma": 0.3}
    return LUSIClassifier(**fixed | settings, solver=solver)


@pytest.mark.parametrize("method", ["sums", "iterations"])
@pytest.mark.parametrize("role", ["exact", "soft", "term"])
@pytest.mark.parametrize("mix", [0.0, 0.5])
def test_with_every_row_as_a_centre_it_is_the_exact_solver(method, role, mix):
    X, y = make_data(150)
    weights = 1 + np.arange(150) % 3
    settings = {
        "predicates": [MOMENTS | {"role": role}],
        "v": {"use": "v.universum", "mix": mix},
        "calibration": CLIP,
    }
    exact = make_classifier({"use": "solver.mixed"} | WEIGHTS, **settings).fit(X, y, weights)
    approximate = make_classifier(
        {"use": "solver.nystrom", "centres": 150, "method": method} | WEIGHTS, **settings
    ).fit(X, y, weights)
    np.testing.assert_allclose(approximate.estimate(X + 0.1), exact.estimate(X + 0.1), atol=1e-6)


@pytest.mark.parametrize("method", ["sums", "iterations"])
def test_exact_invariants_hold_over_all_rows(method):
    X, y = make_data(6000)
    X[:, 3] += 1.7e9
    fitted = make_classifier(
        {"use": "solver.nystrom", "centres": 60, "method": method}, predicates=[MOMENTS]
    ).fit(X, y)
    residuals = np.eye(3)[y] - fitted.estimate(X)
    assert np.abs(np.column_stack([np.ones(6000), X - X[0]]).T @ residuals).max() < 1e-5
    assert np.abs(residuals.sum(axis=1)).max() < 1e-8
    assert np.isfinite(fitted.loo_estimates_[:, 0]).sum() == 1200


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_both_methods_agree_on_any_back_end(device):
    if device != "cpu":
        pytest.importorskip("torch")
    X, y = make_data(5500)
    expected = (
        make_classifier({"use": "solver.nystrom", "centres": 80, "method": "sums"}).fit(X, y).estimate(X[:99])
    )
    for method in ("sums", "iterations"):
        fitted = make_classifier(
            {"use": "solver.nystrom", "centres": 80, "method": method}, device=device
        ).fit(X, y)
        np.testing.assert_allclose(fitted.estimate(X[:99]), expected, atol=1e-5)


def test_streamed_rows_count_in_the_sums(monkeypatch):
    monkeypatch.setattr(thresholds, "MAX_IN_MEMORY_FEATURE_ROWS", 5000)
    monkeypatch.setattr(samples, "_SHARD_ROWS", 700)
    X, y = make_data(7000)
    fitted = make_classifier({"use": "solver.nystrom", "centres": 40}, predicates=[MOMENTS]).fit(X, y)
    assert np.abs(X.T @ (np.eye(3)[y] - fitted.estimate(X))).max() < 1e-6


def test_held_out_labels_do_not_leak_into_their_estimates():
    X, _ = make_data(5000)
    y = np.random.default_rng(1).integers(0, 2, 5000)
    fitted = make_classifier({"use": "solver.nystrom", "centres": 600}, gamma=1e-3).fit(X, y)
    assert fitted.score(X, y) < 0.7
    assert fitted.details_["loo_error"] > 0.45


def test_the_switch_to_centres_is_reported_and_costs_little(monkeypatch):
    (X, y), (X_new, y_new) = make_data(5200), make_data(3000, 1)
    exact = make_classifier(None, precision="single").fit(X, y)
    monkeypatch.setattr(thresholds, "MAX_EXACT_ROWS", 5000)
    approximate = make_classifier(None, precision="single").fit(X, y)
    assert (exact.details_["solver"], approximate.details_["solver"]) == (
        "solver.constrained",
        "solver.nystrom",
    )
    assert approximate.score(X_new, y_new) > exact.score(X_new, y_new) - 0.01


def test_a_small_budget_selects_nystrom_and_rejects_an_exact_solver(monkeypatch):
    monkeypatch.setenv("LUSI_MEMORY_GB", "0.02")
    X, y = make_data(5000)
    assert make_classifier(None).fit(X, y).details_["solver"] == "solver.nystrom"
    with pytest.raises(LusiError, match=r"150,000,000 bytes.*solver\.nystrom"):
        make_classifier({"use": "solver.constrained"}).fit(X, y)


def test_iterations_that_do_not_converge_fall_back_to_sums(monkeypatch):
    monkeypatch.setattr(nystrom_system, "_MAX_ITERATIONS", 1)
    X, y = make_data(2000)
    solvers = ({"use": "solver.nystrom", "centres": 30, "method": name} for name in ("iterations", "sums"))
    iterated, summed = (make_classifier(solver, calibration=CLIP).fit(X, y) for solver in solvers)
    assert (iterated.estimate(X) == summed.estimate(X)).all()
    assert "sums" in iterated.details_["notes"][0]


def test_nearly_duplicate_centres_can_be_factorised():
    X, _ = make_data(700)
    K = dense_reference.compute_rbf(X, X, 0.01)
    matrix = K @ K + 1e-13 * np.diag((K @ K).diagonal())
    right = matrix @ X
    np.testing.assert_allclose(matrix @ Cholesky(Triangle.of(matrix)).solve(right), right, atol=1e-6)
