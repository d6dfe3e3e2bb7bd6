"""The result rows of `evaluate.bounds`: every quantity that can be computed from the available inputs.

Each row has a value, its assumptions, whether it is a guarantee or an approximation, and whether it is
vacuous.
"""

import math
from collections.abc import Iterator
from typing import Any

import attrs

from lusi_plugins.linear.srm import Capacity, compute_log_power_bound, compute_vc_bound, compute_vc_epsilon
from lusi_plugins.theory import formulas

QuantityRow = dict[str, Any]

ASSUMPTIONS = {
    "iid": "the rows are independent draws from the distribution that the rule will meet",
    "two classes": "a rule says yes or no (with more classes, h must be that of the sets where rules err)",
    "fixed class": "the class of rules was fixed before the rows were seen",
    "fixed rule": "the one rule was fixed before these rows were seen",
    "perfect rule": "some rule of the class makes no errors",
    "halving": "each question can be chosen so that it halves the remaining rules",
    "many rows": "it holds only in the limit of many rows",
    "margin": "the radius and the norm were fixed in advance, and no row lies within the margin |f| < 1",
    "learned features": "features or weights from the training rows may be treated as fixed",
    "no constants": "it gives an order of growth only",
    "no proof": "it is as printed, and its source does not prove it",
}
# A quantity that needs one of these assumptions is an approximation.
_APPROXIMATE_ASSUMPTIONS = {"many rows", "margin", "learned features", "no constants", "no proof"}
_LOG_MAX_FLOAT, _LOG_MAX_EXACT_COUNT = 700, 27

_FIXED_RULE, _FIXED_CLASS, _TWO_CLASSES = "iid, fixed rule", "iid, fixed class", "two classes"


@attrs.frozen
class TheoreticalQuantity:
    """A quantity's name, its equation in the sources, and its assumptions.

    Each method builds its result row.
    """

    name: str
    source: str
    assumptions: str

    def to_row(self, value: float | None, vacuous: bool = False, vacuous_when: str = "never") -> QuantityRow:
        status = (
            "approximation" if _APPROXIMATE_ASSUMPTIONS & set(self.assumptions.split(", ")) else "guarantee"
        )
        validity = {
            "status": status,
            "assumes": self.assumptions,
            "vacuous": bool(vacuous),
            "vacuous_when": vacuous_when,
        }
        return {"figure": self.name, "source": self.source, "value": value, **validity}

    def to_bound_row(self, value: float, ceiling: float) -> QuantityRow:
        """Return the row of an upper bound, which is vacuous if `value` reaches `ceiling`."""
        vacuous_when = "never" if math.isinf(ceiling) else f"at least {ceiling:.3g}"
        return self.to_row(value, value >= ceiling, vacuous_when)

    def to_probability_row(self, log_value: float) -> QuantityRow:
        """Return the row of a probability.

        Its `log10` is unclipped, so it covers values above 1 and underflow.
        """
        return self.to_bound_row(math.exp(min(log_value, 0)), 1) | {"log10": log_value / math.log(10)}

    def to_count_row(self, log_value: float, row_count: int) -> QuantityRow:
        """Return the row of a count of dichotomies. A count that overflows a float has only `log10`."""
        value = math.exp(log_value) if log_value < _LOG_MAX_FLOAT else None
        if value and log_value < _LOG_MAX_EXACT_COUNT:
            value = math.floor(value * (1 + 1e-13))
        vacuous = log_value >= row_count * math.log(2) * (1 - 1e-14)
        return self.to_row(value, vacuous, "at least 2^rows") | {"log10": log_value / math.log(10)}


@attrs.frozen
class BoundInputs:
    """The inputs of the formulas. A quantity is reported if all its inputs are set."""

    eta: float
    classes: int = 2
    rows: int | None = None
    errors: int | None = None
    test_rows: int | None = None
    test_errors: int | None = None
    features: int | None = None
    capacity: Capacity | None = None
    class_is_fixed: bool = True
    radius: float | None = None
    norm: float | None = None
    rules: float | None = None
    epsilon: float | None = None
    error_rate: float | None = None
    dichotomy_count: int | None = None
    srm_bound: float | None = None

    @property
    def vc_assumptions(self) -> str:
        """The assumptions of a quantity that depends on the VC dimension."""
        is_binary = self.classes == 2 or (self.capacity and self.capacity.comparisons == 1)
        class_assumption = "fixed class" if self.class_is_fixed else "learned features"
        return f"iid, two classes, {class_assumption}" if is_binary else f"iid, {class_assumption}"


def compute_quantities(inputs: BoundInputs) -> dict[str, list[QuantityRow]]:
    """Return the result rows by topic, omitting empty topics."""
    topics = {
        "errors": _compute_error_bounds,
        "capacity": _compute_capacities,
        "tails": _compute_tail_bounds,
        "sizes": _compute_sample_sizes,
        "bands": _compute_confidence_bands,
    }
    rows_by_topic = {
        topic: [row | {"topic": topic} for row in rows(inputs)] for topic, rows in topics.items()
    }
    return {topic: rows for topic, rows in rows_by_topic.items() if rows}


