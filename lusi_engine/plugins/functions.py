"""User-supplied Python functions as component parameters.

A model file stores no code, so saving such a component fails with the generated source of an equivalent
plugin.
"""

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from types import CellType, FunctionType, ModuleType
from typing import Any

from lusi_engine.component import Component, get_parameter_fields
from lusi_engine.errors import LusiError

_MAX_LITERAL_LENGTH = 400

_PLUGIN_TEMPLATE = """\
{described} is a Python function, and a model file holds no code. Make it a plugin: put this in \
my_{kind}.py, and complete any line that has `...`.

import attrs
from lusi_engine import hookimpl
from {module} import {base}

{definitions}


@attrs.frozen
class Mine({base}):
    \"""My {kind}.\"""

    def compute(self, {arguments}):
        return {function}({arguments})


@hookimpl
def lusi_components():
    return {{"{kind}.mine": Mine}}

Then fit with {table} in place of the function, and with plugins=["my_{kind}.py"]. Pass that file to \
`load_model` too. Or else pickle the estimator, which works for a function made with `def` in a module."""

_MAX_NAME_LENGTH = 60


def format_plugin_instructions(component: Component, base: type, function: Any) -> str:
    """Return instructions for replacing `component` with a subclass of `base` that calls `function`."""
    parameters = {name: getattr(component, name) for name in get_parameter_fields(base)}
    table = {"use": f"{component.kind}.mine"} | {name: value for name, value in parameters.items() if value}
    name = getattr(function, "__name__", "")
    name = name if name.isidentifier() else "function"
    return _PLUGIN_TEMPLATE.format(
        described=component.describe(),
        kind=component.kind,
        module=base.__module__,
        base=base.__name__,
        definitions="\n".join(dict.fromkeys(_generate_definitions(name, function, set()))),
        arguments=", ".join(list(inspect.signature(vars(base)["compute"]).parameters)[1:]),
        function=name,
        table=table,
    )


def find_lambda_source(function: FunctionType) -> str | None:
    """Return the source of the lambda `function`, or None.

    Column offsets distinguish lambdas on the same line.
    """
    code = function.__code__
    with suppress(OSError, SyntaxError, ValueError):
        tree = ast.parse("".join(inspect.findsource(function)[0]))
        last_position = max((line, column) for _, line, _, column in code.co_positions() if line and column)
        enclosing = [
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.Lambda)
            and node.lineno == code.co_firstlineno
            and (node.lineno, node.col_offset)
            < last_position
            <= (node.end_lineno or 0, node.end_col_offset or 0)
            and tuple(argument.arg for argument in node.args.args) == code.co_varnames[: code.co_argcount]
        ]
        return ast.unparse(enclosing[0]) if enclosing else None
    return None


def _generate_definitions(name: str, value: Any, defined: set[str]) -> Iterator[str]:
    """Yield the statements that bind `name` to `value`, preceded by those for its dependencies."""
    if name in defined:
        return
    defined.add(name)
    if isinstance(value, ModuleType):
        yield f"import {value.__name__} as {name}".removesuffix(f" as {value.__name__}")
    elif is_library_object(value):
        yield f"from {value.__module__} import {value.__name__} as {name}".removesuffix(
            f" as {value.__name__}"
        )
    elif isinstance(value, partial) and not value.args:
        yield from _generate_constructor_call(
            name, partial, {"function": value.func}, value.keywords, defined
        )
    elif hasattr(value, "get_params") and is_library_object(type(value)):  # A scikit-learn kernel object.
        yield from _generate_constructor_call(name, type(value), {}, value.get_params(deep=False), defined)
    elif isinstance(value, FunctionType) and (tree := _parse_function(value)):
        outer_variables = value.__globals__ | dict(inspect.getclosurevars(value).nonlocals)
        local_names = {*value.__code__.co_varnames, *value.__code__.co_cellvars}
        if value.__defaults__:
            _extract_defaults(tree, value.__defaults__, outer_variables)
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id in outer_variables and node.id not in local_names:
                yield from _generate_definitions(node.id, outer_variables[node.id], defined)
        definition = f"{ast.unparse(tree)}\n{name} = {value.__name__}".removesuffix(f"\n{name} = {name}")
        yield f"{name} = {ast.unparse(tree)}" if isinstance(tree, ast.Lambda) else definition
    else:
        yield f"{name} = {_format_literal(value) or f'...  # {type(value).__name__}'}"


