"""The `metric` kind: built-ins against scikit-learn, and metrics in comparisons, ablations and sweeps."""

import attrs
import numpy as np
import pytest
from simulated import RidgeModel, generate_data, run_evaluator
from sklearn import metrics as reference

from lusi_engine import ComponentError, Dataset, LusiError, Rows, run_pipeline
from lusi_engine.component import Origin
from lusi_engine.kinds import Metric, ScoredRows
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.plugins.registry import get_installed_registry
from lusi_plugins.evaluators.ablation import Ablation
from lusi_plugins.evaluators.compare import Compare
from lusi_plugins.predicates.moments import Moments
from lusi_plugins.splits.shuffled import KFold

PLUGIN = """
import attrs
import numpy as np
from lusi_engine import hookimpl
from lusi_engine.kinds import Metric

@attrs.frozen
class Accuracy(Metric):
    greater_is_better = True

    def compute(self, rows):
        return np.average(rows.decisions == rows.labels, weights=rows.weights)

@hookimpl
def lusi_components():
    return {"metric.accuracy": Accuracy}
"""
SWEEP = """
plugins = ["accuracy.py"]
[nodes.model]
use = "classifier.lusi"
kernel = { use = "kernel.rbf", delta = 1.0 }
gamma = 0.1
[nodes.comparison]
use = "evaluate.compare"
data = { use = "data.generated", shape = "rings", rows = 120 }
split = { use = "split.kfold", folds = 3 }
classifiers = ["model"]
[sweep]
grid = { model.kernel.delta = [1e-6, 1.0, 1e6] }
"""


def build_metric(value):
    return ComponentBuilder(get_installed_registry()).build(value, Metric)


