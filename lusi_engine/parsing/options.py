"""The parse options that a fit infers and its model saves, and the notes that report them to the user."""

import re
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from typing import Any, Literal

import attrs
import cattrs
import numpy as np

from lusi_engine.data.dataset import Dataset
from lusi_engine.data.levels import make_similarity_key
from lusi_engine.data.rows import Rows
from lusi_engine.errors import LusiError

DEFAULT_MISSING_MARKERS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "?")
# Missing only in number and date columns. In a categorical column these may be levels.
MISSING_NUMBER_PATTERN = (
    r"(?i)^([$¢-¥₠-⃀]? ?[-–—]+|[.…·]+|\\N|n[./]?a\.?|na[nt]|nil|none|null|missing|unknown"
    # Values that a statistical office suppressed or does not have.
    r"|:( ?[a-z]{1,3})?|[x/]|[*†‡]+|\(([a-z]|na)\)|\[[a-z]\]|[<≤] ?\d{1,2}|suppressed|unreliable|withheld"
    r"|confidential|not (applicable|available|reported))$"
)
# What may follow a number: Eurostat's letters, such as p for provisional, a footnote marker, or a remark.
STATUS_FLAG_PATTERN = (
    r" [bcdefimnprsuvz]{1,3}| ?[*†‡]+| ?\([a-z]\)| ?\[[a-z]\]| \d\)| \((?i:unreliable|provisional|revised)\)"
)
_FORMULA_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!")  # As exported from a workbook.

DeclaredColumnType = Literal["number", "category", "date", "text", "identifier"]

_converter = cattrs.Converter()


class ExclusionReason(StrEnum):
    """Why a column is not a feature. The values are the text that notes display."""

    IDENTIFIER = "an identifier"
    ROW_NUMBERS = "row numbers"
    ROW_NAMES = "row names"
    FRAME_INDEX = "the index"
    EMPTY = "empty"
    NESTED = "not single values"
    NUMBERS_WITH_UNITS = "numbers with units"
    REQUESTED = "as asked"
    GROUPS = "the groups"
    TIME = "the time"
    WEIGHTS = "the weights"
    OTHER_TARGET = "another target"
    IGNORED_ON_OPENML = "ignored on OpenML"


def check_date_format(date_format: str | None) -> None:
    codes = re.findall("%(.?)", str(date_format or "%Y"))
    if not codes or len(set(codes)) < len(codes) or not {*codes} <= {*"YymbBdjHIMSfpzZaA"}:
        raise LusiError(f"date_format must be like '%d/%m/%Y', not {date_format!r}.")


@attrs.frozen
class ParseOptions:
    """How the training table was parsed. The model saves this, and later tables are parsed the same way.

    Column types and levels are in `Model.columns`. The field names are keys of `Model.reading` in model
    files.
    """

    gaps: list[str] = attrs.Factory(list)  # Missing-value markers in addition to `DEFAULT_MISSING_MARKERS`.
    not_gaps: list[str] = attrs.Factory(list)
    # All column names in order, including those that are not features.
    names: list[str] = attrs.Factory(list)
    headed: bool = True  # Whether `names` came from a header row.
    sheet: str | None = None
    delimiter: str | None = None
    decimal: str | None = None  # The decimal separator of the table.
    marks: dict[str, str] = attrs.Factory(dict)  # The decimal separator per column, if they differ.
    percents: list[str] = attrs.Factory(list)  # The columns written with a per cent sign.
    codes: list[str] = attrs.Factory(list)  # Low-cardinality integer columns that a frame stored as text.
    # The unit after each number of a column, such as "kg", or a member of `DURATION_UNITS`.
    units: dict[str, str] = attrs.Factory(dict)
    target_unit: str | None = None  # For a target in seconds: "date", or a member of `DURATION_UNITS`.
    dates: dict[str, str] = attrs.Factory(dict)  # The date format per column.
    # Per column, the start of the 100-year window for two-digit years.
    first_years: dict[str, int] = attrs.Factory(dict)
    profile: Any = None  # See `profiles.compute_profile`.

    @classmethod
    def from_dict(cls, options: dict[str, Any]) -> ParseOptions:
        """Build from `Model.reading`, ignoring the keys of other readers."""
        try:
            return _converter.structure(dict(options), cls)
        except cattrs.BaseValidationError, TypeError, ValueError:
            raise LusiError("The model's record of how its data was read is damaged. Fit it again.") from None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in attrs.asdict(self, recurse=False).items() if value is not None}

    def has_missing_values(self, index: int, column_count: int) -> bool | None:
        """Return whether column `index` had missing values in training, or None if unknown."""
        return self.profile[2][index] > 0 if self.profile and len(self.profile[2]) == column_count else None

    def list_column_layouts(self, feature_names: list[str], target: str) -> list[list[str]]:
        """Return the possible column lists of a table without a header: all training columns, or a subset."""
        names = self.names or feature_names
        return [names, [name for name in names if name != target], feature_names]

    def get_missing_markers(self, added: Iterable[str] = (), removed: Iterable[str] = ()) -> tuple[str, ...]:
        """Return the strings that denote a missing value.

        `added` and `removed` override the saved options.
        """
        return tuple(
            sorted(
                {*DEFAULT_MISSING_MARKERS, *_FORMULA_ERRORS, *self.gaps} - {*self.not_gaps, *removed}
                | {"", *added}
            )
        )


