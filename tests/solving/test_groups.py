"""Dependent rows are detected and kept in one group, and independent rows get no groups."""

import attrs
import numpy as np
import pytest
from scipy.signal import lfilter

from lusi_engine import Column, Dataset, Rows
from lusi_engine.data.rows import SECONDS_PER_DAY, make_numbered_columns
from lusi_engine.grouping.detection import assign_groups
from lusi_engine.solving import merge_samples
from lusi_engine.training import train
from lusi_plugins.baselines.base import make_inner_folds
from lusi_plugins.baselines.linear import Logistic
from lusi_plugins.lusi.classifier import LUSI
from lusi_plugins.splits.shuffled import Holdout, KFold, RepeatedHoldout
from lusi_plugins.splits.structured import LeaveOneOut


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_dataset(X, y, dates=None, **fields):
    rows = Rows(X)
    if dates is not None:
        rows = Rows(np.c_[X, dates], (*make_numbered_columns("x", X.shape[1]), Column("when", "date")))
    data = Dataset.of_values(rows, y) if y.dtype.kind == "f" else Dataset.of(rows, y)
    return attrs.evolve(data, **fields)


def make_noisy_data(random, rows=400, columns=5):
    X = random.normal(size=(rows, columns))
    return X, X[:, 0] + random.normal(size=rows) > 0


def make_visits(random, patients=100, visits_per_patient=5, noise=0.3):
    X, y = make_noisy_data(random, patients)
    patient_ids = np.arange(patients).repeat(visits_per_patient)
    return X[patient_ids] + random.normal(0, noise, (len(patient_ids), 5)), y[patient_ids], patient_ids


def make_autocorrelated(random, rows, columns):
    return lfilter([0.3], [1, -0.95], random.normal(size=(rows, columns)), axis=0)


def is_same_partition(first, second):
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def generate_independent_datasets(random):
    for columns in (1, 2, 5, 40):
        X, y = make_noisy_data(random, 600, columns)
        X += 2 * X[:, :1]
        yield make_dataset(X, y)
        yield make_dataset(X, X[:, 0] ** 2)
        yield make_dataset(X.round(1), y).take(np.argsort(X[:, 0].round(1)))
        yield make_dataset(X, y).take(np.argsort(X[:, 0]))
        yield make_dataset(X, y).take(np.lexsort((X[:, 0], y)))
        yield make_dataset(X, y).take(np.arange(600).repeat(3))
    levels = random.integers(4, size=(900, 5))
    yield make_dataset(levels, levels.sum(axis=1) > 7).take(np.lexsort(levels.T))
    yield make_dataset(np.c_[levels, random.lognormal(0, 3, 900)], levels.sum(axis=1) > 7)
    classes = np.arange(40).repeat(10)
    yield make_dataset(random.normal(size=(40, 6))[classes] + random.normal(0, 0.01, (400, 6)), classes)
    X, days = random.normal(size=(3000, 3)), random.integers(1500, size=3000)
    for effect in (days > 700, days % 7 > 4, np.sin(days / 365.25 * 2 * np.pi)):
        yield make_dataset(X, 3 * effect + X[:, 0] > 1, days * SECONDS_PER_DAY)
    yield make_dataset(X, days % 4 % 2, days % 4 * SECONDS_PER_DAY)
    yield make_dataset(X, X[:, 0] > 0, aside=Rows(days[:, None], (Column("id", identifier=True),)))


def test_independent_rows_get_no_groups(rng):
    dependences = [assign_groups(data).dependence for data in generate_independent_datasets(rng)]
    assert dependences == [None] * len(dependences)


