"""Terminal output of result tables."""

import re
from collections.abc import Iterator

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from lusi_engine.report.tables import FormattedTable, format_table
from lusi_engine.results import Results, Table

# A terminal would interpret these in user data.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNLIMITED_WIDTH = 100_000
_COLUMN_PADDING = 2
_MAX_INTERVAL_COLUMNS = 2  # If more columns have intervals, only the first shows them.


def print_results(results: Results) -> None:
    """Print each table, titled if there are several, and then the conclusions. No note is printed twice."""
    tables = [table for table in results.tables if not table.detail]
    show_title, printed_notes = len({(table.node, table.name) for table in tables}) > 1, set[str]()
    for table in tables:
        print_table(table, show_title, printed_notes)
    has_several_sections = len({conclusion.section for conclusion in results.findings}) > 1
    for conclusion in results.findings:
        print(
            _escape_control_characters(
                f"{conclusion.section}: {conclusion}" if has_several_sections else str(conclusion)
            )
        )


def print_table(table: Table, show_title: bool = False, printed_notes: set[str] | None = None) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    width, console.width = console.width if console.is_terminal else _UNLIMITED_WIDTH, _UNLIMITED_WIDTH
    printed_notes = set() if printed_notes is None else printed_notes
    formatted = format_table(table)
    if show_title and formatted.rows:
        title = table.node if table.node.endswith(table.name) else f"{table.node}: {table.name}"
        console.print(_escape_control_characters(title.removeprefix(": ")), style="bold")
    for block in _split_to_width(formatted, width) if formatted.rows else ():
        console.print(block, "")
    if notes := [note for note in dict.fromkeys(formatted.notes) if note not in printed_notes]:
        console.print(_escape_control_characters("\n".join(notes)), end="\n\n", soft_wrap=True)
        printed_notes.update(notes)
    if table.snippet:
        console.print(_escape_control_characters(table.snippet), soft_wrap=True)


def _split_to_width(formatted: FormattedTable, width: int) -> Iterator[RichTable]:
    """Yield the table in parts that fit `width`. Each part repeats the columns that identify the rows."""
    columns = list(zip(*formatted.rows, strict=True))
    interval_columns = [column for column in columns if any(cell.interval for cell in column)]
    if len(interval_columns) > _MAX_INTERVAL_COLUMNS:
        interval_columns = interval_columns[:1]
    texts = [
        [
            Text.assemble(
                _escape_control_characters(cell.text),
                (f" ({cell.interval})" * bool(column in interval_columns and cell.interval), "dim"),
            )
            for cell in column
        ]
        for column in columns
    ]
    headers = [_escape_control_characters(header) for header in formatted.headers]

    def measure_width(indices: list[int]) -> int:
        lines = [[*headers[index].split("\n"), *(text.plain for text in texts[index])] for index in indices]
        return sum(max(map(cell_len, column)) + _COLUMN_PADDING for column in lines) - _COLUMN_PADDING

    if measure_width(list(range(len(columns)))) > width:
        headers = [header.replace(" ", "\n", 1) for header in headers]
    key_indices = list(range(formatted.key_column_count))
    parts: list[list[int]] = [[]]
    for index in range(formatted.key_column_count, len(columns)):
        if parts[-1] and measure_width([*key_indices, *parts[-1]]) <= width < measure_width(
            [*key_indices, *parts[-1], index]
        ):
            parts.append([])
        parts[-1].append(index)
    for indices in ([*key_indices, *part] for part in parts):
        rich_table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index in indices:
            rich_table.add_column(headers[index], justify="right" if formatted.is_numeric[index] else "left")
        for row in zip(*(texts[index] for index in indices), strict=True):
            rich_table.add_row(*row)
        yield rich_table


def _escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
