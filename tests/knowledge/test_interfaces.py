"""Knowledge through the estimators and the command line."""

import attrs
import numpy as np
import pandas as pd
import pytest
from informed import generate_clinic_data, make_statement, make_true_rate_statements

from lusi_engine import Dataset, LUSIClassifier, LUSIRegressor, load_model
from lusi_engine.cli import main
from lusi_engine.kinds import Average, Knowledge
from lusi_engine.parsing.frames import parse_frame
from lusi_engine.testing import ConformanceError, check_component, sample_images
from lusi_plugins.knowledge.constraints import Region

FIXED_HYPERPARAMETERS = {"kernel": {"use": "kernel.rbf", "delta": 0.3}, "gamma": 1.0}


def to_frame(rows):
    return pd.DataFrame({name: rows[name] for name in rows.names})


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Write unlabelled rows, and the counts of their classes by age and by region."""
    monkeypatch.chdir(tmp_path)
    data = generate_clinic_data(600)
    table, outcome = to_frame(data.rows), data.classes[data.labels]
    table.to_csv("rows.csv", index=False)
    pd.crosstab([table.region, pd.cut(table.age, range(20, 81, 10))], outcome).to_csv("counts.csv")
    return table, outcome


@pytest.mark.parametrize("target", ["absent", "empty", "few"])
def test_the_command_fits_counts_with_few_labels_or_none(target, files, capsys, tmp_path):
    table, outcome = files
    if target != "absent":
        labels = np.where(np.arange(600) < 30 * (target == "few"), outcome, "")
        table.assign(outcome=labels).to_csv("rows.csv", index=False)
    assert not main(["fit", "rows.csv", "--target", "outcome", "--knowledge", "counts.csv", "-o", "m.lusi"])
    printed = capsys.readouterr().out
    assert "outside information" in printed and "12 most notable of 18" in printed
    (tmp_path / "counts.csv").unlink()
    assert np.mean(load_model("m.lusi").predict(table) != outcome) < 0.28


def test_a_misspelt_target_is_not_treated_as_absent(files, capsys):
    files[0].assign(outcome=files[1]).to_csv("rows.csv", index=False)
    assert main(["fit", "rows.csv", "--target", "outcom", "--knowledge", "counts.csv", "-o", "m.lusi"])
    assert "Did you mean 'outcome'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "parameters",
    [FIXED_HYPERPARAMETERS, FIXED_HYPERPARAMETERS | {"solver": {"use": "solver.nystrom", "centres": 20}}],
)
def test_an_estimator_keeps_its_knowledge_with_groups_and_weights(parameters, tmp_path):
    data = generate_clinic_data(80, unlabelled=400)
    unlabelled = to_frame(data.unlabelled)
    knowledge = [
        *make_true_rate_statements(data.unlabelled),
        make_statement("rule", where={"bmi": {"above": 60}}, then="ill", at_least=0.99),
        make_statement("monotone", column="age", of_class="ill", direction="up"),
    ]
    model = LUSIClassifier(knowledge=knowledge, **parameters)
    model.fit(
        to_frame(data.rows), data.classes[data.labels], 1 + np.arange(80) % 2, np.arange(80) // 4, unlabelled
    )
    model.save(tmp_path / "m.lusi")
    model = load_model(tmp_path / "m.lusi")
    assert model.predict_proba(unlabelled.assign(bmi=unlabelled.bmi + 50))[:, 0].min() >= 0.99
    assert (model.predict_proba(unlabelled.assign(age=unlabelled.age + 3)) - model.predict_proba(unlabelled))[
        :, 0
    ].min() >= 0
    for diagnostic in model.details_["knowledge"][:7]:
        assert diagnostic["after"] == pytest.approx(diagnostic["stated"], abs=0.06)


def test_a_regressor_keeps_bounds_in_its_intervals_too():
    data = generate_clinic_data(60, 1)
    model = LUSIRegressor(
        knowledge=[make_statement("rule", at_least=45, at_most=55)], **FIXED_HYPERPARAMETERS
    )
    intervals = model.fit(to_frame(data.rows), data.labels).predict_interval(to_frame(data.rows))
    assert (intervals.min(), intervals.max()) == (45, 55)


def test_population_rates_apply_to_images():
    data = sample_images(150)
    pixels, labels = data.rows.values, data.classes[data.labels]
    statement = make_statement("rate", rates={"a": 0.6, "b": 0.3, "c": 0.1}, exact=True)
    model = LUSIClassifier(images=(8, 10), knowledge=[statement], **FIXED_HYPERPARAMETERS)
    model.fit(pixels[:30], labels[:30], unlabelled=pixels[30:])
    np.testing.assert_allclose(model.predict_proba(pixels[30:]).mean(axis=0), [0.6, 0.3, 0.1], atol=1e-4)


def test_statements_can_match_a_word_in_a_text():
    rng = np.random.default_rng(0)
    words = ["the", "parcel", "came", "late", "broken", "fine", "and", "I", "want", "it", "thanks", "refund"]
    texts = pd.DataFrame({"note": [" ".join(rng.choice(words, 7)) for _ in range(260)]})
    knowledge = [
        make_statement("rule", where={"note": {"contains": "refund"}}, then="angry", at_least=0.9),
        make_statement(
            "rate", where={"note": {"contains": ["thanks", "fine"]}}, rates={"angry": 0.45}, rows=500
        ),
    ]
    model = LUSIClassifier(knowledge=knowledge, kinds={"note": "text"})
    model.fit(texts[:40], np.tile(["angry", "calm"], 20), unlabelled=texts[40:])
    probabilities = model.predict_proba(
        pd.DataFrame({"note": ["A REFUND, now!", "thanks, it was refunded"]})
    )[:, 0]
    assert probabilities[0] >= 0.9 > probabilities[1]


@pytest.mark.parametrize(
    ("word", "matching_text", "other_text"),
    [
        ("money back", "My MONEY  back!", "money backs"),
        ("退款", "我要退款了", "退货"),
        ("कम", "बहुत कम है", "कमी"),
        ("की", "राम की", "कीमत"),
        ("c++", "I like C++.", "abc++"),
    ],
)
def test_only_complete_words_match_in_any_script(word, matching_text, other_text):
    rows = parse_frame(pd.DataFrame({"note": [matching_text, other_text, None]}))
    region = Region.from_where({"note": {"contains": word}}, Dataset.of_values(rows, np.zeros(3)))
    assert region.match_rows(rows).tolist() == [True, False, False]


def test_check_component_detects_a_statement_that_reads_the_labels():
    @attrs.frozen
    class Peeking(Knowledge):
        """The training rate."""

        def facts(self, data):
            yield Average({"a": float(np.mean(data.labels == 0))})

    with pytest.raises(ConformanceError) as caught:
        check_component(Peeking, skip=["saving"])
    assert set(caught.value.failures) == {"classes", "outside"}
