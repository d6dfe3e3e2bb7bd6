"""A kernel with a hyperparameter that leave-one-out cross-validation tunes."""

import attrs

from lusi_engine import Array, key, tunable
from lusi_engine.kinds import Kernel, Pairs
from lusi_engine.linalg import typical


@attrs.frozen
class Rational(Kernel):
    """The rational quadratic kernel, (1 + δ‖x − x′‖²/α)^−α: a mixture of Gaussian kernels of many widths."""

    delta: float = tunable(
        1 / 64, 1, 64, unit=lambda pairs: 1 / typical(pairs.squared), above=0, doc="Larger is narrower."
    )
    alpha: float = key(1.0, above=0, doc="Larger is nearer to the Gaussian kernel.")

    def block(self, pairs: Pairs) -> Array:
        return (1 + pairs.squared * (self.delta / self.alpha)) ** -self.alpha
