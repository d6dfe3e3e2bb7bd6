"""The base class of components, their parameter declarations, and traversal of nested settings.

A component is a frozen attrs class. Its fields are its parameters (its keys in TOML), and its docstring is
its help text.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import attrs

from lusi_engine.errors import LusiError

__all__ = [
    "Component",
    "KeyPath",
    "Origin",
    "SearchRange",
    "Unsaveable",
    "format_key_path",
    "get_parameter_fields",
    "iterate_paths",
    "replace_settings",
    "walk_settings",
]

KeyPath = tuple[str | int, ...]

BOUND_OPERATORS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}


@attrs.frozen
class Origin:
    """The registered name (`use`) that a component was built from, and its key path in the pipeline."""

    use: str = ""
    key_path: KeyPath = ()


@attrs.frozen
class Component:
    """Base class of all component kinds, such as kernels, predicates and solvers.

    Decorate a subclass with `@attrs.frozen` and declare its parameters with `key` and `tunable`. A subclass
    that sets `kind` defines a new kind.

    Attributes
    ----------
    kind : str
        Class attribute: the prefix of the registered name, such as "kernel".
    origin : Origin
        The registered name and the key path in the pipeline. Set by the engine.
    """

    kind: ClassVar[str]
    origin: Origin = attrs.field(default=Origin(), kw_only=True, eq=False, repr=False)

    @property
    def label(self) -> str:
        """The node's name or, for an inline table, the component's name without its kind."""
        if len(self.origin.key_path) == 1:
            return str(self.origin.key_path[0])
        return self.origin.use.partition(".")[2] or type(self).__name__

    def describe(self) -> str:
        """Return the component's name and key path, for use in messages."""
        name = self.origin.use or type(self).__name__
        return f"{name} at {format_key_path(self.origin.key_path)}" if self.origin.key_path else name


class Unsaveable:
    """Mixin for a component with a value that no model or pipeline file can store, such as a function."""

    __slots__ = ()

    def explain_save_error(self: Any) -> str:
        """Return an error message that says why the component cannot be saved, and what to do instead."""
        return (
            f"{self.describe()} depends on a precomputed matrix that was passed with X, which a file cannot "
            "store. Pickle the estimator, or use a plugin that computes the matrix."
        )


@attrs.frozen
class SearchRange:
    """The search range of an unset hyperparameter. `low`, `start` and `high` are multiples of `unit`."""

    low: float
    start: float
    high: float
    log: bool = True
    unit: Callable[[Any], float] | None = None


def key(default: Any = attrs.NOTHING, *, doc: str = "", kw_only: bool = False, **bounds: float) -> Any:
    """Declare a parameter of a component, with help text and optional bounds.

    Parameters
    ----------
    default : object, optional
        The default value. Without one, the parameter is required.
    doc : str, default=""
        Help text, shown by `lusi plugins NAME` and in the JSON schema.
    kw_only : bool, default=False
        Whether the constructor takes the parameter by keyword only.
    **bounds : float
        Any of `at_least`, `above`, `at_most` and `below`. They apply to a number, or to each number of a
        list.

    Returns
    -------
    field
        An attrs field, to assign in the class body.

    Examples
    --------
    >>> @attrs.frozen
    ... class Ratio(Predicate):
    ...     column: str = key(doc="The numerator.")
    ...     factor: float = key(1.0, above=0)
    """
    return _make_field(default, doc, kw_only, bounds, None)


def tunable(
    low: float,
    start: float,
    high: float,
    *,
    log: bool = True,
    unit: Callable[[Any], float] | None = None,
    doc: str = "",
    kw_only: bool = False,
    **bounds: float,
) -> Any:
    """Declare a float hyperparameter that is tuned by leave-one-out cross-validation when it is unset (None).

    Parameters
    ----------
    low, start, high : float
        The lower bound, initial value and upper bound of the search, as multiples of `unit`.
    log : bool, default=True
        Whether to search on a logarithmic scale.
    unit : callable, optional
        Takes the `Pairs` of a sample of training rows and returns the scale of the range. The default scale
        is 1.
    doc : str, default=""
        Help text, shown by `lusi plugins NAME` and in the JSON schema.
    kw_only : bool, default=False
        Whether the constructor takes the parameter by keyword only.
    **bounds : float
        Any of `at_least`, `above`, `at_most` and `below`. They validate a value that the user sets.

    Returns
    -------
    field
        An attrs field whose default is None.

    Examples
    --------
    >>> @attrs.frozen
    ... class Cauchy(Kernel):
    ...     delta: float = tunable(1 / 64, 1, 64, above=0)
    """
    return _make_field(None, doc, kw_only, bounds, SearchRange(low, start, high, log, unit))


