"""A fit whose statements and unlabelled rows describe another population than its labelled rows."""

import attrs
import numpy as np
import pytest
from informed import (
    compute_risk,
    compute_true_outputs,
    fit_informed_model,
    generate_clinic_data,
    generate_patients,
    make_statement,
    make_true_rate_statements,
)
from scipy.special import expit

GROUPS = [statement["where"] for statement in make_true_rate_statements(generate_patients(100))]


def compute_target_rates(rows, intercept, south_offset=0.0):
    return expit(compute_risk(rows) + intercept + south_offset * (rows["region"] == "south"))


def make_table(rows, rates, sample_size):
    """Return the mean of `rates` by region and by age, as if from `sample_size` people in each group."""
    masks = [rows["region"] == name for name in ("north", "south", "west")]
    masks += [(low <= rows["age"]) & (rows["age"] < low + 15) for low in (20, 35, 50, 65)]
    return [
        make_statement("rate", where=where, rates={"ill": rates[mask].mean()}, rows=sample_size)
        for where, mask in zip(GROUPS, masks, strict=True)
    ]


def is_adapted(knowledge_fit):
    return any("another population" in note for note in knowledge_fit.notes)


@pytest.mark.parametrize("sample_size", [100, 1000])
@pytest.mark.parametrize("south_offset", [0.0, 2.0])
def test_a_table_with_other_rates_is_followed_whatever_its_size(sample_size, south_offset):
    data = generate_clinic_data(600, unlabelled=1000)
    expected = compute_target_rates(data.unlabelled, -2.2, south_offset)
    table = make_table(data.unlabelled, expected, sample_size)
    _, predict = fit_informed_model(table, data, compute_true_outputs)
    assert np.abs(predict(data.unlabelled)[:, 0] - expected).mean() < 0.045


def test_other_features_show_that_a_contradicted_table_is_of_another_population():
    data = generate_clinic_data(300, unlabelled=1000)
    rows = attrs.evolve(data.unlabelled, values=data.unlabelled.values + np.array([0, 0, 1, 0]))
    expected = compute_target_rates(rows, -0.9, 2.7)  # The overall rate is about unchanged.
    knowledge_fit, predict = fit_informed_model(
        make_table(rows, expected, 400), attrs.evolve(data, unlabelled=rows), compute_true_outputs
    )
    assert is_adapted(knowledge_fit)
    assert min(diagnostic.trust for diagnostic in knowledge_fit.diagnostics) == 1
    assert np.abs(predict(rows)[:, 0] - expected).mean() < 0.05


def test_a_table_with_swapped_classes_is_not_taken_for_another_population():
    data = generate_clinic_data(300, unlabelled=1000)
    table = make_table(data.unlabelled, 1 - compute_target_rates(data.unlabelled, -1.5), 400)
    assert not is_adapted(fit_informed_model(table, data, compute_true_outputs)[0])


def test_a_sample_of_the_same_population_is_not_adapted():
    table = make_true_rate_statements(generate_patients(3000, 4), True)
    for seed in range(4):
        data = generate_clinic_data(250, seed=seed, unlabelled=300)
        assert not is_adapted(fit_informed_model(table, data, compute_true_outputs)[0])


def test_a_shifted_regression_keeps_the_residuals_of_its_labelled_rows():
    data = generate_clinic_data(100, 1, unlabelled=500)
    mean = compute_true_outputs(data.unlabelled, 1).mean() + 20
    knowledge_fit, predict = fit_informed_model(
        [make_statement("mean", mean=mean)], data, lambda rows: compute_true_outputs(rows, 1)
    )
    assert predict(data.unlabelled).mean() == pytest.approx(mean, abs=0.3)
    assert abs(np.mean(data.labels - knowledge_fit.held_out_predictions[:, 0])) < 1
