"""Documentation generated from component classes: help text, the Markdown reference and the JSON schema."""

import datetime
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import attrs

from lusi_engine.component import Component, get_parameter_fields
from lusi_engine.pipeline.builder import to_table
from lusi_engine.pipeline.conversion import (
    describe_type,
    format_toml_key,
    format_toml_value,
    get_union_members,
)
from lusi_engine.plugins.registry import Registry

_PLACEHOLDERS = {bool: True, str: "NAME", Path: "FILE", datetime.date: datetime.date(2000, 1, 1)}

_INTRODUCTION = """# Components

This page is generated from the components' classes by `lusi plugins --markdown`.
`lusi plugins NAME` shows one component, with an example.

A node is given by its name or as an inline table. Leave-one-out chooses a *tuned* key that is left out.
"""

Schema = dict[str, Any]

_GRID_VALUES_REFERENCE = "#/properties/sweep/properties/grid/additionalProperties"
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", Path: "string"}
_BOUND_KEYWORDS = {
    "at_least": "minimum",
    "above": "exclusiveMinimum",
    "at_most": "maximum",
    "below": "exclusiveMaximum",
}


@attrs.frozen
class ParameterHelp:
    """The help for one parameter of a component."""

    name: str
    type_description: str
    default: str  # The value as TOML, or "required", "tuned", or "" if there is none.
    doc: str


def get_docstring(cls: type) -> str:
    return inspect.cleandoc(cls.__doc__ or "")


def get_summary(cls: type) -> str:
    """Return the first paragraph of the docstring of `cls`, on one line."""
    return " ".join(get_docstring(cls).split("\n\n")[0].split())


def get_kind_summary(kind: type) -> str:
    """Return the first sentence of the docstring of `kind`. The remainder is for plugin authors."""
    return get_summary(kind).split(". ")[0].removesuffix(".") + "."


def get_kind_class(cls: type[Component]) -> type[Component]:
    """Return the base class that defines the kind of `cls`."""
    return next(base for base in reversed(cls.__mro__) if vars(base).get("kind") == cls.kind)


def group_by_kind(
    classes: Mapping[str, type[Component]],
) -> dict[type[Component], dict[str, type[Component]]]:
    kinds: dict[type[Component], dict[str, type[Component]]] = {}
    for name, cls in classes.items():
        kinds.setdefault(get_kind_class(cls), {})[name] = cls
    return kinds


def describe_parameters(
    cls: type, registry: Registry, ancestors: tuple[type, ...] = ()
) -> list[ParameterHelp]:
    """Return the help for each parameter of `cls`, and for those of its non-component nested tables."""
    parameters = []
    for name, field in get_parameter_fields(cls).items():
        bounds = [f"{bound.replace('_', ' ')} {limit:g}" for bound, limit in get_bounds(field).items()]
        type_description = ", ".join([describe_type(field.type), *bounds])
        parameters.append(
            ParameterHelp(
                name, type_description, _format_default(field, registry), field.metadata.get("doc", "")
            )
        )
        prefix = f"{name}.NAME" if get_origin(get_union_members(field.type)[0]) in (dict, Mapping) else name
        for table in _find_nested_tables(field.type):
            if table not in (cls, *ancestors):
                nested = describe_parameters(table, registry, (cls, *ancestors))
                parameters += [
                    attrs.evolve(parameter, name=f"{prefix}.{parameter.name}") for parameter in nested
                ]
    return parameters


def get_bounds(field: attrs.Attribute[Any]) -> dict[str, float]:
    return dict(field.metadata.get("bounds", {}))


def get_default_value(field: attrs.Attribute[Any], registry: Registry) -> Any:
    """Return the default of `field` as a TOML value, or None if it has no fixed default."""
    default: Any = field.default
    if type(default) is attrs.Factory:
        default = None if default.takes_self else default.factory()
    if isinstance(default, Path):
        return default.as_posix()
    return None if default is attrs.NOTHING else to_table(default, registry)


def format_example(name: str, cls: type[Component], registry: Registry) -> str:
    """Return an example node with optional keys commented out.

    Values come from `key = value` in the help, or are placeholders.
    """
    lines = [f"[nodes.{format_toml_key(name.partition('.')[2])}]", f"use = {format_toml_value(name)}"]
    for key, field in get_parameter_fields(cls).items():
        default = get_default_value(field, registry)
        value = _make_placeholder(field.type, field) if default in (None, [], {}) else default
        documented_example = re.search(rf"`({key} = [^`\n]+)`", f"{field.metadata.get('doc')} {cls.__doc__}")
        line = documented_example[1] if documented_example else f"{key} = {format_toml_value(value)}"
        lines.append(line if field.default is attrs.NOTHING else f"# {line}")
    return "\n".join(lines)


def _format_default(field: attrs.Attribute[Any], registry: Registry) -> str:
    if field.default is attrs.NOTHING:
        return "required"
    if field.metadata.get("search"):
        return "tuned"
    return "" if (default := get_default_value(field, registry)) is None else format_toml_value(default)


