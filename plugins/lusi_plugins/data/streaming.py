"""Streaming of large tables.

One pass over the source retains all rows or, if there are too many, a uniform sample that is extended to
contain every level. The remaining rows are read later, as shards.
"""

import math
import threading
from collections import deque
from collections.abc import Iterator

import attrs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lusi_engine import Array, Column, Dataset, LusiError, limits
from lusi_engine.data import ImageShape
from lusi_engine.parsing import (
    MISSING_NUMBER_PATTERN,
    Cells,
    ColumnFormats,
    is_nested_type,
    match_regex,
    parse_labels,
    parse_rows,
    take_rows,
    to_mask,
)
from lusi_plugins.data.formats.source import InMemorySource, TableBlock, TableSource, wrap_read_errors
from lusi_plugins.data.roles import parse_weights
from lusi_plugins.data.table_parameters import SamplingOptions
from lusi_plugins.data.totals import find_totals_rows

_MAX_TRACKED_LEVELS = 10_000  # The type of a column with more levels is inferred from the sample alone.

MIN_STREAMED_ROWS = 1_000_000
_SAMPLE_STREAM = 0x5A3D1E

_BYTES_PER_CELL = 48  # The cell in Arrow and in numpy, and the copies that a fit makes.


@attrs.define(eq=False)
class _ColumnLevels:
    texts: pa.Array
    first_indices: Array  # The index of the first row with each string.
    value_count: int


@attrs.define(eq=False)
class LevelTracker:
    """Tracks the levels of each column of a streamed file, so that the sample can include them all."""

    _levels: dict[str, _ColumnLevels | None] = attrs.Factory(dict)  # None once a column has too many.
    # The row index of each column's first non-missing value.
    _first_value_indices: dict[str, int] = attrs.Factory(dict)

    def add_cells(self, cells: Cells, target: str | None) -> None:
        names = [name for name in cells.table.column_names if not is_nested_type(cells.get_column(name).type)]
        text_names = [
            name for name in names if (name == target or cells.is_text(name)) and self._levels.get(name, True)
        ]
        cells.map_parallel(cells.encode_column, text_names)
        for name in text_names:
            self._add_levels(cells, name)
        for name in (name for name in names if name not in self._first_value_indices):
            if (is_observed := _find_observed_rows(cells, name)).any():
                self._first_value_indices[name] = int(cells.row_indices[is_observed.argmax()])

    def get_first_indices(self) -> Array:
        """Return the row indices that `find_unsampled_indices` may return."""
        level_indices = [levels.first_indices for levels in self._levels.values() if levels]
        return np.concatenate([np.array([*self._first_value_indices.values()], np.intp), *level_indices])

    def find_unsampled_indices(self, cells: Cells, is_sampled: Array, target: str | None) -> Array:
        """Return a row index for each level, and each column, that has no value in the sampled rows."""
        sample, categories = cells.take_rows(is_sampled), self._get_categorical_levels(target)
        empty = [
            index
            for name, index in self._first_value_indices.items()
            if not _find_observed_rows(sample, name).any()
        ]
        absent = [
            levels.first_indices[~to_mask(pc.is_in(levels.texts, sample.encode_column(name).distinct))]
            for name, levels in categories.items()
        ]
        return np.concatenate([np.array(empty, np.intp), *absent])

    def get_value_counts(self, target: str | None) -> dict[str, int]:
        return {name: levels.value_count for name, levels in self._get_categorical_levels(target).items()}

    def _get_categorical_levels(self, target: str | None) -> dict[str, _ColumnLevels]:
        """Return the columns whose strings repeat.

        The target is truncated to one level above the class limit.
        """
        counted = {name: levels for name, levels in self._levels.items() if levels}
        categorical = {
            name: levels
            for name, levels in counted.items()
            if 2 * len(levels.texts) <= max(levels.value_count, 40)
        }
        if target in categorical:
            levels, max_levels = categorical[target], limits.CLASSES + 1
            categorical[target] = _ColumnLevels(
                levels.texts[:max_levels], levels.first_indices[:max_levels], levels.value_count
            )
        return categorical

    def _add_levels(self, cells: Cells, name: str) -> None:
        texts = cells.encode_column(name)
        levels = self._levels.get(name) or _ColumnLevels(texts.distinct[:0], np.empty(0, np.intp), 0)
        if len(texts.distinct) > _MAX_TRACKED_LEVELS:
            self._levels[name] = None
            return
        levels.value_count += int((texts.codes >= 0).sum())
        if (is_new := ~to_mask(pc.is_in(texts.distinct, levels.texts))).any():
            first_indices = np.empty(len(is_new) + 1, np.intp)
            # Reversed, so that the earliest index is written last.
            first_indices[texts.codes[::-1]] = cells.row_indices[::-1]
            levels.texts = pa.concat_arrays([levels.texts, take_rows(texts.distinct, is_new)])
            levels.first_indices = np.append(levels.first_indices, first_indices[:-1][is_new])
        self._levels[name] = levels if len(levels.texts) <= _MAX_TRACKED_LEVELS else None


