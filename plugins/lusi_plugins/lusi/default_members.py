"""The members of the default ensemble for tabular data. docs/default.md gives the reason for each."""

import attrs
import numpy as np

from lusi_engine import Rows
from lusi_engine.kinds import Kernel, Transform
from lusi_engine.linalg import map_parallel
from lusi_engine.solving import UniqueSamples
from lusi_plugins.kernels.composite import Sum
from lusi_plugins.kernels.standard import RBF, Laplacian, Linear, Matern
from lusi_plugins.lusi import thresholds
from lusi_plugins.lusi.member import EnsembleMember
from lusi_plugins.lusi.request import FitRequest
from lusi_plugins.lusi.training import MemberTrainer
from lusi_plugins.predicates.moments import Moments
from lusi_plugins.solvers.boosting import Trees
from lusi_plugins.solvers.exact import Constrained, Unconstrained
from lusi_plugins.solvers.inequality import Margin
from lusi_plugins.transforms.encoding import Encode
from lusi_plugins.transforms.scaling import Normalise, Rank, Scale
from lusi_plugins.transforms.supervised import FittedWidths, Relevance, Rotate, Widths
from lusi_plugins.v.marginal import Additive

# Above this leave-one-out error, relative to the baseline's, solver.margin is slow and rarely helps.
_MAX_MARGIN_ERROR_RATIO = 0.3
_MIN_SQUARED_CORRELATION = 0.55  # The mean, over columns, of the sum of squared correlations with the others.
_STANDARD_TRANSFORMS = (Encode(), Rank(share=0.0, limit=100.0), Normalise())


def build_member(request: FitRequest, transforms: tuple[Transform, ...], kernel: Kernel) -> EnsembleMember:
    """Return a member with `transforms`, `kernel` and every other parameter of `request`."""
    return EnsembleMember(
        transforms,
        kernel,
        request.solver or Constrained(),
        request.gamma,
        request.norm_bound,
        request.v,
        request.predicates,
        request.cross_fit,
        request.precision or ("double" if request.kernel else "single"),
        request.device,
    )


def build_table_members(request: FitRequest, trainer: MemberTrainer) -> list[EnsembleMember]:
    """Return the kernel members for a table. Choices that apply to all members are made on the first."""
    if request.kernel is not None:
        transforms = (Encode(), Scale()) if request.transforms is None else request.transforms
        return [build_member(request, transforms, request.kernel)]
    if request.transforms is not None:
        return [
            build_member(request, request.transforms, kernel) for kernel in (Matern(), Laplacian(), RBF())
        ]
    cases, base_transforms = trainer.cases, _build_base_transforms(trainer.cases)

    def make_member(transforms: tuple[Transform, ...], kernel: Kernel, gamma: float) -> EnsembleMember:
        is_supervised = any(step.supervised for step in transforms)
        member = attrs.evolve(build_member(request, transforms, kernel), cross_fit=is_supervised)
        has_fixed_gamma = request.gamma is not None or request.norm_bound is not None
        return member if has_fixed_gamma else attrs.evolve(member, gamma=_scale_by_row_weight(gamma, cases))

    can_learn_features, members = cases.distinct_row_count >= thresholds.MIN_ROWS_FOR_FEATURE_LEARNING, []
    is_small = cases.distinct_row_count <= thresholds.SMALL_TABLE_ROWS and not cases.data.shards
    has_few_rows = is_small and cases.distinct_row_count <= thresholds.TINY_TABLE_ROWS
    is_grouped = cases.units is not None  # Many grouped rows may amount to few independent observations.
    if can_learn_features:
        members += [
            make_member(*specification)
            for specification in _build_supervised_specifications(base_transforms, trainer)
        ]
    if not can_learn_features or (is_small and cases.data.has_classes):
        members += [make_member(_STANDARD_TRANSFORMS, RBF(2.0), 0.02)]
    # A linear function has too few coefficients to satisfy many invariants.
    if (is_grouped or not can_learn_features) and not request.predicates:
        members += [make_member((*base_transforms, Normalise()), Linear(), _scale_by_group_size(1.0, cases))]
    if is_grouped or (has_few_rows and (cases.data.has_classes or not can_learn_features)):
        smooth_kernel = RBF(0.25) if cases.data.has_classes else _add_linear_kernel(RBF(0.25), 1.0)
        members += [
            make_member((*base_transforms, Normalise()), smooth_kernel, _scale_by_group_size(0.3, cases))
        ]
    return members


