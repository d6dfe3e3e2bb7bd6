"""The maximum a posteriori (MAP) correction, given the moment constraints and the labelled rows.

Each output's score is a linear function of a design matrix whose last column is the base model's score for
that output. The coefficients have independent Gaussian priors. Moment constraints are observations with
correlated Gaussian errors (`MomentNoise`), and the labelled rows contribute their likelihood. The Hessian is
computed for each output separately, so the cost is linear in the number of classes; the minimised loss
couples the outputs.
"""

from functools import cached_property

import attrs
import numpy as np

from lusi_engine import Array
from lusi_plugins.knowledge.moments import (
    LabelledSample,
    MomentEquations,
    RefitFold,
    compute_inverse_cholesky,
    minimise_preconditioned,
)

# A population counts as a sample this many times larger than the available rows.
_POPULATION_SIZE_RATIO = 10.0
_INDEPENDENT_VARIANCE_FRACTIONS = 0.001, 0.05  # For constraints on the available rows, and on external rows.
_MIN_VARIANCE = 0.05  # In rows. Prevents a count of zero from having no variance.

_LINEARISATION_COUNT, _PRIOR_UPDATE_COUNT, _MAX_ITERATIONS = 2, 3, 40
_MIN_LEVERAGE_COMPLEMENT = 0.05  # Lower bound on 1 − leverage of a group.
_PRIOR_PSEUDO_COUNT = 2.0  # A block's prior variance counts as this many observed coefficients.


@attrs.frozen(eq=False)
class MomentNoise:
    """The sampling error of moment constraints. Each comes from the available rows, or from external rows."""

    size_ratios: Array  # Each constraint's sample size, divided by the weight of its available rows.
    is_external: Array

    def compute_covariance(self, equations: MomentEquations, means: Array, output: int) -> Array:
        """Return the covariance matrix of the residuals of the constraints on `output`.

        Overlapping constraints are assumed to have rows in common, as the margins of one table do, with the
        smaller sample inside the larger. The labels of a sample are random. For an external sample, the
        choice of rows in both samples is random too.
        """
        active = equations.active[:, output]
        ratios, is_external = 1 / self.size_ratios[active], self.is_external[active]
        overlaps = np.minimum.outer(ratios, ratios)
        variances = equations.weights * equations.link.compute_variances(means[:, output])
        label_noise = equations.phi[:, active] * np.sqrt(variances)[:, None]
        covariance = label_noise.T @ label_noise * overlaps
        if is_external.any():
            row_noise = (
                equations.compute_row_residuals(means, output)[:, active]
                * np.sqrt(equations.weights)[:, None]
            )
            covariance += row_noise.T @ row_noise * np.outer(is_external, is_external) * (1 + overlaps)
        independent_variances = (
            np.take(_INDEPENDENT_VARIANCE_FRACTIONS, is_external.astype(np.intp)) * covariance.diagonal()
        )
        return covariance + np.diag(independent_variances + _MIN_VARIANCE * np.maximum(ratios, 1))


def list_noise_models(counts: Array, sample_sizes: Array, is_complete: bool) -> list[MomentNoise]:
    """Return the candidate noise models for constraints that match `counts` available rows.

    A constraint whose sample size is NaN describes the population or, if `is_complete`, possibly the
    unlabelled rows themselves.
    """
    is_sampled = ~np.isnan(sample_sizes)
    noise_models = [
        MomentNoise(
            np.where(is_sampled, sample_sizes / counts, _POPULATION_SIZE_RATIO), np.ones_like(is_sampled)
        )
    ]
    if is_complete and not is_sampled.all():
        noise_models.insert(0, MomentNoise(np.where(is_sampled, sample_sizes / counts, 1.0), is_sampled))
    return noise_models


@attrs.frozen(eq=False)
class CorrectionDesign:
    """The design matrix of each output: the common `features`, then that output's base score."""

    features: Array  # (rows, coefficients − 1)
    base_scores: Array  # (rows, outputs)
    offset: Array

    def build_matrix(self, output: int) -> Array:
        return np.column_stack([self.features, self.base_scores[:, output]])

    def compute_scores(self, coefficients: Array) -> Array:
        return self.offset + self.features @ coefficients[:-1] + self.base_scores * coefficients[-1]

    def to_coefficient_gradient(self, gradient: Array) -> Array:
        return np.vstack([self.features.T @ gradient, np.einsum("ij,ij->j", self.base_scores, gradient)])


@attrs.frozen(eq=False)
class CoefficientPrior:
    """Independent Gaussian priors on the correction's coefficients."""

    means: Array  # (coefficients, outputs)
    variances: Array  # Of each coefficient.
    common_slope_std: float  # Of the component that all outputs' base slopes have in common.
    blocks: Array  # Each coefficient's block, which has one learned variance. −1 means a fixed variance.


