"""Each conformance check detects its defect, and reports a fix."""

from typing import ClassVar

import attrs
import numpy as np
import pytest

from lusi_engine import Component, Dataset, LusiError, Rows, key, tunable
from lusi_engine import kinds as k
from lusi_engine.solving import Solution, factorise, solve_exactly
from lusi_engine.testing import ConformanceError, check_component, expect, sample_table


def define_component(kind, name, **members):
    """Define a documented component class at the top level of this module."""
    globals()[name] = attrs.frozen(type(name, (kind,), {"__doc__": name, "__module__": __name__, **members}))
    return globals()[name]


def draw_unseeded(count):
    return np.random.default_rng().random(count)


@attrs.frozen(eq=False)
class Above(k.FittedPredicate):
    level: object

    def columns(self, rows):
        return {"above": rows["x0"] - (self.level() if callable(self.level) else self.level)}


def define_predicate(name, columns):
    return define_component(k.Predicate, name, columns=lambda self, rows: columns(rows))


def define_fitted_predicate(name, level):
    return define_component(k.Predicate, name, fit=lambda self, data: Above(level(data)))


def define_kernel(name, block):
    return define_component(k.Kernel, name, block=lambda self, pairs: block(pairs))


def define_v(name, matrix):
    return define_component(k.V, name, matrix=lambda self, sample: matrix(self, sample.features.values))


def define_solver(name, solve, **members):
    return define_component(k.Solver, name, solve=lambda self, problem: solve(problem), **members)


def solve_with_ridge_shortcut(problem):
    system = factorise(problem)
    coefficients, intercept = system.solve(problem.targets)
    p = system.solve(np.eye(len(coefficients)))[0].diagonal()
    return Solution(coefficients, intercept, loo=problem.targets - coefficients / p[:, None])


def solve_without_intercept(problem):
    matrix = problem.kernel_matrix() + problem.gamma * np.linalg.inv(problem.weighting().dense())
    return Solution(np.linalg.solve(matrix, problem.targets), np.zeros(3))


def solve_without_invariants(problem):
    return solve_exactly(attrs.evolve(problem, phi=attrs.evolve(problem.phi, exact=())))


class Constant(k.FittedClassifier):
    def probabilities(self, rows):
        return np.ones((len(rows), 3))


