"""`lusi export`: write a saved table model as ONNX."""

import argparse
from pathlib import Path

from lusi_engine.cli import add_plugin_option
from lusi_engine.plugins.registry import build_registry
from lusi_engine.storage import export_model, read_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a file from `lusi fit`")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the .onnx file")
    add_plugin_option(parser)


def main(options: argparse.Namespace) -> None:
    registry, model = build_registry(options.plugin), read_model(options.model, options.plugin)
    is_private = export_model(model, options.output, registry, [options.model, *registry.local_files])
    outputs = "prediction and probabilities" if len(model.classes) else "prediction"
    print(
        f"Wrote {options.output}, with one input per column ({len(model.columns):,}), and {outputs} as "
        "output."
    )
    if is_private:
        print("It holds encoded training rows, so only you can read it. A model from --compact holds none.")
