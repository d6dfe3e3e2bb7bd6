"""Selection and parsing of the target column, and the choice between classification and regression."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from lusi_engine import limits
from lusi_engine.data.dataset import Dataset
from lusi_engine.data.groups import to_dense_ids
from lusi_engine.data.rows import Array, Column, Rows, stack_rows
from lusi_engine.errors import LusiError
from lusi_engine.parsing.arrow import match_regex, to_floats
from lusi_engine.parsing.cells import (
    DEFAULT_TARGET_NAMES,
    Cells,
    ColumnLookup,
    is_nested_type,
    is_numeric_type,
)
from lusi_engine.parsing.conversion import ColumnFormats, parse_number_column, parse_rows
from lusi_engine.parsing.durations import DURATION_UNITS, format_durations
from lusi_engine.parsing.identifiers import (
    detect_name_category,
    is_class_name,
    is_count_name,
    is_measurement_name,
)
from lusi_engine.parsing.inference import infer_column_type, parse_with_either_separator

MAX_TYPICAL_CLASSES = 20


def find_target(
    lookup: ColumnLookup, requested: str | int | None, excluded_names: frozenset[str] = frozenset()
) -> str:
    """Return the `requested` column, else one with a default name, else the last not in `excluded_names`."""
    source = lookup.source
    if requested is not None:
        target = lookup.require_column(requested, "to predict")
    else:
        candidates = [
            name
            for name in lookup.names
            if name not in excluded_names and name not in source.excluded_columns
        ]
        named = [name for name in candidates if not (source.has_header and name.startswith("column"))]
        default_names = (name for name in map(lookup.find_column, DEFAULT_TARGET_NAMES) if name in candidates)
        target = next(default_names, None) or (named or candidates or [""])[-1]
    if f"{target} (2)" in lookup.names:
        raise LusiError(f"{source.path} has two columns named {target!r}. Rename or delete one.")
    return target


def is_regression_target(
    cells: Cells, target: str, declared_type: str | None, formats: ColumnFormats
) -> bool:
    """Return whether `target` has numbers, durations or dates. Raise if it is an identifier or free text."""
    if declared_type not in (None, "number", "date", "category"):
        raise LusiError(
            f"The kind of the target {target!r} must be number, date or category, not {declared_type}."
        )
    if declared_type or cells.source.declared_types.get(target) == "category":
        return declared_type in ("number", "date")
    texts = cells.encode_column(target)
    distinct_count, row_count = len(texts.distinct), int((texts.codes >= 0).sum())
    if formats.resolve_unit(cells, target) and (distinct_count > 10 or not cells.is_text(target)):
        return True
    if distinct_count > MAX_TYPICAL_CLASSES and _is_date_target(cells, target, formats):
        return True
    values = parse_with_either_separator(cells, target)
    if np.isfinite(values).sum() > 0.9 * distinct_count and not match_regex(texts.distinct, r"^0\d+$").any():
        if not _are_measurements(cells, target, values):
            return False
        if detect_name_category(target) in (None, "counter"):
            return True
    elif distinct_count <= max(MAX_TYPICAL_CLASSES, row_count / 3):
        return False
    raise LusiError(
        f"{cells.source.path}: the target {target!r} is an identifier or free text: it has "
        f"{distinct_count:,} values in {row_count:,} rows. Set `target` to another "
        f"column{_suggest_targets(cells)}, group the values or, if they are classes, set its kind in "
        "`kinds`."
    )


def _are_measurements(cells: Cells, target: str, values: Array) -> bool:
    """Return whether `values`, one per distinct string, are measurements.

    In doubt, use the name or other columns.
    """
    texts, numbers = cells.encode_column(target), values[np.isfinite(values)]
    counts, is_integer = texts.count_values(), (numbers == np.round(numbers)).all()
    if is_class_name(target) and is_integer and counts.sum() >= 3 * len(counts):
        return False
    if describe_continuity(numbers, int(counts.sum())):
        return True
    if _are_counts(cells, target, values):
        return True
    if len(numbers) <= 10 or detect_name_category(target) or is_class_name(target):
        return False
    if is_measurement_name(target) or not is_integer:
        return True
    return len(numbers) > MAX_TYPICAL_CLASSES and _has_correlated_column(cells, texts.expand_to_rows(values))


def _are_counts(cells: Cells, target: str, values: Array) -> bool:
    """Return whether small integers count events: by their name, or by a tail that thins out from 0."""
    texts, is_observed = cells.encode_column(target), np.isfinite(values)
    numbers = values[is_observed]
    if len(numbers) < 3 or (numbers % 1).any() or numbers.min() < 0:
        return False
    if is_class_name(target) or detect_name_category(target) not in (None, "counter"):
        return False
    if is_count_name(target):
        return True
    frequencies = texts.count_values()[is_observed][np.argsort(numbers)]
    has_thin_tail = (
        frequencies[-2:].sum() < 0.1 * frequencies.sum() and frequencies.argmax() < len(numbers) / 2
    )
    return bool(
        len(numbers) >= 6
        and numbers.min() == 0
        and has_thin_tail
        and _has_correlated_column(cells, texts.expand_to_rows(values))
    )


def _is_date_target(cells: Cells, target: str, formats: ColumnFormats) -> bool:
    is_numeric = is_numeric_type(cells.get_column(target).type)
    return not is_numeric and infer_column_type(cells, target, formats).kind == "date"


def get_target_unit(
    cells: Cells, target: str, declared_type: str | None, formats: ColumnFormats
) -> str | None:
    """Return `ParseOptions.target_unit` for a regression target."""
    if declared_type == "date" or (declared_type is None and _is_date_target(cells, target, formats)):
        return "date"
    return unit if (unit := formats.resolve_unit(cells, target)) in DURATION_UNITS else None


def parse_target_values(cells: Cells, target: str, unit: str | None, formats: ColumnFormats) -> Array:
    """Return the regression `target` as floats. `unit` is `ParseOptions.target_unit`."""
    if unit == "date":
        return parse_rows(cells, (Column(target, "date"),), formats).values[:, 0]
    if unit:
        formats.units.setdefault(target, unit)
    return parse_number_column(cells, target, formats)


def restore_target_values(values: Array, reading: Mapping[str, Any]) -> Array:
    """Return predicted `values` as timedelta64 or datetime64 if the target was, by `Model.reading`."""
    if not (unit := reading.get("target_unit")):
        return values
    microseconds = np.where(np.abs(values) < 2**62 / 1e6, np.round(values * 1e6), np.nan)
    return microseconds.astype("M8[us]" if unit == "date" else "m8[us]")


def format_target_values(values: Array, reading: Mapping[str, Any]) -> Array:
    """Return predicted `values` for a file: as text if the target was durations or dates."""
    if (unit := reading.get("target_unit")) == "date":
        return np.datetime_as_string(restore_target_values(values, reading), "s").astype(object)
    return format_durations(values, unit) if unit else values


def _has_correlated_column(cells: Cells, labels: Array) -> bool:
    """Return whether some column is linearly correlated with `labels`, which class codes would not be."""
    for name in cells.table.column_names[:100]:
        if not is_numeric_type(cells.get_column(name).type) or detect_name_category(name):
            continue
        column = to_floats(cells.get_column(name))
        is_observed = np.isfinite(column + labels)
        column, observed_labels = column[is_observed], labels[is_observed]
        if (
            (np.diff(column) >= 0).all()
            or np.array_equal(column, observed_labels)
            or not observed_labels.std()
        ):
            continue  # Row numbers correlate with the classes of a sorted file.
        codes = to_dense_ids(observed_labels)
        means = (np.bincount(codes, column) / np.bincount(codes))[codes]
        linear_r2 = np.corrcoef(column, observed_labels)[0, 1] ** 2
        class_r2 = means.var() / column.var() - codes.max() / len(codes)
        if linear_r2 > max(20 / len(codes), 0.6 * class_r2):
            return True
    return False


def describe_continuity(distinct: Array, row_count: int) -> str:
    """Return "is continuous" if the values rarely repeat or are many and not an enumeration, else ""."""
    count, is_integer = len(distinct), (distinct == np.round(distinct)).all()
    if count <= MAX_TYPICAL_CLASSES:
        rarely_repeats = (
            (count > 10 and row_count < 1.5 * count) if is_integer else (count >= 5 and row_count < 3 * count)
        )
        return "is continuous" if rarely_repeats else ""
    is_enumeration = is_integer and distinct.min() in (0, 1) and float(distinct.max()) < 1.1 * count
    return "" if is_enumeration and row_count >= 2 * count else "is continuous"


def get_classes(cells: Cells, target: str) -> tuple[str, ...]:
    limits.check_count(
        f"classes in column {target!r}", len(cells.encode_column(target).distinct), limits.CLASSES
    )
    return cells.get_levels(target)


def parse_labels(
    cells: Cells, target: str, classes: tuple[str, ...], unit: str | None, formats: ColumnFormats
) -> tuple[Array, Array]:
    """Return each row's index in `classes` (its value, for regression) and a mask of labelled rows."""
    if classes:
        labels = cells.encode_column(target).get_level_indices(classes, -1)
        return labels, labels >= 0
    values = parse_target_values(cells, target, unit, formats)
    return values, ~np.isnan(values)


