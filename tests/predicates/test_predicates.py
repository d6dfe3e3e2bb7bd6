import datetime
import itertools
from math import inf

import attrs
import numpy as np
import pandas as pd
import pytest

from lusi_engine import Dataset, LusiError, Rows
from lusi_engine.fitting.invariants import concatenate_invariants, fit_invariants
from lusi_engine.kinds import Predicate
from lusi_engine.parsing.frames import parse_frame
from lusi_engine.pipeline.builder import ComponentBuilder
from lusi_engine.pipeline.document import ValidationError
from lusi_engine.plugins.registry import get_installed_registry
from lusi_engine.storage import read_tree, write_tree

PATIENTS = pd.DataFrame(
    {
        "glucose": [90, 140, 200, None, 139.5, 150],
        "age": [20, 30, 40, 50, 60, 70],
        "smoker": ["yes", "no", "yes", "yes", None, "former"],
        "seen": pd.to_datetime(
            ["2024-01-01", "2024-01-31 18:00", "2024-02-01", None, "2023-12-31 23:59", "2024-03-01"],
            format="ISO8601",
        ),
    }
)
JANUARY = [datetime.date(2024, 1, 1), datetime.date(2024, 1, 31)]
PREDICATE_TABLES = [
    {"use": "predicate.moments", "order": 2},
    {"use": "predicate.moments", "central": True, "columns": ["age", "smoker"]},
    {"use": "predicate.column", "name": "glucose"},
    *({"use": "predicate.projections", "shape": shape} for shape in ("linear", "step", "cosine")),
    {"use": "predicate.groups", "bins": 2, "cross": 2},
    {"use": "predicate.box", "where": {"seen": JANUARY, "smoker": "yes", "age": {"below": 65}}},
    {"use": "predicate.ball", "centre": {"age": 30, "glucose": 140}, "radius": 40},
]
every_predicate = pytest.mark.parametrize("table", PREDICATE_TABLES, ids=lambda table: table["use"])


def make_dataset(values=PATIENTS):
    rows = parse_frame(values) if isinstance(values, pd.DataFrame) else Rows(values)
    return Dataset.of(rows, np.arange(len(rows)) % 2)


def fit_predicate(table, data):
    return fit_invariants([ComponentBuilder(get_installed_registry()).build(table, Predicate)], data)


def compute_columns(use, data=None, rows=None, **parameters):
    data = make_dataset() if data is None else data
    block = concatenate_invariants(
        fit_predicate({"use": f"predicate.{use}", **parameters}, data), data.rows if rows is None else rows
    )
    assert len(set(block.names)) == len(block.names)
    return dict(zip(block.names, block.values.T.tolist(), strict=True))


def find_matching_rows(use, *arguments, **parameters):
    [values] = compute_columns(use, *arguments, **parameters).values()
    return np.flatnonzero(values).tolist()


def make_new_rows(**changes):
    return parse_frame(PATIENTS.assign(**changes)).conform_to(make_dataset().rows.columns)


@every_predicate
def test_integer_weights_equal_duplicates_in_any_order(table):
    data = make_dataset()
    weighted = concatenate_invariants(
        fit_predicate(table, attrs.evolve(data, weights=np.array([3.0, 1, 1, 1, 1, 2]))), data.rows
    )
    copied = concatenate_invariants(
        fit_predicate(table, data.take(np.array([5, 0, 4, 0, 3, 2, 5, 0, 1]))), data.rows
    )
    assert weighted.names == copied.names
    np.testing.assert_allclose(weighted.values, copied.values, atol=1e-7)


@every_predicate
def test_a_row_does_not_depend_on_its_batch(table):
    invariants, rows = (
        fit_predicate(table, make_dataset()),
        make_new_rows(smoker="pipe", age=[1, None, 3, 4, 5, 6]),
    )
    before, full_block = rows.values.copy(), concatenate_invariants(invariants, rows)
    for batch in (slice(1, 2), slice(3, 6), slice(0, 0)):
        block = concatenate_invariants(invariants, rows.take(batch))
        assert block.names == full_block.names
        np.testing.assert_allclose(block.values, full_block.values[batch], atol=1e-12)
    np.testing.assert_array_equal(rows.values, before)


@every_predicate
def test_a_saved_predicate_gives_the_same_values(table, tmp_path):
    data = make_dataset()
    write_tree(tmp_path / "saved", invariants := fit_predicate(table, data), get_installed_registry())
    actual, expected = (
        concatenate_invariants(read_tree(tmp_path / "saved", get_installed_registry()), data.rows),
        concatenate_invariants(invariants, data.rows),
    )
    assert actual.names == expected.names
    np.testing.assert_array_equal(actual.values, expected.values)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_moments_are_the_products_of_raw_columns(order):
    values = np.random.default_rng(0).integers(0, 256, (5, 40), dtype=np.uint8)
    products = (itertools.combinations_with_replacement(range(40), size) for size in range(order + 1))
    expected = [
        values[:, list(factors)].astype(float).prod(axis=1).tolist() for factors in itertools.chain(*products)
    ]
    assert list(compute_columns("moments", make_dataset(values), order=order).values()) == expected


