"""The registry, which maps names such as "kind.name" to component classes."""

import difflib
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from lusi_engine.component import Component, get_parameter_fields
from lusi_engine.errors import LusiError, suggest_choice
from lusi_engine.plugins.discovery import ENGINE_DISTRIBUTION, PluginLoader, Provider, Registration

__all__ = [
    "Provider",
    "Registration",
    "Registry",
    "build_registry",
    "check_component_class",
    "get_installed_registry",
]


class Registry(PluginLoader):
    """The components of the installed plugins and of `local_files`.

    A broken plugin fails only when it is used.
    """

    def __init__(self, local_files: Iterable[Path] = ()) -> None:
        super().__init__(local_files)
        self._classes: dict[str, type[Component]] = {}

    def get_registration(self, name: str) -> Registration:
        """Return the provider and class reference of the component `name`."""
        if name not in self.registrations:
            raise LusiError(self._explain_unknown_name(name))
        return _require_unique(name, self.registrations[name])

    def load_class(self, name: str) -> type[Component]:
        """Return the class of the component `name`, importing it if necessary."""
        if name not in self._classes:
            registration = self.get_registration(name)
            try:
                self._classes[name] = check_component_class(registration.resolve_target(), name)
            except (Exception, SystemExit) as error:
                raise LusiError(
                    f"{name}, from the plugin {registration.provider}, is broken: {type(error).__name__}: "
                    f"{error}"
                ) from error
        return self._classes[name]

    def load_classes(
        self, names: Iterable[str] | None = None
    ) -> tuple[dict[str, type[Component]], dict[str, str]]:
        """Return the classes of the components that load and the error messages of the others, by name."""
        classes, errors = {}, {}
        for name in sorted(self.registrations if names is None else self.registrations.keys() & set(names)):
            try:
                classes[name] = self.load_class(name)
            except LusiError as error:
                errors[name] = str(error)
        return classes, errors

    def find_name(self, cls: type) -> str | None:
        """Return the registered name of `cls`, or None."""
        for name, loaded in self._classes.items():
            if loaded is cls:
                return name
        return self._find_key(cls, self.registrations)

    def find_tag(self, cls: type) -> str | None:
        """Return the tag of `cls` in model files, or None."""
        return self._find_key(cls, self.tags)

    def is_built_in(self, cls: type) -> bool:
        provider = self.find_provider(cls.__module__)
        return provider is not None and provider.is_named(ENGINE_DISTRIBUTION)

    def get_name(self, cls: type) -> str:
        """Return the registered name of `cls`. Raise `LusiError` if it has none."""
        if name := self.find_name(cls):
            return name
        raise LusiError(f"{cls.__qualname__} is not registered: return it from a plugin's lusi_components.")

    def get_default(self, role: str) -> str:
        """Return the default component name for `role`.

        Local files override other plugins, which override built-ins.
        """
        if not (registrations := self.defaults.get(role)):
            broken_hint = "".join(f" It may belong to {plugin}." for plugin in self.broken_plugins)
            raise LusiError(
                f"No installed plugin provides a default {role}.{broken_hint} Reinstall lusi-engine."
            )
        local = [registration for registration in registrations if registration.provider.path]
        third_party = [
            registration
            for registration in registrations
            if not registration.provider.is_named(ENGINE_DISTRIBUTION)
        ]
        return str(_require_unique(f"The default {role}", local or third_party or registrations).target)

    def _find_key(self, cls: type, table: dict[str, list[Registration]]) -> str | None:
        """Return the key of `cls` in `table`, importing only classes with the same name and provider."""
        provider = self.find_provider(cls.__module__)
        for key, registrations in table.items():
            for registration in registrations:
                if registration.target is cls:
                    return key
                path = (
                    registration.target
                    if isinstance(registration.target, str)
                    else getattr(registration.target, "__name__", "")
                )
                if registration.provider == provider and re.split("[:.]", path)[-1] == cls.__name__:
                    with suppress(Exception, SystemExit):
                        # If the user also imported the plugin file, each of its classes exists twice.
                        if _get_class_identity(registration.resolve_target()) == _get_class_identity(cls):
                            return key
        return None

    def _explain_unknown_name(self, name: str) -> str:
        same_kind = sorted(other for other in self.registrations if other.split(".")[0] == name.split(".")[0])
        broken_hints = [f" It may belong to {plugin}." for plugin in self.broken_plugins]
        if not broken_hints:
            return (
                f"Unknown component {name!r}. {suggest_choice(name, same_kind or sorted(self.registrations))}"
            )
        close_matches = difflib.get_close_matches(name[:200], same_kind, n=1, cutoff=0.9)
        return "".join(
            [
                f"No working plugin provides {name!r}.",
                *broken_hints,
                *(f" Or is it {match!r}?" for match in close_matches),
            ]
        )


@cache
def get_installed_registry() -> Registry:
    """Return the registry of installed plugins. It is cached, because reading all entry points is slow."""
    return Registry()


def build_registry(local_files: Iterable[Path | str]) -> Registry:
    """Return a registry of the installed plugins and the plugin files `local_files`."""
    paths = [Path(path) for path in local_files]
    return Registry(paths) if paths else get_installed_registry()


def check_component_class(cls: object, name: str | None = None) -> type[Component]:
    """Return `cls` if it is a valid component class for `name`, and raise `TypeError` otherwise."""
    if not (isinstance(cls, type) and issubclass(cls, Component) and hasattr(cls, "kind")):
        raise TypeError("a component must subclass a kind, such as lusi_engine.kinds.Predicate")
    if "__attrs_attrs__" not in vars(cls):
        raise TypeError(f"{cls.__name__} must be decorated with @attrs.frozen")
    if name is not None and not name.startswith(f"{cls.kind}."):
        raise TypeError(f"it is a {cls.kind}, so its name must start with '{cls.kind}.'")
    for field in get_parameter_fields(cls).values():
        if field.type is None or field.name == "use":
            raise TypeError(f"each key needs a type annotation and a name other than 'use': {field.name}")
    return cls


def _require_unique(description: str, registrations: list[Registration]) -> Registration:
    if len(registrations) > 1:
        providers = " and ".join(
            str(registration.provider.path or registration.provider) for registration in registrations
        )
        raise LusiError(f"{description} is provided by both {providers}. Rename or remove one.")
    return registrations[0]


def _get_class_identity(cls: type) -> tuple[str, object]:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return cls.__qualname__, Path(file).resolve() if file else cls
