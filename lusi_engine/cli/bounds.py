"""`lusi bounds`: a calculator whose options are the numeric parameters of the default "bounds" component."""

import argparse
import json
from contextlib import closing
from typing import Any

from lusi_engine.cli.tables import print_results
from lusi_engine.component import get_parameter_fields
from lusi_engine.kinds import Evaluate
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.pipeline.conversion import get_union_members
from lusi_engine.plugins.registry import get_installed_registry
from lusi_engine.running.run import NodeContext, RunSession

ROLE = "bounds"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, field in _get_numeric_parameters().items():
        (value_type,) = get_union_members(field.type)
        help_text = field.metadata.get("doc", "").replace("%", "%%")
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=value_type,
            metavar="N" if value_type is int else "X",
            help=help_text,
        )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.epilog = "Example: lusi bounds --rows 10000 --errors 300 --vc-dimension 20"


def main(options: argparse.Namespace) -> None:
    registry = get_installed_registry()
    provided = {
        name: value for name in _get_numeric_parameters() if (value := getattr(options, name)) is not None
    }
    node = ComponentBuilder(registry).build({"use": registry.get_default(ROLE), **provided}, Evaluate)
    with closing(RunSession(registry)) as session:
        results = node.run(NodeContext(session))
    if options.json:
        print(json.dumps(results.to_json(), indent=2))
    else:
        print_results(results)


def _get_numeric_parameters() -> dict[str, Any]:
    parameters = get_parameter_fields(
        get_installed_registry().load_class(get_installed_registry().get_default(ROLE))
    )
    return {
        name: field
        for name, field in parameters.items()
        if get_union_members(field.type) in ((int,), (float,))
    }
