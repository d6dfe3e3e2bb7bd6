"""knowledge.weak_rule and knowledge.weak_labels."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

import attrs
import numpy as np

from lusi_engine import Dataset, LusiError, Rows, key, limits
from lusi_engine.data import format_label, match_levels
from lusi_engine.kinds import Fact, Knowledge, Label, Vote
from lusi_plugins.predicates.conditions import Condition

_SNORKEL_ABSTAIN = "-1"


@attrs.frozen
class WeakRule(Knowledge):
    """A heuristic of unknown accuracy (a labelling function): the rows of a group usually have one class.

    The fit estimates the accuracy from the other rules and from any labels, and generalises to rows on which
    no rule fires. Unlike knowledge.rule, it guarantees nothing.
    """

    is_weak: ClassVar[bool] = True

    where: dict[str, Condition] = key(doc="The rows on which the rule fires, as in predicate.box.")
    then: Label = key(doc="The class that it votes for.")
    name: str | None = key(None, kw_only=True, doc="Its name in reports. Default: its conditions.")

    def __attrs_post_init__(self) -> None:
        if not self.where:
            raise LusiError(
                '`where` is empty. Provide a condition, such as where = { text = { contains = "refund" } }.'
            )

    def facts(self, data: Dataset) -> Iterable[Fact]:
        yield Vote(self.then, self.where, self.name)

    def classes(self, rows: Rows) -> Iterable[Label]:
        return (format_label(self.then),)


@attrs.frozen
class WeakLabels(Knowledge):
    """Columns of votes, such as Snorkel's label matrix. A cell is a class, or is missing to abstain.

    Each column is one rule of unknown accuracy. The columns are read by the fit only: they are not features,
    and new rows do not need them.
    """

    is_weak: ClassVar[bool] = True

    columns: tuple[str, ...] = key(doc="The columns of votes.")
    abstain: Label | None = key(
        None, doc="A value that means no vote, as a missing value does. Default: -1, unless it is a class."
    )

    def __attrs_post_init__(self) -> None:
        if not self.columns:
            raise LusiError("`columns` is empty. List the columns of votes.")

    def list_fit_only_columns(self) -> Iterable[str]:
        return self.columns

    def facts(self, data: Dataset) -> Iterable[Fact]:
        has_class = match_levels([_SNORKEL_ABSTAIN], list(map(str, data.classes)))[0] >= 0
        for name in dict.fromkeys(self.columns):
            values = list(self._iterate_votes(data.rows, name, has_class))
            yield from (Vote(format_label(value), {name: value}, name) for value in values)
            if not values:
                yield Vote(None, {}, name)

    def classes(self, rows: Rows) -> Iterable[Label]:
        names = [name for name in self.columns if name in rows.names]
        labels = {format_label(value) for name in names for value in self._iterate_votes(rows, name, True)}
        # Votes of −1 and 1, with missing values to abstain, are a convention for two classes.
        is_signed = labels == {_SNORKEL_ABSTAIN, "1"} and any(
            np.isnan(rows.values[:, rows.get_column_index(name)]).any() for name in names
        )
        return labels if is_signed or self.abstain is not None else labels - {_SNORKEL_ABSTAIN}

    def _iterate_votes(self, rows: Rows, name: str, is_minus_one_a_class: bool) -> Iterator[str | float]:
        """Yield the distinct values of the column `name` that are not abstentions."""
        if name not in rows.names:  # The readers exclude an empty column.
            return
        index = rows.get_column_index(name)
        column, codes = rows.columns[index], np.unique(rows.values[:, index])
        codes = codes[~np.isnan(codes)]
        if column.kind not in ("number", "category") or len(codes) > limits.CLASSES or (codes % 1).any():
            content = {"text": "free text", "date": "dates"}.get(column.kind, "measurements")
            raise LusiError(f"The column of votes {name!r} must contain classes, but it contains {content}.")
        values = [column.levels[int(code)] if column.levels else float(code) for code in codes]
        default_abstentions = [] if is_minus_one_a_class else [_SNORKEL_ABSTAIN]
        abstentions = default_abstentions if self.abstain is None else [format_label(self.abstain)]
        matches = match_levels(list(map(format_label, values)), abstentions)
        yield from (value for value, match in zip(values, matches, strict=True) if match < 0)
