"""`lusi fit`: train a model on a file, save it, print a summary and write the optional reports."""

import argparse
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import attrs

from lusi_engine.cli import add_plugin_option, add_scheduler_option
from lusi_engine.cli.component_options import (
    add_model_options,
    add_reader_options,
    apply_model_options,
    build_component,
    build_reader_table,
    find_input_paths,
    get_assigned_parameters,
    map_errors_to_options,
    parse_reader_settings,
)
from lusi_engine.cli.metric_option import add_metric_option, build_metrics, compute_metrics
from lusi_engine.cli.table_writer import open_table_writer
from lusi_engine.cli.tables import print_table
from lusi_engine.component import Component, get_parameter_fields, replace_settings, walk_settings
from lusi_engine.data.dataset import Dataset
from lusi_engine.data.levels import format_label
from lusi_engine.data.metrics import compute_regression_scores, scores
from lusi_engine.errors import LusiError, suggest_choice
from lusi_engine.files import write_text
from lusi_engine.fitting.model import Model
from lusi_engine.inspection import Explainer
from lusi_engine.inspection.explainer import build_left_out_table
from lusi_engine.kinds import Classifier, Data, Metric
from lusi_engine.kinds.data import find_class_indices
from lusi_engine.pipeline.builder import to_toml
from lusi_engine.pipeline.document import parse_setting, read_pipeline_document
from lusi_engine.pipeline.resolve import resolve_pipeline
from lusi_engine.plugins.registry import Registry, build_registry
from lusi_engine.progress import show_progress
from lusi_engine.results import Table
from lusi_engine.storage import save_model
from lusi_engine.storage.outputs import OutputFormat, check_outputs
from lusi_engine.training import train
from lusi_engine.workers import on_cluster
lazy from lusi_engine.report.evaluation import EvaluationSet
lazy from lusi_engine.report.model_report import write_model_report

_MAX_PRINTED_CONSTRAINTS, _MAX_PRINTED_WEAK_RULES = 12, 25


def print_notes(*lines: str) -> None:
    print_table(Table("notes", [], notes=lines))


def print_summary(model: Model, test: Dataset | None) -> None:
    details = model.fitted.details()
    print_table(Table("members", details.get("members", [])))
    print_table(_build_knowledge_table(details.get("knowledge", [])))
    print_table(_build_weak_rule_table(details.get("weak_rules", [])))
    for name, counts in details.get("cross_tables", {}).items():
        print(f"Estimated number of unlabelled individuals, by {name} and class:")
        rows = [
            {name: category} | {label: round(count) for label, count in row.items()}
            for category, row in counts.items()
        ]
        print_table(Table("cross table", rows))
    print_notes(*details.get("notes", ()), *(details.get("summary") or _summarise_details(details)))
    if test is not None:
        print_notes(_format_test_scores(model, test))


def _build_knowledge_table(diagnostics: list[dict[str, Any]]) -> Table:
    """Return the table of constraint diagnostics.

    A long table retains the constraints that the labels contradict, then those that changed the model most.
    """

    def get_priority(diagnostic: dict[str, Any]) -> tuple[bool, float]:
        before, after = diagnostic["before"] or 0.0, diagnostic["after"] or 0.0
        return diagnostic["disagrees"], abs(after - before) / max(1.0, abs(before), abs(after))

    displayed_columns = ("quantity", "stated", "before", "after", "labelled", "disagrees", "trust")
    if len(diagnostics) <= _MAX_PRINTED_CONSTRAINTS:
        return Table("knowledge", diagnostics, displayed_columns)
    note = (
        f"These are the {_MAX_PRINTED_CONSTRAINTS} most notable of {len(diagnostics):,} stated figures. "
        'In Python, the model has them all in details_["knowledge"].'
    )
    return Table(
        "knowledge",
        sorted(diagnostics, key=get_priority, reverse=True)[:_MAX_PRINTED_CONSTRAINTS],
        displayed_columns,
        (note,),
    )