def test_a_repeated_identifier_gives_the_groups(rng):
    X, y, patient_ids = make_visits(rng)
    columns = (Column("row", identifier=True), Column("patient", identifier=True), Column("asked"))
    excluded_columns = Rows(np.c_[np.arange(500), 7 * patient_ids, patient_ids // 2], columns)
    data = make_dataset(X, y, aside=excluded_columns).take(order := rng.permutation(500))
    assert is_same_partition((grouped_data := assign_groups(data)).groups, patient_ids[order])
    assert "'patient'" in grouped_data.dependence.note


@pytest.mark.parametrize("is_regression", [False, True])
@pytest.mark.parametrize("perturb", [np.float32, lambda X: X.round(2), lambda X: X + 0.03 * np.sin(1e4 * X)])
@pytest.mark.parametrize("duplicate_count", [100, 400])
def test_near_duplicates_are_grouped(perturb, duplicate_count, is_regression, rng):
    X, y = make_noisy_data(rng)
    y = X[:, 0] + rng.normal(size=400) if is_regression else y
    grouped_data = assign_groups(
        make_dataset(np.r_[X, perturb(X[:duplicate_count])], np.r_[y, y[:duplicate_count]])
    )
    assert grouped_data.dependence.kind == "copies"
    assert np.mean(grouped_data.groups[:duplicate_count] == grouped_data.groups[400:]) > 0.97
    assert grouped_data.groups.max() > 380


def test_rows_close_in_time_are_grouped_in_any_file_order(rng):
    X, hours = make_autocorrelated(rng, 2000, 4), rng.permutation(2000)
    grouped_data = assign_groups(make_dataset(X[hours, :3], X[hours, 0] + X[hours, 3] > 0, hours * 3600.0))
    assert (grouped_data.dependence.kind, grouped_data.dependence.order_column) == ("time", "when")
    assert is_same_partition(grouped_data.groups, hours // 200)


def test_adjacent_rows_are_grouped_unless_the_file_is_shuffled(rng):
    X = make_autocorrelated(rng, 2000, 4)
    data = make_dataset(X, X[:, 0] > 0)
    assert is_same_partition(assign_groups(data).groups, np.arange(2000) // 200)
    assert assign_groups(data.take(rng.permutation(2000))).groups is None
    assert (
        assign_groups(make_dataset(np.c_[X, np.arange(2000) * 0.9 // 1], X[:, 0] > 0)).dependence.order_column
        == "x4"
    )
    recordings = assign_groups(make_dataset(X, np.arange(2000) // 500))
    assert is_same_partition(recordings.groups, np.arange(2000) % 500 // 50)


@pytest.mark.parametrize("series", [3, 25])
def test_interleaved_series_are_grouped_by_time(series, rng):
    X = np.stack([make_autocorrelated(rng, 2000 // series, 5) for _ in range(series)], axis=1).reshape(-1, 5)
    assert assign_groups(make_dataset(X[:, :4], X[:, 0] + X[:, 4] > 0)).dependence.kind == "time"


def test_a_category_identifies_parallel_series(rng):
    X = np.stack([make_autocorrelated(rng, 80, 3) for _ in range(60)], axis=1).reshape(-1, 3)
    days, shops = np.divmod(np.arange(4800), 60)
    shop = Column("shop", "category", tuple(map(str, range(60))))
    rows = Rows(
        np.c_[X[:, :2], shops, days * SECONDS_PER_DAY],
        (*make_numbered_columns("x", 2), shop, Column("when", "date")),
    )
    data = Dataset.of(rows, X[:, 0] + X[:, 2] > 0).take(rng.permutation(4800))
    assert assign_groups(data).dependence.order_column == "when"


def test_few_autocorrelated_columns_suffice_with_autocorrelated_labels(rng):
    X = make_autocorrelated(rng, 2000, 3)
    y, years = X[:, 0] + X[:, 2] > 0, np.arange(2000) // 500
    for others in (rng.normal(size=(2000, 8)), years):
        assert assign_groups(make_dataset(np.c_[X[:, :2], others], y)).dependence.kind == "time"
    assert assign_groups(make_dataset(*make_visits(rng, 200, visits_per_patient=2)[:2])).groups is not None


def test_a_feature_that_acts_as_an_identifier_gives_the_groups(rng):
    X, y, patient_ids = make_visits(rng, noise=0.6)
    order, codes = rng.permutation(500), rng.choice(10**6, 100)[patient_ids]
    assert is_same_partition(
        assign_groups(make_dataset(np.c_[X, codes], y).take(order)).groups, patient_ids[order]
    )
    assert assign_groups(make_dataset(np.c_[X, patient_ids + 100], y)).dependence.order_column == "x5"
    assert assign_groups(make_dataset(np.c_[X, codes / 1e6], y)).dependence.order_column is None
    # As for shops, each of which determines its label.
    unrelated_features = np.c_[rng.normal(size=X.shape), codes]
    assert assign_groups(make_dataset(unrelated_features, y).take(order)).groups is None


def test_shuffled_visits_with_no_identifier_are_near_duplicates(rng):
    X, y, _ = make_visits(rng, 200, visits_per_patient=3, noise=0.1)
    assert assign_groups(make_dataset(X, y).take(rng.permutation(600))).dependence.kind == "copies"


def test_provided_groups_and_times_are_used(rng):
    X, y = make_noisy_data(rng)
    halves = np.arange(400) % 2
    assert is_same_partition(assign_groups(make_dataset(X, y, groups=9 * halves - 4)).groups, halves)
    assert is_same_partition(
        assign_groups(make_dataset(X, y, times=np.arange(400.0))).groups, np.arange(400) // 40
    )
    for useless in (0 * halves, np.arange(400) < 20, y):
        grouped_data = assign_groups(make_dataset(X, y, groups=useless))
        assert grouped_data.groups is None and "nothing about new groups" in grouped_data.dependence.note


def test_merging_keeps_groups_intact_and_ignores_their_order_and_names(rng):
    X, y, patient_ids = make_visits(rng)
    samples, sample_indices = merge_samples(make_dataset(X, y, groups=patient_ids))
    assert (
        is_same_partition(samples.units[sample_indices], patient_ids) and (np.diff(samples.units) >= 0).all()
    )
    other = merge_samples(make_dataset(X, y, groups=-patient_ids).take(rng.permutation(500)))[0]
    np.testing.assert_array_equal(other.data.rows.values, samples.data.rows.values)
    assert [samples.find_group_boundary(row) for row in (0, 1, 12, 13, 499, 500)] == [0, 5, 10, 15, 495, 500]
    folds, streamed = samples.split_folds(5), samples.move_to_shards(203)
    for groups in (
        samples.take_subsample(203).units,
        streamed.units,
        samples.exclude_samples([7]).units,
        samples.units[folds[1]],
    ):
        assert set(np.unique(groups, return_counts=True)[1]) == {5}
    assert streamed.data.total_rows == 500 and sorted(np.concatenate(folds)) == list(range(500))


def test_a_subsample_of_large_groups_includes_every_group(rng):
    samples = merge_samples(make_dataset(*make_noisy_data(rng, 3000), groups=np.arange(3000) % 3))[0]
    assert np.bincount(samples.take_subsample(300).units).tolist() == [100] * 3


def test_equal_rows_in_different_groups_are_separate_samples(rng):
    X = rng.integers(3, size=(300, 1))
    samples, sample_indices = merge_samples(
        make_dataset(X, X[:, 0] > 0, groups=(patient_ids := np.arange(300) % 4))
    )
    assert (len(samples), samples.distinct_row_count) == (12, 3) and is_same_partition(
        samples.units[sample_indices], patient_ids
    )
    assert samples.compute_class_weights().sum() == 300 and samples.row_weight == pytest.approx(1)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_rare_class_is_in_every_subsample(grouped, rng):
    rows = np.arange(30_000)
    samples = merge_samples(
        make_dataset(rng.normal(size=(30_000, 2)), rows < 12, groups=rows // 2 if grouped else None)
    )[0]
    assert (
        samples.take_subsample(10).data.labels.any() and samples.take_subsample(1000).data.labels.sum() >= 5
    )
    assert samples.move_to_shards(500).data.labels.sum() == 12


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("classifier", [LUSI(), Logistic()], ids=["lusi", "logistic"])
def test_very_few_groups_give_a_model(classifier, count, rng):
    X, y = make_noisy_data(rng, 1150)
    model = train(classifier, make_dataset(X[:150], y[:150], groups=np.arange(150) % count))
    assert np.mean(model.probabilities(Rows(X[150:])).argmax(axis=1) == y[150:]) > 0.68


def make_discrete_data(random, columns):
    X = random.integers(3, size=(900, columns))
    return X, X[:, 0] + random.logistic(size=900) > 2.5


@pytest.mark.parametrize("columns", [5, 8])
def test_a_class_weight_counts_no_observations(columns, rng):
    X, y = make_discrete_data(rng, columns)
    unweighted, ten, more = (
        merge_samples(make_dataset(X, y, weights=np.where(y, w, 1.0)))[0] for w in (1, 10, 10.1)
    )
    np.testing.assert_allclose(ten.observations, unweighted.observations)
    np.testing.assert_allclose(more.observations, unweighted.observations)
    assert unweighted.observations.sum() > 870


@pytest.mark.parametrize("columns", [3, 8])
def test_survey_weights_count_no_observations(columns, rng):
    X, y = make_discrete_data(rng, columns)
    weights = rng.uniform(500, 1500, 900)
    exact, rounded = (
        merge_samples(make_dataset(X, y, weights=w))[0].observations for w in (weights, weights.round())
    )
    np.testing.assert_allclose(rounded, exact, rtol=0.01)
    assert 800 < exact.sum() < 901


def test_oversampled_rows_are_held_out_together_and_equal_weights(rng):
    X, y = make_discrete_data(rng, 8)
    rows = np.r_[:900, rng.choice(np.flatnonzero(y), 9 * y.sum())]
    copied = merge_samples(make_dataset(X, y).take(rows))[0]
    weighted = merge_samples(make_dataset(X, y, weights=1.0 * np.bincount(rows)))[0]
    np.testing.assert_allclose(copied.held_out_weights, weighted.held_out_weights)
    assert np.mean(copied.observations[copied.data.labels == 1] == 1) > 0.95


def test_rows_of_a_few_categories_are_independent_observations(rng):
    first, second, city = (rng.integers(levels, size=3000) for levels in (10, 10, 200))
    columns = tuple(Column(name, "category", tuple(map(str, range(200)))) for name in ("city", "country"))
    for data in (
        make_dataset(first[:, None], first > 4),
        make_dataset(np.c_[np.eye(10)[first], np.eye(10)[second]], (first + second) % 2),
        Dataset.of(Rows(np.c_[city, city // 10], columns), city % 2),
        make_dataset(first[:, None], 1.0 * first + rng.integers(2, size=3000)),
    ):
        assert merge_samples(data)[0].observations.sum() == pytest.approx(3000, rel=0.01)


@pytest.mark.parametrize(
    "split", [Holdout(), KFold(), RepeatedHoldout((20, 200)), RepeatedHoldout(), LeaveOneOut()], ids=repr
)
@pytest.mark.parametrize("scenario", ["groups", "copies", "values"])
def test_splits_keep_groups_on_one_side(split, scenario, rng):
    X, y, patient_ids = make_visits(rng, noise=0.3 if scenario == "groups" else 0)
    data = make_dataset(
        X, X[:, 0] if scenario == "values" else y, groups=patient_ids if scenario == "groups" else None
    )
    for fold in split.folds_of(data):
        assert len(fold.test) and not set(patient_ids[fold.train]) & set(patient_ids[fold.test])
        assert fold.size in (None, len(fold.train)) and is_same_partition(fold.groups, patient_ids)


@pytest.mark.parametrize("split", [Holdout(), KFold(), RepeatedHoldout((200,))], ids=repr)
def test_splits_stratify_regression_targets(split, rng):
    y = rng.exponential(size=400)
    for fold in split.folds_of(make_dataset(rng.normal(size=(400, 2)), y)):
        assert np.mean(y[fold.test] < np.median(y)) == pytest.approx(0.5, abs=0.03)


def test_inner_folds_keep_groups_intact_and_every_class_in_training(rng):
    X, y, patient_ids = make_visits(rng)
    prepared = Logistic().prepare_data(make_dataset(X, np.where(patient_ids == 0, 2, y), groups=patient_ids))
    for fold in make_inner_folds(prepared, 5):
        assert not set(prepared.data.groups[fold.train]) & set(prepared.data.groups[fold.test])
        assert set(prepared.labels[fold.train]) == {0, 1, 2}
