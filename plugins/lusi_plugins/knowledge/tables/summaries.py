"""Convert the means, medians and quartiles of a column in each class to facts."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lusi_engine import Array, Column, Dataset, LusiError
from lusi_engine.kinds import Average
from lusi_plugins.knowledge.tables.builder import FactBuilder
from lusi_plugins.knowledge.tables.cells import Cell, Label, normalise_name
from lusi_plugins.knowledge.tables.context import Record, TableContext
from lusi_plugins.predicates.conditions import Box, Comparison

# A quantile does not determine P(x ≤ quantile) if more rows than this are tied at it.
_MAX_TIED_FRACTION = 0.06
# An unlabelled interval is taken as the quartiles if it contains such a fraction of the data.
_QUARTILE_COVERAGE = (0.3, 0.7)
# An unlabelled number in brackets is taken as a standard deviation within these multiples of the data's.
_DEVIATION_RATIOS = (0.3, 2.0)
_PER_TIME = re.compile(r"(?:person|patient)[- ]?(?:year|month|day)|\bpy\b", re.IGNORECASE)
_UNKNOWN_UNIT = re.compile(r"\bper\b|00s?\b|^(?:k|m|hundreds|billions)$", re.IGNORECASE)


class ClassSummaryBuilder(FactBuilder):
    """Converts records whose headers are classes, and that summarise a numeric column."""

    def __init__(self, records: Sequence[Record], data: Dataset, context: TableContext) -> None:
        super().__init__(records, data, context)
        self.class_sizes: dict[str, float] = {}

    def _iterate_class_cells(self, record: Record) -> Iterator[tuple[str | None, Label, Cell | None]]:
        """Yield the class (None for all classes together), the header and the content of each cell."""
        seen = set()
        for header, text in record.cells:
            name = self.context.find_class(header)
            if name is None and not self.context.is_size(header):
                self.data.get_class_index(header.name or header.text)
                raise LusiError(f"The header {header.text!r} is not a class. Write the class name alone.")
            if name is not None and normalise_name(header.text) == normalise_name(name):
                header = Label(header.text, name)  # The name of a class can resemble an annotation.
            if name is not None and (name, header.statistic) in seen:
                raise LusiError(
                    f"The class {name!r} has several columns. Keep one, or put the groups in rows."
                )
            if _PER_TIME.search(header.text):
                raise LusiError(
                    f"{header.text!r} is a rate over time, which is not a probability. Provide counts of "
                    "rows."
                )
            if name is not None and not header.statistic and any(map(_UNKNOWN_UNIT.search, header.remarks)):
                raise LusiError(
                    f"The unit of {header.text!r} is not recognised. Write '{name} (n)', '{name} (%)', "
                    f"'{name} (thousands)' or '{name} (per 1,000)'."
                )
            seen.add((name, header.statistic))
            self.context.log_remarks(header, name or "")
            if name is not None and header.size is not None:
                self.class_sizes[name] = header.size
            yield name, header, self.read_cell(text)

    def _convert_class_summaries(self, record: Record, column: Column) -> Iterator[Average]:
        """Yield the class-conditional means or quantiles of `column`."""
        if record.label.statistic in ("other", "count", "rate"):
            self.context.log_skipped("statistics other than means and medians", record.label.text)
            return
        cells = {name: cell for name, _, cell in self._iterate_class_cells(record) if name and cell}
        values = self.data.rows[column.name].astype(np.float64)
        values, label = values[~np.isnan(values)], record.label
        statistic = label.statistic or self._infer_statistic(record, list(cells.values()), values)
        text = label.text or column.name
        if statistic == "mean":
            self._log_reading("the class means", record)
            for name, cell in cells.items():
                self._log_dispersion(cell)
                scale, size = label.scale or 1, self.class_sizes.get(name)
                if size and values.size and values.var():  # Rounding adds to the variance of the mean.
                    size = 1 / (1 / size + (cell.resolution * scale) ** 2 / 12 / float(values.var()))
                yield Average({name: cell.value * scale}, column=column.name, within_class=True, rows=size)
        elif statistic == "median":
            facts = list(self._convert_quantiles(record, column, cells, values))
            if not facts:
                self.context.log_skipped("medians that are out of range or have many tied rows", text)
            yield from facts
        else:
            self.context.log_skipped("rows whose label needs 'mean' or 'median'", text)

    def _infer_statistic(self, record: Record, cells: Sequence[Cell], values: Array) -> str | None:
        """Return the statistic of a row whose label does not state it, or None if it is ambiguous."""
        captions = [*self.context.captions, *(header.text for header, _ in record.cells)]
        stated = {word.casefold() for word in re.findall(r"(?i)\b(?:mean|median)\b", " ".join(captions))}
        if all(cell.has_deviation for cell in cells):
            return "mean"
        if len(stated) == 1:
            return stated.pop()
        if _are_deviations(cells, values):
            return "mean"
        return "median" if _are_quartiles(cells, values) else None

    def _convert_quantiles(
        self, record: Record, column: Column, cells: Mapping[str, Cell], values: Array
    ) -> Iterator[Average]:
        """Yield P(x ≤ q | class) for each median and quartile q."""
        label = record.label
        has_missing_values = len(values) < len(self.data.rows)
        where = {column.name: Comparison(at_least=-np.inf)} if has_missing_values else {}
        has_quartiles = label.has_quartiles or (
            not label.has_range and _are_quartiles(list(cells.values()), values)
        )
        for name, cell in cells.items():
            quantiles = {0.5: cell.value}
            if has_quartiles and cell.interval and cell.interval[0] <= cell.value <= cell.interval[1]:
                quantiles |= {0.25: cell.interval[0], 0.75: cell.interval[1]}
            else:
                self._log_dispersion(cell)
            for level, quantile in sorted(quantiles.items()):
                scale = label.scale or 1
                distances = (values / scale - quantile) / cell.resolution
                is_tied = np.abs(distances) <= 0.5
                if (
                    not (distances < 0).any()
                    or not (distances > 0).any()
                    or is_tied.mean() > _MAX_TIED_FRACTION
                ):
                    continue
                # The exact quantile is uniform among the tied rows, so half of them are expected below it.
                fraction = level + (is_tied & (distances <= 0)).mean() - is_tied.mean() / 2
                predicate = Box(where={column.name: Comparison(at_most=quantile * scale)}).fit(self.data)
                (indicator,) = predicate.columns(self.data.rows.take(slice(1)))
                self._log_reading(f"the class medians{' and quartiles' * (len(quantiles) > 1)}", record)
                yield Average(
                    {name: float(fraction)},
                    where,
                    column=indicator,
                    predicate=predicate,
                    within_class=True,
                    rows=self.class_sizes.get(name),
                )


def _are_deviations(cells: Sequence[Cell], values: Array) -> bool:
    """Return whether each cell has one number in brackets, of the size of the deviation of `values`."""
    low, high = np.multiply(_DEVIATION_RATIOS, values.std() if values.size else np.nan)
    return all(
        cell.secondary is not None and not cell.is_secondary_percent and low <= cell.secondary <= high
        for cell in cells
    )


def _are_quartiles(cells: Sequence[Cell], values: Array) -> bool:
    """Return whether the cells' intervals contain about half of `values`, unlike a range or a CI."""
    intervals = [cell.interval for cell in cells if cell.interval]
    if not values.size or not intervals or len(intervals) < len(cells):
        return False
    coverage = np.mean([((low < values) & (values <= high)).mean() for low, high in intervals])
    return bool(_QUARTILE_COVERAGE[0] <= coverage <= _QUARTILE_COVERAGE[1])
