"""`lusi predict`: apply a saved model to a file, and score the rows that have labels."""

import argparse
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from lusi_engine.cli import add_plugin_option
from lusi_engine.cli.component_options import (
    add_reader_options,
    build_component,
    build_reader_table,
    find_input_paths,
    map_errors_to_options,
    parse_list_option,
)
from lusi_engine.cli.metric_option import add_metric_option, build_metrics, compute_metrics
from lusi_engine.cli.standard_input import resolve_data_argument
from lusi_engine.cli.table_writer import open_table_writer
from lusi_engine.data.metrics import RegressionAccumulator, Tally, find_rare_class
from lusi_engine.data.rows import Array, Rows
from lusi_engine.errors import LusiError, replace_unprintable
from lusi_engine.fitting.model import Model
from lusi_engine.inspection import Explainer, describe_drift
from lusi_engine.inspection.explainer import build_prediction_columns, build_top_feature_columns
from lusi_engine.kinds import Data, Metric
from lusi_engine.kinds.data import NO_LABEL, Batch
from lusi_engine.parsing.options import ParseOptions, describe_unknown_labels
from lusi_engine.parsing.profiles import DriftDetector
from lusi_engine.plugins.registry import build_registry
from lusi_engine.progress import show_progress
from lusi_engine.storage import check_outputs, read_model
lazy from lusi_engine.cli.tables import print_table
lazy from lusi_engine.parsing.targets import format_target_values
lazy from lusi_engine.results import Table


def build_output_columns(
    model: Model,
    rows: Rows,
    predictions: Array,
    coverage: float | None,
    each_class: bool,
    quantiles: Sequence[str] = (),
) -> dict[str, Array]:
    """Return the predicted class and probabilities, or the predicted value, as columns by name.

    If `coverage` is not None, add a conformal prediction set or a prediction interval.
    """
    if not len(model.classes):
        columns = build_prediction_columns(model, predictions)
        if coverage is not None:
            columns["low"], columns["high"] = model.intervals(rows, coverage).T
        if quantiles:
            columns |= zip(
                (f"q_{level}" for level in quantiles), model.quantiles(rows, quantiles).T, strict=True
            )
        return {name: format_target_values(values, model.reading) for name, values in columns.items()}
    class_names = np.array([str(name) for name in model.classes], dtype=object)
    columns = {"prediction": class_names[model.decisions(predictions)]}
    columns |= build_prediction_columns(model, predictions)
    if coverage is not None:
        sets, set_indices = np.unique(
            model.sets(predictions, coverage, each_class), axis=0, return_inverse=True
        )
        columns["set"] = np.array([" | ".join(class_names[is_member]) for is_member in sets], dtype=object)[
            set_indices
        ]
    return columns


def append_carried_columns(output_columns: Mapping[str, Array], carried: Mapping[str, Any]) -> dict[str, Any]:
    for name in sorted(carried.keys() & output_columns.keys()):
        raise LusiError(f"Cannot carry {name!r}: the output has a column of that name. Rename it.")
    return {**output_columns, **carried}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL DATA [-o FILE] [--carry A,B] [options]"
    parser.add_argument("model", type=Path, metavar="MODEL", help="a file from `lusi fit`")
    parser.add_argument("data", metavar="DATA", help="the rows to predict; - reads standard input")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help=".csv, .tsv or .parquet (default: print CSV)"
    )
    parser.add_argument(
        "--carry", action="append", default=[], metavar="A,B", help="columns of DATA to copy to the output"
    )
    parser.add_argument(
        "--coverage",
        type=float,
        metavar="FRACTION",
        help="add a conformal prediction set or interval that covers the target for this fraction of rows",
    )
    parser.add_argument(
        "--each-class", action="store_true", help="guarantee that coverage within every class"
    )
    parser.add_argument(
        "--quantiles",
        action="append",
        default=[],
        metavar="A,B",
        help=(
            "for regression: add these quantiles of the target, such as 0.1,0.5,0.9, as columns q_0.1 and "
            "so on"
        ),
    )
    parser.add_argument(
        "--reasons",
        type=int,
        metavar="COUNT",
        help="add the columns with the largest contributions (Shapley values) to each prediction",
    )
    parser.add_argument(
        "--allow-unknown",
        action="store_true",
        help="continue although a column is empty or differs from the training data",
    )
    add_metric_option(parser)
    add_plugin_option(parser)
    add_reader_options(parser, training=False)


def main(options: argparse.Namespace) -> None:
    if options.each_class and options.coverage is None:
        raise LusiError("--each-class needs --coverage.")
    if options.reasons is not None and options.reasons < 1:
        raise LusiError(f"--reasons must be at least 1, got {options.reasons}.")
    with resolve_data_argument(options.data) as options.data:
        _predict_file(options)


