"""Train a student: generate synthetic rows, label them with the teacher, and fit dense layers with numpy."""

from collections.abc import Callable

import attrs
import numpy as np

from lusi_engine import Array, Rows
from lusi_engine.data import stack_rows
from lusi_engine.linalg import make_slices, solve_ridge
from lusi_engine.parsing import RARE_LEVEL
from lusi_plugins.distillation.features import TrainingDataSummary
from lusi_plugins.distillation.student import StudentEncoder, StudentNetwork
from lusi_plugins.knowledge.links import IdentityLink, Link, choose_classification_link
from lusi_plugins.networks.layers import NetworkLayers, compute_layer_shapes
from lusi_plugins.transforms.scaling import compute_mean_and_std

_NEIGHBOUR_COUNT = 16
_NEIGHBOUR_SEARCH_ROWS = 4000  # Neighbours are searched within blocks of this size.
_INTERPOLATION_RANGE = -0.4, 0.6  # Of numeric values, where 0 is the seed row and 1 is its neighbour.
# The mean fractions of a row's cells that are copied from other neighbours, and from random rows.
_NEIGHBOUR_SWAP_RATE, _RANDOM_SWAP_RATE = 0.2, 0.05
_UNSEEN_CATEGORY_RATE = 0.003  # The fraction of categorical cells that are set to an unseen category.

_BATCH_SIZE = 256
_LEARNING_RATE, _WARMUP_STEPS, _WEIGHT_DECAY = 0.025, 30, 0.05
# Probabilities are also matched at this temperature, which conveys how unlikely the other classes are.
_TEMPERATURE, _SOFT_WEIGHT = 3.0, 0.6
_BASIS_UPDATE_INTERVAL, _MAX_PRECONDITIONED_SIZE = 50, 300

_SYNTHETIC_ROW_FACTOR, _MAX_SYNTHETIC_ROWS = 600, 100_000  # The factor multiplies √(training rows).
_MAX_SYNTHETIC_CELLS = 2**25  # Of the synthetic rows, and of their encoded inputs.
_FIRST_ROUND_FRACTION = 0.3  # The first round locates the regions where the teacher is uncertain.
_UNIFORM_FRACTION = 0.3  # Of the second round. The rest is sampled in proportion to uncertainty.
_ROWS_PER_STEP, _MIN_STEPS = 12, 200
_MAX_ABSOLUTE_SCORE = 6.0  # Scores are clipped to this for knot selection.

_NOISE_RIDGE_PENALTY = 30.0  # In rows.


