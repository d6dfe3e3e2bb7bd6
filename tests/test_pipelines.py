"""Each example pipeline NAME.toml is run and verified by `check_NAME`.

One that needs external data is only validated.
"""

from itertools import pairwise
from pathlib import Path

import pytest

from lusi_engine import run_pipeline
from lusi_engine.component import get_parameter_fields, walk_settings
from lusi_engine.pipeline.document import read_pipeline_document
from lusi_engine.pipeline.resolve import resolve_pipeline

PIPELINES = sorted((Path(__file__).parents[1] / "pipelines").glob("*.toml"))
REDUCED_SETTINGS = {  # .ci/run runs digits.toml at full size.
    "digits": {"comparison.split.train_rows": [100], "comparison.split.repeats": 2},
    "knowledge": {"comparison.split.train_rows": [20, 80], "comparison.split.repeats": 2},
    "baselines": {"comparison.split.folds": 3},
    "sweep": {"comparison.split.folds": 3},
}


def needs_external_data(pipeline):
    parts = [part for _, part in walk_settings(tuple(pipeline.nodes.values()))]
    values = [getattr(part, name) for part in parts for name in get_parameter_fields(type(part))]
    downloads = any(getattr(getattr(part, "origin", None), "use", "") == "data.openml" for part in parts)
    return downloads or any(isinstance(value, Path) and not value.exists() for value in values)


def are_scores_ascending(results, *classifiers, score="log_loss"):
    """Return whether `score` increases strictly in the order of `classifiers`."""
    scores = {row["classifier"]: row[score] for row in results["results"]}
    return all(scores[better] < scores[worse] for better, worse in pairwise(classifiers))


def get_error_rates(results):
    return [row["error"] for row in results["results"]]


def group_by_column(rows, name):
    return {row[name]: row for row in rows}


def check_ablation(results):
    parts = group_by_column(results["ablation"], "part")
    assert parts["all of these"]["verdict"] == "helps" != parts["useless"]["verdict"]
    assert min(parts["both_high"]["gain"], parts["both_low"]["gain"]) > max(parts["useless"]["gain"], 0)


def check_adaptation(results):
    assert are_scores_ascending(results, "adapted_by_survey", "adapted_by_labels", "labels_alone")


def check_bags(results):
    losses = {row["classifier"]: row["log_loss"] for row in results["results"]}
    assert losses["with_totals"] < min(0.47, losses["poll_alone"])


def check_baselines(results):
    assert are_scores_ascending(results, "lusi", "forest", "svm")
    assert are_scores_ascending(results, "lusi", "boosting", "logistic")


def check_benchmark(results):
    assert [row["classifier"] for row in results["ranks"] if row["metric"] == "brier"][-1] == "logistic"
    assert all(row["p"] < 0.05 for row in results["friedman"])


def check_bounds(results):
    assert [row["candidate"] for row in results["structure"] if row["chosen"]] == ["degree 2"]
    values = {row["figure"]: row["value"] for row in results["bounds"]}
    assert values["test error, exact interval"] < values["true error at most, by SRM"] < 0.2
    assert values["linear splits of these rows"] == 30**2 - 30 + 2


def check_digits(results):
    assert are_scores_ascending(results, "lusi", "svm_on_features", "svm", score="error")
    assert are_scores_ascending(results, "lusi_without_invariants", "lusi_on_pixels")


def check_images(results):
    assert are_scores_ascending(results, "features", "copies", "pixels")
    assert are_scores_ascending(results, "invariants", "copies")


def check_invariants(results):
    constraint_row = group_by_column(results["invariants"], "predicate")["left"]
    assert constraint_row["train_estimated"] == pytest.approx(constraint_row["train_observed"], abs=1e-4)
    assert max(abs(row["z"]) for row in results["invariants"] if row["predicate"] == "bands") > 3


def check_kernels(results):
    for kernel in ("polynomial", "mehler", "matern", "exponential", "laplacian", "spline"):
        assert are_scores_ascending(results, "structured", kernel, "linear")


def check_knowledge(results):
    error = {(row["classifier"], row["train_rows"]): row["error"] for row in results["results"]}
    assert error["with_knowledge", 20] < min(error["labels_alone", 20] - 0.1, error["labels_alone", 80])


def check_lecture(results):
    printed, learned = get_error_rates(results)
    assert printed == 0 and learned < 0.25


def check_linear_machine(results):
    assert are_scores_ascending(results, "logistic", "machine")
    assert max(get_error_rates(results)) < 0.25


def check_network(results):
    baseline, with_invariants = results["results"]
    assert baseline["log_loss"] != with_invariants["log_loss"]
    assert max(get_error_rates(results)) < 0.1


def check_probability(results):
    for variant in ("I", "V", "I_invariants", "V_invariants"):
        brier = {
            row["train_rows"]: row["brier"] for row in results["results"] if row["classifier"] == variant
        }
        assert brier[48] > brier[96] > brier[192]


def check_rules(results):
    helping = [(row["classifier"], row["part"]) for row in results["ablation"] if row["verdict"] == "helps"]
    assert [part for classifier, part in helping if classifier == "constraints"] == ["group offsets"]
    assert ("terms", "all of these") in helping


def check_selection(results):
    assert are_scores_ascending(results, "selected", "plain")
    assert "x0 × x1" in group_by_column(results["invariants"], "column")


def check_shift(results):
    baseline, shifted = results["results"]
    assert baseline["brier"] != shifted["brier"]
    assert max(get_error_rates(results)) < 0.3


def check_suggest(results):
    assert any(
        "x0" in row["box"] and "x1" in row["box"] and row["p"] < 0.05 for row in results["suggestions"]
    )


def check_sweep(results):
    runs = [row for row in results["results"] if row["classifier"] == "lusi"]
    assert (len(runs), len(results["results"])) == (2 * 2 * 3, 2 * 2 * 3 + 1)
    winner = group_by_column(results["winners"], "classifier")["lusi"]
    assert winner["validation_log_loss"] == pytest.approx(min(row["validation_log_loss"] for row in runs))
    assert winner["error"] < 0.1


def check_v_matrices(results):
    assert len({row["log_loss"] for row in results["results"]}) == 5
    assert max(get_error_rates(results)) < 0.12


def check_weak(results):
    errors = {row["classifier"]: row["error"] for row in results["results"]}
    assert errors["with_rules"] < 0.6 * errors["labels_alone"]


@pytest.mark.parametrize("path", PIPELINES, ids=lambda path: path.name)
def test_example_pipeline_runs(path):
    if needs_external_data(resolve_pipeline(read_pipeline_document(path))):
        pytest.skip("The pipeline is valid, but its data is not in the repository.")
    if "classifier.network" in path.read_text(encoding="utf-8"):
        pytest.importorskip("torch")
    results = run_pipeline(path, REDUCED_SETTINGS.get(path.stem))
    globals()[f"check_{path.stem}"](results)
    assert str(results.findings[-1]).endswith(".")
