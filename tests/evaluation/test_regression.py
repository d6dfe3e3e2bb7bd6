"""The evaluators on a regression target."""

import numpy as np
import pytest
from simulated import RidgeModel, generate_data, run_evaluator
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

from lusi_engine.training import train
from lusi_plugins.evaluators.ablation import Ablation
from lusi_plugins.evaluators.compare import Compare
from lusi_plugins.evaluators.invariants import InvariantCheck
from lusi_plugins.evaluators.suggest import Suggest
from lusi_plugins.predicates.conditions import Box
from lusi_plugins.splits.shuffled import KFold

RULE = Box({"x0": [0, 9], "x1": [0, 9]})
DATA = generate_data(0, 400, rule=6.0, values=True)


def test_a_comparison_gives_figures_and_the_scores_of_a_reference_cross_validation():
    predicted = np.empty(len(DATA))
    for fold in KFold().folds_of(DATA):
        predicted[fold.test] = train(RidgeModel(), DATA.take(fold.train)).predictions(
            DATA.rows.take(fold.test)
        )[:, 0]
    results = run_evaluator(Compare, DATA, (RidgeModel(), RidgeModel(predicates=(RULE,))), reporting=True)
    (base_row, rule_row), (difference,) = results["results"], results["differences"]
    assert [base_row[name] for name in ("rmse", "mae", "r2")] == pytest.approx(
        [score(DATA.labels, predicted) for score in (root_mean_squared_error, mean_absolute_error, r2_score)]
    )
    assert base_row["rmse_low"] < base_row["rmse"] < base_row["rmse_high"] < base_row["baseline_rmse"]
    assert difference["rmse"] == pytest.approx(rule_row["rmse"] - base_row["rmse"])
    assert difference["rmse_high"] < 0
    titles = {figure.title for figure in results.exhibits}
    assert {"Predictions of RidgeModel-2", "Curve of RidgeModel-2", "Worst mistakes of RidgeModel-2"} < titles


def test_an_ablation_is_on_rmse():
    (row,) = run_evaluator(Ablation, DATA, RidgeModel(predicates=(RULE,)), KFold(), reporting=True)[
        "ablation"
    ]
    assert (row["score"], row["verdict"]) == ("rmse", "helps")
    assert row["gain"] == pytest.approx(row["without"] - row["with"])


def test_a_missed_rule_is_suggested_and_its_total_is_violated():
    (suggestion,) = run_evaluator(Suggest, DATA, RidgeModel(columns=slice(2, None)), most=1)["suggestions"]
    assert (
        "x0" in suggestion["box"]
        and "x1" in suggestion["box"]
        and suggestion["observed"] > suggestion["predicted"]
    )
    (row,) = run_evaluator(InvariantCheck, DATA, RidgeModel(), (RULE,), KFold())["invariants"]
    assert row["z"] > 3 and "class" not in row
