"""Validate knowledge statements and resolve them to constraints on the data's columns and classes.

A `Region` is the set of rows that a constraint applies to, and a `MomentFunction` is the function φ of a
declared average. `resolve_constraints` converts statements to moment constraints, bound constraints and prior
features.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import attrs
import numpy as np

from lusi_engine import Array, ComponentError, Dataset, LusiError, Rows, limits
from lusi_engine.errors import UnknownClassError, UnknownColumnError
from lusi_engine.kinds import (
    Average,
    Bound,
    Direction,
    Fact,
    FittedPredicate,
    Knowledge,
    Label,
    Score,
    Vote,
    expand_statements,
)
from lusi_engine.parsing import detect_name_category
from lusi_plugins.predicates.conditions import (
    CategoryCondition,
    IntervalCondition,
    PatternCondition,
    ResolvedCondition,
    WordCondition,
    resolve_condition,
)

_MAX_MOMENTS, _MAX_RULES = 100_000, 500
# With fewer rows, a mean may lie this many ranges outside the data.
_MIN_ROWS_FOR_RANGE = 400
_SMALL_SAMPLE_RANGE_FACTOR = 10
_RATE_ROUNDING_ERROR = 0.006  # Of each rate, in a table of integer percentages.

_category_sizes: WeakKeyDictionary[Dataset, dict[int, dict[str, float]]] = WeakKeyDictionary()


@attrs.frozen(eq=False)
class Region:
    """The rows that satisfy every condition. With no conditions, it is all rows."""

    conditions: tuple[ResolvedCondition, ...] = ()

    @classmethod
    def from_where(
        cls, where: Mapping[str, Any], data: Dataset, allow_new_categories: bool = False
    ) -> Region:
        return cls(
            tuple(resolve_condition(name, value, data, allow_new_categories) for name, value in where.items())
        )

    @property
    def text(self) -> str:
        return " and ".join(condition.text for condition in self.conditions)

    @property
    def key(self) -> Hashable:
        """A hashable value that is equal for regions with the same conditions."""
        return frozenset(map(_get_condition_key, self.conditions))

    @property
    def columns(self) -> frozenset[int]:
        return frozenset(condition.index for condition in self.conditions)

    def match_rows(self, rows: Rows) -> Array:
        inside = np.ones(len(rows), dtype=bool)
        for condition in self.conditions:
            inside &= condition.match_rows(rows)
        return inside

    def compute_intersection(self, other: Region) -> Region | None:
        """Return the intersection with `other`, or None if it is necessarily empty."""
        conditions: dict[Hashable, ResolvedCondition] = {}
        for condition in (*self.conditions, *other.conditions):
            is_textual = isinstance(condition, WordCondition | PatternCondition)
            slot = _get_condition_key(condition) if is_textual else condition.index
            if (
                combined := _combine_conditions(conditions[slot], condition)
                if slot in conditions
                else condition
            ) is None:
                return None
            conditions[slot] = combined
        return Region(tuple(conditions.values()))

    def extend_along(self, signs: Mapping[int, int]) -> Region:
        """Add every row that is reached by increasing (1) or decreasing (−1) the columns in `signs`."""

        def extend_condition(condition: ResolvedCondition) -> ResolvedCondition:
            if not isinstance(condition, IntervalCondition) or condition.index not in signs:
                return condition
            intervals = _drop_empty_intervals(condition.intervals)
            interval = (intervals.min(), np.inf) if signs[condition.index] > 0 else (-np.inf, intervals.max())
            return attrs.evolve(condition, intervals=np.array([interval]))

        return Region(tuple(map(extend_condition, self.conditions)))

    def drop_columns(self, columns: frozenset[int]) -> Region:
        """Return the region without its conditions on `columns`."""
        return Region(tuple(condition for condition in self.conditions if condition.index not in columns))


def _get_condition_key(condition: ResolvedCondition) -> Hashable:
    if isinstance(condition, IntervalCondition):
        return condition.index, condition.intervals.tobytes()
    if isinstance(condition, CategoryCondition):
        return condition.index, frozenset(condition.categories)
    return condition.index, condition.words if isinstance(condition, WordCondition) else condition.pattern


def _drop_empty_intervals(intervals: Array) -> Array:
    return intervals[intervals[:, 0] <= intervals[:, 1]]


def _combine_conditions(first: ResolvedCondition, second: ResolvedCondition) -> ResolvedCondition | None:
    """Return the conjunction of two conditions on one column, or None if they are disjoint."""
    if isinstance(first, IntervalCondition) and isinstance(second, IntervalCondition):
        lows = np.maximum.outer(first.intervals[:, 0], second.intervals[:, 0]).ravel()
        highs = np.minimum.outer(first.intervals[:, 1], second.intervals[:, 1]).ravel()
        intervals = _drop_empty_intervals(np.column_stack([lows, highs]))
        return attrs.evolve(first, intervals=intervals) if len(intervals) else None
    if isinstance(first, CategoryCondition) and isinstance(second, CategoryCondition):
        categories = tuple(category for category in first.categories if category in second.categories)
        return attrs.evolve(first, categories=categories) if categories else None
    return first


@attrs.frozen(eq=False)
class MomentFunction:
    """(φ − shift)/scale inside a region, and 0 outside. φ is clipped to [low, high], its range in the fit."""

    region: Region
    column: str | None = None  # A column of `predicate` or, without one, of the rows. None means φ = 1.
    predicate: FittedPredicate | None = None
    shift: float = 0.0
    scale: float = 1.0
    low: float = -np.inf
    high: float = np.inf

    @property
    def key(self) -> Hashable:
        """A hashable value that is equal for the same φ in the same region."""
        return self.region.key, self.column, id(self.predicate)


def evaluate_functions(functions: Sequence[MomentFunction], rows: Rows) -> tuple[Array, Array]:
    """Return each function's value at each row, and a mask of the rows in its region with φ observed."""
    values = np.zeros((len(rows), len(functions)), order="F")
    inside = np.zeros(values.shape, dtype=bool, order="F")
    predicate_columns: dict[int, Mapping[str, Array]] = {}
    for index, function in enumerate(functions):
        inside[:, index] = function.region.match_rows(rows)
        if function.column is None:
            values[:, index] = inside[:, index]
            continue
        if function.predicate is not None and id(function.predicate) not in predicate_columns:
            predicate_columns[id(function.predicate)] = compute_predicate_columns(function.predicate, rows)
        columns = rows if function.predicate is None else predicate_columns[id(function.predicate)]
        phi = columns[function.column]
        inside[:, index] &= ~np.isnan(phi)
        values[:, index] = np.where(
            inside[:, index], (phi.clip(function.low, function.high) - function.shift) / function.scale, 0
        )
    return values, inside


