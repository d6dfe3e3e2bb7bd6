import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from lusi_engine import LusiError
from lusi_engine.training import train
from lusi_plugins.data import streaming
from lusi_plugins.data.formats.delimited import DelimitedSource
from lusi_plugins.data.table import TableFile
from lusi_plugins.kernels.standard import RBF
from lusi_plugins.lusi.classifier import LUSI
from lusi_plugins.splits.shuffled import Holdout, KFold

COUNT = 4000
WRITERS = {
    "rows.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=","),
    "rows.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "rows.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "one group.parquet": lambda frame, path: frame.to_parquet(path),
    "small groups.parquet": lambda frame, path: frame.to_parquet(path, row_group_size=130),
}


@pytest.fixture
def frame():
    """Rows sorted by class, with unlabelled rows, and a class and a category that occur in one late row."""
    indices = np.arange(COUNT)
    rows = pd.DataFrame({"x": indices + 0.5, "town": np.where(indices % 3, "two\nlines", 'a "b"')})
    rows["class"] = np.where(indices < 3000, "early", "late")
    rows.loc[3900, "class"], rows.loc[3950, "town"] = "rare", "nowhere"
    rows.loc[100:199, "class"] = None
    return rows


def load_streamed(path):
    return TableFile(path, stream=True, sample_rows=400, block_rows=500).load()


def to_frame(data):
    return pd.DataFrame({"x": data.rows["x"], "town": data.rows["town"], "class": data.classes[data.labels]})


@pytest.mark.parametrize("name", WRITERS)
def test_the_sample_and_the_shards_contain_every_row_once(name, frame, tmp_path):
    WRITERS[name](frame, tmp_path / name)
    data = load_streamed(tmp_path / name)
    assert 300 < len(data) < 500 and len(data.shards) >= 8 and data.total_rows == COUNT - 100
    assert np.bincount(data.labels).all() and data.classes.tolist() == ["early", "late", "rare"]
    assert abs(data.rows["x"].mean() - COUNT / 2) < 200
    shards = [pickle.loads(pickle.dumps(shard)) for shard in reversed(data.shards)]
    with ThreadPoolExecutor(2) as pool:
        parts = list(pool.map(lambda shard: shard.read(), shards + shards[::-1]))[len(shards) :]
    assert [len(part) for part in parts] == [shard.count for shard in data.shards]
    assert all(part.rows.columns[1].levels[:2] == data.rows.columns[1].levels[:2] for part in parts)
    joined = pd.concat(map(to_frame, [data, *parts])).sort_values("x")
    assert joined.to_numpy().tolist() == frame.dropna().to_numpy().tolist()


def test_the_sample_depends_on_the_seed_and_not_on_the_format(frame, tmp_path):
    for name, write in WRITERS.items():
        write(frame, tmp_path / name)
    samples = {tuple(load_streamed(tmp_path / name).rows["x"]) for name in WRITERS}
    other = TableFile(tmp_path / "rows.csv", stream=True, sample_rows=400, seed=1).load()
    assert len(samples) == 1 and tuple(other.rows["x"]) not in samples


@pytest.mark.parametrize("name", ["rows.csv", "rows.csv.gz"])
def test_reading_every_shard_parses_the_file_once(name, frame, tmp_path, monkeypatch):
    WRITERS[name](frame, tmp_path / name)
    data, parsed, parse = load_streamed(tmp_path / name), [], DelimitedSource._parse_block
    monkeypatch.setattr(
        DelimitedSource, "_parse_block", lambda self, block: parsed.append(1) or parse(self, block)
    )
    for shard in data.shards:
        shard.read()
    assert len(parsed) == len(data.shards)


