"""Kernels composed of other kernels."""

import attrs

from lusi_engine import Array, LusiError, key
from lusi_engine.kinds import Kernel, Pairs


@attrs.frozen
class Sum(Kernel):
    """Σₖ wₖ·Kₖ(x, x′): f is a sum of one function per kernel. Each kernel's hyperparameters are tuned."""

    kernels: tuple[Kernel, ...] = key(doc="The kernels to add.")
    weights: tuple[float, ...] | None = key(None, at_least=0, doc="One weight per kernel. Default: all 1.")

    def __attrs_post_init__(self) -> None:
        _require_non_empty(self.kernels, "kernels")
        if self.weights is not None and (len(self.weights) != len(self.kernels) or not any(self.weights)):
            raise LusiError(
                f"`weights` must have {len(self.kernels)} numbers, one for each kernel and not all 0, got "
                f"{list(self.weights)}."
            )

    def block(self, pairs: Pairs) -> Array:
        weights = self.weights or (1.0,) * len(self.kernels)
        total = self.kernels[0].block(pairs) * float(weights[0])
        for kernel, weight in zip(self.kernels[1:], weights[1:], strict=True):
            total += kernel.block(pairs) if weight == 1 else kernel.block(pairs) * float(weight)
        return total


@attrs.frozen
class Product(Kernel):
    """Πₖ Kₖ(x, x′): rows are similar only if they are under every kernel.

    Each kernel's hyperparameters are tuned.
    """

    kernels: tuple[Kernel, ...] = key(doc="The kernels to multiply.")

    def __attrs_post_init__(self) -> None:
        _require_non_empty(self.kernels, "kernels")

    def block(self, pairs: Pairs) -> Array:
        pairs = pairs.to_uncentred()
        total = self.kernels[0].block(pairs) * 1  # Copy: a kernel may return an array that `pairs` caches.
        for kernel in self.kernels[1:]:
            total *= kernel.block(pairs)
        return total


@attrs.frozen
class OnColumns(Kernel):
    """A kernel restricted to a subset of the columns. A sum of these is an additive model.

    A column name selects every feature derived from it, such as the one-hot indicators of its categories.
    """

    kernel: Kernel = key(doc="The kernel to apply.")
    columns: tuple[str, ...] = key(doc="The columns that the kernel is applied to.")

    def __attrs_post_init__(self) -> None:
        _require_non_empty(self.columns, "columns")

    def get_nested_pairs(self, pairs: Pairs) -> Pairs:
        return pairs.select_columns(self.columns)

    def block(self, pairs: Pairs) -> Array:
        return self.kernel.block(self.get_nested_pairs(pairs))


def _require_non_empty(items: tuple[object, ...], name: str) -> None:
    if not items:
        raise LusiError(f"`{name}` is empty: provide at least one.")
