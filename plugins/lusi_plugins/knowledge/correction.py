"""The correction that moment constraints and prior features add to the base model's scores.

The correction is linear in three sets of features: smooth basis functions, which generalise a constraint on
some rows to similar rows; the moment functions themselves; and one curve for each prior feature (a monotonic
column or an earlier model's score).
"""

from collections.abc import Sequence

import attrs
import numpy as np
lazy from scipy.linalg import block_diag
lazy from sklearn.utils.extmath import randomized_svd

from lusi_engine import Array, Dataset, Rows, limits
from lusi_engine.kinds import FittedTransform
from lusi_engine.linalg import solve_ridge
from lusi_engine.parsing import compute_rounded_quantiles, round_to_quantiles
from lusi_plugins.knowledge.constraints import ConstraintSet, MomentFunction, PriorFeature, evaluate_functions
from lusi_plugins.knowledge.links import Link, LogitLink
from lusi_plugins.knowledge.moments import (
    LabelledSample,
    MomentEquations,
    PopulationSample,
    compute_inverse_cholesky,
    subsample_indices,
)
from lusi_plugins.knowledge.posterior import (
    CoefficientPrior,
    CorrectionDesign,
    CorrectionPosterior,
    PosteriorObjective,
    list_noise_models,
)
from lusi_plugins.transforms.encoding import Encode
from lusi_plugins.transforms.scaling import Rank

_MAX_COMPONENTS, _MAX_CENTRES, _MAX_NONLINEAR_COLUMNS = 60, 80, 60
_BUMP_CENTRES, _BUMP_WIDTH = np.array([-1.6, -0.55, 0.55, 1.6]), 0.7  # In standard deviations of a column.
_MAX_WEIGHTED_COLUMNS = 500
# The fraction of the total relevance that is divided equally among the columns.
_UNIFORM_RELEVANCE_FRACTION = 0.1
_MIN_CLUSTER_SIZE = 3  # Prevents a centre from revealing a single training row.

_KNOT_QUANTILES = np.linspace(0, 1, 65)
# Prior mean and standard deviation of the slope, per standard deviation of the column.
_MONOTONIC_SLOPE_PRIOR = (0.55, 0.35)
_SCORE_SLOPE_PRIOR = 0.85, 0.25  # The same for the coefficient of an earlier model's score.
_MAX_LOG_ODDS = 6.0  # An earlier model's probability is clipped to these log odds.

MAX_BASIS_ROWS = 2000
# Prior standard deviations of the linear, bump, RBF and moment-function blocks, for scores of unit variance.
_BLOCK_PRIOR_STDS = (0.8, 0.55, 1.6, 0.65)
# The slope on the base scores and the scale of the smooth blocks, each as (little knowledge, much knowledge).
# With much knowledge, the correction relearns the labelled rows, so the base scores get less weight.
_CLASSIFICATION_BASE_SLOPES, _CLASSIFICATION_SMOOTH_SCALES = (1.0, 0.3), (0.25, 1.0)
# Numeric labels are more informative, so a regression's base model keeps more weight.
_REGRESSION_BASE_SLOPES = (1.0, 0.8)
_REGRESSION_SMOOTH_SCALES = (0.15, 0.4)
_BASE_SLOPE_STDS = (0.1, 0.25)
_PER_CLASS_SLOPE_FRACTION = 0.5  # The fraction of that standard deviation that is specific to each class.
_SATURATION_FUNCTION_COUNT, _FUNCTIONS_PER_PRIOR_FEATURE = 8, 4
# The prior mean of a group's offset, as a fraction of its deviation from the overall rates.
_GROUP_OFFSET_FRACTION = 0.6
_DEFAULT_GROUP_ROWS, _SMOOTHING_ROWS = 200.0, 3.0
_INTERCEPT_STD = 3.0
_MIN_SCORE_STD, _SCORE_STD_EXPONENT = 0.3, 0.8


