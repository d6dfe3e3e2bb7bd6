"""The parameters of classifier.lusi and classifier.blend. None means that the fit chooses the value."""

from pathlib import Path
from typing import Any, ClassVar, Literal

import attrs

from lusi_engine import LusiError, Rows, key, tunable
from lusi_engine.component import get_parameter_fields
from lusi_engine.fitting import RowAligned
from lusi_engine.kinds import (
    Calibration,
    Classifier,
    Kernel,
    Knowledge,
    Label,
    Predicate,
    Solver,
    Transform,
    V,
    expand_statements,
    list_named_classes,
)
from lusi_plugins.kernels.function import Precomputed
from lusi_plugins.lusi import thresholds

_DECISION_PARAMETERS = ("costs", "min_recall", "min_precision")

Costs = dict[str, float | dict[str, float]] | tuple[tuple[float, ...], ...]


def make_gamma_field() -> Any:
    return tunable(1e-6, 0.1, 1e3, above=0, doc="The regularisation constant.")


@attrs.frozen
class ModelParameters(Classifier):
    """The parameters that apply to the ensemble rather than to each member."""

    predicts_values: ClassVar[bool] = True
    cli_parameters: ClassVar[tuple[str, ...]] = (
        "knowledge",
        *_DECISION_PARAMETERS,
        "positive",
        "compress",
        "exposure",
        "synthetic_centres",
        "compact",
        "embed",
    )
    keys_for_classes: ClassVar[tuple[str, ...]] = ("calibration", *_DECISION_PARAMETERS, "positive")
    keys_for_values: ClassVar[tuple[str, ...]] = ("compress", "exposure")

    knowledge: tuple[Knowledge, ...] = key(
        (),
        kw_only=True,
        doc=(
            "Prior knowledge: population rates, counts, means, bound constraints (rules), monotonic "
            "constraints and weak rules."
        ),
    )
    costs: Costs | None = key(
        None,
        kw_only=True,
        doc=(
            "Cost-sensitive classification: predict the class of lowest expected cost. Per true class: the "
            "cost of misclassifying it, or a table of the cost of each prediction."
        ),
    )
    min_recall: float | None = key(
        None,
        kw_only=True,
        above=0,
        below=1,
        doc="For binary classification: set the decision threshold to reach this recall.",
    )
    min_precision: float | None = key(
        None,
        kw_only=True,
        above=0,
        below=1,
        doc="For binary classification: set the decision threshold to reach this precision.",
    )
    positive: Label | None = key(
        None,
        kw_only=True,
        doc="The positive class for `min_recall` and `min_precision`. Default: the minority class.",
    )
    calibration: Calibration | None = key(
        None, kw_only=True, doc="The probability calibration. Default: calibration.softmax."
    )
    compress: bool | None = key(
        None,
        kw_only=True,
        doc=(
            "For regression: also fit a transformed target with less skew and lighter tails, and average "
            "the two fits. Default: true unless `kernel`, `solver` or `norm_bound` is set."
        ),
    )
    exposure: str | None = key(
        None,
        kw_only=True,
        doc=(
            "For regression: a column, such as years at risk, to which the expected target is proportional. "
            "The model learns the rate per unit of it."
        ),
    )
    synthetic_centres: bool | None = key(
        None,
        kw_only=True,
        doc=(
            "Project each kernel model onto a few synthetic centres, so that it predicts faster and its "
            "file contains no training row. Default: true unless `kernel`, `solver` or `norm_bound` is set."
        ),
    )
    compact: bool = key(
        False,
        kw_only=True,
        doc=(
            "Distil the model into a small neural network, and keep only that. It predicts faster, and "
            "contains no training row."
        ),
    )

    def __attrs_post_init__(self) -> None:
        if len(provided := [name for name in _DECISION_PARAMETERS if getattr(self, name) is not None]) > 1:
            raise LusiError(
                f"`{provided[0]}` and `{provided[1]}` both set the decision rule. Keep one of them."
            )
        if self.positive is not None and self.min_recall is None and self.min_precision is None:
            raise LusiError(
                f"`positive` is {self.positive!r}, but it applies only to `min_recall` or `min_precision`. "
                "Set one of them."
            )

    @property
    def has_no_fitted_postprocessing(self) -> bool:
        """Whether no step after the head is fitted to out-of-fold predictions."""
        return not (self.knowledge or self.compact) and self.min_recall is None and self.min_precision is None

    @property
    def has_decision_rule(self) -> bool:
        """Whether the predicted class can differ from the most probable one."""
        return any(getattr(self, name) is not None for name in _DECISION_PARAMETERS)

    def list_declared_classes(self, rows: Rows) -> list[str]:
        return list_named_classes(self.knowledge, rows)

    def list_voted_classes(self, rows: Rows) -> list[str]:
        return list_named_classes((part for part in expand_statements(self.knowledge) if part.is_weak), rows)

    def list_fit_only_columns(self) -> list[str]:
        return [name for part in expand_statements(self.knowledge) for name in part.list_fit_only_columns()]

    def get_model_parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in get_parameter_fields(ModelParameters)}


