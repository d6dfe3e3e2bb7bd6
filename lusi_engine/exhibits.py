"""Figures and conclusions for reports. They hold only data, so creating one imports no plotting library."""

from typing import Literal

import attrs
import numpy as np

from lusi_engine.data.rows import Array

COLOUR_COUNT = 10  # Size of the palette. Further series reuse its colours.
_MAX_MATRIX_CLASSES, _MAX_CONFUSED_PAIRS = 10, 15


@attrs.frozen(eq=False)
class ReportElement:
    """Base class of figures and conclusions. Elements with the same `section` are displayed side by side.

    Parameters
    ----------
    title : str
        The heading.
    section : str, default=""
        The report section, usually the node's `label`. Keyword only.
    caption : str, default=""
        Explanatory text. Keyword only.
    """

    title: str
    section: str = attrs.field(default="", kw_only=True)
    caption: str = attrs.field(default="", kw_only=True)


@attrs.frozen(eq=False)
class Finding(ReportElement):
    """A conclusion in words: `title`, then `caption`.

    It opens a report section and ends the printed output.
    """

    def __str__(self) -> str:
        return f"{self.title} {self.caption}".strip()


@attrs.frozen(eq=False)
class Axis:
    """An axis of a figure, with a logarithmic scale if `log` is true."""

    label: str = ""
    log: bool = False
    span: tuple[float, float] | None = None  # A range that the axis covers regardless of the data.


@attrs.frozen(eq=False)
class Series:
    """The points of one curve in a `Chart`, with an interval for each point if `low` and `high` are set."""

    label: str
    x: Array
    y: Array
    low: Array | None = None
    high: Array | None = None
    style: Literal["line", "dashed", "points", "marked"] = "marked"  # "marked" is a line with markers.
    shade: Array | None = None  # One value per point, mapped to a colour.
    colour: int | None = None  # Index into the palette. Defaults to the index of the series in the chart.


@attrs.frozen(eq=False)
class Chart(ReportElement):
    """A line or scatter plot of one or more `Series`."""

    x: Axis
    y: Axis
    series: tuple[Series, ...]
    diagonal: bool = False  # Whether to draw y = x.
    shade_label: str = ""


@attrs.frozen(eq=False)
class Intervals(ReportElement):
    """A forest plot: a point estimate and an interval for each of `names`."""

    axis: Axis
    names: tuple[str, ...]
    values: Array
    low: Array
    high: Array
    reference: float | None = None  # Position of a reference line.


@attrs.frozen(eq=False)
class CriticalDifference(ReportElement):
    """A critical-difference diagram: mean ranks on an axis, with bars over groups that a test cannot
    separate.
    """

    names: tuple[str, ...]  # Best first.
    ranks: Array
    groups: tuple[tuple[int, int], ...]  # The first and last index in `names` of each group.
    critical_difference: float


@attrs.frozen(eq=False)
class Matrix(ReportElement):
    """A heat map of counts, such as a confusion matrix, coloured by their fraction of the row total."""

    x: Axis
    y: Axis
    names: tuple[str, ...]  # Labels of both the rows and the columns.
    counts: Array


@attrs.frozen(eq=False)
class Regions(ReportElement):
    """Decision regions: the predicted class on a grid, paler at lower probability, under labelled points."""

    x: Axis
    y: Axis
    xs: Array
    ys: Array
    probabilities: Array  # (ys, xs, classes)
    classes: tuple[str, ...]
    points: Array  # (points, 2)
    labels: Array


@attrs.frozen(eq=False)
class Gallery(ReportElement):
    """A grid of small greyscale images, each with a caption."""

    images: Array  # (images, height, width), on any scale.
    captions: tuple[str, ...]


@attrs.frozen(eq=False)
class Listing(ReportElement):
    """A table of JSON-like values that appears in the report but not in the results."""

    rows: list[dict[str, object]]


def make_confusion_matrix(
    title: str, counts: Array, classes: Array, target: str, caption: str
) -> Matrix | Listing:
    """Return a figure of `counts` (true by predicted class) or, for many classes, the most confused pairs."""
    if len(counts) <= _MAX_MATRIX_CLASSES:
        axes = Axis(f"predicted {target}"), Axis(f"true {target}")
        return Matrix(title, *axes, tuple(map(str, classes)), counts, caption=caption)
    errors = counts - np.diag(counts.diagonal())
    pairs = np.argwhere(errors)[np.argsort(-errors[errors != 0], kind="stable")[:_MAX_CONFUSED_PAIRS]]
    rows: list[dict[str, object]] = [
        {
            "true": str(classes[true]),
            "predicted": str(classes[predicted]),
            "rows": f"{errors[true, predicted]:,.1f}".removesuffix(".0"),
            "of the true class": f"{errors[true, predicted] / counts[true].sum():.0%}",
        }
        for true, predicted in pairs
    ]
    caption = f"No row of the {len(counts):,} classes was misclassified."
    if rows:
        fraction = errors[tuple(pairs.T)].sum() / errors.sum()
        caption = (
            f"The most confused pairs of the {len(counts):,} classes. They are {fraction:.0%} of all errors."
        )
    return Listing(title, rows, caption=caption)
