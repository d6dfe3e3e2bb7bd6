"""argparse actions that reject a repeated option where one of its values would be discarded."""

import argparse
from typing import Any

from lusi_engine.errors import LusiError


def reject_repeated_options(parser: argparse.ArgumentParser) -> None:
    """Make the options that are later added to `parser` reject conflicting repetitions."""
    parser.register("action", None, _StoreOnce)
    parser.register("action", "append", _AppendSetting)


class _StoreOnce(argparse.Action):
    """Stores one value. The option may be repeated only with the same value."""

    _is_set = False

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if self._is_set and (previous := getattr(namespace, self.dest)) != values:
            raise LusiError(f"{option_string} takes one value, got {str(previous)!r} and {str(values)!r}.")
        self._is_set = True
        setattr(namespace, self.dest, values)


class _AppendSetting(argparse.Action):
    """Accumulates values. If they have the form KEY=VALUE, a key may not get two values."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        items = getattr(namespace, self.dest) or []
        if str(self.metavar).endswith("KEY=VALUE"):
            name = values.partition("=")[0].strip()
            for previous in items:
                if previous != values and previous.partition("=")[0].strip() == name:
                    raise LusiError(f"{option_string} sets {name} twice: {previous!r} and {values!r}.")
        setattr(namespace, self.dest, [*items, values])
