"""The steps that follow the head: interval widths, the decision rule, distillation and prior knowledge.

Each is fitted to out-of-fold predictions. Every decision rule is a cost matrix, true class by predicted
class.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from lusi_engine import Array, Column, Dataset, LusiError, Rows
from lusi_engine.data import stack_rows
from lusi_engine.fitting import TransformChain
from lusi_engine.kinds import Knowledge
from lusi_engine.parsing import MIN_ANONYMOUS_ROWS, drop_rare_levels, merge_rare_levels
from lusi_engine.progress import track_progress
from lusi_engine.solving import DecisionFunction, UniqueSamples, compute_effective_size
from lusi_plugins.distillation.features import TrainingDataSummary, fit_student_transforms
from lusi_plugins.distillation.student import StudentNetwork
from lusi_plugins.distillation.training import SyntheticRowGenerator, fit_noise_model, train_student
from lusi_plugins.kernels.standard import RBF, Linear
from lusi_plugins.knowledge.fitting import KnowledgeFit, fit_knowledge
from lusi_plugins.knowledge.moments import BasePredictor, subsample_indices
from lusi_plugins.lusi import thresholds
from lusi_plugins.lusi.conformal import EmpiricalDistribution
from lusi_plugins.lusi.extrapolation import TrainingRange
from lusi_plugins.lusi.heads import TargetScaler
from lusi_plugins.lusi.intervals import fit_interval_model
from lusi_plugins.lusi.member import EnsembleMember, precompute_linear_weights
from lusi_plugins.lusi.model import (
    EnsemblePredictor,
    FitState,
    FittedLUSI,
    OutOfFoldEstimates,
    TransientArray,
    UniformPredictor,
)
from lusi_plugins.lusi.record import FitNote, FitRecord, compute_score
from lusi_plugins.lusi.request import Costs, FitRequest, ModelParameters
from lusi_plugins.lusi.training import MemberTrainer
from lusi_plugins.solvers.exact import Constrained
from lusi_plugins.text.transforms import ProjectionTransform
from lusi_plugins.transforms.scaling import Normalise

_NOISE_GAMMA = 3.0

_THRESHOLD_TOLERANCE = 1e-9  # A probability equal to the threshold is predicted positive.
_PRECISION_MARGIN = 0.5  # In standard errors. The lowest threshold that passes has an optimistic precision.

_MIN_SCORED_ROWS = 1500  # Folds are scored until they contain this many rows.
_MIN_SCORED_ROWS_PER_CLASS = 100  # Also required if a threshold or a cost matrix depends on the scores.
_MAX_SEED_ROWS = 20_000  # Applies separately to the labelled and to the unlabelled rows.

RefitFunction = Callable[[Array], FittedLUSI]  # Refits the model without the cases of one fold.


def fit_regression_intervals(state: FitState, first_member: EnsembleMember) -> FitState:
    """Fit the interval model. Its noise model uses the inputs of the student, or else of `first_member`."""
    predictor, data = state.fitted.predictor, state.cases.data
    assert isinstance(data.scales, TargetScaler)

    def fit_noise(
        held_out: UniqueSamples, log_residuals: Array
    ) -> tuple[DecisionFunction | StudentNetwork, Array]:
        if not isinstance(predictor, StudentNetwork):
            return _fit_kernel_noise_model(first_member, held_out, log_residuals)
        counts = held_out.data.weights / held_out.row_weight
        return fit_noise_model(predictor.encoder, held_out.data.rows, counts, log_residuals)

    interval_model = fit_interval_model(
        state.predictions,
        state.held_out_cases,
        fit_noise,
        data.scales.support,
        TrainingRange.from_rows(data.rows, state.fitted.exposure_index),
    )
    return state.update_model(interval_model=interval_model)


def _fit_kernel_noise_model(
    model: EnsembleMember, held_out: UniqueSamples, log_residuals: Array
) -> tuple[DecisionFunction, Array]:
    """Return a kernel regression of `log_residuals`, and its out-of-fold estimate per case."""
    data, noise_estimates = held_out.data, np.zeros(len(held_out))
    unsupervised_count = next(
        (index for index, step in enumerate(model.transforms) if step.supervised), len(model.transforms)
    )
    # The first step may be the one that makes the rows numeric.
    steps = model.transforms[: max(unsupervised_count, 1)]
    member = EnsembleMember(
        (*steps, Normalise()), RBF(1.0), Constrained(), _NOISE_GAMMA * held_out.row_weight
    )
    # On text features, only a linear function is small.
    if steps and isinstance(steps[-1], ProjectionTransform):
        member = attrs.evolve(member, transforms=steps, kernel=Linear())
    sample = held_out.select_subsample(thresholds.NOISE_SAMPLE_ROWS)
    residual_cases = attrs.evolve(held_out, data=attrs.evolve(data, labels=log_residuals, scales=None))
    fit, other_indices = (
        MemberTrainer(residual_cases.take(sample)).fit_member(member, 0),
        np.delete(np.arange(len(held_out)), sample),
    )
    (function,) = precompute_linear_weights(fit.functions[0])
    noise_estimates[sample] = np.asarray(fit.loo)[:, 0]
    noise_estimates[other_indices] = function.compute_estimates(data.rows.take(other_indices))[:, 0]
    return function, noise_estimates


def check_decision_rule(parameters: ModelParameters, data: Dataset) -> None:
    """Raise before fitting if `costs`, `min_recall` or `min_precision` is invalid for `data`."""
    if parameters.costs is not None:
        build_cost_matrix(parameters.costs, data)
    elif parameters.has_decision_rule:
        _get_positive_class(parameters, data)


def fit_decision_rule(state: FitState, parameters: ModelParameters) -> FitState:
    """Set the cost matrix from `costs`, or from the threshold that meets `min_recall` or `min_precision`."""
    held_out = state.held_out_cases
    if parameters.costs is not None:
        costs = build_cost_matrix(parameters.costs, held_out.data)
        description = _describe_costs(costs, state.predictions, held_out.data)
    else:
        positive = _get_positive_class(parameters, state.cases.data)
        probabilities, is_positive = state.predictions[:, positive], held_out.data.labels == positive
        if parameters.min_recall is not None:
            threshold = EmpiricalDistribution.from_values(
                probabilities[is_positive], held_out.take(np.flatnonzero(is_positive))
            ).compute_quantile(1 - parameters.min_recall, 0)
        else:
            threshold = _find_precision_threshold(
                parameters.min_precision or 0, probabilities, is_positive, held_out
            )
        threshold -= _THRESHOLD_TOLERANCE
        costs = np.zeros((2, 2))
        costs[positive, 1 - positive], costs[1 - positive, positive] = 1 - threshold, threshold
        description = _describe_threshold(
            str(held_out.data.classes[positive]), threshold, probabilities, is_positive, held_out.data.weights
        )
    return state.update_model(costs=costs).update_record(decision=description)


def build_cost_matrix(costs: Costs, data: Dataset) -> Array:
    """Return the cost matrix.

    Unspecified entries are 0 for a correct prediction and 1 for an incorrect one.
    """
    class_count = len(data.classes)
    matrix = 1 - np.eye(class_count)
    if isinstance(costs, Mapping):
        for true_class, cost in costs.items():
            row = data.get_class_index(true_class)
            if isinstance(cost, Mapping):
                matrix[row, [data.get_class_index(predicted) for predicted in cost]] = list(cost.values())
            else:
                matrix[row] *= cost
    elif [len(row) for row in costs] == [class_count] * class_count:
        matrix[:] = costs
    else:
        names = ", ".join(map(str, data.classes[:10]))
        raise LusiError(
            f"`costs` as a matrix needs {class_count} rows of {class_count}, for the classes in this order: "
            f"{names}."
        )
    if not np.isfinite(matrix).all() or (matrix.diagonal()[:, None] > matrix).any():
        raise LusiError(
            "`costs` must be finite, and no incorrect prediction may cost less than the correct one."
        )
    return matrix


def _get_positive_class(parameters: ModelParameters, data: Dataset) -> int:
    """Return the index of the class `positive`, by default the minority class."""
    if len(data.classes) != 2:
        raise LusiError(
            f"`min_recall` and `min_precision` require two classes, got {len(data.classes)}. Use `costs`."
        )
    class_weights = np.bincount(data.labels, data.weights, 2)
    if not class_weights.all():
        raise LusiError(
            "`min_recall` and `min_precision` require labelled rows of both classes. Use `costs`."
        )
    if parameters.positive is not None:
        return data.get_class_index(parameters.positive)
    return int(class_weights[1] <= class_weights[0])


def _find_precision_threshold(
    min_precision: float, probabilities: Array, is_positive: Array, held_out: UniqueSamples
) -> float:
    """Return the lowest threshold whose out-of-fold precision reaches `min_precision` with a margin."""
    negated_thresholds, indices = np.unique(-probabilities, return_inverse=True)
    counts = (
        held_out.data.weights
        / held_out.data.weights.sum()
        * compute_effective_size(held_out.data.weights, held_out.observations)
    )
    predicted_positives, true_positives = (
        np.cumsum(np.bincount(indices, weights)) for weights in (counts, counts * is_positive)
    )
    precision = true_positives / (predicted_positives + 1) - _PRECISION_MARGIN * np.sqrt(
        min_precision * (1 - min_precision) / predicted_positives
    )
    if not (passing := np.flatnonzero(precision >= min_precision)).size:
        max_precision = max(0.0, float(np.floor(100 * precision.max())) / 100)
        raise LusiError(
            f"No threshold gives a cross-validated precision of {min_precision:g}: the maximum is about "
            f"{max_precision:g}. Lower `min_precision`, or label more rows."
        )
    return float(-negated_thresholds[passing[-1]])


def _describe_costs(costs: Array, probabilities: Array, data: Dataset) -> str:
    normalised_weights = data.weights / data.weights.sum()
    min_cost_classes, argmax_classes = (probabilities @ costs).argmin(axis=1), probabilities.argmax(axis=1)
    rule_cost, argmax_cost = (
        normalised_weights @ costs[data.labels, predicted] for predicted in (min_cost_classes, argmax_classes)
    )
    constant_cost = (normalised_weights @ costs[data.labels]).min()
    return (
        "It predicts the class of lowest expected cost. The cross-validated cost per row is "
        f"{rule_cost:.4g}, against {argmax_cost:.4g} for the most probable class and {constant_cost:.4g} for "
        "the best constant prediction."
    )


def _describe_threshold(
    class_name: str, threshold: float, probabilities: Array, is_positive: Array, weights: Array
) -> str:
    positive_weights = weights * (probabilities >= threshold)
    true_positives = positive_weights @ is_positive
    positive_rate = positive_weights.sum() / weights.sum()
    recall, precision = true_positives / (weights @ is_positive), true_positives / positive_weights.sum()
    return (
        f"It predicts {class_name!r} from a probability of {max(threshold, 0):.3g}. In cross-validation, "
        f"that flags {positive_rate:.0%} of the rows, with recall {recall:.0%} and precision {precision:.0%}."
    )


def check_distillation(requests: Sequence[FitRequest], data: Dataset) -> None:
    """Raise before fitting if a distilled model cannot learn the data or cannot conceal its rows."""
    if any(column.kind == "sparse" for column in data.rows.columns):
        raise LusiError(
            "`compact` does not support a wide sparse matrix. Pass the raw texts or a dense table, or "
            "unset `compact`."
        )
    if any(request.embed for request in requests):
        raise LusiError("`compact` cannot distil a pretrained embedding model. Unset `embed` or `compact`.")
    if len(_stack_all_rows(data)) < MIN_ANONYMOUS_ROWS:
        raise LusiError(
            f"`compact` requires at least {MIN_ANONYMOUS_ROWS} rows so that no single row is identifiable, "
            f"got {len(_stack_all_rows(data))}. Add rows, or unset `compact`."
        )


def compute_shareable_columns(parameters: ModelParameters, data: Dataset) -> tuple[Column, ...]:
    """Return the input columns without their rare categories, except those that `knowledge` names."""
    named_levels = [
        text for statement in parameters.knowledge for text in _iterate_strings(attrs.asdict(statement))
    ]
    return drop_rare_levels(_stack_all_rows(data), named_levels)


def convert_to_columns(data: Dataset, columns: tuple[Column, ...]) -> Dataset:
    """Return `data` with the categories that are not in `columns` merged into one."""
    unlabelled = data.unlabelled and merge_rare_levels(data.unlabelled, columns)
    return attrs.evolve(data, rows=merge_rare_levels(data.rows, columns), unlabelled=unlabelled)


def distil_model(
    state: FitState,
    parameters: ModelParameters,
    case_of_row: Array,
    refit_without: RefitFunction,
) -> FitState:
    """Replace the predictor with a student network, scored on rows that its teacher was not trained on.

    `refit_without` refits the full model without a fold. The full model's own leave-one-out predictions
    cannot score a student, because its teacher was trained on every label.
    """
    cases, data = state.cases, _expand_observations(state.cases)
    columns = compute_shareable_columns(parameters, data)
    student_cases = attrs.evolve(cases, data=convert_to_columns(cases.data, columns))
    steps = fit_student_transforms(
        student_cases.data, [step.transform for step in _get_first_chain(state.fitted).steps]
    )
    summary = TrainingDataSummary.from_rows(merge_rare_levels(_stack_all_rows(data), columns), steps)
    teacher_predictions, student_predictions = np.zeros((2, len(cases), state.predictions.shape[1]))
    folds = _select_scoring_folds(cases, parameters.has_decision_rule)
    for fold in track_progress(folds, "Scoring the compact model", len(folds)):
        teacher = refit_without(fold)
        student = _fit_student(teacher, cases.exclude_samples(fold).data, summary, columns)
        teacher_predictions[fold] = teacher.predictions(cases.data.rows.take(fold))
        student_predictions[fold] = student.compute_predictions(student_cases.data.rows.take(fold))
    indices = np.sort(np.concatenate(folds))
    teacher_predictions, student_predictions, held_out = (
        teacher_predictions[indices],
        student_predictions[indices],
        student_cases.take(indices),
    )
    student = _fit_student(state.fitted, cases.data, summary, columns)
    # Rounding could violate monotonicity.
    student = attrs.evolve(student, force_float64=bool(parameters.knowledge))
    out_of_fold = OutOfFoldEstimates.from_cases(
        student_predictions, student_predictions, indices, case_of_row
    )
    model = attrs.evolve(state.fitted, predictor=student, columns=columns, out_of_fold=out_of_fold)
    losses = {
        "full": compute_score(teacher_predictions, held_out, 0, 0)[0],
        "compact": compute_score(student_predictions, held_out, 0, 0)[0],
    }
    return FitState(model, student_cases, indices, student_predictions).update_record(compact=losses)


def remove_row_data(model: FittedLUSI) -> FittedLUSI:
    """Return `model` without row-level data: leave-one-out predictions and per-statement label statistics."""
    diagnostics = tuple(attrs.evolve(diagnostic, labelled=None) for diagnostic in model.record.knowledge)
    record, predictions = (
        attrs.evolve(model.record, knowledge=diagnostics),
        model.get_out_of_fold_predictions(),
    )
    return attrs.evolve(
        model, out_of_fold=None, record=record, scored_predictions=TransientArray(predictions)
    )


def _expand_observations(cases: UniqueSamples) -> Dataset:
    """Return one row per independent observation, so that duplicates and weights make no row look common."""
    max_repeats = max(MIN_ANONYMOUS_ROWS, _MAX_SEED_ROWS // len(cases))
    return cases.data.take(
        np.arange(len(cases)).repeat(np.rint(cases.observations).clip(1, max_repeats).astype(np.intp))
    )


def _select_scoring_folds(cases: UniqueSamples, has_decision_rule: bool) -> list[Array]:
    """Return the first cross-validation folds that contain enough rows to score a student."""
    folds, data = cases.split_folds(thresholds.FOLD_COUNT), cases.data
    if len(folds) < 2:
        raise LusiError(
            f"`compact` requires at least 2 cross-validation folds, got {len(folds)}. Add distinct rows or "
            "groups, or unset `compact`."
        )
    for fold_count in range(1, len(folds)):
        scored = np.concatenate(folds[:fold_count])
        class_counts = (
            np.bincount(data.labels[scored], minlength=len(data.classes)) if has_decision_rule else None
        )
        if len(scored) >= _MIN_SCORED_ROWS and (
            class_counts is None or class_counts.min() >= _MIN_SCORED_ROWS_PER_CLASS
        ):
            return folds[:fold_count]
    return folds


def _fit_student(
    teacher: FittedLUSI, data: Dataset, summary: TrainingDataSummary, columns: tuple[Column, ...]
) -> StudentNetwork:
    """Distil `teacher`.

    Neighbours are found in the feature space of its first member, which weights the columns.
    """
    seeds = data.take(subsample_indices(len(data), _MAX_SEED_ROWS))
    rows = _stack_all_rows(seeds)
    weights = np.append(seeds.weights, np.full(len(rows) - len(seeds), seeds.weights.mean()))
    generator = SyntheticRowGenerator.from_rows(rows, _get_first_chain(teacher).apply(rows).values)
    return train_student(
        teacher.predictions, generator, weights, summary, partial(merge_rare_levels, columns=columns)
    )


def _get_first_chain(model: FittedLUSI) -> TransformChain:
    assert isinstance(model.predictor, EnsemblePredictor)
    return model.predictor.functions[0].chain


def _stack_all_rows(data: Dataset) -> Rows:
    """Return the labelled rows followed by a subsample of the unlabelled rows."""
    unlabelled = data.unlabelled
    return (
        stack_rows([data.rows, unlabelled.take(subsample_indices(len(unlabelled), _MAX_SEED_ROWS))])
        if unlabelled
        else data.rows
    )


def _iterate_strings(value: Any) -> Iterator[str]:
    """Yield every key and scalar of a nested mapping or sequence, as a string."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _iterate_strings(item)
    else:
        yield str(value)


