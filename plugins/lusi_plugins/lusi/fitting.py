"""One complete fit: plan and fit the members, weight them, fit the head, post-process, and record the result.

`fit_model` is the entry point.
"""

from collections.abc import Sequence
from functools import partial
from itertools import compress

import attrs
import numpy as np

from lusi_engine import Array, Dataset
from lusi_engine.component import format_key_path
from lusi_engine.kinds import expand_statements, find_class_indices
from lusi_engine.solving import UniqueSamples, merge_samples
from lusi_plugins.calibrations.calibrators import Softmax
from lusi_plugins.lusi import thresholds
from lusi_plugins.lusi.conformal import ConformalSets
from lusi_plugins.lusi.covariate_shift import add_shifted_score
from lusi_plugins.lusi.ensemble import (
    HeadFitter,
    fit_member_weights,
    predict_out_of_fold,
    select_scored_cases,
)
from lusi_plugins.lusi.exposure import find_exposure_index
from lusi_plugins.lusi.heads import (
    ClassificationHead,
    RegressionHead,
    TargetScaler,
    fit_classification_head,
    fit_regression_head,
)
from lusi_plugins.lusi.leakage import describe_target_leakage
from lusi_plugins.lusi.member import EnsembleMember
from lusi_plugins.lusi.model import EnsemblePredictor, FitState, FittedLUSI, OutOfFoldEstimates
from lusi_plugins.lusi.planning import FittedMember, check_solver, fit_members, get_loo_estimates
from lusi_plugins.lusi.postprocessing import (
    apply_knowledge,
    apply_knowledge_without_labels,
    build_cost_matrix,
    check_decision_rule,
    check_distillation,
    distil_model,
    fit_decision_rule,
    fit_from_knowledge_only,
    fit_regression_intervals,
    remove_row_data,
)
from lusi_plugins.lusi.rates import convert_to_rates, convert_to_totals
from lusi_plugins.lusi.record import (
    FitNote,
    FitRecord,
    MemberRecord,
    TrialRecord,
    compute_score,
    get_component_name,
)
from lusi_plugins.lusi.reduction import build_prediction_functions, project_noise_model
from lusi_plugins.lusi.request import FitRequest, ModelParameters
from lusi_plugins.lusi.text_members import describe_unused_texts, remove_uninformative_texts
from lusi_plugins.lusi.weak_supervision import WeakSupervision
from lusi_plugins.solvers.boosting import Trees


def build_record(
    members: Sequence[FittedMember], member_weights: Array, requests: Sequence[FitRequest], data: Dataset
) -> FitRecord:
    """Return the record of the chosen members and hyperparameters. `add_score` adds the scores."""
    member_records = tuple(
        MemberRecord(
            ", ".join(get_component_name(step).partition(".")[2] for step in entry.member.transforms),
            "none" if isinstance(entry.member.solver, Trees) else get_component_name(entry.member.kernel),
            get_component_name(entry.member.solver),
            len(entry.member.predicates),
            entry.fit.gamma,
            float(weight),
        )
        for entry, weight in zip(members, member_weights, strict=True)
    )
    tuning = tuple(
        TrialRecord(
            index, {format_key_path(key_path): value for key_path, value in trial.values.items()}, trial.score
        )
        for index, entry in enumerate(members)
        for trial in entry.trials
    )
    notes = [data.dependence.note] if data.dependence else []
    notes += [note for entry in members for note in entry.fit.notes]
    if all(request.transforms is None for request in requests):
        notes += describe_unused_texts([entry.member for entry in members], data.rows)
    notes += [
        f"{predicate.label} has `only_class`, which does not state that its rows are of that class. To "
        "state that, use knowledge.rule with `where`, `then` and `at_least`."
        for request in requests
        for predicate in request.predicates
        if predicate.only_class is not None and hasattr(predicate, "where")
    ]
    has_predicates = [bool(entry.predicates) for entry in member_records]
    if any(request.predicates for request in requests) and not all(has_predicates):
        notes.append(
            f"Members with predicates have {member_weights @ has_predicates:.0%} of the ensemble's weight, "
            "and the others have no predicates. To enforce the predicates in every member, set `solver`."
        )
    return FitRecord(member_records, tuning, {}, tuple(map(FitNote, dict.fromkeys(notes))))


