"""Files of format version 2 and later must load, and predict the same, in every later release."""

import json
import re

import numpy as np
import pytest
from model_files import read_members
from stored_models import MODEL_DIRECTORY, collect_predictions, to_estimator_input

from lusi_engine import load_model
from lusi_engine.plugins.registry import get_installed_registry

FILES = sorted(MODEL_DIRECTORY.parent.glob("version_[2-9]/*.lusi"))
# Pretrained models need their weights; models with functions cannot be saved; a skops archive depends on the
# version of scikit-learn; the rest are never written.
NOT_STORED = {
    *("embeddings.of_images", "embeddings.of_texts", "embeddings.pretrained"),
    *("predicates.call", "predicates.on_table"),
    *("baselines.sklearn", "baselines.sklearn_transform", "baselines.stored_estimator"),
    *("engine.dataset", "lusi.left_out"),
}


def extract_numbers(summary):
    """Return the numbers in `summary`, whose wording may change between releases."""
    return re.findall(r"\d+(?:[.,]\d+)*", " ".join(summary or ()))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_predictions_are_unchanged(path):
    expected, model = json.loads(path.with_suffix(".json").read_text()), load_model(path)
    actual = collect_predictions(model, to_estimator_input(expected["kind"], expected["rows"]))
    for name, expected_output in expected["answers"].items():
        np.testing.assert_allclose(actual[name], expected_output, atol=1e-4, rtol=1e-4, err_msg=name)
    assert extract_numbers(model.details_.get("summary")) == extract_numbers(expected["summary"])


def test_the_files_hold_every_saved_class():
    documents = [json.loads(read_members(path)["model.json"]) for path in FILES]
    assert [f"version_{document['version']}" for document in documents] == [
        path.parent.name for path in FILES
    ]
    assert FILES[-1].parent == MODEL_DIRECTORY
    stored = {entry.get("tag") for document in documents for entry in document["classes"]}
    built_in = {tag for tags in get_installed_registry().manager.hook.lusi_saved_classes() for tag in tags}
    assert built_in - stored == NOT_STORED
