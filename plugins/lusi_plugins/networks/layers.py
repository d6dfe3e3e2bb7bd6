"""A neural network stored as arrays. It predicts with numpy, so a saved model does not need PyTorch."""

import math
from collections import deque
from collections.abc import Iterator

import attrs
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lusi_engine import Array, limits
from lusi_engine.linalg import make_slices

_MAX_WINDOW_ELEMENTS = 2**20


@attrs.frozen(eq=False)
class NetworkLayers:
    """Convolutions, each with a ReLU and 2 × 2 max pooling, then dense layers with ReLUs between them."""

    image_shape: tuple[int, ...] | None
    weights: tuple[Array, ...]  # Shape (out, in, window, window) for a convolution, (out, in) if dense.
    biases: tuple[Array, ...]

    @classmethod
    def initialise_randomly(
        cls, shapes: list[tuple[int, ...]], image_shape: tuple[int, ...] | None, random: np.random.Generator
    ) -> NetworkLayers:
        """Return He-initialised layers. The last is small, so the classes start equally probable."""
        parameter_count = sum(int(np.prod(shape, dtype=float)) for shape in shapes)
        limits.check_count("parameters in the network", parameter_count, limits.NETWORK_PARAMETERS)
        limits.check_memory(
            f"A network of {parameter_count:,} parameters", 32 * parameter_count, "Use smaller layers."
        )
        weights = [random.normal(0, np.sqrt(2 / max(1, math.prod(shape[1:]))), shape) for shape in shapes]
        weights[-1] /= 10
        return cls(image_shape, tuple(weights), tuple(np.zeros(shape[0]) for shape in shapes))

    def compute_scores(self, features: Array) -> Array:
        if self.image_shape is None:
            return self._compute_block_scores(features)
        block_rows = _MAX_WINDOW_ELEMENTS // (features.shape[1] * self.weights[0][0].size)
        shape = (*self.image_shape[:2], math.prod(self.image_shape[2:]))
        parts = (features[part].reshape(-1, *shape) for part in make_slices(len(features), block_rows))
        return np.concatenate(list(map(self._compute_block_scores, parts)))

    def _compute_block_scores(self, values: Array) -> Array:
        return deque(self.iterate_activations(values), maxlen=1).pop()

    def iterate_activations(self, values: Array) -> Iterator[Array]:
        """Yield the input of each layer, and then the scores."""
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True), 1):
            yield values
            if weight.ndim == 4:
                values = _apply_max_pooling(_apply_convolution(values, weight)) + bias
            else:
                flat = values if values.ndim == 2 else values.transpose(0, 3, 1, 2).reshape(len(values), -1)
                values = flat @ weight.T
                values += bias
            if depth < len(self.weights):
                values.clip(0, np.inf, out=values)  # Faster than np.maximum.
        yield values


def compute_layer_shapes(
    input_count: int,
    image_shape: tuple[int, ...] | None,
    channels: tuple[int, ...],
    window: int,
    dense_sizes: tuple[int, ...],
) -> list[tuple[int, ...]]:
    """Return the weight shape of each convolution, and then of each dense layer."""
    shapes: list[tuple[int, ...]] = []
    if image_shape is not None:
        (height, width), depth = image_shape[:2], math.prod(image_shape[2:])
        for channel_count in channels:
            shapes.append((channel_count, depth, window, window))
            height, width, depth = -(-height // 2), -(-width // 2), channel_count
        input_count = height * width * depth
    return [*shapes, *zip(dense_sizes, (input_count, *dense_sizes), strict=False)]


def _apply_convolution(images: Array, weight: Array) -> Array:
    """Convolve `images` of shape (count, height, width, channels), zero-padded to preserve the size."""
    margin = (weight.shape[2] // 2,) * 2
    padded = np.pad(images, [(0, 0), margin, margin, (0, 0)])
    windows = sliding_window_view(padded, weight.shape[2:], axis=(1, 2))
    return np.tensordot(windows, weight, axes=([4, 5, 3], [2, 3, 1]))


def _apply_max_pooling(images: Array) -> Array:
    """Apply 2 × 2 max pooling. An odd last row or column is retained."""
    height, width = images.shape[1:3]
    if height % 2 or width % 2:
        images = np.pad(images, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)], mode="edge")
    rows = np.maximum(images[:, 0::2], images[:, 1::2])
    return np.maximum(rows[:, :, 0::2], rows[:, :, 1::2])
