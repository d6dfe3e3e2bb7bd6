import numpy as np
import pytest

from lusi_engine import LusiError
from lusi_plugins.data.generated import Generated
from lusi_plugins.evaluators import invariants
from lusi_plugins.splits.shuffled import Holdout

LEFT = {"use": "predicate.box", "where": {"x0": [-np.inf, 0]}}
CONSTRAINED = {"use": "solver.constrained"}


def make_evaluator_node(use, data, classifier, **parameters):
    return {"use": f"evaluate.{use}", "data": data, "classifier": classifier, **parameters}


def test_totals_are_counts_and_an_enforced_invariant_holds_on_training_rows(
    run_nodes, moons, untuned_classifier
):
    (row,) = run_nodes(
        {
            "totals": make_evaluator_node(
                "invariants", moons, untuned_classifier | {"predicates": [LEFT], "solver": CONSTRAINED}
            )
        }
    )["invariants"]
    data = Generated(rows=120).load()
    fold, counted = Holdout().folds_of(data)[0], (data.rows["x0"] <= 0) & (data.labels == 1)
    assert (row["train_observed"], row["test_observed"]) == (
        counted[fold.train].sum(),
        counted[fold.test].sum(),
    )
    assert row["train_estimated"] == pytest.approx(row["train_observed"], abs=1e-6)
    assert row["loo_predicted"] == pytest.approx(row["train_observed"], abs=0.5)


def test_any_classifier_can_be_checked_and_the_worst_violation_comes_first(run_nodes, moons):
    corner = {"use": "predicate.box", "where": {"x0": [0, 9], "x1": [0, 9]}}
    check = make_evaluator_node(
        "invariants",
        moons | {"shape": "xor", "rows": 300},
        {"use": "classifier.logistic", "c": [1.0]},
        predicates=["left", "corner"],
        split={"use": "split.kfold", "folds": 3},
    )
    first, second = run_nodes({"left": LEFT, "corner": corner, "totals": check})["invariants"]
    assert (first["predicate"], second["predicate"]) == ("corner", "left")
    assert first["z"] < -3.5 and abs(second["z"]) < 2
    assert "loo_predicted" not in first


def test_a_wide_predicate_is_truncated_with_a_note(run_nodes, moons, untuned_classifier, monkeypatch):
    monkeypatch.setattr(invariants, "MAX_CHECKED_COLUMNS", 4)
    check = make_evaluator_node(
        "invariants",
        moons | {"shape": "blobs"},
        untuned_classifier,
        predicates=[{"use": "predicate.moments", "order": 2}],
    )
    (table,) = run_nodes({"totals": check}).tables
    assert len(table.rows) == 4 * 3
    assert "first 4 columns" in table.notes[-1]


@pytest.mark.parametrize("use", ["invariants", "ablation"])
def test_a_classifier_without_predicates_is_rejected(run_nodes, moons, untuned_classifier, use):
    with pytest.raises(LusiError, match=r"has no .?predicates"):
        run_nodes({"check": make_evaluator_node(use, moons, untuned_classifier)})
