"""Saves and loads fitted models.

A file omits what prediction does not need, and is readable only by its owner if it contains training rows. It
also stores predictions for a few synthetic rows, which loading recomputes to verify the model.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import attrs
import numpy as np
lazy import tomli_w

from lusi_engine.component import Component, check_saveable, walk_settings
from lusi_engine.data.rows import Array, Column, Rows, make_numbered_columns, validate_image_shape
from lusi_engine.errors import LusiError
from lusi_engine.fitting.model import Model
from lusi_engine.kinds import Classifier, FittedClassifier
from lusi_engine.plugins.registry import Registry, build_registry, get_installed_registry
from lusi_engine.storage.objects import get_field_values, is_record
from lusi_engine.storage.outputs import check_outputs
from lusi_engine.storage.tree import TreeEncoder, read_tree, wrap_load_errors, write_with_encoder
lazy from lusi_engine.pipeline.builder import to_table

_CONTAINERS = (Mapping, tuple, list, set, frozenset)

_PROBE_TEXT = "This is an invented text, with 2 short parts."
_PROBE_ROW_COUNT = 8
_PERTURBATION, _STABILITY_TOLERANCE, _PREDICTION_TOLERANCE = 1e-6, 1e-4, 1e-2


class ModelEncoder(TreeEncoder):
    """Omits fields with the metadata {"saved": False}, and the directories of paths only fitting opens."""

    def __init__(self, registry: Registry, model: Model) -> None:
        super().__init__(registry)
        self.is_private = False
        paths = list(self._iterate_paths(model, True, set()))
        required_paths = {path.resolve() for path, is_required in paths if is_required}
        self._fit_only_paths = {path.resolve() for path, _ in paths} - required_paths
        self._path_names = {path.name for path, _ in paths}

    def encode_value(self, value: Any) -> Any:
        return super().encode_value(self._strip_directory(value))

    def strip_directories(self, table: Any) -> Any:
        """Apply `_strip_directory` to each value of the nested TOML `table`."""
        if isinstance(table, dict):
            return {name: self.strip_directories(item) for name, item in table.items()}
        return (
            list(map(self.strip_directories, table))
            if isinstance(table, list)
            else self._strip_directory(table)
        )

    def _strip_directory(self, value: Any) -> Any:
        """Reduce a path that only fitting opens to its file name.

        It may be a string, as in estimator parameters.
        """
        if self._fit_only_paths and isinstance(value, str | Path) and Path(value).name in self._path_names:
            path = Path(value)
            if path.expanduser().resolve() in self._fit_only_paths:
                return type(value)(path.name)
        return value

    def _get_saved_fields(self, value: Any) -> dict[str, Any]:
        is_third_party = not (isinstance(value, Component) or self.registry.is_built_in(type(value)))
        self.is_private |= getattr(value, "holds_training_rows", is_third_party)
        return _select_saved_fields(value)

    def _iterate_paths(
        self, value: Any, is_required: bool, visited: set[tuple[int, bool]]
    ) -> Iterator[tuple[Path, bool]]:
        """Yield each path in `value`, and whether loading or prediction may open it."""
        if isinstance(value, Path):
            yield value, is_required
        elif (id(value), is_required) in visited:
            return
        elif isinstance(value, _CONTAINERS):
            visited.add((id(value), is_required))
            for item in value.values() if isinstance(value, Mapping) else value:
                yield from self._iterate_paths(item, is_required, visited)
        elif is_record(type(value)):
            visited.add((id(value), is_required))
            for name, item in _select_saved_fields(value).items():
                is_used = is_required and not self._is_descriptive_only(value, item)
                yield from self._iterate_paths(item, is_used or _is_validated_path(value, name), visited)

    def _is_descriptive_only(self, parent: Any, item: Any) -> bool:
        """Return whether the built-in `parent` stores the component `item` only to record what was fitted."""
        has_fitted_counterpart = isinstance(item, Component) and getattr(parent, "fitted", item) is not item
        is_unfitted_classifier = isinstance(item, Classifier) and not isinstance(item, FittedClassifier)
        return (has_fitted_counterpart or is_unfitted_classifier) and self.registry.is_built_in(type(parent))


def _select_saved_fields(value: Any) -> dict[str, Any]:
    cls: Any = type(value)
    declared_fields = attrs.fields_dict(cls) if attrs.has(cls) else getattr(cls, "__dataclass_fields__", {})
    omitted = [name for name, field in declared_fields.items() if not field.metadata.get("saved", True)]
    return {name: item for name, item in get_field_values(value).items() if name not in omitted}


def _is_validated_path(parent: Any, name: str) -> bool:
    """Return whether the field `name` is a path with a validator, which may open the file on loading."""
    field = attrs.fields_dict(type(parent)).get(name) if attrs.has(type(parent)) else None
    return bool(field and field.validator) and isinstance(getattr(parent, name), Path)


def save_model(
    model: Model, path: str | PathLike[str], registry: Registry | None = None, extra: Any = None
) -> None:
    """Save a fitted model atomically, as JSON and arrays without pickle.

    Parameters
    ----------
    model : Model
        The fitted model, such as an estimator's `model_`.
    path : str or path-like
        The output file. An existing file is replaced only if it is a model or is empty.
    registry : Registry, optional
        A registry with the local plugins that the model uses. By default, the installed plugins.
    extra : object, optional
        Any serialisable tree to store with the model.

    Raises
    ------
    LusiError
        If `path` cannot be written, or the model contains a value that cannot be saved, such as a function.
    """
    check_model_path(path)
    check_saveable(model.classifier)
    plugins = _add_imported_plugins(registry or get_installed_registry(), model)
    # Images have many columns, which can be derived from `image_shape`.
    has_default_columns = model.image_shape is not None and model.columns == _make_pixel_columns(
        model.image_shape
    )
    saved = attrs.evolve(model, columns=()) if has_default_columns else model
    tree = {"model": saved, "trial": _compute_probe_predictions(model), "extra": extra}
    encoder = ModelEncoder(plugins, saved)
    write_with_encoder(path, tree, encoder, lambda: {"pipeline.toml": _format_pipeline(model, encoder)})


def check_model_path(path: str | PathLike[str]) -> None:
    """Check, before a long fit, that saving a model to `path` would overwrite no other kind of file.

    Parameters
    ----------
    path : str or path-like
        The intended output file.

    Raises
    ------
    LusiError
        If `path` is a directory, or a non-empty file that is not a model.
    """
    check_outputs([(Path(path), "model")])


def read_model(path: str | PathLike[str], plugins: Iterable[Path | str] = ()) -> Model:
    """Load a `Model` from a file and verify its predictions.

    To get an estimator, use `lusi_engine.load_model`.

    Parameters
    ----------
    path : str or path-like
        The model file.
    plugins : iterable of str or Path, default=()
        The local plugin files that the model may use. No other file is executed.

    Returns
    -------
    Model
        The fitted model.

    Raises
    ------
    LusiError
        If the file is corrupt, needs a missing plugin or a later release, or no longer gives its saved
        predictions.
    """
    return read_model_and_extra(path, plugins)[0]


def read_model_and_extra(path: str | PathLike[str], plugins: Iterable[Path | str] = ()) -> tuple[Model, Any]:
    """Like `read_model`, but return the model and the `extra` value that was passed to `save_model`."""
    tree = read_tree(path, build_registry(plugins))
    with wrap_load_errors(path):
        if not isinstance(tree, dict) or not isinstance(model := tree.get("model"), Model):
            raise LusiError("It holds no model.")
        if model.columns == () and model.image_shape is not None:
            model = attrs.evolve(model, columns=_make_pixel_columns(model.image_shape))
        _check_model_structure(model)
        if tree["trial"] is not None:
            _verify_probe_predictions(model, *tree["trial"])
        model.fitted.details()  # Exercises the fields that prediction does not read.
        return model, tree["extra"]


def _make_pixel_columns(image_shape: tuple[int, ...]) -> tuple[Column, ...]:
    return make_numbered_columns("x", math.prod(validate_image_shape(image_shape)))


def _add_imported_plugins(registry: Registry, model: Model) -> Registry:
    """Return `registry` extended with the plugin files that the user imported directly."""
    module_names = dict.fromkeys(type(part).__module__ for _, part in walk_settings(model.classifier))
    unregistered_modules = [
        sys.modules.get(module_name)
        for module_name in module_names
        if module_name != "__main__" and not registry.find_provider(module_name)
    ]
    files = [
        getattr(module, "__file__", None)
        for module in unregistered_modules
        if hasattr(module, "lusi_components")
    ]
    return build_registry([*registry.local_files, *filter(None, files)]) if any(files) else registry


def _format_pipeline(model: Model, encoder: ModelEncoder) -> str:
    """Return the text of the archive's pipeline.toml: the classifier with its tuned parameters."""
    registry = encoder.registry
    table = encoder.strip_directories(to_table(model.fitted.resolved() or model.classifier, registry))
    plugins = {"plugins": [path.name for path in registry.local_files]} if registry.local_files else {}
    try:
        return tomli_w.dumps(plugins | {"nodes": {model.classifier.label: table}})
    except TypeError as error:
        raise LusiError(f"{model.classifier.describe()} has a key that TOML cannot hold: {error}.") from None


