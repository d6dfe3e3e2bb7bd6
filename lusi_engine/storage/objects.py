"""Serialisation of objects as named fields, and of classes as references to their plugins.

Objects are rebuilt without calling their constructors. A class is looked up only among those of the plugin
that the file names.
"""

import dataclasses
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, cached_property, reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import attrs

from lusi_engine.component import Component
from lusi_engine.errors import LusiError
from lusi_engine.kinds import FittedCalibration, FittedClassifier, FittedPredicate, FittedTransform
from lusi_engine.plugins.registry import Provider, Registry

# Takes the partly built object, and returns the value of a field that the file lacks.
DefaultFactory = Callable[[Any], Any]

_FITTED_BASES = (FittedCalibration, FittedClassifier, FittedPredicate, FittedTransform)

_PLUGIN_FILE_HINT = 'pass its path, as in `lusi predict --plugin {0}` or `load_model(path, plugins=["{0}"])`'


def is_record(cls: type) -> bool:
    """Return whether an instance of `cls` is fully described by its fields."""
    if issubclass(cls, tuple):
        return hasattr(cls, "_fields")
    if cls.__new__ is not object.__new__:
        return False
    if attrs.has(cls) or dataclasses.is_dataclass(cls):
        return True
    return issubclass(cls, _FITTED_BASES) and not any(vars(base).get("__slots__") for base in cls.__mro__)


def get_field_values(value: Any) -> dict[str, Any]:
    """Return the declared fields and instance attributes of `value`, except cached properties."""
    cls: Any = type(value)
    fields = {name: getattr(value, name) for name in get_declared_fields(cls) if hasattr(value, name)}
    for name, item in getattr(value, "__dict__", {}).items():
        if not isinstance(getattr(cls, name, None), cached_property):
            fields[name] = item
    return fields


def rebuild_object(cls: Any, fields: dict[str, Any]) -> Any:
    """Create an instance of `cls` from `fields` without calling `__init__`.

    Missing fields take their defaults.
    """
    declared_fields = get_declared_fields(cls)
    for name in fields.keys() - declared_fields.keys():
        if not cls.__dictoffset__ or name.startswith("__") or callable(getattr(cls, name, None)):
            raise LusiError(
                f"Its {cls.__name__} has the field {name[:60]!r}, which the installed class lacks. "
                "Upgrade lusi-engine and the model's plugins."
            )
    missing = {name: default for name, default in declared_fields.items() if name not in fields}
    for name, default in missing.items():
        if default is None:
            raise ValueError(f"its {cls.__name__} lacks the field {name!r}")
    if issubclass(cls, tuple):
        return cls._make((cls._field_defaults | fields)[name] for name in declared_fields)
    value = object.__new__(cls)
    for name, item in fields.items():
        object.__setattr__(value, name, item)
    for name, default in missing.items():
        if default and (item := default(value)) is not attrs.NOTHING:
            object.__setattr__(value, name, item)
    if attrs.has(cls):
        attrs.validate(value)
    return value


@cache
def get_declared_fields(cls: Any) -> dict[str, DefaultFactory | None]:
    """Return the default factory of each field that `cls` declares, or None for a required field."""
    if attrs.has(cls):
        return {field.name: _make_default_factory(field.default, field.init) for field in attrs.fields(cls)}
    if dataclasses.is_dataclass(cls):
        return {
            field.name: _make_default_factory(
                attrs.Factory(field.default_factory) if callable(field.default_factory) else field.default
            )
            for field in dataclasses.fields(cls)
        }
    if issubclass(cls, tuple):
        named_tuple: Any = cls
        return {
            name: _make_default_factory(named_tuple._field_defaults.get(name, attrs.NOTHING))
            for name in named_tuple._fields
        }
    return {}


def _make_default_factory(default: Any, required: bool = True) -> DefaultFactory | None:
    if (default is attrs.NOTHING and required) or default is dataclasses.MISSING:
        return None
    if type(default) is not attrs.Factory:
        return lambda _: default
    return default.factory if default.takes_self else lambda _: default.factory()