def _make_field(
    default: Any, doc: str, kw_only: bool, bounds: dict[str, float], search_range: SearchRange | None
) -> Any:
    if unknown_bounds := bounds.keys() - BOUND_OPERATORS.keys():
        raise TypeError(f"Unknown bound {min(unknown_bounds)!r}: use {', '.join(BOUND_OPERATORS)}.")
    metadata = {"doc": doc, "bounds": bounds, "search": search_range}
    return attrs.field(
        default=default, kw_only=kw_only, metadata=metadata, validator=_check_bounds if bounds else None
    )


def _check_bounds(_: object, field: attrs.Attribute[Any], value: Any) -> None:
    bounds = field.metadata["bounds"]
    for number in value if isinstance(value, tuple | list) else (value,):
        if isinstance(number, int | float) and not (
            abs(number) < float("inf")
            and all(BOUND_OPERATORS[name](number, bound) for name, bound in bounds.items())
        ):
            requirement = " and ".join(
                f"{name.replace('_', ' ')} {bound:g}" for name, bound in bounds.items()
            )
            raise LusiError(f"{field.name} must be a finite number {requirement}, not {number}.")


def get_parameter_fields(cls: type) -> dict[str, attrs.Attribute[Any]]:
    """Return the user-settable fields of `cls` with resolved types, inherited ones last."""
    return _resolve_parameter_fields(cls)


@cache
def _resolve_parameter_fields(cls: Any) -> dict[str, attrs.Attribute[Any]]:
    attrs.resolve_types(cls)
    bases = (base for base in cls.__mro__ if "__attrs_attrs__" in vars(base))
    names = dict.fromkeys(field.name for base in bases for field in attrs.fields(base) if not field.inherited)
    fields = [attrs.fields_dict(cls)[name] for name in names]
    return {field.name: field for field in fields if field.init and field.name != "origin"}


def iterate_children(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the key and value of each child in a settings tree: parameters, mapping values and list items."""
    if attrs.has(cls := type(value)):
        return ((name, getattr(value, name)) for name in get_parameter_fields(cls))
    return _iterate_items(value)


def iterate_fields(value: Any) -> Iterator[tuple[Any, Any]]:
    """Like `iterate_children`, but yield every attrs field, including those that are not parameters."""
    if attrs.has(cls := type(value)):
        return ((field.name, getattr(value, field.name)) for field in attrs.fields(cls))
    return _iterate_items(value)


def _iterate_items(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return iter(value.items())
    return enumerate(value if isinstance(value, tuple | list) else ())


def walk_settings(value: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the key path and value of every attrs object in a settings tree, parents first."""
    if attrs.has(type(value)):
        yield key_path, value
    for child_key, child in iterate_children(value):
        yield from walk_settings(child, (*key_path, child_key))


def check_saveable(root: Any) -> None:
    """Raise `LusiError` if the settings tree `root` contains an `Unsaveable` component."""
    for _, setting in walk_settings(root):
        if isinstance(setting, Unsaveable):
            raise LusiError(setting.explain_save_error())


def iterate_paths(root: Any) -> Iterator[tuple[str, Path]]:
    """Yield the parameter name and value of each `Path` in a settings tree.

    A shared object is visited once.
    """
    visited: set[int] = set()

    def visit_value(name: str, value: Any) -> Iterator[tuple[str, Path]]:
        if isinstance(value, Path):
            yield name, value
        elif not (is_object := attrs.has(type(value))) or id(value) not in visited:
            if is_object:
                visited.add(id(value))
            for child_key, child in iterate_children(value):
                yield from visit_value(child_key if is_object else name, child)

    return visit_value("", root)


def replace_settings[C](root: C, values: Mapping[KeyPath, Any]) -> C:
    """Return a copy of the settings tree `root` with the value at each key path in `values` replaced."""
    for key_path, value in values.items():
        root = _replace_setting(root, key_path, value)
    return root


def _replace_setting(root: Any, key_path: KeyPath, value: Any) -> Any:
    if not key_path:
        return value
    first_key, remaining_keys = key_path[0], key_path[1:]
    if isinstance(root, Mapping):
        return {**root, first_key: _replace_setting(root.get(first_key), remaining_keys, value)}
    if isinstance(root, tuple | list) and str(first_key).isdecimal():
        index = int(first_key)
        item = _replace_setting(root[index], remaining_keys, value)
        return type(root)([*root[:index], item, *root[index + 1 :]])
    changes = {str(first_key): _replace_setting(getattr(root, str(first_key)), remaining_keys, value)}
    if hasattr(root, "set_params"):  # A scikit-learn object, such as a Gaussian process kernel.
        return deepcopy(root).set_params(**changes)
    return attrs.evolve(root, **changes)


def format_key_path(key_path: KeyPath) -> str:
    return ".".join(map(str, key_path))
