"""Parsing of dates to seconds since 1970. A date without a time zone is interpreted as UTC.

Dates with words, such as "3rd of Sept. 2024" or "3. März 2024", are first normalised to a few formats.
Numeric dates may be digits (20240131), spreadsheet serial days, or Unix time.
"""

import re
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd

from lusi_engine.data.rows import SECONDS_PER_DAY, Array
from lusi_engine.errors import LusiError
from lusi_engine.parsing.arrow import match_regex, take_rows, to_floats
from lusi_engine.parsing.identifiers import is_date_name, is_timestamp_name
from lusi_engine.parsing.numbers import parse_numbers

# Each month in English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTH_NAMES = {
    "Jan": "januar[yi]?|janv(?:ier)?|ene(?:ro)?|gen(?:naio)?|janeiro",
    "Feb": "februar[yi]?|f[ée]v(?:r|rier)?|febrero|febbraio|fevereiro",
    "Mar": "march|märz?|mrz|mars|marzo|março|maart|mrt",
    "Apr": "aprile?|avr(?:il)?|abr(?:il)?",
    "May": "maio?|mayo|mag(?:gio)?|mei",
    "Jun": "jun[ei]|juin|jun[ih]o|giu(?:gno)?",
    "Jul": "jul[yi]|juil(?:let)?|jul[ih]o|lug(?:lio)?",
    "Aug": "august(?:us)?|ao[ûu]t|ago(?:sto)?",
    "Sep": "sept(?:ember|embre|iembre)?|set(?:tembre|embro)?",
    "Oct": "o[ck]tober|okt|oct[ou]bre|ott(?:obre)?|out(?:ubro)?",
    "Nov": "november|novi?embre|novembro",
    "Dec": "de[cz]ember|dez(?:embro)?|déc(?:embre)?|dic(?:i?embre)?",
}
_REWRITES = (
    *((rf"(?i:\b(?:{words})\b)", short) for short, words in _MONTH_NAMES.items()),
    (r"\b([A-Za-z]{3})\. ", r"\1 "),
    (r"(\d)(?:st|nd|rd|th|er)\b", r"\1"),
    (r" (?:of|de|at) ", " "),
    (r"^(\d\d?)\. (\d\d?)\. ", r"\1.\2."),
    (r"^(\d\d?)\. ", r"\1 "),
    (r"^(\d{4})[年년] ?(\d\d?)[月월] ?(\d\d?)[日일]", r"\1-\2-\3"),
    (r"^(\d{4})[- ]([A-Za-z]{3})[- ](\d\d?)", r"\3 \2 \1"),
    (r"^[A-Za-z]{3} ([A-Za-z]{3}) +(\d\d?) (\d\d:.*) (\d{4})$", r"\2 \1 \4 \3"),
    (r"^(\d{4})(\d\d)(\d\d)[T_](\d\d)(\d\d)(\d\d)", r"\1-\2-\3 \4:\5:\6"),
    (r"(?:GMT|UTC)([-+])(\d)$", r"\10\2"),
    (r"(:\d\d(?: [AP]M)?) [A-Z]{2,3}T$", r"\1"),  # An abbreviation such as EST has no unambiguous offset.
)
_ANY_REWRITE = "|".join(f"(?:{pattern})" for pattern, _ in _REWRITES)

# 1927 to 2100. Smaller numbers are more likely years or missing-value codes.
_SERIAL_RANGE = (
    10_000,
    73_051,
)
_SERIAL_OF_1970 = 25_569
_UNIX_RANGE = (6e8, 4.1e9)  # From 1989 to 2100.
_MIN_DISTINCT_DATES = 20  # This many distinct numbers are unlikely to all be valid dates by coincidence.

ISO_FORMAT = "%Y-%m-%d"

