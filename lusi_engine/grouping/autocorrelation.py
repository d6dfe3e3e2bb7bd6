"""Detection of autocorrelation: dependence between rows that are adjacent in time or in the file.

Rows are autocorrelated in an order if adjacent rows are much more similar than rows a twentieth of the
sequence apart. A smooth trend, or sorting by a column, makes both kinds of pair similar, and so does not
count.
"""

import numpy as np

from lusi_engine.data.groups import to_dense_ids
from lusi_engine.data.rows import SECONDS_PER_DAY, Array
from lusi_engine.grouping.similarity import DistinctRows, subsample_indices

_FAR_LAG_FRACTION = 1 / 20
# 364 days is 52 weeks, so a row a year later has the same weekday.
_CALENDAR_CYCLES = (SECONDS_PER_DAY, 7 * SECONDS_PER_DAY, 364 * SECONDS_PER_DAY)
_MIN_LABEL_EXCESS = 0.15  # The required excess of the correlation of adjacent rows over that of far rows.
# The same for features: on their own, and with autocorrelated labels.
_STRONG_EXCESS, _WEAK_EXCESS = 0.5, 0.3
_RANDOM_WALK_EXCESS = 0.4
_MIN_PAIRS, _MAX_PAIRS = 30, 1000
_MAX_INTERLEAVED_SERIES, _SEARCHED_ROWS = 40, 400

# More blocks would put more rows near a boundary, where an adjacent row leaks the target.
_TIME_BLOCK_COUNT = 10
_MIN_ROWS = 60
_MIN_DISTINCT_DATES = 20  # Fewer distinct dates are treated as categories.


def are_labels_autocorrelated_by_date(rows: DistinctRows, order: Array, dates: Array) -> bool:
    """Test the labels in date order.

    Far rows are a multiple of a day, week or year apart, to cancel seasonality.
    """
    span, count = dates[-1] - dates[0], len(order)
    lags = [
        np.ceil(_FAR_LAG_FRACTION * span / cycle) * cycle for cycle in _CALENDAR_CYCLES if span > 1.9 * cycle
    ] or [_FAR_LAG_FRACTION * span]
    tie_ranks = np.arange(count) - np.searchsorted(dates, dates)
    for lag in lags:
        later = np.searchsorted(dates, dates + lag) + tie_ranks
        first = np.flatnonzero(later < count)
        if not _are_labels_autocorrelated(rows, order[first], order[first + 1], order[later[first]]):
            return False
    return True


def are_rows_autocorrelated(rows: DistinctRows, order: Array, blocks: Array) -> bool:
    """Return whether the features are autocorrelated on average, or the labels and at least one feature are.

    Only rows in the same block are compared. `blocks` has one entry for each position in `order`.
    """
    classes = rows.labels[order] if rows.data.has_classes else 0
    anchors, near, far = _sample_triples(
        order, to_dense_ids(blocks * (np.max(classes) + 1) + classes), _MAX_PAIRS
    )
    if len(anchors) < _MIN_PAIRS or not len(rows.continuous_columns):
        return False
    excess, is_significant = _compute_excess_correlation(rows, anchors, near, far)
    mean = excess.mean() if len(excess) > 1 else 0
    if mean > _STRONG_EXCESS and is_significant.any():
        return True
    if not (is_significant & (excess > _WEAK_EXCESS)).any():
        return False
    return not are_labels_sorted(rows, order) and _are_labels_autocorrelated(
        rows, *_sample_triples(order, blocks, len(order))
    )


