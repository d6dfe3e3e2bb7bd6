"""Fingerprints, memoisation within a run, and the timing of memoised calls."""

import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from lusi_engine import Column, Rows
from lusi_engine.cache import memoisation
from lusi_engine.cache import memoisation as module
from lusi_engine.cache.memoisation import (
    FingerprintError,
    call_memoised,
    compute_fingerprint,
    enable_memoisation,
    time_call,
)
from lusi_engine.linalg import map_parallel

clock_time = [0.0]


def simulate_work(seconds, *inner):
    clock_time[0] += seconds
    for part in inner:
        call_memoised(simulate_work, part)
    return np.zeros(1)


def double_rows(rows):
    return Rows(2 * rows.values)


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    monkeypatch.setattr(module, "time", type("Clock", (), {"perf_counter": lambda: clock_time[0]}))


def test_different_values_have_different_fingerprints():
    square = np.arange(4).reshape(2, 2)
    values = [
        *[1, 1.0, True, "1", None, Path("1"), (1,), [[1], 2], [1, [2]], ["a,b"], ["a", "b"], {1: 2}, {1}],
        *[square, square.T, square.ravel(), square.view(np.float64), square.astype(object), square[:0]],
        *[
            np.arange(5000),
            np.where(np.arange(5000) == 2500, 0, np.arange(5000)),
            np.array(["a"]),
            np.array(1),
        ],
        *[Rows(square), Rows(square, (Column("a"), Column("b"))), Rows(square).take, Rows(square.T).take],
        *[
            simulate_work,
            double_rows,
            partial(simulate_work, 1),
            partial(simulate_work, 2),
            np.exp,
            len,
            Rows,
        ],
    ]
    assert len(set(map(compute_fingerprint, values))) == len(values)
    assert compute_fingerprint(Rows(square[::-1])) == compute_fingerprint(Rows(np.array([[2, 3], [0, 1]])))


def test_values_without_fingerprint_are_not_memoised():
    with enable_memoisation():
        assert [call_memoised(lambda k=k: k) for k in range(3)] == [0, 1, 2]
    for value in (lambda: 1, object(), [].append):
        with pytest.raises(FingerprintError):
            compute_fingerprint(value)


def test_equal_calls_are_memoised_inside_the_block_only():
    with enable_memoisation():
        first = call_memoised(double_rows, Rows(np.ones((2, 2))))
        with enable_memoisation():
            assert call_memoised(double_rows, Rows(np.ones((2, 2)))) is first
    assert call_memoised(double_rows, Rows(np.ones((2, 2)))) is not first


def test_pool_threads_use_the_callers_store(two_threads):
    rows, barrier = Rows(np.ones((2, 2))), threading.Barrier(2, timeout=60)

    def call_on_thread(_):
        barrier.wait()
        return call_memoised(double_rows, rows)

    with enable_memoisation():
        results = map_parallel(call_on_thread, range(2))
        memoised = call_memoised(double_rows, rows)
        assert any(result is memoised for result in results)
        assert all(result is memoised for result in map_parallel(call_on_thread, range(2)))


def test_a_bare_array_may_change_between_calls():
    buffer = np.ones(2)
    with enable_memoisation():
        call_memoised(np.negative, buffer)
        buffer *= 3
        assert call_memoised(np.negative, buffer).tolist() == [-3, -3]


def test_rows_are_hashed_once_and_results_never(monkeypatch):
    read, original = [], memoisation.Fingerprinter._hash_array
    monkeypatch.setattr(
        memoisation.Fingerprinter, "_hash_array", lambda *call: read.append(1) or original(*call)
    )
    rows = Rows(np.ones((2, 2)))
    with enable_memoisation():
        results = [call_memoised(double_rows, call_memoised(double_rows, rows)) for _ in range(3)]
    assert results[0] is results[2]
    assert len(read) == 1


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(module, "_MAX_STORE_BYTES", 2_500_000)
    with enable_memoisation():
        first, second = call_memoised(np.zeros, 125_000), call_memoised(np.ones, 125_000)
        call_memoised(np.zeros, 125_000), call_memoised(np.zeros, 1_000_000), call_memoised(np.empty, 125_000)
        assert call_memoised(np.zeros, 125_000) is first
        assert call_memoised(np.ones, 125_000) is not second


def test_timings_include_the_cost_of_reused_results():
    calls = [
        lambda: simulate_work(1, 10, 10),
        lambda: simulate_work(2, 10, 100),
        lambda: call_memoised(simulate_work, 1000, 10, 100),
        lambda: (call_memoised(simulate_work, 1000, 10, 100), simulate_work(3, 100)),
        lambda: (time_call(simulate_work, 4, 10), time_call(simulate_work, 5, 10)),
    ]
    start = clock_time[0]
    with enable_memoisation():
        assert [time_call(call)[1] for call in calls] == [11, 112, 1110, 1113, 19]
    assert clock_time[0] - start == 1125