@attrs.frozen
class FitRequest(ModelParameters, RowAligned):
    """The parameters of classifier.lusi, as the user set them."""

    transforms: tuple[Transform, ...] | None = key(
        None, doc="The preprocessing steps. Default: encode and scale, or image features."
    )
    cross_fit: bool = key(
        False,
        kw_only=True,
        doc=(
            "Fit supervised transforms on a subset of the rows, and compute leave-one-out estimates only "
            "for the others. Up to 2,000 rows, each half is used in turn and f is the mean. If false, "
            "supervised transforms require k-fold cross-validation."
        ),
    )
    embed: Path | str | None = key(
        None,
        kw_only=True,
        doc=(
            "A pretrained embedding model for free text or images: a directory, or a name on the Hugging "
            "Face hub, which the fit downloads. It requires the embed extra."
        ),
    )
    kernel: Kernel | None = key(None, doc="The kernel. Default: an ensemble of several kernels.")
    gamma: float = make_gamma_field()
    norm_bound: float | None = key(
        None, above=0, doc="Set gamma so that no class's ‖f‖² exceeds this (10.2)."
    )
    v: V | None = key(None, doc="The V-matrix. Default: the identity.")
    predicates: tuple[Predicate, ...] = key(
        (), doc="Functions of the input columns that define the statistical invariants."
    )
    solver: Solver | None = key(
        None, doc="The solver. Default: chosen by leave-one-out cross-validation and the size of the data."
    )
    precision: Literal["single", "double"] | None = key(
        None,
        doc=(
            "The floating-point precision of the fit, and the lowest that prediction may use. Default: "
            "double if `kernel` is set."
        ),
    )
    device: str = key("cpu", doc='A PyTorch device, such as "cuda". It requires the torch extra.')

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.gamma is not None and self.norm_bound is not None:
            raise LusiError(
                f"`gamma` ({self.gamma}) and `norm_bound` ({self.norm_bound}) both set the regularisation. "
                "Keep one of them."
            )
        for predicate in self.predicates:
            if self.solver and predicate.role not in (None, *self.solver.roles):
                raise LusiError(
                    f"{self.solver.describe()} cannot give {predicate.describe()} the role "
                    f'"{predicate.role}". Use solver.mixed, or unset `solver`.'
                )
            role = predicate.role or (self.solver and self.solver.roles[0])
            if role == "term" and not predicate.supports_new_rows:
                raise LusiError(
                    f"{predicate.describe()} is unknown at new rows, so it cannot be a term of f. Set its "
                    '`role` to "exact" or "soft", or pass it as a function of X.'
                )

    def align_to_rows(self, rows: Rows) -> FitRequest:
        """Make a precomputed Φ exact unless it has a role, and add the transform for a precomputed K."""
        request = self
        if self.solver is None and any(
            not (predicate.supports_new_rows or predicate.role) for predicate in self.predicates
        ):
            exact = (
                predicate
                if predicate.supports_new_rows or predicate.role
                else attrs.evolve(predicate, role="exact")
                for predicate in self.predicates
            )
            request = attrs.evolve(request, predicates=tuple(exact))
        if isinstance(self.kernel, Precomputed):
            request = attrs.evolve(request, transforms=self.kernel.build_transforms(self.transforms, rows))
        return request

    def get_image_size(self) -> tuple[int, int] | None:
        return None if self.embed is None else (224, 224)  # The common input size of pretrained models.

    def estimate_memory(self, rows: int, columns: int) -> int:
        in_memory_rows = (
            rows if self.solver and not self.solver.streams else min(rows, thresholds.MAX_EXACT_ROWS)
        )
        return super().estimate_memory(rows, columns) + 24 * in_memory_rows**2