def add_score(
    record: FitRecord,
    predictions: Array,
    held_out: UniqueSamples,
    scored_rows: int,
    total_rows: int,
    decisions: Array | None,
) -> FitRecord:
    """Return `record` with the cross-validation scores, and notes on target leakage and outliers."""
    losses, score = compute_score(predictions, held_out, scored_rows, total_rows, decisions)
    metric, power = ("error", 1) if held_out.data.has_classes else ("rmse", 2)
    loss_ratio = (losses[metric] / score.baseline[metric]) ** power if score.baseline[metric] else 1.0
    warnings = describe_target_leakage(held_out.data, loss_ratio), _describe_target_outliers(held_out.data)
    notes = (*record.notes, *(FitNote(warning) for warning in warnings if warning))
    return attrs.evolve(record, losses=losses, score=score, notes=notes)


def _describe_target_outliers(data: Dataset) -> str | None:
    if not isinstance(data.scales, TargetScaler) or data.scales.bounds is None:
        return None
    return (
        "One value of the target is an extreme outlier, possibly a typing error. For fitting, it was "
        "clipped to between {:.4g} and {:.4g}. If it is real, set compress = false."
    ).format(*data.scales.bounds)


@attrs.frozen(eq=False)
class EnsembleFit:
    """The fitted members, their weights, and the model before post-processing."""

    members: tuple[EnsembleMember, ...]
    weights: Array  # Zero for a pruned member.
    model: FittedLUSI
    state: FitState | None  # None if the fit has no leave-one-out estimates.


def fit_ensemble(
    requests: Sequence[FitRequest],
    weights: Sequence[float] | None,
    parameters: ModelParameters,
    data: Dataset,
    cases: UniqueSamples,
    case_of_row: Array,
    every_row: bool,
) -> EnsembleFit:
    """Fit the members, their weights unless `weights` is provided, and the head."""
    is_calibrated = parameters.calibration is None or parameters.calibration.requires_fit
    fitted_members = fit_members(
        requests,
        cases,
        is_calibrated,
        weights is None,
        every_row
        or (
            not is_calibrated
            and bool(parameters.knowledge or parameters.has_decision_rule or parameters.compact)
        ),
    )

    member_weights = (
        fit_member_weights(get_loo_estimates(fitted_members), cases)
        if weights is None
        else np.array(weights, float)
    )
    members, positive_weights = (
        list(compress(fitted_members, member_weights)),
        member_weights[member_weights > 0],
    )
    normalised_weights = positive_weights / positive_weights.sum()

    # Up to here, classes are ordered by their rows, so that rounding does not depend on the class names.
    class_order = find_class_indices(data.classes, cases.data.classes) if data.has_classes else None
    model = FittedLUSI(
        _build_predictor(members, normalised_weights, cases, class_order, parameters),
        build_record(members, normalised_weights, requests, data),
        parameters,
        exposure_index=find_exposure_index(parameters.exposure, data),
    )
    state = None
    if members[0].fit.loo is not None:
        state = _fit_ensemble_head(
            model, parameters, fitted_members, member_weights, weights is None, cases, data, case_of_row
        )
    return EnsembleFit(
        tuple(fitted_member.member for fitted_member in fitted_members),
        member_weights,
        state.fitted if state else model,
        state,
    )


def refit_without_fold(
    members: Sequence[EnsembleMember],
    weights: Sequence[float] | None,
    parameters: ModelParameters,
    data: Dataset,
    cases: UniqueSamples,
    fold: Array,
) -> FittedLUSI:
    """Return the model before post-processing, refitted without the cases in `fold`."""
    train_cases = cases.exclude_samples(fold)
    requests = [FitRequest(**attrs.asdict(member, recurse=False)) for member in members]
    parameters = attrs.evolve(parameters, synthetic_centres=False)  # This model is not kept.
    return fit_ensemble(
        requests, weights, parameters, data, train_cases, np.arange(len(train_cases)), False
    ).model