@attrs.frozen(eq=False)
class SyntheticRowGenerator:
    """Generates synthetic rows by mixing training rows with their nearest neighbours."""

    rows: Rows
    neighbours: Array  # Shape (rows, neighbours): row indices.

    @classmethod
    def from_rows(cls, rows: Rows, features: Array) -> SyntheticRowGenerator:
        """Find the nearest neighbours of `rows` by Euclidean distance in `features`."""
        points = (features - features.mean(axis=0)).astype(np.float32)
        neighbour_count = min(_NEIGHBOUR_COUNT, len(rows) - 1)
        neighbours = np.zeros((len(rows), max(1, neighbour_count)), np.intp)
        order = np.random.default_rng(0).permutation(len(rows))
        for indices in (
            order[part] for part in make_slices(len(rows), _NEIGHBOUR_SEARCH_ROWS) if neighbour_count
        ):
            block_points = points[indices]
            for batch in make_slices(len(indices), 500):
                distances = np.square(block_points).sum(axis=1) - 2 * block_points[batch] @ block_points.T
                np.fill_diagonal(distances[:, batch], np.inf)
                neighbours[indices[batch]] = indices[
                    np.argpartition(distances, neighbour_count - 1)[:, :neighbour_count]
                ]
        return cls(attrs.evolve(rows, values=rows.values.astype(np.float64)), neighbours)

    def generate_rows(self, seeds: Array, random: np.random.Generator) -> Rows:
        """Return one synthetic row near each of the training rows with indices `seeds`."""
        real, columns = self.rows.values, list(self.rows.columns)
        values, partners = real[seeds], self._sample_neighbours(seeds, random)
        is_numeric = np.array([not column.is_coded for column in columns])
        with np.errstate(over="ignore"):
            values += (
                is_numeric
                * random.uniform(*_INTERPOLATION_RANGE, (len(seeds), 1))
                * np.nan_to_num(real[partners] - values)
            )
        if self.rows.image_shape is None:
            row_indices, column_indices = _sample_cells(values, _NEIGHBOUR_SWAP_RATE, random)
            values[row_indices, column_indices] = real[
                self._sample_neighbours(seeds[row_indices], random), column_indices
            ]
            row_indices, column_indices = _sample_cells(values, _RANDOM_SWAP_RATE, random)
            values[row_indices, column_indices] = real[
                random.integers(len(real), size=len(row_indices)), column_indices
            ]
        values.clip(np.fmin.reduce(real), np.fmax.reduce(real), out=values)
        np.rint(values, out=values, where=(np.nan_to_num(real) % 1 == 0).all(axis=0))
        for index, column in enumerate(columns):
            if column.kind == "category":
                values[random.random(len(seeds)) < _UNSEEN_CATEGORY_RATE, index] = len(column.levels)
                columns[index] = attrs.evolve(column, levels=(*column.levels, RARE_LEVEL))
            elif column.kind == "text":
                texts, is_observed = self.rows[column.name], ~np.isnan(real[seeds, index])
                spliced_texts = (
                    _mix_texts(*pair, random) for pair in zip(texts[seeds], texts[partners], strict=True)
                )
                values[:, index] = np.where(is_observed, np.arange(len(seeds)), np.nan)
                columns[index] = attrs.evolve(column, texts=tuple(spliced_texts))
        return Rows(values, tuple(columns), self.rows.image_shape)

    def _sample_neighbours(self, seeds: Array, random: np.random.Generator) -> Array:
        return self.neighbours[seeds, random.integers(self.neighbours.shape[1], size=len(seeds))]


def _sample_cells(values: Array, mean_rate: float, random: np.random.Generator) -> tuple[Array, ...]:
    """Return the row and column indices of random cells. The rate varies between rows."""
    return np.nonzero(random.random(values.shape) < random.uniform(0, 2 * mean_rate, (len(values), 1)))


def _mix_texts(first: str, second: str, random: np.random.Generator) -> str:
    """Join a random prefix of `first` to a random suffix of `second`, cutting at spaces where possible."""
    parts = []
    for text, keep_start in ((first, True), (second, False)):
        cut = int(random.random() * len(text))
        cut = max(text.rfind(" ", 0, cut + 1), 0) if " " in text else cut
        parts.append(text[:cut] if keep_start else text[cut:])
    return " ".join(parts)


def train_dense_layers(
    inputs: Array, scores: Array, link: Link, hidden_sizes: tuple[int, ...], step_count: int
) -> NetworkLayers:
    """Fit dense layers to the teacher's `scores`, with the loss of `link`. `inputs` has one row per score."""
    random, means = np.random.default_rng(0), inputs.mean(axis=0)
    inputs, scores = inputs - means, scores.astype(np.float32)
    shapes = compute_layer_shapes(inputs.shape[1], None, (), 0, (*hidden_sizes, scores.shape[1]))
    matrices = [
        _SoapParameter(weight.T) for weight in NetworkLayers.initialise_randomly(shapes, None, random).weights
    ]
    matrices[-1].values[-1] = scores.mean(axis=0)
    hard_targets, soft_targets = link.compute_means(scores), link.compute_means(scores / _TEMPERATURE)
    for step in range(1, step_count + 1):
        batch = random.integers(len(inputs), size=_BATCH_SIZE)
        *layer_inputs, outputs = _to_layers(matrices).iterate_activations(inputs[batch])
        errors = link.compute_means(outputs) - hard_targets[batch]
        errors += _SOFT_WEIGHT * (link.compute_means(outputs / _TEMPERATURE) - soft_targets[batch])
        learning_rate = _LEARNING_RATE * min(1, step / _WARMUP_STEPS) * (1 - step / (step_count + 1))
        for matrix, layer_input in zip(matrices[::-1], layer_inputs[::-1], strict=True):
            gradient = np.vstack([layer_input.T @ errors, errors.sum(axis=0)]) / _BATCH_SIZE
            if matrix is not matrices[0]:
                errors = np.dot(errors, matrix.values[:-1].T) * (layer_input > 0)
            matrix.apply_gradient(gradient, step, learning_rate)
    first_layer = matrices[0].values
    # Constant inputs still have their random initial weights.
    first_layer[:-1][np.ptp(inputs, axis=0) == 0] = 0
    first_layer[-1] -= means @ first_layer[:-1]
    return _to_layers(matrices)


