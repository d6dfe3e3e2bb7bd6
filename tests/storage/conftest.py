import pytest
from built_in_models import MODELS
from model_files import PLUGIN_SOURCE, fit_model

from lusi_engine.plugins.registry import Registry, get_installed_registry
from lusi_engine.storage import save_model


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "nearest.py").write_text(PLUGIN_SOURCE)
    return tmp_path / "nearest.py"


@pytest.fixture
def saved(tmp_path, plugin):
    registry = Registry([plugin])
    save_model(fit_model(registry), tmp_path / "model.lusi", registry)
    return tmp_path / "model.lusi"


@pytest.fixture(scope="session", params=MODELS)
def built_in(request):
    """Training data, and a built-in model fitted to it."""
    sample, table = MODELS[request.param]
    if request.param == "network":
        pytest.importorskip("torch")
    return (data := sample(36)), fit_model(get_installed_registry(), data, **table)


@pytest.fixture(scope="session")
def built_in_file(built_in, tmp_path_factory):
    save_model(built_in[1], path := tmp_path_factory.mktemp("built_in") / "model.lusi")
    return path
