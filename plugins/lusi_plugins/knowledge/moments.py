"""Moment constraints as equations on the predictions for a sample of rows.

Knowledge is fitted on two samples: the labelled rows, and the rows that represent the population.
`MomentEquations` evaluates the constraints on either sample and solves them by exponential tilting. The
checks at the end reject constraints that match no row, or that no predictions could satisfy together.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from itertools import compress

import attrs
import numpy as np
lazy from scipy.linalg.lapack import dtrtri
lazy from scipy.optimize import minimize

from lusi_engine import Array, Dataset, LusiError, Rows
from lusi_engine.data import stack_rows
from lusi_engine.solving import compute_effective_size, merge_samples
from lusi_plugins.knowledge.bounds import PredictionBounds
from lusi_plugins.knowledge.constraints import ConstraintSet, MomentConstraint, Region, evaluate_functions
from lusi_plugins.knowledge.links import Link

BasePredictor = Callable[[Rows], Array]  # Predicts rows with the model that has no knowledge.

_MIN_UNLABELLED_ROWS = 50  # With fewer, the labelled rows are added to the population sample.
_MAX_POPULATION_ROWS = 30_000

RATE_TOLERANCE = 0.011  # Between two rates that are rounded to integer percentages.
_MAX_STANDARD_ERRORS = 3.0  # By which the available rows may differ from the population.
_MIN_EXTERNAL_TABLE_GROUPS, _MIN_LARGE_TABLE_GROUPS = 3, 15


@attrs.frozen(eq=False)
class LabelledSample:
    """The unique labelled samples that have held-out base predictions. Weights count independent rows."""

    rows: Rows
    targets: Array  # Y.
    held_out_predictions: Array
    weights: Array
    held_out_weights: Array  # The weight that a sample loses when it is held out.
    groups: Array  # Samples with the same group are held out together.
    sample_indices: Array  # The sample of each input row, or `len(self)` if it has none.
    observations: Array  # The independent rows that each sample merges.

    @classmethod
    def from_dataset(cls, data: Dataset, held_out_predictions: Array) -> LabelledSample:
        scored_indices = np.flatnonzero(~np.isnan(held_out_predictions[:, 0]) & (data.weights > 0))
        if not len(scored_indices):
            empty, sample_indices = data.take(scored_indices), np.zeros(len(data), np.intp)
            return cls(
                empty.rows,
                empty.targets(),
                held_out_predictions[scored_indices],
                empty.weights,
                empty.weights,
                scored_indices,
                sample_indices,
                empty.weights,
            )
        samples, inverse = merge_samples(data.take(scored_indices))
        sample_indices = np.full(len(data), len(samples))
        sample_predictions = np.empty((len(samples), held_out_predictions.shape[1]))
        sample_indices[scored_indices], sample_predictions[inverse] = (
            inverse,
            held_out_predictions[scored_indices],
        )
        groups = (
            np.arange(len(samples))
            if samples.units is None
            else np.unique(samples.units, return_inverse=True)[1]
        )
        # A group's rows are more informative than one row, and less than as many independent rows.
        # Unequal weights are less informative than equal ones.
        row_weight = samples.data.weights.sum() / compute_effective_size(
            samples.data.weights, samples.observations
        )
        independent_row_weight = row_weight * np.sqrt(np.bincount(groups)[groups])
        weights = samples.data.weights / independent_row_weight
        held_out_weights = samples.held_out_weights / independent_row_weight
        return cls(
            samples.data.rows,
            samples.data.targets(),
            sample_predictions,
            weights,
            held_out_weights,
            groups,
            sample_indices,
            samples.observations,
        )

    def __len__(self) -> int:
        return len(self.weights)

    def take(self, selection: slice) -> LabelledSample:
        """Return a slice of the samples. `sample_indices` is valid only if the slice has them all."""
        names = ("targets", "held_out_predictions", "weights", "held_out_weights", "groups", "observations")
        arrays = {name: getattr(self, name)[selection] for name in names}
        return attrs.evolve(self, rows=self.rows.take(selection), **arrays)

    @cached_property
    def effective_size(self) -> float:
        return float(self.compute_effective_sizes(self.weights))

    def compute_effective_sizes(self, weights: Array) -> Array:
        """Return the effective sample size of `weights`, or of each of its columns."""
        has_groups = self.groups.max(initial=-1) + 1 < len(self)
        return compute_effective_size(weights, self.observations, self.groups if has_groups else None)

    def expand_to_rows(self, values: Array) -> Array:
        """Expand per-sample `values` to the input rows, with NaN for a row that was not held out."""
        return np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)])[self.sample_indices]


@attrs.frozen(eq=False)
class PopulationSample:
    """The rows over which declared averages are computed."""

    rows: Rows
    predictions: Array  # Of the base model, from fits that did not see these rows.
    weights: Array
    labelled_count: int  # The number of leading rows that are labelled samples.
    sampling_fraction: float = 1.0  # The fraction of the unlabelled rows that is included.

    @classmethod
    def from_dataset(
        cls, data: Dataset, labelled: LabelledSample, predict_base: BasePredictor, has_exact_moments: bool
    ) -> PopulationSample:
        """Choose the rows. If `has_exact_moments`, they are all the unlabelled rows, however few or many."""
        unlabelled_rows = data.unlabelled if data.unlabelled is not None else data.rows.take(slice(0))
        if not len(unlabelled_rows) and not len(labelled):
            unlabelled_rows = data.rows
        is_unlabelled_only = max(len(unlabelled_rows), data.get_unlabelled_weights().sum()) >= max(
            1, 0 if has_exact_moments else min(len(labelled), _MIN_UNLABELLED_ROWS)
        )
        sampling_fraction = (
            1.0 if has_exact_moments else min(1.0, _MAX_POPULATION_ROWS / max(1, len(unlabelled_rows)))
        )
        weights = data.get_unlabelled_weights() if data.unlabelled else np.ones(len(unlabelled_rows))
        if sampling_fraction < 1:
            indices = subsample_indices(len(unlabelled_rows), _MAX_POPULATION_ROWS)
            unlabelled_rows, weights = unlabelled_rows.take(indices), weights[indices]
        predictions = (
            predict_base(unlabelled_rows) if len(unlabelled_rows) else labelled.held_out_predictions[:0]
        )
        if is_unlabelled_only:
            return cls(unlabelled_rows, predictions, weights, 0, sampling_fraction)
        weights = np.append(labelled.weights, weights)
        return cls(
            stack_rows([labelled.rows, unlabelled_rows]),
            np.vstack([labelled.held_out_predictions, predictions]),
            weights,
            len(labelled),
        )

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def is_complete(self) -> bool:
        """Whether the sample is exactly the unlabelled rows, which a statement may then describe."""
        return not self.labelled_count and self.sampling_fraction == 1

    def scale_labelled_weights(self, factors: Array) -> PopulationSample:
        """Multiply the weight of each labelled sample by its entry in `factors`."""
        weights = self.weights.copy()
        weights[: self.labelled_count] *= factors[: self.labelled_count]
        return attrs.evolve(self, weights=weights)


@attrs.frozen(eq=False)
class RefitFold:
    """A subset of the labelled samples, and the predictions of the base model fitted without them."""

    is_held_out: Array  # A mask of the labelled samples.
    held_out_predictions: Array
    population_predictions: Array

    @classmethod
    def from_refit(
        cls,
        row_indices: Array,
        predict_base: BasePredictor,
        labelled: LabelledSample,
        population: PopulationSample,
    ) -> RefitFold:
        """Build the fold from `predict_base`, which was fitted without the input rows in `row_indices`."""
        is_held_out = np.isin(np.arange(len(labelled)), labelled.sample_indices[row_indices])
        return cls(
            is_held_out,
            predict_base(labelled.rows.take(np.flatnonzero(is_held_out))),
            predict_base(population.rows),
        )


def subsample_indices(count: int, max_count: int) -> Array:
    """Return at most `max_count` random indices below `count`, in ascending order."""
    return np.sort(np.random.default_rng(0).permutation(count)[:max_count])


@attrs.frozen(eq=False)
class MomentEquations:
    """Moment constraints evaluated on a sample of rows.

    For constraint j and output c: Σᵢ weightᵢ·(φⱼ(xᵢ)·(meanᵢᶜ − pivotⱼᶜ) − target_meanⱼᶜ·insideᵢⱼ) = 0.
    """

    moments: Sequence[MomentConstraint]
    link: Link
    phi: Array  # (rows, moments), like `inside`.
    inside: Array
    weights: Array
    active: Array  # (moments, outputs), like the next two. True where a value is declared.
    pivots: Array
    target_means: Array

    @classmethod
    def from_moments(
        cls, moments: Sequence[MomentConstraint], link: Link, rows: Rows, weights: Array, output_count: int
    ) -> MomentEquations:
        target_values = np.array([_scale_target_values(moment) for moment in moments]).reshape(
            len(moments), output_count
        )
        origin = link.to_outputs(np.zeros((1, output_count)))
        target_means = link.to_outputs(target_values) - origin
        pivots = np.zeros_like(target_means) + origin
        if output_count == 2:  # A value declared only for the first class is a constraint on 1 − p.
            is_first_class_only = np.isnan(target_means[:, 0])
            pivots[is_first_class_only], target_means[is_first_class_only] = (
                1,
                -target_values[is_first_class_only, :1],
            )
        phi, inside = evaluate_functions([moment.function for moment in moments], rows)
        return cls(
            moments, link, phi, inside, weights, ~np.isnan(target_means), pivots, np.nan_to_num(target_means)
        )

    def select_moments(self, mask: Array) -> MomentEquations:
        """Return the equations of the constraints where `mask` is true."""
        moments = [moment for moment, is_selected in zip(self.moments, mask, strict=True) if is_selected]
        moment_arrays = self.active[mask], self.pivots[mask], self.target_means[mask]
        return MomentEquations(
            moments, self.link, self.phi[:, mask], self.inside[:, mask], self.weights, *moment_arrays
        )

    @cached_property
    def counts(self) -> Array:
        """The total weight of the rows that each constraint applies to."""
        return self.weights @ self.inside

    @cached_property
    def target_sums(self) -> Array:
        """The required weighted sum of φ·mean, for each constraint and output."""
        return self.pivots * (self.weights @ self.phi)[:, None] + self.target_means * self.counts[:, None]

    def compute_residuals(self, means: Array) -> Array:
        """Return the left-hand side of each equation, with shape (moments, outputs)."""
        return (self.phi.T @ (self.weights[:, None] * means) - self.target_sums) * self.active

    def compute_row_residuals(self, means: Array, output: int) -> Array:
        """Return the unweighted terms of the residuals of `output`, with shape (rows, moments)."""
        return (
            self.phi * (means[:, [output]] - self.pivots[:, output])
            - self.inside * self.target_means[:, output]
        )

    def measure_moments(self, predictions: Array) -> Array:
        """Return each constrained moment of `predictions` (or of Y) in its declared units.

        NaN if it has no rows.
        """
        weighted = self.weights[:, None] * predictions
        is_within_class = np.array([moment.fact.within_class for moment in self.moments], dtype=bool)[:, None]
        counts = np.where(is_within_class, self.inside.T @ weighted, self.counts[:, None])
        means = self.phi.T @ weighted / np.where(counts > 0, counts, np.nan)
        scales, shifts = (
            [getattr(moment.function, name) for moment in self.moments] for name in ("scale", "shift")
        )
        return (means.T * scales + shifts).T

    def solve_tilt(self, scores: Array, penalties: Array, tolerance: float = 1e-5) -> Array:
        """Return the λ for which the residuals of `scores` + φλ equal −penalty·λ.

        This exponential tilt is the smallest change, in relative entropy, that gives those residuals.
        """

        def compute_loss(tilt: Array) -> tuple[float, Array]:
            tilted_scores = scores + self.phi @ (tilt * self.active)
            penalty_gradient = penalties[:, None] * tilt
            value = self.weights @ self.link.compute_log_partition(tilted_scores) - np.vdot(
                tilt * self.active, self.target_sums
            )
            return value - initial_loss + np.vdot(tilt, penalty_gradient) / 2, self.compute_residuals(
                self.link.compute_means(tilted_scores)
            ) + penalty_gradient

        initial_loss = self.weights @ self.link.compute_log_partition(scores)
        preconditioners = self.compute_preconditioners(self.link.compute_means(scores), penalties)
        return (
            minimise_preconditioned(
                compute_loss, np.zeros(self.target_means.shape), preconditioners, tolerance
            )
            * self.active
        )

    def compute_preconditioners(self, means: Array, penalties: Array) -> Array:
        """Return, for each output, a Cholesky factor of the inverse Hessian of the tilt's loss."""
        preconditioners = np.zeros((means.shape[1], len(penalties), len(penalties)))
        for preconditioner, variances, active in zip(
            preconditioners, self.link.compute_variances(means).T, self.active.T, strict=True
        ):
            scaled = self.phi[:, active] * np.sqrt(self.weights * (variances + 1e-4))[:, None]
            preconditioner[np.ix_(active, active)] = compute_inverse_cholesky(
                scaled.T @ scaled + np.diag(penalties[active])
            )
        return preconditioners