class ClassWriter:
    """Builds the `plugins` and `classes` tables of a file."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.plugins: list[dict[str, Any]] = []
        self.classes: list[dict[str, Any]] = []
        self._plugin_indices: dict[Provider, int] = {}
        self._class_indices: dict[type, int] = {}

    def register_class(self, cls: type) -> int:
        """Return the index of `cls` in the `classes` table, adding it if necessary."""
        if cls not in self._class_indices:
            self.classes.append(self._make_entry(cls))
            self._class_indices[cls] = len(self._class_indices)
        return self._class_indices[cls]

    def _make_entry(self, cls: type) -> dict[str, Any]:
        if issubclass(cls, Component) and (use := self.registry.find_name(cls)):
            plugin = self._register_provider(self.registry.get_registration(use).provider)
            self.plugins[plugin]["components"].append(use)
            return {"plugin": plugin, "use": use}
        provider = self.registry.find_provider(cls.__module__)
        if provider is None:
            raise LusiError(
                f"{cls.__qualname__} belongs to no plugin, so it could not be loaded again. Define it in an "
                "installed plugin, or in a plugin file that is given in `plugins`."
            )
        if tag := self.registry.find_tag(cls):
            return {"plugin": self._register_provider(provider), "tag": tag}
        if _get_defined_class(cls.__module__, cls.__qualname__) is not cls:
            raise LusiError(f"{cls.__qualname__} must be defined at the top level of its module.")
        is_in_plugin_file = (
            provider.path == Path(getattr(sys.modules[cls.__module__], "__file__", None) or "").resolve()
        )
        module = "" if is_in_plugin_file else cls.__module__
        return {"plugin": self._register_provider(provider), "name": cls.__qualname__, "module": module}

    def _register_provider(self, provider: Provider) -> int:
        if provider not in self._plugin_indices:
            self._plugin_indices[provider] = len(self.plugins)
            is_local = provider.path is not None
            self.plugins.append(
                {"name": provider.name, "version": provider.version, "local": is_local, "components": []}
            )
        return self._plugin_indices[provider]


class ClassReader:
    """Resolves the `classes` table of a file.

    The constructor raises `LusiError` if a required plugin is missing.
    """

    def __init__(self, document: Mapping[str, Any], registry: Registry) -> None:
        self.registry, self.entries, self.plugins = registry, document["classes"], document["plugins"]
        providers = [self._find_provider(plugin) for plugin in self.plugins]
        if missing := [
            plugin for plugin, provider in zip(self.plugins, providers, strict=True) if not provider
        ]:
            raise LusiError(" ".join(map(self._explain_missing_plugin, missing[:20])))
        self.providers = [provider for provider in providers if provider]
        self._resolved: dict[int, type] = {}
        for plugin, provider in zip(self.plugins, self.providers, strict=True):
            for use in plugin["components"]:
                if use not in registry.registrations:
                    raise self._make_missing_error(plugin, provider, use)
                registry.load_class(use)

    def get_class(self, index: int, fields: Collection[str]) -> type:
        if index not in self._resolved:
            self._resolved[index] = self._resolve_entry(self.entries[index], fields)
        return self._resolved[index]

    def _resolve_entry(self, entry: Mapping[str, Any], fields: Collection[str]) -> type:
        if "use" in entry:
            return self.registry.load_class(entry["use"])
        plugin, provider = self.plugins[entry["plugin"]], self.providers[entry["plugin"]]
        if "tag" in entry:
            registrations = self.registry.tags.get(entry["tag"], ())
            cls = next(
                (
                    registration.resolve_target()
                    for registration in registrations
                    if registration.provider == provider
                ),
                None,
            )
        else:
            cls = self._search_by_name(provider, entry["name"], entry["module"], fields)
        if cls is None:
            raise self._make_missing_error(plugin, provider, f"class {entry.get('tag') or entry['name']}")
        return cls

    def _find_provider(self, plugin: Mapping[str, Any]) -> Provider | None:
        """Match an installed plugin by name, and a local file, which may be renamed, by its components."""
        if plugin["local"]:
            for use in plugin["components"]:
                for registration in self.registry.registrations.get(use, ()):
                    if registration.provider.path:
                        return registration.provider
        candidates = (provider for provider in self.registry.modules if provider.is_named(plugin["name"]))
        return next((provider for provider in candidates if bool(provider.path) == plugin["local"]), None)

    def _search_by_name(
        self, provider: Provider, name: str, module: str, fields: Collection[str]
    ) -> type | None:
        """Find the class `name` in `provider`.

        The untrusted `module` is never imported: it only disambiguates.
        """
        packages = self.registry.get_packages(provider)
        module = module or self.registry.modules[provider][0]
        if module.partition(".")[0] in packages and (cls := _get_defined_class(module, name)):
            return cls
        if provider.path:
            module_names = [
                module_name for module_name in list(sys.modules) if module_name.partition(".")[0] in packages
            ]
        else:
            module_names = [
                module_name for package in packages for module_name in _find_defining_modules(package, name)
            ]
        candidates = {
            module_name: cls
            for module_name in module_names
            if (cls := _get_defined_class(import_module(module_name).__name__, name))
        }
        if module in candidates:
            return candidates[module]
        compatible = [
            cls
            for cls in candidates.values()
            if len(candidates) == 1 or get_declared_fields(cls).keys() >= set(fields)
        ]
        return compatible[0] if len(compatible) == 1 else None

    def _explain_missing_plugin(self, plugin: Mapping[str, Any]) -> str:
        name, uses = plugin["name"], ", ".join(plugin["components"])
        purpose = f" (for {uses})" if uses else ""
        if plugin["local"]:
            hint = _PLUGIN_FILE_HINT.format(name)
            return f"It needs the plugin file {name}{purpose}. If you trust it, {hint}."
        return f"It needs the plugin {name} {plugin['version']}{purpose}, which is not installed."

    def _make_missing_error(
        self, plugin: Mapping[str, Any], provider: Provider, description: str
    ) -> LusiError:
        for broken in self.registry.broken_plugins:
            if broken.provider == provider:
                return LusiError(f"It needs {description} from {broken}.")
        saved_provider = Provider(plugin["name"], plugin["version"])
        return LusiError(
            f"It was saved with {saved_provider} and needs {description}, which {provider} lacks."
        )


def _get_defined_class(module: str, name: str) -> type | None:
    """Return the serialisable class `name` that the already imported `module` defines, or None."""
    cls: Any = reduce(
        lambda scope, part: getattr(scope, "__dict__", {}).get(part), name.split("."), sys.modules.get(module)
    )
    return cls if isinstance(cls, type) and cls.__module__ == module and is_record(cls) else None


def _find_defining_modules(package: str, name: str) -> Iterator[str]:
    """Yield the modules of `package` that may define the class `name`.

    Their source is searched, not imported.
    """
    statement = re.compile(rb"^\s*class %s\b" % re.escape(name.partition(".")[0]).encode(), re.MULTILINE)
    yield package
    for directory in map(Path, getattr(import_module(package), "__path__", ())):
        for path in sorted(directory.rglob("*.py")):
            parts = path.relative_to(directory).with_suffix("").parts
            importable = all(map(str.isidentifier, parts)) and "__main__" not in parts
            if importable and statement.search(path.read_bytes()):
                yield ".".join((package, *parts)).removesuffix(".__init__")
