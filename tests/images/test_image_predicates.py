import numpy as np
import pytest
from scipy import fft, ndimage

from lusi_engine import LusiError, Rows
from lusi_plugins.images.predicates import Cosine, Shading, Symmetry, Tangent

PREDICATES = [Symmetry(), Symmetry(normalised=True), Shading(), Cosine(), Tangent()]


def compute_columns(predicate, images):
    (block,) = predicate.blocks(Rows.from_images(images))
    return dict(zip(block.names, block.values.T, strict=True))


def apply_reference_blur(image, sigma):
    smooth = ndimage.gaussian_filter(image, sigma, mode="constant", truncate=7)
    return smooth / ndimage.gaussian_filter(np.ones_like(image), sigma, mode="constant", truncate=7)


@pytest.mark.parametrize("sigma", [0, 1.5])
def test_symmetry_is_the_inner_product_with_the_mirror_image(figures, sigma):
    actual = compute_columns(Symmetry(("horizontal", "vertical", "centre"), sigma), figures)
    for index, image in enumerate(figures):
        n = apply_reference_blur(image, sigma)
        for axis, mirror in {"horizontal": n[::-1], "vertical": n[:, ::-1], "centre": n[::-1, ::-1]}.items():
            assert actual[f"{axis} symmetry"][index] == pytest.approx(np.vdot(n, mirror))


def test_normalised_symmetry_is_a_correlation_and_zero_for_a_blank():
    three = np.zeros((7, 6))
    three[[1, 3, 5], 1:5] = three[1:6, 4] = 1
    actual = compute_columns(
        Symmetry(normalised=True), np.stack([three, 255 - 90 * three, np.full((7, 6), 0.3)])
    )
    assert actual["horizontal symmetry"] == pytest.approx([1, 1, 0])
    n = apply_reference_blur(three, 1)
    vertical = np.corrcoef(n.ravel(), n[:, ::-1].ravel())[0, 1]
    assert actual["vertical symmetry"] == pytest.approx([vertical, vertical, 0])


def test_shading_is_the_mean_per_cell_and_region(figures):
    actual = compute_columns(Shading((2, 1), ((1, 4, 2, 9),)), figures)
    assert list(actual) == ["shading[0:7, 0:11]", "shading[7:14, 0:11]", "shading[1:4, 2:9]"]
    assert actual["shading[7:14, 0:11]"] == pytest.approx([image[7:].mean() for image in figures])
    assert actual["shading[1:4, 2:9]"] == pytest.approx([image[1:4, 2:9].mean() for image in figures])
    assert len(compute_columns(Shading(regions=((1, 4, 2, 9),)), figures)) == 1


def test_cosine_is_the_corner_of_the_cosine_transform(figures):
    actual = compute_columns(Cosine(3), figures)
    expected = fft.dctn(figures, axes=(1, 2), norm="ortho")
    assert len(actual) == 9
    for u, v in np.ndindex(3, 3):
        assert actual[f"cosine[{u}, {v}]"] == pytest.approx(expected[:, u, v])


@pytest.mark.parametrize(
    ("motion", "velocity"),
    [
        ("across", lambda y, x: (0, 1)),
        ("down", lambda y, x: (1, 0)),
        ("rotation", lambda y, x: (-x, y)),
        ("scaling", lambda y, x: (y, x)),
        ("stretch", lambda y, x: (-y, x)),
        ("shear", lambda y, x: (x, y)),
    ],
)
def test_tangent_is_the_rate_of_change_under_a_small_motion(motion, velocity):
    def draw_blob(y, x):
        return np.exp(-((y - 3) ** 2) / 90 - (x + y / 3) ** 2 / 50)

    y, x = np.mgrid[-30:31, -25:26]
    down, right = velocity(y, x)
    rate = np.linalg.norm(draw_blob(y + 1e-6 * down, x + 1e-6 * right) - draw_blob(y, x)) / 1e-6
    assert compute_columns(Tangent(blur=0), draw_blob(y, x)[None])[f"tangent {motion}"] == pytest.approx(
        rate, rel=0.03
    )


def test_thickening_is_the_length_of_the_gradient(figures):
    expected = [np.linalg.norm(np.gradient(apply_reference_blur(image, 1))) for image in figures]
    assert compute_columns(Tangent(), figures)["tangent thickening"] == pytest.approx(expected)


@pytest.mark.parametrize("predicate", PREDICATES)
def test_bytes_do_not_overflow_and_batches_do_not_matter(predicate):
    images = np.random.default_rng(1).integers(256, size=(700, 9, 12), dtype=np.uint8)
    together, alone = (
        compute_columns(predicate, images),
        compute_columns(predicate, images[-1:].astype(float)),
    )
    assert list(together) == list(alone) == list(compute_columns(predicate, images[:0]))
    for name in together:
        assert together[name][-1] == pytest.approx(alone[name][0], rel=1e-12)


@pytest.mark.parametrize("predicate", PREDICATES)
def test_a_table_is_rejected(predicate):
    with pytest.raises(LusiError, match="needs images"):
        list(predicate.blocks(Rows(np.zeros((3, 16)))))


@pytest.mark.parametrize(
    ("make_predicate", "message"),
    [
        (lambda: Shading(regions=((3, 3, 0, 2),)), "top < bottom"),
        (lambda: Shading(regions=((0, 15, 0, 2),)), "outside the 14 by 11"),
        (lambda: Shading((2, 12)), "finer"),
        (lambda: Cosine(12), "at most 11"),
        (lambda: Symmetry(()), "`axes` is empty"),
        (lambda: Tangent(()), "`motions` is empty"),
    ],
)
def test_invalid_parameters_are_rejected(figures, make_predicate, message):
    with pytest.raises(LusiError, match=message):
        compute_columns(make_predicate(), figures)
