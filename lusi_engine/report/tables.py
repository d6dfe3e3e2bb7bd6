"""Formatting of result tables and numbers as text, shared by terminal and HTML output."""

import math
from typing import Any

import attrs

from lusi_engine.results import Table


@attrs.frozen
class FormattedCell:
    text: str
    interval: str = ""


@attrs.frozen
class FormattedTable:
    headers: list[str]
    is_numeric: list[bool]
    rows: list[list[FormattedCell]]
    notes: tuple[str, ...]
    key_column_count: int  # The number of leading columns that identify a row uniquely.


def format_table(table: Table) -> FormattedTable:
    """Format `table` as text. The columns `x_low` and `x_high` become the interval of column `x`."""
    names = list(table.displayed_columns or dict.fromkeys(name for row in table.rows for name in row))
    interval_names = [
        name for name in names if any(f"{name}_low" in row and f"{name}_high" in row for row in table.rows)
    ]
    bound_names = {name + end for name in interval_names for end in ("_low", "_high")}
    names = [name for name in names if name not in bound_names]
    rows, notes = table.rows[: table.max_displayed_rows], tuple(table.notes)
    if len(rows) < len(table.rows):
        notes = (f"These are the first {len(rows):,} of {len(table.rows):,} rows; the JSON has all.", *notes)
    decimals = {name: _choose_decimals([row.get(name) for row in rows]) for name in names}
    return FormattedTable(
        [name.replace("_", " ") for name in names],
        [any(isinstance(row.get(name), int | float) for row in rows) for name in names],
        [[_format_cell(row, name, decimals[name]) for name in names] for row in rows],
        notes,
        next(
            (count for count in range(1, len(names)) if _are_rows_unique(rows, names[:count])), len(names[:1])
        ),
    )


def _are_rows_unique(rows: list[dict[str, Any]], names: list[str]) -> bool:
    return len({repr([row.get(name) for name in names]) for row in rows}) == len(rows)


def _choose_decimals(values: list[Any]) -> int:
    """Return one number of decimals for a column, so that its decimal points align."""
    return 2 if any(isinstance(value, float) and 10 <= abs(value) < math.inf for value in values) else 4


def _format_value(value: Any, decimals: int) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return (
        f"{value + 0.0:.{decimals}f}" if value == 0 or 10**-decimals <= abs(value) < 1e7 else f"{value:.2g}"
    )


def _format_cell(row: dict[str, Any], name: str, decimals: int) -> FormattedCell:
    value, low, high = (_format_value(row.get(name + end), decimals) for end in ("", "_low", "_high"))
    return FormattedCell(value, f"{low} to {high}" if low and high else "")


def format_rounded(value: float, digits: int = 3) -> str:
    """Format `value` with at least `digits` significant digits, as in 12,300 and 0.0412."""
    if value and not 1e-6 <= abs(value) < 1e15:
        return f"{value:.{digits}g}"
    decimals = digits - 1 - math.floor(math.log10(abs(value) or 1))
    text = f"{value + 0.0:,.{max(decimals, 0)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text
