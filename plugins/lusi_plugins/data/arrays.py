"""Data sources that load complete arrays: scikit-learn's digits, NumPy files, and the IDX format of MNIST."""

import importlib.util
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, Rows, key, limits
from lusi_engine.data import (
    ImageShape,
    convert_channels,
    describe_image_shape,
    drop_redundant_channels,
    make_numbered_columns,
    validate_image_shape,
)
from lusi_engine.errors import suggest_choice
from lusi_engine.kinds import NO_LABEL, Batch, Data, find_class_indices
from lusi_engine.parsing import describe_continuity, describe_target, parse_array
from lusi_plugins.data.formats.source import (
    check_archive,
    check_decompressed_size,
    check_file,
    open_decompressed,
    wrap_read_errors,
)

if TYPE_CHECKING:
    from lusi_engine.fitting import Model


BATCH_CELLS = 4_000_000

_ROW_ARRAY_NAMES, _LABEL_ARRAY_NAMES = "x|data|features|images|arr_0", "y|targets?|labels?|arr_1"

ArraySplit = tuple[Array, Array | None]

_IDX_DTYPES = {b"\x08": "u1", b"\x09": "i1", b"\x0b": ">i2", b"\x0c": ">i4", b"\x0d": ">f4", b"\x0e": ">f8"}


@attrs.frozen
class ArraySource(Data):
    training_only_parameters: ClassVar[tuple[str, ...]] = ("classes",)

    classes: tuple[str | int, ...] = key((), kw_only=True, doc="Keep only the rows of these classes.")

    def read_splits(self) -> Sequence[ArraySplit]:
        """Return (rows, labels or None) for the training set and, if there is one, the test set."""
        raise NotImplementedError

    def is_regression_target(self, labels: Array) -> bool:
        """Return whether `labels` are regression targets, and not classes."""
        numeric = labels.dtype.kind in "iuf" and len(labels) > 0
        return numeric and not self.classes and bool(describe_continuity(np.unique(labels), len(labels)))

    def load(self) -> Dataset:
        rows, labels, is_test = self._concatenate_splits()
        if labels is None:
            raise LusiError(f"{self.describe()} has rows and no labels.")
        if labels.dtype.kind == "f" and np.isinf(labels).any():
            raise LusiError(f"{self.describe()} has infinite labels. Make them NaN, which means missing.")
        is_labelled = labels == labels  # A label that is NaN is missing.
        make_dataset = Dataset.of_values if self.is_regression_target(labels[is_labelled]) else Dataset.of
        data = make_dataset(rows if is_labelled.all() else rows.take(is_labelled), labels[is_labelled])
        data = attrs.evolve(
            data,
            classes=_normalise_classes(data.classes),
            official_test=is_test[is_labelled] if is_test.any() else None,
            unlabelled=None if is_labelled.all() else rows.take(~is_labelled),
        )
        if self.classes:
            selected_classes = np.unique([data.get_class_index(name) for name in self.classes])
            data = data.take(np.isin(data.labels, selected_classes))
            data = attrs.evolve(
                data,
                labels=np.searchsorted(selected_classes, data.labels),
                classes=data.classes[selected_classes],
            )
        notes = [
            f"The rows are {_describe_rows(rows.image_shape, len(rows.columns))}.",
            describe_target(data),
        ]
        if data.official_test is not None:
            notes.append(f"The source assigns {data.official_test.sum():,} of the rows to its test set.")
        return attrs.evolve(data, notes=tuple(notes))

    def load_rows(self) -> Rows:
        return super().load_rows() if self.classes else self._concatenate_splits()[0]

    def batches(self, model: Model, carry: tuple[str, ...] = ()) -> Iterator[Batch]:
        if carry:
            raise LusiError(f"{self.describe()} has no named columns to carry.")
        rows, labels, _ = self._concatenate_splits()
        rows = match_model_columns(rows, model)
        if labels is not None and not len(model.classes):
            labels = labels.astype(np.float64) if labels.dtype.kind in "iuf" else None
        elif labels is not None:
            distinct, codes = np.unique(labels, return_inverse=True)
            labels = np.where(
                labels == labels,
                find_class_indices(_normalise_classes(distinct), _normalise_classes(model.classes))[codes],
                NO_LABEL,
            )
        batch_size = BATCH_CELLS // len(rows.columns) + 1
        for batch_slice in (slice(start, start + batch_size) for start in range(0, len(rows), batch_size)):
            yield Batch(rows.take(batch_slice), None if labels is None else labels[batch_slice])

    def _concatenate_splits(self) -> tuple[Rows, Array | None, Array]:
        splits = self.read_splits()
        values, labels = [split[0] for split in splits], [split[1] for split in splits]
        for rows, split_labels in splits:
            if not rows.ndim or not rows.size or rows.shape[1:] != values[0].shape[1:]:
                raise LusiError(
                    f"Rows cannot have the shape {' and '.join(str(array.shape) for array in values)}."
                )
            if split_labels is not None and split_labels.shape not in ((len(rows),), (len(rows), 1)):
                raise LusiError(
                    f"{len(rows):,} rows need one label each, and the labels have the shape "
                    f"{split_labels.shape}."
                )
        provided_labels = [split_labels.ravel() for split_labels in labels if split_labels is not None]
        is_test = np.arange(sum(map(len, values))) >= len(values[0])
        joined = _to_rows(np.concatenate(values) if len(values) > 1 else values[0])
        return (
            joined,
            np.concatenate(provided_labels) if len(provided_labels) == len(splits) else None,
            is_test,
        )


