"""Base classes of the `data` and `split` kinds: loading a data set and dividing it into folds."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import attrs
import numpy as np

from lusi_engine.component import Component
from lusi_engine.data.dataset import Dataset
from lusi_engine.data.levels import match_levels
from lusi_engine.data.rows import Array, Rows, stack_rows
from lusi_engine.errors import LusiError, suggest_choice

if TYPE_CHECKING:
    from lusi_engine.fitting.model import Model


NO_LABEL, UNSEEN_CLASS = -2, -1


@attrs.frozen(eq=False)
class Batch:
    """Consecutive rows to predict."""

    rows: Rows
    # An index into the model's classes, `UNSEEN_CLASS` or `NO_LABEL`. In regression, the target value or NaN.
    labels: Array | None = None
    # Columns copied to the output: numpy or Arrow arrays.
    passthrough_columns: dict[str, Any] = attrs.field(factory=dict)
    unseen_labels: tuple[str, ...] = ()  # The text of the labels that are coded as `UNSEEN_CLASS`.
    percent_columns: frozenset[str] = frozenset()  # The columns whose values had a per cent sign.
    is_last: bool = True  # False if more batches are known to follow.


@attrs.frozen
class Data(Component):
    """A data source: rows with named columns or an image shape, and their labels."""

    kind: ClassVar[str] = "data"
    training_only_parameters: ClassVar[tuple[str, ...]] = ()  # Parameters that `batches` ignores.

    def load(self) -> Dataset:
        """Load the data.

        Returns
        -------
        Dataset
            From `Dataset.of` for classification, or `Dataset.of_values` for regression.
        """
        raise NotImplementedError

    def load_rows(self) -> Rows:
        """Load the labelled and unlabelled rows without their labels, for example as a universum."""
        data = self.load()
        return data.rows if data.unlabelled is None else stack_rows([data.rows, data.unlabelled])

    def batches(self, model: Model, carry: tuple[str, ...] = ()) -> Iterator[Batch]:
        """Yield every row in source order, for prediction. The default implementation yields one batch.

        Parameters
        ----------
        model : Model
            The model that will predict the rows. Labels are coded by its classes.
        carry : tuple of str
            The names of columns to copy to the output.

        Yields
        ------
        Batch
            Consecutive rows.
        """
        data = self.load()
        if data.shards or data.unlabelled is not None:
            raise LusiError(
                f"{self.describe()} cannot preserve the row order of streamed or unlabelled rows. Implement "
                "its `batches` method."
            )
        rows_by_column = {
            name: rows for rows in (data.rows, data.aside) if rows is not None for name in rows.names
        }
        for name in set(carry) - rows_by_column.keys():
            raise LusiError(
                f"There is no column {name!r} to carry to the output. {suggest_choice(name, rows_by_column)}"
            )
        labels = data.classes[data.labels] if data.has_classes else data.labels
        if len(model.classes):
            unique_labels, codes = np.unique(labels, return_inverse=True)
            labels = find_class_indices(unique_labels, model.classes)[codes]
        elif labels.dtype.kind not in "iuf":
            labels = np.full(len(data), np.nan)
        yield Batch(data.rows, labels, {name: rows_by_column[name][name] for name in carry})


def find_class_indices(labels: Array, classes: Array) -> Array:
    """Return each label's index in `classes`, matched by text or by parsed value, or `UNSEEN_CLASS`."""
    return np.array(match_levels(list(map(str, labels)), list(map(str, classes))), dtype=np.intp)


@attrs.frozen(eq=False)
class Fold:
    """One train-test split.

    Attributes
    ----------
    train, test : ndarray of int
        Row indices.
    size : int or None
        The requested training size. Folds of equal size are summarised together.
    includes_shards : bool
        Whether the streamed rows may be added to the training rows.
    groups : ndarray or None
        The group of every row of the data set, if the split keeps groups together.
    """

    train: Array
    test: Array
    size: int | None = None
    includes_shards: bool = False
    groups: Array | None = None

    def take_training_data(self, data: Dataset) -> Dataset:
        return attrs.evolve(data.take(self.train), shards=data.shards if self.includes_shards else ())


@attrs.frozen
class Split(Component):
    """Divides a data set into training and test rows, for a holdout or for cross-validation."""

    kind: ClassVar[str] = "split"

    def folds_of(self, data: Dataset) -> list[Fold]:
        """Split the data.

        Parameters
        ----------
        data : Dataset
            The labelled rows.

        Returns
        -------
        list of Fold
            The training and test indices of each fold, which must be disjoint.
        """
        raise NotImplementedError