def _compute_probe_predictions(model: Model) -> tuple[Array, Array] | None:
    """Return synthetic rows and their predictions, with NaN where rounding could change them."""
    # At least one row is likely to match the scale of the data.
    magnitudes = np.geomspace(3, 256, _PROBE_ROW_COUNT)[:, None]
    powers = np.random.default_rng(0).random((_PROBE_ROW_COUNT, len(model.columns)))
    values = (magnitudes**powers - 1).astype(np.uint8)
    perturbations = np.full(len(model.columns), 1 + _PERTURBATION)
    for index, column in enumerate(model.columns):
        if column.is_coded:
            values[:, index], perturbations[index] = values[:, index] % np.intp(max(1, len(column.levels))), 1
    try:
        predictions = _predict_probe_rows(model, values)
        changes = np.abs(_predict_probe_rows(model, values * perturbations) - predictions).max(axis=1)
    except Exception:  # A component may accept only rows similar to its training rows.
        return None
    return values, np.where(
        changes[:, None] < _STABILITY_TOLERANCE * _get_prediction_scale(model, predictions),
        predictions,
        np.nan,
    )


def _verify_probe_predictions(model: Model, values: Array, expected: Array) -> None:
    """Raise an error unless the predictions of `model` for the rows `values` match `expected`."""
    if values.shape[1:] != (len(model.columns),) or expected.shape != (len(values), len(model.classes) or 1):
        raise ValueError("its columns or classes are not those of its trial rows")
    hint = "The file was altered, or a plugin has changed since. Restore them, or fit the model again."
    try:
        predictions = _predict_probe_rows(model, values)
    except LusiError:
        raise
    except Exception as error:
        raise LusiError(f"It fails to predict ({type(error).__name__}: {error}). {hint}") from error
    if (
        np.abs(predictions - expected) > _PREDICTION_TOLERANCE * _get_prediction_scale(model, expected)
    ).any():
        raise LusiError(f"It does not predict what it did when it was saved. {hint}")


