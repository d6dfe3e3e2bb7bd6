"""The commands, each in a new process, as a user starts them."""

import subprocess
import sys
from functools import partial
from itertools import count
from pathlib import Path

from breadth_parts.inputs import (
    ONE_SIZE,
    InputSizes,
    Plan,
    TimedPair,
    build_plan,
    generate_table,
    make_skipped_plan,
)
from breadth_parts.readers import to_data_frame
from lusi_engine import Dataset

_LUSI = "import sys; from lusi_engine.cli import main; sys.exit(main())"
_READ = "import pandas as pd; X = pd.read_csv('rows.csv'); y = X.pop('class')\n"
_RIDGE = f"""{_READ}from sklearn.kernel_ridge import KernelRidge
m, Y = KernelRidge(kernel='rbf'), pd.get_dummies(y) * 1.0
"""
_PEERS = {
    "init": ("pandas script", _READ),
    "fit": (
        "KernelRidge script",
        f"{_RIDGE}pd.to_pickle(m.fit(X, Y), 'model.pkl')",
    ),
    "run": (
        "5-fold KernelRidge script",
        f"{_RIDGE}from sklearn.model_selection import cross_val_predict; cross_val_predict(m, X, Y)",
    ),
    "predict": (
        "predicting script",
        f"{_READ}pd.DataFrame(pd.read_pickle('model.pkl').predict(X)).to_csv('out.csv')",
    ),
}
_MODEL = (
    '[nodes.model]\nuse = "classifier.lusi"\nkernel = { use = "kernel.rbf", delta = 0.05 }\ngamma = 0.3\n'
)
_COMPARE = '[nodes.c{}]\nuse = "evaluate.compare"\nclassifiers = ["model"]\ndata = "rows"\n'
_ARGUMENTS = {
    "run": "pipeline.toml --no-cache --jobs 1",
    "fit": "rows.csv --pipeline model.toml -o model.lusi",
    "predict": "model.lusi rows.csv -o out{}.csv",
    "init": "rows.csv -o first{}.toml",
    "examples": "examples{}",
    "new-plugin": "plugin{}",
    "bounds": "--rows 1000 --errors 10 --vc-dimension 5",
    "graph": "pipeline.toml",
}
# More inputs of a command: an option, and the usual number of rows.
_OPTIONS = {"fit": {"--report report{0}.html": 300}, "predict": {"--coverage 0.9": 10_000, "--reasons 3": 30}}
_numbers = count()  # Commands do not write over files.


def _run_python(code: str, *arguments: str) -> None:
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)


def _run_lusi(command: str, options: str = "") -> None:
    _run_python(_LUSI, command, *f"{_ARGUMENTS.get(command, '')} {options}".format(next(_numbers)).split())


def _write_pipelines(comparisons: int) -> None:
    Path("model.toml").write_text(_MODEL)
    rows = '[nodes.rows]\nuse = "data.table"\npath = "rows.csv"\n'
    Path("pipeline.toml").write_text("".join([_MODEL, rows, *map(_COMPARE.format, range(comparisons))]))


def _make_table_pair(command: str, data: Dataset, options: str = "") -> TimedPair:
    _write_pipelines(1)
    if command == "predict" and not Path("model.fixed").exists():
        to_data_frame(generate_table(1000)).to_csv("rows.csv", index=False)
        _run_lusi("fit")
        _run_python(_PEERS["fit"][1])
        Path("model.fixed").touch()
    to_data_frame(data).to_csv("rows.csv", index=False)
    peer_name, script = _PEERS[command]
    return TimedPair(
        partial(_run_lusi, command, options), peer_name, partial(_run_python, script), warm_up=False
    )


def _make_pipeline_pair(command: str, factor: float) -> TimedPair:
    _write_pipelines(round(100 * factor))
    return TimedPair(
        partial(_run_lusi, command), "import numpy", partial(_run_python, "import numpy"), warm_up=False
    )


def make_plan(name: str) -> Plan:
    command = name.removeprefix("command.")
    if command in ("adapt", "describe", "export"):
        return make_skipped_plan("it has no peer.")
    if command in _PEERS:
        inputs = {"": 300 if command in ("fit", "run") else 10_000} | _OPTIONS.get(command, {})
        return {
            f"{options.partition(' ')[0].lstrip('-')} tall".strip(): make
            for options, rows in inputs.items()
            for make in build_plan(
                partial(_make_table_pair, options=options), command, InputSizes(rows), ["tall"]
            ).values()
        }
    return {"nodes" if command == "graph" else ONE_SIZE: partial(_make_pipeline_pair, command)}
