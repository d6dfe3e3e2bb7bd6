"""The disk cache of call results.

A call's key is a hash of everything that its result depends on, so a result of different code or data is
never returned.
"""

import hashlib
import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import attrs
import psutil

from lusi_engine.cache import disk
from lusi_engine.cache.disk import (
    TITLE_MEMBER,
    CacheDirectory,
    collect_file_accesses,
    select_third_party_packages,
)
from lusi_engine.cache.memoisation import Fingerprinter, FingerprintError, compute_fingerprint
from lusi_engine.component import Component
from lusi_engine.data.dataset import Dataset, Shard
from lusi_engine.errors import LusiError
from lusi_engine.kinds import Data
from lusi_engine.plugins.file_watch import (
    AccessLog,
    FileAccess,
    FileState,
    get_file_state,
    is_imported_unwatched,
    watch_file_access,
)
from lusi_engine.plugins.registry import Registry
from lusi_engine.storage import read_tree, write_tree
from lusi_engine.workers import spread

_KEYED_ENVIRONMENT_VARIABLES = ("LUSI_MEMORY_GB", "PYTHONPATH")
_EVICTIONS_PER_CAPACITY = 10
_MAX_FILE_ACCESSES = 10_000


class FileHasher:
    """Hashes each file once, and detects whether any has changed since."""

    def __init__(self) -> None:
        self._hashes: dict[Path, tuple[str, FileState]] = {}

    def hash_path(self, path: Path) -> str:
        if path not in self._hashes:
            state = get_file_state(path)
            self._hashes[path] = "missing" if state is None else self._hash_content(path), state
        return self._hashes[path][0]

    def hash_access(self, access: FileAccess) -> str:
        """Return a hash of what `access` would read now."""
        path = Path(access.path)
        if access.kind == "content":
            return self.hash_path(path)
        return compute_fingerprint(path.is_dir() and (access.kind == "directory" or sorted(path.iterdir())))

    def are_files_unchanged(self) -> bool:
        return all(get_file_state(path) == state for path, (_, state) in self._hashes.items())

    def _hash_content(self, path: Path) -> str:
        try:
            if path.is_dir():
                files = sorted(file_path for file_path in path.rglob("*") if not file_path.is_dir())
                return compute_fingerprint([(file_path, self.hash_path(file_path)) for file_path in files])
            if path.is_file():
                with path.open("rb") as file:
                    return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise FingerprintError(str(error)) from None
        raise FingerprintError(f"{path} can be read only once.")


class CallFingerprinter(Fingerprinter):
    """Fingerprints that are valid within one run.

    They include component labels, which results may contain.
    """

    def __init__(self) -> None:
        super().__init__()
        # The top-level packages of the classes and functions that were hashed.
        self.packages: set[str] = set()

    def encode_value(self, value: Any, immutable: bool = False) -> str:
        code = value if isinstance(value, type | FunctionType) else type(value)
        self.packages.add(code.__module__.partition(".")[0])
        label = repr(value.label) if isinstance(value, Component) else ""
        return label + super().encode_value(value, immutable)


class ContentFingerprinter(CallFingerprinter):
    """Fingerprints that are valid across runs: they cover the content of each path, data node and shard."""

    def __init__(self, file_hasher: FileHasher, load: Callable[[Data], Dataset]) -> None:
        super().__init__()
        self._file_hasher, self._load = file_hasher, load
        self._data_hashes: dict[str, str] = {}
        self._shard_hashes: dict[int, tuple[tuple[Shard, ...], str]] = {}

    def encode_value(self, value: Any, immutable: bool = False) -> str:
        if isinstance(value, Dataset) and value.shards:
            return super().encode_value(attrs.evolve(value, shards=())) + self._hash_shards(value.shards)
        text = super().encode_value(value, immutable)
        if isinstance(value, Path):
            return text + self._file_hasher.hash_path(value)
        if isinstance(value, Data):
            if text not in self._data_hashes:
                self._data_hashes[text] = self.encode_value(self._load_rows(value))
            return text + self._data_hashes[text]
        return text

    def _load_rows(self, data: Data) -> Any:
        for load in (self._load, type(data).load_rows):  # A universum may have no labels.
            try:
                return load(data)
            except LusiError, NotImplementedError:
                continue
        raise FingerprintError(f"{data.describe()} cannot be loaded.")

    def _hash_shards(self, shards: tuple[Shard, ...]) -> str:
        if id(shards) not in self._shard_hashes:
            digests = list(spread(_hash_shard, [(shard,) for shard in shards]))
            self._shard_hashes[id(shards)] = shards, compute_fingerprint(digests)
        return self._shard_hashes[id(shards)][1]


def _hash_shard(shard: Shard) -> str:
    return compute_fingerprint(shard.read())


class CallDependencies(NamedTuple):
    """The modules and files that the process had read when it computed a result."""

    module_files: list[str]
    packages: set[str]  # The third-party packages that the call uses.
    access_log: AccessLog  # The files that those packages read.


