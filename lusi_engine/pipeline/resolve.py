"""Resolves a pipeline document into a graph of components, or reports all of its validation errors.

The `[sweep]` table defines a hyperparameter search: one run for each combination of a named variant and grid
values.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from lusi_engine import limits
from lusi_engine.component import Component, KeyPath, format_key_path
from lusi_engine.errors import LusiError, suggest_choice
from lusi_engine.kinds import Evaluate, Metric
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.pipeline.conversion import format_toml_value
from lusi_engine.pipeline.document import (
    PipelineDocument,
    SettingError,
    ValidationError,
    apply_setting,
    iterate_levels,
)
from lusi_engine.plugins.registry import Registry, build_registry

SWEEP_KEYS = ("grid", "variants", "pick")
# Losses that `Results.fold_scores` has without a metric. `pick` takes these, or any metric.
FOLD_LOSSES = ("error", "log_loss", "brier", "squared_error", "absolute_error")
TOP_LEVEL_KEYS = ("include", "plugins", "nodes", "sweep")


@attrs.frozen
class SweepSetting:
    name: str  # NODE.KEY
    value: Any
    key_path: KeyPath  # Its location in the file.


@attrs.frozen(eq=False)
class SweepPoint:
    """One run of a sweep: the columns that identify it in the results, and its components."""

    columns: dict[str, Any]
    nodes: dict[str, Component]

    def __str__(self) -> str:
        return format_settings(self.columns)


@attrs.frozen
class Sweep:
    variants: dict[str, list[SweepSetting]]
    grid: list[list[SweepSetting]]  # The values of each key.
    pick: Any  # As written: a name or a table, or None.

    def iterate_runs(self) -> Iterator[tuple[dict[str, Any], list[SweepSetting]]]:
        """Yield the identifying columns and the settings of each run."""
        for variant, settings in self.variants.items() or [("", [])]:
            for combination in itertools.product(*self.grid):
                columns = {"variant": variant} if self.variants else {}
                yield (
                    columns | {setting.name: _to_table_cell(setting.value) for setting in combination},
                    [*settings, *combination],
                )


def format_settings(columns: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in columns.items())


def read_sweep(document: PipelineDocument, errors: list[SettingError]) -> Sweep | None:
    """Return the valid parts of the sweep, appending to `errors`.

    A key overridden by `--set` is not swept.
    """
    if "sweep" not in document.tables:
        return None

    def require_table(value: Any, *key_path: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            errors.append(SettingError(key_path, f"Expected a table, not {repr(value)[:60]}."))
        return value if isinstance(value, dict) else {}

    table, initial_error_count = require_table(document.tables["sweep"], "sweep"), len(errors)
    for name in (name for name in table if name not in SWEEP_KEYS):
        hint = "Put it under [sweep.grid]." if "." in name else suggest_choice(name, SWEEP_KEYS)
        errors.append(SettingError(("sweep", name), f"A sweep has no key {name!r}. {hint}"))
        if len(errors) >= limits.FAULTS:
            return None
    pick = table.get("pick")
    grid: dict[str, list[SweepSetting]] = {}
    for axis in _flatten_settings(require_table(table.get("grid", {}), "sweep", "grid"), ("sweep", "grid")):
        if not isinstance(axis.value, list) or not axis.value:
            errors.append(
                SettingError(axis.key_path, "Expected a list of the values to try, as in [0.1, 1].")
            )
        elif axis.name in grid:
            errors.append(SettingError(axis.key_path, "This key is in the grid twice. Remove one."))
        else:
            grid[axis.name] = [
                SweepSetting(axis.name, item, (*axis.key_path, index))
                for index, item in enumerate(axis.value)
            ]
    variants = {
        name: list(
            _flatten_settings(require_table(settings, "sweep", "variants", name), ("sweep", "variants", name))
        )
        for name, settings in require_table(table.get("variants", {}), "sweep", "variants").items()
    }
    for setting in (
        setting for settings in variants.values() for setting in settings if setting.name in grid
    ):
        errors.append(SettingError(setting.key_path, "The grid sets this key too. Remove one."))
    if not (grid or variants or len(errors) > initial_error_count):
        errors.append(SettingError(("sweep",), "A sweep needs a `grid` or `variants`."))
    sweep = Sweep(variants, [axis for name, axis in grid.items() if name not in document.settings], pick)
    if limit_message := _describe_exceeded_limit(sweep, document):
        errors.append(SettingError(("sweep",), f"{limit_message} Try fewer values, or split the pipeline."))
        return None
    return sweep


def _flatten_settings(table: dict[str, Any], key_path: KeyPath, prefix: str = "") -> Iterator[SweepSetting]:
    """Yield settings with dotted names, which TOML parses as nested tables.

    A quoted key, or a table with `use`, ends a name.
    """
    for name, value in table.items():
        if isinstance(value, dict) and value and "." not in name and (not prefix or "use" not in value):
            yield from _flatten_settings(value, (*key_path, name), f"{prefix}{name}.")
        else:
            yield SweepSetting(prefix + name, value, (*key_path, name))


def _describe_exceeded_limit(sweep: Sweep, document: PipelineDocument) -> str:
    """Return a message about the first size limit that `sweep` exceeds, or "" if there is none."""
    lengths = [max(len(sweep.variants), 1), *map(len, sweep.grid)]
    if sum(map(math.log10, lengths)) > 18:
        return f"It has more than 10^18 runs, and the limit is {limits.SWEEP_RUNS:,}."
    if (run_count := math.prod(lengths)) > limits.SWEEP_RUNS:
        return f"It has {run_count:,} runs, and the limit is {limits.SWEEP_RUNS:,}."
    if (key_count := len(sweep.grid) + max(map(len, sweep.variants.values()), default=0)) > limits.SWEEP_KEYS:
        return f"A run sets {key_count:,} keys, and the limit is {limits.SWEEP_KEYS:,}."
    varied = [[[setting.value for setting in settings] for settings in sweep.variants.values()]]
    varied += [[setting.value for setting in axis] for axis in sweep.grid]
    value_count = run_count * _count_values(document.tables["nodes"]) + sum(
        run_count // len(values) * _count_values(values) for values in varied if values
    )
    if value_count > limits.SWEEP_VALUES:
        return f"Its runs hold {value_count:,} values in all, and the limit is {limits.SWEEP_VALUES:,}."
    return ""


def _count_values(value: Any) -> int:
    return sum(len(container) for level in iterate_levels(value) for container in level)


def _to_table_cell(value: Any) -> Any:
    """Return `value` for a results table: as is if it is a string or finite number, or else as TOML."""
    simple = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if simple else format_toml_value(value)


@attrs.frozen(eq=False)
class Pipeline:
    """Validated components by node name, in file order. `points` has one entry for each run of a sweep."""

    document: PipelineDocument
    nodes: dict[str, Component]
    registry: Registry
    points: tuple[SweepPoint, ...] = ()
    pick: str | None = None  # The name of the score that selects a sweep's best run.
    selection_metric: Metric | None = None  # That score's metric, unless it is one of `FOLD_LOSSES`.


class _NodeBuilder(ComponentBuilder):
    """Resolves each relative path against the file that contains it."""

    def __init__(self, registry: Registry, tables: dict[str, Any], document: PipelineDocument) -> None:
        super().__init__(registry, tables)
        self._document = document

    def get_directory(self, key_path: KeyPath) -> Path:
        return self._document.find_directory(("nodes", *key_path))


def resolve_pipeline(document: PipelineDocument) -> Pipeline:
    """Build the components of `document`, or raise a `LusiError` that lists all of its validation errors."""
    unknown_keys = [name for name in document.tables if name not in TOP_LEVEL_KEYS][: limits.FAULTS]
    errors = [
        *document.errors,
        *(
            SettingError((name,), f"A pipeline has no key {name!r}. {suggest_choice(name, TOP_LEVEL_KEYS)}")
            for name in unknown_keys
        ),
    ]
    tables = document.tables.get("nodes")
    if not isinstance(tables, dict) or not tables:
        raise document.build_error(
            [*errors, SettingError((), "A pipeline needs at least one [nodes.NAME] table.")]
        )
    if len(tables) > limits.NODES:
        message = f"Too many nodes: {len(tables):,}, and the limit is {limits.NODES:,}."
        raise document.build_error([*errors, SettingError((), message)])
    registry = _load_plugins(document, errors)
    nodes, node_errors = _build_nodes(registry, tables, document)
    errors += node_errors
    sweep = read_sweep(document, errors)
    points = _build_sweep_points(sweep, registry, document, nodes, errors) if sweep else ()
    pick, metric = sweep.pick if sweep else None, None
    if pick is not None and pick not in FOLD_LOSSES:
        try:
            builder = _NodeBuilder(registry, tables, document)
            pick = (metric := builder.build(pick, Metric, ("sweep", "pick"))).label
        except ValidationError as error:
            errors += error.errors
    if errors:
        raise document.build_error(errors)
    return Pipeline(document, nodes, registry, points, pick, metric)


def _load_plugins(document: PipelineDocument, errors: list[SettingError]) -> Registry:
    """Return the registry with the document's plugins.

    Raise at once on failure, or all their components would be reported as unknown.
    """
    registry = build_registry(document.extra_plugins)
    for source in (*document.included, document):
        try:
            builder = ComponentBuilder(registry, directory=source.path.parent)
            if paths := builder.build(source.tables.get("plugins", []), tuple[Path, ...], ("plugins",)):
                registry = build_registry((*registry.local_files, *paths))
        except ValidationError as error:
            located = [attrs.evolve(setting_error, document=source) for setting_error in error.errors]
            raise document.build_error([*errors, *located]) from None
        except (LusiError, OSError) as error:
            raise document.build_error([*errors, SettingError(("plugins",), str(error), source)]) from None
    return registry


def _build_nodes(
    registry: Registry, tables: dict[str, Any], document: PipelineDocument
) -> tuple[dict[str, Component], list[SettingError]]:
    builder = _NodeBuilder(registry, tables, document)
    for name in tables:
        if builder.build_node(name) is None and builder.is_at_error_limit:
            break
    errors = [
        SettingError(("nodes", *setting_error.key_path), setting_error.message)
        for node_errors in builder.errors.values()
        for setting_error in node_errors
    ]
    return {name: builder.built[name] for name in tables if name in builder.built}, errors


def _build_sweep_points(
    sweep: Sweep,
    registry: Registry,
    document: PipelineDocument,
    nodes: dict[str, Component],
    errors: list[SettingError],
) -> tuple[SweepPoint, ...]:
    """Build the components of each run.

    Add each new error to `errors` once, at the sweep's line if that caused it.
    """
    points, reported, error_count = [], set(errors), 0
    evaluators = {name for name, node in nodes.items() if isinstance(node, Evaluate)}
    for columns, settings in sweep.iterate_runs():
        tables, origins, override_errors = _apply_run_settings(document, settings)
        run_document = attrs.evolve(document, overridden=(*document.overridden, *origins))
        built, node_errors = _build_nodes(registry, tables, run_document)
        for name in (name for name in built if (name in evaluators) != isinstance(built[name], Evaluate)):
            if name in nodes:
                node_errors.append(
                    SettingError(("nodes", name), "A sweep cannot add or remove an evaluate node.")
                )
        for setting_error in node_errors:
            sources = [
                origins[setting_error.key_path[:length]]
                for length in range(len(setting_error.key_path), 0, -1)
                if setting_error.key_path[:length] in origins
            ]
            if setting_error not in reported and sources:
                errors.append(
                    SettingError(
                        sources[0],
                        f"As {format_key_path(setting_error.key_path[1:])}: {setting_error.message}",
                    )
                )
            elif setting_error not in reported:
                errors.append(
                    SettingError(
                        setting_error.key_path, f"With {format_settings(columns)}: {setting_error.message}"
                    )
                )
            reported.add(setting_error)
        errors += [setting_error for setting_error in override_errors if setting_error not in reported]
        reported.update(override_errors)
        points.append(SweepPoint(columns, built))
        if (error_count := error_count + len(override_errors) + len(node_errors)) >= limits.FAULTS:
            break
    return tuple(points)


def _apply_run_settings(
    document: PipelineDocument, settings: list[SweepSetting]
) -> tuple[dict[str, Any], dict[KeyPath, KeyPath], list[SettingError]]:
    """Apply a run's `settings`, outer keys first.

    Return the node tables, the origin of each value, and the errors.
    """
    tables, origins, errors = document.tables["nodes"], {}, []
    overrides = [SweepSetting(name, value, ()) for name, value in document.settings.items()]
    for setting in sorted([*settings, *overrides], key=lambda setting: setting.name.count(".")):
        try:
            tables, key_path = apply_setting(tables, setting.name, setting.value)
        except LusiError as error:
            error_path = setting.key_path[:-1] if setting.key_path[1:2] == ("grid",) else setting.key_path
            errors.append(SettingError(error_path or ("sweep",), str(error)))
        else:
            if setting.key_path:
                origins[key_path] = setting.key_path
        if len(errors) >= limits.FAULTS:
            break
    return tables, origins, errors
