"""Totals for bags: ecological inference and learning from label proportions."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from lusi_engine import LUSIClassifier, LusiError, load_model
from lusi_engine.cli import main
from lusi_plugins.knowledge.bags import BagRaking

TRANSITIONS = np.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0.3, 0.1, 0.6]])
CLASSES = ["x", "y", "z"]


def simulate_election(bag_count=40, voters=300):
    """Return a row for each bag and party, with its voters and its true count of each class."""
    random = np.random.default_rng(0)
    sizes = np.array([random.multinomial(voters, p) for p in random.dirichlet([2, 2, 2], bag_count)]) + 1
    cells = pd.MultiIndex.from_product([[f"b{index}" for index in range(bag_count)], list("pqr")])
    table = cells.to_frame(index=False, name=["bag", "party"]).assign(voters=sizes.ravel())
    table[CLASSES] = random.multinomial(sizes, TRANSITIONS).reshape(-1, 3)
    return table


def state_rates(table, **options):
    totals = table.groupby("bag")[CLASSES].sum()
    return [
        {"use": "knowledge.rate", "where": {"bag": bag}, "rates": (row / row.sum()).to_dict(), **options}
        for bag, row in totals.iterrows()
    ]


def fit_election(table, knowledge):
    model = LUSIClassifier(knowledge=knowledge, kinds={"bag": "category"})
    return model.fit(None, None, unlabelled=table[["bag", "party"]], unlabelled_weight=table.voters)


def estimate_totals(model, table, column):
    counts = model.predict_proba(table[["bag", "party"]]) * table[["voters"]].to_numpy()
    return pd.DataFrame(counts, columns=CLASSES).groupby(table[column]).sum()


def simulate_individuals(row_count, seed):
    random = np.random.default_rng(seed)
    bags = random.integers(40, size=row_count)
    X = pd.DataFrame({"a": random.normal(np.sin(bags)), "b": random.normal(size=row_count)})
    return X.assign(bag=[f"b{bag}" for bag in bags]), np.where(
        random.random(row_count) < expit(2 * X.a), "x", "y"
    )


def test_raking_equals_iterative_proportional_fitting():
    random = np.random.default_rng(0)
    probabilities, weights, rates = (
        random.dirichlet([1] * 3, 4),
        random.random(4),
        np.array([[0.5, 0.3, 0.2]]),
    )
    expected = probabilities * weights[:, None]
    for _ in range(200):
        expected *= rates * weights.sum() / expected.sum(axis=0)
        expected *= (weights / expected.sum(axis=1))[:, None]
    actual = BagRaking(np.zeros(4, int), weights, rates).rake_probabilities(probabilities, 1e-12, 500)
    np.testing.assert_allclose(actual * weights[:, None], expected, atol=1e-9)


def test_the_cross_table_is_recovered_and_saved(tmp_path):
    table = simulate_election(200)
    model = fit_election(table, state_rates(table))
    estimate = pd.DataFrame(model.details_["cross_tables"]["party"]).T
    np.testing.assert_allclose(estimate, estimate_totals(model, table, "party"))
    np.testing.assert_allclose(estimate.div(estimate.sum(axis=1), axis=0), TRANSITIONS, atol=0.04)
    model.save(tmp_path / "model.lusi")
    loaded, new_bag = load_model(tmp_path / "model.lusi"), pd.DataFrame({"bag": "new", "party": list("pqr")})
    np.testing.assert_allclose(loaded.predict_proba(new_bag), TRANSITIONS, atol=0.04)
    assert loaded.details_["cross_tables"] == model.details_["cross_tables"]


@pytest.mark.parametrize("bag_count", [4, 12])
def test_weights_give_the_same_totals_as_expanded_rows(bag_count):
    table = simulate_election(bag_count, voters=60)
    weighted = fit_election(table, state_rates(table))
    expanded = fit_election(table.loc[table.index.repeat(table.voters)].assign(voters=1), state_rates(table))
    np.testing.assert_allclose(
        *(estimate_totals(model, table, "bag") for model in (weighted, expanded)), atol=1
    )


@pytest.mark.parametrize(
    "rules", [[], [{"use": "knowledge.rule", "where": {"party": "p"}, "then": "x", "at_least": 0.6}]]
)
def test_exact_totals_hold_together_with_a_rule(rules):
    table = simulate_election(12)
    model = fit_election(table, state_rates(table, exact=True) + rules)
    np.testing.assert_allclose(
        estimate_totals(model, table, "bag"), table.groupby("bag")[CLASSES].sum(), atol=0.01
    )


def test_totals_of_some_classes_count_weighted_rows():
    table = simulate_election(12)
    totals = table.groupby("bag").x.sum()
    knowledge = [
        {"use": "knowledge.total", "where": {"bag": bag}, "total": int(total), "of_class": "x"}
        for bag, total in totals.items()
    ]
    model = fit_election(
        table, [*knowledge, {"use": "knowledge.rate", "rates": {"y": 0.3, "z": 0.3}, "rows": 5}]
    )
    np.testing.assert_allclose(estimate_totals(model, table, "bag").x, totals, rtol=0.1)
    assert model.details_["knowledge"][0]["after"] == pytest.approx(totals.iloc[0], abs=0.5)


def test_contradictory_totals_are_named():
    table = simulate_election(12)
    with pytest.raises(LusiError, match="contradict each other"):
        fit_election(
            table, [*state_rates(table), {"use": "knowledge.rate", "where": {"bag": "b3"}, "rates": {"x": 1}}]
        )


@pytest.mark.parametrize(("is_reversed", "label_count"), [(False, 12), (True, 150)])
def test_true_totals_help_few_labels_and_labels_overrule_false_ones(is_reversed, label_count):
    (X, y), (others, other_labels) = simulate_individuals(label_count, 1), simulate_individuals(1500, 2)
    rates = pd.Series(other_labels == ("y" if is_reversed else "x")).groupby(others.bag).mean()
    knowledge = [
        {"use": "knowledge.rate", "where": {"bag": bag}, "rates": {"x": rate}} for bag, rate in rates.items()
    ]
    model = LUSIClassifier(knowledge=knowledge, kinds={"bag": "category"}).fit(X, y, unlabelled=others)
    assert model.score(others, other_labels) > np.mean((others.a > 0) == (other_labels == "x")) - 0.03
    assert model.details_["knowledge"][0]["disagrees"] == is_reversed


@pytest.mark.parametrize(
    ("weights", "message"), [([1.0], "one value for each of the 36 rows"), ([-1.0] * 36, "not negative")]
)
def test_invalid_weights_are_rejected(weights, message):
    table = simulate_election(12)
    with pytest.raises(LusiError, match=message):
        LUSIClassifier(knowledge=state_rates(table)).fit(
            None, None, unlabelled=table, unlabelled_weight=weights
        )


def test_the_command_prints_the_cross_table(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = simulate_election()
    table[["bag", "party", "voters"]].to_csv("cells.csv", index=False)
    table.groupby("bag")[CLASSES].sum().to_csv("totals.csv")
    options = "--knowledge totals.csv --unlabelled-weight voters --kinds bag=category -o model.lusi"
    assert main(["fit", "cells.csv", "--target", "candidate", *options.split()]) == 0
    assert "by party and class" in capsys.readouterr().out
    expected = fit_election(table, state_rates(table)).details_["cross_tables"]["party"]
    actual = load_model("model.lusi").details_["cross_tables"]["party"]
    np.testing.assert_allclose(pd.DataFrame(actual), pd.DataFrame(expected), rtol=1e-3)
