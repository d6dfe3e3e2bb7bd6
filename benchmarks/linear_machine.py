"""The linear machine against logistic regression (training errors) and the perceptron (time).

All three get the same encoded and scaled rows. The machine's time is that of a whole fit which is stopped
at the first iteration whose training accuracy is at least the perceptron's.
"""

import warnings
from functools import partial

import numpy as np
from common import get_data_directory, measure_seconds, print_rows, read_tables
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Perceptron

from lusi_engine import Dataset
from lusi_engine.fitting.features import fit_features
from lusi_engine.parsing.frames import parse_frame
from lusi_engine.training import train
from lusi_plugins.linear.machine import LinearMachine
from lusi_plugins.transforms.encoding import Encode
from lusi_plugins.transforms.scaling import Scale

ERROR_TARGET, TIME_TARGET = 0.95, 0.5


def measure_table(name, table):
    raw = Dataset.of(parse_frame(table.drop(columns="class")), table["class"].to_numpy(str))
    data = Dataset.of(fit_features([Encode(), Scale()], raw).rows, raw.labels)
    values, labels = np.ascontiguousarray(data.rows.values), data.labels
    model = train(LinearMachine(transforms=()), data)
    perceptron_right = (Perceptron().fit(values, labels).predict(values) == labels).sum()
    history = model.fitted.details()["history"]
    reached = next((step["iteration"] for step in history if step["best"] >= perceptron_right), None)
    logistic = LogisticRegression(alpha=1e-6, max_iter=2000, tol=1e-5).fit(values, labels)
    shortened = LinearMachine(transforms=(), iterations=reached or len(history))
    return {
        "table": name,
        "rows": len(data),
        "machine_errors": int((model.probabilities(data.rows).argmax(axis=1) != labels).sum()),
        "logistic_errors": int((logistic.predict(values) != labels).sum()),
        "perceptron_errors": int(len(data) - perceptron_right),
        "iterations_to_match": reached,
        "machine_ms": 1000 * measure_seconds(partial(train, shortened, data), repeats=5)
        if reached
        else np.inf,
        "perceptron_ms": 1000 * measure_seconds(partial(Perceptron().fit, values, labels), repeats=5),
    }


def main():
    warnings.simplefilter("ignore", ConvergenceWarning)
    rows = [measure_table(name, table) for name, table in read_tables(get_data_directory()).items()]
    print_rows(rows)
    summary = []
    for what, ours, theirs, added, target in [
        (
            "training errors, against logistic regression",
            "machine_errors",
            "logistic_errors",
            1,
            ERROR_TARGET,
        ),
        ("time to the perceptron's accuracy", "machine_ms", "perceptron_ms", 0, TIME_TARGET),
    ]:
        # One error is added to both sides, so that a separable table has a ratio.
        pairs = np.array([(row[ours], row[theirs]) for row in rows]) + added
        mean = float(np.exp(np.log(pairs[:, 0] / pairs[:, 1]).mean()))
        total = float(pairs[:, 0].sum() / pairs[:, 1].sum())
        summary.append({"ratio": what, "geometric_mean": mean, "of_the_totals": total, "target": target})
    print_rows(summary)


if __name__ == "__main__":
    main()
