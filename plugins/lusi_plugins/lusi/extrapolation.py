"""The uncertainty of a regression outside the training range of its numeric and date columns.

Out-of-fold residuals say nothing about such rows. So the model is also evaluated at the edge of the range and
at two points inside it, which give the trend and the curvature that the row extrapolates. The uncertainty
grows with that trend, and with the model's departure from their continuation. A column that the model ignores
has no trend, and adds little.
"""

from collections.abc import Callable

import attrs
import numpy as np

from lusi_engine import Array, Rows
from lusi_engine.parsing import compute_rounded_quantiles

_KNOT_COUNT = 21
_TREND_FRACTION = 0.4  # The standard deviation of the true change, as a fraction of the extrapolated one.
_DEPARTURE_FRACTION = 1.0  # Likewise for the difference between the model and the quadratic continuation.
_STEP_FRACTION = 1 / 3  # The spacing of the three points, in widths of the range.
_MAX_NOISE_DISTANCE, _MAX_DISTANCE = 2.0, 100.0  # In widths of the range.
_MAX_LOG_GROWTH = 20.0
_DAY_SECONDS, _WEEK_SECONDS = 86_400.0, 604_800.0


@attrs.frozen(eq=False)
class TrainingRange:
    """The range of each numeric or date column.

    Its ends are rounded quantiles, which reveal no row, extended by the distance to the next quantile.
    """

    column_indices: Array
    lows: Array
    highs: Array
    periods: Array  # A date moves by whole weeks or days, so that a cycle is not taken for a trend. Else 0.

    @classmethod
    def from_rows(cls, rows: Rows, excluded_index: int | None = None) -> TrainingRange | None:
        """Return the ranges of `rows`, or None if they have no column that varies continuously."""
        entries = []
        for index, column in enumerate(rows.columns if rows.image_shape is None else ()):
            if column.kind in ("number", "date") and index != excluded_index:
                knots = compute_rounded_quantiles(rows.values[:, index], _KNOT_COUNT)
                if len(knots) > 1:
                    low, high = 2 * knots[[0, -1]] - knots[[1, -2]]
                    periods = (_WEEK_SECONDS, _DAY_SECONDS) if column.kind == "date" else ()
                    entries.append((index, low, high, next((p for p in periods if high - low >= 4 * p), 0.0)))
        return cls(*map(np.array, zip(*entries, strict=True))) if entries else None

    def estimate_uncertainty(
        self, rows: Rows, predictions: Array, predict: Callable[[Rows], Array]
    ) -> tuple[Array, Array]:
        """Return, per row, a factor for the noise and the standard deviation of the extrapolation error.

        `predictions` is `predict(rows)`, of shape (rows, 1). Inside the range the results are 1 and 0.
        """
        noise_factors, stds, widths = np.ones(len(rows)), np.zeros(len(rows)), self.highs - self.lows
        values = rows.values[:, self.column_indices].astype(np.float64)
        values = values.clip(self.lows - _MAX_DISTANCE * widths, self.highs + _MAX_DISTANCE * widths)
        excesses = np.nan_to_num(values - values.clip(self.lows, self.highs))
        if not len(outside := np.flatnonzero(excesses.any(axis=1))):
            return noise_factors, stds
        distances = np.abs(excesses[outside] / widths).max(axis=1)
        step_counts = distances / _STEP_FRACTION
        steps = self._round_up(excesses[outside] / step_counts[:, None])
        edge_values, outside_rows = values[outside] - self._round_up(excesses[outside]), rows.take(outside)
        at_edge, near, far = (
            predict(self._replace_values(outside_rows, edge_values - count * steps))[:, 0]
            for count in range(3)
        )
        trends = step_counts * (at_edge - near)
        curvatures = step_counts * (step_counts + 1) / 2 * (at_edge - 2 * near + far)
        curvatures = curvatures.clip(-2 * np.abs(trends), 2 * np.abs(trends))
        departures = predictions[outside, 0] - at_edge - trends - curvatures
        growth = _extrapolate_growth(np.array([far, near, at_edge]), step_counts, predictions[outside, 0])
        departures = np.maximum(np.abs(departures), growth)
        noise_factors[outside] = np.hypot(1, distances.clip(max=_MAX_NOISE_DISTANCE))
        stds[outside] = np.hypot(_TREND_FRACTION * trends, _DEPARTURE_FRACTION * departures)
        return noise_factors, stds

    def _round_up(self, shifts: Array) -> Array:
        """Round the magnitude of each shift up to a multiple of its column's period, if there is one."""
        periods = np.where(self.periods, self.periods, 1)
        return np.where(self.periods, np.sign(shifts) * np.ceil(np.abs(shifts) / periods) * periods, shifts)

    def _replace_values(self, rows: Rows, column_values: Array) -> Rows:
        values = rows.values.astype(np.float64)
        values[:, self.column_indices] = column_values
        return attrs.evolve(rows, values=values)


def _extrapolate_growth(points: Array, step_counts: Array, predictions: Array) -> Array:
    """Return how far exponential growth through `points`, of shape (3, rows), would exceed `predictions`.

    It counts as far as the points are as convex as an exponential, so it is 0 for a linear trend.
    """
    is_growing = (points[0] > 0) & (np.diff(points, axis=0) > 0).all(axis=0)
    far, near, at_edge = np.where(is_growing, points, np.arange(1.0, 4.0)[:, None])
    log_ratios = np.log(at_edge / far) / 2
    convexities = (at_edge - 2 * near + far) / (far * np.square(np.expm1(log_ratios)) + 1e-300)
    continuations = at_edge * np.exp((log_ratios * step_counts).clip(max=_MAX_LOG_GROWTH))
    return np.square(convexities.clip(0, 1)) * (continuations - predictions).clip(0)
