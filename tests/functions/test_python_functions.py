"""Python functions as predicates and kernels."""

import pickle
import re
from functools import partial

import dense_reference
import numpy as np
import pandas as pd
import pytest
from joblib import wrap_non_picklable_objects
from sklearn.gaussian_process import kernels
from sklearn.metrics.pairwise import chi2_kernel, pairwise_kernels, rbf_kernel
from sklearn.model_selection import GridSearchCV

from lusi_engine import LUSIClassifier, LusiError, LUSIRegressor, load_model, notebook
from lusi_engine.cache.memoisation import FingerprintError, compute_fingerprint
from lusi_engine.testing import check_component, sample_records, sample_table
from lusi_plugins.predicates.function import FunctionPredicate

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "age": RNG.normal(50, 10, 60),
        "bmi": np.where(np.arange(60) % 9, RNG.normal(28, 4, 60), np.nan),
        "region": RNG.choice(["north", "south", "west"], 60),
        "stage": pd.Categorical(RNG.integers(1, 4, 60)),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(365, size=60), "D"),
    }
)
y = np.where(X.age + RNG.normal(0, 6, 60) > 50, "ill", "well")
ARRAY = RNG.normal(size=(60, 3))
FIXED_SETTINGS = {
    "kernel": {"use": "kernel.rbf", "delta": 0.3},
    "gamma": 0.5,
    "solver": {"use": "solver.constrained"},
}
TERM_SETTINGS = FIXED_SETTINGS | {"solver": {"use": "solver.semiparametric", "strength": 1.0}}
LIMIT = np.float64(50)


def is_older(X: pd.DataFrame, margin=2) -> pd.Series:
    return X.age > LIMIT + margin


@pytest.mark.parametrize(
    "function",
    [
        is_older,
        lambda X: X["age"] > 2 * X["bmi"],
        lambda X: (X.region == "north") & (X.stage >= 2),
        lambda X: X.day.dt.month > 6,
        lambda X: X.region.str.startswith("s"),
        lambda X: pd.get_dummies(X.region),
        lambda X: {"old": X.age > 55, "square": X.age**2, "one": 1},
        lambda X: [X.age > 55, X.age < 45],
        lambda X: np.column_stack([X.age, np.log(X.age)]),
    ],
)
def test_the_invariant_of_a_function_holds(function):
    model = LUSIClassifier(predicates=function, **FIXED_SETTINGS).fit(X, y)
    output = function(X.astype({"stage": int}))
    phi = np.array(pd.DataFrame(output), float)
    phi = phi.T if isinstance(output, list) else phi
    assert np.allclose(phi.T @ model.estimate(X)[:, 0], phi.T @ (y == "ill"))
    assert np.allclose(model.predict_proba(X[:1]), model.predict_proba(X)[:1])


def test_a_missing_value_counts_as_the_mean_and_a_reordered_result_is_realigned():
    def compute_estimates(function):
        return LUSIClassifier(predicates=[function], **TERM_SETTINGS).fit(X, y).estimate(X)

    mean = X.bmi.mean()
    assert np.allclose(compute_estimates(lambda X: X.bmi), compute_estimates(lambda X: X.bmi.fillna(mean)))
    assert np.allclose(compute_estimates(lambda X: X.age), compute_estimates(lambda X: X.age.sort_values()))