def _build_weak_rule_table(diagnostics: list[dict[str, Any]]) -> Table:
    """Return the table of weak rules: the harmful ones first, and then by coverage."""
    rows = sorted(diagnostics, key=lambda rule: (rule["harmful"], rule["coverage"]), reverse=True)
    note = 'The accuracies are estimates. In Python, details_["weak_rules"] has every rule.'
    return Table(
        "weak rules",
        [row | {"classes": ", ".join(row["classes"])} for row in rows],
        ("rule", "classes", "coverage", "conflicts", "accuracy", "labelled", "correct", "harmful"),
        (note,) if rows else (),
        max_displayed_rows=_MAX_PRINTED_WEAK_RULES,
    )


def _summarise_details(details: dict[str, Any]) -> Iterator[str]:
    """Yield a generic summary for a classifier whose details have no "summary" entry."""
    scalar_details = {name: value for name, value in details.items() if isinstance(value, int | float | str)}
    if scalar_details and "members" not in details:
        yield (
            "The fit chose: "
            f"{', '.join(_format_detail(name, value) for name, value in scalar_details.items())}."
        )


def _format_test_scores(model: Model, test: Dataset) -> str:
    if test.has_classes:
        probabilities, labels = (
            model.probabilities(test.rows),
            find_class_indices(test.classes, model.classes)[test.labels],
        )
        test_scores = scores(probabilities, labels, test.weights, model.decisions(probabilities))
    else:
        test_scores = compute_regression_scores(model.predictions(test.rows), test.labels, test.weights)
    metric_names = [name for name in ("error", "log_loss", "rmse", "mae") if name in test_scores]
    formatted_scores = ", ".join(_format_detail(name, test_scores[name] or 0.0) for name in metric_names)
    return f"On the {len(test):,} test rows: {formatted_scores}. --all-rows would fit on them too."


def _print_metrics(metrics: list[Metric], explainer: Explainer) -> None:
    with show_progress():
        evaluation = EvaluationSet.from_explainer(explainer, None)
    if evaluation is None:
        print_notes("No --metric is computed, since too few rows have a label.")
        return
    data = evaluation.data
    values = compute_metrics(metrics, explainer.model, evaluation.predictions, data.labels, data.weights)
    print_table(Table("metrics", [{"cross-validated rows": len(data), **values}]))


def _format_detail(name: str, value: float | str) -> str:
    if isinstance(value, float):
        value = f"{value:.2%}" if name.endswith("error") else f"{value:.4g}"
    return f"{name.replace('_', ' ')} {value}"


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="write an HTML report on the model")
    parser.add_argument("--show-values", action="store_true", help="let the report show the values of rows")
    parser.add_argument(
        "--left-out",
        type=Path,
        metavar="FILE",
        help="write each row's leave-one-out prediction: .csv, .tsv or .parquet",
    )


def _list_outputs(options: argparse.Namespace) -> list[tuple[Path, OutputFormat]]:
    outputs: list[tuple[Path | None, OutputFormat]] = [
        (options.output, "model"),
        (None if options.resolved in (None, "-") else Path(options.resolved), "pipeline"),
        (options.report, "report"),
        (options.left_out, "table"),
    ]
    return [(path, output_format) for path, output_format in outputs if path]


def write_reports(options: argparse.Namespace, explainer: Explainer, registry: Registry) -> None:
    if options.left_out:
        _write_left_out_predictions(options.left_out, explainer)
    if options.report:
        with show_progress():
            write_model_report(options.report, explainer, None, options.show_values)
        # Save again, to include the feature importances that the report measured.
        if options.output.is_file():
            save_model(explainer.prepare_model_for_saving(), options.output, registry)
        print_notes(f"Wrote the report to {options.report}.")


