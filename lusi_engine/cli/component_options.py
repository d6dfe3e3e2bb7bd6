"""Command line options generated from the parameters of data readers and of the default classifier."""

import argparse
import csv
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from lusi_engine.component import Component, get_parameter_fields, iterate_paths
from lusi_engine.errors import LusiError, suggest_choice
from lusi_engine.files import find_dominant_suffix
from lusi_engine.kinds import Classifier
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.pipeline.conversion import get_union_members
from lusi_engine.pipeline.document import parse_setting
from lusi_engine.plugins.registry import Registry, get_installed_registry

_READER_ROLE, _READER_PATTERN_PREFIX = "reader", "reader of "
_READER_OPTION_PREFIX = "reader key "

_MODEL_OPTION_PREFIX = "model key "


def add_reader_options(parser: argparse.ArgumentParser, training: bool) -> None:
    """Add a group of options for each default reader. A reader's first parameter is DATA itself."""
    parser.allow_abbrev = False
    parser.add_argument(
        "--reader", metavar="data.NAME", help="the reader of DATA (default: chosen by its file name)"
    )
    parser.add_argument(
        "--read", action="append", default=[], metavar="KEY=VALUE", help="set any parameter of the reader"
    )
    registry = get_installed_registry()
    roles = sorted(
        role for role in registry.defaults if role == _READER_ROLE or role.startswith(_READER_PATTERN_PREFIX)
    )
    for use in dict.fromkeys(
        str(registration.target) for role in roles for registration in registry.defaults[role]
    ):
        with suppress(LusiError):  # A broken plugin causes an error only when it is used.
            cls: Any = registry.load_class(use)
            group = parser.add_argument_group(f"options of {use}")
            for name, field in sorted(
                list(get_parameter_fields(cls).items())[1:], key=lambda item: item[0] != "target"
            ):
                if training or name not in cls.training_only_parameters:
                    with suppress(argparse.ArgumentError):  # An earlier reader has the same parameter.
                        add_parameter_option(group, name, field, _READER_OPTION_PREFIX)


def build_reader_table(options: argparse.Namespace, registry: Registry) -> dict[str, Any]:
    """Return the data node that the command line describes, as a TOML table."""
    use = options.reader or _select_reader(options.data, registry)
    parameters = get_parameter_fields(registry.load_class(use))
    table = {"use": use, **dict(zip(parameters, [options.data], strict=False))}
    return table | parse_reader_settings(options, use, registry)


def parse_reader_settings(options: argparse.Namespace, use: str, registry: Registry) -> dict[str, Any]:
    parameters = get_parameter_fields(registry.load_class(use))
    settings = dict(map(parse_setting, options.read))
    for option, provided in vars(options).items():
        if option.startswith(_READER_OPTION_PREFIX) and provided is not None:
            if (name := option.removeprefix(_READER_OPTION_PREFIX)) not in parameters:
                hint = suggest_choice(format_option_name(name), map(format_option_name, list(parameters)[1:]))
                raise LusiError(
                    f"{format_option_name(name)} does not apply to {use}, which reads this data. {hint}"
                )
            if name in settings:
                raise LusiError(f"{format_option_name(name)} and --read both set {name}. Remove one.")
            settings[name] = parse_option_value(provided, parameters[name].type, name)
    return settings


def get_assigned_parameters(node: Component) -> dict[str, Any]:
    """Return the parameters of `node` that are not None, from which a modified copy can be built."""
    return {
        name: value for name in get_parameter_fields(type(node)) if (value := getattr(node, name)) is not None
    }


def build_component[C: Component](table: dict[str, Any], kind: type[C], registry: Registry) -> C:
    return ComponentBuilder(registry).build(table, kind)


@contextmanager
def map_errors_to_options(reader: Component) -> Iterator[None]:
    """In a `LusiError`, replace each parameter of `reader` in backticks with the option that sets it."""
    try:
        yield
    except LusiError as error:
        message = str(error)
        for name in get_parameter_fields(type(reader)):
            message = message.replace(f"`{name}`", format_option_name(name))
        raise LusiError(message) from None


def find_input_paths(components: Iterable[Component]) -> list[Path]:
    """Return the paths that `components` read."""
    return [path for _, path in iterate_paths(list(components))]


def parse_list_option(texts: list[str]) -> list[str]:
    """Return the items of a repeatable option, each of whose values is parsed as a line of CSV."""
    return [item.strip() for row in csv.reader(" ".join(text.splitlines()) for text in texts) for item in row]


