"""Correct a model for a population that differs from the one that it was trained on (dataset shift).

The target population's scores are those of the source model, g, plus a random difference:

    g'(x) = intercept + slope·g(x) + Σₖ βₖ·xₖ + Σⱼ λⱼ·φⱼ(x) − shrinkage·(g(x) − ĝ(x))

The moment constraints and any labelled target rows are the observations. The prior scales of the intercept,
the slope and the other coefficients are averaged over a grid by marginal likelihood, so similar populations
get a small correction. ĝ is the least-squares projection of g on the features x and φ. Nothing observes the
remainder g − ĝ directly, so it is assumed to be specific to the source to the same extent as the rest.
"""

from itertools import product

import attrs
import numpy as np
lazy from scipy.special import softmax

from lusi_engine import Array, Rows
from lusi_engine.linalg import solve_ridge
from lusi_plugins.knowledge.assessment import ConstraintAssessment
from lusi_plugins.knowledge.constraints import evaluate_functions
from lusi_plugins.knowledge.correction import (
    MAX_BASIS_ROWS,
    CorrectionBasis,
    ScoreCorrection,
    check_correction_memory,
    get_distinct_functions,
)
from lusi_plugins.knowledge.moments import LabelledSample, PopulationSample, subsample_indices
from lusi_plugins.knowledge.posterior import (
    CoefficientPrior,
    CorrectionDesign,
    CorrectionPosterior,
    PosteriorObjective,
    list_noise_models,
)

# The grid of prior standard deviations, in log odds. Features have a variance of about 1.
_INTERCEPT_STDS = (0.1, 0.8, 3.0)
_SLOPE_STDS = (0.05, 0.3)
_FEATURE_STDS = (0.03, 0.06, 0.12, 0.25, 0.5)
_INITIAL_STDS = (3.0, 0.15, 0.08)  # The intercept, slope and features of the first linearisation.
_SAMPLING_OFFSET_STD = 3.0  # Of labelled target rows that were sampled by class.
_LINEARISATION_COUNT = 2
# The source-specific variance of g − ĝ, relative to the variance of the fitted correction.
_REMAINDER_VARIANCE_RATIO = 3.0
_SHRINKAGE_GRID, _SHRINKAGE_STD = np.linspace(0, 1, 101), 0.2

# With more labelled rows than this, pooling them with another population's figures would outweigh the
# figures.
_MAX_POOLED_ROWS = 200
# A table that is unrelated to the model, or whose classes are swapped, is more probably a mistake.
_MIN_PATTERN_SLOPE = 0.25
_NULL_DRAW_COUNT, _MAX_DRAW_SIZE = 1000, 200


def detect_population_shift(assessment: ConstraintAssessment) -> bool:
    """Return whether the moment constraints describe another population than the labelled rows.

    A disagreement with the labels may mean wrong figures or another population. It is taken as the latter if
    the overall mean or the features differ significantly too, and the figures resemble the model's. A
    difference in class rates alone is label shift, which the usual correction handles.
    """
    population, labelled = assessment.population, assessment.labelled
    if not assessment.equations.moments or population.labelled_count or not len(labelled):
        return False
    label_shift = assessment.label_shift
    is_contradicted = bool((assessment.is_rejected & ~label_shift.defines_class_prior).any())
    if (slope := assessment.pattern_slope) is not None and slope < _MIN_PATTERN_SLOPE:
        return False
    if label_shift.is_significant and (is_contradicted or labelled.targets.shape[1] == 1):
        return True
    if not is_contradicted and labelled.effective_size <= _MAX_POOLED_ROWS:
        return False
    reweighted = attrs.evolve(labelled, weights=labelled.weights * label_shift.weight_factors)
    return _detect_covariate_shift(reweighted, population)


