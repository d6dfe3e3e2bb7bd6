"""A small third-party classifier, and helpers that modify its model file."""

import json
import zipfile

import numpy as np

from lusi_engine import Column, Dataset, Rows
from lusi_engine.kinds import Classifier
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.training import train

FITTED_SOURCE = """
import attrs
import numpy as np
from lusi_engine.kinds import FittedClassifier

@attrs.frozen(eq=False)
class Centres(FittedClassifier):
    means: np.ndarray
    sharpness: float

    def probabilities(self, rows):
        nearness = (1 + np.abs(rows.values[:, None] - self.means).sum(axis=2)) ** -self.sharpness
        return nearness / nearness.sum(axis=1, keepdims=True)
"""
COMPONENT_TEMPLATE = """
import attrs
import numpy as np
from lusi_engine import hookimpl, key
from lusi_engine.kinds import Classifier

@attrs.frozen
class Nearest(Classifier):
    sharpness: float = key(2.0, above=0)

    def fit(self, data):
        {importing}
        means = [data.rows.values[data.labels == label].mean(axis=0) for label in range(len(data.classes))]
        return Centres(np.array(means), self.sharpness)

@hookimpl
def lusi_components():
    return {{"classifier.nearest": Nearest}}
"""
PLUGIN_SOURCE = FITTED_SOURCE + COMPONENT_TEMPLATE.format(importing="")
INVALID_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    10**30,
    0.5,
    1e308,
    "",
    "x",
    "object",
    [],
    [0],
    [2],
    [10**6],
    [[0]],
    {},
]


def generate_patient_data(labels=("ill", "unsure", "well")):
    random = np.random.default_rng(0)
    codes = np.arange(30) % len(labels)
    values = np.column_stack([random.normal(10 * codes, 3), random.integers(2, size=30)])
    rows = Rows(values, (Column("glucose"), Column("smoker", "category", ("no", "yes"))))
    return Dataset.of(rows, np.asarray(labels)[codes])


def fit_model(registry, data=None, use="classifier.nearest", **parameters):
    classifier = ComponentBuilder(registry).build({"use": use, **parameters}, Classifier)
    return train(classifier, generate_patient_data() if data is None else data)


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def update_document(path, change):
    """Call `change` on the file's JSON document, and write a well-formed archive again."""
    members = read_members(path)
    document = json.loads(members["model.json"])
    change(document)
    write_members(path, members | {"model.json": json.dumps(document)})


def get_object_fields(document, name):
    """Return the fields of the first object of the class `name`."""
    class_index = next(i for i, entry in enumerate(document["classes"]) if name in entry.values())
    return next(part["fields"] for part in document["parts"] if part.get("class") == class_index)


def iterate_slots(value):
    for name in value if isinstance(value, dict) else range(len(value)):
        yield value, name
        if isinstance(value[name], dict | list):
            yield from iterate_slots(value[name])


def generate_corrupt_documents(text, count, rng):
    """Yield `count` copies of the JSON `text`, each with one random value removed or replaced."""
    for _ in range(count):
        container, name = rng.choice(list(iterate_slots(document := json.loads(text))))
        if rng.random() < 0.2:
            del container[name]
        else:
            container[name] = rng.choice(INVALID_VALUES)
        yield json.dumps(document)
