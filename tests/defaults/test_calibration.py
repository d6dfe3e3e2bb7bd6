import attrs
import numpy as np
import pytest
from scipy.special import softmax

from lusi_engine.kinds import HeldOut
from lusi_plugins.calibrations.calibrators import (
    Clip,
    Softmax,
    SoftmaxLikelihood,
    SoftmaxParameters,
    fit_ensemble_weights,
)


def make_held_out(rows=3000, classes=3, slope=5.0, groups=0):
    """Return estimates with labels drawn from their softmax, and those true probabilities."""
    random = np.random.default_rng(0)
    estimates = random.dirichlet(np.ones(classes), rows)
    true_probabilities = softmax(slope * estimates, axis=1)
    labels = (random.random((rows, 1)) > true_probabilities.cumsum(axis=1)).sum(axis=1)
    group_indicators = (random.random((rows, groups)) < 0.2).astype(float)
    return HeldOut(estimates, labels, np.ones(rows), group_indicators), true_probabilities


def calibrate_estimates(held_out):
    return Softmax().fit(held_out).probabilities(held_out.estimates, held_out.groups)


@pytest.mark.parametrize("classes", [2, 4])
def test_softmax_recovers_the_true_probabilities(classes):
    held_out, true_probabilities = make_held_out(classes=classes)
    assert np.abs(calibrate_estimates(held_out) - true_probabilities).mean() < 0.02


@pytest.mark.parametrize("slope", [0, -5])
def test_uninformative_or_reversed_estimates_give_nearly_the_class_priors(slope):
    held_out, _ = make_held_out(400, slope=slope)
    assert np.abs(calibrate_estimates(held_out) - np.bincount(held_out.labels) / 400).max() < 0.02


def test_probabilities_match_group_class_counts_even_for_a_pure_group():
    held_out, _ = make_held_out(300, groups=3)
    held_out.labels[held_out.groups[:, 0] == 1] = 2
    differences = held_out.groups.T @ (calibrate_estimates(held_out) - np.eye(3)[held_out.labels])
    assert np.abs(differences).max() <= 0.5


@pytest.mark.parametrize("name", ["members", "slopes", "offsets", "matrix", "group_offsets"])
def test_the_likelihoods_gradient_equals_finite_differences(name):
    (held_out, true_probabilities), normal = make_held_out(50, groups=2), np.random.default_rng(1).normal
    likelihood = SoftmaxLikelihood(np.array([held_out.estimates, true_probabilities]), held_out)
    parameters = SoftmaxParameters(
        normal(size=2), np.array([2, 0.5]), normal(size=3), normal(size=(3, 3)), normal(size=(3, 2))
    )
    if name == "members":  # The member weights are fitted before there is a matrix.
        parameters = attrs.evolve(parameters, matrix=np.zeros((0, 0)))
    value = getattr(parameters, name)
    steps = 1e-6 * np.eye(value.size).reshape(-1, *value.shape)
    above, below = (
        np.array(
            [
                likelihood.compute_loss(attrs.evolve(parameters, **{name: value + sign * step}))
                for step in steps
            ]
        )
        for sign in (1, -1)
    )
    np.testing.assert_allclose(
        likelihood._compute_loss_and_gradient(parameters, [name])[1], (above - below) / 2e-6, atol=1e-5
    )


def test_the_ensemble_prefers_the_informative_member():
    held_out, _ = make_held_out(1000)
    weights, _ = fit_ensemble_weights(np.array([held_out.estimates[::-1], held_out.estimates]), held_out)
    assert weights[1] > 0.85
    assert weights.sum() == pytest.approx(1)


def test_clipping_floors_and_renormalises():
    actual = Clip(0.1).probabilities(np.array([[1.4, -0.4], [0.3, 0.7]]), np.zeros((2, 0)))
    np.testing.assert_allclose(actual, [[1 / 1.1, 0.1 / 1.1], [0.3, 0.7]])
