"""Pipeline errors are all reported before anything runs, each with its line number and a hint."""

import json

import pytest
import tomli

from lusi_engine import LusiError
from lusi_engine.pipeline.document import locate_keys, parse_setting, read_pipeline_document
from lusi_engine.pipeline.resolve import resolve_pipeline

# Each line of a pipeline, with the expected error message if it is invalid.
INVALID_LINES = [
    ('plugins = ["toy.py"]', None),
    ("node = 1", "Did you mean 'nodes'?"),
    ("[nodes.points]", None),
    ('use = "data.points"', None),
    ("[nodes.unknown]", None),
    ('use = "classifier.neerest"', "Did you mean 'classifier.nearest'?"),
    ("[nodes.keys]", None),
    ('use = "classifier.nearest"', None),
    ("shfit = 1", "Did you mean 'shift'?"),
    ("sharpness = -1", "above 0, not -1"),
    ('failure_mode = "hang"', "Did you mean 'hangs'?"),
    ("[nodes.types]", None),
    ('use = "evaluate.echo"', None),
    ('flag = "false"', "Write it without quotes"),
    ("count = 2.9", "Expected an integer"),
    ("values = 3", "Put it in [ ]"),
    ("pair = [1, 2, 3]", "[an integer, an integer]"),
    ("either = true", "a number or text"),
    ("table = { a = nan }", "Expected a number"),
    ("[nodes.comparison]", "needs the key 'data'"),
    ('use = "evaluate.compare"', None),
    ('split = "points"', "is a data, and this key takes a split"),
    ("classifiers = [", None),
    ('    "kyes",', "Did you mean 'keys'?"),
    ('    "classifier.nearest",', 'write { use = "classifier.nearest" }'),
    ("    { shift = 1 },", 'needs use = "classifier.NAME"'),
    ('    "unknown",', None),
    ("]", None),
    ("[nodes.a]", None),
    ('use = "evaluate.echo"', None),
    ('others = ["b"]', None),
    ("[nodes.b]", None),
    ('use = "evaluate.echo"', None),
    ('others = ["a"]', "cycle: a -> b -> a"),
    ("[nodes.near_0.5]", "A dot in a node's name"),
    ('use = "classifier.nearest"', None),
]


