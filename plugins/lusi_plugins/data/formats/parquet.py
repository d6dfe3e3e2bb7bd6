"""Parquet files, and directories of them as Spark, Dask and `partition_cols` write."""

import base64
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import attrs
import pyarrow as pa
import pyarrow.parquet

from lusi_engine import LusiError, limits
from lusi_engine.files import iterate_visible_files
from lusi_engine.parsing import ExclusionReason, decode_extension_array, get_decoded_type
from lusi_plugins.data import PARQUET_SUFFIXES
from lusi_plugins.data.formats.source import (
    BLOCK_CELLS,
    OpenRequest,
    TableBlock,
    TableSource,
    make_unique_names,
    wrap_read_errors,
)

_HEAD_ROWS = 2000
_COMPUTABLE_TYPES = {
    pa.string_view().id: pa.string(),
    pa.binary_view().id: pa.binary(),
    pa.float16().id: pa.float32(),
}
_UNBUFFERED = {"buffer_size": 2**18, "pre_buffer": False}  # A row group of any size is read block by block.

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_TRANSACTION_LOGS = ("_delta_log", ".hoodie", "metadata/*.metadata.json")


@attrs.frozen(kw_only=True)
class ParquetSource(TableSource):
    block_rows: int
    # Low-cardinality strings, which are faster to read dictionary-encoded.
    dictionary_columns: tuple[str, ...]

    def iterate_blocks(self, start: int = 0) -> Iterator[TableBlock]:
        with _open_file(self.path, self.dictionary_columns) as file:
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            while start < len(sizes):
                totals = itertools.accumulate(sizes[start:])
                end = start + max(1, sum(1 for _ in itertools.takewhile(self.block_rows.__ge__, totals)))
                if rows := sum(sizes[start:end]):
                    size = math.ceil(rows / math.ceil(rows / self.block_rows))
                    for batch in file.iter_batches(size, row_groups=range(start, end)):
                        yield TableBlock(convert_batch(batch, self.names), start)
                start = end


@contextmanager
def _open_file(path: Path, dictionary_columns: tuple[str, ...] = ()) -> Iterator[pyarrow.parquet.ParquetFile]:
    """Open a Parquet file.

    Spark's INT96 timestamps are read in microseconds: nanoseconds overflow after 2262.
    """
    with (
        wrap_read_errors(path, pa.ArrowException, UnicodeError),
        pyarrow.parquet.ParquetFile(
            path, read_dictionary=dictionary_columns, coerce_int96_timestamp_unit="us", **_UNBUFFERED
        ) as file,
    ):
        yield file


