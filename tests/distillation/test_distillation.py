"""Distillation with `compact=True`, through the public interfaces."""

import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import eye_array
from text_samples import generate_comments, generate_vocabulary

from lusi_engine import ComponentClassifier, LUSIClassifier, LusiError, LUSIRegressor, cli, load_model
from lusi_engine.parsing.profiles import compute_rounded_quantiles
from lusi_engine.testing import sample_images
from lusi_plugins.distillation import training
from lusi_plugins.text.ngrams import count_ngrams

ONE_KERNEL = {"kernel": {"use": "kernel.rbf", "delta": 0.1}, "gamma": 0.5}
KNOWLEDGE = [
    {"use": "knowledge.rule", "where": {"town": "Hamlet"}, "then": "ill", "at_least": 0.95},
    {"use": "knowledge.monotone", "column": "age", "of_class": "ill", "direction": "up"},
    {"use": "knowledge.rate", "where": {"town": "north"}, "rates": {"ill": 0.6, "well": 0.4}, "rows": 400},
]


def make_patients(count, seed):
    """Return the table, each row's risk score, and its class. A few towns have only one row."""
    random = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": random.uniform(20, 80, count),
            "dose": random.lognormal(3, 1, count),
            "town": random.choice(["north", "south", "east"], count),
        }
    )
    risk = (X["age"] - 50) / 12 + 1.5 * (X["town"] == "north") - 0.5
    X.loc[::9, "dose"] = np.nan
    X.loc[:3, "town"] = ["Hamlet", "Lonely Farm", "Secret Cove", "Quiet Hill"]
    return X, risk.to_numpy(), np.where(random.logistic(size=count) < risk, "ill", "well")


X, RISK, Y = make_patients(200, 0)
NEW, NEW_RISK, NEW_Y = make_patients(3000, 1)


def make_regression_target(risk, seed):
    return 100 + 10 * risk + np.exp(risk / 2) * np.random.default_rng(seed).normal(size=len(risk))


VALUES = make_regression_target(RISK, 2)


def compute_log_loss(model):
    return -np.log(model.predict_proba(NEW)[np.arange(len(NEW)), (NEW_Y == "well").astype(int)]).mean()


@pytest.fixture(scope="module")
def classifier():
    return LUSIClassifier(compact=True, min_recall=0.9, positive="ill").fit(X, Y)


@pytest.fixture(scope="module")
def knowledge_classifier():
    return LUSIClassifier(compact=True, knowledge=KNOWLEDGE, **ONE_KERNEL).fit(X, Y)


@pytest.fixture(scope="module")
def regressor():
    return LUSIRegressor(compact=True).fit(X, VALUES)


def test_the_student_nearly_matches_the_teacher_and_reports_both_scores(classifier):
    full = LUSIClassifier().fit(X, Y)
    assert compute_log_loss(classifier) < 1.04 * compute_log_loss(full)
    details = classifier.details_
    assert details["loo_log_loss"] == details["compact"]["compact"]["log_loss"]
    assert details["loo_log_loss"] != details["compact"]["full"]["log_loss"]
    assert details["loo_log_loss"] == pytest.approx(full.details_["loo_log_loss"], abs=0.03)
    assert "Making it compact" in details["summary"][-1]


def test_its_threshold_and_sets_hold_on_new_rows(classifier):
    assert np.mean(classifier.predict(NEW)[NEW_Y == "ill"] == "ill") == pytest.approx(0.9, abs=0.06)
    covered = classifier.predict_set(NEW, 0.9)[np.arange(len(NEW)), (NEW_Y == "well").astype(int)]
    assert covered.mean() == pytest.approx(0.9, abs=0.05)


def test_intervals_cover_and_follow_the_noise():
    rows, risk, _ = make_patients(600, 0)  # On 200 rows, sampling noise moves the coverage by two points.
    regressor = LUSIRegressor(compact=True, **ONE_KERNEL).fit(rows, make_regression_target(risk, 2))
    values, (low, high) = make_regression_target(NEW_RISK, 3), regressor.predict_interval(NEW, coverage=0.9).T
    assert np.mean((low <= values) & (values <= high)) == pytest.approx(0.9, abs=0.05)
    assert (high - low)[NEW_RISK > 1.5].mean() > 2 * (high - low)[NEW_RISK < -1.5].mean()
    assert regressor.score(NEW, values) > 0.97


def test_a_teacher_that_memorises_noise_does_not_inflate_the_score():
    random = np.random.default_rng(0)
    rows, labels = random.normal(size=(60, 3)), random.integers(2, size=60)
    parameters = {"kernel": {"use": "kernel.rbf", "delta": 3.0}, "gamma": 0.001}
    model = LUSIClassifier(compact=True, calibration={"use": "calibration.clip"}, **parameters).fit(
        rows, labels
    )
    assert model.score(rows, labels) > 0.9
    assert model.details_["loo_error"] > 0.35


def test_bound_and_monotonic_constraints_hold(knowledge_classifier):
    assert knowledge_classifier.predict_proba(NEW[:200].assign(town="Hamlet"))[:, 0].min() >= 0.95 - 1e-12
    by_age = [knowledge_classifier.predict_proba(NEW[:200].assign(age=age))[:, 0] for age in range(0, 110, 5)]
    assert np.diff(by_age, axis=0).min() >= -1e-12


