import numpy as np
import pandas as pd
import pytest
import tomli
from simulated import RidgeModel, generate_data, run_evaluator

from lusi_engine import Column, Dataset, Rows
from lusi_plugins.data.generated import Generated
from lusi_plugins.evaluators.box_search import (
    BoxSearch,
    compute_residual_moments,
    compute_squared_z,
    match_box,
)
from lusi_plugins.evaluators.suggest import Suggest, find_violated_boxes
from lusi_plugins.kernels.standard import RBF
from lusi_plugins.lusi.classifier import LUSI
from lusi_plugins.splits.shuffled import KFold

SMOOTH = {"use": "classifier.lusi", "kernel": {"use": "kernel.rbf", "delta": 1e-4}, "gamma": 100.0}


def run_suggest(data, classifier):
    return run_evaluator(Suggest, data, classifier, KFold(3), most=1)["suggestions"]


def make_noise_data(seed, positive_fraction=0.5, duplicate_count=1):
    rng = np.random.default_rng(seed)
    x, labels = rng.normal(size=(150, 4)), rng.random(150) < positive_fraction
    return Dataset.of(Rows(np.tile(x, (duplicate_count, 1))), np.tile(labels, duplicate_count))


@pytest.mark.parametrize(
    "make_data",
    [
        make_noise_data,
        lambda seed: make_noise_data(seed, 0.1),
        lambda seed: Generated("blobs", 150, seed=seed).load(),
    ],
    ids=["noise", "rare class", "well fitted"],
)
def test_the_false_positive_rate_is_at_most_five_percent(make_data):
    classifier = LUSI(kernel=RBF(0.2), gamma=1.0)
    assert sum(bool(run_suggest(make_data(seed), classifier)) for seed in range(20)) <= 1


@pytest.mark.parametrize("parameters", [{"visits": 6}, {"columns": 40}, {"values": True}], ids=str)
def test_the_false_positive_rate_holds_with_groups_many_columns_or_regression(parameters):
    plane = RidgeModel(shrinkage=300.0)
    assert (
        sum(bool(run_suggest(generate_data(seed, 150, slope=0, **parameters), plane)) for seed in range(20))
        <= 1
    )


def test_a_planted_box_is_detected_among_many_columns():
    x = (rng := np.random.default_rng(0)).normal(size=(500, 300))
    data = Dataset.of(Rows(x), rng.random(500) < np.where((x[:, 17] > 0) & (x[:, 250] < 0), 0.85, 0.25))
    (suggestion,) = run_suggest(data, RidgeModel(shrinkage=1e4))
    assert list(tomli.loads(f"where = {suggestion['where']}")["where"]) == ["x17", "x250"]


@pytest.mark.parametrize("duplicate_count", [1, 3])
def test_true_probabilities_are_seldom_rejected_even_with_duplicate_rows(duplicate_count):
    runs = [
        find_violated_boxes(
            make_noise_data(seed, 0.3, duplicate_count),
            np.tile([0.7, 0.3], (150 * duplicate_count, 1)),
            2,
            1,
            0.025,
            seed + 1000,
        )
        for seed in range(60)
    ]
    assert sum(map(bool, runs)) <= 3


def test_search_scores_equal_direct_sums():
    rng = np.random.default_rng(0)
    values = np.c_[rng.normal(size=80), rng.integers(4, size=80), rng.random(80) < 0.05, np.ones(80)]
    values[::7, :2] = np.nan
    rows = Rows(values, (Column("a"), Column("b", "category", tuple("wxyz")), Column("c"), Column("d")))
    moments = compute_residual_moments(rng.normal(size=(80, 3)), rng.random((80, 3)), rng.random(80))
    search = BoxSearch(rows, range(4))
    expected = [
        compute_squared_z(moments[match_box([condition], rows)].sum(axis=0)) - condition.penalty
        for condition in search.conditions
    ]
    assert {condition.column for condition in search.conditions} == {0, 1, 2}
    assert search.score_conditions(moments) == pytest.approx(np.array(expected))


def test_a_planted_box_is_detected_though_the_model_has_learned_its_columns():
    x = (rng := np.random.default_rng(2)).normal(size=(500, 5))
    planted = (x[:, 1] > 0.3) & (x[:, 3] < 0)
    data = Dataset.of(Rows(x), rng.random(500) < np.where(planted, 0.85, 0.25))
    (suggestion,) = run_suggest(data, LUSI(kernel=RBF(1e-3), gamma=1.0))
    assert tomli.loads(f"where = {suggestion['where']}")["where"] == {
        "x1": {"at_least": pytest.approx(0.3, abs=0.15)},
        "x3": {"below": pytest.approx(0, abs=0.15)},
    }


@pytest.mark.parametrize("column", ['ward "A".b', "seen on", "dose"])
def test_the_printed_toml_runs_and_selects_the_rows_of_the_box(run_nodes, tmp_path, column):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            'ward "A".b': rng.choice(['n"\\]', "é", "s", "w"], 300),
            "seen on": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=300), "D"),
            "dose": np.where(rng.random(300) < 0.1, np.nan, 1e-7 * rng.integers(100, size=300)),
        }
    )
    low, high = frame[column].dropna().sort_values().iloc[[100, 170]]
    planted = frame[column] == 'n"\\]' if column.startswith("ward") else frame[column].between(low, high)
    frame.assign(y=rng.random(300) < np.where(planted, 0.9, 0.1)).to_csv(tmp_path / "rows.csv", index=False)
    underfitted = SMOOTH | {"calibration": {"use": "calibration.clip"}}
    nodes = {"rows": {"use": "data.table", "path": "rows.csv", "target": "y"}}
    (table,) = run_nodes(
        nodes | {"hints": {"use": "evaluate.suggest", "data": "rows", "classifier": underfitted, "most": 1}}
    ).tables
    pasted = tomli.loads(table.snippet)["nodes"]
    assert list(pasted["suggested_1"]["where"]) == [column]
    check = {
        "use": "evaluate.invariants",
        "data": "rows",
        "classifier": SMOOTH | {"predicates": ["suggested_1"]},
    }
    (totals,) = run_nodes(nodes | pasted | {"check": check})["invariants"]
    assert totals["train_observed"] + totals["test_observed"] == table.rows[0]["observed"]


def test_constant_columns_give_no_suggestion():
    data = Dataset.of(Rows(np.ones((40, 2))), np.arange(40) % 2)
    assert find_violated_boxes(data, np.full((40, 2), 0.5), 3, 3, 0.025, 0) == []
