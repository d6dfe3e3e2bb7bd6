"""Equivalent representations of the same data in real tables."""

import numpy as np
import pandas as pd
import pytest

from lusi_engine import ComponentClassifier, LusiError, LUSIRegressor, load_model
from lusi_engine.estimators.inputs import build_dataset, convert_to_rows
from lusi_engine.grouping.detection import assign_groups
from lusi_plugins.baselines.linear import Logistic
from lusi_plugins.data.table import TableFile

ROWS = 120
random = np.random.default_rng(0)
NOISE, AMOUNTS = random.normal(size=ROWS).round(3), random.choice(90_000, ROWS, replace=False) + 1000
DAYS = pd.Timestamp("2021-01-01") + pd.to_timedelta(random.choice(900, ROWS, replace=False), unit="D")
SECONDS = (DAYS - pd.Timestamp(0)).total_seconds().to_numpy()
SERIALS = (DAYS - pd.Timestamp("1899-12-30")).days
TRUTH = NOISE > 0


def make_frame(cells, name="c"):
    return pd.DataFrame({"x": NOISE, name: cells})


def fit_model(X, **parameters):
    return ComponentClassifier(Logistic(), **parameters).fit(X, TRUTH)


def parse_with_model(model, X, name="c"):
    return convert_to_rows(model, model.model_, X)[name].tolist()


@pytest.fixture
def load_file_and_frame(write_file):
    """Return a function that loads a table from a file and from a frame."""
    return lambda X: (
        TableFile(write_file(X.assign(y=TRUTH))).load(),
        build_dataset(ComponentClassifier(), X, TRUTH),
    )


@pytest.mark.parametrize("form", ["{}.-", "Fr. {},–", "R{}.00", "R {}", "S/ {}", "{} kg", "{}m²", "{} sq ft"])
def test_prices_and_measures_are_numbers(form, load_file_and_frame):
    for data in load_file_and_frame(make_frame([form.format(amount) for amount in AMOUNTS])):
        assert data.rows["c"].tolist() == AMOUNTS.tolist()


def test_a_unit_is_saved_and_another_is_rejected():
    model = fit_model(make_frame([f"{amount} kg" for amount in AMOUNTS]))
    assert parse_with_model(model, pd.DataFrame({"x": 0, "c": ["3kg", "4"]})) == [3, 4]
    with pytest.raises(LusiError, match="'c' holds '3 lb'"):
        model.predict([{"x": 0, "c": "3 lb"}])


@pytest.mark.parametrize("word", ["-", ".", "None", "n.a.", "unknown", "\\N"])
@pytest.mark.parametrize(("cells", "values"), [(AMOUNTS, AMOUNTS), (DAYS.strftime("%d/%m/%Y"), SECONDS)])
def test_a_placeholder_is_missing_among_numbers_and_dates(word, cells, values, load_file_and_frame):
    for data in load_file_and_frame(make_frame(np.where(NOISE > 1, word, np.array(cells, str)))):
        np.testing.assert_array_equal(data.rows["c"], np.where(NOISE > 1, np.nan, values))


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        *(
            ("c", DAYS.strftime(form))
            for form in (
                "%y-%m-%d",
                "%d. %m. %Y",
                "%Y年%m月%d日",
                "%b. %dth, %Y at 12:00 AM",
                "%Y%m%dT000000",
            )
        ),
        ("c", DAYS.strftime("%a %b %d 00:00:00 +0000 %Y")),
        ("c", DAYS.strftime("%d. %B %Y").str.replace("March", "März").str.replace("December", "déc.")),
        ("c", DAYS.strftime("%Y%m%d").astype(int)),
        ("Order Date", SERIALS),
        ("created_at", SECONDS * 1000),
    ],
)
def test_dates_in_words_and_in_numbers(name, cells, load_file_and_frame):
    for data in load_file_and_frame(make_frame(cells, name)):
        assert data.rows.columns[1].kind == "date" and data.rows[name].tolist() == SECONDS.tolist()


def test_numbers_for_a_model_of_dates_are_read_and_the_reverse_is_named():
    model = fit_model(make_frame(DAYS))
    assert (
        parse_with_model(model, make_frame(SERIALS))
        == parse_with_model(model, make_frame(SECONDS))
        == SECONDS.tolist()
    )
    with pytest.raises(LusiError, match=r"is a date, and the column is read as numbers.*kind date"):
        fit_model(make_frame(SERIALS)).predict(make_frame(DAYS))
    assert fit_model(make_frame(SERIALS, "sales_to_date")).model_.columns[1].kind == "number"


@pytest.mark.parametrize(
    ("levels", "later"),
    [
        (("Yes", "No"), (True, False)),
        (("t", "f"), ("Y", "N")),
        ((True, False), ("yes", "no")),
        (("São Paulo", "New York"), ("Sao Paulo", "new_york")),
        (("0.1", "0.2"), np.float32([0.1, 0.2])),
        (("Stone", "None"), ("Stone", None)),
        (("Stone", None), ("Stone", "None")),
    ],
)
def test_equivalent_categories_match(levels, later):
    kinds = {"c": "category"} if "0.1" in levels else None
    model = fit_model(X := make_frame(np.where(TRUTH, *levels)), kinds=kinds)
    np.testing.assert_array_equal(
        model.predict_proba(make_frame(np.where(TRUTH, *later))), model.predict_proba(X)
    )


