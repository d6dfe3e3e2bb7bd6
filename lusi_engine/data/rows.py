"""Feature matrices with named, typed columns: tables, images and sparse matrices.

An image shape is (height, width) for greyscale and (height, width, 3) for RGB. A sparse matrix is stored as
one column, in which the non-zero entries of each row are packed into a string. Sparse rows can therefore be
selected, merged and stacked like any others, and are never densified.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, Literal

import attrs
import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import csr_array

from lusi_engine import limits
from lusi_engine.data.levels import format_number_level, match_levels
from lusi_engine.errors import LusiError, UnknownColumnError, suggest_choice

ImageShape = tuple[int, ...]

_LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_COLOUR_TOLERANCE = 0.01  # A fraction of the pixel range. Compression artefacts in grey images are smaller.

Array = NDArray[Any]

SECONDS_PER_DAY = 86_400

SPARSE_COLUMN_NAME = "sparse matrix"

_SPARSE_ENTRY_DTYPE = np.dtype([("column", "<i4"), ("value", "<f8")])
_MAX_SPARSE_COLUMNS = 2**31 - 1


def validate_image_shape(shape: Any) -> ImageShape:
    """Validate a user's image `shape` and return it as a tuple. One channel means greyscale."""
    has_integer_sides = np.ndim(shape) == 1 and all(
        isinstance(side, int | np.integer) and side > 0 for side in shape
    )
    if not has_integer_sides or len(shape) < 2 or tuple(shape[2:]) not in ((), (1,), (3,)):
        raise LusiError(f"The shape of an image must be (height, width) or (height, width, 3), not {shape}.")
    height, width, *channels = map(int, shape)
    limits.check_count("pixels in an image", height * width, limits.IMAGE_PIXELS)
    return (height, width, 3) if channels == [3] else (height, width)


def describe_image_shape(shape: ImageShape) -> str:
    return f"{'colour ' * (len(shape) == 3)}images of {shape[0]} × {shape[1]} pixels"


def has_colour(images: NDArray[Any]) -> bool:
    """Return whether the channels of `images` differ. Greyscale is often stored as three equal channels."""
    if images.shape[3:] != (3,) or not images.size:
        return False
    tolerance = _COLOUR_TOLERANCE * (float(images.max()) - float(images.min()))
    channel_differences = (
        np.diff(images[start : start + 64].astype(np.float64)) for start in range(0, len(images), 64)
    )
    return not all((np.abs(difference) <= tolerance).all() for difference in channel_differences)


def drop_redundant_channels(images: NDArray[Any]) -> NDArray[Any]:
    return images if has_colour(images) else convert_channels(images, images.shape[1:3])


def to_greyscale(images: NDArray[Any]) -> NDArray[Any]:
    """Return `images` as (count, height, width), in the same units."""
    return images @ _LUMINANCE_WEIGHTS if images.shape[3:] == (3,) else images.reshape(images.shape[:3])


def convert_channels(images: NDArray[Any], shape: ImageShape) -> NDArray[Any]:
    """Convert `images` to the greyscale or colour `shape`, preserving an integer dtype."""
    actual_shape = validate_image_shape(images.shape[1:])
    if actual_shape[:2] != shape[:2]:
        raise LusiError(
            f"The model takes {describe_image_shape(shape)}, not {describe_image_shape(actual_shape)}."
        )
    if actual_shape == shape:
        return images.reshape(len(images), *shape)
    grey = to_greyscale(images)
    if len(shape) == 3:
        return np.repeat(grey[..., None], 3, axis=3)
    return grey if images.dtype.kind == "f" else grey.round().astype(images.dtype)


