"""Plan the ensemble members from the request and the size of the data, then tune and fit them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from lusi_engine import Array, LusiError, Rows, limits
from lusi_engine.component import walk_settings
from lusi_engine.data import has_colour
from lusi_engine.fitting import FittedInvariant, SearchTrial
from lusi_engine.kinds import Solver, Transform
from lusi_engine.linalg import limit_blas_threads, map_parallel
from lusi_engine.progress import track_progress
from lusi_engine.solving import TrainingSet, UniqueSamples
from lusi_plugins.kernels.standard import RBF
from lusi_plugins.lusi import thresholds
from lusi_plugins.lusi.default_members import (
    build_member,
    build_optional_members,
    build_table_members,
    build_tree_members,
)
from lusi_plugins.lusi.ensemble import (
    compute_min_error,
    compute_relative_gain,
    fit_member_weights,
    should_add_member,
)
from lusi_plugins.lusi.member import (
    EnsembleMember,
    MemberFit,
    check_exact_fit_memory,
    estimate_exact_fit_bytes,
    has_v_matrix,
)
from lusi_plugins.lusi.record import get_component_name
from lusi_plugins.lusi.request import FitRequest
from lusi_plugins.lusi.text_members import build_text_members, needs_text_members
from lusi_plugins.lusi.training import MemberTrainer, assign_initial_values, compute_tuning_loss, tune_member
from lusi_plugins.solvers.boosting import Trees
from lusi_plugins.solvers.exact import Constrained, Mixed, Semiparametric, Unconstrained
from lusi_plugins.solvers.low_rank import LowRank
from lusi_plugins.solvers.nystrom import Nystrom
from lusi_plugins.text.transforms import ProjectionTransform, Sparse
lazy from lusi_plugins.images.features import build_candidate_chains

_REQUIRED_LOSS_RATIO = 0.98
# With predicate-free members present, terms add at least this to K's mean diagonal.
_MIN_TERM_DIAGONAL = 0.25
_SHORTLIST_WEIGHT = 0.8
_MIN_QUADRATIC_GAIN = 0.01

_MIN_OFF_DIAGONAL_RATIO = 1e-3  # V counts as diagonal if its off-diagonal sum over its trace is at most this.


def plan_members(
    request: FitRequest, full_trainer: MemberTrainer, sample_trainer: MemberTrainer, is_calibrated: bool
) -> list[EnsembleMember]:
    """Return the ensemble members for `request`. Choices that need trial fits use `sample_trainer`."""
    cases, is_table_ensemble = full_trainer.cases, False
    if needs_text_members(request, cases.data.rows):
        members = build_text_members(request, full_trainer)
    elif request.transforms is None and cases.data.rows.image_shape is not None:
        members = [
            build_member(
                request,
                _choose_image_transforms(request, sample_trainer, is_calibrated),
                request.kernel or RBF(),
            )
        ]
    else:
        members = build_table_members(request, full_trainer)
        is_table_ensemble = len(members) > 1
    solver = request.solver or _choose_solver(members[0], sample_trainer, is_calibrated)
    members = [_set_unused_role_weights(attrs.evolve(member, solver=solver)) for member in members]
    if len(members) > 1 and (request.predicates or has_v_matrix(request.v)):
        first = tune_member(members[0], sample_trainer, is_calibrated).member
        members = [
            attrs.evolve(member, solver=first.solver, v=first.v, predicates=first.predicates)
            for member in members
        ]
        if can_add_members(request, cases) and isinstance(first.solver, Semiparametric | Unconstrained):
            members = _add_members_without_predicates(members, full_trainer)
    is_large = (
        cases.data.total_rows >= thresholds.MIN_ROWS_FOR_SHORTLIST
        and cases.distinct_row_count > thresholds.SHORTLIST_ROWS
    )
    if len(members) > 1 and is_large:
        members = _select_top_members(members, MemberTrainer(cases.take_subsample(thresholds.SHORTLIST_ROWS)))
    is_exact = request.solver is not None or _can_fit_exactly(members[0], cases, is_table_ensemble)
    if not is_exact:
        limit = _compute_centre_limit(len(members), cases) if is_table_ensemble else {}
        limit["synthetic"] = bool(request.synthetic_centres)
        members = [_convert_to_nystrom(member, limit) for member in members]
    # All members must score the same rows, and trees hold out the same rows as solver.nystrom.
    has_same_holdout = not is_exact or cases.distinct_row_count <= thresholds.MAX_EXACT_TABLE_ROWS
    if is_calibrated and has_same_holdout and _can_use_trees(request, cases.data.rows, solver):
        members += build_tree_members(request, full_trainer)
    return members


def can_add_members(request: FitRequest, cases: UniqueSamples) -> bool:
    """Return whether the request sets at most predicates, on a table small enough to try more members."""
    is_small = cases.distinct_row_count <= thresholds.SMALL_TABLE_ROWS and not cases.data.shards
    return is_small and _has_default_members(request, cases.data.rows)


def _has_default_members(request: FitRequest, rows: Rows) -> bool:
    parameters = (request.transforms, request.kernel, request.gamma, request.norm_bound, request.solver)
    return all(value is None for value in (*parameters, rows.image_shape)) and not has_v_matrix(request.v)


def _can_use_trees(request: FitRequest, rows: Rows, solver: Solver) -> bool:
    """Return whether to add a tree member. Trees cannot enforce predicates that every member must satisfy."""
    predicates_optional = not request.predicates or isinstance(solver, Semiparametric | Unconstrained)
    has_ordinary_columns = not all(column.has_texts for column in rows.columns)
    return predicates_optional and has_ordinary_columns and _has_default_members(request, rows)


def check_solver(request: FitRequest, cases: UniqueSamples) -> None:
    """Raise before fitting if the requested solver cannot handle the size of the data."""
    if request.solver and not request.solver.streams:
        row_count = cases.data.total_rows if cases.data.shards else cases.distinct_row_count
        check_exact_fit_memory(request.v, row_count, request.device)
        if cases.data.shards:
            raise LusiError(
                f"{request.solver.describe()} cannot read streamed rows. Set `solver` to solver.nystrom."
            )


def _choose_image_transforms(
    request: FitRequest, trainer: MemberTrainer, is_calibrated: bool
) -> tuple[Transform, ...]:
    """Return the candidate chain of image transforms with the lowest leave-one-out loss."""

    def compute_loss(transforms: tuple[Transform, ...]) -> float:
        initial_member = assign_initial_values(
            EnsembleMember(transforms, RBF(), Constrained(), device=request.device), trainer
        )
        return compute_tuning_loss(
            trainer.compute_loo_estimates(initial_member), trainer.cases, is_calibrated
        )

    pixels = trainer.cases.data.rows.pixels()
    return min(build_candidate_chains(pixels.shape[1 : 4 if has_colour(pixels) else 3]), key=compute_loss)


def _choose_solver(member: EnsembleMember, trainer: MemberTrainer, is_calibrated: bool) -> Solver:
    """Return the solver for the member's predicates. A later candidate must clearly beat an earlier one."""
    if not member.predicates:
        return Constrained()
    if any(predicate.role for predicate in member.predicates):
        return Mixed()
    rows = trainer.cases.data.rows
    initial_member = assign_initial_values(attrs.evolve(member, solver=Unconstrained()), trainer)
    invariant_count = sum(
        invariant.count_columns(rows) for invariant in trainer.get_invariants(initial_member)
    )
    if invariant_count > thresholds.MAX_TERMS:
        return Unconstrained()
    best_solver: Solver = Semiparametric()
    min_loss = math.inf
    for solver in (best_solver, Unconstrained(), *[Constrained()] * (invariant_count < len(rows) / 2)):
        try:
            tuned = tune_member(attrs.evolve(member, solver=solver), trainer, is_calibrated).member
            loss = compute_tuning_loss(trainer.compute_loo_estimates(tuned), trainer.cases, is_calibrated)
        except LusiError:
            continue
        if loss < min_loss * _REQUIRED_LOSS_RATIO:
            best_solver, min_loss = solver, loss
    return best_solver


