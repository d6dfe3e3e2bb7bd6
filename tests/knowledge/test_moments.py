"""Moment constraints: what they teach the model, how they are weighted, and which are rejected."""

import attrs
import numpy as np
import pytest
from informed import (
    COLUMNS,
    build_statements,
    compute_risk,
    compute_true_outputs,
    compute_true_rmse,
    fit_informed_model,
    generate_clinic_data,
    generate_patients,
    make_constant_model,
    make_statement,
    make_true_rate_statements,
)

from lusi_engine import Column, Dataset, LusiError, Rows
from lusi_plugins.knowledge.fitting import fit_knowledge
from lusi_plugins.knowledge.posterior import PosteriorObjective


def compute_error_ratio(statements, data, output_count=2):
    """Return the RMSE from the truth with `statements`, divided by that with only the overall rate."""
    overall = compute_true_outputs(generate_patients(5000, 7), output_count)[:, 0].mean()
    control = (
        make_statement("mean", mean=overall)
        if output_count == 1
        else make_statement("rate", rates={"ill": overall})
    )
    return compute_true_rmse(fit_informed_model(statements, data)[1], output_count) / compute_true_rmse(
        fit_informed_model([control], data)[1], output_count
    )


@pytest.mark.parametrize(("unlabelled", "sampled"), [(1000, False), (1000, True), (0, True)])
def test_group_rates_reduce_error_with_few_labels(unlabelled, sampled):
    data = generate_clinic_data(30, unlabelled=unlabelled)
    assert (
        compute_error_ratio(
            make_true_rate_statements(generate_patients(1500, 4) if sampled else data.unlabelled, sampled),
            data,
        )
        < 0.85
    )


def test_class_means_reduce_error():
    data = generate_clinic_data(30, unlabelled=1000)
    rows, probabilities = data.unlabelled, compute_true_outputs(data.unlabelled)
    means = [
        make_statement(
            "means",
            of_class=name,
            means={
                column: np.average(rows[column], weights=class_probabilities) for column in ("age", "bmi")
            },
        )
        for name, class_probabilities in zip(data.classes, probabilities.T, strict=True)
    ]
    statements = [*means, make_statement("rate", rates={"ill": probabilities[:, 0].mean()})]
    assert compute_error_ratio(statements, data) < 0.7
    for diagnostic in fit_informed_model(statements, data)[0].diagnostics[:4]:
        assert abs(diagnostic.after - diagnostic.stated) < 0.2 * abs(diagnostic.before - diagnostic.stated)


@pytest.mark.parametrize("output_count", [2, 3])
def test_exact_statements_of_every_form_hold_together(output_count):
    data = generate_clinic_data(40, output_count, unlabelled=500)
    statements = [
        make_statement("rate", rates={"ill": 0.3}, where={"region": "south"}, exact=True),
        make_statement("means", of_class="well", means={"bmi": 26}, exact=True),
        make_statement(
            "invariant",
            predicate={"use": "predicate.column", "name": "noise"},
            of_class="ill",
            value=0.05,
            exact=True,
        ),
        make_statement("total", of_class="well", total=120, where={"age": [20, 50]}, exact=True),
    ]
    knowledge_fit, predict = fit_informed_model(statements, data)
    rows, probabilities = data.unlabelled, predict(data.unlabelled)
    measured = [
        probabilities[rows["region"] == "south", 0].mean(),
        np.average(rows["bmi"], weights=probabilities[:, 1]),
        np.mean(rows["noise"] * probabilities[:, 0]),
        probabilities[rows["age"] <= 50, 1].sum(),
    ]
    np.testing.assert_allclose(measured, [0.3, 26, 0.05, 120], rtol=1e-4)
    np.testing.assert_allclose([diagnostic.after for diagnostic in knowledge_fit.diagnostics], measured)


def test_rounded_exact_margins_give_moderate_predictions_for_new_groups():
    data = generate_clinic_data(40, unlabelled=500)
    statements = [
        statement | {"exact": True, "rates": {"ill": round(statement["rates"]["ill"], 2)}}
        for statement in make_true_rate_statements(data.unlabelled)
    ]
    ungrouped_row = Rows(np.array([[50, 27, 0, np.nan]]), COLUMNS)
    assert 0.05 < fit_informed_model(statements, data)[1](ungrouped_row)[0, 0] < 0.8