def has_interleaved_series(rows: DistinctRows, order: Array, blocks: Array) -> bool:
    """Return whether the nearest of the next few rows is much closer than that of later rows."""
    window_size, lag = min(_MAX_INTERLEAVED_SERIES, len(order) // 30), len(order) // 10
    if (
        window_size < 4
        or len(rows.continuous_columns) < 2
        or rows.data.rows.image_shape
        or are_labels_sorted(rows, order)
    ):
        return False
    first = subsample_indices(len(order) - lag - window_size, _SEARCHED_ROWS)
    first = first[blocks[first] == blocks[first + lag + window_size]]
    if len(first) < _MIN_PAIRS:
        return False
    # Near and far windows.
    windows = first[:, None] + np.array([1, lag])[:, None, None] + np.arange(window_size)
    needed, inverse_indices = np.unique(np.append(first, windows), return_inverse=True)
    scaled = rows.scale_values(order[needed], rows.continuous_columns[:16])
    steps = (
        scaled[inverse_indices[len(first) :].reshape(windows.shape)]
        - scaled[inverse_indices[: len(first)], None]
    )
    if (np.abs(steps[1].mean(axis=(0, 1))) > steps[1].std(axis=(0, 1))).any():
        # The rows are sorted by a column, so adjacent rows are close in everything that it determines.
        return False
    distances = np.square(steps).sum(axis=3)
    nearest = order[np.take_along_axis(windows, distances.argmin(axis=2)[..., None], axis=2)[..., 0]]
    near, far = np.median(distances.min(axis=2), axis=1)
    return bool(near < far / 2) and _are_labels_autocorrelated(rows, order[first], *nearest)


def are_labels_sorted(rows: DistinctRows, order: Array) -> bool:
    steps = np.diff(rows.labels[order])
    if rows.data.has_classes:
        return bool(np.count_nonzero(steps) < 2 * len(rows.data.classes))
    return bool((steps >= 0).all() or (steps <= 0).all())


def _sample_triples(order: Array, blocks: Array, max_count: int) -> tuple[Array, Array, Array]:
    """Return up to `max_count` rows, each with the next row of its block and a far row of its block."""
    by_block = np.argsort(blocks, kind="stable")
    order, blocks = order[by_block], blocks[by_block]
    lag = max(1, int(min(_FAR_LAG_FRACTION * len(order), np.median(np.bincount(blocks)[blocks]) / 5)))
    first = subsample_indices(len(order) - lag, max_count)
    first = first[blocks[first] == blocks[first + lag]]
    return order[first], order[first + 1], order[first + lag]


def _are_labels_autocorrelated(rows: DistinctRows, anchors: Array, near: Array, far: Array) -> bool:
    random_disagreements = rows.count_disagreements(anchors, np.random.default_rng(1).permutation(anchors))
    far_disagreements = rows.count_disagreements(anchors, far)
    return far_disagreements - rows.count_disagreements(anchors, near) > max(
        _MIN_LABEL_EXCESS * random_disagreements, 3.5 * np.sqrt(far_disagreements)
    )


def _compute_excess_correlation(rows: DistinctRows, *triples: Array) -> tuple[Array, Array]:
    """Return each varying column's excess correlation of adjacent rows, and its significance."""
    anchors, near, far = (rows.scale_values(indices, rows.continuous_columns) for indices in triples)
    classes = rows.labels[triples[0]] if rows.data.has_classes else np.zeros(len(anchors))
    shuffled, class_order = (
        np.lexsort((np.random.default_rng(0).random(len(anchors)), classes)),
        classes.argsort(),
    )
    variances = np.square(anchors[class_order] - anchors[shuffled]).mean(axis=0)
    is_varying = variances > 1e-6
    near_differences, far_differences = (near - anchors)[:, is_varying], (far - anchors)[:, is_varying]
    drift = far_differences.mean(axis=0)  # Sorting shifts every far row in the same direction.
    gains = np.square(far_differences - drift) - np.square(near_differences)
    is_significant = gains.mean(axis=0) > 4.5 * gains.std(axis=0) / np.sqrt(len(gains))
    if gains.size and gains.mean() > 4.5 * gains.mean(axis=1).std() / np.sqrt(len(gains)):
        is_significant |= gains.mean() > _WEAK_EXCESS * variances[is_varying].mean()
    # A slow random walk has moved little even at the far row, but in both directions and much more than at
    # the next row.
    is_random_walk = (near_differences.var(axis=0) < far_differences.var(axis=0) / 8) & (
        np.abs(drift) < far_differences.std(axis=0) / 2
    )
    excess = np.clip(gains.mean(axis=0) / variances[is_varying], -1, 1)
    return np.where(is_random_walk, np.maximum(excess, _RANDOM_WALK_EXCESS), excess), is_significant


def assign_time_blocks(times: Array) -> Array:
    """Return the contiguous block of each time.

    Blocks have about equal sizes, and equal times are in one block.
    """
    return np.searchsorted(np.sort(times), times) * _TIME_BLOCK_COUNT // len(times)


def is_autocorrelated_by_date(rows: DistinctRows, dates: Array) -> bool:
    """Return whether rows with close dates are dependent. `dates` has one entry per distinct row."""
    # Break ties at random, since the file may be sorted.
    order = np.random.default_rng(0).permutation(len(rows))
    order = order[np.argsort(dates[order], kind="stable")][: np.count_nonzero(~np.isnan(dates))]
    if len(order) < _MIN_ROWS or len(np.unique(dates[order])) < _MIN_DISTINCT_DATES:
        return False
    return are_labels_autocorrelated_by_date(rows, order, dates[order]) or _is_autocorrelated(
        rows, order, np.zeros_like(order)
    )


def find_file_order_blocks(rows: DistinctRows) -> Array | None:
    """Return each distinct row's block, or None if rows are not autocorrelated in file order."""
    order = np.argsort(rows.first_indices)
    if len(order) < _MIN_ROWS or not len(rows.continuous_columns):
        return None
    if not _is_autocorrelated(rows, order, np.zeros_like(order)):
        return None
    if (blocks := _find_sorted_runs(rows, order)).any() and not _is_autocorrelated(rows, order, blocks):
        return None
    labels, time_blocks = rows.labels[order], np.empty(len(rows), np.intp)
    time_blocks[order] = assign_time_blocks(np.arange(len(rows)))
    if rows.data.has_classes and are_labels_sorted(rows, order):
        for label in np.unique(labels):  # Each class is one recording, and every block needs a part of it.
            time_blocks[order[labels == label]] = assign_time_blocks(np.flatnonzero(labels == label))
    return time_blocks


def find_time_column(rows: DistinctRows) -> str | None:
    """Return the name of a column that never decreases in file order, such as a time in seconds, or None."""
    values = rows.get_values(np.argsort(rows.first_indices))
    rising = np.flatnonzero(
        (values[1:] >= values[:-1]).all(axis=0) & (values[-1] > values[0]) & ~rows.is_coded
    )
    return rows.data.rows.columns[rising[0]].name if len(rising) else None


def _is_autocorrelated(rows: DistinctRows, order: Array, blocks: Array) -> bool:
    """Test the rows as one series, as interleaved series, and as series that a column identifies."""
    if are_rows_autocorrelated(rows, order, blocks) or has_interleaved_series(rows, order, blocks):
        return True
    series = _find_series_codes(rows)
    return series is not None and are_rows_autocorrelated(
        rows, order, to_dense_ids(blocks * len(rows) + series[order])
    )


def _find_series_codes(rows: DistinctRows) -> Array | None:
    """Return the codes of the finest category or identifier that has enough rows per value."""
    columns = [
        table.values[rows.first_indices, index]
        for table in filter(None, (rows.data.rows, rows.data.aside))
        for index, column in enumerate(table.columns[:64])
        if column.identifier or 1 < len(column.levels) <= len(rows) / _MIN_DISTINCT_DATES
    ]
    codes = [
        column_codes
        for column_codes in map(to_dense_ids, columns)
        if column_codes.max() < len(rows) / _MIN_DISTINCT_DATES
    ]
    return max(codes, key=np.max, default=None)


def _find_sorted_runs(rows: DistinctRows, order: Array) -> Array:
    """Return the runs of ties in the columns that the file is sorted by.

    Sorting alone makes adjacent rows similar.
    """
    blocks, values = np.zeros_like(order), rows.get_values(order)
    same_class = np.diff(rows.labels[order]) == 0 if rows.data.has_classes else True
    for column, cells in zip(rows.data.rows.columns, values.T, strict=True):
        steps = np.nan_to_num(np.diff(cells.astype(np.float64)))[same_class].ravel()
        if column.kind == "date" or not 0 < np.count_nonzero(steps) < len(steps) / 2:
            continue
        in_runs = column.kind == "category" and np.count_nonzero(steps) < len(np.unique(cells))
        if in_runs or (steps >= 0).all() or (steps <= 0).all():
            blocks = to_dense_ids(blocks * len(order) + to_dense_ids(cells))
    return blocks
