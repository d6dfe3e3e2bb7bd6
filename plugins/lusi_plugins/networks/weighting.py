"""The weighting V + τM of a network's loss, and the checks that must work without PyTorch."""

from collections.abc import Sequence
from typing import Any

from lusi_engine import LusiError
from lusi_engine.kinds import Kernel, Predicate, V
from lusi_engine.solving import Problem, TrainingSet, Weighting


def require_torch() -> Any:
    """Return the `torch` module, or raise an error with installation instructions."""
    try:
        import torch
    except ModuleNotFoundError:
        raise LusiError(
            'Training a network needs PyTorch. Install it with pip install torch, or the extra ".[torch]".'
        ) from None
    return torch


def build_weightings(
    training: TrainingSet, v: V | None, tau: float
) -> tuple[Weighting, dict[int, Weighting]]:
    """Return the common W = V + τM, and a W for each class that has class-specific predicates."""

    def build_for_class(index: int | None) -> Weighting:
        return Problem(training, Kernel(), 0.0, v, training.get_phi("soft", index)).weighting(tau)

    separate_classes = {
        index
        for invariant in training.invariants
        if (index := training.get_class_index(invariant)) is not None
    }
    return build_for_class(None), {index: build_for_class(index) for index in sorted(separate_classes)}


def check_soft_roles(predicates: Sequence[Predicate]) -> None:
    for predicate in predicates:
        if predicate.role not in (None, "soft"):
            raise LusiError(
                f"A network enforces invariants only softly, but {predicate.describe()} has `role` "
                f'"{predicate.role}". Unset `role`.'
            )