@attrs.frozen
class Column:
    """The name and type of one column of `Rows`.

    Attributes
    ----------
    name : str
        The column name.
    kind : {"number", "category", "date", "text", "sparse", "indicator"}
        The column type. A number is stored unchanged, a date as seconds since 1970, and a category as its
        index in `levels`. Free text, or a packed row of a sparse matrix, is stored as its index in `texts`.
        Encoding produces 0/1 indicators.
    levels : tuple of str
        The categories.
    source : str
        For a derived feature, the name of the input column, if it differs.
    identifier : bool
        For an excluded column, whether it identifies a row or the row's group.
    texts : tuple of str
        The strings of the current rows only. No model saves them.
    sparse_column_count : int
        The number of columns of a sparse matrix.
    """

    name: str
    kind: Literal["number", "category", "date", "text", "sparse", "indicator"] = "number"
    levels: tuple[str, ...] = ()
    source: str = ""
    identifier: bool = False
    texts: tuple[str, ...] = attrs.field(default=(), eq=False, repr=False, metadata={"saved": False})
    sparse_column_count: int = attrs.field(default=1, repr=False)

    @property
    def is_coded(self) -> bool:
        """Whether the values are indices of strings, and not quantities."""
        return self.kind == "category" or self.has_texts

    @property
    def has_texts(self) -> bool:
        return self.kind in ("text", "sparse")


@lru_cache(maxsize=32)
def make_numbered_columns(prefix: str, count: int) -> tuple[Column, ...]:
    return tuple(Column(f"{prefix}{index}") for index in range(count))


@attrs.frozen(eq=False)
class Rows:
    """A feature matrix with named, typed columns.

    Parameters
    ----------
    values : ndarray of shape (row_count, column_count)
        The matrix, of any real dtype. NaN is a missing value. An image is a flattened row.
    columns : tuple of Column, optional
        One per column of `values`. By default, numeric columns named x0, x1, ...
    image_shape : tuple of int, optional
        (height, width) or (height, width, 3), if the rows are images.

    Examples
    --------
    >>> rows = Rows(np.array([[1.0, 2.0], [3.0, 4.0]]))
    >>> rows["x1"].tolist()
    [2.0, 4.0]
    """

    values: Array
    columns: tuple[Column, ...] = attrs.field()
    image_shape: ImageShape | None = None

    @columns.default
    def _make_default_columns(self) -> tuple[Column, ...]:
        limits.check_count("columns", self.values.shape[1], limits.COLUMNS)
        return make_numbered_columns("x", self.values.shape[1])

    @classmethod
    def from_images(cls, images: Array) -> Rows:
        """Create rows from `images` of shape (count, height, width) or (count, height, width, 3)."""
        shape = validate_image_shape(images.shape[1:])
        return cls(images.reshape(len(images), math.prod(shape)), image_shape=shape)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, name: str) -> Array:
        """Return the column `name`: floats, or strings for categories and text ("" if missing)."""
        index = self.get_column_index(name)
        values, column = self.values[:, index], self.columns[index]
        if not column.is_coded:
            return values.astype(np.float64)
        texts = column.levels or column.texts
        codes = np.where(values < len(texts), values, len(texts)).astype(np.intp)
        return np.array([*texts, ""], dtype=object)[codes]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def sum_by_category(self, column_index: int, values: Array) -> dict[str, float]:
        """Return the sum of `values` over the rows of each category of a categorical column."""
        levels = self.columns[column_index].levels
        codes = np.nan_to_num(self.values[:, column_index], nan=len(levels)).astype(np.intp)
        return dict(zip(levels, np.bincount(codes, values, len(levels)).tolist(), strict=False))

    def get_column_index(self, name: str) -> int:
        if name not in self._index_by_name:
            raise UnknownColumnError(f"There is no column {name!r}. {suggest_choice(name, self.names)}", name)
        return self._index_by_name[name]

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        """The index of the first column with each name."""
        return {column.name: index for index, column in reversed(list(enumerate(self.columns)))}

    def images(self) -> Array:
        """Return the rows as greyscale images.

        Returns
        -------
        ndarray of shape (row_count, height, width)
        """
        return to_greyscale(self.pixels())

    def pixels(self) -> Array:
        """Return the rows as images, in colour if they have it.

        Returns
        -------
        ndarray of shape (row_count, height, width) or (row_count, height, width, 3)
        """
        if self.image_shape is None:
            raise LusiError(
                "This step needs images, and the rows are a table. "
                "Give the image shape, and put image steps before those that make features."
            )
        return self.values.reshape(len(self), *self.image_shape)

    def take(self, selection: Array | slice) -> Rows:
        """Return the rows at `selection`: indices, a boolean mask or a slice."""
        return Rows(self.values[selection], self.columns, self.image_shape)

    def conform_to(self, columns: tuple[Column, ...]) -> Rows:
        """Return these rows with `columns`, matching names and equivalent levels.

        Unseen levels are appended.
        """
        if self.columns is columns or self.columns == columns:
            return self
        if (shape := self.image_shape) and len(self.columns) in (3 * len(columns), len(columns) / 3):
            # Converts between colour and greyscale.
            other_shape = shape[:2] if len(shape) == 3 else (*shape, 3)
            if math.prod(other_shape) == len(columns):
                return Rows(
                    convert_channels(self.pixels(), other_shape).reshape(len(self), len(columns)),
                    columns,
                    other_shape,
                )
        index_by_name = {name: index for index, name in enumerate(self.names)}
        if missing := [column.name for column in columns if column.name not in index_by_name]:
            displayed = ", ".join(map(repr, missing[:10])) + (", ..." if len(missing) > 10 else "")
            raise LusiError(f"The rows lack {len(missing)} of the training columns: {displayed}.")
        values = self.values[:, [index_by_name[column.name] for column in columns]].astype(
            np.float64, copy=False
        )
        conformed = list(columns)
        for index, expected in enumerate(columns):
            if (actual := self.columns[index_by_name[expected.name]]) != expected or actual.has_texts:
                values[:, index], conformed[index] = _convert_column(values[:, index], actual, expected)
        return Rows(values, tuple(conformed), self.image_shape)


