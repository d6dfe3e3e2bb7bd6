"""V-matrices that sum over the weighted points of a universum: the paper's (11.2), and a Gaussian variant."""

from collections.abc import Callable, Iterable

import attrs
import numpy as np

from lusi_engine import Array, LusiError, Rows, key, limits, tunable
from lusi_engine.cache import call_memoised
from lusi_engine.kinds import Data, Pairs, Sample, V, VMatrix
from lusi_engine.linalg import gram, make_slices, map_lazily, map_parallel, root, typical

_MAX_EXPONENT = 150

_WORD_DTYPE = np.dtype("<u8")
_TILE_ROWS = 2048  # Rows whose bit sets are built together: a multiple of 64.
_UNPACKED_BLOCK_POINTS = 512  # Bit sets that are converted to floats at a time.

_GAUSSIAN_BLOCK_POINTS = 512


@attrs.frozen(eq=False)
class EmpiricalMeasure:
    """Points in feature space, with weights that sum to 1."""

    points: Array
    weights: Array

    def subsample_points(self, max_points: int) -> EmpiricalMeasure:
        """Return at most `max_points` points, by systematic sampling along a projection.

        The input order has no effect.
        """
        if len(self.points) <= max_points:
            return self
        direction = np.random.default_rng(0).normal(size=self.points.shape[1])
        order = np.argsort(np.einsum("ij,j->i", self.points, direction), kind="stable")
        # An irrational offset keeps the quantiles off the boundaries between points, where rounding would
        # decide.
        quantiles = (np.arange(max_points) + 2**-0.5) / max_points
        selected, selection_counts = np.unique(
            np.searchsorted(np.cumsum(self.weights[order]), quantiles), return_counts=True
        )
        return EmpiricalMeasure(self.points[order[selected]], selection_counts / max_points)


@attrs.frozen
class OverUniversum(V):
    """Base class of V-matrices that sum over the training, unlabelled and any additional rows."""

    universum: Data | None = key(
        None, kw_only=True, doc="A data node whose rows are added to the universum. Its labels are not read."
    )
    only_given: bool = key(
        False,
        kw_only=True,
        doc="Sum only over the rows of `universum` or, if that is unset, only over the unlabelled rows.",
    )

    def build_measure(self, sample: Sample) -> EmpiricalMeasure:
        """Return the universum. A training row has its sample weight, and any other row has weight 1."""
        provided = None if self.universum is None else call_memoised(_load_universum_rows, self.universum)
        unlabelled = None if self.only_given and provided is not None else sample.unlabelled
        parts = [] if self.only_given else [(sample.features.values, sample.weights)]
        for rows in (unlabelled, provided):
            if rows is not None and len(rows):
                try:
                    parts.append((sample.embed(rows).values, np.ones(len(rows))))
                except LusiError as error:
                    raise LusiError(f"The universum of {self.describe()} cannot be used. {error}") from None
        if not parts:
            raise LusiError(
                f"{self.describe()} has only_given = true, but there are no universum or unlabelled rows. "
                "Set `universum` to a data node, or unset `only_given`."
            )
        points, weights = (np.concatenate(part, dtype=np.float64) for part in zip(*parts, strict=True))
        return EmpiricalMeasure(points, weights / weights.sum())

    def check_memory(self, row_count: int, column_count: float = np.inf) -> None:
        """Raise `LusiError` if the factor exceeds the memory budget.

        Making a wide factor square needs two square matrices.
        """
        limits.check_memory(
            f"{self.describe()} on {row_count:,} rows",
            8 * row_count * (column_count if column_count <= row_count else 2 * row_count),
            "Use solver.nystrom, which uses a low-rank V, or fewer rows.",
        )

    def build_factor(self, blocks: Iterable[Array], row_count: int, column_count: int) -> Array:
        """Return G from `blocks` of its columns, or a square factor of the same GGᵀ if G is wider."""
        self.check_memory(row_count, column_count)
        result, start = np.zeros((row_count, min(row_count, column_count))), 0
        for block in blocks:
            if column_count > row_count:
                gram(block, onto=result)
            else:
                result[:, start : start + block.shape[1]] = block
                start += block.shape[1]
        return root(result) if column_count > row_count else result


def _load_universum_rows(data: Data) -> Rows:
    return data.load_rows()


def compute_decay(exponents: Array) -> Array:
    """Return exp(−exponents) in place, with 0 where products would be subnormal, which slows BLAS."""
    exponents[exponents > _MAX_EXPONENT] = np.inf
    return np.exp(np.negative(exponents, out=exponents), out=exponents)


@attrs.frozen
class Universum(OverUniversum):
    """The paper's V-matrix (11.2): the fraction of the universum that is ≥ both rows in every feature.

    V = GGᵀ/L, where G[i, t] = 1 if point t of the L universum points is ≥ row i in every feature. The
    universum is the training rows, the data set's unlabelled rows, and the rows of `universum`. With more
    than about ten features, few points are above any row but themselves, so V is nearly diagonal. v.additive
    and v.gaussian do not collapse in this way.
    """

    def matrix(self, sample: Sample) -> VMatrix:
        rows, measure = sample.features.values, self.build_measure(sample)
        limits.check_memory(
            f"{self.describe()} on {len(rows):,} rows and {len(measure.points):,} points",
            len(rows) * len(measure.points) / 2,
            "Use a smaller universum, or v.additive.",
        )
        bit_sets = _find_dominated_rows(rows, measure.points)
        sizes = np.bitwise_count(bit_sets).sum(axis=1)
        diagonal = np.zeros(len(rows))
        np.add.at(diagonal, _find_singleton_rows(bit_sets[sizes == 1]), measure.weights[sizes == 1])
        bit_sets, weights = _merge_equal_sets(bit_sets[sizes > 1], measure.weights[sizes > 1])
        blocks = (
            _unpack_factor_columns(bit_sets[set_slice], weights[set_slice], len(rows))
            for set_slice in make_slices(len(bit_sets), _UNPACKED_BLOCK_POINTS)
        )
        return VMatrix(diagonal, self.build_factor(blocks, len(rows), len(bit_sets)))

    def low_rank(self, sample: Sample, rank: int) -> Callable[[Array], Array]:
        return StepFactor(self.build_measure(sample).subsample_points(rank))