def format_names(names: Iterable[str], max_count: int) -> str:
    """Join the first `max_count` of `names` with commas, and append the count of the others."""
    names = list(names)
    return ", ".join(names[:max_count]) + (
        f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    )


def describe_target(data: Dataset) -> str:
    """Return a note with the class counts of `data`, or the range of its regression target."""
    if not len(data):
        return f"Target {data.target!r} has no labels."
    if not data.has_classes:
        unit = data.reading.get("target_unit")
        suffix = "" if unit is None else " seconds since 1970" if unit == "date" else " seconds"
        low, high = data.labels.min(), data.labels.max()
        return f"Target {data.target!r} is read as values, from {low:g} to {high:g}{suffix}."
    counts = np.bincount(data.labels, minlength=len(data.classes))
    classes = (f"{name} ({count:,})" for name, count in zip(data.classes, counts, strict=True))
    note = f"Target {data.target!r} has {len(counts)} classes: {format_names(classes, 12)}."
    near_duplicates = describe_near_duplicates(map(str, data.classes))
    return f"{note} {near_duplicates}." if near_duplicates else note


def describe_near_duplicates(texts: Iterable[str]) -> str:
    """Report two strings that differ only in case, character width or a full stop: one may be a typo."""
    seen: dict[str, str] = {}
    for text in texts:
        other = seen.setdefault(make_similarity_key(text), text)
        if other != text:
            return f"{other!r} and {text!r} are kept apart"
    return ""


def describe_unknown_labels(unknown_labels: Iterable[str], classes: Iterable[str]) -> str:
    """Return a sentence that lists `unknown_labels`, each with the class that it resembles."""
    classes = list(classes)
    classes_by_key = {make_similarity_key(name): name for name in classes}
    descriptions = [
        f"{text!r} (the class is {classes_by_key[make_similarity_key(text)]!r})"
        if make_similarity_key(text) in classes_by_key
        else repr(text)
        for text in unknown_labels
    ]
    class_names = format_names(map(repr, classes), 6)
    return f"They have {format_names(descriptions, 4)}, and the classes are {class_names}."


def describe_columns(
    rows: Rows, remarks: Mapping[str, str], exclusion_reasons: Mapping[str, ExclusionReason]
) -> Iterator[str]:
    """Yield one line per column type, with each column's level count, missing-value count and remarks."""
    groups: dict[str, list[str]] = {"number": [], "date": [], "category": [], "text": []}
    for index, column in enumerate(rows.columns):
        details = [f"{len(column.levels):,} level{'s' * (len(column.levels) != 1)}"] if column.levels else []
        if len(groups[column.kind]) < 100 and (
            missing_count := int(np.count_nonzero(np.isnan(rows.values[:, index])))
        ):
            details.append(f"{missing_count:,} gap{'s' * (missing_count > 1)}")
        details += filter(None, [remarks.get(column.name), describe_near_duplicates(column.levels[:1000])])
        groups[column.kind].append(f"{column.name} ({', '.join(details)})" if details else column.name)
    for title, names in zip(("Numbers", "Dates", "Categories", "Free text"), groups.values(), strict=True):
        if names:
            yield f"{title}: {format_names(names, 100)}."
    if exclusion_reasons:
        yield (
            "Excluded: "
            f"{format_names((f'{name} ({reason})' for name, reason in exclusion_reasons.items()), 100)}."
        )
