"""`classifier.adapted`: a fitted model, corrected for another population without its training data."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, Rows, key
from lusi_engine.fitting import Model
from lusi_engine.kinds import (
    Bound,
    Classifier,
    Data,
    Direction,
    Fact,
    FittedClassifier,
    Knowledge,
    NoteTopic,
    expand_statements,
    find_class_indices,
    list_named_classes,
)
from lusi_engine.solving import UniqueSamples, merge_samples
from lusi_engine.training import train
from lusi_plugins.knowledge.fitting import fit_knowledge
from lusi_plugins.knowledge.head import KnowledgeHead
from lusi_plugins.knowledge.links import (
    Link,
    LogLink,
    choose_classification_link,
    choose_regression_link,
)
from lusi_plugins.knowledge.moments import subsample_indices
from lusi_plugins.lusi.conformal import ConformalSets, EmpiricalDistribution
from lusi_plugins.lusi.record import FitNote, FitRecord, compute_score
lazy from lusi_engine.storage import read_model

_MIN_SCORED_ROWS = 10
_MIN_CALIBRATION_ROWS = 30  # With fewer labelled rows, conformal quantiles are too coarse.
_MAX_SAMPLE_ROWS = 5000
_QUANTILE_LEVELS = np.linspace(0, 1, 401)
_WIDTH_COVERAGE = 0.8  # The interval of the source model whose width scales the residuals.


@attrs.frozen
class Adapted(Classifier):
    """Adapts a fitted model to another population (domain adaptation), without its training data.

    The data node has the new population's rows: labelled, unlabelled or both. `knowledge` describes that
    population, for example as a published table of counts. The model's bounds and monotonic constraints still
    hold. Set either `model`, or `classifier` and `source`.
    """

    predicts_values: ClassVar[bool] = True

    knowledge: tuple[Knowledge, ...] = key((), doc="Statements about the new population.")
    model: Path | None = key(None, doc="The model file to adapt.")
    classifier: Classifier | None = key(
        None, doc="Instead of `model`: a classifier to fit on `source` first."
    )
    source: Data | None = key(None, doc="The training data of `classifier`.")

    def __attrs_post_init__(self) -> None:
        if (self.classifier is None) != (self.source is None) or (self.model and self.classifier):
            raise LusiError("Set either `model`, or both `classifier` and `source`.")

    def list_declared_classes(self, rows: Rows) -> list[str]:
        return list_named_classes(self.knowledge, rows)

    def fit(self, data: Dataset) -> FittedAdapted:
        if self.model is not None:
            return self.adapt_fitted(read_model(self.model), data)
        if self.classifier is None or self.source is None:
            raise LusiError("There is no model to adapt. Set `model`, or `classifier` and `source`.")
        return self.adapt_fitted(train(self.classifier, self.source.load()), data)

    def adapt_fitted(self, model: Model, data: Dataset) -> FittedAdapted:
        """Adapt `model`, which was not trained on the rows of `data`, to their population."""
        if not self.knowledge and not len(data):
            raise LusiError(
                "Adapting a model requires `knowledge` about the new population, or labelled rows."
            )
        source = SourceModel(attrs.evolve(model, digest=None), _match_classes(model, data))
        samples = merge_samples(data)[0].remove_class_weights() if len(data) else None
        labelled = samples.data if samples else data
        rows = data.unlabelled or data.rows
        indices = subsample_indices(len(rows), _MAX_SAMPLE_ROWS)
        weights = (data.get_unlabelled_weights() if data.unlabelled else data.weights)[indices]
        sample, base_predictions = rows.take(indices), source.predict_rows(labelled.rows)

        own_statements = expand_statements(self.knowledge)
        hard_constraints = _list_hard_constraints(model, data)
        fit = fit_knowledge(
            (*own_statements, *map(_HardConstraints, hard_constraints)),
            labelled,
            source.predict_rows,
            base_predictions,
            target_link=_choose_link(source, labelled, base_predictions, sample),
        )
        overview, *warnings = fit.notes
        notes = [FitNote(overview, "knowledge")] * bool(own_statements) + list(map(FitNote, warnings))
        record = FitRecord((), (), {}, tuple(notes), knowledge=fit.diagnostics, cross_tables=fit.cross_tables)
        fitted = FittedAdapted(
            source,
            fit.head,
            record,
            attrs.evolve(self, knowledge=own_statements),
            (*own_statements, *hard_constraints),
        )
        if samples is not None:
            samples = attrs.evolve(
                samples,
                data=attrs.evolve(labelled, weights=fit.weights),
                held_out_weights=samples.held_out_weights * fit.weights / labelled.weights,
            )
            fitted = _add_score(fitted, samples, base_predictions, fit.held_out_predictions, len(data))
        if samples is not None and samples.effective_size >= _MIN_CALIBRATION_ROWS:
            return _calibrate_on_labels(fitted, samples, fit.held_out_predictions)
        return _calibrate_without_labels(fitted, sample, weights)


@attrs.frozen(eq=False)
class SourceModel:
    """The model before adaptation. `output_indices` selects its outputs in the order of the new classes."""

    model: Model
    output_indices: Array

    def predict_rows(self, rows: Rows) -> Array:
        if not len(rows):
            return np.zeros((0, len(self.output_indices)))
        predictions = self.model.predictions(rows)[:, self.output_indices]
        if len(self.output_indices) < len(self.model.classes):
            predictions = predictions.clip(1e-12)
            predictions /= predictions.sum(axis=1, keepdims=True)
        return predictions


@attrs.frozen(eq=False)
class FittedAdapted(FittedClassifier):
    """A fitted classifier.adapted."""

    source: SourceModel
    head: KnowledgeHead
    record: FitRecord
    settings: Adapted
    knowledge: tuple[
        Knowledge, ...
    ]  # With the hard constraints of the source, which a later adaptation keeps.
    conformal_sets: ConformalSets | None = None
    # For regression with labelled rows: the held-out residuals, divided by `compute_widths`.
    residual_distribution: EmpiricalDistribution | None = None

    def probabilities(self, rows: Rows) -> Array:
        return self.predictions(rows)

    def predictions(self, rows: Rows) -> Array:
        return self.head.predict_rows(rows, self.source.predict_rows)

    def decisions(self, probabilities: Array) -> Array:
        """Apply the source's decision rule, unless the data lacked some of its classes."""
        indices = self.source.output_indices
        if len(indices) < len(self.source.model.classes):
            return probabilities.argmax(axis=1)
        positions = np.argsort(indices)
        return positions[self.source.model.decisions(probabilities[:, positions])]

    def sets(self, probabilities: Array, coverage: float, each_class: bool) -> Array:
        assert self.conformal_sets is not None
        return self.conformal_sets.compute_sets(probabilities, coverage, each_class)

    def intervals(self, rows: Rows, coverage: float) -> Array:
        return self.quantiles(rows, (1 + np.array([-coverage, coverage])) / 2)

    def quantiles(self, rows: Rows, levels: Array) -> Array:
        predictions, is_multiplicative = self.predictions(rows), isinstance(self.head.link, LogLink)
        if self.residual_distribution is not None:
            residuals = [self.residual_distribution.compute_quantile(level) for level in levels]
            quantiles = predictions + self.compute_widths(rows, predictions) * residuals
        else:
            try:
                quantiles = self.source.model.quantiles(rows, levels)
            except LusiError:
                raise LusiError(
                    "The model that was adapted has no prediction intervals. To get them, adapt it with at "
                    f"least {_MIN_CALIBRATION_ROWS} labelled rows."
                ) from None
            quantiles = self._move_to_target(rows, quantiles, predictions)
        return self.head.clip_values(rows, quantiles.clip(0) if is_multiplicative else quantiles)

    def compute_widths(self, rows: Rows, predictions: Array) -> Array:
        """Return the relative scale of each row's residual: that of the source's interval, if it has one."""
        try:
            intervals = self.source.model.intervals(rows, _WIDTH_COVERAGE)
            widths = np.diff(self._move_to_target(rows, intervals, predictions))
        except LusiError:
            widths = np.sqrt(self.head.link.compute_variances(self.head.link.to_outputs(predictions)))
        return widths.clip(1e-12)

    def _move_to_target(self, rows: Rows, values: Array, predictions: Array) -> Array:
        """Apply to the source's quantiles the change that adaptation makes to its predictions."""
        link, source_predictions = self.head.link, self.source.predict_rows(rows)
        if isinstance(link, LogLink):
            return values * predictions / source_predictions.clip(link.min_prediction)
        return values + predictions - source_predictions

    def details(self) -> dict[str, Any]:
        return self.record.to_details()

    def get_notes(self, topic: NoteTopic) -> list[str]:
        return [note.text for note in self.record.notes if note.topic == topic]

    def resolved(self) -> Classifier:
        return self.settings


