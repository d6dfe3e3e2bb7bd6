"""The default model on free text and on sparse matrices, through each interface."""

import pickle
import tracemalloc
import zipfile
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from text_samples import ALPHABETS, generate_comments, generate_vocabulary

from lusi_engine import ComponentClassifier, LUSIClassifier, LusiError, LUSIRegressor, load_model
from lusi_engine.cli import main
from lusi_plugins.lusi import reduction
from lusi_plugins.lusi.text_members import compute_score_statistic


def make_text_table(count, seed=0, script="latin"):
    """Return a table of comments and ages, its classes, and a regression target that depends on both
    columns.
    """
    texts, labels = generate_comments(count, script, seed)
    age = np.random.default_rng(seed).normal(size=count)
    return pd.DataFrame({"comment": texts, "age": age}), labels, age + 2 * labels


@pytest.mark.parametrize("script", ALPHABETS)
def test_a_text_alone_is_learned_in_any_script(script):
    (X, y, _), (X_new, y_new, _) = make_text_table(100, 0, script), make_text_table(50, 1, script)
    assert LUSIClassifier().fit(X[["comment"]], y).score(X_new[["comment"]], y_new) > 0.9


@pytest.mark.parametrize("script", ALPHABETS)
def test_a_predicate_matches_a_word_in_any_script(script):
    X, y, _ = make_text_table(40, 0, script)
    box = {
        "use": "predicate.box",
        "where": {"comment": {"contains": generate_vocabulary(script)[1]}},
        "role": "exact",
    }
    model = LUSIClassifier(predicates=[box], kernel={"use": "kernel.linear"}, gamma=100.0).fit(X, y)
    assert model.estimate(X)[y == 1, 1].mean() == pytest.approx(1)


def test_a_list_or_a_series_of_texts_is_one_column():
    X, y, _ = make_text_table(40)
    expected = LUSIClassifier().fit(X[["comment"]], y).predict_proba(X[["comment"]])
    for training, new in permutations([X.comment, list(X.comment)]):
        np.testing.assert_allclose(LUSIClassifier().fit(training, y).predict_proba(new), expected)


def test_regression_combines_a_text_and_a_table():
    (X, _, y), (X_new, _, y_new) = make_text_table(150), make_text_table(100, 1)
    model = LUSIRegressor().fit(X, y)
    assert model.score(X_new, y_new) > 0.8  # Either column alone explains a half.
    low, high = model.predict_interval(X_new, coverage=0.9).T
    assert np.mean((low <= y_new) & (y_new <= high)) > 0.75


def test_the_baselines_read_text_too():
    (X, y, _), (X_new, y_new, _) = make_text_table(60), make_text_table(40, 1)
    model = ComponentClassifier({"use": "classifier.logistic", "c": [100.0]})
    assert all(model.fit(part, y).score(X_new, y_new) > 0.8 for part in (X, X[["comment"]]))


def test_the_codes_of_texts_are_never_taken_for_numbers():
    X, y, _ = make_text_table(30)
    with pytest.raises(LusiError, match="'comment' contains free text"):
        LUSIClassifier(transforms=[{"use": "transform.scale"}]).fit(X, y)


@pytest.mark.parametrize("digits", [1, 9], ids=["repeated rows", "distinct rows"])
def test_an_uninformative_text_changes_nothing(digits):
    X = make_text_table(80)[0].round(digits)
    y = X.age + np.random.default_rng(1).normal(0, 0.5, 80) > 0
    with_text, without = (LUSIClassifier().fit(part, y) for part in (X, X[["age"]]))
    np.testing.assert_allclose(with_text.predict_proba(X), without.predict_proba(X[["age"]]), atol=1e-6)
    refitted = ComponentClassifier(with_text.resolved_).fit(X, y)
    np.testing.assert_allclose(refitted.predict_proba(X), with_text.predict_proba(X), atol=1e-6)
    assert any("'comment' is not used" in note for note in with_text.details_["notes"])


def test_an_uninformative_second_text_changes_nothing():
    X, y, _ = make_text_table(80)
    X = X[["comment"]].assign(other=generate_comments(80, seed=5)[0])
    both_texts, single_text = (
        LUSIClassifier().fit(part, y).predict_proba(part) for part in (X, X[["comment"]])
    )
    np.testing.assert_allclose(both_texts, single_text, atol=1e-3)


def test_the_score_statistic_of_noise_is_standardised():
    random = np.random.default_rng(0)
    scores = [
        compute_score_statistic(random.normal(3, size=(50, 30)), random.normal(1, size=(50, 2)))
        for _ in range(200)
    ]
    assert abs(np.mean(scores)) < 0.2 and 0.8 < np.std(scores) < 1.2


