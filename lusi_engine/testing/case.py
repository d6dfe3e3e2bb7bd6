"""The inputs of conformance checks (sample data sets and `Case`), and the assertions that they share.

A check is a function of a `Case`. Its docstring is shown to the plugin's author as the fix for a failure.
Each call of a sample function returns new arrays with the same content.
"""

import copy
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from lusi_engine.component import replace_settings
from lusi_engine.data.dataset import Dataset
from lusi_engine.data.rows import Array, Column, Rows
from lusi_engine.fitting.features import require_numeric
from lusi_engine.fitting.tuning import compute_range_scales, find_unset_hyperparameters
from lusi_engine.kinds import Pairs
from lusi_engine.plugins.registry import Registry
from lusi_engine.storage import read_tree, write_tree

_CLASSES = np.array(["a", "b", "c"])

DEFAULT_TOLERANCE = 1e-4  # Relative to the largest value. It allows for float32 rounding.


def sample_table(rows: int = 60, columns: int = 4) -> Dataset:
    """Generate a numeric classification data set with three overlapping classes, "a", "b" and "c".

    Parameters
    ----------
    rows : int, default=60
        The number of rows.
    columns : int, default=4
        The number of columns. They are named x0, x1, ... and have a standard deviation of about 1.

    Returns
    -------
    Dataset
    """
    rng, labels = np.random.default_rng(0), _generate_labels(rows)
    values = rng.normal(size=(rows, columns)) + 0.7 * rng.normal(size=(3, columns))[labels]
    return Dataset(Rows(values), labels, _CLASSES.copy())


def sample_records(rows: int = 60) -> Dataset:
    """Generate a classification data set with mixed column types and missing values.

    Parameters
    ----------
    rows : int, default=60
        The number of rows.

    Returns
    -------
    Dataset
        The numeric columns x0 and x1, the categorical column `colour` (blue, green, red) and the date column
        `day`. About 10% of x1 and `colour` is missing.
    """
    rng, table = np.random.default_rng(1), sample_table(rows, 2)
    days = 86_400.0 * (19_000 + rng.permutation(rows))
    values = np.column_stack([table.rows.values, rng.integers(3, size=rows), days])
    values[:, 1:3][rng.random((rows, 2)) < 0.1] = np.nan
    columns = (
        *table.rows.columns,
        Column("colour", "category", ("blue", "green", "red")),
        Column("day", "date"),
    )
    return Dataset(Rows(values, columns), table.labels, table.classes)


def sample_images(rows: int = 60, shape: tuple[int, int] = (8, 10)) -> Dataset:
    """Generate greyscale images of a bright stroke on black, whose slope depends on the class.

    Parameters
    ----------
    rows : int, default=60
        The number of images.
    shape : tuple of int, default=(8, 10)
        The height and width.

    Returns
    -------
    Dataset
        Images with pixel values from 0 to 255, in three classes.
    """
    rng, labels = np.random.default_rng(2), _generate_labels(rows)
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in shape), indexing="ij")
    angles = (labels + rng.normal(0, 0.3, rows))[:, None, None]
    stroke_distance = x * np.cos(angles) + y * np.sin(angles) + rng.normal(0, 0.15, (rows, 1, 1))
    images = np.round(255 * np.exp(-12 * stroke_distance**2 - 2 * (x**2 + y**2) ** 2))
    return Dataset(Rows.from_images(images), labels, _CLASSES.copy())


def _generate_labels(row_count: int) -> Array:
    return np.random.default_rng(3).permutation(np.arange(row_count) % len(_CLASSES))


