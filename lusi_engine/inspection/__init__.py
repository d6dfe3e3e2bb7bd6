"""Model inspection: permutation feature importance, partial dependence, Shapley values and data drift.

The methods are model-agnostic: they use only predictions, and report on the user's original columns.
"""

from lusi_engine.inspection.drift import DriftTest, build_histograms, describe_drift
from lusi_engine.inspection.explainer import MAX_EXPLAINED_COLUMNS, Explainer
from lusi_engine.inspection.formatting import get_row_identifiers

__all__ = [
    "MAX_EXPLAINED_COLUMNS",
    "DriftTest",
    "Explainer",
    "build_histograms",
    "describe_drift",
    "get_row_identifiers",
]
