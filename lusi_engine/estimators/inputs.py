"""Validation and conversion of estimator inputs: X to `Rows`, and `fit` arguments to a `Dataset`."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import attrs
import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.sparse import issparse
from sklearn.utils import get_tags
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from lusi_engine import limits
from lusi_engine.data.dataset import Dataset
from lusi_engine.data.levels import format_label
from lusi_engine.data.rows import (
    Array,
    Rows,
    convert_channels,
    pack_sparse_rows,
    validate_image_shape,
)
from lusi_engine.errors import LusiError, suggest_choice
from lusi_engine.fitting.model import Model
from lusi_engine.kinds.data import find_class_indices
from lusi_engine.parsing.conversion import ColumnFormats
from lusi_engine.parsing.frames import (
    get_column_names,
    parse_frame_as,
    parse_target_array,
    parse_training_frame,
)
from lusi_engine.parsing.identifiers import detect_name_category
from lusi_engine.parsing.options import DeclaredColumnType, ExclusionReason, ParseOptions
from lusi_engine.parsing.profiles import DriftDetector
from lusi_engine.parsing.tables import ColumnOverrides, ParsedTable
from lusi_engine.parsing.targets import assign_group_ids, split_off_unlabelled

# A sparse matrix within both limits is converted to a dense table.
_MAX_DENSE_COLUMNS, _MAX_DENSE_CELLS = 300, 2**24


def _validate_table(estimator: Any, X: Any, image_shape: Any) -> Any:
    """Return `X` as a non-empty DataFrame, 2-D array or sparse matrix. Images are flattened to rows."""
    X = _to_frame(_fill_masked_cells(X))
    if _is_text_column(X):
        X = X.to_frame() if getattr(X, "name", None) else np.asarray(X, dtype=object)[:, None]
    if image_shape is not None and np.ndim(X) in (3, 4):
        X = convert_channels(np.asarray(X), image_shape).reshape(len(X), -1)
    if isinstance(X, np.ndarray) and X.ndim in (3, 4):
        raise LusiError(
            f"X has {X.ndim} dimensions, and a table has 2. For images, set images={X.shape[1:]}."
        )
    if isinstance(X, pd.DataFrame):
        if not X.size:
            raise LusiError(f"The table is empty: it has {X.shape[0]} rows and {X.shape[1]} columns.")
        return X
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf":
        return X
    return check_array(X, "csr", dtype=None, ensure_all_finite=False, estimator=estimator)


def _is_record_list(X: Any) -> bool:
    return isinstance(X, list | tuple) and len(X) > 0 and all(isinstance(row, Mapping) for row in X)


def _fill_masked_cells(X: Any) -> Any:
    """Replace the masked cells of a masked array with missing values. Return any other `X` unchanged."""
    if not isinstance(X, np.ma.MaskedArray):
        return X
    if X.dtype.names:
        return {name: _fill_masked_cells(X[name]) for name in X.dtype.names}
    if not np.ma.is_masked(X):
        return X.data
    if X.dtype.kind in "mM":
        return X.filled(X.dtype.type("NaT", "s"))
    return np.where(X.mask, np.nan if X.dtype.kind in "biuf" else np.array(None), X.data)


def _to_frame(X: Any) -> Any:
    """Convert another library's frame, records, a dict or a record array to a DataFrame."""
    if isinstance(X, Mapping) and not issparse(X):
        is_row = not any(np.ndim(cells) for cells in X.values())
        return _to_frame([X]) if is_row else pd.DataFrame(X)
    if _is_record_list(X):
        nested = any(isinstance(cell, Mapping) for row in X for cell in row.values())
        return pd.json_normalize(list(X)) if nested else pd.DataFrame(list(X))
    if isinstance(X, np.ndarray) and X.dtype.names:
        return pd.DataFrame(X)
    return X.to_pandas() if hasattr(X, "to_pandas") else X


