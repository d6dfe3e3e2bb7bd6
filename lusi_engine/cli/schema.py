"""`lusi schema`: print the JSON schema of pipeline files."""

import argparse
import json

from lusi_engine.cli import add_plugin_option
from lusi_engine.pipeline.reference import build_pipeline_schema
from lusi_engine.plugins.registry import build_registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plugin_option(parser)


def main(options: argparse.Namespace) -> None:
    print(json.dumps(build_pipeline_schema(build_registry(options.plugin)), indent=1))
