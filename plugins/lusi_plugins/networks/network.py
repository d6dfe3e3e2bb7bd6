"""A neural network that is trained by VP back-propagation."""

from typing import Any

import attrs
import numpy as np

from lusi_engine import Array, Dataset, LusiError, key, tunable
from lusi_engine.component import KeyPath, format_key_path, replace_settings
from lusi_engine.fitting import (
    SearchTrial,
    compute_range_scales,
    find_unset_hyperparameters,
    run_pattern_search,
)
from lusi_engine.kinds import Predicate, V
from lusi_engine.solving import TrainingSet, UniqueSamples, merge_samples
from lusi_plugins.baselines.base import FeatureEstimator, FittedFeatureEstimator, compute_softmax
from lusi_plugins.networks.layers import NetworkLayers, compute_layer_shapes
from lusi_plugins.networks.weighting import check_soft_roles, require_torch

_TAU_PATH: KeyPath = ("tau",)
_HELD_OUT_FOLDS = 5
_DISTANCE_SAMPLE_ROWS = 200
_DEFAULT_CHANNELS = (16, 32)


@attrs.frozen(eq=False)
class FittedNetwork(FittedFeatureEstimator):
    layers: NetworkLayers
    settings: Network
    tuning: tuple[dict[str, Any], ...] = ()

    def predict_from_features(self, features: Array) -> Array:
        return compute_softmax(self.layers.compute_scores(features))

    def get_fit_details(self) -> dict[str, Any]:
        layers = [list(weight.shape) for weight in self.layers.weights]
        return {"layers": layers, "tau": self.settings.tau, "tuning": list(self.tuning)}

    def resolved(self) -> Network:
        return self.settings


@attrs.frozen
class Network(FeatureEstimator):
    """A neural network with softmax outputs z, trained to minimise (Y − z)ᵀ(V + τM)(Y − z) (section 14).

    Images use a small convolutional network, and tables a multilayer perceptron. With no V and no predicates,
    the loss is least squares. `tau` and the hyperparameters of V, if unset, are tuned on a validation set of
    one fifth of the training rows, with one training run per trial. Training requires PyTorch; a saved model
    does not.
    """

    hidden: tuple[int, ...] = key((128,), at_least=1, doc="The width of each hidden dense layer.")
    channels: tuple[int, ...] | None = key(
        None,
        at_least=1,
        doc=(
            "The output channels of each convolution; [] for none. Default: [16, 32] if the features are "
            "images."
        ),
    )
    window: int = key(5, at_least=1, at_most=31, doc="The side of the convolution kernel: an odd number.")
    v: V | None = key(None, doc="The V-matrix. Default: the identity.")
    predicates: tuple[Predicate, ...] = key(
        (), doc="Functions of the input columns that define the statistical invariants."
    )
    tau: float = tunable(0.1, 10, 1e4, at_least=0, doc="The weight of the invariants.")
    epochs: int | None = key(
        None,
        at_least=1,
        at_most=10**6,
        doc="The number of passes over the rows. Default: 30, or enough for 400 steps.",
    )
    batch: int = key(64, at_least=2, doc="The minimum batch size.")
    rate: float = key(0.003, above=0, at_most=10, doc="The peak learning rate of AdamW.")
    decay: float = key(0.1, at_least=0, doc="AdamW's weight decay.")
    dropout: float = key(0.25, at_least=0, below=1, doc="The fraction of hidden units dropped at each step.")
    seed: int = key(
        0, at_least=0, doc="The random seed for the initial weights, the batches and the dropout."
    )
    threads: int = key(
        1, at_least=1, at_most=1024, doc="The number of PyTorch threads. Changing it changes the rounding."
    )
    device: str = key("cpu", doc='A PyTorch device, such as "cuda".')

    def __attrs_post_init__(self) -> None:
        check_soft_roles(self.predicates)
        if self.window % 2 == 0:
            raise LusiError(f"`window` must be odd, got {self.window}.")

    def estimate_memory(self, rows: int, columns: int) -> int:
        return super().estimate_memory(rows, columns) + (24 * rows**2 if self.v else 0)

    def fit_estimator(self, data: Dataset) -> FittedNetwork:
        require_torch()
        cases, _ = merge_samples(data)
        trials = self._tune_hyperparameters(cases)
        settings = replace_settings(self, trials[-1].values) if trials else self
        tuning = tuple(
            {
                "settings": {format_key_path(key_path): value for key_path, value in trial.values.items()},
                "score": trial.score,
            }
            for trial in trials
        )
        return attrs.evolve(settings._train_network(settings._build_training_set(cases)), tuning=tuning)

    def _tune_hyperparameters(self, cases: UniqueSamples) -> list[SearchTrial]:
        """Return the trials of a search over the unset hyperparameters, scored on one validation fold."""
        ranges = {
            key_path: search_range
            for key_path, search_range in find_unset_hyperparameters(self).items()
            if self.predicates or key_path != _TAU_PATH
        }
        if not ranges:
            return []
        held_out = cases.split_folds(_HELD_OUT_FOLDS)[0]
        train_cases, test = cases.exclude_samples(held_out), cases.data.take(held_out)
        initial_settings = replace_settings(
            self, {key_path: search_range.start for key_path, search_range in ranges.items()}
        )
        training_set = initial_settings._build_training_set(train_cases)
        changes_features = any(key_path[0] in ("transforms", "predicates") for key_path in ranges)

        def compute_brier_score(values: dict[KeyPath, float]) -> float:
            settings = replace_settings(self, values)
            fitted = settings._train_network(
                settings._build_training_set(train_cases) if changes_features else training_set
            )
            squares = np.square(fitted.probabilities(test.rows) - test.targets()).sum(axis=1)
            return float(np.average(squares, weights=cases.held_out_weights[held_out]))

        return run_pattern_search(
            compute_brier_score,
            ranges,
            compute_range_scales(
                self, ranges, training_set.kernel_matrix.get_sample_pairs(_DISTANCE_SAMPLE_ROWS)
            ),
        )

    def _build_training_set(self, cases: UniqueSamples) -> TrainingSet:
        transforms = self.get_default_transforms(cases.data) if self.transforms is None else self.transforms
        return TrainingSet.from_samples(cases, transforms, self.predicates)

    def _train_network(self, training: TrainingSet) -> FittedNetwork:
        from lusi_plugins.networks.training import train_layers

        features, class_count = training.features, training.targets.shape[1]
        if self.channels and features.image_shape is None:
            raise LusiError(
                f"{self.describe()} has `channels`, but its features are not images. Unset `channels`."
            )
        if not features.columns:
            raise LusiError(f"{self.describe()} has no features to learn from.")
        channels = _DEFAULT_CHANNELS if self.channels is None else self.channels
        image_shape = features.image_shape if channels else None
        shapes = compute_layer_shapes(
            len(features.columns), image_shape, channels, self.window, (*self.hidden, class_count)
        )
        initial_layers = NetworkLayers.initialise_randomly(
            shapes, image_shape, np.random.default_rng([self.seed, 0])
        )
        return FittedNetwork(training.chain, class_count, train_layers(self, training, initial_layers), self)
