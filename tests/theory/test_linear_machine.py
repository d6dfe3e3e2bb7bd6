import attrs
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.linear_model import LogisticRegression

from lusi_engine import Dataset, Rows
from lusi_engine.parsing.frames import parse_frame
from lusi_engine.plugins.registry import get_installed_registry
from lusi_engine.solving.samples import merge_equal_rows
from lusi_engine.storage import read_model, save_model
from lusi_engine.training import train
from lusi_plugins.linear.machine import InequalitySystem, LinearMachine, RelaxationSearch
from lusi_plugins.transforms.encoding import Encode
from lusi_plugins.transforms.scaling import Scale

LECTURE_WEIGHTS, LECTURE_INTERCEPTS = np.array([[2.0, -1], [1, -3], [1, -2]]), np.array([4.0, -2, 1])


def predict_indices(model, rows):
    return model.probabilities(rows).argmax(axis=1)


def count_errors(model, data):
    return int((predict_indices(model, data.rows) != data.labels).sum())


def make_noisy_data(rows=400, classes=3, seed=0):
    generator = np.random.default_rng(seed)
    values = generator.normal(size=(rows, 5))
    scores = values @ generator.normal(size=(5, classes)) + generator.normal(size=(rows, classes))
    return Dataset.of(Rows(values), scores.argmax(axis=1))


def make_lecture_data(count, seed):
    points = np.random.default_rng(seed).uniform(-10, 6, (count, 2))
    return Dataset.of(Rows(points), (points @ LECTURE_WEIGHTS.T + LECTURE_INTERCEPTS).argmax(axis=1) + 1)


def test_the_lectures_example():
    data, new = make_lecture_data(600, 0), make_lecture_data(5000, 1)
    model = train(LinearMachine(), data)
    assert (count_errors(model, data), model.fitted.details()["stopped"]) == (0, "all blocks hold")
    x1, x2 = new.rows.values.T
    regions = np.where((6 + x1 + 2 * x2 > 0) & (3 + x1 + x2 > 0), 1, np.where(x2 < -3, 2, 3))
    assert np.mean(model.classes[predict_indices(model, new.rows)] == regions) > 0.99


def test_steps_equal_those_of_the_explicit_system():
    data = make_noisy_data(40)
    points = np.column_stack([data.rows.values, np.ones(40)])
    unit = np.eye(3)
    system = np.array(
        [
            np.outer(unit[y] - unit[j], x).ravel()
            for x, y in zip(points, data.labels, strict=True)
            for j in range(3)
            if j != y
        ]
    )
    system /= np.linalg.norm(system, axis=1, keepdims=True)
    weights, visited, counts = np.zeros(18), [], []
    for _ in range(12):
        violations = np.maximum(1 - system @ weights, 0)
        delta = system[violations > 0].sum(axis=0)
        weights = weights + violations.sum() / (delta @ delta) * delta
        visited.append(weights)
        counts.append((system @ weights > 0).reshape(40, 2).all(axis=1).sum())

    search = RelaxationSearch(
        InequalitySystem.from_points(points.T.copy(), data.labels, np.ones(40)),
        np.zeros((3, 6)),
        12,
        False,
        None,
    )
    assert search.run_rounds(1, 100, 100) == "iteration limit"
    assert [satisfied for _, satisfied in search.history] == counts
    np.testing.assert_allclose(search.best_weights.ravel(), visited[np.argmax(counts)])


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer])
def test_separable_tables_end_with_no_errors(load):
    values, labels = load(return_X_y=True)
    data = Dataset.of(Rows(values), labels)
    assert count_errors(train(LinearMachine(), data), data) == 0


@pytest.mark.parametrize(
    ("rows", "columns", "classes"), [(500, 1, 2), (2000, 2, 3), (1500, 20, 10), (20, 100, 4), (300, 150, 2)]
)
@pytest.mark.parametrize("skewed", [False, True])
def test_separable_rows_without_a_margin_end_with_no_errors(rows, columns, classes, skewed):
    generator = np.random.default_rng(rows)
    values = generator.normal(size=(rows, columns))
    values = np.exp(2 * values) if skewed else values
    labels = ((values - np.median(values, axis=0)) @ generator.normal(size=(columns, classes))).argmax(axis=1)
    data = Dataset.of(Rows(values), labels)
    assert count_errors(train(LinearMachine(), data), data) == 0


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_the_unit_of_a_column_does_not_matter(unit):
    data = make_lecture_data(200, 0)
    data = attrs.evolve(data, rows=Rows(data.rows.values * [unit, 1]))
    assert count_errors(train(LinearMachine(), data), data) == 0


