"""`evaluate.benchmark`: its statistics against scipy, failures, the cache, and the files for a paper."""

import csv
import json

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy import stats

from lusi_engine import LusiError, run_pipeline
from lusi_engine.cli import main
from lusi_plugins.evaluators.paper_tables import PaperCell, PaperTable
from lusi_plugins.evaluators.ranking import Ranking, adjust_holm

NAMES = ("prior", "knn", "bayes")
DATASETS = [f"moons{seed}" for seed in range(8)]
MODELS = """
[nodes]
prior = { use = "classifier.sklearn", estimator = "sklearn.dummy.DummyClassifier" }
knn = { use = "classifier.sklearn", estimator = "sklearn.neighbors.KNeighborsClassifier" }
bayes = { use = "classifier.sklearn", estimator = "sklearn.naive_bayes.GaussianNB" }
"""


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    nodes = "".join(
        f'{name} = {{ use = "data.generated", shape = "moons", rows = {40 + 6 * seed}, seed = {seed} }}\n'
        for seed, name in enumerate(DATASETS)
    )
    (path := tmp_path_factory.mktemp("benchmark") / "study.toml").write_text(
        f'{MODELS}{nodes}[nodes.benchmark]\nuse = "evaluate.benchmark"\ndatasets = {json.dumps(DATASETS)}\n'
        f'classifiers = {json.dumps(NAMES)}\nmetrics = ["auc", {{ use = "metric.brier" }}]\n'
        'split = { use = "split.kfold", folds = 2 }\n'
    )
    return path


@pytest.fixture(scope="module")
def results(pipeline):
    return run_pipeline(pipeline, out=pipeline.parent / "out")


@pytest.mark.parametrize(("metric", "sign"), [("auc", -1), ("brier", 1)])
def test_statistics_match_scipy(results, metric, sign):
    losses = sign * np.reshape([row[metric] for row in results["results"]], (len(DATASETS), len(NAMES)))
    ranks, (friedman,), pairs = (
        [row for row in results[name] if row["metric"] == metric] for name in ("ranks", "friedman", "pairs")
    )
    expected_ranks = dict(zip(NAMES, stats.rankdata(losses, axis=1).mean(axis=0), strict=True))
    assert {row["classifier"]: row["mean_rank"] for row in ranks} == pytest.approx(expected_ranks)
    assert ranks[-1]["classifier"] == "prior"
    assert (friedman["statistic"], friedman["p"]) == pytest.approx(tuple(stats.friedmanchisquare(*losses.T)))
    assert friedman["critical_difference"] == pytest.approx(2.343 * (2 / 8) ** 0.5, abs=1e-3)  # Demšar's q.
    for row in pairs:
        first, second = (losses[:, NAMES.index(row[name])] for name in ("classifier", "other"))
        assert (row["wins"], row["losses"]) == ((first < second).sum(), (first > second).sum())
        assert row["p"] == pytest.approx(stats.wilcoxon(first, second).pvalue)
    assert [row["p_holm"] for row in pairs] == adjust_holm([row["p"] for row in pairs])
    assert all(row[f"{metric}_low"] <= row[metric] <= row[f"{metric}_high"] for row in results["results"])


def test_holm_adjustment_is_monotonic():
    assert adjust_holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_groups_join_only_classifiers_that_do_not_differ():
    noise = np.random.default_rng(0).normal(size=(20, 4))
    assert Ranking(noise + np.array([0, 0, 9, 9])).find_groups() == [(0, 1), (2, 3)]
    assert Ranking(noise + np.array([0, 9, 18, 27])).find_groups() == []
    tied = Ranking(np.ones((4, 3)))
    assert tied.find_groups() == [(0, 2)] and tied.run_friedman_test() == (0, 1)


def test_ratio_is_limited_and_skips_missing_scores():
    ranking = Ranking([[1, 1.5], [0, 0], [0, 3], [1, np.nan]])
    assert ranking.compute_ratio(1) == pytest.approx((1.5 * 1 * 2) ** (1 / 3))
    assert ranking.ranks[-1].tolist() == [1, 2]


