"""Plotting of figure data with matplotlib, as figures or as data URIs for an HTML page."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import singledispatch
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation
lazy from PIL import Image

from lusi_engine.data.rows import Array
from lusi_engine.errors import ComponentError, replace_unprintable
from lusi_engine.exhibits import (
    Axis,
    Chart,
    CriticalDifference,
    Intervals,
    Matrix,
    Regions,
    ReportElement,
    Series,
)
from lusi_engine.report.rank_diagram import compute_diagram_height, draw_rank_diagram

_TEXT_COLOUR = "#1f2933"
_COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#d55e00",
    "#56b4e9",
    "#5d3a9b",
    "#8c6d31",
    "#7f7f7f",
    "#b5bd00",
)
_STYLE: Any = {
    "svg.fonttype": "none",  # The browser renders the text, in any writing system.
    "svg.hashsalt": "lusi",
    "text.parse_math": False,
    "font.size": 10.5,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "text.color": _TEXT_COLOUR,
    "axes.edgecolor": "#9aa5b1",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e8ecf0",
    "axes.formatter.limits": (-5, 9),
    "axes.formatter.useoffset": False,
    "date.converter": "concise",
    "legend.frameon": False,
}
_MAX_TICKS = 8
# In inches. A phone scales a figure of this width so that its text is still about 11 pixels high.
_FIGURE_WIDTH, _FIGURE_HEIGHT = 4.2, 3.4
_X_LABEL_WIDTH, _Y_LABEL_WIDTH, _TICK_LABEL_WIDTH, _LEGEND_WIDTH = 42, 38, 22, 50  # In characters.


def configure_axes(axes: Any, x: Axis, y: Axis) -> None:
    for axis, matplotlib_axis, set_scale in (
        (x, axes.xaxis, axes.set_xscale),
        (y, axes.yaxis, axes.set_yscale),
    ):
        is_x_axis = matplotlib_axis is axes.xaxis
        matplotlib_axis.set_label_text(
            _wrap_label(axis.label, _X_LABEL_WIDTH if is_x_axis else _Y_LABEL_WIDTH)
        )
        if axis.span is not None:
            axes.update_datalim(np.transpose([axis.span] * 2), updatex=is_x_axis, updatey=not is_x_axis)
            axes.autoscale_view()
        low, high = matplotlib_axis.get_data_interval()
        is_date = matplotlib_axis.have_units()
        if not (axis.log or is_date) and 1e4 < max(-low, high) < 1e9 and high - low > 10:
            matplotlib_axis.set_major_formatter("{x:,.0f}")
            matplotlib_axis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
        if axis.log:
            set_scale("log")
            if 0 < low <= high < 300 * low:
                matplotlib_axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            matplotlib_axis.set_major_formatter("{x:,g}")
            matplotlib_axis.set_minor_locator(ticker.NullLocator())


def add_legend(axes: Any, entries: list[tuple[Any, str]]) -> None:
    if entries:
        labels = [truncate_label(label) for _, label in entries]
        column_count = max(1, min(len(labels), _LEGEND_WIDTH // (6 + max(map(len, labels)))))
        handles = [handle for handle, _ in entries]
        axes.figure.legend(handles, labels, loc="outside lower center", ncols=column_count, columnspacing=1.2)


def truncate_label(text: str, max_length: int = 30) -> str:
    """Return `text` on one line, with its middle elided if it is longer than `max_length`."""
    text = replace_unprintable(str(text))
    return (
        text if len(text) <= max_length else f"{text[: max_length * 2 // 3]}…{text[-(max_length // 3) + 1 :]}"
    )


def _wrap_label(text: str, width: int) -> str:
    """Return `text` on up to about three lines of `width` characters."""
    return textwrap.fill(truncate_label(text, 3 * width - 6), width)


def create_figure(figure_data: ReportElement) -> Figure:
    with _apply_style():
        height = _FIGURE_HEIGHT
        if isinstance(figure_data, Intervals):
            labels = [_wrap_label(name, _TICK_LABEL_WIDTH) for name in figure_data.names]
            line_count = max((label.count("\n") + 1 for label in labels), default=1)
            height = max(1.5, 0.8 + (0.1 + 0.17 * line_count) * len(labels))
        elif isinstance(figure_data, Chart):  # A long legend must not squeeze the axes.
            height += sum(len(series.label) + 6 for series in figure_data.series) // _LEGEND_WIDTH * 0.2
        width = _FIGURE_WIDTH
        if isinstance(figure_data, CriticalDifference):  # It has a column of labels on each side.
            width, height = 1.5 * width, compute_diagram_height(figure_data)
        figure = Figure(figsize=(width, height), layout="constrained")
        _draw_figure(figure_data, figure.subplots())
    return figure


def create_figure_grid(figures: Sequence[ReportElement]) -> Figure:
    """Return a figure with one titled subplot for each of `figures`, up to three in a row."""
    column_count = min(len(figures), 3)
    row_count = math.ceil(len(figures) / column_count)
    with _apply_style():
        figure = _NotebookFigure(figsize=(4.4 * column_count, 3.3 * row_count), layout="constrained")
        for figure_data, subfigure in zip(
            figures, figure.subfigures(row_count, column_count, squeeze=False).flat, strict=False
        ):
            subfigure.suptitle(truncate_label(figure_data.title, 48))
            _draw_figure(figure_data, subfigure.subplots())
    return figure


class _NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Let a notebook display the figure even if pyplot was never imported."""
        with _apply_style():
            self.savefig(content := io.BytesIO(), format="png")
        return content.getvalue()


