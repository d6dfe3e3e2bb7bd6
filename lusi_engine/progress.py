"""Progress bars for long loops. They are displayed only inside `show_progress`, which the commands use."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

lazy from rich.console import Console
lazy from rich.markup import escape
lazy from rich.progress import Progress

__all__ = ["show_progress", "track_progress"]

_display: ContextVar[Any] = ContextVar("display", default=None)


@contextmanager
def show_progress(enabled: bool = True) -> Iterator[None]:
    """Draw a bar on standard error for each `track_progress` in the block, in a terminal or notebook."""
    if not (enabled and _display.get() is None and (sys.stderr.isatty() or "ipykernel" in sys.modules)):
        yield
        return
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


def track_progress[T](items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items`, advancing a progress bar of `total` steps if one is displayed."""
    if (display := _display.get()) is None:
        yield from items
        return
    task = display.add_task(escape(description), total=total)
    try:
        for item in items:
            yield item
            display.advance(task)
    finally:
        display.remove_task(task)
