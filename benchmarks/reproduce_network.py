"""A convolutional net on 1,000 MNIST images, with and without 16 cosine predicates.

Published: from 3.4% to 2.8% error. Each variant gets six trials, scored on other images of the official
training set. Its best settings are then trained on new draws, and scored on the official test set. So are
the predicates' settings with the predicates taken out, to show what the learning rate earns.
It needs PyTorch, and about three minutes of one core.
"""

from itertools import product

import attrs
import numpy as np
from common import get_data_directory, print_rows
from reproducing import compute_interval, create_figure, format_change, save_figure

from lusi_engine.training import train
from lusi_plugins.data.arrays import Npz
from lusi_plugins.images.predicates import Cosine
from lusi_plugins.networks.network import Network

ROWS, VALIDATION_ROWS, SEEDS = 1000, 4000, 6
BASELINE = Network(channels=(8, 16))
TRIALS = {
    "least squares": [
        attrs.evolve(BASELINE, rate=rate) for rate in (0.001, 0.002, 0.003, 0.005, 0.007, 0.01)
    ],
    "cosine predicates": [
        attrs.evolve(BASELINE, rate=rate, predicates=(Cosine(frequencies=4),), tau=tau)
        for rate, tau in product((0.003, 0.01), (1.0, 4.0, 16.0))
    ],
}
PUBLISHED = {"least squares": 0.034, "cosine predicates": 0.028}


def compute_error(network, training, test):
    predicted = train(network, training).probabilities(test.rows).argmax(axis=1)
    return float(np.mean(predicted != test.labels))


def describe_network(name, network):
    return {"variant": name, "rate": network.rate, "tau": network.tau}


def main():
    mnist = Npz(get_data_directory() / "images" / "mnist.npz").load()
    test = mnist.take(mnist.official_test)
    order = np.random.default_rng(0).permutation(np.flatnonzero(~mnist.official_test))
    validation = mnist.take(order[-VALIDATION_ROWS:])
    for_tuning, *draws = (mnist.take(order[i * ROWS : (i + 1) * ROWS]) for i in range(SEEDS + 1))
    chosen = {}
    for name, trials in TRIALS.items():
        scores = [compute_error(network, for_tuning, validation) for network in trials]
        print_rows(
            [
                describe_network(name, network) | {"validation_error": score}
                for network, score in zip(trials, scores, strict=True)
            ]
        )
        chosen[name] = trials[int(np.argmin(scores))]
    chosen["taken out"] = attrs.evolve(chosen["cosine predicates"], predicates=(), tau=None)
    errors, summary = {}, []
    for name, network in chosen.items():
        errors[name] = [
            compute_error(attrs.evolve(network, seed=seed), draw, test) for seed, draw in enumerate(draws)
        ]
        mean, half = compute_interval(errors[name])
        measurements = {"error": mean, "error_low": mean - half, "error_high": mean + half}
        measurements |= {
            "change": format_change(errors[name], errors["least squares"]),
            "published": PUBLISHED.get(name),
        }
        summary.append(describe_network(name, network) | measurements)
    print_rows(summary)

    drawn, panel = create_figure(1, 1)
    drawn.set_figwidth(5)
    panel.plot(list(errors), 100 * np.array(list(errors.values())), "o-", color="C0", alpha=0.5)
    panel.plot(
        list(PUBLISHED), 100 * np.array(list(PUBLISHED.values())), "s--", color="black", label="published"
    )
    panel.set(ylabel="test error, %", xlim=(-0.4, 2.4), title="A line for each draw")
    panel.legend(frameon=False, loc="lower left")
    save_figure(drawn, "network")


if __name__ == "__main__":
    main()
