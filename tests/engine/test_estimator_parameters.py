import inspect
import pydoc

import numpy as np
import pytest
from sklearn.base import clone

from lusi_engine import ComponentClassifier, LinearMachine, LUSIClassifier, LusiError, load_model
from lusi_engine.component import get_parameter_fields
from lusi_engine.estimators import defaults
from lusi_engine.estimators.base import ESTIMATOR_PARAMETERS
from lusi_engine.plugins.registry import build_registry, get_installed_registry

X = np.random.default_rng(0).normal(size=(40, 2))
Y = X[:, 0] > 0

OTHER_DEFAULT = """
from lusi_engine import hookimpl

@hookimpl
def lusi_defaults():
    return {"classifier": "classifier.forest"}
"""


@pytest.fixture
def other_default(tmp_path):
    (tmp_path / "other_default.py").write_text(OTHER_DEFAULT)
    return [tmp_path / "other_default.py"]


@pytest.mark.parametrize("estimator", [LUSIClassifier, LinearMachine])
def test_signature_has_component_and_estimator_parameters(estimator):
    component = get_installed_registry().load_class(get_installed_registry().get_default(estimator.role))
    fields = {
        name: field
        for name, field in get_parameter_fields(component).items()
        if name not in component.keys_for_values
    }
    assert list(inspect.signature(estimator).parameters) == [*fields, *ESTIMATOR_PARAMETERS]
    assert estimator().get_params() == dict.fromkeys([*fields, *ESTIMATOR_PARAMETERS])
    assert fields["transforms"].metadata["doc"] in pydoc.render_doc(estimator)


def test_clone_repr_and_misspelled_parameter():
    assert repr(clone(LUSIClassifier(gamma=0.5))) == "LUSIClassifier(gamma=0.5)"
    with pytest.raises(TypeError, match=r"no parameter 'gama'.*'gamma'"):
        LUSIClassifier(gama=0.5)


def test_subclass_can_define_parameters():
    class Smooth(LUSIClassifier):
        def __init__(self, gamma=3.0):
            super().__init__(gamma=gamma)

    assert clone(Smooth()).get_params() == {"gamma": 3.0}


def test_overridden_default_defines_the_parameters(other_default, monkeypatch):
    monkeypatch.setattr(defaults, "get_installed_registry", lambda: build_registry(other_default))

    class Other(defaults.ComponentParametersMixin, ComponentClassifier):
        role = "classifier"

    assert Other(trees=3, plugins=other_default).fit(X, Y).model_.classifier.trees == 3


def test_default_without_estimates_raises_error(other_default):
    model = LUSIClassifier(plugins=other_default).fit(X, Y)
    with pytest.raises(LusiError, match=r"classifier\.forest, offers no `estimates`"):
        model.estimate(X)
    assert not hasattr(model, "loo_estimates_")


def test_a_model_opens_after_its_default_has_changed(other_default, monkeypatch, tmp_path):
    model = LUSIClassifier(kernel={"use": "kernel.linear"}, gamma=1.0).fit(X, Y)
    model.save(tmp_path / "model.lusi")
    monkeypatch.setattr(defaults, "get_installed_registry", lambda: build_registry(other_default))
    monkeypatch.setattr(LUSIClassifier, "__init__", defaults._LazyConstructor(LUSIClassifier))
    loaded = load_model(tmp_path / "model.lusi")
    assert type(loaded) is ComponentClassifier
    assert (loaded.predict_proba(X) == model.predict_proba(X)).all()
