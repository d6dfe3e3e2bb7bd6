import re

import attrs
import numpy as np
import pytest
from simulated import RidgeModel, generate_data, run_evaluator

from lusi_engine import LusiError
from lusi_engine.cli.tables import print_results, print_table
from lusi_engine.data import metrics
from lusi_engine.results import Table
from lusi_engine.training import train
from lusi_plugins.data.generated import Generated
from lusi_plugins.evaluators.compare import Compare
from lusi_plugins.kernels.standard import RBF
from lusi_plugins.lusi.classifier import LUSI
from lusi_plugins.splits.shuffled import KFold, RepeatedHoldout


def make_compare_node(data, classifiers, **split):
    split = split or {"use": "split.kfold", "folds": 3}
    return {"use": "evaluate.compare", "data": data, "classifiers": classifiers, "split": split}


def test_there_is_a_row_per_classifier_and_size(run_nodes, moons, untuned_classifier):
    node = make_compare_node(
        moons,
        ["mine", untuned_classifier, untuned_classifier],
        use="split.repeated",
        train_rows=[20, 60],
        repeats=2,
    )
    printed = run_nodes({"mine": untuned_classifier, "comparison": node}).to_json()
    assert list(printed) == ["results", "differences"]
    assert [(row["classifier"], row["train_rows"]) for row in printed["results"]] == [
        (name, size) for size in (20, 60) for name in ("mine", "lusi", "lusi-2")
    ]
    for row in printed["results"]:
        assert row["fit_seconds"] > 0
        assert all(row[f"{name}_low"] < row[name] < row[f"{name}_high"] for name in metrics.LOSSES)


def test_scores_equal_a_reference_cross_validation(run_nodes, moons, untuned_classifier):
    data, pooled = Generated(rows=120).load(), np.empty((120, 2))
    for fold in KFold(3).folds_of(data):
        model = train(LUSI(kernel=RBF(0.5), gamma=0.5), data.take(fold.train))
        pooled[fold.test] = model.probabilities(data.rows.take(fold.test))
    (row,) = run_nodes({"comparison": make_compare_node(moons, [untuned_classifier])})["results"]
    assert {name: row[name] for name in metrics.SCORES} == pytest.approx(metrics.scores(pooled, data.labels))


def test_leaving_one_out_pools_the_scores_that_one_row_cannot_give(run_nodes, moons, untuned_classifier):
    (row,) = run_nodes(
        {
            "comparison": make_compare_node(
                moons | {"rows": 25}, [untuned_classifier], use="split.leave_one_out"
            )
        }
    )["results"]
    assert (row["train_rows"], row["fits"]) == (24, 25)
    assert 0.6 < row["auc"] <= 1


def test_a_class_missing_from_a_fold_gives_a_finite_loss_and_a_note(
    run_nodes, make_data_node, untuned_classifier
):
    data = make_data_node(np.random.default_rng(0).normal(size=(31, 2)), np.array(["b", "c"] * 15 + ["a"]))
    results = run_nodes({"comparison": make_compare_node(data, [untuned_classifier])})
    assert np.isfinite([results["results"][0][name] for name in metrics.SCORES]).all()
    assert any("in 1 of 3 fits" in note and "lack the class 'a'" in note for note in results.tables[0].notes)


def test_a_failed_classifier_does_not_lose_the_others(run_nodes, moons, untuned_classifier, tmp_path):
    broken = untuned_classifier | {"predicates": [{"use": "predicate.box", "where": {"x9": [0, 1]}}]}
    with pytest.raises(LusiError, match="no column 'x9'") as caught:
        run_nodes(
            {"broken": broken, "comparison": make_compare_node(moons, ["broken", untuned_classifier])},
            out=tmp_path / "out",
        )
    failed, succeeded = caught.value.results["results"]
    assert failed["error"] is None and "x9" in failed["failure"]
    assert succeeded["error"] < 0.3
    assert "x9" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_classifiers_notes_are_printed_once(run_nodes, make_data_node, untuned_classifier, capsys):
    rng = np.random.default_rng(0)
    data = make_data_node(rng.normal(size=(45, 40)), np.arange(45) % 2)
    box = {"use": "predicate.box", "where": {"x0": [0, 9]}}
    node = make_compare_node(
        data, [untuned_classifier | {"v": {"use": "v.universum", "mix": 0.5}, "predicates": [box]}]
    )
    print_results(run_nodes({"one": node, "other": node}))
    printed = capsys.readouterr().out
    assert printed.count("collapsed") == 1
    assert (
        1
        <= printed.count("It chose solver.")
        == len({line for line in printed.split("\n") if "chose" in line})
    )


