import numpy as np
import pytest
import tomli_w

from lusi_engine import run_pipeline


@pytest.fixture
def run_nodes(tmp_path):
    """Return a function that writes `nodes` to a pipeline file in `tmp_path` and runs it."""

    def run_nodes(nodes, out=None, **top_level):
        (path := tmp_path / "pipeline.toml").write_text(tomli_w.dumps({**top_level, "nodes": nodes}))
        return run_pipeline(path, out=out)

    return run_nodes


@pytest.fixture
def make_data_node(tmp_path):
    """Return a function that saves X and y, and returns their data node."""

    def make_data_node(X, y):
        np.savez(tmp_path / "rows.npz", X=X, y=y)
        return {"use": "data.npz", "path": "rows.npz"}

    return make_data_node


@pytest.fixture
def untuned_classifier():
    """A classifier with fixed hyperparameters."""
    return {"use": "classifier.lusi", "kernel": {"use": "kernel.rbf", "delta": 0.5}, "gamma": 0.5}


@pytest.fixture
def moons():
    return {"use": "data.generated", "shape": "moons", "rows": 120}
