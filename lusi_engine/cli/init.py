"""`lusi init`: generate a starter pipeline for a data file."""

import argparse
import json
import os
import textwrap
from pathlib import Path

import numpy as np
import tomli_w

from lusi_engine.cli import add_plugin_option
from lusi_engine.cli.component_options import (
    add_reader_options,
    build_component,
    build_reader_table,
    map_errors_to_options,
)
from lusi_engine.component import get_parameter_fields
from lusi_engine.data.dataset import Dataset
from lusi_engine.errors import LusiError, replace_unprintable
from lusi_engine.files import write_text
from lusi_engine.grouping.detection import assign_groups
from lusi_engine.kinds import Data
from lusi_engine.plugins.registry import Registry, build_registry

_LARGE_ROW_COUNT = 10_000
_LINE_WIDTH = 100

_PIPELINE_TEMPLATE = """\
# Compare the classifiers:  lusi-run {file} --out report
# Save a model:             lusi fit --pipeline {file} -o model.lusi
# Add what you know:        lusi fit --pipeline {file} --knowledge counts.csv -o model.lusi
# See a component's keys:   lusi plugins {reader}
{plugins}
{notes}
{data}
# Whatever you leave out, such as the kernel and gamma, is tuned on the training rows.
[nodes.lusi]
use = "{classifier}"
{rule}
[nodes.comparison]
use = "{evaluation}"
data = "data"
split = {{ use = "{split}" }}
classifiers = ["lusi", {{ use = "{baseline}" }}]
"""

_RULE_TEMPLATE = """\
# predicates = ["rule"]

# An invariant: in a group of rows that you know to matter, the fit keeps the target's total.
# [nodes.rule]
# use = "{rule}"
# where = {{ {column} = {condition} }}
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATA [--target COLUMN] [-o FILE] [options]"
    parser.add_argument("data", metavar="DATA", help="a file, or a directory of images")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="a new file (default: print it)")
    add_plugin_option(parser)
    add_reader_options(parser, training=True)


def main(options: argparse.Namespace) -> None:
    output: Path | None = options.output
    if output and output.is_file():
        raise LusiError(f"{output} exists. Write to another file, or delete that one first.")
    registry = build_registry(options.plugin)
    table = build_reader_table(options, registry)
    reader = build_component(table, Data, registry)
    with map_errors_to_options(reader):
        data = reader.load()
    if "target" in get_parameter_fields(type(reader)):
        table["target"] = data.target
    for name in table.keys() - {"use"}:
        if isinstance(path := getattr(reader, name), Path):
            table[name] = _format_path(output, path)
    plugin_paths = [_format_path(output, path) for path in registry.local_files]
    split_role_suffix = (
        " of an official test"
        if data.official_test is not None
        else " of many rows" * (len(data) > _LARGE_ROW_COUNT)
    )
    notes = [f"{data.total_rows:,} labelled rows.", *data.notes]
    if dependence := assign_groups(data).dependence:
        notes.append(dependence.note)
    text = _PIPELINE_TEMPLATE.format(
        file=replace_unprintable(output.name) if output else "pipeline.toml",
        reader=table["use"],
        plugins=tomli_w.dumps({"plugins": plugin_paths} if plugin_paths else {}),
        notes="\n".join(map(_format_comment, notes)),
        data=tomli_w.dumps({"nodes": {"data": table}}),
        classifier=registry.get_default("classifier"),
        rule=_format_example_rule(data, registry),
        split=registry.get_default(f"starter split{split_role_suffix}"),
        evaluation=registry.get_default("starter evaluation"),
        baseline=registry.get_default(
            "starter baseline" if data.has_classes else "starter baseline for values"
        ),
    )
    if output:
        write_text(output, text)
        print(f"Wrote {output}. Run it with: lusi-run {output}")
    else:
        print(text, end="")


def _format_path(output: Path | None, path: Path) -> str:
    """Return `path` relative to the directory of `output` if it is inside it, and otherwise absolute.

    A printed pipeline (`output` is None) may be saved anywhere, so its paths are absolute.
    """
    if output and path.resolve().is_relative_to(output.resolve().parent):
        return Path(os.path.relpath(path.resolve(), output.resolve().parent)).as_posix()
    return path.absolute().as_posix()


def _format_example_rule(data: Dataset, registry: Registry) -> str:
    """Return a commented-out example predicate on the first non-constant numeric or categorical column."""
    for column, values in zip(data.rows.columns, data.rows.values.T, strict=True):
        distinct = np.unique(values[~np.isnan(values)])
        if data.rows.image_shape is None and column.kind in ("number", "category") and len(distinct) > 1:
            median = distinct[len(distinct) // 2]
            condition = _format_string(column.levels[int(median)]) if column.levels else f"[{median:g}, inf]"
            return _RULE_TEMPLATE.format(
                rule=registry.get_default("starter rule"),
                column=_format_string(column.name),
                condition=condition,
            )
    return ""


def _format_comment(text: str) -> str:
    return textwrap.fill(
        replace_unprintable(text),
        _LINE_WIDTH,
        initial_indent="# ",
        subsequent_indent="#   ",
        max_lines=4,
        placeholder=" ...",
    )


def _format_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())
