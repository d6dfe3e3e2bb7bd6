import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli

from lusi_engine.parsing.frames import parse_frame
from lusi_engine.storage import read_model

QUICK = """
[nodes.quick]
use = "classifier.lusi"
kernel = { use = "kernel.rbf", delta = 0.2 }
gamma = 1.0
"""


@pytest.fixture
def run_fit(run_cli, write_file):
    def run_command(content, *options):
        write_file(QUICK, "quick.toml")
        return run_cli(
            "fit", write_file(content, "train.csv"), "--pipeline", "quick.toml", "-o", "m.lusi", *options
        )

    return run_command


@pytest.fixture
def run_predict(run_cli, write_file):
    def run_command(content, *options, name="new.csv"):
        printed = run_cli("predict", "m.lusi", write_file(content, name), *options).out
        return pd.read_csv(io.StringIO(printed), dtype=str, keep_default_na=False)

    return run_command


def test_a_file_becomes_a_model_and_predictions(patients, write_file, run_cli):
    output = run_cli(
        "fit", write_file(patients), "--target", "Outcome", "-o", "m.lusi", "--resolved", "r.toml"
    ).out
    for part in (
        "Numbers: age, glucose, balance.",
        "Dates: visit.",
        "city (3 levels)",
        "rows: error",
    ):
        assert part in output
    assert "log loss" in run_cli("predict", "m.lusi", "table.csv", "-o", "scored.csv").out
    scored = pd.read_csv("scored.csv")
    rows = parse_frame(patients.assign(visit=pd.to_datetime(patients.visit)))
    expected = read_model("m.lusi").probabilities(rows)
    assert list(scored) == ["prediction", "p_ill", "p_well"]
    np.testing.assert_allclose(scored[["p_ill", "p_well"]], expected, atol=1e-12)
    assert scored.prediction.tolist() == np.array(["ill", "well"])[expected.argmax(axis=1)].tolist()
    run_cli("fit", "--pipeline", "r.toml", "-o", "again.lusi")
    np.testing.assert_allclose(read_model("again.lusi").probabilities(rows), expected, atol=1e-9)


def test_columns_are_matched_by_name_in_any_block_or_format(patients, run_fit, run_predict):
    run_fit(patients)
    expected = run_predict(patients).p_ill.astype(float)
    other = patients.iloc[:, -2::-1].rename(columns=str.upper).assign(extra="x")
    outputs = [
        run_predict(other.to_csv(index=False, sep=";", decimal=","), "--block-rows", "7"),
        run_predict(other.to_parquet(), name="new.parquet"),
        run_predict(other.to_json(orient="records", lines=True), "--carry", "extra", name="new.jsonl"),
        pd.concat([run_predict(other[row : row + 1]) for row in range(3)]),
    ]
    for scored in outputs:
        np.testing.assert_allclose(scored.p_ill.astype(float), expected[: len(scored)], atol=1e-9)
    assert list(map(len, outputs)) == [60, 60, 60, 3]


def test_rows_with_unseen_categories_or_missing_values_are_predicted(patients, run_fit, run_predict):
    run_fit(patients)
    scored = run_predict(
        "id,age,glucose,balance,city,visit\n007,NA,150,?,Lima,\n,,,,,\n1.50,,90,0,,\n", "--carry", "ID,age"
    )
    assert (scored.id.tolist(), scored.age.tolist()) == (["007", "", "1.50"], ["NA", "", ""])
    assert scored.prediction[[0, 2]].tolist() == ["ill", "well"]


def test_a_column_is_read_as_the_kind_that_the_model_has(run_fit, run_predict):
    run_fit("zip,class\n" + "007,a\n7,b\nx,a\ny,b\nz,b\n" * 8)
    assert run_predict("zip\n007\n7\n").prediction.tolist() == ["a", "b"]


def test_the_model_saves_its_parse_options(patients, run_fit, run_predict):
    patients.loc[3, "age"] = -999
    days = pd.to_datetime(patients.visit).dt.strftime("%d/%m/%Y")
    run_fit(patients.assign(visit=days).to_csv(index=False, sep=";", decimal=","), "--gaps", "-999")
    terse = run_predict("age;glucose;balance;city;visit\n-999;120;1.234;Oslo;01/02/2024\n")
    assert terse.equals(run_predict("age,glucose,balance,city,visit\n,120,1234,Oslo,2024-02-01\n"))


