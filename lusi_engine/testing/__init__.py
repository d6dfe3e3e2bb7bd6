"""Conformance checks: test a component against the contract of its kind, with any test framework or none."""

from lusi_engine.testing.case import Case, assert_close, expect, sample_images, sample_records, sample_table
from lusi_engine.testing.runner import ConformanceError, check_component

__all__ = [
    "Case",
    "ConformanceError",
    "assert_close",
    "check_component",
    "expect",
    "sample_images",
    "sample_records",
    "sample_table",
]