@attrs.define
class _Preconditioner:
    """The eigenbasis of a gradient's row or column covariance.

    A dimension that is too large is not rotated.
    """

    moments: Array | float = 0.0
    axes: Array | None = None

    def update_basis(self, gradient: Array, second_moment: Array, recompute_basis: bool) -> Array:
        """Accumulate `gradient`, and return `second_moment` expressed in the updated basis."""
        if len(gradient) > _MAX_PRECONDITIONED_SIZE:
            return second_moment
        self.moments = 0.97 * self.moments + gradient @ gradient.T
        if not recompute_basis:
            return second_moment
        previous_axes, self.axes = self.axes, np.linalg.eigh(self.moments)[1]
        return (
            second_moment if previous_axes is None else np.square(self.axes.T @ previous_axes) @ second_moment
        )

    def rotate_to_basis(self, matrix: Array) -> Array:
        return matrix if self.axes is None else self.axes.T @ matrix

    def rotate_from_basis(self, matrix: Array) -> Array:
        return matrix if self.axes is None else self.axes @ matrix


class _SoapParameter:
    """A layer's weights, with the biases as the last row.

    It is updated by Adam in the eigenbasis of its gradients (SOAP: Vyas et al., 2024). Adjacent ramps are
    highly correlated, which makes standard Adam converge slowly.
    """

    def __init__(self, weights: Array) -> None:
        self.values = np.vstack([weights, np.zeros(weights.shape[1])]).astype(np.float32, order="C")
        self._first_moment, self._second_moment = np.zeros((2, *self.values.shape), np.float32)
        self._row_preconditioner, self._column_preconditioner = _Preconditioner(), _Preconditioner()

    def apply_gradient(self, gradient: Array, step: int, learning_rate: float) -> None:
        rows, columns, recompute_basis = (
            self._row_preconditioner,
            self._column_preconditioner,
            step in (1, 10) or not step % _BASIS_UPDATE_INTERVAL,
        )
        self._second_moment = rows.update_basis(
            gradient,
            columns.update_basis(gradient.T, self._second_moment.T, recompute_basis).T,
            recompute_basis,
        )
        self._first_moment += 0.1 * (gradient - self._first_moment)
        rotated_gradient, rotated_mean = (
            rows.rotate_to_basis(columns.rotate_to_basis(value.T).T)
            for value in (gradient, self._first_moment)
        )
        self._second_moment += 0.01 * (np.square(rotated_gradient) - self._second_moment)
        update = rotated_mean / (np.sqrt(self._second_moment / (1 - 0.99**step)) + 1e-7)
        self.values -= learning_rate * (
            rows.rotate_from_basis(columns.rotate_from_basis(update.T).T) + _WEIGHT_DECAY * self.values
        )


def _to_layers(matrices: list[_SoapParameter]) -> NetworkLayers:
    return NetworkLayers(
        None,
        tuple(matrix.values[:-1].T for matrix in matrices),
        tuple(matrix.values[-1] for matrix in matrices),
    )


