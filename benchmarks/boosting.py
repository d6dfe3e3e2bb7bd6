"""The defaults against CatBoost's, as ours over its. CatBoost has no build for Python 3.15,
so --catboost-python names a Python 3.14 interpreter with catboost and the same pandas.

A figure is a geometric mean over tables, of one split each with up to 3,000 test rows.
"""

import argparse
import pickle
import subprocess
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import get_data_directory, measure_seconds, print_rows, read_tables
from sklearn.model_selection import train_test_split

from lusi_engine import LUSIClassifier, LUSIRegressor

MAX_TEST_ROWS = 3000
MIN_CLASS_ROWS = 6  # Expected among the training rows. Rarer classes are dropped.
FLOOR, LOWEST_RATIO, HIGHEST_RATIO = 0.005, 0.5, 2.0  # So that no single table decides the mean.
WORKLOADS = {  # The directories and the training sizes.
    "classes": (("tabular", "business"), (200, 1000, 4000)),
    "large": (("tabular", "business", "large"), (10_000, 20_000)),
    "values": (("regression",), (200, 1000, 4000)),
    "compact": (("tabular", "business"), (4000,)),
}


def split_table(table, rows):
    if "class" in table:
        train_size, priors = min(rows, 0.7 * len(table)), table["class"].value_counts(normalize=True)
        table = table[table["class"].map(priors) * train_size >= MIN_CLASS_ROWS]
        if len(set(labels := table["class"].astype(str).to_numpy(str))) < 2:
            return None
        X, X_test, y, y_test = train_test_split(
            table.drop(columns="class"),
            labels,
            train_size=min(rows, int(0.7 * len(labels))),
            stratify=labels,
            random_state=0,
        )
        return X, y, X_test[:MAX_TEST_ROWS], y_test[:MAX_TEST_ROWS]
    X = table.sample(frac=1, random_state=0)
    y, tested = X.pop("value").to_numpy(float), slice(rows, rows + MAX_TEST_ROWS)
    return X[:rows], y[:rows], X[tested], y[tested]


def measure_model(model, X, y, new, truth):
    """Return the RMSE or log loss of `model`, and its seconds to fit and to predict."""
    fit, predict = (
        measure_seconds(partial(model.fit, X, y)),
        measure_seconds(partial(model.predict, new), repeats=3),
    )
    if y.dtype.kind == "f":
        return np.array([compute_loss(model.predict(new), None, truth), fit, predict])
    return np.array([compute_loss(model.predict_proba(new), model.classes_, truth), fit, predict])


def compute_loss(predictions, classes, targets):
    """Return the log loss of probabilities of `classes`, or the RMSE if `classes` is None."""
    if classes is None:
        return np.sqrt(np.square(predictions - targets).mean())
    true_class_probabilities = (predictions * (targets[:, None] == classes)).sum(axis=1)
    return FLOOR - np.log(true_class_probabilities.clip(1e-6)).mean()


def measure_catboost(interpreter, X, y, new, truth):
    categories = list(X.select_dtypes(exclude="number"))
    X, new = (
        part.fillna(dict.fromkeys(categories, "?")).astype(dict.fromkeys(categories, str))
        for part in (X, new)
    )
    command = [interpreter, Path(__file__).with_name("run_catboost.py")]
    request = pickle.dumps((X, y, new, categories))
    response = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout
    predictions, classes, fit_seconds, predict_seconds = pickle.loads(response)
    return np.array([compute_loss(predictions, classes, truth), fit_seconds, predict_seconds])


def compute_ratios(work, parts, interpreter):
    default = LUSIRegressor() if work == "values" else LUSIClassifier()
    ours, theirs = measure_model(default, *parts), measure_catboost(interpreter, *parts)
    if work == "compact":  # Its loss is over the full model's.
        ours, theirs[0] = measure_model(LUSIClassifier(compact=True), *parts), ours[0]
    loss, fit, predict = ours / theirs
    return {"loss": np.clip(loss, LOWEST_RATIO, HIGHEST_RATIO), "fit_time": fit, "predict_time": predict}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORKLOADS)
    parser.add_argument("--catboost-python", default="python3.14", help="an interpreter that has catboost")
    arguments = parser.parse_known_args()[0]
    work = arguments.work
    warnings.simplefilter("ignore")
    LUSIClassifier().fit(np.eye(30), np.arange(30) % 2)  # So that no import is timed.
    directories, sizes = WORKLOADS[work]
    measurements = [
        {"table": name, "rows": rows, **compute_ratios(work, parts, arguments.catboost_python)}
        for directory in directories
        for name, table in read_tables(get_data_directory(), directory).items()
        for rows in sizes
        if len(table) >= 1.25 * rows and (parts := split_table(table, rows))
    ]
    means = np.exp(np.log(pd.DataFrame(measurements).set_index(["table", "rows"])).groupby("rows").mean())
    print_rows([*measurements, *means.reset_index().assign(table="geometric mean").to_dict("records")])
