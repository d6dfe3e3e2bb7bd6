"""Detection of identifier columns, and of features that only resemble identifiers."""

import numpy as np
import pandas as pd
import pytest
from model_files import read_members

from lusi_engine import LUSIClassifier
from lusi_engine.data.rows import stack_rows
from lusi_engine.estimators.inputs import build_dataset
from lusi_plugins.data.table import TableFile

ROWS = 300
random = np.random.default_rng(0)
SHUFFLED = random.permutation(ROWS)
WORDS = np.array(
    [
        "the",
        "a",
        "card",
        "was",
        "late",
        "and",
        "my",
        "parcel",
        "never",
        "came",
        "so",
        "please",
        "send",
        "money",
        "back",
        "today",
    ]
)


@pytest.mark.filterwarnings("ignore:.*row numbers")
@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("No", np.delete(np.arange(ROWS + 1), 100), "identifier"),
        ("k", SHUFFLED, "identifier"),
        ("k", random.choice(5 * ROWS, ROWS, replace=False), "identifier"),
        ("patient_id", SHUFFLED // 6 * 7 + 1000, "identifier"),
        ("Subject", [f"S{i // 20}" for i in SHUFFLED], "identifier"),
        ("customerNo", SHUFFLED // 10, "identifier"),
        ("plot_id", [f"p{i // 2}" for i in SHUFFLED], "identifier"),
        ("who", [f"Smith{i}, Mr. John Henry" for i in SHUFFLED], "identifier"),
        ("income", random.choice(10**6, ROWS, replace=False), "number"),
        ("dose", SHUFFLED * 5, "number"),
        ("year", SHUFFLED + 1700, "number"),
        ("patient_age", SHUFFLED // 6, "number"),
        ("shop", [f"s{i}" for i in random.integers(250, size=ROWS)], "category"),
        ("store_id", SHUFFLED // 2, "category"),
        ("card", SHUFFLED % 4 + 2**60, "category"),
        ("subject", np.resize(WORDS, ROWS), "category"),
        ("complaint", [" ".join(random.choice(WORDS, 5)) for _ in SHUFFLED], "text"),
    ],
)
def test_a_column_is_the_same_in_a_file_and_in_a_frame(name, cells, expected, write_file):
    X, y = pd.DataFrame({"x": np.sin(SHUFFLED), name: cells}), SHUFFLED % 2
    for data in (TableFile(write_file(X.assign(y=y))).load(), build_dataset(LUSIClassifier(), X, y)):
        rows = data.aside if expected == "identifier" else data.rows
        column = rows.columns[rows.get_column_index(name)]
        assert ("identifier" if column.identifier else column.kind) == expected
        assert rows[name].tolist() == [str(cell) if column.is_coded else cell for cell in cells]


def test_row_numbers_in_an_array_are_excluded_with_a_warning_unless_overridden():
    X, y = np.column_stack([np.sin(SHUFFLED), np.arange(ROWS)]), np.arange(ROWS) > 150
    model = LUSIClassifier(kernel={"use": "kernel.rbf", "delta": 0.5}, gamma=1.0)
    with pytest.warns(UserWarning, match="'x1' seems to hold row numbers.*kinds="):
        assert model.fit(X, y).score(X, y) < 0.7
    assert model.set_params(kinds={1: "number"}).fit(X, y).score(X, y) > 0.95
    assert (
        model.set_params(kinds=None).fit(X[:, 1:], y).score(X[:, 1:], y) > 0.95
    )  # There is no other column.


def test_free_text_keeps_its_texts_when_stacked_and_never_reaches_a_model_file(tmp_path):
    X = pd.DataFrame(
        {"x": np.sin(SHUFFLED[:40]), "note": [f"my secret number is {i} today" for i in range(40)]}
    )
    halves = [build_dataset(LUSIClassifier(), half, half.x > 0).rows for half in (X[:20], X[20:])]
    assert stack_rows(halves)["note"].tolist() == X.note.tolist()
    LUSIClassifier().fit(X, X.x > 0).save(tmp_path / "m.lusi")
    assert not any(
        b"my secret number is 7 today" in part for part in read_members(tmp_path / "m.lusi").values()
    )
