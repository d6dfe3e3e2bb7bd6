"""SPSS, Stata, SAS and Feather files give the same data set as a CSV file of the same table."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest

from lusi_engine import LusiError
from lusi_engine.fitting.model import Model
from lusi_plugins.data.table import TableFile


def write_stream(frame, path):
    table = pa.Table.from_pandas(frame)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


WRITERS = {
    "table.sav": pyreadstat.write_sav,
    "table.zsav": lambda frame, path: pyreadstat.write_sav(frame, path, compress=True),
    "table.dta": pyreadstat.write_dta,
    "pandas.DTA": lambda frame, path: frame.astype({"city": "category"}).to_stata(
        path, write_index=False, version=118
    ),
    "table.xpt": pyreadstat.write_xport,
    "table.feather": lambda frame, path: frame.astype({"city": "category"}).to_feather(path, chunksize=7),
    "table.arrow": write_stream,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows(name, patients, tmp_path, assert_matches_frame):
    patients.loc[3, "glucose"] = np.nan
    WRITERS[name](patients.assign(visit=pd.to_datetime(patients.visit)), tmp_path / name)
    assert_matches_frame(TableFile(tmp_path / name).load(), patients)


@pytest.mark.parametrize("name", [*WRITERS, "table.por", "table.sas7bdat"])
def test_a_damaged_file_is_named(name, write_file):
    with pytest.raises(LusiError, match=name):
        TableFile(write_file(np.random.default_rng(0).bytes(3000), name)).load()


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_value_labels_and_declared_missing_values(suffix, tmp_path):
    def write_survey(frame, path):
        labels = {
            "region": {1: "north", 2: "NA"},
            "trust": {0: "none", 10: "full"},
            "vote": {0: "no", 1: "yes"},
        }
        if suffix == "sav":
            pyreadstat.write_sav(frame, path, variable_value_labels=labels, missing_ranges={"age": [99]})
        else:
            frame = frame.assign(age=frame.age.astype(object).replace(99, "a"))
            pyreadstat.write_dta(
                frame, path, variable_value_labels=labels, missing_user_values={"age": ["a"]}
            )
        return TableFile(path)

    survey = pd.DataFrame(
        {"region": [1, 2] * 11, "trust": [*range(11)] * 2, "age": [30, 99] * 11, "vote": [0, 1] * 11}
    )
    data = write_survey(survey, tmp_path / f"survey.{suffix}").load()
    assert data.classes.tolist() == ["no", "yes"] and data.rows["region"].tolist() == ["north", "NA"] * 11
    assert data.rows["trust"].tolist() == survey.trust.tolist()
    np.testing.assert_array_equal(data.rows["age"], [30, np.nan] * 11)
    model = Model(None, None, data.rows.columns, None, data.classes, data.target, data.reading)
    (batch,) = write_survey(survey[10:11], tmp_path / f"one.{suffix}").batches(model)
    assert batch.rows.values.tolist() == data.rows.values[10:11].tolist()
    codes = TableFile(tmp_path / f"survey.{suffix}", kinds={"region": "number"}).load().rows["region"]
    assert codes.tolist() == survey.region.tolist()
