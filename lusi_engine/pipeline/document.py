"""Parses a pipeline file, applies `--set` overrides, and reports validation errors with line numbers."""

import os
import re
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import attrs
import tomli

from lusi_engine import limits
from lusi_engine.component import KeyPath, format_key_path, replace_settings
from lusi_engine.errors import LusiError, replace_unprintable, suggest_choice

_SUGGESTION_RADIUS = 50
_MAX_SUGGESTED_NAME_LENGTH = 60

_TOML_TOKEN = re.compile(
    r'''"""(?:\\.|[^"\\]|"(?!""))*+"{3,5}|\'\'\'.*?\'{3,5}|"(?:\\.|[^"\\])*+"|'[^']*'|#[^\n]*|[\[\]{},=\n]'''
    r"""|[^\s\[\]{},="'#]+""",
    re.DOTALL,
)

_MAX_DISPLAYED_ERRORS = 50
_MAX_MESSAGE_LENGTH = 600
_MAX_INTEGER_BITS = 1000
_CONTAINERS = (dict, list)
_INCLUDED_KEYS = ("include", "plugins", "nodes")
_OVERRIDE_KEY_PATH: KeyPath = ("--set", 0)


@attrs.frozen
class SettingError:
    """One invalid setting: its key path and what is wrong with it. Collected in a `ValidationError`."""

    key_path: KeyPath
    message: str
    # The file that it is in, if `key_path` does not determine that.
    document: PipelineDocument | None = attrs.field(default=None, hash=False)

    def __str__(self) -> str:
        return f"{format_key_path(self.key_path)}: {self.message}" if self.key_path else self.message


class ValidationError(LusiError):
    """Settings failed validation. `errors` is empty if the only cause is a reference to an invalid node."""

    def __init__(self, errors: Iterable[SettingError] = ()) -> None:
        self.errors = tuple(errors)
        super().__init__(self.errors)

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))


def suggest_node(name: str, nodes: Iterable[str]) -> str:
    """Suggest a node similar to `name`.

    Matching is slow, so only the 100 alphabetically nearest are compared.
    """
    names = sorted(other for other in nodes if len(other) <= _MAX_SUGGESTED_NAME_LENGTH)
    start = max(0, min(bisect(names, name) - _SUGGESTION_RADIUS, len(names) - 2 * _SUGGESTION_RADIUS))
    return suggest_choice(name, names[start : start + 2 * _SUGGESTION_RADIUS])


def locate_keys(text: str) -> dict[KeyPath, int]:
    """Return the 1-based line of each table, key and array item in valid TOML, which tomli discards."""
    lines: dict[KeyPath, int] = {}
    table_path: KeyPath = ()
    open_values: list[tuple[KeyPath, int | None]] = []  # An array with its current index, or an inline table.
    value_path: KeyPath | None = None  # The key path of the value being read, or None while reading a key.
    key_text, line = "", 1

    def record_line(key_path: KeyPath) -> KeyPath:
        for length in range(1, len(key_path) + 1):
            lines.setdefault(key_path[:length], line)
        return key_path

    for token in _TOML_TOKEN.findall(text + "\n"):
        if token == "\n" and not open_values:
            table_path = record_line(_split_key(key_text.strip("[]"))) if key_text else table_path
            value_path, key_text = None, ""
        elif token[0] in "#\n":
            pass
        elif token in ("]", "}") and open_values:
            value_path = open_values.pop()[0]
        elif value_path is None and token == "=":
            value_path, key_text = (
                record_line((open_values[-1][0] if open_values else table_path) + _split_key(key_text)),
                "",
            )
        elif value_path is None:
            key_text += token
        elif token == ",":
            parent, index = open_values.pop()
            open_values.append((parent, None if index is None else index + 1))
            value_path = None if index is None else (*parent, index + 1)
        elif token in ("[", "{"):
            open_values.append((record_line(value_path), 0 if token == "[" else None))
            value_path = (*value_path, 0) if token == "[" else None
        else:
            record_line(value_path)
        line += token.count("\n")
    return lines


def _split_key(text: str) -> KeyPath:
    if '"' not in text and "'" not in text:
        return tuple(text.split("."))
    table, parts = tomli.loads(f"{text} = 0"), []
    while isinstance(table, dict):
        ((part, table),) = table.items()
        parts.append(part)
    return tuple(parts)


