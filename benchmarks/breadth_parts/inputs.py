"""Generated inputs, and the types that describe a timing plan."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

import attrs
import numpy as np
from scipy.sparse import csr_array

from lusi_engine import Array, Column, Dataset, LusiError, Rows
from lusi_engine.component import Component
from lusi_engine.data.rows import pack_sparse_rows, unpack_sparse_rows
from lusi_engine.fitting.features import fit_features
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.plugins.registry import get_installed_registry
from lusi_engine.testing import sample_images

SIZES = {"small": 0.1, "usual": 1.0, "tenfold": 10.0}
TABLES = ("tall", "wide", "classes", "categories")
ONE_SIZE = "fixed"  # The input of something that has no size.
IMAGES = ("images", "pixels", "colour")
TEXTS = ("texts", "words")
SPARSE = ("sparse tall", "sparse wide")


@attrs.frozen
class TimedPair:
    ours: Callable[[], object]
    peer_name: str  # Within a kind, peers of one name are timed once on each input.
    peer: Callable[[], object]
    warm_up: bool = True
    peer_input: str | None = None  # Inputs that differ only in our interface share one name for the peer.


Plan = dict[
    str, Callable[[float], TimedPair]
]  # For each input, the timed pair at a multiple of the base size.


@attrs.frozen
class InputSizes:
    """The base size of each input. The tall one has 10 columns and 2 classes."""

    rows: int
    columns: int = 200
    classes: int = 20
    levels: int = 20
    fixed_rows: int = 1000  # Of the inputs that grow in another direction.

    def generate_data(self, shape: str, factor: float) -> Dataset:
        def scale_count(count: int, min_count: int = 2) -> int:
            return max(min_count, round(count * factor))

        rows = scale_count(self.rows, 30)
        return {
            "images": partial(generate_images, rows, 28),
            "colour": partial(generate_images, rows, 28, colour=True),
            "pixels": partial(generate_images, 30, round(80 * factor**0.5)),
            "texts": partial(generate_texts, rows, 20),
            "words": partial(generate_texts, self.fixed_rows, scale_count(100)),
            "sparse tall": partial(generate_sparse_data, rows, 10_000),
            "sparse wide": partial(generate_sparse_data, self.fixed_rows, scale_count(100_000)),
            "tall": partial(generate_table, rows),
            "values": partial(generate_regression_data, rows),
            "groups": partial(generate_grouped_data, rows, 5),
            "group size": partial(
                generate_grouped_data, self.fixed_rows, scale_count(self.fixed_rows // 100)
            ),
            "wide": partial(generate_table, self.fixed_rows, columns=scale_count(self.columns, 10)),
            "classes": partial(generate_table, self.fixed_rows, classes=scale_count(self.classes)),
            "categories": partial(generate_table, self.fixed_rows, levels=scale_count(self.levels)),
        }[shape]()


def build_plan(
    pair: Callable[[str, Dataset], TimedPair], name: str, sizes: InputSizes, shapes: Iterable[str] = TABLES
) -> Plan:
    def make(shape: str, factor: float) -> TimedPair:
        return pair(name, sizes.generate_data(shape, factor))

    return {shape: partial(make, shape) for shape in shapes}


def make_skipped_plan(reason: str) -> Plan:
    def raise_skipped(factor: float) -> TimedPair:
        raise LusiError(f"Not timed: {reason}")

    return {ONE_SIZE: raise_skipped}


@lru_cache(16)
def generate_table(rows: int, columns: int = 10, classes: int = 2, levels: int = 0) -> Dataset:
    """Generate overlapping classes in columns x0, x1, ... With `levels`, columns from x4 are categorical."""
    random = np.random.default_rng(0)
    labels = random.permutation(np.arange(rows) % classes)
    values = random.normal(size=(rows, columns))
    values[:, :10] += 0.6 * random.normal(size=(classes, 10))[labels]
    layout = list(Rows(values).columns)
    for index in range(4, columns) if levels else ():
        values[:, index] = np.floor(values[:, index].argsort().argsort() * levels / rows)
        layout[index] = Column(f"x{index}", "category", tuple(f"v{code:04}" for code in range(levels)))
    return Dataset(Rows(values, tuple(layout)), labels, np.array([f"c{code:04}" for code in range(classes)]))


def generate_regression_data(rows: int) -> Dataset:
    x, noise = generate_table(rows).rows.values, np.random.default_rng(1).normal(size=rows)
    return Dataset.of_values(generate_table(rows).rows, np.exp(x[:, 0] / 2) + x[:, 1] * x[:, 2] + noise / 2)


def generate_grouped_data(rows: int, size: int) -> Dataset:
    return attrs.evolve(generate_table(rows), groups=np.arange(rows) // size)


@lru_cache(8)
def generate_images(count: int, side: int, colour: bool = False) -> Dataset:
    data = sample_images(count, (side, side))
    clean = np.repeat(data.rows.images()[..., None], 3, axis=3) if colour else data.rows.images()
    pixels = np.minimum(clean + np.random.default_rng(0).integers(0, 20, clean.shape), 255).astype(np.uint8)
    return attrs.evolve(data, rows=Rows.from_images(pixels))


def _generate_word_ranks(count: int, length: int, vocabulary: int) -> tuple[Array, Array]:
    """Return texts as Zipf-distributed word ranks, and labels. Each class favours different words."""
    random, labels = np.random.default_rng(0), generate_table(count).labels
    ranks = (vocabulary ** random.random((count, length))).astype(int) - 1
    return np.where(random.random(ranks.shape) < 3 / length, ranks % 50 * 2 + labels[:, None], ranks), labels


@lru_cache(8)
def generate_texts(count: int, length: int) -> Dataset:
    letters = np.random.default_rng(0).choice(list("etaoinshrdlu"), (20_000, 6))
    ranks, labels = _generate_word_ranks(count, length, len(letters))
    distinct, codes = np.unique(list(map(" ".join, letters.view("<U6")[ranks, 0])), return_inverse=True)
    column = Column("note", "text", texts=tuple(distinct.tolist()))
    return Dataset(Rows(codes[:, None] * 1.0, (column,)), labels, generate_table(count).classes)


@lru_cache(8)
def generate_sparse_data(count: int, width: int) -> Dataset:
    ranks, labels = _generate_word_ranks(count, 50, width)
    matrix = csr_array((np.ones(ranks.size), ranks.ravel(), 50 * np.arange(count + 1)), (count, width))
    return Dataset(pack_sparse_rows(matrix), labels, generate_table(count).classes)


def to_sparse_matrix(data: Dataset) -> csr_array:
    """Return the matrix that `generate_sparse_data` packed."""
    (column,) = data.rows.columns
    matrix = unpack_sparse_rows(data.rows[column.name])
    parts = matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return csr_array(parts, (len(data), column.sparse_column_count))


@lru_cache(16)
def encode_categories(data: Dataset) -> Dataset:
    """Return `data` with its categories one-hot encoded."""
    if not any(column.levels for column in data.rows.columns):
        return data
    return attrs.evolve(data, rows=fit_features([build_component("transform.encode")], data).rows)


def to_arrays(data: Dataset) -> tuple[Array, Array]:
    """Return X and y for a peer."""
    return encode_categories(data).rows.values, data.labels


RBF, LINEAR = {"use": "kernel.rbf", "delta": 0.05}, {"use": "kernel.linear"}
FIXED = {"use": "classifier.lusi", "kernel": RBF, "gamma": 0.3}
BOX = {"use": "predicate.box", "where": {"x0": [0, 1]}}

# Required parameters. Any other is timed with its defaults.
REQUIRED_PARAMETERS: dict[str, dict[str, Any]] = {
    "classifier.blend": {"members": [FIXED, FIXED | {"kernel": LINEAR}]},
    "classifier.boosting": {"rounds": 10},
    "classifier.finite_erm": {"predicates": [{"use": "predicate.groups"}]},
    "classifier.halving": {"predicates": [{"use": "predicate.groups"}]},
    "classifier.forest": {"trees": 30},
    "classifier.network": {"epochs": 5},
    "classifier.sklearn": {"estimator": "sklearn.svm.SVC"},
    "kernel.on_columns": {"kernel": RBF, "columns": ["x0", "x2"]},
    "kernel.product": {"kernels": [RBF, LINEAR]},
    "kernel.sum": {"kernels": [RBF, LINEAR]},
    "predicate.ball": {"centre": {"x0": 0, "x1": 1}, "radius": 1},
    "predicate.box": BOX,
    "predicate.column": {"name": "x9"},
    "predicate.select": {"pool": [{"use": "predicate.groups"}], "classifier": FIXED},
    "split.grouped": {"column": "x9"},
    "split.time": {"column": "x0"},
    "transform.combine": {"parts": [{"use": "transform.gradients"}, {"use": "transform.intensities"}]},
    "transform.sklearn": {"estimator": "sklearn.preprocessing.StandardScaler"},
    "transform.join": {"chains": [[{"use": "transform.scale"}]] * 2},
}


def build_component(name: str, **parameters: Any) -> Any:
    return ComponentBuilder(get_installed_registry()).build(
        {"use": name, **REQUIRED_PARAMETERS.get(name, {}), **parameters}, Component
    )


def is_for_images(name: str) -> bool:
    return ".images." in get_installed_registry().load_class(name).__module__
