"""Reported against actual test error, on real tables with and without simulated dependence.

Each fit uses the default model, and receives only the sample weights. The targets are that 90% of the
intervals contain the test error, and that the mean of test minus reported error is under one point.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from common import get_data_directory, print_rows, read_tables

from lusi_engine import LUSIClassifier

_FITTED_ROWS, _NEW_ROWS = 400, (500, 4000)  # With fewer new rows, their own error is too uncertain.
_VISITS = 4

Random = np.random.Generator
Scenario = Callable[[pd.DataFrame, Random], pd.DataFrame]  # A column "weight" gives the rows' weights.


def add_jitter(table: pd.DataFrame, random: Random) -> pd.DataFrame:
    """Add noise of a tenth of the standard deviation to each numeric column with over 10 values."""
    numbers = table.drop(columns="class").select_dtypes("number")
    numbers = numbers.loc[:, numbers.nunique() > 10]
    return table.assign(**numbers + random.normal(0, 0.1 * numbers.std(), numbers.shape))


def add_visits(table: pd.DataFrame, random: Random) -> pd.DataFrame:
    """Turn each row into a patient with several visits, in shuffled order."""
    who = random.permutation(np.arange(len(table)).repeat(_VISITS))
    return add_jitter(table.iloc[who], random).assign(patient_id=table.index[who] + 10_000)


def add_autocorrelation(table: pd.DataFrame, random: Random) -> pd.DataFrame:
    """Repeat each row for a random number of consecutive steps."""
    return add_jitter(
        table.iloc[np.arange(len(table)).repeat(random.geometric(1 / _VISITS, len(table)))], random
    )


def add_dates(table: pd.DataFrame, random: Random) -> pd.DataFrame:
    """Add autocorrelation and a date column, and shuffle. Test rows have later dates."""
    table = add_autocorrelation(table, random)
    hours = table.index.min() * 10 * _VISITS + np.arange(len(table))
    return table.assign(when=pd.to_datetime(hours, unit="h")).sample(frac=1, random_state=random)


def add_near_duplicates(table: pd.DataFrame, random: Random) -> pd.DataFrame:
    """Duplicate each row, with its numbers changed in the fourth digit."""
    numbers = table.drop(columns="class").select_dtypes("float")
    again = table.assign(**numbers * random.uniform(0.9999, 1.0001, numbers.shape))
    return pd.concat([table, again]).sample(frac=1, random_state=random)


def add_class_weights(table: pd.DataFrame, random: Random) -> pd.DataFrame:
    return table.assign(weight=np.where(table["class"] == table.attrs["commonest"], 1, 10))


def add_survey_weights(table: pd.DataFrame, random: Random) -> pd.DataFrame:
    return table.assign(weight=random.integers(500, 1500, len(table)))


SCENARIOS: dict[str, Scenario] = {
    "as they are": lambda table, random: table,
    "visits with an identifier": add_visits,
    "in time, with a date": add_dates,
    "in time, with no date": add_autocorrelation,
    "near copies": add_near_duplicates,
    "class weight of 10": add_class_weights,
    "survey weights": add_survey_weights,
}


def run_trial(table: pd.DataFrame, impose: Scenario, seed: int) -> dict[str, Any]:
    random = np.random.default_rng(seed)
    table = (
        table.sample(frac=1, random_state=random).reset_index(drop=True).rename(columns={"weight": "mass"})
    )
    table.attrs["commonest"] = table["class"].mode()[0]
    fitted, new = (
        impose(part, random) for part in (table[:_FITTED_ROWS], table[_FITTED_ROWS:][: _NEW_ROWS[1]])
    )
    X, X_new = (part.drop(columns=["class", "weight"], errors="ignore") for part in (fitted, new))
    model = LUSIClassifier().fit(X, fitted["class"], sample_weight=fitted.get("weight"))
    error = 1 - model.score(X_new, new["class"], new.get("weight"))
    low, high = model.details_["loo_error_interval"]
    return {"held": low <= error <= high, "gap": error - model.details_["loo_error"], "width": high - low}


def summarise_trials(name: str, trials: list[dict[str, Any]]) -> dict[str, Any]:
    measurements = pd.DataFrame(trials)
    return {
        "rows": name,
        "fits": len(measurements),
        "interval holds": f"{measurements.held.mean():.0%}",
        "mean gap, points": round(100 * measurements.gap.mean(), 2),
        "mean size of gap": round(100 * measurements.gap.abs().mean(), 2),
        "mean width": round(100 * measurements.width.mean(), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--seeds", type=int, default=1)
    seeds = range(parser.parse_known_args()[0].seeds)
    large = [
        table
        for table in read_tables(get_data_directory()).values()
        if len(table) >= _FITTED_ROWS + _NEW_ROWS[0]
    ]
    measurements = {
        name: [run_trial(table, impose, 100 * index + seed) for table in large for seed in seeds]
        for index, (name, impose) in enumerate(SCENARIOS.items())
    }
    measurements["all"] = [item for trials in measurements.values() for item in trials]
    print_rows([summarise_trials(name, trials) for name, trials in measurements.items()])


if __name__ == "__main__":
    main()
