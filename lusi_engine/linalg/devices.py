"""Selects the back end for a device name or an array."""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from lusi_engine.errors import LusiError
from lusi_engine.linalg.backend import NUMPY_BACKEND, Backend


@cache
def get_backend(device: str, fall_back_to_cpu: bool = False) -> Backend:
    """Return the back end for "cpu", a PyTorch device such as "cuda", or "torch-cpu" (PyTorch on the CPU).

    `fall_back_to_cpu` is for prediction: a model that was fitted on a GPU must also run without one.
    """
    if fall_back_to_cpu:
        with suppress(LusiError):
            return get_backend(device)
        return NUMPY_BACKEND
    if device == "cpu":
        return NUMPY_BACKEND
    try:
        from lusi_engine.linalg.torch_backend import TorchBackend
    except ModuleNotFoundError:
        raise LusiError(
            f'device = "{device}" needs PyTorch. Install the extra: pip install ".[torch]".'
        ) from None
    if not (backend := TorchBackend.from_device_name(device.removeprefix("torch-"))).supports_float64:
        raise LusiError(
            f'The device {device!r} has no float64, which kernel fits require. Set device = "cpu".'
        )
    return backend


def get_array_backend(values: Any) -> Backend:
    return NUMPY_BACKEND if isinstance(values, np.ndarray) else get_backend(f"torch-{values.device}")
