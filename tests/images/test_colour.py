import numpy as np
import pytest

from lusi_engine import Dataset, LUSIClassifier, LusiError, Rows, load_model
from lusi_engine.fitting.features import fit_features
from lusi_plugins.images.features import Gradients, Intensities, Patches
from lusi_plugins.images.predicates import Symmetry
from lusi_plugins.images.preprocessing import Copies, Enlarge, Shrink

LUMINANCE = np.array([0.299, 0.587, 0.114])
LABELS = np.arange(60) % 2


@pytest.fixture
def tinted():
    """Return noise images whose class determines the hue, but not the brightness."""
    random = np.random.default_rng(0)
    tints = np.where(LABELS, 30, -30)[:, None, None, None] * np.array([1, -LUMINANCE[0] / LUMINANCE[1], 0])
    return random.uniform(60, 190, (60, 9, 12, 1)) + tints + random.normal(0, 3, (60, 9, 12, 3))


def compute_features(transform, images):
    return fit_features([transform], Dataset.of(Rows.from_images(images), LABELS))


def test_the_default_learns_from_colour_and_survives_saving(tinted, tmp_path):
    model = LUSIClassifier(images=(9, 12, 3)).fit(tinted[:30], LABELS[:30])
    assert model.score(tinted[30:], LABELS[30:]) == 1
    assert LUSIClassifier(images=(9, 12)).fit(tinted[:30], LABELS[:30]).score(tinted[30:], LABELS[30:]) < 0.8
    model.save(tmp_path / "m.lusi")
    actual = load_model(tmp_path / "m.lusi").predict_proba(tinted[30:].reshape(30, -1))
    np.testing.assert_allclose(actual, model.predict_proba(tinted[30:]), atol=1e-6)


@pytest.mark.parametrize(
    "transform", [Gradients(), Intensities(), Patches(patterns=4, cropped=True)], ids=repr
)
def test_three_equal_channels_give_the_features_of_one(transform, tinted):
    grey = tinted[..., 0].round()
    expected = compute_features(transform, grey).rows.values
    np.testing.assert_allclose(
        compute_features(transform, np.stack([grey] * 3, 3)).rows.values, expected, atol=2e-3
    )


@pytest.mark.parametrize("transform_class", [Gradients, Intensities])
def test_colour_features_are_those_of_two_differences(transform_class, tinted):
    foreground = tinted.astype(np.float32) / 255
    red, green, blue = np.moveaxis(foreground, 3, 0)
    expected = np.hstack(
        [
            transform_class().transform_foreground(red - green),
            transform_class().transform_foreground(red / 2 + green / 2 - blue),
        ]
    )
    np.testing.assert_allclose(
        transform_class(colour=True).transform_foreground(foreground), expected, atol=1e-4
    )
    with pytest.raises(LusiError, match="needs colour images"):
        compute_features(transform_class(colour=True), red)


@pytest.mark.parametrize("transform", [Enlarge(size=16), Shrink(size=6)], ids=repr)
def test_resizing_treats_channels_independently(transform, tinted):
    foreground = tinted.astype(np.float32)
    np.testing.assert_allclose(
        transform.transform_foreground(foreground)[..., 1],
        transform.transform_foreground(foreground[..., 1]),
        atol=1e-3,
    )
    assert compute_features(transform, tinted).rows.image_shape[1:] == (transform.size, 3)


def test_copies_keep_their_colour(tinted):
    raised = compute_features(Copies(rotations=()), tinted).augmentations[0].pixels()
    np.testing.assert_allclose(raised[:, :-1], tinted[:, 1:], atol=1e-3)


def test_predicates_read_the_brightness(tinted):
    actual, expected = (
        Symmetry().columns(Rows.from_images(images)) for images in (tinted, tinted @ LUMINANCE)
    )
    np.testing.assert_allclose(actual["vertical symmetry"], expected["vertical symmetry"], rtol=1e-6)


@pytest.mark.parametrize("shape", [(9, 12, 4), (9,), (9, 12, 3, 1), (9, 0, 3)])
def test_other_shapes_are_rejected(shape, tinted):
    with pytest.raises(LusiError, match=r"\(height, width, 3\)"):
        LUSIClassifier(images=shape).fit(tinted.reshape(60, -1), LABELS)