def test_moments_of_categories_missing_values_and_dates():
    actual = compute_columns("moments", order=2)
    assert actual["glucose"][3] == pytest.approx(143.9)
    assert actual["glucose is missing"] == [0, 0, 0, 1, 0, 0]
    assert actual["age × smoker = yes"] == [20, 0, 40, 50, 0, 0]
    assert actual["smoker is missing"] == [0, 0, 0, 0, 1, 0]
    assert actual["seen"][2] - actual["seen"][0] == pytest.approx(31)
    assert sum(actual["seen"]) == pytest.approx(0, abs=1e-6)
    assert not [name for name in actual if name.count("smoker") == 2]


def test_central_moments_ignore_an_offset():
    actual = compute_columns("moments", make_dataset(1.7e9 + np.arange(3.0)[:, None]), order=2, central=True)
    assert actual == {"1": [1, 1, 1], "x0": [-1, 0, 1], "x0 × x0": [1, 0, 1]}


def test_second_moments_of_an_image_are_streamed():
    data = make_dataset(np.ones((2, 784), np.uint8))
    [invariant] = fit_predicate({"use": "predicate.moments", "order": 2}, data)
    column_counts = [len(block.names) for block in invariant.iterate_blocks(data.rows)]
    assert sum(column_counts) == 785 * 786 // 2
    assert max(column_counts) <= 512


@pytest.mark.parametrize("parameters", [{"use": "moments", "order": 2}, {"use": "groups", "cross": 3}])
def test_too_many_predicates_are_rejected(parameters):
    with pytest.raises(LusiError, match="name fewer `columns`"):
        compute_columns(data=make_dataset(np.ones((2, 1500))), **parameters)


def test_column():
    assert compute_columns("column", name="age") == {"age": PATIENTS["age"].tolist()}
    with pytest.raises(LusiError, match="Did you mean 'age'"):
        compute_columns("column", name="agee")


def test_projections_ignore_units_and_follow_the_seed():
    values = np.c_[np.random.default_rng(0).normal(size=(200, 600)), np.full(200, 0.1)]
    actual = np.array(list(compute_columns("projections", make_dataset(values)).values()))
    scaled = compute_columns("projections", make_dataset(values * np.arange(1, 602) + 50))
    np.testing.assert_allclose(list(scaled.values()), actual, atol=1e-9)
    np.testing.assert_allclose(actual.mean(axis=1), 0, atol=1e-9)
    np.testing.assert_allclose(actual.std(axis=1), 1, atol=0.25)
    assert not np.allclose(
        list(compute_columns("projections", make_dataset(values), seed=1).values()), actual
    )


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"glucose": [140, inf]}, [1, 2, 5]),
        ({"glucose": [-inf, 140]}, [0, 1, 4]),
        ({"glucose": [-inf, inf]}, [0, 1, 2, 4, 5]),
        ({"glucose": {"above": 140, "below": 200}}, [5]),
        ({"glucose": [140, inf], "smoker": "yes"}, [2]),
        ({"age": 30}, [1]),
        ({"age": [20, 40, 70]}, [0, 2, 5]),
        ({"age": {"among": [20, 40]}}, [0, 2]),
        ({"smoker": ["no", "former"]}, [1, 5]),
        ({"smoker": "YES"}, [0, 2, 3]),
        ({"seen": JANUARY}, [0, 1]),
        ({"seen": "2024-01-31"}, [1]),
        ({"seen": ["2024-02-01", inf]}, [2, 5]),
        ({"seen": {"above": "2024-01-31"}}, [2, 5]),
        ({"seen": {"below": datetime.datetime(2024, 1, 31, 18)}}, [0, 4]),
        ({"seen": "2024-01-31T20:00+02:00"}, [1]),
    ],
)
def test_box(where, expected):
    assert find_matching_rows("box", where=where) == expected


def test_a_rule_is_named_in_the_users_terms():
    actual = compute_columns("box", where={"glucose": [140, inf], "smoker": ["yes", "former"]})
    assert list(actual) == ["glucose ≥ 140 and smoker = yes or former"]


