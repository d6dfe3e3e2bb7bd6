import itertools

import dense_reference
import numpy as np
import pytest

from lusi_engine import LUSIClassifier, LusiError

DELTA, GAMMA, TAU, STRENGTH = 0.7, 0.3, 5.0, 2.0
MOMENTS = {"use": "predicate.moments", "order": 1}
SOLVERS = {
    "constrained": {"use": "solver.constrained"},
    "unconstrained": {"use": "solver.unconstrained", "tau": TAU},
    "semiparametric": {"use": "solver.semiparametric", "strength": STRENGTH},
}


def make_classifier(**settings):
    fixed = {"transforms": [], "kernel": {"use": "kernel.rbf", "delta": DELTA}, "gamma": GAMMA}
    return LUSIClassifier(**fixed | settings)


def make_data(rows=40, columns=2, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, columns)), np.arange(rows) % 3


def build_reference_problem(X, y, solver, mix, phi=None):
    phi = np.column_stack([np.ones(len(X)), X]) if phi is None else phi
    K, W = (
        dense_reference.compute_rbf(X, X, DELTA),
        (1 - mix) * np.eye(len(X)) + mix * dense_reference.compute_universum_v(X),
    )
    if solver == "semiparametric":
        terms = (X - X.mean(axis=0)) / np.ptp(X, axis=0)
        K = K + STRENGTH * terms @ terms.T
    if solver == "unconstrained":
        W = W + TAU * dense_reference.compute_soft_m(phi)
    return K, W, np.eye(y.max() + 1)[y], GAMMA, phi if solver == "constrained" else None


def assert_matches_reference(model, X, problem, held_out_groups=None):
    A, c = dense_reference.solve_dense(*problem)
    np.testing.assert_allclose(model.estimate(X), problem[0] @ A + c, atol=1e-7)
    for rows in held_out_groups or [[row] for row in range(0, len(X), 3)]:
        np.testing.assert_allclose(
            model.loo_estimates_[rows[0]], dense_reference.refit_without_rows(rows, *problem), atol=1e-6
        )
    assert np.abs(model.model_.fitted.predictor.functions[0].coefficients.sum(axis=0)).max() < 1e-8


EVERY_SOLVER_AND_V = pytest.mark.parametrize(("solver", "mix"), list(itertools.product(SOLVERS, [0, 0.4, 1])))


def fit_classifier(X, y, solver, mix, **settings):
    v = {"use": "v.universum", "mix": mix}
    return make_classifier(**{"v": v, "predicates": [MOMENTS], "solver": SOLVERS[solver]} | settings).fit(
        X, y
    )


@EVERY_SOLVER_AND_V
def test_fit_and_leave_one_out_match_the_reference_formula_and_refits(solver, mix):
    X, y = make_data()
    assert_matches_reference(fit_classifier(X, y, solver, mix), X, build_reference_problem(X, y, solver, mix))


@EVERY_SOLVER_AND_V
def test_independent_equal_rows_are_held_out_one_at_a_time(solver, mix):
    rng = np.random.default_rng(1)
    X, y = rng.integers(0, 4, size=(60, 2)).astype(float), rng.integers(0, 3, 60)
    assert_matches_reference(fit_classifier(X, y, solver, mix), X, build_reference_problem(X, y, solver, mix))


@EVERY_SOLVER_AND_V
def test_duplicates_are_held_out_together(solver, mix):
    X, y = make_data(30, 3)
    row_indices = np.r_[np.arange(30), 0, 0, 1]
    X, y = X[row_indices], y[row_indices]
    assert_matches_reference(
        fit_classifier(X, y, solver, mix),
        X,
        build_reference_problem(X, y, solver, mix),
        [[0, 30, 31], [1, 32], [2]],
    )


@pytest.mark.parametrize("solver", ["unconstrained", "semiparametric"])
def test_more_columns_and_predicates_than_rows(solver):
    X, y = make_data(12, 30)
    X /= 5
    assert_matches_reference(fit_classifier(X, y, solver, 0.4), X, build_reference_problem(X, y, solver, 0.4))


