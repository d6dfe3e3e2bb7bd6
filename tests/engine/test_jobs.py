import json
import os

import numpy as np
import psutil
import pytest
from threadpoolctl import threadpool_limits

from lusi_engine import ComponentError, Dataset, LusiError, Rows
from lusi_engine.workers import jobs, spread
from lusi_engine.workers.jobs import TaskQueue
from lusi_plugins.linear.machine import LinearMachine
from lusi_plugins.lusi.classifier import LUSI
from lusi_plugins.solvers.exact import Constrained


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(jobs, "_get_cpu_count", lambda: 2)
    with threadpool_limits(2):
        yield


def test_parallel_jobs_match_sequential_results_and_divide_cores(project, two_cores):
    project.append_text('[nodes.lusi]\nuse = "classifier.lusi"\nkernel = { use = "kernel.rbf" }')
    project.append_text("[sweep.grid]\nnear.shift = [0, 1]")
    settings = {"comparison.classifiers": ["near", "lusi"]}
    expected = project.compute_scores(settings)
    project.take_events("fit")
    assert project.compute_scores(settings, jobs=2) == expected
    assert len(workers := project.get_worker_pids("fit")) == 2
    assert {event["threads"] for event in project.read_events("fit")} == {1}
    assert not any(map(psutil.pid_exists, workers))


def test_by_default_short_work_starts_no_process(project, two_cores, monkeypatch):
    monkeypatch.setattr(jobs.time, "perf_counter", iter(np.arange(0, 10, 0.01)).__next__)
    assert project.run_command("run", project.path)[0] == 0
    assert not project.get_worker_pids("fit")


def test_by_default_long_work_starts_workers(project, two_cores, monkeypatch):
    expected = project.compute_scores()
    project.take_events("fit")
    monkeypatch.setattr(jobs, "_estimate_task_seconds", lambda _: 60)
    assert (
        project.strip_timings(json.loads(project.run_command("run", project.path, "--json")[1])["results"])
        == expected
    )
    assert len({event["pid"] for event in project.read_events("fit")}) == 2
    assert {event["threads"] for event in project.read_events("fit")[1:]} == {1}


def test_memory_budget_limits_worker_count(two_cores, monkeypatch):
    monkeypatch.setenv("LUSI_MEMORY_GB", "8")
    small, large = (Dataset.of(Rows(np.zeros((n, 1))), np.arange(n) % 2) for n in (2000, 15_000))
    exact = LUSI(solver=Constrained())
    assert [jobs._compute_max_workers([(print, exact, data)]) for data in (small, large)] == [2, 1]
    assert jobs._compute_max_workers([(print, LinearMachine(), large)]) == 2


@pytest.mark.parametrize(
    ("failure_mode", "error_type", "message"),
    [
        ("refuses", LusiError, "^near: It cannot be done.$"),
        ("raises", ComponentError, r"near: ZeroDivisionError: .*toy\.py:\d+"),
        ("exits", ComponentError, "near: SystemExit"),
    ],
)
def test_failed_fit_does_not_affect_other_fits(project, failure_mode, error_type, message):
    with pytest.raises(error_type, match=message) as caught:
        project.run_pipeline({"near.failure_mode": failure_mode})
    failed, other = project.strip_timings(caught.value.results["results"])
    assert (failed["error"], other) == (None, project.compute_scores()[1])


def test_a_process_that_dies_once_is_replaced(project):
    assert project.compute_scores({"near.failure_mode": "dies once"}, jobs=2) == project.compute_scores()
    assert (project.directory / "death.done").exists()


def test_crashing_fit_does_not_affect_other_fits(project):
    holdout = {"comparison.split": {"use": "split.holdout"}}
    with pytest.raises(ComponentError, match="near: Its process died") as caught:
        project.run_pipeline(holdout | {"near.failure_mode": "dies"}, jobs=2)
    assert project.strip_timings(caught.value.results["results"])[1] == project.compute_scores(holdout)[1]


def test_failed_node_does_not_affect_other_nodes_or_calls(project):
    project.append_text('[nodes.echo]\nuse = "evaluate.echo"\nvalues = [-1, 4]')
    status, out, error = project.run_command("run", project.path)
    assert (status, error) == (2, "error: echo: -1.0 has no root.\n")
    assert "other" in out
    assert len(project.read_events("root")) == 1


def test_workers_take_entire_groups_then_steal_tasks():
    task_queue = TaskQueue(dict(enumerate("abababbbbb")))
    first, second = task_queue.iterate_worker_tasks(), task_queue.iterate_worker_tasks()
    assert [next(first), next(second), next(first), next(first)] == [0, 1, 2, 4]
    assert [next(first), *second, *first] == [7, 3, 5, 6, 9, 8]


def test_parallel_map_on_threads_is_ordered_and_lazy(two_cores):
    calls = ((index, 2) for index in range(100))
    results = spread(pow, calls)
    assert [next(results) for _ in range(3)] == [0, 1, 4]
    assert len(list(calls)) > 90
    results.close()
    assert list(spread(os.getpid, [()])) == [os.getpid()]
