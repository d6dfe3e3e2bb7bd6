"""`explain` against SHAP's model-agnostic explainers, at equal accuracy. It needs `pip install shap`.

An error is the root mean square difference from the true Shapley values, over their own root mean square.
There are two games. Over the *training rows*, SHAP has its usual sample of 100 of them. Over the *same
background*, it has the rows of `background()`. In each, SHAP's budget grows until it is as accurate as
`explain`, or has taken 20 times as long. The truth is `explain` with many times the work.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from common import get_data_directory, print_rows, read_tables
lazy import shap

from lusi_engine import Array, LUSIClassifier

_TRAINING_ROWS, _MAX_SLOWDOWN = 400, 20

Predict = Callable[[Array], Array]


def explain_by_permutations(predict: Predict, background: Array, rows: Array, budget: int) -> Array:
    explainer = shap.PermutationExplainer(
        predict, shap.maskers.Independent(background, len(background)), seed=0
    )
    return explainer(rows, max_evals=budget, silent=True).values


def explain_by_kernel(predict: Predict, background: Array, rows: Array, budget: int) -> Array:
    np.random.seed(0)
    return shap.KernelExplainer(predict, background).shap_values(
        rows, nsamples=budget, l1_reg=False, silent=True
    )


def measure_explainer(truth: Array, explain: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    """Return the relative error and the CPU seconds."""
    start = time.process_time()
    measurements = np.asarray(explain(*arguments))
    return float(np.linalg.norm(measurements - truth) / np.linalg.norm(truth)), time.process_time() - start


def compare_explainers(name: str, X: Array, y: Array, count: int) -> list[dict[str, Any]]:
    training, rows = X[count : count + _TRAINING_ROWS], X[:count]
    model, results = LUSIClassifier().fit(training, y[count : count + _TRAINING_ROWS]), []
    model_background = model.background().to_numpy()

    def predict(values: Array) -> Array:
        return model.predict_proba(values)[:, 1]

    games = {
        "training rows": (training[:100], model.explain(rows, background=training, effort=10)),
        "same background": (model_background, model.explain(rows, effort=40)),
    }
    min_budget = 2 * X.shape[1] + 2
    for game, (background, truth) in games.items():
        explain_by_permutations(predict, background, rows, min_budget)  # It compiles on first use.
        error, seconds = measure_explainer(truth.to_numpy(), model.explain, rows)
        for peer, explain in (("permutation", explain_by_permutations), ("kernel", explain_by_kernel)):
            for budget in (min_budget * np.array([1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 64])).tolist():
                theirs, taken = measure_explainer(
                    truth.to_numpy(), explain, predict, background, rows, budget
                )
                if theirs <= error or taken > _MAX_SLOWDOWN * seconds:
                    break
            results.append(
                {
                    "table": name,
                    "columns": X.shape[1],
                    "game": game,
                    "error": error,
                    "seconds": seconds / count,
                }
                | {"SHAP": peer, "its_error": theirs, "times_slower": taken / seconds}
            )
    return results


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--tables", default="saheart,heart,australian,parkinsons", help="of two classes")
    parser.add_argument("--rows", type=int, default=4, help="how many to explain")
    options, measurements, results = parser.parse_known_args()[0], read_tables(get_data_directory()), []
    for name in options.tables.split(","):
        table = measurements[name].sample(frac=1, random_state=0)
        X = table.drop(columns="class").apply(
            lambda column: column if column.dtype.kind in "if" else column.factorize()[0]
        )
        results += compare_explainers(name, X.to_numpy(np.float64), table["class"].to_numpy(), options.rows)
    print_rows(results)


if __name__ == "__main__":
    main()
