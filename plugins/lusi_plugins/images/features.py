"""Image features: oriented gradients, intensities, learned patches, and their default combinations."""

from functools import lru_cache

import attrs
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lusi_engine import Array, Dataset, LusiError, Rows, key
from lusi_engine.data import ImageShape
from lusi_engine.fitting import TransformChain, fit_features
from lusi_engine.kinds import FittedTransform, Transform
from lusi_engine.linalg import make_slices, map_parallel, product
from lusi_plugins.images.operations import (
    apply_gaussian_pooling,
    apply_separable_filter,
    build_difference_filter,
    build_gaussian_filter,
    get_grey_images,
    get_validated_images,
    map_chunks,
)
from lusi_plugins.images.preprocessing import (
    NOISE_FLOOR,
    Deskew,
    Enlarge,
    ForegroundTransform,
    IntensityNormaliser,
    Shrink,
    sample_by_hash,
)

_MAX_PATCH_IMAGES = 400
_MAX_PATCHES = 30_000
_KMEANS_ITERATIONS = 8
_MIN_PATCH_VARIANCE = 0.2  # A normalised patch with a lower variance is excluded from training.
_WHITENING_FLOOR = 0.1
_RESPONSE_THRESHOLD = 0.7  # In standard deviations of a response.

_MAX_COMBINE_ROWS = 6_000
_BLOCK_ROWS = 256


@attrs.frozen
class ChannelFeatures(ForegroundTransform):
    """Features of the brightness, or of the two opponent colour channels."""

    colour: bool = key(
        False,
        kw_only=True,
        doc=(
            "Use the opponent colour channels, red minus green and yellow minus blue, instead of the "
            "brightness."
        ),
    )

    def needs_colour(self) -> bool:
        return self.colour

    def transform_foreground(self, foreground: Array) -> Array:
        if not self.colour:
            return self.compute_channel_features(foreground)
        if foreground.ndim == 3:
            raise LusiError(
                f"{self.describe()} needs colour images, but these are greyscale. Unset `colour`."
            )
        red, green, blue = np.moveaxis(foreground, 3, 0)
        return np.hstack(
            [
                self.compute_channel_features(red - green),
                self.compute_channel_features((red + green) / 2 - blue),
            ]
        )

    def compute_channel_features(self, foreground: Array) -> Array:
        raise NotImplementedError


@attrs.frozen
class Gradients(ChannelFeatures):
    """A histogram of oriented gradients (HOG) for each cell of a grid: directions·cells² features.

    Each gradient is assigned to its two nearest directions, weighted by about the square root of its
    magnitude so that weak edges count. The features are square roots of Gaussian means about the cells,
    scaled to about unit length.
    """

    directions: int = key(8, at_least=4, at_most=32, doc="The number of signed gradient directions.")
    cells: int = key(7, at_least=1, at_most=32, doc="The number of cells per side.")
    blur: float = key(0.6, at_least=0, doc="The standard deviation of an initial Gaussian blur, in pixels.")

    def compute_channel_features(self, foreground: Array) -> Array:
        count, height, width = foreground.shape
        (smooth_y, slope_y), (smooth_x, slope_x) = (
            _build_gradient_filters(height, self.blur),
            _build_gradient_filters(width, self.blur),
        )
        gx, gy = (
            apply_separable_filter(foreground, smooth_y, slope_x),
            apply_separable_filter(foreground, slope_y, smooth_x),
        )
        magnitude = np.sqrt(gx * gx + gy * gy)
        terms = np.stack([gx, gy, magnitude], axis=1)
        terms /= np.sqrt(magnitude + NOISE_FLOOR)[:, None]
        maps = _build_direction_weights(self.directions) @ terms.reshape(count, 3, height * width)
        features = apply_gaussian_pooling(maps.reshape(count, self.directions, height, width), self.cells)
        return features / np.sqrt((features * features).sum(axis=1, keepdims=True) + NOISE_FLOOR**2)


