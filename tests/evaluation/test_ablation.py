import attrs
import numpy as np
import pytest
from simulated import OtherRows, RidgeModel, generate_data, run_evaluator

from lusi_engine import LusiError
from lusi_engine.kinds import Classifier
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.plugins.registry import get_installed_registry
from lusi_plugins.evaluators import trials
from lusi_plugins.evaluators.ablation import Ablation, invert_learning_curve
from lusi_plugins.splits.shuffled import RepeatedHoldout
from lusi_plugins.splits.structured import PredefinedSplit

LEFT = {"use": "predicate.box", "where": {"x0": [-np.inf, 0]}}
CONSTRAINED, TERMS = {"use": "solver.constrained"}, {"use": "solver.semiparametric"}


def make_evaluator_node(name, data, classifier, **parameters):
    return {"use": f"evaluate.{name}", "data": data, "classifier": classifier, **parameters}


def test_a_true_rule_helps_as_a_term_and_a_useless_one_is_inconclusive(
    run_nodes, make_data_node, untuned_classifier
):
    X = (rng := np.random.default_rng(0)).normal(size=(200, 5))
    y = ((X[:, 0] > 0) & (X[:, 1] > 0)) ^ (rng.random(200) < 0.05)
    nodes = {
        "rule": {"use": "predicate.box", "where": {"x0": [0, 9], "x1": [0, 9]}},
        "useless": {"use": "predicate.box", "where": {"x4": [0, 9]}},
        "mine": untuned_classifier | {"predicates": ["rule", "useless"], "solver": TERMS | {"strength": 1.0}},
        "ablation": make_evaluator_node("ablation", make_data_node(X, y * 1), "mine", retune=False),
    }
    (table,) = run_nodes(nodes).tables
    assert {row["part"]: row["verdict"] for row in table.rows} == {
        "rule": "helps",
        "useless": "no evidence",
        "all of these": "helps",
    }
    assert table.rows[0]["gain"] == pytest.approx(table.rows[0]["without"] - table.rows[0]["with"])
    assert table.rows[0]["held_as"] == "term"
    assert any("not that of an invariant" in note for note in table.notes)


def test_forcing_many_random_invariants_hurts(run_nodes, moons, untuned_classifier):
    noise = {"use": "predicate.moments", "order": 2}
    classifier = untuned_classifier | {
        "predicates": [noise],
        "solver": CONSTRAINED,
        "gamma": 3.0,
        "kernel": {"use": "kernel.rbf", "delta": 0.05},
    }
    row = run_nodes(
        {"ablation": make_evaluator_node("ablation", moons | {"columns": 11}, classifier, retune=False)}
    )["ablation"][0]
    assert (row["verdict"], row["held_as"]) == ("hurts", "exact")


def test_invariants_get_no_credit_for_repairing_a_bad_gamma(run_nodes, moons, untuned_classifier):
    classifier = untuned_classifier | {
        "gamma": 1000.0,
        "solver": CONSTRAINED,
        "calibration": {"use": "calibration.clip"},
    }
    classifier |= {"predicates": [{"use": "predicate.moments", "order": 1}]}
    parameters = {"split": {"use": "split.kfold"}, "score": "brier"}
    conclusions = [
        run_nodes(
            {"ablation": make_evaluator_node("ablation", moons, classifier, retune=retune, **parameters)}
        )["ablation"][0]["verdict"]
        for retune in (False, True)
    ]
    assert conclusions == ["helps", "no evidence"]


def test_variants_differ_only_in_the_removed_part_in_every_ensemble_member(
    run_nodes, moons, untuned_classifier, monkeypatch
):
    fitted, run_trial = [], trials.run_trial
    monkeypatch.setattr(
        trials, "run_trial", lambda *arguments: fitted.append(arguments[0]) or run_trial(*arguments)
    )
    member = untuned_classifier | {"predicates": ["left"], "v": "v", "solver": CONSTRAINED}
    ensemble = {"use": "classifier.blend", "members": [member, member | {"gamma": 2.0}]}
    ablation = make_evaluator_node("ablation", moons, ensemble, retune=False, split={"use": "split.holdout"})
    rows = run_nodes({"left": LEFT, "v": {"use": "v.additive", "mix": 0.5}, "ablation": ablation})["ablation"]
    assert [row["part"] for row in rows] == ["left", "v", "all of these", "group offsets"]
    assert {
        tuple(
            (len(fitted_member.predicates), fitted_member.v.mix, fitted_member.gamma)
            for fitted_member in variant.members
        )
        for variant in fitted
    } == {((count, mix, 0.5), (count, mix, 2.0)) for count in (0, 1) for mix in (0, 0.5)}