@pytest.mark.parametrize("mix", [0, 0.4, 1])
def test_a_hard_predicate_on_one_row(mix):
    X, y = make_data()
    X[0, 0] = 4
    model = fit_classifier(
        X, y, "constrained", mix, predicates=[{"use": "predicate.box", "where": {"x0": [3.5, 5]}}]
    )
    assert_matches_reference(model, X, build_reference_problem(X, y, "constrained", mix, np.eye(40)[:, :1]))


def test_dependent_predicates_change_nothing():
    X, y = make_data()
    once, twice = (fit_classifier(X, y, "constrained", 0.4, predicates=[MOMENTS] * count) for count in (1, 2))
    np.testing.assert_allclose(once.loo_estimates_, twice.loo_estimates_, atol=1e-9)


def test_one_model_uses_predicates_in_all_three_roles():
    X, y = make_data(40, 3)
    predicates = [
        {"use": "predicate.column", "name": f"x{index}", "role": role}
        for index, role in enumerate(["exact", "soft", "term"])
    ]
    model = make_classifier(
        predicates=predicates, solver={"use": "solver.mixed", "tau": TAU, "strength": STRENGTH}
    ).fit(X, y)
    term = X[:, 2:] / np.ptp(X[:, 2])
    K = dense_reference.compute_rbf(X, X, DELTA) + STRENGTH * term @ term.T
    W = np.eye(40) + TAU * dense_reference.compute_soft_m(X[:, 1:2])
    assert_matches_reference(model, X, (K, W, np.eye(3)[y], GAMMA, X[:, :1]))


def test_an_unsupported_role_is_rejected():
    with pytest.raises(LusiError, match=r"solver\.mixed"):
        make_classifier(predicates=[MOMENTS | {"role": "term"}], solver=SOLVERS["constrained"]).fit(
            *make_data()
        )


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_predicate_for_one_class_changes_that_class_as_if_it_were_for_all(solver):
    X, y = make_data()
    for_one = fit_classifier(X, y, solver, 0, predicates=[MOMENTS | {"only_class": 1}])
    for_all = fit_classifier(X, y, solver, 0)
    np.testing.assert_allclose(for_one.estimate(X)[:, 1], for_all.estimate(X)[:, 1], atol=1e-9)
    np.testing.assert_allclose(for_one.loo_estimates_[:, 1], for_all.loo_estimates_[:, 1], atol=1e-9)
    np.testing.assert_allclose(for_one.estimate(X).sum(axis=1), 1)
    assert np.abs(for_one.estimate(X)[:, 0] - for_all.estimate(X)[:, 0]).max() > 1e-4


@pytest.mark.parametrize("mix", [0, 1])
def test_invariants_that_cannot_all_hold_point_to_the_unconstrained_solver(mix):
    X, y = make_data()
    with pytest.raises(LusiError, match="unconstrained solver"):
        fit_classifier(
            X, y, "constrained", mix, kernel={"use": "kernel.linear"}, predicates=[MOMENTS | {"order": 2}]
        )


def test_a_linear_kernel_with_first_moment_invariants_is_least_squares():
    X, y = make_data()
    design = np.column_stack([np.ones(40), X])
    model = fit_classifier(X, y, "constrained", 0, kernel={"use": "kernel.linear"})
    np.testing.assert_allclose(
        model.estimate(X), design @ np.linalg.lstsq(design, np.eye(3)[y])[0], atol=1e-8
    )


def test_the_refined_float32_path_gives_float64_answers():
    X, y = make_data(1600, 4)
    model = make_classifier(
        predicates=[MOMENTS], solver=SOLVERS["constrained"], calibration={"use": "calibration.clip"}
    )
    float64_model = make_classifier(predicates=[MOMENTS], solver=SOLVERS["constrained"])
    np.testing.assert_allclose(
        model.fit(X, y).estimate(X[:50] + 0.1), float64_model.fit(X, y).estimate(X[:50] + 0.1), atol=1e-8
    )


def test_a_norm_bound_sets_gamma():
    X, y = make_data()
    model = make_classifier(gamma=None, norm_bound=0.5).fit(X, y)
    K = dense_reference.compute_rbf(X, X, DELTA)
    A, _ = dense_reference.solve_dense(K, np.eye(40), np.eye(3)[y], model.details_["members"][0]["gamma"])
    assert np.diag(A.T @ K @ A).max() == pytest.approx(0.5, rel=1e-6)


