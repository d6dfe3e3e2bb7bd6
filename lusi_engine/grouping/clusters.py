"""Groups without an identifier that are looser than near duplicates: edited texts and repeated
measurements.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from scipy.cluster.hierarchy import fcluster, ward
lazy from scipy.sparse import coo_array, csr_array
lazy from scipy.sparse.csgraph import connected_components

from lusi_engine.data.rows import Array
from lusi_engine.grouping.similarity import DistinctRows, subsample_indices
from lusi_engine.parsing.arrow import copy_to_numpy
from lusi_engine.threads import make_slices

_SCREENED_ROWS = 256
_MIN_CLUSTER_COUNT = 12

_COMPARED_CHARACTERS = 500
_MAX_SHINGLE_ROWS = 64  # A more frequent word pair is boilerplate.
# Two texts are near duplicates if they have this many word pairs in common, with this Jaccard similarity.
_TEXT_THRESHOLDS = ((4, 0.8), (8, 0.5))
_MIN_DUPLICATED_FRACTION = 0.05

_MAX_MEASUREMENT_ROWS = 8192  # Ward's method is quadratic in time and memory.
_NEIGHBOUR_COUNTS = (1, 2, 3, 4, 6, 9, 14)  # Candidates for an individual's number of other rows.
_MIN_GROWTH_RATIO = 1.2
_MIN_LABEL_EXCESS = 0.2  # As a fraction of the disagreement of random pairs.


def find_near_duplicate_texts(rows: DistinctRows) -> Array | None:
    """Return each distinct row's cluster of nearly equal free texts, or None if there are few such texts."""
    table = rows.data.rows
    for index, column in enumerate(table.columns):
        if column.kind != "text":
            continue
        codes = np.nan_to_num(table.values[rows.first_indices, index], nan=len(column.texts)).astype(np.intp)
        shingles = _build_shingle_matrix(pa.array([*column.texts, ""], pa.large_string()).take(codes))
        sample = subsample_indices(len(rows), _SCREENED_ROWS)
        first, second = _find_similar_texts(shingles, sample)
        first, pair_indices = np.unique(first, return_index=True)
        random_rows = np.random.default_rng(0).integers(len(rows), size=len(first))
        if len(first) < max(4, _MIN_DUPLICATED_FRACTION * len(sample)) or (
            2 * rows.count_disagreements(first, second[pair_indices])
            >= rows.count_disagreements(first, random_rows)
        ):
            continue
        batches = (np.arange(len(rows))[batch] for batch in make_slices(len(rows), 2048))
        pairs = np.hstack([_find_similar_texts(shingles, batch) for batch in batches])
        adjacency = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(len(rows), len(rows)))
        clusters = connected_components(adjacency, directed=False)[1]
        # Texts from one template form a long chain, which new rows join too.
        is_chained = np.bincount(clusters)[clusters] > len(rows) / _MIN_CLUSTER_COUNT
        if 2 * is_chained[first].sum() < len(first):
            return np.where(is_chained, len(rows) + np.arange(len(rows)), clusters)
    return None


def _build_shingle_matrix(texts: pa.Array) -> csr_array:
    """Return a 0/1 matrix of the adjacent word pairs in each text. An ideograph or a kana is a word."""
    texts = pc.utf8_lower(pc.utf8_slice_codeunits(texts, 0, _COMPARED_CHARACTERS))
    texts = pc.replace_substring_regex(texts, r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]", r" \0 ")
    words = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, r"\pP", " ")))
    word_ids, text_ids = (
        copy_to_numpy(ids, np.empty(len(ids), np.int64), 0)
        for ids in (words.flatten().dictionary_encode().indices, pc.list_parent_indices(words))
    )
    is_pair = text_ids[1:] == text_ids[:-1]
    keys, columns = np.unique((word_ids[:-1] * len(word_ids) + word_ids[1:])[is_pair], return_inverse=True)
    entries = np.ones(len(columns), np.float32), (text_ids[1:][is_pair], columns)
    matrix = csr_array(entries, shape=(len(texts), len(keys))).sign()
    return matrix[:, matrix.sum(axis=0) <= min(_MAX_SHINGLE_ROWS, len(texts) / _MIN_CLUSTER_COUNT + 2)]


