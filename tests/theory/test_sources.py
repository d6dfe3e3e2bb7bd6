"""Constructions of the paper and the lecture, each against its formula."""

import numpy as np
import pandas as pd
import pytest
from dense_reference import compute_rbf, compute_universum_v
from scipy.optimize import minimize

from lusi_engine import (
    ComponentClassifier,
    LinearMachine,
    LUSIClassifier,
    LusiError,
    run_pipeline,
    solve_arrays,
)

X = np.random.default_rng(0).uniform(size=(30, 2))
LABELS = X.sum(axis=1) + np.random.default_rng(1).normal(0, 0.15, 30) > 1
K, V, Y = compute_rbf(X, X, 2.0), compute_universum_v(X), np.eye(2)[LABELS.astype(int)]
LECTURE_WEIGHTS = [[4, 2, -1], [-2, 1, -3], [1, 1, -2]]


def fit_exact(solver, **parameters):
    kernel, calibration = {"use": "kernel.rbf", "delta": 2.0}, {"use": "calibration.clip"}
    return LUSIClassifier(
        transforms=[],
        kernel=kernel,
        gamma=0.1,
        solver={"use": solver},
        calibration=calibration,
        precision="double",
        **parameters,
    ).fit(X, LABELS)


def solve_without_intercept(K, W, Y):
    return np.linalg.solve(W @ K + 0.1 * np.eye(len(K)), W @ Y)


@pytest.mark.parametrize("W", [np.eye(30), V], ids=["least squares", "V"])
def test_the_form_without_an_intercept_equals_its_formula_and_refits(W):
    solution = solve_arrays(K, Y, 0.1, W, leave_out=True, intercept=False)
    np.testing.assert_allclose(solution.coefficients, solve_without_intercept(K, W, Y), atol=1e-8)
    assert not solution.intercept.any()
    for row in range(3):
        rest = np.arange(30) != row
        refit = solve_without_intercept(K[np.ix_(rest, rest)], W[np.ix_(rest, rest)], Y[rest])
        np.testing.assert_allclose(solution.loo[row], K[row, rest] @ refit, atol=1e-7)


def test_the_solver_without_an_intercept_gives_the_same_estimates():
    model = fit_exact("solver.no_intercept", v={"use": "v.universum", "mix": 1.0})
    np.testing.assert_allclose(model.estimate(X), K @ solve_without_intercept(K, V, Y), atol=1e-8)


def test_the_bounded_solver_at_mix_1_equals_a_general_optimiser():
    values, vectors = np.linalg.eigh(K)
    design = np.column_stack([vectors * np.sqrt(values.clip(0)), np.ones(30)])
    penalty = np.diag([0.1] * 30 + [0])
    hessian, linear = design.T @ V @ design + penalty, design.T @ V @ Y[:, 1]
    bounds = {
        "type": "ineq",
        "fun": lambda w: np.append(design @ w, 1 - design @ w),
        "jac": lambda w: np.vstack([design, -design]),
    }
    expected = (
        design
        @ minimize(
            lambda w: (w @ hessian @ w / 2 - linear @ w, hessian @ w - linear),
            np.zeros(31),
            jac=True,
            method="SLSQP",
            constraints=bounds,
            options={"ftol": 1e-14, "maxiter": 500},
        ).x
    )
    v = {"use": "v.universum", "mix": 1.0}
    assert fit_exact("solver.constrained", v=v).estimate(X).min() < -0.01
    np.testing.assert_allclose(fit_exact("solver.bounded", v=v).estimate(X)[:, 1], expected, atol=1e-5)


def test_srm_over_norm_bounded_classes_minimises_the_vc_bound():
    random = np.random.default_rng(0)
    y = np.arange(600) % 2
    rows = random.normal(0, 0.15, (600, 1)) + y[:, None]
    kernel, bounds = {"use": "kernel.rbf", "delta": 0.3}, [0.05, 0.5, 1.0, 4.0]
    details = (
        ComponentClassifier({"use": "classifier.srm", "kernel": kernel, "norm_bounds": bounds})
        .fit(rows, y)
        .details_
    )
    expected = []
    for bound in bounds:
        f = (
            LUSIClassifier(kernel=kernel, norm_bound=bound, calibration={"use": "calibration.clip"})
            .fit(rows, y)
            .estimate(rows)
        )
        error, h = np.mean(f[np.arange(600), y] < 0.75), int(16 * bound) + 1
        epsilon = 4 * (h * (np.log(1200 / h) + 1) - np.log(0.05 / 4 / 4)) / 600
        expected.append(error + epsilon / 2 * (1 + np.sqrt(1 + 4 * error / epsilon)))
    np.testing.assert_allclose([row["bound"] for row in details["structure"]], expected, atol=0.01)
    assert 0 < details["chosen"] == np.argmin(expected) < 3 and details["status"] == "approximation"


def test_the_joint_distribution_function_counts_dominated_rows(tmp_path):
    pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "class": LABELS}).to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "study.toml").write_text(
        '[nodes.joint]\nuse = "evaluate.bounds"\ndata = { use = "data.table", path = "rows.csv" }\n'
        'columns = ["a", "b"]\npoints = [[0.5, 0.8], [1.0, 1.0]]\n'
    )
    rows = run_pipeline(tmp_path / "study.toml")["joint_distribution"]
    assert [row["share"] for row in rows] == [sum(a <= 0.5 and b <= 0.8 for a, b in X) / 30, 1]


@pytest.mark.parametrize("transforms", [None, [{"use": "transform.scale"}]])
def test_starting_weights_are_in_the_units_of_the_columns(transforms):
    rows = np.random.default_rng(0).uniform(-9, 4, (80, 2))
    labels = (np.column_stack([np.ones(80), rows]) @ np.transpose(LECTURE_WEIGHTS)).argmax(axis=1)
    details = LinearMachine(start=LECTURE_WEIGHTS, transforms=transforms).fit(rows, labels).details_
    assert (details["stopped"], details["history"]) == ("all blocks hold", [])
    np.testing.assert_allclose(np.column_stack([details["intercepts"], details["weights"]]), LECTURE_WEIGHTS)


def test_relaxation_never_returns_weights_worse_than_its_start():
    start = [[0, 0, 0], [-1, 1, 1]]
    model = LinearMachine(start=start, iterations=2, rounds=1, stretch=False).fit(X, LABELS)
    assert model.score(X, LABELS) >= np.mean((X.sum(axis=1) > 1) == LABELS)
    with pytest.raises(LusiError, match="`start` must have 2 rows"):
        LinearMachine(start=LECTURE_WEIGHTS).fit(X, LABELS)
