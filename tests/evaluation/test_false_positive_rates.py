"""Check by simulation, over several splits, each error rate that an evaluator reports."""

import numpy as np
import pytest
from simulated import RidgeModel, generate_data, run_evaluator

from lusi_plugins.evaluators.ablation import Ablation
from lusi_plugins.evaluators.compare import Compare
from lusi_plugins.evaluators.invariants import InvariantCheck
from lusi_plugins.predicates.conditions import Box
from lusi_plugins.predicates.groups import GroupPredicate
from lusi_plugins.predicates.moments import Moments
from lusi_plugins.splits.shuffled import Holdout, KFold, RepeatedHoldout
from lusi_plugins.splits.structured import TimeSeriesSplit

RULE, USELESS = Box({"x0": [0, 9], "x1": [0, 9]}), Box({"x4": [0, 9], "x5": [0, 9]})
SETTINGS = {
    "holdout": (Holdout(), {}),
    "k-fold": (KFold(4), {}),
    "few training rows": (RepeatedHoldout((60,), 1), {}),
    "repeated": (RepeatedHoldout((60,), 4), {}),
    "time": (TimeSeriesSplit(folds=2), {}),
    "visits": (Holdout(0.5), {"visits": 4}),
    "values": (KFold(4), {"values": True}),
}
over_settings = pytest.mark.parametrize(("split", "parameters"), SETTINGS.values(), ids=list(SETTINGS))


@over_settings
@pytest.mark.parametrize("shrinkage", [3.0, 1e4], ids=["copies the noise", "ignores it"])
def test_z_of_noise_is_about_standard_normal(split, parameters, shrinkage):
    runs = [
        run_evaluator(
            InvariantCheck,
            generate_data(seed, 240, 20, slope=0, **parameters),
            RidgeModel(shrinkage),
            (Moments(1),),
            split,
        )
        for seed in range(6)
    ]
    z = np.array([row["z"] for run in runs for row in run["invariants"] if row["column"] != "1"])
    assert 0.7 < z.std() < 1.2
    assert np.mean(np.abs(z) > 2) <= 0.1
    assert sum("misses none" not in str(run.findings[0]) for run in runs) <= 2


def test_small_groups_without_a_row_of_a_rare_class_are_not_significant():
    runs = [
        run_evaluator(
            InvariantCheck,
            generate_data(seed, 400, slope=0, offset=-3),
            RidgeModel(1e4),
            (GroupPredicate(bins=10),),
            Holdout(),
        )
        for seed in range(5)
    ]
    assert np.mean([abs(row["z"]) > 2 for run in runs for row in run["invariants"]]) <= 0.05


def run_ablations(predicate, split, row_count, run_count, **parameters):
    plane = RidgeModel(predicates=(predicate,))
    return [
        run_evaluator(Ablation, generate_data(seed, row_count, **parameters), plane, split)["ablation"][0]
        for seed in range(run_count)
    ]


@over_settings
def test_a_useless_rule_seldom_helps(split, parameters):
    assert sum(row["verdict"] == "helps" for row in run_ablations(USELESS, split, 160, 20, **parameters)) <= 1


def test_a_rule_worth_two_and_a_half_in_log_odds_is_detected_in_120_rows():
    plane = RidgeModel(columns=slice(2, None), predicates=(RULE,))
    runs = [
        run_evaluator(Ablation, generate_data(seed, 120, offset=-0.7, rule=2.5), plane) for seed in range(12)
    ]
    assert sum(run["ablation"][0]["verdict"] == "helps" for run in runs) >= 11


def test_a_gain_of_the_detectable_size_has_about_80_percent_power():
    rows = run_ablations(RULE, KFold(), 700, 40, rule=2.2, values=True)
    gain, detectable = np.mean([[row["gain"], row["detectable_gain"]] for row in rows], axis=0)
    assert gain == pytest.approx(detectable, rel=0.15)
    assert 0.7 <= np.mean([row["gain_low"] > 0 for row in rows]) <= 0.95


@over_settings
def test_equivalent_classifiers_seldom_differ_significantly(split, parameters):
    equivalent_models = tuple(RidgeModel(columns=slice(start, None, 4)) for start in range(4))
    runs = [
        run_evaluator(Compare, generate_data(seed, 160, 12, slope=0, **parameters), equivalent_models, split)
        for seed in range(20)
    ]
    # With one fold the test is conditional on the fitted models, which do differ.
    max_false_positives = 3 if runs[0]["results"][0]["fits"] > 1 else 5
    assert sum("significantly better" in str(run.findings[0]) for run in runs) <= max_false_positives
