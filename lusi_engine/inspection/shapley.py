"""Shapley values of the game v(S) = the mean, over background rows b, of f(x on S, b elsewhere).

They are the mean of the Shapley values of one game for each b. With few columns, all coalitions are
enumerated. Otherwise permutations are sampled: each changes b into x one column at a time, and attributes the
change in f to that column, so that its attributions sum to f(x) − f(b). Each permutation is paired with its
reverse (antithetic sampling), which is exact if no three columns interact.

Every b has independent permutations, so their errors cancel. An explainer that applies each permutation to
all b pays as much for one permutation as this one does for as many permutations as there are background rows.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lusi_engine.data.rows import Array
from lusi_engine.threads import make_slices

PredictFunction = Callable[[Array], Array]

MAX_EXACT_COLUMNS = 6  # Up to this number of columns, every coalition is enumerated.
_PREDICTIONS_PER_ROW = 4000  # The approximate budget for each explained row.
_BACKGROUND_SIZE_RANGE = (32, 160)
_BATCH_PREDICTIONS = 2**13  # Rows are explained in batches that need about this number of predictions.
_BATCH_CELLS = 2**22  # The maximum size of the input of one `predict` call.


def compute_background_size(column_count: int) -> int:
    """Return the number of background rows that the default prediction budget allows."""
    return int(np.clip(_PREDICTIONS_PER_ROW // (2 * column_count), *_BACKGROUND_SIZE_RANGE))


def count_default_pairs(background_size: int, column_count: int) -> int:
    """Return the number of antithetic permutation pairs per background row that the default budget allows."""
    return math.ceil(compute_background_size(column_count) / background_size)


class _RowPairs(NamedTuple):
    """One game per pair: it starts at a background row and ends at an explained row."""

    starts: Array
    ends: Array
    start_predictions: Array
    end_predictions: Array
    differs: Array

    def combine_rows(self, indices: Array, from_end: Array) -> Array:
        return np.where(from_end, self.ends[indices], self.starts[indices])


class ShapleyEstimator:
    """Computes Shapley values. The permutations are fixed, so a row's values do not depend on its batch."""

    def __init__(self, background: Array, background_predictions: Array, pair_count: int) -> None:
        """`pair_count` is the number of antithetic permutation pairs per background row."""
        self.background, self.background_predictions = background, background_predictions
        background_size, column_count = background.shape
        self.is_exact = column_count <= MAX_EXACT_COLUMNS or 2**column_count <= 4 * pair_count * column_count
        # Predictions for one row.
        cost = background_size * (2**column_count if self.is_exact else 2 * pair_count * column_count)
        self.batch_size = max(1, _BATCH_PREDICTIONS // cost)
        if not self.is_exact:
            steps = np.random.default_rng(0).permuted(
                np.tile(np.arange(column_count), (pair_count * background_size, 1)), axis=1
            )
            # The step at which each permutation changes each column.
            self._steps = np.vstack([steps, column_count - 1 - steps])

    def compute_values(self, predict: PredictFunction, rows: Array, row_predictions: Array) -> Array:
        """Return the Shapley values of `rows`, with shape (rows, columns, outputs)."""
        solve = self._evaluate_all_coalitions if self.is_exact else self._sample_permutations
        games_per_row = len(self.background if self.is_exact else self._steps)  # Games for each row.
        background_indices = np.tile(np.arange(games_per_row) % len(self.background), len(rows))
        starts, ends = self.background[background_indices], np.repeat(rows, games_per_row, axis=0)
        differs = (starts != ends) & ~(np.isnan(starts) & np.isnan(ends))
        games = _RowPairs(
            starts,
            ends,
            self.background_predictions[background_indices],
            np.repeat(row_predictions, games_per_row, axis=0),
            differs,
        )
        return solve(predict, games, len(rows))

    def _sample_permutations(self, predict: PredictFunction, games: _RowPairs, row_count: int) -> Array:
        steps = np.tile(self._steps, (row_count, 1))
        permutation_count, column_count = steps.shape
        # A column in which both rows are equal contributes 0, and needs no prediction.
        changes = np.take_along_axis(games.differs, np.argsort(steps, axis=1), axis=1)
        changed = np.cumsum(changes, axis=1)  # How many columns have changed after each step.
        permutation, step = np.nonzero(changes & (changed < changed[:, -1:]))
        # f after each number of changes.
        path = np.zeros((permutation_count, column_count + 1, games.end_predictions.shape[1]))
        path[np.arange(permutation_count), changed[:, -1]] = games.end_predictions
        path[:, 0] = games.start_predictions
        for batch in make_slices(len(permutation), _BATCH_CELLS // column_count):
            mixed = games.combine_rows(permutation[batch], steps[permutation[batch]] <= step[batch, None])
            path[permutation[batch], changed[permutation[batch], step[batch]]] = predict(mixed)
        after = np.take_along_axis(changed, steps, axis=1)
        before, permutation_indices = after - games.differs, np.arange(permutation_count)[:, None]
        return _compute_mean_per_row(
            path[permutation_indices, after] - path[permutation_indices, before], row_count
        )

    def _evaluate_all_coalitions(self, predict: PredictFunction, games: _RowPairs, row_count: int) -> Array:
        game_count, column_count = games.differs.shape
        bits, coalitions = 1 << np.arange(column_count), np.arange(2**column_count)
        members, differing = coalitions[:, None] & bits > 0, games.differs @ bits
        effective = coalitions & differing[:, None]  # Without the columns in which the two rows agree.
        game, coalition = np.nonzero(
            (effective == coalitions) & (coalitions > 0) & (coalitions < differing[:, None])
        )
        predictions = np.zeros((game_count, len(coalitions), games.end_predictions.shape[1]))
        predictions[np.arange(game_count), differing] = games.end_predictions
        predictions[:, 0] = games.start_predictions
        for batch in make_slices(len(game), _BATCH_CELLS // column_count):
            predictions[game[batch], coalition[batch]] = predict(
                games.combine_rows(game[batch], members[coalition[batch]])
            )
        coalition_values = _compute_mean_per_row(
            predictions[np.arange(game_count)[:, None], effective], row_count
        )
        size_weights = np.array(
            [1 / (column_count * math.comb(column_count - 1, size)) for size in range(column_count)]
        )
        coalitions_without = [coalitions[~inside] for inside in members.T]
        return np.stack(
            [
                size_weights[np.bitwise_count(without)]
                @ (coalition_values[:, without | bit] - coalition_values[:, without])
                for without, bit in zip(coalitions_without, bits, strict=True)
            ],
            axis=1,
        )


def _compute_mean_per_row(game_values: Array, row_count: int) -> Array:
    return game_values.reshape(row_count, -1, *game_values.shape[1:]).mean(axis=1)
