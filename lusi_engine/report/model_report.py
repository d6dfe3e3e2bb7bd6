"""The HTML report on a fitted model: accuracy, feature importances, knowledge and inputs.

Its text is written for a reader who does not know how the model works.
"""

from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from lusi_engine.data.dataset import Dataset
from lusi_engine.data.rows import Array, Column, Rows
from lusi_engine.errors import LusiError
from lusi_engine.exhibits import Axis, Chart, Finding, Intervals, Listing, ReportElement, Series
from lusi_engine.files import write_text
from lusi_engine.fitting.model import Model
from lusi_engine.inspection import Explainer
from lusi_engine.inspection.explainer import FeatureImportances, PartialDependence
from lusi_engine.inspection.formatting import decode_values, format_values, list_input_columns, truncate_text
from lusi_engine.report import classification, curves, regression
from lusi_engine.report.evaluation import (
    EvaluationSet,
    format_class_name,
    format_quoted,
    get_class_colour,
    list_largest_errors,
)
from lusi_engine.report.pages import ReportSection, format_listing, render_template
from lusi_engine.report.tables import format_rounded
from lusi_engine.storage import check_outputs

_MAX_IMPORTANCE_COLUMNS, _MAX_EFFECT_CHARTS, _MAX_TOP_FEATURES = 12, 5, 3
_MAX_CHART_CLASSES, _MAX_CHART_CATEGORIES = 4, 12
_MIN_CATEGORY_ROWS = 5  # A rarer category is not named, since it could identify a row.
_MIN_RELATIVE_IMPORTANCE = 0.03  # Relative to the maximum importance.

_COLUMN_TYPE_LABELS = {"text": "free text", "sparse": "sparse matrix"}
_MAX_LISTED_COLUMNS, _MAX_LISTED_CATEGORIES = 100, 4
_MIN_RANGE_ROWS = 20  # With fewer rows, the quantiles would reveal the values of single rows.

_LEFT_OUT_TEXT = (
    "A model flatters itself on the rows that it learned from. So every figure here comes from {rows}, "
    "each predicted by this model as it would be without that row. Expect the same on new rows like them."
)
_WEIGHTED_TEXT = " Rows count by their weights, and by any rate that was stated for the whole population."
_NO_ROWS_TEXT = (
    "There are no labelled rows to draw curves from: a model file keeps none. For them, write the report "
    "when fitting, or give it labelled rows that the model has not seen."
)
_KNOWLEDGE_CONCLUSION = Finding(
    "It was also told what is known from elsewhere.",
    caption="Any gain from that is due to the outside information, and holds only if that is true.",
)
_TOP_FEATURES_TEXT = (
    "The first chart shows which columns the model needs (feature importance). Each of the others shows "
    "the average prediction if every row had a given value in one column, and kept its other values "
    "(partial dependence). They share one scale."
)


def describe_top_features(
    explainer: Explainer, test_data: Dataset | None, output: int | None
) -> tuple[Finding | None, list[ReportElement]]:
    """Return a conclusion on the most important columns, and the importance and partial dependence charts.

    `output` is the index of the class whose probability is plotted, or None for several classes.
    """
    model, importances = explainer.model, explainer.compute_importances(test_data)
    values, low, _ = np.nan_to_num(importances.values).T
    order = np.argsort(-values, kind="stable")
    is_clear = (low > 0) | (not importances.is_measured)
    candidates = [index for index in order if values[index] > _MIN_RELATIVE_IMPORTANCE * values.max()]
    # A column is not skipped for having a wider interval than a less important one.
    count = max((rank for rank, index in enumerate(candidates, 1) if is_clear[index]), default=1)
    significant = candidates[:count]
    names = [format_quoted(model.columns[index].name) for index in significant[:_MAX_TOP_FEATURES]]
    name_list = " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
    caption = "This says what the model uses, and not what causes the outcome."
    if unclear := [name for name, index in zip(names, significant, strict=False) if not is_clear[index]]:
        caption += f" The importance of {' and '.join(unclear)} is uncertain: its 95% interval reaches 0."
    conclusion = Finding(f"It relies most on {name_list}.", caption=caption) if names else None
    non_text_names = [
        model.columns[index].name for index in significant if not model.columns[index].has_texts
    ]
    effects = explainer.compute_effects(non_text_names[:_MAX_EFFECT_CHARTS]) if non_text_names else []
    rows = explainer.data.rows if explainer.data else explainer.background
    displayed = [_drop_rare_categories(effect, rows) for effect in effects]
    charts = build_effect_charts(model, [effect for effect in displayed if len(effect.values) > 1], output)
    return conclusion, [_build_importance_chart(model, importances, order), *charts]