def split_off_unlabelled(
    data: Dataset, is_labelled: Array, extra_rows: Rows | None, extra_weights: Array | None = None
) -> Dataset:
    """Return the labelled rows of `data`.

    The others become its `unlabelled` rows, followed by `extra_rows`. Those of weight 0 are dropped.
    """
    parts = [] if is_labelled.all() else [data.rows.take(~is_labelled)]
    parts += [] if extra_rows is None else [extra_rows]
    if not parts:
        return data
    if data.source_indices is None:
        data = attrs.evolve(data, source_indices=np.arange(len(data)))
    rows = stack_rows(parts) if len(parts) > 1 else parts[0]
    weights = np.append(
        data.weights[~is_labelled], np.ones(len(extra_rows or ())) if extra_weights is None else extra_weights
    )
    if (is_invalid := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise LusiError(
            f"The weights of unlabelled rows must be finite and not negative, got {weights[is_invalid][0]}."
        )
    return attrs.evolve(
        data if is_labelled.all() else data.take(is_labelled),
        unlabelled=rows if weights.all() else rows.take(weights > 0),
        unlabelled_weights=None if (weights == 1).all() else weights[weights > 0],
    )


def assign_group_ids(codes: Array) -> Array:
    """Return group ids from `codes`, with a new id for each missing value (−1)."""
    is_missing = codes < 0
    return np.where(is_missing, codes.max(initial=-1) + np.cumsum(is_missing), codes)


def _suggest_targets(cells: Cells) -> str:
    head = cells.take_rows(np.arange(len(cells)) < 2000)
    names = [name for name in head.table.column_names[:500] if not is_nested_type(head.get_column(name).type)]
    low_cardinality = [name for name in names if 2 <= len(head.encode_column(name).distinct) <= 10]
    return f" (these have few values: {', '.join(low_cardinality[:6])})" if low_cardinality else ""
