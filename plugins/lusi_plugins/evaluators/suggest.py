"""`evaluate.suggest`: find boxes whose invariants a model violates significantly.

Significance comes from a Monte Carlo test, which repeats the same search on simulated labels.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import count, tee
from typing import Any

import attrs
import numpy as np

from lusi_engine import Array, Dataset, key
from lusi_engine.component import Origin
from lusi_engine.data import assign_distinct_ids, make_target
from lusi_engine.exhibits import Finding
from lusi_engine.kinds import Classifier, Context, Data, Evaluate, Split
from lusi_engine.results import Results, Table
from lusi_plugins.evaluators.box_search import (
    BoxSearch,
    compute_residual_moments,
    compute_squared_z,
    describe_box,
    format_where,
    match_box,
    refine_box,
)
from lusi_plugins.evaluators.scoring import FoldPredictions
from lusi_plugins.evaluators.trials import (
    describe_dataset,
    find_predicates,
    get_split_notes,
    make_folds,
    run_trial,
)
from lusi_plugins.splits.shuffled import KFold

_MAX_SEARCH_CELLS = 2_000_000
# A box is not significant once this many searches on simulated labels have matched its score.
_MAX_EXCEEDANCES = 5
_SCALING_ITERATIONS = 30


def find_violated_boxes(
    data: Dataset, predicted: Array, max_conditions: int, max_boxes: int, level: float, seed: int
) -> list[dict[str, Any]]:
    """Return the significant boxes, each after correcting for the earlier ones.

    Stop at the first that is not.
    """
    rng = np.random.default_rng(seed)
    max_rows = max(_MAX_SEARCH_CELLS // len(data.rows.columns), 1000)
    search_indices = np.sort(rng.permutation(_select_independent_rows(data, rng))[:max_rows])
    search_data = data.take(search_indices)
    search = BoxSearch(
        search_data.rows, [i for i, column in enumerate(search_data.rows.columns) if column.kind != "text"]
    )
    first_output = int(len(data.classes) == 2)  # Of two classes, one determines the other.
    rows: list[dict[str, Any]] = []
    matched_groups = [np.ones(len(data), bool)]
    if not data.has_classes:
        predicted = _match_group_totals(matched_groups, data, predicted)

    def simulate_null_statistics(null_predictions: Array) -> Iterator[float]:
        while True:
            yield search.find_best_box(
                _compute_search_moments(
                    search_data, _simulate_targets(search_data, null_predictions, rng), null_predictions
                )[:, first_output:],
                max_conditions,
            ).score

    # Correcting for a box hardly changes the null distribution, so every box uses the same simulations.
    for null_statistics in tee(simulate_null_statistics(predicted[search_indices]), max_boxes):
        observed = _compute_search_moments(search_data, search_data.targets(), predicted[search_indices])[
            :, first_output:
        ]
        candidate = search.find_best_box(observed, max_conditions)
        if (
            not candidate.conditions
            or (p_value := _compute_monte_carlo_p_value(candidate.score, null_statistics, level)) is None
        ):
            break
        box, label = refine_box(candidate, search_data.rows, observed), candidate.output + first_output
        matched_groups.append(mask := match_box(box, data.rows))
        sums = observed[mask[search_indices], candidate.output].sum(axis=0)
        rows.append(
            {"box": describe_box(box, data.rows.columns)}
            | ({"class": str(data.classes[label])} if data.has_classes else {})
            | {
                "rows": int(mask.sum()),
                "observed": float(data.weights[mask] @ data.targets()[mask, label]),
                "predicted": float(data.weights[mask] @ predicted[mask, label]),
                "z": math.copysign(math.sqrt(compute_squared_z(sums)), sums[0]),
                "p": p_value,
                "where": format_where(box, data.rows.columns),
            }
        )
        predicted = _match_group_totals(matched_groups, data, predicted)
    return rows


def _compute_search_moments(data: Dataset, targets: Array, predicted: Array) -> Array:
    residuals = targets - predicted
    if data.has_classes:
        return compute_residual_moments(residuals, predicted * (1 - predicted), data.weights)
    return compute_residual_moments(residuals / (residuals.std() or 1), np.ones_like(residuals), data.weights)


def _simulate_targets(data: Dataset, predicted: Array, rng: np.random.Generator) -> Array:
    """Simulate targets: classes drawn from `predicted`, or its residuals with random signs."""
    if not data.has_classes:
        return predicted + (data.targets() - predicted) * rng.choice([-1, 1], (len(data), 1))
    labels = (rng.random((len(data), 1)) > predicted.cumsum(axis=1)[:, :-1]).sum(axis=1)
    return make_target(data.classes).encode_labels(labels)


def _compute_monte_carlo_p_value(
    statistic: float, null_statistics: Iterator[float], level: float
) -> float | None:
    """Return the Monte Carlo p-value, or None as soon as it must exceed `level`."""
    exceedances, search_count = 1, math.ceil(_MAX_EXCEEDANCES / level)
    for _ in range(search_count - 1):
        exceedances += next(null_statistics) >= statistic
        if exceedances > _MAX_EXCEEDANCES:
            return None
    return exceedances / search_count


def _match_group_totals(groups: list[Array], data: Dataset, predicted: Array) -> Array:
    """Rescale each group's odds, or shift its regression predictions, to match its observed totals."""
    predicted, targets = predicted.clip(1e-6 if data.has_classes else -np.inf), data.targets()
    for mask in groups * _SCALING_ITERATIONS:
        weights, group_predictions = data.weights[mask], predicted[mask]
        if data.has_classes:
            group_predictions *= (weights @ targets[mask] + 1e-3) / (weights @ group_predictions + 1e-3)
            predicted[mask] = group_predictions / group_predictions.sum(axis=1, keepdims=True)
        else:
            predicted[mask] += np.average(targets[mask] - group_predictions, axis=0, weights=weights)
    return predicted


