"""The last stage of a model with knowledge, and the enforcement of its hard constraints.

Hard constraints (exact moments, monotonic constraints and bounds) hold regardless of the labelled rows.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import attrs
import numpy as np

from lusi_engine import Array, Column, LusiError, Rows
from lusi_engine.linalg import make_slices
from lusi_plugins.knowledge.bounds import MonotonicSigns, PredictionBounds
from lusi_plugins.knowledge.constraints import MomentFunction, evaluate_functions
from lusi_plugins.knowledge.correction import ScoreCorrection
from lusi_plugins.knowledge.links import Link
from lusi_plugins.knowledge.moments import BasePredictor, MomentEquations, PopulationSample
from lusi_plugins.knowledge.monotone import (
    MonotonicArchitecture,
    MonotonicModel,
    build_class_grouping,
    fit_monotonic_network,
    fit_tails,
    sample_distillation_rows,
    update_output_layer,
)

_MAX_BATCH_CELLS = 2**22  # Rows times features in one batch.

_TILT_PENALTY = 1e-3  # Keeps the tilt finite where a declared rate is 0.
# Errors in a rate, or in units of φ times the regression noise.
_CONVERGENCE_TOLERANCE = 1e-6
_MAX_EXACT_ERROR = 5e-3
_MAX_ITERATIONS, _ANDERSON_MEMORY, _MAX_STEP = 60, 6, 2.0


class BaseCorrection(Protocol):
    """A fitted step that changes the base model's predictions before the other knowledge is applied."""

    def correct_predictions(self, rows: Rows, predictions: Array) -> Array: ...


def chain_corrections(predict_base: BasePredictor, corrections: Sequence[BaseCorrection]) -> BasePredictor:
    """Return the predictor that applies `corrections`, in order, to the output of `predict_base`."""

    def predict_corrected(rows: Rows) -> Array:
        predictions = predict_base(rows)
        for correction in corrections:
            predictions = correction.correct_predictions(rows, predictions)
        return predictions

    return predict_corrected