@attrs.frozen
class _HardConstraints(Knowledge):
    """The bounds and monotonic constraints of a statement. Its averages describe the source population."""

    statement: Knowledge = key()

    def facts(self, data: Dataset) -> Iterable[Fact]:
        return [fact for fact in self.statement.facts(data) if isinstance(fact, Bound | Direction)]

    def describe(self) -> str:
        return f"{self.statement.describe()} of the original model"


def _list_hard_constraints(model: Model, data: Dataset) -> list[Knowledge]:
    """Return the statements of `model` that include a bound or a monotonic constraint."""
    fitted = model.fitted
    owner = fitted if isinstance(fitted, FittedAdapted) else fitted.resolved() or model.classifier
    rows = data.unlabelled or data.rows
    unlabelled = Dataset(
        rows, np.zeros(len(rows), data.labels.dtype), data.classes, unlabelled=rows, all_levels=False
    )
    statements = []
    for statement in expand_statements(getattr(owner, "knowledge", ())):
        with suppress(LusiError):  # A table or a column of votes may apply only to the source's rows.
            statements += [statement] * bool(_HardConstraints(statement).facts(unlabelled))
    return statements


def _match_classes(model: Model, data: Dataset) -> Array:
    """Return the index in the outputs of `model` of each class of `data`."""
    if data.has_classes != bool(len(model.classes)):
        task = "classification" if len(model.classes) else "regression"
        raise LusiError(f"The model to adapt is for {task}, and the target {data.target!r} is not.")
    if not data.has_classes:
        return np.zeros(1, np.intp)
    if (indices := find_class_indices(data.classes, model.classes)).min() < 0:
        raise LusiError(f"The model to adapt has no class {str(data.classes[indices.argmin()])!r}.")
    return indices


