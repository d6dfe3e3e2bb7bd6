"""Heuristics that distinguish identifier columns from features, by column name and by values."""

import re
from functools import lru_cache
from typing import Literal

import numpy as np

from lusi_engine.data.rows import Array, Rows

NameCategory = Literal["person", "individual", "thing", "key", "counter"]


def _make_word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_KEY_WORDS = _make_word_set("id uuid guid")
_NUMBER_WORDS = _make_word_set("# no nr num number code key ref")
_COUNTER_WORDS = _make_word_set(
    "# n no nr num number row rownum index idx s sr sl sno serial obs seq line record case"
)
# Entities whose rows form a group and do not recur in new data. A person word suffices without "id".
_PERSON_WORDS = _make_word_set(
    "patient subject subj participant person respondent speaker donor mrn ssn usubj"
)
_USER_WORDS = _make_word_set("customer client user")
_INDIVIDUAL_WORDS = _USER_WORDS | _make_word_set(
    "account acct animal applicant author case child cust device driver employee family household "
    "individual member pat player session student visitor"
)
_RECORD_WORDS = _make_word_set(
    "application booking claim invoice loan order policy receipt sample ticket transaction"
)
# Entities that recur in new data, so that a model can learn about each one.
_POSTAL_WORDS = _make_word_set("zip zipcode postcode postal postalcode plz")
_RECURRING_ENTITY_WORDS = _POSTAL_WORDS | _make_word_set(
    "area branch brand campaign category channel city class country county department district item "
    "location machine market merchant model outlet product region route shop sku state station status store "
    "supplier type vendor ward zone"
)
_MEASUREMENT_WORDS = _make_word_set(
    "age amount cost count day days distance dose duration height hours income length minutes months price "
    "quantity qty rank ranking revenue salary sales score temp temperature total weight year years"
)
_COUNT_WORDS = _make_word_set(
    "accidents admissions calls children claims clicks complaints count counts cnt deaths defects errors "
    "failures goals incidents orders purchases qty quantity visits"
)
_TEXT_WORDS = _make_word_set(
    "caption comment description headline keywords message phrase query question review subject text title"
)
_CLASS_WORDS = _make_word_set("category class cluster code id label species type zip")
_DATE_WORDS = _make_word_set("birthdate birthday born date datetime datum dob fecha timestamp")
_TIMESTAMP_WORDS = _DATE_WORDS | _make_word_set("at created epoch time ts unix updated")

_MAX_PAIRS = 1000
_MIN_MEAN_SIMILARITY, _MIN_COLUMN_SIMILARITY = 0.3, 0.7

_NAME_OR_ADDRESS = re.compile(
    r"(.*[\W_])?(\w*name|address|e-?mail|url|nombre|nom|姓名|氏名|名前|住所|地址)", re.IGNORECASE
)

_FEW_VALUES, _MANY_VALUES = 10, 100
_MAX_ROWS_PER_INDIVIDUAL = 50  # Codes with more rows each are likely to recur in new data.


@lru_cache(maxsize=4096)
def detect_name_category(name: str) -> NameCategory | None:
    """Return the type of identifier that the column `name` suggests, or None.

    patient_id is "person", device_id "individual", shop_id "thing", order_no "key" and No "counter".
    """
    if not (words := _split_words(name)):
        return None
    if words[0] in _KEY_WORDS or words[-1] in _KEY_WORDS:
        return (
            "thing"
            if _RECURRING_ENTITY_WORDS & {*words}
            else _detect_individual_category(*words) or ("key" if words[1:] else "individual")
        )
    if {*words} <= _COUNTER_WORDS:
        return "counter"
    if is_postal_code_name(name):
        return "thing"
    if len(words) == 2 and words[1] in _NUMBER_WORDS:
        return "key" if words[0] in _RECORD_WORDS else _detect_individual_category(words[0])
    return (
        _detect_individual_category(*words) if name.strip().lower() in _PERSON_WORDS | _USER_WORDS else None
    )


def is_postal_code_name(name: str) -> bool:
    return (
        bool(_POSTAL_WORDS & {*_split_words(name)})
        and {*_split_words(name)} <= _POSTAL_WORDS | _NUMBER_WORDS | _USER_WORDS
    )


def is_recurring_entity_name(name: str) -> bool:
    return bool(_RECURRING_ENTITY_WORDS & {*_split_words(name)})


def is_measurement_name(name: str) -> bool:
    return bool(_MEASUREMENT_WORDS & {*_split_words(name)}) and not detect_name_category(name)


def is_count_name(name: str) -> bool:
    """Return whether `name` suggests a number of events, as claim_count, visits and n_rooms do."""
    words = _split_words(name)
    has_prefix = len(words) > 1 and words[0] in ("n", "nb", "num", "number")
    return has_prefix or not _COUNT_WORDS.isdisjoint(words)


def is_text_name(name: str) -> bool:
    return not _TEXT_WORDS.isdisjoint(_split_words(name))


def is_personal_name(name: str) -> bool:
    """Return whether `name` suggests people's names or addresses. A name such as product_name does not."""
    is_product = not {"product", "item", "job", "course"}.isdisjoint(_split_words(name))
    is_person = name.strip().lower() in (_PERSON_WORDS | _INDIVIDUAL_WORDS) - {"subject"}
    return is_person or (bool(_NAME_OR_ADDRESS.fullmatch(name)) and not is_product)


def is_class_name(name: str) -> bool:
    return bool(_CLASS_WORDS & {*_split_words(name)})


def is_date_name(name: str) -> bool:
    """Return whether `name` suggests a date. A name such as sales_to_date does not."""
    return bool(_DATE_WORDS & {*_split_words(name)}) and "to" not in _split_words(name)