def _generate_constructor_call(
    name: str, cls: type, arguments: dict[str, Any], keywords: dict[str, Any], defined: set[str]
) -> Iterator[str]:
    yield from _generate_definitions(cls.__name__, cls, defined)
    for key, item in (arguments | keywords).items():
        yield from _generate_definitions(f"{name}_{key}", item, defined)
    call_arguments = [*(f"{name}_{key}" for key in arguments), *(f"{key}={name}_{key}" for key in keywords)]
    yield f"{name} = {cls.__name__}({', '.join(call_arguments)})"


def _parse_function(function: FunctionType) -> ast.Lambda | ast.FunctionDef | None:
    """Return the syntax tree of `function` without annotations, whose names may be unavailable."""
    tree: Any = None
    with suppress(OSError, SyntaxError):
        if function.__name__ == "<lambda>":
            return ast.parse(find_lambda_source(function) or "", mode="eval").body  # type: ignore[return-value]
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        tree.returns = None
        for argument in (*tree.args.args, *tree.args.kwonlyargs):
            argument.annotation = None
    return tree


def _extract_defaults(
    tree: ast.Lambda | ast.FunctionDef, values: tuple[Any, ...], names: dict[str, Any]
) -> None:
    """Give each default a new variable: in `lambda X, t=t`, the default is an earlier value of `t`."""
    defaults = [f"default_{argument.arg}" for argument in tree.args.args[-len(values) :]]
    tree.args.defaults = [ast.Name(name) for name in defaults]
    names.update(zip(defaults, values, strict=True))


def is_library_object(value: Any) -> bool:
    """Return whether `value` is importable by name from the standard library or from a versioned package."""
    module_name = getattr(value, "__module__", None) or ""
    package = sys.modules.get(module_name.partition(".")[0])
    is_library = hasattr(package, "__version__") or module_name in sys.stdlib_module_names - {"__main__"}
    return is_library and getattr(sys.modules.get(module_name), getattr(value, "__name__", ""), None) is value


def _format_literal(value: Any) -> str | None:
    """Return `value` as a short Python literal, or None if it has none."""
    if hasattr(value, "item") and not getattr(value, "ndim", 1):  # A numpy scalar.
        value = value.item()
    with suppress(SyntaxError, ValueError):
        if len(text := repr(value)) <= _MAX_LITERAL_LENGTH and type(ast.literal_eval(text)) is type(value):
            return text
    return None


class UserFunction:
    """A function with a snapshot of its global and closure variables.

    A model fitted in a loop therefore keeps the values of its iteration. This is deliberately not an attrs
    class: it has no fingerprint, so results that depend on it are never cached.
    """

    def __init__(self, function: Any) -> None:
        self.original = function
        is_user_defined = isinstance(function, FunctionType) and not is_library_object(function)
        self.function = _capture_variables(function) if is_user_defined else function

    @classmethod
    def from_callable(cls, function: Any) -> UserFunction:
        if not callable(function):
            raise LusiError(
                f"`function` takes a Python function, not {function!r:.60}. A pipeline file cannot hold one: "
                "make it a plugin."
            )
        return function if isinstance(function, cls) else cls(function)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    @cached_property
    def name(self) -> str:
        """The function's name, or the body of a lambda, for messages and tables."""
        unwrapped: Any = self.function.func if isinstance(self.function, partial) else self.function
        name = getattr(unwrapped, "__name__", type(unwrapped).__name__)
        if name == "<lambda>":
            name = (find_lambda_source(unwrapped) or "lambda").split(": ", 1)[-1]
        return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 3]}..."

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunction) and self.original is other.original

    def __hash__(self) -> int:
        return id(self.original)

    def __repr__(self) -> str:
        """Include the address, because a fit distinguishes components by their repr."""
        return f"<{self.name} at {id(self.original):#x}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a top-level function by name. cloudpickle serialises any other with its variables."""
        is_top_level = "<" not in getattr(self.original, "__qualname__", "")
        return UserFunction, (self.original if is_top_level else self.function,), {"name": self.name}


def _capture_variables(function: FunctionType) -> FunctionType:
    variables = dict(function.__globals__)
    cells = tuple(map(_copy_cell, function.__closure__ or ()))
    copy = FunctionType(function.__code__, variables, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _copy_cell(cell: CellType) -> CellType:
    with suppress(ValueError):  # The variable is not bound yet.
        return CellType(cell.cell_contents)
    return cell
