"""Classification and regression by learning using statistical invariants (LUSI).

Start with `LUSIClassifier`, `LUSIRegressor`, `load_model` and `run_pipeline`. Public names are imported on
first use, so that the `lusi` command starts quickly.
"""

lazy from importlib.metadata import version

lazy from lusi_engine.component import Component, key, tunable
lazy from lusi_engine.data.dataset import Dataset
lazy from lusi_engine.data.rows import Array, Column, Rows
lazy from lusi_engine.errors import ComponentError, LusiError
lazy from lusi_engine.estimators import (
    ComponentClassifier,
    ComponentRegressor,
    LinearMachine,
    LUSIClassifier,
    LUSIRegressor,
    adapt_model,
    load_model,
)
lazy from lusi_engine.plugins.hooks import hookimpl
lazy from lusi_engine.running.run import run_pipeline
lazy from lusi_engine.solving import solve_arrays

__all__ = [
    "Array",
    "Column",
    "Component",
    "ComponentClassifier",
    "ComponentError",
    "ComponentRegressor",
    "Dataset",
    "LUSIClassifier",
    "LUSIRegressor",
    "LinearMachine",
    "LusiError",
    "Rows",
    "adapt_model",
    "hookimpl",
    "key",
    "load_model",
    "run_pipeline",
    "solve_arrays",
    "tunable",
]


def __getattr__(name: str) -> str:
    if name == "__version__":
        return version("lusi-engine")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