def stack_rows(parts: Sequence[Rows]) -> Rows:
    """Concatenate the rows of `parts`, conformed to the columns of the first."""
    columns, matrices = parts[0].columns, []
    for part in parts:
        conformed = part.conform_to(columns)
        columns = conformed.columns
        matrices.append(conformed.values)
    values, joined = np.concatenate(matrices), list(columns)
    for index, column in enumerate(columns):
        if column.has_texts:  # Each part has separate `texts`.
            codes: dict[str, float] = {}
            texts = (text for part in parts for text in part.conform_to((column,))[column.name])
            values[:, index] = [codes.setdefault(text, len(codes)) if text else np.nan for text in texts]
            joined[index] = attrs.evolve(column, texts=tuple(codes))
    return Rows(values, tuple(joined), parts[0].image_shape)


def find_column_indices(columns: Sequence[Column], names: Iterable[str]) -> list[int]:
    """Return the indices of the columns that have one of `names`, or were derived from a column that has."""
    available = dict.fromkeys(name for column in columns for name in (column.source, column.name) if name)
    requested = set(names)
    for name in sorted(requested - available.keys()):
        raise UnknownColumnError(f"There is no column {name!r}. {suggest_choice(name, available)}", name)
    return [index for index, column in enumerate(columns) if {column.name, column.source} & requested]


def strip_texts(columns: tuple[Column, ...]) -> tuple[Column, ...]:
    """Return `columns` without their `texts`, for a model to store."""
    if not any(column.texts for column in columns):
        return columns
    return tuple(attrs.evolve(column, texts=()) for column in columns)


def find_single_column(columns: Sequence[Column], name: str | None, kind: str, caller: str) -> str:
    """Return `name` if that column has type `kind` or, if `name` is None, the only column of that type."""
    names = [column.name for column in columns if column.kind == kind]
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    if name is None and names:
        raise LusiError(f"{caller} takes one column. Set `column` to one of {', '.join(map(repr, names))}.")
    if name is not None:
        find_column_indices(columns, [name])
    if kind == "sparse":
        raise LusiError(
            f"{caller} takes a sparse matrix, as given to an estimator, and the rows are not one."
        )
    problem = "the rows have none" if name is None else f"{name!r} is not one"
    raise LusiError(f"{caller} takes a column of {kind}, and {problem}. `kinds` sets the kind of a column.")