def _scale_target_values(moment: MomentConstraint) -> Array:
    return (moment.target_values - moment.function.shift) / moment.function.scale


def compute_inverse_cholesky(matrix: Array) -> Array:
    """Return the triangular R with RRᵀ = `matrix`⁻¹."""
    return dtrtri(np.linalg.cholesky(matrix), lower=True)[0].T if len(matrix) else matrix


def minimise_preconditioned(
    compute_loss: Callable[[Array], tuple[float, Array]],
    start: Array,
    preconditioners: Array,
    tolerance: float,
    max_iterations: int = 300,
) -> Array:
    """Minimise by L-BFGS over one column of coefficients for each output, whitened by its preconditioner."""

    def to_coefficients(point: Array) -> Array:
        return start + (preconditioners @ point.reshape(len(preconditioners), -1, 1))[..., 0].T

    def compute_whitened_loss(point: Array) -> tuple[float, Array]:
        value, gradient = compute_loss(to_coefficients(point))
        return value, (gradient.T[:, None] @ preconditioners).ravel()

    if not start.size:
        return start
    options = {"maxiter": max_iterations, "ftol": tolerance, "gtol": tolerance}
    return to_coefficients(
        minimize(compute_whitened_loss, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options).x
    )


def find_usable_moments(equations: MomentEquations, population: PopulationSample, data: Dataset) -> Array:
    """Return a mask of the moment constraints that match some row and are feasible.

    A constraint that matches no row is an error, unless sampling can explain it: the rows are a subsample,
    the table is large, or the table has several groups and describes other rows.
    """
    moments, is_nonempty = equations.moments, equations.counts > 0
    group_count = sum(
        bool(moment.function.region.conditions)
        for moment, has_rows in zip(moments, is_nonempty, strict=True)
        if has_rows
    )
    for moment in (moment for moment, has_rows in zip(moments, is_nonempty, strict=True) if not has_rows):
        is_external = moment.fact.rows is not None or not population.is_complete
        may_be_empty = population.sampling_fraction < 1 or group_count >= (
            _MIN_EXTERNAL_TABLE_GROUPS if is_external else _MIN_LARGE_TABLE_GROUPS
        )
        if moment.fact.exact or not may_be_empty:
            try:
                Region.from_where(moment.fact.where, attrs.evolve(data, all_levels=True))
            except LusiError as error:
                raise LusiError(f"{moment.source}: {error}") from None
            row_description = "row" if population.labelled_count else "unlabelled row"
            condition = moment.function.region.text or f"a value of {moment.function.column!r}"
            raise LusiError(
                f"{moment.source}: no {row_description} has {condition}. Check the units, or pass matching "
                "rows in `unlabelled`."
            )
    is_feasible = [
        not moment.fact.within_class or moment.function.low < moment.function.shift < moment.function.high
        for moment in moments
    ]
    return is_nonempty & np.array(is_feasible, dtype=bool)


