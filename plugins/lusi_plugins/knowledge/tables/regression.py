"""Select the mean or the total of a regression target in each record, and convert it to a fact."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from lusi_engine import LusiError
from lusi_engine.kinds import Average
from lusi_plugins.knowledge.tables.builder import FactBuilder, locate_errors
from lusi_plugins.knowledge.tables.cells import Cell, Label
from lusi_plugins.knowledge.tables.context import Record


class RegressionFactBuilder(FactBuilder):
    """Converts the records of a table for regression."""

    def _iterate_facts(self) -> Iterator[Average]:
        for record in self.records:
            if record.summarised_column:
                self.context.log_skipped("variables that are not the target", record.summarised_column.name)
                continue
            with locate_errors(record):
                yield from self._convert_target_means(record)

    def _convert_target_means(self, record: Record) -> Iterator[Average]:
        """Yield the mean or the total of a regression target in one group."""
        sizes = [
            (header, text)
            for header, text in record.cells
            if self.context.is_size(header)
            and (header.statistic or header.name.casefold() not in ("total", "sum"))
        ]
        others = [item for item in record.cells if item not in sizes]
        header, text = self._select_target_cell(others)
        self.context.log_skipped(
            "columns", *(other.text for other, _ in sizes[1:] + others if other != header)
        )
        self.context.log_remarks(header, self.data.target)
        size_cell = self.read_cell(sizes[0][1]) if sizes else None
        size = self._parse_count(size_cell, sizes[0][0]) if size_cell and not size_cell.is_percent else None
        if (cell := self.read_cell(text)) is None:
            return
        if cell.denominator is not None:
            raise LusiError(f"{text!r} is not a mean or a total. Write a single number.")
        if cell.grouped_value:
            self._check_decimal_point(header, cell)
        if not header.scale:
            self._check_captions(("mean", "count", None), f"'{header.text} (thousands)', or delete the text")
        self._log_dispersion(cell)
        value, where = cell.value * (0.01 if cell.is_percent else header.scale or 1), self._get_where(record)
        is_mean = header.statistic == "mean"
        self._log_reading(
            f"{header.text!r} as the {'mean' if is_mean else 'total'} of {self.data.target}", record
        )
        if is_mean or size:
            yield Average({None: value if is_mean else value / (size or 1)}, where, rows=size or None)
        else:
            yield Average({None: value}, where, summed=True)

    def _check_decimal_point(self, header: Label, cell: Cell) -> None:
        """Reject a value such as 1.200 if another value of its column has no decimals."""
        texts = (text for record in self.records for other, text in record.cells if other == header)
        if any(other.resolution == 1 for text in texts if (other := self.parser.parse_cell(text))):
            raise LusiError(
                f"The point in {cell.text!r} may separate thousands or decimals. Write "
                f"{cell.grouped_value:.0f}, or {cell.value:.4f}."
            )

    def _select_target_cell(self, cells: Sequence[tuple[Label, str]]) -> tuple[Label, str]:
        """Return the mean of the target or, without one, its total."""
        candidates: dict[tuple[bool, bool], list[tuple[Label, str]]] = defaultdict(list)
        for header, text in cells:
            name, total_count = re.subn(r"(?i)^(?:total|sum)\b(?: of)? ?", "", header.name)
            subject = Label(name, name)
            if (header.statistic == "mean" or total_count) and not self.context.find_column(subject):
                is_other_name = bool(name) and not (
                    self.context.is_target(subject) or self.context.is_target(header)
                )
                candidates[is_other_name, header.statistic != "mean"].append((header, text))
        target = self.data.target
        if not candidates:
            raise LusiError(
                "The target is numeric (regression), so the table needs a `mean` or `total` column of "
                f"{target}."
            )
        if len(best := candidates[min(candidates)]) > 1:
            names = " and ".join(repr(header.text) for header, _ in best)
            raise LusiError(f"Either of {names} may describe the target. Rename one to 'mean {target}'.")
        return best[0]