@attrs.frozen(eq=False)
class FeatureStandardiser:
    """Converts any table to finite features with a standard deviation of about 1."""

    steps: tuple[FittedTransform, ...]  # Empty if the rows hold only free text.
    # Indices of the features with more than two values, on which a function can be nonlinear.
    nonbinary_columns: Array

    @classmethod
    def from_rows(cls, rows: Rows) -> FeatureStandardiser:
        if all(column.has_texts for column in rows.columns):
            return cls((), np.zeros(0, np.intp))
        # Quantise, so that the model stores no value of a single row.
        rows = round_to_quantiles(rows, _choose_quantile_count(len(rows)))
        encoding = Encode(most_indicators=_MAX_WEIGHTED_COLUMNS).fit(_make_unlabelled_dataset(rows))
        encoded = encoding.apply(rows)
        rank_transform = Rank() if len(encoded.columns) <= _MAX_WEIGHTED_COLUMNS else Rank(share=0.0)
        is_interior = (encoded.values > encoded.values.min(axis=0)) & (
            encoded.values < encoded.values.max(axis=0)
        )
        return cls(
            (encoding, rank_transform.fit(_make_unlabelled_dataset(encoded))),
            np.flatnonzero(is_interior.any(axis=0)),
        )

    def compute_features(self, rows: Rows) -> Array:
        for step in self.steps:
            rows = step.apply(rows)
        return rows.values if self.steps else np.zeros((len(rows), 1))


@attrs.frozen(eq=False)
class CorrectionBasis:
    """Three blocks of basis functions: linear, Gaussian bumps in single columns, and RBFs around centres."""

    standardiser: FeatureStandardiser
    projection: Array  # Maps features to coordinates whose variances sum to 1.
    nonlinear_columns: Array
    centres: Array

    @classmethod
    def from_linear_features(cls, rows: Rows) -> CorrectionBasis:
        """Return a basis of the standardised features alone, or of their principal components if many."""
        standardiser = FeatureStandardiser.from_rows(rows)
        axes = _compute_principal_axes(standardiser.compute_features(rows))
        return cls(standardiser, axes, np.zeros(0, np.intp), np.zeros((0, axes.shape[1])))

    def compute_coordinates(self, rows: Rows) -> Array:
        return self.standardiser.compute_features(rows) @ self.projection

    def compute_blocks(self, rows: Rows) -> list[Array]:
        features = self.standardiser.compute_features(rows)
        coordinates = features @ self.projection
        return [
            coordinates,
            _compute_bumps(features[:, self.nonlinear_columns]),
            np.exp(-_compute_squared_distances(coordinates, self.centres)),
        ]


def learn_basis(
    standardiser: FeatureStandardiser, rows: Rows, scores: Array
) -> tuple[CorrectionBasis, list[Array]]:
    """Return a basis weighted towards the columns that `scores` depend on, and a matrix for each block.

    The coefficients of a block times its matrix are independent and identically distributed under the prior.
    """
    features = standardiser.compute_features(rows)
    relevance = _estimate_relevance(features, standardiser.nonbinary_columns, scores)
    projection = relevance[:, None] * _compute_principal_axes(features * relevance)
    projection /= np.sqrt((features @ projection).var(axis=0).sum()) or 1.0
    nonlinear_columns = standardiser.nonbinary_columns[
        np.argsort(-relevance[standardiser.nonbinary_columns], kind="stable")[:_MAX_NONLINEAR_COLUMNS]
    ]
    bump_relevance = np.repeat(relevance[nonlinear_columns], len(_BUMP_CENTRES))
    centres = _find_cluster_centres(features @ projection)
    matrices = [
        np.eye(projection.shape[1]),
        bump_relevance[:, None]
        * _compute_principal_axes(_compute_bumps(features[:, nonlinear_columns]) * bump_relevance),
        compute_inverse_cholesky(
            np.exp(-_compute_squared_distances(centres, centres)) + 1e-4 * np.eye(len(centres))
        ),
    ]
    return CorrectionBasis(standardiser, projection, nonlinear_columns, centres), matrices


