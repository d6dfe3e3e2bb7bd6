"""The knowledge statements that users write, inline or in a file.

`where` has the syntax of predicate.box. If it is unset, a statement applies to the entire population.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import attrs

from lusi_engine import Dataset, LusiError, Rows, key
from lusi_engine.component import Origin
from lusi_engine.errors import suggest_choice
from lusi_engine.kinds import Average, Bound, Direction, Fact, Knowledge, Label, Predicate, Score
from lusi_engine.pipeline import ComponentBuilder, ValidationError, read_pipeline_document
from lusi_engine.plugins import get_installed_registry
from lusi_plugins.knowledge.constraints import compute_predicate_columns
from lusi_plugins.knowledge.tables import CountTable
from lusi_plugins.knowledge.tables.files import read_tables
from lusi_plugins.predicates.conditions import Condition


@attrs.frozen
class _GroupStatement(Knowledge):
    where: dict[str, Condition] | None = key(
        None, kw_only=True, doc="The group of rows, as in predicate.box. Default: the entire population."
    )


@attrs.frozen
class _MomentStatement(_GroupStatement):
    rows: float | None = key(
        None,
        above=0,
        kw_only=True,
        doc=(
            "The size of the sample that the value comes from. Default: it describes the unlabelled rows, "
            "or the population."
        ),
    )
    exact: bool = key(
        False, kw_only=True, doc="Enforce the value exactly. If false, the fit weighs it against the labels."
    )

    def _build_average(self, target_values: Mapping[Any, float], **options: Any) -> Average:
        return Average(target_values, self.where or {}, rows=self.rows, exact=self.exact, **options)


def _to_label_tuple(label: Label | None) -> Iterable[Label]:
    return () if label is None else (label,)


@attrs.frozen
class RateStatement(_MomentStatement):
    """The class rates (priors) in a group or in the population: `rates = { ill = 0.12, well = 0.88 }`.

    Classes may be omitted. The rates of the entire population correct a balanced or case-control sample
    (label shift).
    """

    rates: dict[str, float] = key(doc="The fraction of the group's rows in each class.")

    def facts(self, data: Dataset) -> Iterable[Fact]:
        yield self._build_average(self.rates)

    def classes(self, rows: Rows) -> Iterable[Label]:
        return self.rates


@attrs.frozen
class ClassMeansStatement(_MomentStatement):
    """The means of some columns among the rows of one class, as in the baseline table of a study.

    Declare the class rates too, with knowledge.rate: the means are then much more informative. `rows` is the
    number of the sample's rows in this class.
    """

    of_class: Label = key(doc="The class.")
    means: dict[str, float] = key(doc="The mean of each column, ignoring missing values.")

    def facts(self, data: Dataset) -> Iterable[Fact]:
        if not self.means:
            raise LusiError("`means` is empty. Provide at least one mean, such as means = { age = 61.5 }.")
        for column, mean in self.means.items():
            yield self._build_average({self.of_class: mean}, column=column, within_class=True)

    def classes(self, rows: Rows) -> Iterable[Label]:
        return (self.of_class,)


@attrs.frozen
class TargetMeanStatement(_MomentStatement):
    """The mean of a regression target, in a group or in the entire population."""

    mean: float = key(doc="In the target's units.")

    def facts(self, data: Dataset) -> Iterable[Fact]:
        yield self._build_average({None: self.mean})


@attrs.frozen
class TotalStatement(_GroupStatement):
    """The sum of a regression target, or the count of a class, over the unlabelled rows of a group."""

    total: float = key(doc="In the target's units, or in rows.")
    of_class: Label | None = key(None, doc="The class that is counted. Unset for regression.")
    exact: bool = key(False, doc="Enforce the total exactly. If false, the fit weighs it against the labels.")

    def facts(self, data: Dataset) -> Iterable[Fact]:
        yield Average({self.of_class: self.total}, self.where or {}, summed=True, exact=self.exact)

    def classes(self, rows: Rows) -> Iterable[Label]:
        return _to_label_tuple(self.of_class)


@attrs.frozen
class InvariantStatement(_MomentStatement):
    """The paper's pair (5.1): any predicate φ, and the declared mean of φ(x)·y.

    For classification, y is 1 for a row of the class and 0 for any other. For regression, it is the target.
    """

    predicate: Predicate = key(doc="φ.")
    value: float | dict[str, float] = key(
        doc="The mean. For a predicate with several columns: a table of means by column name."
    )
    of_class: Label | None = key(None, doc="The class. Unset for regression.")

    def __attrs_post_init__(self) -> None:
        predicate = self.predicate
        if predicate.supervised or predicate.centred or predicate.role or predicate.only_class is not None:
            raise LusiError(
                "`predicate` must be unsupervised, with `centred`, `role` and `only_class` unset."
            )

    def facts(self, data: Dataset) -> Iterable[Fact]:
        fitted = self.predicate.fit(data)
        names = list(compute_predicate_columns(fitted, data.rows.take(slice(1))))
        if not isinstance(self.value, dict) and len(names) != 1:
            raise LusiError(
                f"The predicate has {len(names):,} columns. Provide `value` as a table by column name. "
                f"{suggest_choice('', names)}"
            )
        for name, value in self.value.items() if isinstance(self.value, dict) else [(names[0], self.value)]:
            if name not in names:
                raise LusiError(f"The predicate has no column {name!r}. {suggest_choice(name, names)}")
            yield self._build_average({self.of_class: value}, column=name, predicate=fitted)

    def classes(self, rows: Rows) -> Iterable[Label]:
        return _to_label_tuple(self.of_class)


@attrs.frozen
class RuleStatement(_GroupStatement):
    """A bound constraint on a class's probability, or on a regression prediction, in a group of rows.

    It is a hard constraint, which holds for every prediction regardless of the labelled rows. A row with a
    missing value in a column of `where` is outside the group.
    """

    then: Label | None = key(None, doc="The class. Unset for regression.")
    at_least: float | None = key(None, doc="The lower bound on the probability, or on the predicted value.")
    at_most: float | None = key(
        None, doc="The upper bound on the predicted value, or on the probability in binary classification."
    )

    def facts(self, data: Dataset) -> Iterable[Fact]:
        yield Bound(self.then, self.where or {}, self.at_least, self.at_most)

    def classes(self, rows: Rows) -> Iterable[Label]:
        return _to_label_tuple(self.then)


@attrs.frozen
class MonotonicStatement(Knowledge):
    """A monotonic constraint: the prediction moves only one way as a column rises, the others fixed.

    It is a hard constraint, which holds for every pair of predictions regardless of the labelled rows.
    """

    column: str = key(doc="A numeric or date column.")
    direction: Literal["up", "down"] = key(
        doc="Whether the prediction is non-decreasing (up) or non-increasing (down)."
    )
    of_class: Label | None = key(
        None, doc="The class whose probability is constrained. Unset for regression."
    )

    def facts(self, data: Dataset) -> Iterable[Fact]:
        yield Direction(self.of_class, self.column, self.direction == "up")

    def classes(self, rows: Rows) -> Iterable[Label]:
        return _to_label_tuple(self.of_class)


@attrs.frozen
class PriorScoreStatement(Knowledge):
    """A column with the score of an earlier model or an expert.

    The model starts from it and learns a correction.

    For classification, a score between 0 and 1 is treated as a probability. Of any other score, only the
    ranking is used.
    """

    column: str = key(
        doc="The column, which new rows must have too. A missing value counts as the median score."
    )
    of_class: Label | None = key(None, doc="The class that a high score indicates. Unset for regression.")

    def facts(self, data: Dataset) -> Iterable[Fact]:
        yield Score(self.of_class, self.column)

    def classes(self, rows: Rows) -> Iterable[Label]:
        return _to_label_tuple(self.of_class)


@attrs.frozen
class KnowledgeFile(Knowledge):
    """Statements in a TOML file, each under [[knowledge]], or tables of counts in CSV or a workbook.

    Every sheet of a workbook that contains a table is read.
    """

    path: Path = key(doc="The file. Its extension determines the format.")
    exact: bool = key(
        False, doc="Enforce a table's counts exactly. If false, the fit weighs them against the labels."
    )

    def facts(self, data: Dataset) -> Iterable[Fact]:
        return [fact for part in self.list_statements() for fact in part.facts(data)]

    def list_statements(self) -> Iterable[Knowledge]:
        if self.path.suffix.lower() == ".toml":
            if self.exact:
                raise LusiError(
                    f"`exact` applies only to a table of counts. In {self.path}, set it in each statement."
                )
            return _read_toml_statements(self.path)
        return [
            CountTable(table, self.exact, origin=Origin("knowledge.counts", (name,)))
            for name, table in read_tables(self.path)
        ]


def _read_toml_statements(path: Path) -> list[Knowledge]:
    document = read_pipeline_document(path)
    if list(document.tables) != ["knowledge"] or not isinstance(tables := document.tables["knowledge"], list):
        raise LusiError(f"{path} must contain only statements, each under the header [[knowledge]].")
    try:
        statements = ComponentBuilder(get_installed_registry(), directory=document.directory).build(
            tables, tuple[Knowledge, ...], ("knowledge",)
        )
    except ValidationError as error:
        raise document.build_error(error.errors, document_name="knowledge") from None
    if any(
        isinstance(statement, KnowledgeFile) and statement.path.suffix.lower() == ".toml"
        for statement in statements
    ):
        raise LusiError(
            f"{path} refers to another TOML file, which is not supported. List both files in `knowledge`."
        )
    located = (
        attrs.evolve(statement, origin=Origin(statement.origin.use, (f"{path.name}, statement {number}",)))
        for number, statement in enumerate(statements, 1)
    )
    return [part for statement in located for part in statement.list_statements()]