@attrs.frozen
class PipelineDocument:
    """A parsed pipeline file that has not been validated yet. `tables` has the included nodes too."""

    path: Path
    text: str
    tables: dict[str, Any]
    settings: dict[str, Any] = attrs.Factory(dict)  # The `--set` overrides, already applied to `tables`.
    overridden: tuple[KeyPath, ...] = ()
    errors: tuple[SettingError, ...] = ()  # From overrides that could not be applied.
    included: tuple[PipelineDocument, ...] = ()  # Each file once, with only its own tables.
    extra_plugins: tuple[Path, ...] = ()  # From `--plugin`.

    @property
    def directory(self) -> Path:
        """The base of relative paths. It is absolute, because workers have other working directories."""
        return self.path.absolute().parent

    @cached_property
    def _documents_by_node(self) -> dict[Any, Any]:
        return {name: document for document in self.included for name in document.tables.get("nodes", {})}

    def find_source(self, key_path: KeyPath) -> PipelineDocument:
        """Return the document whose text has the key at `key_path`: an included one, or this one."""
        is_node_key = len(key_path) > 1 and key_path[0] == "nodes"
        return self._documents_by_node.get(key_path[1], self) if is_node_key else self

    def find_directory(self, key_path: KeyPath) -> Path:
        """Return the base of a relative path at `key_path`. That of an override is this file's directory."""
        if (source := self.find_source(key_path)) is self:
            return self.directory
        is_overridden = any(key_path[: len(prefix)] == prefix for prefix in self.overridden)
        return self.directory if is_overridden else source.directory

    def apply_settings(self, settings: Mapping[str, Any]) -> PipelineDocument:
        """Return a copy with the overrides in `settings`, which maps "NODE.KEY" to a value."""
        if not settings or not isinstance(nodes := self.tables.get("nodes"), dict):
            return self
        applied, key_paths, errors = dict(self.settings), list(self.overridden), list(self.errors)
        for name, value in settings.items():
            try:
                nodes, key_path = apply_setting(nodes, name, value)
            except LusiError as error:
                errors.append(SettingError(_OVERRIDE_KEY_PATH, str(error)))
                if len(errors) >= limits.FAULTS:
                    break
            else:
                applied[name] = value
                key_paths.append(key_path)
        tables = self.tables | {"nodes": nodes}
        return attrs.evolve(
            self, tables=tables, settings=applied, overridden=tuple(key_paths), errors=tuple(errors)
        )

    def build_error(self, errors: Iterable[SettingError], document_name: str = "pipeline") -> LusiError:
        """Return an exception that lists `errors` with their source lines.

        Key paths start at the file's root. `document_name` says what the file is, in the first line.
        """
        get_lines = cache(lambda text: (locate_keys(text), text.split("\n")))
        file_order = {document.path: index for index, document in enumerate(self.included, 1)}
        entries = []
        for error in dict.fromkeys(errors):
            document = error.document or self.find_source(error.key_path)
            lines, source = get_lines(document.text)
            prefixes = [error.key_path[:length] for length in range(len(error.key_path), 0, -1)]
            line = next((lines[prefix] for prefix in prefixes if prefix in lines), 1)
            displayed = (
                SettingError(error.key_path[1:], error.message) if error.key_path[:1] == ("nodes",) else error
            )
            if error.key_path == _OVERRIDE_KEY_PATH:
                entries.append(((0, 0), f"{self.path}: --set:  {_format_message(error.message)}"))
            elif any(prefix in self.overridden for prefix in prefixes):
                entries.append(((0, 0), f"{self.path}: --set {_format_message(str(displayed))}"))
            else:
                excerpt = _format_message(source[line - 1].strip()[:160])
                text = f"{_format_message(f'{document.path}:{line}: {displayed}')}\n    {excerpt}"
                entries.append(((file_order.get(document.path, 0), line), text))
        count = f"At least {limits.FAULTS}" if len(entries) >= limits.FAULTS else len(entries)
        header = f"{count} error{'s' if len(entries) > 1 else ''} in the {document_name}"
        return LusiError("\n".join([header, *(text for _, text in sorted(entries)[:_MAX_DISPLAYED_ERRORS])]))


