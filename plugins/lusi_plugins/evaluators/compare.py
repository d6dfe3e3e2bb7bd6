"""`evaluate.compare`: cross-validate models against each other and against a constant baseline."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from lusi_engine import Dataset, LusiError, key
from lusi_engine.component import Origin
from lusi_engine.data.metrics import (
    LIFT_FRACTION,
    LOSSES,
    RARE_CLASS_SCORES,
    REGRESSION_SCORES,
    SCORES,
    Scores,
)
from lusi_engine.exhibits import Finding, ReportElement
from lusi_engine.fitting import Model
from lusi_engine.kinds import Classifier, Context, Data, Evaluate, Failure, Fold, Metric, Split
from lusi_engine.results import FoldScores, Results, Table, make_names_unique
from lusi_plugins.evaluators.figures import (
    list_worst_errors,
    plot_decision_regions,
    plot_model_invariants,
    plot_predictions,
    plot_scores,
    plot_tuning,
)
from lusi_plugins.evaluators.metric_scores import (
    compute_metric,
    compute_metric_columns,
    estimate_excess_loss,
    estimate_metric_difference,
    name_metrics,
    require_applicable,
    score_fold,
    to_metric,
)
from lusi_plugins.evaluators.scoring import (
    RELATIVE_TOLERANCE,
    SIGNIFICANCE_LEVEL,
    FoldPredictions,
    LossName,
    find_rare_class,
    format_score_name,
    format_significant,
    get_loss_names,
    get_main_losses,
    join_names,
)
from lusi_plugins.evaluators.trials import (
    UnlabelledSource,
    define_unlabelled_parameter,
    describe_dataset,
    find_components,
    find_unused_rows,
    get_split_notes,
    group_folds_by_size,
    make_folds,
    make_validation_fold,
    merge_trial_notes,
    run_trials,
)
from lusi_plugins.splits.shuffled import KFold

_MAX_REGION_PLOTS = 4


@attrs.frozen(eq=False)
class ComparisonEntry:
    """The results of one classifier at one training size, and its rows in the tables."""

    name: str
    size: int
    data: Dataset
    folds: Mapping[int, Fold]  # By their index in the split.
    outcomes: Sequence[Any]  # A `FoldResult` or a `Failure` for each fold.
    validations: Sequence[Any]  # The same within each fold's training rows, if a sweep requested them.
    validation_folds: Sequence[Fold]
    extra_metrics: Mapping[str, Metric]  # Reported in addition to the standard scores, by column name.

    @cached_property
    def predictions(self) -> FoldPredictions | None:
        """The pooled predictions, or None if any fit failed: the other folds alone would be biased."""
        if any(isinstance(outcome, Failure) for outcome in self.outcomes):
            return None
        return FoldPredictions.from_trials(self.data, list(self.folds.values()), self.outcomes)

    def build_summary_row(self) -> dict[str, Any]:
        return self._labels | self._compute_scores() | _compute_validation_columns(self._fold_scores)

    def build_fold_rows(self) -> list[dict[str, Any]]:
        return [
            {"classifier": self.name, "size": self.size, "fold": index, **fit.test, "test_weight": fit.weight}
            | _compute_validation_columns([fit])
            for index, fit in zip(self.folds, self._fold_scores, strict=True)
        ]

    def get_sweep_scores(self) -> list[FoldScores]:
        if self.validations:
            return self._fold_scores
        return self.predictions.compute_sweep_scores(self._labels) if self.predictions else []

    @property
    def _labels(self) -> dict[str, Any]:
        return {"classifier": self.name, "train_rows": self.size}

    @cached_property
    def _fold_scores(self) -> list[FoldScores]:
        failed = dict.fromkeys(LOSSES if self.data.has_classes else ("squared_error", "absolute_error"))

        def collect_scores(fold: Fold, outcome: Any) -> Scores:
            return getattr(outcome, "scores", failed) | {
                name: score_fold(metric, self.data, fold, outcome)
                for name, metric in self.extra_metrics.items()
            }

        return [
            FoldScores(
                self._labels,
                collect_scores(self.validation_folds[position], self.validations[position])
                if self.validations
                else {},
                collect_scores(fold, self.outcomes[position]),
                float(self.data.weights[fold.test].sum()),
            )
            for position, fold in enumerate(self.folds.values())
        ]

    def _compute_scores(self) -> dict[str, Any]:
        if (predictions := self.predictions) is None:
            failure = next(outcome for outcome in self.outcomes if isinstance(outcome, Failure))
            scores = SCORES if self.data.has_classes else REGRESSION_SCORES
            return dict.fromkeys((*scores, *self.extra_metrics, "fit_seconds")) | {"failure": failure.message}
        row: dict[str, Any] = {}
        for name in get_loss_names(self.data):
            row |= compute_metric_columns(name, to_metric(name), predictions)
        row |= predictions.compute_other_scores()
        for name, metric in self.extra_metrics.items():
            row |= compute_metric_columns(name, metric, predictions)
        baseline = FoldPredictions.from_baseline(self.data, predictions.folds)
        return {
            **row,
            **{f"baseline_{name}": baseline.compute_score(name) for name in get_main_losses(self.data)},
            # Use the median, because the first fit includes import time.
            "fit_seconds": float(np.median([outcome.fit_seconds for outcome in self.outcomes])),
            "test_rows": round(len(predictions.test_indices) / len(self.folds)),
            "fits": len(self.folds),
        }


def _compute_validation_columns(fits: Sequence[FoldScores]) -> Scores:
    columns: dict[str, list[Any]] = {
        name: [fit.validation[name] for fit in fits] for name in fits[0].validation
    }
    return {
        f"validation_{name}": None if None in values else float(np.mean(values))
        for name, values in columns.items()
    }


def _build_difference_tables(
    predictions_by_size: Mapping[int, Mapping[str, FoldPredictions]],
    reference: str,
    compared_metrics: Mapping[str, Metric],
    node: str,
) -> Iterator[Table]:
    """Yield the table of each classifier's scores minus those of `reference`, largest size first."""
    rows = []
    for size, predictions in sorted(predictions_by_size.items(), reverse=True):
        for name, model_predictions in predictions.items():
            if name != reference and reference in predictions:
                row: dict[str, Any] = {"classifier": name, "less": reference, "train_rows": size}
                for column, metric in compared_metrics.items():
                    row[column] = None
                    if difference := estimate_metric_difference(
                        metric, model_predictions, predictions[reference]
                    ):
                        low, high = difference.compute_interval()
                        row |= {column: difference.mean, f"{column}_low": low, f"{column}_high": high}
                rows.append(row)
    if rows:
        printed_count = sum(row["train_rows"] == rows[0]["train_rows"] for row in rows)
        maximised = [name for name, metric in compared_metrics.items() if metric.greater_is_better]
        note = f"Paired differences, with 95% intervals. Above zero is worse than {reference}"
        note += f", but better for {join_names(maximised)}." if maximised else "."
        yield Table("differences", rows, notes=(note,), max_displayed_rows=printed_count, node=node)


