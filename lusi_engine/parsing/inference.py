"""Column type inference (number, date, category or free text) and exclusion of non-feature columns."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lusi_engine import limits
from lusi_engine.data.rows import Array
from lusi_engine.parsing.arrow import EncodedColumn, match_regex, take_rows, to_floats
from lusi_engine.parsing.cells import (
    FLAGGED_NUMBER_PATTERN,
    ROW_NAME_COLUMN,
    Cells,
    is_date_type,
    is_nested_type,
    is_numeric_type,
)
from lusi_engine.parsing.conversion import ColumnFormats, parse_number_column
from lusi_engine.parsing.dates import (
    are_numeric_dates,
    infer_date_formats,
    match_dates,
    parse_exact_format,
)
from lusi_engine.parsing.identifiers import (
    are_row_numbers,
    detect_name_category,
    find_row_number_candidates,
    is_measurement_name,
    is_named_identifier,
    is_personal_name,
    is_postal_code_name,
    is_text_name,
)
from lusi_engine.parsing.numbers import are_choice_lists, can_contain_digits, detect_unit, parse_numbers
from lusi_engine.parsing.options import (
    MISSING_NUMBER_PATTERN,
    ExclusionReason,
)

_TEXT_PROBE_SIZE = 1000
_FEW_NUMBERS = 10

ROW_NAME_PATTERN = re.compile(rf"{ROW_NAME_COLUMN}|Unnamed: 0|__index_level_\d+__|(?i:row\W?names?)")

# Scripts with no spaces between words.
_UNSPACED_SCRIPTS = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]")
_PERSON_OR_ADDRESS = (
    r"\b(Mrs?|Ms|Miss|Dr)\b|^\pL+, \pL+( \pL+\.?)?$|^\d+\w? .* (St|Street|Rd|Road|Ave|Avenue|Lane|Drive)\b"
)
_CATEGORY_PROBE_SIZE = 1000
_FEW_LEVELS = 10


def find_non_numeric_tokens(cells: Cells, name: str) -> list[str]:
    """Return the non-numeric strings of a categorical column whose cells are mostly numbers."""
    texts = cells.encode_column(name)
    if not _has_numbers(_sample_strings(texts)):
        return []
    is_word, counts = np.isnan(parse_with_either_separator(cells, name)), texts.count_values()
    return (
        take_rows(texts.distinct, is_word).to_pylist()
        if counts[~is_word].sum() >= counts[is_word].sum()
        else []
    )


def parse_with_either_separator(cells: Cells, name: str) -> Array:
    """Return each distinct string as a number, under whichever decimal separator parses it."""
    point = cells.parse_distinct_numbers(name, ".")
    return (
        np.where(np.isnan(point), cells.parse_distinct_numbers(name, ","), point)
        if np.isnan(point).any()
        else point
    )


def _sample_strings(texts: EncodedColumn) -> pa.Array:
    """Return the strings of rows sampled evenly from the column."""
    if len(texts.distinct) <= 100:
        return texts.distinct
    sampled_codes = texts.codes[:: len(texts.codes) // _TEXT_PROBE_SIZE + 1]
    return (
        take_rows(texts.distinct, sampled_codes[sampled_codes >= 0])
        if (sampled_codes >= 0).sum() > 100
        else texts.distinct[:_TEXT_PROBE_SIZE]
    )


def _has_numbers(probe: pa.Array) -> bool:
    """Return whether some strings are numbers. Suffixes count as status flags if they vary, unlike a unit."""
    if not len(probe):
        return False
    is_flagged = match_regex(probe, FLAGGED_NUMBER_PATTERN)
    return (is_flagged.mean() > 0.5 and not detect_unit(probe)) or any(
        np.isfinite(parse_numbers(probe, separator)).mean() > 0.02 for separator in ".,"
    )


def _infer_text_type(cells: Cells, name: str, formats: ColumnFormats) -> str:
    """Return "number", "date" or "category".

    A few invalid tokens do not change the type, so parsing reports them.
    """
    texts = cells.encode_column(name)
    if not can_contain_digits(probe := _sample_strings(texts)):
        return "category"
    is_date = match_dates(probe)[~match_regex(probe, MISSING_NUMBER_PATTERN)]
    if 2 * is_date.sum() > len(is_date) and infer_date_formats(probe):
        return "date"
    if (date_format := formats.date_format) and np.isfinite(
        parse_exact_format(probe, date_format)
    ).mean() > 0.5:
        return "date"
    if not formats.resolve_unit(cells, name) and not _has_numbers(probe):
        if (
            len(texts.distinct) <= 2 * _FEW_NUMBERS
            or detect_name_category(name)
            or not (unit := detect_unit(probe))
        ):
            return "category"
        cells.set_unit(name, formats.units.setdefault(name, unit))
    if formats.decimal != "," and are_choice_lists(texts.distinct, cells.source.delimiter == ";"):
        return "category"
    values = parse_with_either_separator(cells, name)
    is_word, counts = np.isnan(values), texts.count_values()
    numbers = values[~is_word]
    has_fractions = (numbers != np.round(numbers)).any()
    if not has_fractions and match_regex(texts.distinct, r"^(0\d+|-?\d{16,})$").any():
        return "category"
    is_flagged = match_regex(texts.distinct, FLAGGED_NUMBER_PATTERN)
    if is_flagged.any() and not has_fractions and len(np.unique(numbers)) <= _FEW_NUMBERS:
        return "category"  # Grades such as 4* or "1 b".
    if not is_word.any():
        return "number"
    if detect_name_category(name) not in (None, "counter") and not has_fractions:
        return "category"
    is_invalid = is_word & ~match_regex(texts.distinct, MISSING_NUMBER_PATTERN)
    if len(numbers) > _FEW_NUMBERS:
        has_few_invalid = (
            is_invalid.sum() <= 3 or counts[is_invalid].sum() < (0.5 if has_fractions else 0.1) * counts.sum()
        )
        return "number" if has_few_invalid else "category"
    if has_fractions and not is_invalid.any():
        return "number"
    if ((is_invalid & (counts > 1)) | match_regex(texts.distinct, r"^([<>≤≥]=? ?\d+|\d+ ?\+)$")).any():
        return "category"  # A recurring word, or the open end of a scale such as 3+.
    word_fraction = counts[is_word].sum() / counts.sum()
    return (
        "number"
        if word_fraction < 0.5 and (counts[is_word].sum() <= 2 or word_fraction <= 0.02)
        else "category"
    )


class InferredType(NamedTuple):
    """The type of a column, and the reason for excluding it from the features, if any."""

    kind: Any  # None if the column has no parsable values.
    reason: ExclusionReason | None = None  # None for a feature.

    @property
    def is_identifier(self) -> bool:
        return self.reason in (
            ExclusionReason.ROW_NUMBERS,
            ExclusionReason.IDENTIFIER,
            ExclusionReason.ROW_NAMES,
        )


def infer_column_type(
    cells: Cells, name: str, formats: ColumnFormats, value_count: int | None = None
) -> InferredType:
    """Infer the type of column `name` from its cells.

    If `cells` is a sample that contains every level, `value_count` is the column's non-missing count in the
    full table.
    """
    column = cells.get_column(name)
    if is_nested_type(column.type):
        return InferredType(None, ExclusionReason.NESTED)
    if cells.source.is_sparse:
        return InferredType("number")
    if column.null_count == len(column) or (
        cells.is_text(name) and not len(cells.encode_column(name).distinct)
    ):
        return InferredType(None, ExclusionReason.EMPTY)
    kind = "date" if is_date_type(column.type) else cells.source.declared_types.get(name)
    if pa.types.is_integer(column.type) and np.nanmax(np.abs(to_floats(column))) >= 2**53:
        kind = kind or "category"  # Codes: float64 would round distinct ones to the same value.
    kind = kind or (_infer_text_type(cells, name, formats) if cells.is_text(name) else "number")
    # Under a header's blank corner, values that repeat are a feature, such as the region of each row.
    may_be_feature = kind == "number" or name == ROW_NAME_COLUMN
    if ROW_NAME_PATTERN.fullmatch(name) and not (
        may_be_feature and len(cells.encode_column(name).distinct) <= len(cells) / 2
    ):
        return InferredType(kind, ExclusionReason.ROW_NAMES)
    if kind == "number" and _is_numeric_date_column(cells, name):
        return InferredType("date")
    if kind == "category":
        inferred = _infer_categorical_type(name, cells.encode_column(name), value_count)
        # It may be declared categorical only to save memory.
        is_declared = inferred.reason and name in cells.source.declared_types
        return (
            InferredType("date")
            if is_declared and _infer_text_type(cells, name, formats) == "date"
            else inferred
        )
    return _infer_numeric_type(cells, name, formats) if kind == "number" else InferredType(kind)


def _infer_categorical_type(name: str, texts: EncodedColumn, total_value_count: int | None) -> InferredType:
    """Classify strings that rarely repeat as free text if they are sentences, else as identifiers."""
    if (distinct_count := len(texts.distinct)) < 5:
        return InferredType("category")
    value_count = total_value_count or int(np.count_nonzero(texts.codes >= 0))
    probe = texts.distinct[:_CATEGORY_PROBE_SIZE]
    rarely_repeats = (
        distinct_count > 2 * _FEW_LEVELS
        and 2 * distinct_count > value_count
        and (counts := texts.count_values()).sum() < 2.5 * (counts == 1).sum()
    )
    is_unique = rarely_repeats or distinct_count == value_count or distinct_count > limits.CATEGORIES
    if (is_unique or distinct_count > max(100, value_count / 10)) and _is_free_text(name, probe, is_unique):
        return InferredType("text")
    if is_unique and match_regex(probe, r"^-?[\d.,]+ ?[\pL°/]{1,6}$").mean() > 0.9:
        return InferredType("category", ExclusionReason.NUMBERS_WITH_UNITS)
    is_topic = name.strip().lower() == "subject" and not match_regex(probe, r"\d").any()
    has_identifier_name = is_named_identifier(name, distinct_count, value_count) and not is_topic
    return InferredType("category", ExclusionReason.IDENTIFIER if is_unique or has_identifier_name else None)


def _is_free_text(name: str, probe: pa.Array, is_unique: bool) -> bool:
    """Return whether `probe` is prose or, if `is_unique`, short phrases that are not names or addresses."""
    texts = [text[:1000] for text in probe[:200].to_pylist()]
    words = [word for text in texts for word in text.split() if any(map(str.isalpha, word))]
    # A word of a script without spaces has one or two characters.
    unspaced_count = len(_UNSPACED_SCRIPTS.findall("".join(texts))) / len(texts)
    word_count = len(words) / len(texts)
    if max(word_count, unspaced_count) >= 8:
        return True
    is_lower_case = sum(not word[0].isupper() for word in words) > 0.4 * len(words)
    if is_personal_name(name) or match_regex(probe, _PERSON_OR_ADDRESS).mean() > 0.5:
        return False
    if not is_unique:
        return word_count >= 6 and is_lower_case
    is_alphabetic = sum(any(map(str.isdigit, word)) for word in words) < 0.4 * len(words)
    min_word_count = 1.5 if is_text_name(name) else 2 if is_lower_case else 2.5
    return unspaced_count >= 4 or (word_count >= min_word_count and is_alphabetic)


def _infer_numeric_type(cells: Cells, name: str, formats: ColumnFormats) -> InferredType:
    """Classify integers as identifiers if they number the rows, are named so, or are long leading keys."""
    column, is_first_column = cells.get_column(name), name == cells.table.schema[0].name
    has_key_name = detect_name_category(name) not in (None, "counter")
    is_unnamed_key = is_first_column and not cells.source.has_header
    if not is_numeric_type(column.type):
        if (
            not cells.is_text(name)
            or not match_regex(cells.encode_column(name).distinct[:64], r"^-?\d+$").all()
        ):
            return InferredType("number")
    elif not (
        has_key_name or is_unnamed_key or find_row_number_candidates(to_floats(column[:64])[:, None])[0]
    ):
        return InferredType("number")
    values = parse_number_column(cells, name, formats)
    values = values[~np.isnan(values)]
    if not len(values) or (values != np.round(values)).any():
        return InferredType("number")
    follows_row_index = (
        len(values) == len(cells) >= 100 and (np.diff(values) == np.diff(cells.row_indices)).all()
    )
    if (follows_row_index and is_first_column and not is_measurement_name(name)) or are_row_numbers(
        name, values, is_first_column
    ):
        return InferredType("number", ExclusionReason.ROW_NUMBERS)
    if not (
        has_key_name
        or (is_unnamed_key and isinstance(cells.source.delimiter, str) and np.median(values) >= 1e4)
    ):
        return InferredType("number")
    distinct_count = len(np.unique(values))
    if not has_key_name:
        return InferredType(
            "number", ExclusionReason.IDENTIFIER if distinct_count > 0.9 * len(cells) else None
        )
    if is_named_identifier(name, distinct_count, len(values)):
        return InferredType(
            "number" if np.abs(values).max() < 2**53 else "category", ExclusionReason.IDENTIFIER
        )
    is_code = re.search("id", name, re.IGNORECASE) or (
        is_postal_code_name(name) and 3 * distinct_count < len(values)
    )
    return InferredType("category" if is_code else "number")


def _is_numeric_date_column(cells: Cells, name: str) -> bool:
    """Return whether a column of numbers encodes dates. The first rows rule out most columns."""
    if is_numeric_type((column := cells.get_column(name)).type):
        head = to_floats(column[:_CATEGORY_PROBE_SIZE])
        return are_numeric_dates(name, head) and are_numeric_dates(name, to_floats(column))
    if (
        not cells.is_text(name)
        or match_regex(cells.encode_column(name).distinct[:64], r"^\d{5,}([.,]\d+)?$").mean() < 0.5
    ):
        return False
    return are_numeric_dates(name, parse_with_either_separator(cells, name))
