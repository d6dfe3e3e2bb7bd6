"""Conversion of encoded rows, classes and values back to the user's identifiers, labels and units."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lusi_engine.data.dataset import Dataset
from lusi_engine.data.levels import format_label, format_number_level
from lusi_engine.data.rows import Array, Column
from lusi_engine.errors import LusiError, suggest_choice
from lusi_engine.fitting.model import Model
from lusi_engine.kinds.data import find_class_indices
from lusi_engine.parsing.identifiers import detect_name_category
from lusi_engine.parsing.options import ParseOptions


def get_output_index(model: Model, of_class: Any) -> int:
    """Return the index of the prediction column of `of_class`. For two classes, None selects the second."""
    names = [str(name) for name in model.classes]
    if of_class is None:
        if len(names) > 2:
            raise LusiError(
                "`of_class` is required for more than two classes: specify which class to explain, as in "
                f"of_class={names[0]!r}."
            )
        return max(0, len(names) - 1)
    if not names:
        raise LusiError(
            f"`of_class` applies only to classification, and {model.target!r} is a regression target."
        )
    if (index := find_class_indices(np.array([format_label(of_class)]), model.classes)[0]) < 0:
        raise LusiError(f"There is no class {str(of_class)!r}. {suggest_choice(str(of_class), names)}")
    return int(index)


def decode_values(column: Column, values: Array) -> Array:
    """Return encoded `values` as numbers, dates or strings. A missing value is NaN, NaT or None."""
    is_missing = np.isnan(values := values.astype(np.float64))
    if column.is_coded:
        texts = np.array([*(column.levels or column.texts), None], dtype=object)
        return texts[np.where(is_missing, -1, values).astype(np.intp)]
    if column.kind == "date":
        return np.where(is_missing, np.datetime64("NaT", "s"), np.nan_to_num(values).astype("datetime64[s]"))
    return values


def format_values(column: Column, values: Array) -> Array:
    """Return encoded `values` as strings. A missing value is the empty string."""
    formatter = format_number_level if column.kind == "number" else str
    texts = [
        "" if is_missing else formatter(value)
        for value, is_missing in zip(decode_values(column, values), np.isnan(values), strict=True)
    ]
    return np.array(
        [text.removesuffix("T00:00:00") for text in texts] if column.kind == "date" else texts, object
    )


def truncate_text(text: str, max_length: int = 80) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def list_input_columns(model: Model) -> list[str]:
    """Return the training table's column names, used or not, without the target."""
    used = [column.name for column in model.columns]
    names = [
        name for name in ParseOptions.from_dict(model.reading).names if name != model.target or name in used
    ]
    return names if {*used} <= {*names} and len({*names}) == len(names) else used


def get_row_identifiers(data: Dataset, indices: Array, fallback: Mapping[str, Array]) -> dict[str, Array]:
    """Return the identifier column for the rows at `indices`, and also `fallback` if no identifier is unique.

    At most one identifier is returned, since another may be a person's name or address.
    """
    excluded_columns = data.aside
    columns = (
        zip(excluded_columns.columns, excluded_columns.values.T, strict=True) if excluded_columns else ()
    )
    candidates = [
        (
            detect_name_category(column.name) is not None,
            len(np.unique(values[~np.isnan(values)])),
            column,
            values,
        )
        for column, values in columns
        if column.identifier
    ]
    if not candidates:
        return dict(fallback)
    _, distinct_count, column, values = max(candidates, key=lambda candidate: candidate[:2])
    return join_columns(
        {column.name: format_values(column, values[indices])}, fallback if distinct_count < len(data) else {}
    )


def join_columns(*tables: Mapping[str, Array]) -> dict[str, Array]:
    """Merge dicts of columns. A duplicate name gets the suffix " (2)"."""
    joined: dict[str, Array] = {}
    for name, column in (pair for table in tables for pair in table.items()):
        while name in joined:
            name += " (2)"
        joined[name] = column
    return joined
