"""The fitted LUSI model: its predictor, its record, its leave-one-out estimates and the paper's matrices."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from lusi_engine import Array, Column, Dataset, LusiError, Rows, limits
from lusi_engine.data import assign_distinct_ids
from lusi_engine.fitting import StepOutputs, concatenate_invariants, fit_invariants
from lusi_engine.kinds import Classifier, FittedClassifier, NoteTopic, Pairs, Sample
from lusi_engine.linalg import get_backend, limit_blas_threads, make_slices
from lusi_engine.solving import (
    DecisionFunction,
    Expansion,
    FeatureMap,
    Matrices,
    Phi,
    UniqueSamples,
    scaled_v,
)
from lusi_engine.solving.function import compute_kernel_block, compute_origin
from lusi_plugins.lusi.conformal import ConformalSets
from lusi_plugins.lusi.exposure import get_exposures, set_exposures
from lusi_plugins.lusi.heads import ClassificationHead, RegressionHead
from lusi_plugins.lusi.intervals import IntervalModel
from lusi_plugins.lusi.record import FitNote, FitRecord
from lusi_plugins.lusi.request import FitRequest

if TYPE_CHECKING:
    from lusi_plugins.distillation.student import StudentNetwork
    from lusi_plugins.knowledge.head import KnowledgeHead
    from lusi_plugins.knowledge.weak.predictor import WeakModel


_MAX_BATCH_CELLS = 2**22  # Input cells that are transformed to features at a time.
_MAX_BATCH_ROWS = 2**14

_RELATIVE_TOLERANCE = 1e-5  # Features may be computed in float32.


@attrs.frozen(eq=False)
class EnsemblePredictor:
    """The weighted functions and the head: exactly the state that prediction needs."""

    functions: tuple[DecisionFunction, ...]
    weights: tuple[float, ...]
    head: ClassificationHead | RegressionHead
    device: str = "cpu"

    def compute_estimates(self, rows: Rows) -> Array:
        """Return f(x) of the paper: the weighted mean of the functions."""
        return self._predict_in_batches(
            rows, lambda ensemble_estimates, _: self.head.compute_estimates(ensemble_estimates)
        )

    def compute_predictions(self, rows: Rows) -> Array:
        return self._predict_in_batches(rows, self.head.compute_predictions)

    def _predict_in_batches(self, rows: Rows, apply_head: Callable[[Array, Rows], Array]) -> Array:
        backend, results = get_backend(self.device, fall_back_to_cpu=True), []
        for batch_slice in make_slices(
            len(rows), min(_MAX_BATCH_ROWS, _MAX_BATCH_CELLS // max(1, len(rows.columns)))
        ) or [slice(0)]:
            batch = rows.take(batch_slice)
            feature_cache: StepOutputs = {}
            ensemble_estimates = np.zeros((len(batch), len(self.functions[0].intercept)))
            with backend.configure_device(), limit_blas_threads():
                for weight, function in zip(self.weights, self.functions, strict=True) if len(batch) else ():
                    ensemble_estimates += weight * function.compute_estimates(batch, backend, feature_cache)
            results.append(apply_head(ensemble_estimates, batch))
        return np.concatenate(results)


def compute_matrices(
    predictor: EnsemblePredictor, members: Sequence[FitRequest], data: Dataset, query_rows: Rows
) -> Matrices:
    """Return the paper's matrices for the training rows `data`, unmerged and in their original order.

    K has one row per row of `query_rows`.
    """
    functions, row_count = predictor.functions, len(data)
    required_bytes = 8 * row_count * max(row_count, len(query_rows)) * (2 * len(functions) + 3)
    limits.check_memory(f"The matrices of {row_count:,} rows", required_bytes, "Fit fewer rows.")
    kernels, coefficients, c = [np.zeros((len(query_rows), 0))], [], np.zeros_like(functions[0].intercept)
    for weight, function in zip(predictor.weights, functions, strict=True):
        c = c + weight * function.intercept
        if function.coefficients.any():  # A tree member has no kernel coefficients.
            features = function.chain.apply(data.rows)
            coefficients.append(weight * _compute_row_coefficients(function, features, data.weights))
            # The fitted kernel centres its inputs on this point.
            origin = compute_origin(function.centres.values)
            left, right = function.chain.apply(query_rows).values - origin, features.values - origin
            kernels.append(
                compute_kernel_block(function.kernel, Pairs(left, right, features.columns, origin))
            )
    K, A = np.hstack(kernels), np.vstack([np.zeros((0, len(c))), *coefficients])
    V = gamma = None
    if len(functions) == 1 and coefficients:
        V, gamma = _compute_v_matrix(members[0], functions[0], data), members[0].gamma
        K, c = _add_terms_to_kernel(
            K, A, c, functions[0], getattr(members[0].solver, "strength", 0.0), data, query_rows
        )
    if isinstance(head := predictor.head, RegressionHead):
        A, c = A[:, :1] * head.scaler.deviation, head.scaler.invert_standardisation(c[None])
    remainder = predictor.compute_estimates(query_rows) - K @ A - c
    remainder[np.abs(remainder) <= 1e-9 * (np.abs(K) @ np.abs(A) + np.abs(c))] = 0
    predicates = next((member.predicates for member in members if member.predicates), ())
    phi = concatenate_invariants(fit_invariants(predicates, data), data.rows)
    return Matrices(K, A, c, remainder, data.targets(), phi.values, tuple(phi.names), V, gamma)


def _compute_row_coefficients(function: DecisionFunction, features: Rows, weights: Array) -> Array:
    """Return A, with each centre's coefficient divided by weight among the rows that equal it."""
    origin = compute_origin(function.centres.values)
    if function.has_synthetic_centres:
        return _interpolate_expansion(function, features, origin)
    centres, rows = function.centres.values - origin, features.values - origin
    nearest = Pairs(centres, rows, ()).squared.argmin(axis=1)
    if np.abs(centres - rows[nearest]).max() > _RELATIVE_TOLERANCE * np.abs(centres).max():
        raise LusiError(
            "The centres of f are not among these rows. Pass the X of the fit. A fit on augmented copies, "
            "on text features or on averaged centres has no coefficient per row."
        )
    distinct_indices = assign_distinct_ids(features.values)
    totals = np.zeros((distinct_indices.max() + 1, function.coefficients.shape[1]))
    np.add.at(totals, distinct_indices[nearest], function.coefficients)
    row_weights = weights + 1e-300
    return (
        totals[distinct_indices]
        * (row_weights / np.bincount(distinct_indices, row_weights)[distinct_indices])[:, None]
    )