def _choose_link(source: SourceModel, labelled: Dataset, base_predictions: Array, sample: Rows) -> Link:
    """Return the scale of the correction. In regression without labels, the noise is the source's RMSE."""
    if labelled.has_classes:
        return choose_classification_link(len(labelled.classes))
    if getattr(source.model.fitted, "exposure_index", None) is not None:
        # Only a multiplicative correction keeps predictions proportional to the exposure.
        return LogLink(1.0, 1e-6 * float(source.predict_rows(sample).mean()))
    if len(labelled) >= _MIN_SCORED_ROWS:
        # Remove the bias, which is the shift to be corrected and not noise.
        bias = np.average(labelled.labels - base_predictions[:, 0], weights=labelled.weights)
        return choose_regression_link(labelled.labels, base_predictions[:, 0] + bias, labelled.weights)
    predictions = source.predict_rows(sample)[:, 0]
    noise_std = source.model.fitted.details().get("loo_rmse") or predictions.std() or 1.0
    return choose_regression_link(predictions, predictions + noise_std, np.ones(len(predictions)))


def _add_notes(fitted: FittedAdapted, *notes: FitNote) -> FittedAdapted:
    return attrs.evolve(fitted, record=attrs.evolve(fitted.record, notes=(*fitted.record.notes, *notes)))


def _add_score(
    fitted: FittedAdapted, samples: UniqueSamples, base_predictions: Array, predictions: Array, row_count: int
) -> FittedAdapted:
    if samples.effective_size < _MIN_SCORED_ROWS:
        return fitted
    has_classes = samples.data.has_classes
    losses, score = compute_score(
        predictions, samples, row_count, row_count, fitted.decisions(predictions) if has_classes else None
    )
    metric, label = ("log_loss", "log loss") if has_classes else ("rmse", "RMSE")
    before = compute_score(base_predictions, samples, row_count, row_count)[0][metric]
    fitted = attrs.evolve(fitted, record=attrs.evolve(fitted.record, losses=losses, score=score))
    gain = f"The leave-one-out {label} is {before:.4g} before adaptation, and {losses[metric]:.4g} after it."
    return _add_notes(fitted, FitNote(gain, "knowledge"))


def _calibrate_on_labels(fitted: FittedAdapted, samples: UniqueSamples, predictions: Array) -> FittedAdapted:
    data = samples.data
    if data.has_classes:
        return attrs.evolve(fitted, conformal_sets=ConformalSets.from_probabilities(predictions, samples))
    residuals = (data.labels - predictions[:, 0]) / fitted.compute_widths(data.rows, predictions)[:, 0]
    return attrs.evolve(fitted, residual_distribution=EmpiricalDistribution.from_values(residuals, samples))


def _calibrate_without_labels(fitted: FittedAdapted, rows: Rows, weights: Array) -> FittedAdapted:
    """Derive prediction sets from the adapted probabilities of `rows`, and note what is not verified."""
    caveat = (
        "so their coverage is not guaranteed. To calibrate them for the new population, adapt with at least "
        f"{_MIN_CALIBRATION_ROWS} labelled rows."
    )
    if not len(fitted.source.model.classes):
        note = f"Prediction intervals keep the original model's widths, {caveat}"
        return _add_notes(fitted, FitNote(note))
    probabilities = fitted.predictions(rows)
    masses = weights[:, None] * probabilities + 1e-300

    def build_distribution(values: Array, masses: Array) -> EmpiricalDistribution:
        quantiles = np.quantile(values, _QUANTILE_LEVELS, weights=masses, method="inverted_cdf")
        return EmpiricalDistribution(_QUANTILE_LEVELS, quantiles)

    conformal_sets = ConformalSets(
        build_distribution(probabilities.ravel(), masses.ravel()),
        tuple(map(build_distribution, probabilities.T, masses.T, strict=True)),
    )
    note = f"Prediction sets assume that the adapted probabilities are correct, {caveat}"
    return _add_notes(attrs.evolve(fitted, conformal_sets=conformal_sets), FitNote(note))
