"""Test moment constraints against the labelled rows, and weight the correction accordingly.

This also detects label shift: a labelled sample whose classes were not drawn at the population's rates.
"""

from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from itertools import compress

import attrs
import numpy as np
lazy from scipy.special import betainc, softmax, stdtr

from lusi_engine import Array
from lusi_engine.kinds import Average
from lusi_plugins.knowledge.constraints import MomentConstraint, MomentFunction, Region
from lusi_plugins.knowledge.correction import (
    MAX_BASIS_ROWS,
    CorrectionFitter,
    FeatureStandardiser,
    PriorFeatureCurves,
    ScoreCorrection,
)
from lusi_plugins.knowledge.head import combine_predictions
from lusi_plugins.knowledge.links import Link
from lusi_plugins.knowledge.moments import (
    LabelledSample,
    MomentEquations,
    PopulationSample,
    RefitFold,
    subsample_indices,
)
from lusi_plugins.knowledge.posterior import CorrectionPosterior

FALSE_DISCOVERY_RATE = 0.01  # The expected fraction of rejected constraints that are true.
_MIN_T_TEST_ROWS = 5  # For the t-test of a mean.
_WEIGHT_GRID = np.linspace(0, 1, 11)
# Prior log odds of correction weight 1 against weight 0, before the leave-one-out predictions are compared.
# They are high because that comparison is biased: the correction is not refitted to compensate for the errors
# of each leave-one-out fit.
_PRIOR_LOG_ODDS = {"doubtful": 3.0, "monotonic": 5.0, "prior score": 9.0, "external": 8.0, "internal": 20.0}
_DOUBT_P_VALUE = 0.05
# For a table from another sample, the prior log odds increase between these values of its pattern slope.
_PATTERN_SLOPES, _PATTERN_LOG_ODDS = (0.1, 0.6), (0.0, 20.0)
_MAX_EXTERNAL_WEIGHT = 0.95  # The base model hedges against the sampling error of such a table.
_MIN_PATTERN_GROUPS, _MIN_PATTERN_STD = 3, 0.1  # Otherwise the base model has no pattern to compare.
# Averages over the labelled rows alone are too coarse to improve an accurate model, and their leave-one-out
# comparison is optimistic. Their weight decreases between these ratios of the base loss to a constant's.
_RELATIVE_LOSSES, _COARSE_WEIGHTS = (0.25, 0.9), (0.05, 1.0)

_MIN_COVERAGE = 0.98
_MIN_CLASS_RATE = 1e-5

_REJECTED_SAMPLE_SIZE = 2.0  # A rejected constraint counts as a sample of this many rows.
_POPULATION_SIZE = 1e6
_FOLD_COUNT = 5


def compute_p_values(
    equations: MomentEquations, labelled: LabelledSample, weight_factors: Array, sample_sizes: Array
) -> Array:
    """Return, for each moment constraint, the two-sided p-value of the labelled rows' deviation from it.

    `equations` are evaluated on the labelled rows, whose weights are multiplied by `weight_factors`.
    `sample_sizes` are the sizes of the samples that the constraints come from. Means use a t-test and class
    rates a binomial test, with a Bonferroni correction for the number of outputs.
    """
    equations = attrs.evolve(equations, weights=labelled.weights * weight_factors)
    counts, outputs = equations.counts.clip(1e-9), equations.link.to_outputs(labelled.targets)
    effective_rows = labelled.compute_effective_sizes(equations.weights[:, None] * equations.inside).clip(
        1e-9
    )
    # Both samples have sampling error.
    combined_rows = (effective_rows / (1 + effective_rows / sample_sizes))[:, None]
    residuals = equations.compute_residuals(outputs) / counts[:, None]

    # A small group can have a low variance by accident, so the variance of all rows is a lower bound.
    variances = np.zeros_like(residuals)
    is_within_class = np.array([moment.fact.within_class for moment in equations.moments], dtype=bool)
    for output, labels in enumerate(outputs.T):
        mean_squares = (
            equations.weights @ np.square(equations.compute_row_residuals(outputs, output)) / counts
        )
        class_fractions = np.abs(labels[:, None] - equations.pivots[:, output]).mean(axis=0)
        variances[:, output] = np.maximum(
            mean_squares - np.square(residuals[:, output]),
            np.where(is_within_class, class_fractions, labels.var()),
        )
    t_statistics = np.abs(residuals) * np.sqrt(combined_rows / variances.clip(1e-12))
    tail_probabilities = np.where(
        effective_rows[:, None] >= _MIN_T_TEST_ROWS,
        stdtr(effective_rows.clip(2)[:, None] - 1, -t_statistics),
        1,
    )

    if labelled.targets.shape[1] > 1:
        is_rate = np.array([moment.has_constant_phi for moment in equations.moments], dtype=bool)[:, None]
        declared_rates = (equations.target_means + equations.pivots).clip(0, 1)
        successes = combined_rows * (declared_rates + residuals).clip(0, 1)
        smoothed_rates = ((declared_rates * sample_sizes[:, None] + 0.5) / (sample_sizes[:, None] + 1)).clip(
            0, 1
        )
        upper_tail = betainc(successes + 1e-9, combined_rows - successes + 1, smoothed_rates)
        lower_tail = betainc(combined_rows - successes + 1e-9, successes + 1, 1 - smoothed_rates)
        tail_probabilities = np.where(is_rate, np.minimum(upper_tail, lower_tail), tail_probabilities)
    return (
        2 * np.where(equations.active, tail_probabilities, 1).min(axis=1) * equations.active.sum(axis=1)
    ).clip(max=1)


