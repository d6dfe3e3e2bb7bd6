"""`lusi describe`: print a saved model's columns, classes, settings, knowledge, score and versions."""

import argparse
import json
import zipfile
from pathlib import Path
from typing import Any

import tomli_w

from lusi_engine.cli import add_plugin_option
from lusi_engine.cli.fit import print_notes, print_summary
from lusi_engine.cli.tables import print_table
from lusi_engine.fitting.model import Model
from lusi_engine.parsing.options import format_names
from lusi_engine.pipeline.builder import to_table
from lusi_engine.plugins.registry import Registry, build_registry
from lusi_engine.results import Table, to_json_value
from lusi_engine.storage import read_model
from lusi_engine.storage.archive import read_archive_document

_MAX_PRINTED_COLUMNS, _MAX_PRINTED_CATEGORIES, _MAX_PRINTED_CLASSES = 200, 8, 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model file")
    parser.add_argument("--json", action="store_true", help="print the complete description as JSON")
    add_plugin_option(parser)


def main(options: argparse.Namespace) -> None:
    model = read_model(options.model, options.plugin)
    description = _build_description(model, options.model, build_registry(options.plugin))
    if options.json:
        print(json.dumps(to_json_value(description), indent=2, default=str))
        return
    classes = description["classes"]
    print_notes(
        f"Target {model.target!r}: "
        + (
            f"{len(classes):,} classes, {format_names(classes, _MAX_PRINTED_CLASSES)}."
            if classes
            else "a number."
        )
    )
    if model.image_shape:
        print_notes(f"Input: images of {' × '.join(map(str, model.image_shape))} pixels.")
    rows = [
        column | {"categories": format_names(column["categories"], _MAX_PRINTED_CATEGORIES)}
        for column in description["columns"]
    ]
    print_table(Table("columns", rows, max_displayed_rows=_MAX_PRINTED_COLUMNS))
    print_summary(model, None)
    versions = ", ".join(f"{name} {version}".strip() for name, version in description["versions"].items())
    settings = tomli_w.dumps({"nodes": {"model": description["settings"]}})
    saved_by = f"Saved by {versions}, in model format {description['format_version']}. Settings:"
    print_table(Table("settings", [], notes=(saved_by,), snippet=settings))


def _build_description(model: Model, path: Path, registry: Registry) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        document = read_archive_document(archive)
    details = model.fitted.details()
    return {
        "target": model.target,
        "task": "classification" if len(model.classes) else "regression",
        "classes": [str(name) for name in model.classes],
        "image_shape": model.image_shape,
        "columns": [
            {"name": column.name, "type": column.kind, "categories": list(column.levels)}
            for column in (() if model.image_shape else model.columns)
        ],
        "settings": to_table(model.fitted.resolved() or model.classifier, registry),
        "knowledge": details.get("knowledge", []),
        "details": {name: value for name, value in details.items() if name not in ("knowledge", "tuning")},
        "versions": {plugin["name"]: plugin["version"] or "" for plugin in document["plugins"]},
        "format_version": document["version"],
    }
