"""Convert a published table to moment constraints (`knowledge.counts`).

`files` reads the cells, `cells` and `groups` parse single cells, `layout` arranges them into records, and
`counts`, `summaries` and `regression` convert those. Each logs what it does not use, for the fit's notes.
"""

from collections.abc import Iterable, Iterator

import attrs

from lusi_engine import Dataset, Rows, key
from lusi_engine.kinds import Fact, Knowledge
from lusi_plugins.knowledge.tables.builder import FactBuilder
from lusi_plugins.knowledge.tables.context import TableContext, join_texts
from lusi_plugins.knowledge.tables.counts import ClassFactBuilder
from lusi_plugins.knowledge.tables.layout import parse_records
from lusi_plugins.knowledge.tables.regression import RegressionFactBuilder


@attrs.frozen
class CountTable(Knowledge):
    """A published table of class counts, rates, means or medians. knowledge.file builds one from a file.

    It can describe another sample, or bags of the unlabelled rows such as precincts (learning from label
    proportions). For regression, it has a `mean` or `total` column.
    """

    table: tuple[tuple[str, ...], ...] = key(doc="The rows of the table, starting with the header.")
    exact: bool = key(
        False, doc="Enforce the counts exactly. If false, the fit weighs them against the labels."
    )

    def facts(self, data: Dataset) -> Iterable[Fact]:
        return [attrs.evolve(fact, exact=self.exact) for fact in self._make_builder(data).build_facts()]

    def list_notes(self, data: Dataset) -> Iterator[str]:
        builder = self._make_builder(data)
        builder.build_facts()
        if builder.parser.separator == ",":
            builder.summary["a decimal comma in"].append("all numbers")
        readings = (f"{text} {join_texts(names)}" for text, names in builder.summary.items())
        yield f"Read {'; '.join(readings)}."
        if skipped := builder.context.describe_skipped():
            yield skipped

    def classes(self, rows: Rows) -> Iterable[str]:
        context = TableContext(rows)
        headers = {header for record in parse_records(self.table, context) for header, _ in record.cells}
        names = set(filter(None, map(context.find_class, headers)))
        has_class_n = "Y" in names and any("N" in header.names for header in headers)  # Not a size here.
        return names | {"N"} if has_class_n else names

    def _make_builder(self, data: Dataset) -> FactBuilder:
        context = TableContext(data.rows, [str(name) for name in data.classes], data.target)
        builder_type = ClassFactBuilder if data.has_classes else RegressionFactBuilder
        return builder_type(parse_records(self.table, context), data, context)