def _find_rejected(p_values: Array) -> Array:
    """Return a mask of the hypotheses that the Benjamini-Hochberg procedure rejects."""
    sorted_p_values = np.sort(p_values)
    significant = sorted_p_values[
        sorted_p_values <= FALSE_DISCOVERY_RATE * np.arange(1, len(p_values) + 1) / max(1, len(p_values))
    ]
    return p_values <= significant.max(initial=-1)


def _get_prior_log_odds(
    p_values: Array, is_external: Array, has_prior_score: bool, pattern_slope: float | None
) -> float:
    """Return the prior log odds for `_estimate_correction_weight`.

    `is_external` is true for the constraints that describe rows other than the available ones.
    """
    if not len(p_values):
        return _PRIOR_LOG_ODDS["prior score" if has_prior_score else "monotonic"]
    if pattern_slope is not None and is_external.any():
        return float(np.interp(pattern_slope, _PATTERN_SLOPES, _PATTERN_LOG_ODDS))
    if p_values.min() * len(p_values) < _DOUBT_P_VALUE:
        return _PRIOR_LOG_ODDS["doubtful"]
    return _PRIOR_LOG_ODDS["external" if is_external.any() else "internal"]


def _estimate_correction_weight(
    link: Link, labelled: LabelledSample, corrected_scores: Array, base_scores: Array, prior_log_odds: float
) -> tuple[float, Array]:
    """Estimate the weight of the corrected predictions in a mixture with the base predictions.

    Both sets of scores are leave-one-out. Return the posterior mean of the weight given all labelled samples
    and, for each sample, the posterior mean given all samples outside its group.
    """
    if not len(labelled):
        return 1.0, np.zeros(0)
    outputs = link.to_outputs(labelled.targets)
    losses = np.array(
        [
            link.compute_losses(
                link.to_scores(combine_predictions(link, corrected_scores, base_scores, weight)), outputs
            )
            for weight in _WEIGHT_GRID
        ]
    )
    log_posterior = prior_log_odds * _WEIGHT_GRID - losses @ labelled.weights
    group_losses = np.array(
        [
            np.bincount(labelled.groups, labelled.held_out_weights * row_losses)[labelled.groups]
            for row_losses in losses
        ]
    )
    log_posterior = np.column_stack([log_posterior, log_posterior[:, None] + group_losses])
    posterior_means = _WEIGHT_GRID @ softmax(log_posterior, axis=0)
    return float(posterior_means[0]), posterior_means[1:]


@attrs.frozen(eq=False)
class LabelShift:
    """The difference between the class rates of the labelled sample and those of the population."""

    shift: Array  # Converts scores for the labelled sample to scores for the population.
    weight_factors: Array  # Importance weights with which the labelled samples represent the population.
    # A mask of the constraints that give the population's rates, which the sample cannot reject.
    defines_class_prior: Array
    is_significant: bool = False  # Whether the sample differs significantly from the population.


