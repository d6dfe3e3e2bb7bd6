"""The input and output of a solver: the training set, Φ, the `Problem` and its `Solution`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from lusi_engine import limits
from lusi_engine.data.dataset import Shard
from lusi_engine.data.rows import Array, Column, Rows, stack_rows
from lusi_engine.errors import ComponentError, LusiError
from lusi_engine.fitting.features import TrainingFeatures, TransformChain, fit_features
from lusi_engine.fitting.invariants import FittedInvariant, fit_invariants
from lusi_engine.fitting.validation import check_shape, validate_output
from lusi_engine.kinds import Kernel, Predicate, Role, Sample, Solver, Transform, V, VMatrix
from lusi_engine.linalg import Backend, Triangle, basis, get_backend, gram, normalise_columns, root
from lusi_engine.solving.function import Addend, KernelMatrix, Unsolvable
from lusi_engine.solving.loo import GroupSegments, LeaveOneOutFormula
from lusi_engine.solving.samples import UniqueSamples
from lusi_engine.solving.system import Weighting, scaled_v


@attrs.frozen(eq=False)
class Phi:
    """Φ on the training rows, in the form that each predicate role requires.

    One residual represents all the rows merged into it, so the columns are weighted.
    """

    exact: tuple[FittedInvariant, ...]
    soft: tuple[FittedInvariant, ...]
    terms: tuple[FittedInvariant, ...]
    rows: Rows  # Untransformed.
    weights: Array  # For the rows, followed by each set of augmented rows.

    @cached_property
    def constraints(self) -> Array:
        """An orthonormal Q such that the exact invariants (7.3) are Qᵀr = 0."""
        if not self.exact:
            return np.zeros((len(self.weights), 0))
        return basis(self.weights[:, None] * (self._raw_exact - self.exact_offsets))

    @cached_property
    def exact_offsets(self) -> Array:
        """Offsets whose subtraction preserves the span of the exact columns: 0 unless one is constant."""
        columns = self._raw_exact
        varies = np.ptp(columns, axis=0) > 0
        return columns[0] * varies * columns[0, ~varies].any()

    @cached_property
    def soft_factor(self) -> Array:
        """F with FFᵀ = M (13.11). Φ is read in blocks, so memory does not grow with its column count."""
        row_count, column_count = len(self.weights), 0
        pending, gram_sum = [np.zeros((row_count, 0))], None
        sqrt_weights = np.sqrt(self.weights)[:, None]
        for columns in self._iterate_blocks(self.soft):
            pending.append(sqrt_weights * normalise_columns(sqrt_weights * columns))
            column_count += pending[-1].shape[1]
            if sum(block.shape[1] for block in pending) > row_count:
                pending, gram_sum = pending[:1], gram(np.hstack(pending), gram_sum)
        factor = np.hstack(pending) if gram_sum is None else root(gram(np.hstack(pending), gram_sum))
        return factor / np.sqrt(max(column_count, 1))

    @cached_property
    def term_scaling(self) -> tuple[Array, Array]:
        """The centre and the range of each term."""
        span = np.ptp(self._raw_terms, axis=0)
        return self.weights @ self._raw_terms / self.weights.sum(), np.where(span > 0, span, np.inf)

    @cached_property
    def term_columns(self) -> Array:
        """Ψ: the terms, centred and scaled to a range of 1."""
        centre, span = self.term_scaling
        return (self._raw_terms - centre) / span

    @cached_property
    def _raw_exact(self) -> Array:
        return self._build_dense_columns(self.exact)

    @cached_property
    def _raw_terms(self) -> Array:
        return self._build_dense_columns(self.terms)

    def _iterate_blocks(self, invariants: tuple[FittedInvariant, ...]) -> Iterator[Array]:
        repeats = len(self.weights) // len(self.rows)
        for invariant in invariants:
            for block in invariant.iterate_blocks(self.rows):
                yield block.values if repeats == 1 else np.tile(block.values, (repeats, 1))

    def _build_dense_columns(self, invariants: tuple[FittedInvariant, ...]) -> Array:
        if column_count := sum(invariant.count_columns(self.rows) for invariant in invariants):
            limits.check_memory(
                f"Storing {column_count:,} predicates for {len(self.weights):,} rows",
                5 * 8 * column_count * len(self.weights),
                "Use the unconstrained solver, which treats them as soft penalties and reads them in blocks.",
            )
        return np.hstack([np.zeros((len(self.weights), 0)), *self._iterate_blocks(invariants)])


@attrs.frozen(eq=False)
class FeatureMap:
    """Converts untransformed rows from any source to features."""

    columns: tuple[Column, ...]
    image_shape: tuple[int, ...] | None
    chain: TransformChain

    def __call__(self, rows: Rows) -> Rows:
        return self.chain.apply(attrs.evolve(rows.conform_to(self.columns), image_shape=self.image_shape))


class TrainingSet:
    """Everything about the training rows that does not depend on the hyperparameters, each computed once.

    `features`, `weights` and `targets` have the distinct rows, followed by `copies` sets of augmented rows. A
    row's weight is divided equally between it and its augmentations.
    """

    def __init__(
        self,
        samples: UniqueSamples,
        features: TrainingFeatures,
        invariants: tuple[FittedInvariant, ...],
        backend: Backend,
    ) -> None:
        data = samples.data
        self.cases, self.backend, self.chain = samples, backend, features.chain
        self.rows = data.rows.take(samples.first_indices)
        feature_sets = [
            feature_set.take(samples.first_indices)
            for feature_set in (features.rows, *features.augmentations)
        ]
        self.copies = len(feature_sets) - 1
        self.features = stack_rows(feature_sets) if self.copies else feature_sets[0]
        self.shards, self.has_classes = data.shards, data.has_classes
        weights, targets = samples.aggregate_rows()
        self.weights: Array = np.tile(weights / len(feature_sets), len(feature_sets))
        self.targets: Array = np.tile(targets, (len(feature_sets), 1))
        self.invariants = invariants
        self.cached_v: VMatrix | None = None
        self._cache: dict[Any, Any] = {}

    @classmethod
    def from_samples(
        cls, samples: UniqueSamples, transforms: Sequence[Transform], predicates: Sequence[Predicate]
    ) -> TrainingSet:
        """Build a training set on the CPU, with `transforms` and `predicates` fitted on all `samples`."""
        features = fit_features(transforms, samples.data)
        return cls(samples, features, fit_invariants(predicates, samples.data), get_backend("cpu"))

    @cached_property
    def kernel_matrix(self) -> KernelMatrix:
        return KernelMatrix(self.features, self.backend)

    @cached_property
    def segments(self) -> GroupSegments:
        return GroupSegments.from_samples(self.cases)

    @cached_property
    def sample(self) -> Sample:
        embed = FeatureMap(self.rows.columns, self.rows.image_shape, self.chain)
        return Sample(self.features, self.weights, self.cases.data.unlabelled, embed, self.rows)

    def get_v_matrix(self, v: V) -> VMatrix:
        """Return the scaled V-matrix of `v`. The most recent one is cached, whatever its `mix`."""
        cache_key = repr(attrs.evolve(v, mix=0.0))
        if self.cached_v is None or self._cache["v"] != cache_key:
            self.cached_v, self._cache["v"] = scaled_v(v, self.sample), cache_key
        return self.cached_v

    def get_phi(self, default_role: Role, class_index: int | None = None) -> Phi:
        """Return the predicates that apply to all classes, plus those restricted to `class_index`."""
        if (cache_key := (default_role, class_index)) not in self._cache:
            applicable = [
                invariant
                for invariant in self.invariants
                if self.get_class_index(invariant) in (None, class_index)
            ]
            exact, soft, terms = (
                tuple(
                    invariant
                    for invariant in applicable
                    if (invariant.predicate.role or default_role) == role
                )
                for role in ("exact", "soft", "term")
            )
            self._cache[cache_key] = Phi(exact, soft, terms, self.rows, self.weights)
        return self._cache[cache_key]

    def get_class_index(self, invariant: FittedInvariant) -> int | None:
        """Return the index of the class that `invariant` is restricted to, or None."""
        label = invariant.predicate.only_class
        return None if label is None else self.cases.data.get_class_index(label)


def _make_training_default(name: str) -> Any:
    """Return an attrs default that reads the attribute `name` of `Problem.training`."""
    return attrs.Factory(lambda problem: getattr(problem.training, name), takes_self=True)


@attrs.frozen(eq=False)
class Problem:
    """Minimise rᵀWr + γAᵀKA, where r = Y − KA − c, subject to Qᵀr = 0 for Q = `phi.constraints`.

    A solver may delegate a modified problem, such as `attrs.evolve(problem, weights=...)`. The arrays are
    shared by the trials of a search, so copy one before modifying it.

    Attributes
    ----------
    training : TrainingSet
        The distinct training rows and their features.
    kernel : Kernel
        The kernel, with every hyperparameter set.
    gamma : float
        The regularisation strength γ.
    v : V or None
        The V-matrix.
    phi : Phi
        The predicates, by role.
    leave_out : bool
        Whether leave-one-out estimates are requested.
    single : bool
        Whether float32 accuracy is sufficient.
    first_loo_row : int
        Earlier rows may have NaN as their leave-one-out estimates.
    fits_intercept : bool
        If false, `solve_exactly` fixes c at 0.
    targets : ndarray of shape (ℓ, k)
        Y. A merged row has the mean.
    weights : ndarray of shape (ℓ,)
        Sample weights. They enter W but not the invariants.
    shards : tuple of Shard
        Additional rows, for a solver that streams.
    """

    training: TrainingSet
    kernel: Kernel
    gamma: float
    v: V | None
    phi: Phi
    leave_out: bool = False
    single: bool = False
    first_loo_row: int = 0
    fits_intercept: bool = attrs.field(default=True, kw_only=True)
    targets: Array = _make_training_default("targets")
    weights: Array = _make_training_default("weights")
    shards: tuple[Shard, ...] = _make_training_default("shards")

    @property
    def mix(self) -> float:
        return 0.0 if self.v is None else self.v.mix

    @property
    def loo_formula(self) -> LeaveOneOutFormula | None:
        """The leave-one-out formula, or None if there are augmented rows, which it does not cover."""
        if self.training.copies:
            return None
        return LeaveOneOutFormula(
            self.training.segments, (1 - self.mix) / self.gamma * self.weights, self.first_loo_row
        )

    def kernel_matrix(self) -> Array:
        """Return K (ℓ, ℓ) as a dense float64 array."""
        return self.training.kernel_matrix.triangle(self.kernel, np.float64).dense()

    def estimate_kernel_scale(self) -> float:
        """Return a typical K(x, x)."""
        return self.training.kernel_matrix.estimate_scale(self.kernel)

    def build_shifted_kernel(self, strength: float = 0.0, dtype: type = np.float64) -> Triangle:
        """Return K + strength·ΨΨᵀ, plus the multiple of 11ᵀ that makes the system positive definite."""
        shift = self.estimate_kernel_scale() if self.fits_intercept else 0.0
        matrix = self.training.kernel_matrix.triangle(self.kernel, dtype, shift=shift)
        matrix.add_outer(self.phi.term_columns, strength)
        return matrix

    def weighting(self, tau: float = 0.0) -> Weighting:
        """Return W = (1 − mix)·I + mix·V + τM (13.11), with each row counted by its weight."""
        weights, mix = self.weights, self.mix
        soft = np.sqrt(tau) * self.phi.soft_factor if tau else np.zeros((len(weights), 0))
        diagonal, factors = (1 - mix) * weights, [soft]
        if self.v is not None and mix:
            v = self.training.get_v_matrix(self.v)
            if mix == 1 and (ignored_count := int((v.compute_full_diagonal() == 0).sum())):
                raise Unsolvable(
                    f"At mix = 1, {self.v.describe()} ignores {ignored_count:,} of the {len(weights):,} "
                    "distinct training rows, where V is zero. Lower mix, or use a universum that covers "
                    "the rows."
                )
            diagonal = diagonal + mix * weights**2 * v.diagonal
            factors.append(np.sqrt(mix) * weights[:, None] * v.factor)
        return Weighting(diagonal, np.hstack(factors))

    def require_classes(self, solver: Solver) -> None:
        """Raise `LusiError`, naming `solver`, if the task is regression."""
        if not self.training.has_classes:
            raise LusiError(
                f"{solver.describe()} supports only classification, but the target is continuous. Unset "
                "`solver`."
            )

    def make_singular_error(self) -> Unsolvable:
        """Return the error for a singular system, with hints that fit this problem."""
        hint = " There may be too many exact invariants: try the unconstrained solver."
        return Unsolvable(
            f"At gamma = {self.gamma:g}, the system of {self.kernel.describe()} is singular to working "
            "precision. Increase gamma, scale the columns, or use less extreme kernel "
            f"parameters.{hint * bool(self.phi.exact)}"
        )


@attrs.frozen(eq=False)
class Solution:
    """f(x) = coefficientsᵀk(x) + intercept + term_coefficientsᵀψ(x), with one column per column of Y.

    Attributes
    ----------
    coefficients : ndarray of shape (n_centres, k)
        A.
    intercept : ndarray of shape (k,)
        c.
    term_coefficients : ndarray of shape (n_terms, k) or None
        The coefficients of `phi.term_columns`.
    loo : ndarray of shape (n_samples, k) or None
        The leave-one-out estimate of each of `training.cases`, or NaN if it was not held out.
    centres : Rows or None
        The features against which k(x) is evaluated. None means all training rows.
    notes : tuple of str
        Messages for the user.
    addend : Addend or None
        An additional part of f that is not a kernel expansion.
    """

    coefficients: Array
    intercept: Array
    term_coefficients: Array | None = None
    loo: Array | None = None
    centres: Rows | None = None
    notes: tuple[str, ...] = ()
    addend: Addend | None = None


def solve_and_validate(solver: Solver, problem: Problem) -> Solution:
    """Return `solver.solve(problem)`, after checking that its arrays are finite and have the right shapes."""
    if not isinstance(solution := solver.solve(problem), Solution):
        raise ComponentError(f"{solver.describe()} must return a lusi_engine.solving.Solution.")
    row_count, output_count = problem.targets.shape
    centre_count = row_count if solution.centres is None else len(solution.centres)
    validate_output(solver, solution.coefficients, (centre_count, output_count))
    validate_output(solver, solution.intercept, (output_count,))
    if problem.phi.terms:
        validate_output(solver, solution.term_coefficients, (problem.phi.term_columns.shape[1], output_count))
    if solution.loo is not None:
        check_shape(solver, solution.loo.shape, (len(problem.training.cases), output_count))
        validate_output(solver, solution.loo[-1], (output_count,))  # Only earlier samples may be NaN.
    return solution


@attrs.frozen(eq=False, repr=False)
class Matrices:
    """A fitted model in the paper's notation: f = K @ A + c + rest.

    Shapes are for ℓ training rows in input order and k classes, or k = 1 in regression. For an ensemble, K
    concatenates the members' matrices horizontally and A stacks their weighted coefficients.

    Attributes
    ----------
    K : ndarray of shape (ℓ, ℓ)
        The kernel on the features. For one kernel, predicates that are terms of f add strength·ΨΨᵀ.
    A : ndarray of shape (ℓ, k)
        The coefficients. Equal rows divide one coefficient in proportion to their weights.
    c : ndarray of shape (k,)
        The intercept.
    rest : ndarray of shape (ℓ, k)
        Zero for one kernel and an exact solver. For an ensemble, the contribution of its trees and terms.
    Y : ndarray of shape (ℓ, k)
        One-hot labels, or target values.
    Phi : ndarray of shape (ℓ, m)
        The columns of all predicates, whatever their roles.
    names : tuple of str
        The names of the columns of `Phi`.
    V : ndarray of shape (ℓ, ℓ) or None
        The V-matrix, scaled to a mean diagonal of 1. None for an ensemble, where each member has its own.
    gamma : float or None
        γ. None for an ensemble.
    """

    K: Array
    A: Array
    c: Array
    rest: Array
    Y: Array
    Phi: Array
    names: tuple[str, ...]
    V: Array | None
    gamma: float | None

    def __repr__(self) -> str:
        fields = attrs.asdict(self, recurse=False).items()
        descriptions = (
            f"{name}: {getattr(value, 'shape', value)}" for name, value in fields if name != "names"
        )
        return f"Matrices({', '.join(descriptions)})"
