"""Pipelines that are too large or malformed get a clear error, never a traceback or a hang."""

import random
import re
from contextlib import suppress
from functools import cache

import pytest

from lusi_engine import LusiError, limits
from lusi_engine.pipeline.document import parse_setting, read_pipeline_document
from lusi_engine.pipeline.resolve import resolve_pipeline
from lusi_engine.plugins.registry import build_registry


def format_echo_nodes(count, others=lambda index: ""):
    return "".join(f'[nodes.n{i}]\nuse = "evaluate.echo"\nothers = [{others(i)}]\n' for i in range(count))


def format_grid(key_count, value_count):
    return "[sweep.grid]\n" + "".join(f"n{i}.either = {list(range(value_count))}\n" for i in range(key_count))


OVERSIZED_PIPELINES = {
    "bytes": (lambda: "#" * limits.PIPELINE_BYTES, "larger than the limit"),
    "nodes": (lambda: format_echo_nodes(limits.NODES + 1), "Too many nodes"),
    "nested lists": (lambda: "a = " + "[" * 100_000 + "]" * 100_000, "nested deeper"),
    "nested tables": (lambda: "a = " + "{a=" * 70 + "1" + "}" * 70, "nested deeper"),
    "a dotted key": (lambda: "a" + ".a" * 100_000 + " = 1", "nested deeper"),
    "a long number": (lambda: "a = " + "9" * 100_000, "digits"),
    "a chain forwards": (
        lambda: format_echo_nodes(3000, lambda i: f'"n{i + 1}"' * (i < 2999)),
        "the limit of 64",
    ),
    "a chain backwards": (lambda: format_echo_nodes(3000, lambda i: f'"n{i - 1}"' * (i > 0)), "limit is 64"),
    "doubling": (
        lambda: format_echo_nodes(60, lambda i: f'"n{i - 1}",' * 2 * (i > 0)),
        "components under one node",
    ),
    "missing nodes": (lambda: format_echo_nodes(3000, lambda i: f'"m{i}"'), "At least 200 errors"),
    "unknown components": (
        lambda: format_echo_nodes(1, lambda _: '{use = "data.x"},' * 20_000),
        "At least 200 errors",
    ),
    "runs": (lambda: format_echo_nodes(2) + format_grid(2, 101), "10,201 runs, and the limit is 10,000"),
    "countless runs": (lambda: format_echo_nodes(1) + format_grid(5000, 10), "the limit is 10,000"),
    "swept keys": (lambda: format_echo_nodes(1) + format_grid(limits.SWEEP_KEYS + 1, 1), "sets 1,001 keys"),
    "runs of a large graph": (lambda: format_echo_nodes(1000) + format_grid(2, 100), "values in all"),
}


@pytest.mark.parametrize("case", OVERSIZED_PIPELINES)
def test_oversized_pipeline_is_rejected(project, case):
    text, expected_message = OVERSIZED_PIPELINES[case]
    project.path.write_text(f'plugins = ["toy.py"]\n{text()}')
    status, _, error = project.run_command("run", project.path)
    assert status == 2
    assert expected_message in error
    assert len(error) < 50_000


@pytest.mark.parametrize("step", [1, -1])
def test_the_deepest_chain_runs(project, step):
    chain = format_echo_nodes(limits.NESTING, lambda i: f'"n{i + step}"' * (0 <= i + step < limits.NESTING))
    project.path.write_text(f'plugins = ["toy.py"]\n{chain}')
    assert len(project.run_pipeline(cache=True)["roots"]) == limits.NESTING


@pytest.mark.parametrize("setting", ["near" + ".a" * 5000 + "=1", "near.shift=" + "[" * 100 + "]" * 100])
def test_deeply_nested_override_is_rejected(project, setting):
    status, _, error = project.run_command("run", project.path, "--set", setting)
    assert status == 2
    assert "nested deeper" in error


