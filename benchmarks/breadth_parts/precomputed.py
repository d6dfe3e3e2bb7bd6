"""Python functions and precomputed matrices, which only an estimator accepts."""

import numpy as np
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

from breadth_parts.inputs import RBF, InputSizes, Plan, TimedPair, build_plan, to_arrays
from breadth_parts.parts import make_kernel_ridge_peer
from lusi_engine import Dataset, LUSIClassifier

NAMES = ("kernel.function", "kernel.precomputed", "predicate.function", "predicate.given", "v.given")


def _make_pair(name: str, data: Dataset) -> TimedPair:
    (x, y), peer = to_arrays(data), make_kernel_ridge_peer(data)
    parameters = {
        "kernel.function": {"kernel": rbf_kernel},
        "kernel.precomputed": {"kernel": "precomputed"},
        "predicate.function": {"predicates": [lambda X: X[:, :4] > 0]},
        "predicate.given": {"predicates": x[:, :4] * 1.0},
        "v.given": {"v": rbf_kernel(x) + np.eye(len(x))},
    }[name]
    if name == "kernel.precomputed":
        x, ridge = rbf_kernel(x), KernelRidge(kernel="precomputed")
        peer = "KernelRidge on K", lambda: ridge.fit(x, y).predict(x)
    model = LUSIClassifier(**{"kernel": RBF, "gamma": 0.3, **parameters})
    return TimedPair(lambda: model.fit(x, y).predict(x), *peer)


def make_plan(name: str) -> Plan:
    return build_plan(_make_pair, name, InputSizes(200, fixed_rows=400), ("tall", "wide"))
