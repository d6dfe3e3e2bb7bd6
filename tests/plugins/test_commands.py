"""`lusi plugins`, `graph`, `schema` and `examples`."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import tomli
from distributions import write_files

from lusi_engine import LusiError
from lusi_engine.cli import examples
from lusi_engine.cli.component_options import map_errors_to_options
from lusi_engine.pipeline.reference import format_example
from lusi_engine.plugins.registry import get_installed_registry

ROOT = Path(__file__).parents[2]
PIPELINES = sorted((ROOT / "pipelines").glob("*.toml"))

NEW_KIND_PLUGIN = '''
from typing import ClassVar, Literal
import attrs
from lusi_engine import Component, hookimpl, key
from lusi_engine.kinds import Evaluate
from lusi_engine.results import Results, Table

@attrs.frozen
class Cost(Component):
    """What a mistake costs."""
    kind: ClassVar[str] = "cost"

@attrs.frozen
class Flat(Cost):
    """The same price for every mistake."""
    price: float = key(above=0, doc="In the currency.")
    currency: Literal["EUR", "USD"] = "EUR"

@attrs.frozen
class Bill(Evaluate):
    costs: dict[str, Cost]

    def run(self, context):
        return Results((Table("bill", [{"total": sum(cost.price for cost in self.costs.values())}]),))

@hookimpl
def lusi_components():
    return {"cost.flat": Flat, "evaluate.bill": Bill}
'''
BILL_PIPELINE = """
plugins = ["costs.py"]
nodes.fee = { use = "cost.flat", price = 2 }
nodes.bill = { use = "evaluate.bill", costs = { a = "fee", b = { use = "cost.flat", price = 0.5 } } }
"""
SHARED_NODE_PIPELINE = """
nodes.rbf = { use = "kernel.rbf" }
nodes.both = { use = "kernel.sum", kernels = ["rbf", { use = "kernel.linear" }] }
nodes.NAME = { use = "kernel.product", kernels = ["both", "both"] }
"""


@pytest.fixture(scope="module")
def validator():
    from lusi_engine.pipeline.reference import build_pipeline_schema

    jsonschema.Draft7Validator.check_schema(schema := build_pipeline_schema(get_installed_registry()))
    return jsonschema.Draft7Validator(json.loads(json.dumps(schema, allow_nan=False)))


def test_the_list_has_each_component_with_its_provider_and_version(lusi):
    listing = lusi("plugins")
    assert all(
        re.search(rf"^  {name} +\S+ \d", listing, re.MULTILINE)
        for name in get_installed_registry().registrations
    )
    assert "kernel.rbf" not in lusi("plugins", "solver")


def test_component_help_has_parameters_defaults_and_an_example(lusi):
    help_text = lusi("plugins", "kernel.polynomial")
    assert re.search(r"degree +an integer, .*\(default \d\)", help_text)
    assert "tuned when left out" in help_text and 'use = "kernel.polynomial"' in help_text


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["kernel.rfb"], "'kernel.rbf'"),
        (["rbf"], "'kernel.rbf'"),
        (["kernal"], "'kernel'"),
        (["--provider", "x"], "lusi-engine"),
    ],
)
def test_a_wrong_name_gets_a_hint(lusi, arguments, hint):
    assert hint in lusi("plugins", *arguments, status=2)


def test_every_example_matches_the_schema_when_uncommented(validator):
    for name, cls in get_installed_registry().load_classes()[0].items():
        validator.validate(
            tomli.loads(format_example(name, cls, get_installed_registry()).replace("\n# ", "\n"))
        )


def test_the_reference_page_is_current(lusi):
    page = lusi("plugins", "--markdown", "--provider", "lusi-engine")
    current = (ROOT / "docs" / "components.md").read_text(encoding="utf-8") == page
    assert current, "Run: lusi plugins --markdown --provider lusi-engine > docs/components.md"


@pytest.mark.parametrize("path", PIPELINES, ids=lambda path: path.name)
def test_the_example_pipelines_match_the_schema(lusi, validator, path):
    tables = tomli.loads(path.read_text(encoding="utf-8"))
    if plugins := [f"--plugin={path.parent / name}" for name in tables.get("plugins", ())]:
        validator = jsonschema.Draft7Validator(json.loads(lusi("schema", *plugins)))
    validator.validate(tables)


@pytest.mark.parametrize(
    "text",
    [
        'nodes.a = { use = "kernel.rfb" }',
        "nodes.a = { delta = 1 }",
        'nodes.a = { use = "kernel.rbf", width = 1 }',
        'nodes.a = { use = "kernel.rbf", delta = "1" }',
        'nodes.a = { use = "kernel.rbf", delta = 0 }',
        'nodes.a = { use = "kernel.sum" }',
        'nodes.a = { use = "kernel.sum", kernels = [{ use = "v.identity" }] }',
        'nodes.a = { use = "kernel.sum", kernels = [{ use = "kernel.rbf", delta = -1 }] }',
        'nodes.a = { use = "predicate.moments", role = "hard" }',
        'nodes.a = { use = "kernel.rbf" }\nnode = 1',
        'nodes.a = { use = "kernel.rbf" }\nsweep.grid.a.delta = 1',
        'nodes.a = { use = "kernel.rbf" }\nsweep = { grid = { "a.delta" = [1] }, pick = 3 }',
    ],
)
def test_the_schema_rejects_what_the_engine_rejects(lusi, validator, tmp_path, text):
    write_files(tmp_path, {"faulty.toml": text})
    lusi("run", "faulty.toml", "--check", status=2)
    assert not validator.is_valid(tomli.loads(text))


def test_a_new_kind_works_in_every_command(lusi, tmp_path):
    write_files(tmp_path, {"costs.py": NEW_KIND_PLUGIN, "bill.toml": BILL_PIPELINE})
    assert json.loads(lusi("run", "bill.toml", "--json"))["bill"] == [{"total": 2.5}]
    assert "cost: What a mistake costs." in lusi("plugins", "cost", "--plugin", "costs.py")
    assert "price = 1.0" in lusi("plugins", "cost.flat", "--plugin", "costs.py")
    assert "costs.a: fee (cost.flat)" in lusi("graph", "bill.toml")
    jsonschema.validate(tomli.loads(BILL_PIPELINE), json.loads(lusi("schema", "--plugin", "costs.py")))
    error = lusi("run", "bill.toml", "--set", 'bill.costs.b={ use = "kernel.rbf" }', status=2)
    assert "kernel.rbf is a kernel, and this key takes a cost" in error


def test_the_graph_as_text_shows_a_shared_node_once(lusi, tmp_path):
    write_files(tmp_path, {"graph.toml": SHARED_NODE_PIPELINE})
    assert lusi("graph", "graph.toml").splitlines() == [
        "NAME (kernel.product)",
        "├─ kernels: both (kernel.sum)",
        "│  ├─ kernels: rbf (kernel.rbf)",
        "│  └─ kernels: kernel.linear",
        "└─ kernels: both (kernel.sum), as above",
    ]


@pytest.mark.parametrize(
    ("notation", "node", "edge"),
    [
        ("mermaid", r'n\d[\[(]"(?:[\w .-]|#\d+;|<br>)*"[\])]', r'n\d -->\|"kernels"\| n\d'),
        (
            "dot",
            r'n\d \[label="(?:[^"\\&]|\\[\\"n]|&amp;)*"(?:, style=rounded)?\];',
            r'n\d -> n\d \[label="kernels"\];',
        ),
    ],
)
def test_node_names_are_escaped_in_graphs(lusi, tmp_path, notation, node, edge):
    name = '"]; <img src=x> %% `a` &lt; \\N\n\x1b[2J\\'
    write_files(tmp_path, {"graph.toml": SHARED_NODE_PIPELINE.replace("NAME", json.dumps(name))})
    lines = [line.strip() for line in lusi("graph", "graph.toml", "--format", notation).splitlines()]
    assert [sum(bool(re.fullmatch(pattern, line)) for line in lines) for pattern in (node, edge)] == [4, 4]
    assert all(map(str.isprintable, lines + lusi("graph", "graph.toml").split("\n")))


def test_the_examples_are_written_out_and_no_edit_is_lost(lusi, tmp_path):
    lusi("examples")
    lusi("examples")
    assert all((tmp_path / "pipelines" / path.name).read_bytes() == path.read_bytes() for path in PIPELINES)
    (edited := tmp_path / "pipelines" / PIPELINES[-1].name).write_text("mine")
    assert "differs" in lusi("examples", status=2)
    assert edited.read_text() == "mine"
    assert "Cannot make the directory" in lusi("examples", edited / "below", status=2)


def test_an_installed_copy_finds_the_examples_among_its_data_files(lusi, tmp_path, monkeypatch):
    from importlib.metadata import Distribution

    record = "../share/lusi-engine/pipelines/one.toml,,\nlib.py,,\n"
    write_files(
        tmp_path, {"site/x.dist-info/RECORD": record, "share/lusi-engine/pipelines/one.toml": "# one"}
    )
    monkeypatch.setattr(examples, "__file__", str(tmp_path / "site" / "lusi_engine" / "cli" / "examples.py"))
    monkeypatch.setattr(examples, "files", lambda _: Distribution.at(tmp_path / "site" / "x.dist-info").files)
    lusi("examples", "out")
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["# one"]


def test_a_readers_error_names_the_option_instead_of_the_parameter():
    reader = get_installed_registry().load_class("data.table")(Path("rows.csv"))
    with pytest.raises(LusiError) as caught, map_errors_to_options(reader):
        raise LusiError("Set `date_format` or `target`, not `kernel` or target.")
    assert str(caught.value) == "Set --date-format or --target, not `kernel` or target."
