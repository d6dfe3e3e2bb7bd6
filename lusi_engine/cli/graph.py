"""`lusi graph`: print a pipeline's dependency graph as a text tree, in Mermaid or in Graphviz DOT."""

import argparse
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from lusi_engine.cli import add_plugin_option
from lusi_engine.pipeline.document import read_pipeline_document
from lusi_engine.pipeline.graph import GraphEdge, GraphNode, PipelineGraph, build_graph
from lusi_engine.pipeline.resolve import resolve_pipeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plugin_option(parser)
    parser.add_argument("pipeline", type=Path, help="a TOML file")
    parser.add_argument("--format", choices=FORMATS, default="text", help="the notation (default: text)")


def main(options: argparse.Namespace) -> None:
    graph = build_graph(resolve_pipeline(read_pipeline_document(options.pipeline, options.plugin)).nodes)
    print("\n".join(FORMATS[options.format](graph)))


def render_text_tree(graph: PipelineGraph) -> Iterator[str]:
    """Yield a tree for each node that is not an input of another. Each node's inputs are listed once."""
    inputs: dict[int, list[GraphEdge]] = {}
    for edge in graph.edges:
        inputs.setdefault(edge.target, []).append(edge)
    visited: set[int] = set()

    def render_subtree(index: int, prefix: str, indent: str) -> Iterator[str]:
        node, edges = graph.nodes[index], inputs.get(index, [])
        label = _escape_control_characters(f"{node.name} ({node.use})" if node.name else node.use)
        if index in visited and edges:
            yield f"{prefix}{label}, as above"
            return
        visited.add(index)
        yield prefix + label
        for position, edge in enumerate(edges, 1):
            connector, continuation = ("└─", "   ") if position == len(edges) else ("├─", "│  ")
            yield from render_subtree(
                edge.source,
                f"{indent}{connector} {_escape_control_characters(edge.key)}: ",
                indent + continuation,
            )

    for index in sorted(set(range(len(graph.nodes))) - {edge.source for edge in graph.edges}):
        yield from render_subtree(index, "", "")


def render_mermaid(graph: PipelineGraph) -> Iterator[str]:
    def escape_label(text: str) -> str:
        # Labels are parsed as Markdown, where an underscore is literal only inside a word.
        return re.sub(
            r"[^\w .-]|(?<![^\W_])_|_(?![^\W_])", lambda c: f"#{ord(c[0])};", _escape_control_characters(text)
        )

    yield "flowchart LR"
    for index, node in enumerate(graph.nodes):
        label = "<br>".join(map(escape_label, _get_label_lines(node)))
        yield f'    n{index}["{label}"]' if node.name else f'    n{index}("{label}")'
    for edge in graph.edges:
        yield f'    n{edge.source} -->|"{escape_label(edge.key)}"| n{edge.target}'


def render_dot(graph: PipelineGraph) -> Iterator[str]:
    def escape_label(text: str) -> str:
        return (
            _escape_control_characters(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        )

    yield from ("digraph pipeline {", "    rankdir=LR;", "    node [shape=box];")
    for index, node in enumerate(graph.nodes):
        label = "\\n".join(map(escape_label, _get_label_lines(node)))
        yield f'    n{index} [label="{label}"{"" if node.name else ", style=rounded"}];'
    for edge in graph.edges:
        yield f'    n{edge.source} -> n{edge.target} [label="{escape_label(edge.key)}"];'
    yield "}"


def _get_label_lines(node: GraphNode) -> list[str]:
    return [node.name, node.use] if node.name else [node.use]


def _escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that they neither break a line nor control the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


FORMATS: dict[str, Callable[[PipelineGraph], Iterator[str]]] = {
    "text": render_text_tree,
    "mermaid": render_mermaid,
    "dot": render_dot,
}
