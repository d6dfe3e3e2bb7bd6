import pytest

from lusi_plugins.distillation import training


@pytest.fixture(scope="package", autouse=True)
def short_training():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "_SYNTHETIC_ROW_FACTOR", 80)
        patch.setattr(training, "_MIN_STEPS", 80)
        yield
