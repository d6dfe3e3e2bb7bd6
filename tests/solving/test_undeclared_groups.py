"""Groups that no identifier declares: edited texts, repeated measurements and recurring entities."""

import re

import numpy as np
import pandas as pd
import pytest

from lusi_engine import Dataset, LUSIClassifier, Rows
from lusi_engine.estimators.inputs import build_dataset
from lusi_engine.grouping.detection import assign_groups
from lusi_plugins.data.table import TableFile

QUICK = {"kernel": {"use": "kernel.rbf"}}


def generate_messages(generator, count, word_count=15):
    vocabulary = ["".join(generator.choice(list("abcdefghijklmnop"), 6)) for _ in range(500)]
    return [" ".join(generator.choice(vocabulary, word_count)) for _ in range(count)]


def detect_text_groups(texts, labels):
    return assign_groups(build_dataset(LUSIClassifier(), pd.DataFrame({"message": texts}), labels)).groups


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: f"Fwd: {text}",
        lambda text: text.upper() + "!",
        lambda text: " ".join(["edited" if index == 7 else word for index, word in enumerate(text.split())]),
    ],
)
def test_an_edited_text_is_grouped_with_its_original(edit):
    generator = np.random.default_rng(0)
    messages, labels = generate_messages(generator, 100), generator.integers(2, size=100)
    groups = detect_text_groups([*messages, *map(edit, messages[:40])], np.append(labels, labels[:40]))
    assert groups[100:].tolist() == groups[:40].tolist() and len(set(groups)) == 100


def test_texts_from_templates_are_independent():
    generator = np.random.default_rng(0)
    templates, labels = generate_messages(generator, 2, word_count=30), generator.integers(2, size=200)
    endings = generate_messages(generator, 200, word_count=3)
    assert (
        detect_text_groups(
            [f"{templates[label]} {end}" for label, end in zip(labels, endings, strict=True)], labels
        )
        is None
    )


@pytest.mark.parametrize(("column_count", "noise", "visit_count"), [(6, 0.3, 5), (20, 0.6, 3)])
def test_shuffled_visits_are_scored_as_new_patients(column_count, noise, visit_count):
    generator = np.random.default_rng(0)
    patients = generator.permutation(np.arange(100).repeat(visit_count))
    X = generator.normal(size=(100, column_count))[patients] + generator.normal(
        0, noise, (len(patients), column_count)
    )
    model = LUSIClassifier(**QUICK).fit(X, generator.integers(2, size=100)[patients])
    assert model.details_["loo_error"] > 0.35


@pytest.mark.parametrize("seed", range(5))
def test_fine_structure_and_small_classes_are_not_groups(seed):
    generator = np.random.default_rng(seed)
    X, classes = generator.normal(size=(600, 3)), generator.integers(60, size=600)
    checkerboard = Dataset.of(Rows(X), np.floor(1.5 * X).sum(axis=1) % 2)
    small_classes = Dataset.of(Rows(generator.normal(size=(60, 3))[classes] + X / 8), classes)
    assert assign_groups(checkerboard).dependence is None and assign_groups(small_classes).dependence is None


def test_stores_are_scored_as_known_and_as_new():
    generator = np.random.default_rng(0)
    stores = generator.integers(40, size=400)
    X = pd.DataFrame({"store_id": stores, "x": generator.normal(size=400)})
    details = LUSIClassifier(**QUICK).fit(X, generator.integers(2, size=40)[stores]).details_
    (note,) = (note for note in details["notes"] if "store_id" in note)
    assert details["loo_error"] < 0.05 and float(re.search(r"error is ([\d.]+)%", note)[1]) > 30
    assert not any("store_id" in note for note in LUSIClassifier(**QUICK).fit(X, X.x > 0).details_["notes"])


def test_row_numbers_count_the_rows_without_a_label(tmp_path):
    values = np.random.default_rng(0).normal(size=(40, 2))
    labels = np.where(np.arange(40) % 4, np.where(values[:, 0] > 0, "a", "b"), "")
    expected = np.flatnonzero(labels != "").tolist()
    assert LUSIClassifier(**QUICK).fit(values, labels).left_out().index.tolist() == expected
    pd.DataFrame({"x": values[:, 0], "class": labels}).to_csv(tmp_path / "table.csv", index=False)
    assert TableFile(tmp_path / "table.csv").load().source_indices.tolist() == expected
