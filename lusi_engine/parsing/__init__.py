"""Column type inference and parsing, shared by files, data frames and arrays.

A table arrives as `Cells`. At fit time, `parse_training_table` infers the type and the number or date format
of each column. The model saves these as `ParseOptions`, which are applied to every later table.
"""

lazy from lusi_engine.parsing.arrow import copy_to_numpy, match_regex, take_rows, to_floats, to_mask
lazy from lusi_engine.parsing.cells import (
    DEFAULT_TARGET_NAMES,
    MIXED_TYPE,
    ROW_NAME_COLUMN,
    Cells,
    ColumnLookup,
    decode_extension_array,
    get_decoded_type,
    is_nested_type,
    is_numeric_type,
)
lazy from lusi_engine.parsing.conversion import ColumnFormats, parse_number_column, parse_rows
lazy from lusi_engine.parsing.frames import parse_array, parse_frame, to_frame
lazy from lusi_engine.parsing.identifiers import detect_name_category
lazy from lusi_engine.parsing.inference import infer_column_type
lazy from lusi_engine.parsing.numbers import (
    detect_decimal_separators,
    make_strict_number_pattern,
    parse_numbers,
)
lazy from lusi_engine.parsing.options import (
    DEFAULT_MISSING_MARKERS,
    MISSING_NUMBER_PATTERN,
    STATUS_FLAG_PATTERN,
    DeclaredColumnType,
    ExclusionReason,
    ParseOptions,
    check_date_format,
    describe_target,
    describe_unknown_labels,
    format_names,
)
lazy from lusi_engine.parsing.profiles import (
    MIN_ANONYMOUS_ROWS,
    RARE_LEVEL,
    compute_rounded_quantiles,
    drop_rare_levels,
    merge_rare_levels,
    round_to_quantiles,
)
lazy from lusi_engine.parsing.tables import ColumnOverrides, parse_training_table
lazy from lusi_engine.parsing.targets import (
    assign_group_ids,
    describe_continuity,
    find_target,
    format_target_values,
    get_classes,
    get_target_unit,
    is_regression_target,
    parse_labels,
    parse_target_values,
    restore_target_values,
    split_off_unlabelled,
)

__all__ = [
    "DEFAULT_MISSING_MARKERS",
    "DEFAULT_TARGET_NAMES",
    "MIN_ANONYMOUS_ROWS",
    "MISSING_NUMBER_PATTERN",
    "MIXED_TYPE",
    "RARE_LEVEL",
    "ROW_NAME_COLUMN",
    "STATUS_FLAG_PATTERN",
    "Cells",
    "ColumnFormats",
    "ColumnLookup",
    "ColumnOverrides",
    "DeclaredColumnType",
    "ExclusionReason",
    "ParseOptions",
    "assign_group_ids",
    "check_date_format",
    "compute_rounded_quantiles",
    "copy_to_numpy",
    "decode_extension_array",
    "describe_continuity",
    "describe_target",
    "describe_unknown_labels",
    "detect_decimal_separators",
    "detect_name_category",
    "drop_rare_levels",
    "find_target",
    "format_names",
    "format_target_values",
    "get_classes",
    "get_decoded_type",
    "get_target_unit",
    "infer_column_type",
    "is_nested_type",
    "is_numeric_type",
    "is_regression_target",
    "make_strict_number_pattern",
    "match_regex",
    "merge_rare_levels",
    "parse_array",
    "parse_frame",
    "parse_labels",
    "parse_number_column",
    "parse_numbers",
    "parse_rows",
    "parse_target_values",
    "parse_training_table",
    "restore_target_values",
    "round_to_quantiles",
    "split_off_unlabelled",
    "take_rows",
    "to_floats",
    "to_frame",
    "to_mask",
]
