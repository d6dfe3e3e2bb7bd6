"""Every built-in component passes the conformance checks that third-party plugins use."""

import attrs
import numpy as np
import pytest
from PIL import Image

from lusi_engine import Column, ComponentClassifier, Dataset, Rows
from lusi_engine.component import Unsaveable
from lusi_engine.plugins.discovery import ENGINE_DISTRIBUTION
from lusi_engine.plugins.registry import get_installed_registry
from lusi_engine.testing import check_component, sample_images, sample_records, sample_table
from lusi_plugins.data.formats.detection import open_source
from lusi_plugins.data.formats.source import OpenRequest

BUILT_IN = sorted(
    name
    for name, registrations in get_installed_registry().registrations.items()
    if any(o.provider.is_named(ENGINE_DISTRIBUTION) for o in registrations)
)

RBF, LINEAR = {"use": "kernel.rbf"}, {"use": "kernel.linear"}
FAST_CLASSIFIER = {"use": "classifier.lusi", "kernel": RBF | {"delta": 0.3}, "gamma": 0.5}
CLASSIFIER_WITH_PREDICATE = FAST_CLASSIFIER | {
    "predicates": [{"use": "predicate.box", "where": {"x0": [0, 1]}}]
}
EXPERIMENT = {"data": {"use": "data.generated", "rows": 60}, "split": {"use": "split.kfold", "folds": 2}}

# Parameters that are required, or that keep the check fast. Other components are checked with their defaults.
PARAMETERS = {
    "classifier.blend": {"members": [FAST_CLASSIFIER, FAST_CLASSIFIER | {"kernel": LINEAR}]},
    "classifier.boosting": {"rounds": 5, "leaf_rows": 3},
    "classifier.finite_erm": {"predicates": [{"use": "predicate.groups"}]},
    "classifier.halving": {"predicates": [{"use": "predicate.groups"}]},
    "classifier.forest": {"trees": 5},
    "classifier.linear_machine": {"iterations": 50},
    "classifier.logistic": {"c": [0.1, 1.0], "folds": 2},
    "classifier.network": {"hidden": [8], "epochs": 3},
    "classifier.sklearn": {"estimator": "sklearn.naive_bayes.GaussianNB"},
    "classifier.svm": {"c": [1.0, 10.0], "widths": [1.0]},
    "data.joined": {"train": EXPERIMENT["data"], "test": EXPERIMENT["data"] | {"seed": 1}},
    "evaluate.ablation": EXPERIMENT | {"classifier": CLASSIFIER_WITH_PREDICATE},
    "evaluate.benchmark": {
        "datasets": [EXPERIMENT["data"], EXPERIMENT["data"] | {"seed": 1}],
        "split": EXPERIMENT["split"],
        "classifiers": [FAST_CLASSIFIER, FAST_CLASSIFIER | {"kernel": LINEAR}],
    },
    "evaluate.bounds": {"rows": 1000, "errors": 10, "vc_dimension": 5},
    "evaluate.compare": EXPERIMENT | {"classifiers": [FAST_CLASSIFIER]},
    "evaluate.invariants": EXPERIMENT | {"classifier": CLASSIFIER_WITH_PREDICATE},
    "evaluate.suggest": EXPERIMENT | {"classifier": FAST_CLASSIFIER},
    "kernel.on_columns": {"kernel": RBF, "columns": ["x0", "x2"]},
    "kernel.product": {"kernels": [RBF, LINEAR]},
    "kernel.sum": {"kernels": [RBF, LINEAR]},
    "knowledge.counts": {"table": [["x0", "a", "b", "c"], ["<0", "5", "9", "2"], ["≥0", "8", "1", "7"]]},
    "knowledge.invariant": {
        "predicate": {"use": "predicate.column", "name": "x1"},
        "value": 0.1,
        "of_class": "a",
    },
    "knowledge.mean": {"mean": 1.0},
    "knowledge.means": {"of_class": "a", "means": {"x0": 0.5}},
    "knowledge.monotone": {"column": "x0", "of_class": "a", "direction": "up"},
    "knowledge.rate": {"where": {"x0": [0, 1]}, "rates": {"a": 0.5}},
    "knowledge.rule": {"where": {"x0": [0, 1]}, "then": "a", "at_least": 0.5},
    "knowledge.score": {"column": "x0", "of_class": "a"},
    "knowledge.total": {"total": 20, "of_class": "a"},
    "knowledge.weak_labels": {"columns": ["votes"]},
    "knowledge.weak_rule": {"where": {"x0": [0, 1]}, "then": "a"},
    "predicate.ball": {"centre": {"x0": 0, "x1": 1}, "radius": 1},
    "predicate.box": {"where": {"x0": [0, 1]}},
    "predicate.column": {"name": "x1"},
    "predicate.select": {
        "pool": [{"use": "predicate.moments", "order": 2}],
        "count": 2,
        "classifier": FAST_CLASSIFIER,
    },
    "split.grouped": {"column": "x0"},
    "split.repeated": {"train_rows": [20], "repeats": 2},
    "split.time": {"column": "day"},
    "transform.combine": {"parts": [{"use": "transform.gradients"}, {"use": "transform.intensities"}]},
    "transform.join": {"chains": [[{"use": "transform.scale"}]]},
    "transform.patches": {"patterns": 8, "size": 3},
    "transform.shrink": {"size": 4},
    "transform.sklearn": {"estimator": "sklearn.decomposition.PCA", "params": {"n_components": 2}},
}
ON_RECORDS = ("split.time", "transform.encode")
ALSO_ON_RECORDS = ("classifier.lusi", "predicate.box", "predicate.groups", "predicate.moments")


