"""Helpers of the benchmarks: the data directory, timing, memory and printing."""

import argparse
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lusi_engine.cli.tables import print_table
from lusi_engine.results import Table


def get_data_directory() -> Path:
    """Return the value of --data. docs/benchmarks.md lists the directory's contents."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the data directory")
    return parser.parse_known_args()[0].data


def read_tables(directory: Path, kind: str = "tabular") -> dict[str, Any]:
    """Return a frame for each file in the subdirectory `kind`.

    The target is the column `class` or `value`.
    """
    import pandas as pd

    paths = sorted((directory / kind).glob("*.csv.gz"))
    if not paths:
        raise SystemExit(f"There are no .csv.gz files in {directory / kind}.")
    return {path.name.split(".")[0]: pd.read_csv(path, low_memory=False) for path in paths}


def measure_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """Return the shortest wall-clock time of `repeats` calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_peak_bytes(function: Callable[[], object]) -> int:
    """Return the peak memory that Python and numpy allocate during the call."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def print_rows(rows: list[dict[str, Any]]) -> None:
    print_table(Table("benchmark", rows))
    sys.stdout.flush()
