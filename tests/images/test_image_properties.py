"""Properties of every chain of image transforms."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.kernel_ridge import KernelRidge

from lusi_engine import LusiError, Rows
from lusi_plugins.images.features import Combine, Gradients, Intensities, Patches, build_candidate_chains
from lusi_plugins.images.preprocessing import Copies, Deskew, Enlarge

STROKES, TEXTURES = build_candidate_chains((14, 11))
REDUCED = (Combine((Patches(4), Gradients(), Intensities()), components=5, reduce_above=0),)
chains = pytest.mark.parametrize(
    "chain", [STROKES, TEXTURES, REDUCED], ids=["strokes", "textures", "reduced"]
)


def compute_ridge_error(features, labels, train_count):
    features = features / np.sqrt(features[:train_count].var(axis=0).sum())
    model = KernelRidge(alpha=0.01, kernel="rbf", gamma=0.3).fit(
        features[:train_count], np.eye(10)[labels[:train_count]]
    )
    return np.mean(model.predict(features[train_count:]).argmax(axis=1) != labels[train_count:])


@chains
@pytest.mark.parametrize(("background", "contrast"), [(0, 255), (-1, 2), (255, -255), (1.7e9, 1), (0, 1e-60)])
def test_range_and_polarity_do_not_matter(fit, figures, chain, background, contrast):
    expected = fit(chain, figures).rows.values
    actual = fit(chain, background + contrast * figures).rows.values
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@chains
def test_a_row_does_not_depend_on_its_batch(fit, figures, chain):
    apply = fit(chain, figures).chain.apply
    together = apply(Rows.from_images(np.tile(figures, (8, 1, 1)))).values
    assert together.dtype == np.float32
    for part in (slice(0), slice(39, 40), slice(3, 10)):
        np.testing.assert_array_equal(apply(Rows.from_images(figures[part])).values, together[280:][part])


@chains
def test_weights_equal_duplicates_in_any_order(fit, figures, chain):
    random = np.random.default_rng(2)
    figures = figures * random.uniform(0.3, 1, (40, 1, 1))
    weights = random.integers(1, 4, 40)
    weighted = fit(chain, figures, weights)
    repeated = fit(chain, random.permutation(np.repeat(figures, weights, axis=0)))
    np.testing.assert_allclose(
        repeated.chain.apply(Rows.from_images(figures)).values, weighted.rows.values, atol=1e-7
    )


@chains
@pytest.mark.parametrize("level", [0, 7])
def test_blank_images_give_finite_features(fit, figures, chain, level):
    blanks = np.full((5, 14, 11), level, np.uint8)
    features = fit(chain, blanks)
    assert not features.rows.values.any()
    assert np.isfinite(features.chain.apply(Rows.from_images(figures)).values).all()
    assert np.isfinite(fit(chain, figures).chain.apply(Rows.from_images(blanks)).values).all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (8, 8), (300, 3), (33, 45), (512, 512)])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16])
def test_any_shape_gives_a_bounded_number_of_features(fit, shape, dtype):
    images = np.random.default_rng(3).integers(2, size=(3, *shape)).astype(dtype)
    images.flags.writeable = False
    for chain in build_candidate_chains(shape):
        assert 0 < len(fit(chain, images).rows.columns) <= 4_048


def test_copies_pass_through_later_transforms(fit, figures):
    features = fit([Copies(rotations=()), Gradients()], figures)
    assert len(features.augmentations) == 4
    lowered = features.chain.apply(Rows.from_images(np.roll(figures, 1, axis=1)))
    np.testing.assert_allclose(features.augmentations[1].values, lowered.values, atol=1e-5)


@pytest.mark.parametrize("transform", [Enlarge(), Deskew(), Gradients(), Patches(), Copies(), *REDUCED])
def test_missing_values_tables_and_huge_images_are_rejected(fit, figures, transform):
    with pytest.raises(LusiError, match="needs images"):
        fit([Gradients(), transform], figures)
    with pytest.raises(LusiError, match="Too many pixels"):
        fit([transform], np.zeros((1, 513, 512), np.uint8))
    figures[3, 4, 5] = np.nan
    with pytest.raises(LusiError, match=r"Image 3 has nan at pixel \(4, 5\)"):
        fit([transform], figures)


@pytest.mark.parametrize("transform", [Enlarge(512), Copies()])
def test_output_over_the_memory_budget_is_rejected(fit, figures, transform, monkeypatch):
    monkeypatch.setenv("LUSI_MEMORY_GB", "0.0001")
    with pytest.raises(LusiError, match="memory budget"):
        fit([transform], np.tile(figures, (3, 1, 1)))


def test_stroke_features_halve_the_error_of_pixels_on_digits(fit):
    digits = load_digits()
    order = np.random.default_rng(4).permutation(len(digits.target))
    images, labels = digits.images[order], digits.target[order]
    features = fit(build_candidate_chains((8, 8))[0], images[:100]).chain.apply(Rows.from_images(images))
    assert compute_ridge_error(features.values, labels, 100) < 0.5 * compute_ridge_error(
        digits.data[order], labels, 100
    )


def test_texture_features_detect_a_low_contrast_pattern_that_stroke_features_miss(fit):
    random = np.random.default_rng(5)
    labels, (y, x) = np.arange(160) % 2, np.mgrid[-14:14, -14:14]
    images = np.empty((160, 28, 28))
    for image, label in zip(images, labels, strict=True):
        weave = (x + y) % 2 if label else random.integers(2, size=x.shape)
        outline = np.hypot(x / random.uniform(6, 13), y / random.uniform(6, 13)) < 1
        image[...] = outline * (random.uniform(0.3, 1) + 0.03 * weave + random.normal(0, 0.004, x.shape))
    strokes, textures = (
        compute_ridge_error(fit(chain, images[:80]).chain.apply(Rows.from_images(images)).values, labels, 80)
        for chain in build_candidate_chains((28, 28))
    )
    assert textures < min(0.03, strokes / 2)
