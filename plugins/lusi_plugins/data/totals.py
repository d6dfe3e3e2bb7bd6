"""Rows of totals and subtotals, which are not observations."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from lusi_engine import Array
from lusi_engine.parsing import Cells, is_nested_type, is_numeric_type, to_floats

_TOTAL_LABEL = re.compile(
    r"(grand |overall |sub)?(total[es]?|totaal|sum(m[ae])?|suma|(ins)?gesamt\w*|итого|合計|合计):?",
    re.IGNORECASE,
)
_MAX_SUMMED_COLUMNS, _MIN_SUMMED_ROWS = 8, 10
_HEAD_ROWS = 100
_TAIL_ROWS = 20  # The rows that are searched for the last non-blank row.


def find_totals_rows(cells: Cells, is_last: bool = True, levels: Collection[str] = ()) -> Array:
    """Return a mask of the rows of totals. A label such as "Total" is data if it is among a model's `levels`.

    They are the rows that the first column labels so, if it is otherwise empty. If `cells` end the table
    (`is_last`), so is a last row, with any blank rows below it, that alone has such a label, or that sums the
    rows above.
    """
    is_total = np.zeros(len(cells), bool)
    names = [
        field.name
        for field in cells.table.schema
        if cells.is_text(field.name) and not is_nested_type(cells.get_column(field.name).type)
    ]
    if names[:1] == cells.table.column_names[:1] and len(cells.table.column_names) > 1:
        texts = cells.encode_column(names[0])
        if len(texts.distinct) <= 3 and all(_is_label(text, levels) for text in texts.distinct.to_pylist()):
            is_total = (texts.codes >= 0) & (texts.codes < 0).any()
    if not is_last or not len(cells):
        return is_total
    tail = cells.take_rows(np.arange(len(cells)) >= len(cells) - _TAIL_ROWS)
    row = len(cells) - 1 - int(tail.find_blank_rows()[::-1].argmin())
    for name in names:
        if cells.row_indices[row] >= 2 and _is_label(cells.get_column(name)[row].as_py(), levels):
            codes = cells.encode_column(name).codes
            is_total[row:] |= np.count_nonzero(codes == codes[row]) == 1
    is_total[-1] |= _ends_with_sums(cells)
    return is_total


def _is_label(cell: object, levels: Collection[str]) -> bool:
    return isinstance(cell, str) and bool(_TOTAL_LABEL.fullmatch(cell.strip())) and cell.strip() not in levels


def _ends_with_sums(cells: Cells) -> bool:
    """Return whether most of the first numeric columns end with their sum, regardless of any label."""
    names = [field.name for field in cells.table.schema if is_numeric_type(field.type)][:_MAX_SUMMED_COLUMNS]
    is_complete_table = len(cells) >= _MIN_SUMMED_ROWS and cells.row_indices[-1] < len(cells) + _TAIL_ROWS
    last_values = {name: to_floats(cells.get_column(name)[-1:])[0] for name in names if is_complete_table}
    observed = [name for name, last in last_values.items() if np.isfinite(last)]
    summed = [name for name in observed if _is_sum(last_values[name], cells.get_column(name)[:-1])]
    return 2 * len(summed) > len(observed)


def _is_sum(last: float, others: pa.ChunkedArray) -> bool:
    """Return whether `last` is the sum of `others`. A sum far exceeds its terms, which is checked first."""

    def is_far_above(values: Array) -> bool:
        return bool(last > _MIN_SUMMED_ROWS / 2 * np.fmax.reduce(np.abs(values), initial=0))

    if not is_far_above(to_floats(others[:_HEAD_ROWS])):
        return False
    values = to_floats(others)
    return is_far_above(values) and bool(np.isclose(np.nansum(values), last, rtol=1e-6))
