"""Image preprocessing: intensity normalisation, resizing, deskewing and data augmentation.

Pixels are first normalised to foreground intensity, so that no transform depends on their range or polarity.
"""

from collections.abc import Sequence
from functools import lru_cache, partial

import attrs
import numpy as np

from lusi_engine import Array, Dataset, Rows, key, limits
from lusi_engine.kinds import FittedTransform, Transform
from lusi_engine.solving import merge_equal_rows
from lusi_plugins.images.operations import (
    apply_separable_filter,
    compute_cell_centres,
    compute_pixel_offsets,
    get_grey_images,
    get_validated_images,
    interpolate_bilinear,
    map_channels,
    map_chunks,
)

NOISE_FLOOR = 0.01  # Foreground intensity below this is treated as noise, and is not amplified.

_GREY_LEVELS = 61

_TARGET_RELATIVE_STD = 0.23  # The foreground's standard deviation after rescaling, as a fraction of the side.
_PIXEL_VARIANCE = 1 / 12
_MAX_SLANT = 1.0  # A shape that slants by more than 45° is horizontal, and a shear would distort it.

RigidMotion = tuple[float, float, float]  # Pixels down, pixels right, degrees anticlockwise.


@attrs.frozen(eq=False)
class IntensityNormaliser:
    """Maps pixels to foreground intensity: 0 on the background and about 1 at an image's strongest pixel."""

    background: float
    contrast: float  # Negative for a dark foreground on a light background.

    @classmethod
    def from_dataset(cls, data: Dataset) -> IntensityNormaliser:
        """Estimate the background (the median corner pixel) and the contrast (the mean image maximum)."""
        images, normalised_weights = get_validated_images(data.rows), data.weights / data.weights.sum()
        corners = images[:, [0, 0, -1, -1], [0, -1, 0, -1]].astype(np.float64).ravel()
        weights = np.repeat(data.weights, len(corners) // len(images))
        low, high = (
            sign * np.quantile(sign * corners, 0.5, weights=weights, method="inverted_cdf")
            for sign in (1, -1)
        )
        background = float(low + high) / 2
        above = normalised_weights @ (data.rows.values.max(axis=1).astype(np.float64) - background)
        below = normalised_weights @ (background - data.rows.values.min(axis=1).astype(np.float64))
        return cls(background, float(above if above >= below else -below) or 1.0)

    def compute_foreground(self, images: Array) -> Array:
        """Return float32 intensities.

        Wider dtypes are scaled first, since float32 may lose their range or offset.
        """
        foreground = images.astype(np.promote_types(images.dtype, np.float32))
        foreground -= self.background
        foreground /= self.contrast
        return foreground.astype(np.float32, copy=False)


@attrs.frozen
class ForegroundTransform(Transform):
    """An image transform that is fitted only to the range of the pixels."""

    def fit(self, data: Dataset) -> FittedTransform:
        return FittedForegroundTransform(self, IntensityNormaliser.from_dataset(data))

    def needs_colour(self) -> bool:
        """Return whether `transform_foreground` takes channels-last colour images, not greyscale."""
        return False

    def transform_foreground(self, foreground: Array) -> Array:
        """Return float32 images or features for a small batch of float32 images."""
        raise NotImplementedError


@attrs.frozen(eq=False)
class FittedForegroundTransform(FittedTransform):
    transform: ForegroundTransform
    normaliser: IntensityNormaliser

    def apply(self, rows: Rows) -> Rows:
        images = get_validated_images(rows) if self.transform.needs_colour() else get_grey_images(rows)
        result = map_chunks(
            lambda chunk: self.transform.transform_foreground(self.normaliser.compute_foreground(chunk)),
            images,
        )
        return Rows.from_images(result) if result.ndim > 2 else Rows(result)


def sample_by_hash(data: Dataset, row_count: int) -> Dataset:
    """Return the `row_count` distinct labelled rows of smallest hash, in hash order, with duplicates merged.

    The sample depends neither on the row order nor on whether duplicates are rows or weights. Images are
    hashed by their rounded foreground, which is invariant to the range of the pixels.
    """
    normaliser = None if data.rows.image_shape is None else IntensityNormaliser.from_dataset(data)
    merged, _ = merge_equal_rows(data)
    random, column_count = np.random.default_rng(0), data.rows.values.shape[1]
    salts = random.integers(2**64, size=column_count + 1, dtype=np.uint64) | np.uint64(1)

    def hash_rows(chunk: Array) -> Array:
        values = chunk if normaliser is None else np.rint(_GREY_LEVELS * normaliser.compute_foreground(chunk))
        bits = np.add(values, 0.0, dtype=np.float64, order="C").view(np.uint64)  # Adding 0 turns −0 into 0.
        bits ^= bits >> np.uint64(32)  # Round numbers differ only in their high bits.
        return np.einsum("ij,j->i", bits, salts[1:])

    hashes = map_chunks(hash_rows, merged.rows.values)
    if data.has_classes:
        hashes += merged.labels.astype(np.uint64) * salts[0]
    return merged.take(np.argsort(hashes, kind="stable")[:row_count])


@attrs.frozen
class Enlarge(ForegroundTransform):
    """Upscale small images by cubic interpolation, preserving the aspect ratio.

    Larger images are unchanged.
    """

    size: int = key(28, at_least=1, at_most=limits.IMAGE_PIXELS**0.5, doc="The longer side, in pixels.")

    def needs_colour(self) -> bool:
        return True

    def transform_foreground(self, foreground: Array) -> Array:
        return _resize_images(foreground, self.size) if max(foreground.shape[1:3]) < self.size else foreground


@attrs.frozen
class Shrink(ForegroundTransform):
    """Downscale large images with anti-aliasing, preserving the aspect ratio.

    Smaller images are unchanged.
    """

    size: int = key(48, at_least=1, doc="The longer side, in pixels.")

    def needs_colour(self) -> bool:
        return True

    def transform_foreground(self, foreground: Array) -> Array:
        return _resize_images(foreground, self.size) if max(foreground.shape[1:3]) > self.size else foreground


def _resize_images(foreground: Array, size: int) -> Array:
    shape = foreground.shape[1:3]
    vertical, horizontal = (
        _build_cubic_filter(side, max(round(side * size / max(shape)), 1)) for side in shape
    )
    return map_channels(lambda plane: apply_separable_filter(plane, vertical, horizontal), foreground)


@lru_cache(maxsize=16)
def _build_cubic_filter(length: int, output_length: int) -> Array:
    """Return Catmull–Rom weights, widened when downscaling, with background padding."""
    width = max(length / output_length, 1)
    margin = int(2 * width) + 1
    t = (
        np.abs(compute_cell_centres(length, output_length)[:, None] - np.arange(-margin, length + margin))
        / width
    )
    weights = np.select([t < 1, t < 2], [(1.5 * t - 2.5) * t**2 + 1, ((2.5 - 0.5 * t) * t - 4) * t + 2])
    return (weights / weights.sum(axis=1, keepdims=True))[:, margin:-margin].astype(np.float32)


@attrs.frozen
class Deskew(ForegroundTransform):
    """Centre the foreground, and shear the rows by cov(x, y)/var(y) to remove its slant.

    This suits handwriting, but not classes that differ in slant, position or size. The result is greyscale.
    """

    rescale: bool = key(
        True, doc="Also scale the foreground to a standard size, and halfway to the image's aspect ratio."
    )

    def transform_foreground(self, foreground: Array) -> Array:
        _, height, width = foreground.shape
        y, x = (
            compute_pixel_offsets(height).astype(np.float32),
            compute_pixel_offsets(width).astype(np.float32),
        )
        powers = np.arange(3)[:, None]
        sums = apply_separable_filter(np.maximum(foreground, 0), y**powers, x**powers)[..., None, None]
        means = sums / np.maximum(sums[:, :1, :1], 1e-12)  # means[:, i, j] is the mean of yⁱxʲ.
        mean_y, mean_x = means[:, 1, 0], means[:, 0, 1]
        var_y = np.maximum(means[:, 2, 0] - mean_y**2, 0) + _PIXEL_VARIANCE
        covariance = means[:, 1, 1] - mean_y * mean_x
        slant = np.clip(covariance / var_y, -_MAX_SLANT, _MAX_SLANT)
        y_coordinates, x_coordinates = y[:, None], x
        if self.rescale:
            var_x = means[:, 0, 2] - mean_x**2 - slant * (2 * covariance - slant * var_y)
            relative_height, relative_width = (
                np.sqrt(var_y) / height,
                np.sqrt(np.maximum(var_x, 0) + _PIXEL_VARIANCE) / width,
            )
            larger = np.maximum(relative_height, relative_width)
            y_coordinates = y_coordinates * (np.sqrt(relative_height * larger) / _TARGET_RELATIVE_STD)
            x_coordinates = x_coordinates * (np.sqrt(relative_width * larger) / _TARGET_RELATIVE_STD)
        return interpolate_bilinear(
            foreground,
            y_coordinates + (mean_y - y[0]),
            x_coordinates + (slant * y_coordinates + mean_x - x[0]),
        )


@attrs.frozen
class Copies(Transform):
    """Data augmentation: also train on shifted and rotated copies of each image. New images are unchanged.

    Leave-one-out holds out an image together with its copies. Put this after transform.deskew, which would
    undo the shifts, and before the feature extraction transforms.
    """

    shifts: tuple[float, ...] = key(
        (1.0,), above=0, doc="In pixels. Each gives four copies: up, down, left and right."
    )
    rotations: tuple[float, ...] = key(
        (10.0,), above=0, at_most=180, doc="In degrees. Each gives two copies."
    )

    def fit(self, data: Dataset) -> FittedTransform:
        motions = [
            (y * shift, x * shift, 0.0)
            for shift in self.shifts
            for y, x in ((-1, 0), (1, 0), (0, -1), (0, 1))
        ]
        motions += [(0.0, 0.0, sign * degrees) for degrees in self.rotations for sign in (1, -1)]
        values = data.rows.values
        required_bytes = len(motions) * values.size * np.promote_types(values.dtype, np.float32).itemsize
        limits.check_memory(self.describe(), required_bytes, "List fewer `shifts` and `rotations`.")
        return FittedCopies(IntensityNormaliser.from_dataset(data), tuple(motions))


@attrs.frozen(eq=False)
class FittedCopies(FittedTransform):
    normaliser: IntensityNormaliser
    motions: tuple[RigidMotion, ...]

    def apply(self, rows: Rows) -> Rows:
        return rows

    def generate_augmentations(self, rows: Rows) -> Sequence[Rows]:
        images = get_validated_images(rows)
        stacks = (
            map_chunks(partial(map_channels, partial(self._apply_motion, motion)), images)
            for motion in self.motions
        )
        return [attrs.evolve(rows, values=stack.reshape(rows.values.shape)) for stack in stacks]

    def _apply_motion(self, motion: RigidMotion, images: Array) -> Array:
        """Return the moved `images`, in their original intensity units."""
        down, right, degrees = motion
        y, x = compute_pixel_offsets(images.shape[1])[:, None], compute_pixel_offsets(images.shape[2])
        cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        foreground = interpolate_bilinear(
            self.normaliser.compute_foreground(images),
            cos * y + sin * x - down - y[0],
            cos * x - sin * y - right - x[0],
        )
        return (
            foreground.astype(np.promote_types(images.dtype, np.float32)) * self.normaliser.contrast
            + self.normaliser.background
        )
