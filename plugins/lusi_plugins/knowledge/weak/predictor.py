"""The saved state of a weakly supervised model."""

import attrs
import numpy as np

from lusi_engine import Array, Rows
from lusi_plugins.knowledge.constraints import Region
from lusi_plugins.knowledge.weak.features import FeatureBlock
from lusi_plugins.knowledge.weak.stacking import StackingHead, StackingInputs
from lusi_plugins.knowledge.weak.votes import compute_vote_matrix


@attrs.frozen(eq=False)
class EndModel:
    """Linear scores of the features, and the votes of the rules that can be evaluated on new rows."""

    blocks: tuple[FeatureBlock, ...]
    coefficients: tuple[Array, ...]  # Per block, with shape (features, classes).
    intercept: Array
    regions: tuple[Region, ...]
    vote_weights: Array  # (regions, classes)

    def compute_inputs(self, rows: Rows, base_probabilities: Array) -> StackingInputs:
        scores = np.tile(self.intercept, (len(rows), 1))
        for block, coefficients in zip(self.blocks, self.coefficients, strict=True):
            scores += block.compute_matrix(rows) @ coefficients
        return StackingInputs(
            scores, compute_vote_matrix(self.regions, rows) @ self.vote_weights, base_probabilities
        )


@attrs.frozen(eq=False)
class WeakModel:
    end_model: EndModel
    head: StackingHead

    def compute_probabilities(self, rows: Rows, base_probabilities: Array) -> Array:
        """Combine `base_probabilities`, from the model of the labels alone, with what the rules taught."""
        return self.head.compute_probabilities(self.end_model.compute_inputs(rows, base_probabilities))
