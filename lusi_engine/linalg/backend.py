"""The array operations that differ between numpy and PyTorch.

Every algorithm is written once in terms of them.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
lazy from scipy.spatial.distance import cdist

from lusi_engine import limits
from lusi_engine.data.rows import Array
from lusi_engine.linalg import blas


class Backend:
    """The numpy back end, on the CPU."""

    name = "cpu"
    xp: Any = np
    tile_rows = 256  # Rows per tile in a factorisation.
    block_entries = 2**18  # Entries per kernel block, which should fit in one core's cache.

    add_product = staticmethod(blas.add_product)
    add_gram = staticmethod(blas.add_gram)
    multiply_triangular = staticmethod(blas.multiply_triangular)
    divide_triangular = staticmethod(blas.divide_triangular)
    factorise_tile = staticmethod(blas.factorise_tile)

    def configure_device(self) -> AbstractContextManager[None]:
        """Return a context with full-precision products, in which out-of-memory errors are `LusiError`."""
        return nullcontext()

    def check_memory(self, description: str, required_bytes: float, hint: str) -> None:
        """Raise `LusiError` if `required_bytes` exceeds the device's memory."""
        limits.check_memory(description, required_bytes, hint)

    def to_device(self, values: Array, dtype: Any) -> Array:
        """Return a row-major array of this back end, which may share memory with `values`."""
        return np.ascontiguousarray(values, dtype)

    def to_numpy(self, values: Array) -> Array:
        """Return `values` as a numpy array."""
        return values

    def allocate_zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.zeros(shape, dtype)

    def allocate_empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.empty(shape, dtype)

    def add_diagonal(self, square: Array, values: Array | float) -> None:
        np.einsum("ii->i", square)[:] += values

    def compute_manhattan_distances(self, left: Array, right: Array) -> Array:
        return cdist(left, right, "cityblock").astype(left.dtype, copy=False)


NUMPY_BACKEND = Backend()
