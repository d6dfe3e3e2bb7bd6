"""A solver's `tuning_loss` is what the hyperparameter search minimises."""

import attrs
import numpy as np
import pytest

from lusi_engine import ComponentError, LUSIRegressor
from lusi_engine.kinds import Solver
from lusi_engine.solving import solve_exactly

X = np.linspace(0, 6, 40)[:, None]
Y = np.sin(X[:, 0]) + 0.1 * np.random.default_rng(0).normal(size=40)


@attrs.frozen
class Exact(Solver):
    def solve(self, problem):
        return solve_exactly(problem)


def fit_model(solver):
    return LUSIRegressor(kernel={"use": "kernel.rbf", "delta": 1.0}, solver=solver, compress=False).fit(X, Y)


@pytest.mark.parametrize(("name", "expected"), [("absolute_error", 3), ("squared_error", 5)])
def test_named_loss_is_summed_over_outputs(name, expected):
    solver = type("Named", (Exact,), {"tuning_loss": name})()
    assert solver.compute_tuning_losses(np.array([[2.0, 0.0]]), np.array([[0.0, 1.0]])).tolist() == [expected]


def test_search_minimises_the_solvers_loss():
    @attrs.frozen
    class PrefersConstant(Exact):
        def compute_tuning_losses(self, estimates, targets):
            return np.square(estimates - targets.mean()).sum(axis=1)

    assert fit_model(PrefersConstant()).resolved_.gamma > 30 * fit_model(Exact()).resolved_.gamma


def test_unknown_loss_is_rejected():
    @attrs.frozen
    class Misspelled(Exact):
        tuning_loss = "absolute"

    with pytest.raises(ComponentError, match=r"unknown `tuning_loss` 'absolute'.*'absolute_error'"):
        fit_model(Misspelled())