@pytest.mark.parametrize("options", [[], ["--check"]])
def test_all_validation_errors_are_reported_at_once(project, options):
    project.path.write_text("\n".join(line for line, _ in INVALID_LINES))
    status, out, error = project.run_command("run", project.path, *options)
    header, *lines = error.splitlines()
    expected = [(number, *entry) for number, entry in enumerate(INVALID_LINES, 1) if entry[1]]
    assert (status, out, header) == (2, "", f"error: {len(expected)} errors in the pipeline")
    for (number, line, expected_message), message, excerpt in zip(
        expected, lines[::2], lines[1::2], strict=True
    ):
        assert message.startswith(f"{project.path}:{number}: ")
        assert expected_message in message
        assert excerpt.strip() == line.strip()
    assert not project.read_events("load")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "at least one [nodes.NAME]"),
        (b"nodes = 3", "at least one [nodes.NAME]"),
        (b"\n[nodes.a\n", "toy.toml:2: not valid TOML"),
        (b"a = '\xe9'", "Save it as UTF-8"),
        (b'plugins = ["absent.py"]\n[nodes.a]', "absent.py does not exist"),
        (b'plugins = ["' + b"a" * 5000 + b'"]\n[nodes.a]', "toy.toml:1: plugins"),
        (b'plugins = "toy.py"\n[nodes.a]', "Put it in [ ]"),
        (b'[nodes.a]\nuse = "data.digits"', "nothing would run"),
        (b'[nodes."\\u001b[2J"]', 'needs use = "kind.NAME"'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_pipeline_file_is_rejected(project, content, expected_message):
    project.path.write_bytes(content)
    status, _, error = project.run_command("run", project.path)
    assert status == 2
    assert expected_message in error
    assert "\x1b" not in error


@pytest.mark.parametrize("name", ["absent.toml", "."])
def test_unreadable_file_is_rejected(project, name):
    status, _, error = project.run_command("run", project.directory / name)
    assert (status, error[:18]) == (2, "error: Cannot read")


def test_check_computes_nothing(project, list_cache_files):
    assert project.run_command("run", project.path, "--check") == (
        0,
        f"{project.path}: 4 nodes, no faults\n",
        "",
    )
    assert json.loads(project.run_command("run", project.path, "--check", "--json")[1]) == {
        "nodes": 4,
        "runs": 1,
    }
    assert not project.read_events("load")
    assert not list_cache_files()


def test_a_node_named_twice_is_built_once_and_paths_start_at_the_file(project, monkeypatch):
    project.append_text(
        '[nodes.echo]\nuse = "evaluate.echo"\nothers = ["comparison", "comparison"]\nfile = "a.txt"'
    )
    project.path.write_bytes(b"\xef\xbb\xbf" + project.path.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.chdir(project.directory.parent)
    nodes = resolve_pipeline(read_pipeline_document(project.path.relative_to(project.directory.parent))).nodes
    assert nodes["echo"].others[0] is nodes["echo"].others[1] is nodes["comparison"]
    assert nodes["echo"].file == project.directory / "a.txt"


def test_key_lines_handle_strings_comments_and_nesting():
    text = 'a = """\n[x]\ny = 1""" # [z]\n[t."u.v"]\nw = [\n  [1, "]"],\n'
    text += "  { k.l = '=',\n m = 2 },\n]\nd = 1979-05-27 07:32:00\ne = 1"
    assert set(tomli.loads(text)) == {"a", "t"}
    lines, table = locate_keys(text), ("t", "u.v")
    key_paths = [(), ("w",), ("w", 0, 1), ("w", 1, "k", "l"), ("w", 1, "m"), ("e",)]
    assert [lines[(*table, *key_path)] for key_path in key_paths] == [4, 5, 6, 7, 8, 11]
    assert ("x",) not in lines


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a.b=0.5", 0.5),
        ("a.b = true", True),
        ("a.b=[1, 2]", [1, 2]),
        ('a.b={ use = "x" }', {"use": "x"}),
        ("a.b=plain text=1", "plain text=1"),
        ("a.b=1\nc=2", "1\nc=2"),
        ("a.b=", ""),
    ],
)
def test_a_setting_is_toml_or_else_text(text, value):
    assert parse_setting(text) == ("a.b", value)


def test_set_reaches_keys_inline_tables_and_list_items(project):
    project.append_text('[nodes."a.b"]\nuse = "classifier.nearest"')
    document = read_pipeline_document(project.path)
    settings = {"a.b.shift": 2, "comparison.split.folds": 4, "comparison.classifiers.1": "a.b"}
    comparison = resolve_pipeline(document.apply_settings(settings)).nodes["comparison"]
    assert (comparison.split.folds, comparison.classifiers[1].shift) == (4, 2)
    assert document.tables == read_pipeline_document(project.path).tables


def test_override_is_equivalent_to_editing_the_file(project):
    status, out, _ = project.run_command("run", project.path, "--json", "--set", "other.shift=2")
    project.replace_text("toy.toml", "0.5", "2")
    assert (status, project.strip_timings(json.loads(out)["results"])) == (0, project.compute_scores())


def test_override_errors_are_reported_with_file_errors(project):
    project.replace_text("toy.toml", "shift", "shfit")
    invalid_settings = {
        "naer.shift=1": "Did you mean 'near'?",
        "near=1": "as in near.KEY=VALUE",
        "near.sharpness=fast": "--set near.sharpness: Expected a number",
        "near.kernel.delta=1": "Set the entire table",
        "comparison.data.in_memory_rows=1": "so set points.in_memory_rows",
        "comparison.classifiers.2=near": "has no part '2'",
    }
    status, _, error = project.run_command(
        "run", project.path, *(f"--set={setting}" for setting in invalid_settings)
    )
    assert status == 2
    assert all(
        expected_message in error
        for expected_message in [*invalid_settings.values(), "toy.toml:11: other.shfit", "7 errors"]
    )
    with pytest.raises(LusiError, match=r"NODE\.KEY=VALUE"):
        parse_setting("near.shift")