def _write_left_out_predictions(path: Path, explainer: Explainer) -> None:
    with show_progress():
        indices, columns = build_left_out_table(explainer)
    with open_table_writer(path) as write:
        write(explainer.get_row_identifiers(indices) | columns)
    print_notes(f"Wrote the left-out predictions of {len(indices):,} rows to {path}.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [DATA] -o MODEL [--target COLUMN] [--pipeline FILE] [options]"
    parser.add_argument(
        "data", nargs="?", metavar="DATA", help="a file or a directory (default: the pipeline's)"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="MODEL", help="the file to save")
    parser.add_argument(
        "--pipeline", type=Path, metavar="FILE", help="take the classifier and the reader options from it"
    )
    parser.add_argument("--classifier", metavar="NAME", help="a node of the pipeline, or a classifier.NAME")
    parser.add_argument(
        "--set", action="append", default=[], metavar="NODE.KEY=VALUE", help="change the pipeline"
    )
    parser.add_argument(
        "--resolved", metavar="FILE", help="write a pipeline with the selected hyperparameters; - prints it"
    )
    add_report_options(parser)
    parser.add_argument(
        "--all-rows", action="store_true", help="also fit on the test rows that the source defines"
    )
    add_metric_option(parser)
    add_plugin_option(parser)
    add_scheduler_option(parser)
    add_model_options(parser)
    add_reader_options(parser, training=True)


def main(options: argparse.Namespace) -> None:
    if options.show_values and not options.report:
        raise LusiError("--show-values needs --report.")
    nodes, registry, notes = _load_pipeline(options)
    classifier = apply_model_options(_select_classifier(options, nodes, registry), options, registry)
    reader = _build_reader(options, nodes, registry)
    if getattr(reader, "size", ()) is None:
        reader = replace_settings(reader, {("size",): classifier.get_image_size()})
    input_paths = [
        *find_input_paths([reader, classifier, *nodes.values()]),
        *registry.local_files,
        *filter(None, [options.pipeline]),
    ]
    check_outputs(_list_outputs(options), input_paths)
    with show_progress(), map_errors_to_options(reader):
        reader, data = _load_training_data(reader, classifier)
        if _needs_numeric_target(reader, classifier, data):
            reader = replace_settings(
                reader, {("kinds",): {**getattr(reader, "kinds", {}), data.target: "number"}}
            )
            data = reader.load()
    if options.left_out:
        check_outputs([(options.left_out, "table")], feature_names=data.rows.names)
    metrics = build_metrics(options.metric, registry, data.has_classes or not len(data))
    print_notes(f"Read {data.total_rows:,} labelled rows.", *data.notes, *notes)
    is_test = None if options.all_rows else data.official_test
    training = data if is_test is None else attrs.evolve(data.take(~is_test), shards=data.shards)
    with show_progress(), on_cluster(options.scheduler):
        model = train(classifier, training)
    explainer = Explainer(model, training)
    save_model(explainer.prepare_model_for_saving(), options.output, registry)
    print_summary(model, None if is_test is None else data.take(is_test))
    if metrics:
        _print_metrics(metrics, explainer)
    print_notes(f"Saved the model ({classifier.describe()}) to {options.output}.")
    if options.resolved:
        text = to_toml({"data": reader, "model": model.fitted.resolved() or classifier}, registry)
        if options.resolved == "-":
            print(text, end="")
        else:
            write_text(Path(options.resolved), text)
    write_reports(options, explainer, registry)


def _load_training_data(reader: Data, classifier: Classifier) -> tuple[Data, Dataset]:
    """Return the reader and its data set.

    The target column may be absent if the classifier's `knowledge` names the classes, and no column with a
    similar name contains them.
    """
    try:
        return reader, reader.load()
    except LusiError as error:
        has_labels_unset = getattr(reader, "has_labels", True) is None
        if not (
            has_labels_unset and getattr(reader, "target", None) and getattr(classifier, "knowledge", ())
        ):
            raise
        try:
            data = (unlabelled_reader := replace_settings(reader, {("has_labels",): False})).load()
        except LusiError:
            raise error from None
        rows = data.unlabelled or data.rows
        classes, similar_names = (
            classifier.list_declared_classes(rows),
            get_close_matches(data.target, rows.names),
        )
        if len(classes) < 2 or any(
            {*classes} <= {*map(format_label, rows[name].tolist())} for name in similar_names
        ):
            raise
        return unlabelled_reader, data


def _needs_numeric_target(reader: Data, classifier: Classifier, data: Dataset) -> bool:
    """Return whether a regression parameter, such as `exposure`, is set for numbers that were read as
    classes.
    """
    if not (data.has_classes and hasattr(reader, "kinds")) or data.target in reader.kinds:
        return False
    return any(getattr(classifier, name) is not None for name in classifier.keys_for_values) and all(
        str(label).replace(".", "", 1).isdecimal() for label in data.classes
    )


def _load_pipeline(options: argparse.Namespace) -> tuple[dict[str, Component], Registry, list[str]]:
    """Return the nodes, the registry and the notes of `--pipeline`, with `--set` and `--plugin` applied."""
    if options.pipeline is None:
        if options.set:
            raise LusiError("--set changes a pipeline: name one with --pipeline.")
        return {}, build_registry(options.plugin), []
    document = read_pipeline_document(options.pipeline).apply_settings(dict(map(parse_setting, options.set)))
    if options.plugin and isinstance(pipeline_plugins := document.tables.get("plugins", []), list):
        plugins = [*pipeline_plugins, *(str(Path(path).absolute()) for path in options.plugin)]
        document = attrs.evolve(document, tables=document.tables | {"plugins": plugins})
    pipeline = resolve_pipeline(document)
    notes = ["The pipeline's sweep is not run: the nodes are fitted as written."] if pipeline.points else []
    return pipeline.nodes, pipeline.registry, notes


def _find_outermost_components[C: Component](nodes: Mapping[str, Component], kind: type[C]) -> list[C]:
    """Return the components of `kind` that are not nested in a classifier, named nodes first."""
    components = [
        *nodes.values(),
        *(component for node in nodes.values() for _, component in walk_settings(node)),
    ]
    nested_ids = {
        id(component)
        for parent in components
        if isinstance(parent, Classifier)
        for key_path, component in walk_settings(parent)
        if key_path
    }
    return list(
        {
            id(component): component
            for component in components
            if isinstance(component, kind) and id(component) not in nested_ids
        }.values()
    )


def _select_classifier(
    options: argparse.Namespace, nodes: Mapping[str, Component], registry: Registry
) -> Classifier:
    """Return the classifier that --classifier names, or else the pipeline's first, or else the default."""
    name = options.classifier
    classifier_nodes = {label: node for label, node in nodes.items() if isinstance(node, Classifier)}
    if name in classifier_nodes:
        return classifier_nodes[name]
    if name is None and nodes:
        if not (candidates := _find_outermost_components(nodes, Classifier)):
            raise LusiError("The pipeline has no classifier node. Add one, or name one with --classifier.")
        return candidates[0]
    registered = [use for use in registry.registrations if use.startswith(f"{Classifier.kind}.")]
    if (use := name or registry.get_default("classifier")) not in registered:
        raise LusiError(
            f"There is no classifier {use!r}. {suggest_choice(use, [*classifier_nodes, *registered])}"
        )
    # It cannot be built without its required parameters. `apply_model_options` sets the others.
    settings, fields = (
        dict(map(parse_setting, options.model_keys)),
        get_parameter_fields(registry.load_class(use)),
    )
    required = {
        key: settings[key] for key in settings.keys() & fields if fields[key].default is attrs.NOTHING
    }
    return build_component({"use": use, **required}, Classifier, registry)


def _build_reader(options: argparse.Namespace, nodes: Mapping[str, Component], registry: Registry) -> Data:
    """Build the reader of DATA from the pipeline's data node, so that the same columns are excluded."""
    data_nodes = _find_outermost_components(nodes, Data)
    if options.data is None:
        if len(data_nodes) != 1:
            raise LusiError("Name the DATA to fit, or a --pipeline with one data node.")
        use = registry.get_name(type(data_nodes[0]))
        return build_component(
            {
                "use": use,
                **get_assigned_parameters(data_nodes[0]),
                **parse_reader_settings(options, use, registry),
            },
            Data,
            registry,
        )
    table = build_reader_table(options, registry)
    same_type = [node for node in data_nodes if type(node) is registry.load_class(table["use"])]
    path = Path(options.data).resolve()
    if same_path := [node for node in same_type if path in map(Path.resolve, find_input_paths([node]))]:
        table = get_assigned_parameters(same_path[0]) | table
    elif same_type:
        table = {
            name: value
            for name, value in get_assigned_parameters(same_type[0]).items()
            if not isinstance(value, Path)
        } | table
    return build_component(table, Data, registry)