def test_a_v_that_ignores_rows_is_rejected_with_a_hint(tmp_path):
    X, y = make_data()
    np.savez(tmp_path / "far.npz", X=X - 100, y=y)
    v = {
        "use": "v.universum",
        "mix": 1.0,
        "universum": {"use": "data.npz", "path": str(tmp_path / "far.npz")},
        "only_given": True,
    }
    with pytest.raises(LusiError, match="Lower mix"):
        make_classifier(v=v).fit(X, y)


def test_a_collapsed_v_is_reported():
    notes = [
        make_classifier(v={"use": "v.universum", "mix": 0.5}).fit(*make_data(40, d)).details_["notes"]
        for d in (2, 40)
    ]
    assert not notes[0]
    assert "diagonal" in notes[1][0]


@pytest.mark.parametrize("classes", [2, 3])
def test_the_bounded_solver_equals_a_general_optimiser(classes):
    from scipy.optimize import minimize

    X = make_data(18)[0]
    y = np.digitize(X[:, 0], [-0.3, 0.5][: classes - 1])
    model = make_classifier(
        gamma=0.05, solver={"use": "solver.bounded"}, predicates=[{"use": "predicate.column", "name": "x1"}]
    )
    Y, inverse = np.eye(classes)[y], np.linalg.inv(dense_reference.compute_rbf(X, X, DELTA))
    inverse -= np.outer(inverse.sum(axis=0), inverse.sum(axis=0)) / inverse.sum()

    def compute_objective(flat):
        f = flat.reshape(Y.shape)
        return ((Y - f) ** 2).sum() + 0.05 * np.trace(f.T @ inverse @ f), (
            2 * (f - Y) + 0.1 * inverse @ f
        ).ravel()

    def compute_equalities(flat):
        f = flat.reshape(Y.shape)
        return np.r_[f.sum(axis=1) - 1, X[:, 1] @ (Y - f)[:, 1:]]

    best = minimize(
        compute_objective,
        Y.ravel(),
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * Y.size,
        constraints={"type": "eq", "fun": compute_equalities},
        options={"ftol": 1e-14, "maxiter": 500},
    )
    assert make_classifier(gamma=0.05).fit(X, y).estimate(X).min() < -0.01
    np.testing.assert_allclose(model.fit(X, y).estimate(X), best.x.reshape(Y.shape), atol=1e-5)
    assert np.isfinite(model.loo_estimates_).all()


@pytest.mark.parametrize("solver", SOLVERS)
def test_pytorch_gives_the_same_model(solver):
    pytest.importorskip("torch")
    X, y = make_data(300)
    on_torch, on_numpy = (fit_classifier(X, y, solver, 0.4, device=device) for device in ("torch-cpu", "cpu"))
    np.testing.assert_allclose(on_torch.estimate(X), on_numpy.estimate(X), atol=1e-9)
    np.testing.assert_allclose(on_torch.loo_estimates_, on_numpy.loo_estimates_, atol=1e-9)


@pytest.mark.parametrize(("precision", "tolerance"), [("single", 2e-3), ("double", 1e-7)])
def test_the_bounded_solver_keeps_many_classes_in_bounds_under_unequal_weights(precision, tolerance):
    X = make_data(60)[0]
    y, weights = np.argsort(np.argsort(X[:, 0])) // 5, np.logspace(-2, 2, 60)
    settings = {"precision": precision, "calibration": {"use": "calibration.clip"}}
    assert make_classifier(**settings).fit(X, y, weights).estimate(X).min() < -0.05
    estimates = make_classifier(solver={"use": "solver.bounded"}, **settings).fit(X, y, weights).estimate(X)
    assert abs(estimates.min()) < tolerance
    np.testing.assert_allclose(estimates.sum(axis=1), 1)


def test_bounds_that_contradict_the_invariants_are_rejected():
    X = make_data(20)[0]
    model = make_classifier(
        kernel={"use": "kernel.linear"}, predicates=[MOMENTS], solver={"use": "solver.bounded"}
    )
    with pytest.raises(LusiError, match="between 0 and 1"):
        model.fit(X, X[:, 0] > 0)