def _find_nested_tables(annotation: Any) -> list[type]:
    if isinstance(annotation, type) and attrs.has(annotation):
        return [] if issubclass(annotation, Component) else [annotation]
    return [table for argument in get_args(annotation) for table in _find_nested_tables(argument)]


def _make_placeholder(annotation: Any, field: attrs.Attribute[Any]) -> Any:
    value_type = get_union_members(annotation)[0]
    origin, arguments = get_origin(value_type), [part for part in get_args(value_type) if part is not ...]
    if origin is Literal:
        return arguments[0]
    if origin in (tuple, list):
        return [_make_placeholder(argument, field) for argument in arguments]
    if origin in (dict, Mapping):
        return {"NAME": _make_placeholder(arguments[1], field)}
    if value_type in (int, float):
        return _choose_valid_number(value_type, field)
    if isinstance(value_type, type) and issubclass(value_type, Component):
        return f"{getattr(value_type, 'kind', 'any').upper()}_NODE"
    if attrs.has(value_type):
        required_fields = [
            nested_field
            for nested_field in get_parameter_fields(value_type).values()
            if nested_field.default is attrs.NOTHING
        ]
        return {
            nested_field.name: _make_placeholder(nested_field.type, nested_field)
            for nested_field in required_fields
        }
    return _PLACEHOLDERS.get(value_type, "VALUE")


def _choose_valid_number(cls: type, field: attrs.Attribute[Any]) -> Any:
    """Return a number of type `cls` within the bounds of `field`."""
    if search_range := field.metadata.get("search"):
        return float(search_range.start)
    bounds = get_bounds(field)
    low, high = bounds.get("at_least", bounds.get("above", 0)), bounds.get("at_most", bounds.get("below"))
    return cls(low + 1 if high is None or low + 1 < high else float(f"{(low + high) / 2:.3g}"))


def render_reference_page(classes: Mapping[str, type[Component]], registry: Registry) -> str:
    """Return the Markdown reference of the components `classes`, which is docs/components.md."""
    kinds = group_by_kind(classes)
    lines = [_INTRODUCTION, "| Kind | Components |", "|---|---|"]
    for kind, members in kinds.items():
        links = (f"[{name.partition('.')[2]}](#{name.replace('.', '').lower()})" for name in members)
        lines.append(f"| [{kind.kind}](#{kind.kind}) | {', '.join(links)} |")
    for kind, members in kinds.items():
        lines += ["", f"## {kind.kind}", "", _escape_markdown(get_kind_summary(kind))]
        if common := describe_parameters(kind, registry):
            lines += [
                "",
                f"Parameters of every {kind.kind}, unless stated otherwise:",
                *_render_parameter_table(common),
            ]
        for name, cls in members.items():
            parameters = describe_parameters(cls, registry)
            lines += ["", f"### {name}", "", _escape_markdown(get_docstring(cls))]
            if absent := [
                f"`{parameter.name}`"
                for parameter in common
                if parameter.name not in {specific.name for specific in parameters}
            ]:
                lines += ["", f"It does not take {', '.join(absent)}."]
            if specific := [parameter for parameter in parameters if parameter not in common]:
                lines += _render_parameter_table(specific)
    return "\n".join(lines) + "\n"


def _render_parameter_table(parameters: Iterable[ParameterHelp]) -> Iterator[str]:
    yield from ("", "| Parameter | Type | Default | Description |", "|---|---|---|---|")
    for parameter in parameters:
        delimiter = "*" if parameter.default in ("required", "tuned") else "`"
        default = f"{delimiter}{parameter.default}{delimiter}" if parameter.default else ""
        cells = (
            f"`{parameter.name}`",
            _escape_markdown(parameter.type_description),
            default,
            _escape_markdown(" ".join(parameter.doc.split())),
        )
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _escape_markdown(text: str) -> str:
    """Escape the characters outside code spans and blocks that would be parsed as Markdown or HTML."""
    return re.sub(r"^ {4}.*|`[^`]*`|([*_<\\])", _escape_match, text, flags=re.MULTILINE)


def _escape_match(match: re.Match[str]) -> str:
    return f"\\{match[1]}" if match[1] else match[0]


def build_pipeline_schema(registry: Registry) -> Schema:
    """Return the JSON schema (draft 7, which TOML editors read) for the components that load."""
    builder = _SchemaBuilder(registry)
    properties = {
        "include": {
            "description": "Pipeline files whose nodes and plugins this one uses, relative to this file.",
            "type": "array",
            "items": {"type": "string"},
        },
        "plugins": {
            "description": "Local plugin files, relative to this file.",
            "type": "array",
            "items": {"type": "string"},
        },
        "nodes": {
            "description": "Components, by a name of your choice.",
            "type": "object",
            "minProperties": 1,
            "additionalProperties": builder.build_kind_schema(Component),
        },
        "sweep": _build_sweep_schema(),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "lusi-engine pipeline",
        "type": "object",
        "properties": properties,
        "anyOf": [{"required": ["nodes"]}, {"required": ["include"]}],
        "additionalProperties": False,
        "definitions": dict(sorted(builder.definitions.items())),
    }


