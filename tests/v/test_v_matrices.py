import pickle

import attrs
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from lusi_engine import LusiError, Rows
from lusi_engine.kinds import Sample
from lusi_plugins.data.generated import Generated
from lusi_plugins.v.explicit import Identity
from lusi_plugins.v.marginal import Additive, Box
from lusi_plugins.v.universum import Gaussian, Universum

FORMS = [Universum(), Additive(), Box(), Box(shares=True), Gaussian(sigma=0.8)]
every_form = pytest.mark.parametrize("v", FORMS, ids=["universum", "additive", "box", "shares", "gaussian"])


def compute_reference_v(v, rows, points, weights):
    """Compute V directly from its formula."""
    fractions = weights / weights.sum()
    if isinstance(v, Universum):
        steps = (points[None] >= rows[:, None]).all(axis=2)
        return steps * fractions @ steps.T
    if isinstance(v, Gaussian):
        gaussians = np.exp(-cdist(rows, points, "sqeuclidean") / (2 * v.sigma**2))
        return gaussians * fractions @ gaussians.T
    larger = np.maximum(rows[:, None], rows[None])
    if isinstance(v, Box) and not v.shares:
        return (points.max(axis=0) + v.margin * np.ptp(points, axis=0) - larger).prod(axis=2)
    tails = (larger[..., None] <= points.T) @ fractions
    return tails.sum(axis=2) if isinstance(v, Additive) else tails.prod(axis=2)


def draw_rows_with_ties(rows, columns, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, columns)).round(1)


def make_sample(rows, weights=None, unlabelled=None, embed=lambda rows: rows):
    weights = np.ones(len(rows)) if weights is None else weights
    return Sample(Rows(rows), weights, None if unlabelled is None else Rows(unlabelled), embed)