def _select_reader(data: str, registry: Registry) -> str:
    """Return the reader whose pattern is the longest match for `data`, or else the default reader."""
    names = [data.lower()]
    if Path(data).is_dir():
        names = [f"{names[0]}/", f"{names[0]}/{find_dominant_suffix(Path(data))}/"]
    patterns = [
        role.removeprefix(_READER_PATTERN_PREFIX)
        for role in registry.defaults
        if role.startswith(_READER_PATTERN_PREFIX)
    ]
    matching = [pattern for pattern in patterns if any(fnmatchcase(name, pattern) for name in names)]
    return registry.get_default(_READER_PATTERN_PREFIX + max(matching, key=len) if matching else _READER_ROLE)


def format_option_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_parameter_option(group: Any, name: str, field: Any, prefix: str) -> None:
    types = get_union_members(field.type)
    value_type = str if str in types else types[0]
    arguments_by_type: dict[Any, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        tuple: {"action": "append", "metavar": "A,B"},
        dict: {"action": "append", "metavar": "NAME=VALUE,..."},
    }
    arguments = arguments_by_type.get(
        get_origin(value_type) or value_type, {"metavar": name.rpartition("_")[2].upper()}
    )
    help_text = field.metadata.get("doc", "").replace("%", "%%")
    group.add_argument(format_option_name(name), dest=prefix + name, help=help_text, **arguments)


def parse_option_value(provided: Any, annotation: Any, name: str) -> Any:
    """Convert an option's text to the type `annotation`.

    Text is not parsed if the parameter accepts a string, so that a column may be named 1 or true.
    """
    types = get_union_members(annotation)
    if isinstance(provided, list):
        items = parse_list_option(provided)
        item_types = get_args(types[0]) or (Any, Any)
        if get_origin(types[0]) is not dict:
            return [parse_option_value(item, item_types[0], name) for item in items]
        for item in (item for item in items if "=" not in item):
            raise LusiError(f"{format_option_name(name)} needs NAME=VALUE, not {item!r}.")
        values: dict[str, Any] = {}
        for key, text in (item.rsplit("=", 1) for item in items):
            value = parse_option_value(text, item_types[1], name)
            if values.setdefault(key, value) != value:
                raise LusiError(f"{format_option_name(name)} sets {key} twice: {values[key]} and {value}.")
        return values
    if isinstance(provided, bool) or any(
        value_type in (str, Path) or get_origin(value_type) is Literal for value_type in types
    ):
        return provided
    return parse_setting(f"{name}={provided}")[1]


def add_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("options of the model")
    group.add_argument(
        "--with",
        dest="model_keys",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set any parameter of the model",
    )
    with suppress(LusiError):  # A broken plugin causes an error only when it is used.
        cls: Any = get_installed_registry().load_class(get_installed_registry().get_default("classifier"))
        for name in cls.cli_parameters:
            field = get_parameter_fields(cls)[name]
            if _get_item_kind(field.type):
                help_text = field.metadata["doc"].replace("%", "%%")
                group.add_argument(
                    format_option_name(name),
                    dest=_MODEL_OPTION_PREFIX + name,
                    action="append",
                    metavar="FILE",
                    help=help_text,
                )
            else:
                add_parameter_option(group, name, field, _MODEL_OPTION_PREFIX)


def apply_model_options(
    classifier: Classifier, options: argparse.Namespace, registry: Registry
) -> Classifier:
    """Return `classifier` with the parameters that the command line sets."""
    settings = dict(map(parse_setting, options.model_keys))
    for name, value in _iterate_model_settings(classifier, options, registry):
        if name in settings:
            raise LusiError(f"{format_option_name(name)} and --with both set {name}. Remove one.")
        settings[name] = value
    if not settings:
        return classifier
    return build_component(
        {"use": registry.get_name(type(classifier)), **get_assigned_parameters(classifier), **settings},
        Classifier,
        registry,
    )


def _iterate_model_settings(
    classifier: Classifier, options: argparse.Namespace, registry: Registry
) -> Iterator[tuple[str, Any]]:
    parameters = get_parameter_fields(type(classifier))
    for option, provided in vars(options).items():
        if not option.startswith(_MODEL_OPTION_PREFIX) or provided is None:
            continue
        if (name := option.removeprefix(_MODEL_OPTION_PREFIX)) not in parameters:
            raise LusiError(f"{format_option_name(name)} does not apply to {classifier.describe()}.")
        if kind := _get_item_kind(parameters[name].type):
            # The files are appended to the components from the pipeline.
            file_components = (
                {"use": registry.get_default(f"{kind} file"), "path": path} for path in provided
            )
            yield name, [*getattr(classifier, name), *file_components]
        else:
            yield name, parse_option_value(provided, parameters[name].type, name)


def _get_item_kind(annotation: Any) -> str | None:
    """Return the component kind if `annotation` is a list of components. The option then takes file paths."""
    item = next(iter(get_args(annotation)), None)
    return item.kind if isinstance(item, type) and issubclass(item, Component) else None
