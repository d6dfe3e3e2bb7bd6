"""Support vector classification and regression with the Gaussian kernel, tuned by grid search."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import attrs
import numpy as np
lazy from sklearn import config_context
lazy from sklearn.svm import SVC, SVR

from lusi_engine import Array, Dataset, LusiError, key, limits
from lusi_engine.linalg import Pairs, make_slices, map_parallel
from lusi_engine.progress import track_progress
from lusi_plugins.baselines.base import (
    FeatureEstimator,
    FittedFeatureEstimator,
    InnerFold,
    PlattScaling,
    PreparedData,
    TemperatureScaling,
    compute_log_loss,
    concatenate_test_targets,
    fit_platt_scaling,
    fit_temperature_scaling,
    make_inner_folds,
)

_SVR_EPSILON = 0.1  # In standard deviations of the target. Smaller errors have zero loss.

_MAX_PRECOMPUTED_ROWS = 5000
_PRECOMPUTED_MATRICES = 6
_BLOCK_ENTRIES = 2**22


@attrs.frozen(eq=False)
class FittedSVR(FittedFeatureEstimator):
    holds_training_rows: ClassVar[bool] = True

    centre: Array
    support_vectors: Array
    delta: float
    coefficients: Array
    intercept: float
    fit_details: dict[str, Any] = attrs.field(factory=dict)

    def predict_from_features(self, features: Array) -> Array:
        kernel = np.exp(-self.delta * Pairs(features - self.centre, self.support_vectors, ()).squared)
        return (kernel @ self.coefficients + self.intercept)[:, None]

    def get_fit_details(self) -> dict[str, Any]:
        return dict(self.fit_details)


def fit_svr(
    prepared: PreparedData, folds: list[InnerFold], c_values: Sequence[float], widths: Sequence[float]
) -> FittedSVR:
    """Fit with the c and width of lowest cross-validated squared error.

    The target is standardised for libsvm.
    """
    features, (centre, variance) = prepared.features.values, prepared.compute_mean_and_variance()
    mean = np.average(prepared.labels, weights=prepared.weights)
    std = np.sqrt(np.average(np.square(prepared.labels - mean), weights=prepared.weights)) or 1.0
    labels, weights = concatenate_test_targets(prepared, folds)

    def fit_regressor(c: float, width: float, rows: Array | slice, row_weights: Array) -> FittedSVR:
        model = SVR(C=c, gamma=width / variance, epsilon=_SVR_EPSILON)
        model.fit(features[rows] - centre, (prepared.labels[rows] - mean) / std, row_weights)
        coefficients, intercept = std * model.dual_coef_[0], float(mean + std * model.intercept_[0])
        return FittedSVR(
            prepared.chain, 1, centre, model.support_vectors_, model.gamma, coefficients, intercept
        )

    def compute_rmse(c: float, width: float) -> float:
        def predict_fold(fold: InnerFold) -> Array:
            return fit_regressor(c, width, fold.train, fold.train_weights).predict_from_features(
                features[fold.test]
            )[:, 0]

        errors = np.concatenate(map_parallel(predict_fold, folds)) - labels
        return float(np.sqrt(np.average(np.square(errors), weights=weights)))

    rmse_by_setting: dict[tuple[float, float], float] = {}
    for width in track_progress(widths, "SVM grid", len(widths)):
        previous_rmse = np.inf
        for c in c_values:
            rmse_by_setting[c, width] = compute_rmse(c, width)
            # A larger c would overfit more, and take far longer.
            if rmse_by_setting[c, width] >= previous_rmse:
                break
            previous_rmse = rmse_by_setting[c, width]
    c, width = min(rmse_by_setting, key=rmse_by_setting.__getitem__)
    fitted = fit_regressor(c, width, slice(None), prepared.weights)
    fit_details = {"c": c, "width": width, "delta": fitted.delta, "fold_rmse": rmse_by_setting[c, width]}
    return attrs.evolve(fitted, fit_details=fit_details | {"support_vectors": len(fitted.support_vectors)})


@attrs.frozen(eq=False)
class OneVsOneClassifiers:
    """libsvm's binary classifiers, one per pair of classes, with support vectors grouped by class."""

    coefficients: Array  # Shape (classes − 1, support vectors).
    intercepts: Array
    class_ends: Array  # The end index of each class's support vectors.

    def compute_scores(self, kernel: Array) -> Array:
        """Return the votes per class, with ties broken by the margins.

        For two classes, return ± half the margin.
        """
        parts = make_slices(len(kernel), _BLOCK_ENTRIES // len(self.class_ends) ** 2)
        return np.concatenate([self._compute_block_scores(kernel[part]) for part in parts])

    def _compute_block_scores(self, kernel: Array) -> Array:
        class_count = len(self.class_ends)
        groups = map(slice, [0, *self.class_ends[:-1]], self.class_ends, strict=True)
        parts = np.stack([self.coefficients[:, group] @ kernel[:, group].T for group in groups])
        first, second = np.triu_indices(class_count, 1)
        margins = (parts[first, second - 1] + parts[second, first]).T + self.intercepts
        if class_count == 2:  # scikit-learn negates the sign for two classes.
            return margins * [-0.5, 0.5]
        margin_matrix = np.zeros((len(kernel), class_count, class_count))
        margin_matrix[:, first, second], margin_matrix[:, second, first] = margins, -margins
        total = margin_matrix.sum(axis=2)
        return (margin_matrix > 0).sum(axis=2) + total / (3 * (np.abs(total) + 1))


@attrs.frozen(eq=False)
class FittedSVM(FittedFeatureEstimator):
    holds_training_rows: ClassVar[bool] = True

    centre: Array
    support_vectors: Array
    delta: float
    classifiers: OneVsOneClassifiers
    calibration: TemperatureScaling | PlattScaling
    fit_details: dict[str, Any]

    def predict_from_features(self, features: Array) -> Array:
        return self.calibration(
            _compute_kernel_scores(self.classifiers, features - self.centre, self.support_vectors, self.delta)
        )

    def get_fit_details(self) -> dict[str, Any]:
        return dict(self.fit_details)


@attrs.frozen
class SVM(FeatureEstimator):
    """A support vector machine with the RBF kernel exp(−δ‖x − x′‖²), as a baseline.

    A grid search over `c` and `widths` minimises the stratified cross-validation error, and the calibration
    is fitted to the same out-of-fold scores. δ is the width divided by the total variance of the features.
    For regression, it is support vector regression, tuned for the squared error.
    """

    predicts_values: ClassVar[bool] = True

    c: tuple[float, ...] = key(
        (0.1, 1.0, 10.0, 100.0, 1000.0), above=0, doc="The values of the margin violation penalty C to try."
    )
    widths: tuple[float, ...] = key(
        (1 / 64, 1 / 16, 1 / 4, 1.0, 4.0),
        above=0,
        doc="The kernel widths to try; a larger value gives a narrower kernel.",
    )
    folds: int = key(
        5, at_least=2, at_most=100, doc="The number of cross-validation folds for tuning and calibration."
    )
    calibration: Literal["best", "temperature", "sigmoid"] = key(
        "best",
        doc=(
            'Temperature scaling, Platt scaling ("sigmoid"), or "best": whichever has the lower '
            "cross-validated log loss."
        ),
    )

    def __attrs_post_init__(self) -> None:
        if not (self.c and self.widths):
            raise LusiError(
                f"`c` and `widths` each need at least one value, got {list(self.c)} and {list(self.widths)}."
            )

    def estimate_memory(self, rows: int, columns: int) -> int:
        matrices = _PRECOMPUTED_MATRICES * 8 * rows**2 if rows <= _MAX_PRECOMPUTED_ROWS else 0
        return super().estimate_memory(rows, columns) + matrices

    def fit_estimator(self, data: Dataset) -> FittedSVM | FittedSVR:
        prepared = self.prepare_data(data)
        folds, c_values = make_inner_folds(prepared, self.folds), sorted(self.c)
        if not data.has_classes:
            return fit_svr(prepared, folds, c_values, self.widths)
        centre, variance = prepared.compute_mean_and_variance()
        points = prepared.features.values - centre
        labels, weights = concatenate_test_targets(prepared, folds)
        grid = _SVMGridSearch.from_prepared(prepared, points)

        scores = {}
        for width in track_progress(self.widths, "SVM grid", len(self.widths)):
            scores_by_c = grid.compute_held_out_scores(folds, c_values, width / variance)
            scores.update(
                {(c, width): fold_scores for c, fold_scores in zip(c_values, scores_by_c, strict=True)}
            )
        errors = {
            pair: round(float(np.average(scores[pair].argmax(axis=1) != labels, weights=weights)), 12)
            for pair in sorted(scores)
        }
        c, width = min(errors, key=errors.__getitem__)
        name, calibration = self._fit_calibration(scores[c, width], labels, weights)

        delta = width / variance
        inputs = points if grid.squared_distances is None else np.exp(-delta * grid.squared_distances)
        support, classifiers = grid.fit_classifiers(inputs, prepared.labels, prepared.weights, c, delta)
        fit_details = {"c": c, "width": width, "delta": delta, "calibration": name}
        fit_details |= {"fold_error": errors[c, width], "support_vectors": len(support)}
        return FittedSVM(
            prepared.chain,
            len(data.classes),
            centre,
            points[support],
            delta,
            classifiers,
            calibration,
            fit_details,
        )

    def _fit_calibration(
        self, scores: Array, labels: Array, weights: Array
    ) -> tuple[str, TemperatureScaling | PlattScaling]:
        fitted: dict[str, TemperatureScaling | PlattScaling] = {}
        if self.calibration != "sigmoid":
            fitted["temperature"] = fit_temperature_scaling(scores, labels, weights)
        if self.calibration != "temperature":
            fitted["sigmoid"] = fit_platt_scaling(scores, labels, weights)
        # Akaike's penalty for the extra parameters of Platt scaling, which would overfit few rows.
        parameter_counts = {"temperature": 1, "sigmoid": 2 * scores.shape[1] if scores.shape[1] > 2 else 2}
        return min(
            fitted.items(),
            key=lambda item: (
                compute_log_loss(item[1](scores), labels, weights) + parameter_counts[item[0]] / weights.sum()
            ),
        )


@attrs.frozen(eq=False)
class _SVMGridSearch:
    """Centred features and, if they fit in memory, their pairwise squared distances."""

    points: Array
    labels: Array
    squared_distances: Array | None

    @classmethod
    def from_prepared(cls, prepared: PreparedData, points: Array) -> _SVMGridSearch:
        required_bytes = _PRECOMPUTED_MATRICES * 8 * len(points) ** 2
        can_precompute = len(points) <= _MAX_PRECOMPUTED_ROWS and required_bytes <= limits.get_memory_budget()
        return cls(points, prepared.labels, Pairs(points, points, ()).squared if can_precompute else None)

    def compute_held_out_scores(
        self, folds: list[InnerFold], c_values: list[float], delta: float
    ) -> list[Array]:
        """Return the concatenated test scores of `folds` for each of the ascending `c_values`."""
        kernel = None if self.squared_distances is None else np.exp(-delta * self.squared_distances)

        def fit_path(fold: InnerFold) -> list[Array]:
            inputs = (
                self.points[fold.train] if kernel is None else kernel[fold.train].take(fold.train, axis=1)
            )
            scores: list[Array] = []
            for c in c_values:
                support, classifiers = self.fit_classifiers(
                    inputs, self.labels[fold.train], fold.train_weights, c, delta
                )
                vectors = fold.train[support]
                if kernel is None:
                    scores.append(
                        _compute_kernel_scores(
                            classifiers, self.points[fold.test], self.points[vectors], delta
                        )
                    )
                else:
                    scores.append(classifiers.compute_scores(kernel[fold.test].take(vectors, axis=1)))
                # With no coefficient at its bound, every larger c has the same solution.
                if (np.abs(classifiers.coefficients) < 0.999 * c * fold.train_weights[support]).all():
                    break
            return scores + scores[-1:] * (len(c_values) - len(scores))

        return [np.concatenate(parts) for parts in zip(*map_parallel(fit_path, folds), strict=True)]

    def fit_classifiers(
        self, inputs: Array, labels: Array, weights: Array, c: float, delta: float
    ) -> tuple[Array, OneVsOneClassifiers]:
        """Return the indices of the support vectors, and the binary classifiers."""
        machine = SVC(
            C=c,
            kernel="rbf" if self.squared_distances is None else "precomputed",
            gamma=delta,
            random_state=0,
        )
        with config_context(assume_finite=True, skip_parameter_validation=True):
            machine.fit(inputs, labels, sample_weight=weights)
        return machine.support_, OneVsOneClassifiers(
            machine.dual_coef_, machine.intercept_, np.cumsum(machine.n_support_)
        )


def _compute_kernel_scores(
    classifiers: OneVsOneClassifiers, points: Array, support_vectors: Array, delta: float
) -> Array:
    block_rows = _BLOCK_ENTRIES // len(support_vectors)
    blocks = (
        Pairs(points[part], support_vectors, ()).squared for part in make_slices(len(points), block_rows)
    )
    return np.concatenate([classifiers.compute_scores(np.exp(-delta * squared)) for squared in blocks])
