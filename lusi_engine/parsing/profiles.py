"""Per-column statistics of the training data: data drift detection, and anonymisation.

`DriftDetector` compares rows to predict with the training profile and reports columns that appear to be
misparsed. The anonymised statistics are too coarse to reveal a training row, for models that may be shared.
"""

from collections.abc import Collection, Iterator, Sequence

import attrs
import numpy as np

from lusi_engine.data.levels import match_levels
from lusi_engine.data.rows import Array, Column, Rows
from lusi_engine.parsing.options import ParseOptions, format_names

_MAX_PROFILED_COLUMNS = 10_000
_MIN_DRIFT_ROWS = 10  # Fewer rows may be unseen or empty by coincidence.
_MAX_UNSEEN_FRACTION = 0.3  # In excess of the fraction that the singleton levels of the fit predict.

MIN_ANONYMOUS_ROWS = 5  # A value or category is saved only if at least this many rows have it.
RARE_LEVEL = "(rare)"  # The level that replaces all rare levels.


def compute_profile(rows: Rows) -> list[list[float]] | None:
    """Return four per-column lists: minimum, maximum, fraction missing, and fraction of singleton levels."""
    values = rows.values
    if rows.image_shape or not len(rows) or len(rows.columns) > _MAX_PROFILED_COLUMNS:
        return None
    minima, maxima = values.min(axis=0).astype(np.float64), values.max(axis=0).astype(np.float64)
    missing_fractions, singleton_fractions = np.zeros((2, len(rows.columns)))
    for index in np.flatnonzero(np.isnan(minima)).tolist():
        column = values[:, index]
        minima[index], maxima[index], missing_fractions[index] = (
            np.fmin.reduce(column),
            np.fmax.reduce(column),
            np.isnan(column).mean(),
        )
    for index in (index for index, column in enumerate(rows.columns) if column.kind == "category"):
        singleton_fractions[index] = _count_singleton_levels(
            values[:, index], len(rows.columns[index].levels)
        ) / len(rows)
    return np.nan_to_num(np.array([minima, maxima, missing_fractions, singleton_fractions])).tolist()


def _count_singleton_levels(codes: Array, level_count: int) -> int:
    """Count the levels that occur in exactly one row. The first rows usually show that there are none."""

    def count_levels(subset: Array) -> Array:
        return np.bincount(subset[~np.isnan(subset)].astype(np.intp), minlength=level_count)

    return 0 if (count_levels(codes[:10_000]) > 1).all() else int((count_levels(codes) == 1).sum())


