"""The record of a fit: chosen hyperparameters and cross-validation scores.

A score has a confidence interval and a constant baseline. The record contains no training row and no label.
"""

import math
import re
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
lazy from scipy.special import stdtrit

from lusi_engine import Array, Component
from lusi_engine.data import make_target, metrics
from lusi_engine.kinds import NoteTopic
from lusi_engine.report import format_rounded
from lusi_engine.solving import UniqueSamples
from lusi_plugins.lusi.support import estimate_tail_index

if TYPE_CHECKING:
    from lusi_plugins.knowledge.diagnostics import KnowledgeDiagnostic
    from lusi_plugins.knowledge.weak.diagnostics import RuleDiagnostic

_CONFIDENCE = 0.95
# The leave-one-out fits have nearly the same training rows, and so does the final model. The difference from
# the test score therefore varies more than a mean of independent losses. benchmarks/honesty.py checks the
# factor.
_VARIANCE_FACTOR = 2.0
_MIN_TAIL_SIZE, _MAX_TAIL_INDEX = 4, 2.0
_MIN_USELESS_LOSS_RATIO = 0.99  # Of the model's loss to the constant baseline's.


@attrs.frozen
class MemberRecord:
    """One entry of `details_["members"]`. The field names are documented keys."""

    transforms: str
    kernel: str
    solver: str
    predicates: int
    gamma: float
    weight: float


@attrs.frozen
class TrialRecord:
    """One entry of `details_["tuning"]`. The field names are documented keys."""

    member: int
    settings: dict[str, float]
    score: float


@attrs.frozen
class FitNote:
    """One entry of `details_["notes"]`. Its topic selects the section of the model report."""

    text: str
    topic: NoteTopic = "general"


@attrs.frozen
class ScoreSummary:
    """The context of the cross-validated losses."""

    interval: tuple[float, float]  # The 95% confidence interval of the error rate or the RMSE.
    scored_rows: int
    total_rows: int
    baseline: dict[str, float]  # The losses of the best constant prediction.
    rare_class: str | None = None
    class_priors: tuple[float, ...] = ()  # Weighted class fractions of the scored rows.


