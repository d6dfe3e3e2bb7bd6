"""Each kind of knowledge, in a fit whose hyperparameters are fixed, so that the knowledge takes most of the
time.

No library takes most of these statements, so their peer is the same fit without them.
"""

from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from breadth_parts.inputs import (
    FIXED,
    TABLES,
    InputSizes,
    Plan,
    TimedPair,
    build_component,
    generate_table,
    make_skipped_plan,
    to_arrays,
)
from breadth_parts.learners import make_boosting_peer
from lusi_engine import Array, Dataset
from lusi_engine.training import train

_BASE_SIZES = InputSizes(200, columns=30, classes=4, fixed_rows=300)
_STATEMENTS = 20  # The usual number, in the input that grows in statements.
_BY_COLUMN = ("knowledge.means", "knowledge.monotone", "knowledge.invariant", "knowledge.score")
_OF_CLASSES = ("knowledge.rate", "knowledge.means", "knowledge.counts", "knowledge.file")


def make_statements(name: str, data: Dataset, count: int) -> list[dict[str, Any]]:
    """Return statements on about `count` bands of x0, or as many columns, with the data's own values."""
    x, y = data.rows.values, data.targets()
    labels = data.classes.tolist()
    of_class = {"of_class": labels[0]} if labels else {}
    if name in _BY_COLUMN:
        return [
            {"use": name, **of_class, **_describe_column(name, f"x{index}", x[:, index], y[:, 0])}
            for index in range(count)
        ]
    edges = np.quantile(x[:, 0], np.linspace(0.01, 0.99, count + 1)).tolist()
    bands = [(low, high, y[(low <= x[:, 0]) & (x[:, 0] < high)]) for low, high in pairwise(edges)]
    if name in ("knowledge.counts", "knowledge.file"):
        return [{"use": name, **_make_count_table(name, labels, bands)}]
    return [
        {
            "use": name,
            "where": {"x0": {"at_least": low, "below": high}},
            **_describe_band(name, subset, y, labels),
        }
        for low, high, subset in bands
    ]


def _make_count_table(
    name: str, labels: list[str], bands: list[tuple[float, float, Array]]
) -> dict[str, Any]:
    rows = [["x0", *labels]]
    for low, high, inside in bands:
        rows.append([f"[{low:.4f}, {high:.4f})", *(f"{5 * count + 1:.0f}" for count in inside.sum(axis=0))])
    if name == "knowledge.counts":
        return {"table": rows}
    (path := Path("counts.csv").resolve()).write_text("\n".join(map("\t".join, rows)))
    return {"path": path}


def _describe_column(name: str, column: str, x: Array, y: Array) -> dict[str, Any]:
    return {
        "knowledge.means": {"means": {column: float(x @ y / y.sum())}},
        "knowledge.monotone": {"column": column, "direction": "up" if np.cov(x, y)[0, 1] > 0 else "down"},
        "knowledge.invariant": {
            "predicate": {"use": "predicate.column", "name": column},
            "value": float(np.mean(x * y)),
        },
        "knowledge.score": {"column": column},
    }[name]


def _describe_band(name: str, inside: Array, y: Array, labels: list[str]) -> dict[str, Any]:
    means = ((inside.sum(axis=0) + y.mean(axis=0)) / (len(inside) + 1)).tolist()
    of_class, then = ({key: labels[0]} if labels else {} for key in ("of_class", "then"))
    return {
        "knowledge.rate": {"rates": dict(zip(labels, means, strict=False)), "rows": 500},
        "knowledge.mean": {"mean": means[0], "rows": 500},
        "knowledge.total": {"total": means[0] * len(inside), **of_class},
        "knowledge.weak_rule": then,
        "knowledge.rule": {"at_least": means[0] - abs(means[0]) / 2, **then},
    }[name]


def _make_pair(name: str, shape: str, factor: float) -> TimedPair:
    count = round(_STATEMENTS * factor) if shape == "statements" else 1 if name == "knowledge.score" else 3
    if shape == "statements":
        data = generate_table(1000, max(10, count) if name in _BY_COLUMN else 10)
    elif shape == "unlabelled":
        data = generate_table(_BASE_SIZES.fixed_rows)
        data = attrs.evolve(data, unlabelled=generate_table(round(10_000 * factor)).rows)
    else:
        data = _BASE_SIZES.generate_data(shape, factor)
    if name == "knowledge.mean":
        data = attrs.evolve(data, labels=data.rows.values[:, 0] + data.labels, classes=np.empty(0))
    if name == "knowledge.total":
        data = attrs.evolve(data, unlabelled=data.unlabelled or data.rows)
    declared = make_statements(name, data, count)
    if name == "knowledge.total":
        declared = [item | {"total": item["total"] * len(data.unlabelled) / len(data)} for item in declared]
    uninformed = build_component("classifier.lusi", **FIXED)
    informed = build_component("classifier.lusi", **FIXED, knowledge=declared)
    peer = "the fit without it", lambda: train(uninformed, data).predictions(data.rows)
    if name == "knowledge.monotone" and len(data.classes) <= 2:
        peer = make_boosting_peer(data, monotonic_cst=np.arange(to_arrays(data)[0].shape[1]) < count)
    return TimedPair(lambda: train(informed, data).predictions(data.rows), *peer)


def make_plan(name: str) -> Plan:
    if name == "knowledge.weak_labels":
        return make_skipped_plan("it needs columns of votes. knowledge.weak_rule times the same model.")
    shapes = [*TABLES, "unlabelled"]
    shapes += ["statements"] * (name != "knowledge.score")
    shapes += ["values"] * (name not in (*_OF_CLASSES, "knowledge.mean", "knowledge.weak_rule"))
    return {shape: partial(_make_pair, name, shape) for shape in shapes}
