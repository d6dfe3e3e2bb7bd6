"""Duplicate rows and groups of dependent rows.

A validation score is free of leakage only if the fit saw neither the validation rows nor any row that depends
on them. Three terms describe this:

- A **duplicate** repeats a row without being a new observation: a file entered twice, or oversampling.
- A **unique sample** is all rows that are equal in every column, in label and in group. They are merged into
  one row with the sum of their weights. They may be duplicates, or separate observations that coincide, as in
  a table of a few categories.
- A **group** is a set of rows that are held out together: a row with its duplicates, a patient's visits, or a
  time period. Different groups are assumed to be independent.
"""

from typing import Literal

import attrs
import numpy as np

from lusi_engine.data.rows import Array, Rows
from lusi_engine.threads import make_slices, map_parallel


@attrs.frozen
class Dependence:
    """The reason why the rows of a data set are held out in groups."""

    kind: Literal["groups", "time", "copies", "possible groups"]
    note: str  # A sentence for the user.
    # The column that numbers the time steps or groups. Its raw value is a feature only if `has_trend`.
    order_column: str | None = None
    # Whether groups extend into streamed rows, which an out-of-fold fit must then not see.
    in_shards: bool = False
    has_trend: bool = False  # Whether a regression target has a linear trend in `order_column`.


def assign_distinct_ids(values: Array) -> Array:
    """Return an id from 0 for each row of `values`, equal for equal rows.

    Ids follow the order of the rows' projections on one fixed direction, so they do not change when the rows
    are permuted or a column is shifted or scaled.
    """
    low = np.nan_to_num(np.fmin.reduce(values, axis=0).astype(np.float64))
    span = np.fmax.reduce(values, axis=0) - low
    direction = np.random.default_rng(0).uniform(1, 2, values.shape[1])
    slopes = direction / np.where(span > 1e-300, span, 1)

    def project_rows(part: slice) -> Array:
        terms = np.subtract(values[part], low, order="C")
        terms *= slopes
        if values.dtype.kind == "f":
            np.copyto(terms, -direction, where=np.isnan(terms))
        return terms.sum(axis=1)

    keys = np.concatenate(
        map_parallel(project_rows, make_slices(len(values), 2**17 // max(1, values.shape[1])))
    )
    order = np.argsort(keys)
    ties = np.flatnonzero(np.diff(keys[order]) == 0)

    def compare_ties() -> Array:
        first, second = values[order[ties]], values[order[ties + 1]]
        return ((first != second) & ((first == first) | (second == second))).any(axis=1)

    # Unequal rows have the same key through rounding: sort those by their columns.
    if (different := compare_ties()).any():
        tied = np.union1d(ties, ties + 1)
        order[tied] = order[tied][np.lexsort([*values[order[tied]].T, keys[order[tied]]])]
        different = compare_ties()
    starts = np.ones(len(values), dtype=np.intp)
    starts[ties[~different] + 1] = 0
    ids = np.empty(len(values), dtype=np.intp)
    ids[order] = np.cumsum(starts) - 1
    return ids


def assign_row_ids(rows: Rows) -> Array:
    """Return `assign_distinct_ids`, with free text only breaking ties so that it cannot reorder rows."""
    is_text = np.array([column.has_texts for column in rows.columns], bool)
    if is_text.all() or not is_text.any():
        return assign_distinct_ids(rows.values)
    return to_dense_ids(
        assign_distinct_ids(rows.values[:, ~is_text]) * len(rows)
        + assign_distinct_ids(rows.values[:, is_text])
    )


def to_dense_ids(keys: Array) -> Array:
    """Return `keys` renumbered 0, 1, 2, ... in sorted order."""
    return np.unique(keys, return_inverse=True)[1]


def compute_group_minima(values: Array, keys: Array) -> Array:
    """Return the minimum of `values` for each key from 0 to `keys.max()`."""
    minima = np.full(keys.max() + 1, values.max())
    np.minimum.at(minima, keys, values)
    return minima


def rank_within_groups(keys: Array) -> Array:
    """Return, for each entry, the number of earlier entries with the same key."""
    order = np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable")  # Short keys sort faster.
    sizes, ranks = np.bincount(keys), np.empty(len(keys), np.intp)
    ranks[order] = np.arange(len(keys)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return ranks
