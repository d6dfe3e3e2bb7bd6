"""The features of texts and of sparse matrices, against reference implementations."""

import tracemalloc
from collections import Counter

import attrs
import numpy as np
import pytest
from scipy import sparse
from text_samples import generate_comments, sample_comments

from lusi_engine import Column, Dataset, LusiError, Rows
from lusi_engine.cache.memoisation import compute_fingerprint
from lusi_engine.data.rows import SPARSE_COLUMN_NAME, pack_sparse_rows, stack_rows, unpack_sparse_rows
from lusi_engine.testing import check_component, sample_table
from lusi_plugins.text.ngrams import count_ngrams, split_words
from lusi_plugins.text.transforms import Keywords, Sparse, Text

EDGE_CASE_TEXTS = ["", "   ", "a", "ab ab ab", "İı ß 🙂🙂", "x\0y\ud800", "你好,世界"]


def make_text_rows(texts):
    return Rows(np.arange(len(texts), dtype=float)[:, None], (Column("note", "text", texts=tuple(texts)),))


def make_dataset(rows):
    return Dataset.of_values(rows, np.zeros(len(rows)))


def count_reference_ngrams(items, lengths):
    return Counter(tuple(items[i : i + n]) for n in lengths for i in range(len(items) - n + 1))


def compute_reference_cosines(training, texts):
    def compute_cosines(count_terms):
        document_frequencies = Counter(ngram for text in training for ngram in count_terms(text))

        def compute_idf(ngram):
            return 1 + np.log((1 + len(training)) / (1 + max(document_frequencies[ngram], 1)))

        def compute_tfidf(text):
            values = {
                ngram: (1 + np.log(times)) * compute_idf(ngram) for ngram, times in count_terms(text).items()
            }
            return {ngram: value / np.linalg.norm(list(values.values())) for ngram, value in values.items()}

        training_vectors = list(map(compute_tfidf, training))
        return np.array(
            [
                [sum(v * b.get(r, 0) for r, v in a.items()) for b in training_vectors]
                for a in map(compute_tfidf, texts)
            ]
        )

    by_words = compute_cosines(lambda text: count_reference_ngrams(split_words(text), (1, 2)))
    return (
        by_words
        + compute_cosines(lambda text: count_reference_ngrams(f" {' '.join(split_words(text))} ", (3, 4, 5)))
    ) / 2


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don't STOP!", ["don", "'", "t", "stop", "!"]),
        ("Ｃafe\u0301 so\xadft", ["café", "soft"]),
        ("नमस्ते दुनिया", ["नमस्ते", "दुनिया"]),
        ("我爱abc", ["我", "爱", "abc"]),
    ],
)
def test_words_are_split_in_any_script(text, words):
    assert split_words(text) == words


def test_the_hashes_that_saved_models_hold_never_change():
    assert [part.indices.tolist() for part in count_ngrams(["a b"], (1, 2), (4,))] == [
        [304653311, 707244765, 1829321106],
        [1954071390, 2077899468],
    ]


@pytest.mark.parametrize("power", [1, 2])
def test_features_have_the_inner_products_of_tfidf(power, monkeypatch):
    monkeypatch.setattr("lusi_plugins.text.transforms._PANEL_COLUMNS", 16)
    training, new = (
        generate_comments(70)[0] + EDGE_CASE_TEXTS,
        [*generate_comments(5, seed=1)[0], "quite unseen"],
    )
    projection = Text(power=power).fit(make_dataset(make_text_rows(training)))
    training_features, features = (
        projection.apply(make_text_rows(training)).values,
        projection.apply(make_text_rows(new)).values,
    )
    expected = compute_reference_cosines(training, training + new) ** power
    np.testing.assert_allclose(
        np.vstack([training_features, features]) @ training_features.T, expected, atol=1e-6
    )
    np.testing.assert_allclose(np.square(features).sum(axis=1), 1, atol=1e-5)  # So distances are exact too.


def test_a_truncated_projection_has_exact_products_with_its_centres():
    matrix = sparse.random_array((30, 500), density=0.05, random_state=0).tocsr()
    rows = pack_sparse_rows(matrix)
    features = Sparse(centres=10).fit(make_dataset(rows)).apply(rows).values
    products = (matrix @ matrix.T).toarray()
    assert features.shape == (30, 10)
    np.testing.assert_allclose(
        features @ features[:10].T, products[:, :10] / products.diagonal()[:10].mean(), atol=1e-9
    )


def test_the_keywords_are_those_that_predict_the_class():
    data = sample_comments(60)
    present = Keywords(count=2).fit(data).apply(data.rows).values
    assert sorted(present.T.tolist()) == sorted(data.targets().T.tolist())


def test_texts_that_are_all_empty_give_a_constant():
    projection = Text().fit(make_dataset(make_text_rows(["", " "])))
    assert not projection.apply(make_text_rows(["", "some words"])).values.any()


def test_memory_grows_linearly_with_the_length_of_a_text():
    def measure_peak_memory(length):
        rows = make_text_rows(generate_comments(3, length=length)[0])
        tracemalloc.start()
        Text().fit(make_dataset(rows)).apply(rows)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(4000) < 5 * measure_peak_memory(1000)


def test_rows_with_equal_codes_and_other_texts_have_another_fingerprint():
    assert (
        compute_fingerprint(make_text_rows(["one"]))
        == compute_fingerprint(make_text_rows(["one"]))
        != compute_fingerprint(make_text_rows(["two"]))
    )


def test_sparse_rows_survive_taking_and_stacking():
    first, second = (sparse.random_array((6, 9), density=0.2, random_state=seed) for seed in (0, 1))
    rows = stack_rows([pack_sparse_rows(first).take(slice(2, None)), pack_sparse_rows(second)])
    expected = np.vstack([first.toarray()[2:], second.toarray()])
    np.testing.assert_array_equal(unpack_sparse_rows(rows[SPARSE_COLUMN_NAME])[:, :9].toarray(), expected)


@pytest.mark.parametrize(
    ("transform", "message"),
    [(Text(), "the rows have none"), (Text("x0"), "'x0' is not one"), (Sparse(), "takes a sparse matrix")],
)
def test_a_column_of_another_type_is_rejected(transform, message):
    with pytest.raises(LusiError, match=message):
        transform.fit(sample_table())


def test_text_transforms_pass_the_conformance_checks():
    for name in ("transform.text", "transform.keywords"):
        check_component(name, sample_comments())
    rows = pack_sparse_rows(sparse.random_array((60, 400), density=0.05, random_state=0))
    for tfidf in (False, True):
        check_component(Sparse(tfidf=tfidf), attrs.evolve(sample_table(), rows=rows))