def _is_text_column(X: Any) -> bool:
    """Return whether `X` is a single column of strings, possibly with missing values."""
    if not (isinstance(X, list | tuple) or getattr(X, "ndim", None) == 1) or issparse(X):
        return False
    cell_types = set(map(type, X))
    return any(issubclass(cell_type, str) for cell_type in cell_types) and all(
        pd.api.types.is_scalar(cell) for cell in X
    )


def parse_class_labels(y: Any) -> tuple[Array, Array]:
    """Return the non-missing labels of `y`, and their mask. Intervals, as from `pd.cut`, become strings."""
    labels, is_labelled = _drop_missing_targets(y)
    if not len(labels):
        return labels, is_labelled
    inferred_type = pd.api.types.infer_dtype(labels)
    if inferred_type == "interval":
        return labels.astype(str), is_labelled
    if inferred_type.startswith("mixed"):
        raise LusiError("Unknown label type: the labels mix text with numbers. Convert y to one type.")
    labels = check_array(labels, ensure_2d=False, dtype=None, input_name="y")
    if not isinstance(getattr(y, "dtype", None), pd.CategoricalDtype):
        check_classification_targets(labels)
    return labels, is_labelled


def parse_regression_targets(y: Any, estimator: Any = None) -> tuple[Array, Array]:
    """Return the non-missing values of `y`, and their mask. Strings use the `decimal` of `estimator`."""
    return _parse_targets_with_unit(y, estimator)[:2]


def _parse_targets_with_unit(y: Any, estimator: Any) -> tuple[Array, Array, str | None]:
    """Return `parse_regression_targets`, and the unit of durations or dates, which become seconds."""
    (values, is_labelled), unit = _drop_missing_targets(y), None
    if pd.api.types.infer_dtype(values).startswith(("string", "date", "time", "period")):
        values, unit = parse_target_array(values, _build_column_formats(estimator))
        is_labelled[is_labelled] = is_observed = ~np.isnan(values)
        values = values[is_observed]
    values = check_array(values, ensure_2d=False, dtype=np.float64, ensure_min_samples=0, input_name="y")
    return values, is_labelled, unit


def restore_class_labels(classes: Array, y: Any) -> Array:
    """Return `classes` in the type that `y` has: a model stores intervals as strings."""
    categories = getattr(getattr(y, "dtype", None), "categories", None)
    if not isinstance(categories, pd.IntervalIndex):
        return classes
    intervals = np.asarray(categories, dtype=object)
    return intervals[find_class_indices(classes, intervals)]


def encode_labels(labels: Array, classes: Array) -> Array:
    """Return each label's index in `classes`, or −1.

    Numbers match the string classes of a model fitted on a file.
    """
    codes, distinct = pd.factorize(labels)
    return find_class_indices(np.array([format_label(label) for label in distinct.tolist()]), classes)[codes]


def _compute_class_weights(class_weight: Any, data: Dataset) -> Array:
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(data.labels, data.weights)
        return totals.sum() / np.count_nonzero(totals) / np.where(totals, totals, 1)
    return compute_class_weight(class_weight, classes=data.classes, y=data.classes[data.labels])


def _convert_nullable_labels(y: Any) -> Any:
    """Return `y` as Python objects if `np.asarray` would drop its mask or convert its integers to floats."""
    if isinstance(y, np.ma.MaskedArray):
        return y.tolist() if np.ma.is_masked(y) else y.data
    if isinstance(y, pd.DataFrame):
        return y.astype(object) if y.isna().any(axis=None) else y
    is_arrow = hasattr(y, "__arrow_c_stream__") or isinstance(y, pa.Array)
    if is_arrow and not isinstance(y, pd.Series):
        columns = pa.chunked_array(y if not isinstance(y, pa.Array) else [y]).flatten()
        if len(columns) == 1 and pa.types.is_integer(columns[0].type) and columns[0].null_count:
            return columns[0].to_pylist()
    return y


