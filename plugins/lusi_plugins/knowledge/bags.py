"""Class totals for many bags of rows: ecological inference, or learning from label proportions.

A bag is the set of unlabelled rows that share a category, and its totals are invariants (5.1) whose predicate
is the bag's indicator. The model is

    p(c | x, bag) ∝ p₀(c | x) · exp(f_c(x) + u_c(bag)),

where p₀ is the base model and f is shared by all bags. The offsets u are the Lagrange multipliers of the
invariants, found by raking. The relative entropy of that raking is the saddlepoint approximation of the
negative log likelihood of the totals, which f minimises. The cost is linear in the rows and the bags.
"""

from collections.abc import Sequence

import attrs
import numpy as np
lazy from scipy.linalg import block_diag
lazy from scipy.sparse import csr_array
lazy from scipy.special import softmax

from lusi_engine import Array, Rows
from lusi_engine.linalg import make_slices
from lusi_plugins.knowledge.correction import (
    MAX_BASIS_ROWS,
    CorrectionBasis,
    FeatureStandardiser,
    learn_basis,
)
from lusi_plugins.knowledge.moments import (
    compute_inverse_cholesky,
    minimise_preconditioned,
    subsample_indices,
)

_MIN_PROBABILITY = 1e-9
_BATCH_ROWS = 20_000
# f is fitted on a sample of complete bags and, if those are too large, of their rows.
_MAX_SAMPLE_ROWS, _MIN_SAMPLE_BAGS = 30_000, 200
# Large bags are heterogeneous: one of this many times the mean size has half the weight per row.
_HALF_WEIGHT_SIZE = 2.0
# Jeffreys' prior on f: pseudo-observations per class and per unit of leverage.
_PRIOR_COUNT = 0.5
# Prior standard deviations of the linear coefficients, and of the scores of each nonlinear block.
_LINEAR_PRIOR_STD, _NONLINEAR_PRIOR_STD = 2.5, 0.8
_INITIAL_DISPERSION = 2.0
_SMOOTHING_ROWS = 0.25  # Pseudo-observations per bag, which keep its offsets finite if a total is 0.
_FIT_TOLERANCE, _FINAL_TOLERANCE = 1e-4, 1e-7  # Of a bag's rates.
_LOSS_TOLERANCE = 1e-5  # Relative.
_OVER_RELAXATION = 0.4  # Lengthens each raking step.
_FIT_ITERATIONS, _FINAL_ITERATIONS = 60, 500


@attrs.frozen(eq=False)
class BagCorrection:
    """The fitted correction. A row of an unknown bag gets only the shared part f."""

    column_index: int
    categories: tuple[str, ...]
    offsets: Array  # (bags, classes)
    basis: CorrectionBasis
    coefficients: Array  # (features, classes)
    weight: float = 1.0  # In a mixture with the base predictions.

    def correct_predictions(self, rows: Rows, predictions: Array) -> Array:
        offsets = np.vstack([self.offsets, np.zeros(self.offsets.shape[1])])
        scores = self.compute_shared_scores(rows, predictions)
        scores += offsets[find_bag_indices(rows, self.column_index, self.categories)]
        return self.weight * softmax(scores, axis=1) + (1 - self.weight) * predictions

    def compute_shared_scores(self, rows: Rows, predictions: Array) -> Array:
        """Return log p₀ + f."""
        scores = np.log(predictions.clip(_MIN_PROBABILITY))
        for batch in make_slices(len(rows), _BATCH_ROWS):
            features = _blank_column(rows.take(batch), self.column_index)
            scores[batch] += (
                np.hstack(_compute_blocks(self.basis, features, scores[batch])) @ self.coefficients
            )
        return scores


def find_bag_indices(rows: Rows, column_index: int, categories: Sequence[str]) -> Array:
    """Return each row's index in `categories`, or −1."""
    index_by_category = {category: index for index, category in enumerate(categories)}
    indices = np.array(
        [*(index_by_category.get(level, -1) for level in rows.columns[column_index].levels), -1]
    )
    return indices[np.nan_to_num(rows.values[:, column_index], nan=-1).astype(np.intp)]


def _blank_column(rows: Rows, column_index: int) -> Rows:
    """Return `rows` with one column made constant, so that f cannot depend on it."""
    values = rows.values.astype(np.float64)
    values[:, column_index] = 0
    columns = list(rows.columns)
    columns[column_index] = attrs.evolve(columns[column_index], kind="number", levels=())
    return attrs.evolve(rows, values=values, columns=tuple(columns))


def _compute_blocks(basis: CorrectionBasis, rows: Rows, base_scores: Array) -> list[Array]:
    """Return the features of f: a block with the intercept and linear terms, then the nonlinear blocks."""
    linear, *nonlinear = basis.compute_blocks(rows)
    return [np.column_stack([np.ones(len(rows)), linear]), *nonlinear, base_scores]