def test_box_on_flags_codes_and_float32():
    data = make_dataset(pd.DataFrame({"flag": [True, False], "word": ["True", "False"], "code": ["7", "B"]}))
    assert find_matching_rows("box", data, where={"flag": True, "word": True, "code": 7}) == [0]
    float32_data = make_dataset(np.array([[0.1], [0.7], [0.8]], np.float32))
    assert find_matching_rows("box", float32_data, where={"x0": [0.1, 0.1]}) == [0]
    assert find_matching_rows("box", float32_data, where={"x0": [0.7, 0.8]}) == [1, 2]
    assert find_matching_rows("box", float32_data, where={"x0": {"above": 0.1}}) == [1, 2]


def test_categories_are_case_sensitive_where_the_data_has_both_cases():
    assert find_matching_rows(
        "box", make_dataset(pd.DataFrame({"grade": ["a", "A"]})), where={"grade": "A"}
    ) == [1]


def test_a_fold_may_lack_a_category():
    assert find_matching_rows(
        "box", make_dataset().take(slice(5)), make_dataset().rows, where={"smoker": "former"}
    ) == [5]
    partial_data = attrs.evolve(make_dataset(), all_levels=False)
    with pytest.warns(UserWarning, match="no category 'pipe'"):
        assert find_matching_rows(
            "box", partial_data, make_new_rows(smoker=["pipe", *["cigar"] * 5]), where={"smoker": "pipe"}
        ) == [0]
    with pytest.raises(LusiError, match="Did you mean 'former'"):
        find_matching_rows("box", partial_data, where={"smoker": "fromer"})


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"glucos": [1, 2]}, "Did you mean 'glucose'"),
        ({"smoker": "pipe"}, "Choose from: former, no, yes"),
        ({"smoker": [1, inf]}, "no order"),
        ({"smoker": {"above": "no"}}, "no order"),
        ({"age": "old"}, "is numeric"),
        ({"age": [60, 20]}, r"\[low, high\]"),
        ({"age": []}, "empty"),
        ({"age": {}}, "empty"),
        ({"seen": [2023, 2024]}, "contains dates"),
        ({"seen": "last week"}, "contains dates"),
    ],
)
def test_an_invalid_condition_names_its_cause(where, message):
    with pytest.raises(LusiError, match=message):
        compute_columns("box", where=where)


def test_ball():
    assert find_matching_rows("ball", centre={"age": 50}, radius=10) == [2, 3, 4]
    assert find_matching_rows("ball", centre={"age": 50, "glucose": 140}, radius=23) == [1, 4, 5]
    assert find_matching_rows(
        "ball", centre={"age": 50, "glucose": 140}, scales={"glucose": 100}, radius=11
    ) == [2, 4]
    with pytest.raises(LusiError, match="is a category"):
        find_matching_rows("ball", centre={"smoker": 1}, radius=1)


def test_groups():
    assert compute_columns("groups", columns=["age", "smoker"], bins=3) == {
        "age ≤ 30": [1, 1, 0, 0, 0, 0],
        "30 < age ≤ 50": [0, 0, 1, 1, 0, 0],
        "age > 50": [0, 0, 0, 0, 1, 1],
        "smoker is missing": [0, 0, 0, 0, 1, 0],
        "smoker = former": [0, 0, 0, 0, 0, 1],
        "smoker = no": [0, 1, 0, 0, 0, 0],
        "smoker = yes": [1, 0, 1, 1, 0, 0],
    }
    assert "seen ≤ 2024-01-31T18:00" in compute_columns("groups", columns=["seen"], bins=2)


def test_combinations_of_columns():
    crossed = compute_columns("groups", columns=["age", "smoker"], bins=2, cross=True, min_rows=2)
    assert crossed == {"age ≤ 40 and smoker = yes": [1, 0, 1, 0, 0, 0]}
    assert np.sum(list(compute_columns("groups", cross=2).values()), axis=0).tolist() == [6] * 6
    assert compute_columns("groups", min_rows=99) == {}


def test_a_rare_flag_is_a_group():
    actual = compute_columns("groups", make_dataset(np.c_[np.arange(40) == 3, np.ones(40)]))
    assert {name: sum(values) for name, values in actual.items()} == {
        "x0 ≤ 0": 39,
        "x0 > 0": 1,
        "x1 is present": 40,
    }


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"use": "box", "where": {}}, "empty"),
        ({"use": "box", "where": {"age": {"abve": 3}}}, "above"),
        ({"use": "ball", "centre": {"age": inf}, "radius": 1}, "finite"),
        ({"use": "ball", "centre": {"age": 1}, "radius": 1, "scales": {"age": 0}}, "positive"),
        ({"use": "moments", "order": 3}, "at most 2"),
        ({"use": "moments", "columns": []}, "empty"),
        ({"use": "groups", "cross": -1}, "number of columns"),
    ],
)
def test_invalid_parameters_are_rejected(parameters, message):
    with pytest.raises(ValidationError) as caught:
        compute_columns(**parameters)
    assert message in str(caught.value.errors)
