"""Reduces fitted members to the functions that a model keeps: on synthetic centres, and in float32.

The allowed deviation of each function follows from the effect that it has on the cross-validated loss.
"""

from collections.abc import Sequence

import attrs
import numpy as np
lazy from scipy.special import softmax

from lusi_engine import Array
from lusi_engine.linalg import map_parallel
from lusi_engine.solving import DecisionFunction, UniqueSamples
from lusi_plugins.calibrations.calibrators import fit_slope
from lusi_plugins.kernels.standard import Polynomial
from lusi_plugins.lusi.ensemble import select_scored_cases
from lusi_plugins.lusi.member import convert_to_float32, precompute_linear_weights
from lusi_plugins.lusi.model import FittedLUSI
from lusi_plugins.lusi.planning import FittedMember, get_loo_estimates
from lusi_plugins.solvers.low_rank import LowRank
from lusi_plugins.solvers.nystrom import Nystrom
from lusi_plugins.solvers.synthetic_centres import project_function
from lusi_plugins.text.transforms import SparseProjection

_MAX_LOSS_INCREASE = 0.005  # Relative, for each function, if its deviation were noise.
_MIN_LOG_LOSS = 0.005  # Added to the log loss, so that separable data does not demand an exact copy.
_SLOPE_PRIOR = 0.02  # In rows.
_NOISE_GAMMA, _NOISE_TOLERANCE = 3.0, 1e-3  # For the logarithm of an interval's width.


def build_prediction_functions(
    members: Sequence[FittedMember], weights: Array, cases: UniqueSamples, synthetic_centres: bool
) -> list[list[DecisionFunction]]:
    """Return for each member the functions whose mean is its estimate. `weights` sum to 1.

    A member with exact invariants keeps its centres and float64, since they would no longer hold.
    """
    tolerance = _compute_tolerance(members, weights, cases) if synthetic_centres else 0.0

    def reduce_member(index: int) -> list[DecisionFunction]:
        fitted = members[index]
        functions = [
            part for function in fitted.fit.functions for part in precompute_linear_weights(function)
        ]
        if fitted.exact_invariants:
            return functions
        solver = fitted.member.solver
        if isinstance(solver, LowRank) or (isinstance(solver, Nystrom) and solver.synthetic):
            functions = [attrs.evolve(function, has_synthetic_centres=True) for function in functions]
        elif synthetic_centres:
            gamma, function_weight = fitted.fit.gamma / cases.row_weight, weights[index] / len(functions)
            functions = [
                _project_rows(function, gamma, tolerance / function_weight) for function in functions
            ]
        return list(map(convert_to_float32, functions)) if fitted.member.precision == "single" else functions

    return map_parallel(reduce_member, range(len(members)))


def project_noise_model(model: FittedLUSI) -> FittedLUSI:
    """Return `model` with the noise model of its prediction intervals on synthetic centres."""
    intervals = model.interval_model
    if intervals is None or not isinstance(intervals.noise_model, DecisionFunction):
        return model
    noise_model = _project_rows(intervals.noise_model, _NOISE_GAMMA, _NOISE_TOLERANCE)
    return attrs.evolve(model, interval_model=attrs.evolve(intervals, noise_model=noise_model))


def _project_rows(function: DecisionFunction, gamma: float, tolerance: float) -> DecisionFunction:
    """Project `function`, unless it is linear in text features: its centres are then a unit matrix."""
    steps = function.chain.steps
    if steps and isinstance(steps[-1].fitted, SparseProjection) and isinstance(function.kernel, Polynomial):
        return function
    return project_function(function, gamma, tolerance)


def _compute_tolerance(members: Sequence[FittedMember], weights: Array, cases: UniqueSamples) -> float:
    """Return the mean squared deviation of the ensemble's estimates that adds `_MAX_LOSS_INCREASE` to its
    loss.
    """
    if members[0].fit.loo is None:
        return 0.0
    estimates, held_out, _ = select_scored_cases(get_loo_estimates(members), cases)
    estimates, data = np.tensordot(weights, estimates, 1), held_out.data
    fractions = data.weights / data.weights.sum()
    if not data.has_classes:
        return _MAX_LOSS_INCREASE * float(fractions @ np.square(estimates - data.targets()).sum(axis=1))
    # A second-order expansion of the log loss of softmax(slope·f), for deviations that sum to 0.
    margins = (estimates - estimates[np.arange(len(data)), data.labels][:, None]).T
    slope = fit_slope(margins, fractions, 0.0, start=4.0, prior=_SLOPE_PRIOR / len(data))
    log_loss = fractions @ np.logaddexp.reduce(slope * margins) + _MIN_LOG_LOSS
    impurity = fractions @ (1 - np.square(softmax(slope * margins, axis=0)).sum(axis=0))
    curvature = max(slope, 1.0) ** 2 * impurity / (len(margins) - 1)
    return _MAX_LOSS_INCREASE * float(2 * log_loss / max(curvature, _MIN_LOG_LOSS))
