"""Loading of a table: as a training `Dataset`, or in batches for prediction."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, pairwise

import attrs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lusi_engine import Array, Dataset, LusiError, Rows
from lusi_engine.data import format_label, make_numbered_columns, match_levels, validate_image_shape
from lusi_engine.fitting import Model
from lusi_engine.kinds import NO_LABEL, Batch
from lusi_engine.parsing import (
    DEFAULT_TARGET_NAMES,
    Cells,
    ColumnFormats,
    ColumnLookup,
    ColumnOverrides,
    ExclusionReason,
    ParseOptions,
    describe_target,
    find_target,
    get_classes,
    get_target_unit,
    is_nested_type,
    is_regression_target,
    parse_labels,
    parse_rows,
    parse_target_values,
    parse_training_table,
    split_off_unlabelled,
    to_floats,
)
from lusi_plugins.data.formats.source import TableSource
from lusi_plugins.data.roles import ColumnRoles, parse_unlabelled_weights, parse_weights
from lusi_plugins.data.streaming import ScanResult, make_shards, scan_source
from lusi_plugins.data.table_parameters import ExpectedLayout, TableParameters
from lusi_plugins.data.totals import find_totals_rows


def iterate_batches(parameters: TableParameters, model: Model, carry: tuple[str, ...]) -> Iterator[Batch]:
    """Yield batches parsed as the columns of `model`, with the `carry` columns passed through."""
    parse_options, expected_names = (
        ParseOptions.from_dict(model.reading),
        [column.name for column in model.columns],
    )
    source = _open_for_prediction(parameters, parse_options, expected_names, model.target)
    formats, lookup = (
        ColumnFormats(parameters.decimal, parameters.date_format, parse_options),
        ColumnLookup(source.names, source),
    )
    source_names = lookup.match_columns(expected_names)
    target = (
        lookup.find_column(model.target)
        if parameters.target is None
        else lookup.require_column(parameters.target, "of labels")
    )
    carried = [lookup.require_column(name, "to carry") for name in carry]
    numeric = {source_names[column.name] for column in model.columns if column.kind == "number"} - set(
        carried
    )
    # Arrow would parse 1.234 as a decimal, and would infer a JSON key's type separately in each block.
    has_decimal_commas = not parameters.decimal and (
        "," in parse_options.marks.values() or parse_options.decimal == "," != source.decimal
    )
    as_text = has_decimal_commas or (carried and not source.delimiter)
    source = source.skip_type_conversion(None if as_text else set(source.names) - numeric)
    levels = {level for column in model.columns for level in column.levels} | {*model.classes}
    for cells, is_last in _iterate_observations(
        source, parse_options.get_missing_markers(parameters.gaps, parameters.not_gaps), levels
    ):
        rows = parse_rows(cells.select_columns(source_names), model.columns, formats)
        has_labels = (
            target
            and target not in source_names.values()
            and not is_nested_type(cells.get_column(target).type)
        )
        labels, unknown_labels = (
            _parse_batch_labels(cells, str(target), model, formats) if has_labels else (None, ())
        )
        columns = {name: _decode_dictionary(cells.get_column(name)) for name in carried}
        yield Batch(rows, labels, columns, unknown_labels, frozenset(formats.percent_columns), is_last)


def _open_for_prediction(
    parameters: TableParameters,
    parse_options: ParseOptions,
    expected_names: list[str],
    target: str,
    required: bool = True,
) -> TableSource:
    """Open a table with the `expected_names` of a fit.

    If neither table has a header, the fit's names are used.
    """
    missing_markers = parse_options.get_missing_markers(parameters.gaps, parameters.not_gaps)
    source = parameters.open_table(
        ExpectedLayout(
            missing_markers,
            (*expected_names, target),
            tuple(expected_names) if required else (),
            parse_options.sheet,
        )
    )
    numbered_columns = expected_names == [
        column.name for column in make_numbered_columns("x", len(expected_names))
    ]
    if source.has_header or (parse_options.headed and not numbered_columns):
        return source
    layouts = parse_options.list_column_layouts(expected_names, target)
    for names in (*layouts, [*layouts[0], target]):
        if len(set(names)) == len(names) == len(source.names):
            return source.rename_columns(tuple(names))
    count = len(layouts[1])
    raise LusiError(
        f"{source.path} has no header and {len(source.names)} columns. "
        f"The model needs {count}, or {count + 1} with the target."
    )


def _iterate_observations(
    source: TableSource, missing_markers: tuple[str, ...], levels: Collection[str]
) -> Iterator[tuple[Cells, bool]]:
    """Yield each block without its rows of totals, unless that empties it, and whether it is the last."""
    blocks = _flag_last(_iterate_cells(source, missing_markers))
    observations = (cells.take_rows(~find_totals_rows(cells, is_last, levels)) for cells, is_last in blocks)
    return _flag_last(filter(len, observations))


def _flag_last(blocks: Iterator[Cells]) -> Iterator[tuple[Cells, bool]]:
    return ((cells, following is None) for cells, following in pairwise(chain(blocks, [None])) if cells)


def _iterate_cells(source: TableSource, missing_markers: tuple[str, ...]) -> Iterator[Cells]:
    """Yield each non-empty block."""
    first_row = 0
    for block in (block for block in source.iterate_blocks() if len(block.table)):
        yield Cells(source, block.table, first_row + np.arange(len(block.table)), missing_markers)
        first_row += len(block.table)
    if not first_row:
        raise LusiError(f"{source.path} has no rows of data.")


def _parse_batch_labels(
    cells: Cells, target: str, model: Model, formats: ColumnFormats
) -> tuple[Array, tuple[str, ...]]:
    """Return `Batch.labels` and the labels that are not classes of `model`."""
    if not len(model.classes):
        return parse_target_values(cells, target, formats.fit_options.target_unit, formats), ()
    classes = list(map(format_label, model.classes.tolist()))
    texts = cells.encode_column(target, classes)
    indices = match_levels(strings := texts.distinct.to_pylist(), classes)
    unknown_labels = tuple(string for string, index in zip(strings, indices, strict=True) if index < 0)
    return texts.expand_to_rows(np.array(indices, np.intp), NO_LABEL), unknown_labels[:100]


def _decode_dictionary(column: pa.ChunkedArray) -> pa.Array:
    return (
        column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
    ).combine_chunks()


def load_dataset(parameters: TableParameters) -> Dataset:
    """Load the table as a training data set, with notes on how it was parsed."""
    source = _open_for_training(parameters)
    lookup = ColumnLookup(source.names, source)
    roles = ColumnRoles.from_parameters(parameters, lookup, source.weight_column)
    if parameters.has_labels is False:
        target = str(parameters.target or DEFAULT_TARGET_NAMES[0])
        scan_result = _add_empty_target(_scan_for_training(parameters, source, None, roles), target, lookup)
    else:
        target = find_target(
            lookup, source.target if parameters.target is None else parameters.target, roles.get_names()
        )
        scan_result = _scan_for_training(parameters, source, target, roles)
    cells = _drop_blank_rows(scan_result.cells, target)
    totals_indices = cells.row_indices[is_total := find_totals_rows(cells)]
    cells = cells.take_rows(~is_total)
    overrides, formats = (
        _make_overrides(parameters, cells, target),
        ColumnFormats(parameters.decimal, parameters.date_format),
    )
    is_regression = is_regression_target(cells, target, overrides.kinds.get(target), formats)
    target_unit = (
        get_target_unit(cells, target, overrides.kinds.get(target), formats) if is_regression else None
    )
    classes = () if is_regression else get_classes(cells, target)
    labels, is_labelled = parse_labels(cells, target, classes, target_unit, formats)
    overrides = roles.extend_overrides(overrides, cells, formats, is_regression)
    extra_cells = _read_unlabelled_cells(parameters, cells, target)
    parsed = parse_training_table(cells, overrides, formats, extra_cells, scan_result.value_counts)
    parse_options = attrs.evolve(
        parsed.parse_options,
        gaps=list(parameters.gaps),
        not_gaps=list(parameters.not_gaps),
        sheet=source.sheet,
        target_unit=target_unit,
    )
    data = Dataset(
        parsed.rows,
        labels,
        np.array(classes),
        target=target,
        aside=parsed.excluded_columns,
        reading=parse_options.to_dict(),
        source_indices=cells.row_indices,
    )
    if roles.unlabelled_weight and not is_labelled.all():
        data.weights[~is_labelled] = parse_weights(
            cells.take_rows(~is_labelled), roles.unlabelled_weight, formats
        )
    elif parameters.unlabelled_weight and not extra_cells:
        raise LusiError(
            f"`unlabelled_weight` is {parameters.unlabelled_weight!r}, but no unlabelled row has that "
            "column. Pass such rows in `unlabelled`."
        )
    extra_weights = parse_unlabelled_weights(extra_cells, parameters.unlabelled_weight, formats)
    data = roles.attach_to_dataset(
        split_off_unlabelled(data, is_labelled, parsed.unlabelled, extra_weights),
        cells.take_rows(is_labelled),
        overrides,
        formats,
    )
    notes = [*source.notes]
    if total_count := len(totals_indices):
        location = source.locate_row(int(totals_indices[0]))
        notes.append(f"Skipped {total_count:,} row{'s' * (total_count > 1)} of totals, from {location}.")
    if scan_result.sample_fraction < 1:
        shards = make_shards(
            scan_result,
            data,
            formats,
            roles.weights,
            parameters.get_sampling_options().seed,
        )
        data = attrs.evolve(data, shards=shards)
        notes.append(
            f"Streaming {data.total_rows:,} labelled rows. The counts below are of a sample of {len(data):,}."
        )
    if parameters.target is None and target.casefold() not in DEFAULT_TARGET_NAMES and not source.target:
        notes.append("No target was named, so it is the last column.")
    is_inferred = is_regression and target not in overrides.kinds
    notes.append(
        describe_target(data) + is_inferred * " If they are classes, give it the kind category in `kinds`."
    )
    notes += parsed.notes
    if count := len(data.unlabelled or ()):
        notes.append(f"{count:,} row{'s have' if count > 1 else ' has'} no label.")
    return attrs.evolve(data, notes=tuple(notes))


def load_all_rows(parameters: TableParameters) -> Rows:
    """Return all rows, or the sample of a streamed file. The target is excluded only if `target` is set."""
    source = _open_for_training(parameters)
    target = (
        None
        if parameters.target is None
        else find_target(ColumnLookup(source.names, source), parameters.target)
    )
    cells = _scan_for_training(parameters, source, None, ColumnRoles()).cells
    cells = cells.take_rows(~find_totals_rows(cells))
    overrides = attrs.evolve(_make_overrides(parameters, cells, target), keep_identifiers=True)
    return parse_training_table(
        cells.take_rows(~cells.find_blank_rows()),
        overrides,
        ColumnFormats(parameters.decimal, parameters.date_format),
    ).rows


def _add_empty_target(scan_result: ScanResult, target: str, lookup: ColumnLookup) -> ScanResult:
    """Add an all-missing `target` column. Without labels, the sample of a large file suffices."""
    if lookup.find_column(target):
        raise LusiError(
            f"{lookup.source.path} has the column {target!r}, and `has_labels` says that it has not."
        )
    table = scan_result.cells.table.append_column(target, pa.nulls(len(scan_result.cells), pa.string()))
    return attrs.evolve(scan_result, cells=attrs.evolve(scan_result.cells, table=table), sample_fraction=1.0)


def _open_for_training(parameters: TableParameters) -> TableSource:
    target = DEFAULT_TARGET_NAMES if parameters.target is None else (parameters.target,)
    named = (
        *target,
        *parameters.aside,
        *parameters.kinds,
        *filter(None, (parameters.groups, parameters.time, parameters.weights)),
    )
    by_name = (
        parameters.target is not None
        and not str(parameters.target).isdecimal()
        and parameters.has_labels is not False
    )
    required = (str(parameters.target),) if by_name else ()
    return parameters.open_table(
        ExpectedLayout(
            ParseOptions().get_missing_markers(parameters.gaps, parameters.not_gaps),
            tuple(map(str, named)),
            required,
        )
    )


def _scan_for_training(
    parameters: TableParameters, source: TableSource, target: str | None, roles: ColumnRoles
) -> ScanResult:
    """Scan `source`, disabling the reader's number conversion where the original text matters."""
    lookup, missing_markers = (
        ColumnLookup(source.names, source),
        ParseOptions().get_missing_markers(parameters.gaps, parameters.not_gaps),
    )
    string_columns = {target or "", roles.groups or ""}
    for name in parameters.kinds:
        with suppress(LusiError):  # A later block may still have the column.
            string_columns.add(lookup.require_column(name, ""))
    # "1,10" may be two answers.
    may_have_lists = source.delimiter == source.decimal == "," and not parameters.decimal
    scan_result = scan_source(
        source.skip_type_conversion(None if may_have_lists else string_columns),
        target,
        missing_markers,
        parameters.get_sampling_options(),
    )
    if (
        source.delimiter
        and not source.decimal
        and (ambiguous := _find_ambiguous_thousands(scan_result.cells))
    ):
        return scan_source(
            scan_result.source.skip_type_conversion(string_columns | ambiguous),
            target,
            missing_markers,
            parameters.get_sampling_options(),
        )
    return scan_result


