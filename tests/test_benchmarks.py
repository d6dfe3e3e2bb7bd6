"""Every benchmark script imports, and every benchmark pipeline is valid. Neither needs the data."""

import subprocess
import sys
from pathlib import Path

import pytest

from lusi_engine.pipeline.document import read_pipeline_document
from lusi_engine.pipeline.resolve import resolve_pipeline

DIRECTORY = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.skipif(sys.platform == "win32", reason="Some scripts read CPU times from `resource`.")
def test_scripts_import():
    # A run_ script is for another interpreter.
    names = [path.stem for path in DIRECTORY.glob("*.py") if not path.name.startswith("run_")]
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path.append({str(DIRECTORY)!r}); import {', '.join(names)}",
    ]
    process = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("path", sorted(DIRECTORY.glob("*.toml")), ids=lambda path: path.name)
def test_pipeline_is_valid(path):
    assert resolve_pipeline(read_pipeline_document(path)).nodes