def check_moment_consistency(
    equations: MomentEquations,
    population: PopulationSample,
    bounds: PredictionBounds | None,
    constraints: ConstraintSet,
) -> None:
    """Raise if the constraints without sampling error contradict each other or the bounds.

    Constraints that come from samples may differ, and are weighted by the fit.
    """
    is_certain = [moment.fact.rows is None or moment.fact.exact for moment in equations.moments]
    _check_duplicate_moments(list(compress(equations.moments, is_certain)))
    # A mean of φ can depend on a few extreme rows that are not available, so check only φ = 1 below.
    certain = equations.select_moments(
        np.logical_and(is_certain, [moment.has_constant_phi for moment in equations.moments])
    )
    if bounds:
        _check_moments_against_bounds(certain, population, bounds, constraints)
    link, weights = certain.link, certain.weights
    outputs = link.to_outputs(population.predictions)
    variance = (
        0.25
        if population.predictions.shape[1] > 1
        else link.compute_variances(outputs).mean() + outputs.var()
    )
    tolerances = _MAX_STANDARD_ERRORS * np.sqrt(variance * certain.counts) + RATE_TOLERANCE * certain.counts
    # A weakly penalised tilt comes as close to the constraints as any predictions can.
    scores = np.tile(
        np.average(link.to_scores(population.predictions), axis=0, weights=weights), (len(weights), 1)
    )

    def compute_relative_residuals(penalty: float, tolerance: float) -> Array:
        tilt = certain.solve_tilt(scores, np.full(len(tolerances), penalty), tolerance)
        return (
            np.abs(certain.compute_residuals(link.compute_means(scores + certain.phi @ tilt))).max(axis=1)
            / tolerances
        )

    if (
        len(tolerances) > 1
        and compute_relative_residuals(0.5, 1e-3).max() > 1
        and (relative_residuals := compute_relative_residuals(0.01, 1e-7)).max() > 1
    ):
        violated = compress(certain.moments, relative_residuals > relative_residuals.max() / 4)
        raise make_contradiction_error(moment.source for moment in violated)


