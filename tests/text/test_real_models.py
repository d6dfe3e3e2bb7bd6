"""Tests with two real pretrained models. They download, so they run only if LUSI_TEST_DOWNLOADS is set."""

import os
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_sample_images

from lusi_engine import LUSIClassifier, load_model

pytestmark = pytest.mark.skipif(not os.environ.get("LUSI_TEST_DOWNLOADS"), reason="Downloads models.")

TRAINING_NOUNS = {
    "animal": "dog cat horse cow sheep goat pig duck",
    "vehicle": "car bus train truck van boat ship tram",
}
TEST_NOUNS = {"animal": "zebra rabbit wolf elephant", "vehicle": "bicycle scooter taxi helicopter"}
CROP_SIZE = 160


def make_sentences(nouns_by_label):
    rows = [
        (f"yesterday we saw a {noun}", label)
        for label, nouns in nouns_by_label.items()
        for noun in nouns.split()
    ]
    table = pd.DataFrame(rows, columns=["text", "label"])
    return table[["text"]], table.label


def make_crops(count, seed):
    """Return random crops of scikit-learn's two sample photos, and the index of each crop's photo."""
    photos, labels = load_sample_images().images, np.arange(count) % 2
    corners = np.random.default_rng(seed).integers((60, 100), (200, 260), (count, 2))
    crops = [
        photos[label][top : top + CROP_SIZE, left : left + CROP_SIZE]
        for label, (top, left) in zip(labels, corners, strict=True)
    ]
    return np.array(crops), labels


def assert_saved_model_generalises(model, training_data, test_data, path):
    model.fit(*training_data).save(path)
    assert re.search('revision = "[0-9a-f]{40}"', model.to_toml())
    assert load_model(path).score(*test_data) == 1


def test_text_model_classifies_unseen_nouns(tmp_path):
    model = LUSIClassifier(embed="sentence-transformers/all-MiniLM-L6-v2")
    training_data, test_data = make_sentences(TRAINING_NOUNS), make_sentences(TEST_NOUNS)
    assert_saved_model_generalises(model, training_data, test_data, tmp_path / "model.lusi")


def test_image_model_classifies_unseen_crops(tmp_path):
    model = LUSIClassifier(embed="facebook/dinov2-small", images=(CROP_SIZE, CROP_SIZE, 3))
    assert_saved_model_generalises(model, make_crops(8, 0), make_crops(4, 1), tmp_path / "model.lusi")