def _choose_quantile_count(row_count: int) -> int:
    return int(np.clip(row_count // 10, 17, 129))


def _make_unlabelled_dataset(rows: Rows) -> Dataset:
    return Dataset.of_values(rows, np.zeros(len(rows)))


def _estimate_relevance(features: Array, nonbinary_columns: Array, scores: Array) -> Array:
    """Return each feature's relevance, by ridge regression of `scores` on it and its absolute value."""
    feature_count = features.shape[1]
    if not 0 < feature_count <= _MAX_WEIGHTED_COLUMNS:
        return np.ones(feature_count)
    design = np.hstack([features, np.abs(features[:, nonbinary_columns])])
    design -= design.mean(axis=0)
    gram = design.T @ design / len(design)
    slopes = solve_ridge(gram, design.T @ (scores - scores.mean(axis=0)) / len(design), 0.1)
    effects = np.sqrt(
        np.bincount(
            np.append(np.arange(feature_count), nonbinary_columns),
            np.square(slopes).sum(axis=1) * gram.diagonal(),
        )
    )
    effects += 1e-6
    return np.sqrt(_UNIFORM_RELEVANCE_FRACTION + (1 - _UNIFORM_RELEVANCE_FRACTION) * effects / effects.mean())


def _compute_principal_axes(values: Array) -> Array:
    if values.shape[1] <= _MAX_COMPONENTS:
        return np.eye(values.shape[1])
    centred = values - values.mean(axis=0)
    if values.shape[1] <= _MAX_WEIGHTED_COLUMNS:
        return np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :_MAX_COMPONENTS]
    return randomized_svd(centred, _MAX_COMPONENTS, n_iter=2, random_state=0)[2].T


def _compute_bumps(features: Array) -> Array:
    distances = (features[:, :, None] - _BUMP_CENTRES) / _BUMP_WIDTH
    return np.exp(-np.square(distances) / 2).reshape(len(features), features.shape[1] * len(_BUMP_CENTRES))


def _compute_squared_distances(points: Array, centres: Array) -> Array:
    return (
        np.square(points).sum(axis=1)[:, None] + np.square(centres).sum(axis=1) - 2 * points @ centres.T
    ).clip(0)


def _find_cluster_centres(points: Array) -> Array:
    """Return cluster centres after two iterations of k-means."""
    centre_count = min(_MAX_CENTRES, max(1, len(points) // _MIN_CLUSTER_SIZE))
    centres = points[np.random.default_rng(0).choice(len(points), centre_count, replace=False)]
    for _ in range(2):
        membership = (
            _compute_squared_distances(points, centres).argmin(axis=1) == np.arange(len(centres))[:, None]
        )
        membership = membership[membership.sum(axis=1) >= min(_MIN_CLUSTER_SIZE, len(points))]
        centres = membership @ points / membership.sum(axis=1, keepdims=True)
    return centres


@attrs.frozen(eq=False)
class PiecewiseLinearCurve:
    """A piecewise linear function of one column, constant outside its knots."""

    column_index: int
    knots: Array
    heights: Array
    missing_height: float

    def evaluate_rows(self, rows: Rows) -> Array:
        values = rows.values[:, self.column_index]
        return np.where(np.isnan(values), self.missing_height, np.interp(values, self.knots, self.heights))


@attrs.frozen(eq=False)
class PriorFeatureCurves:
    """The curve of each prior feature, and the Gaussian prior on its coefficient."""

    curves: tuple[PiecewiseLinearCurve, ...]
    slopes: Array  # (curves, outputs): the prior mean of each curve's coefficient.
    slope_stds: Array

    @classmethod
    def from_constraints(
        cls, constraints: ConstraintSet, link: Link, rows: Rows, output_count: int
    ) -> PriorFeatureCurves:
        curves = [build_rank_curve(feature.column_index, rows) for feature in constraints.monotonic_features]
        curves += [
            _build_score_curve(feature.column_index, rows, link, output_count)
            for feature in constraints.prior_scores
        ]
        slopes = np.zeros((len(curves), output_count))
        for slope, feature in zip(slopes, constraints.monotonic_features, strict=False):
            slope[feature.output] = feature.sign * _MONOTONIC_SLOPE_PRIOR[0]
        for slope, feature in zip(
            slopes[len(constraints.monotonic_features) :], constraints.prior_scores, strict=True
        ):
            slope[feature.output] = _SCORE_SLOPE_PRIOR[0] / _count_scores_for_output(
                feature, constraints, output_count
            )
        slope_stds = np.repeat(
            [_MONOTONIC_SLOPE_PRIOR[1], _SCORE_SLOPE_PRIOR[1]],
            [len(constraints.monotonic_features), len(constraints.prior_scores)],
        )
        return cls(tuple(curves), np.diff(slopes) if output_count == 2 else slopes, slope_stds)

    def evaluate_rows(self, rows: Rows) -> Array:
        return (
            np.array([curve.evaluate_rows(rows) for curve in self.curves])
            .reshape(len(self.curves), len(rows))
            .T
        )


def compute_knots(rows: Rows, column_index: int, quantile_levels: Sequence[float] | Array) -> Array:
    """Return distinct quantiles of a column, rounded so that none reveals the value of a single row."""
    values = rows.values[:, column_index].astype(np.float64)
    rounded = compute_rounded_quantiles(values, _choose_quantile_count(len(values)))
    observed = values[~np.isnan(values)]
    if not len(observed):
        return rounded
    return np.unique(
        rounded[np.abs(rounded - np.quantile(observed, quantile_levels)[:, None]).argmin(axis=1)]
    )


def compute_median(rows: Rows, column_index: int) -> float:
    return float(compute_knots(rows, column_index, [0.5])[0])


def _count_scores_for_output(feature: PriorFeature, constraints: ConstraintSet, output_count: int) -> int:
    """Count the prior scores for the output of `feature`. They divide one weight between them."""
    return sum(output_count == 2 or other.output == feature.output for other in constraints.prior_scores)


def build_rank_curve(column_index: int, rows: Rows) -> PiecewiseLinearCurve:
    """Return the curve that maps a column to its rank, standardised to mean 0 and standard deviation 1."""
    knots, values = compute_knots(rows, column_index, _KNOT_QUANTILES), np.sort(rows.values[:, column_index])
    if len(knots) < 2:
        return PiecewiseLinearCurve(column_index, knots, np.zeros(1), 0.0)
    ranks = np.searchsorted(values, knots) + np.searchsorted(values, knots, side="right")
    row_ranks = np.interp(values[~np.isnan(values)], knots, ranks)
    return PiecewiseLinearCurve(
        column_index, knots, (ranks - row_ranks.mean()) / (row_ranks.std() or 1.0), 0.0
    )


def _build_score_curve(column_index: int, rows: Rows, link: Link, output_count: int) -> PiecewiseLinearCurve:
    """Return the curve that maps an earlier prediction to a score. A class score outside [0, 1] is ranked."""
    if output_count > 1 and (np.abs(rows.values[:, column_index] - 0.5) > 0.5).any():
        rank_curve = build_rank_curve(column_index, rows)
        return attrs.evolve(rank_curve, heights=1.5 * rank_curve.heights)
    if output_count > 1:
        heights = np.linspace(-_MAX_LOG_ODDS, _MAX_LOG_ODDS, len(_KNOT_QUANTILES))
        knots = LogitLink().compute_means(heights)
    else:
        knots = compute_knots(rows, column_index, _KNOT_QUANTILES)
        knots = np.unique([*knots, *(knots[[0, -1]] + np.ptp(knots) * np.array([-1, 1]))])
        heights = link.to_scores(knots[:, None])[:, 0]
    return PiecewiseLinearCurve(
        column_index, knots, heights, float(np.interp(compute_median(rows, column_index), knots, heights))
    )


@attrs.frozen(eq=False)
class ScoreCorrection:
    """Corrected scores: intercept + base_slope · base scores + a linear function of the features."""

    basis: CorrectionBasis
    functions: tuple[MomentFunction, ...]
    curves: tuple[PiecewiseLinearCurve, ...]
    weights: Array
    base_slope: Array
    intercept: Array

    def compute_scores(self, rows: Rows, base_scores: Array) -> Array:
        features = np.hstack(_compute_feature_blocks(self.basis, self.functions, self.curves, rows))
        return self.intercept + self.base_slope * base_scores + features @ self.weights


@attrs.frozen(eq=False)
class CorrectionFitter:
    """Fits a `ScoreCorrection`.

    `shift` converts scores for the labelled sample to scores for the population.
    """

    equations: MomentEquations
    prior_curves: PriorFeatureCurves
    population: PopulationSample
    labelled: LabelledSample
    shift: Array
    standardiser: FeatureStandardiser

    def fit_correction(self, sample_sizes: Array) -> tuple[ScoreCorrection, CorrectionPosterior]:
        """Return the correction and its posterior, for constraints from samples of `sample_sizes` rows.

        The posterior scores the labelled samples without `shift`.
        """
        equations, population, link = self.equations, self.population, self.equations.link
        base_scores = link.to_scores(population.predictions)
        labelled_base_scores = link.to_scores(self.labelled.held_out_predictions)
        centre = np.average(base_scores, axis=0, weights=population.weights)
        offset = centre + self.shift
        base_scores = base_scores - centre
        labelled_base_scores = labelled_base_scores - centre
        functions, curves = get_distinct_functions(equations), self.prior_curves.curves
        check_correction_memory(equations, base_scores.shape[1], len(self.labelled))

        # A simple tilt gives the linearisation point, the relevant columns and the scale of the correction.
        initial_scores = offset + self._base_slope * base_scores
        tilt = equations.solve_tilt(initial_scores, np.fmax(equations.counts / sample_sizes, 1))
        initial_scores += equations.phi @ tilt
        initial_labelled_scores = centre + self._base_slope * labelled_base_scores
        initial_labelled_scores += (
            evaluate_functions([moment.function for moment in equations.moments], self.labelled.rows)[0]
            @ tilt
        )
        basis_indices = subsample_indices(len(population), MAX_BASIS_ROWS)
        guide_scores = (
            initial_scores[basis_indices]
            + self.prior_curves.evaluate_rows(population.rows.take(basis_indices)) @ self.prior_curves.slopes
        )
        basis, matrices = learn_basis(self.standardiser, population.rows.take(basis_indices), guide_scores)

        blocks = _compute_feature_blocks(basis, functions, curves, population.rows)
        matrices += [np.eye(len(functions))]
        for block, matrix in zip(blocks, matrices, strict=False):
            matrix /= (
                max(np.sqrt((block[basis_indices] @ matrix).var(axis=0).sum()), 1e-3) if len(matrix) else 1
            )
        matrix = block_diag(*matrices, np.eye(len(curves)))
        features = np.hstack(blocks)
        feature_means = np.average(features, axis=0, weights=population.weights)
        # Subtract what the base scores have learned from each prior feature, so that it is not counted twice.
        curve_columns = slice(len(feature_means) - len(curves), None)
        centred_curves = blocks[-1] - feature_means[curve_columns]
        learned_slopes = np.linalg.lstsq(centred_curves, base_scores, rcond=1e-6)[0]

        def build_design(features: Array, base_scores: Array, offset: Array) -> CorrectionDesign:
            centred = features - feature_means
            common_features = np.column_stack([centred @ matrix, np.ones(len(features))])
            return CorrectionDesign(
                common_features, base_scores - centred[:, curve_columns] @ learned_slopes, offset
            )

        labelled_design = build_design(
            np.hstack(_compute_feature_blocks(basis, functions, curves, self.labelled.rows)),
            labelled_base_scores,
            centre,
        )
        objective = PosteriorObjective(
            equations, build_design(features, base_scores, offset), self.labelled, labelled_design
        )
        prior = self._build_prior(
            [block_matrix.shape[1] for block_matrix in matrices], initial_scores, feature_means[curve_columns]
        )
        if population.labelled_count:
            function_columns = slice(-2 - len(curves) - len(functions), -2 - len(curves))
            prior.means[function_columns] = (
                _compute_group_offsets(equations, functions, sample_sizes) / matrices[-1].diagonal()[:, None]
            )
        noise_models = list_noise_models(equations.counts, sample_sizes, population.is_complete)
        posterior = objective.fit_posterior(prior, noise_models, initial_scores, initial_labelled_scores)

        coefficients = posterior.coefficients
        weights, base_slope = matrix @ coefficients[:-2], coefficients[-1]
        weights[curve_columns] -= learned_slopes * base_slope
        intercept = offset + coefficients[-2] - base_slope * centre - feature_means @ weights
        return ScoreCorrection(basis, functions, curves, weights, base_slope, intercept), posterior

    def _build_prior(self, block_sizes: Sequence[int], scores: Array, curve_means: Array) -> CoefficientPrior:
        score_scale = max(np.sqrt(scores.var(axis=0).mean()), _MIN_SCORE_STD) ** _SCORE_STD_EXPONENT
        smooth_scale = self._interpolate_by_knowledge(
            _CLASSIFICATION_SMOOTH_SCALES if self._is_classification else _REGRESSION_SMOOTH_SCALES
        )
        block_stds = score_scale * np.multiply(
            _BLOCK_PRIOR_STDS, [smooth_scale, smooth_scale, smooth_scale, 1]
        )
        slope_std, is_multiclass = self._interpolate_by_knowledge(_BASE_SLOPE_STDS), scores.shape[1] > 1
        per_output_std = slope_std * (_PER_CLASS_SLOPE_FRACTION if is_multiclass else 1)
        stds = [
            *np.repeat(block_stds, block_sizes),
            *self.prior_curves.slope_stds,
            _INTERCEPT_STD,
            per_output_std,
        ]
        means = np.zeros((len(stds), scores.shape[1]))
        means[sum(block_sizes) : -2], means[-1] = self.prior_curves.slopes, self._base_slope
        if not len(self.labelled):  # Without labels, an earlier score also determines the intercept.
            means[-2] = curve_means @ self.prior_curves.slopes
        blocks = np.full(len(stds), -1)
        blocks[: sum(block_sizes)] = np.repeat(np.arange(len(block_sizes)), block_sizes)
        return CoefficientPrior(means, np.square(stds), slope_std * is_multiclass, blocks)

    @property
    def _is_classification(self) -> bool:
        return self.population.predictions.shape[1] > 1

    @property
    def _base_slope(self) -> float:
        """The prior mean of the slope on the base scores.

        It is 1 for images and text, which the basis cannot relearn.
        """
        rows = self.population.rows
        is_unstructured = rows.image_shape is not None or any(column.has_texts for column in rows.columns)
        return (
            1.0
            if is_unstructured
            else self._interpolate_by_knowledge(
                _CLASSIFICATION_BASE_SLOPES if self._is_classification else _REGRESSION_BASE_SLOPES
            )
        )

    def _interpolate_by_knowledge(self, endpoints: tuple[float, float]) -> float:
        """Interpolate between `endpoints`, the values for little and for much knowledge."""
        amount = len(get_distinct_functions(self.equations)) + _FUNCTIONS_PER_PRIOR_FEATURE * len(
            self.prior_curves.curves
        )
        return float(np.interp(amount, (0, _SATURATION_FUNCTION_COUNT), endpoints))


def check_correction_memory(equations: MomentEquations, output_count: int, labelled_count: int) -> None:
    feature_count = len(get_distinct_functions(equations)) + 200
    row_count = 6 * output_count * feature_count + 6 * len(equations.weights) + 3 * labelled_count
    limits.check_memory(
        f"Fitting {len(equations.moments):,} declared averages",
        8 * feature_count * row_count,
        "Declare fewer averages, or pass fewer rows in `unlabelled`.",
    )


def _compute_feature_blocks(
    basis: CorrectionBasis,
    functions: Sequence[MomentFunction],
    curves: Sequence[PiecewiseLinearCurve],
    rows: Rows,
) -> list[Array]:
    curve_values = np.array([curve.evaluate_rows(rows) for curve in curves]).reshape(len(curves), len(rows)).T
    return [*basis.compute_blocks(rows), evaluate_functions(functions, rows)[0], curve_values]


def _compute_group_offsets(
    equations: MomentEquations, functions: Sequence[MomentFunction], sample_sizes: Array
) -> Array:
    """Return, for each function, its group's declared rates minus the overall rates, as scores.

    A few labelled rows say little about a group's average, so the prior for each of its rows is the group's
    rates. Overlapping groups are partly redundant, and get less weight.
    """
    link, offsets = equations.link, np.zeros((len(functions), equations.target_means.shape[1]))
    is_complete_rate = np.array(
        [
            moment.has_constant_phi and not np.isnan(moment.target_values).any()
            for moment in equations.moments
        ],
        dtype=bool,
    )
    groups = equations.select_moments(is_complete_rate)
    if not groups.moments:
        return offsets
    target_values = np.array([moment.target_values for moment in groups.moments])
    sizes = np.nan_to_num(sample_sizes[is_complete_rate], nan=_DEFAULT_GROUP_ROWS)[:, None]
    overall_rates = np.average(target_values, axis=0, weights=groups.counts)[None]
    score_differences = link.to_scores(
        (sizes * target_values + _SMOOTHING_ROWS * overall_rates) / (sizes + _SMOOTHING_ROWS)
    ) - link.to_scores(overall_rates)
    overlap = max(1.0, groups.counts.sum() / groups.weights.sum())
    differences_by_key = dict(
        zip((moment.function.key for moment in groups.moments), score_differences, strict=True)
    )
    for offset, function in zip(offsets, functions, strict=True):
        offset += _GROUP_OFFSET_FRACTION * differences_by_key.get(function.key, 0) / np.sqrt(overlap)
    return offsets


def get_distinct_functions(equations: MomentEquations) -> tuple[MomentFunction, ...]:
    """Return each distinct non-constant φ.

    The prediction may be discontinuous at the boundary of its region.
    """
    functions = [moment.function for moment in equations.moments]
    return tuple(
        {
            function.key: function for function in functions if function.column or function.region.conditions
        }.values()
    )
