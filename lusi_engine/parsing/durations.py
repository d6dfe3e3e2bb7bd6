"""Parsing and formatting of durations, such as 58:41, 1:02:03, "2 days 03:00:00", "1h 30m" and PT90M.

The *unit* of a duration column says what a cell with one colon means.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lusi_engine.data.rows import SECONDS_PER_DAY, Array
from lusi_engine.parsing.arrow import match_regex, take_rows, to_floats

HOURS_MINUTES, MINUTES_SECONDS = "h:mm", "m:ss"
HOURS_MINUTES_SECONDS = "h:mm:ss"  # No cell had one colon, so its meaning is still open.
DURATION_UNITS = (HOURS_MINUTES, MINUTES_SECONDS, HOURS_MINUTES_SECONDS)

_PROBE_SIZE = 1000
_NUMBER = r"\d+(?:[.,]\d+)?"
_DAYS = rf"(?:(?P<days>{_NUMBER}) ?(?:days?|d),? ?)?"
_BELOW_SIXTY = r"[0-5]\d(?:[.,]\d+)?"
_CLOCK = rf"^(?P<sign>-?){_DAYS}\+?(?P<first>\d+):(?P<second>{_BELOW_SIXTY})(?::(?P<third>{_BELOW_SIXTY}))?$"
_WORDS = (
    rf"(?i)^(?P<sign>-?)P?{_DAYS}T?(?:(?P<first>{_NUMBER}) ?(?:hours?|hrs?|h),? ?)?"
    rf"(?:(?P<second>{_NUMBER}) ?(?:minutes?|mins?|m),? ?)?(?:(?P<third>{_NUMBER}) ?(?:seconds?|secs?|s))?$"
)


def detect_duration_unit(texts: pa.Array) -> str:
    """Return the member of `DURATION_UNITS` for a column whose distinct `texts` are durations, or ""."""
    if not re.search(r"(?i)\d(:\d| ?[dhms])", " ".join(texts[:20].to_pylist())):
        return ""
    probe = take_rows(texts, np.arange(0, len(texts), len(texts) // _PROBE_SIZE + 1))
    is_clock = match_regex(probe, _CLOCK)
    if 2 * is_clock.sum() > len(probe):
        clocks = take_rows(texts, match_regex(texts, _CLOCK))
        first, second, third = _extract_fields(clocks, _CLOCK)[1:]
        is_short = np.isnan(third)
        if not is_short.any():
            return HOURS_MINUTES_SECONDS
        # Among 1:02:03, the leading 58 of 58:41 would be far more hours than any other cell has.
        exceeds_hours = not is_short.all() and np.median(first[is_short]) > first[~is_short].max()
        has_fractions = match_regex(take_rows(clocks, is_short), "[.,]").any()
        return MINUTES_SECONDS if has_fractions or (exceeds_hours and second.max() < 60) else HOURS_MINUTES
    worded = take_rows(probe, match_regex(probe, _WORDS) & match_regex(probe, r"\d"))
    # Single letters after a space are status flags, and one unit throughout is an ordinary unit.
    has_mixed_units = (~np.isnan(_extract_fields(worded, _WORDS))).any(axis=1).sum() > 1
    is_flagged = match_regex(worded, r"^[-\d.,]+ [a-z]$").all()
    is_duration = 2 * len(worded) > len(probe) and (has_mixed_units or match_regex(worded, "^P").all())
    return HOURS_MINUTES_SECONDS if is_duration and not is_flagged else ""


def parse_durations(texts: pa.Array, unit: str) -> Array:
    """Return the seconds of each string, or NaN if it is not a duration."""
    seconds = np.full(len(texts), np.nan)
    for pattern in _WORDS, _CLOCK:
        if not (is_match := match_regex(texts, pattern) & match_regex(texts, r"\d")).any():
            continue
        matches = take_rows(texts, is_match)
        fields = _extract_fields(matches, pattern)
        is_short = np.isnan(fields[3]) & np.isnan(fields[0]) & (pattern == _CLOCK)
        days, hours, minutes, rest = np.nan_to_num(fields)
        clock = 3600 * hours + 60 * minutes + rest
        clock[is_short & ((unit == MINUTES_SECONDS) | match_regex(matches, "[.,]"))] /= 60
        sign = np.where(match_regex(matches, "^-"), -1, 1)
        # pandas and Python write a negative duration as negative days plus a positive time.
        clock_sign = np.where(days, 1, sign) if pattern == _CLOCK else sign
        seconds[is_match] = sign * SECONDS_PER_DAY * days + clock_sign * clock
    return seconds


def format_durations(seconds: Array, unit: str) -> Array:
    """Return `seconds` as strings that `parse_durations` reads. A non-finite value is an empty string."""

    def format_duration(value: float) -> str:
        if not np.isfinite(value):
            return ""
        minutes, rest = divmod(round(abs(value), 3), 60)
        hours, minutes = divmod(int(minutes), 60)
        clock = f"{minutes}" if unit == MINUTES_SECONDS and not hours else f"{hours}:{minutes:02}"
        return f"{'-' * (value < 0)}{clock}:{rest:06.3f}"

    return np.array([format_duration(value) for value in seconds.tolist()], dtype=object)


def _extract_fields(texts: pa.Array, pattern: str) -> Array:
    """Return the days and the three time fields of `texts`, which match `pattern`, with NaN where absent."""
    matches = pc.extract_regex(texts, pattern)
    fields = (
        pc.replace_substring(matches.field(name), ",", ".") for name in ("days", "first", "second", "third")
    )
    return np.array(
        [to_floats(pc.replace_substring_regex(field, "^$", "nan").cast(pa.float64())) for field in fields]
    )