class BagRaking:
    """Scales the class probabilities within each bag until their weighted means are the bag's `rates`.

    A NaN in `rates` is not declared. Such classes divide the remainder in proportion to their probabilities.
    """

    def __init__(self, bag_indices: Array, weights: Array, rates: Array) -> None:
        self.bag_indices, self.rates = bag_indices, rates
        self.sizes = np.bincount(bag_indices, weights, len(rates))
        self.averaging = csr_array(
            (weights / self.sizes[bag_indices], (bag_indices, np.arange(len(weights)))),
            shape=(len(rates), len(weights)),
        )
        self.factors = np.ones(rates.shape)  # exp(u), kept as the start of the next call.
        self.targets = rates  # With the undeclared rates filled in by the last call.

    def rake_probabilities(self, probabilities: Array, tolerance: float, max_iterations: int) -> Array:
        """Update `factors`, and return the raked probabilities."""
        is_free = np.isnan(self.rates)
        declared = np.nan_to_num(self.rates)
        remainders = is_free * (1 - declared.sum(axis=1, keepdims=True)).clip(0) if is_free.any() else None
        for _ in range(max_iterations):
            normalisers = np.einsum("ij,ij->i", probabilities, self.factors[self.bag_indices])
            means = self.factors * (self.averaging @ (probabilities / normalisers[:, None])) + 1e-300
            self.targets = declared
            if remainders is not None:
                free_totals = (is_free * means).sum(axis=1, keepdims=True) + 1e-300
                self.targets = declared + remainders * means / free_totals
            if np.abs(means - self.targets).max() < tolerance:
                break
            self.factors *= (ratios := self.targets / means) * ratios.clip(0.5, 2) ** _OVER_RELAXATION
            self.factors = (self.factors / self.factors.max(axis=1, keepdims=True)).clip(1e-30)
        raked = probabilities * self.factors[self.bag_indices]
        return raked / raked.sum(axis=1, keepdims=True)


def fit_bag_correction(
    rows: Rows,
    weights: Array,
    predictions: Array,
    column_index: int,
    categories: tuple[str, ...],
    rates: Array,
    is_exact: Array,
) -> BagCorrection:
    """Fit the correction to `rates`, which has a row for each of `categories`.

    Every one of `rows` must be in a bag, and every bag must have a positive weight. `predictions` are the
    base model's for `rows`. The rates of a bag are smoothed unless it `is_exact`.
    """
    bag_indices = find_bag_indices(rows, column_index, categories)
    sample = _sample_rows(bag_indices, len(rates))
    sampled_bags, sample_bag_indices = np.unique(bag_indices[sample], return_inverse=True)
    basis, coefficients = _fit_shared_scores(
        _blank_column(rows.take(sample), column_index),
        weights[sample],
        predictions[sample],
        BagRaking(sample_bag_indices, weights[sample], rates[sampled_bags]),
    )
    correction = BagCorrection(column_index, categories, np.zeros(rates.shape), basis, coefficients)
    probabilities = softmax(correction.compute_shared_scores(rows, predictions), axis=1).clip(
        _MIN_PROBABILITY
    )
    raking = BagRaking(bag_indices, weights, rates)
    smoothing = np.where(is_exact, 0, _SMOOTHING_ROWS / (raking.sizes + _SMOOTHING_ROWS))[:, None]
    raking.rates = (1 - smoothing) * rates + smoothing * (raking.averaging @ probabilities)
    raking.rake_probabilities(probabilities, _FINAL_TOLERANCE, _FINAL_ITERATIONS)
    return attrs.evolve(correction, offsets=np.log(raking.factors))


