"""Pipeline files: parsing, validation, construction of components, and generated documentation."""

lazy from lusi_engine.pipeline.builder import ComponentBuilder
lazy from lusi_engine.pipeline.conversion import format_toml_value
lazy from lusi_engine.pipeline.document import ValidationError, read_pipeline_document

__all__ = ["ComponentBuilder", "ValidationError", "format_toml_value", "read_pipeline_document"]