def test_the_best_weights_are_returned_on_early_stopping():
    data = make_noisy_data()
    model = train(LinearMachine(rounds=1, stretch=False, patience=7), data)
    details = model.fitted.details()
    counts = [step["satisfied"] for step in details["history"]]
    assert details["stopped"] == "stalled"
    assert len(counts) == np.argmax(counts) + 1 + 7
    assert details["blocks"] - count_errors(model, data) == max(counts) == details["history"][-1]["best"]


@pytest.mark.parametrize("classes", [2, 4])
def test_fewer_training_errors_than_logistic_regression(classes):
    data = make_noisy_data(classes=classes)
    logistic = LogisticRegression(alpha=1e-6).fit(data.rows.values, data.labels)
    logistic_errors = (logistic.predict(data.rows.values) != data.labels).sum()
    assert count_errors(train(LinearMachine(), data), data) <= 0.95 * logistic_errors


@pytest.mark.parametrize("transforms", [None, (), (Encode(), Scale(), Scale(together=True))])
def test_weights_are_in_the_users_units(transforms):
    data = make_noisy_data()
    values = data.rows.values * [1e-3, 1, 1e4, 1, 1] + [0, 1.7e9, 0, 500, 0]
    data = attrs.evolve(data, rows=Rows(values))
    model = train(LinearMachine(transforms=transforms), data)
    details = model.fitted.details()
    assert details["features"] == data.rows.names
    scores = values @ np.transpose(details["weights"]) + details["intercepts"]
    np.testing.assert_array_equal(scores.argmax(axis=1), predict_indices(model, data.rows))
    assert count_errors(model, data) < 0.35 * len(data)


def test_categories_and_missing_values_get_named_weights():
    frame = pd.DataFrame({"colour": ["red", "blue"] * 10, "size": [np.nan, *range(19)]})
    data = Dataset.of(parse_frame(frame), frame["colour"].to_numpy(str))
    model = train(LinearMachine(), data)
    assert {"colour = red", "size"} <= set(model.fitted.details()["features"])
    assert count_errors(model, data) == 0


def test_weights_equal_duplicates_and_row_order_is_irrelevant():
    data, generator = make_noisy_data(), np.random.default_rng(1)
    weights = generator.integers(0, 4, len(data))
    copies = data.take(generator.permutation(np.repeat(np.arange(len(data)), weights)))
    weighted = train(LinearMachine(), attrs.evolve(data, weights=weights.astype(float)))
    np.testing.assert_array_equal(
        weighted.probabilities(data.rows), train(LinearMachine(), copies).probabilities(data.rows)
    )


def test_merging_keeps_every_distinct_row_and_label():
    values = np.random.default_rng(0).choice([0.0, -0.0, 1.0, 2.0, np.nan], (3000, 4))
    data = Dataset.of(Rows(values), np.arange(3000) % 3)
    merged, _ = merge_equal_rows(data)
    expected = np.unique(
        np.column_stack([np.nan_to_num(values, nan=9), data.labels]), axis=0, return_counts=True
    )
    actual = np.column_stack([np.nan_to_num(merged.rows.values, nan=9), merged.labels])
    order = np.lexsort(actual.T[::-1])
    np.testing.assert_array_equal(actual[order], expected[0])
    np.testing.assert_array_equal(merged.weights[order], expected[1])


def test_constant_columns_give_the_class_priors():
    data = Dataset.of(Rows(np.ones((40, 2))), np.arange(40) < 10)
    assert train(LinearMachine(), data).probabilities(data.rows)[0, 1] == pytest.approx(0.25, abs=0.02)


def test_exclusive_or_whose_first_step_is_zero_gets_three_of_four():
    data = Dataset.of(Rows(np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])), np.array([0, 1, 1, 0]))
    assert count_errors(train(LinearMachine(), data), data) == 1


def test_it_is_the_registered_default_and_can_be_saved(tmp_path):
    registry, data = get_installed_registry(), make_noisy_data()
    model = train(registry.load_class(registry.get_default("linear_machine"))(), data)
    save_model(model, tmp_path / "machine.lusi", registry)
    loaded = read_model(tmp_path / "machine.lusi")
    np.testing.assert_array_equal(loaded.probabilities(data.rows), model.probabilities(data.rows))
    assert loaded.fitted.details() == model.fitted.details()


def test_rows_of_negligible_weight_do_not_move_the_rule():
    data = make_noisy_data()
    model = train(LinearMachine(), attrs.evolve(data, weights=np.where(data.labels == 0, 1e3, 1e-4)))
    assert np.mean(predict_indices(model, data.rows) == 0) > 0.95
