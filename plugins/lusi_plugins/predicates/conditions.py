"""Conditions on columns (the syntax of `where`), and indicators of user-defined subsets (7.7)."""

import datetime
import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

import attrs
import numpy as np

from lusi_engine import Array, Column, Dataset, LusiError, Rows, key
from lusi_engine.data import SECONDS_PER_DAY, format_number_level
from lusi_engine.errors import prefix_message, suggest_choice
from lusi_engine.kinds import FittedPredicate, Predicate

ConditionValue = bool | int | float | str | datetime.date

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MAX_CODE_LENGTH = 2
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
_OPERATOR_SYMBOLS = {"at_least": "≥", "above": ">", "at_most": "≤", "below": "<"}


@attrs.frozen
class Comparison:
    """A condition written as a table. Every parameter that is set must hold."""

    at_least: ConditionValue | None = key(None, doc="The inclusive lower bound.")
    above: ConditionValue | None = key(None, doc="The exclusive lower bound.")
    at_most: ConditionValue | None = key(None, doc="The inclusive upper bound.")
    below: ConditionValue | None = key(None, doc="The exclusive upper bound.")
    among: tuple[ConditionValue, ...] | None = key(None, doc="The values that match.")
    contains: str | tuple[str, ...] | None = key(
        None,
        doc="For text: a word or phrase that it contains, ignoring case. With a list, any one is enough.",
    )
    matches: str | None = key(
        None, doc="For text: a Python regular expression that matches any part of it. (?i) ignores case."
    )


Condition = ConditionValue | tuple[ConditionValue, ...] | Comparison


@attrs.frozen(eq=False)
class IntervalCondition:
    """Matches a number or a date that lies in any of the closed `intervals`."""

    text: str
    index: int
    intervals: Array  # (intervals, 2)

    def match_rows(self, rows: Rows) -> Array:
        values = rows.values[:, self.index, None].astype(np.float64)
        return np.any((self.intervals[:, 0] <= values) & (values <= self.intervals[:, 1]), axis=1)


@attrs.frozen(eq=False)
class CategoryCondition:
    """Matches any of `categories`, which are stored as text because new rows can have unseen categories."""

    text: str
    index: int
    categories: tuple[str, ...]

    def match_rows(self, rows: Rows) -> Array:
        codes = [
            code
            for code, category in enumerate(rows.columns[self.index].levels)
            if category in self.categories
        ]
        return np.isin(rows.values[:, self.index], codes)


@attrs.frozen(eq=False)
class WordCondition:
    """Matches a text or a category that contains any of `words`, complete and ignoring case."""

    text: str
    index: int
    words: tuple[str, ...]

    def match_rows(self, rows: Rows) -> Array:
        texts, text_indices = _get_distinct_texts(rows, self.index)
        is_match, normalised_texts = np.zeros(len(texts) + 1, bool), _normalise_texts(texts)
        for word in self.words:
            candidates = [index for index, text in enumerate(normalised_texts) if word in text]
            is_match[[index for index in candidates if _contains_word(normalised_texts[index], word)]] = True
        return is_match[text_indices]


@attrs.frozen(eq=False)
class PatternCondition:
    """Matches a text or a category of which any part matches the regular expression `pattern`."""

    text: str
    index: int
    pattern: str

    def match_rows(self, rows: Rows) -> Array:
        texts, text_indices = _get_distinct_texts(rows, self.index)
        is_match = np.fromiter(map(bool, map(re.compile(self.pattern).search, texts)), bool, len(texts))
        return np.append(is_match, False)[text_indices]


ResolvedCondition = IntervalCondition | CategoryCondition | WordCondition | PatternCondition


def _get_distinct_texts(rows: Rows, index: int) -> tuple[tuple[str, ...], Array]:
    """Return the strings that occur in a column, and each row's index in them, or −1 if it is missing."""
    strings, codes = rows.columns[index].levels or rows.columns[index].texts, rows.values[:, index]
    codes = np.where(codes < len(strings), codes, -1).astype(np.intp)
    is_used = np.bincount(codes + 1, minlength=len(strings) + 1)[1:] > 0
    texts = strings if is_used.all() else tuple(map(strings.__getitem__, np.flatnonzero(is_used).tolist()))
    return texts, np.append(np.cumsum(is_used) - 1, -1)[codes]


