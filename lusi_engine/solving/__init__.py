"""The building blocks of solvers. docs/solvers.md shows how to combine them."""

from lusi_engine.solving.exact import build_inverse, factorise, leave_one_out, solve_arrays, solve_exactly
from lusi_engine.solving.function import DecisionFunction, Expansion, KernelMatrix, Unsolvable
from lusi_engine.solving.loo import Diagonals, LeaveOneOutFormula
from lusi_engine.solving.observations import compute_effective_size
from lusi_engine.solving.problem import Phi, Problem, Solution, TrainingSet
from lusi_engine.solving.samples import UniqueSamples, merge_samples
from lusi_engine.solving.system import Noise, RegularInverse, System, Weighting, scaled_v, with_intercept
lazy from lusi_engine.solving.folds import (
    HOLDOUT_FOLD_COUNT,
    build_fold_masks,
    compute_fold_fractions,
    needs_every_row,
    select_holdout_masks,
)
lazy from lusi_engine.solving.problem import FeatureMap, Matrices, solve_and_validate
lazy from lusi_engine.solving.samples import compute_strata, merge_equal_rows

__all__ = [
    "HOLDOUT_FOLD_COUNT",
    "DecisionFunction",
    "Diagonals",
    "Expansion",
    "FeatureMap",
    "KernelMatrix",
    "LeaveOneOutFormula",
    "Matrices",
    "Noise",
    "Phi",
    "Problem",
    "RegularInverse",
    "Solution",
    "System",
    "TrainingSet",
    "UniqueSamples",
    "Unsolvable",
    "Weighting",
    "build_fold_masks",
    "build_inverse",
    "compute_effective_size",
    "compute_fold_fractions",
    "compute_strata",
    "factorise",
    "leave_one_out",
    "merge_equal_rows",
    "merge_samples",
    "needs_every_row",
    "scaled_v",
    "select_holdout_masks",
    "solve_and_validate",
    "solve_arrays",
    "solve_exactly",
    "with_intercept",
]