def render_svg(figure_data: ReportElement) -> str:
    content = io.StringIO()
    with _apply_style():
        create_figure(figure_data).savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return content.getvalue()


def render_svg_uri(figure_data: ReportElement) -> str:
    """Return `figure_data` as the data URI of an SVG image. A browser executes no script inside an image."""
    return _encode_data_uri("svg+xml", io.BytesIO(render_svg(figure_data).encode()))


@contextmanager
def _apply_style() -> Iterator[None]:
    """Apply the report's style. The backend is not changed, since it may be a notebook's."""
    defaults: Any = {name: value for name, value in mpl.rcParamsDefault.items() if name != "backend"}
    with mpl.rc_context(defaults | _STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        yield


def render_png_uri(image: Array, low: float, high: float) -> str:
    """Return a greyscale `image` as the data URI of a PNG, with `low` as black and `high` as white."""
    levels = np.nan_to_num((image.astype(np.float64) - low) / ((high - low) or 1)).clip(0, 1)
    Image.fromarray(np.uint8(255 * levels)).save(content := io.BytesIO(), "png")
    return _encode_data_uri("png", content)


@singledispatch
def _draw_figure(figure_data: ReportElement, axes: Any) -> None:
    raise ComponentError(f"A report cannot draw a {type(figure_data).__name__}: use lusi_engine.exhibits.")


@_draw_figure.register
def _draw_chart(chart: Chart, axes: Any) -> None:
    axes.grid()
    handles = [_draw_series(axes, series, index, chart) for index, series in enumerate(chart.series)]
    configure_axes(axes, chart.x, chart.y)
    if chart.series and all(
        series.style == "marked" and np.asarray(series.x).dtype.kind != "M" for series in chart.series
    ):
        positions = np.unique(np.concatenate([series.x for series in chart.series]))
        if len(positions) <= _MAX_TICKS and (chart.x.log or (np.diff(positions) == 1).all()):
            axes.set_xticks(positions)
    if chart.diagonal:
        low, high = min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])
        axes.plot([low, high], [low, high], color="#9aa5b1", linewidth=1, linestyle="--", zorder=1)
        axes.set(xlim=(low, high), ylim=(low, high))
    add_legend(
        axes,
        [
            (handle, series.label)
            for handle, series in zip(handles, chart.series, strict=True)
            if series.label
        ],
    )


