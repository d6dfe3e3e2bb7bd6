"""Test error on few MNIST images, USPS and part of CIFAR-10, against a tuned SVM on pixels.

`svm_features` is the same SVM on the features that LUSI chose, so the step from `svm_pixels` to it is what
the features alone earn. The default uses no predicate on images: none of the gain is an invariant's.
"""

from pathlib import Path

import numpy as np
from common import get_data_directory, print_rows

from lusi_engine import Array, LUSIClassifier
from lusi_engine.estimators import ComponentClassifier
from lusi_plugins.baselines.svm import SVM

# The data set, its training images (None: all), the draws, and the target error.
CASES = [
    ("mnist", 300, 5, 0.032),
    ("mnist", 1000, 5, 0.015),
    ("usps", None, 1, 0.023),
    ("cifar10", None, 1, 0.31),
]
# The full grid on all of USPS takes minutes.
SHORT_GRID = {"c": (10.0,), "widths": (0.25, 1.0), "folds": 3}


def compute_errors(images: Array, labels: Array, test_images: Array, test_labels: Array) -> dict[str, float]:
    shape = images.shape[1:]
    rows, test_rows = images.reshape(len(images), -1), test_images.reshape(len(test_images), -1)
    grid = SHORT_GRID if len(rows) > 1000 else {}
    models = {"lusi": LUSIClassifier(images=shape).fit(rows, labels)}
    for name, transforms in {"svm_features": models["lusi"].resolved_.transforms, "svm_pixels": ()}.items():
        models[name] = ComponentClassifier(SVM(transforms=transforms, **grid), images=shape).fit(rows, labels)
    return {name: 1 - model.score(test_rows, test_labels) for name, model in models.items()}


def run_case(directory: Path, name: str, size: int | None, draws: int, target: float) -> dict:
    with np.load(directory / "images" / f"{name}.npz") as file:
        images, labels, *test = (file[key] for key in ("X_train", "y_train", "X_test", "y_test"))
    picks = [np.random.default_rng(seed).permutation(len(labels))[:size] for seed in range(draws)]
    measurements = [compute_errors(images[pick], labels[pick], *test) for pick in picks]
    means = {model: float(np.mean([draw[model] for draw in measurements])) for model in measurements[0]}
    return {
        "data": name,
        "train_rows": len(picks[0]),
        **means,
        "target": target,
        "met": means["lusi"] <= target,
    }


if __name__ == "__main__":
    directory = get_data_directory()
    print_rows([run_case(directory, *settings) for settings in CASES])
