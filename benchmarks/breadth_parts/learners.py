"""Solvers, classifiers and evaluations: whole fits, with a prediction of the training rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Perceptron, RidgeCV
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC, SVR

from breadth_parts.inputs import (
    BOX,
    FIXED,
    LINEAR,
    RBF,
    REQUIRED_PARAMETERS,
    TABLES,
    InputSizes,
    Plan,
    TimedPair,
    build_component,
    build_plan,
    to_arrays,
)
from breadth_parts.parts import Peer, build_with_values, make_kernel_ridge_peer
from lusi_engine import Dataset
from lusi_engine.component import get_parameter_fields
from lusi_engine.plugins.registry import get_installed_registry
from lusi_engine.running.run import NodeContext, RunSession
from lusi_engine.training import train

_MOMENTS = {"use": "predicate.moments", "columns": ["x0", "x1", "x2", "x3"]}


def make_solver_pair(name: str, data: Dataset) -> TimedPair:
    chosen = build_with_values(name, tau=1.0, strength=1.0)
    parameters, peer = {"kernel": RBF, "predicates": [_MOMENTS]}, make_kernel_ridge_peer(data)
    if name == "solver.trees":
        parameters, peer = {"kernel": LINEAR}, make_boosting_peer(data)
    classifier = build_component("classifier.lusi", gamma=0.3, solver=chosen, **parameters)
    return TimedPair(lambda: train(classifier, data).predictions(data.rows), *peer)


def make_boosting_peer(data: Dataset, **parameters: Any) -> Peer:
    (x, y), kind = (
        to_arrays(data),
        HistGradientBoostingClassifier if data.has_classes else HistGradientBoostingRegressor,
    )
    return "HistGradientBoosting", lambda: kind(**parameters).fit(x, y).predict(x)


def make_classifier_pair(name: str, data: Dataset) -> TimedPair:
    component, (x, y) = build_component(name), to_arrays(data)
    widths = [width / x.var(axis=0).sum() for width in (0.25, 1, 4)]
    peer_name, peer = {
        "classifier.boosting": ("HistGradientBoosting", HistGradientBoostingClassifier(max_iter=10)),
        "classifier.forest": (
            "RandomForest",
            RandomForestClassifier(REQUIRED_PARAMETERS["classifier.forest"]["trees"]),
        ),
        "classifier.linear_machine": ("Perceptron", Perceptron(max_iter=100, tol=None)),
        "classifier.logistic": (
            "tuned logistic",
            GridSearchCV(LogisticRegression(), {"alpha": [100, 1, 0.01]}, cv=3),
        ),
        "classifier.network": ("MLPClassifier", MLPClassifier((128,), batch_size=64, max_iter=5)),
    }.get(name, ("tuned SVC", GridSearchCV(SVC(), {"C": [1, 10], "gamma": widths}, cv=3)))
    if not data.has_classes:
        peer_name, peer = {
            "classifier.boosting": ("HistGradientBoosting", HistGradientBoostingRegressor(max_iter=10)),
            "classifier.forest": (
                "RandomForest",
                RandomForestRegressor(REQUIRED_PARAMETERS["classifier.forest"]["trees"], max_features=1 / 3),
            ),
            "classifier.ridge": ("RidgeCV", RidgeCV()),
        }.get(name, ("tuned SVR", GridSearchCV(SVR(), {"C": [1, 10], "gamma": widths}, cv=3)))
    return TimedPair(
        lambda: train(component, data).predictions(data.rows), peer_name, lambda: peer.fit(x, y).predict(x)
    )


class _FixedDataContext(NodeContext):
    """Every data node loads the same rows."""

    def __init__(self, data: Dataset) -> None:
        super().__init__(RunSession(get_installed_registry()))
        self._data = data

    def load(self, data: object) -> Dataset:
        return self._data


def make_evaluator_pair(name: str, data: Dataset) -> TimedPair:
    ruled, parameters = (
        FIXED | {"predicates": [BOX], "solver": {"use": "solver.constrained"}},
        get_parameter_fields(get_installed_registry().load_class(name)),
    )
    requested = {"data": {"use": "data.generated"}, "classifier": ruled, "classifiers": [ruled]}
    requested["datasets"] = [requested["data"]]
    if name == "evaluate.ablation":  # As many folds as the peer has, and no tuning.
        requested |= {"split": {"use": "split.kfold"}, "retune": False}
    component = build_component(name, **{key: value for key, value in requested.items() if key in parameters})
    x, y = to_arrays(data)[0], data.targets()
    return TimedPair(
        lambda: component.run(_FixedDataContext(data)),
        "5-fold KernelRidge",
        lambda: cross_val_predict(KernelRidge(kernel="rbf"), x, y),
    )


def _make_classifier_plan(name: str) -> Plan:
    of_values = ["values"] * get_installed_registry().load_class(name).predicts_values
    return build_plan(
        make_classifier_pair,
        name,
        _SMALL_SIZES,
        of_values if name == "classifier.ridge" else [*TABLES, "groups", *of_values],
    )


_SHAPES = (*TABLES, "groups", "values")
_SMALL_SIZES = InputSizes(150, columns=100, classes=6, levels=10, fixed_rows=300)
PLANS: dict[str, Callable[[str], Plan]] = {
    "solver": partial(
        build_plan,
        make_solver_pair,
        sizes=InputSizes(150, classes=5, fixed_rows=400),
        shapes=(*_SHAPES, "group size"),
    ),
    "classifier": _make_classifier_plan,
    "evaluate": partial(
        build_plan,
        make_evaluator_pair,
        sizes=attrs.evolve(_SMALL_SIZES, rows=100, columns=30, classes=4),
        shapes=_SHAPES,
    ),
}