def _check_duplicate_moments(moments: Sequence[MomentConstraint]) -> None:
    moments_by_key: dict[Hashable, list[MomentConstraint]] = {}
    for moment in moments:
        for other in (
            earlier := moments_by_key.setdefault((moment.function.key, moment.fact.within_class), [])
        ):
            is_rate = moment.has_constant_phi and len(moment.target_values) > 1
            tolerance = RATE_TOLERANCE * (1 if is_rate else np.abs(moment.target_values))
            if (np.abs(moment.target_values - other.target_values) > tolerance).any():
                raise make_contradiction_error([other.source, moment.source])
        earlier.append(moment)


def _check_moments_against_bounds(
    certain: MomentEquations,
    population: PopulationSample,
    bounds: PredictionBounds,
    constraints: ConstraintSet,
) -> None:
    """Raise if a group's rate is below its mean lower bound, or leaves too little for other classes."""
    output_count = population.predictions.shape[1]
    lower_bounds = bounds.compute_lower_bounds(population.rows, output_count)
    for moment, inside in zip(certain.moments, certain.inside.T, strict=True):
        if not np.isfinite(group_bounds := lower_bounds[inside]).all(axis=0).any():
            continue
        group_bounds = np.where(np.isfinite(group_bounds).all(axis=0), group_bounds, -1e150)
        min_means = np.average(
            group_bounds, axis=0, weights=certain.weights[inside]
        ) - _MAX_STANDARD_ERRORS * (group_bounds - group_bounds[0]).std(axis=0) / np.sqrt(len(group_bounds))
        target_values = (
            moment.target_values
            if output_count > 1
            else np.append(moment.target_values, -moment.target_values)
        )
        if (target_values < min_means - RATE_TOLERANCE * (output_count > 1) - 1e-9).any() or (
            output_count > 1 and np.fmax(target_values, min_means).sum() > 1 + output_count * RATE_TOLERANCE
        ):
            rule_sources = [
                rule.source
                for rule in constraints.rules
                if rule.region.match_rows(population.rows)[inside].any()
            ]
            all_sources = [rule.source for rule in constraints.rules] + [
                feature.source for feature in constraints.monotonic_features
            ]
            raise make_contradiction_error([moment.source, *(rule_sources or all_sources)])


def make_contradiction_error(sources: Iterable[str]) -> LusiError:
    names = list(dict.fromkeys(sources))
    return LusiError(
        f"These statements contradict each other: {'; '.join(names[:10])}{'; ...' * (len(names) > 10)}. "
        "Correct one or, if it comes from a sample, set `rows` to the sample size."
    )
