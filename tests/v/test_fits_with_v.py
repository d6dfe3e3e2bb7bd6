import attrs
import numpy as np
import pandas as pd
import pytest

from lusi_engine import Dataset, LusiError
from lusi_engine.kinds import Data
from lusi_engine.parsing.frames import parse_frame
from lusi_engine.storage import read_model, save_model
from lusi_engine.training import train
from lusi_plugins.data.generated import Generated
from lusi_plugins.kernels.standard import RBF
from lusi_plugins.lusi.classifier import LUSI
from lusi_plugins.solvers.exact import Constrained
from lusi_plugins.solvers.nystrom import Nystrom
from lusi_plugins.v.marginal import Additive, Box
from lusi_plugins.v.universum import Gaussian, Universum

FORMS = [Universum(), Additive(), Box(), Gaussian(sigma=0.5)]
every_form = pytest.mark.parametrize("v", FORMS, ids=lambda v: type(v).__name__)
MOONS = Generated(rows=60).load()


@attrs.frozen
class FrameSource(Data):
    columns: dict

    def load_rows(self):
        return parse_frame(pd.DataFrame(self.columns))


def fit_model(v, data=MOONS, solver=None):
    return train(LUSI(kernel=RBF(1.0), gamma=0.1, v=v, solver=solver or Constrained()), data)


@every_form
def test_a_model_with_a_universum_is_saved(v, tmp_path):
    model = fit_model(attrs.evolve(v, universum=Generated(rows=30, seed=1), mix=1.0))
    save_model(model, tmp_path / "model.lusi")
    probabilities = read_model(tmp_path / "model.lusi").probabilities(MOONS.rows)
    np.testing.assert_allclose(probabilities, model.probabilities(MOONS.rows))
    assert np.mean(probabilities.argmax(axis=1) == MOONS.labels) > 0.8


@every_form
def test_the_low_rank_form_gives_the_exact_fit(v):
    v = attrs.evolve(v, mix=0.5)
    exact, approximate = (
        fit_model(v, solver=solver).fitted.estimates(MOONS.rows) for solver in (None, Nystrom())
    )
    np.testing.assert_allclose(approximate, exact, atol=1e-3)


def test_sigma_is_tuned():
    tuning = fit_model(Gaussian(mix=0.9)).fitted.details()["tuning"]
    assert len({trial["settings"]["v.sigma"] for trial in tuning}) > 2


def test_the_universum_is_matched_by_name():
    frame = pd.DataFrame({"size": np.arange(20.0), "colour": ["red", "blue", "green", "red"] * 5})
    data = Dataset.of(parse_frame(frame), np.arange(20) // 7)
    universum_columns = {"size": [5.0, 15.0], "colour": ["red", "green"]}

    def compute_estimates(columns):
        return fit_model(
            Additive(universum=FrameSource(columns), only_given=True, mix=0.5), data
        ).fitted.estimates(data.rows)

    np.testing.assert_allclose(
        compute_estimates({"other": [0, 1], **dict(reversed(universum_columns.items()))}),
        compute_estimates(universum_columns),
    )
    with pytest.raises(LusiError, match=r"universum.*'colour'"):
        compute_estimates({"size": [5.0]})


def test_a_universum_that_misses_rows_is_rejected_at_mix_1():
    with pytest.raises(LusiError, match="Lower mix"):
        fit_model(Universum(universum=Generated(rows=30, shift=-50), only_given=True, mix=1.0))


def test_a_collapse_is_reported():
    data = Generated("wide", 60, columns=40).load()
    assert "collapsed" in str(fit_model(Universum(mix=0.5), data).fitted.details()["notes"])
    assert "collapsed" not in str(fit_model(Additive(mix=0.5), data).fitted.details()["notes"])
