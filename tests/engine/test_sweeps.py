import json

import numpy as np
import pytest

from lusi_engine import LusiError

SWEEP = """
[sweep.grid]
near.sharpness = [0.01, 1, 30]
"near.shift" = [0, 2]
"""
PICK = '[sweep]\npick = "log_loss"\n'


def select_rows(rows, classifier="near"):
    return [row for row in rows if row["classifier"] == classifier]


def test_sweep_results_match_separate_runs(project):
    cells = [{"near.sharpness": a, "near.shift": b} for a in (0.01, 1, 30) for b in (0, 2)]
    separate_rows = [cell | project.compute_scores(cell)[0] for cell in cells]
    unaffected_row = dict.fromkeys(cells[0]) | project.compute_scores()[1]
    project.append_text(SWEEP)
    rows = project.compute_scores()
    assert (select_rows(rows), select_rows(rows, "other")) == (separate_rows, [unaffected_row])


def test_work_in_common_is_done_once(project):
    project.append_text(SWEEP)
    project.run_pipeline()
    assert [len(project.read_events(name)) for name in ("load", "shared", "fit")] == [1, 3, (6 + 1) * 3]


def test_variants_multiply_the_grid_and_outer_keys_are_set_first(project):
    project.append_text(
        '[sweep]\ngrid = { "comparison.split.seed" = [1, 2] }\n[sweep.variants]\nas_written = {}\n'
        'halves = { comparison.split = { use = "split.holdout", test_share = 0.5 } }'
    )
    rows = select_rows(project.compute_scores())
    assert [(row["variant"], row["comparison.split.seed"], row["train_rows"]) for row in rows] == [
        ("as_written", 1, 60),
        ("as_written", 2, 60),
        ("halves", 1, 45),
        ("halves", 2, 45),
    ]
    assert len({row["log_loss"] for row in rows}) == 4


def test_override_takes_precedence_over_sweep(project):
    expected = project.compute_scores({"near.shift": 1, "comparison.split.folds": 2})[0]
    project.append_text(SWEEP + '"comparison.split" = [{ use = "split.kfold", folds = 9 }]')
    rows = select_rows(project.compute_scores({"near.shift": 1, "comparison.split.folds": 2}))
    assert len(rows) == 3
    assert rows[1] == expected | {
        "near.sharpness": 1,
        "comparison.split": '{ use = "split.kfold", folds = 9 }',
    }


def test_selection_ignores_test_labels(project):
    project.replace_text("toy.toml", '"split.kfold", folds = 3', '"split.time", column = "x1"')
    project.append_text(PICK + SWEEP)
    before = project.run_pipeline()
    latest = np.argsort(project.table[:, 2])[select_rows(before["results"])[0]["train_rows"] :]
    project.table[latest, 0] = 1 - project.table[latest, 0]
    project.save_table()
    after = project.run_pipeline()

    def get_settings(row):
        return row["near.sharpness"], row["near.shift"]

    best_on_test = [
        min(select_rows(run["results"]), key=lambda row: row["log_loss"]) for run in (before, after)
    ]
    (first,), (second,) = select_rows(before["winners"]), select_rows(after["winners"])
    assert get_settings(best_on_test[0]) != get_settings(best_on_test[1])
    assert (get_settings(first), first["validation_log_loss"]) == (
        get_settings(second),
        second["validation_log_loss"],
    )
    assert first["log_loss"] != second["log_loss"]


def test_folds_select_runs_independently(project):
    project.append_text(PICK + "grid = { near.sharpness = [0.5, 0.8, 1, 1.3, 2, 3] }")
    results = project.run_pipeline()
    folds, (winner,) = select_rows(results["folds"]), select_rows(results["winners"])
    picks = [
        min((f for f in folds if f["fold"] == i), key=lambda f: f["validation_log_loss"]) for i in range(3)
    ]
    assert len({pick["near.sharpness"] for pick in picks}) > 1
    assert winner["log_loss"] == pytest.approx(np.mean([pick["log_loss"] for pick in picks]))
    best = min(select_rows(results["results"]), key=lambda row: row["validation_log_loss"])
    assert winner["near.sharpness"] == best["near.sharpness"]