def build_tree_members(request: FitRequest, trainer: MemberTrainer) -> list[EnsembleMember]:
    """Return the gradient boosting member, without predicates, if the table is large enough for its folds."""
    cases, row_count = trainer.cases, trainer.cases.distinct_row_count
    if (
        row_count if cases.units is None else min(row_count, cases.units.max() + 1)
    ) < thresholds.MIN_ROWS_FOR_FEATURE_LEARNING:
        return []
    base_transforms = _build_base_transforms(cases)
    column_count, class_count = (
        len(trainer.get_features(base_transforms).rows.columns),
        len(cases.data.classes),
    )
    if (
        not 0 < column_count <= thresholds.MAX_COLUMNS_TO_RANK
        or class_count > thresholds.MAX_CLASSES_FOR_TREES
    ):
        return []
    depth, bins, rounds, rate = next(
        settings for max_rows, settings in thresholds.TREE_SETTINGS.items() if row_count <= max_rows
    )
    linear = not class_count and column_count <= thresholds.MAX_COLUMNS_TO_ROTATE
    solver = Trees(depth=depth, rounds=rounds, rate=rate, bins=bins, linear=linear)
    return [
        EnsembleMember(
            base_transforms, Linear(), solver, _scale_by_row_weight(30.0, cases), device=request.device
        )
    ]


def _build_base_transforms(cases: UniqueSamples) -> tuple[Transform, ...]:
    can_rank = len(cases.data.rows.columns) <= thresholds.MAX_COLUMNS_TO_RANK
    return Encode(), Rank() if can_rank else Rank(share=0.0)


def _build_supervised_specifications(
    base_transforms: tuple[Transform, ...], trainer: MemberTrainer
) -> list[tuple[tuple[Transform, ...], Kernel, float]]:
    """Return the transforms, kernel and gamma of each member that learns features or gamma from labels."""
    cases = trainer.cases
    relevance_chain = (
        *base_transforms,
        Relevance(rounds=2 if cases.distinct_row_count < thresholds.MIN_ROWS_FOR_EXTRA_ROUNDS else 4),
    )
    widths_chain, manhattan_chain = (
        (*relevance_chain, Widths()),
        (*relevance_chain, Relevance(rounds=1), Normalise("manhattan")),
    )
    rotation_chains = [(*base_transforms, Rotate(), Normalise())] * _should_rotate(
        trainer.get_features(base_transforms).rows, cases
    )

    def fit_chains(train_slice: slice) -> float:
        """Fit the common steps and then all chains in parallel, and return the learned gamma."""
        trainer.get_features(relevance_chain, train_slice)
        fitted, *_ = map_parallel(
            lambda chain: trainer.get_features(chain, train_slice).chain.steps[-1].fitted,
            (widths_chain, manhattan_chain, *rotation_chains),
        )
        assert isinstance(fitted, FittedWidths)
        return fitted.gamma

    gamma = float(
        np.exp(np.log(map_parallel(fit_chains, [split.train for split in trainer.compute_splits()])).mean())
    )
    if cases.data.has_classes:
        rotation_members = [(chain, RBF(1.0), 0.1) for chain in rotation_chains]
        return [
            (widths_chain, Matern(1.0), gamma),
            (manhattan_chain, Laplacian(2.0), gamma),
            *rotation_members,
        ]
    # A regression target often has a trend, which a linear kernel extrapolates.
    members = [
        (widths_chain, _add_linear_kernel(Matern(1.0), 1.0), gamma),
        (manhattan_chain, _add_linear_kernel(Laplacian(0.7), 2.0), gamma / 2),
    ]
    # A Laplacian kernel this wide is nearly additive over the columns.
    if cases.distinct_row_count <= thresholds.SMALL_TABLE_ROWS:
        members += [
            ((*base_transforms, Normalise("manhattan")), _add_linear_kernel(Laplacian(0.3), 3.0), gamma / 4)
        ]
    return [*members, *((chain, _add_linear_kernel(RBF(0.5), 8.0), gamma) for chain in rotation_chains)]