def _interpolate_expansion(function: DecisionFunction, features: Rows, origin: Array) -> Array:
    """Return the smallest A for which K·A equals the kernel expansion of `function` at the rows
    `features`.
    """
    rows = features.values - origin
    K = compute_kernel_block(function.kernel, Pairs(rows, rows, features.columns, origin))
    values = Expansion(function.kernel, function.centres).times(features.values, function.coefficients)
    return np.linalg.lstsq(K, values)[0]


def _compute_v_matrix(member: FitRequest, function: DecisionFunction, data: Dataset) -> Array:
    if member.v is None:
        return np.eye(len(data))
    embed = FeatureMap(data.rows.columns, data.rows.image_shape, function.chain)
    return scaled_v(
        member.v, Sample(embed(data.rows), data.weights, data.unlabelled, embed, data.rows)
    ).dense()


def _add_terms_to_kernel(
    K: Array, A: Array, c: Array, function: DecisionFunction, strength: float, data: Dataset, query_rows: Rows
) -> tuple[Array, Array]:
    """Return K and c with the terms of f, if their coefficients are strength·ΨᵀA as in an exact solver."""
    if not function.terms:
        return K, c
    weighted_data = data.take(data.weights > 0)
    centre, scale = Phi((), (), function.terms, weighted_data.rows, weighted_data.weights).term_scaling
    left, right = (
        (concatenate_invariants(function.terms, rows).values - centre) / scale
        for rows in (query_rows, data.rows)
    )
    implied, actual = strength * right.T @ A / scale[:, None], function.term_coefficients
    if np.abs(implied - actual).max() > _RELATIVE_TOLERANCE * np.abs(actual).max():
        return K, c
    return K + strength * left @ right.T, c + centre @ actual


