"""Validates TOML values against type annotations and converts them, collecting every error with its key path.

Conversion is strict. By default cattrs would convert "false" to True and 2.9 to 2.
"""

import datetime
import json
import numbers
import os
import re
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

import attrs
import cattrs

from lusi_engine import limits
from lusi_engine.component import Component, KeyPath, get_parameter_fields
from lusi_engine.errors import LusiError, suggest_choice
from lusi_engine.pipeline.document import SettingError, ValidationError

UNION_ORIGINS = (Union, types.UnionType)

_SCALAR_TYPES: dict[Any, tuple[str, Callable[[Any], bool]]] = {
    bool: ("true or false", lambda value: isinstance(value, bool)),
    int: ("an integer", lambda value: _is_number(value, numbers.Integral) and abs(value) < 2**63),
    float: ("a number", lambda value: _is_number(value, numbers.Real) and value == value),
    str: ("text", lambda value: isinstance(value, str)),
    Path: ("a path", lambda value: isinstance(value, str | os.PathLike) and "\0" not in str(value)),
    datetime.date: ("a date", lambda value: isinstance(value, datetime.date)),
}


def _is_number(value: Any, number_type: type) -> bool:
    is_too_long = isinstance(value, int) and value.bit_length() > 1000
    return isinstance(value, number_type) and not isinstance(value, bool) and not is_too_long


def get_union_members(annotation: Any) -> tuple[Any, ...]:
    """Return the members of the union `annotation` except None, or `annotation` if it is not a union."""
    if get_origin(annotation) in UNION_ORIGINS:
        return tuple(option for option in get_args(annotation) if option is not type(None))
    return (annotation,)


