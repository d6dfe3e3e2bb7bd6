"""Recognise the moment constraints that are totals of bags, fit them, and report the estimated cross
tables.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from math import isnan

import attrs
import numpy as np

from lusi_engine import Array, Dataset, Rows
from lusi_plugins.knowledge.bags import BagCorrection, find_bag_indices, fit_bag_correction
from lusi_plugins.knowledge.constraints import ConstraintSet, MomentConstraint, compute_category_sizes
from lusi_plugins.knowledge.diagnostics import KnowledgeDiagnostic
from lusi_plugins.knowledge.moments import RATE_TOLERANCE, BasePredictor, make_contradiction_error
from lusi_plugins.predicates.conditions import CategoryCondition

MIN_BAGS = 10  # Fewer groups are fitted as general moment constraints.
_SIZE_TOLERANCE = 0.05  # Between a declared sample size and the weight of the bag's rows, as a log ratio.
_MAX_CROSS_TABLE_CATEGORIES = 50
_MIN_GAIN_AGAINST_BAGS = 3.0  # The log likelihood by which labels must favour a lower weight of the totals.

type CrossTables = dict[str, dict[str, dict[str, float]]]  # Counts by column, category and class.


@attrs.frozen(eq=False)
class BagTotals:
    """The class rates of the bags: the categories of one column, each with some unlabelled rows."""

    column_index: int
    categories: tuple[str, ...]
    moments: tuple[MomentConstraint, ...]
    moment_bags: Array  # The index in `categories` of each moment.
    sizes: Array  # The total weight of each bag's unlabelled rows.

    @classmethod
    def from_moments(cls, moments: Sequence[MomentConstraint], data: Dataset) -> BagTotals | None:
        """Return the bags of the column that has the most, or None if there are too few."""
        if not data.has_classes or data.unlabelled is None:
            return None
        candidates: dict[int, list[tuple[str, MomentConstraint]]] = defaultdict(list)
        for moment in moments:
            match moment.function.region.conditions:
                case (CategoryCondition(index=index, categories=(category,)),) if moment.has_constant_phi:
                    candidates[index].append((category, moment))
        bag_sets = [cls._from_column(index, pairs, data) for index, pairs in candidates.items()]
        return max(filter(None, bag_sets), key=lambda bags: len(bags.categories), default=None)

    @classmethod
    def _from_column(
        cls, column_index: int, pairs: list[tuple[str, MomentConstraint]], data: Dataset
    ) -> BagTotals | None:
        sizes = compute_category_sizes(data, column_index)
        pairs = [(category, moment) for category, moment in pairs if sizes.get(category)]
        categories, moment_bags = np.unique([category for category, _ in pairs], return_inverse=True)
        # A table with other sample sizes describes another sample, and not these rows.
        size_errors = [
            abs(np.log((moment.fact.rows or sizes[category]) / sizes[category])) for category, moment in pairs
        ]
        if len(categories) < MIN_BAGS or np.median(size_errors) > _SIZE_TOLERANCE:
            return None
        return cls(
            column_index,
            tuple(categories.tolist()),
            tuple(moment for _, moment in pairs),
            moment_bags,
            np.array([sizes[category] for category in categories.tolist()]),
        )

    def remove_from_constraints(self, constraints: ConstraintSet) -> ConstraintSet:
        """Return the other constraints. Exact totals stay among them if a later step could change them."""
        bag_moments = set(self.moments)
        others = [moment for moment in constraints.moments if moment not in bag_moments]
        if others or constraints.rules or constraints.monotonic_features or constraints.prior_scores:
            others += [moment for moment in self.moments if moment.fact.exact]
        return attrs.evolve(constraints, moments=others)

    def compute_rates(self) -> Array:
        """Return the declared rates, with shape (bags, classes) and NaN where there is none."""
        declared = np.array([moment.target_values for moment in self.moments])
        lowest, highest = np.full((2, len(self.categories), declared.shape[1]), np.nan)
        np.fmin.at(lowest, self.moment_bags, declared)
        np.fmax.at(highest, self.moment_bags, declared)
        rates = (lowest + highest) / 2
        totals, is_complete = np.nansum(rates, axis=1), ~np.isnan(rates).any(axis=1)
        excess = np.where(is_complete, np.abs(totals - 1), totals - 1)
        is_invalid = ((highest - lowest > RATE_TOLERANCE) | (rates < 0)).any(axis=1)
        is_invalid |= excess > RATE_TOLERANCE * rates.shape[1]
        if is_invalid.any():
            indices = np.flatnonzero(self.moment_bags == is_invalid.argmax())
            raise make_contradiction_error(self.moments[index].source for index in indices)
        return rates / np.where(is_complete | (totals > 1), totals, 1)[:, None]

    def average_by_bag(self, rows: Rows, weights: Array, values: Array) -> Array:
        """Return the weighted mean of `values` in each bag, or NaN for a bag without rows."""
        indices = find_bag_indices(rows, self.column_index, self.categories)
        sums = np.zeros((len(self.categories) + 1, values.shape[1] + 1))
        np.add.at(sums, indices, weights[:, None] * np.column_stack([values, np.ones(len(rows))]))
        return sums[:-1, :-1] / np.where(sums[:-1, -1:] > 0, sums[:-1, -1:], np.nan)


def fit_bag_totals(
    bags: BagTotals, data: Dataset, predict_base: BasePredictor, held_out_predictions: Array
) -> tuple[BagCorrection, tuple[KnowledgeDiagnostic, ...]]:
    """Return the correction of `predict_base` for `bags`, and a diagnostic for each declared value.

    The labelled rows enter through the base model, and decide whether the totals get their full weight.
    """
    assert data.unlabelled is not None
    weights = data.get_unlabelled_weights()
    is_in_bag = (find_bag_indices(data.unlabelled, bags.column_index, bags.categories) >= 0) & (weights > 0)
    rows, weights = data.unlabelled.take(is_in_bag), weights[is_in_bag]
    is_exact = np.bincount(bags.moment_bags, [moment.fact.exact for moment in bags.moments]) > 0
    before = predict_base(rows)
    correction = fit_bag_correction(
        rows, weights, before, bags.column_index, bags.categories, bags.compute_rates(), is_exact
    )
    if not is_exact.any():
        correction = attrs.evolve(correction, weight=_choose_weight(correction, data, held_out_predictions))
    measurements = (
        bags.average_by_bag(rows, weights, before),
        bags.average_by_bag(rows, weights, correction.correct_predictions(rows, before)),
        bags.average_by_bag(data.rows, data.weights, data.targets()),
    )
    return correction, tuple(_iterate_diagnostics(bags, data, np.array(measurements), correction.weight))


def _choose_weight(correction: BagCorrection, data: Dataset, held_out_predictions: Array) -> float:
    """Return the mixture weight of the correction: 1, unless the labelled rows clearly favour less."""
    indices = np.flatnonzero(~np.isnan(held_out_predictions[:, 0]))
    base, labels = held_out_predictions[indices], data.labels[indices]
    if len(np.unique(labels)) < 2:
        return 1.0
    corrected = correction.correct_predictions(data.rows.take(indices), base)
    candidates = np.linspace(1, 0, 11)
    # The labelled rows may be a balanced sample, so compare at their own class priors.
    row_weights = data.weights[indices] / data.weights[indices].mean()
    corrected *= (row_weights @ base) / (row_weights @ corrected)
    corrected /= corrected.sum(axis=1, keepdims=True)
    likelihoods = [predictions[np.arange(len(labels)), labels] for predictions in (corrected, base)]
    mixtures = np.outer(candidates, likelihoods[0]) + np.outer(1 - candidates, likelihoods[1])
    log_likelihoods = np.log(mixtures.clip(1e-6)) @ row_weights
    return float(candidates[np.argmax(log_likelihoods >= log_likelihoods.max() - _MIN_GAIN_AGAINST_BAGS)])


def _iterate_diagnostics(
    bags: BagTotals, data: Dataset, measurements: Array, weight: float
) -> Iterator[KnowledgeDiagnostic]:
    """`measurements` are the rates before, after and in the labelled rows: (3, bags, classes)."""
    get_class_index = cache(data.get_class_index)
    for moment, bag in zip(bags.moments, bags.moment_bags, strict=True):
        values = measurements[:, bag] * (bags.sizes[bag] if moment.fact.summed else 1)
        declared = list(moment.fact.stated.items())
        for label, value in declared[:1] if len(data.classes) == 2 else declared:
            output = get_class_index(label)
            before, after, labelled = (None if isnan(item) else item for item in values[:, output].tolist())
            quantity = (
                f"the {'count' if moment.fact.summed else 'rate'} of {data.classes[output]} "
                f"where {moment.function.region.text}"
            )
            yield KnowledgeDiagnostic(
                moment.source, quantity, float(value), before, after, labelled, weight < 0.5, weight
            )


def compute_cross_tables(data: Dataset, predict: BasePredictor, bag_column_index: int) -> CrossTables:
    """Return the estimated count of the unlabelled rows by categorical column, category and class."""
    rows = data.unlabelled
    assert rows is not None
    counts, tables = predict(rows) * data.get_unlabelled_weights()[:, None], {}
    for index, column in enumerate(rows.columns):
        if index != bag_column_index and 0 < len(column.levels) <= _MAX_CROSS_TABLE_CATEGORIES:
            sums = {
                str(label): rows.sum_by_category(index, counts[:, output])
                for output, label in enumerate(data.classes)
            }
            tables[column.name] = {
                category: {label: totals[category] for label, totals in sums.items()}
                for category in column.levels
            }
    return tables
