"""Runs tasks on a Dask cluster."""

import logging
import pickle
import sys
import threading
import uuid
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from importlib import metadata
from typing import Any

import dask
import distributed

from lusi_engine.cache.disk import hash_installed_code
from lusi_engine.errors import ComponentError, LusiError
from lusi_engine.workers.transport import (
    PickledValue,
    TaskManifest,
    TaskPacker,
    execute_task,
    release_session,
)

_WORKER_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 2
_VERSIONED_LIBRARIES = (
    "attrs",
    "cloudpickle",
    "numpy",
    "pandas",
    "pillow",
    "pyarrow",
    "scikit-learn",
    "scipy",
    "torch",
)
_MAX_CACHED_ARGUMENTS = 8
# Large arguments deliberately go through the scheduler, because scattered data is lost when its worker dies.
_CLIENT_SETTINGS = {"distributed.admin.large-graph-warning-threshold": "1TB"}


class Cluster:
    """A session on a Dask cluster, through the `distributed.Client` `client`."""

    def __init__(self, client: Any) -> None:
        self.client, self.session = client, uuid.uuid4().hex
        self._argument_futures: OrderedDict[str, Any] = OrderedDict()
        self._lock = threading.Lock()
        self._has_timed_out = False  # After a wait for workers times out, later tasks fail without waiting.

    def list_slots(self) -> list[str]:
        """Return the address of each worker, repeated once per thread."""
        self._wait_for_workers()
        return [address for address, threads in self.client.nthreads().items() for _ in range(threads)]

    def map_calls[T](self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]]) -> Iterator[T]:
        tasks = [(function, *call) for call in calls]
        packer, max_pending = TaskPacker(self.session, tasks), 2 * len(self.list_slots())
        pending: deque[Any] = deque()
        try:
            for task in tasks:
                pending.append(self._submit_task(*packer.pack_task(task)))
                if len(pending) > max_pending:
                    yield pickle.loads(self._wait_for_result(pending.popleft()))
            while pending:
                yield pickle.loads(self._wait_for_result(pending.popleft()))
        finally:
            pending.clear()  # Dask cancels futures that are no longer referenced.

    def make_executors(self) -> list[Callable[[TaskManifest, list[PickledValue]], bytes]]:
        """Return one executor per slot.

        It runs a task on that worker, or on another if that worker has died.
        """
        return [partial(self._run_on_worker, address) for address in self.list_slots()]

    def _run_on_worker(self, address: str, manifest: TaskManifest, pickles: list[PickledValue]) -> bytes:
        return self._wait_for_result(
            self._submit_task(manifest, pickles, workers=[address], allow_other_workers=True)
        )

    def _wait_for_result(self, future: Any) -> bytes:
        try:
            while not future.done():
                with suppress(TimeoutError):
                    return future.result(timeout=_POLL_SECONDS)
                self._wait_for_workers()
            return future.result()
        except distributed.KilledWorker:
            raise ComponentError(
                "Each worker that ran the task died. It may need more memory than the workers have."
            ) from None
        except distributed.CancelledError as error:
            raise ComponentError(f"The cluster cancelled the task: {error}") from None

    def _wait_for_workers(self) -> None:
        """Wait for at least one worker, which may be restarting, or raise `LusiError`.

        Dask itself would wait forever.
        """
        if self._has_timed_out and not self.client.nthreads():
            raise self._make_no_workers_error()
        try:
            self.client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            self._has_timed_out = True
            raise self._make_no_workers_error() from None
        self._has_timed_out = False

    def _make_no_workers_error(self) -> LusiError:
        return LusiError(
            f"The scheduler has no workers. Start one: dask worker {self.client.scheduler.address}"
        )

    def _submit_task(self, manifest: TaskManifest, pickles: list[PickledValue], **placement: Any) -> Any:
        contents = [
            self._upload_argument(pickled) if pickled.name else pickled.content for pickled in pickles
        ]
        task = partial(_verify_and_execute_task, _get_versions(), manifest)
        return self.client.submit(task, *contents, key=_make_task_key("task"), **placement)

    def _upload_argument(self, pickled: PickledValue) -> Any:
        """Return a future of the pickled bytes, which each worker fetches only once, even across batches."""
        with self._lock:
            if pickled.name not in self._argument_futures:
                self._argument_futures[pickled.name] = self.client.submit(
                    bytes, pickled.content, key=_make_task_key("argument")
                )
            self._argument_futures.move_to_end(pickled.name)
            if len(self._argument_futures) > _MAX_CACHED_ARGUMENTS:
                self._argument_futures.popitem(last=False)
            return self._argument_futures[pickled.name]

    def release_session(self) -> None:
        self._argument_futures.clear()
        if self.client.status == "running":
            with suppress(OSError):
                self.client.run(release_session, self.session, on_error="ignore")


@contextmanager
def connect_cluster(scheduler: Any, worker_count: int | None) -> Iterator[Cluster]:
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_CLIENT_SETTINGS))
        if scheduler == "local":
            local = stack.enter_context(start_local_cluster(worker_count))
            yield Cluster(stack.enter_context(_connect_client(local.scheduler_address)))
        else:
            is_client = isinstance(scheduler, distributed.Client)
            cluster = Cluster(scheduler if is_client else stack.enter_context(_connect_client(scheduler)))
            stack.callback(cluster.release_session)
            yield cluster


def start_local_cluster(worker_count: int | None = None) -> Any:
    """Start single-threaded workers that listen on loopback only.

    Fits enforce the memory budget themselves.
    """
    return distributed.LocalCluster(
        n_workers=worker_count or dask.system.CPU_COUNT,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        memory_limit=0,
        silence_logs=logging.CRITICAL,
    )


def _connect_client(address: Any) -> Any:
    try:
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise LusiError(
            f"Cannot reach the scheduler {address!r}: {error}. Give tcp://HOST:PORT, or `local`."
        ) from None


@cache
def _get_versions() -> dict[str, str]:
    """Return the versions of Python and of libraries that affect results or pickles, and source hashes."""
    versions = {"Python": f"{sys.version_info.major}.{sys.version_info.minor}"}
    for name in _VERSIONED_LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            # PyTorch appends its device after a plus sign.
            versions[name] = metadata.version(name).partition("+")[0]
    return versions | {package: f"source {digest[:12]}" for package, digest in hash_installed_code().items()}


def _verify_and_execute_task(versions: dict[str, str], manifest: TaskManifest, *contents: bytes) -> bytes:
    """Execute a task if this worker has the client's `versions`.

    Other code would cache different results under the same key.
    """
    for name, expected in versions.items():
        if (actual := _get_versions().get(name, expected)) != expected:
            raise LusiError(
                f"A worker has another version of {name}: {actual}, not {expected}. "
                "Install the same one there, and restart the worker."
            )
    return execute_task(manifest, *contents)


def _make_task_key(prefix: str) -> str:
    return f"lusi_{prefix}-{uuid.uuid4().hex}"