@attrs.frozen
class Intensities(ChannelFeatures):
    """The mean difference from the background for each cell of a grid: 2·cells² features.

    The features are square roots of Gaussian means of the positive and of the negative part of the
    foreground.
    """

    cells: int = key(10, at_least=1, at_most=64, doc="The number of cells per side.")

    def compute_channel_features(self, foreground: Array) -> Array:
        return apply_gaussian_pooling(np.stack([foreground, -foreground], axis=1), self.cells)


@lru_cache(maxsize=16)
def _build_gradient_filters(length: int, blur: float) -> tuple[Array, Array]:
    smooth = build_gaussian_filter(length, length, blur)
    return smooth.astype(np.float32), (build_difference_filter(length) @ smooth).astype(np.float32)


@lru_cache(maxsize=16)
def _build_direction_weights(directions: int) -> Array:
    """Return the map from (gx, gy, |g|) to |g|·(cos(angle to a direction) − cos(direction spacing))."""
    angles = np.linspace(0, 2 * np.pi, directions, endpoint=False)
    cutoff = np.full(directions, np.cos(angles[1]))
    return np.stack([np.cos(angles), np.sin(angles), -cutoff], axis=1).astype(np.float32)


@attrs.frozen
class Patches(Transform):
    """Pooled responses to learned convolutional filters, for each cell of a grid: 2·patterns·cells² features.

    Every square patch is normalised to mean 0 and variance 1, so low-contrast texture counts as much as a
    strong edge. The filters are unsupervised: k-means centres of whitened training patches. A filter and its
    negative each give the square roots of Gaussian means of the response above a threshold.
    """

    patterns: int = key(48, at_least=1, at_most=256, doc="The number of filters to learn.")
    size: int = key(5, at_least=2, at_most=11, doc="The side of a patch, in pixels.")
    cells: int = key(6, at_least=1, at_most=16, doc="The number of cells per side.")
    noise: float = key(
        NOISE_FLOOR,
        above=0,
        doc="Contrast below this fraction of the full foreground intensity is not amplified.",
    )
    cropped: bool = key(
        False, doc="Pad by repeating the edge pixels, for images such as photos that continue past the frame."
    )

    def fit(self, data: Dataset) -> FittedTransform:
        normaliser, sample, random = (
            IntensityNormaliser.from_dataset(data),
            sample_by_hash(data, _MAX_PATCH_IMAGES),
            np.random.default_rng(0),
        )
        images = get_grey_images(sample.rows)
        pixel_count = images[0].size
        patches_per_image = min(_MAX_PATCHES // len(sample), pixel_count)

        def sample_patches(image: Array) -> Array:
            image_patches = _extract_patches(
                normaliser.compute_foreground(image[None]), self.size, self.noise, self.cropped
            )[0, :-1]
            return image_patches[:, random.choice(pixel_count, patches_per_image, replace=False)]

        patches = np.hstack([sample_patches(image) for image in images]).T
        weights = np.repeat(sample.weights, patches_per_image)
        is_textured = patches.var(axis=1) > _MIN_PATCH_VARIANCE
        initial_centres = random.normal(size=(self.patterns, self.size**2))
        patterns = _learn_filters(
            patches[is_textured], weights[is_textured] / weights[is_textured].sum(), initial_centres
        )
        filters = np.pad(
            np.vstack([patterns, -patterns]), ((0, 0), (0, 1)), constant_values=-_RESPONSE_THRESHOLD
        )
        return FittedPatches(
            normaliser, filters.astype(np.float32), self.size, self.cells, self.noise, self.cropped
        )


@attrs.frozen(eq=False)
class FittedPatches(FittedTransform):
    normaliser: IntensityNormaliser
    filters: Array  # Shape (channels, size² + 1). The last column is minus the threshold.
    size: int
    cells: int
    noise: float = NOISE_FLOOR
    cropped: bool = False

    def apply(self, rows: Rows) -> Rows:
        images = get_grey_images(rows)
        return Rows(map_chunks(self._compute_features, images, cost=1 + len(self.filters) // 24))

    def _compute_features(self, images: Array) -> Array:
        maps = self.filters @ _extract_patches(
            self.normaliser.compute_foreground(images), self.size, self.noise, self.cropped
        )
        return apply_gaussian_pooling(maps.reshape(*maps.shape[:2], *images.shape[1:]), self.cells)


def _extract_patches(foreground: Array, size: int, noise: float, cropped: bool) -> Array:
    """Return the normalised patch about each pixel followed by a 1, with shape (count, size² + 1, pixels)."""
    count, height, width = foreground.shape
    margins = (size // 2, (size - 1) // 2)
    padded = np.pad(foreground, ((0, 0), margins, margins), "edge" if cropped else "constant")
    result = np.empty((count, size**2 + 1, height * width), np.float32)
    result[:, -1] = 1
    patches = result[:, :-1]
    patches.reshape(count, size, size, height, width)[...] = sliding_window_view(
        padded, (height, width), (1, 2)
    )
    mean = np.full((1, size**2), size**-2, np.float32)
    patches -= mean @ patches
    patches *= 1 / np.sqrt(mean @ (patches * patches) + noise**2)
    return result


def _learn_filters(patches: Array, weights: Array, centres: Array) -> Array:
    """Return filters with unit response variance, by spherical k-means up to sign on whitened `patches`."""
    if not len(patches):
        return np.zeros_like(centres)
    patches = patches.astype(np.float64)
    covariance = (patches.T * weights) @ patches
    variances, axes = np.linalg.eigh(covariance)
    whitening = (axes / np.sqrt(variances + _WHITENING_FLOOR)) @ axes.T
    whitened = patches @ whitening
    for _ in range(_KMEANS_ITERATIONS):
        responses = whitened @ centres.T
        nearest = np.abs(responses).argmax(axis=1)
        weighted_responses = weights * responses[np.arange(len(whitened)), nearest]
        sums = np.stack(
            [np.bincount(nearest, weighted_responses * column, len(centres)) for column in whitened.T], axis=1
        )
        centres = sums + 1e-6 * centres  # A centre with no assigned patch is unchanged.
        centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    filters = centres @ whitening
    return filters / np.sqrt(((filters @ covariance) * filters).sum(axis=1).mean())


@attrs.frozen
class Combine(Transform):
    """Concatenates the features of several transforms, each scaled to a fraction of the variance.

    With `components` set and more than `reduce_above` distinct training rows, PCA then reduces the features,
    which nearly preserves distances and makes kernels cheaper. It is fitted on at most 6,000 distinct rows.
    """

    parts: tuple[Transform, ...] = key(doc="The transforms. Each receives the same rows.")
    shares: tuple[float, ...] | None = key(
        None, above=0, doc="The relative variance of each part. Default: all equal."
    )
    components: int | None = key(
        None, at_least=1, at_most=2_000, doc="The number of principal components. Default: no reduction."
    )
    reduce_above: int = key(
        3_000,
        at_least=0,
        below=_MAX_COMBINE_ROWS,
        doc="PCA is skipped up to this many distinct rows, because its components would generalise poorly.",
    )

    def __attrs_post_init__(self) -> None:
        if not self.parts:
            raise LusiError("`parts` is empty: list one or more transforms.")
        if self.shares is not None and len(self.shares) != len(self.parts):
            raise LusiError(
                f"`parts` has {len(self.parts)} entries and `shares` has {len(self.shares)}: give one value "
                "per part."
            )
        for part in self.parts:
            if part.supervised:
                raise LusiError(
                    f"{part.describe()} is supervised, so it cannot be in `parts`: put it after "
                    "transform.combine."
                )

    def fit(self, data: Dataset) -> FittedTransform:
        sample = sample_by_hash(data, _MAX_COMBINE_ROWS)
        weights = sample.weights / sample.weights.sum()
        variance_weights = np.array(self.shares or [1.0] * len(self.parts))
        chains, scales, blocks = [], [], []
        for part, fraction in zip(self.parts, variance_weights / variance_weights.sum(), strict=True):
            features = fit_features([part], sample)
            if features.augmentations:
                raise LusiError(
                    f"{part.describe()} makes copies, so it cannot be in `parts`: put it before "
                    "transform.combine."
                )
            deviations = _compute_weighted_deviations(features.rows.values, weights)
            norm = np.sqrt(np.einsum("ij,ij->i", deviations, deviations).sum(dtype=np.float64))
            chains.append(features.chain)
            scales.append(float(np.sqrt(fraction) / norm) if norm else 1.0)
            blocks.append(deviations)
        fitted = FittedCombine(tuple(chains), tuple(scales))
        feature_counts = [block.shape[1] for block in blocks]
        if (
            self.components is None
            or len(sample) <= self.reduce_above
            or sum(feature_counts) <= self.components
        ):
            return fitted
        return attrs.evolve(
            fitted, axes=_compute_principal_axes(fitted.concatenate_blocks(blocks), self.components)
        )


@attrs.frozen(eq=False)
class FittedCombine(FittedTransform):
    chains: tuple[TransformChain, ...]
    scales: tuple[float, ...]
    # Shape (features, components), in float64 so that rounding does not depend on the batch.
    axes: Array | None = None

    def apply(self, rows: Rows) -> Rows:
        if rows.image_shape is not None:
            # Validate first, so that an error gives the image's index among all rows.
            get_validated_images(rows)
        blocks = make_slices(len(rows), _BLOCK_ROWS) or [slice(0)]
        return Rows(
            np.concatenate(map_parallel(lambda block: self._compute_features(rows.take(block)), blocks))
        )

    def concatenate_blocks(self, blocks: list[Array]) -> Array:
        return np.hstack([block * scale for block, scale in zip(blocks, self.scales, strict=True)])

    def _compute_features(self, rows: Rows) -> Array:
        features = self.concatenate_blocks([chain.apply(rows).values for chain in self.chains])
        return features if self.axes is None else (features @ self.axes).astype(features.dtype)


def _compute_weighted_deviations(values: Array, weights: Array) -> Array:
    """Return S with SᵀS the weighted covariance.

    The first row is subtracted, so a constant gives exactly zero.
    """
    deviations = np.subtract(values, values[0], dtype=np.promote_types(values.dtype, np.float32))
    weights = weights.astype(deviations.dtype)
    deviations -= weights @ deviations
    deviations *= np.sqrt(weights)[:, None]
    return deviations


def _compute_principal_axes(deviations: Array, component_count: int) -> Array:
    """Return approximate leading right singular vectors, by randomised subspace iteration."""
    sketch_size = min(component_count + component_count // 4 + 8, *deviations.shape)
    sketch = np.random.default_rng(0).standard_normal((len(deviations), sketch_size), np.float32)
    for _ in range(2):
        axes = np.linalg.qr(product(deviations.T, sketch))[0]
        sketch = product(deviations, axes)
    rotation = np.linalg.eigh(product(sketch.T, sketch).astype(np.float64))[1]
    return product(axes, rotation[:, ::-1][:, :component_count].copy())


def build_candidate_chains(shape: ImageShape) -> list[tuple[Transform, ...]]:
    """Return the default candidate chains for `shape`: one for strokes, and a slower one for textures."""
    enlarge, shrink, side = Enlarge(), Shrink(), max(shape[:2])
    resizing = (enlarge,) if side < enlarge.size else (shrink,) if side > shrink.size else ()
    strokes = Combine((Gradients(directions=12),), components=160)
    return [
        (*resizing, Deskew(), strokes),
        (*resizing, _build_photo_features() if len(shape) == 3 else _build_texture_features()),
    ]


def _build_texture_features() -> Combine:
    return Combine((Patches(), Gradients(), Intensities()), shares=(0.72, 0.22, 0.06), components=512)


def _build_photo_features() -> Combine:
    """Return features with patches of the brightness only: patches of all three channels were no better."""
    brightness = (Patches(patterns=96, cells=5, noise=0.05, cropped=True), Gradients(), Intensities())
    colour = (Gradients(cells=4, colour=True), Intensities(cells=5, colour=True))
    return Combine((*brightness, *colour), shares=(0.64, 0.2, 0.05, 0.06, 0.05), components=512)
