"""The stage of a fit that learns from weak rules. It follows the ensemble, and precedes other knowledge."""

from collections.abc import Sequence

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError
from lusi_engine.component import walk_settings
from lusi_engine.data import has_colour
from lusi_engine.kinds import Knowledge, Transform, find_class_indices
from lusi_plugins.embeddings.embed import Embed
from lusi_plugins.knowledge.weak.diagnostics import generate_warnings
from lusi_plugins.knowledge.weak.fitting import HeldOutLabels, WeakFit, fit_weak_model
from lusi_plugins.lusi.model import EnsemblePredictor, FitState, FittedLUSI, UniformPredictor, WeakPredictor
from lusi_plugins.lusi.record import FitNote, FitRecord, compute_score
from lusi_plugins.lusi.request import FitRequest, ModelParameters
from lusi_plugins.lusi.text_members import build_embedding_transforms, has_tabular_columns
from lusi_plugins.transforms.encoding import Encode
from lusi_plugins.transforms.scaling import Rank
lazy from lusi_plugins.images.features import build_candidate_chains


@attrs.frozen(eq=False)
class WeakSupervision:
    """The weak statements of a fit, and its data with the columns of votes."""

    statements: tuple[Knowledge, ...]
    data: Dataset
    feature_data: Dataset  # Without the columns of votes.
    chains: tuple[tuple[Transform, ...], ...]

    @classmethod
    def from_parameters(
        cls, requests: Sequence[FitRequest], parameters: ModelParameters, data: Dataset
    ) -> WeakSupervision | None:
        """Return None if `parameters.knowledge` has no weak statement."""
        statements = tuple(statement for statement in parameters.knowledge if statement.is_weak)
        if not statements:
            return None
        if not data.has_classes:
            raise LusiError(
                f"{statements[0].describe()} votes for classes, but the target {data.target!r} is "
                "continuous. Use knowledge.mean or knowledge.rule, or read the target as a category."
            )
        if parameters.compact:
            raise LusiError(
                f"`compact` cannot distil a model with {statements[0].describe()}. Unset `compact`: what the "
                "model learns from weak rules is small already, and contains no training row."
            )
        feature_data = data.drop_columns(parameters.list_fit_only_columns())
        return cls(statements, data, feature_data, _build_chains(requests, feature_data))

    def fit_without_labels(self, parameters: ModelParameters) -> FittedLUSI:
        """Fit a model on data in which fewer than two classes have labelled rows."""
        fit = fit_weak_model(self.statements, self.data, self.chains, None)
        class_count = len(self.data.classes)
        predictor = WeakPredictor(UniformPredictor(class_count), np.arange(class_count), fit.model)
        note = (
            f"The model learned from {_describe_rule_count(fit)}. Fewer than two classes have labelled rows, "
            "so it has no score, and the accuracies of the rules are rough estimates."
        )
        return FittedLUSI(predictor, _add_diagnostics(FitRecord((), (), {}, ()), fit, note), parameters)

    def apply_to_state(self, state: FitState, case_of_row: Array) -> FitState:
        """Combine the model of the labels alone with the rules. They may add classes that have no label."""
        base, out_of_fold, classes = state.fitted.predictor, state.fitted.out_of_fold, self.data.classes
        assert isinstance(base, EnsemblePredictor)
        assert out_of_fold is not None
        class_indices = find_class_indices(state.cases.data.classes, classes)
        case_data = attrs.evolve(
            state.cases.data, labels=class_indices[state.cases.data.labels], classes=classes
        )
        cases = attrs.evolve(state.cases, data=case_data)
        base_probabilities = state.predictions @ np.eye(len(classes))[class_indices]
        first_rows = np.unique(case_of_row, return_index=True)[1][: len(cases)]
        fit = fit_weak_model(
            self.statements,
            attrs.evolve(self.data.take(first_rows), weights=case_data.weights),
            self.chains,
            HeldOutLabels(cases, state.held_out_indices, base_probabilities),
        )
        assert fit.held_out_predictions is not None
        predictions = fit.held_out_predictions
        state = attrs.evolve(state, cases=cases, predictions=predictions)
        before, after = (
            compute_score(probabilities, state.held_out_cases, 0, 0)[0]["log_loss"]
            for probabilities in (base_probabilities, predictions)
        )
        note = (
            f"The cross-validated log loss is {before:.4g} from the labels alone, and {after:.4g} with "
            f"{_describe_rule_count(fit)}."
        )
        record = _add_diagnostics(state.fitted.record, fit, note)
        if len(class_indices) < len(classes):
            names = ", ".join(map(repr, np.delete(classes, class_indices).tolist()))
            warning = f"These classes have no labelled row, so the score does not cover them: {names}."
            record = attrs.evolve(record, notes=(*record.notes, FitNote(warning)))
        return state.update_model(
            predictor=WeakPredictor(base, class_indices, fit.model),
            record=record,
            out_of_fold=attrs.evolve(out_of_fold, estimates=predictions, probabilities=predictions),
        )


def _build_chains(requests: Sequence[FitRequest], data: Dataset) -> tuple[tuple[Transform, ...], ...]:
    """Return the transforms of each block of dense features. Texts also get n-grams, in any case.

    Of the members' transforms only the embeddings are used, so a refit with resolved members is the same.
    """
    rows, first = data.unlabelled or data.rows, requests[0]
    text_columns = [column.name for column in rows.columns if column.kind == "text"]
    sources: Sequence[str | None] = [None] if rows.image_shape else text_columns
    chains = [build_embedding_transforms(first, source) for source in sources if first.embed]
    steps = walk_settings(tuple(request.transforms or () for request in requests))
    chains += dict.fromkeys((step,) for _, step in steps if isinstance(step, Embed))
    if rows.image_shape is not None and not chains:
        is_colour = has_colour(pixels := rows.pixels())
        strokes, textures = build_candidate_chains(pixels.shape[1 : 4 if is_colour else 3])
        return (textures if is_colour else strokes,)
    return (*chains, *[(Encode(), Rank())] * has_tabular_columns(rows))


def _describe_rule_count(fit: WeakFit) -> str:
    return f"{len(fit.diagnostics):,} weak rule{'s' * (len(fit.diagnostics) != 1)}"


def _add_diagnostics(record: FitRecord, fit: WeakFit, note: str) -> FitRecord:
    warnings = map(FitNote, generate_warnings(fit.diagnostics))
    notes = (*record.notes, FitNote(note, "knowledge"), *warnings)
    return attrs.evolve(record, notes=notes, weak_rules=fit.diagnostics)
