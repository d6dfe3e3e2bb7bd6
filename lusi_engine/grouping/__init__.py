"""Detection of dependent rows, which cross-validation must hold out together to prevent leakage.

docs/scores.md describes each rule.
"""

from lusi_engine.grouping.detection import assign_groups

__all__ = ["assign_groups"]
