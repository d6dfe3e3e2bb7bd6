"""Train a network's layers by VP back-propagation."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from lusi_engine import LusiError
from lusi_engine.linalg import TorchBackend
from lusi_engine.progress import track_progress
from lusi_engine.solving import TrainingSet
from lusi_plugins.networks.layers import NetworkLayers
from lusi_plugins.networks.loss import VPLoss, torch
from lusi_plugins.networks.weighting import build_weightings

if TYPE_CHECKING:
    from lusi_plugins.networks.network import Network


_MIN_STEPS, _MIN_EPOCHS = 400, 30
_WARMUP_FRACTION = 0.1
_thread_count_lock = threading.Lock()  # PyTorch's thread count is global to the process.


def train_layers(settings: Network, training: TrainingSet, initial_layers: NetworkLayers) -> NetworkLayers:
    """Train `initial_layers` with AdamW, on batches of nearly equal size drawn without replacement."""
    with (backend := TorchBackend.from_device_name(settings.device)).configure_device():
        return _run_epochs(settings, training, initial_layers, backend)


def _run_epochs(
    settings: Network, training: TrainingSet, initial_layers: NetworkLayers, backend: TorchBackend
) -> NetworkLayers:
    random = np.random.default_rng([settings.seed, 1])
    inputs, targets = (
        backend.to_device(values, np.float32) for values in (training.features.values, training.targets)
    )
    if initial_layers.image_shape is not None:
        inputs = (
            inputs.reshape(len(inputs), *initial_layers.image_shape[:2], -1).permute(0, 3, 1, 2).contiguous()
        )
    loss = VPLoss(*build_weightings(training, settings.v, settings.tau or 0.0)).to(
        inputs.device, torch.float32
    )
    weights, biases = (
        [backend.to_device(array, np.float32).requires_grad_() for array in arrays]
        for arrays in (initial_layers.weights, initial_layers.biases)
    )
    groups = [{"params": weights, "weight_decay": settings.decay}, {"params": biases, "weight_decay": 0}]
    optimiser = torch.optim.AdamW(groups)
    batch_count = max(1, len(inputs) // settings.batch)
    epochs = settings.epochs or max(_MIN_EPOCHS, -(-_MIN_STEPS // batch_count))
    dropout_generator = torch.Generator(inputs.device).manual_seed(settings.seed)
    total_weight = float(training.weights.sum())

    with _set_thread_count(settings.threads), torch.enable_grad():
        for epoch in track_progress(range(epochs), "epochs", epochs):
            order = torch.as_tensor(random.permutation(len(inputs)), device=inputs.device)
            for step, index in enumerate(order.tensor_split(batch_count), epoch * batch_count):
                for group in optimiser.param_groups:
                    group["lr"] = settings.rate * _compute_learning_rate_factor(
                        (step + 0.5) / (epochs * batch_count)
                    )
                outputs = compute_tensor_scores(
                    inputs[index], weights, biases, settings.dropout, dropout_generator
                ).softmax(dim=1)
                optimiser.zero_grad()
                (loss(outputs, targets[index], index) / total_weight).backward()
                optimiser.step()
    if not all(tensor.isfinite().all() for tensor in weights + biases):
        raise LusiError(
            f"The weights of {settings.describe()} overflowed. Scale the features, or lower `rate` from "
            f"{settings.rate:g}."
        )
    trained = (
        tuple(backend.to_numpy(tensor.detach()) for tensor in tensors) for tensors in (weights, biases)
    )
    return attrs.evolve(initial_layers, weights=next(trained), biases=next(trained))


def compute_tensor_scores(
    values: Any, weights: list[Any], biases: list[Any], dropout: float = 0.0, generator: Any = None
) -> Any:
    """Return `NetworkLayers.compute_scores` for tensors, with dropout before non-input dense layers."""
    functional = torch.nn.functional
    for depth, (weight, bias) in enumerate(zip(weights, biases, strict=True), 1):
        if weight.ndim == 4:
            values = functional.conv2d(values, weight, bias, padding=weight.shape[2] // 2)
            values = functional.max_pool2d(
                values.contiguous(memory_format=torch.channels_last), 2, ceil_mode=True
            )
        else:
            values = values.flatten(1)
            if dropout and depth > 1:
                keep_mask = torch.rand(values.shape, generator=generator, device=values.device) >= dropout
                values = values * keep_mask / (1 - dropout)
            values = functional.linear(values, weight, bias)
        if depth < len(weights):
            values = values.relu()
    return values


def _compute_learning_rate_factor(progress: float) -> float:
    """Return a linear warm-up, then cosine decay. Large first steps would saturate the softmax."""
    return min(progress / _WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)


@contextmanager
def _set_thread_count(thread_count: int) -> Iterator[None]:
    with _thread_count_lock:
        previous_count = torch.get_num_threads()
        torch.set_num_threads(thread_count)
        try:
            yield
        finally:
            torch.set_num_threads(previous_count)