def _fit_ensemble_head(
    model: FittedLUSI,
    parameters: ModelParameters,
    members: Sequence[FittedMember],
    member_weights: Array,
    refit_weights: bool,
    cases: UniqueSamples,
    data: Dataset,
    case_of_row: Array,
) -> FitState:
    """Fit the head to the ensemble's leave-one-out estimates, and compute out-of-fold predictions."""
    estimates, _, indices = select_scored_cases(get_loo_estimates(members), cases)
    if data.has_classes:
        estimates = estimates[:, :, find_class_indices(data.classes, cases.data.classes)]
        labels = find_class_indices(cases.data.classes, data.classes)[cases.data.labels]
        cases = attrs.evolve(cases, data=attrs.evolve(cases.data, labels=labels, classes=data.classes))
    held_out, ensemble_estimates = (
        cases.take(indices),
        np.tensordot(member_weights / member_weights.sum(), estimates, 1),
    )
    head_fitter = _make_head_fitter(
        parameters, next(compress(members, member_weights)), cases, len(held_out) == cases.data.total_rows
    )
    head = head_fitter(ensemble_estimates, held_out)
    out_of_fold = OutOfFoldEstimates.from_cases(
        head.compute_estimates(ensemble_estimates),
        head.compute_predictions(ensemble_estimates, held_out.data.rows),
        indices,
        case_of_row,
    )
    assert isinstance(model.predictor, EnsemblePredictor)
    model = attrs.evolve(model, predictor=attrs.evolve(model.predictor, head=head), out_of_fold=out_of_fold)
    return FitState(
        model,
        cases,
        indices,
        predict_out_of_fold(estimates, held_out, None if refit_weights else member_weights, head_fitter),
    )


def _build_predictor(
    members: Sequence[FittedMember],
    normalised_weights: Array,
    cases: UniqueSamples,
    class_order: Array | None,
    parameters: ModelParameters,
) -> EnsemblePredictor:
    """Return the predictor of `members`, with an unfitted head."""
    parts = build_prediction_functions(members, normalised_weights, cases, bool(parameters.synthetic_centres))
    counts, functions = list(map(len, parts)), tuple(part for member_parts in parts for part in member_parts)
    if class_order is not None:
        functions = tuple(function.permute_classes(class_order) for function in functions)
    head = (
        ClassificationHead(parameters.calibration, parameters.calibration)
        if parameters.calibration
        else RegressionHead(TargetScaler(0.0, 1.0))
    )
    return EnsemblePredictor(
        functions,
        tuple(np.repeat(normalised_weights / counts, counts).tolist()),
        head,
        members[0].member.device,
    )


def _make_head_fitter(
    parameters: ModelParameters, first_member: FittedMember, cases: UniqueSamples, all_scored: bool
) -> HeadFitter:
    if parameters.calibration is None:
        assert isinstance(cases.data.scales, TargetScaler)
        return partial(fit_regression_head, cases.data.scales)
    # Matching a group's class counts on a subset of its rows would fit noise.
    return partial(
        fit_classification_head,
        parameters.calibration,
        first_member.exact_invariants if all_scored else (),
        cases.row_weight,
    )


@attrs.frozen(eq=False)
class ResolvedFit:
    """The fitted model, and the members and weights that reproduce it."""

    members: tuple[EnsembleMember, ...]
    weights: tuple[float, ...] | None
    fitted: FittedLUSI  # Its `settings` contain only the model-level parameters.


def fit_model(
    requests: Sequence[FitRequest],
    weights: Sequence[float] | None,
    parameters: ModelParameters,
    data: Dataset,
    every_row: bool,
) -> ResolvedFit:
    """Run every stage of a fit. With `every_row`, compute a leave-one-out estimate for every row."""
    parameters = _resolve_defaults(parameters, requests, data)
    requests = [attrs.evolve(request, synthetic_centres=parameters.synthetic_centres) for request in requests]
    check_decision_rule(parameters, data)
    weak, input_data = WeakSupervision.from_parameters(requests, parameters, data), data
    statements = tuple(statement for statement in parameters.knowledge if not statement.is_weak)
    if parameters.compact:
        check_distillation(requests, data)
    if data.has_classes and len(np.unique(data.labels)) < 2:
        costs = None if parameters.costs is None else build_cost_matrix(parameters.costs, data)
        model = (
            apply_knowledge_without_labels(weak.fit_without_labels(parameters), statements, weak.feature_data)
            if weak
            else fit_from_knowledge_only(parameters, data)
        )
        return ResolvedFit((), (), attrs.evolve(model, costs=costs))
    data = weak.feature_data.drop_unlabelled_classes() if weak else data
    cases, case_of_row = _prepare_cases(requests, parameters, data)
    ensemble_fit = fit_ensemble(requests, weights, parameters, data, cases, case_of_row, every_row)
    model, members = ensemble_fit.model, list(compress(ensemble_fit.members, ensemble_fit.weights))
    if ensemble_fit.state is not None:
        state = weak.apply_to_state(ensemble_fit.state, case_of_row) if weak else ensemble_fit.state
        # Class weights shape the fit. Scores, coverage and knowledge describe the population.
        state = attrs.evolve(state, cases=state.cases.remove_class_weights())
        if parameters.compact:
            refit_without = partial(
                refit_without_fold, ensemble_fit.members, weights, parameters, data, cases
            )
            state = distil_model(state, parameters, case_of_row, refit_without)
        state = convert_to_totals(state, cases, data.unlabelled)
        if statements:
            member_weights = ensemble_fit.weights[ensemble_fit.weights > 0].tolist()
            refit_without = partial(refit_without_fold, members, member_weights, parameters, data, cases)
            state = apply_knowledge(state, statements, None if parameters.compact or weak else refit_without)
        model = _fit_outputs_and_score(state, parameters, members[0], data.total_rows)
        model = project_noise_model(model) if parameters.synthetic_centres else model
        model = add_shifted_score(model, state, data)

    has_all_estimates = every_row or (
        model.out_of_fold is not None and len(model.out_of_fold.estimates) == len(cases)
    )
    if parameters.compact:
        model = remove_row_data(model)
    elif not (
        has_all_estimates
        or (len(cases) > thresholds.MAX_EXACT_ROWS and any(member.solver.streams for member in members))
    ):
        model = attrs.evolve(model, data=input_data.take(np.arange(len(data))))
    # Post-processing depends on the weighting of all members, pruned or not.
    if weights is None and not parameters.has_no_fitted_postprocessing:
        return ResolvedFit(ensemble_fit.members, None, model)
    return ResolvedFit(tuple(members), tuple(ensemble_fit.weights[ensemble_fit.weights > 0].tolist()), model)


