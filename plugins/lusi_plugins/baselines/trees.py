"""Random forests and gradient boosting, fitted by scikit-learn and stored as arrays."""

from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import numpy as np
lazy from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)

from lusi_engine import Array, Dataset, key
from lusi_engine.data import make_target
from lusi_engine.linalg import limit_blas_threads
from lusi_plugins.baselines.base import (
    FeatureEstimator,
    FittedFeatureEstimator,
    PreparedData,
    compute_softmax,
)

_MAX_REPEATS = 100
_SEED_LIMIT = 2**32


@attrs.frozen(eq=False)
class FlattenedTrees:
    """The concatenated nodes of many trees. A row goes left if its feature is at most the threshold."""

    roots: Array
    features: Array
    thresholds: Array
    children: Array  # Shape (nodes, 2). A leaf has −1 and its index in `values`.
    values: Array

    @classmethod
    def from_node_arrays(cls, trees: Sequence[tuple[Array, ...]]) -> FlattenedTrees:
        """Build it from each tree's node arrays: is_leaf, feature, threshold, left, right, value."""
        is_leaf, features, thresholds, left, right, values = map(np.concatenate, zip(*trees, strict=True))
        sizes = np.array([len(tree[0]) for tree in trees])
        roots, is_leaf = np.cumsum(sizes) - sizes, is_leaf.astype(bool)
        children = np.column_stack([left, right]) + np.repeat(roots, sizes)[:, None]
        children[is_leaf, 0], children[is_leaf, 1] = -1, np.arange(is_leaf.sum())
        return cls(roots, features.astype(np.int32), thresholds, children.astype(np.int32), values[is_leaf])

    def find_leaves(self, points: Array) -> Array:
        """Return the index in `values` of the leaf that each row reaches, with shape (rows, trees)."""
        nodes = np.tile(self.roots, len(points))
        active = np.arange(len(nodes))
        while len(active := active[self.children[nodes[active], 0] >= 0]):
            current_nodes = nodes[active]
            goes_right = (
                points[active // len(self.roots), self.features[current_nodes]]
                > self.thresholds[current_nodes]
            )
            nodes[active] = self.children[current_nodes, goes_right.view(np.uint8)]
        return self.children[nodes, 1].reshape(len(points), -1)


@attrs.frozen(eq=False)
class FittedForest(FittedFeatureEstimator):
    trees: FlattenedTrees
    prior: Array  # The mean of Y, averaged in as one more tree so that no probability is 0.

    def predict_from_features(self, features: Array) -> Array:
        leaves = self.trees.find_leaves(features.astype(np.float32))  # scikit-learn compares in float32.
        total = np.tile(self.prior, (len(features), 1))
        for tree_leaves in leaves.T:
            total += self.trees.values[tree_leaves]
        return total / (len(self.trees.roots) + 1)


@attrs.frozen
class Forest(FeatureEstimator):
    """A random forest, as a baseline. Each split considers √n of n features, or n/3 for regression."""

    predicts_values: ClassVar[bool] = True

    trees: int = key(300, at_least=1, at_most=10_000, doc="The number of trees.")
    leaf_rows: int = key(1, at_least=1, doc="The minimum number of rows in a leaf.")
    seed: int = key(0, at_least=0, below=_SEED_LIMIT, doc="The random seed for sampling rows and features.")

    def fit_estimator(self, data: Dataset) -> FittedForest:

        prepared = self.prepare_data(data)
        estimator_class, max_features = (
            (RandomForestClassifier, "sqrt") if data.has_classes else (RandomForestRegressor, 1 / 3)
        )
        with limit_blas_threads() as threads:
            forest = estimator_class(
                self.trees,
                max_features=max_features,
                min_samples_leaf=self.leaf_rows,
                random_state=self.seed,
                n_jobs=threads,
            ).fit(*_expand_observations(prepared))
        trees = [
            (
                tree.children_left < 0,
                tree.feature,
                tree.threshold,
                tree.children_left,
                tree.children_right,
                tree.value[:, 0],
            )
            for tree in (estimator.tree_ for estimator in forest.estimators_)
        ]
        prior = np.average(
            make_target(data.classes).encode_labels(prepared.labels), axis=0, weights=prepared.weights
        )
        return FittedForest(prepared.chain, len(prior), FlattenedTrees.from_node_arrays(trees), prior)


@attrs.frozen(eq=False)
class FittedBoosting(FittedFeatureEstimator):
    trees: FlattenedTrees  # By round: one tree per class, or one for binary classification and regression.
    initial_scores: Array

    def predict_from_features(self, features: Array) -> Array:
        steps = self.trees.values[self.trees.find_leaves(features)].reshape(
            len(features), -1, len(self.initial_scores)
        )
        scores = self.initial_scores + steps.sum(axis=1)
        if self.output_count == 1:
            return scores
        return compute_softmax(scores * [-0.5, 0.5] if self.output_count == 2 else scores)

    def get_fit_details(self) -> dict[str, Any]:
        return {"rounds": len(self.trees.roots) // len(self.initial_scores)}


@attrs.frozen
class Boosting(FeatureEstimator):
    """Histogram-based gradient boosted trees, as a baseline."""

    predicts_values: ClassVar[bool] = True

    rounds: int = key(
        100,
        at_least=1,
        at_most=10_000,
        doc="The number of boosting rounds, which is the number of trees per class.",
    )
    rate: float = key(0.1, above=0, at_most=1, doc="The learning rate.")
    leaves: int = key(31, at_least=2, at_most=100_000, doc="The maximum number of leaves in a tree.")
    leaf_rows: int | None = key(
        None, at_least=1, doc="The minimum number of rows in a leaf. Default: a tenth of the rows, up to 20."
    )
    l2: float = key(1.0, at_least=0, doc="The L2 penalty on leaf values.")

    def fit_estimator(self, data: Dataset) -> FittedBoosting:

        prepared = self.prepare_data(data)
        points, labels, weights = _expand_observations(prepared)
        estimator_class = (
            HistGradientBoostingClassifier if data.has_classes else HistGradientBoostingRegressor
        )
        model = estimator_class(
            learning_rate=self.rate,
            max_iter=self.rounds,
            max_leaf_nodes=self.leaves,
            min_samples_leaf=self.leaf_rows or int(np.clip(len(labels) // 10, 1, 20)),
            l2_regularization=self.l2,
            early_stopping=False,
            random_state=0,
        ).fit(points, labels, weights)
        # scikit-learn has no public API for these trees; a test compares the predictions.
        fields = ("is_leaf", "feature_idx", "num_threshold", "left", "right", "value")
        trees = [tuple(tree.nodes[name] for name in fields) for step in model._predictors for tree in step]
        initial_scores = np.ravel(model._baseline_prediction)
        return FittedBoosting(
            prepared.chain,
            make_target(data.classes).output_count,
            FlattenedTrees.from_node_arrays(trees),
            initial_scores,
        )


def _expand_observations(prepared: PreparedData) -> tuple[Array, Array, Array | None]:
    """Return features, labels and weights with one row per observation, since trees sample and count rows."""
    repeats = np.minimum(prepared.expand_to_copies(prepared.observation_counts), _MAX_REPEATS)
    rows = np.repeat(np.arange(len(repeats)), repeats)
    weights = (prepared.weights / repeats)[rows]
    return prepared.features.values[rows], prepared.labels[rows], None if (weights == 1).all() else weights