class ResultCache:
    """Stores results by a key that also covers the engine, the plugins and the versions of all libraries.

    Other modules, such as a plugin's helpers, can be imported at any time, and a plugin can open any file.
    Each entry therefore lists the hashes of the files that had been read, and is valid only while they are
    unchanged.
    """

    def __init__(
        self, directory: CacheDirectory, registry: Registry, load: Callable[[Data], Dataset]
    ) -> None:
        self._directory, self._registry, self._file_hasher = directory, registry, FileHasher()
        self.fingerprinter = ContentFingerprinter(self._file_hasher, load)
        self.write_error = ""  # Why a result could not be stored, or "".
        self._written_bytes = 0
        self._plugin_files = disk.list_plugin_files(registry)
        self._plugin_file_names = {str(path) for path in self._plugin_files}
        self._start_time, self._process_start_time = time.time(), get_process_start_time()
        local = (getattr(module, "__file__", None) for module in disk.find_local_modules().values())
        self._local_files = {Path(file) for file in local if file}
        for path in self._local_files:
            self._file_hasher.hash_path(path)
        self._code_hash = compute_fingerprint(
            [
                [self._file_hasher.hash_path(path) for path in self._plugin_files],
                [(path, self._file_hasher.hash_path(path)) for path in registry.local_files],
                [
                    sys.version,
                    disk.list_distribution_versions(),
                    *map(os.environ.get, _KEYED_ENVIRONMENT_VARIABLES),
                ],
            ]
        )

    def load_result(self, key: str) -> Any:
        """Return the result for `key`. Raise `KeyError` if its entry is missing, corrupt or stale."""
        path = self._get_entry_path(key)
        with suppress(LusiError, FingerprintError, OSError, TypeError, ValueError):
            result, digests = read_tree(path, self._registry)
            if all(
                self._file_hasher.hash_access(FileAccess(*access)) == digest for *access, digest in digests
            ):
                with suppress(OSError):
                    os.utime(path)
                return result
        raise KeyError(key)

    def store_result(self, key: str, title: str, result: Any, dependencies: CallDependencies) -> None:
        """Store `result` if its `dependencies` are tracked and unchanged. Otherwise set `write_error`."""
        unversioned_files = {
            *dependencies.module_files,
            *disk.list_unversioned_files(),
        } - self._plugin_file_names
        try:
            accesses = {
                *(FileAccess("content", file) for file in unversioned_files),
                *self._verify_plugin_accesses(dependencies),
            }
            digests = [(*access, self._file_hasher.hash_access(access)) for access in accesses]
            sources = [*self._plugin_files, *map(Path, unversioned_files)]
            if not self._file_hasher.are_files_unchanged() or any(
                map(self._is_modified_since_import, sources)
            ):
                raise FingerprintError("a source or data file has changed since it was read")
            self._directory.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_tree(
                path := self._get_entry_path(key),
                (result, digests),
                self._registry,
                lambda: {TITLE_MEMBER: title},
            )
            with suppress(FileNotFoundError):
                self._written_bytes += path.stat().st_size
        except (LusiError, FingerprintError, OSError) as error:
            self.write_error = str(error).rstrip(".")
        if self._written_bytes * _EVICTIONS_PER_CAPACITY > self._directory.max_bytes:
            self.evict_entries()

    def evict_entries(self) -> None:
        if self._written_bytes:
            self._written_bytes = 0
            with suppress(OSError):
                self._directory.evict_entries()

    def _get_entry_path(self, key: str) -> Path:
        return self._directory.get_entry_path(compute_fingerprint((self._code_hash, key)))

    def _verify_plugin_accesses(self, dependencies: CallDependencies) -> set[FileAccess]:
        """Return the file accesses of the call's plugins, in the worker and here.

        Raise `FingerprintError` if any is untracked or stale.
        """
        packages = select_third_party_packages(dependencies.packages, self._registry)
        if any(map(is_imported_unwatched, packages)):
            raise FingerprintError("a plugin was imported before the engine could watch what it reads")
        access_logs = dependencies.access_log, collect_file_accesses(packages)
        if untracked_actions := access_logs[0].untracked_actions | access_logs[1].untracked_actions:
            raise FingerprintError(f"a plugin {min(untracked_actions)}")
        accesses = {access for access_log in access_logs for access in access_log.accesses}
        if len(accesses) > _MAX_FILE_ACCESSES:
            raise FingerprintError(f"a plugin reads more than {_MAX_FILE_ACCESSES:,} files")
        for access, state in (pair for access_log in access_logs for pair in access_log.accesses.items()):
            # Hash before checking the state, so that a change between the two is detected.
            self._file_hasher.hash_access(access)
            if state != access.get_state():
                raise FingerprintError(
                    f"{access.path} has changed since a plugin first read it in this process"
                )
        return accesses

    def _is_modified_since_import(self, path: Path) -> bool:
        """Return whether `path` may have changed since its import.

        Only local plugins are reloaded for each run.
        """
        import_time = self._start_time if path in self._local_files else self._process_start_time
        if not path.exists():
            return False
        status = path.stat()
        # On Windows, st_ctime is the creation time. An st_mtime in the future does not indicate a write.
        return status.st_ctime > import_time or import_time < status.st_mtime <= time.time()


def get_process_start_time() -> float:
    start = float(psutil.Process().create_time())
    if sys.platform == "linux":  # On Linux, psutil counts from a boot time that is truncated to seconds.
        start += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return start


def call_with_dependencies(
    packages: set[str], function: Callable[..., Any], *arguments: Any
) -> tuple[Any, CallDependencies]:
    """Return `function(*arguments)` and its dependencies, including the files that `packages` read."""
    with watch_file_access(packages) if packages else nullcontext():
        result = function(*arguments)
    return result, CallDependencies(disk.list_unversioned_files(), packages, collect_file_accesses(packages))
