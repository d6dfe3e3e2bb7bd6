"""What a fitted default model does with new rows, and the notebook's functions."""

from collections.abc import Callable
from copy import deepcopy
from functools import cache, partial
from typing import Any

import pandas as pd
import polars as pl
from sklearn.inspection import permutation_importance
from sklearn.model_selection import cross_val_predict

from breadth_parts.features import BASE_SIZES, Job, make_peer
from breadth_parts.inputs import BOX, FIXED, TABLES, InputSizes, Plan, TimedPair, build_plan
from lusi_engine import Dataset, notebook
from lusi_engine.estimators import ComponentClassifier, ComponentRegressor

_NEW = InputSizes(2000, BASE_SIZES.columns, BASE_SIZES.classes, BASE_SIZES.levels, fixed_rows=2000)
_TRAINING_ROWS, _EXPLAINED_ROWS = 400, 2
_CURVE_POINTS = 21  # As many as `effects` has.

# For each way to hold rows: how to make it from a frame, and how a peer makes a frame of it.
_CONTAINERS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "frame": (pd.DataFrame, pd.DataFrame),
    "polars": (pl.from_pandas, pl.DataFrame.to_pandas),
    "dicts": (partial(pd.DataFrame.to_dict, orient="records"), pd.DataFrame),
}


@cache
def _fit_models(data: Dataset, compact: bool) -> tuple[Any, str, Any]:
    """Return our model, and the peer's name and model, fitted on the first rows."""
    job = Job(data.take(slice(_TRAINING_ROWS)), {"compact": compact})
    peer_name, peer = make_peer(data)
    return job.prepare_fit()(), peer_name, peer.fit(*job.get_inputs())


def _make_prediction_pair(
    method: str, data: Dataset, holder: str = "frame", rows: int | None = None, compact: bool = False
) -> TimedPair:
    (model, peer_name, peer), X = _fit_models(data, compact), Job(data.take(slice(rows))).get_inputs()[0]
    hold, to_frame = _CONTAINERS[holder]
    if not isinstance(X, pd.DataFrame):
        return TimedPair(partial(getattr(model, method), X), peer_name, partial(peer.predict, X))
    container = hold(X)
    name = f"{peer_name}, {holder}" + f" of {rows}" * bool(rows)
    return TimedPair(
        partial(getattr(model, method), container), name, lambda: peer.predict(to_frame(container))
    )


def _make_explanation_pair(method: str, data: Dataset) -> TimedPair:
    """A model caches its explanations, so each call gets a copy."""
    job, peer = Job(data), make_peer(data)[1]
    (X, y), model = job.get_inputs(), job.prepare_fit()()
    peer.fit(X, y)
    arguments = {"explain": [X[:_EXPLAINED_ROWS], *data.classes[:1]], "report": ["report.html"]}.get(
        method, []
    )

    def run_ours() -> object:
        return getattr(deepcopy(model), method)(*arguments)

    if method == "effects":
        return TimedPair(
            run_ours,
            "partial dependence",
            lambda: peer.predict(_sample_rows(X, _CURVE_POINTS * len(X.columns))),
        )
    if method == "explain":
        return TimedPair(
            run_ours, "sampled Shapley values", lambda: peer.predict(_sample_rows(X, 500 * _EXPLAINED_ROWS))
        )
    return TimedPair(
        run_ours, "permutation_importance", partial(permutation_importance, peer, X, y, n_repeats=1)
    )


def _sample_rows(X: pd.DataFrame, settings: int) -> pd.DataFrame:
    """Return as many rows as a peer must predict to try each setting on 100 background rows."""
    return X.sample(100 * settings, replace=True, random_state=0)


def _make_notebook_pair(function: str, data: Dataset) -> TimedPair:
    (X, y), (peer_name, peer) = Job(data).get_inputs(), make_peer(data)
    estimator = ComponentClassifier if data.has_classes else ComponentRegressor
    baseline, ruled = estimator(FIXED), estimator(FIXED | {"predicates": [BOX]})
    run_ours = partial(
        getattr(notebook, function), X, y, [baseline, ruled] if function == "compare" else ruled
    )
    return TimedPair(run_ours, f"5-fold {peer_name}", partial(cross_val_predict, peer, X, y))


def _plan_prediction(method: str, shapes: tuple[str, ...], **parameters: Any) -> Callable[[], Plan]:
    return partial(build_plan, partial(_make_prediction_pair, **parameters), method, _NEW, shapes)


METHODS: dict[str, Callable[[], Plan]] = {
    "predict": _plan_prediction("predict", (*TABLES, "values", "texts", "sparse tall")),
    **{
        f"predict_{holder}": _plan_prediction("predict", TABLES, holder=holder)
        for holder in ("polars", "dicts")
    },
    "predict_one_row": _plan_prediction("predict", (*TABLES[1:], "values", "texts"), holder="dicts", rows=1),
    "predict_compact": _plan_prediction("predict", (*TABLES, "values", "texts"), compact=True),
    "predict_set": _plan_prediction("predict_set", ("tall", "classes")),
    "predict_interval": _plan_prediction("predict_interval", ("values",)),
    **{
        method: partial(build_plan, _make_explanation_pair, method, BASE_SIZES, (*TABLES, "values"))
        for method in ("importances", "explain", "effects", "report")
    },
    **{
        function: partial(build_plan, _make_notebook_pair, function, BASE_SIZES, ("tall", "wide", "values"))
        for function in ("compare", "ablate", "check_invariants", "suggest")
    },
}


def make_plan(name: str) -> Plan:
    return METHODS[name.removeprefix("method.")]()