def _detect_covariate_shift(labelled: LabelledSample, population: PopulationSample) -> bool:
    """Return whether the mean features of the two samples differ, at a significance level of about 0.1%.

    The statistic is Hotelling's T². Its null distribution is simulated, as rare categories give it long
    tails.
    """
    indices = subsample_indices(len(population), MAX_BASIS_ROWS)
    rows, weights = population.rows.take(indices), population.weights[indices]
    weights = weights / weights.sum()
    basis = CorrectionBasis.from_linear_features(rows)
    features = basis.compute_coordinates(rows)
    means = weights @ features
    features = features - means
    variances, axes = np.linalg.eigh(features.T @ (weights[:, None] * features))
    whitening = axes / np.sqrt(variances.clip(0) + 0.1)
    difference = np.average(basis.compute_coordinates(labelled.rows), 0, labelled.weights) - means
    statistic = np.square(difference @ whitening).sum() / (1 / labelled.effective_size + weights @ weights)

    size = int(np.clip(round(labelled.effective_size), 1, _MAX_DRAW_SIZE))
    counts = np.random.default_rng(0).multinomial(size, weights, _NULL_DRAW_COUNT)
    null_statistics = np.square(counts @ (features @ whitening)).sum(axis=1) / size
    return bool(statistic > null_statistics.max() + 1e-9)


def fit_shift_correction(assessment: ConstraintAssessment) -> tuple[ScoreCorrection, Array, Array]:
    """Return the correction, and the labelled samples' held-out predictions and weight factors.

    If `assessment.is_population_shifted`, the labelled rows are from the source, and are not observations.
    Otherwise they are from the target population, and the base model was not trained on them.
    """
    equations, population, labelled = assessment.equations, assessment.population, assessment.labelled
    link, functions = equations.link, get_distinct_functions(equations)
    scores = link.to_scores(population.predictions)
    check_correction_memory(equations, scores.shape[1], len(labelled))
    basis_rows = population.rows.take(subsample_indices(len(population), MAX_BASIS_ROWS))
    basis = CorrectionBasis.from_linear_features(basis_rows)

    def compute_features(rows: Rows) -> Array:
        return np.hstack([basis.compute_coordinates(rows), evaluate_functions(functions, rows)[0]])

    weights, features = population.weights / population.weights.sum(), compute_features(population.rows)
    feature_means, centre = weights @ features, weights @ scores
    features, scores = features - feature_means, scores - centre
    projection = solve_ridge(
        (features.T * weights) @ features, (features.T * weights) @ scores, 1 / len(scores)
    )
    remainders = scores - features @ projection

    observed = labelled.take(slice(0 if assessment.is_population_shifted else None))
    observed_features = compute_features(observed.rows) - feature_means
    observed_scores = link.to_scores(observed.held_out_predictions) - centre
    observed_remainders = observed_scores - observed_features @ projection
    # Labelled rows that were sampled by class get their own offset.
    has_offset = float(assessment.label_shift.is_significant)

    def build_objective(shrinkage: float) -> PosteriorObjective:
        return PosteriorObjective(
            equations,
            _build_design(features, 0.0, scores - shrinkage * remainders, centre),
            observed,
            _build_design(
                observed_features, has_offset, observed_scores - shrinkage * observed_remainders, centre
            ),
        )

    posterior = _fit_posterior(build_objective(0.0), assessment)
    shrinkage = _estimate_shrinkage(
        posterior,
        float((weights @ np.square(features @ posterior.coefficients[:-3])).sum()),
        float((weights @ np.square(remainders)).sum()),
        observed_remainders,
    )
    posterior = build_objective(shrinkage).refine_posterior(
        posterior.coefficients, posterior.prior, posterior.noise
    )

    offset, intercept, slope = posterior.coefficients[-3:]
    coefficients = posterior.coefficients[:-3] + shrinkage * slope * projection
    slope = (1 - shrinkage) * slope
    intercept = intercept + (1 - slope) * centre - feature_means @ coefficients
    correction = ScoreCorrection(basis, functions, (), coefficients, slope, intercept)

    held_out_scores = link.to_scores(labelled.held_out_predictions)
    if len(observed):
        held_out_scores = posterior.held_out_scores - has_offset * offset
    elif labelled.targets.shape[1] > 1:  # In regression, the source's residuals apply to the target.
        held_out_scores = correction.compute_scores(labelled.rows, held_out_scores)
    predictions = link.to_predictions(
        posterior.objective.population_design.compute_scores(posterior.coefficients)
    )
    is_reweighted = labelled.targets.shape[1] > 1 and (has_offset or assessment.is_population_shifted)
    factors = (
        _compute_class_factors(labelled, weights @ predictions) if is_reweighted else np.ones(len(labelled))
    )
    return correction, link.to_predictions(held_out_scores), factors