def generate_rows(class_priors):
    rng = np.random.default_rng(0)
    labels = rng.choice(len(class_priors), 200, p=class_priors)
    scores = np.exp((rng.normal(size=(200, len(class_priors))) + np.eye(len(class_priors))[labels]).round(1))
    data = attrs.evolve(Dataset.of(Rows(np.zeros((200, 1))), labels), weights=rng.integers(0, 4, 200) * 1.0)
    return ScoredRows.from_dataset(data, np.arange(200), scores / scores.sum(axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("class_priors", "positive"), [((0.7, 0.3), 1), ((0.3, 0.7), 0), ((0.2, 0.3, 0.5), None)]
)
def test_classification_metrics_match_scikit_learn(class_priors, positive):
    rows = generate_rows(class_priors)
    y, p, predicted, options = rows.labels, rows.predictions, rows.decisions, {"sample_weight": rows.weights}
    indicators, scored = np.eye(p.shape[1])[y], list(range(3)) if positive is None else [positive]
    expected = {
        "auc": reference.roc_auc_score(indicators, p, **options),
        "average_precision": reference.average_precision_score(
            indicators[:, scored], p[:, scored], **options
        ),
        "f1": reference.f1_score(y, predicted, labels=scored, average="macro", **options),
        "balanced_accuracy": reference.balanced_accuracy_score(y, predicted, **options),
        "log_loss": reference.log_loss(y, p, **options),
        "brier": reference.brier_score_loss(y, p, scale_by_half=False, **options),
        "error": 1 - reference.accuracy_score(y, predicted, **options),
    }
    assert {name: build_metric(name).score_rows(rows) for name in expected} == pytest.approx(expected)


def test_regression_metrics_match_scikit_learn():
    y, predicted, weights = np.random.default_rng(0).random((3, 50))
    data = attrs.evolve(Dataset.of_values(Rows(np.zeros((50, 1))), y), weights=weights)
    rows = ScoredRows.from_dataset(data, np.arange(50), predicted[:, None])
    for name, function in [
        ("rmse", reference.root_mean_squared_error),
        ("mae", reference.mean_absolute_error),
        ("r2", reference.r2_score),
    ]:
        assert build_metric(name).score_rows(rows) == pytest.approx(
            function(y, predicted, sample_weight=weights)
        )


def test_positive_selects_the_class_and_must_exist():
    rows = generate_rows((0.7, 0.3))
    expected = reference.f1_score(rows.labels, rows.decisions, pos_label=0, sample_weight=rows.weights)
    assert build_metric({"use": "metric.f1", "positive": 0}).score_rows(rows) == pytest.approx(expected)
    with pytest.raises(LusiError, match="`positive` = 'ill' is not a class"):
        build_metric({"use": "metric.f1", "positive": "ill"}).score_rows(rows)


def test_invalid_names_tasks_and_results_are_rejected():
    @attrs.frozen
    class ReturnsArray(Metric):
        def compute(self, rows):
            return rows.weights

    with pytest.raises(LusiError, match=r"no metric or node 'acu'.*'auc'"):
        build_metric("acu")
    with pytest.raises(ComponentError, match="must return a number or None"):
        ReturnsArray().score_rows(generate_rows((0.5, 0.5)))
    data = generate_data(0, 40)
    with pytest.raises(LusiError, match="`metrics` = rmse does not apply"):
        run_evaluator(Compare, data, (RidgeModel(),), metrics=(build_metric("rmse"),))
    renamed = attrs.evolve(build_metric("auc"), origin=Origin("metric.auc", ("error",)))
    with pytest.raises(LusiError, match="name of another column, 'error'"):
        run_evaluator(Compare, data, (RidgeModel(),), metrics=(renamed,))


def test_comparison_ranks_by_a_metric_where_greater_is_better():
    models = tuple(
        RidgeModel(columns=columns, origin=Origin("", (name,)))
        for name, columns in [("noise", slice(0, 1)), ("signal", slice(2, 3))]
    )
    data = generate_data(0, 300, slope=2)
    standard = run_evaluator(Compare, data, models)["results"]
    results = run_evaluator(Compare, data, models, score=build_metric("auc"), metrics=(build_metric("f1"),))
    for row, standard_row in zip(results["results"], standard, strict=True):
        assert row["auc_low"] < row["auc"] == pytest.approx(standard_row["auc"])
        assert row["f1_low"] < row["f1"] < row["f1_high"]
    assert results["differences"][0]["auc_low"] > 0
    assert "By AUC, signal" in str(results.findings[0]) and "better than noise" in str(results.findings[0])


def test_jackknife_interval_covers_the_true_auc():
    auc, model = build_metric("auc"), RidgeModel(columns=slice(2, 3))
    population = generate_data(999, 100_000, slope=1.5)
    true_auc = reference.roc_auc_score(population.labels, population.rows.values[:, 2])
    rows = [
        run_evaluator(Compare, generate_data(seed, 150, slope=1.5), (model,), KFold(5), metrics=(auc,))[
            "results"
        ][0]
        for seed in range(40)
    ]
    assert sum(row["auc_low"] < true_auc < row["auc_high"] for row in rows) >= 36
    assert np.median([row["auc_high"] - row["auc_low"] for row in rows]) < 0.35


def test_ablation_gain_is_positive_when_a_part_raises_the_metric():
    model = RidgeModel(columns=slice(0, 1), predicates=(Moments(order=1),))
    results = run_evaluator(
        Ablation, generate_data(0, 300, slope=2), model, KFold(), score=build_metric("auc")
    )
    row = results["ablation"][0]
    assert row["verdict"] == "helps" and row["gain"] == pytest.approx(row["with"] - row["without"])
    assert "the AUC is raised by" in results.findings[0].title


@pytest.mark.parametrize(("pick", "name"), [('"auc"', "auc"), ('{ use = "metric.accuracy" }', "accuracy")])
def test_sweep_selects_the_highest_value_of_a_metric(tmp_path, pick, name):
    (tmp_path / "accuracy.py").write_text(PLUGIN)
    (tmp_path / "sweep.toml").write_text(f"{SWEEP}pick = {pick}")
    results = run_pipeline(tmp_path / "sweep.toml")
    (winner,) = results["winners"]
    assert winner["model.kernel.delta"] == 1.0 and winner[name] > 0.8
    assert winner[f"validation_{name}"] == pytest.approx(
        max(row[f"validation_{name}"] for row in results["results"])
    )