@attrs.frozen(eq=False)
class _QuadraticLoss:
    """A quadratic approximation of one output's loss.

    It is ½xᵀ·hessian·x − negative_gradientᵀx + constant, where x is measured from the prior mean.
    """

    hessian: Array
    negative_gradient: Array
    constant: float
    whitening: Array  # Makes the errors of the moment constraints independent, with variance 1.

    def solve_posterior(self, variances: Array) -> tuple[Array, Array]:
        """Return the posterior mean, and a Cholesky factor of the posterior covariance."""
        covariance_factor = compute_inverse_cholesky(self.hessian + np.diag(1 / variances))
        return covariance_factor @ (self.negative_gradient @ covariance_factor), covariance_factor

    def compute_negative_log_marginal(self, variances: Array) -> float:
        """Return the negative log marginal likelihood, up to terms that depend only on the prior."""
        mean, covariance_factor = self.solve_posterior(variances)
        return float(
            self.constant - self.negative_gradient @ mean / 2 - np.log(covariance_factor.diagonal()).sum()
        )


@attrs.frozen(eq=False)
class PosteriorObjective:
    """The negative log posterior of the correction's coefficients."""

    equations: MomentEquations
    population_design: CorrectionDesign
    labelled: LabelledSample
    labelled_design: CorrectionDesign

    def fit_posterior(
        self, prior: CoefficientPrior, noise_models: list[MomentNoise], scores: Array, labelled_scores: Array
    ) -> CorrectionPosterior:
        """Choose a noise model, learn the prior variances and minimise, starting from `scores`."""
        candidates = [self._build_quadratics(scores, labelled_scores, prior, noise) for noise in noise_models]
        marginal_losses = [
            sum(quadratic.compute_negative_log_marginal(prior.variances) for quadratic in candidate)
            for candidate in candidates
            if len(noise_models) > 1
        ]
        best = int(np.argmin(marginal_losses or [0]))
        quadratics, learned_prior, coefficients = candidates[best], prior, None
        for _ in range(_LINEARISATION_COUNT):
            if coefficients is not None:
                scores = self.population_design.compute_scores(coefficients)
                quadratics = self._build_quadratics(
                    scores, self.labelled_design.compute_scores(coefficients), prior, noise_models[best]
                )
            for _ in range(_PRIOR_UPDATE_COUNT):
                learned_prior = _update_prior(learned_prior, prior, quadratics)
            covariance_factors = np.array(
                [quadratic.solve_posterior(learned_prior.variances)[1] for quadratic in quadratics]
            )
            start = (
                self._fit_initial_coefficients(scores, learned_prior)
                if coefficients is None
                else coefficients
            )
            coefficients = self.minimise_loss(start, learned_prior, quadratics, covariance_factors)
        assert coefficients is not None
        return CorrectionPosterior(
            self, coefficients, noise_models[best], learned_prior, quadratics, covariance_factors
        )

    def refine_posterior(
        self, coefficients: Array, prior: CoefficientPrior, noise: MomentNoise
    ) -> CorrectionPosterior:
        """Linearise at `coefficients`, and minimise from there under a fixed `prior`."""
        quadratics = self._linearise_at(coefficients, prior, noise)
        factors = np.array([quadratic.solve_posterior(prior.variances)[1] for quadratic in quadratics])
        coefficients = self.minimise_loss(coefficients, prior, quadratics, factors)
        return CorrectionPosterior(self, coefficients, noise, prior, quadratics, factors)

    def compute_log_marginals(
        self, coefficients: Array, prior: CoefficientPrior, noise: MomentNoise, variance_grid: Array
    ) -> Array:
        """Return the log marginal likelihood of each row of prior variances, linearised at `coefficients`."""
        quadratics = self._linearise_at(coefficients, prior, noise)
        losses = [
            sum(quadratic.compute_negative_log_marginal(variances) for quadratic in quadratics)
            for variances in variance_grid
        ]
        return -np.array(losses) - len(quadratics) * np.log(variance_grid).sum(axis=1) / 2

    def _linearise_at(
        self, coefficients: Array, prior: CoefficientPrior, noise: MomentNoise
    ) -> list[_QuadraticLoss]:
        scores = self.population_design.compute_scores(coefficients)
        return self._build_quadratics(scores, self.labelled_design.compute_scores(coefficients), prior, noise)

    @cached_property
    def _labelled_outputs(self) -> Array:
        return self.equations.link.to_outputs(self.labelled.targets)

    @property
    def _information_fraction(self) -> float:
        """The fraction of one output's information that the other outputs do not duplicate."""
        return 1 - 1 / output_count if (output_count := self._labelled_outputs.shape[1]) > 1 else 1.0

    def _build_quadratics(
        self, scores: Array, labelled_scores: Array, prior: CoefficientPrior, noise: MomentNoise
    ) -> list[_QuadraticLoss]:
        """Return the Gauss-Newton approximation of each output's loss at the given scores."""
        equations, link, quadratics = self.equations, self.equations.link, []
        means, labelled_means = link.compute_means(scores), link.compute_means(labelled_scores)
        weighted_variances = equations.weights[:, None] * link.compute_variances(means)
        score_offsets = scores - self.population_design.compute_scores(prior.means)
        linearised_targets = equations.phi.T @ (
            weighted_variances * score_offsets
        ) - equations.compute_residuals(means)
        weights = self._information_fraction * self.labelled.weights[:, None]
        curvatures = weights * link.compute_variances(labelled_means)
        negative_gradients = weights * (self._labelled_outputs - labelled_means)
        negative_gradients += curvatures * (
            labelled_scores - self.labelled_design.compute_scores(prior.means)
        )
        for output, active in enumerate(equations.active.T):
            whitening = compute_inverse_cholesky(
                noise.compute_covariance(equations, means, output) / self._information_fraction
            )
            jacobian = (
                equations.phi[:, active] * weighted_variances[:, [output]]
            ).T @ self.population_design.build_matrix(output)
            jacobian, observed = whitening.T @ jacobian, linearised_targets[active, output] @ whitening
            design = self.labelled_design.build_matrix(output)
            stacked = np.vstack([jacobian, design * np.sqrt(curvatures[:, [output]])])
            constant = observed @ observed / 2 - np.log(whitening.diagonal()).sum()
            negative_gradient = observed @ jacobian + negative_gradients[:, output] @ design
            quadratics.append(_QuadraticLoss(stacked.T @ stacked, negative_gradient, constant, whitening))
        return quadratics

    def _fit_initial_coefficients(self, scores: Array, prior: CoefficientPrior) -> Array:
        """Return the ridge regression coefficients that approximately reproduce `scores`."""
        features, coefficients = self.population_design.features, prior.means.copy()
        gram = features.T @ features + np.diag(1 / prior.variances[:-1])
        coefficients[:-1] += np.linalg.solve(
            gram, features.T @ (scores - self.population_design.compute_scores(prior.means))
        )
        return coefficients

    def minimise_loss(
        self,
        start: Array,
        prior: CoefficientPrior,
        quadratics: list[_QuadraticLoss],
        covariance_factors: Array,
    ) -> Array:
        equations, link, weights = self.equations, self.equations.link, self.labelled.weights
        saturated_loss = weights @ link.compute_losses(
            link.to_scores(self.labelled.targets), self._labelled_outputs
        )

        def compute_loss(coefficients: Array) -> tuple[float, Array]:
            means = link.compute_means(self.population_design.compute_scores(coefficients))
            residuals = equations.compute_residuals(means)
            weighted_residuals = np.zeros_like(residuals)
            for output, (quadratic, active) in enumerate(zip(quadratics, equations.active.T, strict=True)):
                weighted_residuals[active, output] = quadratic.whitening @ (
                    residuals[active, output] @ quadratic.whitening
                )
            scores, deviations = self.labelled_design.compute_scores(coefficients), coefficients - prior.means
            gradient = deviations / prior.variances[:, None]
            value = (
                np.vdot(residuals, weighted_residuals) + np.vdot(deviations, gradient)
            ) / 2 + weights @ link.compute_losses(scores, self._labelled_outputs)
            mean_gradient = equations.weights[:, None] * (equations.phi @ weighted_residuals)
            gradient += self.population_design.to_coefficient_gradient(
                link.to_score_gradient(means, mean_gradient)
            )
            gradient += self.labelled_design.to_coefficient_gradient(
                weights[:, None] * (link.compute_means(scores) - self._labelled_outputs)
            )
            return value - saturated_loss, gradient

        return minimise_preconditioned(compute_loss, start, covariance_factors, 1e-5, _MAX_ITERATIONS)

    def estimate_held_out_scores(self, coefficients: Array, covariance_factors: Array) -> Array:
        """Approximate the leave-one-group-out scores by one Newton step from the full fit."""
        link, labelled = self.equations.link, self.labelled
        scores = self.labelled_design.compute_scores(coefficients)
        means = link.compute_means(scores)
        negative_gradients = labelled.held_out_weights[:, None] * (self._labelled_outputs - means)
        curvatures = (
            self._information_fraction * labelled.held_out_weights[:, None] * link.compute_variances(means)
        )
        groups = np.split(
            np.argsort(labelled.groups, kind="stable"), np.cumsum(np.bincount(labelled.groups))[:-1]
        )
        for output, covariance_factor in enumerate(covariance_factors):
            whitened_design = self.labelled_design.build_matrix(output) @ covariance_factor
            negative_gradient = negative_gradients[:, output]
            curvature = curvatures[:, output]
            variances = np.square(whitened_design).sum(axis=1)
            steps = variances * negative_gradient / (1 - curvature * variances).clip(_MIN_LEVERAGE_COMPLEMENT)
            for group in (group for group in groups if len(group) > 1):
                left_vectors, singular_values, _ = np.linalg.svd(whitened_design[group], full_matrices=False)
                group_design = left_vectors * singular_values
                leverages, rotation = np.linalg.eigh(group_design.T @ (group_design * curvature[group, None]))
                steps[group] = (
                    group_design
                    @ rotation
                    @ (
                        negative_gradient[group]
                        @ group_design
                        @ rotation
                        / (1 - leverages).clip(_MIN_LEVERAGE_COMPLEMENT)
                    )
                )
            scores[:, output] -= steps
        return scores


