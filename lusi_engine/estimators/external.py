"""A fitted scikit-learn estimator as a `Model`.

It receives X in the form and with the dtypes that it expects.
"""

from typing import Any

import attrs
import numpy as np
import pandas as pd
from scipy.sparse import issparse
from scipy.special import softmax
from sklearn.base import is_classifier, is_regressor
from sklearn.utils.validation import check_is_fitted

from lusi_engine.data.levels import format_label
from lusi_engine.data.rows import Array, Column, Rows, pack_sparse_rows, strip_texts, unpack_sparse_rows
from lusi_engine.errors import LusiError
from lusi_engine.fitting.model import Model
from lusi_engine.kinds import Classifier, FittedClassifier

_MAX_CATEGORIES = 50  # A column with more distinct strings, most of them unique, is free text.
# Trees and neighbours predict probabilities of 0, which no change in the log odds could correct.
_MIN_PROBABILITY = 1e-3
_LABEL_SMOOTHING = 0.2  # For a classifier that predicts only labels.


@attrs.frozen(eq=False)
class InputCodec:
    """Converts X to `Rows` and back. No cell is parsed: a string stays a string, and keeps its spelling."""

    template: Any  # X without its rows.
    columns: tuple[Column, ...]
    # The objects behind the levels that were not strings, by column and level. Encoding adds new ones.
    objects: dict[tuple[int, str], Any] = attrs.field(factory=dict)

    @classmethod
    def from_input(cls, X: Any) -> InputCodec:
        X = _to_container(X)
        if issparse(X):
            return cls(X[:0], strip_texts(pack_sparse_rows(X[:0]).columns))
        frame = _to_frame(X)
        names = frame.columns if isinstance(X, pd.DataFrame) else [f"x{index}" for index in frame.columns]
        columns = (_infer_column(str(name), frame.iloc[:, index]) for index, name in enumerate(names))
        return cls(X[:0].copy(), tuple(columns))

    def encode_input(self, X: Any) -> Rows:
        X = _to_container(X)
        if isinstance(X, pd.DataFrame) and isinstance(self.template, pd.DataFrame):
            if missing := [name for name in self.template.columns if name not in X.columns]:
                raise LusiError(f"X lacks the columns {missing[:10]}, which the model was adapted with.")
            X = X[self.template.columns]
        if X.shape[1:] != self.template.shape[1:]:
            raise LusiError(f"X must have rows of shape {self.template.shape[1:]}, got {X.shape[1:]}.")
        if issparse(self.template):
            return pack_sparse_rows(X)
        frame = _to_frame(X.toarray() if issparse(X) else X)
        values, columns = zip(
            *(self._encode_column(index, frame.iloc[:, index]) for index in range(frame.shape[1])),
            strict=True,
        )
        return Rows(np.column_stack(values), columns)

    def decode_rows(self, rows: Rows) -> Any:
        template = self.template
        if issparse(template):
            matrix = unpack_sparse_rows(rows[rows.names[0]])
            indices, pointers = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
            return type(template)((matrix.data, indices, pointers), (len(rows), template.shape[1]))
        dtypes = (
            template.dtypes if isinstance(template, pd.DataFrame) else [template.dtype] * len(self.columns)
        )
        frame = pd.DataFrame(
            {index: self._decode_column(rows, index, dtype) for index, dtype in enumerate(dtypes)}
        )
        if isinstance(template, pd.DataFrame):
            return frame.set_axis(template.columns, axis=1)
        return frame.to_numpy(None if template.dtype.kind in "biuf" else object).reshape(
            -1, *template.shape[1:]
        )

    def _encode_column(self, index: int, cells: pd.Series) -> tuple[Array, Column]:
        column = self.columns[index]
        try:
            if column.kind == "number":
                return cells.astype("Float64").to_numpy(np.float64, na_value=np.nan), column
            if column.kind == "date":
                elapsed = pd.to_datetime(cells, utc=True) - pd.Timestamp(0, tz="UTC")
                return elapsed.dt.total_seconds().to_numpy(np.float64), column
        except (TypeError, ValueError) as error:
            raise LusiError(f"Column {column.name!r} must contain {column.kind}s: {error}.") from None
        codes, distinct = pd.factorize(cells)
        texts = tuple(map(_format_cell, distinct))
        pairs = zip(texts, distinct, strict=True)
        self.objects.update({(index, text): cell for text, cell in pairs if not isinstance(cell, str)})
        if column.kind == "text":
            return np.where(codes < 0, np.nan, codes), attrs.evolve(column, texts=texts)
        code_by_level = {level: code for code, level in enumerate(column.levels)}
        level_codes = [code_by_level.setdefault(text, len(code_by_level)) for text in texts]
        return np.array([*level_codes, np.nan])[codes], attrs.evolve(column, levels=tuple(code_by_level))

    def _decode_column(self, rows: Rows, index: int, dtype: Any) -> pd.Series:
        column, values = rows.columns[index], rows.values[:, index]
        if column.kind == "date":
            dates = pd.to_datetime(pd.Series(values), unit="s", utc=True)
            return dates.dt.tz_convert(getattr(dtype, "tz", None)).astype(dtype)
        if column.kind == "number":
            # Explanations and monotonic constraints may set an integer column to a fraction.
            observed = (
                values if isinstance(dtype, np.dtype) else values[~np.isnan(values)]
            )  # Nullable dtypes.
            is_representable = dtype.kind == "f" or (dtype.kind in "biu" and (observed % 1 == 0).all())
            return pd.Series(values).astype(dtype if is_representable else np.float64)
        texts = column.levels or column.texts
        cells = np.array([*(self.objects.get((index, text), text) for text in texts), np.nan], dtype=object)
        series = pd.Series(
            cells[np.where(np.isnan(values), len(texts), values).astype(np.intp)], dtype=object
        )
        if isinstance(dtype, pd.CategoricalDtype):
            unseen = pd.Index(series.dropna().unique()).difference(dtype.categories)
            return series.astype(pd.CategoricalDtype([*dtype.categories, *unseen], dtype.ordered))
        return series.astype(dtype) if isinstance(dtype, pd.StringDtype) else series


