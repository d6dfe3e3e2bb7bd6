"""Cross-validation groups from user input, an identifier column, time or near duplicates."""

from collections.abc import Iterator

import attrs
import numpy as np

from lusi_engine.data.dataset import Dataset
from lusi_engine.data.groups import Dependence, to_dense_ids
from lusi_engine.data.rows import Array, Column, Rows
from lusi_engine.grouping.autocorrelation import (
    assign_time_blocks,
    find_file_order_blocks,
    find_time_column,
    is_autocorrelated_by_date,
)
from lusi_engine.grouping.clusters import find_near_duplicate_texts, find_repeated_measurements
from lusi_engine.grouping.similarity import DistinctRows, find_near_duplicates
from lusi_engine.grouping.trend import has_time_trend
from lusi_engine.parsing.identifiers import (
    are_similar_within_groups,
    detect_name_category,
    is_class_name,
    is_measurement_name,
    is_recurring_entity_name,
    sample_row_pairs,
)

# Distinct values of an identifier, and of a feature that acts as one.
_MIN_IDENTIFIER_VALUES, _MIN_FEATURE_VALUES = (5, 30)
_MAX_ROWS_PER_VALUE = 12  # With more rows per value, new rows are likely to repeat the values.
_MAX_SCANNED_COLUMNS, _MAX_SCANNED_ROWS = 64, 3000

ColumnGroups = tuple[Array, str]  # The group of each row, and the name of the column.

_MAX_CLASS_FRACTION = 0.8
_MIN_ENTITY_VALUES = 10
_MIN_OUTSIDE_DISAGREEMENT = 0.82  # Relative to random pairs of rows.

CandidateGrouping = tuple[Array, Dependence]


def group_by_identifier(rows: DistinctRows) -> ColumnGroups | None:
    """Return the groups of the identifier within which labels agree most, if significantly."""
    rng, candidates, excluded_columns = np.random.default_rng(0), [], rows.data.aside
    for column, values in (
        zip(excluded_columns.columns, excluded_columns.values.T, strict=True) if excluded_columns else ()
    ):
        if not column.identifier:
            continue
        groups = _encode_groups(values)
        if not max(_MIN_IDENTIFIER_VALUES, 2 * len(rows.data.classes)) <= groups.max() + 1 < len(values):
            continue
        within_disagreements, random_disagreements = _count_group_disagreements(rows, groups, rng)
        if (z_score := (random_disagreements - within_disagreements) / np.sqrt(random_disagreements + 1)) > 2:
            candidates.append((z_score, groups, column.name))
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else None


def group_by_recurring_entity(rows: DistinctRows) -> ColumnGroups | None:
    """Return the groups of a feature such as store_id, if its value largely determines the label."""
    rng, candidates = np.random.default_rng(0), []
    for column, codes in _iterate_columns(rows.data.rows, kind="category"):
        is_entity = detect_name_category(column.name) is not None or (
            is_recurring_entity_name(column.name) and not is_class_name(column.name)
        )
        if is_entity and len(column.levels) >= max(_MIN_ENTITY_VALUES, 3 * len(rows.data.classes)):
            within, random = _count_group_disagreements(rows, groups := _encode_groups(codes), rng)
            if random - within > max(0.4 * random, 4 * np.sqrt(random + 1)):
                candidates.append((within / random, groups, column.name))
    return min(candidates, key=lambda candidate: candidate[0])[1:] if candidates else None


def _count_group_disagreements(
    rows: DistinctRows, groups: Array, rng: np.random.Generator
) -> tuple[float, float]:
    """Return the label disagreements of pairs of rows within a group, and of as many random pairs."""
    order = np.lexsort((rng.permutation(len(rows))[rows.inverse_indices], groups))
    pairs = np.flatnonzero(np.diff(groups[order]) == 0)
    first, second = rows.inverse_indices[order[pairs]], rows.inverse_indices[order[pairs + 1]]
    first, second = first[first != second], second[first != second]
    random_rows = rng.integers(len(rows), size=len(first))
    return rows.count_disagreements(first, second), rows.count_disagreements(first, random_rows)


