"""Weak rules and columns of votes, through the estimator and the command line."""

import zipfile

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from lusi_engine import (
    ComponentClassifier,
    LUSIClassifier,
    LusiError,
    LUSIRegressor,
    load_model,
    run_pipeline,
)
from lusi_engine.cli import main

FAST = {"kernel": {"use": "kernel.rbf", "delta": 0.3}, "gamma": 1.0}
TOPICS = {
    "spam": ["subscribe", "prize", "winner", "offer", "cheap", "click", "bonus", "casino"],
    "ham": ["lunch", "meeting", "thanks", "tomorrow", "agenda", "family", "garden", "report"],
}
FILLER = [
    f"{first}{second}" for first in ("ba", "do", "ki", "mu", "re") for second in ("la", "no", "pe", "su")
]


def make_rule(where, then, **parameters):
    return {"use": "knowledge.weak_rule", "where": where, "then": then, **parameters}


def make_keyword_rule(word, then):
    return make_rule({"text": {"contains": word}}, then)


KEYWORD_RULES = [make_keyword_rule(word, topic) for topic, words in TOPICS.items() for word in words[:2]]
VOTE_COLUMNS = ["lf_high", "lf_low", "lf_sum"]
VOTES = [{"use": "knowledge.weak_labels", "columns": VOTE_COLUMNS}]


def generate_messages(count, seed=0, spam_rate=0.5):
    random = np.random.default_rng(seed)
    labels = np.where(random.random(count) < spam_rate, "spam", "ham")
    words = ([*random.choice(TOPICS[label], 3, replace=False), *random.choice(FILLER, 5)] for label in labels)
    return pd.DataFrame({"text": [" ".join(random.permutation(row)) for row in words]}), labels


def generate_table(count, seed=0):
    """Return four noisy measurements of the class, three columns of votes, and the labels."""
    random = np.random.default_rng(seed)
    is_ill = random.random(count) < 0.5
    table = pd.DataFrame(random.normal(1.5 * is_ill[:, None] - 0.75, 1, (count, 4)), columns=list("abcd"))
    table["lf_high"] = np.where(table.a > 0.7, "ill", None)
    table["lf_low"] = np.where(table.b < -0.7, "well", None)
    table["lf_sum"] = np.where(table.c > 1, "ill", np.where(table.c < -1, "well", None))
    return table, np.where(is_ill, "ill", "well")


def fit_table(label_count, knowledge=VOTES, table=None, **parameters):
    default_table, labels = generate_table(500)
    table = default_table if table is None else table
    X, y = (table[:label_count], labels[:label_count]) if label_count else (None, None)
    return LUSIClassifier(knowledge=knowledge, **FAST, **parameters).fit(X, y, unlabelled=table[label_count:])


def get_rule_report(model):
    return pd.DataFrame(model.details_["weak_rules"]).set_index("rule")


@pytest.fixture(scope="module")
def test_data():
    table, labels = generate_table(1000, seed=1)
    return table.drop(columns=VOTE_COLUMNS), labels


def test_keyword_rules_generalise_to_texts_on_which_none_fires():
    model = LUSIClassifier(knowledge=KEYWORD_RULES).fit(None, None, unlabelled=generate_messages(400)[0])
    X, y = generate_messages(400, seed=1)
    is_uncovered = ~X.text.str.contains("subscribe|prize|lunch|meeting").to_numpy()
    assert is_uncovered.sum() > 100
    assert model.score(X[is_uncovered], y[is_uncovered]) > 0.97


@pytest.mark.parametrize("label_count", [0, 20])
def test_rules_for_one_rare_class_are_enough(label_count):
    X, y = generate_messages(500, spam_rate=0.12)
    labels = np.where(np.arange(500) < label_count, y, None)
    model = LUSIClassifier(knowledge=KEYWORD_RULES[:2]).fit(X, labels)
    assert model.classes_.tolist() == ["ham" if label_count else "not spam", "spam"]
    X, y = generate_messages(500, seed=1, spam_rate=0.12)
    assert np.mean((model.predict(X) == "spam") != (y == "spam")) < 0.04


@pytest.mark.parametrize("label_count", [0, 1, 12, 499])
def test_votes_are_read_by_the_fit_only(label_count, test_data):
    model, (X, y) = fit_table(label_count), test_data
    assert [column.name for column in model.model_.columns] == list("abcd")
    assert model.score(X, y) > 0.89
    with_false_votes = X.assign(**dict.fromkeys(VOTE_COLUMNS, "ill"))
    np.testing.assert_array_equal(model.predict_proba(with_false_votes), model.predict_proba(X))


