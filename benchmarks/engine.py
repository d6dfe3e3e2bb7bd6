"""The engine's own costs: a cached rerun, a sweep, the overhead of a node against Hamilton's, and --help.

Needs Hamilton: pip install sf-hamilton.
"""

import os
import subprocess
import sys
import tempfile
from importlib import import_module, invalidate_caches
from itertools import product
from pathlib import Path

from common import measure_seconds, print_rows

from lusi_engine import run_pipeline

DIGITS = Path(__file__).parents[1] / "pipelines" / "digits.toml"
NODES = 1000
GRID = {"lusi.gamma": [0.001, 0.003, 0.01, 0.03, 0.1, 0.3], "lusi.kernel.delta": [0.1, 0.2, 0.4, 0.8, 1.6]}
SWEPT = """
[nodes.lusi]
use = "classifier.lusi"
transforms = [{ use = "transform.enlarge" }, { use = "transform.deskew" }, { use = "transform.gradients" }]
kernel = { use = "kernel.rbf" }

[nodes.comparison]
use = "evaluate.compare"
data = { use = "data.digits" }
split = { use = "split.holdout", test_share = 0.5 }
classifiers = ["lusi"]
"""
COUNTING_PLUGIN = """
import attrs
from lusi_engine import Component, hookimpl
from lusi_engine.kinds import Evaluate
from lusi_engine.results import Results, Table

@attrs.frozen
class Count(Component):
    kind = "count"
    parts: tuple[Component, ...] = ()

    def value(self):
        return 1 + sum(part.value() for part in self.parts)

@attrs.frozen
class Total(Evaluate):
    of: Count

    def run(self, context):
        return Results((Table("results", [{"total": self.of.value()}]),))

@hookimpl
def lusi_components():
    return {"count.parts": Count, "evaluate.total": Total}
"""


def run_python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def run_lusi(*arguments: object) -> None:
    run_python("-m", "lusi_engine", *arguments)


def measure_rerun() -> tuple[float, float]:
    first = measure_seconds(lambda: run_lusi("run", DIGITS))
    return measure_seconds(lambda: run_lusi("run", DIGITS), 3), first


def measure_sweep(directory: Path) -> list[tuple[float, float]]:
    """Time a sweep against separate runs, as commands and in one process, which has no start-up cost."""
    (alone := directory / "alone.toml").write_text(SWEPT)
    lines = "".join(f"{name} = {values}\n" for name, values in GRID.items())
    (swept := directory / "swept.toml").write_text(f"{SWEPT}\n[sweep.grid]\n{lines}")
    cells = [dict(zip(GRID, values, strict=True)) for values in product(*GRID.values())]
    options = [[f"--set={name}={value}" for name, value in cell.items()] for cell in cells]
    run_pipeline(alone, cells[0])
    return [
        (
            measure_seconds(lambda: run_lusi("run", swept, "--no-cache")),
            measure_seconds(
                lambda: [run_lusi("run", alone, "--no-cache", *settings) for settings in options]
            ),
        ),
        (
            measure_seconds(lambda: run_pipeline(swept)),
            measure_seconds(lambda: [run_pipeline(alone, c) for c in cells]),
        ),
    ]


def measure_tree(directory: Path, nodes: int) -> tuple[float, float]:
    """Time validating, building and running a binary tree of sums. Only ours includes reading a file."""
    from hamilton import driver

    parts = {f"n{i}": [f"n{j}" for j in (2 * i + 1, 2 * i + 2) if j < nodes] for i in range(nodes)}
    (directory / "counting.py").write_text(COUNTING_PLUGIN)
    (path := directory / "tree.toml").write_text(
        'plugins = ["counting.py"]\n[nodes.total]\nuse = "evaluate.total"\nof = "n0"\n'
        + "".join(
            f'[nodes.{name}]\nuse = "count.parts"\nparts = {children}\n' for name, children in parts.items()
        )
    )
    (directory / f"tree_of_{nodes}.py").write_text(
        "".join(
            f"def {name}({', '.join(f'{part}: int' for part in children)}) -> int:\n"
            f"    return {' + '.join(['1', *children])}\n"
            for name, children in parts.items()
        )
    )
    invalidate_caches()
    functions = import_module(f"tree_of_{nodes}")

    def run_ours() -> int:
        return run_pipeline(path)["results"][0]["total"]

    def run_theirs() -> int:
        return driver.Builder().with_modules(functions).build().execute(["n0"])["n0"]

    assert run_ours() == run_theirs() == nodes
    return measure_seconds(run_ours, 15), measure_seconds(run_theirs, 15)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ |= {
            "LUSI_CACHE_DIR": f"{temporary_directory}/cache",
            "HAMILTON_TELEMETRY_ENABLED": "false",
        }
        # An installed library has its bytecode, so these processes get theirs before they are timed.
        os.environ |= {
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": f"{temporary_directory}/bytecode",
        }
        run_lusi("run", DIGITS, "--no-cache", "--set=comparison.split.train_rows=[50]")
        as_commands, in_process = measure_sweep(Path(temporary_directory))
        sys.path.append(temporary_directory)
        single, full = (
            measure_tree(Path(temporary_directory), 1),
            measure_tree(Path(temporary_directory), NODES),
        )
        item = (full[0] - single[0]) / (NODES - 1), (full[1] - single[1]) / (NODES - 1)
        starts = (
            measure_seconds(lambda: run_lusi("--help"), 5),
            measure_seconds(lambda: run_python("-c", "import sklearn"), 5),
        )
        measured = [
            ("rerun of digits.toml", "its first run", measure_rerun(), "at least 10"),
            ("sweep of 30 settings", "30 commands", as_commands, "at least 3"),
            ("the same, from Python", "30 calls of run_pipeline", in_process, ""),
            (f"a graph of {NODES:,} nodes", "Hamilton", full, ""),
            ("each node after the first", "Hamilton", item, "at least 2"),
            ("lusi --help", "import sklearn", starts, "at least 3.33"),
        ]
    print_rows(
        [
            {"work": work, "seconds": ours, "beside": peer, "its_seconds": theirs}
            | {"times_faster": theirs / ours, "target": target}
            for work, peer, (ours, theirs), target in measured
        ]
    )


if __name__ == "__main__":
    main()