def _sample_rows(bag_indices: Array, bag_count: int) -> Array:
    sample_bag_count = max(_MIN_SAMPLE_BAGS, bag_count * _MAX_SAMPLE_ROWS // len(bag_indices))
    indices = np.flatnonzero(np.isin(bag_indices, subsample_indices(bag_count, sample_bag_count)))
    return indices[subsample_indices(len(indices), 2 * _MAX_SAMPLE_ROWS)]


def _fit_shared_scores(
    rows: Rows, weights: Array, predictions: Array, raking: BagRaking
) -> tuple[CorrectionBasis, Array]:
    """Return the basis and the coefficients of f that maximise the quasi-posterior."""
    base_scores = np.log(predictions.clip(_MIN_PROBABILITY))
    basis_indices = subsample_indices(len(rows), MAX_BASIS_ROWS)
    basis_rows = rows.take(basis_indices)
    basis, matrices = learn_basis(
        FeatureStandardiser.from_rows(basis_rows),
        basis_rows,
        base_scores[basis_indices] + np.nan_to_num(raking.rates)[raking.bag_indices[basis_indices]],
    )
    blocks = _compute_blocks(basis, rows, base_scores)
    # Scale each nonlinear block, so that its coefficients have the prior N(0, I).
    matrices = [np.eye(blocks[0].shape[1]), *matrices[1:], np.eye(base_scores.shape[1])]
    for block, matrix in zip(blocks[1:], matrices[1:], strict=True):
        variance = (block[basis_indices] @ matrix).var(axis=0).sum()
        matrix *= _NONLINEAR_PRIOR_STD / np.sqrt(variance) if variance > _MIN_PROBABILITY else 0
    scaling = block_diag(*matrices)
    design = np.hstack(blocks) @ scaling
    objective = _BagObjective(design, blocks[0].shape[1], weights, base_scores, raking)
    coefficients = np.zeros((design.shape[1], base_scores.shape[1]))
    coefficients[0] = objective.estimate_intercept()
    coefficients = objective.fit_coefficients(coefficients, _INITIAL_DISPERSION, 100 * _LOSS_TOLERANCE)
    coefficients = objective.fit_coefficients(
        coefficients, objective.estimate_dispersion(coefficients), _LOSS_TOLERANCE
    )
    return basis, scaling @ coefficients


class _BagObjective:
    """The negative log quasi-posterior of the coefficients of f.

    Real bags differ by more than multinomial noise. The dispersion measures that, and multiplies the prior.
    """

    def __init__(
        self, design: Array, linear_count: int, weights: Array, base_scores: Array, raking: BagRaking
    ) -> None:
        self.design, self.base_scores, self.raking = design, base_scores, raking
        bag_weights = 1 / (1 + raking.sizes / (_HALF_WEIGHT_SIZE * raking.sizes.mean()))
        bag_weights *= raking.sizes.sum() / (bag_weights @ raking.sizes)
        self.bag_sizes, self.weights = bag_weights * raking.sizes, weights * bag_weights[raking.bag_indices]
        linear = design[:, :linear_count]
        whitened = linear @ compute_inverse_cholesky(
            (linear.T * weights) @ linear + 1e-3 * np.eye(linear_count)
        )
        leverages = weights * np.square(whitened).sum(axis=1)
        self.rank = leverages.sum()
        self.prior_counts = _PRIOR_COUNT * base_scores.shape[1] * leverages[:, None] * np.exp(base_scores)
        self.precisions = np.where(np.arange(design.shape[1]) < linear_count, _LINEAR_PRIOR_STD**-2, 1.0)[
            :, None
        ]
        self.precisions[0] = 1e-3  # The intercept.

    def estimate_intercept(self) -> Array:
        """Return the scores that move the mean base prediction towards the overall rates."""
        means = self.raking.averaging @ np.exp(self.base_scores)
        rates = np.where(np.isnan(self.raking.rates), means, self.raking.rates)
        return np.log((self.bag_sizes @ rates + 1) / (self.bag_sizes @ means + 1))

    def estimate_dispersion(self, coefficients: Array) -> float:
        """Return the deviance per degree of freedom, and at least 1."""
        bag_count, class_count = self.raking.rates.shape
        declared_count = (~np.isnan(self.raking.rates)).sum(axis=1).clip(max=class_count - 1).sum()
        degrees_of_freedom = declared_count * max(0.5, 1 - self.rank / bag_count)
        return max(1.0, float(2 * self._compute_entropy(coefficients)[0] / degrees_of_freedom))

    def fit_coefficients(self, start: Array, dispersion: float, tolerance: float) -> Array:
        prior_counts, precisions = dispersion * self.prior_counts, dispersion * self.precisions
        prior_totals = prior_counts.sum(axis=1, keepdims=True)

        def compute_loss(coefficients: Array) -> tuple[float, Array]:
            entropy, probabilities, raked = self._compute_entropy(coefficients)
            penalty = np.sum(precisions * np.square(coefficients)) / 2
            penalty -= np.vdot(prior_counts, np.log(probabilities))
            residuals = self.weights[:, None] * (probabilities - raked) + prior_totals * probabilities
            return entropy + penalty, self.design.T @ (residuals - prior_counts) + precisions * coefficients

        # Each class's block of the Gauss-Newton Hessian. Totals inform f only through the bags' mean
        # features.
        preconditioners = []
        for probabilities in self._compute_entropy(start)[1].T:
            variances = (probabilities * (1 - probabilities))[:, None] + 1e-4
            means = self.raking.averaging @ (variances * self.design)
            hessian = (means.T * self.bag_sizes) @ (means / (self.raking.averaging @ variances))
            hessian += (prior_totals * variances * self.design).T @ self.design + np.diag(precisions[:, 0])
            preconditioners.append(compute_inverse_cholesky(hessian))
        return minimise_preconditioned(
            compute_loss, start, np.array(preconditioners), tolerance, max_iterations=100
        )

    def _compute_entropy(self, coefficients: Array) -> tuple[float, Array, Array]:
        """Return the weighted relative entropy of the raking, and the probabilities before and after it."""
        probabilities = softmax(self.base_scores + self.design @ coefficients, axis=1).clip(_MIN_PROBABILITY)
        raked = self.raking.rake_probabilities(probabilities, _FIT_TOLERANCE, _FIT_ITERATIONS)
        # The dual form, whose error is of second order in that of the raking.
        log_factors = np.log(self.raking.factors)
        log_normalisers = np.log(
            np.einsum("ij,ij->i", probabilities, self.raking.factors[self.raking.bag_indices])
        )
        entropy = (
            self.bag_sizes @ (self.raking.targets * log_factors).sum(axis=1) - self.weights @ log_normalisers
        )
        return float(entropy), probabilities, raked
