import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

from lusi_engine import Dataset, Rows
from lusi_plugins.transforms.scaling import Normalise, Rank
from lusi_plugins.transforms.supervised import (
    _PROBE_GAMMA,
    GradientProbe,
    Relevance,
    Rotate,
    Widths,
    _compute_negative_gradient,
)


def make_dataset(X, y=None):
    y = np.arange(len(X)) % 2 if y is None else np.asarray(y, dtype=int)
    return Dataset(Rows(X), y, np.arange(y.max() + 1))


def compute_features(transform, X, y=None, new=None):
    return transform.fit(make_dataset(X, y)).apply(Rows(X if new is None else new)).values


def sample_normal(rows, columns):
    return np.random.default_rng(0).normal(size=(rows, columns))


def standardise_columns(X):
    return (X - X.mean(axis=0)) / X.std(axis=0)


def fit_kernel_ridge(K, gamma, targets):
    """Return the coefficients and intercept, from the bordered system."""
    system = np.block([[K + gamma * np.eye(len(K)), np.ones((len(K), 1))], [np.ones(len(K)), 0]])
    solution = np.linalg.solve(system, np.vstack([targets, np.zeros(targets.shape[1])]))
    return solution[:-1], solution[-1]


@pytest.mark.parametrize("rank_weight", [0, 0.5, 1])
def test_rank_mixes_ranks_and_standard_scores(rank_weight):
    X = np.exp(sample_normal(80, 3) / 2).round(1)
    expected = standardise_columns(
        rank_weight * standardise_columns(rankdata(X, axis=0)) + (1 - rank_weight) * standardise_columns(X)
    )
    np.testing.assert_allclose(compute_features(Rank(share=rank_weight), X), expected, atol=1e-9)


def test_rank_keeps_the_order_and_bounds_an_outlier():
    new = np.array([[-1e300], [-2], [0], [0.01], [2], [1e300]])
    actual = compute_features(Rank(), sample_normal(3000, 1), new=new)[:, 0]
    assert (np.diff(actual) > 0).all()
    assert np.abs(actual).max() < 5


def test_rank_separates_a_binary_column_and_maps_a_constant_to_zero():
    actual = compute_features(
        Rank(), np.column_stack([np.where(np.arange(50) < 3, 900.0, 7), np.full(50, 0.1)])
    )
    assert np.ptp(actual[:, 0]) == pytest.approx(1.5)
    assert not actual[:, 1].any()


@pytest.mark.parametrize(("distance", "metric"), [("euclidean", "sqeuclidean"), ("manhattan", "cityblock")])
def test_normalise_makes_the_mean_distance_one(distance, metric):
    X = sample_normal(60, 3) * [1, 10, 0.1] + 5
    actual = compute_features(Normalise(distance), X)
    assert cdist(actual, actual, metric).mean() == pytest.approx(1)
    np.testing.assert_allclose(actual.std(axis=0) / X.std(axis=0), actual[:, 0].std() / X[:, 0].std())


def test_the_probes_gradients_are_those_of_its_fit():
    X = sample_normal(40, 3)
    probe = GradientProbe.from_dataset(make_dataset(X, X[:, 0] > X[:, 1] ** 2), 100)
    rows, step = probe.rows, 1e-5 * np.eye(3)
    scale = cdist(rows, rows).mean()
    a, _ = fit_kernel_ridge(np.exp(-cdist(rows, rows) / scale), _PROBE_GAMMA, probe.reduce_targets())
    slopes = np.hstack(
        [(np.exp(-cdist(rows + h, rows) / scale) - np.exp(-cdist(rows - h, rows) / scale)) @ a for h in step]
    )
    actual = probe.compute_gradients(rows)
    np.testing.assert_allclose(actual / np.linalg.norm(actual), slopes / np.linalg.norm(slopes), atol=1e-4)


def test_relevance_finds_a_parity_among_noise():
    X = sample_normal(600, 10)
    weights = Relevance(rounds=3).fit(make_dataset(X, (X[:, 0] > 0) ^ (X[:, 1] > 0))).weights
    assert weights[:2].min() > 3 * weights[2:].max()


def test_rotate_stretches_a_thin_direction_that_decides_the_class():
    Z = sample_normal(400, 4)
    X = np.column_stack([Z[:, 0] + 0.2 * Z[:, 1], Z[:, 0] - 0.2 * Z[:, 1], Z[:, 2:]])
    y = Z[:, 1] > 0

    def compute_between_class_ratio(values):
        return np.square(values[y].mean(axis=0) - values[~y].mean(axis=0)).sum() / values.var(axis=0).sum()

    assert compute_between_class_ratio(compute_features(Rotate(), X, y)) > 10 * compute_between_class_ratio(X)


def test_rotate_works_in_the_row_span_with_more_columns_than_rows():
    X = sample_normal(20, 50)
    y, rotated = X[:, 0] > 0, X @ np.linalg.qr(sample_normal(50, 50))[0]
    actual = [compute_features(Rotate(), rows, y) for rows in (X, rotated)]
    assert actual[0].shape == (20, 20)
    assert np.corrcoef([cdist(rows, rows).ravel() for rows in actual])[0, 1] > 0.95


def test_the_widths_gradient_equals_finite_differences_of_real_refits():
    X = sample_normal(30, 3)
    probe = GradientProbe.from_dataset(
        make_dataset(X, np.digitize(X[:, 0] + X[:, 1] * X[:, 2], [-0.5, 0.5])), 100
    )
    targets = probe.reduce_targets()

    def compute_log_error(logs):
        distances = cdist(*[probe.rows * np.exp(logs[:3] + logs[3])] * 2)
        K, total = (1 + distances) * np.exp(-distances), 0
        for row, is_train in enumerate(~np.eye(30, dtype=bool)):
            a, c = fit_kernel_ridge(K[is_train][:, is_train], 0.1 * np.exp(2 * logs[4]), targets[is_train])
            total += np.square(targets[row] - K[row, is_train] @ a - c).sum()
        return np.log(total)

    slopes = np.array([(compute_log_error(-h) - compute_log_error(h)) / 2e-4 for h in 1e-4 * np.eye(5)])
    actual = _compute_negative_gradient(probe, probe.rows.astype("f"), targets, 0.1)
    np.testing.assert_allclose(actual, slopes * 30 * np.sqrt(2) / 2, rtol=0.01, atol=0.005)


def test_widths_narrow_along_the_column_that_matters():
    X = sample_normal(300, 4)
    weights = Widths(steps=5).fit(make_dataset(X, np.sin(3 * X[:, 0]) > 0)).weights
    assert weights[0] > 3 * weights[1:].max()


@pytest.mark.parametrize("transform", [Relevance(), Rotate(), Widths()], ids=repr)
def test_constant_columns_give_finite_features(transform):
    assert np.isfinite(compute_features(transform, np.ones((30, 3)), new=sample_normal(5, 3))).all()
