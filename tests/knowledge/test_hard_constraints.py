"""Bounds and monotonic constraints hold for every row, on top of a base model that violates them."""

import attrs
import numpy as np
import pytest
from informed import (
    COLUMNS,
    build_statements,
    fit_informed_model,
    generate_clinic_data,
    generate_patients,
    make_erratic_model,
    make_statement,
    make_true_rate_statements,
)

from lusi_engine import Column, LusiError, Rows
from lusi_engine.plugins.registry import get_installed_registry
from lusi_engine.storage import read_tree, write_tree
from lusi_plugins.knowledge.constraints import Region

EDGES = [-1e300, -1e6, 0, 20, 22, 24, 25, 30, 35, 40, 50, 60, 65, 70, 80, 500, 1e300]


def make_monotone(column, direction, of_class=None):
    return make_statement("monotone", column=column, direction=direction, of_class=of_class)


def make_rule(then, at_least, **where):
    return make_statement("rule", then=then, at_least=at_least, where=where)


CASES = {
    "rules alone": (
        4,
        [make_rule("ill", 0.6, age=[40, 60]), make_rule("gone", 0.3, region="west"), make_rule("well", 0.05)],
    ),
    "two classes": (
        2,
        [
            make_monotone("age", "up", "ill"),
            make_monotone("bmi", "down", "well"),
            make_rule("ill", 0.9, age=[60, 70], region="north"),
            make_rule("well", 0.8, age=[22, 30], bmi=[20, 24]),
            make_statement("rule", then="ill", at_most=0.95, where={"noise": {"below": 0}}),
            *make_true_rate_statements(generate_patients(500)),
        ],
    ),
    "one of many": (
        4,
        [
            make_monotone("age", "up", "ill"),
            make_rule("gone", 0.9, age=[30, 40]),
            make_rule("other", 0.9, age=[50, 60]),
            make_rule("ill", 0.7, age=[65, 70]),
        ],
    ),
    "several of many": (
        4,
        [
            make_monotone("age", "up", "ill"),
            make_monotone("age", "up", "gone"),
            make_monotone("age", "down", "well"),
            make_monotone("bmi", "down", "ill"),
            make_rule("other", 0.5, age=[40, 60]),
            make_rule("gone", 0.3, age=[50, 70], region="west"),
            make_rule("well", 0.15, bmi=[25, 30]),
        ],
    ),
    "every class": (
        3,
        [
            make_monotone("age", "up", "ill"),
            make_monotone("age", "down", "well"),
            make_monotone("bmi", "up", "gone"),
            make_rule("well", 0.6, age=[22, 30]),
        ],
    ),
    "every class, no rule": (
        3,
        [
            make_monotone("age", "up", "ill"),
            make_monotone("age", "up", "gone"),
            make_monotone("age", "down", "well"),
        ],
    ),
    "exact rates too": (
        2,
        [
            make_monotone("age", "up", "ill"),
            make_rule("ill", 0.7, age=[70, 75]),
            make_statement("rate", rates={"ill": 0.4}, exact=True),
            make_statement("rate", rates={"ill": 0.62}, where={"age": {"above": 60}}, exact=True),
        ],
    ),
    "values": (
        1,
        [
            make_monotone("age", "up"),
            make_monotone("bmi", "up"),
            make_statement("rule", at_least=55, where={"age": [60, 70], "region": "north"}),
            make_statement("rule", at_most=45, where={"age": [22, 30]}),
            make_statement("rule", at_least=30, at_most=70),
        ],
    ),
}


def make_extreme_rows(count=3000):
    """Return rows on and next to the rules' boundaries, with outliers, missing values and a new category."""
    rng, values = np.random.default_rng(5), generate_patients(count, 5).values
    edges = np.array(EDGES)
    extreme_values = np.concatenate(
        [edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf), [np.nan] * 4]
    )
    values[:, :3] = np.where(
        rng.random((count, 3)) < 0.5, rng.choice(extreme_values, (count, 3)), values[:, :3]
    )
    values[:, 3] = rng.choice([0, 1, 2, 3, np.nan], count)
    return Rows(values, (*COLUMNS[:3], Column("region", "category", ("west", "east", "north", "south"))))


def assert_constraints_hold(statements, data, predict):
    rows, classes = make_extreme_rows(), list(data.classes)
    predictions = predict(rows)
    if classes:
        assert predictions.min() >= 0
        np.testing.assert_allclose(predictions.sum(axis=1), 1, atol=1e-12)
    for statement in build_statements(statements):
        if statement.origin.use == "knowledge.rule":
            inside = Region.from_where(statement.where or {}, data).match_rows(rows)
            inside_predictions = predictions[inside, classes.index(statement.then) if classes else 0]
            assert len(inside_predictions) > 10
            assert statement.at_least is None or inside_predictions.min() >= statement.at_least
            assert statement.at_most is None or inside_predictions.max() <= statement.at_most + 1e-15
        if statement.origin.use == "knowledge.monotone":
            index, values = rows.get_column_index(statement.column), rows.values.copy()
            values[:, index] = np.roll(values[:, index], 1)
            column_signs = (values[:, index] > rows.values[:, index]) * 1 - (
                values[:, index] < rows.values[:, index]
            )
            changes = (predict(attrs.evolve(rows, values=values)) - predictions)[
                :, classes.index(statement.of_class) if classes else 0
            ]
            signed_changes = changes * column_signs * (1 if statement.direction == "up" else -1)
            assert signed_changes.min() >= -1e-12
            assert signed_changes.max() > 0.01


