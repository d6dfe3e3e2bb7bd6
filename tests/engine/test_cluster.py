"""Tests against a real Dask cluster of processes, on loopback."""

import json
import os
import uuid

import numpy as np
import psutil
import pytest

from lusi_engine import ComponentError, LusiError
from lusi_engine.workers import on_cluster, spread

distributed = pytest.importorskip("distributed")

STREAMED = {"points.in_memory_rows": 30}
NYSTROM = {"solver": {"use": "solver.nystrom", "centres": 30}, "kernel": {"use": "kernel.rbf"}, "gamma": 0.1}


@pytest.fixture(scope="module")
def cluster():
    from lusi_engine.workers.cluster import start_local_cluster

    with start_local_cluster(2) as cluster:
        yield cluster


@pytest.fixture
def address(cluster):
    cluster.wait_for_workers(2, timeout=120)
    return cluster.scheduler_address


def test_cluster_listens_on_loopback_only_without_dashboard(cluster):
    processes = [psutil.Process(), *(psutil.Process(nanny.pid) for nanny in cluster.workers.values())]
    sockets = [
        socket for process in processes for socket in process.net_connections() if socket.status == "LISTEN"
    ]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
    assert not cluster.scheduler.http_application.applications


def test_a_sweep_with_a_local_plugin_gives_the_local_results(project, address):
    project.append_text('[sweep]\npick = "brier"\ngrid = { near.sharpness = [0.1, 1, 10] }')
    remote = project.run_pipeline(scheduler=address)
    assert len(project.get_worker_pids("fit")) == 2
    assert os.getpid() not in {event["pid"] for event in project.read_events("fit")}
    local = project.run_pipeline()
    assert project.strip_timings(remote["results"]) == project.strip_timings(local["results"])
    assert remote["winners"] == local["winners"]


def test_workers_get_an_edited_helper(project, address):
    before = project.compute_scores(scheduler=address)
    project.replace_text("toy_helpers.py", "/ 2", "/ 3")
    assert before != project.compute_scores(scheduler=address) == project.compute_scores()


def test_workers_get_a_helper_package(project, address):
    (package := project.directory / "toy_parts" / "inner").mkdir(parents=True)
    (project.directory / "toy_helpers.py").rename(package / "shapes.py")
    (package / "__init__.py").write_text("from .shapes import compute_similarity")
    project.replace_text("toy.py", "import toy_helpers", "import toy_parts.inner as toy_helpers")
    assert project.compute_scores(scheduler=address) == project.compute_scores()


def test_the_sums_of_a_streamed_fit_in_a_fold_go_to_workers(project, address):
    remote = project.compute_scores(STREAMED, scheduler=address)
    readers = [event["pid"] for event in project.read_events("read")]
    assert len(readers) == 6 * 6
    assert os.getpid() not in readers
    assert remote == project.compute_scores(STREAMED)


@pytest.mark.parametrize(
    ("settings", "failure_mode"),
    [({}, "dies once"), (STREAMED, "shard dies once")],
    ids=["in a fit", "in a sum"],
)
def test_killed_worker_does_not_change_results(project, address, settings, failure_mode):
    remote = project.compute_scores(settings | {"near.failure_mode": failure_mode}, scheduler=address)
    assert (project.directory / "death.done").exists()
    assert remote == project.compute_scores(settings)


def test_failed_fit_does_not_affect_other_fits(project, address):
    with pytest.raises(ComponentError, match="near: ZeroDivisionError") as caught:
        project.run_pipeline({"near.failure_mode": "raises"}, scheduler=address)
    assert project.strip_timings(caught.value.results["results"])[1] == project.compute_scores()[1]


def test_large_argument_is_sent_once_per_worker(address, cluster):
    from distributed.diagnostics.plugin import SchedulerPlugin

    class Arguments(SchedulerPlugin):
        name, keys = uuid.uuid4().hex, []

        def update_graph(self, scheduler, *, keys, **_):
            self.keys += [key for key in keys if "argument" in key]

    def get_centre(centres, index):
        return centres[index], os.getpid(), id(centres)

    centres = np.arange(100_000.0)
    cluster.scheduler.add_plugin(plugin := Arguments())
    with distributed.Client(address, set_as_default=False) as client:
        with on_cluster(client):
            passes = [list(spread(get_centre, [(centres, index) for index in range(20)])) for _ in range(2)]
        assert client.status == "running"
    assert [[value for value, *_ in results] for results in passes] == [list(range(20))] * 2
    copies = {tuple(identity) for results in passes for _, *identity in results}
    assert len(copies) == len({pid for pid, _ in copies})
    assert len(plugin.keys) == 1


