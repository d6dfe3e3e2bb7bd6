import errno
import json
import os
import pickle
import zipfile

import pytest

from lusi_engine import ComponentError


def count_refits(project, settings=None, **options):
    """Return the number of fits in a cached run, and assert that its scores equal those of an uncached
    run.
    """
    project.take_events("fit")
    scores = project.compute_scores(settings, cache=True, **options)
    count = len(project.take_events("fit"))
    assert scores == project.compute_scores(settings)
    return count


def test_rerun_computes_only_uncached_results(project):
    assert [count_refits(project), count_refits(project), count_refits(project, {"other.shift": 1})] == [
        6,
        0,
        3,
    ]
    project.append_text("[sweep.grid]\nother.shift = [0.5, 1, 2]")
    assert count_refits(project) == 3


def test_edited_data_invalidates_cache(project):
    count_refits(project)
    project.table[0, 1] += 1
    project.save_table()
    assert count_refits(project) == 6


def test_edited_shard_invalidates_cache(project):
    streamed = {"points.in_memory_rows": 30}
    assert [count_refits(project, streamed), count_refits(project, streamed)] == [6, 0]
    project.table[-1, 1] += 1
    project.save_table()
    assert count_refits(project, streamed) == 6


def test_edited_path_parameter_invalidates_cache(project):
    """The plugin may cache the file's content, so the fits of its other node are recomputed too."""
    for factor, expected in (("1", 6), ("1", 0), ("2", 6)):
        (project.directory / "factor").write_text(factor)
        assert count_refits(project, {"near.factor_file": "factor"}) == expected


def test_edited_data_in_classifier_invalidates_cache(project):
    project.replace_text("toy.py", "    shift: float", "    universum: Data | None = None\n    shift: float")
    settings = {"near.universum": {"use": "data.points", "name": "more.txt"}}
    for text, expected in (("0 1\n1 2", 6), ("0 1\n1 2", 0), ("0 1\n1 3", 6)):
        (project.directory / "more.txt").write_text(text)
        assert count_refits(project, settings) == expected


@pytest.mark.parametrize(
    ("file", "old", "new"), [("toy_helpers.py", "/ 2", "/ 3"), ("toy.py", "1e-9", "1e-2")]
)
def test_edited_plugin_or_helper_invalidates_cache(project, file, old, new):
    before = project.compute_scores(cache=True)
    project.replace_text(file, old, new)
    assert [count_refits(project), count_refits(project)] == [6, 0]
    assert project.compute_scores(cache=True) != before


def test_edited_worker_only_module_invalidates_cache(project, tmp_path, monkeypatch):
    (library := tmp_path / "library").mkdir()
    monkeypatch.syspath_prepend(library)
    monkeypatch.setattr("lusi_engine.running.result_cache.get_process_start_time", lambda: float("inf"))
    runs = []
    for factor in ("1", "1", "20"):
        (library / "toy_late.py").write_text(f"FACTOR = {factor}")
        runs.append(
            (
                project.compute_scores({"near.failure_mode": "imports"}, cache=True, jobs=2),
                project.take_events("fit"),
            )
        )
    assert not runs[1][1]
    assert runs[0][0] == runs[1][0] != runs[2][0]


def test_source_change_during_run_disables_caching(project, list_cache_files):
    project.append_text(
        "@hookimpl\ndef lusi_run_started():\n    (HERE / 'toy_helpers.py').write_text('')", "toy.py"
    )
    status, _, error = project.run_command("run", project.path)
    assert (status, list_cache_files()) == (0, [])
    assert "changed since it was read" in error


def test_library_upgrade_invalidates_cache(project, tmp_path, monkeypatch):
    (info := tmp_path / "site" / "library-1.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(info.parent)
    count_refits(project)
    info.rename(info.with_name("library-1.1.dist-info"))
    assert count_refits(project) == 6


def test_failure_is_not_cached(project, list_cache_files):
    with pytest.raises(ComponentError):
        project.run_pipeline({"near.failure_mode": "raises"}, cache=True)
    assert len(list_cache_files()) == 3


def test_entries_contain_no_pickle_and_corrupt_entries_are_recomputed(project, list_cache_files):
    count_refits(project)
    for path in (files := list_cache_files()):
        with zipfile.ZipFile(path) as archive:
            assert {name.rpartition(".")[2] for name in archive.namelist()} == {"json", "npy", "txt"}
    files[0].write_bytes(files[0].read_bytes()[:100])
    files[1].write_bytes(pickle.dumps((1, {})))
    assert [count_refits(project), count_refits(project)] == [2, 0]


def test_least_recently_used_entries_are_evicted(project, list_cache_files, monkeypatch):
    count_refits(project)
    size = sum(path.stat().st_size for path in list_cache_files())
    for path in list_cache_files():
        os.utime(path, (0, 0))
    monkeypatch.setenv("LUSI_CACHE_GB", str(1.05 * size / 2**30))
    assert [count_refits(project, {"other.shift": 1}), count_refits(project, {"other.shift": 1})] == [3, 0]
    assert len(list_cache_files()) == 6
    assert count_refits(project) == 3


def test_cache_can_be_disabled_listed_and_cleared(project, list_cache_files):
    project.run_command("run", project.path, "--no-cache")
    assert not list_cache_files()
    first = project.run_command("run", project.path, "--json")
    second = project.run_command("run", project.path, "--json")
    assert second[1] == first[1]
    assert "6 of 6 results came from the cache" in second[2]
    project.take_events("fit")
    project.run_command("run", project.path, "--no-cache")
    assert len(project.read_events("fit")) == 6

    listing = project.run_command("cache")[1]
    assert "comparison near" in listing
    assert "holds 6 results" in listing
    (user_file := list_cache_files()[0].with_name("notes.result")).write_text("mine")
    assert "Removed 6 results" in project.run_command("cache", "clear")[1]
    assert list_cache_files() == [user_file]


def test_concurrent_runs(project, list_cache_files):
    runs = [project.start_process("--json", "--jobs", "1") for _ in range(3)]
    outputs = [project.strip_timings(json.loads(run.communicate()[0])["results"]) for run in runs]
    assert outputs == [project.compute_scores()] * 3
    assert [path.suffix for path in list_cache_files()] == [".result"] * 6


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_run_succeeds_on_full_or_read_only_cache_disk(project, list_cache_files, monkeypatch, code):
    def raise_os_error(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", raise_os_error)
    status, out, error = project.run_command("run", project.path, "--json")
    assert (status, len(json.loads(out)["results"]), list_cache_files()) == (0, 2, [])
    assert os.strerror(code) in error


def test_run_succeeds_if_cache_directory_cannot_be_created(project, monkeypatch):
    monkeypatch.setenv("LUSI_CACHE_DIR", str(project.path / "cache"))
    status, _, error = project.run_command("run", project.path)
    assert status == 0
    assert "not cached" in error