def test_scores_equal_those_of_a_comparison(pipeline, results):
    (path := pipeline.with_name("compare.toml")).write_text(
        f'{MODELS}[nodes.comparison]\nuse = "evaluate.compare"\nclassifiers = ["knn"]\ndata = '
        '{ use = "data.generated", shape = "moons", rows = 40 }\nsplit = '
        '{ use = "split.kfold", folds = 2 }'
    )
    (expected,), actual = run_pipeline(path)["results"], results["results"][1]
    assert all(actual[name] == expected[name] for name in ("auc", "brier", "brier_low", "brier_high"))


def test_output_directory_has_tables_and_diagrams(pipeline, results):
    out = pipeline.parent / "out"
    header, first_row, *_ = csv.reader((out / "paper" / "benchmark-auc.csv").read_text().splitlines())
    assert header == ["Data set", *NAMES]
    assert list(map(float, first_row[1:])) == [row["auc"] for row in results["results"][:3]]
    assert (out / "paper" / "benchmark-brier.tex").read_text().count(r"\textbf") == len(DATASETS) + 1
    assert "| Mean rank |" in (out / "paper" / "benchmark-auc.md").read_text()
    diagrams = [path.read_text() for path in (out / "figures").glob("*.svg")]
    assert len(diagrams) == 2 and all("prior (3.00)" in diagram for diagram in diagrams)


def test_failed_fit_costs_one_cell_and_rerun_uses_the_cache(pipeline, capfd, tmp_path):
    # The first data set has 20 training rows, too few for 21 neighbours.
    datasets = 'benchmark.datasets=["moons0", "moons1", { use = "data.table", path = "absent.csv" }]'
    arguments = [
        "run",
        str(pipeline),
        "--json",
        "--jobs",
        "1",
        "--set",
        datasets,
        "--set",
        "knn.params={ n_neighbors = 21 }",
    ]
    assert main(arguments) != 0
    printed = json.loads(capfd.readouterr().out)
    assert [(row["dataset"], row["classifier"]) for row in printed["results"] if row["auc"] is None] == [
        ("moons0", "knn")
    ]
    assert len(printed["results"]) == 6 and any("absent" in row["message"] for row in printed["failures"])
    assert [row["datasets"] for row in printed["ranks"] if row["classifier"] == "knn"] == [1, 1]
    main(arguments)
    assert "10 of 13 results came from the cache" in capfd.readouterr().err


def test_metric_must_apply_to_a_data_set(pipeline):
    with pytest.raises(LusiError, match="`metrics` has rmse, but no data set is for regression"):
        run_pipeline(pipeline, {"benchmark.metrics": ["rmse"]})


def test_each_training_size_is_ranked_separately(pipeline):
    split = {"use": "split.repeated", "train_rows": [10, 20], "repeats": 1}
    results = run_pipeline(
        pipeline,
        {"benchmark.split": split, "benchmark.datasets": DATASETS[:2], "benchmark.metrics": ["error"]},
    )
    assert [(row["train_rows"], row["datasets"]) for row in results["friedman"]] == [(10, 2), (20, 2)]


def test_holdout_of_unequal_data_sets_is_one_ranking(pipeline):
    results = run_pipeline(pipeline, {"benchmark.split": {"use": "split.holdout"}})
    assert [row["datasets"] for row in results["friedman"]] == [len(DATASETS)] * 2
    assert all(row["auc_low"] < 0.99 for row in results["results"])  # Also where the AUC is 1.


def test_user_text_stays_text():
    name = r"=1|<b>*a*</b> \input{x} & 50%_$" + "\n[y](z)"
    table = PaperTable(name, ["Data set", name], [(name, [PaperCell("0.5", 0.5)])])
    assert all(
        row[-1 if index == 0 else 0] == f"'{name}"
        for index, row in enumerate(csv.reader(table.to_csv().splitlines(True)))
    )
    tokens = MarkdownIt("commonmark").enable("table").parse(table.to_markdown())
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in cells for child in children} == {"text"}
    assert [children[0].content for children in cells].count(name.replace("\n", " ")) == 3
    escaped = r"\textbackslash{}input\{x\} \& 50\%\_\$ {[}y{]}(z)"
    assert table.to_latex().count(escaped) == 3 and r"\input" not in table.to_latex()