@pytest.mark.parametrize("unlabelled", [0, 2000])
@pytest.mark.parametrize("by_region", [False, True])
def test_the_rates_of_a_population_correct_a_balanced_sample(unlabelled, by_region):
    full_data = generate_clinic_data(4000, unlabelled=unlabelled)
    data = full_data.take(
        np.append(np.flatnonzero(full_data.labels == 0)[:300], np.flatnonzero(full_data.labels == 1)[:100])
    )
    overall = compute_true_outputs(full_data.rows)[:, 0].mean()

    def predict_base(rows):
        odds = compute_true_outputs(rows) * [0.75 / overall, 0.25 / (1 - overall)]
        return odds / odds.sum(axis=1, keepdims=True)

    statements = (
        make_true_rate_statements(full_data.rows, True)[:3]
        if by_region
        else [make_statement("rate", rates={"ill": overall})]
    )
    knowledge_fit, predict = fit_informed_model(statements, data, predict_base)
    assert compute_true_rmse(predict) < 0.25 * compute_true_rmse(predict_base)
    assert np.average(data.labels == 0, weights=knowledge_fit.weights) == pytest.approx(overall, abs=0.03)
    assert any("case-control" in note for note in knowledge_fit.notes)


def test_a_sample_chosen_by_its_columns_is_not_shifted():
    full_data = generate_clinic_data(1200, unlabelled=2000)
    data = full_data.take(np.random.default_rng(0).random(1200) < (full_data.rows["age"] / 80) ** 3)
    statement = make_statement("rate", rates={"ill": compute_true_outputs(full_data.unlabelled)[:, 0].mean()})
    assert compute_true_rmse(fit_informed_model([statement], data, compute_true_outputs)[1]) < 0.06


def test_only_a_rejected_statement_is_downweighted():
    data = generate_clinic_data(200, unlabelled=1000)
    statements = make_true_rate_statements(generate_patients(1500, 4), True)
    wrong = make_statement("rate", rates={"ill": 0.95}, where={"bmi": {"below": 25}}, rows=500)
    knowledge_fit, predict = fit_informed_model([*statements, wrong], data)
    *others, last = knowledge_fit.diagnostics
    assert last.disagrees and last.trust < 0.05 and last.after < 0.4
    assert (
        not any(diagnostic.disagrees for diagnostic in others)
        and min(diagnostic.trust for diagnostic in others) > 0.8
    )
    assert compute_true_rmse(predict) < 1.2 * compute_true_rmse(fit_informed_model(statements, data)[1])
    assert "outside information" in knowledge_fit.notes[0] and "bmi < 25" in knowledge_fit.notes[-1]


def test_true_statements_are_seldom_rejected_with_triplicated_rows():
    statements, rejection_count = make_true_rate_statements(generate_patients(3000, 4), True), 0
    for seed in range(10):
        data = generate_clinic_data(80, seed=seed).take(np.tile(np.arange(80), 3))
        rejection_count += any(
            diagnostic.disagrees for diagnostic in fit_informed_model(statements, data)[0].diagnostics
        )
    assert rejection_count <= 1


def test_two_samples_of_one_group_are_weighted_by_size():
    surveys = [
        make_statement("rate", rates={"ill": rate}, where={"region": "west"}, rows=rows)
        for rate, rows in ((0.25, 900), (0.4, 100))
    ]
    assert (
        0.25
        < fit_informed_model(surveys, generate_clinic_data(20, unlabelled=1000))[0].diagnostics[0].after
        < 0.31
    )


@pytest.mark.parametrize("grouped", [False, True])
def test_held_out_predictions_are_not_optimistic_on_noise_labels(grouped):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), 4 if grouped else 1)
    values = rng.normal(size=(60, 30))[groups] + rng.normal(0, 0.05, (len(groups), 30))
    data = Dataset(
        Rows(values), (np.arange(60) % 2)[groups], np.array(["a", "b"]), groups=groups if grouped else None
    )
    knowledge_fit, predict = fit_informed_model(
        [make_statement("rate", rates={"a": 0.5}, where={"x0": [0, 9]})], data
    )
    in_sample, held_out = (
        probabilities[np.arange(len(data)), data.labels]
        for probabilities in (predict(data.rows), knowledge_fit.held_out_predictions)
    )
    assert np.log(in_sample).mean() > np.log(0.5) + 0.01 and np.log(held_out).mean() < np.log(0.5)


