"""A thread pool for parallel work on matrix tiles, with BLAS limited to one thread.

Multithreaded OpenBLAS crashes on large symmetric operations, and the thread pools of numpy's and scipy's
copies contend with each other. Parallelising here avoids both problems, also parallelises elementwise work,
and makes results independent of the thread count.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import cache, partial
from typing import Any

import numpy as np

from lusi_engine.limits import compute_max_threads, get_configured_threads

_RECYCLED_BYTES = 30 * 2**20
_MAX_THREADS = 1024
_SCIPY_BYTES = 128 * 2**20

_thread_state = threading.local()
_lock = threading.Lock()
_active_thread_ids: list[int] = []  # The threads that are inside `limit_blas_threads`.
# The process-wide limits before the first of those threads entered.
_original_process_limits: dict[Any, int] = {}


@cache
def _load_blas_controllers() -> tuple[list[Any], int]:
    """Return the controller of each BLAS, and the maximum thread count for the address space."""
    max_threads = compute_max_threads(_MAX_THREADS, 0 if "scipy.linalg" in sys.modules else _SCIPY_BYTES)
    import scipy.linalg  # noqa: F401  Its BLAS must be loaded to be found.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers, max_threads


def _get_blas_limits(per_thread: bool) -> dict[Any, int]:
    """Return the thread-local limits (MKL, OpenBLAS on OpenMP) if `per_thread`, or else the global ones."""

    def is_per_thread(library: Any) -> bool:
        api = library.internal_api
        return api == "mkl" or (api == "openblas" and library.threading_layer == "openmp")

    return {
        library: library.num_threads
        for library in _load_blas_controllers()[0]
        if is_per_thread(library) == per_thread
    }


def _set_blas_limits(limits: dict[Any, int]) -> None:
    """Set the thread count of each library, from any thread.

    By default threadpoolctl lets only one thread control OpenBLAS.
    """
    for library, count in limits.items():
        if exclusive := library.internal_api == "openblas":
            library.clear_controlling_thread(force=True)
        library.set_num_threads(count)
        if exclusive:
            library.clear_controlling_thread()


def _initialise_pool_thread(pool_size: int) -> None:
    _thread_state.threads, _thread_state.pool_size = 1, pool_size
    with _lock:
        _set_blas_limits(dict.fromkeys(_get_blas_limits(per_thread=True), 1))


@cache
def _get_thread_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    # After freeing a block this large, glibc reuses smaller ones, so tile allocations cause no page faults.
    np.empty(_RECYCLED_BYTES, np.uint8)
    return ThreadPoolExecutor(
        thread_count, "lusi", initializer=partial(_initialise_pool_thread, thread_count)
    )


@contextmanager
def limit_blas_threads(max_threads: int = _MAX_THREADS) -> Iterator[int]:
    """Limit BLAS to one thread in the block. Yield its previous thread count, which `map_parallel` uses."""
    if thread_count := getattr(_thread_state, "threads", 0):
        yield thread_count
        return
    libraries, address_space_threads = _load_blas_controllers()
    with _lock:
        thread_limits = _get_blas_limits(per_thread=True)
        if not _active_thread_ids:
            _original_process_limits.update(_get_blas_limits(per_thread=False))
        _active_thread_ids.append(thread_id := threading.get_ident())
        _set_blas_limits(dict.fromkeys(libraries, 1))
    try:
        # threadpoolctl cannot detect Apple's Accelerate, which is limited only by its environment variable.
        original_counts = [*thread_limits.values(), *_original_process_limits.values()] or [
            get_configured_threads("VECLIB_MAXIMUM_THREADS")
        ]
        _thread_state.threads = min(max(original_counts), max_threads, address_space_threads)
        yield _thread_state.threads
    finally:
        _thread_state.threads = 0
        with _lock:
            _active_thread_ids.remove(thread_id)
            _set_blas_limits(
                thread_limits if _active_thread_ids else thread_limits | _original_process_limits
            )


def map_lazily[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` for each item in order, on threads, with a bounded number of pending results.

    Nested calls run sequentially. Each call inherits the caller's context variables, such as numpy's error
    state and the store of `call_memoised`.
    """
    with limit_blas_threads() as thread_count:
        if thread_count == 1:
            yield from map(function, items)
            return
        pool = _get_thread_pool(thread_count, os.getpid())
        pending: deque[Future[R]] = deque()
        try:
            for item in items:
                pending.append(pool.submit(copy_context().run, function, item))
                if len(pending) > 2 * thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in reversed(pending):
                future.cancel()


def map_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `[function(item) for item in items]`, computed on threads.

    Calls start in order and inherit the caller's context variables. A single item runs on the calling thread,
    so that it can use the pool itself. In a nested call the calling thread processes the items, and idle pool
    threads join it.
    """
    items = list(items)
    with limit_blas_threads() as thread_count:
        is_nested = hasattr(_thread_state, "pool_size")
        thread_count = _thread_state.pool_size if is_nested else thread_count
        if thread_count == 1 or len(items) <= 1:
            return list(map(function, items))
        results: list[Future[R]] = [Future() for _ in items]
        calls = (partial(copy_context().run, function, item) for item in items)
        pending = deque(zip(results, calls, strict=True))
        try:
            for _ in range(min(thread_count, len(items)) - is_nested):
                _get_thread_pool(thread_count, os.getpid()).submit(_run_pending_calls, pending)
            if is_nested:
                _run_pending_calls(pending)
            return [result.result() for result in results]
        finally:
            pending.clear()


def _run_pending_calls[R](pending: deque[tuple[Future[R], Any]]) -> None:
    """Run calls from the shared queue `pending` until it is empty or a call fails."""
    with suppress(IndexError):
        while True:
            result, call = pending.popleft()
            try:
                result.set_result(call())
            except BaseException as error:
                pending.clear()
                result.set_exception(error)


def make_slices(count: int, max_length: int) -> list[slice]:
    """Split `range(count)` into slices of nearly equal length, none longer than `max_length`."""
    slice_count = -(-count // max(max_length, 1))
    return [
        slice(count * index // slice_count, count * (index + 1) // slice_count)
        for index in range(slice_count)
    ]
