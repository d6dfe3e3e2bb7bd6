"""In-place BLAS and LAPACK calls on views of row-major matrices, with the GIL released.

scipy's Python wrappers copy a view and hold the GIL, so this module calls the function pointers that scipy
exports for Cython. Fortran reads a row-major matrix as its transpose: a lower triangle here is an upper
triangle there.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
lazy import scipy
lazy from scipy.linalg import cython_blas, cython_lapack

from lusi_engine.data.rows import Array

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_PREFIX_AND_CTYPE: dict[str, tuple[str, Any]] = {"f": ("s", ctypes.c_float), "d": ("d", ctypes.c_double)}


@cache
def _load_routine(name: str) -> Any:
    capsule = vars(cython_blas)["__pyx_capi__"].get(name) or vars(cython_lapack)["__pyx_capi__"][name]
    return ctypes.CFUNCTYPE(None)(_get_capsule_pointer(capsule, _get_capsule_name(capsule)))


@cache
def _get_integer_type() -> Any:
    """Return the C integer type of the routines, which has 64 bits in some builds of scipy."""
    build = scipy.show_config(mode="dicts")["Build Dependencies"]["blas"]
    return ctypes.c_int64 if build.get("cython blas ilp64") else ctypes.c_int


def _call_routine(name: str, output: Array, *arguments: Any) -> None:
    """Call a routine, with scalars by reference and each matrix as its address and leading dimension."""
    (prefix, real_type), integer_type = _PREFIX_AND_CTYPE[output.dtype.char], _get_integer_type()
    c_arguments: list[Any] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            (rows, columns), item_size = argument.shape, argument.itemsize
            stride = argument.strides[0] // item_size if rows > 1 else columns
            if (
                argument.dtype != output.dtype
                or stride < columns
                or (columns > 1 and argument.strides[1] != item_size)
            ):
                raise TypeError("BLAS requires row-major matrices of one dtype.")
            c_arguments += [ctypes.c_void_p(argument.ctypes.data), ctypes.byref(integer_type(stride))]
        elif isinstance(argument, int | float):
            c_arguments.append(
                ctypes.byref(integer_type(argument) if isinstance(argument, int) else real_type(argument))
            )
        else:
            c_arguments.append(argument)
    _load_routine(prefix + name)(*c_arguments)


def _check_shapes(shapes_match: bool) -> None:
    if not shapes_match:
        raise ValueError("The shapes of the matrices do not match.")


def add_product(target: Array, left: Array, right: Array, scale: float, *, transposed: bool) -> None:
    """Add scale·left·rightᵀ to `target` if `transposed`, else scale·left·right."""
    rows, inner = left.shape
    columns = target.shape[1]
    _check_shapes(
        len(target) == rows and right.shape == ((columns, inner) if transposed else (inner, columns))
    )
    if target.size and inner:
        flag = b"T" if transposed else b"N"
        _call_routine(
            "gemm", target, flag, b"N", columns, rows, inner, float(scale), right, left, 1.0, target
        )


def add_gram(target: Array, rows: Array, scale: float) -> None:
    """Add scale·rows·rowsᵀ to the lower triangle of `target`."""
    _check_shapes(target.shape == (len(rows), len(rows)))
    if rows.size:
        _call_routine("syrk", target, b"U", b"T", len(rows), rows.shape[1], float(scale), rows, 1.0, target)


def multiply_triangular(target: Array, lower: Array, *, transposed: bool) -> None:
    """Replace `target` with target·lowerᵀ if `transposed`, else with target·lower."""
    _apply_triangular("trmm", target, lower, transposed)


def divide_triangular(target: Array, lower: Array, *, transposed: bool) -> None:
    """Replace `target` with target·lower⁻ᵀ if `transposed`, else with target·lower⁻¹."""
    _apply_triangular("trsm", target, lower, transposed)


def _apply_triangular(name: str, target: Array, lower: Array, transposed: bool) -> None:
    rows, columns = target.shape
    _check_shapes(lower.shape == (columns, columns))
    if target.size:
        _call_routine(
            name, target, b"L", b"U", b"T" if transposed else b"N", b"N", columns, rows, 1.0, lower, target
        )


def factorise_tile(tile: Array, *, inverted: bool) -> bool:
    """Replace the lower triangle of `tile` = LLᵀ with L, or L⁻¹ if `inverted`.

    Return whether it is positive definite.
    """
    _check_shapes(tile.shape[0] == tile.shape[1])
    status = _get_integer_type()()
    _call_routine("potrf", tile, b"U", len(tile), tile, ctypes.byref(status))
    if inverted and status.value == 0:
        _call_routine("trtri", tile, b"U", b"N", len(tile), tile, ctypes.byref(status))
    return status.value == 0 and bool(np.isfinite(tile.diagonal()).all())
