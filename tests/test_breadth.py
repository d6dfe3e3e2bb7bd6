"""The breadth benchmark finds its components in the registry, and runs."""

import subprocess
import sys
from pathlib import Path

import pytest

from lusi_engine.plugins.registry import get_installed_registry

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "breadth.py"


@pytest.mark.skipif(sys.platform == "win32", reason="The benchmark reads CPU times from `resource`.")
def test_every_kernel_is_timed():
    process = subprocess.run(
        [sys.executable, SCRIPT, "--kind", "kernel", "--small"], capture_output=True, encoding="utf-8"
    )
    assert process.returncode == 0, process.stderr
    kernels = {name for name in get_installed_registry().registrations if name.startswith("kernel.")}
    assert kernels and kernels <= set(process.stdout.split())