def _build_sweep_schema() -> Schema:
    # TOML reads a bare NODE.KEY as nested tables.
    values = {
        "type": ["array", "object"],
        "minItems": 1,
        "additionalProperties": {"$ref": _GRID_VALUES_REFERENCE},
    }
    properties = {
        "grid": {
            "description": 'The values to try for each "NODE.KEY". Every combination is run.',
            "type": "object",
            "additionalProperties": values,
        },
        "variants": {
            "description": 'Named sets of values for some "NODE.KEY".',
            "type": "object",
            "additionalProperties": {"type": "object"},
        },
        "pick": {
            "description": "The validation metric that selects the best run: a name, a node or a table.",
            "type": ["string", "object"],
        },
    }
    return {"type": "object", "properties": properties, "additionalProperties": False}


class _SchemaBuilder:
    def __init__(self, registry: Registry) -> None:
        self.registry, self.classes = registry, registry.load_classes()[0]
        self.definitions: dict[str, Schema] = {}
        self._names: dict[Any, str] = {}

    def build_kind_schema(self, base: type[Component]) -> Schema:
        """Return the schema of an inline table for any subclass of `base`.

        Its `use` determines the other keys.
        """

        def build_choices() -> Schema:
            uses = [use for use, cls in self.classes.items() if issubclass(cls, base)]
            schema = {"type": "object", "properties": {"use": {"enum": uses}}, "required": ["use"]}
            cases = [
                {
                    "if": {"properties": {"use": {"const": use}}, "required": ["use"]},
                    "then": self._build_component_schema(use),
                }
                for use in uses
            ]
            return schema | {"allOf": cases} if uses else {"not": {}}

        return self._define_schema((base, "choices"), f"any-{base.__name__}", build_choices)

    def _build_component_schema(self, use: str) -> Schema:
        cls = self.classes[use]
        return self._define_schema(
            use, use, lambda: self._build_table_schema(cls, {"const": use, "description": get_docstring(cls)})
        )

    def _build_table_schema(self, cls: type, use: Schema | None = None) -> Schema:
        fields = get_parameter_fields(cls)
        return {
            "description": get_docstring(cls),
            "type": "object",
            "properties": ({"use": use} if use else {})
            | {name: self._build_field_schema(fields[name]) for name in fields},
            "required": [name for name in fields if fields[name].default is attrs.NOTHING],
            "additionalProperties": False,
        }

    def _build_field_schema(self, field: attrs.Attribute[Any]) -> Schema:
        schema = self._build_type_schema(
            field.type, {_BOUND_KEYWORDS[name]: limit for name, limit in get_bounds(field).items()}
        )
        tuning_note = " Tuned when unset." if field.metadata.get("search") else ""
        if doc := (field.metadata.get("doc", "") + tuning_note).strip():
            schema["description"] = doc
        if (default := get_default_value(field, self.registry)) is not None:
            with suppress(ValueError, TypeError):  # JSON has no infinity and no dates.
                schema["default"] = json.loads(json.dumps(default, allow_nan=False))
        return schema

    def _build_type_schema(self, annotation: Any, bounds: Schema) -> Schema:
        if len(options := get_union_members(annotation)) > 1:
            return {"anyOf": [self._build_type_schema(option, bounds) for option in options]}
        value_type = options[0]
        origin, arguments = get_origin(value_type), get_args(value_type)
        if origin is Literal:
            return {"enum": list(arguments)}
        if origin is list or (origin is tuple and arguments[-1] is ...):
            return {"type": "array", "items": self._build_type_schema(arguments[0], bounds)}
        if origin is tuple:
            items = [self._build_type_schema(argument, bounds) for argument in arguments]
            return {"type": "array", "items": items, "minItems": len(items), "maxItems": len(items)}
        if origin in (dict, Mapping):
            return {"type": "object", "additionalProperties": self._build_type_schema(arguments[1], {})}
        if isinstance(value_type, type) and issubclass(value_type, Component):
            # A string is a node's name.
            return {
                "if": {"type": "string"},
                "else": self.build_kind_schema(value_type),
            }
        if attrs.has(value_type):
            return {
                "allOf": [
                    self._define_schema(
                        value_type, value_type.__name__, lambda: self._build_table_schema(value_type)
                    )
                ]
            }
        if value_type is datetime.date:  # Validators see a TOML date as a string, or as no JSON type.
            return {"not": {"type": ["array", "boolean", "number", "object"]}}
        return (
            {"type": _JSON_TYPES[value_type], **(bounds if value_type in (int, float) else {})}
            if value_type in _JSON_TYPES
            else {}
        )

    def _define_schema(self, identity: Any, name: str, build: Callable[[], Schema]) -> Schema:
        """Return a reference to the definition of `identity`, which `build` creates once.

        It may be recursive.
        """
        if identity not in self._names:
            name = re.sub(r"[^\w.-]", "-", name, flags=re.ASCII)
            self._names[identity] = f"{name}-{len(self._names)}" if name in self._names.values() else name
            self.definitions[self._names[identity]] = build()
        return {"$ref": f"#/definitions/{self._names[identity]}"}