def _convert_column(values: Array, actual: Column, expected: Column) -> tuple[Array, Column]:
    """Re-encode `values` from the column `actual` to `expected`. Return them with the resulting column."""
    if _has_only_appended_levels(actual, expected):
        return values, attrs.evolve(expected, levels=actual.levels)
    is_observed = ~np.isnan(values)
    distinct, inverse = np.unique(values[is_observed], return_inverse=True)
    if actual.is_coded and expected.has_texts:
        return values, attrs.evolve(expected, texts=actual.levels or actual.texts)
    if actual.is_coded:
        texts = [(actual.levels or actual.texts)[int(code)] for code in distinct]
    elif expected.kind == "category" and actual.kind == "date":
        texts = [str(np.datetime64(int(value), "s")) for value in distinct]
    elif expected.kind == "category":
        texts = [format_number_level(value) for value in distinct]
    elif actual.kind == expected.kind or not is_observed.any():
        return values, expected
    else:
        raise LusiError(
            f"Column {expected.name!r} held {expected.kind}s in training, and now {actual.kind}s."
        )
    if expected.kind == "category":
        codes = {level: code for code, level in enumerate(expected.levels)}
        matches = zip(texts, match_levels(texts, expected.levels), strict=True)
        converted = [
            float(codes.setdefault(text, len(codes)) if code < 0 else code) for text, code in matches
        ]
        expected = attrs.evolve(expected, levels=tuple(codes))
    else:
        converted = [_parse_cell(text, expected) for text in texts]
    values[is_observed] = np.array(converted)[inverse]
    return values, expected


def _has_only_appended_levels(actual: Column, expected: Column) -> bool:
    """Return whether `actual` is `expected` with unseen levels appended, as a reader produces."""
    leading, added = actual.levels[: len(expected.levels)], actual.levels[len(expected.levels) :]
    same = actual.kind == expected.kind == "category" and leading == expected.levels
    return same and max(match_levels(added, leading), default=-1) < 0


def _parse_cell(text: str, column: Column) -> float:
    try:
        if column.kind == "date":
            return float(np.datetime64(text, "ms").astype(np.int64)) / 1000
        if np.isinf(number := float(text)):
            raise ValueError(text)
        return number
    except ValueError:
        raise LusiError(
            f"Column {column.name!r} held {column.kind}s in training, and now {text!r}."
        ) from None


def pack_sparse_rows(values: Any) -> Rows:
    """Return the scipy sparse matrix or array `values` as `Rows` with one packed column."""
    limits.check_count("columns in a sparse matrix", values.shape[1], _MAX_SPARSE_COLUMNS)
    matrix = csr_array(values, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if not np.isfinite(matrix.data).all():
        raise LusiError("A sparse matrix cannot hold NaN or infinity. Replace them with numbers.")
    entries = np.empty(matrix.nnz, _SPARSE_ENTRY_DTYPE)
    entries["column"], entries["value"] = matrix.indices, matrix.data
    buffer, offsets = entries.tobytes().decode("latin-1"), matrix.indptr.astype(np.int64) * entries.itemsize
    packed = [buffer[start:stop] for start, stop in pairwise(offsets.tolist())]
    code_by_text = {text: code for code, text in enumerate(sorted(set(packed)))}
    texts, codes = code_by_text.keys(), np.array([code_by_text[text] for text in packed])
    column = Column(SPARSE_COLUMN_NAME, "sparse", texts=tuple(texts), sparse_column_count=matrix.shape[1])
    return Rows(codes.astype(np.float64)[:, None], (column,))


def unpack_sparse_rows(texts: Iterable[str]) -> Any:
    """Convert `rows[SPARSE_COLUMN_NAME]` to a CSR matrix with the maximum number of columns."""
    parts = list(texts)
    entries = np.frombuffer("".join(parts).encode("latin-1"), _SPARSE_ENTRY_DTYPE)
    starts = np.cumsum([0, *map(len, parts)]) // _SPARSE_ENTRY_DTYPE.itemsize
    return csr_array(
        (entries["value"].copy(), entries["column"].copy(), starts), (len(parts), _MAX_SPARSE_COLUMNS)
    )
