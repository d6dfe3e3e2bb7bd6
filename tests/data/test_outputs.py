import gzip
import signal

import numpy as np
import pandas as pd
import pytest

from lusi_engine.cli.table_writer import open_table_writer
from lusi_engine.fitting.model import Model


def test_a_gzip_output_records_the_uncompressed_name(tmp_path):
    with open_table_writer(path := tmp_path / "scored.csv.gz") as write:
        write({"prediction": np.array(["b"]), "p_a": np.array([0.25]), "p_b": np.array([0.75])})
    assert path.read_bytes()[10:].startswith(b"scored.csv\0")
    assert gzip.decompress(path.read_bytes()) == b"prediction,p_a,p_b\nb,0.25,0.75\n"


@pytest.mark.parametrize(("name", "read"), [("out.csv", pd.read_csv), ("out.parquet", pd.read_parquet)])
def test_values_stay_numbers(name, read, tmp_path):
    with open_table_writer(tmp_path / name) as write:
        write({"prediction": np.array([-1.5, 2.0]), "id": np.array(["x", "y"])})
    assert read(tmp_path / name).to_dict("list") == {"prediction": [-1.5, 2], "id": ["x", "y"]}


def test_a_terminated_prediction_leaves_no_file(patients, write_file, run_cli, tmp_path, monkeypatch):
    run_cli("fit", write_file(patients), "-o", "m.lusi", "--classifier", "classifier.logistic")
    before, probabilities = set(tmp_path.iterdir()), Model.probabilities

    def raise_sigterm_while_writing(model, rows):
        if set(tmp_path.iterdir()) != before:
            signal.raise_signal(signal.SIGTERM)
        return probabilities(model, rows)

    monkeypatch.setattr(Model, "probabilities", raise_sigterm_while_writing)
    assert "Interrupted" in run_cli("predict", "m.lusi", "table.csv", "-o", "out.csv", expected_status=1).err
    assert set(tmp_path.iterdir()) == before and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
