"""`solver.trees`: gradient boosting of one ensemble per fold, all grown together and then averaged.

Raw scores have the shape (scores, folds, samples), and targets (scores, samples).
"""

from typing import ClassVar

import attrs
import numpy as np
lazy from scipy.special import softmax

from lusi_engine import Array, Dataset, LusiError, Rows, key
from lusi_engine.kinds import Solver
from lusi_engine.solving import Problem, Solution, UniqueSamples, needs_every_row, select_holdout_masks
from lusi_plugins.solvers.trees import (
    BinnedFeatures,
    SplitFinder,
    TreeEnsemble,
    compute_leaf_indices,
    pack_derivatives,
    sum_by_cell,
)

# About the slope of a softmax on a kernel's f, so scaled logits can be averaged with such an f.
_LOGIT_SCALE = 6.0
_PRIOR_ROWS = 0.1
_MAX_LOGIT = 30.0

# Early stopping: stop when this many rounds improve the log likelihood by less than this.
_N_ITER_NO_CHANGE = 8
_MIN_LOSS_DECREASE = 1.0
_LINEAR_RATE = 0.3
# The samples that choose a tree's splits, at most half of all.
_SUBSAMPLE_FRACTION = 1 / 6
_SUBSAMPLE_LIMITS = (1000, 3000)

_FOLD_COUNT, _HOLDOUT_SUBFOLD_COUNT = 4, 2