def train_student(
    teacher: Callable[[Rows], Array],
    generator: SyntheticRowGenerator,
    weights: Array,
    summary: TrainingDataSummary,
    convert_columns: Callable[[Rows], Rows],
) -> StudentNetwork:
    """Distil `teacher`.

    `weights` are those of the generator's rows; `convert_columns` gives the student's columns.
    """
    rows, targets = _generate_training_data(
        teacher, generator, weights / weights.sum(), len(summary.base_encoder)
    )
    rows, link = convert_columns(rows), _choose_link(targets)
    scores = link.to_scores(targets)
    encoder = summary.select_encoder(
        rows,
        scores.clip(-_MAX_ABSOLUTE_SCORE, _MAX_ABSOLUTE_SCORE),
        _compute_uncertainty(targets) ** 2 + 0.01,
    )
    step_count = max(_MIN_STEPS, len(rows) // _ROWS_PER_STEP)
    return StudentNetwork(
        encoder,
        train_dense_layers(
            encoder.encode_rows(rows), scores, link, _choose_hidden_sizes(targets.shape[1]), step_count
        ),
        link,
        value_range=(float(targets.min()), float(targets.max())) if targets.shape[1] == 1 else None,
    )


def _generate_training_data(
    teacher: Callable[[Rows], Array],
    generator: SyntheticRowGenerator,
    normalised_weights: Array,
    input_count: int,
) -> tuple[Rows, Array]:
    """Return synthetic rows, and the teacher's predictions for them."""
    random = np.random.default_rng(0)
    max_rows = _MAX_SYNTHETIC_CELLS // max(input_count, len(generator.rows.columns))
    row_count = min(
        int(_SYNTHETIC_ROW_FACTOR * len(normalised_weights) ** 0.5), _MAX_SYNTHETIC_ROWS, max_rows
    )
    seeds = random.choice(
        len(normalised_weights), int(_FIRST_ROUND_FRACTION * row_count), p=normalised_weights
    )
    targets = teacher(first_round := generator.generate_rows(seeds, random))
    uncertainty = _compute_uncertainty(targets) + 1e-9
    probabilities = _UNIFORM_FRACTION * normalised_weights + np.bincount(
        seeds, (1 - _UNIFORM_FRACTION) * uncertainty / uncertainty.sum(), len(normalised_weights)
    )
    second_round = generator.generate_rows(
        random.choice(len(normalised_weights), row_count - len(seeds), p=probabilities), random
    )
    return stack_rows([first_round, second_round]), np.vstack([targets, teacher(second_round)])


def _compute_uncertainty(targets: Array) -> Array:
    """Return the standard deviation of each row's label under the teacher, or 1 for regression."""
    if targets.shape[1] == 1:
        return np.ones(len(targets))
    return np.sqrt((targets * (1 - targets)).sum(axis=1).clip(0))


def _choose_link(targets: Array) -> Link:
    if targets.shape[1] > 1:
        return choose_classification_link(targets.shape[1])
    centre, deviation = (
        float(statistic[0]) for statistic in compute_mean_and_std(targets, np.ones(len(targets)))
    )
    return IdentityLink(centre, deviation or 1e-12 * abs(centre) or 1e-12)


def _choose_hidden_sizes(output_count: int) -> tuple[int, ...]:
    """Return the hidden layer sizes for `output_count` outputs. Binary classification needs the smallest."""
    return (64, 32) if output_count == 2 else (128, int(np.clip(output_count, 64, 256)))


def fit_noise_model(
    encoder: StudentEncoder, rows: Rows, counts: Array, log_residuals: Array
) -> tuple[StudentNetwork, Array]:
    """Return a ridge regression of `log_residuals` on the encoded rows, and its leave-one-out estimates."""
    features = encoder.encode_rows(rows).astype(np.float64)
    means, intercept = np.average(features, 0, counts), float(np.average(log_residuals, weights=counts))
    features -= means
    solved = solve_ridge((features.T * counts) @ features, features.T, _NOISE_RIDGE_PENALTY)
    slopes = solved @ (counts * (log_residuals - intercept))
    leverages = counts * np.einsum("ij,ji->i", features, solved)
    loo_estimates = intercept + (features @ slopes - leverages * (log_residuals - intercept)) / (
        1 - leverages
    )
    layers = NetworkLayers(None, (slopes[None],), (np.array([-means @ slopes]),))
    return StudentNetwork(encoder, layers, IdentityLink(intercept, 1.0)), loo_estimates