def test_without_a_header_the_target_may_be_omitted(patients, run_fit, run_predict):
    frame = patients[["age", "outcome", "glucose"]].assign(code=[f"P{i}" for i in range(60)])
    run_fit(frame.to_csv(index=False, header=False), "--target", "2")
    with_target = run_predict(frame.to_csv(index=False, header=False))
    assert len(with_target) == 60 and with_target.equals(
        run_predict(frame.drop(columns="outcome").to_csv(index=False, header=False))
    )


def test_libsvm_rows_may_lack_features_and_labels(run_fit, run_predict):
    run_fit("+1 1:1 3:2\n-1 2:1\n" * 6)
    assert run_predict("2:1\n1:1 3:2 9:4\n", "--block-rows", "1").prediction.tolist() == ["-1", "+1"]


def test_formulas_stay_text_and_numbers_stay_numbers(patients, run_fit, run_predict):
    run_fit(patients.assign(outcome=patients.outcome.map({"ill": "=1+1", "well": "-1"})))
    texts = ["@SUM(A1)", "+3.5", "a\r=b", '=x"y']
    scored = run_predict(
        patients[:4].assign(**{"=note": texts}).to_csv(index=False, quoting=1), "--carry", "=note"
    )
    assert scored["'=note"].tolist() == ["'@SUM(A1)", "+3.5", "a\r=b", "'=x\"y"]
    assert set(run_predict(patients).prediction) == {"'=1+1", "-1"}


def test_output_formats(patients, run_fit, write_file, run_cli):
    run_fit(patients)
    write_file(patients.to_parquet(), "new.parquet")
    for name in ("o.parquet", "o.tsv.gz"):
        run_cli(
            "predict",
            "m.lusi",
            "new.parquet",
            "-o",
            name,
            "--carry",
            "age",
            "--carry",
            "city",
            "--block-rows",
            "25",
        )
    pd.testing.assert_frame_equal(pd.read_parquet("o.parquet"), pd.read_csv("o.tsv.gz", sep="\t"))


