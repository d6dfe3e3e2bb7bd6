from itertools import combinations

import numpy as np
import pytest

from lusi_engine import LusiError

torch = pytest.importorskip("torch")

from lusi_plugins.networks.loss import VPLoss  # noqa: E402

ROWS, TAU = 7, 5.0
PAPER, MOMENTS = {"use": "v.universum", "mix": 1.0}, {"use": "predicate.moments", "order": 1}
generator = np.random.default_rng(0)
X, LABELS = generator.normal(size=(ROWS, 2)), np.arange(ROWS) % 3
X[1] = X[0]
TARGETS, OUTPUTS = torch.eye(3, dtype=torch.float64)[LABELS], generator.random((ROWS, 3))


def compute_reference_v():
    above = (X[None] >= X[:, None]).all(axis=2).astype(float)
    return above @ above.T / above.sum(axis=1).mean()


def compute_reference_m(columns):
    unit = columns / np.linalg.norm(columns, axis=0)
    return unit @ unit.T / columns.shape[1]


def compute_loss_and_gradient(loss, index=None):
    outputs = torch.tensor(OUTPUTS, requires_grad=True)
    chosen = slice(None) if index is None else list(index)
    value = loss(outputs[chosen], TARGETS[chosen], index)
    value.backward()
    return value.item(), -outputs.grad.numpy()


@pytest.mark.parametrize("mix", [0.0, 0.3, 1.0])
def test_the_full_gradient_is_the_papers(mix):
    loss = VPLoss.of(X, v=PAPER | {"mix": mix}, predicates=[MOMENTS], tau=TAU)
    w = (
        (1 - mix) * np.eye(ROWS)
        + mix * compute_reference_v()
        + TAU * compute_reference_m(np.column_stack([np.ones(ROWS), X]))
    )
    errors = TARGETS.numpy() - OUTPUTS
    value, gradient = compute_loss_and_gradient(loss)
    np.testing.assert_allclose(gradient, w @ errors)
    assert value == pytest.approx(np.vdot(errors, w @ errors) / 2)


@pytest.mark.parametrize("size", [2, 3, ROWS])
def test_the_mean_over_every_batch_is_the_full_gradient(size):
    predicates = [MOMENTS, {"use": "predicate.column", "name": "x0", "only_class": 1}]
    loss = VPLoss.of(X, LABELS, v=PAPER, predicates=predicates, tau=TAU)
    values, gradients = zip(
        *(compute_loss_and_gradient(loss, batch) for batch in combinations(range(ROWS), size)), strict=True
    )
    value, gradient = compute_loss_and_gradient(loss)
    assert np.mean(values) == pytest.approx(value)
    np.testing.assert_allclose(np.mean(gradients, axis=0), gradient)


def test_squaring_a_batchs_mean_is_biased():
    errors = TARGETS.numpy() - OUTPUTS
    loss = VPLoss.of(X, predicates=[MOMENTS | {"order": 0}], tau=1.0)
    invariant_loss = compute_loss_and_gradient(loss)[0] - np.square(errors).sum() / 2
    squared_means = [
        np.square(errors[list(batch)].mean(axis=0)).sum() for batch in combinations(range(ROWS), 2)
    ]
    assert invariant_loss == pytest.approx(ROWS * np.square(errors.mean(axis=0)).sum() / 2)
    assert ROWS * np.mean(squared_means) / 2 > 2 * invariant_loss


def test_a_predicate_for_one_class_acts_on_its_column_alone():
    loss = VPLoss.of(
        X, LABELS, predicates=[{"use": "predicate.column", "name": "x0", "only_class": 1}], tau=TAU
    )
    expected = TARGETS.numpy() - OUTPUTS
    expected[:, 1] += TAU * compute_reference_m(X[:, :1]) @ expected[:, 1]
    np.testing.assert_allclose(compute_loss_and_gradient(loss)[1], expected)


def test_the_loss_trains_a_custom_network_on_image_tensors():
    images = torch.rand(40, 1, 6, 6, generator=torch.Generator().manual_seed(0))
    targets = (images.mean(dim=(1, 2, 3)) > 0.5).float()
    loss = VPLoss.of(images, predicates=[{"use": "predicate.cosine", "frequencies": 2}], tau=10)
    weights = torch.zeros(36, requires_grad=True)
    optimiser = torch.optim.Adam([weights], 0.1)

    def compute_outputs(index):
        return ((images[index].flatten(1) - 0.5) @ weights).sigmoid()

    before = loss(compute_outputs(slice(None)), targets).item()
    for _ in range(50):
        for index in torch.tensor(generator.permutation(40)).split(10):
            optimiser.zero_grad()
            loss(compute_outputs(index), targets[index], index).backward()
            optimiser.step()
    assert loss(compute_outputs(slice(None)), targets).item() < before / 5


@pytest.mark.parametrize(
    ("size", "index", "message"),
    [(3, None, "pass the batch's indices"), (2, [4, 4], "without replacement"), (1, [0], "batch of one row")],
)
def test_a_batch_that_would_bias_the_loss_is_rejected(size, index, message):
    with pytest.raises(LusiError, match=message):
        VPLoss.of(X, predicates=[MOMENTS])(TARGETS[:size], TARGETS[:size], index)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"v": {"use": "v.additive"}}, "Set mix"),
        ({"tau": -1}, "at least 0"),
        ({"predicates": [MOMENTS | {"role": "exact"}]}, "softly"),
        ({"predicates": [MOMENTS | {"only_class": 1}]}, "requires `y`"),
    ],
)
def test_invalid_parameters_are_rejected(parameters, message):
    with pytest.raises(LusiError, match=message):
        VPLoss.of(X, **parameters)
