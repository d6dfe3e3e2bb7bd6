"""The steps that classification and regression share in converting records to facts."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lusi_engine import Dataset, LusiError
from lusi_engine.kinds import Average
from lusi_plugins.knowledge.tables.cells import Cell, CellParser, Label, parse_label
from lusi_plugins.knowledge.tables.context import Record, TableContext
from lusi_plugins.knowledge.tables.groups import parse_group_labels
from lusi_plugins.predicates.conditions import Condition

type Where = dict[str, Condition]


@contextmanager
def locate_errors(record: Record) -> Iterator[None]:
    try:
        yield
    except LusiError as error:
        raise type(error)(f"{record.location}: {error}") from None


class FactBuilder:
    """Converts the records of one table. `summary` then describes how their numbers were read."""

    def __init__(self, records: Sequence[Record], data: Dataset, context: TableContext) -> None:
        self.records, self.data, self.context = records, data, context
        self.parser = CellParser(text for record in records for _, text in record.cells)
        self.summary: dict[str, list[str]] = defaultdict(list)  # Column names by description.
        labels = defaultdict(list)
        for record in records:
            for column, text in record.group.items():
                labels[column].append(text)
        self._conditions = {column: parse_group_labels(texts, column) for column, texts in labels.items()}

    def build_facts(self) -> list[Average]:
        facts = list(self._iterate_facts())
        if not facts:
            raise LusiError(
                f"The table has no group with numeric values. {self.context.describe_skipped()}".strip()
            )
        return facts

    def _iterate_facts(self) -> Iterator[Average]:
        raise NotImplementedError

    def _get_where(self, record: Record) -> Where:
        return {column.name: self._conditions[column][text] for column, text in record.group.items()}

    def _log_reading(self, description: str, record: Record) -> None:
        names = [column.name for column in record.group]
        if record.summarised_column:
            self.summary[f"{description} of"].append(record.summarised_column.name)
        elif names:
            self.summary[f"{description} by"].append(" × ".join(names))
        else:
            self.summary[f"{description} in"].append("all rows")

    def read_cell(self, text: str) -> Cell | None:
        if (cell := self.parser.parse_cell(text)) is None:
            self.context.log_skipped("suppressed values", "" if text == "NA" else text)
        elif cell.unparsed:
            self.context.log_skipped("footnote markers or unrecognised text in cells", text)
        return cell

    def _log_dispersion(self, cell: Cell) -> None:
        if cell.interval or cell.has_deviation or cell.secondary is not None:
            self.context.log_skipped("intervals and deviations in cells", cell.text)

    def _parse_count(self, cell: Cell, header: Label) -> float:
        if cell.value < 0:
            raise LusiError(f"A count cannot be negative, got {cell.value:g}.")
        if header.scale and header.statistic != "rate":
            return cell.value * header.scale
        if cell.grouped_value:
            self.summary["a point as the thousands separator in"].append(repr(cell.text))
        return cell.grouped_value or cell.value

    def _check_captions(self, statistics: tuple[str | None, ...], example: str) -> None:
        """Reject a unit that is only in a title or a footnote, because it may apply to any column."""
        for caption in self.context.captions:
            label = parse_label(caption)
            # In "38% were women", the percent sign is not a unit.
            is_quantity = label.scale == 0.01 and re.search(r"\d ?(?:%|percent)", caption)
            if label.scale and label.statistic in statistics and not is_quantity:
                raise LusiError(
                    f"The text {caption[:80]!r} states a unit, but not its columns. Add the unit to their "
                    f"headers, as in {example}."
                )