def _add_members_without_predicates(
    members: Sequence[EnsembleMember], trainer: MemberTrainer
) -> list[EnsembleMember]:
    """Add a predicate-free copy of each member.

    The ensemble weights then regularise, so terms can be strong.
    """
    if isinstance(solver := members[0].solver, Semiparametric):
        mean_squared_norm = (
            np.square(trainer.get_training_set(members[0]).get_phi("term").term_columns).sum(axis=1).mean()
        )
        solver = Semiparametric(
            max(solver.strength, float(f"{_MIN_TERM_DIAGONAL / max(mean_squared_norm, 0.01):.2g}"))
        )
    return [
        *(attrs.evolve(member, solver=solver) for member in members),
        *(attrs.evolve(member, predicates=(), solver=Constrained()) for member in members),
    ]


def _select_top_members(members: Sequence[EnsembleMember], trainer: MemberTrainer) -> list[EnsembleMember]:
    """Return the smallest subset with `_SHORTLIST_WEIGHT` of the weight on a sample.

    Each costs a full pass.
    """
    base_members = [attrs.evolve(member, predicates=(), v=None, solver=Constrained()) for member in members]
    weights = fit_member_weights(
        [trainer.compute_loo_estimates(assign_initial_values(member, trainer)) for member in base_members],
        trainer.cases,
    )
    order = np.argsort(-weights, kind="stable")
    member_count = np.searchsorted(np.cumsum(weights[order]), _SHORTLIST_WEIGHT) + 1
    return [members[index] for index in sorted(order[:member_count])]


