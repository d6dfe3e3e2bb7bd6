"""Parse the numeric cells and the labels of a published table."""

import html
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

import attrs
import numpy as np
import pyarrow as pa

from lusi_engine import LusiError
from lusi_engine.parsing import detect_decimal_separators, parse_numbers

type Statistic = Literal["count", "rate", "mean", "median", "other"]

_MARKER = r"(?:[*†‡§¶#⁰¹²³⁴-⁹ᵃ-ᵻᶜᶠ]+|\^\w\^?|\[[a-z]\]|\(?[a-z]\))"
_TRAILING_MARKER = re.compile(r"(?<=\S) ?([*†‡§¶⁰¹²³⁴-⁹ᵃ-ᵻᶜᶠ]+|\^\w\^|\[[a-z]\])$")
# Only delimits a number. `parse_numbers` validates it and computes its value.
_NUMBER = r"[-−+]?[$€£¥]?(?:\d+(?:[.,·'’]\d+| \d{3}(?!\d))*|[.,]\d+)(?:[eE][-+]?\d+)?(?: ?[$€£¥])?"
_CELL = re.compile(
    rf"(?P<value>{_NUMBER}) ?(?P<percent>%)? ?(?P<marker>{_MARKER})?"
    rf"(?: ?(?:/|of) ?(?P<denominator>{_NUMBER}))?"
    rf"(?: ?(?:±|\+/?-) ?(?P<deviation>{_NUMBER}))?"
    r"(?P<brackets>(?: ?[(\[][^()\[\]]*(?:\d|NA|NaN|nan)[^()\[\]]*[)\]])*)"
    rf" ?(?P<last_marker>{_MARKER}|[a-fpru])?"
)
_BRACKET = re.compile(r"([(\[]) ?(?:\d\d ?% ?CI|IQR|range)?[:,=]? ?([^()\[\]]*?) ?[)\]]", re.IGNORECASE)
_INTERVAL = re.compile(rf"({_NUMBER})%? ?(?:[-–—;]|to|, ) ?({_NUMBER})%?")
_SUPPRESSED = re.compile(
    r"|[-–—.…:*x†]+|(?:n[/.]?a\.?|nan|nr|suppressed|unreliable|[<≤] ?[\d.,]+ ?%?)(?: ?[(\[].*[)\]])?\**",
    re.IGNORECASE,
)

_SAMPLE_SIZE = re.compile(r"\bn ?= ?(\d+(?:[,.'’ ]\d{3})*)(?:\.\d+)?(?: ?\([\d.,]+ ?%\))?", re.IGNORECASE)
_SCALE_WORDS = {"cent": 1e2, "hundred": 1e2, "thousand": 1e3, "mille": 1e3, "million": 1e6}
_ANNOTATION = re.compile(
    r"(?P<secondary>(?:\d\d ?% ?)?\b(?:ci|confidence interval)\b|\b(?:sd|std|se|sem)\b|±)"
    r"|(?P<quartiles>\b(?:iqr|q1 ?[-–,;] ?q3|interquartile range)\b)"
    r"|(?P<other>\b(?:min ?[-–,;] ?max|range|geometric mean)\b)"
    r"|(?P<per>(?:\bper |/ ?(?=100|1[,. ]000))(?P<base>10\^\d|[1-9]\d{0,9}(?:[,.'’ ]\d{3}){0,3}k?"
    r"|cent|hundred|thousand|mille|million)\b|‰)"
    r"|(?P<multiple>\b(?:in )?(?P<unit>thousand|million)s\b|(?:\bin |\b[x×] ?)1[,. ]?000s?\b|'000s?\b)"
    r"|(?P<percent>(?:\b(?P<axis>row|col)(?:umn)? ?)?(?:%|\b(?:percent(?:age)?s?|pct)\b))"
    r"|(?P<rate>\b(?:rate|proportion|fraction|prevalence|(?<!at )risk|share)\b)"
    r"|(?P<count>\b(?:n(?: ?/ ?n)?|counts?|number|freq(?:uency)?)\b|\bno\.(?:/total no\.)?|\bno(?= \(%))"
    r"|(?P<mean>\b(?:mean|average|avg)\b)|(?P<median>\bmedian\b)",
    re.IGNORECASE,
)
_PUNCTUATION = " ,;:—–-"


def clean_text(text: str) -> str:
    """Remove Markdown emphasis, HTML markup and repeated white space."""
    text = re.sub(r"<sup>(\w)</sup>", r"^\1^", html.unescape(text))
    text = re.sub(r"<br ?/?>|</?(?:b|i|em|strong)>", " ", text)
    text = re.sub(r"(?<![\w*])(\*\*|__|_)(?=[^\s*_])(.+?)\1(?![^\W¹²³⁴-⁹])", r"\2", text)
    return " ".join(text.replace("\u200b", "").split())


