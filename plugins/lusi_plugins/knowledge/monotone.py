"""Monotonic constraints, enforced by distilling the model into a small monotonic network.

The teacher can be any model. It is evaluated only on rows whose monotonic columns are fixed at their medians,
so its output cannot depend on them. Those columns enter the network through inputs that are monotonic in
them, with sign-constrained weights. Classes without a monotonic constraint are merged into one, and divide
its probability as the teacher does.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import attrs
import numpy as np
lazy from scipy.linalg import block_diag
lazy from scipy.optimize import Bounds, lsq_linear, minimize

from lusi_engine import Array, Rows
from lusi_plugins.knowledge.bounds import MonotonicSigns
from lusi_plugins.knowledge.constraints import MomentFunction, Region, evaluate_functions
from lusi_plugins.knowledge.correction import (
    CorrectionBasis,
    PiecewiseLinearCurve,
    build_rank_curve,
    compute_knots,
    compute_median,
)
from lusi_plugins.knowledge.links import Link, LogLink, SoftmaxLink
from lusi_plugins.knowledge.moments import PopulationSample, subsample_indices

_MAX_COORDINATES = 10

_DISTILLATION_ROWS, _MIN_REAL_ROWS = 1500, 600
# Dense in the tails, where rare classes are.
_RAMP_QUANTILES = (0, 0.01, 0.03, 0.07, 0.15, 0.3, 0.5, 0.7, 0.85, 0.93, 0.97, 0.99, 1)
_HIDDEN_UNITS, _MAX_ITERATIONS = 8, 120
_WEIGHT_DECAY, _UPDATE_PENALTY = 1e-4, 0.1  # L2 penalties on the weights, and on updates to them.
_SWAP_FRACTION = 0.3  # The fraction of a synthetic row's cells that come from other rows.
_MAX_REGIONS = 150
_MIN_TAIL_KNOTS = 3
_TAIL_FRACTION = 0.4  # The part of a column's range that gives the slope beyond it.
_TAIL_STEPS = np.array(
    [0.0, 0.5, 1, 2, 3, 5]
)  # In multiples of that part. The tail is constant after the last.


@attrs.frozen(eq=False)
class MonotonicInputs:
    """The network's inputs.

    The first depend on the monotonic columns: curves, then regions. The rest are computed from the fixed row,
    in which those columns are set to their medians.
    """

    monotonic_columns: Array
    medians: Array
    curves: tuple[PiecewiseLinearCurve, ...]
    regions: tuple[Region, ...]
    functions: tuple[MomentFunction, ...]
    basis: CorrectionBasis

    def set_to_medians(self, rows: Rows) -> Rows:
        values = rows.values.astype(np.float64)
        values[:, self.monotonic_columns] = np.where(
            np.isnan(values[:, self.monotonic_columns]), np.nan, self.medians
        )
        return attrs.evolve(rows, values=values)

    def compute_inputs(self, rows: Rows, fixed_rows: Rows, fixed_scores: Array) -> Array:
        monotonic_inputs = [curve.evaluate_rows(rows) for curve in self.curves] + [
            region.match_rows(rows) for region in self.regions
        ]
        is_missing = np.isnan(fixed_rows.values[:, self.monotonic_columns])
        coordinates = self.basis.compute_coordinates(fixed_rows)[:, :_MAX_COORDINATES]
        return np.column_stack(
            [
                *monotonic_inputs,
                is_missing,
                evaluate_functions(self.functions, fixed_rows)[0],
                coordinates,
                fixed_scores,
            ]
        )


@attrs.frozen(eq=False)
class MonotonicNetwork:
    """One hidden layer for each pattern, which is a set of classes whose scores increase together."""

    patterns: Array  # (patterns, outputs)
    linear_weights: Array  # (inputs, patterns)
    hidden_weights: Array  # (inputs, patterns · units)
    biases: Array
    output_weights: Array  # (patterns, units), non-negative.
    intercept: Array

    def compute_activations(self, inputs: Array) -> Array:
        return np.tanh(inputs @ self.hidden_weights + self.biases).reshape(
            len(inputs), *self.output_weights.shape
        )

    def compute_scores(self, inputs: Array, activations: Array | None = None) -> Array:
        activations = self.compute_activations(inputs) if activations is None else activations
        return (
            self.intercept
            + (inputs @ self.linear_weights + np.einsum("ipu,pu->ip", activations, self.output_weights))
            @ self.patterns
        )


@attrs.frozen(eq=False)
class ClassGrouping:
    """Keeps the classes with a monotonic constraint and merges all others into one.

    Regression is unchanged.
    """

    monotonic_outputs: tuple[int, ...]
    other_outputs: tuple[int, ...]
    link: Link  # For the grouped predictions.

    def to_scores(self, predictions: Array) -> Array:
        merged = [predictions[:, list(self.other_outputs)].sum(axis=1)] if self.other_outputs else []
        return self.link.to_scores(np.column_stack([predictions[:, list(self.monotonic_outputs)], *merged]))

    def to_predictions(self, scores: Array, predict_ungrouped: Callable[[], Array]) -> Array:
        grouped, other_outputs = self.link.to_predictions(scores), list(self.other_outputs)
        result = np.empty((len(scores), len(self.monotonic_outputs) + len(other_outputs)))
        result[:, list(self.monotonic_outputs)] = grouped[:, : len(self.monotonic_outputs)]
        proportions = (
            predict_ungrouped()[:, other_outputs] + 1e-300
            if len(other_outputs) > 1
            else np.ones((len(scores), len(other_outputs)))
        )
        result[:, other_outputs] = grouped[:, -1:] * (
            proportions / proportions.sum(axis=1, keepdims=True).clip(1e-300)
        )
        return result


@attrs.frozen(eq=False)
class MonotonicModel:
    """The fitted network that enforces the monotonic constraints, with its inputs and its class grouping."""

    inputs: MonotonicInputs
    grouping: ClassGrouping
    network: MonotonicNetwork
    # In regression: the trend of the scores beyond each monotonic column's range, where the network is flat.
    tails: tuple[PiecewiseLinearCurve, ...] = ()

    def compute_scores(self, rows: Rows, fixed_rows: Rows, fixed_scores: Array) -> Array:
        scores = self.network.compute_scores(self.inputs.compute_inputs(rows, fixed_rows, fixed_scores))
        return sum((tail.evaluate_rows(rows)[:, None] for tail in self.tails), scores)


def fit_tails(model: MonotonicModel, rows: Rows, fixed_scores: Array) -> tuple[PiecewiseLinearCurve, ...]:
    """Return curves that continue a regression beyond both ends of each monotonic column's range.

    A curve has the network's mean slope over the outer part of the range, and so has its declared sign.
    """
    if isinstance(model.grouping.link, SoftmaxLink):
        return ()
    fixed_rows, tails = model.inputs.set_to_medians(rows), []

    def compute_mean_score(index: int, value: float) -> float:
        values = rows.values.astype(np.float64)
        values[:, index] = value
        return float(model.compute_scores(attrs.evolve(rows, values=values), fixed_rows, fixed_scores).mean())

    for index in model.inputs.monotonic_columns.tolist():
        knots = np.concatenate([curve.knots for curve in model.inputs.curves if curve.column_index == index])
        if len(np.unique(knots)) < _MIN_TAIL_KNOTS:
            continue
        low, high = float(knots.min()), float(knots.max())
        span, sides = _TAIL_FRACTION * (high - low), []
        for end, step in ((low, -span), (high, span)):
            change = compute_mean_score(index, end) - compute_mean_score(index, end - step)
            heights = change * _TAIL_STEPS
            if isinstance(model.grouping.link, LogLink) and change > 0:  # Growth is linear, not exponential.
                heights = np.log1p(-np.expm1(-change) * _TAIL_STEPS)
            sides.append(np.array([end + step * _TAIL_STEPS, heights]))
        points = np.hstack([sides[0][:, ::-1], sides[1]])
        tails.append(PiecewiseLinearCurve(index, points[0], points[1], 0.0))
    return tuple(tails)


def sample_distillation_rows(population: PopulationSample) -> Rows:
    """Return population rows, or synthetic mixtures if they are few or were used for training."""
    rows = population.rows.take(subsample_indices(len(population), _DISTILLATION_ROWS))
    if len(rows) >= _MIN_REAL_ROWS and not population.labelled_count:
        return rows
    rng, shape = np.random.default_rng(0), (_DISTILLATION_ROWS, len(rows.columns))
    sources = np.where(
        rng.random(shape) < _SWAP_FRACTION,
        rng.integers(len(rows), size=shape),
        rng.integers(len(rows), size=(_DISTILLATION_ROWS, 1)),
    )
    return attrs.evolve(rows, values=np.take_along_axis(rows.values, sources, axis=0))


def build_class_grouping(signs: MonotonicSigns, link: Link, output_count: int) -> ClassGrouping:
    return ClassGrouping(
        tuple(signs),
        tuple(sorted({*range(output_count)} - {*signs})),
        link if output_count == 1 else SoftmaxLink(),
    )


@attrs.frozen(eq=False)
class MonotonicArchitecture:
    """The inputs and output patterns of a monotonic network, and the sign constraints on its weights."""

    inputs: MonotonicInputs
    patterns: Array
    weight_signs: Array  # (monotonic inputs, patterns): 1, −1, or 0 if the weight must be zero.

    @classmethod
    def from_signs(
        cls,
        signs: MonotonicSigns,
        grouping: ClassGrouping,
        rows: Rows,
        basis: CorrectionBasis,
        functions: Sequence[MomentFunction],
        exact_functions: Sequence[MomentFunction],
    ) -> MonotonicArchitecture:
        """Build the architecture.

        The teacher can be discontinuous at the region boundaries of `functions`.
        """
        columns = sorted({index for by_column in signs.values() for index in by_column})
        declared_signs = np.array(
            [[signs[output].get(index, 0) for index in columns] for output in grouping.monotonic_outputs]
        )
        patterns, column_signs = _find_output_patterns(
            np.vstack([declared_signs, np.zeros((min(1, len(grouping.other_outputs)), len(columns)), int)])
        )
        curves = [curve for index in columns for curve in _build_column_curves(index, rows)]
        input_directions = [{curve.column_index: 1} for curve in curves]
        regions: dict[object, Region] = {}
        affected_regions = [
            function.region
            for function in (*exact_functions, *functions)
            if function.region.columns & {*columns}
        ][:_MAX_REGIONS]
        for region in affected_regions:
            for pattern_signs in np.vstack([column_signs, -column_signs]):
                direction = {
                    index: sign
                    for index, sign in zip(columns, pattern_signs, strict=True)
                    if index in region.columns
                }
                if (
                    all(direction.values())
                    and (extended := region.extend_along(direction)).key not in regions
                ):
                    regions[extended.key] = extended
                    input_directions.append(direction)
        fixed_functions = {
            (rest := region.drop_columns(frozenset(columns))).key: MomentFunction(rest)
            for region in affected_regions
        }
        medians = np.array([compute_median(rows, index) for index in columns])
        inputs = MonotonicInputs(
            np.array(columns),
            medians,
            tuple(curves),
            tuple(regions.values()),
            (*exact_functions, *fixed_functions.values()),
            basis,
        )
        mean_signs = [
            np.mean(
                [sign * column_signs[:, columns.index(index)] for index, sign in direction.items()], axis=0
            )
            for direction in input_directions
        ]
        return cls(inputs, patterns, np.trunc(mean_signs))

    def compute_weight_bounds(self, input_count: int) -> tuple[Array, Array]:
        """Return the lower and upper bound on the weight of each input in each pattern."""
        low = np.full((input_count, len(self.patterns)), -np.inf)
        high = np.full((input_count, len(self.patterns)), np.inf)
        low[: len(self.weight_signs)][self.weight_signs >= 0] = high[: len(self.weight_signs)][
            self.weight_signs <= 0
        ] = 0
        return low, high


def _build_column_curves(index: int, rows: Rows) -> list[PiecewiseLinearCurve]:
    """Return curves for the column's rank, and for a ramp between each two adjacent quantiles."""
    ramps = [np.array(knots) for knots in pairwise(compute_knots(rows, index, _RAMP_QUANTILES))]
    median = compute_median(rows, index)
    return [
        build_rank_curve(index, rows),
        *(PiecewiseLinearCurve(index, knots, np.arange(2.0), float(median >= knots[1])) for knots in ramps),
    ]