@pytest.mark.parametrize("table", [np.asarray, lambda values: pd.DataFrame(values, columns=["id", *"abc"])])
@pytest.mark.filterwarnings("ignore:.*(row numbers|is 0 on all)")
def test_columns_keep_their_indices_when_one_is_excluded(table):
    numbered = table(np.column_stack([np.arange(60), ARRAY]))
    model = LUSIRegressor(predicates=[lambda X: np.array(X)[:, 1]], **FIXED_SETTINGS).fit(numbered, X.age)
    assert np.isclose(ARRAY[:, 0] @ model.estimate(numbered)[:, 0], ARRAY[:, 0] @ X.age)
    with pytest.raises(LusiError, match="aside"):
        LUSIRegressor(predicates=[lambda X: np.array(X)[:, 0] > 9], **FIXED_SETTINGS).fit(numbered, X.age)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda X: X["agee"], "Did you mean 'age'"),
        (lambda X: X.agee, "Did you mean 'age'"),
        (lambda X: X[:, 0], "X is a data frame"),
        (lambda X: X.age > 50 and X.bmi > 20, "with & and"),
        (lambda X: X.age.to_numpy()[:3], "a value for each"),
        (lambda X: X.age.mean(), "among other rows"),
        (lambda X: X.region, "numbers or booleans"),
        (lambda X: X.age / 0, "returned inf for the row with age"),
        (lambda X: np.log(X.age - 50), "returned nan"),
        (lambda X: X.age > X.age.median(), "among other rows"),
    ],
)
def test_an_invalid_predicate_is_named_with_the_cause(function, cause):
    with pytest.raises(LusiError, match=rf"(?s)predicates\.0.*{cause}"):
        LUSIClassifier(predicates=[function], **FIXED_SETTINGS).fit(X, y)


def test_a_predicate_that_is_never_true_gets_a_warning():
    with pytest.warns(UserWarning, match="X.region == 'North'.* is 0 on all 60"):
        LUSIClassifier(predicates=[lambda X: X.region == "North"], **FIXED_SETTINGS).fit(X, y)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda A, B: dense_reference.compute_rbf(A, B, 0.5),
        partial(rbf_kernel, gamma=0.5),
        kernels.RBF(1.0),
        partial(pairwise_kernels, metric=lambda a, b: np.exp(-0.5 * (a - b) @ (a - b))),
        {"use": "kernel.sum", "kernels": [kernels.RBF(1.0)] * 2, "weights": [0.5, 0.5]},
    ],
)
def test_a_function_is_a_kernel(kernel):
    model = LUSIClassifier(kernel=kernel, transforms=[], gamma=0.2).fit(ARRAY[:30], y[:30])
    K = dense_reference.compute_rbf(ARRAY, ARRAY[:30], 0.5)
    A, c = dense_reference.solve_dense(K[:30], np.eye(30), 1.0 * (y[:30, None] == model.classes_), 0.2)
    assert np.allclose(model.estimate(ARRAY), K @ A + c)


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda a, b: np.exp(-np.sum((a - b) ** 2)), "function of one pair"),
        (chi2_kernel, "negative values.*transforms"),
        (lambda A, B: -A @ B.T, "semidefinite"),
        (lambda A, B: A @ B.T / np.median(np.abs(A @ B.T)), "among other rows"),
        (np.eye(60), "precomputed"),
    ],
)
def test_an_invalid_kernel_is_named_with_the_cause(kernel, cause):
    with pytest.raises(LusiError, match=cause):
        LUSIClassifier(kernel=kernel).fit(ARRAY, y)


def test_grid_search_covers_functions_and_kernel_object_parameters():
    grid = {"kernel__length_scale": [1.0, 3.0], "predicates": [[is_older], [lambda X: X.age]]}
    search = GridSearchCV(LUSIRegressor(kernel=kernels.RBF(), gamma=0.5), grid, cv=2, error_score="raise")
    assert len(set(search.fit(X, X.age).cv_results_["mean_test_score"])) == 4


def test_a_function_states_knowledge():
    def fit_model(predicate):
        statement = {"use": "knowledge.invariant", "predicate": predicate, "value": 0.15, "of_class": "ill"}
        return LUSIClassifier(knowledge=[statement], **FIXED_SETTINGS).fit(X, y).predict_proba(X)

    box = {"use": "predicate.box", "where": {"region": "north"}}
    assert np.allclose(fit_model(lambda X: X.region == "north"), fit_model(box), atol=1e-6)


