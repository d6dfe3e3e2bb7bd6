"""Report the effect of knowledge: the entries of `details_["knowledge"]`, and the model's notes."""

from collections.abc import Iterator, Sequence

import attrs
import numpy as np
lazy from scipy.special import stdtr

from lusi_engine import Array, Dataset
from lusi_engine.kinds import Average
from lusi_plugins.knowledge.assessment import FALSE_DISCOVERY_RATE, ConstraintAssessment, compute_p_values
from lusi_plugins.knowledge.constraints import (
    BoundConstraint,
    ConstraintSet,
    MomentConstraint,
    MomentFunction,
    PriorFeature,
)
from lusi_plugins.knowledge.correction import build_rank_curve, compute_knots, compute_median
from lusi_plugins.knowledge.head import KnowledgeHead
from lusi_plugins.knowledge.moments import BasePredictor, MomentEquations, subsample_indices
from lusi_plugins.predicates.conditions import FittedBox

_MAX_PROBE_ROWS = 200

_MAX_LISTED_STATEMENTS = 5


@attrs.frozen
class KnowledgeDiagnostic:
    """One entry of `details_["knowledge"]`, whose keys are these fields.

    A value is None if no row matches.
    """

    statement: str
    quantity: str
    stated: float
    before: float | None  # The model's value without knowledge; `after` is with it.
    after: float | None
    labelled: float | None  # The value in the labelled rows.
    disagrees: bool  # Whether the labelled rows differ significantly from the statement.
    trust: float  # The weight of the statement, from 0 to 1. Hard constraints have 1.


