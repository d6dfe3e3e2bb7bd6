"""The records that a table is converted to, and the matching of its labels with the data."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import attrs

from lusi_engine import Column, LusiError, Rows
from lusi_engine.errors import suggest_choice
from lusi_plugins.knowledge.tables.cells import (
    Label,
    normalise_name,
    parse_label,
)
from lusi_plugins.knowledge.tables.groups import TOTAL_LABELS, find_category, find_group

_SIZE_NAMES = (
    *TOTAL_LABELS,
    "rows",
    "size",
    "sample size",
    "population",
    "patients",
    "participants",
    "at risk",
)
_UNUSED_HEADER = re.compile(
    r"(?:adj(?:usted|\.)? )?(?:[pq](?:[-. _]?val(?:ue)?)?|a?(?:or|rr|hr)|(?:odds|risk|hazard) ratio|smd"
    r"|(?:mean )?diff(?:erence)?|test|(?:test )?statistic|lower|upper|missing|isnull|notes?|source)"
    r"(?:[ ,]*[(\[].*[)\]]|[ ,]+\d\d ?% ?ci|[\W\d¹²³ᵃ-ᵻ]*)|.*\bhistogram|(?:.* )?\(?\d\d ?% ?ci\)?(?<!\))",
    re.IGNORECASE,
)
_GROUPING_SUFFIX = re.compile(r"[ _](?:group|band|category|range)s?$", re.IGNORECASE)
_MAX_LISTED_NAMES, _MAX_LISTED_CELLS = 40, 3
_MAX_TEXT_LENGTH = 80
NO_LABEL = Label("", "")


@attrs.frozen
class Record:
    """The numeric cells of one group of rows, or the summary statistics of one column."""

    location: str
    cells: tuple[tuple[Label, str], ...]  # Each with its header.
    group: dict[Column, str] = attrs.Factory(dict)  # Empty for all rows.
    label: Label = NO_LABEL  # The annotations of the row or of its section, such as "%".
    summarised_column: Column | None = None


@attrs.define(slots=False)
class TableContext:
    """The data that a table is matched with, and a log of the parts of the table that are not used."""

    rows: Rows
    classes: Sequence[str] | None = None  # None if the table defines them, and empty for regression.
    target: str = ""
    captions: list[str] = attrs.Factory(list)  # Titles, spanning headers and footnotes.
    skipped: dict[str, list[str]] = attrs.Factory(lambda: defaultdict(list))  # Texts by description.

    @cached_property
    def _columns(self) -> dict[str, Column]:
        normalised = {normalise_name(column.name): column for column in self.rows.columns}
        return normalised | {column.name: column for column in self.rows.columns}

    def log_skipped(self, description: str, *texts: str) -> None:
        self.skipped[description] += filter(None, texts)

    def describe_skipped(self) -> str:
        """Return a sentence that lists the logged parts, or "" if there are none."""
        skipped = self.skipped | {"titles and footnotes": self.captions}
        parts = [_format_skipped(description, texts) for description, texts in skipped.items() if texts]
        return f"Skipped {'; '.join(parts)}." if parts else ""

    def log_remarks(self, label: Label, name: str) -> None:
        """Log the remarks of `label` that are not part of the `name` that it matched."""
        if any(normalise_name(remark) not in normalise_name(name) for remark in label.remarks):
            self.log_skipped("units, remarks or footnote markers in labels", label.text)

    def find_column(self, label: Label) -> Column | None:
        names = (*label.names, _GROUPING_SUFFIX.sub("", label.name))
        keys = (key for name in names for key in (name, normalise_name(name)))
        return next((self._columns[key] for key in keys if key in self._columns), None)

    def find_class(self, label: Label) -> str | None:
        """Return the class that `label` names. If the classes are unknown, any other name is a class."""
        if self.classes is None:
            is_class = label.name and not (self.is_size(label) or self.is_unused(label))
            return _strip_target(label.name, self.target) if is_class else None
        names = (*label.names, _strip_target(label.name, self.target))
        return next(filter(None, (find_category(name, self.classes) for name in names)), None)

    def is_size(self, label: Label) -> bool:
        """Return whether `label` denotes all classes together, such as "n" or "Overall"."""
        if self.classes and self.find_class(label):
            return False
        return label.name.casefold() in _SIZE_NAMES or (not label.name and label.statistic == "count")

    def is_unused(self, label: Label) -> bool:
        """Return whether `label` is the header of a derived statistic, such as a p-value."""
        if self.classes and any(name in self.classes for name in label.names[:1]):
            return False
        return label.statistic == "other" or not label.text or bool(_UNUSED_HEADER.fullmatch(label.text))

    def is_target(self, label: Label) -> bool:
        return normalise_name(self.target) in map(normalise_name, label.names)

    def find_columns_with_categories(self, texts: Iterable[str]) -> list[Column]:
        categories = [text for text in set(texts) if text and not self.is_size(parse_label(text))]
        return [
            column
            for column in self.rows.columns
            if categories and column.levels and all(find_group(text, column) for text in categories)
        ]


def _strip_target(name: str, target: str) -> str:
    """Return "ill" for "outcome = ill"."""
    return re.sub(rf"^{re.escape(target)} ?[=:] ?", "", name, flags=re.IGNORECASE) if target else name


def get_annotations(label: Label, column: Column) -> Label:
    """Return `label` without annotations that are only part of the name of `column`, as in "heart rate"."""
    name_pattern = r"[\s_.]*".join(map(re.escape, re.split(r"[\s_.]+", column.name)))
    annotations = parse_label(re.sub(name_pattern, "x", label.text, count=1, flags=re.IGNORECASE))
    return attrs.evolve(annotations, text=label.text)


def make_no_column_error(name: str, context: TableContext) -> LusiError:
    return LusiError(
        f"No header or row label names a column of the data. {suggest_choice(name, context.rows.names)}"
    )


def _format_skipped(description: str, texts: Sequence[str]) -> str:
    quoted = [
        repr(text if len(text) <= _MAX_TEXT_LENGTH else f"{text[:_MAX_TEXT_LENGTH]}…") for text in texts
    ]
    is_cell_list = description.endswith("in cells")
    return f"{description} ({join_texts(quoted, _MAX_LISTED_CELLS if is_cell_list else _MAX_LISTED_NAMES)})"


def join_texts(texts: Sequence[str], max_count: int = _MAX_LISTED_NAMES) -> str:
    unique_texts = list(dict.fromkeys(texts))
    omitted_count = len(unique_texts) - max_count
    return ", ".join(unique_texts[:max_count]) + f" and {omitted_count:,} more" * (omitted_count > 0)