def _drop_missing_targets(y: Any) -> tuple[Array, Array]:
    """Return the non-missing entries of `y`, and their mask.

    The conversion uses dtype object where numpy would turn nullable integers into floats, or NaN into "nan".
    """
    y = _convert_nullable_labels(y)
    has_extension_dtype = isinstance(getattr(y, "dtype", None), pd.api.extensions.ExtensionDtype)
    if has_extension_dtype or (isinstance(y, list | tuple) and np.any(pd.isna(np.asarray(y, dtype=object)))):
        y = np.asarray(y.astype(object) if has_extension_dtype else y, dtype=object)
    labels = column_or_1d(y, warn=True)
    is_labelled = ~pd.isna(labels)
    if labels.dtype.kind in "OU":  # An empty string is a missing value, as in a file.
        is_labelled[is_labelled] = labels[is_labelled] != ""
    if (labels := labels[is_labelled]).dtype == object:
        labels = np.asarray(pd.Series(labels, dtype=object).infer_objects())
    return labels, is_labelled


def _validate_unlabelled_weight(unlabelled_weight: Any, unlabelled: Any) -> Array | None:
    if unlabelled_weight is None:
        return None
    weights = np.asarray(unlabelled_weight, dtype=np.float64)
    row_count = 0 if unlabelled is None else np.shape(_to_frame(unlabelled))[0]
    if weights.shape != (row_count,):
        raise LusiError(
            f"`unlabelled_weight` must have one value for each of the {row_count:,} rows of `unlabelled`, "
            f"got shape {weights.shape}."
        )
    return weights


def build_dataset(
    estimator: Any,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    groups: Any = None,
    unlabelled: Any = None,
    unlabelled_weight: Any = None,
    *,
    is_regression: bool = False,
    vote_columns: Sequence[str] = (),
) -> Dataset:
    """Convert the arguments of `fit` to a data set. A row whose `y` is missing is unlabelled."""
    if unlabelled is not None and _is_empty(unlabelled):
        unlabelled = None
    extra_weights = _validate_unlabelled_weight(unlabelled_weight, unlabelled)
    if unlabelled is not None and _is_empty(X) and _is_empty(y):
        X, y, sample_weight = unlabelled, np.full(len(unlabelled), np.nan), extra_weights
        unlabelled = groups = extra_weights = None
    if y is None:
        raise LusiError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    if vote_columns and unlabelled is not None:
        X, unlabelled = _to_frame(X), _to_frame(unlabelled)
        X, unlabelled = (
            _add_abstentions(X, unlabelled, vote_columns),
            _add_abstentions(unlabelled, X, vote_columns),
        )
    parsed = _parse_training_table(estimator, X, unlabelled)
    labels, is_labelled, target_unit = (
        _parse_targets_with_unit(y, estimator) if is_regression else (*parse_class_labels(y), None)
    )
    if len(is_labelled) != len(parsed.rows):
        raise LusiError(f"There are {len(parsed.rows):,} rows and {len(is_labelled):,} labels.")
    if is_regression and not is_labelled.any():
        raise LusiError(
            "y holds no value. Regression requires at least two labelled rows, even with `knowledge`."
        )
    rows = parsed.rows if is_labelled.all() else parsed.rows.take(is_labelled)
    labelled_data = Dataset.of_values(rows, labels) if is_regression else Dataset.of(rows, labels)
    codes = np.zeros(len(is_labelled), labelled_data.labels.dtype)
    codes[is_labelled] = labelled_data.labels
    weights = np.ones(len(codes)) if sample_weight is None else np.asarray(sample_weight, dtype=np.float64)
    data = Dataset(
        parsed.rows,
        codes,
        labelled_data.classes,
        _check_one_per_row("sample_weight", weights, parsed.rows),
        target=str(getattr(y, "name", None) or labelled_data.target),
        aside=parsed.excluded_columns,
        notes=parsed.notes,
        reading=attrs.evolve(parsed.parse_options, target_unit=target_unit).to_dict(),
        all_levels=False,
        groups=None if groups is None else _encode_groups(groups, parsed.rows),
    )
    data = split_off_unlabelled(data, is_labelled, parsed.unlabelled, extra_weights)
    if (class_weight := getattr(estimator, "class_weight", None)) is None or not data.has_classes:
        return data
    row_class_weights = _compute_class_weights(class_weight, data)[data.labels]
    return attrs.evolve(data, weights=data.weights * row_class_weights, importance=row_class_weights)


