"""No command overwrites an input or a file of another format, and none discards an option."""

import gzip
import io
import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lusi_engine import LUSIClassifier, LUSIRegressor, load_model, notebook
from lusi_engine.cli import main, predict

FAST_PARAMETERS = {"kernel": {"use": "kernel.rbf", "delta": 0.3}, "gamma": 1.0}
FIT = ["fit", "train.csv", "-o", "new.lusi", "--with", 'kernel={use="kernel.linear"}', "--with", "gamma=1"]
PREDICT = ["predict", "model.lusi", "new.csv"]


@pytest.fixture
def table(tmp_path, monkeypatch):
    """The training table. The working directory has it, new rows, two models and knowledge files."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.normal(size=40).round(3), "smoker": rng.choice(["yes", "no"], 40)})
    y = np.where(X.age > 0, "ill", "well")
    X.assign(outcome=y).to_csv("train.csv", index=False)
    X[:5].to_csv("new.csv", index=False)
    LUSIClassifier(**FAST_PARAMETERS).fit(X, y).save("model.lusi")
    Path("backup").write_bytes(Path("model.lusi").read_bytes())
    Path("notes.txt").write_text("Do not lose this.")
    Path("study").mkdir()
    Path("study/results.csv").write_text("smoker,ill,well\nyes,300,200\nno,160,340\n")
    Path("known.toml").write_text('[[knowledge]]\nuse = "knowledge.file"\npath = "study/results.csv"\n')
    Path("study.toml").write_text(
        '[nodes.comparison]\nuse = "evaluate.compare"\ndata = { use = "data.table", path = "train.csv" }\n'
        'classifiers = ["model"]\n[nodes.model]\nuse = "classifier.lusi"\n'
        'knowledge = [{ use = "knowledge.file", path = "known.toml" }]\n'
    )
    return X.assign(outcome=y)


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([*FIT, "--knowledge", "known.toml", "--left-out", "study/results.csv"], "is an input"),
        ([*FIT, "--left-out", "new.csv"], "is a data set"),
        ([*FIT, "--left-out", "notes.txt"], "is not a table"),
        ([*FIT, "--resolved", "new.csv"], "is not a pipeline"),
        ([*FIT, "--resolved", "model.lusi"], "is a lusi-engine model"),
        ([*PREDICT, "-o", "backup"], "is a lusi-engine model"),
        ([*PREDICT, "-o", "train.csv"], "is a data set"),
        ([*PREDICT, "-o", "other.lusi"], "the output is .csv"),
        (["run", "study.toml", "--out", "study", "--no-cache"], "is an input"),
        ([*FIT, "--unlabelled", "new.csv", "--unlabelled", "train.csv"], "--unlabelled takes one value"),
        ([*FIT, "-o", "second.lusi"], "-o takes one value"),
        ([*FIT, "--with", "gamma=2"], "--with sets gamma twice"),
        ([*FIT, "--costs", "ill=2", "--costs", "ill=3"], "--costs sets ill twice"),
        ([*FIT, "--target", "outcome", "--read", "target=smoker"], "both set target"),
    ],
)
def test_a_destructive_or_ambiguous_command_changes_no_file(table, capsys, command, message):
    before = read_files()
    assert main(command) == 2
    assert message in capsys.readouterr().err
    assert read_files() == before


def test_an_earlier_output_is_replaced(table):
    for _ in range(2):
        assert not main([*PREDICT, "-o", "scored", "--carry", "age", "--carry", "smoker"])
        assert not main([*FIT, "--resolved", "resolved", "--left-out", "left_out.csv"])


def test_each_class_is_rejected_for_regression(table, capsys):
    LUSIRegressor(**FAST_PARAMETERS).fit(table[["smoker"]], table.age).save("model.lusi")
    assert main([*PREDICT, "--coverage", "0.9", "--each-class"]) == 2
    assert "only to classification" in capsys.readouterr().err


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="Windows has no SIGHUP.")
def test_sighup_removes_the_partial_output(table, monkeypatch):
    before, handler = read_files(), signal.signal(signal.SIGHUP, signal.SIG_DFL)
    monkeypatch.setattr(predict, "append_carried_columns", lambda *_: os.kill(os.getpid(), signal.SIGHUP))
    try:
        assert main([*PREDICT, "-o", "out.csv"]) == 1
    finally:
        signal.signal(signal.SIGHUP, handler)
    assert read_files() == before


@pytest.mark.parametrize(
    "serialise",
    [
        lambda frame: frame.to_csv(index=False).encode(),
        lambda frame: gzip.compress(frame.to_csv(index=False, sep="\t").encode()),
        lambda frame: frame.to_json(orient="records", lines=True).encode(),
        lambda frame: frame.to_json(orient="records", indent=2).encode(),
        lambda frame: frame.to_parquet(),
    ],
    ids=["csv", "gzip", "jsonl", "json", "parquet"],
)
def test_predict_reads_standard_input(table, monkeypatch, capsys, serialise):
    assert not main(PREDICT)
    expected = capsys.readouterr().out
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(serialise(pd.read_csv("new.csv")))))
    assert not main(["predict", "model.lusi", "-"])
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize(("content", "message"), [(b"", "is empty"), (b"age\n1\n", "standard input")])
def test_invalid_standard_input_is_named(table, monkeypatch, capsys, content, message):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert main(["predict", "model.lusi", "-"]) == 2
    assert message in capsys.readouterr().err


def test_compare_reports_the_refit_and_the_saved_score_of_a_loaded_model(table):
    X, y = table[["age", "smoker"]], np.where(table.age > 0, "well", "ill")
    model, split = load_model("model.lusi"), {"use": "split.kfold", "folds": 2}
    summary = notebook.compare(X, y, {"deployed": model}, split=split).summary
    assert "deployed was refitted" in summary and f"error {1 - model.score(X, y):.2%}" in summary
