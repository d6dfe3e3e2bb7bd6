"""Hyperparameter tuning: finds the unset tunable parameters, and searches for their values."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from lusi_engine.component import KeyPath, SearchRange, get_parameter_fields, walk_settings
from lusi_engine.kinds import Classifier, Kernel, Pairs

_LOG_STEP = math.log(4)
_LINEAR_STEP_COUNT = 3
_MIN_RELATIVE_IMPROVEMENT = 1e-3  # A move must lower the score by this fraction.
_MAX_TRIALS_PER_PARAMETER = 20

GridPoint = tuple[float, ...]


@attrs.frozen
class SearchTrial:
    """One evaluated setting of the hyperparameters. A lower `score` is better."""

    values: dict[KeyPath, float]
    score: float


def find_unset_hyperparameters(root: Any) -> dict[KeyPath, SearchRange]:
    """Return the search range of each unset tunable parameter in the component tree `root`.

    Nested classifiers are skipped: they tune their own hyperparameters when they are fitted.
    """
    nested_classifier_paths = [
        path for path, component in walk_settings(root) if path and isinstance(component, Classifier)
    ]
    return {
        (*path, name): field.metadata["search"]
        for path, component in walk_settings(root)
        if not any(path[: len(ancestor_path)] == ancestor_path for ancestor_path in nested_classifier_paths)
        for name, field in get_parameter_fields(type(component)).items()
        if field.metadata.get("search") and getattr(component, name) is None
    }


def compute_range_scales(
    root: Any, ranges: Mapping[KeyPath, SearchRange], pairs: Pairs
) -> dict[KeyPath, float]:
    """Return the scale of each range that has a `unit`, measured on the pairs that its component receives."""
    kernels = [(path, component) for path, component in walk_settings(root) if isinstance(component, Kernel)]
    scales = {}
    for path, search_range in ranges.items():
        if search_range.unit:
            nested_pairs, owner_path = pairs, path[:-1]
            for ancestor_path, kernel in kernels:
                if len(ancestor_path) < len(owner_path) and owner_path[: len(ancestor_path)] == ancestor_path:
                    nested_pairs = kernel.get_nested_pairs(nested_pairs)
            scales[path] = search_range.unit(nested_pairs)
    return scales


def run_pattern_search(
    objective: Callable[[dict[KeyPath, float]], float],
    ranges: Mapping[KeyPath, SearchRange],
    scales: Mapping[KeyPath, float],
) -> list[SearchTrial]:
    """Minimise `objective` by Hooke and Jeeves's pattern search. The last returned trial is the best.

    On a log scale the steps are factors of 4, and finally of 2. A grid point counts steps from the start of
    each range. A failed trial scores infinity.
    """
    trials: dict[GridPoint, SearchTrial] = {}

    def evaluate_point(point: GridPoint) -> float:
        if point not in trials:
            values = {
                path: _convert_steps_to_value(search_range, steps)
                for (path, search_range), steps in zip(ranges.items(), point, strict=True)
            }
            is_in_range = all(
                ranges[path].low * 0.999 <= value <= ranges[path].high * 1.001
                for path, value in values.items()
            )
            if not is_in_range or len(trials) > _MAX_TRIALS_PER_PARAMETER * len(ranges):
                return math.inf
            values = {path: float(f"{value * scales.get(path, 1.0):.4g}") for path, value in values.items()}
            result = objective(values)
            trials[point] = SearchTrial(values, result if math.isfinite(result) else math.inf)
        return trials[point].score

    def is_better(point: GridPoint, reference: GridPoint) -> bool:
        return evaluate_point(point) < evaluate_point(reference) * (1 - _MIN_RELATIVE_IMPROVEMENT)

    def search_axes(point: GridPoint, step: float) -> GridPoint:
        for axis in range(len(point)):
            for move in (step, -step):
                if is_better(moved := (*point[:axis], point[axis] + move, *point[axis + 1 :]), point):
                    point = moved
                    break
        return point

    best: GridPoint = (0.0,) * len(ranges)
    evaluate_point(best)
    while (candidate := search_axes(best, 1.0)) != best:
        while is_better(
            extrapolated := tuple(2 * new - old for new, old in zip(candidate, best, strict=True)), candidate
        ):
            best, candidate = candidate, extrapolated
        best = candidate
    best = search_axes(best, 0.5)
    return [*(trial for point, trial in trials.items() if point != best), trials[best]]


def _convert_steps_to_value(search_range: SearchRange, steps: float) -> float:
    if search_range.log:
        return search_range.start * math.exp(steps * _LOG_STEP)
    return search_range.start + steps * (search_range.high - search_range.low) / _LINEAR_STEP_COUNT