@lru_cache(maxsize=2)  # Many conditions read the same rows.
def _normalise_texts(texts: tuple[str, ...]) -> list[str]:
    return list(map(_normalise_text, texts))


def resolve_condition(
    name: str, condition: Condition, data: Dataset, allow_new_categories: bool = False
) -> ResolvedCondition:
    """Validate `condition` on the column `name`, and convert it to the column's stored representation.

    With `allow_new_categories`, it may name categories that `data` lacks, unless they look like misspellings.
    """
    index = data.rows.get_column_index(name)
    column = data.rows.columns[index]
    if isinstance(condition, dict):
        condition = Comparison(**condition)
    elif isinstance(condition, tuple | list) and len(condition) == 2 and column.kind != "category":
        condition = Comparison(at_least=condition[0], at_most=condition[1])
    elif not isinstance(condition, Comparison):
        condition = Comparison(
            among=tuple(condition) if isinstance(condition, tuple | list) else (condition,)
        )
    bounds = {
        operator: value
        for operator in _OPERATOR_SYMBOLS
        if (value := getattr(condition, operator)) is not None
    }
    text_operators = [
        operator for operator in ("contains", "matches") if getattr(condition, operator) is not None
    ]
    if text_operators and (bounds or condition.among or len(text_operators) > 1 or not column.is_coded):
        raise LusiError(
            f"`{text_operators[0]}` requires a text or categorical column, and cannot be combined with other "
            f"operators. Correct the condition on {name!r}."
        )
    if condition.contains is not None:
        return _build_word_condition(name, index, condition.contains)
    if condition.matches is not None:
        return _build_pattern_condition(name, index, condition.matches)
    if column.kind == "text":
        raise LusiError(
            f'Column {name!r} contains free text. Match a word in it with {{ contains = "word" }}.'
        )
    if condition.among == () or not (bounds or condition.among):
        raise LusiError(f"The condition on {name!r} is empty. Provide a value, a list or [low, high].")
    texts = [
        f"{name} {_OPERATOR_SYMBOLS[operator]} {_format_value(value)}"
        for operator, value in bounds.items()
        if not _is_infinite(value)
    ]
    if condition.among:
        texts.append(f"{name} = {' or '.join(map(_format_value, condition.among))}")
    text = " and ".join(texts) or f"{name} is present"
    if column.kind != "category":
        return IntervalCondition(
            text, index, _compute_intervals(bounds, condition.among, column, data.rows.values.dtype)
        )
    if bounds or any(map(_is_infinite, condition.among or ())):
        raise LusiError(
            f"Column {name!r} is categorical, so its values have no order. List the categories that match."
        )
    requested = [_format_value(value) for value in condition.among or ()]
    categories = [
        category
        for requested_text in requested
        for category in _match_categories(requested_text, column, data, allow_new_categories)
    ]
    return CategoryCondition(text, index, tuple(categories))


def _build_word_condition(name: str, index: int, contains: str | tuple[str, ...]) -> WordCondition:
    words = (contains,) if isinstance(contains, str) else tuple(contains)
    if not words or not all(word.strip() for word in words):
        raise LusiError(f"`contains` on {name!r} is empty. Provide a word.")
    return WordCondition(
        f"{name} contains {' or '.join(map(repr, words))}", index, tuple(map(_normalise_text, words))
    )


def _build_pattern_condition(name: str, index: int, pattern: str) -> PatternCondition:
    if not pattern:
        raise LusiError(f"`matches` on {name!r} is empty. Provide a regular expression.")
    try:
        re.compile(pattern)
    except (re.PatternError, OverflowError) as error:
        raise LusiError(f"`matches` on {name!r} is not a valid regular expression: {error}.") from None
    return PatternCondition(f"{name} matches /{pattern}/", index, pattern)


