"""Reports on pipeline runs and fitted models.

Terminal output imports this package too, so slow imports are lazy.
"""

lazy from lusi_engine.report.evaluation import list_largest_errors
lazy from lusi_engine.report.output_directory import prepare_output_directory, write_report
lazy from lusi_engine.report.tables import format_rounded

__all__ = ["format_rounded", "list_largest_errors", "prepare_output_directory", "write_report"]
