"""Held-out rows with a model's predictions, and the table of the largest errors among them."""

from collections.abc import Callable, Iterator
from functools import cached_property

import attrs
import numpy as np

from lusi_engine.data.dataset import Dataset, make_target
from lusi_engine.data.metrics import Tally, find_rare_class
from lusi_engine.data.rows import Array
from lusi_engine.exhibits import COLOUR_COUNT, Gallery, Listing, ReportElement
from lusi_engine.fitting.model import Model
from lusi_engine.inspection import Explainer
from lusi_engine.inspection.formatting import format_values, join_columns, truncate_text
from lusi_engine.report.decision_rule import find_declared_positive, find_threshold, get_cost_matrix
from lusi_engine.report.tables import format_rounded

_MIN_CURVE_ROWS = 10

_MAX_ERROR_ROWS, _MAX_ERROR_IMAGES, _MAX_ERROR_COLUMNS = 10, 24, 8


@attrs.frozen(eq=False)
class EvaluationSet:
    """Labelled rows that the model was not fitted on, with its predictions for them."""

    model: Model
    data: Dataset  # Labelled by the model's classes.
    predictions: Array
    indices: Array  # The index of each row in the training or test data.
    is_test_data: bool  # True if the user passed the rows, False for left-out training rows.

    @classmethod
    def from_explainer(cls, explainer: Explainer, test_data: Dataset | None) -> EvaluationSet | None:
        model = explainer.model
        if test_data is not None:
            return cls(model, test_data, model.predictions(test_data.rows), np.arange(len(test_data)), True)
        if explainer.data is None or (predictions := explainer.predict_left_out()) is None:
            return None
        indices = np.flatnonzero(~np.isnan(predictions[:, 0]))
        data = explainer.data.take(indices)
        # Knowledge may specify the class prior.
        if population_prior := model.fitted.details().get("loo_class_shares"):
            sample_prior = np.bincount(data.labels, data.weights, len(population_prior)) / data.weights.sum()
            data = attrs.evolve(
                data,
                weights=data.weights * np.array(population_prior)[data.labels] / sample_prior[data.labels],
            )
        return cls(model, data, predictions[indices], indices, False)

    @property
    def is_weighted(self) -> bool:
        return not np.allclose(self.data.weights, 1)

    @cached_property
    def normalised_weights(self) -> Array:
        return self.data.weights / self.data.weights.sum()

    @cached_property
    def baseline(self) -> Array:
        """The best constant prediction: the class prior, or the mean target."""
        return self.normalised_weights @ self.data.targets()

    @cached_property
    def predicted_labels(self) -> Array:
        return self.model.decisions(self.predictions)

    @cached_property
    def metrics(self) -> Tally:
        data = self.data
        return Tally(len(data.classes)).add(
            self.predictions, data.labels, data.weights, self.predicted_labels
        )

    @property
    def majority_label(self) -> int:
        return int(self.baseline.argmax())

    @property
    def minority_label(self) -> int:
        """The rarest class, or the last of a tie.

        With more than two classes, those too small for a curve are skipped.
        """
        counts = np.bincount(self.data.labels, minlength=len(self.baseline))
        min_count = min(_MIN_CURVE_ROWS, int(counts.max())) if len(counts) > 2 else 1
        class_prior = np.where(counts >= min_count, self.baseline.round(12), np.inf)
        return int(np.flatnonzero(class_prior == class_prior.min())[-1])

    @cached_property
    def has_decision_rule(self) -> bool:
        """Whether the model may predict another class than the most probable."""
        if len(self.baseline) == 2:
            return find_threshold(self.model, 1) != 0.5
        is_different = self.predicted_labels != self.predictions.argmax(axis=1)
        return get_cost_matrix(self.model) is not None or bool(is_different.any())

    @cached_property
    def positive_label(self) -> int | None:
        """The class of interest: the one that the decision rule is about, or else a rare class."""
        declared = find_declared_positive(self.model)
        if declared is not None and self.baseline[declared]:
            return declared
        if len(self.baseline) == 2 and self.has_decision_rule:
            return self.minority_label
        return find_rare_class(self.baseline)

    @property
    def plotted_label(self) -> int:
        """The class that curves and partial dependence are for."""
        if self.positive_label is not None and self.has_decision_rule:
            return self.positive_label
        return self.minority_label

    def get_fit_interval(self, metric: str) -> tuple[float, float] | None:
        """Return the 95% interval of `metric` that the fit reported for these rows, if any."""
        return None if self.is_test_data else self.model.fitted.details().get(f"loo_{metric}_interval")

    def format_class(self, label: int) -> str:
        return format_quoted(format_class_name(self.model, label))

    def split_into_bins(self, output: int, bin_count: int) -> list[Array]:
        """Return the row indices, sorted by the prediction column `output`, in bins of about equal weight."""
        order = np.argsort(self.predictions[:, output], kind="stable")
        bin_indices = (
            (np.cumsum(self.normalised_weights[order]) - self.normalised_weights[order] / 2) * bin_count
        ).astype(np.intp)
        return [order[bin_indices == bin_index] for bin_index in np.unique(bin_indices)]