@attrs.define(eq=False)
class DiagnosticBuilder:
    """Measures each declared quantity in the model, with and without knowledge, and in the labelled rows."""

    constraints: ConstraintSet
    assessment: ConstraintAssessment
    head: KnowledgeHead
    data: Dataset
    predict_base: BasePredictor

    def build_diagnostics(self) -> tuple[KnowledgeDiagnostic, ...]:
        rows = self.assessment.population.rows
        before = (
            self.predict_base(rows)
            if self.assessment.population.labelled_count
            else self.assessment.population.predictions
        )
        after = self.head.predict_rows(rows, self.predict_base)
        return (
            *self._measure_moments(before, after),
            *(self._measure_rule(rule, before, after) for rule in self.constraints.rules),
            *(self._measure_monotonicity(feature) for feature in self.constraints.monotonic_features),
            *(self._measure_prior_score(feature, before, after) for feature in self.constraints.prior_scores),
        )

    def _measure_moments(self, before: Array, after: Array) -> Iterator[KnowledgeDiagnostic]:
        assessment = self.assessment
        moment_weights = self.assessment.compute_moment_weights(self.head.correction_weight)
        labelled_equations = attrs.evolve(
            assessment.labelled_equations, weights=self.assessment.labelled.weights
        )
        measurements = np.array(
            [
                *map(assessment.equations.measure_moments, (before, after)),
                labelled_equations.measure_moments(self.assessment.labelled.targets),
            ]
        )
        indices = {moment: index for index, moment in enumerate(assessment.equations.moments)}
        for moment in self.constraints.moments:
            declared_outputs = [
                0 if label is None else self.data.get_class_index(label) for label in moment.fact.stated
            ]
            outputs = [output for output in declared_outputs if not np.isnan(moment.target_values[output])]
            for output in (
                outputs[:1] if len(moment.target_values) == 2 and moment.has_constant_phi else outputs
            ):
                description = moment.source, self._describe_moment(moment, output)
                if (index := indices.get(moment)) is None:
                    yield KnowledgeDiagnostic(
                        *description, float(moment.target_values[output]), None, None, None, False, 0.0
                    )
                    continue
                scale = (
                    assessment.equations.counts[index] / self.assessment.population.sampling_fraction
                    if moment.fact.summed
                    else 1.0
                )
                declared_value = moment.fact.stated[list(moment.fact.stated)[declared_outputs.index(output)]]
                value_before, value_after, labelled_value = map(
                    _to_optional_float, scale * measurements[:, index, output]
                )
                yield KnowledgeDiagnostic(
                    *description,
                    float(declared_value),
                    value_before,
                    value_after,
                    labelled_value,
                    bool(assessment.is_rejected[index]),
                    float(moment_weights[index]),
                )

    def _describe_moment(self, moment: MomentConstraint, output: int) -> str:
        name, column = self._get_output_name(output), moment.function.column
        if moment.fact.within_class and isinstance(moment.fact.predicate, FittedBox):
            text = f"the fraction with {column} in the class {name}"
        elif moment.fact.within_class:
            text = f"the mean of {column} in the class {name}"
        elif self.data.has_classes and not column:
            text = f"the {'count' if moment.fact.summed else 'rate'} of {name}"
        else:
            predicted = f"P({name})" if self.data.has_classes else name
            product = f"{column} × {predicted}" if column else predicted
            text = f"the {'total' if moment.fact.summed else 'mean'} of {product}"
        return _append_condition(text, moment.function.region.text)

    def _measure_rule(self, rule: BoundConstraint, before: Array, after: Array) -> KnowledgeDiagnostic:
        is_negated = not self.data.has_classes and rule.output == 1
        sign, output = (-1, 0) if is_negated else (1, rule.output)
        inside = rule.region.match_rows(self.assessment.population.rows)
        extremes = [
            sign * float((sign * predictions[inside, output]).min()) if inside.any() else None
            for predictions in (before, after)
        ]
        target_values = np.where(np.arange(before.shape[1]) == output, sign * rule.lower_bound, np.nan)
        moment = MomentConstraint("", Average({}), MomentFunction(rule.region), target_values)
        labelled = self.assessment.labelled
        labelled_equations = MomentEquations.from_moments(
            [moment], self.head.link, labelled.rows, labelled.weights, len(target_values)
        )
        labelled_value = _to_optional_float(labelled_equations.measure_moments(labelled.targets)[0, output])
        disagrees = labelled_value is not None and sign * labelled_value < rule.lower_bound
        disagrees = (
            disagrees
            and compute_p_values(
                labelled_equations, labelled, self.assessment.label_shift.weight_factors, np.full(1, 1e6)
            )[0]
            < FALSE_DISCOVERY_RATE
        )
        quantity = _append_condition(
            f"the {'highest' if is_negated else 'lowest'} {self._describe_prediction(output)}",
            rule.region.text,
        )
        return KnowledgeDiagnostic(
            rule.source,
            quantity,
            sign * rule.lower_bound,
            extremes[0],
            extremes[1],
            labelled_value,
            bool(disagrees),
            1.0,
        )

    def _measure_monotonicity(self, feature: PriorFeature) -> KnowledgeDiagnostic:
        """Measure how often the base model violates `feature` between adjacent quartiles."""
        rows = self.assessment.population.rows.take(
            subsample_indices(len(self.assessment.population), _MAX_PROBE_ROWS)
        )
        knots = compute_knots(self.assessment.population.rows, feature.column_index, np.linspace(0, 1, 5))
        starts = np.arange(len(rows)) % max(1, len(knots) - 1)
        values = np.vstack([rows.values, rows.values]).astype(np.float64)
        values[:, feature.column_index] = knots[np.append(starts, starts + 1).clip(max=len(knots) - 1)]
        lower, higher = self.predict_base(attrs.evolve(rows, values=values))[:, feature.output].reshape(2, -1)
        violation_fraction = float(np.mean(feature.sign * (higher - lower) < -1e-9 * np.abs(lower)))
        violation = (
            f"the {self._describe_prediction(feature.output)} {'falls' if feature.sign > 0 else 'rises'}"
        )
        quantity = (
            f"the fraction of rows in which {violation} as {rows.columns[feature.column_index].name} rises"
        )
        return KnowledgeDiagnostic(
            feature.source,
            quantity,
            0.0,
            violation_fraction,
            0.0,
            None,
            self._is_contradicted_by_labels(feature),
            1.0,
        )

    def _measure_prior_score(self, feature: PriorFeature, before: Array, after: Array) -> KnowledgeDiagnostic:
        prior_ranks = build_rank_curve(feature.column_index, self.assessment.population.rows).evaluate_rows(
            self.assessment.population.rows
        )
        ranks = [predictions[:, feature.output].argsort().argsort() for predictions in (before, after)]
        correlations = [
            _to_optional_float(
                np.cov(prior_ranks, rank)[0, 1] / max(prior_ranks.std(ddof=1) * rank.std(ddof=1), 1e-300)
            )
            if len(rank) > 1
            else None
            for rank in ranks
        ]
        column = self.data.rows.columns[feature.column_index].name
        quantity = f"the rank correlation of the {self._describe_prediction(feature.output)} with {column}"
        return KnowledgeDiagnostic(
            feature.source,
            quantity,
            1.0,
            correlations[0],
            correlations[1],
            None,
            self._is_contradicted_by_labels(feature),
            self.head.correction_weight,
        )

    def _is_contradicted_by_labels(self, feature: PriorFeature) -> bool:
        """Return whether the labels' partial correlation with the column significantly opposes it."""
        labelled, correction = self.assessment.labelled, self.head.correction
        if correction is None or len(labelled) < 10:
            return False
        values = labelled.rows.values.astype(np.float64)
        values[:, feature.column_index] = compute_median(labelled.rows, feature.column_index)
        other_coordinates = correction.basis.compute_coordinates(attrs.evolve(labelled.rows, values=values))[
            :, : len(labelled) // 5
        ]
        root_weights = np.sqrt(labelled.weights)[:, None]
        design = root_weights * np.column_stack([np.ones(len(labelled)), other_coordinates])
        pair = root_weights * np.column_stack(
            [
                build_rank_curve(feature.column_index, labelled.rows).evaluate_rows(labelled.rows),
                labelled.targets[:, feature.output],
            ]
        )
        column, labels = (pair - design @ np.linalg.lstsq(design, pair, rcond=1e-8)[0]).T
        correlation = column @ labels / max(np.linalg.norm(column) * np.linalg.norm(labels), 1e-9)
        degrees_of_freedom = max(1, labelled.weights.sum() - design.shape[1] - 1)
        return bool(
            stdtr(
                degrees_of_freedom,
                feature.sign * correlation * np.sqrt(degrees_of_freedom / max(1 - correlation**2, 1e-12)),
            )
            < FALSE_DISCOVERY_RATE
        )

    def _get_output_name(self, output: int) -> str:
        return str(self.data.classes[output]) if self.data.has_classes else self.data.target

    def _describe_prediction(self, output: int) -> str:
        return (
            f"probability of {self._get_output_name(output)}"
            if self.data.has_classes
            else f"predicted {self.data.target}"
        )


