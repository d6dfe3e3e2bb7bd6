"""`lusi adapt`: adapt a saved model to the population of a file, and save the result."""

import argparse
from pathlib import Path

import numpy as np

from lusi_engine.adaptation import adapt, build_adapter
from lusi_engine.cli import add_plugin_option
from lusi_engine.cli.component_options import (
    add_reader_options,
    build_component,
    build_reader_table,
    find_input_paths,
    map_errors_to_options,
)
from lusi_engine.cli.fit import print_notes, print_summary
from lusi_engine.data.rows import Array, Rows, stack_rows
from lusi_engine.errors import LusiError
from lusi_engine.fitting.model import Model
from lusi_engine.kinds import Data
from lusi_engine.kinds.data import NO_LABEL
from lusi_engine.parsing.options import describe_unknown_labels
from lusi_engine.plugins.registry import build_registry
from lusi_engine.progress import show_progress
from lusi_engine.storage import check_outputs, read_model, save_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL DATA [--knowledge FILE] -o ADAPTED [options]"
    parser.add_argument("model", type=Path, metavar="MODEL", help="a file from `lusi fit`")
    parser.add_argument(
        "data",
        metavar="DATA",
        help="rows of the new population; those that have a target are used as labelled",
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="ADAPTED", help="the file to save"
    )
    parser.add_argument(
        "--knowledge",
        action="append",
        default=[],
        metavar="FILE",
        help="a table of counts, or TOML statements, about the new population; may be repeated",
    )
    add_plugin_option(parser)
    add_reader_options(parser, training=False)


def main(options: argparse.Namespace) -> None:
    registry = build_registry(options.plugin)
    reader = build_component(build_reader_table(options, registry), Data, registry)
    statements = [{"use": registry.get_default("knowledge file"), "path": path} for path in options.knowledge]
    adapter = build_adapter(statements, registry)
    input_paths = [options.model, *find_input_paths([reader, adapter]), *registry.local_files]
    check_outputs([(options.output, "model")], input_paths)
    model = read_model(options.model, options.plugin)
    with show_progress(), map_errors_to_options(reader):
        rows, labelled_indices, labels = _read_population(reader, model)
    if not statements and not len(labels):
        raise LusiError(
            f"Pass --knowledge FILE, or DATA with the column {model.target!r} filled in for some rows."
        )
    print_notes(f"Read {len(rows):,} rows, of which {len(labels):,} are labelled.")
    with show_progress():
        adapted = adapt(adapter, model, rows, labelled_indices, labels)
    save_model(adapted, options.output, registry)
    print_summary(adapted, None)
    print_notes(f"Saved the adapted model to {options.output}.")


def _read_population(reader: Data, model: Model) -> tuple[Rows, Array, Array]:
    """Return the rows, the indices of the labelled ones, and their class indices or regression targets."""
    parts, labels, missing_label = [], [], NO_LABEL if len(model.classes) else np.nan
    for batch in reader.batches(model, ()):
        if batch.unseen_labels:
            raise LusiError(describe_unknown_labels(batch.unseen_labels, map(str, model.classes)))
        parts.append(model.conform_rows(batch.rows))
        labels.append(np.full(len(batch.rows), missing_label) if batch.labels is None else batch.labels)
    if not parts:
        raise LusiError("DATA has no rows.")
    all_labels = np.concatenate(labels)
    indices = np.flatnonzero(all_labels != NO_LABEL if len(model.classes) else ~np.isnan(all_labels))
    return stack_rows(parts), indices, all_labels[indices]
