"""Parse a table whose row labels name one column after another, as in a study's "Table 1"."""

import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches

import attrs
import numpy as np

from lusi_engine import Column, Rows
from lusi_plugins.knowledge.tables.cells import (
    Label,
    is_suppressed,
    is_value,
    parse_label,
)
from lusi_plugins.knowledge.tables.context import (
    NO_LABEL,
    Record,
    TableContext,
    get_annotations,
    make_no_column_error,
)
from lusi_plugins.knowledge.tables.grid import Row, select_value_indices
from lusi_plugins.knowledge.tables.groups import find_group, is_missing_label, is_total_label

LEVEL_HEADERS = ("", "level", "levels", "group", "subgroup", "value", "category")
POSITIVE_LEVELS = ("yes", "true", "1", "y")
NEGATIVE_LEVELS = ("no", "false", "0", "n")


@attrs.frozen
class Entry:
    """A row of a stacked table."""

    location: str
    variable: Label
    level: str
    cells: tuple[tuple[Label, str], ...]


def parse_stacked(headers: Sequence[Label], body: Sequence[Row], context: TableContext) -> list[Record]:
    records = [
        record for entry in list_entries(headers, body, context) for record in _convert_entry(entry, context)
    ]
    if not any(record.group or record.summarised_column for record in records) and (
        unknown := context.skipped.get("variables that the data lacks")
    ):
        raise make_no_column_error(
            headers[0].text if _is_misspelt(headers[0], context) else unknown[0], context
        )
    return records


def _is_misspelt(label: Label, context: TableContext) -> bool:
    return bool(get_close_matches(label.name.casefold(), map(str.casefold, context.rows.names)))


def list_entries(headers: Sequence[Label], body: Sequence[Row], context: TableContext) -> Iterator[Entry]:
    """Yield each row that has values, with its variable: the label of its section, or its own label."""
    has_level_column = _has_level_column(headers, body, context)
    indices = select_value_indices(headers, range(1 + has_level_column, len(headers)), body, context)
    if any(header.size for header in headers):  # gtsummary's "N" column counts non-missing values.
        unused = [
            index for index in indices if headers[index].text == "N" and context.is_size(headers[index])
        ]
        context.log_skipped("columns", *(headers[index].text for index in unused))
        indices = [index for index in indices if index not in unused]
    uses_indentation = len({row.is_indented for row in body}) > 1
    variable, is_section = NO_LABEL, False
    for row in body:
        text, cells = row.cells[0], tuple((headers[index], row.cells[index]) for index in indices)
        label, column = parse_label(text), context.find_column(variable)
        has_values = any(cell not in ("", "NA") for _, cell in cells)
        if has_level_column and (row.cells[1] not in ("", "NA") or not text):
            variable, level = label if text else variable, row.cells[1]
        elif variable.text and (
            is_missing_label(text, column)
            or (is_section and column is not None and find_group(text, column) is not None)
            or (
                is_section
                and has_values
                and _is_level(label, row.is_indented or not uses_indentation, context)
            )
        ):
            level = text
            if not column and not row.is_indented and not is_missing_label(text, None):
                context.log_skipped("rows after a variable that the data lacks", text)
        else:
            variable, level, is_section = label, "", not has_values
            if is_section and not context.find_column(label):
                context.log_skipped("variables that the data lacks", label.text)
        if has_values:
            yield Entry(row.location, variable, level, cells)
        elif level:
            context.log_skipped("groups with suppressed values", level)


def _has_level_column(headers: Sequence[Label], body: Sequence[Row], context: TableContext) -> bool:
    if len(headers) < 3 or (context.classes and context.find_class(headers[1])):
        return False
    texts = [row.cells[1] for row in body if row.cells[1]]
    if headers[1].text.casefold() in LEVEL_HEADERS:
        return True
    value_count = sum(is_value(text) or bool(re.match(r"[\d.]+ ?[(\[±/]", text)) for text in texts)
    return not context.is_unused(headers[1]) and 2 * value_count < len(texts)


def _is_level(label: Label, may_be_level: bool, context: TableContext) -> bool:
    """Return whether a row that is not a known group of the current section still belongs to it."""
    if not label.name and label.statistic in ("mean", "median", "other"):
        return True
    is_variable = context.find_column(label) or label.statistic in ("mean", "median") or " = " in label.text
    return may_be_level and not is_variable and not (label.statistic and find_named_group(label, context))


