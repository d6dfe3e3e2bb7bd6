"""A weighted average of arbitrary classifiers, with weights fitted on out-of-fold predictions."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
lazy from scipy.optimize import minimize

from lusi_engine import Array, Dataset, LusiError, Rows
from lusi_engine.data.metrics import MIN_PROBABILITY
from lusi_engine.fitting import Model
from lusi_engine.kinds import Classifier, FittedClassifier
from lusi_engine.training import train
from lusi_plugins.splits.shuffled import KFold

_FOLD_COUNT = 5


@attrs.frozen(eq=False)
class FittedStack(FittedClassifier):
    """The members that have a positive weight, each fitted on all rows."""

    models: tuple[Model, ...]
    weights: tuple[float, ...]
    settings: Classifier  # The ensemble, with its `weights` set.

    def predictions(self, rows: Rows) -> Array:
        return np.tensordot(self.weights, [model.predictions(rows) for model in self.models], 1)

    def probabilities(self, rows: Rows) -> Array:
        return self.predictions(rows)

    def details(self) -> dict[str, Any]:
        labels = [model.classifier.label for model in self.models]
        return {
            "members": [
                {"name": name, "weight": weight} for name, weight in zip(labels, self.weights, strict=True)
            ],
            "notes": [
                f"{name}: {note}"
                for name, model in zip(labels, self.models, strict=True)
                for note in model.fitted.details().get("notes", ())
            ],
        }

    def resolved(self) -> Classifier:
        return self.settings


def fit_stack(
    blend: Any, members: Sequence[Classifier], weights: Sequence[float] | None, data: Dataset
) -> FittedStack:
    """Fit the ensemble `blend` of `members`. Unset `weights` minimise the out-of-fold loss."""
    for member in members:
        member.check_target(data)
    if weights is None:
        weights = _fit_weights(members, data) if len(members) > 1 else [1.0]
    selected = [
        (member, weight / sum(weights)) for member, weight in zip(members, weights, strict=True) if weight
    ]
    return FittedStack(
        tuple(train(member, data) for member, _ in selected),
        tuple(weight for _, weight in selected),
        attrs.evolve(blend, weights=tuple(weights)),
    )


def _fit_weights(members: Sequence[Classifier], data: Dataset) -> list[float]:
    """Return the convex weights with the lowest out-of-fold log loss or, in regression, squared error."""
    if len(data) < _FOLD_COUNT:
        raise LusiError(f"Fitting a blend's weights needs at least {_FOLD_COUNT} rows. Set `weights`.")
    outputs = np.full((len(data), len(members)), np.nan)  # The true class's probability, or the residual.
    for fold in KFold(_FOLD_COUNT).folds_of(data):
        training, test = data.take(fold.train), data.take(fold.test)
        if data.has_classes and not np.ptp(training.labels):
            continue
        for index, member in enumerate(members):
            model = train(member, training)
            if data.has_classes:
                probabilities = model.predict_for_classes(test.rows, data.classes)
                outputs[fold.test, index] = probabilities[np.arange(len(test)), test.labels]
            else:
                outputs[fold.test, index] = model.predictions(test.rows)[:, 0] - test.labels
    is_scored = ~np.isnan(outputs[:, 0])
    if not is_scored.any():
        raise LusiError(
            "No cross-validation fold has two classes to fit a blend's weights on. Set `weights`."
        )
    outputs, row_weights = outputs[is_scored], data.weights[is_scored] / data.weights[is_scored].sum()
    if not data.has_classes:
        outputs /= np.sqrt((row_weights @ outputs**2).min()) or 1  # The optimiser's tolerance is absolute.

    def compute_loss_and_gradient(weights: Array) -> tuple[float, Array]:
        blended = outputs @ weights
        if not data.has_classes:
            return row_weights @ blended**2, 2 * (row_weights * blended) @ outputs
        blended = blended.clip(0) + MIN_PROBABILITY**0.5  # The floor bounds the gradient.
        return -row_weights @ np.log(blended), -(row_weights / blended) @ outputs

    result = minimize(
        compute_loss_and_gradient,
        np.full(len(members), 1 / len(members)),
        method="SLSQP",
        jac=True,
        bounds=[(0, 1)] * len(members),
        constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
    )
    return result.x.clip(0).round(4).tolist()