@attrs.frozen(eq=False)
class OutOfFoldEstimates:
    """Estimates of training rows from fits without them. On large data, only a subset of the rows has one."""

    estimates: Array
    probabilities: Array  # After the model's head, which was fitted to these estimates.
    row_indices: Array  # Per training row, its index in these arrays, or their length if it has no estimate.
    predictions: Array | None = None  # With the ensemble weights and the head also fitted without the row.

    @classmethod
    def from_cases(
        cls, estimates: Array, probabilities: Array, case_indices: Array, case_of_row: Array
    ) -> OutOfFoldEstimates:
        indices = np.full(case_of_row.max() + 1, len(case_indices), np.min_scalar_type(len(case_indices)))
        indices[case_indices] = np.arange(len(case_indices))
        return cls(estimates, probabilities, indices[case_of_row])

    @property
    def row_count(self) -> int:
        """The number of training rows that have an estimate."""
        return int(np.count_nonzero(self.row_indices < len(self.estimates)))

    def expand_to_rows(self, values: Array) -> Array:
        """Return `values` per training row, with NaN for the rows that have no estimate."""
        return np.vstack([values, np.full(values.shape[1], np.nan)])[self.row_indices]


@attrs.frozen(eq=False)
class TransientArray:
    """Row-level data that must not leave this process: a pickle of it is empty."""

    values: Array | None

    def __reduce__(self) -> tuple[Any, ...]:
        return TransientArray, (None,)


@attrs.frozen
class UniformPredictor:
    """Predicts equal class probabilities. Used when there are too few labels to fit a predictor."""

    class_count: int

    def compute_estimates(self, rows: Rows) -> Array:
        return np.full((len(rows), self.class_count), 1 / self.class_count)

    def compute_predictions(self, rows: Rows) -> Array:
        return self.compute_estimates(rows)