def group_by_numeric_key(rows: DistinctRows) -> ColumnGroups | None:
    """Return the groups of a feature that acts as an identifier, such as a record number or an exact height.

    Rows with the same value of it are much more similar than rows with adjacent values, both in their labels
    and in the other columns.
    """
    table = rows.data.rows
    column_indices = [
        column_index
        for column_index, column in enumerate(table.columns[:_MAX_SCANNED_COLUMNS])
        if column.kind == "number"
    ]
    if table.image_shape or len(column_indices) < 2:
        return None
    numbers, candidates = table.values[rows.first_indices[:, None], column_indices], []
    ordered = np.sort(numbers, axis=0)
    distinct_counts, repeats = (
        (ordered[1:] > ordered[:-1]).sum(axis=0) + 1,
        (ordered[1:] == ordered[:-1]).sum(axis=0),
    )
    has_many_values = distinct_counts >= max(
        _MIN_FEATURE_VALUES, 3 * len(rows.data.classes), len(rows) / _MAX_ROWS_PER_VALUE
    )
    for index in np.flatnonzero(has_many_values & (repeats > len(rows) / 4)):
        values = numbers[:, index]
        scanned = np.flatnonzero(~(values > ordered[:_MAX_SCANNED_ROWS, index][-1]))
        sizes = np.bincount(_encode_groups(values[scanned]))
        if sizes @ sizes > _MAX_ROWS_PER_VALUE * len(scanned):  # For example, many rows have the value 0.
            continue
        within, across = (scanned[pairs] for pairs in sample_row_pairs(values[scanned]))
        within_disagreements, across_disagreements = (
            rows.count_disagreements(*within),
            rows.count_disagreements(*across),
        )
        name = table.columns[column_indices[index]].name
        is_significant = across_disagreements - within_disagreements > max(
            0.7 * across_disagreements, 4 * np.sqrt(across_disagreements)
        ) and not is_recurring_entity_name(name)
        if is_significant and are_similar_within_groups(np.delete(numbers, index, axis=1), within, across):
            candidates.append(
                (within_disagreements / across_disagreements, -repeats[index], column_indices[index], name)
            )
    if not candidates:
        return None
    *_, column_index, name = min(candidates)
    return _encode_groups(table.values[:, column_index]), name


def is_sequential_id(name: str, values: Array) -> bool:
    """Return whether a column numbers its groups in equal steps, so new ones are out of range."""
    steps = np.diff(np.unique(values[~np.isnan(values)]))
    return not is_measurement_name(name) and bool(steps.min() >= 1 and np.mean(steps == steps.min()) > 0.8)


def _encode_groups(values: Array) -> Array:
    """Return a group index for each value. Each missing value is a separate group."""
    return np.unique(values, return_inverse=True, equal_nan=False)[1]


def assign_groups(data: Dataset) -> Dataset:
    """Return `data` with `groups` (from 0) and `dependence`, or neither if rows are independent.

    Groups that new rows may belong to as well become `possible_groups`. Exact duplicates need no group, since
    they are merged into one weighted sample.
    """
    for groups, dependence in _iterate_candidate_groupings(data) if len(data) > 1 else ():
        if _can_hold_out_groups(data, groups := to_dense_ids(groups)):
            if dependence.kind == "time" and dependence.order_column and not data.has_classes:
                dependence = attrs.evolve(dependence, has_trend=has_time_trend(data, dependence.order_column))
            if dependence.kind == "possible groups":
                if data.groups is not None:
                    break
                return attrs.evolve(data, possible_groups=groups, dependence=dependence)
            if data.shards and data.dependence is None:
                note = f"{dependence.note} The score is that of a fit without the streamed rows."
                dependence = attrs.evolve(dependence, note=note, in_shards=True)
            return attrs.evolve(data, groups=groups, dependence=dependence)
    if data.groups is None:
        return data
    note = (
        "One group holds nearly all the rows, or nearly all of a class, so groups cannot be left out. "
        "The score says nothing about new groups."
    )
    return attrs.evolve(data, groups=None, dependence=Dependence("groups", note))