def open_parquet(request: OpenRequest) -> ParquetSource:
    with _open_file(request.path) as file:
        schema, row_count = file.schema_arrow, file.metadata.num_rows
        text_columns = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
        head = next(file.iter_batches(_HEAD_ROWS, columns=text_columns), None) if text_columns else None
        dictionary_columns = tuple(name for name in text_columns if head and _has_low_cardinality(head, name))
        # Arrow restores only string categoricals, but the stored schema has all of them.
        if stored := (file.metadata.metadata or {}).get(b"ARROW:schema"):
            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored)))
        else:
            schema = schema.with_metadata(file.metadata.metadata or {})
    limits.check_count("columns", len(schema), limits.COLUMNS)
    names = make_unique_names(schema.names)
    declared_types, excluded_columns = read_declarations(schema, names)
    return ParquetSource(
        path=request.path,
        names=names,
        row_count=row_count,
        dictionary_columns=dictionary_columns,
        decimal=request.decimal,
        declared_types=declared_types,
        excluded_columns=excluded_columns,
        block_rows=min(request.block_rows, BLOCK_CELLS // max(1, len(names))),
    )


def read_declarations(
    schema: pa.Schema, names: Sequence[str]
) -> tuple[dict[str, str], dict[str, ExclusionReason]]:
    """Return the types and exclusions that `schema` declares: its categoricals, and a data frame's index."""
    categorical, index = [field.name for field in schema if pa.types.is_dictionary(field.type)], []
    with suppress(KeyError, TypeError, ValueError):
        frame = json.loads((schema.metadata or {})[b"pandas"])
        categorical += [
            column.get("field_name") for column in frame["columns"] if column["pandas_type"] == "categorical"
        ]
        index = list(frame["index_columns"])
    pairs = list(zip(names, schema.names, strict=True))
    return (
        {name: "category" for name, stored_name in pairs if stored_name in categorical},
        {name: ExclusionReason.FRAME_INDEX for name, stored_name in pairs if stored_name in index},
    )


def convert_batch(batch: pa.RecordBatch, names: Sequence[str]) -> pa.Table:
    """Return `batch` as a validated table with `names`, in types that Arrow can compute with."""
    columns = map(decode_extension_array, batch.columns, batch.schema, strict=True)
    return pa.table(list(map(_validate_column, columns)), list(names))


def _to_computable_type(data_type: pa.DataType) -> pa.DataType:
    """Return `data_type`, or an equivalent type that Arrow's compute functions support."""
    if pa.types.is_dictionary(data_type):
        return pa.dictionary(
            data_type.index_type, _to_computable_type(data_type.value_type), data_type.ordered
        )
    return _COMPUTABLE_TYPES.get(data_type.id, data_type)


def _validate_column(column: pa.Array) -> pa.Array:
    """Validate `column` and cast it to a computable type. Arrow does not check UTF-8 when reading."""
    getattr(column, "dictionary", column).validate(full=True)
    return (
        column if (data_type := _to_computable_type(column.type)) == column.type else column.cast(data_type)
    )


def _has_low_cardinality(head: pa.RecordBatch, name: str) -> bool:
    index = head.schema.get_field_index(name)  # −1 for a duplicated name.
    return index >= 0 and 10 * len(head.column(index).unique()) <= len(head)


@attrs.frozen
class ParquetPart:
    path: Path
    signature: tuple[int, int]
    row_count: int
    row_group_count: int
    partitions: dict[str, str]  # From the parent directories named KEY=VALUE.
    casts: tuple[tuple[int, pa.DataType], ...] = ()  # The columns that other parts store in a wider type.


@attrs.frozen(kw_only=True)
class ParquetDirectorySource(TableSource):
    """Parquet files as one table.

    A block's `start` counts all parts' row groups; partition keys come first.
    """

    parts: tuple[ParquetPart, ...]
    reader: ParquetSource

    def iterate_blocks(self, start: int = 0) -> Iterator[TableBlock]:
        first_row_group = 0
        for part in self.parts:
            if start < first_row_group + part.row_group_count:
                if _get_file_signature(part.path) != part.signature:
                    raise LusiError(f"{part.path} changed while it was being read. Run the command again.")
                for block in attrs.evolve(self.reader, path=part.path).iterate_blocks(
                    max(0, start - first_row_group)
                ):
                    yield TableBlock(self._conform_table(block.table, part), first_row_group + block.start)
            first_row_group += part.row_group_count

    def locate_row(self, row: int) -> str:
        for part in self.parts:
            if row < part.row_count:
                break
            row -= part.row_count
        return f"row {row + 1} of {part.path.relative_to(self.path)}"

    def _conform_table(self, table: pa.Table, part: ParquetPart) -> pa.Table:
        columns = table.columns
        with wrap_read_errors(part.path, pa.ArrowException):
            for index, data_type in part.casts:
                columns[index] = columns[index].cast(data_type)
        partitions = [
            pa.repeat(pa.scalar(value, pa.string()), len(table)) for value in part.partitions.values()
        ]
        return pa.table([*partitions, *columns], list(self.names))


def open_parquet_directory(request: OpenRequest) -> ParquetDirectorySource:
    directory = request.path
    with wrap_read_errors(directory):
        paths = [path for path in iterate_visible_files(directory) if path.suffix.lower() in PARQUET_SUFFIXES]
    if not paths:
        raise LusiError(f"{directory} is a directory with no Parquet files. Specify a file in it.")
    if any(any(directory.glob(log)) for log in _TRANSACTION_LOGS):
        raise LusiError(
            f"{directory} is a Delta, Hudi or Iceberg table, whose files may contain deleted rows. Export "
            "it as ordinary Parquet."
        )
    parts, schemas = zip(*(_read_part_metadata(path, directory) for path in paths), strict=True)
    for part, schema in zip(parts, schemas, strict=True):
        if (list(part.partitions), schema.names) != (list(parts[0].partitions), schemas[0].names):
            raise LusiError(f"{part.path} has other columns than {paths[0]}, so they are not one table.")
    with wrap_read_errors(directory, pa.ArrowException):
        types = pa.unify_schemas(list(schemas), promote_options="permissive").types
    parts = tuple(
        attrs.evolve(
            part,
            casts=tuple(
                (index, data_type) for index, data_type in enumerate(types) if data_type != part_types[index]
            ),
        )
        for part, part_types in zip(parts, (schema.types for schema in schemas), strict=True)
    )
    reader = open_parquet(attrs.evolve(request, path=max(parts, key=lambda part: part.row_count).path))
    cast_columns = {schemas[0].names[index] for part in parts for index, _ in part.casts}
    names = make_unique_names([*parts[0].partitions, *reader.names])
    renamed = dict(zip(reader.names, names[len(parts[0].partitions) :], strict=True))
    return ParquetDirectorySource(
        path=directory,
        names=names,
        row_count=sum(part.row_count for part in parts),
        decimal=request.decimal,
        declared_types={renamed[name]: kind for name, kind in reader.declared_types.items()},
        excluded_columns={renamed[name]: reason for name, reason in reader.excluded_columns.items()},
        notes=(f"Read {len(parts):,} Parquet files as one table.",) if len(parts) > 1 else (),
        parts=parts,
        reader=attrs.evolve(
            reader,
            dictionary_columns=tuple(name for name in reader.dictionary_columns if name not in cast_columns),
        ),
    )


def _read_part_metadata(path: Path, directory: Path) -> tuple[ParquetPart, pa.Schema]:
    with _open_file(path) as file:
        schema, row_count, row_group_count = file.schema_arrow, file.metadata.num_rows, file.num_row_groups
    pairs = (
        map(unquote, segment.split("=", 1))
        for segment in path.relative_to(directory).parts[:-1]
        if "=" in segment
    )
    partitions = {
        key: "" if value == _NULL_PARTITION else value for key, value in pairs if key not in schema.names
    }
    return ParquetPart(path, _get_file_signature(path), row_count, row_group_count, partitions), pa.schema(
        [(f.name, _to_computable_type(get_decoded_type(f))) for f in schema]
    )


def _get_file_signature(path: Path) -> tuple[int, int]:
    with wrap_read_errors(path):
        status = path.stat()
    return status.st_size, status.st_mtime_ns
