"""Files of format version 1 must load, and predict the same, in every later release."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import tomli
from model_files import generate_corrupt_documents, read_members, write_members

from lusi_engine import Column, LusiError, Rows
from lusi_engine.kinds import Classifier
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.plugins.registry import get_installed_registry
from lusi_engine.storage import read_model

FILES = sorted(Path(__file__).with_name("version_1").glob("*.lusi"))
parametrise_files = pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)


def read_expected(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    columns = (Column(**column | {"levels": tuple(column["levels"])}) for column in expected["columns"])
    return Rows(np.array(expected["rows"], dtype=float), tuple(columns)), expected["probabilities"]


@parametrise_files
def test_predictions_are_unchanged(path):
    rows, probabilities = read_expected(path)
    model = read_model(path)
    assert json.loads(read_members(path)["model.json"])["version"] == 1
    assert model.classes.tolist() == ["a", "b", "c"]
    np.testing.assert_allclose(model.probabilities(rows), probabilities, atol=1e-4)


@parametrise_files
def test_stored_pipeline_still_builds(path):
    (table,) = tomli.loads(read_members(path)["pipeline.toml"].decode())["nodes"].values()
    assert (
        ComponentBuilder(get_installed_registry())
        .build(table, Classifier)
        .origin.use.startswith("classifier.")
    )


@parametrise_files
def test_edited_copy_is_rejected_or_works(path, tmp_path):
    members, rows = read_members(path), read_expected(path)[0]
    for document in generate_corrupt_documents(members["model.json"], 40, random.Random(0)):
        write_members(tmp_path / "copy", members | {"model.json": document})
        try:
            probabilities = read_model(tmp_path / "copy").probabilities(rows)
        except LusiError:
            continue
        np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)


def test_the_files_hold_every_kind_of_component_that_a_model_can():
    documents = (json.loads(read_members(path)["model.json"]) for path in FILES)
    kinds = {
        entry["use"].split(".")[0]
        for document in documents
        for entry in document["classes"]
        if "use" in entry
    }
    assert kinds >= {"calibration", "classifier", "kernel", "predicate", "solver", "transform", "v"}
