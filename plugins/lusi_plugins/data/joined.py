"""Training and test rows from two sources, for example under covariate shift."""

import re
from contextlib import suppress

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, Rows, key
from lusi_engine.data import format_label, stack_rows
from lusi_engine.kinds import Data, find_class_indices
from lusi_engine.parsing import assign_group_ids, describe_unknown_labels


@attrs.frozen
class Joined(Data):
    """The labelled rows of two data nodes. The second is the official test set, which split.given uses.

    Columns are matched by name, and classes by label.
    """

    train: Data = key(doc="The training rows. Its unlabelled rows are retained.")
    test: Data = key(doc="The rows to test on.")

    def load(self) -> Dataset:
        first, second = self.train.load(), self.test.load()
        if first.shards or second.shards:
            raise LusiError(f"{self.describe()} needs rows that fit in memory, and one source is streamed.")
        if first.rows.image_shape != second.rows.image_shape:
            raise LusiError(f"The sources of {self.describe()} must be two tables, or images of one size.")
        rows, weights = stack_rows([first.rows, second.rows]), np.concatenate([first.weights, second.weights])
        if first.has_classes:
            data = Dataset.of(rows, np.concatenate(self._align_labels(first, second)))
        elif second.has_classes and not all(map(_is_number, second.classes)):
            raise LusiError(f"The first source of {self.describe()} has values, and the second has classes.")
        else:
            data = Dataset.of_values(
                rows, np.concatenate([first.labels, _decode_labels(second).astype(float)])
            )
        times = None if first.times is None or second.times is None else np.append(first.times, second.times)
        return attrs.evolve(
            data,
            weights=weights,
            target=first.target,
            unlabelled_weights=first.unlabelled_weights,
            unlabelled=first.unlabelled and first.unlabelled.conform_to(rows.columns),
            aside=_join_excluded_columns(first, second),
            official_test=np.repeat([False, True], [len(first), len(second)]),
            notes=(*first.notes, *second.notes),
            reading=first.reading,
            groups=_join_groups(first, second),
            times=times,
        )

    def _align_labels(self, first: Dataset, second: Dataset) -> list[Array]:
        """Return the labels of both sources, mapping those of `second` to equivalent classes of `first`."""
        test_classes, codes = np.unique(_decode_labels(second), return_inverse=True)
        texts, classes = [format_label(label) for label in test_classes.tolist()], first.classes.astype(str)
        indices = find_class_indices(np.array(texts), classes)
        if (indices < 0).all():
            raise LusiError(
                f"No test row of {self.describe()} has a class of the training rows. "
                f"{describe_unknown_labels(texts, classes.tolist())} Use the same labels in both sources."
            )
        if first.classes.dtype.kind == test_classes.dtype.kind != "U":
            return [_decode_labels(first), test_classes[codes]]
        return [classes[first.labels], np.where(indices < 0, texts, classes[indices])[codes]]


def _decode_labels(data: Dataset) -> Array:
    return data.classes[data.labels] if data.has_classes else data.labels


def _is_number(label: object) -> bool:
    return bool(re.fullmatch(r"[-+]?\d*\.?\d+", str(label)))


def _join_groups(first: Dataset, second: Dataset) -> Array | None:
    """Return the groups of `first`, followed by a separate group for each test row, which no fit sees."""
    return (
        None if first.groups is None else assign_group_ids(np.append(first.groups, np.full(len(second), -1)))
    )


def _join_excluded_columns(first: Dataset, second: Dataset) -> Rows | None:
    """Return the columns that `first` excludes, with missing values where `second` lacks them."""
    if first.aside is None:
        return None
    parts = []
    for column in first.aside.columns:
        test_rows = Rows(np.full((len(second), 1), np.nan), (column,))
        for candidate in (rows for rows in (second.aside, second.rows) if rows and column.name in rows.names):
            with suppress(LusiError):
                test_rows = candidate.conform_to((column,))
        parts.append(stack_rows([first.aside.conform_to((column,)), test_rows]))
    return Rows(np.hstack([part.values for part in parts]), tuple(part.columns[0] for part in parts))
