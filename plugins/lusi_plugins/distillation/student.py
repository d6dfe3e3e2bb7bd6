"""The student network and its input encoding: all that a distilled model needs for prediction.

Every input lies in [0, 1], so predictions are bounded far from the training data.
"""

import attrs
import numpy as np

from lusi_engine import Array, Rows
from lusi_engine.kinds import FittedTransform
from lusi_engine.linalg import make_slices
from lusi_plugins.knowledge.links import Link
from lusi_plugins.networks.layers import NetworkLayers

BLOCK_ROWS = 1024  # The inputs of this many rows fit in the CPU cache.
_MIN_RAMP_WIDTH = 1e-30  # So that a ramp's slope is finite in float32.

_MAX_FLOAT64_ROWS = 200  # Up to this batch size, float64 costs little.


@attrs.frozen(eq=False)
class RampEncoder:
    """Piecewise-linear encoding: each ramp rises from 0 to 1 between two knots, and is flat elsewhere."""

    columns: Array
    centres: Array  # Imputed for missing values. Centring and scaling keep float32 accurate.
    scales: Array
    sources: Array  # Per ramp, its index in `columns`.
    starts: Array
    slopes: Array

    @classmethod
    def from_knots(cls, knots: dict[int, Array], centres: dict[int, float]) -> RampEncoder:
        """Build the ramps from the ascending `knots` of each column."""
        centred = {
            index: column_knots - centres[index]
            for index, column_knots in knots.items()
            if len(column_knots) > 1
        }
        scales = np.array([np.abs(column_knots).max() for column_knots in centred.values()])
        scaled = [column_knots / scale for column_knots, scale in zip(centred.values(), scales, strict=True)]
        starts = np.array([start for column_knots in scaled for start in column_knots[:-1]])
        widths = np.array([width for column_knots in scaled for width in np.diff(column_knots)])
        return cls(
            np.array(list(centred), np.intp),
            np.array([centres[index] for index in centred])[:, None],
            scales[:, None],
            np.repeat(np.arange(len(scaled)), [len(column_knots) - 1 for column_knots in scaled]),
            starts.astype(np.float32)[:, None],
            (1 / widths.clip(_MIN_RAMP_WIDTH)).astype(np.float32)[:, None],
        )

    def __len__(self) -> int:
        return len(self.sources)

    def encode_into(self, cells: Array, out: Array) -> None:
        """Write the ramps of `cells` to `out`. Both are transposed: one column per data row."""
        with np.errstate(over="ignore"):
            scaled = ((cells[self.columns] - self.centres) / self.scales).astype(np.float32)
            np.copyto(scaled, 0, where=np.isnan(scaled))
            scaled.take(self.sources, axis=0, out=out, mode="clip")
            out -= self.starts
            out *= self.slopes
        out.clip(0, 1, out=out)


@attrs.frozen(eq=False)
class IndicatorEncoder:
    """One-hot encoding of frequent categories, and missing-value indicators."""

    categories: Array
    sources: Array  # Per code, its index in `categories`.
    codes: Array
    missing_columns: Array

    def __len__(self) -> int:
        return len(self.codes) + len(self.missing_columns)

    def encode_into(self, cells: Array, out: Array) -> None:
        out[: len(self.codes)] = cells[self.categories].astype(np.float32)[self.sources] == self.codes
        out[len(self.codes) :] = np.isnan(cells[self.missing_columns])


@attrs.frozen(eq=False)
class StudentEncoder:
    """Converts rows to the student's inputs."""

    steps: tuple[FittedTransform, ...]  # They convert texts or images to columns.
    ramps: RampEncoder
    indicators: IndicatorEncoder

    def __len__(self) -> int:
        return len(self.ramps) + len(self.indicators)

    def encode_block(self, rows: Rows) -> Array:
        """Return an array of shape (inputs, rows), which makes numpy's inner loops long."""
        cells, result = (
            apply_transforms(self.steps, rows).values.T,
            np.empty((len(self), len(rows)), np.float32),
        )
        self.ramps.encode_into(cells, result[: len(self.ramps)])
        if len(self.indicators):
            self.indicators.encode_into(cells, result[len(self.ramps) :])
        return result

    def encode_rows(self, rows: Rows) -> Array:
        """Return an array of shape (rows, inputs), computed blockwise."""
        result = np.empty((len(rows), len(self)), np.float32)
        for block in make_slices(len(rows), BLOCK_ROWS):
            result[block] = self.encode_block(rows.take(block)).T
        return result


def apply_transforms(steps: tuple[FittedTransform, ...], rows: Rows) -> Rows:
    for step in steps:
        rows = step.apply(rows)
    return rows


@attrs.frozen(eq=False)
class StudentNetwork:
    """A small dense network.

    Large batches use float32, whose rounding depends on a row's index in the batch.
    """

    encoder: StudentEncoder
    layers: NetworkLayers
    link: Link
    force_float64: bool = False
    value_range: tuple[float, float] | None = None  # In regression, the range of the teacher's predictions.

    def compute_predictions(self, rows: Rows) -> Array:
        """Return class probabilities, or one column of regression predictions."""
        dtype = np.float64 if self.force_float64 or len(rows) <= _MAX_FLOAT64_ROWS else np.float32
        scores = np.empty((len(rows), len(self.layers.biases[-1])), order="F")
        for block in make_slices(len(rows), BLOCK_ROWS):
            inputs = self.encoder.encode_block(rows.take(block)).astype(dtype, copy=False)
            scores[block] = self.layers.compute_scores(inputs.T)
        predictions = self.link.to_predictions(scores)
        return predictions if self.value_range is None else predictions.clip(*self.value_range)

    def compute_estimates(self, rows: Rows) -> Array:
        """Return the predictions, since a student has no separate calibration."""
        return self.compute_predictions(rows)
