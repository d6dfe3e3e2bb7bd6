"""Tests of the types and errors that Arrow, pandas, polars, Pillow, calamine and zipfile produce."""

import subprocess
import sys
import uuid
import zipfile
from datetime import date, datetime, time, timedelta

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from lusi_engine import ComponentClassifier, ComponentRegressor, LusiError
from lusi_engine.estimators.inputs import _validate_table, parse_class_labels
from lusi_engine.parsing.frames import parse_frame
from lusi_plugins.data.formats import spreadsheet
from lusi_plugins.data.formats.spreadsheet import _make_typed_column
from lusi_plugins.data.images import _read_images
from lusi_plugins.data.table import TableFile

ROW_COUNT = 30
LABELS = ["no", "yes"] * (ROW_COUNT // 2)
IDENTIFIERS = [uuid.UUID(int=index % 3) for index in range(ROW_COUNT)]


def read_column(values):
    """Return the rows of a frame with `values` in the column `value`, and one numeric column."""
    if isinstance(values, pa.Array):
        values = pd.arrays.ArrowExtensionArray(values)
    return parse_frame(pd.DataFrame({"x": np.linspace(0, 1, len(values)), "value": values}))


@pytest.mark.parametrize("frequency", ["M", "Q-MAR", "h"])
@pytest.mark.parametrize("is_partitioned", [False, True])
def test_parquet_periods_are_read_as_start_times(tmp_path, frequency, is_partitioned):
    periods = pd.Series(pd.period_range("2021-03-01", periods=ROW_COUNT, freq=frequency)).shift()
    (directory := tmp_path / "parts").mkdir()
    pd.DataFrame({"value": periods, "label": LABELS}).to_parquet(path := directory / "table.parquet")
    actual = TableFile(directory if is_partitioned else path).load().rows["value"]
    np.testing.assert_array_equal(actual, (periods.dt.start_time - pd.Timestamp(0)).dt.total_seconds())
    np.testing.assert_array_equal(actual, read_column(periods)["value"])


def test_parquet_periods_are_dates_before_pandas_registers_its_extension_type(tmp_path):
    periods = pd.period_range("1971-01", periods=ROW_COUNT, freq="M")
    pd.DataFrame({"value": periods, "label": LABELS}).to_parquet(path := tmp_path / "table.parquet")
    script = (
        f"import pathlib, sys; from {TableFile.__module__} import {TableFile.__name__} as Source; "
        "print(int(Source(pathlib.Path(sys.argv[1])).load().rows.values[0, 0]))"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script, path], timeout=120)) == 365 * 86_400


@pytest.mark.parametrize(
    ("extension_array", "base_array"),
    [
        (pa.array([0, 1, 5] * 10, pa.int8()).cast(pa.bool8()), pa.array([False, True, True] * 10)),
        (pa.array([value.bytes for value in IDENTIFIERS], pa.uuid()), pa.array(map(str, IDENTIFIERS))),
    ],
    ids=["bool8", "uuid"],
)
def test_scalar_extension_types_are_read_as_their_base_types(tmp_path, extension_array, base_array):
    table = pa.table({"extension": extension_array, "base": base_array, "label": LABELS})
    pq.write_table(table, path := tmp_path / "table.parquet")
    rows = TableFile(path).load().rows
    np.testing.assert_array_equal(rows["extension"], rows["base"])
    np.testing.assert_array_equal(read_column(extension_array)["value"], read_column(base_array)["value"])


@pytest.mark.parametrize(
    ("array", "equivalent"),
    [
        (pa.array(["a", "b", "b"] * 10, pa.string_view()), ["a", "b", "b"] * 10),
        (pa.array([7, 1, None] * 10).dictionary_encode(), pd.Categorical([7, 1, None] * 10)),
        (pa.array(["b", "a", None] * 10).dictionary_encode(), pd.Categorical(["b", "a", None] * 10)),
        (pa.array([True, False, None] * 10), pd.array([True, False, None] * 10)),
        (pa.array([1.5, 2.5, None] * 10), [1.5, 2.5, np.nan] * 10),
        (pa.array([date(2024, 1, 5), None] * 15), pd.to_datetime(["2024-01-05", None] * 15)),
    ],
)
def test_arrow_backed_column_equals_its_pandas_equivalent(array, equivalent):
    actual, expected = read_column(array), read_column(equivalent)
    assert actual.columns == expected.columns
    np.testing.assert_array_equal(actual.values, expected.values)


@pytest.mark.parametrize("value", [[1.5], {"field": "a"}, b"\xff"], ids=["list", "struct", "binary"])
def test_arrow_backed_non_scalar_column_is_excluded(value):
    assert read_column(pa.array([value] * ROW_COUNT)).names == ["x"]


def test_lone_surrogate_raises_an_error_that_names_the_column():
    with pytest.raises(LusiError, match="Column 'value' contains the lone surrogate"):
        read_column(pd.Series(["a", "b\udc80"] * 15, dtype=object))


