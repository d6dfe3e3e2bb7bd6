"""Migrates model files of earlier format versions to the current built-in classes."""

from typing import TYPE_CHECKING

from lusi_engine import hookimpl
from lusi_plugins.migrations import version_1, version_2
from lusi_plugins.migrations.version_1 import VERSION_1_TAGS

if TYPE_CHECKING:
    from lusi_engine.storage import ModelDocument


@hookimpl
def lusi_migrate(document: ModelDocument) -> None:
    if document.version == 1:
        document.tag_classes(VERSION_1_TAGS)
        version_1.migrate_fitted_classifiers(document)
        version_1.migrate_parse_options(document)
    if document.version <= 2:  # The version 1 step writes version 2 names.
        version_2.migrate_names(document)
        version_2.migrate_notes(document)
