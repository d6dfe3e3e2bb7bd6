"""Simulations: each guarantee fails with at most its nominal probability."""

import math

import numpy as np
import pytest
from scipy import stats

from lusi_engine import Dataset, Rows
from lusi_engine.training import train
from lusi_plugins.linear.srm import SRM, Capacity, compute_vc_bound, compute_vc_epsilon
from lusi_plugins.theory import formulas

ETA = 0.1


def assert_failure_rate(failures):
    """Assert a failure rate consistent with η. A true rate of η fails this once in a thousand seeds."""
    assert np.sum(failures) <= stats.binom.ppf(0.999, len(failures), ETA)


def simulate_threshold_errors(generator, rows, noise):
    """Return the training and true errors of each rule x > t, for labels x > ½ flipped at rate `noise`."""
    x = np.sort(generator.random(rows))
    y = (x > 0.5) ^ (generator.random(rows) < noise)
    training = (np.cumsum(y) + (~y).sum() - np.cumsum(~y)) / rows
    return training, noise + (1 - 2 * noise) * np.abs(x - 0.5)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_vc_bounds_hold_for_every_rule_at_once(noise):
    generator, rows, capacity = np.random.default_rng(0), 2000, Capacity(1)
    beyond_bound, beyond_deviation = [], []
    for _ in range(40):
        training, true = simulate_threshold_errors(generator, rows, noise)
        bounds = np.array([compute_vc_bound(error, rows, capacity, ETA) for error in training])
        assert bounds.min() < 0.25
        beyond_bound.append((true > bounds).any())
        beyond_deviation.append(
            np.abs(true - training).max() > formulas.compute_uniform_deviation(rows, capacity, ETA)
        )
    assert_failure_rate(beyond_bound)
    assert_failure_rate(beyond_deviation)


def test_the_best_of_many_rules_needs_the_finite_class_bound():
    min_errors = np.random.default_rng(1).binomial(200, 0.3, (2000, 100)).min(axis=1)
    assert_failure_rate([formulas.compute_binomial_upper_bound(k, 200, ETA / 100) < 0.3 for k in min_errors])
    assert np.mean([formulas.compute_binomial_upper_bound(k, 200, ETA) < 0.3 for k in min_errors]) > 0.9


def test_sample_sizes_for_a_finite_class_are_enough():
    generator, rules, epsilon = np.random.default_rng(2), 50, 0.1
    rows = formulas.compute_realisable_sample_size(rules, epsilon, ETA)
    assert_failure_rate((generator.binomial(rows, epsilon * 1.001, (2000, rules - 1)) == 0).any(axis=1))
    rows, true = formulas.compute_agnostic_sample_size(rules, epsilon, ETA), [*[0.551] * (rules - 1), 0.45]
    assert_failure_rate(generator.binomial(rows, true, (2000, rules)).argmin(axis=1) < rules - 1)


def test_the_vc_sample_size_is_enough():
    generator = np.random.default_rng(3)
    rows = formulas.find_min_sample_size(lambda rows: compute_vc_epsilon(rows, Capacity(1), ETA) <= 0.1)
    samples = (simulate_threshold_errors(generator, rows, 0) for _ in range(200))
    assert_failure_rate([(true[training == 0] > 0.1).any() for training, true in samples])


@pytest.mark.parametrize("rows", [1, 12, 200])
def test_the_exact_interval_covers_every_rate(rows):
    counts, rates = np.arange(rows + 1), np.linspace(0, 1, 201)[:, None]
    low, high = np.transpose([formulas.compute_binomial_interval(k, rows, ETA) for k in counts])
    assert (stats.binom.pmf(counts, rows, rates) * ((rates < low) | (rates > high))).sum(axis=1).max() <= ETA


@pytest.mark.parametrize("rows", [10, 400])
def test_bands_on_the_line(rows):
    x, steps = np.sort(np.random.default_rng(4).random((3000, rows))), np.arange(rows + 1) / rows
    deviations = np.maximum(steps[1:] - x, x - steps[:-1]).max(axis=1)
    assert_failure_rate(deviations > formulas.compute_dkw_band(rows, ETA))
    assert np.mean(deviations > formulas.compute_kolmogorov_band(rows, ETA)) == pytest.approx(
        ETA, abs=1 / math.sqrt(20 * rows) + 0.01
    )


def test_bands_in_two_dimensions():
    generator, rows, edges = np.random.default_rng(5), 1000, np.linspace(0, 1, 101)
    counts = (np.histogram2d(*generator.random((2, rows)), [edges, edges])[0] for _ in range(100))
    deviations = np.array(
        [np.abs(c.cumsum(0).cumsum(1) / rows - np.outer(edges[1:], edges[1:])).max() for c in counts]
    )
    assert_failure_rate(deviations > formulas.compute_uniform_deviation(rows, Capacity(2), ETA))
    assert_failure_rate(deviations > formulas.compute_multivariate_band(rows, 2, ETA))


def test_the_bound_of_the_selected_candidate_holds():
    def draw_dataset(generator, rows):
        x = generator.uniform(-1, 1, (rows, 1))
        return Dataset.of(Rows(x), (np.abs(x[:, 0]) < 0.5) ^ (generator.random(rows) < 0.05))

    generator, failures = np.random.default_rng(6), []
    for _ in range(10):
        model, new = (
            train(SRM(degree=3, confidence=1 - ETA), draw_dataset(generator, 1000)),
            draw_dataset(generator, 20_000),
        )
        details = model.fitted.details()
        assert (details["status"], details["vacuous"]) == ("guarantee", False)
        failures.append(
            np.mean(model.probabilities(new.rows).argmax(axis=1) != new.labels) > details["bound"]
        )
    assert_failure_rate(failures)
