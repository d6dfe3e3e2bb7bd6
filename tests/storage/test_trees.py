import datetime
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from distributions import write_files
from model_files import read_members

from lusi_engine import Column, LusiError, Rows
from lusi_engine.plugins.registry import Registry, get_installed_registry
from lusi_engine.storage import read_tree, write_tree


@pytest.fixture
def round_trip(tmp_path):
    def write_and_read(tree, registry=None):
        write_tree(tmp_path / "tree", tree, registry or get_installed_registry())
        return read_tree(tmp_path / "tree", registry or get_installed_registry())

    return write_and_read


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 0, 2**80, 0.1, -0.0, float("inf"), float("nan"), "", "é\0\ud800", b"\0a"),
        *((), [1, (2, [3])], {"a": 1, 2: None, (3, 4): {}}, {1, 2}, frozenset("a")),
        *(slice(1, None), range(3), Path("a/b.csv"), datetime.date(2020, 2, 29), datetime.time(1, 2)),
        datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC),
        *(np.float32(0.1), np.float64(0.1), np.int64(-3), np.True_, np.datetime64("2020-01-01")),
        Column("smoker", "category", ("no", "yes")),
    ],
    ids=ascii,
)
def test_round_trip_preserves_values_and_types(round_trip, value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3),
        np.asfortranarray(np.arange(6, dtype=np.float32).reshape(2, 3)),
        np.asfortranarray(np.arange(24).reshape(4, 6))[:3, ::2],
        np.array(["007", "é"]),
        np.array([True, False]),
        np.array(["a", 1, None, 2.5], dtype=object).reshape(2, 2),
        np.array(["2020-01-01"], dtype="datetime64[D]"),
        np.empty((0, 3)),
        np.array(2.0),
    ],
)
def test_arrays_keep_their_values_type_and_layout(round_trip, array):
    loaded = round_trip(array)
    np.testing.assert_array_equal(loaded, array, strict=True)
    assert loaded.strides == array.copy(order="K").strides or not array.size
    assert loaded.flags.writeable


def test_repeated_object_is_stored_once(round_trip, tmp_path):
    values = np.random.default_rng(0).random((500, 20))
    rows = Rows(values)
    loaded = round_trip([rows, rows, values, values[:], values[:2]])
    assert loaded[0] is loaded[1] and loaded[0].values is loaded[2] is loaded[3]
    assert (tmp_path / "tree").stat().st_size < 1.1 * values.nbytes


def test_the_file_is_strict_json_and_arrays_that_numpy_reads(round_trip, tmp_path):
    round_trip({"edge": float("inf"), "values": np.arange(3)})
    json.loads(read_members(tmp_path / "tree")["model.json"], parse_constant=pytest.fail)
    with np.load(tmp_path / "tree", allow_pickle=False) as file:
        assert file["arrays/0"].tolist() == [0, 1, 2]


def test_equal_trees_give_equal_bytes(tmp_path):
    for name in "ab":
        write_tree(tmp_path / name, Rows(np.eye(3)), get_installed_registry())
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


SHAPES = """
import dataclasses, functools, typing
import attrs
from lusi_engine.kinds import FittedTransform

@attrs.frozen
class Converted:
    _doubled: int = attrs.field(converter=lambda value: 2 * value)
    derived: int = attrs.field(init=False, default=attrs.Factory(lambda self: self._doubled + 1, True))
    unset: int = attrs.field(init=False, eq=False, repr=False)

@dataclasses.dataclass(frozen=True)
class Data:
    value: int

class Pair(typing.NamedTuple):
    low: int
    high: int

class Plain(FittedTransform):
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return self.value == other.value

    @functools.cached_property
    def function(self):
        return lambda: self.value

def examples():
    plain = Plain(4)
    plain.function()
    return [Converted(1), Data(2), Pair(3, 4), plain]
"""


def test_plugin_classes_need_no_serialisation_code(round_trip, tmp_path):
    registry = Registry([write_files(tmp_path, {"shapes.py": SHAPES}) / "shapes.py"])
    module = next(plugin for plugin in registry.manager.get_plugins() if hasattr(plugin, "Converted"))
    loaded = round_trip(module.examples(), registry)
    assert loaded == module.examples()
    assert list(map(type, loaded)) == list(map(type, module.examples()))


def test_cyclic_tree_is_rejected(round_trip):
    tree = []
    tree.append(tree)
    with pytest.raises(LusiError, match="reference cycle"):
        round_trip(tree)


@pytest.mark.parametrize("value", [lambda: 1, object(), Counter(), np.ma.masked_all(2), np.zeros(2, "f8,f8")])
def test_unsupported_value_is_rejected_and_old_file_is_preserved(round_trip, tmp_path, value):
    round_trip("old")
    with pytest.raises(LusiError, match=r"Cannot write .* holds only"):
        round_trip([value])
    assert read_tree(tmp_path / "tree", get_installed_registry()) == "old"
    assert [path.name for path in tmp_path.iterdir()] == ["tree"]


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left"), LusiError)],
)
def test_a_write_that_stops_midway_leaves_the_old_file(
    round_trip, tmp_path, monkeypatch, error, expected_type
):
    def raise_error(*_, **__):
        raise error

    round_trip("old")
    monkeypatch.setattr(np.lib.format, "write_array", raise_error)
    with pytest.raises(expected_type):
        round_trip(np.ones(3))
    assert read_tree(tmp_path / "tree", get_installed_registry()) == "old"
    assert [path.name for path in tmp_path.iterdir()] == ["tree"]