def compute_predicate_columns(predicate: FittedPredicate, rows: Rows) -> dict[str, Array]:
    return {
        name: column.astype(np.float64)
        for block in predicate.blocks(rows)
        for name, column in zip(block.names, block.values.T, strict=True)
    }


@attrs.frozen(eq=False)
class MomentConstraint:
    """A declared average. `source` identifies its statement in messages, here and in the classes below."""

    source: str
    fact: Average
    function: MomentFunction
    target_values: Array  # One for each class, or one for regression. NaN where nothing is declared.

    @property
    def has_constant_phi(self) -> bool:
        """Whether φ = 1, so that the constraint is on class rates or on the target's mean."""
        return self.function.column is None


@attrs.frozen(eq=False)
class BoundConstraint:
    """A lower bound on one output inside a region.

    An upper bound is stored as a lower bound on the other of two classes, or on the negated regression
    target.
    """

    source: str
    region: Region
    output: int  # A class index. For regression, 0 is the target and 1 is its negative.
    lower_bound: float


@attrs.frozen
class PriorFeature:
    """A column that the prediction is expected to follow: a monotonic column, or an earlier model's score."""

    source: str
    column_index: int
    output: int
    sign: int = 1


@attrs.define
class ConstraintSet:
    """The resolved constraints of all statements, by type."""

    moments: list[MomentConstraint] = attrs.Factory(list)
    rules: list[BoundConstraint] = attrs.Factory(list)
    monotonic_features: list[PriorFeature] = attrs.Factory(list)
    prior_scores: list[PriorFeature] = attrs.Factory(list)
    notes: list[str] = attrs.Factory(list)  # How the statements were interpreted.


