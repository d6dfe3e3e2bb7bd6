"""Times every component, feature, method and command at three sizes, against a peer, on generated inputs.

Times are CPU seconds on one BLAS thread. Each input grows in one direction: tall in rows, wide in columns,
classes in classes, categories in levels, pixels in area, words in the length of a text, and statements and
group size as they say. The others grow in rows. `ratio` is our time over the peer's at the largest size, and
`growth` is the time there over the time at the usual size, a tenth of it.
"""

import argparse
import gc
import math
import os
import signal
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import chdir
from fnmatch import fnmatch
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage
from typing import Any

from breadth_parts import commands, features, knowledge, learners, methods, parts, precomputed, readers
from breadth_parts.inputs import ONE_SIZE, SIZES, Plan, TimedPair
from common import measure_peak_bytes, print_rows
from threadpoolctl import threadpool_limits

from lusi_engine import LusiError
from lusi_engine.cli import COMMANDS
from lusi_engine.plugins.registry import get_installed_registry

PLANS = {
    **parts.PLANS,
    **learners.PLANS,
    "knowledge": knowledge.make_plan,
    "data": readers.make_plan,
    "feature": features.make_plan,
    "method": methods.make_plan,
    "command": commands.make_plan,
}
TIMEOUT_SECONDS = 10  # CPU seconds, after which a call is stopped.
NOTICEABLE_SECONDS, NOTICEABLE_MIB = 0.1, 10  # A cheaper call is ignored, whatever its ratio.
WORST_COUNT = 10


class CallTimeout(BaseException):
    """A call took too long. Code that reports errors must not catch it."""


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the minimum CPU time of a few calls, including child processes. A long call runs once."""

    def get_cpu_time() -> float:
        return sum(sum(getrusage(who)[:2]) for who in (RUSAGE_SELF, RUSAGE_CHILDREN))

    times: list[float] = []
    while len(times) < 3 and sum(times) < 0.03:
        signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)
        start = get_cpu_time()
        try:
            function()
        except CallTimeout:
            return math.inf
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        times.append(get_cpu_time() - start)
    return max(min(times), 1e-5)


def raise_timeout(*_: object) -> None:
    raise CallTimeout


def measure_peak_mib(function: Callable[[], object]) -> float:
    return measure_peak_bytes(function) / 2**20


def get_plan(name: str) -> Plan:
    return precomputed.make_plan(name) if name in precomputed.NAMES else PLANS[name.split(".")[0]](name)


def measure_plan(
    name: str, plan: Plan, sizes: list[str], cost: Callable[[Any], float], peers: dict[Any, float]
) -> Iterator[dict[str, Any]]:
    """Yield a row for each input. `peers` caches the cost of each peer on each input."""
    for shape, make in plan.items():
        row: dict[str, Any] = {"name": name, "input": shape}
        theirs = {}
        try:
            for size in sizes[-1:] if shape == ONE_SIZE else sizes:
                pair: TimedPair = make(SIZES[size])
                if not theirs and shape == next(iter(plan)) and pair.warm_up:
                    pair.ours(), pair.peer()  # The first calls import modules.
                row[size] = cost(pair.ours)
                if (
                    peer_key := (name.split(".")[0], pair.peer_name, pair.peer_input or shape, size)
                ) not in peers:
                    peers[peer_key] = cost(pair.peer)
                theirs[size] = peers[peer_key]
                row["peer"] = pair.peer_name
            row["ratio"] = row[sizes[-1]] / theirs[sizes[-1]]
            if "usual" in row:
                row["growth"] = row["tenfold"] / row["usual"]
                row["peer_growth"] = theirs["tenfold"] / theirs["usual"]
        except LusiError as error:
            row["refused"] = str(error)[:60]
        yield row


def format_rows(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    columns = ["name", "input", *SIZES, "peer", "ratio", "growth", "peer_growth", "refused"]
    used = [column for column in columns if any(column in row for row in rows)]

    def format_cell(column: str, value: Any) -> str:
        if not isinstance(value, float):
            return value
        return (
            "stopped" if not math.isfinite(value) else f"{value:.4f}" if column in SIZES else f"{value:.1f}"
        )

    return [{column: format_cell(column, row.get(column, "")) for column in used} for row in rows]


def print_worst(title: str, rows: list[dict[str, Any]], badness: Callable[[dict[str, Any]], float]) -> None:
    """Print the worst input of each of the worst components."""
    worst = {row["name"]: row for row in sorted(rows, key=badness)}
    if worst:
        print(title)
        print_rows(format_rows(sorted(worst.values(), key=badness, reverse=True)[:WORST_COUNT]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=list(PLANS), help="time only this kind")
    parser.add_argument("--name", default="*", help="time only names like this, such as 'kernel.l*'")
    parser.add_argument("--input", default="*", help="time only inputs like this, such as '*tall'")
    parser.add_argument("--small", action="store_true", help="only the small size, to check that all runs")
    parser.add_argument(
        "--memory", action="store_true", help="measure peak MiB in Python and numpy, not time"
    )
    options = parser.parse_args()
    sizes = list(SIZES)[: 1 if options.small else None]
    others = {"feature": features.FEATURES, "method": methods.METHODS, "command": COMMANDS}
    names = [
        *sorted(get_installed_registry().registrations),
        *(f"{kind}.{name}" for kind in others for name in others[kind]),
    ]
    cost, noticeable = (
        (measure_peak_mib, NOTICEABLE_MIB) if options.memory else (measure_cpu_seconds, NOTICEABLE_SECONDS)
    )
    if options.memory:  # Commands run in other processes.
        names = [name for name in names if not name.startswith("command.")]
    if unknown := {name.split(".")[0] for name in names} - PLANS.keys():
        raise SystemExit(f"There is no plan for these kinds: {', '.join(sorted(unknown))}.")
    signal.signal(signal.SIGPROF, raise_timeout)
    warnings.simplefilter("ignore")  # Peers stop at a set number of iterations, and say so.
    rows, peers = [], {}
    gc.freeze()  # A collection that walks the peers' modules would be charged to whichever call it fell in.
    with tempfile.TemporaryDirectory() as directory, chdir(directory), threadpool_limits(1):
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", LUSI_CACHE_DIR=f"{directory}/cache")
        for kind in [options.kind] if options.kind else PLANS:
            chosen = [name for name in names if name.startswith(f"{kind}.") and fnmatch(name, options.name)]
            measurements = []
            for name in chosen:
                plan = {
                    shape: make for shape, make in get_plan(name).items() if fnmatch(shape, options.input)
                }
                measurements += measure_plan(name, plan, sizes, cost, peers)
            if measurements:
                print_rows(format_rows(measurements))
                rows += measurements
    slow = [row for row in rows if "ratio" in row and row[sizes[-1]] > noticeable]
    print_worst("The largest ratios to a peer", slow, lambda row: row["ratio"])
    steep = [row for row in slow if row.get("growth", 0) > max(10, row.get("peer_growth", 0))]
    print_worst(
        "The steepest growth, beyond both tenfold and the peer's",
        steep,
        lambda row: row["growth"] / max(10, row["peer_growth"]),
    )


if __name__ == "__main__":
    main()
