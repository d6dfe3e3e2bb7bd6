"""Columns with a special role: groups, time and sample weights."""

import attrs
import numpy as np

from lusi_engine import Array, Column, Dataset, LusiError
from lusi_engine.data import deduplicate_levels
from lusi_engine.parsing import (
    Cells,
    ColumnFormats,
    ColumnLookup,
    ColumnOverrides,
    ExclusionReason,
    assign_group_ids,
    infer_column_type,
    parse_number_column,
    parse_rows,
)
from lusi_plugins.data.table_parameters import TableParameters


@attrs.frozen
class ColumnRoles:
    """The names of the group, time and sample weight columns, if any."""

    groups: str | None = None
    time: str | None = None
    weights: str | None = None
    unlabelled_weight: str | None = None  # Set only if the training table has that column.

    @classmethod
    def from_parameters(
        cls, parameters: TableParameters, lookup: ColumnLookup, declared_weights: str | None
    ) -> ColumnRoles:
        def find_role_column(name: str | int | None, role: str) -> str | None:
            return None if name is None else lookup.require_column(name, f"for `{role}`")

        roles = cls(
            find_role_column(parameters.groups, "groups"),
            find_role_column(parameters.time, "time"),
            find_role_column(parameters.weights, "weights") or declared_weights,
            parameters.unlabelled_weight and lookup.find_column(parameters.unlabelled_weight),
        )
        if parameters.target is not None and lookup.find_column(str(parameters.target)) in roles.get_names():
            raise LusiError(
                f"The target {parameters.target!r} cannot also be the `groups`, `time` or `weights`."
            )
        return roles

    def get_names(self) -> frozenset[str]:
        return frozenset(filter(None, attrs.astuple(self)))

    def extend_overrides(
        self, overrides: ColumnOverrides, cells: Cells, formats: ColumnFormats, is_regression: bool
    ) -> ColumnOverrides:
        """Return `overrides` with the role columns excluded.

        A time column stays a feature if it has dates, for weekdays and seasons, or in regression, for a
        trend.
        """
        has_numeric_time = self.time and self._make_time_column(cells, overrides, formats).kind == "number"
        if has_numeric_time and is_regression and self.time not in overrides.excluded_columns:
            overrides = attrs.evolve(overrides, kinds={**overrides.kinds, str(self.time): "number"})
        reasons = {
            self.time if has_numeric_time and not is_regression else None: ExclusionReason.TIME,
            self.groups: ExclusionReason.GROUPS,
            self.weights: ExclusionReason.WEIGHTS,
            self.unlabelled_weight: ExclusionReason.WEIGHTS,
        }
        excluded_columns = {name: reason for name, reason in reasons.items() if name}
        return attrs.evolve(overrides, excluded_columns=excluded_columns | {**overrides.excluded_columns})

    def attach_to_dataset(
        self, data: Dataset, cells: Cells, overrides: ColumnOverrides, formats: ColumnFormats
    ) -> Dataset:
        """Return `data` with the groups, times and weights parsed from `cells`."""
        if self.groups:
            texts = cells.encode_column(self.groups)
            levels = deduplicate_levels(texts.distinct.to_pylist())
            data = attrs.evolve(data, groups=assign_group_ids(texts.get_level_indices(levels, -1)))
        if self.time:
            times = parse_rows(cells, (self._make_time_column(cells, overrides, formats),), formats).values[
                :, 0
            ]
            if (is_missing := np.isnan(times)).any():
                raise cells.make_cell_error(
                    self.time, is_missing, "and `time` needs a value in every row. Fill or delete it."
                )
            data = attrs.evolve(data, times=times)
        return (
            attrs.evolve(data, weights=parse_weights(cells, self.weights, formats)) if self.weights else data
        )

    def _make_time_column(self, cells: Cells, overrides: ColumnOverrides, formats: ColumnFormats) -> Column:
        name = str(self.time)
        if (kind := overrides.kinds.get(name) or infer_column_type(cells, name, formats).kind) not in (
            "number",
            "date",
        ):
            raise LusiError(
                f"{cells.source.path}: `time` needs dates or numbers, which {name!r} does not hold."
            )
        return Column(name, "date" if kind == "date" else "number")


def parse_weights(cells: Cells, name: str, formats: ColumnFormats) -> Array:
    weights = parse_number_column(cells, name, formats)
    if (is_invalid := ~(weights >= 0)).any():
        raise cells.make_cell_error(
            name, is_invalid, "and a weight must be a number of 0 or more in every row."
        )
    return weights


def parse_unlabelled_weights(cells: Cells | None, name: str | None, formats: ColumnFormats) -> Array | None:
    """Return the weights in the column `name` of unlabelled `cells`, or None without rows or a name."""
    if not cells or name is None:
        return None
    lookup = ColumnLookup(cells.table.column_names, cells.source)
    return parse_weights(cells, lookup.require_column(name, "for `unlabelled_weight`"), formats)
