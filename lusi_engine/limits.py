"""Input size limits, the memory budget and the address space limit. docs/scaling.md lists them for users.

Native libraries reserve far more virtual memory than they use, much of it per thread, and OpenBLAS terminates
the process when a reservation fails. Under `ulimit -v` the thread count is therefore chosen in advance.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

lazy import psutil

from lusi_engine.errors import LusiError, format_bytes

PIPELINE_BYTES = 4 * 2**20
NODES = 10_000
NESTING = 64
EXPANDED_COMPONENTS = 100_000
SWEEP_RUNS = 10_000
SWEEP_KEYS = 1_000  # Per run.
SWEEP_VALUES = 2_000_000  # Number of runs times the number of values in the nodes.
FAULTS = 200  # Pipeline validation stops after this many errors.
CLASSES = 1_000
CATEGORIES = 100_000
PREDICATES = 1_000_000
POLYNOMIAL_DEGREE = 20
POLYNOMIAL_FEATURES = 100_000
NETWORK_PARAMETERS = 200_000_000
COLUMNS = 300_000
ROTATED_COLUMNS = 4_000
LINE_BYTES = 64 * 2**20
IMAGE_PIXELS = 512 * 512
UNPACKED_BYTES = 64 * 2**30
MODEL_JSON_BYTES = 256 * 2**20
MODEL_NESTING = 160
MODEL_VALUES = 100_000_000

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_MEMORY_FRACTION = 0.8

# Measured on Linux. A thread has a stack, a malloc arena, and buffers in numpy's and scipy's OpenBLAS.
_THREAD_BYTES = 224 * 2**20
_LIBRARY_BYTES = 640 * 2**20  # numpy, scipy, pandas and Arrow.


def check_count(description: str, count: int, limit: int, hint: str = "") -> None:
    """Raise `LusiError` if `count` exceeds `limit`. `description` names what is counted, in the plural."""
    if count > limit:
        raise LusiError(f"Too many {description}: {count:,}, and the limit is {limit:,}. {hint}".strip())


def get_memory_budget() -> int:
    """Return the bytes that one step may use: `LUSI_MEMORY_GB`, or 80% of the process's memory limit."""
    if configured := os.environ.get("LUSI_MEMORY_GB"):
        with suppress(ValueError, OverflowError):
            if (budget := int(float(configured) * 2**30)) > 0:
                return budget
        raise LusiError(f"LUSI_MEMORY_GB must be a positive number, not {configured!r}.")
    upper_bounds = [psutil.virtual_memory().total]
    for path in _list_cgroup_limit_files():
        if path.exists() and (text := path.read_text().strip()).isdigit():
            upper_bounds.append(int(text))
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            upper_bounds.append(address_space - process.memory_info().vms)
    return int(_MEMORY_FRACTION * min(upper_bounds))


def _list_cgroup_limit_files() -> list[Path]:
    """Return the memory limit files of this process's cgroup and its ancestors. Some may not exist."""
    if not _CGROUP_MEMBERSHIP_FILE.exists():
        return []
    paths = []
    for line in os.fsdecode(_CGROUP_MEMBERSHIP_FILE.read_bytes()).splitlines():
        _, controllers, name = line.split(":", 2)
        cgroup = Path(name.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            if not controllers:  # cgroup v2.
                paths.append(_CGROUP_ROOT / ancestor / "memory.max")
            elif "memory" in controllers.split(","):
                paths.append(_CGROUP_ROOT / "memory" / ancestor / "memory.limit_in_bytes")
    return paths


def check_memory(description: str, required_bytes: float, hint: str) -> None:
    """Raise `LusiError` if `required_bytes` exceeds the memory budget. Call this before allocating."""
    if required_bytes > (budget := get_memory_budget()):
        raise LusiError(
            f"{description} needs {format_bytes(required_bytes)} ({int(required_bytes):,} bytes), "
            f"and the memory budget is {format_bytes(budget)}. {hint}"
        )


def compute_max_threads(requested_threads: int, reserved_bytes: int = 0) -> int:
    """Return how many of `requested_threads` (at least 1) fit in the address space after `reserved_bytes`."""
    if (limit := _get_address_space_limit()) is None:
        return requested_threads
    used_bytes = psutil.Process().memory_info().vms + reserved_bytes
    if used_bytes + _THREAD_BYTES > limit:
        raise LusiError(
            f"The address space is capped at {format_bytes(limit)}, and computing needs at least "
            f"{format_bytes(used_bytes + _THREAD_BYTES)}. Raise `ulimit -v`."
        )
    # Half is reserved for the data.
    return max(1, min(requested_threads, (limit - used_bytes) // 2 // _THREAD_BYTES))


def configure_address_space() -> None:
    """Make native libraries reserve less memory under `ulimit -v`. Call this before importing them."""
    if _get_address_space_limit() is None:
        return
    # Arrow's default pool reserves 1 GiB at once.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    thread_count = compute_max_threads(get_configured_threads("OPENBLAS_NUM_THREADS"), _LIBRARY_BYTES)
    os.environ.update(OPENBLAS_NUM_THREADS=str(thread_count), OMP_NUM_THREADS=str(thread_count))


def get_configured_threads(variable: str) -> int:
    """Return the thread count set by the environment `variable` or OMP_NUM_THREADS, or else the CPU count."""
    values = (os.environ.get(name, "") for name in (variable, "OMP_NUM_THREADS"))
    cpu_count = os.process_cpu_count() or 1
    return next((int(value) for value in values if value.isdecimal() and int(value)), cpu_count)


def _get_address_space_limit() -> int | None:
    """Return the soft RLIMIT_AS limit in bytes, or None if it is unlimited or this is not Linux."""
    if sys.platform != "linux":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit
