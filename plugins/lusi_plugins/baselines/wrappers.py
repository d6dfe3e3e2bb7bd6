"""`classifier.sklearn` and `transform.sklearn`: any scikit-learn-compatible estimator as a component."""

import inspect
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import attrs
import numpy as np
lazy from scipy import sparse
lazy from sklearn.base import clone
lazy from sklearn.calibration import CalibratedClassifierCV
lazy from sklearn.utils import get_tags
lazy from sklearn.utils.validation import has_fit_parameter

from lusi_engine import Array, Column, Component, Dataset, LusiError, Rows, key, limits
from lusi_engine.data import find_column_indices
from lusi_engine.errors import suggest_choice
from lusi_engine.fitting import TransformChain, fit_features, require_numeric
from lusi_engine.kinds import Classifier, FittedClassifier, FittedTransform, Transform, find_class_indices
from lusi_plugins.baselines.estimator_storage import StoredEstimator
from lusi_plugins.text.transforms import add_text_transforms
from lusi_plugins.transforms.encoding import Encode

_CALIBRATION_FOLDS = 5


def _define_estimator_parameter(example: str) -> Any:
    return key(doc=f'The import path of the class, as in `estimator = "{example}"`.')


def _define_params_parameter() -> Any:
    return key(
        attrs.Factory(dict),
        doc="The arguments of its constructor. A table with `estimator` and `params` is a nested estimator. "
        "An unset `random_state` is 0.",
    )


@attrs.frozen
class SklearnClassifier(Classifier):
    """Any scikit-learn-compatible classifier or regressor, such as LightGBM or XGBoost.

    A classifier without `predict_proba` gets probabilities by temperature scaling of its decision function.
    """

    predicts_values: ClassVar[bool] = True

    estimator: str = _define_estimator_parameter("sklearn.ensemble.ExtraTreesClassifier")
    params: dict[str, Any] = _define_params_parameter()
    transforms: tuple[Transform, ...] | None = key(
        None,
        doc=(
            "The preprocessing steps. Default: one-hot encoding, imputation and text features, but no "
            "scaling."
        ),
    )

    def __attrs_post_init__(self) -> None:
        if get_tags(self._build_estimator()).estimator_type not in ("classifier", "regressor"):
            raise LusiError(f"`estimator` = {self.estimator} is neither a classifier nor a regressor.")

    @property
    def label(self) -> str:
        """The node's name or, for an inline table, the name of the estimator's class."""
        return super().label if len(self.origin.key_path) == 1 else self.estimator.rpartition(".")[2]

    def check_target(self, data: Dataset) -> None:
        estimator_type = get_tags(self._build_estimator()).estimator_type
        if (estimator_type == "classifier") != data.has_classes:
            raise LusiError(
                f"{self.describe()}: {self.estimator} is a {estimator_type}, but the target {data.target!r} "
                f"{'has classes' if data.has_classes else 'is continuous'}."
            )

    def fit(self, data: Dataset) -> FittedSklearnClassifier:
        default_transforms = add_text_transforms((Encode(),), data.rows)
        features = fit_features(default_transforms if self.transforms is None else self.transforms, data)
        parts = [rows.values for rows in (features.rows, *features.augmentations)]
        labels, weights = np.tile(data.labels, len(parts)), np.tile(data.weights, len(parts))
        estimator, notes = self._build_estimator(), []
        if data.has_classes:
            _encode_class_weights(estimator, data.classes)
            if not hasattr(estimator, "predict_proba") and hasattr(estimator, "decision_function"):
                fold_count = min(max(int(np.bincount(labels).min()), 2), _CALIBRATION_FOLDS)
                estimator = CalibratedClassifierCV(
                    estimator, method="temperature", cv=fold_count, ensemble=False
                )
        if data.shards:
            notes.append(
                f"This estimator cannot stream, and was fitted on the {len(data):,} rows in memory of "
                f"{data.total_rows:,}."
            )
        _fit_estimator(self, estimator, np.concatenate(parts, dtype=np.float64), labels, weights)
        return FittedSklearnClassifier(
            features.chain, StoredEstimator(estimator), len(data.classes), tuple(notes)
        )

    def _build_estimator(self) -> Any:
        return _build_estimator(self.estimator, self.params)