def _find_ambiguous_thousands(cells: Cells) -> set[str]:
    """Return the columns parsed as decimals that could be integers with a point for thousands."""

    def is_ambiguous(column: pa.ChunkedArray) -> bool:
        values = np.abs(to_floats(column))
        fractions = values[np.floor(values) < values]
        is_unambiguous = not len(fractions) or fractions.min() < 1 or np.nanmax(values) >= 1000
        return not is_unambiguous and np.array_equal(fractions, fractions.round(3))

    floats = {
        field.name: cells.get_column(field.name) for field in cells.table.schema if field.type == pa.float64()
    }
    all_floats = pa.chunked_array(
        [chunk for column in floats.values() for chunk in column.chunks], pa.float64()
    )
    if pc.all(pc.equal(pc.floor(all_floats), all_floats)).as_py():
        return set()
    return {name for name, column in floats.items() if is_ambiguous(column)}


def _drop_blank_rows(cells: Cells, target: str) -> Cells:
    return (
        cells if (cells.encode_column(target).codes >= 0).all() else cells.take_rows(~cells.find_blank_rows())
    )


def _make_overrides(parameters: TableParameters, cells: Cells, target: str | None) -> ColumnOverrides:
    lookup = ColumnLookup(cells.table.column_names, cells.source)
    return ColumnOverrides(
        kinds={
            lookup.require_column(name, "to give a kind"): kind for name, kind in parameters.kinds.items()
        },
        excluded_columns={
            lookup.require_column(name, "to exclude"): ExclusionReason.REQUESTED for name in parameters.aside
        },
        target=target,
        image_shape=parameters.image_shape and validate_image_shape(parameters.image_shape),
    )


def _read_unlabelled_cells(parameters: TableParameters, cells: Cells, target: str) -> Cells | None:
    """Return the rows of the `unlabelled` file, or a sample of them, under that file's column names."""
    if parameters.unlabelled is None:
        return None
    unlabelled_parameters, names = (
        parameters.make_sibling_source(parameters.unlabelled),
        cells.table.column_names,
    )
    parse_options = ParseOptions(names=names, headed=cells.source.has_header)
    source = _open_for_prediction(
        unlabelled_parameters,
        parse_options,
        [name for name in names if name != target],
        target,
        required=False,
    )
    unlabelled_cells = scan_source(
        source.skip_type_conversion(),
        None,
        cells.missing_markers,
        unlabelled_parameters.get_sampling_options(),
    ).cells
    return unlabelled_cells.take_rows(
        ~(unlabelled_cells.find_blank_rows() | find_totals_rows(unlabelled_cells))
    )
