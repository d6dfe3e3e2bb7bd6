"""The default model's members for a sparse matrix, and the lookup of its columns."""

import numpy as np
import pytest
from scipy.sparse import csr_array, hstack

from lusi_engine import ComponentClassifier, LUSIClassifier
from lusi_plugins.text.ngrams import Vocabulary


@pytest.mark.parametrize("has_interaction", [False, True])
def test_quadratic_members_are_retained_only_for_interactions(has_interaction):
    random = np.random.default_rng(0)
    flags = random.integers(2, size=(300, 12))
    y = flags[:, 0] ^ (flags[:, 1] * has_interaction) ^ (random.random(300) < 0.2)
    X = hstack([csr_array(flags), csr_array((300, 5000))]).tocsr()
    model = LUSIClassifier().fit(X, y)
    functions = model.model_.fitted.predictor.functions
    assert any(function.chain.steps[0].transform.power > 1 for function in functions) == has_interaction
    refitted = ComponentClassifier(model.resolved_).fit(X, y)
    np.testing.assert_allclose(refitted.predict_proba(X), model.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("last_column", [9, 10**6], ids=["lookup table", "binary search"])
def test_the_vocabulary_selects_its_columns(last_column):
    counts = csr_array(([1.0, 2, 3, 4], [0, 4, last_column, last_column + 5], [0, 2, 4]))
    selected = Vocabulary(np.array([4, 7, last_column])).transform_counts(counts)
    np.testing.assert_array_equal(selected.toarray(), [[2, 0, 0], [0, 0, 3]])
