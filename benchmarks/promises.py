"""Simulate the manual's statistical promises: coverage, intervals, recall and false-alarm rates.

Each scenario draws training sets from a known population, fits the default model, and checks each promise on
new rows. The data are generated, so no data directory is needed. Each figure is a mean over the draws.
"""

import argparse
import warnings
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import pandas as pd
from common import print_rows
from scipy.special import expit

from lusi_engine import LUSIClassifier, LUSIRegressor

COVERAGE, MIN_RECALL = 0.9, 0.8
_TEST_ROWS, _DRIFT_ROWS, _POPULATION_ROWS, _SURVEY_ROWS = 3000, 500, 100_000, 5000
_GROUP_SIZE = 5

type Generator = np.random.Generator
type TargetFunction = Callable[[np.ndarray, np.ndarray, Generator], np.ndarray]


def draw_labels(signal: np.ndarray, noise: np.ndarray, random: Generator) -> np.ndarray:
    return np.where(signal + 1.5 * noise > 0, "ill", "well")


def draw_gaussian_values(signal: np.ndarray, noise: np.ndarray, random: Generator) -> np.ndarray:
    return signal + noise


@attrs.frozen
class Scenario:
    """A population and a way to sample from it."""

    draw_target: TargetFunction
    row_count: int = 250
    is_grouped: bool = False  # Rows of a group have similar features and noise.
    is_weighted: bool = False  # Rows with a large x0 are oversampled, and get fractional survey weights.
    test_shift: float = 0.0  # The mean of x0 in new rows, in standard deviations.
    parameters: dict[str, Any] = attrs.Factory(dict)

    def draw_rows(
        self, row_count: int, random: Generator, shift: float = 0.0
    ) -> tuple[pd.DataFrame, np.ndarray]:
        values = random.normal(size=(row_count, 5))
        if self.is_grouped:
            values = 0.9 * values[self.get_groups(row_count)] + np.sqrt(0.19) * random.normal(
                size=values.shape
            )
        X = pd.DataFrame(values[:, :4], columns=["x0", "x1", "x2", "x3"])
        X["x0"] += shift
        X["region"] = random.choice(["north", "south", "west"], row_count)
        signal = 1.2 * X.x0 + np.sin(1.5 * X.x1) + 0.8 * (X.region == "north") - 0.3
        return X, self.draw_target(signal.to_numpy(), values[:, 4], random)

    def draw_fit_arguments(self, random: Generator) -> dict[str, Any]:
        X, y = self.draw_rows(self.row_count * (2 if self.is_weighted else 1), random)
        if self.is_weighted:
            probabilities = 0.15 + 0.7 * expit(2 * X.x0.to_numpy())
            is_sampled = random.random(len(y)) < probabilities
            return {"X": X[is_sampled], "y": y[is_sampled], "sample_weight": 1 / probabilities[is_sampled]}
        return {"X": X, "y": y, "groups": self.get_groups(len(y)) if self.is_grouped else None}

    def get_groups(self, row_count: int) -> np.ndarray:
        return np.arange(row_count) // _GROUP_SIZE


CLASSIFICATION = {
    "independent": Scenario(draw_labels),
    "50 rows": Scenario(draw_labels, row_count=50),
    "survey weights": Scenario(draw_labels, is_weighted=True),
    "class_weight": Scenario(draw_labels, parameters={"class_weight": {"ill": 8}}),
    "groups": Scenario(draw_labels, is_grouped=True),
    "6% class": Scenario(lambda signal, noise, random: draw_labels(signal - 3.3, noise, random)),
}
REGRESSION = {
    "independent": Scenario(draw_gaussian_values),
    "40 rows": Scenario(draw_gaussian_values, row_count=40),
    "survey weights": Scenario(draw_gaussian_values, is_weighted=True),
    "groups": Scenario(draw_gaussian_values, is_grouped=True),
    "lognormal": Scenario(lambda signal, noise, _: np.exp(0.6 * signal + 0.4 * noise)),
    "counts": Scenario(lambda signal, _, random: random.poisson(np.exp(0.7 * signal))),
    "heavy tails": Scenario(lambda signal, _, random: signal + random.standard_t(3, len(signal))),
    "shift of 1.5 SD": Scenario(draw_gaussian_values, test_shift=1.5),
    "shift of 4 SD": Scenario(draw_gaussian_values, test_shift=4.0),
}


