"""A worker process on this machine."""

import os
import signal
import threading
from typing import Any

import psutil
from joblib.externals import loky

from lusi_engine.errors import ComponentError
from lusi_engine.workers.transport import PickledValue, TaskManifest, execute_task

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_MAX_ATTEMPTS = 2

_pool_lock = threading.Lock()


class WorkerProcess:
    """Runs one task at a time in a dedicated single-process pool, so that a crash affects no other task."""

    def __init__(self, thread_count: int) -> None:
        self._environment = dict.fromkeys(_THREAD_VARIABLES, str(thread_count))
        self._pool: Any = None
        self._cached_names: tuple[str, ...] = ()
        self._session: Any = None
        self._closed = False

    def __call__(self, manifest: TaskManifest, pickles: list[PickledValue]) -> bytes:
        for _ in range(_MAX_ATTEMPTS):
            session = manifest.session, manifest.sources
            cached_names, self._cached_names = self._cached_names if session == self._session else (), ()
            contents = [
                b"" if pickled.name and pickled.name in cached_names else pickled.content
                for pickled in pickles
            ]
            try:
                result = self._submit_task(manifest, contents).result()
            except loky.BrokenProcessPool:
                self._pool = None
            else:
                self._cached_names, self._session = manifest.names, session
                return result
        raise ComponentError("Its process died twice. If memory ran out, lower --jobs.")

    def _submit_task(self, manifest: TaskManifest, contents: list[bytes]) -> Any:
        with _pool_lock:
            if self._closed:
                raise ComponentError("The run has ended.")
            if self._pool is None:
                _block_child_interrupts()
                self._pool = loky.ProcessPoolExecutor(
                    1, initializer=_watch_parent, initargs=(os.getpid(),), env=self._environment
                )
            return self._pool.submit(execute_task, manifest, *contents)

    def close(self) -> None:
        with _pool_lock:
            self._closed = True
            if pool := self._pool:
                pool.shutdown(kill_workers=True)


def _block_child_interrupts() -> None:
    """Block SIGINT in this thread, whose signal mask workers inherit.

    The main process handles Ctrl-C and stops them.
    """
    if hasattr(signal, "pthread_sigmask"):
        from multiprocessing import resource_tracker

        # Starting either tracker clears the mask, so start them first.
        resource_tracker.ensure_running()
        loky.backend.resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def _watch_parent(parent_pid: int) -> None:
    """Exit this worker when the process `parent_pid` ends, even if it is killed."""

    def wait_for_parent() -> None:
        psutil.Process(parent_pid).wait()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