def _add_linear_kernel(kernel: Kernel, weight: float) -> Kernel:
    return Sum((kernel, Linear()), (1.0, weight))


def _should_rotate(features: Rows, cases: UniqueSamples) -> bool:
    """Return whether to add transform.rotate.

    Classification requires correlated numeric columns or, on many rows, more numeric than indicator columns.
    """
    if len(features.columns) > thresholds.MAX_COLUMNS_TO_ROTATE:
        return False
    if not cases.data.has_classes:
        return True
    numeric_values = features.values[:, [column.kind != "indicator" for column in features.columns]]
    varying_count = (is_varying := numeric_values.std(axis=0) > 0).sum()
    if varying_count < 2:
        return False
    if cases.distinct_row_count > thresholds.SMALL_TABLE_ROWS and 2 * varying_count > len(features.columns):
        return True
    null_correlation = varying_count / len(numeric_values)
    return bool(
        np.square(np.corrcoef(numeric_values[:, is_varying].T)).sum() / varying_count - 1 - null_correlation
        >= _MIN_SQUARED_CORRELATION
    )


def build_optional_members(
    request: FitRequest, trainer: MemberTrainer, error: float
) -> list[list[EnsembleMember]]:
    """Return sequences of members to add only if they clearly help. `error` is the best member's error rate.

    Within a sequence, a member is tried only if the previous one was added.
    """
    cases, sequences = trainer.cases, []
    if (
        cases.distinct_row_count < thresholds.MIN_ROWS_FOR_FEATURE_LEARNING
        or not error
        or all(column.has_texts for column in cases.data.rows.columns)
    ):
        return []
    base_member = attrs.evolve(
        build_member(request, _STANDARD_TRANSFORMS, RBF(1.0)), predicates=(), v=None, cross_fit=False
    )
    has_few_rows, column_count = (
        cases.distinct_row_count <= thresholds.TINY_TABLE_ROWS,
        len(trainer.get_features(_STANDARD_TRANSFORMS).rows.columns),
    )
    max_classes = (
        thresholds.MAX_CLASSES_FOR_MARGIN_ON_TINY_TABLE if has_few_rows else thresholds.MAX_CLASSES_FOR_MARGIN
    )
    baseline_error = 1 - cases.compute_class_weights().sum(axis=0).max() / cases.data.weights.sum()
    if error <= _MAX_MARGIN_ERROR_RATIO * baseline_error and len(cases.data.classes) <= max_classes:
        margin = attrs.evolve(
            base_member, gamma=_scale_by_row_weight(0.001, cases), solver=Margin(strength=0.0)
        )
        sequences.append([attrs.evolve(margin, kernel=RBF(delta)) for delta in (0.25, 1.0)])
    if has_few_rows and column_count <= thresholds.MAX_COLUMNS_FOR_V and not request.predicates:
        soft = attrs.evolve(base_member, predicates=(Moments(central=True),), solver=Unconstrained(10.0))
        sequences.append([attrs.evolve(soft, gamma=_scale_by_row_weight(0.1, cases), v=Additive(mix=0.5))])
    return sequences


def _scale_by_group_size(gamma: float, cases: UniqueSamples) -> float:
    """Scale `gamma` by √(mean group size): a group is worth more than one row, but less than all its rows."""
    return (
        gamma if cases.units is None else gamma * (cases.observations.sum() / (cases.units.max() + 1)) ** 0.5
    )


def _scale_by_row_weight(gamma: float, cases: UniqueSamples) -> float:
    return float(f"{gamma * cases.row_weight:.4g}")
