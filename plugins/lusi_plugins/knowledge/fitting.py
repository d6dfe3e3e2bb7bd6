"""Fit knowledge on top of a base model. `fit_knowledge` is the entry point of this package."""

from collections.abc import Iterable, Sequence
from functools import partial

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, limits
from lusi_engine.data import stack_rows, strip_texts
from lusi_engine.kinds import Knowledge
from lusi_plugins.knowledge.assessment import ConstraintAssessment
from lusi_plugins.knowledge.bag_totals import BagTotals, CrossTables, compute_cross_tables, fit_bag_totals
from lusi_plugins.knowledge.bounds import build_bounds, resolve_monotonic_signs
from lusi_plugins.knowledge.constraints import ConstraintSet, resolve_constraints
from lusi_plugins.knowledge.correction import PriorFeatureCurves
from lusi_plugins.knowledge.diagnostics import DiagnosticBuilder, KnowledgeDiagnostic, generate_notes
from lusi_plugins.knowledge.head import KnowledgeHead, chain_corrections, enforce_hard_constraints
from lusi_plugins.knowledge.links import Link, choose_classification_link, choose_regression_link
from lusi_plugins.knowledge.moments import (
    BasePredictor,
    LabelledSample,
    MomentEquations,
    PopulationSample,
    RefitFold,
    check_moment_consistency,
    find_usable_moments,
)
from lusi_plugins.knowledge.prior_scores import can_replace_labels, find_in_sample_scores, fit_without_labels
from lusi_plugins.knowledge.shift import detect_population_shift, fit_shift_correction

_MAX_GENERAL_MOMENTS = 3_000  # Bag totals do not count.


@attrs.frozen(eq=False)
class KnowledgeFit:
    """The result of `fit_knowledge`."""

    head: KnowledgeHead
    held_out_predictions: Array  # For each labelled row, from a fit that did not see it, or NaN.
    weights: Array  # Importance weights with which the labelled rows represent the population.
    diagnostics: tuple[KnowledgeDiagnostic, ...]
    notes: tuple[str, ...]
    # Whether the held-out predictions understate the gain, because no refits were used.
    is_conservative: bool
    cross_tables: CrossTables = attrs.Factory(dict)


def fit_knowledge(
    statements: Sequence[Knowledge],
    data: Dataset,
    predict_base: BasePredictor,
    held_out_predictions: Array,
    refits: Iterable[tuple[Array, BasePredictor]] = (),
    target_link: Link | None = None,
) -> KnowledgeFit:
    """Fit a `KnowledgeHead` that applies `statements` to the output of `predict_base`.

    `data` may have no labelled rows. `held_out_predictions` are the base model's leave-one-out or out-of-fold
    predictions for `data`, with NaN for a row that has none. Each item of `refits` is an array of row indices
    and the base model fitted without those rows. `refits` is consumed only if moment constraints need it.

    A `target_link` means that the base model was trained on another population, and is to be adapted to the
    population of `data` on that scale.
    """
    all_data = _stack_without_labels(data)
    constraints = resolve_constraints(statements, all_data)
    data = attrs.evolve(
        data, rows=all_data.rows.take(slice(len(data))), unlabelled=all_data.unlabelled, scales=None
    )
    if (bags := BagTotals.from_moments(constraints.moments, data)) is None:
        return _fit_constraints(
            constraints, data, all_data, predict_base, held_out_predictions, refits, target_link
        )

    correction, diagnostics = fit_bag_totals(bags, data, predict_base, held_out_predictions)
    fit = _fit_constraints(
        bags.remove_from_constraints(constraints),
        data,
        all_data,
        chain_corrections(predict_base, [correction]),
        correction.correct_predictions(data.rows, held_out_predictions),
        ((indices, chain_corrections(predict, [correction])) for indices, predict in refits),
        target_link,
        diagnostics,
    )
    head = attrs.evolve(fit.head, base_corrections=(correction, *fit.head.base_corrections))
    cross_tables = compute_cross_tables(
        data, partial(head.predict_rows, predict_base=predict_base), bags.column_index
    )
    return attrs.evolve(fit, head=head, cross_tables=cross_tables)


