"""Seeded synthetic classification problems with a known conditional probability."""

from collections.abc import Callable
from typing import Literal

import attrs
import numpy as np
lazy from scipy.special import softmax

from lusi_engine import Array, Dataset, LusiError, Rows, key, limits
from lusi_engine.kinds import Data

_BLOCK_ROWS = 8192


@attrs.frozen(eq=False)
class GaussianMixtureProblem:
    """Each class is an equal-weight mixture of isotropic Gaussians with standard deviation `noise`."""

    centres: Array  # (classes, centres, 2)
    noise: float
    column_count: int = 2

    def sample_rows(self, count: int, noise: float, generator: np.random.Generator) -> Array:
        return generator.choice(self.centres.reshape(-1, 2), count) + noise * generator.normal(
            size=(count, 2)
        )

    def compute_log_odds(self, x: Array, noise: float) -> Array:
        """Return the log odds, up to a term in `x` that is the same for every class."""
        exponents = (self.centres @ x.T - np.square(self.centres).sum(axis=2, keepdims=True) / 2) / noise**2
        largest = exponents.max(axis=1)
        return (largest + np.log(np.exp(exponents - largest[:, None]).sum(axis=1))).T


@attrs.frozen
class LogisticProblem:
    """Standard normal columns, and two classes whose log odds are score(x) / noise."""

    score: Callable[[Array], Array]
    noise: float
    column_count: int

    def sample_rows(self, count: int, noise: float, generator: np.random.Generator) -> Array:
        return generator.normal(size=(count, self.column_count))

    def compute_log_odds(self, x: Array, noise: float) -> Array:
        return np.column_stack([np.zeros(len(x)), self.score(x) / noise])


def _make_arc(turns: float, count: int) -> Array:
    angles = 2 * np.pi * turns * (np.arange(count) + 0.5) / count
    return np.column_stack([np.cos(angles), np.sin(angles)])


_PROBLEMS: dict[str, GaussianMixtureProblem | LogisticProblem] = {
    "moons": GaussianMixtureProblem(
        np.stack([_make_arc(0.5, 48), np.array([1, 0.5]) - _make_arc(0.5, 48)]), 0.25
    ),
    "rings": GaussianMixtureProblem(np.stack([_make_arc(1, 96), _make_arc(1, 96) / 2]), 0.15),
    "xor": GaussianMixtureProblem(np.array([[[1, 1], [-1, -1]], [[1, -1], [-1, 1]]]), 0.6),
    "blobs": GaussianMixtureProblem(_make_arc(1, 3)[:, None], 0.6),
    "wave": LogisticProblem(lambda x: np.sin(2 * x[:, 0]), 0.5, 1),
    "wide": LogisticProblem(lambda x: x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + x[:, 3] / 2, 0.25, 4),
}


@attrs.frozen
class Generated(Data):
    """Synthetic classification data, with labels drawn from a known P(y | x).

    moons, rings, xor and blobs (three classes) are Gaussian mixtures in the plane.
    wave has one standard normal column, and the log odds sin(2x₀) / noise.
    wide has 20 such columns, and the log odds (x₀x₁ + sin(2x₂) + x₃/2) / noise.
    """

    shape: Literal["moons", "rings", "xor", "blobs", "wave", "wide"] = key("moons", doc="The problem.")
    rows: int = key(1000, at_least=1, doc="The number of rows.")
    noise: float | None = key(
        None, above=0, doc="Larger values increase class overlap. Each shape has a default."
    )
    columns: int | None = key(
        None, at_least=1, doc="The number of columns. Those that the shape does not use are noise."
    )
    shift: float = key(
        0.0, at_least=-1e6, at_most=1e6, doc="Covariate shift along x0. P(y | x) is unchanged."
    )
    seed: int = key(
        0, at_least=0, doc="The random seed. Another seed draws other rows from the same distribution."
    )

    def __attrs_post_init__(self) -> None:
        if self.columns is not None and self.columns < (min_columns := _PROBLEMS[self.shape].column_count):
            raise LusiError(
                f"The shape {self.shape!r} needs at least {min_columns} columns, not {self.columns}."
            )

    def load(self) -> Dataset:
        problem, generator = _PROBLEMS[self.shape], np.random.default_rng(self.seed)
        column_count = self.columns or (20 if self.shape == "wide" else problem.column_count)
        limits.check_memory("The generated table", 8 * self.rows * (column_count + 12), "Ask for fewer rows.")
        values = np.empty((self.rows, column_count))
        values[:, : problem.column_count] = problem.sample_rows(
            self.rows, self.noise or problem.noise, generator
        )
        values[:, 0] += self.shift
        thresholds = self.true_probabilities(values).cumsum(axis=1)
        labels = (generator.random((self.rows, 1)) > thresholds[:, :-1]).sum(axis=1)
        for column in range(problem.column_count, column_count):
            values[:, column] = generator.normal(size=self.rows)
        return Dataset(Rows(values), labels, np.arange(thresholds.shape[1]))

    def true_probabilities(self, rows: Rows | Array) -> Array:
        """Compute the true class probabilities P(y | x).

        Parameters
        ----------
        rows : Rows or ndarray of shape (row_count, column_count)
            The points x.

        Returns
        -------
        ndarray of shape (row_count, class_count)
        """
        problem = _PROBLEMS[self.shape]
        x = (rows.values if isinstance(rows, Rows) else np.asarray(rows))[:, : problem.column_count]
        blocks = np.array_split(x, len(x) // _BLOCK_ROWS + 1)
        log_odds = np.concatenate(
            [problem.compute_log_odds(block, self.noise or problem.noise) for block in blocks]
        )
        return softmax(log_odds, axis=1)

    def bayes_error(self, rows: Rows | Array | None = None) -> float:
        """Compute the Bayes error: the minimum expected error rate of any classifier.

        Parameters
        ----------
        rows : Rows or ndarray of shape (row_count, column_count), optional
            The points to average over. By default, the population, to within about 0.001.

        Returns
        -------
        float
        """
        if rows is None:
            rows = attrs.evolve(self, rows=100_000, columns=_PROBLEMS[self.shape].column_count).load().rows
        return float(1 - self.true_probabilities(rows).max(axis=1).mean())
