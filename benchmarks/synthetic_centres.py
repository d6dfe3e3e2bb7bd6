"""The effect of synthetic centres on the default model's loss, fit time and prediction time.

Usage: python benchmarks/synthetic_centres.py ROWS TABLE.csv...

The last column of each table is its target. Each figure is the default's over that of
`synthetic_centres=False`, on up to 3,000 other rows. Times are CPU times.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from lusi_engine import LUSIClassifier, LUSIRegressor

LOSS_FLOOR = 0.005  # Added to a log loss, so that a separable table does not decide the mean.


def measure_model(table: pd.DataFrame, row_count: int, synthetic_centres: bool) -> np.ndarray:
    """Return the log loss or RMSE, and the seconds to fit and to predict."""
    X, y = table.iloc[:, :-1], table.iloc[:, -1].to_numpy()
    is_regression = y.dtype.kind in "if" and len(np.unique(y)) > 30
    model = (LUSIRegressor if is_regression else LUSIClassifier)(synthetic_centres=synthetic_centres)
    start = time.process_time()
    model.fit(X[:row_count], y[:row_count])
    fit_seconds = time.process_time() - start
    X, y = X[row_count:][:3000], y[row_count:][:3000]
    predict = model.predict if is_regression else model.predict_proba
    predict(X[:1])
    start = time.process_time()
    predictions = predict(X)
    predict_seconds = time.process_time() - start
    if is_regression:
        loss = np.sqrt(np.mean(np.square(predictions - y)))
    else:
        probabilities = (predictions * (y[:, None] == model.classes_)).sum(axis=1)
        loss = LOSS_FLOOR - np.log(probabilities.clip(1e-6)).mean()
    return np.array([loss, fit_seconds, predict_seconds])


def main(row_count: int, paths: list[Path]) -> None:
    warnings.simplefilter("ignore")
    measure_model(pd.DataFrame(np.eye(40)).assign(y=np.arange(40) % 2), 30, True)  # Imports are not timed.
    ratios = []
    for path in paths:
        table = pd.read_csv(path, low_memory=False).sample(frac=1, random_state=0)
        if len(table) >= 1.25 * row_count:
            ratios.append(measure_model(table, row_count, True) / measure_model(table, row_count, False))
            print("{:24} loss {:.3f}  fit {:.2f}  predict {:.2f}".format(path.name, *ratios[-1]), flush=True)
    print(
        "{:24} loss {:.3f}  fit {:.2f}  predict {:.2f}".format(
            "geometric mean", *np.exp(np.log(ratios).mean(axis=0))
        )
    )


if __name__ == "__main__":
    main(int(sys.argv[1]), list(map(Path, sys.argv[2:])))