@pytest.mark.parametrize("name", CASES)
def test_constraints_hold_on_extreme_rows_after_saving_and_on_another_base_model(name, tmp_path):
    output_count, statements = CASES[name]
    data = generate_clinic_data(60, output_count, unlabelled=600)
    knowledge_fit, predict = fit_informed_model(statements, data, make_erratic_model(output_count))
    assert_constraints_hold(statements, data, predict)
    write_tree(tmp_path / "head.lusi", knowledge_fit.head, get_installed_registry())
    head = read_tree(tmp_path / "head.lusi", get_installed_registry())
    np.testing.assert_array_equal(
        head.predict_rows(make_extreme_rows(), make_erratic_model(output_count)), predict(make_extreme_rows())
    )
    assert_constraints_hold(
        statements,
        data,
        lambda rows: head.predict_rows(rows, lambda batch: make_erratic_model(output_count)(batch)[:, ::-1]),
    )
    for statement in statements:
        if statement.get("exact"):
            inside = Region.from_where(statement.get("where", {}), data).match_rows(data.unlabelled)
            assert predict(data.unlabelled)[inside, 0].mean() == pytest.approx(
                statement["rates"]["ill"], abs=1e-4
            )


def test_a_rule_changes_no_row_that_already_satisfies_it():
    rows, predict_base = generate_patients(300, 3), make_erratic_model(3)
    predictions = fit_informed_model(
        [make_rule("ill", 0.6, age=[40, 60])], generate_clinic_data(40, 3), predict_base
    )[1](rows)
    is_violated = (abs(rows["age"] - 50) <= 10) & (predict_base(rows)[:, 0] < 0.6)
    np.testing.assert_array_equal(predictions[~is_violated], predict_base(rows)[~is_violated])
    np.testing.assert_allclose(predictions[is_violated, 0], 0.6)
    np.testing.assert_allclose(
        predictions[:, 1] / predictions[:, 2], predict_base(rows)[:, 1] / predict_base(rows)[:, 2], rtol=1e-6
    )


def test_a_prediction_does_not_depend_on_its_batch():
    output_count, statements = CASES["several of many"]
    predict, rows = (
        fit_informed_model(
            statements, generate_clinic_data(40, output_count), make_erratic_model(output_count)
        )[1],
        make_extreme_rows(50),
    )
    np.testing.assert_allclose(predict(rows.take(slice(7, 8))), predict(rows)[7:8], atol=1e-12)
    assert predict(rows.take(slice(0))).shape == (0, output_count)


@pytest.mark.parametrize(
    ("output_count", "statements"),
    [
        (2, [make_rule("ill", 0.7, age=[40, 60]), make_rule("well", 0.7, region="north")]),
        (
            3,
            [
                make_rule("ill", 0.4, age=[40, 60]),
                make_rule("well", 0.4, region="north"),
                make_rule("gone", 0.4, bmi=[0, 30]),
            ],
        ),
        (
            2,
            [
                make_rule("ill", 0.7, age=[30, 40]),
                make_rule("well", 0.7, age=[60, 70]),
                make_monotone("age", "up", "ill"),
            ],
        ),
        (2, [make_monotone("age", "up", "ill"), make_monotone("age", "up", "well")]),
        (3, [make_monotone("age", "up", "ill"), make_monotone("age", "down", "ill")]),
        (
            2,
            [
                make_statement("rate", rates={"ill": 0.1}, where={"age": [40, 60]}),
                make_rule("ill", 0.7, age=[30, 70]),
            ],
        ),
        (
            3,
            [
                make_statement("rate", rates={"well": 0.6}, where={"age": [40, 60]}),
                make_rule("ill", 0.7, age=[30, 70]),
            ],
        ),
        (
            1,
            [
                make_statement("rule", at_least=60, where={"age": [30, 40]}),
                make_statement("rule", at_most=50, where={"age": [60, 70]}),
                make_monotone("age", "up"),
            ],
        ),
        (1, [make_statement("mean", mean=70), make_statement("rule", at_most=60)]),
    ],
)
def test_a_contradiction_names_its_statements(output_count, statements):
    with pytest.raises(LusiError, match="contradict") as caught:
        fit_informed_model(statements, generate_clinic_data(60, output_count))
    for number in range(len(statements)):
        assert f" at {number}" in str(caught.value)


def test_adjacent_rules_do_not_contradict():
    statements = [
        make_rule("ill", 0.9, age={"above": 50}),
        make_rule("well", 0.9, age={"at_most": 50}),
        make_monotone("age", "up", "ill"),
    ]
    data = generate_clinic_data(60)
    assert_constraints_hold(statements, data, fit_informed_model(statements, data)[1])


def test_diagnostics_report_the_effect_of_hard_constraints_and_label_disagreement():
    statements = [
        make_rule("ill", 0.9, age=[20, 35], region="west"),
        make_monotone("bmi", "down", "ill"),
        make_monotone("age", "up", "ill"),
    ]
    bound, wrong, correct = fit_informed_model(statements, generate_clinic_data(300), make_erratic_model(2))[
        0
    ].diagnostics
    assert bound.before < 0.1 and bound.after >= 0.9 and bound.labelled < 0.3
    assert [diagnostic.disagrees for diagnostic in (bound, wrong, correct)] == [True, True, False]
    assert correct.before > 0.2 and correct.after == 0 and bound.trust == wrong.trust == 1
