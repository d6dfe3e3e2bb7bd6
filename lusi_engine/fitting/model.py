"""`Model`: a fitted classifier or regressor, with what prediction needs from the training data."""

from contextlib import suppress
from typing import Any

import attrs
import numpy as np

from lusi_engine.data.dataset import TrainingDigest
from lusi_engine.data.rows import Array, Column, Rows
from lusi_engine.errors import LusiError
from lusi_engine.fitting.validation import validate_output
from lusi_engine.kinds import Classifier, FittedClassifier
from lusi_engine.kinds.data import find_class_indices
from lusi_engine.linalg import limit_blas_threads

_MAX_LISTED_CLASSES = 10
_MIN_RELATIVE_COVERAGE = 2 / 3  # A class with less than this fraction of the requested coverage is neglected.


@attrs.frozen(eq=False)
class Model:
    """A fitted classifier or regressor, with the columns of its input and the names of its classes.

    Attributes
    ----------
    classifier : Classifier
        The component, as it was passed to `train`.
    fitted : FittedClassifier
        The fitted state.
    columns : tuple of Column
        The input columns.
    image_shape : tuple of int or None
        The shape of one row, if rows are images.
    classes : ndarray
        The class labels. Empty in regression.
    target : str
        The name of the target column.
    reading : dict
        The parse options of the training `Dataset`.
    digest : TrainingDigest or None
        A summary of the training data, added on saving so that a loaded model can explain its predictions.
    """

    classifier: Classifier
    fitted: FittedClassifier
    columns: tuple[Column, ...]
    image_shape: tuple[int, ...] | None
    classes: Array
    target: str
    reading: dict[str, Any] = attrs.field(factory=dict)
    digest: TrainingDigest | None = None

    def conform_rows(self, rows: Rows) -> Rows:
        """Return `rows` with the columns and image shape of the training data."""
        conformed = rows.conform_to(self.columns)
        return Rows(conformed.values, conformed.columns, self.image_shape)

    def probabilities(self, rows: Rows) -> Array:
        """Return class probabilities, with one column per entry of `classes`."""
        with limit_blas_threads():
            result = self.fitted.probabilities(self.conform_rows(rows))
        return validate_output(self.classifier, result, (len(rows), len(self.classes)))

    def predictions(self, rows: Rows) -> Array:
        """Return class probabilities or, in regression, one column with the expected value."""
        if len(self.classes):
            return self.probabilities(rows)
        with limit_blas_threads():
            result = self.fitted.predictions(self.conform_rows(rows))
        return validate_output(self.classifier, result, (len(rows), 1))

    def decisions(self, probabilities: Array) -> Array:
        """Return each row's class index: the most probable, unless the model has a decision rule."""
        return self.fitted.decisions(probabilities)

    def sets(self, probabilities: Array, coverage: float, each_class: bool = False) -> Array:
        """Return conformal prediction sets as booleans (rows, classes).

        `each_class` makes `coverage` hold per class.
        """
        return self.fitted.sets(probabilities, _validate_coverage(coverage), each_class)

    def describe_class_coverages(self, coverage: float, each_class: bool) -> tuple[str, bool]:
        """Return a sentence on the coverage of `sets` by class, or "", and whether it neglects a class."""
        coverages = self.fitted.estimate_class_coverages(_validate_coverage(coverage), each_class)
        if coverages is None or np.isnan(coverages).all():
            return "", False
        order = np.argsort(coverages, kind="stable")[: np.count_nonzero(~np.isnan(coverages))]
        entries = [
            f"{str(self.classes[index])!r} {coverages[index]:.0%}" for index in order[:_MAX_LISTED_CLASSES]
        ]
        others = f", and at least that for the other {len(order) - len(entries):,}" * (
            len(order) > len(entries)
        )
        is_neglected = bool(coverages[order[0]] < _MIN_RELATIVE_COVERAGE * coverage)
        return f"Cross-validated coverage by class: {', '.join(entries)}{others}.", is_neglected

    def intervals(self, rows: Rows, coverage: float) -> Array:
        """Return the lower and upper bound of each row's prediction interval, in regression."""
        with limit_blas_threads():
            result = self.fitted.intervals(self.conform_rows(rows), _validate_coverage(coverage))
        return validate_output(self.classifier, result, (len(rows), 2))

    def quantiles(self, rows: Rows, levels: Any) -> Array:
        """Return the quantiles of a regression target at `levels`, with shape (rows, levels)."""
        levels = _validate_quantile_levels(levels)
        with limit_blas_threads():
            result = self.fitted.quantiles(self.conform_rows(rows), levels)
        return validate_output(self.classifier, result, (len(rows), len(levels)))

    def predict_for_classes(self, rows: Rows, classes: Array) -> Array:
        """Return probabilities for `classes`, with zeros for those that were absent from training."""
        result = np.zeros((len(rows), len(classes)))
        result[:, find_class_indices(self.classes, classes)] = self.probabilities(rows)
        return result


def _validate_quantile_levels(levels: Any) -> Array:
    with suppress(TypeError, ValueError):
        array = np.atleast_1d(np.asarray(levels, np.float64))
        if array.ndim == 1 and len(array) and ((array > 0) & (array < 1)).all():
            return array
    raise LusiError(f"`quantiles` must be numbers between 0 and 1, such as [0.1, 0.5, 0.9], got {levels!r}.")


def _validate_coverage(coverage: float) -> float:
    if not 0 < coverage < 1:
        raise LusiError(f"`coverage` must be between 0 and 1, such as 0.9, got {coverage}.")
    return coverage