@attrs.frozen
class FitRecord:
    """The hyperparameters that a fit chose, and its cross-validation scores."""

    members: tuple[MemberRecord, ...]
    tuning: tuple[TrialRecord, ...]
    losses: dict[str, float]  # Means over the scored rows.
    notes: tuple[FitNote, ...]
    score: ScoreSummary | None = None
    decision: str = ""  # A description of the decision rule, unless it is the argmax.
    knowledge: tuple[KnowledgeDiagnostic, ...] = ()  # The effect of each statement.
    cross_tables: dict[str, Any] = attrs.field(
        factory=dict, kw_only=True
    )  # Estimated from the totals of bags.
    weak_rules: tuple[RuleDiagnostic, ...] = attrs.field(default=(), kw_only=True)
    # For a distilled model: the losses of "full" and "compact" on the same rows, before applying knowledge.
    compact: dict[str, dict[str, float]] | None = None

    def to_details(self) -> dict[str, Any]:
        """Return the record as the built-in types of `details_`."""
        return {
            "solver": self.members[0].solver if self.members else None,
            "members": [attrs.asdict(member) for member in self.members],
            "tuning": [attrs.asdict(trial) for trial in self.tuning],
            **{f"loo_{name}": loss for name, loss in self.losses.items()},
            **self._get_score_details(),
            **({"cross_tables": self.cross_tables} if self.cross_tables else {}),
            "knowledge": [attrs.asdict(diagnostic) for diagnostic in self.knowledge],
            **({"weak_rules": list(map(attrs.asdict, self.weak_rules))} if self.weak_rules else {}),
            **({"compact": self.compact} if self.compact else {}),
            "notes": [note.text for note in self.notes],
            "summary": [
                *self.format_summary(),
                *self._describe_lack_of_skill(),
                *self._describe_distillation(),
            ],
        }

    def format_summary(self) -> list[str]:
        """Return sentences that report the cross-validation scores and the baseline."""
        if (score := self.score) is None:
            return []
        losses, baseline, (low, high) = self.losses, score.baseline, score.interval
        rows = (
            f"all {score.scored_rows:,} rows"
            if score.scored_rows == score.total_rows
            else f"{score.scored_rows:,} of the {score.total_rows:,} rows"
        )
        if "rmse" in losses:
            return [
                f"Cross-validated on {rows}: RMSE {format_rounded(losses['rmse'], 4)} (95% interval "
                f"{format_rounded(low, 4)} to {format_rounded(high, 4)}), mean absolute error "
                f"{format_rounded(losses['mae'], 4)}.",
                f"Always predicting the mean gives RMSE {format_rounded(baseline['rmse'], 4)}.",
            ]
        lines = [
            f"Cross-validated on {rows}: error {losses['error']:.2%} (95% interval {low:.2%} to "
            f"{high:.2%}), log loss {losses['log_loss']:.4g}.",
            f"Always predicting the commonest class gives error {baseline['error']:.2%}, and the class "
            f"priors give log loss {baseline['log_loss']:.4g}.",
        ]
        rare_class_line = "" if score.rare_class is None else self._describe_rare_class(score)
        return list(filter(None, [self.decision, rare_class_line, *lines]))

    def _describe_lack_of_skill(self) -> list[str]:
        """Return a warning if the cross-validated loss is about that of the constant baseline, or worse."""
        metric = "rmse" if "rmse" in self.losses else "log_loss"
        if self.score is None or self.losses[metric] < _MIN_USELESS_LOSS_RATIO * self.score.baseline[metric]:
            return []
        return [
            "The model is no better than that constant prediction: the columns carry little information "
            "about the target, or there are too few labelled rows to find it."
        ]

    def _describe_distillation(self) -> list[str]:
        if self.compact is None:
            return []
        metric, metric_label = ("rmse", "RMSE") if "rmse" in self.losses else ("log_loss", "log loss")
        full, compact = (self.compact[model][metric] for model in ("full", "compact"))
        change = f" ({compact / full - 1:+.1%})" if full else ""
        return [
            f"Making it compact changed the cross-validated {metric_label} from {full:.4g} to "
            f"{compact:.4g}{change}."
        ]

    def _describe_rare_class(self, score: ScoreSummary) -> str:
        losses, prevalence = self.losses, score.baseline["average_precision"]
        ranking = (
            f"{score.rare_class!r} is rare, at {prevalence:.1%} of the rows. Ranking by its probability "
            f"gives a cross-validated average precision of {losses['average_precision']:.3f} (baseline: "
            f"{prevalence:.3f}), and a lift of {losses['lift']:.1f} in the top tenth."
        )
        if not losses["recall"]:
            return f"{ranking} The predictions have recall 0%: set `costs` or `min_recall` to raise it."
        recall, precision = losses["recall"], losses["precision"]
        return f"{ranking} The predictions have recall {recall:.0%} and precision {precision:.0%}."

    def _get_score_details(self) -> dict[str, Any]:
        if (score := self.score) is None:
            return {}
        return {
            f"loo_{'rmse' if 'rmse' in self.losses else 'error'}_interval": score.interval,
            "loo_rows": score.scored_rows,
            **({"loo_class_shares": list(score.class_priors)} if score.class_priors else {}),
            **{f"baseline_{name}": loss for name, loss in score.baseline.items()},
        }


def get_component_name(component: Component) -> str:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(component).__name__).lower()
    return component.origin.use or f"{component.kind}.{snake_case}"