def _find_output_patterns(declared_signs: Array) -> tuple[Array, Array]:
    """Return sets of outputs, and whether each set's scores may increase (1) or decrease (−1) by column.

    Increasing the scores of a set increases its probabilities and decreases all others. So a set may increase
    if it contains every class that is declared increasing, and none that is declared decreasing.
    """
    if len(declared_signs) == 1:
        return np.ones((1, 1)), declared_signs
    sets = np.vstack(
        [np.eye(len(declared_signs), dtype=bool), (declared_signs > 0).T, (declared_signs < 0).T]
    )
    sets = np.unique(sets ^ sets[:, -1:], axis=0)  # A set and its complement are equivalent.
    sets = sets[sets.any(axis=1)]
    sides = np.where(sets, 1, -1)[:, :, None] * declared_signs
    return sets.astype(np.float64), (sides >= 0).all(axis=1).astype(int) - (sides <= 0).all(axis=1)


def fit_monotonic_network(
    architecture: MonotonicArchitecture, link: Link, inputs: Array, scores: Array
) -> MonotonicNetwork:
    """Fit a network to the teacher's `scores`.

    The last `inputs` are the teacher's scores for the fixed rows.
    """
    patterns, teacher_means = architecture.patterns, link.compute_means(scores)
    input_means, input_stds = inputs.mean(axis=0), inputs.std(axis=0).clip(0.3)
    inputs, (low, high) = (
        (inputs - input_means) / input_stds,
        architecture.compute_weight_bounds(inputs.shape[1]),
    )
    hidden_shape, rng = (len(patterns), _HIDDEN_UNITS), np.random.default_rng(0)
    shapes = [
        low.shape,
        (len(low), len(patterns) * _HIDDEN_UNITS),
        (len(patterns) * _HIDDEN_UNITS,),
        hidden_shape,
        scores.shape[1:],
    ]
    split_points = np.cumsum([np.prod(shape) for shape in shapes])

    def pack_parameters(*parts: Array | float) -> Array:
        return np.concatenate(
            [np.broadcast_to(part, shape).ravel() for part, shape in zip(parts, shapes, strict=True)]
        )

    def unpack_network(parameters: Array) -> MonotonicNetwork:
        return MonotonicNetwork(
            patterns,
            *(
                part.reshape(shape)
                for part, shape in zip(np.split(parameters, split_points[:-1]), shapes, strict=True)
            ),
        )

    decay = pack_parameters(_WEIGHT_DECAY, _WEIGHT_DECAY, 0, _WEIGHT_DECAY, 0)
    min_loss = link.compute_losses(scores, teacher_means).mean()

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        activations = (student := unpack_network(parameters)).compute_activations(inputs)
        student_scores = student.compute_scores(inputs, activations)
        errors = (link.compute_means(student_scores) - teacher_means) / len(inputs)
        pattern_errors = errors @ patterns.T
        hidden_gradient = (
            pattern_errors[:, :, None] * student.output_weights * (1 - np.square(activations))
        ).reshape(len(inputs), -1)
        output_gradient = np.einsum("ip,ipu->pu", pattern_errors, activations)
        gradient = pack_parameters(
            inputs.T @ pattern_errors,
            inputs.T @ hidden_gradient,
            hidden_gradient.sum(axis=0),
            output_gradient,
            errors.sum(axis=0),
        )
        return link.compute_losses(student_scores, teacher_means).mean() - min_loss + decay @ np.square(
            parameters
        ) / 2, gradient + decay * parameters

    lower_bounds = pack_parameters(low, np.repeat(low, _HIDDEN_UNITS, axis=1), -np.inf, 0, -np.inf)
    upper_bounds = pack_parameters(high, np.repeat(high, _HIDDEN_UNITS, axis=1), np.inf, np.inf, np.inf)
    start = pack_parameters(
        0,
        rng.normal(0, len(low) ** -0.5, shapes[1]),
        rng.normal(size=shapes[2]),
        0.1,
        scores.mean(axis=0),
    )
    options = {"maxiter": _MAX_ITERATIONS, "ftol": 1e-7}
    parameters = minimize(
        compute_loss,
        start.clip(lower_bounds, upper_bounds),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(lower_bounds, upper_bounds),
        options=options,
    ).x
    student = unpack_network(parameters.clip(lower_bounds, upper_bounds))
    linear_weights = student.linear_weights / input_stds[:, None]
    hidden_weights = student.hidden_weights / input_stds[:, None]
    return MonotonicNetwork(
        patterns,
        linear_weights,
        hidden_weights,
        student.biases - input_means @ hidden_weights,
        student.output_weights,
        student.intercept - input_means @ linear_weights @ patterns,
    )


