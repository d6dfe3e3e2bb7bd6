"""Fitted transforms, predicates and models, validation of their outputs, and hyperparameter search."""

lazy from lusi_engine.fitting.features import (
    StepCache,
    StepOutputs,
    TrainingFeatures,
    TransformChain,
    TransformStep,
    fit_features,
    require_numeric,
)
lazy from lusi_engine.fitting.invariants import (
    FittedInvariant,
    compute_p_value,
    compute_violation_scores,
    concatenate_invariants,
    fit_invariants,
)
lazy from lusi_engine.fitting.model import Model
lazy from lusi_engine.fitting.tuning import (
    SearchTrial,
    compute_range_scales,
    find_unset_hyperparameters,
    run_pattern_search,
)
lazy from lusi_engine.fitting.validation import (
    PrecomputedMatrix,
    RowAligned,
    RowIndex,
    is_semidefinite,
    validate_output,
)

__all__ = [
    "FittedInvariant",
    "Model",
    "PrecomputedMatrix",
    "RowAligned",
    "RowIndex",
    "SearchTrial",
    "StepCache",
    "StepOutputs",
    "TrainingFeatures",
    "TransformChain",
    "TransformStep",
    "compute_p_value",
    "compute_range_scales",
    "compute_violation_scores",
    "concatenate_invariants",
    "find_unset_hyperparameters",
    "fit_features",
    "fit_invariants",
    "is_semidefinite",
    "require_numeric",
    "run_pattern_search",
    "validate_output",
]