_DAY_PATTERN = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?"
    r"|\d\d?(?:[-/. ](?:\d\d?|[A-Za-z]{3,9})[-/. ]|[A-Za-z]{3})(?:\d{4}|\d\d)"
    r"|[A-Za-z]{3,9} \d\d?,? \d{4}"
)
_MONTH_PATTERN = r"^((19|20)\d\d[-/](0[1-9]|1[0-2])|([A-Za-z]{3,9}[- ]|(0[1-9]|1[0-2])/)(19|20)\d\d)$"
_WEEKDAY_PATTERN = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?"
_TIME_PATTERN = r"\d\d?:\d\d[\d:.]*(?: ?[AaPp][Mm])?(?: ?(?:Z|UTC|GMT|[-+]\d\d:?(?:\d\d)?))?"
_DATE_PATTERN = rf"^{_WEEKDAY_PATTERN}(?P<day>{_DAY_PATTERN})(?:(?:[T:]|,? +)(?P<time>{_TIME_PATTERN}))?$"
_DAY_FORMATS = (
    *(f"%Y{separator}%m{separator}%d" for separator in "-/."),
    *(
        day.replace("/", separator) + separator + year
        for day, separators in (("%d/%m", "/-."), ("%m/%d", "/-"), ("%d/%b", [*" -/.", ""]))
        for separator in separators
        for year in ("%Y", "%y")
    ),
    "%b %d, %Y",
    "%b %d %Y",
)
_MONTH_FORMATS = ("%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%b-%Y")
_DEFAULT_FIRST_YEAR = 1969  # The start of the 100 years to which strptime maps two-digit years.
_UNITS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def normalise_dates(texts: pa.Array) -> pa.Array:
    """Rewrite month names, ordinals and time zones in `texts` to the forms that `_DATE_PATTERN` matches."""
    # Skips the search for codes and sentences.
    has_date_lengths = 2 * match_regex(texts, r"^.{6,48}$").sum() > len(texts)
    if (
        has_date_lengths
        and match_regex(texts, r"[^\d:/,. -]|\. ").any()
        and match_regex(texts, _ANY_REWRITE).any()
    ):
        for pattern, replacement in _REWRITES:
            texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def are_numeric_dates(name: str, values: Array) -> bool:
    """Return whether `name` and `values` together, or `values` alone, indicate a column of dates."""
    if not len(values := values[~np.isnan(values)]) or values.min() < _SERIAL_RANGE[0]:
        return False
    if not np.isnan(_parse_date_digits(values)).any():
        return is_timestamp_name(name) or len(np.unique(values)) >= _MIN_DISTINCT_DATES
    parsers = ((is_date_name, _parse_serial_days), (is_timestamp_name, _parse_unix_time))
    return any(matches_name(name) and not np.isnan(parse(values)).any() for matches_name, parse in parsers)


def parse_numeric_dates(values: Array) -> Array:
    """Return seconds since 1970, or NaN for a number that is not a date.

    The three encodings do not overlap.
    """
    return np.fmax.reduce([_parse_date_digits(values), _parse_serial_days(values), _parse_unix_time(values)])


def _parse_serial_days(values: Array) -> Array:
    return np.where(
        _is_between(values, *_SERIAL_RANGE), np.round((values - _SERIAL_OF_1970) * SECONDS_PER_DAY, 3), np.nan
    )


def _parse_unix_time(values: Array) -> Array:
    """Parse Unix time in seconds or milliseconds."""
    seconds = np.where(values > _UNIX_RANGE[1], values / 1000, values)
    return np.where(_is_between(seconds, *_UNIX_RANGE), seconds, np.nan)


