"""Data nodes, and each format of table."""

import gzip
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from scipy.io import arff
from sklearn import datasets

from breadth_parts.inputs import (
    IMAGES,
    ONE_SIZE,
    TABLES,
    InputSizes,
    Plan,
    TimedPair,
    build_component,
    build_plan,
    make_skipped_plan,
)
from lusi_engine import Dataset


def to_data_frame(data: Dataset) -> pd.DataFrame:
    frame = pd.DataFrame(data.rows.values.round(5), columns=data.rows.names)
    coded = {column.name: data.rows[column.name] for column in data.rows.columns if column.is_coded}
    return frame.assign(**coded, **{"class": data.classes[data.labels] if data.has_classes else data.labels})


def _write_arff(frame: pd.DataFrame, path: Path) -> None:
    kinds = {
        name: "numeric" if column.dtype.kind == "f" else f"{{{','.join(sorted(set(column)))}}}"
        for name, column in frame.items()
    }
    header = "".join(f"@attribute {name} {kind}\n" for name, kind in kinds.items())
    path.write_text(f"@relation rows\n{header}@data\n{frame.to_csv(header=False, index=False)}")


def _write_libsvm(frame: pd.DataFrame, path: Path) -> None:
    labels = frame["class"].factorize()[0]
    datasets.dump_svmlight_file(frame.select_dtypes("number").to_numpy().copy(), labels, str(path))


_CSV = partial(pd.DataFrame.to_csv, index=False), "pandas", pd.read_csv
# For each suffix: the writer, and the peer's name and reader.
FORMATS: dict[str, tuple[Callable[..., Any], str, Callable[..., Any]]] = {
    "csv": _CSV,
    "csv.gz": (partial(_CSV[0], compression={"method": "gzip", "compresslevel": 1}), *_CSV[1:]),
    "parquet": (pd.DataFrame.to_parquet, "pandas", pd.read_parquet),
    "jsonl": (
        partial(pd.DataFrame.to_json, orient="records", lines=True),
        "pandas",
        partial(pd.read_json, lines=True),
    ),
    "xlsx": (
        partial(pd.DataFrame.to_excel, index=False),
        "pandas",
        partial(pd.read_excel, engine="calamine"),
    ),
    "arff": (_write_arff, "loadarff", arff.loadarff),
    "libsvm": (
        _write_libsvm,
        "load_svmlight_file",
        lambda path: datasets.load_svmlight_file(path)[0].toarray(),
    ),
}


def _make_table_pair(suffix: str, data: Dataset) -> TimedPair:
    (write, peer_name, read), path = FORMATS[suffix], Path(f"rows.{suffix}").resolve()
    write(to_data_frame(data), path)
    return TimedPair(build_component("data.table", path=path).load, peer_name, lambda: read(path))


def _make_npz_pair(name: str, data: Dataset) -> TimedPair:
    np.savez(path := Path("rows.npz").resolve(), X=data.rows.values, y=data.labels)
    return TimedPair(build_component(name, path=path).load, "numpy.load", lambda: dict(np.load(path)))


def _make_idx_pair(name: str, data: Dataset) -> TimedPair:
    paths = {"path": Path("images.gz").resolve(), "labels": Path("labels.gz").resolve()}
    for path, array in zip(paths.values(), (data.rows.images(), data.labels.astype(np.uint8)), strict=True):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        path.write_bytes(gzip.compress(header + array.tobytes(), 1))
    return TimedPair(
        build_component(name, **paths).load, "gzip", lambda: gzip.decompress(paths["path"].read_bytes())
    )


def _make_directory_pair(name: str, data: Dataset) -> TimedPair:
    root = Path(mkdtemp(dir=".")).resolve()
    for index, (image, label) in enumerate(zip(data.rows.pixels(), data.classes[data.labels], strict=True)):
        (root / label).mkdir(exist_ok=True)
        Image.fromarray(image).save(root / label / f"{index}.png", compress_level=1)
    return TimedPair(
        build_component(name, path=root).load,
        "Pillow",
        lambda: np.stack([Image.open(file) for file in root.glob("*/*")]),
    )


def _make_generated_pair(name: str, factor: float) -> TimedPair:
    rows = round(10_000 * factor)
    half = {"use": "data.generated", "rows": rows // 2}
    component = (
        build_component(name, train=half, test=half)
        if name == "data.joined"
        else build_component(name, rows=rows)
    )
    return TimedPair(component.load, "make_moons", lambda: datasets.make_moons(rows, noise=0.2))


def _raise_missing_plan(factor: float) -> TimedPair:
    raise SystemExit(
        "A reader has no plan: add one, with a file for it to read, to breadth_parts/readers.py."
    )


def _plan_tables() -> Plan:
    """Every format is read tall and wide, and the two usual ones with many classes and levels too."""
    plans = {}
    for suffix in FORMATS:
        sizes = (
            InputSizes(300, 30, fixed_rows=100) if suffix == "xlsx" else InputSizes(5000, 200, fixed_rows=200)
        )
        format_plans = build_plan(_make_table_pair, suffix, sizes, TABLES[:2])
        if suffix in ("csv", "parquet"):
            format_plans |= build_plan(
                _make_table_pair, suffix, InputSizes(0, levels=200, fixed_rows=20_000), TABLES[2:]
            )
        plans |= {f"{suffix} {shape}": make for shape, make in format_plans.items()}
    return plans


def make_plan(name: str) -> Plan:
    return {
        "data.table": _plan_tables(),
        "data.npz": build_plan(_make_npz_pair, name, InputSizes(50_000), TABLES[:3]),
        "data.idx": build_plan(_make_idx_pair, name, InputSizes(1000), IMAGES[:2]),
        "data.folder": build_plan(_make_directory_pair, name, InputSizes(300), IMAGES),
        "data.generated": {"tall": partial(_make_generated_pair, name)},
        "data.joined": {"tall": partial(_make_generated_pair, name)},
        "data.openml": make_skipped_plan("it downloads."),
        "data.digits": {
            ONE_SIZE: lambda _: TimedPair(build_component(name).load, "load_digits", datasets.load_digits)
        },
    }.get(name, {ONE_SIZE: _raise_missing_plan})
