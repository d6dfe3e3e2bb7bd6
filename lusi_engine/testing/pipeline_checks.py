"""Conformance checks that apply to every component, and those of data sources, splits and evaluators."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import tomli
import tomli_w

from lusi_engine.cache.memoisation import compute_fingerprint
from lusi_engine.component import Component, get_parameter_fields, walk_settings
from lusi_engine.data.dataset import Dataset
from lusi_engine.kinds import Data, Evaluate, Fold, Split
from lusi_engine.pipeline.builder import ComponentBuilder, to_table
from lusi_engine.plugins.registry import check_component_class
from lusi_engine.results import Results
from lusi_engine.testing.case import Case, Check, assert_inputs_unchanged, expect

SAVING_HINT = """Keep only arrays, numbers, text, tuples, dicts and attrs objects, and no functions or objects
of other libraries. Define each class at the top level of a module of the plugin."""


def check_declaration(case: Case) -> None:
    """Subclass a kind, add @attrs.frozen, annotate each parameter, and write a docstring."""
    cls = check_component_class(type(case.component))
    expect(vars(cls).get("__doc__"), "It has no docstring, which is its help.")


def check_search_ranges(case: Case) -> None:
    """Pass `tunable` its low, start and high in ascending order. They must be positive unless log=False."""
    for name, field in get_parameter_fields(type(case.component)).items():
        if search_range := field.metadata.get("search"):
            is_ordered = (
                search_range.low <= search_range.start <= search_range.high
                and search_range.low < search_range.high
            )
            expect(
                is_ordered and (search_range.low > 0 or not search_range.log),
                f"The parameter {name!r} has an invalid search range.",
            )


def check_toml_round_trip(case: Case) -> None:
    """Give each parameter a TOML type: a number, str, bool, Path, date, Literal, tuple, dict or kind."""
    compute_fingerprint(case.component)
    classes = (type(part) for _, part in walk_settings(case.component) if isinstance(part, Component))
    if all(map(case.registry.find_name, classes)):
        table = tomli.loads(tomli_w.dumps(to_table(case.component, case.registry)))
        round_tripped = to_table(ComponentBuilder(case.registry).build(table, Component), case.registry)
        expect(round_tripped == table, "Its parameters change in a round trip through TOML.")


def check_component_saving(case: Case) -> None:
    expect(case.save_and_load(case.component) == case.component, "It differs after saving and loading.")


check_component_saving.__doc__ = SAVING_HINT


def check_dataset(case: Case) -> None:
    """Return Dataset.of(rows, labels), with a Column for each column and NaN for a missing value."""
    data = case.component.load()
    expect(isinstance(data, Dataset), f"It returned a {type(data).__name__}.")
    rows, values = data.rows, data.rows.values
    expect(values.shape == (len(data), len(rows.columns)), "The rows, columns and labels differ in number.")
    expect(values.dtype.kind in "iuf" and not np.isinf(values).any(), "The rows are not finite numbers.")
    expect(len(set(rows.names)) == len(rows.names), "Two columns have the same name.")
    expect(np.prod(rows.image_shape or len(rows.columns)) == len(rows.columns), "The image shape is wrong.")
    expect(np.array_equal(data.classes, np.unique(data.classes)), "The classes are not sorted and distinct.")
    expect(_are_valid_indices(data.labels, len(data.classes)), "A label is not an index into the classes.")
    expect(data.weights.shape == (len(data),) and (data.weights >= 0).all(), "The weights are unusable.")
    for column, codes in zip(rows.columns, values.T, strict=True):
        if column.kind == "category":
            is_valid = np.isin(codes, np.arange(len(column.levels))) | np.isnan(codes)
            expect(
                is_valid.all(),
                f"Column {column.name!r} contains a value that is not the index of a category.",
            )


def check_split_folds(case: Case) -> None:
    """Return a list of Folds, each with disjoint arrays of training and test row indices."""
    folds = case.component.folds_of(data := case.data)
    expect(
        isinstance(folds, list) and folds and all(isinstance(f, Fold) for f in folds),
        "It did not return a non-empty list of Folds.",
    )
    for fold in folds:
        for part in (fold.train, fold.test):
            expect(
                len(part) and _are_valid_indices(part, len(data)),
                "The train or test array of a fold is empty, or does not contain row indices.",
            )
        expect(not np.intersect1d(fold.train, fold.test).size, "A test row is also a training row.")


def check_split_inputs(case: Case) -> None:
    """Treat the data set as read-only: use random.permutation, not random.shuffle."""
    data = case.data
    assert_inputs_unchanged(
        lambda: case.component.folds_of(data), data.rows.values, data.labels, data.weights
    )


def check_evaluator_results(case: Case) -> None:
    """Return Results of Tables. Give `context.compute` a module-level function whose results can be saved."""
    for reporting in (False, True):
        results = case.component.run(_InProcessContext(case, reporting))
        expect(isinstance(results, Results), f"It returned a {type(results).__name__}.")
        results.to_json(details=True)


def check_output_determinism(case: Case) -> None:
    """Draw random numbers from np.random.default_rng(seed), with `seed` as a parameter, and keep no state."""
    expect(
        compute_fingerprint(_compute_output(case)) == compute_fingerprint(_compute_output(case)),
        "Two runs give different results.",
    )


@attrs.frozen
class _InProcessContext:
    """A context that imposes the requirements of the cache and the workers on a call, in this process."""

    case: Case
    reporting: bool = False
    validating: bool = False

    def load(self, data: Data) -> Dataset:
        return data.load()

    def compute[T](self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]], title: str) -> list[T]:
        try:
            pickle.dumps(function)
        except pickle.PicklingError, AttributeError:
            raise AssertionError(
                f"The function for {title!r} must be at the top level of a module."
            ) from None
        return [self.case.save_and_load(function(*call)) for call in calls]

    try_compute = compute


def _compute_output(case: Case) -> Any:
    component = case.component
    if isinstance(component, Split):
        return component.folds_of(case.data)
    if isinstance(component, Evaluate):
        context: Any = _InProcessContext(case)
        rows = (row for table in component.run(context).tables for row in table.rows)
        return [{name: value for name, value in row.items() if "seconds" not in name} for row in rows]
    return component.load()


def _are_valid_indices(values: Any, count: int) -> bool:
    return (
        isinstance(values, np.ndarray)
        and values.dtype.kind in "iu"
        and bool(((values >= 0) & (values < count)).all())
    )


# The keys are the names that failures report and that `check_component(skip=...)` accepts.
COMMON_CHECKS: dict[str, Check] = {
    "declaration": check_declaration,
    "ranges": check_search_ranges,
    "settings": check_toml_round_trip,
}
DATA_CHECKS: dict[str, Check] = {
    "dataset": check_dataset,
    "determinism": check_output_determinism,
    "saving": check_component_saving,
}
SPLIT_CHECKS: dict[str, Check] = {
    "folds": check_split_folds,
    "determinism": check_output_determinism,
    "inputs": check_split_inputs,
    "saving": check_component_saving,
}
EVALUATE_CHECKS: dict[str, Check] = {
    "results": check_evaluator_results,
    "determinism": check_output_determinism,
    "saving": check_component_saving,
}
