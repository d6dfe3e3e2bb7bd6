"""`solver.low_rank`: kernel least squares on synthetic centres, with closed-form leave-one-out."""

from collections.abc import Iterator

import attrs
import numpy as np

from lusi_engine import LusiError, key, limits
from lusi_engine.kinds import Solver
from lusi_engine.linalg import NotPositiveDefinite
from lusi_engine.solving import Diagonals, LeaveOneOutFormula, Problem, Solution
from lusi_plugins.solvers.synthetic_centres import SyntheticRidge, compute_max_centres, sample_seeds

_INITIAL_CENTRES = 100


@attrs.frozen
class LowRank(Solver):
    """Minimise rᵀr + γ‖f‖² with f on synthetic centres, each a mean of three neighbouring rows.

    The number of centres doubles, with new ones where the residuals are large, until f hardly changes.
    Leave-one-out estimates are those of refits on the same centres. It suits a few thousand rows, and takes
    no predicates and no V-matrix.
    """

    tolerance: float = key(
        0.03,
        at_least=0,
        doc="Stop when doubling the centres changes f by this fraction of the squared error, or less.",
    )

    def solve(self, problem: Problem) -> Solution:
        if problem.training.invariants or problem.mix:
            raise LusiError(
                f"{self.describe()} does not support predicates or a V-matrix. Use solver.nystrom."
            )
        row_count = len(problem.weights)
        max_count = compute_max_centres(row_count)
        limits.check_memory(self.describe(), 24 * row_count * max_count, "Use solver.nystrom.")
        try:
            return self._solve_with_growing_rank(problem, max_count)
        except NotPositiveDefinite, np.linalg.LinAlgError:
            raise problem.make_singular_error() from None

    def _solve_with_growing_rank(self, problem: Problem, max_count: int) -> Solution:
        weights, targets = problem.weights, problem.targets
        ridge = SyntheticRidge(problem.kernel, problem.training.features, weights, problem.gamma)
        fitted, is_seed = np.average(targets, 0, weights), np.zeros(len(weights), bool)
        while True:
            candidates = sample_seeds(weights * np.square(targets - fitted).sum(axis=1))
            count = min(len(ridge.centres) or _INITIAL_CENTRES, max_count - len(ridge.centres))
            is_seed[seeds := candidates[~is_seed[candidates]][:count]] = True
            ridge.add_centres(seeds)
            previous, (coefficients, intercept, fitted) = fitted, ridge.solve(targets)
            change, error = (weights @ np.square(fitted - other).sum(axis=1) for other in (previous, targets))
            if change <= self.tolerance * error or len(ridge.centres) == max_count:
                break
        loo = None
        if problem.leave_out and (formula := problem.loo_formula) is not None:
            residuals, blocks = targets - fitted, _iterate_blocks(problem, ridge, formula)
            loo = formula.compute_estimates(
                targets,
                residuals * weights[:, None] / problem.gamma,
                residuals,
                np.zeros((len(weights), 0)),
                blocks,
            )
        return Solution(coefficients, intercept, loo=loo, centres=ridge.centres)


def _iterate_blocks(
    problem: Problem, ridge: SyntheticRidge, formula: LeaveOneOutFormula
) -> Iterator[Diagonals]:
    """Yield the blocks of P, PN and NPN − N. For the hat matrix GW, they are (W − WGW)/γ, I − WG and −γG."""
    required_rows = np.unique(np.concatenate(formula.rows, axis=None))
    factor = ridge.compute_hat_factor(required_rows)
    for rows in formula.rows:
        u, weights = factor[np.searchsorted(required_rows, rows)], problem.weights[rows, None]
        g = u @ u.mT
        q = np.eye(rows.shape[1]) - weights * g
        yield Diagonals(q * weights.mT / problem.gamma, q, -problem.gamma * g)