def is_timestamp_name(name: str) -> bool:
    return bool(_TIMESTAMP_WORDS & {*_split_words(name)}) and "to" not in _split_words(name)


def _detect_individual_category(*words: str) -> NameCategory | None:
    return "person" if _PERSON_WORDS & {*words} else "individual" if _INDIVIDUAL_WORDS & {*words} else None


@lru_cache(maxsize=4096)
def _split_words(name: str) -> tuple[str, ...]:
    words = tuple(re.findall(r"[a-z]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    joined = len(words) == 1 and words[0].endswith("id")
    if (
        joined
        and words[0][:-2] in _PERSON_WORDS | _INDIVIDUAL_WORDS | _RECORD_WORDS | _RECURRING_ENTITY_WORDS
    ):
        return words[0][:-2], "id"
    return words


def sample_row_pairs(values: Array) -> tuple[Array, Array]:
    """Return pairs of rows with equal `values`, and control pairs with adjacent values.

    If the column were a measurement and not an identifier, the control pairs would be similar too.
    """
    order = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(values)))
    order = order[np.argsort(values[order], kind="stable")]
    ordered = values[order]
    equal = np.flatnonzero(ordered[1:] == ordered[:-1])
    starts, ends = (np.searchsorted(ordered, ordered[equal], side) for side in ("left", "right"))
    next_ends = np.searchsorted(ordered, ordered[ends % len(order)], "right")
    later = ends + (equal - starts) % np.maximum(next_ends - ends, 1)
    selected = np.flatnonzero(later < len(order))[:: len(equal) // _MAX_PAIRS + 1]
    return order[np.array([equal, equal + 1])[:, selected]], order[np.array([equal, later])[:, selected]]


def are_similar_within_groups(numbers: Array, within: Array, across: Array) -> bool:
    """Return whether pairs `within` are much closer than pairs `across`, on average or in two columns."""
    within_distances, across_distances = (
        np.nan_to_num(np.abs(numbers[first].astype(np.float64) - numbers[second]))
        for first, second in (within, across)
    )
    distinct = within_distances.any(axis=1)  # Duplicate rows would be similar under any grouping.
    used = np.count_nonzero(across_distances[distinct], axis=0) > max(20, distinct.sum() / 2)
    if not used.any():
        return False
    similarity = 1 - np.square(
        within_distances[distinct][:, used].mean(axis=0) / across_distances[distinct][:, used].mean(axis=0)
    )
    noise_level = 4 / np.sqrt(distinct.sum() * used.sum())
    return bool(
        similarity.mean() > max(_MIN_MEAN_SIMILARITY, noise_level)
        or (similarity > _MIN_COLUMN_SIMILARITY).sum() > 1
    )


def is_named_identifier(name: str, distinct_count: int, value_count: int) -> bool:
    """Return whether `name` suggests an identifier and `distinct_count` is high enough to confirm it."""
    min_distinct = {"person": 5, "individual": _FEW_VALUES, "key": _MANY_VALUES + 1, "thing": np.inf}.get(
        detect_name_category(name) or ""
    )
    if min_distinct is None:
        return False
    return (
        distinct_count >= min_distinct
        or distinct_count > (0.8 if detect_name_category(name) == "thing" else 0.5) * value_count
    )


def find_unnamed_identifiers(rows: Rows) -> list[str]:
    """Return the columns of codes, such as P-0012 under any name, that each denote one individual."""
    numeric_indices = [index for index, column in enumerate(rows.columns) if column.kind == "number"][:64]
    identifiers = []
    for column, codes in zip(rows.columns, rows.values.T, strict=True):
        has_many_levels = numeric_indices and len(column.levels) >= max(
            2 * _FEW_VALUES, len(rows) / _MAX_ROWS_PER_INDIVIDUAL
        )
        if not has_many_levels or is_recurring_entity_name(column.name) or is_measurement_name(column.name):
            continue
        has_digits = np.mean([any(map(str.isdigit, level)) for level in column.levels[:_MANY_VALUES]]) > 0.9
        if (has_digits or _NAME_OR_ADDRESS.fullmatch(column.name)) and are_similar_within_groups(
            rows.values[:, numeric_indices], *sample_row_pairs(codes)
        ):
            identifiers.append(column.name)
    return identifiers


def are_row_numbers(name: str, values: Array, is_first_column: bool) -> bool:
    """Return whether the integers `values` are row numbers, possibly shuffled or with some omitted.

    They are if all are distinct although their range is so narrow that measurements would often collide.
    """
    if is_measurement_name(name):
        return False
    count, low = len(values), values.min()
    span = values.max() - low + 1
    is_expected = detect_name_category(name) is not None or (is_first_column and 0 <= low <= 1 + span / 10)
    if count < (_FEW_VALUES if is_expected else _MANY_VALUES) or not (
        is_expected or is_first_column or 0 <= low <= span
    ):
        return False
    # For example `index`, in a subset of a larger frame.
    if is_first_column and detect_name_category(name) == "counter":
        return len(np.unique(values)) == count
    if span > 1.25 * count and count**2 / (2 * span) < 8:  # The expected number of random collisions.
        return False
    steps = np.diff(np.sort(values)).astype(np.int64)
    return bool(steps.all() and np.gcd.reduce(steps) == 1)


def find_row_number_candidates(matrix: Array) -> Array:
    """Return a mask of the columns that start with distinct integers, for `are_row_numbers`."""
    head = np.sort(matrix[:64], axis=0)
    return ~((head[1:] == head[:-1]).any(axis=0) | (np.floor(head) < head).any(axis=0))
