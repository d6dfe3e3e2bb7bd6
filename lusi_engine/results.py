"""The results of an `evaluate` node: tables, figures and models."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import attrs

from lusi_engine.exhibits import Finding, ReportElement

if TYPE_CHECKING:
    from lusi_engine.fitting.model import Model


@attrs.frozen
class Table:
    """A table of results.

    Parameters
    ----------
    name : str
        The table's key in the JSON output. Tables with the same name are concatenated.
    rows : list of dict
        JSON-like values by column name. The columns `x_low` and `x_high` are printed as an interval next to
        `x`.
    displayed_columns : tuple of str, default=()
        The columns to print. If empty, all are printed.
    notes : tuple of str, default=()
        Sentences printed with the table.
    snippet : str, default=""
        Text for the user to copy, printed verbatim.
    max_displayed_rows : int, optional
        How many leading rows to print. By default, all.
    detail : bool, default=False
        If true, the table is only for files and Python callers: it is neither printed nor included in
        `--json`.
    node : str, default=""
        The name of the node that produced the table, used as its title.
    """

    name: str
    rows: list[dict[str, Any]]
    displayed_columns: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    snippet: str = ""
    max_displayed_rows: int | None = None
    detail: bool = False
    node: str = ""


@attrs.frozen
class FoldScores:
    """The scores of one fold, from which a sweep selects its best run. A score is None if a fit failed."""

    labels: dict[str, Any]  # Identifies what is compared, such as the classifier and its training size.
    # Used for selection: computed on rows other than the fold's test rows.
    validation: dict[str, float | None]
    test: dict[str, float | None]
    weight: float  # Total weight of the test rows.


@attrs.frozen
class Results:
    """The output of an `evaluate` node or of a whole pipeline. `results[name]` returns the rows of a table.

    A node always returns its tables and `Finding`s. It creates figures and models only if `Context.reporting`
    is true.

    Parameters
    ----------
    tables : tuple of Table, default=()
        The tables of results.
    exhibits : tuple, default=()
        Figures and conclusions, from `lusi_engine.exhibits`.
    models : dict of str to Model, optional
        Fitted models to save, by file name.
    data : dict of str to dict, optional
        The size and hash of each data set, by name.
    fold_scores : tuple of FoldScores, default=()
        Scores for selection in a sweep, in fold order.
    files : dict of str to str, optional
        Texts that `--out` writes under paper/, by a file name that ends with .csv, .md, .tex or .txt.
    """

    tables: tuple[Table, ...] = ()
    exhibits: tuple[ReportElement, ...] = ()
    models: dict[str, Model] = attrs.Factory(dict)
    data: dict[str, dict[str, Any]] = attrs.Factory(dict)
    fold_scores: tuple[FoldScores, ...] = ()
    files: dict[str, str] = attrs.Factory(dict)

    @classmethod
    def join(cls, parts: Iterable[Results]) -> Results:
        """Combine the results of several nodes. Models with the same name get a numeric suffix."""
        parts = list(parts)
        return cls(
            tuple(table for part in parts for table in part.tables),
            tuple(element for part in parts for element in part.exhibits),
            make_names_unique(item for part in parts for item in part.models.items()),
            make_names_unique(_deduplicate_items(item for part in parts for item in part.data.items())),
            files={name: text for part in parts for name, text in part.files.items()},
        )

    @property
    def findings(self) -> list[Finding]:
        """The conclusions that summarise the tables."""
        return [element for element in self.exhibits if isinstance(element, Finding)]

    def __getitem__(self, name: str) -> list[dict[str, Any]]:
        return self.collect_rows(details=True)[name]

    def collect_rows(self, details: bool = False) -> dict[str, list[dict[str, Any]]]:
        """Return the rows of all tables by table name, including the `detail` tables if `details` is true."""
        rows_by_table: dict[str, list[dict[str, Any]]] = {"results": []}
        for table in self.tables:
            if details or not table.detail:
                rows_by_table.setdefault(table.name, []).extend(table.rows)
        return rows_by_table

    def to_json(self, details: bool = False) -> dict[str, list[dict[str, Any]]]:
        """Return the rows by table name as strict JSON values. `details` includes the `detail` tables."""
        return to_json_value(self.collect_rows(details))


def to_json_value(value: Any) -> Any:
    """Convert `value` to strict JSON types: arrays become lists, and NaN and infinity become None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {str(name): to_json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


def make_names_unique(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return `items` as a dict, appending "-2", "-3" and so on to names that repeat, ignoring case."""
    named: dict[str, Any] = {}
    used_names: set[str] = set()
    for name, value in items:
        unique_name, count = name, 1
        while unique_name.casefold() in used_names:
            count += 1
            unique_name = f"{name}-{count}"
        named[unique_name] = value
        used_names.add(unique_name.casefold())
    return named


def _deduplicate_items(items: Iterable[tuple[str, Any]]) -> Iterable[tuple[str, Any]]:
    return {repr(item): item for item in items}.values()