def format_quoted(name: object) -> str:
    return f"“{name}”"


def get_class_colour(label: int, model: Model) -> int | None:
    """Return a colour index that is the same in every chart, or None for two classes or too many."""
    return label if 2 < len(model.classes) <= COLOUR_COUNT else None


def format_class_name(model: Model, label: int) -> str:
    """Return the class name, prefixed by the target's name if it is a number or a boolean word."""
    name = str(model.classes[label])
    is_generic = name.isdecimal() or name.lower() in ("yes", "no", "y", "n", "true", "false")
    return f"{model.target} = {name}" if is_generic else name


def list_largest_errors(
    title: str,
    data: Dataset,
    predictions: Array,
    predicted_labels: Array | None,
    get_identifiers: Callable[[Array], dict[str, Array]],
    show_values: bool,
) -> Iterator[ReportElement]:
    """Yield a table or gallery of the rows with the largest errors.

    Their values appear only if `show_values` is true.

    `predicted_labels` is None for regression. `get_identifiers` returns the identifier columns of the rows at
    some indices.
    """
    losses = make_target(data.classes).compute_losses(predictions, data.labels)
    severity = (
        losses["absolute_error"]
        if predicted_labels is None
        else losses["log_loss"] * (predicted_labels != data.labels)
    )
    as_images = show_values and data.rows.image_shape is not None
    error_indices = np.argsort(-severity, kind="stable")[
        : min(np.count_nonzero(severity), _MAX_ERROR_IMAGES if as_images else _MAX_ERROR_ROWS)
    ]
    if not len(error_indices):
        return
    subset, predictions = data.take(error_indices), predictions[error_indices]
    if predicted_labels is not None:
        true_texts, predicted_texts = (
            data.classes[labels].astype(str) for labels in (subset.labels, predicted_labels[error_indices])
        )
        probabilities = predictions[np.arange(len(error_indices)), predicted_labels[error_indices]]
        result_columns = {
            "true": true_texts,
            "predicted": predicted_texts,
            "its probability": np.char.mod("%.1f%%", 100 * probabilities),
        }
        caption = "Ranked by how little probability the true class got."
    else:
        true_texts, predicted_texts, errors = (
            np.array([format_rounded(value, 4) for value in values])
            for values in (subset.labels, predictions[:, 0], predictions[:, 0] - subset.labels)
        )
        result_columns = ({"true": true_texts, "predicted": predicted_texts} if show_values else {}) | {
            "error": errors
        }
        caption = "Ranked by the size of the error, which is the prediction less the truth."
    if as_images:
        captions = tuple(
            f"{true} read as {predicted}" for true, predicted in zip(true_texts, predicted_texts, strict=True)
        )
        yield Gallery(title, subset.rows.images(), captions, caption=caption)
        return
    identifiers = get_identifiers(error_indices)
    cells = {
        column.name: np.array([truncate_text(text) for text in format_values(column, values)], object)
        for column, values in zip(
            subset.rows.columns[: _MAX_ERROR_COLUMNS * show_values], subset.rows.values.T, strict=False
        )
        if column.kind != "sparse"
    }
    columns = join_columns(identifiers, result_columns, cells)
    lists = [column.tolist() for column in columns.values()]
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
    index_note = " Labelled rows count from 0." * (list(identifiers)[-1] == "row")
    yield Listing(title, rows, caption=f"{caption} A wrong label often shows here.{index_note}")