@attrs.frozen(eq=False)
class WeakPredictor:
    """Combines the predictor of the labels alone with what weak rules taught."""

    base: EnsemblePredictor | UniformPredictor
    base_class_indices: Array  # The rules may add classes that have no labelled row.
    weak_model: WeakModel

    def compute_estimates(self, rows: Rows) -> Array:
        return self.compute_predictions(rows)

    def compute_predictions(self, rows: Rows) -> Array:
        probabilities = np.zeros((len(rows), len(self.weak_model.end_model.intercept)))
        probabilities[:, self.base_class_indices] = self.base.compute_predictions(rows)
        for batch in make_slices(len(rows), min(_MAX_BATCH_ROWS, _MAX_BATCH_CELLS // len(rows.columns))):
            probabilities[batch] = self.weak_model.compute_probabilities(
                rows.take(batch), probabilities[batch]
            )
        return probabilities


@attrs.frozen(eq=False)
class FittedLUSI(FittedClassifier):
    """A fitted classifier.lusi or classifier.blend."""

    predictor: EnsemblePredictor | StudentNetwork | UniformPredictor | WeakPredictor
    record: FitRecord
    settings: Classifier  # A classifier.lusi or classifier.blend with every hyperparameter resolved.
    knowledge: KnowledgeHead | None = None  # Corrects the predictor's output.
    costs: Array | None = None  # True class by predicted class.
    conformal_sets: ConformalSets | None = None
    interval_model: IntervalModel | None = None  # For regression.
    columns: tuple[Column, ...] | None = None  # For a distilled model: the columns without rare categories.
    exposure_index: int | None = None  # The column that multiplies the predictor's output, which is a rate.
    out_of_fold: OutOfFoldEstimates | None = attrs.field(default=None, metadata={"saved": False})
    # Retained if an exact fit has leave-one-out estimates for only a subset, to compute the rest on demand.
    data: Dataset | None = attrs.field(default=None, metadata={"saved": False})
    # For a distilled model: the out-of-fold predictions behind its score, which its report also uses.
    scored_predictions: TransientArray | None = attrs.field(default=None, metadata={"saved": False})

    def estimates(self, rows: Rows) -> Array:
        """Return f(x) of the paper: one column per class, with rows that sum to 1."""
        return self._scale_by_exposure(self.predictor.compute_estimates, rows)

    def probabilities(self, rows: Rows) -> Array:
        return self.predictions(rows)

    def predictions(self, rows: Rows) -> Array:
        predict_base = partial(self._scale_by_exposure, self.predictor.compute_predictions)
        return (
            predict_base(rows) if self.knowledge is None else self.knowledge.predict_rows(rows, predict_base)
        )

    def decisions(self, probabilities: Array) -> Array:
        return (
            probabilities.argmax(axis=1)
            if self.costs is None
            else (probabilities @ self.costs).argmin(axis=1)
        )

    def sets(self, probabilities: Array, coverage: float, each_class: bool) -> Array:
        if self.conformal_sets is None:
            raise LusiError(
                "Prediction sets require leave-one-out estimates, and this model has none. Refit it in "
                "release 1.1 or later, with labelled rows of two classes and a calibration that learns."
            )
        return self.conformal_sets.compute_sets(probabilities, coverage, each_class)

    def estimate_class_coverages(self, coverage: float, each_class: bool) -> Array | None:
        if self.conformal_sets is None:
            return None
        return self.conformal_sets.compute_class_coverages(coverage, each_class)

    def intervals(self, rows: Rows, coverage: float) -> Array:
        return self.quantiles(rows, np.array([1 - coverage, 1 + coverage]) / 2)

    def quantiles(self, rows: Rows, levels: Array) -> Array:
        assert self.interval_model is not None
        quantiles = self.interval_model.compute_quantiles(rows, self.predictions, levels)
        return quantiles if self.knowledge is None else self.knowledge.clip_values(rows, quantiles)

    def loo_estimates(self) -> Array:
        """Return f at each training row from a fit without it and its duplicates, or else NaN."""
        return self._complete_out_of_fold.expand_to_rows(self._complete_out_of_fold.estimates)

    def loo_probabilities(self) -> Array:
        return self._complete_out_of_fold.expand_to_rows(self._complete_out_of_fold.probabilities)

    def matrices(self, data: Dataset, at: Rows | None = None) -> Matrices:
        """Return K, A, c, V and Φ for the training rows `data`.

        K is evaluated at `at`, by default those rows.
        """
        if not isinstance(self.predictor, EnsemblePredictor) or self.exposure_index is not None:
            raise LusiError("This model is not a kernel expansion on training rows, so it has no K and no A.")
        members: Any = getattr(self.settings, "members", (self.settings,))
        with limit_blas_threads():
            return compute_matrices(self.predictor, members, data, data.rows if at is None else at)

    def get_out_of_fold_predictions(self, every_row: bool = False) -> Array | None:
        out_of_fold = self._complete_out_of_fold if every_row and self.out_of_fold else self.out_of_fold
        if self.scored_predictions and (predictions := self.scored_predictions.values) is not None:
            return None if every_row and np.isnan(predictions).any() else predictions
        if out_of_fold is None or out_of_fold.predictions is None:
            return None
        return out_of_fold.expand_to_rows(out_of_fold.predictions)

    def get_shareable_columns(self) -> tuple[Column, ...] | None:
        return self.columns

    def details(self) -> dict[str, Any]:
        return self.record.to_details()

    def get_notes(self, topic: NoteTopic) -> list[str]:
        return [note.text for note in self.record.notes if note.topic == topic]

    def resolved(self) -> Classifier:
        return self.settings

    def _scale_by_exposure(self, predict_rates: Callable[[Rows], Array], rows: Rows) -> Array:
        if (index := self.exposure_index) is None:
            return predict_rates(rows)
        return get_exposures(rows, index)[:, None] * predict_rates(set_exposures(rows, index, 1.0))

    @cached_property
    def _complete_out_of_fold(self) -> OutOfFoldEstimates:
        settings: Any = self.settings
        with limit_blas_threads():
            out_of_fold = (
                self.out_of_fold if self.data is None else settings.fit(self.data, every_row=True).out_of_fold
            )
        if out_of_fold is None:
            raise LusiError(
                "This model has no leave-one-out estimates. A model file and a compact model do not store "
                "them, and a fit on centres computes them only for a calibration that learns, such as "
                "calibration.softmax. Fit it again."
            )
        return out_of_fold


@attrs.frozen(eq=False)
class FitState:
    """A model and its out-of-fold predictions. Each post-processing step takes one and returns a new one."""

    fitted: FittedLUSI
    cases: UniqueSamples  # All cases, with the classes in the user's order.
    held_out_indices: Array  # The cases that have a leave-one-out estimate.
    predictions: Array  # Per held-out case, from a model that was fitted without its label.

    @property
    def held_out_cases(self) -> UniqueSamples:
        """The cases that have a leave-one-out estimate."""
        return self.cases.take(self.held_out_indices)

    def add_notes(self, *notes: FitNote) -> FitState:
        return self.update_record(notes=(*self.fitted.record.notes, *notes))

    def update_record(self, **changes: Any) -> FitState:
        return self.update_model(record=attrs.evolve(self.fitted.record, **changes))

    def update_model(self, **changes: Any) -> FitState:
        """Return a copy in which fields of the fitted model are replaced by `changes`."""
        return attrs.evolve(self, fitted=attrs.evolve(self.fitted, **changes))