@pytest.mark.parametrize("dtype", [float, int, bool, "U3", object, "M8[D]", [("field", float)]])
def test_masked_cells_are_missing(dtype):
    values = np.ones(3 if isinstance(dtype, list) else (3, 1), int).astype(dtype)
    masked = np.ma.masked_array(values, np.reshape([False, True, False], values.shape))
    assert np.ravel(pd.isna(_validate_table(None, masked, None))).tolist() == [False, True, False]


@pytest.mark.parametrize("make_labels", [pl.Series, pa.array, lambda values: pd.array(values, "Int64")])
def test_nullable_integer_labels_keep_their_exact_values(make_labels):
    labels, is_labelled = parse_class_labels(make_labels([2**53, None, 2**53 + 1]))
    assert (labels.tolist(), is_labelled.tolist()) == ([2**53, 2**53 + 1], [True, False, True])


def test_masked_labels_are_unlabelled_rows():
    labels, is_labelled = parse_class_labels(np.ma.masked_equal([3, -999, 4], -999))
    assert (labels.tolist(), is_labelled.tolist()) == ([3, 4], [True, False, True])


def test_regressor_score_skips_unlabelled_rows():
    X = np.random.default_rng(0).normal(size=(ROW_COUNT, 2))
    y, weights = X[:, 0] + X[:, 1] ** 2, np.arange(1.0, ROW_COUNT + 1)
    y[:4] = np.nan
    model = ComponentRegressor({"use": "classifier.ridge"}).fit(X, y)
    error = np.average((model.predict(X) - y)[4:] ** 2, weights=weights[4:])
    expected = 1 - error / np.cov(y[4:], aweights=weights[4:], ddof=0)
    assert model.score(X, y, weights) == pytest.approx(expected)


def test_deep_parameters_round_trip_through_set_params():
    model = ComponentClassifier({"use": "classifier.lusi", "predicates": [{"use": "predicate.moments"}]})
    parameters = model.set_params(classifier__predicates__0__order=2).get_params()
    assert parameters["classifier__predicates__0__order"] == 2
    assert ComponentClassifier().set_params(**parameters).get_params() == parameters


def test_corrupt_zstandard_member_raises_a_lusi_error(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "table.zip", "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("table.csv", "x,label\n1,no\n2,yes\n")
    path.write_bytes(path.read_bytes().replace(b"\x28\xb5\x2f\xfd", bytes(4)))  # The frame's magic number.
    with pytest.raises(LusiError, match="Cannot read"):
        TableFile(path).load()


@pytest.mark.parametrize("suffix", ["png", "webp", "jpg"])
@pytest.mark.parametrize("exif", [b"not a TIFF", b"MM\0*", b"II*\0\x08\0\0\0\x05\0"])
def test_corrupt_exif_data_is_ignored(tmp_path, suffix, exif):
    image = Image.linear_gradient("L").resize((8, 6))
    image.save(corrupt_path := tmp_path / f"corrupt.{suffix}", exif=b"Exif\0\0" + exif)
    image.save(valid_path := tmp_path / f"valid.{suffix}")
    np.testing.assert_array_equal(*_read_images([corrupt_path, valid_path], None))


def test_transparent_pixels_of_a_16_bit_png_are_white(tmp_path):
    Image.fromarray(np.array([[257, 514]], np.uint16)).save(path := tmp_path / "image.png", transparency=514)
    assert _read_images([path], None).tolist() == [[[1, 255]]]


@pytest.mark.parametrize("epoch", [datetime(1899, 12, 30), datetime(1904, 1, 1)])
def test_spreadsheet_durations_of_a_day_or_more_are_read_as_seconds(tmp_path, epoch):
    workbook, durations_in_days = openpyxl.Workbook(), [0.25, 0.5, 1, 1.5, 70.25] * 6
    workbook.epoch = epoch
    workbook.active.append(["duration", "label"])
    for row_number, row in enumerate(zip(durations_in_days, LABELS, strict=True), 2):
        workbook.active.append(row)
        workbook.active.cell(row_number, 1).number_format = "h:mm"
    workbook.save(path := tmp_path / "table.xlsx")
    assert TableFile(path).load().rows["duration"].tolist() == [86_400 * days for days in durations_in_days]


def test_recent_date_among_times_is_not_a_duration():
    assert _make_typed_column([time(6), date(2024, 1, 5), timedelta(1)]).type == pa.string()


def test_sheet_over_the_memory_budget_is_rejected_before_it_is_loaded(tmp_path, monkeypatch):
    workbook = openpyxl.Workbook()
    workbook.active["B2"], workbook.active["CW10001"] = "first", "last"
    workbook.active["ZZ90000"].number_format = "0.0"  # An empty cell does not extend the range.
    workbook.save(path := tmp_path / "table.xlsx")
    monkeypatch.setenv("LUSI_MEMORY_GB", "0.01")
    required_bytes = 10_000 * 100 * spreadsheet._CALAMINE_BYTES_PER_CELL
    with pytest.raises(LusiError, match=f"{required_bytes:,} bytes"):
        TableFile(path).load()
