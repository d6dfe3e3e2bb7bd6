"""Plugin discovery, hooks and the registry of components."""

lazy from lusi_engine.plugins.functions import UserFunction, format_plugin_instructions
lazy from lusi_engine.plugins.registry import get_installed_registry

__all__ = ["UserFunction", "format_plugin_instructions", "get_installed_registry"]
