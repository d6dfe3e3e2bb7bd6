"""Feature construction: encodes any table as finite numbers, and expands columns to polynomial features."""

import math
from collections import Counter
from itertools import combinations_with_replacement
from typing import Any

import attrs
import numpy as np

from lusi_engine import Array, Column, Dataset, LusiError, Rows, key, limits
from lusi_engine.fitting import require_numeric
from lusi_engine.kinds import FittedTransform, Transform
from lusi_plugins.transforms.scaling import compute_weighted_quantiles

_SECONDS_PER_DAY = 86_400.0
_CYCLE_SECONDS = {"day": _SECONDS_PER_DAY, "week": 7 * _SECONDS_PER_DAY, "year": 365.2425 * _SECONDS_PER_DAY}
_MISSING_CODE = -1.0
_MIN_RETAINED_CATEGORIES = 200  # Per column, even if they occur only once.
_INDICATOR_LIMITS, _MAX_INDICATOR_CELLS = (600, 4000), 6e7
_PATTERN_LENGTH, _MAX_PATTERN_COLUMNS = 48, 6
# Copies of the features that the later steps of an ensemble keep in memory at once.
_PEAK_FEATURE_COPIES = 11

CategoryKey = tuple[int, int]  # A column index, and a category code or −1 for missing values.


@attrs.frozen(eq=False)
class Encoding(FittedTransform):
    """Outputs numeric columns, cyclic date features, indicators and sign patterns, in that order.

    `cyclic_indices` and `cyclic_only_indices` index into `numeric_indices`. The other indices refer to input
    columns.
    """

    columns: tuple[Column, ...]
    numeric_indices: Array
    fill_values: Array
    cyclic_indices: Array
    periods: Array
    missing_indicator_indices: Array
    category_indices: Array
    codes: Array
    # Categorical columns of false and true, which become numeric 0 and 1.
    boolean_indices: tuple[int, ...] = ()
    cyclic_only_indices: tuple[int, ...] = ()  # Numeric columns that produce only cyclic features.
    # For a column with more categories than indicators: a sign pattern per category, followed by a row of
    # zeros.
    patterns: dict[int, Array] = attrs.Factory(dict)

    def apply(self, rows: Rows) -> Rows:
        values = rows.values
        is_missing = np.isnan(values)
        if self.boolean_indices:
            is_missing[:, self.boolean_indices] |= values[:, self.boolean_indices] > 1
        if len(self.columns) == len(self.numeric_indices) == values.shape[1] and not (
            self.cyclic_only_indices or is_missing.any()
        ):
            return Rows(values, self.columns, rows.image_shape)
        filled = np.where(
            is_missing[:, self.numeric_indices], self.fill_values, values[:, self.numeric_indices]
        )
        angles = filled[:, self.cyclic_indices] % self.periods * (2 * np.pi / self.periods)
        one_hot = np.where(is_missing, _MISSING_CODE, values)[:, self.category_indices] == self.codes
        numeric = np.delete(filled, self.cyclic_only_indices, axis=1) if self.cyclic_only_indices else filled
        parts = [
            numeric,
            np.cos(angles) / 2,
            np.sin(angles) / 2,
            is_missing[:, self.missing_indicator_indices],
            one_hot,
        ]
        for index, signs in self.patterns.items():
            has_pattern = values[:, index] < len(signs)
            parts.append(
                signs[np.where(has_pattern, values[:, index], -1).astype(np.intp)] / np.sqrt(_PATTERN_LENGTH)
            )
        return Rows(np.concatenate(parts, axis=1), self.columns, rows.image_shape)