def test_the_leave_one_group_out_step_equals_a_refit_of_a_linear_model(monkeypatch):
    calls, original = [], PosteriorObjective.estimate_held_out_scores
    monkeypatch.setattr(
        PosteriorObjective,
        "estimate_held_out_scores",
        lambda *arguments: calls.append(arguments) or original(*arguments),
    )
    data = attrs.evolve(generate_clinic_data(40, 1, unlabelled=200), groups=np.arange(40).clip(max=36) // 2)
    fit_informed_model([make_statement("mean", mean=52, where={"region": "north"}, rows=50)], data)
    objective, coefficients, covariance_factors = calls[0]
    design, labelled = objective.labelled_design.build_matrix(0), objective.labelled
    targets = objective.equations.link.to_outputs(labelled.targets)[:, 0] - objective.labelled_design.offset
    precision, actual = (
        np.linalg.inv(covariance_factors[0] @ covariance_factors[0].T),
        original(*calls[0])[:, 0],
    )
    for group_mask in (labelled.groups == group for group in np.unique(labelled.groups)):
        weighted = design[group_mask].T * labelled.weights[group_mask]
        refit = np.linalg.solve(
            precision - weighted @ design[group_mask],
            precision @ coefficients[:, 0] - weighted @ targets[group_mask],
        )
        np.testing.assert_allclose(
            actual[group_mask], design[group_mask] @ refit + objective.labelled_design.offset, atol=1e-6
        )


def test_weights_equal_duplicates_and_missing_held_out_predictions_stay_missing():
    data, statements = (
        generate_clinic_data(60, unlabelled=300),
        make_true_rate_statements(generate_patients(900, 4), True),
    )
    counts, rows, predict_base = (
        1 + np.arange(60) % 3,
        generate_patients(20, 8),
        make_constant_model(generate_clinic_data(60)),
    )
    weighted = fit_informed_model(statements, attrs.evolve(data, weights=counts * 1.0), predict_base)[1](rows)
    repeated = fit_informed_model(
        statements, data.take(np.repeat(np.arange(60), counts)[::-1]), predict_base
    )[1](rows)
    np.testing.assert_allclose(weighted, repeated, atol=1e-7)
    for missing in (np.arange(60) < 25, np.ones(60, bool)):
        held_out_predictions = np.where(missing[:, None], np.nan, predict_base(data.rows))
        np.testing.assert_array_equal(
            np.isnan(
                fit_knowledge(
                    build_statements(statements), data, predict_base, held_out_predictions
                ).held_out_predictions[:, 0]
            ),
            missing,
        )


@pytest.mark.parametrize("scale", ["probability", "points", "value"])
def test_an_earlier_score_is_a_starting_point(scale):
    output_count = 1 if scale == "value" else 2

    def add_score_column(rows):
        score = (
            600 + 50 * compute_risk(rows)
            if scale == "points"
            else compute_true_outputs(rows, output_count)[:, 0]
        )
        noise = np.random.default_rng(len(rows)).normal(size=(len(rows), 20))
        columns = (*COLUMNS, Column("old"), *(Column(f"n{index}") for index in range(20)))
        return Rows(np.column_stack([rows.values, score, noise]), columns)

    data = generate_clinic_data(15, output_count, seed=1)
    data = attrs.evolve(data, rows=add_score_column(data.rows))
    predict = fit_informed_model(
        [make_statement("score", column="old", of_class=None if output_count == 1 else "ill")], data
    )[1]
    assert compute_true_rmse(
        lambda rows: predict(add_score_column(rows)), output_count
    ) < 0.55 * compute_true_rmse(make_constant_model(data), output_count)


def test_group_means_and_totals_reduce_regression_error():
    data = generate_clinic_data(8, 1, unlabelled=1000)
    rows, values = data.unlabelled, compute_true_outputs(data.unlabelled, 1)[:, 0]
    means = [
        make_statement("mean", where={"region": name}, mean=values[rows["region"] == name].mean())
        for name in ("north", "south")
    ]
    totals = [
        make_statement("total", where={name: [low, 99]}, total=values[rows[name] >= low].sum())
        for name, low in (("age", 50), ("bmi", 27))
    ]
    assert compute_error_ratio([*means, *totals, make_statement("mean", mean=values.mean())], data, 1) < 0.6


def test_a_skewed_target_is_corrected_multiplicatively_and_stays_positive():
    data = generate_clinic_data(60, 1, unlabelled=500)
    data = attrs.evolve(data, labels=np.exp((data.labels - 50) / 10))
    knowledge_fit, predict = fit_informed_model(
        [make_statement("mean", where={"region": "west"}, mean=0.05, exact=True)], data
    )
    assert (
        knowledge_fit.diagnostics[0].after == pytest.approx(0.05, rel=1e-3)
        and predict(generate_patients(500, 3)).min() > 0
    )


NORTH = {"region": "north"}


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (
            [make_statement("rate", rates={"ill": 0.2}, where={"regoin": "north"})],
            "no column 'regoin'. Did you mean 'region'",
        ),
        ([make_statement("rate", rates={"ill": 0.2}, where={"region": "mars"})], "no category 'mars'"),
        (
            [make_statement("rate", rates={"ill": 0.2}, where={"age": [200, 300]}, rows=50)],
            "no unlabelled row has age ≥ 200",
        ),
        ([make_statement("rate", rates={"sick": 0.2})], "no class 'sick'"),
        ([make_statement("rate", rates={"ill": 0.2, "well": 0.6})], "add up to 0.8"),
        ([make_statement("rate", rates={"ill": 12})], "between 0 and 1"),
        ([make_statement("rate", rates={})], "declares no value"),
        ([make_statement("means", of_class="ill", means={"age": 900})], "Check its units"),
        ([make_statement("means", of_class="ill", means={"region": 1})], "needs a numeric column"),
        ([make_statement("mean", mean=3)], "has classes"),
        (
            [make_statement("monotone", column="region", of_class="ill", direction="up")],
            "needs a numeric column",
        ),
        ([make_statement("rule", then="ill", at_least=95)], "between 0 and 1"),
        ([make_statement("rule", then="ill")], "Set `at_least`"),
        (
            [make_statement("invariant", predicate={"use": "predicate.moments"}, of_class="ill", value=1)],
            "as a table",
        ),
        (
            [make_statement("rate", rates={"ill": rate}, where=NORTH) for rate in (0.2, 0.3)],
            "contradict.* at 0; .* at 1",
        ),
        (
            [
                make_statement("rate", rates={"ill": 0.9}),
                *(
                    make_statement("rate", rates={"ill": 0.1}, where={"age": span})
                    for span in ([0, 50], [50, 99])
                ),
            ],
            "contradict.* at 0; .* at 1; .* at 2",
        ),
        (
            [
                make_statement("rate", rates={"ill": 0.3}, exact=True),
                make_statement("rate", rates={"ill": 0.95}, where={"age": [0, 44]}, exact=True),
            ],
            "cannot be enforced exactly|contradict",
        ),
    ],
)
def test_the_error_names_an_invalid_statement(statements, message):
    with pytest.raises(LusiError, match=message) as caught:
        fit_informed_model(statements, generate_clinic_data(40, unlabelled=400))
    assert f"{statements[0]['use']} at 0" in str(caught.value)