DEFECTIVE_COMPONENTS = [
    ("shapes", define_predicate("Short", lambda rows: {"a": np.ones(3)})),
    ("shapes", define_predicate("NotFinite", lambda rows: {"a": rows["x0"] * np.nan})),
    ("shapes", define_predicate("Renamed", lambda rows: {str(len(rows)): rows["x0"]})),
    ("shapes", define_component(k.Predicate, "Empty")),
    ("determinism", define_predicate("Random", lambda rows: {"a": draw_unseeded(len(rows))})),
    ("batching", define_predicate("Centring", lambda rows: {"a": rows["x0"] - rows["x0"].mean()})),
    ("inputs", define_predicate("InPlace", lambda rows: {"a": np.abs(rows.values, out=rows.values)[:, 0]})),
    ("integers", define_predicate("Wrapping", lambda rows: {"a": rows.values[:, 0] - rows.values[:, 1]})),
    ("weights", define_fitted_predicate("Unweighted", lambda data: data.rows["x0"].mean())),
    ("row_order", define_fitted_predicate("First", lambda data: data.rows["x0"][0])),
    ("labels", define_fitted_predicate("Peeking", lambda data: data.rows["x0"][data.labels == 0].max())),
    ("saving", define_fitted_predicate("Closure", lambda data: lambda: 1.0)),
    (
        "batching",
        define_component(k.Transform, "Norm", apply=lambda _, rows: Rows(rows.values / rows.values.max())),
    ),
    ("shapes", define_kernel("Transposed", lambda pairs: np.exp(-pairs.squared.T))),
    ("batching", define_kernel("Median", lambda pairs: np.exp(-pairs.squared / np.median(pairs.squared)))),
    ("inputs", define_kernel("Overwriting", lambda pairs: np.exp(-pairs.squared, out=pairs.squared))),
    ("symmetry", define_kernel("Lopsided", lambda pairs: pairs.dot + pairs.left[:, :1])),
    ("positive_semidefinite", define_kernel("Sigmoid", lambda pairs: np.tanh(pairs.dot))),
    ("positive_semidefinite", define_kernel("MaternL1", lambda p: (1 + p.manhattan) * np.exp(-p.manhattan))),
    ("single_precision", define_kernel("Cancelling", lambda pairs: (pairs.dot + 1e7) - 1e7)),
    ("shapes", define_v("Dense", lambda self, x: x @ x.T)),
    ("positive_semidefinite", define_v("Negative", lambda self, x: k.VMatrix(-np.ones(len(x)), x))),
    ("row_order", define_v("Cumulative", lambda self, x: k.VMatrix(np.zeros(len(x)), x.cumsum(axis=0)))),
    ("mix", define_v("Mixing", lambda self, x: k.VMatrix(np.full(len(x), 1 - self.mix), x))),
    ("intercept", define_solver("NoIntercept", solve_without_intercept)),
    ("invariants", define_solver("NoInvariants", solve_without_invariants)),
    ("optimality", define_solver("NoV", lambda problem: solve_exactly(attrs.evolve(problem, v=None)))),
    (
        "optimality",
        define_solver("OtherGamma", lambda p: solve_exactly(attrs.evolve(p, gamma=1.1 * p.gamma))),
    ),
    ("optimality", define_solver("NoTau", solve_exactly, roles=("soft",))),
    ("leave_one_out", define_solver("Shortcut", solve_with_ridge_shortcut)),
    (
        "probabilities",
        define_component(k.Calibration, "Raw", probabilities=lambda _, estimates, groups: estimates),
    ),
    ("probabilities", define_component(k.Classifier, "Ones", fit=lambda *_: Constant())),
    (
        "folds",
        define_component(k.Split, "Leaky", folds_of=lambda *_: [k.Fold(np.arange(9), np.arange(8, 12))]),
    ),
    (
        "dataset",
        define_component(k.Data, "Labels", load=lambda _: attrs.evolve(sample_table(), labels=np.ones(60))),
    ),
    (
        "determinism",
        define_component(k.Data, "Noise", load=lambda _: Dataset.of(Rows(draw_unseeded((2, 1))), [0, 1])),
    ),
    ("results", define_component(k.Evaluate, "Listing", run=lambda *_: [{"a": 1}])),
    (
        "declaration",
        define_component(define_predicate("Sound", lambda rows: {"a": rows["x0"]}), "Silent", __doc__=None),
    ),
    (
        "weights",
        define_component(k.Metric, "Unweighed", compute=lambda _, rows: rows.predictions[:, 0].mean()),
    ),
    ("shapes", define_component(k.Metric, "Unbounded", compute=lambda _, rows: 2.0, bounds=(0, 1))),
    ("ranges", define_component(k.Kernel, "Zero", __annotations__={"width": float}, width=tunable(0, 1, 2))),
]


@pytest.mark.parametrize(
    ("check", "cls"), DEFECTIVE_COMPONENTS, ids=lambda part: getattr(part, "__name__", part)
)
def test_each_defect_fails_its_check(check, cls):
    with pytest.raises(ConformanceError) as caught:
        check_component(cls)
    message, _, fix = caught.value.failures[check].partition("\n  Fix: ")
    assert message and fix
    assert str(caught.value).startswith(f"{cls.__name__} breaks the contract")


def test_a_component_that_cannot_run_is_reported_once():
    with pytest.raises(ConformanceError, match="It does not implement `block`") as caught:
        check_component(define_component(k.Kernel, "Unwritten"))
    assert list(caught.value.failures) == ["shapes"]


def test_rejected_data_is_reported_with_a_hint():
    with pytest.raises(ConformanceError, match=r"needs images(?s:.*)pass `data`"):
        check_component("predicate.symmetry")


def test_a_check_can_be_skipped_by_its_name():
    cls = define_fitted_predicate("Unweighed", lambda data: data.rows["x0"].mean())
    check_component(cls, skip=["weights"])
    with pytest.raises(LusiError, match="Did you mean 'weights'"):
        check_component(cls, skip=["weight"])


@attrs.frozen
class Cost(Component):
    """A new kind."""

    kind: ClassVar[str] = "cost"
    price: float = key(1.0)


def test_a_new_kind_can_add_custom_checks():
    def check_price(case):
        """Charge something."""
        expect(case.component.price > 0, "It is free.")

    check_component(Cost(), checks=[check_price])
    with pytest.raises(ConformanceError, match=r"check_price: It is free.\n  Fix: Charge something."):
        check_component(Cost(0.0), checks=[check_price])
