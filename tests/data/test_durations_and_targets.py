"""Durations as features, short texts, and targets that are durations, dates or small counts."""

import io

import numpy as np
import pandas as pd
import pytest

from lusi_engine import ComponentClassifier, ComponentRegressor, load_model
from lusi_engine.estimators.inputs import build_dataset, convert_to_rows
from lusi_plugins.data.table import TableFile

ROW_COUNT = 120
LOAD = np.random.default_rng(0).normal(size=ROW_COUNT).round(3)
X = pd.DataFrame({"load": LOAD})
SECONDS = (3600 + 600 * LOAD).round()
RIDGE = {"use": "classifier.lusi", "kernel": {"use": "kernel.rbf", "delta": 0.1}, "gamma": 1e-3}


def format_race_time(seconds):
    return f"{seconds // 3600:.0f}:{seconds // 60 % 60:02.0f}:{seconds % 60:02.0f}".removeprefix("0:")


def parse_column(cells, name="c"):
    labels = np.arange(len(cells)) % 2
    return build_dataset(ComponentClassifier(), pd.DataFrame({"x": labels, name: cells}), labels).rows


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["58:41", "1:02:03", "7:05"], [3521, 3723, 425]),
        (["2:30.125", "1:59.5", "2:01"], [150.125, 119.5, 121]),
        (["9:30", "14:20", "18:00:30"], [34_200, 51_600, 64_830]),
        (["37:30", "8:15"], [135_000, 29_700]),
        (["1 days 01:00:00", "0 days 00:00:01.500000", "-1 days +23:00:00"], [90_000, 1.5, -3600]),
        (["2 days, 0:00:05", "-0:01:00"], [172_805, -60]),
        (["1h 30m", "45m", "2 hours 5 min", "-", "30s"], [5400, 2700, 7500, np.nan, 30]),
        (["PT1H2M3S", "P1DT1H", "PT90M"], [3723, 90_000, 5400]),
    ],
)
def test_durations_are_seconds(cells, expected):
    np.testing.assert_array_equal(parse_column(cells)["c"], expected)


def test_a_single_unit_is_not_converted():
    assert parse_column([f"{minutes} min" for minutes in range(0, 90, 3)])["c"].tolist() == [*range(0, 90, 3)]


@pytest.mark.parametrize(
    ("training", "later", "expected"),
    [
        (list(map(format_race_time, SECONDS)), ["58:41"], [3521]),
        (pd.to_timedelta(SECONDS, unit="s"), ["58:41", "1:02:03"], [3521, 3723]),
        (["9:30", "14:20"] * 60, ["9:30", "1:02:03"], [34_200, 3723]),
    ],
)
def test_the_unit_of_the_fit_applies_to_later_rows(training, later, expected):
    model = ComponentClassifier({"use": "classifier.logistic"}).fit(pd.DataFrame({"c": training}), LOAD > 0)
    assert convert_to_rows(model, model.model_, pd.DataFrame({"c": later}))["c"].tolist() == expected


@pytest.mark.parametrize(
    "target",
    [
        pd.to_timedelta(SECONDS, unit="s").astype("m8[ms]"),
        pd.Series(pd.to_timedelta(SECONDS, unit="s")).astype("m8[ns]").mask(LOAD[0] == LOAD),
        list(map(format_race_time, SECONDS)),
    ],
)
def test_durations_are_predicted_as_durations(target, tmp_path):
    ComponentRegressor(RIDGE).fit(X, target).save(tmp_path / "m.lusi")
    model = load_model(tmp_path / "m.lusi")
    assert model.predict(X) / np.timedelta64(1, "s") == pytest.approx(SECONDS, rel=0.03)
    assert model.predict_interval(X).dtype.kind == "m" and model.score(X, target) > 0.99


@pytest.mark.parametrize("time_zone", [None, "UTC"])
def test_dates_are_predicted_as_dates(time_zone):
    dates = pd.Timestamp("2024-06-01") + pd.to_timedelta((30 * LOAD).round(), unit="D")
    predictions = ComponentRegressor(RIDGE).fit(X, dates.tz_localize(time_zone)).predict(X)
    assert np.abs(predictions - dates.to_numpy()).max() < np.timedelta64(4, "D")


def test_the_commands_write_durations_and_dates(write_file, run_cli):
    dates = pd.Timestamp("2024-06-15") + pd.to_timedelta((30 * LOAD).round(), unit="D")
    for target, parse, expected in (
        (list(map(format_race_time, SECONDS)), lambda cells: parse_column(cells)["c"], SECONDS),
        (dates.strftime("%d/%m/%Y"), lambda cells: (pd.to_datetime(cells) - dates).dt.days + 100, 100),
    ):
        path = write_file(X.assign(finish=target))
        run_cli("fit", path, "-o", "m.lusi", "--classifier", "classifier.ridge")
        printed = run_cli("predict", "m.lusi", path)
        assert np.asarray(parse(pd.read_csv(io.StringIO(printed.out)).prediction)) == pytest.approx(
            expected, rel=0.03
        )
        assert "rmse" in printed.err


@pytest.mark.parametrize(
    ("name", "max_value", "is_regression"),
    [
        ("claim_count", 3, True),
        ("n_visits", 2, True),
        ("n_visits", 1, False),
        ("y", 99, True),
        ("y", 3, False),
        ("class", 99, False),
    ],
)
def test_small_counts_are_regression_targets(name, max_value, is_regression, write_file):
    counts = np.random.default_rng(1).poisson(np.exp(0.3 + 0.6 * LOAD)).clip(max=max_value)
    assert TableFile(write_file(X.assign(**{name: counts}))).load().has_classes != is_regression


@pytest.mark.parametrize(
    ("name", "words", "separator", "is_text"),
    [
        ("c", ["Red", "Steel", "Basic", "Kettle", "Pan", "Hose", "Rake", "Slim", "Blue"], " ", True),
        (
            "product_name",
            ["Red", "Steel", "Basic", "Kettle", "Pan", "Hose", "Rake", "Slim", "Blue"],
            " ",
            True,
        ),
        ("customer", ["Ann", "Lee", "Jo", "Kim", "Ray", "Eve", "Max", "Ida", "Ben"], " ", False),
        ("c", ["今天", "外卖", "米饭", "面条", "包装", "好吃", "满意", "失望", "太慢"], "", True),
        ("c", ["とても", "良い", "悪い", "店", "です", "ない", "味が", "遅い", "早い"], "", True),
        ("姓名", ["欧阳", "司马", "子涵", "浩然", "雨桐", "一诺", "欣怡", "宇轩", "梓萱"], "", False),
    ],
)
def test_short_phrases_are_text_and_names_are_not(name, words, separator, is_text):
    cells = [separator.join(row) for row in np.random.default_rng(0).choice(words, (ROW_COUNT, 3))]
    kinds = {column.name: column.kind for column in parse_column(cells, name).columns}
    assert kinds.get(name) == ("text" if is_text else None)
