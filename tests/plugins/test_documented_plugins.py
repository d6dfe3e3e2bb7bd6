"""Every component that the manual defines passes the conformance checks."""

import ast
import re
import sys
from pathlib import Path
from types import ModuleType

import attrs
import pytest

from lusi_engine import Component, Rows
from lusi_engine.data.rows import Column
from lusi_engine.kinds import Data
from lusi_engine.testing import check_component, sample_table

PAGES = {
    path.name: "\n".join(re.findall(r"(?ms)^```python(?![^\n]*no-run)[^\n]*\n(.*?)^```", text))
    for path in sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    if re.search(r"(?m)^class \w+\(", text := path.read_text(encoding="utf-8"))
}


@attrs.frozen
class Patients(Data):
    """The sample table, with the column names of the manual's examples."""

    def load(self):
        data = sample_table()
        columns = tuple(map(Column, ["glucose", "bmi", "age", "smoker"]))
        return attrs.evolve(data, rows=Rows(data.rows.values, columns))


# A value for each required parameter, by its name.
ARGUMENTS = {
    "top": "glucose",
    "bottom": "bmi",
    "column": "glucose",
    "factors": ("glucose",),
    "columns": ("glucose",),
    "of_class": "a",
    "price": 1.0,
    "data": Patients(),
}


@pytest.mark.parametrize("page", PAGES)
def test_the_components_of_a_page_pass_the_conformance_checks(page, monkeypatch):
    tree = ast.parse(PAGES[page])
    definitions = [
        node
        for node in tree.body
        if isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef | ast.FunctionDef)
    ]
    monkeypatch.setitem(sys.modules, "documented_plugins", module := ModuleType("documented_plugins"))
    exec(compile(ast.Module(definitions, []), page, "exec"), vars(module))
    skipped_checks = {
        ast.unparse(node.args[0]).partition("(")[0]: ast.literal_eval(keyword.value)
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "check_component"
        for keyword in node.keywords
        if keyword.arg == "skip"
    }
    components = {}
    for name in (node.name for node in definitions if isinstance(node, ast.ClassDef)):
        cls = vars(module)[name]
        if issubclass(cls, Component) and "kind" not in vars(
            cls
        ):  # The base class of a new kind is abstract.
            required = [field.name for field in attrs.fields(cls) if field.default is attrs.NOTHING]
            components[cls.kind] = cls(**{name: (components | ARGUMENTS)[name] for name in required})
            check_component(components[cls.kind], Patients().load(), skip=skipped_checks.get(name, ()))
