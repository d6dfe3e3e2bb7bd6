"""One table gives the same model in every file format and through every interface."""

import json

import numpy as np
import pandas as pd
import pytest

from lusi_engine import ComponentClassifier, LUSIClassifier, load_model
from lusi_engine.training import train
from lusi_plugins.data.table import TableFile

ROWS = 48
QUICK = {"kernel": {"use": "kernel.rbf", "delta": 0.01}, "gamma": 0.1}
COLUMNS = {
    "amount": lambda random: random.normal(0, 3000, ROWS).round(2),
    "count": lambda random: random.integers(9, size=ROWS),
    "town": lambda random: random.choice(["São Paulo", "New York, NY", 'Le "Port"'], ROWS),
    "zip": lambda random: random.choice(["02134", "01002", "A7030"], ROWS),
    "smoker": lambda random: random.random(ROWS) < 0.5,
    "seen": lambda random: pd.Timestamp("2021-01-13") + pd.to_timedelta(random.integers(900, size=ROWS), "D"),
    "ward_id": lambda random: random.choice([4, 9, 12], ROWS),
    "No": lambda random: random.permutation(ROWS) + 1,
    "patient_id": lambda random: random.permutation(ROWS) // 2 * 7 + 1000,
    "code": lambda random: [f"P{number}" for number in random.permutation(ROWS)],
    "unused": lambda random: np.full(ROWS, np.nan),
}


def generate_table(seed):
    """Return a table of random columns in random order, with missing values and a few unlabelled rows."""
    random = np.random.default_rng(seed)
    names = ["amount", *random.permutation(list(COLUMNS)[1:])[:7]]
    table = pd.DataFrame({name: COLUMNS[name](random) for name in random.permutation(names).tolist()})
    labels = np.where(table.amount + random.normal(0, 1000, ROWS) > 0, "yes", "no")
    for name in table.columns[random.random(len(names)) < 0.4]:
        table[name] = table[name].convert_dtypes().mask(random.random(ROWS) < 0.1)
    return table.assign(outcome=pd.Series(labels).mask(random.random(ROWS) < 0.05))


def to_records(table):
    return json.loads(table.to_json(orient="records", date_format="iso"))


def write_european_csv(table, path):
    amounts = table.amount.map("{:,.2f} €".format, na_action="ignore").str.translate(
        str.maketrans(",.", ".,")
    )
    table.assign(amount=amounts).to_csv(path, sep=";", decimal=",", date_format="%d.%m.%y", index=False)


FILES = {
    "plain.csv": lambda table, path: table.to_csv(path, index=False),
    "european.csv": write_european_csv,
    "table.tsv.gz": lambda table, path: table.to_csv(path, sep="\t", na_rep="NA", date_format="%d %b %Y"),
    "table.parquet": lambda table, path: table.to_parquet(path),
    "table.xlsx": lambda table, path: table.to_excel(path, index=False),
    "table.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True, date_format="iso"),
}
FRAMES = {
    "typed": lambda X: X,
    "nullable": lambda X: X.convert_dtypes(),
    "texts": lambda X: X.astype(object).map(str, na_action="ignore"),
    "records": to_records,
    "polars": lambda X: pytest.importorskip("polars").from_pandas(X),
}


@pytest.mark.parametrize("seed", range(3))
def test_any_table_gives_the_same_probabilities_through_every_format_and_interface(seed, run_cli, tmp_path):
    table = generate_table(seed)
    X, y = table.drop(columns="outcome"), table.outcome
    reference = LUSIClassifier(**QUICK).fit(X, y)
    expected = reference.predict_proba(X)
    assert expected[:, 1].std() > 0.05
    reference.save("python.lusi")

    for name, write in FILES.items():
        write(table, tmp_path / name)
        model = train(reference.model_.classifier, TableFile(tmp_path / name).load())
        actual = np.concatenate(
            [model.probabilities(batch.rows) for batch in TableFile(tmp_path / name).batches(model)]
        )
        np.testing.assert_allclose(actual, expected, atol=1e-7, err_msg=f"fitted on {name}")
        run_cli("predict", "python.lusi", name, "-o", "out.csv", "--block-rows", "20")
        np.testing.assert_allclose(
            pd.read_csv("out.csv")[["p_no", "p_yes"]], expected, atol=1e-7, err_msg=name
        )

    (tmp_path / "quick.toml").write_text(reference.to_toml())
    run_cli("fit", "european.csv", "--pipeline", "quick.toml", "-o", "command.lusi")
    from_command = load_model("command.lusi")
    views = {name: view(X) for name, view in FRAMES.items() if name != "polars" or seed == 0}
    views["read_csv"] = pd.read_csv("plain.csv").drop(columns="outcome")
    for name, view in views.items():
        for model in (ComponentClassifier(reference.model_.classifier).fit(view, y), reference, from_command):
            np.testing.assert_allclose(model.predict_proba(view), expected, atol=1e-7, err_msg=name)
    np.testing.assert_allclose(reference.predict_proba(X.to_numpy()), expected, atol=1e-7)