def _find_similar_texts(shingles: csr_array, indices: Array) -> Array:
    """Return the pairs of near-duplicate rows, as (2, pair_count), whose first row is among `indices`."""
    overlaps, sizes = (shingles @ shingles[indices].T).tocoo(), np.diff(shingles.indptr)
    first, second, counts = indices[overlaps.col], overlaps.row, overlaps.data
    jaccard = counts / (sizes[first] + sizes[second] - counts)
    is_similar = np.any([(counts >= count) & (jaccard >= value) for count, value in _TEXT_THRESHOLDS], axis=0)
    return np.array([first, second])[:, is_similar & (first != second)]


def find_repeated_measurements(rows: DistinctRows) -> tuple[Array, float] | None:
    """Return each distinct row's cluster if the rows form many small clusters with similar labels.

    Also return how often rows of adjacent clusters disagree in label, relative to random pairs.

    Let rₖ be the distance to the kth neighbour. Among independent rows, the growth k·log(rₖ₊₁ / rₖ) has about
    the same mean for every k. With clusters it peaks at the k where a row's neighbours leave its cluster.
    """
    # A cluster must be a small part of its class, since a class of a few rows is such a cluster too.
    class_size = np.median(np.bincount(rows.labels)[rows.labels]) if rows.data.has_classes else len(rows)
    max_size = min(len(rows) / (2 * _MIN_CLUSTER_COUNT), float(class_size) / 8)
    counts = [count for count in _NEIGHBOUR_COUNTS if count + 1 <= max_size]
    if not counts or len(rows) > _MAX_MEASUREMENT_ROWS or rows.data.rows.image_shape:
        return None
    if len(rows.continuous_columns) < 3:
        return None
    points = rows.scale_values(slice(None), rows.continuous_columns)
    anchors = subsample_indices(len(rows), _SCREENED_ROWS)
    neighbours, log_distances = _find_neighbours(points, anchors, 3 * counts[-1] + 8)
    growth = np.diff(log_distances).mean(axis=0) * np.arange(1, neighbours.shape[1])
    ratios = [
        growth[2 * count // 3 : count].mean() / (growth[2 * count : 3 * count + 6].mean() + 1e-9)
        for count in counts
    ]
    count = counts[int(np.argmax(ratios))]
    random_rows = np.random.default_rng(0).integers(len(rows), size=len(anchors))
    near, far, random = (
        rows.count_disagreements(anchors, others)
        for others in (neighbours[:, count // 3], neighbours[:, 2 * count + 2], random_rows)
    )
    min_excess = max(_MIN_LABEL_EXCESS * random, 0.4 * far, 3.5 * np.sqrt(near + far + 1))
    if max(ratios) < _MIN_GROWTH_RATIO or far - near < min_excess:
        return None
    # Clusters of several individuals each rarely divide one.
    cluster_count = max(_MIN_CLUSTER_COUNT, len(rows) // (4 * (count + 1)))
    return fcluster(ward(points), cluster_count, "maxclust"), far / random


def _find_neighbours(points: Array, anchors: Array, count: int) -> tuple[Array, Array]:
    """Return the `count` nearest other rows of each anchor, nearest first, and their log distances."""
    norms = np.square(points).sum(axis=1)
    squared_distances = norms[anchors, None] + norms - 2 * points[anchors] @ points.T
    squared_distances[np.arange(len(anchors)), anchors] = np.inf
    neighbours = np.argpartition(squared_distances, count, axis=1)[:, :count]
    nearest = np.take_along_axis(squared_distances, neighbours, axis=1).clip(1e-4)
    return np.take_along_axis(neighbours, nearest.argsort(axis=1), axis=1), np.log(np.sort(nearest)) / 2
