"""Exceptions that are reported to users without a traceback, and helpers for their messages."""

import difflib
from collections.abc import Iterable

__all__ = [
    "UnknownClassError",
    "UnknownColumnError",
    "format_bytes",
    "prefix_message",
    "replace_unprintable",
    "suggest_choice",
]


class LusiError(ValueError):
    """Invalid user input. The message states the cause and, where there is one, the fix."""


class UnknownColumnError(LusiError):
    """A column name that the data does not have. `column_name` is the requested name."""

    def __init__(self, message: str, column_name: str = "") -> None:  # Unpickling passes only `message`.
        super().__init__(message)
        self.column_name = column_name


class UnknownClassError(LusiError):
    """A class label that the target does not have."""


class ComponentError(RuntimeError):
    """A component violated the interface of its kind, or failed unexpectedly."""


def prefix_message(error: LusiError, prefix: str) -> LusiError:
    """Prepend `prefix` to the message of `error` and return it, preserving its type and attributes."""
    error.args = (f"{prefix}: {error}",)
    return error


def suggest_choice(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `name`, or lists the first 15 choices."""
    choices = list(choices)
    by_casefold = {choice.casefold(): choice for choice in choices}
    if matches := difflib.get_close_matches(name[:200].casefold(), by_casefold, n=1):
        return f"Did you mean {by_casefold[matches[0]]!r}?"
    if not choices:
        return "There are none to choose from."
    return f"Choose from: {', '.join(choices[:15])}{', ...' if len(choices) > 15 else ''}."


def replace_unprintable(text: str) -> str:
    """Replace each character that could break a line or control a terminal with a space."""
    return "".join(character if character.isprintable() else " " for character in text)


def format_bytes(byte_count: float) -> str:
    return f"{byte_count / 2**30:,.1f} GiB" if byte_count >= 2**30 else f"{byte_count / 2**20:,.1f} MiB"
