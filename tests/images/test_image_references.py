"""Each transform against a reference implementation that processes one image at a time."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from lusi_engine import LusiError
from lusi_plugins.images.features import Combine, Gradients, Intensities, Patches
from lusi_plugins.images.preprocessing import Copies, Deskew, Enlarge, Shrink


def apply_reference_pooling(responses, cells):
    height, width = responses.shape
    y, x = np.indices(responses.shape) + 0.5
    means = []
    for row, column in np.ndindex(cells, cells):
        squares = (y * cells / height - row - 0.5) ** 2 + (x * cells / width - column - 0.5) ** 2
        means.append(np.average(np.maximum(responses, 0), weights=np.exp(-2 * squares)))
    return np.sqrt(means)


def compute_moments(image):
    coordinates = np.indices(image.shape).reshape(2, -1)
    return np.average(coordinates, 1, image.ravel()), np.cov(coordinates, aweights=image.ravel(), ddof=0)


@pytest.mark.parametrize(("transform", "shape"), [(Enlarge(28), (28, 22)), (Shrink(7), (7, 6))])
def test_resizing_is_bicubic_with_background_outside(fit, figures, transform, shape):
    height, width = shape
    for image, actual in zip(figures, fit([transform], figures).rows.images(), strict=True):
        framed = Image.fromarray(np.pad(image, 10).astype(np.float32))
        expected = framed.resize((width, height), Image.Resampling.BICUBIC, box=(10, 10, 21, 24))
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("transform", [Enlarge(10), Shrink(20)])
def test_resizing_goes_one_way_only(fit, figures, transform):
    np.testing.assert_allclose(fit([transform], figures).rows.images(), figures, atol=1e-6)


@pytest.mark.parametrize("rescale", [False, True])
def test_deskew_is_the_affine_map_from_the_moments(fit, figures, rescale):
    for image, actual in zip(figures, fit([Deskew(rescale)], figures).rows.images(), strict=True):
        mean, covariance = compute_moments(image)
        slant = covariance[0, 1] / (covariance[0, 0] + 1 / 12)
        matrix = np.array([[1, 0], [slant, 1]])
        if rescale:
            undo = np.linalg.inv(matrix)
            relative_stds = np.sqrt(np.diag(undo @ (covariance + np.eye(2) / 12) @ undo.T)) / image.shape
            matrix = matrix * np.sqrt(relative_stds * relative_stds.max()) / 0.23
        offset = mean - matrix @ (np.array(image.shape) - 1) / 2
        expected = ndimage.affine_transform(image, matrix, offset, order=1, mode="grid-constant")
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_deskew_straightens_and_centres_a_slanted_bar(fit):
    bar = np.zeros((21, 21))
    for row in range(2, 14):
        bar[row, 3 + row // 2 : 6 + row // 2] = 1
    mean, covariance = compute_moments(fit([Deskew()], bar[None]).rows.images()[0])
    assert mean == pytest.approx([10, 10], abs=0.1)
    assert abs(covariance[0, 1] / covariance[0, 0]) < 0.02


def test_gradients_are_pooled_directions(fit, figures):
    for image, actual in zip(figures[:8], fit([Gradients(6, 3, blur=0)], figures).rows.values, strict=False):
        gy, gx = (slope[1:-1, 1:-1] for slope in np.gradient(np.pad(image, 1)))
        length, angle, step = np.hypot(gx, gy), np.arctan2(gy, gx), np.pi / 3
        strength = length / np.sqrt(length + 0.01)
        expected = np.hstack(
            [
                apply_reference_pooling(strength * (np.cos(angle - k * step) - np.cos(step)), 3)
                for k in range(6)
            ]
        )
        np.testing.assert_allclose(actual, expected / np.linalg.norm(expected), atol=5e-4)


def test_intensities_keep_both_sides_of_the_background(fit, figures):
    figures[:, 0, 3:8] = -0.4
    for image, actual in zip(figures, fit([Intensities(4)], figures).rows.values, strict=True):
        np.testing.assert_allclose(
            actual,
            np.hstack([apply_reference_pooling(image, 4), apply_reference_pooling(-image, 4)]),
            atol=5e-4,
        )


@pytest.mark.parametrize("size", [3, 4])
def test_patches_are_pooled_responses_to_normalised_patches(fit, figures, size):
    features = fit([Patches(5, size, cells=2)], figures)
    filters = features.chain.steps[0].fitted.filters
    for image, actual in zip(figures[:4], features.rows.values, strict=False):
        padded, maps = np.pad(image, size // 2), np.empty((10, *image.shape))
        for y, x in np.ndindex(image.shape):
            patch = padded[y : y + size, x : x + size].ravel()
            maps[:, y, x] = filters[:, :-1] @ (patch - patch.mean()) / np.sqrt(patch.var() + 1e-4) - 0.7
        np.testing.assert_allclose(
            actual, np.hstack([apply_reference_pooling(channel, 2) for channel in maps]), atol=5e-4
        )


def test_copies_are_shifted_and_rotated_in_the_users_units(fit, figures):
    images = 200 - 100 * figures
    features = fit([Copies(shifts=(1.5,), rotations=(20,))], images)
    np.testing.assert_array_equal(features.rows.images(), images)
    options = {"order": 1, "mode": "grid-constant", "cval": 200}
    shifts = [(0, -1.5, 0), (0, 1.5, 0), (0, 0, -1.5), (0, 0, 1.5)]
    expected = [ndimage.shift(images, shift, **options) for shift in shifts]
    expected += [ndimage.rotate(images, degrees, (1, 2), reshape=False, **options) for degrees in (20, -20)]
    np.testing.assert_allclose([copy.images() for copy in features.augmentations], expected, atol=1e-3)


def test_combine_scales_parts_to_their_variance_fractions(fit, figures):
    combined = fit([Combine((Gradients(4, 2), Intensities(2)), shares=(3, 1))], figures).rows.values
    for actual, part, fraction in (
        (combined[:, :16], Gradients(4, 2), 0.75),
        (combined[:, 16:], Intensities(2), 0.25),
    ):
        alone = fit([part], figures).rows.values
        np.testing.assert_allclose(actual, alone * np.sqrt(fraction / alone.var(axis=0).sum()), rtol=1e-4)


def test_combine_keeps_the_leading_components_only_when_rows_are_many(fit, figures):
    full = fit([Combine((Gradients(),), components=6, reduce_above=40)], figures).rows.values
    reduced = fit([Combine((Gradients(),), components=6, reduce_above=39)], figures).rows.values
    assert full.shape[1] == 392
    variances = np.linalg.svd(full - full.mean(axis=0), compute_uv=False)[:6] ** 2 / 40
    np.testing.assert_allclose(reduced.var(axis=0), variances, rtol=0.02)


@pytest.mark.parametrize(
    ("make_transform", "message"),
    [
        (lambda: Combine(()), "`parts` is empty"),
        (lambda: Combine((Gradients(),), (1, 2)), "give one value per part"),
        (lambda: Combine((Copies(),)), "makes copies"),
    ],
)
def test_combine_rejects_invalid_parts(fit, figures, make_transform, message):
    with pytest.raises(LusiError, match=message):
        fit([make_transform()], figures)