def test_precomputed_linear_weights_preserve_predictions_and_shrink_the_model(monkeypatch, tmp_path):
    (X, _, y), X_new = make_text_table(100), make_text_table(20, 1)[0]
    models = {"folded": LUSIClassifier(synthetic_centres=False).fit(X, y > 1)}
    monkeypatch.setattr(reduction, "precompute_linear_weights", lambda function: (function,))
    models["plain"] = LUSIClassifier(synthetic_centres=False).fit(X, y > 1)
    assert "join" in {member["transforms"] for member in models["folded"].details_["members"]}
    np.testing.assert_allclose(*(model.predict_proba(X_new) for model in models.values()), atol=1e-5)
    for name, model in models.items():
        model.save(tmp_path / name)
    assert (tmp_path / "folded").stat().st_size < 0.7 * (tmp_path / "plain").stat().st_size


def test_the_order_of_the_rows_does_not_matter():
    X, _, y = make_text_table(60)
    first, second = (
        LUSIClassifier().fit(X[order], (y > 1)[order]) for order in (slice(None), slice(None, None, -1))
    )
    np.testing.assert_allclose(first.predict_proba(X), second.predict_proba(X), atol=1e-6)


def test_the_commands_fit_a_text_and_save_none_of_it(tmp_path):
    (X, y, _), X_new = make_text_table(60), make_text_table(10, 1)[0]
    X.loc[0, "comment"] = X_new.loc[0, "comment"] = None
    X.assign(label=y).to_csv(data := tmp_path / "data.csv", index=False)
    X_new.to_csv(new := tmp_path / "new.csv", index=False)
    path = tmp_path / "model.lusi"
    assert main(["fit", str(data), "--target", "label", "-o", str(path)]) == 0
    assert main(["predict", str(path), str(new), "-o", str(tmp_path / "out.csv")]) == 0
    model = LUSIClassifier().fit(X, y)
    np.testing.assert_allclose(load_model(path).predict_proba(X_new), model.predict_proba(X_new), atol=1e-6)
    with zipfile.ZipFile(path) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert not any(word.encode() in content + pickle.dumps(model) for word in generate_vocabulary())


def test_a_streamed_file_of_texts_is_learned(tmp_path):
    (X, y, _), (X_new, y_new, _) = make_text_table(400), make_text_table(50, 1)
    X.assign(label=y).to_csv(data := tmp_path / "data.csv", index=False)
    path, options = tmp_path / "model.lusi", ["--stream", "--sample-rows", "100", "--block-rows", "150"]
    assert main(["fit", str(data), "--target", "label", "-o", str(path), *options]) == 0
    assert load_model(path).score(X_new, y_new) > 0.9


def make_wide_sparse_data(count, seed):
    """Return a sparse matrix with a million columns, of which ten predict the class, and the classes."""
    random, y = np.random.default_rng(seed), np.arange(count) % 2
    columns = np.column_stack(
        [random.integers(10, 10**6, (count, 10)), 5 * y[:, None] + random.integers(5, size=(count, 2))]
    )
    indices = np.repeat(np.arange(count), 12), columns.ravel()
    return sparse.coo_matrix((np.ones(columns.size, int), indices), shape=(count, 10**6)), y


@pytest.mark.parametrize("estimator", [LUSIClassifier, LUSIRegressor])
def test_a_sparse_matrix_stays_sparse(estimator, tmp_path):
    (X, y), (X_new, y_new) = make_wide_sparse_data(100, 0), make_wide_sparse_data(50, 1)
    tracemalloc.start()
    model = estimator().fit(X, y, unlabelled=X_new)
    score, peak = model.score(X_new.tocsc(), y_new), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert score > 0.8 and peak < 50e6  # Dense, X is 800 MB.
    model.save(tmp_path / "model.lusi")
    loaded = load_model(tmp_path / "model.lusi")
    np.testing.assert_allclose(loaded.predict(X_new.tocsr()[:1].toarray()), model.predict(X_new)[:1])
    with pytest.raises(LusiError, match=r"has 7 features, but .* is expecting 1000000"):
        loaded.predict(sparse.eye_array(7))
    with pytest.raises(LusiError, match="NaN or infinity"):
        loaded.predict(X_new * np.nan)


def test_a_narrow_sparse_matrix_is_a_table():
    X, y = sparse.random_array((30, 5), density=0.5, random_state=0), np.arange(30) % 2
    expected = LUSIClassifier().fit(X.toarray(), y).predict_proba(X.toarray())
    np.testing.assert_array_equal(LUSIClassifier().fit(X, y).predict_proba(X), expected)
