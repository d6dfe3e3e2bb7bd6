"""An exact fit with fixed hyperparameters against scikit-learn's KernelRidge, and one of 25,000 rows."""

import numpy as np
from common import measure_peak_bytes, measure_seconds, print_rows
from sklearn.kernel_ridge import KernelRidge

from lusi_engine import LUSIClassifier

ROWS, NEW_ROWS, MANY_ROWS, COLUMNS, CLASSES = 6000, 2000, 25_000, 49, 10
DELTA, GAMMA = 0.01, 0.1


def generate_problem(rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    X = np.random.default_rng(0).normal(size=(rows + NEW_ROWS, COLUMNS))
    return X[:rows], X[:rows, :CLASSES].argmax(axis=1), X[rows:]


def run_lusi(rows: int, predicates: list[dict]) -> np.ndarray:
    X, y, X_new = generate_problem(rows)
    model = LUSIClassifier(
        transforms=[],
        kernel={"use": "kernel.rbf", "delta": DELTA},
        gamma=GAMMA,
        predicates=predicates,
        solver={"use": "solver.constrained"},
        calibration={"use": "calibration.clip"},
    )
    return model.fit(X, y).predict_proba(X_new)


def run_kernel_ridge() -> np.ndarray:
    X, y, X_new = generate_problem(ROWS)
    return KernelRidge(GAMMA, kernel="rbf", gamma=DELTA).fit(X, np.eye(CLASSES)[y]).predict(X_new)


if __name__ == "__main__":
    fifty = [{"use": "predicate.moments", "order": 1}]
    baseline, with_predicates, peer = (
        measure_seconds(run, 4)
        for run in (lambda: run_lusi(ROWS, []), lambda: run_lusi(ROWS, fifty), run_kernel_ridge)
    )
    matrices = measure_peak_bytes(lambda: run_lusi(ROWS, fifty)) / (8 * ROWS**2)
    print_rows(
        [
            {"measure": "seconds to fit and predict", "value": baseline},
            {"measure": "times faster than KernelRidge", "value": peer / baseline, "target": "at least 2"},
            {
                "measure": "time with 50 predicates over without",
                "value": with_predicates / baseline,
                "target": "at most 1.25",
            },
            {
                "measure": "peak memory, in float64 kernel matrices",
                "value": matrices,
                "target": "at most 1.5",
            },
            {
                "measure": f"seconds for {MANY_ROWS:,} rows",
                "value": measure_seconds(lambda: run_lusi(MANY_ROWS, [])),
            },
        ]
    )