def _add_abstentions(table: Any, other_table: Any, vote_columns: Sequence[str]) -> Any:
    """Return `table` with an empty column for each of `vote_columns` that only `other_table` has."""
    if not (isinstance(table, pd.DataFrame) and isinstance(other_table, pd.DataFrame)):
        return table
    absent = [name for name in dict.fromkeys(vote_columns) if name in other_table and name not in table]
    return table.reindex(columns=[*table.columns, *absent]) if absent else table


def convert_to_rows(estimator: Any, model: Model, X: Any) -> Rows:
    """Return `X` in the model's columns.

    A column that seems misparsed causes a warning and not an error, since `X` may be one small fold.
    """
    invalid_tokens: dict[str, str] = {}
    table = _validate_table(estimator, X, model.image_shape)
    formats = _build_column_formats(
        estimator, fit_options=ParseOptions.from_dict(model.reading), invalid_tokens=invalid_tokens
    )
    if model.columns[0].kind == "sparse":
        return _build_sparse_rows(estimator, table, model.columns[0].sparse_column_count)
    if issparse(table):
        _check_column_count(estimator, table, estimator.n_features_in_)
        table = _to_dense(table)
    if _is_record_list(X):
        table = _fill_absent_keys(table, model)
    rows = parse_frame_as(
        table, _resolve_column_names(estimator, model, table, formats.fit_options), model.columns, formats
    )
    for problem in DriftDetector.detect_severe_drift(
        rows, model.columns, formats.fit_options, formats.percent_columns
    ):
        warnings.warn(problem, stacklevel=4)
    for name, token in invalid_tokens.items():
        warnings.warn(
            f"Column {name!r} had only numbers at the fit, so {token!r} is treated as a missing value.",
            stacklevel=4,
        )
    return rows


def _build_column_formats(estimator: Any, **fields: Any) -> ColumnFormats:
    return ColumnFormats(
        getattr(estimator, "decimal", None), getattr(estimator, "date_format", None), **fields
    )


def _fill_absent_keys(table: Any, model: Model) -> Any:
    """Add a NaN column for each key that all records lack, unless an unknown key may be a typo."""
    training_names = {
        *ParseOptions.from_dict(model.reading).names,
        *(column.name for column in model.columns),
        model.target,
    }
    absent = [column.name for column in model.columns if column.name not in table]
    return table.assign(**dict.fromkeys(absent, np.nan)) if {*table} <= training_names else table


def _parse_training_table(estimator: Any, X: Any, unlabelled: Any) -> ParsedTable:
    images = getattr(estimator, "images", None)
    shape = None if images is None else validate_image_shape(images)
    table = _validate_table(estimator, X, shape)
    validate_data(estimator, table, reset=True, skip_check_array=True)
    declared_kinds = getattr(estimator, "kinds", None)
    unlabelled_table = None if unlabelled is None else _validate_table(estimator, unlabelled, shape)
    row_count, column_count = table.shape
    if (
        issparse(table)
        and (column_count > _MAX_DENSE_COLUMNS or row_count * column_count > _MAX_DENSE_CELLS)
        and not (shape or declared_kinds)
    ):
        unlabelled_rows = (
            None
            if unlabelled_table is None
            else _build_sparse_rows(estimator, unlabelled_table, column_count)
        )
        return ParsedTable(pack_sparse_rows(table), unlabelled=unlabelled_rows)
    table, unlabelled_table = _to_dense(table), _to_dense(unlabelled_table)
    is_kernel = get_tags(estimator).input_tags.pairwise
    options = ColumnOverrides(
        _validate_column_kinds(declared_kinds, table), image_shape=shape, keep_identifiers=is_kernel
    )
    parsed = parse_training_frame(table, options, unlabelled_table, _build_column_formats(estimator))
    for name in (
        name
        for name, reason in parsed.exclusion_reasons.items()
        if reason is ExclusionReason.ROW_NUMBERS and not detect_name_category(name)
    ):
        hint = f"If it is a feature, pass kinds={{{name!r}: 'number'}}."
        warnings.warn(f"Column {name!r} seems to hold row numbers, and is left out. {hint}", stacklevel=4)
    return parsed