def _fit_outputs_and_score(
    state: FitState, parameters: ModelParameters, first_member: EnsembleMember, total_rows: int
) -> FittedLUSI:
    """Fit the intervals or prediction sets and the decision rule, then score the result."""
    if not state.cases.data.has_classes:
        state = fit_regression_intervals(state, first_member)
    else:
        state = state.update_model(
            conformal_sets=ConformalSets.from_probabilities(state.predictions, state.held_out_cases)
        )
    decisions = None
    if parameters.has_decision_rule:
        state = fit_decision_rule(state, parameters)
        decisions = state.fitted.decisions(state.predictions)
    assert state.fitted.out_of_fold is not None
    out_of_fold = attrs.evolve(state.fitted.out_of_fold, predictions=state.predictions)
    record = add_score(
        state.fitted.record,
        state.predictions,
        state.held_out_cases,
        out_of_fold.row_count,
        total_rows,
        decisions,
    )
    return attrs.evolve(state.fitted, record=record, out_of_fold=out_of_fold)


def _resolve_defaults(
    parameters: ModelParameters, requests: Sequence[FitRequest], data: Dataset
) -> ModelParameters:
    """Return `parameters` with the knowledge expanded, and the defaults that depend on other settings."""
    parameters = attrs.evolve(parameters, knowledge=expand_statements(parameters.knowledge))
    has_explicit_model = any(request.kernel or request.norm_bound or request.solver for request in requests)
    if parameters.synthetic_centres is None:
        parameters = attrs.evolve(
            parameters, synthetic_centres=not (has_explicit_model or parameters.compact)
        )
    if data.has_classes:
        return attrs.evolve(parameters, calibration=parameters.calibration or Softmax())
    return attrs.evolve(
        parameters, compress=not has_explicit_model if parameters.compress is None else parameters.compress
    )


def _prepare_cases(
    requests: Sequence[FitRequest], parameters: ModelParameters, data: Dataset
) -> tuple[UniqueSamples, Array]:
    """Return the training rows with duplicates merged, and the case index of each row."""
    data = remove_uninformative_texts(requests, parameters, data)
    cases, case_of_row = merge_samples(data, reorder_classes=True)
    for request in requests:
        check_solver(request, cases)
    if (exposure_index := find_exposure_index(parameters.exposure, data)) is not None:
        cases = convert_to_rates(cases, exposure_index)
    if not data.has_classes:
        cases = attrs.evolve(
            cases,
            data=TargetScaler.from_dataset(cases.data, bool(parameters.compress)).attach_to_dataset(
                cases.data
            ),
        )
    can_stream = all(not request.solver or request.solver.streams for request in requests)
    if can_stream and cases.distinct_row_count > thresholds.MAX_IN_MEMORY_FEATURE_ROWS:
        cases = cases.move_to_shards(thresholds.MAX_IN_MEMORY_FEATURE_ROWS)
    return cases, case_of_row