def _fit_constraints(
    constraints: ConstraintSet,
    data: Dataset,
    all_data: Dataset,
    predict_base: BasePredictor,
    held_out_predictions: Array,
    refits: Iterable[tuple[Array, BasePredictor]],
    target_link: Link | None,
    earlier_diagnostics: tuple[KnowledgeDiagnostic, ...] = (),
) -> KnowledgeFit:
    """Fit the moment constraints, prior features and hard constraints."""
    limits.check_count(
        "declared averages", len(constraints.moments), _MAX_GENERAL_MOMENTS, "Merge small groups."
    )
    output_count = held_out_predictions.shape[1]
    signs, sign_sources = resolve_monotonic_signs(
        constraints.monotonic_features, output_count, bool(constraints.rules)
    )
    bounds = build_bounds(constraints.rules, signs, sign_sources, output_count) if constraints.rules else None

    labelled = LabelledSample.from_dataset(data, held_out_predictions)
    link = target_link or _choose_link(data, predict_base, held_out_predictions)
    population = PopulationSample.from_dataset(
        data, labelled, predict_base, any(moment.fact.exact for moment in constraints.moments)
    )
    equations = MomentEquations.from_moments(
        constraints.moments, link, population.rows, population.weights, output_count
    )
    assessment = ConstraintAssessment.from_equations(
        equations.select_moments(find_usable_moments(equations, population, all_data)),
        population,
        labelled,
        is_base_from_sample=target_link is None,
    )
    equations, population, label_shift = assessment.equations, assessment.population, assessment.label_shift
    check_moment_consistency(equations, population, bounds, constraints)

    head = KnowledgeHead(strip_texts(all_data.rows.columns), link, label_shift.shift, bounds=bounds)
    predictions, folds = labelled.held_out_predictions, []
    factors = label_shift.weight_factors if label_shift.is_significant else np.ones(len(labelled))
    if target_link is None and detect_population_shift(assessment):
        assessment = attrs.evolve(assessment, is_population_shifted=True)
    in_sample_scores = find_in_sample_scores(constraints.prior_scores, labelled)
    if is_adapted := target_link is not None or assessment.is_population_shifted:
        correction, predictions, factors = fit_shift_correction(assessment)
        head = attrs.evolve(head, correction=correction)
    elif can_replace_labels(in_sample_scores, output_count):
        prior_curves = PriorFeatureCurves.from_constraints(constraints, link, all_data.rows, output_count)
        correction, predictions = fit_without_labels(assessment, prior_curves)
        head = attrs.evolve(head, correction=correction)
    elif equations.moments or constraints.monotonic_features or constraints.prior_scores:
        # Moments over unlabelled rows correct the base model's errors there, so they must correct a refit's
        # too.
        if equations.moments and not population.labelled_count:
            folds = [RefitFold.from_refit(*refit, labelled, population) for refit in refits]
        prior_curves = PriorFeatureCurves.from_constraints(constraints, link, all_data.rows, output_count)
        correction, correction_weight, predictions = assessment.fit_correction(
            prior_curves, bool(constraints.prior_scores), folds
        )
        head = attrs.evolve(head, correction=correction, correction_weight=correction_weight)
    constrained = enforce_hard_constraints(
        head, equations.select_moments(assessment.is_exact), signs, population, predict_base
    )
    if len(labelled):
        predictions = constrained.postprocess(labelled.rows, predictions)

    diagnostics = (
        earlier_diagnostics
        + DiagnosticBuilder(constraints, assessment, constrained.head, data, predict_base).build_diagnostics()
    )
    weight_factors = np.nan_to_num(labelled.expand_to_rows(factors), nan=1.0)
    notes = (
        *generate_notes(diagnostics, assessment, head.correction_weight),
        *constraints.notes,
        *(score.describe() for score in in_sample_scores),
    )
    is_conservative = bool(equations.moments) and not folds and not is_adapted
    return KnowledgeFit(
        constrained.head,
        labelled.expand_to_rows(predictions),
        data.weights * weight_factors,
        diagnostics,
        notes,
        is_conservative,
    )


def _stack_without_labels(data: Dataset) -> Dataset:
    """Return the labelled rows followed by the unlabelled rows, in one schema and with all labels zero."""
    rows = stack_rows([data.rows, data.unlabelled]) if data.unlabelled else data.rows
    if not len(rows):
        raise LusiError("`knowledge` requires at least one labelled or unlabelled row, got 0.")
    unlabelled_rows = rows.take(slice(len(data), None)) if data.unlabelled else None
    labels = np.zeros(len(rows), data.labels.dtype)
    return Dataset(
        rows,
        labels,
        data.classes,
        target=data.target,
        unlabelled=unlabelled_rows,
        unlabelled_weights=data.unlabelled_weights,
        all_levels=data.all_levels and not data.shards,
    )


def _choose_link(data: Dataset, predict_base: BasePredictor, held_out_predictions: Array) -> Link:
    if data.has_classes:
        return choose_classification_link(len(data.classes))
    if not len(data):
        raise LusiError(
            "`knowledge` for regression requires labelled rows to determine the target's scale, got 0."
        )
    has_prediction = ~np.isnan(held_out_predictions[:, 0])
    if not has_prediction.any():
        return choose_regression_link(data.labels, predict_base(data.rows)[:, 0], data.weights)
    return choose_regression_link(
        data.labels[has_prediction], held_out_predictions[has_prediction, 0], data.weights[has_prediction]
    )
