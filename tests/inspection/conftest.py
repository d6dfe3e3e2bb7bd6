"""A generator of customer data, and the models that the inspection tests share."""

import numpy as np
import pandas as pd
import pytest

from lusi_engine import LUSIClassifier, LUSIRegressor


@pytest.fixture(scope="session")
def make_customers():
    """A function that generates data in which only `spend` and `plan` determine both targets."""

    def generate_customers(row_count, seed=0):
        rng = np.random.default_rng(seed)
        X = pd.DataFrame(
            {
                "customer_id": [f"C{seed}-{number:05}" for number in rng.permutation(row_count)],
                "spend": rng.normal(500, 100, row_count),
                "plan": rng.choice(["basic", "plus", "pro"], row_count),
                "noise": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
                "joined": pd.Timestamp("2020-01-01")
                + pd.to_timedelta(rng.integers(999, size=row_count), "D"),
            }
        )
        risk = (X.spend - 500) / 40 + 2.5 * (X.plan == "basic") - 4.5
        leaves = pd.Series(np.where(risk + rng.logistic(size=row_count) > 0, "leaves", "stays"), name="fate")
        worth = (3 * X.spend + 400 * (X.plan == "pro") + rng.normal(0, 50, row_count)).rename("worth")
        return X, leaves, worth

    return generate_customers


@pytest.fixture(scope="session")
def fitted_classifier(make_customers):
    X, y, _ = make_customers(200)
    return LUSIClassifier().fit(X, y), X, y


@pytest.fixture(scope="session")
def fitted_regressor(make_customers):
    X, _, y = make_customers(120)
    return LUSIRegressor().fit(X, y), X, y