def _estimate_label_shift(
    equations: MomentEquations,
    labelled_equations: MomentEquations,
    population: PopulationSample,
    labelled: LabelledSample,
    sample_sizes: Array,
    is_base_from_sample: bool,
) -> LabelShift:
    """Estimate the shift from the labelled sample's class rates to the population's.

    The population's rates come from a constraint on all rows, if it is based on more rows than the labelled
    sample or differs from it significantly. Otherwise they come from groups that partition the population.
    The labelled rows may still reject those groups, after the shift.
    """
    link, ones = equations.link, np.ones(len(labelled))
    no_shift = LabelShift(
        np.zeros(equations.target_means.shape[1]), ones, np.zeros(len(sample_sizes), dtype=bool)
    )
    for moment_mask, target_values in (
        _iterate_class_priors(equations, population, labelled) if len(labelled) else ()
    ):
        moment = MomentConstraint("", Average({}), MomentFunction(Region()), target_values)
        overall_equations = MomentEquations.from_moments(
            [moment], link, labelled.rows, labelled.weights, len(target_values)
        )
        total_size = sample_sizes[moment_mask].sum(keepdims=True)
        (p_value,) = compute_p_values(overall_equations, labelled, ones, total_size)
        is_significant = bool(p_value < FALSE_DISCOVERY_RATE)
        if not is_significant and (moment_mask.sum() > 1 or total_size[0] < labelled.weights.sum()):
            break
        label_shift = LabelShift(
            *_compute_score_shift(moment, link, population, labelled, is_base_from_sample),
            moment_mask,
            is_significant,
        )
        if moment_mask.sum() == 1:
            return label_shift
        return attrs.evolve(label_shift, defines_class_prior=no_shift.defines_class_prior)
    return no_shift


def _iterate_class_priors(
    equations: MomentEquations, population: PopulationSample, labelled: LabelledSample
) -> Iterator[tuple[Array, Array]]:
    """Yield a mask of each set of constraints that determines the population's rates, and those rates."""
    moments = equations.moments
    sample_sizes = np.array(
        [np.inf if moment.fact.exact else moment.fact.rows or np.inf for moment in moments]
    )
    has_constant_phi = np.array([moment.has_constant_phi for moment in moments], dtype=bool)
    columns = [moment.function.region.columns for moment in moments]
    for index in np.argsort(-sample_sizes, kind="stable").tolist():
        if has_constant_phi[index] and not columns[index]:
            yield np.arange(len(moments)) == index, moments[index].target_values
    if labelled.targets.shape[1] == 1:
        return
    for moment_mask in (
        *(
            has_constant_phi & [moment_columns == column_set for moment_columns in columns]
            for column_set in dict.fromkeys(columns)
        ),
        has_constant_phi,
    ):
        match_counts = equations.inside[:, moment_mask].sum(axis=1)
        group_sizes = sample_sizes[moment_mask]
        if not np.isfinite(group_sizes).all():  # The labelled rows cannot estimate the groups' sizes.
            group_sizes = equations.counts[moment_mask] * (not population.labelled_count)
        is_partition = (
            moment_mask.sum() > 1 and match_counts.max() == 1 and match_counts.mean() >= _MIN_COVERAGE
        )
        if is_partition and group_sizes.sum():
            target_values = [moment.target_values for moment in compress(moments, moment_mask)]
            yield moment_mask, np.average(target_values, axis=0, weights=group_sizes)


def _compute_score_shift(
    moment: MomentConstraint,
    link: Link,
    population: PopulationSample,
    labelled: LabelledSample,
    is_base_from_sample: bool,
) -> tuple[Array, Array]:
    """Return the score shift from the sample to the population, and the samples' weight factors.

    Sampling by class (label shift) moves all scores by the difference between the rates. Sampling by the
    features (covariate shift) moves none, and the model then already has the declared rates on the unlabelled
    rows. The result lies between the two, if the base model was trained on the sample and so can tell.
    """
    target_values, weights = moment.target_values, labelled.weights
    sample_rates = weights @ labelled.targets / weights.sum()
    if (is_missing := np.isnan(target_values)).any():
        target_values = np.where(
            is_missing,
            sample_rates
            * (1 - np.nansum(target_values))
            / max(sample_rates[is_missing].sum(), _MIN_CLASS_RATE),
            target_values,
        )
    rates = np.array([sample_rates, target_values])
    scores = link.to_scores(rates.clip(_MIN_CLASS_RATE) if len(target_values) > 1 else rates)
    shift = scores[1] - scores[0]
    if is_base_from_sample and not population.labelled_count:
        equations = MomentEquations.from_moments(
            [moment], link, population.rows, population.weights, len(target_values)
        )
        population_scores = link.to_scores(population.predictions)
        (required_tilt,) = equations.solve_tilt(population_scores, np.full(1, 0.01), 1e-9)
        shift *= np.clip(required_tilt @ shift / max(shift @ shift, 1e-12), 0, 1)
    if len(target_values) == 1:
        return shift, np.ones(len(labelled))
    weight_factors = np.exp(link.to_outputs(labelled.targets) @ shift)
    return shift, weight_factors / np.average(weight_factors, weights=weights)