def test_unswept_classifier_wins_with_unchanged_scores(project):
    project.append_text(PICK + SWEEP)
    results = project.run_pipeline({"comparison.split.folds": 4})
    (winner,), (row,) = select_rows(results["winners"], "other"), select_rows(results["results"], "other")
    assert (winner["near.shift"], winner["log_loss"]) == (None, pytest.approx(row["log_loss"], rel=1e-12))


def test_runs_on_different_splits_do_not_compete(project):
    project.append_text(PICK + SWEEP + "comparison.split.seed = [1, 2]")
    assert [row["comparison.split.seed"] for row in select_rows(project.run_pipeline()["winners"])] == [1, 2]


def test_failed_run_is_isolated_and_not_selected(project):
    project.append_text(PICK + '[sweep.variants]\nbad = { near.failure_mode = "refuses" }\ngood = {}')
    project.append_text("unsplit = { comparison.split.folds = 500 }")
    status, out, error = project.run_command("run", project.path, "--json")
    printed = json.loads(out)
    assert status == 2
    assert [(row["variant"], row["error"] is None) for row in select_rows(printed["results"])] == [
        ("bad", True),
        ("good", False),
    ]
    assert [row["variant"] for row in select_rows(printed["winners"])] == ["good"]
    assert [row["variant"] for row in printed["failures"]] == ["bad", "unsplit"]
    assert "variant = bad: near: It cannot be done." in error


def test_unaffected_node_is_reported_once(project):
    project.append_text('[nodes.echo]\nuse = "evaluate.echo"\nvalues = [4, 4, 9]' + SWEEP)
    assert [row["root"] for row in project.run_pipeline()["roots"]] == [2, 2, 3]
    assert len(project.read_events("root")) == 2


def test_the_report_has_the_winners_model(project, tmp_path):
    from lusi_engine.storage import read_model

    project.append_text(PICK + SWEEP)
    (winner,) = select_rows(project.run_pipeline(out=tmp_path / "out")["winners"])
    model = read_model(next((tmp_path / "out").rglob("near*.lusi")), [project.directory / "toy.py"])
    assert model.classifier.sharpness == winner["near.sharpness"] != 0.01


@pytest.mark.parametrize(
    ("text", "line", "expected_message"),
    [
        ("[sweep]", 1, "needs a `grid` or `variants`"),
        ("[sweep]\ngird = 1", 2, "Did you mean 'grid'?"),
        ("[sweep]\ngrid = 1", 2, "Expected a table"),
        ('[sweep]\npick = "logloss"' + SWEEP, 2, "Did you mean 'log_loss'?"),
        ("[sweep.grid]\nnear.shift = 1", 2, "a list of the values"),
        ("[sweep.grid]\nnaer.shift = [1, 2]", 2, "Did you mean 'near'?"),
        ("[sweep.grid]\nnear.shfit = [1, 2]", 2, "Did you mean 'shift'?"),
        ("[sweep.grid]\nnear.shift = [1, 2]\nnear.sharpness = [\n1,\n-1,\n]", 5, "above 0"),
        ('[sweep.grid]\nnear.shift = [1]\n"near.shift" = [2]', 3, "twice"),
        ("[sweep.grid]\nnear.shift = [1]\n[sweep.variants.a]\nnear.shift = 2", 4, "sets this key too"),
        ('[sweep.variants.a]\ncomparison.data = "near"', 2, "takes a data"),
    ],
)
def test_sweep_error_is_reported_once_at_its_line(project, text, line, expected_message):
    line += project.path.read_text().count("\n") + 1
    project.append_text(text)
    with pytest.raises(LusiError, match=rf"^1 error in the pipeline\n.*toy.toml:{line}: ") as caught:
        project.run_pipeline()
    assert expected_message in str(caught.value)
    assert not project.read_events("load")


def test_conclusion_avoids_selection_bias_without_pick(project):
    project.append_text("[sweep]\ngrid = { near.sharpness = [0.5, 0.8, 1, 1.3, 2, 3] }")
    results = project.run_pipeline()
    best, (winner,) = (
        min(select_rows(results["results"]), key=lambda row: row["log_loss"]),
        select_rows(results["winners"]),
    )
    assert winner["near.sharpness"] == best["near.sharpness"]
    assert winner["log_loss"] > best["log_loss"]
    (conclusion,) = results.findings
    assert conclusion.title.endswith(f"is {winner['log_loss']:.4g}.")
