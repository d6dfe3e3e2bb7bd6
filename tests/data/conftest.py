import numpy as np
import pandas as pd
import pytest

from lusi_engine.cli import main


@pytest.fixture
def patients():
    random, count = np.random.default_rng(0), 60
    glucose = random.normal(120, 30, count).round(1)
    return pd.DataFrame(
        {
            "age": random.integers(20, 80, count),
            "glucose": glucose,
            "balance": random.normal(0, 3000, count).round(2),
            "city": random.choice(["São Paulo", "New York, NY", "Oslo"], count),
            "visit": pd.date_range("2024-01-05", periods=count, freq="5D").strftime("%Y-%m-%d"),
            "outcome": np.where(glucose + random.normal(0, 15, count) > 120, "ill", "well"),
        }
    )


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text, bytes or a frame to a file and returns its path."""

    def write_content(content, name="table.csv"):
        content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_content


@pytest.fixture
def assert_matches_frame():
    """Return a function that compares a data set with the frame that its file was written from."""

    def check_dataset(data, frame):
        assert data.rows.names == list(frame.columns[:-1])
        assert data.classes[data.labels].tolist() == frame.iloc[:, -1].tolist()
        for name in data.rows.names:
            if name == "visit":
                days = pd.to_datetime(frame[name]) - pd.Timestamp(0)
                np.testing.assert_array_equal(data.rows[name], days.dt.total_seconds())
            else:
                np.testing.assert_array_equal(data.rows[name], frame[name].to_numpy())

    return check_dataset


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command in tmp_path, checks its exit status and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, expected_status=0):
        actual_status = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert actual_status == expected_status, printed.err
        return printed

    return run_command