def _append_condition(quantity: str, condition: str) -> str:
    return f"{quantity} where {condition}" if condition else quantity


def _to_optional_float(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def generate_notes(
    diagnostics: Sequence[KnowledgeDiagnostic], assessment: ConstraintAssessment, correction_weight: float
) -> Iterator[str]:
    """Yield the sentences that describe the effect of knowledge, for `details_["notes"]`."""
    count, moments = len(diagnostics), assessment.equations.moments
    yield (
        f"The model uses outside knowledge ({count:,} declared value{'s' * (count != 1)}). Any gain from it "
        "comes from outside information, not from the labelled rows."
    )
    if moments and assessment.population.labelled_count:
        yield (
            "The declared averages were computed over the labelled rows. Unlabelled rows would make them "
            "more informative."
        )
    if assessment.is_population_shifted:
        yield (
            "The declared averages and the unlabelled rows describe another population than the labelled "
            "rows, so the model is adapted to it. The score, the prediction sets and the intervals are "
            "estimated from the labelled rows, and may not apply to that population."
        )
    elif assessment.label_shift.is_significant:
        yield (
            "The labelled rows differ from the declared population, as a balanced or case-control sample "
            "does. Predictions are corrected to the population."
        )
    if correction_weight < 0.5 and not assessment.is_exact.all():
        yield (
            "The labelled rows are predicted better without the declared averages than with them, so the "
            f"averages have only {correction_weight:.0%} of the weight. Check that they describe the same "
            "population."
        )
    prior_sources = {
        moment.source
        for moment in assessment.equations.select_moments(assessment.label_shift.defines_class_prior).moments
    }
    if assessment.is_population_shifted:
        prior_sources = {moment.source for moment in moments}
    disagreeing = [diagnostic for diagnostic in diagnostics if diagnostic.disagrees]
    if downweighted := _format_diagnostics(
        [diagnostic for diagnostic in disagreeing if diagnostic.trust < 1]
    ):
        yield f"The labelled rows contradict {downweighted}, which got a lower weight."
    if enforced := _format_diagnostics(
        [
            diagnostic
            for diagnostic in disagreeing
            if diagnostic.trust == 1 and diagnostic.statement not in prior_sources
        ]
    ):
        yield f"The labelled rows disagree with {enforced}, which is enforced as declared."
    if unmatched := _format_diagnostics(
        [diagnostic for diagnostic in diagnostics if diagnostic.before is None]
    ):
        yield f"No available row matches {unmatched}."


def _format_diagnostics(diagnostics: Sequence[KnowledgeDiagnostic]) -> str:
    names = [f"{diagnostic.statement} ({diagnostic.quantity})" for diagnostic in diagnostics]
    more = f" and {len(names) - _MAX_LISTED_STATEMENTS:,} more" if len(names) > _MAX_LISTED_STATEMENTS else ""
    return "; ".join(names[:_MAX_LISTED_STATEMENTS]) + more
