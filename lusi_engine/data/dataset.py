"""Labelled data sets, target types (classification or regression), and the digest that a model saves."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, ClassVar, Protocol

import attrs
import numpy as np

from lusi_engine import limits
from lusi_engine.data import metrics
from lusi_engine.data.groups import Dependence
from lusi_engine.data.levels import match_levels
from lusi_engine.data.rows import Array, Rows
from lusi_engine.errors import LusiError, UnknownClassError, suggest_choice

_PER_ROW_FIELDS = (
    "labels",
    "weights",
    "official_test",
    "importance",
    "groups",
    "times",
    "possible_groups",
    "source_indices",
)


@attrs.frozen
class ClassificationTarget:
    """A label is a class index, and a prediction has one probability per class."""

    output_count: int  # The number of columns of Y and of a prediction.

    def encode_labels(self, labels: Array) -> Array:
        """Return the one-hot matrix Y of the paper."""
        return (labels[:, None] == np.arange(self.output_count)).astype(np.float64)

    def compute_losses(self, predictions: Array, labels: Array) -> dict[str, Array]:
        """Return the per-row losses, by name."""
        return metrics.compute_losses(predictions, labels)


@attrs.frozen
class RegressionTarget:
    """A label is a number, and a prediction is one column with its expected value."""

    output_count: int = 1

    def encode_labels(self, labels: Array) -> Array:
        return labels[:, None].astype(np.float64)

    def compute_losses(self, predictions: Array, labels: Array) -> dict[str, Array]:
        residuals = labels - predictions[:, 0]
        return {"squared_error": np.square(residuals), "absolute_error": np.abs(residuals)}


Target = ClassificationTarget | RegressionTarget


def make_target(classes: Array) -> Target:
    """Return the target type: regression if `classes` is empty, and otherwise classification."""
    return ClassificationTarget(len(classes)) if len(classes) else RegressionTarget()


class Shard(Protocol):
    """A block of a file that is too large for memory. It is cheap to pickle, and any process can read it."""

    @property
    def count(self) -> int:
        """The number of labelled rows that `read` returns."""

    def read(self) -> Dataset:
        """Return the rows, with the classes and columns of the parent data set.

        Unseen levels are appended.
        """


@attrs.frozen(eq=False)
class Dataset:
    """A feature matrix with a label and a sample weight for each row.

    Create one with `Dataset.of` for classification or `Dataset.of_values` for regression.

    Attributes
    ----------
    rows : Rows
        The features.
    labels : ndarray of shape (row_count,)
        Each row's index into `classes`, or its target value for regression.
    classes : ndarray of shape (class_count,)
        The distinct labels as the user wrote them; empty for regression. A fit may reorder them.
    weights : ndarray of shape (row_count,)
        Sample weights, by default 1.
    target : str
        The name of the target column.
    unlabelled : Rows or None
        Additional rows without labels.
    unlabelled_weights : ndarray or None
        The number of individuals that each unlabelled row represents. None means 1.
    aside : Rows or None
        Excluded columns, such as identifiers. Splits may use them; models never see them.
    official_test : ndarray of bool or None
        A mask of the test rows, if the source defines a test set.
    shards : tuple of Shard
        The remainder of a streamed file, of which `rows` is a uniform sample.
    notes : tuple of str
        How the source was parsed, for the user.
    reading : dict
        The options that a reader needs to parse new files the same way.
    all_levels : bool
        Whether the columns' levels are those of the entire source, and not of one fold.
    importance : ndarray or None
        The factor of each weight that does not count duplicates: the class weight.
    groups : ndarray of int or None
        A group id per row. Rows of one group are held out together.
    times : ndarray or None
        The observation time of each row. Rows close in time are held out together.
    dependence : Dependence or None
        The reason for the groups. `train` sets it.
    scales : callable or None
        Maps regression targets to several columns of Y. A fit sets it.
    possible_groups : ndarray of int or None
        Groups of similar rows that new rows may or may not belong to, such as stores. `train` sets it.
    source_indices : ndarray of int or None
        The index of each row in the file or frame, which counts unlabelled rows too.

    Examples
    --------
    >>> data = Dataset.of(Rows(np.eye(3)), np.array(["a", "b", "a"]))
    >>> data.labels.tolist(), data.classes.tolist()
    ([0, 1, 0], ['a', 'b'])
    """

    holds_training_rows: ClassVar[bool] = True

    rows: Rows
    labels: Array
    classes: Array
    weights: Array = attrs.field()
    target: str = "class"
    unlabelled: Rows | None = None
    aside: Rows | None = None
    official_test: Array | None = None
    shards: tuple[Shard, ...] = ()
    notes: tuple[str, ...] = ()
    reading: dict[str, Any] = attrs.field(factory=dict)
    all_levels: bool = True
    importance: Array | None = None
    groups: Array | None = None
    times: Array | None = None
    dependence: Dependence | None = None
    scales: Callable[[Array], Array] | None = None
    unlabelled_weights: Array | None = attrs.field(default=None, kw_only=True)
    possible_groups: Array | None = attrs.field(default=None, kw_only=True)
    source_indices: Array | None = attrs.field(default=None, kw_only=True)

    @weights.default
    def _make_equal_weights(self) -> Array:
        return np.ones(len(self.labels))

    @classmethod
    def of(cls, rows: Rows, labels: Array) -> Dataset:
        """Create a classification data set.

        Parameters
        ----------
        rows : Rows
            The features.
        labels : ndarray of shape (row_count,)
            The class labels, of any sortable type.

        Returns
        -------
        Dataset
            `classes` has the sorted distinct labels, and `labels` their indices.
        """
        if len(labels) != len(rows):
            raise LusiError(f"There are {len(rows):,} rows and {len(labels):,} labels.")
        classes, codes = np.unique(labels, return_inverse=True)
        limits.check_count("classes", len(classes), limits.CLASSES)
        return cls(rows, codes, classes)

    @classmethod
    def of_values(cls, rows: Rows, values: Array) -> Dataset:
        """Create a regression data set.

        Parameters
        ----------
        rows : Rows
            The features.
        values : ndarray of shape (row_count,)
            The target values.

        Returns
        -------
        Dataset
            `classes` is empty, and `labels` has the values as float64.
        """
        if len(values) != len(rows):
            raise LusiError(f"There are {len(rows):,} rows and {len(values):,} values.")
        return cls(rows, np.asarray(values, np.float64), np.empty(0), target="value")

    @property
    def has_classes(self) -> bool:
        """Whether the task is classification, and not regression."""
        return len(self.classes) > 0

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def total_rows(self) -> int:
        """The number of rows in memory and in shards."""
        return len(self) + sum(shard.count for shard in self.shards)

    def targets(self) -> Array:
        """Return the target matrix Y of the paper.

        Returns
        -------
        ndarray of shape (row_count, output_count)
            One-hot labels for classification. For regression, one column of values, or the result of
            `scales`.
        """
        return (self.scales or make_target(self.classes).encode_labels)(self.labels)

    def get_unlabelled_weights(self) -> Array:
        """Return the weight of each unlabelled row."""
        return (
            np.ones(len(self.unlabelled or ()))
            if self.unlabelled_weights is None
            else self.unlabelled_weights
        )

    def get_class_index(self, label: object) -> int:
        """Return the index of the class `label`. Equivalent strings match: "1" and "TRUE" both match True."""
        names = [str(name) for name in self.classes]
        if (index := int(match_levels([str(label)], names)[0])) < 0:
            raise UnknownClassError(f"There is no class {str(label)!r}. {suggest_choice(str(label), names)}")
        return index

    def apply_transform(self, transform: Callable[[Dataset], Dataset]) -> Dataset:
        """Apply `transform` to the rows in memory now, and to each shard when it is read."""
        return attrs.evolve(
            transform(self), shards=tuple(_TransformedShard(shard, transform) for shard in self.shards)
        )

    def drop_columns(self, names: Collection[str]) -> Dataset:
        """Return the data set without the columns in `names`, in its unlabelled rows and shards too."""
        if not set(names) & set(self.rows.names):
            return self
        return self.apply_transform(partial(_drop_columns, names=frozenset(names)))

    def drop_unlabelled_classes(self) -> Dataset:
        """Return the data set without the classes that no row in memory has."""
        is_present = np.bincount(self.labels, minlength=len(self.classes)) > 0
        return (
            self
            if is_present.all()
            else self.apply_transform(partial(_select_classes, is_selected=is_present))
        )

    def take(self, selection: Array | slice) -> Dataset:
        """Return the in-memory rows at `selection` (indices, a mask or a slice), without shards."""
        per_row = {name: getattr(self, name) for name in _PER_ROW_FIELDS}
        return attrs.evolve(
            self,
            rows=self.rows.take(selection),
            aside=None if self.aside is None else self.aside.take(selection),
            shards=(),
            **{name: values[selection] for name, values in per_row.items() if values is not None},
        )


def _drop_columns(data: Dataset, names: frozenset[str]) -> Dataset:
    def drop_from_rows(rows: Rows) -> Rows:
        indices = [index for index, name in enumerate(rows.names) if name not in names]
        return Rows(rows.values[:, indices], tuple(rows.columns[index] for index in indices))

    unlabelled = None if data.unlabelled is None else drop_from_rows(data.unlabelled)
    return attrs.evolve(data, rows=drop_from_rows(data.rows), unlabelled=unlabelled)


def _select_classes(data: Dataset, is_selected: Array) -> Dataset:
    data = data.take(is_selected[data.labels])
    return attrs.evolve(
        data, labels=(np.cumsum(is_selected) - 1)[data.labels], classes=data.classes[is_selected]
    )


@attrs.frozen(eq=False)
class _TransformedShard:
    shard: Shard
    transform: Callable[[Dataset], Dataset]

    @property
    def count(self) -> int:
        return self.shard.count

    def read(self) -> Dataset:
        return self.transform(self.shard.read())


@attrs.frozen(eq=False)
class ColumnHistograms:
    """The distribution of each training column, for drift detection. See `inspection.drift`."""

    edges: Array  # (columns, edges): rounded quantiles, padded with infinity.
    fractions: Array  # (columns, bins)
    design_effects: Array  # Per column, the factor by which dependent rows inflate the variance.
    effective_size: float
    unweighted: ColumnHistograms | None = None  # The same without sample weights, if those are not equal.


@attrs.frozen(eq=False)
class TrainingDigest:
    """What a model saves about its training data to explain predictions. It has no training row or label.

    The columns are the model's, and free text is always missing.
    """

    background: Array  # Synthetic rows whose distribution resembles the training data.
    grids: tuple[Array, ...]  # Per column, the grid for partial dependence.
    importances: Array | None = None  # (columns, 3): feature importances with 95% intervals, if measured.
    histograms: ColumnHistograms | None = None  # None in files of formats 1 and 2.
