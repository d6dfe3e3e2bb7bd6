"""The figures of a model comparison: scores, learning curves, errors, tuning and decision regions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lusi_engine import Array, Dataset, Rows
from lusi_engine.exhibits import (
    Axis,
    Chart,
    Intervals,
    Listing,
    Regions,
    ReportElement,
    Series,
    make_confusion_matrix,
)
from lusi_engine.fitting import Model
from lusi_engine.inspection import get_row_identifiers
from lusi_engine.kinds import Fold
from lusi_engine.report import list_largest_errors
from lusi_plugins.evaluators.invariants import build_total_rows, compute_totals, plot_violations
from lusi_plugins.evaluators.scoring import FoldPredictions, format_score_name
from lusi_plugins.evaluators.trials import find_predicates, predict_all_classes

_MAX_RELIABILITY_CURVES = 6
_MIN_BIN_ROWS = 5
_MAX_SCATTER_POINTS = 400

_GRID_SIZE = 96
_MIN_CONTINUOUS_VALUES = 10
_MAX_REGION_POINTS = 400
_MAX_CLASSES = 10
_MAX_TUNING_PLOTS = 4
_MAX_LISTED_INVARIANTS = 12


def plot_scores(rows: Sequence[dict[str, Any]], scores: Sequence[str]) -> Iterator[ReportElement]:
    """Yield the scores at the largest training size, and learning curves if there are several sizes."""
    rows = sorted((row for row in rows if "failure" not in row), key=lambda row: row["train_rows"])
    labels = {score: format_score_name(score) for score in scores} if rows else {}
    for score, label in labels.items():
        largest = [row for row in rows if row["train_rows"] == rows[-1]["train_rows"]]
        yield Intervals(
            f"{label[0].upper()}{label[1:]} with {rows[-1]['train_rows']:,} training rows",
            Axis(label),
            tuple(row["classifier"] for row in largest),
            *_get_score_intervals(largest, score),
            caption="Lower is better. Bars are 95% intervals.",
        )
    curves: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        curves.setdefault(row["classifier"], []).append(row)
    for score, label in labels.items() if len(curves) < len(rows) else ():
        series = tuple(
            Series(
                name,
                np.array([row["train_rows"] for row in classifier_rows]),
                *_get_score_intervals(classifier_rows, score),
            )
            for name, classifier_rows in curves.items()
        )
        values, low, _ = _get_score_intervals(rows, score)
        use_log_scale = bool(min(low.min(), values.min()) > 0 and values.max() > 4 * values.min())
        axes = Axis("training rows", log=True), Axis(label, log=use_log_scale)
        yield Chart(f"Learning curves: {label}", *axes, series, caption="Bars are 95% intervals.")


def plot_predictions(predictions: Mapping[str, FoldPredictions]) -> list[ReportElement]:
    """Plot predictions against true targets, in most detail for the first classifier."""
    name, first = next(iter(predictions.items()))
    if first.data.has_classes:
        return [_plot_confusion_matrix(name, first), _plot_reliability(first.data, predictions)]
    displayed = np.random.default_rng(0).permutation(len(first.test_indices))[:_MAX_SCATTER_POINTS]
    points = Series(
        "", first.pooled[displayed, 0], first.data.labels[first.test_indices[displayed]], style="points"
    )
    axes = Axis(f"predicted {first.data.target}"), Axis(f"true {first.data.target}")
    return [
        Chart(
            f"Predictions of {name}", *axes, (points,), diagonal=True, caption=f"{len(displayed)} test rows."
        )
    ]


def _plot_reliability(data: Dataset, predictions: Mapping[str, FoldPredictions]) -> ReportElement:
    series = []
    for name, model_predictions in list(predictions.items())[:_MAX_RELIABILITY_CURVES]:
        confidence, accuracy, weight = model_predictions.accumulate_metrics().compute_reliability_curve()
        has_enough_rows = weight >= min(_MIN_BIN_ROWS * data.weights.mean(), weight.max())
        series.append(Series(name, confidence[has_enough_rows], accuracy[has_enough_rows]))
    return Chart(
        "Reliability",
        Axis("probability given to the predicted class"),
        Axis("fraction correct"),
        tuple(series),
        diagonal=True,
        caption=f"Below the diagonal is overconfident. Bins of fewer than {_MIN_BIN_ROWS} rows are omitted.",
    )


def _plot_confusion_matrix(name: str, predictions: FoldPredictions) -> ReportElement:
    data, counts = predictions.data, predictions.accumulate_metrics().confusion[:-1]
    caption = "Test rows, summed over folds and shaded by the fraction of the true class."
    return make_confusion_matrix(f"Confusion matrix of {name}", counts, data.classes, data.target, caption)


def list_worst_errors(name: str, predictions: FoldPredictions, show_values: bool) -> Iterator[ReportElement]:
    """Yield the worst errors, using the first prediction for each row."""
    data = predictions.data
    rows, first_positions = np.unique(predictions.test_indices, return_index=True)

    def get_row_names(indices: Array) -> dict[str, Array]:
        return get_row_identifiers(data, rows[indices], {"row": rows[indices]})

    decisions = None if predictions.decisions is None else predictions.decisions[first_positions]
    title = f"Worst mistakes of {name}"
    return list_largest_errors(
        title, data.take(rows), predictions.pooled[first_positions], decisions, get_row_names, show_values
    )


def _get_score_intervals(rows: Sequence[dict[str, Any]], score: str) -> tuple[Array, Array, Array]:
    values, low, high = np.array([[row[score + suffix] for row in rows] for suffix in ("", "_low", "_high")])
    return values, low, high


def plot_tuning(name: str, model: Model) -> Iterator[ReportElement]:
    """Yield a plot of the hyperparameter search of each ensemble member, and a table of the chosen values."""
    details = model.fitted.details()
    members: list[dict[str, Any]] = details.get("members", [])
    searches: dict[int, list[dict[str, Any]]] = {}
    for point in details.get("tuning", ()):
        if point["score"] is not None and np.isfinite(point["score"]):
            searches.setdefault(point.get("member", 0), []).append(point)
    for member, points in list(searches.items())[:_MAX_TUNING_PLOTS]:
        scores = np.array([point["score"] for point in points])
        common = [
            parameter
            for parameter in points[0]["settings"]
            if all(parameter in point["settings"] for point in points)
        ]
        tried_values = {
            parameter: np.array([point["settings"][parameter] for point in points], np.float64)
            for parameter in common
        }
        varied = [parameter for parameter in tried_values if np.ptp(tried_values[parameter])]
        if not varied:
            continue
        axes = {parameter: tried_values[parameter] for parameter in varied[:2]} | (
            {"score": scores} if len(varied) == 1 else {}
        )
        x, y = axes.values()
        x_axis, y_axis = (
            Axis(parameter, log=parameter != "score" and values.min() > 0)
            for parameter, values in axes.items()
        )
        best = [scores.argmin()]
        kernel = f": {members[member].get('kernel', member)}" if member < len(members) else ""
        yield Chart(
            f"Tuning of {name}{kernel}",
            x_axis,
            y_axis,
            (
                Series("", x, y, style="points", shade=scores),
                Series("best", x[best], y[best], style="points"),
            ),
            shade_label="held-out score",
            caption=(
                f"The {len(points)} hyperparameter settings tried, on training rows only. Lower is better."
            ),
        )
    if members:
        scalar_rows = [
            {
                parameter: member_details[parameter]
                for parameter in member_details
                if isinstance(member_details[parameter], str | int | float)
            }
            for member_details in members
        ]
        yield Listing(f"What {name} chose", scalar_rows, caption="The saved model, fitted on the first fold.")


def plot_model_invariants(name: str, model: Model, data: Dataset, fold: Fold) -> Iterator[ReportElement]:
    if not (predicates := find_predicates(model.classifier)):
        return
    fold_totals = compute_totals(model, predicates, data, fold, refit=False)
    if rows := build_total_rows(predicates, data, [fold_totals]):
        caption = "Differences for the saved model. Some are due to the sampling of its training rows."
        yield plot_violations(name, rows, "", caption)
        caption = "Totals of φ(x)·y and of φ(x)·p(x) in the first fold, the most violated first."
        yield Listing(f"Invariants of {name}", rows[:_MAX_LISTED_INVARIANTS], caption=caption)


def plot_decision_regions(
    name: str, model: Model, data: Dataset, fold: Fold, show_values: bool
) -> Iterator[ReportElement]:
    """Plot predictions over the most informative numeric columns, with the others at typical values."""
    training = data.take(fold.train)
    if data.rows.image_shape is not None or not (column_indices := _select_plot_columns(training)):
        return
    grid_axes = [_make_grid_axis(training.rows.values[:, index]) for index in column_indices]
    grid = np.tile(_compute_typical_row(training.rows), (_GRID_SIZE ** len(column_indices), 1))
    grid[:, column_indices] = np.stack(np.meshgrid(*grid_axes), axis=-1).reshape(len(grid), -1)
    probabilities = predict_all_classes(model, Rows(grid, data.rows.columns), data)
    axes, classes = [Axis(data.rows.names[index]) for index in column_indices], tuple(map(str, data.classes))
    fixed_columns_note = (
        " Other columns are fixed at their median or most frequent value."
        if len(column_indices) < len(data.rows.columns)
        else ""
    )
    if not data.has_classes:
        curve = Series("", grid_axes[0], probabilities[:, 0], style="line")
        yield Chart(
            f"Curve of {name}", axes[0], Axis(data.target), (curve,), caption=fixed_columns_note.strip()
        )
    elif len(column_indices) == 1:
        curves = zip(classes[:_MAX_CLASSES], probabilities.T, strict=False)
        series = tuple(Series(label, grid_axes[0], curve, style="line") for label, curve in curves)
        yield Chart(
            f"Probabilities of {name}",
            axes[0],
            Axis("probability"),
            series,
            caption=fixed_columns_note.strip(),
        )
    elif len(classes) <= _MAX_CLASSES:
        displayed = data.take(
            np.random.default_rng(0).permutation(fold.test)[: _MAX_REGION_POINTS * show_values]
        )
        yield Regions(
            f"Decision regions of {name}",
            axes[0],
            axes[1],
            grid_axes[0],
            grid_axes[1],
            probabilities.reshape(_GRID_SIZE, _GRID_SIZE, -1),
            classes,
            displayed.rows.values[:, column_indices],
            displayed.labels,
            caption=(
                "Paler colours are less "
                f"confident.{' Points are test rows.' * show_values}{fixed_columns_note}"
            ),
        )


def _select_plot_columns(data: Dataset) -> list[int]:
    """Return up to two numeric columns with the highest between-class fraction of variance.

    Columns with few distinct values rank last. For regression, return one column, using the target's
    quartiles as classes.
    """
    classes, scores = data.labels, {}
    if not data.has_classes:
        classes = np.searchsorted(np.quantile(data.labels, [0.25, 0.5, 0.75]), data.labels)
    for index, column in enumerate(data.rows.columns):
        values = data.rows.values[:, index].astype(np.float64)
        is_observed = ~np.isnan(values)
        if column.kind == "number" and (distinct_count := len(np.unique(values[is_observed]))) > 1:
            centred, labels = values[is_observed] - values[is_observed].mean(), classes[is_observed]
            centred /= np.abs(centred).max()
            between_class_squares = np.bincount(labels, centred) ** 2 / np.bincount(labels).clip(1)
            scores[index] = (
                min(distinct_count, _MIN_CONTINUOUS_VALUES),
                between_class_squares.sum() / (centred @ centred),
            )
    return sorted(sorted(scores, key=scores.__getitem__, reverse=True)[: 2 if data.has_classes else 1])


def _make_grid_axis(values: Array) -> Array:
    low, high = np.nanquantile(values.astype(np.float64), [0.005, 0.995]).tolist()
    if low == high:
        low, high = float(np.nanmin(values)), float(np.nanmax(values))
    return np.linspace(low - (high - low) / 20, high + (high - low) / 20, _GRID_SIZE)


def _compute_typical_row(rows: Rows) -> Array:
    """Return a row with the median of each numeric column and the mode of each categorical column."""
    typical = np.full(len(rows.columns), np.nan)
    for index, (column, values) in enumerate(zip(rows.columns, rows.values.T, strict=True)):
        if len(values := values[~np.isnan(values)]):
            is_categorical = column.kind == "category"
            typical[index] = (
                np.bincount(values.astype(np.intp)).argmax() if is_categorical else np.median(values)
            )
    return typical
