"""Matching of equivalent strings to the levels (distinct categories) of a column."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache

_BOOLEAN_LITERALS = {"true": 1, "false": 0}
_BOOLEAN_WORDS = _BOOLEAN_LITERALS | {
    word: value
    for value, words in enumerate(("f n no falsch faux falso nein non", "t y yes wahr vrai verdadero ja oui"))
    for word in words.split()
}

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]\d{1,3})?")


def match_levels(texts: Sequence[str], levels: Sequence[str]) -> list[int]:
    """Return the index of each of `texts` in `levels`, or −1.

    A string matches the equal level or, failing that, the only equivalent level.
    """
    exact = {level: index for index, level in enumerate(levels)}
    indices = [exact.get(text, -1) for text in texts]
    for normalise in (
        normalise_text,
        _normalise_case,
        _parse_canonical_value,
        _strip_accents,
        _parse_boolean_or_value,
    ):
        if -1 not in indices:
            break
        index_by_key = _map_normalised_levels(tuple(levels), normalise)
        if normalise is _parse_boolean_or_value and not index_by_key.keys() <= {0, 1}:
            break
        indices = [
            i if i >= 0 else index_by_key.get(normalise(text), -1)
            for i, text in zip(indices, texts, strict=True)
        ]
    return indices


def parse_boolean(text: str) -> int | None:
    """Return 1 for a word such as TRUE or yes, 0 for its opposite, and None for any other."""
    return _BOOLEAN_WORDS.get(text.casefold())


@lru_cache(maxsize=64)  # Every prediction batch repeats the call.
def _map_normalised_levels(levels: tuple[str, ...], normalise: Callable[[str], object]) -> dict[object, int]:
    """Map each normalised level to its index, or to −1 if several levels have that form."""
    index_by_key: dict[object, int] = {}
    for level, index in {level: index for index, level in enumerate(levels)}.items():
        normalised = normalise(level)
        index_by_key[normalised] = -1 if normalised in index_by_key else index
    return index_by_key


def normalise_text(text: str) -> str:
    """Normalise Unicode composition and non-breaking spaces, and strip whitespace and protective quotes."""
    text = unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()
    if not text.endswith(("'", '"')):
        return text
    # Spreadsheets use ="02134" to keep the leading zero.
    quoted = re.fullmatch("'([^']+)'|=\"([^\"]+)\"", text)
    return quoted[1] or quoted[2] if quoted else text


def deduplicate_levels(texts: Sequence[str]) -> tuple[str, ...]:
    """Return `texts` sorted, without reformatted duplicates: 1.0 if 1 is present, or TRUE if true is."""
    distinct = set(texts)
    float_integers = {
        text for text in distinct if re.fullmatch(r"-?\d+\.0+", text) and text.partition(".")[0] in distinct
    }
    booleans = {text.lower(): text for text in sorted(distinct) if text.lower() in _BOOLEAN_LITERALS}
    return tuple(
        sorted(text for text in distinct - float_integers if booleans.get(text.lower(), text) == text)
    )


def make_similarity_key(text: str) -> str:
    """Return `text` without case, character width or final full stop, in which a typo may differ."""
    return unicodedata.normalize("NFKC", text).casefold().replace("’", "'").rstrip(".")


def format_number_level(value: float) -> str:
    """Format `value` as a category: 3, not 3.0."""
    return str(int(value)) if float(value).is_integer() else str(value)


def format_label(label: object) -> str:
    return format_number_level(label) if isinstance(label, float) else str(label)


def _normalise_case(text: str) -> str:
    return " ".join(normalise_text(text).casefold().split())


def _strip_accents(text: str) -> str:
    """Remove accents and separate words with spaces: sao paulo for São_Paulo."""
    letters = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", _normalise_case(text)))
    return re.sub(r"(?<=[^\W\d])[-_](?=[^\W\d])", " ", letters)


def _parse_boolean_or_value(text: str) -> object:
    return _BOOLEAN_WORDS.get(_normalise_case(text), _parse_canonical_value(text))


def _parse_canonical_value(text: str) -> object:
    """Return a value that is equal for 02134 and 2134.0, for TRUE and 1, and for a date and its midnight."""
    folded = _normalise_case(text)
    if _NUMBER.fullmatch(folded):
        number = Decimal(folded)  # A fraction may have been stored as float32.
        return number if number == number.to_integral_value() else f"{float(number):.7g}"
    if re.match(r"\d{4}-\d\d-\d\d", folded):
        with suppress(ValueError):
            timestamp = datetime.fromisoformat(folded.upper())
            return timestamp.replace(tzinfo=timestamp.tzinfo or UTC)
    return _BOOLEAN_LITERALS.get(folded, folded)
