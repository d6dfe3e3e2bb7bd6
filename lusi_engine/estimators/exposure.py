"""The `exposure` argument of a regressor, which becomes a last input column that is not part of X."""

from typing import Any

import attrs
import numpy as np

from lusi_engine.component import get_parameter_fields, replace_settings
from lusi_engine.data.dataset import Dataset
from lusi_engine.data.rows import Array, Column, Rows
from lusi_engine.errors import LusiError
from lusi_engine.fitting.model import Model
from lusi_engine.kinds import Classifier

_READING_KEY = "has_exposure_argument"


def attach_exposure(
    component: Classifier, data: Dataset, exposure: Any, is_labelled: Array
) -> tuple[Classifier, Dataset]:
    """Return `component` and `data` for a fit with `exposure`: a column name, or one number per row of X."""
    if "exposure" not in get_parameter_fields(type(component)) or data.rows.image_shape is not None:
        raise LusiError(
            f"`exposure` requires the default regressor and no images, got {component.describe()}."
        )
    if isinstance(exposure, str):
        return replace_settings(component, {("exposure",): exposure}), data
    exposures = _parse_exposures(exposure, len(is_labelled))[is_labelled]
    name = str(getattr(exposure, "name", None) or "exposure")
    while name in (data.target, *data.rows.names):
        name += "_"
    unlabelled = data.unlabelled and _append_column(data.unlabelled, Column(name), exposures.mean())
    data = attrs.evolve(
        data,
        rows=_append_column(data.rows, Column(name), exposures),
        unlabelled=unlabelled,
        reading=data.reading | {_READING_KEY: True},
    )
    return replace_settings(component, {("exposure",): name}), data


def remove_exposure_column(model: Model) -> Model:
    """Return `model` with only the columns of X."""
    return attrs.evolve(model, columns=model.columns[:-1]) if model.reading.get(_READING_KEY) else model


def append_exposure(model: Model, rows: Rows, exposure: Any) -> Rows:
    """Return `rows`, which have the columns of X, with `exposure` (by default 1) if `model` needs it."""
    if model.reading.get(_READING_KEY):
        exposures = _parse_exposures(1 if exposure is None else exposure, len(rows))
        return _append_column(rows, model.columns[-1], exposures)
    if exposure is not None:
        raise LusiError("`exposure` applies only to a model that was fitted with an array as `exposure`.")
    return rows


def _parse_exposures(exposure: Any, row_count: int) -> Array:
    try:
        return np.broadcast_to(np.asarray(exposure, np.float64).squeeze(), row_count)
    except (TypeError, ValueError) as error:
        raise LusiError(f"`exposure` must be a number, or one for each of the {row_count:,} rows.") from error


def _append_column(rows: Rows, column: Column, values: Array | float) -> Rows:
    return Rows(np.column_stack([rows.values, np.broadcast_to(values, len(rows))]), (*rows.columns, column))