@attrs.frozen(eq=False)
class CorrectionPosterior:
    """The MAP coefficients, with the noise model and the prior that were learned with them."""

    objective: PosteriorObjective
    coefficients: Array
    noise: MomentNoise  # The candidate with the highest marginal likelihood.
    prior: CoefficientPrior
    quadratics: list[_QuadraticLoss]
    covariance_factors: Array

    @cached_property
    def held_out_scores(self) -> Array:
        """Approximate leave-one-group-out scores.

        They do not compensate for the change in the base scores.
        """
        return self.objective.estimate_held_out_scores(self.coefficients, self.covariance_factors)

    def refit_without_fold(self, fold: RefitFold, base_predictions: Array) -> Array:
        """Return the scores of the held-out samples of `fold`, after refitting to the fold's base scores.

        `base_predictions` are the population predictions that those of the fold replace.
        """
        objective, labelled = self.objective, self.objective.labelled
        to_scores = objective.equations.link.to_scores
        labelled_base_scores = objective.labelled_design.base_scores.copy()
        labelled_base_scores[fold.is_held_out] += to_scores(fold.held_out_predictions) - to_scores(
            labelled.held_out_predictions[fold.is_held_out]
        )
        population_base_scores = (
            objective.population_design.base_scores
            + to_scores(fold.population_predictions)
            - to_scores(base_predictions)
        )
        fold_objective = PosteriorObjective(
            objective.equations,
            attrs.evolve(objective.population_design, base_scores=population_base_scores),
            attrs.evolve(labelled, weights=labelled.weights - labelled.held_out_weights * fold.is_held_out),
            attrs.evolve(objective.labelled_design, base_scores=labelled_base_scores),
        )
        coefficients = fold_objective.minimise_loss(
            self.coefficients, self.prior, self.quadratics, self.covariance_factors
        )
        return fold_objective.labelled_design.compute_scores(coefficients)[fold.is_held_out]


