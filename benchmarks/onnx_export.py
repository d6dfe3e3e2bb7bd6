"""The difference between each table's model and its ONNX export in onnxruntime.

2% of the test cells are missing, and 2% of the categories are unseen. onnxruntime has no build for Python
3.15, so
--onnxruntime-python names a Python 3.14 interpreter that has it.
"""

import argparse
import pickle
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import get_data_directory, print_rows, read_tables

from lusi_engine import LUSIClassifier, LUSIRegressor

ROW_COUNT = 1000  # For training, and for the test.
PERTURBED_FRACTION = 0.02


def measure_export(table: pd.DataFrame, compact: bool, interpreter: str) -> dict[str, Any]:
    table = table.sample(frac=1, random_state=0)
    is_regression = "value" in table
    y = table.pop("value" if is_regression else "class")
    model = (LUSIRegressor if is_regression else LUSIClassifier)(compact=compact)
    model.fit(table[:ROW_COUNT], y[:ROW_COUNT])
    test_rows, columns, random = table[-ROW_COUNT:].copy(), {}, np.random.default_rng(0)
    for column in model.model_.columns:
        is_missing, is_unseen = random.random((2, len(test_rows))) < PERTURBED_FRACTION
        values = test_rows[column.name]
        if column.kind == "category":
            values = values.astype(object).mask(is_unseen, "unseen").mask(is_missing)
            columns[column.name] = values.fillna("").astype(str).tolist()
        else:
            values = values.astype(float).mask(is_missing)
            columns[column.name] = values.tolist()
        test_rows[column.name] = values
    expected = model.predict(test_rows) if is_regression else model.predict_proba(test_rows)
    with tempfile.TemporaryDirectory() as directory:
        model.export(path := Path(directory) / "model.onnx")
        command = [interpreter, str(Path(__file__).with_name("run_onnxruntime.py"))]
        output = subprocess.check_output(command, input=pickle.dumps((str(path), columns)))
        kilobytes = path.stat().st_size / 1000
    actual, seconds = pickle.loads(output)
    return {
        "difference": f"{np.abs(actual - expected).max() / (y.std() if is_regression else 1):.1e}",
        "kilobytes": round(kilobytes),
        "microseconds per row": round(1e6 * seconds / len(test_rows)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["business", "regression", "tabular"])
    parser.add_argument("--compact", action="store_true", help="export distilled models")
    parser.add_argument("--onnxruntime-python", default="python3.14", help="an interpreter with onnxruntime")
    options = parser.parse_known_args()[0]
    warnings.simplefilter("ignore")
    print_rows(
        [
            {"table": name, **measure_export(table, options.compact, options.onnxruntime_python)}
            for name, table in read_tables(get_data_directory(), options.kind).items()
        ]
    )


if __name__ == "__main__":
    main()
