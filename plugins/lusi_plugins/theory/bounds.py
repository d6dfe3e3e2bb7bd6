"""`evaluate.bounds`: generalisation bounds from numbers, data or a fit, with their charts."""

from typing import Any

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, key
from lusi_engine.exhibits import Axis, Chart, Finding, Series
from lusi_engine.fitting import fit_features
from lusi_engine.kinds import Classifier, Context, Data, Evaluate, Fold, Split
from lusi_engine.results import Results, Table
from lusi_engine.training import train
from lusi_plugins.evaluators.trials import describe_dataset, make_folds
from lusi_plugins.linear.srm import (
    SRM,
    Capacity,
    FittedSRM,
    compute_radius_and_norm,
    compute_vc_bound,
    get_linear_capacity,
    has_fixed_hypothesis_class,
)
from lusi_plugins.splits.shuffled import Holdout
from lusi_plugins.theory.formulas import compute_dkw_band, compute_uniform_deviation, count_linear_dichotomies
from lusi_plugins.theory.quantities import ASSUMPTIONS, BoundInputs, QuantityRow, compute_quantities
from lusi_plugins.transforms.encoding import Encode

_CURVE_POINTS, _LISTED_POINTS = 200, 11

_MAX_COUNT = 10**12
_REQUIRED_PARAMETERS = {
    "errors": "rows",
    "test_errors": "test_rows",
    "test_rows": "test_errors",
    "radius": "norm",
    "norm": "radius",
    "error_rate": "epsilon",
    "classifier": "data",
    "split": "classifier",
    "column": "data",
    "columns": "data",
    "points": "columns",
}
_MEASURED_PARAMETERS = ("rows", "errors", "test_rows", "test_errors", "features", "classes")


@attrs.frozen
class BoundMeasurement:
    inputs: BoundInputs
    notes: tuple[str, ...] = ()
    structure: tuple[dict[str, Any], ...] = ()


def measure_data(data: Dataset, declared: BoundInputs) -> BoundMeasurement:
    """Measure the inputs of the bounds for linear rules on the encoded columns of `data`."""
    values = fit_features([Encode()], data).rows.values
    features, classes, dichotomy_count = (
        values.shape[1],
        max(2, len(data.classes)),
        count_linear_dichotomies(values),
    )
    capacity = declared.capacity or Capacity.from_linear_machine(features, classes)
    inputs = attrs.evolve(
        declared,
        rows=len(data),
        features=features,
        classes=classes,
        capacity=capacity,
        dichotomy_count=dichotomy_count,
    )
    too_many_note = (
        "These rows have too many linear splits to count. Rows in general position reach the most."
    )
    return BoundMeasurement(inputs, (too_many_note,) if dichotomy_count is None else ())


def measure_fit(classifier: Classifier, data: Dataset, fold: Fold, declared: BoundInputs) -> BoundMeasurement:
    """Fit `classifier` on `fold`, and measure its error counts and its capacity."""
    training = data.take(fold.train)
    model = train(classifier, training)
    is_error = model.predict_for_classes(data.rows, data.classes).argmax(axis=1) != data.labels
    inputs = attrs.evolve(
        declared,
        classes=len(data.classes),
        rows=len(fold.train),
        errors=int(np.count_nonzero(is_error[fold.train])),
        test_rows=len(fold.test),
        test_errors=int(np.count_nonzero(is_error[fold.test])),
    )
    notes = [
        f"{classifier.label} made {inputs.errors:,} errors on {inputs.rows:,} training rows, "
        f"and {inputs.test_errors:,} on {inputs.test_rows:,} test rows."
    ]
    fitted = model.fitted
    if isinstance(fitted, FittedSRM):
        bound = fitted.structure[fitted.best_index]["bound"]
        inputs = attrs.evolve(inputs, srm_bound=bound, class_is_fixed=fitted.guaranteed)
        structure = [
            row | {"chosen": index == fitted.best_index} for index, row in enumerate(fitted.structure)
        ]
        if isinstance(classifier, SRM) and 1 - classifier.confidence != inputs.eta:
            notes.append(f"The bound by SRM has that classifier's own confidence, {classifier.confidence:g}.")
        return BoundMeasurement(inputs, tuple(notes), tuple(structure))
    if declared.capacity is None and (capacity := get_linear_capacity(fitted)):
        features = capacity.dimension // capacity.comparisons - 1
        # The class of rules must not depend on the training rows, even if they lack a class.
        capacity = Capacity.from_linear_machine(features, inputs.classes)
        inputs = attrs.evolve(
            inputs, features=features, capacity=capacity, class_is_fixed=has_fixed_hypothesis_class(fitted)
        )
        if not inputs.class_is_fixed:
            notes.append("Its features were learned from the training rows, so its VC bound is no guarantee.")
    elif declared.capacity is None:
        notes.append("Its VC dimension is not known. Give vc_dimension for a bound from its training errors.")
    if declared.norm is None and (margin := compute_radius_and_norm(fitted, training)):
        inputs = attrs.evolve(inputs, radius=margin[0], norm=margin[1])
    return BoundMeasurement(inputs, tuple(notes))


