"""`evaluate.ablation`: measure the gain from each part of a classifier.

The module tests each gain for significance, converts the gain from knowledge to an equivalent number of
labelled rows, and attributes each gain to the mechanism that produced it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, key
from lusi_engine.component import Origin, format_key_path, replace_settings
from lusi_engine.exhibits import Axis, Finding, Intervals
from lusi_engine.fitting import compute_p_value, compute_violation_scores, fit_invariants
from lusi_engine.kinds import Classifier, Context, Data, Evaluate, Failure, Fold, Metric, Predicate, Split
from lusi_engine.results import Results, Table, make_names_unique
from lusi_plugins.evaluators import trials, variants
from lusi_plugins.evaluators.metric_scores import (
    compute_metric,
    estimate_excess_loss,
    require_applicable,
    to_metric,
)
from lusi_plugins.evaluators.scoring import (
    RELATIVE_TOLERANCE,
    SIGNIFICANCE_LEVEL,
    FoldPredictions,
    LossName,
    format_score_name,
    format_significant,
    get_main_losses,
    join_names,
)
from lusi_plugins.evaluators.trials import (
    UnlabelledSource,
    deduplicate_components,
    find_predicates,
    find_unused_rows,
    make_folds,
    run_trial,
)
from lusi_plugins.evaluators.variants import KNOWLEDGE_ROLE, OFFSET_ROLE, AblationPair
from lusi_plugins.splits.shuffled import KFold, RepeatedHoldout

_HELPS, _HURTS, _INCONCLUSIVE = "helps", "hurts", "no evidence"

_SIZE_MULTIPLES = (0.5, 1, 2, 4, 8)
_CURVE_REPEATS = 8
_MAX_TRAINING_FRACTION, _MAX_TEST_ROWS = 0.8, 2000
_EXTRAPOLATION_FACTOR = 2  # A learning curve is extrapolated to this multiple of its largest size.

_ATTRIBUTION_NOTES = {
    "term": "A term of f is a feature, so its gain is not that of an invariant. "
    'To test the invariant alone, set solver = { use = "solver.constrained" }.',
    OFFSET_ROLE: (
        "The calibration adds an offset for each exactly enforced group, which is a feature and not an "
        'invariant. The rows above "group offsets" are measured without the offsets.'
    ),
    KNOWLEDGE_ROLE: (
        "The gain from knowledge comes from outside information. It is overestimated (leakage) if a "
        "statement was computed from these same rows."
    ),
}
_ROLE_PHRASES = {
    "term": " as a term of f",
    "exact": " as an exact invariant",
    "soft": " as a soft invariant",
    OFFSET_ROLE: " in the calibration",
    KNOWLEDGE_ROLE: " as outside information",
}

ResultRow = dict[str, Any]


def _evaluate_gain(
    with_part: FoldPredictions, without_part: FoldPredictions, score: Metric, features: Sequence[Predicate]
) -> dict[str, Any]:
    """Return the gain, its interval and a conclusion.

    `features` are those that the part adds, if it does nothing else.

    A difference of losses has only about half the z of a likelihood-ratio test. So a feature also helps if it
    lowers the loss and the fits without it violate its totals significantly (a score test).
    """
    if (gain := estimate_excess_loss(score, without_part, with_part)) is None:
        raise LusiError(f"`score` = {score.label} is undefined on too many of the test rows. Use another.")
    without_score = compute_metric(score, without_part)
    low, high = gain.compute_interval()
    min_gain = RELATIVE_TOLERANCE * abs(without_score or 0)
    violation_p_value = _compute_violation_p_value(without_part, features)
    helps = low > min_gain or (
        gain.mean > min_gain and violation_p_value is not None and violation_p_value < SIGNIFICANCE_LEVEL
    )
    return {
        "score": score.label,
        "with": compute_metric(score, with_part),
        "without": without_score,
        "gain": gain.mean,
        "gain_low": low,
        "gain_high": high,
        "detectable_gain": gain.compute_detectable_effect(),
        "missed_p": violation_p_value,
        "verdict": _HELPS if helps else _HURTS if high < -min_gain else _INCONCLUSIVE,
    }


def _compute_violation_p_value(predictions: FoldPredictions, predicates: Sequence[Predicate]) -> float | None:
    """Return the multiplicity-corrected p-value of the most violated column and class on the test rows."""
    if not predicates or any(
        predicate.supervised for predicate in predicates
    ):  # The labels would select the test.
        return None
    rows, predicted = predictions.compute_row_means()
    data, groups = predictions.data.take(rows), predictions.folds[0].groups
    # Of two classes, one determines the other.
    residuals = (data.targets() - predicted)[:, int(len(data.classes) == 2) :]
    block_z = [
        compute_violation_scores(
            block.values, residuals, data.weights, None if groups is None else groups[rows]
        )
        for invariant in fit_invariants(predicates, predictions.data)
        for block in invariant.iterate_blocks(data.rows)
    ]
    z = np.concatenate([np.zeros(0), *block_z])
    return compute_p_value(
        z.max(initial=0) / _compute_z_inflation(predictions), np.count_nonzero(z) * residuals.shape[1]
    )


def _compute_z_inflation(predictions: FoldPredictions) -> float:
    """Return the factor by which z widens if the fits reproduce all their training noise.

    It is 1 for k-fold.
    """
    test_counts = np.bincount(predictions.test_indices, minlength=len(predictions.data)).astype(np.float64)
    net_counts = test_counts.copy()
    for fold in predictions.folds:
        net_counts[fold.train] -= len(fold.test) / len(fold.train)
    return max(1.0, float(np.linalg.norm(net_counts) / np.linalg.norm(test_counts)))


def _estimate_equivalent_rows(
    context: Context,
    removal: AblationPair,
    data: Dataset,
    size: int,
    score: Metric,
    unlabelled: UnlabelledSource,
) -> dict[str, Any]:
    """Estimate how many more labelled rows would give the same gain as the part does at `size` rows.

    The estimate comes from a learning curve of the model without the part. Within a repeat, each training set
    contains the smaller ones, and all are tested on the same rows.
    """
    max_size = max(int(_MAX_TRAINING_FRACTION * len(data)), 2)
    size = min(size, max_size)
    sizes = sorted({min(max(round(multiple * size), 2), max_size) for multiple in _SIZE_MULTIPLES})
    test_rows = min(len(data) - sizes[-1], (len(data) - size + 1) // 2, _MAX_TEST_ROWS)
    folds = make_folds(RepeatedHoldout(tuple(sizes), _CURVE_REPEATS, test_rows), data)

    def compute_loss(classifier: Classifier, row_count: int, unlabelled: UnlabelledSource) -> float:
        size_folds = [fold for fold in folds if fold.size == row_count]
        calls = [
            (classifier, data, fold, False, find_unused_rows(unlabelled, data, fold)) for fold in size_folds
        ]
        trials = context.compute(run_trial, calls, f"{removal.name}: {row_count:,} rows")
        value = compute_metric(score, FoldPredictions.from_trials(data, size_folds, trials))
        return np.nan if value is None else score.loss_sign * value

    # A smaller training set can contain only one class, which no classifier can fit.
    sizes = [
        row_count
        for row_count in sizes
        if all(np.ptp(data.labels[fold.train]) for fold in folds if fold.size == row_count)
    ]
    if size not in sizes or len(sizes) < 2:
        return {}
    curve = np.array([compute_loss(removal.without_part, row_count, "given") for row_count in sizes])
    target_loss = compute_loss(removal.with_part, size, unlabelled)
    if np.isnan([*curve, target_loss]).any():
        return {}
    return invert_learning_curve(np.array(sizes), curve, size, target_loss)


def invert_learning_curve(sizes: Array, losses: Array, size: int, target_loss: float) -> dict[str, Any]:
    """Return the rows beyond `size` at which the curve reaches `target_loss`, or a lower bound on them."""
    log_sizes, losses = np.log(sizes), np.minimum.accumulate(losses)
    # Extrapolate with the slope of the last two steps. Real curves flatten, so this underestimates.
    slope = np.polyfit(log_sizes[-3:], losses[-3:], 1)[0]
    max_log_size = np.log(_EXTRAPOLATION_FACTOR * sizes[-1])
    log_sizes, losses = (
        np.append(log_sizes, max_log_size),
        np.append(losses, losses[-1] + min(slope, 0) * (max_log_size - log_sizes[-1])),
    )
    extra_rows = max(np.exp(np.interp(-target_loss, -losses, log_sizes)) - size, 0)
    return {"worth_rows": int(float(f"{extra_rows:.2g}")), "worth_more": bool(target_loss < losses[-1])}


def _generate_attribution_notes(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    return (note for role, note in _ATTRIBUTION_NOTES.items() if any(role in row["held_as"] for row in rows))


def _summarise_ablation(rows: Sequence[dict[str, Any]], section: str, score: Metric) -> Finding:
    """Summarise the conclusions at the largest training size."""
    size = max(row["train_rows"] for row in rows)
    helping, hurting, inconclusive = (
        [row for row in rows if (row["train_rows"], row["verdict"]) == (size, conclusion)]
        for conclusion in (_HELPS, _HURTS, _INCONCLUSIVE)
    )
    better, worse = ("raised", "lowered") if score.greater_is_better else ("lowered", "raised")
    effect = f"{better} by {_format_gains(helping)}" if helping else f"not clearly {better} by any part"
    sentences = [f"It is {worse} by {_format_gains(hurting)}."] if hurting else []
    if inconclusive:
        detectable_gain = max(row["detectable_gain"] for row in inconclusive)
        power_clause = (
            f"; a gain of {format_significant(detectable_gain, 2)} could go undetected"
            if detectable_gain
            else ""
        )
        sentences.append(
            f"There is no evidence for {join_names([row['part'] for row in inconclusive])}{power_clause}."
        )
    title = f"With {size:,} training rows, the {format_score_name(rows[0]['score'])} is {effect}."
    return Finding(title, section=section, caption=" ".join(sentences))


def _plot_gains(rows: Sequence[dict[str, Any]], section: str) -> Intervals:
    has_several_sizes = len({row["train_rows"] for row in rows}) > 1
    names = tuple(
        row["part"] + (f", {row['train_rows']:,} rows" if has_several_sizes else "") for row in rows
    )
    gain, low, high = np.array([[row[f"gain{suffix}"] for row in rows] for suffix in ("", "_low", "_high")])
    axis = Axis(f"gain in {format_score_name(rows[0]['score'])}")
    caption = "A part to the right of the line helps. Bars are 95% intervals."
    title = f"Gain from each part of {rows[0]['classifier']}"
    return Intervals(title, axis, names, gain, low, high, 0.0, section=section, caption=caption)


def _format_gains(rows: Sequence[dict[str, Any]]) -> str:
    def format_gain(row: dict[str, Any]) -> str:
        amount = format_significant(abs(row["gain"]), 2)
        if "worth_rows" in row:
            amount += (
                f", worth {'over' if row['worth_more'] else 'about'} {row['worth_rows']:,} more labelled rows"
            )
        return f"{row['part']}{_ROLE_PHRASES.get(row['held_as'].partition(',')[0], '')} ({amount})"

    return join_names([format_gain(row) for row in rows])


@attrs.frozen
class Ablation(Evaluate):
    """An ablation study: the classifier with and without each predicate set, its V and its knowledge.

    All variants use the same folds. Returns the table "ablation": how much each part lowers the loss, a 95%
    confidence interval that accounts for overlapping folds, the minimum detectable gain, and a conclusion:
    helps, hurts, or no evidence.
    """

    data: Data = key(doc="The labelled rows.")
    classifier: Classifier = key(doc="The complete model, with `predicates`, `v` or `knowledge` set.")
    split: Split = key(
        KFold(repeats=3, origin=Origin("split.kfold")), doc="The folds, which are the same for every variant."
    )
    score: LossName | Metric | None = key(
        None, doc="The metric to test. Default: log_loss, or rmse for regression."
    )
    retune: bool = key(
        True, doc="Tune gamma and the kernel widths for each variant, even where they are set."
    )
    unlabelled: trials.UnlabelledSource = trials.define_unlabelled_parameter()

    def __attrs_post_init__(self) -> None:
        if not variants.has_removable_part(self.classifier):
            raise LusiError(
                f"{self.classifier.describe()} has no `predicates`, `v` or `knowledge` to remove."
            )

    def run(self, context: Context) -> Results:
        data = context.load(self.data)
        score = require_applicable(to_metric(self.score or get_main_losses(data)[0]), data, "score")
        folds = trials.make_folds(self.split, data)
        full_model = replace_settings(
            self.classifier, dict.fromkeys(variants.find_fixed_hyperparameters(self.classifier) * self.retune)
        )
        unused_rows = [trials.find_unused_rows(self.unlabelled, data, fold) for fold in folds]
        (full_outcomes,) = trials.run_trials(context, self.label, [full_model], data, folds, unused_rows)
        removals = list(
            variants.generate_ablation_pairs(
                full_model, _count_predicate_roles(full_model, full_outcomes), data.has_classes
            )
        )
        classifiers = deduplicate_components(
            [
                full_model,
                *(variant for removal in removals for variant in (removal.with_part, removal.without_part)),
            ]
        )
        outcomes = [
            full_outcomes,
            *trials.run_trials(
                context,
                self.label,
                classifiers[1:],
                data,
                folds,
                unused_rows,
                vote_columns=full_model.list_fit_only_columns(),
            ),
        ]
        rows = []
        for size, fold_indices in trials.group_folds_by_size(data, folds).items():
            size_outcomes = [
                [classifier_outcomes[index] for index in fold_indices] for classifier_outcomes in outcomes
            ]
            for name, removal in make_names_unique((removal.name, removal) for removal in removals).items():
                paired_outcomes = [
                    size_outcomes[classifiers.index(variant)]
                    for variant in (removal.with_part, removal.without_part)
                ]
                row: ResultRow = {
                    "classifier": full_model.label,
                    "part": name,
                    "train_rows": size,
                    "held_as": removal.role,
                }
                row |= _evaluate_removal(
                    removal, data, [folds[index] for index in fold_indices], paired_outcomes, score
                )
                if removal.removes_all_knowledge and row["verdict"] == _HELPS:
                    grouped_data = attrs.evolve(data, groups=folds[0].groups)
                    row |= _estimate_equivalent_rows(
                        context, removal, grouped_data, size, score, self.unlabelled
                    )
                # If no exact invariant is a group indicator, there were no offsets.
                if removal.role != OFFSET_ROLE or row["gain"] or row.get("detectable_gain"):
                    rows.append(row)
        notes = (
            *self._generate_notes(rows, score, len(folds)),
            *trials.get_split_notes(data, folds),
            *trials.merge_trial_notes(full_model.label, full_outcomes),
        )
        table = Table("ablation", rows, _choose_display_columns(rows, score.label), notes, node=self.label)
        if not (successful_rows := [row for row in rows if "failure" not in row]):
            return Results((table,))
        summary = _summarise_ablation(successful_rows, self.label, score)
        if not context.reporting:
            return Results((table,), (summary,))
        figure = _plot_gains(successful_rows, self.label)
        return Results((table,), (summary, figure), data=trials.describe_dataset(self.data, data))

    def _generate_notes(self, rows: Sequence[ResultRow], score: Metric, fold_count: int) -> Iterator[str]:
        order = (
            "with a part minus that without" if score.greater_is_better else "without a part minus that with"
        )
        yield (
            f"The gain is the {format_score_name(score.label)} {order} it. A gain of the detectable size "
            "would be found with 80% power."
        )
        if any(row.get("missed_p") is not None for row in rows):
            yield (
                "A feature with a gain also helps if the fits without it violate its totals (missed p < "
                "0.05)."
            )
        if fixed_names := ", ".join(
            map(format_key_path, variants.find_fixed_hyperparameters(self.classifier))
        ):
            retuning_note = f"Each variant retunes {fixed_names}, instead of using the configured values."
            yield (
                retuning_note
                if self.retune
                else f"With {fixed_names} fixed, a gain may be one that tuning would also achieve."
            )
        yield from _generate_attribution_notes(rows)
        if fold_count == 1:
            yield "With one fold, the interval is for these training rows only."


def _choose_display_columns(rows: Sequence[ResultRow], score: str) -> tuple[str, ...]:
    required = ("part", "held_as", "train_rows", "with", "without", "gain", "detectable_gain", "verdict")
    optional = ("missed_p", "worth_rows", *(() if score == "error" else ("error_with", "error_without")))
    return (*required, *(name for name in optional if any(row.get(name) is not None for row in rows)))


def _count_predicate_roles(classifier: Classifier, outcomes: Sequence[Any]) -> list[list[str]]:
    """Return each predicate's roles in the fits (exact, soft or term), the most frequent first."""
    predicate_count = len(find_predicates(classifier))
    fold_roles = [
        outcome.roles
        for outcome in outcomes
        if not isinstance(outcome, Failure) and len(outcome.roles) == predicate_count
    ]
    return [
        [role for role, _ in Counter(roles[i] for roles in fold_roles).most_common()]
        for i in range(predicate_count)
    ]


def _evaluate_removal(
    removal: AblationPair, data: Dataset, folds: list[Fold], paired_outcomes: list[list[Any]], score: Metric
) -> ResultRow:
    if failures := [
        outcome for outcomes in paired_outcomes for outcome in outcomes if isinstance(outcome, Failure)
    ]:
        return {"gain": None, "verdict": "failed", "failure": failures[0].message}
    with_part, without_part = (
        FoldPredictions.from_trials(data, folds, outcomes) for outcomes in paired_outcomes
    )
    row = _evaluate_gain(with_part, without_part, score, removal.features)
    if data.has_classes:
        row |= {
            "error_with": with_part.compute_score("error"),
            "error_without": without_part.compute_score("error"),
        }
    return row
