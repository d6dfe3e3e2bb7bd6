"""Decide whether a table's numbers are counts, row percentages or column percentages, and convert them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np

from lusi_engine import LusiError
from lusi_engine.kinds import Average
from lusi_plugins.knowledge.tables.builder import Where, locate_errors
from lusi_plugins.knowledge.tables.cells import Cell, Label, parse_label
from lusi_plugins.knowledge.tables.context import Record
from lusi_plugins.knowledge.tables.summaries import ClassSummaryBuilder

_PERCENT_ROUNDING_ERROR = 0.0051
_MIN_OBSERVED_FRACTION = 0.15  # Of a class's rows, in the column with the fewest missing values.


@attrs.define
class _ClassCounts:
    """The numbers of one group of rows, in classification."""

    record: Record
    where: Where
    counts: dict[str, float] = attrs.Factory(dict)
    fractions: dict[str, float] = attrs.Factory(dict)
    bare_numbers: dict[str, Cell] = attrs.Factory(dict)  # Not yet known to be counts or fractions.
    percentages: dict[str, float] = attrs.Factory(dict)  # In brackets after a count, as fractions.
    denominators: dict[str, float] = attrs.Factory(dict)
    size: float | None = None
    may_exceed_sum: bool = False  # Whether `size` can include rows without a class.
    rounding_error: float = 0.5  # Of the counts and the size together.
    has_suppressed_class: bool = False


class ClassFactBuilder(ClassSummaryBuilder):
    """Converts the records of a table for classification."""

    def _iterate_facts(self) -> Iterator[Average]:
        groups = []
        for record in self.records:
            if not record.summarised_column:
                with locate_errors(record):
                    groups.append(self._parse_class_counts(record))
        self._resolve_bare_numbers(groups)
        totals = [group for group in groups if not group.where]
        if (total := next((group for group in totals if group.counts), None)) is not None:
            self.class_sizes = total.counts | self.class_sizes
        elif len(self.class_sizes) == len(self.data.classes):
            groups.insert(0, total := _ClassCounts(Record("the header", ()), {}, dict(self.class_sizes)))
        self._check_class_sizes(groups)
        is_by_column = self._has_column_percentages(groups)
        for group in groups:
            if not group.where and group is not (total or totals[0]):
                self.context.log_skipped("repeated totals", group.record.location)
                continue
            with locate_errors(group.record):
                yield from self._convert_class_counts(group, is_by_column)
        for record in self.records:
            if record.summarised_column:
                with locate_errors(record):
                    yield from self._convert_class_summaries(record, record.summarised_column)

    def _parse_class_counts(self, record: Record) -> _ClassCounts:
        group = _ClassCounts(record, self._get_where(record))
        for name, header, cell in self._iterate_class_cells(record):
            label = header if header.statistic or header.scale else record.label
            if cell is None:
                group.has_suppressed_class |= name is not None
                continue
            if label.statistic in ("mean", "median", "other") and not cell.is_percent:
                if header.statistic is None or cell.secondary is None:
                    raise LusiError(
                        f"{label.text!r} is not a count or a rate. Write n or % in the header, and put means "
                        "in rows such as 'age, mean (SD)'."
                    )
                label = Label("", "")  # A header such as "ill, mean (SD) or n (%)".
            if label.statistic == "rate" and _is_count_with_percentage(cell, label):
                label = Label("", "")
            is_fraction = cell.is_percent or label.statistic == "rate"
            if label.scale and not is_fraction:
                group.rounding_error += cell.resolution * label.scale / 2
            elif not is_fraction and cell.value % 1:
                group.rounding_error += cell.resolution / 2
            if name is None:
                if not is_fraction and (group.size is None or header.statistic == "count"):
                    group.size = self._parse_count(cell, label)
                    group.may_exceed_sum = header.name.casefold() == "overall"
                elif header.statistic == "rate":
                    self.context.log_skipped("columns", header.text)
                continue
            if cell.denominator is not None:
                group.denominators[name] = cell.denominator
            if is_fraction:
                group.fractions[name] = cell.value * (0.01 if cell.is_percent else label.scale or 1)
                self._log_dispersion(cell)
            elif cell.is_bare and label.statistic != "count" and not label.scale:
                group.bare_numbers[name] = cell
            else:
                group.counts[name] = self._parse_count(cell, label)
                if cell.secondary is not None:
                    group.percentages[name] = cell.secondary / 100
                self._log_dispersion(attrs.evolve(cell, secondary=None))
        return group

    def _resolve_bare_numbers(self, groups: Sequence[_ClassCounts]) -> None:
        """Decide whether the numbers that have no unit are proportions, percentages or counts."""
        numbers = [
            (group, {name: cell.value for name, cell in group.bare_numbers.items()}) for group in groups
        ]
        grouped = [values for group, values in numbers if values and group.where]
        grouped = grouped or [values for _, values in numbers if values]
        cells = [cell for group in groups for cell in group.bare_numbers.values()]
        has_decimals = any(cell.resolution < 1 and not cell.grouped_value for cell in cells)
        sizes = self.class_sizes or next((values for group, values in numbers if not group.where), {})
        scale = None
        if has_decimals and all(max(values.values()) <= 1 for values in grouped):
            scale = 1.0
        elif _sums_by_class(numbers, 100) and (has_decimals or set(sizes.values()) - {100}):
            scale = 0.01 if len(grouped[0]) > 1 or sizes else None
        elif has_decimals and all(_sums_to(list(values.values()), 100) for values in grouped):
            scale = 0.01
        for group, values in numbers:
            is_size_row = not group.where and not all(value * (scale or 0) <= 1 for value in values.values())
            if scale and not is_size_row and (group.where or _is_fraction_row(values, scale)):
                group.fractions |= {name: value * scale for name, value in values.items()}
                continue
            if values and group.where:
                self._check_captions(("rate", "count", None), "'ill (n)', 'ill (%)' or 'ill (per 1,000)'")
            with locate_errors(group.record):
                for name, cell in group.bare_numbers.items():
                    is_decimal = cell.resolution < 1 and not cell.grouped_value
                    if (
                        cell.interval
                        or cell.has_deviation
                        or (is_decimal and len(values) < len(self.data.classes))
                    ):
                        raise LusiError(
                            f"{cell.text!r} may be a count or a rate. Add its unit to the header, as in "
                            f"'{name} (n)', '{name} (%)' or '{name} (per 1,000)'."
                        )
                    group.counts[name] = self._parse_count(cell, Label("", ""))

    def _check_class_sizes(self, groups: Sequence[_ClassCounts]) -> None:
        """Reject a class size that no percentage is of, as when "N = 300¹" is copied as "N = 3001"."""
        percentages = [list(group.percentages.values()) for group in groups if group.percentages]
        if all(len(values) == 1 or _sums_to(values, 1) for values in percentages):  # They are of the groups.
            return
        for name, size in self.class_sizes.items():
            bases = [
                group.counts[name] / fraction
                for group in groups
                if (fraction := group.percentages.get(name)) and group.counts[name]
            ]
            if bases and max(bases) < _MIN_OBSERVED_FRACTION * size:
                raise LusiError(
                    f"The size of {name!r} is {size:g}, but its percentages are of about {max(bases):.0f} "
                    "rows. If the size ends in a footnote marker, delete the marker."
                )

    def _has_column_percentages(self, groups: Sequence[_ClassCounts]) -> bool:
        """Return whether the fractions are P(group | class), and not P(class | group)."""
        groups = [group for group in groups if group.where and group.fractions and not group.counts]
        if not groups:
            return False
        labels = [label for group in groups for label in (group.record.label, *dict(group.record.cells))]
        axes = {label.axis for label in (*labels, *map(parse_label, self.context.captions))} - {None}
        class_count = len(self.data.classes)
        complete = [group.fractions for group in groups if len(group.fractions) == class_count]
        has_sizes = all(name in self.class_sizes for group in groups for name in group.fractions)
        by_row = bool(complete) and all(_sums_to(list(values.values()), 1) for values in complete)
        by_column = _sums_by_class([(group, group.fractions) for group in groups], 1)
        if len(axes) == 1:
            by_column = axes == {"col"}
        elif not complete:
            has_group_sizes = all(group.size or group.denominators for group in groups)
            by_column = has_sizes and not has_group_sizes and by_column
            if has_sizes and not (by_column or has_group_sizes):
                raise _make_axis_error()
        elif by_row and by_column:
            by_column = has_sizes and not self._are_class_sizes_feasible(complete)
            if not by_column and (has_sizes or not all(group.size for group in groups)):
                raise _make_axis_error()
        else:
            by_column = not by_row and (by_column or has_sizes)
        if by_column and not has_sizes:
            raise LusiError(
                "These are column percentages: each class sums to 100% over the groups. They determine no "
                f"rate without the class sizes. Add these to the headers, as in '{self.data.classes[0]} "
                "(n=120)'."
            )
        return by_column

    def _are_class_sizes_feasible(self, rates: Sequence[Mapping[str, float]]) -> bool:
        """Return whether the overall rate of each class lies within its `rates` in the groups."""
        total = sum(self.class_sizes.values())
        return all(
            min(group_rates := [values[name] for values in rates]) <= size / total <= max(group_rates)
            for name, size in self.class_sizes.items()
        )

    def _convert_class_counts(self, group: _ClassCounts, is_by_column: bool) -> Iterator[Average]:
        counts, size, description = group.counts, group.size, "the class counts"
        denominators = {
            value for name, value in group.denominators.items() if value != self.class_sizes.get(name)
        }
        is_complete = len(counts or group.fractions) == len(self.data.classes)
        if size is None and len(denominators) == 1 and not (is_complete and counts):
            size = denominators.pop()
        if not counts and is_by_column and group.where:
            counts = {name: value * self.class_sizes[name] for name, value in group.fractions.items()}
            size, description = None if is_complete else size, "column percentages, times the class sizes,"
        elif not counts:
            if group.fractions and not (is_by_column and not group.where):
                self._log_reading("the class rates", group.record)
                is_percent_total = is_complete and size == 100 and _has_total_header(group.record)
                yield Average(group.fractions, group.where, rows=None if is_percent_total else size or None)
            return
        for name, count in counts.items():
            if count > self.class_sizes.get(name, np.inf) + group.rounding_error:
                raise LusiError(
                    f"The count of {name!r} is {count:g}, but its size is {self.class_sizes[name]:g}."
                )
        total = sum(counts.values())
        has_sizes = len(self.class_sizes) == len(self.data.classes)
        max_base = max(size or 0, sum(self.class_sizes.values())) if has_sizes else np.inf
        for name, fraction in group.percentages.items():
            if not counts[name] / max_base - _PERCENT_ROUNDING_ERROR <= fraction <= 1:
                raise LusiError(
                    f"The count {counts[name]:g} cannot be {100 * fraction:g}% of its group or class. State "
                    "the statistic in the row's label, as in 'n (%)', '% (SE)' or 'mean (SD)'."
                )
        if size is not None and total > size + group.rounding_error:
            raise LusiError(f"The counts add up to {total:g}, but the total is {size:g}.")
        if size is not None and is_complete and total < size - group.rounding_error:
            if not group.may_exceed_sum:
                raise LusiError(f"The counts add up to {total:g}, but the total is {size:g}.")
            self.context.log_skipped(
                "overall counts that include rows without a class", group.record.location
            )
        if is_complete:
            size = total
        elif size is None and not group.has_suppressed_class:
            if self.class_sizes and group.where and any(header.size for header, _ in group.record.cells):
                raise LusiError(
                    "The group's size is unknown. Add a column for each class, or a `total` column."
                )
            if group.percentages or group.fractions:
                raise LusiError(
                    "The percentage may be of the group or of the class. Add a `total` column with the size "
                    "of each group, or remove the percentages if the counts are of the unlabelled rows."
                )
            self._log_reading("the class counts among the unlabelled rows", group.record)
            yield Average(counts, group.where, summed=True)
            return
        if size:
            self._log_reading(description, group.record)
            yield Average(
                {name: min(1, count / size) for name, count in counts.items()}, group.where, rows=size
            )
        else:
            self.context.log_skipped("groups that are empty or have no total", group.record.location)


def _sums_to(values: Sequence[float], total: float) -> bool:
    """Return whether rounded percentages sum to `total`, which is 1 or 100."""
    return len(values) > 1 and abs(sum(values) / total - 1) <= _PERCENT_ROUNDING_ERROR * len(values)


def _sums_by_class(groups: Sequence[tuple[_ClassCounts, Mapping[str, float]]], total: float) -> bool:
    """Return whether each class's values sum to `total` over the groups of some column."""
    sections: dict[object, list[Mapping[str, float]]] = defaultdict(list)
    for group, values in groups:
        if group.where and values:
            sections[frozenset(group.where)].append(values)
    return any(
        all(_sums_to([values.get(name, 0) for values in section], total) for name in section[0])
        for section in sections.values()
    )


def _is_count_with_percentage(cell: Cell, label: Label) -> bool:
    """Return whether `cell` starts with a count although `label` names a rate, as R's "sex (%)" does."""
    if cell.denominator is not None or cell.is_secondary_percent:
        return not cell.is_percent
    return cell.secondary is not None and (
        bool(re.search(r"\(%\)$", label.text)) or (label.text.endswith("%") and cell.resolution == 1)
    )


def _has_total_header(record: Record) -> bool:
    return any(header.name.casefold() == "total" and not header.statistic for header, _ in record.cells)


def _is_fraction_row(values: Mapping[str, float], scale: float) -> bool:
    """Return whether a row for all groups has fractions, and not the class sizes."""
    fractions = [value * scale for value in values.values()]
    return len(fractions) == 1 or _sums_to(fractions, 1) or set(fractions) == {1}


def _make_axis_error() -> LusiError:
    return LusiError(
        "These may be row percentages or column percentages. Add 'row %' or 'column %' to a header."
    )
