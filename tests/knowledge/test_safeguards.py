"""Knowledge with grouped or weighted rows, in-sample scores, unrelated tables and no unlabelled rows."""

import attrs
import numpy as np
import pandas as pd
import pytest
from informed import (
    compute_true_outputs,
    compute_true_rmse,
    fit_informed_model,
    generate_clinic_data,
    generate_patients,
    make_statement,
    make_true_rate_statements,
)
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss

from lusi_engine import LUSIClassifier

FIXED = {"kernel": {"use": "kernel.rbf", "delta": 0.1}, "gamma": 0.5}
TRUE_TABLE = make_true_rate_statements(generate_patients(20_000, 4), True)


@pytest.mark.parametrize("design", ["weights", "groups"])
def test_true_rates_are_seldom_rejected_with_weights_or_groups(design):
    rejection_count = 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        if design == "weights":
            data = attrs.evolve(generate_clinic_data(150, seed=seed), weights=rng.lognormal(0, 1.3, 150))
        else:
            groups = np.arange(20).repeat(12)
            data = generate_clinic_data(20, seed=seed).take(groups)
            values = data.rows.values + rng.normal(size=(240, 4)) * [0, 0.1, 1, 0]
            data = attrs.evolve(data, rows=attrs.evolve(data.rows, values=values), groups=groups)
        rejection_count += any(
            entry.disagrees for entry in fit_informed_model(TRUE_TABLE, data)[0].diagnostics
        )
    assert rejection_count <= 1


def test_a_table_that_is_unrelated_to_the_features_gets_little_weight():
    data = generate_clinic_data(30, unlabelled=600)
    flat_table = [statement | {"rates": {"ill": 0.35}, "rows": 300} for statement in TRUE_TABLE]
    flat_weight, true_weight = (
        fit_informed_model(table, data, compute_true_outputs)[0].head.correction_weight
        for table in (flat_table, TRUE_TABLE)
    )
    assert flat_weight < 0.4 and true_weight > 0.8


def test_true_rates_without_unlabelled_rows_barely_change_an_accurate_model():
    data = generate_clinic_data(60)

    def predict_sharp(rows):
        probabilities = expit(40 * (compute_true_outputs(rows)[:, 0] - 0.5))
        return np.column_stack([probabilities, 1 - probabilities])

    data = attrs.evolve(data, labels=predict_sharp(data.rows).argmax(axis=1))
    knowledge_fit, predict = fit_informed_model(TRUE_TABLE, data, predict_sharp)
    assert knowledge_fit.head.correction_weight <= 0.05
    assert compute_true_rmse(predict) == pytest.approx(compute_true_rmse(predict_sharp), abs=0.02)


@pytest.mark.parametrize("is_in_sample", [False, True])
def test_an_in_sample_score_is_reported_and_not_relearned(is_in_sample):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(2600, 5)), columns=list("abcde"))
    y = (rng.random(2600) < expit(X.a)).to_numpy()
    forest_rows = slice(300) if is_in_sample else slice(300, 600)
    forest = RandomForestClassifier(50, min_samples_leaf=3, random_state=0).fit(
        X[forest_rows], y[forest_rows]
    )
    X["earlier"] = forest.predict_proba(X)[:, 1]
    knowledge = [make_statement("score", column="earlier", of_class=True)]
    model = LUSIClassifier(knowledge=knowledge, **FIXED).fit(X[:300], y[:300])
    assert (
        any("'earlier'" in note and "out-of-fold" in note for note in model.details_["notes"]) == is_in_sample
    )
    assert log_loss(y[600:], model.predict_proba(X[600:])) < 1.02 * log_loss(y[600:], X["earlier"][600:])


def test_a_rule_applies_to_every_case_variant_of_its_category():
    X = pd.DataFrame({"region": ["north"] * 20 + ["North"] * 3 + ["south"] * 17, "age": np.arange(40) % 7})
    rule = make_statement("rule", where={"region": "north"}, then="ill", at_least=0.9)
    model = LUSIClassifier(knowledge=[rule], **FIXED).fit(X, ["ill", "well"] * 20)
    np.testing.assert_array_equal(model.predict_proba(X)[:, 0] >= 0.9, X.region != "south")