def normalise_name(name: str) -> str:
    """Return a key that ignores case and word separators: `Alk. phos` equals `alk_phos`."""
    return re.sub(r"[\s_.]+", "", name).casefold()


def is_suppressed(text: str) -> bool:
    """Return whether `text` is empty or a placeholder, such as "<5" or "n/a"."""
    return bool(_SUPPRESSED.fullmatch(text))


def is_value(text: str) -> bool:
    """Return whether `text` is a numeric cell or a non-empty placeholder for one."""
    return bool(text and (is_suppressed(text) or _CELL.fullmatch(text)))


@attrs.frozen
class Label:
    """A header or a row label, split into its subject and its annotations.

    "ill (N = 300), per 1,000 adults" has the name "ill", the size 300, the statistic "rate", the scale 0.001
    and the remark "adults".
    """

    text: str
    name: str
    statistic: Statistic | None = None  # Of the first number in a cell.
    scale: float | None = None  # The factor that converts a printed number, such as 0.01 for a percentage.
    size: float | None = None
    axis: str | None = None  # "row" or "col", if it states the direction in which percentages sum to 100.
    has_quartiles: bool = False
    has_range: bool = False
    remarks: tuple[str, ...] = ()  # Text that is not understood, which the notes list.

    @property
    def names(self) -> tuple[str, ...]:
        """The candidates for the subject, longest first, because a name can contain an annotation."""
        prefixes = [
            self.text[: match.start()] for match in re.finditer(r" ?[(\[]|, | [—–-] | N ?=", self.text)
        ]
        unmarked = _TRAILING_MARKER.sub("", self.text)
        return tuple(filter(None, dict.fromkeys([self.text, unmarked, *reversed(prefixes), self.name])))


@lru_cache(maxsize=4096)
def parse_label(text: str) -> Label:
    remarks = _TRAILING_MARKER.findall(text)
    remainder = _TRAILING_MARKER.sub("", text)
    size = _SAMPLE_SIZE.search(remainder)
    remainder = _SAMPLE_SIZE.sub("", remainder)
    matches = list(_ANNOTATION.finditer(remainder))
    by_type = {match.lastgroup: match for match in reversed(matches)}
    first = next((match.lastgroup for match in matches if match.lastgroup != "multiple"), None)

    statistic: Statistic | None
    scale = None
    if "mean" in by_type or "median" in by_type:
        statistic = "median" if first == "median" or "mean" not in by_type else "mean"
    elif per := by_type.get("per"):
        statistic, scale = "rate", 1 / _parse_base((per["base"] or "mille").casefold())
    elif first in ("percent", "rate"):
        statistic, scale = "rate", 0.01 if "percent" in by_type else None
    else:
        statistic = "count" if first == "count" else "other" if first else None
    if (multiple := by_type.get("multiple")) and statistic != "rate":
        scale = _SCALE_WORDS[(multiple["unit"] or "thousand").casefold()]

    if "per" in by_type:  # The words after "per 1,000" describe the denominator.
        remainder = remainder[: by_type["per"].end()] + "," + remainder[by_type["per"].end() :]
    remainder = _ANNOTATION.sub("", remainder)
    parts = (part.strip(_PUNCTUATION) for part in re.split(r"[()\[\],;]| [—–] ", remainder))
    name, *other_parts = [" ".join(part.split()) for part in parts if re.search(r"[\w$€£¥]", part)] or [""]
    axis = by_type["percent"]["axis"] if "percent" in by_type else None
    return Label(
        text,
        name.removeprefix("of "),
        statistic,
        scale,
        size=float(re.sub(r"\D", "", size[1])) if size else None,
        axis=axis and axis.casefold(),
        has_quartiles="quartiles" in by_type,
        has_range="other" in by_type,
        remarks=(*other_parts, *remarks),
    )


def _parse_base(text: str) -> float:
    """Return the denominator of a rate, from text such as "1,000", "100k", "10^5" or "million"."""
    if text.startswith("10^"):
        return 10.0 ** int(text[3:])
    return _SCALE_WORDS.get(text) or float(re.sub(r"\D", "", text)) * (1000 if text.endswith("k") else 1)