def _list_ranking_metrics(predictions: Mapping[str, FoldPredictions], score: Metric | None) -> list[Metric]:
    """Return the metrics that the conclusion ranks by. The first decides the winner."""
    data = next(iter(predictions.values())).data
    main_loss = get_main_losses(data)[0]
    losses = ["error", main_loss] if data.has_classes and find_rare_class(data) is None else [main_loss]
    return [score] if score else [to_metric(loss) for loss in losses]


def _summarise_comparison(
    predictions: Mapping[str, FoldPredictions],
    size: int,
    score: Metric | None,
    names_with_knowledge: Sequence[str],
) -> Finding:
    """Summarise the best classifier's score, and which others are significantly worse."""
    data = next(iter(predictions.values())).data
    main_loss = get_main_losses(data)[0]
    ranked_by = _list_ranking_metrics(predictions, score)
    name = next(iter(_rank_classifiers(predictions, ranked_by[0])))
    best = predictions[name]
    baseline = FoldPredictions.from_baseline(data, best.folds)
    sentences = (
        []
        if _is_significantly_worse(baseline, best, to_metric(main_loss), SIGNIFICANCE_LEVEL)
        else [f"Its {format_score_name(main_loss)} is not significantly below that of a constant prediction."]
    )
    sentences += [_describe_ranking(predictions, metric) for metric in ranked_by if len(predictions) > 1]
    sentences += (
        [f"The gain from knowledge for {join_names(names_with_knowledge)} comes from outside information."]
        if names_with_knowledge
        else []
    )
    return Finding(
        f"With {size:,} training rows, {name} {_describe_against_baseline(best, baseline)}.",
        caption=" ".join(sentences),
    )