def _can_fit_exactly(member: EnsembleMember, cases: UniqueSamples, is_table_ensemble: bool) -> bool:
    max_rows = thresholds.MAX_EXACT_TABLE_ROWS if is_table_ensemble else thresholds.MAX_EXACT_ROWS
    return (
        not cases.data.shards
        and cases.distinct_row_count
        <= (thresholds.MAX_EXACT_ROWS_WITH_V if has_v_matrix(member.v) else max_rows)
        and estimate_exact_fit_bytes(member.v, cases.distinct_row_count) <= limits.get_memory_budget()
    )


def _compute_centre_limit(member_count: int, cases: UniqueSamples) -> dict[str, Any]:
    """Return `most_centres`, such that the total cost, quadratic in it, is independent of `member_count`."""
    growth = max(1, cases.data.total_rows / thresholds.MIN_ROWS_FOR_EXTRA_CENTRES)
    return {
        "most_centres": min(
            Nystrom().most_centres, int(thresholds.TABLE_CENTRES * math.sqrt(growth / member_count))
        )
    }


def _convert_to_nystrom(member: EnsembleMember, parameters: dict[str, Any]) -> EnsembleMember:
    """Return `member` with solver.nystrom, preserving the roles and weights of its predicates."""
    predicates = tuple(
        attrs.evolve(predicate, role=member.get_role(predicate)) for predicate in member.predicates
    )
    role_weights: dict[str, Any] = {name: getattr(member.solver, name, None) for name in ("tau", "strength")}
    return _set_unused_role_weights(
        attrs.evolve(member, predicates=predicates, solver=Nystrom(**role_weights, **parameters))
    )


def _set_unused_role_weights(member: EnsembleMember) -> EnsembleMember:
    """Fix the weight of each role that no predicate has, so that it is not tuned."""
    if not isinstance(solver := member.solver, Mixed):
        return member
    roles, parameter_by_role = (
        {predicate.role for predicate in member.predicates},
        {"soft": "tau", "term": "strength"},
    )
    unused: dict[str, Any] = {
        name: getattr(solver, name) or 0.0 for role, name in parameter_by_role.items() if role not in roles
    }
    return attrs.evolve(member, solver=attrs.evolve(solver, **unused))


@attrs.frozen(eq=False)
class FittedMember:
    """A tuned member with its solution."""

    member: EnsembleMember  # With its tuned hyperparameters.
    trials: list[SearchTrial]
    fit: MemberFit
    exact_invariants: tuple[FittedInvariant, ...]


def fit_members(
    requests: Sequence[FitRequest],
    cases: UniqueSamples,
    is_calibrated: bool,
    needs_weights: bool,
    every_row: bool,
) -> list[FittedMember]:
    """Plan, tune and fit the members, with leave-one-out estimates if any of the three flags is set."""
    full_trainer = MemberTrainer(cases, every_row)
    is_small = cases.distinct_row_count <= thresholds.MAX_TUNING_ROWS and not cases.data.shards
    sample_trainer = (
        full_trainer if is_small else MemberTrainer(cases.take_subsample(thresholds.MAX_TUNING_ROWS))
    )
    planned = [
        member
        for request in requests
        for member in plan_members(request, full_trainer, sample_trainer, is_calibrated)
    ]
    # A group's probabilities can match its class counts only if every row has an estimate.
    full_trainer.every_row |= any(map(_has_exact_invariants, planned))
    has_cross_fit = any(member.cross_fit for member in planned)
    loo_start = min(split.scored.start for split in full_trainer.compute_splits()) if has_cross_fit else 0
    leave_out = every_row or is_calibrated or (needs_weights and len(planned) > 1)

    def fit_member(member: EnsembleMember) -> FittedMember:
        trainer = full_trainer.copy_with_shared_cache()
        tuned = tune_member(
            member, trainer if is_small else sample_trainer.copy_with_shared_cache(), is_calibrated
        )
        member = tuned.member
        if _should_use_low_rank(member, requests, cases):
            member = attrs.evolve(member, solver=LowRank())
        if loo_start and not any(step.supervised for step in member.transforms):
            # So that the same rows are held out in a resolved model from which the other members were pruned.
            member = attrs.evolve(member, cross_fit=True)
        result = trainer.fit_member(member, loo_start if leave_out else None)
        training = trainer.get_training_set(member)
        result = attrs.evolve(result, notes=(*result.notes, *_collect_member_notes(member, training)))
        exact_invariants = tuple(
            invariant for invariant in training.invariants if member.get_role(invariant.predicate) == "exact"
        )
        return FittedMember(member, tuned.trials, result, exact_invariants)

    if _should_fit_in_parallel(planned, cases):
        # Tree members are single-threaded, so they start first.
        order = np.argsort([not isinstance(member.solver, Trees) for member in planned], kind="stable")
        result = map_parallel(fit_member, [planned[index] for index in order])
        members = [result[index] for index in np.argsort(order)]
    else:
        members = [fit_member(member) for member in track_progress(planned, "Fitting kernels", len(planned))]
    if needs_weights and len(requests) == 1 and requests[0].transforms is None:
        members = _prune_quadratic_members(members, cases)
    # An optional member has no user predicates, and solver.margin needs a calibration that learns.
    allows_optional = (
        is_calibrated and cases.data.has_classes and len(requests) == 1 and not planned[-1].predicates
    )
    if allows_optional and can_add_members(requests[0], cases):
        return _add_optional_members(members, requests[0], full_trainer, fit_member)
    return members


