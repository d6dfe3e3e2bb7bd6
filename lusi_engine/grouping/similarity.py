"""Similarity of rows in their labels and features, and detection of near duplicates.

Near duplicates are equal except for rounding or a little noise. A row is in a cluster if its k nearest
neighbours are much closer than the next one. Among independent rows, the probability that they are closer by
a factor t is at most about t, with equality if the rows lie on a line. So a table has near duplicates if many
more of its rows are in clusters, and the rows of a cluster have the same label.
"""

from functools import cached_property

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components
lazy from scipy.spatial import KDTree

from lusi_engine.data.dataset import Dataset
from lusi_engine.data.groups import assign_distinct_ids, compute_group_minima
from lusi_engine.data.rows import Array
from lusi_engine.threads import make_slices

_SAMPLE_ROWS, _MAX_CONTINUOUS_COLUMNS = 256, 128
_MIN_DISTINCT_VALUES = 8

_PROJECTION_DIMENSIONS = 10  # Distances are measured in a projection, where a k-d tree is fast.
_SCREENED_ROWS = 256
_MAX_CLUSTER_SIZE = 64
_MIN_CLUSTER_COUNT = 12  # Fewer are assumed to be clusters of the population, which new rows also fall in.
# The values of t. The last is used only to merge rows, after detection.
_DISTANCE_RATIOS = (0.003, 0.03, 0.1, 1 / 3, 0.5)
_LARGE_CLUSTERED_FRACTION = 0.3
_TIGHT_RATIO = 0.03  # Looser clusters may be natural, so their labels must clearly show otherwise.


class DistinctRows:
    """The distinct rows of a data set, which do not depend on weights, exact duplicates or row order."""

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self.inverse_indices = assign_distinct_ids(data.rows.values)  # The distinct row of each data row.
        # The first data row of each distinct row.
        self.first_indices = compute_group_minima(np.arange(len(data)), self.inverse_indices)
        self.is_coded = np.array([column.is_coded for column in data.rows.columns], bool)

    def __len__(self) -> int:
        return len(self.first_indices)

    @cached_property
    def labels(self) -> Array:
        """Each distinct row's lowest class label, or the rank in [0, 1) of its lowest target."""
        labels = compute_group_minima(self.data.labels, self.inverse_indices)
        if self.data.has_classes:
            return labels
        levels, ranks = np.unique(labels, return_inverse=True)
        return ranks / len(levels)

    def count_disagreements(self, first: Array, second: Array) -> float:
        """Return the number of pairs of distinct rows whose classes differ.

        For regression it is the sum of squared rank differences, scaled so that a random pair counts about
        0.5.
        """
        differences = self.labels[first] - self.labels[second]
        return float(
            np.count_nonzero(differences) if self.data.has_classes else 3 * differences @ differences
        )

    def get_values(self, indices: Array | slice) -> Array:
        return self.data.rows.values[self.first_indices[indices]]

    @cached_property
    def continuous_columns(self) -> Array:
        """The indices of a subsample of the numeric columns that have many distinct values."""
        columns = self.data.rows.columns
        indices = np.flatnonzero(~self.is_coded & [column.kind != "date" for column in columns])
        indices = indices[subsample_indices(len(indices), _MAX_CONTINUOUS_COLUMNS)]
        sample = np.sort(self.get_values(subsample_indices(len(self), _SAMPLE_ROWS))[:, indices], axis=0)
        return indices[(sample[1:] > sample[:-1]).sum(axis=0) >= _MIN_DISTINCT_VALUES]

    def scale_values(self, indices: Array | slice, columns: Array | slice = slice(None)) -> Array:
        """Return distinct rows scaled by their median absolute deviation, then by arcsinh."""
        centre, scale = (statistic[columns] for statistic in self._centre_and_scale)
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = np.arcsinh(((self.get_values(indices)[:, columns] - centre) / scale).astype(np.float32))
        scaled[~np.isfinite(scaled)] = 0
        return scaled

    @cached_property
    def _centre_and_scale(self) -> tuple[Array, Array]:
        sample = self.get_values(subsample_indices(len(self), _SAMPLE_ROWS)).astype(np.float64)
        centre = np.nan_to_num(_compute_medians(sample))
        deviations = np.abs(sample - centre)
        return centre, np.nan_to_num(_compute_medians(np.where(deviations > 0, deviations, np.nan)), nan=1.0)


