"""Generalisation bounds."""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {"evaluate.bounds": f"{__name__}.bounds:Bounds"}


@hookimpl
def lusi_defaults() -> dict[str, str]:
    return {"bounds": "evaluate.bounds"}
