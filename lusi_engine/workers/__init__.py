"""Parallel execution on this process's threads, in worker processes, or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from lusi_engine.errors import LusiError
from lusi_engine.linalg import map_lazily

if TYPE_CHECKING:
    from lusi_engine.workers.cluster import Cluster

__all__ = ["get_active_cluster", "on_cluster", "spread"]


_active_cluster: ContextVar[Cluster | None] = ContextVar("cluster", default=None)


def spread[T](function: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> Iterator[T]:
    """Map `function` over `calls` in parallel, in order, with a bounded number of pending results.

    The calls run on this process's threads or, inside `on_cluster`, on Dask workers. On a cluster, an
    argument that is the same object in several calls is sent to each worker once.

    Parameters
    ----------
    function : callable
        Must be pure, because a call may run twice.
    calls : iterable of tuple
        The positional arguments of each call.

    Returns
    -------
    iterator
        `function(*call)` for each call.

    Examples
    --------
    >>> list(spread(pow, [(2, 3), (3, 2)]))
    [8, 9]
    """
    if (cluster := get_active_cluster()) is None:
        return map_lazily(lambda call: function(*call), calls)
    return cluster.map_calls(function, list(calls))


def get_active_cluster() -> Cluster | None:
    return _active_cluster.get()


@contextmanager
def on_cluster(scheduler: Any, workers: int | None = None) -> Iterator[None]:
    """Run the parallel work of the `with` block on a Dask cluster.

    Parameters
    ----------
    scheduler : str, distributed.Client or None
        A scheduler's address, a client, or "local" to start a cluster on this machine. With None, the work
        stays in this process.
    workers : int, optional
        The number of processes for "local". By default, one per CPU core.

    Examples
    --------
    >>> with on_cluster("local", workers=2):
    ...     model = LUSIClassifier().fit(X, y)
    """
    if scheduler is None:
        yield
        return
    try:
        from lusi_engine.workers.cluster import connect_cluster
    except ModuleNotFoundError as error:
        raise LusiError(f"A scheduler needs Dask: pip install 'lusi-engine[dask]' ({error}).") from None
    with connect_cluster(scheduler, workers) as cluster:
        token = _active_cluster.set(cluster)
        try:
            yield
        finally:
            _active_cluster.reset(token)
