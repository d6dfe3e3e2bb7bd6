"""`Explainer`, which lazily computes a model's explanations; partial dependence; output tables."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from lusi_engine.data.dataset import ColumnHistograms, Dataset, TrainingDigest
from lusi_engine.data.rows import Array, Column, Rows, stack_rows
from lusi_engine.errors import LusiError
from lusi_engine.fitting.model import Model
from lusi_engine.inspection.background import (
    TrainingSample,
    build_full_background,
    generate_synthetic_background,
    select_background,
)
from lusi_engine.inspection.drift import DriftTest, build_histograms
from lusi_engine.inspection.formatting import format_values, get_row_identifiers, join_columns, truncate_text
from lusi_engine.inspection.shapley import ShapleyEstimator, count_default_pairs
from lusi_engine.kinds.data import find_class_indices
from lusi_engine.linalg import limit_blas_threads
from lusi_engine.parsing.profiles import merge_rare_levels
from lusi_engine.progress import track_progress
from lusi_engine.threads import make_slices
lazy from lusi_engine.grouping import assign_groups
lazy from lusi_engine.inspection import importance  # Saving and predicting do not need the refit code.

_GRID_POINTS, _MAX_GRID_CATEGORIES = 21, 30
_GRID_QUANTILES = (0.01, 0.99)  # Beyond these quantiles, too few rows support the curve.

MAX_EXPLAINED_COLUMNS = 2000

_MAX_CONTRIBUTION_CELLS = 2**24  # The number of Shapley values in memory at a time.


@attrs.frozen(eq=False)
class PartialDependence:
    """The mean prediction over the background rows, with `column` set to each of `values`."""

    column: Column
    values: Array  # Encoded as in `Rows`. A missing value is last.
    means: Array  # (values, classes or 1)

    @property
    def ranges(self) -> Array:
        """The range of each class's mean probability, or of the mean predicted value."""
        return np.ptp(self.means, axis=0)


def build_value_grids(sample: TrainingSample) -> tuple[Array, ...]:
    return tuple(
        _build_value_grid(column, values, sample.normalised_weights)
        for column, values in zip(sample.coarsened_rows.columns, sample.coarsened_rows.values.T, strict=True)
    )


def compute_partial_dependence(model: Model, background: Rows, index: int, grid: Array) -> PartialDependence:
    values = np.tile(background.values, (len(grid), 1))
    values[:, index] = np.repeat(grid, len(background))
    predictions = model.predictions(Rows(values, background.columns))
    return PartialDependence(
        model.columns[index], grid, predictions.reshape(len(grid), len(background), -1).mean(axis=1)
    )


def _build_value_grid(column: Column, values: Array, normalised_weights: Array) -> Array:
    """Return the most frequent categories, or points across the range of a numeric column."""
    if column.has_texts:
        return np.empty(0)
    is_missing = np.isnan(values)
    grid, grid_indices = np.unique(values[~is_missing], return_inverse=True)
    totals = np.bincount(grid_indices, normalised_weights[~is_missing])
    if column.kind == "category":
        grid = grid[np.sort(np.argsort(-totals, kind="stable")[:_MAX_GRID_CATEGORIES])]
    elif len(grid) > _GRID_POINTS // 2:
        # Average a uniform grid and a quantile grid, to resolve both a long tail and a dense region.
        quantiles = np.interp(
            np.linspace(*_GRID_QUANTILES, _GRID_POINTS), (np.cumsum(totals) - totals / 2) / totals.sum(), grid
        )
        points = (quantiles + np.linspace(quantiles[0], quantiles[-1], _GRID_POINTS)) / 2
        decimals = 0 if (grid % 1 == 0).all() else 3 - int(np.log10(np.ptp(points) or 1))
        grid = np.unique(points.round(decimals))
    return np.concatenate((grid, [np.nan])) if is_missing.any() else grid


