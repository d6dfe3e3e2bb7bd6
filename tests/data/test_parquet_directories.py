"""A directory of Parquet files as one table."""

import pickle

import numpy as np
import pandas as pd
import pytest

from lusi_engine import LusiError
from lusi_plugins.data.table import TableFile


@pytest.fixture
def write_directory(tmp_path):
    """Return a function that writes frames as the parts of one table."""

    def write_parts(*frames):
        (path := tmp_path / "parts").mkdir()
        (path / "_SUCCESS").touch()
        (path / ".part-0.parquet").write_text("not a part")
        for index, frame in enumerate(frames):
            frame.to_parquet(path / f"part-{index}.parquet", index=False, row_group_size=8)
        return path

    return write_parts


def test_the_parts_are_one_table(patients, write_directory, assert_matches_frame):
    assert_matches_frame(
        TableFile(write_directory(patients[:25], patients[:0], patients[25:])).load(), patients
    )


def test_a_part_may_hold_a_column_in_a_narrower_type(patients, write_directory):
    data = TableFile(write_directory(patients[:30], patients[30:].assign(age=30.5, city=None))).load()
    assert data.rows["age"].tolist() == [*patients.age[:30], *[30.5] * 30]
    assert data.rows["city"].tolist() == [*patients.city[:30], *[""] * 30]


def test_partitions_are_columns(patients, tmp_path):
    patients.loc[3, "city"] = None
    patients.to_parquet(tmp_path / "parts", partition_cols=["city", "outcome"])
    data = TableFile(tmp_path / "parts").load()
    actual = zip(data.rows["balance"], data.rows["city"], data.classes[data.labels], strict=True)
    assert set(actual) == set(zip(patients.balance, patients.city.fillna(""), patients.outcome, strict=True))


@pytest.mark.parametrize("block_rows", [3, 16, 100])
def test_a_stream_has_every_row_once_and_detects_a_change(block_rows, patients, write_directory):
    path = write_directory(patients[:25], patients[25:])
    data = TableFile(path, stream=True, sample_rows=20, block_rows=block_rows).load()
    rest = [pickle.loads(pickle.dumps(shard)).read().rows["balance"] for shard in data.shards[::-1]]
    assert sorted(np.concatenate([data.rows["balance"], *rest])) == sorted(patients.balance)
    patients[:20].to_parquet(path / "part-0.parquet", index=False)
    with pytest.raises(LusiError, match="changed while"):
        data.shards[0].read()


def test_an_error_names_its_part(patients, write_directory):
    with pytest.raises(LusiError, match=r"row 1 of part-1\.parquet: column 'glucose'"):
        TableFile(write_directory(patients[:30], patients[30:].assign(glucose=np.inf))).load()


def test_a_directory_that_is_not_one_table_is_rejected(patients, write_directory):
    path = write_directory(patients, patients.drop(columns="age"))
    with pytest.raises(LusiError, match="has other columns"):
        TableFile(path).load()
    (path / "_delta_log").mkdir()
    with pytest.raises(LusiError, match="deleted rows"):
        TableFile(path).load()
    with pytest.raises(LusiError, match="no Parquet files"):
        TableFile(path / "_delta_log").load()


def test_the_commands_read_a_directory_and_do_not_overwrite_its_files(patients, write_directory, run_cli):
    path = write_directory(patients[:30], patients[30:])
    assert (
        "2 Parquet files" in run_cli("fit", path, "--classifier", "classifier.logistic", "-o", "m.lusi").out
    )
    run_cli("predict", "m.lusi", path, "--carry", "balance", "-o", "scored.csv")
    assert pd.read_csv("scored.csv").balance.tolist() == patients.balance.tolist()
    assert (
        "another directory"
        in run_cli("predict", "m.lusi", path, "-o", path / "part-0.parquet", expected_status=2).err
    )