def _find_observed_rows(cells: Cells, name: str) -> Array:
    return (
        cells.encode_column(name).codes >= 0
        if cells.is_text(name)
        else to_mask(cells.get_column(name).is_valid())
    )


@attrs.frozen
class BlockInfo:
    """The location and row counts of one block of a source."""

    start: int
    skip: int  # The number of blocks between `start` and this one.
    first_row: int
    row_count: int
    label_counts: tuple[int, int]  # The labelled rows for classification, and for regression.
    forced_rows: tuple[int, ...] = ()  # Rows that are in the sample regardless of their draw.
    is_last: bool = True  # Whether no later block has the same `start`.

    def draw_uniform(self, seed: int) -> Array:
        """Return a uniform number per row that depends only on its index and `seed`.

        The lowest are sampled.
        """
        # A child sequence, since a column of a simulated table may be `default_rng(seed).random()` itself.
        bits = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(_SAMPLE_STREAM,)))
        bits.advance(self.first_row)
        draws = np.random.Generator(bits).random(self.row_count)
        draws[list(self.forced_rows)] = -1
        return draws


@attrs.frozen(eq=False)
class ScanResult:
    source: TableSource
    cells: Cells
    blocks: tuple[BlockInfo, ...]
    sample_fraction: float  # Rows whose draw is below this are in `cells`.
    # Non-missing counts of the columns whose levels are all in the sample.
    value_counts: dict[str, int] = attrs.Factory(dict)


@attrs.define(eq=False)
class _RetainedBlock:
    cells: Cells
    draws: Array
    is_tracked: bool = False  # Whether the `LevelTracker` has seen these rows.


def scan_source(
    source: TableSource, target: str | None, missing_markers: tuple[str, ...], sampling: SamplingOptions
) -> ScanResult:
    """Read all rows, or a sample that includes every class, every category and a value of every column."""
    block_infos: list[BlockInfo] = []
    retained: list[_RetainedBlock] = []
    types: dict[str, pa.DataType] = {}
    tracker, totals_indices = LevelTracker(), np.empty(0, np.intp)
    row_count, sample_fraction, pruned_at = 0, 1.0, 1.0
    for block in source.iterate_blocks():
        if _has_type_change(types, block.table.schema) and source != (
            source := source.skip_type_conversion()
        ):
            return scan_source(source, target, missing_markers, sampling)
        cells = Cells(
            source, block.table, np.arange(row_count, row_count + len(block.table)), missing_markers
        )
        if skip := block_infos[-1].skip + 1 if block_infos and block_infos[-1].start == block.start else 0:
            block_infos[-1] = attrs.evolve(block_infos[-1], is_last=False)
        class_count, value_count = _find_labelled_rows(cells, target).sum(axis=1).tolist()
        block_infos.append(BlockInfo(block.start, skip, row_count, len(cells), (class_count, value_count)))
        row_count += len(cells)
        sample_fraction = min(
            sample_fraction,
            _compute_sample_fraction(sampling, source, source.row_count or row_count, max(1, len(types))),
        )
        retained.append(_RetainedBlock(cells, block_infos[-1].draw_uniform(sampling.seed)))
        if sample_fraction < 1:
            # Any block may be the last. Its totals are in the sample, where they are judged again.
            totals_indices = np.append(totals_indices, cells.row_indices[find_totals_rows(cells)])
            for part in (part for part in retained if not part.is_tracked):
                tracker.add_cells(part.cells, target)
                part.is_tracked = True
            prune_all = sample_fraction < 0.75 * pruned_at
            _prune_blocks(
                retained if prune_all else retained[-1:],
                sample_fraction,
                np.append(tracker.get_first_indices(), totals_indices),
            )
            pruned_at = sample_fraction if prune_all else pruned_at
    if not row_count:
        raise LusiError(f"{source.path} has no rows of data.")
    cells = _concatenate_blocks(retained)
    if sample_fraction == 1:
        return ScanResult(source, cells, tuple(block_infos), sample_fraction)
    is_sampled = np.concatenate([part.draws for part in retained]) < sample_fraction
    forced = np.union1d(tracker.find_unsampled_indices(cells, is_sampled, target), totals_indices)
    sample = cells.take_rows(is_sampled | np.isin(cells.row_indices, forced))
    return ScanResult(
        source,
        sample,
        tuple(_set_forced_rows(block_info, forced) for block_info in block_infos),
        sample_fraction,
        tracker.get_value_counts(target),
    )