def write_input_files(name, directory, monkeypatch):
    """Write the input files of the reader `name`, and return the parameters that refer to them."""
    table, images = sample_table(12), sample_images(12)
    pixels = images.rows.images().astype(np.uint8)
    if name == "data.npz":
        np.savez(directory / "rows.npz", X=table.rows.values, y=table.labels)
        return {"path": directory / "rows.npz"}
    if name == "data.table":
        lines = [
            f"{x:.3f},{'red' if y > 0 else 'blue'},{c}"
            for (x, y, *_), c in zip(table.rows.values, "ab" * 6, strict=True)
        ]
        (directory / "rows.csv").write_text("\n".join(["size,colour,class", *lines]))
        return {"path": directory / "rows.csv"}
    if name == "classifier.adapted":
        ComponentClassifier({"use": "classifier.logistic", "c": [1.0]}).fit(
            table.rows.values, table.classes[table.labels]
        ).save(directory / "source.lusi")
        return {"model": directory / "source.lusi"}
    if name == "knowledge.file":
        (directory / "counts.csv").write_text("x0,a,b,c\n<0,5,9,2\n")
        return {"path": directory / "counts.csv"}
    if name == "data.idx":
        for file, array in {"images": pixels, "labels": images.labels.astype(np.uint8)}.items():
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (directory / file).write_bytes(header + array.tobytes())
        return {"path": directory / "images", "labels": directory / "labels"}
    if name == "data.folder":
        for index, (image, label) in enumerate(zip(pixels, images.classes[images.labels], strict=True)):
            (directory / label).mkdir(exist_ok=True)
            Image.fromarray(image).save(directory / label / f"{index}.png")
        return {"path": directory}
    if name == "data.openml":
        rows = "".join(f"{x},{label}\n" for x, label in zip(table.rows["x0"], table.labels, strict=True))
        (directory / "t.arff").write_text(f"@attribute size real\n@attribute class string\n@data\n{rows}")
        source = open_source(OpenRequest(directory / "t.arff"))
        monkeypatch.setattr("lusi_plugins.data.formats.openml.open_openml", lambda *_: source)
        return {"name": "sizes"}
    return {}


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_passes_the_conformance_checks(name, tmp_path, monkeypatch):
    if name in ("transform.embed", "transform.keywords", "transform.sparse", "transform.text"):
        pytest.skip("tests/text checks it, on rows of its own kind.")
    if issubclass(get_installed_registry().load_class(name), Unsaveable):
        pytest.skip("It holds a function or a matrix. tests/functions checks it.")
    if name == "solver.low_rank":
        pytest.skip("The checks are for solutions on the rows. tests/solving/test_low_rank.py checks it.")
    if name == "solver.trees":
        pytest.skip("The checks are for solutions on a kernel. tests/solving/test_trees.py checks it.")
    takes_images = get_installed_registry().load_class(name).__module__.startswith("lusi_plugins.images")
    data = sample_images() if takes_images else sample_records() if name in ON_RECORDS else sample_table()
    data = attrs.evolve(data, official_test=np.arange(len(data)) >= 40)
    if name == "knowledge.mean":
        data = Dataset.of_values(data.rows, data.rows["x0"])
    if name == "knowledge.weak_labels":
        votes = np.where(data.rows["x0"] > 0, 0.0, np.nan)
        columns = (*data.rows.columns, Column("votes", "category", ("a",)))
        data = attrs.evolve(data, rows=Rows(np.column_stack([data.rows.values, votes]), columns))
    if name == "classifier.network":
        pytest.importorskip("torch")
    check_component(
        {"use": name, **PARAMETERS.get(name, {}), **write_input_files(name, tmp_path, monkeypatch)}, data
    )


@pytest.mark.parametrize("name", ALSO_ON_RECORDS)
def test_built_in_conforms_with_categories_dates_and_missing_values(name):
    check_component({"use": name, **PARAMETERS.get(name, {})}, sample_records())
