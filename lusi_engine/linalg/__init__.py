"""Tiled, parallel linear algebra on numpy or PyTorch."""

from lusi_engine.linalg.backend import Backend
from lusi_engine.linalg.devices import get_backend
from lusi_engine.linalg.matrices import (
    Cholesky,
    NotPositiveDefinite,
    Triangle,
    basis,
    gram,
    normalise_columns,
    product,
    root,
    solve_refined,
    solve_ridge,
)
from lusi_engine.linalg.pairs import Pairs, typical
from lusi_engine.threads import limit_blas_threads, make_slices, map_lazily, map_parallel
lazy from lusi_engine.linalg.devices import get_array_backend
lazy from lusi_engine.linalg.torch_backend import TorchBackend

__all__ = [
    "Backend",
    "Cholesky",
    "NotPositiveDefinite",
    "Pairs",
    "TorchBackend",
    "Triangle",
    "basis",
    "get_array_backend",
    "get_backend",
    "gram",
    "limit_blas_threads",
    "make_slices",
    "map_lazily",
    "map_parallel",
    "normalise_columns",
    "product",
    "root",
    "solve_refined",
    "solve_ridge",
    "typical",
]
