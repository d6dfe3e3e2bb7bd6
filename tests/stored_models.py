"""Writes the missing files of the current format version: `PYTHONPATH=tests python tests/stored_models.py`.

Those files prove that old models still load. Add new ones, and never write one again.
"""

import json
from pathlib import Path

import attrs
import numpy as np
import pandas as pd
from built_in_models import MODELS, make_lusi_table, make_table, sample_binary_data, sample_regression_data
from scipy import sparse

from lusi_engine import Column, ComponentClassifier, ComponentRegressor, Rows
from lusi_engine.storage.archive import VERSION
from lusi_engine.testing import sample_records

MODEL_DIRECTORY = Path(__file__).parent / "storage" / f"version_{VERSION}"
ROWS, NEW_ROWS = 46, 6
BAGS = tuple(f"bag {letter}" for letter in "ABCDEFGHIJ")
INCREASING_IN_X0 = {"column": "x0", "direction": "up"}


def sample_skewed_regression_data(count):
    data = sample_regression_data(count)
    return attrs.evolve(data, labels=np.exp(data.labels))


def sample_exposure_data(count):
    data = sample_skewed_regression_data(count)
    return attrs.evolve(data, rows=attrs.evolve(data.rows, values=np.exp(data.rows.values)))


def sample_bags(count):
    data = sample_binary_data(2 * count).take(slice(count))
    values = np.column_stack([data.rows.values, np.arange(len(data)) % len(BAGS)])
    return attrs.evolve(data, rows=Rows(values, (*data.rows.columns, Column("bag", "category", BAGS))))


ALL_MODELS = {name: model for name, model in MODELS.items() if name != "scikit-learn stack"} | {
    "stack": (
        sample_records,
        make_table("classifier.blend", members=[make_table("classifier.logistic", c=[1.0])]),
    ),
    "values": (sample_skewed_regression_data, make_table("classifier.lusi")),
    "compact values": (sample_regression_data, make_lusi_table(compact=True)),
    "knowledge of values": (
        sample_regression_data,
        make_lusi_table(
            knowledge=[make_table("knowledge.mean", mean=0.1), make_table("knowledge.rule", at_most=2)]
        ),
    ),
    "knowledge of amounts": (
        sample_skewed_regression_data,
        make_lusi_table(
            knowledge=[
                make_table("knowledge.mean", mean=4),
                make_table("knowledge.monotone", **INCREASING_IN_X0),
            ]
        ),
    ),
    "knowledge of two classes": (
        sample_binary_data,
        make_lusi_table(knowledge=[make_table("knowledge.monotone", of_class="a", **INCREASING_IN_X0)]),
    ),
    "knowledge alone": (
        sample_records,
        make_lusi_table(
            knowledge=[make_table("knowledge.rate", where={"colour": "red"}, rates={"a": 0.7, "b": 0.3})]
        ),
    ),
    "bags": (
        sample_bags,
        make_lusi_table(
            knowledge=[
                make_table(
                    "knowledge.rate", where={"bag": bag}, rates={"a": 0.2 + index / 20, "b": 0.8 - index / 20}
                )
                for index, bag in enumerate(BAGS)
            ]
        ),
    ),
    "svm with sigmoids": (
        sample_records,
        make_table("classifier.svm", c=[1.0], widths=[1.0], calibration="sigmoid"),
    ),
    "costs": (sample_records, make_lusi_table(costs={"a": 5})),
    "exposure": (sample_exposure_data, make_table("classifier.lusi", exposure="x0")),
    "recall": (sample_binary_data, make_lusi_table(min_recall=0.9)),
    "sparse": (sample_records, make_lusi_table()),
    "colour": (MODELS["images"][0], make_table("classifier.lusi")),
    "compact images": (MODELS["images"][0], make_lusi_table(compact=True)),
}


def serialise_rows(name, rows):
    """Convert `rows` to JSON values, under the key "images", "sparse" or "table"."""
    if rows.image_shape:
        images = rows.images()
        return {
            "images": (
                np.stack([images, images[:, ::-1], images // 2], -1) if name == "colour" else images
            ).tolist()
        }
    if name == "sparse":
        return {"sparse": np.random.default_rng(0).integers(400, size=(len(rows), 30)).tolist()}
    table = pd.DataFrame(
        {
            c.name: pd.to_datetime(rows[c.name], unit="s") if c.kind == "date" else rows[c.name]
            for c in rows.columns
        }
    )
    return {"table": json.loads(table.to_json(orient="records", date_format="iso"))}


def to_estimator_input(kind, rows):
    if kind == "sparse":
        return sparse.csr_array(np.eye(400)[np.array(rows)].sum(axis=1))
    return np.array(rows) if kind == "images" else pd.DataFrame(rows)


def collect_predictions(model, X):
    """Return every kind of prediction of `model` for `X`, as numeric arrays."""
    if not hasattr(model, "classes_"):
        outputs = {"values": model.predict(X)}
        return outputs | ({"intervals": model.predict_interval(X)} if "loo_rows" in model.details_ else {})
    outputs = {
        "probabilities": model.predict_proba(X),
        "decisions": model.predict(X)[:, None] == model.classes_,
    }
    return outputs | ({"sets": model.predict_set(X)} if "loo_rows" in model.details_ else {})


def write_model_files(name, path):
    sample, table = ALL_MODELS[name]
    data = sample(ROWS)
    ((kind, rows),) = serialise_rows(name, data.rows).items()
    X, new, y = (
        to_estimator_input(kind, rows[:-NEW_ROWS]),
        to_estimator_input(kind, rows[-NEW_ROWS:]),
        data.labels[:-NEW_ROWS],
    )
    images = X.shape[1:] if kind == "images" else None
    if name in ("knowledge alone", "bags"):
        kinds = {"bag": "category"} if name == "bags" else None
        model = ComponentClassifier(table, kinds=kinds).fit(None, None, unlabelled=X)
    elif data.has_classes:
        model = ComponentClassifier(table, images=images).fit(X, data.classes[y])
    else:
        model = ComponentRegressor(table).fit(X, y)
    model.save(path)
    answers = {key: outputs.tolist() for key, outputs in collect_predictions(model, new).items()}
    expected = {
        "kind": kind,
        "rows": rows[-NEW_ROWS:],
        "answers": answers,
        "summary": model.details_.get("summary"),
    }
    path.with_suffix(".json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    MODEL_DIRECTORY.mkdir(exist_ok=True)
    for name in ALL_MODELS:
        if not (path := MODEL_DIRECTORY / f"{name.replace(' ', '_')}.lusi").exists():
            write_model_files(name, path)