def subsample_indices(count: int, max_count: int) -> Array:
    """Return at most `max_count` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, max_count)).astype(np.intp)


def _compute_medians(values: Array) -> Array:
    """Return the column medians without NaN. np.nanmedian is slow, and warns on empty columns."""
    observed_counts = np.count_nonzero(~np.isnan(values), axis=0)
    return np.sort(values, axis=0)[observed_counts // 2, np.arange(values.shape[1])]


def find_near_duplicates(rows: DistinctRows) -> Array | None:
    """Return each distinct row's cluster index, or None if a sample has no near duplicates."""

    max_cluster_size = min(_MAX_CLUSTER_SIZE, len(rows) // _MIN_CLUSTER_COUNT)
    if max_cluster_size < 2 or rows.is_coded.all():
        return None
    points = _project_rows(rows)
    tree = KDTree(points, leafsize=32, compact_nodes=False, balanced_tree=False)
    # A cluster must be a small part of its class: holding out an entire tight class says nothing about new
    # rows.
    max_sizes = (
        np.bincount(rows.labels)[rows.labels] / 3
        if rows.data.has_classes
        else np.full(len(rows), max_cluster_size)
    )

    sample = subsample_indices(len(rows), _SCREENED_ROWS)
    distances, nearest = tree.query(points[sample], max_cluster_size + 1, eps=1)
    sizes = [_compute_cluster_sizes(distances, max_sizes[sample], ratio) for ratio in _DISTANCE_RATIOS[:-1]]
    duplicate_counts = np.array(
        [
            _count_duplicate_rows(rows, nearest, *arguments)
            for arguments in zip(sizes, _DISTANCE_RATIOS, strict=False)
        ]
    )
    if not duplicate_counts.any():
        return None

    # Use the ratio one step looser than the tightest that finds all duplicates, which excludes mere
    # neighbours.
    ratio = _DISTANCE_RATIOS[int(np.argmax(duplicate_counts >= 0.9 * duplicate_counts.max())) + 1]
    max_cluster_size = min(
        max_cluster_size, 2 * int(_compute_cluster_sizes(distances, max_sizes[sample], ratio).max())
    )
    inverse_order = np.argsort(tree.indices)  # Queries are faster in the tree's internal order.
    distances, nearest = (
        result[inverse_order] for result in tree.query(points[tree.indices], max_cluster_size + 1, eps=1)
    )
    row, rank = np.nonzero(
        np.arange(max_cluster_size + 1) < _compute_cluster_sizes(distances, max_sizes, ratio)[:, None]
    )
    adjacency = coo_array((np.ones(len(row), bool), (row, nearest[row, rank])), shape=(len(rows), len(rows)))
    return connected_components(adjacency, directed=False)[1]


def _project_rows(rows: DistinctRows) -> Array:
    """Project numeric columns on a few fixed directions, and add a random vector for each category."""
    rng, column_count = np.random.default_rng(0), len(rows.is_coded)
    directions = np.linalg.qr(rng.normal(size=(column_count, min(column_count, _PROJECTION_DIMENSIONS))))[
        0
    ].astype(np.float32)
    directions[rows.is_coded] = 0
    prepare = rows.scale_values if rows.data.rows.image_shape is None else rows.get_values
    batches = make_slices(len(rows), 2**17 // column_count + 1)
    points = np.concatenate([prepare(batch) @ directions for batch in batches], dtype=np.float64)
    points[~np.isfinite(points)] = 0
    for index in np.flatnonzero(rows.is_coded):
        codes = np.nan_to_num(rows.data.rows.values[rows.first_indices, index], nan=-1).astype(np.intp)
        points += rng.normal(0, column_count**-0.5, (codes.max() + 2, points.shape[1]))[codes]
    return points


def _compute_cluster_sizes(distances: Array, max_sizes: Array, ratio: float) -> Array:
    """Return each row's cluster size, itself included, from its ascending neighbour `distances`."""
    sizes = np.arange(1, distances.shape[1])
    is_boundary = (distances[:, :-1] < ratio * distances[:, 1:]) & (sizes <= max_sizes[:, None])
    return np.where(is_boundary, sizes, 1).max(axis=1)


def _count_duplicate_rows(rows: DistinctRows, nearest: Array, sizes: Array, ratio: float) -> int:
    """Return the number of rows in clusters, or 0 if chance explains them or their labels disagree."""
    clustered = np.flatnonzero(sizes > 1)
    null_count = 2 * ratio * len(sizes)
    is_significant = len(clustered) >= max(4, null_count + 3 * np.sqrt(2 * null_count * (1 - 2 * ratio)))
    if not is_significant and len(clustered) < _LARGE_CLUSTERED_FRACTION * len(sizes):
        return 0
    within_cluster = rows.count_disagreements(nearest[clustered, 0], nearest[clustered, 1])
    between_clusters = rows.count_disagreements(nearest[clustered, 0], nearest[clustered, sizes[clustered]])
    threshold = (
        between_clusters / 2
        if ratio <= _TIGHT_RATIO
        else 2.5 * np.sqrt(max(between_clusters + within_cluster, 1))
    )
    if not is_significant:  # Rows on a line could form this many clusters, so the labels must be conclusive.
        threshold = max(0.75 * between_clusters, 4 * np.sqrt(between_clusters + within_cluster + 1))
    return len(clustered) if between_clusters - within_cluster >= threshold else 0
