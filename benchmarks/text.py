"""Free text against TF-IDF and tuned logistic regression; with --embed, pretrained features too.

With embeddings, `logistic` is tuned on the same embeddings, so that neither side gains from the pretrained
model alone. --embed downloads sentence-transformers/all-MiniLM-L6-v2 and facebook/dinov2-small.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import get_data_directory, measure_peak_bytes, measure_seconds, print_rows
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from lusi_engine import Dataset, LUSIClassifier, Rows
from lusi_engine.parsing.frames import parse_frame
from lusi_plugins.embeddings.embed import Embed

TEXT_MODEL, IMAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
ROWS, TEST_ROWS = 1000, 3000
PHOTOS, POOL, DRAWS = 10, 30, 10  # So many of each class train, from a pool whose other photos are tested.


def make_logistic(features: Any) -> Any:
    search = GridSearchCV(
        LogisticRegression(), {"alpha": [1, 0.1, 0.01, 0.001]}, scoring="neg_log_loss", cv=3
    )
    return make_pipeline(features, search)


def make_embedder(name: str, as_rows: Any) -> FunctionTransformer:
    def embed(X: Any) -> Any:
        rows = as_rows(X)
        return Embed(name).fit(Dataset.of_values(rows, np.zeros(len(rows)))).apply(rows).values

    return FunctionTransformer(embed)


def score_models(models: dict[str, Any], X: Any, X_test: Any, y: Any, y_test: Any) -> dict[str, float]:
    measurements = {}
    for name, model in models.items():
        probabilities = model.fit(X, y).predict_proba(X_test)
        measurements[f"{name}_error"] = float(np.mean(model.classes_[probabilities.argmax(axis=1)] != y_test))
        measurements[f"{name}_log_loss"] = log_loss(y_test, probabilities, labels=model.classes_)
    return measurements


def run_on_texts(directory: Path, embed: bool) -> Iterator[dict]:
    for path in sorted((directory / "text").glob("*.csv.gz")):
        table = pd.read_csv(path)
        texts, labels = table["text"], table["class"].to_numpy(str)
        X, X_test, y, y_test = train_test_split(
            texts, labels, train_size=ROWS, stratify=labels, random_state=0
        )
        features = {None: TfidfVectorizer(sublinear_tf=True)}
        if embed:
            features[TEXT_MODEL] = make_embedder(TEXT_MODEL, lambda X: parse_frame(X.to_frame()))
        for name, step in features.items():
            models = {"lusi": LUSIClassifier(embed=name), "logistic": make_logistic(step)}
            measurements = score_models(models, X, X_test[:TEST_ROWS], y, y_test[:TEST_ROWS])
            yield {"data": path.name.split(".")[0], "features": name or "n-grams", **measurements}


def run_on_photos(directory: Path) -> dict:
    with np.load(directory / "images" / "cifar10.npz") as file:
        images, labels = file["X_train"], file["y_train"]
    pool, draws = np.array([np.flatnonzero(labels == label)[:POOL] for label in np.unique(labels)]), []
    for seed in range(DRAWS):
        shuffled = np.random.default_rng(seed).permuted(pool, axis=1)
        train, test = shuffled[:, :PHOTOS].ravel(), shuffled[:, PHOTOS:].ravel()
        models = {
            "lusi": LUSIClassifier(embed=IMAGE_MODEL, images=images.shape[1:]),
            "logistic": make_logistic(make_embedder(IMAGE_MODEL, Rows.from_images)),
        }
        draws.append(score_models(models, images[train], images[test], labels[train], labels[test]))
    return {"data": "cifar10", "features": IMAGE_MODEL, **pd.DataFrame(draws).mean()}


def measure_growth() -> Iterator[dict]:
    """Yield the time and memory of a fit on 300 random texts of increasing length."""
    random = np.random.default_rng(0)
    for words in (100, 400, 1600):
        texts = [" ".join(f"w{number}" for number in row) for row in random.zipf(1.3, (300, words)) % 50_000]
        fit = partial(LUSIClassifier().fit, texts, np.arange(300) % 2)
        yield {"words": words, "seconds": measure_seconds(fit, 2), "megabytes": measure_peak_bytes(fit) / 1e6}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--embed", action="store_true")
    directory, embed = get_data_directory(), parser.parse_known_args()[0].embed
    print_rows([*run_on_texts(directory, embed), *([run_on_photos(directory)] if embed else [])])
    print_rows(list(measure_growth()))
