"""`train`: validates and prepares a data set, fits any classifier on it and returns a `Model`."""

from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from typing import Any

import attrs
import numpy as np

from lusi_engine.data.dataset import Dataset
from lusi_engine.data.rows import Array, strip_texts
from lusi_engine.errors import LusiError, suggest_choice
from lusi_engine.fitting.model import Model
from lusi_engine.fitting.validation import align_components
from lusi_engine.grouping.detection import assign_groups
from lusi_engine.kinds import Classifier
from lusi_engine.kinds.data import find_class_indices
from lusi_engine.linalg import limit_blas_threads
from lusi_engine.parsing.profiles import compute_anonymised_profile

__all__ = ["train"]

# The second class, if weak rules vote for only one and no label names another.
_OPPOSITE_CLASSES = {
    name: opposite
    for pair in (("0", "1"), ("False", "True"), ("false", "true"), ("no", "yes"))
    for name, opposite in (pair, pair[::-1])
}


def train(classifier: Classifier, data: Dataset) -> Model:
    """Fit `classifier` on the rows of `data` that have a positive weight.

    The classifier receives only the classes of those rows, and `groups` if some rows are not independent.
    """
    if (data.weights < 0).any() or not np.isfinite(data.weights).all():
        raise LusiError("Sample weights must be finite and not negative.")
    if len(data) and not data.weights.any():
        raise LusiError("Every sample weight is zero: at least one must be non-zero.")
    classifier = align_components(classifier, data.rows)
    if not data.weights.all():
        data = attrs.evolve(data.take(data.weights > 0), shards=data.shards)
    _check_fit_only_columns(fit_only_columns := classifier.list_fit_only_columns(), data)
    if data.has_classes or not len(data):
        data = _resolve_classes(data, classifier)
    elif data.total_rows == 1:
        raise LusiError("Regression requires at least two labelled rows, got only one sample.")
    elif not np.isfinite(data.labels).all():
        raise LusiError(
            f"The target {data.target!r} must contain only finite numbers. Remove the rows where it is "
            "missing or infinite."
        )
    classifier.check_target(data)
    feature_data = data.drop_columns(fit_only_columns)
    with limit_blas_threads():
        grouped = assign_groups(feature_data)
        fitted = classifier.fit(
            attrs.evolve(
                data,
                groups=grouped.groups,
                possible_groups=grouped.possible_groups,
                dependence=grouped.dependence,
                aside=None,
                official_test=None,
            )
        )
    rows = feature_data.rows
    reading = _restrict_reading(data, rows.names)
    if (columns := fitted.get_shareable_columns()) is None:
        columns = strip_texts(rows.columns)
    else:
        reading = reading | {"profile": compute_anonymised_profile(rows, columns)}
    return Model(classifier, fitted, columns, rows.image_shape, data.classes, data.target, reading)


def _check_fit_only_columns(names: list[str], data: Dataset) -> None:
    """Raise unless each of `names` is a column of `data`, or an empty column of its source."""
    for name in names:
        if name == data.target:
            raise LusiError(f"The target {name!r} cannot be a column of votes.")
        if data.aside is not None and name in data.aside.names:
            raise LusiError(
                f"The column of votes {name!r} is excluded. Remove it from `aside`, or set its type to "
                "category in `kinds`."
            )
        if name not in data.reading.get("names", ()) and name not in data.rows.names:
            raise LusiError(
                f"There is no column of votes {name!r}. {suggest_choice(name, data.rows.names)} The labelled "
                "rows need it too, even if it is empty there."
            )
    if names and set(names) >= set(data.rows.names):
        raise LusiError("Every column is a column of votes, so there is no feature to learn from.")


def _restrict_reading(data: Dataset, names: list[str]) -> dict[str, Any]:
    """Return `data.reading` for a model that has only the columns in `names`."""
    if len(names) == len(data.rows.columns):
        return data.reading
    reading = data.reading | {"names": data.reading.get("names") or data.rows.names}
    if profile := reading.get("profile"):
        indices = list(map(data.rows.get_column_index, names))
        reading["profile"] = [[statistic[index] for index in indices] for statistic in profile]
    return reading


def _resolve_classes(data: Dataset, classifier: Classifier) -> Dataset:
    """Drop the classes that have no row, and add those that the classifier can learn without one."""
    data = attrs.evolve(data, labels=data.labels.astype(np.intp, copy=False)).drop_unlabelled_classes()
    row_sets = [rows for rows in (data.rows, data.unlabelled) if rows]
    voted = sorted({name for rows in row_sets for name in classifier.list_voted_classes(rows)})
    if len(data.classes) >= 2:
        return _add_classes(data, _select_new_voted_classes(voted, data.classes))
    declared = np.union1d(
        np.array(classifier.list_declared_classes(data.unlabelled or data.rows), str), voted
    )
    additional = declared[find_class_indices(declared, data.classes) < 0].tolist()
    if len(names := [*map(str, data.classes), *additional]) == 1 and voted:
        additional.append(_OPPOSITE_CLASSES.get(names[0], f"not {names[0]}"))
    elif len(names) < 2:
        description = f"only one class, {str(data.classes[0])!r}" if len(data) else "no labelled row"
        raise LusiError(f"A classifier needs at least two classes, and the training rows have {description}.")
    return _add_classes(data, additional)


def _select_new_voted_classes(voted: list[str], classes: Array) -> list[str]:
    """Return the `voted` classes that are not in `classes`, except probable mistakes, which the fit rejects.

    Those are misspellings, or all of them if the votes and the labels have no class in common.
    """
    new_names = [
        name
        for name, index in zip(voted, find_class_indices(np.array(voted), classes), strict=True)
        if index < 0
    ]
    if len(new_names) == len(voted):
        return []

    def is_misspelling(name: str) -> bool:
        matches = get_close_matches(name, list(map(str, classes)), cutoff=0.75)
        return not any(map(str.isdigit, name)) and any(abs(len(match) - len(name)) <= 1 for match in matches)

    return [name for name in new_names if not is_misspelling(name)]


def _add_classes(data: Dataset, names: list[str]) -> Dataset:
    if not names:
        return data
    classes = np.unique(_convert_class_names(np.union1d(data.classes.astype(str), names), data.classes))
    return data.apply_transform(partial(_extend_classes, classes=classes))


def _extend_classes(data: Dataset, classes: Array) -> Dataset:
    return attrs.evolve(data, classes=classes, labels=find_class_indices(data.classes, classes)[data.labels])


def _convert_class_names(names: Array, existing_classes: Array) -> Array:
    """Convert class names to the dtype of `existing_classes` or, without any, to their parsed type."""
    kind = existing_classes.dtype.kind if len(existing_classes) else None
    if kind == "b" or (kind is None and set(names) == {"False", "True"}):
        booleans = np.array([False, True])
        indices = find_class_indices(names, booleans)
        return booleans[indices] if sorted(indices) == [0, 1] else names
    if kind in (None, "i", "u", "f"):
        with suppress(ValueError, OverflowError):
            numbers = names.astype(existing_classes.dtype if kind else np.int64)
            if kind or (numbers.astype(str) == names).all():  # "007" is a code, not a number.
                return numbers
    return names