def _describe_rows(image_shape: ImageShape | None, columns: int) -> str:
    return describe_image_shape(image_shape) if image_shape else f"{columns:,} columns"


def match_model_columns(rows: Rows, model: Model) -> Rows:
    """Match unnamed `rows` to the columns of `model` by position."""
    if rows.image_shape and model.image_shape:
        rows = Rows.from_images(convert_channels(rows.pixels(), model.image_shape))
    if len(rows.columns) != len(model.columns):
        expected = _describe_rows(model.image_shape, len(model.columns))
        raise LusiError(
            f"The model takes {expected}, not {_describe_rows(rows.image_shape, len(rows.columns))}."
        )
    if model.image_shape and rows.columns == make_numbered_columns("x", len(model.columns)):
        return attrs.evolve(rows, columns=model.columns)
    return rows


def _to_rows(values: Array) -> Rows:
    kinds = "biuf" if values.ndim > 2 else "biufUS"
    if values.dtype.kind not in kinds or values.ndim > 4 or values.shape[3:] not in ((), (1,), (3,)):
        raise LusiError(
            f"Rows must be a table or images, with any colour last, not {values.dtype} {values.shape}."
        )
    if values.ndim < 3:
        return parse_array(values.reshape(len(values), -1))
    validate_image_shape(values.shape[1:])
    images = drop_redundant_channels(values)
    return attrs.evolve(parse_array(images.reshape(len(images), -1)), image_shape=images.shape[1:])


def _normalise_classes(classes: Array) -> Array:
    """Convert integer floats to integers, and bytes to strings."""
    if classes.dtype.kind == "f" and (classes == np.round(classes)).all():
        return classes.astype(np.int64)
    return np.char.decode(classes, errors="replace") if classes.dtype.kind == "S" else classes


@attrs.frozen
class Digits(ArraySource):
    """The 1,797 handwritten digits of 8 × 8 pixels that come with scikit-learn."""

    def read_splits(self) -> Sequence[ArraySplit]:
        # Importing scikit-learn would take longer than a small fit.
        package: Any = importlib.util.find_spec("sklearn")
        path = Path(package.origin).with_name("datasets") / "data" / "digits.csv.gz"
        table = np.loadtxt(path, np.uint8, delimiter=",")
        return [(table[:, :-1].reshape(-1, 8, 8), table[:, -1].astype(np.int64))]


