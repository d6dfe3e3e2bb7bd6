"""The memory and time of the V-matrices, and of 308,505 predicates streamed through a solver.

The peer of each V is the dense formula: a G of floats, built a few universum points at a time, then GGᵀ.
The peer of the streamed predicates is the size that Φ would have in memory.
"""

from functools import partial

import numpy as np
from common import measure_peak_bytes, measure_seconds, print_rows

from lusi_engine import Array, LUSIClassifier, Rows
from lusi_engine.kinds import Sample
from lusi_engine.linalg import gram
from lusi_plugins.v.marginal import Additive, Box
from lusi_plugins.v.universum import Gaussian, Universum

GIB = 2**30
ROWS, COLUMNS = 10_000, 20
IMAGES, PIXELS = 500, 784


def measure_call(function) -> dict[str, float]:
    """Return the time and peak memory of one call."""
    peaks = []
    elapsed = measure_seconds(lambda: peaks.append(measure_peak_bytes(function)))
    return {"seconds": elapsed, "peak_gib": peaks[0] / GIB}


def compute_dense_universum(rows: Array) -> Array:
    steps = np.empty((len(rows), len(rows)))
    for start in range(0, len(rows), 100):
        steps[:, start : start + 100] = (rows[None, start : start + 100] >= rows[:, None]).all(axis=2)
    return gram(steps)


def measure_v_matrices() -> list[dict]:
    random = np.random.default_rng(0)
    independent = random.normal(size=(ROWS, COLUMNS))
    # With a common factor most points are above many rows, which is the worst case for memory.
    correlated = independent + 10 * random.normal(size=(ROWS, 1))
    results = []
    for data, rows, forms in [
        ("independent", independent, [Universum()]),
        ("correlated", correlated, [Universum(), Gaussian(sigma=20.0), Additive(), Box()]),
    ]:
        sample = Sample(Rows(rows), np.ones(ROWS), None, lambda rows: rows)
        for v in forms:
            target = "2 GiB" if isinstance(v, Universum) else ""
            name = f"v.{type(v).__name__.lower()}"
            results.append(
                {"work": name, "columns": data, **measure_call(partial(v.matrix, sample)), "target": target}
            )
    peer = measure_call(partial(compute_dense_universum, correlated))
    return [*results, {"work": "plain universum", "columns": "correlated", **peer, "target": ""}]


def measure_streaming() -> list[dict]:
    random = np.random.default_rng(0)
    pixels = random.random((IMAGES, PIXELS))
    labels = pixels[:, :10].argmax(axis=1)
    results = []
    for order, count in [(1, PIXELS + 1), (2, (PIXELS + 1) * (PIXELS + 2) // 2)]:
        model = LUSIClassifier(
            transforms=[],
            kernel={"use": "kernel.rbf", "delta": 0.01},
            gamma=0.1,
            predicates=[{"use": "predicate.moments", "order": order}],
            solver={"use": "solver.unconstrained", "tau": 10.0},
        )
        full = 8 * IMAGES * count / GIB
        results.append(
            {"predicates": count, **measure_call(partial(model.fit, pixels, labels)), "whole_phi_gib": full}
        )
    return results


if __name__ == "__main__":
    print(f"V on {ROWS:,} rows, {ROWS:,} universum points and {COLUMNS} columns")
    print_rows(measure_v_matrices())
    print(f"solver.unconstrained on {IMAGES:,} rows of {PIXELS} pixels")
    print_rows(measure_streaming())