def build_vc_bound_chart(inputs: BoundInputs) -> Chart:
    assert inputs.rows and inputs.capacity and inputs.errors is not None
    error, h = inputs.errors / inputs.rows, inputs.capacity.dimension
    sizes = np.geomspace(min(inputs.rows, 10 * h), max(inputs.rows, 10_000 * h), _CURVE_POINTS).round()
    sizes = np.append(sizes, inputs.rows)
    bounds = np.minimum(
        1, [compute_vc_bound(error, int(size), inputs.capacity, inputs.eta) for size in sizes]
    )
    series = (
        Series("bound (2.2)", sizes[:-1], bounds[:-1], style="line"),
        Series("training error", sizes[:-1], np.full(_CURVE_POINTS, error), style="dashed"),
        Series("these rows", sizes[-1:], bounds[-1:], style="points"),
    )
    caption = f"For VC dimension {h:,}, if the training error stayed the same."
    return Chart(
        "The bound as rows are added", Axis("training rows", log=True), Axis("error"), series, caption=caption
    )


def _get_complete_rows(data: Dataset, names: tuple[str, ...]) -> Array:
    """Return the numeric columns `names`, for the rows that have all of them."""
    indices = [data.rows.get_column_index(name) for name in names]
    values = data.rows.values[:, indices].astype(np.float64)
    for name, index, column in zip(names, indices, values.T, strict=True):
        if data.rows.columns[index].is_coded or np.isnan(column).all():
            raise LusiError(f"Column {name!r} holds no numbers, so it has no distribution function.")
    if not (is_complete := ~np.isnan(values).any(axis=1)).any():
        raise LusiError(f"No row has a value in each of the columns {', '.join(names)}.")
    return values[is_complete]


def build_joint_distribution(
    data: Dataset, names: tuple[str, ...], points: tuple[tuple[float, ...], ...] | None, eta: float
) -> Table:
    """Return the n-dimensional empirical distribution function of 9.1 at `points`, with its VC band."""
    values = _get_complete_rows(data, names)
    if points is None:
        points = tuple(
            np.quantile(values, np.linspace(0, 1, _LISTED_POINTS), axis=0, method="inverted_cdf").tolist()
        )
    if any(len(point) != len(names) for point in points):
        raise LusiError(f"Each of `points` must have {len(names)} values, one for each of `columns`.")
    half_width, rows = compute_uniform_deviation(len(values), Capacity(len(names)), eta), []
    for point in points:
        fraction = float((values <= point).all(axis=1).mean())
        band = {"share_low": max(0.0, fraction - half_width), "share_high": min(1.0, fraction + half_width)}
        rows.append(
            {f"{name}_at_most": value for name, value in zip(names, point, strict=True)}
            | {"share": fraction}
            | band
        )
    note = f"With probability {1 - eta:g} the true function lies in the band everywhere (VC bound)."
    return Table("joint_distribution", rows, notes=(note,))


