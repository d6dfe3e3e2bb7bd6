"""Stores a fitted scikit-learn-compatible estimator in a model file with skops, which runs no code from
it.
"""

import io
import pkgutil
import zipfile
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar

import attrs
import numpy as np

from lusi_engine import Array, LusiError, limits

# Classes that are trusted in addition to the defaults of skops. They hold only data.
_TRUSTED_CLASSES = frozenset(
    {
        "builtins.bytearray",
        "collections.OrderedDict",
        "collections.defaultdict",
        "lightgbm.basic.Booster",
        "lightgbm.sklearn.LGBMClassifier",
        "lightgbm.sklearn.LGBMRegressor",
        "numpy.dtype",
        "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
        "sklearn.metrics._scorer._PassthroughScorer",
        "sklearn.tree._tree.Tree",
        "sklearn.utils._bunch.Bunch",
        "xgboost.core.Booster",
        *(
            f"xgboost.sklearn.XGB{name}"
            for name in ("Classifier", "Regressor", "RFClassifier", "RFRegressor")
        ),
        *(
            f"sklearn.feature_selection._univariate_selection.{name}"
            for name in ("chi2", "f_classif", "f_regression")
        ),
    }
)
# Every class that one of these modules defines is trusted too.
_TRUSTED_MODULES = frozenset(
    f"sklearn.{name}"
    for name in (
        "_loss._loss",
        "_loss.loss",
        "calibration",
        "gaussian_process._gpc",
        "gaussian_process.kernels",
        "metrics._dist_metrics",
        "model_selection._split",
        "neighbors._ball_tree",
        "neighbors._kd_tree",
        "neural_network._stochastic_optimizers",
    )
)


@attrs.frozen(eq=False)
class StoredEstimator:
    """A fitted estimator: the object itself after a fit, or its skops archive in a model file."""

    holds_training_rows: ClassVar[bool] = True  # Some estimators do, such as SVMs and nearest neighbours.

    fitted: Any = None
    archive: Array | None = None  # The bytes of the archive, if `fitted` is None.

    @cached_property
    def estimator(self) -> Any:
        return self.fitted if self.archive is None else _load_archive(self.archive.tobytes())

    def prepare_for_saving(self) -> StoredEstimator:
        """Return the archived form, or raise `LusiError` if it could not be loaded safely."""
        if self.archive is not None:
            return self
        skops, name = _import_skops(), type(self.fitted).__name__
        try:
            content = skops.dumps(self.fitted)
        except Exception as error:  # skops raises whatever the object's own serialisation does.
            raise LusiError(f"{name} cannot be saved: skops cannot serialise it ({error}).") from None
        if untrusted := _find_untrusted_types(content):
            raise LusiError(
                f"{name} cannot be saved: it contains {', '.join(untrusted)}, which cannot be loaded without "
                "the risk of running code. Use other parameters or another estimator, or pickle the model."
            )
        return StoredEstimator(None, np.frombuffer(content, np.uint8))


def _import_skops() -> Any:
    try:
        import skops.io
    except ModuleNotFoundError:
        raise LusiError(
            "Saving or loading a scikit-learn estimator needs skops: pip install 'lusi-engine[skops]'."
        ) from None
    return skops.io


def _load_archive(content: bytes) -> Any:
    skops = _import_skops()
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise LusiError("Its estimator is compressed, so its size cannot be checked before loading.")
        unpacked_bytes = sum(member.file_size for member in archive.infolist())
    limits.check_memory("Loading its estimator", 2 * unpacked_bytes, "Use a machine with more memory.")
    if untrusted := _find_untrusted_types(content):
        raise LusiError(f"Its estimator contains {', '.join(untrusted[:10])}, which is not trusted.")
    try:
        estimator = skops.loads(content, trusted=skops.get_untrusted_types(data=content))
    except ModuleNotFoundError as error:
        raise LusiError(f"Its estimator needs {error.name}, which is not installed.") from None
    if not all(_is_valid_tree(*entry) for entry in _iterate_trees(estimator, 0, False, set())):
        raise LusiError("Its estimator has a tree whose node or feature indices are out of range.")
    return estimator


def _find_untrusted_types(content: bytes) -> list[str]:
    return [name for name in _import_skops().get_untrusted_types(data=content) if not _is_trusted(name)]


def _is_trusted(name: str) -> bool:
    module, _, class_name = name.rpartition(".")
    if module not in _TRUSTED_MODULES:
        return name in _TRUSTED_CLASSES
    cls = getattr(pkgutil.resolve_name(module), class_name, None)
    return isinstance(cls, type) and cls.__module__ == module


def _iterate_trees(
    value: Any, feature_count: int, is_in_ensemble: bool, visited: set[tuple[int, int]]
) -> Iterator[tuple[Any, int]]:
    """Yield each scikit-learn tree in `value`, with the number of features that its estimator checks for."""
    if (id(value), feature_count) in visited:
        return
    visited.add((id(value), feature_count))
    children: Any = ()
    if type(value).__name__ in ("Tree", "TreePredictor"):
        yield value, feature_count
    elif isinstance(value, list | tuple | dict):
        children = value.values() if isinstance(value, dict) else value
    elif isinstance(value, np.ndarray):
        children = value.flat if value.dtype.hasobject else ()
    elif children := getattr(value, "__dict__", {}).values():
        declared_count = vars(value).get("n_features_in_", feature_count)
        # An ensemble passes its input to its trees without a further check.
        feature_count = min(feature_count, declared_count) if is_in_ensemble else declared_count
        is_in_ensemble = hasattr(value, "n_estimators")
    for child in children:
        yield from _iterate_trees(child, feature_count, is_in_ensemble, visited)


def _is_valid_tree(tree: Any, feature_count: int) -> bool:
    """Return whether every index of `tree` is in range. scikit-learn follows them without bounds checks."""
    if hasattr(tree, "nodes"):
        nodes = tree.nodes
        left, right, features, is_split = (
            nodes["left"],
            nodes["right"],
            nodes["feature_idx"],
            nodes["is_leaf"] == 0,
        )
        if nodes["is_categorical"].any():
            return False
    elif 0 < tree.node_count <= tree.capacity:
        left, right, features = tree.children_left, tree.children_right, tree.feature
        is_split = left != -1
    else:
        return False
    is_valid = (np.minimum(left, right) > np.arange(len(left))) & (np.maximum(left, right) < len(left))
    return len(left) > 0 and bool((is_valid & (features >= 0) & (features < feature_count))[is_split].all())
