"""The disk cache's directory, and the code and files that a cached result depends on.

The directory holds one file per result, and the least recently used are evicted first. Dependencies are the
source of the engine and plugins, library versions, and the files that third-party code reads.
"""

import ast
import os
import sys
import time
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import attrs

from lusi_engine.cache.memoisation import compute_fingerprint
from lusi_engine.errors import LusiError
from lusi_engine.plugins import file_watch
from lusi_engine.plugins.discovery import ENGINE_DISTRIBUTION, find_imported_modules
from lusi_engine.plugins.file_watch import get_library_directories
from lusi_engine.plugins.registry import Registry, get_installed_registry

TITLE_MEMBER = "title.txt"

_DEFAULT_GB = 2
_HEX_DIGIT = "[0-9a-f]"
_ABANDONED_SECONDS = 3600

_LOCAL_MODULE_PREFIX = "lusi_local_"

_TRUSTED_IMPORTS_ATTRIBUTE = "lusi_trusted_imports"

# These libraries open files through Python. Others, such as pyarrow, polars and h5py, may use native code.
_WATCHABLE_LIBRARIES = "attr attrs matplotlib numpy pandas PIL scipy sklearn threadpoolctl torch"
_WATCHABLE_PACKAGES = {*_WATCHABLE_LIBRARIES.split(), *sys.stdlib_module_names} - {
    "ctypes",
    "dbm",
    "multiprocessing",
}


@attrs.frozen
class CacheFile:
    path: Path
    size: int
    last_used: float

    def read_title(self) -> str:
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open(TITLE_MEMBER) as member:
                return member.read(200).decode(errors="replace")
        except OSError, KeyError, zipfile.BadZipFile:
            return "(unreadable)"


@attrs.frozen
class CacheDirectory:
    """The directory of cached results.

    Files are created and removed atomically, so concurrent runs can use it.
    """

    path: Path
    max_bytes: int

    @classmethod
    def from_environment(cls) -> CacheDirectory:
        default_path = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lusi-engine")
        configured = os.environ.get("LUSI_CACHE_GB") or _DEFAULT_GB
        try:
            max_bytes = max(0, int(float(configured) * 2**30))
        except ValueError, OverflowError:
            raise LusiError(f"LUSI_CACHE_GB must be a number, not {configured!r}.") from None
        return cls(Path(os.environ.get("LUSI_CACHE_DIR") or default_path).expanduser(), max_bytes)

    def get_entry_path(self, key: str) -> Path:
        return self.path / f"{key}.result"

    def list_entries(self) -> list[CacheFile]:
        """Return the cached results, most recently used first."""
        return self._find_files(f"{_HEX_DIGIT * 64}.result")

    def evict_entries(self) -> None:
        """Remove the least recently used results until the total size is within `max_bytes`."""
        total_bytes = 0
        for entry in self.list_entries():
            total_bytes += entry.size if entry.size <= self.max_bytes else 0
            if max(total_bytes, entry.size) > self.max_bytes:
                _remove_unless_locked(entry.path)
        self._remove_abandoned_files()

    def clear(self) -> list[CacheFile]:
        """Remove and return the cached results, leaving other files in the directory untouched."""
        for entry in (entries := self.list_entries()):
            entry.path.unlink(missing_ok=True)
        self._remove_abandoned_files()
        return entries

    def _remove_abandoned_files(self) -> None:
        """Remove old temporary files, which a run leaves if it is killed while writing."""
        for entry in self._find_files(f".{_HEX_DIGIT * 32}.partial"):
            if entry.last_used < time.time() - _ABANDONED_SECONDS:
                _remove_unless_locked(entry.path)

    def _find_files(self, pattern: str) -> list[CacheFile]:
        matches = []
        for path in self.path.glob(pattern):
            with suppress(FileNotFoundError):
                status = path.stat()
                matches.append(CacheFile(path, status.st_size, status.st_mtime))
        return sorted(matches, key=lambda entry: -entry.last_used)


def _remove_unless_locked(path: Path) -> None:
    """On Windows, a file that another process has open cannot be removed. A later trim removes it."""
    with suppress(PermissionError):
        path.unlink(missing_ok=True)


def find_local_modules() -> dict[str, ModuleType]:
    """Return the loaded local plugin modules, and the sibling modules that they imported."""
    loaded = dict(sys.modules)
    modules = {name: module for name, module in loaded.items() if name.startswith(_LOCAL_MODULE_PREFIX)}
    packages = _get_installed_packages(get_installed_registry()) if modules else set()
    for directory in {Path(str(module.__file__)).parent for module in modules.values()}:
        for name in find_imported_modules(directory):
            parts = name.split(".")
            if parts[0] not in packages:
                ancestors = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
                modules |= {name: loaded[name] for name in ancestors if name in loaded}
    return modules


