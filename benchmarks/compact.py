"""Accuracy, speed and file size of `compact=True` against the full model, and its reported log loss."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import get_data_directory, measure_seconds, print_rows, read_tables

from lusi_engine import LUSIClassifier

ROWS, TEST_ROWS, COVERAGE = 4000, 3000, 0.9


def measure_model(table, compact):
    y = (X := table.sample(frac=1, random_state=0)).pop("class").astype(str).to_numpy(str)
    new, model = X[ROWS:][:TEST_ROWS], LUSIClassifier(compact=compact)
    fit = measure_seconds(partial(model.fit, X[:ROWS], y[:ROWS]))
    truth = y[ROWS:][:TEST_ROWS, None] == model.classes_
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory) / "model.lusi")
        size = path.stat().st_size
    return {
        "log_loss": -np.log((model.predict_proba(new) * truth).sum(axis=1).clip(1e-6)).mean(),
        "reported": model.details_["loo_log_loss"],
        "coverage": (model.predict_set(new, COVERAGE) & truth).any(axis=1).mean(),
        "fit_seconds": fit,
        "predict_ms": 1000 * measure_seconds(partial(model.predict, new), repeats=5),
        "file_kb": size / 1000,
    }


if __name__ == "__main__":
    print_rows(
        [
            {"table": name, "model": model, **measure_model(table, model == "compact")}
            for name, table in read_tables(get_data_directory()).items()
            if len(table) >= 1.25 * ROWS
            for model in ("full", "compact")
        ]
    )