def test_rules_improve_on_a_few_labels_and_the_score_is_honest(test_data):
    (table, labels), (X, y) = generate_table(500), test_data
    alone = LUSIClassifier(**FAST).fit(table[list("abcd")][:12], labels[:12])
    assert log_loss(y, fit_table(12).predict_proba(X)) < 0.8 * log_loss(y, alone.predict_proba(X))
    noise = np.random.default_rng(0).permutation(labels)
    model = LUSIClassifier(knowledge=VOTES, **FAST).fit(table[:300], noise[:300], unlabelled=table[300:])
    assert model.details_["loo_error"] > 0.42


def test_wrong_rules_cost_little_if_there_are_labels(test_data):
    (table, labels), (X, y) = generate_table(500), test_data
    model = fit_table(100, table=table.replace({"ill": "well", "well": "ill"}))
    alone = LUSIClassifier(**FAST).fit(table[list("abcd")][:100], labels[:100])
    assert log_loss(y, model.predict_proba(X)) < 1.1 * log_loss(y, alone.predict_proba(X))
    assert get_rule_report(model).harmful.all()


def test_the_report_equals_direct_counts():
    (table, labels), report = generate_table(500), get_rule_report(fit_table(100))
    for name in VOTE_COLUMNS:
        votes, others = table[name], table[VOTE_COLUMNS].drop(columns=name)
        fires, is_correct = votes.notna(), votes == labels
        assert report.coverage[name] == pytest.approx(fires.mean())
        assert report.overlaps[name] == pytest.approx((fires & others.notna().any(axis=1)).mean())
        conflicts = fires & (others.notna() & others.ne(votes, axis=0)).any(axis=1)
        assert report.conflicts[name] == pytest.approx(conflicts.mean())
        assert (report.labelled[name], report.correct[name]) == (fires[:100].sum(), is_correct[:100].sum())
        assert report.accuracy[name] == pytest.approx(is_correct.sum() / fires.sum(), abs=0.1)
    assert not report.harmful.any()


@pytest.mark.parametrize("label_count", [0, 60])
def test_a_wrong_rule_and_a_rule_that_never_fires_are_named(label_count):
    X, y = generate_messages(600)
    rules = [*KEYWORD_RULES, make_keyword_rule("casino", "ham"), make_keyword_rule("zebra", "ham")]
    model = LUSIClassifier(knowledge=rules).fit(X, np.where(np.arange(600) < label_count, y, None))
    report, notes = get_rule_report(model), model.details_["notes"]
    assert report.index[report.harmful].tolist() == ["text contains 'casino'"]
    assert any("harmful" in note and "casino" in note for note in notes)
    assert any("fire on no row" in note and "zebra" in note for note in notes)
    assert model.score(*generate_messages(300, seed=1)) > 0.97


def test_copies_of_a_rule_count_once(test_data):
    rules = [make_rule({"a": {"above": 0.7}}, "ill"), make_rule({"b": {"below": -0.7}}, "well")]
    table = generate_table(500)[0][list("abcd")]
    once, repeated = (fit_table(0, knowledge, table) for knowledge in (rules, rules + rules[:1] * 5))
    assert np.abs(once.predict_proba(test_data[0]) - repeated.predict_proba(test_data[0])).mean() < 0.02


@pytest.mark.parametrize(
    ("ill", "well", "missing", "abstain"), [(1, 0, -1, None), (1, -1, np.nan, None), (1, -1, 0, 0)]
)
def test_numeric_conventions_give_the_same_model(ill, well, missing, abstain, test_data):
    table = generate_table(500)[0]
    for name in VOTE_COLUMNS:
        table[name] = np.select([table[name] == "ill", table[name] == "well"], [ill, well], missing)
    model = fit_table(0, [VOTES[0] | {"abstain": abstain}], table)
    assert model.classes_.tolist() == [well, ill]
    expected = fit_table(0).predict_proba(test_data[0])[:, ::-1]
    np.testing.assert_allclose(model.predict_proba(test_data[0]), expected, atol=0.01)


