"""The table components. Readers are imported on first use, so that validating a pipeline is fast."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from lusi_engine import Dataset, LusiError, Rows, key
from lusi_engine.kinds import Batch
from lusi_plugins.data.table_parameters import ExpectedLayout, SamplingOptions, TableParameters
lazy from lusi_plugins.data.formats.detection import open_source
lazy from lusi_plugins.data.formats.openml import open_openml
lazy from lusi_plugins.data.formats.source import OpenRequest
lazy from lusi_plugins.data.loading import iterate_batches, load_all_rows, load_dataset

if TYPE_CHECKING:
    from lusi_engine.fitting import Model
    from lusi_plugins.data.formats.source import TableSource


@attrs.frozen
class TableReader(TableParameters):
    """Base class of the table components. A subclass implements `open_table`."""

    def load(self) -> Dataset:
        return load_dataset(self)

    def load_rows(self) -> Rows:
        return load_all_rows(self)

    def batches(self, model: Model, carry: tuple[str, ...] = ()) -> Iterator[Batch]:
        return iterate_batches(self, model, carry)


@attrs.frozen
class TableFile(TableReader):
    """A table in CSV, Excel, Parquet, Feather, JSON, SPSS, Stata, SAS, ARFF or LIBSVM format.

    Text files may be compressed. Each column is inferred to be numeric, date, categorical or free text.
    Identifier columns are excluded.
    From a million rows, or above the memory budget, a sample is kept in memory and the rest is streamed.
    """

    path: Path = key(doc="The file, or a directory of Parquet files.")
    encoding: str = key("utf-8", kw_only=True, doc="The encoding of a text file, such as cp1252 or utf-16.")
    delimiter: str | None = key(None, kw_only=True, doc="The field delimiter. Default: detected.")
    header: bool | None = key(None, kw_only=True, doc="Whether the file has a header row. Default: detected.")
    skip_rows: int | None = key(
        None,
        kw_only=True,
        at_least=0,
        doc="The number of lines above the table. Default: title lines are detected.",
    )
    sheet: str | None = key(
        None, kw_only=True, doc="The sheet of a workbook. Default: the one with the table."
    )
    stream: bool | None = key(None, kw_only=True, doc="Whether to stream the file. Default: if it is large.")
    sample_rows: int = key(
        250_000, kw_only=True, at_least=1, doc="The approximate size of the in-memory sample when streaming."
    )
    block_rows: int = key(
        250_000, kw_only=True, at_least=1, doc="The approximate maximum number of rows read at once."
    )
    seed: int = key(0, kw_only=True, at_least=0, doc="The random seed of the sample when streaming.")

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.delimiter not in (None, "\\t") and not re.fullmatch(r"[\t !#-~]", self.delimiter or ""):
            raise LusiError(f"delimiter must be one character, such as ';' or '\\t', not {self.delimiter!r}.")
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except LookupError, ValueError:
            raise LusiError(f"There is no encoding {self.encoding!r}. Try utf-8, cp1252 or utf-16.") from None

    def open_table(self, expected: ExpectedLayout) -> TableSource:
        request = OpenRequest(
            path=Path(self.path).absolute(),
            block_rows=self.block_rows,
            missing_markers=expected.missing_markers,
            header_names=expected.header_names,
            required_columns=expected.required_columns,
            encoding=self.encoding,
            delimiter="\t" if self.delimiter == "\\t" else self.delimiter,
            decimal=self.decimal,
            header=self.header,
            skip_rows=self.skip_rows,
            sheet=self.sheet,
            preferred_sheet=expected.sheet,
        )
        return open_source(request)

    def make_sibling_source(self, path: Path) -> TableFile:
        return attrs.evolve(self, path=path, sheet=None, skip_rows=None)

    def get_sampling_options(self) -> SamplingOptions:
        return SamplingOptions(self.stream, self.sample_rows, self.seed)


@attrs.frozen
class OpenML(TableReader):
    """A data set from openml.org, downloaded once and cached."""

    name: str = key(doc="Its name, such as credit-g, or its id.")
    version: int | None = key(None, kw_only=True, at_least=1, doc="Default: the oldest active version.")
    cache: Path | None = key(
        None, kw_only=True, doc="The download directory. Default: scikit-learn's data directory."
    )

    def open_table(self, expected: ExpectedLayout) -> TableSource:
        return open_openml(self.name.removeprefix("openml:"), self.version, self.cache)

    def make_sibling_source(self, path: Path) -> TableFile:
        return TableFile(path=path)