def build_effect_charts(
    model: Model, effects: Sequence[PartialDependence], output: int | None
) -> list[ReportElement]:
    """Return partial dependence charts on one scale.

    If `output` is None, each shows its most affected classes.
    """
    if len(model.classes):
        effects = [attrs.evolve(effect, means=100 * effect.means) for effect in effects]
    outputs = [
        np.argsort(-effect.ranges, kind="stable")[:_MAX_CHART_CLASSES].tolist()
        if output is None
        else [output]
        for effect in effects
    ]
    plotted_means = [
        mean
        for effect, effect_outputs in zip(effects, outputs, strict=True)
        for mean in effect.means[:, effect_outputs].flat
    ]
    span = (min(plotted_means, default=0) * (not len(model.classes)), max(plotted_means, default=0))
    return [
        _build_effect_chart(model, effect, effect_outputs, span)
        for effect, effect_outputs in zip(effects, outputs, strict=True)
    ]


def find_frequent_categories(values: Array) -> Array:
    """Return the categories with enough rows to be named in a report, most frequent first."""
    categories, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    return categories[np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= _MIN_CATEGORY_ROWS)]]


def _build_importance_chart(model: Model, importances: FeatureImportances, order: Array) -> Intervals:
    displayed = [index for index in order if not np.isnan(importances.values[index, 0])][
        :_MAX_IMPORTANCE_COLUMNS
    ]
    values, low, high = importances.values[displayed].T
    caption = "How much worse the predictions get when a column's values are shuffled among the rows. "
    if importances.is_measured:
        caption += "A column whose bar (95% interval) reaches 0 may not matter. "
    else:
        caption += "With no labelled rows at hand, this is what the model itself expects. "
    caption += "Columns that say the same thing share the credit."
    return Intervals(
        f"The {_MAX_IMPORTANCE_COLUMNS} columns that matter most"
        if len(order) > _MAX_IMPORTANCE_COLUMNS
        else "How much each column matters",
        Axis("rise in log loss" if len(model.classes) else f"rise in RMSE, in {model.target}"),
        tuple(model.columns[index].name for index in displayed),
        values,
        low,
        high,
        reference=0.0,
        caption=caption,
    )


def _drop_rare_categories(effect: PartialDependence, rows: Rows) -> PartialDependence:
    if effect.column.kind != "category":
        return effect
    frequent = find_frequent_categories(rows.conform_to((effect.column,)).values[:, 0])[
        :_MAX_CHART_CATEGORIES
    ]
    is_retained = np.isin(effect.values, frequent) | np.isnan(effect.values)
    return attrs.evolve(effect, values=effect.values[is_retained], means=effect.means[is_retained])


def _build_effect_chart(
    model: Model, effect: PartialDependence, outputs: list[int], span: tuple[float, float]
) -> ReportElement:
    """Return the chart of one column. A categorical column shows only the first of `outputs`."""
    column, is_missing, first_output = effect.column, np.isnan(effect.values), effect.means[:, outputs[0]]
    title, classes = f"The effect of {column.name}", [str(name) for name in model.classes]
    axis = Axis(
        f"probability of {format_class_name(model, outputs[0])}, in %"
        if classes
        else f"predicted {model.target}",
        span=span,
    )
    if column.kind == "category" or is_missing.all():
        order = np.argsort(-first_output, kind="stable")
        names = tuple(text or "(missing)" for text in format_values(column, effect.values[order]))
        return Intervals(
            title, axis, names, first_output[order], first_output[order] * (not classes), first_output[order]
        )
    grid, means = decode_values(column, effect.values[~is_missing]), effect.means[~is_missing]
    style: Any = "marked" if len(grid) <= _MAX_CHART_CATEGORIES else "line"
    if len(outputs) > 1:
        series = tuple(
            Series(classes[index], grid, means[:, index], style=style, colour=get_class_colour(index, model))
            for index in sorted(outputs)
        )
        return Chart(title, Axis(column.name), Axis("probability, in %", span=span), series)
    missing_note = f"Where it is missing: {format_rounded(first_output[-1])}{'%' * bool(classes)}." * bool(
        is_missing.any()
    )
    curve = Series("", grid, first_output[~is_missing], style=style)
    return Chart(title, Axis(column.name), axis, (curve,), caption=missing_note)


