import attrs
import numpy as np
import pytest
from simulated import generate_data

from lusi_engine import Dataset, LusiError, Rows
from lusi_engine.fitting.invariants import compute_violation_scores, concatenate_invariants, fit_invariants
from lusi_engine.storage import read_model, save_model
from lusi_engine.training import train
from lusi_plugins.kernels.standard import RBF, Linear
from lusi_plugins.lusi.classifier import LUSI
from lusi_plugins.lusi.selection import Select, SelectedColumn
from lusi_plugins.predicates.conditions import Box
from lusi_plugins.predicates.groups import GroupPredicate
from lusi_plugins.predicates.moments import Moments, Projections
from lusi_plugins.solvers.exact import Semiparametric

LINEAR = LUSI(transforms=(), kernel=Linear(), gamma=1.0)
PRODUCTS = Select((Moments(2),), count=4, threshold=4, classifier=LINEAR)


def make_interaction_data(row_count=400, column_count=8, seed=0):
    """Return data on which a linear fit violates x0 × x1 most, and then x2 × x3."""
    x = np.random.default_rng(seed).normal(size=(row_count, column_count))
    return Dataset.of(Rows(x), (1.5 * x[:, 0] * x[:, 1] - x[:, 2] * x[:, 3] > 0).astype(int))


def compute_selected_block(select, data, rows=None):
    return concatenate_invariants(fit_invariants([select], data), data.rows if rows is None else rows)


def test_selects_the_violated_predicates_and_then_stops():
    rows = make_interaction_data(5, seed=1).rows
    block = compute_selected_block(PRODUCTS, make_interaction_data(), rows)
    assert block.names == ["x0 × x1", "x2 × x3"]
    np.testing.assert_array_equal(block.values, rows.values[:, [0, 2]] * rows.values[:, [1, 3]])


def test_a_pool_larger_than_the_shortlist():
    data = make_interaction_data(1000, 80)
    data = attrs.evolve(data, rows=Rows(data.rows.values[:, ::-1]))
    block = compute_selected_block(attrs.evolve(PRODUCTS, pool=(GroupPredicate(), Moments(2)), count=2), data)
    assert block.names == ["x78 × x79", "x76 × x77"]
    np.testing.assert_array_equal(block.values[:, 0], data.rows["x78"] * data.rows["x79"])


def test_a_duplicate_or_a_complement_is_not_selected_again():
    pool = (Box({"x0": {"above": 0}}), Box({"x0": {"above": 0}}), Box({"x0": {"at_most": 0}}), Moments(0))
    assert compute_selected_block(
        Select(pool, threshold=0, classifier=LINEAR), make_interaction_data()
    ).names == ["x0 > 0"]


def test_selection_uses_leave_one_out_residuals():
    """An interpolating model has zero training residuals, so only leave-one-out shows the violation."""
    reference_model = LUSI(transforms=(), kernel=RBF(50.0), gamma=1e-6)
    assert compute_selected_block(
        attrs.evolve(PRODUCTS, classifier=reference_model, count=1), make_interaction_data()
    ).names == ["x0 × x1"]


def test_nothing_is_selected_on_noise():
    data = attrs.evolve(make_interaction_data(), labels=np.random.default_rng(5).integers(0, 2, 400))
    assert compute_selected_block(PRODUCTS, data).names == []


def test_violations_are_standard_errors_at_any_sign_offset_or_unit():
    rng = np.random.default_rng(1)
    column = rng.normal(size=50)
    residuals = rng.normal(size=(50, 3)) * np.abs(column)[:, None]
    terms = (column - column.mean())[:, None] * residuals
    expected = np.max(np.abs(terms.sum(axis=0)) / np.linalg.norm(terms, axis=0))
    columns = np.c_[column, -column, 1e6 * column, column + 1e6, np.full(50, 0.1)]
    np.testing.assert_allclose(
        compute_violation_scores(columns, residuals, np.ones(50)), [expected] * 4 + [0], atol=1e-6
    )


@pytest.mark.parametrize("parameters", [{}, {"offset": -2.5}, {"visits": 5}, {"values": True}], ids=str)
def test_the_false_positive_rate_on_a_large_pool_is_at_most_five_percent(parameters):
    select = Select((Moments(2), GroupPredicate(bins=8)), count=1, classifier=LINEAR)
    assert (
        sum(
            bool(select.fit(generate_data(seed, 200, 15, slope=0, **parameters)).selected)
            for seed in range(30)
        )
        <= 2
    )


def test_the_multiple_testing_threshold_still_selects_true_interactions():
    assert compute_selected_block(attrs.evolve(PRODUCTS, threshold=None), make_interaction_data()).names == [
        "x0 × x1",
        "x2 × x3",
    ]


def test_row_order_duplicates_and_the_scale_of_weights_change_nothing():
    data = make_interaction_data(200)
    select = attrs.evolve(PRODUCTS, classifier=None, threshold=0, count=2, rows=150)
    expected = [pick.violation for pick in select.fit(data).selected]
    doubled = data.take(np.random.default_rng(0).permutation(400) % 200)
    for other in (doubled, attrs.evolve(data, weights=np.full(200, 0.01))):
        np.testing.assert_allclose(
            [pick.violation for pick in select.fit(other).selected], expected, rtol=1e-3
        )


@pytest.mark.parametrize(
    "predicate", [Moments(2, centred=True), Moments(1), GroupPredicate(cross=2, bins=2), Projections(600)]
)
def test_a_selected_column_equals_its_column_in_the_pool(predicate):
    data = make_interaction_data(30, 4)
    [member] = fit_invariants([predicate], data)
    full_block = concatenate_invariants([member], data.rows)
    for column in (0, 1, 4, len(full_block.names) - 1):
        block = SelectedColumn.from_invariant(member, column, 0.0).compute_block(data.rows)
        assert block.names == [full_block.names[column]]
        np.testing.assert_array_equal(block.values[:, 0], full_block.values[:, column])


def test_only_class_selects_for_that_class():
    x = np.random.default_rng(0).normal(size=(600, 4))
    labels = np.where(x[:, 2] * x[:, 3] > 0.5, "c", np.where(x[:, 0] * x[:, 1] > 0, "a", "b"))
    select = attrs.evolve(PRODUCTS, count=1, only_class="c")
    assert compute_selected_block(select, Dataset.of(Rows(x), labels)).names == ["x2 × x3"]


def test_nothing_is_selected_on_a_sample_of_one_class():
    assert (
        compute_selected_block(
            PRODUCTS, attrs.evolve(make_interaction_data(20), labels=np.zeros(20, int))
        ).names
        == []
    )


def test_a_role_inside_the_pool_is_rejected():
    with pytest.raises(LusiError, match="set `role` and `only_class` on the selection"):
        Select((Moments(role="term"),))


@pytest.mark.parametrize("threshold", [4, 99])
def test_in_a_classifier(threshold, tmp_path):
    select = attrs.evolve(PRODUCTS, threshold=threshold, classifier=LUSI(kernel=Linear()))
    model = train(
        attrs.evolve(LINEAR, predicates=(select,), solver=Semiparametric()), make_interaction_data(300)
    )
    assert model.fitted.resolved().predicates == (select,), (
        "The reference classifier is tuned in a separate fit."
    )
    test = make_interaction_data(seed=1)
    probabilities = model.probabilities(test.rows)
    assert (np.mean(probabilities.argmax(axis=1) == test.labels) > 0.85) == (threshold == 4)
    save_model(model, tmp_path / "model.lusi")
    np.testing.assert_allclose(read_model(tmp_path / "model.lusi").probabilities(test.rows), probabilities)
