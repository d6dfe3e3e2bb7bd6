"""V-matrices that do not depend on the features: the identity (least squares), and a precomputed matrix."""

from typing import Any

import attrs
import numpy as np

from lusi_engine import LusiError, Rows, key
from lusi_engine.component import Unsaveable
from lusi_engine.fitting import PrecomputedMatrix, RowAligned, is_semidefinite
from lusi_engine.kinds import Sample, V, VMatrix


@attrs.frozen
class Identity(V):
    """V = I: ordinary least squares, in which each row's residual is penalised independently."""

    mix: float = attrs.field(default=0.0, init=False, repr=False)

    def matrix(self, sample: Sample) -> VMatrix:
        row_count = len(sample.weights)
        return VMatrix(np.ones(row_count), np.zeros((row_count, 0)))


@attrs.frozen
class Given(V, RowAligned, Unsaveable):
    """A precomputed V-matrix, scaled to a mean diagonal of 1 like any other. For use from Python only."""

    values: Any = key(doc="One row and one column per row of X, in the same order.")
    mix: float = key(1.0, kw_only=True, at_least=0, at_most=1, doc="The weight of V in W. The paper uses 1.")

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.values, PrecomputedMatrix):
            object.__setattr__(self, "values", PrecomputedMatrix.from_array(self.values))
            if not is_semidefinite(self.values.values):
                raise LusiError("A precomputed V must be square, symmetric and positive semidefinite.")

    def align_to_rows(self, rows: Rows) -> Given:
        return attrs.evolve(self, values=self.values.align_to_rows(rows, self))

    def matrix(self, sample: Sample) -> VMatrix:
        if sample.rows is None or len(sample.rows) != len(sample.weights):
            raise LusiError(
                f"{self.describe()} has no entries for augmented rows. Remove the augmenting transform from "
                "`transforms`."
            )
        indices = self.values.find_row_indices(sample.rows, self)
        return VMatrix.of_dense(self.values.values[np.ix_(indices, indices)])
