"""Resolve weak statements to a sparse matrix of votes."""

from collections.abc import Sequence

import attrs
import numpy as np
lazy from scipy.sparse import csc_array

from lusi_engine import Array, ComponentError, Dataset, LusiError, Rows, limits
from lusi_engine.kinds import Knowledge, Vote
from lusi_plugins.knowledge.constraints import Region

_MAX_VOTERS = 5000  # The label model has a matrix of their correlations.


@attrs.frozen
class RuleSource:
    """A rule as the user wrote it: one knowledge.weak_rule, or one column of votes."""

    name: str
    statement: str


@attrs.frozen(eq=False)
class Voters:
    """A voter is a region and the class that it votes for. A rule has one voter for each of its classes."""

    rules: tuple[RuleSource, ...]
    rule_indices: Array  # Per voter.
    classes: Array  # Per voter, the index of its class.
    regions: tuple[Region, ...]  # On the columns of the fit, which include the columns of votes.
    # By voter index, the regions on the model's columns. A voter that reads a column of votes has none.
    feature_regions: dict[int, Region]


def resolve_voters(statements: Sequence[Knowledge], data: Dataset, feature_data: Dataset) -> Voters:
    """Validate `statements`. `feature_data` is `data` without the columns of votes."""
    rules: dict[tuple[int, str], RuleSource] = {}
    regions: list[Region] = []
    rule_keys, classes, feature_regions = [], [], {}
    for statement_index, statement in enumerate(statements):
        try:
            for vote in statement.facts(data):
                if not isinstance(vote, Vote):
                    raise ComponentError(f"`is_weak` is true, so `facts` must return Vote, got {vote!r:.60}.")
                region = Region.from_where(vote.where, data)
                name = vote.name or region.text
                rules[statement_index, name] = RuleSource(name, statement.describe())
                if vote.of_class is None:
                    continue
                if set(vote.where) <= set(feature_data.rows.names):
                    feature_regions[len(regions)] = Region.from_where(vote.where, feature_data, True)
                rule_keys.append((statement_index, name))
                classes.append(data.get_class_index(vote.of_class))
                regions.append(region)
                limits.check_count("pairs of a weak rule and a class", len(regions), _MAX_VOTERS)
        except LusiError as error:
            raise LusiError(f"{statement.describe()}: {error}") from None
    index_by_key = {rule_key: index for index, rule_key in enumerate(rules)}
    return Voters(
        tuple(rules.values()),
        np.array([index_by_key[rule_key] for rule_key in rule_keys], np.intp),
        np.array(classes, np.intp),
        tuple(regions),
        feature_regions,
    )


def compute_vote_matrix(regions: Sequence[Region], rows: Rows) -> csc_array:
    """Return the indicator of each region, with shape (rows, regions)."""
    row_indices = [np.flatnonzero(region.match_rows(rows)) for region in regions]
    starts = np.cumsum([0, *map(len, row_indices)])
    indices = np.concatenate([np.zeros(0, np.intp), *row_indices])
    return csc_array((np.ones(len(indices)), indices, starts), (len(rows), len(regions)))