def test_functions_of_one_name_are_never_confused():
    def make_rule(limit):
        def is_above_limit(X):
            return X.age > limit

        is_above_limit.__qualname__ = "rule"  # As if a notebook's cell were edited and run again.
        return is_above_limit

    with pytest.raises(FingerprintError):
        compute_fingerprint(FunctionPredicate(make_rule(40)))
    models = {
        str(limit): LUSIClassifier(predicates=[make_rule(limit)], **TERM_SETTINGS) for limit in (40, 50)
    }
    table = notebook.compare(X, y, models, split={"use": "split.kfold", "folds": 2}).table
    assert table["log_loss"].nunique() == len(table)


def test_a_fit_snapshots_closure_variables_and_a_refit_rereads_them():
    limit = 45
    model = LUSIClassifier(predicates=[lambda X: X.age > limit], **TERM_SETTINGS).fit(X, y)
    before, limit = model.estimate(X), 55
    assert np.array_equal(model.estimate(X), before)
    expected = LUSIClassifier(predicates=[lambda X: X.age > 55], **TERM_SETTINGS).fit(X, y).estimate(X)
    assert np.array_equal(model.fit(X, y).estimate(X), expected) and not np.allclose(expected, before)


def test_an_ablation_names_lambdas_by_their_source():
    model = LUSIClassifier(predicates=[lambda X: X.age > 50, lambda X: X.age > 60], **TERM_SETTINGS)
    text = repr(notebook.ablate(X, y, model, split={"use": "split.kfold", "folds": 2}))
    assert "X.age > 50" in text and "X.age > 60" in text


def test_a_model_with_a_lambda_survives_transfer_between_processes(monkeypatch):
    limit = 45
    model = LUSIClassifier(predicates=[lambda X: X.age > limit], **TERM_SETTINGS).fit(X, y)
    limit = 55
    # It has no source there.
    monkeypatch.setattr("lusi_engine.plugins.functions.find_lambda_source", lambda _: None)
    transferred = pickle.loads(pickle.dumps(wrap_non_picklable_objects(model, keep_wrapper=False)))
    assert np.array_equal(transferred.estimate(X), model.estimate(X))


def test_a_model_pickles_if_its_functions_do():
    model = LUSIClassifier(**TERM_SETTINGS | {"predicates": [is_older], "kernel": kernels.Matern()}).fit(X, y)
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("predicates", {"use": "predicate.function", "function": is_older, "only_class": "ill"}),
        ("predicates", lambda X, power=2: np.log(X.bmi) ** power * is_older(X)),
        ("kernel", lambda A, B: rbf_kernel(A, B, gamma=1 / LIMIT)),
        ("kernel", rbf_kernel),
        ("kernel", partial(rbf_kernel, gamma=0.2)),
        ("kernel", kernels.RBF(2.0) + 0.5 * kernels.RBF(0.7)),
    ],
)
def test_saving_gives_a_plugin_that_does_the_same(name, setting, tmp_path):
    def fit_model(component, **parameters):
        return LUSIClassifier(
            **TERM_SETTINGS | {name: component if name == "kernel" else [component]}, **parameters
        ).fit(X, y)

    model = fit_model(setting)
    with pytest.raises(LusiError, match="Make it a plugin") as raised:
        model.save(tmp_path / "model.lusi")
    source, table = re.search(r"(?s)(import attrs.*)\nThen fit with (\{.*\})", str(raised.value)).groups()
    (file := tmp_path / "mine.py").write_text(source, encoding="utf-8")
    fit_model(eval(table), plugins=[file]).save(tmp_path / "model.lusi")
    assert np.allclose(load_model(tmp_path / "model.lusi", [file]).predict_proba(X), model.predict_proba(X))


def test_function_components_pass_conformance_checks():
    file_checks = ["settings", "saving"]
    check_component(
        {"use": "predicate.function", "function": lambda X: X.x0 * X.x1}, sample_records(), skip=file_checks
    )
    check_component({"use": "kernel.function", "function": rbf_kernel}, sample_table(), skip=file_checks)