def build_column_table(model: Model, data: Dataset | None) -> Listing:
    """Return the table of input columns. If `data` is None, it has only their types."""
    if model.image_shape is not None:
        size = " × ".join(map(str, model.image_shape[:2]))
        kind = f"{'colour' if len(model.image_shape) > 2 else 'grey'} image of {size} pixels"
        return Listing("", [{"column": "all", "read as": kind}])
    rows: list[dict[str, object]] = []
    for index, column in enumerate(model.columns[:_MAX_LISTED_COLUMNS]):
        category_count = f" ({len(column.levels):,})" * bool(column.levels)
        rows.append(
            {
                "column": column.name,
                "read as": _COLUMN_TYPE_LABELS.get(column.kind, column.kind) + category_count,
            }
        )
        if data:
            values = data.rows.values[:, index].astype(np.float64)
            missing_fraction = np.isnan(values).mean()
            rows[-1] |= {
                "usual values": _describe_typical_values(column, values),
                "missing": f"{max(missing_fraction, 0.001):.1%}" * bool(missing_fraction),
            }
    used = {column.name for column in model.columns}
    identifiers = (
        {excluded.name for excluded in data.aside.columns if excluded.identifier}
        if data and data.aside
        else ()
    )
    rows += [
        {"column": name, "read as": "not used" + ": an identifier" * (name in identifiers)}
        for name in list_input_columns(model)[: 2 * _MAX_LISTED_COLUMNS]
        if name not in used
    ]
    caption = "A number's usual values are the middle 90%. A category has its count of values." * bool(data)
    if len(used) > _MAX_LISTED_COLUMNS:
        caption += f" These are the first {_MAX_LISTED_COLUMNS} of {len(used):,} columns."
    return Listing("", rows, caption=caption)


def build_knowledge_table(diagnostics: list[dict[str, Any]]) -> Listing:
    def format_optional(value: float | None) -> str:
        return "–" if value is None else format_rounded(value)

    rows: list[dict[str, object]] = [
        {
            "what was stated": diagnostic["quantity"],
            "stated": format_optional(diagnostic["stated"]),
            "labelled rows": format_optional(diagnostic["labelled"]),
            "model without": format_optional(diagnostic["before"]),
            "model with": format_optional(diagnostic["after"]),
            "trust": f"{diagnostic['trust']:.0%}",
            "remark": "The labelled rows disagree." * bool(diagnostic["disagrees"]),
            "source": diagnostic["statement"],
        }
        for diagnostic in diagnostics
    ]
    caption = (
        "Each line sets a stated figure beside that of the labelled rows, and of the model without the "
        "knowledge and with it. At a trust of 100% the model holds to a statement, and at 0% it ignores it."
    )
    return Listing("", rows, caption=caption)


def build_weak_rule_table(diagnostics: list[dict[str, Any]]) -> Listing:
    rows: list[dict[str, object]] = [
        {
            "weak rule": rule["rule"],
            "votes for": ", ".join(rule["classes"]),
            "coverage": f"{rule['coverage']:.1%}",
            "conflicts": f"{rule['conflicts']:.1%}",
            "estimated accuracy": "–" if rule["accuracy"] is None else f"{rule['accuracy']:.0%}",
            "correct on labelled rows": f"{rule['correct']:,} of {rule['labelled']:,}",
            "remark": "It seems harmful." * rule["harmful"],
        }
        for rule in diagnostics
    ]
    caption = (
        "Coverage is the fraction of rows on which a rule fires, and conflicts the fraction on which it "
        "fires and another rule votes for a different class."
    )
    return Listing("", rows, caption=caption)


def _describe_typical_values(column: Column, values: Array) -> str:
    if column.kind == "category":
        frequent = find_frequent_categories(values)[:_MAX_LISTED_CATEGORIES]
        names = [truncate_text(name, 24) for name in format_values(column, frequent)]
        return ", ".join([*names, *["…"] * (0 < len(frequent) < len(column.levels))])
    if column.has_texts or np.count_nonzero(~np.isnan(values)) < _MIN_RANGE_ROWS:
        return ""
    ends = np.nanquantile(values, [0.05, 0.95])
    if column.kind == "date":
        return " to ".join(text[:10] for text in format_values(column, ends))
    comma = "," if abs(ends).max() >= 1e4 else ""  # A year has no thousands separator.
    return " to ".join(dict.fromkeys(format_rounded(end).replace(",", comma) for end in ends))


