"""The scikit-learn classifier and regressor that wrap any classifier component."""

import warnings
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any, ClassVar, Self

import attrs
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.validation import check_consistent_length

from lusi_engine.component import get_parameter_fields, replace_settings
from lusi_engine.data.rows import Array, Rows
from lusi_engine.errors import LusiError
from lusi_engine.estimators.exposure import append_exposure, attach_exposure, remove_exposure_column
from lusi_engine.estimators.inputs import (
    build_dataset,
    convert_to_rows,
    encode_labels,
    parse_class_labels,
    parse_regression_targets,
    restore_class_labels,
)
from lusi_engine.estimators.inspection import InspectionMixin
from lusi_engine.fitting.model import Model
from lusi_engine.kinds import Classifier
from lusi_engine.parsing.targets import restore_target_values
from lusi_engine.pipeline.builder import ComponentBuilder, contains_estimator
from lusi_engine.plugins.registry import build_registry
from lusi_engine.training import train
lazy from lusi_engine.pipeline.builder import to_toml
lazy from lusi_engine.storage import export_model, save_model

ESTIMATOR_PARAMETERS = ("images", "kinds", "decimal", "date_format", "class_weight", "plugins")


def _iterate_nested_parameters(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each parameter inside `value`, named as `set_params` expects."""
    if isinstance(value, Mapping):
        children = {
            name: child for name, child in value.items() if isinstance(name, str) and "__" not in name
        }
    elif isinstance(value, list | tuple):  # A sequence of scalars is one parameter.
        children = {
            str(index): child
            for index, child in enumerate(value)
            if isinstance(child, Mapping | list | tuple) or attrs.has(type(child))
        }
    elif hasattr(type(value), "get_params"):
        children = value.get_params(deep=False)
    elif attrs.has(type(value)):
        children = {name: getattr(value, name) for name in get_parameter_fields(type(value))}
    else:
        return
    for name, child in children.items():
        yield f"{prefix}__{name}", child
        yield from _iterate_nested_parameters(f"{prefix}__{name}", child)


class ComponentEstimator(InspectionMixin, BaseEstimator):
    """The base of classifiers and regressors: it parses X, fits a component and saves the model."""

    role: ClassVar[str | None] = None
    predicts_values: ClassVar[bool] = False
    classifier: Any
    plugins: Any

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        unlabelled: Any = None,
        unlabelled_weight: Any = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like, DataFrame, sparse matrix or list of dict
            The training rows. Columns may be numeric, categorical, dates or free text, with missing values.
        y : array-like of shape (n_samples,)
            Class labels or regression targets. A row whose target is missing is treated as unlabelled.
        sample_weight : array-like of shape (n_samples,), optional
            Frequency weights: a row of weight 3 counts as three copies.
        groups : array-like of shape (n_samples,), optional
            Group labels. The rows of a group are held out together in cross-validation.
        unlabelled : array-like or DataFrame, optional
            Additional rows without targets, with the columns of `X`.
        unlabelled_weight : array-like of shape (n_unlabelled,), optional
            The number of individuals that each row of `unlabelled` represents, for aggregated data.

        Returns
        -------
        self
        """
        return self._fit_model(X, y, sample_weight, groups, unlabelled, unlabelled_weight)

    def _fit_model(self, X: Any, y: Any, *dataset_arguments: Any, exposure: Any = None) -> Self:
        component = self._build_component()
        if hasattr(self, "model_"):
            del self.model_  # A failed fit must not leave the old model with the new column names.
        data = build_dataset(
            self,
            X,
            y,
            *dataset_arguments,
            is_regression=self.predicts_values,
            vote_columns=component.list_fit_only_columns(),
        )
        if exposure is not None:
            component, data = attach_exposure(component, data, exposure, parse_regression_targets(y, self)[1])
        self.model_: Model = train(component, data)
        self._attach_explainer(data, X)
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters. With `deep`, include the nested ones, such as kernel__delta."""
        parameters = super().get_params(deep=False)
        if deep:
            for name, value in list(parameters.items()):
                parameters.update(_iterate_nested_parameters(name, value))
        return parameters

    def set_params(self, **parameters: Any) -> Self:
        """Set parameters, including nested ones.

        Parameters
        ----------
        **parameters
            New values. Names such as `kernel__delta` and `predicates__0__order` set a parameter of a
            component.

        Returns
        -------
        self
        """
        nested = {name: parameters.pop(name) for name in list(parameters) if "__" in name}
        super().set_params(**parameters)
        for name, value in nested.items():
            outer, *steps = name.split("__")
            try:
                changed = replace_settings(self.get_params(deep=False)[outer], {tuple(steps): value})
            except LookupError, TypeError, AttributeError:
                raise LusiError(
                    f"Cannot set {name}: set `{outer}` to a component that has that parameter."
                ) from None
            super().set_params(**{outer: changed})
        return self

    def save(self, path: str | PathLike[str]) -> None:
        """Save the fitted model to a file that `load_model` and `lusi predict` read.

        Parameters
        ----------
        path : str or path-like
            The output file, such as "model.lusi".
        """

        parameters = self.get_params(deep=False) | {"plugins": None}
        component = self._model.classifier
        for name in filter(lambda name: contains_estimator(parameters[name]), parameters):
            parameters[name] = getattr(component, name) if self.role else component  # These can be saved.
        extra = {"role": self.role, "parameters": parameters, "named": hasattr(self, "feature_names_in_")}
        save_model(
            self._fitted_explainer.prepare_model_for_saving(), path, build_registry(self.plugins or ()), extra
        )

    def export(self, path: str | PathLike[str]) -> None:
        """Write the fitted table model as ONNX, as `lusi export` does.

        Parameters
        ----------
        path : str or path-like
            The output file, such as "model.onnx".
        """
        export_model(
            self._fitted_explainer.prepare_model_for_saving(), path, build_registry(self.plugins or ())
        )

    @property
    def details_(self) -> dict[str, Any]:
        """The selected hyperparameters, cross-validation scores and notes of the fit."""
        return self._model.fitted.details()

    @property
    def resolved_(self) -> Classifier:
        """The component with every selected hyperparameter set.

        Refitting it on the same rows gives the same model.
        """
        return self._model.fitted.resolved() or self._model.classifier

    def to_toml(self) -> str:
        """Return `resolved_` as a node of a pipeline file.

        Returns
        -------
        str
            TOML text that defines the node "model".
        """

        return to_toml({"model": self.resolved_}, build_registry(self.plugins or ()))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = getattr(self, "transforms", None) is None
        tags.input_tags.sparse = True
        return tags

    @property
    def _model(self) -> Model:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call `fit` first.")
        return self.model_

    def _convert_input(self, X: Any, exposure: Any = None) -> Rows:
        rows = convert_to_rows(self, remove_exposure_column(self._model), X)
        return append_exposure(self._model, rows, exposure)

    def _build_component(self) -> Classifier:
        registry = build_registry(self.plugins or ())
        if self.role is None:
            is_unset = self.classifier is None or self.classifier == {}
            table = {"use": registry.get_default("classifier")} if is_unset else self.classifier
        else:
            all_parameters = self.get_params(deep=False).items()
            parameters = {
                name: value
                for name, value in all_parameters
                if value is not None and name not in ESTIMATOR_PARAMETERS
            }
            table = {"use": registry.get_default(self.role), **parameters}
        return ComponentBuilder(registry).build(table, Classifier)


class ComponentClassifier(ClassifierMixin, ComponentEstimator):
    """A scikit-learn classifier that wraps any classifier component.

    Parameters
    ----------
    classifier : Classifier or dict, optional
        The component, or a dict with a `use` entry as in a pipeline file. If None, the default classifier is
        used.
    images : tuple of int, optional
        The (height, width) of rows that are images, or (height, width, 3) for colour.
    kinds : dict, optional
        Column types that override inference, as in {"zip": "category"}. The types are "number", "category",
        "date", "text" and "identifier".
    decimal : str, optional
        The decimal separator of numbers stored as text, such as ",".
    date_format : str, optional
        The format of dates stored as text, such as "%d/%m/%Y".
    class_weight : "balanced" or dict, optional
        The weight of each class.
    plugins : list of path-like, optional
        Local plugin files to load.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    details_ : dict
        The selected hyperparameters, cross-validation scores and notes of the fit.
    resolved_ : Classifier
        The component with every selected hyperparameter set.
    n_features_in_ : int
        The number of input columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if X had them.
    """

    def __init__(
        self,
        classifier: Any = None,
        *,
        images: Any = None,
        kinds: Any = None,
        decimal: Any = None,
        date_format: Any = None,
        class_weight: Any = None,
        plugins: Any = None,
    ) -> None:
        self.classifier = classifier
        self.images = images
        self.kinds = kinds
        self.decimal = decimal
        self.date_format = date_format
        self.class_weight = class_weight
        self.plugins = plugins

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        unlabelled: Any = None,
        unlabelled_weight: Any = None,
    ) -> Self:
        super().fit(X, y, sample_weight, groups, unlabelled, unlabelled_weight)
        self.classes_ = restore_class_labels(self.model_.classes, y)
        return self

    def predict_proba(self, X: Any) -> Array:
        """Predict class probabilities.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to predict.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`.
        """
        return self._model.probabilities(self._convert_input(X))

    def predict(self, X: Any) -> Array:
        """Predict the most probable class or, if the model has `costs`, the class of minimum expected cost.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to predict.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`.
        """
        indices = self._model.decisions(self.predict_proba(X))
        return self.classes_[indices]

    def predict_set(self, X: Any, coverage: float = 0.9, each_class: bool = False) -> Array:
        """Predict a conformal prediction set for each row.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to predict.
        coverage : float, default=0.9
            The fraction of new rows whose set contains the true class.
        each_class : bool, default=False
            Whether the coverage holds within every class, however rare. The sets are then larger.

        Returns
        -------
        ndarray of bool of shape (n_samples, n_classes)
            Whether each of `classes_` is in the set.
        """
        description, is_neglected = self._model.describe_class_coverages(coverage, each_class)
        if is_neglected and not each_class:
            warnings.warn(f"{description} Pass each_class=True to cover every class.", stacklevel=2)
        return self._model.sets(self.predict_proba(X), coverage, each_class)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy on the rows that have a label.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The test rows.
        y : array-like of shape (n_samples,)
            The true labels. They match classes by value, so 1 matches "1". Missing labels are ignored.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row.

        Returns
        -------
        float
        """
        predicted, (labels, is_labelled) = self.predict(X), parse_class_labels(y)
        check_consistent_length(predicted, is_labelled, sample_weight)
        true_indices, predicted_indices = (
            encode_labels(part, self._model.classes) for part in (labels, predicted[is_labelled])
        )
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_labelled]
        return accuracy_score(true_indices, predicted_indices, sample_weight=weights)


