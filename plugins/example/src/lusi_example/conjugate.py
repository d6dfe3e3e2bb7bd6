"""A solver built from the engine's public API and scipy's conjugate gradient method."""

import attrs
import numpy as np
from scipy.sparse.linalg import cg

from lusi_engine import Array, key
from lusi_engine.kinds import Solver
from lusi_engine.solving import Problem, Solution, System, Unsolvable


@attrs.frozen
class Conjugate(Solver):
    """Solve (K + N)A + c1 = Y by conjugate gradients, with the invariants enforced exactly.

    It has no leave-one-out formula, so tuning and calibration use k-fold cross-validation.
    """

    tolerance: float = key(1e-8, above=0, doc="Stop at this residual, relative to the right-hand side.")

    def solve(self, problem: Problem) -> Solution:
        noise = problem.weighting().noise(problem.phi.constraints).scaled(problem.gamma)
        # Adding 11ᵀ does not change the solution, and makes the matrix positive definite.
        matrix = problem.kernel_matrix() + 1 + np.diag(noise.diagonal) - noise.factor @ noise.factor.T

        def apply_inverse(right_hand_side: Array) -> Array:
            columns, failures = zip(
                *(cg(matrix, b, rtol=self.tolerance) for b in right_hand_side.T), strict=True
            )
            if any(failures):
                raise Unsolvable(f"{self.describe()} did not converge. Raise gamma or the tolerance.")
            return np.column_stack(columns)

        return Solution(*System(apply_inverse, noise).solve(problem.targets))