def _update_prior(
    current: CoefficientPrior, initial: CoefficientPrior, quadratics: list[_QuadraticLoss]
) -> CoefficientPrior:
    """Apply MacKay's fixed-point update to the blocks' variances and the mean of the base slopes."""
    variances, slope_shift = current.variances, current.means[-1, 0] - initial.means[-1, 0]
    squares, effective_counts, total = np.zeros((3, len(variances)))
    for quadratic in quadratics:
        mean, covariance_factor = attrs.evolve(
            quadratic, negative_gradient=quadratic.negative_gradient - slope_shift * quadratic.hessian[-1]
        ).solve_posterior(variances)
        squares += np.square(mean)
        effective_counts += 1 - np.square(covariance_factor).sum(axis=1) / variances
        total += mean
    means, precision_ratio = initial.means.copy(), variances[-1] / max(initial.common_slope_std**2, 1e-12)
    means[-1] += (total[-1] + effective_counts[-1] * slope_shift) / (effective_counts[-1] + precision_ratio)
    squares, effective_counts = (
        np.bincount(initial.blocks + 1, values)[initial.blocks + 1] for values in (squares, effective_counts)
    )
    ratios = np.sqrt(variances / initial.variances)
    learned_variances = (squares + _PRIOR_PSEUDO_COUNT * ratios * initial.variances) / (
        effective_counts + _PRIOR_PSEUDO_COUNT * ratios
    )
    return attrs.evolve(
        initial, means=means, variances=np.where(initial.blocks < 0, variances, learned_variances)
    )
