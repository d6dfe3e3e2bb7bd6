"""Common code of the estimators without a LUSI solver: features, inner cross-validation and calibration."""

from typing import Any

import attrs
import numpy as np
lazy from scipy.optimize import minimize

from lusi_engine import Array, Dataset, Rows, key
from lusi_engine.data.metrics import compute_losses
from lusi_engine.fitting import TransformChain, fit_features
from lusi_engine.kinds import Classifier, FittedClassifier, Transform
from lusi_engine.linalg import make_slices, map_parallel
from lusi_engine.solving import compute_fold_fractions, merge_samples
from lusi_plugins.calibrations.calibrators import fit_slope
from lusi_plugins.splits.shuffled import assign_group_folds
from lusi_plugins.text.transforms import add_text_transforms
from lusi_plugins.transforms.encoding import Encode
from lusi_plugins.transforms.scaling import Scale

_BLOCK_ROWS = 1024


@attrs.frozen(eq=False)
class PreparedData:
    """The features of the distinct training rows, followed by those of each set of augmented copies."""

    chain: TransformChain
    data: Dataset  # The distinct rows before the transforms, in a canonical order.
    observation_counts: Array  # Independent observations per distinct row; duplicates add none.
    features: Rows
    labels: Array
    weights: Array

    def compute_mean_and_variance(self) -> tuple[Array, float]:
        """Return the mean of the features, and their total variance or, if they are constant, 1."""
        centre = np.average(self.features.values, axis=0, weights=self.weights)
        points = self.features.values - centre
        return centre, float(np.average(np.einsum("ij,ij->i", points, points), weights=self.weights)) or 1.0

    def expand_to_copies(self, per_distinct_row: Array) -> Array:
        """Repeat a value per distinct row for each set of augmented copies."""
        return np.tile(per_distinct_row, len(self.labels) // len(self.data))


@attrs.frozen
class FeatureEstimator(Classifier):
    """An estimator that is fitted on the features of the distinct training rows.

    Implement `fit_estimator`.
    """

    transforms: tuple[Transform, ...] | None = key(
        None,
        kw_only=True,
        doc=(
            "The preprocessing steps. Default: encode and scale a table, with features of its text, or "
            "scale all pixels together."
        ),
    )

    def fit(self, data: Dataset) -> FittedFeatureEstimator:
        fitted = self.fit_estimator(data)
        if not data.shards:
            return fitted
        note = (
            f"This estimator cannot stream, and was fitted on the {len(data):,} rows in memory of "
            f"{data.total_rows:,}."
        )
        return attrs.evolve(fitted, notes=(note,))

    def fit_estimator(self, data: Dataset) -> FittedFeatureEstimator:
        raise NotImplementedError

    def get_default_transforms(self, data: Dataset) -> tuple[Transform, ...]:
        return build_default_transforms(data.rows)

    def merge_duplicates(self, data: Dataset) -> tuple[Dataset, Array]:
        """Return the distinct rows of `data`, and the number of independent observations in each."""
        merged, _ = merge_samples(data)
        return merged.data, np.rint(merged.observations).clip(1, 2**31).astype(np.int64)

    def prepare_data(self, data: Dataset) -> PreparedData:
        data, observation_counts = self.merge_duplicates(data)
        fitted = fit_features(
            self.get_default_transforms(data) if self.transforms is None else self.transforms, data
        )
        parts = [_to_matrix(rows) for rows in (fitted.rows, *fitted.augmentations)]
        values = np.concatenate(parts) if fitted.augmentations else parts[0]
        features = attrs.evolve(fitted.rows, values=values) if fitted.rows.columns else Rows(values)
        labels, weights = np.tile(data.labels, len(parts)), np.tile(data.weights, len(parts))
        return PreparedData(fitted.chain, data, observation_counts, features, labels, weights)


@attrs.frozen(eq=False)
class FittedFeatureEstimator(FittedClassifier):
    """The fitted form of a `FeatureEstimator`.

    Implement `predict_from_features`, which receives blocks of rows.
    """

    chain: TransformChain
    output_count: int  # The number of classes, or 1 for regression.
    notes: tuple[str, ...] = attrs.field(default=(), kw_only=True)

    def details(self) -> dict[str, Any]:
        return self.get_fit_details() | {"notes": list(self.notes)}

    def get_fit_details(self) -> dict[str, Any]:
        return {}

    def probabilities(self, rows: Rows) -> Array:
        blocks = map_parallel(
            lambda part: self.predict_from_features(self.compute_features(rows.take(part))),
            make_slices(len(rows), _BLOCK_ROWS),
        )
        return np.concatenate([np.empty((0, self.output_count)), *blocks])

    def predictions(self, rows: Rows) -> Array:
        return self.probabilities(rows)  # For regression, `predict_from_features` returns one column.

    def compute_features(self, rows: Rows) -> Array:
        return _to_matrix(self.chain.apply(rows))

    def predict_from_features(self, features: Array) -> Array:
        raise NotImplementedError


def build_default_transforms(rows: Rows) -> tuple[Transform, ...]:
    return add_text_transforms((Encode(), Scale(together=rows.image_shape is not None)), rows)


def compute_softmax(scores: Array) -> Array:
    """Return the softmax of each row. Importing `scipy.special` would slow the start of `lusi predict`."""
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def compute_log_loss(probabilities: Array, labels: Array, weights: Array) -> float:
    return float(np.average(compute_losses(probabilities, labels)["log_loss"], weights=weights))


def _to_matrix(features: Rows) -> Array:
    """Return the float64 values, or a zero column if there are none, since scikit-learn needs a feature."""
    return (
        features.values.astype(np.float64, copy=False) if features.columns else np.zeros((len(features), 1))
    )


@attrs.frozen(eq=False)
class InnerFold:
    """Indices into the prepared rows. A row that represents several observations can be on both sides."""

    train: Array
    train_weights: Array
    test: Array
    test_weights: Array


def make_inner_folds(prepared: PreparedData, fold_count: int) -> list[InnerFold]:
    """Assign groups, or else observations, to stratified folds in rotation.

    No test fold contains an entire class.
    """
    data, weights = prepared.data, prepared.data.weights
    if data.groups is None:
        test_fractions = compute_fold_fractions(
            data.labels, np.minimum(prepared.observation_counts, fold_count), fold_count
        )
    else:
        test_fractions = np.arange(fold_count)[:, None] == assign_group_folds(
            data, data.groups, fold_count, np.random.default_rng(0)
        )
    classes = data.labels if data.has_classes else np.zeros(len(data), np.intp)
    class_remains = [np.bincount(classes, 1 - fraction)[classes] > 1e-9 for fraction in test_fractions]
    fractions = [fraction for fraction in test_fractions * np.array(class_remains, float) if fraction.any()]
    if not fractions:
        all_indices = np.arange(len(prepared.labels))
        return [InnerFold(all_indices, prepared.weights, all_indices, prepared.weights)]
    return [
        _build_fold(prepared.expand_to_copies(weights * (1 - fraction)), weights * fraction)
        for fraction in fractions
    ]


def concatenate_test_targets(prepared: PreparedData, folds: list[InnerFold]) -> tuple[Array, Array]:
    """Return the labels and weights of the test rows of `folds`, concatenated in order."""
    rows = np.concatenate([fold.test for fold in folds])
    return prepared.labels[rows], np.concatenate([fold.test_weights for fold in folds])


def _build_fold(train_weights: Array, test_weights: Array) -> InnerFold:
    train, test = np.flatnonzero(train_weights), np.flatnonzero(test_weights)
    return InnerFold(train, train_weights[train], test, test_weights[test])


@attrs.frozen(eq=False)
class TemperatureScaling:
    """softmax(slope·scores), which preserves the argmax."""

    slope: float

    def __call__(self, scores: Array) -> Array:
        return compute_softmax(self.slope * scores)


@attrs.frozen(eq=False)
class PlattScaling:
    """A sigmoid of each class's score, normalised to sum to 1."""

    slopes: Array
    offsets: Array

    def __call__(self, scores: Array) -> Array:
        return compute_softmax(-np.logaddexp(0, -(scores * self.slopes + self.offsets)))


def fit_temperature_scaling(scores: Array, labels: Array, weights: Array) -> TemperatureScaling:
    """Minimise the log loss. One pseudo-observation keeps the slope finite on separable data."""
    margins = np.array(scores.T, order="C")
    margins -= margins.max(axis=0)
    total = float(weights.sum())
    normalised_weights, smoothing = weights / total, 1 / (max(total, len(labels)) + 1)
    if (scale := -float((margins @ normalised_weights).sum()) / len(margins)) <= 0:
        return TemperatureScaling(1.0)
    observed = (1 - smoothing) * float(
        normalised_weights @ margins[labels, np.arange(len(labels))]
    ) - smoothing * scale
    return TemperatureScaling(fit_slope(margins, normalised_weights, observed, start=1.5 / scale))


def fit_platt_scaling(scores: Array, labels: Array, weights: Array) -> PlattScaling:
    """Fit Platt scaling, with targets smoothed towards 0.5 by one pseudo-observation per side."""
    one_hot = labels[:, None] == np.arange(scores.shape[1])
    class_weights = weights @ one_hot
    targets = np.where(
        one_hot, (class_weights + 1) / (class_weights + 2), 1 / (weights.sum() - class_weights + 2)
    )
    normalised_weights = weights / weights.sum()
    centre = normalised_weights @ scores
    std = np.sqrt(normalised_weights @ (scores - centre) ** 2) + 1e-12
    standardised = (scores - centre) / std

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        slopes, offsets = parameters.reshape(2, -1)
        logits = standardised * slopes + offsets
        softplus = np.logaddexp(0, logits)
        errors = np.exp(logits - softplus) - targets
        gradient = np.concatenate([normalised_weights @ (errors * standardised), normalised_weights @ errors])
        return float((normalised_weights @ (softplus - targets * logits)).sum()), gradient

    class_count = scores.shape[1]
    bounds = [(0, None)] * class_count + [(None, None)] * class_count
    optimum = minimize(compute_loss, np.zeros(2 * class_count), jac=True, method="L-BFGS-B", bounds=bounds).x
    slopes, offsets = optimum.reshape(2, -1)
    return PlattScaling(slopes / std, offsets - slopes * centre / std)