def _get_prediction_scale(model: Model, predictions: Array) -> float:
    """Return the tolerance scale: 1 for classification, or the largest absolute prediction for regression."""
    return 1.0 if len(model.classes) else float(np.abs(np.nan_to_num(predictions)).max())


def _predict_probe_rows(model: Model, values: Array) -> Array:
    columns = tuple(
        attrs.evolve(column, texts=(_PROBE_TEXT,) * (column.kind == "text")) if column.has_texts else column
        for column in model.columns
    )
    with np.errstate(all="ignore"):
        return model.predictions(Rows(values.astype(np.float64), columns, model.image_shape))


def _check_model_structure(model: Model) -> None:
    """Raise `ValueError` if a field of the loaded `model` has the wrong type or contradicts the others."""
    columns, classes, shape = model.columns, model.classes, model.image_shape
    checks = {
        "classifier": isinstance(model.classifier, Classifier)
        and hasattr(model.fitted, "probabilities" if np.size(classes) else "predictions"),
        "columns": isinstance(columns, tuple)
        and all(map(_is_valid_column, columns))
        and len({column.name for column in columns}) == len(columns),
        "classes": isinstance(classes, np.ndarray)
        and classes.ndim == 1
        and len(set(classes.tolist())) == len(classes) != 1,
        "image shape": shape is None
        or (
            len(shape) > 1
            and shape[2:] in ((), (3,))
            and min(shape) > 0
            and len(range(math.prod(shape))) == len(columns)
        ),
        "target": isinstance(model.target, str),
    }
    for name in (name for name, is_valid in checks.items() if not is_valid):
        raise ValueError(f"the model has no valid {name}")


def _is_valid_column(column: Any) -> bool:
    return (
        isinstance(column, Column)
        and column.kind in ("number", "category", "date", "text", "sparse")
        and isinstance(column.levels, tuple)
        and all(isinstance(text, str) for text in (column.name, column.source, *column.levels))
    )