@attrs.frozen(eq=False)
class Case:
    """The argument of a conformance check.

    Attributes
    ----------
    component : Component
        The component under test.
    data : Dataset
        The data set to check it on. Each access returns a new copy.
    features : Rows
        The rows of `data` as float64 features.
    registry : Registry
        The plugins that are loaded.
    """

    component: Any
    _data: Dataset
    registry: Registry

    @property
    def data(self) -> Dataset:
        """A copy of the data set, so that one check cannot affect another."""
        return copy.deepcopy(self._data)

    @property
    def features(self) -> Rows:
        rows = require_numeric(self.data.rows)
        return attrs.evolve(rows, values=rows.values.astype(np.float64))

    def save_and_load[T](self, tree: T) -> T:
        """Return `tree` after a round trip through a model file."""
        with tempfile.TemporaryDirectory() as directory:
            write_tree(path := Path(directory, "model.lusi"), tree, self.registry)
            return read_tree(path, self.registry)

    def assign_hyperparameters(self, features: Rows | None = None, offset: float = 0.0) -> Any:
        """Return the component with each unset hyperparameter assigned a value from its search range.

        `offset` selects the value: -1 is the lower end, 0 the start value and 1 the upper end.
        """
        ranges, units, values = find_unset_hyperparameters(self.component), {}, {}
        if any(search_range.unit for search_range in ranges.values()):
            units = compute_range_scales(
                self.component, ranges, build_pairs(self.features if features is None else features)
            )
        for key_path, search_range in ranges.items():
            end, fraction = search_range.high if offset > 0 else search_range.low, abs(offset)
            if search_range.log:
                value = search_range.start ** (1 - fraction) * end**fraction
            else:
                value = search_range.start + fraction * (end - search_range.start)
            values[key_path] = float(value * units.get(key_path, 1.0))
        return replace_settings(self.component, values)


Check = Callable[[Case], None]


def expect(holds: Any, fault: str) -> None:
    """Fail a conformance check unless a condition is true.

    Parameters
    ----------
    holds : bool
        The condition.
    fault : str
        The failure message.

    Raises
    ------
    AssertionError
        If `holds` is false.
    """
    if not holds:
        raise AssertionError(fault)


def assert_close(found: Any, wanted: Any, fault: str, tolerance: float = DEFAULT_TOLERANCE) -> None:
    """Fail a conformance check unless two arrays are approximately equal.

    Parameters
    ----------
    found : array-like
        The actual values.
    wanted : array-like
        The expected values.
    fault : str
        The start of the failure message, without a full stop.
    tolerance : float, default=1e-4
        The allowed difference, relative to the largest absolute expected value in each column, or to 1 if
        that is larger.

    Raises
    ------
    AssertionError
        If the shapes, the positions of NaN or the values differ.
    """
    found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
    expect(found.shape == wanted.shape, f"{fault}: the shapes are {found.shape} and {wanted.shape}.")
    expect((np.isnan(found) == np.isnan(wanted)).all(), f"{fault}: NaN is at different positions.")
    differences, magnitudes = np.nan_to_num(np.abs(found - wanted)), np.nan_to_num(np.abs(wanted))
    allowed = tolerance * magnitudes.max(axis=0, initial=1.0)
    expect((differences <= allowed).all(), f"{fault}, by up to {differences.max(initial=0):.3g}.")


def assert_batch_independent(function: Callable[[slice | Array], Array], row_count: int) -> None:
    """Assert that `function(indices)` equals the same rows of the result for all `row_count` rows."""
    full_result = function(slice(None))
    for indices in iterate_batch_indices(row_count):
        assert_close(
            function(indices), full_result[indices], "A row's result depends on the other rows in its batch"
        )


def iterate_batch_indices(row_count: int) -> Iterator[slice | Array]:
    yield from (
        slice(1),
        slice(row_count - 1, row_count),
        slice(min(7, row_count)),
        np.arange(row_count)[::-2],
    )


def assert_inputs_unchanged(function: Callable[[], Any], *arrays: Array) -> None:
    """Assert that `function` does not modify `arrays`, and that it works when they are read-only."""
    originals = [array.copy() for array in arrays]
    function()
    for array, original in zip(arrays, originals, strict=True):
        expect(np.array_equal(array, original, equal_nan=True), "It modified an input array.")
        array.flags.writeable = False
    function()


def build_pairs(left: Rows, right: Rows | None = None) -> Pairs:
    return Pairs(left.values.copy(), (left if right is None else right).values.copy(), left.columns)