def test_unlabelled_weights_are_frequencies(test_data):
    table, counts = generate_table(300)[0], np.arange(300) % 3
    weighted = LUSIClassifier(knowledge=VOTES).fit(None, None, unlabelled=table, unlabelled_weight=counts)
    expanded = LUSIClassifier(knowledge=VOTES).fit(
        None, None, unlabelled=table.loc[table.index.repeat(counts)]
    )
    np.testing.assert_allclose(get_rule_report(weighted).coverage, get_rule_report(expanded).coverage)
    assert np.abs(weighted.predict_proba(test_data[0]) - expanded.predict_proba(test_data[0])).mean() < 0.01


def test_a_rule_adds_a_class_that_has_no_label():
    table, labels = generate_table(500)
    table = table[list("abcd")].assign(d=table.d + 9 * (np.arange(500) >= 420))
    rules = [make_rule({"a": {"above": 0.7}}, "ill"), make_rule({"b": {"below": -0.7}}, "well")]
    model = fit_table(30, [*rules, make_rule({"d": {"above": 8}}, "critical")], table)
    assert model.classes_.tolist() == ["critical", "ill", "well"]
    assert np.mean(model.predict(table[420:]) == "critical") > 0.7
    assert model.score(table[:420], labels[:420]) > 0.85
    assert model.predict_set(table[:5], coverage=0.9).shape == (5, 3)


@pytest.mark.parametrize("label_count", [0, 40])
def test_other_statements_hold_on_top_of_weak_rules(label_count, test_data):
    statements = [
        {"use": "knowledge.rule", "where": {"d": {"above": 1}}, "then": "ill", "at_least": 0.9},
        {"use": "knowledge.monotone", "column": "a", "of_class": "ill", "direction": "up"},
        {"use": "knowledge.rate", "rates": {"ill": 0.55}, "exact": True},
    ]
    model, (X, y) = fit_table(label_count, VOTES + statements), test_data
    risk = model.predict_proba(X)[:, 0]
    assert risk[X.d > 1].min() >= 0.9
    assert (model.predict_proba(X.assign(a=X.a + 0.3))[:, 0] >= risk - 1e-12).all()
    unlabelled = generate_table(500)[0][label_count:]
    assert model.predict_proba(unlabelled)[:, 0].mean() == pytest.approx(0.55, abs=0.005)
    assert model.score(X, y) > 0.83


def test_prediction_sets_and_explanations(test_data):
    model, (X, y) = fit_table(150), test_data
    sets = np.asarray(model.predict_set(X, coverage=0.9))
    assert sets[np.arange(len(y)), (y == "well").astype(int)].mean() == pytest.approx(0.9, abs=0.06)
    assert (model.importances()[VOTE_COLUMNS] == 0).all() and model.importances().sum() > 0.2
    assert len(model.left_out()) == 150
    assert list(model.explain(X[:2]).columns[:4]) == list("abcd")


def test_the_resolved_model_refits_to_the_same_predictions():
    X, y = generate_messages(200)
    labels = np.where(np.arange(200) < 25, y, None)
    model = LUSIClassifier(knowledge=KEYWORD_RULES).fit(X, labels)
    refit = ComponentClassifier(model.resolved_).fit(X, labels)
    np.testing.assert_allclose(refit.predict_proba(X), model.predict_proba(X), atol=1e-5)


def test_the_labelled_rows_may_lack_the_columns_of_votes(test_data):
    table, labels = generate_table(500)
    model = LUSIClassifier(knowledge=VOTES, **FAST)
    model.fit(table[list("abcd")][:12], labels[:12], unlabelled=table[12:])
    assert model.score(*test_data) > 0.89
    assert not get_rule_report(model).labelled.any()


def test_an_array_may_have_a_label_matrix_after_its_features():
    table, labels = generate_table(400)
    X = np.column_stack(
        [table[list("abcd")], np.where(table.a > 0.7, 1, -1), np.where(table.b < -0.7, 0, -1)]
    )
    model = LUSIClassifier(knowledge=[VOTES[0] | {"columns": ["x4", "x5"]}]).fit(None, None, unlabelled=X)
    np.testing.assert_array_equal(model.predict_proba(X), model.predict_proba(X[:, :4]))
    assert model.score(X, (labels == "ill").astype(int)) > 0.8


