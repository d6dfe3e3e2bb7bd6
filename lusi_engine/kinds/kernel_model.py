"""Base classes of the components of one kernel model, in the order in which a fit uses them.

The kinds are `transform`, `kernel`, `v`, `predicate`, `solver` and `calibration`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import attrs
import numpy as np

from lusi_engine.component import Component, key, tunable
from lusi_engine.data.dataset import Dataset
from lusi_engine.data.rows import Array, Rows
from lusi_engine.errors import ComponentError, LusiError, suggest_choice
from lusi_engine.linalg import root
from lusi_engine.linalg.pairs import Pairs

if TYPE_CHECKING:
    from lusi_engine.solving import Problem, Solution

TuningLoss = Literal["squared_error", "absolute_error"]
_TUNING_LOSSES: dict[str, Any] = {"squared_error": np.square, "absolute_error": np.abs}
Role = Literal["exact", "soft", "term"]


class FittedTransform:
    """The result of `Transform.fit`: a map from rows to features."""

    __slots__ = ()

    def apply(self, rows: Rows) -> Rows:
        """Transform rows.

        Parameters
        ----------
        rows : Rows
            The input rows, or the output of the previous transform.

        Returns
        -------
        Rows
            The features. Those of one row must not depend on the other rows.
        """
        raise NotImplementedError

    def generate_augmentations(self, rows: Rows) -> Sequence[Rows]:
        """Return augmented versions of the transformed training `rows`.

        Each version has one row per input row.
        """
        return ()


@attrs.frozen
class Transform(Component, FittedTransform):
    """Converts rows to features. A stateless transform implements only `apply`."""

    kind: ClassVar[str] = "transform"
    # Whether `fit` reads labels. If so, cross-validation replaces leave-one-out.
    supervised: ClassVar[bool] = False

    def fit(self, data: Dataset) -> FittedTransform:
        """Fit the transform.

        Parameters
        ----------
        data : Dataset
            Training data. Equal rows are merged, so count each row by `data.weights`.

        Returns
        -------
        FittedTransform
            The fitted state. The default implementation returns `self`.
        """
        return self


@attrs.frozen
class Kernel(Component):
    """A positive semidefinite kernel K(x, x′)."""

    kind: ClassVar[str] = "kernel"
    # Whether X is the precomputed kernel matrix, with one column per training row.
    pairwise: ClassVar[bool] = False

    def block(self, pairs: Pairs) -> Array:
        """Compute one block of the kernel matrix.

        Parameters
        ----------
        pairs : Pairs
            The left and right rows, with their cached distances. Do not modify its arrays.

        Returns
        -------
        array of shape (n_left, n_right)
            K for each left row and right row.
        """
        raise NotImplementedError

    def get_nested_pairs(self, pairs: Pairs) -> Pairs:
        """Return the pairs that nested kernels receive. Their hyperparameter ranges are scaled on these."""
        return pairs


@attrs.frozen(eq=False)
class Sample:
    """The distinct training rows for which a V-matrix is built.

    Attributes
    ----------
    features : Rows
        The transformed rows, followed by any augmented rows.
    weights : ndarray of shape (n_rows,)
        The sample weight of each row of `features`.
    unlabelled : Rows or None
        The data set's unlabelled rows, untransformed.
    embed : callable
        Converts untransformed rows to features.
    rows : Rows or None
        The untransformed training rows, without augmented rows.
    """

    features: Rows
    weights: Array
    unlabelled: Rows | None
    embed: Callable[[Rows], Rows]
    rows: Rows | None = None


@attrs.frozen(eq=False)
class VMatrix:
    """V = diag(diagonal) + factor·factorᵀ, at any scale.

    Attributes
    ----------
    diagonal : ndarray of shape (n_rows,)
        The diagonal part.
    factor : ndarray of shape (n_rows, rank)
        G, the factor of the low-rank part.
    """

    diagonal: Array
    factor: Array

    @classmethod
    def of_dense(cls, matrix: Array) -> VMatrix:
        """Factorise the positive semidefinite `matrix`, which may be overwritten."""
        return cls(np.zeros(len(matrix)), root(matrix))

    def compute_full_diagonal(self) -> Array:
        """Return the diagonal of V, including the contribution of `factor`."""
        return self.diagonal + np.einsum("ij,ij->i", self.factor, self.factor)

    def dense(self) -> Array:
        """Return V as a dense array."""
        return np.diag(self.diagonal) + self.factor @ self.factor.T


@attrs.frozen
class V(Component):
    """The V-matrix. The engine scales it to mean diagonal 1, and uses W = (1 − mix)·I + mix·V."""

    kind: ClassVar[str] = "v"

    mix: float = tunable(
        0,
        0,
        0.9,
        log=False,
        kw_only=True,
        at_least=0,
        at_most=1,
        doc="The weight of V in W. The paper uses 1.",
    )

    def matrix(self, sample: Sample) -> VMatrix:
        """Build the V-matrix.

        Parameters
        ----------
        sample : Sample
            The training rows and the unlabelled rows.

        Returns
        -------
        VMatrix
            V on `sample.features`. It must not depend on `mix`.
        """
        raise NotImplementedError

    def low_rank(self, sample: Sample, rank: int) -> Callable[[Array], Array]:
        """Build a low-rank approximation V ≈ GGᵀ for large data.

        Parameters
        ----------
        sample : Sample
            The training rows and the unlabelled rows.
        rank : int
            The approximate number of columns of G.

        Returns
        -------
        callable
            A picklable map from features to their rows of G.
        """
        raise LusiError(f"{self.describe()} has no low-rank form. Set `solver` to an exact solver.")


@attrs.frozen(eq=False)
class Block:
    """A subset of the columns of Φ.

    Attributes
    ----------
    names : sequence of str
        The column names.
    values : ndarray of shape (n_rows, n_names)
        The values of the columns.
    """

    names: Sequence[str]
    values: Array


class FittedPredicate:
    """The result of `Predicate.fit`. Implement `columns`, or `blocks` if there are many columns."""

    __slots__ = ()

    def columns(self, rows: Rows) -> Mapping[str, Array]:
        """Compute the columns of Φ.

        Parameters
        ----------
        rows : Rows
            Input rows, before any transform.

        Returns
        -------
        mapping of str to ndarray of shape (n_rows,)
            Finite columns by name. The names must not depend on `rows`.
        """
        raise NotImplementedError

    def blocks(self, rows: Rows) -> Iterator[Block]:
        """Yield the columns of Φ for `rows` in blocks, which bounds memory."""
        if columns := self.columns(rows):
            yield Block(list(columns), np.stack([np.asarray(column) for column in columns.values()], axis=-1))


@attrs.frozen
class Predicate(Component, FittedPredicate):
    """Named columns of Φ. A stateless predicate implements only `columns`."""

    kind: ClassVar[str] = "predicate"
    # Whether `fit` reads labels. If so, cross-validation replaces leave-one-out.
    supervised: ClassVar[bool] = False
    # If False, it can constrain a fit but cannot be evaluated in a prediction.
    supports_new_rows: ClassVar[bool] = True

    centred: bool = key(False, kw_only=True, doc="Subtract each column's training mean (remark 7).")
    only_class: str | int | None = key(None, kw_only=True, doc="Apply the predicate to this class only.")
    role: Role | None = key(
        None,
        kw_only=True,
        doc="Use it as an exact constraint, a soft penalty or a term of f. Default: the solver's own role.",
    )

    def fit(self, data: Dataset) -> FittedPredicate:
        """Fit the predicate.

        Parameters
        ----------
        data : Dataset
            Training data. Equal rows are merged, so count each row by `data.weights`.

        Returns
        -------
        FittedPredicate
            The fitted state. The default implementation returns `self`.
        """
        return self


@attrs.frozen
class Solver(Component):
    """Computes the coefficients of f, its leave-one-out estimates and diagnostics."""

    kind: ClassVar[str] = "solver"
    roles: ClassVar[tuple[Role, ...]] = ("exact",)  # The supported predicate roles. The first is the default.
    streams: ClassVar[bool] = False  # Whether it reads the data set's shards and never stores the full K.
    # The loss of the held-out estimates that tunes γ and the other hyperparameters. None is the default loss.
    tuning_loss: ClassVar[TuningLoss | None] = None

    def compute_tuning_losses(self, estimates: Array, targets: Array) -> Array | None:
        """Score held-out estimates for the hyperparameter search. Override it for a loss that has no name.

        Parameters
        ----------
        estimates, targets : ndarray of shape (n_rows, n_outputs)
            The uncalibrated f and Y: class indicators or, in regression, one column.

        Returns
        -------
        ndarray of shape (n_rows,) or None
            The non-negative loss of each row, by default that of `tuning_loss`. None selects the default
            loss.
        """
        if self.tuning_loss is None:
            return None
        if self.tuning_loss not in _TUNING_LOSSES:
            hint = suggest_choice(str(self.tuning_loss), _TUNING_LOSSES)
            raise ComponentError(
                f"{self.describe()} has the unknown `tuning_loss` {self.tuning_loss!r}. {hint}"
            )
        return _TUNING_LOSSES[self.tuning_loss](estimates - targets).sum(axis=1)

    fits_intercept: ClassVar[bool] = (
        True  # If False, c = 0, and the estimates of the classes need not sum to 1.
    )

    def solve(self, problem: Problem) -> Solution:
        """Minimise rᵀWr + γAᵀKA, where r = Y − KA − c.

        Parameters
        ----------
        problem : Problem
            The training data, kernel, γ, V-matrix and predicates.

        Returns
        -------
        Solution
            A and c. If its `loo` is None, the engine uses cross-validation.

        Raises
        ------
        Unsolvable
            If these hyperparameters give no usable solution.
        """
        raise NotImplementedError


@attrs.frozen(eq=False)
class HeldOut:
    """Training rows with their out-of-fold estimates, on which a calibration is fitted.

    Attributes
    ----------
    estimates : ndarray of shape (n_rows, n_classes)
        For each row, f from a fit that excluded the row.
    labels : ndarray of shape (n_rows,)
        Class indices.
    weights : ndarray of shape (n_rows,)
        Sample weights.
    groups : ndarray of shape (n_rows, n_groups)
        1 where a row belongs to a group whose invariant is enforced exactly.
    row_weight : float
        The weight of one independent row, which is the unit of a prior's strength.
    """

    estimates: Array
    labels: Array
    weights: Array
    groups: Array
    row_weight: float = 1.0


class FittedCalibration:
    """The result of `Calibration.fit`: a map from estimates to probabilities."""

    __slots__ = ()

    def probabilities(self, estimates: Array, groups: Array) -> Array:
        """Convert estimates to class probabilities.

        Parameters
        ----------
        estimates : ndarray of shape (n_rows, n_classes)
            The values of f.
        groups : ndarray of shape (n_rows, n_groups)
            Group indicators, as in `HeldOut.groups`.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            Non-negative rows that sum to 1.
        """
        raise NotImplementedError


@attrs.frozen
class Calibration(Component, FittedCalibration):
    """Converts estimates to probabilities. A stateless calibration implements only `probabilities`."""

    kind: ClassVar[str] = "calibration"

    @property
    def requires_fit(self) -> bool:
        """Whether the subclass overrides `fit`, and therefore needs leave-one-out estimates."""
        return type(self).fit is not Calibration.fit

    def fit(self, held_out: HeldOut) -> FittedCalibration:
        """Fit the calibration.

        Parameters
        ----------
        held_out : HeldOut
            Out-of-fold estimates of the training rows, with their labels and weights.

        Returns
        -------
        FittedCalibration
            The fitted map. The default implementation returns `self`.
        """
        return self