def test_validation_scores_do_not_depend_on_test_labels(run_nodes, untuned_classifier, tmp_path):
    rng, result_rows = np.random.default_rng(0), []
    X, y = rng.normal(size=(60, 2)), np.arange(60) % 2
    for y_test in (y[40:], 1 - y[40:]):
        np.savez(tmp_path / "rows.npz", X_train=X[:40], y_train=y[:40], X_test=X[40:], y_test=y_test)
        node = make_compare_node({"use": "data.npz", "path": "rows.npz"}, ["mine"], use="split.given")
        sweep = {"grid": {"mine.gamma": [0.1, 1.0]}, "pick": "brier"}
        result_rows.append(
            run_nodes({"mine": untuned_classifier, "comparison": node}, sweep=sweep)["results"][0]
        )
    assert result_rows[0]["validation_brier"] == result_rows[1]["validation_brier"]
    assert result_rows[0]["error"] == pytest.approx(1 - result_rows[1]["error"])


def test_a_narrow_terminal_gets_complete_cells_and_no_control_codes(capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "40"}.items():
        monkeypatch.setenv(name, value)
    rows = [{"name": "[red]a\x1b[2J"} | {f"score_{index}": index + 0.1234 for index in range(8)}]
    print_table(Table("wide", rows))
    printed = capsys.readouterr().out
    assert all(f"{index}.1234" in printed for index in range(8))
    assert printed.count("[red]a\\x1b[2J") > 1
    assert "\x1b[2J" not in printed


def test_paired_differences_are_significant_where_intervals_overlap():
    data = generate_data(0, 300, slope=2.0)
    results = run_evaluator(Compare, data, (RidgeModel(), RidgeModel(shrinkage=200.0)), KFold(10))
    first, second = results["results"]
    (difference,) = results["differences"]
    assert difference["log_loss"] == pytest.approx(second["log_loss"] - first["log_loss"])
    assert second["log_loss_low"] < first["log_loss_high"] and difference["log_loss_low"] > 0
    assert re.search(
        r"By log loss, RidgeModel \(0.\d+\) is significantly better than RidgeModel-2",
        str(results.findings[0]),
    )


def test_the_constant_baseline_is_printed_and_a_model_of_noise_does_not_beat_it(capsys):
    data = attrs.evolve(generate_data(0, 200, slope=0), labels=(np.arange(200) < 60) * 1)
    results = run_evaluator(Compare, data, (RidgeModel(),), KFold())
    (row,) = results["results"]
    assert (row["baseline_error"], row["baseline_log_loss"]) == pytest.approx((0.3, 0.6109), abs=1e-4)
    print_results(results)
    assert capsys.readouterr().out.endswith(
        "30.0%. Its log loss is not significantly below that of a constant prediction.\n"
    )


def test_the_scores_of_a_rare_class_come_first():
    results = run_evaluator(Compare, generate_data(0, 600, slope=1.5, offset=-3), (RidgeModel(),), KFold())
    assert results.tables[0].displayed_columns[2:6] == metrics.RARE_CLASS_SCORES
    (row,) = results["results"]
    assert row["lift"] > 2
    assert f"rare class '1' with an average precision of {row['average_precision']:.2f}" in str(
        results.findings[0]
    )


@pytest.mark.parametrize("unlabelled", ["given", "spare"])
def test_folds_carry_the_unlabelled_rows_and_no_test_row(unlabelled):
    fit_inputs = []

    class Watched(RidgeModel):
        def fit(self, data):
            fit_inputs.extend(rows.values[:, 0] for rows in (data.rows, data.unlabelled))
            return super().fit(data)

    data = attrs.evolve(generate_data(0, 100), unlabelled=generate_data(1, 7).rows)
    split = RepeatedHoldout((20,), 1, test_rows=30)
    run_evaluator(Compare, data, (Watched(),), split, unlabelled=unlabelled)
    assert [len(rows) for rows in fit_inputs] == [20, 7 if unlabelled == "given" else 57]
    assert not np.isin(data.rows.values[split.folds_of(data)[0].test, 0], np.concatenate(fit_inputs)).any()


def test_requesting_unused_rows_is_rejected_where_there_are_none():
    with pytest.raises(LusiError, match="neither trains nor tests"):
        run_evaluator(Compare, generate_data(0, 50), (RidgeModel(),), KFold(), unlabelled="spare")


def test_a_classifier_with_costs_is_scored_on_what_it_predicts():
    base_model = LUSI(kernel=RBF(0.05), gamma=1.0)
    cost_sensitive = attrs.evolve(base_model, costs={"0": 1, "1": 20})
    first, second = run_evaluator(
        Compare, generate_data(0, 300, slope=1.5, offset=-3), (base_model, cost_sensitive), KFold(3)
    )["results"]
    assert first["log_loss"] == second["log_loss"]
    assert second["recall"] > first["recall"] + 0.3 and second["error"] > first["error"]
