"""Convert the group labels of a table, such as "north" or "18-29", to conditions on a column."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from lusi_engine import Column, LusiError
from lusi_engine.data import match_levels
from lusi_plugins.knowledge.tables.cells import normalise_name, parse_label
from lusi_plugins.predicates.conditions import Comparison, Condition

TOTAL_LABELS = ("all", "total", "overall", "everyone", "any", "sum")

_TOTAL_PHRASES = ("all ages", "all groups", "all patients", "all participants", "both sexes", "grand total")
_MISSING_LABEL = re.compile(
    r"[(<]?(?:missing(?: data| values?)?|unknown|not stated|n/?a|nan|none|n-miss)[)>]?"
    r"(?:,? (?:n ?)?\(?%?\)?)?",
    re.IGNORECASE,
)
_MAX_FUZZY_CATEGORIES = 200  # Each call of `match_levels` takes time in proportion to their count.
_BOOLEANS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_NUMBER = r"(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:e[-+]\d+)?|-?\.\d+|-?inf)"
_UNIT = r"\s*(?:[a-z%/ ]*[a-z][2²]|[a-z%/ ]*)"
_RANGE = re.compile(rf"([(\[]?){_NUMBER}\s*(?:[-–—;]|, ?|to)\s*(<?)\s*{_NUMBER}([)\]]?){_UNIT}")
_OR_MORE, _OR_LESS = "(?:and|or) (?:over|more|older|above)", "(?:and|or) (?:under|less|fewer|younger|below)"
_OPEN_RANGES = {
    "at_least": rf"(?:≥|>=|at least|from)\s*{_NUMBER}{_UNIT}|{_NUMBER}{_UNIT}(?:\+|{_OR_MORE}){_UNIT}",
    "at_most": rf"(?:≤|<=|at most|up to)\s*{_NUMBER}{_UNIT}|{_NUMBER}{_UNIT}{_OR_LESS}",
    "above": rf"(?:>|over|above|more than)\s*{_NUMBER}{_UNIT}",
    "below": rf"(?:<|under|below|less than)\s*{_NUMBER}{_UNIT}",
}


def find_group(text: str, column: Column) -> Condition | None:
    """Return the category, number or range of `column` that `text` denotes, or None if there is none."""
    if text in column.levels:
        return text
    for name in parse_label(text).names if text else ():
        if column.kind == "number":
            # A prefix of "1, 2" or "5 (or more)" is a different group.
            if (condition := _parse_range(name)) is not None and not re.search(
                r"\d|or|and", text[len(name) :]
            ):
                return condition
        elif (category := find_category(name, column.levels)) is not None:
            # Words after it may restrict the category, as in "north, rural".
            is_restricted = name != text and re.search(r"\w\w", "".join(parse_label(text).remarks))
            return None if is_restricted else category
    return None


def find_category(text: str, categories: Sequence[str]) -> str | None:
    """Return the category or class that `text` is equivalent to, or None."""
    if text in ("n", "N") and text not in categories:  # A size, and not short for "No".
        return None
    if len(categories) <= _MAX_FUZZY_CATEGORIES and (index := match_levels([text], categories)[0]) >= 0:
        return categories[index]
    return _index_categories(tuple(categories)).get(_make_category_key(text))


@lru_cache(maxsize=64)
def _index_categories(categories: tuple[str, ...]) -> dict[str, str]:
    return {_make_category_key(category): category for category in categories}


def _make_category_key(text: str) -> str:
    """Return a key under which "Very high" equals "very_high", but "1.5" differs from "15"."""
    return text.casefold() if re.search(r"\d[ ._]\d", text) else normalise_name(text)


def is_missing_label(text: str, column: Column | None) -> bool:
    """Return whether `text` labels the rows whose value in `column` is missing."""
    return bool(_MISSING_LABEL.fullmatch(text)) and (column is None or find_group(text, column) is None)


def is_total_label(text: str, column: Column | None) -> bool:
    name = parse_label(text).name.casefold()
    return (name in TOTAL_LABELS or name in _TOTAL_PHRASES) and (
        column is None or find_group(text, column) is None
    )


def parse_group_labels(texts: Iterable[str], column: Column) -> dict[str, Condition]:
    """Return the condition on `column` for each of `texts`. A category that the data lacks is retained.

    Adjacent ranges, such as 0-10 and 10-20 or 0-9 and 10-19, are adjusted so that each row is in exactly one.
    """
    conditions: dict[str, Condition] = {}
    for text in texts:
        if (condition := find_group(text, column)) is None and column.kind == "number":
            raise LusiError(
                f"Column {column.name!r} is numeric, and the group {text[:60]!r} is not a range. Write "
                "18-29, 65+ or <18."
            )
        conditions[text] = text if condition is None else condition
    starts = {condition.at_least for condition in conditions.values() if isinstance(condition, Comparison)}
    for text, condition in conditions.items():
        if isinstance(condition, Comparison) and isinstance(end := condition.at_most, float):
            start = next((start for start in (end, end + 1) if start in starts - {condition.at_least}), None)
            if start is not None:
                conditions[text] = Comparison(at_least=condition.at_least, above=condition.above, below=start)
    return conditions


def _parse_range(text: str) -> Condition | None:
    text = re.sub(r"[$€£¥]", "", text.casefold().replace("−", "-"))
    if re.fullmatch(_NUMBER, text):
        return _parse_bound(text)
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    if match := _RANGE.fullmatch(text):
        opening, low, excludes_high, high, closing = match.groups()
        low_operator = "above" if opening == "(" else "at_least"
        high_operator = "below" if excludes_high or closing == ")" else "at_most"
        return _build_comparison({low_operator: low, high_operator: high})
    for operator, pattern in _OPEN_RANGES.items():
        if match := re.fullmatch(pattern, text):
            return _build_comparison({operator: next(filter(None, match.groups()))})
    return None


def _build_comparison(bounds: dict[str, str]) -> Comparison:
    numbers: dict[str, Any] = {operator: _parse_bound(text) for operator, text in bounds.items()}
    return Comparison(**numbers)


def _parse_bound(text: str) -> float:
    return float(text.replace(",", ""))