def compute_score(
    predictions: Array,
    held_out: UniqueSamples,
    scored_rows: int,
    total_rows: int,
    decisions: Array | None = None,
) -> tuple[dict[str, float], ScoreSummary]:
    """Return the mean losses on `held_out`, which covers `scored_rows` of `total_rows`, and their summary."""
    data, target = held_out.data, make_target(held_out.data.classes)
    normalised_weights = data.weights / data.weights.sum()
    baseline_predictions = np.broadcast_to(
        normalised_weights @ target.encode_labels(data.labels), predictions.shape
    )
    case_losses, baseline_losses = (
        target.compute_losses(predictions, data.labels),
        target.compute_losses(baseline_predictions, data.labels),
    )
    if not data.has_classes:
        means, baseline = (
            {
                "rmse": math.sqrt(normalised_weights @ losses["squared_error"]),
                "mae": float(normalised_weights @ losses["absolute_error"]),
            }
            for losses in (case_losses, baseline_losses)
        )
        return means, ScoreSummary(
            _compute_rmse_interval(case_losses["squared_error"], held_out), scored_rows, total_rows, baseline
        )
    case_losses = metrics.compute_losses(predictions, data.labels, decisions)
    means, baseline = (
        {name: float(normalised_weights @ losses[name]) for name in ("error", "log_loss")}
        for losses in (case_losses, baseline_losses)
    )
    score = ScoreSummary(
        _compute_error_interval(case_losses["error"], held_out),
        scored_rows,
        total_rows,
        baseline,
        None,
        tuple(baseline_predictions[0].tolist()),
    )
    if (rare_class := metrics.find_rare_class(baseline_predictions[0])) is None:
        return means, score
    ranking = (
        metrics.Tally(target.output_count)
        .add(predictions, data.labels, data.weights, decisions)
        .compute_class_scores(rare_class)
    )
    means |= {name: value for name, value in ranking.items() if value is not None}
    baseline = baseline | {"average_precision": float(baseline_predictions[0, rare_class])}
    return means, attrs.evolve(score, baseline=baseline, rare_class=str(data.classes[rare_class]))


def _estimate_uncertainty(losses: Array, held_out: UniqueSamples) -> tuple[float, float, float, float]:
    """Return the mean loss, its variance, the effective sample size, and the t quantile for an interval.

    Groups are independent. Without groups, a case counts as its number of independent rows.
    """
    total = held_out.data.weights.sum()
    normalised_weights = held_out.data.weights / total
    mean = float(normalised_weights @ losses)
    if held_out.units is None:
        squares = normalised_weights * held_out.held_out_weights / total
        variance = squares @ np.square(losses - mean)
    else:
        variance = np.square(np.bincount(held_out.units, normalised_weights * (losses - mean))).sum()
    effective_count = held_out.effective_size
    degrees_of_freedom = max(effective_count - 1, 1)
    return (
        mean,
        float(_VARIANCE_FACTOR * variance * effective_count / degrees_of_freedom),
        effective_count,
        float(stdtrit(degrees_of_freedom, (1 + _CONFIDENCE) / 2)),
    )


def _compute_error_interval(errors: Array, held_out: UniqueSamples) -> tuple[float, float]:
    """Return the Wilson interval, for the number of independent rows that would give the same variance."""
    error, variance, effective_count, quantile = _estimate_uncertainty(errors, held_out)
    equivalent_rows = error * (1 - error) / variance if variance > 1e-20 else effective_count
    correction = quantile**2 / min(
        equivalent_rows, effective_count if held_out.units is None else len(held_out)
    )
    middle, half_width = (
        error + correction / 2,
        math.sqrt(max(correction * error * (1 - error), 0) + correction**2 / 4),
    )
    return max(0.0, (middle - half_width) / (1 + correction)), min(
        1.0, (middle + half_width) / (1 + correction)
    )


def _compute_rmse_interval(squared_errors: Array, held_out: UniqueSamples) -> tuple[float, float]:
    """Return an interval that is symmetric on the log scale, since a mean of squares is skewed.

    With a heavy tail, most samples lack the errors that dominate the mean. So the upper end also allows for
    one unseen error, as large as a Pareto tail gives once in 1/(1 − `_CONFIDENCE`) samples.
    """
    scale, labels = float(squared_errors.max()) or 1.0, held_out.data.labels
    mean, variance, effective_count, quantile = _estimate_uncertainty(squared_errors / scale, held_out)
    factor = math.exp(min(quantile * math.sqrt(variance) / mean, 50)) if mean else 1.0
    tail_size = max(_MIN_TAIL_SIZE, math.isqrt(len(labels)))
    tail_index = max(
        estimate_tail_index(squared_errors, tail_size),
        2 * estimate_tail_index(np.abs(labels - np.median(labels)), tail_size),
    )
    unseen_error = (1 - _CONFIDENCE) ** -min(tail_index, _MAX_TAIL_INDEX) if mean else 0.0
    upper_mean = max(mean * factor, mean + unseen_error / effective_count)
    return math.sqrt(scale * mean / factor), math.sqrt(scale * upper_mean)
