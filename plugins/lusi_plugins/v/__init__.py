"""Built-in V-matrices."""

from lusi_engine import hookimpl


@hookimpl
def lusi_components() -> dict[str, str]:
    return {
        "v.identity": f"{__name__}.explicit:Identity",
        "v.universum": f"{__name__}.universum:Universum",
        "v.box": f"{__name__}.marginal:Box",
        "v.additive": f"{__name__}.marginal:Additive",
        "v.gaussian": f"{__name__}.universum:Gaussian",
        "v.given": f"{__name__}.explicit:Given",
    }


@hookimpl
def lusi_defaults() -> dict[str, str]:
    return {"v given as matrix": "v.given"}
