"""The margin solver, and the selection of the default ensemble's members."""

import numpy as np
import pytest
import tomli
from scipy.optimize import minimize

from lusi_engine import ComponentClassifier, Dataset, LUSIClassifier, Rows
from lusi_engine.solving import merge_samples
from lusi_plugins.lusi import thresholds
from lusi_plugins.lusi.ensemble import fit_member_weights

MARGIN = {"use": "solver.margin", "strength": 0.0}
LINEAR = {"transforms": [], "kernel": {"use": "kernel.linear"}, "gamma": 0.5, "solver": MARGIN}


def make_ordinal_data(rows, classes=3, noise=0.0, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, 3))
    return X, np.digitize(X[:, 0] + X[:, 1] + noise * random.normal(size=rows), [-0.6, 0.8][: classes - 1])


def make_balance_scale_data(rows, seed):
    """Return data with a noise-free rule, in which the middle class is a thin layer."""
    X = np.random.default_rng(seed).integers(1, 6, (rows, 4))
    return X, np.sign(X[:, 0] * X[:, 1] - X[:, 2] * X[:, 3])


def get_solver_names(model):
    return [member["solver"] for member in model.details_["members"]]


@pytest.mark.parametrize("classes", [2, 3])
def test_the_margin_solver_minimises_the_squared_hinge(classes):
    X, y = make_ordinal_data(400, classes, noise=0.2)
    weights, design = 1 + np.arange(400) % 3, np.column_stack([X, np.ones(400)])

    def fit_reference(is_positive):
        def compute_loss(b):
            hinge = np.where(is_positive, 1 - design @ b, design @ b).clip(0)
            return weights @ hinge**2 + 0.5 * b[:3] @ b[:3]

        return design @ minimize(compute_loss, np.zeros(4)).x

    f = np.column_stack([fit_reference(y == label) for label in range(classes)])
    actual = LUSIClassifier(**LINEAR).fit(X, y, sample_weight=weights).estimate(X)
    np.testing.assert_allclose(actual, f - (f.sum(axis=1, keepdims=True) - 1) / classes, atol=1e-4)


def test_margin_leave_one_out_is_close_to_explicit_refits():
    X, y = make_ordinal_data(50, noise=0.3)
    model = LUSIClassifier(**LINEAR).fit(X, y)
    refits = np.vstack(
        [
            LUSIClassifier(**LINEAR).fit(X[is_train], y[is_train]).estimate(X[~is_train])
            for is_train in ~np.eye(50, dtype=bool)
        ]
    )
    differences = np.abs(model.loo_estimates_ - refits)
    assert np.median(differences) < 1e-3
    assert differences.mean() < 0.15 * np.abs(model.estimate(X) - refits).mean()


def test_a_margin_member_is_added_for_a_noise_free_rule_and_is_resolved():
    (X, y), (X_new, y_new) = make_balance_scale_data(400, 0), make_balance_scale_data(1000, 1)
    model = LUSIClassifier().fit(X, y)
    assert "solver.margin" in get_solver_names(model)
    assert model.score(X_new, y_new) > 0.97
    refitted = ComponentClassifier(tomli.loads(model.to_toml())["nodes"]["model"]).fit(X, y)
    np.testing.assert_allclose(refitted.predict_proba(X_new), model.predict_proba(X_new), atol=1e-9)


def test_no_optional_member_is_added_on_a_noisy_table():
    assert set(get_solver_names(LUSIClassifier().fit(*make_ordinal_data(300, 2, noise=0.5)))) <= {
        "solver.constrained",
        "solver.trees",
    }


def test_details_report_which_members_have_predicates():
    X, y = make_ordinal_data(150, noise=0.5)
    uninformative = [{"use": "predicate.groups", "columns": ["x2"], "bins": 8}]
    details = LUSIClassifier(predicates=uninformative).fit(X, y).details_
    predicate_weight = sum(member["weight"] for member in details["members"] if member["predicates"])
    assert predicate_weight < 0.6
    assert any(f"have {predicate_weight:.0%} of the ensemble" in note for note in details["notes"])
    constrained_details = (
        LUSIClassifier(predicates=uninformative, solver={"use": "solver.constrained"}).fit(X, y).details_
    )
    assert all(member["predicates"] for member in constrained_details["members"])


def test_a_box_for_one_class_suggests_a_knowledge_rule():
    box = {"use": "predicate.box", "where": {"x0": {"above": 1}}, "only_class": 2}
    assert any(
        "knowledge.rule" in note
        for note in LUSIClassifier(predicates=[box]).fit(*make_ordinal_data(60)).details_["notes"]
    )


def test_a_minor_member_is_retained_only_if_it_reduces_the_loss():
    random = np.random.default_rng(0)
    truth, *errors = random.normal(size=(4, 1500, 1))
    cases, case_of_row = merge_samples(Dataset.of_values(Rows(truth), truth[:, 0]))
    good, noisy, twin = truth + errors[0], truth + 3 * errors[1], truth + 1.02 * errors[0] + errors[2] / 50
    weights = fit_member_weights(
        [estimates[np.argsort(case_of_row)] for estimates in (good, noisy, twin)], cases
    )
    np.testing.assert_allclose(weights, [0.9, 0.1, 0], atol=0.03)
    assert weights[2] == 0


def test_above_5000_rows_the_members_divide_the_centres_and_are_resolved(monkeypatch):
    monkeypatch.setattr(thresholds, "TABLE_CENTRES", 200)
    X, y = make_ordinal_data(5200, 2, noise=0.5)
    model = LUSIClassifier().fit(X, y)
    assert set(get_solver_names(model)) <= {"solver.nystrom", "solver.trees"}
    assert max(len(function.centres) for function in model.model_.fitted.predictor.functions) <= 200 / 3**0.5
    refitted = ComponentClassifier(model.resolved_).fit(X, y)
    np.testing.assert_allclose(refitted.predict_proba(X[:99]), model.predict_proba(X[:99]), atol=1e-9)