@attrs.frozen
class Npz(ArraySource):
    """NumPy arrays named X and y, or X_train, y_train, X_test and y_test. A 3-d or 4-d X holds images.

    The names may also be data or images, and target or labels. A .npy file holds rows and no labels.
    """

    training_only_parameters: ClassVar[tuple[str, ...]] = ("classes", "label_kind")

    path: Path = key(doc="The .npz file.")
    rows: str | None = key(None, doc="The array of rows, if it has another name.")
    labels: str | None = key(None, doc="The array of labels, if it has another name.")
    label_kind: Literal["number", "category"] | None = key(
        None,
        kw_only=True,
        doc="number for regression, category for classification. Default: inferred from the labels.",
    )

    def is_regression_target(self, labels: Array) -> bool:
        if self.label_kind == "number" and (self.classes or labels.dtype.kind not in "biuf"):
            raise LusiError(f"The labels of {self.path} are classes, so `label_kind` cannot be number.")
        return self.label_kind == "number" if self.label_kind else super().is_regression_target(labels)

    def read_splits(self) -> Sequence[ArraySplit]:
        check_file(self.path)
        with wrap_read_errors(self.path, ValueError, RuntimeError, SyntaxError, TokenError, MemoryError):
            if self.path.suffix.lower() == ".npy":
                return [(np.load(self.path, mmap_mode="r"), None)]
            check_archive(self.path, bytes_per_byte=2)
            with np.load(self.path) as file:
                splits = [
                    (np.asarray(file[rows]), labels and np.asarray(file[labels]))
                    for rows, labels in self._find_array_pairs(file.files)
                ]
        return splits

    def _find_array_pairs(self, names: list[str]) -> list[tuple[str, Any]]:
        def find_array(requested: str | None, default_names: str, split: str) -> str | None:
            if requested is not None and requested not in names:
                raise LusiError(f"{self.path} has no array {requested!r}. {suggest_choice(requested, names)}")
            pattern = f"({default_names})_?{split}|{split}_?({default_names})"
            return requested or next((name for name in names if re.fullmatch(pattern, name.lower())), None)

        for splits in ([""], ["train", "test"]):
            pairs = [
                (
                    find_array(self.rows, _ROW_ARRAY_NAMES, split),
                    find_array(self.labels, _LABEL_ARRAY_NAMES, split),
                )
                for split in splits
            ]
            if matches := [(rows, labels) for rows, labels in pairs if rows]:
                return matches
        raise LusiError(f"{self.path} holds {', '.join(names[:20])}. Set `rows` and `labels` to two of them.")


@attrs.frozen
class Idx(ArraySource):
    """Images in the IDX format of MNIST, optionally compressed.

    The label file is located in the same directory: train-labels-idx1-ubyte for train-images-idx3-ubyte.
    """

    path: Path = key(doc="The images.")
    labels: Path | None = key(None, doc="Their labels, if the file has another name.")
    test: Path | None = key(None, doc="The images of the official test set.")
    test_labels: Path | None = key(None, doc="Their labels, if the file has another name.")

    def __attrs_post_init__(self) -> None:
        # Setting the parameters makes these files visible to the cache and to the overwrite check.
        for images, name in ((self.path, "labels"), (self.test, "test_labels")):
            if images is not None and getattr(self, name) is None:
                sibling = images.with_name(re.sub(r"images([-.])idx3", r"labels\1idx1", images.name))
                object.__setattr__(self, name, sibling if sibling != images and sibling.exists() else None)

    def read_splits(self) -> Sequence[ArraySplit]:
        pairs = ((self.path, self.labels), (self.test, self.test_labels))
        return [
            (_read_idx(images), _read_idx(labels) if labels else None) for images, labels in pairs if images
        ]


def _read_idx(path: Path) -> Array:
    check_file(path)
    with open_decompressed(path) as stream:
        magic = stream.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2:3] not in _IDX_DTYPES or not 0 < magic[3] < 5:
            raise LusiError(f"{path} is not an IDX file.")
        dtype = np.dtype(_IDX_DTYPES[magic[2:3]])
        shape = [int.from_bytes(stream.read(4)) for _ in range(magic[3])]
        limits.check_count("pixels in an image", math.prod(shape[1:3]), limits.IMAGE_PIXELS)
        size = math.prod(shape) * dtype.itemsize
        check_decompressed_size(path, size)
        limits.check_memory(f"Reading {path}", 2 * size, "Use fewer images.")
        content = stream.read(size + 1)
    if len(content) != size:
        raise LusiError(f"{path} is damaged: it does not hold the {size:,} bytes that its header states.")
    return np.frombuffer(content, dtype).astype(dtype.newbyteorder("=")).reshape(shape)
