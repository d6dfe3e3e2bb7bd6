"""The exact solvers, which differ only in the role of the predicates.

Each minimises rᵀWr + γAᵀKA, where r = Y − KA − c, by solving (K + N)A + c1 = Y with 1ᵀA = 0.
`lusi_engine.solving.system` derives that system from (13.3).
"""

from typing import Any, ClassVar

import attrs

from lusi_engine import tunable
from lusi_engine.kinds import Role, Solver
from lusi_engine.solving import Problem, Solution, solve_exactly


def make_tau_parameter() -> Any:
    return tunable(0.01, 10, 1e5, at_least=0, doc="The weight of the soft invariants: W gains τM.")


def make_strength_parameter() -> Any:
    return tunable(1e-4, 0.1, 100, at_least=0, doc="t in K + tΨΨᵀ, where each term has a range of 1.")


@attrs.frozen
class Constrained(Solver):
    """Enforce the invariants as hard constraints (13.3): minimise rᵀWr + γAᵀKA subject to Φᵀr = 0.

    Here r = Y − f. Linearly dependent predicates are reduced to their rank. With W = I and no predicates,
    this is kernel ridge regression.
    """

    def solve(self, problem: Problem) -> Solution:
        return solve_exactly(problem)


@attrs.frozen
class Unconstrained(Solver):
    """Penalise violated invariants (13.11): minimise rᵀ(W + τM)r + γAᵀKA.

    Here r = Y − f, and M is the mean of Φ_sΦ_sᵀ / Φ_sᵀΦ_s. There may be far more predicates than rows.
    """

    roles: ClassVar[tuple[Role, ...]] = ("soft",)
    tau: float = make_tau_parameter()

    def solve(self, problem: Problem) -> Solution:
        return solve_exactly(problem, tau=self.tau)


@attrs.frozen
class Semiparametric(Solver):
    """Add the predicates to f as linear terms, so that it can follow a sharp rule: K becomes K + tΨΨᵀ.

    With W = I, the invariants hold exactly in the limit of a large `strength`.
    """

    roles: ClassVar[tuple[Role, ...]] = ("term",)
    strength: float = make_strength_parameter()

    def solve(self, problem: Problem) -> Solution:
        return solve_exactly(problem, strength=self.strength)


@attrs.frozen
class Mixed(Solver):
    """Use each predicate by its `role`: an exact constraint (the default), a soft penalty or a term of f."""

    roles: ClassVar[tuple[Role, ...]] = ("exact", "soft", "term")
    tau: float = make_tau_parameter()
    strength: float = make_strength_parameter()

    def solve(self, problem: Problem) -> Solution:
        return solve_exactly(problem, self.tau, self.strength)


@attrs.frozen
class NoIntercept(Solver):
    """The first form of 13.1, with no intercept: f(x) = Aᵀk(x), where A = (WK + γI)⁻¹WY.

    Predicates are exact or soft, by `role`. The classes' estimates need not sum to 1, and tend to 0 far from
    the training rows. A regression target is centred first.
    """

    roles: ClassVar[tuple[Role, ...]] = ("exact", "soft")
    fits_intercept: ClassVar[bool] = False
    tau: float = make_tau_parameter()

    def solve(self, problem: Problem) -> Solution:
        return solve_exactly(attrs.evolve(problem, fits_intercept=False), self.tau)
