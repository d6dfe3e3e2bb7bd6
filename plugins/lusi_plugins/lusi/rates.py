"""Fitting with an exposure: the conversion of the target to a rate, and back.

The ensemble estimates the rate, target/exposure, with the exposure as a weight. That is the efficient
weighting for Poisson counts. It sees the column as the constant 1, so the rate does not depend on it.
Knowledge, intervals and scores then apply to the rate times the exposure, which is on the target's own scale.
"""

from functools import partial

import attrs

from lusi_engine import Dataset, Rows
from lusi_engine.solving import UniqueSamples
from lusi_plugins.lusi.exposure import get_exposures, set_exposures
from lusi_plugins.lusi.model import FitState


def convert_to_rates(cases: UniqueSamples, index: int) -> UniqueSamples:
    """Return `cases` with rates as targets.

    The exposures become their `importance`, a factor of the weights.
    """
    data = cases.data.apply_transform(partial(_divide_by_exposure, index=index))
    if data.unlabelled is not None:
        data = attrs.evolve(data, unlabelled=set_exposures(data.unlabelled, index, 1.0))
    return attrs.evolve(cases, data=data, held_out_weights=cases.held_out_weights * data.importance)


def _divide_by_exposure(data: Dataset, index: int) -> Dataset:
    exposures = get_exposures(data.rows, index, allow_zero=False)
    return attrs.evolve(
        data,
        rows=set_exposures(data.rows, index, 1.0),
        labels=data.labels / exposures,
        weights=data.weights * exposures,
        importance=exposures,
    )


def convert_to_totals(state: FitState, rate_cases: UniqueSamples, unlabelled: Rows | None) -> FitState:
    """Undo `convert_to_rates` for `state`, whose weights no longer include the exposures.

    `rate_cases` is the result of that function, and `unlabelled` has the original unlabelled rows.
    """
    index, exposures, data = state.fitted.exposure_index, rate_cases.data.importance, state.cases.data
    if index is None or exposures is None:
        return state
    if data.unlabelled is not None and unlabelled is not None:
        unlabelled = set_exposures(data.unlabelled, index, get_exposures(unlabelled, index))
    data = attrs.evolve(
        data,
        rows=set_exposures(data.rows, index, exposures),
        labels=data.labels * exposures,
        unlabelled=unlabelled,
    )
    predictions = state.predictions * exposures[state.held_out_indices, None]
    return attrs.evolve(state, cases=attrs.evolve(state.cases, data=data), predictions=predictions)
