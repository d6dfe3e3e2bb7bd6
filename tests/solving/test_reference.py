import json
from itertools import combinations_with_replacement
from pathlib import Path

import dense_reference
import numpy as np
import pytest

from lusi_engine import LUSIClassifier

PROBLEMS = json.loads((Path(__file__).parent / "reference_values.json").read_text())
CASES = [
    pytest.param(problem, case, id=f"{index}-{case['name']}")
    for index, problem in enumerate(PROBLEMS)
    for case in problem["cases"]
]


@pytest.mark.parametrize("calibration", ["calibration.softmax", "calibration.clip"])
@pytest.mark.parametrize(("problem", "case"), CASES)
def test_independent_implementations_agree(problem, case, calibration):
    model = LUSIClassifier(**case["parameters"] | {"calibration": {"use": calibration}})
    model.fit(problem["X"], problem["y"])
    np.testing.assert_allclose(model.estimate(problem["X_new"]), case["estimates"], atol=1e-7, rtol=0)
    loo_estimates = model.loo_estimates_[problem["loo_rows"]]
    np.testing.assert_allclose(loo_estimates, case["loo_estimates"], atol=1e-7, rtol=0)


@pytest.mark.parametrize(("problem", "case"), CASES)
def test_precomputed_matrices_match_independent_implementations(problem, case):
    X, parameters = np.array(problem["X"]), case["parameters"]
    K, K_new = (
        dense_reference.compute_rbf(rows, X, parameters["kernel"]["delta"]) for rows in (X, problem["X_new"])
    )
    first = np.column_stack([np.ones(len(X)), X])
    second = np.column_stack([a * b for a, b in combinations_with_replacement(first.T, 2)])
    precomputed = {
        "kernel": "precomputed",
        "predicates": [{1: first, 2: second}[moments["order"]] for moments in parameters["predicates"]],
        "v": {
            "use": "v.given",
            "values": dense_reference.compute_universum_v(X),
            "mix": parameters["v"].get("mix", 0),
        },
    }
    model = LUSIClassifier(**parameters | precomputed).fit(K, problem["y"])
    np.testing.assert_allclose(model.estimate(K_new), case["estimates"], atol=1e-7, rtol=0)
    loo_estimates = model.loo_estimates_[problem["loo_rows"]]
    np.testing.assert_allclose(loo_estimates, case["loo_estimates"], atol=1e-7, rtol=0)
