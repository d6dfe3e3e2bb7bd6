"""The cache tracks the files that a plugin reads directly, or else does not store the result."""

import os
import sys

import pandas as pd
import pytest

from lusi_engine.plugins import file_watch

FIT_LINE = "        sums = call_memoised(compute_memoised_sums, data)\n"
READ_EXPRESSION = "float(FILE.read_text())"
ONE_FIT = {"comparison.classifiers": ["near"], "comparison.split": {"use": "split.holdout"}}


@pytest.fixture
def add_file_read(project):
    """Return a function that makes the toy classifier scale its sharpness by an expression of FILE."""
    (file := project.directory / "inputs" / "factor").parent.mkdir()

    def edit_plugin(expression, definitions=""):
        project.append_text(f"FILE = Path({str(file)!r})\n{definitions}", "toy.py")
        project.replace_text("toy.py", FIT_LINE, f"{FIT_LINE}        sharpness *= {expression}\n")
        return file

    return edit_plugin


def run_cached(project, **options):
    """Return the scores and fit count of a cached run, reloading the plugin as a new process would."""
    for name in [name for name in sys.modules if name.startswith(("lusi_local_", "toy_helpers"))]:
        del sys.modules[name]
        file_watch.clear_access_log(name)
    return project.compute_scores(ONE_FIT, cache=True, **options), len(project.take_events("fit"))


def assert_change_invalidates_cache(project, change, **options):
    (before, fit_count), rerun = run_cached(project, **options), run_cached(project, **options)
    assert fit_count and rerun == (before, 0)
    change()
    (after, fit_count), rerun = run_cached(project, **options), run_cached(project, **options)
    assert after != before and fit_count and rerun == (after, 0)


@pytest.mark.parametrize(
    ("expression", "definitions"),
    [
        (READ_EXPRESSION, ""),
        ("float(np.loadtxt(FILE))", ""),
        ("float(np.fromfile(FILE, sep=' ')[0])", ""),
        ("pd.read_csv(FILE, header=None).iloc[0, 0]", "import pandas as pd"),
        ("FACTOR", f"FACTOR = {READ_EXPRESSION}"),
        (
            "float(Pool().submit(FILE.read_text).result())",
            "from concurrent.futures import ThreadPoolExecutor as Pool",
        ),
        ("FILE.stat().st_size", ""),
    ],
    ids=["pathlib", "loadtxt", "fromfile", "pandas", "on import", "on a thread", "size"],
)
def test_edited_file_invalidates_cache(project, add_file_read, expression, definitions):
    (file := add_file_read(expression, definitions)).write_text("1")
    assert_change_invalidates_cache(project, lambda: file.write_text("20"))


def test_edited_worker_only_file_invalidates_cache(project, add_file_read):
    (file := add_file_read(READ_EXPRESSION)).write_text("1")
    before = project.compute_scores(cache=True, jobs=2)
    assert project.get_worker_pids("fit") and project.take_events("fit")
    assert project.compute_scores(cache=True) == before and not project.read_events("fit")
    file.write_text("20")
    assert project.compute_scores(cache=True) != before


@pytest.mark.parametrize(
    "expression", ["1 + FILE.exists()", "1 + os.path.isfile(FILE)", "1 + len(list(FILE.parent.glob('*')))"]
)
def test_new_file_invalidates_cache(project, add_file_read, expression):
    assert_change_invalidates_cache(project, add_file_read(expression).touch)


@pytest.mark.parametrize("part", ["", "part.parquet"], ids=["file", "directory"])
def test_parquet_read_by_pandas_is_tracked(project, add_file_read, part):
    file = add_file_read("pd.read_parquet(FILE).iloc[0, 0]", "import pandas as pd") / part
    file.parent.mkdir(exist_ok=True)
    pd.DataFrame({"factor": [1]}).to_parquet(file)
    assert_change_invalidates_cache(project, lambda: pd.DataFrame({"factor": [20]}).to_parquet(file))


def test_relative_path_depends_on_working_directory(project, add_file_read, monkeypatch):
    add_file_read("float(Path('factor').read_text())").write_text("1")
    (project.directory / "factor").write_text("20")
    monkeypatch.chdir(project.directory / "inputs")
    assert_change_invalidates_cache(project, lambda: monkeypatch.chdir(project.directory))


def test_result_from_stale_plugin_state_is_not_cached(project, add_file_read):
    (file := add_file_read("factor()", f"factor = cache(lambda: {READ_EXPRESSION})")).write_text("1")
    before = project.compute_scores(ONE_FIT)
    file.write_text("20")
    assert project.compute_scores(ONE_FIT, cache=True) == before
    assert run_cached(project)[0] != before


@pytest.mark.parametrize(
    ("expression", "definitions", "reason"),
    [
        ("1", "import pyarrow", "imports pyarrow"),
        (
            "1 + subprocess.call([sys.executable, '-Sc', ''])",
            "import subprocess, sys",
            "runs another program",
        ),
    ],
)
def test_result_with_untracked_inputs_is_not_cached(
    project, add_file_read, list_cache_files, expression, definitions, reason
):
    add_file_read(expression, definitions)
    project.replace_text("toy.toml", '"other"]', '{ use = "classifier.linear_machine", iterations = 2 }]')
    status, _, error = project.run_command("run", project.path, "--jobs", "1")
    assert status == 0 and f"not cached: a plugin {reason}" in error
    assert len(list_cache_files()) == 3  # Those of the built-in classifier.


def test_trusted_import_allows_caching(project, add_file_read):
    add_file_read("1", "import pyarrow\nlusi_trusted_imports = ['pyarrow']")
    assert [run_cached(project)[1], run_cached(project)[1]] == [1, 0]


def test_plugin_imported_before_audit_hook_is_not_cached(project, monkeypatch, list_cache_files):
    monkeypatch.setattr("lusi_engine.running.result_cache.is_imported_unwatched", "toy_helpers".__eq__)
    assert "before the engine could watch" in project.run_command("run", project.path)[2]
    assert not list_cache_files()


def test_run_restores_os_stat_and_writes_private_entries(project, list_cache_files):
    stat = os.stat
    run_cached(project)
    (entry,) = list_cache_files()
    assert os.stat is stat and not (entry.stat().st_mode | entry.parent.stat().st_mode) & 0o077
