"""predicate.select: greedy forward selection of the invariants that a fit violates most."""

from collections.abc import Iterator
from typing import Any, ClassVar

import attrs
import numpy as np

from lusi_engine import Array, ComponentError, Dataset, LusiError, Rows, key
from lusi_engine.fitting import (
    FittedInvariant,
    compute_p_value,
    compute_violation_scores,
    fit_invariants,
)
from lusi_engine.kinds import Block, FittedPredicate, Predicate, Role
from lusi_engine.solving import UniqueSamples, Unsolvable, merge_samples
from lusi_engine.training import train
from lusi_plugins.kernels.standard import RBF
from lusi_plugins.lusi.classifier import LUSI
from lusi_plugins.predicates.moments import SupportsColumnSelection
from lusi_plugins.solvers.exact import Mixed

_MAX_CANDIDATES = 1000  # The columns that are retained after the first pass over the pool.
_UNPENALISED_STRENGTH = 1e4  # At this strength terms are barely shrunk, so their invariants hold.
_SIGNIFICANCE_LEVEL = 0.05  # The probability of selecting any column from a pool of pure noise.


@attrs.frozen
class Select(Predicate):
    """Feature selection: greedily selects the predicates whose invariants a fit violates most.

    Each round fits a classifier with the selected columns as terms, and computes its leave-one-out residuals
    r. A column's violation z is |Σ φᵢrᵢ| in standard errors for the worst class, after the constant and the
    selected columns are projected out of φ, so the sign, offset and scale of φ do not matter. The column with
    the largest z is added, until there are `count` or none exceeds `threshold`. The selection is supervised,
    so a classifier that uses it is tuned and calibrated by k-fold cross-validation, with a new selection per
    fold.
    """

    supervised: ClassVar[bool] = True

    pool: tuple[Predicate, ...] = key(
        doc="The candidate predicates. Each of their columns is tested separately."
    )
    count: int = key(5, at_least=1, at_most=_MAX_CANDIDATES, doc="The maximum number of columns to select.")
    threshold: float | None = key(
        None,
        at_least=0,
        doc=(
            "The violation z that a column must exceed to be selected. Default: the 5% significance level, "
            "corrected for the size of the pool."
        ),
    )
    classifier: LUSI | None = key(
        None,
        doc="The classifier.lusi whose residuals are tested. If its kernel is unset, it uses kernel.rbf.",
    )
    rows: int = key(
        1000, at_least=2, doc="The maximum number of training rows to test on, sampled at random."
    )

    def __attrs_post_init__(self) -> None:
        if not self.pool:
            raise LusiError("`pool` is empty: give at least one predicate.")
        for predicate in self.pool:
            if predicate.role is not None or predicate.only_class is not None:
                raise LusiError(
                    f"{predicate.describe()} is in `pool`, so set `role` and `only_class` on the selection "
                    "instead."
                )

    def fit(self, data: Dataset) -> PredicateSelection:
        pool = fit_invariants(self.pool, data)
        classes = slice(None) if self.only_class is None else [data.get_class_index(self.only_class)]
        cases = merge_samples(data)[0].take_subsample(self.rows)
        if not np.ptp(cases.data.labels):  # In a sample of one class, no invariant is violated.
            return PredicateSelection()
        estimator = self.classifier or LUSI()
        solver = estimator.solver or Mixed(tau=10.0, strength=_UNPENALISED_STRENGTH)
        residuals, estimator = _compute_loo_residuals(
            attrs.evolve(estimator, kernel=estimator.kernel or RBF(), solver=solver), cases.data
        )
        indices, values = _find_candidates(pool, cases, residuals[:, classes])
        # Two classes have opposite residuals.
        tests_per_column = 1 if len(data.classes) == 2 else residuals[:, classes].shape[1]
        test_count = tests_per_column * sum(pool_entry.count_columns(data.rows) for pool_entry in pool)
        # As constraints, the selected columns would distort a smooth fit, and later rounds would select the
        # distortions.
        role: Role | None = "term" if "term" in solver.roles else None
        selected: list[SelectedColumn] = []
        selected_indices: list[int] = []
        while len(selected) < min(self.count, len(indices)):
            if selected:
                fixed_selection = _FixedSelection(selection=PredicateSelection(tuple(selected)), role=role)
                try:
                    residuals, _ = _compute_loo_residuals(
                        attrs.evolve(estimator, predicates=(*estimator.predicates, fixed_selection)),
                        cases.data,
                    )
                except Unsolvable:  # The estimator's kernel cannot satisfy more invariants.
                    break
            statistics = _compute_case_violations(
                values, residuals[:, classes], cases, values[:, selected_indices]
            )
            score = statistics[best_index := int(statistics.argmax())]
            if (
                compute_p_value(score, test_count) > _SIGNIFICANCE_LEVEL
                if self.threshold is None
                else score <= self.threshold
            ):
                break
            pool_entry, column = indices[best_index].tolist()
            selected.append(SelectedColumn.from_invariant(pool[pool_entry], column, float(score)))
            selected_indices.append(best_index)
        return PredicateSelection(tuple(selected))


