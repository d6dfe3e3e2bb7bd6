"""Serialisation of tasks for worker processes, and their execution in a worker.

Each task includes the source of local plugins and their sibling modules, which a worker cannot import by
itself.
"""

import hashlib
import pickle
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs
import cloudpickle

from lusi_engine.cache.disk import find_local_modules
from lusi_engine.cache.memoisation import MemoStore, enable_memoisation

TaskTuple = tuple[Any, ...]  # A function followed by its arguments.

_MIN_CACHED_PICKLE_BYTES = 2**14


@attrs.frozen
class ModuleSource:
    module: str
    file: str
    code: bytes
    search_locations: tuple[str, ...] | None  # The `__path__` of a package, or None for a module.


def collect_local_sources() -> tuple[ModuleSource, ...]:
    sources = []
    for name, module in find_local_modules().items():
        file, search_locations = getattr(module, "__file__", None) or "", getattr(module, "__path__", None)
        if not file or (file.endswith(".py") and Path(file).is_file()):
            code = Path(file).read_bytes() if file else b""
            sources.append(
                ModuleSource(name, file, code, None if search_locations is None else tuple(search_locations))
            )
    return tuple(sources)


class _SourceImporter:
    """An import hook that loads the transferred modules from memory."""

    def __init__(self) -> None:
        self.sources: dict[str, ModuleSource] = {}
        self.lock = threading.Lock()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if (source := self.sources.get(name)) is None:
            return None
        spec = ModuleSpec(name, self, origin=source.file)  # type: ignore[arg-type]
        spec.has_location = bool(source.file)
        spec.submodule_search_locations = (
            None if source.search_locations is None else list(source.search_locations)
        )
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        source = self.sources[module.__name__]
        exec(compile(source.code, source.file, "exec"), vars(module))


_importer = _SourceImporter()


def install_sources(sources: tuple[ModuleSource, ...]) -> None:
    """Make `sources` importable in this process. If any differs from an earlier version, all are reloaded."""
    with _importer.lock:
        if sources and _importer not in sys.meta_path:
            sys.meta_path.insert(0, _importer)
        if any(_importer.sources.get(source.module, source) != source for source in sources):
            for name in _importer.sources:
                if getattr(sys.modules.get(name), "__loader__", None) is _importer:
                    del sys.modules[name]
        _importer.sources.update({source.module: source for source in sources})


@attrs.frozen
class PickledValue:
    """A pickled object.

    A large object that several tasks use has a `name`, and is sent to each worker only once.
    """

    content: bytes
    name: str = ""


@attrs.frozen
class TaskManifest:
    """The metadata that a worker needs to unpickle a task."""

    session: str
    sources: tuple[ModuleSource, ...]
    names: tuple[str, ...]


class TaskPacker:
    """Pickles the tasks of one batch. An object that several tasks use is pickled once."""

    def __init__(self, session: str, tasks: Sequence[TaskTuple]) -> None:
        self._session, self._sources = session, collect_local_sources()
        self._remaining_uses = Counter(id(part) for task in tasks for part in task)
        self._packed: dict[int, PickledValue] = {}
        self._lock = threading.Lock()

    def pack_task(self, task: TaskTuple) -> tuple[TaskManifest, list[PickledValue]]:
        with self._lock:
            pickles = [self._serialise_value(part) for part in task]
        return TaskManifest(self._session, self._sources, tuple(pickled.name for pickled in pickles)), pickles

    def _serialise_value(self, part: Any) -> PickledValue:
        if (pickled := self._packed.pop(id(part), None)) is None:
            content = cloudpickle.dumps(part)
            is_reused = self._remaining_uses[id(part)] > 1 and len(content) >= _MIN_CACHED_PICKLE_BYTES
            pickled = PickledValue(content, hashlib.sha256(content).hexdigest() if is_reused else "")
        self._remaining_uses[id(part)] -= 1
        if self._remaining_uses[id(part)] > 0:
            self._packed[id(part)] = pickled
        return pickled


@attrs.define
class _ThreadState:
    """The state that one worker thread retains between the tasks of a session."""

    session: tuple[str, tuple[ModuleSource, ...]]
    store: MemoStore = attrs.Factory(MemoStore)
    unpickled: dict[str, Any] = attrs.Factory(dict)  # The named objects of the previous task.


_thread_states: dict[int, _ThreadState] = {}


def execute_task(manifest: TaskManifest, *contents: bytes) -> bytes:
    """Run a task in a worker and return its pickled result. Named objects of the previous task are reused."""
    install_sources(manifest.sources)
    state, session = _thread_states.get(threading.get_ident()), (manifest.session, manifest.sources)
    if state is None or state.session != session:
        state = _thread_states[threading.get_ident()] = _ThreadState(session)
    parts = [
        state.unpickled[name] if name in state.unpickled else pickle.loads(content)
        for name, content in zip(manifest.names, contents, strict=True)
    ]
    state.unpickled = {name: part for name, part in zip(manifest.names, parts, strict=True) if name}
    with enable_memoisation(state.store):
        return bytes(cloudpickle.dumps(parts[0](*parts[1:])))


def release_session(session: str) -> None:
    """Free the state that this worker retains for `session`."""
    for thread, state in list(_thread_states.items()):
        if state.session[0] == session:
            _thread_states.pop(thread, None)