def _parse_date_digits(values: Array) -> Array:
    """Parse 20240131, or 20240131235959 with a time."""
    padded = np.where(values < 1e8, values * 1e6, values)
    valid = _is_between(padded, 19e12, 21e12) & (values == np.floor(values))
    digits = np.where(valid, padded, 0).astype(np.int64)
    month, day, hour, minute, second = (digits // 100**exponent % 100 for exponent in range(4, -1, -1))
    months = (12 * (digits // 10**10 - 1970) + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (day - 1).astype("m8[D]")
    valid &= _is_between(month, 1, 12) & (days.astype("M8[M]") == months)
    valid &= (hour < 24) & (minute < 60) & (second < 60)
    return np.where(
        valid, days.astype(np.int64) * SECONDS_PER_DAY + 3600 * hour + 60 * minute + second, np.nan
    )


def _is_between(values: Array, low: float, high: float) -> Array:
    return (low <= values) & (values <= high)


def match_dates(texts: pa.Array) -> Array:
    return match_regex(normalise_dates(texts), f"{_DATE_PATTERN}|{_MONTH_PATTERN}")


def to_seconds(column: pa.Array | pa.ChunkedArray) -> Array:
    """Convert an Arrow date, time or duration column to seconds."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    integer_type = pa.int32() if column.type.bit_width == 32 else pa.int64()
    return to_floats(column.cast(integer_type)) / _UNITS_PER_SECOND[column.type.unit]


def infer_date_formats(texts: pa.Array) -> list[str]:
    """Return the formats that parse the most dates: two if the order of day and month is ambiguous."""
    if _parse_iso(texts) is not None:
        return [ISO_FORMAT]
    if match_regex(texts := normalise_dates(texts), _MONTH_PATTERN).all():
        return [
            date_format
            for date_format in _MONTH_FORMATS
            if not np.isnan(parse_exact_format(texts, date_format)).any()
        ][:1]
    days = (
        pc.extract_regex(take_rows(texts, match_regex(texts, _DATE_PATTERN)), _DATE_PATTERN)
        .field("day")
        .unique()
    )
    # ISO dates parse under any format, so they do not count.
    if not (is_iso := match_regex(days, r"^\d{4}-")).all():
        days = take_rows(days, ~is_iso)
    if date_format := _infer_year_first_format(days):
        return [date_format]
    probe = take_rows(days, np.arange(0, len(days), len(days) // 50 + 1))
    seconds_by_format = {
        date_format: parse_exact_format(days, date_format)
        for date_format in _DAY_FORMATS
        if np.isfinite(parse_exact_format(probe, date_format)).any()
    }
    max_parsed = max((np.isfinite(seconds).sum() for seconds in seconds_by_format.values()), default=0)
    best = {
        parsed.tobytes(): date_format
        for date_format, parsed in reversed(seconds_by_format.items())
        if np.isfinite(parsed).sum() == max_parsed
    }
    return list(reversed(best.values()))


def _infer_year_first_format(days: pa.Array) -> str | None:
    """Return the format of dates such as 24-01-31, if the last fields are distributed like days."""
    if not len(days) or not match_regex(days, r"^\d\d[-/.](0\d|1[0-2])[-/.](0[1-9]|[12]\d|3[01])$").all():
        return None
    leading, trailing = ({day[part] for day in days.to_pylist()} for part in (slice(2), slice(-2, None)))
    separator = days[0].as_py()[2]
    return (
        f"%y{separator}%m{separator}%d"
        if len(trailing) > max(15, len(leading)) and max(trailing) >= "28"
        else None
    )


def get_day_order(date_format: str) -> str:
    """Return "day-first" or "month-first" for a numeric `date_format`, and "" for any other."""
    return (
        "day-first"
        if re.match(r"%d\W%m", date_format)
        else "month-first"
        if re.match(r"%m\W%d", date_format)
        else ""
    )


def swap_day_and_month(date_format: str) -> str:
    """Return `date_format` with the day and month exchanged."""
    return (
        date_format[3:5] + date_format[2] + date_format[:2] + date_format[5:]
        if get_day_order(date_format)
        else date_format
    )


def infer_first_year(seconds: Array, has_two_digit_years: bool, is_past: bool) -> int:
    """Return the first year of the 100-year window that best contains the dates `seconds`.

    With `has_two_digit_years`, their centuries are unknown. With `is_past`, as for births, the window ends in
    the current year. Otherwise the dates are assumed to be close together and not far in the future.
    """
    now, years = date.today().year, np.unique(_extract_years(seconds[np.isfinite(seconds)]))
    if is_past or not len(years):
        return now - 99 if is_past else _DEFAULT_FIRST_YEAR
    if not has_two_digit_years:
        return int(years[0] + years[-1]) // 2 - 49
    digits = np.sort(years % 100)
    intervals = np.diff(digits, append=digits[0] + 100)
    last, span = digits[intervals.argmax()], 100 - intervals.max()
    latest = now + 15 + span // 2
    return int(latest - (latest - last) % 100 - span // 2 - 50 + (span > 0))


def parse_dates(texts: pa.Array, date_format: str, first_year: int = _DEFAULT_FIRST_YEAR) -> Array:
    """Return seconds, or NaN for a non-date.

    `date_format` may omit the time; ISO and numeric dates always parse.
    """
    if (seconds := _parse_iso(texts)) is not None:
        return seconds
    seconds = parse_exact_format(texts, date_format, first_year)
    if (is_unparsed := np.isnan(seconds) & match_regex(texts, r"^\d{5,}([.,]\d+)?$")).any():
        seconds[is_unparsed] = parse_numeric_dates(
            parse_numbers(pc.replace_substring(take_rows(texts, is_unparsed), ",", "."), ".")
        )
    if not np.isnan(seconds).any():
        return seconds
    texts, date_format = normalise_dates(texts), date_format.replace("%B", "%b")
    if (is_unparsed := np.isnan(seconds) & match_regex(texts, _MONTH_PATTERN)).any():
        seconds[is_unparsed] = parse_exact_format(take_rows(texts, is_unparsed), date_format)
    if not (is_unparsed := np.isnan(seconds) & match_regex(texts, _DATE_PATTERN)).any():
        return seconds
    parts = pc.extract_regex(take_rows(texts, is_unparsed), _DATE_PATTERN)
    days = np.full(len(parts), np.nan)
    for candidate_format in dict.fromkeys(
        [date_format, ISO_FORMAT, date_format.replace("%y", "%Y"), re.sub("%Y$", "%y", date_format)]
    ):
        if (remaining := np.isnan(days)).any():
            days[remaining] = parse_exact_format(
                take_rows(parts.field("day"), remaining), candidate_format, first_year
            )
    times = parts.field("time").dictionary_encode()
    clock = pd.to_datetime(
        "1970-01-01 " + times.dictionary.to_pandas(), format="mixed", utc=True, errors="coerce"
    )
    seconds[is_unparsed] = days + to_seconds(pa.array(clock))[times.indices.to_numpy()]
    return seconds


def _extract_years(seconds: Array) -> Array:
    return seconds.astype("M8[s]").astype("M8[Y]").astype(np.int64) + 1970


def _move_to_century(seconds: Array, first_year: int) -> Array:
    """Shift each date by whole centuries into the 100 years from `first_year`, in place."""
    valid_seconds = seconds[is_valid := np.isfinite(seconds)]
    months, years = valid_seconds.astype("M8[s]").astype("M8[M]"), _extract_years(valid_seconds)
    moved = months + (first_year + (years - first_year) % 100 - years).astype("m8[Y]")
    seconds[is_valid] += (moved.astype("M8[s]") - months.astype("M8[s]")).astype(np.float64)
    return seconds


def _parse_iso(texts: pa.Array) -> Array | None:
    for zone in (None, "UTC"):
        try:
            return to_seconds(texts.cast(pa.timestamp("us", zone)))
        except pa.ArrowInvalid:
            continue
    return None


def parse_exact_format(texts: pa.Array, date_format: str, first_year: int = _DEFAULT_FIRST_YEAR) -> Array:
    """Return seconds, or NaN for a string that does not match `date_format` exactly."""
    try:
        dates = pd.to_datetime(texts.to_pandas(), format=date_format, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise LusiError(f"Cannot read dates as {date_format!r}: {error}.") from None
    seconds = to_seconds(pa.array(dates))
    return _move_to_century(seconds, first_year) if "%y" in date_format else seconds
