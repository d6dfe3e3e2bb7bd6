"""Poisson deviance of the default regressor on count targets, over that of LightGBM's Poisson objective.

The real targets are the counts of the NMES 1988 survey. The generated ones have an exposure, which LightGBM
gets as an offset. LightGBM runs with its defaults, and with small trees and early stopping.
"""

from collections.abc import Iterator
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from common import get_data_directory, print_rows
from sklearn.metrics import mean_poisson_deviance

from lusi_engine import LUSIRegressor

_TRAIN_ROWS, _TEST_ROWS = 1000, 3000

type Task = tuple[str, pd.DataFrame, np.ndarray, np.ndarray | None]  # A name, X, counts and exposures.


def iterate_tasks(directory: Path) -> Iterator[Task]:
    table = pd.read_csv(directory / "regression" / "nmes1988.csv.gz").sample(frac=1, random_state=0)
    table = table.rename(columns={"value": "visits"})
    table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
    for name in ("visits", "nvisits", "ovisits", "novisits", "emergency", "hospital", "chronic"):
        yield name, table.drop(columns=name), table[name].to_numpy(float), None
    random = np.random.default_rng(100)
    for mean_count in (0.1, 1, 20):
        X = pd.DataFrame(random.normal(size=(_TRAIN_ROWS + _TEST_ROWS, 6)), columns=list("abcdef"))
        exposures = random.uniform(0.1, 2, len(X))
        means = exposures * np.exp(0.6 * X.a + 0.5 * np.sin(2 * X.b) + 0.5 * (X.c > 0) * X.d).to_numpy()
        counts = random.poisson(mean_count * means / means.mean()).astype(float)
        yield f"generated, mean {mean_count}", X, counts, exposures


def predict_lightgbm(
    X: pd.DataFrame, y: np.ndarray, exposures: np.ndarray, early_stopping: bool
) -> np.ndarray:
    """Fit the first `_TRAIN_ROWS` rows, and return the expected counts of the others."""
    offsets = np.log(exposures * y[:_TRAIN_ROWS].sum() / exposures[:_TRAIN_ROWS].sum())
    cut = 4 * _TRAIN_ROWS // 5 if early_stopping else _TRAIN_ROWS
    parameters = {"objective": "poisson", "verbose": -1, "num_leaves": 8 if early_stopping else 31}
    train_set, options = lightgbm.Dataset(X[:cut], y[:cut], init_score=offsets[:cut]), {}
    if early_stopping:
        rows = slice(cut, _TRAIN_ROWS)
        options = {
            "num_boost_round": 1000,
            "valid_sets": [train_set.create_valid(X[rows], y[rows], init_score=offsets[rows])],
            "callbacks": [lightgbm.early_stopping(30, verbose=False)],
        }
    booster = lightgbm.train(parameters, train_set, **options)
    return np.exp(booster.predict(X[_TRAIN_ROWS:], raw_score=True) + offsets[_TRAIN_ROWS:])


def main() -> None:
    results, train, test = [], slice(_TRAIN_ROWS), slice(_TRAIN_ROWS, None)
    for name, X, y, exposures in iterate_tasks(get_data_directory()):
        train_exposures, test_exposures = (
            (None, None) if exposures is None else (exposures[train], exposures[test])
        )
        model = LUSIRegressor().fit(X[train], y[train], exposure=train_exposures)
        deviance = mean_poisson_deviance(y[test], model.predict(X[test], test_exposures))
        results.append({"target": name})
        for label, early_stopping in (("over defaults", False), ("over early stopping", True)):
            predictions = predict_lightgbm(
                X, y, np.ones(len(y)) if exposures is None else exposures, early_stopping
            )
            results[-1][label] = deviance / mean_poisson_deviance(y[test], predictions)
    means = np.exp(np.log(pd.DataFrame(results).set_index("target")).mean())
    print_rows([*results, {"target": "geometric mean", **means}])


if __name__ == "__main__":
    main()