@attrs.frozen(eq=False)
class StepFactor:
    """Maps features to their rows of G: a step function at each point of `measure`."""

    measure: EmpiricalMeasure

    def __call__(self, features: Array) -> Array:
        return _unpack_factor_columns(
            _find_dominated_rows(features, self.measure.points), self.measure.weights, len(features)
        )


def _find_dominated_rows(rows: Array, points: Array) -> Array:
    """Return for each of `points` the bit set of the `rows` that are ≤ it in every column."""
    bit_sets = np.empty((len(points), -(-len(rows) // 64)), _WORD_DTYPE)

    def fill_tile(start: int) -> None:
        bit_sets[:, start // 64 : (start + _TILE_ROWS) // 64] = _find_dominated_in_tile(
            rows[start : start + _TILE_ROWS], points
        )

    map_parallel(fill_tile, range(0, len(rows), _TILE_ROWS))
    return bit_sets


def _find_dominated_in_tile(rows: Array, points: Array) -> Array:
    """Intersect over the columns: in one column, the rows below a point are a prefix of the sorted rows."""
    index = np.arange(len(rows))
    singletons = np.zeros((len(rows), -(-len(rows) // 64)), _WORD_DTYPE)
    singletons[index, index // 64] = np.uint64(1) << (index % 64).astype(_WORD_DTYPE)
    bit_sets = np.tile(np.bitwise_or.reduce(singletons), (len(points), 1))
    prefixes = np.zeros((len(rows) + 1, singletons.shape[1]), _WORD_DTYPE)
    active_points = np.arange(len(points))
    for column, values in enumerate(rows.T):
        order = np.argsort(values)
        np.bitwise_or.accumulate(singletons[order], out=prefixes[1:])
        below = prefixes[np.searchsorted(values[order], points[active_points, column], side="right")]
        below &= bit_sets[active_points]
        bit_sets[active_points] = below
        active_points = active_points[below.any(axis=1)]
    return bit_sets


def _find_singleton_rows(bit_sets: Array) -> Array:
    """Return the row index in each of `bit_sets`, which have exactly one member."""
    set_indices, words = np.nonzero(bit_sets)
    return 64 * words + np.bitwise_count(bit_sets[set_indices, words] - np.uint64(1))


def _merge_equal_sets(bit_sets: Array, weights: Array) -> tuple[Array, Array]:
    """Return the distinct bit sets, and the total weight of each."""
    byte_strings = bit_sets.view(f"V{bit_sets.shape[1] * bit_sets.itemsize}").ravel()
    _, first, inverse = np.unique(byte_strings, return_index=True, return_inverse=True)
    return bit_sets[first], np.bincount(inverse, weights)


def _unpack_factor_columns(bit_sets: Array, weights: Array, row_count: int) -> Array:
    """Return the columns of G/√L."""
    bits = np.unpackbits(bit_sets.view(np.uint8), axis=1, count=row_count, bitorder="little")
    return np.multiply(bits.T, np.sqrt(weights), order="C")


@attrs.frozen
class Gaussian(OverUniversum):
    """V = GGᵀ/L with G[i, t] = exp(−‖xᵢ − xₜ‖²/2σ²), over the L points of the universum.

    It penalises the sum of the residuals around each point, whereas the paper's V penalises their sum below
    it. It does not depend on the signs of the features, and remains useful with many features.
    """

    sigma: float = tunable(
        1 / 32,
        1 / 4,
        1,
        unit=lambda pairs: typical(pairs.euclidean),
        above=0,
        doc="The bandwidth σ, in the units of the features.",
    )

    def matrix(self, sample: Sample) -> VMatrix:
        rows, measure = sample.features.values, self.build_measure(sample)

        def compute_columns(point_slice: slice) -> Array:
            return GaussianFactor(
                EmpiricalMeasure(measure.points[point_slice], measure.weights[point_slice]), self.sigma
            )(rows)

        point_count = len(measure.points)
        blocks = map_lazily(compute_columns, make_slices(point_count, _GAUSSIAN_BLOCK_POINTS))
        return VMatrix(np.zeros(len(rows)), self.build_factor(blocks, len(rows), point_count))

    def low_rank(self, sample: Sample, rank: int) -> Callable[[Array], Array]:
        return GaussianFactor(self.build_measure(sample).subsample_points(rank), self.sigma)


@attrs.frozen(eq=False)
class GaussianFactor:
    """Maps features to their rows of G: a Gaussian centred at each point of `measure`."""

    measure: EmpiricalMeasure
    sigma: float

    def __call__(self, features: Array) -> Array:
        origin = np.median(self.measure.points, axis=0)
        squared = Pairs(features - origin, self.measure.points - origin, ()).squared
        values = compute_decay(squared / (2 * self.sigma**2))
        values *= np.sqrt(self.measure.weights)
        return values
