"""Traversal of nested settings reaches components inside parameters, lists and dicts."""

from pathlib import Path
from typing import Any, ClassVar

import attrs
import pytest

from lusi_engine import Component, LusiError
from lusi_engine.component import (
    Unsaveable,
    check_saveable,
    iterate_children,
    iterate_fields,
    iterate_paths,
    replace_settings,
    walk_settings,
)
from lusi_engine.pipeline.graph import build_graph


@attrs.frozen
class Leaf(Component):
    kind: ClassVar[str] = "example"
    file: Path = Path("a.csv")


@attrs.frozen
class UnsaveableLeaf(Leaf, Unsaveable):
    pass


@attrs.frozen
class Branch(Component):
    kind: ClassVar[str] = "example"
    children: dict[str, Any]


def test_children_are_parameters_and_fields_include_the_origin():
    assert dict(iterate_children(Leaf())).keys() == {"file"}
    assert dict(iterate_fields(Leaf())).keys() == {"file", "origin"}
    assert list(iterate_children("text")) == []


def test_component_inside_a_dict_is_visited_and_replaced():
    root = Branch({"first": (leaf := Leaf(),)})
    key_path = ("children", "first", 0)
    assert list(walk_settings(root)) == [((), root), (key_path, leaf)]
    assert [edge.key for edge in build_graph({"root": root}).edges] == ["children.first"]
    replaced = replace_settings(root, {(*key_path, "file"): Path("b.csv")})
    assert list(iterate_paths(replaced)) == [("file", Path("b.csv"))]


def test_paths_are_named_by_parameter_and_listed_once_per_component():
    leaf = Leaf()
    root = Branch({"first": leaf, "second": leaf, "third": [Path("b.csv")]})
    assert list(iterate_paths(root)) == [("file", Path("a.csv")), ("children", Path("b.csv"))]


def test_unsaveable_component_inside_a_dict_is_rejected():
    with pytest.raises(LusiError, match="UnsaveableLeaf depends on a precomputed matrix"):
        check_saveable(Branch({"first": UnsaveableLeaf()}))
