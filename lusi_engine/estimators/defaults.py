"""`LUSIClassifier`, `LUSIRegressor` and `LinearMachine`: the estimators of the default components."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import cached_property
from inspect import Parameter, Signature
from typing import Any, ClassVar

import attrs

from lusi_engine.component import get_parameter_fields
from lusi_engine.data.rows import Array
from lusi_engine.errors import LusiError, suggest_choice
from lusi_engine.estimators.base import (
    ESTIMATOR_PARAMETERS,
    ComponentClassifier,
    ComponentEstimator,
    ComponentRegressor,
)
from lusi_engine.estimators.inputs import build_dataset
from lusi_engine.estimators.inspection import UnsupportedMethodError
from lusi_engine.kinds import Kernel
from lusi_engine.kinds.data import find_class_indices
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.plugins.registry import build_registry, get_installed_registry
from lusi_engine.solving.problem import Matrices


class ComponentParametersMixin:
    """Gives a subclass that sets `role` the parameters of that role's default component.

    Each parameter defaults to None, which selects the component's default.
    """

    role: ClassVar[str | None]
    estimator_parameters: ClassVar[tuple[str, ...]] = ESTIMATOR_PARAMETERS

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "role" in vars(cls):
            cls.__init__ = _LazyConstructor(cls)  # type: ignore[method-assign, assignment]

    def __init__(self, **parameters: Any) -> None:
        vars(self).update(parameters)


class _LazyConstructor:
    """A descriptor for an `__init__` with the signature that scikit-learn and `help` read.

    It loads plugins on first use.
    """

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self.function.__get__(instance, owner)

    @cached_property
    def function(self) -> Callable[..., None]:
        component: Any = get_installed_registry().load_class(
            get_installed_registry().get_default(self.estimator.role)
        )
        unused = component.keys_for_classes if self.estimator.predicts_values else component.keys_for_values
        fields = {
            name: field for name, field in get_parameter_fields(component).items() if name not in unused
        }
        defaults = dict.fromkeys([*fields, *self.estimator.estimator_parameters])

        def __init__(self: Any, **provided: Any) -> None:
            if unknown := provided.keys() - defaults.keys():
                name = min(unknown)
                raise TypeError(
                    f"{type(self).__name__} has no parameter {name!r}. {suggest_choice(name, defaults)}"
                )
            ComponentParametersMixin.__init__(self, **defaults | provided)

        keywords = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in defaults]
        vars(__init__)["__signature__"] = Signature(
            [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD), *keywords]
        )
        __init__.__doc__ = "\n".join(
            f"{name}: {field.metadata.get('doc', '')}" for name, field in fields.items()
        )
        return __init__


class MatricesMixin(ComponentEstimator):
    """Access to the matrices of a fit in the paper's notation, and support for a precomputed kernel as X."""

    _get_fitted_method: Any

    def matrices(self, X: Any, y: Any, at: Any = None, **fit_arguments: Any) -> Matrices:
        """Return the fit's K, A, c, V, Phi and Y, ordered by the rows of `X` and by `classes_`.

        To solve with other matrices, see `lusi_engine.solve_arrays`.

        Parameters
        ----------
        X, y : array-like
            The arguments that were passed to `fit`.
        at : array-like or DataFrame, optional
            Other rows at which to evaluate K.
        **fit_arguments
            The `sample_weight`, `groups` and `unlabelled` that were passed to `fit`.

        Returns
        -------
        Matrices
            For one kernel, `K @ A + c` equals `estimate(X)`, or `estimate(at)` if `at` is set.
        """
        method, model = self._get_fitted_method("matrices"), self._model
        data = build_dataset(copy(self), X, y, is_regression=self.predicts_values, **fit_arguments)
        if data.has_classes:
            labels = find_class_indices(data.classes, model.classes)[data.labels]
            if (labels[data.weights > 0] < 0).any():
                raise LusiError("y has a class that the fit did not have. Pass the X and y of the fit.")
            data = attrs.evolve(data, labels=labels.clip(0), classes=model.classes)
        rows = None if at is None else model.conform_rows(self._convert_input(at))
        return method(attrs.evolve(data, rows=model.conform_rows(data.rows)), rows)

    def __sklearn_tags__(self) -> Any:
        """Declare a precomputed kernel as pairwise, so that cross-validation also slices the columns of X."""
        tags = super().__sklearn_tags__()
        if (kernel := getattr(self, "kernel", None)) is not None and not callable(kernel):
            with suppress(LusiError):  # `fit` reports the error.
                builder = ComponentBuilder(build_registry(self.plugins or ()))
                tags.input_tags.pairwise = builder.build(kernel, Kernel).pairwise
        return tags