def _describe_against_baseline(model_predictions: FoldPredictions, baseline: FoldPredictions) -> str:
    """Describe the score that suits the data, and the same score of the constant baseline."""
    data = model_predictions.data
    if not data.has_classes:
        rmse, baseline_rmse = (
            format_significant(predictions.compute_score("rmse"))
            for predictions in (model_predictions, baseline)
        )
        return f"has an RMSE of {rmse}, and always predicting the mean has {baseline_rmse}"
    if (rare_class := find_rare_class(data)) is not None and (
        scores := model_predictions.compute_other_scores()
    )["lift"] is not None:
        class_prior = np.average(
            data.labels[model_predictions.test_indices] == rare_class,
            weights=data.weights[model_predictions.test_indices],
        )
        return (
            f"finds the rare class {str(data.classes[rare_class])!r} with an average precision of "
            f"{scores['average_precision']:.2f}, where a random ranking gives {class_prior:.2f}; its top "
            f"{LIFT_FRACTION:.0%} of rows have a lift of {scores['lift']:.1f}"
        )
    return (
        f"gets {model_predictions.compute_score('error'):.1%} of test rows wrong, and always predicting the "
        f"most frequent class gets {baseline.compute_score('error'):.1%}"
    )


def _rank_classifiers(predictions: Mapping[str, FoldPredictions], metric: Metric) -> dict[str, float]:
    """Return each classifier's score, best first. Those that differ only by rounding keep their order."""
    scores = {}
    for name, model_predictions in predictions.items():
        if (score := compute_metric(metric, model_predictions)) is None:
            raise LusiError(f"`score` = {metric.label} is undefined on the test rows of {name}. Use another.")
        scores[name] = score
    return dict(sorted(scores.items(), key=lambda item: metric.loss_sign * float(f"{item[1]:.5g}")))


def _describe_ranking(predictions: Mapping[str, FoldPredictions], metric: Metric) -> str:
    """Describe the ranking by `metric`.

    The best was selected from the data, so the tests are Bonferroni-corrected. The intervals of the table of
    differences are not, so a difference that is significant only there is described as such.
    """
    values, score = _rank_classifiers(predictions, metric), metric.label
    best, *others = values
    pair_count = math.comb(len(values), 2)
    worse, nominally_worse = (
        [
            name
            for name in others
            if _is_significantly_worse(predictions[name], predictions[best], metric, level)
        ]
        for level in (SIGNIFICANCE_LEVEL / pair_count, SIGNIFICANCE_LEVEL)
    )
    borderline = [name for name in nominally_worse if name not in worse]
    tied = [name for name in others if name not in nominally_worse]

    def format_scores(*names: str) -> str:
        return join_names(
            [
                f"{name} ({values[name]:.1%})"
                if score == "error"
                else f"{name} ({format_significant(values[name])})"
                for name in names
            ]
        )

    clauses = [f"significantly better than {format_scores(*worse)}"] if worse else []
    if borderline:
        clauses.append(
            f"better than {format_scores(*borderline)} by a paired 95% interval, though not after correcting "
            f"for {pair_count:,} comparisons"
        )
    if tied:
        clauses.append(f"not significantly different from {format_scores(*tied)}")
        # A classifier with the same predictions says nothing about the power of the comparison.
        nearest = next(
            (name for name in tied if not math.isclose(values[name], values[best], rel_tol=1e-5)), None
        )
        estimate = (
            estimate_metric_difference(metric, predictions[nearest], predictions[best]) if nearest else None
        )
        if estimate and (detectable := estimate.compute_detectable_effect()):
            difference = (
                f"{100 * detectable:.1f} points" if score == "error" else format_significant(detectable, 2)
            )
            clauses[-1] += f"; a difference of {difference} from {nearest} could go undetected"
    return f"By {format_score_name(score)}, {format_scores(best)} is {', and '.join(clauses)}."