@attrs.frozen
class Encode(Transform):
    """Encode any table as numbers: one-hot encoding, missing-value imputation and cyclic date features.

    A categorical column gets one indicator per category, and an unseen category sets none. False and true
    become 0 and 1. A missing value is replaced by the median and flagged by an indicator. A date stays a
    number, and gains a sine and a cosine for each of day, week and year that the training rows span at least
    twice. Free text is ignored.

    Unless `most_indicators` is set, repeated categories beyond the limit get a pattern of 48 random signs.
    """

    most_levels: int | None = key(
        None,
        at_least=1,
        doc=(
            "The maximum number of categories per column, most frequent first. Default: 200, and all that "
            "repeat."
        ),
    )
    most_indicators: int | None = key(
        None,
        at_least=1,
        doc=(
            "The maximum number of categories over all columns. Default: 4,000, decreasing to 600 at "
            "100,000 rows."
        ),
    )

    def fit(self, data: Dataset) -> Encoding:
        values, columns = data.rows.values, data.rows.columns
        is_missing = np.isnan(values)
        is_partly_missing: Any = is_missing.any(axis=0) & ~is_missing.all(axis=0)
        boolean_indices = tuple(index for index, column in enumerate(columns) if _is_boolean(column))
        numeric_indices = [
            index for index, column in enumerate(columns) if not column.is_coded or index in boolean_indices
        ]
        fill_values = np.array([_compute_median(values[:, index], data.weights) for index in numeric_indices])
        cycles = [
            (position, cycle)
            for position, index in enumerate(numeric_indices)
            if columns[index].kind == "date"
            for cycle in _find_cycles(values[~is_missing[:, index], index])
        ]
        categories, overflow_categories = self._select_categories(data)
        patterns = {} if self.most_indicators else _build_sign_patterns(columns, overflow_categories)
        missing_indicator_indices = [
            index for index in numeric_indices if is_partly_missing[index] and data.rows.image_shape is None
        ]

        # New rows are later than all training rows, so the raw time would only mislead unless there is a
        # trend.
        time_column = (
            data.dependence.order_column
            if data.dependence
            and len(numeric_indices) + len(categories) > 1
            and not data.dependence.has_trend
            else None
        )
        cyclic_only_indices = tuple(
            position for position, index in enumerate(numeric_indices) if columns[index].name == time_column
        )

        def make_indicator_column(index: int, suffix: str) -> Column:
            column = columns[index]
            return Column(f"{column.name}{suffix}", "indicator", source=column.source or column.name)

        features = (
            *(
                _to_numeric_column(columns[i])
                for position, i in enumerate(numeric_indices)
                if position not in cyclic_only_indices
            ),
            *(
                make_indicator_column(numeric_indices[position], f" {cycle} {function_name}")
                for function_name in ("cos", "sin")
                for position, cycle in cycles
            ),
            *(make_indicator_column(index, " is missing") for index in missing_indicator_indices),
            *(
                make_indicator_column(i, " is missing" if code < 0 else f" = {columns[i].levels[code]}")
                for i, code in categories
            ),
            *(
                make_indicator_column(index, f" pattern {sign + 1}")
                for index in patterns
                for sign in range(_PATTERN_LENGTH)
            ),
        )
        if not features:
            raise LusiError(f"{self.describe()} ignores free text, and the rows have no other column.")
        limits.check_memory(
            f"Encoding {len(data):,} rows as {len(features):,} features",
            _PEAK_FEATURE_COPIES * 8 * len(data) * len(features),
            "Lower most_indicators of transform.encode, or drop columns.",
        )
        return Encoding(
            features,
            np.array(numeric_indices, dtype=np.intp),
            fill_values,
            np.array([position for position, _ in cycles], dtype=np.intp),
            np.array([_CYCLE_SECONDS[cycle] for _, cycle in cycles]),
            np.array(missing_indicator_indices, dtype=np.intp),
            np.array([index for index, _ in categories], dtype=np.intp),
            np.array([code for _, code in categories], dtype=np.float64),
            boolean_indices,
            cyclic_only_indices,
            patterns,
        )

    def _select_categories(self, data: Dataset) -> tuple[list[CategoryKey], list[CategoryKey]]:
        """Return the categories that get an indicator, and the repeated ones beyond the limit."""
        candidates, min_repeated_weight = [], 2 * data.weights.min(initial=1)
        for index, column in enumerate(data.rows.columns):
            if column.kind == "category" and not _is_boolean(column):
                codes = np.nan_to_num(data.rows.values[:, index], nan=_MISSING_CODE).astype(np.intp)
                totals = np.bincount(codes + 1, data.weights)
                count = self.most_levels or max(
                    _MIN_RETAINED_CATEGORIES, np.count_nonzero(totals >= min_repeated_weight)
                )
                retained = np.argsort(-totals, kind="stable")[: min(count, np.count_nonzero(totals))]
                candidates += [
                    (-totals[shifted_code], index, int(shifted_code) - 1) for shifted_code in retained
                ]
        max_indicators = self.most_indicators or int(
            np.clip(_MAX_INDICATOR_CELLS / len(data), *_INDICATOR_LIMITS)
        )
        candidates.sort()
        overflow = [
            (index, code)
            for total, index, code in candidates[max_indicators:]
            if -total >= min_repeated_weight and code >= 0
        ]
        return sorted((index, code) for _, index, code in candidates[:max_indicators]), overflow