def _can_hold_out_groups(data: Dataset, groups: Array) -> bool:
    """Return whether, for most rows, enough of their class remains when their group is held out."""
    classes = data.labels if data.has_classes else np.zeros(len(data), np.intp)
    pairs = to_dense_ids(groups * (classes.max() + 1) + classes)
    class_fractions = np.bincount(pairs)[pairs] / np.bincount(classes)[classes]
    return bool(np.mean(class_fractions > _MAX_CLASS_FRACTION) < 0.5)


def _iterate_candidate_groupings(data: Dataset) -> Iterator[CandidateGrouping]:
    """Yield the possible groupings of the rows, the most reliable first."""
    block_note = "so whole stretches of them are left out together."
    time_column = None if data.times is None else _find_column_name(data, data.times)
    if data.groups is not None:
        default_dependence = Dependence(
            "groups", "The rows of each group are left out together.", time_column
        )
        yield data.groups, data.dependence or default_dependence
    if data.times is not None:
        yield (
            assign_time_blocks(data.times),
            Dependence("time", f"The rows have times, {block_note}", time_column),
        )
    rows = DistinctRows(data)
    if column_groups := group_by_identifier(rows):
        yield _describe_column_groups(*column_groups)
    for column, dates in _iterate_columns(data.rows, data.aside, kind="date"):
        if is_autocorrelated_by_date(rows, dates[rows.first_indices]):
            note = f"Rows that are close in {column.name!r} are alike, {block_note}"
            yield (
                assign_time_blocks(dates[rows.first_indices])[rows.inverse_indices],
                Dependence("time", note, column.name),
            )
    if (clusters := find_near_duplicates(rows)) is not None:
        note = "Some rows are near copies of others, and are left out with them."
        yield clusters[rows.inverse_indices], Dependence("copies", note)
    if (clusters := find_near_duplicate_texts(rows)) is not None:
        note = "Some texts are near duplicates of others, and are left out with them as one group."
        yield clusters[rows.inverse_indices], Dependence("copies", note)
    if column_groups := group_by_numeric_key(rows):
        yield _describe_column_groups(
            *column_groups, is_sequential_id(column_groups[1], data.rows[column_groups[1]])
        )
    if (time_blocks := find_file_order_blocks(rows)) is not None:
        note = f"Neighbouring rows are alike, {block_note}"
        yield time_blocks[rows.inverse_indices], Dependence("time", note, find_time_column(rows))
    if column_groups := group_by_recurring_entity(rows):
        note = (
            f"Rows that share a value of {column_groups[1]!r} have similar labels. The score is for new "
            "rows of the same values."
        )
        yield column_groups[0], Dependence("possible groups", note)
    if measurements := find_repeated_measurements(rows):
        clusters, outside_disagreement = measurements
        note = (
            "The rows form many small clusters with similar labels, like repeated measurements of individuals"
        )
        # If labels generalise beyond a cluster, the clusters may be modes that new rows fall in too.
        yield (
            clusters[rows.inverse_indices],
            (
                Dependence(
                    "groups", f"{note}, so they are left out in groups. The score is for new clusters."
                )
                if outside_disagreement > _MIN_OUTSIDE_DISAGREEMENT
                else Dependence("possible groups", f"{note}. The score is for new rows of the same clusters.")
            ),
        )


def _describe_column_groups(groups: Array, name: str, is_excluded: bool = False) -> CandidateGrouping:
    note = f"Rows that share a value of {name!r} are left out together."
    return groups, Dependence(
        "groups", note + " It is no feature." * is_excluded, name if is_excluded else None
    )


def _iterate_columns(*tables: Rows | None, kind: str | None = None) -> Iterator[tuple[Column, Array]]:
    for table in filter(None, tables):
        for index, column in enumerate(table.columns):
            if kind in (None, column.kind):
                yield column, table.values[:, index].astype(np.float64)


def _find_column_name(data: Dataset, times: Array) -> str | None:
    return next(
        (column.name for column, values in _iterate_columns(data.rows) if np.array_equal(values, times)), None
    )
