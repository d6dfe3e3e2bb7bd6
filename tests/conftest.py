import os

import pytest

# Test processes run in parallel, so each gets one thread. This must precede the import of numpy.
for variable in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

THREADED_TESTS = (
    "tests/linalg/",
    *(f"tests/solving/test_{name}.py" for name in ("exact", "nystrom", "consistency")),
)


@pytest.fixture(autouse=True, scope="session")
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LUSI_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def two_threads():
    """Give BLAS two threads, and therefore the engine too."""
    import scipy.linalg  # noqa: F401  Its BLAS must be loaded to be found.
    from threadpoolctl import threadpool_limits

    with threadpool_limits(2, "blas"):
        yield


@pytest.fixture(autouse=True)
def _enable_linalg_threads(request):
    if request.node.nodeid.startswith(THREADED_TESTS):
        request.getfixturevalue("two_threads")
