"""HTML rendering: page sections, the layout of the pipeline diagram, and the report of a pipeline run.

A page is self-contained, with no other file, network access or script. The templates escape all text.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import attrs
import jinja2
import numpy as np
from scipy.optimize import isotonic_regression

from lusi_engine.component import Component
from lusi_engine.exhibits import Finding, Gallery, Listing, ReportElement
from lusi_engine.pipeline.graph import GraphEdge, GraphNode, PipelineGraph, build_graph
from lusi_engine.report.tables import FormattedTable, format_table
from lusi_engine.results import Results, Table
lazy from lusi_engine.report import charts  # A notebook's summary needs no matplotlib.

if TYPE_CHECKING:
    from lusi_engine.pipeline.resolve import Pipeline


MAX_TABLE_ROWS = 500

BOX_WIDTH, BOX_HEIGHT = 190, 44
_COLUMN_PITCH, _ROW_PITCH = BOX_WIDTH + 84, BOX_HEIGHT + 12
_MAX_DIAGRAM_NODES = 60


@attrs.define
class ReportSection:
    introduction: str = ""
    notes: Sequence[str] = ()
    conclusions: list[Finding] = attrs.Factory(list)
    tables: list[tuple[Table, FormattedTable]] = attrs.Factory(list)
    figures: list[dict[str, Any]] = attrs.Factory(list)

    @classmethod
    def from_items(
        cls, items: Iterable[ReportElement], introduction: str = "", notes: Sequence[str] = ()
    ) -> Self:
        section = cls(introduction, notes)
        for item in items:
            section.add_item(item)
        return section

    def add_item(self, item: ReportElement) -> None:
        if isinstance(item, Finding):
            self.conclusions.append(item)
        else:
            self.figures.append({"title": item.title, "caption": item.caption} | _render_figure(item))


def render_template(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["file_name"] = lambda path: Path(path).name
    return environment.get_template(template).render(**values)


def format_listing(listing: Listing) -> FormattedTable:
    """Format `listing` without its empty columns.

    Headers may be the user's column names, so they are unchanged.
    """
    all_names = dict.fromkeys(name for row in listing.rows for name in row)
    names = [name for name in all_names if any(row.get(name, "") != "" for row in listing.rows)]
    formatted = format_table(Table("", listing.rows, tuple(names), max_displayed_rows=MAX_TABLE_ROWS))
    return attrs.evolve(formatted, headers=names) if len(names) == len(formatted.headers) else formatted


def _render_figure(item: ReportElement) -> dict[str, Any]:
    if isinstance(item, Listing):
        return {"grid": format_listing(item)}
    if isinstance(item, Gallery):
        finite_pixels = item.images[np.isfinite(item.images)]
        low, high = (float(finite_pixels.min()), float(finite_pixels.max())) if finite_pixels.size else (0, 1)
        uris = [charts.render_png_uri(image, low, high) for image in item.images]
        return {"thumbnails": list(zip(uris, item.captions, strict=True))}
    return {"image": charts.render_svg_uri(item)}


@attrs.frozen
class DiagramBox:
    node: GraphNode
    x: float
    y: float


@attrs.frozen
class Diagram:
    boxes: list[DiagramBox]
    links: list[tuple[str, str]]  # An SVG path, and the name of its parameter.
    width: float
    height: float
    omitted_count: int


def build_diagram(nodes: Mapping[str, Component]) -> Diagram:
    """Lay out the graph in columns, with inputs on the left.

    A large graph loses the nodes furthest from its outputs.
    """
    graph = build_graph(nodes)
    depths = _compute_depths(graph)
    retained = sorted(depths, key=lambda index: (depths[index], not graph.nodes[index].name, index))[
        :_MAX_DIAGRAM_NODES
    ]
    edges = [edge for edge in graph.edges if edge.source in retained and edge.target in retained]
    max_depth = max(depths[index] for index in retained)
    columns = [[index for index in retained if depths[index] == depth] for depth in range(max_depth + 1)]
    heights: dict[int, float] = {}
    for column in columns:
        # Isotonic regression puts each box as close to its consumers as possible without overlap.
        ideal_heights = {
            index: _compute_mean_consumer_height(index, edges, heights) for index in sorted(column)
        }
        order, steps = (
            sorted(ideal_heights, key=ideal_heights.__getitem__),
            _ROW_PITCH * np.arange(len(column)),
        )
        positions = isotonic_regression([ideal_heights[index] for index in order] - steps).x + steps
        heights.update(zip(order, positions.tolist(), strict=True))
    top = min(heights.values())
    boxes = {
        index: DiagramBox(
            graph.nodes[index], 1 + (max_depth - depths[index]) * _COLUMN_PITCH, round(1 + y - top, 1)
        )
        for index, y in heights.items()
    }
    links = [(_format_edge_path(boxes[edge.source], boxes[edge.target]), edge.key) for edge in edges]
    width, height = (
        max_depth * _COLUMN_PITCH + BOX_WIDTH + 2,
        round(max(heights.values()) - top) + BOX_HEIGHT + 3,
    )
    return Diagram(list(boxes.values()), links, width, height, len(graph.nodes) - len(retained))


def _compute_depths(graph: PipelineGraph) -> dict[int, int]:
    """Return the length of the longest path from each node to an output node."""
    depths = dict.fromkeys(range(len(graph.nodes)), 0)
    for edge in sorted(graph.edges, key=lambda edge: -edge.target):
        depths[edge.source] = max(depths[edge.source], depths[edge.target] + 1)
    return depths


def _compute_mean_consumer_height(index: int, edges: list[GraphEdge], heights: dict[int, float]) -> float:
    consumer_heights = [heights[edge.target] for edge in edges if edge.source == index]
    return sum(consumer_heights) / max(len(consumer_heights), 1)


def _format_edge_path(source: DiagramBox, target: DiagramBox) -> str:
    start, end = source.x + BOX_WIDTH, target.x
    start_y, end_y, bend = (
        source.y + BOX_HEIGHT / 2,
        target.y + BOX_HEIGHT / 2,
        end - (_COLUMN_PITCH - BOX_WIDTH),
    )
    middle = (bend + end) / 2
    return f"M{start:g} {start_y:g} H{bend:g} C{middle:g} {start_y:g} {middle:g} {end_y:g} {end:g} {end_y:g}"


def render_run_report(pipeline: Pipeline, results: Results, record: dict[str, Any], resolved: str) -> str:
    sections: dict[str, ReportSection] = {}
    for table in results.tables:
        if not table.detail:
            formatted = format_table(attrs.evolve(table, max_displayed_rows=MAX_TABLE_ROWS))
            sections.setdefault(table.node or table.name, ReportSection()).tables.append((table, formatted))
    for item in sorted(results.exhibits, key=lambda item: isinstance(item, Listing | Gallery)):
        sections.setdefault(item.section or "Figures", ReportSection()).add_item(item)
    return render_template(
        "page.html.jinja",
        title=pipeline.document.path.stem,
        sections=sections,
        graph=build_diagram(pipeline.nodes),
        box_size=(BOX_WIDTH, BOX_HEIGHT),
        record=record,
        resolved=resolved,
    )
