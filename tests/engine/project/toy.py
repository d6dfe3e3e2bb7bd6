"""A local plugin of cheap components that log their calls and can simulate failures."""

import json
import os
import signal
import time
from functools import cache
from pathlib import Path
from typing import Literal

import attrs
import numpy as np
import toy_helpers
from threadpoolctl import threadpool_info

from lusi_engine import Array, Dataset, LusiError, Rows, hookimpl, key
from lusi_engine.cache.memoisation import call_memoised
from lusi_engine.kinds import Classifier, Context, Data, Evaluate, FittedClassifier
from lusi_engine.linalg import limit_blas_threads
from lusi_engine.results import Results, Table
from lusi_engine.workers import spread

HERE = Path(__file__).parent


def record(event, **details):
    with (HERE / "events.log").open("a") as log:
        log.write(json.dumps({"event": event, "pid": os.getpid(), **details}) + "\n")


def is_first_call(name):
    try:
        (HERE / f"{name}.done").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


@cache  # A cached function cannot be pickled by value.
def get_min_score():
    return 1e-9


@attrs.frozen
class FileShard:
    path: Path
    start: int
    count: int

    def read(self):
        table = np.loadtxt(self.path)[self.start : self.start + self.count]
        record("read")
        return Dataset(Rows(table[:, 1:]), table[:, 0].astype(int), np.arange(2))


@attrs.frozen
class Points(Data):
    """A file of labels and numbers.

    Its name is a string, not a `Path`, so only loading it reveals a change.
    """

    name: str = "points.txt"
    in_memory_rows: int | None = None

    def load(self):
        record("load")
        table = np.loadtxt(HERE / self.name)
        in_memory_rows = self.in_memory_rows or len(table)
        shards = tuple(
            FileShard(HERE / self.name, start, 10) for start in range(in_memory_rows, len(table), 10)
        )
        return Dataset(
            Rows(table[:in_memory_rows, 1:]),
            table[:in_memory_rows, 0].astype(int),
            np.arange(2),
            shards=shards,
        )


def compute_class_sums(data):
    return data.targets().T @ np.column_stack([np.ones(len(data)), data.rows.values])


def compute_memoised_sums(data):
    record("shared")
    return compute_class_sums(data)


def compute_shard_sums(shard, failure_mode):
    if failure_mode == "shard dies once" and is_first_call("death"):
        os.kill(os.getpid(), signal.SIGKILL)
    record("sum")
    return compute_class_sums(shard.read())


@attrs.frozen(eq=False)
class Means(FittedClassifier):
    means: Array
    sharpness: float

    def probabilities(self, rows):
        distances = ((rows.values[:, None] - self.means) ** 2).sum(axis=2)
        scores = toy_helpers.compute_similarity(self.sharpness * distances) + get_min_score()
        return scores / scores.sum(axis=1, keepdims=True)


@attrs.frozen
class Nearest(Classifier):
    sharpness: float = key(1.0, above=0)
    shift: float = 0.0
    factor_file: Path | None = None
    failure_mode: Literal[
        "", "refuses", "raises", "exits", "dies", "dies once", "shard dies once", "prints", "hangs", "imports"
    ] = ""

    def fit(self, data):
        with limit_blas_threads() as threads:
            openmp = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "openmp"]
            record("fit", label=self.label, sharpness=self.sharpness, threads=max([threads, *openmp]))
        sharpness = self.sharpness * self._simulate_failure()
        sharpness *= float(self.factor_file.read_text()) if self.factor_file else 1
        sums = call_memoised(compute_memoised_sums, data)
        sums = sums + sum(spread(compute_shard_sums, [(shard, self.failure_mode) for shard in data.shards]))
        return Means(sums[:, 1:] / sums[:, :1] + self.shift, sharpness)

    def _simulate_failure(self):
        if self.failure_mode == "refuses":
            raise LusiError("It cannot be done.")
        if self.failure_mode == "raises":
            return 1 / 0
        if self.failure_mode == "exits":
            raise SystemExit(0)
        if self.failure_mode == "dies" or (self.failure_mode == "dies once" and is_first_call("death")):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.failure_mode == "prints":
            print("chatter")
            os.write(1, b"native chatter\n")
        if self.failure_mode == "hangs" and not (HERE / "release").exists():
            time.sleep(100)
        if self.failure_mode == "imports":
            import toy_late

            return toy_late.FACTOR
        return 1


@attrs.frozen
class Echo(Evaluate):
    """Has a parameter of every type, and computes square roots."""

    values: tuple[float, ...] = (4.0,)
    count: int = key(1, at_least=1, at_most=9)
    flag: bool = False
    either: float | str = 0.0
    pair: tuple[int, int] = (0, 0)
    table: dict[str, float] = attrs.Factory(dict)
    file: Path | None = None
    others: tuple[Evaluate, ...] = ()

    def run(self, context: Context):
        roots = context.compute(compute_root, [(value,) for value in self.values], "roots")
        return Results((Table("roots", [{"root": value, "count": np.int64(self.count)} for value in roots]),))


def compute_root(value):
    if value < 0:
        raise LusiError(f"{value} has no root.")
    record("root")
    return value**0.5


@hookimpl
def lusi_components():
    return {"data.points": Points, "classifier.nearest": Nearest, "evaluate.echo": Echo}