@attrs.frozen(eq=False)
class ConstraintAssessment:
    """The usable moment constraints, and the result of testing them against the labelled rows."""

    equations: MomentEquations  # On the population sample.
    labelled_equations: MomentEquations
    population: PopulationSample
    labelled: LabelledSample
    sample_sizes: Array  # Of each constraint, or NaN if it does not come from a sample.
    # `sample_sizes`, with NaN replaced by the number of rows that the constraint describes.
    effective_sizes: Array
    label_shift: LabelShift
    # Whether the constraints describe another population, so that the labelled rows cannot reject them.
    is_population_shifted: bool = False

    @classmethod
    def from_equations(
        cls,
        equations: MomentEquations,
        population: PopulationSample,
        labelled: LabelledSample,
        is_base_from_sample: bool = True,
    ) -> ConstraintAssessment:
        output_count, sample_sizes = population.predictions.shape[1], _get_sample_sizes(equations, population)
        labelled_equations = MomentEquations.from_moments(
            equations.moments, equations.link, labelled.rows, labelled.weights, output_count
        )
        described_rows = equations.counts if population.is_complete else _POPULATION_SIZE
        effective_sizes = np.where(np.isnan(sample_sizes), described_rows, sample_sizes)
        label_shift = _estimate_label_shift(
            equations, labelled_equations, population, labelled, effective_sizes, is_base_from_sample
        )
        population = population.scale_labelled_weights(label_shift.weight_factors)
        equations = attrs.evolve(equations, weights=population.weights)
        return cls(
            equations, labelled_equations, population, labelled, sample_sizes, effective_sizes, label_shift
        )

    @cached_property
    def is_exact(self) -> Array:
        return np.array([moment.fact.exact for moment in self.equations.moments], dtype=bool)

    @cached_property
    def is_rejected(self) -> Array:
        return _find_rejected(self._compute_p_values(1.0)) | (
            self.label_shift.defines_class_prior & self.label_shift.is_significant
        )

    @cached_property
    def pattern_slope(self) -> float | None:
        """The slope of the groups' declared scores on the base model's, or None if it is undefined.

        It is about 1 for a true table, and about 0 for one that is unrelated to the features. Unlike the test
        of one constraint, it pools the evidence of all groups.
        """
        is_complete = [
            moment.has_constant_phi and np.isfinite(moment.target_values).all()
            for moment in self.equations.moments
        ]
        groups = self.equations.select_moments(np.array(is_complete, dtype=bool))
        if len(groups.moments) < _MIN_PATTERN_GROUPS:
            return None
        weights = groups.counts / groups.counts.sum()
        declared_means = np.array([moment.target_values for moment in groups.moments])
        predicted, declared = (
            groups.link.to_scores(0.95 * means + 0.05 * (weights @ means))  # A rate of 0 has no finite score.
            for means in (groups.measure_moments(self.population.predictions), declared_means)
        )
        predicted = predicted - weights @ predicted
        variance = (weights @ np.square(predicted)).sum()
        if variance < _MIN_PATTERN_STD**2:
            return None
        return float((weights @ (predicted * declared)).sum() / variance)

    @cached_property
    def _max_correction_weight(self) -> float:
        link, labelled = self.equations.link, self.labelled
        if not (self.equations.moments and self.population.labelled_count):
            return 1.0
        outputs = link.to_outputs(labelled.targets)
        constant = np.broadcast_to(np.average(labelled.targets, 0, labelled.weights), labelled.targets.shape)
        base_loss, constant_loss, min_loss = (
            labelled.weights @ link.compute_losses(link.to_scores(predictions), outputs)
            for predictions in (labelled.held_out_predictions, constant, labelled.targets)
        )
        relative_loss = (base_loss - min_loss) / max(constant_loss - min_loss, 1e-12)
        return float(np.interp(relative_loss, _RELATIVE_LOSSES, _COARSE_WEIGHTS))

    def compute_moment_weights(self, correction_weight: float) -> Array:
        """Return the weight of each constraint, given the weight of the entire correction."""
        relative_weights = np.where(
            self.is_rejected, np.minimum(1, _REJECTED_SAMPLE_SIZE / self.effective_sizes), 1
        )
        return np.where(self._is_irrefutable, 1.0, correction_weight * relative_weights)

    def compute_retained_sizes(self) -> Array:
        """Return `sample_sizes`, lowered for the constraints that the labelled rows reject."""
        return self._lower_sample_sizes(self.is_rejected & ~self._is_irrefutable)

    def _lower_sample_sizes(self, is_rejected: Array) -> Array:
        return np.where(is_rejected, np.fmin(self.sample_sizes, _REJECTED_SAMPLE_SIZE), self.sample_sizes)

    def fit_correction(
        self, prior_curves: PriorFeatureCurves, has_prior_score: bool, folds: Iterable[RefitFold]
    ) -> tuple[ScoreCorrection, float, Array]:
        """Return the correction, its weight, and held-out predictions for the labelled samples.

        The correction is refitted for each of `folds`. Other samples get a faster, conservative prediction.
        """
        link, labelled, shift = self.equations.link, self.labelled, self.label_shift.shift
        standardiser = FeatureStandardiser.from_rows(
            self.population.rows.take(subsample_indices(len(self.population), MAX_BASIS_ROWS))
        )
        fitter = CorrectionFitter(
            self.equations, prior_curves, self.population, labelled, shift, standardiser
        )
        base_scores = link.to_scores(labelled.held_out_predictions)

        slope = None if self.population.labelled_count else self.pattern_slope

        @cache
        def fit_with_rejections(is_rejected: tuple[bool, ...]) -> tuple[ScoreCorrection, CorrectionPosterior]:
            return fitter.fit_correction(self._lower_sample_sizes(np.array(is_rejected, dtype=bool)))

        def fit_on_subset(
            sample_mask: Array | float,
        ) -> tuple[ScoreCorrection, CorrectionPosterior, float, Array]:
            p_values = np.where(self._is_irrefutable, 1, self._compute_p_values(sample_mask))
            correction, posterior = fit_with_rejections(tuple(_find_rejected(p_values)))
            prior_log_odds = _get_prior_log_odds(
                p_values, posterior.noise.is_external, has_prior_score, slope
            )
            weight, sample_weights = _estimate_correction_weight(
                link, labelled, posterior.held_out_scores, base_scores, prior_log_odds
            )
            is_hedged = slope is not None and len(labelled) and posterior.noise.is_external.any()
            scale = _MAX_EXTERNAL_WEIGHT if is_hedged else self._max_correction_weight
            return correction, posterior, scale * weight, scale * sample_weights

        # Predict each sample with the constraints that the other folds do not reject.
        held_out_predictions = np.full_like(labelled.held_out_predictions, np.nan)
        for fold in folds:
            _, posterior, _, sample_correction_weights = fit_on_subset(~fold.is_held_out)
            scores = posterior.refit_without_fold(fold, self.population.predictions) + shift
            held_out_predictions[fold.is_held_out] = combine_predictions(
                link,
                scores,
                link.to_scores(fold.held_out_predictions) + shift,
                sample_correction_weights[fold.is_held_out, None],
            )
        for fold_index in range(_FOLD_COUNT):
            if (
                is_held_out := np.isnan(held_out_predictions[:, 0])
                & (labelled.groups % _FOLD_COUNT == fold_index)
            ).any():
                _, posterior, _, sample_correction_weights = fit_on_subset(~is_held_out)
                held_out_predictions[is_held_out] = combine_predictions(
                    link,
                    posterior.held_out_scores + shift,
                    base_scores + shift,
                    sample_correction_weights[:, None],
                )[is_held_out]
        correction, _, correction_weight, _ = fit_on_subset(1.0)
        return correction, correction_weight, held_out_predictions

    @property
    def _is_irrefutable(self) -> Array:
        """A mask of the constraints that the labels cannot reject."""
        return self.is_exact | self.label_shift.defines_class_prior | self.is_population_shifted

    def _compute_p_values(self, sample_mask: Array | float) -> Array:
        """Return the p-value of each constraint, from the labelled samples in `sample_mask`."""
        if not len(self.labelled) or not len(self.sample_sizes):
            return np.ones(len(self.sample_sizes))
        return compute_p_values(
            self.labelled_equations,
            self.labelled,
            self.label_shift.weight_factors * sample_mask,
            self.effective_sizes,
        )


def _get_sample_sizes(equations: MomentEquations, population: PopulationSample) -> Array:
    """Return the sample size of each constraint, or NaN if it has no sampling error.

    If the sizes equal the groups' row counts, as for bags, the samples are the unlabelled rows themselves.
    """
    facts = [moment.fact for moment in equations.moments]
    sample_sizes = np.array([np.nan if fact.exact or fact.rows is None else fact.rows for fact in facts])
    matches_count, sampled_count = sample_sizes == equations.counts, np.count_nonzero(~np.isnan(sample_sizes))
    if population.is_complete and matches_count.sum() >= max(2, 0.9 * sampled_count):
        sample_sizes[matches_count] = np.nan
    return sample_sizes