@attrs.frozen(eq=False)
class FittedSklearnClassifier(FittedClassifier):
    chain: TransformChain
    stored: StoredEstimator
    class_count: int  # 0 in regression.
    notes: tuple[str, ...]

    def probabilities(self, rows: Rows) -> Array:
        if not len(rows):
            return np.empty((0, self.class_count))
        estimator, features = self.stored.estimator, self._compute_features(rows)
        if not hasattr(estimator, "predict_proba"):
            return np.eye(self.class_count)[estimator.predict(features)]
        probabilities = np.asarray(estimator.predict_proba(features), np.float64)
        return probabilities / probabilities.sum(axis=1, keepdims=True)  # Some libraries compute in float32.

    def predictions(self, rows: Rows) -> Array:
        if not len(rows):
            return np.empty((0, 1))
        return np.asarray(self.stored.estimator.predict(self._compute_features(rows)), np.float64).reshape(
            -1, 1
        )

    def details(self) -> dict[str, Any]:
        return {"estimator": type(self.stored.estimator).__name__, "notes": list(self.notes)}

    def _compute_features(self, rows: Rows) -> Array:
        return self.chain.apply(rows).values.astype(np.float64, copy=False)


@attrs.frozen
class SklearnTransform(Transform):
    """Any scikit-learn-compatible transformer, such as PCA, a feature selector or a text vectoriser.

    It receives numeric columns or, if it takes strings, one column of text. It receives the labels only if
    it requires them, and is then cross-fitted like any supervised transform.
    """

    estimator: str = _define_estimator_parameter("sklearn.decomposition.PCA")
    params: dict[str, Any] = _define_params_parameter()
    columns: tuple[str, ...] | None = key(
        None, doc="The columns to transform, which its output replaces. Default: all."
    )

    def __attrs_post_init__(self) -> None:
        if not hasattr(_build_estimator(self.estimator, self.params), "transform"):
            raise LusiError(
                f"`estimator` = {self.estimator} has no `transform` method, to apply to new rows."
            )

    @property
    def supervised(self) -> bool:  # type: ignore[override]
        estimator = _build_estimator(self.estimator, self.params)
        parts = [part for part in (estimator, *estimator.get_params().values()) if hasattr(part, "fit")]
        # The tags of a univariate selector do not say that its `score_func` reads labels.
        return any(hasattr(part, "score_func") or get_tags(part).target_tags.required for part in parts)

    def fit(self, data: Dataset) -> FittedSklearnTransform:
        estimator, columns = _build_estimator(self.estimator, self.params), data.rows.columns
        indices = tuple(
            range(len(columns)) if self.columns is None else find_column_indices(columns, self.columns)
        )
        inputs = _select_inputs(data.rows, indices, estimator)
        _fit_estimator(self, estimator, inputs, data.labels if self.supervised else None, data.weights)
        with _report_errors(self):
            output_count = estimator.transform(inputs[:1]).shape[1]
        prefix = type(estimator).__name__.lower()
        while any(column.name.startswith(prefix) for column in columns):
            prefix += "_"
        outputs = tuple(Column(f"{prefix}{index}") for index in range(output_count))
        return FittedSklearnTransform(StoredEstimator(estimator), indices, outputs)


@attrs.frozen(eq=False)
class FittedSklearnTransform(FittedTransform):
    stored: StoredEstimator
    input_indices: tuple[int, ...]
    output_columns: tuple[Column, ...]

    def apply(self, rows: Rows) -> Rows:
        estimator, output_count = self.stored.estimator, len(self.output_columns)
        limits.check_memory(
            f"The output of {type(estimator).__name__}", 16 * len(rows) * output_count, "Limit its features."
        )
        values: Any = np.empty((0, output_count))
        if len(rows):
            values = estimator.transform(_select_inputs(rows, self.input_indices, estimator))
        unchanged = np.setdiff1d(np.arange(len(rows.columns)), self.input_indices)
        dense = values.toarray() if sparse.issparse(values) else np.asarray(values)
        return Rows(
            np.hstack([rows.values[:, unchanged], dense], dtype=np.float64),
            (*(rows.columns[index] for index in unchanged), *self.output_columns),
        )


def _select_inputs(rows: Rows, indices: tuple[int, ...], estimator: Any) -> Array:
    """Return the columns at `indices` in the form that `estimator` takes: strings, or a numeric matrix."""
    columns, tags = tuple(rows.columns[index] for index in indices), get_tags(estimator).input_tags
    if tags.string and not tags.two_d_array:
        if len(columns) != 1 or columns[0].kind not in ("text", "category"):
            raise LusiError(
                f"{type(estimator).__name__} takes one column of text. Set `columns` to its name."
            )
        return rows[columns[0].name]
    selected = Rows(rows.values[:, list(indices)].astype(np.float64), columns)
    if not tags.allow_nan or any(column.is_coded for column in columns):
        require_numeric(selected)
    return selected.values


