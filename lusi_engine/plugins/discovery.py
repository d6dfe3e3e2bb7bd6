"""Discovery and loading of installed plugins and local plugin files.

A plugin that fails to load does not affect the others. A local plugin file and the sibling modules that it
imports are reloaded whenever their source changes.
"""

import hashlib
import importlib.util
import pkgutil
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.metadata import EntryPoint, MetadataNotFound, entry_points
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs
import pluggy

from lusi_engine.errors import LusiError
from lusi_engine.plugins import engine_tags, file_watch, hooks
from lusi_engine.plugins.file_watch import watch_file_access

_SourcesByPath = dict[Path, bytes]

# Module names are global, so a module is unloaded when its source changes or another directory has the same
# name.
# Top-level name: its directory and source files.
_sibling_modules: dict[str, tuple[Path, _SourcesByPath]] = {}
_plugin_directories: dict[str, Path] = {}  # Module name: its directory.

ENGINE_DISTRIBUTION = "lusi-engine"

_import_lock = threading.RLock()


def import_plugin_file(path: Path) -> ModuleType:
    """Import the local plugin at `path`. It is executed again only if its source has changed."""
    source = path.read_bytes()
    name = f"lusi_local_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    _remove_stale_modules(path.parent)
    if name not in sys.modules:
        spec = ModuleSpec(name, SourceFileLoader(name, str(path)), origin=str(path))
        module = importlib.util.module_from_spec(spec)
        module.__file__ = str(path)
        sys.modules[name], _plugin_directories[name] = module, path.parent
        try:
            with extend_import_path(path.parent):
                exec(compile(importlib.util.decode_source(source), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def extend_import_path(directory: Path) -> Iterator[None]:
    """Make the modules in `directory` importable inside the block, and record those that are imported."""
    already_imported, previous_bytecode_flag = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(directory))
    sys.dont_write_bytecode = True  # Cached bytecode would hide an edit made within the same second.
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.dont_write_bytecode = previous_bytecode_flag
        sys.path.remove(str(directory))
        for name, file in find_imported_modules(directory).items():
            package = name.partition(".")[0]
            if name not in already_imported and (
                package not in already_imported or package in _sibling_modules
            ):
                _sibling_modules.setdefault(package, (directory, {}))[1][file] = file.read_bytes()


def find_imported_modules(directory: Path) -> dict[str, Path]:
    """Return the file of each imported module whose name resolves to a file in `directory`."""
    modules = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        stem = str(directory.joinpath(*name.split("."))) if str(file).startswith(str(directory)) else None
        if stem and file in (f"{stem}.py", str(Path(stem, "__init__.py"))):
            modules[name] = Path(file)
    return modules


def _remove_stale_modules(directory: Path) -> None:
    """Unload sibling modules whose source has changed, or that would shadow a module in `directory`."""
    for package, (module_directory, files) in list(_sibling_modules.items()):
        if module_directory == directory:
            is_stale = any(
                not file.is_file() or file.read_bytes() != source for file, source in files.items()
            )
        else:
            is_stale = (directory / f"{package}.py").exists() or (directory / package).is_dir()
        if is_stale:
            # Any module from that directory may hold a reference into the stale one.
            unloaded = {
                name
                for name, (other_directory, _) in _sibling_modules.items()
                if other_directory == module_directory
            }
            unloaded |= {
                name
                for name, other_directory in _plugin_directories.items()
                if other_directory == module_directory
            }
            for name in list(sys.modules):
                if name.partition(".")[0] in unloaded:
                    del sys.modules[name]
            for name in unloaded:
                _sibling_modules.pop(name, None)
                file_watch.clear_access_log(name)


@attrs.frozen
class Provider:
    """The source of a plugin: an installed distribution or a local file."""

    name: str
    version: str = ""
    path: Path | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()

    def is_named(self, name: str) -> bool:
        """Return whether the provider has this `name`, ignoring case and separators as installers do."""
        return len({re.sub(r"[-_.]+", "-", text).lower() for text in (self.name, name)}) == 1


@attrs.frozen
class Registration:
    """A registered class, "module:Class" reference or default component name, with its provider."""

    target: type | str
    provider: Provider

    def resolve_target(self) -> Any:
        """Return the registered class, importing it if `target` is a "module:Class" reference."""
        if not isinstance(self.target, str):
            return self.target
        file = self.provider.path
        with guard_plugin_import(self.provider), extend_import_path(file.parent) if file else nullcontext():
            return pkgutil.resolve_name(self.target)


@attrs.frozen
class BrokenPlugin:
    """A plugin that failed to load."""

    provider: Provider
    module: str
    reason: str

    def __str__(self) -> str:
        return f"the plugin {self.provider} ({self.module}), which is broken: {self.reason}"


class PluginLoader:
    """Loads the installed plugins and `local_files`, and collects their components, defaults and tags."""

    def __init__(self, local_files: Iterable[Path] = ()) -> None:
        self.manager = pluggy.PluginManager(hooks.PROJECT)
        self.manager.add_hookspecs(hooks)
        self.registrations: dict[str, list[Registration]] = {}
        self.defaults: dict[str, list[Registration]] = {}
        self.tags: dict[str, list[Registration]] = {}
        self.providers: dict[object, Provider] = {}  # The provider of each plugin in `manager`.
        self.broken_plugins: list[BrokenPlugin] = []
        self.modules: dict[Provider, list[str]] = {}
        self.local_files = tuple(dict.fromkeys(Path(path).resolve() for path in local_files))
        # pluggy's loader would stop at the first broken plugin, and skip a second plugin with the same name.
        for distribution, entries in groupby(entry_points(group=hooks.PROJECT), lambda entry: entry.dist):
            try:
                metadata: Any = distribution.metadata if distribution else {}
            except MetadataNotFound:  # An interrupted uninstall can leave only entry_points.txt.
                metadata = {}
            for entry in entries:
                self._load_entry_point(
                    entry, Provider(metadata.get("Name", entry.name), metadata.get("Version", ""))
                )
        engine = next(
            (provider for provider in self.modules if provider.is_named(ENGINE_DISTRIBUTION)),
            Provider(ENGINE_DISTRIBUTION),
        )
        self.modules.setdefault(engine, []).append(__name__.partition(".")[0])
        self._register_plugin(engine_tags, engine)
        for path in self.local_files:
            self._load_local_file(path)

    def get_packages(self, provider: Provider) -> set[str]:
        """Return the top-level modules of `provider`.

        For a local file, these include its imported siblings.
        """
        names = list(self.modules[provider])
        if provider.path:
            installed = [self.get_packages(other) for other in self.modules if not other.path]
            siblings = {name.partition(".")[0] for name in find_imported_modules(provider.path.parent)}
            names += siblings.difference(*installed)
        return {name.partition(".")[0] for name in names}

    def find_provider(self, module: str) -> Provider | None:
        """Return the provider of `module`.

        In a shared namespace package, the longest matching prefix wins.
        """
        file, parts = getattr(sys.modules.get(module), "__file__", None), module.split(".")

        def compute_prefix_length(provider: Provider) -> int:
            if provider.path and file and provider.path == Path(file).resolve():
                return sys.maxsize
            module_paths = [name.split(".") for name in self.modules[provider]]
            return max(
                sum(module_path[:length] == parts[:length] for length in range(1, len(module_path) + 1))
                for module_path in module_paths
            )

        if compute_prefix_length(best_match := max(self.modules, key=compute_prefix_length)):
            return best_match
        return next((provider for provider in self.modules if parts[0] in self.get_packages(provider)), None)

    def _load_entry_point(self, entry: EntryPoint, provider: Provider) -> None:
        self.modules.setdefault(provider, []).append(entry.value.partition(":")[0].strip())
        try:
            with guard_plugin_import(provider):
                self._register_plugin(entry.load(), provider)
        except (Exception, SystemExit) as error:
            self.broken_plugins.append(
                BrokenPlugin(provider, entry.value, f"{type(error).__name__}: {error}")
            )

    def _load_local_file(self, path: Path) -> None:
        if not path.is_file():
            raise LusiError(f"The plugin file {path} does not exist.")
        try:
            with guard_plugin_import(provider := Provider(path.name, path=path)):
                self._register_plugin(module := import_plugin_file(path), provider)
        except (Exception, SystemExit) as error:
            raise LusiError(f"The plugin {path} is broken: {type(error).__name__}: {error}") from error
        self.modules[provider] = [module.__name__]

    def _register_plugin(self, plugin: object, provider: Provider) -> None:
        if self.manager.is_registered(plugin):
            return
        tables = {
            "lusi_components": self.registrations,
            "lusi_defaults": self.defaults,
            "lusi_saved_classes": self.tags,
        }
        try:
            self.manager.register(plugin, name=str(id(plugin)))
            self.manager.check_pending()
            hook_results = {hook: self._call_hook(plugin, hook) for hook in tables}
        except BaseException:
            if self.manager.is_registered(plugin):
                self.manager.unregister(plugin)
            raise
        self.providers[plugin] = provider
        for hook, table in tables.items():
            for name, target in hook_results[hook].items():
                table.setdefault(name, []).append(Registration(target, provider))

    def _call_hook(self, plugin: object, hook: str) -> dict[str, Any]:
        """Call `hook` on `plugin` alone, and return its validated result."""
        others = [other for other in self.manager.get_plugins() if other is not plugin]
        tables = self.manager.subset_hook_caller(hook, others)()
        if not tables and hasattr(plugin, hook) and not self.manager.parse_hookimpl_opts(plugin, hook):
            raise TypeError(f"{hook} must be decorated with @lusi_engine.hookimpl")
        if not all(hasattr(table, "items") and all(type(name) is str for name in table) for table in tables):
            raise TypeError(f"{hook} must return a dict whose keys are names")
        return {name: target for table in tables for name, target in table.items()}


@contextmanager
def guard_plugin_import(provider: Provider) -> Iterator[None]:
    """Serialise plugin imports, redirect their output to standard error, and watch third-party file reads."""
    with (
        _import_lock,
        redirect_stdout(sys.stderr),
        nullcontext() if provider.is_named(ENGINE_DISTRIBUTION) else watch_file_access(),
    ):
        yield