def _predict_file(options: argparse.Namespace) -> None:
    registry = build_registry(options.plugin)
    reader = build_component(build_reader_table(options, registry), Data, registry)
    model = read_model(options.model, options.plugin)
    if options.each_class and not len(model.classes):
        raise LusiError(f"--each-class applies only to classification, and {model.target!r} is a number.")
    if (quantiles := parse_list_option(options.quantiles)) and len(model.classes):
        raise LusiError(f"--quantiles applies only to regression, and {model.target!r} has classes.")
    if options.output:
        check_outputs(
            [(options.output, "table")],
            [options.model, *find_input_paths([reader]), *registry.local_files],
            feature_names=[column.name for column in model.columns],
        )
    drift, score_reporter = (
        DriftDetector(model.columns, ParseOptions.from_dict(model.reading)),
        _ScoreReporter(model, build_metrics(options.metric, registry, bool(len(model.classes)))),
    )
    row_count, explainer = 0, Explainer(model)
    drift_test = explainer.create_drift_test()
    model_warnings: dict[str, None] = {}
    with open_table_writer(options.output) as write, map_errors_to_options(reader):
        for batch in reader.batches(model, tuple(parse_list_option(options.carry))):
            conformed = model.conform_rows(batch.rows)
            if model.image_shape is None:
                drift.add_rows(conformed, batch.percent_columns)
            if drift_test:
                drift_test.add_rows(conformed)
            if batch.is_last and not options.allow_unknown and (problems := drift.describe_severe_drift()):
                hint = "Correct the data, or pass --allow-unknown to predict all the same."
                raise LusiError(" ".join([*problems[:10], hint]))
            predictions = model.predictions(conformed)
            with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
                output_columns = build_output_columns(
                    model, conformed, predictions, options.coverage, options.each_class, quantiles
                )
            model_warnings |= dict.fromkeys(str(warning.message) for warning in caught)
            if options.reasons:
                with show_progress():
                    output_columns |= build_top_feature_columns(
                        explainer, conformed, predictions, options.reasons
                    )
            write(append_carried_columns(output_columns, batch.passthrough_columns))
            score_reporter.add_batch(predictions, batch)
            row_count += len(predictions)
    for line in (*model_warnings, *drift.describe_severe_drift(), *drift.summarise_drift()):
        print(replace_unprintable(line), file=sys.stderr)
    if drift_test and (drifted_columns := describe_drift(drift_test.test_columns())):
        message = f"Drift from the training rows: {drifted_columns}. The model's score may not apply."
        print(replace_unprintable(message), file=sys.stderr)
    # If the predictions go to stdout, everything else goes to stderr.
    with nullcontext() if options.output and options.output.is_file() else redirect_stdout(sys.stderr):
        if options.output:
            print(f"Wrote {row_count:,} row{'s' * (row_count != 1)} to {options.output}.")
        if options.coverage is not None and len(model.classes):
            description, is_neglected = model.describe_class_coverages(options.coverage, options.each_class)
            if description:
                print(
                    replace_unprintable(
                        description + " Pass --each-class to cover every class." * is_neglected
                    )
                )
        score_reporter.print_scores()


class _ScoreReporter:
    """Accumulates and prints the metrics of the rows that have a label."""

    def __init__(self, model: Model, metrics: list[Metric]) -> None:
        self.model, self.classes, self.metrics = model, model.classes, metrics
        self.batches: list[tuple[Array, Array]] = []  # A metric needs all predictions and labels at once.
        self.accumulator = Tally(len(self.classes)) if len(self.classes) else RegressionAccumulator()
        self.unseen_labels: dict[str, None] = {}

    def add_batch(self, predictions: Array, batch: Batch) -> None:
        if batch.labels is None:
            return
        is_labelled = batch.labels != NO_LABEL if len(self.classes) else ~np.isnan(batch.labels)
        predictions, labels = predictions[is_labelled], batch.labels[is_labelled]
        if len(labels) and isinstance(self.accumulator, Tally):
            self.accumulator.add(predictions, labels, predicted=self.model.decisions(predictions))
        elif len(labels):
            self.accumulator.add(predictions, labels)
        if self.metrics:
            self.batches.append((predictions, labels))
        self.unseen_labels |= dict.fromkeys(batch.unseen_labels)

    def print_scores(self) -> None:
        if not self.accumulator.row_count:
            if self.metrics:
                print("No --metric is computed, since no row has a label.", file=sys.stderr)
            return
        notes = []
        if isinstance(self.accumulator, Tally) and (
            unknown_label_count := int(self.accumulator.confusion[-1].sum())
        ):
            notes.append(
                "Rows whose label is not a class of the model count as errors: there are "
                f"{unknown_label_count:,}."
            )
        if self.unseen_labels:
            notes.append(describe_unknown_labels(self.unseen_labels, map(str, self.classes)))
        metric_values = self.accumulator.scores()
        if (
            isinstance(self.accumulator, Tally)
            and (rare_label := find_rare_class(self.accumulator.confusion[:-1].sum(axis=1))) is not None
        ):
            metric_values = self.accumulator.compute_class_scores(rare_label) | metric_values
            notes.append(
                f"The first four scores are those of the rare class, {str(self.classes[rare_label])!r}."
            )
        if self.metrics:
            predictions, labels = map(np.concatenate, zip(*self.batches, strict=True))
            metric_values |= compute_metrics(self.metrics, self.model, predictions, labels)
        print_table(
            Table(
                "scores", [{"labelled_rows": self.accumulator.row_count, **metric_values}], notes=tuple(notes)
            )
        )
