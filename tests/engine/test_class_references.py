"""Every "module:Class" string that a plugin registers resolves. Refactoring tools do not update them."""

import importlib.util

import pytest

from lusi_engine.plugins.registry import get_installed_registry

OPTIONAL_LIBRARIES = ("torch", "transformers")


@pytest.mark.parametrize("table_name", ["registrations", "tags"])
def test_every_registered_class_resolves(table_name):
    registry = get_installed_registry()
    missing_libraries = [name for name in OPTIONAL_LIBRARIES if not importlib.util.find_spec(name)]
    assert not registry.broken_plugins
    table = getattr(registry, table_name)
    assert table
    for name, (registration,) in table.items():
        try:
            assert isinstance(registration.resolve_target(), type), name
        except ModuleNotFoundError as error:
            if error.name not in missing_libraries:
                raise


def test_every_default_names_a_registered_component():
    registry = get_installed_registry()
    assert {registry.get_default(role) for role in registry.defaults} <= registry.registrations.keys()