def resolve_constraints(statements: Sequence[Knowledge], data: Dataset) -> ConstraintSet:
    """Validate `statements` against `data`, which has the labelled and unlabelled rows but no true labels."""
    constraints = ConstraintSet()
    for number, statement in enumerate(expand_statements(statements), 1):
        source = (
            statement.describe()
            if statement.origin.key_path
            else f"{statement.describe()} (statement {number})"
        )
        try:
            for fact in statement.facts(data):
                _add_fact(constraints, source, fact, data)
                limits.check_count(
                    "declared averages", len(constraints.moments), _MAX_MOMENTS, "Merge small groups."
                )
                limits.check_count("rules", len(constraints.rules), _MAX_RULES)
            constraints.notes += (f"{source}: {note}" for note in statement.list_notes(data))
        except LusiError as error:
            raise LusiError(f"{source}: {error}{_format_hint(error)}") from None
    return constraints


def _format_hint(error: LusiError) -> str:
    """Return a hint on why a column or a class of the user's data can be absent here, or ""."""
    if isinstance(error, UnknownColumnError) and detect_name_category(error.column_name):
        return " If it is excluded as an identifier, set its type to category in `kinds`."
    if isinstance(error, UnknownClassError):
        return " If no labelled row has this class, label at least one row with it."
    return ""


def _add_fact(constraints: ConstraintSet, source: str, fact: Fact, data: Dataset) -> None:
    match fact:
        case Average():
            constraints.moments += _resolve_average(source, fact, data)
        case Bound():
            constraints.rules += _resolve_bound(source, fact, data)
        case Direction():
            output = _get_output_index(fact.of_class, data)
            constraints.monotonic_features.append(
                PriorFeature(
                    source, _get_numeric_column_index(fact.column, data), output, 1 if fact.rises else -1
                )
            )
        case Score():
            constraints.prior_scores.append(
                PriorFeature(
                    source,
                    _get_numeric_column_index(fact.column, data),
                    _get_output_index(fact.of_class, data),
                )
            )
        case Vote():
            raise LusiError("A weak rule trains a new model. Pass it to a fit, with the `unlabelled` rows.")
        case _:
            raise ComponentError(
                f"{source} returned {fact!r:.60} from `facts`. Expected an Average, Bound, Direction or "
                "Score."
            )


def _get_output_index(label: Label | None, data: Dataset) -> int:
    if data.has_classes and label is None:
        names = ", ".join(map(str, data.classes[:10]))
        raise LusiError(f"The target has classes ({names}), but the statement names none of them.")
    if not data.has_classes and label is not None:
        raise LusiError(
            f"The target is numeric (regression), but the statement names the class {str(label)!r}."
        )
    return 0 if label is None else data.get_class_index(label)


def _get_numeric_column_index(name: str, data: Dataset) -> int:
    index = data.rows.get_column_index(name)
    if data.rows.columns[index].is_coded:
        raise LusiError(
            f"Column {name!r} is categorical or text, but this statement needs a numeric column. Use "
            "knowledge.rate for each category."
        )
    return index


def _resolve_average(source: str, fact: Average, data: Dataset) -> Iterator[MomentConstraint]:
    """Yield the moment constraints of `fact`: one, or one for each class if it declares class means."""
    target_values = np.full(max(1, len(data.classes)), np.nan)
    for label, value in fact.stated.items():
        if not np.isfinite(value):
            raise LusiError(f"A declared value must be a finite number, got {value}.")
        target_values[_get_output_index(label, data)] = value
    if np.isnan(target_values).all():
        raise LusiError("The statement declares no value.")
    function = MomentFunction(
        Region.from_where(fact.where, data, allow_new_categories=True), fact.column, fact.predicate
    )
    if fact.summed:
        if data.unlabelled is None or not len(data.unlabelled):
            raise LusiError(
                "A total is a sum over the unlabelled rows, and there are none. Pass `unlabelled`, or "
                "declare a mean."
            )
        target_values /= _count_unlabelled_rows(function, data) or 1
    if fact.column is None:
        yield MomentConstraint(
            source, fact, function, _normalise_rates(target_values) if data.has_classes else target_values
        )
        return
    if fact.predicate is None:
        _get_numeric_column_index(fact.column, data)
    values, inside = evaluate_functions([function], data.rows)
    phi = values[inside] if inside.any() else np.zeros(1)
    # Round the range outwards, so that it reveals no row's value.
    step = 10 ** np.floor(np.log10(np.ptp(phi) or 1.0) - 1)
    low, high = (
        (step * np.floor(phi.min() / step), step * np.ceil(phi.max() / step))
        if np.ptp(phi)
        else (phi[0], phi[0])
    )
    function = attrs.evolve(function, low=float(low), high=float(high))
    if not fact.within_class:
        yield MomentConstraint(
            source,
            fact,
            attrs.evolve(function, scale=float(np.abs(phi[phi != 0]).mean()) if phi.any() else 1.0),
            target_values,
        )
        return
    for output in np.flatnonzero(~np.isnan(target_values)):
        mean, span = float(target_values[output]), function.high - function.low
        span *= 1 if len(phi) >= _MIN_ROWS_FOR_RANGE else _SMALL_SAMPLE_RANGE_FACTOR
        if span and not function.low - span <= mean <= function.high + span:
            raise LusiError(
                f"The mean of {fact.column!r} is declared as {mean:g}, but the column ranges from "
                f"{function.low:g} to {function.high:g}. Check its units."
            )
        class_targets = np.where(np.arange(len(target_values)) == output, mean, np.nan)
        yield MomentConstraint(
            source, fact, attrs.evolve(function, shift=mean, scale=float(phi.std()) or 1.0), class_targets
        )