def test_scores_use_only_labelled_rows_and_leave_the_predictions_alone(
    patients, run_fit, write_file, run_cli
):
    run_fit(patients)
    patients.loc[:9, "outcome"], patients.loc[10, "outcome"] = "", "cured"
    printed = run_cli("predict", "m.lusi", write_file(patients))
    assert len(printed.out.splitlines()) == 61
    assert " 50 " in printed.err and "there are 1" in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict m.lusi few.csv -o old.csv", "lacks 2 of the model's 5 columns: 'age', 'city'"),
        ("predict m.lusi word.csv -o old.csv --block-rows 10", "line 62: column 'age' holds 'old'"),
        ("predict m.lusi shifted.csv", "the header has 5 names, and the rows have 6 cells"),
        ("predict m.lusi train.csv -o train.csv", "is an input"),
        ("predict m.lusi train.csv -o m.lusi", "is an input"),
        ("predict m.lusi train.csv -o out.xlsx", "the output is .csv"),
        ("predict m.lusi train.csv --carry cty", "Did you mean 'city'"),
        ("predict m.lusi absent.csv", "No such file"),
        ("fit train.csv -o train.csv", "is an input"),
        ("fit train.csv --pipeline quick.toml -o new.lusi --resolved quick.toml", "is an input"),
        ("fit train.csv -o absent/m.lusi", "directory is missing"),
        ("fit coded.csv -o new.lusi --target code", "Set --target to another column"),
        ("fit train.csv -o old.csv --kinds age=numbr", "Did you mean 'number'"),
        ("fit train.csv -o old.csv --size 8,8", "--size does not apply to data.table"),
        ("fit train.csv -o old.csv --encoding klingon", "no encoding 'klingon'"),
        ("fit train.csv -o old.csv --classifier svm", "no classifier 'svm'"),
        ("fit -o old.csv", "Name the DATA"),
        ("init train.csv -o old.csv", "exists"),
    ],
)
def test_an_error_is_reported_and_modifies_no_file(
    arguments, message, patients, run_fit, write_file, run_cli, tmp_path
):
    run_fit(patients)
    write_file("kept", "old.csv")
    write_file(patients.assign(code="P" + patients.index.astype(str)), "coded.csv")
    write_file(patients.drop(columns=["age", "city"]), "few.csv")
    write_file(patients.to_csv(index=False) + "old,1,1,Oslo,2024-01-01,ill\n", "word.csv")
    write_file("age,glucose,balance,city,visit\n50,120,5,10,Oslo,2024-01-01\n", "shifted.csv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in run_cli(*arguments.split(), expected_status=2).err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_init_writes_a_runnable_pipeline_whose_parse_options_fit_uses(patients, write_file, run_cli):
    write_file(patients.rename(columns={"age": 'a "b"\x1b = 1'}))
    run_cli("init", "table.csv", "--target", "OUTCOME", "--aside", "balance", "-o", "p.toml")
    text = Path("p.toml").read_text()
    data = {"use": "data.table", "path": "table.csv", "target": "outcome", "aside": ["balance"]}
    assert tomli.loads(text)["nodes"]["data"] == data
    for line in ("predicates", "[nodes.rule]", "use", "where"):
        text = text.replace(f"\n# {line}", f"\n{line}")
    write_file(text, "p.toml")
    quick = ("--set", "lusi.gamma=1.0", "--set", 'lusi.kernel={ use = "kernel.rbf", delta = 0.2 }')
    assert (
        "logistic" in run_cli("run", "p.toml", "--jobs", "1", "--set", "comparison.split.folds=2", *quick).out
    )
    run_cli(
        "fit",
        write_file(Path("table.csv").read_text(), "other.csv"),
        "--pipeline",
        "p.toml",
        "-o",
        "m.lusi",
        *quick,
    )
    model = read_model("m.lusi")
    assert "balance" not in [column.name for column in model.columns] and model.classifier.predicates


PLUGIN = '''
import attrs
import numpy as np
import lusi_engine
from lusi_engine.kinds import Classifier, Data, FittedClassifier

@attrs.frozen
class Shares(FittedClassifier):
    shares: tuple

    def probabilities(self, rows):
        return np.tile(self.shares, (len(rows), 1))

@attrs.frozen
class Prior(Classifier):
    """The class shares."""

    def fit(self, data):
        return Shares(tuple(data.targets().mean(axis=0).tolist()))

@attrs.frozen
class Letters(Data):
    """A row for each letter."""

    text: str
    times: int = 1

    def load(self):
        labels = np.array(list(self.text.removeprefix("letters:") * self.times))
        return lusi_engine.Dataset.of(lusi_engine.Rows(np.ones((len(labels), 1))), labels)

@lusi_engine.hookimpl
def lusi_components():
    return {"classifier.prior": Prior, "data.letters": Letters}

@lusi_engine.hookimpl
def lusi_defaults():
    return {"reader of letters:*": "data.letters"}
'''


def test_a_local_plugin_can_bring_a_classifier_and_a_reader(write_file, run_cli):
    plugin = ("--plugin", write_file(PLUGIN, "mine.py"))
    run_cli("fit", "letters:aaab", "--classifier", "classifier.prior", "-o", "m.lusi", *plugin)
    assert "--plugin" in run_cli("predict", "m.lusi", "letters:a", expected_status=2).err
    printed = run_cli("predict", "m.lusi", "letters:b", "--read", "times=2", *plugin).out
    assert printed == "prediction,p_a,p_b\n" + "a,0.75,0.25\n" * 2


def test_predicting_imports_no_slow_library(patients, run_fit, write_file):
    run_fit(patients)
    write_file(patients.drop(columns="outcome")[:1], "one.csv")
    script = (
        "import sys, lusi_engine.cli as cli; cli.main('predict m.lusi one.csv'.split()); print(*sys.modules)"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert printed.startswith("prediction,")
    assert not {"sklearn", "pandas", "matplotlib", "torch", "scipy.stats"} & set(printed.split())
