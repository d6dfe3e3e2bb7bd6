"""`adapt_model`: adapt a fitted estimator to another population."""

from copy import deepcopy
from os import PathLike
from typing import Any

import numpy as np

from lusi_engine.adaptation import adapt, build_adapter
from lusi_engine.data.rows import Array, Rows
from lusi_engine.errors import LusiError, UnknownClassError
from lusi_engine.estimators.base import (
    ESTIMATOR_PARAMETERS,
    ComponentClassifier,
    ComponentEstimator,
    ComponentRegressor,
)
from lusi_engine.estimators.external import InputCodec, wrap_estimator
from lusi_engine.estimators.inputs import encode_labels, parse_class_labels, parse_regression_targets
from lusi_engine.fitting.model import Model
from lusi_engine.inspection import Explainer
from lusi_engine.plugins.registry import build_registry


class _ExternalInputMixin:
    """Passes X to an adapted scikit-learn estimator unchanged, without the parsing of this package."""

    _codec: InputCodec

    def _convert_input(self, X: Any, exposure: Any = None) -> Rows:
        if exposure is not None:
            raise LusiError("`exposure` does not apply to an adapted scikit-learn estimator.")
        return self._codec.encode_input(X)

    def save(self, path: str | PathLike[str]) -> None:
        """Raise `LusiError`: a model file cannot contain a scikit-learn estimator."""
        raise LusiError(
            "A model file cannot contain a scikit-learn estimator, because loading one runs no code. "
            "Use pickle or joblib, as for the original model."
        )


class AdaptedClassifier(_ExternalInputMixin, ComponentClassifier):
    """A scikit-learn classifier that `adapt_model` has adapted."""


class AdaptedRegressor(_ExternalInputMixin, ComponentRegressor):
    """A scikit-learn regressor that `adapt_model` has adapted."""


def adapt_model(model: Any, X: Any, knowledge: Any = None, y: Any = None) -> Any:
    """Adapt a fitted model to another population, without its training data (domain adaptation).

    The correction of the model's log odds, or of its predicted values, is as large as the evidence supports.
    A model of this package keeps its bounds, monotonic constraints and decision rule.

    Parameters
    ----------
    model : estimator
        A fitted estimator of this package, or any fitted scikit-learn classifier or regressor. It is not
        changed.
    X : array-like or DataFrame of shape (n_samples, n_features)
        Rows of the new population, in the form that `model` predicts from. A thousand are enough.
    knowledge : list of dict or Knowledge, optional
        Statements about the new population, such as its class rates by group.
    y : array-like of shape (n_samples,), optional
        The targets of some rows of `X`, with None or NaN for the others. `model` must not have been trained
        on those rows. With 30 or more, prediction sets and intervals are calibrated on them.

    Returns
    -------
    estimator
        A fitted classifier or regressor. `details_["knowledge"]` compares each statement with the predictions
        before and after adaptation. It supports `save` if `model` is an estimator of this package.

    Examples
    --------
    >>> adapted = adapt_model(model, X_target, knowledge=statements)
    >>> probabilities = adapted.predict_proba(X_target)
    """
    adapted: Any
    if isinstance(model, ComponentEstimator) and not isinstance(model, _ExternalInputMixin):
        source, rows = model._model, model._convert_input(X)
        adapted = ComponentClassifier() if len(source.classes) else ComponentRegressor()
        parameters = model.get_params(deep=False)
        adapted.set_params(
            **{
                name: parameters[name]
                for name in ESTIMATOR_PARAMETERS
                if name in parameters and name != "class_weight"
            }
        )
    else:
        if isinstance(model, _ExternalInputMixin) and isinstance(model, ComponentEstimator):
            codec, source = model._codec, model._model
        else:
            codec = InputCodec.from_input(X)
            source = wrap_estimator(deepcopy(model), codec)  # So that refitting `model` changes nothing here.
        adapted = AdaptedClassifier() if len(source.classes) else AdaptedRegressor()
        adapted._codec, rows = codec, codec.encode_input(X)
    adapted.classifier = build_adapter(
        () if knowledge is None else knowledge, build_registry(adapted.plugins or ())
    )
    adapted.model_ = adapt(adapted.classifier, source, rows, *_parse_targets(adapted, source, y, len(rows)))
    adapted._explainer = Explainer(adapted.model_)
    for name in ("classes_", "n_features_in_", "feature_names_in_"):
        if hasattr(model, name):
            setattr(adapted, name, getattr(model, name))
    return adapted


def _parse_targets(estimator: Any, model: Model, y: Any, row_count: int) -> tuple[Array, Array]:
    """Return the indices of the labelled rows, and their class indices or regression targets."""
    if y is None:
        return np.zeros(0, np.intp), np.zeros(0, np.intp if len(model.classes) else np.float64)
    labels, is_labelled = (
        parse_class_labels(y) if len(model.classes) else parse_regression_targets(y, estimator)
    )
    if len(is_labelled) != row_count:
        raise LusiError(
            f"There are {row_count:,} rows and {len(is_labelled):,} labels. Use None or NaN in `y` for a "
            "row without a label."
        )
    if not len(model.classes):
        return np.flatnonzero(is_labelled), labels
    codes = encode_labels(labels, model.classes) if len(labels) else np.zeros(0, np.intp)
    if (codes < 0).any():
        raise UnknownClassError(
            f"`y` has the label {str(labels[codes.argmin()])!r}, which is not a class of the model."
        )
    return np.flatnonzero(is_labelled), codes
