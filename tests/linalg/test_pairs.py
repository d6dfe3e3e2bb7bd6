import numpy as np
import pytest
from scipy.spatial.distance import cdist

from lusi_engine.data.rows import make_numbered_columns
from lusi_engine.linalg import Pairs, get_backend


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
@pytest.mark.parametrize("binary_column_count", [0, 3, 5])
def test_distances_match_scipy(device, binary_column_count):
    if device != "cpu":
        pytest.importorskip("torch")
    backend, rng = get_backend(device), np.random.default_rng(0)
    left, right = rng.normal(size=(40, 5)), rng.normal(size=(30, 5))
    right[:, :binary_column_count] = np.where(right[:, :binary_column_count] > 0, 0.7, -0.2)
    pairs = Pairs(backend.to_device(left, "d"), backend.to_device(right, "d"), make_numbered_columns("x", 5))
    np.testing.assert_allclose(backend.to_numpy(pairs.manhattan), cdist(left, right, "cityblock"))
    np.testing.assert_allclose(backend.to_numpy(pairs.euclidean), cdist(left, right))
    np.testing.assert_allclose(
        backend.to_numpy(pairs.select_columns(["x1"]).squared), (left[:, 1:2] - right[:, 1]) ** 2
    )