@attrs.frozen(eq=False)
class KnowledgeHead:
    """Applies knowledge to a base model's predictions.

    The steps are, in order: the base corrections, the correction, the tilt to the exact moments, the
    monotonic constraints, the bounds.
    """

    columns: tuple[Column, ...]
    link: Link
    shift: Array  # Converts scores for the labelled sample to scores for the population.
    correction: ScoreCorrection | None = None
    correction_weight: float = 1.0  # In a mixture with the shifted base predictions.
    exact_functions: tuple[MomentFunction, ...] = ()
    tilt: Array | None = None
    monotonic_model: MonotonicModel | None = None
    bounds: PredictionBounds | None = None
    base_corrections: tuple[BaseCorrection, ...] = ()

    def predict_rows(self, rows: Rows, predict_base: BasePredictor) -> Array:
        """Predict `rows`.

        The hard constraints hold for any `predict_base` that predicts each row independently.
        """
        predict_base = chain_corrections(predict_base, self.base_corrections)
        feature_count = len(self.columns) + (len(self.correction.weights) if self.correction else 0)
        batches = (
            make_slices(len(rows), max(1, _MAX_BATCH_CELLS // feature_count)) if len(rows) else [slice(0)]
        )
        return np.concatenate(
            [
                self._predict_batch(rows.take(batch).conform_to(self.columns), predict_base)
                for batch in batches
            ]
        )

    def clip_values(self, rows: Rows, values: Array) -> Array:
        """Clip regression `values`, such as the ends of prediction intervals, to the declared bounds."""
        return self.bounds.clip_values(rows.conform_to(self.columns), values) if self.bounds else values

    def apply_correction(self, rows: Rows, predict_base: BasePredictor) -> Array:
        if self.correction is None:
            return predict_base(rows)
        base_scores = self.link.to_scores(predict_base(rows))
        return combine_predictions(
            self.link,
            self.correction.compute_scores(rows, base_scores),
            base_scores + self.shift,
            self.correction_weight,
        )

    def apply_tilt(self, rows: Rows, corrected: Array) -> Array:
        if self.tilt is None:
            return corrected
        return self.link.to_predictions(
            self.link.to_scores(corrected) + evaluate_functions(self.exact_functions, rows)[0] @ self.tilt
        )

    def apply_bounds(self, rows: Rows, predictions: Array) -> Array:
        return self.bounds.clip_predictions(rows, predictions) if self.bounds else predictions

    def _predict_batch(self, rows: Rows, predict_base: BasePredictor) -> Array:
        def predict_unconstrained() -> Array:
            return self.apply_tilt(rows, self.apply_correction(rows, predict_base))

        if self.monotonic_model is None:
            return self.apply_bounds(rows, predict_unconstrained())
        inputs, grouping = self.monotonic_model.inputs, self.monotonic_model.grouping
        fixed_rows = inputs.set_to_medians(rows)
        scores = self.monotonic_model.compute_scores(
            rows, fixed_rows, grouping.to_scores(self.apply_correction(fixed_rows, predict_base))
        )
        return self.apply_bounds(rows, grouping.to_predictions(scores, predict_unconstrained))


def combine_predictions(
    link: Link, corrected_scores: Array, base_scores: Array, correction_weight: Array | float
) -> Array:
    """Return the weighted average of the predictions for two sets of scores."""
    return correction_weight * link.to_predictions(corrected_scores) + (
        1 - correction_weight
    ) * link.to_predictions(base_scores)


@attrs.frozen(eq=False)
class ConstrainedHead:
    head: KnowledgeHead
    # Approximates the steps after the correction, for leave-one-out predictions. The head itself cannot be
    # used, because no leave-one-out prediction exists for a row whose monotonic columns are fixed.
    postprocess: Callable[[Rows, Array], Array]


def enforce_hard_constraints(
    head: KnowledgeHead,
    exact_equations: MomentEquations,
    signs: MonotonicSigns,
    population: PopulationSample,
    predict_base: BasePredictor,
) -> ConstrainedHead:
    """Add the exact moments and the monotonic constraints in `signs` to `head`."""
    predict_base = _cache_predictions(predict_base)
    if exact_equations.moments:
        scores = head.link.to_scores(head.apply_correction(population.rows, predict_base))
        tilt = exact_equations.solve_tilt(
            scores, np.full(len(exact_equations.moments), _TILT_PENALTY), tolerance=1e-12
        )
        head = attrs.evolve(
            head,
            exact_functions=tuple(moment.function for moment in exact_equations.moments),
            tilt=_make_tilt_projection(exact_equations)(tilt),
        )
    distillation = _MonotonicDistillation.from_head(head, signs, population, predict_base) if signs else None
    replace_tilt = distillation.replace_tilt if distillation else lambda tilt: attrs.evolve(head, tilt=tilt)
    constrained_head = distillation.head if distillation else head
    if head.tilt is not None:
        constrained_head = _solve_exact_moments(
            replace_tilt, head.tilt, exact_equations, population.rows, predict_base
        )

    def apply_hard_constraints(rows: Rows, corrected: Array) -> Array:
        unconstrained = constrained_head.apply_tilt(rows, corrected)
        return constrained_head.apply_bounds(
            rows,
            distillation.estimate_predictions(constrained_head, rows, unconstrained)
            if distillation
            else unconstrained,
        )

    return ConstrainedHead(constrained_head, apply_hard_constraints)


@attrs.frozen(eq=False)
class _MonotonicDistillation:
    """A head with monotonic constraints, and the rows on which its network was fitted."""

    head: KnowledgeHead
    monotonic_model: MonotonicModel
    architecture: MonotonicArchitecture
    rows: Rows
    inputs: Array
    corrected: Array

    @classmethod
    def from_head(
        cls,
        head: KnowledgeHead,
        signs: MonotonicSigns,
        population: PopulationSample,
        predict_base: BasePredictor,
    ) -> _MonotonicDistillation:
        assert head.correction is not None
        rows = sample_distillation_rows(population)
        grouping = build_class_grouping(signs, head.link, population.predictions.shape[1])
        architecture = MonotonicArchitecture.from_signs(
            signs,
            grouping,
            population.rows,
            head.correction.basis,
            head.correction.functions,
            head.exact_functions,
        )
        fixed_rows = architecture.inputs.set_to_medians(rows)
        corrected = head.apply_correction(rows, predict_base)
        fixed_scores = grouping.to_scores(head.apply_correction(fixed_rows, predict_base))
        inputs = architecture.inputs.compute_inputs(rows, fixed_rows, fixed_scores)
        network = fit_monotonic_network(
            architecture, grouping.link, inputs, grouping.to_scores(head.apply_tilt(rows, corrected))
        )
        monotonic_model = MonotonicModel(architecture.inputs, grouping, network)
        monotonic_model = attrs.evolve(monotonic_model, tails=fit_tails(monotonic_model, rows, fixed_scores))
        return cls(
            attrs.evolve(head, monotonic_model=monotonic_model),
            monotonic_model,
            architecture,
            rows,
            inputs,
            corrected,
        )

    def replace_tilt(self, tilt: Array) -> KnowledgeHead:
        head = attrs.evolve(self.head, tilt=tilt)
        network = update_output_layer(
            self.monotonic_model.network,
            self.architecture,
            self.inputs,
            self._compute_teacher_scores(head) - self._compute_teacher_scores(self.head),
        )
        return attrs.evolve(head, monotonic_model=attrs.evolve(self.monotonic_model, network=network))

    def estimate_predictions(self, head: KnowledgeHead, rows: Rows, unconstrained: Array) -> Array:
        """Approximate the network by regression on the teacher's scores and the monotonic columns."""
        assert head.monotonic_model is not None

        def build_design(rows: Rows, scores: Array) -> Array:
            curves = [curve.evaluate_rows(rows) for curve in self.architecture.inputs.curves]
            return np.column_stack([np.ones(len(rows)), *curves, scores])

        grouping = self.monotonic_model.grouping
        slopes = np.linalg.lstsq(
            build_design(self.rows, self._compute_teacher_scores(head)),
            head.monotonic_model.network.compute_scores(self.inputs),
            rcond=1e-8,
        )[0]
        return grouping.to_predictions(
            build_design(rows, grouping.to_scores(unconstrained)) @ slopes, lambda: unconstrained
        )

    def _compute_teacher_scores(self, head: KnowledgeHead) -> Array:
        return self.monotonic_model.grouping.to_scores(head.apply_tilt(self.rows, self.corrected))


def _solve_exact_moments(
    replace_tilt: Callable[[Array], KnowledgeHead],
    tilt: Array,
    exact_equations: MomentEquations,
    rows: Rows,
    predict_base: BasePredictor,
) -> KnowledgeHead:
    """Return the head whose final predictions satisfy `exact_equations`.

    The monotonic constraints and the bounds undo part of a tilt, so the tilt is found by fixed-point
    iteration.
    """
    project_tilt, preconditioners = _make_tilt_projection(exact_equations), None
    tilts: list[Array] = []
    steps: list[Array] = []
    best: tuple[float, Array, KnowledgeHead] | None = None
    for _ in range(_MAX_ITERATIONS):
        means = exact_equations.link.to_outputs((head := replace_tilt(tilt)).predict_rows(rows, predict_base))
        residuals = exact_equations.compute_residuals(means)
        errors = np.abs(residuals).max(axis=1) / exact_equations.counts
        if best is None or errors.max() < best[0]:
            best = errors.max(), errors, head
        residuals = project_tilt(residuals)
        if (np.abs(residuals).max(axis=1) / exact_equations.counts).max() <= _CONVERGENCE_TOLERANCE:
            break
        if preconditioners is None:
            preconditioners = exact_equations.compute_preconditioners(
                means, np.full(len(exact_equations.moments), 1.0)
            )
        tilts.append(tilt)
        steps.append(
            project_tilt(
                -(preconditioners @ (residuals.T[:, None] @ preconditioners).transpose(0, 2, 1))[..., 0].T
            )
        )
        tilt = tilt + _compute_anderson_step(
            np.array(tilts[-_ANDERSON_MEMORY:]), np.array(steps[-_ANDERSON_MEMORY:])
        )
    assert best is not None
    _, errors, head = best
    if violated_sources := [
        moment.source
        for moment, error in zip(exact_equations.moments, errors, strict=True)
        if error > _MAX_EXACT_ERROR
    ]:
        raise LusiError(
            "These statements cannot be enforced exactly together with the others: "
            f"{'; '.join(dict.fromkeys(violated_sources))}. Check them against each other and against the "
            "rules and monotonic constraints, or unset `exact`."
        )
    return head


def _compute_anderson_step(tilts: Array, steps: Array) -> Array:
    """Return the Anderson-accelerated step from the last of `tilts`, given the fixed-point step from each."""
    tilt_differences, step_differences = (
        np.diff(history, axis=0).reshape(len(history) - 1, history[0].size).T for history in (tilts, steps)
    )
    coefficients = np.linalg.lstsq(step_differences, steps[-1].ravel(), rcond=1e-6)[0]
    step = steps[-1] - ((tilt_differences + step_differences) @ coefficients).reshape(steps[-1].shape)
    return step / max(1.0, np.abs(step).max() / _MAX_STEP)


def _make_tilt_projection(exact_equations: MomentEquations) -> Callable[[Array], Array]:
    """Return a function that removes the component of a tilt that changes no available row.

    Rounding errors in a table's margins would otherwise make that component diverge.
    """
    gram = exact_equations.phi.T @ exact_equations.phi
    grams = [gram * np.outer(active, active) for active in exact_equations.active.T]
    projections = np.array(
        [active_gram @ np.linalg.pinv(active_gram, 1e-10, hermitian=True) for active_gram in grams]
    )
    return lambda tilt: (projections @ tilt.T[..., None])[..., 0].T


def _cache_predictions(predict_base: BasePredictor) -> BasePredictor:
    """Memoise `predict_base`, for the few sets of rows that are predicted repeatedly."""
    cached_predictions: dict[int, Array] = {}

    def predict_cached(rows: Rows) -> Array:
        if (key := hash(rows.values.tobytes())) not in cached_predictions:
            cached_predictions[key] = predict_base(rows)
        return cached_predictions[key]

    return predict_cached
