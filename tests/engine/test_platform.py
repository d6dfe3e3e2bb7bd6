"""Tests of the engine's assumptions about the interpreter and the operating system."""

import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from lusi_engine import limits
from lusi_engine.cache.disk import CacheDirectory
from lusi_engine.plugins import file_watch
from lusi_engine.running.result_cache import ResultCache

PLUGIN_SOURCE = """
from lusi_engine import hookimpl

@hookimpl
def lusi_components():
    return {"kernel.custom": "lusi_plugins.kernels.standard:RBF"}
"""


def run_python(*arguments, **environment):
    """Return the output of a new interpreter, in which warnings are errors."""
    command = [sys.executable, "-W", "error", *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=120)


def test_local_plugin_loads_before_sysconfig_is_initialised(tmp_path):
    (tmp_path / "custom.py").write_text(PLUGIN_SOURCE)
    (path := tmp_path / "pipeline.toml").write_text("""
        plugins = ["custom.py"]
        [nodes.scores]
        use = "evaluate.compare"
        data = { use = "data.digits" }
        classifiers = [{ use = "classifier.logistic" }]
    """)
    assert "scores" in run_python("-m", "lusi_engine", "graph", path)


def test_distribution_without_metadata_does_not_disable_other_plugins(tmp_path):
    (directory := tmp_path / "removed-2.0.dist-info").mkdir()
    (directory / "entry_points.txt").write_text("[lusi_engine]\nremoved = removed_module\n")
    assert "solver.trees" in run_python("-m", "lusi_engine", "plugins", "solver", PYTHONPATH=str(tmp_path))


def test_importing_the_package_does_not_import_numpy():
    assert run_python("-c", "import sys, lusi_engine; print('numpy' in sys.modules)") == "False\n"


def test_file_state_changes_on_write_if_ctime_is_the_creation_time(monkeypatch):
    status = SimpleNamespace(st_mode=0, st_ino=1, st_size=2, st_ctime_ns=3, st_mtime_ns=3)
    monkeypatch.setattr(file_watch, "_original_stat", lambda _: status)
    initial_state = file_watch.get_file_state("data.csv")
    status.st_mtime_ns += 1
    assert file_watch.get_file_state("data.csv") != initial_state


@pytest.mark.parametrize(("mtime_offset", "expected"), [(-200, False), (-50, True), (10_000, False)])
def test_edited_module_is_detected_if_ctime_is_the_creation_time(mtime_offset, expected):
    now = time.time()
    status = SimpleNamespace(st_ctime=now - 300, st_mtime=now + mtime_offset)
    path = SimpleNamespace(exists=lambda: True, stat=lambda: status)
    cache = SimpleNamespace(_local_files=(), _process_start_time=now - 100)
    assert ResultCache._is_modified_since_import(cache, path) is expected


def test_cache_trim_skips_a_locked_file(tmp_path, monkeypatch):
    cache, unlink = CacheDirectory(tmp_path, max_bytes=1), Path.unlink
    locked_path, unlocked_path = cache.get_entry_path("a" * 64), cache.get_entry_path("b" * 64)
    for path in (locked_path, unlocked_path):
        path.write_text("result")

    def unlink_unless_locked(path, **options):
        if path == locked_path:
            raise PermissionError(path)
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink_unless_locked)
    cache.evict_entries()
    assert [entry.path for entry in cache.list_entries()] == [locked_path]


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [
        ("0::/slurm/job/step", "slurm/job/step/memory.max"),
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("0::/", "memory.max"),
        ("5:cpu:/other\n4:memory:/slurm/job", "memory/slurm/job/memory.limit_in_bytes"),
        ("4:memory:/docker/container", "memory/memory.limit_in_bytes"),
    ],
)
def test_memory_budget_respects_the_cgroup_and_its_ancestors(tmp_path, monkeypatch, membership, limit_file):
    (tmp_path / "membership").write_text(membership + "\n")
    (tmp_path / limit_file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / limit_file).write_text("1000\n")
    monkeypatch.delenv("LUSI_MEMORY_GB", raising=False)
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    assert limits.get_memory_budget() == 800