@attrs.frozen(eq=False)
class ShapleyValues:
    values: Array  # (rows, columns, classes or 1). Over the columns, they sum to predictions − constant.
    constant: Array
    is_exact: bool


@attrs.frozen(eq=False)
class FeatureImportances:
    values: Array  # (columns, 3): each importance, and the ends of its 95% confidence interval.
    is_measured: bool  # True if measured on labelled rows, False if expected under the model's predictions.


@attrs.define(eq=False, slots=False)
class Explainer:
    """Computes and caches the explanations of `model`.

    `training_data` is the data set that it was fitted on. If that is None, the summary stored in the model is
    used.
    """

    model: Model
    training_data: Dataset | None = None
    index: Any = None  # The pandas index of the rows of `training_data`, if they came from a DataFrame.
    _measured_importances: Array | None = attrs.field(default=None, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model with its summary and without the training rows, as a model file does."""
        return Explainer, (self.prepare_model_for_saving(),)

    @property
    def unsupported_message(self) -> str | None:
        """The error message if the model cannot be explained, or else None."""
        columns = self.model.columns
        if self.model.image_shape is not None or any(column.kind == "sparse" for column in columns):
            input_type = "a sparse matrix's cells" if self.model.image_shape is None else "pixels"
            return f"Explanations require the columns of a table, and this model reads {input_type}."
        if len(columns) > MAX_EXPLAINED_COLUMNS:
            return (
                f"Explanations support up to {MAX_EXPLAINED_COLUMNS:,} columns, and this model has "
                f"{len(columns):,}."
            )
        return None

    @cached_property
    def data(self) -> Dataset | None:
        """The training rows of positive weight, with the model's columns and classes."""
        if (data := self._fit_data) is None:
            return None
        return data.drop_columns({*data.rows.names} - {column.name for column in self.model.columns})

    @cached_property
    def _fit_data(self) -> Dataset | None:
        """`data` with the columns that only a fit reads."""
        if self.training_data is None:
            return None
        data = (
            self.training_data
            if self.training_data.weights.all()
            else self.training_data.take(self.training_data.weights > 0)
        )
        return _align_classes(self.model, data)

    def get_row_index(self, indices: Array) -> Any:
        """Return the pandas index, or else the positions in the source, of `data` at `indices`."""
        assert self.training_data is not None
        positions = np.flatnonzero(self.training_data.weights)[indices]
        if self.training_data.source_indices is not None:
            positions = self.training_data.source_indices[positions]
        return positions if self.index is None else self.index[positions]

    def get_row_identifiers(self, indices: Array) -> dict[str, Array]:
        """Return the identifier column of the rows of `data` at `indices`, or else their index."""
        assert self.data is not None
        name = "row" if self.index is None else str(self.index.name or "index")
        return get_row_identifiers(self.data, indices, {name: np.asarray(self.get_row_index(indices))})

    def prepare_model_for_saving(self) -> Model:
        """Return the model with the summary that explanations need after loading, if it can be computed."""
        try:
            digest = self._digest
        except Exception:  # A component may reject synthetic rows.
            return self.model
        if self._measured_importances is not None:
            digest = attrs.evolve(digest, importances=self._measured_importances)
        return attrs.evolve(self.model, digest=digest)

    @cached_property
    def background(self) -> Rows:
        self._check_supported()
        if (population := self._population) is not None:
            if (rows := build_full_background(population)) is not None:
                return merge_rare_levels(rows, self.model.columns)
            if any(column.has_texts for column in self.model.columns):  # Free text cannot be synthesised.
                return select_background(self.model, self._sample)
        return Rows(self._digest.background, self.model.columns)

    def compute_shapley_values(
        self, rows: Rows, background: Rows | None = None, effort: int = 1
    ) -> ShapleyValues:
        """Return the Shapley values of `rows`. `effort` multiplies the number of sampled permutations."""
        self._check_supported()
        if not (isinstance(effort, int | np.integer) and 1 <= effort <= 1000):
            raise LusiError(f"`effort` must be an integer from 1 to 1,000, got {effort!r}.")
        background = self.background if background is None else self.model.conform_rows(background)
        return self._compute_shapley_values(
            rows, background, effort * count_default_pairs(*background.values.shape)
        )

    def _compute_shapley_values(self, rows: Rows, background: Rows, pair_count: int) -> ShapleyValues:
        # Stack them so that texts and unseen categories have the same codes.
        combined = stack_rows([self.model.conform_rows(rows), background])
        values, row_count = combined.values.astype(np.float64), len(rows)
        with limit_blas_threads():
            predictions = self.model.predictions(combined)
            estimator = ShapleyEstimator(values[row_count:], predictions[row_count:], pair_count)
            shapley_values = np.empty((row_count, len(combined.columns), predictions.shape[1]))
            batches = list(make_slices(row_count, estimator.batch_size))
            for batch in track_progress(batches, "Computing Shapley values", len(batches)):
                shapley_values[batch] = estimator.compute_values(
                    lambda mixed: self.model.predictions(Rows(mixed, combined.columns)),
                    values[:row_count][batch],
                    predictions[:row_count][batch],
                )
        return ShapleyValues(shapley_values, predictions[row_count:].mean(axis=0), estimator.is_exact)

    def compute_importances(self, test_data: Dataset | None = None) -> FeatureImportances:
        """Return the permutation importances on `test_data`, or else on out-of-fold training rows."""

        self._check_supported()
        if test_data is not None:
            return FeatureImportances(importance.compute_test_importances(self.model, test_data), True)
        if self._measured_importances is None and self.data is not None and self._population is self.data:
            assert self._fit_data is not None
            importances = importance.compute_out_of_fold_importances(self.model, self._fit_data)
            indices = list(map(self._fit_data.rows.get_column_index, self.data.rows.names))
            self._measured_importances = importances[indices]
        measured = (
            self._digest.importances if self._measured_importances is None else self._measured_importances
        )
        if measured is None:
            return FeatureImportances(
                importance.compute_expected_importances(self.model, self.background), False
            )
        return FeatureImportances(measured, True)

    def compute_effects(self, names: str | Sequence[str] | None = None) -> list[PartialDependence]:
        """Return the partial dependence on the columns in `names`, or on all columns except free text."""
        background, grids = self.background, self._digest.grids
        column_names = [names] if isinstance(names, str | int) else names
        requested = (
            range(len(grids))
            if column_names is None
            else [background.get_column_index(str(name)) for name in column_names]
        )
        supported = [index for index in requested if len(grids[index])]
        if not supported or (column_names and len(supported) < len(requested)):
            raise LusiError(
                "Partial dependence requires a numeric, date or categorical column. Free text has none."
            )
        return [
            compute_partial_dependence(self.model, background, index, grids[index]) for index in supported
        ]

    def predict_left_out(self, every_row: bool = False) -> Array | None:
        """Return the leave-one-out or out-of-fold prediction for each row of `data`, or NaN."""

        if self.data is None or self._population is not self.data:
            return None
        predictions = self.model.fitted.get_out_of_fold_predictions(every_row)
        return (
            importance.predict_out_of_fold(self.model.classifier, self.data)
            if predictions is None
            else predictions
        )

    def create_drift_test(self) -> DriftTest | None:
        """Return a test of new rows against the training rows, or None if the model has no histograms."""
        return None if self._histograms is None else DriftTest(self._histograms, self.model.columns)

    @cached_property
    def _histograms(self) -> ColumnHistograms | None:
        if self.unsupported_message or self._population is None:
            return self.model.digest.histograms if self.model.digest else None
        return build_histograms(assign_groups(self._population), self.model.columns)

    @cached_property
    def _population(self) -> Dataset | None:
        """The labelled rows, or the unlabelled rows if the model was fitted on knowledge alone."""
        data = self.data
        if data is None or not data.has_classes or (len(data) and np.ptp(data.labels)):
            return data
        rows = data.unlabelled or data.rows
        return Dataset.of_values(self.model.conform_rows(rows), np.zeros(len(rows)))

    @cached_property
    def _sample(self) -> TrainingSample:
        assert self._population is not None
        return TrainingSample.from_dataset(self._population, self.model.columns)

    @cached_property
    def _digest(self) -> TrainingDigest:
        self._check_supported()
        if self.training_data is not None:
            return TrainingDigest(
                generate_synthetic_background(self.model, self._sample).values,
                build_value_grids(self._sample),
                histograms=self._histograms,
            )
        if self.model.digest is None:
            raise LusiError(
                "This model file has no background rows, which explanations need. Release 1.0 saved none. "
                "Fit the model again, or pass rows in Python: explain(X, background=rows) or "
                "importances(X, y)."
            )
        return self.model.digest

    def _check_supported(self) -> None:
        if self.unsupported_message:
            raise LusiError(self.unsupported_message)


def _align_classes(model: Model, data: Dataset) -> Dataset:
    """Return the rows whose class the model has, with labels that index `model.classes`."""
    if not data.has_classes and not len(model.classes):
        return data
    labels = find_class_indices(data.classes, model.classes)[data.labels.astype(np.intp)]
    data = attrs.evolve(data, labels=labels, classes=model.classes)
    return data if (labels >= 0).all() else data.take(labels >= 0)


def build_prediction_columns(model: Model, predictions: Array) -> dict[str, Array]:
    names = [f"p_{name}" for name in model.classes] or ["prediction"]
    return dict(zip(names, predictions.T, strict=True))


def build_left_out_table(explainer: Explainer) -> tuple[Array, dict[str, Array]]:
    """Return the indices in `explainer.data` of the left-out rows, and their table columns."""
    model, data, predictions = explainer.model, explainer.data, explainer.predict_left_out(every_row=True)
    if data is None or predictions is None:
        raise LusiError(
            "Left-out predictions need the labelled training rows, and this model has none: a model file "
            "does not keep them. Fit it again, on labelled rows."
        )
    indices = np.flatnonzero(~np.isnan(predictions[:, 0]))
    predictions, labels = predictions[indices], data.labels[indices]
    columns = {"true": labels}
    if data.has_classes:
        columns = {"true": model.classes[labels], "prediction": model.classes[model.decisions(predictions)]}
    return indices, join_columns(
        get_row_identifiers(data, indices, {}), columns, build_prediction_columns(model, predictions)
    )


def build_top_feature_columns(
    explainer: Explainer, rows: Rows, predictions: Array, count: int
) -> dict[str, Array]:
    """Return columns for the `count` largest contributions to each row's prediction."""
    model = explainer.model
    outputs = model.decisions(predictions) if len(model.classes) else np.zeros(len(rows), np.intp)
    contributions = np.empty(rows.values.shape)
    for batch in make_slices(
        len(rows), _MAX_CONTRIBUTION_CELLS // (len(rows.columns) * predictions.shape[1])
    ):
        values = explainer.compute_shapley_values(rows.take(batch)).values
        contributions[batch] = values[np.arange(len(values)), :, outputs[batch]]
    columns: dict[str, Array] = {}
    for rank, column_indices in enumerate(
        np.argsort(-np.abs(contributions), axis=1, kind="stable")[:, :count].T, 1
    ):
        texts = np.empty(len(rows), object)
        for index in np.unique(column_indices):
            texts[column_indices == index] = [
                truncate_text(text)
                for text in format_values(rows.columns[index], rows.values[column_indices == index, index])
            ]
        columns[f"reason_{rank}"] = np.array(rows.names, object)[column_indices]
        columns[f"reason_{rank}_value"] = texts
        columns[f"reason_{rank}_contribution"] = contributions[np.arange(len(rows)), column_indices]
    return columns