def apply_knowledge(
    state: FitState, statements: tuple[Knowledge, ...], refit_without: RefitFunction | None
) -> FitState:
    """Correct the model with `statements`. Population rates may reweight the cases, and so the score."""
    cases = state.cases
    out_of_fold = np.full((len(cases), state.predictions.shape[1]), np.nan)
    out_of_fold[state.held_out_indices] = state.predictions
    knowledge_fit = fit_knowledge(
        statements,
        cases.data,
        state.fitted.predictions,
        out_of_fold,
        _iterate_fold_refits(state, refit_without),
    )
    weight_factors = knowledge_fit.weights / cases.data.weights
    cases = attrs.evolve(
        cases,
        data=attrs.evolve(cases.data, weights=knowledge_fit.weights),
        held_out_weights=cases.held_out_weights * weight_factors,
    )
    result = FitState(
        _attach_knowledge(state.fitted, knowledge_fit),
        cases,
        state.held_out_indices,
        knowledge_fit.held_out_predictions[state.held_out_indices],
    )
    gain = _describe_knowledge_gain(result, state.predictions, knowledge_fit.is_conservative)
    return result.add_notes(FitNote(gain, "knowledge"))


def fit_from_knowledge_only(parameters: ModelParameters, data: Dataset) -> FittedLUSI:
    """Fit a model without two labelled classes: the knowledge corrects uniform probabilities."""
    columns = compute_shareable_columns(parameters, data) if parameters.compact else None
    data = convert_to_columns(data, columns) if columns else data
    base = UniformPredictor(len(data.classes))
    note = "Fewer than two classes have labelled rows, so the model uses only the knowledge and has no score."
    model = FittedLUSI(
        base, FitRecord((), (), {}, (FitNote(note, "knowledge"),)), parameters, columns=columns
    )
    return apply_knowledge_without_labels(model, parameters.knowledge, data)


