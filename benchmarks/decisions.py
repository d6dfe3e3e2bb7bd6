"""Test coverage of prediction sets against split conformal, and the achieved `min_recall` and
`min_precision`.
"""

from contextlib import suppress

import numpy as np
import pandas as pd
from common import get_data_directory, print_rows, read_tables
from sklearn.metrics import precision_score, recall_score

from lusi_engine import LUSIClassifier, LusiError

DRAWS, ROWS, TEST_ROWS = 4, 500, 3000
COVERAGE, RECALL, PRECISION = 0.9, 0.8, 0.6


def predict_split_conformal(X, y, new, classes):
    """Fit the model on three quarters of the rows, and calibrate its threshold on the rest."""
    cut = 3 * len(y) // 4
    model = LUSIClassifier().fit(X[:cut], y[:cut])
    of_truth = (model.predict_proba(X[cut:]) * (y[cut:, None] == model.classes_)).sum(axis=1)
    threshold = np.sort(of_truth)[int((1 - COVERAGE) * (len(of_truth) + 1)) - 1]
    probabilities = pd.DataFrame(model.predict_proba(new), columns=model.classes_)
    return probabilities.reindex(columns=classes, fill_value=0).to_numpy() >= threshold


def measure_decisions(table, seed):
    y = (X := table.sample(frac=1, random_state=seed)).pop("class").astype(str).to_numpy(str)
    X, y, new, truth = X[:ROWS], y[:ROWS], X[ROWS:][:TEST_ROWS], y[ROWS:][:TEST_ROWS]
    model = LUSIClassifier().fit(X, y)
    measurements = {}
    for name, sets in {
        "": model.predict_set(new, COVERAGE),
        "split_": predict_split_conformal(X, y, new, model.classes_),
    }.items():
        measurements[f"{name}coverage"] = (sets & (truth[:, None] == model.classes_)).any(axis=1).mean()
        measurements[f"{name}set_size"] = sets.sum(axis=1).mean()
    if len(model.classes_) == 2:
        rarer = min(model.classes_, key=lambda name: np.sum(y == name))
        for name, requested, score in (
            ("recall", RECALL, recall_score),
            ("precision", PRECISION, precision_score),
        ):
            with suppress(LusiError):  # No threshold gives that precision.
                predicted = LUSIClassifier(**{f"min_{name}": requested}).fit(X, y).predict(new)
                measurements[name] = score(truth, predicted, pos_label=rarer)
    return measurements


if __name__ == "__main__":
    by_table = {
        name: pd.DataFrame(measure_decisions(table, seed) for seed in range(DRAWS)).mean()
        for name, table in read_tables(get_data_directory()).items()
        if len(table) >= 3 * ROWS
    }
    by_table["mean"] = pd.DataFrame(by_table).mean(axis=1)
    print_rows([{"table": name, **means} for name, means in by_table.items()])