class ComponentRegressor(RegressorMixin, ComponentEstimator):
    """A scikit-learn regressor that wraps any classifier component that supports regression.

    Parameters
    ----------
    classifier : Classifier or dict, optional
        The component, or a dict with a `use` entry as in a pipeline file. If None, the default classifier is
        used.
    images, kinds, decimal, date_format, plugins : optional
        As in `ComponentClassifier`.

    Attributes
    ----------
    details_, resolved_, n_features_in_, feature_names_in_
        As in `ComponentClassifier`.
    """

    predicts_values = True

    def __init__(
        self,
        classifier: Any = None,
        *,
        images: Any = None,
        kinds: Any = None,
        decimal: Any = None,
        date_format: Any = None,
        plugins: Any = None,
    ) -> None:
        self.classifier = classifier
        self.images = images
        self.kinds = kinds
        self.decimal = decimal
        self.date_format = date_format
        self.plugins = plugins

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        unlabelled: Any = None,
        unlabelled_weight: Any = None,
        exposure: Any = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X, y, sample_weight, groups, unlabelled, unlabelled_weight
            As in `ComponentEstimator.fit`.
        exposure : array-like of shape (n_samples,) or str, optional
            A positive amount, such as years at risk, to which the expected target is proportional. With an
            array, predictions are rates per unit unless they get an `exposure` too. With the name of a
            column of `X`, they are for the exposure in that column.

        Returns
        -------
        self
        """
        return self._fit_model(X, y, sample_weight, groups, unlabelled, unlabelled_weight, exposure=exposure)

    def predict(self, X: Any, exposure: Any = None) -> Array:
        """Predict the expected value of the target.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to predict.
        exposure : float or array-like of shape (n_samples,), optional
            The exposure of each row, if `fit` had an array as `exposure`. The default is 1, which gives
            rates.

        Returns
        -------
        ndarray of shape (n_samples,)
            Floats, or timedelta64 or datetime64 (in UTC) if the target was durations or dates.
        """
        return restore_target_values(
            self._model.predictions(self._convert_input(X, exposure))[:, 0], self._model.reading
        )

    def predict_interval(self, X: Any, coverage: float = 0.9, exposure: Any = None) -> Array:
        """Predict a conformal prediction interval for each row.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to predict.
        coverage : float, default=0.9
            The fraction of new rows whose interval contains the target.
        exposure : float or array-like of shape (n_samples,), optional
            The exposure of each row, if `fit` had an array as `exposure`. The default is 1, which gives
            rates.

        Returns
        -------
        ndarray of shape (n_samples, 2)
            The lower and upper ends.
        """
        return restore_target_values(
            self._model.intervals(self._convert_input(X, exposure), coverage), self._model.reading
        )

    def predict_quantiles(self, X: Any, quantiles: Any = (0.1, 0.5, 0.9), exposure: Any = None) -> Array:
        """Predict quantiles of the target for each row. They never cross, and stay in the target's support.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to predict.
        quantiles : sequence of float, default=(0.1, 0.5, 0.9)
            The levels, strictly between 0 and 1.
        exposure : float or array-like of shape (n_samples,), optional
            The exposure of each row, if `fit` had an array as `exposure`. The default is 1, which gives
            rates.

        Returns
        -------
        ndarray of shape (n_samples, n_quantiles)
        """
        values = self._model.quantiles(self._convert_input(X, exposure), quantiles)
        return restore_target_values(values, self._model.reading)

    def score(self, X: Any, y: Any, sample_weight: Any = None, exposure: Any = None) -> float:
        """Return R² on the rows whose `y` is not missing. `y` is parsed as in `fit`."""
        predictions = self._model.predictions(self._convert_input(X, exposure))[:, 0]
        targets, is_labelled = parse_regression_targets(y, self)
        check_consistent_length(predictions, is_labelled, sample_weight)
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_labelled]
        return r2_score(targets, predictions[is_labelled], sample_weight=weights)