class _LUSIEstimator(ComponentParametersMixin, MatricesMixin):
    """The methods that `LUSIClassifier` and `LUSIRegressor` add to the scikit-learn interface."""

    def estimate(self, X: Any) -> Array:
        """Evaluate the paper's f(x), the model's output before calibration.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_features)
            The rows to evaluate.

        Returns
        -------
        ndarray of shape (n_samples, n_outputs)
            One column for each class, or one column for regression.
        """
        return self._get_fitted_method("estimates")(self._model.conform_rows(self._convert_input(X)))

    @property
    def loo_estimates_(self) -> Array:
        """The leave-one-out f at each training row of positive weight.

        Duplicates of a row are left out with it.
        """
        return self._get_fitted_method("loo_estimates")()

    def _get_fitted_method(self, name: str) -> Any:
        """Return a method of the fitted component.

        A plugin may have replaced the default with one that lacks it.
        """
        if not hasattr(self._model.fitted, name):
            raise UnsupportedMethodError(
                f"The default classifier, {self._model.classifier.describe()}, offers no `{name}`. "
                "Use `predict_proba`, or remove the plugin that makes it the default."
            )
        return getattr(self._model.fitted, name)


class LUSIClassifier(_LUSIEstimator, ComponentClassifier):
    """Classification by learning using statistical invariants (LUSI).

    It accepts numeric, categorical, date and free-text columns with missing values, and images. With no
    parameters it fits a calibrated ensemble. A parameter that is set is used unchanged, and unset
    hyperparameters are tuned by leave-one-out cross-validation.

    All parameters are keyword-only and default to None. A component is an object or a dict, such as
    `kernel={"use": "kernel.NAME"}`. `lusi plugins` lists the components.

    Parameters
    ----------
    kernel : Kernel, dict or callable, optional
        The kernel. If unset, an ensemble of several models is fitted.
    gamma : float, optional
        The regularisation constant. If unset, it is tuned.
    norm_bound : float, optional
        Sets gamma so that ‖f‖² does not exceed this bound for any class.
    v : V or dict, optional
        The V-matrix that weights the residuals. The default is the identity.
    predicates : list, optional
        Predicates that define the invariants, as functions of the input columns.
    knowledge : list, optional
        Prior knowledge: rates, counts, means, bound constraints and monotonic constraints.
    solver : Solver or dict, optional
        If unset, it is selected by leave-one-out cross-validation and the size of the data.
    transforms : list, optional
        Preprocessing steps. The default is encoding and scaling, or image features.
    cross_fit : bool, optional
        Fit supervised transforms on one part of the rows and validate on the others, instead of using k
        folds.
    embed : str or path-like, optional
        A pretrained model that embeds free text or images: a directory, or a name on the Hugging Face hub.
    calibration : Calibration or dict, optional
        The probability calibration. The default is a softmax.
    costs : dict or list of list, optional
        Misclassification costs. `predict` then returns the class of minimum expected cost.
    min_recall, min_precision : float, optional
        For binary classification, the recall or precision for which the decision threshold is chosen.
    positive : label, optional
        The class that `min_recall` and `min_precision` refer to. The default is the rarer class.
    synthetic_centres : bool, optional
        Keep fewer, synthetic centres instead of the training rows, which predicts faster. The default is True
        unless `kernel`, `solver` or `norm_bound` is set.
    compact : bool, optional
        Distil the model into a small network, which predicts quickly and stores no training rows.
    precision : {"single", "double"}, optional
        The floating-point precision of the fit. The default is "double" if `kernel` is set.
    device : str, optional
        A PyTorch device, such as "cuda". The default is the CPU.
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
        The selected hyperparameters, leave-one-out scores such as "loo_error", and notes of the fit.
    resolved_ : Classifier
        The component with every selected hyperparameter set.
    loo_estimates_, loo_probabilities_ : ndarray of shape (n_samples, n_classes)
        The leave-one-out outputs for the training rows, before and after calibration.
    feature_importances_ : ndarray of shape (n_features_in_,)
        The permutation feature importances, scaled to sum to 1. They are computed on first access.
    n_features_in_ : int
        The number of input columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if X had them.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True, as_frame=True)
    >>> model = LUSIClassifier().fit(X, y)
    >>> model.predict_proba(X[:2]).shape
    (2, 3)
    """

    role = "classifier"

    @property
    def loo_probabilities_(self) -> Array:
        """`loo_estimates_` after calibration."""
        return self._get_fitted_method("loo_probabilities")()