def measure_classifier(scenario: Scenario, random: Generator) -> dict[str, float]:
    arguments, (X_test, y_test) = scenario.draw_fit_arguments(random), scenario.draw_rows(_TEST_ROWS, random)
    model, is_ill = LUSIClassifier(**scenario.parameters).fit(**arguments), y_test == "ill"
    error, (low, high) = 1 - model.score(X_test, y_test), model.details_["loo_error_interval"]
    class_indices = np.arange(_TEST_ROWS), (~is_ill).astype(int)
    X_survey, y_survey = scenario.draw_rows(_POPULATION_ROWS, random)
    rates = pd.Series(y_survey == "ill").groupby(X_survey.region).mean()
    knowledge = [
        {"use": "knowledge.rate", "where": {"region": region}, "rates": {"ill": rate}, "rows": _SURVEY_ROWS}
        for region, rate in rates.items()
    ]
    informed_model = LUSIClassifier(
        knowledge=knowledge, min_recall=MIN_RECALL, positive="ill", **scenario.parameters
    ).fit(**arguments)
    X_new = attrs.evolve(scenario, row_count=_DRIFT_ROWS).draw_fit_arguments(random)["X"]
    return {
        "error in interval": low <= error <= high,
        "error bias": model.details_["loo_error"] - error,
        "set coverage": model.predict_set(X_test, COVERAGE)[class_indices].mean(),
        "each_class, ill": model.predict_set(X_test[is_ill], COVERAGE, each_class=True)[:, 0].mean(),
        "recall": np.mean(informed_model.predict(X_test[is_ill]) == "ill"),
        "true rate refuted": any(entry["disagrees"] for entry in informed_model.details_["knowledge"]),
        "false drift": model.detect_drift(X_new)["drifted"].any(),
        "false leakage": any("leakage" in note for note in model.details_["notes"]),
    }


def measure_regressor(scenario: Scenario, random: Generator) -> dict[str, float]:
    model = LUSIRegressor(**scenario.parameters).fit(**scenario.draw_fit_arguments(random))
    X_test, y_test = scenario.draw_rows(_TEST_ROWS, random, scenario.test_shift)
    predictions = model.predict(X_test)
    low, high = model.predict_interval(X_test, COVERAGE).T
    quartile_coverages = (
        ((low <= y_test) & (y_test <= high))[np.argsort(predictions)].reshape(4, -1).mean(axis=1)
    )
    rmse, (min_rmse, max_rmse) = (
        np.sqrt(np.mean((predictions - y_test) ** 2)),
        model.details_["loo_rmse_interval"],
    )
    return {
        "RMSE in interval": np.nan if scenario.test_shift else min_rmse <= rmse <= max_rmse,
        "mean bias, SD": np.mean(predictions - y_test) / y_test.std(),
        "coverage": quartile_coverages.mean(),
        "above interval": np.mean(y_test > high),
        **{f"quartile {index}": coverage for index, coverage in enumerate(quartile_coverages, 1)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=20, help="training sets per scenario")
    parser.add_argument("--task", choices=["classification", "regression"], help="default: both")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # Shifted rows are reported by design.
    for task, scenarios, measure in (
        ("classification", CLASSIFICATION, measure_classifier),
        ("regression", REGRESSION, measure_regressor),
    ):
        if options.task not in (None, task):
            continue
        results = {
            name: pd.DataFrame(
                measure(scenario, np.random.default_rng(seed)) for seed in range(options.draws)
            )
            for name, scenario in scenarios.items()
        }
        print_rows([{task: name, **draws.astype(float).mean().round(3)} for name, draws in results.items()])


if __name__ == "__main__":
    main()
