import csv
import hashlib
import json

import numpy as np
import pytest

from lusi_engine import LusiError, run_pipeline
from lusi_engine.files import escape_formula
from lusi_engine.report import charts
from lusi_engine.storage import read_model
from lusi_plugins.data.generated import Generated
from lusi_plugins.splits.shuffled import Holdout

PLUGIN = """
import attrs, numpy as np, lusi_engine
from lusi_engine.exhibits import Axis, Chart, Series
from lusi_engine.kinds import Classifier, Evaluate, FittedClassifier
from lusi_engine.results import Results, Table

@attrs.frozen
class Fitted(FittedClassifier):
    rule: object
    def probabilities(self, rows):
        return self.rule(rows)

@attrs.frozen
class Coin(Classifier):
    def fit(self, data):
        return Fitted(lambda rows: np.full((len(rows), 2), 0.5))

@attrs.frozen
class Squares(Evaluate):
    def run(self, context):
        x = np.arange(4.0)
        chart = Chart("Some squares", Axis("x"), Axis("y"), (Series("square", x, x**2, x, x**3, "line"),))
        return Results((Table("../up", [{"=a": np.float32("nan"), "b": [1, 2], "c": -1.5}]),), (chart,))

@lusi_engine.hookimpl
def lusi_components():
    return {"classifier.coin": Coin, "evaluate.squares": Squares}
"""


@pytest.fixture
def nodes(make_data_node, untuned_classifier):
    data = Generated(rows=80).load()
    comparison = {
        "use": "evaluate.compare",
        "data": "rows",
        "classifiers": ["mine"],
        "split": {"use": "split.holdout"},
    }
    return {
        "rows": make_data_node(data.rows.values, data.labels),
        "mine": untuned_classifier,
        "comparison": comparison,
    }


@pytest.fixture
def skip_drawing(monkeypatch):
    """Disable drawing, which is slow and is covered by test_page.py."""
    monkeypatch.setattr(charts, "render_svg_uri", lambda figure: "")


def extract_scores(results):
    return [
        {name: row[name] for name in ("classifier", "error", "log_loss", "auc")} for row in results["results"]
    ]


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_output_directory_has_the_results_their_provenance_and_the_scored_model(
    run_nodes, nodes, tmp_path, skip_drawing
):
    results = run_nodes(nodes, out=(output_directory := tmp_path / "new/out"))
    assert json.loads((output_directory / "results.json").read_text()) == results.to_json()
    assert float(read_csv(output_directory / "results.csv")[0]["brier"]) == results["results"][0]["brier"]
    record = json.loads((output_directory / "run.json").read_text())
    assert record["versions"]["numpy"] == np.__version__
    assert record["inputs"][1]["sha256"] == hashlib.sha256((tmp_path / "rows.npz").read_bytes()).hexdigest()
    assert record["data"]["rows"]["rows"] == 80
    data = Generated(rows=80).load()
    test = data.take(Holdout().folds_of(data)[0].test)
    predicted = read_model(output_directory / "models/mine.lusi").probabilities(test.rows)
    assert np.mean(np.square(predicted - test.targets()).sum(axis=1)) == pytest.approx(
        results["results"][0]["brier"]
    )


@pytest.mark.parametrize(
    "top_level",
    [
        {},
        {
            "sweep": {
                "grid": {"rows.path": ["rows.npz"], "mine.gamma": [1.0, 9.0], "comparison.split.seed": [1, 2]}
            }
        },
        {
            "sweep": {
                "variants": {
                    "plain": {},
                    "other": {"mine.kernel": {"use": "kernel.linear"}, "mine.gamma": 5.0},
                },
                "pick": "error",
            }
        },
    ],
    ids=["plain", "grid", "variants"],
)
def test_the_resolved_pipeline_reruns_to_the_same_numbers(
    run_nodes, nodes, tmp_path, top_level, skip_drawing
):
    run_nodes(nodes, **top_level)
    results = run_pipeline(tmp_path / "pipeline.toml", {"mine.gamma": 0.01}, out=tmp_path / "out")
    assert extract_scores(run_pipeline(tmp_path / "out/resolved.toml")) == extract_scores(results)


def test_plugin_figures_and_tables_are_written_and_an_unsavable_model_is_named(run_nodes, nodes, tmp_path):
    (tmp_path / "extra.py").write_text(PLUGIN)
    nodes |= {"mine": {"use": "classifier.coin"}, "squares": {"use": "evaluate.squares"}}
    run_nodes(nodes, out=(output_directory := tmp_path / "out"), plugins=["extra.py"])
    assert "Some squares" in (output_directory / "report.html").read_text(encoding="utf-8")
    assert read_csv(output_directory / "tables/___up.csv") == [{"'=a": "", "b": "[1, 2]", "c": "-1.5"}]
    assert list(json.loads((output_directory / "run.json").read_text())["unsaved_models"]) == [
        "models/mine.lusi"
    ]
    assert not list((output_directory / "models").iterdir())


@pytest.mark.parametrize("name", ["results.csv", "tables/folds.csv"])
def test_an_input_is_never_overwritten(run_nodes, nodes, tmp_path, name):
    (source := tmp_path / name).parent.mkdir(exist_ok=True)
    source.write_text(text := "x,y\n" + "".join(f"{index % 7 / 3},{index % 2}\n" for index in range(30)))
    with pytest.raises(LusiError, match="is an input"):
        run_nodes(nodes | {"rows": {"use": "data.table", "path": name, "target": "y"}}, out=tmp_path)
    assert source.read_text() == text


@pytest.mark.parametrize(
    ("output_directory", "message"),
    [("rows.npz", "it is an? (file|input)"), ("pictures/out", "which the pipeline reads")],
)
def test_an_invalid_output_directory_is_rejected_before_any_work(
    run_nodes, nodes, tmp_path, output_directory, message
):
    (tmp_path / "pictures").mkdir()
    with pytest.raises(LusiError, match=message):
        run_nodes(
            nodes | {"rows": {"use": "data.folder", "path": "pictures"}}, out=tmp_path / output_directory
        )


def test_an_interrupted_write_leaves_the_earlier_files_intact(
    run_nodes, nodes, tmp_path, monkeypatch, skip_drawing
):
    run_nodes(nodes, out=(output_directory := tmp_path / "out"))
    before = {path: path.read_bytes() for path in output_directory.rglob("*.*")}

    def raise_interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_nodes(nodes | {"mine": nodes["mine"] | {"gamma": 9.0}}, out=output_directory)
    assert {path: path.read_bytes() for path in output_directory.rglob("*.*")} == before


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tx", "\r=1", "-1e3x", "＝1"])
def test_a_formula_stays_text(text):
    assert escape_formula(text) == f"'{text}"


@pytest.mark.parametrize("text", ["+1", "-1", "-1.5e-3", "-0,5", "-", "", "a=b", "007"])
def test_numbers_and_words_are_not_escaped(text):
    assert escape_formula(text) == text
