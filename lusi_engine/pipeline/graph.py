"""The components of a pipeline as a directed graph, for drawing."""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from lusi_engine.component import Component, KeyPath, format_key_path, iterate_children


@attrs.frozen
class GraphNode:
    name: str  # The node's name in the file. Empty for an inline table.
    use: str
    kind: str
    level: int  # 0 if it has no inputs, or else 1 more than the highest level of its inputs.


@attrs.frozen
class GraphEdge:
    """The node `source` is the value of the parameter `key` of the node `target`. Both are node indices."""

    source: int
    target: int
    key: str


@attrs.frozen
class PipelineGraph:
    """A directed acyclic graph in topological order: each node follows its inputs."""

    nodes: tuple[GraphNode, ...]
    edges: tuple[GraphEdge, ...]


def build_graph(components: Mapping[str, Component]) -> PipelineGraph:
    """Return a graph with one node per named component or inline table, however often it is referenced."""
    names = {id(component): name for name, component in components.items()}
    indices: dict[int, int] = {}
    nodes: list[GraphNode] = []
    edges: list[GraphEdge] = []

    def add_node(component: Component) -> int:
        if id(component) not in indices:
            inputs = [
                (add_node(part), format_key_path(key_path))
                for key_path, part in _iterate_inputs(component, ())
            ]
            level = 1 + max((nodes[source].level for source, _ in inputs), default=-1)
            edges.extend(GraphEdge(source, len(nodes), key) for source, key in inputs)
            indices[id(component)] = len(nodes)
            use = component.origin.use or type(component).__name__
            nodes.append(GraphNode(names.get(id(component), ""), use, component.kind, level))
        return indices[id(component)]

    for component in components.values():
        add_node(component)
    return PipelineGraph(tuple(nodes), tuple(edges))


def _iterate_inputs(value: Any, key_path: KeyPath) -> Iterator[tuple[KeyPath, Component]]:
    """Yield the outermost components inside `value`, with key paths that omit list indices."""
    for child_key, child in iterate_children(value):
        child_path = key_path if isinstance(value, tuple | list) else (*key_path, child_key)
        if isinstance(child, Component):
            yield child_path, child
        else:
            yield from _iterate_inputs(child, child_path)
