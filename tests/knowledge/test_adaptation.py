"""`adapt_model`, `lusi adapt` and `classifier.adapted`."""

import pickle

import numpy as np
import pandas as pd
import pytest
import tomli_w
from informed import make_statement
from scipy.sparse import csr_array
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from lusi_engine import LUSIClassifier, LusiError, LUSIRegressor, adapt_model, load_model, run_pipeline
from lusi_engine.cli import main
from lusi_engine.estimators.external import InputCodec

FIXED = {"kernel": {"use": "kernel.rbf", "delta": 0.1}, "gamma": 0.5}
REGIONS = ("north", "south", "west")


def generate_rows(count, seed, is_target=False):
    """Return X, the true log odds of "ill", and labels. The target has a lower rate, except in the south."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.normal(50, 12, count),
            "dose": rng.normal(size=count),
            "region": rng.choice(REGIONS, count),
        }
    )
    log_odds = ((X.age - 50) / 10 + 0.5 * X.dose + is_target * (2 * (X.region == "south") - 1.8)).to_numpy()
    return X, log_odds, np.where(rng.random(count) < expit(log_odds), "ill", "well")


X_SOURCE, SOURCE_LOG_ODDS, Y_SOURCE = generate_rows(400, 0)
X_TARGET, TARGET_LOG_ODDS, Y_TARGET = generate_rows(1000, 1, True)
X_SURVEY, SURVEY_LOG_ODDS, Y_SURVEY = generate_rows(3000, 2, True)
RATES = [
    make_statement(
        "rate",
        where={"region": name},
        rates={"ill": float(np.mean(Y_SURVEY[X_SURVEY.region == name] == "ill"))},
        rows=1000,
    )
    for name in REGIONS
]
MEANS = [
    make_statement(
        "mean", where={"region": name}, mean=float(SURVEY_LOG_ODDS[X_SURVEY.region == name].mean()), rows=1000
    )
    for name in REGIONS
]
NOISE = np.random.default_rng(3).normal(0, 0.5, 1000)


@pytest.fixture(scope="module")
def classifier():
    return LUSIClassifier(**FIXED).fit(X_SOURCE, pd.Series(Y_SOURCE, name="outcome"))


@pytest.fixture(scope="module")
def regressor():
    return LUSIRegressor(**FIXED).fit(X_SOURCE, SOURCE_LOG_ODDS + NOISE[:400])


def compute_error(model):
    return np.abs(model.predict_proba(X_TARGET)[:, 0] - expit(TARGET_LOG_ODDS)).mean()


def build_pipeline(estimator):
    encoder = make_column_transformer((OneHotEncoder(), ["region"]), remainder="passthrough")
    return make_pipeline(encoder, estimator)


def test_a_table_adapts_a_classifier_which_saves_and_explains(classifier, tmp_path):
    before = classifier.predict_proba(X_TARGET)
    adapted = adapt_model(classifier, X_TARGET, knowledge=RATES)
    assert compute_error(adapted) < 0.05 < 0.15 < compute_error(classifier)
    np.testing.assert_array_equal(classifier.predict_proba(X_TARGET), before)
    for entry in adapted.details_["knowledge"]:
        assert entry["after"] == pytest.approx(entry["stated"], abs=0.03)
    adapted.save(tmp_path / "adapted.lusi")
    loaded = load_model(tmp_path / "adapted.lusi")
    np.testing.assert_allclose(loaded.predict_proba(X_TARGET), adapted.predict_proba(X_TARGET))
    contributions = loaded.explain(X_TARGET[:5], "ill")
    np.testing.assert_allclose(
        contributions.sum(axis=1) + contributions.attrs["constant"], loaded.predict_proba(X_TARGET[:5])[:, 0]
    )
    assert loaded.importances()["region"] > 10 * classifier.importances()["region"]


def test_a_table_of_the_same_population_changes_a_nonlinear_model_little():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 10))
    y = rng.random(4000) < expit(3 * np.sign(X[:, 0] * X[:, 1]))
    model = DecisionTreeClassifier(min_samples_leaf=100, random_state=0).fit(np.sign(X[:2000, :2]), y[:2000])
    X_new = np.sign(X[2000:, :2])
    table = [
        make_statement(
            "rate", where={"x0": side}, rates={True: y[2000:][X_new[:, 0] == side].mean()}, rows=1000
        )
        for side in (-1, 1)
    ]
    assert (
        np.abs(adapt_model(model, X_new, table).predict_proba(X_new) - model.predict_proba(X_new)).max()
        < 0.03
    )


@pytest.mark.parametrize("label_count", [0, 300])
def test_prediction_sets_cover_the_target_population(classifier, label_count):
    y = np.where(np.arange(1000) < label_count, Y_TARGET, None)
    adapted = adapt_model(classifier, X_TARGET, knowledge=RATES, y=y)
    sets = adapted.predict_set(X_SURVEY, 0.9)
    assert sets[np.arange(3000), (Y_SURVEY == "well") * 1].mean() == pytest.approx(0.9, abs=0.035)
    assert any("not guaranteed" in note for note in adapted.details_["notes"]) == (not label_count)
    assert ("loo_log_loss" in adapted.details_) == bool(label_count)


def test_labels_alone_adapt_a_model(classifier):
    assert compute_error(adapt_model(classifier, X_TARGET, y=Y_TARGET)) < 0.05


def test_labels_that_were_sampled_by_class_do_not_bias_the_rates(classifier):
    y = np.full(1000, None)
    for label in ("ill", "well"):
        y[np.flatnonzero(label == Y_TARGET)[: 250 if label == "ill" else 80]] = label
    assert compute_error(adapt_model(classifier, X_TARGET, RATES, y)) < 0.05


def test_hard_constraints_and_costs_survive_repeated_adaptation():
    knowledge = [
        make_statement("rule", where={"dose": {"above": 2}}, then="ill", at_least=0.8),
        make_statement("monotone", column="age", of_class="ill", direction="up"),
        make_statement("rate", rates={"ill": 0.5}, exact=True),
    ]
    model = LUSIClassifier(knowledge=knowledge, costs={"ill": 4, "well": 1}, **FIXED).fit(X_SOURCE, Y_SOURCE)
    for _ in range(2):
        model = adapt_model(model, X_TARGET, knowledge=RATES)
        probabilities = model.predict_proba(X_TARGET)[:, 0]
        assert compute_error(model) < 0.08
        assert model.predict_proba(X_TARGET.assign(dose=2.5))[:, 0].min() >= 0.8
        assert (
            model.predict_proba(X_TARGET.assign(age=X_TARGET.age + 2))[:, 0] >= probabilities - 1e-12
        ).all()
        np.testing.assert_array_equal(model.predict(X_TARGET) == "ill", probabilities > 0.2)


@pytest.mark.parametrize("label_count", [0, 200])
def test_a_regressor_and_its_intervals_move_to_the_target(regressor, label_count):
    y = TARGET_LOG_ODDS + NOISE
    adapted = adapt_model(regressor, X_TARGET, MEANS, np.where(np.arange(1000) < label_count, y, np.nan))
    assert np.abs(adapted.predict(X_TARGET) - TARGET_LOG_ODDS).mean() < 0.2
    low, high = adapted.predict_interval(X_TARGET, 0.9).T
    assert np.mean((low <= y) & (y <= high)) == pytest.approx(0.9, abs=0.06)


def test_an_adapted_rate_stays_about_proportional_to_the_exposure():
    rng = np.random.default_rng(0)
    X, exposure = X_SOURCE[:150], rng.uniform(1, 9, 150)
    model = LUSIRegressor(**FIXED).fit(X, rng.poisson(exposure * np.exp(X.dose / 2)), exposure=exposure)
    adapted = adapt_model(model, X_TARGET, [make_statement("mean", mean=2.2)])
    assert adapted.predict(X_TARGET).mean() == pytest.approx(2.2, rel=0.03)
    np.testing.assert_allclose(
        adapted.predict(X_TARGET, exposure=5), 5 * adapted.predict(X_TARGET), rtol=0.05
    )


@pytest.mark.parametrize("estimator", [LogisticRegression(), RidgeClassifier()], ids=repr)
def test_a_scikit_learn_pipeline_is_adapted_and_pickles(estimator, tmp_path):
    model = build_pipeline(estimator).fit(X_SOURCE, Y_SOURCE)
    adapted = pickle.loads(pickle.dumps(adapt_model(model, X_TARGET, knowledge=RATES)))
    assert compute_error(adapted) < 0.07
    np.testing.assert_array_equal(
        adapted.predict(X_TARGET[["region", "dose", "age"]]), adapted.predict(X_TARGET)
    )
    assert adapted.importances().idxmax() in ("age", "region")
    with pytest.raises(LusiError, match="pickle"):
        adapted.save(tmp_path / "adapted.lusi")


def test_a_scikit_learn_regressor_needs_labels_only_for_intervals():
    model = build_pipeline(LinearRegression()).fit(X_SOURCE, SOURCE_LOG_ODDS + NOISE[:400])
    adapted = adapt_model(model, X_TARGET, knowledge=MEANS)
    assert np.abs(adapted.predict(X_TARGET) - TARGET_LOG_ODDS).mean() < 0.2
    with pytest.raises(LusiError, match="30 labelled rows"):
        adapted.predict_interval(X_TARGET)
    intervals = adapt_model(model, X_TARGET, MEANS, TARGET_LOG_ODDS + NOISE).predict_interval(X_TARGET, 0.9)
    assert np.diff(intervals).mean() == pytest.approx(2 * 1.645 * 0.5, rel=0.1)


@pytest.mark.parametrize("form", ["texts", "sparse", "array", "categories"])
def test_other_forms_of_input_reach_the_declared_rate(form):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=300)
    X = texts = [
        f"word{label if rng.random() < 0.7 else 0} item{rng.integers(20)} n{index}"
        for index, label in enumerate(y)
    ]
    model = make_pipeline(TfidfVectorizer(min_df=2), LogisticRegression())
    if form in ("sparse", "array"):
        X, model = model[0].fit_transform(texts), model[1]
        X = csr_array(X) if form == "sparse" else X.toarray()
    elif form == "categories":
        X, model = (
            pd.DataFrame({7: pd.Categorical([text[4] for text in texts])}),
            HistGradientBoostingClassifier(max_iter=10),
        )
    rates = make_statement("rate", rates={0: 0.2, 1: 0.2, 2: 0.6}, exact=True)
    adapted = adapt_model(model.fit(X, y), X, [rates])
    np.testing.assert_allclose(adapted.predict_proba(X).mean(axis=0), [0.2, 0.2, 0.6], atol=1e-4)
    assert adapted.predict(X).dtype == y.dtype


def test_the_estimator_receives_its_input_unchanged():
    X = pd.DataFrame(
        {
            "id": [10**12, 2, 3],
            "flag": [True, False, True],
            "code": ["007", "NA", " b"],
            "nullable": pd.array([1, None, 3], "Int64"),
            "grade": pd.Categorical([2, 1, None], ordered=True),
            "seen": pd.to_datetime(["2024-01-31 18:00", None, "1960-05-01 00:00"]).tz_localize(
                "Europe/Paris"
            ),
            "dose": np.array([0.1, np.nan, 3], np.float32),
        }
    )
    codec = InputCodec.from_input(X[:2])
    pd.testing.assert_frame_equal(codec.decode_rows(codec.encode_input(X).conform_to(codec.columns)), X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "requires `knowledge`"),
        ({"y": ["ill"]}, "1,000 rows and 1 labels"),
        ({"y": ["sick"] * 1000}, "'sick', which is not a class"),
        ({"knowledge": [make_statement("rate", rates={"sick": 0.1})]}, "no class 'sick'"),
    ],
)
def test_invalid_arguments_are_rejected(classifier, arguments, message):
    with pytest.raises(LusiError, match=message):
        adapt_model(classifier, X_TARGET, **arguments)


def test_only_fitted_estimators_are_adapted():
    with pytest.raises(LusiError, match="fitted classifier or regressor"):
        adapt_model("model.lusi", X_TARGET, RATES)
    for model in (LUSIClassifier(), LogisticRegression()):
        with pytest.raises(NotFittedError):
            adapt_model(model, X_TARGET, RATES)


def test_the_command_and_a_pipeline_adapt_a_model_file(classifier, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    classifier.save("source.lusi")
    pd.crosstab(X_SURVEY.region, Y_SURVEY).to_csv("counts.csv")
    X_TARGET.assign(outcome=np.where(np.arange(1000) < 200, Y_TARGET, "")).to_csv("target.csv", index=False)
    arguments = ["adapt", "source.lusi", "target.csv", "--knowledge", "counts.csv", "-o"]
    assert main([*arguments, "source.lusi"]) == 2
    assert main([*arguments, "adapted.lusi"]) == 0
    assert "1,000 rows, of which 200 are labelled" in capsys.readouterr().out
    assert compute_error(load_model("adapted.lusi")) < 0.05

    knowledge = [{"use": "knowledge.file", "path": "counts.csv"}]
    comparison = {
        "use": "evaluate.compare",
        "data": {"use": "data.table", "path": "target.csv", "target": "outcome"},
        "classifiers": [{"use": "classifier.adapted", "model": "source.lusi", "knowledge": knowledge}],
        "split": {"use": "split.kfold", "folds": 2},
    }
    (tmp_path / "pipeline.toml").write_text(tomli_w.dumps({"nodes": {"comparison": comparison}}))
    true_probabilities = expit(np.where(Y_TARGET == "ill", 1, -1) * TARGET_LOG_ODDS)[:200]
    assert run_pipeline("pipeline.toml")["results"][0]["log_loss"] < -np.log(true_probabilities).mean() + 0.03
