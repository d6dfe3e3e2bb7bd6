import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist

from lusi_engine import Dataset
from lusi_engine.parsing.frames import parse_frame
from lusi_plugins.transforms import encoding
from lusi_plugins.transforms.encoding import Encode


def encode_frame(transform, frame, new=None):
    rows = parse_frame(frame)
    fitted = transform.fit(Dataset.of(rows, np.arange(len(frame)) % 2))
    result = fitted.apply(rows if new is None else parse_frame(new).conform_to(rows.columns))
    return dict(zip(result.names, result.values.T.tolist(), strict=True))


def test_missing_values_and_unseen_categories_are_imputed_from_the_training_rows():
    frame = pd.DataFrame({"age": [1, np.nan, 5, 90], "town": ["Ayr", "Bath", "Ayr", None]})
    new = pd.DataFrame({"age": [np.nan, 2], "town": ["Deal", "Bath"]})
    assert encode_frame(Encode(), frame, new) == {
        "age": [5, 2],
        "age is missing": [1, 0],
        "town is missing": [0, 0],
        "town = Ayr": [0, 0],
        "town = Bath": [0, 1],
    }


def test_frequent_categories_are_retained_first():
    frame = pd.DataFrame({"a": list("xxxxyz"), "b": list("pppqqr")})
    assert list(encode_frame(Encode(most_levels=1), frame)) == ["a = x", "b = p"]
    assert list(encode_frame(Encode(most_indicators=3), frame)) == ["a = x", "b = p", "b = q"]


def test_a_date_gets_cyclic_features_for_periods_that_it_spans_twice():
    actual = encode_frame(Encode(), pd.DataFrame({"seen": pd.date_range("2024-01-01", periods=30)}))
    assert list(actual) == ["seen", "seen week cos", "seen week sin"]
    np.testing.assert_allclose(actual["seen week cos"][7:], actual["seen week cos"][:-7], atol=1e-9)


def test_every_repeated_category_is_retained():
    shops = [f"s{i // 2}" for i in range(800)] + [f"once{i}" for i in range(50)]
    assert set(encode_frame(Encode(), pd.DataFrame({"shop": shops}))) == {f"shop = s{i}" for i in range(400)}


def test_false_and_true_are_0_and_1_as_texts_too():
    new = pd.DataFrame({"on": ["true", "maybe", "False"]})
    assert encode_frame(Encode(), pd.DataFrame({"on": ["TRUE", "FALSE", "FALSE"]}), new) == {"on": [1, 0, 0]}


def test_categories_beyond_the_indicator_limit_preserve_their_distances(monkeypatch):
    monkeypatch.setattr(encoding, "_INDICATOR_LIMITS", (20, 20))
    shops = [f"s{i}" for i in range(100)]
    actual = encode_frame(
        Encode(), pd.DataFrame({"shop": shops * 3}), pd.DataFrame({"shop": [*shops, "new", None]})
    )
    features = np.array(list(actual.values())).T
    assert features.shape == (102, 20 + 48) and not features[100:].any()
    distances = pdist(features[:100], "sqeuclidean")
    assert distances.min() > 0.7 and abs(distances.mean() - 2) < 0.05
