"""LIBSVM: a label, then index:value pairs. scikit-learn's reader would turn the label +1 into 1.0."""

import io
import itertools
import re
from collections.abc import Iterator
from typing import ClassVar

import attrs
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lusi_engine import LusiError, limits
from lusi_engine.parsing import copy_to_numpy, to_floats
from lusi_plugins.data.formats.lines import (
    Bytes,
    decode_block,
    estimate_block_bytes,
    iterate_line_blocks,
    iterate_numbered_lines,
)
from lusi_plugins.data.formats.source import OpenRequest, TableBlock, TableSource

LABEL_COLUMN, FEATURE_PREFIX = "label", "feature"

_COMMENT_OR_QID = re.compile(r"#.*|\bqid:\d+")


@attrs.frozen(kw_only=True)
class LibsvmSource(TableSource):
    request: OpenRequest
    block_bytes: int
    is_sparse: ClassVar[bool] = True

    def iterate_blocks(self, start: int = 0) -> Iterator[TableBlock]:
        for offset, block in iterate_line_blocks(self.request, self.block_bytes, start):
            if lines := self._split_lines(block):
                try:
                    yield TableBlock(self._parse_lines(lines), offset)
                except pa.ArrowInvalid:
                    raise self._find_first_error() from None

    def can_omit_column(self, name: str) -> bool:
        return bool(re.fullmatch(rf"{FEATURE_PREFIX}\d+", name))

    def locate_row(self, row: int) -> str:
        numbers = (number for number, line in iterate_numbered_lines(self.request) if self._split_lines(line))
        return f"line {next(itertools.islice(numbers, row, None))}"

    def _split_lines(self, block: Bytes) -> list[str]:
        text = io.StringIO(decode_block(self.request, block), newline=None).read()
        text = _COMMENT_OR_QID.sub("", text) if "#" in text or "qid" in text else text
        return [stripped for line in text.split("\n") if (stripped := line.strip())]

    def _parse_lines(self, lines: list[str]) -> pa.Table:
        tokens = pc.ascii_split_whitespace(pa.array(lines))
        first_tokens = pc.list_element(tokens, 0)
        labels = pc.if_else(pc.match_substring(first_tokens, ":"), None, first_tokens)
        flat = tokens.flatten()
        is_label = np.zeros(len(flat), bool)
        is_label[tokens.offsets.to_numpy()[:-1]] = labels.is_valid().to_numpy(zero_copy_only=False)
        pairs = pc.split_pattern(flat.filter(~is_label), ":", max_splits=1)
        indices = copy_to_numpy(pc.list_element(pairs, 0).cast(pa.uint32()), np.empty(len(pairs), np.intp), 0)
        values = to_floats(pc.list_element(pairs, 1).cast(pa.float64()))
        low, high = indices.min(initial=1), indices.max(initial=0)
        limits.check_count("columns", high, limits.COLUMNS)
        limits.check_memory(
            f"{self.path} as a dense table", 8 * len(lines) * (high + 1), "Keep fewer features."
        )
        dense = np.zeros((high + 1, len(lines)))
        dense[indices, pc.list_parent_indices(tokens).to_numpy()[~is_label]] = values
        return pa.table(
            {LABEL_COLUMN: labels} | {f"{FEATURE_PREFIX}{i}": dense[i] for i in range(low, high + 1)}
        )

    def _find_first_error(self) -> LusiError:
        for number, line in iterate_numbered_lines(self.request):
            for text in self._split_lines(line):
                for token in text.split()[":" not in text.split()[0] :]:
                    if not re.fullmatch(r"\d{1,9}:[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", token):
                        return LusiError(f"{self.path}, line {number}: {token[:40]!r} is not index:value.")
        return LusiError(f"{self.path} is not in the LIBSVM format.")


def open_libsvm(request: OpenRequest, head: bytes) -> LibsvmSource:
    return LibsvmSource(
        path=request.path,
        names=(LABEL_COLUMN,),
        request=request,
        block_bytes=estimate_block_bytes(request, head),
    )