class LUSIRegressor(_LUSIEstimator, ComponentRegressor):
    """Regression by learning using statistical invariants (LUSI), with conformal prediction intervals.

    A parameter that is set is used unchanged, and unset hyperparameters are tuned by leave-one-out
    cross-validation. All parameters are keyword-only and default to None.

    Parameters
    ----------
    kernel, gamma, norm_bound, v, predicates, knowledge, solver : optional
        The model, as in `LUSIClassifier`.
    transforms, cross_fit, embed, synthetic_centres, compact, precision, device : optional
        Preprocessing and computation, as in `LUSIClassifier`.
    compress : bool, optional
        Also fit a transformed target with less skew and shorter tails, and combine both fits. The default is
        True unless `kernel`, `solver` or `norm_bound` is set.
    exposure : str, optional
        The name of a column, such as years at risk, to which the expected target is proportional. See `fit`.
    images, kinds, decimal, date_format, plugins : optional
        Input parsing and local plugins, as in `LUSIClassifier`.

    Attributes
    ----------
    details_ : dict
        The selected hyperparameters, leave-one-out scores such as "loo_rmse", and notes of the fit.
    resolved_ : Classifier
        The component with every selected hyperparameter set.
    loo_estimates_ : ndarray of shape (n_samples, 1)
        The leave-one-out outputs for the training rows.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> LUSIRegressor().fit(X, y).predict_interval(X[:3], coverage=0.9).shape
    (3, 2)
    """

    role = "regressor"
    estimator_parameters = ("images", "kinds", "decimal", "date_format", "plugins")


class LinearMachine(ComponentParametersMixin, ComponentClassifier):
    """A linear classifier with one function per class, trained by the relaxation algorithm.

    All parameters are keyword-only and default to None.

    Parameters
    ----------
    transforms : list, optional
        Preprocessing steps. The default is encoding only, since the algorithm needs no scaling.
    iterations : int, optional
        The maximum number of iterations, over all rounds. The default is 3,000.
    patience : int, optional
        The number of iterations without improvement after which a round stops.
    rounds : int, optional
        The maximum number of rounds. Each round after the first excludes more of the worst-violated rows. The
        default is 8.
    stretch : bool, optional
        Whether to step in coordinates that decorrelate the features. The default is True.
    start : array-like of shape (n_classes, 1 + n_features), optional
        The starting weights: each class's intercept, and then its weight for each feature.
    images, kinds, decimal, date_format, class_weight, plugins : optional
        As in `ComponentClassifier`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    details_ : dict
        The weights in the units of the input columns, and the history of the iterations.
    """

    role = "linear_machine"