@attrs.define
class DriftDetector:
    """Counts, per model column, the values that differ from the training data."""

    columns: tuple[Column, ...]
    parse_options: ParseOptions
    row_count: int = attrs.field(default=0, init=False)
    _profile: Array = attrs.field(init=False)
    _missing_counts: Array = attrs.field(init=False)
    _out_of_range_counts: Array = attrs.field(init=False)  # Unseen categories, or numbers out of range.
    # Out-of-range numbers that a percent or thousands error explains.
    _rescalable_counts: Array = attrs.field(init=False)
    _examples: dict[int, str] = attrs.field(factory=dict, init=False)
    _percent_columns: set[str] = attrs.field(factory=set, init=False)

    def __attrs_post_init__(self) -> None:
        count = len(self.columns)
        self._missing_counts, self._out_of_range_counts, self._rescalable_counts = np.zeros(
            (3, count), np.int64
        )
        self._profile = np.repeat([[-np.inf], [np.inf], [0], [0]], count, axis=1)
        if np.shape(self.parse_options.profile) == (4, count):
            self._profile = np.array(self.parse_options.profile, dtype=np.float64)

    @classmethod
    def detect_severe_drift(
        cls,
        rows: Rows,
        columns: tuple[Column, ...],
        parse_options: ParseOptions,
        percent_columns: Collection[str],
    ) -> list[str]:
        """Return `describe_severe_drift` for one batch.

        Unformatted numbers with a complete first row are skipped.
        """
        has_formatting = (
            percent_columns or parse_options.percents or parse_options.marks or parse_options.decimal == ","
        )
        if not has_formatting and rows.columns == columns and not np.isnan(rows.values[:1]).any():
            return []
        detector = cls(columns, parse_options)
        detector.add_rows(rows, percent_columns)
        return detector.describe_severe_drift()

    def add_rows(self, rows: Rows, percent_columns: Collection[str] = ()) -> None:
        """Count `rows`, which have the model's columns.

        `percent_columns` were written with a per cent sign.
        """
        values = rows.values
        low, high = self._profile[:2].copy()
        for index, column in enumerate(self.columns):
            if column.kind != "number":
                low[index], high[index] = -np.inf, len(column.levels) - 1 if column.levels else np.inf
        is_out_of_range = (values < low) | (values > high)
        counts = is_out_of_range.sum(axis=0)
        for index in np.flatnonzero(counts).tolist():
            outliers, column = values[is_out_of_range[:, index], index], rows.columns[index]
            self._examples.setdefault(
                index, repr(column.levels[int(outliers[0])]) if column.levels else f"{outliers[0]:g}"
            )
            rescaled = outliers * (0.01 if column.name in self.parse_options.percents else 1000)
            self._rescalable_counts[index] += ((low[index] <= rescaled) & (rescaled <= high[index])).sum()
        self.row_count += len(rows)
        self._missing_counts += np.isnan(values).sum(axis=0)
        self._out_of_range_counts += counts
        self._percent_columns.update(percent_columns)

    def describe_severe_drift(self) -> list[str]:
        """Return one message for each column whose drift would invalidate the predictions."""
        suspects = self._percent_columns | {
            self.columns[i].name for i in np.flatnonzero(self._missing_counts + self._out_of_range_counts)
        }
        problems = (
            (column.name, self._describe_problem(index))
            for index, column in enumerate(self.columns)
            if column.name in suspects
        )
        return [f"Column {name!r} {problem}." for name, problem in problems if problem]

    def summarise_drift(self) -> Iterator[str]:
        """Yield one line each for unseen categories, out-of-range values and missing values."""
        is_categorical = np.array([column.kind == "category" for column in self.columns])
        for title, counts, examples in (
            ("Unseen categories", self._out_of_range_counts * is_categorical, self._examples),
            ("Outside the range of the fit", self._out_of_range_counts * ~is_categorical, self._examples),
            ("Missing values", self._missing_counts, {}),
        ):
            details = [
                f"{self.columns[i].name} ({counts[i]:,} row{'s' * int(counts[i] > 1)}"
                + (f", such as {examples[i]})" if i in examples else ")")
                for i in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
            ]
            if details:
                yield f"{title}: {format_names(details, 8)}."

    def _describe_problem(self, index: int) -> str:
        column, out_of_range_count = self.columns[index], self._out_of_range_counts[index]
        low, high, missing_fraction, singleton_fraction = self._profile[:, index]
        value_count = self.row_count - self._missing_counts[index]
        if not value_count:
            unlikely = self.row_count >= _MIN_DRIFT_ROWS and missing_fraction**self.row_count < 1e-3
            return f"is empty in all {self.row_count:,} rows, and the model uses it" if unlikely else ""
        if column.kind == "category":
            expected = singleton_fraction / max(1 - missing_fraction, 1e-9)
            if (
                out_of_range_count < _MIN_DRIFT_ROWS
                or out_of_range_count / value_count < expected + _MAX_UNSEEN_FRACTION * (1 - expected)
            ):
                return ""
            return (
                f"has a value that the fit never saw in {out_of_range_count:,} of {self.row_count:,} rows, "
                f"such as {self._examples[index]}. The model knows "
                f"{format_names(map(repr, column.levels), 6)}"
            )
        was_percent, is_percent = (
            column.name in self.parse_options.percents,
            column.name in self._percent_columns,
        )
        if is_percent and not was_percent and 2 < high < np.inf:
            return f"has per cent signs, so that 45% is 0.45. At the fit it ran from {low:g} to {high:g}"
        if 2 * self._rescalable_counts[index] <= value_count:
            return ""
        if was_percent and not is_percent:
            return f"had per cent signs at the fit, so that 45% was 0.45. Now it has {self._examples[index]}"
        if (
            self.parse_options.marks.get(column.name, self.parse_options.decimal) == ","
            and value_count >= _MIN_DRIFT_ROWS
        ):
            example = self._examples[index]
            return f"ran from {low:g} to {high:g} at the fit, with points for thousands. Now it has {example}"
        return ""