def _is_significantly_worse(
    predictions: FoldPredictions, other: FoldPredictions, metric: Metric, level: float
) -> bool:
    if (excess := estimate_excess_loss(metric, predictions, other)) is None:
        return False
    return excess.compute_interval(level)[0] > RELATIVE_TOLERANCE * abs(
        compute_metric(metric, predictions) or 0
    )


@attrs.frozen
class Compare(Evaluate):
    """Model comparison: fits each classifier on the same folds, and scores it on their test rows.

    Returns the table "results", with a row for each classifier and training size, and the table
    "differences", with the paired difference between each classifier and the first. Both have 95% confidence
    intervals.
    """

    data: Data = key(doc="The labelled rows.")
    classifiers: tuple[Classifier, ...] = key(
        doc="The models to compare. The first is the reference for paired differences."
    )
    split: Split = key(KFold(origin=Origin("split.kfold")), doc="Which rows to train and test on.")
    score: LossName | Metric | None = key(
        None, doc="The metric to rank by. Default: error and log loss, or RMSE for regression."
    )
    unlabelled: UnlabelledSource = define_unlabelled_parameter()
    show_values: bool = key(False, doc="Whether the report shows the values and images of single rows.")
    metrics: tuple[Metric, ...] = key(
        (), doc='Further metrics to report, with intervals, as in `metrics = ["auc", "f1"]`.'
    )

    def __attrs_post_init__(self) -> None:
        if not self.classifiers:
            raise LusiError("`classifiers` is empty. Provide at least one.")

    def run(self, context: Context) -> Results:
        data = context.load(self.data)
        score = require_applicable(to_metric(self.score), data, "score") if self.score else None
        requested = [require_applicable(metric, data, "metrics") for metric in self.metrics]
        pick = context.selection_metric if context.validating else None
        picked = [require_applicable(pick, data, "pick")] if pick else []
        ranked_by = [score] if score else [to_metric(loss) for loss in get_main_losses(data)]
        extra_metrics = name_metrics([*picked, *([score] if score else []), *requested])
        folds = make_folds(self.split, data)
        folds_by_size = group_folds_by_size(data, folds)
        validation_folds = (
            [make_validation_fold(self.split, data, fold) for fold in folds] if context.validating else []
        )
        unused_rows = [find_unused_rows(self.unlabelled, data, fold) for fold in folds] * (
            2 if validation_folds else 1
        )
        retained_fold = folds[folds_by_size[max(folds_by_size)][0]] if context.reporting else None
        names = list(make_names_unique((classifier.label, None) for classifier in self.classifiers))
        outcomes = run_trials(
            context,
            self.label,
            self.classifiers,
            data,
            [*folds, *validation_folds],
            unused_rows,
            retained_fold,
        )
        entries = [
            ComparisonEntry(
                name,
                size,
                data,
                {index: folds[index] for index in fold_indices},
                [classifier_outcomes[index] for index in fold_indices],
                [classifier_outcomes[len(folds) + index] for index in fold_indices]
                if validation_folds
                else [],
                [validation_folds[index] for index in fold_indices] if validation_folds else [],
                extra_metrics,
            )
            for size, fold_indices in folds_by_size.items()
            for name, classifier_outcomes in zip(names, outcomes, strict=True)
        ]
        notes = get_split_notes(data, folds)
        for name, classifier_outcomes in zip(names, outcomes, strict=True):
            notes += merge_trial_notes(name, classifier_outcomes[: len(folds)])
        failed = dict.fromkeys(entry.name for entry in entries if entry.predictions is None)
        notes += [f"{name} has no scores where a fit failed." for name in failed]
        rows = [entry.build_summary_row() for entry in entries]
        predictions_by_size = {
            size: {
                entry.name: entry.predictions for entry in entries if entry.size == size and entry.predictions
            }
            for size in folds_by_size
        }
        tables = (
            Table(
                "results", rows, _choose_display_columns(data, extra_metrics), tuple(notes), node=self.label
            ),
            *_build_difference_tables(
                predictions_by_size, names[0], name_metrics([*ranked_by, *requested]), self.label
            ),
            Table(
                "folds",
                [row for entry in entries for row in entry.build_fold_rows()],
                detail=True,
                node=self.label,
            ),
        )
        figures: list[ReportElement] = []
        models: dict[str, Model] = {}
        if largest_predictions := predictions_by_size[max(folds_by_size)]:
            names_with_knowledge = [
                name
                for name, classifier in zip(names, self.classifiers, strict=True)
                if find_components(classifier, "knowledge")
            ]
            figures.append(
                _summarise_comparison(largest_predictions, max(folds_by_size), score, names_with_knowledge)
            )
        if largest_predictions and context.reporting:
            models = {
                entry.name: entry.outcomes[0].model
                for entry in entries
                if entry.size == max(folds_by_size) and entry.predictions
            }
            figures += [
                *plot_scores(rows, get_main_losses(data)),
                *_plot_diagnostics(largest_predictions, models, score, self.show_values),
            ]
        return Results(
            tables,
            tuple(attrs.evolve(figure, section=self.label) for figure in figures),
            models,
            describe_dataset(self.data, data) if context.reporting else {},
            tuple(scores for entry in entries for scores in entry.get_sweep_scores()),
        )


