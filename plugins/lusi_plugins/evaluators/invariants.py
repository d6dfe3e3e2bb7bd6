"""`evaluate.invariants`: compare each observed total Σ φ(x)·y with the predicted total Σ φ(x)·p(x).

The standard error of their difference on the test rows includes the sampling variance of the training rows.
It is a grouped jackknife: the rows are divided into parts, and the model is refitted without each part. This
captures any training noise that the model reproduces, and any overlap between folds, for any classifier and
any split.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import attrs
import numpy as np
lazy from scipy.special import ndtri, stdtr

from lusi_engine import Array, Dataset, LusiError, Rows, key
from lusi_engine.component import Origin
from lusi_engine.exhibits import Axis, Finding, Intervals, ReportElement
from lusi_engine.fitting import FittedInvariant, Model, compute_p_value, fit_invariants
from lusi_engine.kinds import Classifier, Context, Data, Evaluate, Fold, Predicate, Split
from lusi_engine.results import Results, Table, make_names_unique
from lusi_engine.training import train
from lusi_plugins.evaluators.scoring import SIGNIFICANCE_LEVEL
from lusi_plugins.evaluators.trials import (
    assign_random_parts,
    describe_dataset,
    find_predicates,
    get_split_notes,
    group_folds_by_size,
    make_folds,
    predict_all_classes,
)
from lusi_plugins.splits.shuffled import Holdout

_JACKKNIFE_PARTS = 12

MAX_CHECKED_COLUMNS = 2_000
_TOTAL_NAMES = (
    "train_observed",
    "train_estimated",
    "train_predicted",
    "loo_predicted",
    "test_observed",
    "test_predicted",
)
_MAX_PLOTTED_TOTALS = 12

_MAX_PRINTED_ROWS = 20
_Z_NOTES = {
    True: "For a correct model, |z| exceeds 2 at most about one time in twenty.",
    False: "It does not include the sampling variance of the training rows.",
}


@attrs.frozen(eq=False)
class Jackknife:
    """The test residuals of the models that were fitted without each part of the rows."""

    parts: Array  # The part of each test row.
    residuals: Array  # (parts, test rows, classes)

    @classmethod
    def from_model(cls, model: Model, data: Dataset, fold: Fold, refit: bool) -> Jackknife:
        """Refit `model` without each part.

        If `refit` is false, the model is fixed and only the test rows vary.
        """
        parts, test = assign_random_parts(data, fold, _JACKKNIFE_PARTS), data.take(fold.test)
        part_count = parts.max() + 1
        models = (
            (_refit_on_subset(model, data, fold, parts != part) for part in range(part_count))
            if refit
            else [model]
        )
        residuals = np.array(
            [test.targets() - predict_all_classes(part_model, test.rows, data) for part_model in models]
        )
        return cls(parts[fold.test], np.broadcast_to(residuals, (part_count, *residuals.shape[1:])))

    def compute_differences(self, weighted_phi: Array) -> Array:
        """Return observed minus predicted totals in each test part, for the model without each part.

        `weighted_phi` has shape (columns, test rows). The result has shape (columns, classes, parts, parts).
        """
        part_masks = [self.parts == part for part in range(len(self.residuals))]
        return np.array([weighted_phi[:, mask] @ self.residuals[:, mask] for mask in part_masks]).transpose(
            2, 3, 0, 1
        )


def _compute_normal_z(difference: Array, jackknife_differences: Array, variance_inflation: Array) -> Array:
    """Return the normal z with the same tail probability as the t statistic of `difference`."""
    degrees_of_freedom = max(jackknife_differences.shape[-1] - 1, 1)
    variance = _compute_jackknife_variance(jackknife_differences) * variance_inflation
    t = difference / np.sqrt(np.where(variance > 0, variance, np.inf))
    return -np.sign(t) * ndtri(stdtr(degrees_of_freedom, -np.abs(t))) + 0.0


def _compute_jackknife_variance(jackknife_differences: Array) -> Array:
    """Return the jackknife variance, less the pairwise interactions that it counts twice (Efron and Stein).

    Under k-fold cross-validation, those interactions are all the variance of a model that enforces the
    invariant.
    """
    part_count = jackknife_differences.shape[-1]
    off_diagonal = 1 - np.eye(part_count)
    jackknife = (
        (jackknife_differences * off_diagonal).sum(axis=-2).var(axis=-1)
        * part_count**2
        / max(part_count - 1, 1)
    )
    if part_count < 4:
        return jackknife
    pairs = (jackknife_differences + jackknife_differences.swapaxes(-1, -2)) * off_diagonal
    main_effects = pairs.sum(axis=-1) / (part_count - 2)
    pairs += (
        main_effects.sum(axis=-1)[..., None, None] / (part_count - 1)
        - main_effects[..., None]
        - main_effects[..., None, :]
    )
    pair_variance = (
        np.square(pairs * off_diagonal).sum(axis=(-1, -2)) * (part_count - 1) / (part_count - 3) / 2
    )
    return np.maximum(jackknife - pair_variance, jackknife / 2)


def _refit_on_subset(model: Model, data: Dataset, fold: Fold, is_retained: Array) -> Model:
    """Refit with the hyperparameters that `model` chose. Return `model` if too few rows remain for a fit."""
    with suppress(LusiError):
        reduced_fold = attrs.evolve(fold, train=fold.train[is_retained[fold.train]])
        return train(model.fitted.resolved() or model.classifier, reduced_fold.take_training_data(data))
    return model


@attrs.frozen(eq=False)
class PredicateTotals:
    """One predicate's totals in one fold. The first axis of each array is the predicate's columns."""

    columns: tuple[str, ...]
    # Arrays of shape (columns, classes): each of `_TOTAL_NAMES` that the model has; "gap", the observed minus
    # predicted total of centred φ on the test rows; and its "seen" and "expected" variances. "jackknife" is
    # the result of `Jackknife.compute_differences`.
    sums: dict[str, Array]


def compute_totals(
    model: Model, predicates: Sequence[Predicate], data: Dataset, fold: Fold, refit: bool
) -> list[PredicateTotals]:
    """Return the totals of each predicate in `fold`. With `refit`, the jackknife also refits the model."""
    training, test = data.take(fold.train[data.weights[fold.train] > 0]), data.take(fold.test)
    predicted = predict_all_classes(model, test.rows, data)
    residuals, jackknife = test.targets() - predicted, Jackknife.from_model(model, data, fold, refit)
    training_values = {"train_observed": training.targets()} | _predict_training_rows(model, training)
    totals = []
    for invariant in fit_invariants(predicates, training):
        names, phi = _compute_leading_columns(invariant, training.rows)
        sums = {
            total_name: (phi.T * training.weights) @ values for total_name, values in training_values.items()
        }
        test_phi = _compute_leading_columns(invariant, test.rows)[1]
        sums["test_observed"], sums["test_predicted"] = (test_phi.T * test.weights) @ [
            test.targets(),
            predicted,
        ]
        # A stratified split fixes the difference for the constant predicate, so φ is centred.
        means = np.average(phi, axis=0, weights=training.weights) * (np.ptp(phi, axis=0) > 0)
        centred = (test_phi - means).T * test.weights
        sums |= {"gap": centred @ residuals, "jackknife": jackknife.compute_differences(centred)}
        sums["seen"] = centred**2 @ residuals**2
        sums["expected"] = centred**2 @ (predicted * (1 - predicted)) if data.has_classes else sums["seen"]
        totals.append(PredicateTotals(names, sums))
    return totals


def build_total_rows(
    predicates: Sequence[Predicate], data: Dataset, totals: Sequence[Sequence[PredicateTotals]]
) -> list[dict[str, Any]]:
    """Return a row of mean totals for each column and class, the largest violation first."""
    rows = []
    for predicate_index, (name, predicate) in enumerate(
        make_names_unique((predicate.label, predicate) for predicate in predicates).items()
    ):
        # Of two classes, one determines the other.
        labels = range(len(data.classes) == 2, len(data.classes) or 1)
        sums_by_column: dict[str, list[dict[str, Array]]] = {}
        for predicate_totals in (fold_totals[predicate_index] for fold_totals in totals):
            for index, column in enumerate(predicate_totals.columns):
                sums_by_column.setdefault(column, []).append(
                    {total_name: sums[index] for total_name, sums in predicate_totals.sums.items()}
                )
        for column, fold_sums in sums_by_column.items():
            total_names = [
                total_name for total_name in fold_sums[0] if all(total_name in sums for sums in fold_sums)
            ]
            mean = {
                total_name: np.mean([sums[total_name] for sums in fold_sums], axis=0)
                for total_name in total_names
            }
            # A group with no row of a rare class has tiny residuals, which underestimate its variance.
            variance_inflation = np.maximum(mean["expected"] / mean["seen"].clip(1e-100) - 0.5, 1)
            z = _compute_normal_z(mean["gap"], mean["jackknife"], variance_inflation)
            rows += [
                {"predicate": name, "column": column}
                | ({"class": str(data.classes[label])} if data.has_classes else {})
                | {
                    total_name: float(mean[total_name][label])
                    for total_name in _TOTAL_NAMES
                    if total_name in mean
                }
                | {"z": float(z[label])}
                for label in (
                    labels if predicate.only_class is None else [data.get_class_index(predicate.only_class)]
                )
            ]
    return sorted(rows, key=lambda row: -abs(row["z"]))


def _format_total_name(row: dict[str, Any]) -> str:
    return f"{row['column']} (class {row['class']})" if "class" in row else str(row["column"])


def plot_violations(name: str, rows: Sequence[dict[str, Any]], section: str, caption: str) -> ReportElement:
    z = np.array([row["z"] for row in rows[:_MAX_PLOTTED_TOTALS]])
    count_note = f"The {len(z)} largest differences of {len(rows):,}. " if len(z) < len(rows) else ""
    return Intervals(
        f"Invariants of {name} on held-out rows",
        Axis("observed − predicted, in standard errors"),
        tuple(map(_format_total_name, rows[:_MAX_PLOTTED_TOTALS])),
        z,
        z - 1.96,
        z + 1.96,
        reference=0.0,
        section=section,
        caption=count_note + caption,
    )


def _predict_training_rows(model: Model, training: Dataset) -> dict[str, Array]:
    """Return each type of prediction that `model` provides for its training rows."""
    fitted: Any = model.fitted
    predictions = {"train_predicted": model.predictions(training.rows)}
    if hasattr(fitted, "estimates"):
        predictions["train_estimated"] = fitted.estimates(model.conform_rows(training.rows))
    if training.has_classes and hasattr(fitted, "loo_probabilities"):
        with suppress(LusiError):  # Not every solver has them.
            predictions["loo_predicted"] = fitted.loo_probabilities()
    to_all_classes = model.classes[:, None] == training.classes if training.has_classes else np.ones((1, 1))
    return {
        total_name: values @ to_all_classes
        for total_name, values in predictions.items()
        if values is not None and len(values) == len(training) and np.isfinite(values).all()
    }


def _compute_leading_columns(invariant: FittedInvariant, rows: Rows) -> tuple[tuple[str, ...], Array]:
    """Return the names and values of the first `MAX_CHECKED_COLUMNS` columns of `invariant`."""
    names: list[str] = []
    blocks = [np.empty((len(rows), 0))]
    for block in invariant.iterate_blocks(rows):
        blocks.append(block.values[:, : MAX_CHECKED_COLUMNS - len(names)])
        names += block.names[: MAX_CHECKED_COLUMNS - len(names)]
        if len(names) == MAX_CHECKED_COLUMNS:
            break
    return tuple(names), np.hstack(blocks)


@attrs.frozen
class InvariantCheck(Evaluate):
    """For each predicate column and class, compares the observed total Σ φ(x)·y with the model's Σ φ(x)·p(x).

    Returns the table "invariants", on training rows and on held-out rows, with the largest violation first.
    """

    data: Data = key(doc="The labelled rows.")
    classifier: Classifier = key(doc="The model to check.")
    predicates: tuple[Predicate, ...] = key(
        (), doc="The predicates to check. Default: those of the classifier."
    )
    split: Split = key(
        Holdout(origin=Origin("split.holdout")), doc="The folds over which the totals are averaged."
    )
    refit: bool = key(
        True,
        doc=(
            "Refit each fold's model 12 times (a jackknife), so that z includes the sampling variance of "
            "the training rows. If false, z is conditional on the fitted models."
        ),
    )

    def __attrs_post_init__(self) -> None:
        if not self.predicates and not find_predicates(self.classifier):
            raise LusiError(
                f"{self.classifier.describe()} has no predicates. Set `predicates` to those that should be "
                "checked."
            )

    def run(self, context: Context) -> Results:
        data, predicates = context.load(self.data), self.predicates or find_predicates(self.classifier)
        folds = make_folds(self.split, data)
        fold_totals = context.compute(
            fit_and_compute_totals,
            [(self.classifier, data, fold, predicates, self.refit) for fold in folds],
            self.label,
        )
        rows = [
            {"classifier": self.classifier.label, "train_rows": size, **row}
            for size, fold_indices in sorted(group_folds_by_size(data, folds).items(), reverse=True)
            for row in build_total_rows(predicates, data, [fold_totals[i] for i in fold_indices])
        ]
        notes = [
            f"z is observed minus predicted on held-out rows, in standard errors. {_Z_NOTES[self.refit]}",
            *get_split_notes(data, folds),
            *(["Training totals exclude the rows that were streamed."] if data.shards else []),
            *(
                f"Only the first {MAX_CHECKED_COLUMNS:,} columns of {predicate.label} are checked."
                for predicate, predicate_totals in zip(predicates, fold_totals[0], strict=True)
                if len(predicate_totals.columns) == MAX_CHECKED_COLUMNS
            ),
        ]
        size_columns = ("train_rows",) if len({fold.size for fold in folds}) > 1 else ()
        total_columns = [name for name in ("class", *_TOTAL_NAMES) if rows and name in rows[0]]
        display_columns = (*size_columns, "predicate", "column", *total_columns, "z")
        table = Table(
            "invariants",
            rows,
            display_columns,
            tuple(notes),
            max_displayed_rows=_MAX_PRINTED_ROWS,
            node=self.label,
        )
        if not rows:
            return Results((table,))
        largest_size_rows = [row for row in rows if row["train_rows"] == rows[0]["train_rows"]]
        if not context.reporting:
            return Results((table,), (self._summarise_violations(largest_size_rows),))
        figure = plot_violations(self.classifier.label, largest_size_rows, self.label, _Z_NOTES[self.refit])
        return Results(
            (table,),
            (self._summarise_violations(largest_size_rows), figure),
            data=describe_dataset(self.data, data),
        )

    def _summarise_violations(self, rows: Sequence[dict[str, Any]]) -> Finding:
        violated_count = sum(compute_p_value(abs(row["z"]), len(rows)) < SIGNIFICANCE_LEVEL for row in rows)
        worst, checked = rows[0], f"the {len(rows):,} totals" if len(rows) > 1 else "the one total"
        return Finding(
            f"On held-out rows, {self.classifier.label} significantly misses {violated_count or 'none'} of "
            f"{checked}.",
            section=self.label,
            caption=(
                f"The most significant difference is in {_format_total_name(worst)}: "
                f"{worst['test_observed']:,.1f} observed and {worst['test_predicted']:,.1f} predicted (z = "
                f"{worst['z']:.1f})."
            ),
        )


def fit_and_compute_totals(
    classifier: Classifier, data: Dataset, fold: Fold, predicates: tuple[Predicate, ...], refit: bool
) -> list[PredicateTotals]:
    return compute_totals(train(classifier, fold.take_training_data(data)), predicates, data, fold, refit)
