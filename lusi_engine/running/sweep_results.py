"""Merges the tables of a sweep's runs and selects the best runs.

Selected runs are scored on rows that were not used for selection, which avoids selection bias.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import attrs

from lusi_engine.cache.memoisation import compute_fingerprint
from lusi_engine.component import get_parameter_fields
from lusi_engine.exhibits import Finding
from lusi_engine.kinds import Data, Metric, Split
from lusi_engine.pipeline.resolve import SweepPoint, format_settings
from lusi_engine.results import FoldScores, Results, Table

_DEFAULT_METRICS = ("log_loss", "squared_error")
_VALIDATION_NOTE = (
    "Winners have the {} on validation rows, taken from the training rows. Each fold selects its run"
    " independently and is then scored on its test rows, so no test row influences the selection."
)
_CROSS_SELECTION_NOTE = (
    "Winners have the {}. To avoid selection bias, the test rows are split into folds again, and "
    "each fold is scored by the run that is best on the others. Set `pick` to select on training rows only."
)


@attrs.frozen
class CompletedRun:
    point: SweepPoint
    results: Results


class RunLabeller:
    """Labels sets of sweep runs by their settings."""

    def __init__(self, points: Iterable[SweepPoint]) -> None:
        self._points = list(points)
        self.names = tuple(self._points[0].columns)
        self._counts: dict[tuple[str, ...], Counter[str]] = {}

    def make_labels(self, points: Sequence[SweepPoint]) -> list[dict[str, Any]]:
        """Return one label, with None for the keys that vary, if it matches exactly `points`.

        Otherwise return one per point.
        """
        first = points[0].columns
        constant_names = tuple(
            name
            for name in self.names
            if all(repr(point.columns[name]) == repr(first[name]) for point in points)
        )
        if constant_names not in self._counts:
            self._counts[constant_names] = Counter(
                repr([point.columns[name] for name in constant_names]) for point in self._points
            )
        if self._counts[constant_names][repr([first[name] for name in constant_names])] == len(points):
            return [{name: first[name] if name in constant_names else None for name in self.names}]
        return [point.columns for point in points]


def join_runs(runs: Sequence[CompletedRun]) -> Results:
    """Merge the tables of `runs`, prefixing each row with its settings.

    A row that is equal across runs appears once.
    """
    labeller = RunLabeller(run.point for run in runs)
    by_name: dict[str, list[tuple[SweepPoint, Table]]] = {}
    for run in runs:
        for table in run.results.tables:
            by_name.setdefault(table.name, []).append((run.point, table))
    joined = Results.join(run.results for run in runs)
    tables = tuple(_join_tables(tables, labeller) for tables in by_name.values())
    has_equal_conclusions = all(
        list(map(str, run.results.findings)) == list(map(str, runs[0].results.findings)) for run in runs
    )
    return Results(tables, tuple(runs[0].results.findings) if has_equal_conclusions else (), data=joined.data)


def _join_tables(tables: Sequence[tuple[SweepPoint, Table]], labeller: RunLabeller) -> Table:
    rows: dict[tuple[str, int], tuple[dict[str, Any], list[SweepPoint]]] = {}
    notes: dict[str, list[SweepPoint]] = {}
    for point, table in tables:
        repeats: Counter[str] = Counter()
        for row in table.rows:
            repeats[text := repr(row)] += 1
            rows.setdefault((text, repeats[text]), (row, []))[1].append(point)
        for note in dict.fromkeys(table.notes):
            notes.setdefault(note, []).append(point)
    first = tables[0][1]
    displayed_columns = dict.fromkeys(name for _, table in tables for name in table.displayed_columns)
    return attrs.evolve(
        first,
        rows=[label | row for row, points in rows.values() for label in labeller.make_labels(points)],
        displayed_columns=(*labeller.names, *displayed_columns) if displayed_columns else (),
        notes=tuple(_format_note(note, points, labeller) for note, points in notes.items()),
        snippet=first.snippet if all(table.snippet == first.snippet for _, table in tables) else "",
        max_displayed_rows=None
        if first.max_displayed_rows is None
        else first.max_displayed_rows * len(tables),
    )


def _format_note(note: str, points: Sequence[SweepPoint], labeller: RunLabeller) -> str:
    if len(labels := labeller.make_labels(points)) > 1:
        return f"In {len(points)} runs: {note}"
    settings = {name: value for name, value in labels[0].items() if value is not None}
    return f"With {format_settings(settings)}: {note}" if settings else note


def select_winners(
    node: str, runs: Sequence[CompletedRun], pick: str | None, selection_metric: Metric | None = None
) -> tuple[Results, SweepPoint]:
    """Return the best run for each item that `node` compares, and the winner at the largest training size.

    Runs are compared only if they have the same data and split. Otherwise one run's validation rows could be
    another's test rows. `selection_metric` gives the direction of `pick`: without it, lower is better.
    """
    select_best = max if selection_metric and selection_metric.greater_is_better else min
    comparisons: dict[tuple[Any, ...], dict[SweepPoint, list[Any]]] = {}  # The `FoldScores` of each run.
    for run in runs:
        data_hash = _hash_data_and_split(run.point.nodes[node])
        for fit in run.results.fold_scores:
            comparisons.setdefault((data_hash, *fit.labels.items()), {}).setdefault(run.point, []).append(fit)
    available_metrics = {name for run in runs for fit in run.results.fold_scores for name in fit.validation}
    metric = pick or next(
        (name for name in _DEFAULT_METRICS if name in available_metrics), min(available_metrics)
    )
    labeller, table, selections = RunLabeller(run.point for run in runs), [], []
    for comparison in comparisons.values():
        if not (
            candidates := {point: fits for point, fits in comparison.items() if _has_all_scores(fits, metric)}
        ):
            continue
        means = {point: fmean(fit.validation[metric] for fit in fits) for point, fits in candidates.items()}
        winner = select_best(means, key=means.__getitem__)
        folds = zip(*candidates.values(), strict=True)
        chosen = [select_best(fits, key=lambda fit: fit.validation[metric]) for fits in folds]
        tied_points = [point for point in candidates if candidates[point] == candidates[winner]]
        folds_won = sum(
            selected_fit == fit for selected_fit, fit in zip(chosen, candidates[winner], strict=True)
        )
        table.append(
            labeller.make_labels(tied_points)[0]
            | chosen[0].labels
            | {"folds_won": folds_won, "folds": len(chosen)}
            | ({f"validation_{metric}": means[winner]} if pick else {})
            | {name: _average_test_scores(chosen, name) for name in chosen[0].test}
        )
        if len(tied_points) < len(candidates):
            best_test_score = select_best(
                _average_test_scores(fits, metric) or 0.0 for fits in candidates.values()
            )
            conclusion = _make_conclusion(node, table[-1], labeller.names, metric, best_test_score)
            selections.append((chosen[0].labels.get("train_rows", 0), winner, conclusion))
    note_template = _VALIDATION_NOTE if pick else _CROSS_SELECTION_NOTE
    note = (
        note_template.format(f"{'highest' if select_best is max else 'lowest'} {metric.replace('_', ' ')}")
        if table
        else f"{node} has no validation scores to pick by."
    )
    tables = (Table("winners", table, notes=(note,), node=f"{node}: winners"),)
    if not selections:
        return Results(tables), runs[0].point
    _, best, conclusion = max(selections, key=lambda comparison: comparison[0])
    return Results(tables, (conclusion,)), best


def _make_conclusion(
    node: str, row: dict[str, Any], settings: Sequence[str], metric: str, best_test_score: float
) -> Finding:
    chosen = format_settings({name: row[name] for name in settings if row[name] is not None})
    subject = f"With {row['train_rows']:,} training rows, the sweep" if "train_rows" in row else "The sweep"
    return Finding(
        f"{subject} selects {chosen}, which won {row['folds_won']} of {row['folds']} folds. The expected "
        f"test {metric.replace('_', ' ')} of this selection procedure is {row[metric]:.4g}.",
        section=node,
        caption=(
            f"The best test score of a single run, {best_test_score:.4g}, is an optimistically biased "
            "estimate."
        ),
    )


def _hash_data_and_split(node: Any) -> str:
    values = [getattr(node, name) for name in get_parameter_fields(type(node))]
    return compute_fingerprint([value for value in values if isinstance(value, Data | Split)])


def _average_test_scores(fits: Sequence[FoldScores], name: str) -> float | None:
    """Return the weighted mean of the test score `name`, or None if it is undefined in a fold."""
    scores = [score for fit in fits if (score := fit.test[name]) is not None]
    return fmean(scores, [fit.weight for fit in fits]) if len(scores) == len(fits) else None


def _has_all_scores(fits: list[FoldScores], metric: str) -> bool:
    """Return whether `metric` is defined in every fold. A run with a failed fit cannot be selected."""
    values = [value for fit in fits for value in (fit.validation.get(metric), fit.test.get(metric))]
    return all(value is not None and not math.isnan(value) for value in values)