def _normalise_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _contains_word(text: str, word: str) -> bool:
    """Return whether `word` occurs in `text` other than as part of a longer word."""
    start = -1
    while (start := text.find(word, start + 1)) >= 0:
        end = start + len(word)
        if not (
            _are_word_characters(text[max(start - 1, 0) : start], word[0])
            or _are_word_characters(word[-1], text[end : end + 1])
        ):
            return True
    return False


def _are_word_characters(*characters: str) -> bool:
    """Return whether all `characters` are letters, digits or vowel signs of space-separated scripts."""
    return all(
        character
        and unicodedata.category(character)[0] in "LMN"
        and not unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)
        for character in characters
    )


def _format_value(value: ConditionValue) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return format_number_level(value) if isinstance(value, float) else str(value)


def _is_infinite(value: ConditionValue) -> bool:
    return isinstance(value, float) and math.isinf(value)


def _compute_intervals(
    bounds: dict[str, ConditionValue],
    among: tuple[ConditionValue, ...] | None,
    column: Column,
    dtype: np.dtype,
) -> Array:
    intervals = np.array(
        [_get_stored_range(value, column, dtype) for value in among or ()] or [(-np.inf, np.inf)]
    )
    for operator, value in bounds.items():
        lowest, highest = _get_stored_range(value, column, dtype)
        if operator in ("at_least", "above"):
            intervals[:, 0] = intervals[:, 0].clip(
                min=lowest if operator == "at_least" else math.nextafter(highest, math.inf)
            )
        else:
            intervals[:, 1] = intervals[:, 1].clip(
                max=highest if operator == "at_most" else math.nextafter(lowest, -math.inf)
            )
    if (intervals[:, 0] > intervals[:, 1]).all():
        raise LusiError(f"No value can satisfy the condition on {column.name!r}. A range is [low, high].")
    return intervals


def _get_stored_range(value: ConditionValue, column: Column, dtype: np.dtype) -> tuple[float, float]:
    """Return the lowest and highest stored values that represent `value`: a full day, or a rounded number."""
    if isinstance(value, int | float) and (column.kind == "number" or _is_infinite(value)):
        with np.errstate(over="ignore"):
            stored = float(dtype.type(value) if dtype.kind == "f" else value)
        return min(stored, float(value)), max(stored, float(value))
    if column.kind == "number":
        raise LusiError(
            f"Column {column.name!r} is numeric, and {_format_value(value)!r} is not written as a number."
        )
    if isinstance(value, str):
        for date_type in (datetime.date, datetime.datetime):
            with suppress(ValueError):
                return _get_stored_range(date_type.fromisoformat(value), column, dtype)
    if isinstance(value, datetime.datetime):
        seconds = (value.replace(tzinfo=value.tzinfo or datetime.UTC) - _EPOCH).total_seconds()
        return seconds, seconds
    if isinstance(value, datetime.date):
        midnight = float((value - _EPOCH.date()).days * SECONDS_PER_DAY)
        return midnight, math.nextafter(midnight + SECONDS_PER_DAY, -math.inf)
    raise LusiError(
        f"Column {column.name!r} contains dates, and {_format_value(value)!r} is not a date. Write it as "
        "2024-01-31."
    )


def _match_categories(text: str, column: Column, data: Dataset, allow_new_categories: bool) -> list[str]:
    """Return the categories that differ from `text` at most in case or padding.

    Case distinguishes short codes, such as the grades "a" and "A", so an exact match of one is taken alone.
    """
    if text in column.levels and len(text) <= _MAX_CODE_LENGTH:
        return [text]
    if matches := [
        category for category in column.levels if category.strip().casefold() == text.strip().casefold()
    ]:
        return matches
    message = f"Column {column.name!r} has no category {text!r}. {suggest_choice(text, column.levels)}"
    if (data.all_levels and not allow_new_categories) or any(
        _is_misspelling(text, category) for category in column.levels
    ):
        raise LusiError(message)
    if not allow_new_categories:
        warnings.warn(f"{message} No training row meets that condition.", stacklevel=1)
    return [text]


