import subprocess
import sys

import numpy as np
import pytest

from lusi_engine import Dataset, LusiError, Rows
from lusi_engine.training import train
from lusi_plugins.networks.network import Network


def test_training_error_explains_how_to_install_pytorch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(LusiError, match="pip install torch"):
        train(Network(), Dataset.of(Rows(np.eye(2)), np.arange(2)))


def test_components_are_listed():
    script = """
import sys; sys.modules["torch"] = None
from lusi_engine.cli import main
sys.exit(main(["plugins"]))
"""
    listed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "classifier.network" in listed
    assert "broken" not in listed
