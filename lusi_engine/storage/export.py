"""Write a fitted model as an ONNX file. A plugin builds the graph."""

from collections.abc import Iterable
from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from lusi_engine.errors import LusiError
from lusi_engine.files import write_atomically
from lusi_engine.fitting.model import Model
from lusi_engine.plugins.registry import Registry, get_installed_registry
from lusi_engine.storage.outputs import check_outputs


def export_model(
    model: Model, path: str | PathLike[str], registry: Registry | None = None, inputs: Iterable[Path] = ()
) -> bool:
    """Write a fitted table model atomically as ONNX, from typed columns to predictions.

    Parameters
    ----------
    model : Model
        The fitted model, such as an estimator's `model_`.
    path : str or path-like
        The output file, such as "model.onnx".
    registry : Registry, optional
        A registry with the local plugins that the model uses. By default, the installed plugins.
    inputs : iterable of Path, default=()
        Files that `path` must not replace.

    Returns
    -------
    bool
        Whether the file holds training rows. If so, only its owner can read it.

    Raises
    ------
    LusiError
        If `path` cannot be written, or a part of the model has no ONNX equivalent.
    """
    path = Path(path).expanduser()
    check_outputs([(path, "onnx")], inputs)
    if find_spec("onnx") is None:
        raise LusiError("Export requires the package onnx. Install it, or the `onnx` extra of lusi-engine.")
    try:
        exported = (registry or get_installed_registry()).manager.hook.lusi_export_onnx(model=model)
    except LusiError as error:
        raise LusiError(f"Cannot export the model: {error}") from error
    if exported is None:
        raise LusiError(f"Cannot export the model: {model.classifier.describe()} has no ONNX converter.")
    metadata = {entry.key: entry.value for entry in exported.metadata_props}
    is_private = metadata.get("holds_training_rows") != "false"
    with write_atomically(path, is_private) as temporary_path:
        temporary_path.write_bytes(exported.SerializeToString())
    return is_private