def _build_design(features: Array, offset_indicator: float, scores: Array, centre: Array) -> CorrectionDesign:
    """Return the design whose coefficients are the features', a sampling offset, the intercept and the
    slope.
    """
    constants = np.tile([offset_indicator, 1.0], (len(features), 1))
    return CorrectionDesign(np.hstack([features, constants]), scores, centre)


def _compute_class_factors(labelled: LabelledSample, class_rates: Array) -> Array:
    """Return the importance weights that give the labelled samples `class_rates`."""
    factors = labelled.targets @ (class_rates / (labelled.weights @ labelled.targets).clip(1e-12))
    return factors / np.average(factors, weights=labelled.weights)


def _fit_posterior(objective: PosteriorObjective, assessment: ConstraintAssessment) -> CorrectionPosterior:
    """Return the MAP coefficients, under prior variances that are averaged by marginal likelihood."""
    equations, population_design = objective.equations, objective.population_design
    feature_count = population_design.features.shape[1] - 2
    means = np.zeros((feature_count + 3, population_design.base_scores.shape[1]))
    means[-1] = 1

    def build_variances(intercept_std: float, slope_std: float, feature_std: float) -> Array:
        return np.square([*[feature_std] * feature_count, _SAMPLING_OFFSET_STD, intercept_std, slope_std])

    prior = CoefficientPrior(means, build_variances(*_INITIAL_STDS), 0.0, np.full(len(means), -1))
    noise_models = list_noise_models(
        equations.counts, assessment.compute_retained_sizes(), assessment.population.is_complete
    )
    coefficients = means
    for _ in range(_LINEARISATION_COUNT):
        coefficients = objective.refine_posterior(coefficients, prior, noise_models[-1]).coefficients

    grid = np.array([build_variances(*stds) for stds in product(_INTERCEPT_STDS, _SLOPE_STDS, _FEATURE_STDS)])
    log_marginals = np.array(
        [objective.compute_log_marginals(coefficients, prior, noise, grid) for noise in noise_models]
    )
    best = int(softmax(log_marginals).sum(axis=1).argmax())
    prior = attrs.evolve(prior, variances=softmax(log_marginals[best]) @ grid)
    return objective.refine_posterior(coefficients, prior, noise_models[best])


def _estimate_shrinkage(
    posterior: CorrectionPosterior, correction_variance: float, remainder_variance: float, remainders: Array
) -> float:
    """Return the fraction of g − ĝ that is specific to the source: a Wiener filter, updated by any labels."""
    if posterior.objective.labelled.targets.shape[1] == 1:
        return 0.0  # In regression, g − ĝ carries the trend beyond the range of the rows.
    specific_variance = _REMAINDER_VARIANCE_RATIO * correction_variance
    shrinkage = specific_variance / (specific_variance + remainder_variance + 1e-12)
    link, labelled = posterior.objective.equations.link, posterior.objective.labelled
    if not len(labelled):
        return shrinkage
    outputs, remainders = link.to_outputs(labelled.targets), posterior.coefficients[-1] * remainders
    losses = [
        labelled.weights @ link.compute_losses(posterior.held_out_scores - fraction * remainders, outputs)
        + ((fraction - shrinkage) / _SHRINKAGE_STD) ** 2 / 2
        for fraction in _SHRINKAGE_GRID
    ]
    return float(_SHRINKAGE_GRID[np.argmin(losses)])