def test_a_letter_among_other_levels_is_not_boolean():
    assert parse_with_model(
        fit_model(make_frame(np.resize(["N", "S", "E"], ROWS))), make_frame("no")[:1]
    ) == ["no"]
    with pytest.raises(LusiError, match="'F', which is not a number"):
        fit_model(make_frame(TRUTH)).predict(make_frame("F"))


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
        lambda X: X.to_dict("list"),
        lambda X: tuple(X.to_dict("records")),
        lambda X: X.to_records(index=False),
    ],
)
def test_anything_with_named_columns_is_a_table(convert):
    X = make_frame(np.resize(["u", "v", "w"], ROWS))
    np.testing.assert_allclose(fit_model(convert(X)).predict_proba(convert(X)), fit_model(X).predict_proba(X))


def test_an_absent_key_is_missing_unless_it_may_be_misspelt():
    model = fit_model(make_frame(np.resize(["u", "v", None], ROWS)))
    assert model.predict_proba([{"x": 1}]).tolist() == model.predict_proba({"x": 1, "c": None}).tolist()
    with pytest.raises(LusiError, match="lacks 1 of"):
        model.predict([{"x": 1, "see": "u"}])


def test_an_estimator_accepts_a_decimal_separator_and_a_date_format(tmp_path):
    X = pd.DataFrame({"c": np.resize(["1,250", "2,500"], ROWS), "d": "01/02/2024"})
    with pytest.raises(LusiError, match="Set `decimal`"):
        build_dataset(ComponentClassifier(), X, TRUTH)
    fit_model(X, decimal=",", date_format="%d/%m/%Y").save(tmp_path / "m.lusi")
    model = load_model(tmp_path / "m.lusi")
    assert parse_with_model(model, X[:2]) == [1.25, 2.5]
    assert parse_with_model(model, X[:1], "d") == [pd.Timestamp("2024-02-01").timestamp()]


def test_a_fold_without_the_rare_word_of_a_column_still_predicts():
    model = fit_model(make_frame(np.resize(["0", "1", "2"], ROWS)))
    with pytest.warns(
        UserWarning, match=r"'c' had only numbers at the fit, so '3\+' is treated as a missing value"
    ):
        assert model.predict([{"x": 2, "c": "3+"}]).tolist() == [True]


def test_y_as_text_is_read_as_in_a_file():
    X, prices = make_frame(AMOUNTS), ["", "NA", *(f"${amount:,}.00" for amount in AMOUNTS[2:])]
    assert (
        build_dataset(LUSIRegressor(), X, prices, is_regression=True).labels.tolist() == AMOUNTS[2:].tolist()
    )
    assert build_dataset(ComponentClassifier(), X, np.resize(["a", "b", ""], ROWS)).classes.tolist() == [
        "a",
        "b",
    ]


@pytest.mark.parametrize(
    ("name", "is_similar", "is_identifier"),
    [("ref", True, True), ("ref", False, False), ("shop", True, False)],
)
def test_codes_with_similar_rows_identify_individuals(name, is_similar, is_identifier):
    random = np.random.default_rng(0)
    individual_ids = random.permutation(400) // 5
    individual_means = random.normal(size=(80, 4))[individual_ids]
    X = pd.DataFrame(
        is_similar * individual_means + random.normal(0, 0.5, individual_means.shape)
    ).add_prefix("x")
    data = build_dataset(
        ComponentClassifier(), X.assign(**{name: [f"P-{i:04}" for i in individual_ids]}), individual_ids % 2
    )
    assert (name not in data.rows.names) == (assign_groups(data).groups is not None) == is_identifier


@pytest.mark.parametrize(
    ("name", "is_correlated", "are_classes"),
    [("y", True, False), ("y", False, True), ("score", False, False)],
)
def test_integers_from_zero_may_be_regression_targets(name, is_correlated, are_classes, write_file):
    y = np.random.default_rng(0).permutation(ROWS) // 4
    table = pd.DataFrame({"x": NOISE + is_correlated * y / 5, name: y})
    assert TableFile(write_file(table)).load().has_classes == are_classes


def test_nothing_is_printed_before_predict_stops(run_cli, write_file):
    X = make_frame(np.where(TRUTH, "male", "female"))
    run_cli("fit", write_file(X.assign(y=TRUTH)), "-o", "m.lusi", "--classifier", "classifier.logistic")
    new = write_file(X.assign(c=X.c.str[0]), "new.csv")
    printed = run_cli("predict", "m.lusi", new, "--read", "block_rows=20", expected_status=2)
    assert not printed.out and "Column 'c'" in printed.err


def test_a_last_row_of_sums_is_skipped_without_a_label(write_file):
    table = make_frame(AMOUNTS).assign(x=abs(NOISE), y=TRUTH)
    data = TableFile(write_file(table.to_csv(index=False) + f"{table.x.sum():.3f},{table.c.sum()},\n")).load()
    assert data.unlabelled is None and "Skipped 1 row of totals, from line 122." in data.notes


def test_an_index_is_excluded_but_a_rank_is_a_feature(load_file_and_frame):
    X = make_frame(NOISE.argsort().argsort(), "rank").set_index(AMOUNTS).reset_index()
    assert all(data.rows.names == ["x", "rank"] for data in load_file_and_frame(X))


def test_spreadsheet_quoted_codes_and_categorical_dates(load_file_and_frame):
    for data in load_file_and_frame(make_frame(pd.Categorical(DAYS.astype(str))).assign(code='="02134"')):
        assert data.rows["c"].tolist() == SECONDS.tolist() and data.rows["code"][0] == "02134"


def test_years_may_name_columns(write_file):
    table = pd.DataFrame({2019: NOISE, 2021: AMOUNTS % 9, "y": TRUTH})
    assert TableFile(write_file(table)).load().rows.names == ["2019", "2021"]
