"""The report on each weak rule: coverage, conflicts, estimated accuracy, and whether it does harm."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
lazy from scipy.sparse import csr_array

from lusi_engine import Array
from lusi_engine.parsing import format_names
from lusi_plugins.knowledge.weak.votes import Voters

_MIN_HARMFUL_LIFT = 0.9  # An error rate, relative to that of the same votes on random rows.
_MAX_NAMED_RULES = 10


@attrs.frozen
class RuleDiagnostic:
    """One entry of `details_["weak_rules"]`. The field names are documented keys."""

    rule: str
    statement: str
    classes: tuple[str, ...]
    coverage: float  # The fraction of all rows on which it fires.
    overlaps: float  # The fraction of all rows on which another rule fires too.
    conflicts: float  # The fraction of all rows on which another rule votes for a different class.
    accuracy: float | None  # None if it never fires.
    labelled: int  # The distinct labelled rows on which it fires.
    correct: int  # Those of them that have the class of its vote.
    harmful: bool


def build_rule_diagnostics(
    voters: Voters,
    votes: Any,
    row_weights: Array,
    label_counts: Array,
    accuracies: Array,
    class_prior: Array,
    classes: Array,
) -> tuple[RuleDiagnostic, ...]:
    """Summarise the voters by rule.

    `votes` has shape (rows, voters). `label_counts` has shape (voters, classes), and counts the labelled rows
    on which a voter fires.
    """
    voter_indices, rule_count = np.arange(len(voters.classes)), len(voters.rules)
    voter_classes = csr_array(
        (np.ones(len(voter_indices)), (voter_indices, voters.classes)), (len(voter_indices), len(classes))
    )
    row_indices, firing_voters = votes.nonzero()
    vote_counts = votes.sum(axis=1)[row_indices]
    agreeing_counts = (votes @ voter_classes).tocsr()[row_indices, voters.classes[firing_voters]]
    fractions = row_weights[row_indices] / row_weights.sum()

    def sum_over_votes(values: Array | float) -> Array:
        return np.bincount(voters.rule_indices[firing_voters], fractions * values, rule_count)

    coverage, overlaps = sum_over_votes(1.0), sum_over_votes(vote_counts > 1)
    conflicts = sum_over_votes(vote_counts > agreeing_counts)
    errors = sum_over_votes(1 - accuracies[firing_voters])
    random_errors = sum_over_votes(1 - class_prior[voters.classes[firing_voters]])
    labelled, correct = (
        np.bincount(voters.rule_indices, counts, rule_count)
        for counts in (label_counts.sum(axis=1), label_counts[voter_indices, voters.classes])
    )
    return tuple(
        RuleDiagnostic(
            rule.name,
            rule.statement,
            tuple(map(str, classes[np.unique(voters.classes[voters.rule_indices == index])])),
            float(coverage[index]),
            float(overlaps[index]),
            float(conflicts[index]),
            float(1 - errors[index] / coverage[index]) if coverage[index] else None,
            int(labelled[index]),
            int(correct[index]),
            bool(errors[index] > _MIN_HARMFUL_LIFT * random_errors[index]),
        )
        for index, rule in enumerate(voters.rules)
    )


def generate_warnings(diagnostics: Sequence[RuleDiagnostic]) -> Iterator[str]:
    """Yield notes that name the harmful rules, and those that never fire."""
    by_coverage = sorted(diagnostics, key=lambda diagnostic: -diagnostic.coverage)
    if names := [diagnostic.rule for diagnostic in by_coverage if diagnostic.harmful]:
        yield (
            "These weak rules seem harmful: their estimated accuracy is about that of a random guess, or "
            f"lower, so the fit gave them little or no weight: {format_names(names, _MAX_NAMED_RULES)}."
        )
    if names := [diagnostic.rule for diagnostic in diagnostics if not diagnostic.coverage]:
        yield f"These weak rules fire on no row: {format_names(names, _MAX_NAMED_RULES)}."
