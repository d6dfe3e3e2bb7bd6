import attrs
import numpy as np
import pytest

from lusi_engine import Column, ComponentError, Dataset, LusiError, Rows
from lusi_engine.kinds import Fold, Split
from lusi_plugins.evaluators.trials import group_folds_by_size, make_folds, make_validation_fold
from lusi_plugins.splits.shuffled import Holdout, KFold, RepeatedHoldout
from lusi_plugins.splits.structured import GroupKFold, LeaveOneOut, PredefinedSplit, TimeSeriesSplit

RNG = np.random.default_rng(0)
LABELS = RNG.permutation(np.repeat([0, 1, 2, 3], [120, 60, 19, 1]))
PATIENTS, DAYS, PARTS = RNG.integers(30, size=200), RNG.integers(50, size=200), np.arange(200) % 3
DATA = attrs.evolve(
    Dataset.of(Rows(np.c_[DAYS * 86_400.0, PATIENTS], (Column("day", "date"), Column("patient"))), LABELS),
    aside=Rows(PARTS[:, None], (Column("part", "category", ("a", "b", "test")),)),
    official_test=np.arange(200) >= 150,
)
SPLITS = [
    Holdout(),
    RepeatedHoldout((10, 50)),
    KFold(repeats=2),
    LeaveOneOut(),
    GroupKFold("patient"),
    TimeSeriesSplit("day", folds=2),
    TimeSeriesSplit(),
    PredefinedSplit(),
    PredefinedSplit("part"),
    PredefinedSplit("part", "test"),
]


@pytest.mark.parametrize("split", SPLITS, ids=repr)
def test_folds_are_repeatable_and_validation_stays_within_training_rows(split):
    for fold, repeated_fold in zip(make_folds(split, DATA)[:5], split.folds_of(DATA), strict=False):
        assert np.array_equal(fold.test, repeated_fold.test)
        inner = make_validation_fold(split, DATA, fold)
        assert sorted([*inner.train, *inner.test]) == sorted(fold.train)


def test_training_sets_are_nested_and_stratified():
    small, large = RepeatedHoldout((4, 100), repeats=1).folds_of(DATA)
    assert sorted(LABELS[small.train]) == [0, 1, 2, 3]
    assert set(small.train) < set(large.train)
    assert np.abs(np.bincount(LABELS[large.train]) - np.bincount(LABELS) / 2).max() <= 1
    assert (len(large.test), list(group_folds_by_size(DATA, [small, large]))) == (100, [4, 100])


def test_a_limited_test_set_is_the_same_at_every_size():
    small, large = RepeatedHoldout((10, 100), repeats=1, test_rows=40).folds_of(DATA)
    assert len(small.test) == 40
    assert np.array_equal(small.test, large.test)


def test_another_seed_draws_other_rows():
    assert set(Holdout().folds_of(DATA)[0].test) != set(Holdout(seed=1).folds_of(DATA)[0].test)


@pytest.mark.parametrize(
    "split", [KFold(7), LeaveOneOut(), GroupKFold("patient"), PredefinedSplit("part")], ids=repr
)
def test_cross_validation_tests_every_row_once(split):
    assert sorted(np.concatenate([fold.test for fold in split.folds_of(DATA)])) == list(range(200))


def test_folds_are_stratified():
    counts = [np.bincount(LABELS[fold.test], minlength=4) for fold in KFold(7).folds_of(DATA)]
    assert np.ptp(counts, axis=0).max() == 1


def test_no_group_is_on_both_sides_even_in_validation():
    folds = (split := GroupKFold("patient")).folds_of(DATA)
    assert np.ptp([len(fold.test) for fold in folds]) <= 5
    for fold in [*folds, *(make_validation_fold(split, DATA, fold) for fold in folds)]:
        assert not set(PATIENTS[fold.train]) & set(PATIENTS[fold.test])


def test_time_splits_skip_the_embargo_even_in_validation():
    folds = (split := TimeSeriesSplit("day", folds=3, gap=2)).folds_of(DATA)
    assert len(folds[0].train) < len(folds[1].train) < len(folds[2].train)
    for fold in [*folds, *(make_validation_fold(split, DATA, fold) for fold in folds)]:
        assert DAYS[fold.test].min() - DAYS[fold.train].max() > 2


def test_predefined_splits_follow_the_source_or_the_column():
    assert list(PredefinedSplit().folds_of(DATA)[0].test) == list(range(150, 200))
    assert list(PredefinedSplit("part", "test").folds_of(DATA)[0].test) == list(range(2, 200, 3))
    assert set(PATIENTS[PredefinedSplit("patient", 7).folds_of(DATA)[0].test]) == {7}


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (RepeatedHoldout((200,)), "Lower `train_rows`"),
        (KFold(201), "201 folds of 200 rows"),
        (GroupKFold("patients"), "Did you mean 'patient'"),
        (GroupKFold("part"), "has 3 groups"),
        (TimeSeriesSplit("part"), "dates or numbers"),
        (TimeSeriesSplit("day", gap=100), "no training rows"),
        (PredefinedSplit("part", "tset"), "Did you mean 'test'"),
    ],
)
def test_impossible_splits_name_the_cause(split, message):
    with pytest.raises(LusiError, match=message):
        make_folds(split, DATA)


def test_a_missing_value_and_a_missing_official_split_are_rejected():
    data = Dataset.of(Rows(np.array([[0.0], [np.nan], [1.0]])), np.array([0, 1, 0]))
    with pytest.raises(LusiError, match="first is row 1"):
        GroupKFold("x0", 2).folds_of(data)
    with pytest.raises(LusiError, match="no official test rows"):
        PredefinedSplit().folds_of(data)


@pytest.mark.parametrize("split", [LeaveOneOut(), KFold(repeats=50), RepeatedHoldout(repeats=200)], ids=repr)
def test_too_many_folds_are_rejected_before_they_are_made(split, monkeypatch):
    monkeypatch.setenv("LUSI_MEMORY_GB", "0.0001")
    with pytest.raises(LusiError, match="Use fewer folds"):
        split.folds_of(DATA)


def test_a_split_that_leaks_is_rejected():
    @attrs.frozen
    class Leaky(Split):
        def folds_of(self, data):
            return [Fold(np.arange(10), np.arange(9, 20))]

    with pytest.raises(ComponentError, match="its own training rows"):
        make_folds(Leaky(), DATA)