def apply_knowledge_without_labels(
    model: FittedLUSI, statements: tuple[Knowledge, ...], data: Dataset
) -> FittedLUSI:
    """Correct a model that has no out-of-fold predictions with `statements`, if there are any."""
    if not statements:
        return model
    predict_base = model.predictor.compute_predictions
    return _attach_knowledge(model, fit_knowledge(statements, data, predict_base, predict_base(data.rows)))


def _iterate_fold_refits(
    state: FitState, refit_without: RefitFunction | None
) -> Iterator[tuple[Array, BasePredictor]]:
    """Yield each fold and a predictor fitted without it.

    Skipped on large data: slow, and knowledge matters less.
    """
    cases = state.cases
    if refit_without is None or not len(state.held_out_indices) == len(cases) <= thresholds.TINY_TABLE_ROWS:
        return
    # Otherwise there are too few groups.
    if len(folds := cases.split_folds(thresholds.FOLD_COUNT)) == thresholds.FOLD_COUNT:
        yield from ((fold, refit_without(fold).predictions) for fold in folds)


def _attach_knowledge(model: FittedLUSI, knowledge_fit: KnowledgeFit) -> FittedLUSI:
    overview, *warnings = knowledge_fit.notes  # Warnings are general, so a report shows them first.
    notes = (*model.record.notes, FitNote(overview, "knowledge"), *map(FitNote, warnings))
    record = attrs.evolve(
        model.record,
        notes=notes,
        knowledge=knowledge_fit.diagnostics,
        cross_tables=knowledge_fit.cross_tables,
    )
    return attrs.evolve(model, knowledge=knowledge_fit.head, record=record)


def _describe_knowledge_gain(state: FitState, base_predictions: Array, is_conservative: bool) -> str:
    metric, metric_label = ("log_loss", "log loss") if state.cases.data.has_classes else ("rmse", "RMSE")
    before, after = (
        compute_score(predictions, state.held_out_cases, 0, 0)[0][metric]
        for predictions in (base_predictions, state.predictions)
    )
    caveat = " The second figure is conservative. evaluate.ablation measures the gain by refitting."
    description = (
        f"The cross-validated {metric_label} is {before:.4g} without the knowledge, and {after:.4g} with it."
    )
    return description + caveat * is_conservative