def build_distribution_band(data: Dataset, name: str, eta: float) -> tuple[Table, Chart]:
    """Return a table and a chart of the empirical distribution function (9.1) and its DKW band."""
    values = np.sort(_get_complete_rows(data, (name,))[:, 0])
    half_width = compute_dkw_band(len(values), eta)

    def build_series(count: int) -> Series:
        points = np.unique(values[np.linspace(0, len(values) - 1, count).astype(np.intp)])
        cdf = np.searchsorted(values, points, side="right") / len(values)
        return Series(name, points, cdf, (cdf - half_width).clip(0), (cdf + half_width).clip(max=1), "line")

    listed = build_series(_LISTED_POINTS)
    keys = "at_most", "share", "share_low", "share_high"
    rows = [
        dict(zip(keys, row, strict=True))
        for row in np.array([listed.x, listed.y, listed.low, listed.high]).T.tolist()
    ]
    caption = f"With probability {1 - eta:g} the true function lies in the band everywhere (DKW)."
    chart = Chart(
        f"Distribution of {name}", Axis(name), Axis("share"), (build_series(_CURVE_POINTS),), caption=caption
    )
    return Table("distribution", rows, notes=(caption,)), chart


@attrs.frozen
class Bounds(Evaluate):
    """Generalisation bounds: error bounds, growth functions, tail bounds, sample sizes and confidence bands.

    It reports every quantity that the parameters allow, with its assumptions, whether it is a guarantee or an
    approximation, and whether it is vacuous. Set the counts directly, or set `data` and optionally
    `classifier` to measure them.
    """

    rows: int | None = key(None, at_least=1, at_most=_MAX_COUNT, doc="ℓ, the number of training rows.")
    errors: int | None = key(None, at_least=0, doc="The number of training errors.")
    vc_dimension: int | None = key(
        None, at_least=1, at_most=_MAX_COUNT, doc="h, the VC dimension. Default: that of linear rules."
    )
    features: int | None = key(None, at_least=1, at_most=_MAX_COUNT, doc="n, the number of features.")
    classes: int | None = key(
        None, at_least=2, at_most=_MAX_COUNT, doc="The number of classes. Default: two."
    )
    radius: float | None = key(None, above=0, doc="R: every row lies in a ball of this radius.")
    norm: float | None = key(None, above=0, doc="Δ: an upper bound on ‖w‖, which is 1 over the margin.")
    rules: float | None = key(None, at_least=1, doc="N, the size of a finite class of rules.")
    epsilon: float | None = key(
        None, at_least=1e-9, below=1, doc="ε, the deviation for tail bounds and sample sizes."
    )
    error_rate: float | None = key(None, above=0, below=1, doc="One rule's true error, for its exact tail.")
    test_rows: int | None = key(None, at_least=1, at_most=_MAX_COUNT, doc="The number of test rows.")
    test_errors: int | None = key(None, at_least=0, doc="The number of test errors.")
    confidence: float = key(
        0.95, above=0, below=1, doc="1 − η, the confidence level of each quantity separately."
    )
    data: Data | None = key(None, doc="The data on which to measure the counts.")
    classifier: Classifier | None = key(None, doc="Fitted once, to count its training and test errors.")
    split: Split | None = key(None, doc="A split into one training and one test set. Default: a holdout.")
    column: str | None = key(None, doc="A column whose distribution function is listed with its band.")
    columns: tuple[str, ...] | None = key(
        None, doc="Columns whose joint distribution function is listed with its band."
    )
    points: tuple[tuple[float, ...], ...] | None = key(
        None,
        doc="Where to evaluate it, with a value for each of `columns`. Default: at the columns' deciles.",
    )

    def __attrs_post_init__(self) -> None:
        for name, other in _REQUIRED_PARAMETERS.items():
            if getattr(self, name) is not None and getattr(self, other) is None:
                raise LusiError(f"{name} needs {other} too.")
        if self.data and (
            provided := [name for name in _MEASURED_PARAMETERS if getattr(self, name) is not None]
        ):
            raise LusiError(f"{provided[0]} is measured from the data: unset one or the other.")
        for count_name, total_name in (("errors", "rows"), ("test_errors", "test_rows")):
            if (getattr(self, count_name) or 0) > (getattr(self, total_name) or 0):
                raise LusiError(f"{count_name} is a count, and cannot be more than {total_name}.")
        if self.errors is not None and not (self.vc_dimension or self.features or self.rules or self.norm):
            raise LusiError(
                "Training errors need a class of rules: set vc_dimension, features or rules. For errors on "
                "test rows, set test_errors and test_rows."
            )
        if self.error_rate and not (self.rows or self.data):
            raise LusiError("error_rate needs rows too.")

    def run(self, context: Context) -> Results:
        measurement = BoundMeasurement(self._build_inputs())
        if self.data is not None:
            data = context.load(self.data)
            if self.classifier is None:
                measurement = measure_data(data, measurement.inputs)
            else:
                call = self.classifier, data, self._get_single_fold(data), measurement.inputs
                (measurement,) = context.compute(measure_fit, [call], self.label)
        if not (topics := compute_quantities(inputs := measurement.inputs)):
            raise LusiError("There is nothing to calculate. Set rows, test_rows, features, rules or data.")
        if self.classifier is not None:
            del topics["bands"]  # Confidence bands describe the data, not the fit.
        tables = [
            Table("bounds", rows, _select_displayed_columns(rows), node=f"{self.label} ({topic})")
            for topic, rows in topics.items()
        ]
        tables[0] = attrs.evolve(tables[0], notes=measurement.notes)
        used = {
            assumption for table in tables for row in table.rows for assumption in row["assumes"].split(", ")
        }
        legend = [
            f"{assumption}: {meaning}." for assumption, meaning in ASSUMPTIONS.items() if assumption in used
        ]
        confidence_note = f"Each guarantee holds, on its own, with probability at least {self.confidence:g}."
        tables[-1] = attrs.evolve(tables[-1], notes=(*tables[-1].notes, confidence_note, *legend))
        if measurement.structure:
            tables.insert(0, Table("structure", list(measurement.structure), node=self.label))
        charts = [build_vc_bound_chart(inputs)] if inputs.capacity and inputs.errors is not None else []
        if self.data is not None and self.column is not None:
            table, chart = build_distribution_band(data, self.column, inputs.eta)
            tables.append(attrs.evolve(table, node=f"{self.label} ({self.column})"))
            charts.append(chart)
        if self.data is not None and self.columns:
            table = build_joint_distribution(data, self.columns, self.points, inputs.eta)
            tables.append(attrs.evolve(table, node=f"{self.label} ({', '.join(self.columns)})"))
        unlabelled_figures = [
            _summarise_bounds(topics, self.confidence),
            *(charts if context.reporting else ()),
        ]
        figures = tuple(attrs.evolve(figure, section=self.label) for figure in unlabelled_figures)
        return Results(tuple(tables), figures, data=describe_dataset(self.data, data) if self.data else {})

    def _get_single_fold(self, data: Dataset) -> Fold:
        first, *others = make_folds(split := self.split or Holdout(), data)
        if others:
            raise LusiError(
                f"{split.describe()} gives {len(others) + 1} folds, and the interval holds for one fit. "
                "Use split.holdout or split.given."
            )
        return first

    def _build_inputs(self) -> BoundInputs:
        names = attrs.fields_dict(BoundInputs).keys() & attrs.fields_dict(Bounds).keys()
        provided = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        inputs = BoundInputs(1 - self.confidence, **provided)
        if self.vc_dimension:
            return attrs.evolve(inputs, capacity=Capacity(self.vc_dimension))
        if self.features:
            return attrs.evolve(inputs, capacity=Capacity.from_linear_machine(self.features, inputs.classes))
        return inputs


def _summarise_bounds(topics: dict[str, list[QuantityRow]], confidence: float) -> Finding:
    """Return the tightest guarantee on the true error, or else the number of non-vacuous guarantees."""
    rows = [row for topic in topics.values() for row in topic]
    guarantees = [row for row in rows if row["status"] == "guarantee" and not row["vacuous"]]
    ceilings = [
        (float(row.get("value_high") or row["value"]), row) for row in guarantees if row["topic"] == "errors"
    ]
    if ceilings:
        ceiling, row = min(ceilings, key=lambda pair: pair[0])
        basis = "the test rows" if "value_high" in row else "the training rows"
        return Finding(
            f"The tightest bound comes from {basis}: with probability {confidence:g}, "
            f"the true error is at most {ceiling:.3g}."
        )
    if "errors" in topics:
        return Finding("No guarantee here puts the true error below that of a blind guess.")
    return Finding(f"Guarantees that are not vacuous: {len(guarantees)} of the {len(rows)} figures.")


def _select_displayed_columns(rows: list[dict[str, Any]]) -> tuple[str, ...]:
    log_column = ("log10",) if any(not row["value"] and "log10" in row for row in rows) else ()
    return ("figure", "value", *log_column, "status", "vacuous", "source", "assumes")
