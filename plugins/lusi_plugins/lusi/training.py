"""Training of one ensemble member: fitting, leave-one-out estimates and hyperparameter tuning."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from lusi_engine import Array, LusiError
from lusi_engine.component import KeyPath, SearchRange, replace_settings
from lusi_engine.fitting import (
    FittedInvariant,
    SearchTrial,
    StepCache,
    TrainingFeatures,
    compute_range_scales,
    find_unset_hyperparameters,
    fit_features,
    fit_invariants,
    run_pattern_search,
)
from lusi_engine.kinds import Solver, Transform
from lusi_engine.linalg import get_backend
from lusi_engine.solving import TrainingSet, UniqueSamples
from lusi_plugins.calibrations.calibrators import fit_slope
from lusi_plugins.lusi import thresholds
from lusi_plugins.lusi.member import EnsembleMember, MemberFit, solve_member

_SLOPE_PRIOR = 0.02  # In rows. It keeps the softmax slope finite on separable data.
_GAMMA_PATH: KeyPath = ("gamma",)


@attrs.frozen
class CrossFitSplit:
    """The distinct rows that fit supervised transforms in one split, and those that may be scored."""

    train: slice
    scored: slice


@attrs.frozen(eq=False)
class _TrainerCache:
    """Fitted steps that members reuse on the same cases.

    A race between threads is benign: entries are equal.
    """

    steps: StepCache = attrs.Factory(StepCache)
    invariants: dict[str, tuple[FittedInvariant, ...]] = attrs.Factory(dict)
    folds: dict[int, _TrainerCache] = attrs.Factory(dict)


class MemberTrainer:
    """Fits members on `cases`, and caches what the fits have in common.

    With `every_row`, all rows are scored.
    """

    def __init__(
        self, cases: UniqueSamples, every_row: bool = False, cache: _TrainerCache | None = None
    ) -> None:
        self.cases, self.every_row = cases, every_row
        self._cache = cache or _TrainerCache()
        self._training_set_key: Any = None
        self._training_sets: dict[int, TrainingSet] = {}
        self._fold_trainers: list[MemberTrainer] = []
        self._solvers_without_loo: set[type] = set()

    def copy_with_shared_cache(self) -> MemberTrainer:
        """Return a trainer for another member or thread, reusing only fitted transforms and predicates."""
        return MemberTrainer(self.cases, self.every_row, self._cache)

    def compute_splits(self) -> list[CrossFitSplit]:
        """Return the cross-fit splits.

        Large data has one, which trains on a subset and scores only the last rows.

        No group is on both sides of a split. If the last rows span too few groups, all rows are scored.
        """
        cases, row_count = self.cases, self.cases.distinct_row_count
        train_count = min(
            row_count // 2,
            int(
                np.clip(
                    row_count * thresholds.TRANSFORM_TRAIN_FRACTION, *thresholds.TRANSFORM_TRAIN_ROW_RANGE
                )
            ),
        )
        if row_count > thresholds.SMALL_TABLE_ROWS and not self.every_row:
            scored = slice(
                cases.find_group_boundary(max(train_count, row_count - thresholds.MAX_SCORED_ROWS)), row_count
            )
            if (
                cases.units is None
                or len(np.unique(cases.units[cases.get_sample_slice(scored)])) >= thresholds.MIN_SCORED_GROUPS
            ):
                return [CrossFitSplit(slice(0, min(train_count, scored.start)), scored)]
        middle = cases.find_group_boundary(row_count // 2)
        return [
            CrossFitSplit(slice(0, min(train_count, middle)), slice(middle, row_count)),
            CrossFitSplit(slice(middle, min(middle + train_count, row_count)), slice(0, middle)),
        ]

    def get_features(
        self, transforms: Sequence[Transform], train_slice: slice | None = None
    ) -> TrainingFeatures:
        """Return the cached features of `transforms`, with supervised steps fitted on `train_slice`."""
        case_slice = None if train_slice is None else self.cases.get_sample_slice(train_slice)
        return fit_features(transforms, self.cases.data, case_slice, self._cache.steps)

    def get_invariants(self, member: EnsembleMember) -> tuple[FittedInvariant, ...]:
        if (cache_key := repr(member.predicates)) not in self._cache.invariants:
            self._cache.invariants[cache_key] = fit_invariants(member.predicates, self.cases.data)
        return self._cache.invariants[cache_key]

    def get_training_set(self, member: EnsembleMember, split_index: int = 0) -> TrainingSet:
        cache_key = (member.transforms, member.predicates, member.device, member.cross_fit)
        if self._training_set_key != cache_key:
            self._training_set_key, self._training_sets = cache_key, {}
        if split_index not in self._training_sets:
            train_slice = self.compute_splits()[split_index].train if self._should_cross_fit(member) else None
            features = self.get_features(member.transforms, train_slice)
            self._training_sets[split_index] = TrainingSet(
                self.cases, features, self.get_invariants(member), get_backend(member.device)
            )
        return self._training_sets[split_index]

    def fit_member(self, member: EnsembleMember, loo_start: int | None = None) -> MemberFit:
        """Fit `member`, with leave-one-out estimates from distinct row `loo_start` on, unless it is None."""
        closed_form_start = None if self._has_supervised_steps(member) else loo_start
        if self._should_cross_fit(member):
            fit = self._run_cross_fit(member, closed_form_start is not None)
        else:
            fit = solve_member(member, self.get_training_set(member), closed_form_start)
        if loo_start is None or fit.loo is not None:
            return fit
        self._solvers_without_loo.add(type(member.solver))
        return attrs.evolve(
            fit, loo=self._estimate_by_folds(attrs.evolve(member, gamma=fit.gamma, norm_bound=None))
        )

    def compute_loo_estimates(self, member: EnsembleMember) -> Array:
        """Return `fit_member(member, 0).loo`, without the fit on all rows if folds are used."""
        if self._has_supervised_steps(member) or type(member.solver) in self._solvers_without_loo:
            return self._estimate_by_folds(member)
        return np.asarray(self.fit_member(member, 0).loo)

    def _should_cross_fit(self, member: EnsembleMember) -> bool:
        return member.cross_fit and self.cases.distinct_row_count > 1

    def _has_supervised_steps(self, member: EnsembleMember) -> bool:
        steps = () if self._should_cross_fit(member) else member.transforms
        return any(step.supervised for step in steps) or any(
            predicate.supervised for predicate in member.predicates
        )

    def _run_cross_fit(self, member: EnsembleMember, leave_out: bool) -> MemberFit:
        splits = self.compute_splits()
        fits = [
            solve_member(
                member, self.get_training_set(member, index), split.scored.start if leave_out else None
            )
            for index, split in enumerate(splits)
        ]
        loo = fits[0].loo
        if loo is not None:
            # Only the rows that trained the first split's transforms need the second split's estimates.
            train_cases = self.cases.get_sample_slice(
                splits[-1].scored if len(splits) > 1 else splits[0].train
            )
            loo[train_cases] = np.asarray(fits[1].loo)[train_cases] if len(splits) > 1 else np.nan
        return attrs.evolve(fits[0], functions=tuple(fit.functions[0] for fit in fits), loo=loo)

    def _estimate_by_folds(self, member: EnsembleMember) -> Array:
        """Return k-fold estimates, for a member that has no closed-form leave-one-out."""
        data, backend = self.cases.data, get_backend(member.device)
        folds = self.cases.split_folds(thresholds.FOLD_COUNT)[
            : 1 if len(data) >= thresholds.MIN_ROWS_FOR_ONE_FOLD else None
        ]
        self._fold_trainers = self._fold_trainers or [
            MemberTrainer(
                self.cases.exclude_samples(fold), cache=self._cache.folds.setdefault(index, _TrainerCache())
            )
            for index, fold in enumerate(folds)
        ]
        estimates = np.full((len(data), data.take(slice(1)).targets().shape[1]), np.nan)
        for fold, trainer in zip(folds, self._fold_trainers, strict=True):
            rows, functions = data.rows.take(fold), trainer.fit_member(member).functions
            estimates[fold] = np.mean(
                [function.compute_estimates(rows, backend) for function in functions], axis=0
            )
        return estimates


@attrs.frozen(eq=False)
class TunedMember:
    member: EnsembleMember
    trials: list[SearchTrial]


def tune_member(member: EnsembleMember, trainer: MemberTrainer, is_calibrated: bool) -> TunedMember:
    """Tune the unset hyperparameters by leave-one-out. If every trial fails, raise the first error."""
    if not (ranges := _get_search_ranges(member)):
        return TunedMember(member, [])
    float32_member = attrs.evolve(member, precision="single")
    failures: list[LusiError] = []

    def evaluate_trial(values: dict[KeyPath, float]) -> float:
        try:
            candidate = replace_settings(float32_member, values)
            return compute_tuning_loss(
                trainer.compute_loo_estimates(candidate), trainer.cases, is_calibrated, candidate.solver
            )
        except LusiError as error:
            failures.append(error)
            return math.inf

    trials = run_pattern_search(evaluate_trial, ranges, _compute_search_scales(member, ranges, trainer))
    if math.isinf(trials[-1].score) and failures:
        raise failures[0]
    return TunedMember(
        replace_settings(member, trials[-1].values), [trial for trial in trials if math.isfinite(trial.score)]
    )


def assign_initial_values(member: EnsembleMember, trainer: MemberTrainer) -> EnsembleMember:
    """Return `member` with each unset hyperparameter at the start value of its search."""
    ranges = _get_search_ranges(member)
    scales = _compute_search_scales(member, ranges, trainer)
    return replace_settings(
        member,
        {
            key_path: search_range.start * scales.get(key_path, 1.0)
            for key_path, search_range in ranges.items()
        },
    )


def compute_tuning_loss(
    estimates: Array, cases: UniqueSamples, is_calibrated: bool, solver: Solver | None = None
) -> float:
    """Return the leave-one-out squared error or, if `is_calibrated`, its geometric mean with the log loss.

    If `solver` defines a tuning loss, return its mean instead.
    """
    is_scored = ~np.isnan(estimates[:, 0])
    estimates, labels, weights = (
        estimates[is_scored],
        cases.data.labels[is_scored],
        cases.data.weights[is_scored],
    )
    losses = solver.compute_tuning_losses(estimates, cases.data.targets()[is_scored]) if solver else None
    if losses is not None:
        return float(np.average(losses, weights=weights))
    if not cases.data.has_classes:
        return float(
            np.average(np.square(estimates - cases.data.targets()[is_scored]).mean(axis=1), weights=weights)
        )
    normalised_weights, true_class_estimates = (
        weights / weights.sum(),
        estimates[np.arange(len(labels)), labels],
    )
    squared_error = float(
        normalised_weights @ (np.square(estimates).sum(axis=1) - 2 * true_class_estimates + 1)
    )
    if not is_calibrated:
        return squared_error
    margins, prior = (
        (estimates - true_class_estimates[:, None]).T,
        _SLOPE_PRIOR * cases.row_weight / weights.sum(),
    )
    slope = fit_slope(margins, normalised_weights, 0.0, start=4.0, prior=prior)
    log_loss = float(normalised_weights @ np.logaddexp.reduce(slope * margins)) + prior * slope**2 / 2
    return math.sqrt(max(squared_error, 0) * log_loss)


def _get_search_ranges(member: EnsembleMember) -> dict[KeyPath, SearchRange]:
    ranges = find_unset_hyperparameters(member)
    if member.norm_bound is not None:
        del ranges[_GAMMA_PATH]
    return ranges


def _compute_search_scales(
    member: EnsembleMember, ranges: dict[KeyPath, SearchRange], trainer: MemberTrainer
) -> dict[KeyPath, float]:
    """Return the scales: the typical distance for widths, and K's diagonal times a row's weight for gamma."""
    if not ranges:
        return {}
    initial_member = replace_settings(
        member, {key_path: search_range.start for key_path, search_range in ranges.items()}
    )
    matrix = trainer.get_training_set(initial_member).kernel_matrix
    scales = compute_range_scales(member, ranges, matrix.get_sample_pairs(thresholds.DISTANCE_SAMPLE_ROWS))
    initial_member = replace_settings(
        initial_member, {key_path: ranges[key_path].start * scale for key_path, scale in scales.items()}
    )
    return scales | {_GAMMA_PATH: matrix.estimate_scale(initial_member.kernel) * trainer.cases.row_weight}
