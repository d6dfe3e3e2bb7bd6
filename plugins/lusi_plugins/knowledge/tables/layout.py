"""Detect the layout of a table, and convert it to one `Record` for each group or summarised column.

There are three layouts. In a crossed table, headers name the grouping columns. In a stacked table, row labels
name them, one after another, as in a study's "Table 1". In a transposed table, the headers are the categories
of a column, and the target is in the rows.
"""

from collections.abc import Sequence

import attrs

from lusi_engine import Column, LusiError
from lusi_plugins.knowledge.tables.cells import (
    Label,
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
from lusi_plugins.knowledge.tables.grid import STRATIFIER, Row, clean_rows, select_value_indices, split_header
from lusi_plugins.knowledge.tables.groups import find_group, is_missing_label, is_total_label
from lusi_plugins.knowledge.tables.stacked import (
    LEVEL_HEADERS,
    NEGATIVE_LEVELS,
    POSITIVE_LEVELS,
    Entry,
    find_named_group,
    list_entries,
    parse_stacked,
)

_DEFAULT_TARGET_NAMES = ("class", "target", "y")


def parse_records(table: Sequence[Sequence[str]], context: TableContext) -> list[Record]:
    """Return the records of `table`, and log in `context` every part of it that they omit."""
    headers, body = split_header(clean_rows(table, context), context)
    group_columns = {
        index: column
        for index, header in enumerate(headers)
        if (column := context.find_column(header))
        and get_annotations(header, column).statistic in ((None,) if index else (None, "count", "rate"))
    }
    if stratifier := _find_stratifier(headers, body, context):
        return _parse_transposed(stratifier, headers, body, context)
    if not group_columns:
        labels = [row.cells[0] for row in body if any(row.cells[1:])]
        matching = context.find_columns_with_categories(labels) if len(labels) == len(body) else []
        if len(matching) == 1 and not any(context.find_column(parse_label(text)) for text in labels):
            group_columns = {0: matching[0]}
            context.log_skipped(f"the header above the categories of {matching[0].name}", headers[0].text)
        elif not all(map(is_value, labels)) and (len(headers) > 2 or not context.is_size(headers[1])):
            return _pivot_records(parse_stacked(headers, body, context), context)
        elif len(body) > 1 and len(headers) > 2:
            raise make_no_column_error(headers[0].text, context)
    return _pivot_records(_parse_crossed(group_columns, headers, body, context), context)


def _parse_crossed(
    group_columns: dict[int, Column], headers: Sequence[Label], body: Sequence[Row], context: TableContext
) -> list[Record]:
    """Parse a table whose headers name the grouping columns. A blank repeats the cell above it."""
    other_indices = (index for index in range(len(headers)) if index not in group_columns)
    value_indices = select_value_indices(headers, other_indices, body, context)
    for index, column in group_columns.items():
        if context.find_column(headers[index]):
            context.log_remarks(headers[index], column.name)
    label = get_annotations(headers[0], group_columns[0]) if 0 in group_columns else NO_LABEL
    records, previous_cells, section = [], [""] * len(headers), {}
    for row in body:
        cells = list(row.cells)
        if not any(cells[1:]):
            if 0 not in group_columns or find_group(cells[0], group_columns[0]) is None:
                section = _parse_section(row, context)
            elif len(group_columns) > 1:
                previous_cells = [cells[0]] * len(cells)  # The rows below it leave this group blank.
            else:
                context.log_skipped("groups with suppressed values", cells[0])
            continue
        for index in group_columns:
            if not cells[index] and any(
                cells[later] and previous_cells[later] for later in group_columns if later > index
            ):
                cells[index] = previous_cells[index]
        previous_cells = cells
        group = {
            column: cells[index]
            for index, column in group_columns.items()
            if cells[index] and not _is_all_rows(cells[index], column)
        }
        values = tuple((headers[index], cells[index]) for index in value_indices)
        if missing := [column for column, text in group.items() if is_missing_label(text, column)]:
            context.log_skipped("counts of missing values", missing[0].name)
        else:
            records.append(Record(row.location, values, section | group, label))
    return records


def _is_all_rows(text: str, column: Column) -> bool:
    return is_total_label(text, column) or (text in ("n", "N") and find_group(text, column) is None)


def _parse_section(row: Row, context: TableContext) -> dict[Column, str]:
    """Return the group that a section of a crossed table is restricted to."""
    if is_total_label(row.cells[0], None):
        return {}
    if group := find_named_group(parse_label(row.cells[0]), context):
        return dict([group])
    raise LusiError(
        f"{row.location}: the section {row.cells[0][:60]!r} is not a group of the data. Write it as "
        "column = category, or delete the row."
    )


def _find_stratifier(headers: Sequence[Label], body: Sequence[Row], context: TableContext) -> Column | None:
    """Return the column whose categories are the headers, if the table is transposed."""
    labels = [
        header
        for header in headers[1:]
        if not (
            context.is_unused(header) or context.is_size(header) or header.text.casefold() in LEVEL_HEADERS
        )
    ]
    matching = context.find_columns_with_categories(label.text for label in labels)
    for caption in context.captions:
        match = STRATIFIER.fullmatch(caption)
        name = match[1] if match else caption
        if (column := context.find_column(Label(name, name))) and (match or column in matching):
            return column
        if match:
            _check_stratifier_is_target(name, context)
    if context.classes and any(map(context.find_class, labels)):
        return None
    first_cells = [row.cells[0] for row in body]
    if corner := context.find_column(headers[0]):
        has_groups_as_rows = any(find_group(text, corner) is not None for text in first_cells)
        return corner if corner in matching and not has_groups_as_rows else None
    if context.classes is None and any(context.find_column(parse_label(text)) for text in first_cells):
        return None
    return matching[0] if len(matching) == 1 else None


def _check_stratifier_is_target(name: str, context: TableContext) -> None:
    """Reject a table that is stratified by another variable, whose codes could be mistaken for classes."""
    has_generic_classes = bool(context.classes) and all(
        text.isdecimal() or text.casefold() in POSITIVE_LEVELS + NEGATIVE_LEVELS
        for text in context.classes or ()
    )
    is_target_named = context.target not in _DEFAULT_TARGET_NAMES
    if has_generic_classes and is_target_named and not context.is_target(parse_label(name)):
        raise LusiError(
            f"The table is stratified by {name!r}, which is neither a column nor the target. If it is the "
            f"target, write 'Stratified by {context.target}'."
        )


def _parse_transposed(
    stratifier: Column, headers: Sequence[Label], body: Sequence[Row], context: TableContext
) -> list[Record]:
    """Parse a table with a column for each category of `stratifier`. Only the target's rows are used."""
    entries = list(list_entries(headers, body, context))
    has_target = any(
        context.is_target(parse_label(entry.variable.name.partition(" = ")[0])) for entry in entries
    )
    selected: list[tuple[Label, Entry]] = []
    for entry in entries:
        name, _, inline_level = entry.variable.name.partition(" = ")
        is_target = context.is_target(parse_label(name))
        if not entry.level and context.is_size(entry.variable):
            selected.append((entry.variable, entry))
        elif context.find_column(parse_label(name)) or (has_target and not is_target):
            context.log_skipped("variables that are not the target", entry.variable.text)
        elif is_missing_label(entry.level, None) and not (context.classes and entry.level in context.classes):
            context.log_skipped("counts of missing values", entry.variable.text)
        elif level := entry.level or inline_level:
            label = parse_label(level)
            annotated = (
                label if label.statistic else attrs.evolve(entry.variable, text=level, name=label.name)
            )
            selected.append((annotated, entry))
        else:
            selected.append((entry.variable, entry))
    context.skipped.pop("variables that the data lacks", None)  # They are the target, or listed above.
    records = []
    for index, (header, _) in enumerate(entries[0].cells if entries else ()):
        cells = [(label, entry.cells[index][1]) for label, entry in selected]
        if header.size and not any(context.is_size(label) for label, _ in cells):
            cells.append((parse_label("n"), f"{header.size:.0f}"))
        is_total = context.is_size(header) and find_group(header.text, stratifier) is None
        records.append(
            Record(f"column {header.text!r}", tuple(cells), {} if is_total else {stratifier: header.text})
        )
    return records


def _pivot_records(records: list[Record], context: TableContext) -> list[Record]:
    """Convert one record for each group and class (long format) to one record for each group."""
    keys = [tuple(record.group.items()) for record in records]
    if not records or any(len(record.cells) != 2 or record.summarised_column for record in records):
        return records
    (class_header, _), (count_header, _) = records[0].cells
    has_class_labels = context.is_target(class_header) or not any(
        is_value(record.cells[0][1]) for record in records
    )
    is_class_header = bool(context.classes and context.find_class(class_header)) or context.is_size(
        class_header
    )
    if context.classes == [] or is_class_header or not (has_class_labels or len(set(keys)) < len(keys)):
        return records
    merged: dict[object, tuple[Record, dict[str, str]]] = {}
    for key, record in zip(keys, records, strict=True):
        (_, name), (_, count) = record.cells
        first, cells = merged.setdefault(key, (record, {}))
        if name in cells:
            raise LusiError(f"{record.location} repeats the group of {first.location}.")
        cells[name] = count
    names = {name: parse_label(name) for _, cells in merged.values() for name in cells}
    zeros = {name: "0" for name, label in names.items() if not context.is_size(label)}
    return [
        attrs.evolve(
            first,
            cells=tuple((names[name], count) for name, count in (zeros | cells).items()),
            label=count_header,
        )
        for first, cells in merged.values()
    ]