def test_the_offsets_gain_goes_to_the_offsets_and_not_to_the_invariants(run_nodes):
    corners = [{"x0": [0, 9], "x1": [0, 9]}, {"x0": [-9, 0], "x1": [-9, 0]}]
    classifier = {"use": "classifier.lusi", "kernel": {"use": "kernel.rbf"}, "solver": CONSTRAINED}
    classifier |= {"predicates": [{"use": "predicate.box", "where": where} for where in corners]}
    split = {"use": "split.repeated", "train_rows": [150], "repeats": 4}
    data = {"use": "data.generated", "shape": "wide", "rows": 600}
    results = run_nodes({"ablation": make_evaluator_node("ablation", data, classifier, split=split)})
    *invariants, offsets = results["ablation"]
    assert [row["verdict"] for row in invariants] == ["no evidence"] * 3
    assert (offsets["part"], offsets["verdict"]) == ("group offsets", "helps")
    assert offsets["without"] == invariants[-1]["with"]
    assert "lowered by group offsets in the calibration" in str(results.findings[0])


def test_knowledge_is_credited_to_outside_information_and_counted_in_rows():
    """With knowledge of 60 similar rows, the classifier equals one that is trained on 60 more rows."""
    data, *external_datasets = (
        generate_data(seed, 60 if seed else 1500, columns=12, slope=1.5) for seed in range(10)
    )
    runs = [
        run_evaluator(
            Ablation,
            data,
            RidgeModel(knowledge=(OtherRows(external_data.rows.values, external_data.targets()),)),
            RepeatedHoldout((30,), 12),
        )
        for external_data in external_datasets
    ]
    rows = [run["ablation"][0] for run in runs]
    assert {(row["held_as"], row["verdict"]) for row in rows} == {("outside information", "helps")}
    assert 40 <= np.median([row["worth_rows"] for row in rows]) <= 100
    sentence = "as outside information ({gain:.2g}, worth about {worth_rows} more labelled rows)".format(
        **rows[0]
    )
    assert sentence in str(runs[0].findings[0])


def test_the_learning_curve_is_inverted_with_limited_extrapolation():
    sizes, losses = np.array([25, 50, 100, 200]), np.array([0.7, 0.6, 0.5, 0.4])
    assert [invert_learning_curve(sizes, losses, 50, loss) for loss in (0.5, 0.35, 0.1)] == [
        {"worth_rows": 50, "worth_more": False},
        {"worth_rows": 230, "worth_more": False},
        {"worth_rows": 350, "worth_more": True},
    ]


def test_a_score_for_another_type_of_target_is_rejected(run_nodes, moons, untuned_classifier):
    with pytest.raises(LusiError, match=r"rmse does not apply .* a metric for regression"):
        run_nodes(
            {
                "ablation": make_evaluator_node(
                    "ablation", moons, untuned_classifier | {"predicates": [LEFT]}, score="rmse"
                )
            }
        )


def test_every_statement_and_all_knowledge_are_removed_without_label_leakage(monkeypatch):
    data, fold_results, run_trial = generate_data(0, 150, slope=2.0), [], trials.run_trial
    monkeypatch.setattr(
        trials, "run_trial", lambda *arguments: fold_results.append(run_trial(*arguments)) or fold_results[-1]
    )
    statements = [
        {"use": "knowledge.rate", "rates": {"1": 0.5}},
        {"use": "knowledge.means", "of_class": 1, "means": {"x2": 0.6}},
    ]
    classifier = {"use": "classifier.lusi", "kernel": {"use": "kernel.rbf"}, "knowledge": statements}
    classifier, split = (
        ComponentBuilder(get_installed_registry()).build(classifier, Classifier),
        PredefinedSplit(),
    )
    is_test = np.arange(150) >= 30
    for labels in (data.labels, np.where(is_test, 1 - data.labels, data.labels)):
        changed = attrs.evolve(
            data, labels=labels, official_test=is_test, unlabelled=generate_data(1, 200).rows
        )
        rows = run_evaluator(Ablation, changed, classifier, split)["ablation"]
        assert [row["part"] for row in rows] == ["rate", "means", "all knowledge"]
    assert len(fold_results) == 8
    for before, after in zip(fold_results[:4], fold_results[4:], strict=True):
        np.testing.assert_array_equal(before.predictions, after.predictions)