@pytest.mark.parametrize("name", ["classifier", "knowledge_classifier", "regressor"])
def test_no_row_is_in_the_file_or_the_pickle(name, request, tmp_path):
    model, path = request.getfixturevalue(name), tmp_path / "model.lusi"
    model.save(path)
    with zipfile.ZipFile(path) as archive:
        saved = b"".join(map(archive.read, archive.namelist()))
    cells = np.concatenate([X["age"], X["dose"].dropna(), VALUES])
    secrets = [cell.astype(form).tobytes() for cell in cells[:, None] for form in ("<f8", ">f8")]
    secrets += [repr(cell)[:12].encode() for cell in cells.tolist()] + [b"Lonely", b"Secret", b"Quiet"]
    for content in (saved, pickle.dumps(model)):
        assert not [secret for secret in secrets if secret in content]
    assert (load_model(path).predict(NEW) == model.predict(NEW)).all()
    (ordinary := tmp_path / "ordinary").touch()
    assert path.stat().st_mode == ordinary.stat().st_mode


def test_the_search_would_find_the_rows_of_a_full_model():
    content = pickle.dumps(LUSIClassifier().fit(X, Y))
    assert X["age"].to_numpy()[:1].tobytes() in content
    assert b"Lonely" in content


def test_the_pickle_is_small(classifier):
    assert len(pickle.dumps(classifier)) < 80_000


def test_predictions_do_not_depend_on_the_batch(classifier):
    full_batch = classifier.predict_proba(NEW)
    for part in (slice(7, 8), slice(100, 1301), slice(None, None, -1)):
        np.testing.assert_allclose(classifier.predict_proba(NEW[part]), full_batch[part], atol=1e-6, rtol=0)


def test_predictions_are_constant_far_from_the_data(regressor):
    far = pd.DataFrame(
        {"age": [1e3, 1e300, -1e3, -1e300], "dose": [1e9, 1e300, -1e9, -1e300], "town": "Mars"}
    )
    predictions = regressor.predict(far)
    assert (predictions[0], predictions[2]) == (predictions[1], predictions[3])
    assert VALUES.min() - 10 < predictions[2] < predictions[0] < VALUES.max() + 10


def test_a_rare_category_is_treated_as_unseen(classifier):
    rare, unseen = (classifier.predict_proba(NEW[:5].assign(town=town)) for town in ("Secret Cove", "Mars"))
    assert (rare == unseen).all()


def test_the_resolved_settings_fit_the_same_model(classifier):
    refitted = ComponentClassifier(classifier.resolved_).fit(X, Y)
    np.testing.assert_allclose(refitted.predict_proba(NEW), classifier.predict_proba(NEW), atol=1e-6)


def test_sample_weights_change_the_predictions():
    model = LUSIClassifier(compact=True, **ONE_KERNEL).fit(X[:60], Y[:60], np.where(Y[:60] == "ill", 10, 1))
    assert model.predict_proba(NEW)[:, 0].mean() > np.mean(NEW_Y == "ill") + 0.1


def test_the_command_line(tmp_path, capsys):
    X[:60].assign(outcome=Y[:60]).to_csv(table := tmp_path / "patients.csv", index=False)
    model = str(tmp_path / "model.lusi")
    assert not cli.main(["fit", str(table), "--target", "outcome", "--compact", "-o", model])
    assert "Making it compact" in "".join(capsys.readouterr())
    assert not cli.main(["predict", model, str(table), "--reasons", "1"])


def test_very_few_rows():
    rows, labels = np.random.default_rng(0).normal(size=(5, 2)), list("aaaab")
    model = LUSIClassifier(compact=True).fit(rows, labels)
    np.testing.assert_allclose(model.predict_proba(rows).sum(axis=1), 1)
    with pytest.raises(LusiError, match="at least 5 rows"):
        model.fit(rows[1:], labels[1:])


def test_it_reads_common_words_and_keeps_no_rare_one():
    (texts, labels), (new, new_labels) = generate_comments(50), generate_comments(200, seed=1)
    texts[0] += " Zebulon"
    table = pd.DataFrame({"comment": texts})
    content = pickle.dumps(
        model := LUSIClassifier(compact=True, kinds={"comment": "text"}).fit(table, labels)
    )
    assert model.score(pd.DataFrame({"comment": new}), new_labels) > 0.9
    common, rare = (
        count_ngrams([word], (1,), ())[0].indices.tobytes() for word in (generate_vocabulary()[0], "Zebulon")
    )
    assert common in content
    assert rare not in content
    assert b"Zebulon" not in content


def test_it_reads_images(monkeypatch):
    monkeypatch.setattr(training, "_SYNTHETIC_ROW_FACTOR", 30)
    monkeypatch.setattr(training, "_MIN_STEPS", 40)
    data = sample_images(240)
    images = data.rows.pixels()
    model = LUSIClassifier(compact=True, images=images.shape[1:], gamma=0.1).fit(
        images[:40], data.labels[:40]
    )
    assert model.score(images[40:], data.labels[40:]) > 0.75


def test_unsupported_inputs_are_rejected():
    with pytest.raises(LusiError, match="sparse matrix"):
        LUSIClassifier(compact=True).fit(eye_array(20, 1000).tocsr(), np.arange(20) % 2)
    with pytest.raises(LusiError, match="Unset `embed`"):
        LUSIClassifier(compact=True, embed="some/model").fit(X, Y)


def test_rounded_quantiles_omit_outliers_and_keep_repeated_values():
    values = np.concatenate([np.zeros(50), np.random.default_rng(0).uniform(1, 2, 50), [1e9, np.nan]])
    knots = compute_rounded_quantiles(values, 9)
    assert knots[0] == 0
    assert 1.8 < knots[-1] <= 2
    assert not np.isin(knots[1:], values).any()
