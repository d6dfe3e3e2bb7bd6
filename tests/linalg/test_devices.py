"""What a GPU does differently, emulated on the CPU."""

import threading

import numpy as np
import pytest

from lusi_engine import ComponentClassifier, LUSIClassifier, LusiError
from lusi_engine.linalg import Triangle, get_backend

torch = pytest.importorskip("torch")
from lusi_engine.linalg.torch_backend import TorchBackend  # noqa: E402

X = np.random.default_rng(0).normal(size=(60, 3))
Y = X[:, 0] > 0
SETTINGS = {"kernel": {"use": "kernel.rbf", "delta": 0.5}, "gamma": 0.1, "device": "torch-cpu"}
NETWORK = {"use": "classifier.network", "hidden": [8], "epochs": 30, "rate": 0.05}


def clear_device_caches():
    get_backend.cache_clear()
    TorchBackend.from_device_name.cache_clear()


@pytest.fixture(autouse=True)
def _empty_device_caches():
    clear_device_caches()
    yield
    clear_device_caches()


def test_the_first_factorisation_runs_on_the_calling_thread(monkeypatch):
    callers, original = [], torch.linalg.cholesky_ex
    monkeypatch.setattr(
        torch.linalg, "cholesky_ex", lambda tile: callers.append(threading.get_ident()) or original(tile)
    )
    get_backend("torch-cpu")
    assert callers == [threading.get_ident()]


def test_a_matrix_is_checked_against_the_devices_memory_not_the_hosts(monkeypatch):
    monkeypatch.setenv("LUSI_MEMORY_GB", "1")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3 * 2**30, 8 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 2 * 2**30)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 2**30)
    backend = TorchBackend(torch.device("cuda:0"))
    assert Triangle(28_000, lambda row_slice: None, "d", backend).size == 28_000
    with pytest.raises(LusiError, match=r"40,000 rows needs 6\.6 GiB, and the device 'cuda:0' has 4\.0 GiB"):
        Triangle(40_000, lambda row_slice: None, "d", backend)


@pytest.mark.parametrize("model", [LUSIClassifier(**SETTINGS), ComponentClassifier(NETWORK)])
def test_running_out_of_memory_is_named(model, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    get_backend("torch-cpu")
    monkeypatch.setattr(TorchBackend, "to_device", raise_out_of_memory)
    with pytest.raises(LusiError, match="ran out of memory"):
        model.fit(X, Y)


@pytest.mark.parametrize(("setting", "value"), [("allow_tf32", True), ("fp32_precision", "tf32")])
def test_tf32_is_off_during_a_fit_and_on_again_after(setting, value, monkeypatch):
    observed_precisions, original, matmul = set(), TorchBackend.add_diagonal, torch.backends.cuda.matmul
    monkeypatch.setattr(
        TorchBackend,
        "add_diagonal",
        lambda *call: observed_precisions.add(matmul.fp32_precision) or original(*call),
    )
    setattr(matmul, setting, value)
    try:
        LUSIClassifier(**SETTINGS).fit(X, Y)
        assert observed_precisions == {"ieee"}
        assert getattr(matmul, setting) == value
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_device_without_float64_trains_a_network_and_rejects_a_kernel_fit(monkeypatch):
    assert not TorchBackend(torch.device("mps")).supports_float64
    TorchBackend.from_device_name("cpu").supports_float64 = False
    monkeypatch.setattr("lusi_engine.linalg.torch_backend._TORCH_DTYPES", {"f": torch.float32})
    assert ComponentClassifier(NETWORK).fit(X, Y).score(X, Y) > 0.9
    with pytest.raises(LusiError, match="has no float64"):
        LUSIClassifier(**SETTINGS).fit(X, Y)
