"""Save and load a model, or any tree of objects, as JSON and arrays without pickle.

See docs/model-format.md.
"""

from lusi_engine.storage.model import check_model_path, read_model, read_model_and_extra, save_model
from lusi_engine.storage.outputs import check_outputs
from lusi_engine.storage.tree import read_tree, write_tree
lazy from lusi_engine.storage.export import export_model
lazy from lusi_engine.storage.migration import ModelDocument

__all__ = [
    "ModelDocument",
    "check_model_path",
    "check_outputs",
    "export_model",
    "read_model",
    "read_model_and_extra",
    "read_tree",
    "save_model",
    "write_tree",
]