def test_worker_exception_is_propagated(address):
    def raise_input_error():
        raise LusiError("Row 7 is wrong.")

    with on_cluster(address), pytest.raises(LusiError, match="Row 7 is wrong"):
        list(spread(raise_input_error, [()]))


@pytest.mark.parametrize("name", ["lusi_engine", "numpy", "Python"])
def test_worker_with_different_version_is_rejected(project, address, monkeypatch, name):
    monkeypatch.setattr("lusi_engine.workers.cluster._get_versions", lambda: {name: "0.1"})
    with pytest.raises(LusiError, match=rf"another version of {name}: .+, not 0\.1"):
        project.run_pipeline(scheduler=address)


def test_work_stops_when_the_last_worker_has_left(monkeypatch):
    from lusi_engine.workers import cluster as module

    monkeypatch.setattr(module, "_POLL_SECONDS", 0.05)
    with (
        module.start_local_cluster(1) as single_worker_cluster,
        on_cluster(single_worker_cluster.scheduler_address),
    ):
        results = spread(abs, [(-index,) for index in range(20)])
        assert next(results) == 0
        single_worker_cluster.scale(0)
        single_worker_cluster.sync(single_worker_cluster._correct_state)
        monkeypatch.setattr(module, "_WORKER_TIMEOUT_SECONDS", 0.1)
        with pytest.raises(LusiError, match="The scheduler has no workers"):
            list(results)


def test_the_command_starts_and_ends_a_local_cluster(project):
    run = project.start_process(
        "--scheduler", "local", "--jobs", "1", "--json", "--set", "near.failure_mode=prints"
    )
    out, error = run.communicate()
    workers = {event["pid"] for event in project.read_events("fit")} - {run.pid}
    assert (run.returncode, project.strip_timings(json.loads(out)["results"])) == (
        0,
        project.compute_scores(),
    )
    assert set(error.split()) == {"native", "chatter"}
    assert len(workers) == 1
    assert not any(map(psutil.pid_exists, workers))


def test_invalid_scheduler_address_is_rejected(project):
    status, _, error = project.run_command("run", project.path, "--scheduler", "nonsense://")
    assert status == 2
    assert "Cannot reach the scheduler" in error


def generate_noise(count):
    return np.random.default_rng(1).normal(size=(count, 3)) * [0, 0.3, 0.3]


def record_cluster_calls(monkeypatch):
    """Return a list that collects the calls sent to the cluster."""
    from lusi_engine.workers.cluster import Cluster

    recorded_calls, original = [], Cluster.map_calls
    monkeypatch.setattr(
        Cluster, "map_calls", lambda self, f, calls: recorded_calls.extend(calls) or original(self, f, calls)
    )
    return recorded_calls


def test_nystrom_on_a_streamed_table_gives_the_local_results(project, address, monkeypatch):
    lines = [f"{x},{y},{label:.0f}" for label, x, y in np.tile(project.table, (8, 1)) + generate_noise(720)]
    (project.directory / "table.csv").write_text("\n".join(["x,y,class", *lines]))
    settings = {
        "comparison.data": {"use": "data.table", "path": "table.csv", "stream": True}
        | {"sample_rows": 300, "block_rows": 200},
        "comparison.split": {"use": "split.holdout"},
        "comparison.classifiers": [{"use": "classifier.lusi", **NYSTROM}],
    }
    cluster_calls = record_cluster_calls(monkeypatch)
    remote = project.compute_scores(settings, scheduler=address)
    assert any(hasattr(part, "read") for call in cluster_calls for part in call)
    assert remote == project.compute_scores(settings)


def test_an_estimator_fits_on_the_cluster(project, address, monkeypatch):
    from lusi_engine import LUSIClassifier

    table = np.tile(project.table, (8, 1)) + generate_noise(720)
    rows, labels, cluster_calls = table[:, 1:], table[:, 0], record_cluster_calls(monkeypatch)
    with on_cluster(address):
        remote = LUSIClassifier(**NYSTROM).fit(rows, labels)
    assert cluster_calls
    np.testing.assert_array_equal(
        remote.estimate(rows), LUSIClassifier(**NYSTROM).fit(rows, labels).estimate(rows)
    )