def _count_unlabelled_rows(function: MomentFunction, data: Dataset) -> float:
    """Return the total weight of the unlabelled rows that `function` applies to."""
    assert data.unlabelled is not None
    match function.region.conditions:
        case (CategoryCondition(index=index, categories=categories),) if function.column is None:
            sizes = compute_category_sizes(data, index)
            return sum(sizes.get(category, 0.0) for category in categories)
    return float(data.get_unlabelled_weights() @ evaluate_functions([function], data.unlabelled)[1][:, 0])


def compute_category_sizes(data: Dataset, column_index: int) -> dict[str, float]:
    """Return the total weight of the unlabelled rows in each category.

    It is cached for the life of `data`.
    """
    assert data.unlabelled is not None
    sizes = _category_sizes.setdefault(data, {})
    if column_index not in sizes:
        sizes[column_index] = data.unlabelled.sum_by_category(column_index, data.get_unlabelled_weights())
    return sizes[column_index]


def _normalise_rates(rates: Array) -> Array:
    """Normalise rounded `rates`, and infer the remaining rate if exactly one is missing."""
    is_missing, total = np.isnan(rates), float(np.nansum(rates))
    if np.nanmin(rates) < 0 or np.nanmax(rates) > 1:
        raise LusiError(
            f"A rate must be between 0 and 1, got {rates[~is_missing].tolist()}. Write 12% as 0.12."
        )
    tolerance = _RATE_ROUNDING_ERROR * np.count_nonzero(~is_missing)
    if total > 1 + tolerance or (total < 1 - tolerance and not is_missing.any()):
        raise LusiError(f"The rates add up to {total:.4g}, but must add up to 1.")
    if total >= 1 or not is_missing.any():
        return np.nan_to_num(rates) / total
    return np.where(is_missing, 1 - total, rates) if is_missing.sum() == 1 else rates


def _resolve_bound(source: str, fact: Bound, data: Dataset) -> Iterator[BoundConstraint]:
    region, output = Region.from_where(fact.where, data), _get_output_index(fact.of_class, data)
    bounds = [bound for bound in (fact.at_least, fact.at_most) if bound is not None]
    if not bounds or not np.isfinite(bounds).all():
        raise LusiError(
            f"Set `at_least` or `at_most` to a finite number, got at_least={fact.at_least} and "
            f"at_most={fact.at_most}."
        )
    if data.has_classes and not all(0 <= bound <= 1 for bound in bounds):
        raise LusiError(
            f"`at_least` and `at_most` are probabilities and must be between 0 and 1, got {bounds}. Write "
            "95% as 0.95."
        )
    if bounds != sorted(bounds):
        raise LusiError(f"`at_least` must not exceed `at_most`, got {fact.at_least} and {fact.at_most}.")
    if fact.at_least is not None:
        yield BoundConstraint(source, region, output, fact.at_least)
    if fact.at_most is not None:
        if len(data.classes) > 2:
            raise LusiError(
                f"`at_most` requires binary classification or regression, got {len(data.classes)} classes. "
                "Set `at_least` on another class."
            )
        yield BoundConstraint(source, region, 1 - output, float(data.has_classes) - fact.at_most)
