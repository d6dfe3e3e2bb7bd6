"""`--metric`: additional scores, from metric components, for `lusi fit` and `lusi predict`."""

import argparse

import numpy as np

from lusi_engine.data.rows import Array
from lusi_engine.errors import LusiError
from lusi_engine.fitting.model import Model
from lusi_engine.kinds import Metric, ScoredRows
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.pipeline.document import parse_setting
from lusi_engine.plugins.registry import Registry


def add_metric_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="NAME",
        help="also print this metric, such as f1, or an inline TOML table; may be repeated",
    )


def build_metrics(texts: list[str], registry: Registry, has_classes: bool) -> list[Metric]:
    """Return the metrics that `texts` name, or raise `LusiError` if one is for the other task."""
    task = "classification" if has_classes else "regression"
    values = (parse_setting(f"metric={text}")[1] for text in texts)
    metrics = [ComponentBuilder(registry).build(value, Metric) for value in values]
    for metric in metrics:
        if task not in metric.tasks:
            raise LusiError(f"--metric {metric.label} does not apply to {task}.")
    return metrics


def compute_metrics(
    metrics: list[Metric], model: Model, predictions: Array, labels: Array, weights: Array | None = None
) -> dict[str, float | None]:
    """Return each metric by its label, on the rows with a prediction and a label that the model knows."""
    weights = np.ones(len(labels)) if weights is None else weights
    is_scored = (weights > 0) & ~np.isnan(predictions[:, 0]) & ((labels >= 0) | (not len(model.classes)))
    predictions, labels, weights = predictions[is_scored], labels[is_scored], weights[is_scored]
    decisions, class_weights = None, np.empty(0)
    if len(model.classes):
        decisions, class_weights = (
            model.decisions(predictions),
            np.bincount(labels, weights, len(model.classes)),
        )
    rows = ScoredRows(predictions, labels, weights, decisions, model.classes, class_weights)
    return {metric.label: metric.score_rows(rows) for metric in metrics}
