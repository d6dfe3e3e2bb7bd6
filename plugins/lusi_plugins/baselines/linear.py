"""Logistic regression and ridge regression, tuned by cross-validation."""

import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import attrs
import numpy as np
lazy from sklearn import linear_model
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.linear_model import LogisticRegression

from lusi_engine import Array, Dataset, LusiError, key
from lusi_engine.data import make_target
from lusi_plugins.baselines.base import (
    FeatureEstimator,
    FittedFeatureEstimator,
    PreparedData,
    TemperatureScaling,
    compute_log_loss,
    compute_softmax,
    concatenate_test_targets,
    fit_temperature_scaling,
    make_inner_folds,
)


@attrs.frozen(eq=False)
class FittedLogistic(FittedFeatureEstimator):
    coefficients: Array  # Shape (features, classes).
    intercepts: Array
    c: float

    def compute_scores(self, features: Array) -> Array:
        return features @ self.coefficients + self.intercepts

    def predict_from_features(self, features: Array) -> Array:
        return compute_softmax(self.compute_scores(features))

    def get_fit_details(self) -> dict[str, Any]:
        return {"c": self.c}


@attrs.frozen
class Logistic(FeatureEstimator):
    """Multinomial logistic regression with the L2 penalty ‖w‖²/2c, as a classification baseline.

    Stratified cross-validation chooses the `c` with the lowest log loss.
    """

    c: tuple[float, ...] = key(
        (0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0),
        above=0,
        doc="The inverse regularisation strengths to try.",
    )
    folds: int = key(5, at_least=2, at_most=100, doc="The number of cross-validation folds that choose `c`.")

    def __attrs_post_init__(self) -> None:
        if not self.c:
            raise LusiError("`c` is empty: give at least one value.")

    def fit_estimator(self, data: Dataset) -> FittedLogistic:
        prepared, c_values = self.prepare_data(data), sorted(self.c)
        if len(c_values) > 1:
            folds = make_inner_folds(prepared, self.folds)
            paths = [
                [
                    fitted.predict_from_features(prepared.features.values[fold.test])
                    for fitted in _fit_regularisation_path(prepared, fold.train, fold.train_weights, c_values)
                ]
                for fold in folds
            ]
            test_targets = concatenate_test_targets(prepared, folds)
            losses = [
                compute_log_loss(np.concatenate(parts), *test_targets) for parts in zip(*paths, strict=True)
            ]
            c_values = [c_values[int(np.argmin(losses))]]
        return next(
            _fit_regularisation_path(prepared, np.arange(len(prepared.labels)), prepared.weights, c_values)
        )


def _fit_regularisation_path(
    prepared: PreparedData, row_indices: Array, weights: Array, c_values: list[float]
) -> Iterator[FittedLogistic]:
    """Yield a fit for each of `c_values`, warm-started from the previous one."""
    centre = np.average(prepared.features.values[row_indices], axis=0, weights=weights)
    points, class_count = prepared.features.values[row_indices] - centre, len(prepared.data.classes)
    model = LogisticRegression(max_iter=1000, warm_start=True)
    for c in c_values:
        model.set_params(alpha=1 / c)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(points, prepared.labels[row_indices], sample_weight=weights)
            if model.n_iter_.max() >= model.max_iter:  # Columns with unequal scales need Newton's method.
                model.set_params(solver="newton-cg").fit(
                    points, prepared.labels[row_indices], sample_weight=weights
                )
        if model.n_iter_.max() >= model.max_iter:
            raise LusiError(f"Logistic regression does not converge at `c` = {c:g}. Scale the columns.")
        class_factors = np.array([-0.5, 0.5]) if class_count == 2 else np.ones(class_count)
        coefficients = model.coef_.T * class_factors
        intercepts = model.intercept_ * class_factors - centre @ coefficients
        yield FittedLogistic(prepared.chain, class_count, coefficients, intercepts, c)


@attrs.frozen(eq=False)
class FittedRidge(FittedFeatureEstimator):
    coefficients: Array  # Shape (features, outputs).
    intercepts: Array
    c: float
    calibration: TemperatureScaling | None  # For classification.

    def predict_from_features(self, features: Array) -> Array:
        scores = features @ self.coefficients + self.intercepts
        return scores if self.calibration is None else self.calibration(scores)

    def get_fit_details(self) -> dict[str, Any]:
        return {"c": self.c}


@attrs.frozen
class Ridge(FeatureEstimator):
    """Ridge regression, which is linear least squares with the L2 penalty ‖w‖²/c, as a regression baseline.

    Cross-validation chooses the `c` with the lowest squared error. For classification, it fits one-hot
    targets, and temperature scaling on the out-of-fold scores gives the probabilities.
    """

    predicts_values: ClassVar[bool] = True

    c: tuple[float, ...] = key(
        (1e-4, 0.001, 0.01, 0.1, 1.0, 10.0, 100.0),
        above=0,
        doc="The inverse regularisation strengths to try.",
    )
    folds: int = key(5, at_least=2, at_most=100, doc="The number of cross-validation folds that choose `c`.")

    def __attrs_post_init__(self) -> None:
        if not self.c:
            raise LusiError("`c` is empty: give at least one value.")

    def fit_estimator(self, data: Dataset) -> FittedRidge:
        prepared, target = self.prepare_data(data), make_target(data.classes)
        points, targets = prepared.features.values, target.encode_labels(prepared.labels)

        def fit_coefficients(c: float, rows: Array | slice, weights: Array) -> tuple[Array, Array]:
            model = linear_model.Ridge(1 / c).fit(points[rows], targets[rows], weights)
            return model.coef_.reshape(target.output_count, -1).T, np.reshape(
                model.intercept_, target.output_count
            )

        folds, scores = make_inner_folds(prepared, self.folds), {}
        for c in sorted(self.c):
            fold_fits = [(fold.test, *fit_coefficients(c, fold.train, fold.train_weights)) for fold in folds]
            scores[c] = np.concatenate(
                [points[test] @ coefficients + intercepts for test, coefficients, intercepts in fold_fits]
            )
        labels, weights = concatenate_test_targets(prepared, folds)
        best_c = min(
            scores, key=lambda c: (weights @ np.square(scores[c] - target.encode_labels(labels))).sum()
        )
        calibration = fit_temperature_scaling(scores[best_c], labels, weights) if data.has_classes else None
        coefficients, intercepts = fit_coefficients(best_c, slice(None), prepared.weights)
        return FittedRidge(prepared.chain, target.output_count, coefficients, intercepts, best_c, calibration)
