"""`lusi run` with closed pipes, signals, disk errors and observer hooks."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and process groups")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_standard_output_is_strict_json_and_nothing_else(project, jobs):
    project.append_text('[nodes.echo]\nuse = "evaluate.echo"\nvalues = [inf]')
    status, out, error = project.run_command(
        "run", project.path, "--json", "--jobs", jobs, "--set=near.failure_mode=prints"
    )
    printed = json.loads(out, parse_constant=pytest.fail)
    assert (status, printed["roots"]) == (0, [{"root": None, "count": 1}])
    assert printed["results"][0].keys() >= {
        "classifier",
        "train_rows",
        "error",
        "log_loss",
        "brier",
        "fit_seconds",
    }
    assert "native chatter" in error


def test_out_writes_a_report_also_when_a_fit_failed(project, tmp_path):
    out = tmp_path / "new" / "out"
    status, printed, error = project.run_command(
        "run", project.path, "--json", "--out", out, "--set=other.failure_mode=raises"
    )
    assert status == 1
    assert json.loads((out / "results.json").read_text()) == json.loads(printed)
    assert str(out / "report.html") in error
    assert "Traceback" not in error


@pytest.mark.parametrize("code", [None, errno.EROFS])
def test_unwritable_output_directory_is_rejected_before_loading_data(project, tmp_path, monkeypatch, code):
    def raise_os_error(*_, **__):
        raise OSError(code, os.strerror(code))

    if code:  # Permissions would not stop a test that runs as root.
        monkeypatch.setattr("tempfile.TemporaryFile", raise_os_error)
    status, _, error = project.run_command("run", project.path, "--out", tmp_path if code else project.path)
    assert (status, project.read_events("load")) == (2, [])
    assert "Cannot write" in error


def test_a_disk_that_fills_up_does_not_lose_the_results(project, tmp_path, monkeypatch):
    def raise_os_error(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_os_error)
    status, out, error = project.run_command(
        "run", project.path, "--json", "--no-cache", "--out", tmp_path / "out"
    )
    assert (status, len(json.loads(out)["results"])) == (2, 2)
    assert "No space left" in error
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_closed_pipe_exits_silently(project, options):
    read_end, write_end = os.pipe()
    os.close(read_end)
    run = project.start_process(*options, stdout=write_end)
    os.close(write_end)
    assert (run.communicate()[1], run.returncode) == ("", 1)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_standard_output_on_a_full_disk(project):
    with Path("/dev/full").open("w") as full:
        run = project.start_process(stdout=full)
    assert (run.communicate()[1], run.returncode) == ("error: [Errno 28] No space left on device\n", 1)


@posix_only
@pytest.mark.parametrize("jobs", [1, 2])
def test_interrupt_stops_workers_and_rerun_resumes(project, list_cache_files, jobs):
    options = ["--jobs", str(jobs), "--set", "other.failure_mode=hangs"]
    run = project.start_process(*options, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    project.wait_until(lambda: len(project.read_events("fit")) == 2 * jobs)
    project.wait_until(lambda: [path.suffix for path in list_cache_files()] == [".result"] * jobs)
    os.killpg(run.pid, signal.SIGINT)
    assert (*run.communicate(timeout=60), run.returncode) == ("", "error: Interrupted.\n", 1)
    assert not any(is_running(event["pid"]) for event in project.take_events("fit"))

    (project.directory / "release").touch()
    project.start_process(*options[2:], "--jobs", "1").communicate()
    assert len(project.read_events("fit")) == 6 - jobs


@posix_only
def test_workers_end_with_a_killed_run(project):
    with project.start_process("--jobs", "2", "--set", "near.failure_mode=hangs") as run:
        project.wait_until(lambda: len(project.read_events("fit")) == 2)
        run.kill()
    project.wait_until(lambda: not any(is_running(event["pid"]) for event in project.read_events("fit")))


def test_a_rerun_imports_no_heavy_library(project):
    project.replace_text("toy.toml", '"data.points"', '"data.digits"\nclasses = [0, 1]')
    project.replace_text("toy.toml", '"other"]', '{ use = "classifier.svm" }]')
    project.replace_text("toy.toml", 'kfold", folds = 3', 'repeated", train_rows = [20], repeats = 1')
    project.start_process().communicate()
    command = [sys.executable, "-X", "importtime", "-m", "lusi_engine", "run", project.path]
    error = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "2 of 2 results came from the cache" in error
    imported = {line.rpartition("|")[2].strip() for line in error.splitlines()}
    assert not imported & {"sklearn", "pandas", "matplotlib", "joblib", "distributed", "scipy.stats"}


OBSERVER = """
@hookimpl
def lusi_run_started(pipeline):
    record("hook", saw=list(pipeline.nodes)[-1])

@hookimpl
def lusi_call_finished(arguments, result, cached):
    record("hook", saw=[arguments[0].label, result.scores["error"] < 1, cached])

@hookimpl
def lusi_node_finished(node, settings, results):
    record("hook", saw=[node.label, settings, len(results["results"])])

@hookimpl
def lusi_run_finished(results):
    record("hook", saw=len(results["results"]))
"""


def test_a_plugin_observes_a_run(project):
    project.append_text(OBSERVER, "toy.py")
    project.append_text("[sweep.grid]\nnear.shift = [0, 1]")
    for cached in (False, True):
        project.run_pipeline({"comparison.split": {"use": "split.holdout"}}, cache=True)
        assert [event["saw"] for event in project.take_events("hook")] == [
            "comparison",
            *([label, True, cached] for label in ("near", "other", "near")),
            *(["comparison", {"near.shift": shift}, 2] for shift in (0, 1)),
            3,
        ]


def test_a_failing_observer_stops_neither_the_run_nor_other_observers(project):
    project.append_text(OBSERVER, "toy.py")
    project.append_text(
        "from lusi_engine import hookimpl\n@hookimpl\ndef lusi_run_started():\n    1 / 0", "bad.py"
    )
    project.replace_text("toy.toml", '"toy.py"', '"toy.py", "bad.py"')
    with pytest.warns(UserWarning, match=r"bad\.py failed: ZeroDivisionError"):
        assert len(project.compute_scores()) == 2
    assert project.read_events("hook")[0]["saw"] == "comparison"
