"""`lusi plugins`: list the installed components, or show the help of one."""

import argparse
import shutil
import textwrap
from collections.abc import Iterator, Mapping

from lusi_engine.cli import add_plugin_option
from lusi_engine.component import Component
from lusi_engine.errors import LusiError, suggest_choice
from lusi_engine.pipeline.reference import (
    describe_parameters,
    format_example,
    get_docstring,
    get_kind_summary,
    get_summary,
    group_by_kind,
    render_reference_page,
)
from lusi_engine.plugins.registry import Registry, build_registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a component to show, or a kind to list")
    parser.add_argument("--provider", metavar="NAME", help="list only the components of this distribution")
    parser.add_argument("--markdown", action="store_true", help="print a reference page")
    add_plugin_option(parser)


def main(options: argparse.Namespace) -> None:
    registry = build_registry(options.plugin)
    errors: list[str] = []
    if options.name and "." in options.name:
        classes = {options.name: registry.load_class(options.name)}
    else:
        classes, errors = _select_components(registry, options.name, options.provider)
    if options.markdown:
        if errors:
            raise LusiError("\n".join(["The page would be incomplete.", *errors]))
        print(render_reference_page(classes, registry), end="")
    elif options.name in classes:
        print("\n".join(_format_component_help(options.name, registry)))
    else:
        print("\n".join(_format_component_list(classes, errors, registry)))


def _select_components(
    registry: Registry, kind: str | None, provider: str | None
) -> tuple[dict[str, type[Component]], list[str]]:
    """Return the components that load, and an error message for each component or plugin that does not."""
    kinds = sorted({name.partition(".")[0] for name in registry.registrations})
    if kind and kind not in kinds:
        matches = [name for name in registry.registrations if name.partition(".")[2] == kind]
        hint = f"Did you mean {' or '.join(map(repr, matches))}?" if matches else suggest_choice(kind, kinds)
        raise LusiError(f"There is no kind {kind!r}. {hint}")
    providers = [
        candidate for candidate in registry.modules if provider is None or candidate.is_named(provider)
    ]
    if not providers:
        names = sorted(candidate.name for candidate in registry.modules)
        raise LusiError(f"No plugin {provider!r} is installed. {suggest_choice(str(provider), names)}")
    classes, errors = registry.load_classes(
        name
        for name, registrations in registry.registrations.items()
        if kind in (None, name.partition(".")[0])
        and any(registration.provider in providers for registration in registrations)
    )
    broken = [plugin for plugin in registry.broken_plugins if plugin.provider in providers]
    return classes, [*errors.values(), *(f"Nothing is loaded from {plugin}." for plugin in broken)]


def _format_component_list(
    classes: Mapping[str, type[Component]], errors: list[str], registry: Registry
) -> Iterator[str]:
    providers = {name: str(registry.get_registration(name).provider) for name in classes}
    name_width, provider_width = (
        max(map(len, texts), default=0) for texts in (providers, providers.values())
    )
    for kind, members in group_by_kind(classes).items():
        yield f"{kind.kind}: {get_kind_summary(kind)}"
        for name, cls in members.items():
            yield _wrap_with_prefix(
                f"  {name:{name_width}}  {providers[name]:{provider_width}}  ", get_summary(cls)
            )
        yield ""
    if errors:
        yield from ("broken:", *(f"  {error}" for error in errors), "")
    yield "`lusi plugins NAME` shows a component's parameters and an example."


def _format_component_help(name: str, registry: Registry) -> Iterator[str]:
    cls = registry.load_class(name)
    yield from (
        f"{name}, from {registry.get_registration(name).provider}",
        "",
        textwrap.indent(get_docstring(cls), "  "),
        "",
    )
    parameters = describe_parameters(cls, registry)
    yield "Keys:" if parameters else "It has no keys."
    width = max((len(parameter.name) for parameter in parameters), default=0)
    for parameter in parameters:
        default = {"": "optional", "required": "required", "tuned": "tuned when left out"}.get(
            parameter.default
        )
        yield _wrap_with_prefix(
            f"  {parameter.name:{width}}  ",
            f"{parameter.type_description} ({default or f'default {parameter.default}'})",
        )
        if parameter.doc:
            yield _wrap_with_prefix(" " * (width + 4), parameter.doc)
    yield from ("", "Example:", textwrap.indent(format_example(name, cls, registry), "  "))


def _wrap_with_prefix(prefix: str, text: str) -> str:
    """Wrap `text` with a hanging indent after `prefix`. Output to a pipe is not wrapped."""
    width = max(shutil.get_terminal_size((10_000, 0)).columns, len(prefix) + 30)
    return (
        prefix
        + f"\n{' ' * len(prefix)}".join(textwrap.wrap(text, width - len(prefix), break_on_hyphens=False))
    ).rstrip()
