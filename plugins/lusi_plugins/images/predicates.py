"""Predicates for images: low DCT frequencies, regional means, mirror symmetry and Lie derivatives."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Literal, get_args

import attrs
import numpy as np

from lusi_engine import Array, LusiError, Rows, key
from lusi_engine.kinds import Block, Predicate
from lusi_plugins.images.operations import (
    apply_gaussian_blur,
    apply_separable_filter,
    compute_pixel_offsets,
    get_grey_images,
    map_chunks,
)

PixelRegion = tuple[int, int, int, int]

MirrorAxis = Literal["horizontal", "vertical", "centre"]

_FLIP_AXES = {"horizontal": (1,), "vertical": (2,), "centre": (1, 2)}

Motion = Literal["across", "down", "rotation", "scaling", "stretch", "shear", "thickening"]


@attrs.frozen
class Cosine(Predicate):
    """The lowest coefficients of the orthonormal discrete cosine transform (DCT-II) of an h by w image.

    Column (u, v) is proportional to Σ x[i, j]·cos(πu(i + ½)/h)·cos(πv(j + ½)/w).
    """

    frequencies: int = key(4, at_least=1, doc="The number of frequencies per axis: 4 gives 16 columns.")

    def blocks(self, rows: Rows) -> Iterator[Block]:
        images, frequency_count = get_grey_images(rows), self.frequencies
        _, height, width = images.shape
        if frequency_count > min(height, width):
            raise LusiError(
                f"`frequencies` is {frequency_count}, but a {height} by {width} image has at most "
                f"{min(height, width)}."
            )
        down, across = _build_dct_basis(height, frequency_count), _build_dct_basis(width, frequency_count)
        values = map_chunks(
            lambda chunk: apply_separable_filter(chunk.astype(np.float64), down, across), images
        )
        yield Block(
            [f"cosine[{u}, {v}]" for u, v in np.ndindex(frequency_count, frequency_count)],
            values.reshape(-1, frequency_count**2),
        )


def _build_dct_basis(length: int, frequency_count: int) -> Array:
    waves = np.cos(np.pi * np.outer(np.arange(frequency_count), np.arange(length) + 0.5) / length)
    return waves / np.linalg.norm(waves, axis=1, keepdims=True)


@attrs.frozen
class Shading(Predicate):
    """The mean pixel value of each region: the cells of a grid, or explicit rectangles."""

    grid: tuple[int, int] | None = key(
        None,
        at_least=1,
        doc="The number of cells vertically and horizontally. Default: 3 by 3, unless `regions` is set.",
    )
    regions: tuple[PixelRegion, ...] = key(
        (), doc="Rectangles [top, bottom, left, right] in zero-based pixels, excluding bottom and right."
    )

    def __attrs_post_init__(self) -> None:
        for region in self.regions:
            top, bottom, left, right = region
            if not (0 <= top < bottom and 0 <= left < right):
                raise LusiError(
                    f"The region {list(region)} in `regions` needs 0 ≤ top < bottom and 0 ≤ left < right."
                )

    def columns(self, rows: Rows) -> Mapping[str, Array]:
        images = get_grey_images(rows)
        _, height, width = images.shape
        columns = {}
        for region in (*self._compute_grid_cells(height, width), *self.regions):
            top, bottom, left, right = region
            if bottom > height or right > width:
                raise LusiError(
                    f"The region {list(region)} in `regions` extends outside the {height} by {width} image."
                )
            region_pixels = images[:, top:bottom, left:right]
            columns[f"shading[{top}:{bottom}, {left}:{right}]"] = region_pixels.mean(
                axis=(1, 2), dtype=np.float64
            )
        return columns

    def _compute_grid_cells(self, height: int, width: int) -> list[PixelRegion]:
        if self.regions and not self.grid:
            return []
        grid_rows, grid_columns = self.grid or (min(3, height), min(3, width))
        if grid_rows > height or grid_columns > width:
            raise LusiError(
                f"`grid` is {grid_rows} by {grid_columns}, which is finer than the {height} by {width} image."
            )
        return [
            (*rows, *columns)
            for rows, columns in product(_split_axis(height, grid_rows), _split_axis(width, grid_columns))
        ]


def _split_axis(length: int, count: int) -> list[tuple[int, int]]:
    return [(length * band // count, length * (band + 1) // count) for band in range(count)]


@attrs.frozen
class Symmetry(Predicate):
    """The paper's symmetry measure (N, N*): the inner product of a blurred image with its mirror image.

    Horizontal symmetry swaps top and bottom, as in a 3; vertical swaps left and right, as in an A;
    symmetry about the centre swaps both, as in an S.
    """

    axes: tuple[MirrorAxis, ...] = key(
        ("horizontal", "vertical"), doc="The mirror axes. Each gives one column."
    )
    blur: float = key(1.0, at_least=0, doc="The standard deviation of the Gaussian blur, in pixels.")
    normalised: bool = key(
        False,
        doc=(
            "Return the correlation of N and N*, from −1 to 1, which is invariant to brightness and contrast."
        ),
    )

    def __attrs_post_init__(self) -> None:
        if not self.axes:
            raise LusiError(f"`axes` is empty: list one or more of {', '.join(_FLIP_AXES)}.")

    def columns(self, rows: Rows) -> Mapping[str, Array]:
        measures = map_chunks(self._compute_measures, get_grey_images(rows))
        return {f"{axis} symmetry": column for axis, column in zip(self.axes, measures.T, strict=True)}

    def _compute_measures(self, images: Array) -> Array:
        if self.normalised:  # Subtract the first pixel, so that a constant image is exactly zero.
            images = apply_gaussian_blur(np.subtract(images, images[:, :1, :1], dtype=np.float64), self.blur)
            images -= images.mean(axis=(1, 2), keepdims=True)
            norms = np.linalg.norm(images, axis=(1, 2), keepdims=True)
            images /= np.where(norms > 0, norms, 1)
        else:
            images = apply_gaussian_blur(images, self.blur)
        mirrors = (np.flip(images, _FLIP_AXES[axis]) for axis in self.axes)
        return np.stack([(images * mirror).sum(axis=(1, 2)) for mirror in mirrors], axis=1)


@attrs.frozen
class Tangent(Predicate):
    """The length ‖Lf‖ of each Lie derivative of a blurred image f: 0 if the motion leaves it unchanged.

    With x to the right and y down from the middle, Lf is fx for `across`, fy for `down`, y·fx − x·fy for
    `rotation`, x·fx + y·fy for `scaling`, x·fx − y·fy for `stretch`, y·fx + x·fy for `shear`, and
    √(fx² + fy²) for `thickening`.
    """

    motions: tuple[Motion, ...] = key(get_args(Motion), doc="The motions. Each gives one column.")
    blur: float = key(1.0, at_least=0, doc="The standard deviation of the Gaussian blur, in pixels.")

    def __attrs_post_init__(self) -> None:
        if not self.motions:
            raise LusiError(f"`motions` is empty: list one or more of {', '.join(get_args(Motion))}.")

    def columns(self, rows: Rows) -> Mapping[str, Array]:
        norms = map_chunks(self._compute_norms, get_grey_images(rows))
        return {f"tangent {motion}": column for motion, column in zip(self.motions, norms.T, strict=True)}

    def _compute_norms(self, images: Array) -> Array:
        images = apply_gaussian_blur(images, self.blur)
        fy, fx = (np.gradient(images, axis=axis) if images.shape[axis] > 1 else 0 * images for axis in (1, 2))
        y, x = compute_pixel_offsets(images.shape[1])[:, None], compute_pixel_offsets(images.shape[2])
        derivatives = {
            "across": [fx],
            "down": [fy],
            "rotation": [y * fx - x * fy],
            "scaling": [x * fx + y * fy],
            "stretch": [x * fx - y * fy],
            "shear": [y * fx + x * fy],
            "thickening": [fx, fy],
        }
        squares = [
            sum(np.square(part).sum(axis=(1, 2)) for part in derivatives[motion]) for motion in self.motions
        ]
        return np.sqrt(np.stack(squares, axis=1))
