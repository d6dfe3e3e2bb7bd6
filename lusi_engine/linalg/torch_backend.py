"""The PyTorch implementation of `Backend`."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from lusi_engine.errors import LusiError, format_bytes
from lusi_engine.linalg.backend import Backend

_TORCH_DTYPES = {"f": torch.float32, "d": torch.float64}

_lock = threading.Lock()
# The settings that each open `_enforce_full_precision` replaced, oldest first.
_saved_precisions: list[tuple[str, list[str]]] = []


class TorchBackend(Backend):
    xp = torch

    def __init__(self, device: Any) -> None:
        self.device, self.name = device, f"torch-{device}"
        self.supports_float64 = device.type != "mps"
        if device.type != "cpu":
            self.tile_rows, self.block_entries = 4096, 2**26

    @staticmethod
    @cache
    def from_device_name(name: str) -> TorchBackend:
        try:
            with _lock:
                backend = TorchBackend(torch.zeros(1, device=name).device)
                # The first call loads a library, and fails if two threads make it concurrently.
                if backend.supports_float64:
                    backend.factorise_tile(backend.to_device(np.ones((1, 1)), np.float64), inverted=True)
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            raise LusiError(f"PyTorch cannot use the device {name!r}: {str(error).splitlines()[0]}") from None
        return backend

    @contextmanager
    def configure_device(self) -> Iterator[None]:
        try:
            with _enforce_full_precision():
                yield
        except RuntimeError as error:
            if not re.search("out of memory|ALLOC_FAILED|can't allocate memory", str(error)):
                raise
            raise LusiError(
                f'The device {str(self.device)!r} ran out of memory. Use a smaller model, or device = "cpu".'
            ) from None

    def check_memory(self, description: str, required_bytes: float, hint: str) -> None:
        if self.device.type != "cuda":
            super().check_memory(description, required_bytes, hint)
            return
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        if required_bytes > (free := torch.cuda.mem_get_info(self.device)[0] + cached):
            raise LusiError(
                f"{description} needs {format_bytes(required_bytes)}, and the device {str(self.device)!r} "
                f"has {format_bytes(free)} free. {hint}"
            )

    def to_device(self, values: Any, dtype: Any) -> Any:
        if isinstance(values, np.ndarray):
            values = torch.from_numpy(np.require(values, dtype, ["C", "W"]))
        return values.to(self.device, _TORCH_DTYPES[np.dtype(dtype).char]).contiguous()

    def to_numpy(self, values: Any) -> Any:
        return values.cpu().numpy()

    def allocate_zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return torch.zeros(shape, dtype=_TORCH_DTYPES[np.dtype(dtype).char], device=self.device)

    allocate_empty = allocate_zeros

    def add_diagonal(self, square: Any, values: Any) -> None:
        square.diagonal().add_(values)

    def compute_manhattan_distances(self, left: Any, right: Any) -> Any:
        return torch.cdist(left, right, p=1)

    @staticmethod
    def add_product(target: Any, left: Any, right: Any, scale: float, *, transposed: bool) -> None:
        target.addmm_(left, right.T if transposed else right, alpha=scale)

    @staticmethod
    def add_gram(target: Any, rows: Any, scale: float) -> None:
        target.addmm_(rows, rows.T, alpha=scale)

    @staticmethod
    def multiply_triangular(target: Any, lower: Any, *, transposed: bool) -> None:
        target.copy_(target @ (lower.T if transposed else lower))

    @staticmethod
    def divide_triangular(target: Any, lower: Any, *, transposed: bool) -> None:
        triangle = lower.T if transposed else lower
        target.copy_(torch.linalg.solve_triangular(triangle, target, upper=transposed, left=False))

    @staticmethod
    def factorise_tile(tile: Any, *, inverted: bool) -> bool:
        lower, status = torch.linalg.cholesky_ex(tile)
        identity = torch.eye(len(tile), dtype=tile.dtype, device=tile.device)
        tile.copy_(torch.linalg.solve_triangular(lower, identity, upper=False) if inverted else lower)
        return bool(status == 0) and bool(tile.diagonal().isfinite().all())


@contextmanager
def _enforce_full_precision() -> Iterator[None]:
    """Disable TF32, whose products have three significant digits.

    The setting is process-wide and has two APIs.
    """
    matmul_settings = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    with _lock:
        overall = "highest"
        with suppress(RuntimeError):  # PyTorch raises here once the newer API has been used.
            overall = torch.get_float32_matmul_precision()
        _saved_precisions.append((overall, [setting.fp32_precision for setting in matmul_settings]))
        torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        with _lock:
            overall, per_library = _saved_precisions.pop()
            if not _saved_precisions:
                torch.set_float32_matmul_precision(overall)
                for setting, precision in zip(matmul_settings, per_library, strict=True):
                    setting.fp32_precision = precision
