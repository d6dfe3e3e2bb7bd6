"""Learning from a finite set of rules: empirical risk minimisation, and the halving procedure of section 4.1.

A rule predicts one class where a 0/1 predicate is 1, and another class elsewhere. With m predicate columns
and L classes, the set has N = m·L·(L − 1) + L rules, including the L constant ones.
"""

import math
from typing import Any

import attrs
import numpy as np
lazy from scipy.special import betaincinv

from lusi_engine import Array, Dataset, LusiError, Rows, key, limits
from lusi_engine.fitting import FittedInvariant, concatenate_invariants, fit_invariants
from lusi_engine.kinds import Classifier, FittedClassifier, Predicate
from lusi_engine.solving import merge_samples

_PRIOR_COUNT = 0.5  # Added to each class on each side of the rule, so that no probability is 0.


@attrs.frozen(eq=False)
class FittedRule(FittedClassifier):
    """One selected rule.

    Its probabilities are the class rates on each side, among the labels that were read.
    """

    invariants: tuple[FittedInvariant, ...]
    column_index: int | None  # None for a constant rule.
    side_probabilities: Array  # (2, classes): where the predicate is 0, and where it is 1.
    fit_details: dict[str, Any]

    def probabilities(self, rows: Rows) -> Array:
        if self.column_index is None:
            return self.side_probabilities[np.zeros(len(rows), np.intp)]
        is_inside = concatenate_invariants(self.invariants, rows).values[:, self.column_index] != 0
        return self.side_probabilities[is_inside.astype(np.intp)]

    def details(self) -> dict[str, Any]:
        return dict(self.fit_details)


@attrs.frozen(eq=False)
class _RuleSet:
    """The finite set of rules, evaluated on the distinct training rows."""

    data: Dataset
    invariants: tuple[FittedInvariant, ...]
    names: list[str]
    indicators: Array  # (rows, columns). The first column is 0, and gives the constant rules.
    rules: Array  # (N, 3): each rule's column, its class where the column is 0, and its class where it is 1.

    @classmethod
    def from_predicates(cls, predicates: tuple[Predicate, ...], data: Dataset) -> _RuleSet:
        if supervised := [predicate for predicate in predicates if predicate.supervised]:
            raise LusiError(f"The rules must not depend on the labels, and {supervised[0].describe()} does.")
        invariants = fit_invariants(predicates, data)
        column_count, class_count = (
            sum(item.count_columns(data.rows) for item in invariants),
            len(data.classes),
        )
        limits.check_memory(
            f"A set of rules on {column_count:,} predicate columns",
            column_count * (17 * len(data) + 80 * class_count**2),
            "Use fewer predicates.",
        )
        block = concatenate_invariants(invariants, data.rows)
        if (is_invalid := ~np.isin(block.values, (0, 1)).all(axis=0)).any():
            raise LusiError(
                f"Each column of `predicates` must be 0 or 1, and {block.names[int(is_invalid.argmax())]!r} "
                "is not. Use predicate.box, predicate.ball or predicate.groups."
            )
        rules = np.indices((column_count + 1, class_count, class_count)).reshape(3, -1).T
        rules = rules[(rules[:, 0] == 0) == (rules[:, 1] == rules[:, 2])]
        indicators = np.column_stack([np.zeros(len(data)), block.values])
        return cls(data, invariants, ["", *block.names], indicators, rules)

    def count_classes(self, weights: Array) -> Array:
        """Return the weight of each class on each side of each column: (2, columns, classes)."""
        weighted = weights[:, None] * self.data.targets()
        inside = self.indicators.T @ weighted
        return np.array([(weighted.sum(axis=0) - inside).clip(0), inside])

    def describe_rule(self, rule: Array) -> str:
        outside, inside = self.data.classes[rule[1:]]
        return f"{inside} where {self.names[rule[0]]}, else {outside}" if rule[0] else f"always {inside}"

    def build_classifier(self, rule: Array, weights: Array, details: dict[str, Any]) -> FittedRule:
        counts = self.count_classes(weights)[:, rule[0]] + _PRIOR_COUNT
        # The rule's own class is the most probable, also after a tie or on a side without labels.
        counts[[0, 1], rule[1:]] = counts.max(axis=1) + _PRIOR_COUNT / 100
        return FittedRule(
            self.invariants,
            int(rule[0]) - 1 if rule[0] else None,
            counts / counts.sum(axis=1, keepdims=True),
            {"rule": self.describe_rule(rule), "rules": len(self.rules), **details},
        )


