"""Detection of target leakage: a column that alone determines the target."""

import numpy as np

from lusi_engine import Array, Dataset

_LEAKAGE_MIN_ROWS, _LEAKAGE_MAX_CELLS, _MAX_NAMED_COLUMNS = 20, 2_000_000, 3
# Leakage is checked only if the model's loss over the baseline's is at most this.
_MAX_MODEL_LOSS_RATIO = 0.25
_MAX_COLUMN_LOSS_RATIO = 0.02  # A column leaks the target if its own ratio is at most this.
_BOUNDARY_ROWS = 1  # Per class: adjacent labels differ where two classes meet in a sorted column.
# Added to the misordered rows, since a strong but legitimate predictor can separate a small sample.
_PSEUDO_CHANGES = 1.5


def describe_target_leakage(data: Dataset, loss_ratio: float) -> str | None:
    """Return a note that names the columns that alone determine the target, or None.

    `loss_ratio` is the model's error rate, or squared error, divided by that of the constant baseline.
    """
    if (
        loss_ratio > _MAX_MODEL_LOSS_RATIO
        or len(data) < _LEAKAGE_MIN_ROWS
        or data.rows.image_shape is not None
    ):
        return None
    data = data.take(slice(max(200, _LEAKAGE_MAX_CELLS // max(1, len(data.rows.columns)))))
    names = [
        column.name
        for column, values in zip(data.rows.columns, data.rows.values.T, strict=True)
        if not column.has_texts and _compute_unexplained_fraction(values, data) <= _MAX_COLUMN_LOSS_RATIO
    ]
    if not names:
        return None
    displayed_names = ", ".join(map(repr, names[:_MAX_NAMED_COLUMNS])) + ", ..." * (
        len(names) > _MAX_NAMED_COLUMNS
    )
    subject = (
        f"The column {displayed_names} alone determines"
        if len(names) == 1
        else f"Each of the columns {displayed_names} alone determines"
    )
    return (
        f"{subject} the target, which suggests leakage. Exclude it if it is not available before the outcome."
    )


def _compute_unexplained_fraction(values: Array, data: Dataset) -> float:
    """Return the difference of labels adjacent in the order of `values`, relative to random pairs."""
    permutation = np.random.default_rng(0).permutation(len(data))  # So that ties are not ordered by label.
    labels = data.labels[permutation][np.argsort(values[permutation], kind="stable")]
    if not data.has_classes:
        return float(np.square(np.diff(labels)).mean() / (2 * labels.var())) if np.ptp(labels) else 1.0
    counts = np.bincount(labels)
    expected_changes = len(labels) * (1 - np.square(counts / len(labels)).sum())
    label_changes = np.count_nonzero(np.diff(labels))
    unique_count = len(np.unique(values))
    # Unordered categories may each contain one class, if they are too few for that to be a coincidence.
    if unique_count <= expected_changes / 10:
        return max(int(label_changes) - unique_count + 1, 0) / expected_changes
    allowed_changes = _BOUNDARY_ROWS * (np.count_nonzero(counts) - 1)
    if expected_changes <= 4 * allowed_changes:
        return 1.0
    excess_changes = max(int(label_changes - allowed_changes), 0)
    is_separated = _compute_within_class_variance(values, data.labels) <= _MAX_COLUMN_LOSS_RATIO
    return (excess_changes + _PSEUDO_CHANGES * (not is_separated)) / expected_changes


def _compute_within_class_variance(values: Array, labels: Array) -> float:
    """Return the fraction of the variance of `values` that is within classes.

    Missing values are far below.
    """
    observed = values[~np.isnan(values)].astype(np.float64)
    if not len(observed):
        return 1.0
    scaled = np.nan_to_num((values - observed.min()) / (np.ptp(observed) or 1), nan=-10)
    means = np.bincount(labels, scaled) / np.bincount(labels).clip(1)
    return float(np.square(scaled - means[labels]).mean() / scaled.var()) if np.ptp(scaled) else 1.0
