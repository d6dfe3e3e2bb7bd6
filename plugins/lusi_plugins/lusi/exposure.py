"""The exposure: a column, such as years at risk, to which the expected target is proportional."""

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, Rows
from lusi_engine.errors import suggest_choice


def find_exposure_index(name: str | None, data: Dataset) -> int | None:
    """Return the index of the numeric column `name`, or None if `name` is None."""
    if name is None:
        return None
    names = [column.name for column in data.rows.columns]
    if name not in names:
        raise LusiError(
            f"`exposure` is {name!r}, which is not an input column. {suggest_choice(name, names)}"
        )
    if (kind := data.rows.columns[names.index(name)].kind) != "number":
        raise LusiError(f"`exposure` requires a numeric column, but {name!r} has the type {kind!r}.")
    return names.index(name)


def get_exposures(rows: Rows, index: int, allow_zero: bool = True) -> Array:
    """Return the validated exposures of `rows`."""
    exposures = rows.values[:, index].astype(np.float64)
    is_valid = np.isfinite(exposures) & (exposures >= 0 if allow_zero else exposures > 0)
    if not is_valid.all():
        raise LusiError(
            f"The exposure {rows.columns[index].name!r} must be {'at least' if allow_zero else 'above'} 0 in "
            f"every row, got {exposures[~is_valid][0]:g}. Correct or remove such rows."
        )
    return exposures


def set_exposures(rows: Rows, index: int, exposures: Array | float) -> Rows:
    values = rows.values.astype(np.float64)
    values[:, index] = exposures
    return attrs.evolve(rows, values=values)
