"""`evaluate.benchmark`: compare models over many data sets, with rank tests and tables for a paper."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from lusi_engine import Dataset, LusiError, key
from lusi_engine.component import Origin, iterate_paths
from lusi_engine.exhibits import ReportElement
from lusi_engine.kinds import Classifier, Context, Data, Evaluate, Failure, Fold, Metric, Split
from lusi_engine.results import Results, Table, make_names_unique
from lusi_plugins.evaluators import trials
from lusi_plugins.evaluators.benchmark_summary import MetricSummary, ResultRow
from lusi_plugins.evaluators.metric_scores import compute_metric_columns, name_metrics, score_fold, to_metric
from lusi_plugins.evaluators.scoring import FoldPredictions
from lusi_plugins.splits.shuffled import KFold

_DEFAULT_METRICS = ("log_loss", "error", "rmse", "mae")
_RANKS_NOTE = (
    "Rank 1 is best, and a missing score ranks last. `best` counts the data sets with the best score. "
    "`ratio` is the geometric mean of the score over that of the first classifier, each limited to between "
    "1/2 and 2."
)
_PAIRS_NOTE = (
    "Wins, ties and losses count data sets. `p` is from the two-sided Wilcoxon signed-rank test, and `p "
    "holm` has Holm's correction for all pairs."
)


@attrs.frozen(eq=False)
class _SplitDataset:
    name: str
    source: Data
    data: Dataset
    folds: list[Fold]
    unused_rows: list[Any]  # The extra unlabelled rows of each fold, or None.


@attrs.frozen
class Benchmark(Evaluate):
    """A benchmark: fits each classifier on each data set, and tests the differences over all data sets.

    Returns the tables "results" (scores with 95% intervals), "ranks", "friedman" and "pairs" (wins, losses
    and Holm-corrected Wilcoxon tests). With `--out`, it also writes a critical-difference diagram, and CSV,
    Markdown and LaTeX tables. A failed fit leaves one cell empty.
    """

    datasets: tuple[Data, ...] = key(doc="The data sets. They can mix classification and regression.")
    classifiers: tuple[Classifier, ...] = key(
        doc="The models to compare. The first is the reference for ratios."
    )
    split: Split = key(
        KFold(origin=Origin("split.kfold")), doc="Which rows of each data set to train and test on."
    )
    metrics: tuple[Metric, ...] = key(
        (),
        doc="The metrics to report and rank by, each on the data sets that it applies to. Default: log loss "
        "and error, and RMSE and MAE for regression.",
    )
    unlabelled: trials.UnlabelledSource = trials.define_unlabelled_parameter()

    def __attrs_post_init__(self) -> None:
        for name in (name for name in ("datasets", "classifiers") if not getattr(self, name)):
            raise LusiError(f"`{name}` is empty. Provide at least one.")
        name_metrics(self.metrics)

    def run(self, context: Context) -> Results:
        names = list(make_names_unique((classifier.label, None) for classifier in self.classifiers))
        datasets, failures = self._split_datasets(context)
        metrics = self._select_metrics(datasets)
        calls = [
            (classifier, dataset.data, fold, False, unused_indices)
            for dataset in datasets
            for fold, unused_indices in zip(dataset.folds, dataset.unused_rows, strict=True)
            for classifier in self.classifiers
        ]
        outcomes = iter(context.try_compute(trials.run_trial, calls, self.label))
        # By the position of the training size in the split, since a size can depend on the data set.
        rows_by_size: dict[int, list[ResultRow]] = {}
        fold_rows: list[ResultRow] = []
        notes = [f"{name} has no scores: {failure.message}" for name, failure in failures.items()]
        for dataset in datasets:
            fold_outcomes = [[next(outcomes) for _ in names] for _ in dataset.folds]
            folds_by_size = trials.group_folds_by_size(dataset.data, dataset.folds)
            for size_index, (size, fold_indices) in enumerate(folds_by_size.items()):
                for position, name in enumerate(names):
                    row = {"dataset": dataset.name, "classifier": name, "train_rows": size}
                    cell_outcomes = {index: fold_outcomes[index][position] for index in fold_indices}
                    try:
                        scores, cell_fold_rows = _score_cell(dataset, cell_outcomes, metrics)
                    except Exception as error:  # A plugin's metric costs only this cell.
                        failure = failures[f"{dataset.name}, {name}"] = Failure.from_exception(error)
                        scores, cell_fold_rows = dict.fromkeys(metrics) | {"failure": failure.message}, []
                    fold_rows += [row | fold_row for fold_row in cell_fold_rows]
                    rows_by_size.setdefault(size_index, []).append(row | scores)
            notes += [
                f"{dataset.name}: {note}" for note in trials.get_split_notes(dataset.data, dataset.folds)
            ]
        if failures:  # The engine reports the failures of calls, and sets the exit status by them.
            context.try_compute(
                _raise_failure,
                [(failure.add_prefix(name),) for name, failure in failures.items()],
                self.label,
            )
        rows = [row for size_rows in rows_by_size.values() for row in size_rows]
        notes += [
            f"{row['classifier']} failed on {row['dataset']}: {row['failure']}"
            for row in rows
            if "failure" in row
        ]
        columns = ("dataset", "classifier", "train_rows", *metrics, "fit_seconds")
        tables = [
            Table("results", rows, columns, tuple(dict.fromkeys(notes)), node=self.label),
            Table("folds", fold_rows, detail=True, node=self.label),
        ]
        summaries = [
            MetricSummary(
                name, metric, _compute_mean_size(size_rows) if len(rows_by_size) > 1 else None, size_rows
            )
            for name, metric in metrics.items()
            for size_rows in rows_by_size.values()
            if any(row.get(name) is not None for row in size_rows)
        ]
        return self._assemble_results(tables, summaries, datasets if context.reporting else None)

    def _split_datasets(self, context: Context) -> tuple[list[_SplitDataset], dict[str, Failure]]:
        """Return the data sets that can be loaded and split, and the failures of the others by name."""
        datasets, failures = [], {}
        for name, source in make_names_unique(
            (_name_dataset(source), source) for source in self.datasets
        ).items():
            try:
                folds = trials.make_folds(self.split, data := context.load(source))
                unused_rows = [trials.find_unused_rows(self.unlabelled, data, fold) for fold in folds]
                datasets.append(_SplitDataset(name, source, data, folds, unused_rows))
            except Exception as error:
                failures[name] = Failure.from_exception(error)
        return datasets, failures

    def _select_metrics(self, datasets: Sequence[_SplitDataset]) -> dict[str, Metric]:
        """Return the metrics that apply to a data set, by name.

        Each that the user lists must apply to one.
        """
        metrics = name_metrics(self.metrics or map(to_metric, _DEFAULT_METRICS))
        for name, metric in list(metrics.items()):
            if not any(metric.is_applicable(dataset.data) for dataset in datasets):
                if self.metrics and len(datasets) == len(self.datasets):
                    raise LusiError(
                        f"`metrics` has {name}, but no data set is for {' or '.join(metric.tasks)}."
                    )
                del metrics[name]
        return metrics

    def _assemble_results(
        self,
        tables: list[Table],
        summaries: Sequence[MetricSummary],
        reported: Sequence[_SplitDataset] | None,
    ) -> Results:
        """Add the rank tests to `tables` and, unless `reported` is None, the diagrams and files."""
        ranked = [summary for summary in summaries if len(summary.names) > 1]
        for name, rows, notes in (
            ("ranks", [row for summary in ranked for row in summary.build_rank_rows()], (_RANKS_NOTE,)),
            ("friedman", [row for summary in ranked for row in summary.build_friedman_rows()], ()),
            ("pairs", [row for summary in ranked for row in summary.build_pair_rows()], (_PAIRS_NOTE,)),
        ):
            if rows:
                tables.append(Table(name, rows, notes=notes, node=self.label))
        elements: list[ReportElement] = [summary.make_conclusion() for summary in ranked]
        files: dict[str, str] = {}
        descriptions = {}
        if reported is not None:
            elements += [summary.make_diagram() for summary in ranked]
            for summary in summaries:
                table, stem = (
                    summary.build_paper_table(),
                    "-".join(map(str, (self.label, *summary.labels.values()))),
                )
                files |= {
                    f"{stem}.csv": table.to_csv(),
                    f"{stem}.md": table.to_markdown(),
                    f"{stem}.tex": table.to_latex(),
                }
            for dataset in reported:
                (descriptions[dataset.name],) = trials.describe_dataset(dataset.source, dataset.data).values()
        sectioned = tuple(attrs.evolve(element, section=self.label) for element in elements)
        return Results(tuple(tables), sectioned, data=descriptions, files=files)


def _name_dataset(source: Data) -> str:
    """Return the name of the node or, for an inline table, that of its file."""
    path = next((path for _, path in iterate_paths(source)), None)
    return (
        source.label
        if len(source.origin.key_path) == 1 or path is None
        else path.name.partition(".")[0] or source.label
    )


def _compute_mean_size(rows: Sequence[ResultRow]) -> int:
    return round(float(np.mean([row["train_rows"] for row in rows])))


def _raise_failure(failure: Failure) -> None:
    raise failure.to_exception()


def _score_cell(
    dataset: _SplitDataset, outcomes: Mapping[int, Any], metrics: Mapping[str, Metric]
) -> tuple[ResultRow, list[ResultRow]]:
    """Return one classifier's scores on `dataset`, and those of each fold. `outcomes` is by fold index."""
    data, scores = dataset.data, dict[str, Any].fromkeys((*metrics, "fit_seconds"))
    applicable = {name: metric for name, metric in metrics.items() if metric.is_applicable(data)}
    fold_rows = [
        {"fold": index}
        | {
            name: score_fold(metric, data, dataset.folds[index], outcome)
            for name, metric in applicable.items()
        }
        for index, outcome in outcomes.items()
    ]
    for failure in (outcome for outcome in outcomes.values() if isinstance(outcome, Failure)):
        return scores | {"failure": failure.message}, fold_rows  # The other folds alone would be biased.
    predictions = FoldPredictions.from_trials(
        data, [dataset.folds[index] for index in outcomes], list(outcomes.values())
    )
    for name, metric in applicable.items():
        scores |= compute_metric_columns(name, metric, predictions)
    scores["fit_seconds"] = float(np.median([outcome.fit_seconds for outcome in outcomes.values()]))
    return scores, fold_rows
