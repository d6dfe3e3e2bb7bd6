"""Large data with default settings, against its peers. Name some cases to run only those.

The cases are mnist, fashion, adult, skin, wide and parquet. Each model runs in a process of its own, so
that its peak memory is its own. Seconds are for fitting and predicting.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from common import get_data_directory, print_rows
from joblib import parallel_config
from peers import calibrate_svm, make_encoder
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from lusi_engine import LUSIClassifier
from lusi_engine.training import train
from lusi_plugins.data.generated import Generated
from lusi_plugins.data.table import TableFile
from lusi_plugins.lusi.classifier import LUSI

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist.
MILLION, TEST_ROWS, CENTRES = 10**6, 45_000, 1000
Split = tuple[Any, Any, Any, Any]


def load_mnist(directory: Path) -> Split:
    with np.load(directory / "images" / "mnist.npz") as file:
        return (
            file["X_train"].reshape(-1, 784),
            file["y_train"],
            file["X_test"].reshape(-1, 784),
            file["y_test"],
        )


def load_fashion(_: Path) -> Split:
    import gzip

    def read_idx(name: str, header: int) -> np.ndarray:
        return np.frombuffer(
            gzip.decompress((FASHION / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )

    X, X_test = (read_idx(f"{part}-images-idx3", 16).reshape(-1, 784) for part in ("train", "t10k"))
    return X, read_idx("train-labels-idx1", 8), X_test, read_idx("t10k-labels-idx1", 8)


def load_adult(directory: Path) -> Split:
    return split_table(pd.read_csv(directory / "tabular" / "adult.csv.gz"), 32_561)


def load_skin(directory: Path) -> Split:
    return split_table(
        pd.read_csv(directory / "large" / "skin.csv.gz").sample(frac=1, random_state=0), -TEST_ROWS
    )


def generate_wide(_: Path) -> Split:
    data = Generated("wide", MILLION + TEST_ROWS).load()
    return (
        data.rows.values[:MILLION],
        data.labels[:MILLION],
        data.rows.values[MILLION:],
        data.labels[MILLION:],
    )


def split_table(table: pd.DataFrame, split_index: int) -> Split:
    X, y = table.drop(columns="class"), table["class"].to_numpy()
    return X[:split_index], y[:split_index], X[split_index:], y[split_index:]


def make_nystroem_models(delta: float, centres: int) -> dict[str, Any]:
    """Return the default model, scikit-learn's Nyström ridge, and LUSI with its kernel and penalty."""
    fixed = LUSIClassifier(
        kernel={"use": "kernel.rbf", "delta": delta},
        gamma=0.01,
        solver={"use": "solver.nystrom", "centres": centres},
        calibration={"use": "calibration.clip"},
        precision="single",
    )
    approximation = Nystroem(gamma=delta, n_components=CENTRES, random_state=0)
    return {
        "default": LUSIClassifier(),
        f"same kernel, {centres} centres": fixed,
        "Nystroem, RidgeClassifier": make_pipeline(StandardScaler(), approximation, RidgeClassifier(0.01)),
    }


CASES: dict[str, tuple[Callable[[Path], Split], dict[str, Any]]] = {
    "mnist": (load_mnist, {"default": LUSIClassifier(images=(28, 28)), "SVC(C=10)": SVC(C=10)}),
    "fashion": (load_fashion, {"default": LUSIClassifier(images=(28, 28))}),
    "adult": (
        load_adult,
        {"default": LUSIClassifier(), "calibrated SVC": make_pipeline(make_encoder(), calibrate_svm(SVC()))},
    ),
    "skin": (load_skin, make_nystroem_models(4.0, CENTRES)),
    "wide": (generate_wide, make_nystroem_models(0.01, CENTRES)),
}


def measure_model(load: Callable[[], Split], model: Any) -> dict[str, float]:
    X, y, X_test, y_test = load()
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    with parallel_config("threading"):  # Idle worker processes would hold up this one's exit.
        model.fit(X, y)
    if hasattr(model, "predict_proba"):
        probabilities = model.predict_proba(X_test)
        predicted, scores = (
            model.classes_[probabilities.argmax(axis=1)],
            {"log_loss": log_loss(y_test, probabilities)},
        )
    else:
        predicted, scores = model.predict(X_test), {}
    return measure_resources(start, before) | {"error": float(np.mean(predicted != y_test)), **scores}


def measure_streamed_fit(path: Path) -> dict[str, float]:
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    model, test = train(LUSI(), TableFile(path).load()), Generated("wide", TEST_ROWS, seed=99).load()
    return measure_resources(start, before) | {
        "error": float(np.mean(model.probabilities(test.rows).argmax(axis=1) != test.labels))
    }


def measure_resources(start: float, before: int) -> dict[str, float]:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "seconds": time.perf_counter() - start,
        "peak_gib": peak / 2**30,
        "added_gib": (peak - before) / 2**30,
    }


def write_parquet(path: Path, millions: int) -> None:
    def generate_batch(seed: int) -> pa.Table:
        data = Generated("wide", MILLION // 10, seed=100 + seed).load()
        return pa.table(dict(zip(data.rows.names, data.rows.values.T, strict=True)) | {"class": data.labels})

    with pq.ParquetWriter(path, generate_batch(0).schema) as writer:
        for seed in range(10 * millions):
            writer.write_table(generate_batch(seed))


def run_in_subprocess(function: Callable[..., dict[str, float]], *arguments: Any) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    directory = get_data_directory()
    chosen = [name for name in (*CASES, "parquet") if name in sys.argv] or [*CASES, "parquet"]
    for name in (name for name in chosen if name in CASES):
        load, models = CASES[name]
        print_rows(
            [
                {
                    "case": name,
                    "model": label,
                    **run_in_subprocess(measure_model, partial(load, directory), model),
                }
                for label, model in models.items()
            ]
        )
    if "parquet" in chosen:
        with tempfile.TemporaryDirectory() as temporary_directory:
            for millions in (1, 10):
                write_parquet(path := Path(temporary_directory) / "rows.parquet", millions)
                print_rows(
                    [
                        {
                            "case": "parquet",
                            "rows": millions * MILLION,
                            **run_in_subprocess(measure_streamed_fit, path),
                        }
                    ]
                )
    print(f"The least possible error on wide and parquet is {Generated('wide').bayes_error():.4f}.")
