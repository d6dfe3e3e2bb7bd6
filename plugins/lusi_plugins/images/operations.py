"""Array operations on batches of images: chunked mapping, separable filters, interpolation and pooling.

Images are small, so a filter is a matrix product, which is faster than a convolution. `matmul` multiplies
each image independently, so even the rounding of a result does not depend on the batch.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from lusi_engine import Array, LusiError, Rows, limits
from lusi_engine.data import to_greyscale
from lusi_engine.linalg import make_slices, map_parallel

_CHUNK_PIXELS = 48_000
_MEMORY_CHECK_BYTES = 2**26

_POOLING_WINDOW_STD = 0.5  # In cells.


def get_grey_images(rows: Rows) -> Array:
    """Return `rows` as greyscale images of shape (count, height, width)."""
    pixels = get_validated_images(rows)
    return pixels if pixels.ndim == 3 else map_chunks(to_greyscale, pixels)


def get_validated_images(rows: Rows) -> Array:
    """Return `rows` as channels-last images. Raise if they exceed the pixel limit or are not finite."""
    images = rows.pixels()
    limits.check_count("pixels in an image", images.shape[1] * images.shape[2], limits.IMAGE_PIXELS)
    if images.dtype.kind == "f" and images.size and not np.isfinite([images.min(), images.max()]).all():
        index = tuple(np.argwhere(~np.isfinite(images))[0])
        raise LusiError(
            f"Image {index[0]} has {images[index]} at pixel ({index[1]}, {index[2]}). Every pixel must be a "
            "finite number: replace missing values with the background value."
        )
    return images


def map_channels(function: Callable[[Array], Array], images: Array) -> Array:
    """Apply `function`, which maps greyscale images to greyscale images, to each channel."""
    if images.ndim == 3:
        return function(images)
    return np.stack([function(np.ascontiguousarray(plane)) for plane in np.moveaxis(images, 3, 0)], axis=3)


def map_chunks(function: Callable[[Array], Array], images: Array, *, cost: int = 1) -> Array:
    """Apply the per-image `function` in parallel, to chunks of the cache size divided by `cost`."""
    first_result = function(images[:1])
    if len(images) <= 1:
        return first_result
    chunk_size = max(_CHUNK_PIXELS // max(cost * images[0].size, first_result.size, 1), 1)
    if (required_bytes := len(images) * first_result.nbytes) > _MEMORY_CHECK_BYTES:
        limits.check_memory(
            f"Transforming {len(images):,} images", required_bytes, "Use fewer or smaller images."
        )
    result = np.empty((len(images), *first_result.shape[1:]), first_result.dtype)

    def fill_chunks(task: slice) -> None:
        for start in range(task.start, task.stop, chunk_size):
            part = slice(start, min(start + chunk_size, task.stop))
            result[part] = function(images[part])

    map_parallel(fill_chunks, make_slices(len(images), 8 * chunk_size))
    return result


def apply_separable_filter(images: Array, vertical: Array, horizontal: Array) -> Array:
    """Return vertical·image·horizontalᵀ for each image."""
    dtype = images.dtype
    return vertical.astype(dtype, copy=False) @ images @ np.ascontiguousarray(horizontal.T, dtype)


def compute_cell_centres(length: int, cell_count: int) -> Array:
    """Return the centres of `cell_count` equal cells along an axis, where pixel i is at coordinate i."""
    return (np.arange(cell_count) + 0.5) * length / cell_count - 0.5


def compute_pixel_offsets(length: int) -> Array:
    """Return each pixel's offset from the centre of an axis."""
    return np.arange(length) - (length - 1) / 2


@lru_cache(maxsize=16)
def build_gaussian_filter(length: int, cell_count: int, sigma: float) -> Array:
    """Return the matrix of Gaussian means about the cell centres. With one cell per pixel, it is a blur."""
    squares = (compute_cell_centres(length, cell_count)[:, None] - np.arange(length)) ** 2
    exponents = (squares - squares.min(axis=1, keepdims=True)) / (2 * max(sigma, 1e-3) ** 2)
    weights = np.where(exponents < 18, np.exp(-np.minimum(exponents, 18)), 0)  # Denormal tails are slow.
    weights /= weights.sum(axis=1, keepdims=True)
    weights.flags.writeable = False
    return weights


def apply_gaussian_blur(images: Array, sigma: float) -> Array:
    """Return `images` blurred with standard deviation `sigma`, in float64 for predicates."""
    _, height, width = images.shape
    return apply_separable_filter(
        images.astype(np.float64),
        build_gaussian_filter(height, height, sigma),
        build_gaussian_filter(width, width, sigma),
    )


def build_difference_filter(length: int) -> Array:
    """Return the central difference matrix, with zero padding."""
    return (np.eye(length, k=1) - np.eye(length, k=-1)) / 2


def interpolate_bilinear(images: Array, y_coordinates: Array, x_coordinates: Array) -> Array:
    """Sample `images` at coordinates that broadcast to (count, height, width), with zero padding."""
    count, height, width = images.shape
    stride = width + 3
    padded = np.zeros((count, height + 3, stride), np.float32)
    padded[:, 1:-2, 1:-2] = images
    (top, y_fraction), (left, x_fraction) = (
        _split_coordinates(y_coordinates, height),
        _split_coordinates(x_coordinates, width),
    )
    starts = np.arange(count)[:, None, None] * ((height + 3) * stride)
    corner = starts + top * stride + left
    flat = padded.ravel()

    def interpolate_row(shift: int) -> Array:
        first = flat[shift:].take(corner)
        return first + x_fraction * (flat[shift + 1 :].take(corner) - first)

    upper = interpolate_row(0)
    return upper + y_fraction * (interpolate_row(stride) - upper)


def _split_coordinates(coordinates: Array, length: int) -> tuple[Array, Array]:
    """Return the padded index of the pixel before each coordinate, and the weight of the next pixel."""
    coordinates = np.clip(coordinates + 1, 0, length + 1).astype(np.float32, copy=False)
    integer_part = np.floor(coordinates)
    return integer_part.astype(np.intp), coordinates - integer_part


def apply_gaussian_pooling(maps: Array, cell_count: int) -> Array:
    """Return the square root of each cell's mean positive response, which tolerates small shifts.

    `maps` has shape (count, channels, height, width) and is overwritten. The result has one row per image.
    """
    count, channels, height, width = maps.shape
    vertical, horizontal = _build_pooling_windows(height, width, cell_count)
    bands = vertical @ maps.clip(0, np.inf, out=maps)
    means = bands.reshape(count, channels * len(vertical), width) @ horizontal
    return np.sqrt(means, out=means).reshape(count, channels * len(vertical) * horizontal.shape[1])


@lru_cache(maxsize=16)
def _build_pooling_windows(height: int, width: int, cell_count: int) -> tuple[Array, Array]:
    vertical, horizontal = (
        build_gaussian_filter(side, min(cell_count, side), _POOLING_WINDOW_STD * side / min(cell_count, side))
        for side in (height, width)
    )
    return vertical.astype(np.float32), np.ascontiguousarray(horizontal.T, np.float32)
