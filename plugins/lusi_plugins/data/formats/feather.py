"""Feather, which is Arrow's IPC file format, and Arrow's IPC stream format."""

import pyarrow as pa

from lusi_engine import limits
from lusi_plugins.data.formats.parquet import convert_batch, read_declarations
from lusi_plugins.data.formats.source import InMemorySource, OpenRequest, make_unique_names, wrap_read_errors


def open_feather(request: OpenRequest) -> InMemorySource:
    path = request.path
    with wrap_read_errors(path, pa.ArrowException, UnicodeError), pa.OSFile(str(path)) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(0)
            batches = reader = pa.ipc.open_stream(file)
        limits.check_count("columns", len(reader.schema), limits.COLUMNS)
        names, byte_count = make_unique_names(reader.schema.names), 0
        tables = []
        for batch in batches:
            byte_count += batch.nbytes
            limits.check_memory(f"Reading {path}", 2 * byte_count, "Parquet and CSV can be streamed.")
            tables.append(convert_batch(batch, names))
    table = pa.concat_tables(tables) if tables else reader.schema.empty_table()
    declared_types, excluded_columns = read_declarations(reader.schema, names)
    return InMemorySource(
        path=path,
        names=names,
        decimal=request.decimal,
        declared_types=declared_types,
        excluded_columns=excluded_columns,
        table=table,
        row_numbers=range(1, len(table) + 1),
    )
