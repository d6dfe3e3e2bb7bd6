"""A corrupt file raises a clear error, or loads as a working model."""

import io
import random
import zipfile

import numpy as np
import pytest
from model_files import (
    generate_corrupt_documents,
    generate_patient_data,
    get_object_fields,
    read_members,
    update_document,
    write_members,
)

from lusi_engine import LusiError, limits
from lusi_engine.plugins.registry import Registry
from lusi_engine.storage import model as model_module
from lusi_engine.storage import read_model, write_tree

ROWS = generate_patient_data().rows


@pytest.fixture
def load(saved, plugin, monkeypatch):
    registry = Registry([plugin])
    monkeypatch.setattr(
        model_module, "build_registry", lambda _: registry
    )  # Discover the plugins once for many loads.
    return lambda: read_model(saved)


def test_every_truncation_is_rejected(saved, load):
    content = saved.read_bytes()
    for length in [*range(0, len(content), 7), len(content) - 1]:
        saved.write_bytes(content[:length])
        with pytest.raises(LusiError, match=r"truncated or corrupt|not a lusi-engine model"):
            load()


def test_a_changed_byte_never_changes_a_prediction(saved, load):
    content, expected, rng, rejected_count = (
        saved.read_bytes(),
        load().probabilities(ROWS),
        random.Random(0),
        0,
    )
    for index in rng.sample(range(len(content)), 600):
        damaged = bytearray(content)
        damaged[index] ^= rng.randrange(1, 256)
        saved.write_bytes(damaged)
        try:
            model = load()
        except LusiError as error:
            assert str(error).startswith(f"Cannot load {saved}. ") and str(error).isprintable()
            rejected_count += 1
        else:
            np.testing.assert_array_equal(model.probabilities(ROWS), expected)
    assert rejected_count > 300


def test_edited_json_is_rejected_or_gives_a_working_model(saved, load):
    members, rng, rejected_count = read_members(saved), random.Random(0), 0
    for document in generate_corrupt_documents(members["model.json"], 600, rng):
        write_members(saved, members | {"model.json": document})
        try:
            model = load()
        except LusiError:
            rejected_count += 1
        else:
            assert model.probabilities(type(ROWS)(ROWS.values, model.columns)).shape == (30, 3)
            assert model.classifier.describe()
    assert rejected_count > 300


def encode_npy(array, **header):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array) | header)
    return file.getvalue() + array.tobytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_npy(np.ones((3, 2)), shape=(10**9, 10**9)), "not of the size that its header states"),
        (encode_npy(np.ones((3, 2)), descr="|O"), "holds object values"),
        (encode_npy(np.ones((3, 5))), "fails to predict"),
        (encode_npy(np.ones((2, 2))), r"returned the shape \(8, 2\)"),
        (encode_npy(np.full((3, 2), np.nan)), "returned NaN"),
        (encode_npy(np.array([[90.0, 0], [0, 0], [9, 9]])), "does not predict what it did"),
    ],
    ids=["huge", "pickle", "wide", "short", "nan", "other values"],
)
def test_incompatible_array_is_rejected(saved, load, content, message):
    write_members(saved, read_members(saved) | {"arrays/0.npy": content})
    with pytest.raises(LusiError, match=message):
        load()


@pytest.mark.parametrize("field", ["classifier", "fitted", "columns", "image_shape", "classes", "target"])
def test_inconsistent_model_is_rejected(saved, load, field):
    update_document(saved, lambda document: get_object_fields(document, "engine.model").update({field: 7}))
    with pytest.raises(LusiError, match="corrupt"):
        load()


def test_a_newer_file_asks_for_an_upgrade(saved, load):
    update_document(saved, lambda document: document.update(version=4, parts="of another layout"))
    with pytest.raises(LusiError, match=r"format version 4, .* up to version 3. Upgrade"):
        load()


@pytest.mark.parametrize("limit", ["MODEL_JSON_BYTES", "UNPACKED_BYTES"])
def test_oversized_file_is_rejected(saved, load, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 100)
    with pytest.raises(LusiError, match="and the limit is"):
        load()


def test_file_that_exceeds_the_memory_budget_is_rejected(saved, load, monkeypatch):
    write_members(saved, read_members(saved) | {"arrays/0.npy": bytes(2**24)}, zipfile.ZIP_DEFLATED)
    monkeypatch.setenv("LUSI_MEMORY_GB", "0.01")
    with pytest.raises(LusiError, match="memory budget"):
        load()


@pytest.mark.parametrize(
    ("child_count", "count", "message"), [(2, 100, "many values"), (1, 500, "many levels")]
)
def test_exponential_or_deep_references_are_rejected(saved, load, child_count, count, message):
    parts = [
        {"type": "tuple", "items": [[number - 1]] * child_count * (number > 0)} for number in range(count)
    ]
    update_document(saved, lambda document: document.update(parts=parts, root=[count - 1]))
    with pytest.raises(LusiError, match=message):
        load()


def test_cyclic_part_is_rejected(saved, load):
    update_document(
        saved, lambda document: document.update(parts=[{"type": "list", "items": [[0]]}], root=[0])
    )
    with pytest.raises(LusiError, match="Too many levels"):
        load()


def test_deeply_nested_json_is_rejected(saved, load):
    write_members(saved, {"model.json": "[" * 100_000})
    with pytest.raises(LusiError, match="corrupt"):
        load()


def test_non_model_files_get_specific_errors(tmp_path):
    np.savez(tmp_path / "arrays.npz", values=np.ones(3))
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    write_tree(tmp_path / "tree", [1], Registry())
    for name, message in {
        "arrays.npz": "not a lusi-engine model",
        "table.csv": "not a lusi-engine model",
        "tree": "holds no model",
        "absent": "No such file",
        ".": "not a regular file",
    }.items():
        with pytest.raises(LusiError, match=message):
            read_model(tmp_path / name)
