"""`lusi cache`: list or clear the cached results."""

import argparse
import datetime

from lusi_engine.cache.disk import CacheDirectory, CacheFile
from lusi_engine.errors import format_bytes
lazy from lusi_engine.cli.tables import print_table
lazy from lusi_engine.results import Table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")


def main(options: argparse.Namespace) -> None:
    directory = CacheDirectory.from_environment()
    if options.action == "clear":
        print(f"Removed {_summarise_entries(directory.clear())} from {directory.path}.")
        return

    entries_by_title: dict[str, list[CacheFile]] = {}
    for entry in (entries := directory.list_entries()):
        entries_by_title.setdefault(entry.read_title(), []).append(entry)
    rows = [
        {
            "work": title,
            "results": len(group),
            "size": format_bytes(sum(entry.size for entry in group)),
            "last_used": f"{datetime.datetime.fromtimestamp(group[0].last_used):%Y-%m-%d %H:%M}",
        }
        for title, group in entries_by_title.items()
    ]
    note = (
        f"{directory.path} holds {_summarise_entries(entries)}. The limit is "
        f"{format_bytes(directory.max_bytes)}."
    )
    print_table(Table("cache", rows, notes=(note,)))


def _summarise_entries(entries: list[CacheFile]) -> str:
    return f"{len(entries):,} results ({format_bytes(sum(entry.size for entry in entries))})"
