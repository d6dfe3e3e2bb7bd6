"""Results that must not depend on the representation of the input, or on the rest of the batch."""

import numpy as np
import pandas as pd
import pytest

from lusi_engine import ComponentClassifier, Dataset, LUSIClassifier, LusiError, Rows
from lusi_engine.cache.memoisation import enable_memoisation
from lusi_engine.training import train
from lusi_plugins.kernels.standard import RBF
from lusi_plugins.lusi.classifier import LUSI, Blend
from lusi_plugins.lusi.selection import Select
from lusi_plugins.predicates.groups import GroupPredicate
from lusi_plugins.transforms.encoding import Encode
from lusi_plugins.transforms.scaling import Scale
from lusi_plugins.transforms.supervised import Relevance

BASE_SETTINGS = {"kernel": RBF(1.0), "gamma": 1.0}
CROSS_FIT_SETTINGS = {
    **BASE_SETTINGS,
    "transforms": (Scale(), Relevance(rounds=1, rows=100)),
    "cross_fit": True,
}


def make_noisy_data(rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 2))
    return X, (X[:, 0] + rng.normal(size=rows) / 2 > 0).astype(int)


def test_columns_follow_the_data_sets_classes_in_any_order():
    X, y = make_noisy_data(200)
    data = Dataset(Rows(X), y, np.array(["b", "a"]))
    model = train(LUSI(**BASE_SETTINGS), data)
    assert (model.probabilities(data.rows).argmax(axis=1) == y).mean() > 0.8
    assert (model.predict_for_classes(data.rows, data.classes) == model.probabilities(data.rows)).all()


def test_a_selection_inside_a_fit_does_not_depend_on_the_names_of_classes():
    X, y = make_noisy_data(200)
    select = Select(
        (GroupPredicate(),), count=2, threshold=0.5, classifier=LUSI(**BASE_SETTINGS), role="term"
    )
    settings = {
        **BASE_SETTINGS,
        "predicates": [select],
        "solver": {"use": "solver.semiparametric", "strength": 10},
    }
    original, flipped = (LUSIClassifier(**settings).fit(X, labels).estimate(X) for labels in (y, 1 - y))
    np.testing.assert_allclose(original, flipped[:, ::-1], atol=1e-9)


@pytest.mark.parametrize(
    "classifier",
    [
        Blend((LUSI(**BASE_SETTINGS), LUSI(**CROSS_FIT_SETTINGS)), weights=(1.0, 0.0)),
        LUSI(**CROSS_FIT_SETTINGS, predicates=(GroupPredicate(role="exact"),)),
    ],
    ids=["a dropped member", "a chosen solver"],
)
def test_the_resolved_model_is_the_same_with_a_partial_holdout(classifier):
    X, y = make_noisy_data(2100)
    model = ComponentClassifier(classifier).fit(X, y)
    refitted = ComponentClassifier(model.resolved_).fit(X, y)
    np.testing.assert_allclose(refitted.predict_proba(X[:50]), model.predict_proba(X[:50]), atol=1e-9)


def test_an_integer_class_weight_does_not_leak_the_label():
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 2, (300, 7)), (rng.random(300) < 0.3).astype(int)
    integer_weighted, float_weighted = (
        LUSIClassifier(class_weight={0: 1, 1: weight}).fit(X, y) for weight in (5, 5.0001)
    )
    np.testing.assert_allclose(integer_weighted.predict_proba(X), float_weighted.predict_proba(X), atol=0.01)


def test_a_category_that_looks_like_a_number_is_the_same_in_any_batch():
    codes = ["007", "1.50", "abc"] * 20
    model = LUSIClassifier(**BASE_SETTINGS).fit(
        [[code, 0.5] for code in codes], [code == "007" for code in codes]
    )
    assert model.predict([["007", 0.5]]).tolist() == [True]


def test_a_boolean_column_may_be_categorical_only_in_training():
    flags = pd.DataFrame({"flag": [True, False] * 20})
    model = LUSIClassifier(**BASE_SETTINGS).fit(flags.astype("category"), flags.flag)
    assert model.score(flags, flags.flag) == 1


def test_a_cached_step_is_applied_to_the_rows_of_its_chain():
    X, y = make_noisy_data(60)
    members = (
        LUSI(**BASE_SETTINGS, transforms=(Encode(), Scale())),
        LUSI(**BASE_SETTINGS, transforms=(Scale(),)),
    )
    with enable_memoisation():
        model = ComponentClassifier(Blend(members, (1.0, 1.0))).fit(X, y)
    with pytest.raises(LusiError, match="missing value"):
        model.predict([[np.nan, 0.0]])


def test_group_counts_are_not_calibrated_to_the_held_out_subsample():
    X, y = make_noisy_data(6000)
    solver = {"use": "solver.nystrom", "centres": 100}
    model = LUSIClassifier(
        **BASE_SETTINGS, solver=solver, predicates=[GroupPredicate(columns=("x1",), bins=20)]
    ).fit(X, y)
    count_errors = (model.predict_proba(X)[:, 1] - y)[np.argsort(X[:, 1])].reshape(20, -1).sum(axis=1)
    assert np.abs(count_errors).max() < 15  # Of 300 rows.


@pytest.mark.parametrize("solver", ["solver.constrained", "solver.unconstrained"])
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_an_invariant_does_not_depend_on_its_scale(solver, scale):
    X, y = make_noisy_data(60)
    settings = {
        **BASE_SETTINGS,
        "predicates": [{"use": "predicate.column", "name": "x0"}],
        "solver": {"use": solver},
    }
    unscaled, extreme = (
        LUSIClassifier(**settings).fit(X * factor, y).estimate(X * factor) for factor in (1, scale)
    )
    np.testing.assert_allclose(extreme, unscaled, atol=1e-7)
