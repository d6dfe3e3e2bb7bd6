"""The loss of VP back-propagation, for any PyTorch network."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lusi_engine import Dataset, LusiError, Rows
from lusi_engine.component import format_key_path
from lusi_engine.fitting import find_unset_hyperparameters
from lusi_engine.kinds import Predicate, Transform, V
from lusi_engine.parsing import parse_array, parse_frame
from lusi_engine.pipeline import ComponentBuilder
from lusi_engine.plugins import get_installed_registry
from lusi_engine.solving import TrainingSet, UniqueSamples, Weighting
from lusi_plugins.baselines.base import build_default_transforms
from lusi_plugins.networks.weighting import build_weightings, check_soft_roles, require_torch

torch = require_torch()
Module: Any = torch.nn.Module


class VPLoss(Module):
    """The loss ½·Σ over classes of Eᵀ(V + τM)E, where E = targets − outputs on the training rows.

    Its gradient with respect to the outputs is −(V + τM)E. For a uniformly random batch of distinct rows and
    their indices, it returns an unbiased estimate of the full loss, and so of its gradient. The estimate can
    be negative. A row's output must not depend on its batch, as it does under batch normalisation.

    Build it with `VPLoss.of`.

    Attributes
    ----------
    rows : int
        The number of training rows. The loss is a sum: divide by `rows` for a mean.
    """

    def __init__(self, weighting: Weighting, for_classes: Mapping[int, Weighting] | None = None) -> None:
        """Use `weighting` as W for every output column, except those that are keys of `for_classes`."""
        super().__init__()
        self.rows = len(weighting.diagonal)
        self.common = _QuadraticForm(weighting)
        self.separate_classes = list(for_classes or {})
        self.for_classes = torch.nn.ModuleList(map(_QuadraticForm, (for_classes or {}).values()))

    @classmethod
    def of(
        cls,
        X: Any,
        y: Any = None,
        *,
        v: Any = None,
        predicates: Sequence[Any] = (),
        tau: float = 1.0,
        transforms: Sequence[Any] | None = None,
    ) -> VPLoss:
        """Build the loss for the training rows `X`. No hyperparameter is tuned, so all must be set.

        Parameters
        ----------
        X : array, tensor or DataFrame
            A table, or greyscale images of shape (count, height, width).
        y : array, optional
            The labels. Required only for supervised predicates and those with `only_class`. The output
            columns then correspond to the sorted labels.
        v : V or dict, optional
            The V-matrix, as for `LUSIClassifier`. Default: the identity.
        predicates : sequence of Predicate or dict
            The predicates of the soft invariants, evaluated on `X` itself.
        tau : float, default 1.0
            The weight of the invariants.
        transforms : sequence of Transform or dict, optional
            The preprocessing of `X` on which V is built. Default: encode and scale.

        Returns
        -------
        VPLoss
        """
        if not 0 <= tau < np.inf:
            raise LusiError(f"`tau` must be a finite number of at least 0, got {tau}.")
        build, rows = ComponentBuilder(get_installed_registry()).build, _to_rows(X)
        v = build(v, V | None, ("v",))
        predicates = build(predicates, tuple[Predicate, ...], ("predicates",))
        check_soft_roles(predicates)
        for key_path in find_unset_hyperparameters(v) | find_unset_hyperparameters(predicates):
            raise LusiError(f"Set {format_key_path(key_path)}: VPLoss does not tune hyperparameters.")
        if y is None and any(
            predicate.supervised or predicate.only_class is not None for predicate in predicates
        ):
            raise LusiError("A predicate that is supervised or has `only_class` requires `y`.")
        if transforms is None:
            transforms = build_default_transforms(rows)
        transforms = build(transforms, tuple[Transform, ...], ("transforms",))
        data = Dataset.of(rows, np.zeros(len(rows), int) if y is None else np.asarray(y))
        unmerged = UniqueSamples(data, np.arange(len(data)), data.weights)
        training = TrainingSet.from_samples(unmerged, transforms, predicates)
        if training.copies:
            raise LusiError(
                "`transforms` makes augmented copies, but the loss has one row per row of `X`. Add the "
                "copies to `X`."
            )
        return cls(*build_weightings(training, v, tau))

    def forward(self, outputs: Any, targets: Any, index: Any = None) -> Any:
        """Return the loss, or its unbiased estimate from a batch.

        Parameters
        ----------
        outputs, targets : tensor of shape (batch, classes) or (batch,)
            The network's outputs, and the one-hot or binary targets.
        index : tensor or sequence of int, optional
            The distinct indices of the batch in the training rows. Default: all rows, in order.

        Returns
        -------
        tensor
            A scalar.
        """
        if outputs.shape != targets.shape:
            raise LusiError(
                f"`outputs` has shape {tuple(outputs.shape)}, but `targets` has shape "
                f"{tuple(targets.shape)}. Pass `targets` as one-hot rows."
            )
        errors = (targets.to(outputs.dtype) - outputs).reshape(len(outputs), -1)
        index = self._validate_index(index, len(errors))
        if max(self.separate_classes, default=0) >= errors.shape[1]:
            raise LusiError(
                "A predicate has `only_class`, so `outputs` needs one column per class, got "
                f"{errors.shape[1]}."
            )
        total = self.common(
            errors[:, [c for c in range(errors.shape[1]) if c not in self.separate_classes]], index
        )
        for column, quadratic in zip(self.separate_classes, self.for_classes, strict=True):
            total = total + quadratic(errors[:, column, None], index)
        return total / 2

    def _validate_index(self, index: Any, batch_size: int) -> Any:
        if index is None:
            if batch_size != self.rows:
                raise LusiError(
                    f"There are {batch_size} outputs for {self.rows} training rows: pass the batch's "
                    "indices as `index`."
                )
            return slice(None)
        index = torch.as_tensor(index, device=self.common.factor.device)
        if index.shape != (batch_size,) or len(index.unique()) < batch_size:
            raise LusiError(
                f"`index` needs {batch_size} distinct indices, one per row of the batch. Draw batches "
                "without replacement."
            )
        if batch_size < min(2, self.rows) and any(
            part.factor.shape[1] for part in (self.common, *self.for_classes)
        ):
            raise LusiError(
                "A batch of one row cannot estimate products of two rows' errors. Drop it, or merge it "
                "into another batch."
            )
        return index


class _QuadraticForm(Module):
    """Σ eᵀWe over the columns e of a batch's errors, for W = diag(d) + FFᵀ."""

    def __init__(self, weighting: Weighting) -> None:
        super().__init__()
        self.register_buffer("diagonal", torch.tensor(weighting.diagonal))
        self.register_buffer("factor", torch.tensor(weighting.factor))

    def forward(self, errors: Any, index: Any) -> Any:
        diagonal, factor = self.diagonal[index].to(errors), self.factor[index].to(errors)
        row_count, batch_size = len(self.diagonal), len(errors)
        squares = errors.square().sum(dim=1)
        self_products = factor.square().sum(dim=1) @ squares
        # A row is in the batch with probability b/ℓ, but a pair only with b(b − 1)/ℓ(ℓ − 1). Squaring the
        # batch mean would weight both equally, and so overcount each row's product with itself by ℓ/b.
        cross_products = (factor.T @ errors).square().sum() - self_products
        return (
            row_count
            / batch_size
            * (diagonal @ squares + self_products + (row_count - 1) / max(batch_size - 1, 1) * cross_products)
        )


def _to_rows(X: Any) -> Rows:
    if hasattr(X, "iloc"):
        return parse_frame(X)
    values = X.detach().cpu().numpy() if torch.is_tensor(X) else np.asarray(X)
    if values.ndim == 4 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim not in (2, 3) or not values.size:
        raise LusiError(f"`X` must be a table or greyscale images, got shape {values.shape}.")
    rows = parse_array(values.reshape(len(values), -1))
    return Rows(rows.values, rows.columns, values.shape[1:] if values.ndim == 3 else None)
