import subprocess
import sys

import attrs
import numpy as np
import pytest

from lusi_engine import LusiError
from lusi_engine.plugins.registry import get_installed_registry
from lusi_engine.storage import read_model, save_model
from lusi_engine.training import train
from lusi_plugins.data.arrays import Digits
from lusi_plugins.data.generated import Generated
from lusi_plugins.images.predicates import Cosine
from lusi_plugins.networks.layers import NetworkLayers, compute_layer_shapes
from lusi_plugins.networks.network import Network
from lusi_plugins.predicates.moments import Moments
from lusi_plugins.v.universum import Gaussian

torch = pytest.importorskip("torch")

MOONS = Generated("moons", rows=200).load()


def compute_error_rate(model, data):
    return np.mean(model.probabilities(data.rows).argmax(axis=1) != data.labels)


@pytest.mark.parametrize("image_shape", [None, (8, 8), (7, 5), (1, 3)])
def test_numpy_predicts_what_pytorch_trained(image_shape):
    from lusi_plugins.networks.training import compute_tensor_scores

    random = np.random.default_rng(0)
    values = random.normal(size=(5, np.prod(image_shape or 9)))
    layers = NetworkLayers.initialise_randomly(
        compute_layer_shapes(9, image_shape, (3, 4), 3, (6, 2)), image_shape, random
    )
    layers = attrs.evolve(layers, biases=tuple(random.normal(size=bias.shape) / 4 for bias in layers.biases))
    inputs = torch.tensor(values.reshape(5, 1, *image_shape) if image_shape else values)
    expected = compute_tensor_scores(
        inputs, list(map(torch.tensor, layers.weights)), list(map(torch.tensor, layers.biases))
    )
    np.testing.assert_allclose(layers.compute_scores(values), expected.numpy())


def test_a_perceptron_learns_moons():
    assert (
        compute_error_rate(train(Network(rate=0.01), MOONS), Generated("moons", rows=2000, seed=1).load())
        < 0.1
    )


def test_a_convolutional_net_learns_digits_and_is_saved_for_use_without_pytorch(tmp_path):
    digits = Digits().load()
    network = Network(channels=(8,), predicates=(Cosine(),), tau=10.0, epochs=25)
    model = train(network, digits.take(slice(300)))
    assert model.fitted.details()["layers"] == [[8, 1, 5, 5], [128, 128], [10, 128]]
    assert compute_error_rate(model, digits) < 0.2
    save_model(model, tmp_path / "net.lusi", get_installed_registry())
    loaded = read_model(tmp_path / "net.lusi")
    np.testing.assert_array_equal(loaded.probabilities(digits.rows), model.probabilities(digits.rows))
    script = """
import sys; sys.modules["torch"] = None
import numpy, lusi_engine.storage
lusi_engine.storage.read_model("net.lusi").probabilities(lusi_engine.Rows(numpy.ones((1, 64))))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_larger_tau_reduces_invariant_violations():
    phi = np.column_stack([np.ones(len(MOONS)), MOONS.rows.values])

    def compute_violation(tau):
        network = Network(
            (2,),
            predicates=(Moments(order=1),),
            tau=tau,
            epochs=300,
            batch=200,
            rate=0.03,
            dropout=0,
            decay=0,
        )
        residuals = MOONS.targets() - train(network, MOONS).probabilities(MOONS.rows)
        return np.abs(phi.T @ residuals).max()

    assert compute_violation(100.0) < compute_violation(0.0) / 2


def test_unset_hyperparameters_are_tuned_and_the_resolved_settings_reproduce_the_fit():
    model = train(Network((8,), v=Gaussian(), predicates=(Moments(order=1),), epochs=3), MOONS)
    resolved = model.fitted.resolved()
    assert None not in (resolved.tau, resolved.v.mix, resolved.v.sigma)
    assert len(model.fitted.details()["tuning"]) > 3
    np.testing.assert_array_equal(
        train(resolved, MOONS).probabilities(MOONS.rows), model.probabilities(MOONS.rows)
    )


def test_weights_equal_duplicates_in_any_order_and_global_state_is_unchanged():
    random, network = np.random.default_rng(0), Network(predicates=(Moments(order=1),), tau=3.0, epochs=5)
    weights = random.integers(0, 4, len(MOONS))
    duplicated = MOONS.take(random.permutation(np.repeat(np.arange(len(MOONS)), weights)))
    state = torch.get_rng_state()
    weighted = train(network, attrs.evolve(MOONS, weights=weights.astype(float)))
    np.testing.assert_array_equal(
        weighted.probabilities(MOONS.rows), train(network, duplicated).probabilities(MOONS.rows)
    )
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"channels": (4,)}, "not images"),
        ({"window": 4}, "must be odd"),
        ({"hidden": (10**6, 10**6)}, "Too many parameters"),
        ({"device": "abacus"}, "cannot use the device"),
    ],
)
def test_invalid_parameters_are_rejected(parameters, message):
    with pytest.raises(LusiError, match=message):
        train(Network(**parameters), MOONS)
