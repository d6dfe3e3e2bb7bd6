"""Parsing of formatted numbers: 1,234.5, 1.234,5, 1 234, −3, 3-, (3), $3, CHF 3, 30% and the time 14:30."""

import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lusi_engine.data.rows import Array
from lusi_engine.parsing.arrow import match_regex, take_rows, to_floats, to_mask

_THOUSANDS_SEPARATORS = {".": "[,'’ ]", ",": "[.'’ ]"}
_CURRENCY_CODES = (
    "AED|ARS|AUD|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|ISK|JPY|KES|KRW|MXN|MYR|"
    "NGN|NOK|NZD|PHP|PKR|PLN|RMB|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
_CURRENCY_ABBREVIATIONS = "[kK]r|Rs|Rp|RM|Fr|S/|K[Ss]h|Tk|Bs|din|лв|грн|zł|Kč|Ft|lei|TL|руб|円|元|원"
_CURRENCY = rf"(?:[A-Z]{{0,3}}\p{{Sc}}|{_CURRENCY_CODES}|(?:{_CURRENCY_ABBREVIATIONS})\.?)"
_NORMALISATION_RULES = (
    ("−", "-"),
    (r"(\d)[.,][-–]{1,2}( |$)", r"\1\2"),  # 12.- is a price without decimals.
    # Rand, but not the code R12.
    (
        r"^(-?)R ?([\d ,]+[.,]\d\d|\d+(?:[ ,]\d{3})+)$|^(-?)R (\d{3,})$",
        r"\1\2\3\4",
    ),
    (rf"^([-+(]?){_CURRENCY} ?| ?(?:{_CURRENCY}|%)$", r"\1"),
    (r"^\((.*)\)$|^([\d.,]+)-$", r"-\1\2"),
)
_WITH_UNIT = r"^[-+−]?\p{Sc}?\d[\d.,]*\s?(?P<unit>[\pL°][\pL°/²³. ]{0,11}[23]?)$"
_CLOCK_TIME = r"^(?P<h>\d{1,3}):(?P<m>[0-5]\d)(?::(?P<s>[0-5]\d(?:\.\d+)?))? ?(?P<half>[AaPp]\.?[Mm]\.?)?$"


def make_strict_number_pattern(separator: str) -> str:
    """Return a regex for unambiguous numbers: no codes such as 007, and none too long for float64."""
    return rf"[-+]?((0|[1-9]\d{{0,14}})([{separator}]\d*)?|[{separator}]\d+)([eE][-+]?\d+)?"


def _make_number_pattern(separator: str) -> str:
    integer = rf"\d+|[1-9]\d{{0,2}}({_THOUSANDS_SEPARATORS[separator]}\d{{3}})+"
    integer += r"|[1-9]\d?(,\d\d)+,\d{3}" if separator == "." else ""  # Indian lakhs and crores.
    return rf"^[-+]?((({integer})([{separator}]\d*)?|[{separator}]\d+)([eE][-+]?\d+)?|(?i:inf|infinity))$"


def detect_decimal_separators(cells: Iterable[str]) -> set[str]:
    """Return each separator under which some cell is a number while it is not under the other."""
    point, comma = re.compile(_make_number_pattern(".")), re.compile(_make_number_pattern(","))
    outcomes = {(bool(point.match(cell)), bool(comma.match(cell))) for cell in set(cells)}
    return {
        separator
        for separator, outcome in ((".", (True, False)), (",", (False, True)))
        if outcome in outcomes
    }


def can_contain_digits(texts: pa.Array) -> bool:
    """Return False for a short array without digits, which saves compiling patterns for wide tables."""
    return len(texts) > 100 or bool(re.search(r"\d|inf", " ".join(texts.to_pylist()), re.IGNORECASE))


def parse_numbers(texts: pa.Array, separator: str) -> Array:
    """Return the value of each string under the decimal `separator`, or NaN if it is not a number."""
    values = np.full(len(texts), np.nan)
    if not can_contain_digits(texts):
        return values
    if separator == ".":
        with suppress(pa.ArrowInvalid):
            return to_floats(texts.cast(pa.float64()))
    normalised = pc.utf8_normalize(texts, "NFKC")
    is_percent = to_mask(pc.ends_with(normalised, "%"))
    for pattern, replacement in _NORMALISATION_RULES:
        normalised = pc.replace_substring_regex(normalised, pattern, replacement)
    valid = match_regex(normalised, _make_number_pattern(separator))
    digits = pc.replace_substring(
        pc.replace_substring_regex(take_rows(normalised, valid), _THOUSANDS_SEPARATORS[separator], ""),
        ",",
        ".",
    )
    values[valid] = to_floats(digits.cast(pa.float64()))
    if (is_time := to_mask(pc.match_substring(normalised, ":"))).any():
        is_time &= match_regex(normalised, _CLOCK_TIME)
        values[is_time] = _parse_clock_times(take_rows(normalised, is_time))
    return np.where(is_percent, values / 100, values)


def detect_unit(texts: pa.Array) -> str:
    """Return the unit that follows nearly all numbers in `texts`, as in "12 kg", or ""."""
    units = pc.extract_regex(texts[:1000], _WITH_UNIT).drop_null().field("unit").to_pylist()
    return units[0] if len(set(units)) == 1 and len(units) > 0.8 * min(len(texts), 1000) else ""


def strip_unit(texts: pa.Array, unit: str) -> pa.Array:
    return pc.replace_substring_regex(texts, rf"(\d)\s?\Q{unit}\E$", r"\1")


def has_thousands_points(texts: pa.Array) -> bool:
    """Return whether points separate thousands, as in 950 and 1.200: a decimal 1.200 would be written 1.2."""
    return bool(match_regex(texts, r"^\D*\d{1,3}\D*$").any() and match_regex(texts, r"\.\d\d0(\D|$)").any())


def are_choice_lists(texts: pa.Array, decimal_commas_likely: bool) -> bool:
    """Return whether strings such as 1, "1,2" and "2,3" are multiple-choice answers and not decimals.

    They are if many have three items, or if every pair ascends and they are not all halves such as 3,5.
    """
    listed = take_rows(texts, match_regex(texts, ","))
    if not len(listed) or not match_regex(texts, r"^[1-9]\d?(, ?[1-9]\d?)*$").mean() > 0.8:
        return False
    items = [list(map(int, re.findall(r"(\d{1,9})\d*", text))) for text in listed[:1000].to_pylist()]
    if sum(len(row) > 2 for row in items) > 0.1 * len(items):
        return True
    is_ascending = all(row == sorted(set(row)) and len(row) > 1 for row in items)
    return is_ascending and any(row[-1] != 5 for row in items) and not decimal_commas_likely


def _parse_clock_times(texts: pa.Array) -> Array:
    parts = pc.extract_regex(texts, _CLOCK_TIME)
    hours, minutes, seconds = (
        to_floats(pc.utf8_lpad(parts.field(part), 1, "0").cast("float64")) for part in "hms"
    )
    half = parts.field("half")
    hours = np.where(match_regex(half, "."), hours % 12 + 12 * match_regex(half, "^[Pp]"), hours)
    return 3600 * hours + 60 * minutes + seconds
