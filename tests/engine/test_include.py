"""`include`, `--plugin`, and reruns into the same output directory."""

import json
import os

import pytest

from lusi_engine import LusiError, limits, run_pipeline
from lusi_engine.pipeline.document import read_pipeline_document
from lusi_engine.pipeline.resolve import resolve_pipeline

ECHO = '[nodes.{}]\nuse = "evaluate.echo"\n'


@pytest.fixture
def write_files(project):
    """Return a function that writes files by name, and returns the path of the first."""

    def write(files):
        for name, text in files.items():
            (project.directory / name).parent.mkdir(exist_ok=True)
            (project.directory / name).write_text(text)
        return project.directory / next(iter(files))

    return write


def test_included_nodes_and_plugins_give_the_same_results(project, write_files):
    path = write_files({"studies/main.toml": 'include = ["../toy.toml"]'})
    results = run_pipeline(path, {"other.shift": 2})["results"]
    assert project.strip_timings(results) == project.compute_scores({"other.shift": 2})


def test_paths_are_relative_to_the_file_that_sets_them(project, write_files, tmp_path):
    path = write_files(
        {
            "main.toml": (
                'include = ["parts/a.toml"]\n[sweep.variants]\nas_written = {}\nswept = { a.file = "s" }'
            ),
            "parts/a.toml": 'plugins = ["../toy.py"]\n'
            + ECHO.format("a")
            + 'file = "f"\n'
            + ECHO.format("b"),
        }
    )
    settings = {"b.file": "o"}
    run_pipeline(path, settings, out=tmp_path / "out")
    expected = [project.directory / name for name in ("parts/f", "o", "s", "o")]
    for document in (
        read_pipeline_document(path).apply_settings(settings),
        read_pipeline_document(tmp_path / "out" / "resolved.toml"),
    ):
        assert [
            point.nodes[name].file for point in resolve_pipeline(document).points for name in "ab"
        ] == expected
    inputs = json.loads((tmp_path / "out" / "run.json").read_text())["inputs"]
    assert str(project.directory / "parts" / "a.toml") in [entry["path"] for entry in inputs]


def test_file_reached_twice_is_read_once(write_files):
    path = write_files(
        {"main.toml": 'include = ["a.toml", "toy.toml"]', "a.toml": 'include = ["./toy.toml"]'}
    )
    assert "comparison" in resolve_pipeline(read_pipeline_document(path)).nodes


@pytest.mark.parametrize(
    ("included", "message"),
    [
        ('plugins = ["toy.py"]\n' + ECHO.format("a") + "cuont = 1", r"a\.toml:4: a\.cuont: .*'count'"),
        ('\ninclude = ["main.toml"]', r"a\.toml:2: .*cycle: .*main\.toml -> .*a\.toml -> .*main\.toml"),
        ('include = ["a.toml"]', r"a\.toml:1: .*cycle"),
        ('include = [\n"absent.toml"]', r"a\.toml:2: .*absent\.toml does not exist"),
        ('include = ["."]', "not a regular file"),
        ('include = ["\\u0000"]', r"a\.toml:1: include\.0"),
        ('include = "toy.toml"', r"a\.toml:1: include: Expected a list of paths"),
        ('\nplugins = ["absent.py"]', r"a\.toml:2: plugins: .*absent\.py does not exist"),
        ("\n" + ECHO.format("digits"), r"a\.toml:2: digits: .*main\.toml defines this node too"),
        ("[sweep]", r"a\.toml:1: sweep: An included file can have only"),
        ("nodes = 1", r"a\.toml:1: Expected \[nodes\.NAME\]"),
        ("\n[nodes", r"a\.toml:2: not valid TOML"),
    ],
)
def test_error_names_the_included_file_and_line(write_files, included, message):
    path = write_files(
        {"main.toml": 'include = ["a.toml"]\n[nodes.digits]\nuse = "data.digits"', "a.toml": included}
    )
    with pytest.raises(LusiError, match=message):
        run_pipeline(path)


def test_deep_and_large_includes_are_rejected(write_files, monkeypatch):
    path = write_files({f"{i}.toml": f'include = ["{i + 1}.toml"]' for i in range(limits.NESTING + 5)})
    with pytest.raises(LusiError, match="Too many levels of included files"):
        read_pipeline_document(path)
    monkeypatch.setattr(limits, "PIPELINE_BYTES", 100)
    with pytest.raises(LusiError, match="Too many bytes"):
        read_pipeline_document(path)


def test_cache_follows_an_included_file(project, write_files):
    path, fit_counts = write_files({"main.toml": 'include = ["toy.toml"]'}), []
    for shift in ("0.5", "0.5", "0.7"):
        project.replace_text("toy.toml", "0.5", shift)
        run_pipeline(path, cache=True)
        fit_counts.append(len(project.take_events("fit")))
    assert fit_counts == [6, 0, 3]


def test_plugin_option_supplies_components(project, monkeypatch):
    project.replace_text("toy.toml", 'plugins = ["toy.py"]', "")
    monkeypatch.chdir(project.directory.parent)
    assert project.run_command("run", project.path, "--check")[0] == 2
    assert project.run_command("run", project.path, "--check", "--plugin", "project/toy.py")[0] == 0
    assert len(project.run_pipeline(plugins=["project/toy.py"])["results"]) == 2


def test_rerun_removes_only_unchanged_files_of_the_previous_run(project, tmp_path):
    project.append_text(ECHO.format("echo"))
    project.run_pipeline(out=(out := tmp_path / "out"))
    (out / "models" / "notes.txt").write_text("The user's file.")
    (out / "tables" / "roots.csv").write_text("Edited by the user.")
    os.utime(out / "tables" / "roots.csv", ((later := (out / "run.json").stat().st_mtime + 5), later))
    project.replace_text("toy.toml", ECHO.format("echo"), "")
    project.run_pipeline({"comparison.classifiers": ["near"]}, out=out)
    assert sorted(path.name for path in (out / "models").iterdir()) == ["near.lusi", "notes.txt"]
    assert sorted(path.name for path in (out / "tables").iterdir()) == ["folds.csv", "roots.csv"]


def test_distribution_lookup_does_not_make_the_directory_a_dependency(project):
    project.append_text("import importlib.metadata\nimportlib.metadata.version('numpy')", "toy.py")
    (project.directory / "events.log").touch()
    project.run_pipeline(cache=True)
    project.take_events("fit")
    (project.directory / "notes.txt").touch()
    project.run_pipeline(cache=True)
    assert not project.read_events("fit")