def _build_sparse_rows(estimator: Any, table: Any, column_count: int) -> Rows:
    _check_column_count(estimator, table, column_count)
    return pack_sparse_rows(table if issparse(table) else check_array(table, ensure_all_finite=False))


def _to_dense(table: Any) -> Any:
    if not issparse(table):
        return table
    limits.check_memory("Making X dense", 8 * math.prod(table.shape), "Pass fewer rows at a time.")
    return table.toarray()


def _check_column_count(estimator: Any, table: Any, column_count: int) -> None:
    if table.shape[1] != column_count:
        raise _make_column_count_error(estimator, table)


def _make_column_count_error(estimator: Any, table: Any) -> LusiError:
    return LusiError(
        f"X has {table.shape[1]} features, but {type(estimator).__name__} is expecting "
        f"{estimator.n_features_in_} features as input."
    )


def _resolve_column_names(estimator: Any, model: Model, table: Any, reading: ParseOptions) -> list[str]:
    """Return the table's column names if it has or should have the model's.

    Otherwise match columns by position.
    """
    expected = [column.name for column in model.columns]
    if isinstance(table, pd.DataFrame):
        names = list(map(str, table.columns))
        has_names = reading.headed and (model.reading or hasattr(estimator, "feature_names_in_"))
        if has_names or {*names} >= {*expected}:
            return names
    for names in reading.list_column_layouts(expected, model.target):
        if len(names) == table.shape[1]:
            return names
    raise _make_column_count_error(estimator, table)


def _validate_column_kinds(kinds: Any, table: Any) -> dict[str, str]:
    """Return `kinds` by column name. The columns of an array may also be identified by index."""
    if kinds is None:
        return {}
    if not isinstance(kinds, Mapping):
        raise LusiError(f"`kinds` must be like {{'zip': 'category'}}, got {kinds!r}.")
    names, kinds_by_name = get_column_names(table), {}
    for column, kind in kinds.items():
        name = f"x{column}" if isinstance(table, np.ndarray) and str(column).isdecimal() else str(column)
        if name not in names:
            raise LusiError(f"X has no column {column!r} to give a kind. {suggest_choice(name, names)}")
        if kind not in get_args(DeclaredColumnType):
            raise LusiError(
                f"There is no kind {kind!r} for `kinds`. "
                f"{suggest_choice(str(kind), get_args(DeclaredColumnType))}"
            )
        kinds_by_name[name] = kind
    return kinds_by_name


def _encode_groups(groups: Any, rows: Rows) -> Array:
    return assign_group_ids(
        pd.factorize(_check_one_per_row("groups", np.asarray(groups, dtype=object), rows))[0]
    )


def _check_one_per_row(parameter_name: str, values: Array, rows: Rows) -> Array:
    if values.shape != (len(rows),):
        raise LusiError(f"{parameter_name} has the shape {values.shape}, and there are {len(rows):,} rows.")
    return values


def _is_empty(values: Any) -> bool:
    return values is None or not (values.shape[0] if hasattr(values, "shape") else len(values))
