import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from lusi_engine import run_pipeline
from lusi_engine.cli import main


class ToyProject:
    """A copy of the toy plugin and its pipeline, with data."""

    def __init__(self, directory, capfd):
        self.directory, self.path, self._capfd = directory, directory / "toy.toml", capfd
        shutil.copytree(
            Path(__file__).parent / "project", directory, ignore=shutil.ignore_patterns("__pycache__")
        )
        labels = np.arange(90) % 2
        self.table = np.column_stack([labels, np.random.default_rng(0).normal(labels[:, None], size=(90, 2))])
        self.save_table()

    def save_table(self):
        np.savetxt(self.directory / "points.txt", self.table)

    def append_text(self, text, name="toy.toml"):
        with (self.directory / name).open("a") as file:
            file.write(f"\n{text}\n")

    def replace_text(self, name, old, new):
        text = (self.directory / name).read_text()
        assert old in text
        (self.directory / name).write_text(text.replace(old, new))

    def run_pipeline(self, settings=None, **options):
        return run_pipeline(self.path, settings, **options)

    def compute_scores(self, settings=None, **options):
        return self.strip_timings(self.run_pipeline(settings, **options)["results"])

    @staticmethod
    def strip_timings(rows):
        return [{name: value for name, value in row.items() if name != "fit_seconds"} for row in rows]

    def run_command(self, *arguments):
        """Run `lusi` with `arguments`, and return its exit status, standard output and standard error."""
        status = main([str(argument) for argument in arguments])
        return status, *self._capfd.readouterr()

    def start_process(self, *arguments, **options):
        """Start `lusi run` in a new process group."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        command = [sys.executable, "-m", "lusi_engine", "run", self.path, *arguments]
        return subprocess.Popen(command, start_new_session=True, **options)

    def read_events(self, name):
        log = self.directory / "events.log"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == name]

    def take_events(self, name):
        """Return the events called `name`, and clear the log."""
        events = self.read_events(name)
        (self.directory / "events.log").unlink(missing_ok=True)
        return events

    def get_worker_pids(self, name):
        return {event["pid"] for event in self.read_events(name)} - {os.getpid()}

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def project(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("LUSI_CACHE_DIR", str(tmp_path / "cache"))
    # The cache rejects modules that are newer than the process, and earlier tests have written some.
    start_time = time.time()
    monkeypatch.setattr("lusi_engine.running.result_cache.get_process_start_time", lambda: start_time)
    return ToyProject(tmp_path / "project", capfd)


@pytest.fixture
def list_cache_files(tmp_path):
    return lambda: sorted((tmp_path / "cache").glob("*"))