def _select_independent_rows(data: Dataset, rng: np.random.Generator) -> Array:
    """Return one row of each group and of each set of duplicates, since more would overstate significance.

    Equal rows are duplicates if their labels always agree.
    """
    if data.groups is not None:
        shuffled = rng.permutation(len(data))
        return shuffled[np.unique(data.groups[shuffled], return_index=True)[1]]
    row_ids, labels = assign_distinct_ids(data.rows.values), np.unique(data.labels, return_inverse=True)[1]
    sample_ids = row_ids * (labels.max() + 1) + labels
    order = np.argsort(sample_ids, kind="stable")
    _, starts, counts = np.unique(sample_ids[order], return_index=True, return_counts=True)
    if len(starts) == row_ids.max() + 1:
        return order[starts]
    return order[:: np.gcd.reduce(counts)]


@attrs.frozen
class Suggest(Evaluate):
    """Finds the box or group whose invariant the model violates most, and prints it as a TOML predicate.

    The violation is z = Σ (y − p) / √variance over the box, where p is an out-of-fold prediction. The same
    search is repeated on labels drawn from p, and a box is suggested only if this Monte Carlo test is
    significant. Returns the table "suggestions".
    """

    data: Data = key(doc="The labelled rows.")
    classifier: Classifier = key(doc="The model to check.")
    split: Split = key(
        KFold(origin=Origin("split.kfold")),
        doc="The folds for the held-out predictions. Only their test rows are searched.",
    )
    conditions: int = key(3, at_least=1, at_most=6, doc="The maximum number of columns in one box.")
    most: int = key(
        3,
        at_least=1,
        at_most=100,
        doc="The maximum number of boxes. Each search corrects for the earlier boxes.",
    )
    level: float = key(
        0.025,
        at_least=0.001,
        at_most=0.5,
        doc="The significance level: how often a correct model gets a suggestion.",
    )
    seed: int = key(0, at_least=0, doc="The random seed for the simulated labels.")

    def run(self, context: Context) -> Results:
        data = context.load(self.data)
        folds = make_folds(self.split, data)
        trials = context.compute(
            run_trial, [(self.classifier, data, fold, False) for fold in folds], self.label
        )
        test_indices, predicted = FoldPredictions.from_trials(data, folds, trials).compute_row_means()
        held_out = attrs.evolve(data, groups=folds[0].groups).take(test_indices)
        arguments = (held_out, predicted, self.conditions, self.most, self.level, self.seed)
        (boxes,) = context.compute(find_violated_boxes, [arguments], f"{self.label}: search")
        used_names = {predicate.label for predicate in find_predicates(self.classifier)} | {self.label}
        names = (name for number in count(1) if (name := f"suggested_{number}") not in used_names)
        rows = [{"classifier": self.classifier.label, "name": next(names), **row} for row in boxes]
        notes = get_split_notes(data, folds)
        if folds[0].groups is not None:
            notes.append("Some rows are related, so the search and its z use one row of each group.")
        if rows:
            notes.append(
                "Paste this, and add the names to the classifier's `predicates`. It was selected on these "
                "rows, so measure its gain on other rows."
            )
        display_columns = (
            "name",
            "box",
            *["class"] * data.has_classes,
            "rows",
            "observed",
            "predicted",
            "z",
            "p",
        )
        snippet = "\n".join(
            f'[nodes.{row["name"]}]\nuse = "predicate.box"\nwhere = {row["where"]}\n' for row in rows
        )
        table = Table("suggestions", rows, display_columns, tuple(notes), snippet, node=self.label)
        data_description = describe_dataset(self.data, data) if context.reporting else {}
        return Results((table,), (self._summarise_suggestions(rows),), data=data_description)

    def _summarise_suggestions(self, rows: Sequence[dict[str, Any]]) -> Finding:
        model = self.classifier.label
        if not rows:
            return Finding(
                f"No box or group differs significantly from the predictions of {model}.", section=self.label
            )
        first = rows[0]
        total = f"the count of class {first['class']!r}" if "class" in first else "the total"
        return Finding(
            f"{model} significantly misses {len(rows)} rule{'s' * (len(rows) > 1)}.",
            section=self.label,
            caption=(
                f"The most significant is {first['box']}: in its {first['rows']:,} rows, {total} is "
                f"{first['observed']:,.1f}, and the model expects {first['predicted']:,.1f}."
            ),
        )