def _format_message(text: str) -> str:
    """Shorten `text` and remove control characters, because messages quote the user's file."""
    if len(text) > _MAX_MESSAGE_LENGTH:
        text = f"{text[: _MAX_MESSAGE_LENGTH // 2]} ... {text[-_MAX_MESSAGE_LENGTH // 2 :]}"
    return replace_unprintable(text)


def read_pipeline_document(path: Path, plugins: Iterable[Path | str] = ()) -> PipelineDocument:
    """Read the pipeline file at `path` and the files that it includes. `plugins` are further plugin files."""
    root = read_toml_document(path)
    reader = _IncludeReader(root)
    reader.read_includes(root, [root.path])
    tables = dict(root.tables)
    if reader.nodes and isinstance(tables.get("nodes", {}), dict):
        tables["nodes"] = reader.nodes | tables.get("nodes", {})
    if reader.errors:  # The missing nodes would cause further, misleading errors.
        raise root.build_error(reader.errors)
    extra_plugins = tuple(Path(plugin).absolute() for plugin in plugins)
    return attrs.evolve(root, tables=tables, included=tuple(reader.documents), extra_plugins=extra_plugins)


class _IncludeReader:
    """Collects the nodes of the files that `root` includes, directly or not. A file is read once."""

    def __init__(self, root: PipelineDocument) -> None:
        self.documents: list[PipelineDocument] = []
        self.nodes: dict[str, Any] = {}
        self.errors: list[SettingError] = []
        root_nodes = root.tables.get("nodes")
        self._paths_by_node = dict.fromkeys(root_nodes if isinstance(root_nodes, dict) else (), root.path)
        self._visited: set[Path] = set()
        self._total_length = len(root.text)

    def read_includes(self, document: PipelineDocument, chain: list[Path]) -> None:
        """Read the includes of `document`. `chain` is the files that led to it, ending with its own."""
        names = document.tables.get("include", [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            message = 'Expected a list of paths, as in include = ["common.toml"].'
            self.errors.append(SettingError(("include",), message, document))
            return
        for index, name in enumerate(names):
            if len(self.errors) >= limits.FAULTS:
                return
            try:
                self._read_file(document.path.parent / os.path.expanduser(name), chain)  # noqa: PTH111
            except (ValueError, OSError) as error:
                self.errors.append(SettingError(("include", index), str(error), document))

    def _read_file(self, path: Path, chain: list[Path]) -> None:
        if (resolved := path.resolve()) in (ancestors := [ancestor.resolve() for ancestor in chain]):
            cycle = " -> ".join(map(str, [*chain[ancestors.index(resolved) :], path]))
            raise LusiError(f"These files include each other in a cycle: {cycle}. Remove one include.")
        if resolved in self._visited:
            return
        self._visited.add(resolved)
        if not path.is_file():
            raise LusiError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}.")
        limits.check_count("levels of included files", len(chain), limits.NESTING)
        self._total_length += path.stat().st_size
        limits.check_count(
            "bytes in the pipeline and its includes", self._total_length, limits.PIPELINE_BYTES
        )
        document = read_toml_document(path)
        self.read_includes(document, [*chain, path])
        self.documents.append(document)
        self._add_nodes(document)

    def _add_nodes(self, document: PipelineDocument) -> None:
        errors: dict[KeyPath, str] = {
            (name,): f"An included file can have only {', '.join(_INCLUDED_KEYS)}. Remove {name!r}."
            for name in document.tables
            if name not in _INCLUDED_KEYS
        }
        if not isinstance(nodes := document.tables.get("nodes", {}), dict):
            errors["nodes",], nodes = "Expected [nodes.NAME] tables.", {}
        for name, table in nodes.items():
            if name in self._paths_by_node:
                errors["nodes", name] = f"{self._paths_by_node[name]} defines this node too. Rename one."
            else:
                self.nodes[name], self._paths_by_node[name] = table, document.path
        for key_path, message in islice(errors.items(), limits.FAULTS):
            self.errors.append(SettingError(key_path, message, document))


def read_toml_document(path: Path) -> PipelineDocument:
    """Read and parse the single TOML file at `path`, enforcing the size and nesting limits."""
    try:
        with path.open("rb") as file:
            content = file.read(limits.PIPELINE_BYTES + 1)
        if len(content) > limits.PIPELINE_BYTES:
            raise LusiError(f"it is larger than the limit of {limits.PIPELINE_BYTES:,} bytes")
        text = content.decode("utf-8-sig")
        if _is_too_deep(tables := _parse_toml(text), limits.NESTING):
            raise RecursionError
        return PipelineDocument(path, text, tables)
    except OSError as error:
        raise LusiError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise LusiError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomli.TOMLDecodeError as error:
        raise LusiError(
            f"{path}:{error.lineno}: not valid TOML: {error.msg} (column {error.colno})."
        ) from None
    except RecursionError:
        raise LusiError(f"{path} is nested deeper than the limit of {limits.NESTING}.") from None
    except ValueError as error:
        raise LusiError(f"Cannot read {path}: {error}.") from None


def parse_setting(text: str) -> tuple[str, Any]:
    """Split "NODE.KEY=VALUE" into its name and value. A value that is not valid TOML is a string."""
    name, equals, value = text.partition("=")
    if not equals:
        raise LusiError(f"--set needs NODE.KEY=VALUE, not {text[:200]!r}.")
    try:
        tables = _parse_toml(f"value = {value}")
    except ValueError, RecursionError:
        tables = {}
    return name.strip(), tables["value"] if list(tables) == ["value"] else value


def apply_setting(nodes: dict[str, Any], name: str, value: Any) -> tuple[dict[str, Any], KeyPath]:
    """Return a copy of `nodes` with `name` ("NODE.KEY") set to `value`, and the key's path in the file."""
    if len(parts := name.split(".")) > limits.NESTING:
        raise LusiError(f"Cannot set {name[:200]}: it is nested deeper than the limit of {limits.NESTING}.")
    length = next(
        (part_count for part_count in range(len(parts), 1, -1) if ".".join(parts[:part_count]) in nodes), 1
    )
    node, keys = ".".join(parts[:length]), parts[length:]
    if node not in nodes:
        raise LusiError(f"Cannot set {name}: there is no node {node!r}. {suggest_node(node, nodes)}")
    if not keys:
        raise LusiError(f"Cannot set {name}: name a node and its key, as in {node}.KEY=VALUE.")
    if _is_too_deep(value, limits.NESTING - len(parts)):
        raise LusiError(f"Cannot set {name}: the value is nested deeper than the limit of {limits.NESTING}.")
    key_path: KeyPath = (node,)
    current = nodes[node]
    for key in keys:
        if current is None:
            raise LusiError(
                f"Cannot set {name}: the file has no {format_key_path(key_path)}. "
                f"Set the entire table: {format_key_path(key_path)}='{{ use = \"...\", {keys[-1]} = ... }}'."
            )
        if isinstance(current, list) and key in map(str, range(len(current))):
            current, key_path = current[int(key)], (*key_path, int(key))
        elif isinstance(current, dict):
            current, key_path = current.get(key), (*key_path, key)
        elif isinstance(current, str) and current in nodes:
            raise LusiError(f"Cannot set {name}: that is the node {current!r}, so set {current}.{key}.")
        else:
            raise LusiError(f"Cannot set {name}: {format_key_path(key_path)} has no part {key!r}.")
    return replace_settings(nodes, {key_path: value}), ("nodes", *key_path)


def iterate_levels(value: Any) -> Iterator[list[Any]]:
    """Yield the tables and lists in `value`, one nesting level at a time."""
    level = [value]
    while level := [item for item in level if isinstance(item, _CONTAINERS)]:
        yield level
        level = [child for item in level for child in _get_children(item)]


def _parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML, rejecting huge hexadecimal, octal and binary integers, which Python cannot print."""
    tables = tomli.loads(text)
    values = (value for level in iterate_levels(tables) for item in level for value in _get_children(item))
    bit_lengths = (value.bit_length() for value in values if isinstance(value, int))
    if (
        any(prefix in text for prefix in ("0x", "0o", "0b"))
        and max(bit_lengths, default=0) > _MAX_INTEGER_BITS
    ):
        raise ValueError("a number has too many digits")
    return tables


def _get_children(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _is_too_deep(value: Any, limit: int) -> bool:
    return next(islice(iterate_levels(value), limit, None), None) is not None