def test_a_table_group_that_matches_no_row_is_reported_as_unused():
    rare = make_statement("rate", rates={"ill": 0.9}, where={"bmi": {"above": 45}}, rows=8)
    knowledge_fit = fit_informed_model(
        [*make_true_rate_statements(generate_patients(900, 4), True), rare], generate_clinic_data(40)
    )[0]
    assert (knowledge_fit.diagnostics[-1].after, knowledge_fit.diagnostics[-1].trust) == (None, 0)
    assert "bmi > 45" in knowledge_fit.notes[-1]


@pytest.mark.parametrize(
    ("statement", "hint"),
    [
        (make_statement("rate", rates={"ill": 0.2}, where={"ward_id": 3}), "identifier"),
        (
            make_statement(
                "invariant",
                predicate={"use": "predicate.box", "where": {"ward_id": 3}},
                of_class="ill",
                value=0.1,
            ),
            "identifier",
        ),
        (make_statement("rate", rates={"sick": 0.2}), "label at least one row"),
        (
            make_statement("counts", table=[["region", "ill", "sick"], ["north", "3", "4"]]),
            "label at least one row",
        ),
        (make_statement("rate", rates={"ill": 0.2}, where={"height": 3}), None),
        (make_statement("rate", rates={"ill": 0.2}, where={"age": "no class"}), None),
    ],
)
def test_the_hint_depends_on_the_type_of_the_error(statement, hint):
    with pytest.raises(LusiError) as caught:
        fit_informed_model([statement], generate_clinic_data(40))
    hints = [text for text in ("identifier", "label at least one row") if text in str(caught.value)]
    assert hints == ([hint] if hint else [])
