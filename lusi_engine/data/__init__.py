"""Feature matrices, labelled data sets, groups of dependent rows, and evaluation metrics."""

lazy from lusi_engine.data.dataset import RegressionTarget, Shard, make_target
lazy from lusi_engine.data.groups import assign_distinct_ids, compute_group_minima, to_dense_ids
lazy from lusi_engine.data.levels import deduplicate_levels, format_label, format_number_level, match_levels
lazy from lusi_engine.data.rows import (
    SECONDS_PER_DAY,
    ImageShape,
    convert_channels,
    describe_image_shape,
    drop_redundant_channels,
    find_column_indices,
    find_single_column,
    has_colour,
    make_numbered_columns,
    stack_rows,
    strip_texts,
    to_greyscale,
    unpack_sparse_rows,
    validate_image_shape,
)

__all__ = [
    "SECONDS_PER_DAY",
    "ImageShape",
    "RegressionTarget",
    "Shard",
    "assign_distinct_ids",
    "compute_group_minima",
    "convert_channels",
    "deduplicate_levels",
    "describe_image_shape",
    "drop_redundant_channels",
    "find_column_indices",
    "find_single_column",
    "format_label",
    "format_number_level",
    "has_colour",
    "make_numbered_columns",
    "make_target",
    "match_levels",
    "stack_rows",
    "strip_texts",
    "to_dense_ids",
    "to_greyscale",
    "unpack_sparse_rows",
    "validate_image_shape",
]
