"""Builds components from TOML tables and node references, and converts components back to tables."""

import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import attrs
lazy import tomli_w

from lusi_engine import limits
from lusi_engine.component import (
    Component,
    KeyPath,
    Origin,
    check_saveable,
    get_parameter_fields,
    iterate_children,
)
from lusi_engine.errors import LusiError, suggest_choice
from lusi_engine.pipeline.conversion import SettingsConverter
from lusi_engine.pipeline.document import SettingError, ValidationError, suggest_node
from lusi_engine.plugins.registry import Registry


class ComponentBuilder(SettingsConverter):
    """Builds components from tables. Each named node is built once."""

    def __init__(
        self, registry: Registry, nodes: Mapping[str, Any] | None = None, directory: Path = Path()
    ) -> None:
        super().__init__(directory)
        self.registry, self.nodes = registry, nodes or {}
        self.built: dict[str, Component] = {}
        self.errors: dict[str, tuple[SettingError, ...]] = {}
        self._node_stack: list[str] = []  # The nodes that are being built, outermost first.
        # The depth and size of each component, counting a shared node at every use. Both are limited.
        self._extents: dict[int, tuple[int, int]] = {}
        self._extent_stack = [[1, 1]]  # The running depth and size of each component that is being built.

    def build_node(self, name: str) -> Component | None:
        """Return the node `name`, or None if it is invalid. Its errors are recorded in `errors`."""
        if name not in self.built and name not in self.errors:
            self._node_stack.append(name)
            try:
                self.built[name] = self._build_from_table(self.nodes[name], Component, (name,))
            except (ValueError, TypeError) as error:
                self.errors[name] = self.collect_errors(error, (name,))
            finally:
                self._node_stack.pop()
        return self.built.get(name)

    def build_component(self, value: Any, kind: type[Component], key_path: KeyPath) -> Component:
        if isinstance(value, Component):
            if not isinstance(value, kind):
                raise _make_kind_error(type(value), value.describe(), kind)
            return value
        value = self._expand_shorthand(value, kind)
        component = (
            self._resolve_reference(value, kind)
            if isinstance(value, str)
            else self._build_from_table(value, kind, key_path)
        )
        (depth, size), parent = self._extents[id(component)], self._extent_stack[-1]
        parent[:] = max(parent[0], depth + 1), parent[1] + size
        return component

    def _expand_shorthand(self, value: Any, kind: type[Component]) -> Any:
        """Expand a function, matrix, estimator or keyword to the default component for it, if `kind` has one.

        A function or matrix becomes that component's first parameter. If `kind` accepts bare names, a
        string that is not a node's name selects the component of that name.
        """
        is_keyword = isinstance(value, str) and value not in self.nodes
        if is_keyword and getattr(kind, "accepts_bare_name", False):
            use = f"{kind.kind}.{value.removeprefix(f'{kind.kind}.')}"
            if use in self.registry.registrations:
                return {"use": use}
            prefix = f"{kind.kind}."
            names = [
                name.removeprefix(prefix) for name in self.registry.registrations if name.startswith(prefix)
            ]
            raise LusiError(f"There is no {kind.kind} or node {value[:60]!r}. {suggest_choice(value, names)}")
        form = value if is_keyword else _get_value_form(value)
        if (
            form is None
            or (role := f"{getattr(kind, 'kind', '')} given as {form}") not in self.registry.defaults
        ):
            return value
        use = self.registry.get_default(role)
        if form == "estimator":
            return {"use": use, **_describe_argument(value)}
        first_parameter = next(iter(get_parameter_fields(self.registry.load_class(use))), None)
        return {"use": use} if is_keyword or first_parameter is None else {"use": use, first_parameter: value}

    def _convert_items(self, value: Any, annotation: Any, key_path: KeyPath) -> list[Any]:
        """Convert a list, accepting a single function or matrix as a list of one component."""
        is_single_item = hasattr(get_args(annotation)[0], "kind") and _get_value_form(value)
        return super()._convert_items([value] if is_single_item else value, annotation, key_path)

    def _resolve_reference(self, name: str, kind: type[Component]) -> Component:
        if name in self._node_stack:
            cycle = " -> ".join([*self._node_stack[self._node_stack.index(name) :], name])
            raise LusiError(f"These nodes form a cycle: {cycle}. Remove one of the references.")
        if name not in self.nodes:
            use = next(
                (use for use in (name, f"{kind.kind}.{name}") if use in self.registry.registrations), None
            )
            # TOML syntax in a file, or else Python.
            table = f'{{ use = "{use}" }}' if self.nodes else f'{{"use": "{use}"}}'
            if not (use or self.nodes):
                raise LusiError(
                    f"Expected a table with a `use` key, not {name[:60]!r}. {_format_kind_hint(kind)}"
                )
            inline_hint = f"For the component, write {table}." if use else ""
            raise LusiError(f"There is no node {name!r}. {inline_hint or suggest_node(name, self.nodes)}")
        if isinstance(component := self.build_node(name), kind):
            return component
        use = self.nodes[name].get("use") if isinstance(self.nodes[name], Mapping) else None
        if (
            isinstance(use, str)
            and use in self.registry.registrations
            and not issubclass(cls := self.registry.load_class(use), kind)
        ):
            raise _make_kind_error(cls, f"The node {name!r} ({use})", kind)
        raise ValidationError()

    def _build_from_table(self, table: Any, kind: type[Component], key_path: KeyPath) -> Component:
        if callable(table):
            hint = "Call it to make one." if isinstance(table, type) else _format_kind_hint(kind)
            raise LusiError(f"Expected a component or a table with a `use` key, not {table!r:.60}. {hint}")
        if _get_value_form(table) == "matrix":
            raise LusiError(
                'This key takes no matrix. For a kernel, set it to "precomputed" and pass K as X.'
            )
        if not isinstance(table, Mapping):
            raise LusiError(
                f"Expected a table with a `use` key, or the name of a node, not {repr(table)[:60]}."
            )
        parameters = dict(table)
        if not isinstance(use := parameters.pop("use", None), str):
            raise _make_missing_use_error(table, kind, key_path)
        try:
            cls = self.registry.load_class(use)
        except LusiError as error:
            raise ValidationError(self.collect_errors(error, (*key_path, "use"))) from None
        if not issubclass(cls, kind):
            raise _make_kind_error(cls, use, kind)
        if len(self._extent_stack) > limits.NESTING:
            raise LusiError(f"Nodes are nested deeper than the limit of {limits.NESTING}.")
        self._extent_stack.append([1, 1])
        try:
            fields = self.convert_fields(cls, parameters, key_path, use)
        finally:
            depth, size = self._extent_stack.pop()
        limits.check_count("levels of nodes", depth, limits.NESTING)
        limits.check_count("components under one node", size, limits.EXPANDED_COMPONENTS)
        component = cls(**fields, origin=Origin(use, key_path))
        self._extents[id(component)] = depth, size
        return component


