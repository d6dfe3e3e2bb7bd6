"""A test for a linear trend of a regression target over time."""

import numpy as np

from lusi_engine.data.dataset import Dataset

_BLOCK_COUNT = 12
_MIN_T_STATISTIC = 3.0


def has_time_trend(data: Dataset, time_column: str) -> bool:
    """Return whether the target's mean rank in consecutive blocks of time has a significant slope.

    The test uses blocks because consecutive rows are correlated, and ranks because the target may be skewed.
    """
    is_observed = ~np.isnan(times := data.rows[time_column].astype(np.float64))
    unique_times, time_ranks = np.unique(times[is_observed], return_inverse=True)
    if (block_count := min(_BLOCK_COUNT, len(unique_times))) < 4:
        return False
    blocks, weights = time_ranks * block_count // len(unique_times), data.weights[is_observed]
    target_ranks = np.unique(data.labels[is_observed], return_inverse=True)[1]
    means = np.bincount(blocks, weights * target_ranks) / np.bincount(blocks, weights)
    if not np.ptp(means):
        return False
    squared_correlation = np.corrcoef(np.arange(block_count), means)[0, 1] ** 2
    return bool(squared_correlation * (block_count - 2) > _MIN_T_STATISTIC**2 * (1 - squared_correlation))
