"""Bound constraints (`knowledge.rule`), enforced so that monotonic constraints still hold.

If a class's probability increases with a column, a lower bound on it also holds for all higher values of that
column, so its region is extended in that direction. Lower bounds on the other classes are upper bounds on it,
and extend in the opposite direction. Clipping a monotonic function between monotonic bounds leaves it
monotonic. The classes without a monotonic constraint divide the remaining probability. A regression target is
treated as two outputs, the value and its negative, that sum to 0.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import attrs
import numpy as np

from lusi_engine import Array, LusiError, Rows, limits
from lusi_plugins.knowledge.constraints import BoundConstraint, PriorFeature, Region

# Output index -> column index -> 1 (increasing) or −1 (decreasing).
MonotonicSigns = dict[int, dict[int, int]]

_MAX_OVERLAPS = 500_000


def resolve_monotonic_signs(
    features: Sequence[PriorFeature], output_count: int, has_rules: bool
) -> tuple[MonotonicSigns, dict[int, list[str]]]:
    """Return the monotonic constraints to enforce, and the statements behind those of each output.

    Bounds need a class without a monotonic constraint, which absorbs the remaining probability. If every
    class has one, the constraints of one class are replaced by the opposite constraints on all other classes,
    which imply them.
    """
    if conflict := _find_conflict(features, output_count):
        raise LusiError(
            f"These statements contradict each other: {_format_sources(conflict)}. A prediction cannot both "
            "increase and decrease with a column, and the class probabilities cannot all move in the same "
            "direction."
        )
    if (
        output_count > 1
        and len({feature.output for feature in features}) == output_count
        and (has_rules or output_count == 2)
    ):
        candidates = (
            _replace_with_opposites(features, free_output, output_count)
            for free_output in range(output_count)
        )
        if (
            equivalent := next(
                (candidate for candidate in candidates if not _find_conflict(candidate, output_count)), None
            )
        ) is None:
            raise LusiError(
                "Every class has a monotonic constraint in common with another "
                f"({_format_sources(features)}), so the rules cannot be enforced. Remove the "
                "knowledge.monotone statements of one class."
            )
        features = equivalent
    signs: MonotonicSigns = {}
    sources: dict[int, list[str]] = {}
    for feature in features:
        signs.setdefault(feature.output, {})[feature.column_index] = feature.sign
        sources.setdefault(feature.output, []).append(feature.source)
    return signs, sources


def _replace_with_opposites(
    features: Sequence[PriorFeature], free_output: int, output_count: int
) -> list[PriorFeature]:
    """Replace the constraints on `free_output` by the opposite constraints on every other output."""
    opposite = [
        PriorFeature(feature.source, feature.column_index, other, -feature.sign)
        for feature in features
        for other in range(output_count)
        if feature.output == free_output != other
    ]
    return [feature for feature in features if feature.output != free_output] + opposite


def _find_conflict(features: Sequence[PriorFeature], output_count: int) -> list[PriorFeature]:
    """Return a contradictory subset of `features`, or an empty list."""
    for feature in features:
        same_column = [other for other in features if other.column_index == feature.column_index]
        if opposed := [
            other for other in same_column if other.output == feature.output and other.sign != feature.sign
        ]:
            return [feature, *opposed]
        same_sign = [other for other in same_column if other.sign == feature.sign]
        if output_count > 1 and len({other.output for other in same_sign}) == output_count:
            return same_sign
    return []


def _format_sources(features: Sequence[PriorFeature]) -> str:
    return "; ".join(dict.fromkeys(feature.source for feature in features))


@attrs.frozen(eq=False)
class RegionBound:
    """A lower or upper bound on one output inside a region."""

    region: Region
    output: int
    value: float


@attrs.frozen(eq=False)
class PredictionBounds:
    """The bound constraints of a fitted model."""

    lower_bounds: tuple[RegionBound, ...]
    upper_bounds: tuple[RegionBound, ...]  # On the monotonic outputs only.
    monotonic_outputs: tuple[int, ...]

    def compute_lower_bounds(self, rows: Rows, output_count: int) -> Array:
        return _apply_region_bounds(
            self.lower_bounds,
            rows,
            np.full((len(rows), max(2, output_count)), 0.0 if output_count > 1 else -np.inf),
            np.maximum,
        )

    def clip_values(self, rows: Rows, values: Array) -> Array:
        """Clip every column of the regression `values` to the bounds of its row."""
        upper_bounds = _apply_region_bounds(
            self.upper_bounds, rows, np.full((len(rows), 1), np.inf), np.minimum
        )
        return np.maximum(np.minimum(values, upper_bounds), self.compute_lower_bounds(rows, 1)[:, :1])

    def clip_predictions(self, rows: Rows, predictions: Array) -> Array:
        """Return `predictions` within the bounds. Class probabilities still sum to 1."""
        if (output_count := predictions.shape[1]) == 1:
            return self.clip_values(rows, predictions)
        lower_bounds = self.compute_lower_bounds(rows, output_count)
        monotonic_outputs = list(self.monotonic_outputs)
        upper_bounds = _apply_region_bounds(self.upper_bounds, rows, np.ones_like(predictions), np.minimum)
        # Clipping several classes at their upper bounds could violate a lower bound. Scaling them cannot.
        lowered = (
            np.minimum(predictions, upper_bounds)
            if len(monotonic_outputs) == 1
            else predictions * upper_bounds
        )
        result = np.maximum(lowered, lower_bounds)
        is_changed = (result != predictions).any(axis=1)
        free_outputs = np.setdiff1d(np.arange(output_count), monotonic_outputs)
        remaining = (1 - result[is_changed][:, monotonic_outputs].sum(axis=1, keepdims=True)).clip(0)
        cells = np.ix_(is_changed, free_outputs)
        result[cells] = _allocate_probability(remaining, predictions[cells], lower_bounds[cells])
        return result


def build_bounds(
    rules: Sequence[BoundConstraint],
    signs: MonotonicSigns,
    sign_sources: Mapping[int, list[str]],
    output_count: int,
) -> PredictionBounds:
    """Extend `rules` along the monotonic constraints in `signs`, and derive the implied upper bounds.

    `sign_sources` names the statements behind each output's monotonic constraints, for the error that is
    raised if the rules contradict each other.
    """
    total = float(output_count > 1)
    extended = [
        attrs.evolve(rule, region=rule.region.extend_along(signs.get(rule.output, {}))) for rule in rules
    ]
    for checked_rules, is_extended in ((rules, False), (extended if signs else [], True)):
        for overlap in _find_overlaps(checked_rules):
            if len(overlap.rules) > 1 and overlap.lower_bound_sum > total + 1e-12:
                sources = [rule.source for rule in overlap.rules]
                if is_extended:
                    sources += [
                        source for rule in overlap.rules for source in sign_sources.get(rule.output, [])
                    ]
                raise LusiError(
                    f"These statements contradict each other: {'; '.join(dict.fromkeys(sources))}. Some row "
                    "could not satisfy them all. Narrow a rule's `where`, or loosen its `at_least` or "
                    "`at_most`."
                )
    monotonic_outputs = tuple(signs) if output_count > 1 else (0,)
    upper_bounds = [
        RegionBound(
            overlap.region.extend_along({index: -sign for index, sign in signs.get(output, {}).items()}),
            output,
            max(total - overlap.lower_bound_sum, 0.0 if output_count > 1 else -np.inf),
        )
        for output in monotonic_outputs
        for overlap in _find_overlaps([rule for rule in extended if rule.output != output])
    ]
    return PredictionBounds(
        tuple(RegionBound(rule.region, rule.output, rule.lower_bound) for rule in extended),
        tuple(upper_bounds),
        monotonic_outputs,
    )


@attrs.frozen(eq=False)
class _RuleOverlap:
    region: Region
    rules: tuple[BoundConstraint, ...]  # At most one for each output.

    @property
    def lower_bound_sum(self) -> float:
        return sum(rule.lower_bound for rule in self.rules)


def _find_overlaps(rules: Sequence[BoundConstraint]) -> list[_RuleOverlap]:
    """Return each region where rules on different outputs intersect, with the rules of the highest sum."""
    overlaps: dict[Hashable, _RuleOverlap] = {}
    pair_count = 0
    for output in sorted({rule.output for rule in rules}):
        previous_overlaps = [_RuleOverlap(Region(), ()), *overlaps.values()]
        output_rules = [rule for rule in rules if rule.output == output]
        pair_count += len(previous_overlaps) * len(output_rules)
        limits.check_count(
            "overlaps of rules",
            pair_count,
            _MAX_OVERLAPS,
            "Use fewer rules, or narrower conditions in `where`.",
        )
        for rule in output_rules:
            for overlap in previous_overlaps:
                if (region := overlap.region.compute_intersection(rule.region)) is not None:
                    candidate = _RuleOverlap(region, (*overlap.rules, rule))
                    existing = overlaps.get(key := (region.key, len(candidate.rules) > 1))
                    if existing is None or candidate.lower_bound_sum > existing.lower_bound_sum:
                        overlaps[key] = candidate
    return list(overlaps.values())


def _apply_region_bounds(
    bounds: Iterable[RegionBound], rows: Rows, result: Array, combine: np.ufunc
) -> Array:
    """Tighten `result` in place with each of `bounds`. `combine` is `np.maximum` or `np.minimum`."""
    for bound in bounds:
        inside = bound.region.match_rows(rows)
        result[inside, bound.output] = combine(result[inside, bound.output], bound.value)
    return result


def _allocate_probability(totals: Array, predictions: Array, lower_bounds: Array) -> Array:
    """Divide each row's total in proportion to `predictions`, subject to `lower_bounds`."""
    proportions, is_at_bound = predictions + 1e-300, np.zeros(lower_bounds.shape, dtype=bool)
    while True:
        remaining = totals - (lower_bounds * is_at_bound).sum(axis=1, keepdims=True)
        free_proportions = np.where(is_at_bound, 0, proportions)
        result = remaining * (free_proportions / free_proportions.sum(axis=1, keepdims=True).clip(1e-300))
        if not (is_below := (result < lower_bounds) & ~is_at_bound).any():
            return np.maximum(result, lower_bounds)
        is_at_bound |= is_below