def _find_labelled_rows(cells: Cells, target: str | None) -> Array:
    """Return masks of the labelled rows for classification and for regression, where "-" is missing too."""
    if target is None:
        return np.ones((2, len(cells)), bool)
    texts = cells.encode_column(target)
    is_value = ~match_regex(texts.distinct, MISSING_NUMBER_PATTERN)
    return np.stack([texts.codes >= 0, texts.expand_to_rows(is_value, False)])


def _compute_sample_fraction(
    sampling: SamplingOptions, source: TableSource, row_count: int, column_count: int
) -> float:
    """Return the fraction of `row_count` rows to keep in memory."""
    max_rows = max(1, limits.get_memory_budget() // (_BYTES_PER_CELL * column_count))
    if sampling.stream is False or isinstance(source, InMemorySource):
        hint = "CSV and Parquet can be streamed, unless `stream` is false."
        limits.check_memory(f"Holding {source.path}", 16 * row_count * column_count, hint)
    elif sampling.stream or row_count >= min(MIN_STREAMED_ROWS, max_rows):
        return min(1.0, min(sampling.sample_rows, math.ceil(max_rows / 4)) / max(1, row_count))
    return 1.0


def _has_type_change(types: dict[str, pa.DataType], schema: pa.Schema) -> bool:
    """Return whether a column's type differs from earlier blocks, as after a word among numbers."""
    typed = [field for field in schema if not pa.types.is_null(field.type)]
    return [types.setdefault(field.name, field.type) for field in typed] != [field.type for field in typed]


def _prune_blocks(retained: list[_RetainedBlock], sample_fraction: float, protected_rows: Array) -> None:
    for part in retained:
        is_selected = part.draws < sample_fraction
        row_indices = part.cells.row_indices
        positions = (
            np.searchsorted(row_indices, protected_rows).clip(max=len(row_indices) - 1)
            if len(row_indices)
            else protected_rows[:0]
        )
        is_selected[positions[row_indices[positions] == protected_rows[: len(positions)]]] = True
        part.cells, part.draws = part.cells.take_rows(is_selected), part.draws[is_selected]


def _concatenate_blocks(retained: list[_RetainedBlock]) -> Cells:
    if len(retained) == 1:
        return retained[0].cells
    table = pa.concat_tables([part.cells.table for part in retained], promote_options="permissive")
    return attrs.evolve(
        retained[0].cells,
        table=table,
        row_indices=np.concatenate([part.cells.row_indices for part in retained]),
    )


def _set_forced_rows(block_info: BlockInfo, row_indices: Array) -> BlockInfo:
    inside = row_indices[
        (row_indices >= block_info.first_row) & (row_indices < block_info.first_row + block_info.row_count)
    ]
    return attrs.evolve(block_info, forced_rows=tuple((inside - block_info.first_row).tolist()))


@attrs.frozen(eq=False)
class StreamedFile:
    """The state common to all shards of a file."""

    source: TableSource
    size: int
    mtime_ns: int
    missing_markers: tuple[str, ...]
    formats: ColumnFormats
    columns: tuple[Column, ...]
    image_shape: ImageShape | None
    target: str
    classes: tuple[str, ...]  # Empty for regression.
    target_unit: str | None
    weight_column: str | None
    seed: int
    sample_fraction: float


@attrs.frozen(eq=False)
class TableShard:
    """The labelled rows of one block that are not in the sample."""

    file: StreamedFile
    block_info: BlockInfo
    count: int

    def read(self) -> Dataset:
        file, block_info = self.file, self.block_info
        changed_error = LusiError(
            f"{file.source.path} changed while it was being read. Run the command again."
        )
        with wrap_read_errors(file.source.path):
            if file.source.path.stat().st_size != file.size:
                raise changed_error
        if (block := _read_block(file, block_info)) is None or len(block.table) != block_info.row_count:
            raise changed_error
        cells = Cells(
            file.source,
            block.table,
            block_info.first_row + np.arange(block_info.row_count),
            file.missing_markers,
        )
        labels, is_labelled = parse_labels(cells, file.target, file.classes, file.target_unit, file.formats)
        is_selected = is_labelled & (block_info.draw_uniform(file.seed) >= file.sample_fraction)
        if is_selected.sum() != self.count:
            raise changed_error
        cells = cells.take_rows(is_selected)
        rows = attrs.evolve(parse_rows(cells, file.columns, file.formats), image_shape=file.image_shape)
        weights = (
            parse_weights(cells, file.weight_column, file.formats)
            if file.weight_column
            else np.ones(len(cells))
        )
        return Dataset(rows, labels[is_selected], np.array(file.classes), weights, target=file.target)


def make_shards(
    scan_result: ScanResult,
    data: Dataset,
    formats: ColumnFormats,
    weight_column: str | None,
    seed: int,
) -> tuple[TableShard, ...]:
    """Return the shards of a streamed file. `data` is the sample."""
    status = scan_result.source.path.stat()
    file = StreamedFile(
        scan_result.source,
        status.st_size,
        status.st_mtime_ns,
        scan_result.cells.missing_markers,
        formats,
        tuple(attrs.evolve(column, texts=()) for column in data.rows.columns),
        data.rows.image_shape,
        data.target,
        tuple(data.classes.tolist()),
        data.reading.get("target_unit"),
        weight_column,
        seed,
        scan_result.sample_fraction,
    )
    task = 0 if data.has_classes else 1
    sampled_indices = scan_result.cells.row_indices[_find_labelled_rows(scan_result.cells, data.target)[task]]
    edges = np.searchsorted(sampled_indices, [block_info.first_row for block_info in scan_result.blocks])
    sampled_counts = np.diff(edges, append=len(sampled_indices)).tolist()
    shards = (
        TableShard(file, block_info, block_info.label_counts[task] - sampled_count)
        for block_info, sampled_count in zip(scan_result.blocks, sampled_counts, strict=True)
    )
    return tuple(shard for shard in shards if shard.count)


# A compressed file or a long row group can be read only from its start, so a few readers stay open.
_open_readers: deque[tuple[tuple[TableSource, int, int], int, Iterator[TableBlock]]] = deque(maxlen=8)
_readers_lock = threading.Lock()


def _read_block(file: StreamedFile, block_info: BlockInfo) -> TableBlock | None:
    reader_key = (file.source, file.mtime_ns, block_info.start)
    with _readers_lock:
        candidates = [
            entry for entry in _open_readers if entry[0] == reader_key and entry[1] <= block_info.skip
        ]
        if candidates:
            _open_readers.remove(entry := max(candidates, key=lambda entry: entry[1]))
    _, position, blocks = (
        entry if candidates else (reader_key, 0, file.source.iterate_blocks(block_info.start))
    )
    for _ in range(block_info.skip - position):
        next(blocks, None)
    block = next(blocks, None)
    if not block_info.is_last:
        with _readers_lock:
            _open_readers.append((reader_key, block_info.skip + 1, blocks))
    return block