def _convert_entry(entry: Entry, context: TableContext) -> Iterator[Record]:
    variable, level = entry.variable, entry.level
    column, level_label = context.find_column(variable), parse_label(level)
    is_group = column is not None and find_group(level, column) is not None
    label = get_annotations(variable, column) if column else variable
    if level_label.statistic and not (column and level in column.levels):
        label = level_label
    record = Record(entry.location, entry.cells, label=label)

    if (not level and not column and context.is_size(variable)) or (level and is_total_label(level, column)):
        yield record
    elif is_missing_label(level, column):
        context.log_skipped("counts of missing values", column.name if column else variable.text)
    elif column and is_group:
        context.log_remarks(variable, column.name)
        if not _is_interval_notation(level):
            context.log_remarks(level_label, str(find_group(level, column)))
        yield attrs.evolve(record, group={column: level})
    elif (
        not level
        and label.statistic not in ("mean", "median")
        and (group := _find_entry_group(variable, context))
    ):
        yield attrs.evolve(record, group=dict([group]))
    elif not level and (paired := list(_split_paired_levels(record, variable, context))):
        yield from paired
    elif not column:
        context.log_skipped("variables that the data lacks", variable.text or level)
    elif level and (level_label.name or not level_label.statistic):
        context.log_skipped(f"rows that are neither a column nor a group of {column.name}", level)
    elif (
        label.statistic not in ("mean", "median")
        and (positive := _find_positive_level(column, context.rows))
        and _has_counts(record)
    ):
        context.log_remarks(variable, column.name)
        yield attrs.evolve(record, group={column: positive})
    elif column.kind == "number":
        context.log_remarks(variable, column.name)
        yield attrs.evolve(record, summarised_column=column)
    else:
        context.log_skipped("rows whose label needs '= category'", variable.text)


def _is_interval_notation(text: str) -> bool:
    return bool(re.fullmatch(r"[(\[].*[)\]]|[^a-z(]*\d,\d[^(]*", text))


def _find_entry_group(variable: Label, context: TableContext) -> tuple[Column, str] | None:
    column = context.find_column(variable)
    if column and not variable.remarks:
        return None
    return find_named_group(variable, context)


def find_named_group(label: Label, context: TableContext) -> tuple[Column, str] | None:
    """Return the column and the group of a label such as "sex = f (%)", "Age ≥ 65", "Male sex" or "Male"."""
    for text in label.names:
        for separator in re.finditer(r" ?[=:,] ?| \(?|(?=[<>≤≥])", text):
            before, after = text[: separator.start()], text[separator.end() :]
            for name, level in (
                (before, after.removesuffix(")") if "(" in separator[0] else after),
                (after, before),
            ):
                column = context.find_column(Label(name, name))
                if column and level and find_group(level, column) is not None:
                    return column, level
    matching = context.find_columns_with_categories([label.text])
    is_boolean = label.name.casefold() in POSITIVE_LEVELS + NEGATIVE_LEVELS
    return (matching[0], label.text) if len(matching) == 1 and not is_boolean else None


def _has_counts(record: Record) -> bool:
    """Return whether the cells are counts or percentages, and not the means of a 0/1 column."""
    return record.label.statistic in ("count", "rate") or all(
        is_suppressed(text) or "%" in text or not re.match(r"0\.\d", text) for _, text in record.cells
    )


def _find_positive_level(column: Column, rows: Rows) -> str | None:
    """Return the level that a single row counts for a yes/no column, or None for any other column."""
    if column.kind == "number":
        values = rows[column.name]
        return "1" if np.isin(values[~np.isnan(values)], (0, 1)).all() else None
    if all(level.casefold() in POSITIVE_LEVELS + NEGATIVE_LEVELS for level in column.levels):
        return next((level for level in column.levels if level.casefold() in POSITIVE_LEVELS), None)
    return None


def _split_paired_levels(record: Record, variable: Label, context: TableContext) -> Iterator[Record]:
    """Split a row of R's `cramVars`: "sex = m/f (%)" with cells such as "21/137 (13.3/86.7)"."""
    match = re.fullmatch(r"(.+) = (.+)/(.+?)(?: \(%\))?", variable.text)
    if match and (column := context.find_column(Label(match[1], match[1]))):
        for level, replacement in ((match[2], r"\1"), (match[3], r"\2")):
            cells = tuple(
                (header, re.sub(r"([\d.,]+) ?/ ?([\d.,]+)", replacement, text))
                for header, text in record.cells
            )
            yield attrs.evolve(record, cells=cells, group={column: level})