def compute_rounded_quantiles(values: Array, count: int) -> Array:
    """Return at most `count` evenly spaced quantiles, ascending, ignoring the few values at each extreme.

    Each quantile is rounded to the scale on which its neighbours differ, so it is exact only if they are
    equal.
    """
    ordered = np.sort(values[~np.isnan(values)]).astype(np.float64)
    if not len(ordered):
        return np.zeros(1)
    last_index, radius = len(ordered) - 1, MIN_ANONYMOUS_ROWS // 2
    margin = min(2 * radius, last_index // 4)
    indices = np.rint(np.linspace(margin, last_index - margin, count)).astype(np.intp)
    spans = ordered[(indices + radius).clip(max=last_index)] - ordered[(indices - radius).clip(0)]
    rounded = [
        round(value, -int(np.floor(np.log10(span)))) if span else value
        for value, span in zip(ordered[indices].tolist(), spans, strict=True)
    ]
    return np.unique(rounded)


def round_to_quantiles(rows: Rows, count: int) -> Rows:
    """Return `rows` with each number or date replaced by the nearest of `count` rounded column quantiles."""
    values = rows.values.astype(np.float64)
    for column, cells in zip(rows.columns, values.T, strict=True):
        if not column.is_coded:
            knots, is_observed = compute_rounded_quantiles(cells, count), ~np.isnan(cells)
            cells[is_observed] = knots[np.searchsorted(knots[:-1] / 2 + knots[1:] / 2, cells[is_observed])]
    return attrs.evolve(rows, values=values)


def drop_rare_levels(rows: Rows, required_levels: Sequence[str] = ()) -> tuple[Column, ...]:
    """Return the columns without texts, with `RARE_LEVEL` for rare levels not in `required_levels`."""
    columns = []
    for column, codes in zip(rows.columns, rows.values.T, strict=True):
        if column.kind == "category":
            counts = np.bincount(codes[~np.isnan(codes)].astype(np.intp), minlength=len(column.levels))
            retained_codes = {
                *np.flatnonzero(counts >= MIN_ANONYMOUS_ROWS),
                *match_levels(required_levels, column.levels),
            }
            levels = [
                level
                for code, level in enumerate(column.levels)
                if code in retained_codes and level != RARE_LEVEL
            ]
            if len(levels) < len(column.levels):
                column = attrs.evolve(column, levels=(*levels, RARE_LEVEL))
        columns.append(attrs.evolve(column, texts=()))
    return tuple(columns)


def merge_rare_levels(rows: Rows, columns: tuple[Column, ...]) -> Rows:
    """Return `rows` conformed to `columns`, which is the result of `drop_rare_levels`."""
    rows = rows.conform_to(columns)
    values, layout = rows.values.astype(np.float64), list(rows.columns)
    for index, column in enumerate(columns):
        if column.levels[-1:] == (RARE_LEVEL,):
            values[:, index], layout[index] = np.minimum(values[:, index], len(column.levels) - 1), column
    return Rows(values, tuple(layout), rows.image_shape)


def compute_anonymised_profile(rows: Rows, columns: tuple[Column, ...]) -> list[list[float]] | None:
    """Return `compute_profile` without extreme values. `columns` is the result of `drop_rare_levels`."""
    rows = merge_rare_levels(rows, columns)
    profile = compute_profile(round_to_quantiles(rows, 2))
    for index, column in enumerate(columns):
        # New rows will also have rare levels, which will count as unseen.
        if profile and column.levels[-1:] == (RARE_LEVEL,):
            profile[-1][index] = float(np.mean(rows.values[:, index] == len(column.levels) - 1))
    return profile