def _build_sign_patterns(columns: tuple[Column, ...], categories: list[CategoryKey]) -> dict[int, Array]:
    """Return random sign patterns, which a kernel separates about as well as indicators."""
    patterns = {}
    for index, count in Counter(index for index, _ in categories).most_common(_MAX_PATTERN_COLUMNS):
        codes = sorted(code for column, code in categories if column == index)
        patterns[index] = np.zeros((len(columns[index].levels) + 1, _PATTERN_LENGTH), np.int8)
        patterns[index][codes] = np.random.default_rng(0).choice([-1, 1], (count, _PATTERN_LENGTH))
    return patterns


def _is_boolean(column: Column) -> bool:
    return len(column.levels) == 2 and [level.lower() for level in column.levels] == ["false", "true"]


def _to_numeric_column(column: Column) -> Column:
    return column if column.kind in ("number", "indicator") else Column(column.name, source=column.source)


def _compute_median(values: Array, weights: Array) -> float:
    present = ~np.isnan(values)
    return (
        float(compute_weighted_quantiles(values[present], weights[present], np.array([0.5]))[0])
        if present.any()
        else 0.0
    )


def _find_cycles(seconds: Array) -> list[str]:
    """Return the cycles that the timestamps `seconds` span at least twice and vary within."""
    return [
        name
        for name, period in _CYCLE_SECONDS.items()
        if len(seconds) and np.ptp(seconds) >= 2 * period and np.ptp(seconds % period) > 0
    ]


@attrs.frozen(eq=False)
class Monomials(FittedTransform):
    columns: tuple[Column, ...]
    factors: Array  # (monomials, degree): each factor's column, or −1 for the constant.

    def apply(self, rows: Rows) -> Rows:
        values = np.column_stack([rows.values, np.ones(len(rows))])
        products = values[:, self.factors[:, 0]]
        for column in self.factors.T[1:]:
            products *= values[:, column]
        return Rows(products, self.columns)


@attrs.frozen
class Polynomial(Transform):
    """Polynomial features: every product of up to `degree` columns. Scale the columns first."""

    degree: int = key(
        2, at_least=1, at_most=limits.POLYNOMIAL_DEGREE, doc="The maximum number of factors in a product."
    )

    def count_features(self, column_count: int) -> int:
        return math.comb(column_count + self.degree, self.degree) - 1

    def fit(self, data: Dataset) -> Monomials:
        names = require_numeric(data.rows).names
        count = self.count_features(len(names))
        limits.check_count(f"products from {self.describe()}", count, limits.POLYNOMIAL_FEATURES)
        limits.check_memory(
            f"{count:,} products for {len(data):,} rows", 4 * 8 * count * len(data), "Lower `degree`."
        )
        factors = list(combinations_with_replacement(range(-1, len(names)), self.degree))[1:]
        columns = tuple(Column(" × ".join(names[i] for i in product if i >= 0)) for product in factors)
        return Monomials(columns, np.array(factors, dtype=np.intp).reshape(-1, self.degree))