def test_a_comparison_hides_the_votes_from_the_other_classifiers(tmp_path):
    table, labels = generate_table(200)
    table[list("ab")].assign(oracle=labels, state=labels).to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "p.toml").write_text("""
        [nodes.comparison]
        use = "evaluate.compare"
        data = { use = "data.table", path = "rows.csv", target = "state" }
        split = { use = "split.kfold", folds = 2 }
        classifiers = [
            { use = "classifier.logistic" },
            { use = "classifier.lusi", knowledge = ["votes"] },
        ]
        [nodes.votes]
        use = "knowledge.weak_labels"
        columns = ["oracle"]
    """)
    assert min(row["error"] for row in run_pipeline(tmp_path / "p.toml")["results"]) > 0.05


def test_a_saved_model_predicts_the_same_and_has_no_text(tmp_path):
    X = generate_messages(200)[0]
    model = LUSIClassifier(knowledge=KEYWORD_RULES).fit(None, None, unlabelled=X)
    model.save(tmp_path / "m.lusi")
    np.testing.assert_array_equal(load_model(tmp_path / "m.lusi").predict_proba(X), model.predict_proba(X))
    np.testing.assert_allclose(model.predict_proba(X[:1]), model.predict_proba(X)[:1], atol=1e-6)
    with zipfile.ZipFile(tmp_path / "m.lusi") as archive:
        assert not any(b"casino" in archive.read(name) for name in archive.namelist())


def test_the_command_fits_votes_and_predicts_without_them(tmp_path, monkeypatch, capsys, test_data):
    monkeypatch.chdir(tmp_path)
    generate_table(400)[0].assign(lf_never=None).to_csv("rows.csv", index=False)
    test_data[0].to_csv("new.csv", index=False)
    (tmp_path / "votes.toml").write_text(
        f'[[knowledge]]\nuse = "knowledge.weak_labels"\ncolumns = {[*VOTE_COLUMNS, "lf_never"]}'
    )
    options = ["--target", "state", "--knowledge", "votes.toml", "--report", "report.html"]
    assert not main(["fit", "rows.csv", *options, "-o", "m.lusi"])
    printed = capsys.readouterr().out
    assert "conflicts" in printed and "fire on no row: lf_never" in printed
    assert "estimated accuracy" in (tmp_path / "report.html").read_text()
    assert not main(["predict", "m.lusi", "new.csv", "-o", "out.csv"])
    assert np.mean(pd.read_csv("out.csv").prediction == test_data[1]) > 0.87


@pytest.mark.parametrize(
    ("statement", "label_count", "message"),
    [
        (make_rule({"a": {"above": 1}}, "wel"), 30, "no class 'wel'. Did you mean 'well'"),
        (make_rule({"a": {"above": 1}}, "positive"), 30, "no class 'positive'"),
        (make_rule({"e": 1}, "ill"), 30, "no column 'e'"),
        (make_rule({}, "ill"), 30, "`where` is empty"),
        (make_rule({"a": {"above": 99}}, "ill"), 0, "No weak rule fires"),
        (make_rule({"a": {"matches": "1"}}, "ill"), 30, "`matches` requires a text"),
        (make_rule({"lf_low": {"matches": "("}}, "ill"), 30, "not a valid regular expression"),
        (VOTES[0] | {"columns": ["lf_hihg"]}, 30, "Did you mean 'lf_high'"),
        (VOTES[0] | {"columns": ["lf_hihg"]}, 0, "Did you mean 'lf_high'"),
        (VOTES[0] | {"columns": ["a"]}, 30, "contains measurements"),
    ],
)
def test_invalid_statements_are_rejected(statement, label_count, message):
    with pytest.raises(LusiError, match=message):
        fit_table(label_count, [statement])


def test_regression_and_distillation_are_rejected():
    table = generate_table(60)[0]
    with pytest.raises(LusiError, match="votes for classes"):
        LUSIRegressor(knowledge=VOTES).fit(table, table.a)
    with pytest.raises(LusiError, match="`compact` cannot distil"):
        fit_table(30, compact=True)


def test_a_regular_expression_matches_any_part_of_a_text():
    X = generate_messages(200)[0]
    X.loc[:9, "text"] = None
    rules = [make_rule({"text": {"matches": r"(?i)\bPRI.E\b|^bonus"}}, "spam", name="regex"), *KEYWORD_RULES]
    report = get_rule_report(LUSIClassifier(knowledge=rules).fit(None, None, unlabelled=X))
    assert report.coverage["regex"] == pytest.approx(X.text.str.contains(r"prize|^bonus", na=False).mean())