def test_streaming_starts_by_rows_or_by_memory(frame, write_file, monkeypatch):
    path = write_file(frame)
    assert not TableFile(path, sample_rows=400).load().shards
    with monkeypatch.context() as patch:
        patch.setattr(streaming, "MIN_STREAMED_ROWS", COUNT)
        assert TableFile(path, sample_rows=400).load().shards
        assert not TableFile(path, stream=False).load().shards
    monkeypatch.setenv("LUSI_MEMORY_GB", "0.0001")
    assert len(TableFile(path).load()) < 400
    with pytest.raises(LusiError, match="memory budget"):
        TableFile(path, stream=False).load()


def test_an_invalid_token_outside_the_sample_is_reported_with_its_line(frame, write_file):
    frame = frame.assign(town="one").astype({"x": object})
    frame.loc[3333, "x"] = "far"
    with pytest.raises(LusiError, match="line 3335: column 'x' holds 'far'"):
        for shard in load_streamed(write_file(frame)).shards:
            shard.read()


def test_a_file_that_changes_is_noticed(frame, write_file):
    data = load_streamed(write_file(frame))
    write_file(frame[5:])
    with pytest.raises(LusiError, match="changed while"):
        data.shards[2].read()


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "small groups.parquet"])
def test_streamed_columns_are_those_in_memory(name, frame, tmp_path):
    frame["shop"] = [f"s{index * 7 % 900}" for index in range(COUNT)]
    frame["code"] = [f"c{index}" for index in range(COUNT)]
    frame["late"], frame["word"] = np.where(frame.x > 3997, 1.5, np.nan), np.where(frame.x > 3998, "so", None)
    WRITERS[name](frame, tmp_path / name)
    data, in_memory = load_streamed(tmp_path / name), TableFile(tmp_path / name).load()
    assert data.rows.columns == in_memory.rows.columns and data.aside.names == in_memory.aside.names == [
        "code"
    ]
    assert len(data) < 1200 and len(data) + sum(len(shard.read()) for shard in data.shards) == len(in_memory)


def test_shards_have_values_and_weights(frame, write_file):
    path = write_file(frame.assign(w=frame.x % 3))
    data = TableFile(path, target="x", weights="w", stream=True, sample_rows=400, block_rows=500).load()
    parts = [data, *(shard.read() for shard in data.shards)]
    values, weights = (
        np.concatenate([getattr(part, name) for part in parts]) for name in ("labels", "weights")
    )
    assert len(data) < 500 and sorted(values) == frame.x.tolist() and (weights == values % 3).all()


def test_totals_and_suppressed_targets_are_in_neither_the_sample_nor_the_shards(frame, write_file):
    table = frame.assign(town="a", x=frame.x.astype(str).mask(frame.index % 10 == 0, ":"))
    path = write_file(table.to_csv(index=False) + "8e6,Total,\n")
    data = TableFile(path, target="x", stream=True, sample_rows=400, block_rows=500).load()
    values = np.concatenate([data.labels, *(shard.read().labels for shard in data.shards)])
    assert sorted(values) == frame.x[frame.index % 10 > 0].tolist()


def test_the_sample_is_independent_of_a_column_drawn_with_the_same_seed(write_file):
    values = np.random.default_rng(0).random(COUNT)
    data = load_streamed(write_file(pd.DataFrame({"x": values, "class": values > 0.5})))
    assert data.rows["x"].mean() == pytest.approx(0.5, abs=0.05)


def test_streamed_rows_do_not_leak_held_out_groups(write_file):
    random = np.random.default_rng(0)
    patient_ids = random.permutation(3000) // 20
    visits = pd.DataFrame(
        random.normal(size=(150, 5))[patient_ids] + random.normal(0, 0.1, (3000, 5))
    ).add_prefix("x")
    data = load_streamed(
        write_file(visits.assign(patient_id=patient_ids, y=random.integers(2, size=150)[patient_ids]))
    )
    model = train(LUSI(kernel=RBF(delta=1.0), gamma=0.1), data)
    assert model.fitted.details()["loo_error"] > 0.3
    assert not any(fold.includes_shards for split in (Holdout(), KFold()) for fold in split.folds_of(data))