@attrs.frozen(eq=False)
class SelectedColumn:
    """One column of a fitted predicate."""

    invariant: FittedInvariant
    column: int
    violation: float

    @classmethod
    def from_invariant(cls, invariant: FittedInvariant, column: int, violation: float) -> SelectedColumn:
        if not isinstance(invariant.fitted, SupportsColumnSelection):
            return cls(invariant, column, violation)
        indices = np.array([column])
        means = None if invariant.means is None else invariant.means[indices]
        return cls(
            attrs.evolve(invariant, fitted=invariant.fitted.select_columns(indices), means=means),
            0,
            violation,
        )

    def compute_block(self, rows: Rows) -> Block:
        column = self.column
        for block in self.invariant.iterate_blocks(rows):
            if column < len(block.names):
                return Block([block.names[column]], block.values[:, [column]])
            column -= len(block.names)
        raise ComponentError(
            f"{self.invariant.predicate.describe()} must give the same columns for any rows."
        )


@attrs.frozen(eq=False)
class PredicateSelection(FittedPredicate):
    """The selected columns, in order of selection."""

    selected: tuple[SelectedColumn, ...] = ()

    def blocks(self, rows: Rows) -> Iterator[Block]:
        return (selected_column.compute_block(rows) for selected_column in self.selected)


@attrs.frozen
class _FixedSelection(Predicate):
    """The columns selected so far, as a predicate for the next round's fit."""

    selection: PredicateSelection = key(kw_only=True)

    def fit(self, data: Dataset) -> FittedPredicate:
        return self.selection


def _compute_case_violations(
    columns: Array, residuals: Array, cases: UniqueSamples, enforced: Array | None = None
) -> Array:
    return compute_violation_scores(
        columns, residuals, cases.data.weights, cases.units, enforced, cases.held_out_weights
    )


def _compute_loo_residuals(estimator: LUSI, data: Dataset) -> tuple[Array, LUSI]:
    """Return Y minus the leave-one-out estimates, and `estimator` with its tuned hyperparameters."""
    fitted: Any = train(estimator, data).fitted
    resolved = fitted.resolved()
    assert isinstance(resolved, LUSI), "A single kernel cannot resolve to an ensemble."
    residuals = data.targets()
    residuals[:, np.unique(data.labels) if data.has_classes else slice(None)] -= fitted.loo_estimates()
    return np.nan_to_num(residuals), resolved


def _find_candidates(
    pool: tuple[FittedInvariant, ...], cases: UniqueSamples, residuals: Array
) -> tuple[Array, Array]:
    """Return the (predicate, column) indices and values of the most violated columns, in one pass."""
    indices, values, scores = np.empty((0, 2), np.int64), np.empty((len(cases), 0)), np.empty(0)
    for index, invariant in enumerate(pool):
        start = 0
        for block in invariant.iterate_blocks(cases.data.rows):
            statistics = _compute_case_violations(block.values, residuals, cases)
            new_indices = np.flatnonzero(
                statistics > (scores.min() if len(scores) >= _MAX_CANDIDATES else -1)
            )
            if len(new_indices):
                indices = np.vstack(
                    [indices, np.column_stack([np.full(len(new_indices), index), start + new_indices])]
                )
                values, scores = (
                    np.hstack([values, block.values[:, new_indices]]),
                    np.append(scores, statistics[new_indices]),
                )
            if len(scores) > 2 * _MAX_CANDIDATES:
                retained = np.sort(np.argsort(-scores, kind="stable")[:_MAX_CANDIDATES])
                indices, values, scores = indices[retained], values[:, retained], scores[retained]
            start += len(block.names)
    return indices, values