EXTRA_TABLES = """
[nodes.echo]
use = "evaluate.echo"
values = [1, 2.5]
pair = [1, 2]
table = { a = 1 }
file = "a"
others = ["comparison", { use = "evaluate.echo", flag = true }]
[nodes.lusi]
use = "classifier.lusi"
kernel = { use = "kernel.rbf", delta = 1 }
predicates = [{ use = "predicate.box", where = { x0 = [0, inf] } }]
[sweep]
pick = "error"
grid = { "echo.count" = [1, 2], near.shift = [0] }
[sweep.variants.a]
echo.others.1.either = "x"
"""
VALUES = [
    *[
        "0",
        "-1",
        "1e999",
        "nan",
        "-inf",
        "0x" + "f" * 5000,
        "true",
        "1979-05-27",
        "07:32:00",
        "[]",
        "{}",
        "[[]]",
    ],
    *[
        '""',
        '"near"',
        '"echo"',
        '"~nobody/x"',
        '"\\u0000"',
        '"data.points"',
        '["toy.toml"]',
        '["' + "a" * 5000 + '"]',
    ],
    *[
        "{ use = 1 }",
        '{ use = "evaluate.echo" }',
        '{ use = "split.kfold" }',
        "[{}, 1]",
        '{ "" = { "" = [1] } }',
    ],
]
TOML_FRAGMENTS = [
    *"[]{}=,.\"'#\n\\ \t\r\0é",
    '"""',
    "'''",
    "[[",
    "]]",
    "use",
    "nodes",
    "sweep",
    "grid",
    "origin",
]


def make_mutated_text(text, rng):
    tokens = re.findall(r'"[^"\n]*"|[\w.]+|.|\n', text)
    for _ in range(rng.choice([1, 1, 2, 4])):
        position, choice = rng.randrange(len(tokens)), rng.random()
        if choice < 0.55:
            position = rng.choice([i for i, token in enumerate(tokens[:-2]) if token == "="])
            end = position + 3 if tokens[position + 2] not in "[{" else [*tokens, "\n"].index("\n", position)
            tokens[position + 2 : end] = [rng.choice(VALUES)]
        elif choice < 0.85:
            word_indices = [i for i, token in enumerate(tokens) if token[:1].isalpha() or len(token) > 2]
            tokens[rng.choice(word_indices)] = tokens[rng.choice(word_indices)]
        else:
            tokens[position : position + rng.randrange(2)] = [rng.choice(TOML_FRAGMENTS)]
    return "".join(tokens)


@pytest.fixture
def _plugins_loaded_once(monkeypatch):
    monkeypatch.setattr("lusi_engine.pipeline.resolve.build_registry", cache(build_registry))


@pytest.mark.usefixtures("_plugins_loaded_once")
def test_fuzzed_pipelines(project):
    text, rng, rejected_count = project.path.read_text() + EXTRA_TABLES, random.Random(0), 0
    for _ in range(600):
        project.path.write_text(make_mutated_text(text, rng), encoding="utf-8")
        try:
            resolve_pipeline(read_pipeline_document(project.path))
        except LusiError as error:
            assert "toy.toml" in str(error)
            rejected_count += 1
    assert 300 < rejected_count < 600


@pytest.mark.usefixtures("_plugins_loaded_once")
def test_fuzzed_settings(project):
    project.append_text(EXTRA_TABLES)
    document, rng, accepted_count = read_pipeline_document(project.path), random.Random(0), 0
    words = [*re.findall(r"\w+", document.text), "", "0", "-1", "²"]
    keys = [f"{node}.{key}" for node, table in document.tables["nodes"].items() for key in table]
    for _ in range(600):
        name = ".".join(
            [rng.choice([*keys, *document.tables["nodes"]]), *rng.choices(words, k=rng.choice([0, 0, 1, 2]))]
        )
        value = rng.choice([*VALUES, *words[:10], "".join(rng.choices(TOML_FRAGMENTS, k=4))])
        with suppress(LusiError):
            resolve_pipeline(document.apply_settings(dict([parse_setting(f"{name}={value}")])))
            accepted_count += 1
    assert 0 < accepted_count < 300