def write_model_report(
    path: Path, explainer: Explainer, test_data: Dataset | None, show_values: bool
) -> None:
    """Write the report to `path`, evaluating on `test_data` or else on left-out training rows."""
    check_outputs([(path, "report")])
    model, data = explainer.model, explainer.data
    details, evaluation = model.fitted.details(), EvaluationSet.from_explainer(explainer, test_data)
    conclusions, accuracy_section = _build_accuracy_section(evaluation, details)
    feature_conclusion, feature_section = _build_feature_section(explainer, evaluation, test_data)
    knowledge_tables = (
        build_knowledge_table(details.get("knowledge", [])),
        build_weak_rule_table(details.get("weak_rules", [])),
    )
    knowledge = [table for table in knowledge_tables if table.rows]
    notes, knowledge_notes = model.fitted.get_notes("general"), model.fitted.get_notes("knowledge")
    remarks = [feature_conclusion, _KNOWLEDGE_CONCLUSION if knowledge else None]
    sections = {
        "In short": ReportSection.from_items(
            [*conclusions, *(remark for remark in remarks if remark)],
            notes=notes,
        ),
        "How good it is": accuracy_section,
        "What drives it": feature_section,
    }
    if knowledge:
        sections["What the knowledge did"] = ReportSection.from_items(knowledge, " ".join(knowledge_notes))
    if evaluation is not None and (errors := _list_errors(explainer, evaluation, show_values)):
        sections["Its worst mistakes"] = ReportSection.from_items(errors)
    sections["How the columns were read"] = ReportSection.from_items([build_column_table(model, data)])
    page = render_template(
        "model.html.jinja",
        title=f"A model of {format_quoted(model.target)}",
        opening=_describe_model(model, data),
        made=date.today().isoformat(),
        sections=sections,
        summary=details.get("summary", ()),
        reading=data.notes if data else (),
        classifier=model.classifier.describe(),
        members=format_listing(Listing("", details.get("members", []))),
        show_values=show_values,
    )
    write_text(path, page)


def render_model_summary(model: Model) -> str:
    """Return a short HTML summary for a notebook. It uses only the stored details of the fit."""
    details = model.fitted.details()
    return render_template(
        "summary.html.jinja",
        opening=_describe_model(model, None),
        summary=details.get("summary", ()),
        notes=details.get("notes", ()),
        knowledge=format_listing(build_knowledge_table(details.get("knowledge", []))),
        weak_rules=format_listing(build_weak_rule_table(details.get("weak_rules", []))),
    )


def _describe_model(model: Model, data: Dataset | None) -> str:
    column_count = sum(column.sparse_column_count for column in model.columns)
    source = "an image" if model.image_shape else f"{column_count:,} column{'s' * (column_count != 1)}"
    names = [format_quoted(name) for name in model.classes]
    target_description = (
        " or ".join(names) if len(names) == 2 else f"one of {len(names):,} classes" if names else "a number"
    )
    training_text = f" It learned from {data.total_rows:,} labelled rows." if data else ""
    return (
        f"It predicts {format_quoted(model.target)}, which is {target_description}, from "
        f"{source}.{training_text}"
    )


def _build_accuracy_section(
    evaluation: EvaluationSet | None, details: dict[str, Any]
) -> tuple[list[Finding], ReportSection]:
    if evaluation is None:
        summary = " ".join(details.get("summary", ()))
        return [Finding("When it was fitted:", caption=summary)] * bool(summary), ReportSection.from_items(
            [], _NO_ROWS_TEXT
        )
    rows = f"{len(evaluation.data):,} labelled rows"
    source = (
        f"Every figure here comes from {rows} that were given to test it."
        if evaluation.is_test_data
        else _LEFT_OUT_TEXT.format(rows=rows)
    )
    source += _WEIGHTED_TEXT * evaluation.is_weighted
    if evaluation.data.has_classes:
        return classification.summarise_classification(evaluation), ReportSection.from_items(
            [
                *classification.build_classification_tables(evaluation),
                *curves.build_classification_charts(evaluation),
            ],
            source,
        )
    return regression.summarise_regression(evaluation), ReportSection.from_items(
        [*regression.build_regression_tables(evaluation), *regression.build_regression_charts(evaluation)],
        source,
    )


def _build_feature_section(
    explainer: Explainer, evaluation: EvaluationSet | None, test_data: Dataset | None
) -> tuple[Finding | None, ReportSection]:
    class_count = len(explainer.model.classes)
    output = (
        None
        if class_count > 2
        else evaluation.plotted_label
        if class_count and evaluation
        else max(0, class_count - 1)
    )
    try:
        conclusion, charts = describe_top_features(explainer, test_data, output)
    except LusiError as error:  # The other sections are still useful.
        return None, ReportSection.from_items([], str(error))
    return conclusion, ReportSection.from_items(charts, _TOP_FEATURES_TEXT * (len(charts) > 1))


def _list_errors(explainer: Explainer, evaluation: EvaluationSet, show_values: bool) -> list[ReportElement]:
    def get_identifiers(indices: Array) -> dict[str, Array]:
        return (
            {"row": indices}
            if evaluation.is_test_data
            else explainer.get_row_identifiers(evaluation.indices[indices])
        )

    predicted_labels = evaluation.predicted_labels if evaluation.data.has_classes else None
    return list(
        list_largest_errors(
            "", evaluation.data, evaluation.predictions, predicted_labels, get_identifiers, show_values
        )
    )