def _is_misspelling(text: str, category: str) -> bool:
    """Return whether two words have the same letters in any order, with at most one added or dropped."""
    letter_differences = Counter(text.casefold())
    letter_differences.subtract(category.casefold())
    return (
        (text + category).isalpha() and len(category) > 2 and sum(map(abs, letter_differences.values())) <= 1
    )


@attrs.frozen
class Box(Predicate):
    """A rule: 1 for the rows that satisfy every condition (7.7).

    Inside it, f preserves the count of each class.

    Conditions are in the columns' original units: `where = { glucose = [140, inf], smoker = "yes" }`. For a
    number or a date, [low, high] is an inclusive range, and inf or -inf leaves an end open. Any other value
    or list names the matching values. A table takes at_least, above, at_most, below and among. A date matches
    its entire day. A category may differ in case. `{ contains = "refund" }` matches a word in a text, and
    `{ matches = "^Re:" }` a regular expression. A row with a missing value is outside.
    """

    where: dict[str, Condition] = key(doc="A condition for each column, by name.")

    def __attrs_post_init__(self) -> None:
        if not self.where:
            raise LusiError("`where` is empty. Provide a condition, such as where = { age = [65, inf] }.")

    def fit(self, data: Dataset) -> FittedPredicate:
        try:
            fitted = FittedBox(
                tuple(resolve_condition(name, value, data) for name, value in self.where.items())
            )
        except LusiError as error:
            raise prefix_message(error, self.describe()) from None
        ((name, inside),) = fitted.columns(data.rows).items()
        has_interval = any(isinstance(condition, IntervalCondition) for condition in fitted.conditions)
        if has_interval and not (data.shards or inside.any()):
            warnings.warn(f"No training row meets the rule {name}. Check its units.", stacklevel=1)
        return fitted


@attrs.frozen(eq=False)
class FittedBox(FittedPredicate):
    conditions: tuple[ResolvedCondition, ...]

    def columns(self, rows: Rows) -> Mapping[str, Array]:
        name = " and ".join(condition.text for condition in self.conditions)
        return {name: np.all([condition.match_rows(rows) for condition in self.conditions], axis=0)}


@attrs.frozen
class Ball(Predicate):
    """1 for the rows within a distance of a point, ‖x − a‖ ≤ radius, on the columns of `centre` (7.7).

    Distances are in the columns' original units, each divided by its scale. A row with a missing value is
    outside.
    """

    centre: dict[str, float] = key(doc="The point a: a number for each column, by name.")
    radius: float = key(above=0, doc="The maximum distance from the centre.")
    scales: dict[str, float] | None = key(
        None, doc="The divisor of each column's distance, by name. Default: 1."
    )

    def __attrs_post_init__(self) -> None:
        if not self.centre or not all(map(math.isfinite, self.centre.values())):
            raise LusiError(
                "`centre` requires a finite number for each column, such as { x = 0, y = 1.5 }, got "
                f"{self.centre}."
            )
        for name, scale in (self.scales or {}).items():
            if name not in self.centre or not 0 < scale < math.inf:
                raise LusiError(
                    f"`scales` requires positive, finite numbers for columns of `centre`, got {name!r} = "
                    f"{scale}."
                )

    def fit(self, data: Dataset) -> FittedPredicate:
        try:
            for name in self.centre:
                if (kind := data.rows.columns[data.rows.get_column_index(name)].kind) != "number":
                    raise LusiError(f"Column {name!r} is a {kind}, not a number. Use predicate.box for it.")
        except LusiError as error:
            raise prefix_message(error, self.describe()) from None
        return self

    def columns(self, rows: Rows) -> Mapping[str, Array]:
        distances = np.zeros(len(rows))
        for name, value in self.centre.items():
            distances = np.hypot(distances, (rows[name] - value) / (self.scales or {}).get(name, 1))
        point = ", ".join(f"{name} = {format_number_level(value)}" for name, value in self.centre.items())
        return {f"within {format_number_level(self.radius)} of {point}": distances <= self.radius}
