"""Data with a known ground truth, and a classifier cheap enough to run an evaluator hundreds of times."""

from types import SimpleNamespace
from typing import ClassVar

import attrs
import numpy as np

from lusi_engine import Component, Dataset, Rows
from lusi_engine.fitting.invariants import concatenate_invariants, fit_invariants
from lusi_engine.kinds import Classifier, FittedClassifier, Predicate, Solver
from lusi_plugins.data.generated import Generated
from lusi_plugins.solvers.exact import Semiparametric


def generate_data(seed, rows, columns=6, slope=0.8, offset=0.0, rule=0.0, visits=1, values=False):
    """Generate data whose log odds, or regression target, are offset + slope·x2 + rule·[x0 > 0 and x1 > 0].

    Each group of `visits` rows has nearly equal features and strongly correlated noise.
    """
    random, groups = np.random.default_rng(seed), np.arange(rows) // visits
    x, noise = random.normal(size=(rows, columns))[groups], random.logistic(size=rows)[groups]
    if visits > 1:
        x, noise = x + 0.2 * random.normal(size=x.shape), noise + 0.5 * random.normal(size=rows)
    y = offset + slope * x[:, 2] + rule * ((x[:, 0] > 0) & (x[:, 1] > 0)) + noise
    data = Dataset.of_values(Rows(x), y) if values else Dataset.of(Rows(x), (y > 0) * 1)
    return attrs.evolve(data, groups=groups if visits > 1 else None)


def run_evaluator(evaluator, data, *arguments, reporting=False, **parameters):
    def compute_calls(function, calls, _):
        return [function(*call) for call in calls]

    context = SimpleNamespace(
        reporting=reporting,
        validating=False,
        load=lambda _: data,
        compute=compute_calls,
        try_compute=compute_calls,
    )
    return evaluator(Generated(), *arguments, **parameters).run(context)


@attrs.frozen(eq=False)
class OtherRows(Component):
    """External knowledge whose value, measured in training rows, is known exactly."""

    kind: ClassVar[str] = "knowledge"
    x: np.ndarray
    y: np.ndarray

    __eq__ = object.__eq__


@attrs.frozen
class RidgeModel(Classifier):
    """Ridge regression on `columns`, with the predicates as additional features."""

    predicts_values: ClassVar[bool] = True

    shrinkage: float = 3.0
    columns: slice = slice(None)
    predicates: tuple[Predicate, ...] = ()
    knowledge: tuple[Component, ...] = ()
    solver: Solver = Semiparametric(1.0)  # Only declares how the predicates are enforced.

    def fit(self, data):
        invariants = fit_invariants(self.predicates, data)

        def compute_features(rows):
            return np.hstack(
                [rows.values[:, self.columns], 2 * concatenate_invariants(invariants, rows).values]
            )

        x = np.vstack([compute_features(data.rows), *(other.x for other in self.knowledge)])
        y = np.vstack([data.targets(), *(other.y for other in self.knowledge)])
        centre, mean = x.mean(axis=0), y.mean(axis=0)
        x = x - centre
        slopes = np.linalg.solve(x.T @ x + self.shrinkage * np.eye(x.shape[1]), x.T @ y)
        return _FittedRidgeModel(lambda rows: mean + (compute_features(rows) - centre) @ slopes)


@attrs.frozen
class _FittedRidgeModel(FittedClassifier):
    function: object

    def predictions(self, rows):
        return self.function(rows)

    def probabilities(self, rows):
        return self.function(rows).clip(0.03, 0.97)
