"""A classifier's decision rule in its report: the class of interest, the costs and the threshold."""

import numpy as np

from lusi_engine.data.levels import format_label
from lusi_engine.data.rows import Array
from lusi_engine.fitting.model import Model
from lusi_engine.kinds.data import find_class_indices

_BISECTION_STEPS = 30


def get_cost_matrix(model: Model) -> Array | None:
    """Return the misclassification costs that the user set, true class by predicted class, or None."""
    is_set = getattr(model.classifier, "costs", None) is not None
    return getattr(model.fitted, "costs", None) if is_set else None


def find_declared_positive(model: Model) -> int | None:
    """Return the index of the class that `positive` names, or else of the one that costs most to miss."""
    if (positive := getattr(model.classifier, "positive", None)) is not None:
        index = int(find_class_indices(np.array([format_label(positive)]), model.classes)[0])
        return index if index >= 0 else None
    if (costs := get_cost_matrix(model)) is None:
        return None
    miss_costs = (costs - costs.diagonal()[:, None]).sum(axis=1)
    return int(miss_costs.argmax()) if np.count_nonzero(miss_costs == miss_costs.max()) == 1 else None


def find_threshold(model: Model, label: int) -> float:
    """Return the probability of `label`, one of two classes, from which the model predicts it."""
    low, high = 0.0, 1.0
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        probabilities = np.roll([[middle, 1 - middle]], label, axis=1)
        low, high = (low, middle) if model.decisions(probabilities)[0] == label else (middle, high)
    return round(high, 8)