def _compute_error_bounds(inputs: BoundInputs) -> Iterator[QuantityRow]:
    """Yield bounds on the true error. A bound is vacuous if it is no better than random guessing."""
    rows, errors, eta, random_error = inputs.rows, inputs.errors, inputs.eta, 1 - 1 / inputs.classes
    name = "true error at most"
    if rows and errors is not None:
        if inputs.capacity:
            bound = compute_vc_bound(errors / rows, rows, inputs.capacity, eta)
            yield TheoreticalQuantity(f"{name}, by VC", "2.2", inputs.vc_assumptions).to_bound_row(
                bound, random_error
            )
        if inputs.radius and inputs.norm:
            h = formulas.compute_radius_margin_dimension(inputs.radius, inputs.norm, inputs.features)
            bound = compute_vc_bound(errors / rows, rows, Capacity(h), eta)
            yield TheoreticalQuantity(
                f"{name}, by margin", "2.2, 3.1", "iid, two classes, margin"
            ).to_bound_row(bound, random_error)
        if inputs.srm_bound is not None:
            yield TheoreticalQuantity(f"{name}, by SRM", "3.3", inputs.vc_assumptions).to_bound_row(
                inputs.srm_bound, random_error
            )
        if inputs.rules:
            bound = formulas.compute_binomial_upper_bound(errors, rows, eta / inputs.rules)
            yield TheoreticalQuantity(f"{name}, finite class", "lecture 8", _FIXED_CLASS).to_bound_row(
                bound, random_error
            )
    if inputs.test_rows and inputs.test_errors is not None:
        low, high = formulas.compute_binomial_interval(inputs.test_errors, inputs.test_rows, eta)
        quantity = TheoreticalQuantity("test error, exact interval", "lecture 5", _FIXED_RULE)
        error, vacuous = inputs.test_errors / inputs.test_rows, low == 0 and high >= random_error
        row = quantity.to_row(error, vacuous, f"from 0 to {random_error:.3g} or more")
        yield row | {"value_low": low, "value_high": high}


def _compute_capacities(inputs: BoundInputs) -> Iterator[QuantityRow]:
    rows, features = inputs.rows, inputs.features
    if features:
        yield TheoreticalQuantity("VC dimension of linear rules", "3.2", _TWO_CLASSES).to_bound_row(
            features + 1, rows or math.inf
        )
    if inputs.radius and inputs.norm:
        h = formulas.compute_radius_margin_dimension(inputs.radius, inputs.norm, features)
        yield TheoreticalQuantity("VC dimension by margin", "3.1", "two classes, margin").to_bound_row(
            h, rows or math.inf
        )
    if not rows:
        return
    if inputs.dichotomy_count is not None:
        row = TheoreticalQuantity("linear splits of these rows", "lecture 11", _TWO_CLASSES).to_count_row(
            math.log(inputs.dichotomy_count), rows
        )
        yield row | {"value": inputs.dichotomy_count}
    if features:
        log_count = formulas.compute_log_cover_count(rows, features)
        yield TheoreticalQuantity("linear splits at most", "lecture 11", _TWO_CLASSES).to_count_row(
            log_count, rows
        )
    if inputs.capacity and inputs.capacity.comparisons == 1:
        h, name = inputs.capacity.dimension, "growth at most"
        yield TheoreticalQuantity(f"{name}, binomial sum", "theorem 1", _TWO_CLASSES).to_count_row(
            formulas.compute_log_sauer_bound(rows, h), rows
        )
        yield TheoreticalQuantity(f"{name}, (eℓ/h)^h", "theorem 1", _TWO_CLASSES).to_count_row(
            compute_log_power_bound(rows, h), rows
        )
        if rows >= h + 2:
            log_count = formulas.compute_log_factorial_bound(rows, h)
            yield TheoreticalQuantity(f"{name}, 1.5ℓ^h/h!", "lecture 14", _TWO_CLASSES).to_count_row(
                log_count, rows
            )