def _to_container(X: Any) -> Any:
    """Return `X` as a DataFrame, a CSR matrix or an array. A list of texts becomes a 1-D array."""
    if issparse(X):
        return X.tocsr()
    X = X.to_pandas() if hasattr(X, "to_pandas") else X
    if isinstance(X, pd.DataFrame):
        return X
    array = np.asarray(X)
    if not array.ndim or not array.size:
        raise LusiError(
            f"X must be a table with at least one row and one column, got the shape {array.shape}."
        )
    return array if array.dtype.kind in "biuf" else np.asarray(X, dtype=object)


def _to_frame(X: Any) -> pd.DataFrame:
    return X if isinstance(X, pd.DataFrame) else pd.DataFrame(X.reshape(len(X), -1)).infer_objects()


def _format_cell(cell: Any) -> str:
    return cell if isinstance(cell, str) else format_label(cell)


def _infer_column(name: str, cells: pd.Series) -> Column:
    if cells.dtype.kind in "biuf":
        return Column(name)
    if cells.dtype.kind == "M":
        return Column(name, "date")
    levels = tuple(dict.fromkeys(map(_format_cell, cells.dropna().unique())))
    is_text = len(levels) > max(_MAX_CATEGORIES, len(cells) // 2)
    return Column(name, "text") if is_text else Column(name, "category", levels)


@attrs.frozen(eq=False)
class FittedExternalEstimator(FittedClassifier):
    """Predicts with a scikit-learn estimator that was fitted elsewhere."""

    estimator: Any
    codec: InputCodec

    def probabilities(self, rows: Rows) -> Array:
        X, classes = self.codec.decode_rows(rows), self.estimator.classes_
        if hasattr(self.estimator, "predict_proba"):
            probabilities = np.asarray(self.estimator.predict_proba(X), np.float64)
        elif hasattr(self.estimator, "decision_function"):
            scores = self.estimator.decision_function(X)
            probabilities = softmax(
                np.column_stack([-scores, scores]) if scores.ndim == 1 else scores, axis=1
            )
        else:
            probabilities = (self.estimator.predict(X)[:, None] == classes) + _LABEL_SMOOTHING / len(classes)
        probabilities = np.where(probabilities > 0, probabilities, _MIN_PROBABILITY / len(classes))
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predictions(self, rows: Rows) -> Array:
        predictions = np.asarray(self.estimator.predict(self.codec.decode_rows(rows)), np.float64)
        if predictions.size != len(rows):
            raise LusiError(f"The regressor must predict one target, got the shape {predictions.shape}.")
        return predictions.reshape(-1, 1)


def wrap_estimator(estimator: Any, codec: InputCodec) -> Model:
    """Return the fitted scikit-learn `estimator` as a `Model` on the columns of `codec`."""
    if not hasattr(estimator, "__sklearn_tags__") or not (
        is_classifier(estimator) or is_regressor(estimator)
    ):
        raise LusiError(f"`model` must be a fitted classifier or regressor, got {type(estimator).__name__}.")
    check_is_fitted(estimator)
    classes = estimator.classes_ if is_classifier(estimator) else np.empty(0)
    if isinstance(classes, list) and np.ndim(classes[0]):
        raise LusiError("The classifier must predict one target, and it predicts several.")
    fitted = FittedExternalEstimator(estimator, codec)
    return Model(Classifier(), fitted, codec.columns, None, np.asarray(classes), "target")
