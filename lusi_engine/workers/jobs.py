"""Runs independent tasks in this process, in worker processes or on a cluster, with identical results.

Tasks that have work in common are scheduled on the same worker where possible, so that it can be memoised.
"""

import pickle
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any

lazy from joblib import cpu_count
lazy from threadpoolctl import threadpool_limits

from lusi_engine import limits
from lusi_engine.data.dataset import Dataset
from lusi_engine.kinds import Classifier, Failure
from lusi_engine.linalg import limit_blas_threads
from lusi_engine.workers import get_active_cluster
from lusi_engine.workers.transport import PickledValue, TaskManifest, TaskPacker, TaskTuple
lazy from lusi_engine.workers.processes import WorkerProcess

TaskExecutor = Callable[[TaskManifest, list[PickledValue]], bytes]

_IMPORT_SECONDS = 1.5  # Subtracted from the slowest task's duration, which may include imports.
_MIN_PARALLEL_SECONDS = 3.0  # With less work remaining, a new process would barely start before it ends.
_PROCESS_BYTES = 2**29
_MIN_DISTRIBUTED_ROWS = 100_000


class TaskQueue:
    """A work-stealing queue.

    A worker takes an entire group of tasks or, if none is left, half of the longest queue.
    """

    def __init__(self, group_keys: Mapping[int, Hashable]) -> None:
        grouped: dict[Hashable, list[int]] = {}
        for task, group_key in group_keys.items():
            grouped.setdefault(group_key, []).append(task)
        self._unassigned_groups = deque(grouped.values())
        self._worker_queues: list[deque[int]] = []
        self._pending_count = len(group_keys)
        self._lock = threading.Lock()

    def __len__(self) -> int:
        """Return the number of tasks that have not started."""
        return self._pending_count

    def iterate_worker_tasks(self) -> Iterator[int]:
        """Yield the task indices for one worker, choosing each on demand."""
        worker_queue: deque[int] = deque()
        with self._lock:
            self._worker_queues.append(worker_queue)
        while (task := self._take_task(worker_queue)) is not None:
            yield task

    def clear(self) -> None:
        with self._lock:
            self._pending_count = 0

    def _take_task(self, worker_queue: deque[int]) -> int | None:
        with self._lock:
            if not self._pending_count:
                return None
            if not worker_queue and self._unassigned_groups:
                worker_queue.extend(self._unassigned_groups.popleft())
            elif not worker_queue:
                busiest = max(self._worker_queues, key=len)
                worker_queue.extendleft([busiest.pop() for _ in range((len(busiest) + 1) // 2)])
            self._pending_count -= 1
            return worker_queue.popleft()


class TaskRunner:
    """Runs tasks in `process_count` processes.

    With None, workers start only if the remaining work is long enough.
    """

    def __init__(self, process_count: int | None) -> None:
        self.process_count, self._session = process_count, uuid.uuid4().hex
        self._workers: list[WorkerProcess] = []
        self._threads_per_worker = 0

    def run_tasks(
        self, tasks: Sequence[TaskTuple], group_keys: Sequence[Hashable]
    ) -> Generator[tuple[int, Any]]:
        """Yield the index and the result or `Failure` of each task as it ends.

        Tasks with equal `group_keys` have work in common.
        """
        guarded_tasks = [(_call_guarded, *task) for task in tasks]
        cluster = get_active_cluster()
        # A large fit runs in this process and distributes its sums. On a worker it would occupy a slot while
        # waiting for other workers.
        distributed_indices = [
            index for index, task in enumerate(tasks) if cluster and _is_distributed_fit(task)
        ]
        yield from ((index, _call_guarded(*tasks[index])) for index in distributed_indices)
        pending_indices = set(range(len(tasks))).difference(distributed_indices)
        task_queue = TaskQueue({index: group_keys[index] for index in sorted(pending_indices)})
        completed: SimpleQueue[tuple[int, Any]] = SimpleQueue()

        def start_executors(executors: Sequence[TaskExecutor]) -> None:
            packer = TaskPacker(cluster.session if cluster else self._session, guarded_tasks)
            for executor in executors[: len(task_queue)]:
                threading.Thread(
                    target=_feed_executor,
                    args=(executor, packer, guarded_tasks, task_queue, completed),
                    daemon=True,
                ).start()

        remaining_count = len(pending_indices)
        try:
            if cluster:
                start_executors(cluster.make_executors())
            elif (process_count := min(self.process_count or 1, remaining_count)) > 1:
                start_executors(self._start_workers(process_count, process_count))
            else:
                for result in self._run_in_process(tasks, task_queue, start_executors):
                    completed.put(result)
                    while not completed.empty():
                        remaining_count -= 1
                        yield completed.get()
            for _ in range(remaining_count):
                yield completed.get()
        finally:
            task_queue.clear()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def _run_in_process(
        self,
        tasks: Sequence[TaskTuple],
        task_queue: TaskQueue,
        start_executors: Callable[[Sequence[TaskExecutor]], None],
    ) -> Iterator[tuple[int, Any]]:
        """Run tasks in this process, and start workers once the durations show that they would help."""
        durations: list[float] = []
        may_start_workers = self.process_count is None
        with ExitStack() as stack:
            for index in task_queue.iterate_worker_tasks():
                start_time = time.perf_counter()
                result = _call_guarded(*tasks[index])
                durations.append(time.perf_counter() - start_time)
                if (
                    may_start_workers
                    and len(task_queue) > 1
                    and _estimate_task_seconds(durations) * len(task_queue) > _MIN_PARALLEL_SECONDS
                ):
                    may_start_workers = False
                    if (process_count := min(_compute_max_workers(tasks), len(task_queue))) > 1:
                        start_executors(self._start_workers(process_count - 1, process_count))
                        stack.enter_context(threadpool_limits(self._threads_per_worker))
                        stack.enter_context(limit_blas_threads(self._threads_per_worker))
                yield index, result

    def _start_workers(self, worker_count: int, process_count: int) -> Sequence[TaskExecutor]:
        with limit_blas_threads() as threads:
            threads_per_worker = max(1, min(threads, _get_cpu_count()) // process_count)
        if threads_per_worker != self._threads_per_worker:
            self.close()
        self._threads_per_worker = threads_per_worker
        self._workers += [WorkerProcess(threads_per_worker) for _ in range(worker_count - len(self._workers))]
        return self._workers[:worker_count]


def _feed_executor(
    executor: TaskExecutor,
    packer: TaskPacker,
    tasks: Sequence[TaskTuple],
    task_queue: TaskQueue,
    completed: SimpleQueue[tuple[int, Any]],
) -> None:
    for index in task_queue.iterate_worker_tasks():
        try:
            result = pickle.loads(executor(*packer.pack_task(tasks[index])))
        except BaseException as error:  # The main thread blocks until every task has a result.
            result = Failure.from_exception(error)
        completed.put((index, result))


def _call_guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, or a `Failure` if it raises."""
    try:
        with limit_blas_threads():
            return function(*arguments)
    except (Exception, SystemExit) as error:
        return Failure.from_exception(error)


def _estimate_task_seconds(durations: list[float]) -> float:
    """Return the mean of `durations`, excluding the estimated import time."""
    return (sum(durations) - min(max(durations), _IMPORT_SECONDS)) / len(durations)


def _get_datasets(task: TaskTuple) -> list[Dataset]:
    return [part for part in task if isinstance(part, Dataset)]


def _is_distributed_fit(task: TaskTuple) -> bool:
    return any(data.shards or len(data) >= _MIN_DISTRIBUTED_ROWS for data in _get_datasets(task))


def _compute_max_workers(tasks: Sequence[TaskTuple]) -> int:
    """Return the number of worker processes that the CPU count and the memory budget allow for `tasks`."""
    return min(
        _get_cpu_count(),
        limits.get_memory_budget() // (_PROCESS_BYTES + max(map(_estimate_task_bytes, tasks))),
    )


def _estimate_task_bytes(task: TaskTuple) -> int:
    """Return the bytes of the data of `task`, plus those of its most memory-intensive fit."""
    classifiers = [part for part in task if isinstance(part, Classifier)]
    return sum(
        data.rows.values.nbytes
        + max(
            (
                classifier.estimate_memory(data.total_rows, len(data.rows.columns))
                for classifier in classifiers
            ),
            default=0,
        )
        for data in _get_datasets(task)
    )


def _get_cpu_count() -> int:
    return int(cpu_count())
