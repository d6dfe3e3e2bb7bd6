"""Runs the `evaluate` nodes of a pipeline, once for each run of its sweep.

The nodes use one session, which loads each data set once and computes each distinct call once.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import attrs

from lusi_engine.cache.disk import CacheDirectory, select_third_party_packages
from lusi_engine.cache.memoisation import FingerprintError, enable_memoisation
from lusi_engine.component import Component
from lusi_engine.data.dataset import Dataset
from lusi_engine.errors import ComponentError, LusiError
from lusi_engine.kinds import Data, Evaluate, Failure, Metric
from lusi_engine.pipeline.document import read_pipeline_document
from lusi_engine.pipeline.resolve import Pipeline, SweepPoint, resolve_pipeline
from lusi_engine.plugins.hooks import notify_observers
from lusi_engine.plugins.registry import Registry
from lusi_engine.progress import track_progress
from lusi_engine.results import Results, Table
from lusi_engine.running.result_cache import CallFingerprinter, ResultCache, call_with_dependencies
from lusi_engine.running.sweep_results import CompletedRun, join_runs, select_winners
from lusi_engine.workers import on_cluster
from lusi_engine.workers.jobs import TaskRunner

FAILURES_TABLE = "failures"

_MAX_DISPLAYED_FAILURES = 20


@attrs.frozen(eq=False)
class PendingCall:
    title: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    key: str | None  # None if the call has no fingerprint, so that its result cannot be reused.
    packages: frozenset[str]  # The top-level packages that define its function and arguments.

    @property
    def component_label(self) -> str:
        """The label of the first component among the arguments, such as the classifier to fit."""
        return next((part.label for part in self.arguments if isinstance(part, Component)), "")


class RunSession:
    """The data sets, results and workers that are common to all nodes of one run."""

    def __init__(
        self, registry: Registry, jobs: int | None = 1, cache_directory: CacheDirectory | None = None
    ) -> None:
        self._registry, self._task_runner, self._fingerprinter = (
            registry,
            TaskRunner(jobs),
            CallFingerprinter(),
        )
        self.cache = (
            None if cache_directory is None else ResultCache(cache_directory, registry, self.load_data)
        )
        self.computed_count = self.reused_count = 0
        self._datasets: dict[str, Dataset] = {}
        self._outcomes: dict[str | PendingCall, Any] = {}

    def load_data(self, data: Data) -> Dataset:
        key = _compute_call_key(self._fingerprinter, data) or str(id(data))
        if key not in self._datasets:
            if not isinstance(loaded := data.load(), Dataset):
                raise ComponentError(f"{data.describe()} must return a Dataset from `load`.")
            self._datasets[key] = loaded
        return self._datasets[key]

    def prepare_calls(
        self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]], title: str
    ) -> list[PendingCall]:
        fingerprinter = self.cache.fingerprinter if self.cache else self._fingerprinter
        planned = []
        for call in calls:
            fingerprinter.packages.clear()
            key = _compute_call_key(fingerprinter, (function, call))
            planned.append(PendingCall(title, function, tuple(call), key, frozenset(fingerprinter.packages)))
        return planned

    def run_calls(self, calls: Sequence[PendingCall], title: str) -> list[Any]:
        """Return the result or `Failure` of each call. Equal calls are computed once per run."""
        distinct = {call.key or call: call for call in calls}
        missing = [
            call
            for key, call in distinct.items()
            if not (key in self._outcomes or self._restore_from_cache(call))
        ]
        if missing:
            for call, outcome in track_progress(self._compute_calls(missing), title, len(missing)):
                self.computed_count += 1
                self._record_outcome(call, outcome, cached=False)
        return [self._outcomes[call.key or call] for call in calls]

    def close(self) -> None:
        self._task_runner.close()
        if self.cache:
            self.cache.evict_entries()

    def _restore_from_cache(self, call: PendingCall) -> bool:
        if self.cache is None or call.key is None:
            return False
        try:
            result = self.cache.load_result(call.key)
        except KeyError:
            return False
        self.reused_count += 1
        self._record_outcome(call, result, cached=True)
        return True

    def _record_outcome(self, call: PendingCall, outcome: Any, cached: bool) -> None:
        self._outcomes[call.key or call] = outcome
        details = {"title": call.title, "arguments": call.arguments, "result": outcome, "cached": cached}
        notify_observers(self._registry.manager, "lusi_call_finished", **details)

    def _compute_calls(self, calls: Sequence[PendingCall]) -> Iterator[tuple[PendingCall, Any]]:
        tasks = [(call.function, *call.arguments) for call in calls]
        if self.cache:
            watched_packages = {
                packages: select_third_party_packages(packages, self._registry)
                for packages in {call.packages for call in calls}
            }
            tasks = [
                (call_with_dependencies, watched_packages[call.packages], call.function, *call.arguments)
                for call in calls
            ]
        # Calls that differ only in their components use the same rows, so they are grouped for memoisation.
        data_arguments = (
            [part for part in call.arguments if not isinstance(part, Component)] for call in calls
        )
        with closing(
            self._task_runner.run_tasks(
                tasks, [_compute_call_key(self._fingerprinter, parts) for parts in data_arguments]
            )
        ) as completed:
            for index, outcome in completed:
                call = calls[index]
                if self.cache and not isinstance(outcome, Failure):
                    outcome, dependencies = outcome
                    if call.key:
                        self.cache.store_result(
                            call.key, f"{call.title} {call.component_label}".strip(), outcome, dependencies
                        )
                yield call, outcome


@attrs.define
class NodeContext:
    """The `Context` implementation that is passed to one `evaluate` node."""

    session: RunSession
    reporting: bool = False
    validating: bool = False
    selection_metric: Metric | None = None
    failures: list[Failure] = attrs.Factory(list)

    def load(self, data: Data) -> Dataset:
        return self.session.load_data(data)

    def compute[T](self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]], title: str) -> list[T]:
        outcomes = self._run_calls(self.session.prepare_calls(function, calls, title), title)
        for failure in (outcome for outcome in outcomes if isinstance(outcome, Failure)):
            raise failure.to_exception()
        return outcomes

    def try_compute[T](
        self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]], title: str
    ) -> list[T | Failure]:
        outcomes = self._run_calls(planned := self.session.prepare_calls(function, calls, title), title)
        for call, outcome in zip(planned, outcomes, strict=True):
            if isinstance(outcome, Failure):
                self.failures.append(outcome.add_prefix(call.component_label))
        return outcomes

    def _run_calls(self, calls: list[PendingCall], title: str) -> list[Any]:
        return self.session.run_calls(calls, title)


class CallsPlanned(BaseException):
    """Interrupts a node at its first batch of calls.

    It is not an `Exception`, so that nodes do not catch it.
    """

    def __init__(self, calls: list[PendingCall]) -> None:
        self.calls = calls


class PlanningContext(NodeContext):
    """Collects the calls that a node would compute, so that those of many nodes can run as one batch."""

    def _run_calls(self, calls: list[PendingCall], title: str) -> list[Any]:
        raise CallsPlanned([call for call in calls if call.key])


def _compute_call_key(fingerprinter: CallFingerprinter, value: Any) -> str | None:
    with suppress(FingerprintError):
        return fingerprinter.hash_value(value)
    return None


@attrs.frozen
class RunOutcome:
    """The results of a pipeline run, its failures, and status messages for the user."""

    results: Results
    failures: tuple[Failure, ...]
    messages: tuple[str, ...]

    def require_results(self) -> Results:
        """Return the results, or raise if anything failed.

        The exception's `results` attribute has the partial results.
        """
        if not self.failures:
            return self.results
        messages = [failure.message for failure in self.failures]
        if len(messages) > 1:
            messages = [f"{len(messages)} failures", *messages[:_MAX_DISPLAYED_FAILURES]]
        worst_failure = min(self.failures, key=lambda failure: failure.is_user_error)
        error = attrs.evolve(worst_failure, message="\n".join(messages)).to_exception()
        error.results = self.results  # type: ignore[attr-defined]
        raise error


def run_pipeline(
    path: str | PathLike[str],
    settings: Mapping[str, Any] | None = None,
    *,
    jobs: int | None = None,
    cache: bool = False,
    scheduler: Any = None,
    out: str | PathLike[str] | None = None,
    plugins: Iterable[Path | str] = (),
) -> Results:
    """Run the `evaluate` nodes of a pipeline file, as `lusi run` does.

    Parameters
    ----------
    path : str or path-like
        The pipeline's TOML file.
    settings : mapping of str to object, optional
        Overrides by "NODE.KEY", as with `--set`.
    jobs : int, optional
        The number of processes. By default the work stays in this process or, with `scheduler="local"`, uses
        one per CPU core.
    cache : bool, default=False
        Whether to read and write the disk cache of results.
    scheduler : str or distributed.Client, optional
        A Dask scheduler's address, a client, or "local".
    out : str or path-like, optional
        The output directory for the HTML report, the tables and the fitted models.
    plugins : iterable of str or Path, default=()
        Plugin files to load in addition to those that the pipeline lists, as with `--plugin`.

    Returns
    -------
    Results
        The tables and conclusions of all nodes. `results["results"]` is the list of rows of the main table.

    Raises
    ------
    LusiError
        If the pipeline or its data is invalid.
    ComponentError
        If a component fails. After a failed fit the others still run, and either exception has their results
        in its `results` attribute.

    Examples
    --------
    >>> results = run_pipeline("pipelines/baselines.toml", {"comparison.split.folds": 3})
    >>> errors = {row["classifier"]: row["error"] for row in results["results"]}
    """
    pipeline = resolve_pipeline(read_pipeline_document(Path(path), plugins).apply_settings(settings or {}))
    jobs = 1 if jobs is None and scheduler is None else jobs
    return execute_pipeline(pipeline, jobs=jobs, cache=cache, scheduler=scheduler, out=out).require_results()


def execute_pipeline(
    pipeline: Pipeline,
    *,
    jobs: int | None = None,
    cache: bool = False,
    scheduler: Any = None,
    out: str | PathLike[str] | None = None,
) -> RunOutcome:
    """Run a resolved `pipeline` and collect its failures.

    With `jobs=None`, workers start only if the work is long.
    """
    names = [name for name, node in pipeline.nodes.items() if isinstance(node, Evaluate)]
    if not names:
        raise LusiError(f"{pipeline.document.path} has no node of the kind 'evaluate', so nothing would run.")
    if jobs is not None and jobs < 1:
        raise LusiError(f"--jobs must be at least 1, not {jobs}.")
    if out is not None:
        from lusi_engine import report

        report.prepare_output_directory(Path(out), pipeline)
    session = RunSession(pipeline.registry, jobs, CacheDirectory.from_environment() if cache else None)
    runner = _PipelineRunner(pipeline, session, reporting=out is not None)
    with on_cluster(scheduler, jobs), enable_memoisation(), closing(session):
        notify_observers(pipeline.registry.manager, "lusi_run_started", pipeline=pipeline)
        results = runner.run_nodes(names)
    notify_observers(pipeline.registry.manager, "lusi_run_finished", pipeline=pipeline, results=results)
    failures, messages = list(runner.failures), _describe_cache_use(session)
    if out is not None:
        try:
            messages.append(f"Wrote {report.write_report(Path(out), pipeline, results)}")
        except (LusiError, OSError) as error:
            failures.append(Failure(str(error), is_user_error=isinstance(error, LusiError)))
    return RunOutcome(results, tuple(failures), tuple(messages))


class _PipelineRunner:
    def __init__(self, pipeline: Pipeline, session: RunSession, reporting: bool) -> None:
        self.pipeline, self.session, self.reporting = pipeline, session, reporting
        self.validating = pipeline.pick is not None
        self.failures: dict[Failure, dict[str, Any]] = {}  # The row of each failure in the results.

    def run_nodes(self, names: list[str]) -> Results:
        if points := self.pipeline.points:
            self._compute_sweep_calls([point.nodes[name] for name in names for point in points])
            parts = [self._run_sweep(name) for name in names]
        else:
            point = SweepPoint({}, self.pipeline.nodes)
            parts = [self._run_node(name, point, self.reporting).results for name in names]
        if self.failures:
            parts.append(Results((Table(FAILURES_TABLE, list(self.failures.values())),)))
        return Results.join(parts)

    def _compute_sweep_calls(self, nodes: list[Any]) -> None:
        """Compute the calls of all `nodes` in one batch, to keep workers busy and group fits by rows."""
        calls: dict[str | None, PendingCall] = {}
        for node in nodes:
            try:
                node.run(
                    PlanningContext(self.session, False, self.validating, self.pipeline.selection_metric)
                )
            except CallsPlanned as planned:
                calls |= {call.key: call for call in planned.calls if call.key not in calls}
            except Exception:  # The node's actual run raises it again and reports it.
                continue
        self.session.run_calls(list(calls.values()), "sweep")

    def _run_sweep(self, name: str) -> Results:
        runs = [self._run_node(name, point, reporting=False) for point in self.pipeline.points]
        results, reported_point = join_runs(runs), runs[0].point
        if self.pipeline.pick or any(run.results.fold_scores for run in runs):
            selection_results, reported_point = select_winners(
                name, runs, self.pipeline.pick, self.pipeline.selection_metric
            )
            results = Results.join([results, selection_results])
        if self.reporting:
            report_results = self._run_node(name, reported_point, reporting=True, should_notify=False).results
            note = Table(
                "results", [], notes=(f"The figures and models are those of {reported_point}.",), node=name
            )
            # Drop the conclusions of the single run: its test scores ignore the selection bias of the sweep.
            figures = tuple(
                element for element in report_results.exhibits if element not in report_results.findings
            )
            results = Results.join([results, attrs.evolve(report_results, tables=(note,), exhibits=figures)])
        return results

    def _run_node(
        self, name: str, point: SweepPoint, reporting: bool, should_notify: bool = True
    ) -> CompletedRun:
        node: Any = point.nodes[name]
        context = NodeContext(self.session, reporting, self.validating, self.pipeline.selection_metric)
        try:
            if not isinstance(results := node.run(context), Results):
                context.failures.append(Failure(f"{node.describe()} must return Results from `run`."))
                results = Results()
        except Exception as error:
            context.failures.append(Failure.from_exception(error).add_prefix(name))
            results = Results()
        for failure in context.failures:
            row = {"node": name, **point.columns, "message": failure.message}
            self.failures[failure.add_prefix(str(point))] = row
        if should_notify:
            details = {"node": node, "settings": point.columns, "results": results}
            notify_observers(self.pipeline.registry.manager, "lusi_node_finished", **details)
        return CompletedRun(point, results)


def _describe_cache_use(session: RunSession) -> list[str]:
    messages = []
    if session.reused_count:
        total = session.reused_count + session.computed_count
        messages.append(
            f"{session.reused_count:,} of {total:,} results came from the cache, with their timings."
        )
    if session.cache and session.cache.write_error:
        messages.append(f"Some results were not cached: {session.cache.write_error}.")
    return messages
