import numpy as np
import pytest
from scipy import ndimage

from lusi_engine import Dataset, Rows
from lusi_engine.fitting.features import fit_features


@pytest.fixture
def figures():
    """Return 40 smooth shapes of 14 by 11 pixels on a background of 0, each with a maximum of 1."""
    noise = np.random.default_rng(0).normal(size=(40, 10, 7))
    images = np.pad(ndimage.gaussian_filter(noise, (0, 1, 1)).clip(0) + 0.02, ((0, 0), (2, 2), (2, 2)))
    return images / images.max(axis=(1, 2), keepdims=True)


@pytest.fixture
def fit():
    def fit(transforms, images, weights=None):
        data = Dataset(Rows.from_images(images), np.zeros(len(images), int), np.array([0]))
        if weights is not None:
            data = Dataset(data.rows, data.labels, data.classes, np.asarray(weights, float))
        return fit_features(transforms, data)

    return fit