def update_output_layer(
    network: MonotonicNetwork, architecture: MonotonicArchitecture, inputs: Array, score_change: Array
) -> MonotonicNetwork:
    """Return `network` with its last layer refitted to add approximately `score_change` to its scores."""
    patterns, input_count = network.patterns, inputs.shape[1]
    centred = patterns - patterns.mean(axis=1, keepdims=True) * (patterns.shape[1] > 1)
    # Treat hidden units as additional inputs, each connected only to its pattern.
    unit_mask = block_diag(*np.ones_like(network.output_weights)).T > 0
    weights, (low, high) = (
        np.vstack([network.linear_weights, block_diag(*network.output_weights).T]),
        architecture.compute_weight_bounds(input_count),
    )
    low, high = np.vstack([low, np.zeros(unit_mask.shape)]), np.vstack([high, np.where(unit_mask, np.inf, 0)])
    features = np.hstack([inputs, network.compute_activations(inputs).reshape(len(inputs), -1)])
    input_means, is_free = features.mean(axis=0), low < high
    features -= input_means
    feature_indices, pattern_indices = np.nonzero(is_free)
    gram = (features.T @ features)[np.ix_(feature_indices, feature_indices)]
    gram *= (centred @ centred.T)[np.ix_(pattern_indices, pattern_indices)]
    cholesky_factor = np.linalg.cholesky(gram + _UPDATE_PENALTY * np.eye(len(gram)))
    right_hand_side = np.linalg.solve(cholesky_factor, (features.T @ score_change @ centred.T)[is_free])
    new_weights = weights.copy()
    new_weights[is_free] += lsq_linear(
        cholesky_factor.T,
        right_hand_side,
        ((low - weights)[is_free], (high - weights)[is_free]),
        method="bvls",
    ).x
    new_weights = new_weights.clip(low, high)
    intercept = (
        network.intercept + score_change.mean(axis=0) - input_means @ (new_weights - weights) @ patterns
    )
    output_weights = new_weights[input_count:][unit_mask].reshape(network.output_weights.shape)
    return attrs.evolve(
        network, linear_weights=new_weights[:input_count], output_weights=output_weights, intercept=intercept
    )