def _draw_series(axes: Any, series: Series, index: int, chart: Chart) -> Any:
    colour = _COLOURS[(index if series.colour is None else series.colour) % len(_COLOURS)]
    if series.shade is not None:
        # The lowest values are drawn last, and the top decile has one colour, so that the low points are
        # visible.
        x, y, shade = np.array([series.x, series.y, series.shade])[:, np.argsort(-series.shade)]
        points = axes.scatter(x, y, c=shade, s=60, vmax=np.quantile(shade, 0.9))
        axes.figure.colorbar(points, label=truncate_label(chart.shade_label)).outline.set_visible(False)
        return points
    if series.low is not None and series.high is not None and series.style in ("points", "marked"):
        # Offset the series horizontally, so that their intervals do not overlap.
        offset = ScaledTranslation((index - (len(chart.series) - 1) / 2) / 24, 0, axes.figure.dpi_scale_trans)
        bars = axes.vlines(series.x, series.low, series.high, color=colour, alpha=0.35, linewidth=2)
        bars.set_transform(axes.transData + offset)
    elif series.low is not None and series.high is not None:
        axes.fill_between(series.x, series.low, series.high, color=colour, alpha=0.11, linewidth=0)
    line = {"points": "none", "dashed": "--"}.get(series.style, "-")
    marker = "o" if series.style in ("points", "marked") else "none"
    return axes.plot(series.x, series.y, color=colour, linestyle=line, marker=marker, markersize=4)[0]


@_draw_figure.register
def _draw_intervals(intervals: Intervals, axes: Any) -> None:
    positions = np.arange(len(intervals.names))
    axes.grid(axis="x")
    if intervals.reference is not None:
        axes.axvline(intervals.reference, color=_TEXT_COLOUR, linewidth=0.8)
    axes.hlines(positions, intervals.low, intervals.high, color=_COLOURS[0], linewidth=4, alpha=0.35)
    axes.plot(intervals.values, positions, "o", color=_COLOURS[0], markersize=6)
    configure_axes(axes, intervals.axis, Axis())
    axes.set_yticks(positions, [_wrap_label(name, _TICK_LABEL_WIDTH) for name in intervals.names])
    axes.set_ylim(len(positions) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines.left.set_visible(False)


@_draw_figure.register
def _draw_ranks(diagram: CriticalDifference, axes: Any) -> None:
    draw_rank_diagram(diagram, [truncate_label(name, 20) for name in diagram.names], axes, _COLOURS[0])


@_draw_figure.register
def _draw_matrix(matrix: Matrix, axes: Any) -> None:
    totals = matrix.counts.sum(axis=1, keepdims=True)
    row_fractions, positions = matrix.counts / np.where(totals > 0, totals, 1), np.arange(len(matrix.names))
    edges = np.arange(len(positions) + 1) - 0.5
    axes.pcolormesh(edges, edges, np.sqrt(row_fractions), cmap="Blues", vmin=0, vmax=1.1, edgecolors="white")
    for row, column in np.argwhere(matrix.counts):
        colour, size = (
            "white" if row_fractions[row, column] > 0.4 else _TEXT_COLOUR,
            min(11, 100 / len(positions), 300 / len(positions) / len(f"{matrix.counts.max():,.0f}")),
        )
        text = f"{matrix.counts[row, column]:,.0f}"
        axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=size)
    configure_axes(axes, matrix.x, matrix.y)
    names = [truncate_label(name, 14) for name in matrix.names]
    rotation_options = {"rotation": 40, "ha": "right"} if len(names) * max(map(len, names)) > 32 else {}
    axes.set_xticks(positions, names, **rotation_options)
    axes.set_yticks(positions, names)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


@_draw_figure.register
def _draw_regions(regions: Regions, axes: Any) -> None:
    colours = [_COLOURS[index % len(_COLOURS)] for index in range(len(regions.classes))]
    extent = (regions.xs[0], regions.xs[-1], regions.ys[0], regions.ys[-1])
    background = ListedColormap(colours)(regions.probabilities.argmax(axis=2))
    background[..., 3] = 0.06 + 0.3 * (regions.probabilities.max(axis=2) * len(colours) - 1) / (
        len(colours) - 1
    )
    axes.imshow(background, origin="lower", extent=extent, aspect="auto", interpolation="none")
    handles = [
        axes.scatter(
            *regions.points[regions.labels == index].T, color=colour, s=16, edgecolor="white", lw=0.4
        )
        for index, colour in enumerate(colours)
    ]
    axes.set(xlim=extent[:2], ylim=extent[2:])
    configure_axes(axes, regions.x, regions.y)
    add_legend(axes, list(zip(handles, regions.classes, strict=True)))


def _encode_data_uri(subtype: str, content: io.BytesIO) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content.getvalue()).decode()}"
