import ctypes
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy
from threadpoolctl import threadpool_info, threadpool_limits

from lusi_engine import LUSIClassifier, LusiError, limits, threads
from lusi_engine.linalg import blas, limit_blas_threads, map_parallel

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux caps the address space.")


def get_blas_limits():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def run_on_two_threads(function):
    barrier = threading.Barrier(2, timeout=60)
    return map_parallel(lambda _: (barrier.wait(), function())[1], range(2))


class PerThreadBlas(threading.local):
    internal_api, num_threads = "mkl", 2

    def set_num_threads(self, count):
        self.num_threads = count


@pytest.fixture
def libraries(monkeypatch):
    """The BLAS libraries that the engine detects."""
    detected = []
    monkeypatch.setattr(threads, "_load_blas_controllers", lambda: (detected, 64))
    monkeypatch.setattr(threads, "_original_process_limits", {})
    threads._get_thread_pool.cache_clear()
    yield detected
    threads._get_thread_pool.cache_clear()


def test_tiles_run_on_two_threads_with_single_threaded_blas():
    assert run_on_two_threads(get_blas_limits) == [{1}, {1}]


def test_an_idle_thread_joins_a_nested_call():
    thread_ids = map_parallel(lambda busy: busy and run_on_two_threads(threading.get_ident), [True, False])
    assert len(set(thread_ids[0])) == 2


def test_nested_calls_keep_their_order_and_raise_the_first_error():
    def raise_from_three(number):
        if number >= 3:
            raise IndexError(number)

    table = map_parallel(lambda row: map_parallel(lambda column: row * column, range(9)), range(5))
    np.testing.assert_array_equal(table, np.outer(range(5), range(9)))
    with pytest.raises(IndexError, match="3"):
        map_parallel(lambda _: map_parallel(raise_from_three, range(9)), range(3))


def test_limits_are_restored_when_another_thread_exits_last():
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        blocks = {first: limit_blas_threads(), second: limit_blas_threads()}
        assert [thread.submit(block.__enter__).result() for thread, block in blocks.items()] == [2, 2]
        for thread, block in blocks.items():
            assert get_blas_limits() == {1}
            thread.submit(block.__exit__, None, None, None).result()
        assert get_blas_limits() == {2}
        with threadpool_limits(1):
            assert get_blas_limits() == {1}


def test_concurrent_fits_equal_a_serial_fit():
    X = np.random.default_rng(0).normal(size=(700, 6))
    settings = {"kernel": {"use": "kernel.rbf", "delta": 0.5}, "gamma": 0.01, "precision": "single"}

    def fit_and_predict(_=None):
        return LUSIClassifier(**settings).fit(X, X[:, 0] > X[:, 1] ** 2).predict_proba(X)

    with ThreadPoolExecutor(3) as users:
        concurrent_results = list(users.map(fit_and_predict, range(6)))
    np.testing.assert_array_equal(concurrent_results, [fit_and_predict()] * 6)
    assert get_blas_limits() == {2}


def test_a_per_thread_limit_is_set_and_restored_per_thread(libraries):
    libraries.append(mkl := PerThreadBlas())

    def read_thread_counts():
        with limit_blas_threads():
            inside = mkl.num_threads
        return inside, mkl.num_threads

    with limit_blas_threads(), ThreadPoolExecutor(1) as other:
        assert other.submit(read_thread_counts).result() == (1, 2)
        assert run_on_two_threads(lambda: mkl.num_threads) == [1, 1]
    assert mkl.num_threads == 2


def test_accelerate_thread_count_comes_from_the_environment(libraries, monkeypatch):
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", "3")
    with limit_blas_threads() as count:
        assert count == 3
    with limit_blas_threads(max_threads=2) as count:
        assert count == 2


def test_a_64_bit_lapack_gets_64_bit_integers(monkeypatch):
    def load_routine(name):
        return lambda *arguments: widths.update(
            ctypes.sizeof(argument._obj) for argument in arguments if hasattr(argument, "_obj")
        )

    widths, build = set(), {"Build Dependencies": {"blas": {"cython blas ilp64": True}}}
    monkeypatch.setattr(scipy, "show_config", lambda mode: build)
    monkeypatch.setattr(blas, "_get_integer_type", blas._get_integer_type.__wrapped__)
    monkeypatch.setattr(blas, "_load_routine", load_routine)
    blas.factorise_tile(np.eye(3), inverted=True)
    blas.add_gram(np.eye(3), np.eye(3), 1)
    assert widths == {8}


@on_linux
def test_a_cap_on_the_address_space_lowers_the_threads_or_is_named(monkeypatch):
    import psutil

    used = psutil.Process().memory_info().vms
    monkeypatch.setattr(limits, "_get_address_space_limit", lambda: used + 2**30)
    assert limits.compute_max_threads(64) == 2
    with pytest.raises(LusiError, match="Raise `ulimit -v`"):
        limits.compute_max_threads(64, reserved_bytes=2**30)


@on_linux
@pytest.mark.parametrize(
    ("mebibytes", "status", "expected_text"), [(1536, 0, "Saved"), (600, 2, "`ulimit -v`")]
)
def test_a_command_under_an_address_space_limit_succeeds_or_names_it(
    tmp_path, monkeypatch, mebibytes, status, expected_text
):
    rows = np.random.default_rng(0).normal(size=(300, 2))
    (tmp_path / "rows.csv").write_text("x,y,class\n" + "".join(f"{x},{y},{x > y}\n" for x, y in rows))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "16")
    script = f'ulimit -v {mebibytes * 1024}; exec "$0" -m lusi_engine fit rows.csv -o model.lusi'
    process = subprocess.run(
        ["sh", "-c", script, sys.executable], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == status, process.stderr
    assert expected_text in process.stdout + process.stderr