def _compute_tail_bounds(inputs: BoundInputs) -> Iterator[QuantityRow]:
    """Yield bounds on the probability that the empirical error differs from the true error by more than ε."""
    rows, epsilon = inputs.rows, inputs.epsilon
    if not (rows and epsilon):
        return
    normal, hoeffding = (
        formulas.compute_log_normal_tail(rows, epsilon),
        formulas.compute_log_hoeffding_tail(rows, epsilon),
    )
    if (rate := inputs.error_rate) is not None:
        exact, approximate = (
            formulas.compute_binomial_tail(rows, rate, epsilon),
            formulas.compute_log_normal_tail(rows, epsilon, rate),
        )
        yield TheoreticalQuantity("tail, one rule, exact", "lecture 5", _FIXED_RULE).to_row(exact)
        yield TheoreticalQuantity(
            "tail, one rule, normal", "lecture 6", f"{_FIXED_RULE}, many rows"
        ).to_probability_row(approximate)
    yield TheoreticalQuantity(
        "tail, one rule, normal at any rate", "lecture 6", f"{_FIXED_RULE}, many rows"
    ).to_probability_row(normal)
    yield TheoreticalQuantity("tail, one rule, Hoeffding", "lecture 6", _FIXED_RULE).to_probability_row(
        hoeffding
    )
    if inputs.rules:
        count, name = math.log(inputs.rules), "tail, finite class"
        yield TheoreticalQuantity(
            f"{name}, normal", "lecture 10", f"{_FIXED_CLASS}, many rows"
        ).to_probability_row(count + normal)
        yield TheoreticalQuantity(f"{name}, Hoeffding", "lecture 10", _FIXED_CLASS).to_probability_row(
            count + hoeffding
        )
    if capacity := inputs.capacity:
        printed, assumptions = capacity.compute_log_growth(rows) + normal, inputs.vc_assumptions
        yield TheoreticalQuantity(
            "tail, by growth, heuristic", "lecture 12", f"{assumptions}, no proof"
        ).to_probability_row(printed)
        proved = formulas.compute_log_uniform_tail(rows, epsilon, capacity)
        yield TheoreticalQuantity(
            "tail, by growth, symmetrised", "lecture 12", assumptions
        ).to_probability_row(proved)


def _compute_sample_sizes(inputs: BoundInputs) -> Iterator[QuantityRow]:
    """Yield sample sizes that bring the selected rule's true error within ε of the best in the class."""
    rules, capacity, epsilon, eta = inputs.rules, inputs.capacity, inputs.epsilon, inputs.eta
    if rules:
        query_count = math.ceil(math.log2(rules))
        yield TheoreticalQuantity("enough questions", "4.1", "two classes, perfect rule, halving").to_row(
            query_count
        )
    if rules and epsilon:
        name = "enough rows, finite class"
        sample_size = formulas.compute_realisable_sample_size(rules, epsilon, eta)
        yield TheoreticalQuantity(f"{name}, no noise", "4.2", f"{_FIXED_CLASS}, perfect rule").to_row(
            sample_size
        )
        yield TheoreticalQuantity(name, "4.3", _FIXED_CLASS).to_row(
            formulas.compute_agnostic_sample_size(rules, epsilon, eta)
        )
        printed = formulas.compute_realisable_sample_size(rules, epsilon**2, eta)
        yield TheoreticalQuantity(f"{name}, as printed", "4.3", f"{_FIXED_CLASS}, no constants").to_row(
            printed
        )
    if capacity and epsilon:
        noiseless = formulas.find_min_sample_size(
            lambda rows: compute_vc_epsilon(rows, capacity, eta) <= epsilon
        )
        noisy = formulas.find_min_sample_size(
            lambda rows: 2 * formulas.compute_uniform_deviation(rows, capacity, eta) <= epsilon
        )
        for name, assumptions, sample_size, power in (
            ("enough rows, VC, no noise", f"{inputs.vc_assumptions}, perfect rule", noiseless, 1),
            ("enough rows, VC", inputs.vc_assumptions, noisy, 2),
        ):
            yield TheoreticalQuantity(name, "4.5", assumptions).to_row(sample_size)
            printed = math.ceil((capacity.dimension - math.log(eta)) / epsilon**power)
            yield TheoreticalQuantity(f"{name}, as printed", "4.5", f"{assumptions}, no constants").to_row(
                printed
            )


def _compute_confidence_bands(inputs: BoundInputs) -> Iterator[QuantityRow]:
    """Yield bounds on the difference between the empirical and the true distribution function."""
    rows, features, eta, name = inputs.rows, inputs.features, inputs.eta, "distribution band"
    if not rows:
        return
    yield TheoreticalQuantity(f"{name}, Kolmogorov", "9.1", "iid, many rows").to_bound_row(
        formulas.compute_kolmogorov_band(rows, eta), 1
    )
    yield TheoreticalQuantity(f"{name}, DKW", "9.1", "iid").to_bound_row(
        formulas.compute_dkw_band(rows, eta), 1
    )
    if features:
        printed = formulas.compute_multivariate_band(rows, features, eta)
        yield TheoreticalQuantity(f"{name}, n dimensions, as printed", "9.1", "iid, no proof").to_bound_row(
            printed, 1
        )
        # Orthants have VC dimension n.
        proved = formulas.compute_uniform_deviation(rows, Capacity(features), eta)
        yield TheoreticalQuantity(f"{name}, n dimensions, by VC", "9.1", "iid").to_bound_row(proved, 1)