def _choose_display_columns(data: Dataset, extra_names: Iterable[str]) -> tuple[str, ...]:
    """Return the columns to print.

    With class imbalance the error says little, so the rare class's scores are first.
    """
    scores: tuple[str, ...] = SCORES if data.has_classes else REGRESSION_SCORES
    if find_rare_class(data) is not None:
        scores = (*RARE_CLASS_SCORES, "auc", "log_loss", "error")
    return ("classifier", "train_rows", *dict.fromkeys((*scores, *extra_names)), "fit_seconds")


def _plot_diagnostics(
    predictions: Mapping[str, FoldPredictions],
    models: Mapping[str, Model],
    score: Metric | None,
    show_values: bool,
) -> list[ReportElement]:
    """Return the diagnostic figures, in most detail for the winner. `models` are those of the first fold."""
    ranking = _rank_classifiers(predictions, _list_ranking_metrics(predictions, score)[0])
    predictions = {name: predictions[name] for name in ranking}
    models = {name: models[name] for name in ranking}
    first_name, first_predictions = next(iter(predictions.items()))
    data, fold = first_predictions.data, first_predictions.folds[0]

    def plot_first_available(
        plot: Callable[..., Iterable[ReportElement]], *arguments: Any
    ) -> list[ReportElement]:
        return next(filter(None, (list(plot(name, model, *arguments)) for name, model in models.items())), [])

    return [
        *plot_predictions(predictions),
        *(
            figure
            for name in list(models)[:_MAX_REGION_PLOTS]
            for figure in plot_decision_regions(name, models[name], data, fold, show_values)
        ),
        *plot_first_available(plot_tuning),
        *plot_first_available(plot_model_invariants, data, fold),
        *list_worst_errors(first_name, first_predictions, show_values),
    ]
