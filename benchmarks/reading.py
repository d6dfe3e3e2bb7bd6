"""Reading a million rows, against Arrow; and `lusi predict` of one row, against importing scikit-learn."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from common import measure_seconds, print_rows

from lusi_plugins.data.table import TableFile

ROWS, REPEATS, TARGET = 1_000_000, 5, 1.5
FORMATS = {
    "csv": (pyarrow.csv.write_csv, pyarrow.csv.read_csv),
    "parquet": (pyarrow.parquet.write_table, pyarrow.parquet.read_table),
}


def generate_table(numbers: int, categories: int) -> pa.Table:
    random = np.random.default_rng(0)
    columns = {f"n{index}": random.normal(size=ROWS).round(6) for index in range(numbers)}
    levels = pa.array([f"level {index}" for index in range(12)])
    texts = {f"c{index}": levels.take(random.integers(12, size=ROWS)) for index in range(categories)}
    labels = pa.array(["no", "yes"]).take((columns["n0"] + random.normal(size=ROWS) > 0).astype(int))
    return pa.table(columns | texts | {"class": labels})


def make_comparison_row(work: str, ours: float, peer: str, theirs: float) -> dict[str, object]:
    ratio = ours / theirs
    return {
        "work": work,
        "seconds": ours,
        "peer": peer,
        "peer_seconds": theirs,
        "ratio": ratio,
        "target": TARGET,
    }


def run_python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def main(directory: Path) -> None:
    rows = []
    tables = {"20 numbers": generate_table(20, 0), "10 numbers, 5 categories": generate_table(10, 5)}
    for name, table in tables.items():
        for suffix, (write, read) in FORMATS.items():
            write(table, path := directory / f"rows.{suffix}")
            theirs = measure_seconds(partial(read, path), REPEATS)
            for manner, stream in (("default", None), ("held whole", False)):
                ours = measure_seconds(TableFile(path, stream=stream).load, REPEATS)
                rows.append(
                    make_comparison_row(
                        f"{suffix}, {name}, {manner}", ours, f"Arrow's {read.__name__}", theirs
                    )
                )
    pyarrow.csv.write_csv(table[:1000], directory / "train.csv")
    pyarrow.csv.write_csv(table[:1].drop_columns("class"), directory / "one.csv")
    run_python("-m", "lusi_engine", "fit", directory / "train.csv", "-o", directory / "model.lusi")
    predict = partial(
        run_python, "-m", "lusi_engine", "predict", directory / "model.lusi", directory / "one.csv"
    )
    theirs = measure_seconds(partial(run_python, "-c", "import sklearn"), REPEATS)
    print_rows(
        [
            *rows,
            make_comparison_row(
                "lusi predict, one row", measure_seconds(predict, REPEATS), "import sklearn", theirs
            ),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
