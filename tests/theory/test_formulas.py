import math
from itertools import product

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import linprog

from lusi_plugins.linear.srm import Capacity, compute_log_power_bound, compute_vc_bound
from lusi_plugins.theory import formulas


def test_the_growth_function_at_the_corrected_misprint():
    assert math.exp(formulas.compute_log_sauer_bound(20, 5)) == pytest.approx(21_700)
    assert math.exp(compute_log_power_bound(20, 5)) == pytest.approx((math.e * 4) ** 5)
    assert formulas.compute_log_sauer_bound(5, 9) == compute_log_power_bound(5, 9) == 5 * math.log(2)


def test_every_growth_bound_is_above_the_binomial_sum():
    for rows, h in product(range(1, 60), range(1, 40)):
        assert formulas.compute_log_sauer_bound(rows, h) <= compute_log_power_bound(rows, h) + 1e-12
        assert rows < h + 2 or formulas.compute_log_sauer_bound(
            rows, h
        ) <= formulas.compute_log_factorial_bound(rows, h)


@pytest.mark.parametrize("h", [1, 7, 300, 1400, 2900])
def test_the_binomial_sum_for_many_rows(h):
    assert formulas.compute_log_sauer_bound(3000, h) == pytest.approx(
        math.log(sum(math.comb(3000, k) for k in range(h + 1)))
    )


def count_splits_by_linear_programming(values):
    points = np.column_stack([values, np.ones(len(values))])
    return 2 * sum(
        linprog(
            0 * points[0],
            -np.array([1, *signs])[:, None] * points,
            -np.ones(len(points)),
            bounds=(None, None),
        ).success
        for signs in product([-1, 1], repeat=len(points) - 1)
    )


@pytest.mark.parametrize("columns", [1, 2, 3, 4])
def test_splits_of_degenerate_rows_are_counted_exactly(columns):
    for seed in range(2):
        values = np.random.default_rng(seed).integers(0, 3, (7, columns))
        assert formulas.count_linear_dichotomies(values) == count_splits_by_linear_programming(values)


def test_reference_split_counts():
    assert formulas.count_linear_dichotomies(np.array(list(product([0, 1], repeat=2)))) == 14
    assert formulas.count_linear_dichotomies(np.array(list(product([0, 1], repeat=4)))) == 1882
    assert formulas.count_linear_dichotomies(np.array([[0.1, 0.3], [0.2, 0.6], [0.3, 0.9]])) == 6
    assert formulas.count_linear_dichotomies(np.ones((5, 3))) == 2
    scattered = np.random.default_rng(0).normal(size=(25, 3))
    assert formulas.count_linear_dichotomies(scattered) == round(
        math.exp(formulas.compute_log_cover_count(25, 3))
    )
    assert formulas.count_linear_dichotomies(np.random.default_rng(0).normal(size=(500, 10))) is None


def test_radius_and_margin():
    assert formulas.compute_radius_margin_dimension(2, 1.6, 100) == 11
    assert formulas.compute_radius_margin_dimension(2, 1.6, 4) == 5
    assert formulas.compute_radius_margin_dimension(0.1, 30, None) == 10


def test_the_vc_bound_solves_its_inequality():
    bound, epsilon = (
        compute_vc_bound(0.03, 10_000, Capacity(20), 0.05),
        4e-4 * (20 * math.log(1000) + 20 + math.log(80)),
    )
    assert (bound - 0.03) ** 2 / bound == pytest.approx(epsilon)


@pytest.mark.parametrize(
    ("rows", "rate", "epsilon"), [(100, 0.3, 0.1), (7, 0.05, 0.2), (50, 0.9, 0.15), (9, 0.5, 0.6)]
)
def test_the_exact_tail_is_the_sum_of_its_terms(rows, rate, epsilon):
    counts = np.arange(rows + 1)
    far = np.abs(counts / rows - rate) > epsilon + 1e-12
    assert formulas.compute_binomial_tail(rows, rate, epsilon) == pytest.approx(
        stats.binom.pmf(counts[far], rows, rate).sum()
    )


def test_the_normal_tail_has_epsilon_outside_the_root():
    assert formulas.compute_binomial_tail(10_000, 0.5, 0.01) == pytest.approx(0.044, abs=5e-4)
    assert math.exp(formulas.compute_log_normal_tail(10_000, 0.01)) == pytest.approx(0.054, abs=5e-4)


def test_hoeffding_is_above_the_exact_tail():
    for rows, rate, epsilon in product([1, 10, 333], [0.01, 0.3, 0.5], [0.01, 0.1, 0.4]):
        assert formulas.compute_binomial_tail(rows, rate, epsilon) <= math.exp(
            formulas.compute_log_hoeffding_tail(rows, epsilon)
        )


@pytest.mark.parametrize(("errors", "rows"), [(0, 30), (4, 30), (30, 30), (163, 10_000)])
def test_the_exact_interval_is_scipys(errors, rows):
    expected = stats.binomtest(errors, rows).proportion_ci(0.9)
    assert formulas.compute_binomial_interval(errors, rows, 0.1) == pytest.approx(tuple(expected))


def test_the_search_returns_the_minimum_row_count():
    assert [formulas.find_min_sample_size(lambda rows, n=n: rows >= n) for n in (1, 2, 1000)] == [1, 2, 1000]