def list_plugin_files(registry: Registry) -> list[Path]:
    """Return every file of the engine and of the installed plugins, whether imported or not."""
    return [
        path for package in sorted(_get_installed_packages(registry)) for path in _list_package_files(package)
    ]


@cache
def hash_installed_code() -> dict[str, str]:
    """Return a machine-independent hash of the Python source of the engine and of each installed plugin."""
    return {
        package: compute_fingerprint(
            sorted(path.read_text("latin-1") for path in files if path.suffix == ".py")
        )
        for package in _get_installed_packages(get_installed_registry())
        if (files := _list_package_files(package))
    }


def list_unversioned_files() -> list[str]:
    """Return the files of the imported modules that are outside the library directories."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [
        file for file in files if isinstance(file, str) and not file.startswith(get_library_directories())
    ]


def list_distribution_versions() -> list[str]:
    """Return the name and version of every installed distribution, from its .dist-info directory name."""
    return sorted({path.name for directory in sys.path for path in Path(directory).glob("*.dist-info")})


def _list_package_files(package: str) -> list[Path]:
    if (spec := find_spec(package)) is None:
        return []
    package_files = (
        path for directory in spec.submodule_search_locations or () for path in Path(directory).rglob("*.*")
    )
    files = sorted(package_files) or [Path(str(spec.origin))]
    return [path for path in files if "__pycache__" not in path.parts and path.is_file()]


def _get_installed_packages(registry: Registry) -> set[str]:
    return {
        name for provider in registry.modules if not provider.path for name in registry.get_packages(provider)
    }


def select_third_party_packages(packages: Iterable[str], registry: Registry) -> set[str]:
    """Return the third-party members of the top-level `packages`, plus other packages of the same plugins."""
    third_party = set(packages) - (watchable := _get_watchable_packages())
    plugin_packages = map(registry.get_packages, registry.modules) if third_party else ()
    return third_party.union(*(names for names in plugin_packages if names & third_party)) - watchable


def collect_file_accesses(packages: set[str]) -> file_watch.AccessLog:
    """Return the file accesses of `packages` in this process.

    An unwatchable import is logged as untracked.
    """
    access_log = file_watch.get_access_log(packages)
    access_log.untracked_actions.update(
        f"imports {library}, which may read files that the cache cannot track (if it does not, list it in "
        f"{_TRUSTED_IMPORTS_ATTRIBUTE})"
        for library in _find_unwatchable_libraries(packages)
    )
    return access_log


def _find_unwatchable_libraries(packages: set[str]) -> Iterator[str]:
    """Yield the unwatchable libraries and extensions that `packages` import, directly or via user modules."""
    modules = dict(sys.modules) if packages else {}
    files = {name: getattr(module, "__dict__", {}).get("__file__") or "" for name, module in modules.items()}
    visited, pending = _get_watchable_packages() | packages, list(packages)
    while pending:
        package = pending.pop()
        package_modules = [name for name in modules if name.partition(".")[0] == package]
        exempt = {
            library
            for name in package_modules
            for library in getattr(modules[name], _TRUSTED_IMPORTS_ATTRIBUTE, ())
        }
        yield from (
            name for name in set(package_modules) - exempt if files[name].endswith(tuple(EXTENSION_SUFFIXES))
        )
        sources = (files[name] for name in package_modules if files[name].endswith(".py"))
        imported = {
            name for file in sources for name in _parse_imports(file, file_watch.get_file_state(file))
        }
        for name in (imported & modules.keys()) - visited - exempt:
            visited.add(name)
            if files[name].startswith(file_watch.get_library_directories()):
                yield name
            else:
                pending.append(name)


def _get_watchable_packages() -> set[str]:
    engine_providers = (
        provider for provider in get_installed_registry().modules if provider.is_named(ENGINE_DISTRIBUTION)
    )
    return _WATCHABLE_PACKAGES.union(*map(get_installed_registry().get_packages, engine_providers))


@cache
def _parse_imports(file: str, state: file_watch.FileState) -> set[str]:
    """Return the top-level names that the source `file` imports.

    `state` invalidates the cache when it changes.
    """
    names = []
    for node in ast.walk(ast.parse(Path(file).read_bytes() if state else "")):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}