@attrs.frozen
class _FiniteSetClassifier(Classifier):
    predicates: tuple[Predicate, ...] = key(
        doc=(
            "Predicates with 0/1 columns. A rule predicts one class where a column is 1, and another "
            "elsewhere."
        )
    )


@attrs.frozen
class FiniteERM(_FiniteSetClassifier):
    """Empirical risk minimisation over a finite set of rules: selects the rule with the fewest training
    errors.

    It reports the bound (8) of the lecture on that rule's true error: the exact binomial limit at η/N.
    """

    confidence: float = key(0.95, above=0, below=1, doc="The confidence level of the bound, 1 − η.")

    def fit(self, data: Dataset) -> FittedRule:
        samples, _ = merge_samples(data)
        rule_set, weights = _RuleSet.from_predicates(self.predicates, samples.data), samples.data.weights
        counts, (columns, outside, inside) = rule_set.count_classes(weights), rule_set.rules.T
        errors = (1 - (counts[0, columns, outside] + counts[1, columns, inside]) / weights.sum()).round(12)
        error, row_count = max(0.0, float(errors.min())), samples.effective_size
        eta = (1 - self.confidence) / len(errors)
        bound = float(betaincinv(error * row_count + 1, (1 - error) * row_count, 1 - eta))
        rule = rule_set.rules[errors.argmin()]
        note = (
            f"Of {len(errors):,} rules, '{rule_set.describe_rule(rule)}' has the lowest training error, "
            f"{error:.3f}. Its true error is at most {bound:.3f}, if the rows are independent and the rules "
            "were fixed in advance."
        )
        details = {"training_error": error, "bound": bound, "notes": [note]}
        return rule_set.build_classifier(rule, weights * row_count / weights.sum(), details)


@attrs.frozen
class Halving(_FiniteSetClassifier):
    """The halving procedure (section 4.1): finds a rule in a finite set from few queried labels.

    Each step reads the label of the training row that divides the remaining rules most evenly, and discards
    the rules that disagree with it. With even divisions, log₂ N labels suffice. It assumes that one rule is
    always right: a single wrong label can discard the best rule.
    """

    def fit(self, data: Dataset) -> FittedRule:
        rule_set = _RuleSet.from_predicates(self.predicates, merge_samples(data)[0].data)
        rules, labels = rule_set.rules, rule_set.data.labels
        is_queried, queries = np.zeros(len(labels), bool), []
        while True:
            votes = _count_votes(rule_set, rules)
            largest = np.where(is_queried, len(rules), votes.max(axis=1))
            if largest[row := int(largest.argmin())] == len(rules):
                break
            is_queried[row] = True
            predictions = np.where(rule_set.indicators[row, rules[:, 0]], rules[:, 2], rules[:, 1])
            # If no remaining rule predicts the label, the assumption is false and the row is skipped.
            if (is_consistent := predictions == labels[row]).any():
                rules = rules[is_consistent]
            queries.append({"label": str(rule_set.data.classes[labels[row]]), "remaining_rules": len(rules)})
        note = (
            f"{len(queries)} labels reduced {len(rule_set.rules):,} rules to "
            f"'{rule_set.describe_rule(rules[0])}'. With even divisions, "
            f"{math.ceil(math.log2(len(rule_set.rules)))} suffice."
        )
        return rule_set.build_classifier(rules[0], 1.0 * is_queried, {"queries": queries, "notes": [note]})


def _count_votes(rule_set: _RuleSet, rules: Array) -> Array:
    """Return how many of `rules` predict each class for each row: (rows, classes)."""
    outside, inside = np.zeros((2, len(rule_set.names), len(rule_set.data.classes)))
    np.add.at(outside, (rules[:, 0], rules[:, 1]), 1)
    np.add.at(inside, (rules[:, 0], rules[:, 2]), 1)
    return outside.sum(axis=0) + rule_set.indicators @ (inside - outside)
