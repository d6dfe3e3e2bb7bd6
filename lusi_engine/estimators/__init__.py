"""scikit-learn estimators for classification and regression. They are thin wrappers around components."""

from lusi_engine.estimators.adaptation import adapt_model
from lusi_engine.estimators.base import ComponentClassifier, ComponentRegressor
from lusi_engine.estimators.defaults import LinearMachine, LUSIClassifier, LUSIRegressor
from lusi_engine.estimators.loading import load_model

__all__ = [
    "ComponentClassifier",
    "ComponentRegressor",
    "LUSIClassifier",
    "LUSIRegressor",
    "LinearMachine",
    "adapt_model",
    "load_model",
]