def _get_value_form(value: Any) -> str | None:
    """Return "estimator", "function" or "matrix" if `value` is one, and None otherwise."""
    if _is_estimator(value):
        return "estimator"
    if callable(value):
        return None if isinstance(value, type) else "function"
    return "matrix" if getattr(value, "ndim", 0) and getattr(value, "dtype", None) != "O" else None


def _is_estimator(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "get_params") and hasattr(value, "fit")


def contains_estimator(value: Any) -> bool:
    """Return whether the settings tree `value` has a scikit-learn estimator object."""
    return _is_estimator(value) or any(contains_estimator(child) for _, child in iterate_children(value))


def _describe_argument(value: Any) -> Any:
    """Replace each scikit-learn estimator in `value` with its import path and non-default parameters."""
    if type(value) in (list, tuple):
        return type(value)(map(_describe_argument, value))
    if not _is_estimator(value):
        return value
    cls = type(value)
    if "<locals>" in cls.__qualname__:
        raise LusiError(f"The estimator class {cls.__name__} must be defined at the top level of a module.")
    signatures = (inspect.signature(base.__init__) for base in reversed(cls.__mro__))  # type: ignore[misc]
    defaults = {name: item.default for signature in signatures for name, item in signature.parameters.items()}
    parameters = {
        name: _describe_argument(item)
        for name, item in value.get_params(deep=False).items()
        if repr(item) != repr(defaults.get(name))
    }
    # Prefer the public module, whose path is stable between releases.
    public_module = cls.__module__.partition("._")[0]
    is_exported = getattr(sys.modules.get(public_module), cls.__qualname__, None) is cls
    return {
        "estimator": f"{public_module if is_exported else cls.__module__}.{cls.__qualname__}",
        "params": parameters,
    }


def _make_kind_error(cls: type[Component], name: str, kind: type[Component]) -> LusiError:
    expected = kind.kind if kind.kind != cls.kind else kind.__name__
    return LusiError(f"{name} is a {cls.kind}, and this key takes a {expected}. `lusi plugins` lists them.")


def _make_missing_use_error(table: Mapping[str, Any], kind: type[Component], key_path: KeyPath) -> LusiError:
    nested = [name for name, part in table.items() if isinstance(part, Mapping) and "use" in part]
    hint = (
        f" A dot in a node's name nests it: rename {key_path[-1]}.{nested[0]}."
        if nested and len(key_path) == 1
        else ""
    )
    return LusiError(f'This needs use = "{getattr(kind, "kind", "kind")}.NAME".{hint}')


def _format_kind_hint(kind: type[Component]) -> str:
    return f"`lusi plugins {kind.kind}` lists the components, and a subclass of {kind.__name__} adds one."


def to_table(value: Any, registry: Registry, names: Mapping[int, str] | None = None) -> Any:
    """Convert settings to TOML values, including defaults.

    An object whose `id` is in `names` becomes that name.
    """

    def convert_part(part: Any) -> Any:
        if names and part is not value and id(part) in names:
            return names[id(part)]
        if attrs.has(cls := type(part)):
            table = {"use": registry.get_name(cls)} if isinstance(part, Component) else {}
            return table | {
                name: convert_part(item)
                for name in get_parameter_fields(cls)
                if (item := getattr(part, name)) is not None
            }
        if isinstance(part, Mapping):
            return {name: convert_part(item) for name, item in part.items()}
        if isinstance(part, tuple | list):
            return [convert_part(item) for item in part]
        if isinstance(part, Path):
            return str(part.resolve())
        return part.tolist() if hasattr(part, "tolist") else part

    return convert_part(value)


def to_toml(nodes: Mapping[str, Component], registry: Registry) -> str:
    """Return the text of a pipeline file for `nodes`.

    Its paths are absolute, so it runs from any directory.
    """
    check_saveable(list(nodes.values()))
    names = {id(node): name for name, node in nodes.items()}
    plugins = {"plugins": [str(path) for path in registry.local_files]} if registry.local_files else {}
    return tomli_w.dumps(
        plugins | {"nodes": {name: to_table(nodes[name], registry, names) for name in nodes}}
    )