def get_loo_estimates(members: Sequence[FittedMember]) -> list[Array]:
    return [np.asarray(member.fit.loo) for member in members]


def _should_use_low_rank(
    member: EnsembleMember, requests: Sequence[FitRequest], cases: UniqueSamples
) -> bool:
    """Return whether to fit on synthetic centres directly, which is cheaper than projecting an exact fit."""
    return (
        cases.distinct_row_count > thresholds.SMALL_TABLE_ROWS
        and all(request.synthetic_centres and request.solver is None for request in requests)
        and isinstance(member.solver, Constrained)
        and not (member.predicates or has_v_matrix(member.v) or member.norm_bound)
        and member.device == "cpu"
        and not any(isinstance(step, ProjectionTransform) for _, step in walk_settings(member.transforms))
    )


def _prune_quadratic_members(members: list[FittedMember], cases: UniqueSamples) -> list[FittedMember]:
    """Drop the quadratic members of a sparse matrix unless they clearly lower the loss.

    They compare each new row with every centre, whereas a linear member is one sparse product.
    """
    linear_members = [
        fitted
        for fitted in members
        if not any(isinstance(step, Sparse) and step.power > 1 for step in fitted.member.transforms)
    ]
    if len(linear_members) == len(members):
        return members
    gain = compute_relative_gain(get_loo_estimates(members), get_loo_estimates(linear_members), cases)
    return members if gain > _MIN_QUADRATIC_GAIN else linear_members


def _has_exact_invariants(member: EnsembleMember) -> bool:
    return not member.solver.streams and any(
        member.get_role(predicate) == "exact" for predicate in member.predicates
    )


def _should_fit_in_parallel(planned: Sequence[EnsembleMember], cases: UniqueSamples) -> bool:
    """Return whether one thread per member fits in memory and beats sequential multithreaded fits."""
    if cases.distinct_row_count not in thresholds.PARALLEL_MEMBER_ROW_RANGE or cases.data.shards:
        return False
    with limit_blas_threads() as thread_count:
        required_bytes = min(thread_count, len(planned)) * max(
            estimate_exact_fit_bytes(member.v, cases.distinct_row_count) for member in planned
        )
        uses_more_threads = len(planned) >= min(
            thread_count, cases.distinct_row_count / thresholds.ROWS_PER_THREAD
        )
    return uses_more_threads and required_bytes < limits.get_memory_budget()


def _add_optional_members(
    members: list[FittedMember],
    request: FitRequest,
    trainer: MemberTrainer,
    fit_member: Callable[[EnsembleMember], FittedMember],
) -> list[FittedMember]:
    """Return `members` and the optional members that clearly improve the ensemble."""
    for sequence in build_optional_members(
        request, trainer, compute_min_error(get_loo_estimates(members), trainer.cases)
    ):
        for candidate in sequence:
            try:
                extended = [*members, fit_member(candidate)]
            except LusiError:  # The user did not request this member, so its failure is not an error.
                break
            if not should_add_member(get_loo_estimates(extended), trainer.cases):
                break
            members = extended
    return members


def _collect_member_notes(member: EnsembleMember, training: TrainingSet) -> list[str]:
    notes = []
    if any(predicate.only_class is not None for predicate in member.predicates):
        notes.append(
            "A class with its own predicates is solved separately, and the other classes make up the sum "
            "to 1."
        )
    if member.v is not None and not member.solver.streams and (v := training.cached_v) is not None:
        trace = v.compute_full_diagonal().sum()
        if (
            np.square(v.factor.sum(axis=0)).sum() + v.diagonal.sum() - trace
            <= _MIN_OFF_DIAGONAL_RATIO * trace
        ):
            notes.append(
                f"{get_component_name(member.v)} has collapsed to a diagonal matrix on these rows, so it "
                "only reweights them. v.additive and v.gaussian do not collapse."
            )
    return notes
