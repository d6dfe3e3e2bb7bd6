"""Records the files that third-party code reads, so that the result cache can detect changes to them.

The log lasts for the life of the process, because a plugin may cache what it has read.
"""

import os
import stat
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from types import FrameType
from typing import Any, Literal, NamedTuple

_UNTRACKABLE_EVENTS = {
    "subprocess.Popen": "runs another program",
    "os.system": "runs another program",
    "os.posix_spawn": "runs another program",
    "socket.connect": "uses the network",
}
_AUDITED_EVENTS = {"open", "sqlite3.connect", "os.listdir", "os.scandir", *_UNTRACKABLE_EVENTS}
_SYSTEM_PROBE_PACKAGES = {"ctypes", "joblib", "platform"}  # Their subprocesses read no user data.
# These search `sys.path` for modules and distributions, which the cache tracks by content and version.
_IMPORT_SYSTEM_MODULES = ("importlib._bootstrap", "importlib.metadata", "_frozen_importlib", "linecache")
_SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/")
_STAT_CAPABILITY_SETS = ("supports_dir_fd", "supports_fd", "supports_follow_symlinks")

FileState = tuple[int, ...] | None


class FileAccess(NamedTuple):
    """A read of `path`: a file's content, a directory's listing, or only the fact that it is a directory."""

    kind: Literal["content", "names", "directory"]
    path: str  # A relative path stays relative, because it depends on the working directory.

    def get_state(self) -> FileState:
        """Return a value that changes whenever the result of this access would."""
        return None if self.kind == "directory" else get_file_state(self.path)


class AccessLog(NamedTuple):
    accesses: dict[FileAccess, FileState]  # The state of each path at its first access.
    untracked_actions: set[str]  # Actions whose inputs cannot be tracked, such as "uses the network".


_access_logs: dict[str, AccessLog] = {}  # By top-level package.
_imported_unwatched: set[str] = set()
_active_packages: list[Iterable[str]] = []  # The packages of each open `watch_file_access` block.
_lock = threading.Lock()
_original_stat = os.stat


@contextmanager
def watch_file_access(packages: Iterable[str] = ()) -> Iterator[None]:
    """Install the permanent audit hook and, inside the block, also record `os.stat` (as in `Path.exists`).

    Reads on threads whose stack has no engine frame are attributed to `packages`.
    """
    with _lock:
        if not _imported_unwatched:
            _imported_unwatched.update(list(sys.modules))
            for name in _STAT_CAPABILITY_SETS:
                if _original_stat in getattr(os, name):
                    getattr(os, name).add(_record_stat)
            # sysconfig initialises itself by an import, which the hook must not re-enter.
            get_library_directories()
            sys.addaudithook(_handle_audit_event)
        _active_packages.append(packages)
        os.stat = _record_stat  # `os.stat` raises no audit event.
    try:
        yield
    finally:
        with _lock:
            _active_packages.remove(packages)
            if not _active_packages:
                os.stat = _original_stat


def get_access_log(packages: Iterable[str]) -> AccessLog:
    """Return all accesses in this process that had code from `packages` on the call stack."""
    combined = AccessLog({}, set())
    for package in _access_logs.keys() & packages:
        combined.accesses.update(_access_logs[package].accesses)
        combined.untracked_actions.update(_access_logs[package].untracked_actions)
    return combined


def clear_access_log(package: str) -> None:
    """Discard the log of `package`, whose modules have been unloaded along with anything that they cached."""
    _access_logs.pop(package, None)
    _imported_unwatched.discard(package)


def is_imported_unwatched(package: str) -> bool:
    """Return whether `package` was imported before the audit hook was installed."""
    return package in _imported_unwatched


def get_file_state(path: str | os.PathLike[str]) -> FileState:
    """Return a value that changes whenever the file at `path` does, or None if the file is missing."""
    try:
        status = _original_stat(path)
    except OSError, ValueError:
        return None
    # On Windows, st_ctime is the creation time.
    return status.st_mode, status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns


@cache
def get_library_directories() -> tuple[str, ...]:
    """Return the standard library and site-packages directories, whose files have version numbers."""
    directories = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    return (
        *directories,
        *(directory for directory in sys.path if directory.endswith(("site-packages", "dist-packages"))),
    )


@wraps(_original_stat)
def _record_stat(path: Any, **options: Any) -> os.stat_result:
    if options.get("dir_fd") is None:
        _record_access("stat", path, sys._getframe(1))
    return _original_stat(path, **options)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _AUDITED_EVENTS or (
        event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
    ):
        return
    frame = sys._getframe().f_back
    if event not in _UNTRACKABLE_EVENTS:
        _record_access(event, "." if arguments[0] is None else arguments[0], frame)
    elif not (callers := _get_calling_packages(frame)) & _SYSTEM_PROBE_PACKAGES:
        for package in callers:
            _get_package_log(package).untracked_actions.add(_UNTRACKABLE_EVENTS[event])


def _record_access(event: str, raw_path: Any, frame: FrameType | None) -> None:
    if not isinstance(raw_path, str | bytes | os.PathLike):
        return
    path = os.fsdecode(raw_path)
    if path.startswith(get_library_directories()) or path.startswith(_SYSTEM_DIRECTORIES):
        return
    if not (callers := _get_calling_packages(frame)):
        return
    if "lusi_engine" not in callers:
        callers.update(*_active_packages)
    state = get_file_state(path)
    if event in ("os.listdir", "os.scandir"):
        access = FileAccess("names", path)
    elif state and stat.S_ISDIR(state[0]) and "pandas" not in callers:
        # pandas passes a directory to pyarrow.
        access = FileAccess("directory", path)
    else:
        access = FileAccess("content", path)
    initial_state = access.get_state()
    for package in callers:
        _get_package_log(package).accesses.setdefault(access, initial_state)


def _get_calling_packages(frame: FrameType | None) -> set[str]:
    """Return the top-level packages on the stack, or none if the import system itself is reading a module."""
    packages: set[str] = set()
    in_module_body = False
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_IMPORT_SYSTEM_MODULES) and not in_module_body:
            return set()
        in_module_body |= frame.f_code.co_name == "<module>"
        packages.add(module.partition(".")[0])
        # Stop at the runner: the calls and cache reads that an evaluator requests are not attributed to it.
        frame = None if module.startswith("lusi_engine.running") else frame.f_back
    return packages


def _get_package_log(package: str) -> AccessLog:
    return _access_logs.setdefault(package, AccessLog({}, set()))
