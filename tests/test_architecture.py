"""Imports point one way, and built-ins have no access that a third party lacks."""

import ast
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
from importlinter.cli import lint_imports

from lusi_engine.plugins.registry import get_installed_registry

ROOT = Path(__file__).parents[1]
CORE = sorted((ROOT / "lusi_engine").rglob("*.py"))
BUILT_INS = sorted((ROOT / "plugins" / "lusi_plugins").rglob("*.py"))
EXAMPLE = sorted((ROOT / "plugins" / "example" / "src").rglob("*.py"))
# Every public name of these modules is available to plugins. Any other package exports only its `__all__`.
DOCUMENTED_MODULES = {"data.metrics", "exhibits", "limits", "results", "solving.function"}


def iterate_nodes(paths, *types):
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, types):
                yield f"{path.relative_to(ROOT)}:{node.lineno}", node


def iterate_imports(paths):
    for location, node in iterate_nodes(paths, ast.Import, ast.ImportFrom):
        for alias in node.names:
            yield location, f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_the_import_contracts_hold():
    assert lint_imports(config_filename=str(ROOT / "pyproject.toml"), no_cache=True) == 0


def test_the_core_names_no_component_and_no_plugin():
    names = re.compile(
        "|".join(
            rf"\b{re.escape(name)}\b" for name in [*get_installed_registry().registrations, "lusi_plugins"]
        )
    )
    texts = [
        (location, node.value)
        for location, node in iterate_nodes(CORE, ast.Constant)
        if isinstance(node.value, str)
    ]
    assert [(location, match[0]) for location, text in texts if (match := names.search(text))] == []


@pytest.mark.parametrize("paths", [BUILT_INS, EXAMPLE], ids=["built-ins", "example"])
def test_plugins_use_no_private_name_of_the_core(paths):
    imported = [
        (location, name) for location, name in iterate_imports(paths) if name.startswith("lusi_engine")
    ]
    assert (
        imported
        and [(location, name) for location, name in imported if any(map(is_private, name.split(".")))] == []
    )
    # A private attribute belongs to a plugin only if the same file defines it.
    for path in paths:
        defined_names = {node.name for _, node in iterate_nodes([path], ast.FunctionDef)}
        defined_names |= {
            node.id for _, node in iterate_nodes([path], ast.Name) if isinstance(node.ctx, ast.Store)
        }
        attributes = list(iterate_nodes([path], ast.Attribute))
        defined_names |= {node.attr for _, node in attributes if isinstance(node.ctx, ast.Store)}
        used = [(location, node.attr) for location, node in attributes if is_private(node.attr)]
        assert [
            (location, name)
            for location, name in used
            if name not in defined_names and name in collect_private_core_names()
        ] == []


def test_the_example_plugin_needs_no_built_in():
    assert [location for location, name in iterate_imports(EXAMPLE) if name.startswith("lusi_plugins")] == []


@cache
def collect_private_core_names():
    return {name for path in CORE for name in re.findall(r"\b_\w+", path.read_text(encoding="utf-8"))}


@pytest.mark.parametrize("paths", [BUILT_INS, EXAMPLE], ids=["built-ins", "example"])
def test_plugins_import_only_the_declared_public_surface(paths):
    def is_public(qualified_name):
        path = qualified_name.removeprefix("lusi_engine.")
        module_name, _, name = path.rpartition(".")
        if DOCUMENTED_MODULES & {path, module_name}:
            return True
        module = import_module(qualified_name.rpartition(".")[0])
        return "." not in module_name and name in getattr(module, "__all__", ()) and hasattr(module, name)

    engine_imports = [item for item in iterate_imports(paths) if item[1].startswith("lusi_engine.")]
    assert [(location, name) for location, name in engine_imports if not is_public(name)] == []