def _build_estimator(path: str, params: Mapping[str, Any]) -> Any:
    """Return an unfitted instance of the estimator class at `path`, with `params` and a fixed seed."""
    cls = _import_estimator_class(path)
    signature = inspect.signature(cls).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.values()):
        for name in sorted(params.keys() - signature.keys()):
            raise LusiError(f"{path} has no parameter {name!r}. {suggest_choice(name, signature)}")
    arguments = {}
    for name, value in params.items():
        # TOML has no tuples, and scikit-learn validates parameters such as `ngram_range` by type.
        is_tuple = isinstance(value, list) and isinstance(
            getattr(signature.get(name), "default", None), tuple
        )
        arguments[name] = _build_argument(tuple(value) if is_tuple else value)
    try:
        estimator = cls(**arguments)
    except TypeError as error:
        raise LusiError(f"Cannot create {path} from `params`: {error}") from None
    if estimator.get_params(deep=False).get("random_state", 0) is None:
        estimator.set_params(random_state=0)
    return estimator


def _build_argument(value: Any) -> Any:
    """Return `value` with each nested table of `estimator` and `params` replaced by that estimator."""
    if isinstance(value, Mapping):
        if isinstance(value.get("estimator"), str) and value.keys() <= {"estimator", "params"}:
            if not isinstance(params := value.get("params", {}), Mapping):
                raise LusiError(f"The `params` of {value['estimator']} must be a table, got {params!r:.60}.")
            return _build_estimator(value["estimator"], params)
        return {name: _build_argument(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_build_argument, value))
    return clone(value, safe=False)  # A fit must not change the caller's objects.


def _import_estimator_class(path: str) -> Any:
    """Return the class at `path`. Nothing is called or instantiated unless it is an estimator class."""
    hint = 'Give the import path of an estimator class, such as "sklearn.svm.SVC".'
    package, *names = path.split(".")
    # Importing a `__main__` module, and some of the standard library, would run a program.
    is_allowed = package not in sys.stdlib_module_names - {"__main__"} and "__main__" not in names
    if not (names and is_allowed and all(map(str.isidentifier, (package, *names)))):
        raise LusiError(f"`estimator` = {path[:200]!r} is not an estimator class. {hint}")
    try:
        cls = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise LusiError(f"Cannot import `estimator` = {path!r}: {error}. {hint}") from None
    methods = ("fit", "get_params", "set_params", "__sklearn_tags__")
    if not (isinstance(cls, type) and all(hasattr(cls, method) for method in methods)):
        raise LusiError(f"`estimator` = {path!r} is not an estimator class. {hint}")
    return cls


def _encode_class_weights(estimator: Any, classes: Array) -> None:
    """Key each `class_weight` table by class index, since estimators are fitted on indices, not labels."""
    for name, weights in estimator.get_params().items():
        if name.rpartition("__")[2] == "class_weight" and isinstance(weights, Mapping):
            indices = find_class_indices(np.array(list(map(str, weights))), classes).tolist()
            if -1 in indices and len(weights) - indices.count(-1) < len(classes):
                label = str(list(weights)[indices.index(-1)])
                hint = suggest_choice(label, map(str, classes))
                raise LusiError(f"`class_weight` names {label!r}, which is not a class. {hint}")
            pairs = zip(indices, weights.values(), strict=True)
            estimator.set_params(**{name: {index: weight for index, weight in pairs if index >= 0}})


def _fit_estimator(
    component: Component, estimator: Any, inputs: Array, labels: Array | None, weights: Array
) -> None:
    """Fit `estimator`. If it takes no `sample_weight`, each row is repeated in proportion to its weight."""
    options = {}
    weighted = estimator.estimator if isinstance(estimator, CalibratedClassifierCV) else estimator
    if (weights != 1).any() and has_fit_parameter(weighted, "sample_weight"):
        options["sample_weight"] = weights
    elif (weights != 1).any():
        counts = weights if (weights % 1 == 0).all() else weights / weights.min()
        # An unsupervised transform only describes the rows, so it may round their weights.
        if labels is not None and not np.allclose(counts, counts.round()):
            raise LusiError(
                f"{component.describe()}: {type(weighted).__name__} takes no `sample_weight`, and the "
                "weights are not multiples of the smallest. Remove the weights, or use another estimator."
            )
        required_bytes = float(counts.sum()) * inputs[:1].nbytes
        limits.check_memory(
            "Repeating rows by their weights", required_bytes, "Use an estimator with weights."
        )
        repeated = np.repeat(np.arange(len(weights)), counts.round().astype(np.intp))
        inputs, labels = inputs[repeated], None if labels is None else labels[repeated]
    with _report_errors(component):
        estimator.fit(inputs, labels, **options)


@contextmanager
def _report_errors(component: Component) -> Iterator[None]:
    """Convert `ValueError`, by which estimators reject their parameters and data, to `LusiError`."""
    try:
        yield
    except ValueError as error:
        raise LusiError(f"{component.describe()}: {error}") from error