def assert_proportional(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(
        actual / actual.diagonal().mean(), expected / expected.diagonal().mean(), atol=tolerance
    )


@every_form
@pytest.mark.parametrize(
    ("count", "columns", "extra"), [(2, 1, 0), (40, 1, 9), (65, 3, 0), (30, 2, 1100), (64, 30, 5)]
)
def test_equals_the_formula(v, count, columns, extra):
    rows, unlabelled = draw_rows_with_ties(count, columns), draw_rows_with_ties(extra, columns, seed=1)
    weights = np.random.default_rng(2).uniform(0.5, 3, count)
    result = v.matrix(make_sample(rows, weights, unlabelled))
    assert result.factor.shape[1] <= count
    expected = compute_reference_v(v, rows, np.vstack([rows, unlabelled]), np.r_[weights, np.ones(extra)])
    assert_proportional(result.dense(), expected)


def test_bit_sets_across_tiles():
    rows = draw_rows_with_ties(2200, 9)
    result, vector = Universum().matrix(make_sample(rows)), np.random.default_rng(0).normal(size=2200)
    steps = (rows[None] >= rows[:, None]).all(axis=2)
    actual = result.diagonal * vector + result.factor @ (vector @ result.factor)
    np.testing.assert_allclose(actual, steps @ (vector @ steps) / 2200, atol=1e-12)
    assert result.diagonal[2048:].any()


def test_a_collapsed_universum_has_no_factor():
    result = Universum().matrix(make_sample(draw_rows_with_ties(100, 60)))
    assert result.factor.shape == (100, 0)
    np.testing.assert_allclose(result.diagonal, 0.01)


@every_form
def test_weight_three_equals_three_duplicates_in_any_order(v):
    rows, weights = draw_rows_with_ties(20, 2), np.r_[3.0, np.ones(19)]
    duplicated = v.matrix(make_sample(np.vstack([rows[:1], rows[:1], rows])[::-1])).dense()
    assert_proportional(v.matrix(make_sample(rows, weights)).dense(), duplicated[::-1, ::-1][2:, 2:])


@every_form
def test_an_offset_and_float32_change_nothing(v):
    rows = np.round(draw_rows_with_ties(30, 2) * 4)
    expected = v.matrix(make_sample(rows)).dense()
    assert_proportional(v.matrix(make_sample(rows + 1.7e9)).dense(), expected)
    assert_proportional(v.matrix(make_sample(rows.astype(np.float32))).dense(), expected)


@every_form
@pytest.mark.parametrize(
    "rows", [np.ones((1, 3)), np.c_[np.ones(6), np.arange(6)], draw_rows_with_ties(20, 784)]
)
def test_constant_and_wide_features_give_a_finite_v(v, rows):
    sample = make_sample(rows)
    diagonal = v.matrix(sample).compute_full_diagonal()
    assert np.isfinite(diagonal).all()
    assert diagonal.any()
    assert np.isfinite(v.low_rank(sample, 5)(np.vstack([rows, rows - 100, rows + 100]))).all()


def test_the_box_keeps_its_small_rows():
    rows = draw_rows_with_ties(30, 120)
    expected = np.diag(compute_reference_v(Box(), rows, rows, np.ones(30)))
    diagonal = Box().matrix(make_sample(rows)).compute_full_diagonal()
    np.testing.assert_allclose(diagonal / diagonal.max(), expected / expected.max(), rtol=1e-8)


@pytest.mark.parametrize("v", [Universum(), Additive(), Box(shares=True), Gaussian(sigma=0.8)])
def test_rows_from_a_data_node(v):
    node = Generated(rows=50)
    rows = draw_rows_with_ties(20, 2)
    unlabelled = draw_rows_with_ties(7, 2, seed=1)
    node_rows = 2 * node.load_rows().values
    sample = make_sample(rows, None, unlabelled, embed=lambda rows: Rows(2 * rows.values))
    for parameters, points in [
        ({"universum": node}, np.vstack([rows, 2 * unlabelled, node_rows])),
        ({"universum": node, "only_given": True}, node_rows),
        ({"only_given": True}, 2 * unlabelled),
    ]:
        actual = attrs.evolve(v, **parameters).matrix(sample).dense()
        assert_proportional(actual, compute_reference_v(v, rows, points, np.ones(len(points))))


@pytest.mark.parametrize("v", [Universum(), Additive(), Box(shares=True), Gaussian(sigma=0.8)])
def test_a_universum_far_below_the_rows_gives_zero(v):
    v = attrs.evolve(v, only_given=True)
    sample = make_sample(draw_rows_with_ties(9, 2), None, draw_rows_with_ties(5, 2) - 100)
    assert not v.matrix(sample).dense().any()
    assert not v.low_rank(sample, 4)(sample.features.values).any()


def test_universum_only_mode_requires_rows():
    with pytest.raises(LusiError, match="no universum or unlabelled rows"):
        Universum(only_given=True).matrix(make_sample(draw_rows_with_ties(5, 2)))


@every_form
def test_too_large_a_matrix_is_rejected(v, monkeypatch):
    monkeypatch.setenv("LUSI_MEMORY_GB", "0.0001")
    with pytest.raises(LusiError, match="bytes"):
        v.matrix(make_sample(draw_rows_with_ties(300, 2)))


@every_form
def test_low_rank_is_exact_at_full_rank(v):
    sample = make_sample(draw_rows_with_ties(40, 3), np.arange(1.0, 41), draw_rows_with_ties(10, 3, seed=1))
    factor = pickle.loads(pickle.dumps(v.low_rank(sample, 50)))(sample.features.values)
    assert_proportional(factor @ factor.T, v.matrix(sample).dense(), 1e-7)


@every_form
def test_low_rank_is_close_whatever_the_order_and_batch(v):
    rows = np.random.default_rng(0).normal(size=(600, 2))
    embed = v.low_rank(make_sample(rows), 150)
    factor, exact = embed(rows), v.matrix(make_sample(rows)).dense()
    assert factor.shape[1] <= 150
    approximate = factor @ factor.T
    assert np.linalg.norm(approximate / approximate.trace() - exact / exact.trace()) < 0.2 * np.linalg.norm(
        exact / exact.trace()
    )
    np.testing.assert_allclose(embed(rows[7:8]), factor[7:8], atol=1e-9)
    other = v.low_rank(make_sample(rows[::-1]), 150)(rows)
    assert_proportional(other @ other.T, approximate, 1e-7)


def test_identity():
    assert Identity().mix == 0
    np.testing.assert_array_equal(
        Identity().matrix(make_sample(draw_rows_with_ties(4, 2))).dense(), np.eye(4)
    )