@attrs.frozen(eq=False)
class SquaredLoss:
    """The regression loss: one score per column of Y, which is its estimate."""

    targets: Array
    max_curvature = 1.0
    leaf_ridge = 3.0

    def compute_initial_scores(self, weights: Array) -> Array:
        """Return the best constant score for each row of `weights`."""
        return self.targets @ weights.T / weights.sum(axis=1)

    def compute_means(self, scores: Array) -> Array:
        return scores

    def compute_curvatures(self, means: Array) -> Array:
        return np.ones_like(means[:1])

    def draw_direction(self, means: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return a random direction in score space, and the curvature of the loss along it."""
        return np.eye(len(means), dtype=means.dtype)[rng.integers(len(means))], self.compute_curvatures(
            means
        )[0]

    def compute_loss(self, means: Array, targets: Array, weights: Array) -> float:
        """Return the negative log likelihood, up to a constant."""
        return float(np.log(np.square(means - targets) @ weights + 1e-300).mean() * weights.sum() / 2)

    def get_output_map(self) -> tuple[Array, float]:
        """Return the matrix and the constant that convert scores to f."""
        return np.eye(len(self.targets)), 0.0


@attrs.frozen(eq=False)
class LogisticLoss(SquaredLoss):
    """The binary classification loss: the one score is the logit of the first class."""

    max_curvature = 0.25
    leaf_ridge = 0.75

    def compute_initial_scores(self, weights: Array) -> Array:
        counts = self.targets @ weights.T
        return np.log((counts + _PRIOR_ROWS) / (weights.sum(axis=1) - counts + _PRIOR_ROWS))

    def compute_means(self, scores: Array) -> Array:
        return 1 / (1 + np.exp(-scores.clip(-_MAX_LOGIT, _MAX_LOGIT)))

    def compute_curvatures(self, means: Array) -> Array:
        return means * (1 - means)

    def compute_loss(self, means: Array, targets: Array, weights: Array) -> float:
        return float(-np.log(np.abs(1 - targets[0] - means[0]) + 1e-7) @ weights)

    def get_output_map(self) -> tuple[Array, float]:
        return np.array([[0.5, -0.5]]) / _LOGIT_SCALE, 0.5


@attrs.frozen(eq=False)
class MultinomialLoss(LogisticLoss):
    """The multiclass classification loss: one logit per class."""

    max_curvature = 0.5

    def compute_initial_scores(self, weights: Array) -> Array:
        return np.log(self.targets @ weights.T + _PRIOR_ROWS)

    def compute_means(self, scores: Array) -> Array:
        return softmax((scores - scores.max(axis=0)).clip(-_MAX_LOGIT), axis=0)

    def draw_direction(self, means: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Half of the directions are the axis of one class, or a rare class would never get a tree."""
        direction = rng.standard_normal(len(means), means.dtype)
        if rng.random() < 0.5:
            direction = np.eye(len(means), dtype=means.dtype)[np.abs(direction).argmax()]
        mean, square = np.tensordot([direction, direction**2], means, 1)
        return direction, (square - mean**2).clip(0)

    def compute_loss(self, means: Array, targets: Array, weights: Array) -> float:
        return float(-np.log((means * targets).sum(axis=0) + 1e-7) @ weights)

    def get_output_map(self) -> tuple[Array, float]:
        class_count = len(self.targets)
        return (np.eye(class_count) - 1 / class_count) / _LOGIT_SCALE, 1 / class_count


def select_loss(data: Dataset) -> SquaredLoss:
    targets = np.ascontiguousarray(data.targets().T)
    if not data.has_classes:
        return SquaredLoss(targets)
    return (
        LogisticLoss(targets[:1].astype("f")) if len(targets) == 2 else MultinomialLoss(targets.astype("f"))
    )


@attrs.frozen(eq=False)
class _BoostingRound:
    columns: Array  # (levels, folds).
    bins: Array
    leaves: Array  # (scores, folds, leaves).
    linear: Array | float  # (scores, folds, 1 + features).


class GradientBooster:
    """Gradient boosting on all folds at once.

    `weights` is (folds, samples). A sample with a fold in `fold_indices` is validated by that fold, with its
    entry in `full_weights`.
    """

    def __init__(
        self,
        loss: SquaredLoss,
        bins: BinnedFeatures,
        weights: Array,
        fold_indices: Array,
        full_weights: Array,
    ) -> None:
        self._loss, self._bins, self._weights = loss, bins, weights.astype(loss.targets.dtype)
        self._held_out = np.flatnonzero(fold_indices >= 0)
        self._held_out_indices = fold_indices[self._held_out] * len(fold_indices) + self._held_out
        self._held_out_targets = loss.targets[:, self._held_out]
        self._held_out_weights = full_weights[self._held_out]
        self._rng = np.random.default_rng(0)
        subsample_size = min(
            len(fold_indices) // 2, int(np.clip(_SUBSAMPLE_FRACTION * len(fold_indices), *_SUBSAMPLE_LIMITS))
        )
        self._splitter = SplitFinder(bins, len(weights), subsample_size, self._rng)
        self._design: Array | None = None

    def add_linear_steps(self, features: Array, ridge: float) -> None:
        """Add a ridge regression step on `features` to every round."""
        self._centre = features.mean(axis=0)
        self._design = design = np.column_stack([np.ones(len(features)), features - self._centre])
        penalty = np.diag(np.r_[0, np.full(features.shape[1], ridge)])
        grams = [(design.T * weights) @ design + penalty for weights in self._weights]
        self._inverses = np.linalg.inv(grams) * (_LINEAR_RATE / self._loss.max_curvature)

    def run_rounds(self, max_rounds: int, depth: int, rate: float) -> tuple[TreeEnsemble, Array, Array]:
        """Return the mean of the folds' ensembles, its constant, and the out-of-fold scores."""
        loss, start = self._loss, self._loss.compute_initial_scores(self._weights)
        scores = np.repeat(start[:, :, None], self._weights.shape[1], axis=2)
        rounds: list[_BoostingRound] = []
        losses: list[float] = []
        while True:
            means = loss.compute_means(scores)
            losses.append(
                loss.compute_loss(self._take_held_out(means), self._held_out_targets, self._held_out_weights)
            )
            if (best_round := int(np.argmin(losses))) == len(rounds):
                held_out_scores = self._take_held_out(scores)
            stalled = (
                min(losses[:-_N_ITER_NO_CHANGE], default=np.inf) - losses[best_round] < _MIN_LOSS_DECREASE
            )
            if stalled or len(rounds) == max_rounds:
                return *self._build_mean_ensemble(rounds, best_round, start), held_out_scores
            linear: Array | float = 0.0
            if self._design is not None:
                linear = (
                    (self._compute_negative_gradients(means) @ self._design)[:, :, None] @ self._inverses
                )[:, :, 0]
                scores += linear @ self._design.T
                means = loss.compute_means(scores)
            rounds.append(_BoostingRound(*self._add_tree(scores, means, depth, rate), linear))

    def _add_tree(self, scores: Array, means: Array, depth: int, rate: float) -> tuple[Array, Array, Array]:
        """Grow one tree per fold and update `scores` in place.

        The splits are chosen for one direction in score space. Each leaf then takes a Newton step in every
        score.
        """
        loss, weights, negative_gradients = self._loss, self._weights, self._compute_negative_gradients(means)
        ridge = loss.leaf_ridge
        direction, curvatures = loss.draw_direction(means, self._rng)
        columns, bins = self._splitter.find_splits(
            np.tensordot(direction, negative_gradients, 1), curvatures * weights, depth, ridge
        )
        goes_right = self._bins.codes[columns] > bins[:, :, None].astype(np.uint8)
        leaf_indices = compute_leaf_indices(goes_right.view(np.uint8)) + (
            np.arange(len(weights))[:, None] << depth
        )
        pairs = pack_derivatives(negative_gradients, loss.compute_curvatures(means) * weights)
        sums = np.array(
            [
                sum_by_cell(leaf_indices.ravel(), score_pairs.ravel(), len(weights) << depth)
                for score_pairs in pairs
            ]
        )
        leaves = rate * sums.real / (sums.imag + ridge)
        scores += leaves.astype(scores.dtype).take(leaf_indices, axis=1)
        return columns, bins, leaves.reshape(len(leaves), len(weights), -1)

    def _compute_negative_gradients(self, means: Array) -> Array:
        return (self._loss.targets[:, None] - means) * self._weights

    def _take_held_out(self, values: Array) -> Array:
        return values.reshape(len(values), -1).take(self._held_out_indices, axis=1)

    def _build_mean_ensemble(
        self, rounds: list[_BoostingRound], best_round: int, start: Array
    ) -> tuple[TreeEnsemble, Array]:
        """Return the mean over folds of the first `best_round` rounds, and its constant."""
        (score_count, fold_count), thresholds = start.shape, self._bins.thresholds
        trees = slice(best_round * fold_count)
        split_codes = np.hstack(
            [boosting_round.columns * thresholds.shape[1] + boosting_round.bins for boosting_round in rounds]
        )[:, trees]
        unique_codes, split_indices = np.unique(split_codes, return_inverse=True)
        leaves = (
            np.concatenate([boosting_round.leaves for boosting_round in rounds], axis=1)[:, trees]
            / fold_count
        )
        zero_slopes = np.zeros((score_count, fold_count, 1 + len(thresholds)))
        linear = np.mean(
            sum((boosting_round.linear for boosting_round in rounds[:best_round]), zero_slopes), axis=1
        )
        constant = start.mean(axis=1, dtype=np.float64) + linear[:, 0]
        if self._design is not None:
            constant -= linear[:, 1:] @ self._centre
        ensemble = TreeEnsemble(
            unique_codes // thresholds.shape[1],
            thresholds.ravel()[unique_codes].clip(max=np.finfo(np.float64).max),
            split_indices.reshape(split_codes.shape),
            leaves,
            linear[:, 1:].T.copy(),
            self._loss.get_output_map()[0],
        )
        return ensemble, constant


@attrs.frozen
class Trees(Solver):
    """Build f from gradient-boosted decision trees. They follow sharp thresholds, which a kernel smooths.

    One ensemble is grown per cross-validation fold, with early stopping on the held-out rows, and f is their
    mean. In classification f is a score, which needs calibration.softmax. The kernel must be kernel.linear,
    and predicates and V-matrices are not supported.
    """

    streams: ClassVar[bool] = True

    depth: int = key(4, at_least=1, at_most=8, doc="The depth of each tree.")
    rounds: int = key(200, at_least=1, at_most=10_000, doc="The maximum number of trees per fold.")
    rate: float = key(0.2, above=0, at_most=1, doc="The learning rate.")
    bins: int = key(32, at_least=2, at_most=256, doc="The maximum number of histogram bins per column.")
    linear: bool = key(False, doc="Also take a linear step in each round, with gamma as its ridge penalty.")

    def solve(self, problem: Problem) -> Solution:
        self._validate_problem(problem)
        samples, features = problem.training.cases, problem.training.features
        fold_indices, loss = _assign_folds(samples), select_loss(samples.data)
        weights = (
            samples.data.weights
            - (fold_indices == np.arange(max(1, fold_indices.max() + 1))[:, None]) * samples.held_out_weights
        )
        values = features.values[samples.row_indices]
        booster = GradientBooster(
            loss,
            BinnedFeatures.from_features(values, samples.data.weights, self.bins),
            weights.clip(0) / samples.row_weight,
            fold_indices,
            samples.data.weights / samples.row_weight,
        )
        if self.linear:
            booster.add_linear_steps(values, problem.gamma / samples.row_weight)
        ensemble, start, held_out_scores = booster.run_rounds(self.rounds, self.depth, self.rate)
        outputs, constant = loss.get_output_map()
        loo = None
        if problem.leave_out:
            loo = np.full((len(samples), outputs.shape[1]), np.nan)
            loo[fold_indices >= 0] = held_out_scores.T @ outputs + constant
            # An ensemble then scores the same rows as with its exact members.
            if not select_holdout_masks(samples):
                loo[samples.row_indices < problem.first_loo_row] = np.nan
        notes = [f"{self.describe()} learned from the first {len(samples):,} rows."] * bool(problem.shards)
        zero_centre = Rows(np.zeros((1, len(features.columns))), features.columns)
        intercept = start @ outputs + constant
        return Solution(0 * outputs[:1], intercept, None, loo, zero_centre, tuple(notes), ensemble)

    def _validate_problem(self, problem: Problem) -> None:
        training = problem.training
        pairs = training.kernel_matrix.get_sample_pairs(2)
        if not np.array_equal(problem.kernel.block(pairs), pairs.centred_dot):
            raise LusiError(f"{self.describe()} replaces the kernel. Set `kernel` to kernel.linear.")
        if training.invariants or problem.mix or training.copies:
            raise LusiError(
                f"{self.describe()} does not support predicates, a V-matrix or data augmentation. Give them "
                "to another member of a classifier.blend."
            )
        if len(training.cases.split_folds(2)) < 2:
            raise LusiError(
                f"{self.describe()} requires at least two distinct rows or groups. Use another solver."
            )


def _assign_folds(samples: UniqueSamples) -> Array:
    """Return each sample's fold index, or −1.

    On large data, only the holdout of solver.nystrom is assigned.
    """
    holdout_masks, fold_indices = select_holdout_masks(samples), np.empty(len(samples), np.intp)
    is_partial = len(holdout_masks) == 1 and not needs_every_row(samples, holdout_masks[0])
    held_out = np.flatnonzero(holdout_masks[0]) if is_partial else np.arange(len(samples))
    fold_indices[:] = -1
    for index, fold in enumerate(
        samples.take(held_out).split_folds(_HOLDOUT_SUBFOLD_COUNT if is_partial else _FOLD_COUNT)
    ):
        fold_indices[held_out[fold]] = index
    return fold_indices