@attrs.frozen
class Cell:
    """The parts of a numeric cell, such as "100/500 (20%)" or "57.1 [50.2, 64.0]†"."""

    text: str
    value: float  # The first number, as printed.
    is_percent: bool
    resolution: float  # The unit of the last printed digit of `value`.
    # `value` with its point as a thousands separator, if the table does not exclude that: 1920 for "1.920".
    grouped_value: float | None
    denominator: float | None
    has_deviation: bool  # Whether "± x" follows.
    secondary: float | None  # A single number in brackets: a percentage, a count or a standard deviation.
    is_secondary_percent: bool
    interval: tuple[float, float] | None
    unparsed: tuple[str, ...]  # Footnote markers, and text in brackets that is neither of the above.

    @property
    def is_bare(self) -> bool:
        """Whether it is a single number, which shows nothing about its statistic."""
        return not self.is_percent and self.denominator is None and self.secondary is None


class CellParser:
    """Parses the cells of one table, which share a decimal separator."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._matches = {text: match for text in texts if (match := _CELL.fullmatch(text))}
        values = [match["value"].lstrip("−$€£¥") for match in self._matches.values()]
        contents = [
            content for match in self._matches.values() for _, content in _BRACKET.findall(match["brackets"])
        ]
        # "(50,64)" can be an interval, so only a single digit after the comma is evidence in brackets.
        percentages = [content.rstrip("% ") for content in contents if not re.search(r",\d\d+$", content)]
        separators = detect_decimal_separators(values) or detect_decimal_separators(percentages)
        if len(separators) > 1:
            examples = {
                separator: text
                for text in values + percentages
                for separator in detect_decimal_separators([text])
            }
            raise LusiError(
                f"{examples['.']!r} has a decimal point and {examples[',']!r} has a decimal comma. Use one "
                "decimal separator in the table."
            )
        self.separator = "," if "," in separators else "."
        self._is_separator_certain = bool(separators)
        self._numbers: dict[str, float] = {}
        self._add_numbers(
            token
            for text in self._matches
            for part in (text, *re.split("[-,]", text))
            for token in re.findall(_NUMBER, part)
        )

    def parse_cell(self, text: str) -> Cell | None:
        """Return the parts of `text`, or None if its value is suppressed."""
        if is_suppressed(text):
            return None
        match = self._matches.get(text) or _CELL.fullmatch(text)
        if not match or np.isnan(value := self._parse_number(match["value"])):
            raise LusiError(f"{text[:60]!r} is not a number. Write 1204, 1,204, 0.31, 31% or 30 (13%).")
        secondary, is_secondary_percent, interval = None, False, None
        denominator = self._parse_number(match["denominator"]) if match["denominator"] else None
        unparsed = [marker for marker in match.group("marker", "last_marker") if marker]
        for opening, content in _BRACKET.findall(match["brackets"]):
            number = re.fullmatch(rf"[<>]? ?({_NUMBER}) ?(%?)", content)
            is_pair = opening == "[" and self.separator == "." and "," in content
            if number and not is_pair and secondary is None and np.isfinite(self._parse_number(number[1])):
                secondary, is_secondary_percent = self._parse_number(number[1]), bool(number[2])
            elif interval is None and (interval := self._parse_interval(content)):
                continue
            elif match["percent"] and (ratio := re.fullmatch(rf"{_NUMBER} ?/ ?({_NUMBER})", content)):
                denominator = self._parse_number(ratio[1])
            else:
                unparsed.append(content)
        if denominator is not None and not 0 <= denominator < np.inf:
            raise LusiError(f"{text[:60]!r} has an invalid denominator. Write 100/500.")
        decimals = re.search(rf"[{self.separator}·](\d+)", match["value"])
        is_ambiguous = not self._is_separator_certain and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", match["value"])
        return Cell(
            text,
            value,
            is_percent=bool(match["percent"]),
            resolution=10.0 ** -len(decimals[1]) if decimals else 1.0,
            grouped_value=float(round(1000 * value)) if is_ambiguous else None,
            denominator=denominator,
            has_deviation=bool(match["deviation"]),
            secondary=secondary,
            is_secondary_percent=is_secondary_percent,
            interval=interval,
            unparsed=tuple(unparsed),
        )

    def _parse_interval(self, content: str) -> tuple[float, float] | None:
        match = _INTERVAL.fullmatch(content) or re.fullmatch(r"([-\d.]+),([-\d.]+)", content)
        if not match:
            return None
        low, high = map(self._parse_number, match.groups())
        return (low, high) if low <= high else None

    def _parse_number(self, token: str) -> float:
        if token not in self._numbers:
            self._add_numbers([token])
        return self._numbers[token]

    def _add_numbers(self, tokens: Iterable[str]) -> None:
        """Parse `tokens` in one call, because each call of `parse_numbers` compiles its patterns."""
        unique_tokens = list(set(tokens))
        texts = pa.array([token.replace("·", self.separator) for token in unique_tokens], pa.string())
        self._numbers.update(zip(unique_tokens, parse_numbers(texts, self.separator).tolist(), strict=True))
