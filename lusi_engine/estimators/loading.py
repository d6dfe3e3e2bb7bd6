"""`load_model`: read a model file as a fitted estimator."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from lusi_engine.component import get_parameter_fields
from lusi_engine.estimators.base import ComponentClassifier, ComponentEstimator, ComponentRegressor
from lusi_engine.estimators.defaults import LinearMachine, LUSIClassifier, LUSIRegressor
from lusi_engine.fitting.model import Model
from lusi_engine.inspection import Explainer
from lusi_engine.plugins.registry import get_installed_registry
lazy from lusi_engine.storage import read_model_and_extra
lazy from lusi_engine.storage.tree import wrap_load_errors

_ESTIMATORS_BY_ROLE: dict[str | None, Any] = {
    cls.role: cls for cls in (LUSIClassifier, LUSIRegressor, LinearMachine)
}


def load_model(path: str | PathLike[str], plugins: Iterable[Path | str] = ()) -> Any:
    """Load a fitted classifier or regressor from a model file.

    Parameters
    ----------
    path : str or path-like
        A file written by an estimator's `save`, by `lusi fit` or by a pipeline.
    plugins : iterable of path-like, default=()
        The local plugin files that the model uses.

    Returns
    -------
    estimator
        A fitted estimator, of the class that saved it where possible.

    Examples
    --------
    >>> model.save("model.lusi")
    >>> predictions = load_model("model.lusi").predict(X)
    """

    plugin_paths = list(plugins)
    model, extra = read_model_and_extra(path, plugin_paths)
    with wrap_load_errors(path):
        if isinstance(extra, dict) and "role" in extra:
            estimator, has_feature_names = (
                _restore_estimator(model, extra["role"], extra["parameters"]),
                extra["named"],
            )
        else:
            estimator, has_feature_names = _infer_estimator(model), True
    estimator.plugins = plugin_paths or None
    estimator.model_, estimator.n_features_in_ = (
        model,
        sum(column.sparse_column_count for column in model.columns),
    )
    estimator._explainer = Explainer(model)
    if len(model.classes):
        estimator.classes_ = model.classes
    if has_feature_names:
        estimator.feature_names_in_ = np.array([column.name for column in model.columns], dtype=object)
    return estimator


def _restore_estimator(model: Model, role: str | None, parameters: dict[str, Any]) -> ComponentEstimator:
    """Return the estimator that saved `model`, or a generic one if it rejects `parameters`."""
    provided = {name: value for name, value in parameters.items() if value is not None}
    estimator = _ESTIMATORS_BY_ROLE[role]() if role else _build_generic_estimator(model)
    if not provided.keys() <= estimator.get_params().keys():
        estimator = _build_generic_estimator(model)
    return _set_supported_parameters(estimator, provided)


def _infer_estimator(model: Model) -> ComponentEstimator:
    """Return an estimator for a model that a command saved, which records no estimator class."""
    registry, component = get_installed_registry(), type(model.classifier)
    estimator, parameters = _build_generic_estimator(model), {}
    for role, cls in _ESTIMATORS_BY_ROLE.items():
        matches_task = cls.predicts_values == estimator.predicts_values
        if role and matches_task and component is registry.load_class(registry.get_default(role)):
            estimator, parameters = (
                cls(),
                {name: getattr(model.classifier, name) for name in get_parameter_fields(component)},
            )
            break
    return _set_supported_parameters(estimator, parameters | {"images": model.image_shape})


def _build_generic_estimator(model: Model) -> ComponentEstimator:
    return (
        ComponentClassifier(model.classifier) if len(model.classes) else ComponentRegressor(model.classifier)
    )


def _set_supported_parameters(
    estimator: ComponentEstimator, parameters: dict[str, Any]
) -> ComponentEstimator:
    supported = estimator.get_params(deep=False)
    return estimator.set_params(**{name: value for name, value in parameters.items() if name in supported})
