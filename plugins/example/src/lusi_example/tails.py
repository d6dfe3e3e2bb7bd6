"""A predicate that learns from the training rows."""

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, Rows, key
from lusi_engine.kinds import FittedPredicate, Predicate


@attrs.frozen
class FittedTails(FittedPredicate):
    column: str
    low: float
    high: float

    def columns(self, rows: Rows) -> dict[str, Array]:
        values = rows[self.column]
        return {f"low {self.column}": values < self.low, f"high {self.column}": values > self.high}


@attrs.frozen
class Tails(Predicate):
    """Indicators of the lowest and of the highest values of a column. A missing value is in neither tail."""

    column: str = key(doc="A column of numbers or dates.")
    share: float = key(0.1, above=0, below=0.5, doc="The fraction of the training rows in each tail.")

    def fit(self, data: Dataset) -> FittedTails:
        values = data.rows[self.column]
        if values.dtype.kind != "f" or not (is_observed := ~np.isnan(values)).any():
            raise LusiError(f"{self.describe()} needs numbers, and column {self.column!r} has none.")
        quantiles, weights = [self.share, 1 - self.share], data.weights[is_observed]
        low, high = np.quantile(values[is_observed], quantiles, weights=weights, method="inverted_cdf")
        return FittedTails(self.column, float(low), float(high))