def describe_type(annotation: Any) -> str:
    """Describe the type `annotation` in TOML terms, for help text and error messages."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation in _SCALAR_TYPES:
        return _SCALAR_TYPES[annotation][0]
    if origin in UNION_ORIGINS:
        return " or ".join(map(describe_type, get_union_members(annotation)))
    if origin is Literal:
        return " or ".join(f'"{choice}"' if isinstance(choice, str) else str(choice) for choice in arguments)
    if origin is tuple and arguments[-1] is not ...:
        return f"[{', '.join(map(describe_type, arguments))}]"
    if origin in (tuple, list):
        return f"a list (each {describe_type(arguments[0])})"
    if hasattr(annotation, "kind"):
        return f"a {annotation.kind} node"
    return "any value" if annotation is Any else "a table"


def format_toml_value(value: Any) -> str:
    """Format `value` as TOML on one line."""
    if isinstance(value, Mapping):
        pairs = ", ".join(
            f"{format_toml_key(name)} = {format_toml_value(item)}" for name, item in value.items()
        )
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_toml_value, value))}]"
    if isinstance(value, str | bool):  # TOML uses JSON's escapes, and also escapes DEL.
        return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
    return str(value)


def format_toml_key(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else format_toml_value(name)


def make_type_error(value: Any, annotation: Any) -> LusiError:
    """Return an error saying that `value` is not of the type `annotation`, with a hint if one applies."""
    actual = "a table" if isinstance(value, Mapping) else repr(value)[:60]
    hint = ""
    is_quoted_literal = isinstance(value, str) and re.fullmatch(r"true|false|[-+]?(inf|\d[\d_.eE+-]*)", value)
    if is_quoted_literal and {bool, int, float} & set(get_union_members(annotation)):
        hint = " Write it without quotes."
    elif get_origin(get_union_members(annotation)[0]) is tuple and not isinstance(value, list | tuple):
        hint = " Put it in [ ]."
    elif isinstance(value, list | tuple) and any(item is None for item in value):
        hint = " A list cannot hold None. An open end of a range is inf or -inf."
    return LusiError(f"Expected {describe_type(annotation)}, not {actual}.{hint}")


def _convert_scalar(value: Any, annotation: Any) -> Any:
    if not _SCALAR_TYPES[annotation][1](value):
        raise make_type_error(value, annotation)
    return value if annotation is datetime.date else annotation(value)


def _convert_choice(value: Any, annotation: Any) -> Any:
    choices = get_args(annotation)
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise LusiError(
            f"{repr(value)[:60]} is not a choice. {suggest_choice(str(value), map(str, choices))}"
        )
    return value


converter = cattrs.Converter(forbid_extra_keys=True)
for scalar_type in _SCALAR_TYPES:
    converter.register_structure_hook(scalar_type, _convert_scalar)
converter.register_structure_hook_func(lambda annotation: get_origin(annotation) is Literal, _convert_choice)


@attrs.frozen
class _InvalidKey:
    """Replaces the annotation of an unknown or missing key, so that converting it raises `message`."""

    message: str


class SettingsConverter:
    """Converts lists and tables recursively, and scalars with cattrs. Relative paths start at `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.error_count = directory, 0

    @property
    def is_at_error_limit(self) -> bool:
        """Whether validation has collected `limits.FAULTS` errors and should stop."""
        return self.error_count >= limits.FAULTS

    def build(self, value: Any, annotation: Any, key_path: KeyPath = ()) -> Any:
        """Convert `value` to the type `annotation`, or raise `ValidationError`."""
        return self._convert_all([(value, annotation, key_path)])[0]

    def get_directory(self, key_path: KeyPath) -> Path:
        """Return the base of a relative path at `key_path`."""
        return self.directory

    def build_component(self, value: Any, kind: type[Component], key_path: KeyPath) -> Component:
        """Return the component of `kind` that `value` (a node name, a table or an object) specifies."""
        raise NotImplementedError

    def convert_fields(
        self, cls: type, table: Mapping[str, Any], key_path: KeyPath, owner: str
    ) -> dict[str, Any]:
        """Convert `table` to keyword arguments for the attrs class `cls`.

        `owner` names it in error messages.
        """
        fields = get_parameter_fields(cls)

        def reject_unknown_key(name: str) -> _InvalidKey:
            return _InvalidKey(f"{owner} has no key {name!r}. {suggest_choice(str(name), fields)}")

        provided = (
            (value, fields.get(name) or reject_unknown_key(name), (*key_path, name))
            for name, value in table.items()
        )
        missing = (
            (
                None,
                _InvalidKey(f"{owner} needs the key {name!r}: {describe_type(field.type)}."),
                (*key_path, name),
            )
            for name, field in fields.items()
            if field.default is attrs.NOTHING and name not in table
        )
        return dict(zip(table, self._convert_all(chain(provided, missing)), strict=True))

    def collect_errors(self, error: Exception, key_path: KeyPath) -> tuple[SettingError, ...]:
        """Return the setting errors that the exception `error` represents, counting it if it is new."""
        if isinstance(error, ValidationError):
            return error.errors
        self.error_count += 1
        return (SettingError(key_path, str(error.args[0] if error.args else error)),)

    def _convert_all(self, items: Iterable[tuple[Any, Any, KeyPath]]) -> list[Any]:
        """Convert each (value, type, key path) in `items`, or raise `ValidationError` with all errors."""
        results, failures = [], []
        for value, expected, key_path in items:
            try:
                results.append(self._convert_value(value, expected, key_path))
            except (ValueError, TypeError) as error:
                failures.append(self.collect_errors(error, key_path))
                if self.is_at_error_limit:
                    break
        if failures:
            raise ValidationError(setting_error for errors in failures for setting_error in errors)
        return results

    def _convert_value(self, value: Any, expected: Any, key_path: KeyPath) -> Any:
        """Convert `value` to `expected`, which is an annotation, an attrs field or an `_InvalidKey`."""
        if isinstance(expected, _InvalidKey):
            raise LusiError(expected.message)
        if isinstance(expected, attrs.Attribute):
            return self._convert_field(value, expected, key_path)
        if expected is Any:
            return value
        if (origin := get_origin(expected)) in UNION_ORIGINS:
            return self._convert_union(value, expected, key_path)
        if origin in (tuple, list):
            return origin(self._convert_items(value, expected, key_path))
        if origin in (dict, Mapping):
            item_type, table = get_args(expected)[1], _require_table(value, expected)
            items = self._convert_all((item, item_type, (*key_path, name)) for name, item in table.items())
            return dict(zip(map(str, table), items, strict=True))
        if isinstance(expected, type) and issubclass(expected, Component):
            return self.build_component(value, expected, key_path)
        if attrs.has(expected):
            if isinstance(value, expected):
                return value
            return expected(
                **self.convert_fields(expected, _require_table(value, expected), key_path, "This table")
            )
        value = converter.structure(value, expected)
        # Unlike Path.expanduser, this keeps a tilde that matches no user, as a shell does.
        return self.get_directory(key_path) / os.path.expanduser(value) if expected is Path else value  # noqa: PTH111

    def _convert_field(self, value: Any, field: attrs.Attribute[Any], key_path: KeyPath) -> Any:
        """Convert `value` and check its bounds before the constructor, to give each error a line number."""
        value = self._convert_value(value, field.type, key_path)
        if field.metadata.get("bounds") and field.validator:
            field.validator(None, field, value)
        return value

    def _convert_union(self, value: Any, union: Any, key_path: KeyPath) -> Any:
        if value is None and type(None) in get_args(union):
            return None
        options, initial_error_count = get_union_members(union), self.error_count
        if options == (Path, str) and isinstance(value, str):  # A directory if it exists, or else a name.
            return path if value and (path := self._convert_value(value, Path, key_path)).is_dir() else value
        for option in options:
            try:
                return self._convert_value(value, option, key_path)
            except ValueError, TypeError:
                if len(options) == 1 or (attrs.has(option) and isinstance(value, Mapping)):
                    raise
                self.error_count = initial_error_count
        raise make_type_error(value, union)

    def _convert_items(self, value: Any, annotation: Any, key_path: KeyPath) -> list[Any]:
        value, types = value.tolist() if hasattr(value, "tolist") else value, get_args(annotation)
        if not isinstance(value, Sequence) or isinstance(value, str):
            raise make_type_error(value, annotation)
        if get_origin(annotation) is list or types[-1] is ...:
            types = types[:1] * len(value)
        if len(value) != len(types):
            raise make_type_error(value, annotation)
        return self._convert_all((item, types[index], (*key_path, index)) for index, item in enumerate(value))


def _require_table(value: Any, annotation: Any) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise make_type_error(value, annotation)
    return value
